"""Products, sums and rows of matrices, simplified where that is cheap and lazy where it is not."""

import math
from collections.abc import Callable
from functools import reduce, singledispatch
from typing import Any

import torch
from linear_operator import LinearOperator
from linear_operator.operators import DenseLinearOperator, DiagLinearOperator
from torch import Tensor

from .._support import memory
from .._support.autograd import outside_inference_mode
from .base import (
    Index,
    Matrix,
    as_positions,
    broadcast_batches,
    entry_count,
    is_everything,
    is_sparse,
    multiply,
    multiply_transposed,
    product_seconds,
)
from .sparse import Identity, Pattern, Sparse, explicit, has_no_entries, only_picks

# Up to this many entries, a dense product takes less time than starting a sparse one.
_SMALL = 2**13


class Product(Matrix):
    """``outer @ inner``."""

    def __init__(self, outer: LinearOperator, inner: LinearOperator) -> None:
        super().__init__(outer, inner)
        self.outer = outer
        self.inner = inner

    def _size(self) -> torch.Size:
        batch_shape = broadcast_batches(self.outer.batch_shape, self.inner.batch_shape)
        return torch.Size((*batch_shape, self.outer.shape[-2], self.inner.shape[-1]))

    def _matmul(self, rhs: Tensor) -> Tensor:
        return multiply(self.outer, multiply(self.inner, rhs))

    def _t_matmul(self, rhs: Tensor) -> Tensor:
        return multiply_transposed(self.inner, multiply_transposed(self.outer, rhs))

    def to_dense(self) -> Tensor:
        """The entries, starting from a dense factor if there is one, and otherwise from the identity."""
        if isinstance(self.outer, DenseLinearOperator):
            self._require_dense()
            return multiply_transposed(self.inner, self.outer.tensor.mT).mT
        if not is_sparse(self.inner) and is_sparse(self.outer) and self.inner.shape[-2] <= self.shape[-2]:
            self._require_dense()
            return multiply(self.outer, self.inner.to_dense())
        return super().to_dense()

    def has_sparse_form(self) -> bool:
        return is_sparse(self.outer) and is_sparse(self.inner)

    def to_sparse(self) -> Sparse:
        outer = explicit(self.outer)
        if 2 * outer.entry_count() > outer.shape[-1]:
            return outer.times_sparse(explicit(self.inner))
        narrow, used = compacted(outer)
        return narrow.times_sparse(sparse_rows(self.inner, used))

    def entry_count(self) -> float:
        paths = entry_count(self.outer) * entry_count(self.inner) / max(1, self.inner.shape[-2])
        return min(paths, super().entry_count())

    def product_seconds(self) -> float:
        return product_seconds(self.outer) + product_seconds(self.inner)


class MatrixSum(Matrix):
    """The sum of matrices of one shape."""

    def __init__(self, *terms: LinearOperator) -> None:
        super().__init__(*terms)
        self.terms = terms

    def _size(self) -> torch.Size:
        return broadcast_batches(*(term.shape for term in self.terms))

    def _matmul(self, rhs: Tensor) -> Tensor:
        return reduce(torch.add, (multiply(term, rhs) for term in self.terms))

    def _t_matmul(self, rhs: Tensor) -> Tensor:
        return reduce(torch.add, (multiply_transposed(term, rhs) for term in self.terms))

    def has_sparse_form(self) -> bool:
        return all(map(is_sparse, self.terms))

    def to_sparse(self) -> Sparse:
        return reduce(add, map(explicit, self.terms))

    def entry_count(self) -> float:
        return min(sum(map(entry_count, self.terms)), super().entry_count())

    def product_seconds(self) -> float:
        return sum(map(product_seconds, self.terms))


def compose(outer: LinearOperator, inner: LinearOperator) -> LinearOperator:
    """``outer @ inner``, multiplied out only if the result is about as small as its factors."""
    rows, middle, columns = outer.shape[-2], inner.shape[-2], inner.shape[-1]
    match outer, inner:
        case Identity(), _:
            return inner
        case _, Identity():
            return outer
        case Sparse(), _ if has_no_entries(outer):
            return Sparse(outer.values, pattern=Pattern(outer.pattern.rows, outer.pattern.columns, (rows, columns)))
        case Sparse(), Sparse() if (
            outer.requires_grad and rows >= middle and not (inner.requires_grad or inner.pattern.is_selection)
        ):
            return Product(outer, inner)  # Routes then keep their plans for the fixed factor.
        case Sparse(), MatrixSum() if outer.pattern.is_selection:
            return reduce(add, (compose(outer, term) for term in inner.terms))
        case MatrixSum(), Sparse() if inner.pattern.is_diagonal:
            return reduce(add, (compose(term, inner) for term in outer.terms))
        case Sparse(), Sparse() if outer.pattern.is_selection or inner.pattern.is_selection:
            return outer.times_sparse(inner)
        case Sparse(), Product() if outer.pattern.is_selection:
            front = compose(outer, inner.outer)
            if has_no_entries(front):
                return compose(front, inner.inner)
            return inner.inner if only_picks(front) and front.pattern.is_diagonal else Product(front, inner.inner)
        case Sparse() | DenseLinearOperator(), DenseLinearOperator() if rows <= middle:
            return DenseLinearOperator(multiply(outer, inner.tensor))
        case DenseLinearOperator(), Sparse() if columns <= middle:
            return DenseLinearOperator(inner._t_matmul(outer.tensor.mT).mT)
        case Product(), _:
            return Product(outer.outer, compose(outer.inner, inner))
    return Product(outer, inner)


