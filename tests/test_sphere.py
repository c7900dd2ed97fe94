"""Longitudes and latitudes, and CF cell bounds."""

import copy
import pickle

import gpytorch
import numpy as np
import pandas as pd
import pytest
import shapely
import torch
import xarray as xr
from gpytorch.kernels import MaternKernel, RBFKernel, ScaleKernel
from gpytorch.means import ZeroMean
from numpy.testing import assert_allclose
from scipy.spatial.distance import cdist

import gpytorch_affine as ga
from gpytorch_affine._routes.tiles import kernel_matrix
from gpytorch_affine._support.cost import Cost
from gpytorch_affine.maps._products import factor_boxes

R = 6371.0
LAT, LON = np.arange(-82.5, 90, 15), np.arange(7.5, 360, 15)
STATIONS = pd.DataFrame({"lon": [-179.0, 179.0, 10.0, 400.0], "lat": [5.0, 5.0, 90.0, -40.0]})


def in_space(lat, lon):
    lat, lon = (np.radians(np.ravel(each)) for each in (lat, lon))
    return R * np.stack([np.cos(lat) * np.cos(lon), np.cos(lat) * np.sin(lon), np.sin(lat)], -1)


def field(lat=LAT, lon=LON):
    x, y, z = in_space(*np.meshgrid(lat, lon, indexing="ij")).T / R
    values = np.sin(3 * x) + y * z + np.cos(4 * z)
    return xr.DataArray(values.reshape(len(lat), -1), {"lat": lat, "lon": lon})


def matern(first, second, lengthscale=3000.0):
    r = 3**0.5 * cdist(first / lengthscale, second / lengthscale)
    return (1 + r) * np.exp(-r)


def kernel_in_km():
    kernel = MaternKernel(nu=1.5).double()
    kernel.lengthscale = torch.tensor(3000.0, dtype=torch.float64)
    return kernel


def block_matrix():
    areas = np.diff(np.sin(np.radians(np.arange(-90, 91, 15)))).reshape(4, 3)
    rows = np.kron(np.eye(4), np.ones(3)) * (areas / areas.sum(1, keepdims=True)).ravel()
    return np.kron(rows, np.kron(np.eye(8), np.ones(3) / 3))


def test_a_posterior_at_stations_is_that_of_chords_in_km():
    data, matrix = field(), block_matrix()
    blocks = ga.maps.pool(ga.Grid.from_xarray(data), 3)
    targets = matrix @ data.values.ravel()
    model = ga.ExactAffineGP(blocks, targets, kernel=kernel_in_km(), mean=ZeroMean(), noise=0.01).eval()
    cells, asked = in_space(*np.meshgrid(LAT, LON, indexing="ij")), in_space(STATIONS.lat, STATIONS.lon)
    cross = matern(asked, cells) @ matrix.T
    weights = np.linalg.solve(matrix @ matern(cells, cells) @ matrix.T + 0.01 * np.eye(32), cross.T).T
    renamed = STATIONS.rename(columns={"lon": "Longitude", "lat": "Latitude"})
    for query in (STATIONS, STATIONS[["lat", "lon"]].values, blocks.grid.points_at(renamed)):
        assert_allclose(model(query).mean.detach(), weights @ targets, atol=1e-8)
        assert_allclose(model(query).variance.detach(), 1 - (weights * cross).sum(1), atol=1e-8)


