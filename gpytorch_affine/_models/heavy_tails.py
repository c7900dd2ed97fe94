"""E log p(y | g) for Laplace and Student-t noise, where y − g ~ N(errors, variances).

Gauss–Hermite nodes step over the peak of a density much narrower than g's, and leave the bound too ragged to climb.
"""

import math
from typing import Any

import torch
from gpytorch.likelihoods import LaplaceLikelihood, StudentTLikelihood
from torch import Tensor

_NODES, _MARGIN = 64, 3.5


def has_heavy_tails(likelihood: Any) -> bool:
    return type(likelihood) in (StudentTLikelihood, LaplaceLikelihood)


def expected_log_density(likelihood: Any, errors: Tensor, variances: Tensor) -> Tensor:
    """That under a likelihood that ``has_heavy_tails``, for flat errors and variances."""
    noise = likelihood.noise.to(errors)
    if type(likelihood) is LaplaceLikelihood:
        ratio = errors / (2 * variances).sqrt()
        distances = errors * ratio.erf() + (2 * variances / math.pi).sqrt() * (-ratio.square()).exp()
        return -distances / noise.sqrt() - (4 * noise).log() / 2
    freedom = likelihood.deg_free.to(errors)
    power, unit = (freedom + 1) / 2, freedom * noise
    peak = power.lgamma() - (freedom / 2).lgamma() - (math.pi * unit).log() / 2
    return peak - power * _expected_log1p_square(errors.square() / unit, variances / unit)


def _expected_log1p_square(squared_means: Tensor, variances: Tensor) -> Tensor:
    """E log(1 + x²) = ∫ exp(−t) (1 − E exp(−t x²)) d log t, whose inner expectation is closed for Gaussian x.

    The integrand is smooth at any scale. It is summed over equal steps of u, with t = exp(u − exp(−u)) / (1 + E x²).
    """
    squared_means, variances = squared_means.unsqueeze(-1), variances.unsqueeze(-1)
    reach = (squared_means + variances).detach().log1p()
    step = (reach + 2 * _MARGIN) / _NODES
    nodes = step * torch.arange(_NODES + 1, device=step.device) - _MARGIN
    times = (nodes - (-nodes).exp() - reach).exp()
    weights, widening = step * (1 + (-nodes).exp()) * (-times).exp(), 2 * times * variances
    return -(weights * (-times * squared_means / (1 + widening) - widening.log1p() / 2).expm1()).sum(-1)
