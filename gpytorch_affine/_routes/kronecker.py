"""A separable kernel on grids, even or not: one small covariance for each axis."""

import torch
from linear_operator import LinearOperator

from .._covariances.algebra import transformed
from .._covariances.base import Covariance
from .._covariances.kronecker import KroneckerCovariance, kronecker_cost
from .._matrices.lattice import Kronecker, split_axes
from .._matrices.sparse import Identity, is_selection
from .._support.cost import Cost
from ..maps._functionals import FunctionalPart
from ..maps._grid import Grid
from .base import Block, Route
from .tiles.any_kernel import tiled_route
from .tiles.evaluate import places_on_grids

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
        leaf, tiles = block.leaf, tiled_route(block.leaf)
        (left, left_factors), (right, right_factors) = _split(block)
        lefts = _on_axes(block.left, left_factors)
        rights = lefts if block.right is block.left else _on_axes(block.right, right_factors)
        factors = [tiles.build(Block(leaf, *pair)).to_dense() for pair in zip(lefts, rights, strict=True)]
        # Each factor holds the other axes at lag 0, and so has k(0) from each of them.
        origin = FunctionalPart(lefts[0].points[:1], Identity.of(1, factors[0]))
        factors[0] = factors[0] / tiles.build(Block(leaf, origin, origin)).diagonal() ** (len(factors) - 1)
        places = places_on_grids(block).through(Kronecker(*left_factors), Kronecker(*right_factors))
        return transformed(left, KroneckerCovariance(*factors, symmetric=rights is lefts, places=places), right)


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
