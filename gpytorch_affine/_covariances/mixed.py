"""Outputs that mix independent copies of one process."""

from __future__ import annotations

from functools import reduce

import torch
from linear_operator import LinearOperator
from torch import Tensor

from .._matrices.algebra import compose, explicit
from .._matrices.base import BatchChange, Index, broadcast_batches
from .._matrices.sparse import Identity, Pattern, Sparse, is_selection
from .._support import memory
from .._support.autograd import with_gradient_of
from .affine import picked
from .base import Covariance, Diagonal, Sum, WrappedOperator
from .kronecker import KroneckerCovariance
from .structure import OutputForm

# Past this many independent problems, one eigendecomposition is cheaper than a Cholesky factor for each.
_MOST_FACTORISATIONS = 5
_LARGEST_DENSE = 8192


def spread(weights: Tensor, count: int) -> Sparse:
    """I ⊗ weights, for weights of shape (..., P, K): from K values at each of ``count`` places to P."""
    outputs, copies = weights.shape[-2:]
    entries = torch.arange(count * outputs * copies, device=weights.device)
    columns = entries // (outputs * copies) * copies + entries % copies
    pattern = Pattern(entries // copies, columns, (count * outputs, count * copies))
    return Sparse(weights.flatten(-2).tile(count), pattern=pattern)


def kron(first: Tensor, second: Tensor) -> Tensor:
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
            block = self.inner._getitem(rows, columns).to_dense()[..., row_places, :][..., column_places]
            block = block * self._between_outputs[..., row_outputs, :][..., column_outputs]
            return second._matmul(first._matmul(block).mT).mT

        def term(copy: int) -> Tensor:
            first = compose(left, spread(self.left[..., copy, None], self.inner.shape[-2]))
            if right is left and self.right is self.left:
                return self.inner.sandwich(first, first)
            return self.inner.sandwich(first, compose(right, spread(self.right[..., copy, None], self.inner.shape[-1])))

        return reduce(torch.add, map(term, range(self.left.shape[-1])))

    def _select(self, rows: Index, columns: Index) -> Covariance:
        return picked(self, rows, columns)

    def _rebatch(self, change: BatchChange) -> Mixed:
        return Mixed(change(self.inner, 2), *(change(part, 2) if part.dim() > 2 else part for part in self._args[1:]))

    def _diagonal(self) -> Tensor:
        if self.left.shape[-2] != self.right.shape[-2]:
            return super()._diagonal()
        return (self.inner._diagonal().unsqueeze(-1) * (self.left * self.right).sum(-1).unsqueeze(-2)).flatten(-2)

    def latent_widths(self) -> dict[int, int] | None:
        return {id(self): self.inner.shape[-1] * self.left.shape[-1]} if self.right is self.left else None

    def latent_form(self) -> tuple[LinearOperator, Tensor]:
        copies = torch.eye(self.left.shape[-1], dtype=self.dtype, device=self.device)
        return spread(self.left, self.inner.shape[-1]), kron(self.inner.to_dense(), copies)

    def output_form(self) -> OutputForm | None:
        everything = Identity.of(self.shape[-2], self)
        return None if self.batch_shape else OutputForm(everything, [(self.inner, self.left, self.right)], _reduced)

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


def _reduced(form: OutputForm, statistics: Tensor, noise: Tensor) -> tuple[Covariance, list[Covariance], Tensor]:
    """The signal with small kernels evaluated once, and the covariances of ``statistics`` of the noisy outputs.

    With one term the statistics are uncorrelated, and come as one problem each. Each statistic's covariance
    is still to be multiplied by its entry of the last result.
    """
    size = form.terms[0][0].shape[-1]
    dense = size <= _LARGEST_DENSE and memory.fits(16, size, size) and form.terms[0][0].kronecker_form() is None
    terms = [(WrappedOperator(inner.to_dense()) if dense else inner, weights) for inner, weights, _ in form.terms]
    signal = Sum.of(*(Mixed(inner, weights) for inner, weights in terms))
    variances = statistics.square() @ noise
    ones = torch.ones_like(variances)
    if len(terms) > 1:
        between = (statistics * noise) @ statistics.mT
        identity = Diagonal(variances.new_ones(size))
        parts = [Mixed(inner, statistics @ weights) for inner, weights in terms]
        return signal, [Sum(*parts, Mixed(identity, between, torch.diag(ones)))], ones
    inner, weights = terms[0]
    gains = (statistics @ weights).square().sum(-1)
    if dense and len(gains) > _MOST_FACTORISATIONS:
        product = KroneckerCovariance(inner.to_dense(), torch.diag(gains), symmetric=True)
        return signal, [Sum(product, Diagonal(with_gradient_of(ones, variances).repeat(size)))], ones
    if gains.min() > 1e-6:  # Dividing the noise spares passes over the matrix, unless the gain is nearly zero.
        return signal, [Sum(inner, Diagonal(ratio.expand(size))) for ratio in variances / gains], gains
    parts = [Sum(inner.times(gain), Diagonal(v.expand(size))) for gain, v in zip(gains, variances, strict=True)]
    return signal, list(parts), ones
