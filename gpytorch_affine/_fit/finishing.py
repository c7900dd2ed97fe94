"""From a peak on a sample of the rows to the peak on more of them, in a few quasi-Newton steps."""

from __future__ import annotations

import math

import numpy as np

from .coordinates import Coordinates
from .descent import LossAndGradient, curvature_of, descend
from .objective import Objective

_MOST_COORDINATES = 24  # The curvature along each takes an evaluation on the sample.
_LONGEST_STEP, _LEAST_CURVATURE = 1.5, 0.2  # In `Coordinates`, and nats.
_SETTLED = 0.01  # A direction with this curvature for each value is one that more rows pin down in proportion.
_SMALL_GAIN, _SMALL_GAIN_FOR_EACH, _STALLED = 0.05, 3e-5, 30.0  # In nats, and as a multiple of those.
_OPTIMISM = 4.0  # The gain that is left may be this many times what the curvature suggests.


def expected_curvature(sample: Objective, coordinates: Coordinates, count: int) -> np.ndarray:
    """The Hessian in nats that ``count`` values should give at the start, from that of a sample of them.

    Flat directions, such as the ridge of lengthscale against variance, gain little from more rows in the same domain.
    """
    values, axes = np.linalg.eigh(curvature_of(LossAndGradient(sample, coordinates), coordinates, sample.count)[2])
    values = np.maximum(np.abs(values), _LEAST_CURVATURE)
    powers = 1 - 0.6 / (1 + values / (_SETTLED * sample.count))
    return axes * values * (count / sample.count) ** powers @ axes.T


def finish(
    objective: Objective, sample: Objective, coordinates: Coordinates, max_steps: int, useless: float = math.inf
) -> bool:
    """Minimise the objective by BFGS from the ``sample``'s peak, and say whether that converged.

    It ends early if the loss would stay above ``useless``. The model is left at the best parameters.
    """
    objective.lowest = math.inf
    if not 0 < len(coordinates.start) <= _MOST_COORDINATES:
        with objective.keeping_the_best():
            start = objective.without_gradients()
            return (
                math.isfinite(start) and descend(objective, coordinates, start, max_steps, (0, 1), useless=useless)[1]
            )
    hessian = expected_curvature(sample, coordinates, objective.count) / objective.count
    evaluate, point = LossAndGradient(objective, coordinates), coordinates.start
    small = _SMALL_GAIN / objective.count + _SMALL_GAIN_FOR_EACH
    with objective.keeping_the_best():
        (loss, gradient), reach = evaluate(point), _LONGEST_STEP
        for _ in range(max_steps if gradient is not None else 0):
            assert gradient is not None
            is_free = ~((point <= coordinates.lower) & (gradient > 0) | (point >= coordinates.upper) & (gradient < 0))
            step = np.zeros_like(point)
            step[is_free] = -np.linalg.solve(hessian[is_free][:, is_free], gradient[is_free])
            gain = -gradient @ step / 2
            if gain < small or loss - _OPTIMISM * gain > useless or reach < 1e-3:
                return bool(gain < _STALLED * small)
            step = (
                np.clip(point + step * min(1, reach / np.abs(step).max()), coordinates.lower, coordinates.upper) - point
            )
            new_loss, new_gradient = evaluate(point + step)
            if new_gradient is not None:
                hessian = _updated(hessian, step, new_gradient - gradient)
            if new_loss < loss:
                point, loss, gradient, reach = point + step, new_loss, new_gradient, min(2 * reach, _LONGEST_STEP)
            elif gain < _STALLED * small / 10:  # An estimated likelihood and its gradient agree no more closely.
                return True
            else:
                reach = np.abs(step).max() / 2
    return False


def _updated(hessian: np.ndarray, step: np.ndarray, change: np.ndarray) -> np.ndarray:
    """The BFGS update, damped so that it stays positive definite (Powell, 1978)."""
    expected = hessian @ step
    before, after = step @ expected, step @ change
    if after < 0.2 * before:
        change = expected + 0.8 * before / (before - after) * (change - expected)
    return hessian - np.outer(expected, expected) / before + np.outer(change, change) / (step @ change)
