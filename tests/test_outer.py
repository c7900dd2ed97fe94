"""maps.outer against dense algebra on the product of its points."""

import copy
import pickle

import numpy as np
import pandas as pd
import pytest
import torch
import xarray as xr
from gpytorch import kernels
from gpytorch.means import ZeroMean

import gpytorch_affine as ga

from .oracle import assert_close, distances, gram

CELLS, DAYS = ga.Grid(np.arange(4.0), 9 - np.arange(6.0)), ga.Grid(np.arange(10.0))
ZONES, MONTHS = np.arange(24).reshape(4, 6) % 5, np.repeat([0, 1, 2], [3, 2, 5])
CUBE = ga.Grid(*CELLS.axes, *DAYS.axes)
EDGES = np.array([0.0, 3.0, 4.5, 9.0])


def matern(*dims, nu=1.5):
    kernel = kernels.MaternKernel(nu, ard_num_dims=len(dims), active_dims=dims)
    kernel.lengthscale = 2 + torch.rand(len(dims))
    return kernel


KERNELS = {
    "product": lambda: kernels.ScaleKernel(matern(0, 1) * matern(2)),
    "sum in time": lambda: (matern(2) + kernels.ScaleKernel(kernels.PeriodicKernel(active_dims=[2]))) * matern(1, 0),
    "rbf": lambda: kernels.RBFKernel(ard_num_dims=3),
    "main effects": lambda: matern(0, 1) * matern(2) + matern(1) + matern(2) + kernels.ConstantKernel(),
    "not separable": lambda: matern(0, 1, 2) + matern(2),
}


def space(kind):
    return ga.maps.average(CELLS if kind == "grid" else CELLS.points + 0.3 * torch.rand(24, 2), ZONES.ravel())


def dense_posterior(covariance, observed, targets, noise, query):
    """The log likelihood, mean and covariance, from ``covariance(points, points)`` and the maps' entries."""
    present = ~targets.isnan()
    seen, asked, y = observed.matrix.to_dense()[present], query.matrix.to_dense(), targets[present]
    marginal = seen @ covariance(observed.points, observed.points) @ seen.T + noise * torch.eye(len(y))
    cross = asked @ covariance(query.points, observed.points) @ seen.T
    prior, gain = asked @ covariance(query.points, query.points) @ asked.T, torch.linalg.solve(marginal, cross.T).T
    return torch.distributions.MultivariateNormal(0 * y, marginal).log_prob(y), gain @ y, prior - gain @ cross.T


def check(model, covariance, queries, noise=0.01):
    observed, targets, parameters = model.observed, model.train_targets, list(model.covar_module.parameters())
    actual = model.likelihood(model.train()(observed)).log_prob(targets)
    expected = dense_posterior(covariance, observed, targets, noise, observed)[0]
    assert_close(actual, expected)
    assert_close(
        *(torch.cat([g.flatten() for g in torch.autograd.grad(v, parameters)]) for v in (actual, expected)), 1e-6
    )
    for query in queries:
        posterior, (_, mean, joint) = model.eval()(query), dense_posterior(covariance, observed, targets, noise, query)
        assert_close(posterior.mean, mean, 1e-6)
        assert_close(posterior.variance, joint.diagonal(), 1e-6)
        assert_close(posterior.covariance_matrix, joint, 1e-6)


def queries():
    return [
        ga.AffineMap(CUBE),
        ga.maps.pool(CUBE, 2),
        ga.AffineMap(8 * torch.rand(7, 3)),
        ga.maps.outer(space(""), [4.4]),
    ]


def test_rows_are_the_kronecker_product_on_the_product_of_the_points():
    first, second = ga.stack([space("points"), ga.maps.pool(CELLS, 2)]), ga.maps.boxes(EDGES[:-1], EDGES[1:], 2)
    product = ga.maps.outer(first, second)
    assert product.shape == (11, 3)
    values = torch.sin(first.points.sum(-1, keepdim=True) * second.points.T)
    expected = first.matrix.to_dense() @ values @ second.matrix.to_dense().T
    assert_close(product.apply(torch.sin(product.points[:, :2].sum(-1) * product.points[:, 2])), expected.flatten())
    single, cube = ga.maps.outer(space("points"), second), torch.randn(4, 6, 6)
    assert_close(single.apply(cube), single.matrix.to_dense() @ cube.flatten())
    assert ga.maps.outer(ga.maps.pool(CELLS, 2), DAYS).grid == ga.maps.pool(CUBE, (2, 2, 1)).grid


