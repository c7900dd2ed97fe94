"""Dates, periods and intervals give what their numbers give, and come back as they went in."""

import datetime
import pickle

import matplotlib.figure
import numpy as np
import pandas as pd
import pytest
import torch
import xarray as xr

import gpytorch_affine as ga
from gpytorch_affine._labelled.dates import spans_of

from .oracle import assert_close, assert_posterior, assert_same_gradients, constant, indicator, matern, regression

DAYS, GROUPS, TARGETS = pd.date_range("2024-02-20", periods=12), torch.arange(12) // 3, [1.0, 3.0, 2.0, 5.0]
NUMBERS = torch.arange(12.0, dtype=torch.float64).unsqueeze(-1)
MONTHS = pd.period_range("2024-01", periods=4, freq="M")
EDGES = np.array([0.0, 31, 60, 91, 121])
ZONE = "America/Los_Angeles"
KINDS = {
    "pandas": DAYS,
    "series": pd.Series(DAYS),
    "numpy": DAYS.values.astype("M8[D]"),
    "python": list(DAYS.date),
    "zoned": DAYS.tz_localize("Asia/Tokyo"),
    "periods": DAYS.to_period(),
    "intervals": pd.interval_range(DAYS[0], periods=12),
    "number intervals": pd.interval_range(0, 12),
    "durations": DAYS - DAYS[0],
    "360 days": xr.date_range("2061-02-25", periods=12, calendar="360_day", use_cftime=True),
}


def model_of(observed, targets=TARGETS, lengthscale=4, **options):
    options = {"kernel": matern(lengthscale=lengthscale), "mean": constant(2), "noise": 0.1} | options
    return ga.ExactAffineGP(observed, targets, **options).eval()


@pytest.mark.parametrize("on_grid", [False, True])
@pytest.mark.parametrize("kind", KINDS)
def test_times_are_points_axes_and_queries(kind, on_grid):
    times = KINDS[kind]
    support = ga.Grid(times) if on_grid else times
    model = pickle.loads(pickle.dumps(model_of(ga.maps.average(support, GROUPS))))
    problem = NUMBERS, indicator(GROUPS, average=True), torch.tensor(TARGETS), 0.1, NUMBERS
    _, mean, covariance = regression(matern(lengthscale=4), 2, *problem)
    assert_posterior(model(support), mean, covariance, 1e-6)
    assert_close(model(times[::-1]).mean, mean.flip(0), 1e-6)
    if isinstance(times, pd.Index):
        assert ga.to_pandas(model(support)).index.tolist() == times.tolist()
        if on_grid:
            result = support.to_xarray(model(support))["mean"]
            assert result.indexes[result.dims[0]].tolist() == times.tolist()
            assert ga.Grid.from_xarray(result) == support
            assert_close(model_of(support, result[::-1]).train_targets, mean, 1e-6)
            assert_close(model_of(support, result.to_series()[::-1]).train_targets, mean, 1e-6)


def test_local_days_keep_their_totals():
    hours = pd.date_range("2024-03-09", "2024-03-12", freq="h", tz=ZONE, inclusive="left")
    totals = pd.Series([240.0, 120, 360], hours.normalize().unique())
    grid = ga.Grid.from_xarray(xr.Dataset(coords={"time": hours}), time_unit="hours")
    model = model_of(ga.maps.total(grid, hours.normalize()), totals[::-1], 30, noise=0)
    hourly = grid.to_xarray(model(grid))["mean"].to_series()
    assert_close(hourly.resample("D").sum().to_numpy(copy=True), totals.to_numpy(copy=True))
    noons = (
        "2024-03-10T12:00",
        datetime.datetime(2024, 3, 10, 12),
        "2024-03-10T19:00Z",
        pd.Timestamp("2024-03-10 12:00"),
    )
    for query in ([noon] for noon in noons):
        assert_close(model(query).mean, [hourly["2024-03-10 12:00"]])
    assert ga.maps.pool(ga.Grid(hours[:6]), 3).grid.frame.dimensions[0].coordinates.equals(hours[[1, 4]])
    days = ga.maps.boxes(pd.interval_range(hours[0], periods=3), total=True, time_unit="hours")
    assert_close(days.apply(torch.ones(len(days.points))), [24, 23, 24], 1e-6)
    with pytest.raises(ValueError, match="skip or repeat"):
        model(["2024-03-10T02:30"])


