"""Starts and coordinates for the linear map of each ``AnisotropicKernel``."""

from __future__ import annotations

import math
from itertools import product
from typing import Any, NamedTuple

import torch
from gpytorch.kernels import Kernel
from torch import Tensor, nn

from .._kernels.anisotropic import AnisotropicKernel, raw_stretch_of
from .._kernels.stock import COMBINERS, OF_DISTANCE
from .coordinates import Group
from .inputs import Inputs
from .parameters import Parameters
from .scales import Spread

_ANGLES, _COARSE_RATIO = 8, 4.0
_TILTS = (-0.15, -0.06, 0.06, 0.15)  # In radians. A peak of the likelihood is about 1 / ratio wide.
# How far a search may move a logarithm of a scale, and how large the asinh of a shear may be.
_LOG_RANGE, _SHEAR_RANGE = 12.0, 7.0


class Shape(NamedTuple):
    """On axes of equal range, the lengthscale along a unit vector is ``ratio`` times that across it."""

    direction: Tensor
    ratio: float

    def sharper(self) -> list[Shape]:
        """Shapes of the square of this ratio, in directions close by."""
        across = torch.linalg.svd(self.direction.unsqueeze(0)).Vh[1:]
        tilted = (math.cos(tilt) * self.direction + math.sin(tilt) * each for each in across for tilt in _TILTS)
        return [Shape(direction, self.ratio**2) for direction in tilted]


class Stretch:
    """One learned ``raw_stretch``, with the kernels that share it and their inputs.

    Attributes:
        neutral: Its value that gives every axis the same range, which does not depend on the axes' units.
    """

    def __init__(self, kernels: list[AnisotropicKernel], inputs: Inputs) -> None:
        self.parameter, self._size = kernels[0].raw_stretch, inputs.centres.shape[-1]
        ranges = Spread.of(inputs, each_axis=True).core
        self._to_unit_ranges = torch.diag(ranges.log().mean().exp() / ranges)
        self.neutral = self._raw(self._to_unit_ranges)
        # The entries that change the covariance. Only the ratios of the scales do, so the first is left out.
        live = torch.ones(self._size, self._size, dtype=torch.bool, device=ranges.device)
        live = live.triu() if _ignore_rotation(kernels) else live
        live[0, 0] = False
        self._live = self._padded(live)

    def _padded(self, corner: Tensor) -> Tensor:
        return nn.functional.pad(corner, (0, 3 - self._size) * 2).expand(self.parameter.shape)

    def _raw(self, matrix: Tensor) -> Tensor:
        return self._padded(raw_stretch_of(matrix))

    def coarse_shapes(self) -> list[Shape]:
        """A few directions all round, each with a longer lengthscale, and in 3-D also with a shorter one."""
        if self._size == 2:
            turns = [math.pi * index / _ANGLES for index in range(_ANGLES)]
            return [Shape(self.neutral.new_tensor([math.cos(turn), math.sin(turn)]), _COARSE_RATIO) for turn in turns]
        steps = [self.neutral.new_tensor(each) for each in product((-1, 0, 1), repeat=3) if each > (0, 0, 0)]
        return [Shape(step / step.norm(), ratio) for step in steps for ratio in (_COARSE_RATIO, 1 / _COARSE_RATIO)]

    def value_of(self, shape: Shape) -> Tensor:
        """The raw value that gives this shape."""
        direction, ratio = shape
        matrix = torch.eye(self._size).to(direction) + (1 / ratio - 1) * direction.outer(direction)
        return self._raw(matrix @ self._to_unit_ranges)

    def position(self) -> Tensor:
        """About the logarithms of the ratios of lengthscales, along the axes and along their diagonals."""
        return 2 * (self.parameter.data - self.neutral).triu()[self._live]

    def group(self) -> Group:
        """Coordinates for the entries that change the covariance."""
        origin = self.parameter.data.clone()
        start, is_shear = origin[self._live], torch.ones_like(self._live).triu(1)[self._live]
        lower = torch.where(is_shear, start.clamp_max(-_SHEAR_RANGE), start - _LOG_RANGE)
        upper = torch.where(is_shear, start.clamp_min(_SHEAR_RANGE), start + _LOG_RANGE)
        return Group([self.parameter], lambda values: origin.masked_scatter(self._live, values), start, lower, upper)


def find_stretches(inputs: dict[Any, Inputs], parameters: Parameters) -> dict[nn.Parameter, Stretch]:
    """The learned maps of the kernels that the prior evaluates."""
    users: dict[nn.Parameter, list[AnisotropicKernel]] = {}
    for kernel in inputs:
        if isinstance(kernel, AnisotropicKernel) and kernel.raw_stretch in parameters:
            users.setdefault(kernel.raw_stretch, []).append(kernel)
    return {parameter: Stretch(kernels, inputs[kernels[0]]) for parameter, kernels in users.items()}


def _ignore_rotation(kernels: list[AnisotropicKernel]) -> bool:
    """Whether a rotation adds nothing: the bases depend on one distance, which a shear and scales can make any."""
    parts = [part for kernel in kernels for part in kernel.base_kernel.modules() if isinstance(part, Kernel)]
    leaves = [part for part in parts if type(part) not in COMBINERS]
    are_round = all(part.ard_num_dims is None and part.active_dims is None for part in leaves)
    return all(type(part) in OF_DISTANCE for part in leaves) and (are_round or len(leaves) == 1)
