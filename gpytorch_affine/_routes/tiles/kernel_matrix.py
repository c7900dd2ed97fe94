"""K on any points, evaluated a tile at a time and again for gradients, so that it is never held."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import torch
from linear_operator import LinearOperator
from torch import Tensor

from ..._covariances.algebra import transformed
from ..._covariances.base import Covariance
from ..._covariances.places import Places
from ..._covariances.structure import LocalForm
from ..._matrices.algebra import Product, compacted, written_out
from ..._matrices.base import (
    EVERYTHING,
    BatchChange,
    Index,
    broadcast_batches,
    entry_count,
    expanded,
    is_sparse,
    multiply,
    product_seconds,
)
from ..._matrices.sparse import Identity, Sparse, explicit, is_selection, only_picks
from ..._support import memory, parallel
from ..._support.autograd import Function, first_order
from ..._support.cost import Cost, rates_on, require_time
from ..._support.second_order import SMALLER, twice_differentiable
from ...maps._functionals import FunctionalPart
from ..base import Block, Route
from ..places import Evaluate, places_of
from . import loop
from .short_rows import row_variances

_FEWEST_SHARED_TILES = 8
_TILES_IN_THE_LIMIT, _SMALLEST_TILE = 8, 64
_LARGEST_ENTRY = 4096  # Bytes. Few kernels take more for each entry of a tile.
_SECOND_ORDER_COPIES = 16  # Of K, beside four for each coordinate.


class KernelEvaluator:
    """A kernel as a function of two sets of points and of some tensors, which are held elsewhere."""

    route: ClassVar[TiledRoute]
    batch_shape: torch.Size
    takes_batches = is_thread_safe = True

    def prepare(self, first: Tensor, second: Tensor, *tensors: Tensor) -> tuple[Tensor, ...]:
        """The arguments of ``tiles`` and ``gradients``, as differentiable functions of the points and tensors."""
        return first, second, *tensors

    def tiles(self, first: Tensor, second: Tensor, *tensors: Tensor) -> loop.Tiles:
        """A function that evaluates tiles of K without gradients."""
        raise NotImplementedError

    def gradients(self, *arguments: Tensor) -> Callable[[slice, slice, Tensor], Sequence[Tensor | None]]:
        """A function from the gradient of a tile to those of its points and of the tensors that require one."""
        raise NotImplementedError

    def diagonal(self, points: Tensor, *tensors: Tensor) -> Tensor:
        raise NotImplementedError

    def block(self, first: Tensor, second: Tensor, *tensors: Tensor) -> Tensor:
        """K whole, with gradients. The points may have batch dimensions of their own if it ``takes_batches``."""
        raise NotImplementedError

    def entry_bytes(self, points: Tensor, *tensors: Tensor) -> float:
        """The memory that evaluating and differentiating a tile takes for each of its entries."""
        return 8 * (4 + min(3, points.shape[-1]))

    def rebatch(self, change: BatchChange, *tensors: Tensor) -> tuple[KernelEvaluator, Sequence[Tensor]]:
        raise NotImplementedError

    def in_space(self, first: Tensor, second: Tensor, *tensors: Tensor) -> tuple[Evaluate, Tensor, Tensor]:
        """The kernel and the points that say which rows are neighbours."""
        return lambda *sides: self.block(*sides, *tensors), first, second

    def sandwich(self, left: loop.TiledMatrix, right: loop.TiledMatrix, symmetric: bool, *arguments: Tensor) -> Tensor:
        """A K Bᵀ, from points in the order of the sides' blocks."""
        prepared = self.prepare(*arguments)
        return _TiledProjection.apply(self, left, right, symmetric, left.values, right.values, *prepared)

    def like(self, first: Tensor, second: Tensor) -> Tensor:
        """A tensor with K's batch shape, dtype and device."""
        return first.new_empty(broadcast_batches(self.batch_shape, first.shape[:-2], second.shape[:-2]))


