"""A separable kernel on grids, even or not: one small covariance for each axis."""

import torch
from linear_operator import LinearOperator

from .._covariances.algebra import transformed
from .._covariances.base import Covariance
from .._covariances.kronecker import KroneckerCovariance
from .._matrices.lattice import split_axes
from .._matrices.sparse import Identity, is_selection
from ..maps._functionals import FunctionalPart
from ..maps._grid import Grid
from .tiles.route import tiled_covariance
from .traits import Leaf

_LONGEST_AXIS = 4096


def applies(leaf: Leaf, left: FunctionalPart, right: FunctionalPart) -> bool:
    grids = all(isinstance(t.support, Grid) and len(t.support.shape) > 1 for t in (left, right))
    short = grids and max(*left.support.shape, *right.support.shape) <= _LONGEST_AXIS
    return short and not leaf.batch_shape and leaf.separable


def maps_separate(left: FunctionalPart, right: FunctionalPart) -> bool:
    """Whether both maps are Kronecker products, or some of the rows of one."""
    return all(is_selection(split_axes(term.matrix, tuple(term.support.shape))[0]) for term in (left, right))


def kronecker_covariance(leaf: Leaf, left: FunctionalPart, right: FunctionalPart) -> Covariance:
    left_outer, lefts = _axis_terms(left)
    right_outer, rights = (left_outer, lefts) if right is left else _axis_terms(right)
    factors = [tiled_covariance(leaf, *pair).to_dense() for pair in zip(lefts, rights, strict=True)]
    # Each factor holds the other axes at lag 0, and so has k(0) from each of them.
    origin = FunctionalPart(lefts[0].points[:1], Identity.of(1, factors[0]))
    factors[0] = factors[0] / tiled_covariance(leaf, origin, origin).diagonal() ** (len(factors) - 1)
    return transformed(left_outer, KroneckerCovariance(*factors, symmetric=right is left), right_outer)


def _axis_terms(term: FunctionalPart) -> tuple[LinearOperator, list[FunctionalPart]]:
    """What is left of the matrix, and each axis's factor on points that vary only along that axis."""
    assert isinstance(term.support, Grid)
    outer, factors = split_axes(term.matrix, tuple(term.support.shape))
    last = len(factors) - 1
    lines = (
        torch.nn.functional.pad(axis.double().unsqueeze(-1), (i, last - i)) for i, axis in enumerate(term.support.axes)
    )
    return outer, [FunctionalPart(points, factor) for points, factor in zip(lines, factors, strict=True)]
