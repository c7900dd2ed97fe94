"""The peaks of the hyperparameters' posterior: one for a user's kernel, and one for each form of the default kernel."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._models.ensemble import set_values, values_in
from .._models.field_kernel import FieldKernel
from .._models.posterior import ModelPosterior
from .._models.separable_kernel import SeparableFieldKernel
from .._priors.integrals import searching
from .collocation import derivative_order
from .coordinates import Coordinates, Group, group_of
from .descent import descend
from .fine_scale import FineScale
from .hyperpriors import Hyperpriors, half_cauchy
from .objective import Objective
from .starts import Starts

NEGLIGIBLE = 5.0  # A peak this many nats below the best is dropped.
_ROUGH, _PRECISION = 0.5, 0.05
_FIRST_FINE_SHARE = 1e-3  # Of the data's variance.
_MORE_FINE_DETAIL = math.log(30)
# The width in its logarithm, √(2π) σ, of a variance that the data only bound from above.
_OPEN_WIDTH = 2 * math.sqrt(math.pi)


class Form(NamedTuple):
    """A Matérn's order, how many patches of the fine-scale term a row holds, and the prior probability of that."""

    order: float
    patches: int
    probability: float


# Rows barely show how fine the detail within them is, so these are assumptions. Real fields are mostly rough.
_FORMS = Form(1.5, 16, 0.3), Form(0.5, 16, 0.4), Form(0.5, 3, 0.2), Form(2.5, 16, 0.05), Form(2.5, 0, 0.05)
_FORMS_FOR_POINTS = Form(1.5, 0, 0.3), Form(0.5, 0, 0.5), Form(2.5, 0, 0.2)


class Mode(NamedTuple):
    """A peak: its ``values_in``, its log posterior density, and whether the descent to it converged."""

    values: Tensor
    height: float
    converged: bool = True
    has_fine_scale: bool = False

    @property
    def mass(self) -> float:
        """The log of its probability, if the peaks are equally wide but for the fine-scale variance."""
        return self.height + math.log(_OPEN_WIDTH) * self.has_fine_scale


class Evidence(NamedTuple):
    """What a kind of model gives for its hyperparameters to be judged by.

    Attributes:
        likelihood: Their negative log likelihood.
        starts: With its guesses made.
        conditioned: Gives the posterior of f at their present values.
        chooses_form: Whether the default kernel's form is to be learned.
        allows_fine_scale: Whether that may have a fine-scale term.
    """

    likelihood: Objective
    starts: Starts
    conditioned: Callable[[], ModelPosterior]
    chooses_form: bool
    allows_fine_scale: bool = True


def learns_form(model: Any) -> bool:
    """Whether the model has the default kernel, learns its variance, and is of a kind that lets its form change."""
    kernel = model.covar_module if getattr(model, "_learns_form", False) else None
    return isinstance(kernel, FieldKernel) and kernel.raw_outputscale.requires_grad


def begin_with_plain_form(model: Any, likelihood: Objective) -> None:
    """Prepare for a search that only finds where the descents of the forms start: rough, and with no fine scale."""
    kernel = model.covar_module
    kernel.raw_fine_variance = torch.full_like(kernel.raw_fine_variance, -math.inf)
    if order := derivative_order(model._rows(model.observed)):
        kernel.set_order(_FORMS[0].order + order)
    likelihood.precision, likelihood.portion = _ROUGH, (0.0, 0.3)


