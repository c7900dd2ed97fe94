"""What the planner chooses, refuses and shows."""

import threading

import gpytorch
import pytest
import torch
from gpytorch import kernels

import gpytorch_affine as ga
from gpytorch_affine._covariances.base import WrappedOperator
from gpytorch_affine._planning import plan, routes
from gpytorch_affine._routes.base import Route
from gpytorch_affine._solvers.base import Offer, Solver
from gpytorch_affine._support.cost import Cost

from .oracle import assert_close, assert_posterior, constant, gram, log_likelihood, matern, regression
from .test_grids import even_grid, masked, rbf
from .test_routes import check_model


def model_of(observed, kernel=None, noise=0.01, outputs=()):
    targets = torch.randn(len(observed), *outputs)
    return ga.ExactAffineGP(observed, targets, kernel=kernel or matern(), mean=constant(0), noise=noise)


def mixed():
    return ga.AffineKernel(matern(), ga.Mixing(torch.randn(6, 2)))


# A model, and the solvers of its likelihood and of its mean.
CHOICES = {
    "scattered": (lambda: model_of(torch.rand(4000, 2)), "cholesky", "cholesky"),
    "many scattered": (lambda: model_of(torch.rand(6000, 2)), "cholesky", "cg"),
    "small grid": (lambda: model_of(even_grid(20, 20)), "cholesky", "cholesky"),
    "exact within a second": (lambda: model_of(even_grid(50, 50)), "cholesky", "cg"),
    "large grid": (lambda: model_of(even_grid(90, 90)), "cg", "cg"),
    "noise-free": (lambda: model_of(even_grid(60, 60), noise=0), "cholesky", "cholesky"),
    "many noise-free": (lambda: model_of(even_grid(90, 90), noise=0), "cholesky", "cg"),
    "separable": (lambda: model_of(even_grid(24, 24), rbf()), "kronecker", "kronecker"),
    "few gaps": (lambda: model_of(masked(ga.AffineMap(even_grid(40, 40)), 0.02), rbf()), "kronecker", "kronecker"),
    "shuffled": (lambda: model_of(ga.AffineMap(even_grid(40, 40))[torch.randperm(1600)], rbf()), *["kronecker"] * 2),
    "tall": (lambda: model_of(ga.AffineMap(torch.rand(50, 2), torch.rand(900, 50))), "latent", "latent"),
    "low rank": (lambda: model_of(torch.rand(900, 2), kernels.LinearKernel()), "latent", "latent"),
    "outputs": (lambda: model_of(torch.rand(200, 2), mixed(), outputs=(6,)), "outputs", "outputs"),
}


@pytest.mark.parametrize("name", CHOICES)
def test_the_solver_depends_on_the_job_and_not_on_hyperparameters(name):
    build, for_likelihood, for_mean = CHOICES[name]
    model = build()
    for _ in range(2):
        assert (model.routes().solver, model.routes(torch.rand(3, 2)).solver) == (for_likelihood, for_mean)
        for parameter in model.covar_module.parameters():
            parameter.data -= 4


def test_the_solver_settles_the_route():
    grid = even_grid(36, 36)
    observed = ga.maps.rays(grid, *grid.points[torch.randint(len(grid), (2, 900))] * 0.99)
    model = check_model(observed, observed.matrix.to_dense(), matern(), ga.AffineMap(grid), tolerance=1e-7)
    assert model.routes() == (("radial",), "cholesky")
    with ga.settings.solver_route("cg"):
        assert model.routes() == (("fft",), "cg")


def test_a_mean_factorises_nothing_and_a_stream_of_variances_does_once(factorised):
    grid = even_grid(42, 42)
    model, query = model_of(grid).eval(), grid.points[::300]
    _, mean, covariance = regression(matern(), 0, grid.points, torch.eye(len(grid)), model.train_targets, 0.01, query)
    factorised.clear()
    with torch.no_grad():
        assert_close(model(query).mean, mean, 1e-6)
        assert not factorised
        for _ in range(8):
            assert_close(model(query).variance, covariance.diagonal(), 1e-6)
    assert sum(factorised) == len(grid)


def test_variances_of_outputs_are_exact_after_a_mean_by_conjugate_gradients():
    grid, weight = even_grid(48, 48), torch.tensor([[1.0], [2.0]])
    model = model_of(grid, ga.AffineKernel(matern(), ga.Mixing(weight)), outputs=(2,)).eval()
    query = ga.AffineMap(grid)[:450]
    # The two outputs are worth one, with a fifth of the noise.
    cross = gram(matern(), query.points[:450], grid.points)
    explained = cross.T * torch.linalg.solve(gram(matern(), grid.points) + 0.002 * torch.eye(len(grid)), cross.T)
    with torch.no_grad():
        assert_close(model(query).variance[:, 0], gram(matern(), query.points[:1])[0] - explained.sum(0), 1e-6)


