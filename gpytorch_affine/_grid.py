"""Points on a lattice."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import cached_property, reduce
from typing import Any

import torch
from torch import Tensor

from . import _memory
from ._arrays import as_finite, common_device, refuse_entries
from ._autograd import lasting


class Grid:
    """Points on a lattice, usable wherever points are.

    Args:
        axes: The coordinates along each axis, strictly ascending or descending, evenly spaced or not.

    Attributes:
        shape: The length of each axis. Values at the points reshape to it.
        points: The coordinates, of shape (N, D), with the last axis varying fastest.

    >>> grid = Grid([10, 0], [1, 2, 3])
    >>> grid.shape, grid.points[1]
    (torch.Size([2, 3]), tensor([10.,  2.], dtype=torch.float64))
    """

    def __init__(self, *axes: Any) -> None:
        if not axes:
            raise ValueError("Grid got no axes; expected the coordinates along each, as in `Grid(y, x)`.")
        checked = [_as_axis(axis, f"Axis {index}") for index, axis in enumerate(axes)]
        self.axes = tuple(axis.to(common_device(*checked)) for axis in checked)
        self.shape = torch.Size(len(axis) for axis in self.axes)

    @cached_property
    @lasting
    def points(self) -> Tensor:
        _memory.require(len(self), len(self.axes), what=f"A grid of shape {tuple(self.shape)}", advice="Coarsen it")
        dtype = reduce(torch.promote_types, (axis.dtype for axis in self.axes))
        coordinates = torch.meshgrid(*(axis.to(dtype) for axis in self.axes), indexing="ij")
        return torch.stack(coordinates, -1).view(-1, len(self.axes))

    @cached_property
    @lasting
    def steps(self) -> Tensor | None:
        """The float64 step along each axis, or None unless every axis is even to within its rounding error."""
        steps = []
        for axis in self.axes:
            values = axis.double()
            step = (values[-1] - values[0]) / (len(axis) - 1) if len(axis) > 1 else torch.ones_like(values[0])
            error = (values - values[0] - step * torch.arange(len(axis), device=axis.device)).abs().max()
            rounding = 4 * torch.finfo(axis.dtype).eps * values.abs().max()
            if error > max(1e-9 * step.abs(), min(rounding, 1e-3 * step.abs())):
                return None
            steps.append(step)
        return torch.stack(steps)

    def nearest(self, coordinates: Sequence[Tensor]) -> list[Tensor]:
        """For some coordinates along each axis, the indices of the nearest ones on that axis."""
        indices = []
        for axis, values in zip(self.axes, coordinates, strict=True):
            sign = 1 if axis[-1] > axis[0] else -1
            indices.append(torch.bucketize(sign * values.detach().double(), sign * (axis[1:].double() + axis[:-1]) / 2))
        return indices

    def locate(self, coordinates: Sequence[Tensor]) -> list[Tensor] | None:
        """The same, or None unless every coordinate is on its axis, to float64 rounding error."""
        indices = self.nearest(coordinates)
        for axis, index, values in zip(self.axes, indices, coordinates, strict=True):
            if ((axis[index].double() - values).abs() > 4 * torch.finfo(torch.float64).eps * axis.abs().max()).any():
                return None
        return indices

    @property
    def device(self) -> torch.device:
        return self.axes[0].device

    def to(self, device: torch.device | str) -> Grid:
        """This grid on another device."""
        return self if self.device == torch.device(device) else Grid(*(axis.to(device) for axis in self.axes))

    def __len__(self) -> int:
        return math.prod(self.shape)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Grid) or self.shape != other.shape:
            return False
        return all(torch.equal(a.double(), b.to(a.device).double()) for a, b in zip(self.axes, other.axes, strict=True))

    def __hash__(self) -> int:
        return hash(self.shape)

    def __reduce__(self) -> tuple[Any, ...]:
        return Grid, self.axes

    def __repr__(self) -> str:
        return f"Grid({', '.join(f'{len(axis)} from {axis[0]:g} to {axis[-1]:g}' for axis in self.axes)})"


def _as_axis(coordinates: Any, name: str) -> Tensor:
    axis = as_finite(coordinates, name)
    if axis.dim() != 1 or len(axis) == 0:
        raise ValueError(
            f"{name} has shape {tuple(axis.shape)}; expected a non-empty vector of coordinates. "
            "Pass each axis on its own, as in `Grid(y, x)`, not a meshgrid."
        )
    if axis.requires_grad:
        raise ValueError(f"{name} requires gradients; a Grid is fixed. Pass learned locations as plain points.")
    steps = axis.diff() if axis[-1] > axis[0] else -axis.diff()
    advice = "Expected strictly ascending or descending coordinates: sort them, and use float64 for large values"
    refuse_entries(steps <= 0, name, "repeated or out of order", advice)
    return axis.clone()
