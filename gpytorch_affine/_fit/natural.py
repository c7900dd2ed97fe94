"""The optimal Gaussian distribution q(u) of the whitened inducing values, by natural gradients."""

from __future__ import annotations

from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from .._inference.variational import root_of_inverse
from .._models.bound import Bound
from .._support import parallel

TOLERANCE = 1e-8  # In nats for each row.
_MOST_STEPS = 200  # A heavy-tailed likelihood, which is not log-concave, can take over 60.
_LEAST_RATE = 1e-12


class HasSlopes(Protocol):
    def slopes(self, mean: Tensor, root: Tensor) -> list[Tensor]:
        """As ``Bound.slopes``."""


class WhitenedGaussian(NamedTuple):
    """N(mean, root rootᵀ), with a lower triangular root."""

    mean: Tensor
    root: Tensor

    @staticmethod
    def standard(like: Tensor) -> WhitenedGaussian:
        return WhitenedGaussian(torch.zeros_like(like), torch.diag(torch.ones_like(like)))

    def natural_step(self, mean_gradient: Tensor, covariance_gradient: Tensor, rate: float) -> WhitenedGaussian | None:
        """The distribution after a natural-gradient step of size ρ = ``rate``, or None if it has no valid covariance.

        With g, (M,), and G, (M, M), the gradients of the expected log likelihood by the mean m and the covariance S,
        S⁻¹ ← (1 − ρ) S⁻¹ + ρ (I − G − Gᵀ), and then m ← m + ρ S (g − m).
        """
        identity = torch.diag(torch.ones_like(self.mean))
        precision = identity - covariance_gradient - covariance_gradient.mT
        if rate < 1:
            precision = torch.lerp(torch.cholesky_inverse(self.root), precision, rate)
        if (root := root_of_inverse(precision)) is None:
            return None
        return WhitenedGaussian(self.mean + rate * root @ (root.mT @ (mean_gradient - self.mean)), root)


def closed_form_optimum(bound: Bound, like: Tensor) -> WhitenedGaussian:
    """The optimal q(u) under a Gaussian likelihood, which one natural step of size 1 reaches from anywhere."""
    start = WhitenedGaussian.standard(like)
    _, mean_gradient, covariance_gradient = bound.slopes(*start)
    best = start.natural_step(mean_gradient, covariance_gradient, 1.0)
    if best is None:
        raise torch.linalg.LinAlgError("The inducing values' posterior is singular. Allow more noise.")
    return best


def natural_ascent(bound: HasSlopes, start: WhitenedGaussian, tolerance: float) -> tuple[WhitenedGaussian, bool]:
    """The optimal q(u) under any likelihood, and whether the ascent converged.

    The step shrinks whenever it lowers the bound. The ascent ends when a step of size 1 would gain under ``tolerance``.
    """
    q, rate = start, 1.0
    value, *gradients = bound.slopes(*q)
    if not value.isfinite():
        q = WhitenedGaussian.standard(start.mean)
        value, *gradients = bound.slopes(*q)
    for _ in range(_MOST_STEPS):
        trial = q.natural_step(gradients[0], gradients[1], rate)
        new_value, *new_gradients = [value - torch.inf] if trial is None else bound.slopes(*trial)
        parallel.current_team().follow_(gains := new_value - value)  # All ranks must take the same number of steps.
        gain = float(gains)
        if trial is not None and gain > 0:
            q, value, gradients = trial, new_value, new_gradients
        if abs(gain) < tolerance * rate or rate < _LEAST_RATE:
            return q, bool(value.isfinite())
        rate = min(1.0, 1.5 * rate) if gain > 0 else rate / 3
    return q, False
