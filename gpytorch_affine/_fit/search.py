"""L-BFGS-B from starts that suit the data."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np
import scipy.optimize
import torch
from linear_operator.utils.errors import NanError, NotPSDError
from torch import Tensor, nn

from .._parallel import scipy_on_one_thread
from .._progress import Progress
from .._solvers.base import ContradictionError
from .._solvers.cg import NotConvergedError
from .coordinates import Coordinates, values_of
from .starts import Starts

# Tolerances are on the log likelihood for each row, and on its gradient in `Coordinates`.
_GRADIENT_TOLERANCE = 1e-5
_VALUE_TOLERANCE = 1e-9
# A run that rounding error stops early has converged if its gradient is below this.
_STALLED_GRADIENT = 1e-2
# Few rows are cheap to fit, and their likelihood often has several peaks.
FEW_ROWS, _RUNS_FOR_FEW_ROWS = 150, 3
_RECENT_ITERATIONS = 10
_IMPOSSIBLE = (ValueError, NotConvergedError, NanError, NotPSDError, torch.linalg.LinAlgError)


class Objective:
    """A loss for each row, which remembers the best values of these parameters that it has seen."""

    def __init__(self, loss: Callable[[], Tensor], parameters: list[nn.Parameter], bar: Progress) -> None:
        self._loss, self.parameters, self.bar = loss, parameters, bar
        self.best, self.lowest, self.evaluations = self.state(), math.inf, 0
        self.failure: Exception | None = None
        self.fraction = 0.0

    @contextmanager
    def keeping_the_best(self) -> Iterator[None]:
        try:
            yield
        finally:
            self.restore(self.best)

    @torch.no_grad()
    def without_gradients(self) -> float:
        return self().item()

    def state(self) -> list[Tensor]:
        return [values_of(parameter).clone() for parameter in self.parameters]

    def restore(self, state: list[Tensor]) -> None:
        for parameter, values in zip(self.parameters, state, strict=True):
            values_of(parameter).copy_(values)

    def __call__(self) -> Tensor:
        """The loss at the model's parameters; infinite where they make the data impossible."""
        self.evaluations += 1
        self.bar.update(self.fraction, f"evaluation {self.evaluations}")
        try:
            loss = self._loss()
        except _IMPOSSIBLE as error:  # As outside a prior's support.
            self.failure = self.failure or error
            return torch.tensor(math.inf)
        if loss.item() < self.lowest:
            self.best, self.lowest = self.state(), loss.item()
        return loss.nan_to_num(math.inf, math.inf)


def search(objective: Objective, make_starts: Callable[[], Starts], max_steps: int, several_runs: bool) -> bool:
    """Optimise from the promising starts, and say whether the best run converged."""
    with torch.no_grad():
        candidates = [(objective().item(), objective.state())]
        if isinstance(objective.failure, ValueError) and not isinstance(objective.failure, ContradictionError):
            raise objective.failure
        starts = make_starts()
        if starts.parameters:
            candidates += [(objective().item(), objective.state()) for _ in starts.guesses()]
    if not math.isfinite(objective.lowest):
        raise objective.failure or ValueError("The likelihood is not finite at any start. Check the kernel and mean.")
    if not starts.parameters:
        return True

    ranked = sorted(candidates, key=lambda candidate: candidate[0])
    chosen = ranked[: _RUNS_FOR_FEW_ROWS if several_runs else 1]
    users = min(candidates[:2], key=lambda candidate: candidate[0])
    if not starts.is_simple and not any(users is candidate for candidate in chosen):
        chosen.append(users)  # The user's lengthscales may say which term of a sum is meant for what.

    outcomes = []
    for index, (loss, state) in enumerate(chosen):
        if math.isfinite(loss):
            objective.restore(state)
            span = (index / len(chosen), 1 / len(chosen))
            outcomes.append(descend(objective, Coordinates(starts.groups()), loss, max_steps, span))
    best = min(loss for loss, _ in outcomes)
    return any(converged for loss, converged in outcomes if loss <= best + 1e-6)


def descend(
    objective: Objective,
    coordinates: Coordinates,
    start_loss: float,
    max_steps: int,
    span: tuple[float, float],
    small_gain: float = -math.inf,
) -> tuple[float, bool]:
    """One run of L-BFGS-B: its final loss, and whether it converged.

    ``span`` is its part of the progress bar. It ends early once ten iterations gain less than ``small_gain``.
    """
    losses: list[float] = []

    def watch(intermediate_result: scipy.optimize.OptimizeResult) -> None:
        losses.append(intermediate_result.fun)
        if len(losses) > _RECENT_ITERATIONS and losses[-1 - _RECENT_ITERATIONS] - losses[-1] < small_gain:
            raise StopIteration

    def loss_and_gradient(point: np.ndarray) -> tuple[float, np.ndarray]:
        pull_back = coordinates.write(point)
        loss = objective()
        if loss.isfinite() and loss.requires_grad:
            grads = torch.autograd.grad(loss, coordinates.parameters, allow_unused=True)
            gradient = pull_back(dict(zip(coordinates.parameters, grads, strict=True)))
            if np.isfinite(gradient).all():
                done = math.log(np.abs(gradient).max(initial=_GRADIENT_TOLERANCE)) / math.log(_GRADIENT_TOLERANCE)
                objective.fraction = max(objective.fraction, span[0] + span[1] * done)
                return loss.item() - start_loss, gradient  # Units shift the loss, and SciPy's tolerance is relative.
        # A finite wall makes the line search step back, where infinity would end the run.
        return (loss.item() - start_loss if loss.isfinite() else 1.0), np.zeros_like(point)

    if not len(coordinates.start):
        return start_loss, True
    point, bounds = coordinates.start, scipy.optimize.Bounds(coordinates.lower, coordinates.upper)
    # Slow progress usually means the end. Where a stiff direction caused it, the gradient says so, and the run goes on.
    for value_tolerance in (_VALUE_TOLERANCE, 0.0):
        options = {"maxiter": max_steps, "gtol": _GRADIENT_TOLERANCE, "ftol": value_tolerance, "maxcor": 20}
        with scipy_on_one_thread():
            result = scipy.optimize.minimize(
                loss_and_gradient, point, jac=True, method="L-BFGS-B", bounds=bounds, callback=watch, options=options
            )
        point, slope = result.x, np.abs(np.clip(result.x - result.jac, bounds.lb, bounds.ub) - result.x).max()
        if result.status != 0 or slope < _STALLED_GRADIENT / 10:
            break
    return start_loss + result.fun, bool(result.status != 1 and slope < _STALLED_GRADIENT)
