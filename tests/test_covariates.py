"""Covariates as data, against dense universal kriging."""

import copy
import pickle

import numpy as np
import pandas as pd
import pytest
import torch
import xarray as xr
from gpytorch.kernels import MultitaskKernel

import gpytorch_affine as ga

from .oracle import assert_close, assert_posterior, gram, indicator, matern

RNG = np.random.default_rng(0)
RASTERS = xr.Dataset(
    {name: (("y", "x"), size * RNG.random((4, 6))) for name, size in (("height", 900), ("forest", 1))},
    {"y": 5e6 - 250.0 * np.arange(4), "x": 4e5 + 250.0 * np.arange(6)},
)
GRID, CELLS = ga.Grid.from_xarray(RASTERS), RASTERS.to_dataframe().reset_index()
NAMES, ZONES, TARGETS = ["height", "forest"], np.arange(24) // 3, RNG.normal(size=8)
VALUES = CELLS[NAMES].to_numpy(copy=True)


def kriging(kernel, points, covariates, observed, query, targets, noise):
    """The moments of the query and of the coefficients, from the bordered system."""
    prior, basis = gram(kernel, points).detach(), torch.tensor(np.column_stack([np.ones(len(points)), covariates]))
    seen, count = observed @ basis, basis.shape[1]
    marginal = observed @ prior @ observed.T + noise * torch.eye(len(observed))
    system = torch.cat([torch.cat([marginal, seen], 1), torch.nn.functional.pad(seen.T, (0, count))])
    cross, inverse = torch.cat([observed @ prior @ query.T, (query @ basis).T]), system.inverse()
    solved = inverse[:, : len(observed)] @ torch.as_tensor(targets)
    field = cross.T @ solved, query @ prior @ query.T - cross.T @ inverse @ cross
    return field, (solved[-count:], -inverse[-count:, -count:])


def model_of(observed, trend, targets=TARGETS):
    return ga.ExactAffineGP(observed, targets, kernel=matern(lengthscale=600), noise=0.1, trend=trend).eval()


def check(model, query, covariates=VALUES):
    matrices = indicator(torch.tensor(ZONES), average=True), torch.eye(24).double()
    field, coefficients = kriging(matern(lengthscale=600), GRID.points, covariates, *matrices, TARGETS, 0.1)
    assert_posterior(model(query), *field, 1e-6)
    assert_posterior(model.trend_coefficients(), *coefficients, 1e-6)


SHUFFLED = CELLS.sample(frac=1, random_state=0)
ON_A_GRID = {
    "array": VALUES.reshape(4, 6, 2),
    "flat": torch.tensor(VALUES),
    "bands": VALUES.T.reshape(2, 4, 6),
    "list": list(VALUES.T),
    "dataset": RASTERS.transpose("x", "y").sortby("y"),
    "renamed": RASTERS.rename(y="northing", x="easting"),
    "larger": RASTERS.reindex(x=4e5 + 250.0 * np.arange(-2, 9), fill_value=3.0),
    "stacked": RASTERS.to_dataarray().stack(cell=("x", "y")),
    "dict": {"height": RASTERS.height, "forest": RASTERS.forest.to_pandas()[::-1]},
    "table": CELLS[NAMES],
    "indexed": SHUFFLED.set_index(["x", "y"]),
}


@pytest.mark.parametrize("form", ON_A_GRID)
def test_covariates_on_a_grid(form):
    model = model_of(ga.maps.average(GRID, ZONES), ON_A_GRID[form])
    check(model, GRID)
    unnamed = form in ("array", "flat", "bands", "list")
    assert model.trend_coefficients().names == ("constant", *(["covariate_0", "covariate_1"] if unnamed else NAMES))


@pytest.mark.parametrize(
    "trend", [VALUES, SHUFFLED[NAMES], SHUFFLED.set_index(["x", "y"]), RASTERS, xr.Dataset(SHUFFLED[NAMES])]
)
def test_covariates_at_points(trend):
    observed = np.eye(8) @ ga.maps.average(CELLS[["y", "x"]], ZONES)
    model = pickle.loads(pickle.dumps(model_of(observed, trend)))
    check(copy.deepcopy(model), CELLS[["x", "y"]])
    assert_close(model(GRID.points.flip(0).float()).mean, model(GRID).mean.flip(0))


