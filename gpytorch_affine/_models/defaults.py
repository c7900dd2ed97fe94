"""The default prior, started on the scale of the data."""

import torch
from gpytorch.kernels import Kernel, MaternKernel, ScaleKernel
from gpytorch.means import ConstantMean
from torch import Tensor

from .._rows import Rows
from .likelihood import log_scale


def extent(rows: Rows) -> Tensor:
    """The range of each coordinate. One that does not vary takes the largest range."""
    points = torch.cat([term.points.detach().flatten(0, -2) for term in rows.terms])
    ranges = points.amax(0) - points.amin(0) if len(points) else points.new_zeros(rows.dimension)
    return torch.where(ranges > 0, ranges, positive_or(ranges.max(), 1.0))


def positive_or(value: Tensor, fallback: Tensor | float) -> Tensor:
    return torch.where(value > 0, value, fallback)


def level_and_variance(rows: Rows, targets: Tensor) -> tuple[Tensor, Tensor]:
    """The constant f that best explains the targets, and the mean square of what it leaves."""
    unit = (rows.evaluate(lambda term: torch.ones_like(term.points[..., 0])) - rows.offset).detach()
    values = (targets.double() - rows.offset).detach()
    # Rows that cancel a constant, as differences do, leave only rounding error in `unit`.
    generic = rows.evaluate(lambda term: torch.arange(term.matrix.shape[-1]).to(unit).square().cos()) - rows.offset
    level = (unit * values).sum() / unit.square().sum() if unit.norm() > 1e-6 * generic.norm() else unit.new_zeros(())
    variance, size = (values - level * unit).square().mean(), positive_or(values.square().mean(), 1.0)
    return level, torch.where(variance > 1e-24 * size, variance, size)


def default_mean(level: Tensor) -> ConstantMean:
    mean = ConstantMean().to(level)
    mean.constant = level
    return mean


def default_kernel(rows: Rows, variance: Tensor) -> Kernel:
    """A scaled Matérn-3/2 with a lengthscale for each coordinate, so that each may have its own unit."""
    matern = MaternKernel(nu=1.5, ard_num_dims=rows.dimension, lengthscale_constraint=log_scale())
    kernel = ScaleKernel(matern, outputscale_constraint=log_scale()).to(variance)
    matern.lengthscale = 0.2 * extent(rows)
    smooth = rows.evaluate(lambda term: _wave(term.points, extent(rows))) - rows.offset
    kernel.outputscale = variance / positive_or(smooth.detach().square().mean(), 1.0)
    return kernel


def _wave(points: Tensor, ranges: Tensor) -> Tensor:
    """A field of about unit size that varies on the starting lengthscale: it shows how much A amplifies f."""
    phases = 5 * (points - points[..., :1, :]) / ranges
    return (phases + torch.arange(points.shape[-1], device=points.device) + 0.8).cos().sum(-1) / (
        len(ranges) / 2
    ) ** 0.5
