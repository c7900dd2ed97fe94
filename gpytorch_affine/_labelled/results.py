"""Distributions and draws on a grid, as xarray objects."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._support.arrays import as_numpy
from . import xarray as _xarray
from .frame import Frame


def as_xarray(result: Any, frame: Frame, dim: Hashable, where: np.ndarray | None) -> Any:
    """A Dataset of a distribution's mean and deviation, or a DataArray of draws. See ``Grid.to_xarray``."""
    shape = tuple(len(each.coordinates) for each in frame.dimensions)
    if where is not None and (where.dtype != bool or where.shape not in (shape, (np.prod(shape),))):
        raise ValueError(
            f"where holds {where.dtype} values of shape {where.shape}; expected booleans of shape {shape}."
        )
    rows = int(np.prod(shape) if where is None else where.sum())
    if isinstance(result, torch.distributions.Distribution):
        with torch.no_grad():
            variables = {"mean": as_numpy(result.mean), "std": as_numpy(result.stddev)}
        axis = len(result.batch_shape) if result.event_shape else 0  # A `Rate` has no event shape.
        leading = [f"batch_{number}" for number in range(axis)]
    elif isinstance(result, Tensor | np.ndarray) and result.ndim:
        variables = {"draws": as_numpy(result)}
        axis = result.ndim - 1 - (result.ndim > 1 and result.shape[-1] != rows)
        leading = [f"draw_{number}" if number else "draw" for number in range(axis)]
    else:
        raise TypeError(f"Got a {type(result).__name__}; expected a distribution, such as `model(grid)`, or its draws.")
    given = next(iter(variables.values())).shape
    if given[axis] != rows:
        raise ValueError(
            f"The result has shape {given}; expected {rows} rows, one for each point of the grid. Pass `model(grid)`; "
            "for a pooled or convolved map, use `map.grid`; and for some of the cells, give their mask as `where`."
        )
    names = [*leading, *frame.names, *[dim][: len(given) - axis - 1]]
    if len(set(names)) < len(names):
        raise ValueError(
            f"The result would have the dimensions {names}; expected each once. Name the last with `dim=`."
        )

    def on_grid(values: np.ndarray) -> np.ndarray:
        filled = np.full((*given[:axis], np.prod(shape), *given[axis + 1 :]), np.nan, np.result_type(values, "f4"))
        filled[(*[slice(None)] * axis, slice(None) if where is None else where.ravel())] = values
        return filled.reshape(*given[:axis], *shape, *given[axis + 1 :])

    dataset = _xarray.to_dataset({name: on_grid(values) for name, values in variables.items()}, frame, names)
    return dataset if len(variables) > 1 else dataset["draws"]
