"""Fast summation against the dense oracle, with leaves so small that a few hundred points have several levels."""

import gc
import math
import weakref

import pytest
import torch
from gpytorch import kernels
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import gpytorch_affine as ga
from gpytorch_affine._inference import variances
from gpytorch_affine._routes.summation import interpolated, tree
from gpytorch_affine._routes.summation.geometry import kept_with

from .oracle import (
    StockGP,
    assert_close,
    assert_posterior,
    assert_same_gradients,
    constant,
    gram,
    indicator,
    log_likelihood,
    matern,
    regression,
)


@pytest.fixture(autouse=True)
def summed(monkeypatch):
    """Forces the route, and lists the orders of each matrix that it has formed or multiplied by."""
    monkeypatch.setattr(interpolated, "_LEAF_SIZES", dict.fromkeys(interpolated._LEAF_SIZES, (8, 16, 32)))
    calls, original = [], interpolated.InterpolatedKernel._sum

    def recorded(kernel, plan, *arguments):
        if plan.direct and plan.orders:
            calls.append(plan.orders)
        return original(kernel, plan, *arguments)

    monkeypatch.setattr(interpolated.InterpolatedKernel, "_sum", recorded)
    with ga.settings.covariance_route("summation"), ga.settings.solver_route("cholesky"):
        yield calls


def zones(points, count):
    return torch.cdist(points, points[torch.randperm(len(points))[:count]]).argmin(-1)


def check(observed, matrix, kernel, noise=1e-3, query=None, extra=(), targets=None):
    """The promised accuracy of the likelihood and the posterior, and as much of the gradients. Returns the model."""
    points = observed.points
    query = points[::3] + 0.01 * points.std(0) * torch.randn_like(points[::3]) if query is None else query
    if targets is None:
        with torch.no_grad():
            values, vectors = torch.linalg.eigh(matrix @ gram(kernel, points) @ matrix.T)
        targets = vectors @ ((values.clamp_min(0) + noise).sqrt() * torch.randn(len(matrix)))
    model = ga.ExactAffineGP(observed, targets, kernel=kernel, mean=constant(0.0), noise=noise)
    actual = log_likelihood(model)
    expected, *posterior = regression(kernel, 0.0, points, matrix, targets, noise, getattr(query, "points", query))
    assert (actual - expected).abs().max() < 0.01
    inputs = [*kernel.parameters(), *extra]
    for ours, theirs in zip(*(torch.autograd.grad(each, inputs) for each in (actual, expected)), strict=True):
        torch.testing.assert_close(ours, theirs, rtol=1e-3, atol=0.01)
    assert_posterior(model.eval()(query), *posterior, 1e-3, full=False)
    return model


def check_zones(points, kernel, count=40, **options):
    groups = zones(getattr(points, "points", points), count)
    return check(ga.maps.average(points, groups), indicator(groups, True), kernel, **options)


class Amplified(kernels.Kernel):
    """Not stationary, not for batches of points, and with a gradient to a tensor that it closes over."""

    def __init__(self, amplitude):
        super().__init__()
        self.amplitude = amplitude

    def forward(self, x1, x2, diag=False, **params):
        values = self.amplitude(x1)[:, None] * self.amplitude(x2) / (1 + 9 * (x1[:, None] - x2).square().sum(2))
        return values.diagonal() if diag else values


class Warped(kernels.MaternKernel):
    def forward(self, x1, x2, **params):
        return super().forward(x1.exp(), x2.exp(), **params)


def with_lengthscale(kernel, lengthscale, **others):
    return kernel.initialize(lengthscale=lengthscale, **others)


SMOOTH = {
    "matern 1/2": lambda: (matern(0.5, [0.2, 0.3], ard_num_dims=2), 0.0),
    "long": lambda: (matern(2.5, 3.0), 0.0),
    "short": lambda: (matern(1.5, 0.02), 0.0),
    "anisotropic": lambda: (matern(1.5, [0.02, 5.0], ard_num_dims=2), 1e-8),
    "rbf": lambda: (with_lengthscale(kernels.RBFKernel(), 0.4), 1e-7),
    "sum": lambda: (matern(2.5) + matern(0.5, [0.03, 0.05], 0.01, ard_num_dims=2), 0.0),
    "product": lambda: (matern(1.5) * kernels.RQKernel(), 1e-3),
    "subclass": lambda: (Warped(2.5), 1e-3),
}