class Hyperposterior:
    """The likelihood times the ``Hyperpriors``, over the parameters that are ``free``.

    Attributes:
        objective: Its negative logarithm for each row, in the form that the model's kernel has at the time.
    """

    def __init__(self, model: Any, evidence: Evidence, free: set[Tensor]) -> None:
        likelihood, starts, self.conditioned, self._chooses_form, allows_fine_scale = evidence
        self.model, self._starts, self._free, self._priors = model, starts, free, Hyperpriors(model, starts)
        if self._chooses_form:  # A float32 model gets back its old buffer unless that has been replaced.
            model.covar_module.raw_fine_variance = model.covar_module.raw_fine_variance.clone()
        self._has_boxes = model._rows(model.observed).has_boxes
        # The forms are those of the highest derivative that is observed. Fine detail would swamp it.
        self._order = derivative_order(model._rows(model.observed)) if self._chooses_form else 0
        is_fine = self._chooses_form and allows_fine_scale and not self._order
        self._fine = FineScale.of(model, starts) if is_fine else None
        tensors = [*likelihood.parameters, *([] if self._fine is None else [model.covar_module.raw_fine_variance])]
        count = likelihood.count
        # Separability is an approximation, under which every time would count as new evidence of the form in space.
        self._evidence = math.sqrt(count) if isinstance(model.covar_module, SeparableFieldKernel) else count
        self.objective = Objective(
            lambda: likelihood.loss() - self._log_prior() / count, tensors, count, likelihood.bar
        )
        self.objective.precision, self.objective.evaluations = _PRECISION, likelihood.evaluations
        self.objective.portion = sum(likelihood.portion), 1 - sum(likelihood.portion)

    def _log_prior(self) -> Tensor | float:
        total, kernel = self._priors.log_density(), self.model.covar_module
        if self._fine is None or not kernel.has_fine_scale:
            return total
        median = self._fine.whole_variance(kernel.fine_kernel.lengthscale)
        return total + half_cauchy(kernel.raw_fine_variance, median).sum()

    @property
    def _has_fine_scale(self) -> bool:
        return self._fine is not None and self.model.covar_module.has_fine_scale

    def groups(self, all_learned: bool = False) -> list[Group]:
        """Coordinates around the model's present values."""
        groups = [group for group in self._starts.groups() if all_learned or self._free.issuperset(group.parameters)]
        if self._has_fine_scale:
            groups.append(group_of(self.model.covar_module.raw_fine_variance.requires_grad_(), None, None, lambda: 1.0))
        return groups

    def modes(self, max_steps: int) -> list[Mode]:
        """The peaks that matter, the most probable first, starting from the model's present values."""
        if not self._chooses_form:
            return [self._climb(0.0, max_steps, -math.inf)]
        found: dict[Form, Mode] = {}
        for form in _FORMS_FOR_POINTS if self._fine is None else _FORMS:
            best = max((mode.height for mode in found.values()), default=-math.inf)
            if self._start(form, found, best):
                found[form] = self._climb(math.log(form.probability), max_steps, best - NEGLIGIBLE)
        if not self._free.issuperset(self._starts.parameters.learned):  # The others follow the best form alone.
            form = max(found, key=lambda form: found[form].mass)
            set_values(self.model, found[form].values)
            found[form] = self._climb(math.log(form.probability), max_steps, -math.inf, all_learned=True)
        ranked = sorted(found.values(), key=lambda mode: -mode.mass)
        return ranked[:1] + [mode for mode in ranked[1:] if mode.mass > ranked[0].mass - NEGLIGIBLE]

    def _start(self, form: Form, found: dict[Form, Mode], best: float) -> bool:
        """Move to the peak of the nearest order, or to a new guess if that is higher. Say whether to go on."""
        if not found:
            self._take(form)
            self._try_more_fine_detail()
            return True
        nearest = min(found, key=lambda other: (abs(other.order - form.order), -found[other].height))
        set_values(self.model, found[nearest].values)
        self._take(form, nearest)
        is_promising = found[nearest].height > best - NEGLIGIBLE
        if nearest.order == form.order:
            return is_promising
        values, loss = values_in(self.model), self.objective.without_gradients()
        self._take(form._replace(patches=0))
        self._starts.set_quick_guess()
        self._take(form)
        if loss < (guessed := self.objective.without_gradients()):
            set_values(self.model, values)
        return is_promising or -min(loss, guessed) * self._evidence > best - 2 * NEGLIGIBLE

    def _try_more_fine_detail(self) -> None:
        """Start the fine-scale term larger if that is better, since a small one gives a descent little slope."""
        if self._has_fine_scale:
            variance, loss = self.model.covar_module.raw_fine_variance.data, self.objective.without_gradients()
            variance += _MORE_FINE_DETAIL
            if self.objective.without_gradients() > loss:
                variance -= _MORE_FINE_DETAIL

    def _take(self, form: Form, before: Form | None = None) -> None:
        """Give the kernel this form. The fine-scale term starts small, or adds to the rows what it did ``before``."""
        kernel = self.model.covar_module
        kernel.set_order(form.order + self._order)
        self._starts.scales.move_within_limits()
        variance = kernel.raw_fine_variance.data
        if self._fine is None or not form.patches:
            variance.fill_(-math.inf)
            return
        kernel.fine_kernel.raw_lengthscale.copy_(self._fine.lengthscale(form.patches).log())
        if before is None or not before.patches:
            variance.copy_((_FIRST_FINE_SHARE * form.patches * self._fine.variance).log())
        else:
            variance += math.log(form.patches / before.patches)

    def _climb(self, log_probability: float, max_steps: int, useless: float, all_learned: bool = False) -> Mode:
        objective = self.objective
        objective.lowest, span = math.inf, (objective.fraction, (1 - objective.fraction) / 4)
        converged = False
        with objective.keeping_the_best():
            if math.isfinite(start := objective.without_gradients()):
                limit = (log_probability - useless) / self._evidence
                coordinates = Coordinates(self.groups(all_learned))
                _, converged = descend(objective, coordinates, start, max_steps, span, useless=limit)
        if self._has_boxes:  # The descent may have spared nodes. A form that needs too many is ruled out.
            with searching(False):
                objective.lowest = objective.without_gradients()
        height = log_probability - objective.lowest * self._evidence
        return Mode(values_in(self.model), height, converged, self._has_fine_scale)
