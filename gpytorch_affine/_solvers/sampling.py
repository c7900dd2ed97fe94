"""Variances from draws, for solvers to which each right-hand side is a solve of its own."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from .._support import memory, random
from .._support.progress import Progress
from .base import Solver


def draws_needed(tolerance: float) -> int:
    """The relative error of a standard deviation from n draws is 1 / √(2n); this n leaves a margin."""
    return math.ceil(0.65 / tolerance**2)


@torch.no_grad()
def mean_square(draw: Callable[[int], Tensor], count: int, size: int, device: torch.device) -> Tensor:
    """Variances from ``count`` zero-mean draws of about this size, which are the same in every run."""
    total = torch.zeros(())
    with Progress("Sampling variances") as bar, random.private_stream(device, seed=0):
        for some in memory.spans(count, max(8, min(256, memory.chunk_length(size // 2, device)))):
            total = total + draw(some.stop - some.start).square().sum(-1)
            bar.update(some.stop / count)
    return total / count


def sampled_inverse_diagonal(solver: Solver) -> Tensor:
    """diag S⁻¹ as the variances of draws from N(0, S⁻¹), unless a solve for each row is as cheap."""
    operator, count = solver.operator, draws_needed(solver.sampling_tolerance)
    if operator.shape[-1] <= count // 2:
        return Solver.inverse_diagonal(solver)
    return mean_square(solver.inverse_draws, count, operator.shape[-1], operator.device)
