"""A separable kernel on grids, even or not: one small covariance for each axis."""

import math
from functools import reduce

import torch
from linear_operator import LinearOperator
from torch import Tensor

from .._covariances.algebra import transformed
from .._covariances.base import Covariance, with_sides
from .._covariances.kronecker import KroneckerCovariance, kronecker_cost
from .._covariances.outer import RowwiseKronecker
from .._matrices.lattice import Kronecker, split_axes
from .._matrices.sparse import Identity, is_selection
from .._support import memory
from .._support.cost import Cost, rates_on
from ..maps._functionals import FunctionalPart
from ..maps._grid import Grid
from .base import Block, Route
from .tiles.any_kernel import tiled_route
from .tiles.evaluate import places_on_grids
from .traits import Leaf

_LONGEST_AXIS = 4096  # Each axis has a dense covariance, and may get an eigendecomposition.


class KroneckerRoute(Route):
    """K = K₁ ⊗ K₂ ⊗ …. Whatever part of A and B separates likewise is multiplied into the factors."""

    name, requires = "kronecker", frozenset({"separable", "grids", "unbatched"})

    def cost(self, block: Block) -> Cost | None:
        shapes = block.left.support.shape, block.right.support.shape
        if len(shapes[0]) == 1 or max(*shapes[0], *shapes[1]) > _LONGEST_AXIS:
            return None
        (left, lefts), (right, rights) = _split(block)
        return kronecker_cost([(a.shape[-2], b.shape[-2]) for a, b in zip(lefts, rights, strict=True)], left, right)

    def is_factorised(self, block: Block) -> bool:
        return all(is_selection(outer) for outer, _ in _split(block))

    def build(self, block: Block) -> Covariance:
        leaf = block.leaf
        (left, left_factors), (right, right_factors) = _split(block)
        lefts = _on_axes(block.left, left_factors)
        rights = lefts if block.right is block.left else _on_axes(block.right, right_factors)
        factors = _factors(leaf, lefts, rights)
        places = places_on_grids(block).through(Kronecker(*left_factors), Kronecker(*right_factors))
        return transformed(left, KroneckerCovariance(*factors, symmetric=rights is lefts, places=places), right)


class RowwiseRoute(Route):
    """Between scattered points and a grid, each point's row of K Bᵀ is a Kronecker product of one row for each axis."""

    name, requires = "kronecker", frozenset({"separable", "one grid", "unbatched"})

    def cost(self, block: Block) -> Cost | None:
        scattered, gridded = _grid_last(block)[1:]
        shape, points = tuple(gridded.support.shape), scattered.points
        if len(shape) == 1 or points.dim() > 2 or scattered.matrix.batch_shape or gridded.matrix.batch_shape:
            return None
        (outer, factors), rates = split_axes(gridded.matrix, shape), rates_on(points.device)
        lengths = [factor.shape[0] for factor in factors]
        if len(points) > memory.small_share((lengths[0] + math.prod(lengths[1:])) // 8, on=points.device):
            return None
        entries = len(points) * math.prod(lengths)
        values = tiled_route(block.leaf).effort * rates.kernel * len(points) * sum(shape) + 60 * len(shape) * rates.call
        cost = Cost(values + rates.entry * entries, values, 2 * rates.flop * entries)
        return with_sides(cost, scattered.matrix, outer)

    def build(self, block: Block) -> Covariance:
        leaf, scattered, gridded = ordered = _grid_last(block)
        outer, merged = split_axes(gridded.matrix, tuple(gridded.support.shape))
        points, everything = scattered.points, Identity.of(len(scattered.points), scattered.points)
        lines = [FunctionalPart(points * axis, everything) for axis in torch.diag(torch.ones_like(points.sum(0)))]
        first, *others = _factors(leaf, lines, _on_axes(gridded, merged))
        second = reduce(lambda total, factor: (total.unsqueeze(-1) * factor.unsqueeze(-2)).flatten(1), others)
        places = places_on_grids(ordered).through(everything, Kronecker(*merged))
        result = transformed(scattered.matrix, RowwiseKronecker(first, second, places=places), outer)
        return result if ordered is block else result.mT


def _grid_last(block: Block) -> Block:
    return block if isinstance(block.right.support, Grid) else Block(block.leaf, block.right, block.left)


def _factors(leaf: Leaf, lefts: list[FunctionalPart], rights: list[FunctionalPart]) -> list[Tensor]:
    """The covariance along each axis. Each holds the other axes at lag 0, so their k(0) is divided out."""
    tiles, points = tiled_route(leaf), rights[0].points
    first, *others = (tiles.build(Block(leaf, *pair)).to_dense() for pair in zip(lefts, rights, strict=True))
    origin = FunctionalPart(points[:1], Identity.of(1, points))
    return [first / tiles.build(Block(leaf, origin, origin)).diagonal() ** len(others), *others]


def _split(block: Block) -> list[tuple[LinearOperator, list[LinearOperator]]]:
    """A and B, each as outer @ (A₁ ⊗ A₂ ⊗ …)."""
    left, right = block.left, block.right
    first = split_axes(left.matrix, tuple(left.support.shape))
    return [first, first if right is left else split_axes(right.matrix, tuple(right.support.shape))]


def _on_axes(part: FunctionalPart, factors: list[LinearOperator]) -> list[FunctionalPart]:
    """Each axis's factor, on points that vary only along that axis."""
    assert isinstance(part.support, Grid)
    last = len(factors) - 1
    lines = (
        torch.nn.functional.pad(axis.double().unsqueeze(-1), (i, last - i)) for i, axis in enumerate(part.support.axes)
    )
    return [FunctionalPart(points, factor) for points, factor in zip(lines, factors, strict=True)]
