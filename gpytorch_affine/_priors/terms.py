"""A GP prior of functionals: its kernel flattened into terms, its mean, and its trend.

For functionals L and R, each term adds ``scale`` · S_L (L′ K R′ᵀ ⊗ W Wᵀ) S_Rᵀ to their covariance. K is its leaf, L′
and R′ are the functionals pulled back to that leaf, W holds its output weights, and S picks the outputs that are read.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce, singledispatch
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
from gpytorch.means import ConstantMean, Mean, MultitaskMean, ZeroMean
from torch import Tensor, nn

from .._covariances.algebra import Scaled, Sum, transformed
from .._covariances.base import Covariance
from .._covariances.mixed import Mixed
from .._kernels.anisotropic import AnisotropicKernel
from .._matrices.gaps import evaluated_with_gaps
from .._matrices.sparse import Identity
from .._planning.routes import route_covariance
from .._routes.merging import with_merged_terms
from .._routes.native import set_trace_term
from .._routes.traits import Leaf, lacks_weights
from .._support.autograd import Promoting
from .._support.modules import frozen, hyperparameter
from .._support.training import keeping_state
from ..maps._functionals import Functionals, check_frames
from ..maps._products import on_active_dims
from ..maps._sphere import Sphere
from .box_means import covariance_of_box_means
from .derivatives import covariance_of_derivatives
from .integrals import Nodes
from .outputs import OutputSelection
from .remembered import remembered_covariance, remembered_nodes
from .trend import TrendLike, trend_basis

# One step of a pull-back, from what a kernel is asked for to what it asks of a kernel that it holds.
Step = Callable[[OutputSelection], OutputSelection]


@dataclass(frozen=True, eq=False)
class KernelTerm:
    """One term of a flattened kernel.

    Attributes:
        leaf: The kernel that cannot be taken apart.
        scale: The product of the output scales around it, float64 with their batch shape. None is 1.
        weights: W, (..., P, K), which mixes K independent copies of the leaf into P outputs. None for one output.
        latents: The numbers of the latents of a ``Mixing`` that W's columns belong to.
        summand: Which term of the outermost sum it is in, or None if there is no sum outside a mixture.
        steps: What pulls functionals back to the leaf, outermost first.
        transforms: The transforms among those steps.
        is_fine_scale: Whether the leaf is an RBF far shorter than the rows. Its means over boxes are then taken in
            closed form, and its covariance is nearly diagonal.
        shared_lengthscale: The sphere whose x and y share one of the original kernel's lengthscales, or None.
    """

    leaf: Leaf
    scale: Tensor | None = None
    weights: Tensor | None = None
    latents: tuple[int, ...] = ()
    summand: int | None = None
    steps: tuple[Step, ...] = ()
    transforms: tuple[nn.Module, ...] = ()
    is_fine_scale: bool = False
    shared_lengthscale: Sphere | None = None

    def between(self, left: Functionals, right: Functionals) -> Covariance:
        """scale · L K Rᵀ, for single-output functionals of the leaf."""
        in_closed_form = self.is_fine_scale and (left.has_boxes or right.has_boxes)
        if left.has_derivatives or right.has_derivatives:
            if in_closed_form:
                raise ValueError(
                    "Got a derivative of the default kernel, fitted to boxes; it allows for detail within them that "
                    "is too rough to have one. Pass a smooth kernel, such as `ScaleKernel(MaternKernel(nu=2.5))`."
                )
            return self.scaled(covariance_of_derivatives(self.leaf, left, right))
        return self.scaled((covariance_of_box_means if in_closed_form else route_covariance)(self.leaf, left, right))

    def scaled(self, covariance: Covariance) -> Covariance:
        return covariance if self.scale is None else Scaled.of(covariance, self.scale)

    def variances(self, rows: Functionals) -> Tensor:
        """diag(L K Lᵀ), without the scale."""
        return replace(self, leaf=self.leaf.in_eval_mode(), scale=None).between(rows, rows).diagonal()

    def nodes(self, rows: Functionals, beside: Nodes | None = None) -> Nodes:
        """The quadrature rules that this term needs in the rows' boxes."""
        return Nodes(rows, self.variances, beside, leaf=self.leaf)


