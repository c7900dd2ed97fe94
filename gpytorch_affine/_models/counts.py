"""``PoissonAffineGP``: counts over areas."""

from __future__ import annotations

from typing import Any

import torch
from gpytorch.kernels import Kernel
from gpytorch.means import Mean
from linear_operator.operators import DenseLinearOperator
from torch import Tensor
from torch.distributions import LogNormal

from .._arrays import refuse_entries
from .._map import AffineMap
from .._matrices.algebra import explicit, scale_rows
from .._matrices.base import multiply, times_vector
from .._matrices.sparse import Sparse
from .._priors.moments import kernel_outputs
from .._priors.outputs import with_every_output
from .._rows import Rows, joined, stacked
from .base import checked_outputs, in_model_precision
from .bound import Expectation
from .data import as_data_sets, flat_targets, joined_maps
from .induced import InducedModel
from .inducing import Inducing

_TINY = 1e-300


class Rate(LogNormal):
    """Each row's log-normal posterior: ``mean``, ``stddev``, ``icdf`` and ``interval``. Rows are not joint."""

    def interval(self, level: float = 0.95) -> tuple[Tensor, Tensor]:
        """The lower and upper ends of the central interval with this probability."""
        if not 0 < level < 1:
            raise ValueError(f"level is {level!r}; expected a probability between 0 and 1, such as 0.95.")
        return self.icdf(self.loc.new_tensor((1 - level) / 2)), self.icdf(self.loc.new_tensor((1 + level) / 2))


