"""Agreement with other software on real data."""

import json

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import torch

import gpytorch_affine as ga

from .oracle import assert_close, constant, matern


@pytest.mark.parametrize("support", ["pointerr", "point", "block40", "block400", "gauss400"])
@pytest.mark.parametrize("kriging", ["sk", "ok"])
def test_gstat_simple_and_ordinary_kriging(reference_data, support, kriging):
    folder = reference_data / "meuse"
    data, expected = pd.read_csv(folder / "meuse.csv"), pd.read_csv(folder / "gstat_grid.csv")
    settings = json.loads((folder / "settings.json").read_text())
    mean = {"mean": constant(settings["mean"])} if kriging == "sk" else {"trend": "constant"}
    kernel = matern(0.5, settings["range"], settings["psill"])
    model = ga.ExactAffineGP(data[["x", "y"]], np.log(data.zinc), kernel=kernel, noise=settings["nugget"], **mean)
    query = expected[["x", "y"]]
    if support.startswith("block"):
        offsets = pd.read_csv(folder / f"{support}_offsets.csv").to_numpy()
        nodes = (query.to_numpy()[:, None] + offsets).reshape(-1, 2)
        query = ga.maps.average(nodes, np.arange(len(nodes)) // len(offsets))
    elif support == "gauss400":
        query = ga.maps.boxes(query - 200, query + 200, nodes=4)
    posterior = model.eval()(query)
    posterior = model.likelihood(posterior) if support == "point" else posterior
    tolerance = 1e-7 if support == "gauss400" else 1e-10  # gstat holds its Gauss weights in single precision.
    assert_close(posterior.mean, expected[f"{kriging}_{support}_mean"].to_numpy(copy=True), tolerance)
    assert_close(posterior.variance, expected[f"{kriging}_{support}_var"].to_numpy(copy=True), tolerance)


@pytest.mark.parametrize("name", ["exports_rho05", "exports_rho09", "const_rho09"])
def test_tempdisagg_chow_lin(reference_data, name):
    folder = reference_data / "swisspharma"
    annual, quarters = pd.read_csv(folder / "annual.csv", index_col="year"), pd.read_csv(folder / "quarterly.csv")
    quarters = quarters.merge(pd.read_csv(folder / "tempdisagg_quarterly.csv")[["year", "period", name]]).dropna(
        subset=name
    )
    settings, times = json.loads((folder / "settings.json").read_text())["fits"][name], np.arange(len(quarters))
    indicators = torch.tensor(np.column_stack([np.ones(len(times)), quarters.exports]))
    model = ga.ExactAffineGP(
        ga.maps.total(times, quarters.year.where(quarters.year.isin(annual.index))),
        annual.sales,
        kernel=matern(0.5, -1 / np.log(settings["rho"])),
        noise=0,
        trend=(lambda t: indicators[t[:, 0].long()]) if name.startswith("exports") else "constant",
    )
    assert_close(model.eval()(times).mean, quarters[name].to_numpy(copy=True), 1e-10)
    assert_close(model.trend_coefficients().mean, np.atleast_1d(settings["coef"]), 1e-10)


def test_measured_tomography(reference_data):
    folder = reference_data / "htc2022_ct"
    data, projector = np.load(folder / "problem_64.npz"), scipy.sparse.load_npz(folder / "A_64.npz")
    pixels = data["X_mm"].reshape(64, 64, 2)
    grid = ga.Grid(pixels[:, 0, 1], pixels[0, :, 0])
    ends = data["ray_start_mm"][:, ::-1], data["ray_end_mm"][:, ::-1]
    observed = ga.maps.rays(grid, *ends)
    bump = np.exp(-(data["X_mm"] ** 2).sum(-1) / (2 * 12**2))
    assert_close(observed.apply(bump), projector @ bump, 3e-3)

    # A fit of all the rays on all the pixels takes over a minute.
    coarse = ga.maps.rays(ga.Grid(*(axis.view(-1, 2).mean(-1) for axis in grid.axes)), *ends)
    model = ga.ExactAffineGP(coarse[::3], data["y"][::3])
    assert ga.fit(model, uncertainty=False, progress=False).converged
    model.set_train_data(observed, data["y"], strict=False)
    truth = data["acrylic_fraction"].ravel()
    projected = projector @ truth
    threshold = projected @ data["y"] / (projected @ projected) / 2
    ours, sirt = (
        np.mean((image > threshold) == (truth > 0.5))
        for image in (model(grid).mean.numpy(), data["astra_sirt200"].ravel())
    )
    assert ours > sirt
