"""Points on a lattice."""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence
from functools import cached_property, reduce
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._labelled import xarray as _xarray
from .._labelled.dates import is_span
from .._labelled.frame import Dimension, Frame
from .._labelled.geographic import geographic_axes, geographic_columns, horizontal_axes, read_bounds
from .._labelled.results import as_xarray
from .._support import memory
from .._support.arrays import as_finite, as_numpy, common_device, refuse_entries
from .._support.autograd import outside_inference_mode
from .._support.decode import is_xarray, unit_of, without_unit
from . import _cells
from ._even import even_axis
from ._sphere import HIGHEST_LATITUDE, RADIUS, Places, Sphere, nearest_turn

_FEW_CELLS = 1024
_FFT_COPIES = 50  # A finer lattice is a choice, so it must leave ample room for its padded FFTs.


class Grid:
    """Points on a lattice, usable wherever points are.

    Args:
        axes: The coordinates along each axis, strictly ascending or descending, evenly spaced or not. An axis that is
            even but for rounding, to float32 or to a few decimals, stands for the even one. Dates become days since
            1970-01-01 UTC, and a period or an interval stands for its middle.
        sphere: True puts the grid on the Earth: its first two axes of numbers are latitude and longitude in degrees,
            unless xarray names others. Kernels then see three Cartesian coordinates in km, and means weigh cells by
            area. A pair gives the positions of those axes. None is True if xarray's coordinates say they are such.

    Attributes:
        shape: The length of each axis. Values at the points reshape to it.
        points: The coordinates, of shape (N, D), with the last axis varying fastest.
        dims: The name of each axis, if the grid came from xarray; otherwise None.
        crs: The coordinate reference system that the xarray object stated, as text; otherwise None.
        sphere: The positions of the axes of latitude and longitude, if the grid is on the Earth; otherwise None.

    >>> grid = Grid([10, 0], [1, 2, 3])
    >>> grid.shape, grid.points[1]
    (torch.Size([2, 3]), tensor([10.,  2.], dtype=torch.float64))
    """

    def __init__(self, *axes: Any, sphere: bool | tuple[int, int] | None = None) -> None:
        if not axes:
            raise ValueError("Grid got no axes; expected the coordinates along each, as in `Grid(y, x)`.")
        self.frame = _xarray.frame_of_axes(axes)
        if self.frame is not None:
            axes = tuple(_undated(axis, each) for axis, each in zip(axes, self.frame.dimensions, strict=True))
        self.sphere, self.assumes_sphere = _as_sphere(sphere, axes, self.frame), sphere is None
        self.stated_bounds: tuple[Tensor | None, ...] = (None,) * len(axes)
        checked = _as_axes(axes, [f"Axis {index}" for index in range(len(axes))], self.sphere)
        self.given = tuple(axis.to(common_device(*checked)) for axis in checked)
        self.axes = tuple(map(_unrounded, self.given))
        self.is_rounded = any(axis is not given for axis, given in zip(self.axes, self.given, strict=True))
        units = tuple(map(unit_of, axes))
        self.units = units if any(unit is not None for unit in units) else ()
        self.shape = torch.Size(len(axis) for axis in self.axes)

    @staticmethod
    def from_xarray(data: Any, dims: Any = None, *, time_unit: Any = "days", sphere: bool | None = None) -> Grid:
        """The grid that a DataArray or Dataset lies on. DataArrays are then matched to it by name and coordinate.

        Args:
            data: The xarray object. Its coordinates may ascend or descend. A Dataset's CF bounds become the cells'.
            dims: The dimensions to use, in order. The default is all, for a Dataset those of its largest variables.
            time_unit: Dates become the number of these since 1970-01-01 UTC, and durations the number of these.
                It is "days", "hours", "minutes", "seconds" or a timedelta.
            sphere: None puts longitudes and latitudes on the Earth. False takes them as a plane, in degrees.

        >>> import pandas as pd, xarray as xr
        >>> Grid.from_xarray(xr.DataArray([5, 7], {"time": pd.to_datetime(["1970-01-02", "1970-02-01"])}))
        Grid(time: 2 from 1 to 31)
        """
        frame = _xarray.read_frame(data, dims, time_unit)
        names = [f"The coordinate {name!r}" for name in frame.names]
        numbers = [each.to_numbers(each.coordinates, name) for each, name in zip(frame.dimensions, names, strict=True)]
        globe = _as_sphere(sphere, numbers, frame)
        grid = _framed(_as_axes(numbers, names, globe), frame, (), globe, sphere is None)
        stated = (read_bounds(data, name) for name in frame.names)
        grid.stated_bounds = tuple(
            None if each is None else _cells.checked(torch.from_numpy(each), axis, name, grid._is_longitude(index))
            for index, (each, axis, name) in enumerate(zip(stated, grid.axes, frame.names, strict=True))
        )
        return grid

    def to_xarray(self, posterior: Any, *, dim: Hashable = "output", where: Any = None) -> Any:
        """A Dataset of a distribution at this grid's points. Read it as ``ds["mean"]`` and ``ds["std"]``.

        Args:
            posterior: The result of ``model(grid)`` or ``model.components(grid)``, or of a map whose ``grid`` this is.
                Draws from one give a DataArray, whose first dimension is "draw".
            dim: The name of the last dimension, if there are several outputs or components.
            where: The mask of a query ``AffineMap(grid)[mask]``. The other cells are NaN.

        >>> from gpytorch.distributions import MultivariateNormal
        >>> Grid([0, 1]).to_xarray(MultivariateNormal(torch.zeros(2), 4 * torch.eye(2)))["std"].values.tolist()
        [2.0, 2.0]
        """
        frame, mask = self.frame or _xarray.unnamed_frame(self.given), by_coordinate(where, self, "where")
        return as_xarray(posterior, frame, dim, None if where is None else as_numpy(mask))

    def points_at(self, coordinates: Any) -> Tensor:
        """Points in this grid's numbers, (N, D), from labelled coordinates. They need not lie on the grid.

        Args:
            coordinates: A dict, DataFrame or Dataset that holds, for each of ``dims``, N coordinates or one for all.
                On the sphere, any usual names for latitude and longitude will do, and the points stay on it.

        >>> import pandas as pd, xarray as xr
        >>> grid = Grid.from_xarray(xr.Dataset(coords={"time": pd.date_range("2024", periods=3), "depth": [0, 5]}))
        >>> grid.points_at({"depth": [1, 2], "time": "1970-01-11"}).tolist()
        [[10.0, 1.0], [10.0, 2.0]]
        """
        if self.frame is None and self.sphere is None:
            raise ValueError("The grid has no named dimensions; build it with `Grid.from_xarray(data)`.")
        frame = self.frame or _xarray.unnamed_frame(self.given)
        names = list(self.names)
        keys = list(getattr(coordinates, "variables", None) or getattr(coordinates, "keys", list)())
        if self.sphere and (found := geographic_columns(keys)):
            for axis, column in zip(self.sphere, found, strict=True):
                names[axis] = keys[column]
        if not hasattr(coordinates, "keys") or not all(name in coordinates for name in names):
            given = list(coordinates.keys())[:8] if hasattr(coordinates, "keys") else type(coordinates).__name__
            raise ValueError(f"Got {given}; expected a dict or table with coordinates for each of {self.names}.")
        columns = [
            each.to_numbers(coordinates[name], repr(name)) for each, name in zip(frame.dimensions, names, strict=True)
        ]
        shapes = [tuple(column.shape) for column in columns]
        if len(set(shapes) - {(), (1,)}) > 1 or max(map(len, shapes)) > 1:
            raise ValueError(f"The coordinates {self.names} have shapes {shapes}; expected (N,) each, or one for all.")
        columns = [column.to(self.device, torch.float64).view(-1) for column in columns]
        return self._placed(torch.stack(torch.broadcast_tensors(*columns), -1))

    def _placed(self, points: Tensor) -> Tensor:
        return points if self.sphere is None else Places.of(points, self.names, self.axis_keys, self.sphere)

    @property
    def axis_keys(self) -> tuple[Hashable, ...]:
        """The ``axis_key`` of each of ``names``."""
        keys = self.names if self.frame is None else self.frame.keys
        horizontal = dict(zip(self.sphere or (), "yx", strict=False))
        return tuple(horizontal.get(axis, key) for axis, key in enumerate(keys))

    @property
    def names(self) -> tuple[Hashable, ...]:
        """``dims``, or for a plain grid on the sphere "lat", "lon" and xarray's defaults. Otherwise empty."""
        return self.dims or (() if self.sphere is None else self.sphere.names(len(self.shape)))

    @property
    def dims(self) -> tuple[Hashable, ...] | None:
        return None if self.frame is None else self.frame.names

    @property
    def crs(self) -> str | None:
        return None if self.frame is None else self.frame.crs

    @property
    def has_x_first(self) -> bool:
        if self.sphere is not None:
            return self.sphere.longitude < self.sphere.latitude
        return self.frame is not None and self.frame.has_x_first

    def _is_longitude(self, axis: int) -> bool:
        return self.sphere is not None and axis == self.sphere.longitude

    def bounds(self, axis: int) -> Tensor:
        """The (N, 2) float64 bounds of the cells along an axis: those of the file, or halfway between the points."""
        is_latitude = self.sphere is not None and axis == self.sphere.latitude
        if (stated := self.stated_bounds[axis]) is not None:
            return stated.clamp(-90, 90) if is_latitude else stated
        if self.shape[axis] < 2:
            raise ValueError(f"The grid has shape {tuple(self.shape)}; cells need at least 2 points on each axis.")
        rule = (
            _cells.of_latitudes if is_latitude else _cells.of_longitudes if self._is_longitude(axis) else _cells.halfway
        )
        return rule(self.axes[axis].double())

    def area_factors(self) -> list[Tensor]:
        """On the sphere, a vector for each axis, whose product is the cells' areas in km²: R Δ sin φ, R Δλ, or ones."""
        assert self.sphere is not None
        factors = [torch.ones_like(axis, dtype=torch.float64) for axis in self.axes]
        for axis in (axis for axis in self.sphere if self.shape[axis] > 1 or self.stated_bounds[axis] is not None):
            angles = self.bounds(axis).deg2rad()
            factors[axis] = RADIUS * (angles if self._is_longitude(axis) else angles.sin()).diff().squeeze(-1)
        return factors

    @property
    def areas(self) -> Tensor:
        """The area in km² of each cell of a grid on the sphere, in the grid's shape.

        >>> round(Grid([-45, 45], [0, 180], sphere=True).areas.sum().item() / 1e6)
        510
        """
        if self.sphere is None:
            raise ValueError(
                "The grid is on a plane; expected one on the sphere, as from `Grid(lat, lon, sphere=True)`."
            )
        return reduce(torch.mul, torch.meshgrid(*self.area_factors(), indexing="ij"))

    @cached_property
    @outside_inference_mode
    def cartesian(self) -> Tensor:
        """The (N, D + 1) points that kernels see of a grid on the sphere."""
        assert self.sphere is not None
        return self.sphere.cartesian(self.exact_points)

    @cached_property
    @outside_inference_mode
    def faces(self) -> tuple[Tensor, ...]:
        """Along each axis and in its order, the N + 1 places where cells meet or end. A gap is closed halfway."""
        return tuple(map(self.faces_along, range(len(self.axes))))

    def faces_along(self, axis: int) -> Tensor:
        ends = self.bounds(axis) if self.axes[axis][-1] >= self.axes[axis][0] else self.bounds(axis).flip(-1)
        return torch.cat([ends[:1, 0], (ends[1:, 0] + ends[:-1, 1]) / 2, ends[-1:, 1]])

    @cached_property
    @outside_inference_mode
    def rounding(self) -> tuple[float, ...]:
        """For each axis, the distance within which a coordinate counts as lying on a cell's face."""
        moved = (float((axis - given).abs().max()) for axis, given in zip(self.axes, self.given, strict=True))
        sizes = (float(faces.abs().max()) for faces in self.faces)
        return tuple(2 * shift + 4 * math.ulp(1) * size for shift, size in zip(moved, sizes, strict=True))

    @cached_property
    @outside_inference_mode
    def points(self) -> Tensor:
        dtype = reduce(torch.promote_types, (axis.dtype for axis in self.given))
        return self._placed(self.exact_points.to(dtype))

    @cached_property
    @outside_inference_mode
    def exact_points(self) -> Tensor:
        """The (N, D) points of the unrounded axes, which routes use. ``points`` casts them to the given dtype."""
        what = f"A grid of shape {tuple(self.shape)}"
        memory.require(len(self), len(self.axes), on=self.device, what=what, advice="Coarsen it")
        dtype = reduce(torch.promote_types, (axis.dtype for axis in self.axes))
        coordinates = torch.meshgrid(*(axis.to(dtype) for axis in self.axes), indexing="ij")
        return torch.stack(coordinates, -1).view(-1, len(self.axes))

    @cached_property
    @outside_inference_mode
    def steps(self) -> Tensor | None:
        """The float64 step along each axis, or None unless every axis is even to float64 rounding error."""
        steps = []
        for axis in self.axes:
            values = axis.double()
            step = (values[-1] - values[0]) / (len(axis) - 1) if len(axis) > 1 else torch.ones_like(values[0])
            error = (values - values[0] - step * torch.arange(len(axis), device=axis.device)).abs().max()
            rounding = 4 * torch.finfo(values.dtype).eps * values.abs().max()
            if error > max(1e-9 * step.abs(), min(rounding, 1e-3 * step.abs())):
                return None
            steps.append(step)
        return torch.stack(steps)

    def nearest(self, coordinates: Sequence[Tensor]) -> list[Tensor]:
        """For some coordinates along each axis, the indices of the nearest ones on that axis."""
        return [nearest_index(axis, values) for axis, values in zip(self.axes, coordinates, strict=True)]

    def locate(self, coordinates: Sequence[Tensor]) -> list[Tensor] | None:
        """The indices of ``nearest``, or None unless every coordinate is on its axis, to float64 rounding error."""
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
        if self.device == torch.device(device):
            return self
        bounds = tuple(None if each is None else each.to(device) for each in self.stated_bounds)
        return _framed([axis.to(device) for axis in self.given], self.frame, *self._kind, bounds)

    @property
    def _kind(self) -> tuple[tuple[Any, ...], Sphere | None, bool]:
        return self.units, self.sphere, self.assumes_sphere

    def with_axes(self, axes: Sequence[Tensor], bounds: tuple[Tensor | None, ...] = ()) -> Grid:
        """A grid at other coordinates along the same dimensions."""
        return _framed(axes, self.frame and self.frame.moved(self.axes, axes), *self._kind, bounds)

    def in_blocks(self, factors: Sequence[int]) -> Grid:
        """The grid of blocks of so many cells along each axis. Stated and spherical bounds are kept."""
        centres, bounds = [], []
        for index, (axis, factor) in enumerate(zip(self.axes, factors, strict=True)):
            centres.append(axis.double().view(-1, factor).mean(-1))
            is_known = self.stated_bounds[index] is not None or (index in (self.sphere or ()) and len(axis) > 1)
            bounds.append(
                torch.stack(self.bounds(index).reshape(-1, 2 * factor).aminmax(dim=-1), -1) if is_known else None
            )
        return self.with_axes(centres, tuple(bounds))

    def __len__(self) -> int:
        return math.prod(self.shape)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Grid) or self.shape != other.shape:
            return False
        return all(torch.equal(a.double(), b.to(a.device).double()) for a, b in zip(self.axes, other.axes, strict=True))

    def __hash__(self) -> int:
        return hash(self.shape)

    def __reduce__(self) -> tuple[Any, ...]:
        return _framed, (self.given, self.frame, *self._kind, self.stated_bounds)

    def __repr__(self) -> str:
        names = [f"{name}: " for name in self.dims] if self.dims else [""] * len(self.axes)
        parts = (f"{name}{len(a)} from {a[0]:g} to {a[-1]:g}" for name, a in zip(names, self.axes, strict=True))
        return f"Grid({', '.join(parts)}{', on the sphere' * bool(self.sphere)})"


