"""Outputs that mix independent copies of one process."""

from __future__ import annotations

from functools import reduce
from typing import Any

import torch
from linear_operator import LinearOperator
from torch import Tensor

from .._matrices.algebra import compose
from .._matrices.base import BatchChange, Index, broadcast_batches
from .._matrices.sparse import Identity, Pattern, Sparse, explicit, is_selection
from .._support.cost import Cost
from .algebra import picked
from .base import Covariance, with_sides
from .places import Places
from .structure import LatentForm, OutputForm


def spread(weights: Tensor, count: int) -> Sparse:
    """I ⊗ weights, for weights of shape (..., P, K): from K values at each of ``count`` places to P."""
    outputs, copies = weights.shape[-2:]
    entries = torch.arange(count * outputs * copies, device=weights.device)
    columns = entries // (outputs * copies) * copies + entries % copies
    pattern = Pattern(entries // copies, columns, (count * outputs, count * copies))
    return Sparse(weights.flatten(-2).tile(count), pattern=pattern)


def kron(first: Tensor, second: Tensor) -> Tensor:
    """The Kronecker product of two matrices, with batch dimensions broadcast."""
    # Whole rows are multiplied, since broadcasting over a short last axis is several times slower.
    rows = first.repeat_interleave(second.shape[-1], -1).unsqueeze(-2) * second.tile(first.shape[-1]).unsqueeze(-3)
    return rows.flatten(-3, -2)


class Mixed(Covariance):
    """C ⊗ (V Wᵀ), with outputs varying fastest. V and W have a column for each copy; W = V if it is omitted."""

    def __init__(self, inner: Covariance, left: Tensor, right: Tensor | None = None) -> None:
        self.inner, self.left, self.right = inner, left, left if right is None else right
        super().__init__(inner, left, *([] if self.right is left else [right]))
        self.is_fast = inner.is_fast

    @property
    def is_psd(self) -> bool:  # type: ignore[override]
        return self.right is self.left and self.inner.is_psd

    @property
    def _between_outputs(self) -> Tensor:
        return self.left @ self.right.mT

    def _size(self) -> torch.Size:
        batch_shape = broadcast_batches(*(part.shape[:-2] for part in self._args))
        rows, columns = self.inner.shape[-2:]
        return torch.Size((*batch_shape, rows * self.left.shape[-2], columns * self.right.shape[-2]))

    def _transpose_nonbatch(self) -> Mixed:
        return Mixed(self.inner.mT, self.right, self.left)

    def _matmul(self, rhs: Tensor) -> Tensor:
        copies = self.right.mT.unsqueeze(-3) @ rhs.unflatten(-2, (self.inner.shape[-1], self.right.shape[-2]))
        products = self.inner._matmul(copies.flatten(-2)).unflatten(-1, copies.shape[-2:])
        return (self.left.unsqueeze(-3) @ products).flatten(-3, -2)

    def _whole(self) -> Tensor:
        return kron(self.inner.to_dense(), self._between_outputs)

    def _sandwich(self, left: LinearOperator, right: LinearOperator) -> Tensor:
        if isinstance(left, Identity) and isinstance(right, Identity):
            return self.to_dense()
        if is_selection(left) and is_selection(right):
            first, rows, row_outputs, row_places = _entries_of(left, self.left.shape[-2])
            second, columns, column_outputs, column_places = _entries_of(right, self.right.shape[-2])
            columns = rows if right is left else columns  # One object keeps the block symmetric.
            block = self.inner._getitem(rows, columns).to_dense()[..., row_places, :][..., column_places]
            block = block * self._between_outputs[..., row_outputs, :][..., column_outputs]
            return second._matmul(first._matmul(block).mT).mT

        def term(copy: int) -> Tensor:
            first = compose(left, spread(self.left[..., copy, None], self.inner.shape[-2]))
            if right is left and self.right is self.left:
                return self.inner.sandwich(first, first)
            return self.inner.sandwich(first, compose(right, spread(self.right[..., copy, None], self.inner.shape[-1])))

        return reduce(torch.add, map(term, range(self.left.shape[-1])))

    def submatrices(self, rows: Tensor, columns: Tensor) -> Tensor:
        first, second = self.left.shape[-2], self.right.shape[-2]
        between = self.left[rows % first] @ self.right[columns % second].mT
        return self.inner.submatrices(rows // first, columns // second) * between

    def _select(self, rows: Index, columns: Index) -> Covariance:
        return picked(self, rows, columns)

    def _rebatch(self, change: BatchChange) -> Mixed:
        return Mixed(change(self.inner, 2), *(change(part, 2) if part.dim() > 2 else part for part in self._args[1:]))

    def _diagonal(self) -> Tensor:
        if self.left.shape[-2] != self.right.shape[-2]:
            return super()._diagonal()
        return (self.inner._diagonal().unsqueeze(-1) * (self.left * self.right).sum(-1).unsqueeze(-2)).flatten(-2)

    def structure(self, kind: Any) -> Any:
        if kind is LatentForm and self.right is self.left:
            copies = torch.eye(self.left.shape[-1], dtype=self.dtype, device=self.device)
            return kind([(spread(self.left, self.inner.shape[-1]), lambda: kron(self.inner.to_dense(), copies))])
        if kind is Places and (places := self.inner.structure(Places)) is not None:
            ones = (torch.ones_like(each[..., :1]) for each in (self.left, self.right))
            return places.through(*map(spread, ones, self.inner.shape[-2:]))
        if kind is OutputForm and not self.batch_shape:
            return kind(Identity.of(self.shape[-2], self), [(self.inner, self.left, self.right)])
        return None

    def cost(self, left: LinearOperator, right: LinearOperator) -> Cost:
        inner = self.inner.own_cost
        return with_sides(inner._replace(product=self.left.shape[-1] * inner.product), left, right)

    def forms_rows_against(self, right: LinearOperator) -> bool:
        return self.inner.forms_rows_against(Identity.of(self.inner.shape[-1], self))

    def draw(self, count: int) -> Tensor:
        if not self.is_psd:
            return super().draw(count)
        return mix_draws(self.left, self.inner._expand_batch(self.batch_shape).draw(self.left.shape[-1] * count))


def mix_draws(weights: Tensor, draws: Tensor) -> Tensor:
    """From K × count independent draws of n values, count draws of n × P outputs."""
    return (weights.unsqueeze(-3) @ draws.unflatten(-1, (weights.shape[-1], -1))).flatten(-3, -2)


def _entries_of(selection: LinearOperator, outputs: int) -> tuple[Sparse, Tensor, Tensor, Tensor]:
    """A selection's weights on its entries, the distinct places that it reads, and each entry's output and place."""
    sparse = explicit(selection)
    rows, columns = sparse.pattern.rows, sparse.pattern.columns
    entries = Pattern(rows, torch.arange(len(rows), device=rows.device), (sparse.shape[-2], len(rows)))
    distinct, places = (columns // outputs).unique(return_inverse=True)
    return Sparse(sparse.values, pattern=entries), distinct, columns % outputs, places
