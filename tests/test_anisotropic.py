"""``AnisotropicKernel`` against a Matérn that is written out on rotated and stretched points."""

import copy
import math
import pickle

import pytest
import torch
from gpytorch import kernels

import gpytorch_affine as ga
from gpytorch_affine._priors.terms import prior_covariance
from gpytorch_affine._routes.fft.circulant import CirculantSampler
from gpytorch_affine._routes.fft.toeplitz import Toeplitz
from gpytorch_affine._routes.traits import Leaf
from gpytorch_affine.maps._functionals import Functionals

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
    without_overheads,
)
from .test_draws import around, check, lattice, spread  # noqa: F401
from .test_routes import check_model


def skewed(base, **options):
    kernel = ga.AnisotropicKernel(base, **options).double()
    kernel.raw_stretch.data.normal_(0, 0.6)
    return kernel


def ridges(lengths, angle, nu=1.5):
    return ga.AnisotropicKernel(matern(nu)).set_axes(lengths, angle=angle)


def test_it_is_the_base_on_rotated_and_stretched_inputs():
    points, turn = torch.rand(9, 2), math.radians(-70)
    along = points[:, 0] * math.cos(turn) + points[:, 1] * math.sin(turn)
    across = points[:, 1] * math.cos(turn) - points[:, 0] * math.sin(turn)
    rotated = torch.stack([along, across], -1)
    kernel = ridges([2.0, 0.25], 110)
    assert_close(kernel(points).to_dense(), gram(matern(1.5, [2.0, 0.25], ard_num_dims=2), rotated))
    assert_close(torch.stack([*kernel.lengthscales, kernel.ratio, kernel.angle]), [2.0, 0.25, 8.0, -70.0])
    assert "lengthscales=[2, 0.25], angle=-70°" in repr(kernel)
    periodic = ga.AnisotropicKernel(kernels.PeriodicKernel()).set_axes([6.0, 1.5], angle=110)
    assert_close(periodic(points).to_dense(), periodic.base_kernel(rotated * torch.tensor([0.5, 2])).to_dense())


@pytest.mark.parametrize("ard", [None, 3])
def test_axes_in_three_dimensions_are_read_as_they_are_set(ard):
    batch = torch.Size([40])
    directions, lengths = torch.linalg.qr(torch.randn(40, 3, 3)).Q, (3 * torch.randn(40, 3)).exp().sort(-1, True).values
    directions[0] = torch.diag(torch.tensor([-1.0, -1, 1]))
    kernel = ga.AnisotropicKernel(kernels.RBFKernel(ard_num_dims=ard, batch_shape=batch))
    kernel.set_axes(lengths, directions=directions)
    assert_close(kernel.lengthscales / lengths, torch.ones(40, 3), 1e-6)
    assert_close((kernel.directions * directions).sum(-1).abs(), torch.ones(40, 3))
    assert "directions=[[" in repr(kernel[3])


KERNELS = {
    "matern": (lambda: skewed(matern(0.5)), "radial"),
    "ard": (lambda: kernels.ScaleKernel(skewed(kernels.RBFKernel(ard_num_dims=2))), "radial"),
    "sum inside": (lambda: skewed(matern(2.5) + matern(1.5, 0.1)), "radial"),
    "sum outside": (lambda: skewed(matern(2.5)) + matern(1.5, 0.1), "radial"),
    "reordered": (lambda: skewed(matern(active_dims=[1, 0])), "radial"),
    "product": (lambda: skewed(kernels.RBFKernel()) * kernels.PeriodicKernel(), "tiles"),
    "one axis": (lambda: skewed(matern(active_dims=[1]) + kernels.RQKernel()), "tiles"),
    "nested": (lambda: skewed(skewed(matern())), "tiles"),
}


