"""Λ = A exp f + b as a sparse matrix of exposures on the points that it reads, and rates rescaled to given totals."""

from __future__ import annotations

from collections.abc import Callable
from copy import copy
from dataclasses import replace
from functools import cached_property

import numpy as np
import torch
from scipy.spatial import KDTree
from torch import Tensor

from .._matrices.algebra import compacted
from .._matrices.sparse import Sparse, explicit
from .._support import memory
from .._support.arrays import as_numpy
from ..maps._functionals import Boxes, Functionals, joined, stacked
from ..maps._grid import Grid
from ..maps._overlay import Regions
from .defaults import extent

_SAME_PLACE = 1e-9  # As a share of the points' range.
_RAKING_STEPS, _STEPS_FOR_NOISY_ROWS, _CG_STEPS = 60, 4, 200
_KEPT_TO = 1e-11
_DAMPING = 1e-3  # Noisy rows may contradict each other.


def check_exposures(rows: Functionals) -> None:
    """Raise unless A and b are at least 0."""
    matrix = explicit(joined(rows.parts).matrix)
    if ((matrix.values if isinstance(matrix, Sparse) else matrix.tensor) < 0).any() or (rows.offset < 0).any():
        raise ValueError(
            "The map has negative weights or offsets; expected exposures of at least 0, to sum rates. For a "
            "difference of rates, apply the map to draws: `map.apply(model.rate(map.points).sample((1000,)))`."
        )


class Exposures:
    """Λ = A exp f + b, on only the N points that it reads.

    Args:
        rows: Functionals with no boxes, and with a row for each output.
        kept: If given, the other rows are left empty, and points that coincide are merged.

    Attributes:
        points: f at those points.
        matrix: A, (R, N).
        offset: b, (R,).
        observed: For a query whose nodes tile some observed boxes or regions: which rows those are, and their
            exposures on the same points.
    """

    observed: tuple[Tensor, Exposures] | None = None

    def __init__(self, rows: Functionals, kept: Tensor | None = None) -> None:
        self._rows, self.offset = rows, rows.offset
        whole = explicit(joined(rows.parts).matrix)
        if isinstance(whole, Sparse):
            owners, columns, values = whole.pattern.rows, whole.pattern.columns, whole.values
        else:
            owners, columns = _are_entries(whole.tensor).nonzero().unbind(-1)
            values = whole.tensor[owners, columns]
        chosen = _are_entries(values)
        if kept is not None:
            chosen = chosen & kept[owners]
            if len(columns) and (len(rows.parts) > 1 or not isinstance(rows.parts[0].support, Grid)):
                places = self._scaled(_coordinates(rows))
                columns = _nearest(KDTree(places), places, columns)[1][columns]
        matrix = Sparse.from_entries(owners[chosen], columns[chosen], values[chosen], whole.shape[-2:])
        self.matrix, self._used = compacted(matrix)
        singles = [Functionals.at(part.support) for part in rows.parts]
        singles = [
            replace(each, parts=(replace(each.parts[0], output=part.output, spacing=part.spacing),))
            for each, part in zip(singles, rows.parts, strict=True)
        ]
        self.points = stacked(singles).select(self._used).trimmed(grids=False)

    @staticmethod
    def beside(rows: Functionals, count: int) -> Exposures:
        """Of all rows after the first ``count``, which are observed, with those of them that share their nodes."""
        whole, positions = Exposures(rows), torch.arange(len(rows), device=rows.offset.device)
        met = (whole.matrix.detach() @ whole.read_by(positions >= count).double())[:count].nonzero().squeeze(-1)
        both = Exposures(rows.select(torch.cat([met, positions[count:]])))
        query = both._of_rows(positions[len(met) : len(both.offset)])
        query.observed = (met, both._of_rows(positions[: len(met)])) if len(met) else None
        return query

    def _of_rows(self, positions: Tensor) -> Exposures:
        """Some of the rows, on all of these points."""
        result = copy(self)
        result.matrix = Sparse.selection(positions, len(self.offset)).times_sparse(self.matrix)
        result.offset = self.offset[positions]
        return result

    def shares(self, log_rates: Tensor, with_offset: bool = True) -> tuple[Sparse, Tensor]:
        """π, each point's share of each row, (R, N), and the rows' log Λ, (R,), for these log rates, (N,)."""
        pattern, offset = self.matrix.pattern, self.offset * with_offset
        logs = log_rates[pattern.columns]
        largest = offset.detach().log().scatter_reduce(0, pattern.rows, logs.detach(), "amax").nan_to_num(neginf=0.0)
        parts = self.matrix.values * (logs - largest[pattern.rows]).exp()
        totals = (offset * (-largest).clamp_max(700).exp()).index_add(0, pattern.rows, parts)
        divisors = totals.where(totals > 0, 1.0)
        log_totals = (divisors.log() + largest).where(totals != 0, -torch.inf)
        return Sparse(parts / divisors[pattern.rows], pattern=pattern), log_totals

    def read_by(self, rows: Tensor) -> Tensor:
        """Whether each point has weight in any of the rows of this mask."""
        return self.matrix.detach().mT @ rows.double() > 0

    def find(self, other: Exposures, boxes: list[tuple[Boxes, int | None]]) -> tuple[Tensor, Tensor, Tensor]:
        """For each of the other's points: which of these stands for it, whether they coincide, and whether any does.

        A point in one of the ``boxes`` (each with its output) is stood for by the node nearest to the box's centre.
        In a region it is the node nearest to the point.
        """
        places = _coordinates(other._rows)[other._used]
        distances, found = _nearest(self._tree, self._scaled(places), other._used)
        is_same = is_inside = distances < 10 * _SAME_PLACE
        for each, output in boxes:
            for span in memory.spans(len(places), memory.chunk_length(each.lower.numel(), places.device)):
                within, centres = _stand_ins(each, places[span, :-1])
                within &= (places[span, -1] == (output or 0)) & ~is_inside[span]
                centres = torch.cat([centres, places[span, -1:]], -1)
                found[span] = _nearest(self._tree, self._scaled(centres), found)[1].where(within, found[span])
                is_inside = is_inside.slice_scatter(is_inside[span] | within, 0, span.start, span.stop)
        return found.where(is_inside, 0), is_same, is_inside

    @cached_property
    def _tree(self) -> KDTree:
        return KDTree(self._scaled(_coordinates(self._rows)[self._used]), balanced_tree=False)

    def _scaled(self, coordinates: Tensor) -> np.ndarray:
        """Coordinates as shares of these points' range, rounded so that those which nearly coincide do."""
        origin, ranges = self._frame
        return as_numpy(((coordinates - origin) / ranges / _SAME_PLACE).round() * _SAME_PLACE)

    @cached_property
    def _frame(self) -> tuple[Tensor, Tensor]:
        return _coordinates(self._rows)[:1].sum(0), torch.nn.functional.pad(extent(self._rows), (0, 1), value=1.0)

    @torch.no_grad()
    def raked(self, log_rates: Tensor, log_totals: Tensor, is_exact: Tensor) -> Tensor:
        """The changes Δ in some log rates, (N, k), after which A exp(f + Δ) has these totals, (R, k). NaN is no total.

        Each Gauss-Newton step is the least in Σ ωⱼ Δⱼ², for ωⱼ the sum of point j's shares. Rows that do not overlap
        take one step, which is to scale each by a constant. Rows that are not exact give way to those that are.
        """
        change, is_given = torch.zeros_like(log_rates), log_totals.isfinite()
        damping = _DAMPING * ~is_exact.unsqueeze(-1)
        for step in range(_RAKING_STEPS):
            rates = (log_rates + change).exp()
            totals = self.matrix @ rates
            misses = (log_totals - totals.log()).where(is_given & (totals > 0), 0.0)
            if not ((misses if step < _STEPS_FOR_NOISY_ROWS else misses[is_exact]).abs() > _KEPT_TO).any():
                break
            inverse = (1 / totals).where(is_given & (totals > 0), 0.0)
            change += _raking_step(self.matrix, rates, inverse, misses, damping)
        return change


