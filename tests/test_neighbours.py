"""Work by each row's neighbours: likelihoods, preconditioned solves, variances, draws, and fits on samples."""

import numpy as np
import pytest
import torch
from gpytorch import kernels
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.spatial import KDTree

import gpytorch_affine as ga
from gpytorch_affine._covariances.base import WrappedOperator
from gpytorch_affine._fit import samples, subset
from gpytorch_affine._planning import plan
from gpytorch_affine._priors import box_means, draws
from gpytorch_affine._priors.terms import prior_covariance
from gpytorch_affine._routes.summation.gridded import gridded_kernel
from gpytorch_affine._solvers import cg
from gpytorch_affine._solvers.neighbours import factor, layout
from gpytorch_affine._solvers.neighbours.groups import ordered_groups
from gpytorch_affine._solvers.neighbours.likelihood import by_neighbours
from gpytorch_affine._solvers.sampling import draws_needed
from gpytorch_affine._solvers.stand_in import StandIn

from .oracle import assert_close, assert_same_gradients, constant, gram, log_density, log_likelihood, matern


class Own(kernels.Kernel):
    def forward(self, x1, x2, diag=False, **params):
        assert x1.dim() == 2
        return 1 / (1 + 30 * self.covar_dist(x1, x2, diag=diag))


def square(side):
    return ga.Grid(torch.linspace(0, 1, side), torch.linspace(0, 1, side))


def zones(count, rows):
    points = torch.rand(count, 2)
    return ga.maps.average(points, KDTree(points[:rows]).query(points)[1])


def stations_and_totals():
    points = torch.rand(700, 2)
    return ga.stack([ga.AffineMap(points), ga.maps.average(points, torch.arange(700) % 3)])


def blur():
    return ga.maps.convolve(square(28), torch.tensor([[0.0, 0.1, 0.1], [0.1, 0.3, 0.1], [0.0, 0.1, 0.2]]))


LAYOUTS = {
    "line": lambda: (ga.AffineMap(torch.rand(700, 1)), matern(0.5)),
    "plane": lambda: (
        ga.AffineMap(torch.rand(700, 2) * torch.tensor([1e3, 1])),
        matern(1.5, [200, 0.2], ard_num_dims=2),
    ),
    "space": lambda: (ga.AffineMap(torch.rand(700, 3)), matern(2.5)),
    "clusters": lambda: (ga.AffineMap(torch.rand(7, 2).repeat(100, 1) + 0.02 * torch.randn(700, 2)), matern(0.5)),
    "zones": lambda: (zones(1400, 600), matern() + matern(0.5, 0.05)),
    "wide rows": lambda: (stations_and_totals(), matern()),
    "blur": lambda: (blur(), matern()),
    "separable with gaps": lambda: (ga.AffineMap(square(28))[torch.arange(784) % 9 > 0], kernels.RBFKernel()),
    "stations on a raster": lambda: (ga.stack([blur(), ga.AffineMap(torch.rand(60, 2))]), matern()),
    "own kernel": lambda: (ga.AffineMap(torch.rand(600, 2)), Own()),
}


def problem(name, noise=0.01):
    """A model of a draw from its prior, with uneven noise; its dense A; and S."""
    observed, kernel = LAYOUTS[name]()
    matrix, noises = observed.matrix.to_dense(), noise * (0.2 + torch.rand(len(observed)))
    marginal = matrix @ gram(kernel, observed.points).detach() @ matrix.T + noises.diag()
    targets = 0.4 + torch.linalg.cholesky(marginal) @ torch.randn(len(matrix))
    return ga.ExactAffineGP(observed, targets, kernel=kernel, mean=constant(0.4), noise=noises), matrix, marginal


@pytest.fixture(autouse=True)
def however_quick(monkeypatch):
    monkeypatch.setattr("gpytorch_affine._inference.nearby._LEAST_SECONDS", 0.0)


def rms(values):
    return values.square().mean().sqrt()


@settings(max_examples=15, deadline=None)
@given(st.integers(1, 400), st.integers(1, 4), st.sampled_from([8, 32]), st.booleans())
def test_each_row_is_in_one_group_and_given_only_earlier_rows(count, dimension, size, repeats):
    centres = np.random.default_rng(count).random((count, dimension)).round(1 if repeats else 12)
    seen = set()
    for members, nearest in zip(*ordered_groups(centres, size, 24), strict=True):
        members, nearest = members[members >= 0].tolist(), nearest[nearest >= 0].tolist()
        assert len(set(nearest)) == len(nearest) and seen >= set(nearest) and seen.isdisjoint(members)
        seen.update(members)
    assert seen == set(range(count))


