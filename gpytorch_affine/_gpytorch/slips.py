"""Tells the user of a model with a ``Block`` that a query was not made by ``block.inputs``.

``ExactGP`` joins a query to its training inputs before it calls any kernel, mean or strategy. The model must keep its
class and its methods, so only those inputs can see the slip.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor


def check_columns(query: Tensor, known: Tensor) -> None:
    """Raise unless a query has the columns of the training or inducing inputs."""
    if query.shape[-1] != known.shape[-1]:
        raise ValueError(
            f"Got inputs with {query.shape[-1]} columns; expected {known.shape[-1]}, as in the training or inducing "
            "inputs. With a Block, make all of them with `block.inputs(map_or_points)`, once."
        )


def check_queries(inputs: list[Tensor], models: Iterable[Any]) -> None:
    """Make the list that ``ExactGP`` is about to join to a query check it, and likewise its owner's later lists."""
    checking = _CheckingInputs(inputs)
    for model in models:
        if type(model.train_inputs) is tuple and model.train_inputs[0] is inputs[0]:
            model.train_inputs = checking
    inputs[:] = iter(checking)


class _CheckingInputs(tuple):
    """The user's own tensors by index, and views that check a query by iteration, as ``ExactGP`` reads them."""

    def __iter__(self) -> Iterator[Tensor]:
        return (each.as_subclass(_CheckingView) for each in super().__iter__())


class _CheckingView(Tensor):
    """A tensor whose results are plain, unless it is only expanded to a query's batch."""

    @classmethod
    def __torch_function__(cls, func: Callable, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            if func is torch.cat and kwargs == {"dim": -2}:
                check_columns(args[0][-1], args[0][0])
            if func is Tensor.__deepcopy__:
                args = args[0].detach(), *args[1:]
            result = func(*args, **kwargs or {})
        if func is Tensor.expand:
            return result.as_subclass(cls)
        return result.as_subclass(Tensor) if isinstance(result, cls) else result
