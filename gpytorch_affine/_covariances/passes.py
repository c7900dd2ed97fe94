"""Steps on a large dense matrix, in fewer passes over it than autograd would take."""

from typing import Any

import torch
from torch import Tensor

from .._support import memory


class TimesNumber(torch.autograd.Function):
    """matrix × number, with a dot product for the number's gradient where autograd would allocate a matrix."""

    @staticmethod
    def forward(ctx: Any, matrix: Tensor, number: Tensor) -> Tensor:
        ctx.save_for_backward(matrix if ctx.needs_input_grad[1] else None, number)
        if matrix.dim() == 2 and matrix.mT.is_contiguous():
            return torch.mul(matrix.mT, number, out=memory.empty(matrix.mT.shape, matrix)).mT
        return torch.mul(matrix, number, out=memory.empty(matrix.shape, matrix))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None]:
        matrix, number = ctx.saved_tensors
        return (
            TimesNumber.apply(grad, number) if ctx.needs_input_grad[0] else None,
            None if matrix is None else grad.flatten() @ matrix.flatten(),
        )


class PlusDiagonal(torch.autograd.Function):
    """matrix + diag(diagonal) in one pass over the matrix, and none for the gradient."""

    @staticmethod
    def forward(ctx: Any, matrix: Tensor, diagonal: Tensor) -> Tensor:
        result = memory.empty(matrix.shape, matrix).copy_(matrix)
        result.diagonal(dim1=-2, dim2=-1).add_(diagonal)
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        return grad, grad.diagonal(dim1=-2, dim2=-1)
