"""A C₁ Bᵀ + A C₂ Bᵀ = A (C₁ + C₂) Bᵀ: terms that share one table of lags, or one pass over a costly map."""

from __future__ import annotations

from linear_operator import LinearOperator

from .._covariances.algebra import Sandwich, Sum, terms_of
from .._covariances.alternatives import Alternatives
from .._covariances.base import Covariance
from .._matrices.base import product_seconds
from .._matrices.sparse import Identity
from .fft.toeplitz import Toeplitz

_NEGLIGIBLE = 1e-4  # Seconds.


def with_merged_terms(total: Covariance) -> Covariance:
    """The same sum, with one term for those that differ only in their tables of lags, or share a costly map."""
    terms: list[Covariance] = []
    for term in terms_of(total):
        for place, earlier in enumerate(terms):
            if (merged := _merged(earlier, term)) is not None or (merged := _with_one_map(earlier, term)) is not None:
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
            return Alternatives(with_merged_terms(Sum.of(first.for_dense, second.for_dense)), for_products)
    return None


def _with_one_map(first: Covariance, second: Covariance) -> Covariance | None:
    """Their sum with products that apply A and B once, if those take most of the time, as for rays."""
    one, other = _for_products(first), _for_products(second)
    if type(one) is not Sandwich or type(other) is not Sandwich:
        return None
    if not _are_one(one.left, other.left) or not _are_one(one.right, other.right):
        return None
    seconds = product_seconds(one.left) + product_seconds(one.right)
    if seconds < _NEGLIGIBLE or seconds < (inner := Sum.of(one.inner, other.inner)).own_cost.product:
        return None
    return Alternatives(Sum.of(first, second), Sandwich(one.left, inner, one.right))


def _for_products(covariance: Covariance) -> Covariance:
    return _for_products(covariance.for_products) if type(covariance) is Alternatives else covariance


def _are_one(first: LinearOperator, second: LinearOperator) -> bool:
    return first is second or (isinstance(first, Identity) and isinstance(second, Identity))
