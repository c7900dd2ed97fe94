"""Posterior draws as functions, by Matheron's rule on a prior draw from Fourier features (Wilson et al., 2020)."""

from __future__ import annotations

from collections.abc import Iterable
from itertools import islice

import torch
from torch import Tensor

from .._inference.posterior import Posterior
from .._matrices.base import broadcast_batches
from .._priors.features import FourierFeatures
from .._support import random
from ..maps._functionals import Functionals
from .posterior import AveragedPosterior, ModelPosterior


class PosteriorPaths:
    """Fixed draws from an exact model's posterior. Each takes its hyperparameters from one member of the ensemble."""

    @torch.no_grad()
    def __init__(self, posterior: AveragedPosterior, sample_shape: torch.Size) -> None:
        known = posterior.members[0].conditioned
        batch_shape = broadcast_batches(known.targets.shape[:-1], known.observations.solver.operator.batch_shape)
        shape = torch.Size((*sample_shape, *[1] * len(batch_shape)))
        picks = torch.multinomial(known.mean.new_tensor(posterior.weights), shape.numel(), replacement=True)
        self._picks = picks.view(*shape, 1)
        self._paths = {number: _Paths(posterior.members[number], shape) for number in picks.unique().tolist()}

    def __call__(self, queries: Iterable[Functionals]) -> Tensor:
        """Their flat values at each member's query, whose batch broadcasts with the sample shape and the model's."""
        own = list(islice(queries, max(self._paths) + 1))
        values = [paths(own[number]) * (self._picks == number) for number, paths in self._paths.items()]
        return torch.stack(values).sum(0)


class _Paths:
    """g(query) + E[f(query) | targets − g(rows) − ε], for prior draws g with zero mean, and draws ε of the noise."""

    def __init__(self, member: ModelPosterior[Posterior], shape: torch.Size) -> None:
        prior, known = member
        self._terms, self._features = prior.terms, FourierFeatures(prior.terms)
        self._weights = random.normal((*shape, self._features.width), known.mean)
        noise = known.noise.draw(shape.numel()).movedim(-1, 0)
        noise = noise.reshape(*shape[: len(shape) - noise.dim() + 2], *noise.shape[1:])
        mean = known.mean + self._prior_draws(known.rows) + noise
        self._update = ModelPosterior(
            prior, Posterior(prior.terms, known.rows, known.noise, known.targets, mean, known.basis)
        )

    def _prior_draws(self, rows: Functionals) -> Tensor:
        return torch.einsum("...rf,...f->...r", self._features(self._terms, rows), self._weights)

    def __call__(self, query: Functionals) -> Tensor:
        return self._prior_draws(query) + self._update.at(query)[0]
