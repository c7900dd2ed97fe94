"""What a search has worked out already, for radial kernels whose lengthscales it holds fixed or returns to."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

import torch

from .. import settings
from .._covariances.base import Covariance, WrappedOperator
from .._routes.traits import Leaf
from .._solvers.base import Job
from .._solvers.cholesky import factorisation_seconds
from .._support import memory, recall
from .._support.cost import rates_on
from ..maps._functionals import Functionals

T = TypeVar("T")

_ACCURACY = 1e-7
_MOST_KEPT, _MOST_ENTRIES = 64, 2**24


class ForOneLengthscale(Functionals):
    """Rows on nodes whose weights depend on the kernel's lengthscale."""


def remembered_covariance(
    leaf: Leaf, left: Functionals, right: Functionals, route: Callable[[], Covariance], is_nearly_diagonal: bool
) -> Covariance:
    """``route()``, which is L K Rᵀ. If it has no gradients, and takes longer to form than to factorise, it is kept."""
    if not _applies_to(leaf) or left is not right or settings.solver_route.value() != "auto":
        return route()
    lengthscale = leaf.kernel.lengthscale
    room = min(_MOST_ENTRIES, memory.small_share(on=lengthscale.device)) // max(1, len(left)) ** 2
    if room < 2 or (torch.is_grad_enabled() and (lengthscale.requires_grad or is_learned(left))):
        return route()

    def formed() -> Covariance:
        lazy = route()
        is_costly = lazy.own_cost.dense > factorisation_seconds(len(left), Job("mean"), rates_on(lazy.device))
        # The solver must see an approximation to judge it, unless no solve can magnify its error.
        if not is_costly or not (is_nearly_diagonal or lazy.error(formed=True) is None):
            return lazy
        return WrappedOperator(lazy.approximated(_ACCURACY).to_dense(), is_psd=True)

    return _recalled("covariance", (left.parts, leaf.smoothness, *lengthscale.flatten().tolist()), room, formed)


def remembered_nodes(leaf: Leaf, rows: Functionals, level: int, choose: Callable[[], Functionals]) -> Functionals:
    """``choose()``, which is the rows on nodes. Lengthscales within a factor of √2 share them, if they can."""
    if not _applies_to(leaf) or not rows.has_boxes or is_learned(rows):
        return choose()
    size = max((part.boxes.upper - part.boxes.lower).max() for part in rows.parts if part.boxes is not None)
    steps = (2 * (leaf.kernel.lengthscale / size).log2()).floor().flatten().tolist()
    key, lengthscale = (rows.parts, level, leaf.smoothness), leaf.kernel.lengthscale
    if not isinstance(shared := _recalled("nodes", (*key, *steps), _MOST_KEPT // 4, choose), ForOneLengthscale):
        return shared
    if torch.is_grad_enabled() and lengthscale.requires_grad:
        return choose()
    return _recalled("nodes", (*key, "exactly", *lengthscale.flatten().tolist()), _MOST_KEPT // 4, choose)


def _applies_to(leaf: Leaf) -> bool:
    return recall.is_remembering() and leaf.radial and leaf.even and not leaf.batch_shape


def is_learned(rows: Functionals) -> bool:
    """Whether the rows have gradients, or steps that may bring some."""
    return rows.offset.requires_grad or any(
        part.matrix.requires_grad or part.points.requires_grad or bool(part.boxes and part.boxes.may_learn)
        for part in rows.parts
    )


def _recalled(kind: str, key: Any, room: int, compute: Callable[[], T]) -> T:
    kept = recall.kept(kind)  # The least recently used first.
    kept[key] = result = kept.pop(key) if key in kept else compute()
    for oldest in list(kept)[: -min(room, _MOST_KEPT)]:
        del kept[oldest]
    return result
