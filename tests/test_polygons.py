"""Polygon maps against Shapely's intersection of each polygon with each cell."""

import geopandas
import numpy as np
import pandas as pd
import pytest
import shapely
import torch
import xarray as xr
from hypothesis import assume, given
from hypothesis import strategies as st
from shapely import GeometryCollection, LineString, MultiPolygon, Point, Polygon, box

import gpytorch_affine as ga

EVEN, UNEVEN = np.arange(10) + 0.5, np.array([0.2, 0.9, 1.3, 3.0, 3.1, 5.5, 8.0, 9.5])
GRID = ga.Grid(EVEN, EVEN)
RING = Point(5, 5).buffer(4.3).difference(Point(4.5, 5.2).buffer(2.1))
SHAPES = [
    RING,
    shapely.reverse(RING),
    Polygon(box(1, 1, 9, 9).exterior, [box(2.2, 2.2, 4, 7).exterior]),  # The hole runs the same way.
    MultiPolygon([RING, Point(4.5, 5.2).buffer(1)]),
    GeometryCollection([box(1, 1, 4, 4), GeometryCollection([box(3, 3, 6, 5.5)]), LineString([(0, 0), (-50, 3)])]),
    shapely.force_3d(Polygon([(0.3, 0.1), (9.7, 3), (2, 9.9)]), 7.0),
    box(0, 0, 10, 10),
    box(2.1, 2.1, 2.101, 2.102),
    Polygon([(0, 0), (10, 10), (10, 9.999)]),
]


def overlaps(y, x, shapes):
    def bounds(axis):
        faces = np.r_[1.5 * axis[0] - 0.5 * axis[1], (axis[1:] + axis[:-1]) / 2, 1.5 * axis[-1] - 0.5 * axis[-2]]
        return faces[:-1], faces[1:]

    (south, north), (west, east) = bounds(y), bounds(x)
    cells = shapely.box(west, south[:, None], east, north[:, None]).ravel()
    return np.array([shapely.area(shapely.intersection(shapely.union_all([each]), cells)) for each in shapes])


def dense(rows):
    return rows.matrix.to_dense().detach().numpy()


@pytest.mark.parametrize("y", [EVEN, EVEN[::-1], UNEVEN, UNEVEN[::-1]])
@pytest.mark.parametrize("x", [EVEN, UNEVEN[::-1]])
def test_areas_are_exact(y, x):
    areas, expected = dense(ga.maps.polygons(ga.Grid(y, x), SHAPES, total=True)), overlaps(y, x, SHAPES)
    np.testing.assert_allclose(areas, expected, atol=1e-13)
    assert not areas[expected == 0].any()
    means = dense(ga.maps.polygons(ga.Grid(y, x), SHAPES))
    np.testing.assert_allclose(means, expected / expected.sum(1, keepdims=True), atol=1e-12)


# Quarters often fall on faces and corners.
COORDINATE = st.integers(0, 40).map(lambda n: n / 4) | st.integers(0, 10**6).map(lambda n: n / 10**5)
AXIS = st.sampled_from([EVEN, EVEN[::-1], UNEVEN, UNEVEN[::-1]])


@given(
    st.lists(st.lists(st.tuples(COORDINATE, COORDINATE), min_size=3, max_size=9), min_size=1, max_size=3), AXIS, AXIS
)
def test_any_repaired_scribble_is_covered_exactly(scribbles, y, x):
    shapes = [shape for shape in shapely.make_valid(list(map(Polygon, scribbles))) if shape.area > 1e-9]
    assume(shapes)
    areas = dense(ga.maps.polygons(ga.Grid(y, x), shapes, total=True))
    np.testing.assert_allclose(areas, overlaps(y, x, shapes), atol=1e-11)


@pytest.mark.parametrize("scale, shift", [(30, [330_000, 5_700_000]), (1e-6, [0, 0]), (0.1, [-71.3, 42.1])])
def test_units_and_offsets_do_not_matter(scale, shift):
    grid = ga.Grid(EVEN[::-1] * scale + shift[1], EVEN * scale + shift[0])
    means = dense(ga.maps.polygons(grid, shapely.transform(SHAPES, lambda xy: xy * scale + shift)))
    np.testing.assert_allclose(means, dense(ga.maps.polygons(ga.Grid(EVEN[::-1], EVEN), SHAPES)), atol=1e-8)
    assert np.count_nonzero(means[2]) == 64 - 4


def test_a_polygon_around_a_float32_grid_is_inside_it():
    axis = (170 + EVEN / 10).astype(np.float32)
    np.testing.assert_allclose(dense(ga.maps.polygons(ga.Grid(axis, axis), box(170, 170, 171, 171))), 0.01, rtol=1e-3)


