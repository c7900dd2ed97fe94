"""Adding rows to a model that has been solved."""

import gpytorch
import pandas as pd
import pytest
import torch
from gpytorch import likelihoods

import gpytorch_affine as ga

from .oracle import StockGP, assert_close, assert_posterior, assert_same_gradients, constant, matern, regression


def random_map(rows, points=12):
    return ga.AffineMap(torch.rand(points, 2), torch.randn(rows, points))


def assert_same_model(actual, expected, query, tolerance=1e-8):
    truth = expected.eval()(query)
    assert_posterior(actual(query), truth.mean.flatten(), truth.covariance_matrix, tolerance)


def dense(kernel, maps, targets, noise, query):
    points, matrix = torch.cat([each.points for each in maps]), torch.block_diag(*(m.matrix.to_dense() for m in maps))
    return regression(kernel, 0.3, points, matrix, targets, noise, query)[1:]


@pytest.mark.parametrize("drop_in", [False, True])
@pytest.mark.parametrize("points", [12, 60])
def test_updates_match_dense_algebra_without_factorising_again(drop_in, points, factorised):
    maps, targets, query, kernel = [random_map(40, points)], torch.randn(40), torch.rand(5, 2), matern()
    block = ga.Block(maps[0])
    encode = block.inputs if drop_in else lambda each: each
    if drop_in:
        model = StockGP(encode(maps[0]), targets, ga.AffineMean(constant(0.3), block), ga.AffineKernel(kernel, block))
    else:
        model = ga.ExactAffineGP(maps[0], targets, kernel=kernel, mean=constant(0.3), noise=0.05)
    parent, before = model.eval(), model.eval()(encode(query)).mean
    for rows in (1, 3, 0, 4):
        factorised.clear()
        maps, targets = [*maps, random_map(rows)], torch.cat([targets, torch.randn(rows)])
        model = model.get_fantasy_model(encode(maps[-1]), targets[len(targets) - rows :])
        assert_posterior(model(encode(query)), *dense(kernel, maps, targets, 0.05, query))
        assert max(factorised, default=0) <= 8
    assert_posterior(model.train().eval()(encode(query)), *dense(kernel, maps, targets, 0.05, query))
    next(model.covar_module.parameters()).data.add_(1)
    assert torch.equal(parent(encode(query)).mean, before)


@pytest.mark.parametrize("drop_in", [False, True])
def test_several_new_rows_of_several_outputs(drop_in):
    class MultiOutputGP(StockGP):
        def forward(self, inputs):
            return gpytorch.distributions.MultitaskMultivariateNormal(
                self.mean_module(inputs), self.covar_module(inputs)
            )

    mixing, points, targets = ga.Mixing(torch.randn(3, 2)), torch.rand(16, 1), torch.randn(16, 3)
    kernel, mean = ga.AffineKernel([matern(), matern(0.5)], mixing), ga.AffineMean(constant(0.3), mixing)
    likelihood = likelihoods.MultitaskGaussianLikelihood(3)

    def build(rows):
        if not drop_in:
            return ga.ExactAffineGP(points[:rows], targets[:rows], kernel=kernel, mean=mean, likelihood=likelihood)
        model = MultiOutputGP(points[:rows], targets[:rows], mean, kernel)
        model.likelihood = likelihood
        return model

    model, query = build(7).eval(), torch.rand(4, 1)
    parent, before = model, model(query).mean
    for start, stop in ((7, 8), (8, 11), (11, 16)):
        model = model.get_fantasy_model(points[start:stop], targets[start:stop])
        assert model.train_targets.shape == (stop, 3)
        assert_same_model(model, build(stop), query)
    assert torch.equal(parent(query).mean, before)


def test_new_rows_of_one_output_take_its_noise():
    kernel, likelihood = gpytorch.kernels.MultitaskKernel(matern(), 2), likelihoods.MultitaskGaussianLikelihood(2)
    likelihood.task_noises = torch.tensor([0.1, 0.7])
    maps, targets = (
        [random_map(5), random_map(3).of_output(1), random_map(2)],
        [torch.randn(5, 2), torch.randn(3), torch.randn(2, 2)],
    )
    options = {"kernel": kernel, "mean": constant(0.3)}
    model = ga.ExactAffineGP(maps[0], targets[0], likelihood=likelihood, **options)
    model = model.get_fantasy_model(maps[1], targets[1]).get_fantasy_model(maps[2], targets[2])
    noise = (likelihood.task_noises + likelihood.noise).detach()
    assert_same_model(
        model, ga.ExactAffineGP(maps, targets, noise=[noise, noise[1], noise], **options), torch.rand(3, 2)
    )