def nearest_index(axis: Tensor, values: Tensor) -> Tensor:
    """For each value, the index of the nearest coordinate on an ascending or descending axis."""
    sign = 1 if axis[-1] > axis[0] else -1
    midpoints = (axis[1:].double() + axis[:-1]) / 2
    return torch.bucketize(sign * values.detach().double(), sign * midpoints)


def by_coordinate(values: Any, support: Any, name: str, *, broadcast: bool = False) -> Any:
    """A DataArray as an array that ends in a grid's shape, if it can be matched. Anything else is returned as it is.

    With ``broadcast``, it may lack some of the grid's dimensions, and is then constant along them.
    """
    if not is_xarray(values) or not hasattr(values, "coords") or not isinstance(support, Grid):
        return values
    is_stacked = len(values.dims) == 1 and any(index.nlevels > 1 for index in values.indexes.values())
    raster = values.unstack() if is_stacked else values
    if support.sphere is not None:
        raster = _on_longitudes_of(support, raster)
    frame = support.frame or _xarray.frame_found_in(raster, support.axes)
    return values if frame is None else _xarray.aligned(raster, frame, support.axes, name, broadcast)


def _on_longitudes_of(grid: Grid, raster: Any) -> Any:
    """A DataArray with any longitudes that lie beyond the grid's moved by whole turns."""
    assert grid.sphere is not None
    axis, found = as_numpy(grid.axes[grid.sphere.longitude]), geographic_columns(raster.dims)
    name = grid.dims[grid.sphere.longitude] if grid.dims else found and raster.dims[found[1]]
    if name not in raster.indexes or raster[name].dtype.kind not in "iuf":
        return raster
    moved = nearest_turn(raster[name].values.astype(float), (axis[0] + axis[-1]) / 2)
    return raster.assign_coords({name: moved})


