"""Preconditioned conjugate gradients, for more rows than can be factorised."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import cached_property

import numpy as np
import torch
from linear_operator import LinearOperator
from scipy.linalg import eigh_tridiagonal
from torch import Tensor

from .. import _memory, _parallel, settings
from .._arrays import as_numpy
from .._matrices.base import fold_batch, multiply
from .base import Solver, with_gradient_of
from .preconditioners import choose_preconditioner, coloured_signs

_CHECK_EVERY = 4
_MOST_STEPS = 10_000
_MOST_RESTARTS = 3
# Probes for a log determinant need not be solved for more closely than they sample it.
_PROBE_TOLERANCE = 1e-5

# Takes vectors as rows, (count, R).
Apply = Callable[[Tensor], Tensor]


class NotConvergedError(RuntimeError):
    """An iterative solve did not reach its tolerance."""


class ConjugateGradientSolver(Solver):
    """Solves to ``settings.cg_tolerance``, and estimates log det S and its gradient from fixed probe vectors."""

    name = "cg"
    is_iterative = True

    def __init__(self, operator: LinearOperator) -> None:
        super().__init__(operator)
        self._fixed = operator.detach()
        self._tolerance = settings.cg_tolerance.value()
        self.sampling_tolerance = settings.sampling_tolerance.value()
        with torch.no_grad():
            self._preconditioner = choose_preconditioner(self._fixed)

    def _product(self, vectors: Tensor) -> Tensor:
        return self._fixed._matmul(vectors.mT).mT

    def _in_blocks(self, work: Callable[[slice], Tensor], count: int) -> Tensor:
        """Run a few vectors at a time to the end, so that they stay in cache."""
        size = _memory.chunk_length(16 * self._fixed.shape[-1], self._fixed.device) if self._fixed.is_fast else 256
        return torch.cat(list(_parallel.each(work, _memory.spans(count, size), self._fixed.device)))

    def _solve(self, rhs: Tensor, slack: Tensor | float = 0.0) -> Tensor:
        def solve(columns: Tensor) -> Tensor:
            return self._in_blocks(
                lambda some: self._converge(columns.mT[some].contiguous(), slack), columns.shape[1]
            ).mT

        return fold_batch(solve, rhs) if rhs.numel() else rhs

    def solve_for_variances(self, rhs: Tensor) -> Tensor:
        # A residual of this size in noise deviations moves a draw by no more in posterior deviations.
        _, noise = self._fixed.split_noise()
        return self._solve(rhs, 0.0 if noise is None else self.sampling_tolerance * (len(noise) * noise.min()).sqrt())

    def _converge(self, rhs: Tensor, slack: Tensor | float) -> Tensor:
        limits = (self._tolerance * rhs.norm(dim=-1)).clamp_min(slack)
        solution, residuals = torch.zeros_like(rhs), rhs
        for _ in range(_MOST_RESTARTS):
            solution += _iterate(self._product, self._preconditioner.solve, residuals, limits)[0]
            # The recurrence drifts from the true residual, which no method gets below the product's rounding error.
            residuals = rhs - self._product(solution)
            rounding = 10 * torch.finfo(rhs.dtype).eps * self._preconditioner.largest * solution.norm(dim=-1)
            if (residuals.norm(dim=-1) <= 2 * limits + torch.minimum(rounding, 100 * limits)).all():
                return solution
        raise _not_converged(residuals, rhs)

    @cached_property
    def _probed(self) -> tuple[Tensor, Tensor, Tensor]:
        """log det S, and the vectors u and S⁻¹ v whose products give its gradient."""
        count = math.ceil(0.64 / self.sampling_tolerance)
        _memory.require(6, count, self._fixed.shape[-1], what="Estimating the likelihood", advice="Use fewer rows")
        u, v = self._preconditioner.probes(count)
        known, inverse = self._preconditioner.logdet(), self._preconditioner.solve
        if known is None:
            # With cells missing only M⁻¹ is at hand, so M u and log det M take iterations of their own.
            def matched(some: slice) -> Tensor:
                return _iterate(inverse, self._product, u[some], _PROBE_TOLERANCE * u[some].norm(dim=-1))[0]

            v, signs = (
                self._in_blocks(matched, len(u)),
                coloured_signs(torch.arange(u.shape[1], device=u.device), count),
            )
            known = -self._trace_of_log(inverse, torch.clone, signs, signs, 1e-2)[0]
        ratio, solutions = self._trace_of_log(self._product, inverse, u, v)
        return known + ratio, u, solutions

    def _trace_of_log(
        self, product: Apply, precondition: Apply, u: Tensor, v: Tensor, tolerance: float = _PROBE_TOLERANCE
    ) -> tuple[Tensor, Tensor]:
        """Σ uᵀ log(S M⁻¹) v by Lanczos quadrature, and S⁻¹ v."""

        def work(some: slice) -> Tensor:
            solutions, history = _iterate(product, precondition, v[some], tolerance * v[some].norm(dim=-1), u[some])
            logs = [_lanczos_log(*each) for each in as_numpy(torch.stack(history, -1).movedim(0, 1))]
            return torch.cat([solutions, solutions.new_tensor(logs).unsqueeze(-1)], -1)

        results = self._in_blocks(work, len(v))
        return results[:, -1].sum(), results[:, :-1]

    def logdet(self) -> Tensor:
        with torch.no_grad():
            value, u, solutions = self._probed
        if not self._tracks_operator:
            return value
        return with_gradient_of(value, (solutions.mT * multiply(self.operator, u.mT)).sum())


def _iterate(
    product: Apply, precondition: Apply, rhs: Tensor, limits: Tensor, witnesses: Tensor | None = None
) -> tuple[Tensor, list[Tensor]]:
    """CG from zero until each residual is below its limit. With ``witnesses``, also each step's coefficients."""
    solution, residuals, history = torch.zeros_like(rhs), rhs.clone(), []
    direction, previous = torch.zeros_like(rhs), torch.ones_like(limits)
    for step in range(_MOST_STEPS):
        norms = residuals.norm(dim=-1)
        active = norms > limits
        if step % _CHECK_EVERY == 0 and step and not active.any():
            if not norms.isfinite().all():
                break
            return solution, history
        preconditioned = precondition(residuals)
        energy = torch.linalg.vecdot(residuals, preconditioned)
        direction = preconditioned.addcmul_(direction, torch.where(active, energy / previous, 0.0).unsqueeze(-1))
        image = product(direction)
        length = torch.where(active, energy / torch.linalg.vecdot(direction, image), 0.0)
        if witnesses is not None:
            history.append(torch.stack([length, energy, torch.linalg.vecdot(witnesses, residuals)]))
        solution.addcmul_(direction, length.unsqueeze(-1))
        residuals.addcmul_(image, length.unsqueeze(-1), value=-1)
        previous = energy
    raise _not_converged(residuals, rhs)


def _lanczos_log(lengths: np.ndarray, energies: np.ndarray, overlaps: np.ndarray) -> float:
    """uᵀ log(S M⁻¹) v from the steps of CG on v, whose residuals are the Lanczos vectors up to size and sign."""
    lengths, energies, overlaps = (each[lengths > 0] for each in (lengths, energies, overlaps))
    if not len(lengths):
        return 0.0
    ratios = energies[1:] / energies[:-1]
    values, vectors = eigh_tridiagonal(
        1 / lengths + np.append(0, ratios / lengths[:-1]), -np.sqrt(ratios) / lengths[:-1]
    )
    return float((overlaps * np.sqrt(energies[0] / energies)) @ vectors @ (np.log(values) * vectors[0]))


def _not_converged(residuals: Tensor, rhs: Tensor) -> NotConvergedError:
    return NotConvergedError(
        f"Conjugate gradients stopped at a relative residual of {residuals.norm() / rhs.norm():.2g}, short of "
        "settings.cg_tolerance. The rows are nearly dependent, or contradict each other: give them more noise, "
        "loosen the tolerance, or use settings.solver_route('cholesky') if they fit in memory."
    )
