"""Points that fill much of an even lattice, as a table of a raster's cells does. Stationary kernels see the grid."""

from __future__ import annotations

import math
from dataclasses import replace
from weakref import WeakKeyDictionary

import torch

from .._matrices.algebra import compose
from .._matrices.lattice import ravel
from .._matrices.sparse import Sparse
from .._support.autograd import outside_inference_mode
from ..maps._functionals import FunctionalPart, Functionals
from ..maps._grid import Grid, nearest_index
from .outputs import OutputSelection
from .remembered import is_learned
from .terms import KernelTerm

_FEWEST_POINTS, _MOST_CELLS_FOR_EACH = 2000, 4  # Otherwise FFTs gain little.
_LEAST_SHARE = 1 / 16  # Of the cells. Fewer points stay points.

_lattices: WeakKeyDictionary[FunctionalPart, Lattice | None] = WeakKeyDictionary()


def on_lattice(terms: list[KernelTerm], observed: Functionals) -> list[KernelTerm]:
    """The same terms, for which points are cells of a grid if the observed points make one up."""
    if len(observed.parts) > 1 or not _is_plain(part := observed.parts[0]) or is_learned(observed):
        return terms
    if not all(term.leaf.stationary and not term.leaf.batch_shape and not term.steps for term in terms):
        return terms
    if part not in _lattices:
        _lattices[part] = Lattice.of(part)
    return terms if (step := _lattices[part]) is None else [replace(term, steps=(step,)) for term in terms]


def _is_plain(part: FunctionalPart) -> bool:
    if isinstance(part.support, Grid) or part.support.requires_grad:
        return False
    return part.support.dim() == 2 and part.boxes is None and not part.order


class Lattice:
    """The step from points to a grid's cells. As on any ``Grid``, a rounded coordinate stands for the even one."""

    def __init__(self, grid: Grid) -> None:
        self._grid = grid
        # Searches and routes recognise rows that they have seen by their identity.
        self._known: WeakKeyDictionary[FunctionalPart, FunctionalPart] = WeakKeyDictionary()

    @staticmethod
    @outside_inference_mode
    def of(part: FunctionalPart) -> Lattice | None:
        if len(part.points) < _FEWEST_POINTS:
            return None
        axes = [column.unique() for column in part.points.unbind(-1)]
        if math.prod(map(len, axes)) > _MOST_CELLS_FOR_EACH * len(part.points):
            return None
        return None if (grid := Grid(*axes)).steps is None else Lattice(grid)

    def __call__(self, selection: OutputSelection) -> OutputSelection:
        parts = tuple(self._recalled(part) if _is_plain(part) else part for part in selection.rows.parts)
        return selection._replace(rows=replace(selection.rows, parts=parts))

    @outside_inference_mode
    def _recalled(self, part: FunctionalPart) -> FunctionalPart:
        if part not in self._known:
            self._known[part] = self._placed(part)
        return self._known[part]

    def _placed(self, part: FunctionalPart) -> FunctionalPart:
        grid, points = self._grid, part.points
        indices = list(map(nearest_index, grid.given, points.unbind(-1)))
        given, even = (torch.stack(list(map(torch.take, axes, indices)), -1) for axes in (grid.given, grid.axes))
        if len(points) < _LEAST_SHARE * len(grid) or not torch.equal(given, points):
            return replace(part, support=even.where(given == points, points))
        cells = Sparse.selection(ravel(indices, grid.shape), len(grid))
        return replace(part, support=grid, matrix=compose(part.matrix, cells))
