"""The bounds of a grid's cells along one axis, as (N, 2) float64 tensors of each one's least and greatest value."""

from collections.abc import Hashable

import torch
from torch import Tensor

from .._support.arrays import refuse_entries
from ._sphere import nearest_turn

_NEAR_A_POLE = 0.4  # In cells. A Gaussian grid's halfway faces stop 0.27 short of it.
_HOLE = 1.8  # Longitudes this many times as far apart as those beside them have no cells between them.
_TOUCHING = 1e-3  # In cells.


def halfway(axis: Tensor) -> Tensor:
    """Cells that are centred on the coordinates and meet halfway between them."""
    extended = torch.cat([2 * axis[:1] - axis[1:2], axis, 2 * axis[-1:] - axis[-2:-1]])
    return ((extended[1:] + extended[:-1]) / 2).unfold(0, 2, 1).sort(-1).values


def of_latitudes(axis: Tensor) -> Tensor:
    """``halfway``, with cells that nearly reach a pole, or pass it, ending there."""
    bounds = halfway(axis)
    poles = bounds.new_tensor([-90.0, 90.0])
    is_outermost = torch.stack([axis == axis.min(), axis == axis.max()], -1)
    return torch.where(is_outermost & ((bounds - poles).abs() < _NEAR_A_POLE * bounds.diff()), poles, bounds).clamp(
        -90, 90
    )


def of_longitudes(axis: Tensor) -> Tensor:
    """``halfway`` round the circle. The widest gap may lie outside the grid, wherever along the axis it is."""
    ascending, order = axis.sort()
    east = ascending.diff(append=ascending[:1] + 360).clamp_min(0)
    west, widest = east.roll(1), int(east.argmax())
    after = (widest + 1) % len(axis)
    if east[widest] > _HOLE * max(west[widest], east[after]):
        east[widest], west[after] = west[widest], east[after]
    return torch.stack([ascending - west / 2, ascending + east / 2], -1)[order]


def checked(bounds: Tensor, axis: Tensor, name: Hashable, is_longitude: bool) -> Tensor:
    """Stated bounds, once each pair is known to hold its coordinate."""
    centres = axis.double().unsqueeze(-1)
    bounds = (nearest_turn(bounds, centres) if is_longitude else bounds).sort(-1).values
    slack = 0.02 * bounds.diff()
    holds = ((centres >= bounds[:, :1] - slack) & (centres <= bounds[:, 1:] + slack)).squeeze(-1)
    advice = "Expected bounds on each side of it: correct them, or drop their variable for cells that meet halfway"
    refuse_entries(~holds, f"The coordinate {name!r}", "outside its bounds", advice)
    return bounds


def intervals(bounds: Tensor, turns: range = range(1)) -> tuple[Tensor, Tensor]:
    """Ascending faces, and the cell between each two, or −1 for a gap. Longitudes are repeated for several turns."""
    order = bounds.sum(-1).argsort()
    lower, upper = torch.cat([bounds[order] + 360 * turn for turn in turns]).unbind(-1)
    gaps = (lower[1:] - upper[:-1]) / torch.minimum((upper - lower)[1:], (upper - lower)[:-1])
    advice = "Expected cells that meet or lie apart: correct the bounds, or drop their variable"
    refuse_entries(gaps < -10 * _TOUCHING, "A cell", "overlapped by the next", advice)
    kept = torch.stack(
        [torch.ones_like(lower, dtype=torch.bool), torch.cat([gaps > _TOUCHING, gaps.new_ones(1) > 0])], -1
    )
    cells = order.repeat(len(turns))
    return torch.stack([lower, upper], -1)[kept], torch.stack([cells, torch.full_like(cells, -1)], -1)[kept][:-1]