@pytest.mark.parametrize("gaps", [False, True])
@pytest.mark.parametrize(
    ("kind", "name"), [("grid", "product"), ("grid", "main effects"), *(("points", name) for name in KERNELS)]
)
def test_likelihood_and_posterior(kind, name, gaps):
    observed, targets, kernel = (
        ga.maps.outer(space(kind), ga.maps.average(DAYS, MONTHS)),
        torch.randn(5, 3),
        KERNELS[name](),
    )
    targets[[1, 4], [0, 2]] = torch.nan if gaps else 0
    model = ga.ExactAffineGP(observed, targets, kernel=kernel, mean=ZeroMean(), noise=0.01)
    with ga.settings.solver_route("auto" if name in ("main effects", "not separable") else "kronecker"):
        check(model, lambda *points: gram(kernel, *points), queries())


def test_exact_rows_with_gaps_keep_the_kronecker_solver():
    observed, targets, kernel = ga.maps.outer(space("grid"), DAYS), torch.randn(5, 10), KERNELS["product"]()
    targets[1, 3:6] = torch.nan
    model = ga.ExactAffineGP(observed, targets, kernel=kernel, mean=ZeroMean(), noise=0)
    with ga.settings.solver_route("kronecker"):
        check(model, lambda *points: gram(kernel, *points), queries()[:1], noise=0)


def test_other_rows_beside_a_product():
    maps = [ga.maps.outer(space("grid"), DAYS), ga.maps.outer(CELLS, ga.maps.pool(DAYS, 5)), 5 * torch.rand(4, 3)]
    observed, kernel = ga.stack(maps), KERNELS["product"]()
    model = ga.ExactAffineGP(observed, torch.randn(len(observed)), kernel=kernel, mean=ZeroMean(), noise=0.01)
    check(model, lambda *points: gram(kernel, *points), queries())


def test_the_default_kernel_is_a_product_of_two_fields():
    observed = ga.maps.outer(space("grid"), ga.maps.average(DAYS, MONTHS))
    model = ga.ExactAffineGP(observed, torch.randn(15), mean=ZeroMean(), noise=0.01)
    kernel = model.covar_module
    kernel.raw_fine_variance.copy_(torch.tensor([0.3, 0.1]).log())

    def covariance(first, second):
        result = kernel.outputscale
        for axes, share in zip((slice(2), slice(2, 3)), kernel.fine_variance / kernel.outputscale, strict=True):
            r = distances(first[:, axes], second[:, axes], kernel.base_kernel.lengthscale[:, axes] / 3**0.5)
            fine = distances(first[:, axes], second[:, axes], kernel.fine_kernel.lengthscale[:, axes])
            result = result * ((1 + r) * torch.exp(-r) + share * torch.exp(-(fine**2) / 2))
        return result

    check(model, covariance, queries())
    points = 8 * torch.rand(3, 2, 3)
    assert_close(model(points).covariance_matrix[1], model(points[1]).covariance_matrix)


@pytest.mark.parametrize("name", ["product", "not separable"])
@pytest.mark.parametrize("time_first", [False, True])
def test_boxes_in_a_product_are_true_integrals(name, time_first):
    zones, targets = ga.maps.average(3 * torch.rand(4, 2), [0, 0, 1, 2]), torch.randn(9)
    dims = ((1, 2), (0,)) if time_first else ((0, 1), (2,))
    kernel = matern(*dims[0]) * matern(*dims[1], nu=0.5) if name == "product" else matern(0, 1, 2)

    def by_months(lower, upper, nodes=None):
        return ga.maps.outer(*(zones, ga.maps.boxes(lower, upper, nodes))[:: -1 if time_first else 1])

    options = {"kernel": kernel, "noise": 0, "trend": lambda x: x[:, dims[1]].sin() + x[:, dims[0][:1]] ** 2}
    model, fine = (
        ga.ExactAffineGP(by_months(EDGES[:-1], EDGES[1:], n), targets, **options).eval() for n in (None, 100)
    )
    points = torch.rand(5, 3) * 3
    actual, expected = model(points), fine(points)
    assert ((actual.mean - expected.mean).abs() < 0.05 * expected.stddev).all()
    assert_close(actual.variance / expected.variance, torch.ones(5), 0.05)
    whole, shares = model(by_months([0.0], [9.0])), torch.tensor(np.diff(EDGES) / 9)
    assert_close(whole.mean, shares @ targets.view(3, 3) if time_first else targets.view(3, 3) @ shares, 1e-6)
    assert whole.stddev.max() < 1e-5


@pytest.mark.parametrize("query", [CUBE, 5 * torch.rand(6, 3, dtype=torch.float64)])
@pytest.mark.parametrize("kernel", [None, "product"])
def test_draws_have_the_posteriors_moments_and_keep_exact_rows(query, kernel, monkeypatch):
    monkeypatch.setattr("gpytorch_affine._inference.covariance.FEW_VALUES", 0)
    observed, targets = ga.maps.outer(space("grid"), ga.maps.average(DAYS, MONTHS)), torch.randn(15)
    posterior = ga.ExactAffineGP(observed, targets, kernel=kernel and KERNELS[kernel](), noise=0).eval()(query)
    draws = posterior.sample((4000,))
    assert_close(draws.T.cov(), posterior.covariance_matrix, 0.1)
    if query is CUBE:
        assert_close(observed.apply(draws[0]), targets, 1e-6)


