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
    """The rows of a sparse matrix at (B, m) positions, as B small matrices on the columns that each reads."""

    def __init__(self, matrix: LinearOperator, rows: Tensor) -> None:
        self._matrix, self._shape, (count, height) = sparse_rows(matrix, rows.flatten()), rows.shape, rows.shape
        pattern, self._only_picks = self._matrix.pattern, only_picks(self._matrix)
        if self._only_picks:
            self._columns, self._lengths = pattern.columns.view(rows.shape), [height] * count
            return
        keys, places = (pattern.rows // height * pattern.shape[1] + pattern.columns).unique(return_inverse=True)
        owners = keys // pattern.shape[1]
        starts = torch.searchsorted(owners, torch.arange(count + 1, device=rows.device))
        slots, self._lengths = torch.arange(len(keys), device=rows.device) - starts[owners], starts.diff().tolist()
        self._slots = slots[places]
        self._columns = pattern.columns[:1].sum().repeat(count, max(1, *self._lengths))  # Any column fills up.
        self._columns[owners, slots] = keys % pattern.shape[1]

    def sandwiches(self, inner: Covariance, other: RowBatches) -> Tensor:
        """L C Rᵀ for each L here and R there. Short rows are taken together, and long ones by C's own route."""
        (count, height), width, room = self._shape, other._shape[1], memory.tile_size(inner.device) ** 2
        if not (entries := max(self._lengths) * max(other._lengths)):
            return self._matrix.values.new_zeros(count, height, width)
        if entries > max(_MOST_TILES * room, _MOST_TILES * height * width):
            pairs = ((self._one(at), None if other is self else other._one(at)) for at in range(count))
            return torch.stack([inner.sandwich(left, left if right is None else right) for left, right in pairs])

        def some_blocks(some: slice) -> Tensor:
            rows, left = self._dense(some)
            columns, right = (rows, left) if other is self else other._dense(some)
            blocks = inner.submatrices(rows, columns)
            blocks = blocks if left is None else left @ blocks
            return blocks if right is None else blocks @ right.mT

        if entries <= height * width:
            return some_blocks(slice(0, count))
        return torch.cat(list(map(some_blocks, memory.spans(count, max(1, room // entries)))))

    def _one(self, at: int) -> Sparse:
        return self._matrix.between(at * self._shape[1], (at + 1) * self._shape[1])

    def _dense(self, some: slice) -> tuple[Tensor, Tensor | None]:
        """The (b, E) columns that some matrices read, and their (b, m, E) weights there. None is the identity."""
        if self._only_picks:
            return self._columns[some], None
        (pattern, height), longest = (self._matrix.pattern, self._shape[1]), max(1, *self._lengths[some])
        entries = slice(*pattern.row_starts[[some.start * height, some.stop * height]].tolist())
        weights = self._matrix.values.new_zeros((some.stop - some.start) * height, longest)
        places = pattern.rows[entries] - some.start * height, self._slots[entries]
        return self._columns[some, :longest], weights.index_put(places, self._matrix.values[entries]).unflatten(
            0, (-1, height)
        )
