"""Small helpers around autograd."""

import functools
from collections.abc import Callable, Iterable, KeysView
from typing import Any

import torch
from torch import Tensor


def with_gradient_of(value: Tensor, surrogate: Tensor) -> Tensor:
    """``value``, with the gradient of ``surrogate``."""
    return value.detach() + (surrogate - surrogate.detach())


def graph_of(nodes: Iterable[Any]) -> KeysView[Any]:
    """These nodes of the autograd graph, and all that they were computed from."""
    seen: dict[Any, None] = {}  # In an order that is the same on every rank.
    pending = list(nodes)
    for node in pending:
        if node is not None and node not in seen:
            seen[node] = None
            pending.extend(parent for parent, _ in node.next_functions)
    return seen.keys()


def leaves_of(graph: Iterable[Any]) -> list[Tensor]:
    return [node.variable for node in graph if hasattr(node, "variable")]


def cut_from_graph(tensors: Iterable[Tensor]) -> list[Tensor]:
    """Leaves with these values. Those that are leaves stay themselves, since a kernel may reach them by a closure."""
    return [each if each.is_leaf else each.detach().requires_grad_() for each in tensors]


def first_order(backward: Callable) -> Callable:
    """Refuse ``create_graph``. torch's ``once_differentiable`` would often return a wrong second derivative."""

    @functools.wraps(backward)
    def checked(*args: Any) -> Any:
        if torch.is_grad_enabled():
            raise NotImplementedError(
                "gpytorch_affine gives first derivatives only, and got create_graph=True. "
                "For second derivatives, take finite differences of the gradient."
            )
        return backward(*args)

    return checked


class KnownGradients(torch.autograd.Function):
    """A number, with gradients to some tensors that have been worked out already."""

    @staticmethod
    def forward(ctx: Any, value: Tensor, grads: list[Tensor], *tensors: Tensor) -> Tensor:
        ctx.grads = grads
        return value.clone()

    @staticmethod
    @first_order
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *(grad.to(each.dtype) * each for each in ctx.grads)


def outside_inference_mode(function: Callable) -> Callable:
    """For results that are cached: tensors made in inference mode could not be used with gradients later."""

    @functools.wraps(function)
    def outside_inference(*args: Any, **kwargs: Any) -> Any:
        if not torch.is_inference_mode_enabled():
            return function(*args, **kwargs)
        with torch.inference_mode(False), torch.no_grad():
            return function(*args, **kwargs)

    return outside_inference


class Promoting(torch.overrides.TorchFunctionMode):
    """Lets users' code multiply its own float32 matrices with our float64 inputs, as torch's arithmetic would.

    It also keeps ``torch.cdist`` from its expansion |u|² + |v|² − 2 u·v, which loses all digits on UTM coordinates.
    """

    _PRODUCTS = frozenset({"matmul", "__matmul__", "__rmatmul__", "mm", "mv", "bmm", "einsum", "linear", "cdist"})

    def __torch_function__(self, func: Callable, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        if func.__name__ in self._PRODUCTS and any(getattr(arg, "dtype", None) == torch.float64 for arg in args):
            args = tuple(arg.double() if isinstance(arg, Tensor) else arg for arg in args)
        if func is torch.cdist:
            kwargs = {**(kwargs or {}), "compute_mode": "donot_use_mm_for_euclid_dist"}
        return func(*args, **kwargs or {})
