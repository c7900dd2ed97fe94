"""Polynomial interpolation at a tensor product of Chebyshev nodes, on the unit cube."""

import math
from collections.abc import Sequence
from functools import lru_cache, reduce

import torch
from torch import Tensor

from ..._support.autograd import outside_inference_mode


def _angles(order: int, device: torch.device) -> Tensor:
    return (torch.arange(order, dtype=torch.float64, device=device) + 0.5) * (math.pi / order)


def product_of(axes: Sequence[Tensor]) -> Tensor:
    """Every combination of these coordinates, (m, D), with the last varying fastest."""
    return torch.stack(torch.meshgrid(*axes, indexing="ij")).flatten(1).mT


@lru_cache(256)
@outside_inference_mode
def nodes(orders: tuple[int, ...], device: torch.device) -> Tensor:
    """The (m, D) nodes, with ``orders[d]`` along axis d: (1 + cos θᵢ) / 2 for θᵢ = π (i + ½) / order."""
    return product_of([(1 + _angles(order, device).cos()) / 2 for order in orders])


@lru_cache(256)
@outside_inference_mode
def to_coefficients(order: int, device: torch.device) -> Tensor:
    """The matrix C that takes values fᵢ at the nodes of one axis to the cⱼ of their interpolant Σⱼ cⱼ Tⱼ."""
    degrees = torch.arange(order, dtype=torch.float64, device=device).unsqueeze(-1)
    return (degrees * _angles(order, device)).cos() * (1 + degrees.sign()) / order


def lagrange(points: Tensor, orders: Sequence[int]) -> Tensor:
    """ℓᵢ(x), of shape (..., m, n), for points (..., n, D). On one axis it is Σⱼ Tⱼ(2x − 1) C[j, i]."""
    factors = []
    for x, order in zip((2 * points - 1).unbind(-1), orders, strict=True):
        polynomials = [torch.ones_like(x), x]
        while len(polynomials) < order:
            polynomials.append(torch.addcmul(-polynomials[-2], x, polynomials[-1], value=2))
        values = to_coefficients(order, points.device).mT @ torch.stack(polynomials[:order]).flatten(1)
        factors.append(values.view(order, *x.shape).movedim(0, -2).contiguous())
    return reduce(lambda first, second: (first.unsqueeze(-2) * second.unsqueeze(-3)).flatten(-3, -2), factors)
