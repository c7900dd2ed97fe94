"""Where the rows lie, and which coordinates each kernel sees of them, however it is wrapped."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from gpytorch.kernels import Kernel
from linear_operator import LinearOperator, to_dense
from torch import Tensor, nn

from .._covariances.base import to_float64
from .._gpytorch.kernel import AffineKernel
from .._gpytorch.lazy import leaves
from .._matrices.base import multiply
from .._matrices.sparse import Identity
from .._models.separable_kernel import SeparableFieldKernel
from .._priors.terms import CovarianceTerm, covariance_terms, flatten_kernel
from .._support.autograd import Promoting
from .._support.modules import twin
from ..maps._functionals import Functionals, finest_spacing
from ..maps._sphere import Sphere
from .collocation import Collocation
from .problem import Problem, fixed_uniform

_PROBES = 3


class Inputs(NamedTuple):
    """A summary of the points that one kernel is evaluated at.

    Attributes:
        centres: One point for each row, (..., R, D).
        corners: The least and the greatest coordinates that the rows read, (2, D).
        nodes: The spacing along each axis, (D,), of quadrature nodes that the user fixed or of a ``collocation``.
        shared_lengthscale: The sphere whose x and y share a lengthscale, or None.
        collocation: That of the rows, if it limits the lengthscales.
    """

    centres: Tensor
    corners: Tensor
    nodes: Tensor | None = None
    shared_lengthscale: Sphere | None = None
    collocation: Collocation | None = None


def kernel_inputs(problem: Problem) -> dict[Any, Inputs]:
    """The inputs of each kernel that the prior evaluates."""
    if problem.parts:
        return dict(_inputs_of_terms(problem.parts))
    inputs = problem.model.train_inputs
    calls = _record_inputs(problem.model, lambda copy: _evaluate(copy.forward(*inputs).lazy_covariance_matrix))
    return dict(_with_affine_bases({kernel: Inputs(points, _corners([points])) for kernel, points in calls.items()}))


def _inputs_of_terms(parts: Iterable[CovarianceTerm]) -> Iterator[tuple[Kernel, Inputs]]:
    """Each term's leaf with its inputs, and likewise the kernels inside it, such as a product's factors."""
    inputs_of = cache(_inputs_of_rows)  # Terms often share their rows.
    for part in parts:
        kernel, inputs = part.term.leaf.original, inputs_of(part.left.rows)
        kernel = kernel.base_kernel if isinstance(kernel, SeparableFieldKernel) else kernel
        inputs = inputs._replace(shared_lengthscale=part.term.shared_lengthscale)
        yield kernel, inputs
        if any(isinstance(each, Kernel) for each in list(kernel.modules())[1:]):
            yield from _with_affine_bases(_inner_inputs(kernel, inputs))


def _with_affine_bases(calls: dict[Kernel, Inputs]) -> Iterator[tuple[Kernel, Inputs]]:
    """These kernels with their inputs, and after each ``AffineKernel`` the leaves of its base."""
    for kernel, inputs in calls.items():
        yield kernel, inputs
        if isinstance(kernel, AffineKernel):  # Its routes do not call its base.
            rows = Functionals.at(inputs.centres)
            yield from _inputs_of_terms(covariance_terms(flatten_kernel(kernel, selected=True), rows, rows))


def _inputs_of_rows(rows: Functionals) -> Inputs:
    spacing = finest_spacing(rows.parts)
    nodes = None if spacing is None else rows.offset.new_tensor(spacing)
    inputs = Inputs(row_centres(rows), _corners([term.points for term in rows.parts]), nodes)
    if (collocation := Collocation.of(rows)) is None or collocation.spacing is None:
        return inputs
    return inputs._replace(nodes=collocation.spacing, collocation=collocation)


def row_centres(rows: Functionals) -> Tensor:
    """Where each row of A lies, (..., R, D): the least-squares c in A (g ⊙ x) ≈ c A g, over a few vectors g.

    g = 1 gives a mean its centroid. The others are small and random, for rows such as differences that have A 1 = 0.
    """
    if len(rows.parts) == 1 and isinstance(rows.parts[0].matrix, Identity):
        return rows.parts[0].points.detach()
    origin, moments = rows.parts[0].points.flatten(0, -2)[0], rows.offset.new_zeros(())
    for term in rows.parts:
        probes = 1e-3 * (fixed_uniform(term.points.shape[-2], 1, _PROBES, like=origin) - 0.5)
        probes[..., 0] = 1
        if term.order:  # Derivatives at one point must not cancel, as in ∂f/∂t − ∂²f/∂x².
            probes = probes * (2 + math.cos(sum(times * (axis + 1) ** 0.5 for axis, times in enumerate(term.order))))
        places = nn.functional.pad(term.points - origin, (1, 0), value=1.0).unsqueeze(-1)
        moments = moments + multiply(term.matrix, (places * probes).flatten(-2)).unflatten(-1, (-1, _PROBES))
    products = (moments * moments[..., :1, :]).sum(-1)
    # A row that is zero, or NaN because it reads where a scale function is, has no centre. It is put at the origin.
    return (origin + (products[..., 1:] / products[..., :1]).nan_to_num(0, 0, 0)).detach()


def _evaluate(covariance: LinearOperator) -> None:
    """Call the ``forward`` of each kernel that a lazy matrix is made of."""
    for leaf in leaves(covariance):
        if isinstance(leaf, LinearOperator):
            to_float64(leaf.evaluate_kernel())


def _corners(points: list[Tensor]) -> Tensor:
    """The bounding box of some sets of points, (2, D)."""
    return torch.stack(torch.cat([each.detach().flatten(0, -2) for each in points]).aminmax(dim=0))


def _inner_inputs(wrapper: Kernel, inputs: Inputs) -> dict[Kernel, Inputs]:
    """The inputs of the kernels inside ``wrapper``, found by running it, since it may select or warp its own."""
    centres, corners, nodes, _, collocation = inputs

    def passed_on(points: Tensor) -> dict[Kernel, Tensor]:
        return _record_inputs(wrapper, lambda copy: to_dense(copy.eval().forward(points, points[..., :1, :])))

    seen = passed_on(centres)
    steps = {} if nodes is None else passed_on(torch.stack([corners[0], corners[0] + nodes]))
    # One centre says nothing of the extent. Corners are the fallback only, since a wrapper may not accept them.
    ends = passed_on(corners) if len(centres.flatten(0, -2)) == 1 else seen
    return {
        kernel: Inputs(
            points,
            _corners([ends[kernel]]),
            _corners([steps[kernel]]).diff(dim=0)[0] if steps else None,
            collocation=collocation,
        )
        for kernel, points in seen.items()
    }


def _record_inputs(module: nn.Module, run: Callable[[Any], Any]) -> dict[Kernel, Tensor]:
    """Call ``run`` on a copy of the module, and return the largest first argument that each kernel in it gets."""
    copies: dict[int, Any] = {}
    seen: dict[Kernel, Tensor] = {}
    copy = twin(module, Tensor.clone, copies)

    def recording(kernel: Kernel, forward: Callable, x1: Tensor, *args: Any, **kwargs: Any) -> Any:
        if kernel not in seen or x1.numel() > seen[kernel].numel():
            seen[kernel] = x1.detach().double().view(-1, 1) if x1.dim() < 2 else x1.detach().double()
        return forward(x1, *args, **kwargs)

    for kernel in module.modules():
        if isinstance(kernel, Kernel) and kernel is not module:  # A hook would miss calls of `forward` itself.
            copies[id(kernel)].forward = partial(recording, kernel, copies[id(kernel)].forward)
    with Promoting():
        run(copy)
    return seen
