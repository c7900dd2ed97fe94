"""A C₁ Bᵀ + A C₂ Bᵀ = A (C₁ + C₂) Bᵀ: stationary terms on one lattice share one table, and so one set of FFTs."""

from __future__ import annotations

from linear_operator import LinearOperator

from ..._covariances.algebra import Sandwich, Sum, terms_of
from ..._covariances.alternatives import Alternatives
from ..._covariances.base import Covariance
from ..._matrices.sparse import Identity
from .toeplitz import Toeplitz


def with_merged_tables(total: Covariance) -> Covariance:
    """The same sum, with one term for all those that differ only in their tables of lags."""
    terms: list[Covariance] = []
    for term in terms_of(total):
        for place, earlier in enumerate(terms):
            if (merged := _merged(earlier, term)) is not None:
                terms[place] = merged
                break
        else:
            terms.append(term)
    return total if len(terms) == len(terms_of(total)) else Sum.of(*terms)


def _merged(first: Covariance, second: Covariance) -> Covariance | None:
    """Their sum as one term, or None."""
    if type(first) is Toeplitz and type(second) is Toeplitz and first.lattice == second.lattice:
        return first.plus(second)
    if type(first) is Sandwich and type(second) is Sandwich:
        same_sides = _are_one(first.left, second.left) and _are_one(first.right, second.right)
        if same_sides and (inner := _merged(first.inner, second.inner)) is not None:
            return Sandwich(first.left, inner, first.right)
    if type(first) is Alternatives and type(second) is Alternatives:
        for_products = _merged(first.for_products, second.for_products)
        if for_products is not None:
            return Alternatives(with_merged_tables(Sum.of(first.for_dense, second.for_dense)), for_products)
    return None


def _are_one(first: LinearOperator, second: LinearOperator) -> bool:
    return first is second or (isinstance(first, Identity) and isinstance(second, Identity))