def add(first: LinearOperator, second: LinearOperator) -> LinearOperator:
    """``first + second``: added out if both are sparse or both dense, and otherwise a lazy ``MatrixSum``."""
    for empty, other in ((first, second), (second, first)):
        if has_no_entries(empty) and not empty.batch_shape:
            return other
    if isinstance(first, Sparse | Identity) and isinstance(second, Sparse | Identity):
        return explicit(first).plus_sparse(explicit(second))
    if isinstance(first, DenseLinearOperator) and isinstance(second, DenseLinearOperator):
        return first + second
    return MatrixSum(
        *(term for part in (first, second) for term in (part.terms if isinstance(part, MatrixSum) else [part]))
    )


def take_rows(matrix: LinearOperator, rows: Index) -> LinearOperator:
    """``matrix[..., rows, :]``, keeping the matrix's structure."""
    if is_everything(rows, matrix.shape[-2]):
        return matrix
    if isinstance(matrix, DenseLinearOperator):
        return DenseLinearOperator(matrix.tensor[..., rows, :])
    if isinstance(matrix, Sparse) and isinstance(rows, slice) and rows.step in (None, 1):
        return matrix.between(*rows.indices(matrix.shape[-2])[:2])
    positions = as_positions(rows, matrix.shape[-2], matrix.device)
    return compose(Sparse.selection(positions, matrix.shape[-2], matrix.dtype), matrix)


def scale_rows(matrix: LinearOperator, scale: Tensor) -> LinearOperator:
    """``diag(scale) @ matrix`` for a scale of shape (..., rows) or (..., 1)."""
    return compose(Sparse.diagonal_of(scale.expand(*scale.shape[:-1], matrix.shape[-2])), matrix)


def placed(matrix: LinearOperator, start: int, height: int) -> LinearOperator:
    """The (``height``, N) matrix that has this matrix as its rows from ``start`` on, and zeros elsewhere."""
    is_plain = is_small(matrix.shape) and is_sparse(matrix) and not outer_split(matrix)
    if isinstance(matrix, Sparse | Identity) or is_plain:
        return explicit_once(matrix).placed(start, height)
    return compose(explicit(Identity.of(matrix.shape[-2], matrix)).placed(start, height), matrix)


def outer_split(matrix: LinearOperator) -> int:
    """If the matrix reads its columns through an ``Outer``, that one's ``split``. Otherwise 0."""
    if isinstance(matrix, MatrixSum):
        return max(map(outer_split, matrix.terms))
    return outer_split(matrix.inner) if isinstance(matrix, Product) else getattr(matrix, "split", 0)


def explicit_once(matrix: LinearOperator) -> Sparse:
    """``explicit`` for a matrix that ``is_sparse``, kept with it if it is fixed."""
    return _cached_if_fixed(matrix, "_entries", explicit)


def is_small(shape: tuple[int, ...]) -> bool:
    """Whether a matrix of this shape is so small that using its entries is faster than using its structure."""
    return math.prod(shape) <= 4 * _SMALL and memory.fits(*shape)


def compacted(matrix: LinearOperator) -> tuple[Sparse, Tensor]:
    """``(B, used)`` with B = A[:, used], where ``used`` lists the columns in which a sparse A has entries."""
    sparse = explicit(matrix)
    narrow, used = sparse.pattern.compacted
    return Sparse(sparse.values, pattern=narrow), used


def written_out(matrix: LinearOperator) -> tuple[LinearOperator, Tensor | slice]:
    """``(B, used)`` with A x = B x[used], and B stored in the form that is fastest to multiply by.

    B is dense if it is small or has no sparse form. Empty columns are dropped if A has fewer entries than columns.
    """
    is_diagonal = isinstance(matrix, Sparse) and matrix.pattern.is_diagonal
    if is_diagonal or isinstance(matrix, (Identity, DenseLinearOperator)):
        return matrix, slice(None)
    return _cached_if_fixed(matrix, "_written_out", _used_columns)


def _cached_if_fixed(matrix: LinearOperator, name: str, compute: Callable[[LinearOperator], Any]) -> Any:
    """``compute(matrix)``, cached on the matrix as the attribute ``name`` unless the matrix requires gradients."""
    if name in vars(matrix):
        return vars(matrix)[name]
    result = outside_inference_mode(compute)(matrix)
    if isinstance(matrix, Matrix) and result is not matrix and not matrix.requires_grad:
        setattr(matrix, name, result)
    return result


def _used_columns(matrix: LinearOperator) -> tuple[Sparse | DenseLinearOperator, Tensor | slice]:
    """The uncached body of ``written_out``."""
    entries = explicit(matrix)
    used: Tensor | slice = slice(None)
    if isinstance(entries, Sparse) and len(entries.pattern.rows) < entries.shape[-1]:
        entries, used = compacted(entries)
    small = entries.shape.numel() <= _SMALL and memory.fits(*entries.shape)
    return DenseLinearOperator(entries.to_dense()) if small else entries, used


@singledispatch
def sparse_rows(matrix: LinearOperator, rows: Tensor) -> Sparse:
    """A[rows] as a ``Sparse``, for an A that ``is_sparse``, without writing out its other rows."""
    return explicit(compose(Sparse.selection(rows, matrix.shape[-2], matrix.dtype), matrix))


@sparse_rows.register(DiagLinearOperator)
def _(matrix: DiagLinearOperator, rows: Tensor) -> Sparse:
    return sparse_rows(explicit(matrix), rows)
