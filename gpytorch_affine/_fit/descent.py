"""One run of L-BFGS-B."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import scipy.optimize
import torch

from .._support.parallel import scipy_on_one_thread
from .coordinates import Coordinates
from .objective import Objective

# Tolerances are on the log likelihood for each row, and on its gradient in `Coordinates`.
_GRADIENT_TOLERANCE = 1e-5
_VALUE_TOLERANCE = 1e-9
# A run that rounding error stops early has converged if its gradient is below this.
_STALLED_GRADIENT = 1e-2
_RECENT_ITERATIONS = 10
_DIFFERENCE, _MOST_DIFFERENCES = 1e-5, 32
_CURVATURE_STEPS = (1e-2, 3e-4, 1e-5)


def descend(
    objective: Objective,
    coordinates: Coordinates,
    start_loss: float,
    max_steps: int,
    span: tuple[float, float],
    small_gain: float = -math.inf,
    useless: float = math.inf,
) -> tuple[float, bool]:
    """Minimise the objective from the present parameters. Return the final loss, and whether the run converged.

    ``span`` is the start and the length of its part of the progress bar. The run ends early once ten iterations gain
    less than ``small_gain``, or if fifteen more like the last three would leave the loss above ``useless``.
    """
    if not len(coordinates.start):
        return start_loss, True
    evaluate = LossAndGradient(objective, coordinates)

    def loss_and_gradient(point: np.ndarray) -> tuple[float, np.ndarray]:
        loss, gradient = evaluate(point)
        if gradient is None:  # A finite wall makes the line search step back, where infinity would end the run.
            return 1.0, np.zeros_like(point)
        done = math.log(np.abs(gradient).max(initial=_GRADIENT_TOLERANCE)) / math.log(_GRADIENT_TOLERANCE)
        objective.fraction = max(objective.fraction, span[0] + span[1] * done)
        return loss - start_loss, gradient  # Units shift the loss, and SciPy's tolerance is relative.

    def is_over(losses: list[float]) -> bool:
        is_slow = len(losses) > _RECENT_ITERATIONS and losses[-1 - _RECENT_ITERATIONS] - losses[-1] < small_gain
        return is_slow or (len(losses) > 3 and start_loss + losses[-1] - 5 * (losses[-4] - losses[-1]) > useless)

    # The first rank runs the optimiser, and sends the others each point and then the outcome.
    def send(point: np.ndarray, gain: float = math.nan, converged: bool = False) -> np.ndarray:
        return objective.from_first_rank(np.append(point, [gain, converged]))

    if objective.team.rank == 0:
        tolerance = np.clip(objective.precision / objective.count, _GRADIENT_TOLERANCE, _STALLED_GRADIENT / 20)
        outcome = _minimise(
            lambda point: loss_and_gradient(send(point)[:-2]), coordinates, max_steps, tolerance, is_over
        )
        message = send(coordinates.start, *outcome)
    else:
        while math.isnan((message := send(coordinates.start))[-2]):
            loss_and_gradient(message[:-2])
    return start_loss + message[-2], bool(message[-1]) and evaluate.has_succeeded


def _minimise(
    function: Callable,
    coordinates: Coordinates,
    max_steps: int,
    tolerance: float,
    is_over: Callable[[list[float]], bool],
) -> tuple[float, bool]:
    """SciPy's L-BFGS-B on a function that gives a value and a gradient. Return (lowest value, converged)."""
    losses: list[float] = []

    def watch(intermediate_result: scipy.optimize.OptimizeResult) -> None:
        losses.append(intermediate_result.fun)
        if is_over(losses):
            raise StopIteration

    point, bounds = coordinates.start, scipy.optimize.Bounds(coordinates.lower, coordinates.upper)
    # Slow progress usually means the end. Where a stiff direction caused it, the gradient says so, and the run goes on.
    for value_tolerance in (_VALUE_TOLERANCE, 0.0):
        options = {"maxiter": max_steps, "gtol": tolerance, "ftol": value_tolerance, "maxcor": 20}
        with scipy_on_one_thread():
            result = scipy.optimize.minimize(
                function, point, jac=True, method="L-BFGS-B", bounds=bounds, callback=watch, options=options
            )
        point, steepest = result.x, np.abs(np.clip(result.x - result.jac, bounds.lb, bounds.ub) - result.x).max()
        if result.status != 0 or steepest < _STALLED_GRADIENT / 10:
            break
    return min([result.fun, *losses]), bool(result.status != 1 and steepest < _STALLED_GRADIENT)


