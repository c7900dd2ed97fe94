"""What the Kronecker and Toeplitz covariances share."""

from __future__ import annotations

import torch
from linear_operator import LinearOperator
from torch import Tensor

from .._matrices.algebra import compacted, is_sparse
from .._matrices.base import BatchChange, Index, multiply
from .._support import memory
from .algebra import Scaled, picked
from .base import Covariance

_FEW_LOOKUPS, _MOST_LOOKUPS = 2**18, 2**26


class OnLattice(Covariance):
    """An unbatched covariance with fast products, whose entries can also be looked up."""

    is_fast = is_tabulated = True

    def _entries(self, rows: Tensor, columns: Tensor) -> Tensor:
        """The dense block of these rows and columns."""
        raise NotImplementedError

    def _sandwich_large(self, left: LinearOperator, right: LinearOperator) -> Tensor:
        return super()._sandwich(left, right)

    def _sandwich(self, left: LinearOperator, right: LinearOperator) -> Tensor:
        shorter = min(left.shape[-2], right.shape[-2])
        if not is_sparse(left) or not is_sparse(right) or (shorter <= 2 and left.shape[-2:].numel() > 2**24):
            return self._sandwich_large(left, right)
        first, rows = compacted(left)
        second, columns = (first, rows) if right is left else compacted(right)
        lookups = len(rows) * len(columns)
        short_side, cells = (left, columns) if left.shape[-2] < right.shape[-2] else (right, rows)
        most = min(_MOST_LOOKUPS, 4 * memory.small_share())
        if lookups > _FEW_LOOKUPS and lookups > min(shorter * self._product_cost(short_side, cells), most):
            return self._sandwich_large(left, right)
        return multiply(second, multiply(first, self._entries(rows, columns)).mT).mT

    def _product_cost(self, matrix: LinearOperator, cells: Tensor) -> int:
        """How many entries could be looked up in the time that C times one of its rows takes, at these sorted cells."""
        return int(cells[-1] - cells[0]) if self.forms_rows_against(matrix) else 2 * max(self.shape)

    def forms_rows_against(self, right: LinearOperator) -> bool:
        return False

    def _select(self, rows: Index, columns: Index) -> Covariance:
        return picked(self, rows, columns)

    def _rebatch(self, change: BatchChange) -> Covariance:
        return Scaled(self, change(torch.ones((), dtype=self.dtype, device=self.device), 0))
