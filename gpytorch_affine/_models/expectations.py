"""What a variational model needs to know of its likelihood."""

import math
from collections.abc import Iterator
from typing import Any

import torch
from gpytorch import likelihoods
from torch import Tensor

from .._covariances.algebra import Diagonal
from .._gpytorch.private import GaussianLikelihoodBase
from .._support.arrays import refuse_entries
from .likelihood import DataSetsLikelihood, check_noise, noise_of


def data_sets(likelihood: Any, targets: Tensor) -> Iterator[tuple[Any, Tensor]]:
    """Each data set's likelihood and targets."""
    if not isinstance(likelihood, DataSetsLikelihood):
        return iter([(likelihood, targets)])
    return zip(likelihood.likelihoods, likelihood.split(targets), strict=True)


def is_gaussian(likelihood: Any) -> bool:
    parts = likelihood.likelihoods if isinstance(likelihood, DataSetsLikelihood) else [likelihood]
    return all(isinstance(part, GaussianLikelihoodBase) for part in parts)


@torch.no_grad()
def check_likelihood(likelihood: Any, targets: Tensor) -> None:
    """Raise unless the bound is a sum over these targets, and each of them is possible."""
    for part, values in data_sets(likelihood, targets):
        if isinstance(part, GaussianLikelihoodBase):
            check_noise(part, values.shape)
            noise = noise_of(part, values.shape)
            if not isinstance(noise, Diagonal) or not (noise.variances > 0).all():
                raise ValueError(
                    "Got noise that is zero or correlated; a variational model expects independent noise of positive "
                    "variance. Use an ExactAffineGP."
                )
        elif not isinstance(part, likelihoods.Likelihood) or isinstance(part, likelihoods.SoftmaxLikelihood):
            raise TypeError(f"likelihood is {part!r}; expected a GPyTorch likelihood of one value at a time, or None.")
        else:
            distribution = part.to(values.device).forward(values.new_zeros(1))
            possible = distribution.support.check(values)
            possible[possible.clone()] = distribution.log_prob(values[possible]).isfinite()
            advice = f"A {type(part).__name__} expects values inside {distribution.support}, or NaN for a missing one"
            refuse_entries(~(possible | values.isnan()), "targets", "impossible", advice)


@torch.no_grad()
def on_latent_scale(likelihood: Any, targets: Tensor) -> Tensor:
    """Roughly what A f + b would be, given these targets."""
    return torch.cat([_latent_guess(*each).flatten() for each in data_sets(likelihood, targets)]).view(targets.shape)


def _latent_guess(likelihood: Any, values: Tensor) -> Tensor:
    """The targets through whichever common link makes them likeliest."""
    if isinstance(likelihood, GaussianLikelihoodBase):
        return values
    if isinstance(likelihood, likelihoods.BernoulliLikelihood):
        return 2 * values - 1
    present = ~values.isnan()

    def fit_of(guess: Tensor) -> float:
        try:
            return float(likelihood.forward(guess[present]).log_prob(values[present]).sum().nan_to_num(-math.inf))
        except ValueError:  # This link gives the distribution impossible parameters.
            return -math.inf

    return max((values, (values + 0.5).log(), values.logit(1e-3)), key=fit_of)
