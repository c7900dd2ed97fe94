"""``Posterior``: a GP prior conditioned on noisy functionals, for ready models, fantasies and users' own models."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import TypeVar

import torch
from gpytorch.kernels import Kernel
from scipy.spatial import KDTree
from torch import Tensor

from .._covariances.algebra import Diagonal
from .._covariances.base import Covariance
from .._matrices.base import generic_vector
from .._matrices.gaps import multiply_with_gaps
from .._planning.plan import Solvers
from .._priors.draws import JointDraws
from .._priors.terms import CovarianceTerm, KernelTerm, check_comparable, pull_back, query_covariances, total_covariance
from .._routes.tiles.evaluate import evaluate, takes_batches
from .._solvers.base import System
from .._support.arrays import as_numpy
from .._support.autograd import outside_inference_mode
from .._support.modules import holds_user_code
from ..maps._functionals import FunctionalPart, Functionals
from .covariance import above_rounding
from .observations import Observations
from .refinement import Level, Moments, with_true_integrals

T = TypeVar("T")
MeanAndCovariance = tuple[Tensor, Covariance]

_SPREAD_POINTS, _CHUNK, _FEW_POINTS = 16, 128, 4096


class Conditioned:
    """A flattened kernel, and functionals that something is known about. A subclass says what is known.

    Args:
        terms: From ``frozen_terms`` for a posterior that is kept, or ``flatten_kernel`` for one with gradients.
        rows: The functionals. They are pulled back to each leaf once, here.
    """

    def __init__(self, terms: list[KernelTerm], rows: Functionals) -> None:
        # A copy of the rows, so that no query is the same object and taken for a symmetric pair.
        self.terms, self.rows = terms, Functionals(rows.parts, rows.offset)
        self._parts = [
            CovarianceTerm(term, each, each) for term, each in zip(terms, pull_back(terms, self.rows), strict=True)
        ]
        self._signature = signature(terms, [part.left.rows for part in self._parts])

    def cross_terms(self, query: Functionals, terms: list[KernelTerm] | None = None) -> list[CovarianceTerm]:
        """The terms of Cov(query, rows). ``terms`` may be those of an equal kernel, for gradients to that one."""
        check_comparable(query, self.rows)
        terms = terms or self.terms
        return list(map(CovarianceTerm, terms, pull_back(terms, query), (part.right for part in self._parts)))

    def at(self, query: Functionals, mean: Tensor, basis: Tensor | None = None) -> MeanAndCovariance:
        """A query's posterior, given its flat prior mean (..., Q) and any trend basis (Q, p). All are float64."""
        return self.on_nodes(self.cross_terms(query), mean, basis)[0]

    def on_nodes(
        self, parts: list[CovarianceTerm], mean: Tensor, basis: Tensor | None
    ) -> tuple[MeanAndCovariance, list[CovarianceTerm], Level]:
        """The posterior on quadrature rules that are fine enough for it, and the arguments of ``given`` for those."""
        return with_true_integrals(
            parts,
            lambda parts, level: (self.given(parts, level, mean, basis), parts, level),
            lambda result: Moments.of(result[0]),
        )

    def given(self, parts: list[CovarianceTerm], level: Level, mean: Tensor, basis: Tensor | None) -> MeanAndCovariance:
        """A query's posterior from its ``cross_terms`` on nodes, with the rows' rules refined ``level`` times."""
        raise NotImplementedError

    def is_current(self) -> bool:
        """Whether the kernel is still the one that was conditioned.

        Frozen terms share a user's functions, which may read a closure or a dict that has changed since. A query
        would then join new covariances to the old solve. Stock modules cannot change, and cost nothing to check.
        """
        if not self._signature:
            return True
        with torch.no_grad():
            now = signature(self.terms, [each.rows for each in pull_back(self.terms, self.rows)])
        return len(now) == len(self._signature) and all(map(agree, self._signature, now))


@torch.no_grad()
def signature(terms: list[KernelTerm], pulled: list[Functionals]) -> list[Tensor]:
    """What a user's code gives now: a random projection of each pulled-back matrix, and ``_probed`` of each leaf."""
    values: list[Tensor] = []
    for term, rows in zip(terms, pulled, strict=True):
        if any(map(holds_user_code, term.transforms)):
            values += map(_projected, rows.parts)
        if holds_user_code(term.leaf.kernel) and not term.leaf.stateful:
            values += (_probed(term.leaf.kernel, part.points) for part in rows.parts if part.points.numel())
    return values


