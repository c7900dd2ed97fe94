"""fit."""

import copy
import io
import time
from unittest import mock

import gpytorch
import pytest
import torch
from gpytorch import kernels

import gpytorch_affine as ga
from gpytorch_affine._support.progress import Progress

from .oracle import StockGP, assert_close, assert_posterior, constant, gram, log_likelihood, matern


def simulate(rows=170, noise=0.01):
    points = torch.rand(3 * rows, 1).sort(0).values
    groups = torch.arange(3 * rows) // 3
    field = torch.linalg.cholesky(gram(matern(1.5, 0.1), points) + 1e-10 * torch.eye(3 * rows)) @ torch.randn(3 * rows)
    return points, groups, (ga.maps.average(points, groups).apply(field + 3) + noise**0.5 * torch.randn(rows)).detach()


@pytest.mark.parametrize(("unit", "origin", "length"), [(1e-6, 2020.5, 1), (1e6, 330_000, 5000), (1, 0, 1e-5)])
def test_the_optimum_is_found_in_any_units(unit, origin, length):
    points, groups, targets = simulate()
    truth = ga.ExactAffineGP(ga.maps.average(points, groups), targets, kernel=matern(1.5, 0.1), mean=constant(3))
    truth.likelihood.noise = torch.tensor(0.01)
    at_truth = log_likelihood(truth)
    assert ga.fit(truth).log_likelihood > at_truth
    kernel = kernels.ScaleKernel(kernels.MaternKernel(1.5))
    model = ga.ExactAffineGP(ga.maps.total(origin + length * points, groups), 3 * unit * targets, kernel=kernel)
    assert ga.fit(model).converged
    assert not model.training
    expected = truth(points[::20])
    assert_posterior(
        model(origin + length * points[::20]), unit * expected.mean, unit**2 * expected.covariance_matrix, 1e-2
    )


def test_a_linear_mean_on_large_coordinates():
    points, groups, targets = simulate()
    results = [
        ga.fit(
            ga.ExactAffineGP(
                ga.maps.average(x, groups), targets + slope * points[1::3, 0], mean=gpytorch.means.LinearMean(1)
            )
        )
        for x, slope in ((points, 50), (330_000 + 100 * points, 50))
    ]
    assert_close(results[0].log_likelihood, results[1].log_likelihood, 1e-5)


@pytest.mark.parametrize("noise", [None, 0])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_noise_free_data(noise, dtype):
    points, groups, targets = simulate(60, noise=0)
    observed = ga.maps.average(points, groups)
    model = ga.ExactAffineGP(observed, targets.to(dtype), kernel=matern().to(dtype), noise=noise)
    assert ga.fit(model, uncertainty=False).converged
    assert {parameter.dtype for parameter in model.parameters()} == {dtype}
    assert_close(model(observed).mean, targets, 1e-3)
    assert 0.03 < model.covar_module.base_kernel.lengthscale < 0.3


def test_frozen_parameters_priors_and_constraints_are_honoured():
    points, groups, targets = simulate()
    options = {"lengthscale_constraint": gpytorch.constraints.Interval(0.5, 2.0)}
    kernel = kernels.ScaleKernel(kernels.MaternKernel(**options), gpytorch.priors.LogNormalPrior(2.0, 0.001))
    model = ga.ExactAffineGP(ga.maps.average(points, groups), targets, kernel=kernel, mean=constant(-1))
    model.mean_module.requires_grad_(False)
    assert ga.fit(model).converged
    assert model.mean_module.constant == -1
    assert 0.5 <= kernel.base_kernel.lengthscale < 0.51
    assert_close(kernel.outputscale.log(), 2.0, 1e-3)


def test_weights_and_offsets_of_a_map_are_learned():
    points, gain, bias = (
        torch.linspace(0, 1, 80),
        torch.nn.Parameter(torch.tensor(1.0)),
        torch.nn.Parameter(torch.tensor(0.0)),
    )
    field = (6 * points).sin()
    observed = ga.stack([points[::2], gain * ga.AffineMap(points[1::2]) + bias])
    ga.fit(ga.ExactAffineGP(observed, torch.cat([field[::2], 2.5 * field[1::2] - 1]), noise=1e-4))
    assert_close(torch.stack([gain, bias]), [2.5, -1], 1e-2)


