"""pandas and xarray objects, put in the order of a map's rows."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .._labelled.dates import Clock, is_span
from .._labelled.xarray import positions_on
from .._matrices.base import as_positions, normal_index
from .._support.arrays import as_numpy, as_tensor, listing
from .._support.decode import decoded, is_xarray
from ._grid import Grid, by_coordinate, values_shape

_BY_POSITION = "or pass `.to_numpy()` to match by position"


class Provenance(NamedTuple):
    """Where a map's rows came from, as far as matching data to them needs.

    Attributes:
        root: A name that survives copying, for the map that these rows were selected or rescaled from.
        negative: The negative labels, whose points were left out.
        table: The pandas index of the rows, if each is one point, box or ray of a table.
        points: The pandas index of the points that the rows read.
        parts: The maps that were stacked, if it is a stack of them.
        factors: The two maps' ``RowLabels``, if the rows are all those of a ``maps.outer``.
        complex: The ``RowLabels`` of a complex map, if the rows are all its real and then its imaginary parts.
    """

    root: str
    negative: tuple[Any, ...] = ()
    table: Any = None
    points: Any = None
    parts: tuple[Any, ...] = ()
    factors: tuple[Any, ...] = ()
    complex: Any = None


class RowLabels(NamedTuple):
    """The attributes of an ``AffineMap`` that matching data to its rows needs, without its matrices and points."""

    length: int
    labels: Any
    grid: Grid | None
    provenance: Provenance
    origins: Mapping[str, Tensor | None] = {}

    @property
    def shape(self) -> torch.Size:
        if self.grid is not None:
            return self.grid.shape
        return torch.Size([size for factor in self.provenance.factors for size in factor.shape] or [self.length])


def is_pandas(values: Any) -> bool:
    return hasattr(values, "iloc") and hasattr(values, "reindex")


def is_labelled(values: Any) -> bool:
    return is_xarray(values) or is_pandas(values)


def by_label(values: Any, observed: Any, name: str) -> Any:
    """A pandas or xarray object reordered to the rows of the map ``observed``, by its grid or its labels.

    Other values, and values for a map with neither, are returned as they are.
    """
    if not is_labelled(values):
        return values
    if observed.provenance.factors and (observed.grid is None or is_pandas(values)):
        return _by_factors(values, observed.provenance.factors, name)
    if observed.grid is not None:
        return _on_grid(values, observed.grid, name)
    if observed.labels is None:
        check_same_order(rows=observed.provenance.table, **{name: index_of(values)})
        return values
    if is_pandas(values):
        places = _label_positions(values, values.index, observed, name)
        is_covariance = values.ndim == 2 and len(values) > 1 and set(values.columns) == set(values.index)
        values = values.iloc[places]
        return values.loc[:, values.index] if is_covariance and name == "noise" else values
    dims = [dim for dim in values.dims if dim in getattr(values, "indexes", ())]
    if not dims or hasattr(values, "data_vars"):
        return values
    labels = as_numpy(observed.labels)
    dim = next((dim for dim in dims if values.indexes[dim].isin(labels).sum() >= len(set(labels))), dims[0])
    if dim != values.dims[0] and not values.indexes[dim].isin(labels).any():
        return values
    values = values.transpose(dim, ...)
    return values.isel({dim: _label_positions(values, values.indexes[dim], observed, name)})


def _by_factors(values: Any, factors: tuple[RowLabels, ...], name: str) -> Any:
    """``by_label`` for an outer product: a table or DataArray with the two in either order, or a Series of pairs."""
    if is_pandas(values) and values.ndim == 1 and values.index.nlevels == 2:
        values = values.unstack()
    if hasattr(values, "data_vars") or values.ndim < 2:
        return values
    try:
        matched = _along_both(values, factors, name)
    except ValueError as error:
        try:
            matched = _along_both(values, factors[::-1], name).swapaxes(0, 1)
        except ValueError:
            raise error from None
    return matched.reshape(-1, *matched.shape[2:])


def _along_both(values: Any, factors: tuple[RowLabels, ...], name: str) -> np.ndarray:
    """The (R₁, R₂, ...) values, with their leading axes matched to one map and the next to the other."""
    start, orders, sizes = 0, [], []
    for factor in factors:
        axes = slice(start, start + (1 if is_pandas(values) else len(factor.shape)))
        positions = np.arange(math.prod(values.shape[axes])).reshape(values.shape[axes])
        if is_pandas(values):
            labelled = type(values.iloc[0])(positions, values.axes[start])
        else:
            coordinates = {dim: values[dim].variable for dim in values.dims[axes] if dim in values.coords}
            labelled = type(values)(positions, coordinates, values.dims[axes])
        order, start = np.asarray(by_label(labelled, factor, name)).ravel().astype(int), axes.stop
        if len(order) != factor.length:
            expected = tuple(size for each in factors for size in each.shape)
            raise ValueError(f"{name} has shape {values.shape}; expected {expected}, the shapes of the two maps.")
        orders.append(order)
        sizes.append(positions.size)
    return decoded(values, name).reshape(*sizes, *values.shape[start:])[orders[0]][:, orders[1]]


def by_parts(values: Any, stack: Any) -> Any:
    """A list of targets, one item for each map in a stack, with each item reordered to its map's rows."""
    parts = stack.provenance.parts
    if len(parts) != len(values):
        return values
    return [by_label(each, part, "targets") for each, part in zip(values, parts, strict=True)]


