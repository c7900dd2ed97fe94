"""What ``fit`` makes of users' modules: their gradients, their closures, and their dtypes."""

import copy

import gpytorch
import pytest
import torch
from gpytorch import kernels
from torch import nn

import gpytorch_affine as ga

from .oracle import StockGP, assert_close, assert_posterior, log_likelihood, regression
from .test_fit_starts import best, wave

KINDS = pytest.mark.parametrize("kind", [ga.ExactAffineGP, ga.VariationalAffineGP])


@KINDS
@pytest.mark.parametrize("built_inside", [False, True])
def test_inference_mode_changes_nothing(kind, built_inside):
    points, targets = wave(20)
    expected = ga.fit(kind(points, targets, kernel=kernels.ScaleKernel(kernels.RQKernel())))
    with torch.inference_mode(built_inside):
        model = kind(ga.AffineMap(points), targets, kernel=kernels.ScaleKernel(kernels.RQKernel()))
    with torch.inference_mode():
        assert_close(ga.fit(model).log_likelihood, expected.log_likelihood, 1e-6)
        assert_close(model(points).mean, targets, 0.3)


class Exponential(kernels.Kernel):
    has_lengthscale = True

    def __init__(self, read):
        super().__init__()
        self.read = read

    def forward(self, x1, x2, diag=False, **params):
        differences = x1 - x2 if diag else x1.unsqueeze(-2) - x2.unsqueeze(-3)
        return (-(differences / self.read(self.lengthscale)).square().sum(-1).sqrt()).exp()


@pytest.mark.parametrize("read", [torch.clone, torch.Tensor.item], ids=["NaN", "missing"])
def test_a_kernel_without_a_gradient_reaches_its_optimum(read):
    points, targets = wave(40)
    expected = best(points, targets, kernel=kernels.ScaleKernel(kernels.MaternKernel(0.5)))
    assert abs(best(points, targets, kernel=kernels.ScaleKernel(Exponential(read))) - expected) < 0.01


def test_many_parameters_without_a_gradient_are_an_error_and_unused_ones_are_not():
    points, targets = wave(20)
    kernel = Exponential(torch.clone)
    kernel.extra = nn.Parameter(torch.ones(50))
    best(points, targets, kernel=kernel)
    kernel.read = lambda lengthscale: lengthscale * kernel.extra.mean()
    with pytest.raises(ValueError, match="gradient is NaN or missing for 51 values"):
        best(points, targets, kernel=kernel)


@KINDS
@pytest.mark.parametrize("case", ["closure", "map", "mixing", "held too", "noise"])
def test_a_parameter_that_cannot_be_learned_is_named(kind, case):
    (points, targets), net, raw = wave(12), nn.Linear(1, 1, bias=False), nn.Parameter(torch.ones(12))
    observed, options, name = points, {}, "shape \\(12,\\)"
    if case == "closure":
        options["kernel"], name = ga.AffineKernel(kernels.RBFKernel(), ga.Pointwise(lambda x: net(x))), "`net.weight`"
    elif case == "map":
        observed, targets = ga.maps.average(points, torch.arange(12) // 2, raw.softmax(0)), targets[::2]
    elif case == "noise":
        options["noise"] = raw.exp()
    else:
        options["kernel"] = ga.AffineKernel(kernels.RBFKernel(), ga.Mixing(raw[:2, None].exp()))
        targets, name = torch.stack([targets, -targets], -1), "behind `model.covar_module.transform.weight`"
    model = kind(observed, targets, **options)
    if case == "held too":
        model.raw = raw
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(ValueError, match=f"{name}.*AffineMap.computed"):
        ga.fit(model)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert model.training
    raw.requires_grad_(False), net.requires_grad_(False)
    assert ga.fit(model, uncertainty=False).converged


def test_data_that_require_gradients_are_not_parameters():
    points, targets = wave(20)
    assert_close(
        best(points.clone().requires_grad_(), targets.clone().requires_grad_().exp().log()), best(points, targets), 1e-6
    )


def test_the_width_of_a_blur_is_learned():
    grid, taps, width = ga.Grid(torch.arange(90.0)), torch.arange(-10.0, 11), nn.Parameter(torch.tensor(1.0))

    def blur(width):
        return ga.maps.convolve(grid, (-((taps / width) ** 2) / 2).softmax(0))

    field, blurred = torch.randn(90), ga.AffineMap.computed(blur, width=width)
    targets = [blur(torch.tensor(2.5)).apply(field) + 0.01 * torch.randn(70), field[::2]]
    learned, at_truth = (best([each, grid.points[::2]], targets, noise=1e-4) for each in (blurred, blur(2.5)))
    assert 0 < learned - at_truth < 5
    assert_close(width.abs(), 2.5, 0.05)


def float32_parts():
    parts = gpytorch.means.ConstantMean(), kernels.ScaleKernel(kernels.MaternKernel())
    return nn.ModuleList([*parts, gpytorch.likelihoods.GaussianLikelihood()]).float()


@KINDS
def test_shared_float32_modules_keep_their_dtype_and_gradients(kind):
    (points, targets), parts = wave(30), float32_parts()
    stock = StockGP(points.float(), targets.float(), *parts[:2])
    log_likelihood(stock).backward()
    parts[0].requires_grad_(False)
    grads, state = [parameter.grad for parameter in stock.parameters()], torch.get_rng_state()
    wide = copy.deepcopy(parts).double()
    models = [kind(points, targets, mean=each[0], kernel=each[1], likelihood=each[2]) for each in (parts, wide)]
    for model in models:
        ga.fit(model)
    assert {each.dtype for each in parts.state_dict().values()} == {torch.float32}
    assert all(parameter.grad is grad for parameter, grad in zip(stock.parameters(), grads, strict=True))
    assert {grad.dtype for grad in grads} == {torch.float32}
    assert not parts[0].raw_constant.requires_grad
    assert torch.equal(torch.get_rng_state(), state)
    assert_close(parts[1].base_kernel.lengthscale, wide[1].base_kernel.lengthscale, 1e-5)
    assert stock.eval()(points[:3].float()).mean.dtype == torch.float32
    models[0].load_state_dict(models[1].state_dict())
    expected = models[1](points + 0.1)
    assert_posterior(models[0](points + 0.1), expected.mean, expected.covariance_matrix, 1e-5)


def test_arithmetic_on_float32_modules_is_float64():
    (points, targets), parts = wave(30), float32_parts()
    mean, kernel, likelihood = copy.deepcopy(parts).double()
    model = ga.ExactAffineGP(points, targets, mean=parts[0], kernel=parts[1], likelihood=parts[2])
    data = points[:, None], torch.eye(30), targets, likelihood.noise, points[:, None] + 0.1
    density, *posterior = regression(kernel, mean.constant, *data)
    assert_posterior(model.eval()(points + 0.1), *posterior, 1e-10)
    model = ga.ExactAffineGP(points, targets, mean=parts[0], kernel=parts[1], noise=likelihood.noise.item())
    assert_close(log_likelihood(model), density, 1e-10)
