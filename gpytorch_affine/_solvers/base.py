"""The interface of every solver, the system that it solves, and the gradients that all share."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, ClassVar, Literal, NamedTuple, Self

import torch
from torch import Tensor

from .. import settings
from .._covariances.algebra import Diagonal, Sum
from .._covariances.base import Covariance
from .._matrices.base import EVERYTHING, Index
from .._support import memory
from .._support.autograd import Function
from .._support.cost import TYPICAL_VECTORS, Cost, Rates, rates_on, require_time, shown
from .._support.second_order import with_plain_formula

# Given some rows of a cross-covariance X, returns W with WᵀW = X S⁻¹ Xᵀ.
Whitener = Callable[[slice], Tensor]

# Dependent rows agree if they differ by less than this fraction of the largest standardised residual.
AGREEMENT = 1e-5
MOST_ROOTED = 4096  # Rows whose prior draws take a dense root. More are drawn through a grid, or by neighbours.
WITH_GRADIENT = 2.5  # The time of a result and its gradient, over that of the result.


class ContradictionError(ValueError):
    """Noise-free rows that determine each other have targets that disagree."""


class System(NamedTuple):
    """S = signal + diag(noise), for a noise of shape (..., R). Correlated noise counts as signal."""

    signal: Covariance
    noise: Tensor

    @staticmethod
    def of(*terms: Covariance) -> System:
        """The system whose S is the sum of these."""
        signal, noise = Sum.of(*terms).split_noise()
        zeros = torch.zeros(terms[0].shape[-1], dtype=torch.float64, device=terms[0].device)
        return System(Diagonal(zeros) if signal is None else signal, zeros if noise is None else noise)

    @property
    def rows(self) -> int:
        return self.noise.shape[-1]

    @property
    def batch_shape(self) -> torch.Size:
        return self.covariance().batch_shape

    def covariance(self) -> Covariance:
        return Sum.of(self.signal, Diagonal(self.noise))

    def cost(self) -> Cost:
        """The cost of forming the signal, and of products with it."""
        return self.signal.own_cost

    @property
    def rates(self) -> Rates:
        return rates_on(self.noise.device)

    def approximated(self, accuracy: float) -> System:
        return System(self.signal.approximated(accuracy), self.noise)

    def select(self, rows: Index) -> System:
        return self if rows is EVERYTHING else System(self.signal._select(rows, rows), self.noise[..., rows])


class Job(NamedTuple):
    """What a solver is wanted for, and of how many: right-hand sides, queries or draws.

    ``rooted`` is the number of rows that draws from the prior would take a dense root of.
    """

    kind: Literal["likelihood", "mean", "variances", "draws"]
    size: int = 1
    rooted: int = 0


class Offer(NamedTuple):
    """What a solver would take for a job.

    Attributes:
        seconds: The estimated time.
        build: Makes the solver. It is given a function that plans and builds one for any smaller system.
        dense: The shape of all the dense arrays that it holds at once.
        result: Whether it is "direct", "iterated" to a tolerance, "estimated" with a small error that is checked, or
            an approximation "by neighbours".
    """

    seconds: float
    build: Callable[[Callable[[System], Solver]], Solver]
    dense: tuple[int, ...] = ()
    result: Literal["direct", "iterated", "estimated", "by neighbours"] = "direct"


class Solver:
    """Solves with a positive semi-definite S.

    A subclass has a ``name``, and gives ``offer``, ``_solve`` and ``logdet``. It factorises S without gradients: those
    of a solve come from one product with ``operator``, as d(S⁻¹ v) = S⁻¹ (dv − dS S⁻¹ v).
    """

    name: ClassVar[str]
    needs: ClassVar[str] = "another kind of model"
    """What it applies to, for the message if it is forced elsewhere."""

    is_iterative, may_be_singular = False, True

    def __init__(self, system: System) -> None:
        self.operator = system.covariance()
        self.sampling_tolerance = settings.sampling_tolerance.value()

    @staticmethod
    def offer(system: System, job: Job) -> Offer | None:
        """What this solver would take, or None if it does not apply. Nothing costly is done yet."""
        raise NotImplementedError

    def _solve(self, rhs: Tensor) -> Tensor:
        """S⁻¹ rhs for a matrix (..., R, k), without gradients."""
        raise NotImplementedError

    def logdet(self) -> Tensor:
        """log det S, with gradients if it ``_tracks_operator``."""
        raise NotImplementedError

    @property
    def rank(self) -> int | Tensor:
        return self.operator.shape[-1]

    def check_consistent(self, residuals: Tensor, rounding: Tensor | float = 0.0) -> None:
        """Raise if S is singular and these residuals, known to within ``rounding``, are impossible under it."""

    def rebound(self, operator: Covariance) -> Self:
        """This factorisation, sending gradients to another operator with the same values."""
        solver = copy.copy(self)
        solver.operator = operator
        return solver

    @property
    def _tracks_operator(self) -> bool:
        return torch.is_grad_enabled() and self.operator.requires_grad

    def _product(self, rhs: Tensor, for_density: bool = False) -> Tensor:
        """S rhs, with gradients. ``for_density`` says that they will be taken together with those of ``logdet``."""
        return self.operator._matmul(rhs)

    def solve(self, rhs: Tensor, for_density: bool = False) -> Tensor:
        """S⁻¹ rhs, with gradients."""
        if not self._tracks_operator:
            return solved(self, None, rhs)
        with torch.no_grad():
            solution = self._solve(rhs)
        product = self._product(solution, for_density)
        if not self.operator.is_psd:  # Entries given one by one must get a symmetric gradient.
            product = (product + self.operator.mT._matmul(solution)) / 2
        solution = _Solved.apply(self, solution, rhs - product, None)
        return with_plain_formula(solution, self._solve_densely, self.operator, rhs)

    def _solve_densely(self, marginal: Covariance, rhs: Tensor) -> Tensor:
        return solved(self, marginal.to_dense(), rhs)

    def solve_for_means(self, residuals: Tensor) -> Tensor:
        """``solve``, for the weights of a posterior mean."""
        return self.solve(residuals)

    def solve_for_variances(self, rhs: Tensor) -> Tensor:
        """S⁻¹ rhs for draws of the rows, only as closely as sampled variances need."""
        return self._solve(rhs)

    def solve_roughly(self, rhs: Tensor) -> Tensor:
        """S⁻¹ rhs, to within a small factor in each direction, for the size of an error."""
        return self._solve(rhs)

    def inverse_draws(self, count: int) -> Tensor:
        """Draws from N(0, S⁻¹), one in each column, to within the sampling tolerance."""
        return self.solve_for_variances(self.operator.draw(count))

    def stand_ins(self, cross: Covariance) -> tuple[Covariance, Covariance]:
        """S and a cross-covariance, or quicker ones whose products are within the sampling tolerance."""
        return self.operator, cross

    def draw_seconds(self) -> float:
        """The expected time of each of several ``inverse_draws``."""
        return 10 * self.operator.own_cost.of_products(1 / TYPICAL_VECTORS, TYPICAL_VECTORS)

    def whitening_probes(self, white: Tensor) -> Tensor:
        """Vectors u of about the covariance S⁻¹, from white noise z. The default is S⁻¹z, scaled to uᵀSu = R."""
        solved = self._solve(white)
        return solved * (white.shape[-2] / (white * solved).sum(-2, keepdim=True)).abs().sqrt()

    def inv_quad(self, rhs: Tensor) -> Tensor:
        """vᵀ S⁻¹ v for each column v."""
        with torch.no_grad():
            solution = self._solve(rhs)
        # The maximum of 2 αᵀv − αᵀSα, so a fixed α gives the right gradient, and its error enters only squared.
        return (solution * (2 * rhs - self._product(solution))).sum(-2)

    def inv_quad_logdet(self, rhs: Tensor) -> tuple[Tensor, Tensor]:
        return self.inv_quad(rhs), self.logdet()

    def deviance(self, residuals: Tensor) -> Tensor:
        """rᵀ S⁻¹ r + log det S, for one column r."""
        quadratic, logdet = self.inv_quad_logdet(residuals)
        return quadratic.squeeze(-1) + logdet

    def inverse_diagonal(self) -> Tensor:
        """The diagonal of S⁻¹: infinite for a row that the others determine."""
        positions = torch.arange(self.operator.shape[-1], device=self.operator.device)

        def entries(some: slice) -> Tensor:
            units = (positions.unsqueeze(-1) == positions[some]).double()
            return self._solve(units)[..., some, :].diagonal(dim1=-2, dim2=-1)

        chunks = memory.spans(len(positions), memory.chunk_length(len(positions), positions.device))
        return memory.in_chunks(entries, chunks, dim=-1, requires_grad=False)

    def weights_for(self, cross: Covariance, residuals: Tensor, weights: Tensor) -> Tensor:
        """What to multiply ``cross`` by for the posterior mean, given ``weights`` = S⁻¹ residuals."""
        return weights

    def cross_inv_quad(self, left: Covariance, right: Covariance) -> Tensor:
        """X S⁻¹ Yᵀ for the cross-covariances X = ``left`` and Y = ``right``."""
        if left.shape[-2] < right.shape[-2] and not memory.fits(8, *right.shape, on=left.device):
            return self.cross_inv_quad(right, left).mT
        if not memory.fits(8, *left.shape, on=left.device) and (left is not right or self._whitener(left) is None):
            return memory.in_chunks(
                lambda rows: left._matmul(self.solve(right.dense_rows(rows).mT)),
                right.row_chunks(),
                dim=-1,
                requires_grad=left.requires_grad or right.requires_grad or self.operator.requires_grad,
            )
        first, second = self._halves(left, right)(EVERYTHING)
        return first.mT @ second

    def cross_inv_quad_diagonal(self, left: Covariance, right: Covariance) -> Tensor:
        """The diagonal of X S⁻¹ Yᵀ, a chunk of rows at a time."""
        halves = self._halves(left, right)
        threaded = left.shape[-2] > left.shape[-1] and left.when_formed().routes() == {"fft"}
        with self._for_variances(left, lambda rows: _column_products(*halves(rows)), left.shape[-2]) as compute:
            return memory.in_chunks(
                compute,
                self._chunks(left),
                dim=-1,
                requires_grad=left.requires_grad or right.requires_grad or self.operator.requires_grad,
                threads_on=left.device if threaded else None,
            )

    def _variance_seconds(self, cross: Covariance) -> float:
        """The expected time of the diagonal of X S⁻¹ Xᵀ. The default takes a solve to cost two products."""
        return cross.own_cost.dense + 2 * cross.shape[-2] * self.operator.own_cost.product

    @contextmanager
    def _for_variances(
        self, cross: Covariance, compute: Callable[[slice], Tensor], length: int
    ) -> Iterator[Callable[[slice], Tensor]]:
        """``compute``, for chunks of this ``length``, within the time limit and with a bar if that is long."""
        seconds = self._variance_seconds(cross)
        require_time(seconds, f"Computing {cross.shape[-2]:,} variances", "Ask for fewer, or only for the mean")
        with shown(seconds, "Computing variances") as advance:

            def counted(chunk: slice) -> Tensor:
                result = compute(chunk)
                advance(len(range(length)[chunk]) / max(1, length))
                return result

            yield counted

    def _whitener(self, cross: Covariance) -> Whitener | None:
        """A cheaper or more accurate way to X S⁻¹ Xᵀ than solving, if there is one."""
        return None

    def _chunks(self, cross: Covariance) -> list[slice]:
        return cross.row_chunks()

    def _halves(self, left: Covariance, right: Covariance) -> Callable[[slice], tuple[Tensor, Tensor]]:
        """A function from some rows to U and V with UᵀV = X S⁻¹ Yᵀ on those rows."""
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


def solved(solver: Solver, dense: Tensor | None, rhs: Tensor) -> Tensor:
    """S⁻¹ rhs, with derivatives of any order to ``rhs``, and to the entries of S if they are given."""
    if not torch.is_grad_enabled():
        return solver._solve(rhs)
    with torch.no_grad():
        solution = solver._solve(rhs)
    return _Solved.apply(solver, solution, rhs.expand_as(solution), dense)


class _Solved(Function):
    """``solution``, with the derivative dx = S⁻¹ (d rhs − dS x). A residual that is zero may stand for ``rhs``."""

    @staticmethod
    def forward(ctx: Any, solver: Solver, solution: Tensor, rhs: Tensor, dense: Tensor | None) -> Tensor:
        ctx.solver, solution = solver, solution.clone()
        ctx.save_for_backward(dense, None if dense is None else solution)
        ctx.set_materialize_grads(False)
        return solution

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        dense, solution = ctx.saved_tensors if ctx.needs_input_grad[3] else (None, None)
        pulled = None if grad is None else solved(ctx.solver, dense, grad)
        if pulled is None or solution is None:
            return None, None, pulled, None
        return None, None, pulled, -(pulled @ solution.mT + solution @ pulled.mT) / 2
