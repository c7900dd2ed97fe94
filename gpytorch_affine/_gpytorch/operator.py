"""Solves, determinants and roots that are exact at every size."""

import math
from typing import Any

import torch
from linear_operator import LinearOperator
from linear_operator import operators as stock
from linear_operator.utils.memoize import cached
from torch import Tensor

from .._matrices.base import EVERYTHING, Index, Operator
from .._support import memory
from .._support.arrays import as_targets


class ExactSolves(Operator):
    """linear_operator's solves and roots, answered in float64 by this package's solvers under any settings."""

    def to_float64(self) -> Any:
        """This operator as a float64 ``Covariance``."""
        raise NotImplementedError

    def solve(self, right_tensor: Tensor, left_tensor: Tensor | None = None) -> Tensor:
        solution = self._checked(right_tensor).solver().solve(_as_columns(right_tensor))
        solution = solution.squeeze(-1) if right_tensor.dim() == 1 else solution
        return (solution if left_tensor is None else left_tensor.double() @ solution).to(self.dtype)

    def _solve(self, rhs: Tensor, preconditioner: Any = None, num_tridiag: int = 0) -> Tensor:
        return super()._solve(rhs, preconditioner, num_tridiag) if num_tridiag else self.solve(rhs)

    def inv_quad(self, inv_quad_rhs: Tensor, reduce_inv_quad: bool = True) -> Tensor:
        return self.inv_quad_logdet(inv_quad_rhs, reduce_inv_quad=reduce_inv_quad)[0]

    def inv_quad_logdet(
        self, inv_quad_rhs: Tensor | None = None, logdet: bool = False, reduce_inv_quad: bool = True
    ) -> tuple[Any, Any]:
        if inv_quad_rhs is None:
            return None, self._checked(None).solver().logdet().to(self.dtype)
        rhs, exact = _as_columns(as_targets(inv_quad_rhs, "The target")), self._checked(inv_quad_rhs)
        present = present_rows(rhs)
        rhs, solver = rhs[..., present, :], exact._getitem(present, present).solver()
        solver.check_consistent(rhs, 4 * torch.finfo(inv_quad_rhs.dtype).eps * rhs.abs())
        quadratic, determinant = solver.inv_quad_logdet(rhs) if logdet else (solver.inv_quad(rhs), None)
        if determinant is not None:  # GPyTorch's density adds log 2π for every row, gaps included.
            determinant = determinant - (self.shape[-1] - rhs.shape[-2]) * math.log(2 * math.pi)
        quadratic = quadratic.sum(-1) if reduce_inv_quad else quadratic
        return quadratic.to(self.dtype), None if determinant is None else determinant.to(self.dtype)

    def _checked(self, rhs: Tensor | None) -> Any:
        if not self.is_square or (rhs is not None and rhs.shape[max(0, rhs.dim() - 2)] != self.shape[-1]):
            raise ValueError(
                f"Cannot solve an operator of shape {tuple(self.shape)} with a right-hand side of shape "
                f"{None if rhs is None else tuple(rhs.shape)}; expected a square operator and one value for each row."
            )
        return self.to_float64()

    def _choose_root_method(self) -> str:
        return "cholesky"

    def diagonalization(self, method: str | None = None) -> tuple[Tensor, LinearOperator]:
        return super().diagonalization(method or "symeig")

    @cached(name="cholesky")
    def _cholesky(self, upper: bool = False) -> LinearOperator:
        dense = self.to_float64().to_dense()
        factor, info = torch.linalg.cholesky_ex(dense)
        if info.any():  # A triangular factor must exist, so rounding error is outweighed on each row's own scale.
            scale = self.to_float64().rounding_scale(dense)
            factor = torch.linalg.cholesky(dense + torch.diag_embed(1e-14 * dense.shape[-1] * scale + 1e-300))
        return stock.TriangularLinearOperator((factor.mT if upper else factor).to(self.dtype), upper=upper)

    @cached(name="root_decomposition")
    def root_decomposition(self, method: str | None = None) -> LinearOperator:
        if method not in (None, "cholesky"):
            return super().root_decomposition(method)
        root, triangular = self.to_float64().dense_root()
        if triangular:
            return stock.CholLinearOperator(stock.TriangularLinearOperator(root.to(self.dtype)))
        return stock.RootLinearOperator(root.to(self.dtype))

    def zero_mean_mvn_samples(self, num_samples: int) -> Tensor:
        width = self.shape[:-1].numel()
        # The draws, their sum with a mean, and room to work.
        memory.require(5 * num_samples // 2, width, what=f"Taking {num_samples:,} draws", advice="Take fewer")
        return memory.in_batches(self.to_float64().draw, num_samples, width).movedim(-1, 0).to(self.dtype).contiguous()


def present_rows(columns: Tensor) -> Index:
    """The rows that are not NaN, which must be the same in every column and batch element."""
    missing = columns.isnan()
    if not missing.any():
        return EVERYTHING
    missing = missing.movedim(-2, 0).flatten(1)
    if not torch.equal(missing.any(1), missing.all(1)):
        raise ValueError("The targets' gaps differ between batch elements; expected the same. Use one model for each.")
    return (~missing.any(1)).nonzero().squeeze(-1)


def _as_columns(rhs: Tensor) -> Tensor:
    return (rhs.unsqueeze(-1) if rhs.dim() == 1 else rhs).double()
