"""Prediction in a user's own ``ExactGP``."""

from __future__ import annotations

from typing import Any

import gpytorch
import torch
from gpytorch.distributions import MultivariateNormal
from gpytorch.kernels import Kernel
from gpytorch.models.exact_prediction_strategies import DefaultPredictionStrategy
from linear_operator import LinearOperator
from linear_operator.operators import ZeroLinearOperator
from torch import Tensor, nn

from .._arrays import as_finite, as_targets
from .._autograd import lasting
from .._grid import Grid
from .._matrices.convert import cast
from .._modules import every_part, is_stock
from .._operators.covariance import Sum, precise, presented, terms_of
from .._operators.observations import Observations
from .._routes.native import STRUCTURED
from .._rows import Rows, points_of
from .._snapshots import frozen
from .draws import JointDraws
from .lazy import LazyKernel, is_whole
from .moments import components, query_covariances

# Up to this many values, a posterior covariance is factorised in under a second.
_FEW_DRAWN = 4096


class ExactPredictionStrategy(DefaultPredictionStrategy):
    """Conditions once, in float64, and returns a lazy posterior covariance. ``fast_pred_var`` changes nothing."""

    _kept: tuple[Kernel, Kernel, Rows] | None = None

    @lasting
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
        covariance = train_prior_dist.lazy_covariance_matrix
        if is_whole(covariance) and not torch.is_grad_enabled() and not covariance._is_grad_enabled:
            covariance.evaluate_on(*self._at_rest(covariance.kernel, covariance.x1))
        super().__init__(train_inputs, train_prior_dist, as_targets(train_labels, "The target"), likelihood)
        self._condition(earlier)

    def _condition(self, earlier: Observations | None = None) -> None:
        self._solved_covariance = self.lik_train_train_covar
        marginal, mean = precise(self.lik_train_train_covar), self.train_prior_dist.loc
        # As in GPyTorch, a fantasy keeps its gradients: acquisition functions need those to the new inputs.
        detach = gpytorch.settings.detach_test_caches.on() and earlier is None
        if detach and (marginal.requires_grad or mean.requires_grad):
            marginal, mean = marginal.detach(), mean.detach()
        self._marginal, self._mean = marginal, mean
        with torch.set_grad_enabled(torch.is_grad_enabled() and not detach):
            self._observations = Observations(marginal, self.train_labels, mean, earlier).solved()

    @lasting
    def _current(self, device: torch.device) -> Observations:
        if self._solved_covariance is not self.lik_train_train_covar:  # A variational fantasy replaces it.
            self._condition()
        if device != self._mean.device:  # ExactGP keeps its strategy when it is moved.
            self._marginal, self._mean = cast(self._marginal, torch.float64, device), self._mean.to(device)
            self._observations = Observations(self._marginal, self.train_labels.to(device), self._mean).solved()
        return self._observations

    def query_covariances(self, joint: LazyKernel) -> tuple[LinearOperator, LinearOperator]:
        """The test inputs' prior covariance, and that with the training inputs, which come first in ``joint``."""
        train, test = as_finite(joint.x1, "The kernel's input").tensor_split(self.train_shape[:1])
        kernel, rows = (joint.kernel, Rows.at(train)) if torch.is_grad_enabled() else self._at_rest(joint.kernel, train)
        blocks = query_covariances(list(components(kernel, Rows.at(test), rows, selected=True)))
        prior, cross = (presented(block._expand_batch(joint.batch_shape), joint.dtype) for block in blocks)
        if cross.shape[-2] > _FEW_DRAWN and blocks[1].routes() <= {"fft", "kronecker"}:
            cross.joint_draws = self._joint_draws(joint.kernel, test, train)  # ExactGP passes on only these two.
        return prior, cross

    @torch.no_grad()
    def _joint_draws(self, kernel: Kernel, test: Tensor, train: Tensor) -> JointDraws | None:
        """Prior draws for Matheron's rule, if all rows lie on one grid and the likelihood only added noise to them."""
        signal, marginal = (
            terms_of(precise(each))
            for each in (self.train_prior_dist.lazy_covariance_matrix, self.lik_train_train_covar)
        )
        noise = [term for term in marginal if term not in set(signal)]
        only_noise = noise and len(noise) == len(marginal) - len(signal)
        if not only_noise or gpytorch.settings.detach_test_caches.off():
            return None
        parts = list(components(frozen(kernel), Rows.at(test), Rows.at(train), selected=True))
        supports = ([term.support for side in (part.left, part.right) for term in side.rows.terms] for part in parts)
        if any(len({each for each in own if isinstance(each, Grid)}) != 1 for own in supports):
            return None
        return JointDraws(parts, cast(frozen(Sum.of(*noise)), torch.float64, test.device))

    @lasting
    def _at_rest(self, kernel: Kernel, train: Tensor) -> tuple[Kernel, Rows]:
        """The kernel, frozen if it can be, and the training rows: the same each time, so that they keep their plans."""
        kept = self._kept
        if kept is None or kept[0] is not kernel or not torch.equal(points_of(kept[2].terms[0].support), train):
            rows = Rows.at(as_finite(train, "The kernel's input").clone())
            kept = self._kept = kernel, frozen(kernel) if all(map(_is_pure, every_part(kernel))) else kernel, rows
        return kept[1:]

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_kept": None}

    def exact_prediction(
        self, test_mean: Tensor, test_test_covar: LinearOperator, test_train_covar: LinearOperator
    ) -> tuple[Tensor, LinearOperator]:
        prior, cross = precise(test_test_covar), precise(test_train_covar)
        draws = getattr(test_train_covar, "joint_draws", None)
        mean, covariance = self._current(test_mean.device).posterior(test_mean.double(), prior, cross, draws)
        mean = mean.to(test_mean.dtype).contiguous()
        if gpytorch.settings.skip_posterior_variances.on():
            return mean, ZeroLinearOperator(*test_test_covar.shape, dtype=mean.dtype, device=mean.device)
        return mean, presented(covariance, mean.dtype)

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


def _is_pure(part: nn.Module) -> bool:
    """Whether a copy surely computes the same. Other parts may draw weights on first use, or keep what they see."""
    return type(part) in (nn.Softplus, nn.ModuleList) or (is_stock(part) and not isinstance(part, STRUCTURED))
