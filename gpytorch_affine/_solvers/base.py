"""The interface of every solver, and the gradients that they share."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable
from typing import Any, ClassVar, Self

import torch
from linear_operator import LinearOperator
from torch import Tensor

from .. import settings
from .._matrices.base import EVERYTHING, multiply
from .._support import memory, random
from .._support.autograd import first_order
from .._support.progress import Progress

# Given some rows of a cross-covariance X, returns W with WᵀW = X S⁻¹ Xᵀ.
Whitener = Callable[[slice], Tensor]


# Dependent rows agree if they differ by less than this fraction of the largest standardised residual.
AGREEMENT = 1e-5


class ContradictionError(ValueError):
    """Noise-free rows that determine each other have targets that disagree."""


class Solver:
    """Solves with a float64 positive semi-definite operator S.

    A subclass factorises S without gradients, and gives ``_solve`` and ``logdet``. Gradients to S come from one
    product with it: d(S⁻¹ v) = S⁻¹ (dv − dS S⁻¹ v).
    """

    name: ClassVar[str]
    is_iterative, may_be_singular = False, True

    def __init__(self, operator: LinearOperator) -> None:
        self.operator = operator
        self.sampling_tolerance = settings.sampling_tolerance.value()

    def _product(self, rhs: Tensor) -> Tensor:
        """S rhs, with gradients."""
        return multiply(self.operator, rhs)

    def _solve(self, rhs: Tensor) -> Tensor:
        raise NotImplementedError

    def logdet(self) -> Tensor:
        raise NotImplementedError

    def _whitener(self, cross: LinearOperator) -> Whitener | None:
        """A cheaper or more accurate way to X S⁻¹ Xᵀ than solving, if there is one."""
        return None

    @property
    def rank(self) -> int | Tensor:
        return self.operator.shape[-1]

    def check_consistent(self, residuals: Tensor, rounding: Tensor | float = 0.0) -> None:
        """Raise if S is singular and these residuals, known to within ``rounding``, are impossible under it."""

    def rebound(self, operator: LinearOperator) -> Self:
        """This factorisation, sending gradients to another operator with the same values."""
        solver = copy.copy(self)
        solver.operator = operator
        return solver

    def on_one_graph(self) -> Self:
        """This solver for results that are differentiated together with its own determinant, which may be faster."""
        return self

    @property
    def _tracks_operator(self) -> bool:
        return torch.is_grad_enabled() and self.operator.requires_grad

    def solve(self, rhs: Tensor) -> Tensor:
        """S⁻¹ rhs."""
        if not torch.is_grad_enabled():
            return self._solve(rhs)
        with torch.no_grad():
            solution = self._solve(rhs)
        if self._tracks_operator:
            product = self._product(solution)
            if not self.operator.is_psd:  # Entries given one by one must get a symmetric gradient.
                product = (product + multiply(self.operator.mT, solution)) / 2
            return _Correction.apply(self, solution, rhs - product)
        return _Correction.apply(self, solution, rhs.expand_as(solution))

    def inv_quad(self, rhs: Tensor) -> Tensor:
        """vᵀ S⁻¹ v for each column v."""
        with torch.no_grad():
            solution = self._solve(rhs)
        # The maximum of 2 αᵀv − αᵀSα, so a fixed α gives the right gradient, and its error enters only squared.
        return (solution * (2 * rhs - self._product(solution))).sum(-2)

    def inv_quad_logdet(self, rhs: Tensor) -> tuple[Tensor, Tensor]:
        return self.inv_quad(rhs), self.logdet()

    def inverse_diagonal(self) -> Tensor:
        """The diagonal of S⁻¹: infinite for a row that the others determine."""
        size, device = self.operator.shape[-1], self.operator.device
        if self.is_iterative and size > self.draws_for_variances // 2:
            return self.mean_square(lambda count: self.solve_for_variances(self.operator.draw(count)), size)

        def entries(some: slice) -> Tensor:
            units = torch.arange(size, device=device).unsqueeze(-1) == torch.arange(
                some.start, some.stop, device=device
            )
            return self._solve(units.double())[..., some, :].diagonal(dim1=-2, dim2=-1)

        return memory.in_chunks(
            entries, memory.spans(size, memory.chunk_length(size, device)), dim=-1, requires_grad=False
        )

    @property
    def draws_for_variances(self) -> int:
        """The relative error of a standard deviation from n draws is 1 / √(2n); this n leaves a margin."""
        return math.ceil(0.65 / self.sampling_tolerance**2)

    def solve_for_variances(self, rhs: Tensor) -> Tensor:
        """S⁻¹ rhs for draws of the rows, only as closely as sampled variances need."""
        return self._solve(rhs)

    @torch.no_grad()
    def mean_square(self, draw: Callable[[int], Tensor], size: int) -> Tensor:
        """Variances from zero-mean draws of about this size."""
        device, count, total = self.operator.device, self.draws_for_variances, torch.zeros(())
        with Progress("Sampling variances") as bar, random.private_stream(device, seed=0):
            for some in memory.spans(count, max(8, min(256, memory.chunk_length(size // 2, device)))):
                total = total + draw(some.stop - some.start).square().sum(-1)
                bar.update(some.stop / count)
        return total / count

    def weights_for(self, cross: LinearOperator, residuals: Tensor, weights: Tensor) -> Tensor:
        """What to multiply ``cross`` by for the posterior mean, given ``weights`` = S⁻¹ residuals."""
        return weights

    def cross_inv_quad(self, left: LinearOperator, right: LinearOperator) -> Tensor:
        """X S⁻¹ Yᵀ for the cross-covariances X = ``left`` and Y = ``right``."""
        if left.shape[-2] < right.shape[-2] and not memory.fits(8, *right.shape):
            return self.cross_inv_quad(right, left).mT
        if not memory.fits(8, *left.shape) and (left is not right or self._whitener(left) is None):
            return memory.in_chunks(
                lambda rows: multiply(left, self.solve(right.dense_rows(rows).mT)),
                right.row_chunks(),
                dim=-1,
                requires_grad=left.requires_grad or right.requires_grad or self.operator.requires_grad,
            )
        first, second = self._halves(left, right)(EVERYTHING)
        return first.mT @ second

    def cross_inv_quad_diagonal(self, left: LinearOperator, right: LinearOperator) -> Tensor:
        """The diagonal of X S⁻¹ Yᵀ, a chunk of rows at a time."""
        halves, chunks = self._halves(left, right), self._chunks(left)
        if len(chunks) == 1:
            return _column_products(*halves(EVERYTHING))
        return memory.in_chunks(
            lambda rows: _column_products(*halves(rows)),
            chunks,
            dim=-1,
            requires_grad=left.requires_grad or right.requires_grad or self.operator.requires_grad,
            threads_on=left.device if left.routes() == {"fft"} and left.shape[-2] > left.shape[-1] else None,
        )

    def _chunks(self, cross: LinearOperator) -> list[slice]:
        return cross.row_chunks()

    def _halves(self, left: LinearOperator, right: LinearOperator) -> Callable[[slice], tuple[Tensor, Tensor]]:
        whiten = self._whitener(left) if left is right and not self._tracks_operator else None

        def halves(rows: slice) -> tuple[Tensor, Tensor]:
            if whiten is not None:
                white = whiten(rows)
                return white, white
            first = left.dense_rows(rows).mT
            return first, self.solve(first if left is right else right.dense_rows(rows).mT)

        return halves


def _column_products(first: Tensor, second: Tensor) -> Tensor:
    if first is second and not first.requires_grad:
        return first.square_().sum(-2)  # A whitener's result is a temporary.
    return torch.linalg.vecdot(first, second, dim=-2)


class _Correction(torch.autograd.Function):
    """``solution + S⁻¹ residual`` for a residual that is zero in value."""

    @staticmethod
    def forward(ctx: Any, solver: Solver, solution: Tensor, residual: Tensor) -> Tensor:
        ctx.solver = solver
        return solution.clone()

    @staticmethod
    @first_order
    def backward(ctx: Any, grad: Tensor) -> tuple[None, None, Tensor]:
        return None, None, ctx.solver._solve(grad)
