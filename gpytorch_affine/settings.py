"""Settings, used as context managers like GPyTorch's. None is needed for a right answer.

>>> with memory_limit(2**30):
...     memory_limit.value()
1073741824
>>> from gpytorch_affine import ExactAffineGP
>>> with covariance_route("tiles"), solver_route("cg"), cg_tolerance(1e-6), sampling_tolerance(0.05):
...     ExactAffineGP([0.0, 1.0], [3.0, 5.0]).routes()
Routes(covariance=('tiles',), solver='cg')
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from numbers import Real
from typing import Any, Generic, TypeVar

__all__ = [
    "cg_tolerance",
    "covariance_route",
    "memory_limit",
    "sampling_tolerance",
    "solver_route",
    "summation_tolerance",
    "time_limit",
]

T = TypeVar("T")


class _Setting(Generic[T]):
    """A positive number, or "auto" and the names of what the planner lists."""

    def __init__(self, name: str, default: T) -> None:
        self._name = name
        self._listed: Sequence[Any] = ()
        self._value = ContextVar(name, default=default)
        self.value: Callable[[], T] = self._value.get

    def is_set(self) -> bool:
        return self._value.get(None) is not None

    def choose_among(self, listed: Sequence[Any]) -> None:
        """For the planner, which lists its routes or solvers."""
        self._listed = listed

    @contextmanager
    def __call__(self, value: T) -> Iterator[None]:
        choices = list(dict.fromkeys(["auto", *(each.name for each in self._listed)]))
        if not (value in choices if self._listed else isinstance(value, Real) and float(value) > 0):
            expected = f"one of {', '.join(map(repr, choices))}" if self._listed else "a positive number"
            raise ValueError(f"settings.{self._name} got {value!r}; pass {expected}.")
        token = self._value.set(value)
        try:
            yield
        finally:
            self._value.reset(token)


memory_limit: _Setting[float] = _Setting("memory_limit", 8 * 2**30)
"""Bytes that the dense arrays of one piece of work may take. Larger work is refused before it allocates.

Unless it is set, it is 8 GiB on the CPU, and a third of the memory of any other device.
"""

time_limit: _Setting[float] = _Setting("time_limit", 3600.0)
"""Seconds that one piece of work, or a ``fit``, may be expected to take on two cores. More is refused at once."""

covariance_route = _Setting("covariance_route", "auto")
"""How A K Bᵀ is formed."""

solver_route = _Setting("solver_route", "auto")
"""How S = A K Aᵀ + Σ is solved."""

cg_tolerance = _Setting("cg_tolerance", 1e-8)
"""The relative residual at which conjugate gradients stop."""

sampling_tolerance = _Setting("sampling_tolerance", 0.02)
"""The root-mean-square relative error of standard deviations that are estimated from draws."""

summation_tolerance = _Setting("summation_tolerance", 1e-3)
"""The error that fast summation may make: of means in posterior standard deviations, and of variances in themselves.

A log likelihood may be off by ten times this, or by a thousandth of this times itself.
"""


_VARIABLES = [globals()[name]._value for name in __all__]


def snapshot() -> tuple[object, ...]:
    """The current value of every setting."""
    return tuple(map(ContextVar.get, _VARIABLES))
