"""Where rows lie on a line, and the level of f that each one's target implies."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from .._matrices.base import is_sparse, multiply_transposed
from .._matrices.sparse import Sparse, explicit
from .._support import memory
from .._support.arrays import as_numpy
from ._functionals import FunctionalPart, Functionals
from ._grid import Grid


class Spans(NamedTuple):
    """Stretches of the line. A row has one for each unbroken part of its support, and a point has no length."""

    lower: np.ndarray
    upper: np.ndarray
    level: np.ndarray


@torch.no_grad()
def observed_spans(rows: Functionals, targets: Tensor, output: int) -> Spans:
    """The rows that have a target, read only this output, and do not cancel a constant."""
    entries = {term: _entries(term) for term in rows.parts}
    sizes = {term: np.bincount(row, np.abs(value), len(rows)) for term, (row, _, value) in entries.items()}
    others = [term for term in rows.parts if term.output not in (None, output)]
    values = targets if targets.dim() == 1 else targets[:, output]
    sums = as_numpy(rows.row_sums)
    # Weights that were given in float32 cancel only to about 1e-7.
    drawn = (np.abs(sums) > 1e-6 * sum(sizes.values())) & (sum(sizes[term] for term in others) == 0)
    levels = as_numpy(values - rows.offset) / np.where(drawn, sums, np.nan)
    row, lower, upper = map(np.concatenate, zip(*(_runs(term, *entries[term]) for term in rows.parts), strict=True))
    shown = np.isfinite(levels[row])
    return Spans(lower[shown], upper[shown], levels[row][shown])


def _entries(term: FunctionalPart) -> tuple[np.ndarray, ...]:
    """The rows, columns and values of the entries that are not zero, in row-major order."""
    matrix, (count, width) = term.matrix, term.matrix.shape
    if is_sparse(matrix) and isinstance(sparse := explicit(matrix), Sparse):
        parts = [(sparse.pattern.rows, sparse.pattern.columns, sparse.values)]
    else:
        parts, positions = [], torch.arange(count, device=matrix.device)
        for chunk in memory.spans(count, memory.chunk_length(max(count, width), matrix.device)):
            dense = multiply_transposed(matrix, (positions[:, None] == positions[chunk]).double()).mT
            # A product by FFT leaves rounding error where there should be zeros.
            rows, columns = (dense.abs() > 1e-12 * dense.abs().amax(-1, keepdim=True)).nonzero(as_tuple=True)
            memory.require(
                len(rows), count // len(dense), 3, what="Finding the supports", advice="Pass `observations=False`"
            )
            parts.append((rows + chunk.start, columns, dense[rows, columns]))
    rows, columns, values = map(torch.cat, zip(*parts, strict=True))
    return tuple(as_numpy(each[values != 0]) for each in (rows, columns, values))


def _runs(term: FunctionalPart, rows: np.ndarray, columns: np.ndarray, values: np.ndarray) -> tuple[np.ndarray, ...]:
    """The row and the two ends of each unbroken part. Points that are out of order have no neighbours to skip."""
    line = as_numpy(term.points[:, 0])
    in_order = (np.diff(line) >= 0).all() or (np.diff(line) <= 0).all()
    starts = np.flatnonzero((np.diff(rows, prepend=-1) > 0) | (in_order & (np.diff(columns, prepend=-1) > 1)))
    lower = upper = line[columns]
    if isinstance(term.support, Grid) and len(line) > 1:
        faces, several = as_numpy(term.support.faces[0]), np.bincount(rows)[rows] > 1
        lower, upper = np.where(several, np.sort([faces[columns], faces[columns + 1]], axis=0), lower)
    lower, upper = np.minimum.reduceat(lower, starts), np.maximum.reduceat(upper, starts)
    margins = 0 if isinstance(term.support, Grid) else _margins(line[columns], values, starts, upper - lower)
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
