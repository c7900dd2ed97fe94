"""Dense factorisations of positive semi-definite matrices, with no jitter and no absolute thresholds."""

from contextlib import nullcontext

import numpy as np
import torch
from scipy.linalg.lapack import dpstrf
from torch import Tensor

from . import memory
from .arrays import as_numpy
from .parallel import scipy_on_one_thread

# A pivot this small against its row's variance may be rounding error, which only pivoting can tell.
_SUSPECT_PIVOT = 1e-9
_SMALL_PIVOTED = 2048
_MANY_VALUES = 2**19  # With fewer, solving from the right is up to several times slower than from the left.
# On CUDA, torch cuts a wider solve into pieces of two columns: slowly, and wrongly for a batch (pull request 187717).
_MOST_COLUMNS = 524_280
_ROUNDED_SUMS = 1024  # An entry of A K Aᵀ adds up many values, and may be off by this many ε.
_NEGATIVE = 1e-3  # An eigenvalue of a correlation matrix below minus this is not rounding error, even in float32.


class IndefiniteError(ValueError):
    """A covariance matrix has a negative eigenvalue."""


def cholesky_or_none(matrix: Tensor, variances: Tensor, least_pivot: float = _SUSPECT_PIVOT) -> Tensor | None:
    """The Cholesky factor, or None if the matrix is singular or nearly so on the scale of ``variances``."""
    if matrix.requires_grad or matrix.shape[-1] <= 4 * memory.block_size(matrix.device):
        factor, info = torch.linalg.cholesky_ex(matrix)
    else:
        factor, info = _blocked_cholesky(matrix)
    pivots = factor.diagonal(dim1=-2, dim2=-1).square()
    return factor if not info.any() and (pivots > least_pivot * variances).all() else None


