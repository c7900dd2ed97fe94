"""The prior mean and covariance of rows, found by taking sums, multiples and transforms apart."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import reduce, singledispatch
from itertools import groupby
from typing import Any, NamedTuple

import torch
from gpytorch.kernels import (
    AdditiveKernel,
    InducingPointKernel,
    Kernel,
    LCMKernel,
    MultitaskKernel,
    ProductKernel,
    ScaleKernel,
)
from gpytorch.lazy import LazyEvaluatedKernelTensor
from gpytorch.means import ConstantMean, Mean, MultitaskMean, ZeroMean
from torch import Tensor

from .._covariances.affine import transformed
from .._covariances.base import Covariance, ExactOperator, Sum, as_covariance, with_output_dtype
from .._covariances.mixed import Mixed
from .._matrices.gaps import evaluated_with_gaps
from .._matrices.sparse import Identity
from .._planning.routes import route_covariance
from .._routes.native import set_trace_term
from .._routes.traits import Leaf
from .._support.autograd import Promoting
from .._support.modules import in_float64, stock_forward
from .._support.snapshots import hyperparameter
from ..maps._functionals import Functionals, check_frames, same_support
from .integrals import Nodes
from .outputs import OutputSelection


class CovarianceTerm(NamedTuple):
    """One term of a covariance: the product of ``scales`` times a kernel that cannot be taken apart, read twice.

    ``latents`` says which latent processes of a mixture the columns of the readings' weights stand for.
    ``term`` says which term of the outermost sum it is in, or None if there is no sum outside a mixture.
    """

    kernel: Kernel
    scales: tuple[ScaleKernel, ...]
    left: OutputSelection
    right: OutputSelection
    latents: tuple[int, ...] = ()
    term: int | None = None

    def between(self, left: Functionals, right: Functionals) -> Covariance:
        """The scaled kernel's covariance between single-output rows."""
        term = self._scaled(route_covariance(Leaf.of(self.kernel, left.dimension), left, right))
        if isinstance(self.kernel, InducingPointKernel) and self.kernel.training:
            exact = self._scaled(prior_covariance(self.kernel.base_kernel, left, right))
            set_trace_term(self.kernel, self._read(exact).diagonal(), self._read(term).diagonal())
        return term

    def covariance(self) -> Covariance:
        part = self.on_nodes()
        return part._read(part.between(part.left.rows, part.right.rows))

    @property
    def has_boxes(self) -> bool:
        return self.left.rows.has_boxes or self.right.rows.has_boxes

    def variances(self, rows: Functionals) -> Tensor:
        """Those of some single-output rows under the kernel, unscaled."""
        return route_covariance(Leaf.of(self.kernel, rows.dimension), rows, rows).diagonal()

    def on_nodes(self, level: int = 0) -> CovarianceTerm:
        """This component with a rule in each box that is fine enough for the prior, refined ``level`` times."""
        if not self.has_boxes:
            return self
        return self.with_rows(
            *both(lambda rows: Nodes(rows, self.variances).rows(level), self.left.rows, self.right.rows)
        )

    def with_rows(self, left: Functionals, right: Functionals) -> CovarianceTerm:
        first = self.left._replace(rows=left)
        return self._replace(left=first, right=first if self.right is self.left else self.right._replace(rows=right))

    def _scaled(self, covariance: Covariance) -> Covariance:
        for scale in self.scales:
            covariance = covariance.times(hyperparameter(scale, "outputscale"))
        return covariance

    def _read(self, covariance: Covariance) -> Covariance:
        left, right = self.left, self.right
        every_output = left.outer is None and right.outer is None
        if every_output and left.weights is None and right.weights is None:
            return covariance
        if left.weights is None or right.weights is None or (left.weights.shape[-1] == 1 and not every_output):
            first = left.matrix()
            return transformed(first, covariance, first if right is left else right.matrix())
        mixed = Mixed(covariance, left.weights, right.weights)
        if every_output:
            return mixed
        first = Identity.of(mixed.shape[-2], mixed) if left.outer is None else left.outer
        second = Identity.of(mixed.shape[-1], mixed) if right.outer is None else right.outer
        return transformed(first, mixed, first if right is left else second)


