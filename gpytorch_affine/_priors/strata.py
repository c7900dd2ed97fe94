"""Quadrature that follows covariates: a rule that suits the kernel would miss a sharp peak of exp f in a raster."""

from __future__ import annotations

from dataclasses import replace

import numpy as np
import torch
from scipy.spatial import KDTree

from .._matrices.algebra import compose
from .._matrices.base import times_vector
from .._matrices.sparse import Sparse
from .._support.arrays import as_numpy
from ..maps._functionals import FunctionalPart
from .covariates import Covariates

_NARROW = 0.1  # A range of a covariate that is not split, in its standard deviations.
_MORE_STRATA, _SPARE_STRATA = 0.5, 256  # The budget: this share more than the coarse rule's nodes, and so many more.
_GOLDEN = (5**0.5 - 1) / 2


def stratified(coarse: FunctionalPart, fine: FunctionalPart, covariates: Covariates) -> FunctionalPart:
    """The rows of a very ``fine`` rule, on not many more nodes than a ``coarse`` one has.

    The fine nodes are grouped about the coarse ones, and the groups over which a covariate ranges most are split. One
    node of each such stratum takes its whole weight.
    """
    if len(fine.points) <= len(coarse.points):
        return coarse
    (kinds, own_kinds), weights = _kinds_of_columns(coarse, fine)
    centres, points = as_numpy(coarse.points), as_numpy(fine.points)
    centres, points = ((each - points.min(0)) / np.ptp(points, axis=0).clip(1e-300) for each in (centres, points))
    apart = points.shape[1] + 1  # Further than any two points are.
    nearest = KDTree(np.c_[centres, apart * kinds]).query(np.c_[points, apart * own_kinds])[1]
    strata = np.unique(nearest * (own_kinds.max() + 1) + own_kinds, return_inverse=True)[1]

    values = np.ma.masked_invalid(as_numpy(covariates(fine.points))[:, 1:])
    values = ((values - values.mean(0)) / (_NARROW * values.std(0).filled(1).clip(1e-300))).filled(np.nan)
    strata = _split(strata, values, int((1 + _MORE_STRATA) * len(centres)) + _SPARE_STRATA)
    chosen = _representatives(strata, points, values, weights)
    owners, nodes = (torch.as_tensor(each, device=fine.points.device) for each in (strata, chosen))
    return replace(fine, support=fine.points[nodes], matrix=compose(fine.matrix, Sparse.selection(owners, len(nodes))))


def _kinds_of_columns(coarse: FunctionalPart, fine: FunctionalPart) -> tuple[list[np.ndarray], np.ndarray]:
    """For each rule, numbers that are equal for nodes with proportional columns. And the fine nodes' total weights."""
    generic = fine.points.new_tensor(np.random.default_rng(0).random(fine.matrix.shape[-2]))
    sums, mixes = (
        np.concatenate([as_numpy(times_vector(part.matrix.mT, vector)) for part in (coarse, fine)])
        for vector in (torch.ones_like(generic), generic)
    )
    ratios, places = np.unique(mixes / sums.clip(1e-300), return_inverse=True)
    kinds = (np.diff(ratios, prepend=0) > 1e-12).cumsum()[places]
    return np.split(kinds, [len(coarse.points)]), sums[len(coarse.points) :].clip(1e-300)


def _split(strata: np.ndarray, values: np.ndarray, most: int) -> np.ndarray:
    """Halve the widest ranges of ``values`` (N, k), until none is above 1 or there are ``most`` strata."""
    while (count := strata.max() + 1) < most:
        order = np.argsort(strata, kind="stable")
        starts = np.searchsorted(strata[order], np.arange(count))
        lower, upper = (extreme.reduceat(values[order], starts) for extreme in (np.fmin, np.fmax))
        ranges = np.nan_to_num(upper - lower)
        widest, axes = ranges.max(1), ranges.argmax(1)[strata]
        wide = np.flatnonzero(widest > max(1, widest.max() / 2))
        if not len(wide):
            break
        wide = wide[np.argsort(-widest[wide], kind="stable")[: most - count]]
        numbers = np.arange(count)
        numbers[wide] = count + np.arange(len(wide))
        is_above = values[np.arange(len(values)), axes] > (lower + upper)[strata, axes] / 2
        strata = np.where(is_above, numbers[strata], strata)
    return strata


def _representatives(strata: np.ndarray, points: np.ndarray, values: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """In each stratum, a central node among those whose covariates are at a quasi-random quantile.

    The mean of the covariates would understate that of their exponential.
    """
    weights = weights / np.bincount(strata, weights)[strata]
    order, numbers = np.lexsort([values.sum(1), strata]), np.arange(strata.max() + 1)
    quantiles = (numbers * _GOLDEN % 1).clip(1e-3, 1 - 1e-3)
    wanted = np.nan_to_num(values[order[np.searchsorted(weights[order].cumsum(), numbers + quantiles)]])
    centroids = np.stack([np.bincount(strata, weights * each) for each in points.T], -1)
    distances = np.square(points - centroids[strata]).sum(1)
    distances /= np.bincount(strata, weights * distances)[strata].clip(1e-300)
    order = np.lexsort([distances + np.square(values - wanted[strata]).sum(1), strata])  # Unknown values come last.
    return order[np.searchsorted(strata[order], numbers)]
