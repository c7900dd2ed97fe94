"""Random numbers: torch's own for the draws that users ask for, and a private stream for estimates."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Generator, Tensor

from .parallel import assigned

_generator: ContextVar[Generator | None] = ContextVar("generator", default=None)


def normal(shape: Sequence[int], like: Any) -> Tensor:
    """Standard normal values with the dtype and device of ``like``."""
    return torch.randn(tuple(shape), generator=_generator.get(), dtype=like.dtype, device=like.device)


def spread_over(length: int, count: int, device: torch.device) -> Tensor:
    """A fixed sample of positions below ``length``, by the golden ratio, so that no period in the data bunches them."""
    steps = torch.arange(1, count + 1, dtype=torch.float64, device=device)
    return (steps * (5**0.5 - 1) / 2).frac().mul(length).long()


@contextmanager
def private_stream(device: torch.device, seed: int) -> Iterator[None]:
    """Within this, ``normal`` repeats from run to run, and torch's global generator is neither read nor changed."""
    with assigned(_generator, Generator(device).manual_seed(seed)):
        yield