def values_shape(distribution: Any) -> torch.Size:
    """The shape (rows,) or (rows, outputs) of a distribution's values. A ``Rate`` has it as its batch shape."""
    return distribution.event_shape or distribution.batch_shape


def rasters(posterior: Any, grid: Grid) -> tuple[np.ndarray, np.ndarray]:
    """The mean and standard deviation of a distribution at a grid's points, as (*batch, *grid.shape, *outputs)."""
    if not isinstance(posterior, torch.distributions.Distribution):
        raise TypeError(f"Got a {type(posterior).__name__}; expected a distribution, such as `model(grid)`.")
    if values_shape(posterior)[:1] != (len(grid),):
        raise ValueError(
            f"The distribution has shape {tuple(values_shape(posterior))}; expected {len(grid)} rows, one for each "
            f"point of {grid}. Pass `model(grid)`, or for a pooled or convolved map, use `map.grid`."
        )
    shape = (*(posterior.batch_shape if posterior.event_shape else ()), *grid.shape, *values_shape(posterior)[1:])
    with torch.no_grad():
        return as_numpy(posterior.mean.clone()).reshape(shape), as_numpy(posterior.stddev).reshape(shape)


def _framed(
    axes: Sequence[Tensor],
    frame: Frame | None,
    units: tuple[Any, ...] = (),
    sphere: Sphere | None = None,
    assumes_sphere: bool = False,
    bounds: tuple[Tensor | None, ...] = (),
) -> Grid:
    grid = Grid(*axes, sphere=sphere or False)
    grid.frame, grid.units, grid.assumes_sphere = frame, units, assumes_sphere
    grid.stated_bounds = bounds or grid.stated_bounds
    return grid


