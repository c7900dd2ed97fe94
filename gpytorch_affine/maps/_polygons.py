"""Means and totals over polygons."""

from typing import Any

import torch
from torch import Tensor

from .._support import memory
from .._support.arrays import as_numpy, listing
from ._coverage import covered_areas
from ._geometries import Outlines, read_outlines
from ._grid import Grid, nearest_index
from ._map import AffineMap
from ._weights import RowNames, as_weights, weighted


def polygons(
    grid: Grid, geometries: Any, *, weights: Any = None, total: bool = False, output: int | None = None
) -> AffineMap:
    """The mean of f over each polygon, Σ aᵢ wᵢ f(xᵢ) / Σ aᵢ wᵢ, from the exact area aᵢ that it has in each cell.

    Cells are centred on the grid's points and meet halfway between them. Areas are planar, in the grid's units.

    Args:
        grid: A grid with axes (y, x), as in a raster. One from xarray may also have dimensions named as (x, y).
        geometries: Shapely polygons, multipolygons or collections, or a GeoSeries or GeoDataFrame, whose index
            becomes ``labels``. Each must lie within the grid's cells. They may overlap each other.
        weights: A weight for each cell, such as a population density. None weighs by area alone.
        total: Give the sum Σ aᵢ wᵢ f(xᵢ) in place of the mean.
        output: Which output of a multi-output prior to read. None reads them all.

    >>> from shapely import box
    >>> polygons(Grid([0, 1], [0, 1]), [box(0, 0, 1.5, 0.5)]).apply([[3.0, 6.0], [0.0, 0.0]]).round().tolist()
    [5.0]
    """
    if not isinstance(grid, Grid):
        raise TypeError(
            f"maps.polygons got a {type(grid).__name__}; expected a Grid. Build one with `Grid(y, x)` or "
            "`Grid.from_xarray(data)`."
        )
    if len(grid.shape) != 2 or (grid.frame is not None and any(each.holds_times for each in grid.frame.dimensions)):
        raise ValueError(
            f"maps.polygons got {grid}; expected two axes in space, (y, x). Choose them with "
            "`Grid.from_xarray(data, dims=('y', 'x'))`."
        )
    outlines = read_outlines(geometries)
    if grid.frame is not None:
        grid.frame.check_crs(outlines.crs, "the geometries")
        if grid.frame.absent_mapping and getattr(outlines.crs, "is_projected", False):
            raise ValueError(
                f"The geometries are in {outlines.crs.name}, and the grid's coordinate system is in its grid_mapping "
                f"variable {grid.frame.absent_mapping!r}, which the array came without. Build the grid from the "
                "Dataset, or open the file with `decode_coords='all'`."
            )
    edges, owners = (torch.from_numpy(each).to(grid.device) for each in (outlines.edges, outlines.owners))
    _check_inside(grid, edges, outlines)
    along_axes = (edges if grid.has_x_first else edges.flip(1)).unbind(1)
    ends, faces = zip(*map(_from_first_face, along_axes, grid.faces, grid.rounding), strict=True)
    pattern, areas = covered_areas(torch.stack(ends, 1), owners, len(outlines.names), faces)
    memory.require(len(grid), 2, what=f"Polygons on a grid of shape {tuple(grid.shape)}", advice="Coarsen or crop it")
    return AffineMap._built_by(
        weighted,
        outlines.names if outlines.has_labels else None,
        points=grid,
        weights=as_weights(weights, grid, not total),
        pattern=pattern,
        shares=areas,
        names=RowNames(outlines.names, "polygon", "drop the polygon"),
        normalise=not total,
    ).of_output(output)


def _check_inside(grid: Grid, edges: Tensor, outlines: Outlines) -> None:
    """Raise if a vertex lies outside the grid's cells, naming the likeliest cause."""
    order = (0, 1) if grid.has_x_first else (1, 0)
    extent = torch.stack([torch.stack(grid.faces[axis].aminmax()) for axis in order])
    slack = torch.stack([_slack(grid.given[axis]).clamp_min(grid.rounding[axis]) for axis in order])

    def leaves(vertices: Tensor) -> Tensor:
        return ((vertices < extent[:, 0] - slack) | (vertices > extent[:, 1] + slack)).any(-1)

    vertices = edges[..., 0]
    outside = as_numpy(leaves(vertices))
    if not outside.any():
        return
    culprits = sorted(set(outlines.owners[outside].tolist()))
    spans = torch.stack(vertices[outlines.owners == culprits[0]].aminmax(dim=0), -1)
    bounds = ", ".join(f"{value:.10g}" for value in extent.mT.flatten().tolist())
    advice = f"Extend the grid, or if the data allow, cut the polygons to `shapely.box({bounds})`"
    if not leaves(vertices.flip(-1)).any():
        advice = "They would fit with x and y swapped: the grid's axes are (y, x), and Shapely's coordinates (x, y)"
    elif outside.all():
        advice = "All lie outside it: check that they are in the grid's coordinate system, and its axes are (y, x)"
    subject = "it" if len(culprits) == 1 else "the first"
    raise ValueError(
        f"Polygon {listing(outlines.names[culprits].tolist())} leaves the grid: {subject} spans {_described(spans)}, "
        f"but the cells cover {_described(extent)}. {advice}."
    )


def _slack(axis: Tensor) -> Tensor:
    """How far a polygon that was drawn around the cells may stick out, through rounding error."""
    step = axis.double().diff().abs().min()
    return (2 * torch.finfo(axis.dtype).eps * axis.double().abs().max()).clamp(1e-6 * step, 1e-2 * step)


def _described(extent: Tensor) -> str:
    return "x from {:.10g} to {:.10g} and y from {:.10g} to {:.10g}".format(*extent.flatten().tolist())


def _from_first_face(values: Tensor, faces: Tensor, rounding: float) -> tuple[Tensor, Tensor]:
    """Vertices and faces on one axis as distances from its first face, so that they ascend and lose no digits."""
    sign = (faces[-1] - faces[0]).sign()
    values, faces = sign * (values - faces[0]), sign * (faces - faces[0])
    values = values.clamp(faces[0], faces[-1])
    # An edge that was drawn along a face must not reach into the next cell, where f or a weight may be missing.
    nearest = faces[nearest_index(faces, values)]
    return torch.where((values - nearest).abs() <= rounding, nearest, values), faces
