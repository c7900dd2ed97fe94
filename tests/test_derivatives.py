"""Exact derivatives, against GPyTorch's own and against differences of the kernels' formulas in high precision."""

import itertools

import mpmath
import numpy as np
import pandas as pd
import pytest
import torch
from gpytorch import kernels, means
from torch import nn

import gpytorch_affine as ga
from gpytorch_affine._kernels.matern import AnyOrderMatern
from gpytorch_affine.maps import derivative

from .oracle import StockGP, conditional, log_density

X = torch.tensor([[0.1, 0.4], [0.7, 0.4]], dtype=torch.float64)  # They share a coordinate, as a grid's points do.
LENGTHS = 0.8, 1.3


def prior(kernel, query, mean=None):
    model = ga.ExactAffineGP(torch.zeros(1, query.dimension), [0.0], kernel=kernel, mean=mean, noise=1.0)
    return model.forward(query)


def with_lengths(kernel, nu=None):
    kernel.lengthscale = torch.tensor(LENGTHS[: kernel.ard_num_dims or 1])
    if nu:
        kernel.nu = nu
    return kernel


def squares(x, y):
    return sum(((a - b) / length) ** 2 for a, b, length in zip(x, y, LENGTHS, strict=False))


def matern(nu, q):
    r = mpmath.sqrt(2 * nu * q)
    return {2.5: 1 + r + r**2 / 3, 4.5: 1 + r + 3 * r**2 / 7 + 2 * r**3 / 21 + r**4 / 105}[nu] * mpmath.exp(-r)


def periodic(x, y):
    return mpmath.exp(-2 * sum(mpmath.sin(mpmath.pi * (a - b) / LOG2) ** 2 for a, b in zip(x, y, strict=True)) / LOG2)


class Cauchy(kernels.Kernel):
    has_lengthscale = True

    def forward(self, x1, x2, **params):
        return 1 / (1 + self.covar_dist(x1 / self.lengthscale, x2 / self.lengthscale, square_dist=True, **params))


class SquaredRoot(Cauchy):
    def forward(self, x1, x2, **params):
        return 1 / (1 + torch.cdist(x1 / self.lengthscale, x2 / self.lengthscale) ** 2)


class Warped(kernels.Kernel):
    def __init__(self, base):
        super().__init__()
        self.base = base

    def forward(self, x1, x2, **params):
        return self.base(x1.sin(), x2.sin(), **params)


def bump(x):
    return 1 + x[..., 0] ** 2 * x[..., 1].sin()


def exact_bump(x):
    return 1 + x[0] ** 2 * mpmath.sin(x[1])


def ard(kind, nu=None):
    return with_lengths(kind(ard_num_dims=2), nu)


LOG2 = np.log(2)  # What GPyTorch's parameters start at.
KERNELS = {
    "rbf": (lambda: ard(kernels.RBFKernel), lambda x, y: mpmath.exp(-squares(x, y) / 2)),
    "matern": (lambda: ard(kernels.MaternKernel), lambda x, y: matern(2.5, squares(x, y))),
    "matern 9/2": (lambda: ard(AnyOrderMatern, 4.5), lambda x, y: matern(4.5, squares(x, y))),
    "rq": (lambda: ard(kernels.RQKernel), lambda x, y: (1 + squares(x, y) / (2 * LOG2)) ** -LOG2),
    "periodic": (kernels.PeriodicKernel, periodic),
    "own": (lambda: ard(Cauchy), lambda x, y: 1 / (1 + squares(x, y))),
    "own by cdist": (lambda: ard(SquaredRoot), lambda x, y: 1 / (1 + squares(x, y))),
    "own around a matern": (
        lambda: Warped(ard(kernels.MaternKernel)),
        lambda x, y: matern(2.5, squares(map(mpmath.sin, x), map(mpmath.sin, y))),
    ),
    "sum with linear": (
        lambda: with_lengths(kernels.RBFKernel(active_dims=[0])) + kernels.LinearKernel(),
        lambda x, y: mpmath.exp(-squares(x[:1], y) / 2) + LOG2 * mpmath.fdot(x, y),
    ),
    "product": (
        lambda: with_lengths(kernels.MaternKernel(active_dims=[1])) * kernels.ScaleKernel(ard(kernels.RBFKernel)),
        lambda x, y: matern(2.5, squares(x[1:], y[1:])) * LOG2 * mpmath.exp(-squares(x, y) / 2),
    ),
    "pointwise": (
        lambda: ga.AffineKernel(ard(kernels.MaternKernel), ga.Pointwise(bump)),
        lambda x, y: exact_bump(x) * exact_bump(y) * matern(2.5, squares(x, y)),
    ),
}
ORDERS = (0, 0), (1, 0), (0, 2), (1, 1)


