"""Random compositions of maps, transforms, kernels, noise, batches, routes and interfaces, against dense algebra.

Each case follows from one seed. ``python -m tests.test_compositions FIRST LAST`` runs any range of them.
"""

import math
import random
import sys
from contextlib import ExitStack, nullcontext
from typing import NamedTuple
from unittest import mock

import pytest
import scipy.sparse
import scipy.sparse.linalg
import torch
from gpytorch import kernels
from torch.nn import Parameter

import gpytorch_affine as ga

from .oracle import (
    StockGP,
    assert_close,
    assert_same_gradients,
    conditional,
    constant,
    gram,
    indicator,
    log_density,
    log_likelihood,
    noise_matrix,
    without_overheads,
)


class Case(NamedTuple):
    """A map, and a function that gives its points, matrix and offset as dense tensors."""

    map: ga.AffineMap
    dense: object


def plain(built, points, matrix):
    return Case(built, lambda: (points, matrix(), torch.zeros(len(built))))


def lattice_matrix(grid, apply):
    """The matrix of a function of rasters, from its action on each cell."""
    return apply(torch.eye(len(grid)).view(len(grid), *grid.shape)).flatten(1).mT


def random_leaf(pick, grid):
    count, rows = pick.randint(1, 14), pick.randint(1, 6)
    support = pick.choice([grid, torch.rand(count, 2), grid.points[torch.randint(len(grid), (count,))]])
    points = getattr(support, "points", support)
    learned = Parameter if pick.random() < 0.3 else torch.as_tensor
    match pick.choice(["points", "dense", "sparse", "free", "groups", "pool", "convolve", "difference", "moving"]):
        case "points":
            return plain(ga.AffineMap(support), points, lambda: torch.eye(len(points)))
        case "dense":
            matrix = learned(torch.randn(rows, len(points)))
            return plain(ga.AffineMap(support, matrix), points, lambda: matrix)
        case "sparse" | "free" as kind:
            matrix = torch.randn(rows, len(points)) * (torch.rand(rows, len(points)) < 0.4)
            given = scipy.sparse.csr_array(matrix.numpy())
            given = scipy.sparse.linalg.aslinearoperator(given) if kind == "free" else given
            return plain(ga.AffineMap(support, given), points, lambda: matrix)
        case "groups":
            groups, weights = torch.randint(rows, (len(points),)), learned(torch.rand(len(points)) + 0.1)
            return plain(ga.maps.total(support, groups, weights), points, lambda: indicator(groups) * weights)
        case "pool":
            pooled = lambda rasters: rasters.unflatten(1, (-1, 2)).mean(2)  # noqa: E731
            return plain(ga.maps.pool(grid, (2, 1)), grid.points, lambda: lattice_matrix(grid, pooled))
        case "convolve":
            psf, stride = learned(torch.rand(2, pick.randint(1, 2))), pick.randint(1, 2)
            blur = lambda rasters: torch.conv2d(rasters[:, None], psf.flip(0, 1)[None, None], stride=stride)  # noqa: E731
            return plain(ga.maps.convolve(grid, psf, stride), grid.points, lambda: lattice_matrix(grid, blur))
        case "difference":
            slopes = lambda rasters: rasters.diff(dim=2) / grid.axes[1].diff()  # noqa: E731
            return plain(ga.maps.difference(grid, 1), grid.points, lambda: lattice_matrix(grid, slopes))
    moving, matrix = Parameter(torch.rand(count, 2)), torch.randn(rows, count)
    return plain(ga.AffineMap(moving, matrix), moving, lambda: matrix)


def joint(cases):
    points, matrices, offsets = zip(*(case.dense() for case in cases), strict=True)
    return torch.cat(points), torch.block_diag(*matrices), torch.cat(offsets)


def then(case, built, matrix, shift=0.0):
    def dense():
        points, inner, offset = case.dense()
        return points, matrix @ inner, matrix @ offset + shift

    return Case(built, dense)


def stacked(cases):
    return Case(ga.stack([case.map for case in cases]), lambda: joint(cases))


