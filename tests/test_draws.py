"""Posterior draws of a grid together with points off it have the posterior's spread."""

import pytest
import torch
from gpytorch import kernels

import gpytorch_affine as ga
from gpytorch_affine._covariances.base import Covariance
from gpytorch_affine._routes.fft.toeplitz import Toeplitz

from .oracle import constant, gram, matern
from .test_grids import rbf


@pytest.fixture
def spread(monkeypatch, large_draws):
    """The exact standard deviations of draws: they are linear in their white noise, which is made an identity."""
    monkeypatch.setattr(Toeplitz, "draw", Covariance.draw)  # A torus has too much white noise, and its own test.
    monkeypatch.setattr("gpytorch_affine._support.memory.in_batches", lambda draw, count, width, on: draw(count))

    def deviations(posterior):
        used, columns = 0, 1

        def units(*shape, **_):
            nonlocal used
            rows, count = shape[0] if len(shape) == 1 else shape
            used += rows
            assert count == columns
            return torch.eye(rows, count).roll(used - rows, 1)

        with monkeypatch.context() as patch:
            patch.setattr(torch, "randn", units)
            posterior.sample((1,))  # Counts the white noise.
            used, columns = 0, used
            draws = posterior.sample((columns,))
        assert used == columns
        return (draws - posterior.mean).square().sum(0).sqrt().flatten()

    return deviations


def lattice(*shape):
    return ga.Grid(*(5 + (-1) ** axis * torch.arange(float(length)) for axis, length in enumerate(shape)))


def around(grid, count, margin=0.15):
    low, high = grid.points.aminmax(dim=0)
    return low + (high - low).clamp_min(4) * ((1 + 2 * margin) * torch.rand(count, len(low)) - margin)


def written_out(maps):
    parts = [ga.AffineMap(each) if not isinstance(each, ga.AffineMap) else each for each in maps]
    terms = [each.rows().parts[0] for each in parts]
    return torch.cat([term.points for term in terms]), torch.block_diag(*(term.matrix.to_dense() for term in terms))


def check(spread, kernel, observed, noise, asked, tolerance=0.02):
    (points, matrix), (query, picks) = written_out(observed), written_out(asked)
    with torch.no_grad():
        root = torch.linalg.cholesky(matrix @ gram(kernel, points) @ matrix.T + noise * torch.eye(len(matrix)))
        white = torch.linalg.solve_triangular(root, matrix @ gram(kernel, points, query) @ picks.T, upper=False)
        exact = (((picks @ gram(kernel, query)) * picks).sum(-1) - white.square().sum(0)).sqrt()
    model = ga.ExactAffineGP(ga.stack(observed), torch.zeros(len(matrix)), kernel=kernel, mean=constant(0), noise=noise)
    assert (spread(model.eval()(ga.stack(asked))) / exact - 1).abs().max() < tolerance


def quadratic(lengthscale):
    kernel = kernels.RQKernel()
    kernel.lengthscale = lengthscale
    return kernel


STATIONS = {
    "smooth": ((36, 32), lambda: matern(2.5, 30.0), 1e-6),
    "rough and exact": ((36, 32), lambda: matern(0.5, 3.0), 0.0),
    "line": ((1200,), lambda: matern(2.5, 40.0), 1e-10),
    "line, analytic": ((1200,), lambda: quadratic(3.0), 0.0),
    "separable": ((36, 32), lambda: rbf(12.0), 1e-8),
    "separable and short": ((36, 32), lambda: rbf(1.5), 0.0),
    "separable volume": ((12, 12, 8), lambda: rbf(4.0), 1e-8),
}


@pytest.mark.parametrize("name", STATIONS)
def test_stations_and_queries_inside_and_outside_the_grid(name, spread):
    shape, kernel, noise = STATIONS[name]
    grid = lattice(*shape)
    check(spread, kernel(), [ga.maps.pool(grid, 4), around(grid, 40)], noise, [grid, around(grid, 30)])


