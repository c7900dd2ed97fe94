"""L C Rᵀ and its diagonal, for a C that has no quicker way of its own."""

from collections.abc import Callable
from functools import partial
from itertools import pairwise

import torch
from linear_operator import LinearOperator
from torch import Tensor

from .._matrices.algebra import take_rows
from .._matrices.base import is_sparse, multiply
from .._matrices.sparse import Pattern, Sparse, explicit
from .._support import memory


def by_products(covariance: LinearOperator, left: LinearOperator, right: LinearOperator) -> Tensor:
    """L C Rᵀ from products with C, for a few rows of the shorter side at a time."""
    if left.shape[-2] < right.shape[-2]:
        return by_products(covariance.mT, right, left).mT
    width = covariance.batch_shape.numel() * max(covariance.shape[-2:])
    return memory.in_chunks(
        lambda rows: multiply(left, multiply(covariance, take_rows(right, rows).to_dense().mT)),
        memory.spans(right.shape[-2], memory.chunk_length(width, covariance.device)),
        dim=-1,
        requires_grad=covariance.requires_grad or left.requires_grad or right.requires_grad,
    )


def diagonal(covariance: LinearOperator, left: LinearOperator, right: LinearOperator) -> Tensor:
    """The diagonal of L C Rᵀ, from small blocks along it."""
    symmetric = left is right
    if symmetric and isinstance(left, Sparse) and left.pattern.is_diagonal:
        return left.values.square() * covariance.diagonal()
    if is_sparse(left) and is_sparse(right):
        left = explicit(left)
        right = left if symmetric else explicit(right)
        if symmetric and left.pattern.is_selection:
            terms = left.values.square() * covariance.diagonal()[..., left.pattern.columns]
            return terms.new_zeros(*terms.shape[:-1], left.shape[-2]).index_add(-1, left.pattern.rows, terms)
        chunks, rows_of = _chunks_by_entries(left)
    else:
        chunks, rows_of = memory.spans(left.shape[-2], 2 * memory.tile_size(left.device)), partial(take_rows, left)

    def block_diagonal(rows: slice) -> Tensor:
        block = rows_of(rows)
        return covariance.sandwich(block, block if symmetric else take_rows(right, rows)).diagonal(dim1=-2, dim2=-1)

    requires_grad = covariance.requires_grad or left.requires_grad or right.requires_grad
    return memory.in_chunks(block_diagonal, chunks, dim=-1, requires_grad=requires_grad)


def _chunks_by_entries(matrix: Sparse) -> tuple[list[slice], Callable[[slice], LinearOperator]]:
    """Ranges of rows that touch about a tile's worth of columns, and a function that takes one with its plans."""
    whole = matrix.pattern
    work = whole.row_starts[:-1] + torch.arange(whole.shape[0], device=matrix.device) // 2
    _, counts = (work // memory.tile_size(matrix.device)).unique_consecutive(return_counts=True)
    edges = torch.nn.functional.pad(counts.cumsum(0), (1, 0))
    first_entry = dict(torch.stack([edges, whole.row_starts[edges]], -1).tolist())

    def rows_of(rows: slice) -> Sparse:
        entries = slice(first_entry[rows.start], first_entry[rows.stop])
        part = Pattern(
            whole.rows[entries] - rows.start, whole.columns[entries], (rows.stop - rows.start, whole.shape[1])
        )
        part.plans = whole.plans.setdefault(("rows", rows.start, rows.stop), {})
        return Sparse(matrix.values[..., entries], pattern=part)

    return [slice(*pair) for pair in pairwise(first_entry)] or [slice(0, 0)], rows_of
