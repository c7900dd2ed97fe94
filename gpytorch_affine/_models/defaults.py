"""The default prior, started on the scale of the data."""

from functools import partial

import torch
from gpytorch.means import ConstantMean, Mean, MultitaskMean
from torch import Tensor

from .._kernels.anisotropic import AnisotropicKernel
from .._matrices.base import generic_vector
from .._priors.sphere import in_space
from .._support.derivatives import differentiated
from ..maps._functionals import Functionals
from ..maps._sphere import Sphere
from .colour import ChannelFieldKernel
from .field_kernel import FieldKernel
from .separable_kernel import SeparableFieldKernel


def extent(rows: Functionals, sphere: Sphere | None = None) -> Tensor:
    """The range of each coordinate, in km on a ``sphere``. One that does not vary takes the largest range."""
    points = torch.cat([term.points.detach().flatten(0, -2) for term in rows.parts])
    ranges = points.amax(0) - points.amin(0) if len(points) else points.new_zeros(rows.dimension)
    if sphere is not None and len(points):
        ranges = sphere.extent(points)
    return torch.where(ranges > 0, ranges, positive_or(ranges.max(), 1.0))


def positive_or(value: Tensor, fallback: Tensor | float) -> Tensor:
    return torch.where(value > 0, value, fallback)


def level_and_variance(rows: Functionals, targets: Tensor) -> tuple[Tensor, Tensor]:
    """The constant f that best explains the targets, and the mean square of what it leaves, for each column."""
    present = ~targets.isnan().movedim(0, -1)
    unit, values = rows.row_sums.detach() * present, (targets.movedim(0, -1) - rows.offset).detach().nan_to_num()
    # Rows that cancel a constant, as differences do, leave only rounding error in `unit`.
    sees_level = unit.norm(dim=-1) > 1e-6 * gain(rows)
    level = torch.where(sees_level, (unit * values).sum(-1) / unit.square().sum(-1), 0.0)
    count = present.sum(-1).clamp_min(1)
    return level, variance_or_size(
        (values - level.unsqueeze(-1) * unit).square().sum(-1) / count, values.square().sum(-1) / count
    )


def variance_or_size(variance: Tensor, mean_square: Tensor) -> Tensor:
    """A variance, unless it is only rounding error."""
    size = positive_or(mean_square, 1.0)
    return torch.where(variance > 1e-28 * size, variance, size)


def gain(rows: Functionals) -> Tensor:
    """The size of A times a rough field of unit size, without derivatives and the rows that are NaN."""
    values = rows.evaluate(lambda term: generic_vector(term.matrix.shape[-1], rows.offset) * (not term.order))
    return (values - rows.offset).detach().nan_to_num().norm()


def default_mean(rows: Functionals, targets: Tensor, outputs: int | None) -> Mean:
    """A learned constant for each output."""

    def constant(level: Tensor) -> ConstantMean:
        mean = ConstantMean().to(level)
        mean.constant = level
        return mean

    if outputs is None:
        return constant(level_and_variance(rows, targets)[0])
    if not rows.names_outputs:
        return MultitaskMean([constant(level) for level in level_and_variance(rows, targets)[0]], outputs)
    parts = [tuple(term for term in rows.parts if term.output == output) for output in range(outputs)]
    levels = [
        level_and_variance(Functionals(terms, rows.offset), targets)[0] if terms else rows.offset.new_zeros(())
        for terms in parts
    ]
    return MultitaskMean(list(map(constant, levels)), outputs)


def default_kernel(rows: Functionals, targets: Tensor, sphere: Sphere | None = None, split: int = 0) -> FieldKernel:
    """The default kernel has a lengthscale for each coordinate, so that each may have its own unit.

    With a ``split`` it is a product of one kernel on so many coordinates and one on the rest. Targets with a column for
    each channel get one that mixes them.
    """
    level, variances = level_and_variance(rows, targets)
    kernel: FieldKernel
    if targets.dim() == 2:
        residuals = targets - rows.offset.unsqueeze(-1) - rows.row_sums.unsqueeze(-1) * level
        kernel = ChannelFieldKernel(rows.dimension, residuals.detach(), sphere)
    elif 0 < split < rows.dimension:
        kernel = SeparableFieldKernel(rows.dimension, split, sphere)
    else:
        kernel = FieldKernel(rows.dimension, sphere)
    kernel = kernel.to(variance := variances.mean())
    kernel.base_kernel.lengthscale = 0.2 * extent(rows, sphere)
    rows = rows if sphere is None else in_space(rows, sphere)
    kernel.set_order(1.5 + rows.highest_order)
    kernel.outputscale = variance / positive_or(wave_response(rows).square().mean(), 1.0)
    return kernel


def with_rotated_matern(kernel: FieldKernel, rotated: AnisotropicKernel) -> FieldKernel:
    """The default kernel, with the user's ``AnisotropicKernel`` in the place of its Matérn."""
    order, kernel.base_kernel = kernel.matern.nu, rotated
    kernel.set_order(max(order, kernel.matern.nu))
    return kernel


def wave_response(rows: Functionals) -> Tensor:
    """A f for an f of about unit size that varies on the starting lengthscale: it shows how much A amplifies f."""
    wave = partial(_wave, origin=rows.parts[0].points.detach()[..., :1, :], ranges=extent(rows))
    return (rows.evaluate(lambda term: differentiated(wave, term.points, term.order)) - rows.offset).detach()


def _wave(points: Tensor, origin: Tensor, ranges: Tensor) -> Tensor:
    phases = 5 * (points - origin) / ranges
    return (phases + torch.arange(points.shape[-1], device=points.device) + 0.8).cos().sum(-1) / (
        len(ranges) / 2
    ) ** 0.5
