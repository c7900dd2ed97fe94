"""``Covariance``: the interface of every lazy float64 covariance, and the conversion of other matrices to it."""

from __future__ import annotations

from collections.abc import Callable
from functools import reduce, singledispatch
from operator import is_
from typing import TYPE_CHECKING, Any, Self, TypeVar

import torch
from linear_operator import LinearOperator
from linear_operator import operators as stock
from torch import Tensor

from .._matrices.algebra import MatrixSum, Product
from .._matrices.base import (
    EVERYTHING,
    BatchChange,
    Index,
    Kept,
    Operator,
    is_everything,
    is_sparse,
    multiply,
    product_seconds,
)
from .._matrices.convert import cast, holds_a_kernel
from .._matrices.sparse import Identity
from .._support import memory, random
from .._support.cholesky import cholesky_or_none, singular_root
from .._support.cost import TYPICAL_VECTORS, Cost, rates_on
from . import projection
from .blocks import in_blocks

S = TypeVar("S")

# Forming a matrix whole holds temporaries, and each term for gradients. Its factor and inverse may follow.
_WORKING_COPIES = 10
# Up to this many inner rows, their covariance is cheaper than pushing a dense outer factor through C.
_FEW_ROWS = 4096

if TYPE_CHECKING:

    class _Inherited:
        """What covariances use of ``LinearOperator``. It is untyped, and would let any other call pass mypy."""

        shape: torch.Size
        batch_shape: torch.Size
        dtype: torch.dtype
        device: torch.device
        requires_grad: bool
        mT: Covariance
        _args: tuple[Any, ...]
        _kwargs: dict[str, Any]

        def __init__(self, *parts: Any, **options: Any) -> None: ...
        def __getitem__(self, index: Any) -> Any: ...
        def representation(self) -> tuple[Tensor, ...]: ...
        def representation_tree(self) -> Callable[..., Self]: ...
        def detach(self) -> Self: ...
        def _expand_batch(self, batch_shape: torch.Size) -> Covariance: ...
        def _getitem(self, rows: Index, columns: Index) -> Covariance: ...
        def _require_dense(self) -> None: ...

else:
    _Inherited = Operator


