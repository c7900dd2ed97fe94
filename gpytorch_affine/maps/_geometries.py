"""Shapely and GeoPandas geometries, checked and reduced to their edges."""

from functools import partial
from typing import Any, NamedTuple

import numpy as np

from .._support.arrays import is_missing, listing
from ._sphere import HIGHEST_LATITUDE, SQUARE_DEGREE


class Outlines(NamedTuple):
    """The edges of some polygons, each directed so that its polygon lies on the left.

    Attributes:
        edges: (E, 2, 2) coordinates, indexed by edge, x or y, and start or end.
        owners: (E,), the polygon of each edge.
        names: Each polygon's label in the table's index, or else its position.
        has_labels: Whether the polygons came from a table.
        crs: Their coordinate reference system, or None.
        shapes: The Shapely polygons. On the sphere, their longitudes run on past the date line.
    """

    edges: np.ndarray
    owners: np.ndarray
    names: np.ndarray
    has_labels: bool
    crs: Any
    shapes: np.ndarray


def read_outlines(geometries: Any, on_sphere: bool = False) -> Outlines:
    import shapely

    has_labels = hasattr(geometries, "iloc")
    if has_labels and geometries.ndim == 2:
        if getattr(geometries, "active_geometry_name", None) is None:
            raise TypeError("geometries is a table with no active geometry; pass its column of Shapely geometries.")
        geometries = geometries.geometry
    is_one = isinstance(geometries, shapely.Geometry | str | dict) or not np.iterable(geometries)
    shapes = np.fromiter([geometries] if is_one else geometries, dtype=object)
    names = _labels(geometries.index) if has_labels else np.arange(len(shapes))
    if on_sphere:
        _unwrap(shapes, names, getattr(geometries, "crs", None))
    _check(shapes, names)

    for place in np.flatnonzero(shapely.get_type_id(shapes) == shapely.GeometryType.GEOMETRYCOLLECTION):
        shapes[place] = shapely.union_all(_polygons_in(shapes[place]))  # A collection's members may overlap.
    return Outlines(*edges_of(shapes), names, has_labels, getattr(geometries, "crs", None), shapes)


