"""Kernels, means and scales that hold a network which acts differently in training mode."""

import copy

import gpytorch
import pytest
import torch
from gpytorch import kernels, variational
from gpytorch.utils.grid import ScaleToBounds
from torch import nn

import gpytorch_affine as ga

from .oracle import (
    StockGP,
    assert_close,
    assert_posterior,
    conditional,
    constant,
    gram,
    indicator,
    log_density,
    log_likelihood,
    matern,
)


class Centred(nn.Module):
    """Keeps its state in a plain attribute, and drops values by a function."""

    def forward(self, features):
        if self.training:
            self.centre = features.detach().mean(-2)
        return nn.functional.dropout(features - self.centre, 0.2, self.training)


LAYERS = {
    "bounds": lambda: ScaleToBounds(-1.0, 1.0),
    "batch norm": lambda: nn.BatchNorm1d(2),
    "dropout": lambda: nn.Dropout(0.2),
    "spectral norm": lambda: nn.utils.spectral_norm(nn.Linear(2, 2)),
    "own": Centred,
}


def network(layer):
    return nn.Sequential(nn.Linear(2, 6), nn.Tanh(), nn.Linear(6, 2), LAYERS[layer]())


class Deep(kernels.Kernel):
    def __init__(self, network, base=None):
        super().__init__()
        self.network, self.base = network, base or matern(2.5, 0.7)

    def forward(self, x1, x2, diag=False, **options):
        first = self.network(x1)
        return self.base(first, first if torch.equal(x1, x2) else self.network(x2), diag=diag)


