"""``Covariance`` and the sums, multiples and casts that keep its solves exact.

linear_operator switches to loosely converged iterative methods above 800 rows, and its arithmetic returns its own
types. The classes here are closed under that arithmetic, so that adding noise or a kernel does not lose the solver.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import reduce, singledispatch
from numbers import Number
from operator import is_
from typing import Any

import torch
from linear_operator import LinearOperator
from linear_operator import operators as stock
from linear_operator.utils.generic import _to_helper
from linear_operator.utils.memoize import cached
from torch import Tensor

from .._gpytorch.operator import ExactSolves
from .._matrices.algebra import explicit, take_rows
from .._matrices.base import EVERYTHING, BatchChange, Index, broadcast_batches, is_everything, multiply
from .._matrices.convert import cast, holds_a_kernel
from .._matrices.sparse import Identity, Sparse
from .._planning.plan import choose_solver
from .._solvers.base import Solver
from .._support import memory, random
from .._support.cholesky import cholesky_or_none, singular_root
from .._support.cost import FLOP, PASS, Cost
from . import projection
from .blocks import in_blocks
from .forms import Forms, ScaledForms, SumForms
from .passes import plus_diagonal, times_number

# Forming a matrix whole holds temporaries, and each term for gradients. Its factor and inverse may follow.
_WORKING_COPIES = 10


class ExactOperator(ExactSolves):
    """An operator whose sums and multiples have exact solves too."""

    def to_dense(self) -> Tensor:
        """The entries. Near the memory limit they are formed in blocks, since the whole takes several temporaries."""
        if memory.fits(_WORKING_COPIES, *self.shape):
            return self._whole()
        self._require_dense()
        return in_blocks(self, symmetric=self.to_float64().is_psd)

    def _whole(self) -> Tensor:
        raise NotImplementedError

    def __add__(self, other: Any) -> LinearOperator:
        if isinstance(other, stock.ZeroLinearOperator) or (isinstance(other, Number) and other == 0):
            return self
        addend = as_covariance(other if isinstance(other, LinearOperator) else self._broadcast(other))
        return with_output_dtype(
            Sum.of(self.to_float64(), addend.to_float64()), torch.promote_types(self.dtype, addend.dtype)
        )

    def add_diagonal(self, diag: Tensor) -> LinearOperator:
        if not self.is_square:
            raise ValueError(f"Cannot add a diagonal to an operator of shape {tuple(self.shape)}; expected a square.")
        return self + Diagonal(diag.to(self.dtype).expand(self.shape[:-1]))

    def _mul_constant(self, other: Tensor) -> LinearOperator:
        return with_output_dtype(Scaled(self.to_float64(), other.double()), self.dtype)

    def _mul_matrix(self, other: LinearOperator) -> LinearOperator:
        return with_output_dtype(
            WrappedOperator(self.to_float64().to_dense() * as_covariance(other).to_float64().to_dense()), self.dtype
        )

    def _broadcast(self, other: Any) -> Tensor:
        tensor = other if isinstance(other, Tensor) else torch.tensor(other, dtype=self.dtype, device=self.device)
        return tensor.expand(*tensor.shape[:-2], *self.shape[-2:])


class Covariance(ExactOperator, Forms):
    """A covariance or cross-covariance C that can form L C Rᵀ without forming itself.

    A subclass gives ``_size``, ``_transpose_nonbatch``, ``_sandwich``, ``_select`` and ``_rebatch``, and overrides
    whichever of the other methods its structure makes cheaper.
    """

    is_psd = False
    """Whether C is known to be symmetric and positive semi-definite."""

    is_fast = False
    """Whether products and draws cost far less than C has entries."""

    is_tabulated = False
    """Whether C is held in a table far smaller than its projections, which is then the cheaper thing to scale."""

    def _sandwich(self, left: LinearOperator, right: LinearOperator) -> Tensor:
        return projection.by_products(self, left, right)

    def sandwich(self, left: LinearOperator, right: LinearOperator) -> Tensor:
        """L C Rᵀ, dense. Passing one object twice lets a symmetric C do half the work."""
        return projection.apply_outer_factors_last(self._sandwich, left, right)

    def sandwich_diagonal(self, left: LinearOperator, right: LinearOperator) -> Tensor:
        """The diagonal of L C Rᵀ."""
        return projection.diagonal(self, left, right)

    def cost(self, left: LinearOperator, right: LinearOperator) -> Cost:
        """The estimated cost of L C Rᵀ. The default is that of a C that is held entry by entry."""
        entries = self.shape.numel()
        return Cost(PASS * entries, PASS * entries, 2 * FLOP * entries)

    def is_empty(self) -> bool:
        """Whether C is zero for want of any entries."""
        return False

    def is_evaluated_whole(self) -> bool:
        """Whether one product with C evaluates all of it, so that forming it costs little more."""
        parts = [part for part in self._args if isinstance(part, Covariance)]
        return bool(parts) and all(part.is_evaluated_whole() for part in parts)

    def times(self, factor: Tensor) -> Covariance:
        """c C, with one c for each batch element."""
        return Scaled(self, factor)

    def routes(self) -> set[str]:
        """The names of the routes by which this operator's kernels are evaluated."""
        return set().union(*(part.routes() for part in self._args if isinstance(part, Covariance)))

    def split_noise(self) -> tuple[Covariance | None, Tensor | None]:
        """C as the sum of an operator and a diagonal, either of which may be absent."""
        return self, None

    def forms_rows_against(self, right: LinearOperator) -> bool:
        """Whether a few rows of C Rᵀ cost only their share. If not, it is better taken a few columns at a time."""
        return True

    def row_chunks(self) -> list[slice]:
        """Ranges of rows that ``dense_rows`` forms in little memory."""
        width = self.batch_shape.numel() * self.shape[-1]
        # Twice the usual size, since forming any rows has a cost that does not depend on how many.
        return memory.spans(self.shape[-2], max(256, 2 * memory.chunk_length(width, self.device)))

    def dense_rows(self, rows: slice) -> Tensor:
        return (self if is_everything(rows, self.shape[-2]) else self._select(rows, EVERYTHING)).to_dense()

    def rounding_scale(self, dense: Tensor) -> Tensor:
        """The variances that set the size of the rounding error in ``dense``, this operator's entries."""
        source = self.unconditioned()
        return (dense if source is self else source).diagonal(dim1=-2, dim2=-1).detach()

    def unconditioned(self) -> Covariance:
        """This operator with each posterior in it replaced by its prior."""
        return self._with_parts(lambda part: part.unconditioned())

    def with_dense_cross_covariance(self) -> Covariance:
        """This operator with each posterior's cross-covariance in memory, for taking many columns one at a time."""
        return self._with_parts(lambda part: part.with_dense_cross_covariance())

    def _with_parts(self, change: Callable[[Covariance], Covariance]) -> Covariance:
        parts = [change(part) if isinstance(part, Covariance) else part for part in self._args]
        return self if all(map(is_, parts, self._args)) else type(self)(*parts, **self._kwargs)

    def dense_root(self) -> tuple[Tensor, bool]:
        """A square R with C = R Rᵀ, and whether it is lower triangular."""
        what = f"Factorising the covariance of {self.shape[-1]:,} values"
        copies = 8 if self.requires_grad and torch.is_grad_enabled() else 3
        memory.require(copies, *self.shape, what=what, advice="Ask for fewer points, or for a Grid")
        dense = self.to_dense()
        scale = self.rounding_scale(dense)
        factor = cholesky_or_none(dense, scale)
        return (singular_root(dense, scale), False) if factor is None else (factor, True)

    def draw(self, count: int) -> Tensor:
        """Draws from N(0, C), one in each column."""
        root = self.root_decomposition().root.to_dense()
        return root @ self.white_noise(self.shape[-1], count)

    def white_noise(self, *shape: int) -> Tensor:
        return random.normal((*self.batch_shape, *shape), self)

    def to_float64(self) -> Covariance:
        return self if self.dtype == torch.float64 else self._in_float64()

    @cached(name="float64")
    def _in_float64(self) -> Covariance:
        return LinearOperator.to(self, torch.float64)

    def to(self, *args: Any, **kwargs: Any) -> LinearOperator:
        device, dtype = _to_helper(*args, **kwargs)
        moved = self if device in (None, self.device) else LinearOperator.to(self, device=device, dtype=self.dtype)
        return moved if dtype in (None, self.dtype) else with_output_dtype(moved.to_float64(), dtype)

    def type(self, dtype: torch.dtype) -> LinearOperator:
        return self.to(dtype)

    def solver(self) -> Solver:
        return self._solver(torch.is_grad_enabled() and self.requires_grad)

    @cached(name="solver")
    def _solver(self, with_gradients: bool) -> Solver:
        # The solver holds a twin, since a cycle through this cache would keep large factors alive.
        _, build = choose_solver(type(self)(*self._args, **self._kwargs))
        return build()

    def _whole(self) -> Tensor:
        left = Identity.of(self.shape[-2], self)
        return self._sandwich(left, left if self.is_square else Identity.of(self.shape[-1], self))

    def _matmul(self, rhs: Tensor) -> Tensor:
        return self._sandwich(Identity.of(self.shape[-2], self), stock.DenseLinearOperator(rhs.mT))

    def _diagonal(self) -> Tensor:
        positions = torch.arange(self.shape[-1], device=self.device)
        return self[..., positions, positions]


