"""``fit``, for exact and variational models."""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from numbers import Integral
from typing import Any, NamedTuple

import torch
from gpytorch.models import ExactGP

from .._models.base import AffineModel
from .._models.counts import PoissonAffineGP
from .._models.log_link import LogLinkModel
from .._priors.integrals import searching
from .._support import parallel
from .._support.autograd import no_inference_mode
from .._support.cost import TimeLimitError, repeated
from .._support.progress import Progress
from .._support.training import repeatable
from .counts import CountFit
from .exact import fit_exact
from .growth import too_few_advice
from .linearised import LinearisedFit
from .precision import in_double_precision
from .unregistered import UnregisteredError, check_registered, last_steps
from .variational import VariationalFit

_USUAL_EVALUATIONS = 50
_UNSETTLED = (
    "Its linearisation did not settle. Use fewer covariates or more rows, take the logarithm of a covariate with sharp "
    "peaks, or allow the kernel more variance."
)
_MORE_STEPS = "Raise `max_steps`, or, if the rows are noise-free and the kernel very smooth, allow some noise."


class ConvergenceWarning(UserWarning):
    """``fit`` stopped before it reached an optimum.

    >>> from gpytorch_affine import ExactAffineGP
    >>> with warnings.catch_warnings(record=True, action="always", category=ConvergenceWarning) as caught:
    ...     result = fit(ExactAffineGP([0.0, 1.0, 2.0, 3.0], [0.1, 0.9, 2.1, 2.9]), max_steps=1)
    >>> result.converged, caught[-1].category.__name__
    (False, 'ConvergenceWarning')
    """


class FitResult(NamedTuple):
    """The outcome of ``fit``.

    ``log_likelihood`` is the total over all rows, or a variational model's bound on it, with the log densities of any
    priors that you registered.

    >>> from gpytorch.kernels import RBFKernel, ScaleKernel
    >>> from gpytorch_affine import ExactAffineGP
    >>> result = fit(ExactAffineGP([0.0, 1.0], [1.0, 1.0], kernel=ScaleKernel(RBFKernel()), noise=1.0))
    >>> result.converged, round(result.log_likelihood, 2)
    (True, -1.84)
    """

    converged: bool
    log_likelihood: float
    evaluations: int


def fit(
    model: Any, *, uncertainty: bool = True, max_steps: int = 500, batch_size: int | None = None, progress: bool = True
) -> FitResult:
    """Learn a model's parameters by maximising its marginal likelihood or its bound, and leave it in eval mode.

    With the default kernel it also learns the smoothness and the variation within rows, under weak priors. A model of
    this package then predicts by an average over the hyperparameters that the data leave open.

    Frozen parameters, priors and constraints are honoured. The search starts from the current values and from guesses
    at every scale of the data. If it does not converge, a ``ConvergenceWarning`` says so. If it is interrupted, the
    model keeps the best parameters found. A parameter that the likelihood depends on, but that the model does not
    hold, is a ``ValueError``.

    Args:
        model: One of this package's models, or any ``ExactGP``.
        uncertainty: False keeps only the best set of hyperparameters, as your own ``ExactGP`` always does.
        max_steps: The most L-BFGS-B iterations from each start, and the number of minibatch steps.
        batch_size: Rows in each minibatch of a variational model. Up to 16 times as many are taken whole instead.
            The default is 256, or as few as 64 if rows are long, with up to about 200,000 points taken whole.
        progress: Whether to show a bar on standard error once the fit has taken two seconds.

    >>> from gpytorch_affine import ExactAffineGP
    >>> fit(ExactAffineGP([0.0, 1.0, 2.0, 3.0], [0.1, 0.9, 2.1, 2.9])).converged
    True
    """
    if not isinstance(model, ExactGP | AffineModel) or model.train_targets is None:
        raise TypeError(f"fit got a {type(model).__name__}; expected a model of this package, or an ExactGP with data.")
    for name, value in (("max_steps", max_steps), ("batch_size", 1 if batch_size is None else batch_size)):
        if not isinstance(value, Integral) or value < 1:
            raise ValueError(f"{name} is {value!r}; expected a whole number of at least 1.")
    if not isinstance(uncertainty, bool):
        raise TypeError(f"uncertainty is {uncertainty!r}; expected True or False.")
    if batch_size is not None and getattr(model, "variational_strategy", None) is None:
        raise ValueError(
            "Got batch_size for an exact model, which takes all rows at once. Use a VariationalAffineGP, or for counts "
            "pass `inducing='auto'`."
        )
    team = parallel.current_team()
    team.check_same(model.train_targets, *model.parameters())
    if model.train_targets.isnan().all():
        model.eval()
        return FitResult(True, 0.0, 0)

    # A BoTorch model swaps its inputs with each mode, so the change of precision goes inside that of the mode.
    with (
        _training(model),
        in_double_precision(model),
        repeatable(model, last_steps),
        Progress("Fitting", progress) as bar,
    ):
        result, advice = _fitted(model, uncertainty, max_steps, batch_size, bar)
    if isinstance(model, AffineModel) and not uncertainty:
        model.ensemble.store()
    if not result.converged:
        warnings.warn(
            f"fit did not converge in {result.evaluations} evaluations; the model has the best parameters found. "
            + advice,
            ConvergenceWarning,
            stacklevel=2,
        )
    return result


@searching()
def _fitted(
    model: Any, uncertainty: bool, max_steps: int, batch_size: int | None, bar: Progress
) -> tuple[FitResult, str]:
    """The result, and what to do if it has not converged."""
    check_registered(model)
    if isinstance(model, ExactGP):
        with repeated(min(max_steps + 10, _USUAL_EVALUATIONS)):
            return FitResult(*fit_exact(model, max_steps, uncertainty, bar)), _MORE_STEPS
    if isinstance(model, LogLinkModel) and getattr(model, "variational_strategy", None) is None:
        with repeated(min(max_steps + 10, _USUAL_EVALUATIONS)):
            result = FitResult(*(linearised := LinearisedFit(model, bar)).run(max_steps, uncertainty))
        return result, _MORE_STEPS if linearised.is_settled else _UNSETTLED
    method = (CountFit if isinstance(model, PoissonAffineGP) else VariationalFit)(model, bar)
    result = FitResult(*method.run(max_steps, batch_size, uncertainty))
    return result, too_few_advice(model) if method.has_too_few else _MORE_STEPS


@contextmanager
def _training(model: Any) -> Iterator[None]:
    """Training mode with gradients, and then eval mode, unless the model was refused."""
    was_training, refused = model.training, False
    with no_inference_mode(), torch.enable_grad():
        try:
            model.train()
            yield
        except (UnregisteredError, TimeLimitError):
            refused = True
            raise
        finally:
            if not (refused and was_training):
                model.eval()
