"""The prior mean and covariance of rows, found by taking sums, multiples and transforms apart."""

from __future__ import annotations

from collections.abc import Iterator
from functools import singledispatch
from typing import NamedTuple

import torch
from gpytorch.kernels import AdditiveKernel, InducingPointKernel, Kernel, ScaleKernel
from gpytorch.lazy import LazyEvaluatedKernelTensor
from gpytorch.means import ConstantMean, Mean, ZeroMean
from torch import Tensor

from .._autograd import Promoting
from .._modules import in_float64, stock_forward
from .._operators.covariance import Covariance, ExactOperator, Sum, as_covariance, presented
from .._routes.choose import route_covariance
from .._routes.native import set_trace_term
from .._rows import Rows, Term, same_support


class Component(NamedTuple):
    """One term of a covariance: the product of ``scales`` times a kernel that cannot be taken apart, on some rows."""

    kernel: Kernel
    scales: tuple[ScaleKernel, ...]
    left: Rows
    right: Rows


def prior_covariance(kernel: Kernel, left: Rows, right: Rows, *, selected: bool = False) -> Covariance:
    """The float64 covariance of two sets of rows. Pass one object twice for a symmetric result.

    ``selected`` says that the kernel's own ``active_dims`` has been applied.
    """
    if left.dimension != right.dimension:
        raise ValueError(
            f"Got points with {left.dimension} coordinates; expected {right.dimension}, as in the observed points. "
            "Points have shape (N, D); for one point, pass [[x, y]]."
        )
    return Sum.of(*map(component_covariance, components(kernel, left, right, selected=selected)))


def component_covariance(part: Component) -> Covariance:
    def scaled(covariance: Covariance) -> Covariance:
        for scale in part.scales:
            covariance = covariance.times(scale.outputscale.to(torch.float64, copy=True))
        return covariance

    term = scaled(route_covariance(part.kernel, part.left, part.right))
    if isinstance(part.kernel, InducingPointKernel) and part.kernel.training:
        exact = scaled(prior_covariance(part.kernel.base_kernel, part.left, part.right))
        set_trace_term(part.kernel, exact.diagonal(), term.diagonal())
    return term


def components(kernel: Kernel, left: Rows, right: Rows, *, selected: bool = False) -> Iterator[Component]:
    """The terms that add up to the covariance. A subclass with its own ``forward`` is not taken apart."""
    if kernel.active_dims is not None and not selected:
        narrowed = left.on_dimensions(kernel.active_dims)
        left, right = narrowed, narrowed if right is left else right.on_dimensions(kernel.active_dims)
    yield from take_apart(kernel, left, right)


@singledispatch
def take_apart(kernel: Kernel, left: Rows, right: Rows) -> Iterator[Component]:
    forward = stock_forward(kernel)
    if forward is AdditiveKernel.forward:
        for term in kernel.kernels:
            yield from components(term, left, right)
    elif forward is ScaleKernel.forward:  # It takes over its base's active_dims.
        for part in components(kernel.base_kernel, left, right, selected=True):
            yield part._replace(scales=(*part.scales, kernel))
    else:
        yield Component(kernel, (), left, right)


@singledispatch
def prior_mean(mean: Mean, rows: Rows) -> Tensor:
    """The float64 mean of some rows."""
    if type(mean) in (ZeroMean, ConstantMean):  # The usual case, which needs no pass over the points.
        level = rows.offset.new_zeros(mean.batch_shape) if type(mean) is ZeroMean else mean.constant.double()
        return rows.offset + level.unsqueeze(-1) * sum(term.row_sums for term in rows.terms)
    precise = in_float64(mean)

    def values(term: Term) -> Tensor:
        with Promoting():
            result = precise(term.points)
        if result.shape[-1:] != term.points.shape[-2:-1]:
            raise ValueError(
                f"The {type(mean).__name__} returned shape {tuple(result.shape)} for {term.points.shape[-2]} points; "
                "expected one value for each point."
            )
        return result.double()

    return rows.evaluate(values)


def rows_at(first: Tensor, second: Tensor) -> tuple[Rows, Rows]:
    """The rows for a kernel's two inputs: one object if they are the same points."""
    left = Rows.at(first)
    same = first is second or same_support(first, second) or _same_view(first, second)
    return left, left if same else Rows.at(second)


def _same_view(first: Tensor, second: Tensor) -> bool:
    """Whether these are equal slices of one tensor, as GPyTorch makes of inputs that require gradients."""
    return first._base is not None and first._base is second._base and first.is_set_to(second)


@as_covariance.register(LazyEvaluatedKernelTensor)
def _(operator: LazyEvaluatedKernelTensor) -> ExactOperator:
    kernel, first, second = operator.kernel, operator.x1, operator.x2
    if operator.params or operator.last_dim_is_batch or kernel.num_outputs_per_input(first, second) != 1:
        return as_covariance(operator.evaluate_kernel())
    with torch.set_grad_enabled(operator._is_grad_enabled):
        covariance = prior_covariance(kernel, *rows_at(first, second), selected=True)
        return presented(covariance._expand_batch(operator.batch_shape), first.dtype)
