"""``PositiveAffineGP``, and ``PoissonAffineGP`` on the same engine."""

import pickle

import gpytorch
import numpy as np
import pandas as pd
import pytest
import torch
from torch.nn import Parameter

import gpytorch_affine as ga

from .oracle import assert_close, assert_same_gradients, constant, gram, indicator, log_density, matern
from .test_lifecycle import COUNTS, STORED, learned_map, predict
from .test_variational import frozen

POINTS, GROUPS = torch.linspace(0, 1, 24, dtype=torch.float64)[:, None], torch.arange(24) // 4
TOTALS = torch.tensor([3.0, 9.0, 30.0, 22.0, 6.0, 8.0], dtype=torch.float64)


def prior(lengthscale=0.2):
    return {"kernel": frozen(matern(1.5, lengthscale, 0.6)), "mean": frozen(constant(1.0))}


def fixed_point(covariance, matrix, excess, variance_at):
    """Damped Gauss-Newton on dense matrices: the mean and covariance of f, then the shares, values and noise."""
    mean, posterior = torch.ones(len(covariance)), covariance
    for _ in range(200):
        parts = matrix * (mean + posterior.diagonal() / 2).exp()
        levels = parts.sum(-1)
        shares, noise = parts / levels[:, None], variance_at(levels) / levels**2
        values = shares @ mean + (excess / levels - 1).clamp(-1, 2)
        gain = torch.linalg.solve(shares @ covariance @ shares.mT + noise.diag(), shares @ covariance).mT
        mean, posterior = mean.lerp(1 + gain @ (values - 1), 0.5), covariance - gain @ shares @ covariance
    return mean, posterior, shares, values, noise


@pytest.mark.parametrize("noise", [0.0, 0.5, "counts"])
def test_against_dense_gauss_newton(noise):
    matrix, options = indicator(GROUPS) * (0.5 + torch.rand(24)), prior()
    matrix[0, 4], offset = 0.3, torch.rand(6)
    observed = ga.AffineMap(POINTS, matrix, offset)
    if noise == "counts":
        model, variance_at = ga.PoissonAffineGP(observed, TOTALS, **options), lambda levels: levels + offset
    else:
        model, variance_at = ga.PositiveAffineGP(observed, TOTALS, noise=noise, **options), lambda levels: noise
    mean, covariance, shares, values, noises = fixed_point(
        gram(options["kernel"], POINTS), matrix, TOTALS - offset, variance_at
    )
    posterior, rate = model.eval()(POINTS), model.rate(POINTS)
    assert ((posterior.mean - mean).abs() < 0.05 * posterior.stddev).all()
    assert_close(posterior.stddev, covariance.diagonal().sqrt(), 0.02)
    assert_close(rate.mean, (mean + covariance.diagonal() / 2).exp(), 0.02)
    precision = (shares @ gram(options["kernel"], POINTS) @ shares.mT + noises.diag()).inverse()
    assert_close(model.leave_one_out().standardised, precision @ (values - 1) / precision.diagonal().sqrt(), 0.03)


def test_single_exact_points_are_a_log_normal_model():
    kernel, points = matern(), POINTS[::4]
    model = ga.PositiveAffineGP(points, TOTALS, kernel=kernel, mean=constant(1.0), noise=0)
    plain = ga.ExactAffineGP(points, TOTALS.log(), kernel=kernel, mean=model.mean_module, noise=0).eval()
    result = ga.fit(model, uncertainty=False)
    expected = log_density(gram(kernel, points), TOTALS.log() - model.mean_module.constant) - TOTALS.log().sum()
    assert_close(expected, result.log_likelihood)
    new, logs = plain(POINTS[1::4]), plain.leave_one_out(groups=[0, 0, 1, 1, 2, 2])
    rate, reference = model.rate(POINTS[1::4]), torch.distributions.LogNormal(new.mean, new.stddev)
    assert_close(rate.stddev, reference.stddev)
    assert_close(rate.cdf(9.0), reference.cdf(torch.tensor(9.0)))
    assert_close(rate.log_prob(TOTALS), reference.log_prob(TOTALS))
    assert_close(model.leave_one_out([0, 0, 1, 1, 2, 2]).mean, (logs.mean + logs.variance / 2).exp(), 1e-6)


