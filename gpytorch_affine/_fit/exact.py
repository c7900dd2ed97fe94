"""``fit``: maximum marginal likelihood by L-BFGS-B, from starts that suit the data."""

from __future__ import annotations

import math
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
import scipy.optimize
import torch
from gpytorch.mlls import ExactMarginalLogLikelihood
from gpytorch.models import ExactGP
from torch import Tensor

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
_FEW_ROWS, _RUNS_FOR_FEW_ROWS = 150, 3


class ConvergenceWarning(UserWarning):
    """``fit`` stopped before it reached an optimum."""


class FitResult(NamedTuple):
    """The outcome of ``fit``. ``log_likelihood`` is the total over all rows, with the priors' log densities."""

    converged: bool
    log_likelihood: float
    evaluations: int


def fit(model: ExactGP, *, max_steps: int = 500, progress: bool = True) -> FitResult:
    """Learn a model's parameters by maximising its marginal likelihood, and leave it in eval mode.

    Frozen parameters, priors and constraints are honoured. The search starts from the best of the current values
    and several guesses on the scale of the data. If it does not converge, a ``ConvergenceWarning`` says so. If it is
    interrupted, the model keeps the best parameters found.

    Args:
        model: An ``ExactAffineGP``, or any ``ExactGP``.
        max_steps: The most L-BFGS-B iterations from each start.
        progress: Whether to show a bar on standard error once the fit has taken two seconds.
    """
    if not isinstance(model, ExactGP) or model.train_targets is None:
        raise TypeError(f"fit got a {type(model).__name__}; expected an ExactAffineGP, or an ExactGP with data.")
    if not isinstance(max_steps, int) or max_steps < 1:
        raise ValueError(f"max_steps is {max_steps!r}; expected a whole number of at least 1.")
    if model.train_targets.isnan().all():
        model.eval()
        return FitResult(True, 0.0, 0)

    with _training_in_float64(model), Progress("Fitting", progress) as bar:
        objective = _Objective(model, bar)
        try:
            converged = _search(objective, max_steps)
        finally:
            objective.restore(objective.best)
    if not converged:
        warnings.warn(
            f"fit did not converge in {objective.evaluations} evaluations; the model has the best parameters found. "
            "Raise `max_steps`, or, if the rows are noise-free and the kernel very smooth, allow some noise.",
            ConvergenceWarning,
            stacklevel=2,
        )
    return FitResult(converged, -objective.lowest * model.train_targets.numel(), objective.evaluations)


class _Objective:
    """The negative log likelihood for each row, remembering the best parameters that it has seen."""

    def __init__(self, model: ExactGP, bar: Progress) -> None:
        self.model, self.bar = model, bar
        self.parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
        self._likelihood = ExactMarginalLogLikelihood(model.likelihood, model)
        self.best, self.lowest, self.evaluations = self.state(), math.inf, 0
        self.failure: Exception | None = None
        self.fraction = 0.0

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
            loss = -self._likelihood(self.model(*self.model.train_inputs), self.model.train_targets).sum()
        except (ValueError, NotConvergedError, torch.linalg.LinAlgError) as error:  # As outside a prior's support.
            self.failure = self.failure or error
            return torch.tensor(math.inf)
        if loss.item() < self.lowest:
            self.best, self.lowest = self.state(), loss.item()
        return loss.nan_to_num(math.inf, math.inf)


def _search(objective: _Objective, max_steps: int) -> bool:
    """Optimise from the promising starts, and say whether the best run converged."""
    with torch.no_grad():
        candidates = [(objective().item(), objective.state())]
        if isinstance(objective.failure, ValueError) and not isinstance(objective.failure, ContradictionError):
            raise objective.failure
        starts = Starts(objective.model)
        if objective.parameters:
            candidates += [(objective().item(), objective.state()) for _ in starts.guesses()]
    if not math.isfinite(objective.lowest):
        raise objective.failure or ValueError("The likelihood is not finite at any start. Check the kernel and mean.")
    if not objective.parameters:
        return True

    ranked = sorted(candidates, key=lambda candidate: candidate[0])
    chosen = ranked[: _RUNS_FOR_FEW_ROWS if objective.model.train_targets.numel() <= _FEW_ROWS else 1]
    users = min(candidates[:2], key=lambda candidate: candidate[0])
    if not starts.is_simple and not any(users is candidate for candidate in chosen):
        chosen.append(users)  # The user's lengthscales may say which term of a sum is meant for what.

    outcomes = []
    for index, (loss, state) in enumerate(chosen):
        if math.isfinite(loss):
            objective.restore(state)
            span = (index / len(chosen), 1 / len(chosen))
            outcomes.append(_descend(objective, starts.coordinates(), loss, max_steps, span))
    best = min(loss for loss, _ in outcomes)
    return any(converged for loss, converged in outcomes if loss <= best + 1e-6)


def _descend(
    objective: _Objective, coordinates: Coordinates, start_loss: float, max_steps: int, span: tuple[float, float]
) -> tuple[float, bool]:
    """One run of L-BFGS-B: its final loss, and whether it converged. ``span`` is its part of the progress bar."""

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
        result = scipy.optimize.minimize(
            loss_and_gradient, point, jac=True, method="L-BFGS-B", bounds=bounds, options=options
        )
        point, slope = result.x, np.abs(np.clip(result.x - result.jac, bounds.lb, bounds.ub) - result.x).max()
        if result.status != 0 or slope < _STALLED_GRADIENT / 10:
            break
    return start_loss + result.fun, bool(result.status != 1 and slope < _STALLED_GRADIENT)


@contextmanager
def _training_in_float64(model: ExactGP) -> Iterator[None]:
    """A line search needs more digits than float32 has. Afterwards each parameter has its own dtype again."""
    dtype, inputs = model.train_targets.dtype, model.train_inputs
    precisions = [(parameter, parameter.dtype) for parameter in model.parameters()]
    model.double().train()
    try:
        with torch.enable_grad():
            yield
    finally:
        learned = [parameter.data for parameter, _ in precisions]
        model.to(dtype).eval()
        if isinstance(inputs[0], Tensor):
            model.train_inputs = inputs
        for (parameter, precision), values in zip(precisions, learned, strict=True):
            parameter.data = values.to(precision)
