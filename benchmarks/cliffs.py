"""Usage: python -m benchmarks.cliffs [--scale 1] [word ...], which makes small changes to fast problems and times them.

Each problem's first line gives CPU seconds from a new model to each result. Its other lines give the time after one
change, over that. The target is under 8. The words choose lines, whose "problem: change" must hold them all.
"""

import argparse
import math
import signal
import time
from functools import partial
from typing import NamedTuple

import gpytorch
import numpy as np
import shapely
import torch
from gpytorch import kernels
from scipy.spatial import KDTree

import gpytorch_affine as ga

STOPPED_AT, LEAST_ALLOWED = 12, 3.0  # A changed problem gets so many times as long, or so many seconds.
TARGET, NOISE = 8, 0.01


class Problem(NamedTuple):
    """`kernel` gives a new kernel whose lengthscales are multiplied by its argument."""

    observed: ga.AffineMap
    query: object
    kernel: object
    noise: object = NOISE
    gaps: float = 0.0
    batch: tuple = ()
    stations: object = None
    trend: object = None

    def model(self):
        rng, rows = np.random.default_rng(0), self.observed
        targets = field(rows).expand(*self.batch, -1).numpy() + np.sqrt(self.noise) * rng.normal(size=len(rows))
        targets[..., rng.choice(len(rows), math.ceil(self.gaps * len(rows)), replace=False)] = np.nan
        data = self.observed, targets, self.noise
        if self.stations is not None:
            data = map(list, zip(data, (self.stations, field(self.stations), NOISE / 4), strict=True))
        observed, targets, noise = data
        return ga.ExactAffineGP(observed, targets, kernel=self.kernel(1.0), noise=noise, trend=self.trend)


def is_grid(query):
    return isinstance(query, ga.Grid)


def field(rows):
    """A smooth field's values in these rows. `apply` cannot take its exact derivatives, so those get zeros."""
    if rows.rows().has_derivatives:
        return torch.zeros(len(rows), dtype=torch.float64)
    points = rows.points.double()
    return rows.apply((5 * points / points.abs().amax(0)).sum(-1).sin()).flatten()


def kernel_of(kind, length, **options):
    def build(factor):
        base = kind(**options).double()
        base.lengthscale = factor * length
        return kernels.ScaleKernel(base).double()

    return build


matern, rbf = partial(kernel_of, kernels.MaternKernel, nu=1.5), partial(kernel_of, kernels.RBFKernel)


def lattice(*shape):
    return ga.Grid(*(np.arange(float(length)) for length in shape))


def scattered(count, width, dimensions=2, seed=0):
    return width * np.random.default_rng(seed).random((count, dimensions))


def zones(points, count):
    """The number of the nearest of some points."""
    points = np.asarray(points)
    return KDTree(points[np.random.default_rng(1).choice(len(points), count, replace=False)]).query(points)[1]


def zoned(support, count):
    return ga.maps.average(support, zones(support.points if is_grid(support) else support, count))


def problems(scale):
    """Functions that give each problem with about `scale` times its usual number of points."""

    def side(cells, dimensions=2):
        return 8 * round(cells * scale ** (1 / dimensions) / 8)

    def on_grid(build, cells, kernel):
        grid = lattice(side(cells), side(cells))
        return Problem(build(grid), grid, kernel)

    def on_points(count, rows):
        points = scattered(round(count * scale), 100)
        return Problem(zoned(points, round(rows * scale)), points, matern(8.0))

    def boxes():
        lower = scattered(round(100 * scale), 30 * scale**0.5)
        return Problem(ga.maps.boxes(lower, lower + 3), lattice(side(32), side(32)), matern(8.0))

    def regions():
        grid = lattice(side(32), side(32))
        frame = shapely.box(0, 0, side(32) - 1, side(32) - 1)
        seeds = shapely.multipoints(scattered(round(50 * scale), side(32) - 1))
        cells = shapely.intersection(shapely.get_parts(shapely.voronoi_polygons(seeds, extend_to=frame)), frame)
        return Problem(ga.maps.regions(cells), grid, matern(8.0))

    def outer():
        days, space = lattice(360), lattice(side(16), side(16))
        parts = matern(20.0, active_dims=[0]), matern(4.0, active_dims=[1, 2])
        observed = ga.maps.outer(ga.maps.pool(days, 10), zoned(space, round(40 * scale)))
        return Problem(observed, lattice(360, *space.shape), lambda factor: parts[0](factor) * parts[1](factor))

    def slopes():
        points = scattered(round(400 * scale), 100)
        observed = ga.stack([ga.maps.derivative(points, order) for order in ((0, 0), (1, 0), (0, 1))])
        return Problem(observed, lattice(48, 48), kernel_of(kernels.MaternKernel, 8.0, nu=2.5))

    def series():
        times = lattice(round(20_000 * scale))
        return Problem(ga.maps.pool(times, 10), times, matern(50.0))

    disc = (np.hypot(*np.ogrid[-2:3, -2:3]) < 2.5) / 21
    return {
        "pooled, RBF": partial(on_grid, lambda grid: ga.maps.pool(grid, 4), 256, rbf(8.0)),
        "pooled": partial(on_grid, lambda grid: ga.maps.pool(grid, 4), 128, matern(8.0)),
        "zones of a grid": partial(on_grid, lambda grid: zoned(grid, round(200 * scale)), 96, matern(8.0)),
        "blur": partial(on_grid, lambda grid: ga.maps.convolve(grid, disc, mode="same"), 48, matern(4.0)),
        "radon": partial(on_grid, lambda grid: ga.maps.radon(grid, np.arange(0, 180, 15)), 48, matern(4.0)),
        "zones of points": partial(on_points, 6000, 200),
        "series": series,
        "boxes": boxes,
        "regions": regions,
        "outer": outer,
        "slopes": slopes,
    }