@pytest.mark.parametrize("name", LAYOUTS)
def test_means_are_exact_in_few_steps_and_deviations_within_tolerance(name, monkeypatch):
    model, matrix, marginal = problem(name)
    points, steps, iterate = model.observed.points, [], cg._iterate
    query = points[torch.randint(len(points), (900,))] + 0.1 * points.std(0) * torch.randn(900, points.shape[1])

    def counted(*arguments):
        solution, history = iterate(*arguments)
        steps.append(len(history))
        return solution, history

    monkeypatch.setattr(cg, "_iterate", counted)
    with ga.settings.solver_route("cg"), torch.no_grad():
        posterior = model.eval()(query)
        deviations = posterior.stddev
        cross, inverse = gram(model.covar_module, query, points) @ matrix.T, marginal.inverse()
        expected = (gram(model.covar_module, query).diag() - (cross @ inverse * cross).sum(-1)).sqrt()
    assert ((posterior.mean - 0.4 - cross @ inverse @ (model.train_targets - 0.4)) / expected).abs().max() < 1e-4
    assert rms(deviations / expected - 1) < 0.02
    assert max(steps) < 30 and len(steps) < 12


def test_a_long_solve_stops_well_inside_the_posterior(monkeypatch):
    monkeypatch.setattr(cg, "_LONG_SOLVE", 0.0)
    model, _, _ = problem("wide rows")
    exact = model.eval()(model.observed)
    with ga.settings.solver_route("cg"):
        assert 1e-6 < ((model(model.observed).mean - exact.mean) / exact.stddev).abs().max() < 0.02


@pytest.mark.parametrize("name", ["plane", "wide rows"])
def test_leave_one_out(name):
    model, _, marginal = problem(name)
    with ga.settings.solver_route("cg"):
        left_out = model.leave_one_out()
    inverse = marginal.inverse()
    assert 0 < rms((left_out.variance * inverse.diag()).sqrt() - 1) < 0.02
    assert rms(left_out.standardised - inverse @ (model.train_targets - 0.4) / inverse.diag().sqrt()) < 0.02


@pytest.mark.parametrize("name", LAYOUTS)
def test_the_likelihood_is_close(name):
    model, _, marginal = problem(name)
    with by_neighbours(), ga.settings.solver_route("neighbours"):
        assert abs(log_likelihood(model) - log_density(marginal, model.train_targets - 0.4)) < 0.02 * len(marginal)


@pytest.mark.parametrize("kind", ["points", "trend", "outputs", "learned weights"])
def test_the_likelihood_is_exact_with_all_earlier_rows_for_neighbours(kind, monkeypatch):
    monkeypatch.setattr(layout, "_FEWEST_ROWS", 0)
    monkeypatch.setattr(layout, "_LARGEST_SHARE", 10)
    monkeypatch.setattr(factor, "_GROUP_SIZE", 16)
    monkeypatch.setattr(factor, "_NEIGHBOURS", [600])
    observed, kernel = ga.AffineMap(torch.rand(61, 2)), matern(1.5, [0.2, 0.4], ard_num_dims=2)
    if kind == "outputs":
        kernel = kernels.MultitaskKernel(kernel, 2)
    if kind == "learned weights":
        observed = ga.maps.average(torch.rand(150, 2), torch.arange(150) % 61, torch.nn.Parameter(1 + torch.rand(150)))
    targets = torch.randn(61, 2) if kind == "outputs" else torch.randn(61)
    targets[3] = torch.nan
    model = ga.ExactAffineGP(observed, targets, kernel=kernel, trend="linear" if kind == "trend" else None)
    with by_neighbours(), ga.settings.solver_route("neighbours"):
        actual = log_likelihood(model)
    with ga.settings.solver_route("cholesky"):  # Which other tests hold to the oracle, in each of these cases.
        assert_same_gradients(actual, log_likelihood(model), list(model.parameters()), 1e-7)


def test_the_noise_of_wide_rows_is_judged_given_the_local_ones():
    points, kernel = torch.rand(700, 2), matern()
    field = torch.linalg.cholesky(gram(kernel, points).detach() + 1e-9 * torch.eye(700)) @ torch.randn(700)
    means = ga.maps.average(points, torch.arange(700) % 6)
    targets = [field + 0.1 * torch.randn(700), means.apply(field) + 0.02 * torch.randn(6)]
    model = ga.ExactAffineGP([points, means], targets, kernel=kernel, noise=[0.01, None], trend="linear")
    (noise,) = model.likelihood.parameters()
    with by_neighbours(), ga.settings.solver_route("neighbours"):
        actual = torch.autograd.grad(log_likelihood(model), noise)[0]
    assert_close(actual, torch.autograd.grad(log_likelihood(model), noise)[0], 1e-3)