def test_tables_are_matched_to_both_maps_by_label():
    zones, months = ga.maps.average(CELLS, np.array(list("abcde"))[ZONES]), ga.maps.average(DAYS, MONTHS + 7)
    observed, values = ga.maps.outer(zones, months), torch.randn(5, 3)
    table = pd.DataFrame(values.numpy(), zones.labels, months.labels).iloc[::-1, [1, 2, 0]]
    for targets in (table, table.T, table.stack(), xr.DataArray(table), xr.DataArray(table).T):
        assert_close(ga.ExactAffineGP(observed, targets).train_targets, values.flatten())
    assert_close(ga.ExactAffineGP(observed[values > 0], table.stack()).train_targets, values[values > 0])
    assert ga.ExactAffineGP(observed, table.stack().drop(("a", 8))).train_targets.isnan().nonzero().item() == 1
    with pytest.raises(ValueError, match="no value for the label 'e'"):
        ga.ExactAffineGP(observed, table.iloc[1:])


def test_a_product_on_the_sphere_with_dates():
    coordinates = {"time": pd.date_range("2024", periods=4), "lat": [50.0, 60, 70, 80], "lon": [170.0, 180, 190, 200]}
    data = xr.DataArray(torch.randn(4, 4, 4).numpy(), coordinates)
    cube, days, cells = (ga.Grid.from_xarray(data, dims) for dims in (None, ["time"], ["lat", "lon"]))
    observed, pooled = ga.maps.outer(days, ga.maps.pool(cells, 2)), ga.maps.pool(cube, (1, 2, 2))
    assert_close(observed.apply(data.T), pooled.apply(data))
    kernel = matern(0) * matern(1, 2, 3)
    kernel.kernels[1].lengthscale = 2000.0
    first, second = (
        ga.ExactAffineGP(m, pooled.apply(data), kernel=kernel, noise=0.1).eval() for m in (observed, pooled)
    )
    assert_close(first(cube).mean, second(cube).mean)
    assert_close(first(cube).variance, second(cube).variance)
    assert "kronecker" in first.routes(cube).covariance


def test_a_fit_covers_detail_below_the_zones_and_survives_storage():
    cells, days = ga.Grid(np.arange(12.0), np.arange(12.0)), ga.Grid(np.arange(12.0))
    roots = [
        torch.linalg.cholesky(gram(matern(*range(len(g.shape)), nu=0.5), g.points)).detach() for g in (cells, days)
    ]
    truth, observed = (
        (roots[0] @ torch.randn(144, 12) @ roots[1].T).flatten(),
        ga.maps.outer(ga.maps.pool(cells, 3), days),
    )
    model, again = (ga.ExactAffineGP(observed, observed.apply(truth), noise=0) for _ in range(2))
    assert ga.fit(model).converged
    posterior = model(query := ga.maps.outer(cells, days))
    assert 0.7 < ((posterior.mean - truth) / posterior.stddev).std() < 1.2
    again.load_state_dict(model.state_dict())
    for other in (again.eval(), copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert_close(other(query).variance, posterior.variance)


@pytest.mark.parametrize("scale", [None, 2.0])
def test_a_learned_factor_gets_its_gradient(scale):
    places, weights = torch.nn.Parameter(torch.rand(3, 2)), torch.nn.Parameter(torch.rand(2, 10))
    observed, kernel, targets = ga.maps.outer(places, ga.AffineMap(DAYS, weights)), KERNELS["product"](), torch.randn(6)
    observed = observed if scale is None else scale * observed
    model = ga.ExactAffineGP(observed, targets, kernel=kernel, mean=ZeroMean(), noise=0.01)
    expected = dense_posterior(lambda *points: gram(kernel, *points), observed, targets, 0.01, observed)[0]
    actual = model.likelihood(model(observed)).log_prob(targets)
    for pair in zip(*(torch.autograd.grad(each, [places, weights]) for each in (actual, expected)), strict=True):
        assert_close(*pair, 1e-6)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: ga.maps.outer(ga.AffineMap(DAYS) + 1, CELLS), "has an offset"),
        (lambda: ga.maps.outer(DAYS, torch.rand(2, 3, 1)), "is a batch"),
        (lambda: ga.maps.outer(*[ga.AffineMap(DAYS, output=0)] * 2), "Both maps name"),
        (lambda: ga.maps.outer(torch.rand(10**5, 2), torch.rand(10**5)), "memory limit"),
        (lambda: ga.ExactAffineGP(ga.maps.outer(space("grid"), DAYS), np.zeros((10, 5))), r"expected \(5, 10\)"),
    ],
)
def test_bad_input_is_explained(build, message):
    with pytest.raises(ValueError, match=message):
        build()
