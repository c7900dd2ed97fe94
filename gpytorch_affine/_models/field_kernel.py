"""The default kernel: a Matérn of learned smoothness, and variation that is finer than the rows."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

import torch
from gpytorch.constraints import Positive
from gpytorch.kernels import Kernel, MaternKernel, RBFKernel, ScaleKernel
from torch import Tensor

from .._kernels.anisotropic import unstretched
from .._kernels.matern import AnyOrderMatern
from .._priors.terms import KernelTerm, kernel_terms
from .._routes.traits import Leaf
from .._support.modules import hyperparameter, twin
from ..maps._sphere import Sphere


def log_scale() -> Positive:
    """A positive constraint that treats all units alike, which softplus does not."""
    return Positive(transform=torch.exp, inv_transform=torch.log)


class FieldKernel(ScaleKernel):
    """k = outputscale · Matérn(ν, lengthscale) + fine_variance · RBF(fine_lengthscale), with ARD in both.

    It starts as a Matérn-3/2, or one order more for each that an observed derivative has, with no fine-scale term. Only
    ``fit`` sets ν and that term, so they are not parameters.

    Its ``base_kernel`` may be replaced by an ``AnisotropicKernel`` of a Matérn. The fine-scale term has the rows'
    shape, and is not rotated.

    On a ``sphere`` the lengthscales are in km. That of longitude serves for x and y, and that of latitude for z, so
    the kernel is the same all round the Earth's axis.
    """

    raw_fine_variance: Tensor
    sphere: Sphere | None = None

    def __init__(self, dimension: int, sphere: Sphere | None = None) -> None:
        matern = MaternKernel(nu=1.5, ard_num_dims=dimension, lengthscale_constraint=log_scale())
        super().__init__(matern, outputscale_constraint=log_scale())
        self.fine_kernel = RBFKernel(ard_num_dims=dimension, lengthscale_constraint=log_scale())
        del self.fine_kernel.raw_lengthscale
        self.fine_kernel.register_buffer("raw_lengthscale", torch.zeros(1, dimension))
        self.register_buffer("raw_fine_variance", torch.tensor(-math.inf))
        self.sphere = sphere

    @property
    def matern(self) -> Kernel:
        return unstretched(self.base_kernel)

    def sphere_of(self, part: Kernel) -> Sphere | None:
        """The sphere whose x and y share a lengthscale of this part. A rotated Matérn stretches them freely."""
        return self.sphere if part is unstretched(part) else None

    def in_space(self, part: Kernel) -> Kernel:
        """The Matérn or the RBF, with a lengthscale for each coordinate that it is evaluated at."""
        if (sphere := self.sphere_of(part)) is None:
            return part
        sources, own = sphere.sources(part.ard_num_dims), part.raw_lengthscale
        expanded = twin(part, lambda tensor: tensor[..., sources] if tensor is own else tensor)
        expanded.ard_num_dims = len(sources)
        return expanded

    def set_order(self, nu: float) -> None:
        """Set ν. Past 5/2, which is as far as GPyTorch's formula goes, the Matérn becomes an ``AnyOrderMatern``."""
        self.matern.nu, self.matern.__class__ = nu, MaternKernel if nu <= 2.5 else AnyOrderMatern

    @property
    def fine_variance(self) -> Tensor:
        return self.raw_fine_variance.exp()

    @property
    def has_fine_scale(self) -> bool:
        return bool((self.raw_fine_variance > -math.inf).any())

    def forward(
        self, x1: Tensor, x2: Tensor, last_dim_is_batch: bool = False, diag: bool = False, **params: Any
    ) -> Any:
        options = {"last_dim_is_batch": last_dim_is_batch, "diag": diag, **params}
        smooth = self.outputscale * self.in_space(self.base_kernel).forward(x1, x2, **options)
        if not self.has_fine_scale:
            return smooth
        return smooth + self.fine_variance * self.in_space(self.fine_kernel).forward(x1, x2, **options)

    def get_extra_state(self) -> Tensor:
        return torch.tensor(self.matern.nu)

    def set_extra_state(self, state: Tensor) -> None:
        self.set_order(float(state))

    def _load_from_state_dict(self, state: dict[str, Tensor], prefix: str, *args: Any, **kwargs: Any) -> None:
        if f"{prefix}raw_outputscale" in state and f"{prefix}raw_fine_variance" not in state:  # Format 1: a Matérn-3/2.
            first = FieldKernel(self.base_kernel.ard_num_dims).state_dict(prefix=prefix)
            state.update({name: value for name, value in first.items() if "fine_" in name or "extra_state" in name})
        super()._load_from_state_dict(state, prefix, *args, **kwargs)


@kernel_terms.register(FieldKernel)
def _(kernel: FieldKernel) -> list[KernelTerm]:
    def term(part: Kernel, scale: Tensor) -> KernelTerm:
        sphere = kernel.sphere_of(part)
        leaf = replace(Leaf.of(kernel.in_space(part)), original=part, shares_lengthscale=bool(sphere))
        return KernelTerm(leaf, scale, is_fine_scale=part is kernel.fine_kernel, shared_lengthscale=sphere)

    smooth = term(kernel.base_kernel, hyperparameter(kernel, "outputscale"))
    return (
        [smooth, term(kernel.fine_kernel, kernel.raw_fine_variance.double().exp())]
        if kernel.has_fine_scale
        else [smooth]
    )
