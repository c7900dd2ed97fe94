"""GPyTorch's Gaussian distributions, without their absolute floor on variances."""

from typing import Any

import torch
from gpytorch.distributions import MultitaskMultivariateNormal, MultivariateNormal
from gpytorch.mlls import ExactMarginalLogLikelihood
from gpytorch.settings import observation_nan_policy
from torch import Tensor

from .._covariances.base import Covariance, to_float64
from .._matrices.base import broadcast_batches
from .._support.arrays import as_targets, concatenated
from ..maps._labels import RowLabels, by_label_of, by_parts, is_labelled, map_of
from .operator import exact_operator, with_output_dtype
from .private import is_interleaved


class KeepsAveragedNoise(MultivariateNormal):
    """Passes a fitted model's ``averaged_likelihoods`` on to the slices, batches and multiples of its posterior."""

    def __getitem__(self, index: Any) -> MultivariateNormal:
        return with_noise_of(self, super().__getitem__(index))

    def expand(self, batch_size: torch.Size) -> MultivariateNormal:
        return with_noise_of(self, super().expand(batch_size))

    def unsqueeze(self, dim: int) -> MultivariateNormal:
        return with_noise_of(self, super().unsqueeze(dim))

    def __add__(self, other: Any) -> MultivariateNormal:
        return with_noise_of(self, super().__add__(other))

    def __mul__(self, other: Any) -> MultivariateNormal:
        return with_noise_of(self, super().__mul__(other))


def with_noise_of(source: MultivariateNormal, result: MultivariateNormal) -> MultivariateNormal:
    """The ``result``, to which a model's likelihood adds the same noise as to the ``source``."""
    result.averaged_likelihoods = getattr(source, "averaged_likelihoods", {})
    return result


class Gaussian(KeepsAveragedNoise):
    """A ``MultivariateNormal`` whose variances and density are exact in any units and under any settings."""

    @property
    def variance(self) -> Tensor:
        return _variances(self).to(self.loc.dtype)

    @property
    def stddev(self) -> Tensor:
        return _variances(self).sqrt().to(self.loc.dtype)  # The square of a float32 deviation may underflow.

    def __getitem__(self, index: Any) -> MultivariateNormal:
        """As in GPyTorch, whose single row has no usable covariance; here it is a distribution of one value."""
        if isinstance(index, int) and not self.batch_shape:
            row = range(self.event_shape[0])[index]
            index = slice(row, row + 1)
        return super().__getitem__(index)

    def log_prob(self, value: Tensor) -> Tensor:
        return _log_density(self, _checked_value(self, value))

    def rsample(self, sample_shape: tuple[int, ...] = (), base_samples: Tensor | None = None) -> Tensor:
        return super().rsample(torch.Size(sample_shape), base_samples)


class MultiOutputGaussian(KeepsAveragedNoise, MultitaskMultivariateNormal):
    """The same for values of shape (rows, outputs)."""

    @property
    def variance(self) -> Tensor:
        return self._by_output(_variances(self))

    @property
    def stddev(self) -> Tensor:
        return self._by_output(_variances(self).sqrt())

    def _by_output(self, flat: Tensor) -> Tensor:
        flat = flat.to(self.loc.dtype)
        if is_interleaved(self):
            return flat.unflatten(-1, self.event_shape)
        return flat.unflatten(-1, self.event_shape[::-1]).mT

    def log_prob(self, value: Tensor) -> Tensor:
        value = _checked_value(self, value)
        return _log_density(self, (value if is_interleaved(self) else value.mT).flatten(-2))

    def rsample(self, sample_shape: tuple[int, ...] = (), base_samples: Tensor | None = None) -> Tensor:
        return super().rsample(torch.Size(sample_shape), base_samples)


