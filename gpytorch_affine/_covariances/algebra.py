"""Independent variances, and multiples, sums and sandwiches of covariances."""

from __future__ import annotations

from functools import reduce
from typing import Any

import torch
from linear_operator import LinearOperator
from linear_operator.operators import DenseLinearOperator, DiagLinearOperator
from torch import Tensor

from .._matrices.algebra import compose, take_rows
from .._matrices.base import BatchChange, Index, broadcast_batches, expanded, is_sparse, multiply, multiply_transposed
from .._matrices.sparse import Identity, Sparse, explicit, has_no_entries
from .._support import memory
from .._support.cost import Cost, rates_on
from .base import Covariance, S, WrappedOperator, to_float64, with_sides
from .passes import PlusDiagonal, TimesNumber
from .row_batches import RowBatches

_LARGE = 2**16  # Below this many entries, autograd's passes cost less than a custom function's call.


class Diagonal(Covariance):
    """diag(variances)."""

    is_fast = True

    def __init__(self, variances: Tensor) -> None:
        super().__init__(variances)
        self.variances = variances

    @property
    def is_psd(self) -> bool:  # type: ignore[override]
        return bool((self.variances >= 0).all())

    def _size(self) -> torch.Size:
        return torch.Size((*self.variances.shape, self.variances.shape[-1]))

    def _transpose_nonbatch(self) -> Diagonal:
        return self

    def _select(self, rows: Index, columns: Index) -> Covariance:
        if rows is columns and (isinstance(rows, slice) or len(rows.unique()) == len(rows)):
            return Diagonal(self.variances[..., rows])
        selected = explicit(take_rows(Sparse.diagonal_of(self.variances), rows))
        return WrappedOperator(take_rows(selected.mT, columns).mT)

    def _rebatch(self, change: BatchChange) -> Diagonal:
        return Diagonal(change(self.variances, 1))

    def _matmul(self, rhs: Tensor) -> Tensor:
        return self.variances.unsqueeze(-1) * rhs

    def sandwich_diagonal(self, left: LinearOperator, right: LinearOperator) -> Tensor:
        if isinstance(left, DenseLinearOperator) and isinstance(right, DenseLinearOperator):
            return (left.tensor * right.tensor * self.variances.unsqueeze(-2)).sum(-1)
        return super().sandwich_diagonal(left, right)

    def _diagonal(self) -> Tensor:
        return self.variances

    def submatrices(self, rows: Tensor, columns: Tensor) -> Tensor:
        return (rows.unsqueeze(-1) == columns.unsqueeze(-2)) * self.variances[rows].unsqueeze(-1)

    def to_dense(self) -> Tensor:
        self._require_dense()
        return torch.diag_embed(self.variances)

    def draw(self, count: int) -> Tensor:
        return self.variances.sqrt().unsqueeze(-1) * self.white_noise(self.shape[-1], count)

    def cost(self, left: LinearOperator, right: LinearOperator) -> Cost:
        return with_sides(Cost(0.0, 0.0, rates_on(self.device).entry * self.variances.numel()), left, right)

    def split_noise(self) -> tuple[None, Tensor]:
        return None, self.variances


@to_float64.register(DiagLinearOperator)
def _(noise: DiagLinearOperator) -> Covariance:
    return Diagonal(noise.diagonal(dim1=-2, dim2=-1).double())


