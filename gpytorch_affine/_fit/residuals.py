"""The targets less a least-squares mean, and their variance for each output."""

from __future__ import annotations

import torch
from gpytorch.kernels import IndexKernel
from gpytorch.means import ConstantMean, LinearMean
from torch import Tensor, nn

from .._matrices.base import multiply
from .._models.defaults import gain, positive_or, variance_or_size
from .._priors.mixing import Mixing
from .._priors.transform import Pointwise
from .collocation import derivative_gains
from .coordinates import Group, linear_group
from .inputs import Inputs
from .parameters import Parameters
from .problem import Problem

_MOST_COEFFICIENTS = 1024
_NEARLY_EXACT = 1e-3  # The scale of the noise in conditions such as f = 0, which have no scatter to give it one.


class Residuals:
    """Ordinary least squares for the coefficients that the prior mean is linear in.

    Attributes:
        coefficients: Those parameters.
        values: The targets less the fitted mean and trend, (..., V), with outputs interleaved. NaN is a gap.
        outputs: Whether each value is of each output, (P, V), as ones and zeros.
        variances: The variance of each value's output, (..., V), in the value's own unit if some are derivatives.
    """

    def __init__(self, problem: Problem, parameters: Parameters, inputs: dict[nn.Module, Inputs]) -> None:
        self._problem, self._parameters, prior = problem, parameters, problem.prior()
        self._event_dims, self.outputs = len(prior.event_shape), _outputs(problem, prior.event_shape, inputs)
        free = [each for each in _linear_parameters(problem.model) if parameters.constraints.get(each, True) is None]
        self.coefficients = list(dict.fromkeys(free)) if sum(map(torch.numel, free)) <= _MOST_COEFFICIENTS else []
        self._gains = derivative_gains(problem, self.outputs.shape[-1])
        self.solve()

    def variance_of(self, masks: Tensor) -> Tensor:
        """The residuals' mean square in each of T sets of values, (..., T), for (T, V) masks of ones and zeros."""
        if self._gains is None:
            return variance_or_size(*self._mean_squares(masks, self.values, self._before_regression))
        own, usual = self._mean_squares(masks, self.values, self.variances.sqrt())
        return torch.where(own > 1e-18 * usual, own, _NEARLY_EXACT**2 * usual)

    def _mean_squares(self, masks: Tensor, *values: Tensor) -> list[Tensor]:
        present = self.values.isfinite()
        counts = (present.double() @ masks.mT).clamp_min(1)
        return [each.where(present, 0.0).nan_to_num().square() @ masks.mT / counts for each in values]

    def _variances(self) -> Tensor:
        gains = 1.0 if self._gains is None else self._gains
        squares = self._mean_squares(self.outputs, self.values / gains, self._before_regression / gains)
        return variance_or_size(*squares) @ self.outputs * gains**2

    def solve(self) -> None:
        """Estimate the coefficients at the present values of the other parameters. The model is not changed."""
        offset, design = self._design()
        self.values = self._before_regression = self._problem.targets.flatten(-self._event_dims) - offset
        present = self.values.isfinite()
        design = design.expand(*present.shape, -1)[present]
        # A column that is only rounding error, as a constant's is under differences, says nothing.
        parts = self._problem.parts
        design = design * (design.norm(dim=0) > 1e-9 * (gain(parts[0].left.rows) if parts else 0))
        self._estimates = self._regress_out(design, present)
        if getattr(self._problem.model, "trend", None) is not None and present.dim() == 1:
            trend = self._problem.prior().lazy_covariance_matrix.trend
            if trend is not None and trend.dim() == 2:
                self._regress_out(trend[present], present)
        self.variances = self._variances()
        self._design_matrix, self._present = design, present

    def set_coefficients(self) -> None:
        """Write the estimates into the model."""
        pieces = self._estimates.split([each.numel() for each in self.coefficients])
        for parameter, values in zip(self.coefficients, pieces, strict=False):
            parameter.data.copy_(values.view(parameter.shape))

    def group(self) -> Group:
        """Coordinates in which a unit step moves the prior mean by about a standard deviation."""
        basis, left = _whitening(self._design_matrix / self.variances[self._present].sqrt().unsqueeze(-1))
        return linear_group(self.coefficients, basis * len(left) ** 0.5)

    def _regress_out(self, design: Tensor, present: Tensor) -> Tensor:
        """Subtract X β from the present values and return β, for a design X of shape (present values, p)."""
        start, coefficients = self.values, design.new_zeros(design.shape[-1])
        # The second pass weighs each output by its own variance, and refines what a large offset has rounded.
        for _ in range(2):
            deviations = self._variances().sqrt()[present]
            basis, left = _whitening(design / deviations.unsqueeze(-1))
            coefficients += basis @ (left.mT @ (self.values[present] / deviations))
            self.values = start.masked_scatter(present, start[present] - design @ coefficients)
        return coefficients

    def _design(self) -> tuple[Tensor, Tensor]:
        """m₀, (..., V), and X, (..., V, p), such that the prior mean is m₀ + X β for the coefficients β."""

        def mean() -> Tensor:
            return self._problem.prior().mean.flatten(-self._event_dims).clone()  # It may be a view of a parameter.

        with self._parameters.restored():
            for parameter in self.coefficients:
                parameter.data.zero_()
            offset, columns = mean(), []
            step = positive_or(offset.nan_to_num().abs().max(), 1.0)
            for flat in (parameter.data.view(-1) for parameter in self.coefficients):
                for index in range(len(flat)):
                    flat[index] = step
                    columns.append((mean() - offset) / step)
                    flat[index] = 0
        return offset, torch.stack(columns, -1) if columns else offset.new_zeros(*offset.shape, 0)


def _whitening(design: Tensor) -> tuple[Tensor, Tensor]:
    """T, (p, r), and U = X T, (n, r), with orthonormal columns, for a design X, (n, p), of numerical rank r."""
    sizes = positive_or(design.norm(dim=0), torch.inf)
    left, singular, right = torch.linalg.svd(design / sizes, full_matrices=False)
    kept = singular > 1e-10
    return right[kept].mT / singular[kept] / sizes.unsqueeze(-1), left[:, kept]


def _linear_parameters(model: nn.Module) -> list[nn.Parameter]:
    means = [each for part in model.modules() if type(part) in (ConstantMean, LinearMean) for each in part.parameters()]
    transforms = [part for part in model.modules() if isinstance(part, Mixing | Pointwise)]
    return means + [part.shift for part in transforms if isinstance(part.shift, nn.Parameter)]


def _outputs(problem: Problem, event_shape: torch.Size, inputs: dict[nn.Module, Inputs]) -> Tensor:
    """A (P, V) mask of each output's values, from the event shape, the rows' outputs or an ``IndexKernel``'s tasks."""
    like = problem.targets
    if len(event_shape) == 2:
        return torch.eye(event_shape[1], dtype=like.dtype, device=like.device).repeat(1, event_shape[0])
    for rows, weights, outer in (part.left for part in problem.parts):
        if weights is not None and outer is not None:  # The rows name their outputs.
            units = torch.eye(weights.shape[-2], dtype=like.dtype, device=like.device)
            return units[multiply(outer, units.repeat(len(rows), 1)).abs().argmax(-1)].mT
    for kernel, (tasks, *_) in inputs.items():
        if isinstance(kernel, IndexKernel) and tasks.shape == (*event_shape, 1):
            return (tasks.mT.round() == torch.arange(kernel.raw_var.shape[-1], device=like.device)[:, None]).to(like)
    return like.new_ones(1, *event_shape)
