"""The best Gaussian distribution of the whitened inducing values, by natural gradients."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from .._models.bound import Bound
from .._support import ranks

_MOST_STEPS = 60
_LEAST_RATE = 1e-12


class WhitenedGaussian(NamedTuple):
    """N(mean, root rootᵀ), with a lower triangular root."""

    mean: Tensor
    root: Tensor

    @staticmethod
    def standard(like: Tensor) -> WhitenedGaussian:
        return WhitenedGaussian(torch.zeros_like(like), torch.diag(torch.ones_like(like)))

    def stepped(self, mean_slope: Tensor, covariance_slope: Tensor, rate: float) -> WhitenedGaussian | None:
        """After a step along the natural gradient, or None if that leaves no valid covariance."""
        identity = torch.diag(torch.ones_like(self.mean))
        precision = identity - covariance_slope - covariance_slope.mT
        if rate < 1:
            precision = torch.lerp(torch.cholesky_inverse(self.root), precision, rate)
        # Factorising in reverse order makes the factor's inverse a lower triangular root of the covariance.
        factor, failed = torch.linalg.cholesky_ex(precision.flip(0, 1))
        if failed or not factor.isfinite().all():
            return None
        root = torch.linalg.solve_triangular(factor.flip(0, 1).mT, identity, upper=False)
        return WhitenedGaussian(self.mean + rate * root @ (root.mT @ (mean_slope - self.mean)), root)


def in_one_step(bound: Bound, like: Tensor) -> WhitenedGaussian:
    """With a Gaussian likelihood, a whole step from anywhere is the optimum in closed form."""
    start = WhitenedGaussian.standard(like)
    _, mean_slope, covariance_slope = bound.slopes(*start)
    best = start.stepped(mean_slope, covariance_slope, 1.0)
    if best is None:
        raise torch.linalg.LinAlgError("The inducing values' posterior is singular. Allow more noise.")
    return best


def ascend(bound: Bound, start: WhitenedGaussian, tolerance: float) -> tuple[WhitenedGaussian, bool]:
    """Step, more cautiously after each failure, until a whole step would gain less than ``tolerance``."""
    belief, rate = start, 1.0
    value, *slopes = bound.slopes(*belief)
    if not value.isfinite():
        belief = WhitenedGaussian.standard(start.mean)
        value, *slopes = bound.slopes(*belief)
    for _ in range(_MOST_STEPS):
        trial = belief.stepped(slopes[0], slopes[1], rate)
        new_value, *new_slopes = [value - torch.inf] if trial is None else bound.slopes(*trial)
        ranks.current().follow_(gains := new_value - value)  # All ranks must take the same number of steps.
        gain = float(gains)
        if trial is not None and gain > 0:
            belief, value, slopes = trial, new_value, new_slopes
        if abs(gain) < tolerance * rate or rate < _LEAST_RATE:
            return belief, bool(value.isfinite())
        rate = min(1.0, 1.5 * rate) if gain > 0 else rate / 3
    return belief, False
