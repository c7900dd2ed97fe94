"""After the search for the best likelihood: the default kernel's form, and the hyperparameters that are left open."""

from __future__ import annotations

from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .._covariances.base import to_float64
from .._models.ensemble import (
    FINE_LENGTHSCALE,
    FINE_VARIANCE,
    MOST_HYPERPARAMETERS,
    by_name,
    hyperparameters,
    in_logarithms,
    map_parameters,
    set_values,
    values_in,
)
from .._support import memory, parallel, random
from .._support.autograd import leaves_behind
from .._support.modules import twin
from .modes import Evidence, Hyperposterior, Mode, learns_form
from .objective import IMPOSSIBLE
from .sigma_points import SigmaPoints, sigma_points
from .starts import Starts
from .thinning import predictions, probes, thinned

# With more values than this, the spread about a peak adds about (hyperparameters / values) of a variance: little.
_FEW_VALUES = 256
_MAP_PROBES = 8  # A map's parameter counts as so many predictions.
_SAME_PEAK = 0.25  # In nats.
_MINOR = 1.5  # A peak this many nats below the best is taken as a point.
_MOST_MEMBERS, _DRAWS = 6, 1000


def settle(model: Any, evidence: Evidence, max_steps: int, uncertainty: bool) -> bool | None:
    """Choose the default kernel's form and, with ``uncertainty``, fill the model's ensemble.

    A kernel whose form is chosen is left at the most probable peak, and this returns whether the descent to that
    converged. Any other is left as it was, and this returns None.
    """
    posterior = Hyperposterior(model, evidence, _free_parameters(model, evidence.starts))
    fitted, converged, rules = values_in(model), None, []
    try:
        if evidence.chooses_form:
            modes = posterior.modes(max_steps)
            fitted, converged = modes[0].values, modes[0].converged
            rules = _rules(posterior, modes) if uncertainty else []
        elif uncertainty and posterior.groups():
            rules = _rules_near(posterior, fitted, max_steps)
        model.ensemble.store(*(_ensemble(posterior, rules, fitted) if rules else ()))
    finally:
        set_values(model, fitted)
        if evidence.chooses_form:
            model.covar_module.raw_fine_variance.requires_grad_(False)
    evidence.likelihood.portion = 1.0, 0.0
    return converged


def peaks_of_forms(model: Any, evidence: Evidence, max_steps: int) -> tuple[Tensor, Tensor]:
    """The ``values_in`` at the peaks of the default kernel's forms, and their weights. The model is left as it was."""
    fitted = values_in(model)
    posterior = Hyperposterior(model, evidence, _free_parameters(model, evidence.starts))
    try:
        modes = posterior.modes(max_steps)
    finally:
        set_values(model, fitted)
        model.covar_module.raw_fine_variance.requires_grad_(False)
    return torch.stack([mode.values for mode in modes]), fitted.new_tensor([mode.mass for mode in modes]).softmax(0)


def add_detail(model: Any, peaks: Tensor, weights: Tensor) -> None:
    """Give each member of the ensemble a fine-scale term that the inducing points omit, and change nothing else.

    Its variance is the mean over the ``peaks``, and its lengthscale is that of the peak that adds most. The model
    itself has no such term, so its noise and its Matérn have taken up what the term adds to the rows.
    """
    fitted = values_in(model)
    alone = fitted, fitted.unsqueeze(0), fitted.new_ones(1), in_logarithms(model, fitted).repeat(3, 1)
    _, members, *others = model.ensemble.take() or alone
    found, own = by_name(model, peaks), by_name(model, members := members.clone())
    added = found[FINE_VARIANCE] + weights.log()
    own[FINE_VARIANCE].copy_(added.logsumexp(0))
    own[FINE_LENGTHSCALE].copy_(found[FINE_LENGTHSCALE][added.argmax()])
    model.ensemble.store(fitted, members, *others)
    model.variational_strategy.omit_fine_scale(True)


def _free_parameters(model: Any, starts: Starts) -> set[Tensor]:
    """The learned hyperparameters that a member can have its own value of. Of many, as in a network, the scales."""
    free = {each for each in hyperparameters(model).values() if each in starts.parameters}
    with parallel.alone():  # A closure reads the model's own parameter, also in a copy.
        detached = twin(model, Tensor.detach)
        prior = detached.forward(detached.observed)
    tensors = [prior.mean, *to_float64(prior.lazy_covariance_matrix).representation()]
    free -= set(leaves_behind(tensors))
    scales = {each for each in free if starts.parameters.constraints[each] is not None}
    for chosen in (free, free - set(map_parameters(model).values()), scales):
        if sum(map(torch.numel, chosen)) <= MOST_HYPERPARAMETERS:
            return chosen
    return set(model.covar_module.parameters()) if learns_form(model) else set()


