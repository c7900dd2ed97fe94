"""Users' modules that act differently in training mode, as batch normalisation, dropout and ``ScaleToBounds`` do.

Their results depend on all the points of a call, or on chance, and they may update their own state. So they are called
once, as GPyTorch calls them: not once for each tile, and not on a copy that is then thrown away.
"""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any, cast

import torch
from gpytorch.utils.grid import ScaleToBounds
from torch import Tensor, nn

from .modules import in_float64


def training_parts(module: nn.Module) -> list[nn.Module]:
    """The parts that are in training mode, and that would act differently in eval mode."""
    return [
        part
        for part in module.modules()
        # `spectral_norm` updates its buffers in a hook.
        if part.training and (_reads_its_mode(cast(type, type(part))) or (part._buffers and part._forward_pre_hooks))
    ]


@cache
def _reads_its_mode(kind: type) -> bool:
    """Whether a method names ``training``. torch has no flag for this, and a trial run would use up random numbers."""
    exempt = ("torch.nn.modules.module", "gpytorch.", "gpytorch_affine.")  # These read it to cache, or to check.
    bases = (base for base in kind.__mro__ if base is ScaleToBounds or not base.__module__.startswith(exempt))
    methods = (each for base in bases for each in vars(base).values())
    functions = (inspect.unwrap(each) for each in methods if inspect.isfunction(each))
    return any("training" in each.__code__.co_names for each in functions if inspect.isfunction(each))


@contextmanager
def keeping_state(module: nn.Module) -> Iterator[Any]:
    """The module in float64. If that is a copy, what its ``training_parts`` store on it goes back to the original."""
    copy = in_float64(module)
    updated = () if copy is module else {part for holder in training_parts(copy) for part in holder.modules()}
    pairs = [pair for pair in zip(copy.modules(), module.modules(), strict=True) if pair[0] in updated]
    attributes = [dict(vars(part)) for part, _ in pairs]
    yield copy
    for (part, original), before in zip(pairs, attributes, strict=True):
        for name, value in part._buffers.items():
            original._buffers[name] = _like(value, original._buffers.get(name))
        for name, value in vars(part).items():
            if value is not before.get(name):
                vars(original)[name] = _like(value, vars(original).get(name))


def _like(value: Any, earlier: Any) -> Any:
    if not isinstance(value, Tensor) or value is earlier:
        return value
    return value.detach().to(earlier.dtype) if isinstance(earlier, Tensor) else value.detach()


@contextmanager
def repeatable(model: nn.Module, run: Callable[[Any], Any]) -> Iterator[None]:
    """For a search: dropout is off, and a last ``run`` leaves running statistics at those of the final parameters."""
    for part in training_parts(model):
        part.training = type(part).__module__ != nn.Dropout.__module__
    yield
    parts: list[Any] = training_parts(model)
    if parts:
        momenta = {part: part.momentum for part in parts if getattr(part, "track_running_stats", False)}
        try:
            for part in momenta:
                part.momentum = 1.0
            with torch.no_grad():
                run(model)
        finally:
            for part, momentum in momenta.items():
                part.momentum = momentum