def _undated(axis: Any, dimension: Dimension) -> Any:
    is_plain = not dimension.holds_times and not is_span(axis)
    return axis if is_plain else dimension.to_numbers(axis, f"The axis {dimension.name!r}")


def _as_sphere(sphere: Any, axes: Sequence[Any], frame: Frame | None) -> Sphere | None:
    """The axes of latitude and longitude, from a grid's ``sphere`` argument."""
    if sphere is None:
        found = frame and geographic_axes(frame)
        return Sphere(*found) if found and np.abs(as_numpy(axes[found[0]])).max(initial=0) <= HIGHEST_LATITUDE else None
    if isinstance(sphere, bool | np.bool_):
        if not sphere:
            return None
        in_space = [axis for axis in range(len(axes)) if frame is None or not frame.dimensions[axis].holds_times]
        sphere = (frame and horizontal_axes(frame)) or tuple(in_space[:2])
    if not isinstance(sphere, tuple) or len(sphere) != 2 or len(set(sphere) & set(range(len(axes)))) != 2:
        raise ValueError(
            f"sphere is {sphere!r} for {len(axes)} axes; expected True or False, as in `Grid(lat, lon, sphere=True)`, "
            "or the positions of the axes of latitude and longitude."
        )
    return Sphere(*sphere)


