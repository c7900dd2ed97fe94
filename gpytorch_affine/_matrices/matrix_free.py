"""Operators that offer only ``matvec`` and ``rmatvec``, as SciPy's and PyLops' do."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._support import parallel
from .._support.arrays import as_finite, as_numpy
from .base import Matrix, fold_batch


class MatrixFree(Matrix):
    """A foreign operator, called on NumPy vectors from one thread at a time.

    ``like`` is an empty tensor that carries dtype and device. ``rounds`` says that it computes in float32.
    """

    def __init__(
        self, like: Tensor, *, products: tuple[Callable, Callable], size: tuple[int, int], rounds: bool = False
    ) -> None:
        super().__init__(like, products=products, size=size, rounds=rounds)
        self.rounds = rounds
        self._products = products
        self._matrix_size = size

    def _size(self) -> torch.Size:
        return torch.Size(self._matrix_size)

    def _matmul(self, rhs: Tensor) -> Tensor:
        return fold_batch(lambda columns: _ForeignProduct.apply(self, columns), rhs)

    def _t_matmul(self, rhs: Tensor) -> Tensor:
        return self._transpose_nonbatch()._matmul(rhs)

    def _transpose_nonbatch(self) -> "MatrixFree":
        return MatrixFree(*self._args, products=self._products[::-1], size=self._matrix_size[::-1], rounds=self.rounds)


def has_rounded_products(operator: Any) -> bool:
    """Whether a foreign operator inside this one computes in float32."""
    return getattr(operator, "rounds", False) or any(map(has_rounded_products, getattr(operator, "_args", ())))


class _ForeignProduct(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, operator: MatrixFree, rhs: Tensor) -> Tensor:
        ctx.operator = operator
        result = rhs.new_empty(rhs.shape[1], operator.shape[0])
        for row, vector in zip(result, np.array(as_numpy(rhs).T, order="C"), strict=True):
            with parallel.exclusively():  # It may work in buffers of its own, and return one of them.
                product = as_finite(operator._products[0](vector), "The operator's product").flatten().clone()
            if product.shape != row.shape:
                raise ValueError(
                    f"The operator returned {len(product)} values; its shape promises {len(row)}. "
                    "Check its `shape`, `matvec` and `rmatvec`."
                )
            row.copy_(product)
        return result.mT

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, Tensor]:
        return None, ctx.operator._t_matmul(grad)
