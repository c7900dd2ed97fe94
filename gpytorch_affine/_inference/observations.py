"""Observed rows, with gaps left out and any trend integrated out: their density, and what they say of a query."""

from __future__ import annotations

import copy
import math
from collections.abc import Iterator
from functools import partial
from typing import Literal

import torch
from linear_operator.operators import DenseLinearOperator
from torch import Tensor

from .._covariances.algebra import Diagonal, Sum, low_rank
from .._covariances.base import Covariance, WrappedOperator
from .._matrices.base import EVERYTHING, joined_along, multiply
from .._planning.plan import Solvers
from .._solvers import density
from .._solvers.base import Job, Solver, System
from .._solvers.cholesky import PivotedSolver
from .._support import memory, random
from .._support.autograd import outside_inference_mode
from .accuracy import judged_cross, polished
from .covariance import JointDraws, PosteriorCovariance, selected_draws
from .extended import ExtendedSolver, extended
from .nearby import inverse_diagonal

_HELD_ENTRIES, _SLIGHT = 2**20, 1e-6
_NEGLIGIBLE_NOISE = 1e-10  # As a share of each row's variance.


class Observations:
    """Targets y ~ N(mean + H β, S), with a flat prior on β, solved once for any number of queries.

    Args:
        solvers: Those of S, the prior covariance of the rows plus their noise.
        targets: y, in the precision that the user gave. NaN is a gap.
        mean: Its prior mean.
        trend: H, of shape (..., R, p), if there is a trend.
        job: "likelihood" gives only ``log_density``, and spares the solve that all else needs.
        earlier: The observations of the first rows alone, whose factorisation is then kept.
        width: The variance that widens the trend if S is singular, as a share of S's trace.
    """

    solver: Solver
    _widening: Tensor | None = None
    _prior: tuple[Tensor, Tensor] | None = None

    def __init__(
        self,
        solvers: Solvers,
        targets: Tensor,
        mean: Tensor,
        trend: Tensor | None = None,
        job: Literal["likelihood", "mean"] = "mean",
        earlier: Observations | None = None,
        width: float = 1.0,
    ) -> None:
        solvers, self.present = solvers.without_gaps(targets.unsqueeze(-1))
        targets, mean = targets[..., self.present], mean[..., self.present]
        basis = self._basis = None if trend is None else trend[..., self.present, :]
        if earlier is not None and earlier._widening is None:
            solvers = extended(earlier.solver, solvers)
        self._solvers, self.solver = solvers, solvers.for_job(Job(job), _detrended(targets.double() - mean, basis))
        self._problem = solvers, targets, mean, basis, torch.is_grad_enabled()
        self._by_accuracy: dict[float, Observations] = {}
        if basis is not None and isinstance(self.solver, PivotedSolver) and self.solver.rank.min() < targets.shape[-1]:
            self._widen(basis, width)
        self._residuals = (targets.double() - mean.double()).unsqueeze(-1)
        if basis is not None:
            self._trend = _GeneralisedLeastSquares(self.solver, basis, self._residuals)
            self._residuals = self._residuals - basis @ self._trend.coefficients
        if self.solver.may_be_singular:
            rounding = 4 * torch.finfo(targets.dtype).eps * (targets.abs() + mean.abs()).detach().double()
            self.solver.check_consistent(self._residuals, rounding.unsqueeze(-1))
        if job == "mean":
            self._weights: Tensor = self._solved(None if earlier is None or basis is not None else earlier._weights)

    def _widen(self, basis: Tensor, width: float) -> None:
        """Add a Gaussian term in H to the flat one. It changes no result, and frees rows that differ only by H β."""
        variances = self.solver.operator.diagonal().detach().sum(-1)
        self._widening = (
            _orthonormalising(basis) * (width * variances.where(variances > 0, 1.0)).sqrt()[..., None, None]
        )
        root = DenseLinearOperator(basis @ self._widening)
        self._solvers = Solvers(System.of(self.solver.operator, low_rank(root, root))).at_accuracy(
            self._solvers.accuracy
        )
        self.solver = self._solvers.for_job(Job("variances"))

    def _solved(self, earlier_weights: Tensor | None) -> Tensor:
        """S⁻¹ (y − mean − H β̂)."""
        if isinstance(self.solver, ExtendedSolver) and earlier_weights is not None:
            return self.solver.updated(earlier_weights, self._residuals)
        return polished(self.solver, self._residuals, self.solver.solve_for_means(self._residuals))

    def weights_of(self, columns: Tensor) -> Tensor:
        """P v = S⁻¹ (v − H β̂), for each column v as the targets, with its own β̂."""
        return self.solver.solve(columns) - self._trend.solved @ (self._trend.solved.mT @ columns)

    def with_prior(self, slope: Tensor, precision: Tensor) -> Observations:
        """The same, for predictions only, with the prior exp(cᵀβ − βᵀΛβ / 2): a slope c, (p, 1), and a precision Λ."""
        # The prior misses the Gaussian term that widens a trend, so that term has to be slight.
        result = copy.copy(self) if self._widening is None else Observations(*self._problem[:4], width=_SLIGHT)
        trend, root = copy.copy(result._trend), result._trend.root
        factor = torch.linalg.cholesky(root.mT @ precision @ root + torch.diag_embed(torch.ones_like(root[0])))
        trend.root, trend.solved = (
            torch.linalg.solve_triangular(factor.mT, each, upper=True, left=False) for each in (root, trend.solved)
        )
        whitened = trend.root.mT @ (slope - precision @ trend.coefficients)
        trend.coefficients = trend.coefficients + trend.root @ whitened
        result._residuals = result._residuals - self._basis @ (trend.root @ whitened)
        result._weights = result._weights - trend.solved @ whitened
        result._trend, result._prior, result._by_accuracy = trend, (slope, precision), {}
        return result

    @outside_inference_mode
    def _at_accuracy(self, accuracy: float) -> Observations:
        """The present rows, solved again with a finer approximation of the kernel."""
        if accuracy not in self._by_accuracy:
            solvers, targets, mean, basis, with_gradients = self._problem
            with torch.set_grad_enabled(with_gradients):
                finer = Observations(solvers.at_accuracy(accuracy), targets, mean, basis)
                self._by_accuracy[accuracy] = finer if self._prior is None else finer.with_prior(*self._prior)
        return self._by_accuracy[accuracy]

    def log_density(self) -> Tensor:
        """With a trend, this is the restricted likelihood."""
        deviance, rank = density.deviance(self.solver, self._residuals), self.solver.rank
        rank = rank.double() if isinstance(rank, Tensor) else rank
        if self._basis is not None:
            deviance, rank = deviance + self._trend.logdet, rank - self._basis.shape[-1]
        return -0.5 * (deviance + rank * math.log(2 * math.pi))

    def posterior(
        self,
        mean: Tensor,
        prior: Covariance,
        cross: Covariance,
        draws: JointDraws | None = None,
        basis: Tensor | None = None,
    ) -> tuple[Tensor, Covariance]:
        """A query's posterior from its prior, its covariance with all rows, and its values of the trend's basis."""
        if self.present is not EVERYTHING:
            cross, draws = cross._select(EVERYTHING, self.present), selected_draws(draws, EVERYTHING, self.present)
        query = mean, prior, cross, draws, basis
        if self._widening is not None and self._basis is not None and basis is not None:
            asked, seen = (DenseLinearOperator(each @ self._widening) for each in (basis, self._basis))
            prior, cross = Sum.of(prior, low_rank(asked, asked)), Sum.of(cross, low_rank(asked, seen))
            draws = draws and partial(_widened_draws, draws, asked.tensor, seen.tensor)
        cross, accuracy = judged_cross(self._solvers, self.solver, self._weights, prior, cross)
        if accuracy is not None:
            return self._at_accuracy(accuracy).posterior(*query)
        is_small = cross.shape.numel() <= _HELD_ENTRIES and not self.solver.is_iterative
        if is_small and cross.own_cost.is_evaluated_whole:  # Once, for the variances too.
            cross = WrappedOperator(cross.to_dense())
        weights = self.solver.weights_for(cross, self._residuals, self._weights)
        products = multiply(cross, weights if basis is None else joined_along(-1, [weights, self._trend.solved]))
        mean = mean + products.select(-1, 0)
        covariance = PosteriorCovariance(prior, self.solver.operator, cross, solvers=self._solvers, draws=draws)
        if basis is None:
            return mean, covariance
        # Given β the posterior is the one above. What β's own spread adds is independent of it, and of low rank.
        spread = DenseLinearOperator(basis @ self._trend.root - products[..., 1:])
        return mean + (basis @ self._trend.coefficients).squeeze(-1), Sum(covariance, low_rank(spread, spread))

    def coefficients(self) -> tuple[Tensor, Covariance]:
        covariance = self._trend.root @ self._trend.root.mT
        if self._widening is not None:
            covariance = covariance - self._widening @ self._widening.mT
        return self._trend.coefficients.squeeze(-1), WrappedOperator(covariance)

    def leave_one_out(self) -> tuple[Tensor, Tensor]:
        """Each row's target less its prediction from the other rows, and the variance of that."""
        solver = self._solvers.for_job(Job("variances", self._weights.shape[-2]))
        precisions = inverse_diagonal(solver, self._solvers.system)
        if self._basis is not None:
            remaining = precisions - self._trend.solved.square().sum(-1)
            precisions = torch.where(remaining > 1e-12 * precisions.nan_to_num(posinf=0), remaining, 0.0)
        return torch.where(precisions > 0, self._weights.squeeze(-1) / precisions, torch.nan), 1 / precisions

    def leave_groups_out(self, groups: Tensor) -> tuple[Tensor, Tensor]:
        """The same with each group left out together, for one number for each row, gaps included.

        With P the precision of the rows and α = P y, a group's residuals are P_gg⁻¹ α_g, of covariance P_gg⁻¹.
        """
        groups, count = groups[self.present], self._weights.shape[-2]
        solver = self._solvers.for_job(Job("mean", count))
        if isinstance(solver, PivotedSolver):  # P exists only if rows that determine each other have some noise.
            solvers = Solvers(System.of(solver.operator, Diagonal(_NEGLIGIBLE_NOISE * solver.operator.diagonal())))
            residuals = self._residuals.squeeze(-1)
            return Observations(solvers, residuals, 0 * residuals, self._basis).leave_groups_out(groups)
        residuals, variances = (torch.empty_like(self._weights.squeeze(-1)) for _ in range(2))
        for rows in _of_equal_sizes(groups):
            what = f"Leaving out {rows.shape[1]:,} rows"
            memory.require(4, count, rows.numel(), on=rows.device, what=what, advice="Use smaller groups")
            units = (torch.arange(count, device=rows.device).unsqueeze(-1) == rows.flatten()).double()
            columns = torch.arange(rows.numel(), device=rows.device).view_as(rows.unsqueeze(-2))
            blocks = solver.solve(units)[..., rows.unsqueeze(-1), columns]
            scale = blocks.diagonal(dim1=-2, dim2=-1).rsqrt().unsqueeze(-1)
            if self._basis is not None:
                blocks = blocks - self._trend.solved[..., rows, :] @ self._trend.solved[..., rows, :].mT
            values, vectors = torch.linalg.eigh(scale * blocks * scale.mT)
            lost = (values < 1e-12).unsqueeze(-2)  # The other groups do not identify the trend along these.
            roots = (scale * vectors * values.rsqrt().unsqueeze(-2)).masked_fill(lost, 0)
            unknown = (lost & (vectors.abs() > 1e-6)).any(-1)
            errors = (roots @ (roots.mT @ self._weights[..., rows, :])).squeeze(-1)
            residuals[..., rows] = errors.masked_fill(unknown, torch.nan)
            variances[..., rows] = roots.square().sum(-1).masked_fill(unknown, torch.inf)
        return residuals, variances


