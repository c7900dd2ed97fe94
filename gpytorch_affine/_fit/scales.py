"""Values to try for lengthscales and periods: every scale from the rows' spacing to their domain."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from gpytorch import kernels
from scipy.spatial import KDTree
from torch import Tensor, nn

from .._models.defaults import positive_or
from .._support.arrays import as_numpy
from .coordinates import Limits
from .inputs import Inputs
from .parameters import Parameters
from .periods import strongest_frequencies
from .residuals import Residuals

LENGTH_RATIO = 3.3  # Between one lengthscale that is tried and the next.
_MOST_LENGTHS = 12
_QUERIED_POINTS = 256
_PERIODIC = (kernels.PeriodicKernel, kernels.CosineKernel)


class Spread(NamedTuple):
    """How some points are spread: (D,) tensors for each axis, or (1,) for all axes alike.

    Attributes:
        axis_spacing: The usual distance to a neighbour when only this axis's coordinate counts.
        spacing: The usual distance to a nearest neighbour.
        core: The range without outliers: from the 10% to the 90% quantile, divided by 0.8.
        whole: The full range.
    """

    axis_spacing: Tensor
    spacing: Tensor
    core: Tensor
    whole: Tensor

    @staticmethod
    def of(inputs: Inputs, each_axis: bool) -> Spread:
        whole = inputs.corners[1] - inputs.corners[0]
        whole = positive_or(whole, positive_or(whole.max(), 1.0))
        points = as_numpy(inputs.centres.flatten(0, -2))
        core = whole.new_tensor(np.diff(np.quantile(points, [0.1, 0.9], axis=0), axis=0)[0] / 0.8)
        core = torch.where(core > 1e-12 * whole, core, whole)
        whole, core = (whole, core) if each_axis else (whole.amax(0, True), core.amax(0, True))
        axes = [slice(axis, axis + 1) for axis in range(len(core))]
        if sphere := inputs.shared_lengthscale:  # No direction in space is special.
            axes[sphere.space] = [sphere.space] * 3
            whole, core = (torch.stack([each[axis].max() for axis in axes]) for each in (whole, core))
        points = (points - points[0]) / as_numpy(core)
        spacing = core * _neighbour_distance(points)
        by_axis = [_neighbour_distance(points[:, axis]) for axis in axes] if len(core) > 1 else None
        return Spread(spacing if by_axis is None else core * core.new_tensor(by_axis), spacing, core, whole)


def _neighbour_distance(points: np.ndarray) -> float:
    """The lower quartile of the distances between neighbours, at most 0.2, for (N, D) points of range 1."""
    points = points.round(12)
    points = np.unique(points, axis=0) if points.shape[1] > 1 else np.unique(points)[:, None]
    if len(points) < 3:
        return 0.1
    queried = points[:: math.ceil(len(points) / _QUERIED_POINTS)]
    # The second nearest, since random points often have one neighbour far closer than their spacing.
    distances = KDTree(points, balanced_tree=False).query(queried, 3)[0][:, 2]
    return min(0.2, float(np.quantile(distances, 0.25)))


class Scale(NamedTuple):
    """A parameter whose entries are distances, or with ``inverse`` the frequencies 1 / (2π distance)."""

    parameter: nn.Parameter
    spread: Spread
    limits: Limits | None
    inverse: bool = False

    @property
    def entries(self) -> list[tuple[Any, ...]]:
        """The indices of the values that may differ within one element of a batch."""
        axes = range(self.parameter.shape[-1])
        if self.inverse:
            return [(..., term, 0, axis) for term in range(self.parameter.shape[-3]) for axis in axes]
        return [(..., axis) for axis in axes]

    def converted(self, values: Tensor) -> Tensor:
        """The parameter's values for these distances, or the reverse: the conversion is its own inverse."""
        return 1 / (2 * math.pi * values) if self.inverse else self.clamped(values)

    def clamped(self, values: Tensor) -> Tensor:
        return values if self.limits is None else values.clamp(*self.limits)


def length_count(lowest: Tensor, highest: Tensor) -> int:
    """How many lengths, about ``LENGTH_RATIO`` apart, span this range."""
    return min(_MOST_LENGTHS, 1 + max(2, round(math.log(float((highest / lowest).max()), LENGTH_RATIO))))


def log_spaced(lowest: Tensor, highest: Tensor, count: int) -> list[Tensor]:
    """A geometric sequence from ``lowest`` to ``highest``, elementwise."""
    return [lowest * (highest / lowest) ** (index / (count - 1)) for index in range(count)]


