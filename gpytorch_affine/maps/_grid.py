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
from .._labelled.results import as_xarray
from .._support import memory
from .._support.arrays import as_finite, as_numpy, common_device, refuse_entries
from .._support.autograd import outside_inference_mode
from .._support.decode import is_xarray, unit_of, without_unit
from ._even import even_axis


class Grid:
    """Points on a lattice, usable wherever points are.

    Args:
        axes: The coordinates along each axis, strictly ascending or descending, evenly spaced or not. An axis that is
            even but for rounding, to float32 or to a few decimals, stands for the even one. Dates become days since
            1970-01-01 UTC, and a period or an interval stands for its middle.

    Attributes:
        shape: The length of each axis. Values at the points reshape to it.
        points: The coordinates, of shape (N, D), with the last axis varying fastest.
        dims: The name of each axis, if the grid came from xarray; otherwise None.
        crs: The coordinate reference system that the xarray object stated, as text; otherwise None.

    >>> grid = Grid([10, 0], [1, 2, 3])
    >>> grid.shape, grid.points[1]
    (torch.Size([2, 3]), tensor([10.,  2.], dtype=torch.float64))
    """

    def __init__(self, *axes: Any) -> None:
        if not axes:
            raise ValueError("Grid got no axes; expected the coordinates along each, as in `Grid(y, x)`.")
        self.frame = _xarray.frame_of_axes(axes)
        if self.frame is not None:
            axes = tuple(_undated(axis, each) for axis, each in zip(axes, self.frame.dimensions, strict=True))
        checked = [_as_axis(axis, f"Axis {index}") for index, axis in enumerate(axes)]
        self.given = tuple(axis.to(common_device(*checked)) for axis in checked)
        self.axes = tuple(map(_unrounded, self.given))
        self.is_rounded = any(axis is not given for axis, given in zip(self.axes, self.given, strict=True))
        units = tuple(map(unit_of, axes))
        self.units = units if any(unit is not None for unit in units) else ()
        self.shape = torch.Size(len(axis) for axis in self.axes)

    @staticmethod
    def from_xarray(data: Any, dims: Any = None, *, time_unit: Any = "days") -> Grid:
        """The grid that a DataArray or Dataset lies on. DataArrays are then matched to it by name and coordinate.

        Args:
            data: The xarray object. Its coordinates may ascend or descend.
            dims: The dimensions to use, in order. The default is all, for a Dataset those of its largest variables.
            time_unit: Dates become the number of these since 1970-01-01 UTC, and durations the number of these.
                It is "days", "hours", "minutes", "seconds" or a timedelta.

        >>> import pandas as pd, xarray as xr
        >>> Grid.from_xarray(xr.DataArray([5, 7], {"time": pd.to_datetime(["1970-01-02", "1970-02-01"])}))
        Grid(time: 2 from 1 to 31)
        """
        frame = _xarray.read_frame(data, dims, time_unit)
        names = [f"The coordinate {name!r}" for name in frame.names]
        numbers = (each.to_numbers(each.coordinates, name) for each, name in zip(frame.dimensions, names, strict=True))
        return _framed(list(map(_as_axis, numbers, names)), frame)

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

        >>> import pandas as pd, xarray as xr
        >>> grid = Grid.from_xarray(xr.Dataset(coords={"time": pd.date_range("2024", periods=3), "depth": [0, 5]}))
        >>> grid.points_at({"depth": [1, 2], "time": "1970-01-11"}).tolist()
        [[10.0, 1.0], [10.0, 2.0]]
        """
        if self.frame is None:
            raise ValueError("The grid has no named dimensions; build it with `Grid.from_xarray(data)`.")
        if not hasattr(coordinates, "keys") or not all(name in coordinates for name in self.frame.names):
            given = list(coordinates.keys())[:8] if hasattr(coordinates, "keys") else type(coordinates).__name__
            raise ValueError(f"Got {given}; expected a dict or table with coordinates for each of {self.dims}.")
        columns = [each.to_numbers(coordinates[each.name], repr(each.name)) for each in self.frame.dimensions]
        shapes = [tuple(column.shape) for column in columns]
        if len(set(shapes) - {(), (1,)}) > 1 or max(map(len, shapes)) > 1:
            raise ValueError(f"The coordinates {self.dims} have shapes {shapes}; expected (N,) each, or one for all.")
        columns = [column.to(self.device, torch.float64).view(-1) for column in columns]
        return torch.stack(torch.broadcast_tensors(*columns), -1)

    @property
    def dims(self) -> tuple[Hashable, ...] | None:
        return None if self.frame is None else self.frame.names

    @property
    def crs(self) -> str | None:
        return None if self.frame is None else self.frame.crs

    @property
    def has_x_first(self) -> bool:
        return self.frame is not None and self.frame.has_x_first

    @cached_property
    @outside_inference_mode
    def faces(self) -> tuple[Tensor, ...]:
        """Along each axis, the float64 bounds of cells that are centred on the points and meet halfway between."""
        if min(self.shape) < 2:
            raise ValueError(f"The grid has shape {tuple(self.shape)}; cells need at least 2 points on each axis.")
        axes = (axis.double() for axis in self.axes)
        extended = (torch.cat([2 * axis[:1] - axis[1:2], axis, 2 * axis[-1:] - axis[-2:-1]]) for axis in axes)
        return tuple((axis[1:] + axis[:-1]) / 2 for axis in extended)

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
        return self.exact_points.to(reduce(torch.promote_types, (axis.dtype for axis in self.given)))

    @cached_property
    @outside_inference_mode
    def exact_points(self) -> Tensor:
        """The (N, D) points of the unrounded axes, which routes use. ``points`` casts them to the given dtype."""
        memory.require(len(self), len(self.axes), what=f"A grid of shape {tuple(self.shape)}", advice="Coarsen it")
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
        return _framed([axis.to(device) for axis in self.given], self.frame, self.units)

    def with_axes(self, axes: Sequence[Tensor]) -> Grid:
        """A grid at other coordinates along the same dimensions."""
        return _framed(axes, self.frame and self.frame.moved(self.axes, axes), self.units)

    def __len__(self) -> int:
        return math.prod(self.shape)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Grid) or self.shape != other.shape:
            return False
        return all(torch.equal(a.double(), b.to(a.device).double()) for a, b in zip(self.axes, other.axes, strict=True))

    def __hash__(self) -> int:
        return hash(self.shape)

    def __reduce__(self) -> tuple[Any, ...]:
        return _framed, (self.given, self.frame, self.units)

    def __repr__(self) -> str:
        names = [f"{name}: " for name in self.dims] if self.dims else [""] * len(self.axes)
        parts = (f"{name}{len(a)} from {a[0]:g} to {a[-1]:g}" for name, a in zip(names, self.axes, strict=True))
        return f"Grid({', '.join(parts)})"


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
    frame = support.frame or _xarray.frame_found_in(raster, support.axes)
    return values if frame is None else _xarray.aligned(raster, frame, support.axes, name, broadcast)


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


def _framed(axes: Sequence[Tensor], frame: Frame | None, units: tuple[Any, ...] = ()) -> Grid:
    grid = Grid(*axes)
    grid.frame, grid.units = frame, units
    return grid


def _undated(axis: Any, dimension: Dimension) -> Any:
    is_plain = not dimension.holds_times and not is_span(axis)
    return axis if is_plain else dimension.to_numbers(axis, f"The axis {dimension.name!r}")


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
