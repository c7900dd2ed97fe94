"""Starts for periods, from a periodogram. The likelihood has many local maxima in a period, so the start matters."""

import torch
from torch import Tensor

from .._support import memory

_STEPS_FOR_A_CYCLE = 4
_MOST_WORK = 3 * 10**7  # Frequencies times places.
# Uneven places tell apart cycles far shorter than their spacing: this many times, for at most this much work.
_SHORTEST_CYCLE, _MOST_EXTRA_WORK = 16, 4 * 10**6


def strongest_frequencies(
    places: Tensor, values: Tensor, spacing: float, length: float, count: int, at_points: bool
) -> Tensor:
    """The peaks of a periodogram, each found after a slope and the earlier ones are taken out (matching pursuit).

    Args:
        places: Where the values lie along one axis, (R,).
        values: Standardised residuals, (R, columns), with zeros for gaps.
        spacing: The usual distance between neighbouring places: half the shortest period, if they are even.
        length: The range of the places, without outliers: the longest period.
        count: How many frequencies to return, in cycles for each unit of length.
        at_points: Whether the values are at their places. Means over boxes hide the cycles shorter than those.
    """
    places = places - places.median()
    highest = _highest_frequency(places, spacing, length) if at_points else 0.5 / spacing
    wanted = max(1.0, _STEPS_FOR_A_CYCLE * (length * highest - 1))
    # Places far from the rest would need more frequencies than can be afforded; then the periodogram is coarser.
    steps = int(min(wanted, max(_MOST_WORK // len(places), 2 * len(places))))
    frequencies = (1 + torch.arange(steps).to(places) * wanted / steps / _STEPS_FOR_A_CYCLE) / length
    design = torch.stack([torch.ones_like(places), (places / length).clamp(-1, 1)], -1)

    def strongest(among: Tensor, left: Tensor) -> Tensor:
        return among[_power(among, places, left).argmax()]

    found = []
    for _ in range(count):
        directions = torch.linalg.qr(design).Q
        left = values - directions @ (directions.mT @ values)
        around = torch.linspace(-1, 1, 17).to(places) / _STEPS_FOR_A_CYCLE / length
        found.append(strongest(strongest(frequencies, left) + around, left))
        phases = 2 * torch.pi * found[-1] * places
        design = torch.column_stack([design, phases.cos(), phases.sin()])
    return torch.stack(found)


def _highest_frequency(places: Tensor, spacing: float, length: float) -> float:
    """Half the first frequency at which the places themselves repeat, since any above that is an alias."""
    nyquist, step = 0.5 / spacing, 1 / _STEPS_FOR_A_CYCLE / length
    most = min(_SHORTEST_CYCLE * nyquist, _MOST_EXTRA_WORK / len(places) * step)
    if most <= nyquist:
        return nyquist
    frequencies = torch.arange(nyquist, 2 * most, step, dtype=places.dtype, device=places.device)
    window = _power(frequencies, places, torch.ones_like(places).unsqueeze(-1)).sqrt() / len(places)
    repeats = frequencies[window > 0.5]
    return max(nyquist, float(repeats[0]) / 2) if len(repeats) else most


def _power(frequencies: Tensor, places: Tensor, values: Tensor) -> Tensor:
    """|Σ values exp(2πi frequency places)|², added up over the columns of the values."""

    def of_some(some: slice) -> Tensor:
        phases = 2 * torch.pi * frequencies[some, None] * places
        return ((phases.cos() @ values).square() + (phases.sin() @ values).square()).sum(-1)

    chunks = memory.spans(len(frequencies), memory.chunk_length(len(places), places.device))
    return memory.in_chunks(of_some, chunks, dim=0, requires_grad=False)
