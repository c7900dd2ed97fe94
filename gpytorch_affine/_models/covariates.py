"""A model's ``trend`` argument, checked, with any data in it matched to the observed grid or points."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import permutations
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from .._labelled.crs import read_crs
from .._labelled.dates import Clock, as_bounds, as_index, as_numbers, is_span, is_text, spans_of
from .._labelled.frame import axis_key
from .._labelled.xarray import frame_found_in, read_frame
from .._priors.covariates import Covariates, Raster, Table
from .._priors.trend import LinearInSpace, TrendLike
from .._support.arrays import as_numpy, as_targets, listing, refuse_entries
from .._support.decode import is_xarray, without_unit
from ..maps._functionals import Support, joined
from ..maps._grid import Grid
from ..maps._labels import by_cell, is_pandas, is_row_numbers
from ..maps._map import AffineMap
from ..maps._sphere import nearest_turn

# Some covariates' names, with None for one that has none, and their values.
Named = tuple[Sequence[Hashable], Raster | Table]

_BY_POSITION = "or pass `.to_numpy()` to match by position"
_SPREAD = " For a covariate of whole rows, such as regions, give each point the value of its row."


def as_trend(trend: Any, observed: AffineMap) -> TrendLike | None:
    """None, a trend's name or a function as it is, and data as ``Covariates``."""
    if isinstance(trend, nn.Module) and any(parameter.requires_grad for parameter in trend.parameters()):
        raise ValueError(
            "trend is a module with parameters to learn; expected a fixed basis, since the restricted likelihoods of "
            "two bases cannot be compared. Freeze it with `.requires_grad_(False)`, or learn it as part of `mean`."
        )
    sphere = observed.layout.sphere
    if sphere and isinstance(trend, str) and trend == "linear":
        return LinearInSpace.of(sphere, observed.layout.names)
    if trend is None or callable(trend) or (isinstance(trend, str) and trend in ("constant", "linear")):
        return trend
    is_data = isinstance(trend, Mapping | list | tuple) or getattr(trend, "ndim", 0) > 0
    found = list(_Reader(observed).read(trend, None)) if is_data else []
    names = [name for own, _ in found for name in own]
    if not names:
        raise ValueError(
            f"trend is {trend!r}; expected 'constant', 'linear', covariates as an array, DataArray, Dataset or "
            "DataFrame, or a function from (N, D) points to (N, p)."
        )
    names = [f"covariate_{number}" if name is None else name for number, name in enumerate(names)]
    sources = (replace(s, longitude=sphere.longitude) if sphere and isinstance(s, Raster) else s for _, s in found)
    return Covariates(("constant", *names), tuple(sources))


