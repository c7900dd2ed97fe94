"""One battery for every way of forming A K Bᵀ and of solving S."""

import gpytorch
import pytest
import torch
from gpytorch import kernels
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import gpytorch_affine as ga

from .oracle import (
    StockGP,
    assert_close,
    assert_posterior,
    assert_same_gradients,
    constant,
    gram,
    indicator,
    log_density,
    log_likelihood,
    matern,
    peak_megabytes,
    regression,
)


class Warped(kernels.MaternKernel):
    def forward(self, x1, x2, **params):
        return super().forward(x1.square(), x2.square(), **params)


def kiss():
    return kernels.GridInterpolationKernel(kernels.RBFKernel(), 8, grid_bounds=[(-0.5, 1.5)] * 2)


KERNELS = {
    "rbf": (kernels.RBFKernel, "radial"),
    "rbf ard": (lambda: kernels.RBFKernel(ard_num_dims=2), "radial"),
    **{f"matern {nu}": (lambda nu=nu: matern(nu), "radial") for nu in (0.5, 1.5, 2.5)},
    **{f"matern {nu} ard": (lambda nu=nu: matern(nu, [0.2, 0.7], ard_num_dims=2), "radial") for nu in (0.5, 1.5, 2.5)},
    "short": (lambda: matern(1.5, 0.004), "radial"),
    "active dims": (lambda: matern(active_dims=[1]) + kernels.RBFKernel(active_dims=[0]), "radial"),
    "subclass": (Warped, "tiles"),
    "rq": (lambda: kernels.RQKernel(ard_num_dims=2), "tiles"),
    "product": (lambda: matern(0.5, active_dims=[0]) * (kernels.RBFKernel() + kernels.LinearKernel()), "tiles"),
    "radial product": (lambda: matern(0.5, active_dims=[1]) * kernels.RBFKernel(ard_num_dims=2) * matern(2.5), "tiles"),
    "low-rank product": (lambda: kernels.LinearKernel() * kernels.RFFKernel(4, num_dims=2), "tiles"),
    "linear": (lambda: kernels.ScaleKernel(kernels.LinearKernel()), "native"),
    "rff": (lambda: kernels.RFFKernel(5), "native"),
    "kiss": (kiss, "native"),
}


def check_model(observed, matrix, kernel, query=None, query_matrix=None, tolerance=1e-8, extra=()):
    """A model's likelihood, gradients and posterior against the oracle. Returns the model."""
    query = ga.AffineMap(torch.rand(13, observed.dimension)) if query is None else query
    targets = torch.randn(len(matrix))
    model = ga.ExactAffineGP(observed, targets, kernel=kernel, mean=constant(0.4))
    model.likelihood.noise = torch.tensor(0.05)
    actual = log_likelihood(model)
    level, noise = model.mean_module.constant, model.likelihood.noise
    expected, *posterior = regression(
        kernel, level, observed.points, matrix, targets, noise, query.points, query_matrix
    )
    assert_same_gradients(actual, expected, [*model.parameters(), *extra], tolerance)
    assert_posterior(model.eval()(query), *posterior, tolerance)
    return model


