"""ExactAffineGP."""

import copy
import pickle

import gpytorch
import numpy as np
import pandas as pd
import pytest
import torch

import gpytorch_affine as ga
from gpytorch_affine._inference.covariance import PosteriorCovariance

from .oracle import (
    assert_close,
    assert_posterior,
    assert_same_gradients,
    constant,
    indicator,
    log_likelihood,
    matern,
    regression,
)


def test_totals_of_unequal_groups():
    groups = torch.arange(6).repeat_interleave(torch.tensor([1, 3, 7, 2, 5, 4]))
    points, targets, query, kernel = torch.rand(22, 3), torch.randn(6), torch.rand(14, 3), matern()
    asked = ga.stack([query[:5], ga.maps.total(query[5:], [0] * 9)])
    query_matrix = torch.block_diag(torch.eye(5), torch.ones(1, 9))
    expected = regression(kernel, 0.5, points, indicator(groups), targets, 0.1, query, query_matrix)[1:]
    order, weights = torch.randperm(25), torch.cat([torch.ones(22), torch.zeros(3)])
    padded = torch.cat([points, torch.rand(3, 3)])[order], torch.cat([groups, torch.arange(3)])[order], weights[order]
    for observed in (ga.maps.total(points, groups), ga.maps.total(*padded)):
        model = ga.ExactAffineGP(observed, targets, kernel=kernel, mean=constant(0.5), noise=0.1)
        assert_posterior(model.eval()(asked), *expected)


LAGS = (torch.arange(8)[:, None] - torch.arange(8)).abs()


@pytest.mark.parametrize("noise", [0, 0.1, torch.arange(8) / 10, 0.1 * 0.7 ** LAGS.double()], ids=str)
def test_overlapping_filters_with_known_noise(noise):
    nodes, query, targets, kernel = torch.linspace(0, 1, 200), torch.rand(11, 1), torch.randn(8), matern()
    filters = (0.2 - (nodes - torch.linspace(0, 1, 8)[:, None]).abs()).clamp_min(0)
    model = ga.ExactAffineGP(ga.AffineMap(nodes, filters), targets, kernel=kernel, mean=constant(2), noise=noise)
    expected, *posterior = regression(
        kernel, model.mean_module.constant, nodes[:, None], filters, targets, noise, query
    )
    assert_same_gradients(log_likelihood(model), expected, model.parameters())
    assert_posterior(model.eval()(query), *posterior)
    assert_close(model.likelihood(model(query), noise=0.5).variance, posterior[1].diagonal() + 0.5)


@pytest.mark.parametrize(("unit", "origin", "length"), [(1e-6, 0, 1), (1e6, 330_000, 100), (1, 2020.5, 1)])
@pytest.mark.parametrize("noise", [0, 1e-3])
def test_units_do_not_matter_above_800_rows(unit, origin, length, noise):
    points, groups, query = torch.rand(1700, 2), torch.arange(850).repeat(2), torch.rand(20, 2)
    targets = indicator(groups, True) @ (5 * points).sin().sum(-1)
    expected, mean, covariance = regression(matern(), 0, points, indicator(groups, True), targets, noise, query)
    observed, kernel = ga.maps.average(origin + length * points, groups), matern(1.5, 0.3 * length, 1.3 * unit**2)
    model = ga.ExactAffineGP(observed, unit * targets, kernel=kernel, mean=constant(0), noise=noise * unit**2)
    assert_close(log_likelihood(model) + 850 * np.log(unit), expected, 1e-7)
    assert_posterior(model.eval()(origin + length * query), unit * mean, unit**2 * covariance, 1e-6)


