"""Conjugate gradients that give way to a Cholesky factorisation if they do not converge."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeVar

import torch
from torch import Tensor

from .._covariances.base import Covariance
from .._support.autograd import outside_inference_mode
from .._support.cost import shown
from .base import Job, Solver, System
from .cg import ConjugateGradientSolver, NotConvergedError
from .cholesky import CholeskySolver, cholesky_solver

T = TypeVar("T")


class FallbackSolver(Solver):
    """Answers by conjugate gradients until they first fail, and by a dense factorisation from then on.

    They fail too if they take ``patience`` times the steps that were expected.
    """

    def __init__(self, system: System, patience: float) -> None:
        super().__init__(system)
        iterative = ConjugateGradientSolver(system)
        iterative.most_steps = round(min(iterative.most_steps, patience * iterative.expected_steps))
        self._solvers: list[Solver] = [iterative]  # A list, so that the copies made by `rebound` share the second.
        self._system = system
        self._with_gradients = torch.is_grad_enabled()
        self._checked: list[tuple[Tensor, Tensor | float]] = []

    @property
    def is_iterative(self) -> bool:  # type: ignore[override]
        return self._solvers[-1].is_iterative

    @property
    def rank(self) -> int | Tensor:
        return self._solvers[-1].rank

    def _attempt(self, ask: Callable[[Solver], T]) -> T:
        try:
            return ask(self._solvers[-1])
        except NotConvergedError:
            self._factorise()
        return ask(self._solvers[-1])

    @outside_inference_mode
    def _factorise(self) -> None:
        seconds = CholeskySolver.offer(self._system, Job("mean")).seconds
        with torch.set_grad_enabled(self._with_gradients), shown(seconds, "Factorising"):
            direct = cholesky_solver(self._system)
        for residuals, rounding in self._checked:
            direct.check_consistent(residuals, rounding)
        self._solvers.append(direct)

    def check_consistent(self, residuals: Tensor, rounding: Tensor | float = 0.0) -> None:
        self._checked[:] = [(residuals.detach(), rounding)]  # Only a factorisation can tell.
        self._solvers[-1].check_consistent(residuals, rounding)

    def _solve(self, rhs: Tensor) -> Tensor:
        return self._attempt(lambda solver: solver._solve(rhs))

    def stand_ins(self, cross: Covariance) -> tuple[Covariance, Covariance]:
        return self._solvers[-1].stand_ins(cross)

    def solve_for_means(self, residuals: Tensor) -> Tensor:
        if self._tracks_operator or residuals.requires_grad:  # A backward pass may have to give way too.
            return self.solve(residuals)
        return self._attempt(lambda solver: solver.solve_for_means(residuals))

    def solve_for_variances(self, rhs: Tensor) -> Tensor:
        return self._attempt(lambda solver: solver.solve_for_variances(rhs))

    def solve_roughly(self, rhs: Tensor) -> Tensor:
        return self._attempt(lambda solver: solver.solve_roughly(rhs))

    def whitening_probes(self, white: Tensor) -> Tensor:
        return self._attempt(lambda solver: solver.whitening_probes(white))

    def inverse_draws(self, count: int) -> Tensor:
        return self._attempt(lambda solver: solver.inverse_draws(count))

    def draw_seconds(self) -> float:
        return self._solvers[-1].draw_seconds()

    def logdet(self) -> Tensor:
        return self._attempt(lambda solver: solver.logdet())

    def inverse_diagonal(self) -> Tensor:
        return self._attempt(lambda solver: solver.inverse_diagonal())

    def cross_inv_quad_diagonal(self, left: Covariance, right: Covariance) -> Tensor:
        return self._attempt(lambda solver: solver.rebound(self.operator).cross_inv_quad_diagonal(left, right))