@pytest.mark.parametrize("name", KERNELS)
@pytest.mark.parametrize("kind", ["groups", "overlapping", "dense", "identity", "tall", "learned"])
def test_scattered_points(name, kind, small_tiles):
    build, route = KERNELS[name]
    points, groups = torch.rand(45, 2), torch.randint(7, (45,))
    matrix = {
        "groups": indicator(groups),
        "overlapping": torch.rand(9, 45) * (torch.rand(9, 45) < 0.1),
        "dense": torch.randn(6, 45),
        "identity": torch.eye(45),
        "tall": torch.randn(100, 45) * (torch.rand(100, 45) < 0.05),
        "learned": torch.nn.Parameter(torch.randn(6, 45)),
    }[kind]
    given = {"identity": None, "dense": matrix, "learned": matrix}.get(kind, matrix.to_sparse())
    low_rank = name in ("linear", "rff") and len(matrix) >= {"linear": 4, "rff": 20}[name]
    with ga.settings.solver_route("latent" if kind == "tall" or low_rank else "auto"):
        model = check_model(ga.AffineMap(points, given), matrix, build())
    assert model.routes() == ((route,), "cholesky")


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.sampled_from([0.5, 1.5, 2.5]), st.integers(1, 7), st.integers(1, 60), st.booleans(), st.integers(0, 10**6))
def test_random_groups_in_any_dimension(small_tiles, nu, dimension, count, ard, seed):
    torch.manual_seed(seed)
    points, groups = torch.rand(count, dimension), (torch.rand(count) ** 3 * 9).long()
    points[-1] = points[0]
    kernel = matern(nu, 0.2 + torch.rand(dimension if ard else 1), ard_num_dims=dimension if ard else None)
    query_points, query_groups = torch.rand(20, dimension), torch.randint(4, (20,))
    query = ga.maps.total(query_points, query_groups)
    check_model(ga.maps.average(points, groups), indicator(groups, True), kernel, query, indicator(query_groups))


def test_routes_can_be_overridden_but_not_made_invalid():
    points, matrix = torch.rand(10, 2), torch.randn(30, 10)
    with ga.settings.covariance_route("tiles"), ga.settings.solver_route("latent"):
        model = check_model(ga.AffineMap(points, matrix), matrix, matern())
        assert model.routes() == (("tiles",), "latent")
    assert model.routes() == (("radial",), "cholesky")
    with ga.settings.covariance_route("radial"), pytest.raises(ValueError, match="does not apply to a Warped"):
        ga.ExactAffineGP(points, torch.zeros(10), kernel=Warped()).routes()
    with pytest.raises(ValueError, match="pass one of"), ga.settings.solver_route("fast"):
        pass


def test_tensors_that_a_kernel_closes_over_get_gradients(small_tiles):
    rate = torch.tensor(2.0, requires_grad=True)

    class Closure(kernels.Kernel):
        def forward(self, x1, x2, diag=False, **params):
            return torch.exp(-rate * self.covar_dist(x1, x2, diag=diag, square_dist=True))

    matrix = torch.randn(4, 30)
    check_model(ga.AffineMap(torch.rand(30, 2), matrix), matrix, Closure(), extra=[rate])


def test_tall_sparse_matrix_with_learned_entries():
    columns, rows = torch.randint(100, (1500,)), torch.arange(500).repeat_interleave(3)
    sparse = torch.sparse_coo_tensor(torch.stack([rows, columns]), torch.randn(1500), (500, 100), check_invariants=True)
    entries, points, targets = torch.nn.Parameter(sparse.coalesce()), torch.rand(100, 1), torch.randn(500)
    model = ga.ExactAffineGP(ga.AffineMap(points, entries), targets, kernel=matern(), mean=constant(0.0))
    dense = entries.to_dense(masked_grad=True)
    level, noise = model.mean_module.constant, model.likelihood.noise
    expected, *posterior = regression(model.covar_module, level, points, dense, targets, noise, points)
    assert_same_gradients(log_likelihood(model), expected, model.parameters())
    assert_posterior(model.eval()(points), *posterior)


def test_sgpr_keeps_its_bound_under_a_transform():
    points, matrix, targets, inducing = torch.rand(60, 1), torch.randn(20, 60), torch.randn(20), torch.rand(5, 1)
    likelihood, base = gpytorch.likelihoods.GaussianLikelihood(), matern(2.5)
    kernel = kernels.InducingPointKernel(base, inducing, likelihood)
    model = ga.ExactAffineGP(
        ga.AffineMap(points, matrix), targets, kernel=kernel, mean=constant(0), likelihood=likelihood
    )
    cross = matrix @ gram(base, points, kernel.inducing_points)
    low_rank = cross @ torch.linalg.solve(gram(base, kernel.inducing_points), cross.T)
    missed = (matrix @ gram(base, points) @ matrix.T - low_rank).trace() / (2 * likelihood.noise[0])
    expected = log_density(low_rank + likelihood.noise * torch.eye(20), targets) - missed
    with ga.settings.solver_route("latent"):
        assert_same_gradients(log_likelihood(model), expected, kernel.parameters(), 1e-7)
        assert model.routes() == (("native",), "latent")


