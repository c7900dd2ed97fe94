"""One more member for a model of A exp f: detail so fine that the rows average most of it away.

Totals show how much a field varies where it is high, but not where it is low, and a few dozen often look smooth by
chance. So their verdict on detail is not trusted, and this member's weight is an assumption.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import scipy.optimize
import torch
from torch import Tensor

from .._models.ensemble import set_values, values_in
from .._models.linearised import Linearised
from .._models.log_link import PATCHES_IN_A_BOX
from .._priors.terms import covariance_terms, total_covariance
from .fine_scale import FineScale

MOST_WITHIN = 4.0  # About the largest variance of f within a row for which linearising holds.
_WEIGHT, _PATCHES = 1 / 3, 8 * PATCHES_IN_A_BOX
_WITHIN_OVER_BETWEEN = 2.0  # The variance of f across a row's width, over that between rows.
_MOST_NATS = 4.0  # What that may cost the likelihood.
_NONE = 1e-6  # A share of the rows' variance that stands for no detail.


@torch.no_grad()
def add_hidden_detail(model: Any, fine: FineScale, known: Linearised, loss: Callable[[], float]) -> None:
    """Add the member to the ensemble. It has the fitted values, but for the fine-scale term.

    That term has many more patches, and adds at least as much to the rows as the fitted one. It is then raised until f
    varies more within rows than between them, or until the ``loss``, the negative log likelihood, objects.
    """
    fitted, members, weights, ranges = model.ensemble.take()
    kernel = model.covar_module
    try:
        _make_finer(model, fine, known)
        wanted = _WITHIN_OVER_BETWEEN * fine.variance * _leverage(known)
        wanted -= variance_within(kernel.outputscale, kernel.base_kernel, fine.size / math.sqrt(fine.axes))
        if (wanted := wanted.clamp_max(MOST_WITHIN)) > kernel.fine_variance:
            _raise_towards(kernel.raw_fine_variance, float(wanted.log()), loss)
        members = torch.cat([members, values_in(model).unsqueeze(0)])
        weights = torch.cat([weights * (1 - _WEIGHT), weights.new_tensor([_WEIGHT])])
    finally:
        set_values(model, fitted)
        model.ensemble.store(fitted, members, weights, ranges)


def variance_within(variance: Tensor, correlation: Any, lag: Tensor) -> Tensor:
    """A term's semivariogram, σ² (1 − k(lag))."""
    return variance * (1 - correlation.forward(0 * lag[None], lag[None]).sum())


def _make_finer(model: Any, fine: FineScale, known: Linearised) -> None:
    """Shorten the fine lengthscale, and raise the variance so that the term adds the same to the rows."""
    kernel = model.covar_module

    def added_to_rows() -> Tensor:
        return total_covariance(covariance_terms(model._terms()[-1:], known.rows, known.rows)).diagonal().sum()

    before = added_to_rows() if kernel.has_fine_scale else None
    patches = PATCHES_IN_A_BOX if known.data.boxes else _PATCHES  # Nodes would not resolve more.
    kernel.fine_kernel.raw_lengthscale.copy_(fine.lengthscale(patches).log())
    if before is None:
        kernel.raw_fine_variance.fill_((_NONE * fine.variance).log())
    else:
        most = kernel.raw_fine_variance.clamp_min(math.log(MOST_WITHIN))
        kernel.raw_fine_variance.add_((before / added_to_rows()).log()).clamp_(max=most)


def _leverage(known: Linearised) -> Tensor:
    """The share of the rows' scatter that is not noise: 1 less the mean of noise over leave-one-out variance."""
    noise = known.noise.diagonal()[known.observations.present]
    return 1 - ((noise / known.leave_one_out()[1]).nan_to_num() if noise.any() else noise).mean()


def _raise_towards(log_variance: Tensor, highest: float, loss: Callable[[], float]) -> None:
    """Raise it to ``highest``, or to where the loss has risen by ``_MOST_NATS``."""
    lowest, limit = float(log_variance), loss() + _MOST_NATS

    def margin(value: float) -> float:
        log_variance.fill_(value)
        return max(limit - loss(), -1e3)  # The loss is infinite where the data are impossible.

    if margin(highest) < 0:
        log_variance.fill_(scipy.optimize.brentq(margin, lowest, highest, xtol=0.05))
