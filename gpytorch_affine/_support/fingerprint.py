"""Tells whether a model has changed since it was solved."""

from collections.abc import Callable
from contextlib import suppress
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from .modules import PLAIN_TYPES

_COMPARED = (int, float, str, tuple, np.generic)


class GrowingList(nn.ModuleList):
    """Maps, of which a further one changes nothing that has been worked out already."""


class Fingerprint:
    """A model's parts, parameters and buffers, and the plain attributes of the parts that ``is_read`` accepts."""

    def __init__(self, model: nn.Module, is_read: Callable[[nn.Module], bool]) -> None:
        self._is_read = is_read
        self._tables: list[dict] = []
        parts: list[Any] = [model]
        for part in parts:
            self._tables += part._parameters, part._buffers
            if part is not model and is_read(part):
                self._tables.append(vars(part))
            if isinstance(part, GrowingList):  # A map with no parts is fixed.
                parts += [child for child in part if child._modules]
            else:
                self._tables.append(part._modules)
                parts += [child for child in part._modules.values() if child is not None]
        self._before = [*map(dict, self._tables), self._own_attributes(model)]
        held = [each for each in chain.from_iterable(map(dict.values, self._before)) if type(each) not in PLAIN_TYPES]
        self._tensors = [each for each in held if isinstance(each, Tensor)]
        self._arrays = [each for each in held if isinstance(each, (list, np.ndarray))]
        with torch.no_grad():
            self._numbers = [each.clone() for each in self._tensors]
        self._contents = list(map(_contents, self._arrays))

    def _own_attributes(self, model: nn.Module) -> dict[str, Any]:
        return {**vars(model), "prediction_strategy": None} if self._is_read(model) else {}  # That holds this.

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_tables": []}  # Copies of them would not be those of the copied model.

    def matches(self, model: nn.Module) -> bool:
        # Tables compare their values by identity first. Only a replaced array raises.
        with suppress(RuntimeError, TypeError, ValueError):
            if [*self._tables, self._own_attributes(model)] == self._before:
                return self._had(self._tensors, list(map(_contents, self._arrays)))
        # Something has been replaced, but perhaps by its equal, as BoTorch's input transforms do at each call.
        now = Fingerprint(model, self._is_read)
        same = now._plain_values() == self._plain_values() and self._had(now._tensors, now._contents)
        if same:
            vars(self).update(vars(now))
        return same

    def _had(self, tensors: list[Tensor], contents: list[Any]) -> bool:
        alike = len(tensors) == len(self._numbers) and contents == self._contents
        return alike and all(map(_is_same, tensors, self._numbers))

    def _plain_values(self) -> list[tuple[str, Any]]:
        entries = chain.from_iterable(map(dict.items, self._before))
        return [
            (name, _contents(value) if isinstance(value, tuple) else value)
            for name, value in entries
            if (isinstance(value, _COMPARED) or callable(value)) and name != "training"
        ]


def _is_same(tensor: Tensor, before: Tensor) -> bool:
    if tensor.dtype != before.dtype or tensor.device != before.device:
        return False
    if tensor.layout != torch.strided:
        tensor, before = tensor.to_dense(), before.to_dense()
    return torch.equal(tensor, before) or (
        tensor.shape == before.shape and torch.allclose(tensor, before, rtol=0, atol=0, equal_nan=True)
    )


def _contents(value: list | tuple | np.ndarray) -> Any:
    if isinstance(value, np.ndarray):
        return value.tobytes() if value.dtype.kind in "biuf" else None
    return [each for each in value if isinstance(each, (int, float, np.number))]
