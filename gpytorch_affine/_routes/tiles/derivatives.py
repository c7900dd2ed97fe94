"""Blocks of ∂^α_x ∂^β_y k(x, y): in closed form for kernels of one distance, and otherwise by autograd."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable
from functools import partial, reduce, singledispatch
from typing import Any

import torch
from gpytorch.kernels import AdditiveKernel, Kernel, MaternKernel, ProductKernel, RBFKernel, RQKernel, ScaleKernel
from linear_operator import to_dense
from torch import Tensor

from ..._kernels.matern import AnyOrderMatern, matern_forward, matern_profile
from ..._kernels.stock import STATIONARY
from ..._support.autograd import Promoting
from ..._support.derivatives import Order, differentiated, leibniz, restricted
from ..._support.modules import twin
from .evaluate import evaluate, run_forward

_MATERNS = (MaternKernel.forward, AnyOrderMatern.forward)
_OF_DISTANCE = (RBFKernel.forward, RQKernel.forward, *_MATERNS)
_COMBINERS = (ScaleKernel.forward, AdditiveKernel.forward, ProductKernel.forward)


def derivative_block(kernel: Kernel, x: Tensor, y: Tensor, alpha: Order, beta: Order, selected: bool = False) -> Tensor:
    """Cov(∂^α f(x), ∂^β f(y)), (..., N, M). ``selected`` says that the kernel's ``active_dims`` has been applied."""
    if not alpha and not beta:
        return evaluate(kernel, x, y, selected)
    if kernel.active_dims is not None and not selected:
        dimensions = kernel.active_dims.tolist()
        first, second = restricted(alpha, dimensions), restricted(beta, dimensions)
        if first is None or second is None:
            return x.new_zeros(x.shape[-2], y.shape[-2])
        x, y, alpha, beta = x[..., dimensions], y[..., dimensions], first, second
    return kernel_derivative(kernel, x, y, alpha, beta)


@singledispatch
def kernel_derivative(kernel: Kernel, x: Tensor, y: Tensor, alpha: Order, beta: Order) -> Tensor:
    """``derivative_block`` after ``active_dims``. Other modules register the kernels that they know."""
    forward = type(kernel).forward
    if forward is ScaleKernel.forward:
        return kernel.outputscale[..., None, None] * derivative_block(kernel.base_kernel, x, y, alpha, beta, True)
    if forward is AdditiveKernel.forward:
        return reduce(torch.add, (derivative_block(part, x, y, alpha, beta) for part in kernel.kernels))
    if forward is ProductKernel.forward:
        return _of_product(list(kernel.kernels), x, y, alpha, beta)
    return (_of_distance if forward in _OF_DISTANCE else by_autograd)(kernel, x, y, alpha, beta)


def is_in_closed_form(kernel: Kernel) -> bool:
    known = (*_OF_DISTANCE, *_COMBINERS)
    return all(type(part).forward in known for part in kernel.modules() if isinstance(part, Kernel))


def _of_product(factors: list[Kernel], x: Tensor, y: Tensor, alpha: Order, beta: Order) -> Tensor:
    """The product rule in each argument, without the terms that are along a coordinate which a factor does not read."""
    first, *others = factors
    if not others:
        return derivative_block(first, x, y, alpha, beta)
    total = x.new_zeros(x.shape[-2], y.shape[-2])
    for (count, *left), (other_count, *right) in itertools.product(leibniz(alpha), leibniz(beta)):
        if _read([first], left[0], right[0]) and _read(others, left[1], right[1]):
            own, rest = derivative_block(first, x, y, left[0], right[0]), _of_product(others, x, y, left[1], right[1])
            total = torch.addcmul(total, own, rest, value=count * other_count)
    return total


def _read(factors: list[Kernel], *orders: Order) -> bool:
    """Whether some factor reads each of the coordinates that these orders are along."""
    if any(factor.active_dims is None for factor in factors):
        return True
    dimensions = list({each for factor in factors for each in factor.active_dims.tolist()})
    return all(restricted(order, dimensions) is not None for order in orders)


