"""What a grid's numbers stand for: named dimensions, dates and a coordinate reference system."""

from __future__ import annotations

import re
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from torch import Tensor

from .._support.arrays import as_numpy
from .crs import check_same_system
from .dates import Clock, as_numbers

LATITUDE = r"r?lat|(grid_)?latitude|degrees?_?n(orth)?"
LONGITUDE = r"r?lon|long|lng|(grid_)?longitude|degrees?_?e(ast)?"
_DIRECTIONS = {
    "x": f"x|east(ing)?|projection_x_coordinate|{LONGITUDE}",
    "y": f"y|north(ing)?|projection_y_coordinate|{LATITUDE}",
    "time": r"t|time",
}
_UNITS = {"metres": r"m|met(er|re)s?", "kilometres": r"km|kilomet(er|re)s?", "feet": r"ft|feet", "degrees": r"degree.*"}


def axis_key(name: Hashable, *hints: Any) -> Hashable:
    """What identifies an axis: "x", "y" or "time" if a hint or else its name says so, and otherwise its name."""
    return next(filter(None, (_look_up(each, _DIRECTIONS) for each in (*hints, name))), name)


def is_misordered(first: Sequence[Hashable], second: Sequence[Hashable]) -> bool:
    """Whether two equally long lists of axis keys have a key in common at different positions."""
    pairs = zip(first, second, strict=False)
    return len(first) == len(second) and any(a != b and (a in second or b in first) for a, b in pairs)


def _look_up(word: Any, patterns: dict[str, str]) -> str | None:
    """The key of the first regular expression that matches the whole word, ignoring case, or None."""
    return next((key for key, pattern in patterns.items() if re.fullmatch(pattern, str(word).lower())), None)


@dataclass(frozen=True, eq=False)
class Dimension:
    """One axis as the user labelled it. Its coordinates are a NumPy array, or else a pandas index of times."""

    name: Hashable
    coordinates: Any
    attributes: dict[str, Any]
    time_unit: np.timedelta64

    @cached_property
    def clock(self) -> Clock | None:
        return Clock.of(self.coordinates, self.time_unit)

    @property
    def holds_dates(self) -> bool:
        return self.clock is not None and self.clock.holds_dates

    @property
    def holds_times(self) -> bool:
        return self.clock is not None

    @cached_property
    def key(self) -> Hashable:
        """The ``axis_key``, from the coordinate's type, its CF attributes and its name."""
        hints = (self.attributes.get(each) for each in ("axis", "standard_name", "units", "long_name"))
        return "time" if self.holds_dates else axis_key(self.name, *hints)

    @cached_property
    def unit(self) -> str | None:
        """ "metres", "kilometres", "feet" or "degrees", from the ``units`` attribute, or None for any other."""
        return _look_up(self.attributes.get("units"), _UNITS)

    def to_numbers(self, values: Any, name: str) -> Tensor:
        """Coordinates of this dimension's kind, as numbers on the grid's axis."""
        return as_numbers(values, self.clock, name)

    def from_numbers(self, numbers: Any) -> Any:
        """The inverse of ``to_numbers``."""
        return as_numpy(numbers).astype(np.float64) if self.clock is None else self.clock.from_numbers(numbers)


@dataclass(frozen=True, eq=False)
class Frame:
    """A grid's dimensions, and its coordinate reference system with the CF attributes that stated it, if any.

    ``absent_mapping`` is the name of a variable that the data said holds the system, but did not come with.
    """

    dimensions: tuple[Dimension, ...]
    crs: str | None
    grid_mapping: dict[str, Any]
    absent_mapping: str | None = None

    @property
    def names(self) -> tuple[Hashable, ...]:
        return tuple(dimension.name for dimension in self.dimensions)

    @property
    def keys(self) -> tuple[Hashable, ...]:
        """Each dimension's ``key``, or the names if two keys coincide."""
        keys = tuple(dimension.key for dimension in self.dimensions)
        return keys if len(set(keys)) == len(keys) else self.names

    @property
    def has_x_first(self) -> bool:
        """Whether two dimensions are named as (x, y), where a raster's are (y, x)."""
        return self.dimensions[0].key == "x" or self.dimensions[-1].key == "y"

    def moved(self, before: Sequence[Tensor], after: Sequence[Tensor]) -> Frame:
        """The frame of a grid whose axes went from ``before`` to ``after``. Unchanged ones keep their labels."""
        dimensions = (
            each if new.equal(old.to(new)) else replace(each, coordinates=each.from_numbers(new))
            for each, old, new in zip(self.dimensions, before, after, strict=True)
        )
        return replace(self, dimensions=tuple(dimensions))

    def check_crs(self, crs: Any, name: str) -> None:
        """Raise if both this frame and ``name`` state a coordinate reference system, and they differ."""
        if self.crs is None or crs is None or str(crs) == self.crs:
            return
        axes = [each.coordinates for each in self.dimensions if each.key in ("x", "y") and not each.holds_times]
        axes = axes or [each.coordinates for each in self.dimensions if not each.holds_times] or [np.zeros(1)]
        x, y = (axes[0], axes[-1]) if self.has_x_first else (axes[-1], axes[max(-2, -len(axes))])
        step = min((float(np.abs(np.diff(axis.astype(float))).min()) for axis in (x, y) if len(axis) > 1), default=0.0)
        corners = tuple((float(x[i]), float(y[j])) for i in (0, -1) for j in (0, -1))
        check_same_system(self.crs, str(crs), corners, 0.01 * step, name)

    def check_agrees(self, other: Frame) -> None:
        """Raise if the same numbers stand for different places or times in the two frames."""
        self.check_crs(other.crs, "another grid")
        if is_misordered(self.keys, other.keys):
            raise ValueError(
                f"One grid has the dimensions {self.names} and another {other.names}; expected one order. "
                "Put them in one with `dims=`."
            )
        for ours, theirs in zip(self.dimensions, other.dimensions, strict=False):
            if ours.unit and theirs.unit and ours.unit != theirs.unit:
                raise ValueError(
                    f"One grid has {ours.name!r} in {ours.unit} and another {theirs.name!r} in {theirs.unit}; "
                    "expected one unit. Convert the coordinates, and their `units` attribute."
                )
            if ours.clock and theirs.clock:
                ours.clock.check_agrees(theirs.clock)
