"""Partial derivatives of any order, of a function at many points at once."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator

import torch
from torch import Tensor

from .autograd import graph_of, leaves_of, no_inference_mode

# A multi-index α: how many times to differentiate along each coordinate. Empty is not at all.
Order = tuple[int, ...]


def normalised(order: Iterable[int]) -> Order:
    """These counts, or the empty order if all are 0."""
    order = tuple(order)
    return order if any(order) else ()


def leibniz(order: Order) -> Iterator[tuple[int, Order, Order]]:
    """The terms (c, γ, α − γ) of the product rule, ∂^α (f g) = Σ c ∂^γ f ∂^(α − γ) g."""
    for first in itertools.product(*(range(times + 1) for times in order)):
        rest = tuple(times - taken for times, taken in zip(order, first, strict=True))
        yield math.prod(map(math.comb, order, first)), normalised(first), normalised(rest)


def restricted(order: Order, dimensions: list[int]) -> Order | None:
    """The order in the coordinates x[dimensions], or None if it is along another and so gives zero."""
    if not order:
        return order
    chosen = [each % len(order) for each in dimensions]
    if any(order[each] and chosen.count(each) > 1 for each in chosen):
        raise ValueError(f"A kernel has active_dims={dimensions}; expected each coordinate once, to differentiate it.")
    kept = tuple(order[each] for each in chosen)
    return kept if sum(kept) == sum(order) else None


def differentiated(function: Callable[[Tensor], Tensor], points: Tensor, order: Order) -> Tensor:
    """∂^α of a function of (..., N, D) points, each of whose values depends on one point alone.

    All points move by one shift, and the derivative in that is the gradient of a gradient, so it has the values' shape.
    It has gradients only if the values would.
    """
    if not order:
        return function(points)
    is_tracked = torch.is_grad_enabled()
    with no_inference_mode(), torch.enable_grad():
        shift = torch.zeros(len(order), dtype=points.dtype, device=points.device, requires_grad=True)
        values = function(points + shift)
        sources = leaves_of(graph_of([values.grad_fn]))
        if not any(each is shift for each in sources):
            _check_flat(function, points, values)
        for axis, times in enumerate(order):
            for _ in range(times):
                weights = torch.zeros_like(values, requires_grad=True)
                values = _gradient(_gradient(values, shift, weights)[axis], weights)
    return values if is_tracked and any(each is not shift for each in sources) else values.detach()


def _gradient(output: Tensor, source: Tensor, weights: Tensor | None = None) -> Tensor:
    if not output.requires_grad:
        return torch.zeros_like(source)
    return torch.autograd.grad(output, source, weights, create_graph=True, materialize_grads=True)[0]


@torch.no_grad()
def _check_flat(function: Callable[[Tensor], Tensor], points: Tensor, values: Tensor) -> None:
    """Raise if a function in which autograd sees no slope has one. A step function has none."""
    changed = (function(points + 1e-6 * points.abs().clamp_min(1e-6)) - values).nan_to_num() != 0
    if changed.numel() and (changed.double().mean() > 0.25):
        raise ValueError(
            "A derivative is needed of a mean, trend, scale, shift or kernel that hides its inputs from autograd; "
            "expected torch operations on them. Remove any `.detach()`, `.item()`, `torch.no_grad()` or NumPy."
        )
