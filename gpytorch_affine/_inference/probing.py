"""The diagonal of a covariance C whose correlations die out, from few products with it (Tang and Saad, 2012).

The rows are dealt into colours, so that those of one colour lie far apart. For a vector v that is ±1/σ on one colour
and zero elsewhere, (C v)ᵢ / vᵢ is Cᵢᵢ plus the covariances with those far rows, under random signs. Rounds with other
signs measure that error, and average it out.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from .._solvers.neighbours.groups import in_tree_order
from .._solvers.sampling import draws_needed
from .._support import memory, random
from .._support.progress import Progress

_COLOURS, _DRAWS_IN_A_ROUND = 64, 80  # A probe's solve takes a little longer than a draw's.
_TARGET = 0.8  # The rms error of the deviations, in tolerances.
_LEAST_SHARE = 0.25  # Of a pilot's variance.


def probed_variances(
    times: Callable[[Tensor], Tensor], centres: np.ndarray, pilot: Tensor, tolerance: float
) -> Tensor | None:
    """diag C, with deviations within the tolerance. None if draws would take fewer solves.

    Args:
        times: Multiplies columns by C.
        centres: Where the rows lie.
        pilot: Their variances, roughly, and positive.
        tolerance: ``settings.sampling_tolerance``.
    """
    colours = torch.as_tensor(in_tree_order(centres), device=pilot.device) % _COLOURS
    total, squares, allowed = (
        torch.zeros_like(pilot),
        torch.zeros_like(pilot),
        draws_needed(tolerance) / _DRAWS_IN_A_ROUND,
    )
    with Progress("Computing variances") as bar:
        for rounds in itertools.count(1):
            shares = _probed(times, colours, pilot) / pilot
            total, squares = total + shares, squares + shares.square()
            if rounds > 1:
                # A deviation's relative error is half that of its variance.
                needed = (
                    float((squares - total.square() / rounds).mean()) / (rounds - 1) / (2 * _TARGET * tolerance) ** 2
                )
                if needed <= rounds:
                    return pilot * (total / rounds).clamp_min(_LEAST_SHARE)
                if not needed - rounds < allowed:
                    break
                bar.update(rounds / needed)
    return None


def _probed(times: Callable[[Tensor], Tensor], colours: Tensor, pilot: Tensor) -> Tensor:
    """(C v)ᵢ / vᵢ, for the v of each row's colour."""
    weights, result = random.normal(pilot.shape, pilot).sign() * pilot.rsqrt(), torch.zeros_like(pilot)
    for some in memory.spans(_COLOURS, max(8, memory.small_share(len(pilot)))):
        is_own = colours.unsqueeze(-1) == torch.arange(some.start, some.stop, device=colours.device)
        result += (times(is_own * weights.unsqueeze(-1)) * is_own).sum(-1) / weights
    return result
