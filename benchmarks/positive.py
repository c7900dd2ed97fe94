"""Coverage and error of the models of positive fields and counts: ``python -m benchmarks.positive real counts``.

"real" hides the positive series and rasters of ``fields.py`` behind exact totals. "counts" hides the series behind
counts. "default" and "given" draw log rates from Matérn kernels, and fit the default kernel or the true family.
"""

import itertools
import sys
import time
from collections.abc import Iterator
from functools import partial

import numpy as np
import torch
from gpytorch.kernels import MaternKernel, ScaleKernel

import gpytorch_affine as ga

from . import fields


def scored(model, grid: ga.Grid, truth: np.ndarray, even: np.ndarray) -> tuple[float, ...]:
    """Whether it converged, the coverage of 95% intervals, the RMS error over that of ``even``, and CPU seconds."""
    start = time.process_time()
    result, rate = ga.fit(model, progress=False), model.rate(grid)
    lower, upper = (end.numpy() for end in rate.interval())
    error = np.sqrt(np.mean((rate.mean.numpy() - truth) ** 2) / np.mean((even - truth) ** 2))
    return result.converged, np.mean((lower <= truth) & (truth <= upper)), error, time.process_time() - start


def real() -> Iterator[tuple[str, tuple[float, ...]]]:
    for name, truth in {**fields.series(), **fields.rasters()}.items():
        if truth.min() >= 0:
            grid, zones = ga.Grid(*map(np.arange, truth.shape)), list(fields.layouts(truth.shape))[truth.ndim - 1]
            zones, truth = zones.ravel(), truth.ravel()
            totals = np.bincount(zones, truth)
            model = ga.PositiveAffineGP(ga.maps.total(grid, zones), totals, noise=0)
            yield name, scored(model, grid, truth, (totals / np.bincount(zones))[zones])


def counts() -> Iterator[tuple[str, tuple[float, ...]]]:
    """The positive series as rates, with a mean count of 1,000 in each run of 12."""
    for name, truth in fields.series().items():
        if truth.min() >= 0:
            grid, zones, truth = (
                ga.Grid(range(len(truth))),
                np.arange(len(truth)) // 12,
                truth / truth.mean() * 1e3 / 12,
            )
            totals = np.random.default_rng(0).poisson(np.bincount(zones, truth))
            model = ga.PoissonAffineGP(ga.maps.total(grid, zones), totals)
            yield name, scored(model, grid, truth, (totals / np.bincount(zones))[zones])


def own(kernel_is_given: bool, seeds: int = 3) -> Iterator[tuple[str, tuple[float, ...]]]:
    """30 × 30 cells in 36 zones, under a log rate of variance 1."""
    grid, zones = ga.Grid(range(30), range(30)), next(fields.layouts((30, 30))).ravel()
    for (order, length), count in itertools.product([(0.5, 5), (1.5, 3), (2.5, 10)], [2, 100, 1e6]):
        kernel, scores = MaternKernel(order).double(), []
        kernel.lengthscale = length
        root = torch.linalg.cholesky(kernel(grid.points.double()).to_dense()).detach().numpy()
        for rng in map(np.random.default_rng, range(seeds)):
            truth = np.exp(root @ rng.normal(size=len(grid)) - 0.5) * count / 25
            given = ScaleKernel(MaternKernel(order)) if kernel_is_given else None
            counts = rng.poisson(np.bincount(zones, truth))
            model = ga.PoissonAffineGP(ga.maps.total(grid, zones), counts, kernel=given)
            scores.append(scored(model, grid, truth, counts[zones] / 25))
        yield f"Matérn-{order}, length {length}, mean count {count:g}", tuple(np.mean(scores, 0))


if __name__ == "__main__":
    print("| Field | Converged | Coverage | Error against even spreading | CPU seconds |")
    for job in sys.argv[1:]:
        for name, scores in {
            "real": real,
            "counts": counts,
            "default": partial(own, False),
            "given": partial(own, True),
        }[job]():
            print("| {} | {:.0%} | {:.1%} | {:.2f} | {:.1f} |".format(name, *scores), flush=True)
