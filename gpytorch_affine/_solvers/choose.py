"""The one place that decides how S is solved."""

from collections.abc import Callable
from functools import partial

import torch
from linear_operator import LinearOperator

from .. import _memory, settings
from .._matrices.sparse import Identity
from .base import Solver
from .bordered import BorderedSolver, find_border
from .cg import ConjugateGradientSolver
from .cholesky import cholesky_solver
from .kronecker import KroneckerSolver
from .latent import LatentSolver
from .outputs import OutputSolver

# A likelihood step holds S, its factor, its inverse and one temporary.
_DENSE_COPIES = 4
_FEW_ROWS = 256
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
    2. ``outputs``: S = Σ Cⱼ ⊗ WⱼWⱼᵀ + I ⊗ D, with one term or with fewer latents than outputs.
    3. ``latent``: S = U C Uᵀ + D with D diagonal and positive, and U at least twice as tall as wide.
    4. ``cg``: over 8,192 rows, nine in ten of them noisy, and products with S are fast.
    5. ``cholesky``: four dense copies of S fit in the memory limit.
    6. ``cg``: products with S are fast, or there are at most 50,000 rows.

    ``settings.solver_route`` overrides the order, but not what is valid.
    """
    wanted, rows, batch_shape = settings.solver_route.value(), operator.shape[-1], operator.batch_shape
    signal, noise = operator.split_noise()
    noise = torch.zeros(rows, dtype=operator.dtype, device=operator.device) if noise is None else noise
    noisy = bool((noise > 0).all())
    valid: dict[str, Callable[[], Solver]] = {"cholesky": partial(cholesky_solver, operator)}
    preferred = []

    form = None if signal is None or batch_shape else signal.kronecker_form()
    if form is not None and isinstance(form.left, Identity) and form.right is form.left and (noise == noise[0]).all():
        valid["kronecker"] = partial(KroneckerSolver, operator, form.factors, noise)
        preferred += ["kronecker"] * (rows > _FEW_ROWS)
    elif signal is not None and not batch_shape and (wanted == "kronecker" or rows > _FEW_BORDERED_ROWS):
        border = find_border(signal, noise)
        if border is not None:
            valid["kronecker"] = partial(BorderedSolver, operator, border)
            preferred += ["kronecker"] * (4 * (len(border.gaps) + len(border.extra)) < rows)
    mixed = signal.output_form() if signal is not None and noisy and not batch_shape else None
    if mixed is not None and isinstance(mixed.outer, Identity) and all(v is w for _, v, w in mixed.terms):
        by_output = noise.view(-1, len(mixed.terms[0][1]))
        if (by_output == by_output[0]).all():
            valid["outputs"] = partial(OutputSolver, operator, mixed, by_output.mean(0))
            latents = sum(weights.shape[1] for _, weights, _ in mixed.terms)
            preferred += ["outputs"] * (len(mixed.terms) == 1 or latents < by_output.shape[1])
    width = sum((signal.latent_widths() or {}).values()) if signal is not None and noisy else 0
    if width:
        valid["latent"] = lambda: LatentSolver(operator, *signal.latent_form(), noise=noise)
        preferred += ["latent"] * (2 * width <= rows and _memory.fits(_DENSE_COPIES, *batch_shape, width, width))
    if not batch_shape:
        valid["cg"] = partial(ConjugateGradientSolver, operator)
        if _memory.fits(_DENSE_COPIES, rows, rows):
            preferred += ["cg"] * (rows > _MANY_ROWS and 10 * int((noise == 0).sum()) < rows and operator.is_fast)
        else:
            preferred += ["cg"] * (operator.is_fast or rows <= _MOST_UNSTRUCTURED_ROWS)

    name = [*preferred, "cholesky"][0] if wanted == "auto" else wanted
    if name not in valid:
        raise ValueError(f"The {name!r} solver needs {_NEEDS[name]}. Use settings.solver_route('auto').")
    if size := {"cholesky": rows, "latent": width}.get(name):
        _memory.require(
            *(_DENSE_COPIES, *batch_shape, size, size),
            what=f"Factorising the covariance of {size:,} {'rows' if size == rows else 'latent values'}",
            advice="Put the points on an even Grid with a stationary kernel, use a low-rank kernel, merge rows",
        )
    return name, valid[name]
