"""``AffineCovariance``, the lazy A C Bᵀ."""

from __future__ import annotations

from typing import Any

import torch
from linear_operator import LinearOperator
from linear_operator import operators as stock
from torch import Tensor

from .._matrices.algebra import compose, explicit, is_sparse, take_rows
from .._matrices.base import BatchChange, Index, Kept, broadcast_batches, expanded, multiply, multiply_transposed
from .._matrices.convert import as_matrix, holds_a_kernel, is_operator
from .._matrices.sparse import Identity, Sparse, has_no_entries
from .._support import memory
from .._support.arrays import as_finite
from .base import Covariance, Diagonal, as_covariance, to_float64
from .structure import KroneckerForm, LatticeForm, OutputForm

_FEW_DENSE_ROWS = 256


class AffineCovariance(Covariance):
    """The ``LinearOperator`` A C Bᵀ: the covariance of A x with B x, where x has covariance C.

    Products, diagonals, slices and gradients never form C or another matrix of its size. Solves, determinants and
    draws are exact at every size, and stay so when noise or another operator is added.

    Args:
        left: A, of shape (..., R, N). A dense or sparse tensor or array, a ``LinearOperator``, or an object with
            ``shape``, ``matvec`` and ``rmatvec``.
        covariance: C, of shape (..., N, M). A tensor, an array or a ``LinearOperator``, such as ``kernel(x)``.
            It sets the dtype and the device.
        right: B, of shape (..., Q, M). None gives the symmetric A C Aᵀ.

    >>> AffineCovariance([[1.0, 1.0]], [[2.0, 1.0], [1.0, 2.0]]).to_dense()
    tensor([[6.]], dtype=torch.float64)
    """

    def __init__(self, left: Any, covariance: Any, right: Any = None) -> None:
        self.covariance = _unevaluated(covariance)
        self.left = self._side(left, "left", -2)
        self.right = self.left if right is None or right is left else self._side(right, "right", -1)
        if self.right is self.left and not self.covariance.is_square:
            raise ValueError(
                f"covariance has shape {tuple(self.covariance.shape)}; A C Aᵀ needs a square C. "
                "For a cross-covariance, pass `right` too."
            )
        super().__init__(self.left, self.covariance, *([] if self.right is self.left else [self.right]))
        try:
            self.shape = self._size()
        except ValueError as error:
            shapes = ", ".join(str(tuple(part.shape)) for part in self._args)
            raise ValueError(f"Got matrices of shapes {shapes}; expected batch dimensions that broadcast.") from error

    def _side(self, matrix: Any, name: str, dim: int) -> LinearOperator:
        operator = as_matrix(matrix, name, self.covariance.dtype, self.covariance.device)
        if operator.shape[-1] != self.covariance.shape[dim]:
            raise ValueError(
                f"{name} has shape {tuple(operator.shape)}, but the covariance has shape "
                f"{tuple(self.covariance.shape)}; expected {self.covariance.shape[dim]} columns. Is it transposed?"
            )
        return operator

    @Kept
    def _middle(self) -> Covariance:
        """C in the class that knows its structure."""
        return to_float64(self.covariance)

    @property
    def is_psd(self) -> bool:  # type: ignore[override]
        return self.right is self.left and self._middle.is_psd

    @property
    def is_fast(self) -> bool:  # type: ignore[override]
        return self._middle.is_fast

    def to(self, *args: Any, **kwargs: Any) -> LinearOperator:
        return LinearOperator.to(self, *args, **kwargs)  # Casts the parts, so the result is an AffineCovariance.

    def _size(self) -> torch.Size:
        batch_shape = broadcast_batches(self.left.batch_shape, self.covariance.batch_shape, self.right.batch_shape)
        return torch.Size((*batch_shape, self.left.shape[-2], self.right.shape[-2]))

    def _transpose_nonbatch(self) -> AffineCovariance:
        return AffineCovariance(self.right, self.covariance.mT, self.left)

    def _matmul(self, rhs: Tensor) -> Tensor:
        return multiply(self.left, multiply(self.covariance, multiply_transposed(self.right, rhs)))

    def _composed(self, left: LinearOperator, right: LinearOperator) -> tuple[LinearOperator, LinearOperator]:
        first = compose(left, self.left)
        return first, first if right is left and self.right is self.left else compose(right, self.right)

    def _sandwich(self, left: LinearOperator, right: LinearOperator) -> Tensor:
        return self._middle.sandwich(*self._composed(left, right))

    def sandwich_diagonal(self, left: LinearOperator, right: LinearOperator) -> Tensor:
        return self._middle.sandwich_diagonal(*self._composed(left, right))

    def _whole(self) -> Tensor:
        exact = self.to_float64()
        return expanded(exact._middle.sandwich(exact.left, exact.right), self.shape).to(dtype=self.dtype)

    def _diagonal(self) -> Tensor:
        exact = self.to_float64()
        return expanded(exact._middle.sandwich_diagonal(exact.left, exact.right), self.shape[:-1]).to(dtype=self.dtype)

    def _select(self, rows: Index, columns: Index) -> AffineCovariance:
        left = take_rows(self.left, rows)
        symmetric = rows is columns and self.right is self.left
        return AffineCovariance(left, self.covariance, left if symmetric else take_rows(self.right, columns))

    def _rebatch(self, change: BatchChange) -> AffineCovariance:
        left, _, *right = (
            change(part, 2) if part.batch_shape and part is not self.covariance else part for part in self._args
        )
        return AffineCovariance(left, change(self.covariance, 2), *right)

    def times(self, factor: Tensor) -> Covariance:
        if not self._middle.is_tabulated:
            return super().times(factor)
        return AffineCovariance(self.left, self._middle.times(factor), self.right)

    def routes(self) -> set[str]:
        return self._middle.routes()

    def is_empty(self) -> bool:
        return has_no_entries(self.left) or has_no_entries(self.right)

    def is_evaluated_whole(self) -> bool:
        cheap = all(side.shape[-2] <= _FEW_DENSE_ROWS or is_sparse(side) for side in (self.left, self.right))
        return cheap and self._middle.is_evaluated_whole()

    def split_noise(self) -> tuple[Covariance | None, Tensor | None]:
        # A C Aᵀ keeps C's diagonal part diagonal if no two rows of A share a column.
        if self.right is self.left:
            signal, noise = self._middle.split_noise()
            if noise is not None and _has_disjoint_rows(self.left):
                squares = explicit(self.left).squared()
                noise = multiply(squares, noise.unsqueeze(-1)).squeeze(-1)
                return None if signal is None else AffineCovariance(self.left, signal), noise
        return self, None

    def latent_widths(self) -> dict[int, int] | None:
        if self.right is not self.left:
            return None
        return {id(self): self._inner_width()} if self._is_low_rank() else {id(self.left): self.left.shape[-1]}

    def _inner_width(self) -> int:
        return sum((self._middle.latent_widths() or {0: self.left.shape[-1]}).values())

    def _is_low_rank(self) -> bool:
        return self._inner_width() < self.left.shape[-1]

    def latent_form(self) -> tuple[LinearOperator, Tensor]:
        if not self._is_low_rank():
            return self.left, self._middle.to_dense()
        factor, core = self._middle.latent_form()
        return compose(self.left, factor), core

    def kronecker_form(self) -> KroneckerForm | None:
        return self._outside(self._middle.kronecker_form())

    def largest_kronecker_form(self) -> KroneckerForm | None:
        return self._outside(self._middle.largest_kronecker_form())

    def output_form(self) -> OutputForm | None:
        form = self._middle.output_form() if isinstance(self.right, Identity) else None
        return form and form._replace(outer=compose(self.left, form.outer))

    def _outside(self, form: KroneckerForm | None) -> KroneckerForm | None:
        if form is None:
            return None
        left = compose(self.left, form.left)
        symmetric = self.right is self.left and form.right is form.left
        return KroneckerForm(left, form.factors, left if symmetric else compose(self.right, form.right))

    def lattice_form(self) -> LatticeForm | None:
        form = self._middle.lattice_form() if self.right is self.left else None
        return form and form._replace(outer=compose(self.left, form.outer))

    def forms_rows_against(self, right: LinearOperator) -> bool:
        left, right = self.left, compose(right, self.right)
        if self._middle.is_tabulated and isinstance(left, Sparse) and isinstance(right, Sparse):
            lookups = len(left.pattern.rows) * len(right.pattern.rows)
            if 2 * lookups <= right.shape[-2:].numel():  # Far fewer than the values of C Rᵀ.
                return True
        return self._middle.forms_rows_against(right)

    def draw(self, count: int) -> Tensor:
        rows, columns = self.left.shape[-2:]
        if self.is_psd and (self.is_fast or rows >= columns):
            middle = self._middle._expand_batch(self.batch_shape)
            return memory.in_batches(
                lambda some: multiply(self.left, middle.draw(some)), count, middle.shape[:-1].numel()
            )
        return super().draw(count)


