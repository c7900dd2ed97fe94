"""A prior conditioned on data: queries, components and draws."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import torch
from gpytorch.kernels import AdditiveKernel, Kernel, ScaleKernel
from gpytorch.means import Mean
from torch import Tensor

from .._matrices.algebra import compose
from .._matrices.base import multiply, times_vector
from .._modules import stock_forward
from .._operators.covariance import Covariance, Sum
from .._operators.observations import Observations, Trend
from .._priors.draws import JointDraws
from .._priors.kernel import AffineKernel
from .._priors.mean import AffineMean
from .._priors.mixing import Mixing, each_base
from .._priors.moments import (
    Component,
    components,
    each_mean,
    kernel_outputs,
    mean_outputs,
    mixed_mean,
    prior_covariance,
    prior_mean,
)
from .._priors.outputs import Reading, embedding
from .._rows import Rows
from .trend import TrendLike, trend_basis


class Prior(NamedTuple):
    mean: Mean
    kernel: Kernel
    trend: TrendLike | None

    def mean_of(self, rows: Rows) -> Tensor:
        outputs = kernel_outputs(self.kernel)
        if outputs is None or mean_outputs(self.mean) is not None:
            return prior_mean(self.mean, rows)
        return mixed_mean(rows, outputs, lambda plain: each_mean([self.mean] * outputs, plain))

    def basis_of(self, rows: Rows) -> Tensor | None:
        return None if self.trend is None else trend_basis(self.trend, rows, kernel_outputs(self.kernel))

    def covariance_of(self, rows: Rows) -> Covariance:
        covariance, basis = prior_covariance(self.kernel, rows, rows), self.basis_of(rows)
        return covariance if basis is None else Sum.of(covariance, Trend(basis))


class Posterior:
    def __init__(self, prior: Prior, rows: Rows, noise: Covariance, targets: Tensor) -> None:
        # A copy of the rows, so that no query is the same object and taken for a symmetric pair.
        self._prior, self._rows, self._noise = prior, replace(rows), noise
        marginal = Sum.of(prior.covariance_of(rows), noise)
        self.observations = Observations(marginal, targets.flatten(), prior.mean_of(rows)).solved()

    def at(self, query: Rows) -> tuple[Tensor, Covariance]:
        parts = list(components(self._prior.kernel, query, self._rows))
        return self._conditioned(parts, self._prior.mean_of(query), self._prior.basis_of(query))

    def of_components(self, query: Rows) -> tuple[Tensor, Covariance, int]:
        """The joint posterior of a sum's terms or a mixture's latents, interleaved, and how many there are."""
        terms = list(_terms(self._prior.kernel, query, self._rows))
        if len(terms) == 1 and all(part.latents for part in terms[0]):
            return self._of_latents(query, terms[0])
        if kernel_outputs(self._prior.kernel) is not None and not query.names_outputs:
            raise ValueError("The terms of a multi-output sum need a query of one output; give its map `output=`.")
        places = [embedding(len(query), len(terms), index, query.offset.device) for index in range(len(terms))]
        parts = [
            part._replace(
                left=part.left._replace(outer=place if part.left.outer is None else compose(place, part.left.outer))
            )
            for place, term in zip(places, terms, strict=True)
            for part in term
        ]
        mean, basis = times_vector(places[0], self._prior.mean_of(query)), self._prior.basis_of(query)
        return *self._conditioned(parts, mean, None if basis is None else multiply(places[0], basis)), len(terms)

    def _of_latents(self, query: Rows, parts: list[Component]) -> tuple[Tensor, Covariance, int]:
        if query.names_outputs:
            raise ValueError("Latent processes belong to no output; pass a query without `output=`.")
        count = 1 + max(max(part.latents) for part in parts)
        units = torch.eye(count, dtype=torch.float64, device=query.offset.device)
        parts = [part._replace(left=Reading(part.left.rows, units[:, part.latents])) for part in parts]
        mean = _latent_means(self._prior.mean, replace(query, offset=torch.zeros_like(query.offset)))
        mean = (mean + query.offset.unsqueeze(-1)).expand(*mean.shape[:-1], count).flatten(-2)
        basis = self._prior.basis_of(query)
        return *self._conditioned(
            parts, mean, None if basis is None else basis.new_zeros(mean.shape[-1], basis.shape[-1])
        ), count

    def _conditioned(self, parts: list[Component], mean: Tensor, basis: Tensor | None) -> tuple[Tensor, Covariance]:
        cross = Sum.of(*(part.covariance() for part in parts))
        prior = Sum.of(*(part._replace(right=part.left).covariance() for part in parts))
        return self.observations.posterior(mean, prior, cross, JointDraws(parts, self._noise), basis)


def _terms(kernel: Kernel, left: Rows, right: Rows, selected: bool = False) -> Iterator[list[Component]]:
    """The components of each term of the outermost sum."""
    forward = stock_forward(kernel)
    pointwise = isinstance(kernel, AffineKernel) and not isinstance(kernel.transform, Mixing)
    if forward not in (ScaleKernel.forward, AdditiveKernel.forward) and not pointwise:
        yield list(components(kernel, left, right, selected=selected))
        return
    if kernel.active_dims is not None and not selected:
        left, right = (rows.on_dimensions(kernel.active_dims) for rows in (left, right))
    if pointwise:
        yield from _terms(kernel.base_kernel, kernel.transform.pull_back(left), kernel.transform.pull_back(right))
    elif forward is AdditiveKernel.forward:
        yield from (list(components(term, left, right)) for term in kernel.kernels)
    else:
        for term in _terms(kernel.base_kernel, left, right, selected=True):
            yield [part._replace(scales=(*part.scales, kernel)) for part in term]


def _latent_means(mean: Mean, rows: Rows) -> Tensor:
    """The (R, Q) or (R, 1) prior means of the latents: zero, unless the mean is mixed too."""
    if not isinstance(mean, AffineMean):
        return rows.offset.unsqueeze(-1)
    if isinstance(mean.transform, Mixing):
        return each_mean(each_base(mean.base_mean), rows)
    return _latent_means(mean.base_mean, replace(mean.transform.pull_back(rows), offset=rows.offset))
