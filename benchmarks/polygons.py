"""Building a polygon map. Usage: python -m benchmarks.polygons"""

from functools import partial

import numpy as np
import shapely

import gpytorch_affine as ga

from .harness import Workload

SIDE = 1024
AXIS = np.arange(SIDE) + 0.5


def inputs(count):
    """Voronoi zones that tile the grid, with a vertex every two cells, and a raster to average."""
    random, extent = np.random.default_rng(0), shapely.box(0, 0, SIDE, SIDE)
    zones = shapely.voronoi_polygons(shapely.multipoints(SIDE * random.random((count, 2))), extend_to=extent)
    return shapely.segmentize(shapely.intersection(shapely.get_parts(zones), extent), 2), random.random((SIDE, SIDE))


def ours(count):
    zones, values = inputs(count)
    return lambda: [ga.maps.polygons(ga.Grid(AXIS, AXIS), zones).apply(values)]


def intersections(count):
    """Shapely's vectorised intersection, for only those cells that a zone's boundary crosses."""
    zones, values = inputs(count)

    def run():
        y, x = np.indices((SIDE, SIDE)).reshape(2, -1)
        boxes = shapely.box(x, y, x + 1, y + 1)
        shapely.prepare(zones)
        rows, cells = shapely.STRtree(boxes).query(zones, "intersects")
        areas, cut = np.ones(len(rows)), ~shapely.contains_properly(zones[rows], boxes[cells])
        areas[cut] = shapely.area(shapely.intersection(zones[rows[cut]], boxes[cells[cut]]))
        return [np.bincount(rows, areas * values.ravel()[cells]) / np.bincount(rows, areas)]

    return run


WORKLOADS = [
    Workload(f"Polygons: {count:,} on 1024²", target, partial(ours, count), partial(intersections, count))
    for count, target in ((3000, "seconds"), (30_000, ""))
]