class Scales:
    """The learned lengthscales, each with its kernel's inputs, and the likely values of learned periods."""

    def __init__(self, inputs: dict[Any, Inputs], parameters: Parameters) -> None:
        self._inputs, self._parameters = inputs, parameters
        self._found: dict[tuple[float, ...], list[Scale]] = {}
        # GPyTorch's default period means nothing, and on an even lattice it may be an alias of the true one.
        self.unset = {each.raw_period_length for each in inputs if isinstance(each, _PERIODIC) and self._is_unset(each)}

    @property
    def lengths(self) -> list[Scale]:
        """For the kernels' present Matérn orders, on which a ``Collocation``'s limits depend."""
        orders = tuple(getattr(each, "nu", math.inf) for each, inputs in self._inputs.items() if inputs.collocation)
        if orders not in self._found:
            found = {scale.parameter: scale for kernel in self._inputs for scale in self._scale_of(kernel)}
            self._found[orders] = list(found.values())
        return self._found[orders]

    def move_within_limits(self) -> None:
        """Clamp the lengthscales, if a ``Collocation`` limits them. Otherwise a start may lie outside."""
        for scale in self.lengths if any(inputs.collocation for inputs in self._inputs.values()) else ():
            self._parameters[scale.parameter] = scale.clamped(self._parameters[scale.parameter])

    def _scale_of(self, kernel: Any) -> Iterator[Scale]:
        inputs, inverse = self._inputs[kernel], isinstance(kernel, kernels.SpectralMixtureKernel)
        parameter: Any
        if isinstance(kernel, _PERIODIC):  # Its lengthscale has no unit. Periods in several dimensions are like one.
            parameter = kernel.raw_period_length if inputs.centres.shape[-1] > 1 and self._is_unset(kernel) else None
        else:
            parameter = kernel.raw_mixture_scales if inverse else getattr(kernel, "raw_lengthscale", None)
        sphere = inputs.shared_lengthscale
        if parameter in self._parameters and (sphere or parameter.shape[-1:] in ((1,), inputs.centres.shape[-1:])):
            spread = Spread.of(inputs, each_axis=parameter.shape[-1] > 1)
            spread = Spread(*map(sphere.by_axis, spread)) if sphere else spread
            lower = torch.minimum(1e-6 * spread.core, 1e-2 * spread.axis_spacing)
            # Below their spacing, a lengthscale would fit the nodes and not the integrals.
            if inputs.nodes is not None:
                nodes = sphere.by_axis(inputs.nodes) if sphere else inputs.nodes
                lower = lower.maximum(nodes if len(lower) > 1 else nodes.max())
            upper = 1e4 * spread.whole
            if inputs.collocation is not None:
                lower, upper = inputs.collocation.limits(lower, spread.whole, getattr(kernel, "nu", math.inf))
            yield Scale(parameter, spread, None if inverse else Limits(lower, upper), inverse)

    def _is_unset(self, kernel: Any) -> bool:
        """Whether the period is learned and still GPyTorch's default. One that the user has set is the only start."""
        return kernel.raw_period_length in self._parameters and not kernel.raw_period_length.any()

    def periods(self, residuals: Residuals) -> dict[nn.Parameter, list[Tensor]]:
        """For each parameter that says where cycles are, the values to try, with the likeliest first."""
        periodic = [
            kernel
            for kernel, inputs in self._inputs.items()
            if isinstance(kernel, _PERIODIC) and inputs.centres.shape[-1] == 1 and self._is_unset(kernel)
        ]
        found = {}
        for place, kernel in enumerate(periodic):
            peaks = list((1 / self._frequencies(kernel, residuals, len(periodic) + 2)).roll(-place, 0))
            if isinstance(kernel, kernels.CosineKernel):  # It repeats after twice its `period_length`.
                found[kernel.raw_period_length] = [peak / 2 for peak in peaks]
            else:  # The strongest wave may be a harmonic.
                found[kernel.raw_period_length] = [*peaks, 2 * peaks[0], 3 * peaks[0]]
        for kernel, inputs in self._inputs.items():
            if isinstance(kernel, kernels.SpectralMixtureKernel) and kernel.raw_mixture_means in self._parameters:
                means = self._frequencies(kernel, residuals, kernel.num_mixtures).unsqueeze(-2)
                slow = 0.1 / Spread.of(inputs, each_axis=True).core.view(1, 1, -1)  # A term for what does not repeat.
                found[kernel.raw_mixture_means] = [means, torch.cat([means[:-1], slow])]
        return found

    def _frequencies(self, kernel: Any, residuals: Residuals, count: int) -> Tensor:
        """The ``count`` strongest frequencies of the residuals along each of the kernel's axes, (count, D)."""
        inputs = self._inputs[kernel]
        centres, spread = inputs.centres, Spread.of(inputs, each_axis=True)
        rows, values = centres.shape[-2], (residuals.values / residuals.variances.sqrt()).nan_to_num()
        if values.shape[-1] % rows:  # These are not the rows' own places.
            return torch.stack(log_spaced(1 / spread.core, 0.25 / spread.axis_spacing, count + 1)[1:])
        values = values.reshape(-1, rows, values.shape[-1] // rows)[: 1 if centres.dim() > 2 else None]
        axes = zip(centres.flatten(0, -2)[:rows].mT, spread.axis_spacing.tolist(), spread.core.tolist(), strict=True)
        columns = values.movedim(1, 0).flatten(1)
        at_points = inputs.nodes is None
        found = [strongest_frequencies(places, columns, step, core, count, at_points) for places, step, core in axes]
        return torch.stack(found, -1)
