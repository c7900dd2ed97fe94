"""Vecchia's likelihood, which ``fit`` takes for the real one where that is much slower."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._support import parallel
from ..._support.autograd import Function, KnownGradients, cut_from_graph, first_order
from ..base import WITH_GRADIENT, Job, Offer, Solver, System
from .factor import Conditional, Groups, SparseFactor, add_to_rows, cholesky_of, factor_costs, groups_of
from .layout import layout_of
from .wide import GivenLocal

_ECONOMY = 4  # A peak is found with fewer neighbours than a preconditioner needs.
_MOST_STRETCH = 0.8  # In the logarithm of a lengthscale, over the mean of all.
# In a search, the groups of each number of rows. So that the likelihood is smooth, they stay until the lengthscales'
# ratios are far from those that they were found for.
_kept_groups: ContextVar[dict[int, tuple[Tensor, list[Groups], GivenLocal | None]] | None] = ContextVar(
    "kept_groups", default=None
)


@contextmanager
def by_neighbours(on: bool = True) -> Iterator[None]:
    """Within this, the planner may take Vecchia's likelihood for the rows of one model."""
    with parallel.assigned(_kept_groups, {} if on else None):
        yield


class NeighbourSolver(Solver):
    """Takes GᵀG for S⁻¹, with G the sparse factor. A likelihood and its gradient take one pass over the groups."""

    name, needs = "neighbours", "the likelihood in a `fit` of many local rows"
    is_iterative = may_be_singular = False

    @staticmethod
    def offer(system: System, job: Job) -> Offer | None:
        if job.kind != "likelihood" or _kept_groups.get() is None or system.batch_shape:
            return None
        if (layout := layout_of(system.signal)) is None:
            return None
        seconds = WITH_GRADIENT * factor_costs(layout, system.rates, _ECONOMY)[1]
        return Offer(seconds, lambda _: NeighbourSolver(system), result="by neighbours")

    def __init__(self, system: System) -> None:
        super().__init__(system)
        kept, layout = _kept_groups.get(), layout_of(system.signal)
        assert kept is not None and layout is not None
        stretch = layout.unit.log() - layout.unit.log().mean()
        if system.rows not in kept or (stretch - kept[system.rows][0]).abs().max() > _MOST_STRETCH:
            groups, given = groups_of(layout, economy=_ECONOMY), GivenLocal.of(system, layout)
            if given is not None:
                groups[0] = groups[0]._replace(fixed=given.covariance.unsqueeze(0))
            kept[system.rows] = stretch, groups, given
        self._system, (_, self._groups, self._given), self._rank = system, kept[system.rows], system.rows
        found = (*system.signal.representation(), system.noise)
        self._tensors = list(dict.fromkeys(each for each in found if each.requires_grad and torch.is_grad_enabled()))

    @property
    def rank(self) -> int:
        return self._rank

    @cached_property
    def _factor(self) -> SparseFactor:
        return SparseFactor(self._system, self._groups)

    def _solve(self, rhs: Tensor) -> Tensor:
        return self._factor.solve(rhs)

    def solve(self, rhs: Tensor, for_density: bool = False) -> Tensor:
        if self._given is None:
            return _Solve.apply(self, rhs, *self._tensors)
        return self._given.transposed(_Solve.apply(self, self._given.innovations(rhs), *self._tensors))

    def logdet(self) -> Tensor:
        return self.deviance(self._system.noise.new_zeros(self._system.rows, 1))

    def deviance(self, residuals: Tensor) -> Tensor:
        residuals = residuals if self._given is None else self._given.innovations(residuals)
        tracked = torch.is_grad_enabled() and (bool(self._tensors) or residuals.requires_grad)
        value, solved, *grads = self._sweep(torch.stack([residuals.detach()] * 2, 1), True, tracked)
        return KnownGradients.apply(value, [2 * solved, *grads], residuals, *self._tensors) if tracked else value

    def _sweep(self, columns: Tensor, with_logdet: bool, with_gradients: bool = True) -> list[Tensor]:
        """The sum of ``_group_terms``, GᵀG h, and the sum's gradients, for columns (R, 2, k) that hold h and y."""
        leaves = dict(zip(self._tensors, cut_from_graph(self._tensors), strict=True)) if with_gradients else {}
        (signal, noise), wanted = self._system, list(leaves.values())
        signal = signal.representation_tree()(*(leaves.get(each, each.detach()) for each in signal.representation()))

        def share(groups: Groups) -> tuple[Groups, _Terms, Sequence[Tensor | None]]:
            with torch.set_grad_enabled(bool(wanted)):
                blocks = groups.blocks(signal)
            terms = _group_terms(groups, blocks, noise[groups.rows], columns[groups.rows], with_logdet, bool(wanted))
            if not blocks.requires_grad:
                return groups, terms, ()
            return groups, terms, torch.autograd.grad(blocks, wanted, terms.grad, retain_graph=True, allow_unused=True)

        team, totals, solved = parallel.current_team(), noise.new_zeros(2), torch.zeros_like(columns[:, 0])
        team.check_same(noise, *self._system.signal.representation())
        gradients = {each: torch.zeros_like(each) for each in leaves}
        for groups, terms, grads in parallel.each(share, team.share(self._groups), noise.device):
            totals += torch.stack([terms.value, terms.rank])
            add_to_rows(solved, groups.rows, terms.solved)
            if noise in gradients:
                add_to_rows(
                    gradients[noise].unsqueeze(-1), groups.rows, terms.grad.diagonal(dim1=1, dim2=2).unsqueeze(-1)
                )
            for total, grad in zip(gradients.values(), grads, strict=False):
                if grad is not None:
                    total += grad
        team.add_up_(totals, solved, *gradients.values())
        self._rank = int(totals[1])
        return [totals[0], solved, *gradients.values()]


