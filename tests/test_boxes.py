"""Without ``nodes``, means over boxes have the posterior of the true integrals."""

import itertools
import math

import gpytorch
import numpy as np
import pytest
import torch
from gpytorch import kernels

import gpytorch_affine as ga

from .oracle import StockGP, assert_close, conditional, constant, gram, log_density, log_likelihood, matern

TOLERANCE = 0.05


def midpoints(lower, upper, count):
    """Points, and the matrix of their means: `count` cells along each axis of each box."""
    shares = torch.cartesian_prod(*[(torch.arange(count) + 0.5) / count] * lower.shape[1]).view(-1, lower.shape[1])
    points = lower[:, None] + shares * (upper - lower)[:, None]
    return points.flatten(0, 1), torch.eye(len(lower)).repeat_interleave(len(shares), 1) / len(shares)


def exponential_means(lower, upper, length):
    """The covariance of the means of exp(−|x − y| / length) over intervals, from its second antiderivative."""

    def twice_integrated(first, second):
        lags = (first[:, None] - second).abs()
        return length * lags + length**2 * torch.exp(-lags / length)

    corners = zip(itertools.product((lower, upper), repeat=2), (-1, 1, 1, -1), strict=True)
    return sum(sign * twice_integrated(*pair) for pair, sign in corners) / torch.outer(*[upper - lower] * 2)


def gaussian_means(lower, upper, length):
    """The same for an RBF kernel and boxes, one axis at a time."""

    def twice_integrated(first, second):
        lags = (first[:, None] - second) / (length * 2**0.5)
        return length**2 * (math.pi**0.5 * lags * lags.erf() + torch.exp(-(lags**2)))

    corners = zip(itertools.product((lower, upper), repeat=2), (-1, 1, 1, -1), strict=True)
    widths = upper - lower
    return (sum(sign * twice_integrated(*pair) for pair, sign in corners) / (widths[:, None] * widths)).prod(-1)


def given_first(joint, targets, noise, mean=None):
    count, mean = len(targets), torch.zeros(len(joint)) if mean is None else mean
    marginal = joint[:count, :count] + noise * torch.eye(count)
    return conditional(mean[count:], joint[count:, count:], joint[count:, :count], marginal, targets - mean[:count])


def draw(covariance, noise):
    return torch.linalg.cholesky(covariance + noise * torch.eye(len(covariance))) @ torch.randn(len(covariance))


def assert_true_posterior(posterior, mean, covariance):
    deviations = covariance.diagonal().sqrt()
    assert ((posterior.mean - mean).abs() / deviations).max() < TOLERANCE
    assert (posterior.stddev / deviations - 1).abs().max() < TOLERANCE


def model_of(kind, observed, targets, kernel, noise, mean=None):
    """A function from queries to posteriors."""
    mean = constant(0) if mean is None else mean
    if kind == "ready":
        return ga.ExactAffineGP(observed, targets, kernel=kernel, mean=mean, noise=noise).eval()
    if kind == "fantasy":
        first = ga.ExactAffineGP(observed[:3], targets[:3], kernel=kernel, mean=mean, noise=noise)
        return first.get_fantasy_model(observed[3:], targets[3:])
    block = ga.Block(observed)
    model = StockGP(block.inputs(observed), targets, ga.AffineMean(mean, block), ga.AffineKernel(kernel, block), noise)
    return lambda query: model.eval()(block.inputs(query))


@pytest.mark.parametrize(
    ("kind", "length"), [("ready", 0.2), ("ready", 30.0), ("fantasy", 1.0), ("own", 1.0), ("own", 30.0)]
)
def test_a_rough_kernel_on_overlapping_intervals(kind, length):
    lower = torch.cat([10 * torch.rand(12), torch.tensor([0.0, 2.5, 9.0])])
    upper = lower + torch.cat([0.2 + 2 * torch.rand(12), torch.tensor([12.0, 0.01, 5.0])])
    joint = exponential_means(lower, upper, length)
    targets = draw(joint[:12, :12], 2e-4)
    model = model_of(kind, ga.maps.boxes(lower[:12], upper[:12]), targets, matern(0.5, length, 1.0), 2e-4)
    assert_true_posterior(model(ga.maps.boxes(lower[12:], upper[12:])), *given_first(joint, targets, 2e-4))