def by_column(matrix: Any, source: Any) -> Any:
    """A DataFrame or Series with its last axis reordered to the map's labels, if it holds just those."""
    if not is_pandas(matrix) or getattr(source, "labels", None) is None:
        return matrix
    index, labels = matrix.axes[-1], as_numpy(source.labels)
    if not index.is_unique or not len(index) == len(labels) == index.isin(labels).sum():
        return matrix
    return matrix.take(index.get_indexer(labels), axis=matrix.ndim - 1)


def by_cell(values: Any, support: Any, name: str, *, broadcast: bool = False) -> Any:
    """Labelled values reordered to a grid's cells: a DataArray by its coordinates, and a table by its index."""
    if isinstance(support, Grid) and is_pandas(values):
        shape = support.shape
        if values.ndim == 1 and values.index.nlevels > 1 and set(values.index.names) == set(support.dims or ()):
            values = values.to_xarray()
        elif values.shape[: len(shape)] == shape:
            return values.iloc[tuple(_order_along_axis(support, axis, values.axes[axis]) for axis in range(len(shape)))]
    return by_coordinate(values, support, name, broadcast=broadcast)


def _on_grid(values: Any, grid: Grid, name: str) -> Any:
    """``by_label`` for a map whose rows lie on a grid. A matched DataArray becomes a (cells, ...) array."""
    # One variance may serve a whole row or column of a raster, but one target may not.
    raster = by_cell(values, grid, name, broadcast=name != "targets")
    if is_pandas(raster):
        return raster
    if is_xarray(raster):
        return raster[0] if raster.shape == (1, *grid.shape) else raster
    flat = raster.reshape(*raster.shape[: -len(grid.shape)], -1)
    return np.moveaxis(flat, -1, 0)


def _order_along_axis(grid: Grid, axis: int, index: Any) -> Any:
    """The index that puts a pandas axis in the order of one of the grid's.

    It changes nothing unless the labels are exactly that axis's coordinates, and not just the row numbers 0, 1, ….
    """
    dimension = grid.frame and grid.frame.dimensions[axis]
    if dimension and (Clock.of(index) if dimension.holds_times else is_span(index) and not Clock.of(index)):
        numbers = as_numpy(dimension.to_numbers(index, "The index"))
    elif index.dtype.kind == "f" or (index.dtype.kind in "iu" and not is_row_numbers(index.sort_values())):
        numbers = index.to_numpy(dtype=float)
    else:
        return slice(None)
    places = positions_on(as_numpy(grid.axes[axis]), numbers)
    return slice(None) if places is None else places


def _label_positions(values: Any, index: Any, observed: Any, name: str) -> Any:
    """The position in ``index`` of each of the map's labels. Raises if one is missing or ambiguous."""
    labels, provenance = as_numpy(observed.labels), observed.provenance
    if provenance.negative and name == "targets" and (lost := index.isin(provenance.negative)).any():
        given = as_tensor(values.iloc[lost] if is_pandas(values) else values[lost], name)
        if not given.isnan().all():
            raise ValueError(
                f"targets has a value for {listing(index[lost].tolist())}, which the map left out. "
                f'{negative_advice(provenance)}; if it does mean "no group", drop its target.'
            )
    if provenance.parts:
        is_numbered = is_row_numbers(index) and set(labels.tolist()) != set(index)
        if len(index) == len(labels) and (is_numbered or index.tolist() == as_objects(labels).tolist()):
            return slice(None)
        if name == "targets" and len(set(labels.tolist())) < len(labels):
            raise ValueError(
                "The stacked maps repeat a label, so targets cannot be matched by it. Pass the maps and their targets "
                f"as two lists, {_BY_POSITION}."
            )
    if index.has_duplicates:
        repeated = index[index.duplicated()].unique().tolist()
        raise ValueError(f"{name} repeats the label {listing(repeated)}; expected one value for each. Aggregate them.")
    # Intervals are labels like any other, where pandas would look for those that hold a label, and refuse overlaps.
    places = (index.astype(object) if hasattr(index, "is_overlapping") else index).get_indexer(labels)
    if (places < 0).any():
        raise ValueError(
            f"{name} has no value for the label {listing(labels[places < 0].tolist())}; its index holds "
            f"{listing(index.tolist())}. Index it by the map's labels, {_BY_POSITION}."
        )
    return places


def negative_advice(provenance: Provenance) -> str:
    return (
        f"A negative label ({listing(provenance.negative)}) leaves its points out of a map. To keep them, use labels "
        "from 0, such as `labels - labels.min()`, or text, such as `labels.astype(str)`, for the groups and the targets"
    )