def flatten_kernel(kernel: Kernel, *, selected: bool = False) -> list[KernelTerm]:
    """The terms that add up to a kernel, at its present hyperparameters and with gradients to them.

    ``selected`` says that the kernel's own ``active_dims`` has been applied to the points already.
    """
    return kernel_terms(kernel) if selected else _on_active_dims(kernel, kernel_terms(kernel))


def _on_active_dims(kernel: Kernel, terms: list[KernelTerm]) -> list[KernelTerm]:
    if kernel.active_dims is None:
        return terms
    return behind(OnCoordinates(on_active_dims, dimensions=kernel.active_dims.clone()), terms)


class OnCoordinates(partial):
    """A change of rows that reads the coordinates which kernels see, as ``active_dims`` does."""


def selects_coordinates(step: Step) -> bool:
    """Whether this step's change is ``OnCoordinates``."""
    return any(isinstance(change, OnCoordinates) for change in getattr(step, "args", ()))


def frozen_terms(kernel: Kernel, rows: Functionals) -> list[KernelTerm]:
    """The terms of a detached copy of the kernel in eval mode, for a posterior given ``rows``."""
    if any(map(nn.parameter.is_lazy, kernel.parameters())) or any(map(lacks_weights, kernel.modules())):
        pull_back(flatten_kernel(kernel), rows)  # Their first use initialises them.
    return flatten_kernel(frozen(kernel))


@singledispatch
def kernel_terms(kernel: Kernel) -> list[KernelTerm]:
    """``flatten_kernel`` after ``active_dims``. A subclass with its own ``forward`` is a leaf."""
    forward = type(kernel).forward
    if forward is AdditiveKernel.forward:
        return [replace(term, summand=i) for i, part in enumerate(kernel.kernels) for term in flatten_kernel(part)]
    if forward is ScaleKernel.forward:  # It takes over its base's active_dims.
        scale, terms = hyperparameter(kernel, "outputscale"), kernel_terms(kernel.base_kernel)
        return [replace(term, scale=scale if term.scale is None else term.scale * scale) for term in terms]
    if forward is LCMKernel.forward:
        return [term for part in kernel.covar_module_list for term in kernel_terms(part)]
    if forward is MultitaskKernel.forward:
        tasks = kernel.task_covar_module
        weights = torch.cat([tasks.covar_factor.double(), torch.diag_embed(hyperparameter(tasks, "var").sqrt())], -1)
        return mixture([(kernel.data_covar_module, weights, ())], selected=True)
    return as_leaf(kernel)


@kernel_terms.register(AnisotropicKernel)
def _(kernel: AnisotropicKernel) -> list[KernelTerm]:
    """The map goes around each leaf of the base, unless the base works on the mapped points before its leaves do."""
    terms = kernel_terms(kernel.base_kernel)
    if type(kernel) is not AnisotropicKernel or not all(_commutes_with_maps(term) for term in terms):
        return as_leaf(kernel)
    return [replace(term, leaf=Leaf.of(kernel._around(term.leaf.original))) for term in terms]


def _commutes_with_maps(term: KernelTerm) -> bool:
    selects_outputs = all(getattr(step, "func", None) is _select_outputs for step in term.steps)
    return selects_outputs and not term.leaf.stateful


def as_leaf(kernel: Kernel) -> list[KernelTerm]:
    """The one term of a kernel that is evaluated whole."""
    if kernel_outputs(kernel) is None:
        return [KernelTerm(Leaf.of(kernel))]
    raise TypeError(
        f"Got a {type(kernel).__name__} with several outputs; expected Mixing, MultitaskKernel or LCMKernel, "
        "or sums and multiples of them. Multiply the latent kernels, not the mixed ones. For derivatives, use the "
        "plain kernel, and observe `maps.derivative`."
    )


def behind(change: Callable[[Functionals], Functionals], terms: list[KernelTerm]) -> list[KernelTerm]:
    """The terms, for functionals that first go through ``change``."""
    step = partial(_change_rows, change)
    return [replace(term, steps=(step, *term.steps), is_fine_scale=False) for term in terms]


