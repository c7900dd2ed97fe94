"""Copies of a model's parts that later changes do not reach."""

import copy
import functools
from collections import OrderedDict
from collections.abc import Callable
from types import FunctionType, MethodType
from typing import Any, TypeVar

import gpytorch
import torch
from linear_operator import LinearOperator
from torch import Tensor, nn

from .autograd import outside_inference_mode
from .modules import REMEMBERED, in_eval_mode, in_float64, twin

T = TypeVar("T")

_IMMUTABLE = frozenset({bool, int, float, str, type(None), FunctionType, torch.Size})
_TABLES = frozenset({dict, OrderedDict, set})


def frozen(part: Any) -> Any:
    """A float64 twin in eval mode that never changes, and passes on no gradients."""
    if isinstance(part, LinearOperator):
        return part.detach().clone()
    if not isinstance(part, nn.Module):
        return part
    memo: dict[int, Any] = {}
    result = twin(part, lambda tensor: tensor.detach().to(torch.float64, copy=True), memo)
    for each in memo.values():
        if isinstance(each, nn.Module):
            each.__dict__[REMEMBERED] = {}
        if isinstance(each, gpytorch.Module):
            each._clear_cache()  # What SGPR and KISS-GP kernels cached may be from earlier parameters.
    return in_eval_mode(result)


def once_if_frozen(function: Callable[..., T]) -> Callable[..., T]:
    """Lets a frozen module remember what this function gives for it and for any further, hashable arguments."""
    fixed = outside_inference_mode(torch.no_grad()(function))

    @functools.wraps(function)
    def remembering(module: nn.Module, *args: Any) -> T:
        known = module.__dict__.get(REMEMBERED)
        if known is None:
            return function(module, *args)
        key = function.__qualname__, args
        if key not in known:
            known[key] = fixed(module, *args)
        return known[key]

    return remembering


@once_if_frozen
def hyperparameter(module: nn.Module, name: str) -> Tensor:
    """Its present value, in float64."""
    return getattr(in_float64(module), name).to(torch.float64, copy=True)


def deep_copy(value: Any, memo: dict[int, Any]) -> Any:
    """``copy.deepcopy``, several times as fast for modules, most of whose attributes are empty tables of hooks."""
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
            value = kind() if kind in _TABLES and not value else deep_copy(value, memo)
        result[key if type(key) in _IMMUTABLE else deep_copy(key, memo)] = value
    return result


def _is_copied_by_state(kind: Any) -> bool:
    ours = issubclass(kind, nn.Module) or kind.__module__ == nn.Module.__module__  # The latter holds its hooks.
    stock = kind.__reduce_ex__ is object.__reduce_ex__ and kind.__reduce__ is object.__reduce__
    return ours and stock and hasattr(kind, "__setstate__") and not hasattr(kind, "__deepcopy__")
