"""A likelihood for a variational model's hyperparameters that no inducing point enters."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from .._gpytorch.variational import divergence
from .._inference.variational import Whitened, jittered_factor
from .._models.defaults import extent
from .._models.induced import InducedModel
from .._models.inducing import JITTER, Inducing
from .._models.likelihood import noise_of
from .._models.posterior import ModelPosterior
from .._priors.terms import Prior
from .._support import parallel
from .._support.cholesky import whiten
from ..maps._functionals import Functionals
from .inputs import row_centres
from .natural import TOLERANCE, WhitenedGaussian, natural_ascent
from .samples import rows_at

# Up to the first many values are one block. Both limits are halved if the likelihood is not Gaussian.
_ALL_VALUES, _BLOCK_VALUES, _FEWEST_ROWS = 768, 256, 16
_ALL_SECONDS, _BLOCK_SECONDS = 0.5, 0.02  # For forming a block's covariance.
_FEWEST_BLOCKS, _MOST_BLOCKS, _PARAMETERS_FOR_A_BLOCK = 8, 64, 8


class BlockLikelihood:
    """Σ log p(y_B) over some blocks B of rows: a composite likelihood, which is the exact one if the rows are few.

    Too few inducing points bias the bound towards smooth fields and large noise. Each block is instead taken with its
    full prior covariance, so the sum has no such bias. If the likelihood is not Gaussian, a block's term is its
    variational bound with the rows themselves as inducing values.

    Args:
        model: Whose likelihood it is.
        order: The positions of the rows that have targets, in random order.
        parameters: How many numbers are to be learned from it.
    """

    def __init__(self, model: InducedModel, order: Tensor, parameters: int) -> None:
        self._model = model
        self._blocks = [block.sort().values for block in _blocks_of(model, order, parameters)]
        self._rows = [_linear_rows(model, block) for block in self._blocks]
        self._beliefs: dict[int, tuple[Whitened, Tensor]] = {}  # The last q of each block, and its prior mean.
        self.rows, self.count = torch.cat(self._blocks).unique(), sum(map(len, self._blocks))
        self.is_partial = len(self._blocks[0]) < len(order)

    def loss(self) -> Tensor:
        """The negative sum, with the priors' log densities, divided by ``count``."""
        with parallel.alone():
            terms = torch.stack([self._term(index) for index in range(len(self._blocks))])
        return -(terms.sum() + self._model._log_prior()) / self.count

    def conditioned(self) -> ModelPosterior:
        """The posterior of f given the first block."""
        prior, rows, level, covariance = self._prior_of(0)
        self._optimal_bound(0, level, covariance)
        return ModelPosterior(prior, Inducing(prior, rows, self._beliefs[0][0][1:], latent=False))

    def _prior_of(self, index: int) -> tuple[Prior, Functionals, Tensor, Tensor]:
        """The prior, a block's rows, and their mean and covariance."""
        prior, rows = self._model._prior(), self._rows[index]()
        return prior, rows, prior.mean_of(rows), prior.covariance_of(rows).to_dense()

    def _term(self, index: int) -> Tensor:
        model, positions, (_, _, level, covariance) = self._model, self._blocks[index], self._prior_of(index)
        if not model._has_closed_form:
            return self._optimal_bound(index, level, covariance)
        targets = model.train_targets
        noise = noise_of(model.likelihood, targets.shape).diagonal().view(targets.shape)[positions].flatten()
        return _gaussian_log_density(targets[positions].flatten() - level, covariance + noise.diag())

    def _optimal_bound(self, index: int, level: Tensor, covariance: Tensor) -> Tensor:
        positions = self._blocks[index]
        bound = _RowBound(self._model, positions, level, jittered_factor(covariance, JITTER)[0])
        factor, level, start = bound.factor.detach(), level.detach(), WhitenedGaussian.standard(level.detach())
        if index in self._beliefs:  # What the data say of the rows changes far less than their whitened values do.
            last, last_level = self._beliefs[index]
            start = WhitenedGaussian(*last.under(factor, level - last_level)[1:])
        best, _ = natural_ascent(bound, start, TOLERANCE * len(positions))
        self._beliefs[index] = Whitened(factor, *best), level
        return bound.value(*best)


