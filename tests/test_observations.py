"""Several data sets, gaps, trends, components and leave-one-out, on every solver."""

import gpytorch
import numpy as np
import pytest
import torch

import gpytorch_affine as ga

from .oracle import (
    StockGP,
    assert_close,
    assert_posterior,
    assert_same_gradients,
    constant,
    gram,
    log_density,
    log_likelihood,
    matern,
)
from .test_grids import disc, even_grid, rbf, zones
from .test_outputs import check


def test_data_sets_with_learned_known_correlated_and_zero_noise():
    points, matrix, kernel = torch.rand(70, 1), torch.randn(12, 40), matern()
    correlated, known = 0.3 * 0.8 ** (torch.arange(12.0)[:, None] - torch.arange(12)).abs(), torch.rand(10)
    observed = [points[40:50], ga.AffineMap(points[:40], matrix), ga.AffineMap(points[50:60]), points[60:62]]
    targets = [torch.randn(10), torch.randn(12).numpy(), torch.randn(10), [1, 2]]
    targets[1][3] = targets[2][0] = known[0] = np.nan
    model = ga.ExactAffineGP(observed, targets, kernel=kernel, noise=[None, correlated, known, 0])
    rows = torch.cat([torch.eye(70)[40:50], matrix @ torch.eye(40, 70), torch.eye(70)[50:]])
    noise = torch.block_diag(
        model.likelihood[0].noise * torch.eye(10), correlated, known.nan_to_num().diag(), torch.zeros(2, 2)
    )
    check(model, model.mean_module.constant * rows.sum(1), rows @ gram(kernel, points) @ rows.T, noise, points[62:])
    objective = gpytorch.mlls.ExactMarginalLogLikelihood(model.likelihood, model)
    assert_close(34 * objective(model.train()(observed), targets), log_likelihood(model))


def test_each_data_set_learns_its_own_noise_in_its_own_units():
    points, groups = torch.rand(2000, 1).sort(0).values, torch.arange(2000) // 20
    totals, field = 1e3 * ga.maps.total(points, groups), (6 * points[:, 0]).sin()
    targets = [totals.apply(field) + 4e3 * torch.randn(100), field[::20] + 0.01 * torch.randn(100)]
    model = ga.ExactAffineGP([totals, points[::20]], targets, kernel=matern())
    assert ga.fit(model, uncertainty=False).converged
    assert_close(torch.cat([model.likelihood[0].noise / 4e3**2, model.likelihood[1].noise / 0.01**2]), [1, 1], 0.4)


def test_exact_slope_and_average_hold_in_draws():
    points, slope, average = torch.rand(15), ga.maps.difference(ga.Grid([-1e-3, 1e-3]), 0), ga.maps.boxes([0], [1], 20)
    model = ga.ExactAffineGP([points, slope, average], [torch.randn(15), [0], [0]], kernel=rbf(), noise=[0.1, 0, 0])
    both = ga.stack([slope, average])
    draws = model.eval()(both.points).rsample((20,))
    assert both.apply(draws).abs().max() < 1e-5
    assert draws.std(0).min() > 0.03


def test_gaps_in_a_stock_model_above_800_rows():
    points, targets, kernel = torch.rand(1010, 2), torch.randn(1000), matern()
    targets[::10] = torch.nan
    model = StockGP(points[:1000], targets, gpytorch.means.ZeroMean(), ga.AffineKernel(kernel, ga.Pointwise()), 1e-3)
    check(model, torch.zeros(1010), gram(kernel, points), model.likelihood.noise * torch.eye(1000), points[1000:], 1e-7)


def universal_kriging(covariance, basis, marginal, targets):
    """The restricted likelihood, the posterior of the rows after the targets, β's, and the projected precision."""
    n = len(targets)
    precision, seen, cross = marginal.inverse(), basis[:n], covariance[n:, :n]
    spread = (seen.T @ precision @ seen).inverse()
    beta = spread @ seen.T @ precision @ targets
    residuals, remainder = targets - seen @ beta, basis[n:] - cross @ precision @ seen
    value = log_density(marginal, residuals) + 0.5 * (spread.logdet() + len(beta) * np.log(2 * np.pi))
    mean = basis[n:] @ beta + cross @ precision @ residuals
    posterior = covariance[n:, n:] - cross @ precision @ cross.T + remainder @ spread @ remainder.T
    return value, (mean, posterior), (beta, spread), precision - precision @ seen @ spread @ seen.T @ precision


