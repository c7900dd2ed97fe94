"""Random maps and kernels, each with the dense matrices that it stands for, written from the formulas."""

import math
import random
from functools import partial
from typing import NamedTuple

import numpy as np
import pandas as pd
import scipy.sparse
import scipy.sparse.linalg
import shapely
import torch
from gpytorch import constraints, kernels
from torch.nn import Parameter
from torch.nn.functional import grid_sample

import gpytorch_affine as ga

from .oracle import gram, indicator

RADIUS = 6371.0
WITH_INTEGRALS = "integrals", "regions"


class Case(NamedTuple):
    """A map, and a function that gives its points, matrix and offset as dense tensors."""

    map: ga.AffineMap
    dense: object


class World(NamedTuple):
    """What the maps of one model have in common. A large one has over 512 rows in most maps."""

    name: str
    pick: random.Random
    grid: ga.Grid
    leaves: list
    is_large: bool
    nodes: int  # Of Gauss-Legendre on each axis, for a true integral.

    def count(self, most):
        return self.pick.randint(520, 900) if self.is_large else self.pick.randint(1, most)

    def learned(self, values):
        return Parameter(values) if self.pick.random() < 0.3 and not self.is_large else values

    def scattered(self, count):
        points = torch.rand(count, 2)
        if self.is_large and self.pick.random() < 0.3:  # Clusters.
            points = 0.9 * points[torch.arange(count) % 7] + 0.1 * points**3
        return (points - 0.5) * torch.tensor([180, 720]) if self.name == "sphere" else points

    def support(self, count):
        """What a map is given, and its points."""
        on_grid = (
            [] if self.name == "regions" else [self.grid, self.grid.points[torch.randint(len(self.grid), (count,))]]
        )
        points = self.pick.choice([*on_grid, self.scattered(count)])
        if points is self.grid:
            return points, torch.cartesian_prod(*points.axes)
        points = torch.tensor(points.tolist())
        return pd.DataFrame(points.numpy(), columns=["lat", "lon"]) if self.name == "sphere" else points, points


def plain(built, points, matrix):
    return Case(built, lambda: (points, matrix(), torch.zeros(len(built))))


def on_lattice(built, axes, apply):
    """A map whose matrix comes from a function of rasters, by its action on each cell."""
    points = torch.cartesian_prod(*axes)
    return plain(built, points, lambda: apply(torch.eye(len(points)).view(-1, *map(len, axes))).flatten(1).mT)


def by_rule(built, points, weights):
    """A map whose rows each have their own nodes, (R, n, 2), and weights, (R, n)."""
    return plain(built, points.flatten(0, 1), lambda: torch.block_diag(*weights.unsqueeze(1)))


def values(world):
    support, points = world.support(world.count(14))
    return plain(ga.AffineMap(support), points, lambda: torch.eye(len(points)))


def dense(world):
    support, points = world.support(world.count(14))
    matrix = world.learned(torch.randn(world.pick.randint(1, 6), len(points)))
    return plain(ga.AffineMap(support, matrix), points, lambda: matrix)


def sparse(world, wrap=lambda matrix: matrix):
    support, points = world.support(world.count(14))
    shape = world.pick.randint(1, 6), len(points)
    matrix = torch.randn(shape) * (torch.rand(shape) < 0.4)
    return plain(ga.AffineMap(support, wrap(scipy.sparse.csr_array(matrix.numpy()))), points, lambda: matrix)


matrix_free = partial(sparse, wrap=scipy.sparse.linalg.aslinearoperator)


def moving(world):
    points = Parameter(torch.rand(world.count(14), 2))
    matrix = torch.randn(world.pick.randint(1, 6), len(points))
    return plain(ga.AffineMap(points, matrix), points, lambda: matrix)


def groups(world):
    """Mingled groups, or in a large world also many or few compact zones."""
    support, points = world.support(world.count(14) * (1 + world.is_large))
    labels, weights = torch.randint(6, (len(points),)), world.learned(torch.rand(len(points)) + 0.1)
    if world.is_large and (zones := world.pick.choice([0, 60, 600, 600])):
        labels = torch.cdist(points, points[torch.randperm(len(points))[:zones]]).argmin(-1)
    return plain(ga.maps.total(support, labels, weights), points, lambda: indicator(labels) * weights)


def pool(world):
    # Even bands of latitude have areas in proportion to their cosines.
    areas = world.grid.axes[0].deg2rad().cos() if world.name == "sphere" else torch.ones(world.grid.shape[0])
    shares = (areas.view(-1, 2) / areas.view(-1, 2).sum(-1, keepdim=True)).unsqueeze(-1)
    built = ga.maps.pool(world.grid, (2, 1))
    return on_lattice(built, world.grid.axes, lambda rasters: (rasters.unflatten(1, (-1, 2)) * shares).sum(2))


