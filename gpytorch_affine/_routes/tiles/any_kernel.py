"""Any kernel by tiles, differentiated by autograd."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial

import torch
from gpytorch.kernels import Kernel, ProductKernel, ScaleKernel
from linear_operator import to_dense
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from ..._matrices.base import BatchChange
from ..._support import memory, parallel
from ..._support.autograd import Promoting, graph_of, leaves_of, no_inference_mode
from ..._support.modules import rebatch_, twin
from ..._support.second_order import twice_differentiable
from ..base import Block
from ..places import Evaluate
from ..traits import Leaf, smoothness
from . import loop
from .distances import covar_dist
from .evaluate import LabelledKernel, evaluate, is_thread_safe
from .kernel_matrix import KernelEvaluator, TiledRoute
from .radial import Radial, RadialRoute, in_one_pass

_PROBED = 13  # Points on each side of a tile whose memory is measured.


class TilesRoute(TiledRoute):
    name, effort = "tiles", 2.5

    def evaluator(self, block: Block) -> tuple[KernelEvaluator, Sequence[Tensor]]:
        kernel, sample = block.leaf.kernel, block.left.points.detach()[..., :1, :]
        frozen, tracked = twin(kernel, Tensor.detach), torch.is_grad_enabled() and sample.numel()
        outside = leaves_of(graph_of([evaluate(frozen, sample, sample).grad_fn])) if tracked else []
        return AnyKernel(frozen, outside), [*kernel.parameters(), *outside]


def tiled_route(leaf: Leaf) -> TiledRoute:
    """The faster of the two routes by tiles that applies to this kernel."""
    return RadialRoute() if leaf.radial else TilesRoute()


class AnyKernel(KernelEvaluator):
    """A GPyTorch kernel, differentiated by autograd.

    Its tensors are its parameters, followed by any other tensors that it draws gradients from, as through a closure.
    """

    route = TilesRoute()

    def __init__(self, kernel: Kernel, outside: Sequence[Tensor] = ()) -> None:
        self._kernel = kernel
        self._outside = outside
        self._entry_bytes: float | None = None
        self.batch_shape, self.is_thread_safe = kernel.batch_shape, is_thread_safe(kernel)
        # A user's own kernel may not expect a batch of points.
        self.takes_batches = all(type(part).__module__.startswith(("gpytorch.", "torch.")) for part in kernel.modules())

    def _bound(self, like: Tensor, tensors: Sequence[Tensor]) -> Kernel:
        given = dict(zip(self._kernel.parameters(), tensors, strict=False))
        kernel = twin(self._kernel, lambda tensor: given[tensor] if tensor in given else tensor.to(like))
        for part in kernel.modules():
            if getattr(type(part), "covar_dist", None) is Kernel.covar_dist:
                part.covar_dist = covar_dist
        return kernel

    def tiles(self, first: Tensor, second: Tensor, *tensors: Tensor) -> loop.Tiles:
        first, second, *values = (tensor.detach() for tensor in (first, second, *tensors))
        bound = partial(self._bound, first, values)  # A copy for each tile, since `forward` may keep things on it.
        return lambda rows, columns: [evaluate(bound(), first[..., rows, :], second[..., columns, :])]

    def gradients(self, *arguments: Tensor) -> Callable[[slice, slice, Tensor], Sequence[Tensor | None]]:
        first, second, *tensors = arguments
        sources = [*tensors[: len(tensors) - len(self._outside)], *self._outside]

        @torch.enable_grad()
        def gradients(rows: slice, columns: slice, tile_grad: Tensor) -> Sequence[Tensor | None]:
            inputs = [first[..., rows, :], second[..., columns, :], *sources]
            tile = evaluate(self._bound(first, tensors), inputs[0], inputs[1]).expand_as(tile_grad)
            wanted = [tensor for tensor in inputs if tensor.requires_grad]
            if not tile.requires_grad:
                return [None] * len(inputs)
            found = iter(torch.autograd.grad(tile, wanted, tile_grad, bool(self._outside), allow_unused=True))
            return [next(found) if tensor.requires_grad else None for tensor in inputs]

        return gradients

    def sandwich(self, left: loop.TiledMatrix, right: loop.TiledMatrix, symmetric: bool, *arguments: Tensor) -> Tensor:
        points, _, *tensors = arguments
        result = None
        if symmetric and not self.batch_shape and type(self._kernel).forward is ProductKernel.forward:
            result = _radial_product(self._bound(points, tensors), points, left)
        return super().sandwich(left, right, symmetric, *arguments) if result is None else result

    def diagonal(self, points: Tensor, *tensors: Tensor) -> Tensor:
        kernel = self._bound(points, tensors)
        # Kernel.__call__ takes a batch of n diagonals of length n for a matrix unless the points have the batch too.
        points = points.expand(*self.like(points, points).shape, -1, -1)

        def variances(rows: slice) -> Tensor:
            some = points[..., rows, :]
            with Promoting(), nullcontext() if self.is_thread_safe else parallel.exclusively():
                values = to_dense(kernel.forward(some, some, diag=True))
            return values.diagonal(dim1=-2, dim2=-1) if values.dim() == some.dim() else values  # It ignored `diag`.

        chunks = memory.spans(points.shape[-2], 2 * memory.tile_size(points.device))
        return memory.in_chunks(variances, chunks, dim=-1, requires_grad=False)

    def _plain_block(self, first: Tensor, second: Tensor, *tensors: Tensor) -> Tensor:
        """GPyTorch's RBF and Matérn have wrong second derivatives in the lengthscale, unless points need one too."""
        first = first if first.requires_grad else first.detach().requires_grad_()
        return evaluate(self._bound(first, tensors), first, second)

    @twice_differentiable(_plain_block)
    def block(self, first: Tensor, second: Tensor, *tensors: Tensor) -> Tensor:
        return evaluate(self._bound(first, tensors), first, second)

    def entry_bytes(self, points: Tensor, *tensors: Tensor) -> float:
        """Twice what autograd saves of a small tile, since the backward pass holds about as much again."""
        if self._entry_bytes is None:
            saved: dict[int, int] = {}

            def note(tensor: Tensor) -> Tensor:
                if tensor.layout == torch.strided and tensor.numel() % _PROBED**2 == 0:  # Not weights or features.
                    saved[tensor.data_ptr()] = tensor.nbytes
                return tensor.detach()

            with no_inference_mode(), torch.enable_grad(), saved_tensors_hooks(note, lambda tensor: tensor):
                sample = points.detach()[..., torch.arange(_PROBED, device=points.device) % points.shape[-2], :]
                learned = [tensor.detach().clone().requires_grad_() for tensor in tensors]
                tile = evaluate(self._bound(sample, learned), sample, sample.flip(-2))
            self._entry_bytes = 2 * (tile.nbytes + sum(saved.values())) / tile.numel()
        return self._entry_bytes

    def in_space(self, first: Tensor, second: Tensor, *tensors: Tensor) -> tuple[Evaluate, Tensor, Tensor]:
        if not isinstance(kernel := self._bound(first, tensors), LabelledKernel):
            return super().in_space(first, second, *tensors)
        return partial(evaluate, kernel.base_kernel), first[..., :-1], second[..., :-1]

    def rebatch(self, change: BatchChange, *tensors: Tensor) -> tuple[KernelEvaluator, Sequence[Tensor]]:
        like = torch.empty(self.batch_shape, dtype=torch.float64, device=tensors[0].device if tensors else None)
        kernel = rebatch_(self._bound(like, [tensor.clone() for tensor in tensors]), change, change(like, 0).shape)
        outside = tensors[len(tensors) - len(self._outside) :]
        return AnyKernel(twin(kernel, Tensor.detach), self._outside), [*kernel.parameters(), *outside]


def _radial_product(product: ProductKernel, points: Tensor, side: loop.TiledMatrix) -> Tensor | None:
    """A K Aᵀ in one pass, if every factor is a radial kernel, scaled or not."""
    factors, scale = [], points.new_ones(())
    for factor in product.kernels:
        base = factor.base_kernel if type(factor) is ScaleKernel else factor
        if (nu := smoothness(base)) is None:
            return None
        own = points if factor.active_dims is None else points[..., factor.active_dims]
        factors.append((Radial(nu, base.batch_shape), own, base.lengthscale))
        scale = scale if base is factor else scale * factor.outputscale
    result = in_one_pass(factors, side)
    return None if result is None else scale * result
