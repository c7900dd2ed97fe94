"""Second derivatives by every route and solver, against central differences of the oracle's gradient."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from gpytorch import kernels
from torch import nn

import gpytorch_affine as ga
from gpytorch_affine._support import memory

from .oracle import StockGP, assert_close, constant, gram, indicator, log_density, log_likelihood, matern, regression
from .test_routes import Warped


def assert_same_curvature(actual, expected, inputs, tolerance=1e-6):
    """The Hessian of ``actual()`` along a random direction is the change of the gradient of ``expected()``."""
    inputs, slopes = list(inputs), []
    directions = [torch.randn_like(each) for each in inputs]
    grads = torch.autograd.grad(actual(), inputs, create_graph=True)
    ours = torch.autograd.grad(sum((grad * each).sum() for grad, each in zip(grads, directions, strict=True)), inputs)
    for step in (1e-6, -2e-6, 1e-6):
        for tensor, direction in zip(inputs, directions, strict=True):
            tensor.data += step * direction
        slopes.append(torch.cat([each.flatten() for each in torch.autograd.grad(expected(), inputs)]))
    assert_close(torch.cat([each.flatten() for each in grads]), slopes[2], tolerance)
    assert_close(torch.cat([each.flatten() for each in ours]), (slopes[0] - slopes[1]) / 2e-6, tolerance)


def scattered(count=24):
    points, groups = torch.rand(count, 2), torch.arange(count) % 8
    return ga.maps.total(points, groups), indicator(groups)


def learned():
    matrix = nn.Parameter(torch.randn(6, 20))
    return ga.AffineMap(torch.rand(20, 2), matrix), matrix


def on_grid(rows=slice(None), shape=(5, 4)):
    return ga.AffineMap(ga.Grid(*(torch.linspace(0, 1, n) for n in shape)))[rows], torch.eye(shape[0] * shape[1])[rows]


def tall():
    matrix = torch.randn(30, 6)
    return ga.AffineMap(torch.rand(6, 2), matrix), matrix


CASES = {
    **{f"matern {nu}": (scattered, lambda nu=nu: matern(nu), "auto", "auto") for nu in (0.5, 1.5, 2.5)},
    "rbf": (scattered, lambda: kernels.RBFKernel(ard_num_dims=2), "auto", "auto"),
    "anisotropic": (scattered, lambda: ga.AnisotropicKernel(matern(2.5)), "auto", "auto"),
    "product": (scattered, lambda: matern() * kernels.RBFKernel(), "auto", "auto"),
    "rq": (learned, kernels.RQKernel, "auto", "auto"),
    "subclass": (scattered, Warped, "auto", "auto"),
    "summation": (lambda: scattered(200), lambda: matern(2.5), "summation", "auto"),
    "latent": (tall, matern, "auto", "latent"),
    "cg": (on_grid, matern, "fft", "cg"),
    "kronecker": (on_grid, kernels.RBFKernel, "kronecker", "kronecker"),
    "bordered": (lambda: on_grid(slice(2, None)), kernels.RBFKernel, "kronecker", "kronecker"),
}


@pytest.mark.parametrize(
    ("name", "tile"),
    [*((name, 512) for name in CASES), *((name, 12) for name in ("matern 1.5", "anisotropic", "product", "rq"))],
)
def test_of_the_likelihood_and_of_a_prediction(name, tile, monkeypatch):
    monkeypatch.setattr(memory, "tile_size", lambda device: tile)
    build, kernel, route, solver = CASES[name]
    (observed, matrix), kernel, query = build(), kernel(), torch.rand(9, 2, requires_grad=True)
    model = ga.ExactAffineGP(observed, targets := torch.randn(len(matrix)), kernel=kernel, mean=constant(0.4))
    model.likelihood.noise, points = torch.tensor(0.05), observed.points

    def dense():
        return regression(kernel, model.mean_module.constant, points, matrix, targets, model.likelihood.noise, query)

    def predicted():
        posterior = model.eval()(query)
        return (posterior.mean * posterior.variance).sum()

    with ga.settings.covariance_route(route), ga.settings.solver_route(solver):
        tolerance = 1e-3 if name == "summation" else 1e-6
        assert_same_curvature(lambda: log_likelihood(model), lambda: dense()[0], model.parameters(), tolerance)
    with ga.settings.covariance_route("auto" if name == "summation" else route), ga.settings.solver_route(solver):
        assert_same_curvature(predicted, lambda: dense()[1] @ dense()[2].diagonal(), [query], tolerance)


def test_zones_on_a_grid_by_lines():
    grid, kernel = ga.Grid(torch.arange(40.0), torch.arange(16.0)), matern(1.5, 6.0)
    groups = torch.arange(640) // 16
    model = ga.ExactAffineGP(ga.maps.average(grid, groups), torch.randn(40), kernel=kernel, mean=constant(0), noise=0.1)
    matrix, targets = indicator(groups, average=True), model.train_targets

    def dense():
        return log_density(matrix @ gram(kernel, grid.points) @ matrix.mT + 0.1 * torch.eye(40), targets)

    with ga.settings.covariance_route("fft"):
        assert_same_curvature(lambda: log_likelihood(model), dense, kernel.parameters())


def test_a_trend_and_several_outputs():
    points, targets, weight = torch.rand(8, 1), torch.randn(8, 3), nn.Parameter(torch.randn(3, 1))
    model = ga.ExactAffineGP(
        points, targets, kernel=ga.AffineKernel(base := matern(), ga.Mixing(weight)), noise=0.1, trend="constant"
    )

    def dense():
        marginal, basis = (
            torch.kron(gram(base, points), weight @ weight.mT) + 0.1 * torch.eye(24),
            torch.eye(3).repeat(8, 1),
        )
        precision = basis.mT @ (solved := torch.linalg.solve(marginal, basis))
        residuals = targets.flatten() - basis @ torch.linalg.solve(precision, solved.mT @ targets.flatten())
        return log_density(marginal, residuals) - precision.logdet() / 2

    for solver in ("outputs", "cholesky"):
        with ga.settings.solver_route(solver):
            assert_same_curvature(lambda: log_likelihood(model), dense, model.parameters())


@pytest.mark.parametrize("tile", [12, 512])
def test_an_own_model_whose_kernel_reads_a_closure(tile, monkeypatch):
    monkeypatch.setattr(memory, "tile_size", lambda device: tile)
    rate, (observed, matrix), targets = nn.Parameter(torch.tensor(2.0)), scattered(), torch.randn(8)

    class Own(kernels.Kernel):
        def forward(self, first, second, **options):
            return torch.exp(-rate * (first.unsqueeze(-2) - second.unsqueeze(-3)).square().sum(-1))

    block, scale = ga.Block(observed), ga.Pointwise(lambda x: rate + x[..., 0])
    model = StockGP(block.inputs(observed), targets, constant(0), ga.AffineKernel(ga.AffineKernel(Own(), scale), block))

    def dense():
        scaled = matrix * (rate + observed.points[:, 0])
        return log_density(scaled @ gram(Own(), observed.points) @ scaled.mT + 0.05 * torch.eye(8), targets)

    assert_same_curvature(lambda: log_likelihood(model), dense, [rate])


def test_at_an_observed_point():
    """k″(0) = −5 / (3 ℓ²), which a clamped distance would lose."""
    model = ga.ExactAffineGP([0.0], [2.0], kernel=matern(2.5, 0.5), mean=constant(0), noise=0).eval()
    assert_close(torch.autograd.functional.hessian(lambda x: model(x).mean.sum(), torch.zeros(1)), [[-2 * 5 / 0.75]])


def test_they_are_refused_if_k_does_not_fit():
    model = ga.ExactAffineGP(scattered(600)[0], torch.randn(8), kernel=matern())
    with ga.settings.memory_limit(2**24):
        value = log_likelihood(model)
    with pytest.raises(ValueError, match=r"all of K.*finite differences"), ThreadPoolExecutor(1) as thread:
        # The limit reaches a backward pass in another thread, as on a GPU.
        thread.submit(torch.autograd.grad, value, list(model.parameters()), create_graph=True).result()
