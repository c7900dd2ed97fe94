"""Transforms in a user's own ApproximateGP, with GPyTorch's strategies."""

import copy
import unittest

import gpytorch
import pytest
import torch
from gpytorch import variational
from gpytorch.distributions import MultitaskMultivariateNormal, MultivariateNormal
from gpytorch.test.variational_test_case import VariationalTestCase

import gpytorch_affine as ga

from .oracle import (
    assert_close,
    assert_posterior,
    assert_same_gradients,
    conditional,
    constant,
    gram,
    indicator,
    matern,
    regression,
)

WHITENED, UNWHITENED = variational.VariationalStrategy, variational.UnwhitenedVariationalStrategy
STRATEGIES = pytest.mark.parametrize("strategy", [WHITENED, UNWHITENED])


class SVGP(gpytorch.models.ApproximateGP):
    def __init__(self, inducing, mean, kernel, strategy=WHITENED, distribution=None, outputs=None, **options):
        distribution = distribution or variational.CholeskyVariationalDistribution(inducing.shape[-2] * (outputs or 1))
        super().__init__(strategy(self, inducing, distribution, **options))
        self.mean_module, self.covar_module = mean, kernel
        self.kind = MultitaskMultivariateNormal if outputs else MultivariateNormal

    def forward(self, inputs):
        return self.kind(self.mean_module(inputs), self.covar_module(inputs))


def wrapped(transform, kernel=None, level=0.4):
    return ga.AffineMean(constant(level), transform), ga.AffineKernel(kernel or matern(), transform)


def randomised(model):
    strategy = getattr(model.variational_strategy, "base_variational_strategy", model.variational_strategy)
    strategy.variational_params_initialized.fill_(1)
    for parameter in strategy._variational_distribution.parameters():
        parameter.data.add_(0.1 * torch.randn_like(parameter))
    return model


def dense_posterior(model, mean, covariance, count):
    """q of the values after the first `count` of a joint prior, and its divergence from the prior."""
    q = model.variational_strategy._variational_distribution
    own = covariance[:count, :count] + 1e-6 * torch.diag(covariance.diagonal()[:count])
    centre, root = q.variational_mean - mean[:count], q.chol_variational_covar.tril()
    if isinstance(model.variational_strategy, WHITENED):
        centre, root = torch.linalg.cholesky(own) @ q.variational_mean, torch.linalg.cholesky(own) @ root
    gain = covariance[count:, :count] @ own.inverse()
    divergence = torch.distributions.kl_divergence(
        torch.distributions.MultivariateNormal(centre, root @ root.mT),
        torch.distributions.MultivariateNormal(0 * centre, own),
    )
    spread = covariance[count:, count:] + gain @ (root @ root.mT - own) @ gain.mT
    return mean[count:] + gain @ centre, spread, divergence


def natural_optimum(model, inputs, targets, noise):
    likelihood = gpytorch.likelihoods.GaussianLikelihood(noise_constraint=gpytorch.constraints.Positive())
    likelihood.to(targets).noise = torch.tensor(noise, dtype=targets.dtype)
    elbo = gpytorch.mlls.VariationalELBO(likelihood, model.train(), num_data=len(targets))
    (-elbo(model(inputs), targets)).backward()
    gpytorch.optim.NGD(model.variational_parameters(), num_data=len(targets), lr=1.0).step()
    return model.eval()


@STRATEGIES
@pytest.mark.parametrize("kind", ["pointwise", "block", "sum"])
def test_the_bound_and_its_gradients_match_dense_algebra(strategy, kind):
    points, groups, targets = torch.rand(40, 2), torch.arange(40) % 9, torch.randn(40)
    base, inducing, slope = matern(), torch.rand(6, 2), torch.nn.Parameter(torch.tensor(0.7))
    if kind == "block":
        observed, chosen = ga.maps.total(points, groups), torch.tensor([7, 2, 3])
        block = ga.Block(observed)
        model = randomised(SVGP(block.inputs(inducing), *wrapped(block, base), strategy))
        inputs, targets = block.inputs(observed)[chosen], targets[:3]
    else:
        mean, kernel = wrapped(ga.Pointwise(lambda x: slope * x[..., 0] - 1), base)
        model, inputs = randomised(SVGP(inducing, mean, kernel + base if kind == "sum" else kernel, strategy)), points
    everywhere = torch.cat([model.variational_strategy.inducing_points[:, :2], points])
    matrix = torch.block_diag(torch.eye(6), indicator(groups)[chosen]) if kind == "block" else None
    matrix = torch.diag(slope * everywhere[:, 0] - 1) if matrix is None else matrix
    prior = (
        matrix @ gram(base, everywhere) @ matrix.mT
        + (kind == "sum") * gram(base, everywhere)[: len(matrix), : len(matrix)]
    )
    mean, covariance, divergence = dense_posterior(
        model, model.mean_module.base_mean.constant * matrix.sum(-1), prior, 6
    )
    likelihood = gpytorch.likelihoods.GaussianLikelihood()
    misfit = ((targets - mean).square() + covariance.diagonal()) / likelihood.noise
    expected = -(misfit + (2 * torch.pi * likelihood.noise).log()).mean() / 2 - divergence / 50
    actual = gpytorch.mlls.VariationalELBO(likelihood, model, num_data=50)(model(inputs), targets)
    assert_same_gradients(actual, expected, [*model.parameters(), slope])
    assert_posterior(model.eval()(inputs), mean, covariance)
    assert_posterior(copy.deepcopy(model)(inputs), mean, covariance)