def points_of(query):
    return query.points.numpy() if is_grid(query) else query


def with_stations(problem):
    points = points_of(problem.query)
    places = points.min(0) + np.ptp(points, axis=0) * scattered(20, 1, points.shape[1], seed=2)
    return problem._replace(stations=ga.AffineMap(places))


def shifted(problem):
    query = problem.query
    return problem._replace(query=ga.Grid(*(axis + 0.5 for axis in query.axes))) if is_grid(query) else None


def oblique(problem):
    def kernel(factor):
        result = ga.AnisotropicKernel(base := problem.kernel(factor).base_kernel).double()
        result.set_axes([1.4 * base.lengthscale.item(), 0.7 * base.lengthscale.item()], angle=30)
        return kernels.ScaleKernel(result).double()

    return problem._replace(kernel=kernel) if problem.observed.dimension == 2 and not is_rbf(problem) else None


def is_rbf(problem):
    return any(isinstance(part, kernels.RBFKernel) for part in problem.kernel(1.0).modules())


def uneven(problem, spread):
    return problem._replace(noise=NOISE * spread ** np.random.default_rng(0).random(len(problem.observed)))


def plus(problem, term):
    return problem._replace(kernel=lambda factor: problem.kernel(factor) + term(factor))


# Each gives the changed problem, or None if it does not apply.
CHANGES = {
    "5% gaps": lambda p: p._replace(gaps=0.05),
    "noise uneven by 0.1%": partial(uneven, spread=1.001),
    "noise uneven by 4×": partial(uneven, spread=4.0),
    "no noise": lambda p: None if is_rbf(p) else p._replace(noise=0.0),
    "3 sets of targets": lambda p: p._replace(batch=(3,)),
    "20 stations": with_stations,
    "plus a constant": partial(plus, term=lambda _: kernels.ConstantKernel().double()),
    "plus a longer term": lambda p: plus(p, lambda factor: p.kernel(3 * factor)),
    "a trend": lambda p: p._replace(trend="linear"),
    "oblique": oblique,
    "asked at points": lambda p: p._replace(query=points_of(p.query)) if is_grid(p.query) else None,
    "asked half a cell off": shifted,
}


def step(model, _):
    likelihood = gpytorch.mlls.ExactMarginalLogLikelihood(model.likelihood, model.train())
    likelihood(model(*model.train_inputs), model.train_targets).sum().backward()


def predict(model, problem):
    posterior = model.eval()(problem.query)
    return posterior.mean, posterior.variance


CALLS = {
    "Mean": lambda model, problem: model.eval()(problem.query).mean,
    "And variances": predict,
    "4 draws": lambda model, problem: model.eval()(problem.query).sample(torch.Size([4])),
    "Leave one out": lambda model, _: model.eval().leave_one_out(),
    "Step": step,
}


class Stopped(BaseException):
    pass


def seconds(call, problem, allowed=math.inf):
    """The CPU time of a call on a new model, or infinity if it was stopped."""
    model, start = problem.model(), time.process_time()

    def check(*_):
        if time.process_time() - start > allowed:
            raise Stopped

    signal.signal(signal.SIGALRM, check)
    try:
        signal.setitimer(signal.ITIMER_REAL, 0.2, 0.2)  # A timer of CPU time would coarsen its clock.
        call(model, problem)
    except Stopped:
        return math.inf
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
    return time.process_time() - start


def ratio(call, problem, usual):
    allowed = max(STOPPED_AT * usual, LEAST_ALLOWED)
    taken = seconds(call, problem, allowed)
    if TARGET * usual < taken < allowed:  # It may have been a first call.
        taken = min(taken, seconds(call, problem, allowed))
    return f"over {allowed / usual:.0f}" if taken > allowed else f"{taken / usual:.1f}"


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.cliffs", description=__doc__)
    parser.add_argument("words", nargs="*")
    parser.add_argument("--scale", type=float, default=1.0, help="multiplies the numbers of points and rows")
    options = parser.parse_args()
    print("| Problem | Change | " + " | ".join(CALLS) + " |\n|" + " --- |" * (2 + len(CALLS)))
    for name, build in problems(options.scale).items():
        if chosen := [each for each in CHANGES if all(word in f"{name}: {each}" for word in options.words)]:
            problem = build()
            # A first call also imports modules, and makes plans that the maps keep.
            usual = {call: min(seconds(call, problem) for _ in range(2)) for call in CALLS.values()}
            print(f"| {name} | | " + " | ".join(f"{each:.2g} s" for each in usual.values()) + " |", flush=True)
            for change in chosen:
                if (changed := CHANGES[change](problem)) is not None:
                    ratios = (ratio(call, changed, each) for call, each in usual.items())
                    print(f"| | {change} | " + " | ".join(ratios) + " |", flush=True)


if __name__ == "__main__":
    main()
