"""A K Bᵀ and its gradients from tiles of K, each reduced as soon as it is evaluated."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, TypeVar

import torch
from linear_operator import LinearOperator
from torch import Tensor

from ..._matrices.base import broadcast_batches, fold_batch
from ..._matrices.sparse import Identity, Pattern, Sparse, explicit, ranges, sparse_product
from ..._support import memory, parallel
from ..._support.autograd import outside_inference_mode
from ..._support.cost import shown

T = TypeVar("T")

# Above this share of entries, a dense product with a block beats a sparse one.
_DENSE_BLOCK = 0.15

# Takes a range of columns of A and one of B, and returns those entries of one or more matrices.
Tiles = Callable[[slice, slice], Sequence[Tensor]]


class Block(NamedTuple):
    """Some adjacent columns of a matrix, with only the rows that touch them."""

    columns: slice
    rows: slice | Tensor
    row_stop: int  # No row from here on touches this block or an earlier one.
    matrix: Tensor | Sparse | None  # None is the identity.
    entries: Tensor | None = None  # Where a sparse block's values lie among the whole matrix's.
    pattern: Pattern | None = None

    def reduce(self, values: Tensor) -> Tensor:
        """``matrix @ values``."""
        return values if self.matrix is None else _product(self.matrix, values)

    def add_to(self, target: Tensor, reduced: Tensor, weight: float = 1.0) -> None:
        """Add a result of ``reduce`` to this block's rows of ``target``."""
        if isinstance(self.rows, slice):
            target[..., self.rows, :].add_(reduced, alpha=weight)
        else:
            target.index_add_(-2, self.rows, reduced.expand(*target.shape[:-2], -1, -1), alpha=weight)

    def spread(self, source: Tensor) -> Tensor:
        """``matrixᵀ`` times this block's rows of ``source``."""
        rows = source[..., self.rows, :]
        if self.matrix is None:
            return rows
        if self.pattern is not None and isinstance(self.matrix, Tensor) and not _is_dense(self.matrix):
            flipped = Sparse(Tensor.values(self.matrix), pattern=self.pattern)._transpose_nonbatch()
            # `_matmul` first asks whether the block is diagonal, which would make the host wait for a GPU.
            return flipped._matmul(rows) if rows.is_cpu else _product(flipped.pattern.csr(flipped.values), rows)
        return self.matrix.mT @ rows


def _is_dense(matrix: Tensor | Sparse | None) -> bool:
    return isinstance(matrix, Tensor) and matrix.layout == torch.strided


def _product(matrix: Tensor | Sparse, values: Tensor) -> Tensor:
    if isinstance(matrix, Tensor) and not _is_dense(matrix):
        return fold_batch(lambda columns: sparse_product(matrix, columns), values)
    return matrix @ values


class TiledMatrix:
    """A or B in blocks of ``size`` columns, ordered so that few rows touch each block. Unused columns are left out.

    Attributes:
        order: The columns in the order of the blocks.
        values: The tensor that holds the matrix's entries, if it has any.
        team: The ranks that share its blocks.
        seconds: The expected time of one pass over all tiles.
    """

    def __init__(self, matrix: LinearOperator, size: int) -> None:
        self.rows, self.batch_shape = matrix.shape[-2], matrix.batch_shape
        self.order: slice | Tensor = slice(None)
        self.values: Tensor | None = None
        self.work, self.team, self.seconds = matrix.shape[-1], parallel.ALONE, 0.0
        if isinstance(matrix, Identity):
            self.blocks = [Block(span, span, span.stop, None) for span in memory.spans(self.rows, size)]
        elif isinstance(matrix := explicit(matrix), Sparse):
            if size not in matrix.pattern.plans:
                matrix.pattern.plans[size] = _plan(matrix.pattern, size)
            self.order, blocks = matrix.pattern.plans[size]
            self.values, self.work = matrix.values, len(matrix.pattern.rows)
            self.blocks = [_filled(block, matrix.values.detach()) for block in blocks]
        else:
            self.values, self.work = matrix.tensor, max(self.work, int(_DENSE_BLOCK * matrix.shape[-2:].numel()))
            dense, spans = matrix.tensor.detach(), memory.spans(matrix.shape[-1], size)
            self.blocks = [Block(span, slice(0, self.rows), self.rows, dense[..., span]) for span in spans]
        self.columns = self.blocks[-1].columns.stop


