"""Quadrature over polygons: each is halved again and again, and each piece gets four nodes that match its moments.

On a rectangle those are the 2 × 2 Gauss-Legendre nodes. Pieces are held as loose edges, and their moments come from
Green's theorem.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from ._geometries import edges_of

NODES_IN_A_PIECE = 4
_SIGNS = np.array([[-1.0, -1.0], [-1.0, 1.0], [1.0, -1.0], [1.0, 1.0]])
_TIE = 1.0001  # A square is cut the same way whatever its rounding errors.


class Pieces(NamedTuple):
    """P polygons, by their E directed edges.

    Attributes:
        starts, ends: (E, 2), relative to the centroid of the edge's piece.
        pieces: (E,), the piece of each edge.
        areas: (P,).
        centroids: (P, 2).
        covariances: (P, 2, 2), of a point that is uniform in the piece.
    """

    starts: np.ndarray
    ends: np.ndarray
    pieces: np.ndarray
    areas: np.ndarray
    centroids: np.ndarray
    covariances: np.ndarray

    @staticmethod
    def of_shapes(shapes: np.ndarray) -> Pieces:
        edges, owners = edges_of(shapes)
        origins = edges[np.searchsorted(owners, np.arange(len(shapes))), :, 0]
        return Pieces.of(edges[..., 0] - origins[owners], edges[..., 1] - origins[owners], owners, origins)

    @staticmethod
    def of(starts: np.ndarray, ends: np.ndarray, pieces: np.ndarray, origins: np.ndarray) -> Pieces:
        """From edges relative to their pieces' ``origins``. Each spans a signed triangle with that point."""
        triangles, sums = (starts[:, 0] * ends[:, 1] - starts[:, 1] * ends[:, 0]) / 2, starts + ends
        areas = np.bincount(pieces, triangles, len(origins)).clip(1e-300)

        def mean(values: np.ndarray) -> np.ndarray:
            return np.bincount(pieces, triangles * values, len(origins)) / areas

        def second_moment(i: int, j: int) -> np.ndarray:
            return mean(starts[:, i] * starts[:, j] + ends[:, i] * ends[:, j] + sums[:, i] * sums[:, j]) / 12

        shifts = np.stack([mean(each) for each in sums.T], -1) / 3
        xx, xy, yy = second_moment(0, 0), second_moment(0, 1), second_moment(1, 1)
        covariances = np.stack([xx, xy, xy, yy], -1).reshape(-1, 2, 2) - shifts[:, :, None] * shifts[:, None]
        return Pieces(starts - shifts[pieces], ends - shifts[pieces], pieces, areas, origins + shifts, covariances)

    @property
    def variances(self) -> np.ndarray:
        return self.covariances.diagonal(axis1=1, axis2=2).clip(0)

    def halved(self, chosen: np.ndarray, on_sphere: bool) -> Pieces:
        """The halves of the chosen pieces, which are cut through their centroids and across their longer axes."""
        narrowing = np.cos(np.radians(self.centroids[:, 1])) ** 2 if on_sphere else 1.0
        axes = (self.variances[:, 1] > _TIE * narrowing * self.variances[:, 0]).astype(int)
        starts, ends, pieces = (each[chosen[self.pieces]] for each in self[:3])
        before, after = (each[np.arange(len(each)), axes[pieces]] for each in (starts, ends))
        first, last = (2 * (chosen.cumsum() - 1)[pieces] + (each > 0) for each in (before, after))
        cut = np.flatnonzero(first != last)
        crossings = starts[cut] + (before[cut] / (before - after)[cut])[:, None] * (ends - starts)[cut]
        # An edge that is cut ends at the crossing. Edges between that and the centroid close both halves.
        far_ends, ends[cut], centres = ends[cut], crossings, np.zeros_like(crossings)
        return Pieces.of(
            np.concatenate([starts, crossings, centres, crossings]),
            np.concatenate([ends, centres, crossings, far_ends]),
            np.concatenate([first, first[cut], last[cut], last[cut]]),
            self.centroids[chosen].repeat(2, 0),
        )

    def nodes(self) -> np.ndarray:
        """(P, 4, 2): centroid + √C (±1, ±1), where √C = (C + √|C| I) / √(tr C + 2 √|C|) is the symmetric root."""
        (xx, yy), xy = self.variances.T, self.covariances[:, 0, 1]
        root = np.sqrt((xx * yy - xy**2).clip(0))[:, None, None]
        scale = np.sqrt((xx + yy)[:, None, None] + 2 * root).clip(1e-150)
        return self.centroids[:, None] + _SIGNS @ ((self.covariances + root * np.eye(2)) / scale)


def mean_rule(whole: Pieces, depths: np.ndarray, on_sphere: bool) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Nodes (N, 2), weights (N,) and ascending owners (N,) for the means over polygons, each halved ``depths`` times.

    A polygon of negative depth is left out. On the sphere, points are (longitude, latitude) and means are by area.
    """
    pieces, owners, found = whole, np.arange(len(depths)), []
    for depth in range(depths.max(initial=0) + 1):
        is_last, goes_on = depths[owners] == depth, depths[owners] > depth
        found.append((pieces.nodes()[is_last], pieces.areas[is_last], owners[is_last]))
        pieces, owners = pieces.halved(goes_on, on_sphere), owners[goes_on].repeat(2)
    nodes, weights, owners = map(np.concatenate, zip(*found, strict=True))
    order = np.argsort(owners, kind="stable")
    nodes = nodes[order].reshape(-1, 2)
    weights, owners = (each[order].repeat(NODES_IN_A_PIECE) for each in (weights, owners))
    if on_sphere:
        nodes[:, 1] = nodes[:, 1].clip(-90, 90)
        weights = weights * np.cos(np.radians(nodes[:, 1]))
    return nodes, weights / np.bincount(owners, weights)[owners], owners
