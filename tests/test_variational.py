"""``VariationalAffineGP``."""

import pickle

import gpytorch
import numpy as np
import pytest
import torch
import xarray
from gpytorch import likelihoods

import gpytorch_affine as ga

from .oracle import (
    assert_close,
    assert_posterior,
    assert_same_gradients,
    constant,
    gram,
    indicator,
    matern,
    peak_megabytes,
    regression,
)


def grouped(count=60, rows=15, noise=0.05):
    points, groups = torch.rand(count, 2), torch.arange(count) % rows
    observed = ga.maps.average(points, groups)
    return points, indicator(groups, True), observed, observed.apply(wave(points)) + noise * torch.randn(rows)


def wave(points):
    return (4 * points).sin().prod(-1)


def frozen(module):
    return module.requires_grad_(False)


def belief(model):
    q = model.variational_strategy._variational_distribution
    return q.variational_mean, q.chol_variational_covar.tril()


def randomised(model):
    for parameter in model.variational_parameters():
        parameter.data.add_(0.1 * torch.randn_like(parameter))
    return model


def dense_posterior(model, points, matrix):
    kernel, inducing, (mean, root) = model.covar_module, model.variational_strategy.inducing_points, belief(model)
    own = gram(kernel, inducing)
    features = (
        matrix @ gram(kernel, points, inducing) @ torch.linalg.cholesky(own + 1e-9 * own.diag().diag()).inverse().mT
    )
    covariance = (
        matrix @ gram(kernel, points) @ matrix.mT + features @ (root @ root.mT - torch.eye(len(mean))) @ features.mT
    )
    return model.mean_module.constant * matrix.sum(-1) + features @ mean, covariance


def dense_divergence(model):
    mean, root = belief(model)
    return (torch.trace(root @ root.mT) + mean @ mean - len(mean) - torch.logdet(root @ root.mT)) / 2


@pytest.fixture
def small_blocks(monkeypatch):
    """Shortens the search on blocks of rows, which only checks the given inducing points."""
    for name, value in (("_FEWEST_BLOCKS", 2), ("_ALL_VALUES", 96), ("_BLOCK_VALUES", 96)):
        monkeypatch.setattr(f"gpytorch_affine._fit.blocks.{name}", value)


_FEW_ON_PURPOSE = pytest.mark.filterwarnings("ignore:.*inducing points are too few")
LIKELIHOODS = {
    "gaussian": likelihoods.GaussianLikelihood,
    "student": likelihoods.StudentTLikelihood,
    "bernoulli": likelihoods.BernoulliLikelihood,
}


@pytest.mark.parametrize("name", LIKELIHOODS)
@pytest.mark.parametrize("kernel", [matern, lambda: gpytorch.kernels.RQKernel() + matern(0.5)])
def test_a_minibatch_matches_dense_algebra(name, kernel, small_tiles):
    points, groups = torch.rand(70, 2), torch.arange(70).double().sqrt().long()
    weights, rows, likelihood = torch.nn.Parameter(torch.rand(70)), torch.tensor([4, 0, 1, 2]), LIKELIHOODS[name]()
    observed, targets = ga.maps.total(points, groups, weights), (torch.rand(9) > 0.5).double()
    model = randomised(ga.VariationalAffineGP(observed, targets, kernel=kernel(), likelihood=likelihood, inducing=7))
    latent = gpytorch.distributions.MultivariateNormal(
        *dense_posterior(model, points, indicator(groups)[rows] * weights)
    )
    if name == "student":  # The stock 20 nodes are half a percent off, and the model does not use them.
        nodes = torch.arange(-2000, 2001) / 250
        likelihood.quadrature.locations, likelihood.quadrature.weights = nodes, (-nodes.square()).exp() / 250
    expected = likelihood.expected_log_prob(targets[rows], latent).mean() - dense_divergence(model) / 9
    stock = gpytorch.mlls.VariationalELBO(model.likelihood, model, num_data=9)
    assert_same_gradients(stock(model(observed[rows]), targets[rows]), expected, model.parameters())
    assert_same_gradients(model.elbo(rows) / 9, expected, model.parameters())


def test_the_bound_adds_up_over_chunks_and_minibatches(monkeypatch):
    _, _, observed, targets = grouped()
    kernel = matern(lengthscale_prior=gpytorch.priors.GammaPrior(2.0, 3.0))
    model = randomised(ga.VariationalAffineGP(observed, targets, kernel=kernel, noise=torch.rand(15) + 0.1, inducing=6))
    whole = model.elbo()
    assert_same_gradients(sum(map(model.elbo, torch.randperm(15).split(5))) / 3, whole, model.parameters())
    monkeypatch.setattr("gpytorch_affine._models.bound._CHUNK_ENTRIES", 24)
    assert_same_gradients(model.elbo(), whole, model.parameters())


