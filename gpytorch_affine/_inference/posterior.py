"""A prior conditioned on data: queries, components and draws."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

import torch
from gpytorch.kernels import Kernel
from gpytorch.means import Mean
from torch import Tensor

from .._covariances.base import Covariance, Sum
from .._matrices.algebra import compose
from .._matrices.base import multiply, times_vector
from .._priors.draws import JointDraws
from .._priors.mean import AffineMean
from .._priors.mixing import Mixing, each_base
from .._priors.outputs import OutputSelection, embedding
from .._priors.terms import (
    CovarianceTerm,
    components,
    each_mean,
    kernel_outputs,
    mean_outputs,
    mixed_mean,
    prior_covariance,
    prior_mean,
    query_covariances,
    terms_of_sum,
)
from .._priors.trend import TrendLike, trend_basis
from ..maps._functionals import Functionals
from .levels import ObservationsByLevel
from .observations import Observations, Trend
from .refinement import Moments, with_true_integrals

MeanAndCovariance = tuple[Tensor, Covariance]


class Prior(NamedTuple):
    mean: Mean
    kernel: Kernel
    trend: TrendLike | None

    def mean_of(self, rows: Functionals) -> Tensor:
        outputs = kernel_outputs(self.kernel)
        if outputs is None or mean_outputs(self.mean) is not None:
            return prior_mean(self.mean, rows)
        if not rows.names_outputs:
            return prior_mean(self.mean, rows).repeat_interleave(outputs, -1)
        return mixed_mean(rows, outputs, lambda plain: each_mean([self.mean] * outputs, plain))

    def basis_of(self, rows: Functionals) -> Tensor | None:
        return None if self.trend is None else trend_basis(self.trend, rows, kernel_outputs(self.kernel))

    def covariance_of(self, rows: Functionals) -> Covariance:
        covariance, basis = prior_covariance(self.kernel, rows, rows), self.basis_of(rows)
        return covariance if basis is None else Sum.of(covariance, Trend(basis))


class Conditioned:
    """A prior, and some rows of it that something is known about. A subclass says what."""

    def __init__(self, prior: Prior, rows: Functionals) -> None:
        # A copy of the rows, so that no query is the same object and taken for a symmetric pair.
        self.prior, self.rows = prior, Functionals(rows.parts, rows.offset)

    def _conditioned(
        self, parts: list[CovarianceTerm], level: int, mean: Tensor, basis: Tensor | None
    ) -> MeanAndCovariance:
        """A query's posterior, from the components of its covariance with the rows, its mean and its trend's basis.

        Boxes have their nodes already, and ``level`` says how far those of the rows have been refined.
        """
        raise NotImplementedError

    def at(self, query: Functionals) -> MeanAndCovariance:
        return self._on_nodes(list(components(self.prior.kernel, query, self.rows)), query)[0]

    def _on_nodes(
        self, parts: list[CovarianceTerm], query: Functionals
    ) -> tuple[MeanAndCovariance, list[CovarianceTerm], int]:
        """The query's posterior, with the components and the level that gave it."""
        mean, basis = self.prior.mean_of(query), self.prior.basis_of(query)
        return with_true_integrals(
            parts,
            lambda parts, level: (self._conditioned(parts, level, mean, basis), parts, level),
            lambda result: Moments.of(result[0]),
        )

    def of_components(self, query: Functionals) -> tuple[Tensor, Covariance, int]:
        """The joint posterior of a sum's terms or a mixture's latents, interleaved, and how many there are."""
        parts, level = list(components(self.prior.kernel, query, self.rows)), 0
        if any(part.has_boxes for part in parts):  # The terms take the nodes of their sum, so that they add up to it.
            _, parts, level = self._on_nodes(parts, query)
        terms = terms_of_sum(parts)
        if count := count_latents(terms):
            return self._of_latents(query, terms[0], level, count)
        if kernel_outputs(self.prior.kernel) is not None and not query.names_outputs:
            raise ValueError("The terms of a multi-output sum need a query of one output; give its map `output=`.")
        places = [embedding(len(query), len(terms), index, query.offset.device) for index in range(len(terms))]
        parts = [
            part._replace(
                left=part.left._replace(outer=place if part.left.outer is None else compose(place, part.left.outer))
            )
            for place, term in zip(places, terms, strict=True)
            for part in term
        ]
        mean, basis = times_vector(places[0], self.prior.mean_of(query)), self.prior.basis_of(query)
        basis = None if basis is None else multiply(places[0], basis)
        return *self._conditioned(parts, level, mean, basis), len(terms)

    def _of_latents(
        self, query: Functionals, parts: list[CovarianceTerm], level: int, count: int
    ) -> tuple[Tensor, Covariance, int]:
        if query.names_outputs:
            raise ValueError("Latent processes belong to no output; pass a query without `output=`.")
        units = torch.eye(count, dtype=torch.float64, device=query.offset.device)
        parts = [part._replace(left=OutputSelection(part.left.rows, units[:, part.latents])) for part in parts]
        mean = _latent_means(self.prior.mean, replace(query, offset=torch.zeros_like(query.offset)))
        mean = (mean + query.offset.unsqueeze(-1)).expand(*mean.shape[:-1], count).flatten(-2)
        basis = self.prior.basis_of(query)
        return *self._conditioned(
            parts, level, mean, None if basis is None else basis.new_zeros(mean.shape[-1], basis.shape[-1])
        ), count


class Posterior(Conditioned):
    """Given noisy targets, flat. ``earlier`` may be the observations of their first rows."""

    def __init__(
        self, prior: Prior, rows: Functionals, noise: Covariance, targets: Tensor, earlier: Observations | None = None
    ) -> None:
        super().__init__(prior, rows)
        self._noise, basis, mean = noise, prior.basis_of(self.rows), prior.mean_of(self.rows)
        rest = noise if basis is None else Sum.of(Trend(basis), noise)
        parts = list(components(prior.kernel, self.rows, self.rows))
        marginal = Sum.of(*(part.covariance() for part in parts), rest)
        earlier = None if any(part.has_boxes for part in parts) else earlier  # New boxes move the nodes of the others.
        self.observations = Observations(marginal, targets, mean, earlier).solved()
        self._levels = ObservationsByLevel(self.observations, parts, rest, targets, mean)

    def _conditioned(
        self, parts: list[CovarianceTerm], level: int, mean: Tensor, basis: Tensor | None
    ) -> MeanAndCovariance:
        observations = self._levels.at(level)
        return observations.posterior(mean, *query_covariances(parts), JointDraws(parts, self._noise), basis)

    def leave_one_out(self) -> tuple[Tensor, Tensor]:
        return self._levels.read(Observations.leave_one_out, lambda result: Moments.independent(*result))

    def coefficients(self) -> MeanAndCovariance:
        return self._levels.read(Observations.coefficients, Moments.of)


def count_latents(terms: list[list[CovarianceTerm]]) -> int:
    """How many latent processes there are, if the kernel is one mixture; otherwise 0."""
    is_mixture = len(terms) == 1 and all(part.latents for part in terms[0])
    return 1 + max(max(part.latents) for part in terms[0]) if is_mixture else 0


def _latent_means(mean: Mean, rows: Functionals) -> Tensor:
    """The (R, Q) or (R, 1) prior means of the latents: zero, unless the mean is mixed too."""
    if not isinstance(mean, AffineMean):
        return rows.offset.unsqueeze(-1)
    if isinstance(mean.transform, Mixing):
        return each_mean(each_base(mean.base_mean), rows)
    return _latent_means(mean.base_mean, replace(mean.transform.pull_back(rows), offset=rows.offset))
