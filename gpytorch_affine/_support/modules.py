"""Copies of kernels and means that hold other tensors: in float64, detached, or with another batch shape."""

from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from .._matrices.base import BatchChange

# Most of a module's attributes have one of these types, which is far quicker to test than `isinstance`.
PLAIN_TYPES = frozenset({dict, OrderedDict, set, bool, int, float, str, type(None)})
# The attribute in which a frozen module keeps what has been worked out from it.
REMEMBERED = "_remembered"
M = TypeVar("M", bound=nn.Module)


def twin(module: M, convert: Callable[[Tensor], Tensor], memo: dict[int, Any] | None = None) -> M:
    """A structural copy with ``convert`` applied to each floating tensor. Gradients flow back to the original.

    Unlike ``torch.func.functional_call`` it outlives one call, which lazy operators need.
    """
    memo = {} if memo is None else memo
    copy = memo[id(module)] = object.__new__(type(module))  # `copy.copy` would share a Kernel's __dict__.
    state = vars(copy)
    state.update(vars(module))
    state.pop(REMEMBERED, None)
    for name in ("_parameters", "_buffers", "_modules"):
        state[name] = dict(state[name])
    for store in (state, state["_parameters"], state["_buffers"]):
        for name, value in store.items():
            if type(value) not in PLAIN_TYPES and isinstance(value, Tensor) and value.is_floating_point():
                store[name] = memo[id(value)] if id(value) in memo else memo.setdefault(id(value), convert(value))
    for name, part in state["_modules"].items():
        if part is not None:
            state["_modules"][name] = memo[id(part)] if id(part) in memo else twin(part, convert, memo)
    return copy


def every_part(module: nn.Module) -> list[Any]:
    """``module.modules()``, several times as fast, but with a shared part once for each of its places."""
    parts = [module]
    for part in parts:
        parts += [child for child in part._modules.values() if child is not None]
    return parts


def is_stock(part: nn.Module) -> bool:
    """Whether its class is GPyTorch's or this package's, and so is known not to keep its inputs or results."""
    return type(part).__module__.startswith(("gpytorch.", "gpytorch_affine."))


def in_eval_mode(module: M) -> M:
    """``module.eval()``, which is slow even where nothing is left to switch."""
    for part in every_part(module):
        if part.training:
            part.eval()
    return module


def in_float64(module: M) -> M:
    """The module, or a twin if it holds narrower tensors, so that constraints transform float64 raw values."""
    tensors = (each for part in every_part(module) for each in (*part._parameters.values(), *part._buffers.values()))
    narrow = any(each is not None and each.dtype != torch.float64 and each.is_floating_point() for each in tensors)
    return twin(module, Tensor.double) if narrow else module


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


@contextmanager
def predicting(model: nn.Module) -> Iterator[None]:
    """Eval mode without gradients, for as long as this lasts."""
    modes = {part: part.training for part in model.modules()}
    model.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        for part, training in modes.items():  # Parents come first, so each part ends in its own mode.
            if part.training != training:
                part.train(training)


def stock_forward(kernel: nn.Module) -> Callable:
    """The ``forward`` that defines what a kernel computes, which tells a stock kernel from a subclass's variation."""
    return getattr(type(kernel), "stock_forward", type(kernel).forward)
