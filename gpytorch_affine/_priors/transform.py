"""``Transform``, the interface of affine maps between processes, and ``Pointwise``."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from numbers import Real
from typing import Any

import torch
from torch import Tensor, nn

from .._matrices.base import broadcast_batches
from .._matrices.gaps import evaluated_with_gaps, scale_columns_with_gaps
from .._support.arrays import as_finite, as_tensor, has_finite_sum
from .._support.autograd import Promoting
from .._support.derivatives import Order, differentiated, leibniz
from ..maps._functionals import FunctionalPart, Functionals, merged, points_of
from ..maps._sphere import Sphere


class Transform(nn.Module):
    """An affine map from a process f to a process g, shared by an ``AffineMean`` and an ``AffineKernel``."""

    batch_shape = torch.Size()

    @property
    def sphere(self) -> Sphere | None:
        """Which coordinates of the points that it pulls back to are latitude and longitude, if it knows of any."""
        return None

    def pull_back(self, rows: Functionals) -> Functionals:
        """Functionals L g + c as functionals of f: (L A) f + (L b + c) for g = A f + b. The prior follows from it."""
        raise NotImplementedError

    def rows_at(self, inputs: Tensor) -> list[Functionals]:
        """The pull-back of g(inputs), as consecutive runs of rows. A mean needs no single matrix for them all."""
        return [self.pull_back(Functionals.at(inputs))]

    def outputs(self, base_outputs: int | None) -> int | None:
        """How many outputs g has at each input, given f's. None is a single-output process."""
        return base_outputs

    def register_value(self, name: str, value: Any) -> None:
        """Hold a checked ``Parameter`` to be learned, or any other array as a buffer."""
        checked = as_finite(value, name)
        if isinstance(value, nn.Parameter):
            self.register_parameter(name, value)
        else:
            self.register_buffer(name, checked)

    def check_base(self, batch_shape: torch.Size) -> None:
        """Raise if this transform does not suit a base kernel of this batch shape."""


class Pointwise(Transform):
    """g(x) = α(x) f(x) + β(x).

    Args:
        scale: α. It may be zero or negative.
        shift: β.

    Each is a number, a tensor or ``Parameter`` (one value, or one for each element of the base kernel's batch),
    or a function or module from inputs (..., n, D) to values (..., n).

    >>> amplitude = Pointwise(scale=lambda x: x[..., 0].sin(), shift=nn.Parameter(torch.tensor(0.0)))
    """

    def __init__(self, scale: Any = 1.0, shift: Any = 0.0) -> None:
        super().__init__()
        for name, value in (("scale", scale), ("shift", shift)):
            if callable(value):
                setattr(self, name, value)
            elif isinstance(value, Real):
                setattr(self, name, as_finite(value, name).item())  # A Python float survives `.float()` unrounded.
            else:
                self.register_value(name, value)
        self.batch_shape = broadcast_batches(*(_batch_values(value).shape for value in self._tensors()))

    def _tensors(self) -> list[Tensor]:
        return [value for value in (self.scale, self.shift) if isinstance(value, Tensor)]

    def check_base(self, batch_shape: torch.Size) -> None:
        for value in self._tensors():
            if value.dim() and value.shape[-1] > 1 and value.shape != batch_shape[-value.dim() :]:
                raise ValueError(
                    f"Pointwise got a tensor of shape {tuple(value.shape)} for a kernel of batch shape "
                    f"{tuple(batch_shape)}; expected one value, or one for each batch element. For a value at each "
                    "input, pass a function of the inputs, so that it is defined at new inputs too. For one for each "
                    "output, use a Mixing."
                )

    def pull_back(self, rows: Functionals) -> Functionals:
        terms, offset = [], rows.offset
        for term in rows.parts:
            if term.boxes is not None and callable(self.scale):
                terms.append(replace(term, boxes=term.boxes.then(self._scaled)))
            elif term.order and callable(self.scale):
                for count, of_scale, of_base in leibniz(term.order):
                    terms.append(replace(self._scaled(term, of_scale, count), order=of_base))
            else:
                terms.append(self._scaled(term))
            if not (isinstance(self.shift, float) and self.shift == 0):
                offset = offset + term.applied_to(lambda points: self._at("shift", points).unsqueeze(-1)).squeeze(-1)
        return Functionals(merged(terms) if rows.has_derivatives else tuple(terms), offset)

    def _scaled(self, term: FunctionalPart, order: Order = (), count: int = 1) -> FunctionalPart:
        """The part with its columns multiplied by ``count`` times a derivative of the scale."""
        scale = differentiated(partial(self._at, "scale"), term.points if order else points_of(term.support), order)
        return replace(term, matrix=scale_columns_with_gaps(term.matrix, scale if count == 1 else count * scale))

    def _at(self, name: str, points: Tensor) -> Tensor:
        value = getattr(self, name)
        if callable(value):
            return evaluated_with_gaps(partial(_evaluated, value, name), points)
        values = _batch_values(torch.as_tensor(value, dtype=torch.float64, device=points.device))
        return values.unsqueeze(-1).expand(*values.shape, points.shape[-2])


def _batch_values(value: Tensor) -> Tensor:
    return value.squeeze(-1) if value.dim() else value


def _evaluated(function: Callable[[Tensor], Any], name: str, points: Tensor) -> Tensor:
    if isinstance(function, nn.Module):
        points = points.to(next((p.dtype for p in function.parameters() if p.is_floating_point()), points.dtype))
    with Promoting():
        values = function(points)
    values = as_tensor(values, f"The {name} function's result").to(points.device, torch.float64)
    if not has_finite_sum(values) and not values.isfinite().any():
        raise ValueError(f"The {name} function's result is NaN or infinite at every input. Expected finite numbers.")
    if values.shape == (*points.shape[:-1], 1):  # As from a network that ends in nn.Linear(..., 1).
        values = values.squeeze(-1)
    if values.dim() and values.shape[-1] != points.shape[-2]:
        raise ValueError(
            f"The {name} function returned shape {tuple(values.shape)} for inputs of shape {tuple(points.shape)}; "
            f"expected {tuple(points.shape[:-1])}, one value for each input."
        )
    return values if values.dim() else values.expand(points.shape[-2])
