"""The structures that a covariance can report to a solver."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from linear_operator import LinearOperator
from torch import Tensor


class KroneckerForm(NamedTuple):
    """C = left (C₁ ⊗ C₂ ⊗ …) rightᵀ."""

    left: LinearOperator
    factors: Sequence[Tensor]
    right: LinearOperator


class LatticeForm(NamedTuple):
    """C = outer L outerᵀ, for a covariance L on a lattice."""

    outer: LinearOperator
    cosine_variances: Tensor  # The variance of each cosine coefficient under L, in the lattice's shape.
    entries: Callable[[Tensor, Tensor], Tensor]  # Blocks of L, from cells (..., m) and (..., n).


class OutputForm(NamedTuple):
    """C = outer Σ Cⱼ ⊗ VⱼWⱼᵀ, from ``terms`` (Cⱼ, Vⱼ, Wⱼ).

    ``reduce(form, statistics, noise)`` gives C again, the covariances of those statistics of the noisy outputs,
    and the factors that those are still to be multiplied by.
    """

    outer: LinearOperator
    terms: list[tuple[LinearOperator, Tensor, Tensor]]
    reduce: Callable
