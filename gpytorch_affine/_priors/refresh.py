"""Keeps a user's own ``ExactGP`` from predicting with a solve that its parameters have left behind.

``ExactGP`` would join that solve to covariances at the new parameters, as after a step on A in eval mode.
"""

from __future__ import annotations

import weakref
from typing import Any

import torch
from gpytorch.models import ExactGP
from gpytorch.models.exact_prediction_strategies import prediction_strategy
from torch import Tensor


class _Refreshing:
    """Stands in for a method of one model, and solves again before it if need be."""

    def __init__(self, model: ExactGP, name: str) -> None:
        self._model, self._name = weakref.ref(model), name  # A cycle would keep large factors alive.

    def __reduce__(self) -> tuple[Any, ...]:
        return _Refreshing, (self._model(), self._name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        model: Any = self._model()
        if model.prediction_strategy is not None and _is_stale(model):
            inputs = list(model.train().eval().train_inputs)
            prior = model._get_train_prior_distribution(inputs)
            model.prediction_strategy = prediction_strategy(inputs, prior, model.train_targets, model.likelihood)
            _is_stale(model)
        result = getattr(type(model), self._name)(model, *args, **kwargs)
        if isinstance(result, ExactGP):
            _is_stale(result.eval())  # A copied SGPR kernel would be in training mode.
        return result


def _is_stale(model: Any) -> bool:
    """Whether the model's tensors have changed since this was first asked of its present solve."""
    noises = [
        value for part in model.likelihood.modules() for value in vars(part).values() if isinstance(value, Tensor)
    ]
    tensors = [each.detach().to_dense().flatten() for each in (*model.parameters(), *model.buffers(), *noises)]
    numbers = torch.cat([each.to(model.train_targets.device) for each in tensors]).nan_to_num()
    before = vars(model.prediction_strategy).setdefault("_solved_at", numbers)
    return before.dtype != numbers.dtype or not torch.equal(before.to(numbers.device), numbers)


def keep_fresh(model: ExactGP) -> None:
    if type(model).__call__ is ExactGP.__call__:
        for name in ("_get_test_prior_mean_and_covariances", "get_fantasy_model"):
            setattr(model, name, _Refreshing(model, name))