def is_row_numbers(index: Any) -> bool:
    """Whether a pandas index is just the row numbers 0, 1, …."""
    return index.dtype.kind in "iu" and np.array_equal(index, np.arange(len(index)))


def index_of(values: Any) -> Any:
    """The index along the first axis of a pandas or xarray object, if it has one. An index of times is its own."""
    if hasattr(values, "get_indexer") and (Clock.of(values) or is_span(values)):
        return values
    if is_xarray(values) and hasattr(values, "indexes") and hasattr(values, "ndim") and values.ndim:
        return values.indexes.get(values.dims[0])
    return values.index if is_pandas(values) else None


def check_same_order(**indexes: Any) -> None:
    """Raise if inputs that are matched by position have the same index in different orders."""
    known = [(name, index) for name, index in indexes.items() if index is not None]
    for name, index in known[1:]:
        first, other = known[0]
        if len(index) == len(other) and not index.equals(other) and index.isin(other).all() and other.isin(index).all():
            raise ValueError(
                f"{name} has the index of {first} in another order, so it could be matched by label or by position. "
                f"Put them in one order, as with `.loc[{first}.index]`, {_BY_POSITION}."
            )


def stacked_labels(parts: list[Any]) -> Any:
    """These maps' labels, one after another, if all have them."""
    labels = [part.labels for part in parts]
    if any(each is None for each in labels):
        return None
    if all(isinstance(each, Tensor) for each in labels):
        return torch.cat([each.cpu() for each in labels])
    arrays = list(map(as_numpy, labels))
    return np.concatenate(arrays if len({a.dtype.kind for a in arrays}) == 1 else [as_objects(a) for a in arrays])


def as_objects(labels: Any) -> np.ndarray:
    """Labels as objects that compare by value. NumPy's own conversion turns dates in nanoseconds into integers."""
    array = as_numpy(labels)
    return array.astype(f"{array.dtype.kind}8[us]").astype(object) if array.dtype.kind in "mM" else array.astype(object)


def row_positions(index: Any, observed: Any) -> Tensor:
    """The rows of a map that an integer, a slice, positions, a mask or the result of ``np.where`` selects."""
    if isinstance(index, tuple):
        index = _from_where(index, observed.shape)
    if not isinstance(index, slice | int | Tensor):
        is_mask = is_labelled(index) and getattr(getattr(index, "dtype", None), "kind", None) == "b"
        index = decoded(by_label(index, observed, "The mask") if is_mask else index, "The index")
        if is_mask and index.dtype.kind == "O":  # pandas, too, takes NA in a mask for False.
            index = np.array([item is True for item in index])
        if index.dtype.kind not in "biuf" or (np.ma.is_masked(index) and index.dtype.kind != "b"):
            raise TypeError(
                f"Got an index of {index.dtype} values, or with gaps; expected positions, a slice or a boolean mask. "
                "To select by label, use `map[np.isin(map.labels, labels)]`."
            )
        index = torch.from_numpy(np.array(np.ma.filled(index, False), order="C"))
    if isinstance(index, Tensor) and index.shape in (observed.shape, (len(observed),)):
        index = index.flatten()
        if index.dtype == torch.uint8 and len(index) > 1 and ((index <= 1) | (index == 255)).all():
            raise TypeError(
                "Got a uint8 index that could be a mask or positions; expected booleans for a mask, as from "
                "`index > 0`, or int64 for positions."
            )
    rows = normal_index(index, len(observed))
    rows = slice(rows, rows + 1) if isinstance(rows, int) else rows
    return as_positions(rows, len(observed), torch.device("cpu")).flatten()


def _from_where(indices: tuple[Any, ...], shape: torch.Size) -> Any:
    """The flat positions for a tuple of index vectors, one for each axis, as ``np.where`` returns."""
    if len(indices) == 1:
        return indices[0]
    if len(indices) != len(shape) or not all(getattr(each, "ndim", 0) == 1 for each in indices):
        raise TypeError(f"Got {len(indices)} indices for a map; expected one, for its rows, or `np.where(mask)`.")
    return np.arange(shape.numel()).reshape(shape)[tuple(map(as_numpy, indices))]


def by_label_of(values: Any, distribution: Any, name: str) -> Any:
    """``by_label`` for the map whose rows a distribution describes, if the distribution records it."""
    query = map_of(distribution) if is_labelled(values) else None
    return values if query is None else by_label(values, query, name)


def map_of(distribution: Any) -> RowLabels | None:
    """The labels of a distribution's rows, if a ready model gave it.

    They are a field of its covariance, which GPyTorch's likelihoods pass on, or of a ``Rate``, which has none.
    """
    holder = getattr(distribution, "lazy_covariance_matrix", distribution)
    holders = getattr(holder, "linear_ops", [holder])  # `noise + covariance` is one of linear_operator's sums.
    labels = next(filter(None, (getattr(each, "row_labels", None) for each in holders)), None)
    return labels if labels and (labels.length,) == values_shape(distribution)[:1] else None
