"""Dates, durations, periods and intervals, as numbers and back."""

from __future__ import annotations

import datetime
import re
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from .._support.arrays import as_finite, as_numpy, is_missing
from .._support.decode import is_xarray

DAY = np.timedelta64(1, "D").astype("m8[us]")

_EPOCH, _CF_UNITS = np.datetime64("1970-01-01T00:00:00"), "microseconds since 1970-01-01"
_MICROSECOND = np.timedelta64(1, "us")
_REAL_CALENDARS = None, "standard", "proleptic_gregorian"
_ISO_8601 = re.compile(r"(\d{4})(?:-(\d\d)(?:-(\d\d)(?:[T ](\d\d)(?::(\d\d)(?::(\d\d))?)?)?)?)?")


class Clock(NamedTuple):
    """How times are counted: dates in ``unit`` from 1970-01-01 UTC, and durations from zero.

    A period or an interval stands for its middle, and has ``bounds``.

    Attributes:
        zone: The time zone in which dates come back, and in which those that state none are read.
        calendar: cftime's name for the calendar, if the dates are cftime's.
    """

    holds_dates: bool
    unit: np.timedelta64 = DAY
    zone: datetime.tzinfo | None = None
    calendar: str | None = None

    @staticmethod
    def of(values: Any, unit: np.timedelta64 = DAY) -> Clock | None:
        """The clock of some times, or None for anything else."""
        first = first_item(values)
        first = first.left if _is_interval(first) else first
        if isinstance(first, datetime.timedelta | np.timedelta64):
            return Clock(False, unit)
        if isinstance(first, datetime.date | np.datetime64) or _is_period(first) or hasattr(first, "calendar"):
            return Clock(True, unit, getattr(first, "tzinfo", None), getattr(first, "calendar", None))
        return None

    def to_numbers(self, values: Any, name: str) -> Tensor:
        """Times of any shape, or ISO 8601 text, as float64 numbers."""
        lower, upper = self.bounds(values, name)
        return lower if lower is upper else (lower + upper) / 2

    def bounds(self, values: Any, name: str) -> tuple[Tensor, Tensor]:
        """The numbers at which periods or intervals begin and end. For instants they are one tensor."""
        index, shape = as_index(values), np.shape(values)
        if _is_period(first_item(index)):  # Where clocks change at midnight, a day begins at its first instant.
            rules = {"ambiguous": np.ones(len(index), dtype=bool), "nonexistent": "shift_forward"}
            ends = [each.start_time.tz_localize(self.zone, **rules) for each in (index, index + 1)]
        else:
            ends = [index.left, index.right] if is_span(index) else [index]
        numbers = [as_finite((self._elapsed(each, name) / self.unit).reshape(shape), name) for each in ends]
        return numbers[0], numbers[-1]

    def from_numbers(self, numbers: Any) -> Any:
        """The inverse of ``to_numbers`` for a vector: a NumPy array, or a pandas index if there is a time zone."""
        microseconds = as_numpy(numbers).astype(np.float64) * (self.unit / _MICROSECOND)
        # A float holds a date only to a microsecond or so, and midnight should come back as midnight.
        elapsed = microseconds.round(-1 if self.holds_dates else 0).astype(np.int64)
        if self.calendar is not None:
            import cftime

            return cftime.num2date(elapsed, _CF_UNITS, self.calendar)
        times = _EPOCH + elapsed * _MICROSECOND if self.holds_dates else elapsed * _MICROSECOND
        return times if self.zone is None else as_index(times).tz_localize("UTC").tz_convert(self.zone)

    def check_agrees(self, other: Clock) -> None:
        """Raise if the same number stands for different times on the two clocks."""
        if self.holds_dates != other.holds_dates or _calendar(self) != _calendar(other):
            raise ValueError(f"Some times are {self} and others {other}; expected one kind. Convert them.")
        if self.unit != other.unit:
            raise ValueError(
                f"Some times are counted in units of {self.unit.item()} and others in units of {other.unit.item()}; "
                "expected the same. Build the grids and boxes with one `time_unit`."
            )
        if (self.zone is None) != (other.zone is None) and str(self.zone or other.zone) != "UTC":
            raise ValueError(
                f"Some dates have the time zone {self.zone or other.zone} and others none; expected all or none to "
                "have one. Give it to them with `.tz_localize`. For periods, do so to the times at which they start."
            )

    def __str__(self) -> str:
        return "durations" if not self.holds_dates else f"dates of the {_calendar(self)} calendar"

    def _elapsed(self, index: Any, name: str) -> np.ndarray:
        """The timedelta64 from the origin to each instant."""
        import pandas as pd

        own, kind = Clock.of(index), "dates" if self.holds_dates else "durations"
        if not (own or is_text(index) or index.isna().all()) or (own and own.holds_dates != self.holds_dates):
            raise TypeError(f"{name} holds {index.dtype} values; expected {kind}, like the other times. Convert them.")
        if own and own.calendar is not None and _calendar(own) != _calendar(self):
            raise ValueError(f"{name} holds {own}; expected {self}. Convert them with xarray's `convert_calendar`.")
        try:
            if not self.holds_dates:
                return pd.to_timedelta(index).to_numpy()
            if calendar := (own and own.calendar) or self.calendar:
                return _in_calendar(index, calendar)
            dates = pd.to_datetime(index, utc=True, format="ISO8601").tz_localize(None)
        except (TypeError, ValueError) as error:
            raise ValueError(
                f"{name} holds values that are not {self}; expected NumPy, pandas, Python or cftime ones, or ISO 8601 "
                "text such as '2024-01-31'. Convert them first."
            ) from error
        return (dates if self.zone is None else self._localised(index, dates, name)).to_numpy() - _EPOCH

    def _localised(self, given: Any, dates: Any, name: str) -> Any:
        """``dates`` in UTC, where those that were ``given`` with no time zone are in this clock's."""
        import pandas as pd

        is_local = np.array(
            [pd.Timestamp(each).tz is None for each in (given[:1] if given.dtype.kind == "M" else given)]
        )
        local = dates.tz_localize(self.zone, ambiguous="NaT", nonexistent="NaT").tz_convert(None)
        if (unclear := is_local & local.isna() & dates.notna()).any():
            raise ValueError(
                f"{name} holds {dates[unclear][0]}, which clocks in {self.zone} skip or repeat; expected one instant. "
                "Give it a time zone or an offset."
            )
        return dates.where(~np.broadcast_to(is_local, len(dates)), local)


