"""The one place that decides how S is solved."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from linear_operator import LinearOperator
from torch import Tensor

from .. import settings
from .._matrices.sparse import Identity
from .._solvers.base import Solver
from .._solvers.bordered import BorderedSolver, find_border
from .._solvers.cg import ConjugateGradientSolver
from .._solvers.cholesky import cholesky_solver
from .._solvers.fallback import FallbackSolver
from .._solvers.kronecker import KroneckerSolver
from .._solvers.latent import LatentSolver
from .._solvers.outputs import OutputSolver
from .._support import memory

# A likelihood step holds S, its factor, its inverse and one temporary.
_DENSE_COPIES = 4
_FEW_ROWS = 256
_FEW_MIXED_ROWS = 128
_FEW_BORDERED_ROWS = 2048
_MANY_ROWS = 8192
# Without a fast product, each CG step evaluates the whole kernel, and more rows than this would take days.
_MOST_UNSTRUCTURED_ROWS = 50_000

_NEEDS = {
    "kronecker": "a separable kernel and map on a Grid, and one noise variance for all rows",
    "outputs": "a multi-output prior with every output in each row, and one positive noise variance for each",
    "latent": "a map with a matrix, or a low-rank kernel, and independent, positive noise on every row",
    "cg": "a model without batch dimensions",
}


def choose_solver(operator: LinearOperator) -> tuple[str, Callable[[], Solver]]:
    """The name of the solver for a float64 covariance S, and a function that builds it. The first that applies:

    1. ``kronecker``: S = C₁ ⊗ C₂ ⊗ … + σ² I with over 256 rows, or that with few gaps and few other rows.
    2. ``outputs``: S = Σ Cⱼ ⊗ WⱼWⱼᵀ + I ⊗ D with over 128 rows, and one term or fewer latents than outputs.
    3. ``latent``: S = U C Uᵀ + D with D diagonal and positive, and U at least twice as tall as wide.
    4. ``cg``: over 8,192 rows, nine in ten of them noisy, and products with S are fast. Should it fail, the next.
    5. ``cholesky``: four dense copies of S fit in the memory limit.
    6. ``cg``: products with S are fast, or there are at most 50,000 rows.

    ``settings.solver_route`` overrides the order, but not what is valid.
    """
    wanted, problem = settings.solver_route.value(), _Problem.of(operator)
    for name, rule in _RULES.items():
        offer = rule(problem) if wanted in ("auto", name) else None
        if offer is not None and (offer.pays or wanted == name):
            if offer.factorised:
                what = f"{offer.factorised:,} {'rows' if name == 'cholesky' else 'latent values'}"
                memory.require(
                    *(offer.copies, *operator.batch_shape, offer.factorised, offer.factorised),
                    what=f"Factorising the covariance of {what}",
                    advice="Put the points on an even Grid with a stationary kernel, use a low-rank kernel, merge rows",
                )
            return name, offer.build
    raise ValueError(f"The {wanted!r} solver needs {_NEEDS[wanted]}. Use settings.solver_route('auto').")


class _Problem(NamedTuple):
    """S, and its parts: S = signal + diag(noise)."""

    operator: LinearOperator
    signal: LinearOperator | None
    noise: Tensor
    rows: int

    @staticmethod
    def of(operator: LinearOperator) -> _Problem:
        (signal, noise), rows = operator.split_noise(), operator.shape[-1]
        noise = torch.zeros(rows, dtype=operator.dtype, device=operator.device) if noise is None else noise
        return _Problem(operator, signal, noise, rows)


class _Offer(NamedTuple):
    """A solver that is valid, whether it pays, and the side and number of the dense matrices that it holds."""

    build: Callable[[], Solver]
    pays: bool
    factorised: int = 0
    copies: int = _DENSE_COPIES


def _kronecker(problem: _Problem) -> _Offer | None:
    operator, signal, noise, rows = problem
    forced = settings.solver_route.value() == "kronecker"
    if signal is None or operator.batch_shape or (rows <= _FEW_ROWS and not forced):
        return None
    form = signal.kronecker_form()
    if form is not None and isinstance(form.left, Identity) and form.right is form.left and (noise == noise[0]).all():
        return _Offer(partial(KroneckerSolver, operator, form.factors, noise), pays=True)
    border = find_border(signal, noise) if forced or rows > _FEW_BORDERED_ROWS else None
    if border is None:
        return None
    return _Offer(partial(BorderedSolver, operator, border), 4 * (len(border.gaps) + len(border.extra)) < rows)


def _outputs(problem: _Problem) -> _Offer | None:
    operator, signal, noise, rows = problem
    few = rows <= _FEW_MIXED_ROWS and settings.solver_route.value() != "outputs"
    form = None if signal is None or operator.batch_shape or few else signal.output_form()
    if form is None or not isinstance(form.outer, Identity) or any(v is not w for _, v, w in form.terms):
        return None
    by_output = noise.view(-1, len(form.terms[0][1]))
    if not rows or not ((by_output == by_output[0]) & (by_output > 0)).all():
        return None
    latents = sum(weights.shape[1] for _, weights, _ in form.terms)
    reduces = len(form.terms) == 1 or latents < by_output.shape[1]
    return _Offer(partial(OutputSolver, operator, form, by_output.mean(0)), reduces)


def _latent(problem: _Problem) -> _Offer | None:
    operator, signal, noise, rows = problem
    width = 0 if signal is None else sum((signal.latent_widths() or {}).values())
    copies = 10 if operator.requires_grad and torch.is_grad_enabled() else 6
    pays = 2 * width <= rows and memory.fits(copies, *operator.batch_shape, width, width)
    if signal is None or not width or not (pays or settings.solver_route.value() == "latent") or not (noise > 0).all():
        return None
    return _Offer(lambda: LatentSolver(operator, *signal.latent_form(), noise=noise), pays, width, copies)


def _conjugate_gradients(problem: _Problem) -> _Offer | None:
    operator, _, noise, rows = problem
    if operator.batch_shape:
        return None
    if memory.fits(_DENSE_COPIES, rows, rows) and settings.solver_route.value() == "auto":
        pays = rows > _MANY_ROWS and 10 * int((noise == 0).sum()) < rows and operator.is_fast
        return _Offer(partial(FallbackSolver, operator), pays)
    return _Offer(partial(ConjugateGradientSolver, operator), operator.is_fast or rows <= _MOST_UNSTRUCTURED_ROWS)


def _cholesky(problem: _Problem) -> _Offer:
    return _Offer(partial(cholesky_solver, problem.operator), True, problem.rows)


_RULES: dict[str, Callable[[_Problem], _Offer | None]] = {
    "kronecker": _kronecker,
    "outputs": _outputs,
    "latent": _latent,
    "cg": _conjugate_gradients,
    "cholesky": _cholesky,
}
