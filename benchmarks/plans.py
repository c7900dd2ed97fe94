"""Usage: python -m benchmarks.plans [first seed] [count], which times the default plan against every forced one.

Each seed gives a map, a kernel, a size and a job. A forced pair of route and solver is stopped once it is slower than
the best so far. The target is a default within 2× of the best forced pair in 95% of problems, and within 5× in all.
"""

import itertools
import math
import signal
import sys
import time
from contextlib import contextmanager
from typing import NamedTuple

import gpytorch
import numpy as np
import torch
from gpytorch import kernels

import gpytorch_affine as ga

ROUTES = ("radial", "fft", "kronecker", "tiles")
SOLVERS = ("cholesky", "kronecker", "outputs", "latent", "cg")
JOBS = ("likelihood", "mean", "variances", "draws")
EXACT = 1e-5  # An answer that differs from the default's by more than this is an estimate.


class Cauchy(kernels.Kernel):
    """A user's kernel, of which the planner knows nothing."""

    has_lengthscale = True

    def forward(self, x1, x2, diag=False, **params):
        return 1 / (1 + self.covar_dist(x1 / self.lengthscale, x2 / self.lengthscale, diag=diag, square_dist=True))


def stock(kind, length, *args, **options):
    kernel = kind(*args, **options)
    kernel.lengthscale = length
    return kernel


KERNELS = {
    "rbf": lambda length: stock(kernels.RBFKernel, length),
    "ard": lambda length: stock(kernels.RBFKernel, length, ard_num_dims=2),
    "matern": lambda length: stock(kernels.MaternKernel, length, 1.5),
    "rough": lambda length: stock(kernels.MaternKernel, length, 0.5),
    "sum": lambda length: stock(kernels.MaternKernel, length, 2.5) + stock(kernels.RBFKernel, 3 * length),
    "product": lambda length: stock(kernels.MaternKernel, length, 1.5) * stock(kernels.RBFKernel, 3 * length),
    "user's": lambda length: stock(Cauchy, length),
}


def between(rng, low, high):
    return round(math.exp(rng.uniform(math.log(low), math.log(high))))


def square(cells, multiple=1):
    sides = (multiple * max(2, round(math.sqrt(cells) * ratio / multiple)) for ratio in (0.9, 1.1))
    return ga.Grid(*(torch.linspace(0, 1, side) for side in sides))


def scattered(rng, most):
    return ga.AffineMap(torch.rand(between(rng, 30, 2500), 2)), None