class _Reader:
    """Finds where covariates are known: by their coordinates, else by their labels, and else by position."""

    def __init__(self, observed: AffineMap) -> None:
        self._observed, self._rows = observed, observed.rows()
        self._grids = [part.support for part in self._rows.parts if isinstance(part.support, Grid)]
        self._frame = next((grid.frame for grid in self._grids if grid.frame), None)
        self._has_cells = bool(self._grids) or self._rows.has_boxes

    def read(self, data: Any, name: Hashable) -> Iterator[Named]:
        if hasattr(data, "data_vars"):  # Bounds and coordinate systems describe the grid, and are no covariates.
            bounds = {each.attrs.get("bounds") for each in data.coords.values()}
            data = {key: each for key, each in data.items() if each.ndim and key not in bounds}
        if isinstance(data, Mapping):
            for key, each in data.items():
                yield from self.read(each, key)
        elif isinstance(data, list | tuple) and self._lists_covariates(data):
            for each in data:
                yield from self.read(each, None)
        elif is_xarray(data) and hasattr(data, "coords"):
            yield self._data_array(data if name is None else data.rename(name))
        elif is_pandas(data):
            yield self._pandas(data.rename(name) if name is not None and data.ndim == 1 else data, name)
        else:
            source = self._by_position(_as_values(data))
            yield _numbered(name, source.values.shape[-1]), source

    def _lists_covariates(self, items: Sequence[Any]) -> bool:
        """Whether a list holds an array for each covariate, and not a row for each point or line of a raster."""
        lengths = {support.shape[0] for support in self._supports()} | set(map(len, self._supports()))
        return all(getattr(item, "ndim", 0) for item in items) and len(items) not in lengths

    def _supports(self) -> list[Support]:
        """What an array without coordinates may have a value for each point of."""
        points = [] if self._rows.has_boxes else [joined(self._rows.underived().parts).support]
        return [*self._grids, *(each.detach() for each in points if isinstance(each, Tensor) and each.dim() == 2)]

    def _by_position(self, values: Tensor) -> Raster | Table:
        expected = []
        for support in self._supports():
            shape = support.shape if isinstance(support, Grid) else support.shape[:1]
            expected.append(tuple(shape))
            for leading in (shape, (shape.numel(),)):
                if values.shape[: len(leading)] == leading and values.dim() <= len(leading) + 1:
                    return _on_support(support, values.reshape(*shape, -1))
            if values.shape[1:] == shape:  # As rasterio reads bands.
                return _on_support(support, values.movedim(0, -1))
        if not expected:
            raise ValueError(
                "trend has no coordinates, and boxes and regions have no points to match it to. Pass a Series or "
                "DataArray whose coordinates are the centres of its cells, or a function."
            )
        by_row = len(values) == len(self._observed)
        raise ValueError(
            f"trend has shape {tuple(values.shape)}; expected {' or '.join(map(str, expected))}, with a last axis for "
            f"several covariates: a value for each point that the map reads.{_SPREAD * by_row}"
        )

    def _data_array(self, data: Any) -> Named:
        if any(index.nlevels > 1 for index in data.indexes.values()):
            data = data.unstack()
        if self._frame is not None:
            self._frame.check_crs(read_crs(data)[0], "trend")
        data = data.squeeze([dim for dim, size in data.sizes.items() if size == 1])
        columns = self._columns_of(data)
        others = [dim for dim in data.dims if dim not in columns]
        if not columns:
            if data.ndim <= 2 and not self._grids:  # A table along a dimension such as "station".
                return self._pandas(data.copy(data=as_numpy(_as_values(data))).to_pandas())
            if self._observed.layout.names:
                raise self._dimensions_error(data)
            source = self._by_position(_as_values(data))
            return _numbered(data.name, source.values.shape[-1]), source
        is_complete = len(columns) == self._rows.dimension
        if len(others) > 1 or (others and not is_complete and not is_text(data[others[0]])):
            raise self._dimensions_error(data)
        data = data.transpose(*columns, *others)
        values = _as_values(data).reshape(*data.shape[: len(columns)], -1)
        names = _numbered(data.name, values.shape[-1])
        if others and is_text(data[others[0]]):
            names = data[others[0]].values.tolist()
        return names, self._on_axes({column: data[dim] for dim, column in columns.items()}, values)

    def _dimensions_error(self, data: Any) -> ValueError:
        return ValueError(
            f"trend has the dimensions {data.dims}; expected those of the observed points, "
            f"{self._observed.layout.names}, each with a coordinate, and at most one that lists covariates. Rename "
            f"them, {_BY_POSITION}."
        )

    def _columns_of(self, data: Any) -> dict[Hashable, int]:
        """For each of a DataArray's dimensions that is one of the points' coordinates, which it is."""
        layout = self._observed.layout
        dims = [dim for dim in data.dims if dim in data.coords and not is_text(data[dim])]
        if not layout.names and not layout.clocks:
            frame = next(filter(None, (frame_found_in(data, grid.axes) for grid in self._grids)), None)
            if frame is not None:
                return {name: column for column, name in enumerate(frame.names)}
            if not self._grids and len(dims) == self._rows.dimension > 1:
                return self._columns_by_extent(data, dims)
            return {dims[0]: 0} if len(dims) == 1 and self._is_coordinate(data.indexes[dims[0]]) else {}
        found = {dim: self._column(dim, _key_of(data, dim), data[dim]) for dim in dims}
        return {dim: column for dim, column in found.items() if column is not None}

    def _columns_by_extent(self, data: Any, dims: list[Hashable]) -> dict[Hashable, int]:
        """For points with no names, the one order of a raster's dimensions in which it holds most of them."""
        points = torch.cat([part.points.detach().flatten(0, -2) for part in self._rows.parts]).cpu()
        faces = {dim: Grid(as_numbers(data[dim], None, "A coordinate of trend").sort().values).faces[0] for dim in dims}

        def share(order: tuple[Hashable, ...]) -> float:
            lower, upper = torch.stack([faces[dim][[0, -1]] for dim in order], -1)
            return float(((points >= lower) & (points <= upper)).all(-1).double().mean())

        orders = [order for order in permutations(dims) if share(order) > 0.5]
        if len(orders) != 1:
            raise ValueError(
                f"trend has the dimensions {tuple(dims)}, and the observed points lie within it in {len(orders)} of "
                "their orders; expected one. Give the points as a DataFrame with those names as its columns."
            )
        return {dim: column for column, dim in enumerate(orders[0])}

    def _column(self, name: Hashable, key: Hashable, values: Any) -> int | None:
        """Which of the points' coordinates these values are. Times need no name if just one holds times."""
        layout = self._observed.layout
        names, keys, timed = layout.names, layout.keys, [column for column, clock in enumerate(layout.clocks) if clock]
        if Clock.of(values) and len(timed) < 2:
            return next(iter(timed), None)
        return names.index(name) if name in names else keys.index(key) if key in keys else None

    def _pandas(self, data: Any, name: Hashable = None) -> Named:
        if any(dtype.name == "geometry" for dtype in (data.dtypes if data.ndim == 2 else [data.dtype])):
            raise TypeError(
                "trend has geometries; expected a raster, or a table of numbers. Rasterise the polygons' columns, as "
                "with geocube's `make_geocube(frame, resolution=...)`, and pass that Dataset. For a covariate at the "
                "observed points, drop the geometry column."
            )
        grid = next((each for each in self._grids if each.shape == data.shape), None)
        if grid is not None and data.ndim == 2 and data.columns.dtype.kind != "O":  # One raster, as a wide table.
            return [name], _on_support(grid, _as_values(by_cell(data, grid, "trend")).unsqueeze(-1))
        names, values = _numeric_columns(data)
        index, points = data.index, self._observed.provenance.points
        levels = [index.get_level_values(level) for level in range(index.nlevels)]
        columns = [self._column(level.name, axis_key(level.name), level) for level in levels]
        own = self._observed.layout.names
        if None not in columns and len(set(columns)) == len(columns):
            return names, self._at_coordinates(dict(zip(columns, levels, strict=True)), values)
        if own and data.ndim == 2 and set(own) <= set(data.columns):
            return names, self._at_coordinates({column: data[each] for column, each in enumerate(own)}, values)
        if points is not None and (index.equals(points) or (index.is_unique and points.isin(index).all())):
            return names, self._by_position(values if index.equals(points) else values[index.get_indexer(points)])
        if self._is_coordinate(index):
            return names, self._at_coordinates(dict(enumerate(levels)), values)
        if points is not None and not (len(index) == len(points) and any(map(is_row_numbers, (index, points)))):
            lacking = points[~points.isin(index)].tolist()
            problem = f"has no row for the label {listing(lacking)}" if lacking else "repeats labels"
            raise ValueError(
                f"trend {problem}; expected one row for each label of the observed points. Index it as they are, "
                f"{_BY_POSITION}.{_SPREAD * (len(index) == len(self._observed))}"
            )
        return names, self._by_position(values)

    def _is_coordinate(self, index: Any) -> bool:
        """Whether an index with no telling names holds coordinates: numbers, among which are the observed points."""
        levels = [index.get_level_values(level) for level in range(index.nlevels)]
        if len(levels) == self._rows.dimension == 1 and is_span(index) and not Clock.of(index):
            return True
        if len(levels) != self._rows.dimension or any(level.dtype.kind not in "iuf" for level in levels):
            return False
        if self._rows.has_boxes:
            return len(levels) == 1
        if is_row_numbers(index.sort_values()) and len(index) in map(len, self._supports()):
            return False
        columns = dict(enumerate(levels))
        table = Table(tuple(columns), self._points(columns), torch.zeros(len(index), 1))
        return all(table.at(part.support).isfinite().all() for part in self._rows.parts)

    def _at_coordinates(self, coordinates: dict[Any, Any], values: Tensor) -> Raster | Table:
        points, columns = self._points(coordinates), tuple(coordinates)
        if len(columns) == 1 and len(points.unique()) == len(points):
            return self._on_axes(coordinates, values)
        return _table(columns, points, values)

    def _points(self, coordinates: dict[int, Any]) -> Tensor:
        """The (N, C) numbers for some of the points' coordinates."""
        points = torch.zeros(len(next(iter(coordinates.values()))), self._rows.dimension, dtype=torch.float64)
        for column, values in coordinates.items():
            points[:, column] = self._numbers(column, values)
        return self._observed.layout.snapped(points)[:, list(coordinates)]

    def _numbers(self, column: int, values: Any) -> Tensor:
        numbers = as_numbers(values, self._clock(column, values), "A coordinate of trend").double()
        grid = next((each for each in self._grids if each.sphere and each.sphere.longitude == column), None)
        return numbers if grid is None else nearest_turn(numbers, float(grid.axes[column][[0, -1]].mean()))

    def _clock(self, column: int, values: Any) -> Clock | None:
        clocks = self._observed.layout.clocks
        return clocks[column] if clocks and (Clock.of(values) or is_text(values)) else None

    def _on_axes(self, axes: dict[int, Any], values: Tensor) -> Raster | Table:
        """Values of shape (*axes, k) as a raster, unless they are a plain series for scattered points."""
        first = next(iter(axes.values()))
        if len(axes) == 1 and not is_span(first) and not (self._has_cells and len(first) > 1):
            return _table(tuple(axes), self._points(axes), values)
        faces = []
        for number, (column, axis) in enumerate(axes.items()):
            own, order = self._cells(column, axis)
            faces.append(own)
            gap = torch.full_like(values.narrow(number, 0, 1), torch.nan)
            values = torch.cat([values, gap], number).index_select(number, order)
        return Raster(tuple(axes), tuple(faces), values)

    def _cells(self, column: int, axis: Any) -> tuple[Tensor, Tensor]:
        """An axis's ascending faces, and for each cell its place in the axis, or the axis's length if it has none."""
        centres, order = self._numbers(column, axis).sort()
        may_span = is_span(axis) or (Clock.of(axis) and not self._grids)
        spans = spans_of(as_index(axis)[as_numpy(order)]) if may_span else None
        if spans is None:
            if self._grids:
                _check_same_cells(centres, self._grids[0], column)
            return Grid(centres).faces[0], order
        lower, upper = as_bounds(spans, self._clock(column, axis), "A coordinate of trend")
        refuse_entries(lower[1:] < upper[:-1], "A period of trend", "overlapped", "Expected one value at a time")
        faces = torch.cat([lower, upper]).unique()
        places = order.new_full((len(faces) - 1,), len(order))
        return faces, places.index_copy(0, torch.searchsorted(faces, lower), order)


