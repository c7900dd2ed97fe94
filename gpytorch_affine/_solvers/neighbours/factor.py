"""Vecchia's sparse inverse Cholesky factor, a group of rows at a time (Vecchia, 1988; Guinness, 2018).

Each group is conditioned on a few earlier rows. If L Lᵀ is S among those neighbours and then the group, the last rows
of L⁻¹ are the group's rows of a sparse triangular G, and GᵀG ≈ S⁻¹.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from itertools import groupby
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..._covariances.base import Covariance
from ..._support import memory, parallel
from ..._support.cost import Rates, shown
from ..base import System
from .groups import ordered_groups
from .layout import Layout

_GROUP_SIZE = 32
_NEIGHBOURS = (36, 66, 120)  # In one, two, and more dimensions.
# Shares of a row's variance that are added to it, until its block can be factorised.
_JITTERS = (1e-13, 1e-11, 1e-9, 1e-6, 1e-2)
_DETERMINED = 1e-11  # A noise-free row with less of its variance left follows from its neighbours.
_ABSENT = 1e40  # A place that is not filled holds a row with this many times its variance as noise.
_TILES_AT_ONCE, _FEWEST_RUNS = 12, 8
_COSTLY = 60  # Kernel values in an entry. Such rows are means, which screen well, and their groups are smaller.


class Groups(NamedTuple):
    """A batch of groups, each after its neighbours.

    Attributes:
        rows: (groups, neighbours + size). Where ``is_present`` is false, any row stands in.
        size: That of each group.
        are_wide: Whether it is the one group of the rows that have no place.
        fixed: A block that stands for that of the signal.
    """

    rows: Tensor
    is_present: Tensor
    size: int
    are_wide: bool = False
    fixed: Tensor | None = None

    @staticmethod
    def of(local: Tensor, positions: np.ndarray, size: int) -> Groups:
        """From positions among the ``local`` rows, with −1 for none."""
        places = torch.as_tensor(positions, device=local.device)
        return Groups(local[places.where(places >= 0, places.amax(-1, keepdim=True))], places >= 0, size)

    @property
    def members(self) -> Tensor:
        return self.rows[:, -self.size :]

    def blocks(self, signal: Covariance) -> Tensor:
        if self.fixed is not None:
            return self.fixed
        if self.are_wide:  # They may be long enough for a fast route.
            (rows,) = self.rows
            return signal._select(rows, rows).to_dense().unsqueeze(0)
        return signal.submatrices(self.rows, self.rows)


def _sizes(layout: Layout, economy: int) -> tuple[int, int]:
    """The rows in a group, and its neighbours. Costly rows have about ``economy`` times fewer of both."""
    neighbours = _NEIGHBOURS[min(layout.dimension, len(_NEIGHBOURS)) - 1]
    if layout.effort < _COSTLY:
        return _GROUP_SIZE, neighbours
    return _GROUP_SIZE // economy, 6 * round(neighbours / 5 / economy)


def groups_of(layout: Layout, widening: int = 1, economy: int = 2) -> list[Groups]:
    """The groups and their neighbours, in batches from coarse to fine. Wide rows go first, as no row's neighbours."""
    size, neighbours = _sizes(layout, economy)
    members, nearest = ordered_groups(layout.centres(), size, widening * neighbours)
    positions, wide = np.concatenate([nearest, members], 1), layout.wide.unsqueeze(0)
    spans = batches_of(len(positions), positions.shape[1], layout)
    batches = [Groups.of(layout.local, positions[some], members.shape[1]) for some in spans]
    return [Groups(wide, wide >= 0, wide.numel(), are_wide=True), *batches] if wide.numel() else batches


def batches_of(count: int, width: int, layout: Layout) -> list[slice]:
    """Ranges of blocks that fill about a tile, or a few tiles of the kernel's values if entries are sums."""
    room = memory.tile_size(layout.local.device) ** 2 / max(1.0, layout.effort / _TILES_AT_ONCE)
    return memory.spans(count, max(1, int(room / width**2)))


def block_seconds(width: int, layout: Layout, rates: Rates) -> float:
    """The time to form and factorise a block among this many local rows."""
    return width**2 * (layout.effort * rates.kernel + 2 * rates.entry + rates.flop * width)


def factor_costs(layout: Layout, rates: Rates, economy: int = 2) -> tuple[float, float, int]:
    """The seconds to find the groups and to build G, and the entries of G."""
    rows, (size, neighbours) = len(layout.local), _sizes(layout, economy)
    width = size + neighbours
    building = rows / size * block_seconds(width, layout, rates) + rates.flop * len(layout.wide) ** 3
    return 500 * rates.call + 10 * rates.lookup * rows * width, 100 * rates.call + building, rows * width


def cholesky_of(blocks: Tensor, noise: Tensor, is_present: Tensor) -> Tensor:
    """L for each block plus its noise, with the least jitter that will do. It only ever approximates S."""
    blocks = blocks.detach().clone()
    diagonal = blocks.diagonal(dim1=-2, dim2=-1)
    variances = (diagonal + noise).where(diagonal + noise > 0, 1.0)
    diagonal.copy_(variances.where(is_present, _ABSENT * variances) + _JITTERS[0] * variances)
    factors, failures = torch.linalg.cholesky_ex(blocks.mT)  # LAPACK's layout, which spares a transposition.
    for jitter in _JITTERS[1:]:
        if not (failed := failures > 0).any():
            break
        retried = blocks[failed] + torch.diag_embed(jitter * variances[failed])
        factors[failed], failures[failed] = torch.linalg.cholesky_ex(retried)
    else:  # A kernel that is no covariance leaves a part of a factor, which could pass for a good likelihood.
        factors[failures > 0] = torch.nan
    return factors


