"""Means and totals over polygons."""

import math
import warnings
from typing import Any

import torch
from torch import Tensor

from .._matrices.sparse import Sparse
from .._support import memory
from .._support.arrays import as_numpy, as_tensor, listing
from ._cells import intervals
from ._coverage import covered_areas
from ._geometries import Outlines, read_outlines
from ._grid import Grid, nearest_index
from ._map import AffineMap
from ._sphere import SQUARE_DEGREE
from ._weights import RowNames, as_weights, is_mask, one_for_each_point, weighted


def polygons(
    grid: Grid, geometries: Any, *, weights: Any = None, total: bool = False, output: int | None = None
) -> AffineMap:
    """The mean of f over each polygon, Σ aᵢ wᵢ f(xᵢ) / Σ aᵢ wᵢ, from the exact area aᵢ that it has in each cell.

    Cells meet halfway between the grid's points, unless it has CF bounds. Areas are planar, in the grid's units, or on
    the sphere in km². There, edges are straight in longitude and latitude, and may cross the date line.

    Args:
        grid: A grid with axes (y, x), as in a raster. One from xarray may also have dimensions named as (x, y).
        geometries: Shapely polygons, multipolygons or collections, or a GeoSeries or GeoDataFrame, whose index
            becomes ``labels``. Each must lie within the grid's cells. They may overlap each other.
        weights: A weight for each cell, such as a population density. None weighs by area alone. On the sphere,
            weights in proportion to cos(latitude) are taken to stand for the area, of cells in square degrees.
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
    outlines = read_outlines(geometries, on_sphere=grid.sphere is not None)
    if grid.frame is not None:
        grid.frame.check_crs(outlines.crs, "the geometries")
        if grid.frame.absent_mapping and getattr(outlines.crs, "is_projected", False):
            raise ValueError(
                f"The geometries are in {outlines.crs.name}, and the grid's coordinate system is in its grid_mapping "
                f"variable {grid.frame.absent_mapping!r}, which the array came without. Build the grid from the "
                "Dataset, or open the file with `decode_coords='all'`."
            )
    weights = as_weights(weights, grid, not total)
    has_cosines = grid.sphere is not None and _are_cosines(weights, grid)
    if has_cosines and not getattr(weights, "requires_grad", False):  # A pole's cosine may round to below 0.
        weights = as_tensor(weights, "weights").clamp_min(0)
    areas = _areas(grid, outlines, is_curved=grid.sphere is not None and not has_cosines)
    memory.require(len(grid), 2, what=f"Polygons on a grid of shape {tuple(grid.shape)}", advice="Coarsen or crop it")
    return AffineMap._built_by(
        weighted,
        outlines.names if outlines.has_labels else None,
        points=grid,
        weights=weights,
        pattern=areas.pattern,
        shares=areas.values,
        names=RowNames(outlines.names, "polygon", "drop the polygon"),
        normalise=not total,
    ).of_output(output)


def _are_cosines(weights: Any, grid: Grid) -> bool:
    """Whether the weights that are not 0 follow cos(latitude), as cells' areas do. Warn if they may only include it."""
    assert grid.sphere is not None
    if is_mask(weights) or not (values := as_tensor(weights, "weights").detach()).dim():
        return False
    values = one_for_each_point(values, "weights", grid).to(grid.device, torch.float64)
    cosines = grid.exact_points[:, grid.sphere.latitude].double().deg2rad().cos()
    used = (values > 0) & (cosines > 0.02)  # A cell on a pole has an area, and no cosine.
    if used.sum() < 2:
        return False
    logs, expected = values[used].log(), cosines[used].log()
    if (logs - expected).std() < 0.05 * expected.std():
        return True
    along_meridians = values.view(grid.shape).diff(dim=grid.sphere.latitude).nan_to_num()
    if grid.assumes_sphere and along_meridians.any():
        warnings.warn(
            "The grid is on the sphere, so these weights multiply true areas in km². If they include cos(latitude), "
            "divide it out. Build the grid with `sphere=True` to confirm, or `sphere=False` for a plane in degrees.",
            stacklevel=3,
        )
    return False


def _areas(grid: Grid, outlines: Outlines, is_curved: bool) -> Sparse:
    """The area of each polygon in each cell: on the sphere in km² if ``is_curved``, and otherwise planar."""
    edges, owners = (torch.from_numpy(each).to(grid.device) for each in (outlines.edges, outlines.owners))
    x, y = (0, 1) if grid.has_x_first else (1, 0)
    turns = range(1)
    if grid.sphere is not None:
        first, last = (math.floor((each - grid.bounds(x).min()) / 360) for each in edges[:, 0].aminmax())
        turns = range(first, last + 2)
    (x_faces, x_cells), (y_faces, y_cells) = intervals(grid.bounds(x), turns), intervals(grid.bounds(y))
    slack = torch.stack([_slack(grid.given[axis], grid.faces[axis]).clamp_min(grid.rounding[axis]) for axis in (x, y)])
    _check_inside(torch.stack([x_faces[[0, -1]], y_faces[[0, -1]]]), slack, edges, outlines)
    x_rounding = float(slack[0]) if (x_cells < 0).any() else grid.rounding[x]
    y_rounding = float(slack[1]) if (y_cells < 0).any() else grid.rounding[y]
    ends, faces = zip(
        *map(_from_first_face, edges.flip(1).unbind(1), (y_faces, x_faces), (y_rounding, x_rounding)), strict=True
    )
    south = float(y_faces[0]) if is_curved else None
    pattern, areas = covered_areas(torch.stack(ends, 1), owners, len(outlines.names), faces, south)
    along_y, along_x = y_cells[pattern.columns // len(x_cells)], x_cells[pattern.columns % len(x_cells)]
    if (outside := (along_y < 0) | (along_x < 0)).any():
        raise ValueError(
            f"Polygon {listing(outlines.names[as_numpy(pattern.rows[outside].unique())].tolist())} leaves the grid: "
            f"it has area where {grid} has no cell. Extend the grid, or if the data allow, cut the polygons to it."
        )
    cells = along_x * grid.shape[1] + along_y if grid.has_x_first else along_y * grid.shape[1] + along_x
    areas = areas * SQUARE_DEGREE if is_curved else areas
    return Sparse.from_entries(pattern.rows, cells, areas, (len(outlines.names), len(grid)))


def _check_inside(extent: Tensor, slack: Tensor, edges: Tensor, outlines: Outlines) -> None:
    """Raise if a vertex lies outside the cells' (x or y, least or greatest) extent, naming the likeliest cause."""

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


def _slack(axis: Tensor, faces: Tensor) -> Tensor:
    """How far a polygon that was drawn around the cells may stick out, through rounding error."""
    step = faces.diff().abs().min()
    return (2 * torch.finfo(axis.dtype).eps * axis.double().abs().max()).clamp(1e-6 * step, 1e-2 * step)


def _described(extent: Tensor) -> str:
    return "x from {:.10g} to {:.10g} and y from {:.10g} to {:.10g}".format(*extent.flatten().tolist())


def _from_first_face(values: Tensor, faces: Tensor, rounding: float) -> tuple[Tensor, Tensor]:
    """Vertices and faces on one axis as distances from its first face, so that they lose no digits."""
    values, faces = values - faces[0], faces - faces[0]
    values = values.clamp(faces[0], faces[-1])
    # An edge that was drawn along a face must not reach into the next cell, where f or a weight may be missing.
    nearest = faces[nearest_index(faces, values)]
    return torch.where((values - nearest).abs() <= rounding, nearest, values), faces
