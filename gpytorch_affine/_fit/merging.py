"""``recover_merged``: a check of how well a model's error bars reach below the scale of its data."""

from __future__ import annotations

import copy
from typing import Any

import numpy as np
import torch
from linear_operator import LinearOperator
from torch import Tensor

from .._covariances.algebra import Sandwich, Sum
from .._gpytorch.operator import with_output_dtype
from .._gpytorch.private import GaussianLikelihoodBase
from .._inference.mixture import mixture_moments
from .._inference.posterior import MeanAndCovariance
from .._matrices.base import times_vector
from .._matrices.sparse import Identity, Sparse
from .._models.defaults import extent
from .._models.exact import ExactAffineGP, LeaveOneOut
from .._models.likelihood import noise_of, parts_of
from .._support.arrays import as_numpy
from ..maps._groups import group_numbers
from .fit import fit
from .inputs import row_centres


def recover_merged(model: ExactAffineGP, groups: Any = None, *, progress: bool = True) -> LeaveOneOut:
    """Merge neighbouring rows into their means, fit again to those alone, and predict the original targets.

    This rehearses the real job one scale up. The model is not changed. The result is like that of ``leave_one_out``,
    with NaN for a row that has a gap or was merged with no other.

    Args:
        model: An ``ExactAffineGP``.
        groups: A label for each row, equal for rows to merge. The default merges about four neighbours of one data set.
        progress: As for ``fit``.

    >>> days = torch.arange(240.0)
    >>> from gpytorch_affine import maps
    >>> rows = maps.average(days, days // 6)
    >>> recovered = recover_merged(ExactAffineGP(rows, rows.apply((days / 20).sin()), noise=0))
    >>> bool((recovered.standardised.abs() < 3).all())
    True
    """
    if not isinstance(model, ExactAffineGP):
        raise TypeError(f"recover_merged got a {type(model).__name__}; expected an ExactAffineGP.")
    shape, targets = model._shape_of(model.observed), model.train_targets
    if targets.shape != shape:
        raise ValueError(f"The targets have shape {tuple(targets.shape)}; expected {tuple(shape)}, with no batch.")
    numbers = _neighbourhoods(model) if groups is None else group_numbers(groups, model.observed).to(targets.device)
    kept = targets.isfinite().view(len(numbers), -1).all(-1).nonzero().squeeze(-1)
    _, numbers, sizes = numbers[kept].unique(return_inverse=True, return_counts=True)
    if not 1 < len(sizes) < len(kept):
        raise ValueError(
            f"{len(kept)} complete rows merge into {len(sizes)}; expected fewer than before, and at least two. Pass "
            "`groups`, with one label for the rows that are to be merged."
        )
    means = Sparse.from_entries(numbers, kept, 1 / sizes[numbers].double(), (len(sizes), shape[0]))
    outputs = torch.arange(shape[1:].numel(), device=kept.device)
    merged, places = ((len(outputs) * each.unsqueeze(-1) + outputs).flatten() for each in (numbers, kept))
    shares = (1 / sizes[numbers].double()).repeat_interleave(len(outputs))
    merging = Sparse.from_entries(merged, places, shares, (len(sizes) * len(outputs), shape.numel()))

    coarse = copy.deepcopy(model)
    rows, coarse.observed = coarse.observed, coarse.observed.then(means)
    coarse.train_targets = times_vector(merging, targets.flatten().double().nan_to_num()).view(-1, *shape[1:])
    coarse.likelihood = _MergedNoise(coarse.likelihood, shape, merging)
    fit(coarse, progress=progress)
    scored = places[shares < 1]
    with torch.no_grad():
        weights, members = zip(*coarse.ensemble.of(coarse), strict=True)
        mean, covariance = mixture_moments(weights, [_unmerged(member, rows, scored) for member in members])
        return model._compared(targets.flatten()[scored] - mean, covariance, scored)


class _MergedNoise(GaussianLikelihoodBase):
    """B N Bᵀ, for a likelihood's noise N on targets of this shape."""

    def __init__(self, likelihood: Any, shape: torch.Size, merging: Sparse) -> None:
        super().__init__(noise_covar=None)
        self.unmerged, self.shape, self.merging = likelihood, shape, merging

    def _shaped_noise_covar(self, *args: Any, **kwargs: Any) -> LinearOperator:
        return with_output_dtype(Sandwich(self.merging, noise_of(self.unmerged, self.shape)), torch.float64)


def _unmerged(coarse: Any, observed: Any, scored: Tensor) -> MeanAndCovariance:
    """The posterior of the original targets at the places ``scored``, noise included, given the merged ones."""
    (prior, known), rows, noise = coarse._conditioned(detached=True), observed.rows(scored.device), coarse.likelihood
    marginal = Sum.of(prior.covariance_of(rows), noise_of(noise.unmerged, noise.shape))
    cross = Sandwich(Identity.of(marginal.shape[-1], marginal), marginal, noise.merging)
    mean, covariance = known.observations.posterior(prior.mean_of(rows), marginal, cross, None, prior.basis_of(rows))
    return mean[..., scored], covariance._select(scored, scored)


def _neighbourhoods(model: ExactAffineGP) -> Tensor:
    """Numbers for groups of about four rows that lie together, within each data set."""
    rows = model._rows(model.observed)
    centres, numbers = as_numpy(row_centres(rows) / extent(rows)), np.zeros(len(rows), int)
    lengths = [shape.numel() for _, shape in parts_of(model.likelihood, model._shape_of(model.observed))]
    pending = np.split(np.arange(len(rows)), np.cumsum(lengths)[:-1])
    for number, members in enumerate(pending):
        numbers[members] = number
        if len(members) > 5:  # It is halved along its longest side, at a multiple of four.
            places = centres[members].round(9)
            ordered = members[np.lexsort([*places.T, places[:, np.ptp(places, axis=0).argmax()]])]
            pending += np.split(ordered, [4 * max(1, round(len(members) / 8))])
    return torch.as_tensor(numbers, device=rows.offset.device)
