"""Rules for the mean of a function over boxes: Gauss-Legendre products, and Sobol' points in many dimensions."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from linear_operator import LinearOperator
from scipy.special import roots_legendre
from torch import Tensor

from .._matrices.sparse import Identity, Pattern, Sparse, ranges
from .._support import memory

_MOST_PRODUCT_AXES = 4  # Past this, a product rule has too many nodes.
_MOST_SHARES = 2**22  # Pairs of a box and one of its cells.
_CELLS_FOR_A_BOX = 4
# A function with jumps, such as a look-up in a raster, never meets the first tolerance, and is held to the second.
_MEAN_TOLERANCE, _ROUGH_MEAN_TOLERANCE, _MOST_NODES_FOR_A_MEAN = 1e-9, 1e-2, 2**14


class QuadratureError(ValueError):
    """An integral over boxes needs more nodes than can be afforded."""


def rule(lower: Tensor, upper: Tensor, counts: Tensor) -> tuple[Tensor, Sparse]:
    """Nodes (..., N, D), and the (P, N) weights that give the mean over each of P boxes with corners (..., P, D).

    ``counts`` is (P, D), for a Gauss-Legendre rule along each axis, or (P, 1), for that many Sobol' points.
    """
    sizes, dimension = counts.prod(-1), lower.shape[-1]
    total = int(counts.double().prod(-1).sum())
    what = f"{len(counts):,} boxes with {total:,} nodes"
    memory.require(*lower.shape[:-2], total, 8 * dimension, what=what, advice="Use fewer nodes or boxes")
    owners, index = ranges(torch.zeros_like(sizes), sizes)
    if not total:
        places, weights = lower.new_zeros(0, dimension), lower.new_zeros(0)
    elif counts.shape[-1] < dimension:
        places, weights = lower.new_tensor(_sobol(dimension, int(sizes.max())))[index], 1 / sizes[owners].double()
    else:
        distinct, which = counts.unique(return_inverse=True)
        table = lower.new_tensor(np.concatenate([_gauss_legendre(count) for count in distinct.tolist()], 1))
        strides = sizes.unsqueeze(-1) // counts.cumprod(-1)
        entries = (distinct.cumsum(0) - distinct)[which][owners] + index[:, None] // strides[owners] % counts[owners]
        places, weights = table[0, entries], table[1, entries].prod(-1)
    nodes = lower[..., owners, :] + places * (upper - lower)[..., owners, :]
    pattern = Pattern(owners, torch.arange(total, device=lower.device), (len(sizes), total))
    return nodes, Sparse(weights, pattern=pattern)


@functools.cache
def _gauss_legendre(count: int) -> np.ndarray:
    """Nodes and weights on [0, 1]."""
    nodes, weights = roots_legendre(count)
    return np.stack([(nodes + 1) / 2, weights / 2])


@functools.lru_cache(16)
def _sobol(dimension: int, count: int) -> np.ndarray:
    """Points in the unit cube, each followed by its mirror image, so that the mean of any odd function is exact."""
    with torch.device("cpu"):
        points = torch.quasirandom.SobolEngine(dimension, scramble=True, seed=0).draw(count // 2, dtype=torch.float64)
    return torch.stack([points, 1 - points], 1).flatten(0, 1).numpy()


def order_axes(dimension: int) -> int:
    """How many orders a rule has: one for each axis of a product, or one for all Sobol' points."""
    return dimension if dimension <= _MOST_PRODUCT_AXES else 1


def node_counts(orders: Tensor, dimension: int) -> Tensor:
    """The ``counts`` of rules of orders 0, 1, 2, …: 2, 3, 4, 6, 8, 11, … nodes on an axis, or 8, 16, … in all."""
    return (2 * 2 ** (orders.double() / 2)).round().long() if dimension <= _MOST_PRODUCT_AXES else 8 * 2**orders


def converged_means(lower: Tensor, by_rule: Callable[[Tensor], tuple[Tensor, Tensor]]) -> Tensor:
    """Means (..., P, k) over boxes, by ever finer rules until two agree.

    ``by_rule`` takes ``counts``, and returns the means and the (..., N, k) values that they are of.
    """
    dimension, boxes = lower.shape[-1], lower.shape[:-1].numel()
    orders = lower.new_full((lower.shape[-2], order_axes(dimension)), 2 if dimension <= 2 else 1, dtype=torch.long)
    means = by_rule(node_counts(orders, dimension))[0]
    while means.numel():
        orders = orders + (3 if dimension == 1 else 1)  # Odd steps, so that two rules seldom miss the same jump.
        counts, coarser = node_counts(orders, dimension), means.detach()
        means, values = by_rule(counts)
        sizes = values.detach().nan_to_num(0, 0, 0).abs().amax(-2).maximum(coarser.nan_to_num().abs().amax(-2))
        change = float(((means.detach() - coarser).abs().amax(-2) / sizes).nan_to_num().max())
        nodes = int(counts[0].prod())
        is_last = nodes >= _MOST_NODES_FOR_A_MEAN or (nodes >= 64 and boxes * nodes >= 8 * _MOST_NODES_FOR_A_MEAN)
        if change <= (_ROUGH_MEAN_TOLERANCE if is_last else _MEAN_TOLERANCE):
            break
        if is_last:
            raise QuadratureError(
                f"The mean of a function over a box still changes by {change:.1g} of its size with {nodes:,} nodes: a "
                "mean, trend, scale or shift varies too fast within it. Use a Grid with `maps.average`, or accept a "
                "fixed rule with `maps.boxes(..., nodes=...)`."
            )
    return means


