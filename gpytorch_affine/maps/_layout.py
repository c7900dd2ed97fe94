"""What the columns of points stand for, and points put in the order and units of others."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from itertools import product, repeat
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._labelled.crs import check_same_system
from .._labelled.dates import Clock, as_numbers, is_span, is_text
from .._labelled.frame import axis_key, is_misordered
from .._labelled.geographic import geographic_columns, is_geographic
from .._support.arrays import as_points, as_tensor
from .._support.decode import in_unit, is_xarray, unit_of, without_unit
from ._grid import Grid
from ._sphere import HIGHEST_LATITUDE, Places, Sphere

_Y_X = "y", "x"
# Takes one coordinate's values, its clock and a name for messages, and returns numbers.
Reader = Callable[[Any, Clock | None, str], Tensor]


class Footprint(NamedTuple):
    """The least and the greatest x and y of some regions."""

    x: tuple[float, float]
    y: tuple[float, float]


class Layout(NamedTuple):
    """What is known about the D coordinates of some points. A field is empty if nothing is.

    Attributes:
        names: The name of each coordinate, from a table's columns or a grid's dimensions.
        keys: The ``axis_key`` of each, by which "lon" and "x" count as one.
        units: The astropy or pint unit of each.
        rounded: A grid whose axes were given rounded, so that points at its given coordinates can be snapped to it.
        clocks: How each counts dates or durations, or None for one that holds numbers.
        sphere: Which are latitude and longitude, if the points are on the Earth.
        is_settled: Whether ``sphere`` is final, as a grid's is. That of stations gives way to it.
        crs: The coordinate reference system of a grid or of regions.
        footprint: Where regions lie, if the points are theirs or are used with them.
        is_raster: Whether they are of a grid of two unnamed axes, which to polygons are (y, x).
    """

    names: tuple[Hashable, ...] = ()
    keys: tuple[Hashable, ...] = ()
    units: tuple[Any, ...] = ()
    rounded: Grid | None = None
    clocks: tuple[Clock | None, ...] = ()
    sphere: Sphere | None = None
    is_settled: bool = False
    crs: str | None = None
    footprint: Footprint | None = None
    is_raster: bool = False

    @staticmethod
    def of(points: Any) -> Layout:
        if isinstance(points, Grid):
            if not points.names and not points.units and not points.is_rounded:
                return _RASTER if len(points.shape) == 2 else UNKNOWN
            clocks = () if points.frame is None else _if_any([each.clock for each in points.frame.dimensions])
            rounded = points if points.is_rounded else None
            return Layout(
                points.names,
                points.axis_keys,
                points.units,
                rounded,
                clocks,
                points.sphere,
                bool(points.names),
                points.crs,
                is_raster=len(points.shape) == 2 and not points.names,
            )
        if isinstance(points, Places):
            names, keys, sphere = points.meaning
            return Layout(names, keys, sphere=sphere)
        names = tuple(points.columns) if hasattr(points, "iloc") and points.ndim == 2 else ()
        if is_xarray(points) and getattr(points, "ndim", 0) == 2:
            index = getattr(points, "indexes", {}).get(points.dims[1], ())
            names = tuple(index) if all(isinstance(name, str) for name in index) else ()
        unit = unit_of(points)
        units = () if unit is None else (unit,) * as_points(without_unit(points, "points")).shape[-1]
        clocks = _if_any([Clock.of(column) for column in columns_of(points)])
        keys = tuple(
            "time" if clock and clock.holds_dates else axis_key(name)
            for name, clock in zip(names, clocks or repeat(None), strict=False)
        )
        layout = Layout(
            names, keys if len(set(keys)) == len(keys) else names, units, None, clocks, _sphere_of(points, names)
        )
        return layout if names or units or clocks else UNKNOWN

    @staticmethod
    def of_geometries(crs: Any, on_sphere: bool, footprint: Footprint) -> Layout:
        """The layout of Shapely's coordinates, (x, y)."""
        names, sphere = (("lon", "lat"), Sphere(1, 0)) if on_sphere else (("x", "y"), None)
        text = None if crs is None else str(crs)
        return Layout(names, ("x", "y"), sphere=sphere, is_settled=True, crs=text, footprint=footprint)

    def joined(self, other: Layout) -> Layout:
        """The layout of two sets of points that are used together. Raises if their orders or units conflict."""
        if other is self or other is UNKNOWN or self is UNKNOWN:
            return other if self is UNKNOWN else self
        if is_misordered(self.keys, other.keys) or self.order_of(other):
            raise ValueError(
                f"Some points have the coordinates {self.names or self.ordered_keys} and others "
                f"{other.names or other.ordered_keys}; expected one order. Reorder the table's columns, or the grid's "
                "axes with `dims=`."
            )
        for ours, theirs in zip(self.units, other.units, strict=False):
            if ours is not None and theirs is not None and str(ours) != str(theirs):
                raise ValueError(f"Some points have the unit {ours} and others {theirs}; expected one. Convert them.")
        for first, second in zip(self.clocks, other.clocks, strict=False):
            if first and second:
                first.check_agrees(second)
        if (footprint := self.footprint or other.footprint) and self.crs and other.crs and self.crs != other.crs:
            slack = 1e-4 * max(high - low for low, high in footprint)
            check_same_system(self.crs, other.crs, tuple(product(*footprint)), slack, "some rows", "others")
        named = self if self.names or (self.keys and not other.names) else other
        settled = [each for each in (self, other) if each.is_settled]
        sphere = settled[0].sphere if settled else self.sphere or other.sphere
        self.check_sphere(sphere)
        other.check_sphere(sphere)
        units, rounded = self.units or other.units, self.rounded or other.rounded
        geography = sphere, bool(settled), self.crs or other.crs, footprint, self.is_raster or other.is_raster
        return Layout(named.names, named.keys, units, rounded, self.clocks or other.clocks, *geography)

    @property
    def ordered_keys(self) -> tuple[Hashable, ...]:
        """``keys``, or for a raster (y, x)."""
        return self.keys or _Y_X * self.is_raster

    def order_of(self, other: Layout) -> list[int] | None:
        """Which of the other's coordinates are this layout's, if they are in another order that may be changed.

        It may if either has regions, or if these are a table's points and the other's are a grid's.
        """
        ours, theirs = self.ordered_keys, other.ordered_keys
        may_change = self.footprint or other.footprint or (other.is_settled and self.names and not self.is_settled)
        is_reordered = may_change and ours != theirs and set(ours) == set(theirs)
        return [theirs.index(key) for key in ours] if is_reordered else None

    def reordered(self, order: list[int]) -> Layout:
        """The layout of ``points[..., order]``."""
        fields: tuple[tuple[Any, ...], ...] = (
            self.names or self.ordered_keys,
            self.ordered_keys,
            self.units,
            self.clocks,
        )
        names, keys, units, clocks = (tuple(each[i] for i in order) if each else () for each in fields)
        sphere = self.sphere and Sphere(*map(order.index, self.sphere))
        return Layout(names, keys, units, None, clocks, sphere, self.is_settled, self.crs, self.footprint)

    def check_sphere(self, sphere: Sphere | None) -> None:
        """Raise unless these points can be used with others that are on this sphere, or with None on a plane."""
        if sphere and self.sphere and sphere != self.sphere:
            raise ValueError(
                f"Some points have latitude and longitude as the coordinates {tuple(sphere)} and others as "
                f"{tuple(self.sphere)}; expected one order. Reorder the table's columns, or the grid's axes."
            )
        if self.is_settled and sphere != self.sphere:
            raise ValueError(
                "Some points are on the sphere and others on a plane; expected one or the other. For the sphere, give "
                "stations as `grid.points_at(...)` or a table with columns 'lat' and 'lon', and grids and regions "
                "`sphere=True`. "
                "For a plane in degrees, give every grid `sphere=False`, and stations as plain numbers."
            )

    def adopt(self, points: Any, name: str = "points", read: Reader = as_numbers) -> tuple[Any, Layout]:
        """The points with their columns in this layout's order and units, and the joined layout of both."""
        if hasattr(points, "geom_type") and hasattr(points, "crs"):
            table, own = _from_geometries(points, name)
            order = self.order_of(own) or [0, 1]
            return as_points(table.iloc[:, order], name), self.joined(own.reordered(order))
        own = Layout.of(points)
        if not isinstance(points, Grid | Tensor):
            points, own = self._undated(points, own, name, read)
        if isinstance(points, Grid) or own is UNKNOWN:
            return points, self.joined(own)
        if own.units:
            wanted = (*self.units, *own.units)[: len(own.units)]
            units = tuple(ours or theirs for ours, theirs in zip(wanted, own.units, strict=True))
            columns = [as_points(in_unit(points, unit, name), name)[..., i] for i, unit in enumerate(units)]
            points, own = torch.stack(columns, -1), own._replace(units=units)
        if own.keys != self.keys and len(own.keys) == len(set(own.keys)) and set(own.keys) == set(self.keys):
            order = [own.keys.index(key) for key in self.keys]
            points = as_points(points, name)[..., order]
            own = Layout(clocks=tuple(own.clocks[i] for i in order)) if own.clocks else UNKNOWN
        return points, self.joined(own)

    def _undated(self, points: Any, own: Layout, name: str, read: Reader) -> tuple[Any, Layout]:
        """Points of the layout ``own`` with their times and intervals as numbers, by this layout's clocks."""
        columns = columns_of(points)
        if not (own.clocks or any(map(is_span, columns)) or (self.clocks and any(map(is_text, columns)))):
            return points, own
        # A column of text is known as the time only by its name.
        keys = tuple(
            dict(zip(self.names, self.keys, strict=True)).get(*each) for each in zip(own.names, own.keys, strict=True)
        )
        by_key = self.clocks and keys and set(keys) == set(self.keys)
        known = [self.clocks[self.keys.index(key)] for key in keys] if by_key else self.clocks
        if len(known) not in (0, len(columns)):
            raise ValueError(f"{name} has {len(columns)} coordinates; expected {len(known)}, as the other points have.")
        clocks, numbers = [], []
        for column, ours, theirs in zip(columns, known or repeat(None), own.clocks or repeat(None), strict=False):
            if known and theirs and not ours:
                raise TypeError(f"{name} has {theirs} where the other points have numbers; expected their order.")
            clocks.append(ours or theirs)
            numbers.append(read(column, clocks[-1] if theirs or is_text(column) else None, name).double())
        points = torch.stack(numbers, -1) if len(numbers) > 1 else numbers[0]
        return points, own._replace(keys=keys, clocks=_if_any(clocks))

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


