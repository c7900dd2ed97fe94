"""The moments of a mixture of Gaussians."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from linear_operator.operators import DenseLinearOperator

from .._covariances.algebra import Scaled, Sum, low_rank
from .posterior import MeanAndCovariance


def mixture_moments(weights: Sequence[float], components: Sequence[MeanAndCovariance]) -> MeanAndCovariance:
    """m = Σ wᵢ mᵢ and, lazily, C = Σ wᵢ Cᵢ + Σ wᵢ (mᵢ − m)(mᵢ − m)ᵀ: the law of total covariance."""
    if len(components) == 1:
        return components[0]
    means = torch.stack([mean for mean, _ in components], -1)
    shares = means.new_tensor(weights)
    # Means that agree are kept to the last digit, also where they are infinite.
    offsets = torch.where(means == means[..., :1], 0.0, means - means[..., :1])
    mean = means[..., 0] + offsets @ shares
    spread = DenseLinearOperator((offsets - (offsets @ shares).unsqueeze(-1)) * shares.sqrt())
    within = (Scaled(covariance, share) for (_, covariance), share in zip(components, shares, strict=True))
    return mean, Sum(*within, low_rank(spread, spread))
