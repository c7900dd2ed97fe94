"""What the columns of points stand for, and points put in the order and units of others."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._labelled.frame import axis_key, is_misordered
from .._support.arrays import as_points
from .._support.decode import in_unit, is_xarray, unit_of, without_unit
from ._grid import Grid


class Layout(NamedTuple):
    """What is known about the D coordinates of some points. A field is empty if nothing is.

    Attributes:
        names: The name of each coordinate, from a table's columns or a grid's dimensions.
        keys: The ``axis_key`` of each, by which "lon" and "x" count as one.
        units: The astropy or pint unit of each.
        rounded: A grid whose axes were given rounded, so that points at its given coordinates can be snapped to it.
    """

    names: tuple[Hashable, ...] = ()
    keys: tuple[Hashable, ...] = ()
    units: tuple[Any, ...] = ()
    rounded: Grid | None = None

    @staticmethod
    def of(points: Any) -> Layout:
        if isinstance(points, Grid):
            if points.frame is None and not points.units and not points.is_rounded:
                return UNKNOWN
            keys = () if points.frame is None else points.frame.keys
            return Layout(points.dims or (), keys, points.units, points if points.is_rounded else None)
        names = tuple(points.columns) if hasattr(points, "iloc") and points.ndim == 2 else ()
        if is_xarray(points) and getattr(points, "ndim", 0) == 2:
            index = getattr(points, "indexes", {}).get(points.dims[1], ())
            names = tuple(index) if all(isinstance(name, str) for name in index) else ()
        unit = unit_of(points)
        units = () if unit is None else (unit,) * as_points(without_unit(points, "points")).shape[-1]
        keys = tuple(map(axis_key, names))
        return Layout(names, keys if len(set(keys)) == len(keys) else names, units) if names or units else UNKNOWN

    def joined(self, other: Layout) -> Layout:
        """The layout of two sets of points that are used together. Raises if their orders or units conflict."""
        if other is self or other is UNKNOWN or self is UNKNOWN:
            return other if self is UNKNOWN else self
        if is_misordered(self.keys, other.keys):
            raise ValueError(
                f"Some points have the coordinates {self.names} and others {other.names}; expected one order. "
                "Reorder the table's columns, or the grid's axes with `dims=`."
            )
        for ours, theirs in zip(self.units, other.units, strict=False):
            if ours is not None and theirs is not None and str(ours) != str(theirs):
                raise ValueError(f"Some points have the unit {ours} and others {theirs}; expected one. Convert them.")
        named = self if self.names else other
        return Layout(named.names, named.keys, self.units or other.units, self.rounded or other.rounded)

    def adopt(self, points: Any, name: str = "points") -> tuple[Any, Layout]:
        """The points with their columns in this layout's order and units, and the joined layout of both."""
        own = Layout.of(points)
        if isinstance(points, Grid) or own is UNKNOWN:
            return points, self.joined(own)
        if own.units:
            wanted = (*self.units, *own.units)[: len(own.units)]
            units = tuple(ours or theirs for ours, theirs in zip(wanted, own.units, strict=True))
            columns = [as_points(in_unit(points, unit, name), name)[..., i] for i, unit in enumerate(units)]
            points, own = torch.stack(columns, -1), own._replace(units=units)
        if own.keys != self.keys and len(own.keys) == len(set(own.keys)) and set(own.keys) == set(self.keys):
            points, own = as_points(points, name)[..., [own.keys.index(key) for key in self.keys]], UNKNOWN
        return points, self.joined(own)

    def snapped(self, points: Tensor) -> Tensor:
        """Points with any of a grid's rounded coordinates replaced by the exact ones that they stand for."""
        grid = self.rounded
        if grid is None or points.shape[-1] != len(grid.shape):
            return points
        grid, columns = grid.to(points.device), points.detach().double().unbind(-1)
        shifts = [
            torch.where((given[i] == column) | (axis[i].float() == column), axis[i] - column, 0.0)
            for axis, given, i, column in zip(grid.axes, grid.given, grid.nearest(columns), columns, strict=True)
        ]
        return points.double() + torch.stack(shifts, -1)


UNKNOWN = Layout()
