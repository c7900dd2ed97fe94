"""Under heavy tails, gross outliers are set aside, and a field's own cycles and edges are not."""

import pytest
import torch
from gpytorch.likelihoods import LaplaceLikelihood, StudentTLikelihood
from scipy import integrate, stats

import gpytorch_affine as ga
from gpytorch_affine._fit import counterpart
from gpytorch_affine._models.heavy_tails import expected_log_density

from .oracle import assert_close, matern
from .test_inducing import coverage

HOURS = torch.arange(384.0).double()
SHIFTS = ga.maps.average(HOURS, HOURS // 8)
_JUMPS = torch.randn(2, 384, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
EDGES = (_JUMPS[0] * (0.7 * _JUMPS[1]).exp()).cumsum(0)
WRONG = torch.tensor([7, 30, 31])


def with_outliers(values, size):
    return values.index_add(0, WRONG, size * torch.tensor([1.0, -1, 1]))


# Laplace's scale is the mean absolute residual, outliers included, so it smooths more.
@pytest.mark.parametrize(("likelihood", "loss"), [(StudentTLikelihood, 1.5), (LaplaceLikelihood, 2.5)])
def test_outliers_leave_the_error_bars_of_a_rough_field(likelihood, loss):
    means = SHIFTS.apply(EDGES)
    model = ga.VariationalAffineGP(SHIFTS, with_outliers(means, 80), likelihood=likelihood())
    exact = ga.ExactAffineGP(SHIFTS, means.index_fill(0, WRONG, torch.nan))
    result, _ = ga.fit(model), ga.fit(exact)
    assert result.converged
    assert_close(model.elbo(), result.log_likelihood, 1e-6)
    assert_close(model.covar_module.base_kernel.lengthscale, exact.covar_module.base_kernel.lengthscale, 0.2)
    assert coverage(model(HOURS), EDGES) > 0.92
    assert (model(HOURS).mean - EDGES).std() < loss * (exact(HOURS).mean - EDGES).std()


def test_each_data_set_is_screened_by_its_own_likelihood():
    means, hours, readings = SHIFTS.apply(EDGES), HOURS[3::32], EDGES[3::32] + 0.1 * torch.randn(12)
    maps, noise = [hours, SHIFTS], [0.01, None]
    targets, likelihoods = [readings, with_outliers(means, 80)], [None, StudentTLikelihood()]
    model = ga.VariationalAffineGP(maps, targets, noise=noise, likelihood=likelihoods)
    exact = ga.ExactAffineGP(maps, [readings, means.index_fill(0, WRONG, torch.nan)], noise=noise)
    assert ga.fit(model).converged
    ga.fit(exact)
    assert_close(model.covar_module.base_kernel.lengthscale, exact.covar_module.base_kernel.lengthscale, 0.02)
    assert coverage(model(HOURS), EDGES) > 0.92


@pytest.mark.parametrize("most_rows", [4096, 100])
def test_outliers_do_not_hide_a_short_cycle(most_rows, monkeypatch):
    monkeypatch.setattr("gpytorch_affine._fit.blocks._ALL_VALUES", 64)
    monkeypatch.setattr("gpytorch_affine._fit.blocks._BLOCK_VALUES", 64)
    monkeypatch.setattr("gpytorch_affine._fit.variational._MOST_COUNTERPART_ROWS", most_rows)
    hours = HOURS[:300]
    truth = hours.sin() + (hours / 60).sin()
    targets = with_outliers(truth + 0.02 * torch.randn(300), 20)
    model = ga.VariationalAffineGP(hours, targets, kernel=matern(2.5), likelihood=StudentTLikelihood())
    assert ga.fit(model, uncertainty=False).converged
    assert (model(hours).mean - truth).std() < 0.1


@pytest.mark.parametrize("freedom", [2.1, 7.0, 1e4])
@pytest.mark.parametrize(("error", "deviation"), [(0.3, 1e-4), (0.0, 1.0), (40.0, 2.0), (50.0, 1e3), (3e5, 1e6)])
def test_the_expected_student_density_is_exact_at_any_scale(freedom, error, deviation):
    likelihood = StudentTLikelihood().initialize(deg_free=freedom, noise=1.0)

    def integrand(z):
        return stats.t.logpdf(error + deviation * z, freedom) * stats.norm.pdf(z)

    peak = max(-error / deviation, -11.0)
    breaks = [peak + side * 10.0**-power for side in (-1, 1) for power in range(8)]
    expected, _ = integrate.quad(integrand, -13, 13, points=breaks, epsabs=0, epsrel=1e-9)
    actual = expected_log_density(likelihood, torch.tensor([error]), torch.tensor([deviation**2]))
    assert actual.item() == pytest.approx(expected, rel=1e-7)


def test_spikes_are_removed_from_precise_data():
    truth = (HOURS / 30).sin()
    targets = with_outliers(SHIFTS.apply(truth) + 1e-4 * torch.randn(48), 20)
    model = ga.VariationalAffineGP(SHIFTS, targets, likelihood=StudentTLikelihood())
    assert ga.fit(model, uncertainty=False).converged
    assert (model(HOURS).mean - truth).std() < 0.01


def test_inducing_points_get_the_counterparts_detail(monkeypatch):
    monkeypatch.setattr("gpytorch_affine._fit.growth.Growth.take_rows", lambda *_, **__: False)
    model = ga.VariationalAffineGP(SHIFTS, with_outliers(SHIFTS.apply(EDGES), 80), likelihood=StudentTLikelihood())
    assert ga.fit(model).converged
    assert model.variational_strategy.omits_fine_scale
    assert coverage(model(HOURS), EDGES) > 0.92


def test_only_scores_that_stand_apart_are_outliers():
    tail = torch.linspace(0.001, 0.999, 400).neg().log1p().neg()  # An exponential distribution's.
    assert counterpart._within(tail, 6.0).all()
    scores = torch.cat([torch.tensor([torch.nan]), tail, torch.full((60,), 30.0)])
    assert counterpart._within(scores, 6.0).tolist() == [False] + [True] * 400 + [False] * 60