def mixture(latents: list[tuple[Kernel, Tensor, tuple[int, ...]]], *, selected: bool = False) -> list[KernelTerm]:
    """The terms of a mixture, from each distinct latent kernel, its (..., P, K) weights and its K latents' numbers."""
    step, result = partial(_select_outputs, latents[0][1].shape[-2]), []
    for kernel, weights, numbers in latents:
        terms = kernel_terms(kernel)
        if any(term.weights is not None for term in terms):  # It reads an inner mixture, and a term holds only one.
            terms = as_leaf(kernel)
        for term in terms if selected else _on_active_dims(kernel, terms):
            result.append(replace(term, weights=weights, latents=numbers, summand=None, steps=(step, *term.steps)))
    return result


def mixed_terms(terms: list[KernelTerm], weights: Tensor) -> list[KernelTerm]:
    """The terms of K independent copies of one kernel, mixed by (P, K) weights."""
    step = partial(_select_outputs, len(weights))
    return [replace(term, weights=weights, steps=(step, *term.steps)) for term in terms]


def _change_rows(change: Callable[[Functionals], Functionals], selection: OutputSelection) -> OutputSelection:
    return selection._replace(rows=change(selection.rows))


def _select_outputs(outputs: int, selection: OutputSelection) -> OutputSelection:
    return OutputSelection.of(selection.rows, outputs)


def pull_back(terms: Sequence[KernelTerm], rows: Functionals) -> list[OutputSelection]:
    """Functionals of the whole kernel as functionals of each term's leaf. A step that terms share is taken once."""
    after: dict[tuple[Step, ...], OutputSelection] = {(): OutputSelection(rows)}
    selections = []
    for term in terms:
        for depth, step in enumerate(term.steps):
            if term.steps[: depth + 1] not in after:
                after[term.steps[: depth + 1]] = step(after[term.steps[:depth]])
        pulled, _, outer = after[term.steps]
        term.leaf.prepare(pulled.dimension)
        weights = None if term.weights is None else term.weights.to(rows.offset.device)
        selections.append(OutputSelection(_of_one_output(pulled), weights, outer))
    return selections


def _of_one_output(rows: Functionals) -> Functionals:
    """Functionals of a single-output process, which may name output 0, with no name."""
    return OutputSelection.of(rows, None).rows if rows.names_outputs else rows


class CovarianceTerm(NamedTuple):
    """A kernel term with the two sets of functionals that it is the covariance of, pulled back to its leaf."""

    term: KernelTerm
    left: OutputSelection
    right: OutputSelection

    def covariance(self) -> Covariance:
        part, leaf = self.on_nodes(), self.term.leaf
        rows = part.left.rows, part.right.rows
        unscaled = partial(replace(self.term, scale=None).between, *rows)
        covariance = part._read(self.term.scaled(remembered_covariance(leaf, *rows, unscaled, self.term.is_fine_scale)))
        if isinstance(leaf.kernel, InducingPointKernel) and leaf.kernel.training:
            exact = part._read(self.term.scaled(prior_covariance(leaf.kernel.base_kernel, *rows)))
            set_trace_term(leaf.original, exact.diagonal(), covariance.diagonal())
        return covariance

    @property
    def has_boxes(self) -> bool:
        """Whether it needs quadrature rules."""
        parts = (part for rows in (self.left.rows, self.right.rows) if rows.has_boxes for part in rows.parts)
        return any(part.boxes is not None and not (self.term.is_fine_scale and part.boxes.is_plain) for part in parts)

    def on_nodes(self, level: int = 0) -> CovarianceTerm:
        """This term with a quadrature rule in each box that is fine enough for the prior, refined ``level`` times."""
        if not self.has_boxes:
            return self

        def with_nodes(rows: Functionals) -> Functionals:
            return remembered_nodes(self.term.leaf, rows, level, lambda: self.term.nodes(rows).rows(level))

        return self.with_rows(*both(with_nodes, self.left.rows, self.right.rows))

    def with_rows(self, left: Functionals, right: Functionals) -> CovarianceTerm:
        first = self.left._replace(rows=left)
        return self._replace(left=first, right=first if self.right is self.left else self.right._replace(rows=right))

    def _read(self, covariance: Covariance) -> Covariance:
        """S_L (C ⊗ W Wᵀ) S_Rᵀ, from the covariance C of the single-output functionals."""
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


