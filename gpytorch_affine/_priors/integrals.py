"""Choosing the quadrature rule in each box, so that the box's mean is accurate under the prior."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from linear_operator import LinearOperator
from torch import Tensor

from .._matrices.algebra import compose
from .._matrices.sparse import Identity, Sparse
from .._routes.traits import Leaf
from .._support import parallel
from .._support.recall import remembering
from ..maps._functionals import Boxes, FunctionalPart, Functionals, merged
from ..maps._overlay import RegionMesh, Regions
from ..maps._products import ProductBoxes, as_rows, product_part
from ..maps._quadrature import Mesh, QuadratureError, node_counts, order_axes, rule
from .regions import nodes_needed, sparse_node_factors
from .remembered import ForOneLengthscale

# Gives the prior variance of each of some single-output rows.
Variances = Callable[[Functionals], Tensor]

# The variance of a rule's error, as a share of that of the box's mean, or of f about that mean if that is less.
_PRIOR_TOLERANCE = 1e-3
# Limits on the nodes in one box, and in all. More boxes may have more, since a usual rule must always fit.
_MOST_NODES_IN_A_BOX, _MOST_NODES, _USUAL_NODES = 2**14, 2**16, 256
_SEARCH_ECONOMY = 8
_MOST_PIXELS = 0.95  # As a share of a cell.
_MANY_BOXES, _SEARCH_TOLERANCE = 128, 1e-2  # A rough kernel then takes a third of the nodes.

_searching = ContextVar("searching", default=False)


@contextmanager
def searching(on: bool = True) -> Iterator[None]:
    """For ``fit``, which tries many hyperparameters, some absurd: rules are reused, and stop silently at a low cap."""
    with parallel.assigned(_searching, on), remembering(on):
        yield


def is_searching() -> bool:
    return _searching.get()


class Nodes:
    """Quadrature rules for the boxes in some rows, of the orders that a kernel needs.

    Args:
        rows: Single-output functionals. Parts without boxes are left as they are.
        variances: Gives diag(L K Lᵀ) for functionals L.
        beside: The observed rows' rules, whose cells a query's boxes may share.
        regions: The ``region_meshes`` of these rows together with others, to take in place of their own.
        leaf: The kernel, if ``variances`` is that of one.
    """

    _meshes: dict[FunctionalPart, Mesh | _ProductMesh | RegionMesh]

    def __init__(
        self,
        rows: Functionals,
        variances: Variances,
        beside: Nodes | None = None,
        regions: dict[FunctionalPart, RegionMesh] | None = None,
        leaf: Leaf | None = None,
    ) -> None:
        other = None if beside is None else next(iter(beside._meshes.values()), None)
        self._rows, self._leaf = rows, leaf
        if regions is None and isinstance(other, RegionMesh) and beside and has_regions(rows):
            cut = region_meshes([beside._rows, rows], variances)
            regions = {part: replace(mesh, beside=other) for part, mesh in cut.items()}
        regions = regions or region_meshes([rows], variances)
        self._meshes = {
            term: regions.get(term) or _mesh(term.boxes, variances, other)
            for term in rows.parts
            if term.boxes is not None
        }

    def rows(self, level: int = 0, shared_level: int = 0, faces: Sequence[Tensor] = ()) -> Functionals:
        """The rows as weighted sums of f at nodes: own cells refined ``level`` times, shared ones ``shared_level``.

        Given a raster's ``faces`` along each axis, the nodes in each of its pixels have exactly that pixel's weight.
        """
        if not self._meshes:
            return self._rows
        terms, kind = [], Functionals
        for term in self._rows.parts:
            if mesh := self._meshes.get(term):
                nodes, weights = mesh.rule(level, shared_level)
                shares = mesh.shares
                if faces and isinstance(mesh, Mesh | RegionMesh) and term.boxes and not term.boxes.steps:
                    weights = _by_pixel(mesh, nodes.detach(), weights, faces)
                if self._leaf and isinstance(mesh, RegionMesh) and isinstance(term.boxes, Regions):
                    counts = weights.pattern.row_starts.diff().double()
                    if (
                        factors := sparse_node_factors(self._leaf, term.boxes, mesh.overlay.pieces, counts)
                    ) is not None:
                        shares, kind = compose(shares, Sparse.diagonal_of(factors)), ForOneLengthscale
                term = term.on_nodes(nodes, weights, shares)
            terms.append(term)
        return kind(merged(terms), self._rows.offset)


@torch.no_grad()
def _by_pixel(mesh: Mesh | RegionMesh, nodes: Tensor, weights: Sparse, faces: Sequence[Tensor]) -> Sparse:
    """A rule's weights, rescaled to each pixel's true share in those cells where nearly every pixel has a node."""
    cells = pixels = weights.pattern.rows
    for along, own in zip(nodes.mT, faces, strict=True):
        pixels = (pixels * (len(own) + 1) + torch.bucketize(along.contiguous(), own, right=True)).unique(
            return_inverse=True
        )[1]
    values = weights.values * mesh.shares_about(nodes, cells, faces) / pixels.bincount(weights.values)[pixels]
    found = cells.bincount(values)[cells]
    return Sparse((values / found).where(found > _MOST_PIXELS, weights.values), pattern=weights.pattern)


def has_regions(rows: Functionals) -> bool:
    return any(isinstance(part.boxes, Regions) for part in rows.parts)


def region_meshes(sets: Sequence[Functionals], variances: Variances) -> dict[FunctionalPart, RegionMesh]:
    """A mesh for each part of these rows that reads regions. They are of one overlay, and so share their nodes."""
    regions = {part: part.boxes for rows in sets for part in rows.parts if isinstance(part.boxes, Regions)}
    thrift = 2 if is_searching() else 1
    meshes = RegionMesh.of_all(list(regions.values()), lambda each: nodes_needed(each, variances) / thrift)
    return dict(zip(regions, meshes, strict=True))


def _mesh(boxes: Boxes, variances: Variances, beside: Any) -> Mesh | _ProductMesh:
    if isinstance(boxes, ProductBoxes):
        return _ProductMesh(boxes, variances, beside if isinstance(beside, _ProductMesh) else None)
    return Mesh.of(boxes.lower, boxes.upper, _orders(boxes, variances), beside if isinstance(beside, Mesh) else None)


class _ProductMesh:
    """The product of each factor's rules, which are chosen with the other factor held at one point."""

    def __init__(self, boxes: ProductBoxes, variances: Variances, beside: _ProductMesh | None) -> None:
        def with_other(side: int, rows: Functionals) -> Tensor:
            point = Functionals.at(boxes.factors[1 - side].points[:1]).parts[0]
            product = product_part(*((point, rows.parts[0]) if side else (rows.parts[0], point)))
            return variances(as_rows(boxes.part_on(product.points, product.matrix)))

        self.shares = Identity.of(len(boxes), boxes.lower)
        self._factors: list[Nodes] = [
            Nodes(as_rows(part), partial(with_other, side), None if beside is None else beside._factors[side])
            for side, part in enumerate(boxes.one_row_each())
        ]

    def rule(self, level: int, shared_level: int) -> tuple[Tensor, LinearOperator]:
        product = product_part(*(nodes.rows(level, shared_level).parts[0] for nodes in self._factors))
        return product.points, product.matrix