@pytest.mark.parametrize("trend", [None, "linear"])
@pytest.mark.parametrize("first", [None, 0.0, torch.linspace(0.1, 0.2, 8), 0.1 * torch.eye(8) + 0.05])
@pytest.mark.parametrize("second", [0.0, torch.tensor([0.1, 0.3, 0.2]), 0.1 * torch.eye(3) + 0.02])
def test_noises_gaps_trends_and_what_else_a_model_does(trend, first, second):
    maps, targets = [random_map(8), random_map(3)], [torch.randn(8), torch.randn(3)]
    targets[0][2] = targets[1][1] = torch.nan
    options = {"kernel": matern() + matern(0.5, 0.1), "mean": constant(0.3), "trend": trend}
    model = ga.ExactAffineGP(maps[0], targets[0], noise=first, **options).get_fantasy_model(maps[1], targets[1], second)
    expected, query = ga.ExactAffineGP(maps, targets, noise=[first, second], **options), torch.rand(4, 2)
    assert_same_model(model, expected, query)
    assert_same_model(model.components, type("Parts", (), {"eval": lambda: expected.components}), query)
    assert_close(model.leave_one_out().standardised.nan_to_num(), expected.leave_one_out().standardised.nan_to_num())


def test_noise_free_rows_that_are_known_already():
    points = torch.rand(6, 1)
    parts, whole = ga.maps.total(points, [0, 0, 0, 1, 1, 1]), ga.maps.total(points, [0] * 6)
    model = ga.ExactAffineGP(parts, [1, 2], kernel=matern(), noise=0).eval()
    again = model.get_fantasy_model(whole, [3])
    assert_same_model(again, model, points)
    assert_close(again.get_fantasy_model([[0.5]], [4])([[0.5]]).mean, [4])
    with pytest.raises(ValueError, match="rows 0, 1, 2 contradict"):
        model.get_fantasy_model(whole, [4])


@pytest.mark.parametrize(("kernel", "solver"), [(gpytorch.kernels.RBFKernel, "auto"), (matern, "auto"), (matern, "cg")])
def test_points_added_to_a_grid_with_draws(kernel, solver):
    grid, new, kernel = ga.Grid(*[torch.linspace(0, 3, 36)] * 2), 3 * torch.rand(3, 2), kernel()
    observed, targets, options = ga.maps.pool(grid, 2), torch.randn(324), {"kernel": kernel, "mean": constant(0.3)}
    expected = ga.ExactAffineGP([observed, new], [targets, [1, 2, 3]], noise=[0.1, 0], **options)
    with ga.settings.solver_route(solver):
        model = ga.ExactAffineGP(observed, targets, noise=0.1, **options).get_fantasy_model(new, [1, 2, 3], noise=0)
        assert_same_model(model, expected, ga.maps.pool(grid, 12), 1e-5)
    posterior = model(grid)
    assert abs((posterior.rsample((100,)).var(0) / posterior.variance).mean() - 1) < 0.1


def test_a_long_run_of_updates(monkeypatch):
    monkeypatch.setattr("gpytorch_affine._inference.extended._MOST_ADDED", 5)
    points, targets, noise = torch.rand(40, 1), torch.randn(40), 0.01 + torch.rand(40)
    options = {"kernel": matern(), "mean": constant(0.3)}
    model = ga.ExactAffineGP(points[:2], targets[:2], noise=noise[:2], **options)
    for row in range(2, 40):
        model = model.get_fantasy_model(points[row : row + 1], targets[row : row + 1], noise[row])
    assert_same_model(model, ga.ExactAffineGP(points, targets, noise=noise, **options), torch.rand(3, 1))
    assert torch.equal(model.likelihood.noise, noise)


def test_batches_of_fantasies_have_gradients_to_the_new_rows():
    observed, targets, kernel, query = random_map(6), torch.randn(6), matern(), torch.rand(4, 2)
    new, values = torch.rand(3, 2, 2, requires_grad=True), torch.randn(5, 3, 2, requires_grad=True)
    model = ga.ExactAffineGP(observed, targets, kernel=kernel, mean=constant(0.3), noise=0.05)
    posterior = model.get_fantasy_model(new, values)(query)
    assert posterior.batch_shape == (5, 3)
    mean, covariance = dense(kernel, [observed, ga.AffineMap(new[2])], torch.cat([targets, values[4, 2]]), 0.05, query)
    assert_same_gradients(posterior.mean[4, 2] + posterior.variance[4, 2], mean + covariance.diagonal(), [new, values])


def test_labels_learned_noise_and_fitting_again():
    points = torch.linspace(0, 1, 30)
    model = ga.ExactAffineGP(points[:20], (5 * points[:20]).sin() + 0.1 * torch.randn(20))
    new = ga.maps.average(points[20:], list("aaaaabbbbb"))
    fantasy, before = model.get_fantasy_model(new, pd.Series({"b": -1.0, "a": -0.6})), model.likelihood.noise.item()
    assert fantasy.train_targets[-2:].tolist() == [-0.6, -1.0]
    assert ga.fit(fantasy).converged
    assert model.likelihood.noise.item() == before != fantasy.likelihood.noise.item()


def test_bad_input_is_named():
    model = ga.ExactAffineGP([0, 1], [1, 2], noise=[0.1, 0.2])
    with pytest.raises(ValueError, match="expected `noise`"):
        model.get_fantasy_model([0.5], [1])
    with pytest.raises(ValueError, match=r"shape \(2,\); expected \(1,\)"):
        model.get_fantasy_model([0.5], [1, 2], 0.1)
    with pytest.raises(ValueError, match="coordinates"):
        model.get_fantasy_model([[0.5, 0.5]], [1], 0.1)
    assert len(model.observed) == 2