class WholeRoute(Route):
    name = "whole"

    def cost(self, block):
        return Cost(1e-9, 1e-9, 1e-9)

    def build(self, block):
        leaf, left, right = block
        matrix = left.matrix.to_dense() @ gram(leaf.kernel, left.points, right.points) @ right.matrix.to_dense().mT
        covariance = WrappedOperator(matrix, is_psd=left is right)
        covariance.routes = lambda: {self.name}
        return covariance


class LUSolver(Solver):
    name = "lu"

    @staticmethod
    def offer(system, job):
        return Offer(1e-9, lambda _: LUSolver(system))

    def _solve(self, rhs):
        return torch.linalg.solve(self.operator.to_dense(), rhs)

    def logdet(self):
        return self.operator.to_dense().logdet()


def test_a_listed_route_and_solver_are_chosen_and_can_be_forced():
    matrix = torch.randn(400, 400) / 20
    routes.ROUTES.append(WholeRoute())
    plan.SOLVERS.append(LUSolver)
    try:
        model = check_model(ga.AffineMap(torch.rand(400, 2), matrix), matrix, matern())
        assert model.routes() == (("whole",), "lu")
        with ga.settings.covariance_route("whole"), ga.settings.solver_route("lu"):
            assert model_of(torch.rand(3, 2)).routes() == (("whole",), "lu")
    finally:
        routes.ROUTES.pop()
        plan.SOLVERS.pop()
    with pytest.raises(ValueError, match="pass one of"), ga.settings.covariance_route("whole"):
        pass


def test_the_kronecker_solver_can_be_forced_on_a_small_grid():
    observed = ga.maps.pool(ga.Grid(torch.arange(8), torch.arange(10)), 2)
    with ga.settings.solver_route("kronecker"):
        model = check_model(observed, observed.matrix.to_dense(), gpytorch.kernels.RBFKernel())
        assert model.routes() == (("kronecker",), "kronecker")


def groups(points):
    return ga.maps.average(torch.rand(points, 4), torch.arange(points) % 10)


# In four dimensions, where no fast summation applies.
TOO_LONG = {
    "rows": lambda: log_likelihood(model_of(torch.rand(400_000, 4))),
    "points": lambda: log_likelihood(model_of(groups(2_000_000))),
    "fit": lambda: ga.fit(model_of(groups(400_000))),
}


@pytest.mark.parametrize("name", TOO_LONG)
def test_work_of_hours_is_refused(name):
    with pytest.raises(ValueError, match=r"expected to take [\d.,]+ (hours|days).*Grid.*settings\.time_limit"):
        TOO_LONG[name]()


def test_the_time_limit_covers_predictions_and_fits_and_changes_nothing():
    points, query = torch.rand(600, 2), torch.rand(20_000, 2)
    model = model_of(points, noise=None)
    before = [parameter.clone() for parameter in model.parameters()]
    with ga.settings.time_limit(0.1), pytest.raises(ValueError, match="times in this fit"):
        ga.fit(model)
    assert model.training
    assert all(map(torch.equal, before, model.parameters()))
    with ga.settings.time_limit(0.02), pytest.raises(ValueError, match="between 20,000 and 600 points"):
        model.eval()(query)
    with ga.settings.time_limit(0.1), pytest.raises(ValueError, match="20,000 variances"):
        model(query).variance  # noqa: B018
    expected = regression(matern(), 0, points, torch.eye(600), model.train_targets, model.likelihood.noise, query[:9])
    assert_posterior(model(query[:9]), *expected[1:])


def test_long_work_shows_one_bar_at_a_time(monkeypatch, capsys):
    model, threads = model_of(torch.rand(1100, 2)).eval(), threading.active_count()
    monkeypatch.setattr("gpytorch_affine._support.progress._QUIET_SECONDS", 0)
    log_likelihood(model.train())
    assert not capsys.readouterr().err
    monkeypatch.setattr("gpytorch_affine._support.cost._LONG", 0)
    log_likelihood(model)
    shown = capsys.readouterr().err
    assert "Solving [" in shown
    assert " left" in shown
    assert shown.count("\n") == 1
    assert model.eval()(torch.rand(3000, 2)).variance.isfinite().all()
    assert "Computing variances [" in capsys.readouterr().err
    ga.fit(model_of(torch.rand(20, 2)), max_steps=50, progress=False)
    assert not capsys.readouterr().err
    assert threading.active_count() == threads