@torch.no_grad()
def _orders(boxes: Boxes, variances: Variances) -> Tensor:
    """The orders of each box's rule, (boxes, axes). Boxes within a factor of 4 in size share those of a sample."""
    lower, upper = (corner.reshape(-1, *corner.shape[-2:]) for corner in (boxes.lower, boxes.upper))
    orders = lower.new_zeros(len(boxes), order_axes(lower.shape[-1]), dtype=torch.long)
    if not lower.numel():
        return orders
    widths, is_costly = (upper - lower).amax(0), _searching.get() and len(boxes) >= _MANY_BOXES
    tolerance = _SEARCH_TOLERANCE if is_costly else _PRIOR_TOLERANCE
    sizes = (widths / widths.amax(0)).nan_to_num().amax(-1)
    classes = (sizes.clamp_min(2**-12).log2() / -2 + 1e-9).floor()
    economy = _SEARCH_ECONOMY if _searching.get() else 1
    for each in classes.unique().tolist():
        members = classes == each
        low, high = (corner[:, members].flatten(0, 1) for corner in (lower, upper))
        # The widest along each axis, and two more, since the kernel may not be stationary.
        widest = (high - low).argmax(0)[: orders.shape[1]]
        sample = torch.cat([widest, low[:, :1].argmin(0), low[:, :1].argmax(0)]).unique()
        most = max(_USUAL_NODES, min(_MOST_NODES_IN_A_BOX, _MOST_NODES // int(members.sum())) // economy)
        orders[members] = _sufficient_orders(
            replace(boxes, lower=low[sample], upper=high[sample]), variances, most, tolerance
        )
    return orders


def _sufficient_orders(boxes: Boxes, variances: Variances, most: int, tolerance: float) -> Tensor:
    """Raise the order along each axis until the next would change no box's mean by more than the tolerance."""
    dimension = boxes.lower.shape[-1]
    orders = boxes.lower.new_ones(order_axes(dimension), dtype=torch.long) + (dimension == 1)
    while True:
        excess = _errors(boxes, orders, variances) / tolerance
        if not (excess > 1).any():
            return orders
        wanted = orders + (excess.log2() / 4).nan_to_num(0).ceil().clamp(0, 3).long()
        wanted = wanted if node_counts(wanted, dimension).prod() <= most else orders + (excess > 1)
        if node_counts(wanted, dimension).prod() > most:
            if _searching.get():
                return orders
            raise QuadratureError(
                f"The mean over a box of size {(boxes.upper - boxes.lower)[0].tolist()} needs over {most:,} nodes with "
                "this kernel, which varies too fast within it. Check the lengthscales, use smaller boxes or a Grid "
                "with `maps.average`, or accept a fixed rule with `maps.boxes(..., nodes=...)`."
            )
        orders = wanted


def _errors(boxes: Boxes, orders: Tensor, variances: Variances) -> Tensor:
    """For each axis, the largest Var(Q′ f − Q f) / min(Var Q f, Var(Q f − f(lower corner))) over the boxes.

    Q is a box's rule of these orders, and Q′ the rule of one order more along that axis.
    """
    axes, dimension = len(orders), boxes.lower.shape[-1]
    # Each box has its rule, one that is finer along each axis, and one on its lower corner alone.
    steps = torch.nn.functional.pad(torch.eye(axes, dtype=torch.long, device=orders.device), (0, 0, 1, 1))
    counts = node_counts(orders + steps, dimension)
    counts[-1] = node_counts(0 * orders, dimension)
    lower, upper = (corner.unsqueeze(1).repeat(1, axes + 2, 1) for corner in (boxes.lower, boxes.upper))
    upper[:, -1] = lower[:, -1]
    points, weights = rule(lower.flatten(0, 1), upper.flatten(0, 1), counts.repeat(len(boxes), 1))
    # The rows are each box's rule, and its differences from the others.
    rows = torch.arange(weights.shape[0], device=orders.device)
    own, others = rows - rows % (axes + 2), rows[rows % (axes + 2) > 0]
    signs = torch.cat([torch.ones_like(rows), -torch.ones_like(others)]).double()
    differences = Sparse.from_entries(torch.cat([rows, others]), torch.cat([own, others]), signs, (len(rows),) * 2)
    term = boxes.part_on(points, differences.times_sparse(weights))
    with parallel.alone():
        found = variances(Functionals((term,), points.new_zeros(len(rows)))).reshape(-1, axes + 2)
    of_mean, changes, within = found[:, :1], found[:, 1:-1], found[:, -1:]
    reference = of_mean.minimum(within) + 1e-10 * of_mean.maximum(within)  # The last is for rounding error.
    return (changes / reference).nan_to_num(0, 0, 0).amax(0)
