"""What the Kronecker and Toeplitz covariances share."""

from __future__ import annotations

import torch
from linear_operator import LinearOperator
from torch import Tensor

from .._matrices.algebra import compacted, is_sparse
from .._matrices.base import BatchChange, Index, multiply
from .affine import picked
from .covariance import Covariance, Scaled


class OnLattice(Covariance):
    """An unbatched covariance with fast products, whose entries can also be looked up."""

    is_fast = is_tabulated = True

    def _entries(self, rows: Tensor, columns: Tensor) -> Tensor:
        """The dense block of these rows and columns."""
        raise NotImplementedError

    def _project_large(self, left: LinearOperator, right: LinearOperator) -> Tensor:
        return super()._project(left, right)

    def _project(self, left: LinearOperator, right: LinearOperator) -> Tensor:
        shorter = min(left.shape[-2], right.shape[-2])
        if not is_sparse(left) or not is_sparse(right) or (shorter <= 2 and left.shape[-2:].numel() > 2**24):
            return self._project_large(left, right)
        first, rows = compacted(left)
        second, columns = (first, rows) if right is left else compacted(right)
        # Looking an entry up takes about a tenth of the time that a product spends on a cell.
        if len(rows) * len(columns) > max(2**18, min(4 * shorter * max(self.shape), 2**26)):
            return self._project_large(left, right)
        return multiply(second, multiply(first, self._entries(rows, columns)).mT).mT

    def forms_rows_against(self, right: LinearOperator) -> bool:
        return False

    def _select(self, rows: Index, columns: Index) -> Covariance:
        return picked(self, rows, columns)

    def _rebatch(self, change: BatchChange) -> Covariance:
        return Scaled(self, change(torch.ones((), dtype=self.dtype, device=self.device), 0))
