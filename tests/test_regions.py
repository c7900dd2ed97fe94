"""Means and integrals over polygons with no grid, against sums over the cells of a fine raster."""

import pickle

import geopandas
import numpy as np
import pytest
import shapely
import torch
import xarray as xr
from gpytorch.kernels import MaternKernel
from gpytorch.means import LinearMean, ZeroMean
from numpy.testing import assert_allclose
from scipy.spatial.distance import cdist

import gpytorch_affine as ga

from .test_sphere import area_by_sampling, in_space

SQUARE, TOWN = shapely.box(0, 0, 10, 8), shapely.Point(3, 4).buffer(1.5)
EAST = shapely.Polygon([(5, 0), (10, 0), (10, 8), (8, 8), (9, 3), (6, 4)])
OBSERVED, VALUES = [TOWN, EAST, SQUARE - TOWN - EAST], np.array([1.0, -1.0, 0.3])
TRACTS = [TOWN & shapely.box(0, 0, 3.4, 8), TOWN & shapely.box(3.4, 0, 10, 8)]
ASKED = [*TRACTS, shapely.box(4, 1, 9, 6), shapely.box(1, 1, 2, 2) | shapely.box(8, 6, 9.5, 7)]


def matern(nu=1.5, lengthscale=3.0):
    kernel = MaternKernel(nu=nu).double()
    kernel.lengthscale = torch.tensor(lengthscale, dtype=torch.float64)
    return kernel


def model_of(shapes=OBSERVED, values=VALUES, **options):
    return ga.ExactAffineGP(ga.maps.regions(shapes), values, **{"kernel": matern(), "noise": 0} | options).eval()


def raster(shapes, step):
    """The centres of cells, and each shape's area in each."""
    west, south, east, north = shapely.total_bounds(shapes)
    x, y = (each.ravel() for each in np.meshgrid(np.arange(west, east, step), np.arange(south, north, step)))
    areas = shapely.area(shapely.intersection(np.array(shapes)[:, None], shapely.box(x, y, x + step, y + step)))
    return np.c_[x, y] + step / 2, areas


def covariance_of_means(points, areas, nu, lengthscale):
    r, means = (2 * nu) ** 0.5 * cdist(points, points) / lengthscale, areas / areas.sum(1, keepdims=True)
    return means @ ((1 + r * (nu > 1)) * np.exp(-r)) @ means.T


def assert_is_the_posterior(posterior, joint, values):
    seen, asked = slice(len(values)), slice(len(values), None)
    weights = np.linalg.solve(joint[seen, seen], joint[seen, asked]).T
    variances = np.diag(joint[asked, asked] - weights @ joint[seen, asked])
    assert_allclose((posterior.mean.numpy() - weights @ values) / variances**0.5, 0, atol=0.05)
    assert_allclose(posterior.variance, variances, rtol=0.05)


@pytest.mark.parametrize(("nu", "lengthscale"), [(0.5, 6.0), (1.5, 1.0), (1.5, 20.0)])
def test_the_posterior_is_that_of_the_true_integrals(nu, lengthscale):
    joint = covariance_of_means(*raster(OBSERVED + ASKED, 0.2), nu, lengthscale)
    model = model_of(kernel=matern(nu, lengthscale), mean=ZeroMean())
    assert_is_the_posterior(model(ga.maps.regions(ASKED)), joint, VALUES)


def test_the_likelihood_and_its_gradient():
    def log_likelihood(lengthscale):
        covariance = covariance_of_means(*cells, 1.5, lengthscale)
        return -(VALUES @ np.linalg.solve(covariance, VALUES) + np.linalg.slogdet(2 * np.pi * covariance)[1]) / 2

    cells, model = raster(OBSERVED, 0.25), model_of(kernel=matern(1.5, 10.0), mean=ZeroMean()).train()
    found, raw = (
        model.likelihood(model(model.observed)).log_prob(model.train_targets),
        model.covar_module.raw_lengthscale,
    )
    slope = torch.autograd.grad(found, raw)[0] / raw.sigmoid()
    assert_allclose(found.item(), log_likelihood(10.0), rtol=0.01)
    assert_allclose(slope.item(), (log_likelihood(10.001) - log_likelihood(9.999)) / 0.002, rtol=0.02)