def _of_distance(kernel: Kernel, x: Tensor, y: Tensor, alpha: Order, beta: Order) -> Tensor:
    """Faà di Bruno's formula for k = φ(q), where q = |u|² and u = (x − y) / ℓ. With γ = α + β,

    ∂^γ φ(q) = Σ_m φ⁽ⁿ⁾(q) Πᵢ γᵢ! (2uᵢ)^(γᵢ − 2mᵢ) / (mᵢ! (γᵢ − 2mᵢ)!), over 0 ≤ 2m ≤ γ and for n = |γ| − |m|.
    """
    if type(kernel).forward in _MATERNS:
        _check_order(kernel.nu, max(sum(alpha), sum(beta)))
    gamma = [left + right for left, right in itertools.zip_longest(alpha, beta, fillvalue=0)]
    lengths, centre = kernel.lengthscale, x.detach()[..., :1, :]
    firsts, seconds = (((points - centre) / lengths).movedim(-1, 0).contiguous() for points in (x, y))
    differences = [first.unsqueeze(-1) - second.unsqueeze(-2) for first, second in zip(firsts, seconds, strict=True)]
    squares = reduce(lambda total, u: torch.addcmul(total, u, u), differences[1:], differences[0].square())
    by_axis = lengths.expand(*lengths.shape[:-1], len(gamma)).split(1, -1)
    unit = reduce(torch.mul, (length**-times for length, times in zip(by_axis, gamma, strict=True)))

    polynomials: dict[int, Any] = {}  # The factor of each φ⁽ⁿ⁾.
    for pairs in itertools.product(*(range(times // 2 + 1) for times in gamma)):
        powers, n = [times - 2 * m for times, m in zip(gamma, pairs, strict=True)], sum(gamma) - sum(pairs)
        ways = math.prod(map(math.factorial, gamma)) / math.prod(map(math.factorial, (*pairs, *powers)))
        factors = [u if power == 1 else u**power for u, power in zip(differences, powers, strict=True) if power]
        term = reduce(torch.mul, factors, (-1) ** sum(beta) * ways * 2 ** sum(powers) * unit)
        polynomials[n] = polynomials[n] + term if n in polynomials else term
    if type(kernel).forward is RBFKernel.forward:  # Its φ⁽ⁿ⁾ = (−1/2)ⁿ φ share one exponential.
        (lowest, total), *rest = sorted(polynomials.items())
        for n, polynomial in rest:
            total = torch.add(total, polynomial, alpha=(-0.5) ** (n - lowest))
        polynomials = {lowest: total}
    return reduce(torch.add, (each * _profile(kernel, squares, n) for n, each in polynomials.items()))


def _profile(kernel: Kernel, squares: Tensor, n: int) -> Tensor:
    """φ⁽ⁿ⁾(q), for φ = exp(−q / 2), (1 + q / 2a)^−a, or a Matérn."""
    if type(kernel).forward is RBFKernel.forward:
        return (-0.5) ** n * torch.exp(-0.5 * squares)
    if type(kernel).forward is RQKernel.forward:
        a = kernel.alpha.unsqueeze(-1)
        return math.prod(-(a + j) / (2 * a) for j in range(n)) * torch.exp(-(a + n) * (squares / (2 * a)).log1p())
    return matern_profile(squares, kernel.nu, n)


def _check_order(nu: float, order: int) -> None:
    if order > nu:
        enough = f"MaternKernel(nu={order + 0.5}), " * (order <= 2)
        raise ValueError(
            f"Got a derivative of order {order} of a Matérn kernel with nu={nu}, which is too rough to have one; "
            f"expected nu above {order}. Use {enough}RBFKernel or RQKernel, in a ScaleKernel. If the default kernel is "
            "this rough, the data say that f is: ask for a mean slope over a step, as a difference of two maps."
        )


def by_autograd(kernel: Kernel, x: Tensor, y: Tensor, alpha: Order, beta: Order) -> Tensor:
    """``kernel_derivative`` from any kernel's own ``forward``."""
    if type(kernel) in STATIONARY:
        x, y = x - x.detach()[..., :1, :], y - x.detach()[..., :1, :]
    columns = y.shape[-2]
    if columns == x.shape[-2]:  # Given equal inputs, many kernels read only the first.
        y = torch.cat([y, y[..., :1, :]], -2)

    def values(first: Tensor, second: Tensor) -> Tensor:
        copy = twin(kernel, Tensor.clone)  # Autograd cannot use tensors that were made in inference mode.
        distances = _SmoothDistances()
        for part in copy.modules():
            if getattr(type(part), "covar_dist", None) is Kernel.covar_dist:
                part.covar_dist = distances.covar_dist
            if type(part).forward in _MATERNS:
                part.forward = partial(matern_forward, part)
        with distances:
            return to_dense(run_forward(copy, first, second))

    return differentiated(lambda first: differentiated(partial(values, first), y, beta), x, alpha)[..., :columns]


class _SmoothDistances(Promoting):
    """Distances with derivatives at zero where that can be: one-sided on a line, and exact once they are squared."""

    def __init__(self) -> None:
        super().__init__()
        self._squares: dict[Tensor, Tensor] = {}

    def covar_dist(
        self,
        x1: Tensor,
        x2: Tensor,
        diag: bool = False,
        last_dim_is_batch: bool = False,
        square_dist: bool = False,
        **_: Any,
    ) -> Tensor:
        if last_dim_is_batch:
            x1, x2 = x1.mT.unsqueeze(-1), x2.mT.unsqueeze(-1)
        differences = x1 - x2 if diag else x1.unsqueeze(-2) - x2.unsqueeze(-3)
        if differences.shape[-1] == 1 and not square_dist:
            return torch.where(differences < 0, -differences, differences).squeeze(-1)
        squares = differences.square().sum(-1)
        if square_dist:
            return squares
        self._squares[root := squares.clamp_min(1e-30).sqrt()] = squares
        return root

    def __torch_function__(self, func: Callable, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        if func is torch.cdist and (args[2] if len(args) > 2 else (kwargs or {}).get("p", 2)) == 2:
            return self.covar_dist(args[0], args[1])
        is_power = func.__name__ in ("pow", "__pow__") and len(args) == 2 and isinstance(args[1], int | float)
        if (func.__name__ == "square" or (is_power and args[1] == 2)) and args[0] in self._squares:
            return self._squares[args[0]]
        return super().__torch_function__(func, types, args, kwargs)
