"""Users' objects, modes and precisions as they really come."""

import gpytorch
import pandas as pd
import pytest
import torch
from gpytorch import kernels
from gpytorch.distributions import MultitaskMultivariateNormal, MultivariateNormal
from linear_operator import to_linear_operator

import gpytorch_affine as ga

from .oracle import StockGP, assert_close, assert_posterior, constant, log_likelihood, matern


def wave(count=30):
    points = torch.rand(count, 1)
    return points, (6 * points[:, 0]).sin() + 0.05 * torch.randn(count)


def test_transform_leaves_the_users_kernel_alone():
    kernel = kernels.RBFKernel(batch_shape=torch.Size([2])).float()
    batch = MultivariateNormal(torch.zeros(2, 6).float(), kernel(torch.rand(6, 1).float()))
    assert_close(ga.transform(MultitaskMultivariateNormal.from_batch_mvn(batch), 2.0).variance, torch.full((6, 2), 4))
    assert kernel.dtype == torch.float32


@pytest.mark.parametrize("seed", range(6))
def test_a_posterior_remembers_its_exact_rows(seed):
    torch.manual_seed(seed)
    root, row = torch.randn(4, 4), torch.randn(1, 4)
    once = ga.condition(MultivariateNormal(torch.zeros(4), root @ root.T), row, [1.0])
    assert_close(ga.condition(once, row, [1.0]).mean, once.mean)
    with pytest.raises(ValueError, match="contradict"):
        ga.condition(once, row, [2.0])


def test_an_invertible_observation_must_suit_a_singular_prior():
    with pytest.raises(ValueError, match="rows 0, 1 contradict"):
        ga.condition(MultivariateNormal(torch.zeros(2), to_linear_operator(torch.ones(2, 2))), 1.0, [1.0, 5.0])


def test_fit_keeps_inputs_and_accepts_float32_closures():
    points, targets = wave()
    network = torch.nn.Linear(1, 1).float().requires_grad_(False)
    kernel = ga.AffineKernel(matern().float(), ga.Pointwise(lambda x: network(x - 2020).squeeze(-1).exp()))
    model = StockGP(2020 + points / 100, targets.float(), constant(0).float(), kernel)
    ga.fit(model)
    assert torch.equal(model.train_inputs[0], 2020 + points / 100)


def test_a_kernel_with_a_float32_matrix_of_its_own():
    class Projected(kernels.RBFKernel):
        def forward(self, x1, x2, **params):
            direction = torch.tensor([[2.0]], dtype=torch.float32)
            return super().forward(x1 @ direction, x2 @ direction, **params)

    points, targets = (each.float() for each in wave())
    ours, doubled = (
        ga.ExactAffineGP(x, targets, kernel=kernel.float(), noise=0.1).eval()(x[:3])
        for x, kernel in ((points, Projected()), (2 * points, kernels.RBFKernel()))
    )
    assert_posterior(ours, doubled.mean, doubled.covariance_matrix, 1e-5)


def test_noise_given_as_a_parameter_is_learned():
    data, noise = wave(), torch.nn.Parameter(torch.tensor(0.1))
    models = (ga.ExactAffineGP(*data, kernel=matern(), noise=each) for each in (noise, None))
    assert_close(*(ga.fit(model).log_likelihood for model in models), 1e-4)


@pytest.mark.parametrize("unit", [1e-6, 1e6])
@pytest.mark.parametrize(
    "kernel",
    [
        lambda: kernels.ScaleKernel(kernels.RBFKernel()) + kernels.LinearKernel(),
        lambda: kernels.ScaleKernel(kernels.PeriodicKernel()),
    ],
)
def test_linear_and_periodic_kernels_fit_in_any_units(kernel, unit):
    points, targets = wave()
    usual, other = (
        ga.fit(ga.ExactAffineGP(points * u**0.5, targets * u, kernel=kernel()), uncertainty=False) for u in (1, unit)
    )
    assert abs(other.log_likelihood + 30 * torch.tensor(unit).log() - usual.log_likelihood) < 0.5


