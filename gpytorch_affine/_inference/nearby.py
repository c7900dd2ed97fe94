"""diag X S⁻¹ Xᵀ from the observed rows near each query, with a correction that also checks it.

Kriging from nearby rows N alone explains the variance x_Nᵀ S_NN⁻¹ x_N. What the other rows explain besides is the mean
square of the difference between the full and the local prediction, on data y drawn from N(0, S). With v = S⁻¹ y, which
is what is drawn, that difference is xᵀ v − x_Nᵀ S_NN⁻¹ (S v)_N. It is small, so a few draws give it well enough.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from .._covariances.algebra import Diagonal
from .._covariances.base import Covariance
from .._covariances.places import Places
from .._matrices.base import EVERYTHING, Index, Kept, multiply
from .._solvers.base import Solver, System
from .._solvers.kronecker import with_separable_noise
from .._solvers.neighbours.factor import Groups, batches_of, block_seconds, cholesky_of
from .._solvers.neighbours.groups import Neighbourhoods
from .._solvers.neighbours.layout import Layout, layout_of
from .._solvers.sampling import draws_needed
from .._support import memory, parallel, random
from .._support.arrays import as_numpy
from .._support.cost import require_time, shown
from .accuracy import LEAST_VARIANCE

_WIDTHS = (96, 192, 384, 768, 1536)  # Rows in a neighbourhood.
# Those for each one that lies among its queries: at first, and for queries that lay too near the edge of theirs.
_USUAL_MARGIN, _WIDE_MARGIN = 4, 32
_FEWEST_DRAWS, _PILOT_GROUPS, _DRAWS_IN_A_SOLVE = 6, 12, 4
_DRAW_MARKUP = 2.0  # Draws are held in memory, and gain less from threads than wider neighbourhoods do.
_LEAST_SECONDS = 1.0  # Variances are solved for, or sampled, if that takes less.
# In tolerances: the rms error that is aimed at, that for an error which all queries share, and the most for one query.
_TARGET, _SHARED_TARGET, _MOST_ERROR = 0.5, 0.15, 2.0


_bounds_taken: ContextVar[list[int] | None] = ContextVar("bounds_taken", default=None)


@contextmanager
def uncorrected() -> Iterator[list[int]]:
    """Within this, upper bounds from nearby rows serve as variances. It lists how many were taken each time."""
    taken: list[int] = []
    with parallel.assigned(_bounds_taken, taken):
        yield taken


class Window(NamedTuple):
    """The rows in a neighbourhood, and how many of them lie among its queries."""

    width: int
    core: int


class Estimate(NamedTuple):
    """What some queries' neighbourhoods give.

    Attributes:
        explained: The variance that the data explain of each.
        spread: The relative error in its deviation, if one draw is taken.
        shares: Each draw's weight in the corrections, summed over each batch of queries, (batches, draws).
    """

    queries: Tensor
    explained: Tensor
    spread: Tensor
    shares: Tensor


@torch.no_grad()
def explained_nearby(
    solver: Solver, system: System, cross: Covariance, prior: Tensor | None, places: Places | None
) -> Tensor:
    """diag X S⁻¹ Xᵀ, with NaN for the rows that have no place or did not reach the sampling tolerance.

    Errors are judged by what is left of the ``prior`` variances, or without those by the result itself.
    """
    result, count = system.noise.new_full(cross.shape[-2:-1], torch.nan), cross.shape[-2]
    if places is None or count <= _FEWEST_DRAWS or _seconds_without(solver, count) < _LEAST_SECONDS:
        return result
    if (layout := layout_of(system.signal)) is None or places.dimension != layout.dimension:
        return result
    local, centres = layout.centres_of(places)
    if not len(local):
        return result
    kriging = _LocalKriging(solver, system, layout, cross, prior, local, centres, places.entry_seconds)
    pending, tolerance = np.arange(len(local)), solver.sampling_tolerance
    widths = [each for each in _WIDTHS if 2 * each <= len(layout.local) or each == _WIDTHS[0]]
    windows, centred = ([Window(each, each // margin) for each in widths] for margin in (_USUAL_MARGIN, _WIDE_MARGIN))
    if (taken := _bounds_taken.get()) is not None:
        taken.append(len(local))
        estimate = kriging.estimate(kriging.groups(pending, windows[0]), widths[0])
        return result.index_copy(0, local[estimate.queries], estimate.explained)
    with random.private_stream(result.device, seed=3):
        while len(pending) and windows and (window := kriging.prepare(pending, windows)):
            queries, explained, spread, _ = kriging.estimate(kriging.groups(pending, window), window.width)
            errors, order = (spread / math.sqrt(kriging.draws)).nan_to_num(math.inf).sort()
            is_good = (errors <= _MOST_ERROR * tolerance) & (
                errors.square().cumsum(0) <= len(errors) * tolerance**2 / 2
            )
            result[local[queries[order[is_good]]]] = explained[order[is_good]]
            windows = sorted(each for each in windows + centred if each.width > window.width or each.core < window.core)
            pending, centred = as_numpy(queries[order[~is_good]]), []
    return result


def inverse_diagonal(solver: Solver, system: System) -> Tensor:
    """diag S⁻¹, which is the case X = I."""
    if not solver.is_iterative or system.batch_shape:
        return solver.inverse_diagonal()
    if (close := with_separable_noise(system, solver.sampling_tolerance)) is not None:
        return close.inverse_diagonal()
    identity = Diagonal(torch.ones_like(system.noise))

    def solved(rows: Index) -> Tensor:
        units = identity._getitem(rows, EVERYTHING)
        return solver.cross_inv_quad_diagonal(units, units)

    found = explained_nearby(solver, system, identity, None, system.signal.structure(Places))
    return fill_missing_(found, solver, solved, lambda rows: solver.inverse_diagonal()[rows])


def fill_missing_(
    values: Tensor, solver: Solver, solved: Callable[[Index], Tensor], sampled: Callable[[Index], Tensor]
) -> Tensor:
    """Replace the NaNs that ``explained_nearby`` left: by a solve for each if they are few, and otherwise by draws."""
    missing = values.isnan().nonzero().squeeze(-1)
    if len(missing):
        rows: Index = EVERYTHING if len(missing) == len(values) else missing
        values[rows] = sampled(rows) if len(missing) > draws_needed(solver.sampling_tolerance) // 2 else solved(rows)
    return values


def _seconds_without(solver: Solver, count: int) -> float:
    """The time of this many variances by a solve for each, or by draws alone."""
    return min(_DRAWS_IN_A_SOLVE * count, draws_needed(solver.sampling_tolerance)) * solver.draw_seconds()


class _LocalKriging:
    def __init__(
        self,
        solver: Solver,
        system: System,
        layout: Layout,
        cross: Covariance,
        prior: Tensor | None,
        local: Tensor,
        centres: np.ndarray,
        entry_seconds: float,
    ) -> None:
        self._solver, self._system, self._layout, self._cross = solver, system, layout, cross
        self._prior, self._local, self._entry_seconds = prior, local, entry_seconds
        self._neighbourhoods = Neighbourhoods(layout.centres(), centres)
        self._data, self._predictions = (system.noise.new_empty(length, 0) for length in cross.shape[::-1])

    @property
    def draws(self) -> int:
        return self._data.shape[1]

    @Kept
    def _for_draws(self) -> tuple[Covariance, Covariance]:
        return self._solver.stand_ins(self._cross)

    def groups(self, queries: np.ndarray, window: Window) -> list[np.ndarray]:
        return self._neighbourhoods.groups(queries, window.core)

    def prepare(self, queries: np.ndarray, windows: list[Window]) -> Window | None:
        """Try a few groups, take the draws that the cheapest window needs, and return it. None if solves cost less."""
        self._draw(_FEWEST_DRAWS)
        tolerance, each_draw = self._solver.sampling_tolerance, _DRAW_MARKUP * self._solver.draw_seconds()
        best: tuple[float, Window | None, int] = _seconds_without(self._solver, len(queries)), None, 0
        # With more draws, errors that all queries share are better removed as `PosteriorCovariance` does.
        most = min(draws_needed(tolerance) // 4, memory.small_share(sum(self._cross.shape) // 16, on=self._data.device))
        for window in windows:
            groups, width = self.groups(queries, window), window.width
            if (seconds := self._seconds(groups, width)) >= best[0]:
                continue
            pilot = self.estimate(groups[len(groups) // 24 :: math.ceil(len(groups) / _PILOT_GROUPS)], width)
            # The worst are left for the next round.
            spread = pilot.spread.nan_to_num(math.inf).sort().values[: math.ceil(0.95 * len(pilot.spread))]
            # If the same draws weigh most for all queries, their errors are one, and do not average out.
            shared = float(pilot.shares.sum(0).var() / pilot.shares.sum(0).mean().square().clamp_min(1e-300) / 2)
            needed = float(spread.square().mean()) * max(_TARGET**-2, shared / _SHARED_TARGET**2) / tolerance**2
            if needed <= most:
                option = seconds + max(0.0, needed - self.draws) * each_draw, window, math.ceil(needed)
                best = min(best, option, key=lambda each: each[0])
        require_time(best[0], f"Computing {len(queries):,} variances", "Ask for fewer, or only for the mean")
        self._draw(best[2])
        return best[1]

    def _seconds(self, groups: list[np.ndarray], width: int) -> float:
        rates, queries = self._system.rates, sum(map(len, groups))
        each_query = width * (self._entry_seconds + rates.flop * width)
        return len(groups) * block_seconds(width, self._layout, rates) + queries * each_query

    def _draw(self, count: int) -> None:
        """Hold at least this many draws of the data, with the full predictions from them."""
        if (held := self.draws) >= count:
            return
        self._data, self._predictions = (pad(each, (0, count - held)) for each in (self._data, self._predictions))
        for some in memory.spans(count - held, memory.small_share(2 * sum(self._cross.shape), on=self._data.device)):
            weights = self._solver.inverse_draws(some.stop - some.start)
            for found, covariance in zip((self._data, self._predictions), self._for_draws, strict=True):
                found[:, held:][:, some] = multiply(covariance, weights)

    def estimate(self, groups: list[np.ndarray], width: int) -> Estimate:
        batches, parts = [groups[some] for some in batches_of(len(groups), width, self._layout)], []
        with shown(self._seconds(groups, width), "Computing variances") as advance:
            for part in parallel.each(partial(self._of_batch, width), batches, self._data.device):
                parts.append(part)
                advance(1 / len(batches))
        return Estimate(*map(torch.cat, zip(*parts, strict=True)))

    def _of_batch(self, width: int, groups: list[np.ndarray]) -> Estimate:
        members, nearest = self._neighbourhoods.around(groups, width)
        near, queries = Groups.of(self._layout.local, nearest, 0), torch.as_tensor(members, device=self._data.device)
        factors = cholesky_of(near.blocks(self._system.signal), self._system.noise[near.rows], near.is_present)
        rows = self._local[queries]
        columns = torch.cat([self._cross.submatrices(rows, near.rows), self._data[near.rows].mT], 1).mT
        gains, data = torch.linalg.solve_triangular(factors, columns, upper=False).split(
            [rows.shape[1], self.draws], -1
        )
        squares = (self._predictions[rows] - gains.mT @ data).square()
        further = squares.sum(-1) / max(1, self.draws)
        explained = gains.square().sum(1) + further
        left = explained
        if self._prior is not None:
            left = (self._prior[rows] - explained).clamp_min(0) + LEAST_VARIANCE * self._prior[rows]
        # A few draws may miss on one query what they show on its group.
        shares = (further / left).where(further > 0, 0.0)
        spread = shares.maximum(shares.median(-1, keepdim=True).values) / math.sqrt(2)
        lengths = queries.new_tensor(list(map(len, groups))).unsqueeze(-1)
        kept = torch.arange(rows.shape[1], device=rows.device) < lengths
        by_draw = (squares / further.unsqueeze(-1))[kept].nansum(0, keepdim=True)
        return Estimate(queries[kept], explained[kept], spread[kept], by_draw)
