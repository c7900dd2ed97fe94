"""RBF and Matérn kernels by tiles, with the value and its derivatives from one exponential."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..._kernels.anisotropic import AnisotropicKernel
from ..._kernels.matern import bessel_at_zero, bessel_polynomial, matern_profile
from ..._matrices.base import BatchChange
from ..._support.autograd import first_order
from ..._support.second_order import twice_differentiable
from ..base import Block
from . import loop
from .distances import TINY, measure_between, squared_distances, weighted_differences
from .kernel_matrix import KernelEvaluator, TiledRoute

_LN2 = math.log(2)

# Up to this many lengthscales, reducing one derivative for each costs less than a second pass over the tiles.
_TABLE_LIMIT = 3


class RadialRoute(TiledRoute):
    name, requires, effort = "radial", frozenset({"radial"}), 1.0

    def evaluator(self, block: Block) -> tuple[KernelEvaluator, Sequence[Tensor]]:
        assert block.leaf.smoothness is not None
        if isinstance(kernel := block.leaf.kernel, AnisotropicKernel):
            matrix = kernel.stretch(block.left.points.shape[-1]).mT / kernel.base_kernel.lengthscale
            return StretchedRadial(block.leaf.smoothness, matrix.shape[:-2]), [matrix]
        lengthscale = kernel.lengthscale
        return Radial(block.leaf.smoothness, lengthscale.shape[:-2]), [lengthscale]


class Radial(KernelEvaluator):
    """k as a function of q, the squared distance between scaled points. Its one tensor is the lengthscale.

    Points are scaled so that the exponential is a power of two, which is the cheaper one: 2^−q for the RBF, and
    2^−√q = exp(−r) for a Matérn, with r = √(2ν) distance / lengthscale.
    """

    route = RadialRoute()

    def __init__(self, nu: float, batch_shape: torch.Size) -> None:
        self.nu = nu
        self.batch_shape = batch_shape
        self._unit = math.sqrt(0.5 / _LN2) if nu == math.inf else math.sqrt(2 * nu) / _LN2

    def prepare(self, first: Tensor, second: Tensor, *tensors: Tensor) -> tuple[Tensor, ...]:
        centre, scale = first.detach().mean(-2, keepdim=True), tensors[0] / self._unit
        scaled = (first - centre) / scale
        return scaled, scaled if second is first else (second - centre) / scale

    def _profile(self, squares: Tensor, first: Tensor, second: Tensor, slope: bool) -> tuple[Tensor, Tensor]:
        """k, and −2 dk/dq divided by ``_slope_factor``, computed in the two spare tensors from ±q."""
        if self.nu == math.inf:
            return torch.exp2(squares, out=first), first
        # −q / √q takes half the time of torch's square root.
        exponent = torch.addcmul(first.new_zeros(()), squares, torch.rsqrt(squares, out=second), value=-1, out=second)
        decay = torch.exp2(exponent, out=first)
        if self.nu == 0.5:
            return decay, torch.div(decay, exponent, out=exponent) if slope else exponent
        if self.nu > 2.5:
            degree, r = int(self.nu), exponent.mul_(-_LN2)
            value = bessel_polynomial(degree, r).mul_(decay).div_(bessel_at_zero(degree))
            return value, bessel_polynomial(degree - 1, r).mul_(decay) if slope else decay
        linear = torch.addcmul(decay, exponent, decay, value=-_LN2, out=exponent)
        if self.nu == 1.5:
            return linear, decay
        return torch.addcmul(linear, squares, decay, value=_LN2**2 / 3, out=decay), linear

    @property
    def _slope_factor(self) -> float:
        return {0.5: -_LN2, math.inf: 2 * _LN2}.get(self.nu) or _LN2**2 / bessel_at_zero(int(self.nu))

    @property
    def _sign(self) -> int:
        """The RBF wants −q, and negating would take one more pass over each tile."""
        return -1 if self.nu == math.inf else 1

    def _evaluator(
        self, first: Tensor, second: Tensor, slope: bool, by_dimension: bool = False
    ) -> Callable[[slice, slice], tuple[Tensor, Tensor, list[Tensor]]]:
        """A function from a tile to its value, its slope and ±q.

        With ``by_dimension``, ±q comes as its running sums over the coordinates.
        """
        batch_shape, dimension = self.like(first, second).shape, first.shape[-1]
        first, second = (points.detach().expand(*batch_shape, -1, -1) for points in (first, second))
        measure = measure_between(first, second, self._sign, has_cusp=self.nu == 0.5, by_dimension=by_dimension)

        def evaluate(rows: slice, columns: slice) -> tuple[Tensor, Tensor, list[Tensor]]:
            shape = (*batch_shape, rows.stop - rows.start, columns.stop - columns.start)
            spare, other, *squares = (first.new_empty(shape) for _ in range(2 + (dimension if by_dimension else 1)))
            measure(rows, columns, squares, spare)
            return *self._profile(squares[-1], spare, other, slope), squares

        return evaluate

    def tiles(self, first: Tensor, second: Tensor, *tensors: Tensor) -> loop.Tiles:
        evaluate = self._evaluator(first, second, slope=False)
        return lambda rows, columns: evaluate(rows, columns)[:1]

    def gradients(self, *arguments: Tensor) -> Callable[[slice, slice, Tensor], Sequence[Tensor | None]]:
        first, second = arguments
        evaluate = self._evaluator(first, second, slope=True)

        def gradients(rows: slice, columns: slice, tile_grad: Tensor) -> Sequence[Tensor | None]:
            _, slope, (squares,) = evaluate(rows, columns)
            return self._pull(first[..., rows, :], second[..., columns, :], slope.mul_(tile_grad), squares)

        return gradients

    def _pull(self, first: Tensor, second: Tensor, weights: Tensor, squares: Tensor) -> tuple[Tensor, Tensor]:
        """The gradients to the points, Σⱼ wᵢⱼ (vⱼ − uᵢ) and its mirror, for w the slope times the tile's gradient."""
        if self.nu == 0.5:  # The cusp at zero distance has no slope.
            weights.masked_fill_(squares <= TINY, 0)
        first_grad, second_grad = weighted_differences(first, second, weights)
        return first_grad.mul_(self._slope_factor), second_grad.mul_(self._slope_factor)

    def _plain_block(self, first: Tensor, second: Tensor, lengthscale: Tensor) -> Tensor:
        centre = first.detach().mean(-2, keepdim=True)
        squares = squared_distances((first - centre) / lengthscale, (second - centre) / lengthscale)
        if self.nu == 0.5:  # The cusp at zero distance has no slope.
            squares = squares.where(squares > 0, 0.0)
        return torch.exp(-squares / 2) if self.nu == math.inf else matern_profile(squares, self.nu)

    @twice_differentiable(_plain_block)
    def block(self, first: Tensor, second: Tensor, *tensors: Tensor) -> Tensor:
        (lengthscale,) = tensors
        if torch.is_grad_enabled() and (first.requires_grad or second.requires_grad or lengthscale.requires_grad):
            return _Block.apply(self, first, second, lengthscale)
        first, second = self.prepare(first, second, lengthscale)
        return self.whole(first, second, slope=False)[0]

    def whole(
        self, first: Tensor, second: Tensor, slope: bool, by_dimension: bool = False
    ) -> tuple[Tensor, Tensor, list[Tensor]]:
        """What ``_evaluator`` gives for one tile of everything. ±q is valid only with ``slope``."""
        return self._evaluator(first, second, slope, by_dimension)(
            slice(0, first.shape[-2]), slice(0, second.shape[-2])
        )

    def sandwich(self, left: loop.TiledMatrix, right: loop.TiledMatrix, symmetric: bool, *arguments: Tensor) -> Tensor:
        result = in_one_pass([(self, arguments[0], arguments[2])], left) if symmetric else None
        return super().sandwich(left, right, symmetric, *arguments) if result is None else result

    def diagonal(self, points: Tensor, *tensors: Tensor) -> Tensor:
        return points.new_ones(points.shape[:-1])

    def rebatch(self, change: BatchChange, *tensors: Tensor) -> tuple[KernelEvaluator, Sequence[Tensor]]:
        lengthscale = change(tensors[0], 2)
        return type(self)(self.nu, lengthscale.shape[:-2]), [lengthscale]