def edges_of(shapes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The ``edges`` and ``owners`` of polygons and multipolygons."""
    import shapely

    parts, part_owners = shapely.get_parts(shapes, return_index=True)
    rings, ring_parts = shapely.get_rings(parts, return_index=True)
    vertices, vertex_rings = shapely.get_coordinates(rings, return_index=True)
    starts = np.flatnonzero(np.diff(vertex_rings) == 0)
    edge_rings = vertex_rings[starts]
    is_outer = np.diff(ring_parts, prepend=-1) > 0
    backwards = (shapely.is_ccw(rings) != is_outer)[edge_rings]
    edges = np.stack([vertices[starts + backwards], vertices[starts + ~backwards]], -1)
    return edges, part_owners[ring_parts][edge_rings]


def areas_of(shapes: np.ndarray, on_sphere: bool) -> np.ndarray:
    """Planar areas, or those in km² within edges that are straight in longitude and latitude: −R² ∮ sin φ dλ."""
    import shapely

    if not on_sphere:
        return shapely.area(shapes)
    edges, owners = edges_of(shapes)
    widths, latitudes = edges[:, 0, 1] - edges[:, 0, 0], np.radians(edges[:, 1])
    sines = np.sin(latitudes.mean(-1)) * np.sinc((latitudes[:, 1] - latitudes[:, 0]) / (2 * np.pi))
    sines -= sines[np.searchsorted(owners, owners)]  # A constant adds nothing round a ring, but would cost digits.
    return -SQUARE_DEGREE * np.degrees(np.bincount(owners, widths * sines, len(shapes)))


def in_one_turn(shapes: np.ndarray) -> np.ndarray:
    """The polygons with longitudes from −180 to 180, cut at the date line."""
    import shapely

    shapes, world = shapes.copy(), shapely.box(-180, -91, 180, 91)
    for place in np.flatnonzero(np.abs(shapely.bounds(shapes)[:, ::2]).max(-1) > 180):
        within = shapely.intersection(
            [shapely.transform(shapes[place], partial(np.add, (360 * turn, 0))) for turn in range(-2, 3)], world
        )
        shapes[place] = shapely.union_all([part for each in within for part in _polygons_in(each)])
    return shapes


def _unwrap(shapes: np.ndarray, names: np.ndarray, crs: Any) -> None:
    """Redraw, in place, the geometries that jump at the date line or go round a pole, as polygons on the plane."""
    import shapely

    bounds = shapely.bounds(np.where(shapely.is_geometry(shapes), shapes, np.array(None)))
    beyond = (np.abs(bounds[:, 1::2]) > HIGHEST_LATITUDE).any(-1) | (np.abs(bounds[:, ::2]) > 720).any(-1)
    if getattr(crs, "is_projected", False):
        raise ValueError(
            f"The geometries are in {crs.to_string()} ({crs.name}); expected longitudes and latitudes, "
            "such as EPSG:4326. Reproject with `.to_crs(grid.crs or 4326)`."
        )
    if beyond.any():
        raise ValueError(
            f"Geometry {listing(names[beyond].tolist())} has the bounds {bounds[beyond][0].tolist()}; expected "
            "(longitude, latitude) in degrees. Check the order, or reproject with `.to_crs(4326)`."
        )
    for place in np.flatnonzero(bounds[:, 2] - bounds[:, 0] > 180):
        parts = _polygons_in(shapes[place])
        rings = [[_continuous(ring) for ring in shapely.get_rings(part)] for part in parts]
        polygons = [_without_holes(*map(shapely.Polygon, each)) for each in rings]
        if not all(map(shapely.equals_exact, polygons, parts)):
            is_valid = shapely.is_valid(polygons).all()
            shapes[place] = shapely.union_all(polygons) if is_valid else shapely.MultiPolygon(polygons)


def _continuous(ring: Any) -> np.ndarray:
    """A ring's vertices, with each edge going the short way round. A ring round a pole is closed through the pole.

    An edge along a pole or once round the globe is meant as drawn, and so is ``shapely.box(west, …, east, …)``.
    """
    import shapely

    vertices = shapely.get_coordinates(ring)
    steps, is_polar = np.diff(vertices[:, 0]), np.abs(vertices[:, 1]) > 90 - 1e-6
    jumps = (np.abs(steps) > 180) & ~(is_polar[1:] & is_polar[:-1])
    is_box = np.array_equal(vertices, shapely.get_coordinates(shapely.box(*ring.bounds)))
    is_band = np.allclose(np.abs(steps[jumps]), 360) and jumps.sum() <= 2 and ring.is_simple
    if is_box or not jumps.any() or (is_band and _is_along_the_seam(vertices, jumps)):
        return vertices
    vertices[1:, 0] -= 360 * (np.round(steps / 360) * jumps).cumsum()
    if vertices[-1, 0] == vertices[0, 0]:
        return vertices
    pole = np.copysign(90, np.abs(np.diff(vertices[:, 0])) @ (vertices[1:, 1] + vertices[:-1, 1]))
    nearest = np.argmax(pole * vertices[:-1, 1])  # From there the way to the pole crosses no edge.
    vertices = np.vstack([vertices[nearest:-1], vertices[: nearest + 1] + vertices[-1] - vertices[0]])
    return np.vstack([vertices, [vertices[-1, 0], pole], [vertices[0, 0], pole], vertices[0]])


def _is_along_the_seam(vertices: np.ndarray, jumps: np.ndarray) -> bool:
    """Whether a ring has an edge along a meridian next to each of its jumps, as a band round the globe has."""
    is_meridian = np.diff(vertices[:, 0]) == 0
    return bool((np.roll(is_meridian, 1) | np.roll(is_meridian, -1))[jumps].all())


def _without_holes(shell: Any, *holes: Any) -> Any:
    """A polygon less its holes, in whichever turn of longitude they were drawn."""
    import shapely

    centre = np.mean(shell.bounds[::2])
    moved = [shapely.get_coordinates(hole) - [360 * round((hole.centroid.x - centre) / 360), 0] for hole in holes]
    polygon = shapely.Polygon(shell.exterior, moved)
    if polygon.is_valid or not shapely.is_valid([shell, *holes]).all():
        return polygon
    copies = [shapely.Polygon(hole + np.array([turn, 0])) for hole in moved for turn in (-360, 0, 360)]
    return shell.difference(shapely.union_all(copies))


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


def _polygons_in(shape: Any) -> list[Any]:
    if hasattr(shape, "geoms"):
        return [part for member in shape.geoms for part in _polygons_in(member)]
    return [shape] if shape.geom_type == "Polygon" and not shape.is_empty else []