def _rules_near(posterior: Hyperposterior, fitted: Tensor, max_steps: int) -> list[SigmaPoints]:
    """The rule about the peak that is nearest to the best likelihood. Many values often make the two the same."""
    if not _has_few_values(posterior):
        rule = sigma_points(posterior, Mode(fitted, 0.0), measures_all=False)
        if rule.shortfall < _SAME_PEAK:
            return [rule]
        set_values(posterior.model, fitted)
    return _rules(posterior, posterior.modes(max_steps))


def _rules(posterior: Hyperposterior, modes: list[Mode]) -> list[SigmaPoints]:
    are_few, best = _has_few_values(posterior), modes[0]
    rules = [sigma_points(posterior, best, measures_all=are_few)]
    for mode in modes[1:]:
        if (are_few or posterior.of_map) and posterior.spreads_every_peak and mode.mass > best.mass - _MINOR:
            rules.append(sigma_points(posterior, mode, measures_all=are_few))
        else:
            rules.append(SigmaPoints.at(mode.values, rules[0].log_mass + mode.mass - best.mass))
    return rules


def _has_few_values(posterior: Hyperposterior) -> bool:
    return posterior.objective.count <= _FEW_VALUES


def _ensemble(posterior: Hyperposterior, rules: list[SigmaPoints], fitted: Tensor) -> tuple[Tensor, ...]:
    """What ``Ensemble.store`` takes."""
    model = posterior.model
    shares = fitted.new_tensor([rule.log_mass for rule in rules]).softmax(0)
    candidates, weights = [fitted.unsqueeze(0)], [fitted.new_zeros(1)]
    for share, rule in zip(shares, rules, strict=True):
        kept = slice(2 * rule.measured)
        candidates += rule.centre.unsqueeze(0), rule.points.flatten(0, 1)[kept]
        weights += share * (1 - rule.weights[kept].sum(0, keepdim=True)), share * rule.weights[kept]
    members = torch.cat(candidates)
    if (members == fitted).all():
        return fitted, members[:1], shares.new_ones(1), _ranges(model, rules, shares)
    queries = probes(model, *(posterior.given or (model._rows(model.observed), model.train_targets)))
    size = model._shape_of(model.observed).numel()

    moments = {}
    for number, values in enumerate(members):
        set_values(model, values)
        # A point far out may make exact rows contradict each other. It is then left out.
        with torch.no_grad(), suppress(*IMPOSSIBLE if number else ()):
            moments[number] = torch.cat([predictions(posterior.conditioned(), queries), _of_map(posterior)], -1)
    counts = range(_MOST_MEMBERS, 1, -1)
    most = next((count for count in counts if memory.fits(count + 4, size, size, on=fitted.device)), 1)
    most = most if memory.fits(4, size, size, on=fitted.device) else 2  # Those too large to factorise hold little.
    usable, chosen = torch.cat(weights)[list(moments)], fitted.new_zeros(len(members))
    usable[0] += 1 - usable.sum()
    chosen[list(moments)] = thinned(torch.stack(list(moments.values())), usable, most)
    posterior.objective.team.follow_(chosen)
    return fitted, members[chosen > 0], chosen[chosen > 0], _ranges(model, rules, shares)


def _of_map(posterior: Hyperposterior) -> Tensor:
    """The map's parameters as ``predictions``, since a query may hold them. None, if a few members cannot span them."""
    named = map_parameters(posterior.model).values()
    values = torch.cat(
        [values_in(posterior.model)[:0], *(each.flatten() for each in named if each in posterior.of_map)]
    )
    values = values.repeat(_MAP_PROBES * (2 * len(values) < _MOST_MEMBERS))
    return torch.stack([values, 0 * values, 0 * values])


def _ranges(model: Any, rules: list[SigmaPoints], shares: Tensor) -> Tensor:
    """The 50%, 5% and 95% quantiles of each value, ``in_logarithms``: (3, P)."""
    draws = []
    with random.private_stream(shares.device, seed=0):
        for share, rule in zip(shares.tolist(), rules, strict=True):
            normal, other = random.normal((2, round(share * _DRAWS), len(rule.points)), shares)
            draws.append(rule.draws(normal, torch.special.ndtr(other), partial(in_logarithms, model)))
    ordered = torch.cat(draws).sort(0).values
    return ordered[[len(ordered) // 2, len(ordered) // 20, -1 - len(ordered) // 20]]