@pytest.mark.parametrize(("scale", "uncertainty"), [(1e-6, False), (1e6, True)])
def test_with_every_point_inducing_fit_is_the_exact_fit(scale, uncertainty):
    points, _, observed, targets = grouped(40, 20)
    origin, query = torch.tensor([330000.0, 2020.5]), torch.rand(20, 2)
    exact = ga.ExactAffineGP(observed, targets, kernel=matern(ard_num_dims=2))
    shifted = ga.AffineMap(origin + 100 * points, observed.matrix)
    model = ga.VariationalAffineGP(
        shifted, scale * targets, kernel=matern(ard_num_dims=2), inducing=origin + 100 * points
    )
    best, result = (ga.fit(each, uncertainty=uncertainty) for each in (exact, model))
    assert result.converged
    assert not model.training
    assert 0 <= best.log_likelihood - result.log_likelihood - 20 * np.log(scale) < 1e-2
    truth = exact(query)
    assert_posterior(model(origin + 100 * query), scale * truth.mean, scale**2 * truth.covariance_matrix, 0.02)


@pytest.mark.parametrize("inducing", [1, 5, 20, 60])
@_FEW_ON_PURPOSE
def test_the_bound_is_the_collapsed_one_and_below_the_likelihood(inducing):
    points, matrix, observed, targets = grouped()
    noise, kernel = 0.01 + 0.01 * torch.rand(15), frozen(matern())
    options = {"inducing": inducing, "learn_inducing_locations": False}
    model = ga.VariationalAffineGP(observed, targets, kernel=kernel, mean=frozen(constant(0)), noise=noise, **options)
    result, places = ga.fit(model), model.variational_strategy.inducing_points
    cross = matrix @ gram(kernel, points, places)
    explained = cross @ gram(kernel, places).inverse() @ cross.mT
    missed = ((matrix @ gram(kernel, points) @ matrix.mT - explained).diagonal() / noise).sum() / 2
    collapsed = torch.distributions.MultivariateNormal(0 * noise, explained + noise.diag()).log_prob(targets) - missed
    assert result.evaluations == 1
    assert_close(result.log_likelihood, collapsed, 1e-6)
    assert_close(model.elbo(), collapsed, 1e-6)
    assert result.log_likelihood <= regression(kernel, 0, points, matrix, targets, noise, points)[0]


@_FEW_ON_PURPOSE
def test_learning_locations_raises_the_bound():
    _, _, observed, targets = grouped(200, 60, 0.02)
    start = 0.3 * torch.rand(6, 2) + 0.1
    fixed, free = (
        ga.VariationalAffineGP(observed, targets, inducing=start, learn_inducing_locations=b) for b in (False, True)
    )
    assert ga.fit(free).log_likelihood > ga.fit(fixed).log_likelihood + 2
    assert torch.equal(fixed.variational_strategy.inducing_points, start)


