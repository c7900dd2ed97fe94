"""Small changes to fast problems keep their speed, and their answers."""

import copy
from unittest import mock

import numpy as np
import pytest
import torch
from gpytorch import kernels

import gpytorch_affine as ga
from gpytorch_affine._inference import covariance, nearby
from gpytorch_affine._inference import posterior as posterior_module
from gpytorch_affine._inference.observations import Observations
from gpytorch_affine._matrices.lattice import outer_product
from gpytorch_affine._priors import draws, separable
from gpytorch_affine._routes.fft.toeplitz import Toeplitz
from gpytorch_affine._routes.kronecker import RowwiseRoute
from gpytorch_affine._routes.tiles.kernel_matrix import KernelMatrix
from gpytorch_affine._solvers import cg
from gpytorch_affine._support.cost import Cost
from gpytorch_affine.maps._products import on_active_dims

from .oracle import (
    assert_close,
    assert_posterior,
    assert_same_gradients,
    conditional,
    constant,
    gram,
    log_density,
    log_likelihood,
    matern,
)
from .test_grids import even_grid, rbf
from .test_outputs import mixed_gram
from .test_routes import check_model


def model_of(observed, kernel, noise=0.01, outputs=()):
    targets = torch.randn(len(observed), *outputs)
    return ga.ExactAffineGP(observed, targets, kernel=kernel, mean=constant(0), noise=noise)