def test_repeated_exact_rows_add_nothing():
    points, kernel = torch.rand(600, 2), matern(0.5)
    values = torch.linalg.cholesky(gram(kernel, points).detach()) @ torch.randn(600)
    model = ga.ExactAffineGP(points.repeat(2, 1), values.repeat(2), kernel=kernel, mean=constant(0.0), noise=0)
    with by_neighbours(), ga.settings.solver_route("neighbours"):
        assert abs(log_likelihood(model) - log_density(gram(kernel, points), values)) < 6
    with ga.settings.solver_route("cg"):
        assert_close(model.eval()(points).mean, values, 1e-6)
        query = torch.rand(300, 2)
        cross = gram(kernel, query, points).detach()
        expected = (gram(kernel, query).diag() - (cross @ gram(kernel, points).inverse() * cross).sum(-1)).sqrt()
        assert rms(model(query).stddev / expected - 1) < 0.02


def test_a_long_exact_series_is_not_factorised(monkeypatch):
    monkeypatch.setattr(plan.CholeskySolver, "__init__", None)
    times = 1.0 * torch.arange(9000) + 0.3 * torch.rand(9000)
    kernel = matern(0.5, 5.0)
    model = ga.ExactAffineGP(times, (times / 7).sin(), kernel=kernel, mean=constant(0.0), noise=0).eval()
    near, query = times[90:110].unsqueeze(-1), torch.tensor([[100.5]])  # This kernel is Markov.
    expected = gram(kernel, query, near) @ torch.linalg.solve(gram(kernel, near), (near / 7).sin())
    assert_close(model(query).mean, expected[0], 1e-4)


def test_even_times_past_a_grid_are_drawn_through_a_grid(monkeypatch):
    monkeypatch.setattr(draws, "_scattered", None)
    observed, times, kernel = ga.maps.pool(ga.Grid(torch.arange(1100.0)), 100), torch.arange(1200.0), matern(1.5, 90.0)
    model = ga.ExactAffineGP(observed, targets := torch.randn(11), kernel=kernel, mean=constant(0.0), noise=0).eval()
    cross = gram(kernel, times.unsqueeze(-1), observed.points) @ observed.matrix.to_dense().T
    assert_close(model(times).mean, cross @ torch.linalg.solve(observed.matrix.to_dense() @ cross[:1100], targets))
    assert_close(observed.apply(model(times).sample()[:1100]), targets, 1e-6)


def test_small_groups_on_a_line_have_several_neighbours_on_each_side():
    members, nearest = (each[64:] for each in ordered_groups(np.arange(2048.0).reshape(-1, 1), 8, 12))
    before, after = (nearest >= 0) & (nearest < members.min(1, keepdims=True)), nearest > members.max(1, keepdims=True)
    assert min(np.median(before.sum(1)), np.median(after.sum(1))) >= 3


def test_a_block_that_is_no_covariance_has_no_factor():
    blocks = torch.tensor([[[1.0, 2.0], [2.0, 1.0]], [[1.0, 0.5], [0.5, 1.0]]])
    factors = factor.cholesky_of(blocks, torch.zeros(2, 2), torch.ones(2, 2, dtype=torch.bool))
    assert factors[0].isnan().all()
    assert_close(factors[1], torch.linalg.cholesky(blocks[1]))


def test_samples_leave_out_a_few_totals(monkeypatch):
    def stop(model, starts, count):
        raise StopIteration(sampled(model, starts, count)._places)

    sampled = samples._scattered_and_clustered
    monkeypatch.setattr(subset, "_MANY_VALUES", 0)
    monkeypatch.setattr(samples, "_scattered_and_clustered", stop)
    monkeypatch.setattr(samples, "_LEAST_SECONDS", 0.0)
    monkeypatch.setattr(samples, "_MOST_ROWS", 160)
    points = torch.rand(700, 2)
    totals = ga.maps.total(points, torch.arange(700) % 3)
    with pytest.raises(StopIteration) as stopped:
        ga.fit(ga.ExactAffineGP([points, totals], [torch.randn(700), torch.randn(3)]))
    assert stopped.value.value.max() < 700


