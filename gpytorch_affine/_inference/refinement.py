"""Refining the quadrature rules over boxes until the posterior converges.

A rule that is accurate relative to the prior's variance may not be relative to the posterior's, which is smaller.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from .._covariances.base import Covariance
from .._priors.integrals import Nodes, has_regions, region_meshes
from .._priors.terms import CovarianceTerm
from ..maps._functionals import Functionals
from ..maps._quadrature import QuadratureError
from .nearby import uncorrected

T = TypeVar("T")

# A finer rule may move a posterior mean by this share of its deviation, and a variance by this share of itself.
_TOLERANCE, _TOLERANCE_OF_THE_FINEST = 0.02, 0.05
# A row with no posterior variance may move by this share of its prior deviation: at first, and at most.
_FLOORS = (1e-6, 1e-4)
# A row that exact rows fix keeps its mean under any rule, and its deviation is only the error of fast summation, which
# more nodes do not lower. These shares of the prior deviation tell such a row.
_FIXED_MOVE, _FIXED_DEVIATION = 1e-10, 1e-2
_CHECKED_ROWS = 64
_MOST_WORK, _MOST_GROWTH = 4e9, 32  # Kernel values in one posterior, or that many times those of the first rules.


class Levels(NamedTuple):
    """How many times the rules of the query, and of the observed rows, have been refined."""

    query: int = 0
    observed: int = 0


# How many times the observed rows' own rules are refined, or the terms of their covariance on a query's nodes.
Level = int | list[CovarianceTerm]


class Moments(NamedTuple):
    """A posterior's (..., R) means, and a function from positions to their posterior and prior variances."""

    mean: Tensor
    variances: Callable[[Tensor], tuple[Tensor, Tensor]]

    @staticmethod
    def of(posterior: tuple[Tensor, Covariance]) -> Moments:
        def variances(rows: Tensor) -> tuple[Tensor, Tensor]:
            covariance = posterior[1]._getitem(rows, rows)
            return covariance.diagonal(), covariance.unconditioned().diagonal()

        return Moments(posterior[0], variances)

    @staticmethod
    def independent(mean: Tensor, variances: Tensor) -> Moments:
        """Moments with given (..., R) variances, which also stand in for the prior's."""
        return Moments(mean, lambda rows: (variances[..., rows],) * 2)


def with_true_integrals(
    parts: list[CovarianceTerm],
    condition: Callable[[list[CovarianceTerm], Level], T],
    moments: Callable[[T], Moments],
    sides: Sequence[str] = Levels._fields,
) -> T:
    """A posterior on nodes that are fine enough for it.

    Args:
        parts: The terms of the covariance of a query (left) with the observed rows (right).
        condition: Gives the posterior, from those terms on nodes and the level of the observed rows' rules.
        moments: Gives the means and variances by which two such posteriors are compared.
        sides: Whose rules may be refined.
    """
    if not any(part.has_boxes for part in parts):
        return condition(parts, 0)
    exact, parts = [part for part in parts if not part.has_boxes], [part for part in parts if part.has_boxes]
    if "query" in sides and any(has_regions(part.left.rows) and has_regions(part.right.rows) for part in parts):
        return _on_one_overlay(parts, exact, condition, moments)
    observed = [part.term.nodes(part.right.rows) for part in parts]
    asked = [part.term.nodes(part.left.rows, beside) for part, beside in zip(parts, observed, strict=True)]
    has_boxes = {
        "query": any(part.left.rows.has_boxes for part in parts),
        "observed": any(part.right.rows.has_boxes for part in parts),
    }

    def on_nodes(levels: Levels) -> tuple[Callable[[], T], float]:
        pairs = [(left.rows(*levels), right.rows(levels.observed)) for left, right in zip(asked, observed, strict=True)]
        resolved = [part.with_rows(*pair) for part, pair in zip(parts, pairs, strict=True)]
        return lambda: condition(resolved + exact, levels.observed), max(work(*pair) for pair in pairs)

    return refined(on_nodes, [side for side in sides if has_boxes[side]], moments)


