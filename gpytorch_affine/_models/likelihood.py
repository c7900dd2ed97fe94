"""Gaussian likelihoods with no floor on the noise."""

from typing import Any

import torch
from gpytorch.constraints import Positive
from gpytorch.likelihoods import GaussianLikelihood, _GaussianLikelihoodBase
from linear_operator import LinearOperator
from torch import Tensor, nn

from .._noise import as_noise, noise_covariance
from .._operators.covariance import presented


def log_scale() -> Positive:
    """A positive constraint that treats all units alike, which softplus does not."""
    return Positive(transform=torch.exp, inv_transform=torch.log)


def learned_noise(variance: Tensor) -> GaussianLikelihood:
    likelihood = GaussianLikelihood(noise_constraint=log_scale()).double()
    likelihood.noise = variance
    return likelihood


class KnownNoiseLikelihood(_GaussianLikelihoodBase):
    """Noise of known variance or covariance, which may be zero. For other rows, call it with ``noise=``."""

    def __init__(self, noise: Any, rows: int) -> None:
        super().__init__(noise_covar=None)
        checked = as_noise(noise, rows)
        if not isinstance(noise, nn.Parameter):
            self.register_buffer("noise", checked.clone(), persistent=False)
            return
        self.noise = noise
        if noise.dim() < 2:
            self.register_constraint("noise", Positive(transform=None))

    def _shaped_noise_covar(
        self, base_shape: torch.Size, *params: Any, noise: Any = None, **kwargs: Any
    ) -> LinearOperator:
        rows = base_shape[-1]
        if noise is None and self.noise.numel() > 1 and len(self.noise) != rows:
            raise ValueError(
                f"The likelihood knows the noise of {len(self.noise)} rows, but got {rows}. For new rows, give "
                "theirs: `likelihood(posterior, noise=...)`."
            )
        noise = self.noise if noise is None else as_noise(noise, rows).to(self.noise)
        noise = noise.reshape(()) if noise.numel() == 1 else noise
        return presented(noise_covariance(noise, rows), noise.dtype)
