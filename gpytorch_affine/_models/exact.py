"""``ExactAffineGP``."""

from __future__ import annotations

import copy
from collections.abc import Callable
from functools import cached_property
from typing import Any, NamedTuple

import gpytorch
import torch
from gpytorch.distributions import MultivariateNormal
from gpytorch.kernels import Kernel
from gpytorch.likelihoods import FixedNoiseGaussianLikelihood, _GaussianLikelihoodBase
from gpytorch.means import Mean
from gpytorch.models import ExactGP
from torch import Tensor, nn

from .._autograd import lasting
from .._distributions import gaussian
from .._map import AffineMap, as_map
from .._modules import Fingerprint, twin
from .._operators.covariance import Covariance, precise
from .._operators.posterior import Conditioning
from .._priors.draws import PriorDraws
from .._priors.moments import prior_covariance, prior_mean
from .._rows import Rows, stacked
from .._solvers.choose import choose_solver
from .data import as_targets, by_label
from .defaults import default_kernel, default_mean, level_and_variance
from .likelihood import KnownNoiseLikelihood, learned_noise


class Routes(NamedTuple):
    """How a model computes: the routes that form A K Bᵀ, and the solver for S."""

    covariance: tuple[str, ...]
    solver: str


class ExactAffineGP(ExactGP):
    """Exact regression on targets = A f(points) + b + noise.

    Call it on a map, a grid or points. In training mode that gives their prior, and in eval mode their posterior.
    Results are float32 if the targets are, and all arithmetic is float64.

    Args:
        observed: What was measured: an ``AffineMap``, a ``Grid`` or points.
        targets: One value for each row. A pandas Series is matched to a labelled map by label.
        kernel: The covariance of f, in the data's units. The default is a scaled Matérn-3/2 with a lengthscale for
            each coordinate.
        mean: The mean of f. The default is a learned constant.
        noise: None learns one variance. A number, a vector or a matrix is the known (co)variance; 0 is exact.
        likelihood: A Gaussian likelihood of your own, in place of ``noise``.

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
        likelihood: _GaussianLikelihoodBase | None = None,
    ) -> None:
        _check_types(kernel=(kernel, Kernel), mean=(mean, Mean), likelihood=(likelihood, _GaussianLikelihoodBase))
        if noise is not None and likelihood is not None:
            raise ValueError("Got both `noise` and `likelihood`; expected one, since a likelihood holds its own noise.")
        observed = as_map(observed)
        rows = observed.rows()
        targets = as_targets(targets, observed).to(rows.offset.device)
        given = [module for module in (kernel, mean, likelihood) if module is not None]
        if any(parameter.dtype == torch.float64 for module in given for parameter in module.parameters()):
            targets = targets.double()
        if noise is not None:
            likelihood = KnownNoiseLikelihood(by_label(noise, observed, "noise"), len(observed))

        level, variance = level_and_variance(rows, targets)
        super().__init__(None, None, learned_noise(0.1 * variance) if likelihood is None else likelihood)
        self.observed = observed
        self.train_targets = targets
        self.mean_module = default_mean(level) if mean is None else mean
        self.covar_module = default_kernel(rows, variance) if kernel is None else kernel
        for module in (self.mean_module, self.covar_module, self.likelihood):
            module.to(targets)
        _check_noise(self.likelihood, targets)

    @property
    def train_inputs(self) -> tuple[AffineMap]:
        return (self.observed,)

    @train_inputs.setter
    def train_inputs(self, inputs: None) -> None:
        if inputs is not None:  # ExactGP's constructor sets None.
            raise TypeError("Cannot assign train_inputs; use `set_train_data(observed, targets, strict=False)`.")

    def set_train_data(self, inputs: Any = None, targets: Any = None, strict: bool = True) -> None:
        """Replace the observed map, the targets or both. With ``strict``, the number of rows must not change."""
        observed = self.observed if inputs is None else as_map(inputs)
        if strict and len(observed) != len(self.observed):
            raise ValueError(f"Got {len(observed)} rows in place of {len(self.observed)}; pass `strict=False`.")
        values = as_targets(self.train_targets if targets is None else targets, observed).to(self.train_targets)
        _check_noise(self.likelihood, values)
        self.observed, self.train_targets, self.prediction_strategy = observed, values, None

    def forward(self, query: Any) -> MultivariateNormal:
        """The prior of a map, a grid or points."""
        rows = self._rows(query)
        mean, covariance = prior_mean(self.mean_module, rows), prior_covariance(self.covar_module, rows, rows)
        return gaussian(mean, covariance, self.train_targets.dtype)

    def __call__(self, query: Any) -> MultivariateNormal:
        if self.training or gpytorch.settings.prior_mode.on() or not len(self.observed):
            return self.forward(query)
        return self._posterior().at(self._rows(query), self.train_targets.dtype)

    def routes(self, query: Any = None) -> Routes:
        """The routes taken for the observed rows, or for their covariance with ``query``. Nothing is computed."""
        with torch.no_grad():
            rows = self._rows(self.observed)
            _, marginal = _marginal(self.mean_module, self.covar_module, self.likelihood, rows)
            shown = marginal if query is None else prior_covariance(self.covar_module, self._rows(query), rows)
            return Routes(tuple(sorted(shown.routes())), choose_solver(marginal)[0])

    def _rows(self, query: Any) -> Rows:
        return as_map(query).rows(self.train_targets.device)

    @lasting
    def _posterior(self) -> _Posterior:
        if gpytorch.settings.detach_test_caches.off() and torch.is_grad_enabled():
            return _Posterior(self, self.mean_module, self.covar_module, self._rows(self.observed))
        if self.prediction_strategy is None or not self.prediction_strategy.fingerprint.matches(self):
            with torch.no_grad():
                mean, kernel = (_frozen(module) for module in (self.mean_module, self.covar_module))
                self.prediction_strategy = _Posterior(self, mean, kernel, self._rows(self.observed))
        return self.prediction_strategy

    def get_fantasy_model(self, inputs: Any, targets: Any, **kwargs: Any) -> ExactAffineGP:
        raise NotImplementedError("ExactAffineGP cannot add rows in place yet; build a model on `stack([old, new])`.")

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> ExactAffineGP:
        self.train_targets, self.prediction_strategy = fn(self.train_targets), None
        return nn.Module._apply(self, fn, recurse)

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "prediction_strategy": None}


class _Posterior:
    """A model conditioned on its data."""

    def __init__(self, model: ExactAffineGP, mean: Mean, kernel: Kernel, rows: Rows) -> None:
        self._mean, self._kernel, self._rows = mean, kernel, rows
        self.fingerprint = Fingerprint(model)
        prior, marginal = _marginal(mean, kernel, model.likelihood, rows)
        self._noise = precise(model.likelihood._shaped_noise_covar(prior.shape))
        self._conditioning = Conditioning(marginal, model.train_targets, prior)

    def at(self, query: Rows, dtype: torch.dtype) -> MultivariateNormal:
        cross = prior_covariance(self._kernel, query, copy.copy(self._rows) if query is self._rows else self._rows)
        mean = self._conditioning.mean(prior_mean(self._mean, query), cross)
        prior = prior_covariance(self._kernel, query, query)
        return gaussian(
            mean,
            self._conditioning.covariance(prior, cross, _JointDraws(self._kernel, query, self._rows, self._noise)),
            dtype,
        )


class _JointDraws:
    """Prior draws of a query together with the noisy observations."""

    def __init__(self, kernel: Kernel, query: Rows, observed: Rows, noise: Covariance) -> None:
        self._kernel, self._parts, self._noise = kernel, [query, observed], noise

    @cached_property
    def _prior(self) -> PriorDraws:
        return PriorDraws(self._kernel, stacked(self._parts))

    def __call__(self, count: int) -> tuple[Tensor, Tensor]:
        query, observed = self._prior(count).split([len(part) for part in self._parts])
        return query, observed + self._noise.draw(count)


def _marginal(mean: Mean, kernel: Kernel, likelihood: _GaussianLikelihoodBase, rows: Rows) -> tuple[Tensor, Covariance]:
    """The float64 mean and covariance of the targets."""
    prior = gaussian(prior_mean(mean, rows), prior_covariance(kernel, rows, rows), torch.float64)
    return prior.loc, precise(likelihood(prior).lazy_covariance_matrix)


def _check_noise(likelihood: _GaussianLikelihoodBase, targets: Tensor) -> None:
    if isinstance(likelihood, FixedNoiseGaussianLikelihood | KnownNoiseLikelihood):
        shape = likelihood.noise.shape
        if shape[-1:] != targets.shape[:1] and (
            shape.numel() > 1 or isinstance(likelihood, FixedNoiseGaussianLikelihood)
        ):
            raise ValueError(
                f"The known noise has shape {tuple(shape)}; expected one value for each of {len(targets)} rows."
            )


def _frozen(module: nn.Module) -> Any:
    frozen = twin(module, lambda tensor: tensor.detach().clone())
    return frozen.train().eval()  # Which drops what SGPR and KISS-GP kernels cached from earlier parameters.


def _check_types(**parts: tuple[Any, type]) -> None:
    for name, (value, kind) in parts.items():
        if value is not None and not isinstance(value, kind):
            expected = "Gaussian likelihood" if name == "likelihood" else kind.__name__
            raise TypeError(f"{name} is {value!r}; expected an instance of a GPyTorch {expected}, or None.")