def gaussian(
    mean: Tensor,
    covariance: Covariance,
    dtype: torch.dtype,
    outputs: int | None = None,
    trend: Tensor | None = None,
    row_labels: RowLabels | None = None,
) -> MultivariateNormal:
    """The distribution with these float64 moments, presented in ``dtype``. Several outputs are interleaved."""
    batch_shape = torch.Size(broadcast_batches(mean.shape[:-1], covariance.batch_shape))
    mean = (mean.expand(*batch_shape, -1) if batch_shape else mean).to(dtype).contiguous()
    operator = with_output_dtype(covariance._expand_batch(batch_shape), dtype, trend, row_labels)
    if outputs is None:
        return Gaussian(mean, operator)
    return MultiOutputGaussian(mean.unflatten(-1, (mean.shape[-1] // outputs, outputs)), operator)


def without_floor(distribution: MultivariateNormal) -> MultivariateNormal:
    """The same distribution, with exact variances, densities and draws."""
    covariance = exact_operator(distribution.lazy_covariance_matrix)
    if isinstance(distribution, MultitaskMultivariateNormal):
        return MultiOutputGaussian(distribution.mean, covariance, interleaved=is_interleaved(distribution))
    return Gaussian(distribution.mean, covariance)


def _variances(distribution: MultivariateNormal) -> Tensor:
    # A large posterior's variances are costly, and `stddev` and `confidence_region` each ask for them again.
    key = f"_variances_{torch.is_grad_enabled()}"
    if key not in distribution.__dict__:
        distribution.__dict__[key] = to_float64(distribution.lazy_covariance_matrix).diagonal()
    return distribution.__dict__[key].clamp_min(0).expand(*distribution.batch_shape, -1)


def _as_values_of(distribution: MultivariateNormal, value: Any) -> Tensor:
    """Targets as users hold them, or a list of several data sets' targets, in the order of the distribution's rows."""
    value = by_label_of(value, distribution, "targets")
    several = isinstance(value, list | tuple) and len(distribution.event_shape) == 1
    if several and any(map(is_labelled, value)) and map_of(distribution) is not None:
        value = by_parts(value, map_of(distribution))
    return concatenated(value) if several else as_targets(value, "The target")


def _checked_value(distribution: MultivariateNormal, value: Any) -> Tensor:
    event_shape = distribution.event_shape
    if not (isinstance(value, Tensor) and value.dtype == distribution.loc.dtype and value.isfinite().all()):
        value = _as_values_of(distribution, value)
    if value.shape[-len(event_shape) :] != event_shape:
        raise ValueError(
            f"The target has shape {tuple(value.shape)}; expected it to end in {tuple(event_shape)}, one value for "
            "each row of the distribution."
        )
    return value.to(distribution.loc.device)


def _log_density(distribution: MultivariateNormal, value: Tensor) -> Tensor:
    density = exact_operator(distribution.lazy_covariance_matrix).log_density(value, distribution.loc)
    return density.to(distribution.loc.dtype)


class LikelihoodWithGaps(ExactMarginalLogLikelihood):
    """Leaves NaN targets out under any ``observation_nan_policy``. GPyTorch's mask would hide the exact solver."""

    def forward(self, function_dist: MultivariateNormal, target: Any, *params: Any, **kwargs: Any) -> Tensor:
        if not isinstance(target, Tensor) or not target.isnan().any():
            if observation_nan_policy.value() == "ignore":
                return super().forward(function_dist, target, *params, **kwargs)
        else:
            target = with_shared_gaps(target, function_dist.event_shape)
        marginal = self.likelihood(function_dist, *params, **kwargs)
        marginal = marginal if isinstance(marginal, Gaussian | MultiOutputGaussian) else without_floor(marginal)
        return self._add_other_terms(marginal.log_prob(target), params) / function_dist.event_shape.numel()


def with_shared_gaps(targets: Tensor, event_shape: torch.Size) -> Tensor:
    """Under the "mask" policy, as in GPyTorch, a value that is NaN in one batch element is a gap in all."""
    if observation_nan_policy.value() != "mask" or targets.dim() <= len(event_shape):
        return targets
    return targets.masked_fill(targets.isnan().flatten(0, -len(event_shape) - 1).any(0), torch.nan)
