"""Keeps a user's own ``ExactGP`` from predicting with a solve that its parameters have left behind.

``ExactGP`` would join that solve to covariances at the new parameters, as after a step on A in eval mode.
"""

from __future__ import annotations

import weakref
from typing import Any

from gpytorch.models import ExactGP
from gpytorch.models.exact_prediction_strategies import prediction_strategy

from .._modules import in_eval_mode
from .._snapshots import Fingerprint, deep_copy
from . import shortcuts
from .strategy import ExactPredictionStrategy

_SHORTCUTS = {
    "_get_test_prior_mean_and_covariances": shortcuts.test_prior,
    "get_fantasy_model": shortcuts.fantasy_model,
}


class _Refreshing:
    """Stands in for a method of one model, and solves again before it if need be."""

    def __init__(self, model: ExactGP, name: str) -> None:
        self._model, self._name = weakref.ref(model), name  # A cycle would keep large factors alive.

    def __reduce__(self) -> tuple[Any, ...]:
        return _Refreshing, (self._model(), self._name)

    def __deepcopy__(self, memo: dict[int, Any]) -> _Refreshing:
        return _Refreshing(deep_copy(self._model(), memo), self._name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        model: Any = self._model()
        fingerprint = getattr(model.prediction_strategy, "fingerprint", None)
        if fingerprint is not None and not fingerprint.matches():
            inputs = list(model.train().eval().train_inputs)
            prior = model._get_train_prior_distribution(inputs)
            model.prediction_strategy = prediction_strategy(inputs, prior, model.train_targets, model.likelihood)
        method = getattr(type(model), self._name)
        if method is getattr(ExactGP, self._name) and isinstance(model.prediction_strategy, ExactPredictionStrategy):
            method = _SHORTCUTS[self._name]
        result = method(model, *args, **kwargs)
        _note_state(model)  # Only now, since SGPR and KISS-GP kernels change as they first predict.
        if isinstance(result, ExactGP):
            _note_state(in_eval_mode(result))
        return result


def _note_state(model: ExactGP) -> None:
    if not hasattr(model.prediction_strategy, "fingerprint"):
        model.prediction_strategy.fingerprint = Fingerprint(model)


def keep_fresh(model: ExactGP) -> None:
    if type(model).__call__ is ExactGP.__call__:
        for name in _SHORTCUTS:
            setattr(model, name, _Refreshing(model, name))
