"""What calling this package's kernels returns."""

from __future__ import annotations

from typing import Any

import torch
from gpytorch.lazy import LazyEvaluatedKernelTensor
from linear_operator import LinearOperator
from linear_operator.utils.memoize import cached
from torch import Tensor

from .._covariances.base import Covariance
from .._matrices.base import BatchChange, Index, broadcast_batches
from .._priors.terms import CovarianceTerm, both, covariance_terms, flatten_kernel
from .._support.arrays import as_finite
from .._support.modules import is_stock
from ..maps._functionals import Functionals
from .operator import ExactOperator


class LazyKernel(ExactOperator, LazyEvaluatedKernelTensor):
    """A kernel and its inputs. ``ExactGP`` asks only a ``LazyEvaluatedKernelTensor`` for a prediction strategy."""

    __init__ = LazyEvaluatedKernelTensor.__init__
    device = LazyEvaluatedKernelTensor.device

    def _size(self) -> torch.Size:
        if self.last_dim_is_batch:
            return LazyEvaluatedKernelTensor._size(self)
        outputs = self.kernel.num_outputs_per_input(self.x1, self.x2)
        batch_shape = broadcast_batches(self.kernel.batch_shape, self.x1.shape[:-2], self.x2.shape[:-2])
        return torch.Size((*batch_shape, outputs * self.x1.shape[-2], outputs * self.x2.shape[-2]))

    def evaluate_kernel(self) -> LinearOperator:
        return self  # So that a prediction strategy still finds the kernel and its inputs.

    @cached(name="kernel_eval")
    def evaluated(self) -> ExactOperator:
        with torch.set_grad_enabled(self._is_grad_enabled):
            return self.kernel.forward(self.x1, self.x2, last_dim_is_batch=self.last_dim_is_batch, **self.params)

    def components(self) -> list[CovarianceTerm] | None:
        """The terms of this covariance, or None if a subclass or an option has a say in it."""
        if self.params or self.last_dim_is_batch or not is_stock(self.kernel):
            return None
        inputs = both(lambda points: as_finite(points, "The kernel's input"), self.x1, self.x2)
        return covariance_terms(flatten_kernel(self.kernel, selected=True), *both(Functionals.at, *inputs))

    def representation(self) -> tuple[Tensor, ...]:
        return self.evaluated().representation()

    def representation_tree(self) -> Any:
        return self.evaluated().representation_tree()

    def to_dense(self) -> Tensor:
        return self.evaluated().to_dense()

    @property
    def dtype(self) -> torch.dtype:
        return self.x1.dtype if self.x1.is_floating_point() else torch.float64

    def to_float64(self) -> Covariance:
        return self.evaluated().to_float64()

    def to(self, *args: Any, **kwargs: Any) -> LinearOperator:
        return self.evaluated().to(*args, **kwargs)

    def type(self, dtype: torch.dtype) -> LinearOperator:
        return self.to(dtype)

    def detach(self) -> LinearOperator:
        return self.evaluated().detach()

    def _matmul(self, rhs: Tensor) -> Tensor:
        return self.evaluated()._matmul(rhs)

    def _diagonal(self) -> Tensor:
        return self.evaluated()._diagonal()

    def _select(self, rows: Index, columns: Index) -> LinearOperator:
        outputs = self.kernel.num_outputs_per_input(self.x1, self.x2)
        inputs = [
            _whole_inputs(index, length, outputs)
            for index, length in zip((rows, columns), self.shape[-2:], strict=True)
        ]
        if inputs[0] is None or inputs[1] is None:
            return self.evaluated()._select(rows, columns)
        first = self.x1[..., inputs[0], :]
        second = first if columns is rows and self.x2 is self.x1 else self.x2[..., inputs[1], :]
        with torch.set_grad_enabled(self._is_grad_enabled):
            return LazyKernel(first, second, **self._kwargs)

    def _rebatch(self, change: BatchChange) -> LinearOperator:
        return self.evaluated()._rebatch(change)

    repeat = LinearOperator.repeat


def _whole_inputs(index: Index, length: int, outputs: int) -> Index | None:
    """The inputs whose outputs are exactly these rows, if there are such."""
    if outputs == 1 or not isinstance(index, slice):
        return index if outputs == 1 else None
    start, stop, step = index.indices(length)
    return slice(start // outputs, stop // outputs) if step == 1 and start % outputs == stop % outputs == 0 else None
