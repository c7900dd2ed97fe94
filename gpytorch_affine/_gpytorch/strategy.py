"""Prediction in a user's own ``ExactGP``."""

from __future__ import annotations

from functools import partial
from typing import Any
from weakref import WeakValueDictionary

import torch
from gpytorch import settings
from gpytorch.distributions import MultivariateNormal
from gpytorch.kernels import Kernel
from gpytorch.likelihoods import FixedNoiseGaussianLikelihood, GaussianLikelihood
from gpytorch.models.exact_prediction_strategies import DefaultPredictionStrategy
from linear_operator import LinearOperator
from linear_operator.operators import DiagLinearOperator, ZeroLinearOperator
from torch import Tensor

from .._covariances.base import to_float64
from .._inference.observations import Observations
from .._inference.posterior import MeanAndCovariance, Posterior
from .._matrices.base import joined_along
from .._planning.plan import Solvers
from .._priors.block import Block
from .._solvers.base import System
from .._support.arrays import as_targets
from .._support.autograd import outside_inference_mode
from .._support.fingerprint import is_same
from .._support.modules import frozen, holds_user_code
from .changes import PriorState, kernels_of, unrepeated
from .distributions import with_shared_gaps
from .lazy import LazyKernel, LazyResult, among_columns
from .operator import with_output_dtype
from .private import clear_cache, slices_its_joint_prior, training_mean
from .slips import check_queries

# The models that the hook has seen. GPyTorch tells a strategy nothing of a fantasy's likelihood, or a replaced one.
MODELS: WeakValueDictionary[int, Any] = WeakValueDictionary()


