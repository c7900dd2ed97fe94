"""A few weighted sets of hyperparameters that stand for their posterior, as ``fit`` leaves them in a ready model."""

from __future__ import annotations

import copy
from collections.abc import Callable
from functools import partial
from itertools import repeat, takewhile, zip_longest
from operator import attrgetter
from typing import Any, Self, TypeVar

import torch
from gpytorch.constraints import GreaterThan
from gpytorch.models import ExactGP
from torch import Tensor, nn

from .._gpytorch.private import distribution_module
from .._gpytorch.variational import AffineVariationalStrategy
from .._support.modules import twin
from ..maps._map import AffineMap
from .field_kernel import FieldKernel

M = TypeVar("M", bound=nn.Module)

_STORED = "fitted", "members", "weights", "ranges", "beliefs"
FINE_VARIANCE, FINE_LENGTHSCALE = "covar_module.raw_fine_variance", "covar_module.fine_kernel.raw_lengthscale"
MOST_HYPERPARAMETERS = 24  # The most numbers that are averaged over.


def map_parameters(model: Any) -> dict[str, Tensor]:
    """The small parameters of an exact model's observed map, such as an equation's coefficients."""
    named = model.observed.named_parameters("observed") if isinstance(model, ExactGP) else ()
    return {name: each for name, each in named if each.layout == torch.strided and each.numel() <= MOST_HYPERPARAMETERS}


def hyperparameters(model: Any) -> dict[str, Tensor]:
    """The tensors in which members may differ, with the ``map_parameters`` first. q(u) is not among them."""
    others = (part for part in model.modules() if isinstance(part, AffineMap | AffineVariationalStrategy))
    apart = {each for part in others for each in part.parameters()}
    found = map_parameters(model)
    found |= {name: each for name, each in model.named_parameters() if each not in apart and not each.is_sparse}
    if isinstance(model.covar_module, FieldKernel):
        found |= {name: attrgetter(name)(model) for name in (FINE_VARIANCE, FINE_LENGTHSCALE)}
    return found


def values_in(model: Any) -> Tensor:
    """The raw ``hyperparameters`` as one float64 vector, and last the default kernel's ν, or else 0."""
    kernel = model.covar_module
    order = model.train_targets.new_full((1,), kernel.matern.nu if isinstance(kernel, FieldKernel) else 0)
    return torch.cat([each.detach().double().flatten() for each in (*hyperparameters(model).values(), order)])


def by_name(model: Any, values: Tensor) -> dict[str, Tensor]:
    """Vectors like ``values_in``, (..., P), cut into the ``hyperparameters``' shapes."""
    tensors = hyperparameters(model)
    pieces = values[..., :-1].split([each.numel() for each in tensors.values()], -1)
    named = zip(tensors.items(), pieces, strict=True)
    return {name: piece.view(values.shape[:-1] + each.shape) for (name, each), piece in named}


def in_logarithms(model: Any, values: Tensor) -> Tensor:
    """The same vectors, with log(value − bound) in place of the raw value of each parameter that is bounded below."""
    result, constraints = values.clone(), {name: each for name, _, each in model.named_parameters_and_constraints()}
    for name, piece in by_name(model, result).items():
        if isinstance(constraint := constraints.get(name), GreaterThan):
            piece.copy_((constraint.transform(piece) - constraint.lower_bound).log())
    return result


def set_values(model: Any, values: Tensor) -> None:
    """The inverse of ``values_in``."""
    for tensor, new in zip(hyperparameters(model).values(), by_name(model, values).values(), strict=True):
        tensor.data.copy_(new)
    _set_order(model, values)


def with_values(model: M, values: Tensor, belief: Tensor | None = None) -> M:
    """A copy of the model with other hyperparameters, which shares its data. Gradients flow back to the model's own.

    ``belief`` is a variational model's q(u) under them: its mean beside its root.
    """
    new = dict(zip(hyperparameters(model).values(), by_name(model, values).values(), strict=True))
    if belief is not None:
        new |= zip(_belief_of(model), (belief[:, 0], belief[:, 1:]), strict=True)
    member, replaced = copy.copy(model), partial(_replaced, new)
    memo: dict[int, Any] = {id(part): part for part in model.modules() if _is_shared(part, new)}
    for name, part in model.named_children():
        member._modules[name] = memo[id(part)] if id(part) in memo else twin(part, replaced, memo)
    _set_order(member, values)
    return member


def _replaced(new: dict[Tensor, Tensor], tensor: Tensor) -> Tensor:
    if tensor not in new:
        return tensor
    return new[tensor] + (tensor - tensor.detach()) if tensor.requires_grad else new[tensor]


def _is_shared(part: nn.Module, new: dict[Tensor, Tensor]) -> bool:
    return isinstance(part, AffineMap | Ensemble) and new.keys().isdisjoint(part.parameters())


