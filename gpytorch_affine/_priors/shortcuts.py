"""Two methods of ``ExactGP``, in far fewer steps for the usual case: one tensor of inputs, with no batch."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from gpytorch.likelihoods import Likelihood
from gpytorch.models import ExactGP
from torch import Tensor

from .._snapshots import deep_copy
from .lazy import LazyKernel


def test_prior(
    model: ExactGP, train_inputs: Sequence[Tensor], test_inputs: Sequence[Tensor], **kwargs: Any
) -> tuple[Any, ...]:
    """``ExactGP._get_test_prior_mean_and_covariances``, with the kernel taken apart once for both blocks."""
    strategy = model.prediction_strategy
    if kwargs or not _are_plain(train_inputs, test_inputs) or not _is_whole(strategy.train_prior_dist):
        return ExactGP._get_test_prior_mean_and_covariances(model, train_inputs, test_inputs, **kwargs)
    joint = _prior(model, torch.cat([*train_inputs, *test_inputs]))
    if not _is_whole(joint) or len(joint.lazy_covariance_matrix.x1) != joint.event_shape[0]:
        return ExactGP._get_test_prior_mean_and_covariances(model, train_inputs, test_inputs)
    blocks = strategy.test_covariances(joint.lazy_covariance_matrix)
    shape = torch.Size([joint.event_shape[0] - strategy.train_shape[0], *joint.event_shape[1:]])
    return joint.loc[..., strategy.num_train :], *blocks, joint.batch_shape, shape, type(joint)


def fantasy_model(model: ExactGP, inputs: Any, targets: Tensor, **kwargs: Any) -> ExactGP:
    """``ExactGP.get_fantasy_model``, with one quick copy of the model in place of three slow ones of its parts."""
    strategy, known = model.prediction_strategy, model.train_targets
    alike = known.dim() == targets.dim() == len(strategy.train_shape)
    is_copied = type(model.likelihood).get_fantasy_likelihood is Likelihood.get_fantasy_likelihood
    if kwargs or not alike or not is_copied or not _are_plain(model.train_inputs, [inputs]):
        return ExactGP.get_fantasy_model(model, inputs, targets, **kwargs)
    all_inputs, all_targets = [torch.cat([*model.train_inputs, inputs])], torch.cat([known, targets])
    fantasy = deep_copy(model, {id(strategy): None, id(model.train_inputs): all_inputs, id(known): all_targets})
    prior = _prior(model, *all_inputs)
    fantasy.prediction_strategy = strategy.extended(all_inputs, prior, all_targets, fantasy.likelihood)
    return fantasy


def _are_plain(*inputs: Sequence[Any]) -> bool:
    return all(len(each) == 1 and isinstance(each[0], Tensor) and each[0].dim() == 2 for each in inputs)


def _prior(model: ExactGP, inputs: Tensor) -> Any:
    return super(ExactGP, model).__call__(inputs)


def _is_whole(prior: Any) -> bool:
    """Whether its covariance is one of this package's kernels, on one set of points."""
    covariance = prior.lazy_covariance_matrix
    plain = type(covariance) is LazyKernel and not covariance.params and not covariance.last_dim_is_batch
    return plain and covariance.x2 is covariance.x1 and covariance.x1.dim() == 2
