"""Copies of kernels and means that hold other tensors: in float64, detached, or with another batch shape."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
from gpytorch.kernels import GridKernel, InducingPointKernel
from linear_operator import LinearOperator
from torch import Tensor, nn

from .._gpytorch.private import clear_cache

M = TypeVar("M", bound=nn.Module)


def twin(module: M, convert: Callable[[Tensor], Tensor], memo: dict[int, Any] | None = None) -> M:
    """A structural copy with ``convert`` applied to each floating tensor. Gradients flow back to the original.

    Unlike ``torch.func.functional_call`` it outlives one call, which lazy operators need.
    """
    memo = {} if memo is None else memo
    copy = memo[id(module)] = object.__new__(type(module))  # `copy.copy` would share a Kernel's __dict__.
    state = vars(copy)
    state.update(vars(module))
    for name in ("_parameters", "_buffers", "_modules"):
        state[name] = dict(state[name])
    for store in (state, state["_parameters"], state["_buffers"]):
        for name, value in store.items():
            if isinstance(value, Tensor) and value.is_floating_point():
                store[name] = memo[id(value)] if id(value) in memo else memo.setdefault(id(value), convert(value))
    for name, part in state["_modules"].items():
        if part is not None:
            state["_modules"][name] = memo[id(part)] if id(part) in memo else twin(part, convert, memo)
    if isinstance(copy, InducingPointKernel | GridKernel):
        clear_cache(copy)  # What SGPR and KISS-GP kernels cached is of the original's tensors.
    return copy


def in_float64(module: M) -> M:
    """The module, or a twin if it holds narrower tensors, so that constraints transform float64 raw values."""
    tensors = (each for part in module.modules() for each in (*part._parameters.values(), *part._buffers.values()))
    narrow = any(each is not None and each.dtype != torch.float64 and each.is_floating_point() for each in tensors)
    return twin(module, Tensor.double) if narrow else module


def hyperparameter(module: nn.Module, name: str) -> Tensor:
    """A float64 copy of a module's attribute, such as ``outputscale``."""
    return getattr(in_float64(module), name).to(torch.float64, copy=True)


def frozen(part: Any) -> Any:
    """A detached float64 copy of a module, in eval mode, or of an operator. Anything else is returned as it is."""
    if isinstance(part, LinearOperator):
        return part.detach().clone()
    if not isinstance(part, nn.Module):
        return part
    return twin(part, lambda tensor: tensor.detach().to(torch.float64, copy=True)).eval()


def is_stock(part: nn.Module) -> bool:
    """Whether its class is GPyTorch's or this package's, and so is known not to keep its inputs or results."""
    return type(part).__module__.startswith(("gpytorch.", "gpytorch_affine."))


def holds_user_code(module: nn.Module) -> bool:
    """Whether any part is of a user's class or holds a function, and so may read state that no tensor of it shows."""
    return any(
        not (is_stock(part) or type(part).__module__.startswith("torch.nn.modules."))
        or any(callable(value) and name[0] != "_" for name, value in vars(part).items())
        for part in module.modules()
    )


def rebatch_(module: Any, change: Callable[[Tensor, int], Tensor], batch_shape: torch.Size) -> Any:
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
    origin = {name: getattr(model, name) for name in ["mode_origin"] if hasattr(model, name)}  # A ready model's.
    model.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        for part, training in modes.items():  # Parents come first, so each part ends in its own mode.
            if part.training != training:
                part.train(training)
        vars(model).update(origin)