def groups(rng, most):
    points = between(rng, 100, 5000)
    return ga.maps.average(torch.rand(points, 2), torch.arange(points) // between(rng, 2, 40)), None


def zones(rng, most):
    grid = square(between(rng, 200, 2 * most))
    centres = torch.rand(min(1500, max(10, len(grid) // between(rng, 3, 200))), 2)
    return ga.maps.average(grid, torch.cdist(grid.points, centres).argmin(1)), grid


def pooling(rng, most):
    factor = int(rng.integers(2, 5))
    return ga.maps.pool(grid := square(between(rng, 200, 2 * most), factor), factor), grid


def blur(rng, most):
    width, grid = int(rng.integers(3, 7)), square(between(rng, 200, most))
    psf = torch.rand(width, width) if rng.random() < 0.5 else torch.ones(width, width)
    return ga.maps.convolve(grid, psf / psf.sum(), int(rng.integers(1, 3))), grid


def rays(rng, most):
    grid = square(between(rng, 200, most))
    return ga.maps.rays(grid, *torch.rand(2, between(rng, 30, 2000), 2)), grid


def tall(rng, most):
    points = between(rng, 30, 1000)
    rows = round(points * rng.uniform(1, 10))
    entries = torch.stack([torch.arange(rows).repeat(4), torch.randint(points, (4 * rows,))])
    matrix = torch.sparse_coo_tensor(entries, torch.rand(4 * rows) / 2, (rows, points), check_invariants=True)
    return ga.AffineMap(torch.rand(points, 2), matrix), None


def cells(rng, most):
    return ga.AffineMap(grid := square(between(rng, 100, most))), grid


def gaps(rng, most):
    observed, grid = cells(rng, most)
    return observed[torch.rand(len(grid)) > rng.choice([0.01, 0.1, 0.5, 0.9])], grid


def outputs(rng, most):
    return (ga.AffineMap(torch.rand(between(rng, 20, 1000), 2)), None) if rng.random() < 0.6 else cells(rng, most // 4)


MAPS = (scattered, groups, zones, pooling, blur, rays, tall, cells, gaps, outputs)


class Problem(NamedTuple):
    name: str
    job: str
    observed: ga.AffineMap
    targets: torch.Tensor
    kernel: kernels.Kernel
    noise: float
    query: object

    @staticmethod
    def of(seed):
        torch.manual_seed(seed)
        rng, build, job = np.random.default_rng(seed), MAPS[seed % len(MAPS)], JOBS[seed // len(MAPS) % len(JOBS)]
        name = rng.choice(list(KERNELS))
        observed, grid = build(rng, 2500 if name == "user's" else 10_000)
        kernel = kernels.ScaleKernel(KERNELS[name](rng.uniform(0.05, 0.3)))
        targets, noise = observed.apply((5 * observed.points).sin().sum(-1)), 10 ** rng.uniform(-3, -1)
        if build is outputs:
            weights = torch.randn(int(rng.integers(2, 6)), int(rng.integers(1, 3)))
            kernel, targets = ga.AffineKernel(kernel, ga.Mixing(weights)), targets.unsqueeze(-1) * weights[:, 0]
        targets = targets + math.sqrt(noise) * torch.randn_like(targets)
        query = grid if grid is not None and rng.random() < 0.7 else torch.rand(between(rng, 20, 1000), 2)
        sizes = f"{targets.numel()} rows, {len(observed.points)} points, {len(query)} asked"
        return Problem(
            f"{seed}: {job}, {build.__name__}, {name}, {sizes}", job, observed, targets, kernel, noise, query
        )

    def model(self):
        return ga.ExactAffineGP(
            self.observed, self.targets, kernel=self.kernel, mean=gpytorch.means.ZeroMean(), noise=self.noise
        )

    def run(self, model):
        """Do the job, and return numbers that every plan should agree on."""
        if self.job == "likelihood":
            objective = gpytorch.mlls.ExactMarginalLogLikelihood(model.likelihood, model.train())
            value = objective(model(self.observed), model.train_targets)
            torch.autograd.grad(value, list(self.kernel.parameters()), allow_unused=True)
            return value.detach().exp()
        with torch.no_grad():
            posterior = model.eval()(self.query)
            if self.job == "draws":
                posterior.rsample(torch.Size([8]))
            return posterior.stddev if self.job == "variances" else posterior.mean


class Late(BaseException):
    pass


def stop(*_):
    raise Late


@contextmanager
def stopped_after(cpu_seconds):
    signal.signal(signal.SIGPROF, stop)
    signal.setitimer(signal.ITIMER_PROF, cpu_seconds)
    try:
        yield
    finally:
        signal.signal(signal.SIGPROF, lambda *_: None)  # A signal may be on its way.
        signal.setitimer(signal.ITIMER_PROF, 0)


def timed(problem, route, solver, limit, clock):
    """The best time of a few runs, and the answer. None if the pair is not valid, and infinity if it was stopped."""
    times = []
    with ga.settings.covariance_route(route), ga.settings.solver_route(solver), torch.enable_grad():
        while len(times) < 3 and sum(times) < 0.15:
            model, start = problem.model(), clock()
            try:
                with stopped_after(limit * torch.get_num_threads()):
                    answer = problem.run(model)
                    times.append(clock() - start)
            except Late:
                return (min(times), answer) if times else (math.inf, None)
            except (ValueError, ga.NotConvergedError):
                return None, None
    return min(times), answer


def forced_pairs(problem):
    on_grid = isinstance(problem.observed.rows().parts[0].support, ga.Grid)
    routes = [route for route in ROUTES if on_grid or route not in ("fft", "kronecker")]
    # One factorisation cannot be stopped, so those that would take many seconds are left out.
    too_large = {"cholesky": problem.targets.numel() > 5000, "latent": len(problem.observed.points) > 2000}
    return itertools.product(["auto", *routes], [solver for solver in SOLVERS if not too_large.get(solver)])


def main(first=1000, count=200, clock=time.perf_counter):
    torch.set_default_dtype(torch.float64)
    timed(Problem.of(8), "fft", "cg", 60, clock)  # torch imports its checkpointing on first use.
    ratios = []
    print("| Problem | Default | Best forced | Ratio | Best exact | Ratio | Difference |\n|" + " --- |" * 7)
    for seed in range(first, first + count):
        problem = Problem.of(seed)
        default, expected = timed(problem, "auto", "auto", 60, clock)
        results = [(default, "default", 0.0)]
        for pair in forced_pairs(problem):
            seconds, answer = timed(problem, *pair, 0.005 + min(results)[0], clock)
            if answer is not None:
                results.append((seconds, " ".join(pair), float((answer - expected).norm() / expected.norm())))
        best, exact = min(results), min(result for result in results if result[2] < EXACT)
        ratios.append((default / best[0], default / exact[0]))
        cells = [f"{name} {seconds:.3g} s | {default / seconds:.1f}×" for seconds, name, _ in (best, exact)]
        difference = max(result[2] for result in results)
        print(f"| {problem.name} | {default:.3g} s | {' | '.join(cells)} | {difference:.0e} |", flush=True)
    for title, values in zip(("best forced plan", "best that gives the same answer"), np.array(ratios).T, strict=True):
        print(f"Within 2× of the {title}: {(values <= 2).mean():.1%}. Worst: {values.max():.1f}×.")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
