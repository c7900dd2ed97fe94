"""Means and integrals over polygons, with no grid."""

from typing import Any

import numpy as np
import torch

from .._labelled.geographic import is_geographic
from .._matrices.sparse import Pattern, Sparse
from .._support import memory
from ._bisection import NODES_IN_A_PIECE, Pieces, mean_rule
from ._functionals import FunctionalPart, Functionals
from ._geometries import areas_of, in_one_turn, read_outlines
from ._layout import Footprint, Layout
from ._map import AffineMap
from ._overlay import Regions, Shapes

_COARSE_DEPTH = 4
# To rows that are all regions, a lengthscale under this fraction of a small one looks like white noise.
_FINEST_DETAIL = 8


def regions(
    geometries: Any, total: bool = False, *, sphere: bool | None = None, output: int | None = None
) -> AffineMap:
    """The mean of f over each polygon, ∫ f dx / ∫ dx, with no grid.

    A model takes as many nodes as its kernel and its posterior need. Polygons that overlap, observed or asked, share
    them, so a town's mean is that of its tracts. The map's own ``points``, ``matrix`` and ``apply`` use 64 in each.
    Points are (x, y), as in Shapely, and are matched to a grid's or a table's named axes. A plain grid is (y, x).

    Args:
        geometries: Shapely polygons, multipolygons or collections, or a GeoSeries or GeoDataFrame, whose index
            becomes ``labels``.
        total: Give the integral, in the coordinates' unit squared or on the sphere in km², in place of the mean.
        sphere: Whether x and y are longitude and latitude on the Earth. None asks the geometries' coordinate system.
        output: Which output of a multi-output prior to read. None reads them all.

    >>> from shapely import Polygon
    >>> triangle = regions([Polygon([(0, 0), (3, 0), (0, 3)])])
    >>> round(triangle.apply(triangle.points[:, 0] ** 2).item(), 9)
    1.5
    """
    if not isinstance(total, bool | np.bool_) or not isinstance(sphere, bool | np.bool_ | None):
        raise TypeError(
            f"maps.regions got a {type(total).__name__} as total and a {type(sphere).__name__} as sphere; expected "
            "True or False. It takes the geometries first, and no grid: for one, use `maps.polygons`."
        )
    crs = getattr(geometries, "crs", None)
    on_sphere = bool(crs is not None and is_geographic(str(crs)) if sphere is None else sphere)
    outlines = read_outlines(geometries, on_sphere)
    shapes = Shapes(in_one_turn(outlines.shapes) if on_sphere else outlines.shapes, on_sphere)
    result = AffineMap._built_by(_means, outlines.names if outlines.has_labels else None, shapes=shapes, total=total)
    corners = tuple(zip(outlines.edges.min((0, 2)).tolist(), outlines.edges.max((0, 2)).tolist(), strict=True))
    result.layout = Layout.of_geometries(crs, on_sphere, Footprint(*corners))
    return result.of_output(output)


def _means(shapes: Shapes, total: bool) -> Functionals:
    count, boxes = len(shapes.polygons), Regions.of(shapes)
    memory.require(count, NODES_IN_A_PIECE << _COARSE_DEPTH, 64, what=f"{count:,} regions", advice="Use fewer")
    rule = mean_rule(Pieces.of_shapes(shapes.polygons), np.full(count, _COARSE_DEPTH), shapes.on_sphere)
    nodes, weights, owners = map(torch.from_numpy, rule)
    if total:
        weights = weights * torch.from_numpy(areas_of(shapes.polygons, shapes.on_sphere))[owners]
    matrix = Sparse(weights, pattern=Pattern(owners, torch.arange(len(nodes), device="cpu"), (count, len(nodes))))
    spacing = tuple(((boxes.upper - boxes.lower).quantile(0.1, dim=0) / _FINEST_DETAIL).tolist())
    return Functionals((FunctionalPart(nodes, matrix, spacing=spacing, boxes=boxes),), nodes.new_zeros(count))
