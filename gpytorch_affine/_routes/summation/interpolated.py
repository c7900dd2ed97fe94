"""K interpolated to a given accuracy, with orders that are chosen for the kernel in hand."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from linear_operator import LinearOperator
from torch import Tensor

from ..._covariances.algebra import picked
from ..._covariances.base import Covariance
from ..._matrices.algebra import compacted, explicit_once
from ..._matrices.base import (
    EVERYTHING,
    BatchChange,
    Index,
    Kept,
    broadcast_batches,
    entry_count,
    fold_batch,
    generic_vector,
    is_sparse,
    multiply,
    product_seconds,
)
from ..._matrices.sparse import Sparse
from ..._support import memory, parallel
from ..._support.autograd import cut_from_graph
from ..._support.cost import Cost, rates_on, require_time
from ..._support.random import spread_over
from ..._support.second_order import twice_differentiable
from ..tiles.kernel_matrix import KernelMatrix
from ..tiles.radial import Radial
from . import probes
from .geometry import Geometry, Recent, geometry_of
from .gridded import gridded_kernel
from .panels import TYPICAL_ORDER, Interactions
from .sums import Summation
from .tree import Layout, Orders, bounds, root_extents

# The most points in a leaf, in 1 to 3 dimensions. They balance the pairs that are summed exactly against the others,
# which are cheap if they share their blocks of K.
_LEAF_SIZES = {"lattice": (64, 64, 512), "stationary": (32, 64, 256), "any": (48, 192, 1024)}
_CALLS = 3000
_PROBED_BOXES = 6
# The largest coefficient on any line through a box overstates the typical error by about this, by dimension.
_OVERSTATEMENT = (1.0, 10.0, 40.0)


class GivesWay(Exception):
    """The kernel cannot be interpolated to this accuracy on these points, or not in less time than exact sums take."""


@dataclass(frozen=True)
class Options:
    """How K is interpolated.

    Attributes:
        accuracy: The typical error that is allowed in a value of the kernel, as a share of its largest variance.
        stationary: Whether the kernel is known to be, by its type.
        steps: Those of an even lattice that holds all of the points, if there is one.
        kept: Where geometries are kept.
        seconds: The time of one pass beyond which it gives way.
    """

    accuracy: float
    stationary: bool
    steps: tuple[float, ...] | None
    kept: Recent[Geometry]
    seconds: float = math.inf


def _leaf_size(dimension: int, stationary: bool, steps: tuple[float, ...] | None) -> int:
    return _LEAF_SIZES["any" if not stationary else "lattice" if steps else "stationary"][dimension - 1]


def summation_cost(
    left: LinearOperator, right: LinearOperator, dimension: int, options: Options, effort: float, batch: int
) -> Cost:
    """The cost of L K Rᵀ at a typical order, if each row reads points that lie together."""
    rates, entries = rates_on(left.device), (entry_count(left), entry_count(right))
    counts = min(left.shape[-1], entries[0]), min(right.shape[-1], entries[1])
    share, nodes = 0.5 if left is right else 1.0, TYPICAL_ORDER**dimension
    leaf = _leaf_size(dimension, options.stationary, options.steps) / 2
    near, far = share * 3**dimension * leaf, share * (6**dimension - 3**dimension) * nodes**2 / leaf
    values = near + far if not options.stationary else 0 if options.steps else near
    setup = _CALLS * rates.call + 2 * effort * rates.kernel * values * min(counts) + 100 * rates.entry * sum(counts)
    each = 6 * rates.flop * (near + far) * min(counts) + 30 * rates.entry * sum(counts)
    product = each + product_seconds(left) + product_seconds(right)
    dense = setup + product * min(left.shape[-2], right.shape[-2])
    if is_sparse(left) and is_sparse(right):
        layers = 2 + max(entries[0] / max(1, counts[0]), entries[1] / max(1, counts[1]))  # Rows in a box.
        dense = (
            setup + layers * each + share * left.shape[-2] * right.shape[-2] * (rates.lookup + 6 * rates.flop * nodes)
        )
    return Cost(batch * dense, batch * setup, batch * product)


class InterpolatedKernel(Covariance):
    """A ``KernelMatrix`` by fast summation. Its products and sandwiches may raise ``GivesWay``."""

    def __init__(self, exact: KernelMatrix, *, options: Options) -> None:
        super().__init__(exact, options=options)
        self.exact, self.options = exact, options

    def changed(self, **options: Any) -> Self:
        return type(self)(self.exact, options=replace(self.options, **options))

    def routes(self) -> set[str]:
        return {"summation"}

    def cost(self, left: LinearOperator, right: LinearOperator) -> Cost:
        dimension, effort = self.exact.first.shape[-1], self.exact.formula.route.effort
        batch = broadcast_batches(self.batch_shape, left.batch_shape, right.batch_shape).numel()
        return summation_cost(left, right, dimension, self.options, effort, batch)

    def _size(self) -> torch.Size:
        return self.exact.shape

    def _transpose_nonbatch(self) -> Self:
        return self if self.exact.is_psd else type(self)(self.exact._transpose_nonbatch(), options=self.options)

    def _select(self, rows: Index, columns: Index) -> Covariance:
        return picked(self, rows, columns)

    def _rebatch(self, change: BatchChange) -> Self:
        return type(self)(change(self.exact, 2), options=self.options)

    def _by_element(self, shape: torch.Size, compute: Callable[[Self, tuple[int, ...]], Tensor]) -> Tensor:
        """The results of a batch, in which each element has orders of its own."""
        whole = self.changed(seconds=self.options.seconds / shape.numel())._expand_batch(shape)
        return torch.stack([compute(whole[at], at) for at in itertools.product(*map(range, shape))]).unflatten(0, shape)

    @twice_differentiable(lambda self, rhs: self.exact._matmul(rhs))
    def _matmul(self, rhs: Tensor) -> Tensor:
        if not self.batch_shape:
            return fold_batch(self._product, rhs)
        shape = broadcast_batches(self.batch_shape, rhs.shape[:-2])
        return self._by_element(shape, lambda kernel, at: kernel._product(rhs.expand(*shape, -1, -1)[at]))

    def _product(self, rhs: Tensor) -> Tensor:
        if not rhs.numel():
            raise GivesWay
        plan = self._summation(self._geometry.for_products)
        chunks = memory.small_share(sum(self.shape) // 2, on=self.device)
        return torch.cat([self._sum(plan, Summation.product, part) for part in rhs.split(chunks, 1)], 1)

    @twice_differentiable(lambda self, left, right: self.exact.sandwich(left, right))
    def _sandwich(self, left: LinearOperator, right: LinearOperator) -> Tensor:
        if not is_sparse(left) or not is_sparse(right):
            return super()._sandwich(left, right)
        first = explicit_once(left)
        second = first if right is left else explicit_once(right)
        if not first.entry_count() or not second.entry_count():
            raise GivesWay
        if shape := broadcast_batches(self.batch_shape, first.batch_shape, second.batch_shape):

            def element(kernel: Self, at: tuple[int, ...]) -> Tensor:
                one, other = (Sparse(m.values.expand(*shape, -1)[at], pattern=m.pattern) for m in (first, second))
                return kernel._sandwich(one, one if second is first else other)

            return self._by_element(shape, element)

        one, rows = _without_unread(first)
        other, columns = (one, rows) if second is first else _without_unread(second)
        if one is not first or other is not second:
            smaller = type(self)(self.exact._select(rows, columns), options=replace(self.options, kept=Recent()))
            return smaller._sandwich(one, other)
        interactions = self._geometry.between(first.pattern, second.pattern, second is first and self.exact.is_psd)
        return self._sum(self._summation(interactions), Summation.sandwich, first.values, second.values)

    def _summation(self, interactions: Interactions) -> Summation:
        """The plan of a pass over these interactions. It raises ``GivesWay`` if there is none, or it is too slow."""
        orders, team = self._orders, parallel.current_team()
        if orders is None or not memory.fits(8, interactions.links, on=self.device):
            raise GivesWay
        if (seconds := interactions.seconds(orders, self.exact.formula.route.effort)) > self.options.seconds:
            raise GivesWay
        what = f"Summing the kernel between {self.shape[-2]:,} and {self.shape[-1]:,} points"
        require_time(seconds / team.size, what, "Use fewer points, or rows whose points lie together")
        team.check_same(self.exact.first, self.exact.second, *self.exact.tensors)
        return replace(self._plan(interactions, orders), team=team, seconds=seconds / team.size)

    def _sum(self, plan: Summation, method: Callable[..., Tensor], *values: Tensor) -> Tensor:
        plan.team.check_same(*values)
        return method(plan, *values, self.exact.tensors)

    def _plan(self, interactions: Interactions, orders: Orders) -> Summation:
        return Summation(
            self._geometry.tree, interactions, orders, self.exact.formula, self._takes_batches, self._origin
        )

    # What the kernel's values decide. None of it has gradients.

    def _block(self, first: Tensor, second: Tensor) -> Tensor:
        return self.exact.formula.block(first, second, *self.exact.tensors)

    def _variances(self, points: Tensor) -> Tensor:
        return self.exact.formula.diagonal(points, *self.exact.tensors)

    def _sample(self, count: int) -> Tensor:
        """Some of the points on each side."""
        return torch.cat(
            [each[spread_over(len(each), count, self.device)] for each in (self.exact.second, self.exact.first)]
        )

    @Kept
    @torch.no_grad()
    def _octaves(self) -> Tensor:
        return probes.lengths_in_octaves(self._block, self._variances, self.exact.first, self.exact.second)

    @Kept
    def _geometry(self) -> Geometry:
        first, second, options = self.exact.first, self.exact.second, self.options
        low, high = bounds(first, second)
        stationary = options.stationary or self._is_found_stationary()
        steps = options.steps if stationary else None
        octaves = self._octaves - (root_extents(high - low, steps) / (high - low)).log2().nan_to_num(0, 0, 0)
        delays = tuple((octaves - octaves.min()).round().long().tolist())
        layout = Layout(delays, _leaf_size(len(delays), stationary, steps), stationary, steps)
        return geometry_of(options.kept, layout, first, second)

    def _is_found_stationary(self) -> bool:
        """Whether trial evaluations show the kernel to be stationary, as a user's often is. Boxes then share blocks."""
        sides, tensors = dict.fromkeys([self.exact.first, self.exact.second]), cut_from_graph(self.exact.tensors)
        with torch.set_grad_enabled(not torch.is_inference_mode_enabled()):
            return self._takes_batches and probes.is_stationary(self.exact.formula.block, tensors, torch.cat([*sides]))

    @property
    def _origin(self) -> Tensor | float:
        """What to add to offsets for the kernel. One that is known to be stationary keeps more digits without."""
        return 0.0 if self.options.stationary else self._geometry.tree.frame.origin

    @Kept
    @torch.no_grad()
    def _takes_batches(self) -> bool:
        """Whether the kernel gives the right values for a batch of points. A user's may raise, or give others."""
        if self.exact.formula.takes_batches:
            return True
        first, second = self._sample(18).view(3, 12, -1).split([5, 7], 1)
        expected = torch.stack(list(map(self._block, first, second)))
        try:
            together = self._block(first, second)
        except Exception:
            return False
        return together.shape == expected.shape and bool(
            (together - expected).abs().max() <= 1e-12 * expected.abs().max()
        )

    @Kept
    @torch.no_grad()
    def _orders(self) -> Orders | None:
        """The orders that reach the accuracy, or None if the kernel is too rough for them or their blocks too large."""
        tree = self._geometry.tree
        frame, sample = tree.frame, self._sample(_PROBED_BOXES)
        origin, variance = self._origin, float(self._variances(sample).max())
        offsets = sample[: frame.dimension if tree.layout.stationary else None] - frame.origin
        tails = probes.tails(lambda x, y: self._block(x + origin, y + origin), frame, tree.levels, offsets)
        accuracy = self.options.accuracy * _OVERSTATEMENT[frame.dimension - 1]
        orders = probes.orders_for(tree.levels, tails, accuracy, variance)
        if orders is None or not memory.fits(64, tree.largest_block(orders), on=self.device):
            return None
        # A radial kernel has no feature that the probes could miss.
        return (
            orders
            if isinstance(self.exact.formula, Radial) or self._matches_exact_sums(orders, accuracy * variance)
            else None
        )

    def _matches_exact_sums(self, orders: Orders, allowed: float) -> bool:
        """Whether a few entries of K v and Kᵀ v are right. They meet every point, even if only a few are odd."""
        sides = self.exact.first, self.exact.second
        for side, (few, interactions) in enumerate(self._geometry.checks):
            points, others = sides[side][few], sides[1 - side]
            vector = generic_vector(len(others), self)
            values = [torch.ones_like(points[:, 0]), vector]
            sums = self._plan(interactions, orders).sandwich(values[side], values[1 - side], self.exact.tensors)
            chunks = memory.spans(len(others), memory.chunk_length(8 * len(points), self.device))
            exact = sum(self._block(points, others[some]) @ vector[some] for some in chunks)
            if not (sums.flatten() - exact).abs().max() <= 3 * allowed * vector.norm():
                return False
        return True

    @torch.no_grad()
    def gridded(self) -> Covariance:
        first, second = self.exact.first, self.exact.second
        if self.batch_shape or not self._geometry.tree.layout.stationary:
            return self
        octaves = probes.lengths_in_octaves(self._block, self._variances, second, second)
        return self if (kernel := gridded_kernel(self._block, first, second, octaves)) is None else kernel

    @torch.no_grad()
    def unexplained_share(self, rows: int) -> float:
        if self.batch_shape:
            return min(self[at].unexplained_share(rows) for at in itertools.product(*map(range, self.batch_shape)))
        low, high = bounds(self.exact.second)
        sides = (2**-self._octaves).sort(descending=True).values  # Of the domain, in lengthscales.
        # A row is a cube in lengthscales, except along axes that are shorter than it.
        side = ((sides.cumprod(0) / rows) ** (1 / torch.arange(1, len(sides) + 1, device=self.device))).max()
        step = (high - low) * (side * 2**self._octaves).clamp_max(0.25) / math.sqrt(len(sides))
        return probes.unexplained_share(self._block, (low + high) / 2, step)

    def structure(self, kind: Any) -> Any:
        form = self.exact.structure(kind)
        if form is None or self.batch_shape or self._orders is None:
            return None
        low, high = bounds(self.exact.first, self.exact.second)
        return replace(form, units=[(high - low) * 2**self._octaves])


