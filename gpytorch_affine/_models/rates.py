"""Λ = A exp f + b under a Gaussian f, as a log-normal, and under several as a mixture of those."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributions import LogNormal
from torch.special import ndtr, ndtri

from .._covariances.base import Covariance
from .._matrices.base import times_vector
from .._matrices.sparse import Sparse, is_selection
from .._support.arrays import as_tensor, tail_probability
from ..maps._functionals import Functionals
from ..maps._labels import RowLabels, by_label_of
from .exposures import Exposures
from .posterior import ModelPosterior

_TINY = 1e-300
_NEAR = 0.6  # ∫k² / ∫k for a correlation k on a line is 0.5 to 0.7, from the roughest Matérn to the RBF.
_BISECTIONS = 40
_NEGLIGIBLE = 0.01  # Of an interval's upper end.


class Rate(LogNormal):
    """The posterior of some rates, with ``mean``, ``stddev``, ``cdf``, ``icdf``, ``interval`` and joint ``sample``.

    Each row is log-normal under one set of hyperparameters, and otherwise a mixture of log-normals. ``loc`` and
    ``scale`` are the mean and standard deviation of its logarithm.
    """

    row_labels: RowLabels | None = None
    _draws: Callable[[int], Tensor] | None = None

    def __init__(self, loc: Any, scale: Any, validate_args: bool | None = None) -> None:
        super().__init__(loc, scale, validate_args)
        self._locs, self._scales = (each.double().unsqueeze(-1) for each in (self.loc, self.scale))
        self._weights = self._locs.new_ones(1)

    @staticmethod
    def _mixture(
        weights: Sequence[float], members: list[tuple[Tensor, Tensor]], shape: torch.Size, dtype: torch.dtype
    ) -> Rate:
        """From each member's flat ``loc`` and ``scale``. A rate of exactly zero has a ``loc`` of −∞."""
        locs, scales = (torch.stack(each, -1).unflatten(0, shape) for each in zip(*members, strict=True))
        shares = locs.new_tensor(weights)
        loc = locs @ shares
        variance = (scales.square() + (locs - loc.unsqueeze(-1)).nan_to_num().square()) @ shares
        rate = Rate(loc.to(dtype), variance.sqrt().to(dtype), validate_args=False)
        rate._locs, rate._scales, rate._weights = locs, scales, shares
        return rate

    @property
    def mean(self) -> Tensor:
        return (self._means @ self._weights).to(self.loc.dtype)

    @property
    def variance(self) -> Tensor:
        return self._variance.to(self.loc.dtype)

    @property
    def stddev(self) -> Tensor:
        return self._variance.sqrt().to(self.loc.dtype)

    @property
    def _means(self) -> Tensor:
        return (self._locs + self._scales.square() / 2).exp()

    @property
    def _variance(self) -> Tensor:
        means = self._means
        between = means - (means @ self._weights).unsqueeze(-1)
        return (means.square() * self._scales.square().expm1() + between.square()) @ self._weights

    def cdf(self, value: Any) -> Tensor:
        """P(rate ≤ value), for one threshold or one for each row. ``1 - cdf`` is the chance of exceeding it."""
        value = self._checked(value)
        return (self._below(value.clamp_min(0).log()) * (value >= 0)).to(self.loc.dtype)

    def icdf(self, value: Any) -> Tensor:
        """The quantile with this probability. That of a mixture lies between its members', and is bisected for."""
        value = self._checked(value)
        lower, upper = (self._locs + self._scales * ndtri(value).unsqueeze(-1)).aminmax(dim=-1)
        for _ in range(_BISECTIONS if len(self._weights) > 1 else 0):
            middle = (lower + upper) / 2
            is_low = self._below(middle) < value
            lower, upper = middle.where(is_low, lower), upper.where(is_low, middle)
        return upper.exp().to(self.loc.dtype)

    def log_prob(self, value: Any) -> Tensor:
        logs = self._checked(value).log()
        terms = self._weights.log() - self._standardised(logs).square() / 2 - self._scales.log()
        return (terms.logsumexp(-1) - logs - math.log(2 * math.pi) / 2).to(self.loc.dtype)

    def interval(self, level: float = 0.95) -> tuple[Tensor, Tensor]:
        """The lower and upper ends of the central interval with this probability.

        A log-normal is never zero, as dry days and empty cells are. So a lower end that is under 1% of the upper
        end is given as 0. ``icdf`` gives the quantiles themselves.

        >>> [round(end.item(), 2) for end in Rate(0.0, 1.0).interval(0.9)]
        [0.19, 5.18]
        """
        tail = tail_probability(level)
        lower, upper = self.icdf(tail), self.icdf(1 - tail)
        return lower * (lower >= _NEGLIGIBLE * upper), upper

    def rsample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        """Joint draws of all rows, of shape ``(*sample_shape, rows)``. Each keeps any exact totals."""
        if not isinstance(sample_shape, Iterable):
            raise TypeError(f"sample_shape is {sample_shape!r}; expected a tuple, as in `sample(({sample_shape},))`.")
        shape = torch.Size(sample_shape)
        if self._draws is None:
            return super().rsample(shape)
        return self._draws(shape.numel()).mT.reshape(shape + self.batch_shape).to(self.loc.dtype)

    @torch.no_grad()
    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        """Joint draws of all rows, of shape ``(*sample_shape, rows)``. Each keeps any exact totals."""
        return self.rsample(sample_shape)

    def _checked(self, value: Any) -> Tensor:
        value = as_tensor(by_label_of(value, self, "value"), "value").to(self._locs)
        sizes = zip(reversed(value.shape), reversed(self.batch_shape), strict=False)
        if any(given != own and 1 not in (given, own) for given, own in sizes):
            raise ValueError(
                f"value has shape {tuple(value.shape)}; expected one number, or shape {tuple(self.batch_shape)} for "
                "one in each row. For several in every row, put them on a first axis, as in `[[0.1], [0.9]]`."
            )
        return value

    def _standardised(self, logs: Tensor) -> Tensor:
        return (logs.unsqueeze(-1) - self._locs) / self._scales

    def _below(self, logs: Tensor) -> Tensor:
        return (ndtr(self._standardised(logs)) @ self._weights).where(self.loc != -torch.inf, 1.0)


