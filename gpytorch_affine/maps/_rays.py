"""Line integrals through a grid's cells."""

import math
from typing import Any

import torch
from torch import Tensor

from .._matrices.sparse import Sparse
from .._support import memory
from .._support.arrays import as_points
from ._functionals import Functionals
from ._grid import Grid, nearest_index
from ._map import AffineMap


def rays(grid: Grid, start: Any, end: Any, *, output: int | None = None) -> AffineMap:
    """The integral of f along each segment, from its exact length in each cell.

    Cells are centred on the grid's points and meet halfway between them. f counts as zero outside the grid.
    A segment along a face is shared equally between the cells that meet there, so on the border it counts in full.

    Args:
        grid: The grid, with at least two points on each axis.
        start: Where the segments start, (R, D), with coordinates in the order of the grid's axes. One point, as for
            the source of a fan, serves for all.
        end: Where they end.
        output: Which output of a multi-output prior to read. None reads them all.

    >>> rays(Grid([0, 1], [0, 1]), [[0, -5]], [[0, 5]]).apply([[1.0, 2.0], [4.0, 8.0]]).round().tolist()
    [3.0]
    """
    if not isinstance(grid, Grid):
        raise TypeError(f"maps.rays got a {type(grid).__name__}; expected a Grid. Build one with `Grid(y, x)`.")
    if grid.sphere is not None:
        raise ValueError(
            "maps.rays got a grid on the sphere; expected a plane, where lengths are in the grid's units. Project "
            "the data, or for lengths in degrees, build the grid with `sphere=False`."
        )
    return AffineMap._built_by(_integrals, grid=grid, start=start, end=end).of_output(output)


def _integrals(grid: Grid, start: Any, end: Any) -> Functionals:
    first, last = (_as_ends(each, name, grid) for each, name in ((start, "start"), (end, "end")))
    if len(first) != len(last) and 1 not in (len(first), len(last)):
        raise ValueError(f"Got {len(first)} starts and {len(last)} ends; expected as many of each, or one for all.")
    source, precision = Functionals.at(grid), max(torch.finfo(each.dtype).eps for each in (first, last, *grid.given))
    first, last = torch.broadcast_tensors(first.double(), last.double())
    crossings = sum(grid.shape) + len(grid.shape) + 2
    memory.require(len(first), crossings, 5, what=f"Tracing {len(first):,} rays", advice="Use fewer rays or cells")
    chunks = memory.spans(len(first), memory.chunk_length(4 * crossings, grid.device))
    parts = [_trace(grid, first[chunk], last[chunk], chunk.start, precision) for chunk in chunks]
    rows, cells, lengths = map(torch.cat, zip(*parts, strict=True))
    return source.after(Sparse.from_entries(rows, cells, lengths, (len(first), len(grid))))


def _as_ends(values: Any, name: str, grid: Grid) -> Tensor:
    ends, dimension = as_points(values, name).to(grid.device), len(grid.shape)
    ends = ends.mT if dimension > 1 and ends.shape == (dimension, 1) else ends
    if ends.dim() != 2 or ends.shape[1] != dimension:
        raise ValueError(f"{name} has shape {tuple(ends.shape)}; expected (R, {dimension}), to match the grid's axes.")
    return ends


def _trace(grid: Grid, start: Tensor, end: Tensor, first_row: int, precision: float) -> tuple[Tensor, Tensor, Tensor]:
    """The row, cell and length of each piece of these segments, with rows counted from ``first_row``.

    Siddon's method: cut each segment wherever it crosses a cell's face, and find each piece's cell from its middle.
    """
    direction = end - start
    along = [_face_along(grid, axis, start[:, axis], end[:, axis], precision) for axis in range(len(grid.shape))]
    cuts = [start.new_tensor([0.0, 1.0]).expand(len(start), 2)]
    for axis, planes in enumerate(grid.faces):
        step = direction[:, axis, None]
        step = torch.where((step == 0) | (along[axis][:, None] >= 0), torch.inf, step)
        cuts.append(((planes - start[:, axis, None]) / step).clamp(0, 1))
    times = torch.cat(cuts, -1).sort(-1).values
    # A segment through a corner leaves rounding error in a cell that it only touches.
    size = torch.cat([start, end], -1).detach().abs().amax(-1, keepdim=True)
    lengths = times.diff() * direction.norm(dim=-1, keepdim=True)
    rows, pieces = (lengths > 16 * math.ulp(1) * size).nonzero().unbind(-1)
    middles, lengths = (times[rows, pieces] + times[rows, pieces + 1]).detach() / 2, lengths[rows, pieces]

    cells = torch.zeros_like(rows)
    for axis, planes in enumerate(grid.faces):
        sign, count, face = (planes[-1] - planes[0]).sign(), len(planes) - 1, along[axis][rows]
        positions = (start[rows, axis] + middles * direction[rows, axis]).detach()
        index = torch.bucketize(sign * positions, sign * planes, right=True) - 1
        index = torch.where(face >= 0, face.clamp_max(count - 1), index)
        shared = (face > 0) & (face < count)
        inside, twice = (each.nonzero().squeeze(-1) for each in ((index >= 0) & (index < count), shared))
        cells, lengths = cells * count + index, torch.where(shared, lengths / 2, lengths)
        kept, cells = torch.cat([inside, twice]), torch.cat([cells[inside], cells[twice] - 1])
        rows, middles, lengths = rows[kept], middles[kept], lengths[kept]
    return first_row + rows, cells, lengths


def _face_along(grid: Grid, axis: int, start: Tensor, end: Tensor, precision: float) -> Tensor:
    """For each segment, the index of the face normal to this axis that it lies in, up to rounding, or -1."""
    planes = grid.faces[axis]
    step = planes.diff().abs().min()
    slack = (2 * precision * planes.abs().max()).clamp(1e-9 * step, 1e-2 * step) + grid.rounding[axis]
    nearest = nearest_index(planes, start)
    apart = torch.maximum((start - planes[nearest]).abs(), (end - planes[nearest]).abs())
    return torch.where(apart <= slack, nearest, -1)
