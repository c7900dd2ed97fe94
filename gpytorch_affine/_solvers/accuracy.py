"""Judging an approximation of S by what a solve with it can bear."""

from __future__ import annotations

import math

import torch
from linear_operator.operators import DenseLinearOperator
from torch import Tensor

from .. import settings
from .._covariances.base import Covariance
from .._matrices.base import joined_along
from .._support import random
from .base import Job, Solver, System

_PROBES, _SAMPLED_ROWS = 3, 4
_MARGIN = 2.0  # The estimates of errors are no closer than this factor.
_NATS, _SHARE = 10.0, 1e-3  # A log likelihood may be off by this many tolerances, or by that many of itself.
_MOST_LOGDET = 20.0  # The most that a row's share of the determinant is taken to offset, in nats.
# The first accuracy, as a multiple of the tolerance and of the share that is left unexplained, over the rows.
_FOR_LIKELIHOODS, _FOR_POSTERIORS, _FOR_ITERATIONS, _FEWEST_ROWS = 3.0, 0.04, 1.5, 100
_WITH_ITERATIONS = 10.0
GROSS_EXCESS = 1e3  # A larger error may have ruined the solve, and then says little of the accuracy that is needed.
_FINEST, _ROUNDING_EXCESS = 1e-15, 30.0


def allowed_error(solver: Solver) -> float:
    """``settings.summation_tolerance``, or more beside an iterative solver's own errors."""
    return settings.summation_tolerance.value() * (_WITH_ITERATIONS if solver.is_iterative else 1)


@torch.no_grad()
def first_accuracy(system: System, job: Job, approximated: Covariance, iterates: bool) -> float:
    """An accuracy of the kernel that should do. Noise and roughness keep S well conditioned, and allow more error."""
    rows = random.spread_over(system.rows, _SAMPLED_ROWS, system.noise.device)
    noise = float((system.noise[..., rows] / system.signal._select(rows, rows).diagonal()).nan_to_num(1.0).min())
    share = min(noise + approximated.unexplained_share(system.rows), 1.0)
    factor = _FOR_ITERATIONS if iterates else _FOR_LIKELIHOODS if job.kind == "likelihood" else _FOR_POSTERIORS
    return max(factor * settings.summation_tolerance.value() * share / max(system.rows, _FEWEST_ROWS), _FINEST)


def finer(accuracy: float, excess: float) -> float | None:
    """The accuracy to try after one whose error was ``excess`` times what is allowed: None if it will do, 0 for exact.

    At the finest accuracy the estimate is of rounding error, which the exact routes have too.
    """
    if accuracy <= _FINEST:
        return None if excess <= _ROUNDING_EXCESS else 0.0
    if excess <= 1:
        return None
    return max(2.0 ** math.floor(math.log2(accuracy / (3 * min(excess, GROSS_EXCESS)))), _FINEST)


def worst(ratios: Tensor) -> float:
    """The largest of these ratios of an estimated error to its allowance, with a margin. NaN is too large."""
    return _MARGIN * float(ratios.nan_to_num(math.inf, math.inf).max())


@torch.no_grad()
def likelihood_excess(solver: Solver, residuals: Tensor | None) -> float:
    """The error of a log likelihood under the solver's S, over what is allowed. It is 0 if S is exact.

    An error E in S moves it by (αᵀEα − tr W) / 2, for α = S⁻¹ residuals and the whitened error W = S^(−½) E S^(−½).
    Probes u, v of covariance S⁻¹ give tr W as the mean of uᵀEu, to within ‖W‖, whose square is the mean of (uᵀEv)².
    That norm also bounds the relative error of any solve.
    """
    error: Covariance | None = solver.operator.error(formed=not solver.is_iterative)
    if error is None:
        return 0.0
    rows, tolerance = error.shape[-1], allowed_error(solver)
    with random.private_stream(error.device, seed=2):
        probes = solver.whitening_probes(random.normal((*solver.operator.batch_shape, rows, _PROBES), error))
    residuals = probes[..., :0] if residuals is None else residuals
    weights = solver.solve_roughly(residuals)
    vectors = DenseLinearOperator(joined_along(-1, [probes, weights]).mT)
    forms = error.sandwich(vectors, vectors)
    diagonal = forms.diagonal(dim1=-2, dim2=-1)
    norm = forms[..., :_PROBES, :_PROBES].triu(1).square().sum((-2, -1)).div(math.comb(_PROBES, 2)).sqrt()
    nats = (diagonal[..., _PROBES:].abs().sum(-1) + diagonal[..., :_PROBES].mean(-1).abs() + norm) / 2
    size = (residuals * weights).sum((-2, -1)) / 2 - _MOST_LOGDET * rows
    return worst(nats / (tolerance * (_SHARE * size).clamp_min(_NATS)))
