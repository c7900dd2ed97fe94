"""Exact means over boxes of an RBF that is too short for any affordable quadrature rule."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any

import numpy as np
import torch
from gpytorch.kernels import Kernel
from scipy.spatial import KDTree
from torch import Tensor

from .._covariances.algebra import Sum, transformed
from .._covariances.base import Covariance
from .._covariances.sparse import SparseCovariance
from .._matrices.sparse import Sparse
from .._planning.routes import route_covariance
from .._routes.traits import Leaf
from .._support import memory
from .._support.arrays import as_numpy
from ..maps._functionals import FunctionalPart, Functionals, joined

# In lengthscales. A point is a box of this width, which changes its covariances by 1e-7.
_NARROWEST = 1e-3
_REACH = 9.0
_FEWEST_PAIRS = 2**18


class BoxMeansKernel(Kernel):
    """The covariance of the means of a unit RBF process over boxes, each given as its lower and then its upper corner.

    It is a product over the axes. For intervals [a, b] and [c, d] it is
    (G(b − c) − G(b − d) − G(a − c) + G(a − d)) / ((b − a)(d − c)), where G″(x) = exp(−x² / 2).
    """

    def forward(self, x1: Tensor, x2: Tensor, diag: bool = False, **params: Any) -> Tensor:
        (a, b), (c, d) = (x.chunk(2, -1) for x in ((x1, x2) if diag else (x1.unsqueeze(-2), x2.unsqueeze(-3))))
        overlaps = _integral(b - c) - _integral(b - d) - _integral(a - c) + _integral(a - d)
        apart = torch.maximum(a - d, c - b) > _REACH  # There the terms leave only rounding error.
        return (overlaps / (b - a) / (d - c)).masked_fill(apart, 0).prod(-1)


def _integral(x: Tensor) -> Tensor:
    """G(x)."""
    return math.sqrt(math.pi / 2) * x * torch.erf(x / math.sqrt(2)) + torch.exp(-x.square() / 2)


def covariance_of_box_means(leaf: Leaf, left: Functionals, right: Functionals) -> Covariance:
    """L K Rᵀ for an RBF leaf. Pairs of parts without boxes take their usual routes."""
    lengthscale, boxed = leaf.kernel.lengthscale, Leaf.of(BoxMeansKernel())
    origin = right.parts[0].points.flatten(0, -2)[:1].detach()

    def as_boxes(rows: Functionals) -> Functionals:
        return replace(rows, parts=(joined([_as_boxes(part, origin, lengthscale) for part in rows.parts]),))

    firsts = list(_by_kind(left))
    seconds = firsts if right is left else list(_by_kind(right))
    terms = []
    for first in firsts:
        for second in seconds:
            if not (first.has_boxes or second.has_boxes):
                terms.append(route_covariance(leaf, first, second))
                continue
            corners = as_boxes(first)
            others = corners if second is first else as_boxes(second)
            sparse = _between_close_boxes(boxed.kernel, corners.parts[0], others.parts[0])
            terms.append(route_covariance(boxed, corners, others) if sparse is None else sparse)
    return Sum.of(*terms)


def _between_close_boxes(kernel: Kernel, left: FunctionalPart, right: FunctionalPart) -> Covariance | None:
    """L K Rᵀ with a sparse K, if the boxes are many and few pairs of them are within reach of each other."""
    shape = left.points.shape[-2], right.points.shape[-2]
    if math.prod(shape) < _FEWEST_PAIRS or left.points.dim() > 2 or right.points.dim() > 2:
        return None
    if (forward := _within_reach(left.points, right.points)) is None:
        return None
    if (backward := forward if right is left else _within_reach(right.points, left.points)) is None:
        return None
    pairs = torch.cat([forward, backward.flip(0)], 1)
    pattern = Sparse.from_entries(pairs[0], pairs[1], torch.ones_like(pairs[0]), shape).pattern
    values = kernel.forward(left.points[pattern.rows], right.points[pattern.columns], diag=True)
    return transformed(
        left.matrix, SparseCovariance(Sparse(values, pattern=pattern), is_psd=right is left), right.matrix
    )


def _within_reach(boxes: Tensor, others: Tensor) -> Tensor | None:
    """(2, P) pairs that include each box with all others within reach that are no wider. None if they are many."""
    (lower, upper), centres = np.split(as_numpy(boxes), 2, -1), sum(np.split(as_numpy(others), 2, -1)) / 2
    middles, radii, options = (
        (lower + upper) / 2,
        (upper - lower).max(-1) + _REACH,
        {"workers": torch.get_num_threads()},
    )
    search = partial(KDTree(centres).query_ball_point, middles, radii, np.inf, return_sorted=False, **options)
    counts = search(return_length=True)
    if counts.sum() > min(len(boxes) * len(others) / 8, memory.small_share(on=boxes.device) // 2):
        return None
    pairs = np.repeat(np.arange(len(boxes)), counts), np.fromiter(chain.from_iterable(search()), int)
    return torch.as_tensor(np.stack(pairs), device=boxes.device)


def _by_kind(rows: Functionals) -> Iterator[Functionals]:
    """The parts with boxes, and those without."""
    for has_boxes in (True, False):
        if parts := tuple(part for part in rows.parts if (part.boxes is not None) == has_boxes):
            yield replace(rows, parts=parts)


def _as_boxes(part: FunctionalPart, origin: Tensor, lengthscale: Tensor) -> FunctionalPart:
    """The part with the corners of its boxes, in lengthscales from the origin, in place of its points."""
    corners = (part.points,) * 2 if part.boxes is None else (part.boxes.lower, part.boxes.upper)
    lower, upper = ((corner - origin) / lengthscale for corner in corners)
    margin = (_NARROWEST - (upper - lower)).clamp_min(0) / 2
    matrix = part.matrix if part.boxes is None else part.over_boxes
    return FunctionalPart(torch.cat([lower - margin, upper + margin], -1), matrix)
