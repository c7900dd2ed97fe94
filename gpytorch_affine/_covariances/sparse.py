"""A covariance of which few entries are not zero."""

from __future__ import annotations

import torch
from linear_operator import LinearOperator
from torch import Size, Tensor

from .._matrices.algebra import sparse_rows
from .._matrices.base import BatchChange, Index, is_sparse, multiply, product_seconds
from .._matrices.sparse import Sparse, explicit
from .._support.cost import Cost
from .algebra import Scaled, picked
from .base import Covariance, with_sides


class SparseCovariance(Covariance):
    """An unbatched sparse matrix. ``is_psd`` is what the caller knows of it."""

    def __init__(self, matrix: Sparse, *, is_psd: bool) -> None:
        super().__init__(matrix, is_psd=is_psd)
        self.matrix, self.is_psd = matrix, is_psd

    def _size(self) -> Size:
        return self.matrix.shape

    def _transpose_nonbatch(self) -> SparseCovariance:
        return self if self.is_psd else SparseCovariance(self.matrix.mT, is_psd=False)

    def _select(self, rows: Index, columns: Index) -> Covariance:
        return picked(self, rows, columns)

    def _rebatch(self, change: BatchChange) -> Covariance:
        return Scaled(self, change(torch.ones((), dtype=self.dtype, device=self.device), 0))

    def _matmul(self, rhs: Tensor) -> Tensor:
        return multiply(self.matrix, rhs)

    def _sandwich(self, left: LinearOperator, right: LinearOperator) -> Tensor:
        if not is_sparse(left) or not is_sparse(right):
            return super()._sandwich(left, right)
        return explicit(left).times_sparse(self.matrix).times_sparse(explicit(right).mT).to_dense()

    def submatrices(self, rows: Tensor, columns: Tensor) -> Tensor:
        some, (count, height), width = sparse_rows(self.matrix, rows.flatten()), rows.shape, columns.shape[1]
        matches = columns[some.pattern.rows // height] == some.pattern.columns.unsqueeze(-1)
        blocks = some.values.new_zeros(count * height, width)
        return blocks.index_add(0, some.pattern.rows, matches * some.values.unsqueeze(-1)).unflatten(0, rows.shape)

    def _diagonal(self) -> Tensor:
        positions = torch.arange(self.shape[-1], device=self.device).unsqueeze(-1)
        return self.submatrices(positions, positions).flatten()

    def cost(self, left: LinearOperator, right: LinearOperator) -> Cost:
        return with_sides(Cost(0.0, 0.0, product_seconds(self.matrix)), left, right)
