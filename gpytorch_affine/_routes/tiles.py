"""Any kernel on any points, evaluated a tile at a time and again for gradients, so that K is never held."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any, ClassVar

import gpytorch
import torch
from gpytorch.kernels import Kernel, ProductKernel
from linear_operator import LinearOperator, to_dense
from linear_operator.utils.generic import _to_helper
from torch import Tensor

from .. import _memory
from .._matrices.base import BatchChange, Index, broadcast_batches
from .._modules import rebatch_, stock_forward, twin, with_parameters
from .._operators.covariance import Covariance, presented
from . import tiling


class Formula:
    """A kernel as a function of two sets of points and of some tensors, which are held elsewhere."""

    name: ClassVar[str]
    batch_shape: torch.Size

    def prepare(self, first: Tensor, second: Tensor, *tensors: Tensor) -> tuple[Tensor, ...]:
        """The arguments of ``tiles`` and ``gradients``, as differentiable functions of the points and tensors."""
        return first, second, *tensors

    def tiles(self, first: Tensor, second: Tensor, *tensors: Tensor) -> tiling.Tiles:
        """A function that evaluates tiles of K without gradients."""
        raise NotImplementedError

    def gradients(self, *arguments: Tensor) -> Callable[[slice, slice, Tensor], Sequence[Tensor | None]]:
        """A function from the gradient of a tile to those of its points and of the tensors that require one."""
        raise NotImplementedError

    def diagonal(self, points: Tensor, *tensors: Tensor) -> Tensor:
        raise NotImplementedError

    def rebatch(self, change: BatchChange, *tensors: Tensor) -> tuple[Formula, Sequence[Tensor]]:
        raise NotImplementedError

    def project(self, left: tiling.Side, right: tiling.Side, symmetric: bool, *arguments: Tensor) -> Tensor:
        """A K Bᵀ, from points in the order of the sides' blocks."""
        prepared = self.prepare(*arguments)
        return _TiledProjection.apply(self, left, right, symmetric, left.values, right.values, *prepared)

    def like(self, first: Tensor, second: Tensor) -> Tensor:
        """A tensor with K's batch shape, dtype and device."""
        return first.new_empty(broadcast_batches(self.batch_shape, first.shape[:-2], second.shape[:-2]))


class KernelMatrix(Covariance):
    """K(first, second), lazy. ``symmetric`` promises that the two are the same points."""

    def __init__(self, first: Tensor, second: Tensor, *tensors: Tensor, formula: Formula, symmetric: bool) -> None:
        super().__init__(first, second, *tensors, formula=formula, symmetric=symmetric)
        self.first, self.second, self.tensors = first, first if symmetric else second, tensors
        self.formula = formula
        self.is_psd = symmetric
        self._shape = torch.Size((*formula.like(first, second).shape, first.shape[-2], second.shape[-2]))

    def to(self, *args: Any, **kwargs: Any) -> LinearOperator:
        device, dtype = _to_helper(*args, **kwargs)
        return presented(KernelMatrix(*(arg.to(device) for arg in self._args), **self._kwargs), dtype or self.dtype)

    def type(self, dtype: torch.dtype) -> LinearOperator:
        return self.to(dtype)

    def routes(self) -> set[str]:
        return {self.formula.name}

    def _size(self) -> torch.Size:
        return self._shape

    def _transpose_nonbatch(self) -> KernelMatrix:
        return self if self.is_psd else KernelMatrix(self.second, self.first, *self.tensors, **self._kwargs)

    def _select(self, rows: Index, columns: Index) -> KernelMatrix:
        points = self.first[..., rows, :], self.second[..., columns, :]
        return KernelMatrix(*points, *self.tensors, formula=self.formula, symmetric=self.is_psd and rows is columns)

    def _rebatch(self, change: BatchChange) -> KernelMatrix:
        formula, tensors = self.formula, self.tensors
        if formula.batch_shape:
            formula, tensors = formula.rebatch(change, *tensors)
        points = change(self.first, 2), change(self.second, 2)
        return KernelMatrix(*points, *tensors, formula=formula, symmetric=self.is_psd)

    def _diagonal(self) -> Tensor:
        if not self.is_psd:  # Users' kernels often assume equal inputs when asked for a diagonal.
            return super()._diagonal()
        return self.formula.diagonal(self.first, *self.tensors).expand(self.shape[:-1])

    def _project(self, left: LinearOperator, right: LinearOperator) -> Tensor:
        symmetric = self.is_psd and left is right
        sides = tiling.Side(left), None if symmetric else tiling.Side(right)
        first, second = sides[0], sides[1] or sides[0]
        if first.columns == 0 or second.columns == 0:
            batch_shape = broadcast_batches(self.batch_shape, left.batch_shape, right.batch_shape)
            return self.first.new_zeros(*batch_shape, first.rows, second.rows)
        points = self.first[..., first.order, :], self.second[..., second.order, :]
        # The left side reduces every tile, and the right side only what is left.
        if _cost(second, first) < _cost(first, second):
            return self.formula.project(second, first, False, *points[::-1], *self.tensors).mT
        return self.formula.project(first, second, symmetric, *points, *self.tensors)


