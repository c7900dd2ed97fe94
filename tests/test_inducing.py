"""How many inducing points a variational model takes, and what it says when they are too few."""

import gpytorch
import pytest
import torch

import gpytorch_affine as ga
from gpytorch_affine._fit.blocks import BlockLikelihood

from .oracle import assert_close, assert_posterior, assert_same_gradients, constant, gram, matern, regression
from .test_variational import frozen, grouped, randomised


@pytest.fixture(autouse=True)
def _start_with_few(monkeypatch):
    """Small problems then need growth, as large ones do from 256 points."""
    for module in ("_models.inducing", "_fit.variational"):
        monkeypatch.setattr(f"gpytorch_affine.{module}.FIRST_POINTS", 16)


def count(model):
    return len(model.variational_strategy.inducing_points)


def coverage(posterior, truth):
    return ((posterior.mean - truth).abs() < 1.96 * posterior.stddev).double().mean()


def fast_wave(steps=250):
    times = torch.arange(float(steps))
    return times, (times / 2).sin() + 0.1 * torch.randn(steps)


def zone_counts():
    grid = ga.Grid(range(12), range(12))
    truth = 7 + torch.linalg.cholesky(gram(matern(1.5, 2.5, 1.0), grid.points)) @ torch.randn(144)
    observed = ga.maps.total(grid, (grid.points // 3 @ torch.tensor([4.0, 1.0])).long())
    return grid, truth, observed, torch.poisson(observed.apply(truth.exp()))


@pytest.mark.parametrize("noise", [0.01, None])
def test_a_fast_wave_gets_the_exact_posterior(noise):
    times, targets = fast_wave()
    model, exact = (
        kind(times, targets, kernel=matern(), noise=noise) for kind in (ga.VariationalAffineGP, ga.ExactAffineGP)
    )
    result = ga.fit(model)
    exact.load_state_dict(model.state_dict(), strict=False)
    posterior, expected = model(times + 0.5), exact.eval()(times + 0.5)
    assert result.converged
    assert_close(model.elbo(), result.log_likelihood, 1e-9)
    assert ((posterior.mean - expected.mean) / expected.stddev).square().mean() < 0.1
    assert 0.99 < (posterior.stddev / expected.stddev).mean() < 1.15
    assert (posterior.mean - ((times + 0.5) / 2).sin()).std() < 0.1


def test_blocks_of_many_rows_find_the_scale_in_any_units(monkeypatch):
    monkeypatch.setattr("gpytorch_affine._fit.blocks._ALL_VALUES", 64)
    monkeypatch.setattr("gpytorch_affine._fit.blocks._BLOCK_VALUES", 48)
    times, targets = fast_wave()
    model = ga.VariationalAffineGP(times, targets, kernel=matern(2.5))
    scaled = ga.VariationalAffineGP(5e5 + 30 * times, 1e-6 * targets, kernel=matern(2.5))
    assert ga.fit(model).converged
    assert ga.fit(scaled).converged
    assert (model(times).mean - (times / 2).sin()).std() < 0.1
    assert coverage(model(times), (times / 2).sin()) > 0.9
    assert (1e6 * scaled(5e5 + 30 * times).mean - model(times).mean).std() < 0.1 * model(times).stddev.mean()


def test_counts_learn_what_a_point_in_every_cell_would():
    grid, truth, observed, counts = zone_counts()
    model = ga.PoissonAffineGP(observed, counts, inducing="auto")
    full = ga.PoissonAffineGP(observed, counts, inducing=grid.points, learn_inducing_locations=False)
    assert ga.fit(model, uncertainty=False).converged
    assert ga.fit(full, uncertainty=False).converged
    assert ((model(grid).mean - full(grid).mean) / full(grid).stddev).square().mean() < 0.01
    assert_close(model(grid).stddev, full(grid).stddev, 0.1)
    assert coverage(model(grid), truth) > 0.85


@pytest.mark.parametrize("kind", ["known noise", "learned noise", "frozen kernel", "counts"])
def test_too_few_given_points_are_kept_and_reported(kind):
    options = {"inducing": 16, "learn_inducing_locations": False}
    if kind == "counts":
        model = ga.PoissonAffineGP(*zone_counts()[2:], **options)
    else:
        kernel = frozen(matern(1.5, 4.0)) if kind == "frozen kernel" else None
        model = ga.VariationalAffineGP(
            *fast_wave(), kernel=kernel, noise=None if "learned" in kind else 0.01, **options
        )
    with pytest.warns(ga.ConvergenceWarning, match="16 inducing points are too few.*Leave out `inducing`"):
        result = ga.fit(model)
    assert not result.converged
    assert count(model) == 16
    assert_close(model.elbo(), result.log_likelihood, 1e-4)


def test_growth_stops_at_the_memory_limit_and_says_so():
    model = ga.VariationalAffineGP(*fast_wave(), noise=0.01)
    with (
        ga.settings.memory_limit(32 * 8 * 70**2),
        pytest.warns(ga.ConvergenceWarning, match="64 inducing.*ExactAffineGP"),
    ):
        assert not ga.fit(model).converged
    assert coverage(model(model.observed), (torch.arange(250) / 2).sin()) > 0.9


def test_enough_points_are_not_added_to():
    points = torch.rand(200)
    model = ga.VariationalAffineGP(points, (4 * points).sin() + 0.3 * torch.randn(200))
    assert ga.fit(model).converged
    assert count(model) == 16


def test_few_given_points_do_for_a_smooth_field_with_many_rows():
    points = torch.rand(800)  # More than one block holds.
    model = ga.VariationalAffineGP(
        points, (9 * points).sin() + 0.1 * torch.randn(800), inducing=12, learn_inducing_locations=False
    )
    assert ga.fit(model).converged
    assert coverage(model(points), (9 * points).sin()) > 0.9


def test_points_are_added_along_the_coordinate_that_varies_for_several_outputs():
    points, base = torch.rand(300, 2), gpytorch.kernels.RBFKernel(ard_num_dims=2)
    base.lengthscale = torch.tensor([0.03, 100.0])
    kernel = frozen(ga.AffineKernel(base, ga.Mixing([[1.0], [-2.0]])))
    targets = (40 * points[:, :1]).sin() * torch.tensor([1.0, -2.0]) + 0.1 * torch.randn(300, 2)
    targets[::7, 1] = torch.nan
    model, exact = (
        kind(points, targets, kernel=kernel, noise=0.01) for kind in (ga.VariationalAffineGP, ga.ExactAffineGP)
    )
    assert ga.fit(model).converged
    exact.load_state_dict(model.state_dict(), strict=False)
    expected = exact.eval()(points)
    assert count(model) <= 64
    assert ((model(points).mean - expected.mean) / expected.stddev).square().mean() < 0.1


def test_the_block_likelihood_of_few_rows_is_the_exact_one():
    points, matrix, observed, targets = grouped()
    kernel, mean, noise = matern(), constant(0.2), 0.01 + 0.01 * torch.rand(15)
    model = ga.VariationalAffineGP(observed, targets, kernel=kernel, mean=mean, noise=noise)
    expected = regression(kernel, mean.constant, points, matrix, targets, noise, points)[0]
    assert_same_gradients(
        -15 * BlockLikelihood(model, torch.randperm(15), 3).loss(), expected, kernel.parameters(), 1e-6
    )


def test_the_block_bound_is_that_of_a_point_everywhere():
    points, _, observed, targets = grouped(24, 12)
    options = {"likelihood": gpytorch.likelihoods.BernoulliLikelihood(), "learn_inducing_locations": False}
    options |= {"kernel": frozen(matern()), "mean": frozen(constant(0.2)), "inducing": points}
    model = ga.VariationalAffineGP(observed, (targets > 0).double(), **options)
    bound = ga.fit(model).log_likelihood
    model.covar_module.requires_grad_()
    loss = BlockLikelihood(model, torch.randperm(12), 3).loss()
    assert_close(-12 * loss, bound, 1e-6)
    assert_same_gradients(-12 * loss, model.elbo(), model.covar_module.parameters(), 1e-3)


@pytest.mark.parametrize("inducing", [3, 40])
def test_a_default_model_loads_any_number_of_points_and_trains_on(inducing):
    points, _, observed, targets = grouped()
    stored = randomised(ga.VariationalAffineGP(observed, targets, inducing=inducing)).eval()
    model = ga.VariationalAffineGP(observed, targets)
    optimiser, earlier = torch.optim.SGD(model.parameters(), 1e-4), model.elbo()
    model.load_state_dict(stored.state_dict())
    assert_posterior(model.eval()(points), stored(points).mean, stored(points).covariance_matrix, 1e-9)
    (-model.elbo()).backward()
    optimiser.step()
    assert earlier.requires_grad  # Its graph, with the old shapes, is still alive.
    assert model.elbo() > stored.elbo()
    with pytest.raises(RuntimeError, match="size mismatch"):
        ga.VariationalAffineGP(observed, targets, inducing=16).load_state_dict(stored.state_dict())


@pytest.mark.parametrize("scale", [1.0, 1e-20])
def test_a_deviation_is_never_zero_where_f_is_not_determined(scale):
    points = torch.linspace(0, 1, 41)
    stencil = torch.cat([torch.eye(41)[[0, -1]], 1600 * torch.eye(41).diff(2, dim=0)])
    kernel = gpytorch.kernels.ScaleKernel(
        gpytorch.kernels.RBFKernel(), outputscale_constraint=gpytorch.constraints.Positive(torch.exp, torch.log)
    )
    kernel.base_kernel.lengthscale, kernel.outputscale = 0.3, scale**2
    observed, truth = ga.AffineMap(points, stencil), scale * (torch.pi * points).sin()
    model = ga.ExactAffineGP(observed, observed.apply(truth), kernel=kernel, mean=constant(0), noise=0).eval()
    assert (model(points[1:] - 0.0125).stddev > 1e-8 * scale).all()
    assert (model(observed).stddev < 1e-7 * scale * stencil.abs().sum(-1)).all()  # A few times √ε of a row's terms.
