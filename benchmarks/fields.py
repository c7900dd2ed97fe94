"""Real rasters and series that packages ship, smooth fields, and the rows that hide them."""

import gzip
import zlib
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import skimage.color
import skimage.data
import skimage.transform
from matplotlib import cbook
from scipy.spatial import KDTree
from statsmodels import datasets

SIDE = 60
NOISE = 0.1  # The added noise's standard deviation, as a share of that of the rows.


class Case(NamedTuple):
    kind: str
    name: str
    truth: np.ndarray
    zones: np.ndarray  # Each cell's row.
    targets: np.ndarray
    noisy: bool


def sample(name: str) -> str:
    return cbook.get_sample_data(name, asfileobj=False)


def reduced(image: np.ndarray) -> np.ndarray:
    """The middle of an image in grey, after reducing it by a whole factor."""
    image = skimage.color.rgb2gray(image) if image.ndim == 3 else image.astype(float)
    image = skimage.transform.downscale_local_mean(image, max(1, min(image.shape) // (2 * SIDE)))
    top, left = ((length - SIDE) // 2 for length in image.shape)
    return image[top : top + SIDE, left : left + SIDE]


def rasters() -> dict[str, np.ndarray]:
    with gzip.open(sample("s1045.ima.gz")) as file:
        scan = np.frombuffer(file.read(), ">u2").reshape(256, 256)
    images = {
        "jacksboro": np.load(sample("jacksboro_fault_dem.npz"))["elevation"],
        "topobathy": np.load(sample("topobathy.npz"))["topo"],
        "mri": scan,
    }
    photographs = "moon camera coins astronaut brick gravel cell clock chelsea coffee grass hubble_deep_field"
    for name in f"{photographs} immunohistochemistry microaneurysms page retina rocket".split():
        images[name] = getattr(skimage.data, name)()
    return {name: reduced(image) for name, image in images.items()}


def series() -> dict[str, np.ndarray]:
    economy, prices = datasets.macrodata.load().data, np.load(sample("goog.npz"))["price_data"]
    found = {
        "elnino": datasets.elnino.load().data.drop(columns="YEAR").to_numpy().ravel(),
        "sunspots": datasets.sunspots.load().data["SUNACTIVITY"],
        "co2": datasets.co2.load().data["co2"].interpolate()[-720:],
        "nile": datasets.nile.load().data["volume"],
        **{name: economy[name] for name in ("infl", "realgdp", "unemp", "realinv", "tbilrate")},
        "price": prices["adj_close"][:720],
        "volume": prices["volume"][:720],
        "eeg": np.fromfile(sample("eeg.dat")).reshape(-1, 4)[:, 0],
        "membrane": np.fromfile(sample("membrane.dat"), np.float32)[2000:2720],
        "interest": datasets.interest_inflation.load().data["R"],
    }
    return {name: np.asarray(values, float) for name, values in found.items()}


def smooth_fields() -> dict[str, np.ndarray]:
    """Draws of a Matérn-5/2 and an RBF by random features, and sines, in one and two dimensions."""
    rng, fields = np.random.default_rng(0), {}
    for shape in ((360,), (SIDE, SIDE)):
        points = np.stack(np.meshgrid(*(np.arange(n) / n for n in shape), indexing="ij"), -1)
        for length in (0.15, 0.3):
            waves, phases = rng.normal(size=(len(shape), 4000)) / length, rng.uniform(0, 2 * np.pi, 4000)
            heavy = waves / np.sqrt(rng.chisquare(5, 4000) / 5)
            fields[f"matern {length} {len(shape)}-D"] = np.cos(points @ heavy + phases).sum(-1)
            fields[f"rbf {length} {len(shape)}-D"] = np.cos(points @ waves + phases).sum(-1)
            fields[f"sine {length} {len(shape)}-D"] = np.sin(points / length * 2 + 1).prod(-1)
    return fields


def layouts(shape: tuple[int, ...]) -> Iterator[np.ndarray]:
    """Coarse and fine rows: 36 and 144 zones, square and irregular; or runs of 12 and of 4."""
    if len(shape) == 1:
        yield from (np.arange(shape[0]) // size for size in (12, 4))
        return
    rows, columns = np.indices(shape)
    cells = np.column_stack([rows.ravel(), columns.ravel()])
    for across in (6, 12):
        yield rows * across // shape[0] * across + columns * across // shape[1]
        centres = cells[np.random.default_rng(across).choice(len(cells), across**2, replace=False)]
        yield KDTree(centres).query(cells)[1].reshape(shape)


def cases() -> Iterator[Case]:
    for kind, fields in (("raster", rasters()), ("series", series()), ("smooth", smooth_fields())):
        for name, truth in fields.items():
            rng = np.random.default_rng(zlib.crc32(name.encode()))
            for zones in layouts(truth.shape):
                means = np.bincount(zones.ravel(), truth.ravel()) / np.bincount(zones.ravel())
                yield Case(kind, name, truth, zones, means, noisy=False)
                yield Case(kind, name, truth, zones, rng.normal(means, NOISE * means.std()), noisy=True)
