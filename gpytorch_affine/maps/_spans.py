"""Where rows lie on a line, and the level of f that each one's target implies."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from .._matrices.base import is_sparse, multiply_transposed
from .._matrices.sparse import explicit
from .._support import memory
from .._support.arrays import as_numpy
from ._functionals import FunctionalPart, Functionals
from ._grid import Grid


class Spans(NamedTuple):
    """Intervals to draw, each at the level (y − b) / (A 1) of f that its row's target y implies.

    A row has one interval for each unbroken part of its support. That of a single point has no length.
    """

    lower: np.ndarray
    upper: np.ndarray
    level: np.ndarray


@torch.no_grad()
def observed_spans(rows: Functionals, targets: Tensor, output: int) -> Spans:
    """The intervals of the rows that have a target, read only this output, and whose weights do not sum to 0."""
    entries = {part: _entries(part) for part in rows.parts}
    sizes = {part: np.bincount(row, np.abs(value), len(rows)) for part, (row, _, value) in entries.items()}
    others = [part for part in rows.parts if part.output not in (None, output)]
    values = targets if targets.dim() == 1 else targets[:, output]
    sums = as_numpy(rows.row_sums)
    # Weights that were given in float32 cancel only to about 1e-7.
    drawn = (np.abs(sums) > 1e-6 * sum(sizes.values())) & (sum(sizes[part] for part in others) == 0)
    levels = as_numpy(values - rows.offset) / np.where(drawn, sums, np.nan)
    row, lower, upper = map(np.concatenate, zip(*(_runs(part, *entries[part]) for part in rows.parts), strict=True))
    shown = np.isfinite(levels[row])
    return Spans(lower[shown], upper[shown], levels[row][shown])


def _entries(part: FunctionalPart) -> tuple[np.ndarray, ...]:
    """The rows, columns and values of the entries that are not zero, in row-major order."""
    matrix, (count, width) = part.matrix, part.matrix.shape
    if is_sparse(matrix):
        sparse = explicit(matrix)
        pieces = [(sparse.pattern.rows, sparse.pattern.columns, sparse.values)]
    else:
        pieces, positions = [], torch.arange(count, device=matrix.device)
        for chunk in memory.spans(count, memory.chunk_length(max(count, width), matrix.device)):
            dense = multiply_transposed(matrix, (positions[:, None] == positions[chunk]).double()).mT
            # A product by FFT leaves rounding error where there should be zeros.
            rows, columns = (dense.abs() > 1e-12 * dense.abs().amax(-1, keepdim=True)).nonzero(as_tuple=True)
            memory.require(
                len(rows), count // len(dense), 3, what="Finding the supports", advice="Pass `observations=False`"
            )
            pieces.append((rows + chunk.start, columns, dense[rows, columns]))
    rows, columns, values = map(torch.cat, zip(*pieces, strict=True))
    return tuple(as_numpy(each[values != 0]) for each in (rows, columns, values))


def _runs(part: FunctionalPart, rows: np.ndarray, columns: np.ndarray, values: np.ndarray) -> tuple[np.ndarray, ...]:
    """The row, lower end and upper end of each run of adjacent points. Unsorted points give one run a row."""
    line = as_numpy(part.points[:, 0])
    in_order = (np.diff(line) >= 0).all() or (np.diff(line) <= 0).all()
    starts = np.flatnonzero((np.diff(rows, prepend=-1) > 0) | (in_order & (np.diff(columns, prepend=-1) > 1)))
    lower = upper = line[columns]
    if isinstance(part.support, Grid) and len(line) > 1:
        faces, several = as_numpy(part.support.faces[0]), np.bincount(rows)[rows] > 1
        lower, upper = np.where(several, np.sort([faces[columns], faces[columns + 1]], axis=0), lower)
    lower, upper = np.minimum.reduceat(lower, starts), np.maximum.reduceat(upper, starts)
    margins = 0 if isinstance(part.support, Grid) else _margins(line[columns], values, starts, upper - lower)
    return rows[starts], lower - margins, upper + margins


def _margins(points: np.ndarray, values: np.ndarray, starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """How far each run's interval reaches past its ends, if it is a Gauss-Legendre rule, as in ``maps.boxes``."""
    counts, margins = np.diff(starts, append=len(points)), np.zeros(len(starts))
    for count in np.unique(counts[(counts > 2) & (counts <= 100)]):  # Any two equal weights would pass for a rule.
        runs = np.flatnonzero(counts == count)
        places = starts[runs, None] + np.arange(count)
        nodes, weights = np.polynomial.legendre.leggauss(count)
        half = lengths[runs, None] / (2 * nodes[-1])
        at_nodes = np.abs(points[places] - points[places[:, :1]] - half * (nodes - nodes[0])) <= 1e-6 * half
        by_weights = np.isclose(values[places] / values[places[:, :1]], weights / weights[0])
        margins[runs] = (at_nodes & by_weights).all(-1) * half[:, 0] * (1 - nodes[-1])
    return margins
