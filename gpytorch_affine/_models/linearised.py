"""The posterior of f given data on A exp f, by iterated linearisation (Gauss-Newton) over the exact routes.

With E = A exp f, each round takes two steps. Within a row, log E ≈ log Ē + π (f − m), for the shares π of the
posterior's expected rates exp(m + v/2). And about a level L, a value y = E + b + noise says of log E that it is
z = log L + (y − b − L) / L, with variance Var(y) / L². That is a linear Gaussian model, whose posterior gives the next
m, v and L. Shares of expected rates, and not of the mode's, keep the totals right where f is uncertain.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import cached_property
from typing import NamedTuple, cast

import torch
from torch import Tensor

from .._covariances.algebra import Diagonal
from .._covariances.base import Covariance
from .._inference.posterior import Posterior
from .._matrices.base import multiply, times_vector
from .._matrices.sparse import Sparse
from .._priors.terms import Prior, query_covariances
from .._support import memory, random
from ..maps._functionals import Boxes, Functionals, stacked
from .exposures import Exposures
from .posterior import ModelPosterior
from .rates import LogRates, linear_rows

_MOST_ROUNDS = 60
SMALL_MOVE = 0.02  # In posterior standard deviations, as a root mean square. The largest may be ten times that.
_LONGEST_STEP = 3.0  # In any logarithm.
_LEAST_RATE = 0.02
_PROBES = 31
_TREND_WITHIN = 2.0  # The variance that each covariate is expected to give f within a row.


class Data(NamedTuple):
    """What is observed of E = A exp f, flat.

    Attributes:
        exposures: A and b. Gaps have empty rows.
        targets: y, with NaN also for a row that says nothing of f.
        is_zero: Whether each point's rate is known to be exactly zero.
        noise: For levels L and backgrounds b, the variances in log E: of each row's own effect, and of measuring it.
        boxes: Those that the rows' points are nodes in, each with its output.
    """

    exposures: Exposures
    targets: Tensor
    is_zero: Tensor
    noise: Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]
    boxes: list[tuple[Boxes, int | None]]


class Linearisation(NamedTuple):
    """Where the data are linearised.

    Attributes:
        mean: m, at the points.
        log_rates: m + v/2, the log expected rates, which give Ē.
        log_weights: The log rates that give the shares. They are the same, unless the shares are held.
        log_levels: log L, for each row.
        shifts: What a row's own effect adds to z, by Jensen's inequality.
    """

    mean: Tensor
    log_rates: Tensor
    log_weights: Tensor
    log_levels: Tensor
    shifts: Tensor

    def shares(self, data: Data) -> tuple[Sparse, Tensor]:
        """π, (R, N), and log Ē, (R,)."""
        logs = (each.masked_fill(data.is_zero, -torch.inf) for each in (self.log_weights, self.log_rates))
        (shares, _), (_, log_totals) = (data.exposures.shares(each, with_offset=False) for each in logs)
        return shares, log_totals

    def rows(self, data: Data) -> Functionals:
        """log Ē + π (f − m). Its posterior mean is the log of the expected E."""
        return linear_rows(data.exposures.points, *self.shares(data), self.mean)

    def targets(self, data: Data) -> Tensor:
        """z."""
        return self.log_levels + (data.targets - data.exposures.offset) / self.log_levels.exp() - 1 + self.shifts

    def noise(self, data: Data) -> tuple[Tensor, Tensor]:
        return data.noise(self.log_levels.exp(), data.exposures.offset)


class Linearised(Posterior):
    """The posterior of the linear model at one ``Linearisation``, and what it says of the rates.

    ``rows`` are the linearisation's, if they are at hand. They keep what the routes have worked out for them.
    """

    def __init__(self, prior: Prior, data: Data, about: Linearisation, rows: Functionals | None = None) -> None:
        self.prior, self.data, self.about = prior, data, about
        rows = about.rows(data) if rows is None else rows
        self.effects, self.errors = about.noise(data)
        noise = Diagonal(self.effects + self.errors)
        super().__init__(prior.terms, rows, noise, about.targets(data), prior.mean_of(rows), prior.basis_of(rows))
        if prior.trend not in (None, "constant"):
            with torch.no_grad():
                basis = cast(Tensor, prior.basis_of(data.exposures.points)).nan_to_num()
                slope, precision = self._determinant_slope(basis), self._covariance_within(basis) / _TREND_WITHIN
            self.observations = self._by_level[0] = self.observations.with_prior(slope, precision)

    def _covariance_within(self, basis: Tensor) -> Tensor:
        """W, the mean covariance of the trend's basis within a row, so that βᵀWβ is the trend's variance there.

        β needs a prior on that. Under any steep trend a total is its row's highest point, so the data hardly object.
        """
        zeros = torch.zeros_like(basis[:, 0]).masked_fill(self.data.is_zero, -torch.inf)
        shares, present = self.data.exposures.shares(zeros, with_offset=False)[0], self.targets.isfinite()
        weights = times_vector(shares.mT, present.double()).unsqueeze(-1)
        centred = basis - (weights * basis).sum(0) / weights.sum()
        means = (shares @ centred)[present]
        return (centred.mT @ (weights * centred) - means.mT @ means) / len(means)

    def _determinant_slope(self, basis: Tensor) -> Tensor:
        """The gradient of −½ log det S in the trend's coefficients β, (p, 1).

        β moves the shares, and so the rows' covariance S = π K πᵀ + noise. Gauss-Newton sees how a larger S excuses the
        residuals but not what it costs, and would favour any β that puts each row's weight on a few points.
        The gradient is −tr(P D K πᵀ), with D = ∂π/∂β = π ⊙ (z − π z) for the trend's basis z at the points. P is S⁻¹
        with the trend projected out, as it is from the residuals, so that the two cancel on average.
        """
        points, present, shares = self.data.exposures.points, self.observations.present, self.about.shares(self.data)[0]
        probes = _probes(self.observations.solver.operator.shape[-1], self.targets)
        left, right = probes.new_zeros(2, len(self.targets), probes.shape[-1])
        left[present], right[present] = probes, self.observations.weights_of(probes)
        gains = multiply(query_covariances(self.cross_terms(points))[1], right)
        slopes = shares.mT @ (left * (shares @ gains)) - (shares.mT @ left) * gains
        return basis.mT @ slopes.sum(-1, keepdim=True)

    @cached_property
    @torch.no_grad()
    def _at_points(self) -> tuple[Tensor, Tensor, Covariance]:
        mean, covariance = ModelPosterior(self.prior, self).at(self.data.exposures.points)
        return mean, covariance.diagonal(), covariance

    @cached_property
    @torch.no_grad()
    def _shares(self) -> LogRates:
        return LogRates(*self.about.shares(self.data), *self._at_points[1:])

    @cached_property
    @torch.no_grad()
    def spread(self) -> Tensor:
        """The posterior variance of each row's log E."""
        return self._shares.spread().where(self.noise.diagonal() > 0, 0.0)

    def _linear(self, values: Tensor) -> Tensor:
        """The linear rows, (R, k), for values of f at the points, (N, k)."""
        shares, log_totals = self._shares[:2]
        return log_totals.unsqueeze(-1) + shares @ (values - self.about.mean.unsqueeze(-1))

    @cached_property
    def log_means(self) -> Tensor:
        """The log of each row's expected E, and NaN at a gap."""
        linear = self._linear(self._at_points[0].unsqueeze(-1)).squeeze(-1)
        return linear.where(self.noise.diagonal() > 0, self.targets.detach()).where(self.targets.isfinite(), torch.nan)

    def own_effects(self) -> tuple[Tensor, Tensor]:
        """The posterior mean and variance of each row's own effect u ~ N(−σ²/2, σ²)."""
        gains = (self.effects / self.noise.diagonal()).nan_to_num() * self.targets.isfinite()
        mean = gains * (self.targets - self.log_means).nan_to_num() - self.effects / 2
        return mean, gains.square() * self.spread.nan_to_num() + (1 - gains) * self.effects

    def next(self, holds_shares: bool) -> tuple[Linearisation, Tensor]:
        """The linearisation about this posterior, and the standard deviations by which a move there is judged."""
        mean, variances, _ = self._at_points
        levels, shifts = self.log_means, self.about.shifts
        if self.effects.any():
            gains = self.effects / self.noise.diagonal()
            levels = levels + gains * (self.targets - levels) - shifts
            shifts = (gains * (self.effects + (2 - gains) * self.spread) / 2).nan_to_num()
        levels = levels.where(levels.isfinite(), self.about.log_levels)
        of_rows = times_vector(self._shares.shares, variances).minimum(self.errors)
        deviations = torch.cat([variances, variances, variances, of_rows, of_rows]).clamp_min(1e-10).sqrt()
        log_rates = mean + variances / 2
        log_weights = self.about.log_weights if holds_shares else log_rates
        return Linearisation(mean, log_rates, log_weights, levels, shifts), deviations

    @cached_property
    def _corrections(self) -> Tensor:
        """What makes the log expected rates at the points add up to ``log_means``. It is −∞ where they are zero."""
        mean, variances, _ = self._at_points
        zeros = torch.zeros_like(mean).masked_fill(self.data.is_zero, -torch.inf)
        log_rates, is_exact = (mean + variances / 2 + zeros).unsqueeze(-1), self.noise.diagonal() == 0
        return zeros + self.data.exposures.raked(log_rates, self.log_means.unsqueeze(-1), is_exact).squeeze(-1)

    def log_rates(self, query: Exposures) -> LogRates:
        """A query's linearisation. At the observed points it has the observed rows' shares, so totals stay exact."""
        found, is_same, is_inside = self._find(query)
        mean, covariance = ModelPosterior(self.prior, self).at(query.points)
        variances, others = torch.zeros_like(mean), (~is_same).nonzero().squeeze(-1)
        if len(others):
            variances[others] = (covariance._getitem(others, others) if is_same.any() else covariance).diagonal()
        log_rates = for_shares = mean + variances / 2
        if is_inside.any():
            own_mean, own_variances = (each[found] for each in self._at_points[:2])
            corrections = self._corrections[found].where(is_inside, 0.0)
            variances = own_variances.where(is_same, variances)
            log_rates = own_mean.where(is_same, mean) + variances / 2 + corrections
            for_shares = self.about.log_weights[found].where(is_same & corrections.isfinite(), log_rates)
        if query.observed is not None:
            log_rates = self._with_totals(query.observed, log_rates[:, None], self.log_means[:, None]).squeeze(-1)
            for_shares = for_shares.where(log_rates.isfinite(), log_rates)
        return LogRates(query.shares(for_shares)[0], query.shares(log_rates)[1], variances, covariance)

    def _find(self, query: Exposures) -> tuple[Tensor, Tensor, Tensor]:
        return self.data.exposures.find(query, self.data.boxes if query.observed is None else [])

    def _with_totals(self, observed: tuple[Tensor, Exposures], log_rates: Tensor, log_totals: Tensor) -> Tensor:
        """Log rates at a query's nodes, (N, k), rescaled so that the observed rows have these totals there too."""
        (rows, exposures), own = observed, self.data.exposures.matrix.detach()
        is_zero = (own @ self.data.is_zero.double() > 0) & (own @ (~self.data.is_zero).double() == 0)
        log_rates = log_rates.masked_fill(exposures.read_by(is_zero[rows]).unsqueeze(-1), -torch.inf)
        return log_rates + exposures.raked(log_rates, log_totals[rows], self.noise.diagonal()[rows] == 0)

    @torch.no_grad()
    def draws(self, query: Exposures, count: int) -> Tensor:
        """Draws of f at a query's points, (N, count), each rescaled so that its totals are those of the linear rows."""
        exposures = self.data.exposures
        found, is_same, is_inside = self._find(query)
        if not is_inside.any() and query.observed is None:
            mean, covariance = ModelPosterior(self.prior, self).at(query.points)
            return mean.unsqueeze(-1) + covariance.draw(count)
        others, size = (~is_same).nonzero().squeeze(-1), len(exposures.points)
        points = stacked([exposures.points, *([query.points.select(others).trimmed(grids=False)] * bool(len(others)))])
        mean, covariance = ModelPosterior(self.prior, self).at(points)
        places = found.index_copy(0, others, size + torch.arange(len(others), device=others.device))

        def draw(count: int) -> Tensor:
            field = mean.unsqueeze(-1) + covariance.draw(count)
            change = self._raked(field[:size])
            asked = field[places] + change[found].where(is_inside.unsqueeze(-1), 0.0)
            if query.observed is None:
                return asked
            return self._with_totals(query.observed, asked, (exposures.matrix @ (field[:size] + change).exp()).log())

        return memory.in_batches(draw, count, len(points), on=mean.device)

    def _raked(self, field: Tensor) -> Tensor:
        """The change in draws at the points that removes the share of the linearisation's error that the data see."""
        noise, exposures = self.noise.diagonal().unsqueeze(-1), self.data.exposures
        zeros = torch.zeros_like(field).masked_fill(self.data.is_zero.unsqueeze(-1), -torch.inf)
        totals, spread = (exposures.matrix @ (field + zeros).exp()).log(), self.spread.unsqueeze(-1)
        wanted = totals.lerp(self._linear(field) - spread / 2, (spread / noise).clamp_max(1))
        wanted = wanted.where((noise > 0) & self.log_means.isfinite().unsqueeze(-1), self.log_means.unsqueeze(-1))
        return zeros + exposures.raked(field + zeros, wanted, noise.squeeze(-1) == 0)


