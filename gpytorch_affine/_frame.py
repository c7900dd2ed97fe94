"""What a grid's numbers stand for: named dimensions, dates and a coordinate reference system."""

from __future__ import annotations

import datetime
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from torch import Tensor

from ._arrays import as_finite, as_numpy

_EPOCH = np.datetime64("1970-01-01T00:00:00")
_X_NAMES = {"x", "lon", "long", "longitude", "rlon", "east", "easting", "projection_x_coordinate"}
_Y_NAMES = {"y", "lat", "latitude", "rlat", "north", "northing", "projection_y_coordinate"}


@dataclass(frozen=True, eq=False)
class Dimension:
    """One axis as the user labelled it. Dates count ``time_unit`` from 1970-01-01 UTC, and durations from zero."""

    name: Hashable
    coordinates: np.ndarray
    attributes: dict[str, Any]
    time_unit: np.timedelta64

    @property
    def holds_dates(self) -> bool:
        return self.coordinates.dtype.kind == "M"

    @property
    def holds_times(self) -> bool:
        return self.coordinates.dtype.kind in "mM"

    def is_called(self, names: set[str]) -> bool:
        given = self.name, self.attributes.get("axis"), self.attributes.get("standard_name")
        return any(str(each).lower() in names for each in given)

    def to_numbers(self, values: Any, name: str) -> Tensor:
        """Coordinates of this dimension's kind, as numbers on the grid's axis."""
        if not self.holds_times:
            return as_finite(values, name)
        import pandas as pd

        array, kind = as_numpy(values), "dates" if self.holds_dates else "durations"
        if array.dtype.kind not in "OU" + self.coordinates.dtype.kind:
            raise TypeError(f"{name} holds {array.dtype} values; expected {kind}, as the grid's {self.name!r} has.")
        try:
            if self.holds_dates:
                elapsed = pd.to_datetime(array.ravel(), utc=True, format="ISO8601").tz_localize(None).values - _EPOCH
            else:
                elapsed = pd.to_timedelta(array.ravel()).values
        except (TypeError, ValueError) as error:
            raise ValueError(
                f"{name} holds values that are not {kind}; expected NumPy, pandas or Python ones, or ISO 8601 text "
                "such as '2024-01-31'. Convert them with pandas first."
            ) from error
        return as_finite((elapsed / self.time_unit).reshape(array.shape), name)

    def from_numbers(self, numbers: Any) -> np.ndarray:
        """The inverse of ``to_numbers``."""
        values = as_numpy(numbers).astype(np.float64)
        if not self.holds_times:
            return values
        microseconds = values * (self.time_unit / np.timedelta64(1, "us"))
        # A float holds a date only to a microsecond or so, and midnight should come back as midnight.
        elapsed = microseconds.round(-1 if self.holds_dates else 0).astype(np.int64).astype("m8[us]")
        return _EPOCH + elapsed if self.holds_dates else elapsed


@dataclass(frozen=True, eq=False)
class Frame:
    """A grid's dimensions, and its coordinate reference system with the CF attributes that stated it, if any."""

    dimensions: tuple[Dimension, ...]
    crs: str | None
    grid_mapping: dict[str, Any]

    @property
    def names(self) -> tuple[Hashable, ...]:
        return tuple(dimension.name for dimension in self.dimensions)

    @property
    def has_x_first(self) -> bool:
        """Whether two dimensions are named as (x, y), where a raster's are (y, x)."""
        return self.dimensions[0].is_called(_X_NAMES) or self.dimensions[-1].is_called(_Y_NAMES)

    def moved(self, before: Sequence[Tensor], after: Sequence[Tensor]) -> Frame:
        """This frame for other axes. Those that did not move keep their coordinates as they were given."""
        dimensions = (
            each if new.equal(old.to(new)) else replace(each, coordinates=each.from_numbers(new))
            for each, old, new in zip(self.dimensions, before, after, strict=True)
        )
        return replace(self, dimensions=tuple(dimensions))

    def check_crs(self, crs: Any, name: str) -> None:
        """Raise if both this frame and ``name`` state a coordinate reference system, and they differ."""
        if self.crs is None or crs is None or str(crs) == self.crs:
            return
        from pyproj import CRS

        ours, theirs = (CRS.from_user_input(each).to_2d() for each in (self.crs, crs))
        if not ours.equals(theirs, ignore_axis_order=True):
            raise ValueError(
                f"The coordinate system of {name} is {_described(theirs)}, but the grid's is {_described(ours)}; "
                "expected the same. Reproject with `.to_crs(grid.crs)`, or `.rio.reproject_match(...)` for a raster."
            )

    def check_agrees(self, other: Frame) -> None:
        """Raise if the same numbers stand for different places or times in the two frames."""
        self.check_crs(other.crs, "another grid")
        if self.names != other.names and set(self.names) == set(other.names):
            raise ValueError(
                f"One grid has the dimensions {self.names} and another {other.names}; expected one order. "
                f"Build both with `dims={self.names}`."
            )
        for ours, theirs in zip(self.dimensions, other.dimensions, strict=False):
            if ours.holds_times and theirs.holds_times and ours.time_unit != theirs.time_unit:
                raise ValueError(
                    f"One grid counts {ours.name!r} in units of {ours.time_unit.item()} and another in units of "
                    f"{theirs.time_unit.item()}; expected the same. Build both with one `time_unit`."
                )


def as_time_unit(unit: Any) -> np.timedelta64:
    import pandas as pd

    problem = (
        f"time_unit is {unit!r}; expected 'days', 'hours', 'minutes', 'seconds' or a positive timedelta. Months and "
        "years vary in length: for years, pass `datetime.timedelta(days=365.25)`."
    )
    if not isinstance(unit, str | np.timedelta64 | datetime.timedelta):
        raise TypeError(problem)
    try:
        length = pd.Timedelta(f"1 {unit}" if isinstance(unit, str) and unit.isalpha() else unit)
    except ValueError as error:
        raise ValueError(problem) from error
    if not length >= pd.Timedelta(microseconds=1):
        raise ValueError(problem)
    return length.to_timedelta64().astype("m8[us]")


def _described(crs: Any) -> str:
    authority = crs.to_authority()
    return f"{':'.join(authority)} ({crs.name})" if authority else repr(crs.srs)
