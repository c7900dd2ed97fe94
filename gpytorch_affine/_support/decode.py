"""What stored numbers stand for: masks, units, and the CF conventions for missing and packed values."""

import sys
from collections.abc import Mapping
from itertools import chain
from typing import Any

import numpy as np

_MARKS = "_FillValue", "missing_value", "nodata", "nodatavals"
_MOST_CODES = 16  # A product has a few codes for cloud, water and so on. More values than that are measurements.


def is_xarray(value: Any) -> bool:
    xarray = sys.modules.get("xarray")  # No such object exists before the user imports it.
    return xarray is not None and isinstance(value, xarray.DataArray | xarray.Dataset | xarray.Variable)


def decoded(values: Any, name: str) -> np.ndarray:
    """A user's array as a NumPy array, unpacked by the CF conventions and masked where it has no data.

    A quantity with a physical unit is refused. Every array from a user passes through here once.
    """
    if (unit := unit_of(values)) is not None:
        raise TypeError(
            f"{name} has the unit {unit}; expected plain numbers, since the unit of what it goes with is not known. "
            "Convert it to that unit, with astropy's `.to_value(unit)` or pint's `.m_as(unit)`."
        )
    if _is_quantity(values):
        return np.asanyarray(in_unit(values, "", name))
    if is_xarray(values) and hasattr(values, "dtype"):
        return _by_cf_conventions(values, name)
    if isinstance(values, list | tuple) and _holds_wrapped(values):
        parts = [decoded(part, name) for part in values]
        if len({part.shape for part in parts}) > 1:
            raise _ragged_error(name)
        return np.ma.stack(parts)
    if hasattr(values, "ncattrs"):  # A netCDF4 variable decodes itself when it is read.
        return np.asanyarray(values[...])
    try:
        return np.asanyarray(values)
    except ValueError as error:
        raise _ragged_error(name) from error


def unit_of(values: Any) -> Any:
    """The unit of an astropy or pint quantity, or of the first in a list. None for pure numbers."""
    while isinstance(values, list | tuple) and values:
        values = values[0]
    if not _is_quantity(values):
        return None
    unit = values.units if hasattr(values, "m_as") else values.unit
    return None if str(unit) in ("", "dimensionless") else unit


def in_unit(values: Any, unit: Any, name: str) -> Any:
    """Quantities as numbers of this unit. Anything else, or anything for a unit of None, is returned as it is."""
    if unit is not None and isinstance(values, list | tuple) and unit_of(values) is not None:
        return [in_unit(part, unit, name) for part in values]
    if unit is None or not _is_quantity(values):
        return values
    try:
        if hasattr(values, "quantity"):  # A column of an astropy table.
            return np.ma.masked_array(values.quantity.to_value(unit), np.ma.getmask(values))
        return values.m_as(unit) if hasattr(values, "m_as") else values.to_value(unit)
    except (TypeError, ValueError) as error:
        raise ValueError(
            f"{name} has the unit {unit_of(values)}; expected one that converts to {unit}. Check what it holds."
        ) from error


def is_convertible(values: Any, unit: Any) -> bool:
    """Whether a quantity's unit converts to this one."""
    own = unit_of(values)
    return own.is_equivalent(unit) if hasattr(own, "is_equivalent") else own.is_compatible_with(unit)


def without_unit(values: Any, name: str) -> Any:
    """Quantities as numbers of their own unit."""
    return in_unit(values, unit_of(values), name)


def _is_quantity(values: Any) -> bool:
    kind = type(values)
    is_astropy = hasattr(kind, "unit") and (hasattr(kind, "to_value") or hasattr(kind, "quantity"))
    return hasattr(kind, "m_as") or (is_astropy and values.unit is not None)


def _holds_wrapped(values: list | tuple) -> bool:
    """Whether a nested list holds an item with a mask, a unit or attributes, which ``np.asarray`` would drop."""
    kinds = set(map(type, values))
    if kinds and kinds <= {list, tuple}:
        return _holds_wrapped(list(chain.from_iterable(values)))
    return any(hasattr(kind, name) for kind in kinds for name in ("filled", "attrs", "m_as", "to_value", "ncattrs"))


