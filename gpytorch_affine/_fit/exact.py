"""Maximum marginal likelihood."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import cache, partial
from itertools import pairwise
from typing import Any

import torch
from gpytorch.mlls import ExactMarginalLogLikelihood
from gpytorch.models import ExactGP
from linear_operator.operators import DiagLinearOperator
from torch import Tensor

from .._models.base import AffineModel
from .._models.exact import ExactAffineGP
from .._models.likelihood import noise_of
from .._priors.integrals import searching
from .._priors.terms import CovarianceTerm, covariance_terms, flatten_kernel
from .._solvers.neighbours.likelihood import by_neighbours
from .._support.cost import repeated
from .._support.progress import Progress
from ..maps._functionals import Functionals
from .collocation import prepare_collocation, widen_to_worst_row
from .coordinates import Coordinates
from .descent import descend
from .finishing import finish
from .modes import Evidence, begin_with_plain_form, learns_form
from .objective import Objective
from .problem import Problem
from .samples import Sample, covariance_of_few, likelihood_seconds, on_samples, patch_of, samples_of
from .search import FEW_ROWS, search
from .starts import Starts
from .uncertainty import settle

_SAME_LIKELIHOOD = 0.01  # In nats.
_MOST_FOR_REAL_LIKELIHOOD = 4000  # With more values, the search may take a likelihood by neighbours.
_MOST_REPORTING_SECONDS = 5.0  # A real likelihood that would take longer is reported as the search saw it.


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

    def loss(is_real: bool = False) -> Tensor:
        rows, penalty = (prior(), 0.0) if is_real or adjusted is None else adjusted(prior())
        return -likelihood(rows, targets, *_likelihood_inputs(model)).mean() + penalty / count

    def noise() -> Tensor:
        if not (inputs := _likelihood_inputs(model)):
            return noise_of(model.likelihood, current.event_shape).diagonal()
        known = type(current)(current.mean, DiagLinearOperator(torch.zeros_like(current.loc)))
        return model.likelihood(known, *inputs).lazy_covariance_matrix.diagonal(dim1=-2, dim2=-1)

    @cache
    def starts() -> Starts:
        return Starts(problem, learned)

    def sampled_loss(sample: Sample) -> Tensor:
        return -likelihood._add_other_terms(sample.log_likelihood(), ()) / sample.count

    problem = Problem(model, prior, _covariance_terms(model), targets, noise, covariance_of_few(model))
    has_forms = learns_form(model)
    adjusted = prepare_collocation(problem, starts) if learned else None
    objective, is_large = Objective(loss, learned, count, bar), count > _MOST_FOR_REAL_LIKELIHOOD
    with by_neighbours(is_large and not adjusted):  # The penalty cancels part of the real likelihood.
        found = samples_of(problem, starts) if isinstance(model, ExactAffineGP) and learned and not adjusted else []
        samples = [objective.beside(partial(sampled_loss, each), each.count) for each in found]
        with on_samples() if samples else nullcontext():
            if has_forms:
                begin_with_plain_form(model, (*samples, objective)[0])
            converged = _maximised([*samples, objective], starts, max_steps, current.event_shape.numel(), has_forms)
            if not has_forms and not samples and any(part.has_boxes for part in problem.parts):
                converged = _on_all_nodes(objective, starts(), max_steps, converged)
            if isinstance(model, AffineModel) and learned and (uncertainty or has_forms):
                settled = settle(
                    model, _evidence(model, objective, samples, starts(), has_forms), max_steps, uncertainty
                )
                converged = converged if settled is None else settled
                if uncertainty and isinstance(model, ExactAffineGP):
                    widen_to_worst_row(problem, starts())
        if has_forms or samples or is_large:
            with by_neighbours(False):
                is_quick = not is_large or likelihood_seconds(problem) < _MOST_REPORTING_SECONDS
            with searching(False), repeated(1), by_neighbours(False) if is_quick else nullcontext():
                objective.anew()
    lowest = objective.beside(partial(loss, True), count).anew() if adjusted else objective.lowest
    return converged, -lowest * count, objective.evaluations


def _maximised(
    levels: list[Objective], starts: Callable[[], Starts], max_steps: int, rows: int, has_forms: bool
) -> bool:
    """Search the first likelihood, and unless the kernel's forms will do so, carry its peak through the others."""
    with levels[0].keeping_the_best():
        converged = search(levels[0], levels[0].parameters, starts, max_steps, cheap=rows <= FEW_ROWS)
    for sample, level in () if has_forms else pairwise(levels):
        converged = finish(level, sample, Coordinates(starts().groups()), max_steps)
    return converged


def _evidence(model: Any, objective: Objective, samples: list[Objective], starts: Starts, has_forms: bool) -> Evidence:
    if not samples:
        return Evidence(objective, starts, partial(model._conditioned, detached=True), has_forms)
    patch = patch_of(model, starts, samples[0].count)  # Members differ on it much as on all rows.
    return Evidence(objective, starts, patch.conditioned, has_forms, True, samples, (patch.rows(), patch.targets))


def _on_all_nodes(objective: Objective, starts: Starts, max_steps: int, converged: bool) -> bool:
    """Descend again if the search spared nodes that the boxes need, and say whether the last descent converged."""
    searched = objective.lowest
    with searching(False), objective.keeping_the_best():
        if abs(objective.anew() - searched) * objective.count <= _SAME_LIKELIHOOD:
            return converged
        return descend(objective, Coordinates(starts.groups()), objective.lowest, max_steps, (0.9, 0.1))[1]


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
