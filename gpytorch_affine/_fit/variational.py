"""Maximising the evidence lower bound, with the inducing values' distribution kept at its optimum."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from .._models.bound import Bound
from .._models.defaults import extent
from .._models.induced import InducedModel
from .._priors.moments import components
from .._progress import Progress
from .coordinates import Coordinates, Group, located_group
from .natural import Belief, ascend, in_one_step
from .search import FEW_ROWS, Objective, descend, search
from .starts import Starts

_POINTS_IN_A_BATCH = 6400
_BATCHES_TAKEN_WHOLE = 16
# All for each row. Moving inducing points gains ever less, and ends when ten iterations gain this little.
_INNER_TOLERANCE, _FINAL_TOLERANCE, _SMALL_GAIN = 1e-8, 1e-7, 1e-3
_LEARNING_RATE, _NATURAL_RATE = 0.01, 0.05


def fit_variational(
    model: InducedModel, max_steps: int, batch_size: int | None, bar: Progress
) -> tuple[bool, float, int]:
    """Whether the fit converged, the bound, and the number of evaluations.

    Hyperparameters, and then inducing points too, are found by L-BFGS-B on all rows, or on a sample of very many.
    Minibatches of all rows then refine them.
    """
    fit = _Fit(model, bar)
    rows, batch_size = len(model.observed), batch_size or _default_batch_size(model)
    everything = torch.arange(rows, device=model.train_targets.device)
    if rows <= _BATCHES_TAKEN_WHOLE * batch_size:
        return fit.on_rows(everything, max_steps)

    sample = fit.random_rows(_BATCHES_TAKEN_WHOLE * batch_size // 2).sort().values
    converged, _, evaluations = fit.on_rows(sample, max_steps)
    objective = fit.objective(everything, _FINAL_TOLERANCE)
    with objective.keeping_the_best():
        objective.without_gradients()
        if fit.hyperparameters or fit.moves_points:
            fit.on_minibatches(batch_size, max_steps)
            objective.without_gradients()
            evaluations += max_steps
    return converged and fit.settled, -objective.lowest * rows, evaluations + objective.evaluations


def _default_batch_size(model: InducedModel) -> int:
    return min(256, max(64, int(_POINTS_IN_A_BATCH / model._points_in_each_row())))


class _Fit:
    def __init__(self, model: InducedModel, bar: Progress) -> None:
        self._model, self._bar, strategy = model, bar, model.variational_strategy
        self._points, distribution = strategy.inducing_points, strategy._variational_distribution
        self._belief = Belief(distribution.variational_mean, distribution.chol_variational_covar)
        self._learned = [parameter for parameter in model.parameters() if parameter.requires_grad]
        self.hyperparameters = [parameter for parameter in self._learned if parameter not in set(strategy.parameters())]
        self.moves_points, self.settled = self._points.requires_grad, True
        self._generator = torch.Generator().manual_seed(0)  # The same rows on every rank, and in every run.

    def random_rows(self, count: int) -> Tensor:
        order = torch.randperm(len(self._model.observed), generator=self._generator, device="cpu")
        return order[:count].to(self._points.device)

    def objective(self, positions: Tensor, tolerance: float) -> Objective:
        """The negative bound for each row. At the belief's optimum, its gradient needs none through the belief."""
        start, highest = Belief(*(each.detach().clone() for each in self._model._belief())), -math.inf

        def loss() -> Tensor:
            nonlocal start, highest
            bound, belief, settled = Bound(self._model, positions, reused=True), start, True
            if self._learns_belief and self._model._has_closed_form:
                belief = in_one_step(bound, start.mean)
            elif self._learns_belief:
                belief, settled = ascend(bound, start, tolerance * len(positions))
            self._store(belief)
            value = bound.value(*belief) + self._model._log_prior()
            if value > highest:
                start, highest, self.settled = belief, value.item(), settled
            return -value / len(positions)

        return Objective(loss, self._learned, self._bar)

    def on_rows(self, positions: Tensor, max_steps: int) -> tuple[bool, float, int]:
        objective = self.objective(positions, _INNER_TOLERANCE)
        with objective.keeping_the_best():
            several_runs = len(positions) <= FEW_ROWS and self._model._has_closed_form
            converged = search(objective, self._starts, max_steps, several_runs)
            if self.moves_points:
                objective.restore(objective.best)
                coordinates = self._coordinates(extent(self._model._rows(self._model.observed)))
                small_gain = max(_SMALL_GAIN, 0.1 / len(positions))
                descend(objective, coordinates, objective.lowest, max_steps, (0.5, 0.5), small_gain)
        return converged and self.settled, -objective.lowest * len(positions), objective.evaluations

    def on_minibatches(self, batch_size: int, steps: int) -> None:
        """Adam for the parameters and natural gradients for the belief, both at rates that fall to zero."""
        model, rows = self._model, len(self._model.observed)
        spacing = extent(model._rows(model.observed)) / len(self._points) ** (1 / self._points.shape[-1])
        coordinates = self._coordinates(spacing)
        point, lower, upper = map(torch.from_numpy, (coordinates.start, coordinates.lower, coordinates.upper))
        adam = torch.optim.Adam([point], _LEARNING_RATE, maximize=True)
        belief = Belief(*(each.detach() for each in model._belief()))
        batches: list[Tensor] = []
        for step in range(steps):
            self._bar.update(step / steps, f"minibatch {step}")
            decay = (1 + math.cos(math.pi * step / steps)) / 2
            batches = batches or list(self.random_rows(rows - rows % batch_size).split(batch_size))
            pull_back = coordinates.write(point.numpy())
            bound = Bound(model, batches.pop(), rows / batch_size)
            _, mean_slope, covariance_slope, *grads = bound.slopes(*belief, coordinates.parameters)
            if isinstance(log_prior := model._log_prior(), Tensor) and log_prior.requires_grad:
                priors = torch.autograd.grad(log_prior, coordinates.parameters, materialize_grads=True)
                grads = list(map(torch.add, grads, priors))
            point.grad = torch.from_numpy(pull_back(dict(zip(coordinates.parameters, grads, strict=True)))) / rows
            if not point.grad.isfinite().all():
                return
            adam.param_groups[0]["lr"] = _LEARNING_RATE * decay
            adam.step()
            point.clamp_(lower, upper)
            if self._learns_belief:
                belief = belief.stepped(mean_slope, covariance_slope, _NATURAL_RATE * math.sqrt(decay)) or belief

    @property
    def _learns_belief(self) -> bool:
        return all(part.requires_grad for part in self._belief)

    def _store(self, belief: Belief) -> None:
        for parameter, values in zip(self._belief, belief, strict=True):
            parameter.data.copy_(values)

    def _starts(self) -> Starts:
        model, (rows, values) = self._model, self._model._stand_in()
        parts = list(components(model.covar_module, rows, rows))
        return Starts(model, self.hyperparameters, lambda: model._prior_of(rows), parts, values)

    @torch.no_grad()
    def _coordinates(self, unit: Tensor) -> Coordinates:
        """Those of the hyperparameters, and of the inducing points in this unit and among the observed ones."""
        groups: list[Group] = self._starts().groups()
        if self.moves_points:
            points = torch.cat([self._points, *(term.points for term in self._model._rows(self._model.observed).terms)])
            groups.append(located_group(self._points, unit, points.amin(0), points.amax(0)))
        return Coordinates(groups)
