"""The lazy posterior covariance."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import torch
from linear_operator import LinearOperator
from torch import Tensor

from .. import settings
from .._covariances.algebra import transformed
from .._covariances.base import Covariance, in_memory
from .._covariances.places import Places
from .._matrices.algebra import take_rows
from .._matrices.base import EVERYTHING, BatchChange, Index, broadcast_batches, multiply, multiply_transposed
from .._matrices.sparse import Identity
from .._planning.plan import Solvers
from .._solvers.base import MOST_ROOTED, Job, Solver
from .._solvers.kronecker import with_separable_noise
from .._solvers.sampling import draws_needed, mean_square
from .._support import memory, random
from .accuracy import LEAST_VARIANCE
from .extended import solvers_of
from .nearby import explained_nearby, fill_missing_
from .probing import probed_variances
from .variances import explained_variances

# Takes a count, and returns joint prior draws of the query and of the noisy observations, one in each column.
JointDraws = Callable[[int], tuple[Tensor, Tensor]]

# Up to this many values, factorising the posterior covariance is cheaper than drawing the prior.
FEW_VALUES = 1024
_LEADING_DIRECTIONS = 32
_CLOSER = 16.0  # A probe is solved for so much more closely than a draw, since its error does not average out.
_ROUNDING = 4 * torch.finfo(torch.float64).eps


class PosteriorCovariance(Covariance):
    """P − X S⁻¹ Yᵀ, for a prior covariance P and cross-covariances X and Y with the observations (Y = X if omitted)."""

    def __init__(
        self,
        prior: Covariance,
        marginal: Covariance,
        left: Covariance,
        right: Covariance | None = None,
        *,
        solvers: Solvers | None,
        draws: JointDraws | None = None,
    ) -> None:
        self.prior, self.marginal, self.left = prior, marginal, left
        self.right = left if right is None else right
        self.is_psd = self.right is left
        if solvers is None or solvers.system.noise.device != marginal.device:
            solvers, draws = solvers_of(marginal), None
        self._solvers, self._draws = solvers, draws
        self._kept_variances: dict[tuple[object, ...], Tensor] = {}
        self.is_fast = draws is not None and prior.is_fast
        super().__init__(prior, marginal, left, *([] if self.is_psd else [right]), solvers=solvers, draws=draws)

    def _solver(self, job: Job) -> Solver:
        return self._solvers.for_job(job).rebound(self.marginal)

    def _rooted(self, count: int) -> int:
        """About how many rows a joint prior draw takes a dense root of: none, if the query is on the observed grid."""
        cost, rows = self.left.own_cost, self.marginal.shape[-1]
        return 0 if 10 * cost.setup < cost.dense else count + (rows if rows <= MOST_ROOTED else 0)

    def _size(self) -> torch.Size:
        return broadcast_batches(*[part.batch_shape for part in self._args]) + self.prior.shape[-2:]

    def _transpose_nonbatch(self) -> Covariance:
        if self.is_psd:
            return self
        return PosteriorCovariance(self.prior.mT, self.marginal, self.right, self.left, solvers=self._solvers)

    def _matmul(self, rhs: Tensor) -> Tensor:
        solved = self._solver(Job("mean", rhs.shape[-1])).solve(self.right.mT._matmul(rhs))
        return self.prior._matmul(rhs) - self.left._matmul(solved)

    def _whole(self) -> Tensor:
        return self.prior.to_dense() - self._explained(self.left, self.right)

    def _explained(self, left: Covariance, right: Covariance) -> Tensor:
        """X S⁻¹ Yᵀ, which takes a solve for each row of the shorter."""
        return self._solver(Job("mean", min(left.shape[-2], right.shape[-2]))).cross_inv_quad(left, right)

    def _crosses(self, left: LinearOperator, right: LinearOperator) -> tuple[Covariance, Covariance]:
        """L X and R Y."""
        observed = Identity.of(self.marginal.shape[-1], self)
        first = transformed(left, self.left, observed)
        return first, first if right is left and self.is_psd else transformed(right, self.right, observed)

    def _sandwich(self, left: LinearOperator, right: LinearOperator) -> Tensor:
        return self.prior.sandwich(left, right) - self._explained(*self._crosses(left, right))

    def sandwich_diagonal(self, left: LinearOperator, right: LinearOperator) -> Tensor:
        are_variances, count = right is left and self.is_psd, left.shape[-2]
        draws = self._draws if are_variances and not self.left.requires_grad else None
        solver = self._solver(Job("mean" if draws is None else "variances", count, self._rooted(count)))
        whole = isinstance(left, Identity) and isinstance(right, Identity)
        prior = self.prior.diagonal() if whole else self.prior.sandwich_diagonal(left, right)
        first, second = self._crosses(left, right)
        if not are_variances:
            return prior - solver.cross_inv_quad_diagonal(first, second)
        if draws is None or not solver.is_iterative or self.batch_shape:
            return above_rounding(prior - explained_variances(solver, first, prior), prior)
        close = with_separable_noise(self._solvers.system, solver.sampling_tolerance)
        if close is not None and (explained := close.explained_on_grid(first)) is not None:
            return above_rounding(prior - explained, prior)

        def solved(rows: Index) -> Tensor:
            cross = first._getitem(rows, EVERYTHING)
            return prior[rows] - solver.cross_inv_quad_diagonal(cross, cross)

        def sampled(rows: Index) -> Tensor:
            return self._sampled_variances(take_rows(left, rows), prior[rows], draws, solver)

        variances = prior - explained_nearby(solver, self._solvers.system, first, prior, first.structure(Places))
        return above_rounding(fill_missing_(variances, solver, solved, sampled), prior)

    def _sampled_variances(self, matrix: LinearOperator, prior: Tensor, joint: JointDraws, solver: Solver) -> Tensor:
        """Variances of ``matrix @ x``, by probing or else from draws.

        The leading directions are solved for, as their errors would not average out.
        """

        def draws(count: int) -> Tensor:
            query, observed = joint(count)
            return multiply(matrix, query - multiply(self.left, solver.solve_for_variances(observed)))

        def remainders(count: int) -> Tensor:
            whole = draws(count)
            return whole - products @ (directions.mT @ whole)

        def remainder_times(columns: Tensor) -> Tensor:
            vectors = multiply_transposed(matrix, columns)
            solved = solver.solve_for_variances(_CLOSER * multiply_transposed(self.left, vectors)) / _CLOSER
            whole = multiply(matrix, multiply(self.prior, vectors) - multiply(self.left, solved))
            return whole - products @ (products.mT @ columns)

        with torch.no_grad(), random.private_stream(self.device, seed=1):
            first, rest = draws(_LEADING_DIRECTIONS), None
            directions = torch.linalg.qr(first).Q
            products = multiply(matrix, self._matmul(multiply_transposed(matrix, directions)))
            values, vectors = torch.linalg.eigh(directions.mT @ products)
            kept = values > 1e-6 * values[-1]
            directions, products = (each @ (vectors[:, kept] / values[kept].sqrt()) for each in (directions, products))
            if (places := transformed(matrix, self.prior, matrix).structure(Places)) is not None:
                pilot = first.square().mean(-1) + LEAST_VARIANCE * prior.clamp_min(1e-100)
                rest = probed_variances(remainder_times, places, pilot, solver.sampling_tolerance)
        if rest is None:
            rest = mean_square(remainders, draws_needed(solver.sampling_tolerance), self.shape[-1], self.device)
        return products.square().sum(-1) + rest

    def _diagonal(self) -> Tensor:
        """The variances. They are kept, since a likelihood that adds its noise asks for them again."""
        everything, key = Identity.of(self.shape[-1], self), (torch.is_grad_enabled(), *settings.snapshot())
        if key not in self._kept_variances:
            variances = self.sandwich_diagonal(everything, everything)
            if variances.requires_grad:  # A backward pass would free their graph.
                return variances
            self._kept_variances[key] = variances
        return self._kept_variances[key].clone()

    def _select(self, rows: Index, columns: Index) -> Covariance:
        prior, left = self.prior._getitem(rows, columns), self.left._getitem(rows, slice(None))
        if rows is not columns or not self.is_psd:
            right = self.right._getitem(columns, slice(None))
            return PosteriorCovariance(prior, self.marginal, left, right, solvers=self._solvers)
        draws = selected_draws(self._draws, rows, slice(None))
        return PosteriorCovariance(prior, self.marginal, left, solvers=self._solvers, draws=draws)

    def _rebatch(self, change: BatchChange) -> Covariance:
        prior, *crosses = (change(part, 2) for part in (self.prior, *self._args[2:]))
        if self.marginal.batch_shape:
            return PosteriorCovariance(prior, change(self.marginal, 2), *crosses, solvers=None)
        return PosteriorCovariance(prior, self.marginal, *crosses, solvers=self._solvers)

    def _expand_batch(self, batch_shape: torch.Size) -> Covariance:
        if tuple(batch_shape) == self.batch_shape:
            return self
        # The other parts broadcast, and expanding them would repeat their work.
        return PosteriorCovariance(self.prior._expand_batch(batch_shape), *self._args[1:], solvers=self._solvers)

    def with_dense_cross_covariance(self) -> Covariance:
        crosses = map(in_memory, self._args[2:])
        return PosteriorCovariance(
            self.prior.with_dense_cross_covariance(), self.marginal, *crosses, solvers=self._solvers
        )

    def unconditioned(self) -> Covariance:
        return self.prior.unconditioned()

    def draw(self, count: int) -> Tensor:
        solver = self._solver(Job("draws", count, self._rooted(self.shape[-1])))
        few = self.shape[-1] <= (count if solver.is_iterative else FEW_VALUES)
        if self._draws is None or few or self.batch_shape:
            return super().draw(count)
        return memory.in_batches(
            partial(self._corrected, self._draws, solver), count, self.marginal.shape[-1], on=self.device
        )

    def _corrected(self, draws: JointDraws, solver: Solver, count: int) -> Tensor:
        """Matheron's rule: a prior draw, corrected as the mean would be if its observations were the data."""
        query, observed = draws(count)
        return query - multiply(self.left, solver.solve(observed))


def above_rounding(variances: Tensor, prior: Tensor) -> Tensor:
    """Variances that were found by subtraction from ``prior``, raised to the rounding error of that if they are less.

    Zero would claim that a value is known exactly. The error is a few ε of the prior, or what a negative result shows.
    """
    return variances.clamp_min(torch.maximum(_ROUNDING * prior.abs(), -variances).detach())


def selected_draws(draws: JointDraws | None, query_rows: Index, observed_rows: Index) -> JointDraws | None:
    return draws and partial(_selected, draws, query_rows, observed_rows)


def _selected(draws: JointDraws, query_rows: Index, observed_rows: Index, count: int) -> tuple[Tensor, Tensor]:
    query, observed = draws(count)
    return query[query_rows], observed[observed_rows]
