"""Targets with an axis more than their map: a stack of images or series in front, or colour channels behind."""

from typing import Any

import numpy as np

from .._support.arrays import has_complex_dtype
from .._support.decode import is_xarray
from ..maps._grid import Grid
from ..maps._labels import is_pandas
from ..maps._map import AffineMap

_MOST_CHANNELS = 16
_CHANNEL_NAMES = {"band", "channel", "colour", "color", "rgb"}


def channel_count(observed: Any, targets: Any) -> int | None:
    """The length of the last axis of targets that are a raster of several channels, or of a DataArray's "band"."""
    rows, shape = _rows_shape(observed, targets), tuple(getattr(targets, "shape", ()))
    if len(rows) < 2 or len(shape) != len(rows) + 1 or getattr(observed, "names_outputs", False):
        return None
    named = [size for dim, size in targets.sizes.items() if dim in _CHANNEL_NAMES] if is_xarray(targets) else []
    is_last = shape[:-1] == rows and shape[1:] != rows
    count = named[0] if named else shape[-1] if is_last else 1
    return count if 1 < count <= _MOST_CHANNELS else None


def is_stack(observed: Any, targets: Any, outputs: int | None) -> bool:
    """Whether each item along the first axis is a whole set of targets, and they cannot be read as one."""
    rows = _rows_shape(observed, targets)
    if isinstance(targets, list | tuple) and len(targets) and all(getattr(each, "ndim", 0) for each in targets):
        shape = (len(targets), *targets[0].shape)
    else:
        shape = () if is_pandas(targets) else tuple(getattr(targets, "shape", ()))
    if not rows or len(shape) < 2 or not shape[0]:
        return False
    if outputs is None and (channel_count(observed, targets) or channel_count(observed, targets[0])):
        return channel_count(observed, targets) is None
    columns = () if outputs is None or getattr(observed, "names_outputs", False) else (outputs,)
    whole = [(*each, *columns) for each in (rows, (int(np.prod(rows)),))]
    if is_xarray(targets):  # Its dimensions may be in any order, and one of length 1 is a band or a single time.
        return shape[0] > 1 and sorted(shape[1:]) in map(sorted, whole) and sorted(shape) not in map(sorted, whole)
    return shape[1:] in whole and shape not in [*whole, (*whole[1], 1)] and shape != (*whole[1], *whole[1])


def _rows_shape(observed: Any, targets: Any) -> tuple[int, ...]:
    """The shape of one map's rows, or () for several data sets."""
    if isinstance(observed, AffineMap) and observed.provenance.complex and has_complex_dtype(targets):
        return tuple(observed.provenance.complex.shape)
    if isinstance(observed, AffineMap | Grid):
        return tuple(observed.shape)
    return tuple(getattr(observed, "shape", ())[:1])
