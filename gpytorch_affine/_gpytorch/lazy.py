"""What calling this package's kernels returns: ``ExactGP`` asks only a lazy kernel for its prediction strategy."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from gpytorch.kernels import LCMKernel, MultitaskKernel
from gpytorch.lazy import LazyEvaluatedKernelTensor
from linear_operator import LinearOperator
from linear_operator.operators import DiagLinearOperator, KroneckerProductLinearOperator
from linear_operator.utils.memoize import cached
from torch import Tensor

from .._covariances.base import Covariance, to_float64
from .._matrices.base import BatchChange, Index, broadcast_batches
from .._priors.terms import KernelTerm, covariance_terms, flatten_kernel, total_covariance
from .._support.arrays import as_finite
from .._support.training import training_parts
from ..maps._functionals import Functionals, same_support
from .operator import ExactOperator, exact_operator, with_output_dtype
from .private import was_made_with_gradients


class LazyKernel(ExactOperator, LazyEvaluatedKernelTensor):
    """K(x1, x2), held as the kernel and its inputs until its values are needed."""

    def __init__(self, x1: Tensor, x2: Tensor, kernel: Any, last_dim_is_batch: bool = False, **params: Any) -> None:
        LazyEvaluatedKernelTensor.__init__(self, x1, x2, kernel, last_dim_is_batch, **params)
        self._with_gradients = torch.is_grad_enabled()

    @property
    def dtype(self) -> torch.dtype:
        return self.x1.dtype if self.x1.is_floating_point() else torch.float64

    def _size(self) -> torch.Size:
        if self.last_dim_is_batch:
            return LazyEvaluatedKernelTensor._size(self)
        outputs = self.kernel.num_outputs_per_input(self.x1, self.x2)
        rows, columns = outputs if isinstance(outputs, tuple) else (outputs, outputs)
        try:
            batch_shape = broadcast_batches(self.kernel.batch_shape, self.x1.shape[:-2], self.x2.shape[:-2])
        except ValueError as error:
            raise ValueError(
                f"Got inputs of shapes {tuple(self.x1.shape)} and {tuple(self.x2.shape)} for a kernel of batch shape "
                f"{tuple(self.kernel.batch_shape)}; expected batches that broadcast. Pass a Block's inputs as they "
                "are, and rearrange coordinates inside the base kernel."
            ) from error
        return torch.Size((*batch_shape, rows * self.x1.shape[-2], columns * self.x2.shape[-2]))

    def _evaluate(self) -> Any:
        if terms := self.terms():
            return covariance_at(terms, self)
        return self.kernel.forward(self.x1, self.x2, last_dim_is_batch=self.last_dim_is_batch, **self.params)

    @cached(name="float64")
    def to_float64(self) -> Covariance:
        with torch.set_grad_enabled(self._with_gradients):
            return to_float64(self._evaluate())

    def evaluated(self) -> ExactOperator:
        return with_output_dtype(self.to_float64(), self.dtype)

    def terms(self) -> list[KernelTerm] | None:
        """The kernel's terms, or None if a ``forward`` of the user's or an option has a say in this matrix."""
        if self.params or self.last_dim_is_batch or not self.kernel.is_flattened:
            return None
        return flatten_kernel(self.kernel, selected=True)

    def rows(self) -> Functionals:
        return Functionals.at(as_finite(self.x1, "The kernel's input"))

    def representation(self) -> tuple[Tensor, ...]:
        return self.evaluated().representation()

    def representation_tree(self) -> Any:
        return self.evaluated().representation_tree()

    def detach(self) -> LinearOperator:
        if type(self) is LazyKernel and isinstance(self.kernel, MultitaskKernel):
            return KroneckerProductLinearOperator(*self.linear_ops).detach()
        return self.evaluated().detach()

    @property
    def linear_ops(self) -> tuple[LinearOperator, ...]:
        """A ``MultitaskKernel``'s Kronecker factors. BoTorch's ``KroneckerMultiTaskGP`` reads them, also detached."""
        return self.kernel.forward(self.x1, self.x2).linear_ops

    repeat = LinearOperator.repeat

    def _select(self, rows: Index, columns: Index) -> LinearOperator:
        outputs = self.kernel.num_outputs_per_input(self.x1, self.x2)
        inputs = _whole_inputs(rows, self.shape[-2], outputs), _whole_inputs(columns, self.shape[-1], outputs)
        # A second call would have other dropout and batch statistics, and the blocks would be of no one covariance.
        if inputs[0] is None or inputs[1] is None or training_parts(self.kernel):
            return super()._select(rows, columns)
        with torch.set_grad_enabled(self._with_gradients):
            first = self.x1[..., inputs[0], :]
            second = first if columns is rows and self.x2 is self.x1 else self.x2[..., inputs[1], :]
            return LazyKernel(first, second, self.kernel, self.last_dim_is_batch, **self.params)

    def __add__(self, other: Any) -> LinearOperator:
        is_alike = isinstance(other, LinearOperator) and other.shape[-2:] == self.shape[-2:]
        return LazyResult(self, other, ExactOperator.__add__) if is_alike else super().__add__(other)

    def add_diagonal(self, diag: Tensor) -> LinearOperator:
        return self + DiagLinearOperator(diag.expand(self.shape[:-1])) if self.is_square else super().add_diagonal(diag)

    def _mul_matrix(self, other: LinearOperator) -> LinearOperator:
        return LazyResult(self, other, ExactOperator._mul_matrix)

    def _mul_constant(self, other: Tensor) -> LinearOperator:
        return LazyResult(self, other, ExactOperator._mul_constant)

    # Python prefers these to a stock lazy kernel's own arithmetic, since they are a subclass's.
    def __radd__(self, other: Any) -> LinearOperator:
        return self + other

    def __rmul__(self, other: Any) -> LinearOperator:
        return self.mul(other)


def _whole_inputs(index: Index, length: int, outputs: Any) -> Index | None:
    """The inputs whose outputs are exactly these rows, if there are such."""
    if outputs == 1 or isinstance(outputs, tuple) or not isinstance(index, slice):
        return index if outputs == 1 else None
    start, stop, step = index.indices(length)
    return slice(start // outputs, stop // outputs) if step == 1 and start % outputs == stop % outputs == 0 else None


class LazyResult(LazyKernel):
    """An entrywise sum or product, as a model's ``forward`` or a likelihood makes of a kernel's matrix.

    It keeps its operands, so that the prediction strategy can tell when one of them changes. For a block (rows,
    columns) of a larger matrix, ``among_columns`` holds their blocks (columns, columns).
    """

    def __init__(self, first: LazyKernel, second: Any, function: Callable, among_columns: tuple | None = None) -> None:
        ExactOperator.__init__(self, first, second, function=function)
        self.function, self.operands, self.kernel = function, (first, second), first.kernel
        self.among_columns, self._with_gradients = among_columns or self.operands, torch.is_grad_enabled()

    @property
    def dtype(self) -> torch.dtype:
        first, second = self.operands
        return torch.promote_types(first.dtype, second.dtype) if self.function is ExactOperator.__add__ else first.dtype

    def _size(self) -> torch.Size:
        batch_shapes = (each.shape[:-2] if isinstance(each, LinearOperator) else each.shape for each in self.operands)
        return broadcast_batches(*batch_shapes) + self.operands[0].shape[-2:]

    def _evaluate(self) -> Any:
        return self.function(*self.operands)

    def terms(self) -> None:
        return None

    def added_to(self, first: LinearOperator) -> Any:
        """N, if this is ``first`` + N; otherwise None."""
        return self.operands[1] if self.function is ExactOperator.__add__ and self.operands[0] is first else None

    def _select(self, rows: Index, columns: Index) -> LinearOperator:
        if not isinstance(rows, slice) or not isinstance(columns, slice) or self.among_columns is not self.operands:
            return ExactOperator._select(self, rows, columns)
        with torch.set_grad_enabled(self._with_gradients):
            (first, second), among = (tuple(_block(x, own, columns) for x in self.operands) for own in (rows, columns))
            return LazyResult(first, second, self.function, among)


def _block(operand: Any, rows: slice, columns: slice) -> Any:
    if isinstance(operand, Tensor):  # A constant factor.
        return operand
    return (operand if isinstance(operand, LazyEvaluatedKernelTensor) else exact_operator(operand))[..., rows, columns]


def among_columns(matrix: Any, change: BatchChange) -> Any:
    """K(x2, x2) for a matrix K(x1, x2), from its kernels as they are now, with ``change`` to its batch dimensions."""
    if isinstance(matrix, LazyResult):
        first, second = (among_columns(each, change) for each in matrix.among_columns)
        return LazyResult(first, second, matrix.function)
    if isinstance(matrix, LazyEvaluatedKernelTensor):
        inputs = change(matrix.x2, 2)
        return type(matrix)(inputs, inputs, matrix.kernel, matrix.last_dim_is_batch, **matrix.params)
    return change(matrix, 2) if isinstance(matrix, LinearOperator) else matrix


def leaves(matrix: Any) -> list[Any]:
    """The kernels' matrices, other operators and constant factors that a matrix is made of."""
    return [leaf for each in matrix.operands for leaf in leaves(each)] if isinstance(matrix, LazyResult) else [matrix]