class StretchedRadial(Radial):
    """k as a function of |(x − y)ᵀ B|. Its one tensor is the (..., D, D) matrix B, in place of 1 / lengthscale."""

    def prepare(self, first: Tensor, second: Tensor, *tensors: Tensor) -> tuple[Tensor, ...]:
        return _mapped(first, second, self._unit * tensors[0])

    def block(self, first: Tensor, second: Tensor, *tensors: Tensor) -> Tensor:
        return Radial(self.nu, self.batch_shape).block(*_mapped(first, second, tensors[0]), first.new_ones(1, 1))

    def sandwich(self, left: loop.TiledMatrix, right: loop.TiledMatrix, symmetric: bool, *arguments: Tensor) -> Tensor:
        points, _, matrix = arguments
        result = None
        if symmetric and points.shape[-1] == 2 and not points.requires_grad:
            result = in_one_pass([(Radial(self.nu, self.batch_shape), *_on_three_axes(points, matrix))], left)
        return KernelEvaluator.sandwich(self, left, right, symmetric, *arguments) if result is None else result


def _mapped(first: Tensor, second: Tensor, matrix: Tensor) -> tuple[Tensor, Tensor]:
    centre = first.detach().mean(-2, keepdim=True)
    mapped = (first - centre) @ matrix
    return mapped, mapped if second is first else (second - centre) @ matrix


