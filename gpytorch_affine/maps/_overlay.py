"""Polygons cut at each other's boundaries into cells, so that those which overlap share their quadrature nodes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache

import numpy as np
import torch
from scipy.spatial import KDTree
from torch import Tensor

from .._matrices.sparse import Pattern, Sparse
from .._support import memory
from ._bisection import NODES_IN_A_PIECE, Pieces, mean_rule
from ._coverage import covered_areas
from ._functionals import Boxes
from ._geometries import areas_of

_MOST_OVERLAPS = 16  # For each polygon, on average. With more, cutting gives too many cells.
_SLIVER = 1e-10  # A cell with less than this share of a polygon is rounding error.
_KEPT_RULES = 12


@dataclass(frozen=True, eq=False)
class Shapes:
    """Shapely polygons, and whether their coordinates are longitudes and latitudes."""

    polygons: np.ndarray
    on_sphere: bool

    @cached_property
    def cells(self) -> Overlay:
        """The overlay whose cells are these polygons' connected parts, uncut."""
        return Overlay.of([self], cut=False)

    def hold(self, points: np.ndarray) -> np.ndarray:
        """Whether each of the (N, 2) points lies in any of them."""
        import shapely

        found = shapely.STRtree(shapely.points(points)).query(self.polygons, "intersects")[1]
        return np.isin(np.arange(len(points)), found)

    def mesh(self, counts: np.ndarray | int, device: torch.device) -> RegionMesh:
        """The mesh of these polygons alone, uncut, with so many nodes in each."""
        return RegionMesh(self.cells, np.broadcast_to(counts, len(self.polygons)), range(len(self.polygons)), device)


@dataclass(frozen=True, eq=False)
class Overlay:
    """Polygons as sums of C cells.

    Attributes:
        pieces: The cells.
        owners, cells, shares: For each pair of a polygon and a cell in it, both their numbers and the cell's share of
            the polygon's area. They are sorted by polygon.
    """

    pieces: Pieces
    owners: np.ndarray
    cells: np.ndarray
    shares: np.ndarray
    on_sphere: bool
    _rules: dict[bytes, tuple[np.ndarray, ...]] = field(default_factory=dict, repr=False)

    @staticmethod
    def of(sets: Sequence[Shapes], cut: bool) -> Overlay:
        """The polygons of all the sets, numbered in turn. With ``cut``, they share a cell wherever they overlap."""
        import shapely

        shapes, owners = shapely.get_parts(np.concatenate([each.polygons for each in sets]), return_index=True)
        shapes, parts, cells = _cut(shapes) if cut else (shapes, *[np.arange(len(shapes))] * 2)
        owners, areas = owners[parts], areas_of(shapes, sets[0].on_sphere)[cells]
        kept = np.flatnonzero(areas > _SLIVER * np.bincount(owners, areas)[owners])
        kept = kept[np.lexsort([cells[kept], owners[kept]])]
        (used, cells), owners, areas = np.unique(cells[kept], return_inverse=True), owners[kept], areas[kept]
        shares = areas / np.bincount(owners, areas)[owners]
        return Overlay(Pieces.of_shapes(shapes[used]), owners, cells, shares, sets[0].on_sphere)

    def depths(self, counts: np.ndarray) -> np.ndarray:
        """How often to halve each cell, for it to have its share of each of its polygons' ``counts`` of nodes."""
        wanted = np.zeros(len(self.pieces.areas))
        np.maximum.at(wanted, self.cells, counts[self.owners] * self.shares)
        return np.floor(np.log2(wanted / NODES_IN_A_PIECE) + 0.6).clip(0).astype(int)

    def rule(self, depths: np.ndarray, device: torch.device) -> tuple[Tensor, Sparse]:
        """Nodes (N, 2), and the (C, N) weights of the means over the cells. One of negative depth has none."""
        if (found := self._rules.get(key := depths.tobytes())) is None:
            count = int(NODES_IN_A_PIECE * (2.0**depths).sum())
            memory.require(count, 64, what=f"Integrating over regions with {count:,} nodes", advice="Use fewer regions")
            for oldest in list(self._rules)[:-_KEPT_RULES]:
                self._rules.pop(oldest, None)
            self._rules[key] = found = mean_rule(self.pieces, depths, self.on_sphere)
        nodes, weights, cells = (torch.tensor(each, device=device) for each in found)
        pattern = Pattern(cells, torch.arange(len(nodes), device=device), (len(depths), len(nodes)))
        return nodes, Sparse(weights, pattern=pattern)

    def on_lattice(self, faces: Sequence[Tensor]) -> tuple[list[Tensor], Sparse]:
        """A lattice about the cells, with those of these x and y ``faces`` that cross them, and its share of each.

        The shares are exact, and of shape (C, y × x).
        """
        pieces = self.pieces
        edges = torch.from_numpy(np.stack([pieces.starts, pieces.ends], -1) + pieces.centroids[pieces.pieces, :, None])
        bounds = zip(faces, edges.amin((0, 2)), edges.amax((0, 2)), strict=True)
        own = [torch.cat([low[None], high[None], each.cpu().clamp(low, high)]).unique() for each, low, high in bounds]
        owners, south = torch.from_numpy(pieces.pieces), 0.0 if self.on_sphere else None
        pattern, areas = covered_areas(edges.flip(1), owners, len(pieces.areas), own[::-1], south)
        return own, Sparse(areas / pattern.rows.bincount(areas)[pattern.rows], pattern=pattern)

    def matches_in(self, other: Overlay) -> np.ndarray:
        """For each cell, the number of the same cell in another overlay, or −1."""
        distances, nearest = KDTree(other.pieces.centroids).query(self.pieces.centroids)
        areas = self.pieces.areas
        is_same = (distances**2 < 1e-12 * areas) & (np.abs(other.pieces.areas[nearest] - areas) < 1e-6 * areas)
        return np.where(is_same, nearest, -1)