def _as_values(data: Any) -> Tensor:
    return as_targets(without_unit(data, "trend"), "trend").detach().to("cpu", torch.float64, copy=True)


def _numbered(name: Hashable, count: int) -> list[Hashable]:
    return [name if name is None or count == 1 else f"{name}_{number}" for number in range(count)]


def _key_of(data: Any, dim: Hashable) -> Hashable:
    return read_frame(data, [dim], "days").keys[0] if data[dim].dtype.kind in "iufmM" else dim


def _numeric_columns(data: Any) -> tuple[list[Hashable], Tensor]:
    """A table's names and values. A column of categories becomes an indicator of each but the first."""
    import pandas as pd

    names: list[Hashable] = []
    columns = []
    for name, column in [(data.name, data)] if data.ndim == 1 else data.items():
        column = column.infer_objects()
        if isinstance(column.dtype, pd.CategoricalDtype) or pd.api.types.infer_dtype(column) == "string":
            codes, categories = pd.factorize(column, sort=True)
            names += [f"{name}[{category}]" for category in categories[1:]]
            columns += [_as_values(np.where(codes < 0, np.nan, codes == code)) for code in range(1, len(categories))]
        else:
            names.append(name)
            columns.append(_as_values(column))
    return names, torch.stack(columns, -1) if columns else torch.zeros(len(data), 0, dtype=torch.float64)