@pytest.mark.parametrize("kernel", [matern(0.5), matern(2.5), kernels.RBFKernel()], ids=["rough", "smooth", "rbf"])
def test_draws_at_many_points_have_the_posterior_covariance_and_keep_totals(kernel, monkeypatch):
    monkeypatch.setattr(draws, "MOST_ROOTED", 100)
    observed = zones(1100, 12)
    points, matrix = observed.points, observed.matrix.to_dense()
    model = ga.ExactAffineGP(observed, observed.apply(points.sum(-1).sin()), kernel=kernel.double(), noise=0).eval()
    posterior, prior = model(points), gram(kernel, points).detach()
    covariance = prior - prior @ matrix.T @ torch.linalg.solve(matrix @ prior @ matrix.T, matrix @ prior)
    samples = (posterior.sample((3000,)) - posterior.mean).T
    contrasts = torch.cat([torch.eye(1100)[:200], torch.eye(1100).diff(dim=0)[:200], (points > 0.3).T.double()])
    ratios = (contrasts @ samples).square().mean(-1) / (contrasts @ covariance * contrasts).sum(-1)
    assert rms(ratios.sqrt() - 1) < 0.025 and (ratios.sqrt() - 1).abs().max() < 0.07  # The draws' own error is 1.3%.
    assert (matrix @ samples).abs().max() < 1e-5


def test_close_boxes_alone_give_the_fine_scale_term(monkeypatch):
    lower = 100 * torch.rand(150, 1)
    upper = lower + torch.rand(150, 1) ** 8 * 20 + 0.1
    model = ga.ExactAffineGP(ga.maps.boxes(lower, upper, nodes=None), torch.randn(150))
    model.covar_module.raw_fine_variance.fill_(0.0)
    model.covar_module.fine_kernel.raw_lengthscale.fill_(-4.0)
    rows, points, blocks = (
        model.observed.rows(),
        ga.AffineMap(100 * torch.rand(90, 1)).rows(),
        torch.randint(90, (4, 9)),
    )
    for left in (rows, points):
        monkeypatch.setattr(box_means, "_FEWEST_PAIRS", np.inf)
        expected = prior_covariance(model.covar_module, left, rows).to_dense()
        monkeypatch.setattr(box_means, "_FEWEST_PAIRS", 0)
        actual = prior_covariance(model.covar_module, left, rows)
        assert_close(actual.to_dense(), expected)
        assert_close(actual.submatrices(blocks, blocks), expected[blocks.unsqueeze(-1), blocks.unsqueeze(-2)])


@pytest.mark.parametrize("own", [False, True], ids=["default kernel", "own kernel, gaps and a rare covariate"])
def test_a_fit_on_samples_ends_where_one_on_all_rows_does(own, monkeypatch):
    monkeypatch.setattr(samples, "_MOST_ROWS", 160)
    points = torch.rand(500, 2)
    targets = torch.linalg.cholesky(gram(matern(1.5, 0.15), points).detach() + 0.01 * torch.eye(500)) @ torch.randn(500)
    targets[:20] += torch.nan if own else 0
    options = {"trend": {"rare": (torch.arange(500) == 77).double()}} if own else {}
    results = []
    for seconds in (0.0, np.inf):
        monkeypatch.setattr(samples, "_LEAST_SECONDS", seconds)
        model = ga.ExactAffineGP(points, targets, kernel=matern(2.5) if own else None, **options)
        results.append((ga.fit(model), model(points[:50])))
    (sampled, first), (whole, second) = results
    assert sampled.converged and abs(sampled.log_likelihood - whole.log_likelihood) < 0.5
    assert rms((first.mean - second.mean) / second.stddev) < 0.1 and rms(first.stddev / second.stddev - 1) < 0.05


def test_all_rows_choose_between_peaks_that_a_sample_leaves_close(monkeypatch):
    times = torch.arange(600.0)
    targets = times.sin() + 2 * (times / 150).sin() + 0.6 * torch.randn(600, generator=torch.Generator().manual_seed(1))

    def best(seconds):
        monkeypatch.setattr(samples, "_LEAST_SECONDS", seconds)
        model = ga.ExactAffineGP(times, targets, kernel=kernels.ScaleKernel(kernels.MaternKernel()))
        return ga.fit(model, uncertainty=False).log_likelihood

    assert abs(best(0.0) - best(np.inf)) < 0.5  # The sample prefers the short lengthscale, which is 32 nats worse.


def dense_stations(spread, kernel, noise):
    """Stations, of which half lie in a square of this side, with a model of them and a query."""
    points = torch.cat([torch.rand(1000, 2), spread * torch.rand(1000, 2)])
    targets = (5 * points).sin().sum(-1) + noise**0.5 * torch.randn(2000)
    return ga.ExactAffineGP(points, targets, kernel=kernel, noise=noise).eval(), 1.1 * torch.rand(900, 2)