def _on_three_axes(points: Tensor, matrix: Tensor) -> tuple[Tensor, Tensor]:
    """Three fixed coordinates for points in 2-D, and lengthscales that give the distances |xᵀB| and B's gradient.

    With u = xᵀB₀ at the present B₀, and unit vectors eₖ 60° apart, a quadratic form u G uᵀ is Σ wₖ (u · eₖ)², where
    wₖ = (4 eₖᵀ G eₖ − tr G) / 3. Here G = B₀⁻¹ B Bᵀ B₀⁻ᵀ, which is the identity but for its gradient.
    """
    turns = torch.arange(3, dtype=matrix.dtype, device=matrix.device) * (math.pi / 3)
    axes, root = torch.stack([turns.cos(), turns.sin()]), torch.linalg.solve_ex(matrix.detach(), matrix).result
    weights = (4 * (root.mT @ axes).square().sum(-2, keepdim=True) - root.square().sum((-2, -1), keepdim=True)) / 3
    return _mapped(points, points, matrix.detach() @ axes)[0], weights.rsqrt()


def in_one_pass(factors: list[tuple[Radial, Tensor, Tensor]], side: loop.TiledMatrix) -> Tensor | None:
    """A K Aᵀ for a product of radial kernels, each with its points and lengthscale, with the derivatives reduced too.

    None where that would not pay, or where anything but the lengthscales needs gradients.
    """
    counts = [lengthscale.shape[-1] for _, _, lengthscale in factors]
    others = [side.values, *(points for _, points, _ in factors)]
    learned = torch.is_grad_enabled() and any(lengthscale.requires_grad for _, _, lengthscale in factors)
    # Each table costs one more reduction by A, which is most of the work if A is dense.
    pays = 2 * side.rows <= side.columns and max(counts) <= (_TABLE_LIMIT if side.work <= 32 * side.columns else 1)
    if not learned or not pays or any(each is not None and each.requires_grad for each in others):
        return None

    with torch.no_grad():
        scaled = [formula.prepare(points, points, lengthscale)[0] for formula, points, lengthscale in factors]
        evaluators = [
            formula._evaluator(u, u, slope=True, by_dimension=count > 1)
            for (formula, _, _), u, count in zip(factors, scaled, counts, strict=True)
        ]

        def tiles(rows: slice, columns: slice) -> list[Tensor]:
            product: list[Tensor] = []
            for evaluate in evaluators:
                value, slope, squares = evaluate(rows, columns)
                own = [value, *(running.mul_(slope) for running in squares)]
                if product:  # The product rule.
                    product += [derivative.mul_(product[0]) for derivative in own[1:]]
                    for earlier in product[: len(product) - len(squares)]:
                        earlier.mul_(value)
                product = product or own
            return product

        sweep = loop.TileLoop(side, side, factors[0][0].like(scaled[0], scaled[0]), symmetric=True)
        result, *tables = sweep.sandwich(tiles, 1 + sum(counts))

    # dk/d(log lengthscale) is the slope times that coordinate's share of q; the tables hold running sums.
    logs = [formula._sign * formula._slope_factor * lengthscale.log() for formula, _, lengthscale in factors]
    steps = torch.cat([each - torch.nn.functional.pad(each[..., 1:], (0, 1)) for each in logs], -1)
    for table, step in zip(tables, steps.unsqueeze(-1).unbind(-2), strict=True):
        result = torch.addcmul(result, table, step - step.detach())
    return result


class _Block(torch.autograd.Function):
    """K whole. A few lengthscales' gradients are dot products; any others come from those to the scaled points."""

    @staticmethod
    def forward(ctx: Any, formula: Radial, first: Tensor, second: Tensor, lengthscale: Tensor) -> Tensor:
        scaled = formula.prepare(first, second, lengthscale)
        is_few = lengthscale.numel() == lengthscale.shape[-1] <= _TABLE_LIMIT
        ctx.formula, ctx.by_products = formula, is_few and not any(ctx.needs_input_grad[1:3])
        by_dimension = ctx.by_products and lengthscale.numel() > 1
        value, slope, squares = formula.whole(scaled[0], scaled[1], slope=True, by_dimension=by_dimension)
        ctx.save_for_backward(*scaled, lengthscale, slope, *squares)
        return value

    @staticmethod
    @first_order
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        first, second, lengthscale, slope, *squares = ctx.saved_tensors
        formula, weights = ctx.formula, slope * grad
        _, needs_first, needs_second, needs_lengthscale = ctx.needs_input_grad
        if ctx.by_products:  # The squares are running sums over the coordinates.
            totals = torch.stack([weights.flatten() @ running.flatten() for running in squares])
            shares = totals.diff(prepend=totals.new_zeros(1))
            return None, None, None, formula._sign * formula._slope_factor * shares / lengthscale
        first_grad, second_grad = formula._pull(first, second, weights, squares[0])
        moments = (first * first_grad).sum(-2, keepdim=True) + (second * second_grad).sum(-2, keepdim=True)
        return (
            None,
            first_grad * (formula._unit / lengthscale) if needs_first else None,
            second_grad * (formula._unit / lengthscale) if needs_second else None,
            moments.div_(lengthscale).neg_() if needs_lengthscale else None,
        )
