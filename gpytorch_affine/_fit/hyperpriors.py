"""Weak priors on the hyperparameters, in the units of the data, as densities of their logarithms."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from gpytorch.constraints import GreaterThan
from torch import Tensor
from torch.nn.functional import softplus

from .._support.autograd import leaves_behind
from ..maps._sphere import RADIUS, Sphere
from .starts import Starts

_NOISE_SHARE = 0.1  # The median noise variance, as a share of the data's.
_LARGEST = 1e3  # Past this many natural variances, the prior falls.
_ROUNDNESS = 0.1  # The standard deviation of the log ratio of two lengthscales that are held together.


def half_cauchy(log_variance: Tensor, median: Tensor | float) -> Tensor:
    """The log density of log v, if √(v / median) is half-Cauchy (Gelman, 2006): log(√x / (π (1 + x)))."""
    relative = log_variance - torch.as_tensor(median).log()
    return relative / 2 - softplus(relative) - math.log(math.pi)


def _amplitude(log_variance: Tensor, natural: Tensor) -> Tensor:
    """Flat in √v below the ``natural`` variance, then in log v, as long lengthscales need, and then in 1 / √v."""
    relative = log_variance - natural.log()
    return -(softplus(-relative) + softplus(relative - math.log(_LARGEST))) / 2


def _length(log_length: Tensor, shortest: Tensor, longest: Tensor) -> Tensor:
    """Flat in log ℓ between the limits, and falling as ℓ² below them and as 1 / ℓ above."""
    return -softplus(2 * (shortest.log() - log_length)) - softplus(log_length - longest.log())


def _round_length(log_length: Tensor, usual: Callable[[Tensor], Tensor], sphere: Sphere) -> Tensor:
    """The ``usual`` prior, with ℓ of latitude near that of longitude, and both falling fast beyond the diameter."""
    pair = log_length[..., list(sphere)]
    excess = softplus(4 * (pair - math.log(2 * RADIUS)))
    return usual(log_length).sum() - (pair.diff() / _ROUNDNESS).square().sum() / 2 - excess.square().sum()


class Hyperpriors:
    """The sum of the priors of a model's noises, output scales and lengthscales. Other parameters' priors are flat.

    A parameter with a prior of the user's keeps that one, and gets only the Jacobian for its logarithm. With
    ``is_round``, the default kernel on a sphere is held to be about the same in every direction.
    """

    def __init__(self, model: Any, starts: Starts, is_round: bool = False) -> None:
        priors: dict[Tensor, Callable[[Tensor], Tensor]] = {}
        for parameter, natural in starts.natural_amplitudes.items():
            priors[parameter] = partial(_amplitude, natural=natural)
        for parameter, _, variance in starts.noises:
            priors[parameter] = partial(half_cauchy, median=_NOISE_SHARE * variance)
        for parameter, spread, _, inverse in starts.scales.lengths:
            if not inverse:
                priors[parameter] = partial(_length, shortest=spread.spacing / 2, longest=starts.longest * spread.whole)
        if is_round and (lengths := getattr(model.covar_module.base_kernel, "raw_lengthscale", None)) in priors:
            priors[lengths] = partial(_round_length, usual=priors[lengths], sphere=model._sphere)
        values = [closure(module) for _, module, _, closure, _ in model.named_priors()]
        priors |= dict.fromkeys(leaves_behind(values), torch.positive)
        constraints = starts.parameters.constraints
        self._terms = [
            (parameter, constraint, prior)
            for parameter, prior in priors.items()
            if isinstance(constraint := constraints.get(parameter), GreaterThan)
        ]

    def log_density(self) -> Tensor | float:
        return sum(
            prior((constraint.transform(parameter) - constraint.lower_bound).log()).sum()
            for parameter, constraint, prior in self._terms
        )