def _calendar(clock: Clock) -> str | None:
    return "standard" if clock.calendar in _REAL_CALENDARS else clock.calendar


def _in_calendar(index: Any, calendar: str) -> np.ndarray:
    """The timedelta64 from 1970 in a cftime calendar. Other dates and text are read by their year, month and day."""
    import cftime

    def read(date: Any) -> Any:
        if hasattr(date, "calendar"):
            return date
        if (match := _ISO_8601.fullmatch(str(date))) is None:
            raise ValueError(f"{date!r} is no date.")
        fields: Any = (int(digits or default) for digits, default in zip(match.groups(), "011000", strict=True))
        return cftime.datetime(*fields, calendar=calendar)  # type: ignore[misc]

    return np.asarray(cftime.date2num(list(map(read, index)), _CF_UNITS, calendar), dtype=np.int64) * _MICROSECOND


def first_item(values: Any) -> Any:
    """The first item that is not missing, unless the values are an array of numbers. It tells what kind they are."""
    if isinstance(values, list | tuple):
        return next((first_item(each) for each in values if each is not None), None)
    if isinstance(values, Tensor) or not hasattr(values, "dtype"):
        return values
    if getattr(values.dtype, "kind", "f") in "biufc":
        return None
    if is_xarray(values):
        values = values.to_index() if values.ndim == 1 else values.values
    items = values.flat if isinstance(values, np.ndarray | np.generic) else values
    return next((each for each in items if not is_missing(each)), None)


def is_text(values: Any) -> bool:
    return isinstance(first_item(values), str)


def is_span(values: Any) -> bool:
    """Whether the values are pandas periods or intervals."""
    return _is_period(first := first_item(values)) or _is_interval(first)


def _is_period(item: Any) -> bool:
    return hasattr(item, "ordinal") and hasattr(item, "start_time")


def _is_interval(item: Any) -> bool:
    return hasattr(item, "closed") and hasattr(item, "mid")


def as_index(values: Any) -> Any:
    """Values of any shape as a flat pandas index of their own type."""
    import pandas as pd

    if is_xarray(values) and values.ndim == 1:
        values = values.to_index()
    is_vector = isinstance(values, pd.Index | pd.Series | pd.api.extensions.ExtensionArray)
    index = pd.Index(values if is_vector else as_numpy(values).ravel())
    return pd.Index(index.tolist()) if index.dtype == object or index.dtype == "category" else index


def as_numbers(values: Any, clock: Clock | None, name: str) -> Tensor:
    """One coordinate's values as numbers: times by their clock, and intervals of numbers as their middles."""
    if clock is not None:
        return clock.to_numbers(values, name)
    return as_finite(as_index(values).mid if is_span(values) else values, name)


def as_bounds(values: Any, clock: Clock | None, name: str) -> tuple[Tensor, Tensor]:
    """Where one coordinate's periods or intervals begin and end, as numbers."""
    if clock is not None:
        return clock.bounds(values, name)
    intervals = as_index(values)
    return as_finite(intervals.left, name).double(), as_finite(intervals.right, name).double()


def spans_of(index: Any) -> Any:
    """The periods or intervals that a series' values stand for, or None if that is not known.

    As in pandas' ``resample``, a regular date names the step that it begins, or the week, month or year that it ends.
    """
    import pandas as pd

    if is_span(index):
        return index
    if not isinstance(index, pd.DatetimeIndex) or len(index) < 3 or not index.is_monotonic_increasing:
        return None
    step, day = index.freq or pd.DatetimeIndex(index, freq="infer").freq, pd.DateOffset(days=1)
    if step is None:
        return None
    if (index != index.normalize()).any() and index[1] - index[0] >= pd.Timedelta(hours=23):
        return None  # Days that are named by their noon are centred on it.
    if re.match(r"W-|B?[MQY]E", step.rule_code):
        return pd.IntervalIndex.from_breaks(index.insert(0, index[0] - step) + day)
    return pd.IntervalIndex.from_breaks(index.insert(len(index), index[-1] + step))


def as_time_unit(unit: Any) -> np.timedelta64:
    """A unit's name or a timedelta, checked, as a NumPy timedelta in microseconds."""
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
