"""Averages and totals over labelled groups of points."""

from numbers import Real
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._matrices.lattice import Filter, Shape
from .._matrices.sparse import Pattern
from .._support import memory
from .._support.arrays import as_numpy, is_missing
from .._support.decode import decoded
from ._functionals import Functionals, Support, point_count
from ._grid import Grid
from ._labels import by_cell, by_label, check_same_order, index_of, is_pandas
from ._map import AffineMap, as_support
from ._weights import RowNames, as_weights, is_mask, one_for_each_point, weighted

_FEWEST_POOLED = 10_000  # Cells. On fewer, blocks gain little from being known as such.


def average(points: Any, groups: Any, weights: Any = None, *, output: int | None = None) -> AffineMap:
    """The mean of f over each group: Σ wᵢ f(xᵢ) / Σ wᵢ.

    Args:
        points: Coordinates or a ``Grid``.
        groups: A label for each point (numbers, strings or dates), in the grid's shape or flat. There is one row
            for each distinct label, in the order given by ``labels``: sorted, or that of an ordered Categorical.
            A negative or missing label leaves the point out.
        weights: A weight for each point, such as its area or population. None weighs them equally, or on the
            sphere by area, as do weights that are only 0 or 1.
        output: Which output of a multi-output prior to read. None reads them all.

    >>> means = average([0.0, 1.0, 2.0, 3.0], ["b", "a", "b", None])
    >>> means.labels.tolist(), means.apply([1.0, 5.0, 3.0, 9.0]).tolist()
    (['a', 'b'], [5.0, 2.0])
    """
    return _grouped(points, groups, weights, normalise=True).of_output(output)


def total(points: Any, groups: Any, weights: Any = None, *, output: int | None = None) -> AffineMap:
    """The sum of f over each group: Σ wᵢ f(xᵢ). The arguments are those of ``average``.

    >>> total([0.0, 1.0, 2.0], [7, 7, -1]).apply([1.0, 5.0, 3.0]).tolist()
    [6.0]
    """
    return _grouped(points, groups, weights, normalise=False).of_output(output)


def _grouped(points: Any, groups: Any, weights: Any, normalise: bool) -> AffineMap:
    support = as_support(points)
    count = point_count(support)
    memory.require(count, 10, what=f"Grouping {count:,} points", advice="Use fewer")
    if not isinstance(support, Grid):
        check_same_order(points=index_of(points), groups=index_of(groups), weights=index_of(weights))
    groups = groups.iloc[:, 0] if is_pandas(groups) and groups.shape == (count, 1) else groups
    flat = one_for_each_point(_as_labels(by_cell(groups, support, "groups", broadcast=True)), "groups", support)
    values, (missing, negative) = np.ma.getdata(flat), _left_out(flat)
    members = np.flatnonzero(~(missing | negative))
    try:
        labels, rows = np.unique(values[members], return_inverse=True)
    except TypeError as error:
        kinds = sorted({type(label).__name__ for label in values[members]})
        raise TypeError(f"groups mixes labels of types {kinds}; expected one type, so that they sort.") from error
    if getattr(getattr(groups, "dtype", None), "ordered", False):
        ranks = np.argsort(groups.dtype.categories.get_indexer(labels))
        labels, rows = labels[ranks], np.argsort(ranks)[rows]
    names = torch.from_numpy(labels) if isinstance(groups, Tensor) else labels
    if weights is None and (block := _block_shape(support, rows)):
        return AffineMap._built_by(_pooled, names, points=points, block=block, normalise=normalise)
    order = np.argsort(rows, kind="stable")
    pattern = Pattern(torch.from_numpy(rows[order]), torch.from_numpy(members[order]), (len(labels), len(flat)))
    weights, shares = as_weights(weights, support, normalise), torch.ones_like(pattern.columns, dtype=torch.float64)
    if normalise and isinstance(support, Grid) and support.sphere and is_mask(weights):
        shares = support.areas.flatten()[pattern.columns.to(support.device)]
    result = AffineMap._built_by(
        weighted,
        names,
        points=points,
        weights=weights,
        pattern=pattern,
        shares=shares,
        names=RowNames(labels, "group", "leave it out with a missing label"),
        normalise=normalise,
    )
    result.provenance = result.provenance._replace(negative=tuple(np.unique(values[negative]).tolist()))
    return result


