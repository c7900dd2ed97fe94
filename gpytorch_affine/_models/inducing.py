"""Inducing points on f: where they start, and the posterior that a distribution of their values gives."""

from __future__ import annotations

from functools import partial
from numbers import Integral
from typing import Any

import torch
from linear_operator.utils.cholesky import psd_safe_cholesky
from torch import Tensor

from .._covariances.algebra import Diagonal
from .._inference.covariance import JointDraws as Draws
from .._inference.posterior import Conditioned, MeanAndCovariance
from .._inference.refinement import Level
from .._inference.variational import Whitened, jittered_factor
from .._matrices.algebra import compacted
from .._matrices.sparse import Sparse
from .._priors.draws import JointDraws
from .._priors.terms import CovarianceTerm, Prior, count_latents, total_covariance
from .._support import memory
from .._support.autograd import outside_inference_mode
from .._support.cholesky import pivoted_cholesky, whiten
from ..maps._functionals import Functionals, points_of
from ..maps._layout import Layout
from ..maps._map import as_support
from .defaults import extent, positive_or
from .posterior import ModelPosterior

FIRST_POINTS = 256  # By default a model starts with this many, and `fit` adds those that the data need.
JITTER = 1e-9  # As a share of each inducing value's prior variance.
MATRICES_HELD = 32  # Each of the size of the inducing values' covariance.
_CANDIDATES_FOR_EACH, _CANDIDATES_FOR_EACH_ADDED = 32, 3
_LLOYD_STEPS = 5


class Inducing(Conditioned):
    """A prior's kernel, given a Gaussian distribution of its inducing values u: f at some points, or any other rows.

    u holds each output of each row, or, if ``latent``, each latent of a mixture with no more of those. With
    ``factor`` L Lᵀ = Cov(u), ``belief`` is the mean and root of the whitened values L⁻¹ (u − E u). If u is of the first
    ``held`` terms of the kernel alone, the others keep their prior.
    """

    def __init__(
        self,
        prior: Prior,
        rows: Functionals,
        belief: tuple[Tensor, ...] = (),
        latent: bool = True,
        held: int | None = None,
    ) -> None:
        super().__init__(prior.terms, rows)
        latents, self._belief, self._held = count_latents(prior.terms), belief, held or len(prior.terms)
        fewer = latent and 0 < latents <= (prior.outputs or 0)
        self._units = torch.eye(latents, dtype=torch.float64, device=rows.offset.device) if fewer else None
        self.factor, self._jitter = self._factorised(self._parts)
        self._refined: dict[int, Whitened] = {}

    def _factorised(self, parts: list[CovarianceTerm]) -> tuple[Tensor, Tensor]:
        covariance = total_covariance(part._replace(left=part.right) for part in self._on_inducing(parts))
        what = f"A model with {covariance.shape[-1]:,} inducing values"
        memory.require(
            MATRICES_HELD, *covariance.shape, on=covariance.device, what=what, advice="Use fewer inducing points"
        )
        return jittered_factor(covariance.to_dense(), JITTER)

    def _on_inducing(self, parts: list[CovarianceTerm]) -> list[CovarianceTerm]:
        """The terms of a covariance with u, from those of one with its rows."""
        if self._units is None:
            return parts[: self._held]
        return [part._replace(right=part.right._replace(weights=self._units[:, part.term.latents])) for part in parts]

    def features(self, query: Functionals) -> Tensor:
        """Φ, the covariance of the query with the whitened inducing values."""
        cross = total_covariance(self._on_inducing(self.cross_terms(query)))
        return whiten(self.factor, cross.to_dense().mT).mT

    def belief_for(self, other: Inducing) -> tuple[Tensor, Tensor]:
        """The posterior of other inducing values under the same prior, as their ``belief``."""
        (mean, root), features = self._belief, self.features(other.rows)
        shared = whiten(other.factor, features)
        covariance = (shared @ root) @ (shared @ root).mT - shared @ shared.mT
        return shared @ mean, psd_safe_cholesky(covariance + torch.diag(torch.ones_like(covariance[0])))

    @outside_inference_mode
    def _at_level(self, level: Level) -> Whitened:
        """q(u) with any boxes or regions of its rows on other nodes."""
        first = Whitened(self.factor, *self._belief)
        with torch.set_grad_enabled(self.factor.requires_grad or first.mean.requires_grad):
            if not isinstance(level, int):
                return first.under(self._factorised(level)[0])
            if level and level not in self._refined:
                self._refined[level] = first.under(self._factorised([each.on_nodes(level) for each in self._parts])[0])
        return self._refined.get(level, first)

    def given(self, parts: list[CovarianceTerm], level: Level, mean: Tensor, basis: Tensor | None) -> MeanAndCovariance:
        whitened, held = self._at_level(level), self._on_inducing(parts)
        prior = total_covariance(part._replace(right=part.left) for part in parts)
        draws: Draws = JointDraws(held, Diagonal(self._jitter))
        if others := parts[len(held) :]:
            draws = partial(_with_independent, draws, JointDraws(others, Diagonal(self._jitter)))
        return whitened.posterior(mean, prior, total_covariance(held), draws)


