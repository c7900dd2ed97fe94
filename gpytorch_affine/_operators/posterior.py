"""Conditioning on observed rows: the weights, and the lazy posterior covariance."""

from __future__ import annotations

import math
from collections.abc import Callable

import torch
from linear_operator import LinearOperator
from torch import Tensor

from .. import _memory
from .._matrices.base import BatchChange, Index, as_positions, broadcast_batches, multiply
from .._matrices.sparse import Identity
from .._progress import Progress
from .._solvers.base import Solver
from .affine import transformed
from .covariance import Covariance

# Takes a count, and returns joint prior draws of the query and of the noisy observations, one in each column.
JointDraws = Callable[[int], tuple[Tensor, Tensor]]

# Up to this many values, factorising the posterior covariance is cheaper than drawing the prior.
_FEW_VALUES = 1024


class Conditioning:
    """Observations with covariance S, solved once for any number of queries.

    Args:
        marginal: S, the prior covariance of the observed rows plus their noise.
        targets: Their values, in the precision that the user gave them.
        mean: Their prior mean.
    """

    def __init__(self, marginal: Covariance, targets: Tensor, mean: Tensor) -> None:
        self.solver = marginal.solver()
        self.residuals = checked_residuals(self.solver, targets, mean)
        self.weights = self.solver.solve(self.residuals)

    def mean(self, prior_mean: Tensor, cross: Covariance) -> Tensor:
        return prior_mean + multiply(cross, self.solver.weights_for(cross, self.residuals, self.weights)).squeeze(-1)

    def covariance(self, prior: Covariance, cross: Covariance, draws: JointDraws | None = None) -> Covariance:
        return PosteriorCovariance(prior, self.solver.operator, cross, solver=self.solver, draws=draws)


def checked_residuals(solver: Solver, targets: Tensor, mean: Tensor) -> Tensor:
    """``targets - mean`` as a float64 column, refused if noise-free rows contradict each other."""
    residuals = (targets.double() - mean.double()).unsqueeze(-1)
    rounding = 4 * torch.finfo(targets.dtype).eps * (targets.abs() + mean.abs()).detach().double()
    solver.check_consistent(residuals, rounding.unsqueeze(-1))
    return residuals


class PosteriorCovariance(Covariance):
    """P − X S⁻¹ Yᵀ, for a prior covariance P and cross-covariances X and Y with the observations (Y = X if omitted)."""

    def __init__(
        self,
        prior: Covariance,
        marginal: Covariance,
        left: Covariance,
        right: Covariance | None = None,
        *,
        solver: Solver | None,
        draws: JointDraws | None = None,
    ) -> None:
        self.prior, self.marginal, self.left = prior, marginal, left
        self.right = left if right is None else right
        self.is_psd = self.right is left
        if solver is None or solver.operator.device != marginal.device:
            solver, draws = marginal.solver(), None
        self._draws = draws
        self.is_fast = draws is not None and prior.is_fast
        self._observed = solver if solver.operator is marginal else solver.rebound(marginal)
        super().__init__(prior, marginal, left, *([] if self.is_psd else [right]), solver=solver, draws=draws)

    def _size(self) -> torch.Size:
        return torch.Size((*broadcast_batches(*(part.batch_shape for part in self._args)), *self.prior.shape[-2:]))

    def _transpose_nonbatch(self) -> Covariance:
        if self.is_psd:
            return self
        return PosteriorCovariance(self.prior.mT, self.marginal, self.right, self.left, solver=self._observed)

    def _matmul(self, rhs: Tensor) -> Tensor:
        return self.prior._matmul(rhs) - multiply(self.left, self._observed.solve(multiply(self.right.mT, rhs)))

    def _crosses(self, left: LinearOperator, right: LinearOperator) -> tuple[Covariance, Covariance]:
        observed = Identity.of(self.marginal.shape[-1], self)
        first = transformed(left, self.left, observed)
        return first, first if right is left and self.is_psd else transformed(right, self.right, observed)

    def _project(self, left: LinearOperator, right: LinearOperator) -> Tensor:
        return self.prior.project(left, right) - self._observed.explained(*self._crosses(left, right))

    def project_diagonal(self, left: LinearOperator, right: LinearOperator) -> Tensor:
        if self._observed.is_iterative and right is left and self.is_psd:
            # The relative error of a standard deviation from n draws is 1 / √(2n); this n leaves a margin.
            count = math.ceil(0.65 / self._observed.sampling_tolerance**2)
            if left.shape[-2] > count // 2 and self._draws is not None and not self.left.requires_grad:
                return self._sampled_variances(left, count)
        explained = self._observed.explained_diagonal(*self._crosses(left, right))
        diagonal = self.prior.project_diagonal(left, right) - explained
        # Where the data leave no variance, rounding error has either sign.
        return diagonal.clamp_min(0) if right is left and self.is_psd else diagonal

    def _sampled_variances(self, matrix: LinearOperator, count: int) -> Tensor:
        assert self._draws is not None
        total = torch.zeros(matrix.shape[-2], dtype=self.dtype, device=self.device)
        batch = max(8, min(256, _memory.chunk_length(self.shape[-1] // 2, self.device)))
        devices = [] if self.device.type == "cpu" else [self.device]
        with Progress("Sampling variances") as bar, torch.random.fork_rng(devices):
            torch.manual_seed(0)  # The same model gives the same variances, and the user's random numbers go on.
            for some in _memory.spans(count, batch):
                query, observed = self._draws(some.stop - some.start)
                draws = query - multiply(self.left, self._observed.solve_for_variances(observed))
                total += multiply(matrix, draws).square().sum(-1)
                bar.update(some.stop / count)
        return total / count

    def _diagonal(self) -> Tensor:
        everything = Identity.of(self.shape[-1], self)
        return self.project_diagonal(everything, everything)

    def _select(self, rows: Index, columns: Index) -> Covariance:
        prior, left = self.prior._getitem(rows, columns), self.left._getitem(rows, slice(None))
        if rows is not columns or not self.is_psd:
            right = self.right._getitem(columns, slice(None))
            return PosteriorCovariance(prior, self.marginal, left, right, solver=self._observed)
        draws = self._draws and _SelectedDraws(self._draws, as_positions(rows, self.shape[-1], self.device))
        return PosteriorCovariance(prior, self.marginal, left, solver=self._observed, draws=draws)

    def _rebatch(self, change: BatchChange) -> Covariance:
        prior, *crosses = (change(part, 2) for part in (self.prior, *self._args[2:]))
        if self.marginal.batch_shape:
            return PosteriorCovariance(prior, change(self.marginal, 2), *crosses, solver=None)
        return PosteriorCovariance(prior, self.marginal, *crosses, solver=self._observed)

    def unconditioned(self) -> Covariance:
        return self.prior.unconditioned()

    def draw(self, count: int) -> Tensor:
        few = self.shape[-1] <= (count if self._observed.is_iterative else _FEW_VALUES)
        if self._draws is None or few or self.batch_shape:
            return super().draw(count)
        # Matheron's rule: a prior draw, corrected as the mean would be if its observations were the data.
        query, observed = self._draws(count)
        return query - multiply(self.left, self._observed.solve(observed))


class _SelectedDraws:
    def __init__(self, draws: JointDraws, positions: Tensor) -> None:
        self._draws, self._positions = draws, positions

    def __call__(self, count: int) -> tuple[Tensor, Tensor]:
        query, observed = self._draws(count)
        return query[self._positions], observed