class WrappedOperator(Covariance):
    """A dense tensor or a foreign operator, used through its products."""

    def __init__(self, operator: Tensor | LinearOperator) -> None:
        self.operator = stock.to_linear_operator(operator)
        super().__init__(self.operator)

    def _size(self) -> torch.Size:
        return self.operator.shape

    def _transpose_nonbatch(self) -> WrappedOperator:
        return WrappedOperator(self.operator.mT)

    def _matmul(self, rhs: Tensor) -> Tensor:
        return multiply(self.operator, rhs)

    def _sandwich(self, left: LinearOperator, right: LinearOperator) -> Tensor:
        if isinstance(self.operator, stock.DenseLinearOperator):
            return multiply(right, multiply(left, self.operator.tensor).mT).mT
        return super()._sandwich(left, right)

    def _select(self, rows: Index, columns: Index) -> WrappedOperator:
        return WrappedOperator(self.operator[..., rows, :][..., columns])

    def _rebatch(self, change: BatchChange) -> WrappedOperator:
        return WrappedOperator(change(self.operator, 2))

    def _diagonal(self) -> Tensor:
        return self.operator.diagonal(dim1=-2, dim2=-1)

    def to_dense(self) -> Tensor:
        self._require_dense()
        return self.operator.to_dense()


class Dense(WrappedOperator):
    """A small matrix that is known to be a covariance."""

    is_psd = is_fast = True


