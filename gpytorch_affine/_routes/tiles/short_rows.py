"""The variances of rows that each read few points, from a batch of small blocks of K."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from ..._matrices.algebra import take_rows
from ..._matrices.base import broadcast_batches
from ..._matrices.sparse import Sparse
from ..._support import memory


def row_variances(
    matrix: Sparse,
    points: Tensor,
    blocks: Callable[[Tensor], Tensor],
    of_long_rows: Callable[[Sparse], Tensor],
    *,
    requires_grad: bool,
) -> Tensor:
    """aᵀ K a for each row a. Rows of like length are padded to one width, and long ones left to ``of_long_rows``."""
    starts, counts = matrix.pattern.row_starts[:-1], matrix.pattern.row_starts.diff()
    batch_shape = broadcast_batches(matrix.batch_shape, points.shape[:-2])
    longest = memory.tile_size(matrix.device) // 2

    def variances(rows: Tensor, width: int, some: slice) -> Tensor:
        places, lengths = torch.arange(width, device=rows.device), counts[rows[some]].unsqueeze(-1)
        entries = starts[rows[some]].unsqueeze(-1) + torch.minimum(places, lengths - 1)
        weights = matrix.values[..., entries] * (places < lengths)
        products = blocks(points[..., matrix.pattern.columns[entries], :]) * weights.unsqueeze(-2)
        return torch.linalg.vecdot(products.sum(-1), weights)

    result = points.new_zeros(*batch_shape, len(counts))
    classes = torch.where(counts > longest, torch.inf, (2 * counts.double().log2()).ceil())
    for each in classes[counts > 0].unique().tolist():
        rows = (classes == each).nonzero().squeeze(-1)
        width = int(counts[rows].max())
        if width > longest:
            part = of_long_rows(take_rows(matrix, rows))
        else:
            chunks = memory.spans(len(rows), memory.chunk_length(batch_shape.numel() * width**2, matrix.device))
            part = memory.in_chunks(partial(variances, rows, width), chunks, dim=-1, requires_grad=requires_grad)
        result = result.index_copy(-1, rows, part.expand(*batch_shape, -1))
    return result
