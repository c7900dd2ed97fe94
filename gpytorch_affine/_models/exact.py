"""``ExactAffineGP``."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import gpytorch
import torch
from gpytorch.distributions import MultivariateNormal
from gpytorch.kernels import Kernel
from gpytorch.means import Mean, ZeroMean
from gpytorch.models import ExactGP
from torch import Tensor, nn

from .._arrays import concatenated
from .._autograd import lasting
from .._distributions import gaussian
from .._map import AffineMap, as_map, stack
from .._modules import Fingerprint, twin
from .._operators.covariance import Sum
from .._operators.observations import without_gaps
from .._priors.moments import kernel_outputs, mean_outputs, prior_covariance
from .._priors.outputs import with_every_output
from .._rows import Rows
from .._solvers.choose import choose_solver
from .data import as_data_sets, flat_targets, is_list_of_maps
from .defaults import default_kernel, default_mean, level_and_variance
from .likelihood import DataSetsLikelihood, check_noise, likelihood_for, noise_of
from .posterior import Posterior, Prior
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


class ExactAffineGP(ExactGP):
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

    prediction_strategy: Any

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
        outputs = _checked_outputs(kernel, mean)
        sets = as_data_sets(observed, targets, noise, likelihood, outputs)
        observed, targets = _joined([each.observed for each in sets], outputs), flat_targets(sets)
        rows = observed.rows()
        check_trend(trend)
        if trend is not None:
            check_identified(trend, rows, outputs, ~targets.isnan().flatten())
        starts = (level_and_variance(each.observed.rows(), each.targets)[1] for each in sets)
        parts = [likelihood_for(each, 0.1 * variance) for each, variance in zip(sets, starts, strict=True)]
        given = [module for module in (kernel, mean, *(each.likelihood for each in sets)) if module is not None]
        if any(parameter.dtype == torch.float64 for module in given for parameter in module.parameters()):
            targets = targets.double()

        shapes = [each.targets.shape for each in sets]
        super().__init__(None, None, parts[0] if len(parts) == 1 else DataSetsLikelihood(parts, shapes))
        self.observed, self.train_targets, self.trend = observed, targets, trend
        if mean is None:
            mean = default_mean(rows, targets, outputs) if trend is None else ZeroMean()
        self.mean_module = mean
        self.covar_module = default_kernel(rows, targets) if kernel is None else kernel
        for module in (self.mean_module, self.covar_module, self.likelihood):
            module.to(targets)

    @property
    def train_inputs(self) -> tuple[AffineMap]:
        return (self.observed,)

    @train_inputs.setter
    def train_inputs(self, inputs: None) -> None:
        if inputs is not None:  # ExactGP's constructor sets None.
            raise TypeError("Cannot assign train_inputs; use `set_train_data(observed, targets, strict=False)`.")

    def set_train_data(self, inputs: Any = None, targets: Any = None, strict: bool = True) -> None:
        """Replace the observed map, the targets or both. With ``strict``, the number of rows must not change."""
        outputs = kernel_outputs(self.covar_module)
        if inputs is None and isinstance(targets, list | tuple) and isinstance(self.likelihood, DataSetsLikelihood):
            targets = concatenated(targets)
        given = self.observed if inputs is None else inputs, self.train_targets if targets is None else targets
        sets = as_data_sets(*given, None, None, outputs)
        observed, values = _joined([each.observed for each in sets], outputs), flat_targets(sets).to(self.train_targets)
        if strict and len(observed) != len(self.observed):
            raise ValueError(f"Got {len(observed)} rows in place of {len(self.observed)}; pass `strict=False`.")
        check_noise(self.likelihood, values.shape)
        if self.trend is not None:
            check_identified(self.trend, observed.rows(values.device), outputs, ~values.isnan().flatten())
        self.observed, self.train_targets, self.prediction_strategy = observed.to(values.device), values, None

    def forward(self, query: Any) -> MultivariateNormal:
        """The prior of a map, a grid or points. A trend shows in its density, but not in its mean or variance."""
        rows, prior = self._rows(query), self._prior()
        return gaussian(prior.mean_of(rows), prior.covariance_of(rows), self.train_targets.dtype, self._outputs(rows))

    def __call__(self, query: Any) -> MultivariateNormal:
        if self.training or gpytorch.settings.prior_mode.on() or self.train_targets.isnan().all():
            return self.forward(query)
        rows = self._rows(query)
        mean, covariance = self._posterior().at(rows)
        return gaussian(mean, covariance, self.train_targets.dtype, self._outputs(rows))

    def components(self, query: Any) -> MultivariateNormal:
        """The joint posterior, (rows, terms), of the terms of a sum kernel or of the latents of a ``Mixing``.

        The terms of a sum add up to ``model(query)``: the first holds the mean, the trend and the query's offset.
        """
        mean, covariance, count = self._posterior().of_components(self._rows(query))
        return gaussian(mean, covariance, self.train_targets.dtype, count)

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

    def _rows(self, query: Any) -> Rows:
        if is_list_of_maps(query):
            query = _joined(list(map(as_map, query)), kernel_outputs(self.covar_module))
        return as_map(query).rows(self.train_targets.device)

    def _outputs(self, rows: Rows) -> int | None:
        return None if rows.names_outputs else kernel_outputs(self.covar_module)

    def _prior(self) -> Prior:
        return Prior(self.mean_module, self.covar_module, self.trend)

    @lasting
    def _posterior(self) -> Posterior:
        def conditioned(prior: Prior) -> Posterior:
            noise = noise_of(self.likelihood, self.train_targets.shape)
            return Posterior(prior, self._rows(self.observed), noise, self.train_targets)

        if gpytorch.settings.detach_test_caches.off() and torch.is_grad_enabled() and not self.training:
            return conditioned(self._prior())
        if self.prediction_strategy is None or not self.prediction_strategy[0].matches(self):
            with torch.no_grad():
                posterior = conditioned(Prior(*map(_frozen, self._prior())))
            self.prediction_strategy = Fingerprint(self), posterior
        return self.prediction_strategy[1]

    def get_fantasy_model(self, inputs: Any, targets: Any, **kwargs: Any) -> ExactAffineGP:
        raise NotImplementedError("ExactAffineGP cannot add rows; build a new model on `[old_map, new_map]`.")

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> ExactAffineGP:
        self.train_targets, self.prediction_strategy = fn(self.train_targets), None
        return nn.Module._apply(self, fn, recurse)

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "prediction_strategy": None}


def _joined(maps: list[AffineMap], outputs: int | None) -> AffineMap:
    """One map for several data sets, with a row for each of their values."""
    if len(maps) == 1:
        return maps[0]
    return stack([AffineMap._built_by(with_every_output, rows=each, outputs=outputs) for each in maps])


def _frozen(part: Any) -> Any:
    if not isinstance(part, nn.Module):
        return part
    # Switching modes drops what SGPR and KISS-GP kernels cached from earlier parameters.
    return twin(part, lambda tensor: tensor.detach().clone()).train().eval()


def _checked_outputs(kernel: Any, mean: Any) -> int | None:
    for name, value, kind in (("kernel", kernel, Kernel), ("mean", mean, Mean)):
        if value is not None and not isinstance(value, kind):
            raise TypeError(f"{name} is {value!r}; expected an instance of a GPyTorch {kind.__name__}, or None.")
    outputs = None if kernel is None else kernel_outputs(kernel)
    if mean is not None and mean_outputs(mean) not in (None, outputs):
        raise ValueError(f"The mean has {mean_outputs(mean)} outputs and the kernel {outputs or 1}; expected the same.")
    return outputs