@torch.no_grad()
def converged(
    prior: Prior, data: Data, about: Linearisation, holds_shares: bool = False, small_move: float = SMALL_MOVE
) -> tuple[Linearised, bool]:
    """The posterior whose own linearisation is the one that it was found with, and whether that was reached.

    Variances and shares push against each other, so steps are relaxed by Aitken's rule (Irons and Tuck, 1969).
    """
    rate, last, sizes = 1.0, None, list(map(len, about))
    for number in range(_MOST_ROUNDS):
        try:
            posterior = Linearised(prior, data, about)
        except torch.linalg.LinAlgError as error:
            raise ValueError(
                "The trend's coefficients grew without bound; expected totals that some finite coefficients explain. "
                "Use fewer covariates or more rows, or take the logarithm of a covariate with sharp peaks."
            ) from error
        following, deviations = posterior.next(holds_shares)
        move = torch.cat(following) - torch.cat(about)
        scaled = move / deviations
        if not (scaled.square().mean() > small_move**2 or (scaled.abs() > 10 * small_move).any()):
            return posterior, True
        if last is not None and number > 1:
            change = (move - last) / deviations
            rate = min(1.0, max(_LEAST_RATE, -rate * float((last / deviations) @ change / (change @ change))))
        last = move
        about = Linearisation(*(torch.cat(about) + rate * _shortened(move, sizes)).split(sizes))
    return posterior, False


def _probes(count: int, like: Tensor) -> Tensor:
    """Fixed columns U with E[U Uᵀ] = I, for a trace. That is exact for few rows."""
    with random.private_stream(like.device, seed=1):
        signs = random.normal((count, 1), like).sign()
    places, width = torch.arange(count, device=like.device), min(count, _PROBES)
    return signs * (places.unsqueeze(-1) % width == places[:width])


def _shortened(move: Tensor, sizes: list[int]) -> Tensor:
    """A move in which no level changes by more than the longest step."""
    *at_points, levels, shifts = move.split(sizes)
    return torch.cat([*at_points, levels.clamp(-_LONGEST_STEP, _LONGEST_STEP), shifts])
