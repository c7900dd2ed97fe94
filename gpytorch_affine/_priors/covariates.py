"""Covariates that are known as data, in the cells of a raster or at some points, as the basis of a trend."""

from __future__ import annotations

import itertools
import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache

import torch
from scipy.spatial import KDTree
from torch import Tensor

from .._matrices.gaps import multiply_with_gaps
from .._support.arrays import as_numpy, listing
from .._support.autograd import outside_inference_mode
from ..maps._functionals import Boxes, FunctionalPart, Support, points_of
from ..maps._grid import Grid
from ..maps._overlay import Regions, Shapes
from ..maps._sphere import nearest_turn

_SLACK = 1e-6  # A point this far outside a raster, as a share of a cell, is on its edge.
_UNKNOWN_SLIVER = 1e-2  # An outline seldom agrees with a raster's mask, so this share of a region may lack a value.


@dataclass(frozen=True, eq=False)
class Raster:
    """k functions that are constant in each cell of a lattice, and NaN outside it.

    Attributes:
        columns: Which of the points' coordinates each axis is. The functions do not depend on the others.
        faces: The ascending bounds of the cells along each axis.
        values: (*cells, k).
        longitude: Which of the points' coordinates repeats every 360, if any.
    """

    columns: tuple[int, ...]
    faces: tuple[Tensor, ...]
    values: Tensor
    longitude: int | None = None

    def at(self, support: Support) -> Tensor:
        """The (..., N, k) values at a grid's cells or at points."""
        if isinstance(support, Grid):
            coordinates = torch.meshgrid(*(axis.double() for axis in support.axes), indexing="ij")
        else:
            coordinates = support.detach().double().unbind(-1)
        cells, inside = [], torch.ones_like(coordinates[0], dtype=torch.bool)
        for column, faces in zip(self.columns, self.faces, strict=True):
            faces, along = faces.to(support.device), coordinates[column]
            along = nearest_turn(along, (faces[0] + faces[-1]) / 2) if column == self.longitude else along
            cells.append(_cell_of(along, faces))
            inside &= _is_within(along, faces)
        values = self.values.to(support.device)[tuple(cells)].where(inside.unsqueeze(-1), torch.nan)
        return values.flatten(0, -2) if isinstance(support, Grid) else values

    def over(self, boxes: Boxes) -> Tensor:
        """The exact (..., P, k) means over boxes, as differences of the functions' integrals up to each corner."""
        level, integrals = (each.to(boxes.lower.device) for each in self._integrals)
        stencils, inside = [], torch.ones_like(boxes.lower[..., 0], dtype=torch.bool)
        for column, faces in zip(self.columns, self.faces, strict=True):
            faces, lower, upper = faces.to(level.device), boxes.lower[..., column], boxes.upper[..., column]
            stencils.append(_mean_slope(lower, upper, faces))
            inside &= _is_within(lower, faces) & _is_within(upper, faces)
        total = level.new_zeros(())
        for corner in itertools.product(*stencils):
            indices, weights = zip(*corner, strict=True)
            total = total + math.prod(weights, start=level.new_ones(())).unsqueeze(-1) * integrals[indices]
        means, unknown_share = total.chunk(2, -1)
        return (level + means).where(inside.unsqueeze(-1) & (unknown_share < _SLACK), torch.nan)

    @cached_property
    @outside_inference_mode
    def _integrals(self) -> tuple[Tensor, Tensor]:
        """The mean value, and a summed-area table of the values less it, beside that of the gaps: (*faces, 2 k)."""
        level = self.values.reshape(-1, self.values.shape[-1]).nanmean(0)
        table = torch.cat([(self.values - level).nan_to_num(), self.values.isnan().double()], -1)
        for axis, faces in enumerate(self.faces):
            sums = (table.movedim(axis, -1) * faces.diff()).cumsum(-1)
            table = torch.nn.functional.pad(sums, (1, 0)).movedim(-1, axis)
        return level, table


def _cell_of(coordinates: Tensor, faces: Tensor) -> Tensor:
    return torch.bucketize(coordinates.detach().contiguous(), faces[1:-1], right=True)


def _is_within(coordinates: Tensor, faces: Tensor) -> Tensor:
    slack = _SLACK * (faces[-1] - faces[0]) / (len(faces) - 1)
    return (coordinates >= faces[0] - slack) & (coordinates <= faces[-1] + slack)


def _mean_slope(lower: Tensor, upper: Tensor, faces: Tensor) -> list[tuple[Tensor, Tensor]]:
    """Indices and weights for (F(upper) − F(lower)) / (upper − lower), where F is linear between the faces."""
    first, last = _cell_of(lower, faces), _cell_of(upper, faces)
    # Within one cell any interval has the same mean, so it is the whole cell's, which is never of zero width.
    lower, upper = lower.where(first < last, faces[first]), upper.where(first < last, faces[last + 1])
    stencil = []
    for end, cell, sign in ((lower, first, -1), (upper, last, 1)):
        share, weight = (end - faces[cell]) / (faces[cell + 1] - faces[cell]), sign / (upper - lower)
        stencil += [(cell, weight * (1 - share)), (cell + 1, weight * share)]
    return stencil


