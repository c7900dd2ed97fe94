"""Autograd: walks over its graph, the base of hand-written gradients, and contexts for caches and users' code."""

import contextlib
import contextvars
import functools
from collections.abc import Callable, Iterable, KeysView
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks
from torch.utils.checkpoint import checkpoint

_is_recomputed = contextvars.ContextVar("is_recomputed", default=False)


def no_inference_mode() -> contextlib.AbstractContextManager:
    """Leaves inference mode only if it is on, since that also resets autograd's other settings, such as its threads."""
    return torch.inference_mode(False) if torch.is_inference_mode_enabled() else contextlib.nullcontext()


def with_gradient_of(value: Tensor, surrogate: Tensor) -> Tensor:
    """``value``, with the gradient of ``surrogate``, and no second derivative."""
    return value.detach() + _FirstOrder.apply(surrogate - surrogate.detach())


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


def nodes_of(tensors: Iterable[Tensor]) -> list[Any]:
    """The last autograd node of each dense tensor that has gradients. A leaf has none, so each is viewed first."""
    return [each.view_as(each).grad_fn for each in tensors if each.requires_grad and each.layout == torch.strided]


def leaves_behind(tensors: Iterable[Tensor]) -> list[Tensor]:
    """The leaves that these tensors are, or were computed from."""
    return leaves_of(graph_of(nodes_of(tensors)))


def cut_from_graph(tensors: Iterable[Tensor]) -> list[Tensor]:
    """Leaves with these values. Those that are leaves stay themselves, since a kernel may reach them by a closure."""
    return [each if each.is_leaf else each.detach().requires_grad_() for each in tensors]


class Function(torch.autograd.Function):
    """A function whose ``backward`` runs with the settings of its ``forward``, which a GPU's backward thread lacks."""

    def __init_subclass__(cls) -> None:
        forward, backward = cls.forward, cls.backward

        def noting_settings(ctx: Any, *inputs: Any) -> Any:
            ctx.settings = contextvars.copy_context()
            return forward(ctx, *inputs)

        def with_settings(ctx: Any, *grads: Any) -> Any:
            return ctx.settings.copy().run(backward, ctx, *grads)

        cls.forward, cls.backward = staticmethod(noting_settings), staticmethod(with_settings)  # type: ignore


def first_order(backward: Callable) -> Callable:
    """Refuse ``create_graph``. torch's ``once_differentiable`` would often return a wrong second derivative.

    Constant zeros pass. They are what is left for a fast graph when a plain formula has taken its place.
    """

    @functools.wraps(backward)
    def checked(ctx: Any, grad: Tensor) -> Any:
        if not torch.is_grad_enabled():
            return backward(ctx, grad)
        if not grad.requires_grad and not grad.any():
            return (None,) * len(ctx.needs_input_grad)
        raise NotImplementedError(
            "Got create_graph=True for work that was cut into pieces to save memory, and so has first derivatives "
            "only. Use fewer rows or points, raise `settings.memory_limit`, or take finite differences of the gradient."
        )

    return checked


class _FirstOrder(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor) -> Tensor:
        return tensor.detach()

    @staticmethod
    @first_order
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return grad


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


def recomputed(compute: Callable[[slice], Tensor], chunk: slice) -> Tensor:
    """``compute(chunk)``, run again for gradients with the same settings, which a GPU's backward thread lacks."""
    context = contextvars.copy_context()
    context.run(_is_recomputed.set, True)
    return checkpoint(lambda: context.copy().run(compute, chunk), use_reentrant=False, preserve_rng_state=False)


def outside_inference_mode(function: Callable) -> Callable:
    """For results that are cached: tensors made in inference mode could not be used with gradients later.

    They also stay out of any chunk that is ``recomputed``, whose second run finds them in the cache and saves nothing.
    """

    @functools.wraps(function)
    def outside_inference(*args: Any, **kwargs: Any) -> Any:
        if not torch.is_inference_mode_enabled():
            with (
                saved_tensors_hooks(Tensor.detach, Tensor.detach) if _is_recomputed.get() else contextlib.nullcontext()
            ):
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
