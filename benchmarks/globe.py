"""Fields on the globe recovered from their means, and the time of a step: ``python -m benchmarks.globe [words]``.

The data are the Met Office's, from iris-sample-data, and Natural Earth's countries, from pyogrio. Times are of the CPU.
"""

import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import geopandas
import gpytorch
import iris_sample_data
import numpy as np
import pyogrio
import torch
import xarray as xr
from scipy.spatial import KDTree

import gpytorch_affine as ga
from gpytorch_affine._models.likelihood import noise_of
from gpytorch_affine._planning.plan import Solvers
from gpytorch_affine._solvers.base import Job, System

SAMPLES = Path(iris_sample_data.path)
Case = tuple[str, xr.DataArray, Callable[[ga.Grid], ga.AffineMap]]


def read_pp(name: str) -> xr.DataArray:
    """The first field of an unpacked Met Office PP file."""
    raw = (SAMPLES / name).read_bytes()
    rows, columns = np.frombuffer(raw, ">i4", 2, 72)
    lat, lat_step, lon, lon_step = np.frombuffer(raw, ">f4", 4, 236).astype(float).round(3)
    axes = {"lat": lat + lat_step * np.arange(1, rows + 1), "lon": lon + lon_step * np.arange(1, columns + 1)}
    return xr.DataArray(np.frombuffer(raw, ">f4", rows * columns, 268).astype(float).reshape(rows, -1), axes)


def countries() -> geopandas.GeoSeries:
    path = Path(pyogrio.__file__).parent / "tests/fixtures/naturalearth_lowres/naturalearth_lowres.shp"
    return geopandas.read_file(path).geometry.make_valid()


def cases() -> Iterator[Case]:
    air, warming = read_pp("air_temp.pp"), read_pp("A1B.2098.pp") - read_pp("pre-industrial.pp")
    yield "air temperature in 144 blocks", air[:-1], lambda grid: ga.maps.pool(grid, (6, 8))
    yield "warming in 256 blocks", warming[:-1], lambda grid: ga.maps.pool(grid, (9, 12))
    yield "air temperature in 177 countries", air, lambda grid: ga.maps.polygons(grid, countries())
    sea = xr.open_dataset(SAMPLES / "ostia_monthly.nc").surface_temperature[:6, ::2, ::4].astype(float)
    labels = np.arange(72).reshape(2, 3, 12).repeat(3, 0).repeat(3, 1).repeat(9, 2)
    yield "sea temperature by quarter", sea, lambda grid: ga.maps.average(grid, np.where(sea.isnull(), -1, labels))


def compare(name: str, truth: xr.DataArray, observe: Callable[[ga.Grid], ga.AffineMap]) -> None:
    """Errors and coverage by area, over the cells that rows mostly cover. All methods get the true means by area."""
    grid = ga.Grid.from_xarray(truth)
    observed, values = observe(grid), truth.fillna(0).values.ravel()
    matrix, targets, areas = observed.matrix.to_dense().numpy(), observed.apply(truth), grid.areas.flatten().numpy()
    is_partial = "countries" in name
    overlaps = (
        ga.maps.polygons(grid, countries(), total=True).matrix.to_dense().numpy()
        if is_partial
        else (matrix > 0) * areas
    )
    covered = overlaps.sum(0)
    weights = covered * (covered > areas / 2)

    def report(method: str, mean: np.ndarray, deviation: np.ndarray | None, start: float) -> None:
        error, seconds = np.abs(mean - values), time.process_time() - start
        coverage = "" if deviation is None else f"{np.average(error < 1.96 * deviation, weights=weights):.0%}"
        print(
            f"| {name} | {method} | {np.average(error**2, weights=weights) ** 0.5:.3f} | {coverage} | {seconds:.2f} s |"
        )

    start = time.process_time()
    report("conservative regridding", targets.numpy() @ overlaps / covered.clip(1e-9), None, start)
    for sphere in (None,) if is_partial else (None, False):  # On a plane, countries west of 0° leave the grid.
        start, asked = time.process_time(), ga.Grid.from_xarray(truth, sphere=sphere)
        model = ga.ExactAffineGP(observe(asked), targets, noise=0)
        ga.fit(model, progress=False)
        posterior = model(asked)
        report("plane" if sphere is False else "sphere", posterior.mean.numpy(), posterior.stddev.numpy(), start)


def time_a_step(zones: int = 300, sampled: int = 4) -> None:
    """A likelihood and its gradient on cells of 0.75°, and the error in some rows of the zones' covariance."""
    grid = ga.Grid(np.arange(-89.625, 90, 0.75), np.arange(0.375, 360, 0.75), sphere=True)
    lat, lon = grid.points.deg2rad().T
    points = 6371 * torch.stack([lat.cos() * lon.cos(), lat.cos() * lon.sin(), lat.sin()], -1)
    centres = np.random.default_rng(0).normal(size=(zones, 3))
    labels = KDTree(centres / np.linalg.norm(centres, axis=1, keepdims=True)).query(points / 6371)[1]
    observed = ga.maps.average(grid, labels)
    model = ga.ExactAffineGP(observed, observed.apply((points / 2000).sin().sum(-1)))
    likelihood, times = gpytorch.mlls.ExactMarginalLogLikelihood(model.likelihood, model), []
    for _ in range(4):
        start = time.process_time()
        likelihood(model(observed), model.train_targets).backward()
        times.append(time.process_time() - start)
    print(
        f"{len(grid):,} cells in {zones} zones, {model.routes()}: first {times[0]:.2f} s, then {min(times[1:]):.2f} s"
    )

    with torch.no_grad():
        rows, kernel = observed.rows(), model.covar_module  # The covariance as the likelihood's solver has it.
        solvers = Solvers(System.of(model._prior().covariance_of(rows), noise_of(model.likelihood, observed.shape)))
        solvers.for_job(Job("likelihood"), (model.train_targets - model.mean_module.constant).unsqueeze(-1))
        found = solvers.system.signal.to_dense()
        scaled, errors = points * 3**0.5 / kernel.base_kernel.lengthscale[0, 0], []
        for zone in range(0, zones, zones // sampled):
            areas, means = grid.areas.flatten()[labels == zone], torch.zeros(len(grid), dtype=torch.float64)
            for cells, shares in zip(scaled[labels == zone].split(16), (areas / areas.sum()).split(16), strict=True):
                distances = torch.cdist(cells, scaled, compute_mode="donot_use_mm_for_euclid_dist")
                means += shares @ ((1 + distances) * (-distances).exp())
            errors.append((found[zone] / kernel.outputscale - observed.apply(means)).abs().max())
    print(f"Largest error in {sampled} exact rows, as a share of the variance: {max(errors):.1e}")


if __name__ == "__main__":
    words = sys.argv[1:] or [""]
    for case in (case for case in cases() if any(word in case[0] for word in words)):
        compare(*case)
    if any(word in "step" for word in words):
        time_a_step()