@pytest.mark.parametrize(
    "kernel", [lambda: matern(2.5, 30.0), lambda: matern(2.5, 30.0) * gpytorch.kernels.CosineKernel(active_dims=[0])]
)
def test_float32_agrees_with_float64_on_the_same_numbers(kernel):
    points, query = ((330_000 + 100 * torch.rand(count, 2)).float().numpy() for count in (1800, 20))
    observed, targets, kernel = (
        ga.maps.average(points, np.arange(1800) // 2),
        torch.randn(900).float(),
        kernel().float(),
    )
    single = ga.ExactAffineGP(observed, targets, kernel=kernel, noise=1e-3)
    assert log_likelihood(single).dtype == torch.float32
    posterior, precise = single.eval()(query), copy.deepcopy(single).double()(query)
    assert posterior.mean.dtype == posterior.variance.dtype == posterior.rsample().dtype == torch.float32
    assert_posterior(posterior, precise.mean, precise.covariance_matrix, 1e-2)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_totals_together_with_their_exact_parts(dtype):
    points, groups = torch.rand(1000, 2), torch.arange(1000) % 900
    parts = ga.maps.total(points, groups)
    observed = ga.stack([ga.maps.total(points, groups // 3)[:20], parts])
    targets = observed.apply(1000 + (4 * points).sin().sum(-1)).to(dtype)

    def model(rows, values):
        return ga.ExactAffineGP(
            rows, values, kernel=matern(0.5).to(dtype), mean=constant(1000).to(dtype), noise=0
        ).eval()

    expected = model(parts, targets[20:])(points[:9] / 2)
    tolerance = {torch.float32: 1e-2, torch.float64: 1e-7}[dtype]
    assert_posterior(model(observed, targets)(points[:9] / 2), expected.mean, expected.covariance_matrix, tolerance)
    targets[1] += 0.1
    with pytest.raises(ValueError, match="rows 1, 23, 24, 25 contradict"):
        model(observed, targets)(points[:9])


@pytest.mark.parametrize("count", [30, 1100])
def test_draws_have_the_posterior_covariance_and_obey_exact_rows(count):
    points = torch.rand(count, 2)
    observed = ga.maps.average(points, torch.arange(count) % 4)
    model = ga.ExactAffineGP(observed, [1.0, 2.0, 0.0, 1.0], kernel=matern(), noise=[0, 0, 0, 0.01]).eval()
    posterior = model(points)
    draws = posterior.rsample((4000,))
    assert_close(observed.apply(draws)[:, :3], model.train_targets[:3].expand(4000, 3))
    assert_close(draws.T.cov(), posterior.covariance_matrix, 0.12)
    assert_close(observed.apply(draws)[:, 3].var(), model(observed).variance[3], 0.1)


def test_posterior_gradients():
    points, matrix, targets, kernel = torch.rand(9, 2), torch.nn.Parameter(torch.randn(4, 9)), torch.randn(4), matern()
    model = ga.ExactAffineGP(ga.AffineMap(points, matrix), targets, kernel=kernel).eval()
    query, level = torch.rand(3, 2, requires_grad=True), model.mean_module.constant
    _, mean, covariance = regression(kernel, level, points, matrix, targets, model.likelihood.noise, query)
    assert not model(query.detach()).variance.requires_grad
    for detach, inputs in ((True, [query]), (False, [query, *model.parameters()])):
        with gpytorch.settings.detach_test_caches(detach):
            assert_same_gradients(model(query).mean, mean, inputs)
            assert_same_gradients(model(query).variance, covariance.diagonal(), inputs)


def test_predictions_follow_every_change_to_the_model():
    points, matrix, targets, query = (
        torch.rand(9, 2),
        torch.nn.Parameter(torch.randn(4, 9)),
        torch.randn(4),
        torch.rand(3, 2),
    )
    model = ga.ExactAffineGP(ga.AffineMap(points, matrix), targets, kernel=matern(), mean=constant(0), noise=0.1).eval()
    earlier, expected = model(query), regression(matern(), 0, points, matrix, targets, 0.1, query)[1:]
    saved = copy.deepcopy(model.state_dict())
    matrix.data.mul_(2)
    model.covar_module.base_kernel.lengthscale = 0.5
    model.set_train_data(targets=-targets)
    assert_posterior(earlier, *expected)
    for each in (model, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert_posterior(each(query), *regression(matern(1.5, 0.5), 0, points, matrix, -targets, 0.1, query)[1:])
    model.load_state_dict(saved)
    assert_posterior(model(query), -expected[0], expected[1])
    assert model.float()(query).mean.dtype == torch.float32


def test_a_series_is_matched_by_label():
    observed = ga.maps.average([0, 1, 2], ["b", "a", "c"])
    series = pd.Series({"c": 3, "a": 1, "unused": 9, "b": 2})
    model = ga.ExactAffineGP(observed, series, noise=series / 10)
    assert model.train_targets.tolist() == [1, 2, 3]
    assert model.likelihood.noise.tolist() == [0.1, 0.2, 0.3]
    with pytest.raises(ValueError, match="no value for the label 'b'"):
        ga.ExactAffineGP(observed, series.drop("b"))
    with pytest.raises(ValueError, match="repeats the label 'c'"):
        ga.ExactAffineGP(observed, series.rename({"unused": "c"}))


def test_degenerate_data():
    kernel, query = matern(), torch.rand(3, 1)
    nothing = ga.ExactAffineGP(torch.zeros(0, 1), [], kernel=kernel)
    assert ga.fit(nothing).converged
    assert_close(nothing(query).variance, torch.full((3,), 1.3))
    one = ga.ExactAffineGP([0.5], [2], noise=0).eval()
    assert_close(one([0.5]).mean, [2.0])
    assert one(torch.zeros(0, 1)).variance.shape == (0,)


def test_work_past_the_memory_limit_is_refused():
    model = ga.ExactAffineGP(torch.rand(5, 2), torch.randn(5)).eval()
    posterior = model(torch.rand(100_000, 2))
    with pytest.raises(ValueError, match=r"74.5 GiB.*limit is 8 GiB.*\.variance"):
        posterior.covariance_matrix  # noqa: B018
    with ga.settings.memory_limit(10**6), pytest.raises(ValueError, match="500 rows"):
        log_likelihood(ga.ExactAffineGP(torch.rand(500, 2), torch.randn(500), noise=0))
    with pytest.raises(ValueError, match=r"400,000 rows .* time limit"):
        ga.ExactAffineGP(torch.rand(400_000, 5), torch.randn(400_000)).eval()(torch.rand(1, 5))


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"targets": [1, 2]}, ValueError, r"targets has shape \(2,\); expected \(3,\)"),
        ({"targets": [1, 2, np.inf]}, ValueError, "infinite at index 2"),
        ({"targets": ["1", "2", "3"]}, TypeError, "str"),
        ({"noise": -1}, ValueError, "negative"),
        ({"noise": np.nan}, ValueError, "NaN"),
        ({"noise": 1, "likelihood": gpytorch.likelihoods.GaussianLikelihood()}, ValueError, "both"),
        ({"likelihood": gpytorch.likelihoods.BernoulliLikelihood()}, TypeError, "Gaussian likelihood"),
        ({"kernel": gpytorch.kernels.RBFKernel}, TypeError, "an instance"),
        ({"kernel": gpytorch.kernels.RBFKernel(ard_num_dims=2)}, ValueError, "ard_num_dims=2"),
        ({"observed": torch.rand(3, 2)}, ValueError, "1 coordinates; expected 2"),
    ],
)
def test_bad_input_is_explained(options, error, message):
    with pytest.raises(error, match=message):
        ga.ExactAffineGP(**{"observed": [0, 1, 2], "targets": [1, 2, 3], **options}).eval()([0.5])


def test_adding_the_noise_does_not_compute_the_variances_again(monkeypatch):
    calls, compute = [], PosteriorCovariance.sandwich_diagonal
    monkeypatch.setattr(PosteriorCovariance, "sandwich_diagonal", lambda *each: calls.append(1) or compute(*each))
    model = ga.ExactAffineGP([0.0, 1.0, 3.0], [1.0, 2.0, 0.0]).eval()
    field = model([0.5, 2.0])
    field.lazy_covariance_matrix.diagonal().zero_()  # That is the caller's own copy.
    assert (field.variance > 0).all()
    assert_close(model.likelihood(field).variance, field.variance + model.likelihood.noise)
    assert len(calls) == 1
