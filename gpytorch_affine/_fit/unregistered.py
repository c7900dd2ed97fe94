"""Parameters that reach a model's prior without being the model's, and so could never be learned."""

from __future__ import annotations

import inspect
from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn

from .._covariances.base import to_float64
from .._models.base import AffineModel
from .._support import parallel
from .._support.autograd import graph_of, leaves_behind, leaves_of, nodes_of
from .._support.modules import is_stock

_ADVICE = (
    "fit learns only the model's own parameters, read anew at each step. For a map, use `AffineMap.computed(function, "
    "**inputs)`, as in `AffineMap.computed(lambda width: maps.convolve(grid, psf(width)), width=width)`. For a "
    "Pointwise, a trend or your own kernel, pass the Module itself, or make the parameter an attribute. For a Mixing, "
    "pass the Parameter, and compute from it with `torch.nn.utils.parametrize.register_parametrization(mixing, "
    "'weight', module)`. To keep it fixed, call `requires_grad_(False)` on it, or `.detach()` what is computed from it."
)


class UnregisteredError(ValueError):
    """A model was refused before anything was changed."""


@parallel.alone()
def check_registered(model: Any) -> None:
    """Raise if the prior or the noise depends on a parameter through a closure, or through a tensor computed once."""
    graphs = [graph_of(last_steps(model)) for _ in range(2)]
    # A step that two evaluations share was taken before either, and will not be taken again.
    stale = leaves_of(graph_of(node for node in graphs[0] & graphs[1] if not hasattr(node, "variable")))
    accounted_for = (set(model.parameters()) - set(stale)) | set(_data_of(model))
    lost = [leaf for leaf in leaves_of(graphs[0]) if leaf.requires_grad and leaf not in accounted_for]
    if lost:
        names = dict(_names(model))
        listed = ", ".join(sorted(f"{names.get(leaf, 'a parameter')} of shape {tuple(leaf.shape)}" for leaf in lost))
        raise UnregisteredError(f"The likelihood depends on parameters that fit cannot learn: {listed}. {_ADVICE}")


def last_steps(model: Any) -> list[Any]:
    """The autograd nodes of one evaluation of the prior, and of any noise that was given as a tensor."""
    prior = model.forward(model.observed) if isinstance(model, AffineModel) else model(*model.train_inputs)
    tensors = [prior.mean, *to_float64(prior.lazy_covariance_matrix).representation(), *model.likelihood.buffers()]
    return nodes_of(tensors)


def _data_of(model: Any) -> Iterator[Tensor]:
    """Coordinates may ask for gradients without being meant to move."""
    held = [*getattr(model, "train_inputs", ()), *(vars(part).get("points") for part in model.modules())]
    leaves = leaves_behind(each for each in held if isinstance(each, Tensor))
    return (leaf for leaf in leaves if not isinstance(leaf, nn.Parameter))


def _names(model: nn.Module) -> Iterator[tuple[Tensor, str]]:
    """What the user calls each tensor that the model's parts hold or close over."""
    for path, part in model.named_modules(prefix="model"):
        held = {**vars(part), **part._buffers, **({} if is_stock(part) else {"forward": type(part).forward})}
        for name, value in held.items():
            if isinstance(value, Tensor) and value.requires_grad:
                behind = leaves_of(graph_of([value.grad_fn])) or [value]
                yield from ((leaf, f"the parameter behind `{path}.{name}`") for leaf in behind)
            elif inspect.isfunction(value):
                outside = inspect.getclosurevars(value)
                for own_name, leaf in _parameters_in({**outside.globals, **outside.nonlocals}):
                    yield leaf, f"`{own_name}` (used by `{path}.{name}`)"


def _parameters_in(variables: dict[str, Any]) -> Iterator[tuple[str, Tensor]]:
    for name, value in variables.items():
        if isinstance(value, nn.Module):
            yield from value.named_parameters(prefix=name)
        elif isinstance(value, Tensor):
            yield name, value