@pytest.mark.parametrize(("name", "rows"), [*((name, 7) for name in (*KERNELS, "linear")), ("sum inside", 20)])
def test_scattered_points(name, rows, small_tiles):
    build, route = KERNELS.get(name, (lambda: skewed(kernels.LinearKernel()), "native"))
    points, groups = torch.rand(24, 2), torch.arange(24) % rows
    assert check_model(ga.maps.total(points, groups), indicator(groups), build()).routes()[0] == (route,)


@pytest.mark.parametrize("name", KERNELS)
def test_a_filter_on_a_grid_takes_ffts(name):
    grid = ga.Grid(torch.linspace(0, 1, 9), torch.linspace(1, 0, 8))
    observed, kernel = ga.maps.convolve(grid, torch.rand(3, 2)), KERNELS[name][0]()
    with without_overheads():
        with ga.settings.covariance_route("fft"):
            check_model(observed, observed.matrix.to_dense(), kernel, ga.AffineMap(grid))
        with ga.settings.covariance_route("kronecker"), pytest.raises(ValueError, match="does not apply"):
            ga.ExactAffineGP(observed, torch.zeros(len(observed)), kernel=kernel).routes()


@pytest.mark.parametrize("shape", [(35, 12), (18, 4, 5)])
def test_zones_by_lines(shape, monkeypatch):
    monkeypatch.setattr("gpytorch_affine._covariances.lattice.lookup_seconds", lambda left, right: math.inf)
    grid = lattice(*shape)
    zones = torch.cdist(grid.points, grid.points[::13]).argmin(-1)
    with ga.settings.covariance_route("fft"):
        kernel = skewed(matern(1.5, 4.0))
        check_model(ga.maps.average(grid, zones), indicator(zones, True), kernel, ga.AffineMap(grid))


@pytest.mark.parametrize("shape", [(7, 6), (1, 8), (4, 3, 3)])
@pytest.mark.parametrize("base", [kernels.RBFKernel, kernels.RQKernel, kernels.MaternKernel])
def test_draws_of_a_grid_have_its_covariance(shape, base, monkeypatch):
    """Draws are linear in their white noise, so their covariance is JJᵀ for the Jacobian J."""
    grid, kernel, whites = lattice(*shape), skewed(base()), []
    kernel.base_kernel.lengthscale = 3.0
    leaf = Leaf.of(kernel.requires_grad_(False))
    amplitudes, periods, gaussians = CirculantSampler(leaf, grid.steps, grid.shape)._plan
    lags = (grid.points[:, None] - grid.points) / grid.steps
    covariance = torch.fft.irfftn(amplitudes.square(), periods)[tuple(lags.round().long().unbind(-1))]
    monkeypatch.setattr(
        torch, "randn", lambda size, **_: whites.append(torch.zeros(size).requires_grad_()) or whites[-1]
    )
    probes, expected = torch.rand(2, len(grid)) - 0.4, gram(kernel, grid.points)
    found = probes @ covariance @ probes.T
    for gaussian in gaussians:
        draw = gaussian(1)[0]
        rows = torch.stack([torch.autograd.grad(draw @ p, whites[-1], retain_graph=True)[0].flatten() for p in probes])
        found += rows @ rows.T
    assert gaussians
    assert_close(found, probes @ expected @ probes.T)


def test_draws_with_points_off_the_grid(spread):  # noqa: F811
    grid = lattice(24, 22)
    observed = [grid, around(grid, 20, 0.05)]
    check(spread, ridges([30.0, 1.5], 45), observed, 1e-6, [around(grid, 300, 0.05), grid])


def test_a_stock_model_with_batches_and_active_dims():
    inputs, targets, batch = torch.rand(20, 4), torch.randn(3, 20), torch.Size([3])
    kernel = kernels.ScaleKernel(skewed(kernels.RBFKernel(batch_shape=batch), active_dims=[3, 0, 1]))
    model, query = StockGP(inputs, targets, constant(0.0), kernel), torch.rand(5, 4)
    expected, *posterior = regression(kernel, 0.0, inputs, torch.eye(20), targets, 0.05, query)
    assert_same_gradients(log_likelihood(model) / 3, expected, kernel.parameters())
    assert_posterior(model.eval()(query), *posterior)


