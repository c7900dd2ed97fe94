"""Which rows of two maps go together when they are added or chained."""

from typing import Any

import numpy as np

from .._labelled.xarray import positions_on
from .._support.arrays import as_numpy, listing
from ._grid import Grid
from ._labels import as_objects

_BY_POSITION = "To pair rows as they stand, use `.by_position()` on either map"


def order_of_lattice(ours: Grid, theirs: Grid, action: str) -> np.ndarray | None:
    """The permutation that takes rows on ``theirs`` to the order of ``ours``, or None if it is the identity.

    Raises unless the two grids have the same cells. ``action`` is the verb for that message.
    """
    if ours is theirs:
        return None
    if ours.frame is not None and theirs.frame is not None:
        ours.frame.check_agrees(theirs.frame)
    # An axis of one point, as in a slice at one time, leaves no doubt about the pairs.
    first, second = ([as_numpy(axis) for axis in grid.axes if len(axis) > 1] for grid in (ours, theirs))
    places = list(map(positions_on, first, second))
    if len(first) != len(second) or any(each is None for each in places):
        raise ValueError(
            f"Cannot {action} maps on different lattices, {ours} and {theirs}; expected the same cells. For a stencil "
            f"such as a Laplacian, use one `maps.convolve`. {_BY_POSITION}."
        )
    if all(each is not None and each[0] == 0 for each in places):
        return None
    return np.arange(len(theirs)).reshape(list(map(len, second)))[np.ix_(*map(np.asarray, places))].ravel()


def have_same_labels(first: Any, second: Any) -> bool:
    return first.labels is second.labels or as_objects(first.labels).tolist() == as_objects(second.labels).tolist()


def order_of_labels(first: Any, second: Any) -> np.ndarray | None:
    """The permutation that gives the second map's rows the first's labels, or None to pair them by position.

    Labels may differ between maps of one row, and between selections from one map, as in ``months[1:] - months[:-1]``.
    Any other difference raises.
    """
    ours, theirs = as_objects(first.labels).tolist(), as_objects(second.labels).tolist()
    places = {label: place for place, label in enumerate(theirs)}
    is_reordered = len(places) == len(theirs) and set(ours) == set(places)
    is_related = first.provenance.root == second.provenance.root
    if is_reordered and not is_related:
        return np.array([places[label] for label in ours])
    if not is_reordered and (is_related or len(ours) == 1):
        return None
    raise ValueError(
        f"Cannot add or subtract maps with the labels {listing(ours)} and {listing(theirs)}; expected the same. "
        f"{_BY_POSITION}."
    )