@pytest.mark.parametrize(
    ("spread", "kernel", "noise", "is_gridded"),
    [(1.0, matern(2.5, 0.3), 0.1, True), (0.02, matern(0.5, 0.3), 1e-4, False)],
    ids=["resolved", "clustered and rough"],
)
def test_a_lattice_stands_in_for_sums_only_where_it_is_close(spread, kernel, noise, is_gridded, monkeypatch):
    model, query = dense_stations(spread, kernel, noise)
    exact, matrices, times = model(query), [], cg._times
    monkeypatch.setattr(cg, "_times", lambda matrix, rows: matrices.append(matrix.routes()) or times(matrix, rows))
    with ga.settings.solver_route("cg"), ga.settings.covariance_route("summation"):
        found = model(query)
        assert rms(found.stddev / exact.stddev - 1) < 0.02
    assert ((found.mean - exact.mean) / exact.stddev).abs().max() < 2e-3
    assert (matrices.count({"fft"}) > matrices.count({"summation"})) == is_gridded


@pytest.mark.parametrize("dimension", [1, 2, 3])
def test_the_lattice_reaches_targets_beyond_the_sources(dimension):
    sources, targets, kernel = torch.rand(3000, dimension), 1.2 * torch.rand(50, dimension) - 0.1, matern(2.5, 1.0)
    weights, block = torch.randn(3000, 2), lambda first, second: gram(kernel, first, second).detach()
    gridded, exact = gridded_kernel(block, targets, sources, torch.zeros(dimension)), block(targets, sources) @ weights
    assert (gridded._matmul(weights) - exact).abs().max() < 1e-3 * exact.abs().max()
    assert gridded_kernel(block, 100 + targets, sources, torch.zeros(dimension)) is None


def test_variances_behind_rays_are_probed_in_fewer_solves_than_draws_take(monkeypatch):
    grid, iterate, solves = square(22), cg._iterate, []
    observed = ga.maps.radon(grid, torch.arange(0.0, 180, 5))
    model = ga.ExactAffineGP(observed, torch.randn(len(observed)), kernel=matern(0.5), noise=1e-4).eval()
    exact = model(grid).stddev
    monkeypatch.setattr(cg, "_iterate", lambda *arguments: solves.append(len(arguments[2])) or iterate(*arguments))
    with ga.settings.solver_route("cg"), ga.settings.sampling_tolerance(0.03):
        assert 1e-3 < rms(model(grid).stddev / exact - 1) < 0.03
    assert sum(solves) < 0.8 * draws_needed(0.03)


@pytest.mark.parametrize("width", [0.5, 12.0])
def test_many_boxes_are_refined_as_when_they_are_factorised(width):
    lower = (width + torch.rand(600, 1)).cumsum(0)
    observed, query = ga.maps.boxes(lower, lower + width), lower[::4] + 0.3 * width
    model = ga.ExactAffineGP(observed, (lower[:, 0] / 9).sin(), kernel=matern(1.5, 10.0), noise=1e-6).eval()
    exact = model(query)
    with ga.settings.solver_route("cg"):
        found = model(query)
        assert ((found.mean - exact.mean) / exact.stddev).abs().max() < 1e-3
        assert rms(found.stddev / exact.stddev - 1) < 0.02


def test_coarser_sums_stand_in_for_stations_on_a_sphere(monkeypatch):
    points, query = (torch.nn.functional.normalize(torch.randn(count, 3)) for count in (2000, 30))
    model = ga.ExactAffineGP(points, (3 * points).sin().sum(-1), kernel=matern(0.5, 1.0), noise=0.01).eval()
    exact, found, choose = model(query), [], cg.stand_in_for
    monkeypatch.setattr(cg, "stand_in_for", lambda *arguments: found.append(choose(*arguments)) or found[-1])
    with ga.settings.solver_route("cg"), ga.settings.covariance_route("summation"):
        assert ((model(query).mean - exact.mean) / exact.stddev).abs().max() < 2e-3
    assert found[-1].error > 0 and found[-1].matrix.routes() == {"summation"}


def test_a_stand_in_that_is_indefinite_gives_way(monkeypatch):
    model, _, _ = problem("line")
    exact = model.eval()(model.observed).mean
    wrong = WrappedOperator(torch.randn(700).diag())
    monkeypatch.setattr(cg, "stand_in_for", lambda *_: StandIn(wrong, 1e-3))
    with ga.settings.solver_route("cg"):
        assert (model(model.observed).mean - exact).abs().max() < 1e-5
