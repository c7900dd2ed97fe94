"""Marks, packing, masks and units are decoded on every path, to what clean data gives."""

import astropy.units
import netCDF4
import numpy as np
import pandas as pd
import pint
import pyproj
import pytest
import rioxarray
import shapely
import torch
import xarray as xr
from geopandas import GeoSeries

import gpytorch_affine as ga

from .oracle import assert_close, constant, matern

COORDINATES = {"y": [3.0, 2.0, 1.0, 0.0], "x": np.arange(6.0)}
STORED = np.random.default_rng(0).integers(130, 250, (4, 6))
GAPS = np.arange(24).reshape(4, 6) % 7 == 0
NAMED, PLAIN = ga.Grid.from_xarray(xr.Dataset(coords=COORDINATES)), ga.Grid(*COORDINATES.values())


def raster(mark, dtype, **attributes):
    return xr.DataArray(np.where(GAPS, mark, STORED).astype(dtype), COORDINATES, attrs=attributes)


def model_of(observed, targets, noise=0.1, **options):
    return ga.ExactAffineGP(
        observed, targets, **{"kernel": matern(), "mean": constant(0), **options}, noise=noise
    ).eval()


def flat(data):
    return data.stack(cell=("y", "x"), create_index=False).drop_vars(["y", "x"])


def replaced(targets):
    model = model_of(NAMED, np.zeros(24))
    model.set_train_data(targets=targets)
    return model.train_targets


READERS = [
    lambda data: model_of(NAMED, data.T).train_targets,
    lambda data: model_of(PLAIN, data[::-1].T).train_targets,
    lambda data: model_of(PLAIN, list(data)).train_targets,
    lambda data: model_of(PLAIN.points, flat(data)).train_targets,
    lambda data: model_of(PLAIN.points, flat(data).variable).train_targets,
    lambda data: (
        model_of(ga.maps.total(PLAIN, range(24)), flat(data).assign_coords(cell=range(24))[::-1]).train_targets
    ),
    lambda data: model_of([[9.0, 9.0]], [0.0]).get_fantasy_model(NAMED, data).train_targets[1:],
    lambda data: ga.AffineMap(NAMED).apply(data),
    lambda data: ga.VariationalAffineGP(NAMED, data, inducing=2).train_targets,
    replaced,
]


@pytest.mark.filterwarnings("error::xarray.SerializationWarning")
@pytest.mark.parametrize(
    "data, scale, shift",
    [
        (raster(-9999, "i2", _FillValue=-9999), 1, 0),
        (raster(-9999, "i2", missing_value=[-1, -9999], _FillValue=-2), 1, 0),
        (raster(-9999.9, "f4", nodata=-9999.9), 1, 0),
        (raster(1e20, "f4", missing_value=1e20).astype(float), 1, 0),
        (raster(-9999, "f8", nodata="-9999"), 1, 0),
        (raster(np.finfo("f4").min, "f4", nodata=-3.40282e38), 1, 0),
        (raster(0, "u1", nodatavals=(0.0,), scales=(0.5,), offsets=(3.0,)), 0.5, 3),
        (raster(999, "f8", valid_range=[0, 300]), 1, 0),
        (raster(-1, "i2", valid_min=0), 1, 0),
        (raster(999, "i2", valid_max=300, scale_factor=0.1, add_offset=270), 0.1, 270),
        (raster(999, "i2", valid_range=[280.0, 300.0], scale_factor=0.1, add_offset=270), 0.1, 270),
        (raster(255, "i1", _Unsigned="true", _FillValue=np.int8(-1), scale_factor=2), 2, 0),
        (raster(255, "i1", _Unsigned="true", valid_range=np.array([0, -6], "i1")), 1, 0),
    ],
)
def test_marks_and_packing_on_every_path(data, scale, shift):
    before = data.copy()
    for read in READERS:
        np.testing.assert_allclose(read(data), np.where(GAPS, np.nan, scale * STORED + shift).ravel(), rtol=1e-6)
    assert data.identical(before)


