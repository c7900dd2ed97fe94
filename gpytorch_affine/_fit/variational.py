"""Maximising the evidence lower bound, with the inducing values' distribution q(u) kept at its optimum."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import cached_property
from typing import Any

import torch
from gpytorch.variational import CholeskyVariationalDistribution
from torch import Tensor, nn

from .._gpytorch.private import distribution_module
from .._models.bound import Bound
from .._models.defaults import extent
from .._models.ensemble import set_values, values_in
from .._models.expectations import data_sets, is_gaussian
from .._models.heavy_tails import has_heavy_tails
from .._models.induced import InducedModel
from .._models.inducing import FIRST_POINTS, reads_only
from .._models.likelihood import is_plain_gaussian, noise_of
from .._priors.terms import covariance_terms
from .._support import parallel
from .._support.progress import Progress
from .blocks import BlockLikelihood
from .coordinates import Coordinates, located_group, values_of
from .counterpart import Counterpart
from .descent import descend
from .fine_scale import hides_detail
from .growth import Growth, Shortfall
from .modes import Evidence, begin_with_plain_form, learns_form
from .natural import TOLERANCE, WhitenedGaussian, closed_form_optimum, natural_ascent
from .objective import Objective
from .parameters import restore, state_of
from .problem import Problem
from .search import FEW_ROWS, search
from .starts import Starts
from .uncertainty import add_detail, peaks_of_forms, settle

_POINTS_IN_A_BATCH = 6400
_BATCHES_TAKEN_WHOLE = 16
# Up to this many points are taken whole by default too, with each row counted as some more.
_POINTS_TAKEN_WHOLE, _POINTS_FOR_A_ROW = 250_000, 12
# In nats for each row. The search for inducing points ends when ten iterations gain less than this.
_SMALL_GAIN = 1e-3
_CLEAR_GAIN = 2.0  # In nats.
_MOST_AVERAGED_VALUES, _MOST_COUNTERPART_ROWS = 2048, 4096
_FEWEST_COUNTS = 8  # Fewer leave the log rate's variance so open that the rate would have no mean.
_LEARNING_RATE, _NATURAL_RATE = 0.01, 0.05


class VariationalFit:
    """L-BFGS-B finds the hyperparameters, and then the inducing points too, on all rows or on a sample of very many.

    Minibatches of all rows then refine what the sample gave. That needs ample inducing points. By default, where the
    first ones are not, the hyperparameters maximise a ``BlockLikelihood`` instead, and points are added to suit them.

    Attributes:
        has_too_few: Whether the fit ended with too few inducing points for the data.
    """

    def __init__(self, model: InducedModel, bar: Progress) -> None:
        self._model, self._bar, strategy = model, bar, model.variational_strategy
        self._points, distribution = strategy.inducing_points, distribution_module(strategy)
        learned = {parameter.requires_grad for parameter in distribution.parameters()}
        if type(distribution) is not CholeskyVariationalDistribution or len(learned) > 1:
            raise ValueError(
                "fit expected the model's own variational distribution, frozen wholly or not at all. To train another, "
                "step an optimiser on `model.elbo()`."
            )
        self._q = WhitenedGaussian(distribution.variational_mean, distribution.chol_variational_covar)
        self._learned = [parameter for parameter in model.parameters() if parameter.requires_grad]
        self._hyperparameters = [each for each in self._learned if each not in set(strategy.parameters())]
        self._learns_q, self._q_converged, self._evaluations = learned.pop(), True, 0
        self._generator = torch.Generator().manual_seed(0)  # The same rows on every rank, and in every run.
        importance = model._importance()
        self._rows, keys = importance.nonzero().squeeze(-1), importance / -self._uniform(len(importance)).log()
        self._order = keys.argsort(descending=True)[: len(self._rows)]  # The first few are a weighted sample.
        self._growth, self.has_too_few = Growth(model, self._order), False
        self._may_take_rows = self._has_detail = False

    def run(self, max_steps: int, batch_size: int | None, uncertainty: bool) -> tuple[bool, float, int]:
        """Whether the fit converged, the bound, and the number of evaluations."""
        model, strategy = self._model, self._model.variational_strategy
        if not self._learns_q:
            converged, bound = self._maximise_bound(max_steps, batch_size)
            return converged, bound, self._evaluations
        self._return_to_points()
        rows = model._batch(self._rows)
        is_exact = reads_only(rows, self._points) and not rows.has_boxes
        is_wide = not is_exact and model._is_linear and hides_detail(model, self._rows)
        self._may_take_rows = is_wide and strategy.is_automatic
        self._has_detail = is_wide and learns_form(model)
        if self._has_detail:
            model.covar_module.raw_fine_variance.fill_(-math.inf)
        has_rows = self._may_take_rows and self._growth.take_rows()
        if not is_exact and self._has_counterpart(has_rows, is_wide):
            converged, bound = self._follow_counterpart(max_steps, uncertainty)
        else:
            converged, bound = self._search(has_rows, is_exact, max_steps, batch_size)
            if self._hyperparameters and self._q_converged and not self.has_too_few:
                is_exact = is_exact or strategy.rows is not None
                converged, bound = self._settle(is_exact, max_steps, uncertainty) or (converged, bound)
                if self._has_detail and not is_exact and uncertainty:
                    evidence = self._evidence(chooses_form=True, allows_fine_scale=True)
                    add_detail(model, *peaks_of_forms(model, evidence, max_steps))
        return converged and self._q_converged and not self.has_too_few, bound, self._evaluations

    def _search(self, has_rows: bool, is_exact: bool, max_steps: int, batch_size: int | None) -> tuple[bool, float]:
        """Find the best hyperparameters, by the blocks or by the bound. Return (converged, bound)."""
        if has_rows:
            return self._search_on_rows(max_steps), self._optimal_bound()
        if self._model.variational_strategy.is_automatic and not is_exact:
            return self._fit_growing(max_steps, batch_size)
        converged, bound = self._maximise_bound(max_steps, batch_size)
        self.has_too_few = not is_exact and self._are_too_few(bound, max_steps)
        return converged, bound

    def _return_to_points(self) -> None:
        """Undo what an earlier fit made of the inducing values, since the data may have changed."""
        strategy = self._model.variational_strategy
        strategy.omit_fine_scale(False)
        if strategy.rows is not None:
            strategy.assign(self._points, *self._model._belief_at_points())

    def _has_counterpart(self, has_rows: bool, is_wide: bool) -> bool:
        """Whether an exact model would learn the kernel better than the blocks and the bound."""
        if not self._hyperparameters or not self._model.variational_strategy.is_automatic:
            return False
        if self._model._has_closed_form:
            return has_rows
        return bool(self._heavy_tailed) and (is_wide or self._blocks.is_partial)

    @property
    def _heavy_tailed(self) -> list[Any]:
        """The data sets' heavy-tailed likelihoods, if all the others are Gaussian."""
        parts = [part for part, _ in data_sets(self._model.likelihood, self._model.train_targets)]
        others = [part for part in parts if not is_plain_gaussian(part)]
        return others if all(map(has_heavy_tails, others)) else []

    def _follow_counterpart(self, max_steps: int, uncertainty: bool) -> tuple[bool, float]:
        """Take the kernel and mean from a ``Counterpart``, and fit the rest to them. Return (converged, bound)."""
        model, strategy = self._model, self._model.variational_strategy
        positions = self._rows if len(self._rows) <= _MOST_COUNTERPART_ROWS else self._blocks.rows
        counterpart = Counterpart(model, positions, self._bar)
        converged = counterpart.fit(max_steps, uncertainty)
        self._evaluations += counterpart.evaluations
        fitted = values_in(model)
        if strategy.rows is None:
            if self._has_detail:
                model.covar_module.raw_fine_variance.fill_(-math.inf)
            bound = self._grown(self._with_fitted_tails(max_steps))[0]
        if strategy.rows is not None:  # Perhaps only now, in place of more points.
            set_values(model, fitted)
            bound = self._with_fitted_tails(max_steps)
        if stored := counterpart.ensemble():
            if self._has_detail and strategy.rows is None:
                model.ensemble.store()
                add_detail(model, *stored[1:3])
            else:
                model.ensemble.store(*self._with_beliefs(*stored))
        return converged, bound

    def _with_fitted_tails(self, max_steps: int) -> float:
        """Fit the heavy-tailed likelihoods' own parameters on the blocks, and return the ``_optimal_bound``."""
        parts = nn.ModuleList(self._heavy_tailed)
        if own := [each for each in parts.parameters() if each.requires_grad]:
            objective = Objective(self._block_loss, own, self._blocks.count, self._bar)
            groups = [group for group in self._starts.groups() if set(group.parameters) <= set(own)]
            if len(self._blocks.rows) < len(self._rows):  # They may miss every outlier, so the tails must not thin.
                capped = {getattr(part, "raw_deg_free", None) for part in parts}
                groups = [each._replace(upper=each.start) if each.parameters[0] in capped else each for each in groups]
            with objective.keeping_the_best():
                descend(objective, Coordinates(groups), objective.without_gradients(), max_steps, (0.9, 0.1))
        return self._optimal_bound()

    def _search_on_rows(self, max_steps: int) -> bool:
        """``_fit_blocks``, but only roughly if the kernel's forms are to start from there."""
        if not learns_form(self._model):
            return self._fit_blocks(max_steps)
        objective = self._block_objective()
        begin_with_plain_form(self._model, objective)
        return self._search_blocks(max_steps, objective)

    def _evidence(self, chooses_form: bool, allows_fine_scale: bool) -> Evidence:
        return Evidence(
            self._block_objective(), self._starts, self._blocks.conditioned, chooses_form, allows_fine_scale
        )

    def _settle(self, is_exact: bool, max_steps: int, uncertainty: bool) -> tuple[bool, float] | None:
        """``settle``, on the blocks. Return (converged, bound) if that moved the parameters.

        ``is_exact`` says that the inducing values determine the rows: they are the rows, or f at every point.
        """
        model = self._model
        if not model._is_linear and len(self._rows) < _FEWEST_COUNTS:
            return None
        may_grow, go_back, outcome = model.variational_strategy.is_automatic and not is_exact, self._saved(), None
        # Fewer points would miss the fine-scale term, and it would break the linearisation of counts.
        evidence = self._evidence(learns_form(model) and (is_exact or may_grow), is_exact and model._is_linear)
        converged, stored = settle(model, evidence, max_steps, uncertainty), model.ensemble.take()
        if converged is not None:
            bound = self._optimal_bound()
            outcome = converged, self._grown(bound, thrifty=True)[0] if may_grow else bound
        if self.has_too_few or not self._q_converged:
            go_back()
            return None
        if stored:
            model.ensemble.store(*self._with_beliefs(*stored))
        return outcome

    def _with_beliefs(self, fitted: Tensor, members: Tensor, weights: Tensor, ranges: Tensor) -> list[Tensor]:
        """The ensemble with each member's q(u). If those are too large or not found, the model stands for them all."""
        beliefs, own, go_back = [], torch.column_stack(state_of(self._q)), self._saved()
        try:
            for values in members if len(own) <= _MOST_AVERAGED_VALUES and (members != fitted).any() else ():
                set_values(self._model, values)
                self._optimal_bound()
                beliefs += [torch.column_stack(state_of(self._q))] * self._q_converged
        finally:
            go_back()
        if len(beliefs) < len(members):
            return [fitted, fitted.unsqueeze(0), weights.new_ones(1), ranges]
        return [fitted, members, weights, ranges, torch.stack([*beliefs, own])]

    def _fit_growing(self, max_steps: int, batch_size: int | None) -> tuple[bool, float]:
        """Find hyperparameters without inducing points, and add the points that they call for."""
        growth, converged = self._growth, self._fit_blocks(max_steps)
        bound, shortfall = self._optimal_bound(), growth.shortfall()
        # The bound learns from all rows at once, so it is preferred to several blocks wherever it may be trusted.
        may_do = shortfall.is_enough if self._blocks.is_partial else shortfall.is_ample
        if not may_do or len(self._points) > FIRST_POINTS:
            return converged, self._grown(bound)[0]
        return_to_blocks, outcome = self._saved(), self._maximise_bound(max_steps, batch_size)
        if (own := growth.shortfall()).understates(shortfall.missed):
            return_to_bound = self._saved()
            return_to_blocks()
            bound, shortfall = self._grown(bound)
            if shortfall.evidence(bound) > own.evidence(outcome[1]) + _CLEAR_GAIN:
                return converged, bound
            return_to_bound()
        return outcome if own.is_enough else (outcome[0], self._grown(outcome[1])[0])

    def _grown(self, bound: float, thrifty: bool = False) -> tuple[float, Shortfall]:
        """Add points until they are ample or too costly. q(u) is optimal before, with this bound, and after."""
        while self._growth.add_points(shortfall := self._growth.shortfall(), thrifty):
            if self._may_take_rows and not (thrifty or shortfall.is_enough) and self._growth.take_rows(are_needed=True):
                self.has_too_few = False
                return self._optimal_bound(), self._growth.shortfall()
            bound = self._optimal_bound()
        self.has_too_few = shortfall.is_too_few
        return bound, shortfall

    def _are_too_few(self, bound: float, max_steps: int) -> bool:
        """Judge a user's points, also by the blocks' hyperparameters, since the bound's hide what the points miss."""
        return_to_bound, own = self._saved(), self._growth.shortfall()
        if own.is_too_few or not self._hyperparameters:
            return own.is_too_few
        try:
            self._search_blocks(max_steps)
            understates = own.understates(self._growth.shortfall().missed)
            if not understates or not self._blocks.is_partial or len(self._rows) <= len(self._points):
                return understates
            # Small blocks can make a smooth field look rough. Rows that outnumber the points can confirm the error.
            rival, shortfall = self._grown(self._optimal_bound(), thrifty=True)
            is_better = shortfall.evidence(rival) > own.evidence(bound) + _CLEAR_GAIN
            return shortfall.is_too_few or (is_better and own.understates(own.errors_under(shortfall)))
        finally:
            return_to_bound()

    def _saved(self) -> Callable[[], None]:
        """A function that brings back the present hyperparameters, inducing points and q(u)."""
        values, state = values_in(self._model), state_of(self._hyperparameters)
        (points, mean, root), rows = state_of([self._points, *self._q]), self._model.variational_strategy.rows
        verdicts = self._q_converged, self.has_too_few

        def bring_back() -> None:
            set_values(self._model, values)
            restore(self._hyperparameters, state)
            self._model.variational_strategy.assign(points, mean, root, rows)
            self._q_converged, self.has_too_few = verdicts

        return bring_back

    def _optimal_bound(self) -> float:
        """Set q(u) to its optimum for all rows, and return the bound."""
        objective = self._with_optimal_q(self._rows)
        if objective.failure is not None:
            raise objective.failure
        return -objective.lowest * len(self._rows)

    @cached_property
    def _blocks(self) -> BlockLikelihood:
        return BlockLikelihood(self._model, self._order, sum(each.numel() for each in self._hyperparameters))

    def _block_objective(self) -> Objective:
        """The negative ``BlockLikelihood`` for each row: an objective of the hyperparameters that leaves q(u) alone."""
        return Objective(self._block_loss, self._hyperparameters, self._blocks.count, self._bar)

    def _block_loss(self) -> Tensor:
        self._evaluations += 1
        return self._blocks.loss()

    def _search_blocks(self, max_steps: int, objective: Objective | None = None) -> bool:
        objective = objective or self._block_objective()
        with objective.keeping_the_best():
            return search(
                objective, self._hyperparameters, lambda: self._starts, max_steps, objective.count <= FEW_ROWS
            )

    def _fit_blocks(self, max_steps: int) -> bool:
        """Set the hyperparameters to the blocks' optimum, and say whether that converged."""
        return not self._hyperparameters or self._search_blocks(max_steps)

    def _maximise_bound(self, max_steps: int, batch_size: int | None) -> tuple[bool, float]:
        """Optimise everything for the present number of inducing points. Return (converged, bound)."""
        rows, length = self._rows, self._model._points_in_each_row()
        cheap = batch_size is None and len(rows) * (length + _POINTS_FOR_A_ROW) <= _POINTS_TAKEN_WHOLE
        batch_size = batch_size or min(256, max(64, int(_POINTS_IN_A_BATCH / length)))
        if cheap or len(rows) <= _BATCHES_TAKEN_WHOLE * batch_size:
            converged, loss = self._fit_rows(rows, max_steps)
            return converged, -loss * len(rows)

        sample = self._order[: _BATCHES_TAKEN_WHOLE * batch_size // 2].sort().values
        converged, _ = self._fit_rows(sample, max_steps)
        objective = self._with_optimal_q(rows)
        if self._hyperparameters or self._moves_points:
            with objective.keeping_the_best():
                points, before = self._points.detach().clone(), objective.lowest
                self._fit_minibatches(rows, batch_size, max_steps)
                if objective.without_gradients() > before and self._moves_points:
                    self._points.data.copy_(points)  # Minibatches jostle points that very precise rows have placed.
                    objective.without_gradients()
            objective = objective if self._model._is_linear else self._with_optimal_q(rows)
        return converged, -objective.lowest * len(rows)

    @property
    def _moves_points(self) -> bool:
        return self._points.requires_grad and self._model.variational_strategy.rows is None

    def _uniform(self, count: int) -> Tensor:
        return torch.rand(count, generator=self._generator, dtype=torch.float64, device="cpu").to(self._points.device)

    def _objective(self, positions: Tensor) -> Objective:
        """The negative bound on these rows, divided by their number, with q(u) optimised at each evaluation.

        The bound is stationary in q(u) there, so its gradient may treat q(u) as fixed (the envelope theorem).
        """
        start, highest = WhitenedGaussian(*state_of(self._model._belief())), -math.inf

        def loss() -> Tensor:
            nonlocal start, highest
            self._evaluations += 1
            bound, q, q_converged = Bound(self._model, positions, reused=True), start, True
            if self._learns_q and self._model._has_closed_form:
                q = closed_form_optimum(bound, start.mean)
            elif self._learns_q:
                q, q_converged = natural_ascent(bound, start, TOLERANCE * len(positions))
            parallel.current_team().follow_(*q)
            restore(self._q, q)
            value = bound.value(*q) + self._model._log_prior()
            parallel.current_team().follow_(value.data)
            if value > highest:
                start, highest, self._q_converged = q, value.item(), q_converged
            return -value / len(positions)

        return Objective(loss, self._learned, len(positions), self._bar)

    def _with_optimal_q(self, positions: Tensor) -> Objective:
        """The objective for these rows, evaluated once, which sets q(u) to its optimum for them."""
        objective = self._objective(positions)
        objective.without_gradients()
        return objective

    def _fit_rows(self, positions: Tensor, max_steps: int) -> tuple[bool, float]:
        """Optimise the hyperparameters, then the inducing points too, on these rows. Return (converged, loss)."""
        objective = self._objective(positions)
        cheap = len(positions) <= FEW_ROWS and self._model._has_closed_form
        with objective.keeping_the_best():
            converged = search(objective, self._hyperparameters, lambda: self._starts, max_steps, cheap)
        if self._moves_points:
            with objective.keeping_the_best():
                coordinates = self._coordinates(extent(self._model._rows(self._model.observed)))
                small_gain = max(_SMALL_GAIN, 0.1 / len(positions))
                descend(objective, coordinates, objective.lowest, max_steps, (0.5, 0.5), small_gain)
        return converged, objective.lowest

    def _fit_minibatches(self, rows: Tensor, batch_size: int, steps: int) -> None:
        """Adam for the parameters and natural gradients for q(u), at rates that fall to zero along a cosine."""
        model = self._model
        spacing = extent(model._rows(model.observed)) / len(self._points) ** (1 / self._points.shape[-1])
        coordinates = self._coordinates(spacing if self._moves_points else None)
        point, lower, upper = map(torch.from_numpy, (coordinates.start, coordinates.lower, coordinates.upper))
        adam = torch.optim.Adam([point], _LEARNING_RATE, maximize=True)
        q = WhitenedGaussian(*state_of(model._belief()))
        batches: list[Tensor] = []
        for step in range(steps):
            self._bar.update(step / steps, f"minibatch {step}")
            self._evaluations += 1
            decay = (1 + math.cos(math.pi * step / steps)) / 2
            if not batches:
                batches = list(rows[self._uniform(len(rows)).argsort()[len(rows) % batch_size :]].split(batch_size))
            pull_back = coordinates.write(point.numpy())
            parallel.current_team().follow_(*map(values_of, coordinates.parameters))
            bound = Bound(model, batches.pop(), len(rows) / batch_size)
            _, mean_gradient, covariance_gradient, *grads = bound.slopes(*q, coordinates.parameters)
            if isinstance(log_prior := model._log_prior(), Tensor) and log_prior.requires_grad:
                priors = torch.autograd.grad(log_prior, coordinates.parameters, materialize_grads=True)
                grads = list(map(torch.add, grads, priors))
            point.grad = torch.from_numpy(pull_back(dict(zip(coordinates.parameters, grads, strict=True)))) / len(rows)
            if not point.grad.isfinite().all():
                return
            adam.param_groups[0]["lr"] = _LEARNING_RATE * decay
            adam.step()
            point.clamp_(lower, upper)
            if self._learns_q:
                q = q.natural_step(mean_gradient, covariance_gradient, _NATURAL_RATE * math.sqrt(decay)) or q

    @cached_property
    @torch.no_grad()
    def _starts(self) -> Starts:
        model, (rows, values) = self._model, self._model.pseudo_observations()
        parts = covariance_terms(model._terms(), rows, rows)
        noise = (lambda: noise_of(model.likelihood, values.shape).diagonal()) if is_gaussian(model.likelihood) else None
        return Starts(Problem(model, lambda: model._prior_of(rows), parts, values, noise), self._hyperparameters)

    @torch.no_grad()
    def _coordinates(self, unit: Tensor | None = None) -> Coordinates:
        """Coordinates for the hyperparameters and, given a (D,) unit of length, for the inducing points too."""
        groups = self._starts.groups()
        if unit is not None:
            points = torch.cat([self._points, *(term.points for term in self._model._rows(self._model.observed).parts)])
            groups.append(located_group(self._points, unit, points.amin(0), points.amax(0)))
        return Coordinates(groups)