@pytest.mark.parametrize(("dimension", "length"), [(2, 0.08), (3, 0.3), (6, 0.7), (10, 1.0)])
def test_boxes_in_any_number_of_dimensions(dimension, length):
    lower = torch.cat([torch.rand(10, dimension), torch.zeros(1, dimension), torch.rand(2, dimension)])
    upper = lower + 0.1 + 0.3 * torch.rand(13, dimension)
    upper[10] = 1
    joint, kernel = (
        gaussian_means(lower, upper, length),
        kernels.RBFKernel().initialize(lengthscale=torch.tensor(length)),
    )
    targets = draw(joint[:10, :10], 1e-3)
    model = ga.ExactAffineGP(
        ga.maps.boxes(lower[:10], upper[:10]), targets, kernel=kernel, mean=constant(0), noise=1e-3
    )
    assert abs(log_likelihood(model) - log_density(joint[:10, :10] + 1e-3 * torch.eye(10), targets)) < 0.05
    assert_true_posterior(model.eval()(ga.maps.boxes(lower[10:], upper[10:])), *given_first(joint, targets, 1e-3))


class Warped(kernels.Kernel):
    def forward(self, x1, x2, diag=False, **params):
        return 1 / (1 + self.covar_dist(x1**2, x2**2, diag=diag, square_dist=True))


KERNELS = {
    "periodic": lambda: matern(2.5, 5.0) * kernels.PeriodicKernel(),
    "sum": lambda: matern(1.5, 0.3) + kernels.LinearKernel(),
    "not stationary": Warped,
    "scaled": lambda: ga.AffineKernel(matern(1.5, 2.0), ga.Pointwise(lambda x: (4 * x[..., 0]).sin() + 0.5)),
}


class Wavy(gpytorch.means.Mean):
    def forward(self, x):
        return (9 * x[..., 0]).cos()


@pytest.mark.parametrize("kind", ["ready", "own"])
@pytest.mark.parametrize("name", KERNELS)
def test_any_kernel_and_mean_with_boxes_and_points_on_both_sides(kind, name):
    kernel, edges, points = (
        KERNELS[name](),
        torch.tensor([[0.0], [1.3], [2.0], [4.1], [0.4], [6.0]]),
        5 * torch.rand(9, 1),
    )
    (seen, means), (asked, mean) = midpoints(edges[:3], edges[1:4], 300), midpoints(edges[4:5], edges[5:], 1000)
    matrix, nodes = torch.block_diag(means, torch.eye(9), mean), torch.cat([seen, points, asked])
    joint = (matrix @ gram(kernel, nodes) @ matrix.mT).detach()
    targets = draw(joint[:7, :7], 1e-3)
    model = model_of(kind, ga.stack([ga.maps.boxes(edges[:3], edges[1:4]), points[:4]]), targets, kernel, 1e-3, Wavy())
    posterior = model(ga.stack([points[4:], ga.maps.boxes(edges[4:5], edges[5:])]))
    assert_true_posterior(posterior, *given_first(joint, targets, 1e-3, matrix @ Wavy()(nodes)))


@pytest.mark.parametrize("kind", ["ready", "own", "variational"])
def test_a_wide_box_is_refined_until_its_sharp_posterior_holds(kind):
    days, kernel = torch.arange(120.0)[:, None], matern(1.5, 10.0, 1.0)
    nodes, mean = midpoints(days[:1], days[-1:], 1500)
    matrix, targets = torch.block_diag(torch.eye(120), mean), (days[:, 0] / 3).sin()
    if kind == "variational":
        options = {"kernel": kernel.requires_grad_(False), "mean": constant(0).requires_grad_(False), "noise": 1e-3}
        ga.fit(model := ga.VariationalAffineGP(days, targets, **options, inducing=days, learn_inducing_locations=False))
    else:
        model = model_of(kind, ga.AffineMap(days), targets, kernel, 1e-3)
    joint = matrix @ gram(kernel, torch.cat([days, nodes])) @ matrix.mT
    assert_true_posterior(model(ga.maps.boxes([0], [119])), *given_first(joint, targets, 1e-3))


@pytest.mark.parametrize(
    "kernel", [matern(0.5, 20.0), matern(1.5, 60.0) * kernels.PeriodicKernel().initialize(period_length=365.0)]
)
@pytest.mark.parametrize("dimension", [1, 2])
def test_a_year_is_the_weighted_mean_of_its_exact_months(kernel, dimension):
    lengths = torch.tensor([31.0, 28, 31, 30, 31, 30, 31, 31, 30, 31, 30, 31])
    edges, means = torch.nn.functional.pad(lengths.cumsum(0), (1, 0)), torch.randn(12)

    def spans(lower, upper):
        corners = (torch.column_stack([each, torch.full_like(each, at)]) for each, at in ((lower, 0), (upper, 5)))
        return ga.maps.boxes(*(corner[:, :dimension] for corner in corners))

    model = ga.ExactAffineGP(spans(edges[:-1], edges[1:]), means, kernel=kernel, noise=0).eval()
    year = model(spans(edges[:1], edges[-1:]))
    assert_close(year.mean, (means @ lengths / 365)[None], 1e-7)
    assert year.stddev < 1e-6