class Diagonal(Covariance):
    """Independent variances."""

    is_fast = True

    def __init__(self, variances: Tensor) -> None:
        super().__init__(variances)
        self.variances = variances

    @property
    def is_psd(self) -> bool:  # type: ignore[override]
        return bool((self.variances >= 0).all())

    def _size(self) -> torch.Size:
        return torch.Size((*self.variances.shape, self.variances.shape[-1]))

    def _transpose_nonbatch(self) -> Diagonal:
        return self

    def _matmul(self, rhs: Tensor) -> Tensor:
        return self.variances.unsqueeze(-1) * rhs

    def sandwich_diagonal(self, left: LinearOperator, right: LinearOperator) -> Tensor:
        if isinstance(left, stock.DenseLinearOperator) and isinstance(right, stock.DenseLinearOperator):
            return (left.tensor * right.tensor * self.variances.unsqueeze(-2)).sum(-1)
        return super().sandwich_diagonal(left, right)

    def _select(self, rows: Index, columns: Index) -> Covariance:
        if rows is columns and (isinstance(rows, slice) or len(rows.unique()) == len(rows)):
            return Diagonal(self.variances[..., rows])
        selected = explicit(take_rows(Sparse.diagonal_of(self.variances), rows))
        return WrappedOperator(take_rows(selected.mT, columns).mT)

    def _rebatch(self, change: BatchChange) -> Diagonal:
        return Diagonal(change(self.variances, 1))

    def _diagonal(self) -> Tensor:
        return self.variances

    def split_noise(self) -> tuple[None, Tensor]:
        return None, self.variances

    def draw(self, count: int) -> Tensor:
        return self.variances.sqrt().unsqueeze(-1) * self.white_noise(self.shape[-1], count)

    def to_dense(self) -> Tensor:
        self._require_dense()
        return torch.diag_embed(self.variances)


