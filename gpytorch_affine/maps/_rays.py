"""Line integrals through a grid's cells."""

from typing import Any

import torch
from torch import Tensor

from .. import _memory
from .._arrays import as_points
from .._grid import Grid
from .._map import AffineMap
from .._matrices.sparse import Sparse
from .._rows import Rows


def rays(grid: Grid, start: Any, end: Any, *, output: int | None = None) -> AffineMap:
    """The integral of f along each segment, from its exact length in each cell.

    Cells are centred on the grid's points and meet halfway between them. f counts as zero outside the grid.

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
    return AffineMap._built_by(_integrals, grid=grid, start=start, end=end).of_output(output)


def _integrals(grid: Grid, start: Any, end: Any) -> Rows:
    first, last = (_as_ends(each, name, grid) for each, name in ((start, "start"), (end, "end")))
    if len(first) != len(last) and 1 not in (len(first), len(last)):
        raise ValueError(f"Got {len(first)} starts and {len(last)} ends; expected as many of each, or one for all.")
    first, last = torch.broadcast_tensors(first, last)
    crossings = sum(grid.shape) + len(grid.shape) + 2
    _memory.require(len(first), crossings, 4, what=f"Tracing {len(first):,} rays", advice="Use fewer rays or cells")
    chunks = _memory.spans(len(first), _memory.chunk_length(4 * crossings, grid.device))
    parts = [_trace(grid, first[chunk], last[chunk], chunk.start) for chunk in chunks]
    rows, cells, lengths = map(torch.cat, zip(*parts, strict=True))
    return Rows.at(grid).after(Sparse.from_entries(rows, cells, lengths, (len(first), len(grid))))


def _as_ends(values: Any, name: str, grid: Grid) -> Tensor:
    ends, dimension = as_points(values, name).to(grid.device, torch.float64), len(grid.shape)
    ends = ends.mT if dimension > 1 and ends.shape == (dimension, 1) else ends
    if ends.dim() != 2 or ends.shape[1] != dimension:
        raise ValueError(f"{name} has shape {tuple(ends.shape)}; expected (R, {dimension}), to match the grid's axes.")
    return ends


def _trace(grid: Grid, start: Tensor, end: Tensor, first_row: int) -> tuple[Tensor, Tensor, Tensor]:
    """Siddon's method: cut each segment wherever it crosses a cell's face, and find the cell of each piece."""
    direction, faces = end - start, grid.faces
    cuts = [start.new_tensor([0.0, 1.0]).expand(len(start), 2)]
    for axis, planes in enumerate(faces):
        step = direction[:, axis, None]
        cuts.append(((planes - start[:, axis, None]) / torch.where(step == 0, torch.inf, step)).clamp(0, 1))
    times = torch.cat(cuts, -1).sort(-1).values
    middles, lengths = (times[:, 1:] + times[:, :-1]).detach() / 2, times.diff() * direction.norm(dim=-1, keepdim=True)

    cells, inside = torch.zeros_like(middles, dtype=torch.long), lengths > 0
    for axis, planes in enumerate(faces):
        ascending, count = planes[-1] > planes[0], len(planes) - 1
        positions = (start[:, axis, None] + middles * direction[:, axis, None]).detach()
        index = torch.bucketize(positions, planes if ascending else planes.flip(0), right=True) - 1
        inside &= (index >= 0) & (index < count)
        cells = cells * count + (index if ascending else count - 1 - index)
    return first_row + inside.nonzero()[:, 0], cells[inside], lengths[inside]
