"""Which rows are taken together, and which are their neighbours. Rows are positions among centres, and −1 is none."""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np
import torch
from scipy.spatial import KDTree

_GROWTH = 4  # Of the rows, from one level to the next.
_FEWEST_ON_A_LINE = 6  # Candidates for each member, since there only the two at the ends find new rows.
_FEW_MEMBERS, _MOST_IN_A_PIECE = 8, 1024


def ordered_groups(centres: np.ndarray, size: int, neighbours: int) -> tuple[np.ndarray, np.ndarray]:
    """Groups of about ``size`` rows in an order from coarse to fine, and the earlier rows that are nearest to each.

    A level is a random sample of the rows, cut into compact groups, so that the first levels carry long correlations.
    """
    count = 2 ** max(0, round(math.log2(len(centres) / size)))
    size = math.ceil(len(centres) / count)
    order = np.random.default_rng(0).permutation(count * size)
    places = centres[order % len(centres)]  # Those that fill up the groups lie on other rows.
    stops = sorted({max(1, count // _GROWTH**power) for power in range(count.bit_length())})
    members, nearest = [], []
    for start, stop in zip([0, *stops], stops, strict=False):
        groups = size * start + _compact(places[size * start : size * stop], stop - start)
        members.append(np.where(order[groups] < len(centres), order[groups], -1))
        nearest.append(_nearest_earlier(centres, members, places[groups], neighbours))
    return np.concatenate(members), _trimmed(np.concatenate(nearest))


def in_tree_order(centres: np.ndarray) -> np.ndarray:
    """Each row's number among the leaves of a k-d tree. Rows whose numbers agree modulo 2ᵏ lie far apart."""
    count, numbers = 2 ** (len(centres) - 1).bit_length(), np.empty(len(centres), int)
    filled = np.arange(count) * len(centres) // count
    numbers[filled[_compact(centres[filled], count).ravel()]] = np.arange(count)
    return numbers


def _compact(places: np.ndarray, count: int) -> np.ndarray:
    """(count, size) positions, from cutting along the longest side again and again. ``count`` is 2ᵏ or 3 · 2ᵏ."""
    groups, axes = torch.arange(len(places), device="cpu").unsqueeze(0), torch.from_numpy(places.T.copy())
    while len(groups) < count:
        own = axes[:, groups]
        along = own[(own.amax(-1) - own.amin(-1)).argmax(0), torch.arange(len(groups), device="cpu")]
        parts = 3 if count // len(groups) % 3 == 0 else 2
        order = torch.from_numpy(along.numpy().argpartition(np.arange(1, parts) * (along.shape[1] // parts)))
        groups = groups.gather(1, order).view(parts * len(groups), -1)
    return groups.numpy()


def _nearest_earlier(centres: np.ndarray, members: list[np.ndarray], places: np.ndarray, count: int) -> np.ndarray:
    """For each group of the last level, its members' nearest rows in coarser levels and in earlier groups."""
    *coarser, level = (each.ravel() for each in members)
    if not coarser:
        return np.full((1, count), -1)
    old, each = np.concatenate(coarser), max(count // 6, _FEWEST_ON_A_LINE if centres.shape[1] == 1 else 0)
    old, (own,) = old[old >= 0], (level >= 0).nonzero()
    from_old = np.append(old, -1)[_query(KDTree(centres[old]), places, each)]
    found = np.append(own, len(level))[_query(KDTree(centres[level[own]]), places, each)]
    is_earlier = found < places.shape[1] * np.arange(len(places)).reshape(-1, 1, 1)
    from_level = np.where(is_earlier, np.append(level, -1)[found], -1)
    # The k-th nearest of the coarser rows is as far as the 3k-th of this level's.
    ranks = np.arange(1, each + 1)
    by_distance = np.concatenate([(_GROWTH - 1) * (ranks - 0.5), ranks - 1]).argsort(kind="stable")
    return _first_distinct(np.concatenate([from_old, from_level], -1)[..., by_distance], count)


def _query(tree: KDTree, places: np.ndarray, count: int) -> np.ndarray:
    return tree.query(places, count, workers=torch.get_num_threads())[1].reshape(*places.shape[:-1], count)


def _first_distinct(found: np.ndarray, count: int) -> np.ndarray:
    """Up to ``count`` of (groups, members, k) rows: every member's nearest, then their second nearest, and so on."""
    found = found.swapaxes(1, 2).reshape(len(found), -1)
    width, limit = found.shape[1], found.max(initial=0) + 2
    rows, ranks = np.divmod(np.sort((found + 1) * width + np.arange(width)), width)
    is_first = np.diff(rows, prepend=0) > 0
    chosen = np.sort(np.where(is_first, ranks * limit + rows, width * limit))[:, :count] % limit - 1
    return np.pad(chosen, ((0, 0), (0, count - chosen.shape[1])), constant_values=-1)


def _trimmed(rows: np.ndarray) -> np.ndarray:
    """Without the last columns, if nine groups in ten have no row for them."""
    return rows[:, : (10 * (rows >= 0).sum(0) >= len(rows)).sum()]


class Neighbourhoods:
    """Groups of queries, and the observed rows around each."""

    def __init__(self, observed: np.ndarray, queries: np.ndarray) -> None:
        self._tree, self._queries = KDTree(observed), queries
        count = 2 ** max(0, len(observed).bit_length() - 3)
        cells = _compact(observed[np.arange(count * math.ceil(len(observed) / count)) % len(observed)], count)
        cell_of_row = np.empty(len(observed), int)
        cell_of_row[cells % len(observed)] = np.arange(count).reshape(-1, 1)
        self._cells, self._rows_in_a_cell = cell_of_row[_query(self._tree, queries, 1)[:, 0]], len(observed) / count

    def groups(self, chosen: np.ndarray, rows: int) -> list[np.ndarray]:
        """The chosen queries in groups whose nearest rows are among about this many, the smallest group first."""
        chosen = chosen[self._cells[chosen].argsort(kind="stable")]
        cells = self._cells[chosen] >> max(0, round(math.log2(rows / self._rows_in_a_cell)))
        return sorted(_pieces(np.split(chosen, np.flatnonzero(np.diff(cells)) + 1)), key=len)

    def around(self, groups: list[np.ndarray], count: int) -> tuple[np.ndarray, np.ndarray]:
        """The groups filled up with repeats, and the observed rows nearest to their middles and outermost members."""
        members = np.stack([np.resize(each, len(groups[-1])) for each in groups])
        places, dimension = self._queries[members], self._queries.shape[1]
        axes = np.eye(dimension)
        directions = np.concatenate([axes, axes[:-1] + axes[1:], axes[:-1] - axes[1:]])
        low, high = places.min(1, keepdims=True), places.max(1, keepdims=True)
        in_box = (2 * places - low - high) / np.where(high > low, high - low, 1)
        # The members nearest to the middles of the box's faces and edges.
        heights, squares = 2 * in_box @ directions.T, np.square(in_box).sum(-1, keepdims=True)
        ends = np.concatenate([(squares + heights).argmin(1), (squares - heights).argmin(1)], -1)[..., None]
        anchors = np.concatenate([places.mean(1, keepdims=True), np.take_along_axis(places, ends, 1)], 1)
        each = min(self._tree.n, count if len(groups[-1]) < _FEW_MEMBERS or dimension == 1 else count // 2)
        return members, _first_distinct(_query(self._tree, anchors, each), min(count, self._tree.n))


def _pieces(groups: list[np.ndarray]) -> Iterator[np.ndarray]:
    for group in groups:
        yield from np.array_split(group, math.ceil(len(group) / _MOST_IN_A_PIECE)) if len(group) else ()
