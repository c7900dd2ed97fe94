"""Λ = A exp f + b under a Gaussian f, as a log-normal."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, NamedTuple

import torch
from linear_operator import LinearOperator
from linear_operator.operators import DenseLinearOperator
from torch import Tensor
from torch.distributions import LogNormal

from .._covariances.base import Covariance
from .._matrices.algebra import compacted
from .._matrices.base import times_vector
from .._matrices.sparse import Sparse, explicit, is_selection
from .._support.arrays import as_tensor, has_finite_sum
from ..maps._functionals import Functionals, joined, stacked
from ..maps._labels import RowLabels, by_label_of
from .posterior import ModelPosterior

_TINY = 1e-300
_NEAR = 0.6  # ∫k² / ∫k for a correlation k on a line is 0.5 to 0.7, from the roughest Matérn to the RBF.


class Rate(LogNormal):
    """Each row's log-normal posterior, with ``mean``, ``stddev``, ``icdf`` and ``interval``. Rows are not joint."""

    row_labels: RowLabels | None = None

    def cdf(self, value: Any) -> Tensor:
        """P(rate ≤ value), for one threshold or one for each row."""
        return super().cdf(self._checked(value).clamp_min(0))

    def icdf(self, value: Any) -> Tensor:
        return super().icdf(self._checked(value))

    def log_prob(self, value: Any) -> Tensor:
        return super().log_prob(self._checked(value))

    def _checked(self, value: Any) -> Tensor:
        return as_tensor(by_label_of(value, self, "value"), "value").to(self.loc)

    def interval(self, level: float = 0.95) -> tuple[Tensor, Tensor]:
        """The lower and upper ends of the central interval with this probability.

        >>> [round(end.item(), 2) for end in Rate(0.0, 1.0).interval(0.9)]
        [0.19, 5.18]
        """
        if not 0 < level < 1:
            raise ValueError(f"level is {level!r}; expected a probability between 0 and 1, such as 0.95.")
        return self.icdf(self.loc.new_tensor((1 - level) / 2)), self.icdf(self.loc.new_tensor((1 + level) / 2))


def exposures(rows: Functionals) -> Sparse | DenseLinearOperator:
    """A, checked."""
    matrix = explicit(joined(rows.parts).matrix)
    if ((matrix.values if isinstance(matrix, Sparse) else matrix.tensor) < 0).any() or (rows.offset < 0).any():
        raise ValueError("The map has negative weights or offsets; expected exposures of at least 0, to sum rates.")
    return matrix


class LogRates(NamedTuple):
    """log Λ ≈ Σ πⱼ fⱼ + c, with πⱼ point j's share of E Λ, and c such that E Λ is kept.

    That is exact for a row that reads one point, and otherwise right to first order in the variance of f within it.
    """

    rows: Functionals
    log_mean: Tensor
    spread: Tensor
    shares: LinearOperator
    variances: Tensor
    covariance: Covariance

    @staticmethod
    def of(rows: Functionals, posterior: ModelPosterior) -> LogRates:
        points = stacked([Functionals.at(term.support).of_output(term.output) for term in rows.parts])
        matrix, (mean, covariance) = exposures(rows), posterior.at(points)
        variances = covariance._diagonal()
        if isinstance(matrix, Sparse) and not has_finite_sum(mean + variances):  # Unread NaN would spoil gradients.
            matrix, used = compacted(matrix)
            mean, covariance = posterior.at(points := points.select(used))
            variances = covariance._diagonal()
        rates = (mean + variances / 2).exp()
        expected = (times_vector(matrix, rates) + rows.offset).clamp_min(_TINY)
        if isinstance(matrix, Sparse):
            pattern = matrix.pattern
            shares = Sparse(matrix.values * rates[pattern.columns] / expected[pattern.rows], pattern=pattern)
        else:
            shares = DenseLinearOperator(matrix.tensor * rates / expected.unsqueeze(-1))
        single = is_selection(shares)
        spread = times_vector(shares.squared(), variances) if single else covariance.sandwich_diagonal(shares, shares)
        linear = replace(points.after(shares), offset=expected.log() - spread / 2 - times_vector(shares, mean))
        return LogRates(linear, expected.log(), spread, shares, variances, covariance)

    def log_normal(self) -> tuple[Tensor, Tensor]:
        """The mean and deviation of log Λ, with what linearising leaves out as far as data have not fixed it."""
        spread = self.spread
        if not is_selection(self.shares):
            total = times_vector(self.shares, torch.ones_like(self.variances)).clamp_min(1e-100)
            variance = times_vector(self.shares, self.variances) / total
            prior = self.covariance.unconditioned().sandwich_diagonal(self.shares, self.shares).clamp_min(_TINY)
            # Var Λ sums exp(cov) − 1 over pairs of points. Beyond first order, only close pairs count: those that
            # are one point have the whole variance within the row, and others about this share of it.
            same_point = (times_vector(_squared(self.shares), self.variances) / prior).clamp(0, 1)
            within = (variance - spread / total**2).clamp_min(1e-12) * (_NEAR + (1 - _NEAR) * same_point)
            spread = spread + (spread**2 / prior * (within.expm1() / within - 1)).log1p()
        return self.log_mean - spread / 2, spread.clamp_min(_TINY).sqrt()


def _squared(matrix: LinearOperator) -> LinearOperator:
    return matrix.squared() if isinstance(matrix, Sparse) else DenseLinearOperator(matrix.to_dense().square())