def _block_shape(support: Support, rows: np.ndarray) -> Shape | None:
    """The shape of the groups, if the cells' ``rows`` are those of ``maps.pool`` on a large flat grid."""
    if not isinstance(support, Grid) or support.sphere or len(rows) != len(support) or len(rows) < _FEWEST_POOLED:
        return None
    block = tuple(int(axis.max()) + 1 for axis in np.nonzero(rows.reshape(support.shape) == 0))
    counts, rests = np.divmod(support.shape, block)
    if rests.any():
        return None
    by_block = rows.reshape(np.stack([counts, block], -1).ravel())
    numbers = np.arange(counts.prod()).reshape(np.stack([counts, np.ones_like(counts)], -1).ravel())
    return block if (by_block == numbers).all() else None


def _pooled(points: Any, block: Shape, normalise: bool) -> Functionals:
    grid = as_support(points)
    taps = torch.ones(block, dtype=torch.float64, device=grid.device)
    window = Filter(taps / taps.numel() if normalise else taps, lattice=tuple(grid.shape), stride=block)
    return Functionals.at(grid).after(window)


def group_numbers(groups: Any, observed: AffineMap) -> Tensor:
    """A number from 0 for each of a map's rows, which is the same where their labels are."""
    labels = _as_labels(by_label(groups, observed, "groups"))
    if labels.shape not in ((len(observed),), (len(observed), 1), tuple(observed.shape)):
        raise ValueError(f"groups has shape {labels.shape}; expected one label for each of {len(observed)} rows.")
    if (missing := _left_out(labels.ravel())[0]).any():
        raise ValueError(f"groups has no label for row {missing.argmax()}; expected one for each row. Fill it in.")
    numbers: dict[Any, int] = {}
    return torch.tensor([numbers.setdefault(label, len(numbers)) for label in labels.ravel().tolist()])


def _as_labels(groups: Any) -> np.ndarray:
    """Group labels as an array of their own type, masked where missing. NaN would turn them into floats or text."""
    dtype: Any = getattr(groups, "dtype", None)
    if isinstance(groups, Tensor):
        return as_numpy(groups)
    if hasattr(dtype, "categories") and hasattr(groups, "isna") and len(dtype.categories):
        codes = np.asarray(getattr(groups, "array", groups).codes)
        return np.ma.masked_array(np.asarray(dtype.categories)[codes], codes < 0)
    if hasattr(dtype, "numpy_dtype") and dtype.kind in "iu" and hasattr(groups, "isna"):
        return np.ma.masked_array(groups.to_numpy(dtype.numpy_dtype, na_value=0), np.asarray(groups.isna()))
    labels = decoded(groups, "groups")
    if isinstance(groups, list | tuple) and not np.ma.isMaskedArray(labels):
        mixes_text = labels.dtype.kind == "U" and not all(isinstance(x, str) for x in np.array(groups, object).flat)
        if mixes_text or (labels.dtype.kind == "f" and (np.abs(labels) >= 2**53).any()):
            return np.array(groups, dtype=object)
    return labels


def _left_out(labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Which labels are missing, and which others are negative."""
    values, masked = np.ma.getdata(labels), np.ma.getmaskarray(labels)
    if values.dtype.kind == "O":
        missing = np.array([is_missing(x) for x in values], dtype=bool)
        negative = np.array([isinstance(x, Real) and x < 0 for x in values], dtype=bool)
    else:
        missing = values != values
        negative = values < 0 if values.dtype.kind in "if" else np.zeros_like(missing)
    return missing | masked, negative & ~masked
