"""Polynomial interpolation at a tensor product of Chebyshev nodes, on the unit cube."""

import math
from collections.abc import Sequence
from functools import reduce

import torch
from torch import Tensor


def _angles(order: int, device: torch.device) -> Tensor:
    return (torch.arange(order, dtype=torch.float64, device=device) + 0.5) * (math.pi / order)


def product_of(axes: Sequence[Tensor]) -> Tensor:
    """Every combination of these coordinates, (m, D), with the last varying fastest."""
    return torch.stack(torch.meshgrid(*axes, indexing="ij"), -1).flatten(0, -2)


def nodes(orders: Sequence[int], device: torch.device) -> Tensor:
    """The (m, D) nodes, with ``orders[d]`` along axis d: (1 + cos θᵢ) / 2 for θᵢ = π (i + ½) / order."""
    return product_of([(1 + _angles(order, device).cos()) / 2 for order in orders])


def to_coefficients(order: int, device: torch.device) -> Tensor:
    """The matrix C that takes values fᵢ at the nodes of one axis to the cⱼ of their interpolant Σⱼ cⱼ Tⱼ."""
    degrees = torch.arange(order, dtype=torch.float64, device=device).unsqueeze(-1)
    return (degrees * _angles(order, device)).cos() * (1 + degrees.sign()) / order


def lagrange(points: Tensor, orders: Sequence[int]) -> Tensor:
    """ℓᵢ(x), of shape (..., n, m), for points (..., n, D). On one axis it is Σⱼ Tⱼ(x) C[j, i]."""
    angles, factors = (2 * points - 1).clamp(-1, 1).acos(), []
    for angle, order in zip(angles.unbind(-1), orders, strict=True):
        polynomials = (angle.unsqueeze(-1) * torch.arange(order, device=points.device)).cos()
        factors.append(polynomials @ to_coefficients(order, points.device))
    return reduce(lambda first, second: (first.unsqueeze(-1) * second.unsqueeze(-2)).flatten(-2), factors)
