"""Whether a variational model has enough inducing points, and adding more."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from .. import settings
from .._models.induced import InducedModel
from .._models.inducing import JITTER, MATRICES_HELD, least_explained
from .._support import memory, parallel
from .._support.cost import rates_on

_SAMPLED_ROWS, _CHUNK_ROWS = 1024, 128
_AMPLE = 0.25  # The most that ample points miss of the rows' posterior variance.
_ENOUGH, _TOO_FEW = 0.2, 0.5  # Likewise, of their leave-one-out variance.
_OVERCONFIDENT = 2.0
# The time that setting q(u) may be expected to take, for points that are wanted and for points that are needed.
_WANTED_SECONDS, _NEEDED_SECONDS = 5.0, 60.0
_MOST_VALUES = 4096
_NATURAL_STEPS = 20  # The work of setting q(u) by iteration, over that of its closed form.


class Shortfall(NamedTuple):
    """What the inducing values miss of a sample of rows. The tensors are (values,).

    Attributes:
        means: The posterior means.
        missed: d = diag(K − Φ Φᵀ), the prior variance that they leave unexplained.
        held: s = diag(Φ S Φᵀ), the rest of the posterior variance.
        precisions: λ = −2 ∂ E log p(y | g) / ∂ Var g, which is 1 / noise if the likelihood is Gaussian.
        weight: How many rows each stands for.
    """

    means: Tensor
    missed: Tensor
    held: Tensor
    precisions: Tensor
    weight: float

    @property
    def is_ample(self) -> bool:
        """Whether more points would hardly narrow the posterior: Σ λ d is small beside Σ λ (d + s).

        Σ λ d is twice the trace term of the bound, so the bound's hyperparameters then have little bias too.
        """
        return bool(self.precisions @ self.missed <= _AMPLE * self.precisions @ (self.missed + self.held))

    @property
    def is_enough(self) -> bool:
        """Whether the mean is near the exact one: d is small beside a row's leave-one-out variance."""
        return self._misses_at_most(_ENOUGH)

    @property
    def is_too_few(self) -> bool:
        return not self._misses_at_most(_TOO_FEW)

    def _misses_at_most(self, share: float) -> bool:
        """Whether d is on average within this share of the leave-one-out variance, 1 / (λ (1 − λ s))."""
        shares = self.missed * self.precisions * (1 - self.precisions * self.held).clamp_min(0)
        return self.is_ample or bool(shares.sum() <= share * self.precisions.count_nonzero())

    def errors_under(self, other: Shortfall) -> Tensor:
        """The expected squared errors of these means, if the other posterior is right."""
        return (self.means - other.means).square() + other.missed + other.held

    def understates(self, squared_errors: Tensor) -> bool:
        """Whether these are far more than the posterior variances."""
        return bool(self.precisions @ squared_errors > _OVERCONFIDENT * self.precisions @ (self.missed + self.held))

    def evidence(self, bound: float) -> float:
        """The bound without its trace term, −Σ λ d / 2, which would count against rough fields in a comparison."""
        return bound + self.weight * float(self.precisions @ self.missed) / 2


