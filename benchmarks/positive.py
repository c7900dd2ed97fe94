"""Coverage and error of the models of positive fields and counts: ``python -m benchmarks.positive real counts``.

"real" hides the positive series and rasters of ``fields.py`` behind exact totals. "counts" hides them behind
counts. "default" and "given" draw log rates from Matérn kernels, and fit the default kernel or the true family.
"census" has people and deaths by area. "mcmc" compares with the exact posterior, hyperparameters included.
"""

import itertools
import os
import sys
import time
from collections.abc import Iterator
from functools import partial
from importlib.metadata import distribution

import numpy as np
import pandas as pd
import torch
from gpytorch.kernels import MaternKernel, ScaleKernel
from gpytorch.means import ConstantMean
from gpytorch.priors import LogNormalPrior, NormalPrior

import gpytorch_affine as ga

from . import fields


def scored(model, query, truth: np.ndarray, even: np.ndarray) -> tuple[float, ...]:
    """Whether it converged, the coverage of 95% intervals, the RMS error over that of ``even``, and CPU seconds."""
    start = time.process_time()
    result, rate = ga.fit(model, progress=False), model.rate(query)
    lower, upper = (end.numpy() for end in rate.interval())
    error = np.sqrt(np.mean((rate.mean.numpy() - truth) ** 2) / np.mean((even - truth) ** 2))
    return result.converged, np.mean((lower <= truth) & (truth <= upper)), error, time.process_time() - start


def real(as_counts: bool) -> Iterator[tuple[str, tuple[float, ...]]]:
    """Runs of 12, or 36 irregular zones. As counts, the fields are scaled to a mean of 1,000 in a row."""
    for name, truth in {**fields.series(), **fields.rasters()}.items():
        if truth.min() >= 0:
            grid, zones = ga.Grid(*map(np.arange, truth.shape)), list(fields.layouts(truth.shape))[truth.ndim - 1]
            zones, truth = zones.ravel(), truth.ravel() * 1e3 * (zones.max() + 1) / truth.sum()
            observed, totals = ga.maps.total(grid, zones), np.bincount(zones, truth)
            if as_counts:
                model = ga.PoissonAffineGP(observed, totals := np.random.default_rng(0).poisson(totals))
            else:
                model = ga.PositiveAffineGP(observed, totals, noise=0)
            yield name, scored(model, grid, truth, (totals / np.bincount(zones))[zones])


def census() -> Iterator[tuple[str, tuple[float, ...]]]:
    """Units at their centroids, merged into about 25 regions, and the north-eastern cells if they are at hand."""
    folder = distribution("libpysal").locate_file("libpysal/examples")
    for name, columns in {
        "georgia/GData_utm.csv": ["X", "Y", "TotPop90"],
        "tokyo/Tokyomortality.csv": ["X_CENTROID", "Y_CENTROID", "db2564"],
    }.items():
        x, y, truth = pd.read_csv(folder / name)[columns].to_numpy(float).T
        zones = np.unique(5 * pd.qcut(x, 5, labels=False) + pd.qcut(y, 5, labels=False), return_inverse=True)[1]
        totals, points = np.bincount(zones, truth), np.column_stack([x, y])
        model = ga.PositiveAffineGP(ga.maps.total(points, zones), totals, noise=0)
        yield name, scored(model, points, truth, (totals / np.bincount(zones))[zones])
    if reference := os.environ.get("GPYTORCH_AFFINE_REFERENCE_DATA"):
        cells = pd.read_csv(f"{reference}/northeast_population/cells.csv")
        points, people = cells[["y", "x"]], cells.groupby("county").people
        trend = pd.DataFrame({"places": np.log1p(cells.places), "near": np.log(cells.near + 0.01)})
        model = ga.PositiveAffineGP(ga.maps.total(points, cells.county), people.sum(), noise=0, trend=trend)
        yield "northeast_population", scored(model, points, cells.people.to_numpy(), people.transform("mean"))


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


