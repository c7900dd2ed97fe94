"""GPyTorch's Gaussian distributions, without their absolute floor on variances."""

import math

import torch
from gpytorch.distributions import MultitaskMultivariateNormal, MultivariateNormal
from torch import Tensor

from ._arrays import as_finite
from ._matrices.base import broadcast_batches
from ._operators.covariance import Covariance, precise, presented
from ._operators.posterior import checked_residuals


class Gaussian(MultivariateNormal):
    """A ``MultivariateNormal`` whose variances and density are exact in any units and under any settings."""

    @property
    def variance(self) -> Tensor:
        return _variances(self)

    def log_prob(self, value: Tensor) -> Tensor:
        return _log_density(self, _checked_value(self, value))

    def rsample(self, sample_shape: tuple[int, ...] = (), base_samples: Tensor | None = None) -> Tensor:
        return super().rsample(torch.Size(sample_shape), base_samples)


class MultiOutputGaussian(MultitaskMultivariateNormal):
    """The same for values of shape (rows, outputs)."""

    @property
    def variance(self) -> Tensor:
        variances = _variances(self)
        if self._interleaved:
            return variances.unflatten(-1, self.event_shape)
        return variances.unflatten(-1, self.event_shape[::-1]).mT

    def log_prob(self, value: Tensor) -> Tensor:
        value = _checked_value(self, value)
        return _log_density(self, (value if self._interleaved else value.mT).flatten(-2))

    def rsample(self, sample_shape: tuple[int, ...] = (), base_samples: Tensor | None = None) -> Tensor:
        return super().rsample(torch.Size(sample_shape), base_samples)


def gaussian(
    mean: Tensor, covariance: Covariance, dtype: torch.dtype, outputs: int | None = None
) -> MultivariateNormal:
    """The distribution with these float64 moments, presented in ``dtype``. Several outputs are interleaved."""
    batch_shape = torch.Size(broadcast_batches(mean.shape[:-1], covariance.batch_shape))
    mean = mean.to(dtype).expand(*batch_shape, mean.shape[-1]).contiguous()
    operator = presented(covariance._expand_batch(batch_shape), dtype)
    if outputs is None:
        return Gaussian(mean, operator)
    return MultiOutputGaussian(mean.unflatten(-1, (mean.shape[-1] // outputs, outputs)), operator)


def _variances(distribution: MultivariateNormal) -> Tensor:
    # A large posterior's variances are costly, and `stddev` and `confidence_region` each ask for them again.
    key = f"_variances_{torch.is_grad_enabled()}"
    if key not in distribution.__dict__:
        distribution.__dict__[key] = distribution.lazy_covariance_matrix.diagonal(dim1=-2, dim2=-1)
    return distribution.__dict__[key].clamp_min(0).expand(*distribution.batch_shape, -1)


def _checked_value(distribution: MultivariateNormal, value: Tensor) -> Tensor:
    value, event_shape = as_finite(value, "The target"), distribution.event_shape
    if value.shape[-len(event_shape) :] != event_shape:
        raise ValueError(
            f"The target has shape {tuple(value.shape)}; expected it to end in {tuple(event_shape)}, one value for "
            "each row of the distribution."
        )
    return value.to(distribution.loc.device)


def _log_density(distribution: MultivariateNormal, value: Tensor) -> Tensor:
    solver = precise(distribution.lazy_covariance_matrix).solver()
    quadratic, logdet = solver.inv_quad_logdet(checked_residuals(solver, value, distribution.loc))
    rank = torch.as_tensor(solver.rank, dtype=logdet.dtype, device=logdet.device)
    return (-0.5 * (quadratic.squeeze(-1) + logdet + rank * math.log(2 * math.pi))).to(distribution.loc.dtype)