def _as_axes(axes: Sequence[Any], names: Sequence[str], sphere: Sphere | None) -> list[Tensor]:
    """Checked axes. On the sphere, longitudes such as 350, 0, 10 run on past their seam."""
    axes = list(axes)
    if sphere is not None:
        latitudes, longitudes = (as_finite(without_unit(axes[i], names[i]), names[i]) for i in sphere)
        advice = "Expected degrees north. For other axes than (lat, lon, …), give their positions, as `sphere=(1, 2)`"
        refuse_entries(latitudes.abs() > HIGHEST_LATITUDE, names[sphere.latitude], "beyond a pole", advice)
        if longitudes.dim() == 1 and (longitudes.diff() > 0).any() and (longitudes.diff() < 0).any():
            turns = (longitudes.diff(prepend=longitudes[:1]) / 360).round().cumsum(0)
            axes[sphere.longitude] = longitudes = longitudes - 360 * turns
        if longitudes.numel() and longitudes.max() - longitudes.min() > 360.001:
            raise ValueError(f"{names[sphere.longitude]} spans over 360; expected degrees east, once round at most.")
    return list(map(_as_axis, axes, names))


def _unrounded(axis: Tensor) -> Tensor:
    """The evenly spaced float64 axis of which this one is a rounded copy, or else the axis itself."""
    even = even_axis(as_numpy(axis))
    return axis if even is None else torch.from_numpy(even).to(axis.device)


