"""Estimated times, in seconds on two CPU cores, from which the planner chooses, and what is done about long ones."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple

import torch

from .. import settings
from .parallel import assigned
from .progress import Progress

TYPICAL_VECTORS = 8  # In a product: between the one of a mean and the 32 of a likelihood.
_LONG = 10.0  # Work that is expected to take longer shows a bar.
_repeats = ContextVar("repeats", default=1)


class Rates(NamedTuple):
    """The seconds that a machine takes for each unit of work. They are fixed, so that plans repeat and ranks agree."""

    flop: float  # An operation of a large matrix product.
    entry: float  # An entry of a pass over memory.
    sparse: float  # An entry of a sparse matrix, for each of many vectors.
    lookup: float  # An entry that is gathered from a table.
    kernel: float  # A value of a radial kernel.
    fft: float  # A value that is transformed, multiplied and transformed back.
    call: float  # A call of torch, with the Python around it.


_CPU = Rates(flop=1 / 6e10, entry=1e-9, sparse=4e-10, lookup=5e-9, kernel=2.5e-9, fft=7e-9, call=1e-5)
_ACCELERATOR = Rates(flop=2e-13, entry=2e-11, sparse=1e-11, lookup=6e-11, kernel=1e-10, fft=1e-10, call=2e-5)


def rates_on(device: torch.device) -> Rates:
    return _CPU if device.type == "cpu" else _ACCELERATOR


class Cost(NamedTuple):
    """What it takes to use a covariance L C Rᵀ.

    Attributes:
        dense: Forming all of it.
        setup: One product with it, however few the vectors.
        product: Each vector of a product.
    """

    dense: float
    setup: float
    product: float

    def plus(self, other: Cost) -> Cost:
        return Cost(self.dense + other.dense, self.setup + other.setup, self.product + other.product)

    def of_products(self, products: float, vectors: float) -> float:
        return products * (self.setup + vectors * self.product)

    @property
    def is_evaluated_whole(self) -> bool:
        """Whether one product computes every entry, as tiles do, so that forming the matrix costs little more."""
        return self.dense <= 3 * self.setup


class TimeLimitError(ValueError):
    """Work is expected to take longer than ``settings.time_limit``."""


def require_time(seconds: float, what: str, advice: str) -> None:
    """Refuse work that is expected to pass the time limit, counting each time that it will be ``repeated``."""
    if (total := seconds * _repeats.get()) > settings.time_limit.value():
        times = f", about {_repeats.get()} times in this fit," if _repeats.get() > 1 else ""
        raise TimeLimitError(
            f"{what}{times} is expected to take {_duration(total)}, but the time limit is "
            f"{_duration(settings.time_limit.value())}. {advice}, or raise the limit with "
            "`with gpytorch_affine.settings.time_limit(seconds)`."
        )


def _duration(seconds: float) -> str:
    unit, name = (86_400, "days") if seconds > 172_800 else (3600, "hours") if seconds > 3600 else (1, "seconds")
    return f"{seconds / unit:,.{0 if seconds > 100 * unit else 1}f} {name}"


@contextmanager
def repeated(times: int) -> Iterator[None]:
    """Within this, ``require_time`` counts each piece of work so many times, as for the steps of a fit."""
    with assigned(_repeats, times):
        yield


@contextmanager
def shown(seconds: float, title: str) -> Iterator[Callable[[float], None]]:
    """A bar, if work of these seconds is long. It gives a function to call with each share of the work that is done."""
    if seconds <= _LONG:
        yield lambda share: None
    else:
        with Progress(title, expected=seconds) as bar:
            yield bar.advance
