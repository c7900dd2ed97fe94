"""Draws of a Gaussian from Vecchia's approximation: each group in turn, given its neighbours."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from ... import settings
from ..._covariances.base import Covariance
from ..._support import parallel, random
from .factor import Groups, cholesky_of, groups_of
from .layout import layout_of

_WIDENINGS = (1, 2, 4)  # Of the usual number of neighbours.
_CHECKED_GROUPS = 64


@torch.no_grad()
def neighbour_sampler(covariance: Covariance, least_share: float) -> Callable[[int], Tensor] | None:
    """A function from a count to that many draws from N(0, C), in columns. None if no neighbourhoods are wide enough.

    They are if twice as many neighbours would lower the conditional variances by under ``settings.sampling_tolerance``
    on average. A variance counts as at least ``least_share`` of the prior's.
    """
    if (layout := layout_of(covariance)) is None or len(layout.wide):
        return None

    def factors(groups: Groups) -> Tensor:
        blocks = groups.blocks(covariance)
        return cholesky_of(blocks, torch.zeros_like(blocks[..., 0]), groups.is_present)

    def log_variances(batches: list[Groups]) -> Tensor:
        rows, is_present = (torch.cat(each) for each in zip(*(groups[:2] for groups in batches), strict=True))
        chosen = random.spread_over(len(rows), _CHECKED_GROUPS, rows.device)
        some = Groups(rows[chosen], is_present[chosen], size := batches[0].size)
        lower = factors(some)[:, -size:].square()
        left = lower[..., -size:].diagonal(dim1=1, dim2=2) + max(least_share, 1e-11) * lower.sum(-1)
        return left.log()[some.is_present[:, -size:]].mean()

    def regressions(groups: Groups) -> tuple[Tensor, Tensor, Tensor]:
        """The rows that are read, the weights [L₂₁ L₁₁⁻¹, L₂₂] on them, and the rows that are written."""
        lower, size = factors(groups), groups.size
        before = torch.linalg.solve_triangular(
            lower[:, :-size, :-size], lower[:, -size:, :-size], upper=False, left=False
        )
        written = groups.members.where(groups.is_present[:, -size:], covariance.shape[-1])
        return groups.rows, torch.cat([before, lower[:, -size:, -size:]], -1), written

    batches = groups_of(layout)
    for widening in _WIDENINGS[1:]:
        wider = groups_of(layout, widening)
        if log_variances(batches) - log_variances(wider) <= settings.sampling_tolerance.value():
            break
        batches = wider
    else:
        return None
    steps = list(parallel.each(regressions, batches, covariance.device))

    def draw(count: int) -> Tensor:
        values = covariance.white_noise(covariance.shape[-1] + 1, count)  # A group's own rows hold its white noise.
        for batch in steps:
            for rows, weights, written in zip(*batch, strict=True):
                values[written] = weights @ values[rows]
        return values[:-1]

    return draw
