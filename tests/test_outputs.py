"""Multi-output priors."""

import gpytorch
import pytest
import torch
from gpytorch import kernels
from gpytorch.distributions import MultitaskMultivariateNormal

import gpytorch_affine as ga

from .oracle import (
    StockGP,
    assert_close,
    assert_posterior,
    assert_same_gradients,
    conditional,
    constant,
    gram,
    log_density,
    log_likelihood,
    matern,
    without_overheads,
)
from .test_grids import even_grid, rbf, zones


class MultitaskGP(gpytorch.models.ExactGP):
    def __init__(self, inputs, targets, mean, kernel, rank=0):
        super().__init__(inputs, targets, gpytorch.likelihoods.MultitaskGaussianLikelihood(targets.shape[1], rank=rank))
        self.mean_module, self.covar_module = mean, kernel
        if not rank:
            self.likelihood.task_noises = 0.05 + torch.rand(targets.shape[1])

    def forward(self, inputs):
        return MultitaskMultivariateNormal(self.mean_module(inputs), self.covar_module(inputs))


@pytest.fixture(autouse=True)
def few_rows_take_the_outputs_solver():
    with without_overheads():
        yield


def mixed_gram(bases, weight, points):
    bases = bases if isinstance(bases, list) else [bases] * weight.shape[1]
    return sum(
        torch.kron(gram(base, points).contiguous(), torch.outer(w, w)) for base, w in zip(bases, weight.T, strict=True)
    )


def check(model, mean, covariance, noise, query, tolerance=1e-8):
    """Against a dense prior of the targets, gaps included, followed by the query."""
    targets = model.train_targets.flatten()
    seen, asked = (~targets.isnan()).nonzero()[:, 0], slice(len(targets), None)
    marginal, residuals = (
        (covariance[: len(targets), : len(targets)] + noise)[seen][:, seen],
        (targets - mean[: len(targets)])[seen],
    )
    assert_same_gradients(log_likelihood(model), log_density(marginal, residuals), model.parameters(), tolerance)
    expected = conditional(mean[asked], covariance[asked, asked], covariance[asked][:, seen], marginal, residuals)
    assert_posterior(model.eval()(query), *expected, tolerance)


WEIGHTS = {
    "tall": lambda: torch.randn(5, 2),
    "wide": lambda: torch.randn(2, 3),
    "rank 1": lambda: torch.outer(torch.randn(4), torch.randn(3)),
    "many": lambda: torch.randn(8, 7),
}


@pytest.mark.parametrize("weights", WEIGHTS)
@pytest.mark.parametrize("shared", [False, True])
@pytest.mark.parametrize("gaps", [False, True])
@pytest.mark.parametrize("ready", [False, True])
def test_mixing(weights, shared, gaps, ready):
    weight = torch.nn.Parameter(WEIGHTS[weights]())
    (outputs, latents), points = weight.shape, torch.rand(47, 2)
    mixing = ga.Mixing(weight, torch.nn.Parameter(torch.randn(outputs)))
    bases = matern() if shared else [matern(1.5, 0.1 * (1 + q)) for q in range(latents)]
    means, targets = [constant(q) for q in range(latents)], torch.randn(40, outputs)
    targets[torch.rand_like(targets) < 0.25 * gaps] = torch.nan
    model = MultitaskGP(points[:40], targets, ga.AffineMean(means, mixing), ga.AffineKernel(bases, mixing))
    if ready:
        parts = {"mean": model.mean_module, "kernel": model.covar_module, "likelihood": model.likelihood}
        model = ga.ExactAffineGP(points[:40], targets, **parts)
    mean = (weight @ torch.stack([each.constant for each in means]) + mixing.shift).repeat(47)
    noise = torch.diag((model.likelihood.task_noises + model.likelihood.noise).repeat(40))
    with ga.settings.solver_route("auto" if gaps else "outputs"):
        check(model, mean, mixed_gram(bases, weight, points), noise, points[40:])


