"""A quicker S̃ ≈ S for the steps of conjugate gradients, where products with S take fast summation."""

from __future__ import annotations

from collections.abc import Callable
from operator import methodcaller
from typing import NamedTuple

from .._covariances.base import Covariance
from .._matrices.base import generic_vector, multiply
from .accuracy import first_accuracy
from .base import Job, System
from .neighbours.layout import layout_of
from .preconditioners import Preconditioner

_COARSER = 300.0  # Two or three nodes fewer on each axis. Only in three dimensions does that repay the refinement.


class StandIn(NamedTuple):
    """S̃, its error |G (S − S̃) Gᵀ z| / |z| on white noise z, and the same approximation of any other covariance."""

    matrix: Covariance
    error: float = 0.0
    like: Callable[[Covariance], Covariance] = lambda covariance: covariance


def stand_in_for(exact: Covariance, system: System, preconditioner: Preconditioner, tolerance: float) -> StandIn:
    """A lattice's interpolation of S, or else coarser sums, if the error is within the tolerance. Otherwise S."""
    if not preconditioner.is_close or exact.error(formed=False) is None:
        return StandIn(exact)
    ways = [methodcaller("gridded")]
    if (layout := layout_of(system.signal)) is not None and layout.dimension == 3:
        ways.append(methodcaller("approximated", _COARSER * first_accuracy(system, Job("mean"), system.signal, True)))
    white = generic_vector(system.rows, exact).unsqueeze(0)
    probe, product = preconditioner.whiten_transposed(white).mT, None
    for way in ways:
        if (quick := way(exact)) is not exact:
            product = multiply(exact, probe) if product is None else product
            error = float(preconditioner.whiten((product - multiply(quick, probe)).mT).norm() / white.norm())
            if error <= tolerance:
                return StandIn(quick, error, way)
    return StandIn(exact)
