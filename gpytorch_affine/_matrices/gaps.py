"""Products with values that have gaps: NaN reaches the rows that read it, and no others."""

from collections.abc import Callable
from functools import singledispatch

import torch
from linear_operator import LinearOperator
from linear_operator.operators import DenseLinearOperator
from torch import Tensor

from .._support.arrays import has_finite_sum
from .algebra import MatrixSum, Product, compose
from .base import generic_vector, multiply
from .lattice import Filter
from .sparse import Identity, Sparse


def multiply_with_gaps(matrix: LinearOperator, rhs: Tensor) -> Tensor:
    """``matrix @ rhs``, where 0 × NaN is 0. A row that gives weight to a value that is not finite is NaN."""
    if isinstance(matrix, Identity) or has_finite_sum(rhs):
        return multiply(matrix, rhs)
    gaps = ~rhs.isfinite()
    return multiply(matrix, rhs.masked_fill(gaps, 0)).masked_fill(reads(matrix, gaps), torch.nan)


def scale_columns_with_gaps(matrix: LinearOperator, scale: Tensor) -> LinearOperator:
    """A diag(scale), where a row of A that gives weight to a scale that is not finite becomes NaN."""
    if has_finite_sum(scale):
        return compose(matrix, Sparse.diagonal_of(scale))
    gaps = ~scale.isfinite()
    scaled, unknown = compose(matrix, Sparse.diagonal_of(scale.masked_fill(gaps, 0))), reads(matrix, gaps.unsqueeze(-1))
    factors = scale.new_ones(unknown.shape).masked_fill(unknown, torch.nan).squeeze(-1)
    return Product(Sparse.diagonal_of(factors), scaled) if unknown.any() else scaled


def evaluated_with_gaps(function: Callable[[Tensor], Tensor], points: Tensor, columns: bool = False) -> Tensor:
    """``function(points)``, such that NaN at some points does not reach the gradient from the others.

    The result has shape (..., N), or (..., N, p) if ``columns``.
    """
    values = function(points)
    if not values.requires_grad or points.dim() > 2 or has_finite_sum(values):
        return values
    gaps = ~values.isfinite()
    bad = (gaps.any(-1) if columns else gaps).reshape(-1, len(points)).any(0)
    # Backpropagation would multiply those NaNs by 0, so the function runs again with a sound point in their place.
    sound = function(torch.where(bad.unsqueeze(-1), points[bad.int().argmin()], points))
    return torch.where(bad.unsqueeze(-1) if columns else bad, values.detach(), sound)


@torch.no_grad()
def reads(matrix: LinearOperator, marked: Tensor) -> Tensor:
    """For a boolean (..., N, k) array, the (..., R, k) one that says whether A[i, j] ≠ 0 for any marked j."""
    return _count_marked(matrix, marked.to(matrix.dtype)) > 0.5


@singledispatch
def _count_marked(matrix: LinearOperator, marks: Tensor) -> Tensor:
    """(A ≠ 0) marks, or anything else that is at least 1 where that is positive and about 0 elsewhere.

    A matrix whose entries are not known is probed with generic weights.
    """
    weights = 2 + generic_vector(marks.shape[-2], marks).unsqueeze(-1)
    size = multiply(matrix, weights * generic_vector(marks.shape[-2] + 1, marks)[1:, None]).abs().max()
    return (multiply(matrix, marks * weights).abs() > 1e-13 * size).to(marks)


@_count_marked.register
def _(matrix: Sparse, marks: Tensor) -> Tensor:
    return multiply(Sparse((matrix.values != 0).to(marks), pattern=matrix.pattern), marks)


@_count_marked.register(DenseLinearOperator)
def _(matrix: DenseLinearOperator, marks: Tensor) -> Tensor:
    return (matrix.tensor != 0).to(marks) @ marks


@_count_marked.register
def _(matrix: Filter, marks: Tensor) -> Tensor:
    return multiply(Filter((matrix.taps != 0).to(marks), lattice=matrix.lattice, stride=matrix.stride), marks)


@_count_marked.register
def _(matrix: Product, marks: Tensor) -> Tensor:
    return _count_marked(matrix.outer, reads(matrix.inner, marks).to(marks))


@_count_marked.register
def _(matrix: MatrixSum, marks: Tensor) -> Tensor:
    return torch.stack(torch.broadcast_tensors(*(_count_marked(term, marks) for term in matrix.terms))).sum(0)