@pytest.mark.parametrize("build", [ga.maps.average, ga.maps.total])
@pytest.mark.parametrize("change", ["none", "transposed", "one cell moved", "one cell left out", "ragged"])
def test_groups_that_are_blocks_are_pooled(build, change):
    grid, (y, x) = even_grid(100, 102), torch.meshgrid(torch.arange(100), torch.arange(102), indexing="ij")
    groups = {"transposed": x // 3 * 50 + y // 5, "ragged": y // 5 * 50 + x // 4}.get(change, y // 5 * 50 + x // 3)
    groups[50, 50] = {"one cell moved": 3, "one cell left out": -1}.get(change, groups[50, 50])
    observed, values = build(grid, groups), torch.randn(100, 102)
    expected = [values[groups == label] for label in observed.labels]
    assert_close(observed.apply(values), [each.mean() if build is ga.maps.average else each.sum() for each in expected])
    assert (model_of(observed, rbf()).routes().solver == "kronecker") == (change == "none")


@pytest.mark.parametrize("spread", [1.04, 2.0])
def test_nearly_even_noise_gives_variances_from_one_level(spread):
    grid = even_grid(12, 10)
    noise = 1e-3 * spread ** (grid.points.sum(-1) > 0).double()
    model, prior = model_of(grid, rbf(), noise).eval(), gram(rbf(), grid.points).detach()
    marginal = prior + noise.diag()
    mean, exact = conditional(0, prior, prior, marginal, model.train_targets)
    with (
        ga.settings.solver_route("cg"),
        ga.settings.covariance_route("kronecker"),
        mock.patch.object(covariance, "explained_nearby", wraps=nearby.explained_nearby) as general,
    ):
        posterior, left_out = model(grid), model.leave_one_out()
        assert_close(posterior.mean, mean, 1e-6)
        assert (posterior.stddev / exact.diagonal().sqrt() - 1).abs().max() < 0.01
        assert (left_out.variance * marginal.inverse().diagonal() - 1).abs().max() < 0.02
    assert general.called == (spread == 2.0)


@pytest.mark.parametrize("noise", [0.0, 1e-3])
def test_mixed_outputs_on_a_lattice_take_few_steps(noise):
    grid, weight = even_grid(14, 12), torch.tensor([[1.0, 0.3, 0.2], [50.0, 100.0, 0.0]])
    bases = [matern(lengthscale=0.3), matern(lengthscale=0.1), matern(0.5)]
    model = model_of(grid, ga.AffineKernel(bases, ga.Mixing(weight)), noise, outputs=(2,))
    marginal, targets = mixed_gram(bases, weight, grid.points) + noise * torch.eye(336), model.train_targets.flatten()
    cross = mixed_gram(bases, weight, torch.cat([grid.points[:5] + 0.03, grid.points]))[:10, 10:]
    with ga.settings.solver_route("cg"), mock.patch.object(cg, "_MOST_STEPS", 40):
        assert (log_likelihood(model) - log_density(marginal, targets)).abs() < 2
        assert_close(model.eval()(grid.points[:5] + 0.03).mean.flatten(), cross @ marginal.inverse() @ targets, 1e-6)


def test_variances_from_many_blocks_look_up_no_pairs_of_cells():
    grid = even_grid(56, 56)
    with ga.settings.solver_route("cholesky"):
        model = model_of(ga.maps.pool(grid, 2), matern()).eval()
        posterior, few = model(grid), model(grid.points[::100])
        with mock.patch.object(Toeplitz, "_entries", side_effect=AssertionError):
            assert_close(posterior.variance[::100], few.variance)


def test_noise_that_is_a_product_over_the_axes_keeps_the_kronecker_solver():
    grid, kernel = even_grid(7, 5, 3), rbf(0.4)
    noise = torch.einsum("i,j,k->ijk", 0.01 + 0.1 * torch.rand(7), 0.1 + torch.rand(5), 0.5 + torch.rand(3)).flatten()
    model, prior = model_of(grid, kernel, noise), gram(kernel, grid.points)
    marginal, targets = prior + noise.diag(), model.train_targets
    with ga.settings.solver_route("kronecker"):
        assert_same_gradients(log_likelihood(model), log_density(marginal, targets), kernel.parameters())
        assert_posterior(model.eval()(grid), *conditional(0, prior, prior, marginal, targets))
        assert_close(model.leave_one_out().variance, 1 / marginal.inverse().diagonal())


def test_a_main_effect_reads_only_its_own_factor_of_an_outer_product():
    zones = ga.maps.total(torch.rand(30, 2), torch.arange(30) % 4)
    rows = ga.maps.outer(ga.maps.pool(even_grid(12), 3), zones).rows()
    for dimensions, count in ([0], 12), ([2, 1], 30), ([-1], 30), ([0, 1], 360):
        (part,), (whole,) = on_active_dims(rows, torch.tensor(dimensions)).parts, rows.parts
        assert len(part.points) == count
        assert_close(part.matrix @ part.points.sin(), whole.matrix @ whole.points[:, dimensions].sin())


@pytest.mark.parametrize("query", [np.arange(600) + 0.5, np.arange(1200) / 2 - 0.25], ids=["shifted", "finer"])
def test_draws_on_another_even_grid_take_no_dense_root(query):
    model = model_of(ga.maps.pool(ga.Grid(np.arange(600)), 10), matern(lengthscale=20.0)).eval()
    with (
        mock.patch.object(covariance, "FEW_VALUES", 0),
        mock.patch.object(draws, "_scattered", side_effect=AssertionError),
    ):
        posterior = model(ga.Grid(query))
        scores = (posterior.sample((300,)) - posterior.mean) / posterior.stddev
    assert abs(scores.mean()) < 0.02
    assert abs(scores.std() - 1) < 0.02


def test_a_shifted_grid_takes_ffts():
    grid = ga.Grid(np.arange(24), 40 - 2 * np.arange(26))
    observed, query = ga.maps.pool(grid, 2), ga.Grid(np.arange(24) + 0.5, 41 - 2 * np.arange(28))
    model = check_model(observed, observed.matrix.to_dense(), matern(lengthscale=6.0), ga.AffineMap(query))
    assert "fft" in model.routes(ga.Grid(np.arange(100) + 0.5, 41 - 2 * np.arange(100))).covariance


def test_conjugate_gradients_evaluate_the_kernel_beside_stations_once():
    grid = even_grid(48, 48)
    observed = ga.stack([ga.maps.pool(grid, 4), ga.AffineMap(torch.rand(60, 2) * torch.tensor([1, -1]))])
    model, query = model_of(observed, matern()).eval(), torch.rand(3, 2)
    expected = copy.deepcopy(model)(query).mean
    with (
        ga.settings.solver_route("cg"),
        mock.patch.object(KernelMatrix, "_matmul", autospec=True, side_effect=KernelMatrix._matmul) as products,
    ):
        assert_close(model(query).mean, expected, 1e-6)
    assert sum(call.args[0].shape.numel() == 60 * len(grid) for call in products.call_args_list) == 0


def test_exact_rows_are_returned_without_refining_fast_summation():
    points = torch.rand(1500, 2)
    observed = ga.maps.average(points, (6 * points).long() @ torch.tensor([6, 1]))
    with ga.settings.covariance_route("summation"):
        model = model_of(observed, matern(), noise=0).eval()
        with mock.patch.object(Observations, "_at_accuracy", side_effect=AssertionError):
            posterior = model(observed + 2)
    assert_close(posterior.mean, model.train_targets + 2, 1e-12)
    assert 0 < posterior.stddev.min() <= posterior.stddev.max() < 1e-7


def test_a_table_of_stations_by_days_is_taken_as_their_product():
    points = ga.maps.outer(torch.rand(41), torch.rand(50, 2)).points
    kernel = matern(active_dims=[0]) * matern(active_dims=[1, 2])
    assert model_of(points, kernel).routes().solver == "kronecker"
    observed = ga.maps.average(points, torch.randint(9, (len(points),)))
    tiles = model_of(observed, kernel)
    model, query = copy.deepcopy(tiles), torch.rand(5, 3)
    assert "kronecker" in model.routes().covariance
    with mock.patch.object(separable, "_FEWEST_IN_TABLE", 10**9):
        value, posterior = log_likelihood(tiles), tiles.eval()(query)
        expected = posterior.mean, posterior.covariance_matrix
    assert_close(log_likelihood(model), value)
    assert_posterior(model.eval()(query), *expected)


def amplitude(**options):
    scale = torch.nn.Sequential(torch.nn.Linear(len(options.get("active_dims", "xy")), 1), torch.nn.Tanh())
    return ga.AffineKernel(kernels.ScaleKernel(matern(lengthscale=0.4)), ga.Pointwise(scale, shift=3.0), **options)


PRODUCTS = {
    "plain": lambda: amplitude() * rbf(),
    "two": lambda: kernels.ScaleKernel(amplitude()) * amplitude(),
    "on one axis": lambda: kernels.ScaleKernel(amplitude(active_dims=[1])) * matern(active_dims=[0]),
    "nested": lambda: (
        ga.AffineKernel(amplitude(active_dims=[0]) * rbf(), ga.Pointwise(2.0), active_dims=[1, 0]) * rbf()
    ),
}


@pytest.mark.parametrize("name", PRODUCTS)
def test_an_amplitude_inside_a_product_keeps_the_grid(name):
    observed, kernel = ga.maps.pool(even_grid(8, 6), 2), PRODUCTS[name]()
    with ga.settings.covariance_route("fft"):
        model = check_model(observed, observed.matrix.to_dense(), kernel)
        assert model.routes().covariance == ("fft",)


class Own(kernels.Kernel):
    """An exponential kernel, sheared, and then changed in the way that ``kind`` says."""

    has_lengthscale = True

    def __init__(self, kind):
        super().__init__()
        self.kind, self.warp = kind, torch.nn.Parameter(torch.zeros(()))

    def forward(self, x1, x2, diag=False, **_):
        if self.kind == "no batches" and x1.dim() > 2:
            raise ValueError
        x, y = (x1, x2) if diag else (x1.unsqueeze(-2), x2.unsqueeze(-3))
        x, y = (each + self.warp * (each.square() if self.kind == "warp of zero" else 1) for each in (x, y))
        lags = x - y + (self.kind == "oblique") * (x - y).flip(-1) / 2
        values = (-(lags / self.lengthscale[0]).square().sum(-1).add(1e-4).sqrt()).exp()
        is_there = ((x - self.place).abs() + (y - self.place).abs()).sum(-1) < 1e-9
        return values + (self.kind == "one nugget") * is_there


@pytest.mark.parametrize("kind", ["even", "oblique", "warp of zero", "one nugget", "no batches"])
def test_an_own_kernel_takes_ffts_if_it_is_stationary(kind, monkeypatch):
    monkeypatch.setattr("gpytorch_affine._routes.fft.route._WORTH_A_TRIAL", 0)
    grid, kernel = even_grid(20, 18), Own(kind)
    observed, kernel.place = ga.maps.pool(grid, 2), grid.points[101]
    model = check_model(observed, observed.matrix.to_dense(), kernel, ga.AffineMap(grid.points[::7]))
    assert (model.routes().covariance == ("fft",)) == (kind not in ("one nugget", "no batches"))


def test_a_change_at_one_of_many_points_is_noticed():
    points, kernel = torch.rand(5000, 2), Own("one nugget")
    kernel.place = points[77]
    before = posterior_module._probed(kernel, points)
    kernel.place = points[78]
    assert (posterior_module._probed(kernel, points) != before).nonzero().flatten().tolist() == [77, 78]


def uneven(length):
    return torch.rand(length).add(0.5).cumsum(0) / length


MESHES = {
    "thickening": lambda: ga.Grid(np.arange(8) / 8, -np.arange(6) / 5, uneven(4)),
    "uneven first": lambda: ga.Grid(uneven(6), np.arange(10) / 9),
    "two uneven": lambda: ga.Grid(uneven(4), np.arange(8) / 8, uneven(6)),
}


@pytest.mark.parametrize("name", MESHES)
@pytest.mark.parametrize("kind", ["cells", "pool", "blur", "zones", "gaps"])
def test_grids_with_uneven_axes_take_ffts_along_the_others(name, kind):
    grid = MESHES[name]()
    observed = {
        "cells": ga.AffineMap(grid),
        "pool": ga.maps.pool(grid, 2),
        "blur": ga.maps.convolve(grid, outer_product([torch.tensor([0.2, 0.7, 0.1])] * len(grid.shape))),
        "zones": ga.maps.average(grid, torch.randint(9, grid.shape)),
        "gaps": ga.maps.pool(grid, 2)[1::2],
    }[kind]
    query = ga.AffineMap(ga.Grid(*(axis if ga.Grid(axis).steps is not None else uneven(3) for axis in grid.axes)))
    kernel = matern(lengthscale=[0.3, 0.5, 0.2][: len(grid.shape)], ard_num_dims=len(grid.shape))
    with ga.settings.covariance_route("layers"):
        model = check_model(observed, observed.matrix.to_dense(), kernel, query)
        with ga.settings.solver_route("cg"):
            assert_close(copy.deepcopy(model).train().eval()(query).mean, model(query).mean, 1e-6)


def test_pooling_on_a_region_of_the_sphere_merges_into_the_table():
    grid = ga.Grid(60 - np.arange(48) * 0.3, 100.1 + np.arange(54) * 0.7, sphere=True)
    model = model_of(ga.maps.pool(grid, 3), matern(lengthscale=200.0))
    tiles = copy.deepcopy(model)
    assert model.routes().covariance == ("layers",)
    with ga.settings.covariance_route("radial"):
        value, posterior = log_likelihood(tiles), tiles.eval()(grid)
        mean, variance = posterior.mean, posterior.variance
    actual = log_likelihood(model)
    assert_close(actual, value)
    assert_close(
        *(
            torch.autograd.grad(a, m.covar_module.base_kernel.raw_lengthscale)[0]
            for a, m in ((actual, model), (value, tiles))
        )
    )
    assert_close(model.eval()(grid).mean, mean)
    assert_close(model(grid).variance, variance)


@pytest.mark.parametrize("build", [kernels.RBFKernel, kernels.MaternKernel])
def test_a_batch_of_kernels_keeps_the_grid(build):
    grid, batch = even_grid(*[64 if build is kernels.RBFKernel else 96] * 2), torch.Size([2])
    observed, lengths, scales = ga.maps.pool(grid, 2), torch.tensor([0.02, 0.05]), torch.tensor([1.0, 3.0])

    def model_at(index, shape=()):
        kernel = kernels.ScaleKernel(build(batch_shape=shape), batch_shape=shape)
        kernel.base_kernel.lengthscale, kernel.outputscale = (
            lengths[index].view(*shape, 1, 1),
            scales[index].view(shape),
        )
        return ga.ExactAffineGP(observed, targets[index], kernel=kernel, mean=constant(0), noise=0.1)

    targets = torch.randn(2, len(observed))
    model, alone = model_at(slice(None), batch), model_at(1, torch.Size())
    assert model.routes(grid) == (alone.routes(grid).covariance, "batch")
    if build is kernels.RBFKernel:
        values = log_likelihood(model)[1] / 2, log_likelihood(alone)  # The helper counts both sets of targets.
        raws = (each.covar_module.base_kernel.raw_lengthscale for each in (model, alone))
        assert_close(*values)
        assert_close(*(torch.autograd.grad(value, raw)[0].sum() for value, raw in zip(values, raws, strict=True)))
        assert_close(model.eval()(grid).variance[1], alone.eval()(grid).variance)
        assert_close(model.leave_one_out().variance[1], alone.leave_one_out().variance)
    assert_close(model.eval()(grid).mean[1], alone.eval()(grid).mean, 1e-6)


@pytest.mark.parametrize("shape", [(20, 18), (8, 6, 6)])
def test_a_separable_kernel_between_a_grid_and_points_takes_each_axis_alone(shape):
    grid, stations = even_grid(*shape), torch.rand(30, len(shape))
    observed, query = (
        ga.stack([ga.maps.pool(grid, 2), ga.AffineMap(stations)]),
        ga.AffineMap(torch.rand(30, len(shape))),
    )
    kernel = rbf() * kernels.PeriodicKernel(ard_num_dims=len(shape))
    with (
        mock.patch.object(RowwiseRoute, "cost", return_value=Cost(0, 0, 0)) as asked,
        mock.patch("gpytorch_affine._planning.routes._PLANNING", 0),
    ):
        check_model(observed, observed.matrix.to_dense(), kernel, query)
    assert asked.called


@pytest.mark.parametrize("change", ["noise", "constant"])
def test_an_outer_product_is_preconditioned_once_it_has_no_kronecker_solver(change):
    zones = ga.maps.total(even_grid(16, 16).points, torch.arange(256) // 4)
    observed = ga.maps.outer(ga.maps.pool(even_grid(24), 2), zones)
    kernel = matern(active_dims=[0]) * matern(active_dims=[1, 2])
    noise = 1e-3 * (1 + torch.rand(len(observed)))
    model = model_of(observed, kernel + kernels.ConstantKernel() if change == "constant" else kernel, noise)
    exact, query = copy.deepcopy(model), torch.rand(3, 3)
    with ga.settings.solver_route("cg"), mock.patch.object(cg, "_MOST_STEPS", 50):
        mean = model.eval()(query).mean
    assert_close(mean, exact.eval()(query).mean, 1e-6)