def test_nested_transforms_and_correlated_noise_above_800_values():
    weight, bases, points, matrix = (
        torch.randn(3, 2),
        [matern(), matern(0.5)],
        torch.rand(405, 1),
        torch.randn(300, 400) / 20,
    )
    block = ga.Block(ga.AffineMap(points[:400], matrix, offset=2))
    mean, kernel = constant(1), bases
    for transform in (ga.Mixing(weight), ga.Pointwise(lambda x: x[..., 0], 1.0), block):
        mean, kernel = ga.AffineMean(mean, transform), ga.AffineKernel(kernel, transform)
    model = MultitaskGP(block.inputs(block.maps[0]), torch.randn(300, 3), mean, kernel, rank=1)
    rows = torch.kron(torch.block_diag(matrix, torch.eye(5)), torch.eye(3))
    scaled, level = rows * points.repeat_interleave(3), mean.base_mean.base_mean.base_mean.constant
    dense_mean = scaled @ (level * weight.sum(1)).repeat(405) + rows.sum(1) + 2 * (torch.arange(915) < 900)
    noise = torch.kron(torch.eye(300), model.likelihood.task_noise_covar + model.likelihood.noise * torch.eye(3))
    check(model, dense_mean, scaled @ mixed_gram(bases, weight, points) @ scaled.T, noise, block.inputs(points[400:]))


PRIORS = {
    "mixing": lambda: ga.AffineKernel([matern(), matern(2.5)], ga.Mixing(torch.nn.Parameter(torch.randn(3, 2)))),
    "multitask": lambda: kernels.MultitaskKernel(matern(2.5), 3, rank=2),
    "lcm": lambda: kernels.ScaleKernel(kernels.LCMKernel([kernels.RBFKernel(), matern(2.5)], 3)),
}


@pytest.mark.parametrize("name", PRIORS)
@pytest.mark.parametrize("ready", [False, True])
def test_outputs_on_different_supports(name, ready):
    points, matrix, kernel, units = torch.rand(30, 2), torch.randn(4, 20), PRIORS[name](), torch.eye(3)
    contrast = ga.AffineMap(points[:2], output=1) - ga.AffineMap(points[:2], output=0)
    observed = ga.stack([ga.AffineMap(points[:20], matrix, output=0), ga.AffineMap(points[20:26], output=2), contrast])
    query, identity = ga.maps.total(points[26:], [0, 0, 1, 1], output=1), torch.eye(30)
    totals = torch.stack([identity[26] + identity[27], identity[28] + identity[29]])
    pieces = [
        (matrix @ identity[:20], units[0]),
        (identity[20:26], units[2]),
        (identity[:2], units[1] - units[0]),
        (totals, units[1]),
    ]
    rows, mean = (
        torch.cat([torch.kron(a, w[None]) for a, w in pieces]),
        gpytorch.means.MultitaskMean([constant(t) for t in range(3)], 3),
    )
    if ready:
        model = ga.ExactAffineGP(observed, torch.randn(12), kernel=kernel, mean=mean)
    else:
        block = ga.Block(observed, query)
        model = StockGP(
            block.inputs(observed), torch.randn(12), ga.AffineMean(mean, block), ga.AffineKernel(kernel, block)
        )
        query = block.inputs(query)
    mixing = name == "mixing" and mixed_gram(list(kernel.base_kernel), kernel.transform.weight, points)
    covariance = rows @ (mixing if name == "mixing" else kernel(points).to_dense()) @ rows.T
    check(model, rows @ mean(points).flatten(), covariance, model.likelihood.noise * torch.eye(12), query)


def test_an_output_with_gaps_keeps_its_variance():
    points, targets = torch.linspace(0, 1, 20)[:, None], torch.randn(20, 2)
    targets[10:, 1] = torch.nan
    mixing = ga.Mixing(torch.eye(2))
    model = MultitaskGP(points, targets, ga.AffineMean(constant(0), mixing), ga.AffineKernel(rbf(0.02), mixing)).eval()
    variance = model(points + 1e-6).variance
    assert_close(variance[-1, 1], model.covar_module.base_kernel.outputscale)
    assert variance[-1, 0] < 0.8 * variance[-1, 1]


@pytest.mark.parametrize("shared", [False, True])
def test_latents_map_onto_the_outputs(shared):
    weight, points, query = torch.randn(3, 2), torch.rand(15, 1), ga.maps.boxes([0.0, 0.3], [0.5, 0.9])
    mixing, bases = ga.Mixing(weight, [1, 2, 3]), matern() if shared else [matern(), matern(0.5) + rbf()]
    prior = {"kernel": ga.AffineKernel(bases, mixing), "mean": ga.AffineMean([constant(1), constant(-1)], mixing)}
    observed = [points, ga.maps.average(points, torch.arange(15) % 2, output=1)]
    model = ga.ExactAffineGP(observed, [torch.randn(15, 3), torch.randn(2)], noise=[[0.1, 0.2, 0.3], 0], **prior).eval()
    latents, outputs = model.components(query), model(query)
    assert latents.mean.shape == (2, 2)
    mapped = ga.transform(latents, torch.kron(torch.eye(2), weight), torch.tensor([1.0, 2, 3]).repeat(2))
    assert_posterior(outputs, mapped.mean, mapped.covariance_matrix)