def test_the_likelihood_of_counts_has_gradients_to_the_kernel_and_the_map():
    exposures, kernel = Parameter(torch.rand(6) + 1), matern()
    model = ga.PoissonAffineGP(exposures * ga.AffineMap(POINTS[::4]), TOTALS, kernel=kernel, mean=constant(1.0))
    about = model._conditioned(detached=True).conditioned.about
    levels = about.log_levels.exp()
    residuals = levels.log() + TOTALS / levels - 1 - exposures.log() - model.mean_module.constant
    residuals = residuals - (about.log_rates - about.mean)  # Half of the posterior variance.
    sites = torch.distributions.Normal(levels.log(), levels**-0.5).log_prob(levels.log() + TOTALS / levels - 1)
    ratios = torch.distributions.Poisson(levels).log_prob(TOTALS) - sites
    expected = log_density(gram(kernel, POINTS[::4]) + (1 / levels).diag(), residuals) + ratios.sum()
    assert_same_gradients(model.elbo(), expected, model.parameters())


def test_overlapping_exact_rows_hold_in_the_mean_and_in_every_draw():
    grid, truth = ga.Grid(range(6), range(8)), torch.randn(6, 8).div(2).exp()
    cells = torch.arange(48)
    maps = [ga.maps.total(grid, cells // 8), ga.maps.average(grid, cells % 8), ga.AffineMap([[1.0, 1.0]])]
    targets = [truth.sum(1), truth.mean(0), truth[1, 1:2]]
    targets[0][2] = torch.nan
    model = ga.PositiveAffineGP(maps, targets, kernel=frozen(matern(0.5, 3.0, 0.5)), noise=0)
    rate = model.rate(grid.points.flip(0))
    for field in (rate.mean.flip(0).view(6, 8), *rate.sample((5,)).flip(1).view(5, 6, 8)):
        assert_close(field.sum(1)[[0, 1, 3, 4, 5]], truth.sum(1)[[0, 1, 3, 4, 5]])
        assert_close(field.mean(0), targets[1])
        assert_close(field[1, 1], truth[1, 1])
    assert (model.rate(maps[1]).stddev < 1e-5).all()


def test_a_dry_season_in_any_units():
    days, monthly = np.arange(120), np.array([14.2, 31.5, 9.1, 0.6, 0.08, 0, 0.05, 0.3, 12.4, 40.7, 6.3, 1.1])
    observed, rates = ga.maps.average(days, days // 10), []
    for targets in (monthly, pd.Series(1e9 * monthly, dtype="float32")):
        model = ga.PositiveAffineGP(observed, targets, noise=0)
        assert ga.fit(model).converged
        rates.append(model.rate(days))
    rate, dry = rates[0], days // 10 == 5
    draws = rate.sample((2000,))
    assert_close(rates[1].mean.double() / 1e9, rate.mean, 0.01)
    assert_close(observed.apply(rate.mean), monthly)
    assert_close(observed.apply(draws), torch.tensor(monthly).expand(2000, -1))
    assert (draws[:, ~dry] > 0).all()
    assert not torch.stack([rate.mean, rate.stddev, *rate.interval(), draws[0], 1 - rate.cdf(0)])[:, dry].any()
    assert_close(rate.cdf(rate.icdf(0.9))[~dry], torch.full((110,), 0.9))
    weeks = ga.maps.total(days, days // 7)
    for each, values in ((rate, draws), (model.double().rate(weeks / 1e9), weeks.apply(draws))):
        lower, upper = each.interval(0.8)
        assert abs(((lower < values) & (values < upper))[:, upper > 0].double().mean() - 0.8) < 0.04
    loaded = pickle.loads(pickle.dumps(ga.PositiveAffineGP(observed, targets, noise=0).double()))
    loaded.load_state_dict(model.state_dict())
    assert_close(loaded.rate(days).mean, model.rate(days).mean)


def test_means_over_boxes():
    edges = torch.arange(7.0)
    boxes, means = ga.maps.boxes(edges[:-1], edges[1:]), TOTALS * (edges[1:] != 5)
    model = ga.PositiveAffineGP(boxes, means, noise=0)
    assert ga.fit(model, uncertainty=False).converged
    assert_close(model.rate(boxes).sample((2,)), means.expand(2, -1))
    assert_close(model.rate(torch.arange(0.005, 6, 0.01)).mean.view(6, -1).mean(-1), means, 0.01)


def test_noise_is_learned_in_the_targets_units():
    times = torch.linspace(0, 6, 300)
    observed, truth = ga.maps.average(times, torch.arange(300) // 2), 1e3 * (1 + times.sin()).exp()
    model = ga.PositiveAffineGP(observed, observed.apply(truth) + 200 * torch.randn(150))
    assert ga.fit(model, uncertainty=False).converged
    assert 160 < model.likelihood.noise.sqrt() < 240
    assert (model.rate(times).mean - truth).std() < 80


def test_two_outputs_with_a_covariate():
    height = torch.randn(24)
    truth = torch.stack([height, 2 - height / 2], -1).add(0.02 * POINTS).exp()
    observed, kernel = ga.maps.total(POINTS, torch.arange(24) // 2), frozen(matern(2.5, 1.0, 1e-3))
    kernel = ga.AffineKernel(kernel, ga.Mixing([[1.0, 0.0], [0.5, 1.0]]))
    model = ga.PositiveAffineGP(observed, observed.apply(truth.mT).mT, kernel=kernel, noise=0, trend={"h": height})
    assert_close(model.trend_coefficients().mean[1], [1.0, -0.5], 0.01)
    assert_close(model.rate(POINTS).mean, truth, 0.01)
    assert model.rate(observed).sample((3, 2)).shape == (3, 2, 12, 2)
    assert model.leave_one_out().mean.shape == (12, 2)


def test_an_effect_for_each_area():
    effects, places = 0.4 * torch.randn(80) - 0.08, torch.linspace(0, 3, 80)
    truth = 300 * places.sin().exp()
    model = ga.PoissonAffineGP(places, torch.poisson(truth * effects.exp()), kernel=matern(2.5), area_effect=True)
    assert ga.fit(model, uncertainty=False).converged
    assert 0.32 < model.likelihood.effects.noise.sqrt() < 0.48
    assert (model.rate(places).mean / truth).log().abs().mean() < 0.12
    assert ((model.area_effects().mean - effects).abs() < 2 * model.area_effects().stddev).double().mean() > 0.85


@pytest.mark.parametrize("spike", [0, 1e6])
def test_one_spike_among_zeros(spike):
    observed, counts = ga.maps.total(range(36), torch.arange(36) // 3), spike * (torch.arange(12) == 5)
    model = ga.PoissonAffineGP(observed, counts)
    assert ga.fit(model, uncertainty=bool(spike)).converged
    assert ((model.rate(observed).mean - counts).abs() < 1 + counts.sqrt()).all()


def test_a_stored_variational_model_loads_into_the_default_one():
    stored, model = torch.load(STORED / "poisson.pt", weights_only=True), ga.PoissonAffineGP(learned_map(), COUNTS)
    model.load_state_dict(stored["state"])
    assert_close(predict(model.eval()).covariance_matrix, stored["covariance"], 1e-7)
    assert_close(predict(model).mean, stored["mean"], 1e-7)


@pytest.mark.parametrize(
    ("matrix", "targets", "options", "message"),
    [
        ([[1, 1], [0, 1]], [1, -2], {}, "targets is negative at index 1"),
        ([[1, -1], [0, 1]], [1, 2], {}, "negative weights"),
        ([[1, 1], [0, 0]], [1, 2], {}, "no exposure at index 1"),
        ([[1, 1], [0, 1]], [0, 2], {}, "positive where no rate can be at index 1"),
        ([[1, 1], [0, 1]], [3, 2], {"noise": [[1, 0.5], [0.5, 1]]}, "covariance matrix"),
        ([[1, 1], [0, 1]], [3, 2], {"kernel": gpytorch.kernels.RBFKernel(batch_shape=torch.Size([2]))}, "batch"),
    ],
)
def test_bad_input_is_named(matrix, targets, options, message):
    with pytest.raises(ValueError, match=message):
        ga.PositiveAffineGP(ga.AffineMap([0, 1], matrix), targets, **options)


def hidden_cycle(seed, count=30):
    """A field that follows a cycle with a coefficient of 0.7, and its model from totals over whole cycles."""
    random, places = np.random.default_rng(seed), np.arange(240.0)
    cycle = np.tile(np.linspace(-1.7, 1.7, 8), 30) + 0.15 * random.normal(size=30).repeat(8)
    rest = np.linalg.cholesky(0.3 * np.exp(-abs(places[:, None] - places) / 3)) @ random.normal(size=240)
    field, observed = np.exp(0.7 * cycle + rest), ga.maps.total(places, places // 8)[np.arange(count) % 30]
    kernel = frozen(matern(0.5, 3.0, 0.3))
    return field, ga.PositiveAffineGP(observed, observed.apply(field), noise=0, trend=cycle, kernel=kernel)


def test_a_covariate_that_rows_nearly_average_away_is_not_exaggerated():
    errors, covered = [], []
    for field, model in map(hidden_cycle, range(8)):
        found, (lower, upper) = model.trend_coefficients(), model.rate(np.arange(240.0)).interval()
        errors.append(float((found.mean[1] - 0.7) / found.stddev[1]))
        covered.append((lower.numpy() < field) & (field < upper.numpy()))
    assert np.mean(np.square(errors)) < 2 and np.mean(covered) > 0.9


def test_a_repeated_exact_total_leaves_the_coefficients_as_they_were():
    once, twice = (hidden_cycle(0, count)[1].trend_coefficients() for count in (30, 31))
    assert ((twice.mean - once.mean).abs() < 0.02 * once.stddev).all()


def test_a_trend_that_diverges_is_named():
    places, peaks = np.arange(12.0), np.array([0, 0, 1, 0, 0, 1.01, 0, 1, 0, 0, 0, 0])
    observed, kernel = ga.maps.total(places, places // 3), frozen(matern(1.5, 3.0, 0.01))
    with pytest.warns(ga.ConvergenceWarning, match="did not settle. Use fewer covariates"):
        ga.fit(ga.PositiveAffineGP(observed, [1, 1e6, 1, 1], noise=0, trend=peaks, kernel=kernel))


def test_intervals_allow_for_detail_that_smooth_totals_hide():
    rng, grid = np.random.default_rng(0), ga.Grid(range(15), range(15))
    rows, columns = grid.points.numpy().T
    zones, detail = (rows // 3 * 5 + columns // 3).astype(int), rng.normal(0, 0.5, 225)
    detail -= 0.5 * (np.bincount(zones, detail) / 9)[zones]  # The totals show half as much as they usually would.
    truth, observed = 100 * np.exp(np.sin(rows / 3) + np.cos(columns / 3) + detail), ga.maps.total(grid, zones)
    model = ga.PoissonAffineGP(observed, np.bincount(zones, truth))
    ga.fit(model)
    lower, upper = model.rate(grid).interval()
    assert np.mean((lower.numpy() <= truth) & (truth <= upper.numpy())) > 0.85


def test_hidden_detail_is_no_more_than_the_totals_allow():
    days = np.arange(200)
    observed = ga.maps.total(days, days // 5)
    model = ga.PositiveAffineGP(observed, observed.apply(np.exp(np.sin(days / 20))), noise=0)
    ga.fit(model)
    assert model.rate(days).scale.max() < 0.02


def test_intervals_hold_dry_days():
    rng, days = np.random.default_rng(0), np.arange(360)
    rain, months = rng.gamma(0.7, 10, 360) * (rng.random(360) < 0.3), ga.maps.total(days, days // 30)
    model = ga.PositiveAffineGP(months, months.apply(rain), noise=0)
    ga.fit(model)
    rate = model.rate(days)
    lower, upper = rate.interval()
    assert np.mean((lower.numpy() <= rain) & (rain <= upper.numpy())) > 0.9
    assert (rate.icdf(0.025) > 0).all() and (rate.interval(0.2)[0] > 0).all()
