"""The one place that decides how S is solved."""

from collections.abc import Callable

from linear_operator import LinearOperator

from .. import _memory, settings
from .base import Solver
from .cholesky import cholesky_solver
from .latent import LatentSolver

# A likelihood step holds S, its factor, its inverse and one temporary.
_DENSE_COPIES = 4


def choose_solver(operator: LinearOperator) -> tuple[str, Callable[[], Solver]]:
    """The name of the solver for a float64 covariance S, and a function that builds it. The first that applies:

    1. ``latent``: S = U C Uᵀ + D with D diagonal and positive, and U at least twice as tall as wide.
    2. ``cholesky``: four dense copies of S fit in the memory limit.

    ``settings.solver_route`` overrides the order, but not what is valid.
    """
    wanted = settings.solver_route.value()
    rows = operator.shape[-1]
    signal, noise = operator.split_noise()
    noisy = signal is not None and noise is not None and bool((noise > 0).all())

    if wanted in ("auto", "latent") and noisy:
        width = sum((signal.latent_widths() or {}).values())
        if width and (wanted == "latent" or 2 * width <= rows):
            _require_square(operator, width, "latent values")
            return "latent", lambda: LatentSolver(operator, *signal.latent_form(), noise)
    if wanted == "latent":
        raise ValueError(
            "The 'latent' solver needs more rows than latent values, and independent, positive noise on every row. "
            "Use settings.solver_route('auto')."
        )
    _require_square(operator, rows, "rows")
    return "cholesky", lambda: cholesky_solver(operator)


def _require_square(operator: LinearOperator, size: int, unit: str) -> None:
    _memory.require(
        _DENSE_COPIES,
        *operator.batch_shape,
        size,
        size,
        what=f"Factorising the covariance of {size:,} {unit}",
        advice="Merge or drop rows, use a low-rank kernel",
    )
