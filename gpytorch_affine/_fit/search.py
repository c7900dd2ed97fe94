"""Multi-start optimisation: which starts to descend from."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from .._solvers.base import ContradictionError
from .coordinates import Coordinates
from .descent import descend
from .objective import Objective
from .parameters import State, restore, state_of
from .starts import Starts

# Few rows are cheap to fit, and their likelihood often has several peaks close together.
FEW_ROWS = 150
_MOST_RUNS = 5
CLUSTER_ERROR = 0.1  # In nats for each value: how far a sample's few clusters may mislead.
# A start is skipped if it is this many nats below the best start, beyond what the first run gained. The first margin
# is for a peak, which has no better start in its basin. The second is for other starts, tried only if rows are few.
_PEAK_MARGIN, _SLOPE_MARGIN = 12.0, 2.0
_SAME_BASIN, _SAME_PLACE = 1.5, 0.6  # Distances between `Starts.position`s.


class _Start(NamedTuple):
    loss: float
    state: State
    position: Tensor


def search(
    objective: Objective,
    learned: list[nn.Parameter],
    make_starts: Callable[[], Starts],
    max_steps: int,
    cheap: bool,
    larger: Sequence[Objective] = (),
) -> bool:
    """Optimise ``learned`` from each promising start, and say whether the best run converged.

    The starts are the present parameters and the guesses of ``make_starts()``, tried in order of their loss. One near
    where a run has begun or ended is skipped. ``cheap`` says that runs cost little, so that more are worth trying.
    If the objective is a sample's, the first of the ``larger`` ones chooses among peaks that it leaves close.
    """
    loss = objective.without_gradients()
    if isinstance(objective.failure, ValueError) and not isinstance(objective.failure, ContradictionError):
        raise objective.failure
    candidates = []
    if learned:
        first, starts = state_of(objective.parameters), make_starts()

        def current_start(loss: float) -> _Start:
            objective.team.follow_(position := starts.position())
            return _Start(loss, state_of(objective.parameters), position)

        restore(objective.parameters, first)
        candidates.append(current_start(math.inf if starts.has_unset_periods else loss))
        guesses = starts.guesses()
        objective.team.follow_(count := candidates[0].position.new_tensor([len(guesses)]))
        for index in range(int(count)):  # The objective takes the first rank's values, whatever these are.
            restore(learned, guesses[index % len(guesses)])
            candidates.append(current_start(objective.without_gradients()))
    if not math.isfinite(objective.lowest):
        raise objective.failure or ValueError("The likelihood is not finite at any start. Check the kernel and mean.")
    if not learned:
        return True

    # The user's values may say which term of a sum is meant for what.
    users = None if starts.is_simple else min(candidates[:2], key=lambda start: start.loss)
    ranked = sorted((start for start in candidates if math.isfinite(start.loss)), key=lambda start: start.loss)
    outcomes: list[tuple[float, bool]] = []
    visited: list[Tensor] = []
    peaks: list[_Start] = []
    for place, start in enumerate(ranked):
        if outcomes and start is not users:
            shortfall = (start.loss - ranked[0].loss - (ranked[0].loss - outcomes[0][0])) * objective.count
            is_peak = _distance(start, [each.position for each in ranked[:place]]) > _SAME_BASIN
            is_new = _distance(start, visited) > _SAME_PLACE
            margin = _PEAK_MARGIN if is_peak else _SLOPE_MARGIN if cheap else -math.inf
            if len(outcomes) >= _MOST_RUNS or not is_new or shortfall > margin:
                continue
        restore(objective.parameters, start.state)
        span = 1 - 0.5 ** len(outcomes), 0.5 ** (len(outcomes) + 1)
        outcomes.append(descend(objective, Coordinates(starts.groups()), start.loss, max_steps, span))
        peaks.append(current_start(outcomes[-1][0]))
        visited += start.position, peaks[-1].position
    if larger:
        _choose(objective, larger[0], peaks)
    best = min(loss for loss, _ in outcomes)
    return any(converged for loss, converged in outcomes if loss <= best + 1e-6)


def _choose(sample: Objective, larger: Objective, peaks: list[_Start]) -> None:
    """Make the sample's best state that of the peak which the larger objective prefers."""
    rivals: list[_Start] = []
    for peak in sorted(peaks, key=lambda peak: peak.loss):
        is_new = not rivals or _distance(peak, [each.position for each in rivals]) > _SAME_BASIN
        if is_new and peak.loss < sample.lowest + CLUSTER_ERROR:
            rivals.append(peak)

    def judged(peak: _Start) -> float:
        restore(sample.parameters, peak.state)
        return larger.without_gradients()

    if len(rivals) > 1:
        sample.best = min(rivals, key=judged).state


def _distance(start: _Start, positions: list[Tensor]) -> float:
    """The distance in the maximum norm from a start to the nearest of these positions."""
    return float((torch.stack(positions) - start.position).abs().amax(-1).min())
