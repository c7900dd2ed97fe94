"""Fitting counts by iterated linearisation: each row's log rate is held linear in f while the rest is optimised."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from .._models.counts import PoissonAffineGP
from .._support.cholesky import whiten
from .descent import descend
from .objective import Objective
from .parameters import State, restore, state_of
from .variational import VariationalFit

_MOST_ROUNDS, _MOST_LINEARISATIONS = 20, 100
_SMALL_MOVE = 0.01  # Of q(u), in posterior standard deviations.
_SMALL_GAIN = 0.01  # Of the bound, from a round of optimising the hyperparameters.
_SMALL_BLOCK_GAIN = 0.05


class CountFit(VariationalFit):
    """Alternates between optimising the hyperparameters with the rows linearised, and linearising about the new q(u).

    Large counts confine f to the curved surface A exp f ≈ counts, where steps on the exact bound must be tiny.
    """

    _model: PoissonAffineGP

    def run(self, max_steps: int, batch_size: int | None, uncertainty: bool) -> tuple[bool, float, int]:
        self._model._linearise()
        try:
            return super().run(max_steps, batch_size, uncertainty)
        finally:
            self._model._linearised = None

    def _fit_blocks(self, max_steps: int) -> bool:
        converged = super()._fit_blocks(max_steps)
        for _ in range(_MOST_ROUNDS if self._hyperparameters else 0):
            self._with_optimal_q(self._blocks.rows)
            objective = self._block_objective()
            with objective.keeping_the_best():
                before = objective.without_gradients()
                _, converged = descend(objective, self._coordinates(), before, max_steps, (0.9, 0.1))
            if (before - objective.lowest) * objective.count < _SMALL_BLOCK_GAIN:
                return converged
        return not self._hyperparameters

    def _fit_rows(self, positions: Tensor, max_steps: int) -> tuple[bool, float]:
        converged, _ = super()._fit_rows(positions, max_steps)
        objective = self._with_optimal_q(positions)
        for _ in range(_MOST_ROUNDS if self._hyperparameters else 0):
            start, before, had_converged = objective.best, objective.lowest, self._q_converged
            with objective.keeping_the_best():
                _, converged = descend(objective, self._coordinates(), before, max_steps, (0.9, 0.1))
            proposal = objective.best
            # The linearisation holds only near the start, so a shorter step may do better.
            for share in (1.0, 0.5, 0.1, 0.0):
                restore(self._learned, _between(start, proposal, share))
                objective = self._with_optimal_q(positions)
                is_no_worse = objective.lowest < before + _SMALL_GAIN / len(positions)
                if is_no_worse and (self._q_converged or not had_converged):
                    break
            if (before - objective.lowest) * len(positions) < _SMALL_GAIN:
                return converged, objective.lowest
        return not self._hyperparameters, objective.lowest

    @torch.no_grad()
    def _with_optimal_q(self, positions: Tensor) -> Objective:
        """Linearise the rows about q(u) and optimise q(u), in turn, until it stops moving. Oscillations are damped."""
        rate, last = 1.0, None
        for _ in range(_MOST_LINEARISATIONS):
            self._model._linearise()
            start = state_of(self._q)
            objective = super()._with_optimal_q(positions)
            move = torch.column_stack([new - old for new, old in zip(self._q, start, strict=True)])
            if last is not None and whiten(self._q.root, move).norm(dim=0).max() < _SMALL_MOVE:
                return objective
            rate = max(0.05, rate / 2) if last is not None and (move * last).sum() < 0 else min(1.0, 1.5 * rate)
            restore(self._q, _between(start, self._q, rate))
            last = move
        self._q_converged = False
        return objective


def _between(start: Sequence[Tensor], end: Sequence[Tensor], share: float) -> State:
    return [old.lerp(new, share) for old, new in zip(start, end, strict=True)]
