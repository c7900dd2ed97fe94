"""Usage: python -m benchmarks.sweep [word ...], which times every kind of map through each interface and call.

Each cell is our time in ms and, in brackets, its ratio to that of stock GPyTorch on as many points at the small size,
or of hand-written dense algebra at the usual one. The words choose rows, which must hold them all.
"""

import math
import sys
import time
import warnings
from collections import defaultdict
from functools import cache
from statistics import median
from typing import NamedTuple

import gpytorch
import shapely
import torch
from gpytorch import kernels
from gpytorch.likelihoods import GaussianLikelihood
from linear_operator import to_linear_operator
from torch.linalg import cholesky, solve_triangular

import gpytorch_affine as ga

from .harness import log_density, step
from .scattered import StockGP
from .variational import StockSVGP

# Points and rows. Dense algebra is left out at the largest size, where it needs over 10 GB.
SIZES = {"small": (120, 20), "usual": (1600, 160), "tenfold": (16_000, 1600)}
QUERY, INDUCING, BATCH, DRAWS = 100, 64, 64, 10


def square(points):
    height = math.isqrt(points)
    return ga.Grid(torch.linspace(0, 1, height), torch.linspace(1, 0, points // height))


def groups(points, rows, dimension=2, power=1):
    labels = (torch.linspace(0, 1, points) ** power * (rows - 1e-9)).long()
    return ga.maps.average(torch.rand(points, dimension), labels[torch.randperm(points)])


def overlapping(points, rows):
    entries = torch.stack([torch.arange(rows).repeat(40), torch.randint(points, (40 * rows,))])
    matrix = torch.sparse_coo_tensor(entries, torch.rand(40 * rows) / 20, (rows, points), check_invariants=True)
    return ga.AffineMap(torch.rand(points, 2), matrix)


MAPS = {
    "groups": groups,
    "unequal groups": lambda n, r: groups(n, r, power=6),
    "overlapping": overlapping,
    "dense A": lambda n, r: ga.AffineMap(torch.rand(n, 2), torch.randn(r, n) / n**0.5),
    "10-D": lambda n, r: groups(n, r, 10),
    "1-D boxes": lambda n, r: ga.maps.boxes(lower := torch.rand(r), lower + 0.05, n // r),
    "points": lambda n, r: ga.AffineMap(torch.rand(r, 2)),
    "rays": lambda n, r: ga.maps.rays(square(n), *torch.rand(2, r, 2)),
    "pool": lambda n, r: ga.maps.pool(ga.Grid(*(axis[: len(axis) // 3 * 3] for axis in square(n).axes)), 3),
    "convolve": lambda n, r: ga.maps.convolve(square(n), torch.rand(4, 4) / 8, 3),
    "difference": lambda n, r: ga.maps.difference(square(r), 0) / 10,
    "polygons": lambda n, r: ga.maps.polygons(
        square(n), shapely.buffer(shapely.points(0.1 + 0.8 * torch.rand(r, 2).numpy()), 0.08)
    ),
    **dict.fromkeys(["Pointwise", "Mixing", "float32", "batch"], groups),
}


class Problem(NamedTuple):
    name: str
    observed: ga.AffineMap
    targets: torch.Tensor
    query: torch.Tensor
    new: torch.Tensor
    base: kernels.Kernel
    transform: object
    likelihood: object

    @staticmethod
    def of(name, size):
        torch.manual_seed(0)
        observed, dtype = MAPS[name](*SIZES[size]), torch.float32 if name == "float32" else torch.float64
        options = {"ard_num_dims": observed.dimension, "batch_shape": torch.Size([3] * (name == "batch"))}
        base = kernels.ScaleKernel(kernels.MaternKernel(1.5, **options)).to(dtype)
        transform = {"Pointwise": ga.Pointwise(ramp), "Mixing": ga.Mixing(WEIGHT)}.get(name)
        outputs = (3,) * (name == "Mixing")
        likelihood = gpytorch.likelihoods.MultitaskGaussianLikelihood(3) if outputs else GaussianLikelihood()
        targets = (observed.apply((3 * observed.points).sin().sum(-1)) + 0.1 * torch.randn(*outputs, len(observed))).t()
        query, new = torch.rand(QUERY, observed.dimension), torch.rand(3, observed.dimension)
        return Problem(
            name, observed, *(each.to(dtype) for each in (targets, query, new)), base, transform, likelihood.to(dtype)
        )

    @property
    def kernel(self):
        return self.base if self.transform is None else ga.AffineKernel(self.base, self.transform)

    @property
    def new_targets(self):
        return self.targets[:3]


def ramp(points):
    return 1 + points[..., 0]


WEIGHT = torch.tensor([[1.0, 0.0], [0.5, 0.5], [-1.0, 2.0]], dtype=torch.float64)


class Dense:
    """What a careful user writes: GPyTorch's kernel, a dense A, and one Cholesky factor."""

    def __init__(self, problem):
        self.problem, dtype = problem, problem.targets.dtype
        self.points, self.matrix = problem.observed.points.to(dtype), problem.observed.matrix.to_dense().to(dtype)
        self.targets, self.identity = problem.targets.flatten(), problem.name == "points"

    def reduced(self, values):
        return values if self.identity else self.matrix @ values

    def gram(self, first, second):
        gram = self.problem.base(first, second).to_dense()
        return ramp(first)[:, None] * gram * ramp(second) if self.problem.name == "Pointwise" else gram

    def mixed(self, covariance):
        return torch.kron(covariance.contiguous(), WEIGHT @ WEIGHT.mT) if self.problem.name == "Mixing" else covariance

    def noisy(self, covariance):
        likelihood = self.problem.likelihood
        noise = likelihood.noise + getattr(likelihood, "task_noises", 0)
        return covariance + torch.diag(noise.repeat(covariance.shape[-1] // len(noise)))

    def marginal(self):
        return self.noisy(self.mixed(self.reduced(self.reduced(self.gram(self.points, self.points)).mT)))

    def loss(self):
        marginal = self.marginal()
        return (
            log_density(marginal, self.targets)
            if marginal.dim() == 2
            else sum(log_density(each, self.targets) for each in marginal)
        )

    def solve(self):
        self.factor = cholesky(self.marginal())
        self.white = solve_triangular(self.factor, self.targets[:, None], upper=False)
        self.weights = solve_triangular(self.factor.mT, self.white, upper=True)
        return self

    def cross(self, query):
        return self.mixed(self.reduced(self.gram(self.points, query)))

    def mean(self, query):
        return (self.cross(query).mT @ self.weights)[..., 0]

    def moments(self, query, full=False):
        white = solve_triangular(self.factor, self.cross(query), upper=False)
        if full:
            return (white.mT @ self.white)[..., 0], self.mixed(self.gram(query, query)) - white.mT @ white
        prior = self.problem.base(query, diag=True) * (ramp(query).square() if self.problem.name == "Pointwise" else 1)
        prior = (prior[:, None] * WEIGHT.square().sum(-1)).flatten() if self.problem.name == "Mixing" else prior
        return (white.mT @ self.white)[..., 0], prior - white.square().sum(-2)

    def draws(self, query):
        mean, covariance = self.moments(query, full=True)
        root = cholesky(covariance + 1e-5 * torch.eye(mean.shape[-1], dtype=mean.dtype))
        return mean[..., None] + root @ torch.randn(mean.shape[-1], DRAWS, dtype=mean.dtype)

    def updated(self, query):
        """The mean after adding the new rows, by solving again."""
        new, problem = Dense.__new__(Dense), self.problem
        new.problem, new.identity, new.points = problem, self.identity, torch.cat([self.points, problem.new])
        new.matrix = torch.block_diag(self.matrix, torch.eye(3, dtype=self.matrix.dtype))
        new.targets = torch.cat([self.targets, problem.new_targets.flatten()])
        return new.solve().mean(query)

    def calls(self):
        query, problem = self.problem.query, self.problem
        with torch.no_grad():
            self.solve()
        predictions = {
            "first mean": lambda: self.solve().mean(query),
            "variance": lambda: self.moments(query)[1],
            "draws": lambda: self.draws(query),
            "update": lambda: self.updated(query),
        }
        return {"step": step(self.loss, problem.base, problem.likelihood), **without_gradients(predictions)}


def without_gradients(calls):
    return {name: torch.no_grad()(call) for name, call in calls.items()}


def exact_calls(problem, build, encode=lambda inputs: inputs, ask=lambda model, query: model(query)):
    training, model = build(), build().eval()
    objective = gpytorch.mlls.ExactMarginalLogLikelihood(training.likelihood, training)
    query, new = encode(problem.query), encode(problem.new)

    def first_mean():
        model.prediction_strategy = None
        return ask(model, query).mean

    predictions = {
        "first mean": first_mean,
        "variance": lambda: ask(model, query).variance,
        "draws": lambda: ask(model, query).rsample(torch.Size([DRAWS])),
        "update": lambda: ask(model.get_fantasy_model(new, problem.new_targets), query).mean,
    }
    loss = lambda: objective(training(*training.train_inputs), problem.targets).sum()  # noqa: E731
    return {
        "build": build,
        "step": step(loss, problem.base, problem.likelihood),
        **without_gradients(predictions),
        "fit": lambda: ga.fit(training, progress=False),
    }


def options(problem):
    return {"kernel": problem.kernel, "mean": gpytorch.means.ZeroMean(), "likelihood": problem.likelihood}


def ready(problem):
    return exact_calls(problem, lambda: ga.ExactAffineGP(problem.observed, problem.targets, **options(problem)))


class MultiOutputGP(StockGP):
    def forward(self, inputs):
        return gpytorch.distributions.MultitaskMultivariateNormal(self.mean(inputs), self.kernel(inputs))


def own(problem):
    block, zero, dtype = ga.Block(problem.observed), gpytorch.means.ZeroMean(), problem.targets.dtype

    def build():
        mixed = problem.name == "Mixing"
        mean = ga.AffineMean(ga.AffineMean(zero, problem.transform) if mixed else zero, block)
        parts = block.inputs(problem.observed).to(dtype), problem.targets, mean, ga.AffineKernel(problem.kernel, block)
        return (MultiOutputGP if mixed else StockGP)(*parts, problem.likelihood)

    return exact_calls(problem, build, block.inputs)


@cache
def stock_seconds(name):
    """The time of each call for GPyTorch alone, given one output at each point that the small map reads."""
    problem = Problem.of(name, "small")
    points = problem.observed.points.to(problem.targets.dtype)
    problem = problem._replace(targets=points[:, 0].sin(), likelihood=GaussianLikelihood().to(points.dtype))
    prior = gpytorch.means.ZeroMean(), problem.base, problem.likelihood
    calls = exact_calls(problem, lambda: StockGP(points, problem.targets, *prior))
    with warnings.catch_warnings(action="ignore"):  # It adds jitter to draw.
        return {call: timed(run)[0] for call, run in calls.items() if call != "fit"}


def botorch(problem):
    from gpytorch_affine.botorch import BoTorchAffineGP  # Last of all, since it changes GPyTorch's settings.

    def build():
        return BoTorchAffineGP(problem.observed, problem.targets, **options(problem))

    calls = exact_calls(problem, build, ask=lambda model, query: model.posterior(query))
    return {name: call for name, call in calls.items() if name not in ("step", "fit")}  # Those are the ready model's.


def inducing_points(problem):
    return problem.query[:INDUCING].double() + 0.01


def variational(problem):
    def build():
        return ga.VariationalAffineGP(
            problem.observed, problem.targets, inducing=inducing_points(problem), **options(problem)
        )

    training, model = build(), build()
    model.training = False  # The two share their modules, whose mode plays no part.
    objective = gpytorch.mlls.VariationalELBO(problem.likelihood, training, len(problem.observed))
    predictions = {
        "variance": lambda: model(problem.query).variance,
        "draws": lambda: model(problem.query).rsample((DRAWS,)),
    }
    return {
        "build": build,
        "step": step(lambda: objective(training(problem.observed[:BATCH]), problem.targets[:BATCH]), training),
        **without_gradients(predictions),
        "fit": lambda: ga.fit(training, progress=False),
    }


def dense_variational(problem):
    if problem.transform is not None:
        return {}
    dense, dtype = Dense(problem), problem.targets.dtype
    model, predicting = (
        StockSVGP(inducing_points(problem), gpytorch.means.ZeroMean(), problem.base).to(dtype) for _ in "ab"
    )
    model.variational_strategy.jitter_val = predicting.variational_strategy.jitter_val = (
        1e-9 if dtype == torch.float64 else 1e-6
    )
    objective = gpytorch.mlls.VariationalELBO(problem.likelihood, model, len(problem.observed))
    predicting.training = predicting.variational_strategy.training = False

    def loss():
        used = dense.matrix[:BATCH].any(0)
        latent, matrix = model(dense.points[used], diag=False), dense.matrix[:BATCH, used]
        rows = gpytorch.distributions.MultivariateNormal(
            matrix @ latent.mean, to_linear_operator(matrix @ latent.covariance_matrix @ matrix.mT)
        )
        return objective(rows, problem.targets[:BATCH])

    predictions = {
        "variance": lambda: predicting(problem.query).variance,
        "draws": lambda: predicting(problem.query).rsample(torch.Size([DRAWS])),
    }
    return {"step": step(loss, objective), **without_gradients(predictions)}


def timed(call, once=False):
    """The least time over two calls or a tenth of a second of them, and the answer."""
    times = []
    while not times or (not once and (len(times) < 2 or sum(times) < 0.1)):
        start = time.perf_counter()
        answer = call()
        times.append(time.perf_counter() - start)
    return min(times), answer


@cache
def rival(name, size, is_variational):
    if size == "tenfold":
        return {}
    problem = Problem.of(name, size)
    return {
        call: timed(run)
        for call, run in (dense_variational(problem) if is_variational else Dense(problem).calls()).items()
    }


def check(call, ours, theirs, tolerance):
    if call != "draws":
        ours, theirs = ((each[0] if call == "step" else each).detach().flatten() for each in (ours, theirs))
        torch.testing.assert_close(ours.to(theirs), theirs, rtol=tolerance, atol=tolerance)


CALLS = ["build", "step", "first mean", "variance", "draws", "update", "fit"]


def applies(interface, name):
    return name != "batch" or interface in (ready, own)


def main(words):
    torch.set_default_dtype(torch.float64)
    print("| Interface | Map | Size | " + " | ".join(CALLS) + " |\n|" + " --- |" * (3 + len(CALLS)))
    ratios = defaultdict(lambda: defaultdict(list))
    for interface in (ready, own, variational, botorch):
        for name, size in ((name, size) for name in MAPS for size in SIZES):
            row = f"| {interface.__name__} | {name} | {size} |"
            if not all(word in row for word in words) or not applies(interface, name):
                continue
            theirs, cells = rival(name, size, interface is variational), {}
            for call, run in interface(Problem.of(name, size)).items():
                if call == "fit" and size != "usual":
                    continue
                seconds, answer = timed(run, once=call == "fit")
                cells[call] = f"{1000 * seconds:.3g}" if seconds < 1 else f"{1000 * seconds:.0f}"
                if call in theirs:
                    check(call, answer, theirs[call][1], 1e-3 if name == "float32" else 1e-6)
                    by_stock = size == "small" and interface is not variational
                    ratio = seconds / (stock_seconds(name)[call] if by_stock else theirs[call][0])
                    ratios[interface.__name__, size][call].append(ratio)
                    cells[call] += f" ({ratio:.2f})"
            print(row, " | ".join(cells.get(call, "") for call in CALLS), "|", flush=True)
    print("\n| Interface | Size | " + " | ".join(CALLS[1:-1]) + " |\n|" + " --- |" * len(CALLS))
    for row, found in ratios.items():
        cells = [f"{median(found[call]):.2f} ({max(found[call]):.2f})" if call in found else "" for call in CALLS[1:-1]]
        print("|", " | ".join([*row, *cells]), "|")


if __name__ == "__main__":
    main(sys.argv[1:])
