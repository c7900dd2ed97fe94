"""Prediction in a user's own ``ExactGP``."""

from typing import Any

import gpytorch
import torch
from gpytorch.distributions import MultivariateNormal
from gpytorch.models.exact_prediction_strategies import DefaultPredictionStrategy
from linear_operator import LinearOperator
from linear_operator.operators import ZeroLinearOperator
from torch import Tensor

from .._arrays import as_targets
from .._autograd import lasting
from .._matrices.convert import cast
from .._operators.covariance import Covariance, precise, presented
from .._operators.observations import Observations


class ExactPredictionStrategy(DefaultPredictionStrategy):
    """Conditions once, in float64, and returns a lazy posterior covariance. ``fast_pred_var`` changes nothing."""

    @lasting
    def __init__(
        self, train_inputs: list[Tensor], train_prior_dist: MultivariateNormal, train_labels: Tensor, likelihood: Any
    ) -> None:
        if train_labels.shape[-len(train_prior_dist.event_shape) :] != train_prior_dist.event_shape:
            raise ValueError(
                f"The targets have shape {tuple(train_labels.shape)}; expected {tuple(train_prior_dist.event_shape)}, "
                "one value for each training input."
            )
        super().__init__(train_inputs, train_prior_dist, as_targets(train_labels, "The target"), likelihood)
        marginal, mean = precise(self.lik_train_train_covar), train_prior_dist.loc
        if gpytorch.settings.detach_test_caches.on():
            marginal, mean = marginal.detach(), mean.detach()
        self._condition(marginal, mean, mean.device)

    @lasting
    def _condition(self, marginal: Covariance, mean: Tensor, device: torch.device) -> None:
        with torch.set_grad_enabled(torch.is_grad_enabled() and gpytorch.settings.detach_test_caches.off()):
            self._marginal, self._mean = cast(marginal, torch.float64, device), mean.to(device)
            self._observations = Observations(self._marginal, self.train_labels.to(device), self._mean).solved()

    def exact_prediction(
        self, test_mean: Tensor, test_test_covar: LinearOperator, test_train_covar: LinearOperator
    ) -> tuple[Tensor, LinearOperator]:
        if test_mean.device != self._mean.device:  # ExactGP keeps its strategy when it is moved.
            self._condition(self._marginal, self._mean, test_mean.device)
        mean, covariance = self._observations.posterior(
            test_mean.double(), precise(test_test_covar), precise(test_train_covar)
        )
        mean = mean.to(test_mean.dtype).contiguous()
        if gpytorch.settings.skip_posterior_variances.on():
            return mean, ZeroLinearOperator(*test_test_covar.shape, dtype=mean.dtype, device=mean.device)
        return mean, presented(covariance, mean.dtype)

    def get_fantasy_strategy(self, *args: Any, **kwargs: Any) -> None:
        """None, so that the new model conditions on all of its data when it is first called."""
