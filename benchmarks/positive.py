"""Coverage and error of the models of positive fields and counts: ``python -m benchmarks.positive totals counts``.

"totals" and "counts" hide the real fields on which the defaults were chosen behind exact totals or counts, and
"other-totals" and "other-counts" do so with fields that had no part in that. "default" and "given" draw log rates from
Matérn kernels, and fit the default kernel or the true family. "mcmc" compares with the exact posterior, hyperparameters
included. "carolina" forecasts from counties, and "zones" is a large job.
"""

import itertools
import os
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from importlib.metadata import distribution
from typing import Any, NamedTuple

import geopandas
import numpy as np
import pandas as pd
import skimage
import torch
from gpytorch.kernels import MaternKernel, ScaleKernel
from gpytorch.means import ConstantMean
from gpytorch.priors import LogNormalPrior, NormalPrior
from scipy.spatial import KDTree
from sklearn.datasets import load_sample_image
from statsmodels.datasets import elec_equip, macrodata

import gpytorch_affine as ga

from . import fields

EXAMPLES = distribution("libpysal").locate_file("libpysal/examples")


class Field(NamedTuple):
    name: str
    points: Any
    zones: np.ndarray
    truth: np.ndarray
    trend: Any = None


def on_grid(name: str, truth: np.ndarray) -> Field:
    """In runs of 12, or 36 irregular zones."""
    zones = list(fields.layouts(truth.shape))[truth.ndim - 1]
    return Field(name, ga.Grid(*map(np.arange, truth.shape)), zones.ravel(), truth.ravel())


def in_regions(name: str, x: Any, y: Any, truth: Any) -> Field:
    """Units at their centroids, merged into about 25 regions."""
    zones = np.unique(5 * pd.qcut(x, 5, labels=False) + pd.qcut(y, 5, labels=False), return_inverse=True)[1]
    return Field(name, np.column_stack([x, y]), zones, np.asarray(truth, float))


def chosen_on() -> Iterator[Field]:
    found = {**fields.series(), **fields.rasters()}
    yield from (on_grid(name, truth) for name, truth in found.items() if truth.min() >= 0)
    georgia, tokyo = (pd.read_csv(EXAMPLES / name) for name in ("georgia/GData_utm.csv", "tokyo/Tokyomortality.csv"))
    yield in_regions("people in Georgia", georgia.X, georgia.Y, georgia.TotPop90)
    yield in_regions("deaths near Tokyo", tokyo.X_CENTROID, tokyo.Y_CENTROID, tokyo.db2564)
    if reference := os.environ.get("GPYTORCH_AFFINE_REFERENCE_DATA"):
        cells = pd.read_csv(f"{reference}/northeast_population/cells.csv")
        trend = pd.DataFrame({"places": np.log1p(cells.places), "near": np.log(cells.near + 0.01)})
        zones = pd.factorize(cells.county)[0]
        yield Field("people in the north-east", cells[["y", "x"]], zones, cells.people.to_numpy(), trend)


def others() -> Iterator[Field]:
    vega = distribution("vega_datasets").locate_file("vega_datasets/_data")
    weather, jobs, airports = (pd.read_csv(vega / f"{n}.csv") for n in ("seattle-weather", "us-employment", "airports"))
    days, months = np.arange(len(weather)), pd.factorize(weather.date.str[:7])[0]
    yield from (Field(f"daily {name}", days, months, weather[name].to_numpy()) for name in ("precipitation", "wind"))
    series = {"jobs": jobs.construction, "money": macrodata.load().data.m1}
    series["orders"] = elec_equip.load().data.iloc[:, 0]
    yield from (on_grid(name, values.to_numpy(float)) for name, values in series.items())

    images = {name: load_sample_image(f"{name}.jpg") for name in ("china", "flower")}
    images |= {"hopper": skimage.io.imread(fields.sample("grace_hopper.jpg")), "text": skimage.data.text()}
    images["motorcycle"] = skimage.data.stereo_motorcycle()[0]
    yield from (on_grid(name, fields.reduced(image)) for name, image in images.items())
    yield on_grid("airports", np.histogram2d(airports.latitude, airports.longitude, 30, [(32, 47), (-117, -82)])[0])

    for name, path, column in [
        ("births in North Carolina", "sids2/sids2", "BIR79"),
        ("people round St Louis", "stl/stl_hom", "PO8893"),
        ("homicides round St Louis", "stl/stl_hom", "HC8893"),
        ("house prices in Baltimore", "baltim/baltim", "PRICE"),
        ("lot sizes in Baltimore", "baltim/baltim", "LOTSZ"),
        ("cholera in Soho", "snow_maps/SohoPeople", "Count"),
    ]:
        units = geopandas.read_file(EXAMPLES / f"{path}.shp").set_crs(None, allow_override=True)
        yield in_regions(name, units.centroid.x, units.centroid.y, units[column])


def scored(model: Any, field: Field, totals: np.ndarray) -> tuple[float, ...]:
    """Whether it converged, the coverage of 95% intervals, the RMS error over even spreading's, and CPU seconds."""
    start, truth, even = time.process_time(), field.truth, (totals / np.bincount(field.zones))[field.zones]
    result, rate = ga.fit(model, progress=False), model.rate(field.points)
    lower, upper = (end.numpy() for end in rate.interval())
    error = np.sqrt(np.mean((rate.mean.numpy() - truth) ** 2) / np.mean((even - truth) ** 2))
    return result.converged, np.mean((lower <= truth) & (truth <= upper)), error, time.process_time() - start