class Growth:
    """Measures a model's ``Shortfall``, and doubles its inducing points while that is affordable.

    ``order`` is the positions of the rows that have targets, in random order.
    """

    def __init__(self, model: InducedModel, order: Tensor) -> None:
        self._model, self._rows, self._sample = model, order.sort().values, order[:_SAMPLED_ROWS].sort().values

    @torch.no_grad()
    def shortfall(self) -> Shortfall:
        """That at the model's present parameters."""
        model, (mean, root), columns = self._model, self._model._belief(), []
        with parallel.alone():
            posterior = model._conditioned(detached=False)
            for positions in self._sample.split(_CHUNK_ROWS):
                level, features, missed = model._projected(posterior, positions)
                means, held = level + features @ mean, (features @ root).square().sum(-1)
                with torch.enable_grad():
                    variances = (missed + held).requires_grad_()
                    total = model._expected_log_likelihoods(positions, means, variances).sum()
                precisions = -2 * torch.autograd.grad(total, variances)[0]
                missed = missed - 10 * JITTER * features.square().sum(-1)  # No number of points removes the jitter.
                columns.append(torch.stack([means, missed.clamp_min(0), held, precisions.clamp_min(0)]).nan_to_num(0))
        parallel.current_team().follow_(table := torch.cat(columns, -1))
        means, missed, held, precisions = table
        return Shortfall(means, missed, held, precisions, len(self._rows) / len(self._sample))

    @torch.no_grad()
    def add_points(self, shortfall: Shortfall, thrifty: bool) -> bool:
        """Add points if this shortfall is worth their cost, and say whether any were. The posterior stays the same.

        With ``thrifty``, no more time is allowed for points that are needed than for those that are wanted.
        """
        model, strategy = self._model, self._model.variational_strategy
        points, (mean, root) = strategy.inducing_points, model._belief()
        each = len(mean) // len(points)
        budget = min(
            _WANTED_SECONDS if thrifty or shortfall.is_enough else _NEEDED_SECONDS, settings.time_limit.value()
        )
        counts = (2 * len(points), 3 * len(points) // 2)
        count = next((count for count in counts if self._is_affordable(count, each * count, budget)), None)
        if shortfall.is_ample or count is None:
            return False
        with parallel.alone():
            added = least_explained(model._conditioned(detached=False), model._batch(self._rows), count - len(points))
        team = parallel.current_team()
        team.follow_(found := points.new_tensor([len(added)]))
        if not found:
            return False
        team.follow_(added := points.new_zeros(int(found), points.shape[-1]) if team.rank else added)
        # The new whitened values are independent of the old ones, and start as their prior.
        zeros = mean.new_zeros(each * len(added))
        strategy.assign(
            torch.cat([points, added]), torch.cat([mean, zeros]), torch.block_diag(root, (zeros + 1).diag())
        )
        return True

    @torch.no_grad()
    def take_rows(self, are_needed: bool = False) -> bool:
        """Make the rows the inducing values, if that is affordable, and say whether it was. q(u) starts as the prior.

        Nothing of the rows is then missed, however rough the field. Where more points ``are_needed``, the rows get the
        time that those would, once they are no more than twice as many.
        """
        model, strategy, count = self._model, self._model.variational_strategy, len(self._rows)
        if count > (2 * len(strategy.inducing_points) if are_needed else _MOST_VALUES):
            return False
        budget = min(_NEEDED_SECONDS if are_needed else _WANTED_SECONDS, settings.time_limit.value())
        forming = model._prior().covariance_of(model._batch(self._rows)).own_cost.dense
        if not self._is_affordable(0, count, budget - 2 * forming):  # Once for the factor, and once for the features.
            return False
        ones = strategy.inducing_points.new_ones(count)
        strategy.assign(strategy.inducing_points, 0 * ones, ones.diag(), self._rows)
        return True

    def _is_affordable(self, points: int, values: int, budget: float) -> bool:
        """Whether q(u) could be set for this many points and inducing values, in memory and in ``budget`` seconds."""
        model, rates = self._model, rates_on(self._rows.device)
        rows = len(self._rows) * model.train_targets.shape[1:].numel()
        algebra = (8 * rows + 6 * values) * values**2 * rates.flop
        kernel = 2 * len(self._rows) * model._points_in_each_row() * points * rates.kernel
        seconds = (algebra + kernel) * (1 if model._has_closed_form else _NATURAL_STEPS)
        fits = memory.fits(MATRICES_HELD, values, values, on=self._rows.device)
        return values <= _MOST_VALUES and fits and seconds <= budget


def too_few_advice(model: InducedModel) -> str:
    """Why a model with too few inducing points has no more, and what to do."""
    strategy = model.variational_strategy
    problem = (
        f"Its {len(strategy.inducing_points):,} inducing points are too few for the detail in the data, so its means "
        "and error bars may be far off."
    )
    remedy = (
        "More would take much time or memory. Pass a larger `inducing`, fit smaller regions one at a time"
        if strategy.is_automatic
        else "Leave out `inducing` so that `fit` chooses how many, pass more"
    )
    return f"{problem} {remedy}, or, if the noise is Gaussian, use an ExactAffineGP."
