"""A few weighted sets of hyperparameters that stand for their posterior, as ``fit`` leaves them in a ready model."""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any, Self, TypeVar

import torch
from torch import Tensor, nn

from .._support.modules import twin
from ..maps._map import AffineMap
from .field_kernel import FieldKernel

M = TypeVar("M", bound=nn.Module)

_STORED = "fitted", "members", "weights", "ranges"


def hyperparameters(model: Any) -> dict[str, Tensor]:
    """The tensors in which members may differ. A map's parameters are not among them, since queries share them."""
    of_maps = {each for part in model.modules() if isinstance(part, AffineMap) for each in part.parameters()}
    found = {name: each for name, each in model.named_parameters() if each not in of_maps and not each.is_sparse}
    if isinstance(model.covar_module, FieldKernel):
        found["covar_module.raw_fine_variance"] = model.covar_module.raw_fine_variance
    return found


def values_in(model: Any) -> Tensor:
    """The raw ``hyperparameters`` as one float64 vector, and last the default kernel's ν, or else 0."""
    kernel = model.covar_module
    order = model.train_targets.new_full((1,), kernel.base_kernel.nu if isinstance(kernel, FieldKernel) else 0)
    return torch.cat([each.detach().double().flatten() for each in (*hyperparameters(model).values(), order)])


def by_name(model: Any, values: Tensor) -> dict[str, Tensor]:
    """Vectors like ``values_in``, (..., P), cut into the ``hyperparameters``' shapes."""
    tensors = hyperparameters(model)
    pieces = values[..., :-1].split([each.numel() for each in tensors.values()], -1)
    named = zip(tensors.items(), pieces, strict=True)
    return {name: piece.reshape(values.shape[:-1] + each.shape) for (name, each), piece in named}


def set_values(model: Any, values: Tensor) -> None:
    """The inverse of ``values_in``."""
    for tensor, new in zip(hyperparameters(model).values(), by_name(model, values).values(), strict=True):
        tensor.data.copy_(new)
    _set_order(model, values)


def with_values(model: M, values: Tensor) -> M:
    """A copy of the model with other hyperparameters, which shares its data. Gradients flow back to the model's own."""
    new = dict(zip(hyperparameters(model).values(), by_name(model, values).values(), strict=True))

    def replaced(tensor: Tensor) -> Tensor:
        if tensor not in new:
            return tensor
        return new[tensor] + (tensor - tensor.detach()) if tensor.requires_grad else new[tensor]

    member = copy.copy(model)
    memo: dict[int, Any] = {id(part): part for part in model.modules() if isinstance(part, AffineMap | Ensemble)}
    for name, part in model.named_children():
        member._modules[name] = memo[id(part)] if id(part) in memo else twin(part, replaced, memo)
    _set_order(member, values)
    return member


def _set_order(model: Any, values: Tensor) -> None:
    if isinstance(model.covar_module, FieldKernel):
        model.covar_module.base_kernel.nu = float(values[-1])


class Ensemble(nn.Module):
    """Vectors like ``values_in``, or None for each until ``fit`` has set them. They stay float64.

    Attributes:
        fitted: The model's own values when it was fitted, (P,). Once those change, the rest no longer applies.
        members: The sets of hyperparameters, (M, P).
        weights: Their shares, (M,).
        ranges: The 50%, 5% and 95% quantiles of each value, (3, P).
    """

    fitted: Tensor
    members: Tensor
    weights: Tensor
    ranges: Tensor

    def __init__(self) -> None:
        super().__init__()
        for name in _STORED:
            self.register_buffer(name, None)

    def store(self, *tensors: Tensor) -> None:
        """Set the four attributes, or with no arguments clear them."""
        self._buffers.update(zip(_STORED, tensors or [None] * len(_STORED), strict=True))

    def applies_to(self, model: Any) -> bool:
        """Whether the model's hyperparameters are still the fitted ones, or those rounded to float32."""
        if self.fitted is None or (values := values_in(model)).shape != self.fitted.shape:
            return False
        fitted = self.fitted.to(values.device)
        return bool(((values == fitted) | (values == fitted.float())).all())

    def of(self, model: Any) -> list[tuple[float, Any]]:
        """Weights and models to average over: the members, or else the model as it stands."""
        if not self.applies_to(model) or (self.members == self.fitted).all():
            return [(1.0, model)]
        members = self.members.to(model.train_targets.device)
        return [(weight, with_values(model, each)) for weight, each in zip(self.weights.tolist(), members, strict=True)]

    def averaged_likelihoods(self, model: Any) -> dict[nn.Module, nn.Module]:
        """For each part of the model's likelihood, a copy whose noises, held as logarithms, are the members' mean."""
        if not self.applies_to(model):
            return {}
        values = (self.members + self.weights.log().unsqueeze(-1)).logsumexp(0)
        averaged = with_values(model, values.to(model.train_targets.device))
        return dict(zip(model.likelihood.modules(), averaged.likelihood.modules(), strict=True))

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        return super()._apply(lambda tensor: tensor.to(fn(tensor).device))

    def _load_from_state_dict(self, state_dict: dict[str, Tensor], prefix: str, *args: Any, **kwargs: Any) -> None:
        names = [prefix + name for name in _STORED]  # Their sizes are the state's, and a state may have none.
        stored = [state_dict[name] for name in names] if state_dict.keys() >= set(names) else []
        self.store(*(torch.empty_like(each, dtype=torch.float64) for each in stored))
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)
