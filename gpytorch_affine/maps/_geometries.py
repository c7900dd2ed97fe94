"""Shapely and GeoPandas geometries, checked and reduced to their edges."""

from typing import Any, NamedTuple

import numpy as np

from .._support.arrays import is_missing, listing


class Outlines(NamedTuple):
    """The edges of some polygons, each directed so that its polygon lies on the left.

    Attributes:
        edges: (E, 2, 2) coordinates, indexed by edge, x or y, and start or end.
        owners: (E,), the polygon of each edge.
        names: Each polygon's label in the table's index, or else its position.
        has_labels: Whether the polygons came from a table.
        crs: Their coordinate reference system, or None.
    """

    edges: np.ndarray
    owners: np.ndarray
    names: np.ndarray
    has_labels: bool
    crs: Any


def read_outlines(geometries: Any) -> Outlines:
    import shapely

    has_labels = hasattr(geometries, "iloc")
    if has_labels and geometries.ndim == 2:
        if getattr(geometries, "active_geometry_name", None) is None:
            raise TypeError("geometries is a table with no active geometry; pass its column of Shapely geometries.")
        geometries = geometries.geometry
    is_one = isinstance(geometries, shapely.Geometry | str | dict) or not np.iterable(geometries)
    shapes = np.fromiter([geometries] if is_one else geometries, dtype=object)
    names = _labels(geometries.index) if has_labels else np.arange(len(shapes))
    _check(shapes, names)

    for place in np.flatnonzero(shapely.get_type_id(shapes) == shapely.GeometryType.GEOMETRYCOLLECTION):
        shapes[place] = shapely.union_all(_with_area(shapes[place]))  # A collection's members may overlap.
    parts, part_owners = shapely.get_parts(shapes, return_index=True)
    rings, ring_parts = shapely.get_rings(parts, return_index=True)
    vertices, vertex_rings = shapely.get_coordinates(rings, return_index=True)
    starts = np.flatnonzero(np.diff(vertex_rings) == 0)
    edge_rings = vertex_rings[starts]
    is_outer = np.diff(ring_parts, prepend=-1) > 0
    backwards = (shapely.is_ccw(rings) != is_outer)[edge_rings]
    edges = np.stack([vertices[starts + backwards], vertices[starts + ~backwards]], -1)
    return Outlines(edges, part_owners[ring_parts][edge_rings], names, has_labels, getattr(geometries, "crs", None))


def _labels(index: Any) -> np.ndarray:
    if index.has_duplicates:
        raise ValueError(
            f"The geometries' index repeats {listing(index[index.duplicated()].unique().tolist())}; expected one label "
            "for each, so that targets can be matched. Merge the parts with `.dissolve(level=0)`, or keep them "
            "apart with `.reset_index(drop=True)`."
        )
    return index.to_numpy(copy=True)


def _check(shapes: np.ndarray, names: np.ndarray) -> None:
    import shapely

    def refuse(bad: np.ndarray, problem: Any, advice: str, error: type[Exception] = ValueError) -> None:
        if bad.any():
            raise error(f"Geometry {listing(names[bad].tolist())} is {problem(shapes[bad][0])}; expected {advice}.")

    if not len(shapes):
        raise ValueError("geometries is empty; expected at least one polygon.")
    foreign = ~shapely.is_geometry(shapes)
    missing = np.zeros_like(foreign)
    missing[foreign] = [np.ndim(each) == 0 and is_missing(each) for each in shapes[foreign]]
    refuse(missing, lambda _: "missing", "a polygon. Drop it, and its target")
    advice = "a Shapely polygon. Convert it with `shapely.Polygon`, `shapely.from_wkt` or `shapely.geometry.shape`"
    refuse(foreign, lambda shape: f"a {type(shape).__name__}", advice, TypeError)
    refuse(shapely.is_empty(shapes), lambda _: "empty", "a polygon with an area. Drop it, and its target")
    advice = "a valid polygon. Repair it with `shapely.make_valid` or `.make_valid()`"
    refuse(~shapely.is_valid(shapes), lambda shape: f"invalid ({shapely.is_valid_reason(shape)})", advice)
    advice = "a polygon with an area. Buffer it, or use `AffineMap` for points and `maps.rays` for lines"
    refuse(~(shapely.area(shapes) > 0), lambda shape: f"a {shape.geom_type} with no area", advice)


def _with_area(shape: Any) -> list[Any]:
    if shape.geom_type == "GeometryCollection":
        return [part for member in shape.geoms for part in _with_area(member)]
    return [shape] if shape.area > 0 else []
