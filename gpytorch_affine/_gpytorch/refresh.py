"""Keeps a user's own ``ExactGP`` from predicting with a solve that its parameters have left behind.

``ExactGP`` would join that solve to covariances at the new parameters, as after a step on A in eval mode.
"""

from __future__ import annotations

import copy
import weakref
from typing import Any

from gpytorch.likelihoods import Likelihood
from gpytorch.likelihoods.noise_models import Noise
from gpytorch.models import ExactGP
from gpytorch.models.exact_prediction_strategies import prediction_strategy
from torch import nn

from .._support.fingerprint import Fingerprint
from .._support.modules import in_eval_mode, is_stock

_REFRESHED = ("_get_test_prior_mean_and_covariances", "get_fantasy_model")


class _Refreshing:
    """Stands in for a method of one model, and solves again before it if need be."""

    def __init__(self, model: ExactGP, name: str) -> None:
        self._model, self._name = weakref.ref(model), name  # A cycle would keep large factors alive.

    def __reduce__(self) -> tuple[Any, ...]:
        return _Refreshing, (self._model(), self._name)

    def __deepcopy__(self, memo: dict[int, Any]) -> _Refreshing:
        return _Refreshing(copy.deepcopy(self._model(), memo), self._name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        model: Any = self._model()
        fingerprint = getattr(model.prediction_strategy, "fingerprint", None)
        if fingerprint is not None and not fingerprint.matches(model):
            inputs = list(model.train().eval().train_inputs)
            prior = model._get_train_prior_distribution(inputs)
            model.prediction_strategy = prediction_strategy(inputs, prior, model.train_targets, model.likelihood)
        method = getattr(type(model), self._name)
        try:
            result = method(model, *args, **kwargs)
        finally:
            _note_state(model)  # Only now, since SGPR and KISS-GP kernels change as they first predict.
        if isinstance(result, ExactGP):
            _note_state(in_eval_mode(result))  # A copied SGPR kernel would be in training mode.
        return result


def _note_state(model: ExactGP) -> None:
    if model.prediction_strategy is not None and not hasattr(model.prediction_strategy, "fingerprint"):
        model.prediction_strategy.fingerprint = Fingerprint(model, _has_only_settings)


def _has_only_settings(part: nn.Module) -> bool:
    """The attributes of other parts may be their latest results, which change with each call."""
    return (is_stock(part) and not isinstance(part, ExactGP)) or isinstance(part, (Likelihood, Noise))


def keep_fresh(model: ExactGP) -> None:
    if type(model).__call__ is ExactGP.__call__:
        for name in _REFRESHED:
            setattr(model, name, _Refreshing(model, name))