@pytest.mark.parametrize("name", ["student", "bernoulli"])
def test_fit_leaves_no_gradient_in_the_stock_bound(name):
    points = torch.linspace(0, 2, 240)
    observed = ga.maps.average(points, torch.arange(240) // 2)
    clean = 2 * observed.apply((4 * points).sin())
    outliers = 0.1 * torch.randn(120) + 20 * (torch.arange(120) % 17 == 0)
    targets = clean + outliers if name == "student" else (clean + torch.randn(120) > 0).double()
    model = ga.VariationalAffineGP(observed, targets, kernel=matern(2.5), likelihood=LIKELIHOODS[name](), inducing=12)
    assert ga.fit(model, uncertainty=False).converged
    posterior = model(observed)
    assert ((posterior.mean - clean).abs() < 3 * posterior.stddev).double().mean() > 0.95
    assert (posterior.mean - clean).std() < (0.06 if name == "student" else 0.6)
    bound = gpytorch.mlls.VariationalELBO(model.likelihood, model.train(), num_data=120)(model(observed), targets)
    assert max(grad.abs().max() for grad in torch.autograd.grad(bound, list(model.variational_parameters()))) < 5e-3


@pytest.mark.parametrize("name", ["gaussian", "student"])
def test_minibatches_come_close_to_the_whole_fit(name, small_blocks):
    points = torch.rand(1800).sort().values
    observed = ga.maps.average(points, torch.arange(1800) // 3)
    targets = observed.apply((9 * points).sin()) + 0.2 * torch.randn(600)
    whole, batched = (
        ga.VariationalAffineGP(observed, targets, kernel=matern(2.5), likelihood=LIKELIHOODS[name](), inducing=10)
        for _ in "ab"
    )
    best, result = ga.fit(whole, uncertainty=False), ga.fit(batched, uncertainty=False, batch_size=32, max_steps=100)
    assert result.evaluations > 100
    assert result.log_likelihood > best.log_likelihood - 3
    assert_close(batched.elbo(), result.log_likelihood, 1e-9)
    assert ((batched(points).mean - whole(points).mean).abs() / whole(points).stddev).mean() < 0.3


def test_data_sets_with_their_own_likelihoods_and_gaps():
    points, matrix, observed, targets = grouped()
    labels, parts = (wave(points[:20]) > 0).double(), [None, likelihoods.BernoulliLikelihood()]
    full = [observed, points[:20]], [targets, labels]
    model = randomised(ga.VariationalAffineGP(*full, kernel=matern(), noise=[0.01, None], likelihood=parts, inducing=8))
    means, covariance = dense_posterior(model, points, torch.cat([matrix, torch.eye(60)[:20]]))
    terms = torch.cat(
        [
            -((targets - means[:15]).square() + covariance.diagonal()[:15]) / 0.02 - np.log(0.02 * np.pi) / 2,
            parts[1].expected_log_prob(
                labels, gpytorch.distributions.MultivariateNormal(means[15:], covariance[15:, 15:])
            ),
        ]
    )
    stock = gpytorch.mlls.VariationalELBO(model.likelihood, model, num_data=35)
    assert_close(35 * stock(model(model.observed), model.train_targets), terms.sum() - dense_divergence(model))
    assert_close(model.elbo([20, 3]), 17.5 * (terms[20] + terms[3]) - dense_divergence(model))
    targets[2] = labels[1] = torch.nan
    model.set_train_data(targets=[targets, labels])
    assert_close(model.elbo(), terms.sum() - terms[2] - terms[16] - dense_divergence(model))
    assert ga.fit(model).converged


@pytest.mark.parametrize("kind", ["fewer latents", "more latents", "multitask", "named"])
def test_several_outputs_match_the_exact_model(kind):
    points, _, observed, _ = grouped(16, 8)
    weight, targets = torch.randn(3, 4 if kind == "more latents" else 2), torch.randn(8, 3)
    kernel = ga.AffineKernel([matern(lengthscale=0.2 * (q + 1)) for q in range(weight.shape[1])], ga.Mixing(weight))
    kernel = frozen(gpytorch.kernels.MultitaskKernel(matern(), 3) if kind == "multitask" else kernel)
    targets[1, 2] = torch.nan
    data = (
        ([observed, ga.AffineMap(points, output=1)], [targets, torch.randn(16)])
        if kind == "named"
        else (observed, targets)
    )
    options = {"kernel": kernel, "mean": frozen(constant(0.2)), "noise": 0.1}
    exact, model = ga.ExactAffineGP(*data, **options), ga.VariationalAffineGP(*data, **options)
    assert_close(ga.fit(model).log_likelihood, ga.fit(exact).log_likelihood, 1e-6)
    assert len(belief(model)[0]) == 16 * (3 if kind in ("more latents", "multitask") else 2)
    for query in (torch.rand(4, 2), ga.maps.boxes([[0, 0]], [[1, 1]], output=2)):
        assert_posterior(model(query), exact(query).mean.flatten(), exact(query).covariance_matrix, 1e-5)
    if kind != "multitask":
        expected = exact.components(points[:3])
        assert_posterior(model.components(points[:3]), expected.mean.flatten(), expected.covariance_matrix, 1e-5)


def test_the_terms_of_a_sum_add_up():
    points, _, observed, targets = grouped()
    model = randomised(ga.VariationalAffineGP(observed, targets, kernel=matern() + matern(0.5, 0.1), inducing=9)).eval()
    total = ga.transform(model.components(points[:5]), torch.kron(torch.eye(5), torch.ones(1, 2)))
    assert_posterior(total, *dense_posterior(model, points, torch.eye(60)[:5]))


@pytest.mark.parametrize(
    "build",
    [
        lambda g: ga.maps.pool(g, 2),
        lambda g: ga.maps.difference(g, 1),
        ga.AffineMap,
        lambda g: ga.maps.convolve(g, torch.rand(3, 2), 2),
    ],
)
def test_lattice_maps_whole_and_in_minibatches(build):
    grid = ga.Grid(torch.linspace(0, 1, 34), torch.linspace(1, 0, 32))
    observed = build(grid)
    model = randomised(ga.VariationalAffineGP(observed, torch.randn(len(observed)), kernel=matern(), inducing=9)).eval()
    mean, covariance = dense_posterior(model, grid.points, observed.matrix.to_dense())
    assert_posterior(model(observed), mean, covariance, 1e-6, full=False)
    rows = torch.tensor([200, 3, 77])
    assert_posterior(model(observed[rows]), mean[rows], covariance[rows][:, rows], 1e-6)


@pytest.mark.parametrize("window", [(0.0, 1.0), (0.3, 0.6)])
@pytest.mark.parametrize("nu", [0.5, 2.5])
@_FEW_ON_PURPOSE
def test_draws_of_a_whole_field(window, nu, large_draws, factorised):
    _, _, observed, targets = grouped(300, 100)
    model = ga.VariationalAffineGP(observed, targets, kernel=frozen(matern(nu)), noise=0.01, inducing=30)
    ga.fit(model)
    grid = ga.Grid(torch.linspace(*window, 36), torch.linspace(*window, 34))
    posterior = model(grid)
    draws = (posterior.rsample((400,)) - posterior.mean) / posterior.stddev
    assert abs(draws.mean()) < 0.1
    assert abs(draws.var(0).mean() - 1) < 0.08
    assert (draws.var(0) - 1).abs().max() < 0.4
    assert max(factorised) < len(grid)


def test_the_integral_of_a_fitted_model():
    points = torch.rand(30, 1)
    model = ga.VariationalAffineGP(points, (3 * points[:, 0]).sin() + 0.05 * torch.randn(30), inducing=8)
    ga.fit(model, uncertainty=False)
    nodes, weights = (torch.from_numpy(each) for each in np.polynomial.legendre.leggauss(32))
    nodes, weights = (nodes[:, None] + 1) / 2, weights[None] / 2
    expected = dense_posterior(model, nodes, weights)
    assert_posterior(ga.transform(model(nodes), weights), *expected, 1e-6)
    assert_posterior(model(ga.maps.boxes([0], [1], 32)), *expected, 1e-6)


@_FEW_ON_PURPOSE
def test_float32_and_numpy():
    points, _, observed, targets = grouped()
    single, double = (
        ga.VariationalAffineGP(observed, each, inducing=10)
        for each in (targets.float().numpy(), targets.float().double())
    )
    ga.fit(single), ga.fit(double)
    assert single(points).variance.dtype == single.elbo().dtype == torch.float32
    assert_posterior(single(points), double(points).mean, double(points).covariance_matrix, 1e-2)


def test_a_step_does_not_touch_the_other_points():
    seen = []

    def scale(points):
        seen.append(points.shape[-2])
        return 1 + points[..., 0]

    grid = ga.Grid(range(200), range(200))
    for observed in (ga.maps.pool(grid, 2), ga.maps.average(grid.points, torch.arange(40_000) // 4)):
        kernel = ga.AffineKernel(matern(lengthscale=50), ga.Pointwise(scale))
        model = ga.VariationalAffineGP(observed, torch.randn(10_000), kernel=kernel, inducing=8)
        seen.clear()
        assert model(observed[[5, 9000]]).variance.isfinite().all()
        assert model.elbo([5, 9000]).isfinite()
        assert max(seen) == 8


def test_variances_at_many_points_take_little_memory():
    program = """
        model = ga.VariationalAffineGP(torch.rand(300, 2), torch.randn(300)).eval()
        assert model(torch.rand(150_000, 2)).variance.min() > 0
    """
    assert peak_megabytes(program) < 8e-6 * 150_000 * 256  # One copy of the covariance with the inducing points.


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"noise": 0}, ValueError, "zero or correlated"),
        ({"noise": torch.eye(3) + 0.5}, ValueError, "zero or correlated"),
        ({"inducing": 0}, ValueError, "at least 1"),
        ({"inducing": 2.5}, ValueError, "whole number"),
        ({"inducing": torch.rand(4, 2)}, ValueError, r"expected \(M, 1\)"),
        ({"inducing": torch.rand(50_000)}, ValueError, "fewer inducing"),
        ({"likelihood": likelihoods.BernoulliLikelihood()}, ValueError, "impossible at index 2"),
        ({"likelihood": "poisson"}, TypeError, "GPyTorch likelihood"),
        ({"kernel": matern(batch_shape=torch.Size([2]))}, ValueError, "batch shape"),
    ],
)
def test_bad_input_is_named(options, error, message):
    with pytest.raises(error, match=message):
        ga.VariationalAffineGP([0, 1, 2], [0, 1, 2], **options)


