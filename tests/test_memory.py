"""Work near the memory limit stays within it, and gives the same results."""

import functools

import gpytorch
import pytest
import torch
from gpytorch import kernels

import gpytorch_affine as ga

from .oracle import assert_close, assert_same_gradients, constant, log_likelihood, matern, peak_megabytes, regression
from .test_grids import even_grid, masked, rbf, zones


class Closure(kernels.Kernel):
    def __init__(self, rate):
        super().__init__()
        self.rate = lambda: rate.exp()

    def forward(self, x1, x2, diag=False, **params):
        return torch.exp(-self.rate() * self.covar_dist(x1, x2, diag=diag, square_dist=True))


RATE = torch.tensor(1.0, dtype=torch.float64, requires_grad=True)

# The observed rows, the kernel, and the shape of each row's targets.
CASES = {
    "sum": lambda: (torch.rand(90, 2), matern() + rbf() * matern(0.5), ()),
    "closure": lambda: (torch.rand(90, 2), Closure(RATE), ()),
    "batch": lambda: (torch.rand(60, 2), matern(batch_shape=torch.Size([2])), ()),
    "learned map": lambda: (ga.AffineMap(torch.rand(99, 2), torch.nn.Parameter(torch.rand(90, 99))), matern(), ()),
    "fft": lambda: (zones(even_grid(34, 32), 300), matern(), ()),
    "kronecker": lambda: (masked(ga.maps.pool(even_grid(36, 36), 3), 0.4), rbf(), ()),
    "outputs": lambda: (torch.rand(45, 2), ga.AffineKernel([matern(), rbf()], ga.Mixing(torch.randn(2, 2))), (2,)),
}


@pytest.mark.parametrize("name", CASES)
def test_blocks_give_the_same_values_and_gradients(name):
    observed, kernel, outputs = CASES[name]()
    model = ga.ExactAffineGP(observed, torch.randn(len(observed), *outputs), kernel=kernel)
    query, size = torch.rand(2 * len(observed), 2, requires_grad=True), model.train_targets.numel()
    learned = [RATE, *model.parameters()]

    def results():
        return log_likelihood(model), model.eval()(query).covariance_matrix

    whole = results()
    with ga.settings.memory_limit(8 * 5 * kernel.batch_shape.numel() * size**2), ga.settings.solver_route("cholesky"):
        blocked = results()
        with torch.no_grad():
            assert_close(model(query).covariance_matrix, whole[1])
    assert_same_gradients(blocked[0], whole[0], learned)
    assert_same_gradients(blocked[1], whole[1], [query])


def test_draws_in_batches_have_the_posterior_variance():
    grid = even_grid(40, 32)
    posterior = ga.ExactAffineGP(ga.maps.pool(grid, 4), torch.randn(80), kernel=matern(), noise=0.01).eval()(grid)
    with ga.settings.memory_limit(2**26):
        assert (posterior.sample((1500,)).std(0) / posterior.stddev - 1).abs().max() < 0.1


@pytest.mark.parametrize(
    "call",
    [
        "model(100).eval()(torch.rand(5792, 2)).covariance_matrix",
        "step(model(2896))",
    ],
)
def test_the_largest_accepted_call_stays_near_the_limit(call):
    program = f"""
        def model(rows):
            terms = [gpytorch.kernels.ScaleKernel(gpytorch.kernels.MaternKernel(nu)) for nu in (0.5, 1.5, 2.5)]
            return ga.ExactAffineGP(torch.rand(rows, 2), torch.randn(rows), kernel=sum(terms[1:], terms[0]))
        def step(gp):
            objective = gpytorch.mlls.ExactMarginalLogLikelihood(gp.likelihood, gp)
            objective(gp(*gp.train_inputs), gp.train_targets).backward()
        torch.set_num_threads(1)  # Each thread has its own tiles.
        step(model(600))
        _base = int(open('/proc/self/status').read().split('VmRSS:')[1].split()[0])
        with ga.settings.memory_limit(2**28):
            {call}
    """
    assert peak_megabytes(program) < 1.25 * 2**28 / 1.024e6


def test_a_huge_grid_is_refused_before_anything_is_allocated():
    grid = ga.Grid(torch.arange(4096), torch.arange(4096), torch.arange(4096))
    for build in (lambda: ga.maps.pool(grid, 64), lambda: ga.maps.difference(grid), lambda: ga.AffineMap(grid)):
        with pytest.raises(ValueError, match="memory limit"):
            build()


def test_tiles_are_sized_by_what_the_kernel_holds():
    sides = []

    class Mixture(gpytorch.kernels.SpectralMixtureKernel):
        def forward(self, first, second, **options):
            sides.append(len(first))
            return super().forward(first, second, **options)

    points, matrix, targets, kernel = torch.rand(150, 2), torch.randn(4, 150), torch.randn(4), Mixture(4, 2)
    model = ga.ExactAffineGP(ga.AffineMap(points, matrix), targets, kernel=kernel, mean=constant(0), noise=0.1)
    with ga.settings.memory_limit(2**25):  # Enough for eight whole matrices of a radial kernel, and not of this.
        actual = log_likelihood(model)
    assert max(sides) == 64
    assert_same_gradients(actual, regression(kernel, 0, points, matrix, targets, 0.1, points)[0], kernel.parameters())


def test_a_recomputed_chunk_may_fill_a_cache():
    values = torch.rand(2, requires_grad=True)
    exponentials = functools.cache(ga._support.autograd.outside_inference_mode(values.exp))
    total = ga._support.memory.summed(
        lambda some: exponentials()[some].square(), [slice(1), slice(1, 2)], requires_grad=True
    )
    assert_close(torch.autograd.grad(total, values)[0], 2 * (2 * values).exp())


def test_a_wide_triangular_solve_goes_in_pieces(monkeypatch):
    widths, solve = [], torch.linalg.solve_triangular
    monkeypatch.setattr("gpytorch_affine._support.cholesky._MOST_COLUMNS", 7)
    monkeypatch.setattr(
        torch.linalg, "solve_triangular", lambda a, b, **k: widths.append(b.shape[-1]) or solve(a, b, **k)
    )
    points, targets, query = torch.rand(5, 2), torch.randn(5), torch.rand(3, 20, 2)
    posterior = ga.ExactAffineGP(points, targets, kernel=matern(), mean=constant(0), noise=0.1).eval()(query)
    expected = regression(matern(), 0, points, torch.eye(5), targets, 0.1, query[1])[2]
    assert_close(posterior.covariance_matrix[1], expected)
    assert max(widths) == 7
