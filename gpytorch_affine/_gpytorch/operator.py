"""The ``LinearOperator`` that GPyTorch and users see: a float64 ``Covariance`` with exact solves, in any dtype.

linear_operator switches to loosely converged iterations above 800 rows, and its arithmetic returns its own types.
These operators are closed under that arithmetic, so that adding noise or a kernel does not lose the solver.
"""

from __future__ import annotations

import math
from numbers import Number
from typing import Any

import torch
from linear_operator import LinearOperator
from linear_operator import operators as stock
from linear_operator.utils.memoize import cached
from torch import Tensor

from .._covariances import foreign  # noqa: F401  # It registers its conversions with `to_float64`.
from .._covariances.algebra import Diagonal, Sandwich, Scaled, Sum
from .._covariances.base import Covariance, WrappedOperator, to_float64
from .._inference.observations import Observations
from .._matrices.base import BatchChange, Index, Operator, broadcast_batches
from .._matrices.convert import as_matrix, cast, holds_a_kernel, is_operator
from .._planning.plan import Solvers
from .._solvers import density
from .._solvers.base import Job, System
from .._support import memory
from .._support.arrays import as_finite, as_targets
from ..maps._labels import RowLabels
from .private import device_and_dtype


class ExactOperator(Operator):
    """linear_operator's products, solves and roots, answered by ``to_float64()`` under any settings."""

    trend: Tensor | None = None
    """H, if the values are also offset by H β with a flat prior on β. That shows in their density alone."""
    row_labels: RowLabels | None = None
    """Which map's rows these are, if that is known. Adding noise keeps it."""

    def to_float64(self) -> Covariance:
        raise NotImplementedError

    def _size(self) -> torch.Size:
        return self.to_float64().shape

    def _transpose_nonbatch(self) -> LinearOperator:
        return with_output_dtype(self.to_float64().mT, self.dtype, self.trend)

    def _select(self, rows: Index, columns: Index) -> LinearOperator:
        trend = self.trend[..., rows, :] if self.trend is not None and rows is columns else None
        labels, covariance = self.row_labels, self.to_float64()._select(rows, columns)
        # One output of every row is still those rows.
        is_column = labels and isinstance(rows, slice) and (rows.step or 1) * labels.length == self.shape[-2]
        return with_output_dtype(covariance, self.dtype, trend, labels if is_column else None)

    def _rebatch(self, change: BatchChange) -> LinearOperator:
        trend = None if self.trend is None else change(self.trend, 2)
        return with_output_dtype(change(self.to_float64(), 2), self.dtype, trend, self.row_labels)

    def _matmul(self, rhs: Tensor) -> Tensor:
        return self.to_float64()._matmul(rhs.double()).to(self.dtype)

    def _diagonal(self) -> Tensor:
        return self.to_float64().diagonal().to(self.dtype)

    def to_dense(self) -> Tensor:
        if self.dtype != torch.float64:  # The rounded copy is held beside the float64 one.
            what = f"A dense {tuple(self.shape)} matrix"
            memory.require(3, self.shape.numel() // 2, on=self.device, what=what, advice="Ask for less")
        return self.to_float64().to_dense().to(self.dtype)

    def to(self, *args: Any, **kwargs: Any) -> LinearOperator:
        device, dtype = device_and_dtype(*args, **kwargs)
        trend = None if self.trend is None else self.trend.to(device)
        return with_output_dtype(cast(self.to_float64(), torch.float64, device), dtype or self.dtype, trend)

    def type(self, dtype: torch.dtype) -> LinearOperator:
        return self.to(dtype)

    def __add__(self, other: Any) -> LinearOperator:
        if isinstance(other, stock.ZeroLinearOperator) or (isinstance(other, Number) and other == 0):
            return self
        if not isinstance(other, LinearOperator):
            other = other if isinstance(other, Tensor) else torch.tensor(other, dtype=self.dtype, device=self.device)
            other = other.expand(*other.shape[:-2], *self.shape[-2:])
        trend = getattr(other, "trend", None) if self.trend is None else self.trend
        total = Sum.of(self.to_float64(), to_float64(other))
        return with_output_dtype(total, torch.promote_types(self.dtype, other.dtype), trend, self.row_labels)

    def add_diagonal(self, diag: Tensor) -> LinearOperator:
        if not self.is_square:
            raise ValueError(f"Cannot add a diagonal to an operator of shape {tuple(self.shape)}; expected a square.")
        total = Sum.of(self.to_float64(), Diagonal(diag.double().expand(self.shape[:-1])))
        return with_output_dtype(total, self.dtype, self.trend, self.row_labels)

    def _mul_constant(self, other: Tensor) -> LinearOperator:
        return with_output_dtype(Scaled(self.to_float64(), other.double()), self.dtype, self.trend)

    def _mul_matrix(self, other: LinearOperator) -> LinearOperator:
        product = self.to_float64().to_dense() * to_float64(other).to_dense()
        return with_output_dtype(WrappedOperator(product), self.dtype)

    @cached(name="solvers")
    def _solvers(self, with_gradients: bool) -> Solvers:
        return Solvers(System.of(self.to_float64()))

    def _solvers_for(self, rhs: Tensor | None) -> Solvers:
        if not self.is_square or (rhs is not None and rhs.shape[max(0, rhs.dim() - 2)] != self.shape[-1]):
            raise ValueError(
                f"Cannot solve an operator of shape {tuple(self.shape)} with a right-hand side of shape "
                f"{None if rhs is None else tuple(rhs.shape)}; expected a square operator and one value for each row."
            )
        return self._solvers(torch.is_grad_enabled())

    def log_density(self, values: Tensor, mean: Tensor) -> Tensor:
        """log N(values; mean, self) in float64, with NaN values left out and any trend integrated out."""
        return Observations(
            self._solvers(torch.is_grad_enabled()), values, mean, self.trend, "likelihood"
        ).log_density()

    def solve(self, right_tensor: Tensor, left_tensor: Tensor | None = None) -> Tensor:
        rhs = _as_columns(right_tensor).double()
        solution = self._solvers_for(right_tensor).for_job(Job("mean", rhs.shape[-1])).solve(rhs)
        solution = solution.squeeze(-1) if right_tensor.dim() == 1 else solution
        return (solution if left_tensor is None else left_tensor.double() @ solution).to(self.dtype)

    def _solve(self, rhs: Tensor, preconditioner: Any = None, num_tridiag: int = 0) -> Tensor:
        return super()._solve(rhs, preconditioner, num_tridiag) if num_tridiag else self.solve(rhs)

    def inv_quad(self, inv_quad_rhs: Tensor, reduce_inv_quad: bool = True) -> Tensor:
        return self.inv_quad_logdet(inv_quad_rhs, reduce_inv_quad=reduce_inv_quad)[0]

    def inv_quad_logdet(
        self, inv_quad_rhs: Tensor | None = None, logdet: bool = False, reduce_inv_quad: bool = True
    ) -> tuple[Any, Any]:
        solvers = self._solvers_for(inv_quad_rhs)
        if inv_quad_rhs is None:
            return None, density.logdet(solvers.for_job(Job("likelihood"))).to(self.dtype)
        rhs = _as_columns(as_targets(inv_quad_rhs, "The target"))
        solvers, present = solvers.without_gaps(rhs)
        rhs, solver = (
            rhs[..., present, :].double(),
            solvers.for_job(Job("likelihood" if logdet else "mean", rhs.shape[-1])),
        )
        solver.check_consistent(rhs, 4 * torch.finfo(inv_quad_rhs.dtype).eps * rhs.abs())
        quadratic, determinant = (
            density.inv_quad_logdet(solver, rhs) if logdet else (density.inv_quad(solver, rhs), None)
        )
        if determinant is not None:  # GPyTorch's density adds log 2π for every row, gaps included.
            determinant = (determinant - (self.shape[-1] - rhs.shape[-2]) * math.log(2 * math.pi)).to(self.dtype)
        return (quadratic.sum(-1) if reduce_inv_quad else quadratic).to(self.dtype), determinant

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
        root, triangular = self.to_float64().dense_root
        if triangular:
            return stock.CholLinearOperator(stock.TriangularLinearOperator(root.to(self.dtype)))
        return stock.RootLinearOperator(root.to(self.dtype))

    def zero_mean_mvn_samples(self, num_samples: int) -> Tensor:
        width = self.shape[:-1].numel()
        # The draws, their sum with a mean, and room to work.
        what = f"Taking {num_samples:,} draws"
        memory.require(5 * num_samples // 2, width, on=self.device, what=what, advice="Take fewer")
        draws = memory.in_batches(self.to_float64().draw, num_samples, width, on=self.device)
        return draws.movedim(-1, 0).to(self.dtype).contiguous()


to_float64.register(ExactOperator, lambda operator: operator.to_float64())


def _as_columns(rhs: Tensor) -> Tensor:
    return rhs.unsqueeze(-1) if rhs.dim() == 1 else rhs


class CovarianceOperator(ExactOperator):
    """A ``Covariance``, and perhaps a trend. Only its results are rounded to ``precision``."""

    def __init__(
        self,
        covariance: Covariance,
        trend: Tensor | None = None,
        *,
        precision: torch.dtype,
        row_labels: RowLabels | None = None,
    ) -> None:
        super().__init__(covariance, *([] if trend is None else [trend]), precision=precision, row_labels=row_labels)
        self.covariance, self.trend, self.precision, self.row_labels = covariance, trend, precision, row_labels

    @property
    def dtype(self) -> torch.dtype:
        return self.precision

    def to_float64(self) -> Covariance:
        return self.covariance


def with_output_dtype(
    covariance: Covariance, dtype: torch.dtype, trend: Tensor | None = None, row_labels: RowLabels | None = None
) -> ExactOperator:
    """A covariance as GPyTorch and users may have it."""
    return CovarianceOperator(covariance, trend, precision=dtype, row_labels=row_labels)


def exact_operator(operator: LinearOperator) -> ExactOperator:
    """Any covariance matrix, with exact solves."""
    return operator if isinstance(operator, ExactOperator) else with_output_dtype(to_float64(operator), operator.dtype)


class AffineCovariance(ExactOperator):
    """The ``LinearOperator`` A C Bᵀ: the covariance of A x with B x, where x has covariance C.

    Products, diagonals, slices and gradients never form C or another matrix of its size. Solves, determinants and
    draws are exact at every size, and stay so when noise or another operator is added.

    Args:
        left: A, of shape (..., R, N). A dense or sparse tensor or array, a ``LinearOperator``, or an object with
            ``shape``, ``matvec`` and ``rmatvec``.
        covariance: C, of shape (..., N, M). A tensor, an array or a ``LinearOperator``, such as ``kernel(x)``.
            It sets the dtype and the device.
        right: B, of shape (..., Q, M). None gives the symmetric A C Aᵀ.

    >>> AffineCovariance([[1.0, 1.0]], [[2.0, 1.0], [1.0, 2.0]]).to_dense()
    tensor([[6.]], dtype=torch.float64)
    """

    def __init__(self, left: Any, covariance: Any, right: Any = None) -> None:
        self.covariance = _unevaluated(covariance)
        self.left = self._side(left, "left", -2)
        self.right = self.left if right is None or right is left else self._side(right, "right", -1)
        if self.right is self.left and not self.covariance.is_square:
            raise ValueError(
                f"covariance has shape {tuple(self.covariance.shape)}; A C Aᵀ needs a square C. "
                "For a cross-covariance, pass `right` too."
            )
        super().__init__(self.left, self.covariance, *([] if self.right is self.left else [self.right]))
        try:
            batch_shape = broadcast_batches(*(part.batch_shape for part in self._args))
        except ValueError as error:
            shapes = ", ".join(str(tuple(part.shape)) for part in self._args)
            raise ValueError(f"Got matrices of shapes {shapes}; expected batch dimensions that broadcast.") from error
        self.shape = torch.Size((*batch_shape, self.left.shape[-2], self.right.shape[-2]))

    def _side(self, matrix: Any, name: str, dim: int) -> LinearOperator:
        operator = as_matrix(matrix, name, self.covariance.dtype, self.covariance.device)
        if operator.shape[-1] != self.covariance.shape[dim]:
            raise ValueError(
                f"{name} has shape {tuple(operator.shape)}, but the covariance has shape "
                f"{tuple(self.covariance.shape)}; expected {self.covariance.shape[dim]} columns. Is it transposed?"
            )
        return operator

    def to_float64(self) -> Covariance:
        return self._sandwich(torch.is_grad_enabled() and self.requires_grad)

    @cached(name="float64")
    def _sandwich(self, with_gradients: bool) -> Sandwich:
        left, *right = (cast(side, torch.float64) for side in self._args[::2])
        return Sandwich(left, to_float64(self.covariance), *right)

    def to(self, *args: Any, **kwargs: Any) -> LinearOperator:
        return LinearOperator.to(self, *args, **kwargs)  # Casts the parts, so the result is an AffineCovariance.


def _unevaluated(covariance: Any) -> LinearOperator:
    """C as an operator. A lazy kernel is converted now, since linear_operator would evaluate all of it."""
    if not is_operator(covariance):
        covariance = as_finite(covariance, "covariance")
        if covariance.dim() < 2:
            raise ValueError(f"covariance has shape {tuple(covariance.shape)}; expected a matrix. Use `torch.diag`.")
        return stock.DenseLinearOperator(covariance)
    if not isinstance(covariance, LinearOperator):
        dtype = covariance.dtype if isinstance(covariance, Tensor) else torch.float64
        return as_matrix(covariance, "covariance", dtype)
    return with_output_dtype(to_float64(covariance), covariance.dtype) if holds_a_kernel(covariance) else covariance