def _belief_of(model: Any) -> tuple[Tensor, Tensor]:
    distribution = distribution_module(model.variational_strategy)
    return distribution.variational_mean, distribution.chol_variational_covar


def _is_rounded_from(values: Tensor, fitted: Tensor) -> bool:
    """Whether they are the same, or were rounded to float32."""
    fitted = fitted.to(values.device)
    return values.shape == fitted.shape and bool(((values == fitted) | (values == fitted.float())).all())


def _set_order(model: Any, values: Tensor) -> None:
    if isinstance(model.covar_module, FieldKernel):
        model.covar_module.set_order(float(values[-1]))


class Ensemble(nn.Module):
    """Vectors like ``values_in``, or None for each until ``fit`` has set them. They stay float64.

    Attributes:
        fitted: The model's own values when it was fitted, (P,). Once those change, the rest no longer applies.
        members: The sets of hyperparameters, (M, P).
        weights: Their shares, (M,).
        ranges: The 50%, 5% and 95% quantiles of each value, ``in_logarithms``: (3, P).
        beliefs: In a variational model, each member's q(u) and then the model's own, (M + 1, U, 1 + U).
    """

    fitted: Tensor
    members: Tensor
    weights: Tensor
    ranges: Tensor
    beliefs: Tensor | None

    def __init__(self) -> None:
        super().__init__()
        for name in _STORED:
            self.register_buffer(name, None)

    def store(self, *tensors: Tensor) -> None:
        """Set the first attributes, and clear the others."""
        self._buffers.update(zip_longest(_STORED, tensors))

    def take(self) -> list[Tensor]:
        """Clear the attributes, and return those that were set."""
        stored = list(self.buffers())
        self.store()
        return stored

    def applies_to(self, model: Any) -> bool:
        """Whether the model's parameters are still the fitted ones."""
        if self.ranges is None or not _is_rounded_from(values_in(model), self.aligned(model, self.fitted)):
            return False
        return self.beliefs is None or _is_rounded_from(_belief_of(model)[0].detach().double(), self.beliefs[-1, :, 0])

    def aligned(self, model: Any, stored: Tensor) -> Tensor:
        """Stored vectors, (..., P), laid out for the model's present map, which may have changed since the fit.

        A map's parameter is known by its fitted value, which survives copying and stacking. Any other has no spread.
        """
        present = [each.detach().double().flatten().to(stored.device) for each in map_parameters(model).values()]
        count = max(0, len(self.fitted) - len(values_in(model)) + sum(map(len, present)))
        pieces, place = [], 0
        for values in present:
            spans = (slice(start, start + len(values)) for start in (place, *range(count)))
            span = next((each for each in spans if _is_rounded_from(values, self.fitted[:count][each])), None)
            pieces.append(values.expand(*stored.shape[:-1], -1) if span is None else stored[..., span])
            place += len(values)
        return torch.cat([*pieces, stored[..., count:]], -1)

    def _has_spread(self, model: Any) -> bool:
        return self.applies_to(model) and not (self.members == self.fitted).all()

    def versions_of(self, query: Any, model: Any) -> list[AffineMap]:
        """A map with each member's values of the parameters that it shares with the observed one. Or none."""
        own = map_parameters(model) if isinstance(query, AffineMap) else {}
        if not own or set(own.values()).isdisjoint(query.parameters()) or not self._has_spread(model):
            return []
        members = self.aligned(model, self.members).to(model.train_targets.device)
        named = (by_name(model, values) for values in members)
        return [twin(query, partial(_replaced, {own[name]: each[name] for name in own})) for each in named]

    def of(self, model: Any) -> list[tuple[float, Any]]:
        """Weights and models to average over: the members, or else the model as it stands."""
        if not self._has_spread(model):
            return [(1.0, model)]
        device = model.train_targets.device
        beliefs = repeat(None) if self.beliefs is None else self.beliefs.to(device)
        members = map(partial(with_values, model), self.aligned(model, self.members).to(device), beliefs)
        return list(zip(self.weights.tolist(), members, strict=True))

    def averaged_likelihoods(self, model: Any) -> dict[nn.Module, nn.Module]:
        """For each part of the model's likelihood, a copy whose noises, held as logarithms, are the members' mean."""
        if not self.applies_to(model):
            return {}
        values = (self.members + self.weights.log().unsqueeze(-1)).logsumexp(0)
        averaged = with_values(model, self.aligned(model, values).to(model.train_targets.device))
        return dict(zip(model.likelihood.modules(), averaged.likelihood.modules(), strict=True))

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        return super()._apply(lambda tensor: tensor.to(fn(tensor).device))

    def _load_from_state_dict(self, state_dict: dict[str, Tensor], prefix: str, *args: Any, **kwargs: Any) -> None:
        names = [prefix + name for name in _STORED]  # Their sizes are the state's, and a state may have none.
        stored = [state_dict[name] for name in takewhile(state_dict.__contains__, names)]
        self.store(*(torch.empty_like(each, dtype=torch.float64) for each in stored))
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)