def groups_of(count=36):
    points, groups = torch.rand(count, 2), torch.arange(count) // 3
    return points, indicator(groups, average=True), ga.maps.average(points, groups), torch.randn(count // 3)


@pytest.mark.parametrize("layer", LAYERS)
@pytest.mark.parametrize(
    ("wrapping", "dtype"), [("pointwise", torch.float64), ("block", torch.float32), ("ready", torch.float32)]
)
def test_a_step_and_then_a_prediction(layer, wrapping, dtype, monkeypatch):
    monkeypatch.setattr("gpytorch_affine._support.memory.tile_size", lambda device: 20)
    (points, matrix, observed, targets), query = groups_of(), torch.rand(5, 2)
    kernel = Deep(network(layer)).to(dtype)
    reference, inputs = copy.deepcopy(kernel).double(), lambda x: x
    if wrapping == "pointwise":
        matrix, targets = 2 * torch.eye(len(points)), torch.randn(len(points))
        model = StockGP(points, targets, constant(0), ga.AffineKernel(kernel, ga.Pointwise(2.0)))
    elif wrapping == "block":
        inputs = (block := ga.Block(observed)).inputs
        model = StockGP(inputs(observed), targets, constant(0), ga.AffineKernel(kernel, block))
    else:
        model = ga.ExactAffineGP(observed, targets, kernel=kernel, mean=constant(0), noise=0.05)
    noise = 0.05 * torch.eye(len(targets))

    torch.manual_seed(1)
    ours = log_likelihood(model)
    torch.manual_seed(1)
    expected = log_density(matrix @ gram(reference.base, reference.network(points)) @ matrix.mT + noise, targets)
    assert_close(ours, expected)
    pairs = ((ours, kernel), (expected, reference))
    assert_close(*(nn.utils.parameters_to_vector(torch.autograd.grad(v, list(k.parameters()))) for v, k in pairs), 1e-6)
    for name, value in kernel.state_dict().items():
        assert value.dtype in (dtype, torch.long)
        assert_close(value, reference.state_dict()[name], 1e-6)

    scale, (seen, asked) = 2 if wrapping == "pointwise" else 1, map(reference.eval().network, (points, query))
    prior, cross = scale**2 * gram(reference.base, asked), scale * gram(reference.base, asked, seen) @ matrix.mT
    marginal = matrix @ gram(reference.base, seen) @ matrix.mT + noise
    assert_posterior(model.eval()(inputs(query)), *conditional(0, prior, cross, marginal, targets), 1e-5)


def test_a_float32_mean_keeps_its_statistics():
    class DeepMean(gpytorch.means.Mean):
        def __init__(self):
            super().__init__()
            self.network = network("batch norm").float()

        def forward(self, points):
            return self.network(points)[..., 0]

    (points, matrix, observed, _), mean = groups_of(), DeepMean()
    reference, block = copy.deepcopy(mean).double(), ga.Block(observed)
    assert_close(ga.AffineMean(mean, block)(block.inputs(observed)), matrix @ reference(points))
    assert_close(mean.network[-1].running_mean, reference.network[-1].running_mean, 1e-6)


@pytest.mark.parametrize("layer", ["bounds", "batch norm", "dropout"])
def test_fit_leaves_the_statistics_of_its_last_parameters(layer):
    points = 5 * torch.rand(90, 2)
    observed, truth = ga.maps.average(points, points[:, 0].argsort().argsort() // 3), points[:, 0].sin()
    extractor = nn.Sequential(nn.Linear(2, 2, bias=False), LAYERS[layer]())
    kernel = Deep(extractor, kernels.ScaleKernel(kernels.RBFKernel())).float()
    model = ga.ExactAffineGP(observed, observed.apply(truth) + 0.02 * torch.randn(30), kernel=kernel, noise=4e-4)
    ga.fit(model, uncertainty=False)
    assert (model(points).mean - truth).square().mean().sqrt() < 0.04
    if layer != "dropout":
        assert_close(extractor(points.float()), copy.deepcopy(extractor).train()(points.float()), 0.01)


@pytest.mark.parametrize("inside", ["kernel", "scale"])
def test_inducing_points_and_rows_share_one_call(inside):
    points, matrix, observed, _ = groups_of()
    block, extractor, inducing = ga.Block(observed), network("batch norm"), torch.rand(4, 2)
    if inside == "kernel":
        kernel = Deep(extractor)
    else:
        kernel = ga.AffineKernel(matern(), ga.Pointwise(extractor.append(nn.Linear(2, 1))))

    class Model(gpytorch.models.ApproximateGP):
        def __init__(self):
            belief = variational.CholeskyVariationalDistribution(4, mean_init_std=1.0)
            super().__init__(variational.VariationalStrategy(self, block.inputs(inducing), belief, jitter_val=0.0))
            self.kernel = ga.AffineKernel(kernel, block)

        def forward(self, inputs):
            return gpytorch.distributions.MultivariateNormal(torch.zeros(len(inputs)), self.kernel(inputs))

    model = Model()
    actual, features = model(block.inputs(observed)).mean, extractor(both := torch.cat([inducing, points]))
    joint = gram(kernel.base, features) if inside == "kernel" else features * gram(matern(), both) * features.mT
    weights = torch.linalg.solve(torch.linalg.cholesky(joint[:4, :4]).mT, next(model.variational_parameters()))
    assert_close(actual, matrix @ joint[4:, :4] @ weights)


def test_boxes_choose_their_nodes_without_touching_the_statistics():
    kernel, lower = Deep(network("batch norm")), torch.rand(5, 2)
    model = ga.ExactAffineGP(ga.maps.boxes(lower, lower + 0.1), torch.randn(5), kernel=kernel)
    assert log_likelihood(model).isfinite() and kernel.network[-1].num_batches_tracked == 1


def test_what_cannot_work_says_what_to_use():
    _, _, observed, targets = groups_of()
    with pytest.raises(TypeError, match=r"BatchNorm1d in training mode.*ExactAffineGP"):
        ga.fit(ga.VariationalAffineGP(observed, targets, kernel=Deep(network("batch norm")), inducing=4))

    class Dense(Deep):
        def forward(self, *inputs, **options):
            return super().forward(*inputs, **options).to_dense()

    _, _, observed, targets = groups_of(300)
    with ga.settings.memory_limit(4e6):
        assert log_likelihood(ga.ExactAffineGP(observed, targets, kernel=Deep(network("bounds")))).isfinite()
        with pytest.raises(ValueError, match="return the lazy"):
            log_likelihood(ga.ExactAffineGP(observed, targets, kernel=Dense(network("bounds"))))