def test_an_outlier_does_not_stretch_the_lattice(spread):
    grid = lattice(1200)
    stations = torch.cat([around(grid, 20), torch.tensor([[1e9], [1e9 + 1]])])
    with ga.settings.memory_limit(2**29):
        check(spread, matern(1.5, 8.0), [stations], 1e-6, [grid, stations + 0.5])


def test_far_stations_that_matter_take_a_dense_root(spread):
    grid = lattice(36, 32)
    check(spread, matern(1.5, 500.0), [around(grid, 30, margin=20)], 1e-8, [grid], tolerance=1e-5)


def test_slopes_between_close_points(spread):
    grid = lattice(36, 32)
    centres = torch.stack([torch.arange(13.0, 33), -5 - 10 * torch.rand(20)], -1)  # On the faces between windows.
    ends = torch.cat([centres + sign * torch.tensor([1e-3, 0]) for sign in (1, -1)])
    slopes = ga.AffineMap(ends, torch.cat([torch.eye(20), -torch.eye(20)], 1) / 2e-3)
    check(spread, matern(2.5, 5.0), [ga.maps.pool(grid, 2)], 1e-8, [grid, slopes])


@pytest.mark.parametrize("kernel", [lambda: rbf(6.0), lambda: matern(1.5, 10.0)])
def test_a_second_grid(kernel, spread):
    grid, other = lattice(36, 32), ga.Grid(1.7 * torch.arange(12.0) + 0.3, 3.1 - 1.7 * torch.arange(12.0))
    check(spread, kernel(), [ga.maps.pool(other, 2), around(grid, 10, margin=0)], 1e-8, [grid])


def test_an_uneven_grid(spread):
    grid = ga.Grid(torch.arange(36.0) ** 1.2, torch.arange(32.0))
    check(spread, rbf(9.0), [ga.maps.pool(grid, 4), around(grid, 40, margin=0.5)], 1e-8, [grid])


def test_what_cannot_be_drawn_is_refused():
    grid = lattice(160, 160)
    model = ga.ExactAffineGP(around(grid, 20, margin=50), torch.zeros(20), kernel=matern(1.5, 3e3), noise=1e-6)
    with pytest.raises(ValueError, match="farthest points"):
        model.eval()(grid).sample()


def test_several_outputs_and_inducing_points(large_draws):
    grid = lattice(36, 30)
    pooled, stations = ga.maps.pool(grid, 3), around(grid, 40, margin=0.3)
    kernel = ga.AffineKernel([matern(2.5, 15.0), rbf(10.0)], ga.Mixing(torch.tensor([[1.0, 0.3], [0.5, -1.0]])))
    outputs = ga.ExactAffineGP(ga.stack([pooled, stations]), torch.zeros(160, 2), kernel=kernel, noise=1e-6)
    sparse = ga.VariationalAffineGP(pooled, torch.zeros(120), kernel=matern(2.5, 15.0), inducing=around(grid, 150))
    with torch.no_grad():
        next(each for name, each in sparse.named_parameters() if each.shape == (150, 150)).mul_(1e-6)
    for model in (outputs, sparse):
        posterior = model.eval()(grid)
        ratios = (posterior.sample((300,)) - posterior.mean).square().mean(0).sqrt() / posterior.stddev
        assert (ratios - 1).abs().max() < 0.2 and abs(ratios.mean() - 1) < 0.02


def test_sampled_variances_with_stations_outside():
    grid = lattice(72, 60)
    observed = ga.stack([ga.maps.pool(grid, 12), around(grid, 20, margin=0.3)])
    model = ga.ExactAffineGP(observed, torch.zeros(50), kernel=matern(2.5, 60.0), noise=1e-4).eval()
    exact = model(grid).stddev
    with ga.settings.solver_route("cg"), ga.settings.sampling_tolerance(0.08):
        errors = model(grid).stddev / exact - 1
    assert 1e-6 < errors.square().mean().sqrt() < 0.08 and errors.abs().max() < 0.3