def _from_geometries(points: Any, name: str) -> tuple[Any, Layout]:
    """The (x, y) table of a GeoSeries or GeoDataFrame of points, and its layout."""
    if not ((points.geom_type == "Point") & ~points.is_empty).all():
        raise TypeError(f"{name} holds geometries that are not points; for polygons, use `maps.regions({name})`.")
    west, south, east, north = points.total_bounds.tolist()
    on_sphere = points.crs is not None and is_geographic(str(points.crs))
    layout = Layout.of_geometries(points.crs, on_sphere, Footprint((west, east), (south, north)))
    return points.get_coordinates(), layout._replace(is_settled=getattr(points.crs, "is_projected", False))


def _sphere_of(table: Any, names: tuple[Hashable, ...]) -> Sphere | None:
    """Which of a table's columns are latitude and longitude, by their names. None if a latitude is past a pole."""
    if (found := geographic_columns(names)) is None:
        return None
    latitudes = as_tensor(table.iloc[:, found[0]] if hasattr(table, "iloc") else table[:, found[0]], "The latitude")
    return None if (abs(latitudes) > HIGHEST_LATITUDE).any() else Sphere(*found)


UNKNOWN, _RASTER = Layout(), Layout(is_raster=True)


def columns_of(points: Any) -> list[Any]:
    """A table's columns. Any other points are taken whole, since an array holds values of one kind."""
    is_table = hasattr(points, "iloc") and points.ndim == 2
    return [column for _, column in points.items()] if is_table else [points]


def _if_any(clocks: list[Clock | None]) -> tuple[Clock | None, ...]:
    return tuple(clocks) if any(clocks) else ()