def test_weights_multiply_areas_and_can_be_learned():
    weights = torch.nn.Parameter(torch.rand(10, 10) + 0.1)
    totals, means = (ga.maps.polygons(GRID, SHAPES, weights=weights, total=total) for total in (True, False))
    weights.data[3] *= 5
    expected = overlaps(EVEN, EVEN, SHAPES) * weights.detach().numpy().ravel()
    np.testing.assert_allclose(dense(totals), expected, atol=1e-12)
    np.testing.assert_allclose(dense(means), expected / expected.sum(1, keepdims=True), atol=1e-12)
    totals.apply(torch.ones(100)).sum().backward()
    np.testing.assert_allclose(weights.grad.ravel(), overlaps(EVEN, EVEN, SHAPES).sum(0), atol=1e-12)


def test_weights_may_be_missing_only_outside():
    weights = np.full((10, 10), np.nan)
    weights[1:3, 4:7] = 2
    assert ga.maps.polygons(GRID, box(4, 1, 7, 3), weights=weights, total=True).apply(weights).item() == 24
    with pytest.raises(ValueError, match="weights is NaN"):
        ga.maps.polygons(GRID, box(4, 1, 7.1, 3), weights=weights)
    with pytest.raises(ValueError, match="polygon 0 add up to 0"):
        ga.maps.polygons(GRID, RING, weights=0)


@pytest.mark.parametrize("index", [["b", "c", "a"], pd.MultiIndex.from_tuples([("s", 2), ("s", 1), ("r", 2)])])
def test_targets_are_matched_to_the_index(index):
    table = geopandas.GeoDataFrame({"value": [1.0, 2.0, 3.0]}, index=index, geometry=SHAPES[2:5])
    observed = ga.maps.polygons(GRID, table)
    assert observed.labels.tolist() == list(index)
    assert ga.ExactAffineGP(observed, table["value"].sort_index()).train_targets.tolist() == [1, 2, 3]
    assert ga.maps.polygons(GRID, SHAPES).labels is None


@pytest.mark.parametrize("dims", [("y", "x"), ("x", "y"), ("lon", "lat")])
def test_named_axes_may_come_in_either_order(dims):
    x, y = sorted(dims, key=lambda name: name in ("y", "lat"))
    values = xr.DataArray(np.random.default_rng(0).random((8, 10)), {y: UNEVEN[::-1], x: EVEN}, (y, x))
    totals = ga.maps.polygons(ga.Grid.from_xarray(values, dims, sphere=False), SHAPES, weights=values, total=True)
    np.testing.assert_allclose(totals.apply(values), overlaps(UNEVEN[::-1], EVEN, SHAPES) @ values.values.ravel() ** 2)


def test_coordinate_systems_must_agree():
    grid = ga.Grid.from_xarray(xr.Dataset(coords={"y": EVEN, "x": EVEN}, attrs={"crs": "EPSG:4326"}))
    for crs in (None, 4326, "OGC:CRS84"):
        ga.maps.polygons(grid, geopandas.GeoSeries([RING], crs=crs))
    with pytest.raises(ValueError, match=r"EPSG:32633.*EPSG:4326.*to_crs"):
        ga.maps.polygons(grid, geopandas.GeoSeries([RING], crs=32633))


@pytest.mark.parametrize(
    "shape, error, message",
    [
        (None, ValueError, "is missing"),
        (Polygon(), ValueError, "is empty"),
        (Polygon([(0, 0), (2, 2), (2, 0), (0, 2)]), ValueError, r"is invalid \(Self-intersection"),
        (Point(1, 1), ValueError, "is a Point"),
        (GeometryCollection([Point(1, 1)]), ValueError, "is a GeometryCollection with no area"),
        ("POLYGON ((0 0, 1 1, 1 0, 0 0))", TypeError, "is a str"),
        (box(8, 8, 10.01, 9), ValueError, "leaves the grid: it spans x from 8 to 10.01"),
    ],
)
def test_a_bad_geometry_is_named(shape, error, message):
    with pytest.raises(error, match=f"'Kent' {message}"):
        ga.maps.polygons(GRID, pd.Series([RING, shape], ["Essex", "Kent"]))


@pytest.mark.parametrize(
    "grid, geometries, message",
    [
        (GRID, [], "at least one"),
        (GRID, geopandas.GeoSeries([RING, RING], ["a", "a"]), "repeats 'a'"),
        (GRID, pd.DataFrame({"shape": [RING]}), "no active geometry"),
        (GRID.points, RING, "expected a Grid"),
        (ga.Grid(EVEN), RING, "two axes"),
        (ga.Grid([5], EVEN), RING, "at least 2 points"),
        (ga.Grid(EVEN + 100, EVEN), box(101, 1, 102, 2), "x and y swapped"),
        (ga.Grid(EVEN + 100, EVEN), RING, "coordinate system"),
    ],
)
def test_bad_input_gets_a_message(grid, geometries, message):
    with pytest.raises((TypeError, ValueError), match=message):
        ga.maps.polygons(grid, geometries)


def test_too_many_cells_are_refused():
    grid = ga.Grid(np.arange(10_000), np.arange(10_000))
    with ga.settings.memory_limit(2**26), pytest.raises(ValueError, match="Storing the cells"):
        ga.maps.polygons(grid, box(0, 0, 9000, 9000))
