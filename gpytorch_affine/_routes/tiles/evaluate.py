"""One dense block of any GPyTorch kernel, without touching GPyTorch's global settings where that can be avoided."""

from functools import partial, reduce

import gpytorch
import torch
from gpytorch.kernels import AdditiveKernel, Kernel, ProductKernel, RQKernel, ScaleKernel
from linear_operator import LinearOperator, to_dense
from torch import Tensor

from ..._covariances.places import Places
from ..._kernels.anisotropic import AnisotropicKernel
from ..._kernels.stock import STATIONARY, inner_kernels
from ..._support import parallel
from ..._support.autograd import Promoting
from ..._support.cost import rates_on
from ..._support.random import spread_over
from ..base import Block
from ..places import places_of
from ..traits import smoothness
from .radial import Radial

_COMBINERS = (ScaleKernel.forward, ProductKernel.forward, AdditiveKernel.forward, AnisotropicKernel.forward)


class LabelledKernel(Kernel):
    """A kernel around a ``base_kernel``, on points that end in a label. Its ``forward`` can be called directly."""


def evaluate(kernel: Kernel, first: Tensor, second: Tensor, selected: bool = False) -> Tensor:
    """K(first, second). ``selected`` says that the kernel's ``active_dims`` has been applied."""
    if kernel.active_dims is not None and not selected:
        first, second = first[..., kernel.active_dims], second[..., kernel.active_dims]
    forward, nu = type(kernel).forward, smoothness(kernel)
    if nu is not None:
        return Radial(nu, kernel.batch_shape).block(first, second, kernel.lengthscale)
    if isinstance(kernel, LabelledKernel):
        return kernel.forward(first, second)
    if forward is ScaleKernel.forward:
        return kernel.outputscale[..., None, None] * evaluate(kernel.base_kernel, first, second, selected=True)
    if forward is AnisotropicKernel.forward:
        first, second = kernel.mapped(first, second)
        return evaluate(kernel.base_kernel, first, second, selected=True)
    if forward in _COMBINERS:  # GPyTorch would multiply two structured factors through approximate roots.
        combine = torch.mul if forward is ProductKernel.forward else torch.add
        return reduce(combine, (evaluate(part, first, second) for part in kernel.kernels))
    if type(kernel) in STATIONARY and first.shape[-2]:
        centre = first.detach()[..., :1, :]
        first, second = first - centre, second - centre
    if forward is RQKernel.forward:  # GPyTorch's power, with the three in its gradient, takes five times as long.
        alpha = kernel.alpha.unsqueeze(-1)
        scale = kernel.lengthscale * (2 * alpha).sqrt()
        return torch.exp(-alpha * kernel.covar_dist(first / scale, second / scale, square_dist=True).log1p())
    with Promoting():
        return to_dense(run_forward(kernel, first, second))


@torch.no_grad()
def takes_batches(kernel: Kernel, points: Tensor) -> bool:
    """Whether an unbatched kernel is right on batches of these points. A user's may raise, or give other values."""
    if kernel.batch_shape or points.dim() > 2:
        return False
    first, second = points[spread_over(len(points), 15, points.device)].view(5, 3, -1).split([1, 2], 1)
    expected = torch.stack([evaluate(kernel, *pair, selected=True) for pair in zip(first, second, strict=True)])
    try:
        together = evaluate(kernel, first, second, selected=True)
    except Exception:
        return False
    return together.shape == expected.shape and torch.allclose(together, expected, 1e-9, 0)


def places_on_grids(block: Block) -> Places:
    """The ``Places`` of a block's K, without A and B, for a route that looks its entries up in a table."""
    leaf, left, right = block
    kernel = partial(evaluate, leaf.kernel, selected=True)
    return places_of(kernel, left.support, right.support, rates_on(left.matrix.device).lookup)


def run_forward(kernel: Kernel, first: Tensor, second: Tensor) -> Tensor | LinearOperator:
    """What a kernel returns for points that its ``active_dims`` has selected."""
    if not _calls_kernels(kernel):
        return kernel.forward(first, second)
    # GPyTorch evaluates inner kernels by switching a global flag, which two threads would leave switched.
    with parallel.exclusively():
        return gpytorch.lazy.LazyEvaluatedKernelTensor(first, second, kernel=kernel).evaluate_kernel()


def is_thread_safe(kernel: Kernel) -> bool:
    """Whether several threads can ``evaluate`` copies of this kernel at once."""
    if type(kernel).forward not in _COMBINERS and not isinstance(kernel, LabelledKernel):
        return not _calls_kernels(kernel)
    return all(map(is_thread_safe, inner_kernels(kernel)))


def _calls_kernels(kernel: Kernel) -> bool:
    holds_one = any(isinstance(part, Kernel) for child in kernel.children() for part in child.modules())
    return holds_one or type(kernel).__call__ is not Kernel.__call__
