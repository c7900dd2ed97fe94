"""``maps.outer`` on real fields in zones by periods, scored on every cell: ``python -m benchmarks.space_time``.

Times are CPU seconds. The fields are the Met Office's, from the package iris-sample-data.
"""

import time

import iris_sample_data
import numpy as np
import pandas as pd
import torch
import xarray as xr
from gpytorch.kernels import MaternKernel, ScaleKernel
from gpytorch.means import ZeroMean
from scipy.spatial.distance import cdist

import gpytorch_affine as ga


def fields():
    """Cubes of (time, latitude, longitude), with NaN on land."""
    sea = xr.load_dataset(f"{iris_sample_data.path}/ostia_monthly.nc").surface_temperature
    air = xr.load_dataset(f"{iris_sample_data.path}/A1B_north_america.nc").air_temperature
    yield "Pacific", sea[:, 1:16, 240:270]
    yield "Atlantic", sea[:, 1:16, 395:425]
    yield "Indian Ocean", sea[:, 1:16, 70:100]
    yield "Indonesia", sea[:, 1:16, 140:170]
    yield "Air, America", air[:54, 5:35, 10:40]
    yield "Air, Pacific coast", air[100:154, :20, :20]


def zones_of(cube):
    """25 blocks of the cells that have values."""
    rows, columns = np.indices(cube.shape[1:])
    labels = rows * 5 // cube.shape[1] * 5 + columns * 5 // cube.shape[2]
    return np.where(np.isfinite(cube[0]), labels, -1)


def disaggregation(name, cube, steps, gaps, noise):
    """The default model beside each zone's own mean, which is carried forward over gaps."""
    truth, zones = cube.values.astype(float), zones_of(cube)
    days, cells = ga.Grid.from_xarray(cube, ["time"]), ga.Grid.from_xarray(cube, cube.dims[1:])
    periods = np.arange(len(cube)) // steps
    observed = ga.maps.outer(days if steps == 1 else ga.maps.average(days, periods), ga.maps.average(cells, zones))
    targets = observed.apply(truth).view(observed.shape).numpy()
    targets[1:][np.random.default_rng(0).random(targets[1:].shape) < gaps] = np.nan

    start = time.process_time()
    model = ga.ExactAffineGP(observed, targets, noise=noise)
    result = ga.fit(model, progress=False)
    posterior = model(ga.Grid.from_xarray(cube))
    mean, deviation = (each.numpy().reshape(truth.shape) for each in (posterior.mean, posterior.stddev))
    seconds, known = time.process_time() - start, np.isfinite(truth)
    flat = pd.DataFrame(targets).ffill().values[periods][:, np.searchsorted(np.unique(zones[zones >= 0]), zones)]
    errors = (mean - truth)[known]
    print(
        f"| {name} | {steps} | {gaps:.0%} | {'learned' if noise is None else noise} |",
        f"{rms((flat - truth)[known]):.3f} |",
        f"{rms(errors):.3f} | {rms(deviation[known]):.3f} | {np.mean(abs(errors) < 1.96 * deviation[known]):.0%} |",
        f"{seconds:.1f} s{'' if result.converged else ', not converged'} |",
        flush=True,
    )


def rms(values):
    return np.sqrt(np.mean(values**2))


def by_hand(points, zones, days, months, targets, lengths, noise):
    """The posterior mean and variance of every cell and day, from an eigendecomposition of each factor."""
    crosses, values, vectors = [], [], []
    for x, matrix, length in zip((points, days), (zones, months), lengths, strict=True):
        r = 3**0.5 * cdist(x, x) / length
        cross = (1 + r) * np.exp(-r) @ matrix.T
        value, vector = np.linalg.eigh(matrix @ cross)
        crosses.append(cross @ vector), values.append(value), vectors.append(vector)
    inverse = 1 / (np.outer(*values) + noise)
    mean = crosses[0] @ (inverse * (vectors[0].T @ targets @ vectors[1])) @ crosses[1].T
    return mean, 1 - crosses[0] ** 2 @ inverse @ crosses[1].T ** 2


def beside_hand_algebra(side, is_grid):
    """25 zones by 54 calendar months, to the mean and variance of every cell and day, with a given kernel."""
    dates = pd.date_range("2006-04-01", "2010-09-30")
    cells, days = ga.Grid(np.arange(side), np.arange(side)), ga.Grid(np.arange(len(dates)))
    points = cells.points.numpy() + (0 if is_grid else np.random.default_rng(0).uniform(-0.4, 0.4, (side**2, 2)))
    labels = (cells.points * 5 // side @ torch.tensor([5.0, 1.0], dtype=torch.float64)).long()
    zones = ga.maps.average(cells if is_grid else points, labels)
    months = ga.maps.average(days, dates.to_period("M").to_timestamp())
    targets, lengths = np.random.default_rng(1).standard_normal((25, 54)), (side / 4, 40.0)
    factors = MaternKernel(1.5, active_dims=[0, 1]).double(), MaternKernel(1.5, active_dims=[2]).double()
    factors[0].lengthscale, factors[1].lengthscale = lengths
    kernel = ScaleKernel(factors[0] * factors[1]).double()
    kernel.outputscale = 1.0
    matrices = [each.matrix.to_dense().numpy() for each in (zones, months)]

    def ours():
        model = ga.ExactAffineGP(ga.maps.outer(zones, months), targets, kernel=kernel, mean=ZeroMean(), noise=0.01)
        posterior = model.eval()(ga.maps.outer(cells if is_grid else points, days))
        return posterior.mean.numpy(), posterior.variance.numpy()

    def theirs():
        return by_hand(points, matrices[0], days.points.numpy(), matrices[1], targets, lengths, 0.01)

    (first, (mean, variance)), (second, expected) = map(best_time, (ours, theirs))
    error = max(abs((mean - expected[0].ravel()) / variance**0.5).max(), abs(variance / expected[1].ravel() - 1).max())
    print(
        f"| {side**2:,} {'cells' if is_grid else 'points'} | {first:.3f} s | {second:.3f} s | {error:.0e} |", flush=True
    )


def best_time(run):
    times = []
    for _ in range(3):
        start = time.process_time()
        result = run()
        times.append(time.process_time() - start)
    return min(times), result


if __name__ == "__main__":
    print("| Space | `maps.outer` | NumPy by hand | Difference |")
    for side, is_grid in ((10, True), (30, True), (60, True), (10, False), (30, False), (60, False)):
        beside_hand_algebra(side, is_grid)
    print("| Field | Steps in a period | Gaps | Noise | Zone's mean | Error | Stated | Coverage | Time |")
    for name, cube in fields():
        for steps, gaps, noise in ((1, 0, None), (1, 0.1, 0), (3, 0, 0)):
            disaggregation(name, cube, steps, gaps, noise)
