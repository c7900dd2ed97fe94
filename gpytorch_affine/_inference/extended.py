"""The covariance of observed rows with a few more added, which keeps the earlier rows' factorisation."""

from __future__ import annotations

import torch
from linear_operator import LinearOperator
from linear_operator.utils.memoize import cached
from torch import Tensor

from .._covariances.affine import picked
from .._covariances.base import Covariance
from .._matrices.base import EVERYTHING, BatchChange, Index, broadcast_batches, expanded
from .._solvers.base import Solver
from .._solvers.cholesky import cholesky_solver
from .._solvers.extended import ExtendedSolver
from .._support import memory
from .._support.cholesky import cholesky_or_none

# Past both of these, a new factorisation pays for itself in the next updates.
_MOST_ADDED, _MOST_ADDED_SHARE = 512, 0.25


class Extended(Covariance):
    """[[S, C], [Cᵀ, D]], held as S with its ``solver``, the ``columns`` [C; D], and the ``gains`` S⁻¹C."""

    is_psd = True

    def __init__(self, earlier: Covariance, columns: Tensor, gains: Tensor, *, solver: Solver | None) -> None:
        if solver is None or solver.operator.device != earlier.device:
            solver = earlier.solver()
        super().__init__(earlier, columns, gains, solver=solver)
        self.earlier, self.columns, self.gains = earlier, columns, gains
        self.earlier_solver = solver if solver.operator is earlier else solver.rebound(earlier)

    def _size(self) -> torch.Size:
        return torch.Size((*self.gains.shape[:-2], *[self.columns.shape[-2]] * 2))

    def _transpose_nonbatch(self) -> Extended:
        return self

    def _blocks(self, values: Tensor) -> tuple[Tensor, ...]:
        return values.tensor_split([self.earlier.shape[-1]], -2)

    def _matmul(self, rhs: Tensor) -> Tensor:
        top, bottom = self._blocks(rhs)
        last = self._blocks(self.columns)[0].mT @ top
        first = self.earlier._matmul(top).expand(*last.shape[:-2], -1, -1)
        return torch.cat([first, last], -2) + self.columns @ bottom

    def _whole(self) -> Tensor:
        first = self.earlier.to_dense().expand(*self.batch_shape, -1, -1)
        return torch.cat([torch.cat([first, self._blocks(self.columns)[0].mT], -2), self.columns], -1)

    def _diagonal(self) -> Tensor:
        added = self._blocks(self.columns)[1].diagonal(dim1=-2, dim2=-1)
        return torch.cat([self.earlier._diagonal().expand(*self.batch_shape, -1), added], -1)

    def _select(self, rows: Index, columns: Index) -> LinearOperator:
        return picked(self, rows, columns)

    def _rebatch(self, change: BatchChange) -> Extended:
        tensors = change(self.columns, 2), change(self.gains, 2)
        if self.earlier.batch_shape:
            return Extended(change(self.earlier, 2), *tensors, solver=None)
        return Extended(self.earlier, *tensors, solver=self.earlier_solver)

    @cached(name="solver")
    def _solver(self, with_gradients: bool) -> Solver:
        twin, (cross, corner) = Extended(*self._args, **self._kwargs), self._blocks(self.columns)
        factor = cholesky_or_none(corner - cross.mT @ self.gains, corner.detach().diagonal(dim1=-2, dim2=-1))
        # Without a clear factor, some rows are determined by others, and only pivoting among all can tell which.
        if factor is None or (_is_many(corner.shape[-1], self.earlier) and memory.fits(4, *self.shape)):
            return cholesky_solver(twin)
        return ExtendedSolver(twin, self.earlier_solver, self.gains, factor)


def _is_many(added: int, earlier: Covariance) -> bool:
    return added > max(_MOST_ADDED, _MOST_ADDED_SHARE * earlier.shape[-1])


def _last_columns(whole: Covariance, start: int) -> Tensor:
    signal, noise = whole.split_noise()
    if signal is None or noise is None:
        return whole._select(EVERYTHING, slice(start, None)).to_dense()
    corner = torch.nn.functional.pad(torch.diag_embed(noise[..., start:]), (0, 0, start, 0))
    return signal._select(EVERYTHING, slice(start, None)).to_dense() + corner


def extended(solved: Solver, whole: Covariance) -> Covariance:
    """The covariance ``whole``, in a form that reuses what ``solved`` knows of its first rows, if that pays."""
    known = solved.operator
    if whole.shape[-1] == known.shape[-1]:
        return known
    before = known if isinstance(known, Extended) and isinstance(solved, ExtendedSolver) else None
    solver = solved if before is None else before.earlier_solver
    count = solver.operator.shape[-1]
    # A lattice takes other rows by itself, and conjugate gradients hold no factorisation.
    if solver.is_iterative or solver.name == "kronecker" or not count:
        return whole
    if solver.name != "cholesky" and whole.shape[-1] - count > _MOST_ADDED:
        return whole
    columns = _last_columns(whole, known.shape[-1])
    columns = expanded(columns, broadcast_batches(columns.shape[:-2], known.batch_shape) + columns.shape[-2:])
    gains = solver.solve(columns[..., :count, :])
    if before is not None:
        old_columns, old_gains = (each.expand(*columns.shape[:-2], -1, -1) for each in (before.columns, before.gains))
        old_columns = torch.cat([old_columns, columns[..., count : known.shape[-1], :].mT], -2)
        columns, gains = torch.cat([old_columns, columns], -1), torch.cat([old_gains, gains], -1)
    return Extended(solver.operator, columns, gains, solver=solver)