def covariance_terms(terms: Sequence[KernelTerm], left: Functionals, right: Functionals) -> list[CovarianceTerm]:
    """The terms that add up to the covariance of two sets of functionals. Pass one object twice for symmetry."""
    check_comparable(left, right)
    return list(map(CovarianceTerm, terms, *both(partial(pull_back, terms), left, right)))


def total_covariance(parts: Iterable[CovarianceTerm]) -> Covariance:
    return with_merged_terms(Sum.of(*(part.covariance() for part in parts)))


def prior_covariance(kernel: Kernel, left: Functionals, right: Functionals, *, selected: bool = False) -> Covariance:
    """L K Rᵀ in float64, for a kernel that is used once. ``selected`` is as for ``flatten_kernel``."""
    return total_covariance(covariance_terms(flatten_kernel(kernel, selected=selected), left, right))


def query_covariances(parts: list[CovarianceTerm]) -> tuple[Covariance, Covariance]:
    """Cov(left, left) and Cov(left, right), from the terms of the latter."""
    return total_covariance(part._replace(right=part.left) for part in parts), total_covariance(parts)


def check_comparable(left: Functionals, right: Functionals) -> None:
    if left.dimension != right.dimension:
        raise ValueError(
            f"Got points with {left.dimension} coordinates; expected {right.dimension}, as in the observed points. "
            "Points have shape (N, D); for one point, pass [[x, y]]."
        )
    check_frames(left, right)


def count_latents(terms: Sequence[KernelTerm]) -> int:
    """How many latent processes there are, if the kernel is one ``Mixing``; otherwise 0."""
    is_mixture = all(term.latents and term.summand == terms[0].summand for term in terms)
    return 1 + max(max(term.latents) for term in terms) if is_mixture else 0


def both(change: Callable, left: Any, right: Any) -> tuple[Any, Any]:
    """``change`` of each side, as one object if the sides are one."""
    first = change(left)
    return first, first if right is left else change(right)


@singledispatch
def kernel_outputs(kernel: Kernel) -> int | None:
    """How many outputs a kernel has at each input, or None for a single-output kernel."""
    if isinstance(kernel, MultitaskKernel):
        return kernel.num_tasks
    if isinstance(kernel, LCMKernel):
        return kernel.covar_module_list[0].num_tasks
    if isinstance(kernel, ScaleKernel | AnisotropicKernel):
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
    rows = _of_one_output(rows)
    # The usual means need no pass over the points.
    if type(mean) is ZeroMean and not mean.batch_shape:
        return rows.offset.clone()
    if type(mean) is ConstantMean:
        return torch.addcmul(rows.offset, hyperparameter(mean, "constant").unsqueeze(-1), rows.row_sums)

    def values(points: Tensor) -> Tensor:
        with keeping_state(mean) as float64_mean, Promoting():
            result = float64_mean(points)
        if result.shape[-1:] != points.shape[-2:-1]:
            raise ValueError(
                f"The {type(mean).__name__} returned shape {tuple(result.shape)} for {points.shape[-2]} points; "
                "expected one value for each point. For several outputs, use a MultitaskMean. For derivatives, use the "
                "plain mean, and observe `maps.derivative`."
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


class Prior(NamedTuple):
    """A ready model's prior: its mean, its kernel's terms and number of outputs, and any trend."""

    mean: Mean
    terms: list[KernelTerm]
    outputs: int | None
    trend: TrendLike | None

    def mean_of(self, rows: Functionals) -> Tensor:
        """The flat mean. A single-output mean is shared by all outputs."""
        outputs = self.outputs
        if outputs is None or mean_outputs(self.mean) is not None:
            return prior_mean(self.mean, rows)
        if not rows.names_outputs:
            return prior_mean(self.mean, rows).repeat_interleave(outputs, -1)
        return mixed_mean(rows, outputs, lambda plain: each_mean([self.mean] * outputs, plain))

    def basis_of(self, rows: Functionals) -> Tensor | None:
        return None if self.trend is None else trend_basis(self.trend, rows, self.outputs)

    def covariance_of(self, rows: Functionals) -> Covariance:
        """The kernel's share of the covariance, without the trend."""
        return total_covariance(covariance_terms(self.terms, rows, rows))