def _on_support(support: Support, values: Tensor) -> Raster | Table:
    """Values of shape (*grid.shape, k) or (N, k), in the order of the support."""
    if not isinstance(support, Grid):
        return _table(tuple(range(support.shape[-1])), support.double().cpu(), values)
    columns = tuple(column for column, size in enumerate(support.shape) if size > 1)
    cells = support if len(columns) == len(support.shape) else Grid(*(support.axes[column] for column in columns))
    values = values.reshape(*cells.shape, -1)
    values = values.flip([number for number, faces in enumerate(cells.faces) if faces[0] > faces[-1]])
    return Raster(columns, tuple(faces.sort().values.cpu() for faces in cells.faces), values)


def _table(columns: tuple[int, ...], points: Tensor, values: Tensor) -> Table:
    table = Table(columns, points.clone(), values)
    differs = ~torch.isclose(values[table.nearest(points)], values, rtol=1e-6, atol=0, equal_nan=True).all(-1)
    if differs.any():
        raise ValueError(
            f"trend has different values at the same point, {points[differs][0].tolist()}; expected one, since a "
            "covariate is a function of the coordinates. Average them, or add a coordinate that tells them apart."
        )
    return table


def _check_same_cells(axis: Tensor, grid: Grid, column: int) -> None:
    """Raise unless a covariate's ascending axis is the grid's, where the two overlap."""
    own, given = np.sort(as_numpy(grid.axes[column]).astype(float)), as_numpy(axis)
    if len(own) == 1:
        return
    slack = 0.025 * np.diff(own).min()
    low, high = max(own[0], given[0]) - slack, min(own[-1], given[-1]) + slack
    own, given = (each[(each >= low) & (each <= high)] for each in (own, given))
    if len(own) != len(given) or (np.abs(own - given) > slack).any():
        raise ValueError(
            f"Along axis {grid.dims[column] if grid.dims else column!r}, trend has other coordinates than the observed "
            f"grid ({len(given)} where that has {len(own)}); expected the grid's, and perhaps more beyond its ends. "
            "Interpolate or aggregate it to them, with NaN where it is missing."
        )
