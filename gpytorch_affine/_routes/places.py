"""The ``Places`` of a kernel's values between two supports."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial, reduce

import torch
from torch import Tensor

from .._covariances.places import Places, absolute, outer_moments, point_moments
from .._matrices.base import is_sparse, multiply
from ..maps._functionals import Functionals, dimension_of
from ..maps._grid import Grid
from ..maps._products import product_points
from .summation.probes import lengths_in_octaves
from .summation.tree import bounds

Evaluate = Callable[[Tensor, Tensor], Tensor]


def places_of(kernel: Evaluate, first: Tensor | Grid, second: Tensor | Grid, entry_seconds: float) -> Places:
    """The places of K(first, second), of which one entry takes ``entry_seconds``."""
    rows, columns = (partial(_moments, support) for support in (first, second))
    return Places(rows, columns, partial(_unit, kernel, second), dimension_of(first), entry_seconds)


def places_of_products(
    kernel: Evaluate, first: Sequence[Functionals], second: Sequence[Functionals], entry_seconds: float
) -> Places | None:
    """The places of a covariance between two outer products, each given by its two factors, if those are sparse."""
    if not all(is_sparse(part.matrix) for rows in (*first, *second) for part in rows.parts):
        return None

    @torch.no_grad()
    def moments(rows: Functionals) -> Tensor:
        return reduce(torch.add, (multiply(absolute(part.matrix), _moments(part.support)) for part in rows.parts))

    def unit() -> Tensor:
        corners = (torch.stack(bounds(*(part.points for part in rows.parts))) for rows in second)
        return _unit(kernel, product_points(*corners))

    rows, columns = (partial(lambda pair: outer_moments(*map(moments, pair)), each) for each in (first, second))
    return Places(rows, columns, unit, sum(each.dimension for each in first), entry_seconds)


def _points(support: Tensor | Grid) -> Tensor:
    return (support.points if isinstance(support, Grid) else support).detach().double()


def _moments(support: Tensor | Grid) -> Tensor:
    return point_moments(_points(support))


@torch.no_grad()
def _unit(kernel: Evaluate, support: Tensor | Grid) -> Tensor:
    """For each axis, a length over which the kernel changes about as much as along the others."""
    low, high = bounds(points := _points(support))
    octaves = lengths_in_octaves(kernel, lambda some: kernel(some, some).diagonal(), points, points)
    return torch.where(high > low, high - low, 1.0) * 2**octaves
