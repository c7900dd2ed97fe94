"""The routes and solvers for grids, through the battery of test_routes."""

import copy

import numpy as np
import pytest
import scipy.sparse.linalg
import torch
from gpytorch import kernels

import gpytorch_affine as ga

from .oracle import (
    StockGP,
    assert_close,
    assert_posterior,
    constant,
    gram,
    log_likelihood,
    matern,
    peak_megabytes,
    regression,
)
from .test_routes import Warped, check_model


def even_grid(*shape):
    return ga.Grid(*(torch.linspace(0, (-1) ** axis, length) for axis, length in enumerate(shape)))


def zones(grid, count):
    labels = torch.cdist(grid.points, grid.points[torch.randperm(len(grid))[:count]]).argmin(-1)
    return ga.maps.average(grid, torch.where(torch.rand(len(grid)) < 0.1, -1, labels))


def disc(grid, radius=1):
    lags = torch.meshgrid(*[torch.arange(-radius, radius + 1.0)] * len(grid.shape), indexing="ij")
    psf = (torch.stack(lags).norm(dim=0) <= radius).double()
    return ga.maps.convolve(grid, psf / psf.sum())


def masked(m, share=0.2):
    return m[torch.rand(len(m)) > share]


def rbf(lengthscale=0.2, **options):
    kernel = kernels.ScaleKernel(kernels.RBFKernel(**options))
    kernel.base_kernel.lengthscale = torch.as_tensor(lengthscale)
    return kernel


def matrix_free(m):
    return ga.AffineMap(m.rows().parts[0].support, scipy.sparse.linalg.aslinearoperator(m.matrix.numpy()))


MAPS = {
    "zones": lambda grid: zones(grid, 60),
    "cells": lambda grid: masked(ga.AffineMap(grid), 0.9),
    "pooled": lambda grid: 3 * ga.maps.pool(grid, 2),
    "learned psf": lambda grid: ga.maps.convolve(grid, torch.nn.Parameter(torch.rand([3] * len(grid.shape))), 2),
    "blurred, pooled, masked": lambda grid: masked(ga.maps.pool(disc(grid), 2)),
    "slopes": lambda grid: ga.maps.difference(ga.maps.pool(grid, 2), -1),
    "rays": lambda grid: ga.maps.rays(grid, *(grid.points[torch.randint(len(grid), (40,))] * s for s in (0.9, 1.1))),
    "matrix-free": lambda grid: matrix_free(zones(grid, 9)),
    "stacked": lambda grid: ga.stack([ga.maps.pool(grid, 2), zones(grid, 5), torch.rand(4, len(grid.shape))]),
}


@pytest.mark.parametrize("shape", [(300,), (34, 32), (8, 6, 6)], ids=str)
@pytest.mark.parametrize("name", MAPS)
@pytest.mark.parametrize("route", ["fft", "kronecker"])
def test_structured_routes(route, name, shape):
    if route == "kronecker" and len(shape) == 1:
        pytest.skip("One axis has nothing to separate")
    grid, lengthscales = even_grid(*shape), [0.2, 0.35, 0.5][: len(shape)]
    observed = MAPS[name](grid)
    kernel = (matern if route == "fft" else rbf)(lengthscale=lengthscales, ard_num_dims=len(shape))
    with ga.settings.covariance_route(route):
        model = check_model(observed, observed.matrix.to_dense(), kernel, ga.AffineMap(grid), tolerance=1e-7)
        assert route in model.routes().covariance


KERNELS = {
    "rq": (kernels.RQKernel, {"fft"}),
    "piecewise": (kernels.PiecewisePolynomialKernel, {"fft"}),
    "product": (lambda: matern() * kernels.CosineKernel(active_dims=[1]), {"fft"}),
    "separable product": (lambda: matern(active_dims=[0]) * kernels.PeriodicKernel(active_dims=[1]), {"kronecker"}),
    "spectral mixture": (lambda: kernels.SpectralMixtureKernel(2, ard_num_dims=2), {"kronecker"}),
    "sum": (lambda: matern() + rbf() + kernels.LinearKernel(), {"fft", "kronecker", "native"}),
    "subclass": (Warped, {"tiles"}),
    "non-stationary": (lambda: matern() * kernels.LinearKernel(), {"tiles"}),
    "active dims": (lambda: matern(active_dims=[1]), {"radial"}),
}