def _with_independent(draws: Draws, others: Draws, count: int) -> tuple[Tensor, Tensor]:
    query, inducing = draws(count)
    return query + others(count)[0], inducing


def inducing_points(inducing: Any, rows: Functionals, layout: Layout) -> Tensor:
    """The user's points, or that many spread evenly over the points that the rows read."""
    inducing = FIRST_POINTS if inducing is None else inducing
    if isinstance(inducing, Integral) and not isinstance(inducing, bool) and int(inducing) > 0:
        return _spread_over(rows, int(inducing))
    if isinstance(inducing, Integral | float):
        raise ValueError(f"inducing is {inducing!r}; expected a whole number of at least 1, points, or None.")
    points = points_of(as_support(inducing, layout)).detach()
    if points.shape[1:] != (rows.dimension,) or not len(points):
        raise ValueError(
            f"inducing has shape {tuple(points.shape)}; expected (M, {rows.dimension}), points with the coordinates "
            "of the observed ones, or a count."
        )
    return points.to(rows.offset.device)


@torch.no_grad()
def least_explained(posterior: ModelPosterior[Inducing], rows: Functionals, count: int) -> Tensor:
    """Up to ``count`` of the points that the rows read, each the one that the points before it explain least.

    That is a pivoted Cholesky factorisation of K − Φ Φᵀ on a sample, so the points are dense along the coordinates in
    which f varies fast. Points that are explained already are left out.
    """
    known = posterior.conditioned.rows.parts[0].points
    read = _shuffled_points(rows)[: _CANDIDATES_FOR_EACH * count]
    distinct, places = torch.cat([known, read]).unique(dim=0, return_inverse=True)
    order = torch.arange(len(places), device=places.device)
    first = order.new_empty(len(distinct)).scatter_reduce(0, places, order, "amin", include_self=False).sort().values
    candidates = read[first[first >= len(known)][: _CANDIDATES_FOR_EACH_ADDED * count] - len(known)]
    if not len(candidates):
        return candidates
    query = Functionals.at(candidates)
    prior, features = posterior.prior.covariance_of(query).to_dense(), posterior.conditioned.features(query)
    outputs = len(prior) // len(candidates)
    variances = positive_or(prior.diagonal().view(-1, outputs).nanmean(0), 1.0)
    residual = prior.addmm(features, features.mT, alpha=-1).nan_to_num_(0).view(-1, outputs, len(candidates), outputs)
    shares = (residual.diagonal(dim1=1, dim2=3) / variances).mean(-1)
    shares.diagonal().add_(JITTER)
    factor, order, kept = pivoted_cholesky(shares, torch.ones_like(shares[0]))
    return candidates[order[kept & (factor.diagonal().square() > 4 * JITTER)][:count]]


@torch.no_grad()
def reads_only(rows: Functionals, points: Tensor) -> bool:
    """Whether every point that the rows read is one of these."""
    read = _shuffled_points(rows)
    samples = read[: 2 * len(points)], read  # The first spares sorting very many.
    return all(len(torch.cat([points, each]).unique(dim=0)) == len(points.unique(dim=0)) for each in samples)


def _shuffled_points(rows: Functionals) -> Tensor:
    """The points that the rows read, in an order that is random and the same in every run."""
    read = [
        points_of(term.support)[compacted(term.matrix)[1] if isinstance(term.matrix, Sparse) else slice(None)]
        for term in rows.parts
    ]
    points, generator = torch.cat(read), torch.Generator().manual_seed(0)
    return points[torch.randperm(len(points), generator=generator, device="cpu").to(points.device)]


@torch.no_grad()
def _spread_over(rows: Functionals, count: int) -> Tensor:
    """Farthest points from a sample, then a few steps of k-means. If there are no more points than that, all."""
    points = _shuffled_points(rows)
    if not len(points):
        return points.new_zeros(1, rows.dimension)
    sample = points[: _CANDIDATES_FOR_EACH * count].unique(dim=0)
    if len(sample) <= count:
        return sample
    memory.require(len(sample), count, on=sample.device, what=f"Placing {count:,} inducing points", advice="Use fewer")
    origin, ranges = sample.amin(0).double(), extent(rows)
    scaled = ((sample - origin) / ranges).round(decimals=6)  # So that ties break alike in any units.
    centres, distances = scaled.new_empty(count, rows.dimension), torch.full_like(scaled[:, 0], torch.inf)
    for index in range(count):
        centres[index] = scaled[distances.argmax()]
        distances = torch.minimum(distances, (scaled - centres[index]).square().sum(-1))
    for _ in range(_LLOYD_STEPS):
        nearest = torch.cdist(scaled, centres).argmin(-1).unsqueeze(-1).expand_as(scaled)
        centres = centres.scatter_reduce(0, nearest, scaled, "mean", include_self=False)
    return origin + centres * ranges
