"""Averages over intervals and boxes."""

from typing import Any

import torch
from torch import Tensor

from .._support.arrays import as_points, refuse_entries, whole_numbers
from ._functionals import Boxes, FunctionalPart, Functionals
from ._map import AffineMap
from ._quadrature import node_counts, order_axes, rule

_COARSE_ORDER = 3
# To rows that are all boxes, a lengthscale under this fraction of the smallest looks like white noise.
_FINEST_DETAIL = 8


def boxes(lower: Any, upper: Any, nodes: Any = None, *, output: int | None = None) -> AffineMap:
    """The mean of f over each box, ∫ f dx / ∫ dx. It is differentiable in the bounds.

    Args:
        lower: The lower corners, (..., R, D), or (R,) for intervals.
        upper: The upper corners.
        nodes: None gives the true integral: a model takes as many nodes as its kernel and its posterior need, and
            ``points``, ``matrix`` and ``apply`` use 6 on each axis, or 64 in all past four axes. A number, for every
            axis or for each, fixes a Gauss-Legendre rule, which is exact for polynomials of degree 2 nodes − 1.
        output: Which output of a multi-output prior to read. None reads them all.

    >>> means = boxes([0.0], [3.0])
    >>> round(means.apply(means.points[:, 0] ** 2).item(), 9)
    3.0
    """
    return AffineMap._built_by(_box_means, lower=lower, upper=upper, nodes=nodes).of_output(output)


def _box_means(lower: Any, upper: Any, nodes: Any) -> Functionals:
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
    return Functionals((part,), points.new_zeros(rows))