def test_the_default_kernel_and_its_gradient_with_a_further_axis():
    grid = ga.Grid([0.0, 1.0, 3.0], LAT[::3], LON[::5], sphere=(1, 2))
    values = np.random.default_rng(0).normal(size=len(grid))
    model = ga.ExactAffineGP(grid, values, mean=ZeroMean(), noise=0.1)
    base, scale = model.covar_module.base_kernel, model.covar_module.outputscale.item()
    base.lengthscale = torch.tensor([2.0, 2000.0, 5000.0], dtype=torch.float64)
    time, lat, lon = grid.points.numpy().T

    def log_likelihood(logs):
        points = np.c_[time, in_space(lat, lon)]
        covariance = scale * matern(points, points, np.exp(logs)[[0, 2, 2, 1]]) + 0.1 * np.eye(len(grid))
        return -(values @ np.linalg.solve(covariance, values) + np.linalg.slogdet(2 * np.pi * covariance)[1]) / 2

    found, logs = model.likelihood(model(grid)).log_prob(model.train_targets), np.log([2.0, 2000.0, 5000.0])
    slopes = [(log_likelihood(logs + step) - log_likelihood(logs - step)) / 2e-5 for step in 1e-5 * np.eye(3)]
    assert_allclose(found.item(), log_likelihood(logs), rtol=1e-9)
    assert_allclose(torch.autograd.grad(found, base.raw_lengthscale)[0][0], slopes, rtol=1e-5)


@pytest.mark.parametrize("lon", [LON, LON[9:1:-1], np.arange(0, 360, 40)], ids=["closed", "regional", "odd"])
def test_ffts_along_parallels(lon, monkeypatch):
    grid, finer = (ga.Grid(lon, lat, [0.0, 1.0], sphere=(1, 0)) for lat in (LAT[[0, 1, 5, 6]], LAT[::2]))
    monkeypatch.setattr(kernel_matrix, "tiles_cost", lambda *_: Cost(1.0, 1.0, 1.0))  # Tiles would win at this size.
    matrix = np.random.default_rng(0).normal(size=(3, len(grid)))
    results = []
    for route in ("rings", "tiles"):
        model = ga.ExactAffineGP(ga.AffineMap(grid, matrix), [1.0, -2.0, 0.5], noise=0.1)
        with ga.settings.covariance_route(route):
            covariance = model(grid).lazy_covariance_matrix
            products = covariance @ torch.from_numpy(matrix.T)
            between = model(model.observed).covariance_matrix
            slopes = torch.autograd.grad(
                products.square().sum() + between.square().sum(), list(model.covar_module.parameters())
            )
            results.append([products.detach(), between.detach(), *slopes, model.eval()(finer).mean])
            assert model.routes().covariance == (route,)
    for ours, expected in zip(*results, strict=True):
        assert_allclose(ours, expected, rtol=1e-8, atol=1e-10)


def test_a_fit_does_not_depend_on_where_the_seam_is():
    results = []
    for data in (field(lon=LON - 180), field(lon=np.roll(LON, 6)).sortby("lat", ascending=False).T):
        grid = ga.Grid.from_xarray(data)
        blocks = ga.maps.pool(grid, 2)
        model = ga.ExactAffineGP(blocks, blocks.apply(field()), noise=0)
        assert ga.fit(model, uncertainty=False).converged
        results.append(model(STATIONS).mean.detach())
    assert_allclose(results[1], results[0], atol=2e-3)
    posterior = grid.to_xarray(model(grid))
    assert (posterior.lon == data.lon).all()
    assert (abs(posterior["mean"] - data) < 2.5 * posterior["std"]).mean() > 0.9


def test_stations_alone_are_on_the_sphere_in_every_model():
    data = field()
    grid, chosen = ga.Grid.from_xarray(data), np.random.default_rng(0).permutation(data.size)[:40]
    points, values = grid.points[chosen], data.values.ravel()[chosen]
    seen, asked = in_space(*points.numpy().T), in_space(*grid.points.numpy().T)
    expected = matern(asked, seen) @ np.linalg.solve(matern(seen, seen) + 0.01 * np.eye(40), values)
    prior = {"kernel": kernel_in_km().requires_grad_(False), "mean": ZeroMean(), "noise": 0.01}
    for stations in (copy.deepcopy(points), pd.DataFrame(points.numpy(), columns=["lat", "lon"])):
        assert_allclose(ga.ExactAffineGP(stations, values, **prior).eval()(grid).mean, expected, atol=1e-8)
    ga.fit(variational := ga.VariationalAffineGP(points, values, inducing=points, **prior))
    assert_allclose(variational(grid).mean, expected, atol=1e-3)
    block = ga.Block(ga.AffineMap(points))
    kernel = ga.AffineKernel(kernel_in_km(), block)
    assert_allclose(kernel(block.inputs(grid), block.inputs(block.maps[0])).to_dense().detach(), matern(asked, seen))
    with pytest.raises(ValueError, match=r"on a plane.*points_at"):
        ga.ExactAffineGP(points.numpy(), values).eval()(grid)


