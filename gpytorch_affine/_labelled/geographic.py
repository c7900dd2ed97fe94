"""Which axes or columns hold latitudes and longitudes, and the bounds that a file gives its cells."""

from __future__ import annotations

import re
from collections.abc import Hashable, Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from .._support.decode import decoded
from .frame import LATITUDE, LONGITUDE, Dimension, Frame


def geographic_columns(names: Sequence[Hashable]) -> tuple[int, int] | None:
    """The positions of the names of latitude and longitude, or None unless there is one of each."""
    return _one_of_each([[name] for name in names])


def geographic_axes(frame: Frame) -> tuple[int, int] | None:
    """The positions of the dimensions that are latitude and longitude in degrees, or None.

    A stated coordinate system decides. Without one, the names and CF attributes do.
    """
    if (axes := horizontal_axes(frame)) is None or not all(_may_be_degrees(frame.dimensions[i]) for i in axes):
        return None
    if frame.crs is not None:
        return axes if is_geographic(frame.crs) else None
    hints = ("standard_name", "units", "long_name")
    return _one_of_each([[each.name, *map(each.attributes.get, hints)] for each in frame.dimensions])


def horizontal_axes(frame: Frame) -> tuple[int, int] | None:
    """The positions of the dimensions that are known as y and x, or None."""
    return (frame.keys.index("y"), frame.keys.index("x")) if {"x", "y"} <= set(frame.keys) else None


@lru_cache(maxsize=32)
def is_geographic(crs: str) -> bool:
    """Whether a coordinate reference system has longitudes and latitudes in degrees."""
    import pyproj

    try:
        system = pyproj.CRS.from_user_input(crs)
    except pyproj.exceptions.CRSError:  # A `crs` attribute may be any remark.
        return False
    return system.is_geographic and system.axis_info[0].unit_name.lower().startswith("degree")


def read_bounds(data: Any, name: Hashable) -> np.ndarray | None:
    """The (N, 2) CF bounds of a numeric coordinate, or None unless the data come with them."""
    coordinate = data[name]
    variable = coordinate.attrs.get("bounds", coordinate.encoding.get("bounds"))
    if coordinate.dtype.kind not in "iuf" or variable not in getattr(data, "variables", data.coords):
        return None
    bounds = data[variable]
    # Joining files along time repeats the bounds for each step.
    bounds = bounds.isel({dim: 0 for dim in bounds.dims[:-2] if dim != name})
    if bounds.ndim != 2 or name not in bounds.dims or bounds.size != 2 * coordinate.size:
        raise ValueError(
            f"The bounds {variable!r} have sizes {dict(bounds.sizes)}; expected two for each value of {name!r}. "
            "Correct them, or drop that variable."
        )
    return np.ma.filled(decoded(bounds.transpose(name, ...), f"The bounds {variable!r}").astype(np.float64), np.nan)


def _may_be_degrees(dimension: Dimension) -> bool:
    return dimension.unit in (None, "degrees") and not str(dimension.attributes.get("units")).startswith("rad")


def _one_of_each(words: Sequence[Sequence[Any]]) -> tuple[int, int] | None:
    latitudes, longitudes = (
        [place for place, own in enumerate(words) if any(re.fullmatch(pattern, str(word).lower()) for word in own)]
        for pattern in (LATITUDE, LONGITUDE)
    )
    return (latitudes[0], longitudes[0]) if len(latitudes) == len(longitudes) == 1 else None