def test_gradients_reach_the_bounds_and_the_kernel():
    kernel, lower = kernels.RBFKernel(), torch.rand(4, 3, 2).requires_grad_()
    corners, targets = torch.rand(5, 2), torch.randn(5)
    model = ga.ExactAffineGP(ga.maps.boxes(corners, corners + 0.5), targets, kernel=kernel, mean=constant(0), noise=0.1)
    with gpytorch.settings.detach_test_caches(False):
        actual = model.eval()(ga.maps.boxes(lower, lower + 1)).mean
    joints = (
        gaussian_means(torch.cat([corners, low]), torch.cat([corners + 0.5, low + 1]), kernel.lengthscale[0, 0])
        for low in lower
    )
    expected = torch.stack([given_first(joint, targets, 0.1)[0] for joint in joints])
    grads = (torch.autograd.grad(each.sum(), [lower, kernel.raw_lengthscale]) for each in (actual, expected))
    for ours, theirs in zip(*grads, strict=True):
        assert_close(ours, theirs, 1e-2)


def test_a_trend_and_active_dimensions_are_integrated_too():
    lower, kernel = 4 * torch.rand(12, 2), matern(0.5, 0.5, 1.0, active_dims=[1])
    upper, targets = lower + 1 + torch.rand(12, 2), torch.randn(12)
    basis = ((7 * lower[:, 0]).cos() - (7 * upper[:, 0]).cos()) / (7 * (upper - lower)[:, 0])
    model = ga.ExactAffineGP(
        ga.maps.boxes(lower, upper), targets, kernel=kernel, noise=1e-3, trend=lambda x: (7 * x[:, 0]).sin()
    )
    solved = torch.linalg.solve(exponential_means(lower[:, 1], upper[:, 1], 0.5) + 1e-3 * torch.eye(12), basis)
    precision = (solved @ basis).view(1, 1)
    assert_true_posterior(model.trend_coefficients(), solved @ targets / precision[0], 1 / precision)


def test_a_rate_over_a_wide_box():
    points = torch.linspace(0, 40, 81)
    model = ga.PoissonAffineGP(ga.AffineMap(points), (5 + points.sin()).exp().round(), inducing=points)
    ga.fit(model)
    rate, expected = model.rate(ga.maps.boxes([0], [40])), model.rate(ga.maps.boxes([0], [40], nodes=1000))
    assert abs(rate.mean - expected.mean) < TOLERANCE * expected.stddev


@pytest.mark.parametrize("kernel", [lambda: None, lambda: kernels.ScaleKernel(kernels.MaternKernel(0.5))])
def test_fit_maximises_the_likelihood_of_the_integrals_in_any_units(kernel):
    edges = 1e5 * torch.arange(13.0)
    targets = draw(exponential_means(edges[:-1], edges[1:], 2e5), 1e-6)
    models = [ga.ExactAffineGP(ga.maps.boxes(edges[:-1], edges[1:], n), targets, kernel=kernel()) for n in (None, 48)]
    results = [ga.fit(models[0]), ga.fit(models[1], uncertainty=False)]
    assert results[0].converged
    assert abs(results[0].log_likelihood - results[1].log_likelihood) < 0.1


def test_an_integral_out_of_reach_is_an_error(monkeypatch):
    monkeypatch.setattr("gpytorch_affine._priors.integrals._MOST_NODES_IN_A_BOX", 300)
    monkeypatch.setattr("gpytorch_affine._inference.refinement._MOST_WORK", 0)
    monkeypatch.setattr("gpytorch_affine._inference.refinement._MOST_GROWTH", 1)
    model = ga.ExactAffineGP(np.arange(50), np.zeros(50), kernel=matern(0.5, 5.0), noise=1e-6).eval()
    for upper, message in ((1e6, "needs over 300 nodes"), (49, "too sharp")):
        with pytest.raises(ValueError, match=f"{message}.*nodes="):
            model(ga.maps.boxes([0], [upper]))