def tiles_cost(left: LinearOperator, right: LinearOperator, symmetric: bool, effort: float, batch: int) -> Cost:
    """The cost of L K Rᵀ by tiles, for ``batch`` kernels whose values take ``effort`` times a radial kernel's."""
    rates, entries = rates_on(left.device), [entry_count(left), entry_count(right)]
    rows, columns = min(left.shape[-1], entries[0]), min(right.shape[-1], entries[1])
    # Tiles are reduced by the entries of L and R, in dense products if those are cheaper.
    first, second = (
        min(rates.sparse * count, 2 * rates.flop * matrix.shape[-2] * width)
        for matrix, count, width in zip((left, right), entries, (rows, columns), strict=True)
    )
    values = batch * effort * rates.kernel * rows * columns
    reductions = batch * min(first * columns + left.shape[-2] * second, second * rows + right.shape[-2] * first)
    share = 0.5 if symmetric and rows > memory.tile_size(left.device) else 1.0
    dense = share * (values + reductions) + 3 * batch * rates.entry * left.shape[-2] * right.shape[-2]
    product = 3 * batch * rates.flop * rows * columns + product_seconds(left) + product_seconds(right)
    return Cost(dense + 20 * rates.call, values + 50 * rates.call, product)


class TiledRoute(Route):
    """K evaluated a tile at a time. A subclass says how."""

    effort: ClassVar[float]

    @abstractmethod
    def evaluator(self, block: Block) -> tuple[KernelEvaluator, Sequence[Tensor]]:
        """The kernel's formula, and the tensors that it takes."""

    def cost(self, block: Block) -> Cost:
        leaf, left, right = block
        return tiles_cost(left.matrix, right.matrix, left is right, self.effort, leaf.batch_shape.numel())

    def build(self, block: Block) -> Covariance:
        return transformed(*self.factors(block))

    def factors(self, block: Block) -> tuple[LinearOperator, KernelMatrix, LinearOperator]:
        """A, K and B."""
        (formula, tensors), symmetric = self.evaluator(block), block.left is block.right
        left, first = _read_points(block.left)
        right, second = (left, first) if symmetric else _read_points(block.right)
        return left, KernelMatrix(first, second, *tensors, formula=formula, symmetric=symmetric), right


def _read_points(part: FunctionalPart) -> tuple[LinearOperator, Tensor]:
    """A part's matrix and points, less the points that it does not read, if it has too few entries to read all."""
    if not 0 < entry_count(part.matrix) < part.matrix.shape[-1] or not is_sparse(part.matrix):
        return part.matrix, part.points
    matrix, used = compacted(part.matrix)
    return matrix, part.points[..., used, :]