class Conditional(NamedTuple):
    """Some groups given their neighbours.

    Attributes:
        weights: Their rows of G, transposed: (groups, neighbours + size, size).
        counted: Which members are present, and not determined by others, (groups, size).
        logdet: The sum of those members' log conditional variances.
    """

    weights: Tensor
    counted: Tensor
    logdet: Tensor

    @staticmethod
    def of(groups: Groups, factors: Tensor, noise: Tensor) -> Conditional:
        width, size = groups.rows.shape[1], groups.size
        last = torch.eye(width, dtype=factors.dtype, device=factors.device)[:, -size:]
        weights = torch.linalg.solve_triangular(factors.mT, last, upper=True)
        pivots = factors.diagonal(dim1=-2, dim2=-1)[:, -size:].square()
        counted = groups.is_present[:, -size:]
        if (is_exact := noise[:, -size:] == 0).any():
            counted = counted & ~(is_exact & (pivots < _DETERMINED * factors[:, -size:].square().sum(-1)))
        return Conditional(weights.mul_(counted.unsqueeze(-2)), counted, pivots.log().where(counted, 0.0).sum())


class SparseFactor:
    """G, for vectors that are columns. A row that its neighbours determine has a row of zeros.

    Attributes:
        logdet: log det (GᵀG)⁻¹, of the other rows.
        order: The rows, from the most global to the most local.
        counted: Which rows are not determined, (R,).
    """

    @torch.no_grad()
    def __init__(self, system: System, groups: list[Groups], seconds: float = 0.0) -> None:
        def conditional(some: Groups) -> Conditional:
            noise = system.noise[some.rows]
            return Conditional.of(some, cholesky_of(some.blocks(system.signal), noise, some.is_present), noise)

        def panel(batches: list[Groups]) -> tuple[Tensor, ...]:
            weights, counted, logdets = zip(*map(conditional, batches), strict=True)
            return torch.cat(weights), torch.cat(counted).flatten(), torch.stack(logdets)

        runs, parts = list(_runs(groups)), []
        with shown(seconds, "Factorising") as advance:
            for part in parallel.each(panel, runs, system.noise.device):
                parts.append(part)
                advance(1 / len(runs))
        weights, counted, logdets = zip(*parts, strict=True)
        self._panels = list(map(_Panel, (torch.cat([some.rows for some in run]) for run in runs), weights))
        self.logdet, members = torch.cat(logdets).sum(), torch.cat([some.members.flatten() for some in groups])
        self.order = members[torch.cat([some.is_present[:, -some.size :].flatten() for some in groups])]
        self.counted = torch.zeros_like(system.noise, dtype=torch.bool)
        self.counted[members[torch.cat(counted)]] = True

    def times(self, vectors: Tensor) -> Tensor:
        """G v."""
        return self._added_up(lambda panel, v: (panel.members, panel.weights.mT @ _at(v, panel.rows)), vectors)

    def transposed_times(self, vectors: Tensor) -> Tensor:
        """Gᵀ v."""
        return self._added_up(lambda panel, v: (panel.rows, panel.weights @ _at(v, panel.members)), vectors)

    def solve(self, vectors: Tensor) -> Tensor:
        """GᵀG v."""
        return self._added_up(
            lambda panel, v: (panel.rows, panel.weights @ (panel.weights.mT @ _at(v, panel.rows))), vectors
        )

    def _added_up(self, share: Callable[[_Panel, Tensor], tuple[Tensor, Tensor]], vectors: Tensor) -> Tensor:
        """The sum over the panels of the values that each gives to some rows."""
        vectors, total = vectors.contiguous(), vectors.new_zeros(vectors.shape)
        for rows, values in parallel.each(lambda panel: share(panel, vectors), self._panels, vectors.device):
            add_to_rows(total, rows, values)
        return total


class _Panel(NamedTuple):
    """Several batches of groups: their ``rows``, and their ``weights`` as in a ``Conditional``."""

    rows: Tensor
    weights: Tensor

    @property
    def members(self) -> Tensor:
        return self.rows[:, -self.weights.shape[-1] :]


def _runs(groups: list[Groups]) -> Iterator[list[Groups]]:
    """Consecutive batches of one shape, with up to two tiles of weights in all, and enough runs to share out."""
    for (width, size), alike in groupby(groups, lambda some: (some.rows.shape[1], some.size)):
        batches = list(alike)
        step = 1 + 2 * memory.tile_size(batches[0].rows.device) ** 2 // (len(batches[0].rows) * width * size)
        yield from (batches[some] for some in memory.spans(len(batches), min(step, 1 + len(batches) // _FEWEST_RUNS)))


def _at(vectors: Tensor, rows: Tensor) -> Tensor:
    return vectors.index_select(0, rows.flatten()).unflatten(0, rows.shape)


def add_to_rows(total: Tensor, rows: Tensor, values: Tensor) -> None:
    """Add (B, m, k) values to (B, m) rows of an (R, k) total."""
    flat = values.flatten(0, 1)
    total.scatter_add_(0, rows.reshape(-1, 1).expand_as(flat), flat)