def transformed(left: LinearOperator, covariance: Covariance, right: LinearOperator) -> Covariance:
    """L C Rᵀ, with no wrapper if L and R are identities."""
    if isinstance(left, Identity) and isinstance(right, Identity):
        return covariance
    return AffineCovariance(left, covariance, right)


def picked(covariance: Covariance, rows: Index, columns: Index) -> AffineCovariance:
    """A submatrix, for a covariance that has no smaller form for one."""
    left = take_rows(Identity.of(covariance.shape[-2], covariance), rows)
    right = left if rows is columns else take_rows(Identity.of(covariance.shape[-1], covariance), columns)
    return AffineCovariance(left, covariance, right)


def low_rank(left: LinearOperator, right: LinearOperator) -> AffineCovariance:
    """L Rᵀ."""
    return AffineCovariance(left, Diagonal(torch.ones(left.shape[-1], dtype=left.dtype, device=left.device)), right)


def _unevaluated(covariance: Any) -> LinearOperator:
    """C as an operator. A lazy kernel is converted now, since linear_operator would evaluate all of it."""
    if not is_operator(covariance):
        covariance = as_finite(covariance, "covariance")
        if covariance.dim() < 2:
            raise ValueError(f"covariance has shape {tuple(covariance.shape)}; expected a matrix. Use `torch.diag`.")
        return stock.DenseLinearOperator(covariance)
    if not isinstance(covariance, LinearOperator):
        return as_matrix(
            covariance, "covariance", covariance.dtype if isinstance(covariance, Tensor) else torch.float64
        )
    return as_covariance(covariance) if holds_a_kernel(covariance) else covariance


def _has_disjoint_rows(matrix: LinearOperator) -> bool:
    return isinstance(matrix, Identity) or (isinstance(matrix, Sparse) and matrix.pattern.transposed[0].is_selection)