@pytest.mark.parametrize("name", KERNELS)
def test_each_kernel_takes_a_valid_route(name):
    grid, (build, routes) = even_grid(36, 32), KERNELS[name]
    observed, query = ga.maps.pool(grid, 2), zones(grid, 7)
    model = check_model(observed, observed.matrix.to_dense(), build(), query, query.matrix.to_dense(), 1e-7)
    assert set(model.routes().covariance) == routes
    solver = "kronecker" if routes == {"kronecker"} else "latent" if name == "active dims" else "cholesky"
    assert model.routes().solver == solver


@pytest.mark.parametrize(("kernel", "route"), [(matern, "layers"), (rbf, "kronecker")])
def test_uneven_axes(kernel, route):
    grid = ga.Grid(torch.linspace(0, 1, 36) ** 2, torch.linspace(0, 1, 32))
    observed = ga.maps.pool(grid, 2)
    model = check_model(observed, observed.matrix.to_dense(), kernel(), ga.AffineMap(grid))
    assert model.routes().covariance == (route,)


def test_points_on_the_grid_and_a_pointwise_scale_keep_the_fft():
    grid = even_grid(40, 30)
    observed, query, scale = zones(grid, 30), grid.points[::2], lambda x: 1 + x[..., 0]
    kernel = ga.AffineKernel(matern(), ga.Pointwise(scale))
    model = ga.ExactAffineGP(observed, torch.randn(30), kernel=kernel, mean=constant(0), noise=0.1).eval()
    matrix, scaled = observed.matrix.to_dense() * scale(grid.points), torch.diag(scale(query))
    assert_posterior(
        model(query), *regression(matern(), 0, grid.points, matrix, model.train_targets, 0.1, query, scaled)[1:]
    )
    assert model.routes(query).covariance == ("fft",)


@pytest.mark.parametrize(("kernel", "route"), [(matern, "fft"), (rbf, "kronecker")])
@pytest.mark.parametrize("shape", [(35, 31), (18, 16)], ids=str)
def test_a_query_on_a_finer_or_coarser_grid_keeps_the_route(kernel, route, shape):
    grid, query = even_grid(*shape), even_grid(53 - shape[0], 47 - shape[1])
    observed = ga.maps.convolve(grid, torch.ones(3, 2), 4)
    model = check_model(observed, observed.matrix.to_dense(), kernel(), ga.AffineMap(query))
    assert model.routes(query).covariance == (route,)
    assert (model(query).rsample((2000,)).std(0) / model(query).stddev - 1).abs().max() < 0.08


def test_a_small_exact_data_set_does_not_make_a_large_grid_dense():
    grid = even_grid(192, 256)
    observed = [ga.maps.pool(grid, 2), torch.rand(5, 2)]
    for noise in (0, torch.eye(5) + 1):
        model = ga.ExactAffineGP(observed, [torch.randn(96, 128), torch.randn(5)], noise=[0.1, noise])
        assert model.routes().solver == "cg"


def test_sampled_variances_at_a_long_lengthscale():
    grid = even_grid(32, 26)
    model = ga.ExactAffineGP(grid, torch.randn(32, 26), kernel=matern(2.5, 10.0), noise=0.05).eval()
    exact = model(grid).stddev
    with ga.settings.solver_route("cg"):
        assert 1e-6 < (model(grid).stddev / exact - 1).square().mean().sqrt() < 0.005


def test_exact_block_means_with_a_smooth_kernel():
    grid = even_grid(64, 48)
    observed, field = ga.maps.pool(grid, 2), (3 * grid.points).sin().prod(-1)
    model = ga.ExactAffineGP(observed, observed.apply(field), kernel=rbf(0.3), noise=0).eval()
    assert model.routes().solver == "kronecker"
    assert_close(model(grid).mean, field, 1e-4)
    with pytest.raises(ValueError, match="too smooth"):
        ga.ExactAffineGP(observed, torch.randn(24 * 32), kernel=rbf(0.3), noise=0).eval()(grid)


def simulated(observed, kernel, noise=1e-3):
    with torch.no_grad():
        prior = ga.ExactAffineGP(observed, torch.zeros(len(observed)), kernel=kernel)(observed)
        return prior.sample() + noise**0.5 * torch.randn(len(observed))


ITERATIVE = {
    "blur": (disc, matern),
    "masked blur": (lambda grid: masked(disc(grid)), matern),
    "masked blocks": (lambda grid: masked(ga.AffineMap(grid)), rbf),
    "second data set": (lambda grid: ga.stack([disc(grid), zones(grid, 5)]), matern),
    "no lattice": (lambda grid: zones(grid, 660), matern),
}


