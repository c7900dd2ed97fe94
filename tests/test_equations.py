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
    ],
)
def test_poisson_with_a_zero_boundary(count, dimension, step, noise, nu, tolerance):
    (inner, edge), query = lattice(count, dimension), torch.rand(30, dimension)
    targets = [-dimension * math.pi**2 * sines(inner), torch.zeros(len(edge))]
    kernel = nu and kernels.ScaleKernel(kernels.MaternKernel(nu))
    model = ga.ExactAffineGP([laplacian(inner, step), edge], targets, kernel=kernel, noise=noise)
    result = assert_solves(model, query, sines(query), tolerance)
    assert result.log_likelihood == pytest.approx(log_likelihood(model).item(), abs=0.01)


def test_poisson_with_learned_noise_in_tiny_units():
    (inner, edge), query, length, size = lattice(8, 1), torch.rand(30, 1), 1e4, 1e-8
    targets = [-size * (math.pi / length) ** 2 * sines(inner), torch.zeros(2)]
    model = ga.ExactAffineGP([derivative(length * inner, 2), length * edge], targets)
    assert_solves(model, length * query, size * sines(query), 0.01)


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
    (inner, edge), query = lattice(4, 2), torch.rand(30, 2)
    edge = edge[(edge[:, 0] < 1) | (edge[:, 1] % 1 == 0)]

    def temperature(points):
        return 293 + 5 * (-0.1 * math.pi**2 * points[:, 0]).exp() * sines(points[:, 1:])

    heat = derivative(inner * units, (1, 0)) - 0.1 * units[1] ** 2 / units[0] * derivative(inner * units, (0, 2))
    model, fresh = (ga.ExactAffineGP([heat, edge * units], [torch.zeros(16), temperature(edge)], noise=0) for _ in "ab")
    assert_solves(model, AffineMap(query * units) - 293, temperature(query) - 293, 0.02)
    fresh.load_state_dict(model.state_dict())
    torch.testing.assert_close(fresh.eval()(query * units).mean, model(query * units).mean)


def test_a_learned_coefficient_does_not_shrink():
    times, seen, rate = torch.linspace(0, 3, 12), 3 * torch.rand(10), torch.nn.Parameter(torch.tensor(0.5))
    decay, targets = derivative(times, 1) + rate * AffineMap(times), (-1.5 * seen).exp() + 0.005 * torch.randn(10)
    model = ga.ExactAffineGP([decay, seen], [torch.zeros(12), targets], noise=[0, 0.005**2])
    assert ga.fit(model, uncertainty=False, progress=False).converged
    assert rate.item() == pytest.approx(1.5, rel=0.05)


def test_a_singular_corner_widens_the_error_bars():
    (inner, edge), query = lattice(5, 2), torch.rand(50, 2)
    (x, y), waves = query.mT, math.pi * torch.arange(1, 100, 2).unsqueeze(-1)
    series = 4 / waves**3 * (waves * x).sin() * (waves * (y - 0.5)).cosh() / (waves / 2).cosh()
    model = ga.ExactAffineGP([laplacian(inner), edge], [-torch.ones(25), torch.zeros(24)], noise=0)
    assert_solves(model, query, x * (1 - x) / 2 - series.sum(0), 0.05)


def test_error_bars_at_rounding_error_are_not_zero():
    (inner, edge), query, kernel = lattice(13, 1), torch.rand(30, 1), kernels.ScaleKernel(kernels.RBFKernel())
    model = ga.ExactAffineGP([laplacian(inner), edge], [inner[:, 0].exp(), edge[:, 0].exp()], kernel=kernel, noise=0)
    assert_solves(model, query, query[:, 0].exp(), 1e-5)


def of_fixed_length(length):
    return kernels.ScaleKernel(kernels.MaternKernel().initialize(lengthscale=length).requires_grad_(False))


def forced_decay(rate, times):
    return derivative(times, 1) + rate * AffineMap(times)


