"""Recover an elevation raster from the means of irregular zones: ``python -m gpytorch_affine.demo``."""

import time
from pathlib import Path

import numpy as np
from matplotlib import cbook
from matplotlib.figure import Figure
from scipy.spatial import KDTree

import gpytorch_affine as ga

ZONES = 400
PICTURE = "gpytorch_affine_demo.png"
KM_PER_DEGREE = 111.2


def load_elevation() -> tuple[ga.Grid, np.ndarray]:
    """The USGS raster of the Jacksboro fault that Matplotlib ships: heights in metres, on axes in kilometres."""
    with np.load(cbook.get_sample_data("jacksboro_fault_dem.npz", asfileobj=False)) as data:
        heights, latitude = data["elevation"], float(data["ymin"])
        north_step, east_step = KM_PER_DEGREE * data["dy"], KM_PER_DEGREE * data["dx"] * np.cos(np.radians(latitude))
    northings, eastings = np.arange(len(heights))[::-1] * north_step, np.arange(heights.shape[1]) * east_step
    return ga.Grid(northings, eastings), heights


def draw_zones(grid: ga.Grid) -> np.ndarray:
    """Each cell's nearest of some random centres."""
    points = grid.points.numpy()
    centres = points[np.random.default_rng(0).choice(len(points), ZONES, replace=False)]
    return KDTree(centres).query(points)[1].reshape(grid.shape)


def save_picture(grid: ga.Grid, heights: dict[str, np.ndarray], deviation: np.ndarray) -> Path:
    northings, eastings = grid.axes
    extent = (float(eastings[0]), float(eastings[-1]), float(northings[-1]), float(northings[0]))
    truth = next(iter(heights.values()))
    figure = Figure(figsize=(15, 4.1), layout="constrained")
    *height_axes, last = figure.subplots(1, 4, sharey=True)
    for axes, (title, values) in zip(height_axes, heights.items(), strict=True):
        image = axes.imshow(values, extent=extent, cmap="terrain", vmin=truth.min(), vmax=truth.max())
        axes.set(title=title, xlabel="east (km)")
    height_axes[0].set(ylabel="north (km)")
    figure.colorbar(image, ax=height_axes, label="elevation (m)", shrink=0.8, pad=0.01)
    figure.colorbar(last.imshow(deviation, extent=extent, cmap="magma"), ax=last, label="m", shrink=0.8)
    last.set(title="Posterior standard deviation", xlabel="east (km)")
    figure.savefig(PICTURE, dpi=100)
    return Path(PICTURE)


def main() -> None:
    start = time.perf_counter()
    grid, truth = load_elevation()
    zones = draw_zones(grid)
    observed = ga.maps.average(grid, zones)
    zone_means = observed.apply(truth).numpy()

    model = ga.ExactAffineGP(observed, zone_means, noise=0)
    ga.fit(model)
    field = model(grid)
    mean, deviation = (part.reshape(grid.shape).numpy() for part in (field.mean, field.stddev))

    heights = {"Truth (hidden)": truth, f"{ZONES} zone means (observed)": zone_means[zones], "Posterior mean": mean}
    picture = save_picture(grid, heights, deviation)
    print(f"{len(grid):,} cells from {ZONES} zone means, in {time.perf_counter() - start:.1f} s")
    print(f"RMS error of the zone means:     {np.sqrt(np.mean((zone_means[zones] - truth) ** 2)):.1f} m")
    print(f"RMS error of the posterior mean: {np.sqrt(np.mean((mean - truth) ** 2)):.1f} m")
    print(f"Coverage of the 95% intervals:   {np.mean(np.abs(mean - truth) <= 1.96 * deviation):.1%}")
    print(f"Wrote {picture}")


if __name__ == "__main__":
    main()