@pytest.mark.parametrize("name", SMOOTH)
def test_kernels_that_are_smooth_away_from_zero(name, summed):
    kernel, noise = SMOOTH[name]()
    check_zones(torch.rand(160, 2), kernel, noise=noise)
    assert summed


def test_a_users_own_kernel(summed):
    slope = torch.tensor(0.5, requires_grad=True)
    check_zones(torch.rand(120, 2), Amplified(lambda x: 1 + slope * x[:, 0]), extra=[slope])
    assert summed


class Tilted(kernels.MaternKernel):
    """Stationary at a tilt of zero, but not its gradient."""

    def forward(self, x1, x2, **params):
        return super().forward(x1 + self.tilt * x1.square(), x2 + self.tilt * x2.square(), **params)


@pytest.mark.parametrize(("tilt", "learned"), [(0.0, False), (0.0, True), (1e-3, False)])
def test_a_subclass_shares_blocks_only_if_it_is_stationary(tilt, learned):
    kernel, grid = Tilted(1.5), ga.Grid(torch.linspace(0, 1, 100))
    kernel.tilt = torch.nn.Parameter(torch.tensor(tilt)) if learned else tilt
    model = check_zones(grid, kernel, count=12)
    (_, _, geometry), *_ = kept_with(model.observed.matrix)._entries[-1:]
    assert geometry.tree.layout.stationary == (not tilt and not learned)


ROUGH = {
    "compact support": lambda: with_lengthscale(kernels.PiecewisePolynomialKernel(q=0), 0.5),
    "short period": lambda: with_lengthscale(kernels.PeriodicKernel(), 1.0, period_length=0.03),
    "narrow peaks": lambda: with_lengthscale(kernels.PeriodicKernel(), 0.001, period_length=0.4),
    "product of axes": lambda: matern(0.5, active_dims=[0]) * matern(0.5, active_dims=[1]),
    "odd at one point": lambda: Amplified(lambda x: 1 + 1.0 * ((x - 0.37).abs().amax(1) < 1e-4)) * matern(),
}


@pytest.mark.parametrize("name", ROUGH)
def test_other_kernels_are_right_too(name):
    points = torch.rand(160, 2)
    points[7] = 0.37
    check_zones(points, ROUGH[name]())


def test_it_refines_a_start_that_is_too_coarse(monkeypatch, summed):
    for module in ("_planning.plan", "_inference.accuracy"):
        monkeypatch.setattr(f"gpytorch_affine.{module}.first_accuracy", lambda *_: 1e-3)
    check_zones(torch.rand(160, 2), matern(2.5, 0.5), noise=0.0)
    nodes = [math.prod(orders[min(orders)]) for orders in summed]
    assert max(nodes) > 4 * nodes[0]


def test_threads_share_the_panels(two_threads, summed):
    check_zones(torch.rand(100, 1), matern(), count=8)
    assert summed


def test_the_tolerance_can_be_set():
    points = torch.rand(160, 2)
    groups, kernel, targets = zones(points, 40), matern(), torch.randn(40)
    model = ga.ExactAffineGP(ga.maps.total(points, groups), targets, kernel=kernel, mean=constant(0.0), noise=1.0)
    expected, *posterior = regression(kernel, 0.0, points, indicator(groups), targets, 1.0, points)
    with ga.settings.summation_tolerance(1e-8):
        assert abs(log_likelihood(model) - expected) < 1e-7
        assert_posterior(model.eval()(points), *posterior, 1e-8)


POINTS = {
    "line": lambda: torch.rand(300, 1),
    "cube": lambda: torch.rand(300, 3) * torch.tensor([1.0, 0.4, 0.1]),
    "flat": lambda: torch.rand(300, 2) * torch.tensor([1.0, 0.0]),
    "clusters": lambda: (
        torch.rand(4, 1, 2).add(torch.logspace(-3, -1, 4)[:, None, None] * torch.randn(4, 40, 2)).flatten(0, 1)
    ),
    "repeated": lambda: torch.rand(12, 2).repeat(25, 1) + (torch.arange(300) > 250)[:, None] * torch.rand(300, 2),
    "far origin": lambda: 5e6 + torch.rand(300, 2),
    "grid": lambda: ga.Grid(torch.linspace(1, 0, 21), torch.linspace(0, 0.6, 19)),
    "thin grid": lambda: ga.Grid(torch.linspace(0, 1, 100), torch.linspace(0, 1, 3), [2.0]),
    "uneven grid": lambda: ga.Grid(torch.linspace(0, 1, 20) ** 2, torch.linspace(0, 1, 19)),
}


