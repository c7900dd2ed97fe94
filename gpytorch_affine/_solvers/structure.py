"""The structures that a covariance can report to a solver."""

from collections.abc import Sequence
from typing import NamedTuple

from linear_operator import LinearOperator
from torch import Tensor


class KroneckerForm(NamedTuple):
    """C = left (C₁ ⊗ C₂ ⊗ …) rightᵀ."""

    left: LinearOperator
    factors: Sequence[Tensor]
    right: LinearOperator


class CosineForm(NamedTuple):
    """C ≈ outer Qᵀ diag(variances) Q outerᵀ, for Q the cosine transform on a lattice of the variances' shape."""

    outer: LinearOperator
    variances: Tensor
