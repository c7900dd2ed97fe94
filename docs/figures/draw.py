"""Draws each job page's picture from the first example on that page: ``python docs/figures/draw.py [words]``."""

import io
import re
import sys
from pathlib import Path
from types import SimpleNamespace

import matplotlib.pyplot as plt
import numpy as np
import torch
from PIL import Image
from skimage.transform import iradon

import gpytorch_affine as ga

FOLDER = Path(__file__).parent


def panels(count, height):
    _, row = plt.subplots(1, count, figsize=(10, height), layout="constrained")
    for axes in row:
        axes.set(xticks=[], yticks=[])
    return row


def rasters(truth, title, seen, posterior, colours, unit=None):
    """The truth, one more image and the posterior mean on one colour scale, and then the standard deviation."""
    row, (height, width) = panels(4, 2.3), truth.shape
    images = {"Truth": truth, title: seen, "Posterior mean": posterior.mean.reshape(truth.shape)}
    for axes, (name, values) in zip(row, images.items(), strict=False):
        image = axes.imshow(values, colours, vmin=truth.min(), vmax=truth.max(), extent=(0, width, 0, height))
        axes.set_title(name)
    plt.colorbar(image, ax=row[:3], label=unit, shrink=0.8, pad=0.01)
    image = row[3].imshow(posterior.stddev.reshape(truth.shape), "magma", vmin=0)
    plt.colorbar(image, label=unit, shrink=0.8, ticks=plt.MaxNLocator(3))
    row[3].set_title("Standard deviation")


def choropleth(axes, polygons, values, title, **colours):
    polygons.plot(np.asarray(values), ax=axes, legend=True, legend_kwds={"shrink": 0.8}, **colours)
    axes.set_title(title)
    axes.set_axis_off()


def downscale_a_raster(page):
    rasters(page.heights, "Block means", page.coarse, page.fine, "terrain", "m")


def disaggregate_a_series(page):
    _, axes = plt.subplots(figsize=(10, 3.2), layout="constrained")
    times, mean, reach = 1959.125 + np.arange(200) / 4, page.quarterly["mean"], 1.96 * page.quarterly["std"]
    axes.fill_between(times, mean - reach, mean + reach, alpha=0.25, lw=0, label="95% band")
    axes.plot(times, mean.to_numpy(), label="Posterior mean")
    axes.hlines(page.annual / 4, np.arange(1959, 2009), np.arange(1960, 2010), "k", label="Annual total / 4")
    axes.plot(times, page.economy.realinv.to_numpy(), ".", color="C1", label="Truth")
    axes.set(ylabel="Billions of 2005 dollars a year", xlim=(1972, 1988), ylim=(400, 1150))
    axes.legend(frameon=False, ncols=2)


def move_between_polygons(page):
    _, axes = plt.subplots(2, 2, figsize=(10, 3.8), layout="constrained")
    scale = {"vmin": 0, "vmax": 80}
    choropleth(axes[0, 0], page.counties, page.truth, "Truth (%)", **scale)
    choropleth(axes[0, 1], page.districts, page.means, "District means", **scale)
    choropleth(axes[1, 0], page.counties, page.by_county["mean"], "Posterior mean", **scale)
    choropleth(axes[1, 1], page.counties, page.by_county["std"], "Standard deviation", cmap="magma", vmin=0)


def map_rates(page):
    _, row = plt.subplots(1, 3, figsize=(10, 2.1), sharex=True, sharey=True, layout="constrained")
    counties, rates = page.counties, {"cmap": "YlOrRd", "vmin": 0, "vmax": 6}
    outside = (page.county_means.matrix.sum(0) == 0).reshape(page.grid.shape)
    counties.plot(1000 * counties.SID74 / counties.BIR74, ax=row[0], **rates)
    chances = {"cmap": "RdBu_r", "vmin": 0, "vmax": 1}
    for axes, values, colours in (row[1], page.rate.mean, rates), (row[2], page.above_average, chances):
        axes.pcolormesh(*page.grid.axes[::-1], np.ma.array(values.reshape(outside.shape), mask=outside), **colours)
    for axes, title in zip(row, ("Raw deaths per 1,000 births", "Posterior mean", "Chance of over 2.0"), strict=True):
        plt.colorbar(axes.collections[0], location="bottom", shrink=0.7)
        counties.boundary.plot(ax=axes, color="0.3", lw=0.2).set_axis_off()
        axes.set_title(title)


def krige_many_points(page):
    seen = np.full(page.heights.shape, np.nan)
    seen.flat[page.chosen] = page.readings
    rasters(page.heights, "Samples", seen, page.surface, "terrain", "m")


def deblur_an_image(page):
    rasters(page.scene[2:-2, 2:-2], "Blurred", page.photo, page.sharp, "gray")


def reconstruct_from_projections(page):
    rasters(page.head, "Back-projection", iradon(page.sinogram, page.angles), page.section, "gray")


def solve_a_pde(page):
    grid, row = ga.Grid(np.linspace(0, 1, 41), np.linspace(0, 1, 41)), panels(3, 2.7)
    solution = page.model(grid)
    error = (solution.mean - (np.pi * grid.points).sin().prod(-1)).abs()
    small = {"cmap": "magma", "vmin": 0, "vmax": max(error.max(), solution.stddev.max())}
    images = {"Posterior mean": solution.mean, "Absolute error": error, "Standard deviation": solution.stddev}
    for axes, (title, values), colours in zip(row, images.items(), ({}, small, small), strict=True):
        plt.colorbar(axes.pcolormesh(*grid.axes, values.reshape(grid.shape), **colours))
        axes.set(title=title, aspect="equal")
    row[0].plot(*page.points.T, "w.")


def optimise(page):
    _, axes = plt.subplots(figsize=(10, 3), layout="constrained")
    line = torch.linspace(-0.1, 1.1, 200, dtype=torch.float64)[:, None]
    ga.plot.curve(page.model, line, ax=axes)
    axes.plot(line, page.unknown(line), "--", color="C1", label="truth")
    axes.axvline(page.design.item(), color="C2", label="next experiment")
    axes.legend(frameon=False, ncols=3, loc="upper left")


def draw(picture):
    name, names = picture.__name__.replace("_", "-"), {}
    torch.manual_seed(0)
    exec(re.findall(r"```python\n(.*?)```", (FOLDER.parent / f"{name}.md").read_text("utf-8"), re.DOTALL)[0], names)
    with torch.no_grad():
        picture(SimpleNamespace(**names))
    plt.savefig(drawn := io.BytesIO(), dpi=100, bbox_inches="tight")
    Image.open(drawn).convert("RGB").quantize(256, Image.Quantize.MAXCOVERAGE).save(
        FOLDER / f"{name}.png", optimize=True
    )


if __name__ == "__main__":
    for picture in (
        downscale_a_raster,
        disaggregate_a_series,
        move_between_polygons,
        map_rates,
        krige_many_points,
        deblur_an_image,
        reconstruct_from_projections,
        solve_a_pde,
        optimise,  # Last, since importing BoTorch changes GPyTorch's settings.
    ):
        if any(word in picture.__name__ for word in sys.argv[1:] or [""]):
            draw(picture)
