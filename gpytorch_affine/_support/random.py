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


@contextmanager
def private_stream(device: torch.device, seed: int) -> Iterator[None]:
    """Within this, ``normal`` repeats from run to run, and torch's global generator is neither read nor changed."""
    with assigned(_generator, Generator(device).manual_seed(seed)):
        yield