def _of_equal_sizes(groups: Tensor) -> Iterator[Tensor]:
    """The positions of each group's members, as (some groups, size) tensors."""
    _, numbers, sizes = groups.unique(return_inverse=True, return_counts=True)
    order = numbers.argsort(stable=True)
    for size in sizes.unique().tolist():
        rows = order[sizes[numbers[order]] == size].view(-1, size)
        yield from rows.split(memory.chunk_length(size * len(groups), groups.device))


@torch.no_grad()
def _detrended(residuals: Tensor, basis: Tensor | None) -> Tensor:
    """The residuals as a column, less their least-squares trend."""
    if basis is None:
        return residuals.unsqueeze(-1)
    orthonormal = torch.linalg.qr(basis).Q
    return residuals.unsqueeze(-1) - orthonormal @ (orthonormal.mT @ residuals.unsqueeze(-1))


def _orthonormalising(basis: Tensor) -> Tensor:
    """The fixed triangular T that makes H T orthonormal."""
    triangle = torch.linalg.qr(basis.detach(), mode="r").R
    return torch.linalg.solve_triangular(triangle, torch.diag_embed(torch.ones_like(triangle[..., 0])), upper=True)


def _widened_draws(draws: JointDraws, asked: Tensor, seen: Tensor, count: int) -> tuple[Tensor, Tensor]:
    (query, observed), white = draws(count), random.normal((seen.shape[-1], count), seen)
    return query + asked @ white, observed + seen @ white


class _GeneralisedLeastSquares:
    """β's posterior mean, a root R of its covariance, S⁻¹ H R, and log det HᵀS⁻¹H."""

    def __init__(self, solver: Solver, basis: Tensor, residuals: Tensor) -> None:
        # A basis such as (1, easting) is nearly singular, so the normal equations use an orthonormal one.
        change = _orthonormalising(basis)
        identity = torch.diag_embed(torch.ones_like(change[..., 0]))
        orthonormal = basis @ change
        solved = solver.solve(orthonormal, for_density=True)
        factor = torch.linalg.cholesky(orthonormal.mT @ solved)
        inverse = torch.linalg.solve_triangular(factor.mT, identity, upper=True)
        self.root, self.solved = change @ inverse, solved @ inverse
        # A large trend is taken out first, so that an iterative solver's error does not scale with it.
        ordinary = orthonormal.mT @ residuals
        self.coefficients = change @ ordinary + self.root @ (self.solved.mT @ (residuals - orthonormal @ ordinary))
        self.logdet = 2 * (factor.diagonal(dim1=-2, dim2=-1) / change.diagonal(dim1=-2, dim2=-1).abs()).log().sum(-1)