@outside_inference_mode
def _plan(pattern: Pattern, size: int) -> tuple[Tensor, list[Block]]:
    """The used columns, sorted by the first row that reads each, and their blocks of ``size`` without values."""
    by_column, entry_order = pattern.transposed
    used, counts = by_column.rows.unique_consecutive(return_counts=True)
    if not len(used):
        return used, [Block(slice(0, 0), slice(0, 0), 0, None, used, Pattern(used, used, (0, 0)))]
    starts = counts.cumsum(0) - counts
    ranking = by_column.columns[starts].argsort(stable=True)
    order, spans = used[ranking], memory.spans(len(used), size)

    # All blocks are sorted by row together, so that the host reads from the device once and not for each.
    columns, places = ranges(starts[ranking], counts[ranking])
    keys, by_row = (columns // size * pattern.shape[0] + by_column.columns[places]).sort(stable=True)
    distinct, ranks = keys.unique_consecutive(return_inverse=True)
    touched, columns, entries = distinct % pattern.shape[0], columns[by_row] % size, entry_order[places[by_row]]
    edges = torch.searchsorted(keys, pattern.shape[0] * torch.arange(len(spans) + 1, device=keys.device))
    lows, highs = ranks[edges[:-1]], ranks[edges[1:] - 1]
    bounds = torch.stack([edges[:-1], edges[1:], lows, highs, touched[lows], touched[highs]], -1).tolist()

    blocks, row_stop = [], 0
    for span, (start, stop, low, high, first, last) in zip(spans, bounds, strict=True):
        row_stop = max(row_stop, last + 1)
        local = Pattern(ranks[start:stop] - low, columns[start:stop], (high + 1 - low, span.stop - span.start))
        rows = slice(first, last + 1) if last - first == high - low else touched[low : high + 1]
        blocks.append(Block(span, rows, row_stop, None, entries[start:stop], local))
    return order, blocks


def _filled(block: Block, values: Tensor) -> Block:
    """A planned block with its share of the matrix's values, stored dense or sparse, whichever multiplies faster."""
    assert block.pattern is not None
    matrix = Sparse(values[..., block.entries], pattern=block.pattern)
    if len(block.pattern.rows) >= _DENSE_BLOCK * matrix.shape[-2:].numel():
        return block._replace(matrix=matrix.to_dense())
    return block._replace(matrix=matrix if matrix.batch_shape else block.pattern.csr(matrix.values))


class TileLoop(NamedTuple):
    """The tiles of K between two sides, visited a panel (one block of B) at a time.

    ``like`` gives K's batch shape, dtype and device. If A is B and K is symmetric, only the upper triangle is visited.
    """

    left: TiledMatrix
    right: TiledMatrix
    like: Tensor
    symmetric: bool
    threaded: bool = True

    def sandwich(self, tiles: Tiles, count: int = 1) -> list[Tensor]:
        """A K Bᵀ for each of ``count`` matrices K."""
        shape = (*broadcast_batches(self.like.shape, self.left.batch_shape, self.right.batch_shape), self.right.rows)
        transposed = [memory.empty((*shape, self.left.rows), self.like).zero_() for _ in range(count)]
        for block, parts in self._each(lambda block: [block.reduce(p.mT) for p in self._panels(tiles, count, block)]):
            for result, part in zip(transposed, parts, strict=True):
                block.add_to(result[..., : part.shape[-1]], part)
        self.right.team.add_up_(*transposed)
        return [plus_transpose(result, result) if self.symmetric else result.mT for result in transposed]

    def tile_gradients(
        self, grad: Tensor, pull: Callable[[slice, slice, Tensor], T]
    ) -> Iterator[tuple[slice, slice, T]]:
        """For this rank's tiles, their columns of A and B, and ``pull`` of those and of their part of Aᵀ G B."""
        transposed = plus_transpose(grad, memory.empty(grad.shape, grad)) if self.symmetric else grad.mT

        def pull_panel(second: Block) -> list[tuple[slice, slice, T]]:
            panel = second.spread(transposed[..., : self._height(second)]).mT.contiguous()
            results = []
            for first, weight in self._firsts(second):
                tile = first.spread(panel if weight == 1 else weight * panel)
                tile = tile.sum_to_size(*self.like.shape, *tile.shape[-2:])
                results.append((first.columns, second.columns, pull(first.columns, second.columns, tile)))
            return results

        for _, results in self._each(pull_panel):
            yield from results

    def right_gradient(self, grad: Tensor, tiles: Tiles) -> Tensor:
        """The gradient to ``right.values``: Gᵀ A K, on B's pattern."""
        whole = self._replace(symmetric=False)
        grad = grad + grad.mT if self.symmetric else grad

        def sample(block: Block) -> Tensor:
            rows, (panel,) = grad.mT[..., block.rows, :], whole._panels(tiles, 1, block)
            if block.pattern is None:
                return rows @ panel
            if 16 * len(block.pattern.rows) > rows.shape[-2] * panel.shape[-1]:
                return (rows @ panel)[..., block.pattern.rows, block.pattern.columns]
            return block.pattern.sample_product(rows.contiguous(), panel.mT.contiguous())

        assert self.right.values is not None
        result = torch.zeros_like(self.right.values)
        for block, part in whole._each(sample):
            place = block.columns if block.entries is None else block.entries
            result[..., place] = part.sum_to_size(*result.shape[:-1], part.shape[-1])
        self.right.team.add_up_(result)
        return result

    def _each(self, work: Callable[[Block], T]) -> Iterator[tuple[Block, T]]:
        # The longest panels of a triangle go first, so that ranks and threads end together.
        blocks = self.right.team.share(self.right.blocks[::-1])
        areas = [block.columns.stop if self.symmetric else 1 for block in blocks]
        results, total = parallel.each(work, blocks, self.like.device, self.threaded), sum(areas)
        with shown(self.right.seconds, "Evaluating the kernel") as advance:
            for block, area, result in zip(blocks, areas, results, strict=True):
                advance(area / total)
                yield block, result

    def _panels(self, tiles: Tiles, count: int, second: Block) -> list[Tensor]:
        """A times one block's columns of each K."""
        batch_shape = broadcast_batches(self.like.shape, self.left.batch_shape)
        shape = (*batch_shape, self._height(second), second.columns.stop - second.columns.start)
        panels = [self.like.new_zeros(shape) for _ in range(count)]
        for first, weight in self._firsts(second):
            for panel, tile in zip(panels, tiles(first.columns, second.columns), strict=True):
                first.add_to(panel, first.reduce(tile), weight)
        return panels

    def _height(self, second: Block) -> int:
        return second.row_stop if self.symmetric else self.left.rows

    def _firsts(self, second: Block) -> Iterator[tuple[Block, float]]:
        """The blocks of A to visit in a panel, and their weights. Tiles on the diagonal count half."""
        for first in self.left.blocks:
            if self.symmetric and first is second:
                yield first, 0.5
                return
            yield first, 1.0


def plus_transpose(matrix: Tensor, out: Tensor) -> Tensor:
    """M + Mᵀ, in blocks that stay in cache. ``out`` may be M."""
    blocks = memory.spans(matrix.shape[-1], memory.tile_size(matrix.device) // 2)
    for index, rows in enumerate(blocks):
        for columns in blocks[: index + 1]:
            block = matrix[..., rows, columns] + matrix[..., columns, rows].mT
            out[..., rows, columns] = block
            out[..., columns, rows] = block.mT
    return out
