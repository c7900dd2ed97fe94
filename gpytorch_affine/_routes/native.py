"""Kernels whose own operator is kept: SGPR, KISS-GP, RFF, linear, and deep kernels in training mode."""

import math

import torch
from gpytorch import kernels
from gpytorch.distributions import MultivariateNormal
from gpytorch.mlls import InducingPointKernelAddedLossTerm
from gpytorch.utils.grid import create_grid
from linear_operator import LinearOperator
from linear_operator.operators import DenseLinearOperator, DiagLinearOperator, LowRankRootAddedDiagLinearOperator
from torch import Tensor

from .._covariances.algebra import Sandwich, transformed
from .._covariances.base import Covariance, to_float64
from .._gpytorch.private import has_predicted
from .._support import memory
from .._support.autograd import Promoting
from .._support.cost import Cost
from .._support.modules import frozen, in_float64, twin
from .._support.training import keeping_state, training_parts
from .base import Block, Route
from .tiles.evaluate import evaluate, run_forward
from .traits import Leaf

_DENSE_COPIES = 8  # Of K, that autograd holds for a usual kernel.


class NativeCovariance(Sandwich):
    def routes(self) -> set[str]:
        return {"native"}


class NativeRoute(Route):
    """A K Bᵀ around the kernel's own operator for K."""

    name, requires = "native", frozenset({"structured"})

    def cost(self, block: Block) -> Cost:
        return Cost(0.0, 0.0, 0.0)  # Choosing such a kernel is choosing its structure.

    def build(self, block: Block) -> Covariance:
        leaf, left, right = block
        first, second, kernel = left.points, right.points, leaf.kernel
        if training_parts(kernel) and not isinstance(kernel, kernels.GridKernel):
            return transformed(left.matrix, _in_training(leaf.original, first, second), right.matrix)
        if getattr(kernel, "grid_is_dynamic", False):
            kernel = _with_grid_over(leaf, torch.cat([first.flatten(0, -2), second.flatten(0, -2)]).detach())
        elif leaf.stateful and in_float64(leaf.original) is leaf.original:  # What it caches then outlasts this call.
            kernel = leaf.original
        is_sgpr = isinstance(kernel, kernels.InducingPointKernel)  # Around an AffineKernel, a call hides its operator.
        operator = kernel.forward(first, second) if is_sgpr else run_forward(kernel, first, second)
        if right is not left and isinstance(operator, LowRankRootAddedDiagLinearOperator):
            operator = operator.linear_ops[0]  # SGPR's diagonal correction is independent of the data.
        return NativeCovariance(left.matrix, to_float64(operator), right.matrix)


def _in_training(kernel: kernels.Kernel, first: Tensor, second: Tensor) -> Covariance:
    """K from one call of a deep kernel. A lazy kernel matrix of its features is then taken by tiles."""
    shape = _DENSE_COPIES, first.shape[:-1].numel(), second.shape[-2]
    if not memory.fits(*shape, on=first.device):
        sample = _called(frozen(kernel), first.detach()[..., :2, :], second.detach()[..., :2, :])
        if isinstance(sample, Tensor | DenseLinearOperator):
            what = f"A {type(kernel).__name__} in training mode, which must be given all of its points at once,"
            memory.require(
                *shape, on=first.device, what=what, advice="Let its `forward` return the lazy `base_kernel(z1, z2)`"
            )
    with keeping_state(kernel) as in_double:
        return to_float64(_called(in_double, first, second))


def _called(kernel: kernels.Kernel, first: Tensor, second: Tensor) -> Tensor | LinearOperator:
    if type(kernel).forward is kernels.ProductKernel.forward:
        return evaluate(kernel, first, second, selected=True)
    with Promoting():
        return kernel.forward(first, second)


def _with_grid_over(leaf: Leaf, points: Tensor) -> kernels.GridInterpolationKernel:
    """A KISS-GP twin on the float64 version of the original's grid, extended by whole steps to cover the points.

    The kernel would lay a new grid at each call. Once it has predicted, it must keep that of the solved data.
    """
    original, axes = leaf.original, []
    if not has_predicted(original):
        corners = torch.stack(points.aminmax(dim=0)).to(original.grid[0].dtype)
        with torch.no_grad():
            run_forward(original, corners, corners)
    grid = create_grid(original.grid_sizes, original.grid_bounds, dtype=torch.float64, device=points.device)
    for axis, values in zip(grid, points.unbind(-1), strict=True):
        step = (axis[-1] - axis[0]) / (len(axis) - 1)
        gaps = (axis[0] - values.min()) / step, (values.max() - axis[-1]) / step
        before, after = (max(0, math.ceil(gap + 1.01)) for gap in gaps)
        what = "Extending the KISS-GP grid"
        memory.require(before + after, 64, on=points.device, what=what, advice="Ask for nearer points")
        steps = step * torch.arange(1, max(before, after) + 1, device=axis.device)
        axes.append(torch.cat([axis[0] - steps[:before].flip(0), axis, axis[-1] + steps[:after]]))
    extended = twin(leaf.kernel, lambda tensor: tensor)
    extended.grid_is_dynamic = False
    return extended.update_grid(axes)


def set_trace_term(kernel: kernels.InducingPointKernel, exact: Tensor, approximate: Tensor) -> None:
    """Make SGPR's bound charge for the variance that it misses in A f, where the kernel charged for that in f."""
    parts = (MultivariateNormal(torch.zeros_like(part), DiagLinearOperator(part)) for part in (exact, approximate))
    kernel.update_added_loss_term(
        "inducing_point_loss_term", InducingPointKernelAddedLossTerm(*parts, kernel.likelihood)
    )