def _linear_rows(model: InducedModel, positions: Tensor) -> Callable[[], Functionals]:
    return rows_at(model, positions) if model._is_linear else partial(model._linear_rows, None, positions)


class _RowBound(NamedTuple):
    """The bound for rows g = level + factor v, with v ~ N(mean, root rootᵀ). Its methods are those of ``Bound``."""

    model: InducedModel
    positions: Tensor
    level: Tensor
    factor: Tensor

    def value(self, mean: Tensor, root: Tensor) -> Tensor:
        return self._expectation(*self._moments(mean, root)) - divergence(mean, root)

    @torch.no_grad()
    def slopes(self, mean: Tensor, root: Tensor) -> list[Tensor]:
        moments = [each.requires_grad_() for each in self._moments(mean, root)]
        with torch.enable_grad():
            total = self._expectation(*moments)
        by_mean, by_variance = torch.autograd.grad(total, moments)
        return [total - divergence(mean, root), by_mean @ self.factor, self.factor.mT * by_variance @ self.factor]

    def _moments(self, mean: Tensor, root: Tensor) -> tuple[Tensor, Tensor]:
        return self.level + self.factor @ mean, (self.factor @ root).square().sum(-1)

    def _expectation(self, means: Tensor, variances: Tensor) -> Tensor:
        return self.model._expected_log_likelihoods(self.positions, means, variances).sum()


def _gaussian_log_density(residuals: Tensor, covariance: Tensor) -> Tensor:
    """That of the residuals that are not NaN, with the jitter that inducing values have."""
    if not (present := ~residuals.isnan()).all():
        residuals, covariance = residuals[present], covariance[present][:, present]
    factor = jittered_factor(covariance, JITTER)[0]
    squares = whiten(factor, residuals.unsqueeze(-1)).square().sum()
    return -(squares + len(residuals) * math.log(2 * math.pi)) / 2 - factor.diagonal().log().sum()


@torch.no_grad()
def _blocks_of(model: InducedModel, order: Tensor, parameters: int) -> list[Tensor]:
    """Half are the neighbours of a row. The others are samples of wider neighbourhoods, up to the whole domain."""

    def seconds(positions: Tensor) -> float:
        return model._prior().covariance_of(model._batch(positions.sort().values)).own_cost.dense

    weight = model.train_targets.shape[1:].numel() * (1 if model._has_closed_form else 2)
    if len(order) * weight <= _ALL_VALUES and seconds(order) <= _ALL_SECONDS:
        return [order]
    size = min(len(order), max(_FEWEST_ROWS, _BLOCK_VALUES // weight))
    while size >= 2 * _FEWEST_ROWS and seconds(order[:size]) > _BLOCK_SECONDS:
        size //= 2
    wanted = min(_MOST_BLOCKS, max(_FEWEST_BLOCKS, parameters // _PARAMETERS_FOR_A_BLOCK))
    count = min(wanted, math.ceil(len(order) / size))
    rows = model._rows(model.observed)
    centres = row_centres(rows)[order] / extent(rows)
    blocks, unused = [], torch.ones_like(order, dtype=torch.bool)
    for index in range(count):
        reach = round(size * (len(order) / size) ** max(0.0, 2 * (index + 1) / count - 1))
        distances = (centres - centres[unused.byte().argmax()]).norm(dim=-1)
        nearest = distances.round(decimals=9).argsort(stable=True)  # So that ties break alike in any units.
        chosen = nearest[:reach].sort().values[:size]
        unused[chosen] = False
        blocks.append(order[chosen])
    return blocks