@pytest.mark.parametrize(("base", "route"), [(rbf, "kronecker"), (matern, "fft")])
def test_outputs_on_a_grid(base, route):
    grid, weight = even_grid(36, 30), torch.randn(2, 2)
    kernel, pooled = ga.AffineKernel(base(), ga.Mixing(weight)), ga.maps.pool(grid, 2)
    prior, each = (
        mixed_gram(base(), weight, grid.points).detach(),
        torch.kron(pooled.matrix.to_dense().contiguous(), torch.eye(2)),
    )
    totals = zones(grid, 6)
    separate = torch.cat([each[::2], torch.kron(totals.matrix.to_dense(), torch.eye(2)[1:])])
    for observed, rows, shape in (
        (pooled, each, (270, 2)),
        (ga.stack([pooled.of_output(0), totals.of_output(1)]), separate, (276,)),
    ):
        model = ga.ExactAffineGP(observed, torch.randn(shape), kernel=kernel, mean=constant(0), noise=0.01).eval()
        marginal = rows @ prior @ rows.T + 0.01 * torch.eye(len(rows))
        mean, covariance = conditional(0, prior, prior @ rows.T, marginal, model.train_targets.flatten())
        assert route in model.routes().covariance
        assert_posterior(model(grid), mean, covariance, full=False)
        assert_posterior(model(ga.AffineMap(grid, output=1)), mean[1::2], covariance[1::2, 1::2], full=False)
    posterior = model(grid)  # Of outputs with different rows.
    assert (posterior.rsample((1000,)).std(0) / posterior.stddev - 1).abs().max() < 0.12


def test_fit_learns_a_mixture_in_mixed_units():
    points = torch.rand(60, 1)
    truth = (6 * points).sin() * torch.tensor([1.0, -20.0, 0.5]) + torch.tensor([0.0, 1000.0, 5.0])
    targets = truth + torch.randn(60, 3) * torch.tensor([0.05, 1.0, 0.05])
    targets[20:, 2] = torch.nan
    latent = kernels.MaternKernel().initialize(lengthscale=0.5).requires_grad_(False)
    kernel = ga.AffineKernel(latent, ga.Mixing(torch.nn.Parameter(torch.ones(3, 1))))
    model = ga.ExactAffineGP(points, targets, kernel=kernel)
    assert ga.fit(model).converged
    assert ((model(points).mean - truth).abs() < 4 * model(points).stddev).all()
    assert_close(model(points).mean[:, 2], truth[:, 2], 0.02)


TWO = ga.AffineKernel(matern(), ga.Mixing(torch.eye(2)))


@pytest.mark.parametrize(
    ("build", "error", "message"),
    [
        (lambda: ga.Mixing(torch.ones(3)), ValueError, r"expected \(outputs, latents\)"),
        (lambda: ga.Mixing(torch.ones(3, 2), [1, 2]), ValueError, "one for each output"),
        (lambda: ga.AffineKernel([matern()] * 3, ga.Mixing(torch.ones(3, 2))), ValueError, "transposed"),
        (lambda: ga.AffineKernel([matern()], ga.Pointwise()), TypeError, "Only a Mixing takes a list"),
        (lambda: ga.AffineKernel(TWO, ga.Mixing(torch.eye(2))), ValueError, "single-output latents"),
        (lambda: ga.ExactAffineGP([0, 1], [0, 1], kernel=TWO), ValueError, r"expected \(2, 2\)"),
        (lambda: ga.ExactAffineGP([0, 1], [0, 1], kernel=TWO + matern()), ValueError, r"\[1, 2\] outputs"),
        (lambda: ga.ExactAffineGP([0], [[0, 1]], kernel=TWO)(ga.AffineMap([0], output=2)), ValueError, "output=2"),
        (lambda: ga.ExactAffineGP([0], [0])(ga.AffineMap([0], output=1)), ValueError, "output=1"),
        (
            lambda: ga.ExactAffineGP([0], [[0, 1]], kernel=TWO)(ga.stack([[0], ga.AffineMap([0], output=1)])),
            ValueError,
            "all or none",
        ),
        (lambda: ga.AffineMap([0], output=-1), ValueError, "output is -1"),
    ],
)
def test_bad_input_is_explained(build, error, message):
    with pytest.raises(error, match=message):
        build()
