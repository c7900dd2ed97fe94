"""Second derivatives of results whose fast gradients cannot themselves be differentiated.

Under ``create_graph=True`` such a result is computed again by a plain, dense formula, and autograd differentiates that.
"""

import functools
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any

import torch
from linear_operator import LinearOperator
from torch import Tensor

from .autograd import Function
from .parallel import assigned

SMALLER = "Use fewer points, or take finite differences of the gradient"

_recomputing = ContextVar("recomputing", default=False)


def with_plain_formula(value: Tensor, plain: Callable[..., Tensor], *arguments: Any) -> Tensor:
    """``value``, whose gradient under ``create_graph`` is that of the equal ``plain(*arguments)``.

    It may depend only on the tensors among the arguments, and on those of the operators among them.
    """
    if not value.requires_grad or not torch.is_grad_enabled():
        return value
    tensors, rebuild = _flattened(arguments)
    return _Recomputed.apply(lambda *tensors: plain(*rebuild(tensors)), value, *tensors)


def twice_differentiable(plain: Callable[..., Tensor]) -> Callable[[Callable[..., Tensor]], Callable[..., Tensor]]:
    """``with_plain_formula`` as a decorator. Within another plain formula, the fast function is not called at all."""

    def decorate(fast: Callable[..., Tensor]) -> Callable[..., Tensor]:
        @functools.wraps(fast)
        def either(*arguments: Any) -> Tensor:
            if _recomputing.get() and torch.is_grad_enabled():
                return plain(*arguments)
            return with_plain_formula(fast(*arguments), plain, *arguments)

        return either

    return decorate


def _flattened(arguments: Sequence[Any]) -> tuple[list[Tensor], Callable[[Sequence[Tensor]], list[Any]]]:
    """The tensors in some arguments, and a function that makes those from others. An object given twice stays one."""
    tensors: list[Tensor] = []
    trees = {}
    for each in arguments:
        if isinstance(each, Tensor | LinearOperator) and id(each) not in trees:
            tree = None if isinstance(each, Tensor) else each.representation_tree()
            own = [each] if isinstance(each, Tensor) else each.representation()
            trees[id(each)] = tree, slice(len(tensors), len(tensors) + len(own))
            tensors += own
    slots = [(id(each), None if id(each) in trees else each) for each in arguments]

    def rebuild(new: Sequence[Tensor]) -> list[Any]:
        built = {key: new[span.start] if tree is None else tree(*new[span]) for key, (tree, span) in trees.items()}
        return [built.get(key, other) for key, other in slots]

    return tensors, rebuild


class _Recomputed(Function):
    """``value``, whose gradient follows its own graph, or under ``create_graph`` that of ``plain(*tensors)``."""

    @staticmethod
    def forward(ctx: Any, plain: Callable[..., Tensor], value: Tensor, *tensors: Tensor) -> Tensor:
        ctx.plain = plain
        ctx.save_for_backward(*(each.clone() if each.is_inference() else each for each in tensors))
        ctx.set_materialize_grads(False)
        return value.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        if grad is None or not torch.is_grad_enabled():
            return None, grad, *[None] * (len(ctx.needs_input_grad) - 2)
        # Copies give partial derivatives, also where one tensor was computed from another.
        tensors = ctx.saved_tensors
        copies = {each: each.clone() for each in tensors if each.requires_grad}
        with assigned(_recomputing, True):
            value = ctx.plain(*(copies.get(each, each) for each in tensors))
        grads = dict(zip(copies, _gradients([value], list(copies.values()), [grad]), strict=True))
        used = [each for each in copies if grads[each] is not None]
        for leaf in [each for each in copies if each.is_leaf and grads[each] is None]:  # A closure may read it.
            (total,) = _gradients([value], [leaf], [grad])
            (indirect,) = _gradients([copies[each] for each in used], [leaf], [grads[each] for each in used])
            grads[leaf] = total if indirect is None else total - indirect
        return None, None, *(grads.pop(each, None) for each in tensors)


def _gradients(outputs: list[Tensor], inputs: list[Tensor], grads: list[Any]) -> Sequence[Any]:
    if not inputs or not any(each.requires_grad for each in outputs):
        return [None] * len(inputs)
    outputs = [each.expand_as(grad) for each, grad in zip(outputs, grads, strict=True)]
    return torch.autograd.grad(outputs, inputs, grads, create_graph=True, allow_unused=True)