def against_mcmc(mean_count: float, chains: int = 400, steps: int = 12_000) -> str:
    """24 points in 8 rows, with priors on the level, variance and lengthscale, against pCN and Metropolis steps."""
    rng, points, lengths = np.random.default_rng(0), np.linspace(0, 1, 24), np.exp(np.linspace(-4, 1, 101))
    scaled = np.sqrt(3) * np.abs(points[:, None] - points) / lengths[:, None, None]
    roots = np.linalg.cholesky((1 + scaled) * np.exp(-scaled) + 1e-9 * np.eye(24))
    centres, widths = np.array([np.log(mean_count / 3), -0.7, -1.5]), np.array([1.0, 0.7, 0.5])

    def log_rates(white: np.ndarray) -> np.ndarray:
        level, variance, length = (centres + widths * white[:, :3]).T
        root = roots[np.clip(np.round(20 * (length + 4)), 0, 100).astype(int)]
        return level[:, None] + np.exp(variance / 2)[:, None] * (root @ white[:, 3:, None])[..., 0]

    def log_likelihood(white: np.ndarray) -> np.ndarray:
        expected = np.exp(log_rates(white)).reshape(-1, 8, 3).sum(-1)
        return (counts * np.log(expected) - expected).sum(-1)

    white = np.tile(rng.normal(size=27), (chains, 1))
    counts = rng.poisson(np.exp(log_rates(white[:1])).reshape(8, 3).sum(-1))
    height, kept = log_likelihood(white), []
    for step in range(steps):
        size = np.exp(rng.uniform(np.log(0.2 / mean_count**0.5), 0, (chains, 1))) * (rng.random(white.shape) < 0.3)
        trial = np.sqrt(1 - size**2) * white + size * rng.normal(size=white.shape)
        accept = np.log(rng.random(chains)) < (new := log_likelihood(trial)) - height
        white, height = np.where(accept[:, None], trial, white), np.where(accept, new, height)
        kept += [log_rates(white)] if 3 * step > steps and not step % 100 else []
    draws = np.concatenate(kept)

    matern = MaternKernel(1.5, lengthscale_prior=LogNormalPrior(centres[2], widths[2]))
    kernel = ScaleKernel(matern, outputscale_prior=LogNormalPrior(centres[1], widths[1]))
    mean = ConstantMean(NormalPrior(centres[0], widths[0]))
    model = ga.PoissonAffineGP(ga.maps.total(points, np.arange(24) // 3), counts, kernel=kernel, mean=mean)
    ga.fit(model, progress=False)
    field, rate = model(points), model.rate(points)
    lower, upper = (end.numpy() for end in rate.interval(0.9))
    inside = np.mean((lower < np.exp(draws)) & (np.exp(draws) < upper), 0)
    shift = np.max(abs(field.mean.numpy() - draws.mean(0)) / draws.std(0))
    return (
        f"mean count {mean_count:g}: mean of f within {shift:.2f} sd, "
        f"its sd within {np.max(abs(field.stddev.numpy() / draws.std(0) - 1)):.0%}, mean rate within "
        f"{np.max(abs(rate.mean.numpy() / np.exp(draws).mean(0) - 1)):.1%}, 90% intervals hold "
        f"{inside.min():.1%} to {inside.max():.1%}"
    )


JOBS = {
    "real": partial(real, as_counts=False),
    "census": census,
    "counts": partial(real, as_counts=True),
    "default": partial(own, kernel_is_given=False),
    "given": partial(own, kernel_is_given=True),
}

if __name__ == "__main__":
    for job in sys.argv[1:]:
        if job == "mcmc":
            print(against_mcmc(4), against_mcmc(40), sep="\n")
            continue
        print("| Field | Converged | Coverage | Error against even spreading | CPU seconds |")
        for name, scores in JOBS[job]():
            print("| {} | {:.0%} | {:.1%} | {:.2f} | {:.1f} |".format(name, *scores), flush=True)
