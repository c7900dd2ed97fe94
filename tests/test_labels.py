"""Rows and columns are matched by their labels, and maps are aligned or refused."""

import gpytorch
import numpy as np
import pandas as pd
import pytest
import torch
import xarray as xr
from gpytorch.kernels import MultitaskKernel, RBFKernel

import gpytorch_affine as ga

from .oracle import assert_close, constant, matern

X, ZONES = np.arange(8.0), np.repeat(list("abcd"), 2)
MEANS, Y = ga.maps.average(X, ZONES), pd.Series([3.0, 1.0, 4.0, 9.0], list("abcd"))
GRID = ga.Grid(np.arange(5), np.arange(5))


def model_of(observed, targets, noise=0.1):
    return ga.ExactAffineGP(observed, targets, kernel=matern(), mean=constant(0), noise=noise).eval()


def test_a_stack_keeps_labels():
    stack = ga.stack([MEANS[2:], MEANS[:2]])
    assert stack.labels.tolist() == list("cdab")
    assert model_of(stack, Y).train_targets.tolist() == [4, 9, 3, 1]
    assert model_of(stack, Y.reset_index(drop=True)).train_targets.tolist() == [3, 1, 4, 9]
    twice = ga.stack([MEANS, 2 * MEANS])
    assert model_of(twice, pd.concat([Y, 2 * Y])).train_targets.tolist() == [3, 1, 4, 9, 6, 2, 8, 18]
    for targets in (Y, pd.concat([Y, Y])[::-1]):
        with pytest.raises(ValueError, match="repeat a label"):
            model_of(twice, targets)
    noisy = (model := model_of([MEANS, 2 * MEANS], [Y, Y])).likelihood(model.train()(model.observed))
    assert_close(noisy.log_prob([Y[::-1], Y[::-1]]), noisy.log_prob(model.train_targets))


def test_labels_keep_their_order_and_their_digits():
    seasons = pd.Categorical(
        ["spring", "winter", None, "autumn"], ["winter", "spring", "summer", "autumn"], ordered=True
    )
    for groups in (seasons, pd.Series(seasons), pd.CategoricalIndex(seasons), pd.DataFrame({"season": seasons})):
        totals = ga.maps.total(X[:4], groups)
        assert (totals.labels.tolist(), totals.apply(X[:4]).tolist()) == (["winter", "spring", "autumn"], [1, 0, 3])
    big = [2**60 + 1, 2**60, None]
    for groups in (big, [*big[:2], np.nan], pd.array(big, "Int64"), pd.Series(big, dtype="UInt64").astype("category")):
        assert ga.maps.total(X[:3], groups).labels.tolist() == [2**60, 2**60 + 1]


