"""A model at one moment: copies that later changes do not reach, and a fingerprint that tells of such changes."""

import copy
import functools
import operator
from collections import OrderedDict
from collections.abc import Callable
from itertools import chain
from types import FunctionType, MethodType
from typing import Any, TypeVar

import gpytorch
import numpy as np
import torch
from torch import Tensor, nn

from ._autograd import lasting
from ._modules import PLAIN_TYPES, REMEMBERED, every_part, twin

T = TypeVar("T")

_IMMUTABLE = frozenset({bool, int, float, str, type(None), FunctionType, torch.Size})


class GrowingList(nn.ModuleList):
    """Modules of which a further one changes nothing that has been worked out already."""


class Fingerprint:
    """What a model's parts hold, and any other objects, to tell when one has been replaced or changed in place."""

    def __init__(self, model: nn.Module, *others: Any) -> None:
        # The model's own attributes are left out, since they include what holds this.
        self._stores: list[dict] = [model._parameters, model._buffers, model._modules]
        for part in every_part(model)[1:]:
            children = dict(part._modules) if isinstance(part, GrowingList) else part._modules
            self._stores += vars(part), part._parameters, part._buffers, children
        self._held = self._read(others)
        mutable = [value for value in self._held if type(value) not in PLAIN_TYPES]
        with torch.no_grad():
            self._tensors = [(each, each.clone()) for each in mutable if isinstance(each, Tensor)]
        self._arrays = [(each, _contents(each)) for each in mutable if isinstance(each, (list, np.ndarray))]

    def _read(self, others: tuple[Any, ...]) -> list[Any]:
        return [*chain.from_iterable(map(dict.values, self._stores)), *others]

    def matches(self, *others: Any) -> bool:
        held = self._read(others)
        if len(held) != len(self._held) or not all(map(operator.is_, held, self._held)):
            return False
        return all(_is_same(*pair) for pair in self._tensors) and all(_contents(a) == b for a, b in self._arrays)


def _is_same(tensor: Tensor, before: Tensor) -> bool:
    if tensor.dtype != before.dtype or tensor.device != before.device:
        return False
    if tensor.layout != torch.strided:
        tensor, before = tensor.to_dense(), before.to_dense()
    return torch.equal(tensor, before) or (
        tensor.shape == before.shape and torch.allclose(tensor, before, rtol=0, atol=0, equal_nan=True)
    )


def _contents(value: list | np.ndarray) -> Any:
    if isinstance(value, list):
        return [each for each in value if isinstance(each, (int, float, np.number))]
    return value.tobytes() if value.dtype.kind in "biuf" else None


def frozen(part: Any) -> Any:
    """A twin in eval mode that never changes, and passes on no gradients."""
    if not isinstance(part, nn.Module):
        return part
    memo: dict[int, Any] = {}
    result = twin(part, lambda tensor: tensor.detach().clone(), memo)
    for each in memo.values():
        if isinstance(each, nn.Module):
            each.__dict__.update({"training": False, REMEMBERED: {}})
        if isinstance(each, gpytorch.Module):
            each._clear_cache()  # What SGPR and KISS-GP kernels cached may be from earlier parameters.
    return result


def once_if_frozen(function: Callable[..., T]) -> Callable[..., T]:
    """Lets a frozen module remember what this function gives for it and for any further, hashable arguments."""
    fixed = lasting(torch.no_grad()(function))

    @functools.wraps(function)
    def remembering(module: nn.Module, *args: Any) -> T:
        known = module.__dict__.get(REMEMBERED)
        if known is None:
            return function(module, *args)
        key = function, args
        if key not in known:
            known[key] = fixed(module, *args)
        return known[key]

    return remembering


@once_if_frozen
def hyperparameter(module: nn.Module, name: str) -> Tensor:
    """Its present value, in float64."""
    return getattr(module, name).to(torch.float64, copy=True)


def deep_copy(value: Any, memo: dict[int, Any]) -> Any:
    """``copy.deepcopy``, five times as fast for modules, most of whose attributes are empty tables of hooks."""
    if id(value) in memo:
        return memo[id(value)]
    kind: Any = type(value)
    result: Any
    memo.setdefault(id(memo), []).append(value)  # As in `copy`: no other object may come to have its id.
    if kind is dict or kind is OrderedDict:
        result = memo[id(value)] = kind()
        result.update(_copied_entries(value, memo))
    elif kind is Tensor and not value.requires_grad:
        result = memo[id(value)] = value.clone()
    elif kind is MethodType:
        result = MethodType(value.__func__, deep_copy(value.__self__, memo))
    elif _is_copied_by_state(kind):
        result = memo[id(value)] = object.__new__(kind)
        result.__setstate__(_copied_entries(value.__getstate__(), memo))
    else:
        result = copy.deepcopy(value, memo)
    return result


def _copied_entries(entries: dict, memo: dict[int, Any]) -> dict:
    result = {}
    for key, value in entries.items():
        kind = type(value)
        if kind not in _IMMUTABLE:
            value = kind() if kind in PLAIN_TYPES and not value else deep_copy(value, memo)
        result[key if type(key) in _IMMUTABLE else deep_copy(key, memo)] = value
    return result


@functools.cache
def _is_copied_by_state(kind: Any) -> bool:
    ours = issubclass(kind, nn.Module) or kind.__module__ == nn.Module.__module__  # The latter holds its hooks.
    stock = kind.__reduce_ex__ is object.__reduce_ex__ and kind.__reduce__ is object.__reduce__
    return ours and stock and hasattr(kind, "__setstate__") and not hasattr(kind, "__deepcopy__")