class KernelMatrix(Covariance):
    """K(first, second), lazy. ``symmetric`` promises that the two are the same points."""

    def __init__(
        self, first: Tensor, second: Tensor, *tensors: Tensor, formula: KernelEvaluator, symmetric: bool, **options: Any
    ) -> None:
        super().__init__(first, second, *tensors, formula=formula, symmetric=symmetric, **options)
        self.first, self.second, self.tensors = first, first if symmetric else second, tensors
        self.formula = formula
        self.is_psd = symmetric
        self.is_fast = min(first.shape[-2], second.shape[-2]) <= 1024

    def routes(self) -> set[str]:
        return {self.formula.route.name}

    def cost(self, left: LinearOperator, right: LinearOperator) -> Cost:
        symmetric = self.is_psd and left is right
        return tiles_cost(left, right, symmetric, self.formula.route.effort, self.batch_shape.numel())

    def structure(self, kind: Any) -> Any:
        if kind is Places:
            seconds = self.formula.route.effort * rates_on(self.device).kernel
            return places_of(*self.formula.in_space(self.first, self.second, *self.tensors), seconds)
        if kind is not LocalForm:
            return None
        rows, columns = (Identity.of(length, self) for length in self.shape[-2:])
        return LocalForm(rows, self.first, [(columns, self.second)], [])

    def _size(self) -> torch.Size:
        first, second = self.first.shape, self.second.shape
        batch_shape = broadcast_batches(self.formula.batch_shape, first[:-2], second[:-2])
        return torch.Size((*batch_shape, first[-2], second[-2]))

    def _transpose_nonbatch(self) -> KernelMatrix:
        return self if self.is_psd else KernelMatrix(self.second, self.first, *self.tensors, **self._kwargs)

    def _select(self, rows: Index, columns: Index) -> KernelMatrix:
        points = self.first[..., rows, :], self.second[..., columns, :]
        return KernelMatrix(*points, *self.tensors, formula=self.formula, symmetric=self.is_psd and rows is columns)

    def _rebatch(self, change: BatchChange) -> KernelMatrix:
        tensors: Sequence[Tensor]
        formula, tensors = self.formula, self.tensors
        if formula.batch_shape:
            formula, tensors = formula.rebatch(change, *tensors)
        points = change(self.first, 2), change(self.second, 2)
        return KernelMatrix(*points, *tensors, formula=formula, symmetric=self.is_psd)

    def _diagonal(self) -> Tensor:
        if not self.is_psd:  # Users' kernels often assume equal inputs when asked for a diagonal.
            return super()._diagonal()
        return expanded(self.formula.diagonal(self.first, *self.tensors), self.shape[:-1])

    def sandwich_diagonal(self, left: LinearOperator, right: LinearOperator) -> Tensor:
        by_blocks = self.is_psd and left is right and self.formula.takes_batches and not is_selection(left)
        if not by_blocks or self.formula.batch_shape or not is_sparse(left):
            return super().sandwich_diagonal(left, right)
        return row_variances(
            explicit(left),
            self.first,
            lambda points: self.formula.block(points, points, *self.tensors),
            lambda rows: Covariance.sandwich_diagonal(self, rows, rows),
            requires_grad=self.requires_grad or left.requires_grad,
        )

    def _whole(self) -> Tensor:
        if not self._is_one_block(*self.shape[-2:]):
            return super()._whole()
        return self.formula.block(self.first, self.second, *self.tensors)

    def submatrices(self, rows: Tensor, columns: Tensor) -> Tensor:
        if not self.formula.takes_batches:
            return super().submatrices(rows, columns)
        first = self.first[rows]
        return self.formula.block(
            first, first if self.is_psd and columns is rows else self.second[columns], *self.tensors
        )

    def _sandwich(self, left: LinearOperator, right: LinearOperator) -> Tensor:
        outer, rows = _picked_points(left)
        other, columns = (outer, rows) if right is left else _picked_points(right)
        if outer is not left or other is not right:  # Taking those points spares a product with all of them.
            return self._select(rows, columns)._sandwich(outer, other)
        if (result := self._in_one_block(left, right, self.is_psd and left is right)) is not None:
            return result
        return self._by_tiles(left, right)

    def _at_once(self, left: LinearOperator, right: LinearOperator) -> Tensor:
        """L K Rᵀ from all of K, for second derivatives."""
        copies = _SECOND_ORDER_COPIES + 4 * self.first.shape[-1]
        what = "A second derivative, which holds all of K,"
        memory.require(copies, *self.shape, on=self.device, what=what, advice=SMALLER)
        return multiply(right, multiply(left, self.formula.block(self.first, self.second, *self.tensors)).mT).mT

    @twice_differentiable(_at_once)
    def _by_tiles(self, left: LinearOperator, right: LinearOperator) -> Tensor:
        symmetric = self.is_psd and left is right
        size = self._tile_size(self.batch_shape.numel())
        sides = loop.TiledMatrix(left, size), None if symmetric else loop.TiledMatrix(right, size)
        first, second = sides[0], sides[1] or sides[0]
        if first.columns == 0 or second.columns == 0:
            batch_shape = broadcast_batches(self.batch_shape, left.batch_shape, right.batch_shape)
            return self.first.new_zeros(*batch_shape, first.rows, second.rows)
        points = self.first[..., first.order, :], self.second[..., second.order, :]
        if first.columns * second.columns >= _FEWEST_SHARED_TILES * memory.tile_size(self.device) ** 2:
            first.team = second.team = parallel.current_team()
            first.team.check_same(*points, *self.tensors, first.values, second.values)
        first.seconds = second.seconds = self.cost(left, right).dense / first.team.size
        what = f"Evaluating the kernel between {first.columns:,} and {second.columns:,} points"
        require_time(first.seconds, what, "Use fewer points, or put them on an even Grid with a stationary kernel")
        # The left side reduces every tile, and the right side only what is left.
        if _cost(second, first) < _cost(first, second):
            return self.formula.sandwich(second, first, False, *points[::-1], *self.tensors).mT
        return self.formula.sandwich(first, second, symmetric, *points, *self.tensors)

    def _tile_size(self, batch: int = 1) -> int:
        """The device's usual side, halved until a batch of tiles takes a small share of the memory limit."""
        size, room = memory.tile_size(self.device), memory.limit(self.device) / _TILES_IN_THE_LIMIT

        def is_too_large(entry_bytes: float) -> bool:
            return entry_bytes * batch * min(size, self.shape[-2]) * min(size, self.shape[-1]) > room

        while size > _SMALLEST_TILE and is_too_large(_LARGEST_ENTRY):  # Otherwise it is not worth measuring.
            if not is_too_large(self.formula.entry_bytes(self.first, *self.tensors)):
                break
            size //= 2
        return size

    def _is_one_block(self, rows: int, columns: int) -> bool:
        size = self._tile_size()
        # A narrow K would be cut into tiles too thin to pay for themselves.
        return 0 < self.batch_shape.numel() * rows * columns <= size**2 * (4 if 8 * min(rows, columns) <= size else 1)

    def _in_one_block(self, left: LinearOperator, right: LinearOperator, symmetric: bool) -> Tensor | None:
        """L K Rᵀ by plain autograd, if K is no larger than a tile where they read it: tiles need a plan."""
        if not self._is_one_block(_most_columns(left), _most_columns(right)):
            return None
        first, rows = written_out(left)
        second, columns = (first, rows) if right is left else written_out(right)
        points = self.first if isinstance(rows, slice) else self.first[..., rows, :]
        others = points if symmetric else self.second if isinstance(columns, slice) else self.second[..., columns, :]
        if isinstance(first, Identity) and not isinstance(second, Identity):  # Products read rows fastest.
            return multiply(second, self.formula.block(others, points, *self.tensors)).mT
        reduced = multiply(first, self.formula.block(points, others, *self.tensors))
        return reduced if isinstance(second, Identity) else multiply(second, reduced.mT).mT