def test_a_batch_on_the_radial_route(small_tiles):
    points, groups = torch.rand(30, 2), torch.arange(30) % 5
    kernel, block = skewed(matern(), batch_shape=torch.Size([3])), ga.Block(ga.maps.total(points, groups))
    actual = ga.AffineKernel(kernel, block)(block.inputs(block.maps[0]))
    expected = indicator(groups) @ gram(kernel, points) @ indicator(groups).T
    assert_same_gradients(actual.to_dense(), expected, kernel.parameters())
    assert_close(actual[1].to_dense(), expected[1])
    assert_close(kernel[2](points, diag=True), gram(kernel, points)[2].diagonal())


def test_several_outputs():
    points = torch.rand(8, 2)
    kernel = skewed(kernels.MultitaskKernel(kernels.RBFKernel(), 2))
    actual = ga.AffineKernel(kernel, ga.Pointwise(1.0))(points).to_dense()
    assert_same_gradients(actual, kernel(points).to_dense(), kernel.parameters())


def test_float32_far_from_the_origin():
    points, kernel = 330_000 + 20 * torch.rand(30, 2, dtype=torch.float32), ridges([9.0, 1.0], 33).float()
    expected = gram(copy.deepcopy(kernel).double(), points.double() - 330_000)
    assert kernel(points).dtype == torch.float32
    assert_close(kernel(points).to_dense(), expected, 1e-4)
    assert_close(ga.AffineKernel(kernel, ga.Pointwise(1.0))(points).to_dense(), expected, 1e-6)


def test_boxes():
    lower, kernel = torch.rand(6, 2), ridges([0.8, 0.2], 40)
    nodes = (torch.cartesian_prod(torch.arange(16.0), torch.arange(16.0)) + 0.5) / 16 * 0.2
    points, matrix = (lower[:, None] + nodes).flatten(0, 1), indicator(torch.arange(6).repeat_interleave(256), True)
    targets, query = torch.randn(6), torch.rand(9, 2)
    model = ga.ExactAffineGP(ga.maps.boxes(lower, lower + 0.2), targets, kernel=kernel, mean=constant(0), noise=0.01)
    assert_posterior(model.eval()(query), *regression(kernel, 0, points, matrix, targets, 0.01, query)[1:], 0.05)


@pytest.mark.parametrize("dimension", [2, 3])
def test_the_dimension_may_come_after_the_optimiser_and_the_state(dimension):
    points = torch.rand(20, dimension)
    kernel, fresh = (ga.AnisotropicKernel(kernels.MaternKernel()) for _ in range(2))
    optimiser = torch.optim.Adam(kernel.parameters(), 0.1)
    model = ga.ExactAffineGP(points, points.sum(-1).sin(), kernel=kernel)
    (-log_likelihood(model)).backward()
    optimiser.step()
    assert kernel.ratio > 1.05
    fresh.load_state_dict(kernel.state_dict())
    for other in (fresh, pickle.loads(pickle.dumps(kernel))):
        assert repr(other) == repr(kernel) and torch.equal(other.directions, kernel.directions)


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda kernel: kernel(torch.rand(3, 1)).to_dense(), "expected 2 or 3"),
        (lambda kernel: kernel(torch.rand(3, 3)).to_dense(), "expected 2, as before"),
        (lambda kernel: kernel.set_axes([1.0, 2.0, 3.0]), "expected 2, as before"),
        (lambda kernel: kernel.set_axes([1.0, 0.0]), "positive"),
        (lambda kernel: kernel.set_axes([1.0, 2.0], directions=[[1, 0], [1, 1]]), "perpendicular"),
        (lambda kernel: kernel.set_axes([1.0, 2.0], angle=[1, 2]), "batch shape"),
        (lambda kernel: ga.AnisotropicKernel(kernel.base_kernel).angle, "not been used"),
    ],
)
def test_bad_input_changes_nothing(misuse, message):
    kernel = ridges([3.0, 1.0], 20)
    with pytest.raises(ValueError, match=message):
        misuse(kernel)
    assert kernel.extra_repr() == "lengthscales=[3, 1], angle=20°"


