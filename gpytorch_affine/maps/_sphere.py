"""Latitude and longitude as places on a sphere."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._support.arrays import refuse_entries

RADIUS = 6371.0  # The Earth's, in km.
SQUARE_DEGREE = math.radians(RADIUS) ** 2  # In km², at the equator.
HIGHEST_LATITUDE = 90.001  # Files round the poles outwards.


class Sphere(NamedTuple):
    """Which of a point's D coordinates are its latitude and longitude, in degrees.

    Kernels see D + 1 coordinates: x, y and z in km where the first of those two was, and the others as they are.
    """

    latitude: int
    longitude: int

    @property
    def space(self) -> slice:
        """Where x, y and z are among a kernel's coordinates."""
        return slice(min(self), min(self) + 3)

    def names(self, dimension: int) -> tuple[str, ...]:
        return tuple(
            {self.latitude: "lat", self.longitude: "lon"}.get(axis, f"dim_{axis}") for axis in range(dimension)
        )

    def cartesian(self, points: Tensor) -> Tensor:
        """Points (..., D) as (..., D + 1), with (x, y, z) = R (cos φ cos λ, cos φ sin λ, sin φ)."""
        advice = f"Expected degrees north as coordinate {self.latitude}, and east as {self.longitude}: check the order"
        refuse_entries(points[..., self.latitude].abs() > HIGHEST_LATITUDE, "The latitude", "beyond a pole", advice)
        columns = points.double().unbind(-1)
        latitude, longitude = columns[self.latitude].deg2rad(), (columns[self.longitude] % 360).deg2rad()
        ring = RADIUS * latitude.cos()
        space = ring * longitude.cos(), ring * longitude.sin(), RADIUS * latitude.sin()
        return torch.stack(self.with_space(space, columns), -1)

    def sources(self, dimension: int) -> list[int]:
        """For each of a kernel's coordinates, the point's that it goes with: longitude for x and y, latitude for z."""
        return self.with_space((self.longitude, self.longitude, self.latitude), range(dimension))

    def by_axis(self, values: Tensor) -> Tensor:
        """Values (..., D + 1) of a kernel's coordinates as (..., D): those of z for latitude, and x for longitude."""
        sources = self.sources(values.shape[-1] - 1)
        return values[..., [sources.index(axis) for axis in range(len(sources) - 1)]]

    def widths(self, widths: Tensor) -> Tensor:
        """A patch's widths (..., D + 1) along a kernel's coordinates as (..., D): a square's with the same diagonal."""
        result = self.by_axis(widths)
        result[..., list(self)] = widths[..., self.space].norm(dim=-1, keepdim=True) / 2**0.5
        return result

    def extent(self, points: Tensor) -> Tensor:
        """The (D,) ranges of points (N, D). Latitude and longitude get the side in km of a square of equal area."""
        ranges, latitudes = points.amax(0) - points.amin(0), points[:, self.latitude].deg2rad()
        longitudes = (points[:, self.longitude] % 360).unique().deg2rad()
        width = 2 * torch.pi - longitudes.diff(append=longitudes[:1] + 2 * torch.pi).max()  # Less the widest gap.
        area = width * (latitudes.max().sin() - latitudes.min().sin())
        length = (width * latitudes.cos().max()).maximum(latitudes.max() - latitudes.min())
        ranges[list(self)] = RADIUS * torch.where(area > 1e-6 * length**2, area.sqrt(), length.clamp_min(0))
        return ranges

    def with_space(self, space: Sequence[Any], coordinates: Sequence[Any]) -> list[Any]:
        """Something of each of D coordinates, with those of latitude and longitude replaced by three of x, y and z."""
        others = [each for axis, each in enumerate(coordinates) if axis not in self]
        return [*others[: min(self)], *space, *others[min(self) :]]


class Places(Tensor):
    """Points (N, D) that say which coordinates are latitude and longitude. So does a selection of their rows."""

    meaning: tuple[Any, ...]  # The names and keys of the coordinates, and the sphere.
    __torch_function__ = torch.nn.Parameter.__torch_function__  # As there, results are plain tensors.

    @staticmethod
    def of(points: Tensor, *meaning: Any) -> Tensor:
        places = points.as_subclass(Places)
        places.meaning = meaning
        return places

    def __getitem__(self, index: Any) -> Tensor:
        picked = super().__getitem__(index)
        return picked if isinstance(index, tuple) or picked.dim() != 2 else Places.of(picked, *self.meaning)

    def __deepcopy__(self, memo: dict) -> Tensor:
        return Places.of(self.clone(), *self.meaning)


def nearest_turn(longitudes: Any, centre: Any) -> Any:
    """The same longitudes, moved by whole turns to within 180° of ``centre``. Those that are there stay as they are."""
    return longitudes - 360 * ((longitudes - centre) / 360).round()
