"""Agreement with other software on real data."""

import json

import numpy as np
import pandas as pd
import pytest

import gpytorch_affine as ga

from .oracle import assert_close, constant, matern


@pytest.mark.parametrize("support", ["pointerr", "point", "block40", "block400"])
def test_gstat_simple_kriging(reference_data, support):
    folder = reference_data / "meuse"
    data, expected = pd.read_csv(folder / "meuse.csv"), pd.read_csv(folder / "gstat_grid.csv")
    settings = json.loads((folder / "settings.json").read_text())
    kernel, mean = matern(0.5, settings["range"], settings["psill"]), constant(settings["mean"])
    model = ga.ExactAffineGP(data[["x", "y"]], np.log(data.zinc), kernel=kernel, mean=mean, noise=settings["nugget"])
    query = expected[["x", "y"]]
    if support.startswith("block"):
        offsets = pd.read_csv(folder / f"{support}_offsets.csv").to_numpy()
        nodes = (query.to_numpy()[:, None] + offsets).reshape(-1, 2)
        query = ga.maps.average(nodes, np.arange(len(nodes)) // len(offsets))
    posterior = model.eval()(query)
    posterior = model.likelihood(posterior) if support == "point" else posterior
    assert_close(posterior.mean, expected[f"sk_{support}_mean"].to_numpy(copy=True), 1e-10)
    assert_close(posterior.variance, expected[f"sk_{support}_var"].to_numpy(copy=True), 1e-10)
