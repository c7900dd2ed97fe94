"""Grids from xarray, DataArrays matched to them, and posteriors written back."""

import copy
import datetime
import pickle

import numpy as np
import pandas as pd
import pyproj
import pytest
import torch
import xarray as xr
from gpytorch.distributions import MultivariateNormal
from gpytorch.kernels import RBFKernel

import gpytorch_affine as ga

from .oracle import matern

MONTHS = pd.date_range("2020-01-01", periods=12, freq="MS")
SERIES = xr.DataArray(np.arange(12.0), {"time": MONTHS})
WKT = pyproj.CRS(32633).to_wkt()
RASTER = xr.DataArray(
    np.random.default_rng(0).random((4, 4)),
    {
        "y": ("y", [0.7, 0.5, 0.3, 0.1], {"units": "m"}),
        "x": [0.1, 0.3, 0.5, 0.7],
        "spatial_ref": ((), 0, {"crs_wkt": WKT, "GeoTransform": "0 0.2 0 0.8 0 -0.2"}),
    },
    ("y", "x"),
)
GRID = ga.Grid.from_xarray(RASTER)


def model_on(grid, targets, **options):
    return ga.ExactAffineGP(grid, targets, **{"kernel": matern(), "noise": 0.1, **options}).eval()


@pytest.mark.parametrize(
    "data",
    [
        RASTER,
        RASTER.T,
        SERIES,
        SERIES[::-1],
        xr.DataArray([1.0, 2.0], {"lead": pd.to_timedelta(["6h", "2D"])}),
        RASTER.drop_vars("spatial_ref").assign_attrs(crs="EPSG:4326").expand_dims(time=MONTHS[:2]),
    ],
)
def test_a_posterior_returns_to_the_coordinates_it_came_from(data):
    grid = ga.Grid.from_xarray(data.to_dataset(name="value"))
    posterior = model_on(grid, data)(grid)
    result = grid.to_xarray(posterior)
    assert result["mean"].dims == data.dims == grid.dims
    for dim in data.dims:
        assert result[dim].variable.identical(data[dim].variable)
    assert ga.Grid.from_xarray(result).crs == ga.Grid.from_xarray(result["std"]).crs == grid.crs
    np.testing.assert_array_equal(result["mean"].values.ravel(), posterior.mean.detach())
    np.testing.assert_array_equal(result["std"].values.ravel(), posterior.stddev.detach())


def test_outputs_and_components_get_a_dimension():
    targets = xr.concat([RASTER, -2 * RASTER], "band")
    model = model_on(GRID, targets, kernel=ga.AffineKernel(matern(), ga.Mixing([[1.0], [-2.0]])))
    result = GRID.to_xarray(model(GRID))
    assert result["std"].dims == ("y", "x", "output")
    np.testing.assert_allclose(result["mean"][..., 1].values.ravel(), model(GRID).mean[:, 1].detach())
    np.testing.assert_array_equal(model.train_targets[:, 1], -2 * RASTER.values.ravel())
    model = model_on(GRID, RASTER, kernel=matern() + RBFKernel())
    parts = GRID.to_xarray(model.components(GRID), dim="term")
    xr.testing.assert_allclose(parts["mean"].sum("term"), GRID.to_xarray(model(GRID))["mean"])


def test_dates_count_from_one_origin():
    grid = ga.Grid.from_xarray(SERIES)
    assert grid.axes[0][:2].tolist() == [18262, 18293]
    assert ga.Grid.from_xarray(SERIES[3:]).axes[0].equal(grid.axes[0][3:])
    for unit in ("hours", "h", datetime.timedelta(hours=1), np.timedelta64(60, "m")):
        assert ga.Grid.from_xarray(SERIES, time_unit=unit).axes[0].equal(24 * grid.axes[0])
    elsewhere = MONTHS.tz_localize("UTC").tz_convert("Asia/Tokyo")
    assert ga.Grid.from_xarray(SERIES.assign_coords(time=elsewhere)) == grid
    for dates in (MONTHS, MONTHS.date, MONTHS.strftime("%Y-%m-%d"), MONTHS.values.astype("M8[M]"), elsewhere):
        assert grid.points_at({"time": dates}).equal(grid.points)
    assert GRID.points_at(pd.DataFrame({"x": [1.0], "y": [2.0]})).tolist() == [[2, 1]]


