"""The base of the Kronecker and Toeplitz covariances: L C Rᵀ by products or by looking up entries, and its cost."""

from __future__ import annotations

import math

import torch
from linear_operator import LinearOperator
from torch import Tensor

from .._matrices.algebra import compacted
from .._matrices.base import BatchChange, Index, entry_count, is_sparse, multiply, product_seconds
from .._matrices.sparse import only_picks
from .._support import memory
from .._support.cost import Cost, rates_on
from .algebra import Scaled, picked
from .base import Covariance

_MOST_LOOKUPS = 2**26


def lookup_seconds(left: LinearOperator, right: LinearOperator) -> float:
    """The time of L C Rᵀ from the entries of C that L and R read. Infinite if they are not sparse, or read too many."""
    rates, (rows, columns) = rates_on(left.device), (min(m.shape[-1], entry_count(m)) for m in (left, right))
    most = min(_MOST_LOOKUPS, 4 * memory.small_share(on=left.device))
    if not is_sparse(left) or not is_sparse(right) or rows * columns > most:
        return math.inf
    reductions = entry_count(left) * columns + left.shape[-2] * entry_count(right)
    return rates.lookup * rows * columns + rates.sparse * reductions


def lattice_cost(left: LinearOperator, right: LinearOperator, product: float, share: float, lookups: bool) -> Cost:
    """The cost of L C Rᵀ, if C takes ``product`` for each vector.

    It is formed in this ``share`` of the time of one product for each row of the shorter side, or else by ``lookups``.
    """
    each, setup = product + product_seconds(left) + product_seconds(right), 20 * rates_on(left.device).call
    dense = setup + share * each * min(left.shape[-2], right.shape[-2])
    return Cost(min(dense, lookup_seconds(left, right)) if lookups else dense, setup, each)


class OnLattice(Covariance):
    """An unbatched covariance with fast products, whose entries can also be looked up."""

    is_fast = is_tabulated = True

    def cost(self, left: LinearOperator, right: LinearOperator, lookups: bool = True) -> Cost:
        raise NotImplementedError

    def _entries(self, rows: Tensor, columns: Tensor) -> Tensor:
        """The dense block of these rows and columns."""
        raise NotImplementedError

    def submatrices(self, rows: Tensor, columns: Tensor) -> Tensor:
        return self._entries(rows, columns)

    def _sandwich_large(self, left: LinearOperator, right: LinearOperator) -> Tensor:
        """L C Rᵀ by products with C, for where looking up its entries would be slower."""
        return super()._sandwich(left, right)

    def _sandwich(self, left: LinearOperator, right: LinearOperator) -> Tensor:
        if not is_sparse(left) or not is_sparse(right):
            return self._sandwich_large(left, right)
        by_products = self.cost(left, right, lookups=False).dense
        if by_products < rates_on(self.device).lookup * (entry_count(left) + entry_count(right)):  # To write them out.
            return self._sandwich_large(left, right)
        first, rows = compacted(left)
        second, columns = (first, rows) if right is left else compacted(right)
        if by_products < lookup_seconds(first, second):
            return self._sandwich_large(left, right)
        if only_picks(first) and only_picks(second):  # Products would copy the entries twice.
            return self._entries(rows[first.pattern.columns], columns[second.pattern.columns])
        return multiply(second, multiply(first, self._entries(rows, columns)).mT).mT

    def forms_rows_against(self, right: LinearOperator) -> bool:
        return False

    def _select(self, rows: Index, columns: Index) -> Covariance:
        return picked(self, rows, columns)

    def _rebatch(self, change: BatchChange) -> Covariance:
        return Scaled(self, change(torch.ones((), dtype=self.dtype, device=self.device), 0))