def _probed(kernel: Kernel, points: Tensor) -> Tensor:
    """Each point's covariances, added up, with some points that include itself and its nearest neighbour.

    A change at any one point shows in them, however short the kernel's range, at a cost linear in the points.
    """
    count, first = points.shape[-2], as_numpy(points.reshape(-1, *points.shape[-2:])[0])
    nearest = torch.as_tensor(KDTree(first).query(first, [min(2, count)])[1][:, 0], device=points.device)
    few, others = points[..., :: count // _SPREAD_POINTS + 1, :], points[..., nearest, :]
    values = partial(evaluate, kernel, selected=True)
    if count > _FEW_POINTS and takes_batches(kernel, points):  # Each point then meets only its own two partners.
        batches = zip(points.split(_FEW_POINTS), torch.stack([points, others], 1).split(_FEW_POINTS), strict=True)
        return torch.cat([values(own, few).sum(1) + values(own[:, None], near).sum((1, 2)) for own, near in batches])
    chunks = zip(points.split(_CHUNK, -2), others.split(_CHUNK, -2), strict=True)
    return torch.cat([values(own, torch.cat([own, near, few], -2)).sum(-1) for own, near in chunks], -1)


def _projected(part: FunctionalPart) -> Tensor:
    if part.boxes is not None:  # Their transforms wait for the nodes, and so are not in the matrix.
        return part.row_sums
    return multiply_with_gaps(part.matrix, generic_vector(part.matrix.shape[-1], part.matrix).unsqueeze(-1))


def agree(before: Tensor | None, now: Tensor | None) -> bool:
    """Whether two evaluations differ by no more than the order of a sum could explain."""
    if before is None or now is None:
        return before is now
    size = float(before.detach().nan_to_num(0, 0, 0).abs().max()) if before.numel() else 0.0
    return before.shape == now.shape and torch.allclose(before, now, rtol=0, atol=1e-13 * size, equal_nan=True)


class Posterior(Conditioned):
    """The posterior given targets = rows + H β + noise, with a flat prior on β. It is solved once, and immutable.

    Args:
        terms, rows: As for ``Conditioned``.
        noise: The covariance of the noise, (..., R, R).
        targets: Flat, (..., R), with outputs interleaved. NaN is a gap.
        mean: The prior mean of the rows, likewise.
        basis: H, (R, p), or None for no trend.
        earlier: The posterior given the first rows alone, under the same prior. Its factorisation is extended.
    """

    def __init__(
        self,
        terms: list[KernelTerm],
        rows: Functionals,
        noise: Covariance,
        targets: Tensor,
        mean: Tensor,
        basis: Tensor | None = None,
        earlier: Posterior | None = None,
    ) -> None:
        super().__init__(terms, rows)
        self.noise, self.targets, self.mean, self.basis = noise, targets, mean, basis
        self._with_gradients = torch.is_grad_enabled()
        has_boxes = any(part.has_boxes for part in self._parts)  # New boxes move the nodes of the others.
        self.observations: Observations = self._solved(
            0, None if earlier is None or has_boxes else earlier.observations
        )
        self._by_level = {0: self.observations}

    def _solved(self, level: Level, earlier: Observations | None = None) -> Observations:
        signal = total_covariance([part.on_nodes(level) for part in self._parts] if isinstance(level, int) else level)
        return Observations(
            Solvers(System.of(signal, self.noise)), self.targets, self.mean, self.basis, earlier=earlier
        )

    @outside_inference_mode
    def _at_level(self, level: Level) -> Observations:
        """The observations with the rules over their boxes refined ``level`` times, or on a query's nodes."""
        with torch.set_grad_enabled(self._with_gradients):
            if not isinstance(level, int):
                return self._solved(level)
            if level not in self._by_level:
                self._by_level[level] = self._solved(level)
        return self._by_level[level]

    def at(self, query: Functionals, mean: Tensor, basis: Tensor | None = None) -> MeanAndCovariance:
        """Exact rows are their own targets. No approximation of the kernel would be fine enough to find that."""
        marginal = self.observations.solver.operator
        is_approximated = query.parts == self.rows.parts and marginal.error(formed=True) is not None
        if not is_approximated or self.targets.isnan().any() or self.noise.diagonal().any():
            return super().at(query, mean, basis)
        prior = marginal.diagonal()
        return self.targets + (mean - self.mean), Diagonal(above_rounding(torch.zeros_like(prior), prior))

    def given(self, parts: list[CovarianceTerm], level: Level, mean: Tensor, basis: Tensor | None) -> MeanAndCovariance:
        return self._at_level(level).posterior(mean, *query_covariances(parts), JointDraws(parts, self.noise), basis)

    def leave_one_out(self, groups: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Each present target less its prediction from the others, or from other groups, and the variance of that."""

        def left_out(observations: Observations) -> tuple[Tensor, Tensor]:
            return observations.leave_one_out() if groups is None else observations.leave_groups_out(groups)

        return self._refined(left_out, lambda result: Moments.independent(*result))

    def coefficients(self) -> MeanAndCovariance:
        """The posterior of β."""
        return self._refined(Observations.coefficients, Moments.of)

    def _refined(self, statistic: Callable[[Observations], T], moments: Callable[[T], Moments]) -> T:
        return with_true_integrals(
            self._parts, lambda _, level: statistic(self._at_level(level)), moments, ["observed"]
        )