def test_stopping_early_is_reported_and_keeps_the_best_parameters():
    points, groups, targets = simulate()
    model = ga.ExactAffineGP(ga.maps.average(points, groups), targets)
    before, interrupted = log_likelihood(model), copy.deepcopy(model)
    with pytest.warns(ga.ConvergenceWarning, match="max_steps"):
        result = ga.fit(model, max_steps=1)
    assert not result.converged
    assert_close(log_likelihood(model), result.log_likelihood)
    interrupt = mock.patch(
        "gpytorch_affine._support.progress.Progress.update", side_effect=[None] * 9 + [KeyboardInterrupt]
    )
    with interrupt, pytest.raises(KeyboardInterrupt):
        ga.fit(interrupted)
    assert not interrupted.training
    assert log_likelihood(interrupted) > before


def test_contradictory_rows_are_named():
    with pytest.raises(ValueError, match="rows 0, 2 contradict"):
        ga.fit(ga.ExactAffineGP([0, 1, 0], [1, 2, 3], noise=0))


@pytest.mark.parametrize(
    ("quiet_seconds", "progress", "shown"), [(0, True, True), (0, False, False), (99, True, False)]
)
def test_only_long_work_shows_progress(quiet_seconds, progress, shown, monkeypatch, capsys):
    monkeypatch.setattr("gpytorch_affine._support.progress._QUIET_SECONDS", quiet_seconds)
    ga.fit(ga.ExactAffineGP([0, 1, 2, 3], [1, 2, 3, 2], noise=0.1), progress=progress)
    assert ("Fitting [" in capsys.readouterr().err) == shown


@pytest.mark.parametrize("is_log", [True, False])
def test_a_bar_is_animated_in_a_notebook_but_not_in_a_log(is_log, monkeypatch):
    monkeypatch.setattr("gpytorch_affine._support.progress._QUIET_SECONDS", 0)
    monkeypatch.setattr("gpytorch_affine._support.progress._REDRAW_SECONDS", 0.001)
    monkeypatch.setattr("sys.stderr", stream := io.TextIOWrapper(io.BytesIO()) if is_log else io.StringIO())
    with Progress("Waiting"):
        time.sleep(0.1)
    stream.seek(0)
    assert (stream.read().count("Waiting") <= 3) == is_log


def test_a_stock_constant_mean_is_learned():
    points = torch.linspace(0, 1, 30)
    targets = 100 + (9 * points).sin() + 0.1 * torch.randn(30)
    stock = StockGP(points, targets, gpytorch.means.ConstantMean(), matern())
    assert_close(
        ga.fit(stock).log_likelihood, ga.fit(ga.ExactAffineGP(points, targets, kernel=matern())).log_likelihood, 1e-3
    )


def test_a_location_far_from_zero_moves_in_small_steps():
    years, change = torch.arange(1870.0, 1970), torch.nn.Parameter(torch.tensor(1903.0))
    step = ga.Pointwise(lambda x: (x[..., 0] - change).sigmoid())
    step.change = change
    targets = 3 * (years > 1898) + 0.3 * torch.randn(100)
    kernel = ga.AffineKernel(gpytorch.kernels.ScaleKernel(gpytorch.kernels.ConstantKernel()), step)
    ga.fit(ga.ExactAffineGP(years, targets, kernel=kernel))
    assert abs(change - 1898.5) < 1.5


def test_lengthscales_stay_above_the_spacing_of_quadrature_nodes():
    centres = torch.linspace(0, 1, 6)
    boxes = ga.maps.boxes(centres - 0.1, centres + 0.1, nodes=12)
    model = ga.ExactAffineGP([boxes[:3], 2 * boxes[3:]], [[0.19, 0.66, 0.42], [0.54, 0.84, 0.0]], noise=2.5e-5)
    assert ga.fit(model).converged
    assert model.covar_module.base_kernel.lengthscale >= 0.999 * 0.2 / 12
