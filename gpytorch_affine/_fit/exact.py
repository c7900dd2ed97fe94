"""Maximum marginal likelihood."""

from functools import cache, partial
from typing import Any

import torch
from gpytorch.mlls import ExactMarginalLogLikelihood
from gpytorch.models import ExactGP
from linear_operator.operators import DiagLinearOperator
from torch import Tensor

from .._models.base import AffineModel
from .._models.likelihood import noise_of
from .._priors.integrals import searching
from .._priors.terms import CovarianceTerm, covariance_terms, flatten_kernel
from .._support.progress import Progress
from ..maps._functionals import Functionals
from .collocation import prepare_collocation
from .coordinates import Coordinates
from .descent import descend
from .modes import Evidence, begin_with_plain_form, learns_form
from .objective import Objective
from .problem import Problem
from .search import FEW_ROWS, search
from .starts import Starts
from .uncertainty import settle

_SAME_LIKELIHOOD = 0.01  # In nats.


class _BatchLikelihood(ExactMarginalLogLikelihood):
    """The marginal log likelihood with each hyperprior counted once in a batch, not once for each element."""

    def _add_other_terms(self, res: Tensor, params: Any) -> Tensor:
        named = self.model.named_priors()
        priors = sum(prior.log_prob(closure(module)).sum() for _, module, prior, closure, _ in named)
        return res + priors / res.numel() + sum(term.loss(*params) for term in self.model.added_loss_terms())


def fit_exact(model: ExactGP, max_steps: int, uncertainty: bool, bar: Progress) -> tuple[bool, float, int]:
    """Whether the search converged, the log likelihood, and the number of evaluations."""
    likelihood, targets = _BatchLikelihood(model.likelihood, model), model.train_targets
    learned = [parameter for parameter in model.parameters() if parameter.requires_grad]
    prior = partial(model, *model.train_inputs)
    current = prior()
    count = torch.broadcast_shapes(targets.shape, current.mean.shape, current.batch_shape + current.event_shape).numel()

    def loss() -> Tensor:
        return -likelihood(prior(), targets, *_likelihood_inputs(model)).mean() + penalty() / count

    def noise() -> Tensor:
        if not (inputs := _likelihood_inputs(model)):
            return noise_of(model.likelihood, current.event_shape).diagonal()
        known = type(current)(current.mean, DiagLinearOperator(torch.zeros_like(current.loc)))
        return model.likelihood(known, *inputs).lazy_covariance_matrix.diagonal(dim1=-2, dim2=-1)

    @cache
    def starts() -> Starts:
        return Starts(problem, learned)

    problem = Problem(model, prior, _covariance_terms(model), targets, noise)
    penalty = prepare_collocation(problem, starts) if learned and problem.parts else float
    objective = Objective(loss, learned, count, bar)
    if has_forms := learns_form(model):
        begin_with_plain_form(model, objective)
    with objective.keeping_the_best():
        converged = search(objective, learned, starts, max_steps, cheap=current.event_shape.numel() <= FEW_ROWS)
    if not has_forms and any(part.has_boxes for part in _covariance_terms(model)):
        searched = objective.lowest  # The search may have spared nodes that the boxes need.
        with searching(False), objective.keeping_the_best():
            if abs(objective.anew() - searched) * count > _SAME_LIKELIHOOD:
                converged = descend(objective, Coordinates(starts().groups()), objective.lowest, max_steps, (0.9, 0.1))[
                    1
                ]
    if isinstance(model, AffineModel) and learned and (uncertainty or has_forms):
        evidence = Evidence(objective, starts(), partial(model._conditioned, detached=True), has_forms)
        if (settled := settle(model, evidence, max_steps, uncertainty)) is not None:
            with searching(False):
                converged, _ = settled, objective.anew()
    with torch.no_grad():
        return converged, float(penalty()) - objective.lowest * count, objective.evaluations


def _likelihood_inputs(model: Any) -> list[Tensor]:
    """The training inputs, after any BoTorch input transform, for noise that depends on them, as by task."""
    transform = getattr(model, "transform_inputs", lambda inputs: inputs)
    return [] if isinstance(model, AffineModel) else list(map(transform, model.train_inputs))


@torch.no_grad()
def _covariance_terms(model: ExactGP) -> list[CovarianceTerm]:
    """The terms of the training rows' prior covariance, or none if ``forward`` does not return one kernel's."""
    if isinstance(model, AffineModel):
        rows = model.observed.rows(model.train_targets.device)
        return covariance_terms(model._terms(), rows, rows)
    lazy = model(*model.train_inputs).lazy_covariance_matrix
    if not hasattr(lazy, "x1"):
        return []
    rows = Functionals.at(lazy.x1)
    return covariance_terms(flatten_kernel(lazy.kernel, selected=True), rows, rows)
