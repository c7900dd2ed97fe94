"""Maximum marginal likelihood."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import cache, partial
from itertools import pairwise
from typing import Any

import torch
from gpytorch.distributions import MultivariateNormal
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
from .samples import Sample, covariance_of_few, likelihood_seconds, on_samples, patch_of, samples_of, system_of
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
    noise = partial(_noise_variances, model, current)
    problem = Problem(model, prior, _covariance_terms(model), targets, noise, covariance_of_few(model))
    starts = cache(partial(Starts, problem, learned))
    adjusted = prepare_collocation(problem, starts) if learned else None

    def loss(is_real: bool = False) -> Tensor:
        rows, penalty = (prior(), 0.0) if is_real or adjusted is None else adjusted(prior())
        return -likelihood(rows, targets, *_likelihood_inputs(model)).mean() + penalty / count

    def sampled_loss(sample: Sample) -> Tensor:
        return -likelihood._add_other_terms(sample.log_likelihood(), ()) / sample.count

    objective, is_large = Objective(loss, learned, count, bar), count > _MOST_FOR_REAL_LIKELIHOOD
    with by_neighbours(is_large and not adjusted):  # The penalty cancels part of the real likelihood.
        found = samples_of(problem, starts) if isinstance(model, ExactAffineGP) and learned and not adjusted else []
        samples = [objective.beside(partial(sampled_loss, each), each.count) for each in found]
        with on_samples() if samples else nullcontext():
            converged = _searched(problem, starts, [*samples, objective], current.event_shape.numel(), max_steps)
            if isinstance(model, AffineModel) and learned:
                settled = _settled(problem, starts, [*samples, objective], max_steps, uncertainty)
                converged = converged if settled is None else settled
        if learns_form(model) or samples or is_large:
            _evaluate_for_the_report(objective, problem, is_large)
    lowest = objective.beside(partial(loss, True), count).anew() if adjusted else objective.lowest
    return converged, -lowest * count, objective.evaluations


def _searched(problem: Problem, starts: Callable[[], Starts], levels: list[Objective], rows: int, steps: int) -> bool:
    """Search the first likelihood, and unless the kernel's forms will do so, carry its peak through the others."""
    first, has_forms = levels[0], learns_form(problem.model)
    if has_forms:
        begin_with_plain_form(problem.model, first)
    with first.keeping_the_best():
        converged = search(first, first.parameters, starts, steps, cheap=rows <= FEW_ROWS, larger=levels[1:])
    if has_forms:
        return converged
    if len(levels) == 1 and any(part.has_boxes for part in problem.parts):
        return _on_all_nodes(first, starts(), steps, converged)
    for sample, level in pairwise(levels):
        converged = finish(level, sample, Coordinates(starts().groups()), steps)
    return converged


def _settled(
    problem: Problem, starts: Callable[[], Starts], levels: list[Objective], steps: int, uncertainty: bool
) -> bool | None:
    """``settle``, if the kernel has forms to choose among or the ensemble is wanted."""
    model: Any = problem.model
    (*samples, objective), has_forms = levels, learns_form(model)
    if not (uncertainty or has_forms):
        return None
    evidence = Evidence(objective, starts(), partial(model._conditioned, detached=True), has_forms)
    if samples:
        patch = patch_of(model, starts(), samples[0].count)  # Members differ on it much as on all rows.
        evidence = evidence._replace(
            conditioned=patch.conditioned, samples=samples, given=(patch.rows(), patch.targets)
        )
    converged = settle(model, evidence, steps, uncertainty)
    if uncertainty and isinstance(model, ExactAffineGP):
        widen_to_worst_row(problem, starts())
    return converged


def _evaluate_for_the_report(objective: Objective, problem: Problem, is_large: bool) -> None:
    """Take the likelihood where the search ended: the real one, unless that is slow."""
    with by_neighbours(False):
        is_quick = not is_large or likelihood_seconds(system_of(problem)) < _MOST_REPORTING_SECONDS
    with searching(False), repeated(1), by_neighbours(False) if is_quick else nullcontext():
        objective.anew()


def _noise_variances(model: Any, prior: MultivariateNormal) -> Tensor:
    if not (inputs := _likelihood_inputs(model)):
        return noise_of(model.likelihood, prior.event_shape).diagonal()
    known = type(prior)(prior.mean, DiagLinearOperator(torch.zeros_like(prior.loc)))
    return model.likelihood(known, *inputs).lazy_covariance_matrix.diagonal(dim1=-2, dim2=-1)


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