@pytest.mark.parametrize("rows", [torch.tensor([4, 1, 9]), torch.arange(15).flip(0)])
@pytest.mark.parametrize("kind", ["one", "selected", "two"])
def test_the_stock_bound_finds_each_rows_noise(rows, kind):
    _, _, observed, targets = grouped()
    noise, targets[1] = torch.logspace(-3, 1, 15), torch.nan
    data = {"one": (observed, targets, noise), "selected": (observed[torch.randint(15, (15,))], targets, noise)}
    observed, targets, noise = data.get(
        kind, ([observed[:6], observed[6:]], [targets[:6], targets[6:]], [noise[:6], None])
    )
    model = pickle.loads(pickle.dumps(randomised(ga.VariationalAffineGP(observed, targets, noise=noise, inducing=5))))
    stock = gpytorch.mlls.VariationalELBO(model.likelihood, model, num_data=15)
    assert_close(15 * stock(model(model.observed[rows]), model.train_targets[rows]), model.elbo(rows))


def test_training_in_eval_mode_is_refused():
    _, _, observed, targets = grouped()
    model = ga.VariationalAffineGP(observed, targets, inducing=5).eval()
    bound = gpytorch.mlls.VariationalELBO(model.likelihood, model, num_data=15)(model(observed), targets)
    assert_close(15 * bound, model.elbo())
    with pytest.raises(RuntimeError, match=r"model.train\(\)"):
        bound.backward()


