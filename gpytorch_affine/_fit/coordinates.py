"""Coordinates for the optimiser in which a step of 1 is moderate, whatever the units of the data."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np
import torch
from gpytorch.constraints import GreaterThan, Interval
from torch import Tensor, nn

from .._support.arrays import as_numpy

# Positive values may move by this many powers of e from where they start.
_LOG_RANGE = 25.0


class Limits(NamedTuple):
    """The range in which a positive parameter is sought."""

    lower: Tensor
    upper: Tensor


class Group(NamedTuple):
    """Some parameters as a function of n of the optimiser's coordinates.

    ``to_raw`` maps (n,) coordinates to the parameters' raw values, differentiably. ``start``, ``lower`` and ``upper``
    are (n,): the coordinates of the present values, and their bounds.
    """

    parameters: list[nn.Parameter]
    to_raw: Callable[[Tensor], Tensor]
    start: Tensor
    lower: Tensor
    upper: Tensor


def values_of(tensor: Tensor) -> Tensor:
    """A tensor's values, detached and sharing its storage. Of a sparse tensor, only those that it stores."""
    if tensor.layout == torch.strided:
        return tensor.data
    return tensor.data._values() if tensor.is_sparse else tensor.data.values()


def group_of(
    parameter: nn.Parameter, constraint: Interval | None, limits: Limits | None, step: Callable[[], Tensor | float]
) -> Group:
    """Coordinates for one parameter: log(value − bound) if it has only a lower bound, and otherwise raw / size.

    The size is 1 under a constraint that transforms the raw values, and otherwise ``step()``, which is costly.
    """
    raw = values_of(parameter).clone()
    if isinstance(constraint, GreaterThan):
        floor = constraint.lower_bound
        start = (constraint.transform(raw) - floor).clamp_min(1e-300).log()
        lower, upper = start - _LOG_RANGE, start + _LOG_RANGE
        if limits is not None:
            lower, upper = torch.minimum(limits.lower.log(), start), torch.maximum(limits.upper.log(), start)
        # Nearer to its floor than this, a value cannot be told from it.
        lower = torch.maximum(lower, torch.minimum((1e-9 * floor.abs()).log(), start))

        def to_raw(logs: Tensor) -> Tensor:
            return constraint.inverse_transform(floor + logs.view(raw.shape).exp())

        return Group([parameter], to_raw, start.flatten(), lower.flatten(), upper.flatten())

    size = 1.0 if constraint is not None and constraint.enforced else step()
    lower, upper = torch.full_like(raw, -torch.inf), torch.full_like(raw, torch.inf)
    if constraint is not None and not constraint.enforced:
        lower, upper = (bound.expand_as(raw) / size for bound in constraint)
    start = (raw / size).flatten()
    return Group([parameter], lambda steps: steps.view(raw.shape) * size, start, lower.flatten(), upper.flatten())


def linear_group(parameters: list[nn.Parameter], basis: Tensor) -> Group:
    """Coordinates z with raw = present values + ``basis`` z, for the parameters flattened into one vector."""
    origin = torch.cat([values_of(parameter).flatten() for parameter in parameters])
    start = basis.new_zeros(basis.shape[1])
    return Group(parameters, lambda steps: origin + basis @ steps, start, start - torch.inf, start + torch.inf)


def located_group(points: nn.Parameter, unit: Tensor, lower: Tensor, upper: Tensor) -> Group:
    """Coordinates z with points = present points + ``unit`` z, within the box from ``lower`` to ``upper``, all (D,)."""
    origin = points.detach().clone()
    start, lowest, highest = (((each - origin) / unit).flatten() for each in (origin, lower, upper))
    return Group([points], lambda steps: origin + steps.view(origin.shape) * unit, start, lowest, highest)


class Coordinates:
    """All groups as one vector for SciPy."""

    def __init__(self, groups: list[Group]) -> None:
        self._groups = groups
        self.parameters = [parameter for group in groups for parameter in group.parameters]
        self.start, self.lower, self.upper = (
            np.concatenate([as_numpy(getattr(group, part)) for group in groups]) for part in ("start", "lower", "upper")
        )

    def only_of(self, parameters: set[nn.Parameter]) -> np.ndarray:
        """A mask of the coordinates that move none but these parameters."""
        groups = self._groups
        return np.repeat([parameters.issuperset(each.parameters) for each in groups], [len(g.start) for g in groups])

    def write(self, point: np.ndarray) -> Callable[[Mapping[Tensor, Tensor | None]], np.ndarray]:
        """Set the parameters, and return the function that carries their gradients back to the coordinates."""
        steps = torch.tensor(point, device=self.parameters[0].device, requires_grad=True)
        pieces = steps.split([len(group.start) for group in self._groups])
        raw = torch.cat([group.to_raw(piece).flatten() for group, piece in zip(self._groups, pieces, strict=True)])
        stores = [values_of(parameter) for parameter in self.parameters]
        for store, values in zip(stores, raw.detach().split([store.numel() for store in stores]), strict=True):
            store.copy_(values.view(store.shape))

        def pull_back(grads: Mapping[Tensor, Tensor | None]) -> np.ndarray:
            parts = [_flat_gradient(parameter, grads[parameter]) for parameter in self.parameters]
            return as_numpy(torch.autograd.grad(raw, steps, torch.cat(parts))[0])

        return pull_back


def _flat_gradient(parameter: Tensor, grad: Tensor | None) -> Tensor:
    if grad is None:
        return torch.zeros_like(values_of(parameter)).flatten()
    return values_of(grad.coalesce() if grad.is_sparse else grad).flatten()