def test_text_is_read_in_the_models_calendar():
    days = KINDS["360 days"]
    model = model_of(ga.maps.average(days, GROUPS))
    assert_close(model(["2061-02-30", "2061-03-01T00:00"]).mean, model(days[5:7]).mean)
    assert ga.maps.pool(ga.Grid(days), 3).grid.frame.dimensions[0].coordinates.tolist() == days[1::3].tolist()
    with pytest.raises(ValueError, match="not dates of the 360_day calendar"):
        model(["2061-01-31"])


@pytest.mark.parametrize(
    "bounds",
    [
        (MONTHS,),
        (MONTHS, MONTHS),
        (pd.Series(MONTHS),),
        (MONTHS.start_time, (MONTHS + 1).start_time),
        (list(MONTHS.astype(str)), list((MONTHS + 1).astype(str))),
        (pd.interval_range(pd.Timestamp("2024"), periods=4, freq="MS"),),
        (pd.IntervalIndex.from_breaks(EDGES),),
    ],
)
def test_bounds_may_be_dates(bounds):
    expected = ga.maps.boxes(EDGES[:-1], EDGES[1:]) * np.diff(EDGES)
    totals = ga.maps.boxes(*bounds, total=True)
    theirs = model_of(expected, lengthscale=40)(expected)
    assert_posterior(model_of(totals, lengthscale=40)(totals), theirs.mean, theirs.covariance_matrix, 1e-6)


def test_an_integral_has_gradients_in_its_bounds():
    lower, upper = torch.nn.Parameter(torch.rand(3, 2).double()), torch.nn.Parameter(1 + torch.rand(3, 2).double())
    totals = ga.maps.boxes(lower, upper, total=True)
    expected = ((upper**2 - lower**2) / 2).prod(-1)
    assert_same_gradients(totals.apply(totals.points.prod(-1)), expected, [lower, upper])


def test_bills_go_to_labelled_months():
    starts = pd.to_datetime(["2024-02-10", "2024-01-01", "2024-03-25"])
    bills = pd.DataFrame({"start": starts, "end": starts + pd.to_timedelta([44, 40, 37], "D")}, list("bac"))
    model = model_of(ga.maps.boxes(bills.start, bills.end, total=True), [90.0, 120, 60], 40, noise=0)
    monthly = ga.to_pandas(model(ga.maps.boxes(MONTHS, total=True)))
    assert (
        monthly.index.equals(MONTHS)
        and monthly["mean"].sum() == pytest.approx(270, 1e-5)
        and (monthly["std"] > 0).all()
    )
    assert ga.to_pandas(model(model.observed))["mean"].to_dict() == pytest.approx({"a": 120, "b": 90, "c": 60})
    series = pd.Series(TARGETS, MONTHS)
    assert model_of(ga.maps.boxes(MONTHS), series[::-1]).train_targets.tolist() == TARGETS
    matplotlib.use("Agg")
    line = ga.plot.curve(model, DAYS, ax=matplotlib.figure.Figure().add_subplot()).lines[0]
    assert (line.get_xdata() == DAYS.values).all()


@pytest.mark.parametrize("frequency", ["W", "2W", "WOM-1MON", "SME", "BMS", "BME", "QE", "BQE", "BYE"])
def test_a_regular_date_names_the_days_that_pandas_resamples_into_it(frequency):
    days = pd.date_range("2024-01-01", "2027-12-31")
    firsts = pd.Series(days, days).resample(frequency).min()
    assert spans_of(firsts.index).left[1:].tolist() == firsts.iloc[1:].tolist()


