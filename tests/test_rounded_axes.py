"""An axis that is even but for rounding is the even axis, on every route."""

import pickle

import numpy as np
import pytest
import torch
import xarray as xr

import gpytorch_affine as ga

from .oracle import assert_close, constant, matern, regression

STEPS = np.arange(40)


@pytest.mark.parametrize(
    "ideal, rounded",
    [
        (130 + 0.01 * STEPS, np.float32),
        (50.005 - 0.01 * STEPS, lambda axis: axis.astype("f4").astype("f8")),
        (10 + (STEPS + 0.5) / 120, lambda axis: axis.round(6)),
        (-170 + STEPS / 12, lambda axis: axis.round(3)),
        (-170 + STEPS / 12, lambda axis: axis.round(3).astype("f4")),
        (3e7 + 1001 * STEPS, np.float32),
        (STEPS / 16, lambda axis: axis.round(3)),
        (STEPS / 39, lambda axis: torch.tensor(axis, dtype=torch.float32)),
    ],
)
def test_the_even_axis_is_recovered(ideal, rounded):
    for window in (slice(None), slice(7, 30)):
        grid = ga.Grid(rounded(ideal)[window])
        np.testing.assert_allclose(grid.axes[0], ideal[window], rtol=0, atol=1e-12)
        assert grid.steps is not None
        assert grid.points.dtype == torch.as_tensor(rounded(ideal)).dtype
        assert pickle.loads(pickle.dumps(grid)) == grid


@pytest.mark.parametrize(
    "axis",
    [
        np.cumsum([365 + (year % 4 == 0) for year in range(40)]),
        (0.1 * STEPS + 0.001 * (STEPS == 17)).round(3),
        (STEPS * (1 + 1e-5 * STEPS)).astype("f4"),
        (5.7e6 + 100 * STEPS + STEPS % 2).astype("f4"),
        STEPS + 1e-6 * np.random.default_rng(0).random(40),
        np.array([0, 1, 2.001]),
    ],
)
def test_an_uneven_axis_is_not_moved(axis):
    grid = ga.Grid(axis)
    assert grid.axes[0].tolist() == axis.tolist()
    assert grid.steps is None


def test_every_route_sees_the_same_coordinates():
    ideal = 50 + 0.01 * STEPS
    data = xr.Dataset(coords={"y": ideal.astype("f4"), "x": ideal.astype("f4")})
    grid, points, query = ga.Grid.from_xarray(data), ga.Grid(ideal, ideal).points, 50 + 0.39 * torch.rand(9, 2)
    observed, kernel = ga.maps.pool(grid, 4), matern()
    kernel.base_kernel.lengthscale = 0.2
    targets = observed.apply((10 * points).sin().sum(-1))
    model = ga.ExactAffineGP(observed, targets, kernel=kernel, mean=constant(0), noise=1e-6).eval()
    assert model.routes().covariance == ("fft",)
    _, mean, covariance = regression(kernel, 0, points, observed.matrix.to_dense(), targets, 1e-6, query)
    assert_close(model(query).mean, mean)
    assert_close(model(query).variance, covariance.diagonal())
    assert_close(model(grid.points).mean, model(grid).mean)
    result = grid.to_xarray(model(grid))
    assert result.y.variable.identical(data.y.variable)
    block = ga.Block(observed)
    assert block.inputs(grid).dtype == block.inputs(observed).dtype == torch.float32
    cross = ga.AffineKernel(kernel, block)(block.inputs(grid).double(), block.inputs(observed).double())
    assert_close(cross.to_dense(), kernel(points).to_dense() @ observed.matrix.to_dense().T, 1e-7)
