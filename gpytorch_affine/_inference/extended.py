"""The covariance of observed rows with a few more added, which keeps the earlier rows' factorisation."""

from __future__ import annotations

import torch
from torch import Tensor

from .._covariances.algebra import picked
from .._covariances.base import Covariance
from .._matrices.base import EVERYTHING, BatchChange, Index, broadcast_batches, expanded
from .._planning.plan import Solvers
from .._solvers.base import Job, Solver, System
from .._solvers.bordered import BorderedSolver
from .._solvers.cholesky import CholeskySolver, cholesky_solver
from .._solvers.kronecker import KroneckerSolver
from .._support import memory
from .._support.cholesky import cholesky_or_none, solve_triangular

# Past both of these, a new factorisation pays for itself in the next updates.
_MOST_ADDED, _MOST_ADDED_SHARE = 512, 0.25


class Extended(Covariance):
    """[[S, C], [Cᵀ, D]], held as S with its ``solver``, the ``columns`` [C; D], and the ``gains`` S⁻¹C."""

    is_psd = True

    def __init__(self, earlier: Covariance, columns: Tensor, gains: Tensor, *, solver: Solver | None) -> None:
        if solver is None or solver.operator.device != earlier.device:
            solver = solvers_of(earlier).for_job(Job("variances"))
        super().__init__(earlier, columns, gains, solver=solver)
        self.earlier, self.columns, self.gains = earlier, columns, gains
        self.earlier_solver = solver if solver.operator is earlier else solver.rebound(earlier)

    def _size(self) -> torch.Size:
        return torch.Size((*self.gains.shape[:-2], *[self.columns.shape[-2]] * 2))

    def _transpose_nonbatch(self) -> Extended:
        return self

    def blocks(self, values: Tensor) -> tuple[Tensor, ...]:
        return values.tensor_split([self.earlier.shape[-1]], -2)

    def _matmul(self, rhs: Tensor) -> Tensor:
        top, bottom = self.blocks(rhs)
        last = self.blocks(self.columns)[0].mT @ top
        first = self.earlier._matmul(top).expand(*last.shape[:-2], -1, -1)
        return torch.cat([first, last], -2) + self.columns @ bottom

    def _whole(self) -> Tensor:
        first = self.earlier.to_dense().expand(*self.batch_shape, -1, -1)
        return torch.cat([torch.cat([first, self.blocks(self.columns)[0].mT], -2), self.columns], -1)

    def _diagonal(self) -> Tensor:
        added = self.blocks(self.columns)[1].diagonal(dim1=-2, dim2=-1)
        return torch.cat([self.earlier._diagonal().expand(*self.batch_shape, -1), added], -1)

    def _select(self, rows: Index, columns: Index) -> Covariance:
        return picked(self, rows, columns)

    def _rebatch(self, change: BatchChange) -> Extended:
        tensors = change(self.columns, 2), change(self.gains, 2)
        if self.earlier.batch_shape:
            return Extended(change(self.earlier, 2), *tensors, solver=None)
        return Extended(self.earlier, *tensors, solver=self.earlier_solver)


