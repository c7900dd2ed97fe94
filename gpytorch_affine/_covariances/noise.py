"""Known noise, as users give it."""

from typing import Any

import torch
from linear_operator import LinearOperator
from torch import Tensor, nn

from .._matrices.convert import as_matrix, is_operator
from .._support.arrays import as_finite, as_tensor, refuse_entries
from .algebra import Diagonal
from .base import Covariance, WrappedOperator


def as_noise(noise: Any, shape: torch.Size, missing: Tensor | None = None) -> Tensor:
    """A checked variance (), variances (n,) or covariance (n, n), for the n values of targets of this shape.

    The variance of a missing target may be missing too.
    """
    name, rows = "noise", shape.numel()
    if is_operator(noise):
        noise = (noise if isinstance(noise, LinearOperator) else as_matrix(noise, name, torch.float64)).to_dense()
    values = as_tensor(noise, name)
    if values.shape == (shape[0], 1) and not isinstance(noise, nn.Parameter):  # A column, as from a table.
        values = values.expand(shape) if len(shape) == 2 else values.squeeze(-1)
    if values.numel() == 1 and values.dim() <= 2:
        values = values.reshape(())
    elif values.shape in (shape, shape[-1:]):
        values = values.expand(shape).flatten()
        values = (
            values if missing is None else values.masked_fill(missing.flatten().to(values.device) & values.isnan(), 1)
        )
    values = as_finite(values, name)
    if values.shape not in ((), (rows,), (rows, rows)):
        raise ValueError(
            f"{name} has shape {tuple(values.shape)}; expected one variance, variances of shape {tuple(shape)} or a "
            f"({rows}, {rows}) covariance matrix, to match the targets."
        )
    variances = values.diagonal() if values.dim() == 2 else values
    refuse_entries(variances < 0, name, "negative", "Expected variances of at least 0; use 0 for an exact row")
    if values.dim() == 2:
        if values.count_nonzero() == variances.count_nonzero() and not values.requires_grad:
            return variances
        _check_covariance(values.detach(), name)
    return values


def noise_covariance(noise: Tensor, rows: int) -> Covariance:
    """The operator for a result of ``as_noise``."""
    return WrappedOperator(noise.double(), is_psd=True) if noise.dim() == 2 else Diagonal(noise.double().expand(rows))


def _check_covariance(matrix: Tensor, name: str) -> None:
    tolerance = 100 * torch.finfo(matrix.dtype).eps * len(matrix) ** 0.5
    deviations = matrix.diagonal().double().sqrt().clamp_min(1e-100)
    correlations = matrix / deviations / deviations.unsqueeze(-1)
    asymmetric = (correlations - correlations.mT).abs() > max(tolerance, 1e-8)
    refuse_entries(asymmetric, name, "not symmetric", "Expected a covariance matrix, not a root of one")
    correlations.diagonal().add_(tolerance)
    if torch.linalg.cholesky_ex(correlations).info:
        raise ValueError(
            f"{name} has a negative eigenvalue; expected a positive semi-definite covariance matrix. "
            "Check that its correlations are consistent."
        )
