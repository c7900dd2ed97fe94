"""One dense Cholesky factorisation, pivoted when noise-free rows depend on each other."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .._covariances.base import Covariance
from .._matrices.algebra import take_rows
from .._matrices.base import broadcast_batches, fold_batch
from .._matrices.sparse import Identity
from .._support import memory
from .._support.arrays import listing
from .._support.autograd import Function
from .._support.cholesky import (
    cholesky_inverse,
    cholesky_or_none,
    pivoted_cholesky,
    reorder,
    solve_triangular,
    whiten_wide,
)
from .._support.cost import Rates, rates_on, shown
from .base import AGREEMENT, WITH_GRADIENT, ContradictionError, Job, Offer, Solver, System, Whitener, solved

# Rows with less than this fraction of their variance left are held to agree, even if they were not dropped.
_DETERMINED = 1e-12


def factorisation_seconds(rows: int, job: Job, rates: Rates) -> float:
    """The time of a job on a dense S: R³ / 3 operations for the factor, and twice that for a likelihood's S⁻¹."""
    if job.kind == "likelihood":
        return rows**2 * (1.2 * rates.flop * rows + 14 * rates.entry)
    return rows**2 * (rates.flop * (0.45 * rows + (1 if job.kind == "variances" else 2) * job.size) + 6 * rates.entry)


def cholesky_solver(system: System) -> CholeskySolver:
    """The solver from S's Cholesky factor, or from a pivoted one if S is singular or nearly so."""
    covariance = system.covariance()
    dense = covariance.to_dense()
    variances = covariance.rounding_scale(dense)
    factor = cholesky_or_none(dense.detach(), variances)
    return PivotedSolver(system, dense, variances) if factor is None else CholeskySolver(system, dense, factor)


class CholeskySolver(Solver):
    """S = L Lᵀ."""

    name, may_be_singular = "cholesky", False

    @staticmethod
    def offer(system: System, job: Job) -> Offer:
        seconds = factorisation_seconds(system.rows, job, system.rates) * system.batch_shape.numel()
        seconds += system.cost().dense * (WITH_GRADIENT if job.kind == "likelihood" else 1)
        # A likelihood step holds S, its factor, its inverse and one temporary.
        return Offer(seconds, lambda _: cholesky_solver(system), (4, *system.batch_shape, system.rows, system.rows))

    def __init__(self, system: System, dense: Tensor, factor: Tensor) -> None:
        super().__init__(system)
        self.factor = factor
        self._dense = dense if dense.requires_grad else None

    def _product(self, rhs: Tensor, for_density: bool = False) -> Tensor:
        # S has been formed with gradients, but a backward pass through it frees its graph.
        return self._dense @ rhs if for_density and self._dense is not None else super()._product(rhs)

    def whiten(self, rhs: Tensor) -> Tensor:
        """L⁻¹ rhs."""
        return _solve_triangular(self.factor, rhs, upper=False)

    def _whiten_transposed(self, rhs: Tensor) -> Tensor:
        return _solve_triangular(self.factor.mT, rhs, upper=True)

    def _solve(self, rhs: Tensor) -> Tensor:
        return self._whiten_transposed(self.whiten(rhs))

    def whitening_probes(self, white: Tensor) -> Tensor:
        return self._whiten_transposed(white)

    def _whitener(self, cross: Covariance) -> Whitener:
        return lambda rows: self.whiten(cross.dense_rows(rows).mT)

    def cross_inv_quad_diagonal(self, left: Covariance, right: Covariance) -> Tensor:
        tall = left is right and left.shape[-2] > left.shape[-1] and not self._tracks_operator
        if not tall or left.forms_rows_against(everything := Identity.of(left.shape[-1], left)):
            return super().cross_inv_quad_diagonal(left, right)

        def share(columns: slice) -> Tensor:
            root = self._root_columns(take_rows(everything, columns).to_dense().mT)
            return left._matmul(root).square().sum(-1)

        chunks = memory.spans(left.shape[-1], max(8, memory.chunk_length(left.shape[-2], left.device)))
        with self._for_variances(left, share, left.shape[-1]) as compute:
            return memory.summed(compute, chunks, requires_grad=left.requires_grad)

    def _variance_seconds(self, cross: Covariance) -> float:
        return cross.own_cost.dense + rates_on(cross.device).flop * cross.shape[-2] * self.factor.numel()

    def _root_columns(self, units: Tensor) -> Tensor:
        """Columns of a root of S⁻¹."""
        return self._whiten_transposed(units)

    def _inverse(self) -> Tensor:
        return cholesky_inverse(self.factor)

    def inverse_diagonal(self) -> Tensor:
        return self._inverse().diagonal(dim1=-2, dim2=-1).clone()

    def _log_pivots(self) -> Tensor:
        return 2 * self.factor.diagonal(dim1=-2, dim2=-1).log().sum(-1)

    def inv_quad_logdet(self, rhs: Tensor) -> tuple[Tensor, Tensor]:
        return _InvQuadLogdet.apply(self, self._dense, rhs)

    def inv_quad(self, rhs: Tensor) -> Tensor:
        return self.inv_quad_logdet(rhs)[0]

    def logdet(self) -> Tensor:
        return self.inv_quad_logdet(self.factor[..., :0])[1]


