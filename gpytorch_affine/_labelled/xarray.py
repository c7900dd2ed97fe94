"""xarray objects, read into a frame, matched to one, and written from one."""

import itertools
import sys
from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from torch import Tensor

from .._support.arrays import as_numpy, listing
from .._support.decode import decoded, is_xarray
from .crs import read_crs
from .dates import DAY, Clock, as_index, as_time_unit, is_span
from .frame import Dimension, Frame

_BY_POSITION = "or pass `.values` to match by position"
_STALE = "bounds", "actual_range", "scale_factor", "add_offset", "_Unsigned"


def read_frame(data: Any, dims: Any, time_unit: Any) -> Frame:
    """The frame of a DataArray or Dataset. The arguments are those of ``Grid.from_xarray``."""
    if not is_xarray(data):
        raise TypeError(f"Got a {type(data).__name__}; expected an xarray DataArray or Dataset. Or use `Grid(y, x)`.")
    names = _default_names(data) if dims is None else (dims,) if isinstance(dims, str) else tuple(dims)
    if not names or len(set(names)) < len(names) or not set(names) <= set(data.dims):
        raise ValueError(f"dims is {names}; expected one or more of the data's dimensions, {tuple(data.dims)}.")
    unit = as_time_unit(time_unit)
    return Frame(tuple(_read_dimension(data, name, unit) for name in names), *read_crs(data))


def frame_of_axes(axes: Sequence[Any]) -> Frame | None:
    """The frame of ``Grid(data.y, data.x)``, where each axis is a dimension's coordinate, or of any axes with times."""
    labelled = [axis for axis in axes if is_xarray(axis)]
    for axis in labelled:
        holds_data = len(axes) == 1 and len(axis.indexes) and getattr(axis, "name", None) not in axis.coords
        if _is_dataset(axis) or axis.ndim > 1 or holds_data:
            raise TypeError(
                f"Grid got an xarray {type(axis).__name__} with dimensions {tuple(axis.dims)}; expected a vector of "
                "numbers for each axis. For the grid that the data lie on, use `Grid.from_xarray(data)`."
            )
    own = {axis.name for axis in labelled if axis.dims == (axis.name,) and axis.equals(axis[axis.name])}
    if len(own) < len(axes) or not all(axis.indexes for axis in axes):
        is_labelled = any(Clock.of(axis) or is_span(axis) for axis in axes)
        return Frame(_plain_dimensions(axes), None, {}) if is_labelled else None
    frames = [read_frame(axis, None, "days") for axis in axes]
    return Frame(tuple(frame.dimensions[0] for frame in frames), frames[0].crs, frames[0].grid_mapping)


def _plain_dimensions(axes: Sequence[Any]) -> tuple[Dimension, ...]:
    """Dimensions with the axes' own names, or else "time" for dates, and xarray's default names dim_0, dim_1, …."""
    dimensions: dict[Hashable, Dimension] = {}
    for number, axis in enumerate(axes):
        clock = Clock.of(axis)
        choices = getattr(axis, "name", None), "time" if clock and clock.holds_dates else None, f"dim_{number}"
        name = next(each for each in choices if each is not None and each not in dimensions)
        coordinates = _held(as_index(axis)) if clock or is_span(axis) else as_numpy(axis)
        dimensions[name] = Dimension(name, coordinates, {}, DAY)
    return tuple(dimensions.values())


def unnamed_frame(axes: Sequence[Tensor]) -> Frame:
    """The frame of a plain grid."""
    return Frame(_plain_dimensions(axes), None, {})


def joined_frames(first: Frame | None, second: Frame | None, axes: Sequence[Tensor]) -> Frame:
    """The frame of a grid with the ``axes`` of two others, of which one may be plain."""
    unnamed = unnamed_frame(axes)
    leading, trailing = (() if each is None else each.dimensions for each in (first, second))
    between = unnamed.dimensions[len(leading) : len(axes) - len(trailing)]
    placed = next((each for each in (first, second) if each and each.crs), unnamed)
    return replace(placed, dimensions=(*leading, *between, *trailing))


def aligned(data: Any, frame: Frame, axes: Sequence[Tensor], name: str, broadcast: bool) -> np.ndarray:
    """A DataArray's values, of shape (*other dimensions, *grid's shape), matched by name and coordinate."""
    if _is_dataset(data):
        raise TypeError(f"{name} is a Dataset; expected a DataArray. Pick one of {listing(list(data.data_vars))}.")
    frame.check_crs(read_crs(data)[0], name)
    data = data.squeeze([dim for dim, size in data.sizes.items() if size == 1 and dim not in frame.names])
    for dimension, axis in zip(frame.dimensions, axes, strict=True):
        if dimension.name in data.dims:
            data = data.isel({dimension.name: _order(data, dimension, as_numpy(axis), name)})
        elif not (broadcast or len(axis) == 1):
            raise ValueError(
                f"{name} has the dimensions {data.dims}; expected the grid's, {frame.names}. Rename them, "
                f"{_BY_POSITION}."
            )
    others = {dim: size for dim, size in data.sizes.items() if dim not in frame.names}
    if broadcast and others and not set(frame.names) <= set(data.dims):
        raise ValueError(
            f"{name} has the dimensions {data.dims}; expected some of the grid's, {frame.names}. Rename them, "
            f"{_BY_POSITION}."
        )
    lacking = {dim: len(axis) for dim, axis in zip(frame.names, axes, strict=True) if dim not in data.dims}
    return decoded(data.expand_dims(lacking).transpose(*others, *frame.names), name)