@pytest.mark.parametrize(
    "change",
    [lambda grid: pickle.loads(pickle.dumps(grid)), copy.deepcopy, lambda grid: grid.to("cpu:0")],
)
def test_a_copy_keeps_its_labels(change):
    assert (change(GRID).dims, change(GRID).crs) == (("y", "x"), WKT)


@pytest.mark.parametrize("grid", [GRID, ga.Grid(RASTER.y, RASTER.x)])
@pytest.mark.parametrize(
    "change",
    [
        lambda data: data.T,
        lambda data: data[::-1],
        lambda data: data[:, [2, 0, 3, 1]].T.expand_dims(band=[1]),
        lambda data: data.assign_coords(x=data.x.astype("float32"))[:, ::-1],
    ],
)
def test_arrays_are_matched_by_name_and_coordinate(grid, change):
    zones = (3 * RASTER).astype(int)
    expected = ga.maps.average(grid, zones.values, RASTER.values).apply(RASTER.values)
    assert ga.maps.average(grid, change(zones), change(RASTER)).apply(change(RASTER)).equal(expected)
    model = model_on(grid, change(RASTER), noise=change(RASTER))
    assert model.train_targets.tolist() == model.likelihood.noise.tolist() == RASTER.values.ravel().tolist()


def test_weights_broadcast_and_values_keep_other_dimensions():
    rows = ga.maps.total(GRID, RASTER.x > 0.4, weights=RASTER.y[::-1])
    expected = (RASTER * RASTER.y).sum("y").values.reshape(2, 2).sum(1)
    np.testing.assert_allclose(rows.apply(xr.concat([RASTER, -RASTER], "draw").T), [expected, -expected])


def test_a_no_data_value_is_a_gap():
    data = RASTER.where(RASTER.x > 0.2, 255).astype("uint8").assign_attrs(_FillValue=255)
    assert ga.maps.average(GRID, data).labels.tolist() == [0]
    assert model_on(GRID, data).train_targets.isnan().sum() == 4


def test_targets_of_groups_are_matched_by_label():
    quarters = SERIES.time.dt.quarter
    observed = ga.maps.average(ga.Grid.from_xarray(SERIES), quarters)
    assert model_on(observed, SERIES.groupby(quarters).mean()[::-1]).train_targets.tolist() == [1, 4, 7, 10]


@pytest.mark.parametrize("data, factors", [(RASTER, {"y": 2, "x": 2}), (SERIES, {"time": 3})])
def test_derived_grids_keep_their_labels(data, factors):
    grid, coarse = ga.Grid.from_xarray(data), data.coarsen(factors).mean()
    pooled = ga.maps.pool(grid, list(factors.values()))
    result = pooled.grid.to_xarray(model_on(pooled, coarse[::-1].T, noise=0)(pooled))
    xr.testing.assert_allclose(result["mean"], coarse)
    assert "GeoTransform" not in getattr(result.get("spatial_ref"), "attrs", {})
    for derived in (pooled, ga.maps.difference(grid, 0), ga.maps.convolve(grid, np.ones([2] * data.ndim))):
        assert (derived.grid.dims, derived.grid.crs) == (grid.dims, grid.crs)


