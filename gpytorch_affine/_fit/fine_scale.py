"""The lengthscale and the natural size of the default kernel's fine-scale term, from the shape of the rows."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from .._matrices.sparse import Sparse, explicit
from .._models.defaults import extent
from ..maps._functionals import Functionals, joined

_SAMPLED_ROWS = 64
# A row averages this many independent patches of the fine-scale term. The data cannot tell: this is an assumption.
_PATCHES = 16


def sampled_rows(rows: Functionals, present: Tensor) -> Functionals:
    """Up to 64 evenly spaced rows among those at the positions ``present``."""
    return rows.select(present[:: math.ceil(len(present) / _SAMPLED_ROWS)])


@torch.no_grad()
def fine_lengthscale(rows: Functionals, present: Tensor) -> Tensor | None:
    """The (D,) lengthscale at which an RBF has 16 patches in a usual row. None if the rows are mostly single points.

    Rows that overlap, as rays and blurs do, resolve less than their size, and count as that much smaller.
    """
    domain, sizes = extent(rows), _sizes(sampled_rows(rows, present))
    is_wide = (sizes > 1e-9 * domain).any(-1)
    if 4 * int(is_wide.sum()) < len(sizes):
        return None
    size = sizes[is_wide].quantile(0.75, dim=0)
    has_width = size > 1e-9 * domain
    if not (axes := int(has_width.sum())):
        return None
    rows_in_domain = (1 + domain / size)[has_width].prod()
    patch = size * ((rows_in_domain / len(present)).clamp_max(1) / _PATCHES) ** (1 / axes)
    return torch.where(has_width, patch, domain / len(present) / _PATCHES) / math.sqrt(2 * math.pi)


def _sizes(rows: Functionals) -> Tensor:
    """Each row's width along each axis, (R, D): √12 times the standard deviation of its points, weighted by |A|."""
    part = joined(rows.trimmed().parts)
    matrix, points = explicit(part.matrix), part.points - part.points[:1]
    powers = torch.cat([torch.ones_like(points), points, points.square()], -1)
    if isinstance(matrix, Sparse):
        moments = Sparse(matrix.values.abs(), pattern=matrix.pattern) @ powers
    else:
        moments = matrix.tensor.abs() @ powers
    total, first, second = moments.chunk(3, -1)
    variances = second / total - (first / total).square()
    return (12 * variances.where(variances > 1e-14 * second / total, 0.0)).sqrt()
