"""A periodogram of rows that may be averages. A likelihood has a peak near every period, so its start decides."""

import torch
from torch import Tensor

from .. import _memory
from .._matrices.base import multiply
from .._models.defaults import extent
from .._rows import Rows, joined

_STEPS_FOR_A_CYCLE = 4
_MOST_WORK = 10**8  # Frequencies times points.


def strongest_period(rows: Rows, axis: int, residuals: Tensor) -> Tensor:
    """The period along this axis whose waves explain most of the residuals, once a slope is taken out."""
    term, present, length = joined(rows.terms), ~residuals.isnan(), extent(rows)[axis]
    places = (term.points[..., axis, None] - term.points[..., axis].min()).detach() / length
    line = torch.linalg.qr(multiply(term.matrix, torch.cat([places, torch.ones_like(places)], -1))[present]).Q
    left = residuals[present] - line @ (line.mT @ residuals[present])
    count = max(1, min(_STEPS_FOR_A_CYCLE * len(left) // 2, _MOST_WORK // places.numel()))
    cycles = 1 + torch.arange(count, device=places.device) / _STEPS_FOR_A_CYCLE

    def explained(some: slice) -> Tensor:
        phases = 2 * torch.pi * places * cycles[some]
        waves = torch.stack([multiply(term.matrix, wave)[present] for wave in (phases.cos(), phases.sin())])
        return (left @ waves).square().sum(0) / waves.square().sum((0, 1)).clamp_min(1e-300)

    chunks = _memory.spans(count, _memory.chunk_length(places.numel(), places.device))
    return length / cycles[_memory.in_chunks(explained, chunks, dim=0, requires_grad=False).argmax()]