class Scaled(Covariance):
    """c C, with one c for each batch element."""

    def __init__(self, inner: Covariance, factor: Tensor) -> None:
        super().__init__(inner, factor)
        self.inner, self.factor = inner, factor
        self.is_fast, self.is_tabulated = inner.is_fast, inner.is_tabulated

    @staticmethod
    def of(inner: Covariance, factor: Tensor) -> Covariance:
        """c C, in C's own table if it has one."""
        scaled = inner.scaled_table(factor)
        return Scaled(inner, factor) if scaled is None else scaled

    @property
    def is_psd(self) -> bool:  # type: ignore[override]
        return self.inner.is_psd and bool((self.factor >= 0).all())

    def _scale(self, matrix: Tensor) -> Tensor:
        if self.factor.dim() or matrix.numel() <= _LARGE:
            return matrix * self.factor[..., None, None]
        return TimesNumber.apply(matrix, self.factor)

    def _size(self) -> torch.Size:
        return broadcast_batches(self.inner.batch_shape, self.factor.shape) + self.inner.shape[-2:]

    def _transpose_nonbatch(self) -> Scaled:
        return Scaled(self.inner.mT, self.factor)

    def _select(self, rows: Index, columns: Index) -> Scaled:
        return Scaled(self.inner._select(rows, columns), self.factor)

    def _rebatch(self, change: BatchChange) -> Scaled:
        return Scaled(change(self.inner, 2) if self.inner.batch_shape else self.inner, change(self.factor, 0))

    def _matmul(self, rhs: Tensor) -> Tensor:
        return self._scale(self.inner._matmul(rhs))

    def _sandwich(self, left: LinearOperator, right: LinearOperator) -> Tensor:
        return self._scale(self.inner.sandwich(left, right))

    def sandwich_diagonal(self, left: LinearOperator, right: LinearOperator) -> Tensor:
        return self.factor.unsqueeze(-1) * self.inner.sandwich_diagonal(left, right)

    def _diagonal(self) -> Tensor:
        return self.factor.unsqueeze(-1) * self.inner.diagonal()

    def _whole(self) -> Tensor:
        return self._scale(self.inner.to_dense())

    def submatrices(self, rows: Tensor, columns: Tensor) -> Tensor:
        return self._scale(self.inner.submatrices(rows, columns))

    def draw(self, count: int) -> Tensor:
        if not self.is_psd:
            return super().draw(count)
        if self.inner.batch_shape:
            draws = self.inner._expand_batch(self.batch_shape).draw(count)
        else:
            draws = self.inner.draw(self.factor.numel() * count)
            draws = draws.unflatten(-1, (*self.batch_shape, count)).movedim(0, -2)
        return self.factor.sqrt()[..., None, None] * draws

    def structure(self, kind: type[S]) -> S | None:
        form: Any = self.inner.structure(kind)
        return form and form.scaled(self.factor)

    def cost(self, left: LinearOperator, right: LinearOperator) -> Cost:
        return self.inner.cost(left, right)

    def split_noise(self) -> tuple[Covariance | None, Tensor | None]:
        signal, noise = self.inner.split_noise()
        if noise is None:
            return self, None
        return None if signal is None else Scaled(signal, self.factor), self.factor.unsqueeze(-1) * noise

    def is_empty(self) -> bool:
        return self.inner.is_empty()

    def forms_rows_against(self, right: LinearOperator) -> bool:
        return self.inner.forms_rows_against(right)


class Sum(Covariance):
    """C₁ + C₂ + …"""

    def __init__(self, *terms: Covariance) -> None:
        super().__init__(*terms)
        self.terms = terms
        self.is_fast = all(term.is_fast for term in terms)

    @staticmethod
    def of(*terms: Covariance) -> Covariance:
        """The sum, with no sum inside it."""
        flat = [part for term in terms for part in terms_of(term)]
        return flat[0] if len(flat) == 1 else Sum(*flat)

    @property
    def is_psd(self) -> bool:  # type: ignore[override]
        return all(term.is_psd for term in self.terms)

    def _size(self) -> torch.Size:
        return broadcast_batches(*[term.shape for term in self.terms])

    def _transpose_nonbatch(self) -> Sum:
        return Sum(*(term.mT for term in self.terms))

    def _select(self, rows: Index, columns: Index) -> Covariance:
        terms = [term._select(rows, columns) for term in self.terms]
        # Stacked maps give a term for each pair of them, and most vanish on the rows of one.
        return Sum.of(*([term for term in terms if term.batch_shape or not term.is_empty()] or terms[:1]))

    def _rebatch(self, change: BatchChange) -> Sum:
        return Sum(*(change(term, 2) for term in self.terms))

    def _matmul(self, rhs: Tensor) -> Tensor:
        return reduce(torch.add, (term._matmul(rhs) for term in self.terms))

    def _sandwich(self, left: LinearOperator, right: LinearOperator) -> Tensor:
        return reduce(torch.add, (term.sandwich(left, right) for term in self.terms))

    def sandwich_diagonal(self, left: LinearOperator, right: LinearOperator) -> Tensor:
        return reduce(torch.add, (term.sandwich_diagonal(left, right) for term in self.terms))

    def _diagonal(self) -> Tensor:
        return reduce(torch.add, (term.diagonal() for term in self.terms))

    def _whole(self) -> Tensor:
        *others, last = self.terms
        dense = reduce(torch.add, (term.to_dense() for term in others))
        if isinstance(last, Diagonal) and self.shape.numel() > _LARGE:
            return PlusDiagonal.apply(dense.expand(self.shape), last.variances.expand(self.shape[:-1]))
        return dense + last.to_dense()

    def submatrices(self, rows: Tensor, columns: Tensor) -> Tensor:
        return reduce(torch.add, (term.submatrices(rows, columns) for term in self.terms))

    def draw(self, count: int) -> Tensor:
        if not self.is_psd:
            return super().draw(count)
        return reduce(torch.add, (term._expand_batch(self.batch_shape).draw(count) for term in self.terms))

    def structure(self, kind: Any) -> Any:
        return kind.of_sum(term.structure(kind) for term in self.terms)

    def cost(self, left: LinearOperator, right: LinearOperator) -> Cost:
        return reduce(Cost.plus, (term.cost(left, right) for term in self.terms))

    def split_noise(self) -> tuple[Covariance | None, Tensor | None]:
        parts = [term.split_noise() for term in self.terms]
        signals = [signal for signal, _ in parts if signal is not None]
        noises = [noise for _, noise in parts if noise is not None]
        return Sum.of(*signals) if signals else None, reduce(torch.add, noises) if noises else None

    def approximated(self, accuracy: float) -> Covariance:
        return self._with_parts(lambda term: term.approximated(accuracy))

    def error(self, formed: bool) -> Covariance | None:
        errors = [error for term in self.terms if (error := term.error(formed)) is not None]
        return Sum.of(*errors) if errors else None

    def is_empty(self) -> bool:
        return all(term.is_empty() for term in self.terms)

    def forms_rows_against(self, right: LinearOperator) -> bool:
        return all(term.forms_rows_against(right) for term in self.terms)