def _as_axis(coordinates: Any, name: str) -> Tensor:
    axis = as_finite(without_unit(coordinates, name), name)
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


def common_lattice(grids: Sequence[Grid], most_times: float) -> Grid | None:
    """An even grid that holds these even ones, such as two that lie half a cell apart.

    None if they are small, or if it would have over so many times the cells of the largest.
    """
    if len(set(grids)) < 2 or sum(map(len, grids)) <= _FEW_CELLS or any(grid.steps is None for grid in grids):
        return None
    most, axes = most_times * max(map(len, grids)), []
    for each in zip(*(grid.axes for grid in grids), strict=True):
        values = torch.cat([axis.double() for axis in each]).unique()
        first, last, gaps = float(values[0]), float(values[-1]), values.diff()
        gaps = gaps[gaps > 1e-9 * (last - first)]
        if (count := 1 + round((last - first) / float(gaps.min())) if len(gaps) else 1) > most:
            return None
        axes.append(torch.linspace(first, last, count, dtype=torch.float64, device=values.device))
    shape = list(map(len, axes))
    if math.prod(shape) > most or not memory.fits(_FFT_COPIES * 2 ** len(shape), *shape, on=grids[0].device):
        return None
    lattice = Grid(*axes)
    is_new = all(len(grid) < len(lattice) for grid in grids)
    return lattice if is_new and all(lattice.locate(grid.axes) for grid in grids) else None
