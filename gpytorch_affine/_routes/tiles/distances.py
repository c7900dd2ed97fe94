"""Squared distances q = |u − v|² that keep their digits far from the origin, and between distant clusters."""

from __future__ import annotations

from collections.abc import Callable
from functools import reduce
from typing import Any

import torch
from torch import Tensor

from ..._support import memory
from ..._support.autograd import first_order
from ..._support.second_order import twice_differentiable

TINY = 1e-280  # Added to squared distances, so that their inverse root is finite.

# |u|² + |v|² − 2 u·v is one matrix product, but its rounding error grows with |u|².
_EXPANSION_LIMIT = 1e3
_EXPANSION_SETUP = 2**16  # Preparing it takes as long as this many differences.

# Takes a tile's rows and columns, the tensors to write ±q into, and a spare one.
Measure = Callable[[slice, slice, list[Tensor], Tensor], None]


def squared_distances(first: Tensor, second: Tensor) -> Tensor:
    """q between all pairs, in plain steps that autograd can differentiate any number of times."""
    pairs = zip(first.unbind(-1), second.unbind(-1), strict=True)
    return reduce(torch.add, ((u.unsqueeze(-1) - v.unsqueeze(-2)).square() for u, v in pairs))


def measure_between(first: Tensor, second: Tensor, sign: int, *, has_cusp: bool, by_dimension: bool = False) -> Measure:
    """A function that writes tiles of ``sign`` × q, or with ``by_dimension`` of its running sums over coordinates.

    ``has_cusp`` says that the kernel needs q = 0 exactly between equal points.
    """
    passes = (first.shape[-1] - (4 if has_cusp else 1)) * first[..., 0].numel() * second.shape[-2]
    is_large = passes > _EXPANSION_SETUP and first.shape[-2] * second.shape[-2] * first.shape[-1] > _EXPANSION_SETUP
    if not by_dimension and is_large and _is_near_origin(first, second):
        return _by_expansion(first, second, sign, has_cusp)
    return _by_differences(first, second, sign)


def weighted_differences(first: Tensor, second: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    """Σⱼ wᵢⱼ (vⱼ − uᵢ) for each first point uᵢ, and Σᵢ wᵢⱼ (uᵢ − vⱼ) for each second point vⱼ."""
    return (
        torch.addcmul(weights @ second, first, weights.sum(-1, keepdim=True), value=-1),
        torch.addcmul((first.mT @ weights).mT, second, weights.sum(-2).unsqueeze(-1), value=-1),
    )


def _by_differences(first: Tensor, second: Tensor, sign: int) -> Measure:
    tiny = first.new_full((), TINY)
    us, vs = first.movedim(-1, 0).unsqueeze(-1).contiguous(), second.movedim(-1, 0).unsqueeze(-2).contiguous()

    def measure(rows: slice, columns: slice, squares: list[Tensor], spare: Tensor) -> None:
        total = tiny
        for index, (u, v) in enumerate(zip(us[..., rows, :], vs[..., columns], strict=True)):
            target = squares[min(index, len(squares) - 1)]
            difference = torch.sub(u, v, out=spare if target is total else target)
            total = torch.addcmul(total, difference, difference, value=sign, out=target)

    return measure


def _by_expansion(first: Tensor, second: Tensor, sign: int, has_cusp: bool) -> Measure:
    first_norms, second_norms = (points.square().sum(-1, keepdim=True) for points in (first, second))
    rounding = 8 * torch.finfo(first.dtype).eps * float(first_norms.max() + second_norms.max())
    if sign > 0 and not has_cusp:  # Keeps q positive, and moves a smooth kernel by no more than rounding does.
        first_norms = first_norms + (rounding + TINY)
    u = sign * torch.cat([-2 * first, first_norms, torch.ones_like(first_norms)], -1)
    v = torch.cat([second, torch.ones_like(second_norms), second_norms], -1).mT.contiguous()

    def measure(rows: slice, columns: slice, squares: list[Tensor], spare: Tensor) -> None:
        torch.matmul(u[..., rows, :], v[..., columns], out=squares[0])
        if has_cusp:
            torch.threshold_(squares[0], rounding, TINY)

    return measure


def _is_near_origin(*points: Tensor) -> bool:
    """Whether they are known to be. Asking makes the host wait for a GPU, which is not done for a tile or two."""
    if not points[0].is_cpu and max(each.shape[-2] for each in points) <= 2 * memory.tile_size(points[0].device):
        return False
    return all(float(each.square().sum(-1).max()) < _EXPANSION_LIMIT for each in points)


def covar_dist(
    x1: Tensor, x2: Tensor, diag: bool = False, last_dim_is_batch: bool = False, square_dist: bool = False, **_: Any
) -> Tensor:
    """``Kernel.covar_dist``, whose own version loses digits to the expansion and makes the host wait for a GPU."""
    if last_dim_is_batch:
        x1, x2 = x1.mT.unsqueeze(-1), x2.mT.unsqueeze(-1)
    squares = (x1 - x2).square().sum(-1) if diag else _squared_distances(x1, x2)
    return squares if square_dist else squares.clamp_min(TINY).sqrt()


@twice_differentiable(squared_distances)
def _squared_distances(first: Tensor, second: Tensor) -> Tensor:
    return _SquaredDistances.apply(first, second)


class _SquaredDistances(torch.autograd.Function):
    """q between all pairs. Equal points pass on no gradient, not even the infinite one of a square root."""

    @staticmethod
    def forward(ctx: Any, first: Tensor, second: Tensor) -> Tensor:
        batch_shape = torch.broadcast_shapes(first.shape[:-2], second.shape[:-2])
        centre = first[..., :1, :] if first.shape[-2] else 0
        first, second = ((points - centre).expand(*batch_shape, -1, -1) for points in (first, second))
        squares = first.new_empty(*first.shape[:-1], second.shape[-2])
        measure_between(first, second, 1, has_cusp=True)(slice(None), slice(None), [squares], torch.empty_like(squares))
        if any(ctx.needs_input_grad):
            ctx.save_for_backward(first, second, squares <= TINY)
        return squares

    @staticmethod
    @first_order
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, ...]:
        first, second, equal = ctx.saved_tensors
        return tuple(each.mul_(-2) for each in weighted_differences(first, second, grad.masked_fill(equal, 0)))