class Scaled(Covariance, ScaledForms):
    """c C, with one c for each batch element."""

    inner: Covariance

    def __init__(self, inner: Covariance, factor: Tensor) -> None:
        super().__init__(inner, factor)
        self.inner = inner
        self.factor = factor
        self.is_fast, self.is_tabulated = inner.is_fast, inner.is_tabulated

    @property
    def is_psd(self) -> bool:  # type: ignore[override]
        return self.inner.is_psd and bool((self.factor >= 0).all())

    def is_empty(self) -> bool:
        return self.inner.is_empty()

    def _scale(self, matrix: Tensor) -> Tensor:
        return matrix * self.factor[..., None, None] if self.factor.dim() else times_number(matrix, self.factor)

    def _size(self) -> torch.Size:
        shape = self.inner.shape
        return broadcast_batches(shape[:-2], self.factor.shape) + shape[-2:] if self.factor.dim() else shape

    def _transpose_nonbatch(self) -> Scaled:
        return Scaled(self.inner.mT, self.factor)

    def _matmul(self, rhs: Tensor) -> Tensor:
        return self._scale(self.inner._matmul(rhs))

    def _sandwich(self, left: LinearOperator, right: LinearOperator) -> Tensor:
        return self._scale(self.inner.sandwich(left, right))

    def sandwich_diagonal(self, left: LinearOperator, right: LinearOperator) -> Tensor:
        return self.factor.unsqueeze(-1) * self.inner.sandwich_diagonal(left, right)

    def _select(self, rows: Index, columns: Index) -> Scaled:
        return Scaled(self.inner._select(rows, columns), self.factor)

    def _rebatch(self, change: BatchChange) -> Scaled:
        return Scaled(change(self.inner, 2) if self.inner.batch_shape else self.inner, change(self.factor, 0))

    def _whole(self) -> Tensor:
        return self._scale(self.inner.to_dense())

    def _diagonal(self) -> Tensor:
        return self.factor.unsqueeze(-1) * self.inner._diagonal()

    def split_noise(self) -> tuple[Covariance | None, Tensor | None]:
        signal, noise = self.inner.split_noise()
        return (
            None if signal is None else Scaled(signal, self.factor),
            None if noise is None else self.factor.unsqueeze(-1) * noise,
        )

    def forms_rows_against(self, right: LinearOperator) -> bool:
        return self.inner.forms_rows_against(right)

    def draw(self, count: int) -> Tensor:
        if not self.is_psd:
            return super().draw(count)
        if self.inner.batch_shape:
            draws = self.inner._expand_batch(self.batch_shape).draw(count)
        else:
            draws = (
                self.inner.draw(self.factor.numel() * count).unflatten(-1, (*self.batch_shape, count)).movedim(0, -2)
            )
        return self.factor.sqrt()[..., None, None] * draws


