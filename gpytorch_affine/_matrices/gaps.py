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
    """``matrix @ diag(scale)``, likewise."""
    if has_finite_sum(scale):
        return compose(matrix, Sparse.diagonal_of(scale))
    gaps = ~scale.isfinite()
    scaled, unknown = compose(matrix, Sparse.diagonal_of(scale.masked_fill(gaps, 0))), reads(matrix, gaps.unsqueeze(-1))
    factors = scale.new_ones(unknown.shape).masked_fill(unknown, torch.nan).squeeze(-1)
    return Product(Sparse.diagonal_of(factors), scaled) if unknown.any() else scaled


def evaluated_with_gaps(function: Callable[[Tensor], Tensor], points: Tensor, columns: bool = False) -> Tensor:
    """``function(points)``, of shape (..., N) or with ``columns`` (..., N, p), whose NaNs spoil no gradient."""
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
    """Which rows give weight to a marked value, for each column of marks."""
    return _count(matrix, marked.to(matrix.dtype)) > 0.5


@singledispatch
def _count(matrix: LinearOperator, marks: Tensor) -> Tensor:
    """At least 1 in the rows that read a mark, and about 0 in others. An opaque matrix is probed."""
    weights = 2 + generic_vector(marks.shape[-2], marks).unsqueeze(-1)
    size = multiply(matrix, weights * generic_vector(marks.shape[-2] + 1, marks)[1:, None]).abs().max()
    return (multiply(matrix, marks * weights).abs() > 1e-13 * size).to(marks)


@_count.register
def _(matrix: Sparse, marks: Tensor) -> Tensor:
    return multiply(Sparse((matrix.values != 0).to(marks), pattern=matrix.pattern), marks)


@_count.register(DenseLinearOperator)
def _(matrix: DenseLinearOperator, marks: Tensor) -> Tensor:
    return (matrix.tensor != 0).to(marks) @ marks


@_count.register
def _(matrix: Filter, marks: Tensor) -> Tensor:
    return multiply(Filter((matrix.taps != 0).to(marks), lattice=matrix.lattice, stride=matrix.stride), marks)


@_count.register
def _(matrix: Product, marks: Tensor) -> Tensor:
    return _count(matrix.outer, reads(matrix.inner, marks).to(marks))


@_count.register
def _(matrix: MatrixSum, marks: Tensor) -> Tensor:
    return torch.stack(torch.broadcast_tensors(*(_count(term, marks) for term in matrix.terms))).sum(0)