def test_error_bars_allow_for_a_learned_coefficient():
    def solution(t, k, start):
        return (k * (2 * t).sin() - 2 * (2 * t).cos()) / (k**2 + 4) + start * (-k * t).exp()

    def sensitivities(t):
        return torch.autograd.functional.jacobian(lambda both: solution(t, *both), torch.tensor([1.5, 1.0]))

    def build(rate):
        targets, kernel = [(2 * times).sin(), readings], of_fixed_length(2.0)
        return ga.ExactAffineGP([forced_decay(rate, times), seen], targets, kernel=kernel, noise=[0, 0.05**2])

    times, seen, rate = torch.linspace(0, 3, 20), torch.linspace(0, 1, 6), torch.nn.Parameter(torch.tensor(1.0))
    readings = solution(seen, 1.5, 1.0)
    assert_solves(model := build(rate), times, solution(times, 1.5, 1.0), 0.1)
    spread, equation = model(times).stddev, model(forced_decay(rate, times))
    least_squares = 0.05 * (sensitivities(times) @ sensitivities(seen).pinverse()).norm(dim=-1)
    torch.testing.assert_close(spread[:12], least_squares[:12], rtol=0.15, atol=0)
    assert "the map's scale" in str(model) and equation.stddev.max() < 1e-5  # It holds under each member's own rate.
    assert model(forced_decay(rate.item(), times)).stddev.max() > 0.01

    fresh = build(torch.nn.Parameter(torch.tensor(1.0)))
    fresh.load_state_dict(model.state_dict())
    torch.testing.assert_close(fresh.eval()(times).stddev, spread)
    far = model.get_fantasy_model(rate * AffineMap([1.0]), [0.0], noise=1e12)
    torch.testing.assert_close(far(times).stddev, spread)
    model.set_train_data([forced_decay(rate.item(), times), seen], [(2 * times).sin(), readings])
    assert len(model.ensemble.of(model)) > 1 and model(times).stddev[10] < spread[10] / 2


def test_a_zero_flux_does_not_make_the_readings_noise():
    points, seen, rate = torch.linspace(0, 2, 10), torch.linspace(0, 1, 8), torch.nn.Parameter(torch.tensor(1.0))
    observed = [derivative(points, 2) - rate * AffineMap(points), derivative([2.0], 1), seen]
    targets = [torch.zeros(10), [0.0], 8 * (3 - 1.5 * seen).cosh() + torch.randn(8)]
    model = ga.ExactAffineGP(observed, targets, kernel=of_fixed_length(3.0), noise=[0, 0, None])
    ga.fit(model, uncertainty=False, progress=False)
    assert rate.item() == pytest.approx(2.25, rel=0.15)


def test_a_flow_has_no_divergence():
    def velocity(points):
        return ga.stack([derivative(points, (0, 1)), -derivative(points, (1, 0))])

    def truth(points):
        x, y = 2 * points.mT
        return torch.cat([x.sin() * y.cos(), -x.cos() * y.sin()])

    points, query, steps = torch.rand(15, 2), torch.rand(20, 2), 1e-4 * torch.eye(2)
    model = ga.ExactAffineGP(velocity(points), truth(points) + 0.02 * torch.randn(30))
    assert_solves(model, velocity(query), truth(query), 0.15)
    changes = [model(velocity(query + step) - velocity(query - step)).mean.view(2, -1) / 2e-4 for step in steps]
    assert (changes[0][0] + changes[1][1]).abs().max() < 1e-6 * changes[0][0].abs().max()


def test_values_beside_their_slopes_keep_a_short_lengthscale():
    points, kernel = torch.linspace(0, 10, 12), kernels.ScaleKernel(kernels.RBFKernel())
    model = ga.ExactAffineGP(
        [points, derivative(points, 1)], [(3 * points).sin(), 3 * (3 * points).cos()], kernel=kernel, noise=0.01
    )
    query = torch.linspace(0, 10, 50)
    assert_solves(model, query, (3 * query).sin(), 0.1)
    assert kernel.base_kernel.lengthscale < 1.2