@pytest.mark.parametrize("trend", ["linear", field() ** 2], ids=["linear", "covariate"])
def test_a_trend_has_no_seam(trend):
    blocks = ga.maps.pool(ga.Grid.from_xarray(field()), 3)
    model = ga.ExactAffineGP(blocks, blocks.apply(field() + 3 * field() ** 2), trend=trend).eval()
    assert_allclose(*model([[10.0, -170.0], [10.0, 190.0]]).mean)
    assert len(model.trend_coefficients().names) == (4 if isinstance(trend, str) else 2)


def test_transforms_see_degrees():
    grid, scale = ga.Grid(LAT[:2], LON[:3], sphere=True), ga.Pointwise(scale=lambda points: points[..., 0])
    model = ga.ExactAffineGP(grid, np.zeros(6), kernel=ga.AffineKernel(kernel_in_km(), scale))
    lat, lon = grid.points.numpy().T
    expected = np.outer(lat, lat) * matern(in_space(lat, lon), in_space(lat, lon))
    assert_allclose(model(grid).covariance_matrix.detach(), expected)


@pytest.mark.parametrize(
    "lat", [LAT, np.arange(90, -91, -30, dtype="float32"), np.degrees(np.arcsin(np.polynomial.legendre.leggauss(8)[0]))]
)
@pytest.mark.parametrize("lon", [LON, np.arange(0, 361, 45), np.roll(LON, 5)])
def test_cells_cover_the_globe_once(lat, lon):
    grid = ga.Grid(lat, lon, sphere=True)
    whole = ga.maps.polygons(grid, [shapely.box(-180, -90, 180, 90)], total=True)
    assert_allclose(grid.areas.sum(), 4 * np.pi * R**2)
    assert_allclose(whole.matrix.to_dense()[0], grid.areas.flatten(), rtol=1e-9)


def test_means_weigh_cells_by_area():
    data = field()
    grid, expected = ga.Grid.from_xarray(data), block_matrix() @ data.values.ravel()
    labels = np.arange(32).reshape(4, 8).repeat(3, 0).repeat(3, 1)
    cosines = np.cos(np.radians(data.lat))
    for weights in (None, cosines, xr.ones_like(data, dtype=bool), grid.areas):
        assert_allclose(ga.maps.average(grid, labels, weights).apply(data), expected)
    twice = ga.maps.pool(ga.maps.pool(grid, 3), (4, 8))
    assert_allclose(twice.apply(data), data.weighted(cosines).mean())
    assert_allclose(ga.maps.total(grid, 0 * labels).apply(data), data.sum())


def area_by_sampling(shape):
    """The area in km² of a polygon that is drawn without a jump, from thin bands of latitude."""
    edges = np.linspace(shape.bounds[1], shape.bounds[3], 2001)
    bands = shapely.area(shapely.intersection(shape, shapely.box(-720, edges[:-1], 720, edges[1:])))
    return bands @ np.cos(np.radians(edges[1:] + edges[:-1]) / 2) * np.radians(R) ** 2


ACROSS = [(150, -10), (230, 5), (200, 70), (160, 40)]
HOLE = [(175, 10), (190, 10), (185, 30)]


def wrapped(ring):
    return [((x + 180) % 360 - 180, y) for x, y in ring]