def dense(formula, first, second):
    """The covariance of two lists of (order, point), by differences with steps far below float64's precision."""
    with mpmath.workdps(20):
        entries = [
            mpmath.diff(lambda *z: formula(z[:2], z[2:]), (*x, *y), (*a, *b))
            for (a, x), (b, y) in itertools.product(first, second)
        ]
    return torch.tensor(list(map(float, entries))).view(len(first), -1)


@pytest.mark.parametrize("name", KERNELS)
def test_covariances_of_derivatives_match_the_formula(name):
    make, formula = KERNELS[name]
    rows = list(itertools.product(ORDERS, X.tolist()))
    with torch.inference_mode():
        result = prior(make(), ga.stack([derivative(X, order) for order in ORDERS]))
        covariance, variance = result.covariance_matrix, result.variance
    expected = dense(formula, rows, rows)
    torch.testing.assert_close(covariance, expected, rtol=1e-9, atol=1e-9)
    torch.testing.assert_close(variance, expected.diagonal(), rtol=1e-9, atol=1e-9)


@pytest.mark.parametrize(
    ("ours", "theirs"), [(kernels.RBFKernel, kernels.RBFKernelGrad), (kernels.MaternKernel, kernels.Matern52KernelGrad)]
)
@pytest.mark.usefixtures("small_tiles")
def test_values_and_gradients_match_gpytorch(ours, theirs):
    points, weights, results = torch.rand(7, 3), torch.randn(28, 28), []
    jets = ga.stack([derivative(points, order) for order in ((0, 0, 0), *torch.eye(3))])
    for kind in (ours, theirs):
        kernel = kind(ard_num_dims=3).initialize(lengthscale=torch.tensor([0.5, 0.9, 1.4]))
        interleaved = jets[torch.arange(28).view(4, 7).mT.flatten()]
        matrix = prior(kernel, interleaved).covariance_matrix if kind is ours else kernel(points).to_dense()
        results.append((matrix, *torch.autograd.grad((matrix * weights).sum(), kernel.raw_lengthscale)))
    torch.testing.assert_close(*results, rtol=1e-9, atol=1e-9)


@pytest.mark.parametrize(
    "make",
    [
        lambda: kernels.RQKernel() * kernels.PeriodicKernel(active_dims=[0]),
        lambda: ga.AnisotropicKernel(kernels.MaternKernel()),
        lambda: ga.AffineKernel(kernels.RBFKernel(), ga.Pointwise(nn.Linear(2, 1))) * kernels.MaternKernel(),
    ],
)
def test_the_likelihood_and_its_gradients_are_the_limit_of_differences(make):
    kernel, speed, points = make(), nn.Parameter(torch.tensor(0.7)), nn.Parameter(torch.rand(5, 2))
    targets, step = torch.randn(5), torch.tensor([1e-4, 0.0])
    exact = speed * derivative(points, (1, 0)) + ga.AffineMap(points)
    model = ga.ExactAffineGP(exact, targets, kernel=kernel, mean=means.ZeroMean(), noise=0.1)
    found = model.likelihood(model(exact)).log_prob(targets)
    matrix = torch.cat([-speed / 2e-4 * torch.eye(5), speed / 2e-4 * torch.eye(5), torch.eye(5)], -1)
    gram = kernel(torch.cat([points - step, points + step, points])).to_dense()
    expected = log_density(matrix @ gram @ matrix.mT + 0.1 * torch.eye(5), targets)
    sources = [speed, points, *kernel.parameters()]
    results = [(each, *torch.autograd.grad(each, sources, materialize_grads=True)) for each in (found, expected)]
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-5)


def test_a_smooth_matern_has_one_formula_on_every_route():
    kernel, points, weights = ard(AnyOrderMatern, 4.5), torch.rand(4, 2), torch.randn(4, 4)
    rows = [((0, 0), point) for point in points.tolist()]
    matrices = prior(kernel, ga.AffineMap(points)).covariance_matrix, kernel(points).to_dense()
    torch.testing.assert_close(matrices, (dense(KERNELS["matern 9/2"][1], rows, rows),) * 2)
    torch.testing.assert_close(*(torch.autograd.grad((m * weights).sum(), kernel.raw_lengthscale) for m in matrices))