def prior_covariance(kernel: Kernel, left: Functionals, right: Functionals, *, selected: bool = False) -> Covariance:
    """The float64 covariance of two sets of rows. Pass one object twice for a symmetric result.

    ``selected`` says that the kernel's own ``active_dims`` has been applied.
    """
    return Sum.of(*(part.covariance() for part in components(kernel, left, right, selected=selected)))


def query_covariances(parts: list[CovarianceTerm]) -> tuple[Covariance, Covariance]:
    """A query's prior covariance, and that with some rows, from the components of the latter."""
    prior = Sum.of(*[part._replace(right=part.left).covariance() for part in parts])
    return prior, Sum.of(*[part.covariance() for part in parts])


def components(
    kernel: Kernel, left: Functionals, right: Functionals, *, selected: bool = False
) -> Iterator[CovarianceTerm]:
    """The terms that add up to the covariance. A subclass with its own ``forward`` is not taken apart."""
    if left.dimension != right.dimension:
        raise ValueError(
            f"Got points with {left.dimension} coordinates; expected {right.dimension}, as in the observed points. "
            "Points have shape (N, D); for one point, pass [[x, y]]."
        )
    check_frames(left, right)
    if not selected and kernel.active_dims is not None:
        left, right = both(lambda rows: rows.on_dimensions(kernel.active_dims), left, right)
    return take_apart(kernel, left, right)


def terms_of_sum(parts: Iterable[CovarianceTerm]) -> list[list[CovarianceTerm]]:
    """The components of each term of the outermost sum."""
    return [list(own) for _, own in groupby(parts, lambda part: part.term)]


def both(change: Callable, left: Any, right: Any) -> tuple[Any, Any]:
    """``change`` of each side, as one object if the sides are one."""
    first = change(left)
    return first, first if right is left else change(right)


@singledispatch
def take_apart(kernel: Kernel, left: Functionals, right: Functionals) -> Iterator[CovarianceTerm]:
    forward = stock_forward(kernel)
    if forward is AdditiveKernel.forward:
        for index, term in enumerate(kernel.kernels):
            yield from (part._replace(term=index) for part in components(term, left, right))
    elif forward is ScaleKernel.forward:  # It takes over its base's active_dims.
        for part in components(kernel.base_kernel, left, right, selected=True):
            yield part._replace(scales=(*part.scales, kernel))
    elif forward is LCMKernel.forward:
        for term in kernel.covar_module_list:
            yield from components(term, left, right, selected=True)
    elif forward is MultitaskKernel.forward:
        tasks = kernel.task_covar_module
        weights = torch.cat([tasks.covar_factor.double(), torch.diag_embed(hyperparameter(tasks, "var").sqrt())], -1)
        yield from mixture([(kernel.data_covar_module, weights, ())], left, right, selected=True)
    elif kernel_outputs(kernel) is None:
        yield CovarianceTerm(kernel, (), *both(lambda rows: OutputSelection.of(rows, None), left, right))
    else:
        raise TypeError(
            f"Got a {type(kernel).__name__} with several outputs; expected Mixing, MultitaskKernel or LCMKernel, "
            "or sums and multiples of them. Multiply the latent kernels, not the mixed ones."
        )


def mixture(
    latents: list[tuple[Kernel, Tensor, tuple[int, ...]]],
    left: Functionals,
    right: Functionals,
    *,
    selected: bool = False,
) -> Iterator[CovarianceTerm]:
    """The components of kernels that each stand for some latents, given those latents' weights and numbers."""
    readings = both(lambda rows: OutputSelection.of(rows, latents[0][1].shape[-2]), left, right)
    for kernel, weights, numbers in latents:
        for part in components(kernel, *(reading.rows for reading in readings), selected=selected):
            first = readings[0]._replace(rows=part.left.rows, weights=weights)
            second = first if right is left else readings[1]._replace(rows=part.right.rows, weights=weights)
            yield part._replace(left=first, right=second, latents=numbers, term=None)