def _on_one_overlay(
    parts: list[CovarianceTerm],
    exact: list[CovarianceTerm],
    condition: Callable[[list[CovarianceTerm], Level], T],
    moments: Callable[[T], Moments],
) -> T:
    """``with_true_integrals`` from regions to regions, which cut each other. Sums of either side then hold exactly."""
    nodes = []
    for term, left, right in parts:
        regions = region_meshes([right.rows, left.rows], term.variances)
        observed = Nodes(right.rows, term.variances, None, regions, term.leaf)
        nodes.append((Nodes(left.rows, term.variances, observed, regions, term.leaf), observed))

    def on_nodes(levels: Levels) -> tuple[Callable[[], T], float]:
        level = levels.query - 1  # No solve is kept for later, so the first rules are checked against coarser ones.
        pairs = [(left.rows(level, level), right.rows(level)) for left, right in nodes]
        resolved = [part.with_rows(*pair) for part, pair in zip(parts, pairs, strict=True)] + exact
        own = [part._replace(left=part.right) for part in resolved]
        return lambda: condition(resolved, own), max(work(*pair) for pair in pairs)

    return refined(on_nodes, ["query"], moments, finest=True)


def work(query: Functionals, observed: Functionals) -> float:
    """Roughly how many kernel values a query's means and variances take."""
    asked, seen = (sum(term.matrix.shape[-1] for term in rows.parts) for rows in (query, observed))
    return asked * (seen + asked / max(1, len(query))) + seen**2 / 2


def refined(
    prepare: Callable[[Levels], tuple[Callable[[], T], float]],
    sides: Sequence[str],
    moments: Callable[[T], Moments],
    finest: bool = False,
) -> T:
    """The posterior under the first rules that refining on any one of ``sides`` leaves unchanged, to the tolerance.

    ``prepare(levels)`` gives a function that computes the posterior with those rules, and the ``work`` that it takes.
    ``finest`` gives the posterior that they were last checked against instead, whose error is a fraction of the change.
    """
    levels, settled, tolerance = Levels(), 0, _TOLERANCE_OF_THE_FINEST if finest else _TOLERANCE
    compute, first_work = prepare(levels)
    current = trial = compute()
    for side in itertools.cycle(sides):
        if settled == len(sides):
            break
        finer = levels._replace(**{side: getattr(levels, side) + 1})
        compute, needed = prepare(finer)
        if needed > max(_MOST_WORK, _MOST_GROWTH * first_work):
            raise QuadratureError(
                f"The posterior is too sharp for any affordable rule over the {side} boxes or regions: more nodes "
                f"still change it by over {tolerance:g} standard deviations. Use smaller or fewer, a smoother kernel "
                "or more noise, or accept a fixed rule with `maps.boxes(..., nodes=...)`."
            )
        trial = compute()
        floor = min(_FLOORS[0] * 2 ** sum(levels), _FLOORS[1])
        agree = partial(_agree, moments(current), moments(trial), tolerance, floor)
        with uncorrected() as bounds:  # With many rows, correcting the variances would take longer than both solves.
            has_settled = agree()
        if has_settled or (bounds and agree()):
            settled += 1
        else:
            levels, current, settled = finer, trial, 0
    return trial if finest else current


@torch.no_grad()
def _agree(coarse: Moments, fine: Moments, tolerance: float, floor: float) -> bool:
    """Whether max(|Δ mean|, 2 |Δ σ|) ≤ tolerance σ + ``floor`` σ_prior, with σ the finer rule's posterior deviation.

    Only evenly spaced rows are checked, and those whose means moved most.
    """
    moves = (fine.mean - coarse.mean).abs().nan_to_num()
    if not moves.numel():
        return True
    count = moves.shape[-1]
    largest = moves.reshape(-1, count).amax(0).topk(min(count, _CHECKED_ROWS)).indices
    rows = torch.cat([largest, torch.arange(0, count, max(1, count // _CHECKED_ROWS), device=moves.device)]).unique()
    before, _, after, prior = (each.clamp_min(0).sqrt() for each in (*coarse.variances(rows), *fine.variances(rows)))
    changes = moves[..., rows].maximum(2 * (after - before).abs())
    is_fixed = (moves[..., rows] <= _FIXED_MOVE * prior) & (before.maximum(after) <= _FIXED_DEVIATION * prior)
    return not ((changes > tolerance * after + floor * prior) & ~is_fixed).any()