def random_map(pick, grid, depth=2):
    if not depth or pick.random() < 0.4:
        return random_leaf(pick, grid)
    case = random_map(pick, grid, depth - 1)
    size = len(case.map)
    match pick.choice(["scale", "mix", "select", "stack", "add"]):
        case "scale":
            scale, shift = torch.randn(size), torch.randn(size)
            return then(case, scale * case.map + shift, scale.diag(), shift)
        case "mix":
            matrix = torch.randn(pick.randint(1, 8), size)
            return then(case, matrix @ case.map, matrix)
        case "select":
            rows = pick.choice([torch.randint(size, (3,)), slice(pick.randrange(size), None, pick.randint(1, 2))])
            return then(case, case.map[rows], torch.eye(size)[rows])
        case "stack":
            return stacked([case, random_map(pick, grid, depth - 1)])
    other = random_map(pick, grid, depth - 1)
    matrix = torch.randn(size, len(other.map))
    return then(stacked([case, other]), case.map - matrix @ other.map, torch.cat([torch.eye(size), -matrix], 1))


def random_kernel(pick, batch, depth=2):
    """A kernel, and a function that gives its matrix at some points."""
    kind = pick.choice(["sum", "product", "scale", "pointwise"] * bool(depth) + ["leaf"] * 3)
    if kind == "leaf":
        options = {"batch_shape": batch if pick.random() < 0.7 else torch.Size()}
        options.update(pick.choice([{}, {"ard_num_dims": 2}, {"active_dims": [pick.randrange(2)]}]))
        kernel = pick.choice([kernels.RBFKernel, kernels.RQKernel, kernels.LinearKernel, *[kernels.MaternKernel] * 3])
        kernel = kernel(**options, **({"nu": pick.choice([0.5, 1.5, 2.5])} if kernel is kernels.MaternKernel else {}))
        for parameter in kernel.parameters():
            parameter.data.uniform_(-1.5, 0.5)
        return kernel, lambda points: gram(kernel, points)
    first, first_gram = random_kernel(pick, batch, depth - 1)
    if kind == "scale":
        kernel = kernels.ScaleKernel(first)
        return kernel, lambda points: kernel.outputscale[..., None, None] * first_gram(points)
    if kind == "pointwise":
        slope = pick.uniform(-2, 2)
        ramp = lambda points: 1 + slope * points[..., 0]  # noqa: E731
        return ga.AffineKernel(first, ga.Pointwise(ramp)), lambda x: ramp(x)[:, None] * first_gram(x) * ramp(x)
    second, second_gram = random_kernel(pick, batch, depth - 1)
    if kind == "sum":
        return first + second, lambda points: first_gram(points) + second_gram(points)
    return first * second, lambda points: first_gram(points) * second_gram(points)


def random_prior(pick, batch, outputs):
    if outputs is None:
        return random_kernel(pick, batch)
    latents = [random_kernel(pick, batch, 1) for _ in range(pick.randint(1, 3))]
    latents = latents[:1] * len(latents) if pick.random() < 0.3 else latents
    weight = Parameter(torch.randn(outputs, len(latents)))

    def dense(points):
        terms = zip(latents, weight.mT, strict=True)
        return sum(torch.kron(own(points).contiguous(), column[:, None] * column) for (_, own), column in terms)

    return ga.AffineKernel([kernel for kernel, _ in latents], ga.Mixing(weight)), dense


def random_noise(pick, size):
    root = torch.randn(size, size) / math.sqrt(size)
    return pick.choice([0.3, 0.05 + torch.rand(size), root @ root.mT + 0.05 * torch.eye(size)])


def small_routes(pick):
    """Thresholds lowered so that a few dozen points take the routes of many."""
    tile = pick.choice([4, 512])
    stack = ExitStack()
    stack.enter_context(mock.patch("gpytorch_affine._support.memory.tile_size", lambda device: tile))
    if pick.random() < 0.5:
        stack.enter_context(without_overheads())
    stack.enter_context(ga.settings.covariance_route("tiles") if pick.random() < 0.1 else nullcontext())
    return stack


def anchored(value, parameters):
    """Gives a scale to values and gradients that are truly zero, where only rounding error would be compared."""
    return value + 1e-3 * sum(parameter.exp().sum() for parameter in parameters)