class Sum(Covariance, SumForms):
    """C₁ + C₂ + …"""

    terms: tuple[Covariance, ...]

    def __init__(self, *terms: Covariance) -> None:
        super().__init__(*terms)
        self.terms = terms
        self.is_fast = all(term.is_fast for term in terms)

    @staticmethod
    def of(*terms: Covariance) -> Covariance:
        flat = [part for term in terms for part in terms_of(term)]
        return flat[0] if len(flat) == 1 else Sum(*flat)

    @property
    def is_psd(self) -> bool:  # type: ignore[override]
        return all(term.is_psd for term in self.terms)

    def is_empty(self) -> bool:
        return all(term.is_empty() for term in self.terms)

    def _size(self) -> torch.Size:
        return broadcast_batches(*[term.shape for term in self.terms])

    def _transpose_nonbatch(self) -> Sum:
        return Sum(*(term.mT for term in self.terms))

    def _matmul(self, rhs: Tensor) -> Tensor:
        return reduce(torch.add, (term._matmul(rhs) for term in self.terms))

    def _sandwich(self, left: LinearOperator, right: LinearOperator) -> Tensor:
        return reduce(torch.add, (term.sandwich(left, right) for term in self.terms))

    def sandwich_diagonal(self, left: LinearOperator, right: LinearOperator) -> Tensor:
        return reduce(torch.add, (term.sandwich_diagonal(left, right) for term in self.terms))

    def _select(self, rows: Index, columns: Index) -> Covariance:
        terms = [term._select(rows, columns) for term in self.terms]
        # Stacked maps give a term for each pair of them, and most vanish on the rows of one.
        return Sum.of(*([term for term in terms if term.batch_shape or not term.is_empty()] or terms[:1]))

    def _rebatch(self, change: BatchChange) -> Sum:
        return Sum(*(change(term, 2) for term in self.terms))

    def _diagonal(self) -> Tensor:
        return reduce(torch.add, (term._diagonal() for term in self.terms))

    def split_noise(self) -> tuple[Covariance | None, Tensor | None]:
        parts = [term.split_noise() for term in self.terms]
        signals = [signal for signal, _ in parts if signal is not None]
        noises = [noise for _, noise in parts if noise is not None]
        return Sum.of(*signals) if signals else None, reduce(torch.add, noises) if noises else None

    def forms_rows_against(self, right: LinearOperator) -> bool:
        return all(term.forms_rows_against(right) for term in self.terms)

    def draw(self, count: int) -> Tensor:
        if not self.is_psd:
            return super().draw(count)
        return reduce(torch.add, (term._expand_batch(self.batch_shape).draw(count) for term in self.terms))

    def _whole(self) -> Tensor:
        signal, noise = self.split_noise()
        if signal is None or noise is None:
            return reduce(torch.add, (term.to_dense() for term in self.terms))
        return plus_diagonal(signal.to_dense(), noise, self.shape)


class Cast(ExactOperator):
    """A float64 operator presented in a lower precision. Only its results are rounded."""

    def __init__(self, inner: Covariance, *, precision: torch.dtype) -> None:
        super().__init__(inner, precision=precision)
        self.inner = inner
        self.precision = precision

    @property
    def dtype(self) -> torch.dtype:
        return self.precision

    def to_float64(self) -> Covariance:
        return self.inner

    def to(self, *args: Any, **kwargs: Any) -> LinearOperator:
        device, dtype = _to_helper(*args, **kwargs)
        return with_output_dtype(cast(self.inner, torch.float64, device), dtype or self.precision)

    def type(self, dtype: torch.dtype) -> LinearOperator:
        return self.to(dtype)

    def _size(self) -> torch.Size:
        return self.inner.shape

    def _transpose_nonbatch(self) -> Cast:
        return Cast(self.inner.mT, precision=self.precision)

    def _matmul(self, rhs: Tensor) -> Tensor:
        return self.inner._matmul(rhs.double()).to(self.precision)

    def _select(self, rows: Index, columns: Index) -> Cast:
        return Cast(self.inner._select(rows, columns), precision=self.precision)

    def _rebatch(self, change: BatchChange) -> Cast:
        return Cast(change(self.inner, 2), precision=self.precision)

    def _diagonal(self) -> Tensor:
        return self.inner._diagonal().to(self.precision)

    def _whole(self) -> Tensor:
        return self.inner.to_dense().to(self.precision)


def terms_of(covariance: Covariance) -> tuple[Covariance, ...]:
    return covariance.terms if isinstance(covariance, Sum) else (covariance,)


def in_memory(covariance: Covariance) -> Covariance:
    """Dense, if that leaves room for the work on it."""
    return WrappedOperator(covariance.to_dense()) if memory.fits(8, *covariance.shape) else covariance


def with_output_dtype(covariance: Covariance, dtype: torch.dtype) -> ExactOperator:
    """A float64 covariance with results in ``dtype``."""
    return covariance if dtype == torch.float64 else Cast(covariance, precision=dtype)


def to_float64(operator: Tensor | LinearOperator) -> Covariance:
    """Any tensor or operator as a float64 ``Covariance``."""
    return as_covariance(operator).to_float64()


@singledispatch
def as_covariance(operator: Any) -> ExactOperator:
    """The same matrix in the class that knows its structure. Other modules register the structures they know."""
    if isinstance(operator, ExactOperator):
        return operator
    return WrappedOperator(operator.evaluate_kernel() if holds_a_kernel(operator) else operator)
