"""``PoissonAffineGP``: counts over areas."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NoReturn

import torch
from gpytorch.kernels import Kernel
from gpytorch.means import Mean
from torch import Tensor, nn

from .._covariances.algebra import Diagonal
from .._inference.posterior import MeanAndCovariance
from .._inference.refinement import Levels, Moments, refined, work
from .._matrices.sparse import Sparse
from .._priors.integrals import Nodes
from .._priors.outputs import with_every_output
from .._priors.terms import kernel_outputs
from .._support.arrays import as_numpy, refuse_entries
from ..maps._functionals import Functionals
from ..maps._map import AffineMap, row_labels_of
from .base import checked_outputs, in_model_precision
from .data import as_data_sets, flat_targets, joined_maps
from .induced import InducedModel
from .posterior import ModelPosterior
from .rates import LogRates, Rate, exposures

_HELD_CHUNKS = 64


class _NoLikelihood(nn.Module):
    """Tells a user who passes it to one of GPyTorch's objectives what to do instead."""

    def forward(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError(
            "A PoissonAffineGP has no likelihood for GPyTorch's objectives, since its counts depend on A exp f and "
            "not on A f. Maximise `model.elbo(rows)`, or call `fit`. For expected counts, use `model.rate(query)`."
        )

    expected_log_prob = log_marginal = forward


class PoissonAffineGP(InducedModel):
    """A sparse variational model of counts y ~ Poisson(A exp f + b), as for disease mapping from regional totals.

    Calling it gives the posterior of maps of f, the log rate. ``rate`` gives that of maps of exp f. Sums of exp f
    are taken to be log-normal, so ``elbo`` is a bound only to first order in the variance of f within a row.

    Args:
        observed: A map whose weights are exposures, such as ``maps.total(points, regions, population)``. Weights and
            offsets must not be negative. For several data sets, pass lists here and as ``counts``.
        counts: One for each row, or (rows, outputs). NaN is a gap.
        kernel: The covariance of f. The default is a Matérn with a lengthscale for each coordinate.
        mean: The mean of f. The default is a learned constant for each output.
        inducing: Points of f, or how many to spread over the observed ones. With None, ``fit`` takes as many as
            the data need.
        learn_inducing_locations: Whether the inducing points are parameters.

    >>> from gpytorch_affine import fit
    >>> model = PoissonAffineGP(AffineMap([0.0, 1.0], [[6000.0, 4000.0]]), [200])
    >>> result = fit(model)
    >>> round(model.rate([0.5]).mean.item(), 3)
    0.02
    """

    _is_linear = False
    # While `fit` runs: the posterior about which rows are held linear, and those worked out so far.
    _linearised: tuple[ModelPosterior, dict[bytes, Functionals]] | None = None

    def __init__(
        self,
        observed: Any,
        counts: Any,
        *,
        kernel: Kernel | None = None,
        mean: Mean | None = None,
        inducing: Any = None,
        learn_inducing_locations: bool = True,
    ) -> None:
        outputs = checked_outputs(kernel, mean)
        sets = as_data_sets(observed, counts, None, None, outputs)
        observed = joined_maps([each.observed for each in sets], outputs)
        counts = in_model_precision(flat_targets(sets), kernel, mean)
        super().__init__(observed, counts, _NoLikelihood(), kernel, mean, inducing, learn_inducing_locations)

    def rate(self, query: Any) -> Rate:
        """The posterior of exp f at a grid or points, or of A exp f + b for a map: a region's expected count or rate.

        For joint draws, use ``model(points).rsample().exp()``.
        """
        rows = self._rows(query).trimmed()
        shape, dtype = (len(rows), *filter(None, [self._outputs(rows)])), self.train_targets.dtype
        mean, covariance = self._posterior().moments(lambda member: self._log_normal(rows, member))
        centre, scale = (each.to(dtype).view(shape) for each in (mean, covariance.diagonal().sqrt()))
        rate = Rate(centre, scale, validate_args=False)
        rate.row_labels = row_labels_of(query)
        return rate

    def _log_normal(self, rows: Functionals, posterior: ModelPosterior) -> MeanAndCovariance:
        """The mean and variance of the logarithm of each row of A exp f + b."""
        nodes = self._nodes(rows, posterior)

        def on_nodes(levels: Levels) -> tuple[Callable[[], tuple[Tensor, Tensor]], float]:
            summed = nodes.rows(levels.query)
            return lambda: LogRates.of(summed, posterior).log_normal(), work(summed, posterior.conditioned.rows)

        sides = ["query"] if rows.has_boxes else []
        centre, scale = refined(on_nodes, sides, lambda result: Moments.independent(result[0], result[1].square()))
        return centre, Diagonal(scale.square())

    def _log_rates(self, rows: Functionals, posterior: ModelPosterior) -> LogRates:
        return LogRates.of(self._nodes(rows, posterior).rows(), posterior)

    def _nodes(self, rows: Functionals, posterior: ModelPosterior) -> Nodes:
        """One rule for the whole kernel, since exp f is not a sum over its terms."""

        def variances(some: Functionals) -> Tensor:
            return posterior.prior.covariance_of(some).diagonal().view(len(some), -1).sum(-1)

        return Nodes(with_every_output(rows, kernel_outputs(self.covar_module)), variances)

    def _check_data(self, observed: AffineMap, targets: Tensor, outputs: int | None) -> None:
        rows = observed.rows(targets.device)
        exposures(rows)
        counts = targets.nan_to_num()
        advice = "Expected whole numbers from 0, with NaN for a missing one. For rates, use a VariationalAffineGP"
        refuse_entries((counts < 0) | (counts % 1 != 0), "counts", "negative or fractional", advice)
        unexposed = (rows.row_sums + rows.offset == 0).view(-1, *[1] * (counts.dim() - 1))
        advice = "Expected a positive weight in each row that has cases: check the weights, or make the count NaN"
        refuse_entries(unexposed & (counts > 0), "counts", "positive with no exposure", advice)

    def pseudo_observations(self) -> tuple[Functionals, Tensor]:
        rows, counts = self._rows(self.observed), self.train_targets
        sums = rows.row_sums.detach()
        log_rates = (((counts.movedim(0, -1) - rows.offset).clamp_min(0) + 0.5) / sums).log()
        averages = rows.shifted(-rows.offset).after(Sparse.diagonal_of(1 / sums.where(sums > 0, 1.0)))
        return averages, log_rates.where(sums > 0, torch.nan).movedim(-1, 0).detach().to(counts)

    @torch.no_grad()
    def _linearise(self) -> None:
        self._linearised = self._conditioned(detached=True), {}

    def _features_for_each_row(self) -> float:
        # Of a row's points only a share counts, since rows that have them in common evaluate them once.
        return super()._features_for_each_row() * max(1, self._points_in_each_row() / 8)

    def _linear_rows(self, posterior: ModelPosterior | None, positions: Tensor) -> Functionals:
        if self._linearised is None:
            return self._log_rates(self._batch(positions), posterior or self._posterior().members[0]).rows
        (posterior, known), key = self._linearised, as_numpy(positions).tobytes()
        if key not in known:
            if len(known) >= _HELD_CHUNKS:
                known.clear()
            with torch.no_grad():
                known[key] = self._log_rates(self._batch(positions), posterior).rows
        return known[key]

    def _expected_log_likelihoods(self, positions: Tensor, mean: Tensor, variance: Tensor) -> Tensor:
        counts = self.train_targets[positions].flatten().double()
        present, counts = ~counts.isnan(), counts.nan_to_num()
        sizes = counts.clamp_min(1)  # Measuring from these keeps the digits that large counts would cancel.
        relative = torch.where(present, mean - sizes.log(), 0.0)
        terms = counts * relative - sizes * (relative + present * variance / 2).expm1()
        return present * (terms + (counts * sizes.log() - sizes - (counts + 1).lgamma()))