@pytest.mark.parametrize(
    ("given", "meant"),
    [
        (shapely.Polygon(wrapped(ACROSS), [wrapped(HOLE[::-1])]), shapely.Polygon(ACROSS, [HOLE])),
        (shapely.box(170, 0, -170, 10), shapely.box(170, 0, 190, 10)),
        (shapely.box(-170, 0, 170, 10), shapely.box(-170, 0, 170, 10)),
        (shapely.Polygon([(350, 0), (20, 0), (5, 33)]), shapely.Polygon([(-10, 0), (20, 0), (5, 33)])),
        (shapely.Polygon([(x, -70) for x in range(-180, 180, 60)]), shapely.box(-180, -90, 180, -70)),
        (shapely.box(-180, 10, 180, 20).reverse(), shapely.box(-180, 10, 180, 20)),
    ],
)
def test_polygons_across_seams_and_poles(given, meant):
    rows = [ga.maps.polygons(ga.Grid.from_xarray(field(lon=lon)), [given], total=True) for lon in (LON, LON - 180)]
    assert_allclose(rows[0].matrix.to_dense().sum(), area_by_sampling(meant), rtol=1e-6)
    assert (rows[0].matrix.to_dense() > 1).sum() == (rows[0].matrix.to_dense() != 0).sum()
    assert_allclose(rows[0].apply(field()), rows[1].apply(field()))
    cell = meant.intersection(shapely.box(180, 0, 195, 15) | shapely.box(-180, 0, -165, 15))
    expected = 0 if cell.is_empty else area_by_sampling(cell)
    assert_allclose(rows[0].matrix.to_dense().view(12, 24)[6, 12], expected, rtol=1e-6)


def test_a_regional_grid_that_is_sorted_across_the_date_line():
    grid = ga.Grid([0, 10], [-175, -165, 165, 175], sphere=True)
    assert_allclose(grid.areas[0], grid.areas[0, 0].expand(4))
    assert_allclose(ga.maps.polygons(grid, [shapely.box(170, 0, 190, 5)]).apply([[1.0, 9, 9, 3]] * 2), [2])
    with pytest.raises(ValueError, match="leaves the grid"):
        ga.maps.polygons(grid, [shapely.box(150, 0, 170, 5)])


@pytest.mark.parametrize("total", [False, True])
def test_cosine_weights_give_what_they_gave_on_the_plane(total):
    data, shapes = field(), [shapely.box(0, 0, 30, 90)]
    weights = np.cos(np.radians(data.lat)) * (data > 0)
    rows = [
        ga.maps.polygons(ga.Grid.from_xarray(data, sphere=sphere), shapes, weights=weights, total=total).apply(data)
        for sphere in (None, False)
    ]
    assert_allclose(*rows)
    with pytest.warns(UserWarning, match="include cos"):
        ga.maps.polygons(ga.Grid.from_xarray(data), shapes, weights=weights * data)


def test_states_in_degrees_and_in_km_are_not_confused():
    def model(sphere):
        return ga.ExactAffineGP(ga.Grid.from_xarray(field(), sphere=sphere), field(), kernel=ScaleKernel(RBFKernel()))

    def wrapped_kernel(sphere):
        return ga.AffineKernel(RBFKernel(), ga.Block(ga.AffineMap(ga.Grid(LAT, LON, sphere=sphere))))

    for build in (model, wrapped_kernel):
        for stored, loading, message in ((False, True, "sphere=False"), (True, False, "sphere=True")):
            build(stored).load_state_dict(build(stored).state_dict())
            with pytest.raises(ValueError, match=message):
                build(loading).load_state_dict(build(stored).state_dict())
    original = model(True).eval()
    assert torch.equal(pickle.loads(pickle.dumps(original))(STATIONS).mean, original(STATIONS).mean)


def test_what_was_written_for_a_plane_is_refused():
    grid = ga.Grid(LAT, LON, sphere=True)
    with pytest.raises(ValueError, match="all or none"):
        ga.ExactAffineGP(grid, field(), kernel=gpytorch.kernels.RBFKernel(active_dims=(0, 1)))
    with pytest.raises(ValueError, match="beyond a pole"):
        ga.Grid(LON, LAT, sphere=True)
    with pytest.raises(ValueError, match="beyond a pole"):
        ga.ExactAffineGP(grid, field()).eval()([[120.0, 10.0]])
    with pytest.raises(ValueError, match="by area"):
        ga.ExactAffineGP(grid, field()).eval()(ga.maps.boxes([[0, 0]], [[90, 30]]))
    with pytest.raises(ValueError, match="on a plane"):
        ga.stack([grid, ga.Grid.from_xarray(field(), sphere=False)])
    assert ga.Grid.from_xarray(field().assign_attrs(crs="EPSG:32633")).sphere is None