def _ragged_error(name: str) -> ValueError:
    return ValueError(f"{name} has rows of unequal length; expected a rectangular array of numbers.")


def _by_cf_conventions(data: Any, name: str) -> np.ndarray:
    """An xarray object's values as stored × scale_factor + add_offset, masked at fill values and invalid ones.

    xarray does the unpacking. The masking is done here, since xarray knows only some of the attributes that mark
    missing values, and would turn integer labels into floats.
    """
    if _is_quantity(data.data):
        return decoded(data.data, name)
    raw, attributes = data.values, dict(data.attrs)
    if raw.dtype.kind not in "iuf" or not attributes:
        return raw
    if any(len(set(_numbers(attributes.get(key)))) > 1 for key in ("scales", "offsets", "nodatavals")):
        if "band" in data.dims:
            bands = [_by_cf_conventions(data.isel(band=index), name) for index in range(data.sizes["band"])]
            return np.ma.stack(bands, data.get_axis_num("band"))
        attributes.update(_of_band(data))
    packing, signs = _packing(attributes), {}
    if raw.dtype.kind in "iu" and "_Unsigned" in attributes:
        signs = {"_Unsigned": str(attributes["_Unsigned"]).lower()}
    stored = _decode_cf(raw, signs)
    values = _decode_cf(stored, packing)
    if not packing and (undone := _packing(data.encoding)):  # xarray unpacked it, and left these marks as stored.
        stored = np.round((values.astype(float) - undone.get("add_offset", 0)) / undone.get("scale_factor", 1))
    gaps = np.zeros(raw.shape, dtype=bool)
    marks = [mark for key in _MARKS for mark in _numbers(attributes.get(key))]
    for mark in marks:
        gaps |= (raw == mark) | (stored == mark) | (raw.dtype.kind == "f" and _is_rounded_mark(raw, mark))
    # Arithmetic keeps attributes and drops the encoding, so only integers or an encoding vouch for them.
    as_read = raw.dtype.kind in "iu" or "dtype" in data.encoding or "rasterio_dtype" in data.encoding
    if marks and not as_read and not gaps.any() and not np.isnan(raw).any():
        _check_no_rescaled_mark(raw, marks[0], name)
    if packing and not as_read and (raw[~gaps & np.isfinite(raw)] % 1).any():
        raise ValueError(
            f"{name} has the attributes {packing}, but holds fractions, so it may be unpacked already. Decode it "
            "before any arithmetic, with `mask_and_scale=True`; or if it is unpacked, use `.drop_attrs()`."
        )
    invalid = _outside_valid_range(data, stored, values) & ~gaps
    if invalid.any() and not as_read:
        _check_are_codes(values[invalid], values[~invalid & ~gaps & ~np.isnan(values)], name)
    return np.ma.masked_array(values, gaps | invalid) if gaps.any() or invalid.any() else values


def _decode_cf(values: np.ndarray, attributes: dict[str, Any]) -> np.ndarray:
    """The values as ``xarray.decode_cf`` decodes a variable with these attributes."""
    if not attributes:
        return values
    xarray = sys.modules["xarray"]
    stored = xarray.Dataset({"values": ("cell", values.ravel(), attributes)})
    return xarray.decode_cf(stored)["values"].values.reshape(values.shape)


def _numbers(attribute: Any) -> list[Any]:
    """An attribute's numbers. GDAL hands some over as text."""
    if isinstance(attribute, str):
        try:
            return [float(word) for word in attribute.strip("{}[]()").replace(",", " ").split()]
        except ValueError:
            return []
    return [] if attribute is None else [each for each in np.ravel(attribute) if each is not None and each == each]


def _is_rounded_mark(values: np.ndarray, mark: Any) -> Any:
    """Where floats equal a mark that was written in another precision, such as −99.9 or −3.40282e38."""
    if mark % 1 == 0 and abs(mark) < 2**53:  # Whole numbers are exact, and may be labels.
        return False
    return np.isclose(values.astype(float), mark, rtol=1e-7 if mark % 1 else 1e-5, atol=0)