def test_a_town_agrees_with_its_tracts_however_small():
    house = shapely.box(3, 4, 3.001, 4.001)
    tracts = [TRACTS[0] - house, TRACTS[1], house]
    totals = model_of()(ga.maps.regions(tracts, total=True))
    assert_allclose(totals.mean.sum(), VALUES[0] * TOWN.area, rtol=1e-9)
    assert totals.covariance_matrix.sum().abs() < 1e-9 < totals.variance[:2].min()
    assert_allclose(totals.mean[2] / house.area, model_of()([[3.0005, 4.0005]]).mean[0], atol=0.01)
    town = model_of(tracts, [1.0, 2.0, 3.0])(ga.maps.regions([TOWN]))
    assert_allclose(town.mean, shapely.area(tracts) @ [1, 2, 3] / TOWN.area, rtol=1e-9)
    assert town.variance < 1e-9


def test_a_region_a_thousand_lengthscales_wide():
    blocks, county = shapely.box([0, 1], 0, [1, 2], 1), shapely.box(0, 0, 1000, 1000)
    model = model_of([county, *blocks], [0.004, 1.0, -1.0], kernel=matern(0.5, 1.0), mean=ZeroMean())
    half, alone = (
        ga.maps.regions([shapely.box(500, 0, 1000, 1000)]),
        model_of(blocks, [1.0, -1.0], kernel=matern(0.5, 1.0), mean=ZeroMean()),
    )
    variance = 2 * np.pi / county.area  # Any Matérn's integral over the plane is 2π ℓ².
    assert_allclose(model(half).mean, 0.004, atol=0.05 * variance**0.5)
    assert_allclose(model(half).variance, variance, rtol=0.05)
    assert_allclose(model([[0.2, 0.2]]).mean, alone([[0.2, 0.2]]).mean, atol=0.02)
    prior = model.train()(half).variance
    slope = torch.autograd.grad(prior.log(), raw := model.covar_module.raw_lengthscale)[0] / raw.sigmoid()
    assert_allclose(slope.item(), 2, rtol=0.02)


def test_rows_that_repeat_others_add_nothing():
    values = [1.0, 2.0, shapely.area(TRACTS) @ [1, 2] / TOWN.area]
    both = ga.ExactAffineGP(
        [ga.maps.regions(TRACTS), ga.maps.regions([TOWN])],
        [values[:2], values[2:]],
        kernel=matern(),
        mean=ZeroMean(),
        noise=0,
    )
    alone = model_of(TRACTS, values[:2], mean=ZeroMean())
    assert_allclose(both.eval()([[5.0, 5.0]]).mean, alone([[5.0, 5.0]]).mean, atol=0.01)


def test_a_table_in_metres_is_fitted_and_matched_by_label():
    shapes = shapely.transform(OBSERVED + TRACTS, lambda points: 1000 * points + 5e6)
    table = geopandas.GeoDataFrame({"value": VALUES}, ["town", "east", "rest"], geometry=shapes[:3], crs=32633)
    model = ga.ExactAffineGP(ga.maps.regions(table), table.value[::-1], noise=0).eval()
    tracts, in_km = ga.maps.regions(shapes[3:]), model_of(kernel=None)(ga.maps.regions(TRACTS))
    assert_allclose(pickle.loads(pickle.dumps(model))(tracts).mean, in_km.mean, atol=1e-4)
    assert ga.fit(model, uncertainty=False).converged
    assert_allclose(model(tracts).mean.numpy() @ shapely.area(TRACTS), TOWN.area)
    with pytest.raises(ValueError, match=r"EPSG:32632.*EPSG:32633"):
        model(ga.maps.regions(table.set_crs(32632, allow_override=True)))
    with pytest.raises(ValueError, match="on a plane"):
        model(ga.maps.regions(TRACTS, sphere=True))


def test_regions_and_rasters_agree_on_which_is_x():
    y, x = np.arange(0.25, 8, 0.5), np.arange(0.25, 10, 0.5)
    points, model = np.stack(np.meshgrid(x, y), -1).reshape(-1, 2), model_of()
    for grid in (ga.Grid(y, x), ga.Grid.from_xarray(xr.Dataset(coords={"y": y, "x": x}))):
        assert_allclose(model(grid).mean, model(points).mean, atol=1e-9)
        cells = ga.ExactAffineGP(grid, points[:, 0], kernel=matern(), noise=1e-6).eval()
        assert_allclose(cells(ga.maps.regions(TRACTS)).mean, shapely.get_x(shapely.centroid(TRACTS)), atol=1e-3)
        mixed = [ga.maps.regions(OBSERVED[:1]), ga.maps.polygons(grid, OBSERVED[1:])]
        mixed = ga.ExactAffineGP(mixed, [VALUES[:1], VALUES[1:]], kernel=matern(), noise=0).eval()
        assert_allclose(mixed(grid).mean, model(points).mean, atol=0.05)