@pytest.mark.parametrize("name", ITERATIVE)
def test_conjugate_gradients_match_the_direct_solve(name):
    grid, (build, kernel) = even_grid(32, 26), ITERATIVE[name]
    observed = build(grid)
    model = ga.ExactAffineGP(observed, simulated(observed, kernel()), kernel=kernel())
    model.likelihood.noise = torch.tensor(1e-3)
    exact, query = copy.deepcopy(model).eval()(grid), zones(grid, 6)
    value, totals = log_likelihood(model), copy.deepcopy(model).eval()(query)
    with ga.settings.solver_route("cg"), ga.settings.covariance_route("fft" if kernel is matern else "auto"):
        assert abs(log_likelihood(model) - value) < 0.02 * len(observed)
        assert_posterior(model.eval()(query), totals.mean, totals.covariance_matrix, 1e-3)
        estimated = model(grid)
        assert ((estimated.mean - exact.mean) / exact.stddev).abs().max() < 1e-4
        assert 1e-6 < (estimated.stddev / exact.stddev - 1).square().mean().sqrt() < 0.02  # They are sampled.


@pytest.mark.parametrize(("name", "kernel"), [("blur", lambda: None), ("masked blur", matern)])
def test_fit_by_conjugate_gradients_matches_the_direct_fit(name, kernel):
    observed = ITERATIVE[name][0](even_grid(30, 24))
    direct = ga.ExactAffineGP(observed, simulated(observed, matern(1.5, 0.15)), kernel=kernel())
    iterative = copy.deepcopy(direct)
    ga.fit(direct, uncertainty=False)
    with ga.settings.solver_route("cg"):
        assert ga.fit(iterative, uncertainty=name == "blur").converged
    for name, parameter in direct.named_parameters():
        if "constant" not in name:  # The others are logarithms.
            assert (iterative.get_parameter(name) - parameter).abs().max() < np.log(1.05)


def test_an_unconverged_solve_raises(monkeypatch):
    monkeypatch.setattr("gpytorch_affine._solvers.cg._MOST_STEPS", 3)
    observed = disc(even_grid(38, 30))
    with ga.settings.solver_route("cg"), pytest.raises(ga.NotConvergedError, match="cg_tolerance"):
        ga.ExactAffineGP(observed, torch.randn(len(observed)), noise=1e-6).eval()(observed)


DRAWN = {
    **{
        f"matern {nu}, {length}": (lambda nu=nu, s=length: matern(nu, s))
        for nu in (0.5, 2.5)
        for length in (0.05, 30.0)
    },
    "anisotropic": lambda: matern(1.5, [5.0, 0.05], ard_num_dims=2),
    "rq": kernels.RQKernel,
    "rbf": lambda: rbf(2.0),
    "product": lambda: matern() * kernels.CosineKernel(active_dims=[0]),
}


@pytest.mark.parametrize("name", DRAWN)
def test_prior_draws_have_the_right_covariance_at_every_scale(name):
    grid, kernel = even_grid(16, 11), DRAWN[name]()
    with torch.no_grad(), ga.settings.covariance_route("fft"):
        draws = ga.ExactAffineGP(grid, torch.zeros(16, 11), kernel=kernel)(grid).sample((3000,))
        values, vectors = torch.linalg.eigh(gram(kernel, grid.points))
    resolved = values > 1e-11 * values.max()
    white = draws @ vectors[:, resolved] / values[resolved].sqrt()
    assert (white.T @ white / 3000 - torch.eye(white.shape[1])).abs().max() < 0.12


@pytest.mark.parametrize("off_grid", [False, True])
def test_whole_fields_obey_exact_rows_and_have_the_posterior_variance(off_grid, large_draws, factorised):
    grid = even_grid(40, 30)
    exact = zones(grid, 12)
    points = torch.rand(30, 2) * torch.tensor([1, -1]) if off_grid else grid.points[::41]
    noise = torch.cat([torch.zeros(12), torch.full((len(points),), 1e-6)])
    model = ga.ExactAffineGP(ga.stack([exact, points]), torch.randn(len(noise)), kernel=matern(1.5, 3.0), noise=noise)
    posterior = model.eval()(grid)
    draws = posterior.rsample((1500,))
    assert_close(exact.apply(draws), model.train_targets[:12].expand(1500, 12), 1e-7)
    assert (draws.std(0) / posterior.stddev - 1).abs().max() < 0.1
    assert max(factorised) < len(grid)