@pytest.mark.parametrize("name", POINTS)
def test_any_points(name, summed):
    support = POINTS[name]()
    check_zones(support, matern(), count=12, query=support)
    assert summed


@pytest.mark.parametrize("kind", ["overlapping", "dense", "rays", "learned", "dependent"])
def test_any_rows(kind, summed):
    grid = ga.Grid(torch.linspace(0, 1, 18), torch.linspace(0, 1, 18))
    points, weights, groups = torch.rand(160, 2), torch.nn.Parameter(torch.rand(160)), torch.arange(160) % 9
    if kind == "rays":
        observed = ga.maps.rays(grid, torch.rand(30, 2), torch.rand(30, 2))
        check(observed, observed.matrix.to_dense(), matern())
    elif kind == "learned":
        check(ga.maps.total(points, groups, weights), indicator(groups) * weights, matern(), extra=[weights])
    elif kind == "dependent":
        observed = ga.stack([ga.maps.total(points, groups), ga.maps.total(points, groups % 3)])
        targets, kernel = observed.apply(points.sum(-1)), matern()
        model = ga.ExactAffineGP(observed, targets, kernel=kernel, mean=constant(0.0), noise=0.0).eval()
        _, *posterior = regression(kernel, 0.0, points, indicator(groups), targets[:9], 0.0, points)
        assert_posterior(model(points), *posterior, 1e-3, full=False)
    else:
        matrix = torch.randn(8, 160) * (torch.rand(8, 160) < (0.1 if kind == "overlapping" else 1))
        check(ga.AffineMap(points, matrix.to_sparse() if kind == "overlapping" else matrix), matrix, matern())
    assert summed


def test_products_and_cross_covariances_have_gradients_to_scales_and_batches(summed, monkeypatch):
    monkeypatch.setattr("gpytorch_affine._support.memory.tile_size", lambda device: 64)  # Many panels and chunks.
    first, second, slope = torch.rand(120, 1), torch.rand(150, 1), torch.tensor(0.7, requires_grad=True)
    base = kernels.MaternKernel(1.5, batch_shape=torch.Size([2])).initialize(
        lengthscale=torch.tensor([[[0.2]], [[0.9]]])
    )
    kernel = ga.AffineKernel(base, ga.Pointwise(lambda x: 1 + slope * x[..., 0]))
    for other in (first, second):
        expected = (1 + slope * first[:, :1]) * gram(base, first, other) * (1 + slope * other[:, 0])
        vectors, lazy = torch.randn(len(other), 2, requires_grad=True), kernel(first, other).evaluate_kernel()
        assert_same_gradients(lazy @ vectors, expected @ vectors, [slope, vectors, *base.parameters()])
        assert_same_gradients(lazy.to_dense(), expected, [slope, *base.parameters()])
    assert summed


@pytest.mark.parametrize("route", ["summation", "auto"])
def test_noise_free_totals_are_kept(route, summed, monkeypatch):
    """Left to itself, the planner forms S by summation on a grid, but multiplies by FFT."""
    monkeypatch.setattr(interpolated, "_CALLS", 0)
    monkeypatch.setattr("gpytorch_affine._routes.summation.route._FEWEST_POINTS", 0)
    monkeypatch.setattr("gpytorch_affine._routes.summation.route.FastSummation._forms", lambda self: True)
    grid = ga.Grid(torch.arange(100.0), torch.arange(100.0)) if route == "auto" else torch.rand(400, 2) * 100
    observed = ga.maps.total(grid, zones(getattr(grid, "points", grid), 400 if route == "auto" else 40))
    targets = torch.randn(len(observed))
    with ga.settings.covariance_route(route):
        mean = ga.ExactAffineGP(observed, targets, kernel=matern(1.5, 10.0), noise=0.0).eval()(grid).mean
    assert_close(observed.apply(mean), targets, 1e-9)
    assert summed