def _picked_points(matrix: LinearOperator) -> tuple[LinearOperator, Index]:
    """A matrix that starts by picking points, as the rest of it and those points. Any other reads everything."""
    if isinstance(matrix, Product) and matrix.inner.shape[-2] <= matrix.shape[-1] and only_picks(matrix.inner):
        return matrix.outer, matrix.inner.pattern.columns
    if only_picks(matrix):
        return Identity.of(matrix.shape[-2], matrix), matrix.pattern.columns
    return matrix, EVERYTHING


def _most_columns(matrix: LinearOperator) -> int:
    return min(matrix.shape[-1], len(matrix.pattern.rows)) if isinstance(matrix, Sparse) else matrix.shape[-1]


def _cost(left: loop.TiledMatrix, right: loop.TiledMatrix) -> int:
    """The relative work of A K Bᵀ if ``left`` reduces every tile of K, and ``right`` only the results."""
    return left.work * right.columns + 4 * left.rows * right.work


class _TiledProjection(Function):
    @staticmethod
    def forward(
        ctx: Any,
        formula: KernelEvaluator,
        left: loop.TiledMatrix,
        right: loop.TiledMatrix,
        symmetric: bool,
        *inputs: Any,
    ) -> Tensor:
        arguments = inputs[2:]
        ctx.plan = formula, left, right, symmetric
        ctx.save_for_backward(*arguments)
        sweep = loop.TileLoop(left, right, formula.like(*arguments[:2]), symmetric, formula.is_thread_safe)
        return sweep.sandwich(formula.tiles(*arguments))[0]

    @staticmethod
    @first_order
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        formula, left, right, symmetric = ctx.plan
        needs_left, needs_right, *needs = ctx.needs_input_grad[4:]
        arguments = [saved.detach().requires_grad_(need) for saved, need in zip(ctx.saved_tensors, needs, strict=True)]
        first, second, *tensors = arguments
        sweep = loop.TileLoop(left, right, formula.like(first, second), symmetric, formula.is_thread_safe)

        left_grad = right_grad = None
        if needs_right:
            right_grad = sweep.right_gradient(grad, formula.tiles(*arguments))
        if needs_left and not symmetric:
            mirrored = sweep._replace(left=right, right=left)
            left_grad = mirrored.right_gradient(grad.mT, formula.tiles(second, first, *tensors))

        totals = [torch.zeros_like(argument) if need else None for argument, need in zip(arguments, needs, strict=True)]
        if any(needs):
            for rows, columns, parts in sweep.tile_gradients(grad, formula.gradients(*arguments)):
                for place, (total, part) in enumerate(zip(totals, parts, strict=True)):
                    if total is not None and part is not None:
                        target = total[..., (rows, columns)[place], :] if place < 2 else total
                        target += part.sum_to_size(target.shape)
        right.team.add_up_(*(total for total in totals if total is not None))
        return None, None, None, None, left_grad, right_grad, *totals