class ExtendedSolver(Solver):
    """[[S, C], [Cᵀ, D]]⁻¹ = diag(S⁻¹, 0) + U Uᵀ, with U = [−S⁻¹C; I] L⁻ᵀ and L Lᵀ = D − CᵀS⁻¹C.

    Gradients to the added rows flow through U, and those to the earlier ones through their own solver.
    """

    def __init__(self, operator: Extended, earlier: Solver, factor: Tensor) -> None:
        super().__init__(System.of(operator))
        self.operator, gains = operator, operator.gains
        self._earlier, self._factor, self._count = earlier, factor, gains.shape[-2]
        innovations = torch.cat([-gains, torch.diag_embed(torch.ones_like(gains[..., 0, :]))], -2)
        self._added = solve_triangular(factor, innovations.mT, upper=False).mT
        self.may_be_singular = earlier.may_be_singular

    def rebound(self, operator: Covariance) -> Solver:  # type: ignore[override]
        return self if operator is self.operator else solvers_of(operator).for_job(Job("mean"))

    def _padded(self, earlier: Tensor) -> Tensor:
        return torch.nn.functional.pad(earlier, (0, 0, 0, self._factor.shape[-1]))

    def solve(self, rhs: Tensor, for_density: bool = False) -> Tensor:
        return self._padded(self._earlier.solve(rhs[..., : self._count, :])) + self._added @ (self._added.mT @ rhs)

    def _solve(self, rhs: Tensor) -> Tensor:
        return self.solve(rhs)

    def updated(self, solution: Tensor, rhs: Tensor) -> Tensor:
        """The solution for ``rhs``, given that for its first rows alone."""
        count = rhs.shape[-2] - solution.shape[-2]
        added = self._added[..., self._added.shape[-1] - count :]
        return torch.nn.functional.pad(solution, (0, 0, 0, count)) + added @ (added.mT @ rhs)

    def inv_quad(self, rhs: Tensor) -> Tensor:
        return self._earlier.inv_quad(rhs[..., : self._count, :]) + (self._added.mT @ rhs).square().sum(-2)

    def logdet(self) -> Tensor:
        return self._earlier.logdet() + 2 * self._factor.diagonal(dim1=-2, dim2=-1).log().sum(-1)

    @property
    def rank(self) -> int | Tensor:
        return self._earlier.rank + self._factor.shape[-1]

    def check_consistent(self, residuals: Tensor, rounding: Tensor | float = 0.0) -> None:
        earlier = (EVERYTHING,) * (residuals.dim() - 2) + (slice(self._count),)
        self._earlier.check_consistent(residuals[earlier], (rounding + torch.zeros_like(residuals))[earlier])

    def inverse_diagonal(self) -> Tensor:
        return self._padded(self._earlier.inverse_diagonal().unsqueeze(-1)).squeeze(-1) + self._added.square().sum(-1)

    def cross_inv_quad_diagonal(self, left: Covariance, right: Covariance) -> Tensor:
        if left is not right:
            return super().cross_inv_quad_diagonal(left, right)
        earlier = left._getitem(EVERYTHING, slice(self._count))
        return self._earlier.cross_inv_quad_diagonal(earlier, earlier) + left._matmul(self._added).square().sum(-1)


def solvers_of(marginal: Covariance) -> Solvers:
    """The solvers of S, which keep the earlier rows' factorisation if S is ``Extended`` and that pays."""
    if not isinstance(marginal, Extended):
        return Solvers(System.of(marginal))
    system, (cross, corner) = System.of(marginal), marginal.blocks(marginal.columns)
    factor = cholesky_or_none(corner - cross.mT @ marginal.gains, corner.detach().diagonal(dim1=-2, dim2=-1))
    is_many = corner.shape[-1] > max(_MOST_ADDED, _MOST_ADDED_SHARE * marginal.earlier.shape[-1])
    # Without a clear factor, some rows are determined by others, and only pivoting among all can tell which.
    if factor is None or (is_many and memory.fits(4, *marginal.shape, on=marginal.device)):
        return Solvers(system, cholesky_solver(system))
    return Solvers(system, ExtendedSolver(marginal, marginal.earlier_solver, factor))


def extended(solved: Solver, whole: Solvers) -> Solvers:
    """The solvers of a whole system, reusing what ``solved`` knows of its first rows if that pays."""
    known, (signal, noise) = solved.operator, whole.system
    start, before = known.shape[-1], known if isinstance(known, Extended) else None
    if whole.system.rows == start:
        return Solvers(System.of(known), solved)
    solver = solved if before is None else before.earlier_solver
    count = solver.operator.shape[-1]
    # A lattice takes other rows by itself, and conjugate gradients hold no factorisation.
    if solver.is_iterative or isinstance(solver, KroneckerSolver | BorderedSolver) or not count:
        return whole
    if signal.error(formed=True) is not None:  # New rows may not bear the error that the earlier ones did.
        return whole
    if not isinstance(solver, CholeskySolver) and whole.system.rows - count > _MOST_ADDED:
        return whole
    corner = torch.nn.functional.pad(torch.diag_embed(noise[..., start:]), (0, 0, start, 0))
    columns = signal._select(EVERYTHING, slice(start, None)).to_dense() + corner
    columns = expanded(columns, broadcast_batches(columns.shape[:-2], known.batch_shape) + columns.shape[-2:])
    gains = solver.solve(columns[..., :count, :])
    if before is not None:
        old_columns, old_gains = (each.expand(*columns.shape[:-2], -1, -1) for each in (before.columns, before.gains))
        old_columns = torch.cat([old_columns, columns[..., count:start, :].mT], -2)
        columns, gains = torch.cat([old_columns, columns], -1), torch.cat([old_gains, gains], -1)
    return solvers_of(Extended(solver.operator, columns, gains, solver=solver))
