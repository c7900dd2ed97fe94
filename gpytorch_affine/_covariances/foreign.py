"""The structure of linear_operator's own operators, in this package's terms."""

from __future__ import annotations

import torch
from linear_operator import operators as stock
from torch import Tensor

from .._matrices.convert import as_matrix
from .._matrices.sparse import Pattern, Sparse
from .algebra import Diagonal, Sandwich, Scaled, Sum, low_rank
from .base import Covariance, to_float64


@to_float64.register(stock.SumLinearOperator)
def _(operator: stock.SumLinearOperator) -> Covariance:
    return Sum.of(*map(to_float64, operator.linear_ops))


@to_float64.register(stock.ConstantMulLinearOperator)
def _(operator: stock.ConstantMulLinearOperator) -> Covariance:
    return Scaled(to_float64(operator.base_linear_op), operator.expanded_constant[..., 0, 0].double())


@to_float64.register(stock.ZeroLinearOperator)
def _(operator: stock.ZeroLinearOperator) -> Covariance:
    return Diagonal(torch.zeros(operator.shape[:-1], dtype=torch.float64, device=operator.device))


@to_float64.register(stock.RootLinearOperator)
def _(operator: stock.RootLinearOperator) -> Covariance:
    root = operator.root
    if isinstance(operator, stock.CholLinearOperator):  # Its `root` may be the transpose of one.
        root = stock.DenseLinearOperator(root.to_dense().mT if operator.upper else root.to_dense())
    root = root.double()
    return low_rank(root, root)


@to_float64.register(stock.MatmulLinearOperator)
def _(operator: stock.MatmulLinearOperator) -> Covariance:
    sides = operator.left_linear_op, operator.right_linear_op.mT
    return low_rank(*(as_matrix(side, "A factor", torch.float64) for side in sides))


@to_float64.register(stock.InterpolatedLinearOperator)
def _(operator: stock.InterpolatedLinearOperator) -> Covariance:
    base = to_float64(operator.base_linear_op)
    sides = [
        (operator.left_interp_indices, operator.left_interp_values),
        (operator.right_interp_indices, operator.right_interp_values),
    ]
    left = _interpolation(*sides[0], base.shape[-2])
    same = base.shape[-2] == base.shape[-1] and all(map(torch.equal, *sides))
    return Sandwich(left, base, left if same else _interpolation(*sides[1], base.shape[-1]))


def _interpolation(indices: Tensor, values: Tensor, columns: int) -> Sparse:
    """Interpolation weights of shape (..., rows, neighbours) on the union of their batch's patterns."""
    rows = indices.shape[-2]
    keys = (indices + columns * torch.arange(rows, device=indices.device).unsqueeze(-1)).flatten(-2)
    keys, places = keys.unique(return_inverse=True)
    entries = values.new_zeros(*places.shape[:-1], len(keys)).scatter_add(-1, places, values.flatten(-2))
    return Sparse(entries.double(), pattern=Pattern(keys // columns, keys % columns, (rows, columns)))