def _check_no_rescaled_mark(values: np.ndarray, mark: Any, name: str) -> None:
    """Raise if the extreme value on the fill value's side is an outlier: it may be a rescaled fill value."""
    distinct = np.unique(values[np.isfinite(values)]).astype(float)
    if len(distinct) < 4 or distinct[1] <= mark <= distinct[-2]:
        return
    extreme, *others = distinct if mark < distinct[1] else distinct[::-1]
    # Real data often have a long tail upwards, and seldom downwards.
    if abs(extreme - others[0]) > (2 if mark < distinct[1] else 50) * abs(others[-1] - others[0]):
        raise ValueError(
            f"{name} marks missing values with {mark:g}, and holds none, but {extreme:g} lies far from all its other "
            "values, so it may be that mark after arithmetic. Mask it first, with `mask_and_scale=True` or "
            "`.where(...)`; or if it is a real value, use `.drop_attrs()`."
        )


def _of_band(data: Any) -> dict[str, Any]:
    """One band's scale, offset and fill value, from rasterio's lists for all bands, which count from 1."""
    lists = {key: data.attrs[key] for key in ("scales", "offsets", "nodatavals") if key in data.attrs}
    if "band" not in getattr(data, "coords", ()):
        raise ValueError(f"An array has {lists} for several bands; expected its `band` coordinate, to say which it is.")
    return {key: entries[int(data["band"]) - 1] for key, entries in lists.items()}


def _packing(attributes: Mapping[Any, Any]) -> dict[str, Any]:
    """``scale_factor`` and ``add_offset``, or nothing if they are 1 and 0, as rioxarray sets for every raster."""
    names = {"scale_factor": "scales", "add_offset": "offsets"}
    found = {key: _numbers(attributes.get(key, attributes.get(other))) for key, other in names.items()}
    packing = {key: each[0] * 1.0 for key, each in found.items() if each}
    return {} if (packing.get("scale_factor", 1), packing.get("add_offset", 0)) == (1, 0) else packing


def _outside_valid_range(data: Any, stored: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Where the values lie outside ``valid_range``, or ``valid_min`` and ``valid_max``.

    CF states the range in stored numbers, but many files state it in unpacked ones. It is read that way if an end is
    fractional, or if that keeps over twice as many values.
    """
    both = _numbers(data.attrs.get("valid_range"))
    ends = (both[:1], both[1:]) if both else (_numbers(data.attrs.get(key)) for key in ("valid_min", "valid_max"))
    low, high = ends
    if not low and not high:
        return np.zeros(values.shape, dtype=bool)
    if str({**data.encoding, **data.attrs}.get("_Unsigned")).lower() == "true":
        size = 256 ** np.dtype(data.encoding.get("dtype", data.dtype)).itemsize
        low, high = ([int(end) % size if end < 0 else end for end in each] for each in (low, high))

    def outside(numbers: np.ndarray) -> np.ndarray:
        kind = numbers.dtype.type if numbers.dtype.kind == "f" else float
        return (numbers < kind(min(low, default=-np.inf))) | (numbers > kind(max(high, default=np.inf)))

    as_stored, as_unpacked = outside(stored), outside(values)
    if any(end % 1 for end in low + high if np.isfinite(end)):
        return as_unpacked
    known = ~np.isnan(values)
    return as_unpacked if 2 * (known & ~as_stored).sum() < (known & ~as_unpacked).sum() else as_stored


def _check_are_codes(invalid: np.ndarray, valid: np.ndarray, name: str) -> None:
    """Raise if the values outside the valid range look like measurements in another unit."""
    distinct, count = np.unique(invalid), len(invalid) + len(valid)
    varied = len(distinct) > _MOST_CODES or (len(distinct) > 4 and (distinct % 1).any())
    low, high = (valid.min(), valid.max()) if len(valid) else (-np.inf, np.inf)
    is_near = (distinct % 1 != 0) & (np.maximum(low - distinct, distinct - high) < (high - low) / 4)
    if not len(valid) or is_near.any() or (varied and 5 * len(invalid) > count):
        raise ValueError(
            f"{name} has {len(invalid)} of {count} values outside its valid_range, valid_min or valid_max, which may "
            "date from before it was rescaled. If so, use `.drop_attrs()`; if not, mask them with `.where(...)`."
        )
