"""A dense matrix near the memory limit, formed a block at a time so that only the result is held."""

import math
from collections.abc import Iterator
from typing import Any

import torch
from linear_operator import LinearOperator
from torch import Tensor

from .._support import memory
from .._support.autograd import Function, cut_from_graph, first_order


def in_blocks(operator: LinearOperator, *, symmetric: bool) -> Tensor:
    """The operator's entries. Each block is formed again for gradients."""
    return _InBlocks.apply(operator, symmetric, *operator.representation())


def _blocks(operator: LinearOperator) -> Iterator[tuple[slice, slice]]:
    """Ranges of rows and columns, square if the shape allows. On the diagonal they are one object."""
    rows, columns = operator.shape[-2:]
    entries = memory.small_share(operator.batch_shape.numel(), on=operator.device)
    height = min(rows, max(math.isqrt(entries), entries // columns))
    by_rows = memory.spans(rows, height)
    by_columns = by_rows if rows == columns else memory.spans(columns, entries // height)
    return ((first, second) for first in by_rows for second in by_columns)


class _InBlocks(Function):
    @staticmethod
    def forward(ctx: Any, operator: LinearOperator, symmetric: bool, *tensors: Tensor) -> Tensor:
        ctx.rebuild = operator.representation_tree()
        ctx.save_for_backward(*tensors)
        result = torch.empty(operator.shape, dtype=operator.dtype, device=operator.device)
        for rows, columns in _blocks(operator):
            if symmetric and columns.start < rows.start:
                result[..., rows, columns] = result[..., columns, rows].mT
            else:
                result[..., rows, columns] = operator._select(rows, columns).to_dense()
        return result

    @staticmethod
    @first_order
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        leaves = cut_from_graph(ctx.saved_tensors)
        totals = {leaf: torch.zeros_like(leaf) for leaf in leaves if leaf.requires_grad}
        with torch.enable_grad():
            operator = ctx.rebuild(*leaves)
            for rows, columns in _blocks(operator):
                if (block := operator._select(rows, columns).to_dense()).requires_grad:
                    weights = grad[..., rows, columns].sum_to_size(block.shape)
                    parts = torch.autograd.grad(block, list(totals), weights, retain_graph=True, allow_unused=True)
                    for total, part in zip(totals.values(), parts, strict=True):
                        total.add_(0 if part is None else part)
        return None, None, *(totals.pop(leaf, None) for leaf in leaves)