class PivotedSolver(CholeskySolver):
    """A singular S, solved on a largest set of independent rows. The determinant is the pseudo-determinant."""

    may_be_singular = True

    def __init__(self, system: System, dense: Tensor, variances: Tensor) -> None:
        factor, self._order, self._kept = pivoted_cholesky(dense.detach(), variances)
        super().__init__(system, dense, factor)
        self._variances = variances.gather(-1, self._order)

    @property
    def rank(self) -> Tensor:
        return self._kept.sum(-1)

    def _broadcast(self, rhs: Tensor) -> tuple[Tensor, Tensor]:
        if self._order.dim() == 1:
            return rhs, self._order
        batch_shape = broadcast_batches(rhs.shape[:-2], self._order.shape[:-1])
        return rhs.expand(*batch_shape, -1, -1), self._order.expand(*batch_shape, -1)

    def whiten(self, rhs: Tensor) -> Tensor:
        return super().whiten(reorder(*self._broadcast(rhs))) * self._kept.unsqueeze(-1)

    def _whiten_transposed(self, rhs: Tensor) -> Tensor:
        solution, order = self._broadcast(super()._whiten_transposed(rhs))
        return reorder(solution, order.argsort(-1))

    def whitening_probes(self, white: Tensor) -> Tensor:
        """A row that was dropped counts as one with the least variance left that could have been kept."""
        least = white.shape[-2] * torch.finfo(white.dtype).eps * self._variances
        return self._whiten_transposed(white * torch.where(self._kept | (least <= 0), 1.0, least.rsqrt()).unsqueeze(-1))

    def _root_columns(self, units: Tensor) -> Tensor:
        return self._whiten_transposed(units * self._kept.unsqueeze(-1))

    def _inverse(self) -> Tensor:
        inverse = self.factor * self._kept.unsqueeze(-1)
        inverse.diagonal(dim1=-2, dim2=-1).add_(~self._kept)
        # One name for every step, so that two of them are held at a time.
        inverse = cholesky_inverse(inverse).mul_(self._kept.unsqueeze(-1))
        inverse = reorder(inverse, self._order.argsort(-1))
        return reorder(inverse.mT, self._order.argsort(-1))

    def inverse_diagonal(self) -> Tensor:
        rows = (~self._kept).reshape(-1, self._kept.shape[-1]).any(0)
        weights = (self._relations(rows) * ~self._kept[..., rows, None]).abs() * self._variances.sqrt().unsqueeze(-2)
        involved = (weights > 1e-6 * weights.amax(-1, keepdim=True)).any(-2) | ~self._kept
        return super().inverse_diagonal().masked_fill(involved.gather(-1, self._order.argsort(-1)), torch.inf)

    def _relations(self, rows: Tensor) -> Tensor:
        """For each of these pivot positions, the combination of rows that has only that pivot's variance left."""
        scaled_units = torch.diag_embed(self.factor.diagonal(dim1=-2, dim2=-1))[..., rows]
        return _solve_triangular(self.factor.mT, scaled_units, upper=True).mT

    def _log_pivots(self) -> Tensor:
        rows = (~self._kept).reshape(-1, self._kept.shape[-1]).any(0)
        dropped = ~self._kept[..., rows]
        what = f"The density of {len(rows):,} rows of which {dropped.shape[-1]:,} depend on others"
        memory.require(
            *self._kept.shape,
            2 * len(rows) + 5 * dropped.shape[-1],
            on=rows.device,
            what=what,
            advice="Give them noise",
        )
        relations = self._relations(rows) * dropped.unsqueeze(-1)
        # With this term the result is the same whichever rows are dropped, so it is continuous in S.
        root = torch.linalg.qr(torch.cat([relations, torch.diag_embed(~dropped)], -1).mT, mode="r").R
        return super()._log_pivots() + 2 * root.diagonal(dim1=-2, dim2=-1).abs().log().sum(-1)

    @torch.no_grad()
    def check_consistent(self, residuals: Tensor, rounding: Tensor | float = 0.0) -> None:
        pivots = self.factor.diagonal(dim1=-2, dim2=-1).square()
        determined = ~self._kept | (pivots < _DETERMINED * self._variances)
        rows = determined.reshape(-1, determined.shape[-1]).any(0)
        relations = self._relations(rows)
        rounding = reorder(*self._broadcast(rounding + torch.zeros_like(residuals)))
        residuals, order = self._broadcast(residuals)
        residuals = reorder(residuals, order)

        deviations = self._variances.clamp_min(0).sqrt().unsqueeze(-1)
        typical = torch.where(deviations > 0, residuals.abs() / deviations, 0.0).amax(-2, keepdim=True)
        allowed = (AGREEMENT * typical + 1e-10) * deviations[..., rows, :] + relations.abs() @ rounding
        mismatch = (relations @ residuals).abs()
        wrong = (mismatch > allowed) & determined[..., rows, None]
        if wrong.any():
            *batch, relation, column = wrong.nonzero()[0].tolist()
            weights = relations.expand(*wrong.shape[:-1], -1)[(*batch, relation)].abs()
            involved = order.expand(*wrong.shape[:-2], -1)[tuple(batch)][weights > 1e-6 * weights.max()]
            raise ContradictionError(
                f"Noise-free rows {listing(sorted(involved.tolist()))} contradict each other under this prior: they "
                f"determine one another, yet their targets disagree by {mismatch[(*batch, relation, column)]:.3g}. "
                "Correct the targets, drop one of these rows, or give them noise above rounding error."
            )


