"""The structure of linear_operator's own operators, in this package's terms."""

from __future__ import annotations

import torch
from linear_operator import operators as stock
from torch import Tensor

from .._matrices.sparse import Pattern, Sparse
from .affine import AffineCovariance, low_rank
from .base import Diagonal, ExactOperator, Scaled, Sum, as_covariance, to_float64, with_output_dtype


@as_covariance.register(stock.DiagLinearOperator)
def _(operator: stock.DiagLinearOperator) -> Diagonal:
    return Diagonal(operator.diagonal(dim1=-2, dim2=-1))


@as_covariance.register(stock.SumLinearOperator)
def _(operator: stock.SumLinearOperator) -> ExactOperator:
    return with_output_dtype(Sum.of(*map(to_float64, operator.linear_ops)), operator.dtype)


@as_covariance.register(stock.ConstantMulLinearOperator)
def _(operator: stock.ConstantMulLinearOperator) -> ExactOperator:
    factor = operator.expanded_constant[..., 0, 0].double()
    return with_output_dtype(Scaled(to_float64(operator.base_linear_op), factor), operator.dtype)


@as_covariance.register(stock.ZeroLinearOperator)
def _(operator: stock.ZeroLinearOperator) -> Diagonal:
    return Diagonal(torch.zeros(operator.shape[:-1], dtype=operator.dtype, device=operator.device))


@as_covariance.register(stock.RootLinearOperator)
def _(operator: stock.RootLinearOperator) -> ExactOperator:
    if isinstance(operator, stock.CholLinearOperator):  # Its `root` may be the transpose of one.
        root = operator.root.to_dense()
        root = stock.DenseLinearOperator(root.mT if operator.upper else root).double()
    else:
        root = operator.root.double()
    return with_output_dtype(low_rank(root, root), operator.dtype)


@as_covariance.register(stock.MatmulLinearOperator)
def _(operator: stock.MatmulLinearOperator) -> ExactOperator:
    return with_output_dtype(
        low_rank(operator.left_linear_op.double(), operator.right_linear_op.mT.double()), operator.dtype
    )


@as_covariance.register(stock.InterpolatedLinearOperator)
def _(operator: stock.InterpolatedLinearOperator) -> ExactOperator:
    base = to_float64(operator.base_linear_op)
    sides = [
        (operator.left_interp_indices, operator.left_interp_values),
        (operator.right_interp_indices, operator.right_interp_values),
    ]
    left = _interpolation(*sides[0], base.shape[-2])
    same = base.is_square and all(
        first is second or torch.equal(first, second) for first, second in zip(*sides, strict=True)
    )
    right = left if same else _interpolation(*sides[1], base.shape[-1])
    return with_output_dtype(AffineCovariance(left, base, right), operator.dtype)


def _interpolation(indices: Tensor, values: Tensor, columns: int) -> Sparse:
    """Interpolation weights of shape (..., rows, neighbours) on the union of their batch's patterns."""
    rows = indices.shape[-2]
    keys = (indices + columns * torch.arange(rows, device=indices.device).unsqueeze(-1)).flatten(-2)
    keys, places = keys.unique(return_inverse=True)
    entries = values.new_zeros(*places.shape[:-1], len(keys)).scatter_add(-1, places, values.flatten(-2))
    return Sparse(entries.double(), pattern=Pattern(keys // columns, keys % columns, (rows, columns)))