def _cut(shapes: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Cells that tile some polygons, and the polygon and the cell of each pair of which one holds the other."""
    import shapely

    pairs = shapely.STRtree(shapes).query(shapes, "intersects")
    pairs = pairs[:, pairs[0] < pairs[1]]
    pairs = pairs[:, ~shapely.touches(*shapes[pairs])]
    crossed = np.unique(pairs) if pairs.shape[1] <= _MOST_OVERLAPS * len(shapes) else pairs[0, :0]
    whole = np.setdiff1d(np.arange(len(shapes)), crossed)
    faces = shapely.get_parts(shapely.polygonize([shapely.union_all(shapely.boundary(shapes[crossed]))]))
    owners, cells = shapely.STRtree(shapely.point_on_surface(faces)).query(shapes[crossed], "contains")
    return np.r_[faces, shapes[whole]], np.r_[crossed[owners], whole], np.r_[cells, len(faces) + np.arange(len(whole))]


@lru_cache(maxsize=4)  # Each term of a kernel, each member of an ensemble and each step of a fit asks again.
def overlay_of(*sets: Shapes) -> Overlay:
    return Overlay.of(sets, cut=True)


@dataclass(frozen=True, eq=False)
class Regions(Boxes):
    """Polygons over which f is averaged. ``lower`` and ``upper`` are boxes that need about as many nodes."""

    shapes: Shapes = field(kw_only=True)

    @staticmethod
    def of(shapes: Shapes) -> Regions:
        """Each box has the centroid and the proportions of the polygon's largest part, and the area of them all."""
        parts = shapes.cells
        largest = np.lexsort([parts.shares, parts.owners])[np.bincount(parts.owners).cumsum() - 1]
        centres, variances = parts.pieces.centroids[parts.cells[largest]], parts.pieces.variances[parts.cells[largest]]
        halves = np.sqrt(3 * variances / parts.shares[largest, None])
        corners = np.stack([centres - halves, centres + halves])
        corners[..., 1] = corners[..., 1].clip(-90, 90) if shapes.on_sphere else corners[..., 1]
        return Regions(*torch.from_numpy(corners), shapes=shapes)

    @property
    def is_plain(self) -> bool:
        return False

    def selected(self, kept: Tensor) -> Regions:
        shapes = replace(self.shapes, polygons=self.shapes.polygons[kept.cpu().numpy()])
        return replace(self, lower=self.lower[kept], upper=self.upper[kept], shapes=shapes)

    def joined_to(self, others: Sequence[Boxes]) -> Boxes:
        polygons = np.concatenate([each.shapes.polygons for each in (self, *others) if isinstance(each, Regions)])
        return replace(super().joined_to(others), shapes=replace(self.shapes, polygons=polygons))  # type: ignore[call-arg]

    def rule(self, counts: Tensor) -> tuple[Tensor, Sparse]:
        mesh = self.shapes.mesh(counts.prod(-1).cpu().numpy(), self.lower.device)
        nodes, weights = mesh.rule()
        return nodes, mesh.shares.times_sparse(weights)


@dataclass(frozen=True, eq=False)
class RegionMesh:
    """One set of regions in an overlay, which may hold others. It serves as a ``Mesh`` of boxes does.

    Attributes:
        counts: The number of nodes for each of the overlay's polygons.
        polygons: Which of those are these regions.
        beside: The observed rows' mesh, whose rules are taken in the cells that it has too.
    """

    overlay: Overlay
    counts: np.ndarray
    polygons: range
    device: torch.device
    beside: RegionMesh | None = None

    @staticmethod
    def of_all(sets: Sequence[Regions], counts: Callable[[Regions], Tensor]) -> list[RegionMesh]:
        """A mesh for each of the sets, all in one overlay. ``counts`` gives how many nodes each region needs."""
        if not sets:
            return []
        distinct = {each.shapes: each for each in sets}
        overlay, ends = overlay_of(*distinct), np.cumsum([len(each) for each in distinct.values()])
        wanted = torch.cat([counts(each) for each in distinct.values()]).cpu().numpy()
        ranges = {shapes: range(end - len(shapes.polygons), end) for shapes, end in zip(distinct, ends, strict=True)}
        return [RegionMesh(overlay, wanted, ranges[each.shapes], each.lower.device) for each in sets]

    @property
    def _pairs(self) -> slice:
        return slice(*np.searchsorted(self.overlay.owners, [self.polygons.start, self.polygons.stop]))

    @property
    def shares(self) -> Sparse:
        """(P, C), each cell's share of each region."""
        overlay = self.overlay
        entries = overlay.owners - self.polygons.start, overlay.cells, overlay.shares
        rows, cells, shares = (torch.tensor(each[self._pairs], device=self.device) for each in entries)
        return Sparse(shares, pattern=Pattern(rows, cells, (len(self.polygons), len(overlay.pieces.areas))))

    def shares_about(self, nodes: Tensor, cells: Tensor, faces: Sequence[Tensor]) -> Tensor:
        """For each node, the share of its cell's area that lies between the same x and y ``faces`` as it does."""
        own, shares = self.overlay.on_lattice(faces)
        x, y = (torch.bucketize(nodes[:, i].cpu().contiguous(), own[i][1:-1], right=True) for i in (0, 1))
        keys = shares.pattern.rows * shares.shape[1] + shares.pattern.columns
        wanted = cells.cpu() * shares.shape[1] + y * (len(own[0]) - 1) + x
        places = torch.searchsorted(keys, wanted).clamp_max(len(keys) - 1)
        return (shares.values[places] * (keys[places] == wanted)).to(nodes.device)

    def rule(self, level: int = 0, shared_level: int = 0) -> tuple[Tensor, Sparse]:
        """Nodes (N, 2) and weights (C, N). The nodes double ``level`` times, or in shared cells ``shared_level``."""
        depths = self.overlay.depths(self.counts * 2.0**level)
        if (other := self.beside) is not None:
            matches = self.overlay.matches_in(other.overlay)
            depths = np.where(matches < 0, depths, other.overlay.depths(other.counts * 2.0**shared_level)[matches])
        is_read = np.isin(np.arange(len(depths)), self.overlay.cells[self._pairs])
        return self.overlay.rule(np.where(is_read, depths, -1), self.device)
