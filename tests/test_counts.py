"""``PoissonAffineGP``."""

import gpytorch
import numpy as np
import pytest
import torch

import gpytorch_affine as ga

from .oracle import assert_close, assert_same_gradients, constant, gram, indicator, matern
from .test_variational import dense_divergence, dense_posterior, frozen, randomised


def metropolis(root, level, exposures, counts, start, chains=500, steps=3000):
    """Log rates from parallel Hamiltonian chains on the exact posterior, in NumPy."""
    random = np.random.default_rng(0)

    def energy_and_slope(white):
        rates = np.exp(level + white @ root.T)
        expected = rates @ exposures.T
        energy = (white**2).sum(1) / 2 + (expected - counts * np.log(expected)).sum(1)
        return energy, white + (((1 - counts / expected) @ exposures) * rates) @ root

    white, kept, length = np.tile(start, (chains, 1)), [], 0.6 / np.sqrt(1 + counts.max())
    energy, slope = energy_and_slope(white)
    for step in range(steps // 20):
        momentum = random.standard_normal(white.shape)
        before, trial, new_slope = energy + (momentum**2).sum(1) / 2, white, slope
        size = length * random.uniform(0.3, 1, (chains, 1))
        for _ in range(20):
            momentum = momentum - size / 2 * new_slope
            trial = trial + size * momentum
            new_energy, new_slope = energy_and_slope(trial)
            momentum = momentum - size / 2 * new_slope
        accept = np.log(random.random(chains)) < before - new_energy - (momentum**2).sum(1) / 2
        white, slope = np.where(accept[:, None], trial, white), np.where(accept[:, None], new_slope, slope)
        energy = np.where(accept, new_energy, energy)
        kept += [white] * (step >= 40)
    return torch.from_numpy(level + np.concatenate(kept) @ root.T)


@pytest.mark.parametrize(
    ("population", "lengthscale", "spread_error", "coverage_error"),
    # The approximation is coarser where f varies much within a region.
    [(100, 0.3, 0.03, 0.01), (2000, 0.3, 0.03, 0.01), (2000, 0.1, 0.08, 0.03)],
)
def test_against_a_long_mcmc_run(population, lengthscale, spread_error, coverage_error):
    points, groups = torch.linspace(0, 1, 30)[:, None], torch.arange(30) // 5
    people, kernel = population * (0.2 + torch.rand(30)), frozen(matern(1.5, lengthscale, 0.5))
    root, exposures = torch.linalg.cholesky(gram(kernel, points)), indicator(groups) * people
    white = torch.randn(30)
    counts = torch.poisson(exposures @ (root @ white - 4.5).exp())
    observed = ga.maps.total(points, groups, people)
    model = ga.PoissonAffineGP(observed, counts, kernel=kernel, mean=frozen(constant(-4.5)))
    assert ga.fit(model).converged
    draws = metropolis(root.numpy(), -4.5, exposures.numpy(), counts.numpy(), white.numpy())

    posterior = model(points)
    assert ((posterior.mean - draws.mean(0)).abs() / draws.std(0)).max() < 0.06
    assert (posterior.stddev / draws.std(0) - 1).abs().max() < spread_error
    for query, values in ((points, draws.exp()), (observed, draws.exp() @ exposures.mT)):
        rate = model.rate(query)
        lower, upper = rate.interval(0.9)
        coverage = ((values > lower) & (values < upper)).double().mean(0)
        assert (coverage - 0.9).abs().max() < coverage_error
        assert (rate.mean / values.mean(0) - 1).abs().max() < 0.02


def test_single_points_give_the_exact_poisson_bound():
    points, exposures, counts = torch.rand(12, 1), torch.rand(12) + 1, torch.poisson(torch.full((12,), 4.0))
    model = randomised(ga.PoissonAffineGP(exposures * ga.AffineMap(points), counts, kernel=matern(), inducing=5))
    mean, covariance = dense_posterior(model, points, torch.eye(12))
    nodes, weights = (torch.from_numpy(each)[:, None] for each in np.polynomial.hermite_e.hermegauss(60))
    rates = exposures * (mean + nodes * covariance.diagonal().sqrt()).exp()
    expected = (weights * torch.distributions.Poisson(rates).log_prob(counts)).sum() / weights.sum()
    assert_same_gradients(model.elbo(), expected - dense_divergence(model), model.parameters())


@pytest.mark.parametrize("sparse", [False, True])
def test_overlapping_rows_with_a_background_and_gaps(sparse, small_tiles):
    points, matrix = torch.rand(20, 2), torch.rand(6, 20) * (torch.rand(6, 20) < torch.linspace(0.1, 0.6, 6)[:, None])
    counts, background = torch.tensor([3, 0, 7, torch.nan, 2, 9]), torch.rand(6)
    observed = ga.AffineMap(points, matrix.to_sparse() if sparse else matrix, background)
    model = randomised(ga.PoissonAffineGP(observed, counts, kernel=matern(), inducing=5))
    mean, covariance = dense_posterior(model, points, torch.eye(20))
    parts = matrix * (mean + covariance.diagonal() / 2).exp()
    expected = parts.sum(-1) + background
    spread = (parts @ covariance * parts).sum(-1) / expected.square()
    terms = torch.distributions.Poisson(expected).log_prob(counts.nan_to_num()) - counts.nan_to_num() * spread / 2
    assert_same_gradients(model.elbo(), terms.sum() - terms[3] - dense_divergence(model), model.parameters())
    assert_close(model.rate(observed).mean, expected)
    assert (model.rate(observed).scale >= (1 - 1e-9) * spread.sqrt()).all()


def test_the_fit_does_not_depend_on_the_unit_of_exposure():
    points = torch.linspace(0, 3, 90)
    people, truth = 5e4 * torch.rand(90), ((2 * points).sin() - 7).exp()
    observed = ga.maps.total(points, torch.arange(90) // 3, people)
    counts = torch.poisson(observed.apply(truth))
    models = [ga.PoissonAffineGP(observed / unit, counts.long().numpy(), inducing=15) for unit in (1, 1e5)]
    assert all(ga.fit(model).converged for model in models)
    assert_close(models[1].rate(points).mean, 1e5 * models[0].rate(points).mean, 5e-3)
    lower, upper = models[0].rate(points).interval()
    assert ((lower < truth) & (truth < upper)).double().mean() > 0.85


def test_two_diseases_on_different_regions():
    points = torch.linspace(0, 1, 24)
    kernel = ga.AffineKernel(gpytorch.kernels.RBFKernel(), ga.Mixing([[1.0], [-0.5]]))
    observed = [ga.maps.total(points, torch.arange(24) // size, 300.0, output=t) for t, size in enumerate((3, 8))]
    truth = torch.stack([(3 * points).sin(), 1 - 0.5 * (3 * points).sin()], -1).exp()
    counts = [torch.poisson(each.apply(truth[:, t])) for t, each in enumerate(observed)]
    model = ga.PoissonAffineGP(observed, counts, kernel=kernel, inducing=8)
    ga.fit(model)
    assert (model.rate(points).mean / truth - 1).abs().max() < 0.1
    assert model.rate(ga.maps.total(points, points > 0.5)).mean.shape == (2, 2)


@pytest.mark.parametrize(
    ("matrix", "counts", "message"),
    [
        ([[1, 1], [0, 1]], [1, -2], "counts is negative at index 1"),
        ([[1, -1], [0, 1]], [1, 2], "negative weights"),
        ([[1, 1], [0, 0]], [1, 2], "no exposure at index 1"),
    ],
)
def test_bad_input_is_named(matrix, counts, message):
    with pytest.raises(ValueError, match=message):
        ga.PoissonAffineGP(ga.AffineMap([0, 1], matrix), counts)


@pytest.mark.parametrize("counts", [[0, 0, 0], [0, 10**5, 10**7]])
def test_empty_regions_and_extreme_counts(counts):
    observed = ga.AffineMap([0, 1, 2], [[0, 0, 0], [5, 5, 0], [0, 0, 5]])
    model = ga.PoissonAffineGP(observed, counts)
    ga.fit(model, uncertainty=not any(counts))  # test_positive.py averages beside a spike.
    assert ((model.rate(observed).mean - torch.tensor(counts)).abs() < 1 + 2 * torch.tensor(counts).sqrt()).all()


@pytest.mark.parametrize("variance", [0.2, 1.0])
def test_the_rate_of_a_region_with_no_data_matches_draws(variance):
    kernel, region = matern(1.5, 0.05, variance), ga.maps.average(torch.linspace(0, 1, 40), [0] * 40)
    model = ga.PoissonAffineGP([9.0], [1], kernel=kernel, mean=constant(0)).eval()
    draws, rate = region.apply(model(region.points).rsample((40_000,)).exp()), model.rate(region)
    assert_close(rate.mean, draws.mean(0), 0.01)
    assert_close(rate.stddev, draws.std(0), 0.06)
    assert_close(torch.stack(rate.interval()), draws.quantile(torch.tensor([0.025, 0.975]), 0), 0.04)


def test_error_bars_on_rough_fields_with_large_counts():
    points, kernel, errors = torch.linspace(0, 1, 60)[:, None], frozen(matern(1.5, 0.05, 1.0)), []
    observed = ga.maps.total(points, torch.arange(60) // 5)
    for truth in 10 + torch.randn(12, 60) @ torch.linalg.cholesky(gram(kernel, points)).mT:
        counts = torch.poisson(observed.apply(truth.exp()))
        model = ga.PoissonAffineGP(observed, counts, kernel=kernel, mean=frozen(constant(10)))
        result = ga.fit(model)
        assert result.converged
        assert_close(model.elbo(), result.log_likelihood, 1e-4)
        assert ((model.rate(observed).mean - counts).abs() < counts.sqrt()).all()
        errors.append((model(points).mean - truth) / model(points).stddev)
    assert 0.92 < (torch.cat(errors).abs() < 1.96).double().mean() < 0.98


@pytest.mark.parametrize("objective", [gpytorch.mlls.VariationalELBO, gpytorch.mlls.PredictiveLogLikelihood])
def test_gpytorchs_objectives_point_to_the_models_own(objective):
    model = ga.PoissonAffineGP([0.0, 1.0], [3, 5])
    with pytest.raises(TypeError, match=r"model\.elbo"):
        objective(model.likelihood, model, 2)(model(model.observed), model.train_targets)
