"""The covariance of a separable kernel, from that of each of its two factors."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from linear_operator import LinearOperator
from torch import Tensor

from .._matrices.algebra import take_rows
from .._matrices.base import BatchChange, Index, Kept, broadcast_batches, is_everything
from .._matrices.lattice import along_axes
from .._matrices.sparse import Identity
from .._support import memory
from .._support.autograd import outside_inference_mode
from .._support.cost import Cost, rates_on
from .algebra import picked
from .base import Covariance, WrappedOperator, with_sides
from .kronecker import KroneckerProduct, cosine_variances
from .places import Places
from .structure import KroneckerForm, LatticeForm

_FEW_ENTRIES = 2**20  # A larger factor is not formed whole just to read some of its entries.


class OuterCovariance(KroneckerProduct):
    """C₁ ⊗ C₂, whose factors are formed only once a product needs them. Its diagonal takes only their diagonals."""

    def __init__(self, first: Covariance, second: Covariance, *, places: Places | None = None) -> None:
        super().__init__(first, second, places=places)
        self.factors, self._places = (first, second), places
        self.is_psd, self.is_fast = first.is_psd and second.is_psd, first.is_fast and second.is_fast

    @Kept
    @outside_inference_mode
    def _formed(self) -> list[Any]:
        """Each factor as a tensor if it fits, and otherwise as it is."""
        with torch.enable_grad():  # Whoever asks first, others may need the gradients.
            return [
                factor.to_dense() if memory.fits(8, *factor.shape, on=self.device) else factor
                for factor in self.factors
            ]

    def routes(self) -> set[str]:
        return {"kronecker"} | super().routes()

    def _transpose_nonbatch(self) -> OuterCovariance:
        if self.is_psd:
            return self
        factors = (WrappedOperator(each.mT) if isinstance(each, Tensor) else each.mT for each in self._formed)
        return OuterCovariance(*factors, places=self._places and self._places.transposed())

    def _matmul(self, rhs: Tensor) -> Tensor:
        return along_axes(self._formed, rhs)

    def _entries(self, rows: Tensor, columns: Tensor) -> Tensor:
        are_small = all(factor.shape.numel() <= _FEW_ENTRIES for factor in self.factors)
        first, second = map(_block, self._formed if are_small else self.factors, *self._by_factor(rows, columns))
        return first * second

    def submatrices(self, rows: Tensor, columns: Tensor) -> Tensor:
        factors = (WrappedOperator(each) if isinstance(each, Tensor) else each for each in self._formed)
        blocks = zip(factors, *self._by_factor(rows, columns), strict=True)
        return torch.mul(*(factor.submatrices(i, j) for factor, i, j in blocks))

    def structure(self, kind: Any) -> Any:
        if kind is Places:
            return self._places
        if not issubclass(kind, KroneckerForm | LatticeForm) or not all(map(torch.is_tensor, self._formed)):
            return None
        left = Identity.of(self.shape[0], self)
        if kind is LatticeForm:
            return kind(left, tuple(map(len, self._formed)), partial(cosine_variances, self._formed), is_spatial=False)
        return kind(left, self._formed, left if self.is_psd else Identity.of(self.shape[1], self))

    def draw(self, count: int) -> Tensor:
        """Independent draws from the larger factor, mixed by a dense root of the smaller."""
        smaller, larger = sorted(self.factors, key=lambda factor: factor.shape[-1])
        draws = smaller.dense_root[0] @ larger.draw(smaller.shape[-1] * count).unflatten(-1, (-1, count))
        return (draws if larger is self.factors[0] else draws.transpose(0, 1)).flatten(0, 1)


def _block(factor: Tensor | Covariance, rows: Tensor, columns: Tensor) -> Tensor:
    if isinstance(factor, Covariance):
        (some_rows, rows), (some_columns, columns) = (index.unique(return_inverse=True) for index in (rows, columns))
        factor = factor._getitem(some_rows, some_columns).to_dense()
    return factor.index_select(1, columns).index_select(0, rows)


class RowwiseKronecker(Covariance):
    """The matrix whose row i is ``first[i]`` ⊗ ``second[i]``: scattered points against a product of two supports.

    The factors are (..., Q, R₁) and (..., Q, R₂). With ``transposed`` it is the transpose of that matrix.
    """

    def __init__(
        self, first: Tensor, second: Tensor, *, transposed: bool = False, places: Places | None = None
    ) -> None:
        super().__init__(first, second, transposed=transposed, places=places)
        self.first, self.second, self.transposed, self._places = first, second, transposed, places

    def structure(self, kind: Any) -> Any:
        return self._places if kind is Places and not self.batch_shape else None

    def submatrices(self, rows: Tensor, columns: Tensor) -> Tensor:
        if self.transposed:
            return self.mT.submatrices(columns, rows).mT
        points, cells = rows.unsqueeze(-1), columns.unsqueeze(-2)
        return self.first[points, cells // self.second.shape[-1]] * self.second[points, cells % self.second.shape[-1]]

    def routes(self) -> set[str]:
        return {"kronecker"}

    def cost(self, left: LinearOperator, right: LinearOperator) -> Cost:
        rates, entries = rates_on(self.device), self.shape.numel()
        return with_sides(Cost(rates.entry * entries, 0.0, 2 * rates.flop * entries), left, right)

    def _size(self) -> torch.Size:
        shape = self.first.shape[-2], self.first.shape[-1] * self.second.shape[-1]
        batch_shape = broadcast_batches(self.first.shape[:-2], self.second.shape[:-2])
        return torch.Size((*batch_shape, *(shape[::-1] if self.transposed else shape)))

    def _transpose_nonbatch(self) -> RowwiseKronecker:
        places = self._places and self._places.transposed()
        return RowwiseKronecker(self.first, self.second, transposed=not self.transposed, places=places)

    def _rebatch(self, change: BatchChange) -> RowwiseKronecker:
        return RowwiseKronecker(change(self.first, 2), change(self.second, 2), transposed=self.transposed)

    def _select(self, rows: Index, columns: Index) -> Covariance:
        if self.transposed:
            return self.mT._select(columns, rows).mT
        points, cells = (Identity.of(length, self) for length in self.shape[-2:])
        places = self._places and self._places.through(take_rows(points, rows), cells)
        some = RowwiseKronecker(self.first[..., rows, :], self.second[..., rows, :], places=places)
        return some if is_everything(columns, self.shape[-1]) else picked(some, slice(None), columns)

    def _matmul(self, rhs: Tensor) -> Tensor:
        if self.transposed:
            weighted = (self.second.unsqueeze(-1) * rhs.unsqueeze(-2)).flatten(-2)
            return (self.first.mT @ weighted).unflatten(-1, (self.second.shape[-1], -1)).flatten(-3, -2)
        partial = self.first @ rhs.unflatten(-2, (self.first.shape[-1], -1)).flatten(-2)
        return (self.second.unsqueeze(-2) @ partial.unflatten(-1, (self.second.shape[-1], -1))).squeeze(-2)

    def _sandwich(self, left: LinearOperator, right: LinearOperator) -> Tensor:
        if not memory.fits(4, *self.shape, on=self.device):
            return super()._sandwich(left, right)
        dense = (self.first.unsqueeze(-1) * self.second.unsqueeze(-2)).flatten(-2)
        return WrappedOperator(dense.mT if self.transposed else dense).sandwich(left, right)