@pytest.mark.parametrize("frequency", ["D", "MS", "ME", "period"])
def test_a_covariates_dates_name_their_steps(frequency):
    days = pd.date_range("2024-01-01", "2024-04-30")
    daily = pd.Series([3.0, 1, 4, 9], MONTHS)[days.to_period("M")].set_axis(days) + np.arange(121) * (frequency == "D")
    series = daily.resample("MS").mean().to_period() if frequency == "period" else daily.resample(frequency).mean()
    cuts = [0, 20, 45, 100, 121]
    edges, totals = days[0] + pd.to_timedelta(cuts, "D"), np.add.reduceat(2 + 5 * daily.to_numpy(), cuts[:-1])
    model = model_of(ga.maps.boxes(edges[:-1], edges[1:], total=True), totals, 40, mean=None, trend=series[::-1])
    assert_close(model.trend_coefficients().mean, [2, 5])


def test_a_table_may_have_a_column_of_dates():
    table = pd.DataFrame({"depth": np.arange(4.0), "when": DAYS[::3]}, list("abcd"))
    model = model_of(table)
    expected = model_of(torch.cat([NUMBERS[:4], NUMBERS[::3]], -1))
    query = table.assign(when=table.when.astype(str))[["when", "depth"]]
    assert_close(model(query).mean, expected(expected.observed).mean)
    assert ga.to_pandas(model(query)).index.equals(table.index)
    assert ga.to_pandas(model.components(query))["mean"][0].to_dict() == pytest.approx(
        dict(zip("abcd", model(query).mean.tolist(), strict=True))
    )
    assert_close(model(ga.maps.boxes(table, table[["when", "depth"]])).mean, model(table).mean)


def test_draws_and_masked_results_go_to_xarray():
    grid = ga.Grid(DAYS[:4], [0, 1, 2])
    model, kept = model_of(ga.maps.average(grid, GROUPS)), np.arange(12).reshape(4, 3) % 5 > 0
    draws = model(grid).sample((5,))
    assert grid.to_xarray(draws).sel(draw=3, time=DAYS[1], dim_1=2) == draws[3, 5].item()
    assert grid.to_xarray(torch.stack([draws[0], -draws[0]], -1)).dims == ("time", "dim_1", "output")
    some = grid.to_xarray(model(ga.AffineMap(grid)[kept]), where=kept)
    xr.testing.assert_allclose(some, grid.to_xarray(model(grid)).where(kept))
    assert ga.to_pandas(model(grid)).loc[(DAYS[1], 2), "mean"] == model(grid).mean[5].item()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: model_of(np.arange(4))(DAYS), "plain numbers"),
        (lambda: model_of(np.arange(4))(ga.maps.boxes(MONTHS)), "plain numbers"),
        (lambda: model_of(DAYS[:4])(KINDS["durations"]), "expected dates"),
        (lambda: model_of(DAYS[:4])(KINDS["360 days"]), "360_day"),
        (lambda: model_of(DAYS[:4])(ga.Grid(KINDS["360 days"])), "one kind"),
        (lambda: model_of(KINDS["zoned"][:4])(ga.maps.boxes(MONTHS)), "time zone"),
        (lambda: model_of(DAYS[:4])(ga.maps.boxes(MONTHS, time_unit="hours")), "time_unit"),
        (lambda: ga.maps.boxes(DAYS), "to_period"),
        (lambda: ga.maps.boxes(MONTHS, MONTHS + 1), "overlap"),
        (lambda: ga.maps.boxes(DAYS[:1], [2025]), "same kind"),
        (lambda: ga.maps.boxes(DAYS[:2], [DAYS[3], pd.NaT]), "NaN"),
        (lambda: ga.maps.boxes(["01/02/2024"], ["01/03/2024"]), "ISO 8601"),
    ],
)
def test_times_that_cannot_be_read_get_a_message(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