class Covariance(_Inherited):
    """A float64 covariance or cross-covariance C, of shape (..., N, M), that need not be held entry by entry.

    A subclass passes its tensors and operators to ``__init__``, and gives the four methods that raise and one of
    ``_matmul`` and ``_sandwich``. It overrides whichever others its structure makes cheaper. Solves are not here:
    they belong to a ``Solver``.
    """

    is_psd = False
    """Whether C is known to be symmetric and positive semi-definite."""

    is_fast = False
    """Whether draws from C are cheap: it has a sampler, or is small enough for a dense root."""

    is_tabulated = False
    """Whether C is held in a table far smaller than L C Rᵀ, which is then the cheaper thing to scale."""

    def _size(self) -> torch.Size:
        raise NotImplementedError

    def _transpose_nonbatch(self) -> Covariance:
        raise NotImplementedError

    def _select(self, rows: Index, columns: Index) -> Covariance:
        """C[rows, columns], lazy. One index object for both says that a symmetric C stays symmetric."""
        raise NotImplementedError

    def _rebatch(self, change: BatchChange) -> Covariance:
        """C with ``change`` applied to the batch dimensions of its parts."""
        raise NotImplementedError

    def _matmul(self, rhs: Tensor) -> Tensor:
        """C rhs, for a matrix (..., M, k)."""
        return self._sandwich(Identity.of(self.shape[-2], self), stock.DenseLinearOperator(rhs.mT))

    def _sandwich(self, left: LinearOperator, right: LinearOperator) -> Tensor:
        return projection.by_products(self, left, right)

    def sandwich(self, left: LinearOperator, right: LinearOperator) -> Tensor:
        """L C Rᵀ, dense. Passing one object twice lets a symmetric C do half the work.

        Factors of L and R that do not shrink the problem are applied last, to the result of ``_sandwich``.
        """
        if isinstance(left, MatrixSum) and not is_sparse(left):
            return reduce(torch.add, (self.sandwich(term, right) for term in left.terms))
        if isinstance(right, MatrixSum) and not is_sparse(right):
            return reduce(torch.add, (self.sandwich(left, term) for term in right.terms))
        left_outer, left_inner = _outer_and_inner(left)
        right_outer, right_inner = (left_outer, left_inner) if right is left else _outer_and_inner(right)
        if left_outer is None and right_outer is None:
            return self._sandwich(left, right)
        result = self.sandwich(left_inner, right_inner)
        result = result if right_outer is None else multiply(right_outer, result.mT).mT
        return result if left_outer is None else multiply(left_outer, result)

    def sandwich_diagonal(self, left: LinearOperator, right: LinearOperator) -> Tensor:
        """The diagonal of L C Rᵀ."""
        return projection.diagonal(self, left, right)

    def diagonal(self, offset: int = 0, dim1: int = -2, dim2: int = -1) -> Tensor:
        """The variances, (..., N)."""
        return self._diagonal()

    def _diagonal(self) -> Tensor:
        positions = torch.arange(self.shape[-1], device=self.device)
        return self[..., positions, positions]

    def to_dense(self) -> Tensor:
        """The entries. Near the memory limit they are formed in blocks, since the whole takes several temporaries."""
        if memory.fits(_WORKING_COPIES, *self.shape, on=self.device):
            return self._whole()
        self._require_dense()
        return in_blocks(self, symmetric=self.is_psd)

    def _whole(self) -> Tensor:
        """All of C's entries in one piece, with no check of memory."""
        rows, columns = self.shape[-2:]
        left = Identity.of(rows, self)
        return self._sandwich(left, left if rows == columns else Identity.of(columns, self))

    def submatrices(self, rows: Tensor, columns: Tensor) -> Tensor:
        """Small blocks of an unbatched C, (B, m, n), from (B, m) rows and (B, n) columns, which may be one object."""
        pairs = ((each, each) for each in rows) if columns is rows else zip(rows, columns, strict=True)
        return torch.stack([self._select(*pair).to_dense() for pair in pairs])

    def draw(self, count: int) -> Tensor:
        """Draws from N(0, C), one in each column."""
        return self.dense_root[0] @ self.white_noise(self.shape[-1], count)

    def structure(self, kind: type[S]) -> S | None:
        """C in one of the forms of ``structure.py``, or None if it is not known to have that form."""
        return None

    def cost(self, left: LinearOperator, right: LinearOperator) -> Cost:
        """The estimated cost of L C Rᵀ. The default is that of the covariances in C, or else of C's entries."""
        parts = [part.own_cost for part in self._parts()]
        rates, entries = rates_on(self.device), self.shape.numel()
        held = Cost(0.0, rates.entry * entries / 2, 2 * rates.flop * entries)
        return with_sides(reduce(Cost.plus, parts) if parts else held, left, right)

    def scaled_table(self, factor: Tensor) -> Covariance | None:
        """c C with c multiplied into C's table, if it ``is_tabulated`` and can take this c."""
        return None

    def split_noise(self) -> tuple[Covariance | None, Tensor | None]:
        """C as the sum of an operator and a diagonal, either of which may be absent."""
        return self, None

    def is_empty(self) -> bool:
        """Whether C is zero for want of any entries."""
        return False

    def forms_rows_against(self, right: LinearOperator) -> bool:
        """Whether a few rows of C Rᵀ cost only their share. If not, it is better taken a few columns at a time."""
        return True

    def routes(self) -> set[str]:
        """The names of the routes by which the kernels in C are evaluated."""
        return set().union(*(part.routes() for part in self._parts()))

    def when_formed(self) -> Covariance:
        """C with each choice between routes settled for ``to_dense``."""
        return self._with_parts(lambda part: part.when_formed())

    def approximated(self, accuracy: float) -> Covariance:
        """C with each kernel that is approximated held to this error, as a share of its variance. Zero is exact.

        Like ``error``, the default serves a C that is linear in the one covariance that it holds, and leaves others be.
        """
        return self._with_parts(lambda part: part.approximated(accuracy)) if len(self._parts()) == 1 else self

    def error(self, formed: bool) -> Covariance | None:
        """An estimate of the error in products with C, or in C ``formed`` too, for products. None if C is exact."""
        parts = self._parts()
        error = parts[0].error(formed) if len(parts) == 1 else None
        return None if error is None else self._with_parts(lambda _: error)

    def gridded(self) -> Covariance:
        """C with each kernel that fast summation takes interpolated from a lattice, or C itself if there is none.

        It is for products without gradients, and its error is for the caller to measure.
        """
        return self._with_parts(lambda part: part.gridded())

    def unexplained_share(self, rows: int) -> float:
        """A guess at the least share of a variance that its neighbours leave unexplained, among so many even rows.

        It is of the kernels that are approximated, and says how accurate they should be at first.
        """
        return min((part.unexplained_share(rows) for part in self._parts()), default=1.0)

    def unconditioned(self) -> Covariance:
        """C with each posterior in it replaced by its prior."""
        return self._with_parts(lambda part: part.unconditioned())

    def with_dense_cross_covariance(self) -> Covariance:
        """C with each posterior's cross-covariance in memory, for taking many columns one at a time."""
        return self._with_parts(lambda part: part.with_dense_cross_covariance())

    # The rest follow from those above, and are not overridden.

    def _parts(self) -> list[Covariance]:
        return [part for part in self._args if isinstance(part, Covariance)]

    def _with_parts(self, change: Callable[[Covariance], Covariance]) -> Covariance:
        """C with ``change`` applied to each covariance in it, or C itself if none changes."""
        parts = [change(part) if isinstance(part, Covariance) else part for part in self._args]
        return self if all(map(is_, parts, self._args)) else type(self)(*parts, **self._kwargs)

    @Kept
    def own_cost(self) -> Cost:
        """The cost of C itself."""
        left = Identity.of(self.shape[-2], self)
        return self.cost(left, left if self.shape[-2] == self.shape[-1] else Identity.of(self.shape[-1], self))

    def row_chunks(self) -> list[slice]:
        """Ranges of rows that ``dense_rows`` forms in little memory."""
        width = self.batch_shape.numel() * self.shape[-1]
        # Twice the usual size, since forming any rows has a cost that does not depend on how many.
        return memory.spans(self.shape[-2], max(256, 2 * memory.chunk_length(width, self.device)))

    def dense_rows(self, rows: slice) -> Tensor:
        return (self if is_everything(rows, self.shape[-2]) else self._select(rows, EVERYTHING)).to_dense()

    def rounding_scale(self, dense: Tensor) -> Tensor:
        """The variances that set the size of the rounding error in ``dense``, C's entries: those of its prior."""
        source = self.unconditioned()
        return (dense.diagonal(dim1=-2, dim2=-1) if source is self else source.diagonal()).detach()

    @Kept
    def dense_root(self) -> tuple[Tensor, bool]:
        """A square R with C = R Rᵀ, and whether it is lower triangular."""
        what = f"Factorising the covariance of {self.shape[-1]:,} values"
        copies = 8 if self.requires_grad and torch.is_grad_enabled() else 3
        memory.require(copies, *self.shape, on=self.device, what=what, advice="Ask for fewer points, or for a Grid")
        dense = self.to_dense()
        scale = self.rounding_scale(dense)
        factor = cholesky_or_none(dense, scale)
        return (singular_root(dense, scale), False) if factor is None else (factor, True)

    def white_noise(self, *shape: int) -> Tensor:
        return random.normal((*self.batch_shape, *shape), self)


