"""What the models of A exp f + b share: their linearised posterior, ``rate``, and leave-one-out."""

from __future__ import annotations

import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, Self

import gpytorch
import torch
from gpytorch.distributions import MultivariateNormal
from gpytorch.kernels import Kernel
from gpytorch.means import Mean, ZeroMean
from torch import Tensor

from .._covariances.algebra import Diagonal
from .._inference.observations import Observations
from .._matrices.base import times_vector
from .._matrices.sparse import Sparse
from .._planning.plan import Solvers
from .._priors.covariates import Covariates
from .._priors.integrals import Nodes, searching
from .._priors.lattices import on_lattice
from .._priors.outputs import with_every_output
from .._priors.strata import stratified
from .._priors.terms import KernelTerm, Prior, kernel_outputs
from .._priors.trend import check_identified
from .._solvers.base import System
from .._support.arrays import refuse_entries
from ..maps._functionals import Functionals, stacked
from ..maps._map import AffineMap, row_labels_of
from .base import AffineModel
from .ensemble import values_in
from .exact import LeaveOneOut
from .exposures import Exposures, check_exposures
from .linearised import Data, Linearisation, Linearised, converged
from .posterior import AveragedPosterior, ModelPosterior
from .rates import Rate

# A box has at least 16 × 2.6ᴰ nodes, on average. Those resolve any fine-scale term that another member may have.
PATCHES_IN_A_BOX, _NODES_ACROSS_A_PATCH, _MOST_LEVELS = 16, 2.6, 16
_FINER, _MOST_FINE_NODES = 48, 2**18  # Covariates are looked at on so many times as many nodes, up to about this many.


class LogLeaveOneOut(LeaveOneOut):
    """``standardised`` is on the log scale, where the predictions are not skewed."""

    _on_log_scale: Tensor

    @property
    def standardised(self) -> Tensor:
        return self._on_log_scale


