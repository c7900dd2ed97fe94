"""Everything follows `model.to(device)`: on CUDA where there is one, and otherwise on a simulated device.

A scenario is a function of a `Place` that returns tensors. It runs on the CPU and on the device, and the two must
agree. To add one, write it under `@scenario`, or add a line to `MAPS` or `KERNELS`.
"""

import copy
import functools
import pickle
import warnings
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from typing import NamedTuple
from unittest import mock

import gpytorch
import numpy as np
import pytest
import scipy.sparse
import scipy.sparse.linalg
import shapely
import torch
from gpytorch import kernels, means
from linear_operator.operators import DiagLinearOperator, ToeplitzLinearOperator
from torch import nn

import gpytorch_affine as ga
from benchmarks import harness
from benchmarks.scattered import dense_groups, our_groups
from gpytorch_affine._routes.kronecker import RowwiseRoute
from gpytorch_affine._solvers.neighbours.likelihood import by_neighbours
from gpytorch_affine._support.cost import Cost

from . import simulated_device
from .oracle import StockGP, assert_close, assert_posterior, constant, log_likelihood, matern
from .test_row_data import Trials
from .test_variational_drop_in import SVGP, randomised, wrapped

CPU = torch.device("cpu")
HAS_ACCELERATOR = torch.accelerator.is_available()


@pytest.fixture
def simulated(monkeypatch):
    if HAS_ACCELERATOR:
        pytest.skip("torch allows one accelerator in a process; hide the real one to simulate another")
    monkeypatch.setattr(
        "gpytorch_affine._support.random.Generator", lambda device: torch.Generator()
    )  # It draws on the host.
    with simulated_device.device() as device:
        yield device


@pytest.fixture(
    params=[
        "simulated",
        pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA")),
    ]
)
def device(request):
    return request.getfixturevalue("simulated") if request.param == "simulated" else torch.device(request.param, 0)


