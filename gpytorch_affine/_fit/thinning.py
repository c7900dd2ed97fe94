"""Choosing a few sets of hyperparameters whose average predicts as that of many does."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import scipy.optimize
import torch
from torch import Tensor

from .._models.defaults import extent
from .._models.posterior import ModelPosterior
from .._priors.terms import flatten_kernel
from .._support.arrays import as_numpy
from .._support.modules import holds_user_code
from ..maps._functionals import Functionals, joined, stacked
from ..maps._grid import Grid
from .problem import fixed_uniform

_PROBES = 8  # Rows. There are twice as many points of each kind.
_MARGIN = 0.15  # Beyond the observed points, as a share of their range.
# The root mean square error that is allowed, of the means in standard deviations and of the variances relatively.
_TOLERANCE = 0.08


def probes(model: Any, rows: Functionals, targets: Tensor) -> list[Functionals]:
    """What users ask for: some observed rows, points that they read, and if the prior takes any point, others."""
    present = targets.isfinite().reshape(-1, len(rows), model._shape_of(model.observed)[1:].numel())
    present = present.all(0).any(-1).nonzero().squeeze(-1)
    some = rows.select(present[:: math.ceil(len(present) / _PROBES)])
    points = joined(some.trimmed().underived().parts).points.detach()
    inside = points[(fixed_uniform(2 * _PROBES, like=points) * len(points)).long()]
    is_stock = not (holds_user_code(model.covar_module) or holds_user_code(model.mean_module) or callable(model.trend))
    if is_stock and all(term.leaf.stationary and not term.transforms for term in flatten_kernel(model.covar_module)):
        lower = torch.cat([part.points.detach() for part in rows.parts]).amin(0)
        shares = (1 + 2 * _MARGIN) * fixed_uniform(2 * _PROBES, rows.dimension, like=points) - _MARGIN
        around = lower + shares * extent(rows)
        if model._sphere:
            around[:, model._sphere.latitude].clamp_(-90, 90)
        inside = torch.cat([inside, around])
    outputs = sorted({part.output for part in rows.parts}, key=str)
    queries = [some.trimmed(grids=False), *(Functionals.at(inside).of_output(output) for output in outputs)]
    has_grid = any(isinstance(part.support, Grid) for part in rows.parts)  # Its rows keep their own fast route.
    return [queries[0], stacked(queries[1:])] if has_grid or rows.has_boxes else [stacked(queries)]


def predictions(posterior: ModelPosterior, queries: list[Functionals]) -> Tensor:
    """The flat posterior means, posterior variances and prior variances, (3, Q). Boxes keep their first rules."""
    (prior, known), columns = posterior, []
    for query in queries:
        mean, covariance = known.given(known.cross_terms(query), 0, prior.mean_of(query), prior.basis_of(query))
        moments = mean, covariance.diagonal(), covariance.unconditioned().diagonal()
        columns.append(torch.stack(torch.broadcast_tensors(*moments)).flatten(1))
    return torch.cat(columns, -1)


def thinned(moments: Tensor, weights: Tensor, most: int) -> Tensor:
    """Weights that are not negative, and 0 for all but a few, that give about the same mixture moments as ``weights``.

    Candidates are added greedily, each time with the weights of least squares. The first candidate is taken alone if it
    will do.

    Args:
        moments: Each candidate's ``predictions``, (N, 3, Q).
        weights: (N,), adding up to 1. They may be negative.
        most: The most candidates to keep.
    """
    means, variances, priors = moments[:, :, moments.isfinite().flatten(0, 1).all(0)].unbind(1)
    errors = means - means[:1] - weights @ (means - means[:1])
    squares = variances + errors.square()
    variance = (weights @ squares).maximum(weights.clamp_min(0) @ squares / weights.clamp_min(0).sum() / 2)
    scale = variance + 1e-11 * priors.amax(0) + 1e-300  # Exact rows have only rounding error.
    residuals = as_numpy(torch.cat([errors / scale.sqrt(), (squares - variance) / scale], -1)).T / len(scale) ** 0.5

    def solved(chosen: list[int]) -> tuple[float, list[int], np.ndarray]:
        # The last equation keeps the sum at 1.
        matrix = np.vstack([residuals[:, chosen], np.full(len(chosen), 100.0)])
        shares, error = scipy.optimize.nnls(matrix, np.append(np.zeros(len(residuals)), 100.0))
        return error, chosen, shares

    error, chosen, shares = solved([0])
    for size in range(most):
        if error < _TOLERANCE:
            break
        others = [index for index in range(len(weights)) if index not in chosen[:size]]
        error, chosen, shares = min((solved([*chosen[:size], index]) for index in others), key=lambda each: each[0])
        if len(others) == 1:
            break
    result = np.zeros(len(weights))
    result[chosen] = shares / shares.sum()
    return weights.new_tensor(result)
