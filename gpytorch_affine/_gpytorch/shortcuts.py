"""A method of ``ExactGP``, in far fewer steps for the usual case: one tensor of inputs, with no batch."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from gpytorch.likelihoods import Likelihood
from gpytorch.models import ExactGP
from torch import Tensor

from .._support.autograd import outside_inference_mode
from .._support.modules import in_eval_mode
from .._support.snapshots import deep_copy


@outside_inference_mode
def fantasy_model(model: ExactGP, inputs: Any, targets: Tensor, **kwargs: Any) -> ExactGP:
    """``ExactGP.get_fantasy_model``, with one quick copy of the model in place of three slow ones of its parts."""
    strategy, known = model.prediction_strategy, model.train_targets
    alike = known.dim() == targets.dim() == len(strategy.train_shape)
    is_copied = type(model.likelihood).get_fantasy_likelihood is Likelihood.get_fantasy_likelihood
    if kwargs or not alike or not is_copied or known.requires_grad or not _are_plain(model.train_inputs, [inputs]):
        return ExactGP.get_fantasy_model(model, inputs, targets, **kwargs)
    all_inputs, all_targets = [torch.cat([*model.train_inputs, inputs])], torch.cat([known, targets])
    fantasy = deep_copy(model, {id(strategy): None, id(model.train_inputs): None})
    fantasy.train_inputs, fantasy.train_targets = all_inputs, all_targets
    # As in GPyTorch, any gradients go to the first model's parameters.
    prior = _prior(model if torch.is_grad_enabled() else in_eval_mode(fantasy), *all_inputs)
    fantasy.prediction_strategy = strategy.extended(all_inputs, prior, all_targets, fantasy.likelihood)
    return fantasy


def _are_plain(*inputs: Sequence[Any]) -> bool:
    return all(len(each) == 1 and isinstance(each[0], Tensor) and each[0].dim() == 2 for each in inputs)


def _prior(model: ExactGP, inputs: Tensor) -> Any:
    return super(ExactGP, model).__call__(inputs)