CASES = {
    "cholesky": (lambda grid: [zones(grid, 40)], matern, "cholesky"),
    "kronecker": (lambda grid: [ga.maps.pool(grid, 2)], rbf, "kronecker"),
    "kronecker with extra rows": (
        lambda grid: [ga.maps.pool(grid, 2), zones(grid, 3), grid.points[5:7] * 0.9],
        rbf,
        "kronecker",
    ),
    "latent": (lambda grid: [ga.AffineMap(grid.points[::100], torch.randn(90, 11))], matern, "latent"),
    "cg": (lambda grid: [ga.maps.pool(disc(grid), 2), zones(grid, 3)], matern, "cg"),
}


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("gaps", [False, True])
def test_trend_gaps_and_leave_one_out_on_every_solver(name, gaps):
    grid, (build, kernel, solver) = even_grid(36, 30), CASES[name]
    observed, kernel = build(grid), kernel()
    targets = [torch.randn(len(each)) for each in observed]
    targets[0][3::7] *= torch.nan if gaps else 1
    model = ga.ExactAffineGP(observed, targets, kernel=kernel, trend="linear")
    query = zones(grid, 9) if solver == "cg" else ga.AffineMap(grid)
    everything, seen = ga.stack([*observed, query]), ~model.train_targets.isnan()
    rows = everything.matrix.to_dense()[torch.cat([seen, torch.ones(len(query), dtype=torch.bool)])]
    covariance, count = rows @ gram(kernel, everything.points) @ rows.T, int(seen.sum())
    parts = [model.likelihood] if len(observed) == 1 else model.likelihood.likelihoods
    noise = torch.cat([part.noise.expand(len(each)) for part, each in zip(parts, observed, strict=True)])[seen]
    basis = rows @ torch.nn.functional.pad(everything.points, (1, 0), value=1.0)
    value, posterior, beta, projected = universal_kriging(
        covariance, basis, covariance[:count, :count] + noise.diag(), model.train_targets[seen]
    )
    tolerance = 1e-5 if solver == "cg" else 1e-8
    with ga.settings.solver_route(solver):
        if solver == "cg":
            assert abs(log_likelihood(model) - value) < 0.01 * count
        else:
            assert_same_gradients(log_likelihood(model), value, model.parameters())
        assert_posterior(model.eval()(query), *posterior, tolerance)
        assert_posterior(model.trend_coefficients(), *beta, tolerance)
        left_out = model.leave_one_out()
    assert_close(left_out.variance[seen], 1 / projected.diagonal(), tolerance)
    assert_close(left_out.residuals[seen], projected @ model.train_targets[seen] / projected.diagonal(), tolerance)
    assert left_out.mean[~seen].isnan().all()


@pytest.mark.parametrize("outputs", [None, 2])
def test_leave_one_out_is_refitting_without_each_value(outputs):
    points, targets = 330_000 + 100 * torch.rand(8, 1), torch.randn(8, outputs or 1).squeeze(-1)
    kernel = matern(1.5, 30.0) if outputs is None else ga.AffineKernel(matern(1.5, 30.0), ga.Mixing(torch.randn(2, 2)))
    options = {"kernel": kernel, "noise": 0.1, "trend": "linear"}
    left_out = ga.ExactAffineGP(points, targets, **options).leave_one_out()
    for index in range(targets.numel()):
        others = targets.flatten().index_fill(0, torch.tensor(index), torch.nan).view_as(targets)
        posterior = ga.ExactAffineGP(points, others, **options).eval()(points)
        assert_close(left_out.mean.flatten()[index], posterior.mean.flatten()[index], 1e-7)
        assert_close(left_out.variance.flatten()[index], posterior.variance.flatten()[index] + 0.1, 1e-7)


def test_a_row_that_others_determine_has_no_leave_one_out_error():
    left_out = ga.ExactAffineGP([0, 1, 0, 2], [1, 2, 1, 5], noise=0).leave_one_out()
    assert (left_out.variance == 0).tolist() == [True, False, True, False]
    assert left_out.mean[[0, 2]].tolist() == [1, 1]