def test_fit_with_a_bounded_prior_and_with_a_batch_of_kernels():
    bounded = kernels.RBFKernel(lengthscale_prior=gpytorch.priors.UniformPrior(0.1, 0.9))
    for kernel in (bounded, kernels.ScaleKernel(kernels.RBFKernel(batch_shape=torch.Size([2])))):
        model = ga.ExactAffineGP(*wave(), kernel=kernel)
        before = log_likelihood(model).sum()
        assert ga.fit(model).log_likelihood > before + 10


def test_replacing_parts_of_a_model_renews_its_predictions():
    points, targets = wave()
    likelihood = gpytorch.likelihoods.FixedNoiseGaussianLikelihood(torch.full((30,), 0.1))
    model = ga.ExactAffineGP(points, targets, kernel=matern(2.5), likelihood=likelihood).eval()
    model(points)
    likelihood.noise = torch.ones(30)
    assert_close(model(points).mean, ga.ExactAffineGP(points, targets, kernel=matern(2.5), noise=1).eval()(points).mean)
    model.covar_module = matern(0.5)
    assert_close(model(points).mean, ga.ExactAffineGP(points, targets, kernel=matern(0.5), noise=1).eval()(points).mean)
    with pytest.raises(ValueError, match="each of 29 rows"):
        ga.ExactAffineGP(points[1:], targets[1:], likelihood=likelihood)


def test_a_far_query_does_not_move_the_kiss_grid():
    kernel = kernels.GridInterpolationKernel(matern(2.5), 30, 1)
    model = ga.ExactAffineGP(*wave(), kernel=kernel, noise=1e-3).eval()
    near = model([0.3, 0.5])
    assert_posterior(model([0.3, 0.5, 4.2])[:2], near.mean, near.covariance_matrix)


@pytest.mark.parametrize(
    "index", [1, -1, slice(None, None, 2), torch.tensor([2, 0]), torch.tensor([True, False, True])], ids=str
)
def test_indexing_a_posterior(index):
    posterior, rows = ga.ExactAffineGP(*wave()).eval()([0.0, 0.5, 2.0]), torch.arange(3)[index].reshape(-1)
    assert_posterior(posterior[index], posterior.mean[rows], posterior.covariance_matrix[rows][:, rows])


def test_gradients_after_inference_mode():
    points, _ = wave()
    model = ga.ExactAffineGP(ga.maps.average(points, torch.arange(30) % 5), torch.randn(5)).eval()
    with torch.inference_mode():
        expected = model(points).variance
    query = points.clone().requires_grad_()
    model(query).variance.sum().backward()
    log_likelihood(model).backward()
    assert query.grad.any()
    assert_close(model.eval()(points).variance, expected)


@pytest.mark.parametrize("unit", [0.1, 1000])
def test_a_period_is_found_in_any_units(unit):
    places = torch.linspace(0, 1, 80)
    observed = ga.maps.average(unit * places, torch.arange(80) // 2)
    kernel = kernels.ScaleKernel(kernels.PeriodicKernel() * kernels.RBFKernel())
    targets = observed.apply((35 * places).sin()) + 0.05 * torch.randn(40)
    ga.fit(ga.ExactAffineGP(observed, targets, kernel=kernel), uncertainty=False)
    assert_close(kernel.base_kernel.kernels[0].period_length / unit, [[2 * torch.pi / 35]], 0.02)


def test_a_series_is_matched_by_label_wherever_it_is_taken():
    observed, series = ga.maps.average([0, 1, 2, 3], list("aabb")), pd.Series({"b": 9.0, "a": 1.0})
    model = ga.ExactAffineGP(observed, series)
    objective = gpytorch.mlls.ExactMarginalLogLikelihood(model.likelihood, model)
    assert objective(model(observed), series) == objective(model(observed), model.train_targets)
    known = ga.ExactAffineGP(observed, series, noise=0).eval()
    assert_close(known.likelihood(known(observed), noise=series).variance, [1, 9])
    with pytest.raises(ValueError, match="their maps too"):
        ga.ExactAffineGP([observed] * 2, [series] * 2).set_train_data(targets=[series] * 2)


def test_a_map_made_in_inference_mode_can_be_fitted():
    points, targets = wave(8)
    with torch.inference_mode():
        observed = ga.AffineMap(points, torch.eye(8) + 0.1)
    assert ga.fit(ga.ExactAffineGP(observed, targets)).converged
