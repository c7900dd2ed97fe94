"""Copies of kernels and means that hold other tensors: in float64, frozen in time, or with another batch shape."""

import math
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from numbers import Number
from types import FunctionType
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from . import settings
from ._arrays import common_device
from ._matrices.base import BatchChange

_CONTAINERS = {dict, OrderedDict, set}
M = TypeVar("M", bound=nn.Module)


def twin(module: M, convert: Callable[[Tensor], Tensor], memo: dict[int, Any] | None = None) -> M:
    """A structural copy with ``convert`` applied to each floating tensor. Gradients flow back to the original.

    Unlike ``torch.func.functional_call`` it outlives one call, which lazy operators need.
    """
    memo = {} if memo is None else memo

    def converted(value: Any) -> Any:
        if id(value) not in memo and isinstance(value, nn.Module):
            twin(value, convert, memo)
        elif id(value) not in memo and isinstance(value, Tensor) and value.is_floating_point():
            memo[id(value)] = convert(value)
        return memo.get(id(value), value)

    copy = memo[id(module)] = object.__new__(type(module))  # `copy.copy` would share a Kernel's __dict__.
    state = {name: converted(value) if isinstance(value, Tensor) else value for name, value in vars(module).items()}
    for store in ("_parameters", "_buffers", "_modules"):
        state[store] = {name: converted(value) for name, value in state[store].items()}
    copy.__dict__.update(state)
    return copy


def in_float64(module: M) -> M:
    return twin(module, Tensor.double)


def snapshot(kernel: Any) -> Any:
    """A float64 twin that later changes to the kernel do not reach, for points that ``active_dims`` has selected."""
    current = twin(kernel, lambda tensor: tensor.to(torch.float64, copy=True))
    current.active_dims = None
    return current


def with_parameters(module: M, replacements: Mapping[Tensor, Tensor], like: Tensor) -> M:
    """A twin with these tensors replaced, and its others moved to the dtype and device of ``like``."""
    return twin(module, lambda tensor: replacements[tensor] if tensor in replacements else tensor.to(like))


def rebatch_(module: Any, change: BatchChange, batch_shape: torch.Size) -> Any:
    """Change the batch dimensions of a kernel and its parts in place, to ``batch_shape``.

    GPyTorch's own indexing takes every buffer for a batched one, and so corrupts ``active_dims``.
    """
    batched = [(part, part.batch_shape) for part in module.modules() if getattr(part, "batch_shape", None)]
    for part, old_shape in batched:
        for store in (part._parameters, part._buffers):
            for name, tensor in store.items():
                if tensor is not None and tensor.is_floating_point() and tensor.shape[: len(old_shape)] == old_shape:
                    changed = change(tensor, tensor.dim() - len(old_shape))
                    learned = isinstance(tensor, nn.Parameter)
                    store[name] = nn.Parameter(changed.detach().clone(), tensor.requires_grad) if learned else changed
        part.batch_shape = batch_shape
    module.batch_shape = batch_shape
    return module


class Fingerprint:
    """A module's parts, plain values and tensors, and this package's settings, to tell when any has changed."""

    def __init__(self, module: nn.Module) -> None:
        self._values, self._numbers = self._read(module)

    def matches(self, module: nn.Module) -> bool:
        values, numbers = self._read(module)
        return values == self._values and torch.equal(numbers, self._numbers)

    @staticmethod
    @torch.no_grad()
    def _read(module: nn.Module) -> tuple[list[Any], Tensor]:
        values: list[Any] = [settings.snapshot()]
        tensors, pending = [], [module]
        while pending:
            part = pending.pop()
            held = [value for value in vars(part).values() if type(value) not in _CONTAINERS]
            values += [value for value in held if isinstance(value, (int, float, str, FunctionType))]
            values += filter(None, (_contents(v) for v in held if isinstance(v, (list, tuple, np.ndarray, np.generic))))
            held += *part._parameters.values(), *part._buffers.values()
            tensors += [value for value in held if isinstance(value, Tensor)]
            children: Any = [child for child in part._modules.values() if child is not None]
            values += children
            pending += children
        device = common_device(*tensors)
        flat = [(each.to_dense() if each.layout != torch.strided else each).reshape(-1).to(device) for each in tensors]
        return values, torch.cat(flat).nan_to_num(math.inf)


def _contents(value: list | tuple | np.ndarray | np.generic) -> Any:
    if isinstance(value, list | tuple):
        return [each for each in value if isinstance(each, Number)]
    return value.tobytes() if value.dtype.kind in "biuf" else None


@contextmanager
def predicting(model: nn.Module) -> Iterator[None]:
    """Eval mode without gradients, for as long as this lasts."""
    was_training = model.training
    model.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        model.train(was_training)


def stock_forward(kernel: nn.Module) -> Callable:
    """The ``forward`` that defines what a kernel computes, which tells a stock kernel from a subclass's variation."""
    return getattr(type(kernel), "stock_forward", type(kernel).forward)
