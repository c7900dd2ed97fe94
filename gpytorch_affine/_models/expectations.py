"""Likelihoods as a variational model uses them: value by value, on any rows."""

import math
from collections.abc import Iterator
from typing import Any

import torch
from gpytorch import likelihoods
from gpytorch.likelihoods import _GaussianLikelihoodBase
from torch import Tensor

from .._arrays import refuse_entries
from .._distributions import Gaussian
from .._operators.covariance import Diagonal
from .likelihood import DataSetsLikelihood, KnownNoiseLikelihood, check_noise, noise_of


def data_sets(likelihood: Any, targets: Tensor) -> Iterator[tuple[Any, Tensor]]:
    """Each data set's likelihood and targets."""
    if not isinstance(likelihood, DataSetsLikelihood):
        return iter([(likelihood, targets)])
    return zip(likelihood.likelihoods, likelihood.split(targets), strict=True)


def is_gaussian(likelihood: Any) -> bool:
    parts = likelihood.likelihoods if isinstance(likelihood, DataSetsLikelihood) else [likelihood]
    return all(isinstance(part, _GaussianLikelihoodBase) for part in parts)


@torch.no_grad()
def check_likelihood(likelihood: Any, targets: Tensor) -> None:
    """Raise unless the bound is a sum over these targets, and each of them is possible."""
    for part, values in data_sets(likelihood, targets):
        if isinstance(part, _GaussianLikelihoodBase):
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
            support = part.to(values.device).forward(values.new_zeros(1)).support
            advice = f"A {type(part).__name__} expects values in {support}, with NaN for a missing one"
            refuse_entries(~(support.check(values) | values.isnan()), "targets", "impossible", advice)


def on_latent_scale(likelihood: Any, targets: Tensor) -> Tensor:
    """Roughly what A f + b would be, given these targets."""

    def guess(part: Any, values: Tensor) -> Tensor:
        if isinstance(part, likelihoods.BernoulliLikelihood):
            return 2 * values - 1
        return values.logit(1e-3) if isinstance(part, likelihoods.BetaLikelihood) else values

    return torch.cat([guess(*each).flatten() for each in data_sets(likelihood, targets)]).view(targets.shape)


def expected_log_likelihoods(likelihood: Any, targets: Tensor, rows: Tensor, mean: Tensor, variance: Tensor) -> Tensor:
    """E log p(y | g) for each value of these rows of ``targets``, flat, with g ~ N(mean, variance). Gaps give 0."""
    outputs = targets.shape[1:].numel()
    places = (rows.unsqueeze(-1) * outputs + torch.arange(outputs, device=rows.device)).flatten()
    values, result, start = targets[rows].flatten().double(), torch.zeros_like(mean), 0
    for part, own in data_sets(likelihood, targets):
        chosen = ((places >= start) & (places < start + own.numel()) & ~values.isnan()).nonzero().squeeze(-1)
        if isinstance(part, _GaussianLikelihoodBase):
            noise = _noise_at(part, own.shape, places[chosen] - start)
            squares = (values[chosen] - mean[chosen]).square() + variance[chosen]
            result = result.index_copy(0, chosen, -(squares / noise + (2 * math.pi * noise).log()) / 2)
        elif len(chosen):
            latent = Gaussian(mean[chosen], Diagonal(variance[chosen].clamp_min(1e-300)))
            result = result.index_copy(0, chosen, part.expected_log_prob(values[chosen], latent).to(result))
        start += own.numel()
    return result


def _noise_at(likelihood: Any, shape: torch.Size, places: Tensor) -> Tensor:
    """The variances of some of the flattened values, at a cost that the others do not add to."""
    if isinstance(likelihood, KnownNoiseLikelihood):
        noise = likelihood.noise
        return (noise.diagonal() if noise.dim() == 2 else noise.flatten().expand(shape.numel()))[places].double()
    if isinstance(likelihood, likelihoods.FixedNoiseGaussianLikelihood):
        return (likelihood.noise_covar.noise[places] + likelihood.second_noise).double()
    by_output = noise_of(likelihood, torch.Size([1, *shape[1:]])).diagonal()
    return by_output[places % len(by_output)]
