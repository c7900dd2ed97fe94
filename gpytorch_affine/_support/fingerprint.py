"""Tells whether modules have changed since a model was solved with them."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

_SETTINGS = (int, float, str, np.generic)
_BOOKKEEPING = frozenset(vars(nn.Module())) | {"prediction_strategy"}


class GrowingList(nn.ModuleList):
    """A list of maps to which one can be added without changing the prior of the others."""


class Fingerprint:
    """A copy of a module's values: its parts' classes, parameters and buffers, and some parts' attributes.

    ``has_settings`` says of a part whether its attributes are settings, as opposed to its latest results.
    """

    def __init__(self, module: nn.Module, has_settings: Callable[[nn.Module], bool]) -> None:
        self._has_settings = has_settings
        self._values = [each.detach().clone() if isinstance(each, Tensor) else each for each in self._read(module)]

    def matches(self, module: nn.Module) -> bool:
        values = list(self._read(module))
        return len(values) == len(self._values) and all(map(is_same, values, self._values))

    def _read(self, module: nn.Module) -> Iterator[Any]:
        parts = [module]
        for part in parts:
            yield type(part).__qualname__
            yield from (*part._parameters.values(), *part._buffers.values())
            if self._has_settings(part):
                for name in sorted(vars(part).keys() - _BOOKKEEPING):
                    yield from () if "cached" in name else _comparable(vars(part)[name])
            grows = isinstance(part, GrowingList)  # A map with no parts of its own cannot change.
            parts += [child for child in part._modules.values() if child is not None and (child._modules or not grows)]


def _comparable(value: Any) -> Iterator[Any]:
    if isinstance(value, (Tensor, *_SETTINGS)):
        yield value
    elif isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
        yield value.tobytes()
    elif isinstance(value, list | tuple):
        yield [each for each in value if isinstance(each, _SETTINGS)]
    elif callable(value) and not isinstance(value, nn.Module):
        yield getattr(value, "__func__", value)  # A copied model has the same method, bound to the copy.


def is_same(value: Any, before: Any) -> bool:
    """Whether two values are equal, and of one type. Tensors must share dtype and device too, and NaN equals NaN."""
    if not (isinstance(value, Tensor) and isinstance(before, Tensor)):
        return value is before or (type(value) is type(before) and bool(value == before))
    if (value.dtype, value.device, value.shape) != (before.dtype, before.device, before.shape):
        return False
    value, before = value.to_dense(), before.to_dense()
    return torch.equal(value, before) or torch.allclose(value, before, rtol=0, atol=0, equal_nan=True)