def _cost(left: tiling.Side, right: tiling.Side) -> int:
    return left.work * right.columns + 4 * left.rows * right.work


class _TiledProjection(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, formula: Formula, left: tiling.Side, right: tiling.Side, symmetric: bool, *inputs: Any
    ) -> Tensor:
        arguments = inputs[2:]
        ctx.plan = formula, left, right, symmetric
        ctx.save_for_backward(*arguments)
        return tiling.project(formula.tiles(*arguments), 1, left, right, formula.like(*arguments[:2]), symmetric)[0]

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        formula, left, right, symmetric = ctx.plan
        needs_left, needs_right, *needs = ctx.needs_input_grad[4:]
        arguments = [saved.detach().requires_grad_(need) for saved, need in zip(ctx.saved_tensors, needs, strict=True)]
        first, second, *tensors = arguments
        like = formula.like(first, second)

        left_grad = right_grad = None
        if needs_right:
            both = grad + grad.mT if symmetric else grad
            right_grad = tiling.right_gradient(both, formula.tiles(*arguments), left, right, like)
        if needs_left and not symmetric:
            left_grad = tiling.right_gradient(grad.mT, formula.tiles(second, first, *tensors), right, left, like)

        totals = [torch.zeros_like(argument) if need else None for argument, need in zip(arguments, needs, strict=True)]
        if any(needs):
            gradients = formula.gradients(*arguments)
            for rows, columns, tile_grad in tiling.tile_gradients(grad, left, right, symmetric):
                parts = gradients(rows, columns, tile_grad.sum_to_size(*like.shape, *tile_grad.shape[-2:]))
                for place, (total, part) in enumerate(zip(totals, parts, strict=True)):
                    if total is not None and part is not None:
                        target = total[..., (rows, columns)[place], :] if place < 2 else total
                        target += part.sum_to_size(target.shape)
        return None, None, None, None, left_grad, right_grad, *totals


