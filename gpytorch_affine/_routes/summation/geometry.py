"""What depends only on the points and on the patterns of matrices, kept for the next evaluation."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any, Generic, TypeVar

import torch
from linear_operator import LinearOperator
from torch import Tensor

from ..._matrices.base import Kept, cache_of
from ..._matrices.sparse import Pattern, Sparse
from ..._support.autograd import outside_inference_mode
from ..._support.random import spread_over
from .moments import Moments
from .panels import Interactions
from .tree import Boxes, Layout, Tree

T = TypeVar("T")

_KEPT = 4  # Enough for the terms of a sum, and for a fit that goes back and forth between two layouts.
_CHECKED_POINTS = 8


class Recent(Generic[T]):
    """The last few results, found by the values of the tensors that they came from, so that none goes stale."""

    def __init__(self) -> None:
        self._entries: list[tuple[Hashable, list[Tensor], T]] = []

    def __reduce__(self) -> tuple[Any, ...]:
        return Recent, ()

    @outside_inference_mode
    def get(self, key: Hashable, tensors: list[Tensor], build: Callable[[], T]) -> T:
        key = key, tensors[0].device
        found = (each for each in self._entries if each[0] == key and all(map(torch.equal, each[1], tensors)))
        entry = next(found, None) or (key, [tensor.clone() for tensor in tensors], build())
        self._entries = [entry, *(each for each in self._entries if each is not entry)][:_KEPT]
        return entry[2]


class Geometry:
    """A tree, with the interactions between the patterns that it has lately been used with."""

    def __init__(self, tree: Tree) -> None:
        self.tree = tree
        self._interactions: Recent[Interactions] = Recent()
        self._all_points: dict[Boxes, Moments] = {}

    def between(self, left: Pattern, right: Pattern, half: bool) -> Interactions:
        tree = self.tree

        def build() -> Interactions:
            first = Moments(tree.targets, left, tree.levels)
            return Interactions(tree, first, first if half else Moments(tree.sources, right, tree.levels), half)

        tensors = [
            index for pattern in ([left] if half else [left, right]) for index in (pattern.row_starts, pattern.columns)
        ]
        return self._interactions.get(half, tensors, build)

    @Kept
    @outside_inference_mode
    def checks(self) -> list[tuple[Tensor, Interactions]]:
        """A few targets with their interactions with all sources; then, unless those are the same, the reverse."""
        tree, checks = self.tree, []
        for boxes, others in [(tree.targets, tree.sources), (tree.sources, tree.targets)][: 2 - tree.is_symmetric]:
            points = spread_over(len(boxes.order), _CHECKED_POINTS, boxes.order.device)
            sides = Moments(boxes, Sparse.selection(points, len(boxes.order)).pattern, tree.levels), self._whole(others)
            checks.append((points, Interactions(tree, *(sides if boxes is tree.targets else sides[::-1]), half=False)))
        return checks

    @Kept
    @outside_inference_mode
    def for_products(self) -> Interactions:
        """The interactions for K v: between one row that reads every target and one that reads every source."""
        tree = self.tree
        return Interactions(tree, self._whole(tree.targets), self._whole(tree.sources), tree.is_symmetric)

    def _whole(self, boxes: Boxes) -> Moments:
        if boxes not in self._all_points:
            columns = torch.arange(len(boxes.order), device=boxes.order.device)
            pattern = Pattern(torch.zeros_like(columns), columns, (1, len(columns)))
            self._all_points[boxes] = Moments(boxes, pattern, self.tree.levels)
        return self._all_points[boxes]


def geometry_of(kept: Recent[Geometry], layout: Layout, first: Tensor, second: Tensor) -> Geometry:
    points = [first] if second is first else [first, second]
    return kept.get((layout, len(points)), points, lambda: Geometry(Tree(layout, first, second)))


def kept_with(matrix: LinearOperator) -> Recent[Geometry]:
    """The geometries that live as long as this matrix, or as its pattern, which outlasts learned values."""
    plans = matrix.pattern.plans if isinstance(matrix, Sparse) else cache_of(matrix)
    return plans.setdefault("summation", Recent())
