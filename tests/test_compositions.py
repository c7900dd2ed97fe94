"""Random compositions of maps, transforms, kernels, noise, batches, routes and interfaces, against dense algebra.

Each case follows from one seed. ``python -m tests.test_compositions FIRST LAST [STEP]`` runs any range of them.
"""

import math
import random
import sys
from contextlib import ExitStack, nullcontext
from typing import NamedTuple
from unittest import mock

import pytest
import torch

import gpytorch_affine as ga

from .oracle import (
    StockGP,
    assert_close,
    assert_same_gradients,
    conditional,
    constant,
    log_density,
    log_likelihood,
    noise_matrix,
    without_overheads,
)
from .random_models import (
    WITH_INTEGRALS,
    joint,
    pool,
    random_covariates,
    random_map,
    random_noise,
    random_prior,
    random_world,
    stacked,
)

LARGE_EVERY = 100  # One seed in so many has enough rows for the approximate routes and solvers.


class Gaussian(NamedTuple):
    """The observed rows with their noise, and then the query's. `basis` is a trend's, and may have no columns."""

    mean: torch.Tensor
    covariance: torch.Tensor
    basis: torch.Tensor

    @staticmethod
    def of(cases, dense_kernel, level, basis, width):
        points, matrix, offset = joint(cases)
        trend = matrix @ basis(points) if basis else matrix[:, :0]
        matrix, trend = (torch.kron(each.contiguous(), torch.eye(width)) for each in (matrix, trend))
        rows = matrix.to_sparse() if len(matrix) > 500 and not matrix.requires_grad else matrix
        covariance = dense_kernel(points)
        rows = rows if covariance.dim() == 2 else matrix
        return Gaussian(level * matrix.sum(-1) + offset.repeat_interleave(width), rows @ (rows @ covariance).mT, trend)

    def with_noise(self, noise, size):
        rest = len(self.mean) - size
        return self._replace(
            covariance=self.covariance + torch.block_diag(noise_matrix(noise, size), torch.zeros(rest, rest))
        )

    def identifies_trend(self, seen):
        values = torch.linalg.svdvals(self.basis[seen].detach())
        return len(values) == self.basis.shape[1] and bool((values > 0.02).all())

    def given(self, targets, seen, asked):
        """The log density, and the posterior mean and covariance, with a flat prior on the trend's coefficients."""
        marginal, cross, prior = (
            self.covariance[..., a, :][..., b] for a, b in ((seen, seen), (asked, seen), (asked, asked))
        )
        residuals, mean, basis, density = targets[seen] - self.mean[seen], self.mean[asked], self.basis[seen], 0
        if basis.shape[1]:
            solved = torch.linalg.solve(marginal, basis.expand(*marginal.shape[:-1], -1))
            precision, left = basis.mT @ solved, self.basis[asked] - cross @ solved
            coefficients = precision.inverse() @ solved.mT @ residuals[:, None]
            residuals, mean = (
                residuals - (basis @ coefficients)[..., 0],
                mean + (self.basis[asked] @ coefficients)[..., 0],
            )
            prior = prior + left @ precision.inverse() @ left.mT
            density = (basis.shape[1] * math.log(2 * math.pi) - precision.logdet()) / 2
        density = density + log_density(marginal, residuals.expand(marginal.shape[:-1]))
        return density, *conditional(mean, prior, cross, marginal, residuals)


def small_routes(pick, small_tile):
    """Thresholds lowered so that a few dozen points take the routes of many."""
    tile = pick.choice([small_tile, 512, 512])
    stack = ExitStack()
    stack.enter_context(mock.patch("gpytorch_affine._support.memory.tile_size", lambda device: tile))
    if pick.random() < 0.5:
        stack.enter_context(without_overheads())
    stack.enter_context(ga.settings.covariance_route("tiles") if pick.random() < 0.1 else nullcontext())
    return stack


def anchored(value, parameters, size):
    """Gives a scale to values and gradients that are truly zero, where only rounding error would be compared."""
    return value + size * sum(parameter.exp().sum() for parameter in parameters)


def assert_near(actual, expected, tolerance, scale):
    torch.testing.assert_close(actual, expected.expand_as(actual), rtol=tolerance, atol=tolerance * scale)


def errors(mean, variance, expected_mean, expected_covariance, least):
    """Those of means in posterior standard deviations, and of variances in themselves, which count as at `least`."""
    expected = expected_covariance.diagonal(dim1=-2, dim2=-1)
    unit = expected.clamp_min(least)
    return ((mean - expected_mean) / unit.sqrt()).detach().abs(), ((variance - expected) / unit).detach().abs()


def flat_variance(posterior):
    return posterior.variance.flatten(-len(posterior.event_shape))