class AnyKernel(Formula):
    """A GPyTorch kernel, differentiated by autograd.

    Its tensors are its parameters, followed by any other tensors that it draws gradients from, as through a closure.
    """

    name = "tiles"

    def __init__(self, kernel: Kernel, outside: Sequence[Tensor] = ()) -> None:
        self._kernel = kernel
        self._outside = outside
        self.batch_shape = kernel.batch_shape

    @staticmethod
    def of(kernel: Kernel, points: Tensor) -> tuple[AnyKernel, Sequence[Tensor]]:
        """The formula and tensors of a kernel as it is now, in float64, with ``active_dims`` already applied."""
        sample = points.detach()[..., :1, :]
        if any(isinstance(part, gpytorch.kernels.RFFKernel) for part in kernel.modules()):
            kernel.forward(*[sample.to(kernel.dtype)] * 2)  # It draws its weights on first use.
        current = twin(kernel, lambda tensor: tensor.to(torch.float64, copy=True))
        current.active_dims = None
        parameters = list(current.parameters())
        frozen = twin(current, Tensor.detach)
        outside = _leaves(evaluate(frozen, sample, sample)) if torch.is_grad_enabled() and sample.numel() else []
        return AnyKernel(frozen, outside), [*parameters, *outside]

    def _bound(self, like: Tensor, tensors: Sequence[Tensor]) -> Kernel:
        return with_parameters(self._kernel, dict(zip(self._kernel.parameters(), tensors, strict=False)), like)

    def tiles(self, first: Tensor, second: Tensor, *tensors: Tensor) -> tiling.Tiles:
        kernel = self._bound(first, [tensor.detach() for tensor in tensors])
        first, second = first.detach(), second.detach()
        return lambda rows, columns: [evaluate(kernel, first[..., rows, :], second[..., columns, :])]

    def gradients(self, *arguments: Tensor) -> Callable[[slice, slice, Tensor], Sequence[Tensor | None]]:
        first, second, *tensors = arguments
        kernel = self._bound(first, tensors)
        sources = [*tensors[: len(tensors) - len(self._outside)], *self._outside]

        @torch.enable_grad()
        def gradients(rows: slice, columns: slice, tile_grad: Tensor) -> Sequence[Tensor | None]:
            inputs = [first[..., rows, :], second[..., columns, :], *sources]
            tile = evaluate(kernel, *inputs[:2]).expand_as(tile_grad)
            wanted = [tensor for tensor in inputs if tensor.requires_grad]
            if not tile.requires_grad:
                return [None] * len(inputs)
            found = iter(torch.autograd.grad(tile, wanted, tile_grad, bool(self._outside), allow_unused=True))
            return [next(found) if tensor.requires_grad else None for tensor in inputs]

        return gradients

    def diagonal(self, points: Tensor, *tensors: Tensor) -> Tensor:
        kernel = self._bound(points, tensors)
        # Kernel.__call__ takes a batch of n diagonals of length n for a matrix unless the points have the batch too.
        points = points.expand(*self.like(points, points).shape, -1, -1)
        return _memory.in_chunks(
            lambda rows: to_dense(kernel(points[..., rows, :], diag=True)),
            _memory.spans(points.shape[-2], 4 * _memory.tile_size(points.device)),
            dim=-1,
            requires_grad=False,
        )

    def rebatch(self, change: BatchChange, *tensors: Tensor) -> tuple[Formula, Sequence[Tensor]]:
        like = torch.empty(self.batch_shape, dtype=torch.float64, device=tensors[0].device if tensors else None)
        kernel = rebatch_(self._bound(like, [tensor.clone() for tensor in tensors]), change, change(like, 0).shape)
        outside = tensors[len(tensors) - len(self._outside) :]
        return AnyKernel(twin(kernel, Tensor.detach), self._outside), [*kernel.parameters(), *outside]


def evaluate(kernel: Kernel, first: Tensor, second: Tensor) -> Tensor:
    """One dense block of a kernel."""
    if stock_forward(kernel) is ProductKernel.forward and kernel.active_dims is None:
        # GPyTorch multiplies two structured factors through approximate roots.
        return reduce(torch.mul, (evaluate(factor, first, second) for factor in kernel.kernels))
    with gpytorch.settings.lazily_evaluate_kernels(False):
        return to_dense(kernel(first, second))


def _leaves(result: Tensor) -> list[Tensor]:
    """The leaf tensors that gradients of ``result`` reach."""
    seen, pending = [], [result.grad_fn]
    while pending:
        node = pending.pop()
        if node is not None and node not in seen:
            seen.append(node)
            pending.extend(parent for parent, _ in node.next_functions)
    return [node.variable for node in seen if hasattr(node, "variable")]
