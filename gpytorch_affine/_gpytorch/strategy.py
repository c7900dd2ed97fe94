"""Prediction in a user's own ``ExactGP``."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import gpytorch
import torch
from gpytorch.distributions import MultivariateNormal
from gpytorch.models.exact_prediction_strategies import DefaultPredictionStrategy
from linear_operator import LinearOperator
from linear_operator.operators import ZeroLinearOperator
from torch import Tensor

from .._covariances.algebra import Sum, terms_of
from .._covariances.base import Covariance, to_float64
from .._inference.levels import ObservationsByLevel
from .._inference.observations import Observations
from .._inference.refinement import Levels, Moments, with_true_integrals
from .._matrices.convert import cast
from .._planning.plan import Solvers
from .._priors.draws import JointDraws
from .._priors.terms import CovarianceTerm, query_covariances
from .._routes.traits import Leaf
from .._solvers.base import System
from .._support.arrays import as_targets
from .._support.autograd import outside_inference_mode
from .._support.modules import frozen
from ..maps._grid import Grid
from .lazy import LazyKernel
from .operator import with_output_dtype

# Up to this many values, a posterior covariance is factorised in under a second.
_FEW_DRAWN = 4096


class ExactPredictionStrategy(DefaultPredictionStrategy):
    """Conditions once, in float64, and returns a lazy posterior covariance. ``fast_pred_var`` changes nothing."""

    @outside_inference_mode
    def __init__(
        self,
        train_inputs: list[Tensor],
        train_prior_dist: MultivariateNormal,
        train_labels: Tensor,
        likelihood: Any,
        earlier: Observations | None = None,
    ) -> None:
        if train_labels.shape[-len(train_prior_dist.event_shape) :] != train_prior_dist.event_shape:
            raise ValueError(
                f"The targets have shape {tuple(train_labels.shape)}; expected {tuple(train_prior_dist.event_shape)}, "
                "one value for each training input."
            )
        super().__init__(train_inputs, train_prior_dist, as_targets(train_labels, "The target"), likelihood)
        self._condition(earlier)

    def _condition(self, earlier: Observations | None = None, device: torch.device | None = None) -> None:
        self._solved_covariance = self.lik_train_train_covar
        prior, marginal = self.train_prior_dist.lazy_covariance_matrix, to_float64(self.lik_train_train_covar)
        self._noise, mean = _added_terms(to_float64(prior), marginal), self.train_prior_dist.loc
        # As in GPyTorch, a fantasy keeps its gradients: acquisition functions need those to the new inputs.
        detach = gpytorch.settings.detach_test_caches.on() and earlier is None
        if detach and (marginal.requires_grad or mean.requires_grad):
            marginal, mean = marginal.detach(), mean.detach()
        self._device = device or mean.device
        data = self.train_labels.to(self._device), mean.to(self._device)
        with torch.set_grad_enabled(torch.is_grad_enabled() and not detach):
            parts = _with_boxes(prior) if device is None else None
            earlier = None if parts else earlier  # New boxes move the nodes of the others.
            solvers = Solvers(System.of(cast(marginal, torch.float64, device)))
            self._observations = Observations(solvers, *data, earlier=earlier)
            self._levels = None
            if parts and self._noise is not None:
                self._levels = ObservationsByLevel(self._observations, parts, self._noise, *data)

    @outside_inference_mode
    def _current(self, device: torch.device) -> Observations:
        if self._solved_covariance is not self.lik_train_train_covar:  # A variational fantasy replaces it.
            self._condition()
        if device != self._device:  # ExactGP keeps its strategy when it is moved.
            self._condition(device=device)
        return self._observations

    def _joint_draws(self, parts: list[CovarianceTerm]) -> JointDraws | None:
        """Prior draws for Matheron's rule, if all rows lie on one grid and the likelihood only added noise to them."""
        supports = ([term.support for side in (part.left, part.right) for term in side.rows.parts] for part in parts)
        on_one_grid = all(len({each for each in own if isinstance(each, Grid)}) == 1 for own in supports)
        if self._noise is None or not on_one_grid or gpytorch.settings.detach_test_caches.off():
            return None
        scales = [None if part.term.scale is None else part.term.scale.detach() for part in parts]
        terms = [
            replace(p.term, leaf=Leaf.of(frozen(p.term.leaf.original)), scale=s)
            for p, s in zip(parts, scales, strict=True)
        ]
        fixed = [part._replace(term=term) for part, term in zip(parts, terms, strict=True)]
        return JointDraws(fixed, cast(frozen(self._noise), torch.float64, self._device))

    def _posterior(self, mean: Tensor, prior: LinearOperator, cross: LinearOperator) -> tuple[Tensor, Covariance]:
        observations = self._current(mean.device)
        is_lazy = isinstance(prior, LazyKernel) and isinstance(cross, LazyKernel) and prior.kernel is cross.kernel
        parts = cross.components() if is_lazy else None
        if parts is None:
            return observations.posterior(mean, to_float64(prior), to_float64(cross))

        def on_nodes(parts: list[CovarianceTerm], level: int) -> tuple[Tensor, Covariance]:
            own, between = (block._expand_batch(cross.batch_shape) for block in query_covariances(parts))
            is_large = between.shape[-2] > _FEW_DRAWN and between.routes() <= {"fft", "kronecker"}
            draws = self._joint_draws(parts) if is_large else None
            return (self._levels.at(level) if self._levels else observations).posterior(mean, own, between, draws)

        return with_true_integrals(parts, on_nodes, Moments.of, Levels._fields if self._levels else ["query"])

    def exact_prediction(
        self, test_mean: Tensor, test_test_covar: LinearOperator, test_train_covar: LinearOperator
    ) -> tuple[Tensor, LinearOperator]:
        mean, covariance = self._posterior(test_mean.double(), test_test_covar, test_train_covar)
        mean = mean.to(test_mean.dtype).contiguous()
        if gpytorch.settings.skip_posterior_variances.on():
            return mean, ZeroLinearOperator(*test_test_covar.shape, dtype=mean.dtype, device=mean.device)
        return mean, with_output_dtype(covariance, mean.dtype)

    def get_fantasy_strategy(
        self,
        inputs: list[Tensor],
        targets: Tensor,
        full_inputs: list[Tensor],
        full_targets: Tensor,
        full_output: MultivariateNormal,
        **kwargs: Any,
    ) -> ExactPredictionStrategy:
        likelihood = self.likelihood.get_fantasy_likelihood(**kwargs)
        if "noise" in kwargs and not isinstance(likelihood, gpytorch.likelihoods.FixedNoiseGaussianLikelihood):
            raise ValueError(
                f"Got `noise` for new rows, but a {type(likelihood).__name__} has its own; expected none. Use a "
                "FixedNoiseGaussianLikelihood, or an ExactAffineGP."
            )
        return self.extended(full_inputs, full_output, full_targets, likelihood)

    def extended(
        self, inputs: list[Tensor], prior: MultivariateNormal, targets: Tensor, likelihood: Any
    ) -> ExactPredictionStrategy:
        """The strategy for these rows, of which this one's are the first."""
        is_constant = not any(each.requires_grad for each in (*inputs, targets))
        with torch.set_grad_enabled(
            torch.is_grad_enabled() and not (is_constant and gpytorch.settings.detach_test_caches.on())
        ):
            return type(self)(inputs, prior, targets, likelihood, self._current(targets.device))


def _added_terms(signal: Covariance, marginal: Covariance) -> Covariance | None:
    """The noise, if a likelihood has only added terms to the signal."""
    own, terms = set(terms_of(signal)), terms_of(marginal)
    added = [term for term in terms if term not in own]
    return Sum.of(*added) if added and len(added) == len(terms) - len(own) else None


def _with_boxes(prior: LinearOperator) -> list[CovarianceTerm] | None:
    """The components of a prior covariance, if any of them has boxes."""
    parts = prior.components() if isinstance(prior, LazyKernel) else None
    return parts if parts and any(part.has_boxes for part in parts) else None