@dataclass(frozen=True, eq=False)
class Mesh:
    """Boxes as weighted sums of cells, each with the orders of its rule.

    Attributes:
        lower, upper: The cells' corners, (..., P, D).
        shares: (boxes, P), each cell's share of each box.
        orders: (P, ``order_axes``).
        shared: Which cells belong to another mesh too, and follow its refinement.
    """

    lower: Tensor
    upper: Tensor
    shares: LinearOperator
    orders: Tensor
    shared: Tensor | None = None

    @staticmethod
    def of(lower: Tensor, upper: Tensor, orders: Tensor, beside: Mesh | None = None) -> Mesh:
        """Boxes cut at each other's faces and at those of another mesh, where that gives few cells.

        Boxes that overlap then share nodes, so that a year's rule is exactly the weighted mean of its months'.
        """
        whole = Mesh(lower, upper, Identity.of(lower.shape[-2], lower), orders)
        if lower.dim() > 2 or not len(lower):
            return whole
        beside = beside if beside is not None and beside._is_comparable(whole) else None
        mesh = whole._cut(beside) or whole
        return mesh if beside is None else mesh._matched_with(beside)

    def rule(self, level: int = 0, shared_level: int = 0) -> tuple[Tensor, Sparse]:
        """Nodes (..., N, D) and weights (P, N), with shared cells refined ``shared_level`` times and others ``level``.

        Each refinement has about twice the nodes of the last, or more.
        """
        dimension = self.lower.shape[-1]
        levels = level if self.shared is None else torch.where(self.shared, shared_level, level).unsqueeze(-1)
        return rule(self.lower, self.upper, node_counts(self.orders + (2 if dimension == 1 else 1) * levels, dimension))

    def shares_about(self, nodes: Tensor, cells: Tensor, faces: Sequence[Tensor]) -> Tensor:
        """For each node, the share of its cell that lies between the same ``faces`` as it does, along every axis."""
        shares = torch.ones_like(nodes[:, 0])
        for along, lower, upper, own in zip(nodes.mT, self.lower[cells].mT, self.upper[cells].mT, faces, strict=True):
            places = torch.bucketize(along.contiguous(), own, right=True)
            ends = torch.cat([own.new_full((1,), -torch.inf), own, own.new_full((1,), torch.inf)])
            widths = upper.minimum(ends[places + 1]) - lower.maximum(ends[places])
            shares = shares * (widths / (upper - lower)).where(upper > lower, 1.0)
        return shares

    def _is_comparable(self, other: Mesh) -> bool:
        return self.lower.dim() == 2 and self.lower.shape[-1] == other.lower.shape[-1] and len(self.lower) > 0

    def _cut(self, beside: Mesh | None) -> Mesh | None:
        """The mesh of the cells that result from cutting the boxes at all faces, its own and those of ``beside``.

        None if nothing is cut, if there would be too many cells, or if the bounds are learned, since faces that meet
        would pass gradients to the wrong box.
        """
        corners = torch.cat([c for mesh in (self, beside) if mesh is not None for c in (mesh.lower, mesh.upper)])
        if corners.requires_grad or self.orders.shape != self.lower.shape:
            return None
        owners = torch.arange(len(self.lower), device=corners.device)
        lower, upper = self.lower, self.upper
        for axis, faces in enumerate(column.unique() for column in corners.unbind(-1)):
            first, last = (torch.searchsorted(faces, each[:, axis].contiguous()) for each in (lower, upper))
            counts = (last - first).clamp_min(1)
            if int(counts.sum()) > (_MOST_SHARES if axis == 0 else min(_MOST_SHARES, 64 * len(corners))):
                return None
            source, places = ranges(first, counts)
            owners, lower, upper = owners[source], lower[source], upper[source]
            lower[:, axis], upper[:, axis] = faces[places], faces[torch.minimum(places + 1, last[source])]
        if len(owners) == len(self.lower):
            return None
        cells, which = torch.cat([lower, upper], -1).unique(dim=0, return_inverse=True)
        if 2 * len(cells) > _CELLS_FOR_A_BOX * len(corners):
            return None
        widths = (self.upper - self.lower)[owners]
        fractions = torch.where(widths > 0, (upper - lower) / widths, 1.0)
        # A cell keeps the finest spacing of nodes among its boxes.
        wanted = self.orders[owners] + (2 * fractions.log2()).ceil().long()
        orders = wanted.new_zeros(len(cells), wanted.shape[1])
        orders.scatter_reduce_(0, which.unsqueeze(-1).expand_as(wanted), wanted, "amax")
        shares = Sparse.from_entries(owners, which, fractions.prod(-1), (len(self.lower), len(cells)))
        lower, upper = cells.chunk(2, -1)
        return Mesh(lower, upper, shares, orders)

    def _matched_with(self, other: Mesh) -> Mesh:
        """This mesh, with the other's orders in the cells that they have in common."""
        corners = torch.cat([torch.cat([mesh.lower, mesh.upper], -1) for mesh in (self, other)]).detach()
        mine, theirs = corners.unique(dim=0, return_inverse=True)[1].tensor_split([len(self.lower)])
        unmatched = self.orders.new_full((len(corners), self.orders.shape[1]), -1)
        orders = unmatched.index_copy(0, theirs, other.orders)[mine]
        shared = orders[:, 0] >= 0
        return replace(self, orders=torch.where(shared.unsqueeze(-1), orders, self.orders), shared=shared)
