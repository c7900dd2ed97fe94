"""Kernels that return a structured operator of their own (SGPR, KISS-GP, RFF, linear), which is kept."""

import gpytorch
import torch
from gpytorch import kernels
from gpytorch.distributions import MultivariateNormal
from gpytorch.mlls import InducingPointKernelAddedLossTerm
from linear_operator.operators import DiagLinearOperator, LowRankRootAddedDiagLinearOperator
from torch import Tensor

from .._modules import snapshot
from .._operators.affine import AffineCovariance
from .._operators.covariance import Covariance, precise
from .._rows import Term

_LOW_RANK = (kernels.LinearKernel, kernels.RFFKernel, kernels.SpectralDeltaKernel)
# What these return depends on all the points that they are given, so they cannot be cut into tiles.
_STATEFUL = (kernels.InducingPointKernel, kernels.GridKernel)


def has_structure(kernel: kernels.Kernel) -> bool:
    return isinstance(kernel, _LOW_RANK) or is_stateful(kernel)


def is_stateful(kernel: kernels.Kernel) -> bool:
    return any(isinstance(part, _STATEFUL) for part in kernel.modules())


class NativeCovariance(AffineCovariance):
    def routes(self) -> set[str]:
        return {"native"}


def native_covariance(kernel: kernels.Kernel, left: Term, right: Term) -> Covariance:
    """A K Bᵀ around the kernel's own operator for K."""
    if is_stateful(kernel) or (isinstance(kernel, kernels.RFFKernel) and not hasattr(kernel, "randn_weights")):
        dtype = kernel.dtype  # These keep what they compute, so they must run as themselves.
    else:
        kernel, dtype = snapshot(kernel), torch.float64
    first = left.points.to(dtype)
    with gpytorch.settings.lazily_evaluate_kernels(False):
        operator = kernel.forward(first, first if right is left else right.points.to(dtype))
    if right is not left and isinstance(operator, LowRankRootAddedDiagLinearOperator):
        operator = operator._linear_op  # SGPR's diagonal correction is independent of the data, as for new points.
    return NativeCovariance(left.matrix, precise(operator), right.matrix)


def set_trace_term(kernel: kernels.InducingPointKernel, exact: Tensor, approximate: Tensor) -> None:
    """Make SGPR's bound charge for the variance that it misses in A f, where the kernel charged for that in f."""
    parts = (MultivariateNormal(torch.zeros_like(part), DiagLinearOperator(part)) for part in (exact, approximate))
    kernel.update_added_loss_term(
        "inducing_point_loss_term", InducingPointKernelAddedLossTerm(*parts, kernel.likelihood)
    )