def covariance_at(terms: list[KernelTerm], lazy: LazyEvaluatedKernelTensor) -> Covariance:
    """The terms' covariance between a lazy kernel's inputs. It is known to be symmetric if they are the same points."""
    first, second = (as_finite(each, "The kernel's input") for each in (lazy.x1, lazy.x2))
    # Inputs that require gradients are the same only as equal slices of one tensor, which GPyTorch makes of them.
    same_view = lazy.x1._base is not None and lazy.x1._base is lazy.x2._base and lazy.x1.is_set_to(lazy.x2)
    left = Functionals.at(first)
    right = left if lazy.x1 is lazy.x2 or same_view or same_support(first, second) else Functionals.at(second)
    covariance = total_covariance(covariance_terms(terms, left, right))
    return covariance._expand_batch(broadcast_batches(covariance.batch_shape, lazy.batch_shape))


@to_float64.register(LazyEvaluatedKernelTensor)
def _(operator: LazyEvaluatedKernelTensor) -> Covariance:
    kernel, first, second = operator.kernel, operator.x1, operator.x2
    has_terms = type(kernel) in (MultitaskKernel, LCMKernel) or kernel.num_outputs_per_input(first, second) == 1
    if operator.params or operator.last_dim_is_batch or not has_terms:
        return to_float64(operator.evaluate_kernel())
    with torch.set_grad_enabled(was_made_with_gradients(operator)):
        return covariance_at(flatten_kernel(kernel, selected=True), operator)