def _raking_step(matrix: Sparse, rates: Tensor, inverse: Tensor, misses: Tensor, damping: Tensor) -> Tensor:
    """Ω⁻¹ πᵀ (π Ω⁻¹ πᵀ + damping)⁻¹ misses, for π = diag(inverse) A diag(rates) in each column."""
    transposed = matrix.mT
    weights = (transposed @ inverse).clamp_min(1e-300)

    def spread(values: Tensor) -> Tensor:
        return transposed @ (inverse * values) / weights

    solved = _conjugate_gradients(lambda each: inverse * (matrix @ (rates * spread(each))) + damping * each, misses)
    step = spread(solved)
    limit = misses.abs().amax(0).clamp_min(1)  # Overlapping rows can ask for far more than is safe.
    return step * (limit / step.abs().amax(0)).clamp_max(1)


def _conjugate_gradients(times: Callable[[Tensor], Tensor], rhs: Tensor) -> Tensor:
    """A rough solve, to a thousandth, with a different positive semi-definite matrix for each column."""
    solution, residual, direction = torch.zeros_like(rhs), rhs, rhs
    first = size = rhs.square().sum(0)
    for _ in range(_CG_STEPS):
        if not (is_open := size > 1e-6 * first).any():
            break
        product = times(direction)
        curvature = (direction * product).sum(0)
        length = (size / curvature).where(is_open & (curvature > 1e-12 * size), 0.0)
        solution, residual = solution + length * direction, residual - length * product
        size, before = residual.square().sum(0) * (length > 0), size
        direction = residual + (size / before).nan_to_num() * direction
    return solution


def _stand_ins(boxes: Boxes, points: Tensor) -> tuple[Tensor, Tensor]:
    """Whether each point lies in any of the boxes or regions, and a place whose nearest node is in the same one."""
    if isinstance(boxes, Regions):
        return torch.as_tensor(boxes.shapes.hold(as_numpy(points)), device=points.device), points
    within = ((points[:, None] >= boxes.lower) & (points[:, None] < boxes.upper)).all(-1)
    return within.any(-1), ((boxes.lower + boxes.upper) / 2)[within.byte().argmax(-1)]


def _are_entries(weights: Tensor) -> Tensor:
    """Which weights count. A learned one may be zero only for now."""
    return torch.ones_like(weights, dtype=torch.bool) if weights.requires_grad else weights != 0


def _coordinates(rows: Functionals) -> Tensor:
    """The points of all parts, each with its output as a last coordinate."""
    return torch.cat([torch.nn.functional.pad(p.points.detach(), (0, 1), value=p.output or 0) for p in rows.parts])


def _nearest(tree: KDTree, places: np.ndarray, like: Tensor) -> tuple[Tensor, Tensor]:
    """The distance to the tree's nearest point, which is infinite if it has none, and that point's position."""
    distances, positions = tree.query(places)
    return torch.as_tensor(distances, device=like.device), torch.as_tensor(positions, device=like.device).long()
