"""The lengthscale and the natural size of the default kernel's fine-scale term, from the shape of the rows."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._matrices.sparse import Sparse, explicit
from .._models.defaults import extent
from .._models.field_kernel import FieldKernel
from .._models.separable_kernel import SeparableFieldKernel
from .._priors.sphere import in_space
from .._support.random import spread_over
from ..maps._functionals import Functionals, joined
from ..maps._products import factor_spheres, factored
from ..maps._sphere import Sphere
from .collocation import derivative_order
from .starts import Starts

_SAMPLED_ROWS = 64
_USUAL_PATCHES = 16
_FEW_BANDS = 4  # Between the equator and a pole.


class FineScale(NamedTuple):
    """What the rows say of the term.

    Attributes:
        size: A usual row's width along each axis, (D,). Rows that overlap, as rays and blurs do, resolve less than
            their width, and count as that much smaller.
        axes: Along how many the rows have any width.
        variance: That of a constant f which would move the rows as much as the data vary.
    """

    size: Tensor
    axes: int
    variance: Tensor

    def lengthscale(self, patches: int) -> Tensor:
        """The one at which a row averages about this many independent patches of an RBF."""
        return self.size / patches ** (1 / self.axes) / math.sqrt(2 * math.pi)

    def whole_variance(self, lengthscale: Tensor) -> Tensor:
        """The variance at which the term, with this lengthscale, would explain all of the data."""
        return self.variance * (self.lengthscale(1)[0] / lengthscale.flatten()[0]) ** self.axes

    @staticmethod
    @torch.no_grad()
    def of(model: Any, starts: Starts) -> FineScale | FactorScales | None:
        """None if the rows are mostly single points."""
        (rows, values), variance = model.pseudo_observations(), starts.residuals.variances.mean()
        if isinstance(model.covar_module, SeparableFieldKernel):
            return FactorScales.of(rows, model.covar_module.split, model._sphere, variance)
        present = values.isfinite().reshape(-1, len(rows)).all(0).nonzero().squeeze(-1)
        return FineScale.of_rows(rows, present, model._sphere, variance)

    @staticmethod
    def of_rows(rows: Functionals, present: Tensor, sphere: Sphere | None, variance: Tensor) -> FineScale | None:
        sample = rows.select(present[:: math.ceil(len(present) / _SAMPLED_ROWS)])
        domain, (sizes, gains) = extent(rows, sphere), _shapes(in_space(sample, sphere) if sphere else sample)
        sizes = sphere.widths(sizes) if sphere else sizes
        is_wide = (sizes > 1e-9 * domain).any(-1)
        if 4 * int(is_wide.sum()) < len(sizes):
            return None
        size = sizes[is_wide].quantile(0.75, dim=0)
        has_width = size > 1e-9 * domain
        if not (axes := int(has_width.sum())):
            return None
        overlap = (len(present) / (1 + domain / size)[has_width].prod()).clamp_min(1)
        size = torch.where(has_width, size / overlap ** (1 / axes), domain / len(present))
        return FineScale(size, axes, variance / gains.square().mean())


class FactorScales(NamedTuple):
    """A ``FineScale`` for each factor of the separable kernel. Its methods give the values of both, joined.

    A factor of single points has one too, far shorter than their spacing: weather that differs from day to day is
    shared between places, so it cannot be left to the noise.
    """

    factors: list[FineScale]

    @property
    def variance(self) -> Tensor:
        return torch.stack([each.variance for each in self.factors])

    def lengthscale(self, patches: int) -> Tensor:
        return torch.cat([each.lengthscale(patches) for each in self.factors])

    def whole_variance(self, lengthscale: Tensor) -> Tensor:
        own = lengthscale.flatten().split([len(each.size) for each in self.factors])
        return torch.stack(list(map(FineScale.whole_variance, self.factors, own)))

    @staticmethod
    def of(rows: Functionals, split: int, sphere: Sphere | None, variance: Tensor) -> FactorScales:
        summands = (each for part in rows.parts for each in factored(part, split))
        sides = max(summands, key=lambda each: (each.is_product, each.outer.shape[-1])).factors
        variance, factors = variance / _gain(rows), []
        for side, own in zip(sides, factor_spheres(sphere, split), strict=True):
            found = FineScale.of_rows(side, torch.arange(len(side), device=variance.device), own, variance)
            spacing = extent(side, own) / len(side) ** (1 / side.dimension)
            size, axes = (spacing, side.dimension) if found is None else found[:2]
            factors.append(FineScale(size, axes, variance / (_USUAL_PATCHES if found is None else 1)))
        return FactorScales(factors)


@torch.no_grad()
def hides_detail(model: Any, present: Tensor) -> bool:
    """Whether the model has the default kernel, and these rows are wide enough for its fine-scale term."""
    rows = model._rows(model.observed)
    if not isinstance(model.covar_module, FieldKernel) or derivative_order(rows):
        return False
    return FineScale.of_rows(rows, present, model._sphere, rows.offset.new_ones(())) is not None


@torch.no_grad()
def few_bands(model: Any) -> float:
    """How many rows fit between the equator and a pole, if too few to show how f varies that way, and otherwise ∞.

    The rows of one band would then vouch for a smoothness, and a lengthscale of z, that only the bands can test.
    """
    if (sphere := model._sphere) is None:
        return math.inf
    rows = model.pseudo_observations()[0]
    some = rows.select(spread_over(len(rows), _SAMPLED_ROWS // 4, rows.offset.device).unique())
    height = float(_shapes(some)[0][:, sphere.latitude].quantile(0.25))
    return max(90 / height, 1.0) if _FEW_BANDS * height > 90 else math.inf


def _gain(rows: Functionals) -> Tensor:
    """The mean square of Σ |A| over a few rows."""
    some = rows.select(spread_over(len(rows), _SAMPLED_ROWS // 8, rows.offset.device).unique())
    return _shapes(some)[1].square().mean()


def _shapes(rows: Functionals) -> tuple[Tensor, Tensor]:
    """Each row's widths, (R, D): √12 times the standard deviations of its points, weighted by |A|. Then Σ |A|, (R,)."""
    part = joined(rows.trimmed().parts)
    matrix, points = explicit(part.matrix), part.points - part.points[:1]
    powers = torch.cat([torch.ones_like(points), points, points.square()], -1)
    if isinstance(matrix, Sparse):
        moments = Sparse(matrix.values.abs(), pattern=matrix.pattern) @ powers
    else:
        moments = matrix.tensor.abs() @ powers
    total, first, second = moments.chunk(3, -1)
    variances = second / total - (first / total).square()
    return (12 * variances.where(variances > 1e-14 * second / total, 0.0)).sqrt(), total[:, 0]