@STRATEGIES
@pytest.mark.parametrize(("scale", "dtype"), [(1.0, "float64"), (1e-4, "float64"), (1e6, "float64"), (1e-4, "float32")])
def test_natural_gradients_reach_the_exact_posterior_at_any_scale(strategy, scale, dtype):
    dtype = getattr(torch, dtype)
    points, query = torch.linspace(0, 1, 12)[:, None], torch.rand(5, 1)
    targets = (6 * points[:, 0]).sin()
    _, mean, covariance = regression(matern(), 0.4, points, torch.eye(12), targets, 0.01, query)
    distribution = variational.NaturalVariationalDistribution(12)
    model = SVGP(points, *wrapped(ga.Pointwise(scale)), strategy, distribution).to(dtype)
    natural_optimum(model, points.to(dtype), scale * targets.to(dtype), 0.01 * scale**2)
    posterior = model(query.to(dtype))
    assert posterior.variance.dtype == dtype
    assert_posterior(posterior, scale * mean, scale**2 * covariance, 1e-3 if dtype == torch.float64 else 1e-2)


def test_learned_inducing_locations_move_and_remain_points():
    points = torch.rand(60, 1)
    observed = ga.maps.average(points, torch.arange(60) // 4)
    block = ga.Block(observed)
    start = block.inputs(torch.rand(5, 1))
    model = SVGP(start, *wrapped(block))
    elbo = gpytorch.mlls.VariationalELBO(gpytorch.likelihoods.GaussianLikelihood(), model, num_data=15)
    adam = torch.optim.Adam(elbo.parameters(), 0.05)
    for _ in range(5):
        adam.zero_grad()
        (-elbo(model(block.inputs(observed)), observed.apply((5 * points[:, 0]).sin()))).backward()
        adam.step()
    moved = model.variational_strategy.inducing_points
    assert (moved[:, 0] != start[:, 0]).all()
    assert (moved[:, 1] == 0).all()


@STRATEGIES
def test_a_mixture_has_inducing_values_for_each_output(strategy):
    weight, bases, points = torch.nn.Parameter(torch.randn(3, 2)), [matern(), matern(2.5, 0.6)], torch.rand(9, 1)
    mixing = ga.Mixing(weight, [1.0, 2.0, 3.0])
    modules = ga.AffineMean(gpytorch.means.ZeroMean(), mixing), ga.AffineKernel(bases, mixing)
    model = randomised(SVGP(points[:4], *modules, strategy, outputs=3))
    prior = sum(torch.kron(gram(base, points), w[:, None] * w) for base, w in zip(bases, weight.mT, strict=True))
    mean, covariance, divergence = dense_posterior(model, mixing.shift.repeat(9), prior, 12)
    posterior = model(points[4:])
    assert posterior.mean.shape == (5, 3)
    assert_posterior(posterior, mean, covariance, 1e-6)
    assert_close(model.variational_strategy.kl_divergence(), divergence, 1e-6)
    with pytest.raises(ValueError, match="4 values; expected 12"):
        randomised(SVGP(points[:4], *modules, strategy, variational.CholeskyVariationalDistribution(4), 3))(points)


@pytest.mark.parametrize("scale", [1.0, 1e-6])
@pytest.mark.parametrize("independent", [False, True])
def test_lmc_and_independent_outputs_of_a_block(scale, independent):
    points, groups, inducing = torch.rand(20, 1), torch.arange(20) % 6, torch.rand(4, 1)
    observed = scale * ga.maps.average(points, groups)
    block, batch = ga.Block(observed), torch.Size([2])

    def strategy(*arguments):
        if independent:
            return variational.IndependentMultitaskVariationalStrategy(WHITENED(*arguments), 2)
        return variational.LMCVariationalStrategy(WHITENED(*arguments), num_tasks=3, num_latents=2)

    base = matern(lengthscale=[[[0.2]], [[0.5]]], batch_shape=batch)
    distribution = variational.CholeskyVariationalDistribution(4, batch_shape=batch)
    model = randomised(SVGP(block.inputs(inducing), *wrapped(block, base, 0.0), strategy, distribution)).eval()
    weights = torch.eye(2) if independent else model.variational_strategy.lmc_coefficients
    own, matrix = gram(base, inducing), scale * indicator(groups, average=True)
    features = matrix @ gram(base, points, inducing) @ torch.linalg.cholesky(own + 1.3e-6 * torch.eye(4)).inverse().mT
    root = distribution.chol_variational_covar.tril()
    latents = matrix @ gram(base, points) @ matrix.mT + features @ (root @ root.mT - torch.eye(4)) @ features.mT
    covariance = sum(torch.kron(each, w[:, None] * w) for each, w in zip(latents, weights, strict=True))
    mean = (features @ distribution.variational_mean[..., None])[..., 0].mT @ weights
    assert_posterior(model(block.inputs(observed)), mean.flatten(), covariance)
    if not independent:
        tasks = torch.arange(6) % 3
        chosen = 3 * torch.arange(6) + tasks
        posterior = model(block.inputs(observed), task_indices=tasks)
        assert_posterior(posterior, mean.flatten()[chosen], covariance[chosen][:, chosen])


@STRATEGIES
def test_a_jitter_that_the_user_sets_acts_as_in_gpytorch(strategy):
    inducing, query = torch.rand(5, 1), torch.rand(7, 1)
    ours = randomised(SVGP(inducing, *wrapped(ga.Pointwise()), strategy, jitter_val=0.01)).eval()
    stock = SVGP(inducing, constant(0.4), matern(), strategy, jitter_val=0.01).eval()
    stock.variational_strategy.load_state_dict(ours.variational_strategy.state_dict())
    assert type(stock.variational_strategy) is strategy
    assert_posterior(ours(query), stock(query).mean, stock(query).covariance_matrix, 1e-7)


@STRATEGIES
@pytest.mark.parametrize("scale", [1.0, 1e-4])
def test_fantasies_condition_the_variational_posterior(strategy, scale):
    points, new = torch.linspace(0, 1, 8)[:, None], torch.rand(7, 1)
    natural = SVGP(points, *wrapped(ga.Pointwise(scale)), strategy, variational.NaturalVariationalDistribution(8))
    natural_optimum(natural, points, scale * torch.randn(8), 0.1 * scale**2)
    model = randomised(SVGP(points, *wrapped(ga.Pointwise(scale)), strategy)).eval()
    best, q = (
        natural.variational_strategy.variational_distribution,
        model.variational_strategy._variational_distribution,
    )
    q.variational_mean.data, q.chol_variational_covar.data = best.mean.detach(), best.scale_tril.detach()
    model.likelihood = gpytorch.likelihoods.GaussianLikelihood(noise_constraint=gpytorch.constraints.Positive())
    model.likelihood.noise = torch.tensor(0.05 * scale**2)
    mean, joint, targets = model(new).mean, model(new).covariance_matrix, scale * torch.randn(3)
    marginal = joint[:3, :3] + 0.05 * scale**2 * torch.eye(3)
    expected = conditional(mean[3:], joint[3:, 3:], joint[3:, :3], marginal, targets - mean[:3])
    assert_posterior(model.get_fantasy_model(new[:3], targets)(new[3:]), *expected, 1e-3)


def test_draws_above_800_values_have_the_whole_variance():
    model = SVGP(torch.rand(5, 1), *wrapped(ga.Pointwise(2.0), matern(0.5, 0.002))).eval()
    with torch.no_grad():
        posterior = model(torch.linspace(0, 1, 900))
        assert_close(posterior.rsample((200,)).var(0).mean(), posterior.variance.mean(), 0.02)


def bent(x):
    return 2 + x[..., 0].tanh()


class Suite(VariationalTestCase):
    """GPyTorch's own suite, on a model whose prior is transformed."""

    batch_shape = torch.Size()
    distribution_cls, mll_cls = variational.CholeskyVariationalDistribution, gpytorch.mlls.VariationalELBO

    def _make_model_and_likelihood(self, *args, **kwargs):
        model, likelihood = super()._make_model_and_likelihood(*args, **kwargs)
        transform = ga.Pointwise(bent, 0.5)
        model.mean_module = ga.AffineMean(model.mean_module, transform)
        model.covar_module = ga.AffineKernel(model.covar_module, transform)
        return model, likelihood


class WithoutFantasies(Suite):
    def test_fantasy_call(self, **shapes):
        with self.assertRaises(NotImplementedError):
            super().test_fantasy_call(**shapes)


class TestWhitened(Suite, unittest.TestCase):
    strategy_cls = WHITENED


class TestUnwhitened(Suite, unittest.TestCase):
    strategy_cls = UNWHITENED


class TestNatural(WithoutFantasies, unittest.TestCase):
    strategy_cls, distribution_cls = WHITENED, variational.NaturalVariationalDistribution


class TestMeanField(WithoutFantasies, unittest.TestCase):
    strategy_cls, distribution_cls = UNWHITENED, variational.MeanFieldVariationalDistribution
    mll_cls = gpytorch.mlls.PredictiveLogLikelihood


class TestDelta(WithoutFantasies, unittest.TestCase):
    strategy_cls, distribution_cls = WHITENED, variational.DeltaVariationalDistribution


def test_other_strategies_get_a_relative_jitter():
    model = SVGP(torch.rand(5, 1), *wrapped(ga.Pointwise(1e-5)), variational.BatchDecoupledVariationalStrategy).eval()
    assert_close(model(torch.rand(4, 1)).variance, torch.full((4,), 1.3e-10), 1e-4)