@singledispatch
def kernel_outputs(kernel: Kernel) -> int | None:
    """How many outputs a kernel has at each input, or None for a single-output kernel."""
    if isinstance(kernel, MultitaskKernel):
        return kernel.num_tasks
    if isinstance(kernel, LCMKernel):
        return kernel.covar_module_list[0].num_tasks
    if isinstance(kernel, ScaleKernel):
        return kernel_outputs(kernel.base_kernel)
    if type(kernel).num_outputs_per_input is Kernel.num_outputs_per_input:
        return None
    counts = set(map(kernel_outputs, kernel.kernels if isinstance(kernel, (AdditiveKernel, ProductKernel)) else ()))
    if len(counts) > 1:
        raise ValueError(f"Cannot combine kernels with {sorted(c or 1 for c in counts)} outputs; expected one number.")
    if counts:
        return counts.pop()
    count = kernel.num_outputs_per_input(*[torch.empty(0, kernel.ard_num_dims or 1)] * 2)
    return None if count == 1 else count


@singledispatch
def mean_outputs(mean: Mean) -> int | None:
    return mean.num_tasks if isinstance(mean, MultitaskMean) else None


@singledispatch
def prior_mean(mean: Mean, rows: Functionals) -> Tensor:
    """The float64 mean of some rows, flat."""
    if isinstance(mean, MultitaskMean):
        return mixed_mean(rows, mean.num_tasks, lambda plain: each_mean(mean.base_means, plain))
    rows = OutputSelection.of(rows, None).rows
    # The usual means need no pass over the points.
    if type(mean) is ZeroMean and not mean.batch_shape:
        return rows.offset.clone()
    if type(mean) is ConstantMean:
        return torch.addcmul(rows.offset, hyperparameter(mean, "constant").unsqueeze(-1), rows.row_sums)
    float64_mean = in_float64(mean)

    def values(points: Tensor) -> Tensor:
        with Promoting():
            result = float64_mean(points)
        if result.shape[-1:] != points.shape[-2:-1]:
            raise ValueError(
                f"The {type(mean).__name__} returned shape {tuple(result.shape)} for {points.shape[-2]} points; "
                "expected one value for each point. For several outputs, use a MultitaskMean."
            )
        return result.double()

    parts = (term.applied_to(lambda points: evaluated_with_gaps(values, points).unsqueeze(-1)) for term in rows.parts)
    return reduce(torch.add, (part.squeeze(-1) for part in parts), rows.offset)


def mixed_mean(rows: Functionals, outputs: int, every_output: Callable[[Functionals], Tensor]) -> Tensor:
    """The mean of rows, given a function for the (..., R, P) means of rows with no offset that name no output."""
    reading = OutputSelection.of(rows, outputs)
    plain = replace(reading.rows, offset=torch.zeros_like(reading.rows.offset))
    return reading.pick(every_output(plain), rows.offset)


def each_mean(means: Iterable[Mean], rows: Functionals) -> Tensor:
    return torch.stack(torch.broadcast_tensors(*(prior_mean(mean, rows) for mean in means)), -1)


def rows_at(first: Tensor, second: Tensor) -> tuple[Functionals, Functionals]:
    """The rows for a kernel's two inputs: one object if they are the same points."""
    left = Functionals.at(first)
    same = first is second or same_support(first, second) or _same_view(first, second)
    return left, left if same else Functionals.at(second)


def _same_view(first: Tensor, second: Tensor) -> bool:
    """Whether these are equal slices of one tensor, as GPyTorch makes of inputs that require gradients."""
    return first._base is not None and first._base is second._base and first.is_set_to(second)


@as_covariance.register(LazyEvaluatedKernelTensor)
def _(operator: LazyEvaluatedKernelTensor) -> ExactOperator:
    kernel, first, second = operator.kernel, operator.x1, operator.x2
    foreign_outputs = kernel.num_outputs_per_input(first, second) != 1 and type(kernel) not in (
        MultitaskKernel,
        LCMKernel,
    )
    if operator.params or operator.last_dim_is_batch or foreign_outputs:
        return as_covariance(operator.evaluate_kernel())
    with torch.set_grad_enabled(operator._is_grad_enabled):
        covariance = prior_covariance(kernel, *rows_at(first, second), selected=True)
        return with_output_dtype(covariance._expand_batch(operator.batch_shape), first.dtype)
