"""Matérn kernels of any half-integer order, and their derivatives in the squared distance."""

from __future__ import annotations

import math
from typing import Any

import torch
from gpytorch.kernels import MaternKernel
from torch import Tensor

_NEAREST = 1e-20  # Distances are at least this, so that their negative powers stay finite.


class AnyOrderMatern(MaternKernel):
    """GPyTorch's Matérn, whose ``nu`` may also be set to 7/2, 9/2 and so on."""

    def forward(self, x1: Tensor, x2: Tensor, diag: bool = False, **params: Any) -> Tensor:
        if self.nu <= 2.5:
            return super().forward(x1, x2, diag=diag, **params)
        return matern_forward(self, x1, x2, diag, **params)


def matern_forward(kernel: MaternKernel, x1: Tensor, x2: Tensor, diag: bool = False, **params: Any) -> Tensor:
    """A ``forward`` with no square root in its graph, which autograd can differentiate at zero distance too."""
    centre = x1.detach().mean(-2, keepdim=True)
    first, second = (x1 - centre) / kernel.lengthscale, (x2 - centre) / kernel.lengthscale
    return matern_profile(kernel.covar_dist(first, second, diag=diag, square_dist=True, **params), kernel.nu)


def matern_profile(squares: Tensor, nu: float, times: int = 0) -> Tensor:
    """The Matérn as a function of q = |(x − y) / ℓ|², differentiated n ``times``.

    That is (−ν)ⁿ exp(−r) θₚ₋ₙ(r) / θₚ(0), with r = √(2ν q), p = ν − 1/2 and θ the ``bessel_polynomial``.
    """
    return _Profile.apply(squares, nu, times)


def bessel_polynomial(degree: int, r: Tensor) -> Tensor:
    """The reverse one, θₙ(r) = Σₖ (n + k)! / ((n − k)! k! 2ᵏ) rⁿ⁻ᵏ, continued by θ₋ₙ₋₁(r) = θₙ(r) / r²ⁿ⁺¹."""
    if degree < 0:
        return bessel_polynomial(-degree - 1, r) * r ** (2 * degree + 1)
    total = torch.ones_like(r)
    for k in range(1, degree + 1):
        total = total.mul_(r).add_(math.perm(degree + k, 2 * k) / math.factorial(k) / 2**k)
    return total


def bessel_at_zero(degree: int) -> int:
    """θₙ(0) = (2n − 1)!!."""
    return math.prod(range(1, 2 * degree, 2))


class _Profile(torch.autograd.Function):
    """Autograd's own derivatives through the square root would cancel catastrophically at short distances."""

    @staticmethod
    def forward(ctx: Any, squares: Tensor, nu: float, times: int) -> Tensor:
        ctx.save_for_backward(squares)
        ctx.next, degree = (nu, times + 1), int(nu)
        r = (2 * nu * squares).sqrt_().clamp_min_(_NEAREST)
        return bessel_polynomial(degree - times, r).mul_(r.neg().exp_()).mul_((-nu) ** times / bessel_at_zero(degree))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        (squares,) = ctx.saved_tensors
        return grad * matern_profile(squares, *ctx.next), None, None