def test_a_posterior_with_a_mean_a_shift_and_a_robin_condition():
    transform, mean = ga.Pointwise(bump, shift=lambda x: x[..., 1] ** 3), means.LinearMean(2)
    kernel = ga.AffineKernel(ard(kernels.MaternKernel), transform)
    robin, targets, asked = 2 * ga.AffineMap(X) + [1.0, -3.0] * derivative(X, (1, 0)) + 1, torch.randn(2), [0.3, 0.9]
    model = ga.ExactAffineGP(robin, targets, kernel=kernel, mean=ga.AffineMean(mean, transform), noise=0).eval()
    rows = [*itertools.product([(0, 0), (1, 0)], X.tolist()), ((0, 2), asked)]

    def formula(*x):
        return exact_bump(x) * (mpmath.fdot(x, mean.weights[:, 0].tolist()) + mean.bias.item()) + x[1] ** 3

    matrix = torch.tensor([[2.0, 0, 1, 0, 0], [0, 2, 0, -3, 0], [0, 0, 0, 0, 1]])
    level = matrix @ torch.tensor([float(mpmath.diff(formula, x, order)) for order, x in rows])
    joint = matrix @ dense(KERNELS["pointwise"][1], rows, rows) @ matrix.mT
    expected = conditional(level[2:], joint[2:, 2:], joint[2:, :2], joint[:2, :2], targets - 1 - level[:2])
    result = model(derivative([asked], (0, 2)))
    torch.testing.assert_close((result.mean, result.covariance_matrix), expected)
    assert not result.mean.requires_grad and not result.variance.requires_grad


@pytest.mark.parametrize("trend", ["linear", lambda x: torch.cat([x**0, x, x.exp()], -1)])
def test_the_slope_of_a_posterior_is_the_posterior_of_the_slope(trend):
    """With a trend, boxes, many points on a grid and observed slopes."""
    grid, places = ga.Grid(torch.linspace(0, 3, 600)), torch.rand(3) * 3
    observed = [ga.maps.pool(grid, 100), ga.maps.boxes([0.2], [0.5], nodes=4), derivative([1.0, 2.5], 1)]
    model = ga.ExactAffineGP(
        ga.stack(observed), torch.randn(9), kernel=kernels.MaternKernel(), trend=trend, noise=0.01
    ).eval()
    exact, stencil = (
        model(derivative(places, 1)),
        model((ga.AffineMap(places + 1e-4) - ga.AffineMap(places - 1e-4)) / 2e-4),
    )
    torch.testing.assert_close(exact.mean, stencil.mean, rtol=1e-5, atol=1e-5)
    torch.testing.assert_close(exact.covariance_matrix, stencil.covariance_matrix, rtol=1e-5, atol=1e-5)
    draws = exact.sample(torch.Size([2000]))
    torch.testing.assert_close(draws.std(0), exact.stddev, rtol=0.1, atol=0)


def test_a_divergence_of_mixed_outputs():
    weight, shift = torch.tensor([[1.0, 0.5], [-0.3, 2.0]]), torch.tensor([4.0, 5.0])
    mixing, (first, second) = ga.Mixing(weight, shift), (KERNELS[name] for name in ("rbf", "matern"))
    divergence = derivative(X, (1, 0), output=0) + derivative(X, (0, 1), output=1)
    kernel, mean = ga.AffineKernel([first[0](), second[0]()], mixing), ga.AffineMean(means.ZeroMean(), mixing)
    result = ga.ExactAffineGP(divergence, [0.0, 0.0], kernel=kernel, mean=mean)(divergence)
    rows = list(itertools.product([(1, 0), (0, 1)], X.tolist()))
    matrices = [torch.kron(column.unsqueeze(0), torch.eye(2)) for column in weight.mT.contiguous()]
    expected = sum(m @ dense(k[1], rows, rows) @ m.mT for m, k in zip(matrices, (first, second), strict=True))
    torch.testing.assert_close((result.mean, result.covariance_matrix), (torch.zeros(2), expected))


@pytest.mark.parametrize("name", ["rbf", "matern"])
def test_an_outer_product_of_derivatives(name):
    make, formula = KERNELS[name]
    product = ga.maps.outer(derivative([0.1, 0.7], 1), ga.stack([[0.4], derivative([0.2], 1)]))
    rows = [((1, order), (first, second)) for first in (0.1, 0.7) for order, second in enumerate((0.4, 0.2))]
    rows += [((0, 2), point) for point in X.tolist()]
    found = prior(make(), ga.stack([product, derivative(X, (0, 2))])).covariance_matrix
    torch.testing.assert_close(found, dense(formula, rows, rows))


@pytest.mark.parametrize("repeats", [1, 2, 3])
def test_a_kernel_that_reads_only_the_first_of_equal_inputs(repeats):
    kernel = kernels.LinearKernel()
    slopes = prior(kernel, ga.stack([derivative(X[[0] * repeats], (1, 0)), derivative(X[:1], (0, 1))]))
    expected = kernel.variance * torch.block_diag(torch.ones(repeats, repeats), torch.ones(1, 1))
    torch.testing.assert_close(slopes.covariance_matrix, expected)