def test_points_without_names_take_the_order_in_which_they_lie_in_a_raster():
    check(model_of(ga.maps.average(GRID.points, ZONES), RASTERS.transpose("x", "y")), GRID.points)
    with pytest.raises(ValueError, match="in 2 of their orders"):
        model_of(RNG.random((8, 2)), RASTERS.assign_coords(y=np.arange(4), x=np.arange(6)))


def test_longitudes_may_differ_by_a_turn():
    rasters = RASTERS.rename(y="lat", x="lon").assign_coords(lat=np.arange(4), lon=np.arange(-3, 3))
    observed = ga.maps.average(grid := ga.Grid.from_xarray(rasters), ZONES)
    model = model_of(observed, rasters.assign_coords(lon=rasters.lon % 360))
    assert_close(model(grid).mean, model_of(observed, VALUES)(grid).mean)
    with pytest.raises(ValueError, match="unknown in the query"):
        model([[1.0, 40.0]])


def test_coordinates_among_the_columns_place_the_rows():
    model = model_of(ga.maps.average(GRID, ZONES), SHUFFLED[["y", "x", "height"]].reset_index(drop=True))
    centred = CELLS[["y", "x", "height"]] - [5e6, 4e5, 0]
    assert_close(model(GRID).mean, model_of(ga.maps.average(GRID, ZONES), centred.to_numpy())(GRID).mean, 1e-7)


def test_categories_become_indicators():
    cover = pd.Series(RNG.choice(["town", "field", "wood"], 24), name="cover")
    model = model_of(ga.maps.average(GRID, ZONES), cover)
    check(model, GRID, np.column_stack([cover == "town", cover == "wood"]))
    assert model.trend_coefficients().names == ("constant", "cover[town]", "cover[wood]")


def test_a_covariate_may_lack_a_dimension():
    check(model_of(ga.maps.average(GRID, ZONES), RASTERS.height[0]), GRID, np.tile(VALUES[:6, 0], 4))


def test_a_raster_is_constant_in_its_cells():
    stations = GRID.points + torch.tensor(RNG.uniform(-120, 120, (24, 2)))
    model = model_of([ga.maps.average(GRID, ZONES), stations[:3]], RASTERS, [TARGETS, [1.0, 0.0, 2.0]])
    observed = torch.block_diag(indicator(torch.tensor(ZONES), average=True), torch.eye(24)[:3])
    problem = torch.cat([GRID.points, stations]), np.tile(VALUES, (2, 1)), observed, torch.eye(48).double()[24:]
    field, _ = kriging(matern(lengthscale=600), *problem, np.append(TARGETS, [1, 0, 2]), 0.1)
    assert_posterior(model(stations), *field, 1e-6)


def test_boxes_take_the_exact_mean_of_a_raster():
    lower = np.array([5e6 - 850, 4e5 - 100]) + RNG.uniform(0, 400, (6, 2))
    upper = lower + RNG.uniform(0, 500, (6, 2)) * (np.arange(6) > 0)[:, None]
    upper[0, 0] += 300  # A line.
    shares = []
    for axis, centres in enumerate((RASTERS.y.values, RASTERS.x.values)):
        ends = (np.clip(each[:, [axis]], centres - 125, centres + 125) for each in (upper + 1e-7, lower))
        overlap = np.subtract(*ends)
        shares.append(overlap / overlap.sum(-1, keepdims=True))
    heights = np.einsum("py,px,yx->p", *shares, RASTERS.height.values)
    boxes = ga.maps.boxes(*(pd.DataFrame(each, columns=["y", "x"]) for each in (lower, upper)))
    model = model_of(boxes, RASTERS.height, 2 + 0.01 * heights)
    assert_close(model.trend_coefficients().mean, [2, 0.01], 1e-6)
    with pytest.raises(ValueError, match="'height' is unknown in the query at index 0"):
        model(ga.maps.boxes([[5e6, 4e5]], [[5e6 + 130, 4e5 + 10]]))


@pytest.mark.parametrize("dated", [False, True])
def test_an_indicator_may_run_ahead_of_the_totals(dated):
    index = pd.date_range("2024-01-01", periods=30) if dated else pd.Index(1990 + np.arange(30))
    series, times = pd.Series(RNG.random(30), index), torch.arange(30.0).double().unsqueeze(-1)
    support, query = (
        ga.Grid.from_xarray(xr.Dataset(coords={"time": each})) if dated else each for each in (index[:24], index)
    )
    model = ga.ExactAffineGP(
        ga.maps.total(support, ZONES), TARGETS, kernel=matern(0.5, 4), noise=0.1, trend=series[::-1]
    )
    observed = torch.nn.functional.pad(indicator(torch.tensor(ZONES)), (0, 6))
    field, _ = kriging(matern(0.5, 4), times, series, observed, torch.eye(30).double(), TARGETS, 0.1)
    assert_posterior(model.eval()(query), *field, 1e-6)