def test_stations_may_be_geometries():
    points, grid = np.array([[1.0, 2.0], [7.0, 3.0]]), ga.Grid([0.0, 4.0], [0.0, 8.0])
    stations = geopandas.GeoSeries.from_xy(*points.T)
    assert_allclose(model_of()(stations).mean, model_of()(points).mean)
    raster = ga.ExactAffineGP(grid, [1.0, 2.0, 3.0, 4.0]).eval()
    assert_allclose(raster(stations).mean, raster(points[:, ::-1]).mean)
    on_earth = ga.ExactAffineGP(stations.set_crs(4326), [1.0, 2.0], noise=0).eval()
    assert_allclose(on_earth(ga.Grid([2.0, 3.0], [361.0, 367.0], sphere=True)).mean[[0, 3]], [1, 2])
    with pytest.raises(TypeError, match=r"maps\.regions"):
        raster(stations.buffer(1))


def test_regions_by_time():
    times, values = ga.Grid([0.0, 1.0, 2.0]), np.random.default_rng(0).normal(size=(3, 3))
    model = ga.ExactAffineGP(ga.maps.outer(ga.maps.regions(OBSERVED), times), values, noise=0).eval()
    whole = model(ga.maps.outer(ga.maps.regions([SQUARE]), times))
    assert_allclose(whole.mean, shapely.area(OBSERVED) @ values / SQUARE.area, atol=1e-8)
    tracts = model(ga.maps.outer(ga.maps.regions(TRACTS), times))
    assert_allclose(shapely.area(TRACTS) @ tracts.mean.view(2, 3).numpy() / TOWN.area, values[0], atol=0.01)
    assert_allclose(model(ga.maps.outer(ga.Grid([1.0], [7.0]), ga.Grid([2.0]))).mean, model([[7.0, 1.0, 2.0]]).mean)


def test_means_trends_and_selections():
    mean = LinearMean(2).double()
    model, asked = model_of(mean=mean).train(), ga.maps.regions(ASKED)
    centroids = torch.tensor(shapely.get_coordinates(shapely.centroid(ASKED)))
    assert_allclose(model(asked).mean.detach(), mean(centroids).detach())
    slopes = model_of(ASKED, centroids @ torch.tensor([2.0, 3.0]).double(), trend="linear").trend_coefficients()
    assert_allclose(slopes.mean, [0, 2, 3], atol=1e-7)
    variational = ga.VariationalAffineGP(asked, centroids[:, 0], kernel=matern(), noise=0.01, inducing=8).eval()
    assert_allclose(variational(asked[3]).variance, variational(asked).variance[3:], rtol=0.02)


def test_regions_on_the_sphere():
    meant = [
        shapely.box(150, 40, 185, 80),
        shapely.Polygon([(185, 40), (220, 40), (185, 80)]),
        shapely.box(170, 50, 200, 60),
    ]
    given = [shapely.box(150, 40, -175, 80), meant[1], shapely.box(170, 50, -160, 60)]
    observed, asked = (ga.maps.regions(geopandas.GeoSeries(each, crs=4326)) for each in (given[:2], given[2:]))
    model = ga.ExactAffineGP(observed, VALUES[:2], kernel=matern(1.5, 2000.0), mean=ZeroMean(), noise=0).eval()
    points, areas = raster(meant, 1.25)
    joint = covariance_of_means(in_space(*points.T[::-1]), areas * np.cos(np.radians(points[:, 1])), 1.5, 2000.0)
    assert_is_the_posterior(model(asked), joint, VALUES[:2])
    grid = ga.Grid(np.arange(50.5, 60), np.arange(170.5, 200), sphere=True)
    assert_allclose(model(ga.maps.pool(grid, grid.shape)).mean, model(asked).mean, atol=0.01)
    totals = ga.maps.regions(given, total=True, sphere=True)
    assert_allclose(totals.apply(np.ones(len(totals.points))), list(map(area_by_sampling, meant)), rtol=1e-6)


def test_bad_regions_are_refused():
    with pytest.raises(ValueError, match="invalid"):
        ga.maps.regions([shapely.Polygon([(0, 0), (1, 1), (1, 0), (0, 1)])])
    with pytest.raises(TypeError, match=r"maps\.polygons"):
        ga.maps.regions(ga.Grid([0, 1], [0, 1]), OBSERVED)
