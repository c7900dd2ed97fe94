"""``fit`` finds the highest peak, at any scale and in any units."""

import gpytorch
import numpy as np
import pytest
import torch
from gpytorch import kernels

import gpytorch_affine as ga
from benchmarks import fits

from .oracle import StockGP, assert_close, gram, log_density, matern


def wave(count=60, noise=0.1):
    points = 10 * torch.rand(count).sort().values
    return points, points.sin() + noise * torch.randn(count)


def best(*data, **options):
    result = ga.fit(ga.ExactAffineGP(*data, **{"kernel": matern(), **options}), uncertainty=False)
    assert result.converged
    return result.log_likelihood


@pytest.mark.parametrize("seed", [8, 9, 10, 11, 13])
def test_the_fit_is_that_of_a_dense_search_from_many_starts(seed):
    problem = fits.draw_problem(seed)
    assert ga.fit(fits.model_of(problem)).log_likelihood > fits.best_of_many(problem) - 0.1


@pytest.mark.parametrize("stray", [399.0, 1e7])
def test_a_fast_cycle_is_not_called_noise(stray):
    points = torch.cat([torch.arange(399.0), torch.tensor([stray])])
    targets = (2 * torch.pi * points / 8).sin() + 0.1 * torch.randn(400)
    marginal = gram(matern(1.5, 3.5, 0.8), points[:, None]) + 0.003 * torch.eye(400)
    assert best(points, targets) > log_density(marginal, targets)


@pytest.mark.parametrize(
    "points, period",
    [(np.arange(60.0), 1 / (1 / np.log(2) - 1)), (np.random.default_rng(0).uniform(0, 1000, 100), 3.3)],
    ids=["the default period is an alias", "shorter than the spacing"],
)
def test_the_true_period_is_found(points, period):
    targets = np.sin(2 * np.pi * points / period) + np.random.default_rng(1).normal(0, 0.2, len(points))
    kernel = kernels.ScaleKernel(kernels.PeriodicKernel())
    best(points, targets, kernel=kernel)
    assert kernel.base_kernel.period_length.item() == pytest.approx(period, rel=0.01)


class OwnMultitask(StockGP):
    def forward(self, inputs):
        return gpytorch.distributions.MultitaskMultivariateNormal(self.mean_module(inputs), self.covar_module(inputs))


@pytest.mark.parametrize(
    "kernel",
    [
        lambda: kernels.MultitaskKernel(kernels.RBFKernel(), 2),
        lambda: ga.AffineKernel(kernels.RBFKernel(), ga.Mixing(torch.nn.Parameter(torch.ones(2, 1)))),
    ],
)
def test_an_own_model_with_several_outputs_fits_as_the_ready_one(kernel):
    points, signal = wave(30, noise=0)
    targets = signal[:, None] * torch.tensor([1.0, -3.0]) + 0.1 * torch.randn(30, 2)
    mean = gpytorch.means.MultitaskMean(gpytorch.means.ZeroMean(), 2)
    own = OwnMultitask(points, targets, mean, kernel())
    own.likelihood = gpytorch.likelihoods.MultitaskGaussianLikelihood(2)
    assert ga.fit(own).log_likelihood == pytest.approx(best(points, targets, kernel=kernel(), mean=mean), abs=0.01)


class Wrapper(kernels.Kernel):
    def __init__(self, inner, unit):
        super().__init__()
        self.inner, self.unit = inner, unit

    def forward(self, x1, x2, **params):
        return self.inner.forward(x1[..., 1:] / self.unit, x2[..., 1:] / self.unit, **params)


class OwnAmplitude(kernels.Kernel):
    def __init__(self, amplitude):
        super().__init__()
        self.inner, self.raw, self.amplitude = kernels.MaternKernel(1.5), torch.nn.Parameter(torch.ones(())), amplitude

    def forward(self, x1, x2, **params):
        return self.amplitude(self.raw) * self.inner.forward(x1[..., 1:], x2[..., 1:], **params)


@pytest.mark.parametrize(
    "kernel",
    [
        lambda: Wrapper(kernels.ScaleKernel(kernels.MaternKernel(1.5)), 1.0),
        lambda: kernels.ScaleKernel(Wrapper(kernels.MaternKernel(1.5), 1e9)),
        lambda: Wrapper(ga.AffineKernel(kernels.ScaleKernel(kernels.MaternKernel(1.5)), ga.Pointwise(2.0)), 1.0),
        lambda: OwnAmplitude(torch.square),
        lambda: OwnAmplitude(torch.exp),
    ],
)
def test_starts_reach_inside_a_users_kernel(kernel):
    points, targets = wave()
    metres = torch.stack([torch.rand(60), 1e5 * points], -1)
    assert_close(best(metres, 1e6 * targets, kernel=kernel()), best(points, 1e6 * targets), 1e-5)


def latents():
    """Their lengthscales are given, since only the outputs' units change."""
    pairs = (kernels.RBFKernel(), 1.5), (kernels.MaternKernel(), 0.7)
    return [kernel.initialize(lengthscale=length).requires_grad_(False) for kernel, length in pairs]


def mixture(triangular=False):
    mixing = ga.Mixing(torch.nn.Parameter(torch.eye(2)))
    if triangular:
        lower = type("Lower", (torch.nn.Module,), {"forward": lambda self, weight: weight.tril()})
        torch.nn.utils.parametrize.register_parametrization(mixing, "weight", lower())
    return ga.AffineKernel(latents(), mixing)


