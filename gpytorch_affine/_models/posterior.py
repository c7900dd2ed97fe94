"""A ready model's posterior: its prior's mean and trend, joined to what conditioning says of the kernel's part."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import replace
from itertools import groupby
from typing import Generic, NamedTuple, TypeVar

import torch
from gpytorch.means import Mean
from torch import Tensor, nn

from .._inference.mixture import mixture_moments
from .._inference.posterior import Conditioned, MeanAndCovariance, Posterior, agree
from .._inference.refinement import Level
from .._matrices.algebra import compose
from .._matrices.base import multiply, times_vector
from .._matrices.sparse import Sparse
from .._priors.mean import AffineMean
from .._priors.mixing import Mixing, each_base
from .._priors.outputs import OutputSelection, embedding
from .._priors.terms import CovarianceTerm, Prior, count_latents, each_mean
from .._support.modules import holds_user_code
from ..maps._functionals import Functionals

Known = TypeVar("Known", bound=Conditioned)

_LEAST_SMOOTH = 0.1  # The weight of the members that must have a derivative for it to be answered.


class ModelPosterior(NamedTuple, Generic[Known]):
    """A prior, and a ``Conditioned`` of its terms: a ``Posterior`` in an exact model, and otherwise an ``Inducing``."""

    prior: Prior
    conditioned: Known

    def at(self, query: Functionals) -> MeanAndCovariance:
        return self.conditioned.at(query, self.prior.mean_of(query), self.prior.basis_of(query))

    @torch.no_grad()
    def is_current(self) -> bool:
        """Whether any code of the user's in the prior still gives what it gave for the conditioned rows."""
        prior, known = self
        if isinstance(known, Posterior):  # Inducing values are whitened, so they do not depend on the mean.
            if holds_user_code(prior.mean) and not agree(known.mean, prior.mean_of(known.rows)):
                return False
            if callable(prior.trend) and not agree(known.basis, prior.basis_of(known.rows)):
                return False
        return known.is_current()

    @property
    def component_count(self) -> int:
        return count_latents(self.prior.terms) or len({term.summand for term in self.prior.terms})

    def of_components(self, query: Functionals) -> MeanAndCovariance:
        """The joint posterior of a sum's terms or a mixture's latents, interleaved."""
        level: Level
        parts, level = self.conditioned.cross_terms(query), 0
        mean, basis = self.prior.mean_of(query), self.prior.basis_of(query)
        if any(part.has_boxes for part in parts):  # The terms take the nodes of their sum, so that they add up to it.
            _, parts, level = self.conditioned.on_nodes(parts, mean, basis)
        if count := count_latents(self.prior.terms):
            parts, mean = self._latents(query, parts, count)
            basis = None if basis is None else basis.new_zeros(mean.shape[-1], basis.shape[-1])
            return self.conditioned.given(parts, level, mean, basis)
        if self.prior.outputs is not None and not query.names_outputs:
            raise ValueError("The terms of a multi-output sum need a query of one output; give its map `output=`.")
        summands = [list(own) for _, own in groupby(parts, lambda part: part.term.summand)]
        places = [embedding(len(query), len(summands), index, query.offset.device) for index in range(len(summands))]
        parts = [_placed(part, place) for place, own in zip(places, summands, strict=True) for part in own]
        basis = None if basis is None else multiply(places[0], basis)
        return self.conditioned.given(parts, level, times_vector(places[0], mean), basis)

    def _latents(
        self, query: Functionals, parts: list[CovarianceTerm], count: int
    ) -> tuple[list[CovarianceTerm], Tensor]:
        """The cross terms and the flat prior mean of the query applied to each latent."""
        if query.names_outputs:
            raise ValueError("Latent processes belong to no output; pass a query without `output=`.")
        units = torch.eye(count, dtype=torch.float64, device=query.offset.device)
        parts = [part._replace(left=OutputSelection(part.left.rows, units[:, part.term.latents])) for part in parts]
        mean = _latent_means(self.prior.mean, replace(query, offset=torch.zeros_like(query.offset)))
        return parts, (mean + query.offset.unsqueeze(-1)).expand(*mean.shape[:-1], count).flatten(-2)


class AveragedPosterior(NamedTuple):
    """The posteriors under several sets of hyperparameters, their weights, and ``averaged_likelihoods``.

    ``orders`` holds the order below which each member has derivatives, as far as the model knows.
    """

    weights: tuple[float, ...]
    members: list[ModelPosterior]
    likelihoods: dict[nn.Module, nn.Module]
    orders: list[float]

    def moments(self, of_member: Callable[[ModelPosterior], MeanAndCovariance]) -> MeanAndCovariance:
        """The mixture's, from those of each member."""
        return mixture_moments(self.weights, list(map(of_member, self.members)))

    def at(
        self, queries: Iterable[Functionals], of_member: Callable[..., MeanAndCovariance] = ModelPosterior.at
    ) -> MeanAndCovariance:
        """The posterior of a query, given as each member has it.

        To ask for a derivative is to say that f has one, so members that are too rough are left out, unless the data
        favour them. Their kernel then raises.
        """
        members = list(zip(self.weights, self.members, queries, strict=False))
        smooth = [each for each, nu in zip(members, self.orders, strict=True) if nu > each[2].highest_order]
        weights, posteriors, rows = zip(
            *(smooth if sum(each[0] for each in smooth) > _LEAST_SMOOTH else members), strict=True
        )
        return mixture_moments([each / sum(weights) for each in weights], list(map(of_member, posteriors, rows)))


def _placed(part: CovarianceTerm, place: Sparse) -> CovarianceTerm:
    outer = place if part.left.outer is None else compose(place, part.left.outer)
    return part._replace(left=part.left._replace(outer=outer))


def _latent_means(mean: Mean, rows: Functionals) -> Tensor:
    """The (R, Q) or (R, 1) prior means of the latents: zero, unless the mean is mixed too."""
    if not isinstance(mean, AffineMean):
        return rows.offset.unsqueeze(-1)
    if isinstance(mean.transform, Mixing):
        return each_mean(each_base(mean.base_mean), rows)
    return _latent_means(mean.base_mean, replace(mean.transform.pull_back(rows), offset=rows.offset))