def frame_found_in(data: Any, axes: Sequence[Tensor]) -> Frame | None:
    """A frame for a plain grid, named after the DataArray's dimensions that have its axes' coordinates, or None."""
    if _is_dataset(data) or not hasattr(data, "indexes"):
        return None
    numbers = list(map(as_numpy, axes))
    given = {dim: _coordinates(data, dim) for dim in data.dims if dim in data.coords and data[dim].dtype.kind in "iuf"}
    fitting = [[dim for dim in given if positions_on(axis, given[dim]) is not None] for axis in numbers]
    choices = [dims for dims in itertools.product(*fitting) if len(set(dims)) == len(axes)]
    if not choices:
        return None
    dims = next((each for each in choices if each == data.dims[-len(axes) :]), choices[0])
    return Frame(tuple(Dimension(dim, axis, {}, DAY) for dim, axis in zip(dims, numbers, strict=True)), None, {})


def positions_on(axis: np.ndarray, given: np.ndarray) -> np.ndarray | None:
    """The permutation p with given[p] = axis, up to rounding, or None if there is none."""
    order = np.argsort(given)[:: 1 if axis[-1] >= axis[0] else -1]
    return order if len(order) == len(axis) and not _differ(axis, given[order]).any() else None


def _differ(axis: np.ndarray, given: np.ndarray) -> np.ndarray:
    """Where the given coordinates differ from the axis's by more than rounding."""
    # Wide enough for coordinates that were stored as float32, or to a few decimals.
    return np.abs(given - axis) > (0.025 * np.abs(np.diff(axis)).min() if len(axis) > 1 else 2e-7 * np.abs(axis[0]))


def to_dataset(variables: dict[str, np.ndarray], frame: Frame, names: Sequence[Hashable]) -> Any:
    """A Dataset of arrays with the dimensions ``names``, with the frame's coordinates and reference system."""
    import xarray

    coordinates: dict[Hashable, Any] = {
        each.name: (each.name, each.coordinates.copy(), each.attributes) for each in frame.dimensions
    }
    attributes, encoding = {}, {}
    if frame.grid_mapping:
        coordinates["spatial_ref"], encoding["grid_mapping"] = ((), 0, frame.grid_mapping), "spatial_ref"
    elif frame.crs is not None:
        attributes["crs"] = frame.crs
    arrays = {name: xarray.Variable(names, values, attributes, encoding) for name, values in variables.items()}
    return xarray.Dataset(arrays, coordinates, attributes)


def _is_dataset(data: Any) -> bool:
    return isinstance(data, sys.modules["xarray"].Dataset)


def _default_names(data: Any) -> tuple[Hashable, ...]:
    """A DataArray's dimensions, or those that a Dataset's variables of highest rank share."""
    if not _is_dataset(data) or not data.data_vars:
        return tuple(data.dims)
    most = max(variable.ndim for variable in data.data_vars.values())
    largest = [variable.dims for variable in data.data_vars.values() if variable.ndim == most]
    if len(set(map(frozenset, largest))) > 1:
        raise ValueError(
            f"The Dataset's variables lie on {listing(list(dict.fromkeys(largest)))}; expected one grid. "
            "Pass one variable, or choose with `dims=`."
        )
    return largest[0]


def _read_dimension(data: Any, name: Hashable, time_unit: np.timedelta64) -> Dimension:
    if name not in data.coords:
        raise ValueError(
            f"The dimension {name!r} has no coordinate; expected one for each axis. Give it one with "
            "`assign_coords`, or leave it out with `dims=`."
        )
    coordinates = _coordinates(data, name)
    if coordinates.dtype.kind not in "iufmM" and not Clock.of(coordinates) and not is_span(coordinates):
        raise TypeError(
            f"The coordinate {name!r} holds {type(next(iter(coordinates), None)).__name__} values; expected numbers, "
            "dates or durations. Convert it, or leave it out with `dims=`."
        )
    # These describe the coordinate's values, and would go stale on a derived grid.
    attributes = {key: value for key, value in data[name].attrs.items() if key not in _STALE}
    return Dimension(name, coordinates, attributes, time_unit)


def _coordinates(data: Any, name: Hashable) -> Any:
    """A copy of one dimension's coordinates, unpacked."""
    if data[name].dtype.kind in "iuf" and {"scale_factor", "add_offset", "_Unsigned"} & set(data[name].attrs):
        return np.array(decoded(data[name], f"The coordinate {name!r}"))
    return _held(data[name].to_index())


def _held(index: Any) -> Any:
    """A pandas index as a NumPy array, unless that would lose its time zone, or it holds periods or intervals."""
    return index.copy() if getattr(index, "tz", None) or is_span(index) else index.to_numpy(copy=True)


def _order(data: Any, dimension: Dimension, axis: np.ndarray, name: str) -> np.ndarray:
    """The permutation that puts the data in the axis's order along this dimension. Raises if there is none."""
    if dimension.name not in data.coords:
        raise ValueError(
            f"{name} has no coordinate along {dimension.name!r}; expected the grid's. Give it one with "
            f"`assign_coords`, {_BY_POSITION}."
        )
    given = _coordinates(data, dimension.name)
    numbers = as_numpy(dimension.to_numbers(given, f"The coordinate {dimension.name!r} of {name}"))
    if (order := positions_on(axis, numbers)) is not None:
        return order
    found = f"{len(numbers)} coordinates where the grid has {len(axis)}"
    if len(numbers) == len(axis):
        order = np.argsort(numbers)[:: 1 if axis[-1] >= axis[0] else -1]
        wrong = _differ(axis, numbers[order]).argmax()
        found = f"the coordinate {given[order[wrong]]} where the grid has {dimension.coordinates[wrong]}"
    raise ValueError(
        f"Along {dimension.name!r}, {name} has {found}; expected the same coordinates, in any order. Select or "
        f"interpolate at the grid's, {_BY_POSITION}."
    )
