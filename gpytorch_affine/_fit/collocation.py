"""What a fit must allow for in a differential equation: derivatives that fill a region, and conditions on its edge.

The likelihood of such rows has no upper bound. Conditions such as f = 0 are the likelier the smaller f is, and a tiny f
can have any derivatives, if its lengthscale is below their spacing or if they are called noise. So the lengthscales are
kept well above that spacing, and those conditions count as given and not as data. So does an equation whose right side
is 0 or whose coefficients are learned, which would otherwise favour those that make its left side easy to predict.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import torch
from gpytorch.distributions import MultivariateNormal
from linear_operator import LinearOperator
from linear_operator.operators import DenseLinearOperator, DiagLinearOperator
from scipy.spatial import KDTree
from torch import Tensor

from .._covariances.base import Covariance, to_float64
from .._matrices.base import entry_count, generic_vector, multiply
from .._matrices.sparse import Sparse, explicit
from .._models.base import AffineModel
from .._models.defaults import extent, positive_or
from .._models.ensemble import set_values, values_in
from .._support import parallel
from .._support.arrays import as_numpy
from .._support.autograd import graph_of, leaves_of
from ..maps._functionals import Functionals
from .problem import Problem

if TYPE_CHECKING:
    from .amplitudes import Noise
    from .starts import Starts

_MOST_ENTRIES, _MOST_CONDITIONS = 2**18, 4096
_HIGHEST_ORDER = 6
_CANCELLED = 0.1  # A moment is taken for zero below this share of its terms' sizes.
_LONGEST, _LEAST_SHARE, _STEP_ALLOWANCE = 3.0, 1e-10, 2e3  # The first is in domains.
# A kernel that is far longer along one axis can explain rows on a lattice by ripples that vanish on its lines.
_MOST_UNEVEN, _STEEPNESS = 2.0, 10.0
_WAVE_NUMBER = 5.0  # In radians across the domain.
_ROUNDING, _EXACT = 1e-6, 1e-3  # Shares of the data's variation.
_JITTER, _CLEARANCE = 1e-12, 10.0  # As a share of each row's variance, and how far above that its pivot is kept.
_NOISE_SHARE = 0.1  # A row counts as exact if noise is less than this share of its variance when left out.
_QUIET = 0.3  # A condition is within this share of the variation that the derivatives imply.

# From the rows' prior, the one to take the likelihood under, and what to add to its negative logarithm.
Adjustment = Callable[[MultivariateNormal], tuple[MultivariateNormal, Tensor | float]]


class Collocation(NamedTuple):
    """What is known of such rows.

    Attributes:
        orders: The order of derivative that each row is, exactly or as a finite difference, (R,).
        is_bordered: Whether the rows of lower order lie beside those of the highest, and not densely among them. If
            not, they hold the lengthscales in place themselves.
        spacing: That of the rows of the highest order along each axis, (D,), if it is bordered. It is None too if they
            are differences that join up, since those determine f at their points whatever the kernel.
        edge_spacing: That of the other rows, as a multiple of the spacing of those.
        step: That of their finite differences, as a share of their spacing. Infinite for exact derivatives.
    """

    orders: Tensor
    is_bordered: bool = False
    spacing: Tensor | None = None
    edge_spacing: float = math.inf
    step: float = math.inf

    def limits(self, spacing: Tensor, domain: Tensor, nu: float) -> tuple[Tensor, Tensor]:
        """The least and the greatest lengthscale, for k-th derivatives of a Matérn of order ν or of a smoother kernel.

        Below the least, neighbouring rows would be correlated by under about a third. Past the greatest, the share of
        a row's variance that its neighbours leave, about (spacing / ℓ)^2(ν − k), would be lost in rounding error. That
        comes sooner for the rows of lower order, and for differences, whose terms are far larger than their sum.
        """
        order = int(self.orders.max())
        margin = max(0.5, nu - order)
        lower, upper = spacing * (1.5 + 1.25 * order / margin), _LONGEST * domain
        if nu < math.inf:
            others = min(self.edge_spacing, (_STEP_ALLOWANCE * self.step ** (2 * order)) ** (0.5 / nu))
            upper = upper.minimum(spacing * min(_LEAST_SHARE ** (-0.5 / margin), others * _LEAST_SHARE ** (-0.5 / nu)))
        return lower, upper.maximum(2 * lower)

    @staticmethod
    def of(rows: Functionals) -> Collocation | None:
        """None unless there are a few rows of one order, and some of a lower one."""
        if rows not in _known:
            _known[rows] = Collocation._found_in(rows)
        return _known[rows]

    @staticmethod
    @torch.no_grad()
    def _found_in(rows: Functionals) -> Collocation | None:
        if not _may_hold_derivatives(rows):
            return None
        orders, centres, widths = _shapes(rows)
        highest, ranges = orders == orders.max(), extent(rows)
        inner, outer = (np.unique(as_numpy(centres[each]).round(9), axis=0) for each in (highest, ~highest))
        if len(inner) < 3 or not len(outer):
            return None
        tree, edge = KDTree(inner), KDTree(outer)
        spacing = np.median(tree.query(inner, [2])[0])
        if np.median(edge.query(inner)[0]) < 0.9 * spacing or np.median(tree.query(outer)[0]) > 6 * spacing:
            return Collocation(orders)
        # A lattice may be coarser along one axis.
        steps = [np.median(gaps) if len(gaps := np.diff(np.unique(axis))) else 0.0 for axis in inner.T]
        spacings = ranges.new_tensor(np.maximum(steps, spacing))
        step = float((widths[highest].median(0).values / orders.max() / spacings).max())
        edge_spacing = float(np.median(edge.query(outer, [2])[0]) / spacing)
        return Collocation(orders, True, None if step > 0.9 else spacings * ranges, edge_spacing, step or math.inf)


_known: WeakKeyDictionary[Functionals, Collocation | None] = WeakKeyDictionary()


def derivative_order(rows: Functionals) -> int:
    """How many times f must be differentiable for these rows."""
    found = Collocation.of(rows)
    return rows.highest_order if found is None or found.spacing is None else int(found.orders.max())


def _may_hold_derivatives(rows: Functionals) -> bool:
    """A quick test: some rows are exact derivatives or nearly cancel a constant, and they can be written out."""
    if sum(_entries(part.matrix) for part in rows.parts) > _MOST_ENTRIES:
        return False
    if rows.has_boxes or any(part.matrix.batch_shape or part.points.dim() > 2 for part in rows.parts):
        return False
    rough = rows.evaluate(lambda part: generic_vector(len(part.points), part.points)) - rows.offset
    return rows.has_derivatives or int((rough.abs() > 3 * rows.row_sums.abs()).sum()) > 1


def _entries(matrix: LinearOperator) -> float:
    return int(matrix.tensor.count_nonzero()) if isinstance(matrix, DenseLinearOperator) else entry_count(matrix)


def _shapes(rows: Functionals) -> tuple[Tensor, Tensor, Tensor]:
    """Each row's order, (R,), and its centre and widths as shares of the domain, (R, D).

    The order of a finite difference is that of its first moment Σ aᵢ (xᵢ − centre)ᵏ which does not cancel.
    """
    pieces = []
    for part in rows.parts:
        if isinstance(matrix := explicit(part.matrix), Sparse):
            row, column, weights = matrix.pattern.rows, matrix.pattern.columns, matrix.values
        else:
            row, column = matrix.tensor.nonzero().mT
            weights = matrix.tensor[row, column]
        entries = row, part.points[column], weights, torch.full_like(row, sum(part.order))
        is_read = (weights.nan_to_num() != 0) | bool(part.order)  # A learned coefficient may start at 0.
        pieces.append([each[is_read] for each in entries])
    row, points, weights, exact = map(torch.cat, zip(*pieces, strict=True))
    points = (points - points[:1]) / extent(rows)

    def by_row(values: Tensor, reduction: str) -> Tensor:
        places = row.view(-1, *[1] * (values.dim() - 1)).expand_as(values)
        empty = values.new_zeros(len(rows), *values.shape[1:])
        return empty.scatter_reduce(0, places, values, reduction, include_self=False)

    lower, upper, orders = by_row(points, "amin"), by_row(points, "amax"), by_row(exact, "amax")
    centres, widths = (lower + upper) / 2, upper - lower
    directions = generic_vector(3 * rows.dimension, points).view(-1, 3)
    offsets = ((points - centres[row]) / positive_or(widths, torch.inf)[row]) @ directions
    terms = weights[:, None, None] * offsets.unsqueeze(-1) ** torch.arange(_HIGHEST_ORDER + 1, device=row.device)
    remains = (by_row(terms, "sum").abs() > _CANCELLED * by_row(terms.abs(), "sum")).any(-2)
    return torch.where(orders > 0, orders, remains.int().argmax(-1)), centres, widths


def derivative_gains(problem: Problem, count: int) -> Tensor | None:
    """The ``_gains`` of the problem's ``count`` values, if some are derivatives and so have units of their own."""
    rows = _observed(problem)
    if rows is None or count % len(rows) or not (rows.has_derivatives or Collocation.of(rows)):
        return None
    return _gains(rows).repeat_interleave(count // len(rows), -1)


def _observed(problem: Problem) -> Functionals | None:
    if isinstance(model := problem.model, AffineModel):
        return model.pseudo_observations()[0]
    return problem.parts[0].left.rows if problem.parts else None


@torch.no_grad()
def _gains(rows: Functionals) -> Tensor:
    """How far a smooth f of unit size moves each row: the rms of |A exp(i ω · x)| over D + 1 long waves."""
    ranges = extent(rows)
    directions = torch.cat([torch.diag(torch.ones_like(ranges)), generic_vector(len(ranges), ranges)[:, None]], -1)
    frequencies = _WAVE_NUMBER * directions / directions.norm(dim=0) / ranges.unsqueeze(-1)

    def waves(points: Tensor) -> Tensor:
        return torch.cat([(points @ frequencies).cos(), (points @ frequencies).sin()], -1)

    responses = sum(part.applied_to(waves) for part in rows.parts)
    return positive_or(torch.linalg.vector_norm(responses, dim=-1) / math.sqrt(len(ranges) + 1), 1.0)


def prepare_collocation(problem: Problem, starts: Callable[[], Starts]) -> Adjustment | None:
    """Move the starts within their limits, and return how the likelihood is to be adjusted, if at all."""
    if (rows := _observed(problem)) is None or (found := Collocation.of(rows)) is None:
        return None
    equation = _equation_in(rows, found.orders)
    is_learned = equation is not None and _is_learned(equation)
    with torch.no_grad():
        starts().scales.move_within_limits()
        conditions = _conditions(problem, rows, found, starts().noises, is_learned)

    def adjusted(prior: MultivariateNormal) -> tuple[MultivariateNormal, Tensor | float]:
        penalty = 0.0 if found.spacing is None else len(rows) * _unevenness(starts())
        if conditions is None:
            return prior, penalty
        # Both determinants take one jitter. Rounding error would not cancel between them, and a search would seek it.
        covariance = prior.lazy_covariance_matrix
        jitter = _JITTER * to_float64(covariance).diagonal()
        penalty = penalty + _cost_of_giving(problem, to_float64(covariance), jitter, *conditions)
        return type(prior)(prior.mean, covariance + DiagLinearOperator(jitter)), penalty

    return None if conditions is None and found.spacing is None else adjusted


def _equation_in(rows: Functionals, orders: Tensor) -> Functionals | None:
    """The rows of the highest order, unless they are only readings of a slope."""
    highest = rows.select((orders == orders.max()).nonzero()[:, 0])
    terms = [multiply(part.matrix, generic_vector(len(part.points), rows.offset)[:, None]) for part in highest.parts]
    return highest if orders.max() > 1 or (torch.cat(terms, -1).count_nonzero(-1) > 1).any() else None


def _is_learned(rows: Functionals) -> bool:
    """Whether these rows, and not just others of the same map, depend on a parameter."""
    values = rows.evaluate(lambda part: generic_vector(len(part.points), part.points))
    if not values.requires_grad:
        return False
    leaves = list(leaves_of(graph_of([values.grad_fn])))
    slopes = torch.autograd.grad(values @ generic_vector(len(values), values), leaves, retain_graph=True)
    return any(each.to_dense().any() for each in slopes)


@torch.no_grad()
def widen_to_worst_row(problem: Problem, starts: Starts) -> None:
    """Raise the ensemble's output scales until no exact row of an equation, left out, is missed by over one deviation.

    The likelihood sets them by the average row. But an error made at the roughest place, such as a corner or a boundary
    layer, spreads through the whole solution. If all rows are exact, the posterior mean stays as it is.
    """
    model, rows = problem.model, _observed(problem)
    if rows is None or problem.noise is None or problem.targets.shape != (len(rows),) or len(rows) > _MOST_CONDITIONS:
        return
    found = Collocation.of(rows)
    if found is None or not found.is_bordered or _equation_in(rows, found.orders) is None:
        return
    if not model.ensemble.applies_to(model):
        return
    left_out, fitted = model.leave_one_out(), values_in(model)
    misses = left_out.standardised.nan_to_num(0, 0, 0) * (problem.noise() < _NOISE_SHARE * left_out.variance)
    parallel.current_team().follow_(factor := misses.square().max().clamp_min(1))
    for member in model.ensemble.members if factor > 1 else ():
        set_values(model, member)
        for parameter in starts.natural_amplitudes:
            starts.parameters[parameter] = factor * starts.parameters[parameter]
        member.copy_(values_in(model))
    set_values(model, fitted)
    model.prediction_strategy = None


def _unevenness(starts: Starts) -> Tensor | float:
    """A steep wall where a kernel's lengthscales, counted in spacings, differ by more than ``_MOST_UNEVEN``."""
    total: Tensor | float = 0.0
    for parameter, _, limits, _ in starts.scales.lengths:
        if limits is not None and (constraint := starts.parameters.constraints[parameter]) is not None:
            logs = (constraint.transform(parameter) / limits.lower).log()
            excess = logs.unsqueeze(-1) - logs.unsqueeze(-2) - math.log(_MOST_UNEVEN)
            total = total + _STEEPNESS * excess.relu().square().sum()
    return total


def _conditions(
    problem: Problem, rows: Functionals, found: Collocation, noises: list[Noise], is_learned: bool
) -> tuple[Tensor, ...] | None:
    """The places of the rows that count as given, and their noise variances. Or None.

    If a constant f satisfies the rows of the highest order, they are those, and the exact rows that it satisfies too.
    If they are an equation that ``is_learned``, they are those and all exact rows, so that the readings alone judge it.
    Otherwise they are the rows on the edge in which f is nearly constant.
    A noise that is learned is replaced by their own scatter, so that the likelihood still finds it.
    """
    if problem.targets.shape != (len(rows),) or problem.noise is None:
        return None
    orders, gains, known = found.orders, _gains(rows), problem.noise().expand(len(rows))
    highest, sums, targets = orders == orders.max(), rows.row_sums, problem.targets - rows.offset
    masks = [mask for learned in noises for mask in learned.masks.bool()]

    def size(values: Tensor, among: Tensor) -> Tensor:
        return (values / gains)[among].square().nanmean().sqrt()

    def noise(values: Tensor, among: Tensor) -> Tensor:
        variances = known
        for mask in masks:
            variances = torch.where(mask, values[mask & among].square().nanmean(), variances)
        return variances

    levels = (targets / sums).where(sums.abs() > _ROUNDING * gains, torch.nan)  # The constant that each row asks for.
    own, others = (levels[each & levels.isfinite()] for each in (highest, ~highest))
    exact = levels[(known == 0) & levels.isfinite()]
    level = next((each.mode().values for each in (own, exact, others) if len(each)), 0.0)
    values = targets - sums * level
    outer = size(values, ~highest)
    is_exact = noise(values, values.isfinite()).sqrt() < _EXACT * outer * gains
    if size(values, highest) < _ROUNDING * outer:
        is_condition = highest | (is_exact & (values.abs() < _EXACT * outer * gains))
    elif is_learned:
        # If the readings are exact too, they cannot be told from the boundary's values, and all of those judge it.
        is_condition = highest | (is_exact & ((orders > 0) | ~is_exact[~highest].all()))
        values = values.masked_fill(highest, 0.0)  # A source is no scatter.
    else:
        values = targets - sums * levels[orders == 0].nanmedian().nan_to_num()
        is_condition = ~highest & (values.abs() < _QUIET * size(values, highest) * gains * found.is_bordered)
    places = (is_condition & values.isfinite()).nonzero()[:, 0]
    return (places, noise(values, is_condition)[places]) if 0 < len(places) <= _MOST_CONDITIONS else None


def _cost_of_giving(problem: Problem, prior: Covariance, jitter: Tensor, given: Tensor, noise: Tensor) -> Tensor:
    """−½ log det S of the ``given`` rows, which cancels their share of the loss if they lie on the prior's mean.

    To that is added a steep wall where any row's own variance nears the jitter, which the posterior will not have.
    """
    assert problem.noise is not None
    others = problem.targets.isfinite().index_fill(0, given, False).nonzero()[:, 0][:_MOST_CONDITIONS]
    places = torch.cat([given, others])
    added = torch.cat([noise, problem.noise().expand(len(problem.targets))[others]]) + jitter[..., places]
    pivots = torch.linalg.cholesky(prior._select(places, places).to_dense() + torch.diag_embed(added))
    logs = pivots.diagonal(0, -2, -1).log()
    nearness = (_CLEARANCE * jitter[..., places]).clamp_min(1e-300).log() - 2 * logs
    return _STEEPNESS * nearness.relu().square().sum() - logs[..., : len(given)].sum()
