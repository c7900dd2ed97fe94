"""Many small blocks of L C Rᵀ, for sparse L and R."""

from __future__ import annotations

import torch
from linear_operator import LinearOperator
from torch import Tensor

from .._matrices.algebra import sparse_rows
from .._matrices.sparse import Sparse, only_picks
from .._support import memory
from .base import Covariance

_MOST_TILES = 2.5  # Of C, in a block that is taken whole.


class RowBatches:
    """The rows of a sparse matrix at (B, m) positions, as B small matrices."""

    def __init__(self, matrix: LinearOperator, rows: Tensor) -> None:
        self._matrix, self._shape = sparse_rows(matrix, rows.flatten()), rows.shape
        self._starts = self._matrix.pattern.row_starts[:: rows.shape[1]]
        self._lengths, self._only_picks = self._starts.diff().tolist(), only_picks(self._matrix)

    def sandwiches(self, inner: Covariance, other: RowBatches) -> Tensor:
        """L C Rᵀ for each L here and R there. Short rows are taken together, and long ones by C's own route."""
        (count, height), width, room = self._shape, other._shape[1], memory.tile_size(inner.device) ** 2
        if not (entries := max(self._lengths) * max(other._lengths)):
            return self._matrix.values.new_zeros(count, height, width)
        if entries > max(_MOST_TILES * room, height * width):
            pairs = ((self._one(at), None if other is self else other._one(at)) for at in range(count))
            return torch.stack([inner.sandwich(left, left if right is None else right) for left, right in pairs])

        def some_blocks(some: slice) -> Tensor:
            rows, left = self._padded(some)
            columns, right = (rows, left) if other is self else other._padded(some)
            blocks = inner.submatrices(rows, columns)
            blocks = blocks if left is None else left @ blocks
            return blocks if right is None else blocks @ right.mT

        if entries <= height * width:
            return some_blocks(slice(0, count))
        return torch.cat(list(map(some_blocks, memory.spans(count, max(1, room // entries)))))

    def _one(self, at: int) -> Sparse:
        return self._matrix.between(at * self._shape[1], (at + 1) * self._shape[1])

    def _padded(self, some: slice) -> tuple[Tensor, Tensor | None]:
        """The (b, E) columns that some matrices read, and their dense (b, m, E) weights there. None is the identity."""
        if self._only_picks:
            return self._matrix.pattern.columns.view(self._shape)[some], None
        height, longest = self._shape[1], max(1, *self._lengths[some])
        part = self._matrix.between(some.start * height, some.stop * height)
        rows, owners = part.pattern.rows, part.pattern.rows // height
        places = torch.arange(len(rows), device=rows.device) - (self._starts[some] - self._starts[some.start])[owners]
        columns = self._matrix.pattern.columns[:1].repeat(some.stop - some.start, longest)
        weights = part.values.new_zeros(part.shape[0], longest).index_put((rows, places), part.values)
        return columns.index_put_((owners, places), part.pattern.columns), weights.unflatten(0, (-1, height))
