"""Differential equations with default settings, against their closed forms."""

import math

import pytest
import torch
from gpytorch import kernels

import gpytorch_affine as ga
from gpytorch_affine import AffineMap
from gpytorch_affine.maps import derivative, difference

from .oracle import log_likelihood

pytestmark = pytest.mark.filterwarnings("error::gpytorch_affine.ConvergenceWarning")


def lattice(count, dimension):
    """The inner points of a lattice on the unit cube, and those on its faces."""
    points = torch.cartesian_prod(*[torch.linspace(0, 1, count + 2)] * dimension).view(-1, dimension)
    inner = ((points > 0) & (points < 1)).all(-1)
    return points[inner], points[~inner]


def laplacian(points, step=None):
    units = torch.eye(points.shape[-1])
    if step is None:
        return sum(derivative(points, 2 * unit) for unit in units)
    return sum(AffineMap(points - h) + AffineMap(points + h) - 2 * AffineMap(points) for h in step * units) / step**2


def sines(points):
    return (math.pi * points).sin().prod(-1)


def assert_solves(model, query, truth, tolerance):
    """The mean is near the truth, and the 95% intervals cover it without being far wider."""
    result = ga.fit(model, progress=False)
    posterior = model(query)
    errors, size = (posterior.mean - truth).abs(), truth.abs().max()
    assert result.converged and errors.max() < tolerance * size and posterior.stddev.max() < 2 * tolerance * size
    assert (errors < 1.96 * posterior.stddev).double().mean() >= 0.9
    return result


@pytest.mark.parametrize(
    ("count", "dimension", "step", "noise", "nu", "tolerance"),
    [
        (7, 2, 0.01, 0, None, 0.003),
        (8, 1, 0.02, 0, None, 0.003),
        (8, 1, 0.02, 0, 2.5, 0.03),
        (8, 1, None, None, None, 0.01),
        (4, 2, None, 0, None, 0.01),
    ],
)
def test_poisson_with_a_zero_boundary(count, dimension, step, noise, nu, tolerance):
    (inner, edge), query = lattice(count, dimension), torch.rand(30, dimension)
    targets = [-dimension * math.pi**2 * sines(inner), torch.zeros(len(edge))]
    kernel = nu and kernels.ScaleKernel(kernels.MaternKernel(nu))
    model = ga.ExactAffineGP([laplacian(inner, step), edge], targets, kernel=kernel, noise=noise)
    result = assert_solves(model, query, sines(query), tolerance)
    assert result.log_likelihood == pytest.approx(log_likelihood(model).item(), abs=0.01)


def test_a_source_that_is_constant_on_a_lattice_is_not_explained_by_ripples():
    inner, edge = lattice(7, 2)
    model = ga.ExactAffineGP([laplacian(inner, 0.02), edge], [-torch.ones(49), torch.zeros(32)], noise=0)
    ga.fit(model, progress=False)
    series = sum(4 * (-1) ** k / ((2 * k + 1) * math.pi) ** 3 / math.cosh((k + 0.5) * math.pi) for k in range(5))
    assert model([[0.5, 0.5]]).mean.item() == pytest.approx(1 / 8 - series, rel=0.02)


def test_differences_on_a_grid_are_not_called_noise():
    grid = ga.Grid(torch.linspace(0, 1, 12))
    curvature, truth = difference(difference(grid)), sines(grid.points)
    model = ga.ExactAffineGP([curvature, [0.0, 1.0]], [curvature.apply(truth), torch.zeros(2)])
    assert_solves(model, grid.points[1:-1], truth[1:-1], 0.05)


def test_the_heat_equation_in_real_units():
    units = torch.tensor([3600.0, 1e-3])  # An hour, and a millimetre.
    (inner, edge), query = lattice(5, 2), torch.rand(30, 2)
    edge = edge[(edge[:, 0] < 1) | (edge[:, 1] % 1 == 0)]

    def temperature(points):
        return 293 + 5 * (-0.1 * math.pi**2 * points[:, 0]).exp() * sines(points[:, 1:])

    heat = derivative(inner * units, (1, 0)) - 0.1 * units[1] ** 2 / units[0] * derivative(inner * units, (0, 2))
    model = ga.ExactAffineGP([heat, edge * units], [torch.zeros(25), temperature(edge)], noise=0)
    assert_solves(model, AffineMap(query * units) - 293, temperature(query) - 293, 0.02)
    fresh = ga.ExactAffineGP([heat, edge * units], [torch.zeros(25), temperature(edge)], noise=0)
    fresh.load_state_dict(model.state_dict())
    torch.testing.assert_close(fresh.eval()(query * units).mean, model(query * units).mean)


def test_values_beside_their_slopes_keep_a_short_lengthscale():
    points, kernel = torch.linspace(0, 10, 12), kernels.ScaleKernel(kernels.RBFKernel())
    model = ga.ExactAffineGP(
        [points, derivative(points, 1)], [(3 * points).sin(), 3 * (3 * points).cos()], kernel=kernel, noise=0.01
    )
    query = torch.linspace(0, 10, 50)
    assert_solves(model, query, (3 * query).sin(), 0.1)
    assert kernel.base_kernel.lengthscale < 1.2
