"""A quadrature rule for the hyperparameters' posterior about one of its peaks.

Along each principal axis of the curvature, the posterior is taken to be a Gaussian with its own width on each side, as
in INLA (Rue, Martino and Chopin, 2009). The widths are measured, since a variance that the data only bound has a cliff
on one side and a long slope on the other.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from .._models.ensemble import set_values, values_in
from .coordinates import Coordinates
from .modes import Hyperposterior, Mode

_RADIUS = 2.0  # In standard deviations.
_WIDEST = 3.0  # No standard deviation is larger, in `Coordinates`. It stands for the priors that are flat.
_TRIALS = 4


class SigmaPoints(NamedTuple):
    """A peak, and a point on each side of it along each of d axes.

    Attributes:
        centre: The peak's values, (P,).
        points: (d, 2, P).
        reaches: How many standard deviations out each point lies, (d, 2).
        sides: The probability of each side, (d, 2).
        log_mass: The log of the posterior's integral around this peak.
        shortfall: How many nats higher the true peak is, by the slope and the curvature at the centre.
        measured: How many of the axes, from the first, have measured widths. Only those are averaged along.
    """

    centre: Tensor
    points: Tensor
    reaches: Tensor
    sides: Tensor
    log_mass: float
    shortfall: float = 0.0
    measured: int = 0

    @staticmethod
    def at(centre: Tensor, log_mass: float) -> SigmaPoints:
        """The peak alone."""
        points = centre.new_empty(0, 2, len(centre))
        return SigmaPoints(centre, points, points[..., 0], points[..., 0], log_mass)

    @property
    def weights(self) -> Tensor:
        """The (2d,) weights that give each side its second moment. The centre has the rest, which may be negative."""
        return (self.sides / self.reaches.square()).flatten()

    def draws(self, normal: Tensor, uniform: Tensor, scale: Callable[[Tensor], Tensor]) -> Tensor:
        """(n, P) values on the ``scale`` on which the axes are straight, from (n, d) normal and uniform numbers."""
        centre, points = scale(self.centre), scale(self.points)
        is_first = uniform < self.sides[:, 0]
        steps = normal.abs().unsqueeze(-1) * torch.stack([is_first, ~is_first], -1) / self.reaches
        return centre + steps.flatten(1) @ (points - centre).nan_to_num().flatten(0, 1)


def sigma_points(posterior: Hyperposterior, mode: Mode, measures_all: bool) -> SigmaPoints:
    """The rule about this mode. A width that is not measured is the one that the curvature gives.

    Those of a map's parameters are always measured, since their error may be most of a prediction's.
    """
    model, objective = posterior.model, posterior.objective
    set_values(model, mode.values)
    coordinates = Coordinates(posterior.groups())
    lowest, slope, curvature = posterior.curvature(coordinates)
    values, axes = np.linalg.eigh(curvature)
    values = np.maximum(values, _WIDEST**-2)
    shortfall, root, measured = float((slope @ axes) ** 2 @ (0.5 / values)), axes * values**-0.5, len(values)
    if not measures_all:
        moves_map = ~coordinates.only_of({each for each in coordinates.parameters if each not in posterior.of_map})
        if measured := int(moves_map.sum()):  # Turn the root so that its other columns leave the map alone.
            root = root @ np.linalg.svd(root[moves_map])[2].T
    lengths_of_axes = np.linalg.norm(root, axis=0)
    axes = root / lengths_of_axes

    def drop_at(point: np.ndarray) -> float:
        coordinates.write(point)
        return objective.without_gradients() * objective.count - lowest

    points, lengths, reaches = [], [], []
    for number, (width, axis) in enumerate(zip(lengths_of_axes, axes.T, strict=True)):
        for direction in (axis, -axis):

            def along(length: float, direction: np.ndarray = direction) -> np.ndarray:
                return np.clip(coordinates.start + length * direction, coordinates.lower, coordinates.upper)

            length, reach = _RADIUS * width, _RADIUS
            if number < measured:
                length, reach = _measure(lambda length: drop_at(along(length)), length)
            coordinates.write(along(length))
            points.append(values_in(model))
            lengths.append(length)
            reaches.append(reach)
    radii = mode.values.new_tensor(reaches).view(-1, 2)
    widths = mode.values.new_tensor(lengths).view(-1, 2) / radii
    log_mass = mode.height + float((math.sqrt(2 * math.pi) * widths.mean(-1)).log().sum()) + np.linalg.slogdet(axes)[1]
    sides = widths / widths.sum(-1, keepdim=True)
    return SigmaPoints(
        mode.values, torch.stack(points).unflatten(0, (-1, 2)), radii, sides, log_mass, shortfall, measured
    )


def _measure(drop_at: Callable[[float], float], length: float) -> tuple[float, float]:
    """A distance at which the log density has dropped by about r² / 2 for r = 2, and the r that it is there."""
    near, far = 0.0, math.inf
    for _ in range(_TRIALS):
        reach = math.sqrt(2 * max(drop_at(length), 1e-2))
        if 0.75 * _RADIUS < reach < 1.3 * _RADIUS or (reach < _RADIUS and length >= _RADIUS * _WIDEST):
            return length, max(reach, 0.75 * _RADIUS)
        near, far = (length, far) if reach < _RADIUS else (near, length)
        guess = min(length * np.clip(_RADIUS / reach, 0.4 if reach < 10 else 0.2, 3), _RADIUS * _WIDEST)
        length = guess if near < guess < far else math.sqrt(near * far)
    return near or length, _RADIUS