class LogLinkModel(AffineModel):
    """A model of values whose mean is A exp f + b. A subclass says how they scatter about it.

    Below, values are flat, with outputs interleaved, and a row's level L is an estimate of its A exp f.
    """

    _values_name = "targets"
    _usual_detail = math.inf  # On a map, the most variance that the fine-scale term is expected to add to a row.

    def _first_levels(self, excess: Tensor, sums: Tensor) -> Tensor:
        """Positive levels that roughly suit the values less b, for rows with these sums of weights."""
        raise NotImplementedError

    def _variances(self, shape: torch.Size) -> Tensor:
        """The variances that the likelihood holds, for values of this shape."""
        raise NotImplementedError

    def _noise(self, variances: Tensor, levels: Tensor, background: Tensor) -> tuple[Tensor, Tensor]:
        """``Data.noise``, for the likelihood's variances. The two add up to an affine function of those."""
        raise NotImplementedError

    def _log_ratios(self, data: Data, about: Linearisation) -> Tensor:
        """For each value, log p(y) less the log density of its linearised z, at its level."""
        raise NotImplementedError

    def _zero_rows(self, excess: Tensor, shape: torch.Size) -> Tensor:
        """Whether each row says that A exp f is exactly zero."""
        return torch.zeros_like(excess, dtype=torch.bool)

    def __call__(self, query: Any, prior: bool = False) -> MultivariateNormal:
        rows = self._rows(query)
        if prior or gpytorch.settings.prior_mode.on():
            return self._prior_of(rows, query)
        return self._posterior_of(rows, query)

    def rate(self, query: Any) -> Rate:
        """The posterior of exp f at a grid or points, or of A exp f + b for a map, such as regions' totals or means.

        It has ``mean``, ``stddev``, ``interval(level)``, ``cdf`` and joint ``sample(shape)``.
        """
        rows, posterior = self._rows(query), self._posterior()
        check_exposures(rows)
        shape = torch.Size((len(rows), *filter(None, [self._outputs(rows)])))
        exposures, members = self._rates(with_every_output(rows, kernel_outputs(self.covar_module)), posterior)
        rate = Rate._mixture(posterior.weights, members, shape, self.train_targets.dtype)
        rate.row_labels, rate._draws = row_labels_of(query), partial(_draws, exposures, posterior)
        return rate

    def _rates(self, rows: Functionals, posterior: AveragedPosterior) -> tuple[Exposures, list[tuple[Tensor, Tensor]]]:
        """The rows on nodes, and under each member the mean and deviation of their logarithms."""
        exposures = self._asked(rows)
        return exposures, [member.conditioned.log_rates(exposures).log_normal() for member in posterior.members]

    def _asked(self, rows: Functionals) -> Exposures:
        """A query on nodes. Its boxes or regions and the observed ones cut each other, so that totals can be kept."""
        observed = with_every_output(self._rows(self.observed), kernel_outputs(self.covar_module))
        if rows.has_boxes and observed.has_boxes:
            both = self._on_nodes(stacked([observed, rows]), max(_count_boxes(observed), _count_boxes(rows)))
            return Exposures.beside(both, len(observed))
        return Exposures(self._on_nodes(rows))

    @torch.no_grad()
    def leave_one_out(self, groups: Any = None) -> LeaveOneOut:
        """Each observed value's prediction from all the others, without fitting or linearising again.

        ``mean``, ``variance`` and ``residuals`` are in the data's units. ``standardised`` is on the log scale. Exact
        zeros, like gaps, give NaN.

        Args:
            groups: A label for each observed row. Rows with the same label are left out together, with all outputs.
        """
        posterior, targets, groups = self._posterior(), self.train_targets, self._flat_groups(groups)
        members = torch.stack([self._left_out(member.conditioned, groups) for member in posterior.members], -1)
        weights = members.new_tensor(posterior.weights)
        means = members[0::2] @ weights
        variances = (members[1::2] + (members[0::2] - means.unsqueeze(-1)).square()) @ weights
        (mean, residuals), (variance, of_residuals) = (each.view(2, *targets.shape) for each in (means, variances))
        result = LogLeaveOneOut(*(each.to(targets) for each in (mean, variance, targets - mean)))
        result._on_log_scale = (residuals / of_residuals.sqrt()).to(targets)
        return result

    def _left_out(self, known: Linearised, groups: Tensor | None) -> Tensor:
        """The mean and variance of each value given the others, and then those of its residual in log E: (4, R)."""
        residuals, variances = known.targets.new_full((2, len(known.targets)), torch.nan)
        present, background = known.observations.present, known.data.exposures.offset
        residuals[present], variances[present] = known.leave_one_out(groups)
        spread = (variances - known.errors).clamp_min(0)
        levels = (known.targets - residuals + (spread - known.spread - known.effects) / 2).exp()
        variance = levels.square() * (spread.expm1() + known.data.noise(levels, background)[1])
        return torch.stack([levels + background, variance, residuals, variances])

    def _set_up_with_level(
        self, observed: AffineMap, targets: Tensor, kernel: Kernel | None, mean: Mean | None, trend: Any
    ) -> None:
        """``_set_up``, where the default mean is a constant trend if the data can identify one.

        The level of f that suits the data falls by half of any variance within rows, so it cannot be held fixed.
        """
        self._set_up(observed, targets, kernel, mean, trend)
        if mean is None and trend is None:
            with suppress(ValueError):
                self._check_trend("constant", self._rows(observed), targets, kernel_outputs(self.covar_module))
                self.trend, self.mean_module = "constant", ZeroMean()

    def _check_trend(self, trend: Any, rows: Functionals, targets: Tensor, outputs: int | None) -> None:
        excess = targets.flatten() - with_every_output(rows, outputs).offset.detach()
        check_identified(trend, rows, outputs, ~excess.isnan() & ~self._zero_rows(excess, targets.shape))

    def _check_data(self, observed: AffineMap, targets: Tensor, outputs: int | None) -> None:
        rows, name = observed.rows(targets.device), self._values_name
        check_exposures(rows)
        advice = "Expected values from 0, with NaN for a missing one. For values of either sign, use an ExactAffineGP"
        refuse_entries(targets < 0, name, "negative", advice)
        unexposed = (rows.row_sums + rows.offset == 0).view(-1, *[1] * (targets.dim() - 1))
        advice = "Expected a positive weight in each row with a positive value: check the weights, or make it NaN"
        refuse_entries(unexposed & (targets > 0), name, "positive with no exposure", advice)
        if self.trend is not None:
            self._check_trend(self.trend, rows, targets, outputs)

    def pseudo_observations(self) -> tuple[Functionals, Tensor]:
        rows, targets = self._rows(self.observed), self.train_targets
        shape = (-1, *[1] * (targets.dim() - 1))
        sums, excess = rows.row_sums.detach(), (targets - rows.offset.detach().view(shape)).flatten()
        each = sums.view(shape).expand(targets.shape).flatten()
        log_rates = (self._first_levels(excess, each) / each).log()
        log_rates = log_rates.where((each > 0) & ~self._zero_rows(excess, targets.shape), torch.nan)
        averages = rows.shifted(-rows.offset).after(Sparse.diagonal_of(1 / sums.where(sums > 0, 1.0)))
        return averages, log_rates.view(targets.shape).detach().to(targets)

    def _terms(self) -> list[KernelTerm]:
        return self._on_lattice(super()._terms())

    def _frozen_prior(self, rows: Functionals) -> Prior:
        prior = super()._frozen_prior(rows)
        return prior._replace(terms=self._on_lattice(prior.terms))

    def _on_lattice(self, terms: list[KernelTerm]) -> list[KernelTerm]:
        """Each round needs the variances at all points, which a grid gives sooner. Inducing points gain nothing."""
        is_exact = getattr(self, "variational_strategy", None) is None
        return on_lattice(terms, self._rows(self.observed)) if is_exact else terms

    def _nodes(self, rows: Functionals, prior: Prior) -> Nodes:
        """One rule for the whole kernel, since exp f is not a sum over its terms."""
        return Nodes(rows, lambda some: prior.covariance_of(some).diagonal().view(len(some), -1).sum(-1))

    def _on_nodes(self, rows: Functionals, boxes: int | None = None) -> Functionals:
        """The rows with rules that suit the model's own kernel and covariates, and nodes for so many ``boxes``."""
        if not rows.has_boxes:
            return rows
        with searching():
            nodes = self._nodes(rows, self._frozen_prior(rows))
        wanted = (boxes or _count_boxes(rows)) * PATCHES_IN_A_BOX * _NODES_ACROSS_A_PATCH ** min(rows.dimension, 3)
        coarse = nodes.rows(_level_for(nodes, wanted))
        if not isinstance(self.trend, Covariates):
            return coarse
        wanted = min(_FINER * _count_points(coarse), _MOST_FINE_NODES)
        fine = nodes.rows(_level_for(nodes, wanted), faces=self.trend.faces(rows.parts[0].points))
        pairs = zip(coarse.parts, fine.parts, strict=True)
        return replace(coarse, parts=tuple(stratified(*pair, self.trend) for pair in pairs))

    def _data(self) -> Data:
        """The observed rows and values, with gradients to the map and the likelihood."""
        rows = with_every_output(self._rows(self.observed), kernel_outputs(self.covar_module))
        targets = self.train_targets.flatten().double()
        exposures = Exposures(self._on_nodes(rows), kept=~targets.isnan())
        is_zero = exposures.read_by(self._zero_rows(targets - rows.offset.detach(), self.train_targets.shape))
        targets = targets.where(times_vector(exposures.matrix, (~is_zero).double()) > 0, torch.nan)
        boxes = [(part.boxes, part.output) for part in rows.parts if part.boxes is not None]
        return Data(exposures, targets, is_zero, partial(self._noise, self._variances(self.train_targets.shape)), boxes)

    @torch.no_grad()
    def _first_linearisation(self, data: Data) -> Linearisation:
        """About rates that are constant within each row."""
        matrix = data.exposures.matrix
        sums = times_vector(matrix, (~data.is_zero).double())
        levels = self._first_levels(data.targets - data.exposures.offset, sums).log()
        levels, present = levels.nan_to_num(0, 0, 0), data.targets.isfinite() / sums.clamp_min(1e-300)
        log_rates = times_vector(matrix.mT, present * (levels - sums.log()).nan_to_num(0, 0, 0))
        log_rates = (log_rates / times_vector(matrix.mT, present)).nan_to_num()
        return Linearisation(log_rates, log_rates, log_rates, levels, torch.zeros_like(levels))

    def _conditioned(self, detached: bool, earlier: Linearised | None = None) -> ModelPosterior:
        """``earlier`` is the posterior under other hyperparameters, whose points and shares are kept."""
        with torch.no_grad():
            data = self._data() if earlier is None else self._with_own_noise(earlier.data)
            start = self._first_linearisation(data) if earlier is None else earlier.about
            known, _ = converged(
                self._frozen_prior(data.exposures.points), data, start, holds_shares=earlier is not None
            )
        if not detached:
            known = Linearised(self._prior(), self._with_gradients(data), known.about)
        return ModelPosterior(known.prior, known)

    def _with_own_noise(self, data: Data) -> Data:
        return data._replace(noise=partial(self._noise, self._variances(self.train_targets.shape)))

    def _with_gradients(self, data: Data) -> Data:
        """The same data at the present parameters of the likelihood, and of the map if it is learned."""
        return self._data() if self.observed.definition is not None and not data.boxes else self._with_own_noise(data)

    def _conditioner(self, detached: bool) -> Callable[[Self, int], ModelPosterior]:
        """Members take the shares that the model's own hyperparameters give, under which ``fit`` weighed them."""
        own = self._conditioned(detached)

        def condition(member: Self, number: int) -> ModelPosterior:
            is_same = torch.equal(values_in(member), values_in(self))
            return own if is_same else member._conditioned(detached, own.conditioned)

        return condition

    def _log_likelihood(self, data: Data, about: Linearisation, rows: Functionals | None = None) -> Tensor:
        """The approximate log marginal likelihood, with the linearisation held. ``rows`` spares forming them again."""
        data, prior = self._with_gradients(data), self._prior()
        rows = about.rows(data) if rows is None or self.observed.definition is not None else rows
        solvers = Solvers(System.of(prior.covariance_of(rows), Diagonal(torch.add(*about.noise(data)))))
        targets = about.targets(data)
        linear = Observations(solvers, targets, prior.mean_of(rows), prior.basis_of(rows), "likelihood")
        ratios = self._log_ratios(data._replace(targets=data.targets.nan_to_num()), about)
        return linear.log_density() + ratios[targets.isfinite()].sum() + self._log_prior()


