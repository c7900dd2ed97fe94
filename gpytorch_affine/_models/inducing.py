"""Inducing points on f: where they start, and the posterior that a distribution of their values gives."""

from __future__ import annotations

from numbers import Integral
from typing import Any

import torch
from torch import Tensor

from .._covariances.algebra import Diagonal
from .._inference.posterior import Conditioned, MeanAndCovariance
from .._inference.variational import Whitened, jittered_factor, whiten
from .._matrices.algebra import compacted
from .._matrices.sparse import Sparse
from .._priors.draws import JointDraws
from .._priors.terms import CovarianceTerm, Prior, count_latents, query_covariances, total_covariance
from .._support import memory
from ..maps._functionals import Functionals, points_of
from ..maps._layout import Layout
from ..maps._map import as_support
from .defaults import extent

_JITTER = 1e-9  # As a share of each inducing value's prior variance.
_CANDIDATES_FOR_EACH = 32
_LLOYD_STEPS = 5


class Inducing(Conditioned):
    """A prior's kernel, given a Gaussian distribution of its inducing values u = f(Z).

    u holds each output at each point, or each latent of a mixture that has no more latents than outputs. With
    ``factor`` L Lᵀ = Cov(u), ``belief`` is the mean and root of the whitened values L⁻¹ (u − E u).
    """

    def __init__(self, prior: Prior, rows: Functionals, belief: tuple[Tensor, ...] = ()) -> None:
        super().__init__(prior.terms, rows)
        latents, self._belief = count_latents(prior.terms), belief
        fewer = 0 < latents <= (prior.outputs or 0)
        self._units = torch.eye(latents, dtype=torch.float64, device=rows.offset.device) if fewer else None
        covariance = total_covariance(part._replace(left=part.right) for part in map(self._on_inducing, self._parts))
        what = f"A model with {covariance.shape[-1]:,} inducing values"
        memory.require(32, *covariance.shape, what=what, advice="Use fewer inducing points")
        self.factor, self._jitter = jittered_factor(covariance.to_dense(), _JITTER)

    def _on_inducing(self, part: CovarianceTerm) -> CovarianceTerm:
        if self._units is None:
            return part
        return part._replace(right=part.right._replace(weights=self._units[:, part.term.latents]))

    def features(self, query: Functionals) -> Tensor:
        """Φ, the covariance of the query with the whitened inducing values."""
        cross = total_covariance(map(self._on_inducing, self.cross_terms(query)))
        return whiten(self.factor, cross.to_dense().mT).mT

    def given(self, parts: list[CovarianceTerm], level: int, mean: Tensor, basis: Tensor | None) -> MeanAndCovariance:
        parts = list(map(self._on_inducing, parts))
        draws = JointDraws(parts, Diagonal(self._jitter))
        return Whitened(self.factor, *self._belief).posterior(mean, *query_covariances(parts), draws)


def inducing_points(inducing: Any, rows: Functionals, layout: Layout) -> Tensor:
    """The user's points, or that many spread evenly over the points that the rows read."""
    if isinstance(inducing, Integral) and not isinstance(inducing, bool) and int(inducing) > 0:
        return _spread_over(rows, int(inducing))
    if isinstance(inducing, Integral | float) or inducing is None:
        raise ValueError(f"inducing is {inducing!r}; expected a whole number of at least 1, or points.")
    points = points_of(as_support(inducing, layout)).detach()
    if points.shape[1:] != (rows.dimension,) or not len(points):
        raise ValueError(
            f"inducing has shape {tuple(points.shape)}; expected (M, {rows.dimension}), points with the coordinates "
            "of the observed ones, or a count."
        )
    return points.to(rows.offset.device)


@torch.no_grad()
def _spread_over(rows: Functionals, count: int) -> Tensor:
    """Farthest points from a sample, then a few steps of k-means. If there are no more points than that, all."""
    read = [
        points_of(term.support)[compacted(term.matrix)[1] if isinstance(term.matrix, Sparse) else slice(None)]
        for term in rows.parts
    ]
    points, generator = torch.cat(read), torch.Generator().manual_seed(0)
    if not len(points):
        return points.new_zeros(1, rows.dimension)
    order = torch.randperm(len(points), generator=generator, device="cpu").to(points.device)
    sample = points[order[: _CANDIDATES_FOR_EACH * count]].unique(dim=0)
    if len(sample) <= count:
        return sample
    memory.require(len(sample), count, what=f"Placing {count:,} inducing points", advice="Use fewer")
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
