"""Starts for the weights that mix latent processes into outputs, each output in its own units."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from gpytorch.kernels import IndexKernel
from torch import Tensor, nn

from .._matrices.base import generic_vector
from .._models.defaults import positive_or
from .._priors.mixing import Mixing
from .parameters import Parameters


class Weights(NamedTuple):
    """The outputs' covariance W Wᵀ + diag(v): a ``factor`` W, (..., P, Q), and any raw ``diagonal`` v, (..., P)."""

    module: Any
    factor: Any
    diagonal: nn.Parameter | None

    def deviations(self, parameters: Parameters) -> Tensor:
        """√diag(W Wᵀ + diag(v)), (..., P)."""
        diagonal = 0 if self.diagonal is None else parameters[self.diagonal]
        return (self.factor.data.square().sum(-1) + diagonal).sqrt()


def learned_weights(model: nn.Module, parameters: Parameters, outputs: int) -> list[Weights]:
    """The weights of each ``IndexKernel`` and ``Mixing`` that are learned and have a row for each output."""
    found = []
    for part in model.modules():
        if isinstance(part, IndexKernel):
            found.append(Weights(part, part._parameters.get("covar_factor"), part.raw_var))
        elif isinstance(part, Mixing):
            held = dict(part.named_parameters())  # `torch.nn.utils.parametrize` moves the weight.
            found.append(Weights(part, held.get("parametrizations.weight.original", part.weight), None))
    return [each for each in found if each.factor in parameters and each.factor.shape[-2:-1] == (outputs,)]


def set_principal_components(weights: list[Weights], parameters: Parameters, correlations: Tensor) -> None:
    """Give the columns of the factors, one after another, the principal components of the outputs' correlations."""
    shares, directions = torch.linalg.eigh(correlations)
    loadings, first = (directions * shares.clamp_min(0.05).sqrt()).flip(-1), 0
    loadings = loadings * loadings[:1].sign().add(0.5).sign()  # The signs from `eigh` are arbitrary.
    for _, factor, diagonal in weights:
        outputs, latents = factor.shape[-2:]
        columns = loadings[:, (first + torch.arange(latents, device=factor.device)) % outputs]
        # Equal columns, or a column of zeros, would be a saddle point.
        factor.data.copy_(columns + 0.05 * generic_vector(columns.numel(), columns).view(columns.shape))
        if diagonal is not None:
            parameters[diagonal] = (1 - columns.square().sum(-1)).clamp_min(0.1) / len(weights)
        first += latents


def output_variances(weights: list[Weights], parameters: Parameters) -> Tensor:
    """Each output's variance under all the weights together, (..., P), with 1 in place of 0."""
    return positive_or(torch.as_tensor(sum(each.deviations(parameters).square() for each in weights)), 1.0)


def scale_outputs(weights: list[Weights], parameters: Parameters, ratios: Tensor) -> None:
    """Multiply each output's variance by these ratios, (..., P)."""
    for _, factor, diagonal in weights:
        shared = mean_to(ratios.log(), factor.shape[:-1]).exp()
        factor.data.mul_(shared.sqrt().unsqueeze(-1))
        if diagonal is not None:
            parameters[diagonal] = parameters[diagonal] * shared


def mean_to(values: Tensor, shape: tuple[int, ...]) -> Tensor:
    """``values`` reduced to ``shape`` by averaging over the dimensions along which that shape would broadcast."""
    values = values.expand(torch.broadcast_shapes(values.shape, shape))
    return values.sum_to_size(shape) * (torch.Size(shape).numel() / values.numel())
