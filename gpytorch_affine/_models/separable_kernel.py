"""The default kernel for ``maps.outer``: a product of one field for each of its two maps."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .._kernels.factors import on_axes
from .._priors.separable import Factors, SeparableTerm
from .._priors.terms import KernelTerm, kernel_terms
from .._routes.traits import Leaf
from ..maps._functionals import Functionals
from ..maps._sphere import Sphere
from .field_kernel import FieldKernel


class SeparableFieldKernel(FieldKernel):
    """k = σ² k₁ k₂, where kᵢ = Matérn(ν) + (τᵢ² / σ²) RBF(fine_lengthscale) on the coordinates of map i.

    The first map has ``split`` coordinates. σ² is ``outputscale``, and ``fine_variance`` holds τ₁² and τ₂².
    """

    def __init__(self, dimension: int, split: int, sphere: Sphere | None = None) -> None:
        super().__init__(dimension, sphere)
        self.raw_fine_variance, self.split = torch.full((2,), -math.inf), split

    @property
    def axes(self) -> tuple[range, range]:
        """Each factor's coordinates, among those that the kernel is evaluated at."""
        split = self.split + bool(self.sphere and min(self.sphere) < self.split)
        return range(split), range(split, self.base_kernel.ard_num_dims + bool(self.sphere))

    def factor_terms(self, side: int) -> list[tuple[Any, Any]]:
        """The Matérn and any RBF of one factor, each on its own coordinates and with its multiplier."""
        terms: list[tuple[Any, Tensor | None]] = [(self.base_kernel, None)]
        if self.has_fine_scale:
            terms.append((self.fine_kernel, self.fine_variance[side] / self.outputscale))
        return [(on_axes(self.in_space(part), self.axes[side]), scale) for part, scale in terms]

    def forward(
        self, x1: Tensor, x2: Tensor, last_dim_is_batch: bool = False, diag: bool = False, **params: Any
    ) -> Any:
        result = self.outputscale
        for side, axes in enumerate(self.axes):
            points = x1[..., axes.start : axes.stop], x2[..., axes.start : axes.stop]
            values = ((part.forward(*points, diag=diag), scale) for part, scale in self.factor_terms(side))
            result = result * sum(each if scale is None else scale * each for each, scale in values)
        return result


@dataclass(frozen=True, eq=False)
class _Term(SeparableTerm):
    def factors(self, *sides: Functionals) -> Factors:
        """Its own, on any rows."""
        kernel = self.leaf.kernel

        def terms(side: int, whole: Tensor | None) -> list[KernelTerm]:
            (smooth, _), *fine = kernel.factor_terms(side)
            shares = ((part, share if whole is None else share * whole) for part, share in fine)
            detail = (KernelTerm(Leaf.of(part), share, is_fine_scale=True) for part, share in shares)
            return [KernelTerm(Leaf.of(smooth), whole), *detail]

        first, second = terms(0, kernel.outputscale), terms(1, None)
        return Factors(len(kernel.axes[0]), (first, second))


@kernel_terms.register(SeparableFieldKernel)
def _(kernel: SeparableFieldKernel) -> list[KernelTerm]:
    return [_Term(Leaf.of(kernel), shared_lengthscale=kernel.sphere)]
