"""What a few of a kernel's values say about how to interpolate it."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ..._matrices.base import generic_vector
from ..._support import memory
from ..._support.random import spread_over
from . import chebyshev
from .tree import Frame, Orders, bounds

# Takes points (n, D) and (m, D), and returns K between them.
Block = Callable[[Tensor, Tensor], Tensor]

_STEPS_PER_OCTAVE, _OCTAVES = 4, 24
_SMALL_CHANGE, _ROUNDING = 0.05, 1e-12
_LINE_NODES, _FEWEST_NODES = 24, 2
_NEGLIGIBLE, _NOISE = 1e-16, 3e-15  # Shares of the variance: of the kernel itself, and of its coefficients.
_DECAY = 1e-3
_LAGS, _LAG_OCTAVES = 2, 13
_SAME_VALUES, _SAME_GRADIENTS = 1e-13, 1e-9


def lengths_in_octaves(block: Block, variances: Callable[[Tensor], Tensor], first: Tensor, second: Tensor) -> Tensor:
    """How many times shorter the points' extent is on each axis than on the longest, in lengthscales, as a log₂.

    It is the shift between the axes' variograms γ(h) = k(x, x) + k(y, y) − 2 k(x, y), for y = x + h along the axis.
    """
    (low, high), centres = bounds(first, second), second[spread_over(len(second), 3, second.device)]
    octaves = torch.arange(_STEPS_PER_OCTAVE * _OCTAVES, 0, -1, device=low.device).double() / _STEPS_PER_OCTAVE
    inwards = torch.diag_embed(torch.where(2 * centres < low + high, high - low, low - high) / 2)
    ends = centres[:, None, None] + inwards.unsqueeze(-2) * (2**-octaves).unsqueeze(-1)  # (centres, axes, steps, D)
    crossed = block(centres, ends.flatten(0, -2)).view(len(centres), *ends.shape[:-1]).diagonal().movedim(-1, 0)
    sums = variances(centres)[:, None, None] + variances(ends.flatten(0, -2)).view(ends.shape[:-1])
    variograms = (sums - 2 * crossed).mean(0).nan_to_num().cummax(-1).values

    small = _SMALL_CHANGE * variograms.max()
    longest = variograms[(variograms >= small).sum(-1).argmax().view(1)]
    levels = variograms[:, -1:].minimum(small).maximum(_ROUNDING * sums.nan_to_num().max())
    return ((longest >= levels).sum(-1) - (variograms >= levels).sum(-1)).clamp_min(0) / _STEPS_PER_OCTAVE


def is_stationary(block: Callable[..., Tensor], tensors: Sequence[Tensor], points: Tensor) -> bool:
    """Whether k(x, x + h) and its gradient are the same for every point x as for the middle of them all.

    Each point has lags h of its own, of lengths that go round the octaves. ``block`` takes batches, then ``tensors``.
    """
    (low, high), wanted = bounds(points), [each for each in tensors if each.requires_grad]
    middle = (low + high) / 2
    for some in memory.spans(len(points), memory.chunk_length(16 * _LAGS, points.device)):
        starts = points[some].unsqueeze(-2)
        mixed = generic_vector(starts.numel() * _LAGS, points).view(len(starts), _LAGS, -1).abs()
        octaves = torch.arange(len(starts) * _LAGS, device=points.device).view(-1, _LAGS, 1) % _LAG_OCTAVES
        lags = torch.where(starts < middle, high - low, low - high) * mixed / 2 ** (1 + octaves)
        here, there = (block(each, each + lags, *tensors) for each in (starts, middle.expand_as(starts)))
        if not (here - there).abs().max() <= _SAME_VALUES * there.abs().max():
            return False
        if here.requires_grad:
            weights = mixed[..., 0].unsqueeze(-2).expand_as(here)
            grads = (torch.autograd.grad(each, wanted, weights, True, materialize_grads=True) for each in (here, there))
            if not all(torch.allclose(one, other, _SAME_GRADIENTS, 0) for one, other in zip(*grads, strict=True)):
                return False
    return True


def unexplained_share(block: Block, centre: Tensor, step: Tensor) -> float:
    """The share of the variance at a point that is left once f is known one and two ``step`` to either side."""
    points = centre + step * torch.arange(-2, 3, device=step.device).roll(2).unsqueeze(-1)
    covariance = block(points, points)
    factor, failed = torch.linalg.cholesky_ex(covariance)
    return float(torch.where(failed > 0, 0.0, factor[-1, -1].square() / covariance[-1, -1]).nan_to_num())


def tails(block: Block, frame: Frame, levels: range, offsets: Tensor) -> list[list[list[float]]]:
    """For each level and axis, the largest Chebyshev coefficient of x ↦ k(x, y) of each degree or more.

    x runs along lines through the boxes that hold these ``offsets``. y lies in boxes that are just far enough away.
    ``block`` takes offsets from the origin.
    """
    dimension, device = frame.dimension, offsets.device
    marks, line = torch.linspace(0, 1, 3, dtype=torch.float64, device=device), chebyshev.nodes((_LINE_NODES,), device)
    lines = torch.stack(
        [
            chebyshev.product_of([*[marks] * (dimension - 1), line.squeeze(-1)]).roll(axis + 1, -1)
            for axis in range(dimension)
        ]
    )
    corners, transform = chebyshev.product_of([marks] * dimension), chebyshev.to_coefficients(_LINE_NODES, device)
    directions = torch.arange(len(offsets), device=device).unsqueeze(-1) % dimension == torch.arange(
        dimension, device=device
    )
    results = []
    for level in levels:
        boxes, counts, widths = frame.place(offsets, level), frame.counts[level], frame.widths[level]
        along = torch.where(counts >= 4, directions, False)
        along |= ~along.any(-1, keepdim=True) & (counts == counts.max())
        partners = boxes + along * torch.where(boxes + 2 < counts, 2, -2)
        is_apart = (boxes.unsqueeze(-2) - partners).abs().amax(-1) > 1
        first, second = (boxes[:, None, None] + lines) * widths, (partners.unsqueeze(-2) + corners) * widths
        values = block(first.flatten(0, -2), second.flatten(0, -2))
        coefficients = (transform @ values.view(-1, _LINE_NODES, values.shape[-1])).abs()
        coefficients = coefficients.view(len(boxes), dimension, -1, _LINE_NODES, len(boxes), len(corners)).amax((2, 5))
        results.append(torch.where(is_apart[:, None, None], coefficients, 0.0).amax((0, -1)))
    if not results:
        return []
    return torch.stack(results).nan_to_num(torch.inf).flip(-1).cummax(-1).values.flip(-1).tolist()


def orders_for(levels: range, tails: list[list[list[float]]], accuracy: float, variance: float) -> Orders | None:
    """The fewest nodes that leave out no coefficient above ``accuracy`` × ``variance``.

    None unless the coefficients go on to fall far below that, as those of a smooth kernel do. Across a kink they fall
    slowly, and the gradient would be far less accurate than the values. The coarsest levels are left out for as long as
    the kernel is below rounding error on them.
    """
    orders: Orders = {}
    for level, axes in zip(levels, tails, strict=True):
        if orders or max(tail[0] for tail in axes) > _NEGLIGIBLE * variance:
            orders[level] = tuple(
                max(_FEWEST_NODES, sum(c > max(accuracy, _NOISE) * variance for c in tail)) for tail in axes
            )
    last = max((tail[-2] for axes in tails for tail in axes), default=0.0)
    return orders if last <= max(_DECAY * accuracy, _NOISE) * variance else None