def test_a_trend_explains_what_a_singular_kernel_cannot():
    points, query = torch.arange(6.0)[:, None], torch.rand(1100, 1)
    targets = torch.cat([points.sin() + 1, 2 * points.sin() - 3], 1)
    options = {"kernel": ga.AffineKernel(matern(0.5, 2.0), ga.Mixing([[1], [2]])), "trend": "constant"}
    exact, nearly = (ga.ExactAffineGP(points, targets, noise=noise, **options).eval() for noise in (0, 1e-8))
    assert_posterior(exact(query[:9]), nearly(query[:9]).mean.flatten(), nearly(query[:9]).covariance_matrix, 1e-4)
    assert_close(exact.trend_coefficients().covariance_matrix, nearly.trend_coefficients().covariance_matrix, 1e-5)
    assert_close(exact(query).rsample((3000,)).std(0), exact(query).stddev, 0.06)
    line = ga.ExactAffineGP(points, 2 + 3 * points, kernel=gpytorch.kernels.LinearKernel(), noise=0, trend="constant")
    assert_close(line.eval()([10]).mean, [32.0])


def test_fit_with_a_large_trend():
    points = 2000 + 10 * torch.rand(80, 1)
    targets = points[:, 0].sin() + 0.05 * torch.randn(80)
    plain, steep = (ga.ExactAffineGP(points, targets + slope * points[:, 0], trend="linear") for slope in (0, 1e4))
    assert_close(ga.fit(steep).log_likelihood, ga.fit(plain).log_likelihood, 1e-4)
    assert abs(steep.trend_coefficients().mean[1] - plain.trend_coefficients().mean[1] - 1e4) < 1e-2


@pytest.mark.parametrize("trend", [None, "constant"])
def test_terms_of_a_sum(trend):
    points, query, targets = torch.rand(20, 1), ga.maps.boxes([0, 0.2, 0.5], [0.1, 0.9, 0.6], 6) + 1, torch.randn(20)
    terms = [matern(), gpytorch.kernels.PeriodicKernel(), gpytorch.kernels.LinearKernel()]
    kernel = gpytorch.kernels.ScaleKernel(gpytorch.kernels.AdditiveKernel(*terms))
    model = ga.ExactAffineGP(points, targets, kernel=kernel, mean=constant(2), noise=0.1, trend=trend).eval()
    parts = model.components(query)
    added = ga.transform(parts, torch.kron(torch.eye(3), torch.ones(1, 3)))
    assert_posterior(model(query), added.mean, added.covariance_matrix)
    if trend is None:
        cross = kernel.outputscale * query.matrix.to_dense() @ gram(terms[1], query.points, points)
        assert_close(
            parts.mean[:, 1], cross @ torch.linalg.solve(gram(kernel, points) + 0.1 * torch.eye(20), targets - 2)
        )


def test_a_trend_gaps_and_a_second_data_set_keep_a_large_grid_exact():
    grid = ga.Grid(np.arange(400), np.arange(600))
    targets, stations = torch.randn(100, 150), grid.points[::40_000] + 0.5
    targets[40:43, 70:74] = torch.nan
    with ga.settings.memory_limit(2**28):
        observed, values = [ga.maps.pool(grid, 4), stations], [targets, torch.randn(6)]
        model = ga.ExactAffineGP(observed, values, kernel=rbf(9.0), noise=[0.1, 0], trend="constant").eval()
        assert model.routes().solver == "kronecker"
        assert_close(model(grid).variance[::9973], model(grid.points[::9973]).variance)
        assert_close(model(stations).mean, values[1])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"observed": ga.maps.difference(ga.Grid([0, 0.1, 0.3, 0.7])), "trend": "linear"}, "coefficients 0 can change"),
        ({"observed": [[0, 0], [1, 1], [2, 2]], "trend": "linear"}, "coefficients 1, 2 can change"),
        ({"targets": [1, np.nan, np.nan], "trend": "linear"}, "1 observed rows"),
        ({"trend": "cubic"}, "expected 'constant', 'linear'"),
        ({"trend": lambda x: x[:2]}, "one row of basis values for each point"),
        ({"observed": [ga.AffineMap([0]), ga.AffineMap([1])]}, "targets as a list with one entry for each"),
    ],
)
def test_bad_input_is_explained(options, message):
    with pytest.raises(ValueError, match=message):
        ga.ExactAffineGP(**{"observed": [0, 1, 2], "targets": [1, 2, 3], **options})
