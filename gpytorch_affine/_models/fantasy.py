"""The data of an exact model with rows added."""

from __future__ import annotations

from typing import Any

import torch
from gpytorch import likelihoods
from torch import Tensor

from .._matrices.base import joined_along
from ..maps._map import AffineMap, stack
from .data import joined_maps
from .likelihood import DataSetsLikelihood, KnownNoiseLikelihood, Part, noise_of


def likelihood_of_new_rows(parts: list[Part], new: AffineMap, shape: torch.Size, like: Tensor) -> Part:
    """The likelihood for new rows given without noise: the one learned likelihood, or the one known variance."""
    learned = {part for part, _ in parts if not _is_fixed(part)}
    levels = {float(part.noise) if not part.noise.dim() else None for part, _ in parts if _is_fixed(part)}
    if not learned and len(levels) == 1 and None not in levels:
        return KnownNoiseLikelihood(levels.pop(), like.new_zeros(shape)).to(like.device), shape
    if len(learned) == 1:
        likelihood, outputs = learned.pop(), {term.output for term in new.rows().parts}
        if not isinstance(likelihood, likelihoods.MultitaskGaussianLikelihood):
            return likelihood, torch.Size([shape.numel()])
        if len(shape) == 2:
            return likelihood, shape
        if len(outputs) == 1:
            variance = noise_of(likelihood, torch.Size([1, likelihood.num_tasks])).diagonal()[outputs.pop()]
            return KnownNoiseLikelihood(variance.detach(), like.new_zeros(shape)), shape
    raise ValueError(
        "The model's rows differ in their noise, so that of new rows is unknown; expected `noise`, their variance."
    )


def with_rows(
    observed: AffineMap,
    targets: Tensor,
    parts: list[Part],
    new: AffineMap,
    new_targets: Tensor,
    new_part: Part,
    outputs: int | None,
) -> tuple[AffineMap, Tensor, Any]:
    """The map, targets and likelihood of the observed rows followed by the new. Batches of targets broadcast."""
    merged = _merged(parts[-1], new_part)
    parts = [*parts, new_part] if merged is None else [*parts[:-1], merged]
    values = [_flat(each, rows, outputs) for each, rows in ((targets, observed), (new_targets, new))]
    targets = joined_along(-1, [each.to(targets) for each in values])
    if len(parts) > 1:
        likelihood = DataSetsLikelihood([part for part, _ in parts], [shape for _, shape in parts])
        return joined_maps([observed, new], outputs), targets, likelihood
    likelihood, shape = parts[0]
    maps = [observed, new]
    return stack(maps) if len(shape) == 2 else joined_maps(maps, outputs), targets.unflatten(-1, shape), likelihood


def _flat(targets: Tensor, observed: AffineMap, outputs: int | None) -> Tensor:
    return targets if outputs is None or observed.names_outputs else targets.flatten(-2)


def _is_fixed(likelihood: Any) -> bool:
    return isinstance(likelihood, KnownNoiseLikelihood | likelihoods.FixedNoiseGaussianLikelihood)


def _merged(first: Part, second: Part) -> Part | None:
    """One likelihood for two consecutive data sets of one kind, so that many updates do not pile them up."""
    (one, shape), (other, other_shape) = first, second
    if shape[1:] != other_shape[1:]:
        return None
    total = torch.Size([shape[0] + other_shape[0], *shape[1:]])
    if one is other:
        return one, total
    if not all(isinstance(each, KnownNoiseLikelihood) and each.is_constant_diagonal for each in (one, other)):
        return None
    noise = torch.cat([one.noise.expand(shape.numel()), other.noise.to(one.noise.device).expand(other_shape.numel())])
    same = not one.noise.dim() and bool((noise == noise[0]).all())
    return KnownNoiseLikelihood(noise[0] if same else noise.view(total), noise.view(total)), total