def random_trend(world, observed):
    """The observed rows, `trend` and its basis. Covariates need rows on their grid."""
    if world.name == "covariates":
        return stacked([pool(world), observed]), *random_covariates(world.grid, world.pick.randint(1, 2))
    if world.name != "sphere" and world.pick.random() < 0.15:
        return observed, "constant", lambda points: torch.ones(len(points), 1)
    return observed, None, None


def groups_left_out(model, truth, targets, labels, width):
    """For each group whose trend the others identify: its mean and variance, and the mean and covariance expected."""
    found = model.leave_one_out(groups=labels.numpy())
    mean, variance = (each.flatten(-1 - (width > 1)) for each in found[:2])
    for label in labels.unique():
        is_left = (labels == label).repeat_interleave(width)
        seen, asked = ((mask & ~targets.isnan()).nonzero()[:, 0] for mask in (~is_left, is_left))
        if len(asked) and truth.identifies_trend(seen):
            yield mean[..., asked], variance[..., asked], *truth.given(targets, seen, asked)[1:]


def check_small(world):
    pick, has_integrals = world.pick, world.name in WITH_INTEGRALS
    interfaces = ["ready", "ready", "fantasy", *["own"] * (world.name != "covariates")]
    interface = pick.choice(interfaces + ["variational"] * (world.name in ("plane", "images", "products", "sphere")))
    outputs = pick.choice([None, None, None, 2, 3]) if interface != "own" else None
    batch = torch.Size(pick.choice([(), (), (2,), (3, 1)]) if outputs is None and interface != "variational" else ())
    (kernel, dense_kernel), mean = random_prior(world, batch, outputs), constant(pick.uniform(-1, 1))
    first, second, query = (random_map(world, depth - has_integrals) for depth in (2, 1, 1))
    first, trend, basis = random_trend(world, first) if interface in ("ready", "fantasy") else (first, None, None)
    width, observed = outputs or 1, stacked([first, second]) if interface == "fantasy" else first
    size, split = len(observed.map) * width, len(first.map) * width
    noise = 0.3 if interface in ("own", "fantasy", "variational") else random_noise(pick, size)
    noise = 0.3 if outputs and getattr(noise, "ndim", 0) == 1 else noise
    targets = torch.randn(size)
    if size > 1 and pick.random() < 0.3:
        targets[pick.randrange(size)] = torch.nan
    shaped, seen = targets.view(-1, outputs) if outputs else targets, (~targets.isnan()).nonzero()[:, 0]
    truth = Gaussian.of([observed, query], dense_kernel, mean.constant, basis, width).with_noise(noise, size)
    if not truth.identifies_trend(seen[seen < split]):
        truth, trend = truth._replace(basis=truth.basis[:, :0]), None
    density, expected_mean, expected_covariance = truth.given(targets, seen, slice(size, None))

    with small_routes(pick, 128 if has_integrals else 8 if world.name == "derivatives" else 4):
        parameters = [*kernel.parameters(), *mean.parameters(), *observed.map.parameters()]
        options, ask = {"kernel": kernel, "mean": mean, "noise": noise}, query.map
        tolerance, anchor = 1e-7, 1e-3
        if world.name == "derivatives":  # The oracle's are differences, whose rounding grows with the variances.
            tolerance, anchor = max(1e-6, 1e-8 * float(truth.covariance.detach().max())), 1.0
        if interface == "own":
            block = ga.Block(observed.map, query.map)
            prior = ga.AffineMean(mean, block), ga.AffineKernel(kernel, block)
            model, ask = StockGP(block.inputs(observed.map), targets, *prior, noise=0.3), block.inputs(query.map)
        elif interface == "fantasy":
            parent = ga.ExactAffineGP(first.map, shaped[: split // width], trend=trend, **options)
            model = parent.get_fantasy_model(second.map, shaped[split // width :])
        elif interface == "ready":
            model = ga.ExactAffineGP(observed.map, shaped, trend=trend, **options)
        else:  # With every point inducing, the optimum is the exact posterior but for the jitter.
            inducing, tolerance = observed.dense()[0].detach().unique(dim=0), 2e-3
            model = ga.VariationalAffineGP(observed.map, shaped, inducing=inducing, **options).requires_grad_(False)
            model.variational_strategy._variational_distribution.requires_grad_(True)
            assert_close(ga.fit(model, progress=False).log_likelihood - 1, density - 1, tolerance)
        if interface in ("ready", "own") and not has_integrals:
            assert_same_gradients(
                anchored(log_likelihood(model), parameters, anchor),
                anchored(density, parameters, anchor),
                parameters,
                tolerance,
            )

        posterior = model.eval()(ask)
        scale = 1 + float(expected_covariance.detach().abs().max())
        results = [(posterior.loc, flat_variance(posterior), expected_mean, expected_covariance)]
        if interface in ("ready", "fantasy") and pick.random() < 0.3:
            results += groups_left_out(model, truth, targets, torch.randint(3, (len(observed.map),)), width)
        if has_integrals:
            assert max(each.max() for result in results for each in errors(*result, 1e-8 * scale)) < 0.05
            return
        for means, variances, expected_means, expected_covariances in results:
            assert_near(means, expected_means, tolerance, scale)
            assert_near(variances, expected_covariances.diagonal(dim1=-2, dim2=-1), tolerance, scale)
        assert_near(posterior.covariance_matrix, expected_covariance, tolerance, scale)
        moved = [parameter for parameter in query.map.parameters() if parameter.requires_grad]
        if moved and interface != "variational":
            total = posterior.loc + posterior.covariance_matrix.sum(-1)
            expected = (expected_mean + expected_covariance.sum(-1)).expand_as(total)
            assert_same_gradients(anchored(total, moved, anchor), anchored(expected, moved, anchor), moved, tolerance)


def large_routes(method):
    """A forced route or solver, with the thresholds of time and size lowered that would keep its shortcuts back."""
    stack = ExitStack()
    stack.enter_context(ga.settings.solver_route("cholesky" if method == "summation" else "cg"))
    if "summation" in method:
        stack.enter_context(ga.settings.covariance_route("summation"))
        stack.enter_context(mock.patch("gpytorch_affine._inference.variances._CLUSTER_SIZES", (0.01, 0.25)))
        stack.enter_context(mock.patch("gpytorch_affine._inference.observations._HELD_ENTRIES", 0))
    least = math.inf if method == "sampled" else 0.0
    stack.enter_context(mock.patch("gpytorch_affine._inference.nearby._LEAST_SECONDS", least))
    stack.enter_context(mock.patch("gpytorch_affine._solvers.cg._LONG_SOLVE", 0.0))
    return stack


@torch.no_grad()
def check_large(world):
    """Data from the prior, with noise of 1e-5 to 1e-1 of the rows' variance."""
    pick = world.pick
    method = pick.choice(["summation", "summation", "nearby", "nearby", "nearby, by summation", "sampled"])
    (kernel, dense_kernel), mean = random_prior(world, torch.Size(), None), constant(pick.uniform(-1, 1))
    (observed, trend, basis), query = random_trend(world, random_map(world, 1)), random_map(world, 0)
    truth, size = Gaussian.of([observed, query], dense_kernel, mean.constant, basis, 1), len(observed.map)
    variances = truth.covariance.diagonal()
    usual = variances[:size].median()  # Slopes along an axis that the kernel ignores have no variance.
    noise = 10 ** pick.uniform(-5, -1) * (usual if usual > 1e-12 else 1.0)
    noise = noise * pick.choice([torch.ones(size), 0.1 + torch.rand(size)])
    truth = truth.with_noise(noise, size)
    targets = truth.mean[:size] + torch.linalg.cholesky(truth.covariance[:size, :size]) @ torch.randn(size)
    targets[torch.rand(size) < pick.choice([0, 0, 0.1])] = torch.nan
    seen = (~targets.isnan()).nonzero()[:, 0]
    if not truth.identifies_trend(seen):
        return
    density, *expected = truth.given(targets, seen, slice(size, None))

    with large_routes(method):
        model = ga.ExactAffineGP(observed.map, targets, kernel=kernel, mean=mean, noise=noise, trend=trend)
        posterior = model.eval()(query.map)
        means, variances = errors(
            posterior.mean,
            posterior.variance,
            *expected,
            1e-8 * variances[size:].clamp_min(max(1e-4 * variances[size:].mean(), 1e-8)),
        )
        if method == "summation":
            assert max(means.max(), variances.max()) < 1e-3, (means.max(), variances.max())
            assert (error := (log_likelihood(model) - density).abs()) < max(0.01, 1e-6 * density.abs()), error
        else:
            deviations = variances.square().mean().sqrt() / 2
            assert max(means.max(), deviations) < 0.02, (method, means.max(), deviations)


def check(seed, nodes=10):
    """The oracle's quick rule for true integrals can itself be 5% off, so a finer one decides if they differ."""
    torch.manual_seed(seed)
    world = random_world(random.Random(seed), seed % LARGE_EVERY == LARGE_EVERY - 1, nodes)
    try:
        (check_large if world.is_large else check_small)(world)
    except AssertionError:
        if world.name not in WITH_INTEGRALS or nodes > 10:
            raise
        check(seed, nodes=20)


@pytest.mark.filterwarnings("ignore:Negative variance")  # From GPyTorch's own distribution, for rows that are zero.
@pytest.mark.parametrize("seed", [*range(28), 699, 899, 999])
def test_a_random_composition(seed):
    check(seed)


if __name__ == "__main__":
    torch.set_default_dtype(torch.float64)
    failures = 0
    for each in range(*map(int, sys.argv[1:])):
        try:
            check(each)
        except Exception as error:
            failures += 1
            print(each, type(error).__name__, " ".join(str(error).split())[:170], flush=True)
    sys.exit(bool(failures))
