"""Averages over intervals and boxes."""

from typing import Any

import numpy as np
import torch

from .. import _memory
from .._arrays import as_points, refuse_entries, whole_numbers
from .._map import AffineMap
from .._matrices.lattice import outer_product
from .._matrices.sparse import Sparse
from .._rows import Rows, Term


def boxes(lower: Any, upper: Any, nodes: Any = 6, *, output: int | None = None) -> AffineMap:
    """The mean of f over each box, by Gauss-Legendre quadrature. It is differentiable in the bounds.

    Args:
        lower: The lower corners, (..., R, D), or (R,) for intervals.
        upper: The upper corners.
        nodes: Nodes along every axis, or along each. The rule is exact for polynomials of degree 2 nodes − 1;
            take about three for each lengthscale that a box spans.
        output: Which output of a multi-output prior to read. None reads them all.

    >>> means = boxes([0.0], [3.0], nodes=2)
    >>> round(means.apply(means.points[:, 0] ** 2).item(), 9)
    3.0
    """
    return AffineMap._built_by(_quadrature, lower=lower, upper=upper, nodes=nodes).of_output(output)


def _quadrature(lower: Any, upper: Any, nodes: Any) -> Rows:
    low = as_points(lower, "lower").double()
    high = as_points(upper, "upper").to(low)
    if low.shape != high.shape:
        raise ValueError(
            f"lower and upper have shapes {tuple(low.shape)} and {tuple(high.shape)}; expected (R, D) each."
        )
    refuse_entries(high < low, "upper", "below lower", "Expected lower <= upper on every axis: swap them")
    counts = whole_numbers(nodes, "nodes", low.shape[-1])
    _memory.require(*low.shape, *counts, 4, what=f"{low.shape[-2]:,} boxes of {counts} nodes", advice="Use fewer nodes")
    rules = [low.new_tensor(np.stack(np.polynomial.legendre.leggauss(count))) for count in counts]
    shares = torch.stack(torch.meshgrid(*((rule[0] + 1) / 2 for rule in rules), indexing="ij"), -1).flatten(0, -2)
    weights = outer_product([rule[1] / 2 for rule in rules]).flatten()
    points = (low.unsqueeze(-2) + shares * (high - low).unsqueeze(-2)).flatten(-3, -2)
    rows, columns = low.shape[-2], torch.arange(points.shape[-2], device=low.device)
    matrix = Sparse.from_entries(columns // len(weights), columns, weights.repeat(rows), (rows, len(columns)))
    spacing = tuple(((high - low).detach().flatten(0, -2).amin(0) / low.new_tensor(counts)).tolist()) if rows else None
    return Rows((Term(points, matrix, spacing=spacing),), points.new_zeros(rows))