def _outer_and_inner(matrix: LinearOperator) -> tuple[LinearOperator | None, LinearOperator]:
    """matrix = outer inner, with a factor that is cheaper to apply last as ``outer``, if there is one."""
    rows, columns = matrix.shape[-2:]
    if isinstance(matrix, Product):
        middle = matrix.inner.shape[-2]
        is_costly = rows > TYPICAL_VECTORS and isinstance(matrix.outer, stock.DenseLinearOperator)
        if middle <= rows or (middle <= _FEW_ROWS and is_costly):
            return matrix.outer, matrix.inner
    return (matrix, Identity.of(columns, matrix)) if rows > columns else (None, matrix)


class WrappedOperator(Covariance):
    """A dense tensor or a foreign operator, used through its products. ``is_psd`` is what the caller knows of it."""

    def __init__(self, operator: Tensor | LinearOperator, *, is_psd: bool = False) -> None:
        self.operator = stock.to_linear_operator(operator)
        super().__init__(self.operator, is_psd=is_psd)
        self.is_psd = self.is_fast = is_psd

    def _size(self) -> torch.Size:
        return self.operator.shape

    def _transpose_nonbatch(self) -> WrappedOperator:
        return self if self.is_psd else WrappedOperator(self.operator.mT)

    def _matmul(self, rhs: Tensor) -> Tensor:
        return multiply(self.operator, rhs)

    def _sandwich(self, left: LinearOperator, right: LinearOperator) -> Tensor:
        if isinstance(self.operator, stock.DenseLinearOperator):
            return multiply(right, multiply(left, self.operator.tensor).mT).mT
        return super()._sandwich(left, right)

    def cost(self, left: LinearOperator, right: LinearOperator) -> Cost:
        if isinstance(self.operator, stock.DenseLinearOperator):
            return super().cost(left, right)
        product = product_seconds(self.operator)
        return with_sides(Cost(product * min(left.shape[-2], right.shape[-2]), 0.0, product), left, right)

    def _select(self, rows: Index, columns: Index) -> WrappedOperator:
        return WrappedOperator(self.operator[..., rows, :][..., columns], is_psd=self.is_psd and rows is columns)

    def _rebatch(self, change: BatchChange) -> WrappedOperator:
        return WrappedOperator(change(self.operator, 2), is_psd=self.is_psd)

    def submatrices(self, rows: Tensor, columns: Tensor) -> Tensor:
        if isinstance(self.operator, stock.DenseLinearOperator):
            return self.operator.tensor[rows.unsqueeze(-1), columns.unsqueeze(-2)]
        return super().submatrices(rows, columns)

    def _diagonal(self) -> Tensor:
        return self.operator.diagonal(dim1=-2, dim2=-1)

    def to_dense(self) -> Tensor:
        self._require_dense()
        return self.operator.to_dense()


def with_sides(cost: Cost, left: LinearOperator, right: LinearOperator) -> Cost:
    """The cost of L C Rᵀ from that of C, if L and R are applied to C's entries or products."""
    first, second, (rows, columns) = product_seconds(left), product_seconds(right), (left.shape[-2], right.shape[-2])
    dense = first * min(right.shape[-1], columns) + rows * second + rates_on(left.device).entry * rows * columns
    return cost.plus(Cost(dense, 0.0, first + second))


def in_memory(covariance: Covariance) -> Covariance:
    """The covariance held as a dense matrix if eight copies of that fit in memory, and otherwise unchanged."""
    has_room = memory.fits(8, *covariance.shape, on=covariance.device)
    return WrappedOperator(covariance.to_dense()) if has_room else covariance


@singledispatch
def to_float64(operator: Any) -> Covariance:
    """A tensor or ``LinearOperator`` as a ``Covariance``. Other modules register the structures that they know."""
    if isinstance(operator, Covariance):
        return operator
    operator = stock.to_linear_operator(operator)
    return WrappedOperator(cast(operator.evaluate_kernel() if holds_a_kernel(operator) else operator, torch.float64))