@dataclass(frozen=True, eq=False)
class Table:
    """k functions that have ``values`` (N, k) at ``points`` (N, C), and are NaN elsewhere. See ``Raster``."""

    columns: tuple[int, ...]
    points: Tensor
    values: Tensor

    def at(self, support: Support) -> Tensor:
        points = points_of(support).detach().double()[..., list(self.columns)]
        known, values = self.points.to(points.device), self.values.to(points.device)
        if points.shape == known.shape and torch.equal(points, known):
            return values
        rows = self.nearest(points)
        found = known[rows]
        is_same = (points - found).abs() <= 1e-14 * known.abs().amax(0)
        is_same |= (points == found.float()) | (points.float() == found)
        return values[rows].where(is_same.all(-1, keepdim=True), torch.nan)

    def over(self, boxes: Boxes) -> Tensor:
        """The means over boxes, which are known only for boxes with no extent along ``columns``."""
        is_flat = (boxes.lower == boxes.upper)[..., list(self.columns)].all(-1, keepdim=True)
        return self.at(boxes.lower).where(is_flat, torch.nan)

    def nearest(self, points: Tensor) -> Tensor:
        """The row of the table that is nearest to each of these (..., N, C) points."""
        return torch.as_tensor(self._tree.query(as_numpy(points))[1], device=points.device)

    @cached_property
    def _tree(self) -> KDTree:
        return KDTree(as_numpy(self.points))


@dataclass(frozen=True, eq=False)
class Covariates:
    """The basis (1, z₁, …, zₖ) of a trend, which is NaN where a covariate is not known.

    Attributes:
        names: "constant", and then the name of each covariate.
        sources: The covariates, in groups that are known at the same places.
    """

    names: tuple[Hashable, ...]
    sources: tuple[Raster | Table, ...]

    def __call__(self, support: Support) -> Tensor:
        """The (..., N, 1 + k) basis at a grid's cells or at points."""
        return _with_constant([source.at(support) for source in self.sources])

    def applied_by(self, part: FunctionalPart) -> Tensor:
        """The (..., R, 1 + k) basis of some rows."""
        if part.order:
            raise ValueError(
                "Got a derivative of a model whose trend is data, which has none; expected a trend that is a function "
                "of the coordinates. Pass such a function, or use `maps.difference`."
            )
        if part.boxes is None:
            return multiply_with_gaps(part.matrix, self(part.support))
        if isinstance(part.boxes, Regions) and not part.boxes.steps and self.faces(part.points):
            return multiply_with_gaps(part.over_boxes, _over_regions(self, part.boxes.shapes).to(part.points.device))
        if not part.boxes.is_plain:
            return part.applied_to(self)
        means = _with_constant([source.over(part.boxes) for source in self.sources])
        return multiply_with_gaps(part.over_boxes, means)

    def faces(self, points: Tensor) -> list[Tensor]:
        """Where the basis may jump along each axis, near some points. It is empty unless all sources are rasters."""
        found = [[points.new_zeros(0, dtype=torch.float64)] for _ in range(points.shape[-1])]
        for source in self.sources:
            if not isinstance(source, Raster):
                return []
            for column, faces in zip(source.columns, source.faces, strict=True):
                turns = (-360, 0, 360) if column == source.longitude else (0,)
                found[column] += [faces.to(points.device) + turn for turn in turns]
        return [torch.cat(each).unique() for each in found]

    def __deepcopy__(self, memo: dict) -> Covariates:
        return self  # Immutable.

    def __repr__(self) -> str:
        return f"Covariates({listing(self.names[1:])})"


@lru_cache(maxsize=4)  # Each step of a fit and each member of an ensemble asks again.
@outside_inference_mode
def _over_regions(covariates: Covariates, shapes: Shapes) -> Tensor:
    """The exact (P, 1 + k) means of rasters, from the area that each region has in each pixel."""
    overlay = shapes.cells
    faces, shares = overlay.on_lattice(covariates.faces(torch.from_numpy(overlay.pieces.centroids)))
    (x, y), pixels = ((each[1:] + each[:-1]) / 2 for each in faces), shares.pattern.columns
    values = covariates(torch.stack([x[pixels % len(x)], y[pixels // len(x)]], -1))
    terms = shares.values.unsqueeze(-1) * torch.cat([values.nan_to_num(), values.isfinite()], -1)
    of_cells = terms.new_zeros(shares.shape[0], terms.shape[1]).index_add(0, shares.pattern.rows, terms)
    sums, known = (shapes.mesh(1, terms.device).shares @ of_cells).chunk(2, -1)
    return (sums / known).where(known > 1 - _UNKNOWN_SLIVER, torch.nan)


def _with_constant(columns: Sequence[Tensor]) -> Tensor:
    return torch.nn.functional.pad(torch.cat(list(columns), -1), (1, 0), value=1.0)