class ExactPredictionStrategy(DefaultPredictionStrategy):
    """Conditions in float64, and again whenever a query shows that the prior of the training rows has changed.

    ``earlier`` is the strategy of the first rows, whose factorisation a fantasy extends. ``given_noise`` holds each
    row's variance, or NaN where the likelihood's own applies.
    """

    train_inputs: list[Tensor]
    train_prior_dist: MultivariateNormal
    lik_train_train_covar: LinearOperator
    likelihood: Any
    _observations: Observations
    _posterior: Posterior | None
    _given_noise: Tensor | None = None
    _first_noise: Tensor | None = None  # That of the inducing points, in a variational model's fantasy.

    @outside_inference_mode
    def __init__(
        self,
        train_inputs: list[Tensor],
        train_prior_dist: MultivariateNormal,
        train_labels: Tensor,
        likelihood: Any,
        earlier: ExactPredictionStrategy | None = None,
        given_noise: Tensor | None = None,
    ) -> None:
        if train_labels.shape[-len(train_prior_dist.event_shape) :] != train_prior_dist.event_shape:
            raise ValueError(
                f"The targets have shape {tuple(train_labels.shape)}; expected {tuple(train_prior_dist.event_shape)}, "
                "one value for each training input."
            )
        targets = with_shared_gaps(as_targets(train_labels, "The target"), train_prior_dist.event_shape)
        super().__init__([*train_inputs], train_prior_dist, targets, likelihood)
        self._given_targets = train_labels.detach().clone()
        # Acquisition functions need a fantasy's gradients to its new rows.
        self._keeps_graph = earlier is not None and any(each.requires_grad for each in (*train_inputs, targets))
        self._first_noise, self._given_noise = None if earlier is None else earlier._first_noise, given_noise
        self._condition(earlier)
        kernels = kernels_of(train_prior_dist.lazy_covariance_matrix)
        if earlier is None and any(isinstance(part, Block) for kernel in kernels for part in kernel.modules()):
            check_queries(train_inputs, MODELS.values())

    def _has_gradients(self) -> bool:
        return torch.is_grad_enabled() and (self._keeps_graph or settings.detach_test_caches.off())

    def _condition(self, earlier: ExactPredictionStrategy | None = None) -> None:
        """Solve through ``Posterior`` if the kernel has terms and the likelihood adds noise, else as a bare matrix."""
        mean, prior = self.train_prior_dist.loc, self.train_prior_dist.lazy_covariance_matrix
        marginal, targets = self.lik_train_train_covar, self.train_labels.to(mean.device)
        noise = marginal.added_to(prior) if isinstance(marginal, LazyResult) else None
        if (given := self._given_noise) is not None and noise is not None:
            noise = DiagLinearOperator(torch.where(given.isnan(), noise.diagonal(), given).to(noise.dtype))
            marginal = self.lik_train_train_covar = prior + noise
        if self._first_noise is not None:
            dense, count = to_float64(noise).to_dense().clone(), self._first_noise.shape[-1]
            dense[..., :count, :count] = self._first_noise
            noise = with_output_dtype(to_float64(dense), marginal.dtype)
            marginal = self.lik_train_train_covar = prior + noise
        keep = (lambda part: part) if self._has_gradients() else frozen
        with torch.set_grad_enabled(self._has_gradients()):
            mean, terms = mean.to(torch.float64, copy=True), prior.terms()
            if terms is None or noise is None:
                solvers = Solvers(System.of(keep(to_float64(marginal))))
                self._observations = Observations(solvers, targets, mean, earlier=earlier and earlier._observations)
                self._posterior = None
            else:
                data = prior.rows(), keep(to_float64(noise)), targets, mean
                self._posterior = Posterior(terms, *data, earlier=earlier and earlier._posterior)
                self._observations = self._posterior.observations
        self._solved_marginal = marginal
        # KISS-GP has laid its grid now.
        self._state = PriorState(self.train_prior_dist.loc, prior, self.likelihood, self._users_noise())

    @torch.no_grad()
    def _users_noise(self) -> list[Tensor]:
        """The training rows' noise variances, if they come from code that may read state which no tensor shows."""
        if not holds_user_code(self.likelihood):
            return []
        marginal = self.likelihood(self.train_prior_dist, self.train_inputs).lazy_covariance_matrix
        prior = self.train_prior_dist.lazy_covariance_matrix
        noise = marginal.added_to(prior) if isinstance(marginal, LazyResult) else None
        return [(marginal if noise is None else noise).diagonal(dim1=-2, dim2=-1)]

    def _has_new_targets(self) -> bool:
        """Take the model's targets, and say so, if they were edited or assigned without ``set_train_data``."""
        targets = getattr(self._model(), "train_targets", None)
        if targets is None or targets.shape != self._given_targets.shape or is_same(targets, self._given_targets):
            return False
        self._given_targets = targets.detach().clone()
        self.train_labels = with_shared_gaps(
            as_targets(targets, "The target"), self.train_prior_dist.event_shape
        ).flatten(-len(self.train_prior_dist.event_shape))
        return True

    def _model(self) -> Any:
        """The model that holds this strategy, if the hook has seen it. Its likelihood becomes this strategy's."""
        models = (reference() for reference in reversed(MODELS.valuerefs()))
        model = next((each for each in models if getattr(each, "prediction_strategy", None) is self), None)
        self.likelihood = getattr(model, "likelihood", None) or self.likelihood
        return model

    def __getstate__(self) -> dict[str, Any]:
        self._model()  # The hook will not see the unpickled model.
        return self.__dict__

    def _is_from_the_joint_prior(self, cross: LinearOperator) -> bool:
        """False if a model has overridden how it finds a query's covariance, say to predict one term of its kernel."""
        model, kernel = self._model(), self.train_prior_dist.lazy_covariance_matrix.kernel
        if not isinstance(cross, LazyKernel):
            return False
        if model is None:
            return cross.kernel is kernel or cross.kernel not in kernel.modules()
        return slices_its_joint_prior(model)

    @outside_inference_mode
    def _follow(self, mean: Tensor, cross: LinearOperator) -> None:
        """Solve again unless the training rows' mean, and this covariance with them, are of the solved prior."""
        solved = self.train_prior_dist
        if self.lik_train_train_covar is not self._solved_marginal:  # A variational fantasy has replaced the noise.
            self._first_noise = self.lik_train_train_covar.added_to(solved.lazy_covariance_matrix).to_dense()
            self._condition()
        change = partial(unrepeated, solved.batch_shape)
        mean, prior = change(mean, 1), among_columns(cross, change)
        if not self._has_new_targets() and self._state.matches(mean, prior, self.likelihood, self._users_noise()):
            return
        for part in (part for kernel in kernels_of(prior) for part in kernel.modules() if isinstance(part, Kernel)):
            clear_cache(part)
        self._state.forget()  # In case the solve fails.
        self.train_prior_dist = type(solved)(mean.unflatten(-1, solved.event_shape), prior)
        self.train_inputs = [each.to(mean.device) for each in self.train_inputs]
        marginal = self.likelihood(self.train_prior_dist, self.train_inputs).lazy_covariance_matrix
        self.lik_train_train_covar = self._solved_marginal = marginal
        self._condition()

    def _predict(self, mean: Tensor, prior: LinearOperator, cross: LinearOperator) -> MeanAndCovariance:
        seen_mean = training_mean(mean, self.num_train) if self._is_from_the_joint_prior(cross) else None
        if seen_mean is None:
            self._follow(self.train_prior_dist.loc, self.train_prior_dist.lazy_covariance_matrix)
        else:
            self._follow(seen_mean, cross)
        if seen_mean is None or self._posterior is None:
            return self._observations.posterior(mean.double(), to_float64(prior), to_float64(cross))
        with torch.set_grad_enabled(torch.is_grad_enabled() and settings.detach_test_caches.off()):
            terms = cross.terms()
        # The query goes through the model's own transforms, and so has gradients to any map that it learns.
        return self._posterior.on_nodes(self._posterior.cross_terms(prior.rows(), terms), mean.double(), None)[0]

    def exact_prediction(
        self, test_mean: Tensor, test_test_covar: LinearOperator, test_train_covar: LinearOperator
    ) -> tuple[Tensor, LinearOperator]:
        mean, covariance = self._predict(test_mean, test_test_covar, test_train_covar)
        mean = mean.to(test_mean.dtype).contiguous()
        if settings.skip_posterior_variances.on():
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
        self._model()
        likelihood, first = self.likelihood.get_fantasy_likelihood(**kwargs), slice(self.num_train)
        given, noise = self._given_noise, kwargs.get("noise")
        if isinstance(likelihood, GaussianLikelihood) and not (noise is None and given is None):
            unknown = full_output.loc.new_full((full_output.event_shape.numel(),), torch.nan)
            new = unknown[self.num_train :]
            new = new if noise is None else noise.expand(*noise.shape[:-1], len(new))
            given = joined_along(-1, [unknown[first] if given is None else given, new])
        elif noise is not None and not isinstance(likelihood, FixedNoiseGaussianLikelihood):
            raise ValueError(
                f"Got `noise` for new rows, but a {type(likelihood).__name__} has its own; expected none. Use a "
                "GaussianLikelihood, a FixedNoiseGaussianLikelihood, or an ExactAffineGP."
            )
        self._follow(full_output.loc[..., first], full_output.lazy_covariance_matrix[..., first, first])
        return type(self)(full_inputs, full_output, full_targets, likelihood, self, given)
