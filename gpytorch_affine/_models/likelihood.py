"""Gaussian likelihoods with no floor on the noise."""

from typing import Any

import torch
from gpytorch import likelihoods
from gpytorch.constraints import Positive
from gpytorch.distributions import MultivariateNormal
from gpytorch.likelihoods import _GaussianLikelihoodBase
from linear_operator import LinearOperator
from torch import Tensor, nn

from .._distributions import gaussian
from .._matrices.sparse import Sparse
from .._noise import as_noise, noise_covariance
from .._operators.affine import AffineCovariance
from .._operators.covariance import Covariance, Diagonal, Sum, precise, presented
from .data import DataSet
from .defaults import level_and_variance, log_scale


def likelihood_for(sets: list[DataSet]) -> Any:
    parts = list(map(_likelihood_of, sets))
    return parts[0] if len(parts) == 1 else DataSetsLikelihood(parts, [each.targets.shape for each in sets])


def _likelihood_of(data: DataSet) -> Any:
    """The user's likelihood, one for known noise, or one that learns a variance for each output."""
    if data.likelihood is not None:
        if not isinstance(data.likelihood, likelihoods.Likelihood):
            raise TypeError(f"likelihood is {data.likelihood!r}; expected a GPyTorch likelihood, or None.")
        return data.likelihood
    if data.noise is not None:
        return KnownNoiseLikelihood(data.noise, data.targets)
    variance = 0.1 * level_and_variance(data.observed.rows(), data.targets)[1]
    if data.targets.dim() == 1:
        likelihood = likelihoods.GaussianLikelihood(noise_constraint=log_scale()).to(variance)
        likelihood.noise = variance
        return likelihood
    options = {"noise_constraint": log_scale(), "has_global_noise": False}
    likelihood = likelihoods.MultitaskGaussianLikelihood(data.targets.shape[1], **options).to(variance)
    likelihood.task_noises = variance
    return likelihood


def check_noise(likelihood: _GaussianLikelihoodBase, shape: torch.Size) -> None:
    """Raise unless the likelihood has noise for targets of this shape. GPyTorch's would silently give none."""
    if not isinstance(likelihood, _GaussianLikelihoodBase):
        raise TypeError(f"Got a {type(likelihood).__name__}; expected a Gaussian one. Use a VariationalAffineGP.")
    if isinstance(likelihood, DataSetsLikelihood):
        for part, own_shape in zip(likelihood.likelihoods, likelihood.shapes, strict=True):
            check_noise(part, own_shape)
    if isinstance(likelihood, likelihoods.FixedNoiseGaussianLikelihood) and likelihood.noise.shape[-1:] != shape:
        raise ValueError(
            f"The fixed noise has shape {tuple(likelihood.noise.shape)}; "
            f"expected one value for each of {shape[0]} rows."
        )
    if noise_of(likelihood, shape).shape[-1] != shape.numel():
        raise ValueError(
            f"A {type(likelihood).__name__} does not suit targets of shape {tuple(shape)}. Use GaussianLikelihood for "
            "one value in each row, and MultitaskGaussianLikelihood for several outputs."
        )


def noise_of(likelihood: _GaussianLikelihoodBase, shape: torch.Size) -> Covariance:
    if isinstance(likelihood, likelihoods.MultitaskGaussianLikelihood) and len(shape) == 1:
        shape = torch.Size((*shape, likelihood.num_tasks))
    return precise(likelihood._shaped_noise_covar(shape))


class KnownNoiseLikelihood(_GaussianLikelihoodBase):
    """Noise of known variance or covariance, which may be zero. For other rows, call it with ``noise=``."""

    def __init__(self, noise: Any, targets: Tensor) -> None:
        super().__init__(noise_covar=None)
        self._outputs = targets.shape[1:]
        checked = as_noise(noise, targets.shape, missing=targets.isnan())
        if not isinstance(noise, nn.Parameter):
            self.register_buffer("noise", checked.clone(), persistent=False)
            return
        self.noise = noise
        if checked.dim() < 2:
            self.register_constraint("noise", Positive(transform=None))

    @property
    def is_constant_diagonal(self) -> bool:
        return self.noise.dim() < 2 and not self.noise.requires_grad

    def _shaped_noise_covar(
        self, base_shape: torch.Size, *params: Any, noise: Any = None, **kwargs: Any
    ) -> LinearOperator:
        shape = base_shape[-2:] if self._outputs and base_shape[-1:] == self._outputs else base_shape[-1:]
        if noise is not None or isinstance(self.noise, nn.Parameter):
            noise = as_noise(self.noise if noise is None else noise, shape).to(self.noise)
        elif self.noise.dim() and len(self.noise) != shape.numel():
            raise ValueError(
                f"The likelihood knows the noise of {len(self.noise)} values, but got {shape.numel()}. For new rows, "
                "give theirs: `likelihood(posterior, noise=...)`."
            )
        return presented(noise_covariance(self.noise if noise is None else noise, shape.numel()), self.noise.dtype)


class DataSetsLikelihood(_GaussianLikelihoodBase):
    """Independent noise for several data sets, one after another. ``likelihood[i]`` is that of one data set."""

    def __init__(self, parts: list[_GaussianLikelihoodBase], shapes: list[torch.Size]) -> None:
        super().__init__(noise_covar=None)
        self.likelihoods = nn.ModuleList(parts)
        self.shapes = shapes

    def __getitem__(self, index: int) -> _GaussianLikelihoodBase:
        return self.likelihoods[index]

    def split(self, values: Tensor) -> list[Tensor]:
        """One value for each of the data sets' targets, in their shapes."""
        self._check_length(values.shape[-1])
        parts = values.split([shape.numel() for shape in self.shapes], -1)
        return [part.unflatten(-1, shape) for part, shape in zip(parts, self.shapes, strict=True)]

    def expected_log_prob(self, target: Tensor, input: MultivariateNormal, *params: Any, **kwargs: Any) -> Tensor:
        terms = []
        for likelihood, values, mean, variance in zip(
            self.likelihoods, *map(self.split, (target, input.mean, input.variance)), strict=True
        ):
            latent = gaussian(mean.flatten(), Diagonal(variance.flatten().double()), mean.dtype, *mean.shape[1:])
            terms.append(likelihood.expected_log_prob(values, latent).flatten())
        return torch.cat(terms)

    def _check_length(self, length: int) -> None:
        if length != (expected := sum(shape.numel() for shape in self.shapes)):
            raise ValueError(
                f"The likelihood covers the {expected} values of {len(self.shapes)} data sets, but got {length}. For "
                "new rows like those of data set i, use `model.likelihood[i]`; for a minibatch, `model.elbo(rows)`."
            )

    def _shaped_noise_covar(self, base_shape: torch.Size, *params: Any, **kwargs: Any) -> LinearOperator:
        self._check_length(length := base_shape[-1])
        variances, correlated, start = [], [], 0
        for likelihood, shape in zip(self.likelihoods, self.shapes, strict=True):
            noise = noise_of(likelihood, shape)
            if not isinstance(noise, Diagonal):
                rows = torch.arange(start, start + shape.numel(), device=noise.device)
                correlated.append(AffineCovariance(Sparse.selection(rows, length).mT, noise))
            variances.append(noise.diagonal() * isinstance(noise, Diagonal))
            start += shape.numel()
        return Sum.of(Diagonal(torch.cat(variances)), *correlated)
