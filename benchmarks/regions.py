"""Values carried from one set of real polygons to another: ``python -m benchmarks.regions [words]``.

The polygons and their values are examples from libpysal. Times are of the CPU.
"""

import sys
import time
from collections.abc import Iterator

import geopandas
import numpy as np
from libpysal.examples import get_path
from scipy.cluster.vq import kmeans2

import gpytorch_affine as ga


def cases() -> Iterator[tuple[str, geopandas.GeoSeries, np.ndarray, int]]:
    """A name, polygons, their held-out values, and how many districts are observed in their place."""
    georgia = geopandas.read_file(get_path("G_utm.shp"))
    yield "Georgia, % black", georgia.geometry, georgia.PctBlack.values, 40
    columbus = geopandas.read_file(get_path("columbus.shp"))
    yield "Columbus, crime", columbus.geometry, columbus.CRIME.values, 16
    carolina = geopandas.read_file(get_path("sids2.shp")).set_crs(4267, allow_override=True)
    yield "North Carolina, % non-white births", carolina.geometry, carolina.NWR74.values / 10, 25
    tracts = geopandas.read_file(get_path("10740.shp")).set_crs(4269, allow_override=True).to_crs(32613).geometry
    yield "Albuquerque, log tracts in a km²", tracts.make_valid(), -np.log(tracts.area.values / 1e6), 50


def compare(name: str, polygons: geopandas.GeoSeries, truth: np.ndarray, count: int) -> None:
    centres = polygons.representative_point().get_coordinates().values
    labels = kmeans2(centres, count, minit="points", seed=0)[1]
    districts = geopandas.GeoDataFrame(geometry=polygons).dissolve(labels)
    sizes = ga.maps.regions(polygons, total=True)
    areas = sizes.apply(np.ones(len(sizes.points))).numpy()
    shares = (labels == districts.index.values[:, None]) * areas
    shares /= shares.sum(1, keepdims=True)
    means, hidden = shares @ truth, np.bincount(labels)[labels] > 1

    start = time.process_time()
    model = ga.ExactAffineGP(ga.maps.regions(districts), means, noise=0)
    converged, fitted = ga.fit(model, progress=False).converged, time.process_time()
    posterior = model(ga.maps.regions(polygons))
    mean, deviation, end = posterior.mean.numpy(), posterior.stddev.numpy(), time.process_time()
    weighted, ours = (np.sqrt(np.mean((each - truth)[hidden] ** 2)) for each in (means @ (shares > 0), mean))
    coverage = np.mean((np.abs(mean - truth) < 1.96 * deviation)[hidden])
    print(
        f"| {name} | {len(districts)} to {len(polygons)} | {areas.max() / areas.min():,.0f} | {weighted:.3g} | "
        f"{ours:.3g} | {coverage:.0%} | {fitted - start:.1f} s | {end - fitted:.1f} s |",
        f"converged: {converged}, districts' means kept to {np.abs(shares @ mean - means).max() / truth.std():.0e}",
    )


if __name__ == "__main__":
    for case in (case for case in cases() if any(word in case[0] for word in sys.argv[1:] or [""])):
        compare(*case)
