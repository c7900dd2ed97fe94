"""The exact area that polygons cover in each cell of a raster, from their edges alone.

By Green's theorem, a piece of boundary that rises by h within one cell covers h times the width to its side, in that
cell and in the rest of its row. The cells between two that the boundary passes through are wholly in or wholly out.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from .._matrices.sparse import Pattern, ranges
from .._support import memory

_ADVICE = "Use fewer polygons or a coarser grid"


def covered_areas(
    edges: Tensor, owners: Tensor, count: int, faces: Sequence[Tensor], south: float | None = None
) -> tuple[Pattern, Tensor]:
    """The area that each of ``count`` polygons has in each cell.

    Args:
        edges: (edge, axis, end) coordinates, within the outer faces. Outer rings run one way and holes the other.
        owners: The polygon of each edge.
        count: The number of polygons.
        faces: The cells' faces along the two axes, ascending.
        south: On the sphere, the latitude at which the first axis is 0. Areas are then ∫ cos φ dφ dλ, in degrees.
    """
    heights, widths = _rises(faces[0].unfold(0, 2, 1), south)[0], faces[1].diff()
    cells = len(heights) * len(widths)
    source, rows, pieces = _cut(edges, 0, faces[0])
    lines = owners[source] * len(heights) + rows
    source, columns, pieces = _cut(pieces, 1, faces[1])
    keys, places = (lines[source] * len(widths) + columns).unique(return_inverse=True)

    def by_cell(values: Tensor) -> Tensor:
        return values.new_zeros(len(keys)).index_add(0, places, values)

    rise, middle = _rises(pieces[:, 0], south)
    start, end = faces[1][columns + 1] - pieces[:, 1].mT
    rises, beside = by_cell(rise), by_cell(rise * start.lerp(end, middle))
    lines, height, width = keys // len(widths), heights[keys % cells // len(widths)], widths[keys % len(widths)]
    # Each row's rises cancel, so one running sum serves them all, less the rounding error of earlier rows.
    before = rises.cumsum(0).roll(1).index_fill(0, keys.new_zeros(1), 0)
    before = before - before[torch.searchsorted(lines, lines)]
    partial = (before * width + beside).abs()
    whole = torch.where((before + rises).abs() > height / 2, keys.diff(append=keys[-1:] + 1) - 1, 0)
    # A boundary that only touches a cell leaves rounding error there.
    touched = partial > (1e-14 if south is None else 1e-11) * width * by_cell(rise.abs()).maximum(before.abs())

    memory.require(int(whole.sum()) + len(keys), 8, what=f"Storing the cells of {count:,} polygons", advice=_ADVICE)
    source, entries = ranges(keys + ~touched, whole + touched)
    areas = torch.where(entries == keys[source], partial[source], height[source] * widths[entries % len(widths)])
    return Pattern(entries // cells, entries % cells, (count, cells)), areas


def _rises(ends: Tensor, south: float | None) -> tuple[Tensor, Tensor]:
    """∫ dy over intervals (N, 2), and their centres of mass as shares of the way. On the sphere dy is cos φ dφ."""
    rises = ends[:, 1] - ends[:, 0]
    if south is None:
        return rises, torch.full_like(rises, 0.5)
    middles, halves = (ends.mean(-1) + south).deg2rad(), rises.deg2rad() / 2
    # (1 / h − cot h) / 2 by its series, where the difference would lose its digits.
    lean = torch.where(halves.abs() < 0.01, halves / 6 + halves**3 / 90, (1 / halves - 1 / halves.tan()) / 2)
    return rises * middles.cos() * (halves / torch.pi).sinc(), 0.5 - middles.tan() * lean


def _cut(edges: Tensor, axis: int, faces: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Edges cut at the faces along one axis: each piece's edge, its cell along that axis, and its ends."""
    first = torch.bucketize(edges[:, axis].amin(-1), faces[1:-1], right=True)
    counts = (torch.bucketize(edges[:, axis].amax(-1), faces[1:-1]) - first).clamp_min(0) + 1
    memory.require(int(counts.sum()), 24, what="Cutting the polygons' edges at the cells", advice=_ADVICE)
    source, cells = ranges(first, counts)
    along, across = edges[source, axis], edges[source, 1 - axis]
    cut = along.clamp(faces[cells, None], faces[cells + 1, None])
    moved = across[:, :1] + (cut - along[:, :1]) / along.diff() * across.diff()
    ends = [cut, torch.where(cut == along, across, moved)]
    return source, cells, torch.stack(ends[::-1] if axis else ends, 1)
