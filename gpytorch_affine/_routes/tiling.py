"""A K Bᵀ and its gradients from tiles of K, each reduced as soon as it is evaluated."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from linear_operator import LinearOperator
from torch import Tensor

from .. import _memory
from .._matrices.algebra import explicit
from .._matrices.base import broadcast_batches, fold_batch
from .._matrices.sparse import Identity, Pattern, Sparse, ranges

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

    def reduce_into(self, target: Tensor, values: Tensor, weight: float = 1.0) -> None:
        """Add ``weight * matrix @ values`` to this block's rows of ``target``."""
        matrix = self.matrix
        if isinstance(matrix, Tensor) and target.dim() == 2 and isinstance(self.rows, slice):
            target[self.rows].addmm_(matrix, values, alpha=weight)
            return
        reduced = values if matrix is None else _product(matrix, values)
        if isinstance(self.rows, slice):
            target[..., self.rows, :].add_(reduced, alpha=weight)
        else:
            target.index_add_(-2, self.rows, reduced.expand(*target.shape[:-2], -1, -1), alpha=weight)

    def spread(self, source: Tensor) -> Tensor:
        """``matrixᵀ`` times this block's rows of ``source``."""
        rows = source[..., self.rows, :]
        if self.pattern is None:
            return rows if self.matrix is None else self.matrix.mT @ rows
        return self.matrix.mT @ rows if _is_dense(self.matrix) else _as_sparse(self.matrix, self.pattern).mT @ rows


def _is_dense(matrix: Tensor | Sparse | None) -> bool:
    return isinstance(matrix, Tensor) and matrix.layout == torch.strided


def _as_sparse(matrix: Tensor | Sparse, pattern: Pattern) -> Sparse:
    return matrix if isinstance(matrix, Sparse) else Sparse(matrix.values(), pattern=pattern)


def _product(matrix: Tensor | Sparse, values: Tensor) -> Tensor:
    if isinstance(matrix, Tensor) and not _is_dense(matrix) and values.dim() > 2:
        return fold_batch(matrix.matmul, values)
    return matrix @ values


class Side:
    """A or B cut into blocks of columns, ordered so that few rows touch each block. Unused columns are left out.

    Attributes:
        order: The columns in the order of the blocks.
        values: The tensor that holds the matrix's entries, if it has any.
    """

    def __init__(self, matrix: LinearOperator) -> None:
        self.rows, size = matrix.shape[-2], _memory.tile_size(matrix.device)
        self.batch_shape = matrix.batch_shape
        self.order: slice | Tensor = slice(None)
        self.values: Tensor | None = None
        self.work = matrix.shape[-1]
        if isinstance(matrix, Identity):
            self.blocks = [Block(span, span, span.stop, None) for span in _memory.spans(self.rows, size)]
        elif isinstance(matrix := explicit(matrix), Sparse):
            if size not in matrix.pattern.plans:
                matrix.pattern.plans[size] = _plan(matrix.pattern, size)
            self.order, blocks = matrix.pattern.plans[size]
            self.values, self.work = matrix.values, len(matrix.pattern.rows)
            self.blocks = [_filled(block, matrix.values.detach()) for block in blocks]
        else:
            self.values, self.work = matrix.tensor, max(self.work, int(_DENSE_BLOCK * matrix.shape[-2:].numel()))
            dense, spans = matrix.tensor.detach(), _memory.spans(matrix.shape[-1], size)
            self.blocks = [Block(span, slice(0, self.rows), self.rows, dense[..., span]) for span in spans]
        self.columns = self.blocks[-1].columns.stop


def _plan(pattern: Pattern, size: int) -> tuple[Tensor, list[Block]]:
    by_column, entry_order = pattern.transposed
    starts, counts = by_column.row_starts[:-1], by_column.row_starts.diff()
    used = counts.nonzero().squeeze(-1)
    order = used[by_column.columns[starts[used]].argsort(stable=True)]

    blocks, row_stop = [], 0
    for span in _memory.spans(len(order), size):
        columns, places = ranges(starts[order[span]], counts[order[span]])
        touched, by_row = by_column.columns[places].sort(stable=True)
        rows, local_rows = touched.unique_consecutive(return_inverse=True)
        first, last = (int(rows[0]), int(rows[-1])) if len(rows) else (0, -1)
        row_stop = max(row_stop, last + 1)
        local = Pattern(local_rows, columns[by_row], (len(rows), span.stop - span.start))
        adjacent = last + 1 - first == len(rows)
        entries = entry_order[places[by_row]]
        blocks.append(Block(span, slice(first, last + 1) if adjacent else rows, row_stop, None, entries, local))
    return order, blocks


