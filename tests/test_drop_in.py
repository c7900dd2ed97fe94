"""Transforms in a user's own ExactGP."""

import copy
import pickle
import sys

import gpytorch
import pytest
import torch
from gpytorch import kernels
from linear_operator import to_dense

import gpytorch_affine as ga

from .oracle import (
    StockGP,
    assert_close,
    assert_posterior,
    assert_same_gradients,
    conditional,
    constant,
    gram,
    indicator,
    log_density,
    log_likelihood,
    matern,
    peak_megabytes,
    regression,
)
from .test_operator import INDICES


def transformed_gp(inputs, targets, transform, kernel, level=0.0, noise=0.05):
    return StockGP(
        inputs, targets, ga.AffineMean(constant(level), transform), ga.AffineKernel(kernel, transform), noise
    )


def check_against(model, mean, covariance, query, tolerance=1e-8):
    """`mean` and `covariance` are the dense prior of the training inputs followed by the query."""
    n = len(model.train_targets)
    marginal, residuals = covariance[:n, :n] + model.likelihood.noise * torch.eye(n), model.train_targets - mean[:n]
    assert_same_gradients(log_likelihood(model), log_density(marginal, residuals), model.parameters(), tolerance)
    expected = conditional(mean[n:], covariance[n:, n:], covariance[n:, :n], marginal, residuals)
    posterior = model.eval()(query)
    assert_close(posterior.mean, expected[0], tolerance)
    assert_close(posterior.covariance_matrix, expected[1], tolerance)
    assert_close(posterior.lazy_covariance_matrix.diagonal(), expected[1].diagonal(), tolerance)


SCALES = {
    "ramp": lambda: lambda x: (x[..., 0] - 1 / 3).clamp_min(0),
    "sign": lambda: lambda x: x[..., 0] - 0.5,
    "module": lambda: torch.nn.Sequential(torch.nn.Linear(1, 3), torch.nn.Tanh(), torch.nn.Linear(3, 1)),
}


@pytest.mark.parametrize("name", SCALES)
def test_amplitude_that_depends_on_the_input(name, small_tiles):
    points, scale, shift, kernel = torch.rand(53, 1), SCALES[name](), torch.nn.Parameter(torch.tensor(0.3)), matern()
    model = transformed_gp(points[:40], torch.randn(40), ga.Pointwise(scale, shift), kernel, 2.0)
    s, level = scale(points).flatten(), model.mean_module.base_mean.constant
    check_against(model, s * level + shift, s[:, None] * gram(kernel, points) * s, points[40:])


def test_learned_transforms_are_saved():
    points, targets = torch.rand(20, 1), torch.randn(20)
    first, second = (
        transformed_gp(points, targets, ga.Pointwise(SCALES["module"](), torch.randn(())), matern()) for _ in range(2)
    )
    before = log_likelihood(first)
    with pytest.warns(ga.ConvergenceWarning):
        ga.fit(first, max_steps=10)
    assert log_likelihood(first) > before + 1
    second.load_state_dict(first.state_dict())
    assert_close(second.eval()(points / 2).mean, first.eval()(points / 2).mean)