@pytest.mark.parametrize(
    ("kernel", "named"),
    [
        (mixture, True),
        (lambda: mixture(triangular=True), False),
        (lambda: kernels.MultitaskKernel(kernels.RBFKernel(), 2), True),
        (lambda: kernels.LCMKernel(latents(), 2), False),
    ],
)
def test_each_output_may_have_its_own_unit(kernel, named):
    points, first = wave(30)
    targets = torch.stack([first, 0.5 * (3 * points).cos() - first + 0.1 * torch.randn(30)], -1)
    observed = [ga.AffineMap(points, output=output) for output in range(2)] if named else points
    plain, scaled = (
        best(observed, list(values.mT) if named else values, kernel=kernel())
        for values in (targets, (targets + 50) * torch.tensor([1e6, 1e-6]))
    )
    assert abs(plain - scaled) < 0.05


def test_an_index_kernel_in_a_stock_model():
    class Hadamard(StockGP):
        def forward(self, inputs):
            covariance = self.covar_module(inputs[:, :1]).mul(self.tasks(inputs[:, 1:]))
            return gpytorch.distributions.MultivariateNormal(self.mean_module(inputs), covariance)

    (points, targets), tasks, found = wave(), torch.arange(60.0) % 2, []
    for length, unit in ((1, 1), (1e5, 1e5)):
        inputs, values = torch.stack([length * points, tasks], -1), unit * targets * (1 - 3 * tasks)
        model = Hadamard(inputs, values, gpytorch.means.ZeroMean(), kernels.MaternKernel())
        model.tasks = kernels.IndexKernel(2)
        found.append(ga.fit(model).log_likelihood + 60 * np.log(unit))
    assert abs(found[0] - found[1]) < 0.05


def test_a_spectral_mixture_finds_its_frequencies_in_any_units():
    points = torch.arange(80.0)
    targets = (2 * torch.pi * points / 5).sin() + (2 * torch.pi * points / 17).cos() + 0.1 * torch.randn(80)
    kernel = kernels.SpectralMixtureKernel(2)
    best(1e4 * points, 1e5 * targets, kernel=kernel)
    assert_close(1 / kernel.mixture_means.flatten().sort().values, [17e4, 5e4], 0.01)


def test_a_start_that_is_too_smooth_for_exact_rows_is_passed_over():
    days = torch.arange(360.0)
    observed = ga.maps.average(days, days // 6)
    targets = observed.apply((2 * torch.pi * days / 90).sin() * (1 + days / 360) + torch.randn(360))
    kernel = kernels.ScaleKernel(kernels.MaternKernel() * kernels.PeriodicKernel())
    model = ga.ExactAffineGP(observed, targets, kernel=kernel, noise=0)
    assert ga.fit(model).converged
    assert_close(model(observed).mean, targets, 1e-5)


@pytest.mark.parametrize("mean", [lambda: None, lambda: gpytorch.means.ConstantMean().float()])
def test_a_large_offset(mean):
    points, targets = wave()
    assert abs(best(points, targets + 1e12, mean=mean()) - best(points, targets)) < 0.05
    ga.fit(model := ga.ExactAffineGP(points, targets + 1e12, mean=mean()))
    assert (model([-100.0]).mean - 1e12).abs() < 1


@pytest.mark.parametrize("noise", [None, 0])
def test_tiny_float32_targets(noise):
    points, targets = wave(20)
    models = [ga.ExactAffineGP(points, values, noise=noise) for values in (targets, (1e-24 * targets).float())]
    plain, tiny = (ga.fit(model) and model(points + 0.1) for model in models)
    assert_close(tiny.mean.double() * 1e24, plain.mean, 1e-3)
    assert_close(tiny.stddev.double() * 1e24, plain.stddev, 1e-3)


@pytest.mark.parametrize("kind", [ga.VariationalAffineGP, ga.PoissonAffineGP])
def test_variational_fits_share_the_starts(kind):
    points = torch.cat([torch.arange(79.0), torch.tensor([1e6])])
    field = (2 * torch.pi * points / 12).sin()
    targets = torch.poisson((field + 5).exp()) if kind is ga.PoissonAffineGP else field + 5 + 0.1 * torch.randn(80)
    ga.fit(model := kind(points, targets, inducing=points, learn_inducing_locations=False))
    assert (model(points[:70] + 0.5).mean - 5 - (2 * torch.pi * (points[:70] + 0.5) / 12).sin()).std() < 0.1


def test_a_batch_gives_the_sum_of_its_elements():
    points, targets = wave()
    targets = torch.stack([targets, 1e4 * ((7 * points).sin() + 0.1 * torch.randn(60)) + 1e7])
    shape = {"batch_shape": torch.Size([2])}
    kernel = kernels.ScaleKernel(kernels.MaternKernel(1.5, **shape), **shape)
    model = StockGP(points, targets, gpytorch.means.ConstantMean(**shape), kernel)
    model.likelihood = gpytorch.likelihoods.GaussianLikelihood(**shape)
    assert_close(ga.fit(model).log_likelihood, sum(best(points, each) for each in targets), 1e-5)


def test_a_batch_that_shares_its_parameters_counts_their_prior_once():
    points, prior = wave()[0], gpytorch.priors.LogNormalPrior(0.0, 1.0)
    targets, kernel = points.sin() + 0.1 * torch.randn(5, 60), matern(lengthscale_prior=prior)
    result = ga.fit(model := StockGP(points, targets, gpytorch.means.ZeroMean(), kernel))
    marginal = gram(kernel, points[:, None]) + model.likelihood.noise * torch.eye(60)
    expected = log_density(marginal.expand(5, -1, -1), targets).sum() + prior.log_prob(kernel.base_kernel.lengthscale)
    assert_close(result.log_likelihood, expected.squeeze(), 1e-6)
