"""The diagonal of a covariance C whose correlations die out, from few products with it (Tang and Saad, 2012).

The rows are dealt into colours, so that those of one colour lie far apart. For a vector v that is ±1/σ on one colour
and zero elsewhere, (C v)ᵢ / vᵢ is Cᵢᵢ plus the covariances with those far rows, under random signs. Rounds with other
signs measure that error, and average it out.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable

import torch
from torch import Tensor

from .._covariances.places import Places, centres_and_widths
from .._solvers.neighbours.groups import in_tree_order
from .._solvers.sampling import draws_needed
from .._support import memory, random
from .._support.arrays import as_numpy
from .._support.progress import Progress

_COLOURS, _DRAWS_IN_A_ROUND = 64, 80  # A probe's solve takes a little longer than a draw's.
_TARGET = 0.8  # The rms error of the deviations, in tolerances.


def probed_variances(
    times: Callable[[Tensor], Tensor], places: Places, pilot: Tensor, tolerance: float
) -> Tensor | None:
    """diag C, with deviations within the tolerance. None if draws would take fewer solves.

    Args:
        times: Multiplies columns by C.
        places: Where the rows lie.
        pilot: The positive variances that errors are relative to, roughly.
        tolerance: ``settings.sampling_tolerance``.
    """
    centres = as_numpy(centres_and_widths(places.rows())[0] / places.unit())
    colours = torch.as_tensor(in_tree_order(centres), device=pilot.device) % _COLOURS
    total, squares = torch.zeros_like(pilot), torch.zeros_like(pilot)
    with Progress("Computing variances") as bar:
        for rounds in itertools.count(1):
            shares = _probed(times, colours, pilot) / pilot
            total, squares = total + shares, squares + shares.square()
            if rounds > 1:
                spread = float((squares - total.square() / rounds).mean()) / (rounds - 1)
                needed = spread / (2 * _TARGET * tolerance) ** 2  # A deviation has half its variance's relative error.
                if needed <= rounds:
                    return pilot * (total / rounds).clamp_min(0)
                if not (needed - rounds) * _DRAWS_IN_A_ROUND < draws_needed(tolerance):
                    break
                bar.update(rounds / needed)
    return None


def _probed(times: Callable[[Tensor], Tensor], colours: Tensor, pilot: Tensor) -> Tensor:
    """(C v)ᵢ / vᵢ, for the v of each row's colour."""
    weights, result = random.normal(pilot.shape, pilot).sign() * pilot.rsqrt(), torch.zeros_like(pilot)
    for some in memory.spans(_COLOURS, max(8, memory.small_share(len(pilot), on=pilot.device))):
        is_own = colours.unsqueeze(-1) == torch.arange(some.start, some.stop, device=colours.device)
        result += (times(is_own * weights.unsqueeze(-1)) * is_own).sum(-1) / weights
    return result