class Switch(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.place = torch.nn.Parameter(torch.tensor(0.4))

    def forward(self, x):
        return torch.sigmoid(20 * (x[..., 0] - self.place))


@pytest.mark.parametrize("count", [40, 900])
def test_change_point(count):
    points, switch, first, second = torch.rand(count + 13, 1), Switch(), matern(0.5), matern(2.5)
    kernel = ga.AffineKernel(first, ga.Pointwise(switch)) + ga.AffineKernel(
        second, ga.Pointwise(lambda x: 1 - switch(x))
    )
    s = switch(points)[:, None]
    covariance = s * gram(first, points) * s.T + (1 - s) * gram(second, points) * (1 - s.T)
    model = StockGP(points[:count], torch.randn(count), gpytorch.means.ZeroMean(), kernel, 1e-3)
    check_against(model, torch.zeros(count + 13), covariance, points[count:])


WRAPPINGS = {
    "alone": lambda k, other: k,
    "scaled": lambda k, other: kernels.ScaleKernel(k),
    "stock + ours": lambda k, other: other + k,
    "linear + ours": lambda k, other: kernels.LinearKernel() + k,
    "scaled sum": lambda k, other: kernels.ScaleKernel(kernels.AdditiveKernel(kernels.ScaleKernel(k), other)),
    "stock * ours": lambda k, other: other * k,
    "ours * linear": lambda k, other: k * kernels.LinearKernel(),
}


@pytest.mark.parametrize("wrapping", WRAPPINGS)
@pytest.mark.parametrize("lazy", [True, False])
def test_stock_kernels_around_ours_stay_exact_above_800_rows(wrapping, lazy):
    assert "botorch" not in sys.modules
    points, base, other = torch.rand(860, 2), matern(), matern(2.5)
    scale = kernels.ConstantKernel()
    scale.constant = torch.tensor(4.0)
    ours = WRAPPINGS[wrapping](ga.AffineKernel(base, ga.Pointwise(-2.0)), other)
    stock = WRAPPINGS[wrapping](base * scale, other)
    model = StockGP(points[:850], torch.randn(850), gpytorch.means.ZeroMean(), ours, 1e-3)
    covariance = gram(stock, points).detach()
    marginal = covariance[:850, :850] + 1e-3 * torch.eye(850)
    expected = conditional(0, covariance[850:, 850:], covariance[850:, :850], marginal, model.train_targets)
    with gpytorch.settings.lazily_evaluate_kernels(lazy):
        assert_close(log_likelihood(model), log_density(marginal, model.train_targets))
        assert_posterior(model.eval()(points[850:]), *expected, 1e-6)
        assert_close(ours(points).root_decomposition().to_dense(), covariance)
    assert type(stock).__module__.startswith("gpytorch.")
    assert_close(pickle.loads(pickle.dumps(ours))(points[:5]).to_dense(), covariance[:5, :5])


@pytest.mark.parametrize("rows", [800, 801])
@pytest.mark.parametrize("fast", [False, True])
def test_the_801st_row(rows, fast):
    assert "botorch" not in sys.modules
    points, groups, targets, query = (
        torch.rand(2 * rows, 2),
        torch.arange(rows).repeat(2),
        torch.randn(rows),
        torch.rand(30, 2),
    )
    observed, kernel = ga.maps.average(points, groups), matern()
    block = ga.Block(observed)
    own = transformed_gp(block.inputs(observed), targets, block, kernel, noise=1e-3)
    ready = ga.ExactAffineGP(observed, targets, kernel=kernel, mean=constant(0), noise=1e-3)
    expected, *posterior = regression(kernel, 0, points, indicator(groups, True), targets, 1e-3, query)
    with gpytorch.settings.fast_pred_var(fast):
        for model, inputs in ((own, block.inputs(query)), (ready, query)):
            assert_same_gradients(log_likelihood(model), expected, kernel.parameters())
            assert_posterior(model.eval()(inputs), *posterior, 1e-7)


def test_the_settings_that_botorch_imposes_change_nothing():
    points, kernel = torch.rand(860, 2), matern()
    model = transformed_gp(points[:850], torch.randn(850), ga.Pointwise(-2.0), kernel, noise=1e-3)
    mean = -2 * model.mean_module.base_mean.constant.expand(860)
    with gpytorch.settings.fast_computations(False, False, False), gpytorch.settings.max_cholesky_size(4096):
        check_against(model, mean, 4 * gram(kernel, points), points[850:])


def test_nested_transforms_with_learned_matrix_offset_and_points():
    points, matrix, offset = (torch.nn.Parameter(torch.randn(shape)) for shape in ((12, 2), (5, 12), 5))
    observed, new, query, kernel = ga.AffineMap(points, matrix, offset), torch.randn(2, 12), torch.rand(3, 2), matern()
    inner, block, outer = ga.Pointwise(lambda x: x[..., 1], 1.0), ga.Block(observed), ga.Pointwise(3.0, -1.0)
    mean, covariance = constant(2.0), kernel
    for transform in (inner, block, outer):
        mean, covariance = ga.AffineMean(mean, transform), ga.AffineKernel(covariance, transform)
    model = StockGP(block.inputs(observed), torch.randn(5), mean, covariance)
    assert {points, matrix, offset} <= set(model.parameters())

    everywhere, rows = torch.cat([points, query]), torch.block_diag(torch.cat([matrix, new]), torch.eye(3))
    scaled, level = 3 * rows * everywhere[:, 1], mean.base_mean.base_mean.base_mean.constant
    dense_mean = scaled.sum(-1) * level + 3 * (rows.sum(-1) + torch.cat([offset, torch.zeros(5)])) - 1
    inputs = torch.cat([block.inputs(ga.AffineMap(points, new)), block.inputs(query)])
    check_against(model, dense_mean, scaled @ gram(kernel, everywhere) @ scaled.T, inputs)


def test_batches_of_queries_and_gradients_to_them():
    points, matrix, targets, kernel = torch.rand(9, 2), torch.randn(4, 9), torch.randn(4), matern(2.5)
    block, query = ga.Block(ga.AffineMap(points, matrix)), torch.rand(3, 2, 2, requires_grad=True)
    posterior = transformed_gp(block.inputs(block.maps[0]), targets, block, kernel).eval()(block.inputs(query))
    means, covariances = zip(*(regression(kernel, 0, points, matrix, targets, 0.05, q)[1:] for q in query), strict=True)
    base = torch.randn(3, 2)
    draws = torch.stack(means) + (torch.linalg.cholesky(torch.stack(covariances)) @ base[..., None])[..., 0]
    assert_same_gradients(posterior.rsample(base_samples=base), draws, [query])
    assert_same_gradients(posterior.variance, torch.stack(covariances).diagonal(dim1=1, dim2=2), [query])


@pytest.mark.parametrize("stock", [kernels.RBFKernel, kernels.PeriodicKernel])
def test_batches_with_active_dims(stock):
    base = stock(batch_shape=torch.Size([2]), active_dims=[0, 2])
    base.lengthscale = torch.tensor([0.3, 0.9]).view(2, 1, 1)
    points, matrix, scales = torch.rand(7, 3), torch.randn(2, 7), torch.tensor([2.0, -3.0])
    block = ga.Block(ga.AffineMap(points, matrix))
    kernel, inputs = ga.AffineKernel(ga.AffineKernel(base, ga.Pointwise(scales)), block), block.inputs(block.maps[0])
    expected = scales[:, None, None] ** 2 * matrix @ gram(base, points) @ matrix.T
    assert_close(kernel(inputs).to_dense(), expected)
    assert_close(kernel(inputs, diag=True), expected.diagonal(dim1=1, dim2=2))
    assert_close(kernel[1](inputs).to_dense(), expected[1])
    assert_same_gradients(kernel(inputs)[1].to_dense(), expected[1], base.parameters())
    assert_close(kernel.expand_batch(3, 2)[2, 0](inputs).to_dense(), expected[0])


@pytest.mark.parametrize("lazy", [True, False])
@pytest.mark.parametrize("rows", INDICES, ids=str)
def test_slicing(lazy, rows):
    points, matrix, base = torch.rand(9, 1), torch.randn(4, 6), matern()
    block, both = ga.Block(ga.AffineMap(points[:6], matrix)), torch.block_diag(matrix, torch.eye(3))
    inputs, expected = (
        torch.cat([block.inputs(block.maps[0]), block.inputs(points[6:])]),
        both @ gram(base, points) @ both.T,
    )
    with gpytorch.settings.lazily_evaluate_kernels(lazy):
        kernel = ga.AffineKernel(base, block)
        for columns in INDICES:
            assert_close(to_dense(kernel(inputs)[rows, columns]), expected[rows, columns])
        assert_close(kernel(inputs, inputs.flip(0), diag=True), expected.flip(1).diagonal())


def test_copies_casts_and_fantasies_after_a_prediction():
    points, matrix, targets, kernel, query = (
        torch.rand(9, 1),
        torch.randn(6, 9),
        torch.randn(6),
        matern(),
        torch.rand(4, 1),
    )
    block = ga.Block(ga.AffineMap(points, matrix))
    inputs, expected = block.inputs(block.maps[0]), regression(kernel, 0, points, matrix, targets, 0.05, query)[1:]
    model = transformed_gp(inputs[:4], targets[:4], block, kernel).eval()
    model(block.inputs(query))
    model = model.get_fantasy_model(inputs[4:], targets[4:])
    for each in (model, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert_posterior(each(block.inputs(query)), *expected)
    single = model.float()(block.inputs(query).float())
    assert single.mean.dtype == single.variance.dtype == torch.float32
    assert_posterior(single, *expected, 1e-4)


def test_float32_agrees_with_float64_on_the_same_numbers():
    points, targets, query = (330_000 + 100 * torch.rand(900, 2)).float(), torch.randn(900).float(), torch.rand(9, 2)
    kernel, query = matern(2.5, 30.0).float(), (330_000 + 100 * query).float()
    model = transformed_gp(points, targets, ga.Pointwise(3.0), kernel, noise=1e-3).float()
    assert log_likelihood(model).dtype == torch.float32
    posterior, precise = model.eval()(query), copy.deepcopy(model).double()(query.double())
    assert_posterior(posterior, precise.mean, precise.covariance_matrix, 1e-3)


def test_variances_at_many_points():
    program = """
        from tests.oracle import StockGP, constant, matern
        observed, query = ga.maps.total(torch.rand(30, 2), torch.arange(30) % 10), torch.rand(100_000, 2)
        block = ga.Block(observed)
        own = StockGP(block.inputs(observed), torch.randn(10), constant(0), ga.AffineKernel(matern(), block))
        ready = ga.ExactAffineGP(observed, own.train_targets, kernel=matern(), noise=0.05)
        assert torch.allclose(own.eval()(block.inputs(query)).variance, ready.eval()(query).variance)
    """
    assert peak_megabytes(program) < 350


BLOCK = ga.Block(ga.AffineMap(torch.rand(3, 2), torch.ones(1, 3)))


@pytest.mark.parametrize(
    ("transform", "inputs", "message"),
    [
        (BLOCK, torch.rand(4, 2), r"block.inputs\(map_or_points\)"),
        (BLOCK, torch.tensor([[0, 0, 0.5]]), "do not rescale"),
        (BLOCK, torch.tensor([[0.0, 0, 2]]), "from 0 to 1"),
        (ga.Pointwise(torch.ones(4)), torch.rand(4, 2), "pass a function"),
        (ga.Pointwise(lambda x: x), torch.rand(4, 2), "one value for each input"),
        (ga.Pointwise(lambda x: x[..., 0].log()), -torch.rand(4, 2), "scale function's result is NaN"),
        (ga.Pointwise(), torch.tensor([[torch.nan]]), "NaN"),
    ],
)
def test_bad_input_is_explained(transform, inputs, message):
    with pytest.raises(ValueError, match=message):
        ga.AffineKernel(matern(), transform)(inputs).to_dense()