def test_every_kind_of_argument_is_unpacked():
    def results(given):
        zones = ga.maps.average(given([0, 1, 2, 3]), given([1, 1, 2, 2]), given([1, 2, 3, 4]))
        maps = [
            zones * given([2, 3]) + given([1, 2]),
            ga.maps.boxes(given([0]), given([1]), nodes=2),
            ga.maps.convolve(ga.Grid(given([0, 1, 2])), given([1, 2])),
        ]
        model = model_of(ga.stack(maps), given([1, 2, 3, 4, 5]), given([1, 1, 2, 2, 1]))
        posterior = model(given([0.5, 1.5]))
        sparse = ga.PoissonAffineGP(zones, given([4, 7]), inducing=given([0, 3]))
        return [
            model.likelihood(posterior, noise=given([1, 2])).log_prob(given([3, 4])),
            ga.condition(posterior, given([1, 2]), given([3, 4]), offset=given([1, 1]), noise=given([1, 2])).mean,
            ga.design.select(model, given([0, 1, 2]), 2, target=given([1.5]), noise=given([1, 1, 50])).double(),
            sparse.elbo(),
            sparse.rate(zones).cdf(given([4, 7])),
        ]

    def packed(values):
        return xr.DataArray((2 * np.array(values) - 20).astype("i2"), attrs={"scale_factor": 0.5, "add_offset": 10.0})

    for actual, expected in zip(results(packed), results(np.array), strict=True):
        assert_close(actual, expected)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::PendingDeprecationWarning")
def test_files_as_their_libraries_open_them(tmp_path):
    data = raster(0, "u2", _FillValue=np.uint16(0), scale_factor=0.02, add_offset=1.0, valid_max=np.uint16(240))
    expected = np.where(GAPS | (STORED > 240), np.nan, 0.02 * STORED + 1).ravel()
    data.to_dataset(name="heat").to_netcdf(tmp_path / "a.nc")
    data.rio.write_crs(32633).rio.to_raster(tmp_path / "a.tif")
    with netCDF4.Dataset(tmp_path / "a.nc") as file:
        for each in (file["heat"], file["heat"][:], list(file["heat"][:])):
            np.testing.assert_allclose(model_of(PLAIN, each).train_targets, expected, rtol=1e-6)
    opened = [xr.load_dataarray(tmp_path / "a.nc", mask_and_scale=each) for each in (False, True)]
    for options in ({}, {"masked": True}, {"mask_and_scale": True}):
        with rioxarray.open_rasterio(tmp_path / "a.tif", **options) as each:
            opened.append(each.load())
    for each in opened:
        for grid in (ga.Grid.from_xarray(each, ("y", "x")), PLAIN):
            np.testing.assert_allclose(model_of(grid, each).train_targets, expected, rtol=1e-6)


def test_bands_are_unpacked_each_by_its_own_scale():
    bands = raster(0, "u1", scales=(1.0, 0.5), offsets=(0.0, 0.0)).expand_dims(band=[1, 2])
    stored = bands.values[0].ravel()
    assert_close(ga.AffineMap(NAMED).apply(bands), np.stack([stored, stored / 2]))
    assert_close(ga.AffineMap(NAMED).apply(bands.sel(band=2)), stored / 2)


@pytest.mark.parametrize(
    "data, message",
    [
        ((raster(1, "f8") * 0.02).assign_attrs(scale_factor=0.02), "unpacked already"),
        ((raster(1, "f8") * 0.02).assign_attrs(valid_range=[100, 300]), "before it was rescaled"),
        ((raster(1, "f8") / 7 - 27).assign_attrs(valid_min=0), "before it was rescaled"),
        (raster(-0.5, "f8", valid_min=0).where(GAPS, STORED - STORED.min()), "before it was rescaled"),
        ((raster(-9999, "f4") * 0.3048).assign_attrs(_FillValue=-9999), "that mark after arithmetic"),
        ((raster(-9999, "f4") - 273.15).assign_attrs(_FillValue=-9999), "that mark after arithmetic"),
        ((raster(1e20, "f8") / 1000).assign_attrs(missing_value=1e20), "that mark after arithmetic"),
    ],
)
def test_attributes_that_outlived_arithmetic_are_named(data, message):
    with pytest.raises(ValueError, match=message):
        model_of(NAMED, data)


def test_marks_leave_labels_whole_and_are_refused_where_they_are_read():
    zones = xr.DataArray([2**60, 2**60 + 1, 7], attrs={"nodata": 7})
    assert ga.maps.total([0, 1, 2], zones).labels.tolist() == [2**60, 2**60 + 1]
    with pytest.raises(ValueError, match="weights is NaN"):
        ga.maps.average([0, 1, 2], [0, 0, 0], zones)
    with pytest.raises(ValueError, match="points is NaN"):
        ga.AffineMap(zones)


@pytest.fixture(scope="module", params=["astropy", "pint"])
def units(request):
    return astropy.units if request.param == "astropy" else pint.UnitRegistry()


