"""The strongest cycles in some values. A likelihood has a peak near every period, so its start decides."""

import torch
from torch import Tensor

from .._support import memory

_STEPS_FOR_A_CYCLE = 4
_MOST_WORK = 3 * 10**7  # Frequencies times places.


def strongest_frequencies(places: Tensor, values: Tensor, spacing: float, length: float, count: int) -> Tensor:
    """The peaks of a periodogram, each found after a slope and the earlier ones are taken out (matching pursuit).

    Args:
        places: Where the values lie along one axis, (R,).
        values: Standardised residuals, (R, columns), with zeros for gaps.
        spacing: The usual distance between neighbouring places: half the shortest period.
        length: The range of the places, strays aside: the longest period.
        count: How many frequencies to return, in cycles for each unit of length.
    """
    places = places - places.median()
    wanted = max(1.0, _STEPS_FOR_A_CYCLE * (length / spacing / 2 - 1))
    # Places far from the rest would need more frequencies than can be afforded; then the periodogram is coarser.
    steps = int(min(wanted, max(_MOST_WORK // len(places), 2 * len(places))))
    frequencies = (1 + torch.arange(steps).to(places) * wanted / steps / _STEPS_FOR_A_CYCLE) / length
    design = torch.stack([torch.ones_like(places), (places / length).clamp(-1, 1)], -1)

    def strongest(among: Tensor, left: Tensor) -> Tensor:
        def power(some: slice) -> Tensor:
            phases = 2 * torch.pi * among[some, None] * places
            return ((phases.cos() @ left).square() + (phases.sin() @ left).square()).sum(-1)

        chunks = memory.spans(len(among), memory.chunk_length(len(places), places.device))
        return among[memory.in_chunks(power, chunks, dim=0, requires_grad=False).argmax()]

    found = []
    for _ in range(count):
        directions = torch.linalg.qr(design).Q
        left = values - directions @ (directions.mT @ values)
        around = torch.linspace(-1, 1, 17).to(places) / _STEPS_FOR_A_CYCLE / length
        found.append(strongest(strongest(frequencies, left) + around, left))
        phases = 2 * torch.pi * found[-1] * places
        design = torch.column_stack([design, phases.cos(), phases.sin()])
    return torch.stack(found)