def test_a_fit_with_sea_cells_equals_that_without_them():
    land = CELLS.x > 4e5
    zones, trend = np.where(land, ZONES, -1), RASTERS.where(RASTERS.x > 4e5)
    models = [
        ga.ExactAffineGP(observed, TARGETS, kernel=matern(lengthscale=600), noise=0.1, trend=covariates)
        for observed, covariates in (
            (ga.maps.average(GRID, zones), trend),
            (ga.maps.average(GRID.points[land.to_numpy(copy=True)], zones[land]), VALUES[land]),
        )
    ]
    first, second = (ga.fit(model, uncertainty=False, progress=False).log_likelihood for model in models)
    assert first == pytest.approx(second, abs=1e-4)
    assert models[0](ga.AffineMap(GRID)[land.to_numpy()]).stddev.isfinite().all()
    with pytest.raises(ValueError, match="'height', 'forest' is unknown in the query at index 0, 6, 12, 18"):
        models[0](GRID)
    with pytest.raises(ValueError, match="unknown in the query"):
        models[1](GRID.points[1:2] + 10)
    with pytest.raises(ValueError, match="unknown in the row"):
        models[0].get_fantasy_model(GRID.points[:1], [1.0], noise=0.1)


def test_coefficients_as_a_table():
    targets = pd.DataFrame({"day": TARGETS, "night": TARGETS[::-1]})
    kernel = MultitaskKernel(matern(lengthscale=600), 2).double()
    model = ga.ExactAffineGP(ga.maps.average(GRID, ZONES), targets, kernel=kernel, noise=0.1, trend=RASTERS)
    coefficients = model.trend_coefficients()
    row = coefficients.to_pandas(0.9).loc["forest", "night"]
    expected = torch.distributions.Normal(coefficients.mean[2, 1], coefficients.stddev[2, 1])
    assert_close(expected.cdf(torch.tensor([row["lower"], row["mean"], row["upper"]])), [0.05, 0.5, 0.95], 1e-6)
    assert f"forest: {coefficients.mean[2, 0]:.4g} (" in str(coefficients)


@pytest.mark.parametrize(
    ("points", "trend", "message"),
    [
        (GRID, VALUES[:8], "give each point the value of its row"),
        (GRID, RASTERS.assign_coords(x=RASTERS.x + 125), "other coordinates than the observed grid"),
        (GRID, RASTERS.rename(x="column"), "has the dimensions"),
        (GRID, RASTERS.where(RASTERS.x > 4e5), "unknown in the row"),
        (GRID, RASTERS.assign(ones=RASTERS.forest * 0 + 1), "coefficients 'constant', 'ones'"),
        (GRID, {}, "expected 'constant', 'linear', covariates"),
        (CELLS[["y", "x"]], SHUFFLED[NAMES][1:], "no row for the label"),
        (CELLS["y"], VALUES, "different values at the same point"),
    ],
)
def test_bad_covariates_are_refused(points, trend, message):
    with pytest.raises(ValueError, match=message):
        model_of(ga.maps.average(points, ZONES), trend)


def test_a_trend_with_more_categories_than_a_sample_has_rows_is_fitted(monkeypatch):
    rng = np.random.default_rng(0)
    x, farms = np.arange(240.0), rng.permutation(240) % 30
    targets = np.sin(x / 9) + 100 * rng.normal(size=30)[farms] + 0.1 * rng.normal(size=240)
    trend, results = pd.DataFrame({"farm": pd.Categorical(farms)}), []
    for name in ("_FEWEST_ROWS", "_MOST_ROWS"):
        monkeypatch.setattr(f"gpytorch_affine._fit.samples.{name}", 24)
    for seconds in (0, np.inf):  # On samples, and then on all rows.
        monkeypatch.setattr("gpytorch_affine._fit.samples._LEAST_SECONDS", seconds)
        results.append(ga.fit(ga.ExactAffineGP(x, targets, kernel=matern(), trend=trend), uncertainty=False))
    assert results[0].converged
    assert results[0].log_likelihood == pytest.approx(results[1].log_likelihood, abs=0.3)