def _blocked_cholesky(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """``cholesky_ex`` without its transposing copy and its pass over the upper triangle, a third of its time."""
    factor, failures = memory.empty(matrix.shape, matrix), []
    for block in memory.spans(matrix.shape[-1], memory.block_size(matrix.device)):
        done, rest, width = slice(0, block.start), slice(block.start, None), block.stop - block.start
        panel = matrix[..., rest, block] - factor[..., rest, done] @ factor[..., block, done].mT
        corner, info = torch.linalg.cholesky_ex(panel[..., :width, :])
        factor[..., block, block], factor[..., block, block.stop :] = corner, 0
        factor[..., block.stop :, block] = torch.linalg.solve_triangular(
            corner, panel[..., width:, :].mT, upper=False
        ).mT
        failures.append(info)
    return factor, torch.stack(failures)


def pivoted_cholesky(matrix: Tensor, variances: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """``(factor, order, kept)`` with ``matrix[order][:, order] = L Lᵀ`` for L the kept columns of the factor.

    Rows are kept until the rest are determined by them to rounding error. The other columns of the factor are those
    of the identity, so a triangular solve leaves, in the dropped rows, what the kept rows do not explain.
    """
    if not matrix.isfinite().all():
        raise ValueError("The covariance has NaN or infinite entries. Check the hyperparameters and the inputs.")
    size = matrix.shape[-1]
    scales = torch.where(variances > 0, variances, 1.0).sqrt().detach().expand(matrix.shape[:-1])
    correlations = as_numpy((matrix.detach() / scales.unsqueeze(-1)).div_(scales.unsqueeze(-2))).reshape(-1, size, size)
    tolerance = max(size, _ROUNDED_SUMS) * np.finfo(np.float64).eps
    # LAPACK accepts any positive first pivot.
    has_rank = correlations.diagonal(0, 1, 2).max(-1) > tolerance
    with scipy_on_one_thread() if size <= _SMALL_PIVOTED else nullcontext():
        # A transpose is in LAPACK's order, so it is factorised where it lies.
        results = [dpstrf(each.T, tol=tolerance, lower=0, overwrite_a=1) for each in correlations]
    factors, orders, ranks, _ = zip(*results, strict=True)
    counts = np.where(has_rank, ranks, 0)

    order = torch.as_tensor(np.stack(orders), device=matrix.device).long().view(scales.shape) - 1
    rank = torch.as_tensor(counts, device=matrix.device).view(*scales.shape[:-1], 1)
    kept = torch.arange(size, device=matrix.device) < rank
    lower = factors[0].T if len(factors) == 1 else np.stack([each.T for each in factors])
    factor = torch.as_tensor(lower, device=matrix.device).view(matrix.shape)
    if (factor.tril_().mul_(kept.unsqueeze(-2)).norm(dim=-1) > 1 + _NEGATIVE).any():  # More than a row's variance.
        _check_semi_definite(matrix.detach() / scales.unsqueeze(-1) / scales.unsqueeze(-2))
    factor.mul_(scales.gather(-1, order).unsqueeze(-1))
    factor.diagonal(dim1=-2, dim2=-1).add_(~kept)
    return factor, order, kept


def _check_semi_definite(correlations: Tensor) -> None:
    correlations.diagonal(dim1=-2, dim2=-1).add_(_NEGATIVE)
    if torch.linalg.cholesky_ex(correlations).info.any():
        raise IndefiniteError(
            "The covariance matrix has a negative eigenvalue, far past rounding error; expected a positive "
            "semi-definite one. Check that the kernel is a valid covariance for this number of coordinates."
        )


def singular_root(matrix: Tensor, variances: Tensor) -> Tensor:
    """A square R with R Rᵀ = matrix, for a matrix of any rank."""
    factor, order, kept = pivoted_cholesky(matrix, variances)
    if matrix.requires_grad:
        # With P the kept columns of the matrix and L the factor of their kept rows, R = P L⁻ᵀ.
        columns = reorder(reorder(matrix, order).mT, order) * kept.unsqueeze(-2)
        leading = columns * kept.unsqueeze(-1) + torch.diag_embed((~kept).to(matrix.dtype))
        factor = torch.linalg.solve_triangular(torch.linalg.cholesky(leading), columns.mT, upper=False).mT
    return reorder(factor, order.argsort(-1)).mul_(kept.unsqueeze(-2))


def reorder(matrix: Tensor, order: Tensor) -> Tensor:
    """Reorder rows, with batch dimensions broadcast."""
    return matrix.gather(-2, order.unsqueeze(-1).expand_as(matrix)) if order.dim() > 1 else matrix[..., order, :]


def solve_triangular(factor: Tensor, rhs: Tensor, *, upper: bool) -> Tensor:
    """factor⁻¹ rhs, for any number of columns."""
    if rhs.shape[-1] > _MOST_COLUMNS:
        return torch.cat([solve_triangular(factor, some, upper=upper) for some in rhs.split(_MOST_COLUMNS, -1)], -1)
    # Many row-major columns are solved from the right, which spares a transposing copy.
    if rhs.is_contiguous() and 2 * rhs.shape[-1] > factor.shape[-1] and rhs.numel() > _MANY_VALUES:
        return torch.linalg.solve_triangular(factor.mT, rhs.mT, upper=not upper, left=False).mT
    return torch.linalg.solve_triangular(factor, rhs, upper=upper)


def whiten(factor: Tensor, rhs: Tensor) -> Tensor:
    """L⁻¹ rhs, for a lower triangular L."""
    return solve_triangular(factor, rhs, upper=False)


def whiten_wide(factor: Tensor, rhs: Tensor) -> Tensor:
    """L⁻¹ rhs for far more columns than rows, by matrix products with the inverses of small diagonal blocks."""
    result = memory.empty(rhs.shape, rhs)
    for block in memory.spans(len(factor), memory.block_size(factor.device) // 4):
        corner = factor[block, block]
        inverse = torch.linalg.solve_triangular(corner, torch.diag(corner.new_ones(len(corner))), upper=False)
        torch.mm(inverse, rhs[block], out=result[block])
        result[block].addmm_(inverse @ factor[block, : block.start], result[: block.start], alpha=-1)
    return result


def cholesky_inverse(factor: Tensor) -> Tensor:
    """(L Lᵀ)⁻¹, by Takahashi's recursion in blocks: all matrix products, and twice as fast as LAPACK's routine."""
    size = factor.shape[-1]
    if size <= memory.block_size(factor.device):
        return torch.cholesky_inverse(factor)
    inverse = memory.empty(factor.shape, factor)
    for block in reversed(memory.spans(size, memory.block_size(factor.device))):
        rest = slice(block.stop, size)
        corner = torch.cholesky_inverse(factor[..., block, block])
        if block.stop < size:
            ratio = torch.linalg.solve_triangular(
                factor[..., block, block], factor[..., rest, block], upper=False, left=False
            )
            column = (inverse[..., rest, rest] @ ratio).neg_()
            inverse[..., rest, block] = column
            inverse[..., block, rest] = column.mT
            corner = corner - ratio.mT @ column
        inverse[..., block, block] = corner
    return inverse
