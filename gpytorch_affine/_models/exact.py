"""``ExactAffineGP``."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import gpytorch
import torch
from gpytorch.distributions import MultivariateNormal
from gpytorch.kernels import Kernel
from gpytorch.means import Mean
from gpytorch.models import ExactGP
from torch import Tensor

from .._distributions import gaussian
from .._map import AffineMap
from .._operators.covariance import Sum
from .._operators.observations import without_gaps
from .._priors.moments import kernel_outputs, prior_covariance
from .._solvers.choose import choose_solver
from .base import AffineModel, checked_outputs, in_model_precision
from .data import as_data_sets, flat_targets, joined_maps
from .likelihood import check_noise, likelihood_for, noise_of
from .posterior import Posterior
from .trend import TrendLike, check_identified, check_trend


class Routes(NamedTuple):
    """How a model computes: the routes that form A K Bᵀ, and the solver for S."""

    covariance: tuple[str, ...]
    solver: str


class LeaveOneOut(NamedTuple):
    """Each target's prediction from all the others, noise included, in the targets' shape. Gaps hold NaN."""

    mean: Tensor
    variance: Tensor
    residuals: Tensor

    @property
    def standardised(self) -> Tensor:
        """The residuals in standard deviations. They are standard normal if the error bars are honest."""
        return self.residuals / self.variance.sqrt()


class ExactAffineGP(AffineModel, ExactGP):
    """Exact regression on targets = A f(points) + b + noise.

    Call it on a map, a grid or points. In training mode that gives their prior, and in eval mode their posterior.
    Results are float32 if the targets are, and all arithmetic is float64.

    Args:
        observed: What was measured: an ``AffineMap``, a ``Grid`` or points. For several data sets, pass lists here
            and as ``targets`` and ``noise``.
        targets: One value for each row, or (rows, outputs). NaN is a gap. A pandas object is matched to a labelled
            map by label.
        kernel: The covariance of f, in the data's units. The default is a scaled Matérn-3/2 with a lengthscale for
            each coordinate.
        mean: The mean of f. The default is a learned constant for each output, or zero if there is a trend.
        noise: None learns one variance for each output. A number, a vector or a matrix is the known (co)variance;
            0 is exact.
        likelihood: A Gaussian likelihood of your own, in place of ``noise``.
        trend: "constant", "linear", or a function from (N, D) points to (N, p) basis values. Its coefficients are
            integrated out under a flat prior, for each output.

    >>> total = AffineMap([0.0, 1.0], [[1.0, 1.0]])
    >>> ExactAffineGP(total, [4.0], noise=0).eval()([0.0]).mean
    tensor([2.], dtype=torch.float64)
    """

    def __init__(
        self,
        observed: Any,
        targets: Any,
        *,
        kernel: Kernel | None = None,
        mean: Mean | None = None,
        noise: Any = None,
        likelihood: Any = None,
        trend: TrendLike | None = None,
    ) -> None:
        outputs = checked_outputs(kernel, mean)
        sets = as_data_sets(observed, targets, noise, likelihood, outputs)
        observed, likelihood = joined_maps([each.observed for each in sets], outputs), likelihood_for(sets)
        targets = in_model_precision(flat_targets(sets), kernel, mean, *(each.likelihood for each in sets))
        check_trend(trend)
        check_noise(likelihood, targets.shape)
        super().__init__(None, None, likelihood)
        self.trend = trend
        self._set_up(observed, targets, kernel, mean)

    @property
    def train_inputs(self) -> tuple[AffineMap]:
        return (self.observed,)

    @train_inputs.setter
    def train_inputs(self, inputs: None) -> None:
        if inputs is not None:  # ExactGP's constructor sets None.
            raise TypeError("Cannot assign train_inputs; use `set_train_data(observed, targets, strict=False)`.")

    def __call__(self, query: Any) -> MultivariateNormal:
        if self.training or gpytorch.settings.prior_mode.on() or self.train_targets.isnan().all():
            return self.forward(query)
        return self._posterior_of(self._rows(query))

    def trend_coefficients(self) -> MultivariateNormal:
        """The posterior of the trend's coefficients, (p,) or (p, outputs). "linear" has the intercept first."""
        if self.trend is None:
            raise ValueError("The model has no trend; build it with `trend='constant'`, 'linear' or a function.")
        mean, covariance = self._posterior().observations.coefficients()
        return gaussian(mean, covariance, self.train_targets.dtype, kernel_outputs(self.covar_module))

    @torch.no_grad()
    def leave_one_out(self) -> LeaveOneOut:
        """Each observed value's prediction from all the others, at the current hyperparameters.

        It is exact, except on the ``cg`` route, where each row's variance and residual has a sampling error of about
        twice ``settings.sampling_tolerance``.
        """
        observations, targets = self._posterior().observations, self.train_targets

        def in_place(values: Tensor) -> Tensor:
            result = targets.new_full((*values.shape[:-1], targets.numel()), torch.nan)
            result[..., observations.present] = values.to(result)
            return result.unflatten(-1, targets.shape)

        residuals, variances = map(in_place, observations.leave_one_out())
        return LeaveOneOut(targets - residuals, variances, residuals)

    @torch.no_grad()
    def routes(self, query: Any = None) -> Routes:
        """The routes taken for the observed rows, or for their covariance with ``query``. Nothing is solved."""
        rows, targets = self._rows(self.observed), self.train_targets
        marginal = Sum.of(prior_covariance(self.covar_module, rows, rows), noise_of(self.likelihood, targets.shape))
        shown = marginal if query is None else prior_covariance(self.covar_module, self._rows(query), rows)
        return Routes(tuple(sorted(shown.routes())), choose_solver(without_gaps(marginal, targets.flatten())[0])[0])

    def get_fantasy_model(self, inputs: Any, targets: Any, **kwargs: Any) -> ExactAffineGP:
        raise NotImplementedError("ExactAffineGP cannot add rows; build a new model on `[old_map, new_map]`.")

    def _check_data(self, observed: AffineMap, targets: Tensor, outputs: int | None) -> None:
        check_noise(self.likelihood, targets.shape)
        if self.trend is not None:
            check_identified(self.trend, observed.rows(targets.device), outputs, ~targets.isnan().flatten())

    def _conditioned(self, keep: Callable[[Any], Any]) -> Posterior:
        noise = noise_of(self.likelihood, self.train_targets.shape)
        return Posterior(self._prior(keep), self._rows(self.observed), noise, self.train_targets)
