"""A variational model's kernel and mean, learned by an exact model of the same rows.

Blocks of rows can miss a cycle that all rows show. And a heavy-tailed likelihood, left to itself, takes a real field's
edges for errors of measurement, so that its error bars miss them. The exact model leaves out only gross outliers.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .._models.data import DataSet
from .._models.ensemble import by_name, hyperparameters, in_logarithms, values_in
from .._models.exact import ExactAffineGP
from .._models.expectations import data_sets
from .._models.heavy_tails import has_heavy_tails
from .._models.likelihood import likelihood_for, parts_of
from .._support import parallel
from .._support.progress import Progress
from .exact import fit_exact

# In standard deviations. The first fit's are inflated by the outliers, so it has the nearer limit.
_LIMITS = 3.0, 6.0, 6.0, 6.0
_SAME_SCATTER = 0.1  # Other outliers are worth another fit if they change the rms residual by this share.
_USUAL_SHARE = 0.75  # At least so many of the rows are taken to be sound.


class Counterpart:
    """An ``ExactAffineGP`` that shares the model's rows, kernel, mean and Gaussian likelihoods.

    It learns a Gaussian noise in place of each heavy-tailed one. It takes the targets at ``positions``.

    Attributes:
        evaluations: Of its likelihood, so far.
    """

    def __init__(self, model: Any, positions: Tensor, bar: Progress) -> None:
        self._model, self._bar, self.evaluations = model, bar, 0
        observed, targets = model.observed, model.train_targets
        self._targets = torch.full_like(targets, torch.nan).index_copy(0, positions, targets[positions])
        sets, start = [], 0
        self._screened: dict[int, slice] = {}  # The rows of the data sets that may hold outliers, by their number.
        for number, (likelihood, values) in enumerate(data_sets(model.likelihood, self._targets)):
            rows = slice(start, start := start + values.numel() // targets.shape[1:].numel())
            if has_heavy_tails(likelihood):
                likelihood, values = None, self._targets[rows]
                if not values.isnan().all():
                    self._screened[number] = rows
            sets.append(DataSet(observed[rows], values, None, likelihood))
        parts = {"kernel": model.covar_module, "mean": model.mean_module}
        likelihood = likelihood_for(sets, observed, targets.dtype)
        self._exact = ExactAffineGP(observed, self._targets, likelihood=likelihood, **parts)

    def fit(self, max_steps: int, uncertainty: bool) -> bool:
        """Fit it, again without any gross outliers until those settle, and say whether the last fit converged."""
        for limit in (*_LIMITS * bool(self._screened), None):
            converged, _, evaluations = fit_exact(self._exact, max_steps, uncertainty, self._bar)
            self.evaluations += evaluations
            if limit is None or not self._screen(limit):
                break
        return converged

    def _screen(self, limit: float) -> bool:
        """Leave out each data set's outliers, if that changes the scatter of any. Say whether it does."""
        parallel.current_team().follow_(scores := self._scores())
        is_sound, is_kept = torch.ones_like(scores, dtype=torch.bool), ~self._exact.train_targets.isnan()
        changes = []
        for rows in self._screened.values():
            own = scores[rows]
            is_sound[rows] = _within(own, limit)
            changes.append(abs(_rms(own[is_sound[rows]]) / _rms(own[is_kept[rows]]) - 1))
        if max(changes) < _SAME_SCATTER:
            return False
        self._exact.set_train_data(targets=self._targets.where(is_sound, torch.nan))
        return True

    @torch.no_grad()
    def _scores(self) -> Tensor:
        """Each target's distance, in standard deviations, from its prediction by the other rows that were kept."""
        exact, targets = self._exact, self._targets
        scores, parts = exact.leave_one_out().standardised, parts_of(exact.likelihood, targets.shape)
        is_out = scores.isnan() & ~targets.isnan()
        for number, own in self._screened.items():
            if len(rows := own.start + is_out.view(len(targets), -1)[own].any(-1).nonzero().squeeze(-1)):
                predicted = exact._posterior_of(exact._rows(exact.observed).select(rows), None)
                apart = (targets[rows] - predicted.mean) / parts[number][0](predicted).stddev
                scores[rows] = apart.where(is_out[rows], scores[rows])
        return scores.abs()

    def ensemble(self) -> list[Tensor]:
        """What ``Ensemble.store`` takes, laid out for the model. What is not shared has its present value."""
        if not (stored := self._exact.ensemble.take()):
            return []
        (_, members, weights, ranges), fitted = stored, values_in(self._model)
        ranges = self._laid_out(ranges, in_logarithms(self._model, fitted))
        return [fitted, self._laid_out(members, fitted), weights, ranges]

    def _laid_out(self, values: Tensor, own: Tensor) -> Tensor:
        """Copies of the model's ``own`` values, with the exact model's for what the two share."""
        result, found = own.repeat(len(values), 1), by_name(self._exact, values)
        theirs, ours = hyperparameters(self._exact), hyperparameters(self._model)
        for name, piece in by_name(self._model, result).items():
            if theirs.get(name) is ours[name]:
                piece.copy_(found[name])
        result[:, -1] = values[:, -1]
        return result


def _within(scores: Tensor, limit: float) -> Tensor:
    """The fewest scores such that all others exceed ``limit`` times their root mean square."""
    ordered = scores[~scores.isnan()].sort().values
    limits = limit * (ordered.square().cumsum(0) / torch.ones_like(ordered).cumsum(0)).sqrt()
    is_last = torch.cat([ordered[1:] > limits[:-1], ordered.new_ones(1, dtype=torch.bool)])
    is_last[: int(_USUAL_SHARE * len(ordered))] = False
    return scores <= ordered[is_last][0]


def _rms(values: Tensor) -> Tensor:
    return values.square().mean().sqrt()
