"""``PoissonAffineGP``: counts over areas."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NoReturn, Self

import torch
from gpytorch.distributions import MultivariateNormal
from gpytorch.kernels import Kernel
from gpytorch.means import Mean
from torch import Tensor, nn
from torch.distributions import Normal

from .._covariances.algebra import Diagonal
from .._inference.refinement import Levels, Moments, refined, work
from .._priors.outputs import with_every_output
from .._priors.terms import kernel_outputs
from .._support.arrays import as_numpy
from ..maps._functionals import Functionals
from .base import check_unbatched, checked_data
from .data import output_columns
from .defaults import default_mean
from .exact import LeaveOneOut
from .exposures import Exposures
from .induced import InducedModel
from .likelihood import noise_of
from .linearised import Data, Linearisation
from .log_link import LogLinkModel
from .posterior import AveragedPosterior, ModelPosterior
from .rates import LogRates, linear_rows

_HELD_CHUNKS = 64
_FIRST_EFFECT = 0.1


class _Counting(nn.Module):
    """Holds any variances of the areas' ``effects``, and tells a user of GPyTorch's objectives what to do instead."""

    def forward(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError(
            "A PoissonAffineGP has no likelihood for GPyTorch's objectives, since its counts depend on A exp f and "
            "not on A f. Maximise `model.elbo(rows)`, or call `fit`. For expected counts, use `model.rate(query)`."
        )

    expected_log_prob = log_marginal = forward


_NoLikelihood = _Counting  # Its name in pickles.


class PoissonAffineGP(LogLinkModel, InducedModel):
    """A model of counts y ~ Poisson(A exp f + b), as for disease mapping from regional totals.

    Calling it gives the posterior of maps of f, the log rate. ``rate`` gives that of maps of exp f. The counts are
    linearised and solved by the exact routes, unless ``inducing`` asks for a sparse variational model.

    Args:
        observed: A map whose weights are exposures, such as ``maps.total(points, regions, population)``. Weights and
            offsets must not be negative. For several data sets, pass lists here and as ``counts``.
        counts: One for each row, or (rows, outputs). They may be fractional. NaN is a gap.
        kernel: The covariance of f. The default is as for ``ExactAffineGP``.
        mean: The mean of f. The default is a learned constant for each output, or zero if there is a trend.
        trend: Covariates of f, or any other trend, as for ``ExactAffineGP``.
        area_effect: True multiplies each row's A exp f by its own independent log-normal factor, of mean 1. The
            variance of its logarithm is learned for each data set and output.
        inducing: For a variational model: points of f, how many to spread over the observed ones, or "auto" for as
            many as ``fit`` finds that the data need.
        learn_inducing_locations: Whether any inducing points are parameters.

    >>> from gpytorch_affine import AffineMap, fit
    >>> model = PoissonAffineGP(AffineMap([0.0, 1.0], [[6000.0, 4000.0]]), [200])
    >>> result = fit(model)
    >>> round(model.rate(model.observed / 10_000).mean.item(), 3)
    0.02
    """

    _is_linear, _values_name = False, "counts"
    _usual_detail = 0.04**2  # Small counts cannot tell, and a rate for each person is seldom as patchy as people are.
    # While a variational `fit` runs: the posterior about which rows are held linear, and those worked out so far.
    _linearised: tuple[ModelPosterior, dict[bytes, Functionals]] | None = None

    def __init__(
        self,
        observed: Any,
        counts: Any,
        *,
        kernel: Kernel | None = None,
        mean: Mean | None = None,
        trend: Any = None,
        area_effect: bool = False,
        inducing: Any = None,
        learn_inducing_locations: bool = True,
    ) -> None:
        if not isinstance(area_effect, bool):
            raise TypeError(f"area_effect is {area_effect!r}; expected True or False.")
        if inducing is not None and (trend is not None or area_effect):
            raise ValueError(
                "Got `inducing` with `trend` or `area_effect`; expected one, as a variational model lacks those."
            )
        self._columns, self._learns_locations = output_columns(counts), learn_inducing_locations
        self._has_default_mean = mean is None and trend is None
        observed, counts, effects = checked_data(observed, counts, kernel, mean, None, None)
        check_unbatched(kernel, mean)
        super(InducedModel, self).__init__(None)
        self.likelihood = _Counting()
        if area_effect:
            self.likelihood.effects = effects
            for raw_variances in effects.parameters():
                raw_variances.data.fill_(math.log(_FIRST_EFFECT))
        if inducing is None:
            self._set_up_with_level(observed, counts, kernel, mean, trend)
        else:
            self._set_up(observed, counts, kernel, mean)
            self._induce(
                None if isinstance(inducing, str) and inducing == "auto" else inducing, learn_inducing_locations
            )

    @property
    def _engine(self) -> Any:
        """The class whose methods give the posterior."""
        return LogLinkModel if self.variational_strategy is None else InducedModel

    def __call__(self, query: Any, prior: bool = False) -> MultivariateNormal:
        return self._engine.__call__(self, query, prior)

    def _conditioned(self, detached: bool, *earlier: Any) -> ModelPosterior:
        return self._engine._conditioned(self, detached, *earlier)

    def _conditioner(self, detached: bool) -> Callable[[Self, int], ModelPosterior]:
        return self._engine._conditioner(self, detached)

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        if self.variational_strategy is None and f"{prefix}variational_strategy.inducing_points" in state:
            if self._has_default_mean:  # Up to release 0.4, the default model was variational.
                outputs = kernel_outputs(self.covar_module)
                self.trend, self.mean_module = None, default_mean(*self.pseudo_observations(), outputs)
                self.mean_module.to(self.train_targets)
            self._induce(None, self._learns_locations)
            self.variational_strategy.train(self.training)
        super()._load_from_state_dict(state, prefix, *args, **kwargs)

    def elbo(self, rows: Any = None) -> Tensor:
        """The approximate log marginal likelihood, with the priors' log densities. It has gradients in any mode.

        Args:
            rows: With ``inducing``, a minibatch to estimate it from: positions in ``observed``, a slice or a mask.
        """
        if self.variational_strategy is not None:
            return super().elbo(rows)
        if rows is not None:
            raise ValueError("Got rows for a model that takes all at once. For minibatches, pass `inducing='auto'`.")
        known = self._conditioned(detached=True).conditioned
        return self._log_likelihood(known.data, known.about).to(self.train_targets.dtype)

    def leave_one_out(self, groups: Any = None) -> LeaveOneOut:
        if self.variational_strategy is not None:
            raise TypeError("A variational model has no leave-one-out. Build the model without `inducing`.")
        return super().leave_one_out(groups)

    @torch.no_grad()
    def area_effects(self) -> Normal:
        """The posterior of the logarithm of each row's own factor, in the counts' shape. ``rate`` leaves them out."""
        if not hasattr(self.likelihood, "effects"):
            raise ValueError("The model has no area effects; build it with `area_effect=True`.")

        def of_member(member: ModelPosterior) -> tuple[Tensor, Diagonal]:
            mean, variances = member.conditioned.own_effects()
            return mean, Diagonal(variances)

        mean, covariance = self._posterior().moments(of_member)
        return Normal(
            *(each.view_as(self.train_targets).to(self.train_targets) for each in (mean, covariance.diagonal().sqrt()))
        )

    def _data(self) -> Data:
        """With no cases, a flat prior on the level leaves no posterior. Jeffreys' prior is half a case in all."""
        data = super()._data()
        if self.trend is None or (lacking := 0.5 - data.targets.nansum()) <= 0:
            return data
        sums = data.exposures.matrix.detach() @ torch.ones_like(data.is_zero, dtype=torch.float64)
        return data._replace(targets=data.targets + lacking * sums / sums.sum())

    def _first_levels(self, excess: Tensor, sums: Tensor) -> Tensor:
        return excess.clamp_min(0) + 0.5

    def _variances(self, shape: torch.Size) -> Tensor:
        if hasattr(self.likelihood, "effects"):
            return noise_of(self.likelihood.effects, shape).diagonal()
        return self.train_targets.new_zeros(shape.numel(), dtype=torch.float64)

    def _noise(self, variances: Tensor, levels: Tensor, background: Tensor) -> tuple[Tensor, Tensor]:
        return variances, (1 + background / levels) / levels

    def _log_ratios(self, data: Data, about: Linearisation) -> Tensor:
        counts, expected = data.targets, about.log_levels.exp() + data.exposures.offset
        poisson = counts * expected.log() - expected - (counts + 1).lgamma()
        gaussian = -((counts - expected).square() / expected + (2 * math.pi * expected).log()) / 2
        return poisson - gaussian - about.log_levels

    # The rest is the variational model's.

    def _rates(self, rows: Functionals, posterior: AveragedPosterior) -> tuple[Exposures, list[tuple[Tensor, Tensor]]]:
        if self.variational_strategy is None:
            return super()._rates(rows, posterior)
        rows = rows.trimmed()

        def in_logarithms(member: ModelPosterior) -> tuple[Tensor, Diagonal]:
            centre, scale = self._log_normal(rows, member)
            return centre, Diagonal(scale.square())

        centre, covariance = posterior.moments(in_logarithms)  # One log-normal stands for all members.
        return Exposures(self._on_nodes(rows)), [(centre, covariance.diagonal().sqrt())] * len(posterior.members)

    def _log_normal(self, rows: Functionals, posterior: ModelPosterior) -> tuple[Tensor, Tensor]:
        """The mean and deviation of the logarithm of each row of A exp f + b, on nodes that are fine enough."""
        nodes = self._nodes(rows, posterior.prior)

        def on_nodes(levels: Levels) -> tuple[Callable[[], tuple[Tensor, Tensor]], float]:
            summed = nodes.rows(levels.query)
            return lambda: LogRates.of(Exposures(summed), posterior)[0].log_normal(), work(
                summed, posterior.conditioned.rows
            )

        sides = ["query"] if rows.has_boxes else []
        return refined(on_nodes, sides, lambda result: Moments.independent(result[0], result[1].square()))

    def _rows_about(self, positions: Tensor, posterior: ModelPosterior) -> Functionals:
        """These rows' log Λ, linearised about a posterior."""
        rows = with_every_output(self._batch(positions), kernel_outputs(self.covar_module))
        exposures = Exposures(self._nodes(rows, posterior.prior).rows())
        rates, mean = LogRates.of(exposures, posterior)
        return linear_rows(exposures.points, rates.shares, rates.log_mean - rates.spread() / 2, mean)

    @torch.no_grad()
    def _linearise(self) -> None:
        self._linearised = self._conditioned(detached=True), {}

    def _features_for_each_row(self) -> float:
        # Of a row's points only a share counts, since rows that have them in common evaluate them once.
        return super()._features_for_each_row() * max(1, self._points_in_each_row() / 8)

    def _linear_rows(self, posterior: ModelPosterior | None, positions: Tensor) -> Functionals:
        if self._linearised is None:
            return self._rows_about(positions, posterior or self._posterior().members[0])
        (posterior, known), key = self._linearised, as_numpy(positions).tobytes()
        if key not in known:
            if len(known) >= _HELD_CHUNKS:
                known.clear()
            with torch.no_grad():
                known[key] = self._rows_about(positions, posterior)
        return known[key]

    def _expected_log_likelihoods(self, positions: Tensor, mean: Tensor, variance: Tensor) -> Tensor:
        counts = self.train_targets[positions].flatten().double()
        present, counts = ~counts.isnan(), counts.nan_to_num()
        sizes = counts.clamp_min(1)  # Measuring from these keeps the digits that large counts would cancel.
        relative = torch.where(present, mean - sizes.log(), 0.0)
        terms = counts * relative - sizes * (relative + present * variance / 2).expm1()
        return present * (terms + (counts * sizes.log() - sizes - (counts + 1).lgamma()))