class LossAndGradient:
    """The loss and its gradient at a point in ``Coordinates``, or (∞, None) where either is not finite.

    Central differences stand in along the coordinates for which autograd gives NaN or nothing.
    """

    def __init__(self, objective: Objective, coordinates: Coordinates) -> None:
        self._objective, self._coordinates = objective, coordinates
        self._unused: np.ndarray | None = None
        self.has_succeeded = False

    def __call__(self, point: np.ndarray) -> tuple[float, np.ndarray | None]:
        coordinates, pull_back = self._coordinates, self._coordinates.write(point)
        loss, parameters = self._objective(), coordinates.parameters
        if not loss.isfinite():
            return math.inf, None
        grads = torch.autograd.grad(loss, parameters, allow_unused=True) if loss.requires_grad else ()
        by_parameter: dict[Any, Any] = {**dict.fromkeys(parameters), **dict(zip(parameters, grads, strict=False))}
        gradient = self._objective.from_first_rank(pull_back(by_parameter))
        missing = coordinates.only_of({parameter for parameter, grad in by_parameter.items() if grad is None})
        if self._unused is None:  # Either the loss does not depend on these, or the model hides that from autograd.
            moved = point + 0.01 * missing * np.cos(np.arange(len(point)) ** 2)
            self._unused = missing & (not missing.any() or abs(self._loss_at(moved) - loss.item()) < 1e-12)
        unknown = np.flatnonzero(~np.isfinite(gradient) | (missing & ~self._unused))
        if len(unknown) > _MOST_DIFFERENCES:
            if not self.has_succeeded:
                raise ValueError(
                    f"The likelihood's gradient is NaN or missing for {len(unknown)} values; expected one for each, "
                    f"or for all but {_MOST_DIFFERENCES}. Look in your kernel, mean and map for a square root or norm "
                    "of zero (clamp its argument), and for `.detach()`, `.item()` or NumPy; or freeze those parameters."
                )
            return math.inf, None
        for index in unknown:
            step = _DIFFERENCE * (np.arange(len(point)) == index)
            high, low = [np.clip(end, coordinates.lower, coordinates.upper) for end in (point + step, point - step)]
            gradient[index] = (self._loss_at(high) - self._loss_at(low)) / max(high[index] - low[index], 1e-300)
        if not np.isfinite(gradient).all():
            return math.inf, None
        self.has_succeeded = True
        return loss.item(), gradient

    def _loss_at(self, point: np.ndarray) -> float:
        self._coordinates.write(point)
        return self._objective.without_gradients()


def curvature_of(
    evaluate: LossAndGradient, coordinates: Coordinates, count: int
) -> tuple[float, np.ndarray, np.ndarray]:
    """``count`` times the loss at the start, its gradient, and its Hessian by differences of that."""
    start = coordinates.start
    (loss, gradient), columns = evaluate(start), np.zeros((len(start),) * 2)
    if gradient is None:
        return loss * count, columns[0], columns
    for index, unit in enumerate(np.eye(len(start))):
        for step in _CURVATURE_STEPS:  # The likelihood of a period, for one, is far too sharp for the first.
            step = step if start[index] + step <= coordinates.upper[index] else -step
            moved_loss, moved = evaluate(start + step * unit)
            if moved is not None:
                columns[index] = (moved - gradient) / step
                if (moved_loss - loss) * count < 1:
                    break
    return loss * count, gradient * count, (columns + columns.T) * count / 2