class InterpolationError(InterpolatedKernel):
    """The interpolated K less one with a node more on each axis, for a few vectors and without gradients.

    It is zero where the interpolation gives way.
    """

    def _sum(self, plan: Summation, method: Callable[..., Tensor], *values: Tensor) -> Tensor:
        finer = {level: tuple(order + 1 for order in orders) for level, orders in plan.orders.items()}
        first, second = (replace(plan, direct=False, orders=orders) for orders in (plan.orders, finer))
        return super()._sum(first, method, *values) - super()._sum(second, method, *values)

    def _product(self, rhs: Tensor) -> Tensor:
        with suppress(GivesWay):
            return super()._product(rhs)
        return rhs.new_zeros(self.shape[-2], rhs.shape[-1])

    def sandwich(self, left: LinearOperator, right: LinearOperator) -> Tensor:
        vectors = right.to_dense().mT
        if left is right and self.exact.is_psd and not self.batch_shape and vectors.dim() == 2:
            with suppress(GivesWay):
                return self._sum(self._summation(self._geometry.for_products), Summation.forms, vectors)
        return multiply(left, self._matmul(vectors))


def _without_unread(matrix: Sparse) -> tuple[Sparse, Index]:
    """The matrix on the points that it reads, and those points, if they are few enough to need a smaller tree."""
    if 4 * matrix.entry_count() > matrix.shape[-1]:
        return matrix, EVERYTHING
    return compacted(matrix)