def test_a_target_for_a_negative_label_is_an_error():
    zones, targets = ga.maps.average(X, X // 2 - 1), pd.Series(Y.values, [-1, 0, 1, 2])
    for observed in (zones, 2 * zones, zones[[0, 1, 2]], ga.stack([zones[:1], zones[1:]])):
        for given in (targets, targets.to_xarray(), targets.values):
            with pytest.raises(ValueError, match=r"negative label.*To keep them"):
                model_of(observed, given)
    for given in (targets.drop(-1), targets.where(targets.index >= 0)):
        assert model_of(zones, given, noise=targets).train_targets.tolist() == [1, 4, 9]


def test_masks_as_users_hold_them():
    keep = Y > 3
    masks = [keep[::-1], keep[::-1].to_xarray(), keep.astype("boolean").where(keep)[::-1], np.where(keep)]
    for mask in (*masks, torch.where(torch.tensor(keep.values)), np.ma.masked_array([True] * 4, ~keep)):
        assert MEANS[mask].labels.tolist() == ["c", "d"]
    cells, values = ga.AffineMap(GRID), np.arange(25.0).reshape(5, 5)
    raster = xr.DataArray(values % 3 == 0, {"y": np.arange(5), "x": np.arange(5)})
    for mask in (raster.values, np.where(raster), raster[::-1]):
        assert cells[mask].apply(values).tolist() == list(range(0, 25, 3))
    for mask in (keep.values.astype("u1"), 255 * keep.values.astype("u1")):
        with pytest.raises(TypeError, match="mask or positions"):
            MEANS[mask]
    with pytest.raises(TypeError, match="by label"):
        MEANS[["a"]]
    sparse = ga.VariationalAffineGP(MEANS, Y)
    assert_close(sparse.elbo(keep[::-1]), sparse.elbo([2, 3]))


def test_columns_are_matched_by_name_on_every_path():
    table = pd.DataFrame({"a": X, "b": X % 3})

    def results(other):
        model = model_of([table[:4], other[4:]], [X[:4], X[4:]])
        sparse = ga.VariationalAffineGP(table, X, inducing=other[:3])
        replaced = model_of(table, X)
        replaced.set_train_data(other)
        return [
            model(other).mean,
            model(xr.DataArray(other)).mean,
            model.get_fantasy_model(other[:2] + 0.5, [1.0, 2.0], noise=0.1)(table).mean,
            ga.design.select(model, other + 0.5, 3, target=other[:2], noise=0.1).double(),
            sparse.variational_strategy.inducing_points,
            replaced(table).mean,
            ga.maps.boxes(table, other + 1, 2).points,
            ga.Block(ga.maps.average(table, ZONES)).inputs(other),
        ]

    for actual, expected in zip(results(table[["b", "a"]]), results(table), strict=True):
        assert_close(actual, expected)
    with pytest.raises(ValueError, match="one order"):
        model_of(table, X)(ga.maps.average(table[["b", "a"]], ZONES))


def test_columns_of_outputs_are_matched_by_name():
    table, kernel = pd.DataFrame({"a": np.sin(X), "b": 100 + X}), MultitaskKernel(RBFKernel(), 2)
    swapped = table[["b", "a"]]
    model = ga.ExactAffineGP(X, table, kernel=kernel, noise=1.0).eval()
    both = ga.ExactAffineGP([X, X], [table, swapped], kernel=kernel, noise=1.0)
    for each in (both, model.get_fantasy_model(X, swapped)):
        np.testing.assert_array_equal(each.train_targets.view(-1, 2), np.vstack([table, table]))
    model.set_train_data(targets=swapped)
    np.testing.assert_array_equal(model.train_targets, table)


def test_one_index_in_two_orders_is_refused():
    table, shuffled = pd.DataFrame({"a": X}), pd.Series(X)[::-1]
    for call in (
        lambda: model_of(table, shuffled),
        lambda: model_of(table, X, noise=shuffled),
        lambda: ga.maps.average(table, shuffled // 2),
        lambda: ga.maps.average(X, pd.Series(ZONES), shuffled),
        lambda: ga.AffineMap(table, offset=shuffled),
        lambda: ga.maps.total(table, ZONES).apply(shuffled),
        lambda: model_of(table, X)(table).log_prob(shuffled),
        lambda: ga.maps.boxes(table.a, shuffled + 1),
        lambda: model_of(ga.maps.boxes(table.a, table.a + 1), shuffled),
        lambda: model_of(ga.maps.rays(ga.Grid(X), [[-1.0]], table), shuffled),
    ):
        with pytest.raises(ValueError, match="in another order"):
            call()


def test_a_series_is_matched_to_a_grid_of_dates():
    series = pd.Series(X, pd.date_range("2024", periods=8))
    grid, backwards = ga.Grid.from_xarray(series.to_xarray()), series[::-1]
    assert model_of(grid, backwards).train_targets.tolist() == X.tolist()
    assert ga.maps.total(grid, backwards // 4, backwards).apply(backwards).tolist() == [14, 126]


def test_rasters_are_matched_however_they_are_held():
    raster = xr.DataArray(X.reshape(2, 4) + 1, {"y": [1.0, 0.0], "x": X[:4]})
    grid = ga.Grid.from_xarray(raster)
    for held in (raster.stack(cell=("x", "y")), raster.T.to_series(), raster.to_pandas()[::-1]):
        assert model_of(grid, held).train_targets.tolist() == (X + 1).tolist()
    assert ga.AffineMap(grid, offset=raster.T).offset.tolist() == (X + 1).tolist()
    posterior = (model := model_of(grid, raster))(grid)
    assert_close(model.likelihood(posterior, noise=raster.T).variance - posterior.variance, X + 1)
    assert_close(ga.maps.convolve(grid, raster.T).apply(raster), [(X + 1) @ (X + 1)[::-1]])
    with pytest.raises(ValueError, match="runs the other way"):
        ga.maps.convolve(grid, raster[::-1])


def test_noise_for_several_outputs_is_matched_by_label():
    targets, kernel = pd.DataFrame({"u": Y[:2], "v": 2 * Y[:2]}), ga.AffineKernel(matern(), ga.Mixing([[1.0], [2.0]]))
    for noise, expected in ((targets[["v", "u"]][::-1], [3, 6, 1, 2]), (Y, [3, 3, 1, 1])):
        assert ga.ExactAffineGP(MEANS[:2], targets, kernel=kernel, noise=noise).likelihood.noise.tolist() == expected


def test_matrices_and_distributions_are_matched_by_label():
    covariance = pd.DataFrame(np.diag(Y) + 0.5, Y.index, Y.index)
    assert_close(model_of(MEANS, Y, covariance.iloc[::-1, [1, 0, 3, 2]]).likelihood.noise, covariance.values.copy())
    assert_close(MEANS.then(covariance.iloc[:, ::-1]).apply(X), covariance.values @ MEANS.apply(X).numpy())
    posterior = model_of(MEANS, Y)(MEANS)
    expected = ga.condition(posterior, Y.values, Y.values, noise=Y.values).mean
    assert_close(ga.condition(posterior, Y[::-1], Y[::-1], noise=Y[::-1]).mean, expected)
    rate = ga.PoissonAffineGP(MEANS, Y).rate(MEANS)
    assert_close(rate.cdf(Y[::-1]), rate.cdf(Y.values))


def test_labels_follow_a_distribution_through_noise_and_to_one_output():
    observed = ga.maps.average(torch.rand(6, 2), pd.Series(list("abcabc")))
    model = ga.ExactAffineGP(observed, torch.randn(3, 2), kernel=gpytorch.kernels.MultitaskKernel(matern(), 2)).eval()
    column, weights = model.likelihood(model(observed))[:, 1], pd.Series([3.0, 1.0, 2.0], list("cab"))
    assert_close(ga.transform(column, weights).mean, torch.tensor([1.0, 2.0, 3.0]) * column.mean)


def test_maps_with_labels_are_aligned_or_refused():
    backwards = ga.maps.total(X, pd.Categorical(ZONES, list("dcba"), ordered=True))
    assert (MEANS + backwards).apply(X).tolist() == [1.5, 7.5, 13.5, 19.5]
    assert (MEANS[1:] - 2 * MEANS[:-1]).apply(X).tolist() == [1.5, -0.5, -2.5]
    others = ga.maps.total(X, X // 2)
    for other in (others, MEANS[::-1]):
        with pytest.raises(ValueError, match="by_position"):
            MEANS - other
    assert (MEANS - others.by_position()).apply(X).tolist() == [-0.5, -2.5, -4.5, -6.5]


def test_maps_on_lattices_are_aligned_or_refused():
    d, values = ga.maps.difference, torch.randn(5, 5)
    later, earlier = ga.maps.convolve(GRID, [[1.0], [0.0]]), ga.AffineMap(ga.Grid(np.arange(4), np.arange(5)))
    for call in (lambda: d(d(GRID, 0), 0) + d(d(GRID, 1), 1), lambda: later - earlier, lambda: earlier @ d(GRID, 1)):
        with pytest.raises(ValueError, match=r"different lattices.*by_position"):
            call()
    assert_close((earlier.by_position() @ later.by_position()).apply(values), values[1:].flatten())
    assert_close((d(d(GRID, 0), 1) - d(d(GRID, 1), 0)).apply(values), torch.zeros(16))
    flipped = ga.AffineMap(ga.Grid(np.arange(5)[::-1], np.arange(5)))
    total = ga.AffineMap(GRID) + flipped
    assert_close(total.apply(total.points[:, 0]), 2 * GRID.points[:, 0])
    assert_close((d(GRID, 0) @ flipped).apply(flipped.points[:, 0]), torch.ones(20))
    change = ga.AffineMap(ga.Grid([1], X)) - ga.AffineMap(ga.Grid([0], X))
    assert_close(change.apply(change.points.prod(-1)), X)