class LogRates(NamedTuple):
    """log Λ ≈ Σ πⱼ fⱼ + c, with πⱼ point j's share of E Λ, and c such that E Λ is kept.

    That is exact for a row that reads one point, and otherwise right to first order in the variance of f within it.

    Attributes:
        shares: π, (R, N).
        log_mean: log E Λ, (R,).
        variances, covariance: Those of f at the points.
    """

    shares: Sparse
    log_mean: Tensor
    variances: Tensor
    covariance: Covariance

    @staticmethod
    def of(exposures: Exposures, posterior: ModelPosterior) -> tuple[LogRates, Tensor]:
        """The linearisation about a posterior, and the mean of f at the points."""
        mean, covariance = posterior.at(exposures.points)
        variances = covariance.diagonal()
        return LogRates(*exposures.shares(mean + variances / 2), variances, covariance), mean

    def spread(self) -> Tensor:
        """The variance of Σ πⱼ fⱼ."""
        if is_selection(self.shares):
            return times_vector(self.shares.squared(), self.variances)
        return self.covariance.sandwich_diagonal(self.shares, self.shares)

    def log_normal(self) -> tuple[Tensor, Tensor]:
        """The mean and deviation of log Λ, with what linearising leaves out as far as data have not fixed it."""
        spread = self.spread()
        if not is_selection(self.shares):
            total = times_vector(self.shares, torch.ones_like(self.variances)).clamp_min(1e-100)
            variance = times_vector(self.shares, self.variances) / total
            prior = self.covariance.unconditioned().sandwich_diagonal(self.shares, self.shares).clamp_min(_TINY)
            # Var Λ sums exp(cov) − 1 over pairs of points. Beyond first order, only close pairs count: those that
            # are one point have the whole variance within the row, and others about this share of it.
            same_point = (times_vector(self.shares.squared(), self.variances) / prior).clamp(0, 1)
            within = (variance - spread / total**2).clamp(1e-12, 700) * (_NEAR + (1 - _NEAR) * same_point)
            beyond = (spread**2 / prior * (within.expm1() / within - 1)).log1p()
            spread = spread + beyond.minimum((variance - spread).clamp_min(0))  # No sum varies more than its terms.
        return self.log_mean - spread / 2, spread.clamp_min(_TINY).sqrt()


def linear_rows(points: Functionals, shares: Sparse, log_totals: Tensor, mean: Tensor) -> Functionals:
    """log Λ + π (f − mean): the rows' logarithms, to first order about ``mean``."""
    return replace(points.after(shares), offset=log_totals.clamp_min(math.log(_TINY)) - times_vector(shares, mean))