def test_a_batch_of_kernels():
    lengths, query = torch.tensor([0.5, 2.0]), ga.stack([X, derivative(X, (1, 0))])
    batch = kernels.RBFKernel(batch_shape=torch.Size([2])).initialize(lengthscale=lengths.view(2, 1, 1))
    each = [prior(kernels.RBFKernel().initialize(lengthscale=length), query).covariance_matrix for length in lengths]
    torch.testing.assert_close(prior(batch, query).covariance_matrix, torch.stack(each))


def test_an_own_model_reads_derivatives_through_a_block():
    observed, query, targets = ga.stack([X, derivative(X, (1, 0))]), derivative(X + 0.1, (0, 1)), torch.randn(4)
    block, mean, kernel = ga.Block(observed), means.LinearMean(2), ard(kernels.MaternKernel)
    own = StockGP(block.inputs(observed), targets, ga.AffineMean(mean, block), ga.AffineKernel(kernel, block))
    ready = ga.ExactAffineGP(observed, targets, kernel=kernel, mean=mean, likelihood=own.likelihood)
    found, expected = own.eval()(block.inputs(query)), ready.eval()(query)
    torch.testing.assert_close((found.mean, found.variance), (expected.mean, expected.variance))


def test_orders_by_name_and_on_a_grid():
    table, kernel = pd.DataFrame(X.numpy(), columns=["t", "x"]), ard(kernels.RBFKernel)
    grid = ga.Grid([0.1, 0.7], [0.4])
    queries = derivative(table, {"x": 2}), derivative(grid, np.array([0, 2])), derivative(X, (0, 2))
    *others, expected = (prior(kernel, query).covariance_matrix for query in queries)
    torch.testing.assert_close(others, [expected] * 2)
    assert queries[1].shape == (2, 1) and torch.equal(queries[2].points, X)


class Exponential(kernels.Kernel):
    def forward(self, x1, x2, **params):
        return torch.exp(-self.covar_dist(x1, x2, **params))


class Rooted(kernels.Kernel):
    def forward(self, x1, x2, **params):
        return torch.exp(-((self.covar_dist(x1, x2, **params) / 2) ** 2))


@pytest.mark.parametrize(
    ("kernel", "order", "message"),
    [
        (kernels.MaternKernel(0.5), (1,), r"too rough.*MaternKernel\(nu=1.5\)"),
        (kernels.MaternKernel(1.5) * kernels.RBFKernel(), (1, 1), r"too rough.*MaternKernel\(nu=2.5\)"),
        (kernels.MaternKernel(2.5), (3,), "too rough.*Use RBFKernel"),
        (Warped(kernels.MaternKernel(1.5)), (2,), "too rough"),
        (Exponential(), (1,), "too rough"),
        (Rooted(), (1, 0), "squared distances"),
        (kernels.GridInterpolationKernel(kernels.RBFKernel(), 8, 1), (1,), "all the points"),
        (ga.AffineKernel(kernels.RBFKernel(), ga.Pointwise(lambda x: x.detach()[..., 0])), (1,), "hides its inputs"),
    ],
)
def test_a_kernel_without_the_derivative_is_refused(kernel, order, message):
    with pytest.raises(ValueError, match=message):
        prior(kernel, derivative(X[:, : len(order)], order)).variance  # noqa: B018


def test_a_kernel_may_be_rough_along_other_coordinates():
    kernel = kernels.MaternKernel(0.5, active_dims=[0]) * kernels.RBFKernel(active_dims=[1])
    variance = prior(kernel + kernels.MaternKernel(0.5, active_dims=[0]), derivative(X, (0, 1))).variance
    torch.testing.assert_close(variance, torch.full((2,), LOG2**-2))


@pytest.mark.parametrize("order", [1, (1, 0, 0), (-1, 0), (0.5, 0), None, {"x": 1}])
def test_a_bad_order_is_refused(order):
    with pytest.raises(ValueError, match="order is"):
        derivative(X, order)


def test_what_needs_values_of_f_refuses_derivatives():
    slopes = derivative([0.0, 1.0], 1)
    for use in (slopes.apply, lambda values: slopes @ ga.AffineMap(values), lambda y: ga.PoissonAffineGP(slopes, y)):
        with pytest.raises(ValueError, match="exact derivatives"):
            use([1.0, 2.0])


def test_a_derivative_of_a_map_says_to_add_the_orders():
    with pytest.raises(TypeError, match="add the orders"):
        ga.maps.derivative(ga.maps.derivative([0.0, 1.0], 1), 1)
