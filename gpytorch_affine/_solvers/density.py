"""Second derivatives of the terms of a Gaussian density, whichever solver gave them."""

from collections.abc import Callable
from functools import partial

from torch import Tensor

from .._covariances.base import Covariance
from .._support import memory
from .._support.second_order import SMALLER, with_plain_formula
from .base import Solver, System
from .cholesky import CholeskySolver, cholesky_solver

_DENSE_COPIES = 12


def _term(value: Tensor, term: Callable[..., Tensor], solver: Solver, *rhs: Tensor) -> Tensor:
    """``value``, which is ``term(solver, *rhs)``. Under ``create_graph``, a Cholesky factorisation gives it again."""
    if isinstance(solver, CholeskySolver):
        return value
    return with_plain_formula(value, partial(_by_cholesky, term), solver.operator, *rhs)


def _by_cholesky(term: Callable[..., Tensor], marginal: Covariance, *rhs: Tensor) -> Tensor:
    what = "A second derivative of the likelihood"
    memory.require(_DENSE_COPIES, *marginal.shape, on=marginal.device, what=what, advice=SMALLER)
    return term(cholesky_solver(System.of(marginal)), *rhs)


def deviance(solver: Solver, residuals: Tensor) -> Tensor:
    return _term(solver.deviance(residuals), CholeskySolver.deviance, solver, residuals)


def inv_quad(solver: Solver, rhs: Tensor) -> Tensor:
    return _term(solver.inv_quad(rhs), CholeskySolver.inv_quad, solver, rhs)


def logdet(solver: Solver) -> Tensor:
    return _term(solver.logdet(), CholeskySolver.logdet, solver)


def inv_quad_logdet(solver: Solver, rhs: Tensor) -> tuple[Tensor, Tensor]:
    if isinstance(solver, CholeskySolver):
        return solver.inv_quad_logdet(rhs)
    return inv_quad(solver, rhs), logdet(solver)