@pytest.mark.parametrize(
    "data, message",
    [
        (RASTER.assign_coords(x=RASTER.x + 0.1), "'x', .* has the coordinate 0.2 where the grid has 0.1"),
        (RASTER[1:], "3 coordinates where the grid has 4"),
        (RASTER.rename(x="lon"), "Rename"),
        (RASTER.drop_vars("x"), "no coordinate along 'x'"),
        (RASTER.to_dataset(name="height"), "Pick one of 'height'"),
        (RASTER.drop_vars("spatial_ref").assign_attrs(crs=4326), "EPSG:4326"),
    ],
)
def test_arrays_that_do_not_match_are_refused(data, message):
    uses = [
        lambda: ga.maps.average(GRID, data),
        lambda: ga.maps.total(GRID, np.zeros(16), data),
        lambda: ga.AffineMap(GRID).apply(data),
        lambda: model_on(GRID, data),
    ]
    for use in uses:
        with pytest.raises((TypeError, ValueError), match=message):
            use()


@pytest.mark.parametrize(
    "data, other, message",
    [
        (RASTER, ga.Grid.from_xarray(RASTER.T), "one order"),
        (RASTER, ga.Grid.from_xarray(RASTER.drop_vars("spatial_ref").assign_attrs(crs=4326)), "coordinate system"),
        (SERIES, ga.Grid.from_xarray(SERIES, time_unit="hours"), "time_unit"),
    ],
)
def test_grids_whose_numbers_mean_different_things_do_not_mix(data, other, message):
    grid = ga.Grid.from_xarray(data)
    with pytest.raises(ValueError, match=message):
        model_on(grid, data)(other)
    with pytest.raises(ValueError, match=message):
        ga.stack([grid, other])


@pytest.mark.parametrize(
    "call, message",
    [
        (lambda: ga.Grid(RASTER), "from_xarray"),
        (lambda: ga.Grid(RASTER[0]), "from_xarray"),
        (lambda: ga.Grid(RASTER.to_dataset(name="a")), "from_xarray"),
        (lambda: ga.Grid.from_xarray(RASTER.values), "expected an xarray"),
        (lambda: ga.Grid.from_xarray(RASTER, ["y", "z"]), "dimensions"),
        (lambda: ga.Grid.from_xarray(RASTER.drop_vars("x")), "'x' has no coordinate"),
        (lambda: ga.Grid.from_xarray(RASTER[:, [0, 2, 1]]), "'x' is repeated or out of order"),
        (lambda: ga.Grid.from_xarray(RASTER.assign_coords(x=list("abcd"))), "'x' holds str"),
        (lambda: ga.Grid.from_xarray(xr.Dataset({"a": SERIES, "b": RASTER[0]})), "one grid"),
        (lambda: ga.Grid.from_xarray(SERIES, time_unit="months"), "vary in length"),
        (lambda: ga.Grid.from_xarray(SERIES).points_at({"time": [2020]}), "expected dates"),
        (lambda: ga.Grid.from_xarray(SERIES).points_at({"time": ["01/02/2020"]}), "ISO 8601"),
        (lambda: ga.Grid.from_xarray(SERIES).points_at({"time": [pd.NaT]}), "NaN"),
        (lambda: GRID.points_at({"x": [1]}), "each of"),
        (lambda: GRID.points_at({"x": [1, 2], "y": [1, 2, 3]}), "shapes"),
        (lambda: GRID.to_xarray(model_on(GRID, RASTER)(GRID.points[:3])), "expected 16 rows"),
        (lambda: GRID.to_xarray([0.0] * 16), "expected a distribution"),
    ],
)
def test_bad_input_gets_a_message(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


def test_a_plain_grid_and_a_batch_get_default_names():
    batch = MultivariateNormal(torch.arange(6.0).view(3, 2), torch.eye(2))
    result = ga.Grid([5, 4]).to_xarray(batch)["mean"]
    assert result.dims == ("batch_0", "dim_0")
    assert result.sel(dim_0=4).values.tolist() == [1, 3, 5]


def test_a_coordinate_still_serves_as_an_axis():
    assert ga.Grid(RASTER.x) == ga.Grid(RASTER.x.values) == ga.Grid(xr.DataArray(RASTER.x.values))
    assert ga.Grid(RASTER.y / 1000, RASTER.x / 1000).dims is None
