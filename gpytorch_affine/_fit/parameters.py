"""The parameters that a search may change, read and written through their constraints."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from gpytorch.constraints import Interval
from torch import Tensor, nn

from .coordinates import values_of

State = list[Tensor]


def state_of(parameters: Sequence[Tensor]) -> State:
    """A copy of the parameters' raw values, for ``restore``."""
    return [values_of(parameter).clone() for parameter in parameters]


def restore(parameters: Sequence[Tensor], state: Sequence[Tensor]) -> None:
    for parameter, values in zip(parameters, state, strict=True):
        values_of(parameter).copy_(values)


class Parameters:
    """A mapping from each learned raw parameter to its constrained value. Setting any other does nothing."""

    def __init__(self, model: Any, learned: list[nn.Parameter]) -> None:
        constraints = {parameter: constraint for _, parameter, constraint in model.named_parameters_and_constraints()}
        self.learned = learned
        self.constraints: dict[Any, Interval | None] = {parameter: constraints[parameter] for parameter in learned}

    def __contains__(self, parameter: Any) -> bool:
        return parameter in self.constraints

    def __getitem__(self, parameter: Tensor) -> Tensor:
        constraint = self.constraints.get(parameter)
        return (parameter.data if constraint is None else constraint.transform(parameter.data)).clone()

    def __setitem__(self, parameter: Tensor, value: Tensor) -> None:
        """Set a value, clamped to 1% inside its bounds, since on a bound the raw value's gradient vanishes."""
        if parameter not in self:
            return
        if (constraint := self.constraints[parameter]) is not None:
            lower, upper = constraint
            margins = [0.01 * torch.minimum(upper - lower, bound.abs()).nan_to_num(posinf=0) for bound in constraint]
            value = constraint.inverse_transform(value.clamp(lower + margins[0], upper - margins[1]))
        parameter.data.copy_(value)

    @contextmanager
    def restored(self) -> Iterator[None]:
        """On leaving, put back the values from before."""
        state = state_of(self.learned)
        try:
            yield
        finally:
            restore(self.learned, state)