def from_totals(field: Field) -> tuple[float, ...]:
    observed, totals = ga.maps.total(field.points, field.zones), np.bincount(field.zones, field.truth)
    return scored(ga.PositiveAffineGP(observed, totals, noise=0, trend=field.trend), field, totals)


def from_counts(field: Field, rng: Any = 0, kernel: Any = None) -> tuple[float, ...]:
    observed = ga.maps.total(field.points, field.zones)
    counts = np.random.default_rng(rng).poisson(np.bincount(field.zones, field.truth))
    return scored(ga.PoissonAffineGP(observed, counts, kernel=kernel, trend=field.trend), field, counts)


def real(source: Callable[[], Iterator[Field]], as_counts: bool) -> Iterator[tuple[str, tuple[float, ...]]]:
    """As counts, the fields are scaled to a mean of 1,000 in a row."""
    for field in source():
        scaled = field._replace(truth=field.truth * 1e3 * (field.zones.max() + 1) / field.truth.sum())
        yield field.name, from_counts(scaled) if as_counts else from_totals(field)


def own(kernel_is_given: bool, seeds: int = 20) -> Iterator[tuple[str, tuple[float, ...]]]:
    """30 × 30 cells in 36 zones, under a log rate of variance 1. Each name ends in the coverage's standard error."""
    grid, zones = ga.Grid(range(30), range(30)), next(fields.layouts((30, 30))).ravel()
    for (order, length), count in itertools.product([(0.5, 5), (1.5, 3), (2.5, 10)], [2, 100, 1e6]):
        kernel, scores = MaternKernel(order).double(), []
        kernel.lengthscale = length
        root = torch.linalg.cholesky(kernel(grid.points.double()).to_dense()).detach().numpy()
        for rng in map(np.random.default_rng, range(seeds)):
            field = Field("", grid, zones, np.exp(root @ rng.normal(size=len(grid)) - 0.5) * count / 25)
            scores.append(from_counts(field, rng, ScaleKernel(MaternKernel(order)) if kernel_is_given else None))
        error = np.std(scores, 0)[1] / np.sqrt(seeds - 1)
        yield f"Matérn-{order}, length {length}, mean count {count:g}, ±{error:.1%}", tuple(np.mean(scores, 0))


def zones() -> Iterator[tuple[str, tuple[float, ...]]]:
    """About 1,000 irregular zones of a photograph's 100 × 100 cells."""
    grid, truth = ga.Grid(range(100), range(100)), skimage.transform.resize(skimage.data.camera(), (100, 100))
    nearest = KDTree(np.random.default_rng(0).uniform(0, 100, (1030, 2))).query(grid.points)[1]
    field = Field("", grid, np.unique(nearest, return_inverse=True)[1], truth.ravel())
    yield f"{field.zones.max() + 1} zones", from_totals(field)


def carolina() -> Iterator[str]:
    """Sudden infant deaths by county in 1974–78, and the Poisson deviance of the forecast for 1979–84."""
    counties = geopandas.read_file(EXAMPLES / "sids2/sids2.shp").set_crs(4267, allow_override=True)
    counties = counties.to_crs("+proj=utm +zone=17 +datum=NAD27 +units=km")
    west, south, east, north = counties.total_bounds
    means = ga.maps.polygons(ga.Grid(np.arange(south, north + 12, 12), np.arange(west, east + 12, 12)), counties)
    later, births = (torch.tensor(counties[name].to_numpy()) for name in ("SID79", "BIR79"))
    for name, kernel in {"Matérn-3/2": ScaleKernel(MaternKernel(1.5)), "default": None}.items():
        model = ga.PoissonAffineGP(means * counties.BIR74.to_numpy(), counties.SID74.to_numpy(), kernel=kernel)
        start = time.process_time()
        ga.fit(model, progress=False)
        seconds, expected = time.process_time() - start, model.rate(means).mean * births
        deviance = 2 * (later.xlogy(later / expected) - later + expected).sum()
        yield f"{name} kernel: fit in {seconds:.2f} s, deviance {deviance:.1f}"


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


TABLES = {
    "totals": partial(real, chosen_on, as_counts=False),
    "counts": partial(real, chosen_on, as_counts=True),
    "other-totals": partial(real, others, as_counts=False),
    "other-counts": partial(real, others, as_counts=True),
    "default": partial(own, kernel_is_given=False),
    "given": partial(own, kernel_is_given=True),
    "zones": zones,
}
LINES = {"mcmc": lambda: map(against_mcmc, (4, 40)), "carolina": carolina}

if __name__ == "__main__":
    for job in sys.argv[1:]:
        if job in LINES:
            print(*LINES[job](), sep="\n")
            continue
        print("| Field | Converged | Coverage | Error against even spreading | CPU seconds |")
        for name, scores in TABLES[job]():
            print("| {} | {:.0%} | {:.1%} | {:.2f} | {:.1f} |".format(name, *scores), flush=True)