def check(seed):
    pick = random.Random(seed)
    torch.manual_seed(seed)
    interface = pick.choice(["ready", "ready", "own", "fantasy", "variational"])
    outputs = pick.choice([None, None, None, 2, 3]) if interface != "own" else None
    batch = torch.Size(pick.choice([(), (), (2,), (3, 1)]) if outputs is None and interface != "variational" else ())
    uneven = torch.tensor([0.0, 0.3, 0.45, 1.0])[: pick.randint(2, 4)]
    grid = ga.Grid(torch.linspace(1, 0, pick.choice([2, 4])), pick.choice([uneven, torch.linspace(0, 0.9, 3)]))
    (kernel, dense_kernel), mean = random_prior(pick, batch, outputs), constant(pick.uniform(-1, 1))
    first, second, query = (random_map(pick, grid, depth) for depth in (2, 1, 1))
    width, observed = outputs or 1, stacked([first, second]) if interface == "fantasy" else first
    size, split = len(observed.map) * width, len(first.map) * width
    noise = 0.3 if interface in ("own", "fantasy", "variational") else random_noise(pick, size)
    noise = 0.3 if outputs and getattr(noise, "ndim", 0) == 1 else noise
    targets = torch.randn(size)
    if size > 1 and pick.random() < 0.3:
        targets[pick.randrange(size)] = torch.nan
    shaped = targets.view(-1, outputs) if outputs else targets

    def oracle():
        points, matrix, offset = joint([observed, query])
        matrix, offset = torch.kron(matrix.contiguous(), torch.eye(width)), offset.repeat_interleave(width)
        covariance, level = matrix @ dense_kernel(points) @ matrix.mT, mean.constant * matrix.sum(-1) + offset
        seen = (~targets.isnan()).nonzero()[:, 0]
        marginal = (covariance[..., :size, :size] + noise_matrix(noise, size))[..., seen, :][..., seen]
        residuals, cross = (targets - level[:size])[seen], covariance[..., size:, seen]
        posterior = conditional(level[size:], covariance[..., size:, size:], cross, marginal, residuals)
        return log_density(marginal, residuals.expand(marginal.shape[:-1])), *posterior

    with small_routes(pick):
        density, expected_mean, expected_covariance = oracle()
        parameters = [*kernel.parameters(), *mean.parameters(), *observed.map.parameters()]
        options, ask, tolerance = {"kernel": kernel, "mean": mean, "noise": noise}, query.map, 1e-7
        if interface == "own":
            block = ga.Block(observed.map, query.map)
            prior = ga.AffineMean(mean, block), ga.AffineKernel(kernel, block)
            model, ask = StockGP(block.inputs(observed.map), targets, *prior, noise=0.3), block.inputs(query.map)
        elif interface == "fantasy":
            parent = ga.ExactAffineGP(first.map, shaped[: split // width], **options)
            model = parent.get_fantasy_model(second.map, shaped[split // width :])
        elif interface == "ready":
            model = ga.ExactAffineGP(observed.map, shaped, **options)
        else:  # With every point inducing, the optimum is the exact posterior but for the jitter.
            inducing, tolerance = observed.dense()[0].detach().unique(dim=0), 2e-3
            model = ga.VariationalAffineGP(observed.map, shaped, inducing=inducing, **options).requires_grad_(False)
            model.variational_strategy._variational_distribution.requires_grad_(True)
            assert_close(ga.fit(model, progress=False).log_likelihood - 1, density - 1, tolerance)
        if interface in ("ready", "own"):
            assert_same_gradients(
                anchored(log_likelihood(model), parameters), anchored(density, parameters), parameters, tolerance
            )

        posterior = model.eval()(ask)
        scale = 1 + float(expected_covariance.detach().abs().max())
        for actual, expected in (
            (posterior.loc, expected_mean),
            (posterior.variance.flatten(-len(posterior.event_shape)), expected_covariance.diagonal(dim1=-2, dim2=-1)),
            (posterior.covariance_matrix, expected_covariance),
        ):
            torch.testing.assert_close(actual, expected.expand_as(actual), rtol=tolerance, atol=tolerance * scale)
        moved = [parameter for parameter in query.map.parameters() if parameter.requires_grad]
        if moved and interface != "variational":
            total = posterior.loc + posterior.covariance_matrix.sum(-1)
            expected = (expected_mean + expected_covariance.sum(-1)).expand_as(total)
            assert_same_gradients(anchored(total, moved), anchored(expected, moved), moved, tolerance)


@pytest.mark.filterwarnings("ignore:Negative variance")  # From GPyTorch's own distribution, for rows that are zero.
@pytest.mark.parametrize("seed", range(120))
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
