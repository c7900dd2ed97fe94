"""``Leaf``: a kernel as the routes receive it, with the traits that decide which routes apply.

Exact types decide, since a subclass may compute anything and ``Kernel.is_stationary`` errs both ways.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch
from gpytorch import kernels
from gpytorch.kernels import Kernel

from .._kernels.anisotropic import AnisotropicKernel, is_stationary, unstretched
from .._kernels.stock import COMBINERS, MATERNS, SEPARABLE, inner_kernels
from .._support.modules import frozen, twin
from .._support.training import training_parts

_LOW_RANK = (kernels.LinearKernel, kernels.RFFKernel, kernels.SpectralDeltaKernel)
_STATEFUL = (kernels.InducingPointKernel, kernels.GridKernel)


@dataclass(frozen=True, eq=False)
class Leaf:
    """A kernel that is not a sum, a multiple or a transform. It may be a product.

    Attributes:
        kernel: A float64 snapshot with no ``active_dims``, since the points have been selected. Gradients flow back.
        original: The module that it was taken from.
        stationary: k(x, y) depends only on x − y.
        even: It is stationary, and depends only on |x − y| along each axis. An ``AnisotropicKernel`` is not.
        separable: It is stationary, and a product of one function for each axis.
        smoothness: ν of a Matérn, infinity for an RBF, anisotropic or not. None if there is no fused radial formula.
        stateful: Its values depend on all the points of a call (SGPR, KISS-GP, a network in training mode), so it
            cannot be cut into tiles.
        structured: It returns a structured operator of its own: it is stateful or of low rank.
        shares_lengthscale: On the sphere, one parameter is the lengthscale of both x and y.
    """

    kernel: Kernel
    original: Kernel
    stationary: bool
    even: bool
    separable: bool
    smoothness: float | None
    stateful: bool
    structured: bool
    shares_lengthscale: bool = False

    @staticmethod
    def of(kernel: Kernel) -> Leaf:
        snapshot = twin(kernel, lambda tensor: tensor.to(torch.float64, copy=True))
        snapshot.active_dims = None
        stateful = any(isinstance(part, _STATEFUL) for part in kernel.modules()) or bool(training_parts(kernel))
        structured = stateful or isinstance(unstretched(kernel), _LOW_RANK)
        symmetries = is_stationary(kernel), _is_even(kernel), _is_separable(kernel)
        return Leaf(snapshot, kernel, *symmetries, smoothness(unstretched(kernel)), stateful, structured)

    def in_eval_mode(self) -> Leaf:
        """This leaf as a fixed function of two points, for trial evaluations that must leave its state alone."""
        return Leaf.of(frozen(self.original)) if self.stateful and training_parts(self.kernel) else self

    @property
    def radial(self) -> bool:
        return self.smoothness is not None

    @property
    def axial(self) -> bool:
        """Whether it is radial and, on the sphere, the same all round the axis at any values of its parameters."""
        return self.radial and self.even and (self.shares_lengthscale or self.kernel.lengthscale.shape[-1] == 1)

    @property
    def batch_shape(self) -> torch.Size:
        return self.kernel.batch_shape

    def prepare(self, dimension: int) -> None:
        """Raise unless this is a covariance on points with this many coordinates, and draw any random features."""
        if self.kernel.ard_num_dims not in (None, dimension):
            raise ValueError(
                f"The {type(self.kernel).__name__} has ard_num_dims={self.kernel.ard_num_dims}, but the points have "
                f"{dimension} coordinates; expected the same number. Change ard_num_dims, or set active_dims."
            )
        _check_cosines(self.kernel, dimension)
        for part, original in zip(self.kernel.modules(), self.original.modules(), strict=True):
            if lacks_weights(part):  # The original must keep the weights that it draws on first use.
                point = original.raw_lengthscale.new_zeros(1, dimension)
                self.original.forward(point, point)
                part.register_buffer("randn_weights", original.randn_weights.double())


def lacks_weights(part: torch.nn.Module) -> bool:
    """Whether this is an ``RFFKernel`` that has yet to draw its weights."""
    return isinstance(part, kernels.RFFKernel) and not hasattr(part, "randn_weights")


def smoothness(kernel: Kernel) -> float | None:
    """ν of a stock Matérn, infinity for a stock RBF, and None for all else, subclasses included."""
    if type(kernel) is kernels.RBFKernel:
        return math.inf
    return kernel.nu if type(kernel) in MATERNS else None


def _is_even(kernel: Kernel) -> bool:
    return is_stationary(kernel) and not any(isinstance(part, AnisotropicKernel) for part in kernel.modules())


def _is_separable(kernel: Kernel) -> bool:
    if type(kernel) not in COMBINERS or type(kernel) is kernels.AdditiveKernel:
        return type(kernel) in SEPARABLE
    return all(
        _is_separable(part) or (part.active_dims is not None and len(part.active_dims) == 1 and _is_even(part))
        for part in inner_kernels(kernel)
    )


def _check_cosines(kernel: Kernel, dimension: int) -> None:
    if type(kernel) is kernels.CosineKernel and dimension > 1:
        raise ValueError(
            f"Got a CosineKernel on {dimension} coordinates, where cos |x − y| is not a covariance; expected one. Give "
            "it `active_dims`, multiply one for each axis, or use a PeriodicKernel or SpectralMixtureKernel."
        )
    if type(kernel) in (kernels.ScaleKernel, AnisotropicKernel):
        _check_cosines(kernel.base_kernel, dimension)
    for part in kernel.kernels if isinstance(kernel, kernels.ProductKernel | kernels.AdditiveKernel) else ():
        _check_cosines(part, dimension if part.active_dims is None else part.active_dims.numel())