def test_a_few_precise_rows_among_many_are_not_missed(small_blocks):
    many, few = torch.rand(1500), torch.linspace(0, 1, 6)
    data = [many, few], [(6 * many).sin() + 3 * torch.randn(1500), (6 * few).sin()]
    whole, batched = (ga.VariationalAffineGP(*data, kernel=matern(2.5), noise=[None, 1e-4], inducing=6) for _ in "ab")
    assert ga.fit(batched, batch_size=32, max_steps=60).log_likelihood > ga.fit(whole).log_likelihood - 1
    assert_close(batched(few).stddev, whole(few).stddev, 0.1)


@_FEW_ON_PURPOSE
def test_inducing_points_keep_their_digits_in_float32():
    points = 2020 + torch.linspace(0, 0.02, 40)
    model = ga.VariationalAffineGP(points, (600 * (points - 2020)).sin() + 0.01 * torch.randn(40), inducing=15)
    ga.fit(model)
    expected = model(points)
    assert_posterior(model.float()(points), expected.mean, expected.covariance_matrix, 1e-2)


class LogLinkPoisson(likelihoods._OneDimensionalLikelihood):
    def forward(self, samples):
        return torch.distributions.Poisson(samples.exp())


@pytest.mark.parametrize(
    ("likelihood", "draw"),
    [
        (LogLinkPoisson, lambda latent: torch.poisson((6 + latent).exp())),
        (likelihoods.LaplaceLikelihood, lambda latent: torch.distributions.Laplace(latent, 0.1).sample()),
        (likelihoods.BetaLikelihood, lambda latent: (latent + 0.1 * torch.randn_like(latent)).sigmoid()),
    ],
)
def test_other_likelihoods(likelihood, draw):
    points = torch.linspace(0, 1, 40)
    model = ga.VariationalAffineGP(points, draw((6 * points).sin()), likelihood=likelihood(), inducing=8)
    assert ga.fit(model).converged
    assert (model(points).mean - (6 * points).sin()).std() < 0.08
    stock = gpytorch.mlls.VariationalELBO(model.likelihood, model.train(), num_data=40)
    assert_close(40 * stock(model(points), model.train_targets), model.elbo(), 0.05)


def test_a_grid_with_its_dimensions_in_another_order_is_refused():
    raster = xarray.DataArray(np.ones((4, 4)), {"y": range(4), "x": range(4)})
    model = ga.VariationalAffineGP(ga.Grid.from_xarray(raster), raster)
    with pytest.raises(ValueError, match="'x', 'y'"):
        model(ga.Grid.from_xarray(raster.T))


def test_the_predictive_objective_finds_each_rows_noise_after_new_data():
    _, _, observed, targets = grouped()
    noise, rows = torch.logspace(-3, 1, 15), torch.tensor([9, 2, 4])
    model = ga.VariationalAffineGP(observed, targets, noise=noise, inducing=5)
    model.set_train_data(2 * observed, targets)
    latent = model(model.observed[rows])
    expected = torch.distributions.Normal(latent.mean, (latent.variance + noise[rows]).sqrt()).log_prob(targets[rows])
    assert_close(model.likelihood.log_marginal(targets[rows], latent), expected)
