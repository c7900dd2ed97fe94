"""xarray objects, read into a frame, matched to one, and written from one."""

import sys
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
from torch import Tensor

from ._arrays import as_numpy, listing
from ._frame import Dimension, Frame, as_time_unit

_BY_POSITION = "or pass `.values` to match by position"


def is_xarray(value: Any) -> bool:
    xarray = sys.modules.get("xarray")  # No such object exists before the user imports it.
    return xarray is not None and isinstance(value, xarray.DataArray | xarray.Dataset)


def read_frame(data: Any, dims: Any, time_unit: Any) -> Frame:
    if not is_xarray(data):
        raise TypeError(f"Got a {type(data).__name__}; expected an xarray DataArray or Dataset. Or use `Grid(y, x)`.")
    names = _default_names(data) if dims is None else (dims,) if isinstance(dims, str) else tuple(dims)
    if not names or len(set(names)) < len(names) or not set(names) <= set(data.dims):
        raise ValueError(f"dims is {names}; expected one or more of the data's dimensions, {tuple(data.dims)}.")
    unit = as_time_unit(time_unit)
    return Frame(tuple(_read_dimension(data, name, unit) for name in names), *_read_crs(data))


def frame_of_axes(axes: Sequence[Any]) -> Frame | None:
    """The frame of ``Grid(data.y, data.x)``, or None unless each axis is the coordinate of a dimension of its own."""
    labelled = [axis for axis in axes if is_xarray(axis)]
    for axis in labelled:
        holds_data = len(axes) == 1 and len(axis.indexes) and getattr(axis, "name", None) not in axis.coords
        if _is_dataset(axis) or axis.ndim > 1 or holds_data or axis.dtype.kind in "mM":
            raise TypeError(
                f"Grid got an xarray {type(axis).__name__} with dimensions {tuple(axis.dims)}; expected a vector of "
                "numbers for each axis. For the grid that the data lie on, use `Grid.from_xarray(data)`."
            )
    own = {axis.name for axis in labelled if axis.dims == (axis.name,) and axis.equals(axis[axis.name])}
    if len(own) < len(axes) or not all(axis.indexes for axis in axes):
        return None
    frames = [read_frame(axis, None, "days") for axis in axes]
    return Frame(tuple(frame.dimensions[0] for frame in frames), frames[0].crs, frames[0].grid_mapping)


def unnamed_frame(axes: Sequence[Tensor]) -> Frame:
    """xarray's default names for a plain grid."""
    unit = as_time_unit("days")
    return Frame(tuple(Dimension(f"dim_{i}", as_numpy(axis), {}, unit) for i, axis in enumerate(axes)), None, {})


def aligned(data: Any, frame: Frame, axes: Sequence[Tensor], name: str, broadcast: bool) -> np.ndarray:
    """A DataArray's values, of shape (*other dimensions, *grid's shape), matched by name and coordinate."""
    if _is_dataset(data):
        raise TypeError(f"{name} is a Dataset; expected a DataArray. Pick one of {listing(list(data.data_vars))}.")
    frame.check_crs(_read_crs(data)[0], name)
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
    values = data.variable.set_dims(others | dict(zip(frame.names, map(len, axes), strict=True))).values
    # A raster that was opened without masking still holds its no-data value.
    return np.ma.masked_equal(values, data.attrs["_FillValue"]) if "_FillValue" in data.attrs else values


def to_dataset(variables: dict[str, np.ndarray], frame: Frame, names: Sequence[Hashable]) -> Any:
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
    if coordinates.dtype.kind not in "iufmM":
        raise TypeError(
            f"The coordinate {name!r} holds {type(next(iter(coordinates), None)).__name__} values; expected numbers, "
            "dates or durations. Leave it out with `dims=`, or for cftime dates use `.convert_calendar('standard')`."
        )
    # These describe the coordinate's values, and would go stale on a derived grid.
    attributes = {key: value for key, value in data[name].attrs.items() if key not in ("bounds", "actual_range")}
    return Dimension(name, coordinates, attributes, time_unit)


def _coordinates(data: Any, name: Hashable) -> np.ndarray:
    index = data[name].to_index()
    return (index.tz_convert(None) if getattr(index, "tz", None) else index).to_numpy(copy=True)


def _read_crs(data: Any) -> tuple[str | None, dict[str, Any]]:
    """The coordinate reference system, and the attributes of the variable that rioxarray and CF keep it in."""
    variables = [*data.coords.values(), *(data.data_vars.values() if _is_dataset(data) else ())]
    for attributes in (variable.attrs for variable in variables):
        if text := attributes.get("crs_wkt", attributes.get("spatial_ref")):
            # rioxarray would trust a stored transform over the coordinates of a derived grid.
            return str(text), {key: value for key, value in attributes.items() if key != "GeoTransform"}
    return next((str(each.attrs["crs"]) for each in (data, *variables) if each.attrs.get("crs")), None), {}


def _order(data: Any, dimension: Dimension, axis: np.ndarray, name: str) -> np.ndarray:
    """The positions in the data of the axis's coordinates."""
    if dimension.name not in data.coords:
        raise ValueError(
            f"{name} has no coordinate along {dimension.name!r}; expected the grid's. Give it one with "
            f"`assign_coords`, {_BY_POSITION}."
        )
    given = _coordinates(data, dimension.name)
    numbers = as_numpy(dimension.to_numbers(given, f"The coordinate {dimension.name!r} of {name}"))
    order = np.argsort(numbers)[:: 1 if axis[-1] >= axis[0] else -1]
    # Wide enough for coordinates that were stored as float32, or to a few decimals.
    tolerance = 0.01 * np.abs(np.diff(axis)).min() if len(axis) > 1 else 2e-7 * np.abs(axis[0])
    if len(order) == len(axis):
        wrong = np.flatnonzero(np.abs(numbers[order] - axis) > tolerance)
        if not len(wrong):
            return order
        found = f"the coordinate {given[order[wrong[0]]]} where the grid has {dimension.coordinates[wrong[0]]}"
    else:
        found = f"{len(order)} coordinates where the grid has {len(axis)}"
    raise ValueError(
        f"Along {dimension.name!r}, {name} has {found}; expected the same coordinates, in any order. Select or "
        f"interpolate at the grid's, {_BY_POSITION}."
    )
