"""The ``Places`` of a kernel's values between two supports."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from .._covariances.places import Places, point_moments
from ..maps._functionals import dimension_of
from ..maps._grid import Grid
from .summation.probes import lengths_in_octaves
from .summation.tree import bounds

Evaluate = Callable[[Tensor, Tensor], Tensor]


def places_of(kernel: Evaluate, first: Tensor | Grid, second: Tensor | Grid, entry_seconds: float) -> Places:
    """The places of K(first, second), of which one entry takes ``entry_seconds``."""
    rows, columns = (partial(_moments, support) for support in (first, second))
    return Places(rows, columns, partial(_unit, kernel, second), dimension_of(first), entry_seconds)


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