def _filled(block: Block, values: Tensor) -> Block:
    assert block.pattern is not None
    matrix = Sparse(values[..., block.entries], pattern=block.pattern)
    if len(block.pattern.rows) >= _DENSE_BLOCK * matrix.shape[-2:].numel():
        return block._replace(matrix=matrix.to_dense())
    return block._replace(matrix=matrix if matrix.batch_shape else block.pattern.csr(matrix.values))


def project(tiles: Tiles, count: int, left: Side, right: Side, like: Tensor, symmetric: bool) -> list[Tensor]:
    """A K Bᵀ for each of ``count`` matrices K. ``like`` gives K's batch shape, dtype and device.

    If A is B and K is symmetric, only the upper triangle of tiles is evaluated.
    """
    batch_shape = broadcast_batches(like.shape, left.batch_shape, right.batch_shape)
    transposed = [like.new_zeros(*batch_shape, right.rows, left.rows) for _ in range(count)]
    for second, panels in _panels(tiles, count, left, right, like, symmetric):
        for result, panel in zip(transposed, panels, strict=True):
            second.reduce_into(result[..., : panel.shape[-2]], panel.mT.contiguous())
    return [_plus_transpose_(result) if symmetric else result.mT for result in transposed]


def _panels(
    tiles: Tiles, count: int, left: Side, right: Side, like: Tensor, symmetric: bool
) -> Iterator[tuple[Block, list[Tensor]]]:
    """Each block of B, with A times those columns of K."""
    batch_shape = broadcast_batches(like.shape, left.batch_shape)
    for second, firsts in _pairs(left, right, symmetric):
        shape = (*batch_shape, second.row_stop if symmetric else left.rows, second.columns.stop - second.columns.start)
        panels = [like.new_zeros(shape) for _ in range(count)]
        for first, weight in firsts:
            for panel, tile in zip(panels, tiles(first.columns, second.columns), strict=True):
                first.reduce_into(panel, tile, weight)
        yield second, panels


def tile_gradients(grad: Tensor, left: Side, right: Side, symmetric: bool) -> Iterator[tuple[slice, slice, Tensor]]:
    """Each tile's columns of A and of B, and its part of Aᵀ G B: the gradient to K."""
    transposed = _plus_transpose_(grad.clone(memory_format=torch.contiguous_format)) if symmetric else grad.mT
    for second, firsts in _pairs(left, right, symmetric):
        panel = second.spread(transposed[..., : second.row_stop] if symmetric else transposed).mT.contiguous()
        for first, weight in firsts:
            tile = first.spread(panel)
            yield first.columns, second.columns, tile if weight == 1 else weight * tile


def right_gradient(grad: Tensor, tiles: Tiles, left: Side, right: Side, like: Tensor) -> Tensor:
    """The gradient to ``right.values``: Gᵀ A K, on B's pattern."""
    assert right.values is not None
    result = torch.zeros_like(right.values)
    for block, (panel,) in _panels(tiles, 1, left, right, like, symmetric=False):
        rows = grad.mT[..., block.rows, :]
        if block.pattern is None:
            result[..., block.columns] = (rows @ panel).sum_to_size(result[..., block.columns].shape)
            continue
        if _is_dense(block.matrix) or len(block.pattern.rows) * 16 > rows.shape[-2] * panel.shape[-1]:
            sampled = (rows @ panel)[..., block.pattern.rows, block.pattern.columns]
        else:
            sampled = block.pattern.sample_product(rows.contiguous(), panel.mT.contiguous())
        result[..., block.entries] = sampled.sum_to_size(*result.shape[:-1], sampled.shape[-1])
    return result


def _pairs(left: Side, right: Side, symmetric: bool) -> Iterator[tuple[Block, list[tuple[Block, float]]]]:
    """Each block of B, with the blocks of A to visit and their weights. Tiles on the diagonal count half."""
    for index, second in enumerate(right.blocks):
        firsts = left.blocks[: index + 1] if symmetric else left.blocks
        yield second, [(first, 0.5 if symmetric and first is second else 1.0) for first in firsts]


def _plus_transpose_(matrix: Tensor) -> Tensor:
    """M + Mᵀ in place, in blocks that stay in cache."""
    blocks = _memory.spans(matrix.shape[-1], _memory.tile_size(matrix.device) // 2)
    for index, rows in enumerate(blocks):
        for columns in blocks[: index + 1]:
            block = matrix[..., rows, columns] + matrix[..., columns, rows].mT
            matrix[..., rows, columns] = block
            matrix[..., columns, rows] = block.mT
    return matrix