def test_quantities_in_two_units_are_converted(units):
    x, y, query, m, km = np.arange(4.0), np.array([1.0, 3, 2, 5]), np.array([0.5, 1.5]), units.m, units.km
    model = model_of([x[:2] * km, 1e3 * x[2:] * m], [y[:2] * km, 1e3 * y[2:] * m], [1e5 * m**2, 0.1 * km**2])
    assert_close(model(1e3 * query * m).mean, model_of(x, y)(query).mean)
    assert_close(model([0.5 * km, 1500 * m]).mean, model_of(x, y)(query).mean)
    assert_close(ga.maps.boxes(x * km, 1e3 * (x + 1) * m, 2).points, ga.maps.boxes(x, x + 1, 2).points)
    rays = ga.maps.rays(ga.Grid(x * km, x * km), np.array([0, 1e3]) * m, np.array([[3, 1]]) * km)
    assert_close(rays.apply(np.ones(16)), [3])
    for call in (
        lambda: model(ga.Grid(query * m)),
        lambda: model(query * units.s),
        lambda: model.get_fantasy_model(query, query * m, noise=0.1),
        lambda: model_of(x, y, noise=0.1 * m**2),
        lambda: ga.AffineMap(x) + y * m,
    ):
        with pytest.raises((TypeError, ValueError), match="unit"):
            call()


def on_axes(first, second, **attributes):
    axes = {name: (name, np.arange(3.0), attributes.get(name, {})) for name in (first, second)}
    return ga.Grid.from_xarray(xr.Dataset(coords=axes), (first, second))


@pytest.mark.parametrize(
    "swapped",
    [
        on_axes("longitude", "latitude"),
        on_axes("a", "b", a={"units": "degrees_east"}, b={"units": "degrees_north"}),
        on_axes("a", "b", a={"axis": "X"}),
        on_axes("a", "b", b={"standard_name": "latitude"}),
    ],
)
def test_axes_are_known_by_what_they_say_of_themselves(swapped):
    model = model_of(on_axes("lat", "lon"), np.arange(9.0))
    assert_close(model(on_axes("latitude", "longitude")).mean, model(model.observed).mean)
    assert_close(model(pd.DataFrame({"Longitude": [2.0], "Latitude": [0.5]})).mean, model([[0.5, 2.0]]).mean)
    with pytest.raises(ValueError, match="one order"):
        model(swapped)
    assert ga.maps.polygons(swapped, [shapely.box(1.5, -0.5, 2.5, 0.5)]).apply(np.arange(9)).tolist() == [6]


def test_axes_in_two_units_do_not_mix():
    with pytest.raises(ValueError, match="in metres and another 'x' in kilometres"):
        ga.stack([on_axes("y", "x", x={"units": "m"}), on_axes("y", "x", x={"units": "km"})])


def projected(attributes):
    coordinates = {"y": 3.2e6 + 100 * np.arange(3), "x": 6e5 + 100 * np.arange(3)}
    heat = xr.DataArray(np.zeros((3, 3)), coordinates, attrs={"grid_mapping": "projection"})
    return xr.Dataset({"heat": heat, "projection": ((), 0, attributes)})


def test_a_coordinate_system_is_known_by_any_description():
    def polygons(data, crs):
        zone = GeoSeries([shapely.box(6e5, 3.2e6, 6e5 + 100, 3.2e6 + 100)], crs=crs)
        return ga.maps.polygons(ga.Grid.from_xarray(data), zone)

    utm = {"grid_mapping_name": "transverse_mercator", "longitude_of_central_meridian": 15, "false_easting": 5e5}
    utm = projected({**utm, "scale_factor_at_central_meridian": 0.9996})
    assert len(polygons(utm, 32633)) == 1
    for version in ("WKT1_GDAL", "WKT1_ESRI"):
        assert len(polygons(projected({"crs_wkt": pyproj.CRS(3035).to_wkt(version)}), 3035)) == 1
    for data in (utm, utm.set_coords("projection").heat):
        with pytest.raises(ValueError, match="EPSG:32632"):
            polygons(data, 32632)
    with pytest.raises(ValueError, match="decode_coords"):
        polygons(utm.heat, 32632)


def test_numbers_as_users_hold_them():
    x, variances = np.arange(3.0), np.array([0.1, 0.2, 0.3])
    for noise in (variances[:, None], pd.DataFrame(variances)):
        assert_close(model_of(x, x, noise)(x).variance, model_of(x, x, variances)(x).variance)
    assert_close(model_of(PLAIN, STORED, STORED).likelihood.noise, STORED.ravel())
    rate = ga.PoissonAffineGP(x, [1, 2, 3]).rate(x)
    expected = torch.special.ndtr(-rate.loc / rate.scale)
    for one in (np.float64(1), 1, [1, 1, 1], np.ones(3)):
        assert_close(rate.cdf(one), expected)
    assert_close(rate.icdf(np.float64(0.5)), rate.loc.exp())