def blurred(psf, stride, rasters):
    return torch.conv2d(rasters[:, None], psf.flip(0, 1)[None, None], stride=stride)


def convolve(world):
    psf, stride = world.learned(torch.rand(2, world.pick.randint(1, 2))), world.pick.randint(1, 2)
    return on_lattice(ga.maps.convolve(world.grid, psf, stride), world.grid.axes, partial(blurred, psf, stride))


def convolve_same(world):
    psf = world.learned(torch.rand(world.pick.randint(1, 3), world.pick.randint(1, 4)))
    axes = [
        axis[0] + (axis[1] - axis[0]) * torch.arange(-(taps // 2), len(axis) + (taps - 1) // 2)
        for axis, taps in zip(world.grid.axes, psf.shape, strict=True)
    ]
    return on_lattice(ga.maps.convolve(world.grid, psf, mode="same"), axes, partial(blurred, psf, 1))


def difference(world):
    axes = world.grid.axes
    return on_lattice(ga.maps.difference(world.grid, 1), axes, lambda rasters: rasters.diff(dim=2) / axes[1].diff())


def radon(world):
    counts = (world.pick.randint(5, 30) if world.is_large else world.pick.randint(1, 3) for _ in range(2))
    angles, offsets = (world.learned(width * (torch.rand(n) - 0.5)) for width, n in zip((360, 1), counts, strict=True))
    shape, steps = torch.tensor(world.grid.shape), torch.stack([(axis[1] - axis[0]).abs() for axis in world.grid.axes])

    def projected(rasters):
        t, angle = torch.cartesian_prod(offsets, angles.deg2rad()).mT.unsqueeze(-1)
        s = torch.arange(-int(2 / steps.min()), int(2 / steps.min()) + 1) * steps.min()
        places = torch.stack([s * angle.cos() - t * angle.sin(), s * angle.sin() + t * angle.cos()], -1)
        places = (2 * (places / steps + shape // 2) / (shape - 1) - 1).flip(-1)
        sums = [grid_sample(rasters[None], some[None], align_corners=True)[0].sum(-1) for some in places.split(32)]
        return torch.cat(sums, -1) * steps.min()

    return on_lattice(ga.maps.radon(world.grid, angles, offsets), world.grid.axes, projected)


def on_a_line(world):
    """A map in one dimension, with its points and matrix."""
    count = world.pick.randint(20, 32) if world.is_large else world.pick.randint(2, 4)
    points = world.pick.choice([torch.rand(count), torch.linspace(0, 1, count)])
    support = ga.Grid(points) if (points.diff() > 0).all() else points
    if world.pick.random() < 0.5:
        return ga.AffineMap(support), points, lambda: torch.eye(count)
    labels, weights = torch.arange(count) * 3 // 4, world.learned(torch.rand(count) + 0.1)
    return ga.maps.total(support, labels, weights), points, lambda: indicator(labels) * weights


def outer(world):
    built, points, (first, second) = zip(on_a_line(world), on_a_line(world), strict=True)
    return plain(ga.maps.outer(*built), torch.cartesian_prod(*points), lambda: torch.kron(first(), second()))


def unit_square(nodes):
    """Gauss-Legendre nodes, (n², 2), and their weights."""
    places, weights = map(torch.tensor, np.polynomial.legendre.leggauss(nodes))
    return (torch.cartesian_prod(places, places) + 1) / 2, torch.kron(weights, weights) / 4


def boxes(world):
    nodes = None if world.name in WITH_INTEGRALS else world.pick.randint(1, 2)
    lower, is_total = torch.rand(world.count(3), 2), world.pick.random() < 0.5
    widths = (0.05 + torch.rand_like(lower)) * (0.03 if world.is_large else 0.7)
    places, weights = unit_square(nodes or world.nodes)
    areas = widths.prod(-1, keepdim=True) if is_total else torch.ones(len(lower), 1)
    built = ga.maps.boxes(lower, lower + widths, nodes, total=is_total)
    return by_rule(built, lower[:, None] + widths[:, None] * places, areas * weights)


def regions(world):
    """Triangles, each the image of the unit square under (u, v) ↦ a + u (b − a) + u v (c − b)."""
    corners, is_total = torch.rand(world.count(3), 3, 2), world.pick.random() < 0.5
    (a, b, c), (places, weights) = corners.unsqueeze(2).unbind(1), unit_square(world.nodes)
    u, v = places.mT.unsqueeze(-1)
    areas = torch.cat([b - a, c - a], 1).det().abs() / 2 if is_total else torch.ones(len(corners))
    built = ga.maps.regions(shapely.polygons(corners.numpy()), total=is_total)
    return by_rule(built, a + u * (b - a) + u * v * (c - b), 2 * areas[:, None] * u[:, 0] * weights)


def derivative(world):
    """Against central differences of the fourth order, which are within about 1e-7."""
    (support, points), axis, step = world.support(world.count(5)), world.pick.randrange(2), 3e-4
    offsets, weights = step * torch.tensor([-2.0, -1, 1, 2]), torch.tensor([1.0, -8, 8, -1]) / (12 * step)
    built = ga.maps.derivative(support, (1 - axis, axis))
    return by_rule(built, points[:, None] + offsets[:, None] * torch.eye(2)[axis], weights.expand(len(points), -1))


ON_POINTS, ON_GRIDS = [values, dense, sparse, matrix_free, groups], [pool, convolve, difference]
LEAVES = {
    "plane": [*ON_POINTS, *ON_GRIDS, moving, boxes, outer],
    "images": [*ON_POINTS, *ON_GRIDS, *[convolve_same, radon] * 3],
    "products": [outer] * 4 + [values],
    "sphere": [*ON_POINTS, *ON_GRIDS],
    "covariates": [*ON_POINTS, *ON_GRIDS],
    "derivatives": [*ON_POINTS, pool, moving, outer, *[derivative] * 6],
    "integrals": [values, groups, pool, *[boxes] * 3],
    "regions": [values, groups, boxes, *[regions] * 3],
}
LARGE_LEAVES = {
    "plane": [*[values, groups] * 2, *ON_GRIDS, boxes],
    "images": [values, convolve, convolve_same, convolve_same, radon],
    "products": [outer],
    "sphere": [values, groups, pool],
    "covariates": [values, groups, pool, convolve],
}
SHARES = {"plane": 7, "integrals": 1, "regions": 1}  # The others have 3.


def random_world(pick, is_large, nodes):
    leaves = LARGE_LEAVES if is_large else LEAVES
    name = pick.choices(list(leaves), [SHARES.get(each, 3) for each in leaves])[0]
    rows, columns = (
        (pick.choice([26, 34]), pick.randint(24, 34)) if is_large else (pick.choice([2, 4]), pick.randint(2, 4))
    )
    first, second = (
        torch.linspace(1, 0, rows),
        torch.linspace(0, 1, columns) ** pick.choice([1, 1 + (name != "images")]),
    )
    if name == "sphere":
        first, second = (
            (first - 0.5) * pick.choice([120, 180]) * (1 - 1 / rows),
            second * pick.choice([100, 360 - 360 / columns]),
        )
    return World(name, pick, ga.Grid(first, second, sphere=name == "sphere"), leaves[name], is_large, nodes)


def joint(cases):
    points, matrices, offsets = zip(*(case.dense() for case in cases), strict=True)
    return torch.cat(points), torch.block_diag(*matrices), torch.cat(offsets)


def then(case, built, matrix, shift=0.0):
    def dense():
        points, inner, offset = case.dense()
        return points, matrix.to_sparse() @ inner, matrix @ offset + shift

    return Case(built, dense)


def stacked(cases):
    return Case(ga.stack([case.map for case in cases]), lambda: joint(cases))


def random_map(world, depth):
    pick = world.pick
    if not depth or pick.random() < 0.4:
        return pick.choice(world.leaves)(world)
    case = random_map(world, depth - 1)
    size = len(case.map)
    match pick.choice(["scale", "select", "stack", *["mix", "add"] * (not world.is_large)]):
        case "scale":
            scale, shift = torch.randn(size), torch.randn(size)
            return then(case, scale * case.map + shift, scale.diag(), shift)
        case "mix":
            matrix = torch.randn(pick.randint(1, 8), size)
            return then(case, matrix @ case.map, matrix)
        case "select":
            rows = pick.choice([torch.randint(size, (3,)), slice(pick.randrange(size), None, pick.randint(1, 2))])
            rows = torch.randperm(size)[size // 10 :] if world.is_large else rows
            return then(case, case.map[rows], torch.eye(size)[rows])
        case "stack":
            return stacked([case, random_map(world._replace(is_large=False), depth - 1)])
    other = random_map(world, depth - 1)
    matrix = torch.randn(size, len(other.map))
    return then(stacked([case, other]), case.map - matrix @ other.map, torch.cat([torch.eye(size), -matrix], 1))


def in_space(points):
    latitude, longitude = points.deg2rad().unbind(-1)
    return RADIUS * torch.stack(
        [latitude.cos() * longitude.cos(), latitude.cos() * longitude.sin(), latitude.sin()], -1
    )


def random_leaf_kernel(world, batch, axis=None):
    pick, on_sphere = world.pick, world.name == "sphere"
    options = {"batch_shape": batch if pick.random() < 0.7 else torch.Size()}
    kind = pick.choice(
        [kernels.RBFKernel, kernels.RQKernel, *[kernels.LinearKernel] * (not on_sphere), *[kernels.MaternKernel] * 3]
    )
    if kind is kernels.MaternKernel:
        options["nu"] = 2.5 if world.name == "derivatives" else pick.choice([0.5, 1.5, 2.5])
    if on_sphere:
        options["lengthscale_constraint"] = constraints.Positive(
            lambda raw: RADIUS * raw.exp(), lambda km: (km / RADIUS).log()
        )
    form = pick.choice(["isotropic", "ARD", "anisotropic", *["one axis"] * (not on_sphere)])
    if axis is not None or form == "one axis":
        kernel = kind(**options, active_dims=[pick.randrange(2) if axis is None else axis])
    elif form == "anisotropic" and kind is not kernels.LinearKernel:
        kernel = ga.AnisotropicKernel(kind(**options))
        kernel.stretch(2 + on_sphere)
    else:
        kernel = kind(**options, ard_num_dims=2 + on_sphere if form == "ARD" else None)
    for name, parameter in kernel.named_parameters():
        parameter.data.uniform_(*(-0.7, 0.7) if "stretch" in name else (-3 if world.is_large else -1.5, 0.5))
    return kernel, lambda points: gram(kernel, in_space(points) if on_sphere else points)


def random_kernel(world, batch, depth=2, may_scale=True):
    """A kernel, and a function that gives its matrix at some points."""
    pick = world.pick
    kind = pick.choice(["sum", "product", "scale", *["pointwise"] * may_scale] * bool(depth) + ["leaf"] * 3)
    if world.name == "products" and pick.random() < 0.5:
        (first, first_gram), (second, second_gram) = (random_leaf_kernel(world, batch, axis) for axis in (0, 1))
        return first * second, lambda points: first_gram(points) * second_gram(points)
    if kind == "leaf":
        return random_leaf_kernel(world, batch)
    # In a product on the sphere, a scale would be a function of x, y and z.
    part = partial(random_kernel, world, batch, depth - 1, may_scale and (kind, world.name) != ("product", "sphere"))
    first, first_gram = part()
    if kind == "scale":
        kernel = kernels.ScaleKernel(first)
        return kernel, lambda points: kernel.outputscale[..., None, None] * first_gram(points)
    if kind == "pointwise":
        slope = pick.uniform(-2, 2) / (90 if world.name == "sphere" else 1)
        ramp = lambda points: 1 + slope * points[..., 0]  # noqa: E731
        return ga.AffineKernel(first, ga.Pointwise(ramp)), lambda x: ramp(x)[:, None] * first_gram(x) * ramp(x)
    second, second_gram = part()
    if kind == "sum":
        return first + second, lambda points: first_gram(points) + second_gram(points)
    return first * second, lambda points: first_gram(points) * second_gram(points)


def random_prior(world, batch, outputs):
    if outputs is None:
        return random_kernel(world, batch, 2 - world.is_large)
    latents = [random_kernel(world, batch, 1) for _ in range(world.pick.randint(1, 3))]
    latents = latents[:1] * len(latents) if world.pick.random() < 0.3 else latents
    weight = Parameter(torch.randn(outputs, len(latents)))

    def dense(points):
        terms = zip(latents, weight.mT, strict=True)
        return sum(torch.kron(own(points).contiguous(), column[:, None] * column) for (_, own), column in terms)

    return ga.AffineKernel([kernel for kernel, _ in latents], ga.Mixing(weight)), dense


def random_noise(pick, size):
    root = torch.randn(size, size) / math.sqrt(size)
    return pick.choice([0.3, 0.05 + torch.rand(size), root @ root.mT + 0.05 * torch.eye(size)])


def random_covariates(grid, count):
    """Rasters, and the basis that they give at some points: a constant, and the values of the nearest cell."""
    rasters = torch.randn(*grid.shape, count)

    def basis(points):
        cells = ((points[:, [number]] - axis).abs().argmin(-1) for number, axis in enumerate(grid.axes))
        return torch.cat([torch.ones(len(points), 1), rasters[tuple(cells)]], -1)

    return rasters, basis
