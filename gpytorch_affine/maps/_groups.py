"""Averages and totals over labelled groups of points."""

from numbers import Real
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._arrays import as_numpy, is_missing
from .._grid import by_coordinate
from .._map import AffineMap, as_support
from .._matrices.sparse import Pattern
from ._weights import RowNames, one_for_each_point, weighted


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
    groups = by_coordinate(groups, support, "groups", broadcast=True)
    flat = one_for_each_point(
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
    shares = torch.ones_like(pattern.columns, dtype=torch.float64)
    return AffineMap._built_by(
        weighted,
        torch.from_numpy(labels) if isinstance(groups, Tensor) else labels,
        points=points,
        weights=by_coordinate(weights, support, "weights", broadcast=True),
        pattern=pattern,
        shares=shares,
        names=RowNames(labels, "group", "leave it out with a missing label"),
        normalise=normalise,
    )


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