def test_sgpr_predicts_as_it_does_untransformed():
    points, targets, query = torch.rand(200, 1), torch.randn(200), torch.rand(9, 1)
    stock = StockGP(points, targets, constant(0), None)
    stock.covar_module = kernels.InducingPointKernel(matern(), torch.linspace(0, 1, 6), stock.likelihood)
    ours = StockGP(points, targets, constant(0), ga.AffineKernel(stock.covar_module, ga.Pointwise(-1.0)))
    assert_close(ours.eval()(query).mean, stock.eval()(query).mean)


def test_structured_kernels_and_tall_matrices_need_little_memory():
    program = """
        from gpytorch import kernels
        from tests.oracle import StockGP, constant, log_likelihood
        points, targets = torch.rand(40_000, 1), torch.randn(40_000)
        likelihood = gpytorch.likelihoods.GaussianLikelihood()
        for base in (
            kernels.RFFKernel(20) + kernels.LinearKernel(),
            kernels.GridInterpolationKernel(kernels.RBFKernel(), 60, grid_bounds=[(-0.1, 1.1)]),
            kernels.InducingPointKernel(kernels.MaternKernel(), torch.linspace(0, 1, 10), likelihood),
        ):
            model = StockGP(points, targets, constant(0), ga.AffineKernel(base, ga.Pointwise(lambda x: 1 + x[..., 0])))
            log_likelihood(model).backward()
            assert model.eval()(torch.rand(5000, 1)).variance.max() < 0.1

        places = torch.stack([torch.arange(50_000).repeat(3), torch.randint(100, (150_000,))])
        observed = ga.AffineMap(torch.rand(100, 1), torch.sparse_coo_tensor(places, torch.randn(150_000)))
        model = ga.ExactAffineGP(observed, torch.randn(50_000))
        log_likelihood(model).backward()
        assert model.eval()(observed).variance.max() < 0.1
    """
    assert peak_megabytes(program) < 650


def test_threads_are_left_as_they_were(small_tiles):
    threads = torch.get_num_threads()
    ga.AffineCovariance(torch.randn(3, 80), matern()(torch.rand(80, 2))).to_dense().sum().backward()
    assert torch.get_num_threads() == threads
    assert gpytorch.settings.lazily_evaluate_kernels.on()


def test_cholesky_takes_over_where_conjugate_gradients_fail(monkeypatch):
    monkeypatch.setattr("gpytorch_affine._planning.plan._NEGLIGIBLE", 0)
    monkeypatch.setattr("gpytorch_affine._planning.plan._price", lambda offer, _: offer.result == "direct")
    monkeypatch.setattr("gpytorch_affine._solvers.cg._MOST_STEPS", 1)
    points, targets, kernel, query = torch.rand(30, 1), torch.randn(30), matern(), torch.rand(900, 1)
    model = ga.ExactAffineGP(points, targets, kernel=kernel, mean=constant(0), noise=0.1)
    expected, *posterior = regression(kernel, 0, points, torch.eye(30), targets, 0.1, query)
    assert model.routes().solver == "cg"
    assert_same_gradients(log_likelihood(model), expected, kernel.parameters())
    assert_posterior(model.eval()(query), *posterior)
    with ga.settings.solver_route("cg"), pytest.raises(ga.NotConvergedError):
        model(query)
    with pytest.raises(ValueError, match="rows 0, 1 contradict"):
        ga.ExactAffineGP(points[[0, *range(29)]], targets, noise=[0, 0] + [0.1] * 28).eval()(query)