def _solve_triangular(factor: Tensor, rhs: Tensor, upper: bool) -> Tensor:
    def solve(columns: Tensor) -> Tensor:
        if not upper and columns.dim() == 2 and columns.shape[1] > 2 * len(factor) > 256 and not columns.requires_grad:
            return whiten_wide(factor, columns)
        return solve_triangular(factor, columns, upper=upper)

    return fold_batch(solve, rhs) if factor.dim() == 2 else solve(rhs)


class _InvQuadLogdet(Function):
    """vᵀS⁻¹v and log det S, with the closed-form gradients −ααᵀ and S⁻¹ for α = S⁻¹v."""

    @staticmethod
    def forward(ctx: Any, solver: CholeskySolver, dense: Tensor | None, rhs: Tensor) -> tuple[Tensor, Tensor]:
        ctx.solver = solver
        white = solver.whiten(rhs)
        ctx.save_for_backward(white, rhs, dense)
        return white.square().sum(-2), solver._log_pivots()

    @staticmethod
    def backward(ctx: Any, quad_grad: Tensor, logdet_grad: Tensor) -> tuple[None, Tensor | None, Tensor]:
        white, rhs, dense = ctx.saved_tensors
        if torch.is_grad_enabled():  # The same gradients, in steps that can be differentiated again.
            solution = solved(ctx.solver, dense, rhs)
            weighted = solution * quad_grad.unsqueeze(-2)
            if dense is None:
                return None, None, 2 * weighted
            inverse = solved(ctx.solver, dense, torch.diag_embed(torch.ones_like(dense[..., 0])))
            outer = (weighted @ solution.mT).sum_to_size(dense.shape)
            return None, logdet_grad[..., None, None] * inverse - outer, 2 * weighted
        solution = ctx.solver._whiten_transposed(white)
        weighted = solution * quad_grad.unsqueeze(-2)
        if not ctx.needs_input_grad[1]:
            return None, None, 2 * weighted
        factor = ctx.solver.factor
        with shown(0.75 * rates_on(factor.device).flop * factor.numel() * factor.shape[-1], "Inverting"):
            grad = ctx.solver._inverse().mul_(logdet_grad[..., None, None])
        if grad.dim() == 2:
            grad.addmm_(weighted.movedim(-2, 0).flatten(1), solution.movedim(-2, 0).flatten(1).mT, alpha=-1)
        else:
            grad -= (weighted @ solution.mT).sum_to_size(grad.shape)
        return None, grad, 2 * weighted