@pytest.mark.parametrize("additive", [False, True])
def test_draws_of_a_volume_with_points_off_the_grid(additive, two_threads, large_draws, factorised):
    grid, points = ga.Grid(*(torch.linspace(0, 1, length) for length in (11, 10, 10))), torch.rand(6, 3)
    kernel = matern(active_dims=[0]) + matern(active_dims=[1, 2]) if additive else matern(1.5, 0.1)
    posterior = ga.ExactAffineGP(points, torch.randn(6), kernel=kernel, noise=0.01).eval()(grid)
    assert (posterior.rsample((800,)).std(0) / posterior.stddev - 1).abs().max() < 0.13
    assert max(factorised) < len(grid)


@pytest.mark.parametrize("dimensions", [[2, 0], [-1, 1], [0, 1, 2], [0, 0]])
@pytest.mark.parametrize("pooled", [False, True])
def test_a_kernel_on_some_axes_keeps_their_grid(dimensions, pooled):
    grid = ga.Grid(torch.linspace(0, 1, 36), torch.linspace(0, 1, 2), torch.linspace(1, 0, 30))
    observed = ga.maps.pool(grid, (6, 1, 5)) if pooled else ga.maps.average(grid, torch.randint(9, (len(grid),)))
    kernel = matern(
        lengthscale=[0.2, 0.4, 0.6][: len(dimensions)], ard_num_dims=len(dimensions), active_dims=dimensions
    )
    model = check_model(
        observed,
        observed.matrix.to_dense(),
        kernel,
        ga.AffineMap(grid)[::50],
        tolerance=1e-7,
        query_matrix=torch.eye(len(grid))[::50],
    )
    with ga.settings.solver_route("cg"):  # Tiles may form so small a matrix as fast.
        assert model.routes().covariance == (("fft",) if {0, 2} <= set(dimensions) else ("radial",))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("kernel", [matern, rbf])
def test_your_own_model_draws_a_grid_without_its_covariance(kernel, dtype, large_draws, factorised):
    grid, targets = ga.Grid(torch.arange(40) / 32, torch.arange(30) / 32), torch.randn(12, dtype=dtype)
    targets[3] = torch.nan
    block = ga.Block(observed := zones(grid, 12))
    prior = ga.AffineMean(constant(0.3), block), ga.AffineKernel(base := kernel(lengthscale=0.2), block)
    model = StockGP(block.inputs(observed), targets, *prior).to(dtype).eval()
    with torch.no_grad():
        posteriors = [model(block.inputs(each).to(dtype)) for each in (grid, observed[:12])]
    posteriors.append(model(block.inputs(grid).to(dtype)))
    base.outputscale = 100
    for field in (posteriors[0], posteriors[2]):
        draws = field.rsample(torch.Size([600])).detach()
        assert (draws.std(0) / field.stddev - 1).abs().max() < 0.15
        assert (observed.apply(draws).std(0) / posteriors[1].stddev - 1).abs().max() < 0.12
    assert max(factorised) < 100


def test_your_own_model_samples_a_grids_variances_on_the_cg_route():
    grid, targets = even_grid(72, 60), torch.randn(40)
    block = ga.Block(observed := zones(grid, 40))
    prior = ga.AffineMean(constant(0), block), ga.AffineKernel(matern(1.5, 0.1), block)
    model = StockGP(block.inputs(observed), targets, *prior).eval()
    exact = model(block.inputs(grid)).stddev
    with torch.no_grad(), ga.settings.solver_route("cg"), ga.settings.sampling_tolerance(0.05):
        errors = model.train().eval()(block.inputs(grid)).stddev / exact - 1
    assert 1e-6 < errors.square().mean().sqrt() < 0.05


def test_a_million_cells():
    program = """
        import pytest
        grid = ga.Grid(torch.arange(1024), torch.arange(1024))
        kernel = gpytorch.kernels.RBFKernel()
        kernel.lengthscale = 6.0
        model = ga.ExactAffineGP(ga.maps.pool(grid, 4), torch.randn(256, 256), kernel=kernel, noise=0.01).eval()
        field = model(grid)
        assert 0 < field.variance.min() < field.variance.max() < 1 and field.rsample().shape == (2**20,)
        with pytest.raises(ValueError, match="memory limit"):
            field.covariance_matrix
    """
    assert peak_megabytes(program) < 650