def with_bounds(edges, centres, name="x", other="y"):
    bounds = (name, "nv"), np.stack([edges[:-1], edges[1:]], -1)
    return xr.Dataset({"bounds": bounds}, {other: [0.5, 1.5], name: (name, centres, {"bounds": "bounds"})})


@pytest.mark.parametrize("step", [1, -1])
def test_cells_have_their_cf_bounds(step):
    edges = np.array([0.0, 1, 2, 6, 14])[::step]
    data = with_bounds(edges, np.array([0.5, 1.5, 4, 10])[::step])
    grid = pickle.loads(pickle.dumps(ga.Grid.from_xarray(data, ("y", "x"))))
    areas = ga.maps.polygons(grid, [shapely.box(1, 0, 7, 1)], total=True).matrix.to_dense()
    assert_allclose(areas[0, :4], [0, 1, 4, 1][::step])
    assert_allclose(grid.faces[1], edges)
    globe = ga.Grid.from_xarray(with_bounds(edges, data.x.values, "lat", "lon"), ("lat", "lon"))
    assert_allclose(globe.areas[:, 0], R**2 * np.radians(1) * abs(np.diff(np.sin(np.radians(edges)))))
    with pytest.raises(ValueError, match="outside its bounds"):
        ga.Grid.from_xarray(with_bounds(1000 * edges, data.x.values), ("y", "x"))


def test_four_bands_of_latitude_do_not_vouch_for_a_smooth_field():
    grid = ga.Grid(LAT, LON, sphere=True)
    truth = 30 * np.cos(np.radians(LAT))[:, None] ** 2 + 3 * np.sin(np.radians(2 * LON))
    blocks = ga.maps.pool(grid, 3)
    model = ga.ExactAffineGP(blocks, blocks.apply(truth), noise=0)
    assert ga.fit(model).converged
    posterior = model(grid)
    errors = (posterior.mean - torch.tensor(truth).flatten()).abs()
    assert (errors < 1.96 * posterior.stddev).double().mean() > 0.95
    assert errors.square().mean() < 1.2**2  # With the lengthscale of z free, it is about 1.9².


def test_a_model_of_stations_takes_a_grid_in_the_other_order():
    grid = ga.Grid(LAT[::4], LON[::6], sphere=True)
    model = ga.ExactAffineGP(STATIONS, np.arange(4.0), noise=0.1).eval()
    expected = model(pd.DataFrame(np.array(grid.points.tolist()), columns=["lat", "lon"])).mean
    assert_allclose(model(grid).mean, expected)
    assert_allclose(model(ga.maps.pool(grid, (1, 2))).mean, expected.view(-1, 2).mean(-1))


def test_regions_by_periods_may_be_asked_in_the_other_order():
    regions = ga.maps.regions([shapely.box(0, 0, 2, 2), shapely.box(2, 0, 5, 2)], sphere=True)
    months = ga.maps.boxes(pd.period_range("2024-01", periods=3, freq="M"))
    model = ga.ExactAffineGP(ga.maps.outer(regions, months), np.arange(6.0), noise=0.1).eval()
    swapped = ga.maps.outer(months, regions)
    assert factor_boxes(model._rows(swapped).parts[0])  # Otherwise the two sets of nodes are joined.
    expected, found = model(ga.maps.outer(regions, months)), model(swapped)
    assert_allclose(found.mean.view(3, 2).T.flatten(), expected.mean, rtol=1e-6)
    assert_allclose(found.variance.view(3, 2).T.flatten(), expected.variance, rtol=1e-6)
