"""Fitting a model of A exp f over the exact routes: its hyperparameters and its linearisation are improved in turn."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import cache, partial
from itertools import pairwise
from typing import cast

import torch
from torch import Tensor

from .._covariances.algebra import Diagonal
from .._covariances.base import Covariance
from .._models.ensemble import set_values, values_in
from .._models.linearised import SMALL_MOVE, Data, Linearisation, Linearised, converged
from .._models.log_link import LogLinkModel
from .._models.posterior import ModelPosterior
from .._priors.terms import covariance_terms
from .._support.progress import Progress
from ..maps._functionals import Functionals
from ..maps._grid import Grid
from .amplitudes import Noise
from .coordinates import Coordinates, Group
from .descent import descend
from .fine_scale import FineScale
from .finishing import finish
from .hidden_detail import MOST_WITHIN, add_hidden_detail, variance_within
from .modes import Evidence, Hyperposterior, begin_with_plain_form, learns_form
from .objective import Objective
from .problem import Problem
from .samples import Sample, samples_of
from .search import FEW_ROWS, search
from .starts import Starts
from .uncertainty import settle

_MOST_ROUNDS = 30
_SMALL_GAIN, _SAME_PEAK = 0.05, 0.25  # In nats, from descents after linearising again.
_ROUGH_MOVE = 0.2  # In posterior standard deviations, while the kernel's form is still to be chosen.
_LONGEST = 0.3  # In domains. With small counts, longer lengthscales would take most of the weight.


class _LinearSample(Sample):
    """The rows of a sample, as a linearisation has them."""

    def __init__(self, sample: Sample, data: Data, about: Linearisation, rows: Functionals) -> None:
        self._model, self._places, self._data, self._about = sample._model, sample._places, data, about
        self.targets = about.targets(data)[self._places]
        has_grid = any(isinstance(part.support, Grid) for part in sample.rows().parts)
        self.rows = cache(lambda: rows.select(self._places).trimmed(grids=not has_grid))

    def _noise(self) -> Covariance:
        data = cast(LogLinkModel, self._model)._with_own_noise(self._data)
        return Diagonal(torch.add(*self._about.noise(data))[self._places])


class LinearisedFit:
    """The search of an exact model, on rows that are held linear between one descent and the next."""

    def __init__(self, model: LogLinkModel, bar: Progress) -> None:
        self._model, self.is_settled = model, True
        with torch.no_grad():
            self._data = model._data()
            self._about = model._first_linearisation(self._data)
            self._rows = self._about.rows(self._data)
        count, self._learned = len(self._rows), [each for each in model.parameters() if each.requires_grad]
        self._objective = Objective(
            lambda: (self._penalty() - self._log_likelihood()) / count, self._learned, count, bar
        )
        self._fine: FineScale | None = None
        self._linear_samples: dict[Sample, _LinearSample] = {}

    def _log_likelihood(self) -> Tensor:
        return self._model._log_likelihood(self._data, self._about, self._rows)

    def _sampled_loss(self, sample: Sample) -> Tensor:
        if sample not in self._linear_samples:
            self._linear_samples[sample] = _LinearSample(sample, self._data, self._about, self._rows)
        log_density = self._linear_samples[sample].log_likelihood() + self._model._log_prior()
        return (self._penalty() - log_density) / sample.count

    def _samples(self, starts: Callable[[], Starts]) -> list[Objective]:
        """The losses of ever more rows, if that of all is costly. Rows that change with the parameters have none."""
        if self._data.boxes or self._model.observed.definition is not None:
            return []
        starts()
        samples = samples_of(self._problem(), starts)
        return [self._objective.beside(partial(self._sampled_loss, each), each.count) for each in samples]

    def _penalty(self) -> Tensor | float:
        """What the default kernel's priors lack here: its variance within a row stays where linearising holds."""
        if (fine := self._fine) is None:
            return 0.0
        kernel = self._model.covar_module
        parts = (kernel.outputscale, kernel.base_kernel), (kernel.fine_variance, kernel.fine_kernel)
        return (sum(variance_within(*part, fine.size / 3) for part in parts) / MOST_WITHIN) ** 4

    def run(self, max_steps: int, uncertainty: bool) -> tuple[bool, float, int]:
        """Whether the fit converged, the approximate log likelihood, and the number of evaluations."""
        if self._learned and self._data.targets.isfinite().any():
            is_done = self._learn(max_steps, uncertainty)
        else:
            is_done = True
            self._linearise()
        with torch.no_grad():
            return is_done and self.is_settled, float(self._log_likelihood()), self._objective.evaluations

    def _learn(self, max_steps: int, uncertainty: bool) -> bool:
        model, objective, starts = self._model, self._objective, cache(self._starts)
        levels = [*self._samples(starts), objective]
        if has_forms := learns_form(model):
            begin_with_plain_form(model, levels[0])
            self._fine = cast(FineScale | None, FineScale.of(model, starts()))
        with levels[0].keeping_the_best():
            search(levels[0], self._learned, starts, max_steps, cheap=objective.count <= FEW_ROWS and not has_forms)
        starts().longest = _LONGEST
        evidence = Evidence(objective, starts(), self._conditioned, has_forms, samples=levels[:-1])
        if has_forms:
            return self._learn_form(evidence, max_steps, uncertainty)
        for sample, level in pairwise(levels[:-1]):
            finish(level, sample, Coordinates(starts().groups()), max_steps)
        is_done, _ = self._alternate(levels, starts().groups, max_steps)
        if uncertainty:
            settle(model, evidence, max_steps, uncertainty)
        return is_done

    def _learn_form(self, evidence: Evidence, max_steps: int, uncertainty: bool) -> bool:
        """Settle the default kernel, and do so again if linearising about the result moves its peak."""
        model, fine = self._model, self._fine
        usual = model._usual_detail if fine is not None and fine.axes > 1 else math.inf
        evidence = evidence._replace(usual_detail=usual, spreads_every_peak=False)
        self._linearise(_ROUGH_MOVE)
        settle(model, evidence, max_steps, uncertainty)
        settled, posterior = values_in(model), Hyperposterior(model, evidence, set(self._learned))
        try:
            is_done, gain = self._alternate(posterior.levels, posterior.groups, max_steps)
        finally:
            model.covar_module.raw_fine_variance.requires_grad_(False)
        # The more rows there are beyond a sample, the less a nat moves the predictions.
        if gain < _SAME_PEAK * posterior.objective.count / posterior.levels[0].count:
            set_values(model, settled)
        else:
            settle(model, evidence, max_steps, uncertainty)
        if uncertainty and fine is not None:
            loss = self._objective.beside(lambda: -self._log_likelihood(), 1).without_gradients
            add_hidden_detail(model, fine, self._conditioned().conditioned, loss)
        return is_done

    def _alternate(
        self, levels: list[Objective], groups: Callable[[], list[Group]], max_steps: int
    ) -> tuple[bool, float]:
        """Linearise and descend in turn, until a descent gains little. Return (converged, all descents' gain)."""
        (*samples, objective), total = levels, 0.0
        for _ in range(_MOST_ROUNDS):
            self._linearise()
            with objective.keeping_the_best():
                before = objective.anew()
                if samples:
                    is_done = finish(objective, samples[-1], Coordinates(groups()), max_steps)
                else:
                    _, is_done = descend(objective, Coordinates(groups()), before, max_steps, (0.0, 0.0))
            total += (gain := (before - objective.lowest) * objective.count)
            if gain < _SMALL_GAIN:
                return is_done, total
        return False, total

    @torch.no_grad()
    def _linearise(self, small_move: float = SMALL_MOVE) -> None:
        model = self._model
        if self._data.boxes:  # Their nodes follow the kernel.
            self._data = model._data()
            self._about = model._first_linearisation(self._data)
        self._data = model._with_gradients(self._data)
        prior = model._frozen_prior(self._rows)
        known, self.is_settled = converged(prior, self._data, self._about, small_move=small_move)
        self._about, self._rows, self._linear_samples = known.about, known.rows, {}

    def _conditioned(self) -> ModelPosterior:
        prior, data = self._model._frozen_prior(self._rows), self._model._with_own_noise(self._data)
        return ModelPosterior(prior, Linearised(prior, data, self._about, self._rows))

    @torch.no_grad()
    def _problem(self) -> Problem:
        """That of the first linearisation, in which each row's value is about the logarithm of its target."""
        model, data, about, rows = self._model, self._data, self._about, self._rows
        parts = covariance_terms(model._terms(), rows, rows)
        targets = about.log_levels.where(data.targets.isfinite(), torch.nan)

        def noise() -> Tensor:
            return torch.add(*about.noise(model._with_own_noise(data)))

        return Problem(model, lambda: model._prior_of(rows), parts, targets, noise)

    @torch.no_grad()
    def _starts(self) -> Starts:
        model, about, problem = self._model, self._about, self._problem()
        starts, targets = Starts(problem, self._learned), problem.targets
        # A noise in the data's units adds to each logarithm in inverse proportion to the square of its level.
        levels, zeros = about.log_levels.exp(), torch.zeros_like(targets)
        weights = torch.add(*model._noise(zeros + 1, levels, zeros)) - torch.add(*model._noise(zeros, levels, zeros))
        starts.noises = [_reweighted(each, weights, targets.isfinite()) for each in starts.noises]
        return starts


def _reweighted(noise: Noise, weights: Tensor, present: Tensor) -> Noise:
    """A noise that adds to each value in proportion to its weight. Its scale follows their geometric mean."""
    masks = noise.masks * present
    usual = (masks @ weights.log() / masks.sum(-1).clamp_min(1)).exp()
    return Noise(noise.parameter, noise.masks * weights, noise.variance / usual)
