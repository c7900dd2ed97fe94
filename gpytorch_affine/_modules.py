"""Copies of kernels and means that hold other tensors: in float64, frozen in time, or with another batch shape."""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from types import FunctionType
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from . import settings
from ._matrices.base import BatchChange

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
        self._values, tensors = self._read(module)
        self._tensors = [tensor.detach().clone() for tensor in tensors]

    def matches(self, module: nn.Module) -> bool:
        values, tensors = self._read(module)
        if values != self._values or len(tensors) != len(self._tensors):
            return False
        return all(
            torch.equal(new.to_dense().nan_to_num(math.inf), old.to_dense().nan_to_num(math.inf))
            for new, old in zip(tensors, self._tensors, strict=True)
        )

    @staticmethod
    def _read(module: nn.Module) -> tuple[list[Any], list[Tensor]]:
        parts = list(module.modules())
        held = [
            value
            for part in parts
            for store in (vars(part), part._parameters, part._buffers)
            for value in store.values()
        ]
        values = [
            settings.snapshot(),
            *parts[1:],
            *(value for value in held if isinstance(value, int | float | str | FunctionType)),
        ]
        return values, [value for value in held if isinstance(value, Tensor)]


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
