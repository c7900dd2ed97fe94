"""Rates of regions and boxes within the observed ones, under a covariate with a sharp peak."""

import numpy as np
import pandas as pd
import pytest
import torch
import xarray as xr
from gpytorch import kernels

import gpytorch_affine as ga

shapely = pytest.importorskip("shapely")

AXIS = np.arange(24) + 0.5
LOG_DENSITY = xr.DataArray(np.zeros((24, 24)), {"x": AXIS, "y": AXIS})
LOG_DENSITY[3, 4], LOG_DENSITY[15:17, 20], LOG_DENSITY[8, 14] = 6.0, 4.0, 5.0
TOWNS, TRACTS = np.array([0.0, 12, 18, 22, 24]), np.array([0.0, 5, 12, 14, 18, 22, 24])
TOWN_OF = torch.eye(4, dtype=torch.float64)[:, [0, 0, 1, 1, 2, 3]]


def strips(kind, edges):
    if kind == "regions":
        return ga.maps.regions(shapely.box(edges[:-1], 0, edges[1:], 24), total=True)

    lower, upper = (np.c_[x, np.full(len(x), y)] for x, y in ((edges[:-1], 0), (edges[1:], 24)))
    return ga.maps.boxes(*(pd.DataFrame(each, columns=["x", "y"]) for each in (lower, upper)), total=True)


def true_totals(edges):
    return torch.tensor(np.add.reduceat(np.exp(LOG_DENSITY.values).sum(1), edges[:-1].astype(int)))


def kernel():
    result = kernels.ScaleKernel(kernels.RBFKernel()).double()
    result.outputscale, result.base_kernel.lengthscale = 1e-3, 10.0
    return result


@pytest.mark.parametrize("kind", ["regions", "boxes"])
def test_tracts_follow_a_peak_and_add_up_to_their_towns(kind):
    towns = strips(kind, TOWNS)
    model = ga.PoissonAffineGP(towns, 100 * true_totals(TOWNS), kernel=kernel(), trend=LOG_DENSITY).eval()
    tracts = model.rate(strips(kind, TRACTS)).mean
    assert torch.allclose(TOWN_OF @ tracts, model.rate(towns).mean, rtol=1e-8)
    assert torch.allclose(tracts, 100 * true_totals(TRACTS), rtol=0.02)


def test_exact_totals_and_zeros_are_kept_in_means_and_draws():
    totals = true_totals(TOWNS) * torch.tensor([1, 1, 1, 0])
    model = ga.PositiveAffineGP(strips("regions", TOWNS), totals, noise=0, kernel=kernel(), trend=LOG_DENSITY).eval()
    rate = model.rate(strips("regions", TRACTS))
    assert torch.allclose(torch.cat([rate.mean[None], rate.sample((2,))]) @ TOWN_OF.T, totals, rtol=1e-8)


def test_a_raster_is_averaged_exactly_over_regions():
    towns, tracts = (
        torch.tensor(np.add.reduceat(LOG_DENSITY.values.sum(1), e[:-1].astype(int))) for e in (TOWNS, TRACTS)
    )
    model = ga.ExactAffineGP(strips("regions", TOWNS), 2 * towns, noise=0, kernel=kernel(), trend=LOG_DENSITY).eval()
    assert torch.allclose(model(strips("regions", TRACTS)).mean, 2 * tracts, atol=1e-6)


def test_polygons_as_a_trend_are_told_to_be_rasterised():
    frame = pytest.importorskip("geopandas").GeoDataFrame({"z": [1.0]}, geometry=[shapely.box(0, 0, 1, 1)])
    with pytest.raises(TypeError, match="Rasterise"):
        ga.ExactAffineGP(ga.maps.regions(frame), [1.0], trend=frame)


def test_a_point_belongs_to_the_region_that_holds_it():
    triangles = shapely.polygons([[(0, 0), (9, 0), (0, 9)], [(9, 9), (9, 0), (0, 9)]])
    model = ga.PositiveAffineGP(ga.maps.regions(triangles), [0.0, 5.0], noise=0, kernel=kernel()).eval()
    *rates, outside = model.rate([[1.0, 1.0], [0.1, 8.0], [3.0, 7.0], [8.0, 8.0], [-0.3, 3.0]]).mean.tolist()
    assert rates == pytest.approx([0, 0, 5, 5], rel=0.01)
    assert outside > 1
