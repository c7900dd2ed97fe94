"""Parallel-beam projections of an image."""

import math
from numbers import Integral
from typing import Any

import torch
from torch import Tensor

from .._matrices.sparse import Sparse
from .._support import memory
from .._support.arrays import as_finite, whole_numbers
from ._functionals import Functionals
from ._grid import Grid
from ._map import AffineMap


def radon(grid: Grid, angles: Any, offsets: Any = None, *, output: int | None = None) -> AffineMap:
    """The sinogram p(t, θ) = ∫ f(s cos θ − t sin θ, s sin θ + t cos θ) ds, of shape (offsets, angles).

    f's arguments are the distances down the image's rows and along its columns from the cell ``shape // 2``. It is
    interpolated bilinearly, is zero outside the grid, and is summed in steps of one cell. So the layout is that of
    ``skimage.transform.radon``, and the values are its values times the cell's size.

    Args:
        grid: The image's two evenly spaced axes, (rows, columns), in one unit.
        angles: θ in degrees. They may be learned.
        offsets: The detectors' positions t in the grid's unit, which may be learned. Or their number n, which puts
            them one cell apart with t = 0 at index n // 2. The default is the shorter axis's length, as for
            scikit-image's ``circle=True``. For any of its sinograms, pass ``len(sinogram)``.
        output: Which output of a multi-output prior to read. None reads them all.

    >>> radon(Grid([0, 1, 2], [0, 1, 2]), [0, 90]).apply([[0, 1, 0], [0, 2, 4], [0, 0, 0]]).view(3, 2).T.round()
    tensor([[0., 3., 4.],
            [0., 6., 1.]], dtype=torch.float64)
    """
    if not isinstance(grid, Grid):
        raise TypeError(f"maps.radon got a {type(grid).__name__}; expected a Grid. Build one with `Grid(y, x)`.")
    if len(grid.shape) != 2 or min(grid.shape) < 2 or grid.steps is None:
        raise ValueError(f"maps.radon got {grid}; expected two evenly spaced axes. For other grids, use `maps.rays`.")
    if offsets is None or isinstance(offsets, Integral):
        (count,) = whole_numbers(min(grid.shape) if offsets is None else offsets, "offsets", 1)
        offsets = (torch.arange(count, device=grid.device) - count // 2) * grid.steps.abs().min()
    result = AffineMap._built_by(_projections, grid=grid, angles=angles, offsets=offsets)
    axes = _as_vector(offsets, "offsets", grid), _as_vector(angles, "angles", grid)
    result.grid = Grid(*(_as_axis(axis.detach()) for axis in axes))
    return result.of_output(output)


def _as_vector(values: Any, name: str, grid: Grid) -> Tensor:
    vector = as_finite(values, name).to(grid.device, torch.float64)
    if vector.dim() != 1 or not len(vector):
        raise ValueError(f"{name} has shape {tuple(vector.shape)}; expected a non-empty vector. Pass [x] for one.")
    return vector


def _as_axis(values: Tensor) -> Tensor:
    """The values, or their positions if they are out of order, as golden angles are."""
    is_ordered = (values.diff() > 0).all() or (values.diff() < 0).all()
    return values if is_ordered else torch.arange(len(values), device=values.device)


def _projections(grid: Grid, angles: Any, offsets: Any) -> Functionals:
    assert grid.steps is not None
    source, steps = Functionals.at(grid), grid.steps.abs()
    beams = torch.cartesian_prod(_as_vector(offsets, "offsets", grid), _as_vector(angles, "angles", grid).deg2rad())
    reach = math.ceil((steps * (steps.new_tensor(grid.shape) // 2 + 1)).norm() / steps.min())
    memory.require(len(beams), reach, 24, what=f"Tracing {len(beams):,} rays", advice="Use fewer angles or cells")
    along = torch.arange(-reach, reach + 1, device=grid.device) * steps.min()
    chunks = memory.spans(len(beams), memory.chunk_length(16 * len(along), grid.device))
    parts = [_sampled(grid.shape, steps, beams[chunk], along, chunk.start) for chunk in chunks]
    rows, cells, weights = map(torch.cat, zip(*parts, strict=True))
    return source.after(Sparse.from_entries(rows, cells, weights * steps.min(), (len(beams), len(grid))))


def _sampled(shape: torch.Size, steps: Tensor, beams: Tensor, along: Tensor, first_row: int) -> tuple[Tensor, ...]:
    """The row, cell and total bilinear weight of the samples at s = ``along`` on each beam (t, θ)."""
    offset, cos, sin = beams[:, :1], beams[:, 1:].cos(), beams[:, 1:].sin()
    y, y_weights = _neighbours((along * cos - offset * sin) / steps[0] + shape[0] // 2, shape[0])
    x, x_weights = _neighbours((along * sin + offset * cos) / steps[1] + shape[1] // 2, shape[1])
    cells = (y.unsqueeze(-1) * shape[1] + x.unsqueeze(-2)).flatten(1)
    weights = (y_weights.unsqueeze(-1) * x_weights.unsqueeze(-2)).flatten(1)
    # A sample on a cell's centre leaves rounding error in its neighbours, which only a gradient needs.
    used = (weights >= (0 if weights.requires_grad else 1e-12)).nonzero(as_tuple=True)
    matrix = Sparse.from_entries(used[0], cells[used], weights[used], (len(beams), shape.numel()))
    return first_row + matrix.pattern.rows, matrix.pattern.columns, matrix.values


def _neighbours(positions: Tensor, length: int) -> tuple[Tensor, Tensor]:
    """The indices on both sides of fractional ones, (..., 2), and their linear weights, which are 0 off the axis."""
    below = positions.detach().floor()
    indices, share = torch.stack([below, below + 1], -1).long(), positions - below
    inside = (indices >= 0) & (indices < length)
    return indices.clamp(0, length - 1), torch.stack([1 - share, share], -1) * inside
