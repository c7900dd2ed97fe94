"""Averages and totals over labelled groups of points."""

from functools import partial
from numbers import Real
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._arrays import as_numpy, as_tensor, is_missing, listing, refuse_entries
from .._grid import Grid
from .._map import AffineMap, as_support
from .._matrices.sparse import Pattern, Sparse
from .._rows import Rows, Support


def average(points: Any, groups: Any, weights: Any = None, *, output: int | None = None) -> AffineMap:
    """The mean of f over each group: Σ wᵢ f(xᵢ) / Σ wᵢ.

    Args:
        points: Coordinates or a ``Grid``.
        groups: A label for each point (numbers, strings or dates), in the grid's shape or flat. There is one row
            for each distinct label, in the sorted order given by ``labels``. A negative or missing label leaves
            the point out.
        weights: A weight for each point, such as its area or population. None weighs them equally.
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
    flat = _one_for_each_point(
        np.array(groups, dtype=object) if _mixes_types(groups) else as_numpy(groups), "groups", support
    )
    members = np.flatnonzero(~_left_out(flat))
    try:
        labels, rows = np.unique(np.ma.getdata(flat)[members], return_inverse=True)
    except TypeError as error:
        kinds = sorted({type(label).__name__ for label in flat[members]})
        raise TypeError(f"groups mixes labels of types {kinds}; expected one type, so that they sort.") from error
    order = np.argsort(rows, kind="stable")
    pattern = Pattern(torch.from_numpy(rows[order]), torch.from_numpy(members[order]), (len(labels), len(flat)))
    return AffineMap._built_by(
        partial(_weighted, divided_labels=labels if normalise else None),
        torch.from_numpy(labels) if isinstance(groups, Tensor) else labels,
        points=points,
        weights=weights,
        pattern=pattern,
    )


def _weighted(points: Any, weights: Any, pattern: Pattern, divided_labels: np.ndarray | None) -> Rows:
    support = as_support(points)
    pattern = pattern.on(support.device)
    if weights is None:
        values = torch.ones_like(pattern.columns, dtype=torch.float64)
    else:
        given = as_tensor(weights, "weights").to(support.device, torch.float64)
        given = given.expand(pattern.shape[1]) if given.dim() == 0 else _one_for_each_point(given, "weights", support)
        used = torch.zeros_like(given, dtype=torch.bool).index_fill(0, pattern.columns, True)
        advice = "Expected a finite weight for each labelled point: fill it, or give the point a missing label"
        refuse_entries(used & ~given.isfinite(), "weights", "NaN or infinite", advice)
        values = given[pattern.columns]
    if divided_labels is not None:
        sums = values.new_zeros(pattern.shape[0]).index_add(0, pattern.rows, values)
        if not sums.all():
            raise ValueError(
                f"The weights of group {listing(divided_labels[as_numpy(sums == 0)].tolist())} add up to 0, so it has "
                "no average. Give it a positive weight, or leave it out with a missing label."
            )
        values = values / sums[pattern.rows]
    return Rows.at(support).after(Sparse(values, pattern=pattern))


def _one_for_each_point(values: Any, name: str, support: Support) -> Any:
    shape = tuple(support.shape if isinstance(support, Grid) else support.shape[-2:-1])
    count = int(np.prod(shape))
    if tuple(values.shape) not in (shape, (count,), (count, 1)):
        hint = " Its axes are in the reverse order: transpose it." if tuple(values.shape) == shape[::-1] else ""
        raise ValueError(f"{name} has shape {tuple(values.shape)}; expected {shape}, one for each point.{hint}")
    return values.reshape(-1)


def _mixes_types(groups: Any) -> bool:
    """Whether NumPy would turn a list's missing labels into the text "nan"."""
    return isinstance(groups, list | tuple) and len({isinstance(label, str) for label in groups}) > 1


def _left_out(labels: np.ndarray) -> np.ndarray:
    values = np.ma.getdata(labels)
    if values.dtype.kind == "O":
        absent = np.array([is_missing(x) or (isinstance(x, Real) and x < 0) for x in values], dtype=bool)
    elif values.dtype.kind in "mM":
        absent = np.isnat(values)
    else:
        absent = ~(values >= 0) if values.dtype.kind in "if" else np.zeros(len(values), dtype=bool)
    return absent | np.ma.getmaskarray(labels)
