"""What the starts need to know of a model, exact or variational."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from gpytorch.distributions import MultivariateNormal
from torch import Tensor

from .._covariances.base import Covariance, to_float64
from .._priors.terms import CovarianceTerm

_FEW = 8


class Problem(NamedTuple):
    """Targets that are roughly a Gaussian prior plus noise.

    Attributes:
        model: Where the constraints, the means and the likelihood are found.
        prior: Gives the prior of the rows at the current parameters.
        parts: The components of its covariance, or none if the model's own ``forward`` puts that together.
        targets: The rows' values.
        noise: Gives their noise variances, flat. None if the likelihood is not Gaussian.
        of_few: Gives the prior covariance at a few places from their rows alone, if the model can.
    """

    model: Any
    prior: Callable[[], MultivariateNormal]
    parts: list[CovarianceTerm]
    targets: Tensor
    noise: Callable[[], Tensor] | None
    of_few: Callable[[Tensor], Covariance] | None = None

    def covariance(self, places: Tensor) -> Covariance:
        """The prior covariance of the flat values at these sorted places."""
        if self.of_few is not None and _FEW * len(places) <= len(self.targets):
            return self.of_few(places)
        covariance = to_float64(self.prior().lazy_covariance_matrix)
        return covariance if len(places) == covariance.shape[-1] else covariance._select(places, places)


def fixed_uniform(*shape: int, like: Tensor) -> Tensor:
    """Random numbers that are the same in every run and on every device, and use up none of the user's."""
    generator = torch.Generator().manual_seed(0)
    return torch.rand(shape, generator=generator, dtype=torch.float64, device="cpu").to(like.device)
