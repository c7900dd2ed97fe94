"""Starting values on the scale of the data, so that a fit does not depend on its units."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from gpytorch import kernels
from gpytorch.distributions import MultivariateNormal
from gpytorch.means import ConstantMean, LinearMean
from torch import Tensor, nn

from .._matrices.base import generic_vector
from .._models.defaults import extent, gain, positive_or, variance_or_size
from .._models.likelihood import DataSetsLikelihood
from .._operators.covariance import precise
from .._operators.observations import without_gaps
from .._priors.moments import Component
from .._rows import finest_spacing
from .coordinates import Group, Limits, group_of, linear_group, values_of
from .periods import strongest_period

# The kernels whose lengthscale is a distance.
_SPATIAL = (
    kernels.RBFKernel,
    kernels.MaternKernel,
    kernels.RQKernel,
    kernels.PiecewisePolynomialKernel,
    kernels.RFFKernel,
)
_PERIODIC = (kernels.PeriodicKernel, kernels.CosineKernel)
# Lengthscales as a share of the points' range, with noise as a share of the variance.
_GUESSES = ((0.2, 0.01), (0.05, 0.01), (0.2, 0.3), (0.01, 0.1), (1.0, 0.01))
_LENGTHSCALE_LIMITS = (1e-6, 1e4)
_NOISE_LIMITS = (1e-10, 1e4)
_SAMPLED_ROWS = 64
# A step of this share of a parameter shows how fast it changes the prior. A unit step may change it this many times.
_PROBE, _LARGEST_CHANGE = 1e-7, 10.0


class Starts:
    """What the data say about a float64 model's parameters.

    Args:
        model: Where the constraints, the means and the likelihood are found.
        parameters: Those to be learned. No other is changed.
        prior: Gives the prior of the rows at the current parameters.
        parts: The components of its covariance.
        targets: The rows' values.
    """

    def __init__(
        self,
        model: Any,
        parameters: list[nn.Parameter],
        prior: Callable[[], MultivariateNormal],
        parts: list[Component],
        targets: Tensor,
    ) -> None:
        self.parameters, self._prior, self._parts, self._targets = parameters, prior, parts, targets
        self._constraints = {p: c for _, p, c in model.named_parameters_and_constraints() if p in set(parameters)}
        periods = [part.raw_period_length for part in model.modules() if isinstance(part, _PERIODIC)]
        self._set_periods = {period for period in periods if period.any()}  # No guess beats a period the user set.
        means = [part for part in model.modules() if type(part) in (ConstantMean, LinearMean)]
        free = [p for mean in means for p in mean.parameters() if self._constraints.get(p, True) is None]
        self._coefficients = list(dict.fromkeys(free)) if not self._prior().batch_shape else []
        self._basis, self._coefficient_guess, residuals, targets = self._least_squares()
        self._residuals = residuals
        self._variance = _variance(residuals.flatten(), targets.flatten())
        self._noises = dict(_noise_variances(model.likelihood, residuals, targets))

    @property
    def is_simple(self) -> bool:
        """Whether the guesses cover every parameter of a one-term kernel, so that none depends on its start."""
        covered = {*self._coefficients, *self._noises, *self._ranges()}
        covered.update(scale.raw_outputscale for part in self._parts for scale in part.scales)
        return len(self._parts) == 1 and not self._set_periods and covered.issuperset(self._constraints)

    def guesses(self) -> Iterator[None]:
        """Set the model to one guess after another. The first keeps the current lengthscales."""
        periods = dict(self._strongest_periods())
        for share, noise_share in ((0.0, 0.1), *_GUESSES):
            for parameter, period in periods.items() if share else ():
                self._set(parameter, period)
            lengths = [(parameter, ranges) for parameter, ranges in self._ranges().items() if parameter not in periods]
            for index, (parameter, ranges) in enumerate(lengths if share else ()):
                guess = ranges * share / 4**index  # Equal terms of a sum would stay equal.
                self._set(parameter, guess.maximum(self._shortest().get(parameter, guess)))
            for noise, variance in self._noises.items():
                self._set(noise, noise_share * variance)
            values = self._coefficient_guess.split([parameter.numel() for parameter in self._coefficients])
            for parameter, value in zip(self._coefficients, values, strict=False):
                parameter.data.copy_(value.view(parameter.shape))
            self._match_variance(each_term=share > 0)
            yield

    def groups(self) -> list[Group]:
        """Coordinates around the model's current parameters."""
        limits = {p: Limits(*(ranges * limit for limit in _LENGTHSCALE_LIMITS)) for p, ranges in self._ranges().items()}
        for parameter, shortest in self._shortest().items():
            if parameter in limits:
                limits[parameter] = limits[parameter]._replace(lower=limits[parameter].lower.maximum(shortest))
        for noise, variance in self._noises.items():
            limits[noise] = Limits(*(variance * limit for limit in _NOISE_LIMITS))
        others = [p for p in self._constraints if p not in set(self._coefficients)]
        groups = [group_of(p, self._constraints[p], limits.get(p), partial(self._step_of, p)) for p in others]
        return [*groups, *([linear_group(self._coefficients, self._basis)] if self._coefficients else [])]

    @torch.no_grad()
    def _step_of(self, parameter: nn.Parameter) -> float:
        """A moderate step: the parameter's own size, or less if that would change the prior wholly, as for a year."""
        values = values_of(parameter)
        size, saved = float(values.square().mean().sqrt()) or 1.0, values.clone()
        before = self._sampled_prior()
        values += _PROBE * size * generic_vector(values.numel(), values).view(values.shape)
        try:
            after = self._sampled_prior()
        finally:
            values.copy_(saved)
        variance = positive_or(before[1].diagonal(dim1=-2, dim2=-1).mean(), 1.0)
        change = max(
            (after[0] - before[0]).abs().max() / variance.sqrt(), (after[1] - before[1]).abs().max() / variance
        )
        return size / max(1.0, float(change) / _PROBE / _LARGEST_CHANGE)

    def _sampled_prior(self) -> tuple[Tensor, Tensor]:
        prior = self._prior()
        sample = slice(0, None, max(1, prior.loc.shape[-1] // _SAMPLED_ROWS))
        return prior.loc[..., sample].clone(), precise(prior.lazy_covariance_matrix[..., sample, sample]).to_dense()

    def _strongest_periods(self) -> Iterator[tuple[nn.Parameter, Tensor]]:
        """For each learned period along one axis that the user has not set, the data's strongest."""
        learned = self._ranges()
        for part in self._parts:
            rows = part.left.rows
            for kernel, axes in _spatial_kernels(part.kernel, torch.arange(rows.dimension, device=rows.offset.device)):
                usable = (
                    isinstance(kernel, _PERIODIC)
                    and len(axes) == 1
                    and self._residuals.shape == (len(rows),)
                    and rows.terms[0].points.dim() == 2
                )
                if usable and kernel.raw_period_length in learned:
                    period = strongest_period(rows, int(axes), self._residuals)
                    # CosineKernel repeats after twice its `period_length`.
                    yield kernel.raw_period_length, period / 2 if isinstance(kernel, kernels.CosineKernel) else period

    def _shortest(self) -> dict[nn.Parameter, Tensor]:
        """The spacing of quadrature nodes. Below it a lengthscale would fit the nodes, and not the integrals."""
        found = {}
        for part in self._parts:
            spacing = finest_spacing(part.left.rows.terms)
            for kernel, own in (
                _spatial_kernels(part.kernel, part.left.rows.offset.new_tensor(spacing)) if spacing else ()
            ):
                if isinstance(kernel, _SPATIAL):
                    found[kernel.raw_lengthscale] = own if kernel.raw_lengthscale.shape[-1] > 1 else own.max()
        return found

    def _ranges(self) -> dict[nn.Parameter, Tensor]:
        """For each learned lengthscale, the range of the coordinates that it scales."""
        found = {}
        for part in self._parts:
            for kernel, ranges in _spatial_kernels(part.kernel, extent(part.left.rows)):
                parameter = kernel.raw_lengthscale if isinstance(kernel, _SPATIAL) else kernel.raw_period_length
                if parameter in self._constraints and parameter not in self._set_periods:
                    found[parameter] = ranges if parameter.shape[-1] > 1 else ranges.max()
        return found

    def _set(self, parameter: nn.Parameter, value: Tensor) -> None:
        constraint = self._constraints.get(parameter)
        if constraint is not None:
            lower, upper = constraint.lower_bound, constraint.upper_bound
            margin = 0.01 * torch.minimum(upper - lower, torch.maximum(lower.abs(), value))
            inside = torch.minimum(torch.maximum(value, lower + margin), upper - margin)
            parameter.data.copy_(constraint.inverse_transform(inside))

    def _match_variance(self, each_term: bool) -> None:
        """Scale the terms, together or to equal shares, so that the rows' prior variance is the data's."""
        variances = [_mean_variance(part) for part in self._parts]
        amplitudes = {}
        for part, variance in zip(self._parts, variances, strict=True):
            current = variance * len(variances) if each_term else torch.stack(variances).sum()
            ratio = self._variance / positive_or(current, self._variance)
            if part.scales:
                amplitudes[part.scales[-1].raw_outputscale] = part.scales[-1].outputscale * ratio
            elif isinstance(part.kernel, kernels.LinearKernel):
                amplitudes[part.kernel.raw_variance] = part.kernel.variance * ratio
        for parameter, value in amplitudes.items():
            self._set(parameter, value)

    def _least_squares(self) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Steps for the mean's coefficients, their least-squares values, and the targets after and before those."""
        targets = self._targets
        saved = [parameter.data.clone() for parameter in self._coefficients]
        for parameter in self._coefficients:
            parameter.data.zero_()
        offset, columns = self._prior().mean.clone(), []  # A stock mean is a view of its parameter.
        step = positive_or(offset.abs().max(), 1.0)
        for flat in (parameter.data.view(-1) for parameter in self._coefficients):
            for index in range(len(flat)):
                flat[index] = step
                columns.append((self._prior().mean - offset) / step)
                flat[index] = 0
        for parameter, values in zip(self._coefficients, saved, strict=True):
            parameter.data.copy_(values)

        centred = targets - offset
        present = ~centred.isnan()
        design = torch.stack(columns, -1)[present] if columns else centred.new_zeros(int(present.sum()), 0)
        sizes = design.norm(dim=0)
        # A column that is only rounding error, as a constant's is under differences, says nothing.
        sizes = torch.where(sizes > 1e-9 * (gain(self._parts[0].left.rows) if self._parts else 0), sizes, torch.inf)
        left, singular, right = torch.linalg.svd(design / sizes, full_matrices=False)
        kept = singular > 1e-10
        basis, weights = right[kept].mT / singular[kept] / sizes.unsqueeze(-1), left[:, kept].mT @ centred[present]
        remainder = centred[present] - left[:, kept] @ weights
        trend = without_gaps(precise(self._prior().lazy_covariance_matrix), centred.flatten(-targets.dim()))[1]
        if trend is not None and trend.dim() == 2 and len(trend) == len(remainder):
            directions = torch.linalg.qr(trend).Q
            remainder = remainder - directions @ (directions.mT @ remainder)
        step = (_variance(remainder, centred[present]) * len(remainder)).sqrt()
        return basis * step, basis @ weights, centred.masked_scatter(present, remainder), centred


def _variance(residuals: Tensor, targets: Tensor) -> Tensor:
    """Along the first dimension."""
    return variance_or_size(residuals.square().nanmean(0), targets.square().nanmean(0))


def _noise_variances(likelihood: nn.Module, residuals: Tensor, targets: Tensor) -> Iterator[tuple[Any, Tensor]]:
    """Each learned noise, with the variance of the targets that it applies to."""
    if isinstance(likelihood, DataSetsLikelihood):
        for part, *values in zip(likelihood.likelihoods, *map(likelihood.split, (residuals, targets)), strict=True):
            yield from _noise_variances(part, *values)
        return
    for name, parameter in likelihood.named_parameters():
        if name.endswith("raw_task_noises"):
            yield parameter, _variance(residuals.flatten(0, -2), targets.flatten(0, -2))
        elif name.endswith("raw_noise") and "noise_model" not in name:
            yield parameter, _variance(residuals.flatten(), targets.flatten())


def _mean_variance(part: Component) -> Tensor:
    covariance = part.covariance()
    sample = slice(0, None, max(1, covariance.shape[-1] // _SAMPLED_ROWS))
    return covariance[..., sample, sample].diagonal().mean()


def _spatial_kernels(kernel: kernels.Kernel, ranges: Tensor) -> Iterator[tuple[kernels.Kernel, Tensor]]:
    if isinstance(kernel, _SPATIAL + _PERIODIC):
        yield kernel, ranges
    elif isinstance(kernel, kernels.ScaleKernel):
        yield from _spatial_kernels(kernel.base_kernel, ranges)
    elif isinstance(kernel, kernels.ProductKernel | kernels.AdditiveKernel | kernels.InducingPointKernel):
        for child in getattr(kernel, "kernels", None) or [kernel.base_kernel]:
            yield from _spatial_kernels(child, ranges if child.active_dims is None else ranges[child.active_dims])