def terms_of(covariance: Covariance) -> tuple[Covariance, ...]:
    return covariance.terms if isinstance(covariance, Sum) else (covariance,)


class Sandwich(Covariance):
    """L C Rᵀ, lazy, for float64 matrices L and R. Without ``right`` it is the symmetric L C Lᵀ."""

    def __init__(self, left: LinearOperator, inner: Covariance, right: LinearOperator | None = None) -> None:
        self.left, self.inner, self.right = left, inner, left if right is None else right
        self.is_symmetric = self.right is left
        super().__init__(left, inner, *([] if self.is_symmetric else [right]))
        self.is_fast = inner.is_fast

    @property
    def is_psd(self) -> bool:  # type: ignore[override]
        return self.is_symmetric and self.inner.is_psd

    def _composed(self, left: LinearOperator, right: LinearOperator) -> tuple[LinearOperator, LinearOperator]:
        """``left`` L and ``right`` R: the sides of ``inner`` in a further sandwich. They are one object if equal."""
        if isinstance(left, Identity) and isinstance(right, Identity):
            return self.left, self.right
        first = compose(left, self.left)
        return first, first if right is left and self.is_symmetric else compose(right, self.right)

    def _size(self) -> torch.Size:
        batch_shape = broadcast_batches(self.left.batch_shape, self.inner.batch_shape, self.right.batch_shape)
        return torch.Size((*batch_shape, self.left.shape[-2], self.right.shape[-2]))

    def _transpose_nonbatch(self) -> Sandwich:
        return Sandwich(self.right, self.inner.mT, self.left)

    def _select(self, rows: Index, columns: Index) -> Sandwich:
        left = take_rows(self.left, rows)
        right = left if rows is columns and self.is_symmetric else take_rows(self.right, columns)
        return Sandwich(left, self.inner, right)

    def _rebatch(self, change: BatchChange) -> Sandwich:
        left, *right = (change(side, 2) if side.batch_shape else side for side in self._args[::2])
        return Sandwich(left, change(self.inner, 2), *right)

    def _matmul(self, rhs: Tensor) -> Tensor:
        return multiply(self.left, self.inner._matmul(multiply_transposed(self.right, rhs)))

    def _sandwich(self, left: LinearOperator, right: LinearOperator) -> Tensor:
        return self.inner.sandwich(*self._composed(left, right))

    def sandwich_diagonal(self, left: LinearOperator, right: LinearOperator) -> Tensor:
        return self.inner.sandwich_diagonal(*self._composed(left, right))

    def _diagonal(self) -> Tensor:
        return expanded(self.inner.sandwich_diagonal(self.left, self.right), self.shape[:-1])

    def _whole(self) -> Tensor:
        return expanded(self.inner.sandwich(self.left, self.right), self.shape)

    def submatrices(self, rows: Tensor, columns: Tensor) -> Tensor:
        if not is_sparse(self.left) or not is_sparse(self.right):
            return super().submatrices(rows, columns)
        first = RowBatches(self.left, rows)
        return first.sandwiches(
            self.inner, first if self.is_symmetric and columns is rows else RowBatches(self.right, columns)
        )

    def draw(self, count: int) -> Tensor:
        rows, columns = self.left.shape[-2:]
        if not self.is_psd or (not self.is_fast and rows < columns):
            return super().draw(count)
        inner = self.inner._expand_batch(self.batch_shape)
        return memory.in_batches(
            lambda some: multiply(self.left, inner.draw(some)), count, inner.shape[:-1].numel(), on=self.device
        )

    def structure(self, kind: Any) -> Any:
        return kind.of_sandwich(self.left, self.inner, self.right)

    def cost(self, left: LinearOperator, right: LinearOperator) -> Cost:
        return self.inner.cost(*self._composed(left, right))

    def scaled_table(self, factor: Tensor) -> Covariance | None:
        return Sandwich(self.left, Scaled.of(self.inner, factor), self.right) if self.inner.is_tabulated else None

    def split_noise(self) -> tuple[Covariance | None, Tensor | None]:
        signal, noise = self.inner.split_noise() if self.is_symmetric else (None, None)
        if noise is None or not _has_disjoint_rows(self.left):  # Only then does L D Lᵀ stay diagonal.
            return self, None
        noise = multiply(explicit(self.left).squared(), noise.unsqueeze(-1)).squeeze(-1)
        return None if signal is None else Sandwich(self.left, signal), noise

    def is_empty(self) -> bool:
        return has_no_entries(self.left) or has_no_entries(self.right)

    def forms_rows_against(self, right: LinearOperator) -> bool:
        left, right = self.left, compose(right, self.right)
        if self.inner.is_tabulated and isinstance(left, Sparse) and isinstance(right, Sparse):
            lookups = len(left.pattern.rows) * len(right.pattern.rows)
            if 2 * lookups <= right.shape[-2:].numel():  # Far fewer than the values of C Rᵀ.
                return True
        return self.inner.forms_rows_against(right)