@pytest.mark.parametrize("orders", [(10, 14), (2, 4)])
def test_variances_at_many_points(orders, monkeypatch):
    """With orders that are far too low, the check must send the rows to the plain formula."""
    monkeypatch.setattr(variances, "_ORDERS", {2: orders})
    monkeypatch.setattr(variances, "_CLUSTER_SIZES", (0, 0.25))
    monkeypatch.setattr(interpolated, "_LEAF_SIZES", {"stationary": (64, 64)})
    explained, original = [], variances._Clusters.explain
    monkeypatch.setattr(variances._Clusters, "explain", lambda *given: explained.append(given[1]) or original(*given))
    monkeypatch.setattr("gpytorch_affine._inference.observations._HELD_ENTRIES", 0)
    points = torch.rand(300, 2) * torch.tensor([4.0, 1.0])
    check_zones(points, matern(1.5, 1.0), count=150, noise=0.0, query=torch.rand(560, 2) * torch.tensor([4.0, 1.0]))
    assert [len(clusters) > 0 for clusters in explained] == [True, orders[0] == 2]


def test_an_own_model_with_gaps_and_a_fantasy(summed):
    points, query, targets = torch.rand(300, 2), torch.rand(100, 2), torch.randn(30)
    groups, kernel = zones(points, 30), matern()
    observed, matrix = ga.maps.average(points, groups), indicator(groups, True)
    _, *posterior = regression(kernel, 0.0, points, matrix, targets, 0.05, query)
    block = ga.Block(observed)
    own = StockGP(block.inputs(observed), targets, constant(0.0), ga.AffineKernel(kernel, block))
    assert_posterior(own.eval()(block.inputs(query)), *posterior, 1e-3, full=False)
    gappy = targets.clone().index_fill(0, torch.tensor([3]), torch.nan)
    model = ga.ExactAffineGP(observed, gappy, kernel=kernel, mean=constant(0.0), noise=0.05).eval()
    model(query)
    assert_posterior(
        model.get_fantasy_model(observed[[3]], targets[[3]], noise=0.05)(query), *posterior, 1e-3, full=False
    )
    assert summed


def test_geometry_is_built_once_follows_the_points_and_dies_with_them(monkeypatch):
    built, original = [], tree.Tree.__init__
    monkeypatch.setattr(tree.Tree, "__init__", lambda *given: built.append(weakref.ref(given[0])) or original(*given))
    points = torch.rand(300, 2)
    groups = zones(points, 20)
    observed, targets = ga.maps.average(points, groups), torch.randn(20)
    for lengthscale in (0.2, 0.5):
        kernel = matern(1.5, lengthscale) + matern(0.5, 0.05)
        log_likelihood(model := ga.ExactAffineGP(observed, targets, kernel=kernel, mean=constant(0.0), noise=0.1))
    assert len(built) == 1
    observed.points.copy_(points.flip(0))
    expected = regression(kernel, 0.0, observed.points, indicator(groups, True), targets, 0.1, points[:1])[0]
    assert abs(log_likelihood(model) - expected) < 0.01
    del observed, model
    gc.collect()
    assert not any(each() for each in built)


def test_routes_show_that_it_gave_way():
    points = torch.rand(300, 2)
    assert check_zones(points, matern()).routes().covariance == ("summation",)
    assert check_zones(points, ROUGH["short period"]()).routes().covariance == ("tiles",)


def test_the_planner_takes_it_only_where_it_pays(monkeypatch):
    def routes(count, dimension, **options):
        observed = ga.maps.average(torch.rand(count, dimension, **options), torch.arange(count) % 100)
        return ga.ExactAffineGP(observed, torch.zeros(100)).routes().covariance

    monkeypatch.undo()
    with ga.settings.covariance_route("auto"):
        assert routes(50_000, 2) == routes(50_000, 1) == ("summation",)
        assert routes(2000, 2) == routes(50_000, 4) == ("radial",)
    with pytest.raises(ValueError, match="'summation' route does not apply"):
        routes(1000, 4)


@settings(max_examples=6, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    st.sampled_from([0.5, 1.5, 2.5]),
    st.integers(1, 2),
    st.integers(20, 200),
    st.sampled_from([0.0, 1e-6, 1.0]),
    st.integers(0, 10**6),
)
def test_random_problems(nu, dimension, count, noise, seed):
    torch.manual_seed(seed)
    points, lengthscales = torch.rand(count, dimension) ** 2, 10 ** (-2 * torch.rand(dimension))
    check_zones(points, matern(nu, lengthscales, ard_num_dims=dimension), count=8, noise=noise)
