"""The transform that mixes latent processes into outputs."""

from typing import Any

import torch
from torch import Tensor, nn

from .._support.arrays import as_finite
from .transform import Transform


class Mixing(Transform):
    """g(x) = W f(x) + b: P outputs from Q independent latent processes.

    The ``base`` of its ``AffineKernel`` and ``AffineMean`` is a list of Q kernels or means, or one shared by all.
    Outputs are interleaved, as ``MultitaskMultivariateNormal`` expects.

    Args:
        weight: W, of shape (P, Q) and any rank. A ``Parameter`` is learned.
        shift: b, a number or one for each output.

    >>> Mixing(torch.nn.Parameter(torch.randn(3, 2))).weight.shape
    torch.Size([3, 2])
    """

    weight: Tensor
    shift: Tensor

    def __init__(self, weight: Any, shift: Any = None) -> None:
        super().__init__()
        values = as_finite(weight, "weight")
        shape = values.shape
        if len(shape) != 2 or not shape.numel():
            raise ValueError(
                f"weight has shape {tuple(shape)}; expected (outputs, latents). For one latent, pass w[:, None]."
            )
        shift = torch.zeros_like(values[:, 0]) if shift is None else shift
        if (given := as_finite(shift, "shift").shape) not in ((), (1,), shape[:1]):
            raise ValueError(f"shift has shape {tuple(given)}; expected ({shape[0]},), one for each output.")
        self.register_value("weight", weight)
        self.register_value("shift", shift)

    def outputs(self, base_outputs: int | None) -> int:
        if base_outputs is not None:
            raise ValueError(
                "Mixing got a base with several outputs; expected single-output latents. Multiply the weights."
            )
        return self.weight.shape[0]


def as_base(owner: str, base: Any, kind: type, transform: Any) -> nn.Module:
    """A checked base for a transform: one module, or a ``ModuleList`` with one for each latent of a ``Mixing``."""
    several = isinstance(base, list | tuple | nn.ModuleList) and isinstance(transform, Mixing)
    if not isinstance(transform, Transform) or not all(
        isinstance(each, kind) for each in (base if several else [base])
    ):
        raise TypeError(
            f"{owner} got a {type(base).__name__} and a {type(transform).__name__}; expected a GPyTorch "
            f"{kind.__name__} and a transform, as in `{owner}(base, Pointwise(2.0))`. Only a Mixing takes a list."
        )
    if isinstance(transform, Mixing) and several and len(base) != transform.weight.shape[1]:
        raise ValueError(
            f"{owner} got a list of {len(base)} for a weight of shape {tuple(transform.weight.shape)}; expected "
            f"{transform.weight.shape[1]}, one for each column. Is the weight transposed?"
        )
    return nn.ModuleList(base) if several else base


def each_base(base: nn.Module) -> list[Any]:
    return list(base) if isinstance(base, nn.ModuleList) else [base]