def _count_boxes(rows: Functionals) -> int:
    return sum(len(part.boxes) for part in rows.parts if part.boxes is not None)


def _count_points(rows: Functionals) -> int:
    return sum(len(part.points) for part in rows.parts)


def _level_for(nodes: Nodes, count: float) -> int:
    """That of the coarsest rule with so many nodes."""
    return next((level for level in range(_MOST_LEVELS) if _count_points(nodes.rows(level)) >= count), _MOST_LEVELS)


def _draws(query: Exposures, posterior: AveragedPosterior, count: int) -> Tensor:
    """Joint draws of a query's A exp f + b, (R, count), each under a member that is picked by its weight."""
    weights = query.offset.new_tensor(posterior.weights)
    picks = torch.searchsorted(weights.cumsum(0)[:-1], torch.rand(count, dtype=weights.dtype, device=weights.device))
    result = query.offset.new_empty(len(query.offset), count)
    for number, member in enumerate(posterior.members):
        if len(columns := (picks == number).nonzero().squeeze(-1)):
            if isinstance(member.conditioned, Linearised):
                field = member.conditioned.draws(query, len(columns))
            else:
                mean, covariance = member.at(query.points)
                field = mean.unsqueeze(-1) + covariance.draw(len(columns))
            result[:, columns] = query.matrix @ field.exp() + query.offset.unsqueeze(-1)
    return result
