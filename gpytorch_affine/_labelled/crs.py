"""Coordinate reference systems: read from xarray objects, and compared."""

from functools import lru_cache
from typing import Any

import numpy as np

_AS_TEXT = "crs_wkt", "spatial_ref", "esri_pe_string"


def read_crs(data: Any) -> tuple[str | None, dict[str, Any], str | None]:
    """The ``crs``, ``grid_mapping`` and ``absent_mapping`` of an xarray object's ``Frame``.

    These are its reference system as text, the attributes of the variable that states it, and that variable's name
    if the object refers to it but lacks it.
    """
    arrays = list(data.data_vars.values()) if hasattr(data, "data_vars") else []
    variables = {**data.coords, **{array.name: array for array in arrays}}
    names = (each.attrs.get("grid_mapping", each.encoding.get("grid_mapping")) for each in (data, *arrays))
    named = next((str(name).split(":")[0].strip() for name in names if name), None)  # CF allows "crs: x y".
    for variable in [variables[named]] if named in variables else variables.values():
        if text := _stated_by(variable.attrs, is_named=named in variables):
            # rioxarray would trust a stored transform over the coordinates of a derived grid.
            return text, {key: value for key, value in variable.attrs.items() if key != "GeoTransform"}, None
    text = next((str(each.attrs["crs"]) for each in (data, *variables.values()) if each.attrs.get("crs")), None)
    return text, {}, None if text or named in variables else named


def _stated_by(attributes: dict[str, Any], is_named: bool) -> str | None:
    """The system in one variable's attributes, as text, or None. More keys count if ``grid_mapping`` names it."""
    keys = (*_AS_TEXT, "epsg_code", "proj4", "proj4_params") if is_named else _AS_TEXT
    if text := next((attributes[key] for key in keys if attributes.get(key)), None):
        return str(text)
    if "grid_mapping_name" not in attributes:
        return None
    return _from_cf(tuple((key, _hashable(value)) for key, value in attributes.items()))


def _hashable(value: Any) -> Any:
    return tuple(np.ravel(value).tolist()) if np.size(value) > 1 else np.ravel(value).tolist()[0]


@lru_cache(maxsize=32)  # pyproj takes a good part of a second to look a datum up.
def _from_cf(attributes: tuple[tuple[str, Any], ...]) -> str:
    import pyproj

    try:
        return pyproj.CRS.from_cf(dict(attributes)).to_wkt()
    except (pyproj.exceptions.CRSError, KeyError) as error:
        raise ValueError(
            f"The grid mapping {dict(attributes)} is incomplete or unknown ({error}); expected CF's attributes or "
            "`crs_wkt`. Complete it, or drop that variable."
        ) from error


@lru_cache(maxsize=32)
def check_same_system(
    ours: str, theirs: str, corners: tuple[Any, ...], slack: float, name: str, owner: str = "the grid"
) -> None:
    """Raise if two reference systems differ.

    One system has many descriptions, so they count as equal if reprojecting from one to the other moves none of the
    grid's (x, y) ``corners`` by more than ``slack``.
    """
    import pyproj

    first, second = (pyproj.CRS.from_user_input(each).to_2d() for each in (ours, theirs))
    if first.equals(second, ignore_axis_order=True):
        return
    if first.geodetic_crs and second.geodetic_crs and first.is_geographic == second.is_geographic:
        points = np.array(corners).T
        moved = np.array(pyproj.Transformer.from_crs(first, second, always_xy=True).transform(*points))
        if np.abs(moved - points).max() <= max(slack, 1e-9 * np.abs(points).max()):
            return
    raise ValueError(
        f"The coordinate system of {name} is {_described(second)}, but that of {owner} is {_described(first)}; "
        "expected the same. Reproject with `.to_crs(...)`, or `.rio.reproject_match(...)` for a raster."
    )


def _described(crs: Any) -> str:
    if authority := crs.to_authority():
        return f"{':'.join(authority)} ({crs.name})"
    return repr(crs.srs) if len(crs.srs) < 200 or not crs.coordinate_operation else crs.coordinate_operation.to_proj4()