@pytest.mark.parametrize(("angle", "units"), [(-4, [1e5, 1e5]), (50, [1e4, 1e-2])])
def test_fit_finds_a_sharp_ridge_in_any_units(angle, units):
    points, truth, units = torch.rand(90, 2), ridges([2.0, 0.1], angle), torch.tensor(units)
    targets = torch.linalg.cholesky(gram(truth, points).detach() + 1e-4 * torch.eye(90)) @ torch.randn(90)
    kernel = ga.AnisotropicKernel(kernels.MaternKernel(1.5)).double()
    assert ga.fit(ga.ExactAffineGP(points * units, targets, kernel=kernels.ScaleKernel(kernel))).converged
    _, rates, directions = torch.linalg.svd(kernel.stretch().detach() * units)
    assert 12 < rates[0] / rates[1] < 35
    assert abs(directions[0] @ truth.directions[0]) < math.radians(1.5)


def test_with_no_base_it_is_the_default_kernel_rotated():
    grid = lattice(15, 15)
    truth = (grid.points @ grid.points.new_tensor([0.25, 0.25])).sin() + 0.2 * torch.randn(225)
    blocks = ga.maps.pool(grid, 3)

    def build():
        return ga.ExactAffineGP(blocks, blocks.apply(truth), kernel=ga.AnisotropicKernel(), noise=0)

    model = build()
    assert ga.fit(model).converged
    posterior, kernel = model(grid), model.covar_module
    assert abs(kernel.base_kernel.angle + 45) < 5 and kernel.has_fine_scale
    assert ((posterior.mean - truth).abs() < 1.96 * posterior.stddev).double().mean() > 0.85
    assert_close(model.forward(grid).covariance_matrix, gram(kernel, grid.points))
    (loaded := build()).load_state_dict(model.state_dict())
    assert_close(loaded(grid).variance, posterior.variance)
    with pytest.raises(ValueError, match="Give a base"):
        ga.AnisotropicKernel(active_dims=[0, 1])


def count_products(monkeypatch):
    calls, product = [], Toeplitz._matmul
    monkeypatch.setattr(Toeplitz, "_matmul", lambda self, rhs: calls.append(self) or product(self, rhs))
    return calls


def test_an_oblique_lattice_is_solved_in_few_steps(monkeypatch):
    grid, calls = lattice(30, 30), count_products(monkeypatch)
    with ga.settings.solver_route("cg"):
        ga.ExactAffineGP(grid, torch.randn(900), kernel=ridges([20.0, 2.0], 35), noise=1e-3).eval()(grid)
    assert 0 < len(calls) < 60  # The cosine basis takes hundreds.


@pytest.mark.parametrize("kind", ["pool", "zones"])
def test_terms_on_one_grid_share_a_table(kind, monkeypatch):
    grid, calls = lattice(20, 18), count_products(monkeypatch)
    observed = ga.maps.pool(grid, 2) if kind == "pool" else ga.maps.total(grid, torch.arange(360) // 7)
    kernel = ridges([9.0, 2.0], 60) + matern(0.5, 2.0) + matern(2.5, 30.0, 0.4)
    with ga.settings.covariance_route("fft"):
        model = check_model(observed, observed.matrix.to_dense(), kernel, ga.AffineMap(grid))
        with torch.no_grad():
            cells = Functionals.at(grid)
            draws = prior_covariance(kernel, cells, cells).draw(400)
            calls.clear()
            model.train()(observed).lazy_covariance_matrix @ torch.ones(len(observed), 1)
    assert len(calls) == 1
    white = torch.linalg.solve_triangular(torch.linalg.cholesky(gram(kernel, grid.points)), draws, upper=False)
    assert abs(white.square().mean() - 1) < 0.02