class Place(NamedTuple):
    """Inputs are made on `start`, and models compute on `device`."""

    start: torch.device
    device: torch.device
    dtype: torch.dtype = torch.float64

    def given(self, values):
        """An input for building a model."""
        values = torch.as_tensor(values)
        return values.to(self.start, self.dtype if values.is_floating_point() else None)

    def there(self, values):
        return self.given(values).to(self.device)

    def rand(self, *shape):
        return self.given(torch.rand(shape))

    def learned(self, *shape):
        return nn.Parameter(self.rand(*shape))

    def grid(self, *shape):
        return ga.Grid(*(self.given(torch.arange(length) / 8) for length in shape or (6, 4)))

    def zones(self, support, count=5):
        return ga.maps.average(support, self.given(torch.arange(len(support)) * count // len(support)))

    def moved(self, model):
        """A model built from tensors on the device must be there without being told."""
        model = model.to(self.dtype)
        return model if self.start == self.device else model.to(self.device)

    def model(self, observed, targets=None, **options):
        targets = self.rand(len(observed)) if targets is None else targets
        return self.moved(ga.ExactAffineGP(observed, targets, **options))


def step(model):
    value = log_likelihood(model)
    gradients = torch.autograd.grad(value.sum(), list(model.parameters()), materialize_grads=True)
    return [value, torch.cat([gradient.to_dense().flatten() for gradient in gradients])]


def moments(distribution):
    return [distribution.mean, distribution.variance]


def results(at, model, query=None):
    """The likelihood, its gradient, and posteriors of a query on the device and of one on the host."""
    query = ga.maps.total(np.random.default_rng(0).random((6, 2)), np.arange(6) // 3) if query is None else query
    return [*step(model), *moments(model.eval()(at.there(torch.rand(3, 2)))), *moments(model(query))]


SCENARIOS = {}


def scenario(function):
    SCENARIOS[function.__name__.replace("_", " ")] = function
    return function


@scenario
def anisotropy(at):
    kernel = ga.AnisotropicKernel(kernels.MaternKernel()).set_axes([0.9, 0.3], angle=25)
    with ga.settings.covariance_route("fft"):
        model = at.model(at.zones(grid := at.grid(20, 14)), kernel=kernel)
        found = results(at, model)
        assert model(grid).sample().device == at.device
    return [*found, *results(at, at.model(at.zones(at.rand(30, 2)), kernel=kernel)), kernel.lengthscales]


@scenario
def derivatives(at):
    points = at.rand(3, 2)
    observed = ga.stack([points, at.learned(1) * ga.maps.derivative(points, (1, 0)) + ga.AffineMap(points)])
    kernel = ga.AffineKernel(kernels.MaternKernel() * kernels.PeriodicKernel(), ga.Pointwise(lambda x: x[..., 0].exp()))
    return results(at, at.model(observed, kernel=kernel), ga.maps.derivative(np.eye(2), (0, 1)))


@scenario
def images_and_products(at):
    grid, edges = at.grid(), at.given([0.0, 0.25, 0.75])
    blur, months = ga.maps.convolve(grid, at.rand(3, 2), mode="same"), ga.maps.boxes(edges[:-1], edges[1:])
    waves = ga.maps.radon(grid, at.given([0.0, 50.0]))[:5] * (1 + 2j)
    stack, colour = at.model(blur, at.rand(2, 6, 4)), at.model(blur, at.rand(6, 4, 3))
    found = [*moments(stack.eval()(grid)), *step(colour), *step(at.model(waves, at.rand(5) * 1j))]
    return [*found, *results(at, at.model(ga.maps.outer(at.zones(at.rand(9, 1), 3), months)))]


@scenario
def covariates_and_data_for_each_row(at):
    grid, points, box = at.grid(), at.rand(12, 2), ga.maps.boxes([[0.1, 0.1]], [[0.4, 0.3]], total=True)
    on_grid = at.model(at.zones(grid), trend=at.rand(6, 4))
    scattered = at.model(at.zones(points), trend=at.rand(12))
    binomial = at.moved(ga.VariationalAffineGP(points[:4], at.given([1.0, 0, 5, 2]), likelihood=Trials([3, 4, 9, 2])))
    found = [*step(on_grid), *moments(on_grid.eval()(box)), *moments(scattered.eval()(points[:3]))]
    return [*found, *scattered.trend_coefficients().interval(), binomial.elbo([2, 0])]


def sparse(rows, columns):
    return scipy.sparse.random(rows, columns, 0.4, "csr", random_state=0)


MAPS = {
    "NumPy": lambda at: ga.AffineMap(np.eye(2), np.ones((3, 2)).cumsum(0), [1, 2, 3]),
    "matrices": lambda at: (
        ga.AffineMap(at.rand(6, 2), at.rand(6, 6).to_sparse(), at.rand(6))
        .then(DiagLinearOperator(at.rand(6)))
        .then(ToeplitzLinearOperator(at.rand(6)))
        .then(sparse(3, 6))
    ),
    "matrix-free": lambda at: ga.AffineMap(at.grid(), scipy.sparse.linalg.aslinearoperator(sparse(3, 24))),
    "boxes and rays": lambda at: ga.stack(
        [ga.maps.boxes(at.rand(3, 2), 1 + at.rand(3, 2), 2), ga.maps.rays(at.grid(), [0, 0], at.rand(4, 2))]
    ),
    "true integrals": lambda at: ga.maps.boxes(at.given([[0, 0], [0.5, 0]]), at.given([[1.0, 1], [2, 1]])),
    "lattice": lambda at: ga.maps.difference(ga.maps.pool(ga.maps.convolve(at.grid(8, 6), at.rand(3, 3)), 2)),
    "uneven slopes": lambda at: ga.maps.difference(ga.Grid(at.given([0.0, 0.2, 0.7]), np.arange(2))),
    "algebra": lambda at: (at.rand(4, 4) @ (at.zones(at.grid(), 4) / at.rand(4) - ga.AffineMap(at.rand(4, 2)) + 1))[
        at.given([3, 0, 1])
    ][at.given([True, False, True])],
    "learned matrix": lambda at: ga.AffineMap(np.arange(8).reshape(4, 2) / 8, at.learned(3, 4), at.learned(3)),
    "learned points": lambda at: ga.AffineMap(at.learned(6, 2), sparse(3, 6)),
    "learned weights": lambda at: at.learned(1) * ga.maps.average(at.grid(), np.arange(24) // 6, at.learned(24)),
    "learned psf": lambda at: ga.maps.convolve(at.grid(), at.learned(2, 2), 2)[1:],
    "computed": lambda at: ga.AffineMap.computed(
        lambda grid, raw: ga.maps.convolve(grid, raw.exp()), grid=at.grid(), raw=at.learned(3, 3)
    ),
    "rounded axes": lambda at: ga.maps.pool(ga.Grid(at.given(np.round(np.arange(12) / 7, 4)), [0, 1]), 2),
    "learned ends": lambda at: ga.stack(
        [ga.maps.boxes(-np.ones((2, 2)), at.learned(2, 2), 2), ga.maps.rays(at.grid(), [0, 0], at.learned(2, 2))]
    ),
}


def on_map(build, at):
    return results(at, at.model(build(at)))


def sgpr():
    return kernels.InducingPointKernel(
        kernels.RBFKernel(), 4 * torch.rand(3, 2), gpytorch.likelihoods.GaussianLikelihood()
    )


class Cauchy(kernels.Kernel):
    has_lengthscale = True

    def forward(self, x1, x2, **params):
        return 1 / (1 + self.covar_dist(x1, x2, **params) / self.lengthscale.squeeze())


def short(kernel):
    kernel.lengthscale = 0.2
    return kernel


def blur(at):
    return ga.maps.convolve(at.grid(8, 6), at.given([[0.5, 0.2], [0.1, 0.2]]))


def scattered(at):
    return at.zones(at.rand(20, 2))


def thickening(at):
    return ga.Grid(at.given(torch.arange(8) / 8), at.given([0.0, 0.1, 0.3, 0.7]))


def tall(at):
    return ga.AffineMap(at.rand(4, 2), at.rand(9, 4))


# The covariance route, the solver, the kernel and the observed map.
KERNELS = {
    "radial": ("radial", "cholesky", matern, scattered),
    "radial product": ("tiles", "cholesky", lambda: matern() * kernels.RBFKernel(active_dims=[1]), scattered),
    "tiles": (
        "tiles",
        "cholesky",
        lambda: Cauchy() * matern() * kernels.RQKernel() * kernels.PeriodicKernel(),
        scattered,
    ),
    "summation": ("summation", "cholesky", matern, lambda at: at.zones(at.grid(30, 20))),
    "summation, any kernel": ("summation", "cholesky", Cauchy, lambda at: at.zones(at.rand(70, 1), 4)),
    "linear": ("native", "latent", kernels.LinearKernel, scattered),
    "SGPR": ("native", "cholesky", sgpr, scattered),
    "fft": ("fft", "cholesky", matern, lambda at: at.zones(at.grid(30, 20))),
    "layers": ("layers", "cholesky", matern, lambda at: ga.maps.pool(thickening(at), 2)),
    "kronecker": ("kronecker", "kronecker", kernels.RBFKernel, lambda at: ga.maps.pool(at.grid(), 2)),
    "bordered": ("kronecker", "kronecker", kernels.RBFKernel, lambda at: ga.maps.pool(at.grid(8, 6), 2)[1:]),
    "latent": ("radial", "latent", matern, tall),
    "cg, cosine": ("fft", "cg", matern, blur),
    "cg, neighbours": ("fft", "cg", matern, lambda at: blur(at)[1:]),
    "cg, kronecker": ("kronecker", "cg", kernels.RBFKernel, lambda at: ga.maps.pool(at.grid(), 2)),
    "cg, low rank": ("radial", "cg", matern, scattered),
}


BY_NEIGHBOURS = mock.patch.multiple("gpytorch_affine._solvers.neighbours.layout", _FEWEST_ROWS=0, _LARGEST_SHARE=10.0)


def on_route(route, solver, kernel, build, at):
    observed = build(at)
    model = at.model(observed, kernel=kernel(), noise=0.5)
    support = observed.rows().parts[0].support
    forced = ga.settings.covariance_route("auto" if route == "native" else route)
    with forced, ga.settings.solver_route(solver), ga.settings.cg_tolerance(1e-11):
        assert model.routes() == ((route,), solver)
        return [*step(model), *moments(model.eval()(support)), *model.leave_one_out()]


SCENARIOS.update({name: functools.partial(on_map, build) for name, build in MAPS.items()})
SCENARIOS.update({name: functools.partial(on_route, *parts) for name, parts in KERNELS.items()})


@scenario
@BY_NEIGHBOURS
@mock.patch("gpytorch_affine._inference.nearby._LEAST_SECONDS", 0.0)
@mock.patch("gpytorch_affine._inference.nearby._DRAWS_IN_A_SOLVE", 1000)
@mock.patch("gpytorch_affine._priors.draws.MOST_ROOTED", 10)
def neighbours(at):
    """Every row is a neighbour of every query, so that no random number shows in the variances."""
    model = at.model(at.zones(at.rand(90, 2), 60), kernel=matern(), noise=0.5)
    with by_neighbours(), ga.settings.solver_route("neighbours"):
        found = step(model)
    with ga.settings.solver_route("cg"), ga.settings.cg_tolerance(1e-11):
        posterior = model.eval()(model.observed.points)
        assert posterior.sample(torch.Size([2])).device == at.device
        return [*found, *moments(posterior), *model.leave_one_out()]


@scenario
@mock.patch("gpytorch_affine._inference.observations._HELD_ENTRIES", 0)
@mock.patch.multiple("gpytorch_affine._inference.variances", _CLUSTER_SIZES=(0, 2**-7), _ORDERS={1: (6, 8)})
@mock.patch("gpytorch_affine._support.memory.tile_size", lambda device: 4096)
def variances_by_clusters(at):
    model = at.model(at.zones(at.rand(40, 1).sort(0).values, 20), kernel=matern(1.5, 1.0), noise=0.5).eval()
    with ga.settings.covariance_route("summation"), ga.settings.summation_tolerance(1e-6):
        return moments(model(at.rand(100, 1)))


@scenario
@mock.patch("gpytorch_affine._planning.plan._FEWEST_ALONE", 0)
@mock.patch("gpytorch_affine._planning.plan._is_trivial", lambda system: False)
@mock.patch("gpytorch_affine._solvers.cholesky.CholeskySolver.offer", lambda *_: None)
@mock.patch.object(Cost, "is_evaluated_whole", False)
def a_batch_on_a_grid(at):
    """The planner would factorise so small a batch whole."""
    kernel = kernels.RBFKernel(batch_shape=torch.Size([2]))
    model = at.model(ga.maps.pool(grid := at.grid(), 2), at.rand(2, 6), kernel=short(kernel), noise=0.5)
    with ga.settings.covariance_route("kronecker"):
        assert model.routes() == (("kronecker",), "batch")
        return [*step(model), *moments(model.eval()(grid))]


@scenario
@mock.patch.object(RowwiseRoute, "cost", lambda *_: Cost(0, 0, 0))
@mock.patch("gpytorch_affine._planning.routes._PLANNING", 0)
def stations_beside_a_grid(at):
    observed = ga.stack([ga.maps.pool(at.grid(20, 18), 2), at.rand(30, 2)])
    return results(at, at.model(observed, kernel=kernels.RBFKernel(), noise=0.5))


@scenario
def trend_and_gaps(at):
    targets = torch.rand(8).index_fill(0, torch.tensor(2), torch.nan)
    model = at.model(at.zones(at.rand(16, 2), 8), at.given(targets), trend="linear", noise=at.rand(8))
    left_out = (model.leave_one_out(groups).variance.nan_to_num() for groups in (None, np.arange(8) % 3))
    return [*results(at, model), *moments(model.trend_coefficients()), *left_out]


@scenario
def data_sets_and_components(at):
    observed = [at.zones(at.grid()), np.eye(2), at.rand(3, 2)]
    targets, noise = [at.rand(5), np.ones(2, np.float32), at.rand(3)], [None, np.eye(2) + 0.5, 0.1]
    model = at.model(observed, targets, noise=noise, kernel=matern() + kernels.RBFKernel(), trend=lambda x: x[:, 0])
    return [*results(at, model), *moments(model.components(np.eye(2)))]


def mixed(at):
    return ga.AffineKernel([matern(), kernels.RBFKernel()], ga.Mixing(at.learned(3, 2)))


@scenario
def every_output(at):
    model = at.model(at.rand(43, 2), at.rand(43, 3), kernel=mixed(at))
    with ga.settings.solver_route("outputs"):
        return [*results(at, model), *moments(model.components(np.eye(2)))]


@scenario
def named_outputs(at):
    observed = [scattered(at).of_output(0), ga.AffineMap(at.rand(3, 2), output=1)]
    kernel = kernels.MultitaskKernel(matern(), 2)
    return results(at, at.model(observed, [at.rand(5), at.rand(3)], kernel=kernel), ga.AffineMap(np.eye(2), output=1))


@scenario
def dependent_exact_rows(at):
    observed = ga.AffineMap(at.rand(2, 2), [[1, 0], [0, 1], [1, 1]])
    return results(at, at.model(observed, at.given([1.0, 2.0, 3.0]), noise=0))


@scenario
def draws(at):
    """Devices have their own random numbers, but every draw obeys exact rows."""
    grid = at.grid(36, 30)
    exact = at.zones(grid)
    kernel = matern(1.5, 2.0) + short(kernels.RBFKernel())
    model = at.model(ga.stack([exact, at.rand(2, 2)]), noise=[0] * 5 + [0.1] * 2, kernel=kernel).eval()
    few, field = (model(query).sample((2,)) for query in (exact, grid))
    return [few, exact.to(at.device).apply(field)]


@scenario
def fit(at):
    points = at.given(torch.linspace(0, 1, 160))
    model = at.model(points, (6 * points).sin() + at.rand(160), kernel=matern())
    model.covar_module.requires_grad_(False)
    assert ga.fit(model).converged
    return moments(model([0.3, 0.4]))


@scenario
def starts_of_a_fit(at):
    """The float64 run has few hyperparameters, and averages over them."""
    points, is_averaged = at.rand(12, 2), at.dtype == torch.float64
    periodic = kernels.MaternKernel(ard_num_dims=2) * kernels.PeriodicKernel(active_dims=[0])
    kernel = kernels.RBFKernel() if is_averaged else periodic
    observed = ga.maps.average(points, np.arange(12) // 2)
    model = at.model(observed, at.rand(6, 2), kernel=kernels.MultitaskKernel(kernel, 2))
    return moments(briefly_fitted(model, uncertainty=is_averaged)(points))


def briefly_fitted(model, **options):
    with warnings.catch_warnings(action="ignore", category=ga.ConvergenceWarning):
        ga.fit(model, max_steps=1, **options)
    return model


@scenario
def fit_of_an_equation(at):
    times = at.given(torch.linspace(0, 1, 6))
    observed = [ga.maps.derivative(times, 1) + ga.AffineMap(times), times[:1]]
    model = at.model(observed, [0 * times, [1.0]], noise=0, kernel=matern(2.5))
    return moments(briefly_fitted(model, uncertainty=False)(times[:-1] + 0.1))


@scenario
def an_ensemble(at):
    kernel = matern()
    kernel.base_kernel.requires_grad_(False)
    model = briefly_fitted(at.model(at.zones(at.grid()), kernel=kernel, noise=0.01))
    assert len(model._posterior().members) > 1
    assert model(at.grid()).sample().device == at.device
    return [*moments(model(at.grid())), *model.leave_one_out()]


@scenario
def moved_after_a_prediction(at):
    model = ga.ExactAffineGP(at.zones(at.grid()), at.rand(5)).eval()
    query = at.zones(at.grid(), 2)
    before = model(query).variance.cpu()
    after = results(at, at.moved(model), query)
    assert model.observed.points.device == at.device
    assert_close(copy.deepcopy(model).cpu()(query).variance, before, 1e-6)
    return after


@scenario
def new_data(at):
    model = at.model(scattered(at))
    model.set_train_data(ga.AffineMap(np.eye(2), nn.Parameter(torch.rand(3, 2))), np.ones(3), strict=False)
    return results(at, model)


def stock(at, inputs, targets, transform, kernel=None):
    parts = ga.AffineMean(constant(0.5), transform), ga.AffineKernel(kernel or matern(), transform)
    return StockGP(inputs, targets, *parts).to(at.device, at.dtype)


@scenario
def pointwise(at):
    model = stock(at, at.rand(6, 2), at.rand(6), ga.Pointwise(lambda x: 1 + x[..., 0], at.learned(1)))
    return [*step(model), *moments(model.eval()(at.there(torch.rand(2, 3, 2))))]


@scenario
def stock_model_moved_after_a_prediction(at):
    model = stock(at._replace(device=CPU), at.rand(4, 2), at.rand(4), ga.Pointwise(2.0), Cauchy()).eval()
    model(at.rand(2, 2))
    return moments(model.to(at.device)(at.there(torch.rand(2, 2))))


@scenario
def block(at):
    observed = scattered(at)
    block = ga.Block(observed)
    model = stock(at, block.inputs(observed), at.rand(5), block)
    queries = np.eye(2, dtype=np.float32), ga.maps.total(torch.rand(4, 2).to(at.dtype), [0, 0, 1, 1])
    return [
        *step(model),
        *(part for each in queries for part in moments(model.eval()(block.inputs(each).to(at.dtype)))),
    ]


class MultitaskGP(gpytorch.models.ExactGP):
    def __init__(self, inputs, targets, kernel):
        super().__init__(inputs, targets, gpytorch.likelihoods.MultitaskGaussianLikelihood(3))
        self.mean, self.kernel = ga.AffineMean(means.ConstantMean(), kernel.transform), kernel

    def forward(self, inputs):
        return gpytorch.distributions.MultitaskMultivariateNormal(self.mean(inputs), self.kernel(inputs))


@scenario
def mixing(at):
    model = MultitaskGP(at.rand(5, 2), at.rand(5, 3), mixed(at)).to(at.device, at.dtype)
    return [*step(model), *moments(model.eval()(at.there(torch.rand(2, 2))))]


@scenario
def vectors(at):
    prior = at.model(scattered(at))(at.rand(4, 2))
    totals = ga.transform(prior, sparse(3, 4), [1, 2, 3])
    given_totals = ga.condition(prior, at.rand(2, 4), [1.0, np.nan], noise=at.rand(2))
    given_all = ga.condition(prior, np.tri(4), at.rand(4), offset=1, noise=0.1)
    lazy = ga.AffineCovariance(at.rand(3, 4), prior.lazy_covariance_matrix)
    return [
        *moments(ga.transform(totals, 2.0)[[2, 0]]),
        *moments(given_totals),
        given_all.log_prob(np.ones(4)),
        lazy[[2, 0]][:, ::-1].to_dense(),
        lazy.add_jitter(0.1).solve(at.there(torch.rand(3))),
    ]


# To save time, the float32 run also serves to build maps and models on the device, and takes one form of each solver.
FLOAT64_ONLY = ["bordered", "cg, neighbours", "cg, kronecker", "cg, low rank", "radial product"]
FLOAT64_ONLY += ["summation, any kernel", "neighbours", "variances by clusters"]
FLOAT64_ONLY += ["fit of an equation", "an ensemble", "fit of counts", "inducing rows"]


def bound_and_posterior(at, model):
    """Before and after a fit. Parameters move too little in it for rounding to send the devices apart."""
    value = model.elbo([0, 3])
    gradients = torch.autograd.grad(value, list(model.parameters()), materialize_grads=True)
    before = [value, torch.cat([gradient.flatten() for gradient in gradients])]
    model.covar_module.requires_grad_(False)
    briefly_fitted(model, uncertainty=at.dtype == torch.float64, batch_size=1)
    assert model(at.grid()).rsample().device == value.device
    return [*before, *moments(model(at.zones(at.grid(), 2)))]


@scenario
def variational(at):
    options = {"likelihood": gpytorch.likelihoods.StudentTLikelihood(), "inducing": 3}
    options = options if at.dtype == torch.float32 else {"noise": at.rand(18) + 0.5, "inducing": np.eye(2)}
    return bound_and_posterior(at, at.moved(ga.VariationalAffineGP(at.zones(at.grid(), 18), at.rand(18), **options)))


@scenario
def added_inducing_points(at):
    kernel = gpytorch.kernels.MaternKernel().to(at.dtype).requires_grad_(False)
    model = ga.VariationalAffineGP(3 * at.rand(8, 2), at.rand(8), kernel=kernel, noise=0.01, inducing=4)
    model.variational_strategy.is_automatic = True
    ga.fit(at.moved(model))
    return moments(model(at.grid()))


@scenario
def inducing_rows(at):
    def build():
        return at.moved(ga.VariationalAffineGP(zones, targets, noise=0.01))

    zones, targets = at.zones(at.grid(20, 14)), at.rand(5)
    model, loaded = build(), build()
    model.covar_module.requires_grad_(False)
    ga.fit(model)
    assert model.variational_strategy.rows is not None
    loaded.load_state_dict(model.state_dict())
    return moments(loaded.eval()(at.grid()))


@scenario
def counts(at):
    model = at.moved(ga.PoissonAffineGP(at.zones(at.grid()), at.given([1.0, 0, 3, 2, 2]), inducing=3))
    return [model.elbo(), *model.rate(at.zones(at.grid(), 2)).interval(), model.rate(np.eye(2)).mean]


@scenario
def fit_of_counts(at):
    options = {"kernel": matern().requires_grad_(False), "trend": at.rand(6, 4), "area_effect": True}
    model = at.moved(ga.PoissonAffineGP(at.zones(at.grid()), at.given([1.0, 0, 13, 2, 7]), **options))
    return [briefly_fitted(model, uncertainty=False).rate(at.grid()).mean, model.leave_one_out().mean]


@scenario
def positive_totals(at):
    model = at.moved(ga.PositiveAffineGP(at.zones(at.grid()), at.given([1.0, 0, 3, 2, 2]), noise=0))
    totals = model.rate(model.observed).sample()
    return [totals, *model.rate(at.zones(at.grid(), 2)).interval(), model.rate(np.eye(2)).mean]


@scenario
def fantasies_and_design(at):
    model = at.model(at.zones(at.grid()), noise=0.1).get_fantasy_model(np.eye(2), [1, 2])
    model = model.get_fantasy_model(at.zones(at.grid(), 2), at.rand(2), noise=[0.1, 0.2])
    picks = ga.design.select(model, at.rand(6, 2), 2, target=at.grid(), noise=0.1)
    return [*moments(model(at.grid())), picks.to(at.dtype)]


@scenario
def polygons(at):
    weights = nn.Parameter(1 + at.rand(6, 4))
    return results(
        at, at.model(ga.maps.polygons(at.grid(), [shapely.box(0, 0, 0.2, y) for y in (0.3, 0.5)], weights=weights))
    )


@scenario
def the_sphere_and_regions(at):
    grid, shapes = (
        ga.Grid(at.given([-30.0, 30.0]), at.given([0.0, 90, 180, 270]), sphere=True),
        shapely.box(0, 0, [9, 40], 20),
    )
    regions = ga.maps.regions(shapes, sphere=True)
    with ga.settings.covariance_route("rings"):
        found = step(at.model(ga.maps.pool(grid, (1, 2))))
    mixed = at.model(ga.stack([at.zones(grid, 2), ga.maps.polygons(grid, shapes[1:]), regions[0]]))
    return [*found, *results(at, mixed, regions)]


@scenario
def own_variational_model(at):
    observed = at.zones(at.grid())
    block = ga.Block(observed)
    model = at.moved(randomised(SVGP(block.inputs(at.rand(3, 2)), *wrapped(block))))
    return [*moments(model(block.inputs(observed))), model.variational_strategy.kl_divergence()]


BUILT_THERE = [*MAPS, "data sets and components", "block", "vectors"]


@pytest.mark.parametrize(
    ("name", "built_there", "dtype"),
    [
        *((name, False, torch.float64) for name in SCENARIOS),
        *((name, name in BUILT_THERE, torch.float32) for name in SCENARIOS if name not in FLOAT64_ONLY),
    ],
    ids=lambda value: {True: "built there", False: "moved"}.get(value, str(value)),
)
def test_the_device_gives_the_answer_of_the_cpu(name, built_there, dtype, device):
    expected = SCENARIOS[name](Place(CPU, CPU, dtype))
    torch.manual_seed(0)
    actual = SCENARIOS[name](Place(device if built_there else CPU, device, dtype))
    for ours, theirs in zip(actual, expected, strict=True):
        assert (ours.device, ours.dtype) == (device, theirs.dtype)
        assert_close(ours.cpu(), theirs, 1e-7 if dtype == torch.float64 else 1e-5)


@pytest.mark.parametrize("there", ["points", "targets"])
def test_a_model_is_built_where_any_of_its_data_are(there, device):
    data = {"points": torch.rand(4, 2), "targets": torch.rand(4)}
    data[there] = data[there].to(device)
    model = ga.ExactAffineGP([data["points"], ga.Grid([0], [1])], [data["targets"], [1.0]], kernel=matern())
    assert {each.device for each in (*model.parameters(), model.train_targets, model.observed.offset)} == {device}


def test_a_map_moves_its_grid_and_pickles_no_copy(device):
    query = ga.maps.pool(ga.Grid(np.arange(4)), 2)
    stored = len(pickle.dumps(query))
    ga.ExactAffineGP([0.0], [1.0]).to(device).eval()(query)
    assert len(pickle.dumps(query)) == stored
    assert query.to(device).grid.device == device


def test_sampled_variances_are_right_and_leave_the_random_numbers_alone(device):
    at = Place(CPU, device)
    grid = at.grid(8, 6)
    model = at.model(blur(at), kernel=matern(), noise=0.1).eval()
    exact, generators = model(grid).stddev, (torch, torch.get_device_module(device))
    with ga.settings.covariance_route("fft"), ga.settings.solver_route("cg"), ga.settings.sampling_tolerance(0.1):
        before = [each.get_rng_state() for each in generators]
        assert (model(grid).stddev / exact - 1).square().mean().sqrt() < 0.1
    assert all(torch.equal(each.get_rng_state(), state) for each, state in zip(generators, before, strict=True))


def test_the_memory_limit_follows_the_device_unless_it_is_set(simulated, monkeypatch):
    small = SimpleNamespace(total_memory=3 * 2**20)
    monkeypatch.setattr(torch.get_device_module(simulated), "get_device_properties", lambda device: small)
    model, points = ga.ExactAffineGP([0.0], [1.0], kernel=matern()).eval(), torch.rand(400)
    expected = model(points).covariance_matrix
    with pytest.raises(ValueError, match=r"memory limit is 0\.000977 GiB"):
        model.to(simulated)(points).covariance_matrix  # noqa: B018
    with ga.settings.memory_limit(8 * 2**30):
        assert_close(model(points).covariance_matrix.cpu(), expected)


def test_recomputed_chunks_keep_their_settings_in_the_backward_thread():
    values, seen = torch.ones(2, requires_grad=True), set()

    def compute(some):
        seen.add(ga.settings.memory_limit.value())
        return values[some].exp()

    with ga.settings.memory_limit(1000), ThreadPoolExecutor(1) as pool:
        pool.submit(
            ga._support.memory.summed(compute, ga._support.memory.spans(2, 1), requires_grad=True).backward
        ).result()
    assert seen == {1000}


def test_float32_keeps_its_accuracy_with_tf32_products(device):
    points, targets, query = (torch.rand(shape, dtype=torch.float32) for shape in ((60, 2), (30,), (8, 2)))
    model = ga.ExactAffineGP(ga.AffineMap(points, torch.rand(30, 60)), targets, kernel=matern(2.5, 1.0), noise=1e-5)
    single = copy.deepcopy(model.float()).to(device).eval()
    expected = model.double().eval()(query)
    torch.set_float32_matmul_precision("high")
    try:
        mean, covariance = single(query).mean, single(query).covariance_matrix
    finally:
        torch.set_float32_matmul_precision("highest")
    assert mean.dtype == torch.float32
    assert_posterior(expected, mean.cpu(), covariance.cpu(), 1e-2)


def test_the_simulated_device_is_as_strict_as_cuda(simulated):
    there = torch.ones(2, device=simulated)
    for mistake in (lambda: there + torch.ones(2), there.numpy, lambda: torch.ones(2)[there.long()]):
        with pytest.raises((RuntimeError, TypeError), match="device"):
            mistake()
    for wait in (there.tolist, there.nonzero, there.unique, there[0].item, lambda: there[there > 0]):
        assert waits(wait)
    assert not waits(lambda: torch.where(there > 0, there * torch.tensor(2.0), 0.0))


def waits(work):
    """What makes the host wait in a second call, when plans are cached."""
    work()
    simulated_device.waits.clear()
    work()
    return list(simulated_device.waits)


TILED = {
    "radial": lambda at: at.model(at.zones(at.rand(36, 2), 12), kernel=matern()),
    "generic": lambda at: at.model(at.zones(at.rand(36, 2), 12), kernel=matern() * Cauchy()),
    "learned map": lambda at: at.model(ga.maps.total(np.eye(36, 2), np.arange(36) // 3, at.learned(36))),
    "gaps": lambda at: at.model(2 * ga.AffineMap(at.rand(37, 2)), torch.arange(-1.0, 36).sqrt(), kernel=matern()),
}


@pytest.mark.parametrize("name", TILED)
def test_more_tiles_make_the_host_wait_no_more_often(name, simulated, monkeypatch):
    # Chunks, which hold gigabytes on a GPU, may each wait; their size is fixed here.
    monkeypatch.setattr("gpytorch_affine._support.memory.chunk_length", lambda width, device: 1000)
    at = Place(CPU, simulated)

    def counts(tile):
        monkeypatch.setattr("gpytorch_affine._support.memory.tile_size", lambda device: tile)
        model, points, zones = TILED[name](at), torch.rand(36, 2), at.zones(at.rand(36, 2), 12)
        calls = lambda: step(model), *(lambda query=query: moments(model.eval()(query)) for query in (points, zones))
        return np.array([len(waits(call)) for call in calls])

    few, many = counts(16), counts(11)
    assert (many <= few).all(), (few, many)


def on_rings(at, side):
    grid = ga.Grid(np.linspace(-60, 60, side), np.arange(side) * 360 / side, sphere=True)
    return at.model(ga.maps.pool(grid, 2)), grid


def in_layers(at, side):
    grid = ga.Grid(np.arange(side), np.arange(side) ** 1.5)
    return at.model(ga.maps.pool(grid, 2), kernel=matern()), grid


def on_grid(build, kernel=matern):
    return lambda at, side: (at.model(build(grid := at.grid(side, side)), kernel=kernel(), noise=0.5), grid)


def strips(at, side):
    edges = np.arange(side + 1) / side
    return at.model(ga.maps.regions(shapely.box(edges[:-1], 0, edges[1:], 0.1)), kernel=matern(2.5, 3.0)), np.eye(2)


def halves(grid):
    return ga.maps.outer(*(ga.maps.pool(ga.Grid(axis), 2) for axis in grid.axes))


# The route, and a function from a size to a model and its query.
GROWING = {
    "sphere": ("rings", on_rings),
    "regions": ("radial", strips),
    "layers": ("layers", in_layers),
    "outer": ("auto", on_grid(halves, kernels.RBFKernel)),
    "derivatives": ("tiles", on_grid(lambda grid: ga.maps.derivative(grid, (1, 0)))),
    "radon": ("fft", on_grid(lambda grid: ga.maps.radon(grid, np.arange(grid.shape[0]) * 15))),
    "same": ("fft", on_grid(lambda grid: ga.maps.convolve(grid, np.ones((3, 3)), mode="same"))),
    "anisotropic": ("fft", on_grid(lambda grid: ga.maps.pool(grid, 2), lambda: ga.AnisotropicKernel(matern()))),
}


@pytest.mark.parametrize("name", GROWING)
def test_more_rows_make_the_host_wait_no_more_often(name, simulated):
    route, build = GROWING[name]

    def count(side):
        model, query = build(Place(CPU, simulated), side)
        return len(waits(lambda: (step(model), moments(model.eval()(query)))))

    with ga.settings.covariance_route(route), ga.settings.solver_route("cholesky"):
        assert count(12) <= count(6)


@pytest.mark.parametrize("kind", [ga.PositiveAffineGP, ga.PoissonAffineGP])
def test_more_rates_make_the_host_wait_no_more_often(kind, simulated):
    at = Place(CPU, simulated)
    model = at.moved(kind(at.zones(at.grid()), [1.0, 4, 3, 2, 2], kernel=matern())).eval()
    few, many = (len(waits(lambda x=x: model.rate(x).interval())) for x in (at.rand(10, 2), at.rand(200, 2)))
    assert many <= few


def test_fast_summation_does_not_wait_inside_its_loops(simulated, monkeypatch):
    at, waited = Place(CPU, simulated), []
    apply = ga._routes.summation.links.Links.apply

    def counted(*arguments, **options):
        before = len(simulated_device.waits)
        apply(*arguments, **options)
        waited.append(len(simulated_device.waits) - before)

    monkeypatch.setattr("gpytorch_affine._routes.summation.links.Links.apply", counted)
    with ga.settings.covariance_route("summation"), ga.settings.solver_route("cholesky"):
        step(at.model(at.zones(at.rand(100, 1), 4), kernel=matern(), noise=0.1))
    assert set(waited) == {0}


@pytest.mark.parametrize("name", ["cg, cosine", "cg, neighbours"])
@BY_NEIGHBOURS
def test_conjugate_gradients_wait_only_every_few_steps(name, simulated, monkeypatch):
    route, solver, kernel, build = KERNELS[name]
    at, steps = Place(CPU, simulated), []
    iterate = ga._solvers.cg._iterate

    def counted(product, precondition, *rest):
        before = len(simulated_device.waits)
        # The preconditioner runs, but its result is dropped so that there are many steps.
        solution, history = iterate(product, lambda vectors: vectors + 0 * precondition(vectors), *rest)
        steps.append((len(history), len(simulated_device.waits) - before))
        return solution, history

    monkeypatch.setattr("gpytorch_affine._solvers.cg._iterate", counted)
    with ga.settings.covariance_route(route), ga.settings.solver_route(solver):
        model = at.model(build(at), kernel=kernel(), noise=0.01).eval()
        model(np.eye(2)).variance  # noqa: B018
    taken, waited = steps[-1]
    assert taken >= 8
    assert waited <= taken / 4 + 1


def test_maps_are_copied_to_the_device_once(simulated):
    at = Place(CPU, simulated)
    observed = ga.maps.average(np.eye(20, 2), np.arange(20) // 4, at.learned(20))
    model, query = at.model(observed, kernel=matern() + matern()), scattered(at)
    block = ga.Block(observed)
    own = stock(at, block.inputs(observed), at.rand(5), block).eval()
    inputs = block.inputs(query)
    for call in (observed.rows, lambda: moments(model.eval()(query)), lambda: moments(own(inputs))):
        assert not [wait for wait in waits(call) if "from the host" in wait]


def test_benchmarks_synchronise_and_say_what_stayed_on_the_cpu(simulated, monkeypatch):
    events = []
    monkeypatch.setattr(harness, "watch_memory", lambda device: lambda: device.type)
    monkeypatch.setattr(torch.accelerator, "synchronize", events.append)
    in_numpy = harness.measure(lambda: lambda: events.append("run") or [np.ones(1)], simulated)
    assert events == [simulated, "run", simulated] * 16
    assert (in_numpy.peak, in_numpy.note) == ("cpu", " on the CPU")
    ours, rival = (
        harness.measure(functools.partial(side, "RBF", 20, 2, 2), simulated) for side in (our_groups, dense_groups)
    )
    assert (ours.peak, ours.note) == (rival.peak, rival.note) == (simulated.type, "")
    assert_close(np.concatenate(ours.answer), np.concatenate(rival.answer))
