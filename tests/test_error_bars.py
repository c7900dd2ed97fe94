"""The default kernel, and predictions that allow for the hyperparameters that the data leave open."""

import copy
import functools
import math

import gpytorch
import numpy as np
import pytest
import torch

import gpytorch_affine as ga
from gpytorch_affine._models.field_kernel import FieldKernel

from .oracle import (
    assert_close,
    assert_posterior,
    assert_same_gradients,
    constant,
    gram,
    indicator,
    log_likelihood,
    matern,
    regression,
)

DAYS = torch.arange(84.0, dtype=torch.float64)
WEEKS = indicator(DAYS // 7, average=True)
RAIN = torch.from_numpy(np.random.default_rng(0).gamma(0.3, 10, 84)) + 4 * (DAYS / 9).sin()


def build(noise=None, days=DAYS, targets=WEEKS @ RAIN):
    return ga.ExactAffineGP(ga.maps.average(days, DAYS // 7), targets, noise=noise)


@functools.cache
def fitted_once(noise):
    model = build(noise)
    assert ga.fit(model).converged
    assert len(model.ensemble.weights) > 1
    return model


def fitted(noise=None):
    return copy.deepcopy(fitted_once(noise))


def dense_mixture(model, points, matrix, targets, query, known_noise=None):
    """The mixture's moments, from the stored members: (noise), level, variance, lengthscale, the fine term's, and ν."""
    moments = []
    for *noise, level, variance, lengthscale, fine, length, order in model.ensemble.members:
        kernel = matern(float(order), lengthscale.exp(), variance.exp())

        def covariance(first, second, kernel=kernel, fine=fine, length=length):
            rough = (fine - ((first - second.mT) / length.exp()).square() / 2).exp()
            return gram(kernel, first, second) + rough

        noise = noise[0].exp() if noise else known_noise
        moments.append(regression(covariance, level, points.unsqueeze(-1), matrix, targets, noise, query)[1:])
    weights = model.ensemble.weights
    mean = sum(weight * each for weight, (each, _) in zip(weights, moments, strict=True))
    second = sum(w * (c + torch.outer(m - mean, m - mean)) for w, (m, c) in zip(weights, moments, strict=True))
    return mean, second


def coverage(posterior, truth):
    return float(((posterior.mean - truth).abs() < 1.96 * posterior.stddev).double().mean())


@pytest.mark.parametrize("noise", [None, 0])
def test_predictions_are_the_moments_of_the_mixture(noise):
    model, query = fitted(noise), (84 * torch.rand(9, 1)).requires_grad_()
    mean, covariance = dense_mixture(model, DAYS, WEEKS, WEEKS @ RAIN, query, noise)
    posterior = model(query)
    assert_posterior(posterior, mean, covariance, 1e-7)
    assert_same_gradients(posterior.mean + posterior.variance, mean + covariance.diagonal(), [query], 1e-6)
    assert_close(model.components(query).covariance_matrix, covariance, 1e-7)
    assert_close(posterior.rsample((20_000,)).mT.cov(), covariance, 0.05)


def test_whatever_is_made_of_a_posterior_gets_the_averaged_noise():
    model = fitted()
    posterior, noise = model(DAYS), model.ensemble.weights @ model.ensemble.members[:, 0].exp()
    batches = posterior.expand((2,)), posterior.unsqueeze(0)[0]
    for each in (
        posterior,
        posterior[3:9],
        posterior[4],
        *batches,
        (posterior + 1) / 2,
        ga.transform(posterior, WEEKS),
    ):
        assert_close(model.likelihood(each).variance, each.variance + noise)


def test_a_slope_is_averaged_over_the_orders_that_have_one():
    points = torch.linspace(0, 6, 15)
    model = ga.ExactAffineGP(points, points.sin() + 0.3 * torch.from_numpy(np.random.default_rng(2).normal(size=15)))
    ga.fit(model)
    slope, is_smooth = model(ga.maps.derivative(points, 1)), model.ensemble.members[:, -1] > 1
    assert coverage(slope, points.cos()) > 0.85 and not is_smooth.all()
    model.ensemble.members, weights = model.ensemble.members[is_smooth], model.ensemble.weights[is_smooth]
    model.ensemble.weights = weights / weights.sum()
    quotient = model((ga.AffineMap(points + 1e-4) - ga.AffineMap(points - 1e-4)) / 2e-4)
    assert_posterior(slope, quotient.mean, quotient.covariance_matrix, 1e-2)
    ga.fit(walk := ga.ExactAffineGP(DAYS, torch.randn(84).cumsum(0), noise=0))
    with pytest.raises(ValueError, match="mean slope over a step"):
        walk(ga.maps.derivative(points, 1))


def test_exact_rows_hold_in_the_mean_and_in_every_draw():
    posterior = fitted(0)(DAYS)
    assert_close(posterior.rsample((3,)) @ WEEKS.mT, (WEEKS @ RAIN).expand(3, -1), 1e-5)
    assert fitted(0)(ga.maps.total(DAYS, DAYS // 28)).stddev.max() < 1e-5


@pytest.mark.parametrize("noise", [None, 0])
def test_daily_rain_is_covered(noise):
    assert coverage(fitted(noise)(DAYS), RAIN) > 0.85


def test_totals_of_noisy_means_are_covered():
    days, covered = torch.arange(140.0), []
    flow, weeks, months = 20 + 5 * (days / 11).sin(), ga.maps.average(days, days // 7), ga.maps.total(days, days // 28)
    for _ in range(6):
        model = ga.ExactAffineGP(weeks, weeks.apply(flow + 0.5 * torch.randn(140)))
        ga.fit(model)
        covered.append(coverage(model(months), months.apply(flow)))
        assert model(days).stddev.mean() < 0.5
    assert np.mean(covered) >= 0.8


def test_a_users_kernel_is_averaged_as_by_a_dense_grid():
    points, query = torch.linspace(0, 1, 12).unsqueeze(-1), torch.linspace(0.03, 1.1, 9).unsqueeze(-1)
    targets = (5 * points[:, 0]).sin() + 0.05 * torch.randn(12)
    model = ga.ExactAffineGP(points, targets, kernel=matern(1.5), mean=gpytorch.means.ZeroMean())
    best = copy.deepcopy(model)
    assert ga.fit(model).log_likelihood == pytest.approx(ga.fit(best, uncertainty=False).log_likelihood)
    assert_close(model.covar_module.outputscale, best.covar_module.outputscale)

    axes = torch.linspace(-3, 4, 36), torch.linspace(-4, 9, 40), torch.linspace(-16, 0, 24)
    length, variance, noise = torch.cartesian_prod(*axes).exp().mT
    kernel, size = matern(1.5, length[:, None, None], variance, batch_shape=length.shape), targets.square().mean()
    marginal = gram(kernel, points) + noise[:, None, None] * torch.eye(12)
    gains = torch.linalg.solve(marginal, cross := gram(kernel, points, query))
    means, variances = targets @ gains, variance[:, None] - (gains * cross).sum(-2)
    prior = (noise.sqrt() / (1 + 10 * noise / size)) / (1 + size / variance).sqrt() / (1 + length / 10)
    prior = prior / (1 + (0.05 / length) ** 2)
    weights = (torch.distributions.MultivariateNormal(0 * targets, marginal).log_prob(targets) + prior.log()).softmax(0)
    mean = weights @ means
    deviation = (weights @ (variances + (means - mean).square())).sqrt()
    assert ((model(query).mean - mean).abs() / deviation).max() < 0.25
    assert (model(query).stddev / deviation).log().abs().max() < 0.2
    assert (best(points).stddev / model(points).stddev).max() < 0.1  # Its noise has collapsed.
    assert (model.likelihood(model(points)).variance > 1.5 * model(points).variance).all()


@pytest.mark.parametrize("on_samples", [False, True])
def test_many_rows_do_not_settle_a_gain_that_only_a_few_calibrate(on_samples, monkeypatch):
    monkeypatch.setattr("gpytorch_affine._fit.samples._LEAST_SECONDS", 0 if on_samples else math.inf)
    for name, rows in (("_FEWEST_ROWS", 40), ("_MOST_ROWS", 80)):
        monkeypatch.setattr(f"gpytorch_affine._fit.samples.{name}", rows)
    gain, points = torch.nn.Parameter(torch.tensor(1.0)), torch.rand(300, 1)
    truth = 3 + (4 * points[:, 0]).sin()
    data = [gain * ga.AffineMap(points), points[:4]], [1.3 * truth + 0.05 * torch.randn(300), truth[:4]]
    ga.fit(model := ga.ExactAffineGP(*data, kernel=matern(2.5), noise=[0.05**2, 0.3**2]))
    torch.testing.assert_close(model(points).stddev, 0.3 * truth / truth[:4].norm(), rtol=0.1, atol=0)


def test_settled_hyperparameters_are_used_as_they_stand():
    points = torch.rand(600, 1)
    model = ga.ExactAffineGP(points, (9 * points[:, 0]).sin() + 0.3 * torch.randn(600), kernel=matern(2.5))
    best = copy.deepcopy(model)
    extra = ga.fit(model).evaluations - ga.fit(best, uncertainty=False).evaluations
    assert torch.equal(model(points[:9]).variance, best(points[:9]).variance)
    assert extra < 8


@pytest.mark.parametrize(("unit", "origin", "length", "dtype"), [(1e6, 3e5, 900, None), (1e-4, 0, 0.5, torch.float32)])
def test_the_result_does_not_depend_on_units(unit, origin, length, dtype):
    model, state = build(None, origin + length * DAYS, (unit * WEEKS @ RAIN).to(dtype)), torch.get_rng_state()
    ga.fit(model)
    assert torch.equal(torch.get_rng_state(), state)
    assert not any(each.requires_grad for each in model.buffers())
    expected = fitted()(DAYS)
    assert_posterior(model(origin + length * DAYS), unit * expected.mean, unit**2 * expected.covariance_matrix, 1e-2)


def test_the_average_follows_a_state_dict_and_a_cast():
    model, expected = build(), fitted()(DAYS)
    unfitted, before = copy.deepcopy(model.state_dict()), model.eval()(DAYS)
    model.load_state_dict(fitted().state_dict())
    assert_posterior(model(DAYS), expected.mean, expected.covariance_matrix)
    assert_posterior(model.float().double()(DAYS), expected.mean, expected.covariance_matrix, 1e-5)
    model.load_state_dict(unfitted)
    assert_posterior(model(DAYS), before.mean, before.covariance_matrix, 1e-5)
    first_format = {name: value for name, value in unfitted.items() if "fine" not in name and "extra" not in name}
    (model := fitted()).load_state_dict(first_format)
    assert_posterior(model(DAYS), before.mean, before.covariance_matrix)


@pytest.mark.parametrize("change", ["parameter", "fit"])
def test_parameters_are_used_as_they_stand_after(change):
    model = fitted()
    if change == "fit":
        ga.fit(model, uncertainty=False)
    else:
        model.covar_module.base_kernel.lengthscale = 11.0
    data = DAYS[:, None], WEEKS, WEEKS @ RAIN, model.likelihood.noise[0], DAYS[:9, None] + 0.5
    assert_posterior(model(data[-1]), *regression(model.covar_module, model.mean_module.constant, *data)[1:], 1e-6)
    assert "Learned" not in repr(model)


def test_added_rows_update_every_member():
    model, query = fitted(), 84 * torch.rand(5, 1)
    matrix = torch.cat([WEEKS, torch.eye(84)[[3, 40]]])
    expected = dense_mixture(model, DAYS, matrix, matrix @ RAIN, query)
    updated = model.get_fantasy_model([3.0], RAIN[[3]]).get_fantasy_model([40.0], RAIN[[40]])
    assert_posterior(updated(query), *expected, 1e-7)
    assert_posterior(copy.deepcopy(updated)(query), *expected, 1e-7)


def test_selection_uses_the_averaged_covariance():
    covariance = dense_mixture(model := fitted(), DAYS, WEEKS, WEEKS @ RAIN, DAYS[:, None])[1]
    gains = covariance[:30].square().sum(0) / (covariance.diagonal() + 0.1)
    assert ga.design.select(model, DAYS, 1, target=DAYS[:30], noise=0.1) == gains.argmax()


def test_a_model_says_what_it_could_not_tell():
    text = " ".join(str(fitted()).split())
    assert "smoothness: " in text and "detail finer than a row, as a standard deviation: " in text
    assert "could not tell measurement noise from fine detail" in text and "`noise=`" in text
    assert "noise" not in str(fitted(0))


def test_the_default_kernel_keeps_its_form_only_if_its_variance_is_frozen():
    model = build(noise=0)
    model.covar_module.base_kernel.lengthscale = 20.0
    model.covar_module.base_kernel.requires_grad_(False)
    ga.fit(model)
    assert coverage(model(DAYS), RAIN) > 0.85
    assert_close(model.covar_module.base_kernel.lengthscale, [[20.0]])
    (model := build()).covar_module.requires_grad_(False)
    ga.fit(model)
    assert model.covar_module.base_kernel.nu == 1.5 and not model.covar_module.has_fine_scale


def test_points_get_no_fine_scale_term_but_a_learned_smoothness():
    orders = []
    for values in ((DAYS / 9).sin(), torch.randn(84).cumsum(0)):
        ga.fit(model := ga.ExactAffineGP(DAYS, values + 0.01 * torch.randn(84), noise=1e-4), uncertainty=False)
        assert not model.covar_module.has_fine_scale
        orders.append(model.covar_module.base_kernel.nu)
    assert orders == [2.5, 0.5]


def test_the_fine_scale_term_is_integrated_over_boxes_in_closed_form():
    kernel = FieldKernel(2)
    kernel.outputscale, kernel.fine_kernel.raw_lengthscale = 1e-30, torch.tensor([[0.1, 0.2]]).log()
    kernel.raw_fine_variance = torch.tensor(math.log(2.0))
    lower = torch.rand(5, 2).requires_grad_()
    upper, points = lower + torch.tensor([0.4, 0.3]), torch.rand(3, 2)

    def covariance(nodes):
        rows = ga.stack([ga.maps.boxes(lower, upper, nodes), points])
        return ga.ExactAffineGP(rows, torch.zeros(8), kernel=kernel)(rows).covariance_matrix

    assert_same_gradients(covariance(None), covariance(16), [lower], 1e-6)
    assert_close(kernel(points).to_dense(), covariance(None)[5:, 5:])


def test_a_variational_model_with_every_point_is_averaged_as_the_exact_one_is():
    def variational():
        return ga.VariationalAffineGP(ga.maps.average(DAYS, DAYS // 7), WEEKS @ RAIN)

    model = variational()
    assert ga.fit(model).converged
    query = 84 * torch.rand(9, 1)
    assert_posterior(model(query), *dense_mixture(model, DAYS, WEEKS, WEEKS @ RAIN, query), 1e-4)
    assert (model(DAYS).stddev / fitted()(DAYS).stddev).log().abs().max() < 0.1
    (loaded := variational()).load_state_dict(model.state_dict())
    assert_close(loaded.eval()(query).covariance_matrix, model(query).covariance_matrix)
    objective = gpytorch.mlls.VariationalELBO(model.likelihood, model.train(), 12)
    assert_close(12 * objective(model(model.observed), model.train_targets), model.elbo())


def test_rates_are_averaged_in_their_logarithms():
    torch.manual_seed(3)
    rates = (4 + torch.randn(84).cumsum(0) / 6).exp()
    observed = ga.maps.total(DAYS, DAYS // 7)
    model = ga.PoissonAffineGP(observed, torch.poisson(observed.apply(rates)))
    assert ga.fit(model).converged
    assert len(model.ensemble.of(model)) > 1
    noons = DAYS + 0.5  # At the observed points, each member is rescaled to its totals.
    assert_close(model.rate(noons).scale, model(noons).stddev, 1e-6)
    assert coverage(model(DAYS), rates.log()) > 0.85


def test_poissons_equation_by_a_stencil_is_not_taken_for_fine_detail():
    inside, step, at = torch.linspace(0, 1, 22)[1:-1], 0.01, ga.AffineMap
    curvature = (at(inside - step) - 2 * at(inside) + at(inside + step)) / step**2
    targets = [-(math.pi**2) * (math.pi * inside).sin(), torch.zeros(2)]
    ga.fit(model := ga.ExactAffineGP([curvature, torch.tensor([0.0, 1.0])], targets, noise=[0, 0]))
    middle = model([0.5])
    assert abs(middle.mean - 1) < 2 * middle.stddev < 0.1


def test_an_exact_total_beside_its_parts_adds_nothing():
    months, walk = torch.arange(192.0), torch.randn(192).cumsum(0)
    years, whole = ga.maps.average(months, months // 12), ga.maps.average(months, 0 * months)
    alone = ga.ExactAffineGP(years, years.apply(walk), kernel=matern(0.5), mean=constant(0), noise=0)
    both = ga.stack([years, whole])
    both = ga.ExactAffineGP(both, both.apply(walk), kernel=alone.covar_module, mean=constant(0), noise=0)
    for lengthscale in torch.logspace(1, 3, 40):
        alone.covar_module.base_kernel.lengthscale = lengthscale
        assert_close(log_likelihood(both), log_likelihood(alone) - math.log(1 + 1 / 16) / 2, 1e-6)


def test_a_float32_variational_model_keeps_its_form_and_its_average():
    model = ga.VariationalAffineGP(ga.maps.average(DAYS, DAYS // 7), (WEEKS @ RAIN).float())
    ga.fit(model)
    assert model.covar_module.has_fine_scale and "Learned" in str(model)
    assert coverage(model(DAYS), RAIN) > 0.85
