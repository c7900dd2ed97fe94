"""Means and integrals over intervals and boxes."""

from typing import Any

import torch
from torch import Tensor

from .._labelled.dates import Clock, as_bounds, as_index, as_numbers, as_time_unit, is_span, is_text
from .._matrices.sparse import Sparse
from .._support.arrays import as_points, refuse_entries, whole_numbers
from ._functionals import Boxes, FunctionalPart, Functionals
from ._labels import check_same_order, index_of
from ._layout import Layout, columns_of
from ._map import AffineMap
from ._quadrature import node_counts, order_axes, rule

_COARSE_ORDER = 3
# To rows that are all boxes, a lengthscale under this fraction of the smallest looks like white noise.
_FINEST_DETAIL = 8


def boxes(
    lower: Any,
    upper: Any = None,
    nodes: Any = None,
    *,
    total: bool = False,
    time_unit: Any = "days",
    output: int | None = None,
) -> AffineMap:
    """The mean of f over each box, ∫ f dx / ∫ dx, or its integral ∫ f dx. It is differentiable in the bounds.

    Args:
        lower: The lower corners, (..., R, D), or (R,) for intervals. They may be dates, or a table with a column of
            dates. pandas periods or intervals need no ``upper``, and an index of them becomes the ``labels``.
        upper: The upper corners. A date is an instant, and a period is included whole.
        nodes: None gives the true integral: a model takes as many nodes as its kernel and its posterior need, and
            ``points``, ``matrix`` and ``apply`` use 6 on each axis, or 64 in all past four axes. A number, for every
            axis or for each, fixes a Gauss-Legendre rule, which is exact for polynomials of degree 2 nodes − 1.
        total: Whether to take the integral. Over dates, f is then an amount per ``time_unit``.
        time_unit: What dates are counted in, as for ``Grid.from_xarray``.
        output: Which output of a multi-output prior to read. None reads them all.

    >>> means = boxes([0.0], [3.0])
    >>> round(means.apply(means.points[:, 0] ** 2).item(), 9)
    3.0
    """
    index, labels = index_of(lower), None
    if upper is None:
        if not any(map(is_span, columns_of(lower))):
            raise TypeError(
                "boxes got no `upper`; expected upper corners, or periods or intervals as `lower`. For a series of "
                "months or quarters, pass `series.index.to_period()`, and `series.to_period()` as targets."
            )
        upper, labels = lower, lower if index is lower else None
    elif is_span(lower) and is_span(upper) and len(lower) > 1 and as_index(lower)[1:].equals(as_index(upper)[:-1]):
        raise ValueError(
            "Each period of `upper` is the next of `lower`, and would be included whole, so that the boxes overlap. "
            "For one box a period, pass `lower` alone. Otherwise pass dates, such as `upper.start_time`."
        )
    if not any(Clock.of(each) or is_span(each) or is_text(each) for each in columns_of(lower) + columns_of(upper)):
        return AffineMap._built_by(_over_boxes, lower=lower, upper=upper, nodes=nodes, total=total).of_output(output)
    if index is not lower:
        check_same_order(lower=index, upper=index_of(upper))
    layout = _layout_of(lower, upper, time_unit)
    low, high = _corners(lower, layout, "lower"), _corners(upper, layout, "upper")
    result = AffineMap._built_by(_over_boxes, labels, lower=low, upper=high, nodes=nodes, total=total)
    result.layout, result.provenance = layout, result.provenance._replace(table=index)
    return result.of_output(output)


def _layout_of(lower: Any, upper: Any, time_unit: Any) -> Layout:
    """The layout of corners that hold times, text or intervals. Raises unless both have as many columns of times."""
    unit = as_time_unit(time_unit)
    first, second = (
        [Clock(True, unit) if is_text(each) else Clock.of(each, unit) for each in columns_of(corners)]
        for corners in (lower, upper)
    )
    if sum(map(bool, first)) != sum(map(bool, second)):
        raise TypeError("One of lower and upper holds times where the other holds numbers; expected the same kind.")
    return Layout.of(lower)._replace(clocks=tuple(first) if any(first) else ())


def _corners(corners: Any, layout: Layout, name: str) -> Tensor:
    """The "lower" or "upper" corners as numbers, in the layout's order, from that end of any periods or intervals."""

    def read(values: Any, clock: Clock | None, name: str) -> Tensor:
        return as_bounds(values, clock, name)[name == "upper"] if is_span(values) else as_numbers(values, clock, name)

    return layout.adopt(corners, name, read)[0]


def _over_boxes(lower: Any, upper: Any, nodes: Any, total: bool) -> Functionals:
    low = as_points(lower, "lower").to(torch.float64, copy=True)
    high = as_points(upper, "upper").to(low, copy=True)
    if low.shape != high.shape:
        raise ValueError(
            f"lower and upper have shapes {tuple(low.shape)} and {tuple(high.shape)}; expected (R, D) each."
        )
    refuse_entries(high < low, "upper", "below lower", "Expected lower <= upper on every axis: swap them")
    rows, dimension = low.shape[-2:]
    if nodes is None:
        counts = node_counts(low.new_full((order_axes(dimension),), _COARSE_ORDER, dtype=torch.long), dimension)
        resolution: Tensor | int = _FINEST_DETAIL
    else:
        counts = resolution = low.new_tensor(whole_numbers(nodes, "nodes", dimension), dtype=torch.long)
    points, weights = rule(low, high, counts.expand(rows, -1))
    spacing = tuple(((high - low).detach().flatten(0, -2).amin(0) / resolution).tolist()) if low.numel() else None
    part = FunctionalPart(points, weights, spacing=spacing, boxes=Boxes(low, high) if nodes is None else None)
    means = Functionals((part,), points.new_zeros(rows))
    return means.after(Sparse.diagonal_of((high - low).prod(-1))) if total else means