def with_thin_blocks_formed(covariance: Covariance) -> Covariance:
    """The same matrix for many products: each term L C Rᵀ that would evaluate C anew holds C Rᵀ or L C, if it is small.

    Such are the terms between a few stations and a raster.
    """
    if isinstance(covariance, Sum | Scaled):
        return covariance._with_parts(with_thin_blocks_formed)
    if not isinstance(covariance, Sandwich) or covariance.is_symmetric:
        return covariance
    is_tall = covariance.inner.shape[-2] > covariance.inner.shape[-1]
    wide: Any = covariance.mT if is_tall else covariance
    rows, columns, device = wide.inner.shape[-2], wide.shape[-1], wide.device
    is_small = rows <= memory.small_share(2 * columns, on=device) and rows <= memory.tile_size(device)
    if not is_small or not wide.inner.own_cost.is_evaluated_whole or wide.inner.error(formed=True) is not None:
        return covariance
    held = WrappedOperator(wide.inner.sandwich(Identity.of(rows, wide), wide.right))
    result = Sandwich(wide.left, held, Identity.of(columns, wide))
    return result.mT if is_tall else result


def _has_disjoint_rows(matrix: LinearOperator) -> bool:
    return isinstance(matrix, Identity) or (isinstance(matrix, Sparse) and matrix.pattern.transposed[0].is_selection)


def transformed(left: LinearOperator, covariance: Covariance, right: LinearOperator) -> Covariance:
    """L C Rᵀ, with no wrapper if L and R are identities."""
    if isinstance(left, Identity) and isinstance(right, Identity):
        return covariance
    return Sandwich(left, covariance, right)


def picked(covariance: Covariance, rows: Index, columns: Index) -> Sandwich:
    """C[rows, columns], for a covariance that has no smaller form for a submatrix."""
    left = take_rows(Identity.of(covariance.shape[-2], covariance), rows)
    right = left if rows is columns else take_rows(Identity.of(covariance.shape[-1], covariance), columns)
    return Sandwich(left, covariance, right)


def low_rank(left: LinearOperator, right: LinearOperator) -> Sandwich:
    """L Rᵀ."""
    return Sandwich(left, Diagonal(torch.ones(left.shape[-1], dtype=left.dtype, device=left.device)), right)
