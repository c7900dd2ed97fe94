"""Judging approximations of S and of a cross-covariance X by a query's posterior.

An error that is small beside the prior, or that the likelihood can bear, may be large beside a posterior deviation.
"""

from __future__ import annotations

import torch
from torch import Tensor

from .._covariances.base import Covariance
from .._matrices.base import EVERYTHING, generic_vector, joined_along, multiply
from .._planning.plan import Solvers
from .._priors.integrals import is_searching
from .._solvers.accuracy import allowed_error, finer, first_accuracy, worst
from .._solvers.base import Job, Solver, System
from .._solvers.neighbours.factor import cholesky_of
from .._solvers.neighbours.layout import layout_of
from .._support.random import spread_over

_SAMPLED_ROWS, _COMBINATIONS, _NEAR_ROWS = 16, 2, 128
_UNSAMPLED = 8.0  # Rows outside the sample may be this much worse, where their posterior deviations are small.
_POLISHING_STEPS = 2
# A posterior variance counts as at least this share of the prior's, since it may be zero.
LEAST_VARIANCE = 1e-8


def judged_cross(
    solvers: Solvers, solver: Solver, weights: Tensor, prior: Covariance, cross: Covariance
) -> tuple[Covariance, float | None]:
    """X at the accuracy of S, and the finer accuracy that both need if the posterior cannot bear that.

    With one accuracy they are one approximation of the kernel on the observed points, so noise-free totals are kept.
    """
    formed = not solver.is_iterative
    if not cross.shape[-2] or (solver.operator.error(formed) is None and cross.error(formed) is None):
        return cross, None
    accuracy = solvers.accuracy
    if accuracy is None:
        accuracy = first_accuracy(solvers.system, Job("mean"), cross, solver.is_iterative)
    cross = cross.approximated(accuracy)
    if not accuracy or is_searching():  # A search only compares posteriors, to several percent.
        return cross, None
    return cross, finer(accuracy, _excess(solver, solvers.system, weights, prior, cross))


@torch.no_grad()
def _excess(solver: Solver, system: System, weights: Tensor, prior: Covariance, cross: Covariance) -> float:
    """The error of the posterior over what is allowed, for errors E in S and D in X.

    They move the mean by D α − X S⁻¹ E α. They move the variance of a combination q of rows by wᵀE w − 2 qᵀD w, where
    w = S⁻¹Xᵀq. Each q here adds up a sample of rows, with mixed signs and in units of their posterior deviations.
    """
    rows = spread_over(cross.shape[-2], _SAMPLED_ROWS, cross.device).unique()
    sample, variances = cross._select(rows, EVERYTHING).to_dense().mT, prior._select(rows, rows).diagonal()
    gains = _gains(solver, system, sample)
    left = (variances - (sample * gains).sum(-2)).clamp_min(0)
    deviations = (left + LEAST_VARIANCE * variances).sqrt()
    inverse = torch.where(deviations > 0, 1 / deviations, 0.0)
    combinations = inverse.unsqueeze(-1) * generic_vector(_COMBINATIONS * len(rows), cross).view(len(rows), -1)
    vectors = joined_along(-1, [weights, gains @ combinations])

    formed = not solver.is_iterative
    in_marginal, in_cross = (
        vectors.new_zeros(each.shape[-2], vectors.shape[-1])
        if (error := each.error(formed)) is None
        else multiply(error, vectors)
        for each in (solver.operator, cross)
    )
    means = (in_cross[..., :1] - multiply(cross, solver.solve_roughly(in_marginal[..., :1]))).squeeze(-1).abs()
    parts = (vectors * in_marginal)[..., 1:], 2 * combinations * in_cross[..., rows, 1:]
    changes = parts[0].sum(-2).abs() + parts[1].sum(-2).abs()  # They need not cancel on every route to X.
    ratios = [means[..., rows] * inverse, means.amax(-1, keepdim=True) * inverse.amax(-1, keepdim=True)]
    return _UNSAMPLED * worst(joined_along(-1, [*ratios, changes]) / allowed_error(solver))


def _gains(solver: Solver, system: System, sample: Tensor) -> Tensor:
    """S⁻¹ sample. To spare an iterative solver, each column is solved for on the local rows where it is largest."""
    layout = layout_of(system.signal) if solver.is_iterative and sample.dim() == 2 else None
    if layout is None:
        return solver._solve(sample)
    near = layout.local[sample[layout.local].abs().topk(_NEAR_ROWS, dim=0).indices.mT]
    factors = cholesky_of(system.signal.submatrices(near, near), system.noise[near], near >= 0)
    solved = torch.cholesky_solve(sample.mT.gather(1, near).unsqueeze(-1), factors).squeeze(-1)
    return torch.zeros_like(sample.mT).scatter_(1, near, solved).mT


def polished(solver: Solver, residuals: Tensor, weights: Tensor) -> Tensor:
    """S⁻¹ residuals after iterative refinement, if S was factorised approximately but its products are exact."""
    operator = solver.operator
    if solver.is_iterative or operator.error(formed=True) is None or operator.error(formed=False) is not None:
        return weights
    for _ in range(_POLISHING_STEPS):
        with torch.no_grad():
            correction = solver._solve(residuals - multiply(operator, weights))
        weights = weights + correction
    return weights