class _Terms(NamedTuple):
    value: Tensor
    rank: Tensor
    solved: Tensor
    grad: Tensor


def _group_terms(
    groups: Groups, blocks: Tensor, noise: Tensor, columns: Tensor, with_logdet: bool, with_gradient: bool
) -> _Terms:
    """Σ hᵀ(B⁻¹ − N⁻¹) y, perhaps plus log det B − log det N, for each group's block B and its neighbours' part N.

    With u = (B⁻¹ − N⁻¹) y and β = N⁻¹ y, and the same of h, the gradient to B is B⁻¹ − N⁻¹ − uₕ (u + β)ᵀ − βₕ uᵀ.
    """
    factors, sides = cholesky_of(blocks, noise, groups.is_present), columns.shape[-2:]
    weights, counted, logdet = Conditional.of(groups, factors, noise)
    white = torch.linalg.solve_triangular(factors, columns.flatten(-2), upper=False)
    own = white[:, -groups.size :] * counted.unsqueeze(-1)
    value = own.unflatten(-1, sides).prod(-2).sum() + with_logdet * logdet
    added_left, added = (weights @ own).chunk(2, -1)
    if not with_gradient:
        return _Terms(value, counted.sum(), added_left, value.new_empty(0))
    white[:, -groups.size :] = 0
    before_left, before = torch.linalg.solve_triangular(factors.mT, white, upper=True).chunk(2, -1)
    weights = weights[..., : groups.size * with_logdet]
    grad = torch.cat([weights, -added_left, -before_left], -1) @ torch.cat([weights, before + added, added], -1).mT
    return _Terms(value, counted.sum(), added_left, grad)


class _Solve(Function):
    @staticmethod
    def forward(ctx: Any, solver: NeighbourSolver, rhs: Tensor, *tensors: Tensor) -> Tensor:
        ctx.solver = solver
        ctx.save_for_backward(rhs)
        return solver._solve(rhs)

    @staticmethod
    @first_order
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return None, *ctx.solver._sweep(torch.stack([grad, *ctx.saved_tensors], 1), with_logdet=False)[1:]