class PoissonAffineGP(InducedModel):
    """A sparse variational model of counts y ~ Poisson(A exp f + b), as for disease mapping from regional totals.

    Calling it gives the posterior of maps of f, the log rate. ``rate`` gives that of maps of exp f.

    Args:
        observed: A map whose weights are exposures, such as ``maps.total(points, regions, population)``. Weights and
            offsets must not be negative. For several data sets, pass lists here and as ``counts``.
        counts: One for each row, or (rows, outputs). NaN is a gap.
        kernel: The covariance of f. The default is a scaled Matérn-3/2 with a lengthscale for each coordinate.
        mean: The mean of f. The default is a learned constant for each output.
        inducing: Points of f, or how many to spread over the observed ones.
        learn_inducing_locations: Whether the inducing points are parameters.

    >>> from gpytorch_affine import fit
    >>> model = PoissonAffineGP(AffineMap([0.0, 1.0], [[6000.0, 4000.0]]), [200])
    >>> result = fit(model)
    >>> round(model.rate([0.5]).mean.item(), 3)
    0.02
    """

    def __init__(
        self,
        observed: Any,
        counts: Any,
        *,
        kernel: Kernel | None = None,
        mean: Mean | None = None,
        inducing: Any = 256,
        learn_inducing_locations: bool = True,
    ) -> None:
        outputs = checked_outputs(kernel, mean)
        sets = as_data_sets(observed, counts, None, None, outputs)
        observed = joined_maps([each.observed for each in sets], outputs)
        counts = in_model_precision(flat_targets(sets), kernel, mean)
        super().__init__(observed, counts, None, kernel, mean, inducing, learn_inducing_locations)

    def rate(self, query: Any) -> Rate:
        """The posterior of exp f at a grid or points, or of A exp f + b for a map: a region's expected count or rate.

        For joint draws, use ``model(points).rsample().exp()``.
        """
        rows = self._rows(query).trimmed()
        exposure = _Exposure(with_every_output(rows, kernel_outputs(self.covar_module)))
        mean, covariance = self._posterior().at(exposure.points)
        variances = covariance._diagonal()
        expected, shares = exposure.linearised(mean, variances)
        if isinstance(shares, Sparse) and shares.pattern.is_selection:
            spread = times_vector(shares.squared(), variances)
        else:
            spread = covariance.project_diagonal(shares, shares)
        shape, dtype = (len(rows), *filter(None, [self._outputs(rows)])), self.train_targets.dtype
        centre, scale = expected.log() - spread / 2, spread.clamp_min(_TINY).sqrt()
        return Rate(centre.to(dtype).view(shape), scale.to(dtype).view(shape), validate_args=False)

    def _check_data(self, observed: AffineMap, targets: Tensor, outputs: int | None) -> None:
        rows = observed.rows(targets.device)
        _Exposure(rows)
        counts = targets.nan_to_num()
        advice = "Expected whole numbers from 0, with NaN for a missing one. For rates, use a VariationalAffineGP"
        refuse_entries((counts < 0) | (counts % 1 != 0), "counts", "negative or fractional", advice)
        unexposed = (rows.row_sums + rows.offset == 0).view(-1, *[1] * (counts.dim() - 1))
        advice = "Expected a positive weight in each row that has cases: check the weights, or make the count NaN"
        refuse_entries(unexposed & (counts > 0), "counts", "positive with no exposure", advice)

    def _stand_in(self) -> tuple[Rows, Tensor]:
        rows, counts = self._rows(self.observed), self.train_targets
        exposures = rows.row_sums.detach()
        log_rates = (((counts.movedim(0, -1) - rows.offset).clamp_min(0) + 0.5) / exposures).log()
        averages = rows.shifted(-rows.offset).after(Sparse.diagonal_of(1 / exposures.where(exposures > 0, 1.0)))
        return averages, log_rates.where(exposures > 0, torch.nan).movedim(-1, 0).detach().to(counts)

    def _features_for_each_row(self) -> float:
        # A quarter, since rows that share points would have them evaluated again in each chunk.
        return super()._features_for_each_row() * self._points_in_each_row() / 4

    def _expectation(self, inducing: Inducing, positions: Tensor) -> Expectation:
        exposure = _Exposure(with_every_output(self._batch(positions), kernel_outputs(self.covar_module)))
        counts = self.train_targets[positions].flatten().double()
        present, counts = ~counts.isnan(), counts.nan_to_num()
        sizes = counts.clamp_min(1)  # Measuring from these keeps the digits that large counts would cancel.
        constant = counts * sizes.log() - sizes - (counts + 1).lgamma()
        level, prior = inducing.prior.mean_of(exposure.points), inducing.prior.covariance_of(exposure.points)
        features = inducing.features(exposure.points)
        unexplained = prior._diagonal() - features.square().sum(-1)

        def expectation(mean: Tensor, covariance: Tensor) -> Tensor:
            variances = unexplained + (features @ covariance * features).sum(-1)
            expected, shares = exposure.linearised(level + features @ mean, variances)
            pooled = multiply(shares, features)
            spread = prior.project_diagonal(shares, shares) + ((pooled @ covariance - pooled) * pooled).sum(-1)
            terms = counts * ((expected / sizes).log() - spread / 2) + (sizes - expected) + constant
            return terms[present].sum()

        return expectation


class _Exposure:
    """Λ = A exp f + b, as a log-normal: log Λ has about the variance of Σ πⱼ fⱼ, with πⱼ point j's share of E Λ.

    That is exact for a row that reads one point or perfectly correlated ones, and otherwise right to first order in
    the covariance of f.
    """

    def __init__(self, rows: Rows) -> None:
        self.points = stacked([Rows.at(term.support).of_output(term.output) for term in rows.terms])
        self._matrix, self._offset = explicit(joined(rows.terms).matrix), rows.offset
        weights = self._matrix.values if isinstance(self._matrix, Sparse) else self._matrix.tensor
        if (weights < 0).any() or (self._offset < 0).any():
            raise ValueError("The map has negative weights or offsets; expected exposures of at least 0, to sum rates.")

    def linearised(self, mean: Tensor, variance: Tensor) -> tuple[Tensor, Sparse | DenseLinearOperator]:
        """E Λ and π, from the moments of f at ``points``."""
        rates = (mean + variance / 2).exp()
        expected = (times_vector(self._matrix, rates) + self._offset).clamp_min(_TINY)
        if not isinstance(self._matrix, Sparse):
            return expected, scale_rows(DenseLinearOperator(self._matrix.tensor * rates), 1 / expected)
        pattern = self._matrix.pattern
        return expected, Sparse(self._matrix.values * rates[pattern.columns] / expected[pattern.rows], pattern=pattern)
