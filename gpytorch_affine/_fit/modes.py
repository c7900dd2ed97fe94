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
from .._priors.integrals import searching
from .coordinates import Coordinates, Group, group_of
from .descent import descend
from .fine_scale import fine_lengthscale, sampled_rows
from .hyperpriors import Hyperpriors, half_cauchy
from .objective import Objective
from .starts import Starts

NEGLIGIBLE = 5.0  # A peak this many nats below the best is dropped.
_ROUGH, _PRECISION = 0.5, 0.02
_FIRST_FINE_SHARE = 1e-3
# The width in its logarithm, √(2π) σ, of a variance that the data only bound from above.
_OPEN_WIDTH = 2 * math.sqrt(math.pi)


class Form(NamedTuple):
    """A Matérn's order, whether there is a fine-scale term, and the prior probability of that."""

    order: float
    has_fine_scale: bool
    probability: float


# Real fields are more often rough than smooth, and a smooth one is as likely as not to have no finer detail.
_FORMS = Form(1.5, True, 0.3), Form(0.5, True, 0.5), Form(2.5, True, 0.1), Form(2.5, False, 0.1)
_FORMS_FOR_POINTS = Form(1.5, False, 0.3), Form(0.5, False, 0.5), Form(2.5, False, 0.2)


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
    """Whether the model has the default kernel, and none of it is frozen."""
    kernel = getattr(model, "covar_module", None)
    return isinstance(kernel, FieldKernel) and all(each.requires_grad for each in kernel.parameters())


def begin_with_plain_form(model: Any, likelihood: Objective) -> None:
    """Prepare for a search that only finds where the descents of the forms start: rough, and with no fine scale."""
    kernel = model.covar_module
    kernel.raw_fine_variance = torch.full_like(kernel.raw_fine_variance, -math.inf)
    likelihood.precision, likelihood.portion = _ROUGH, (0.0, 0.3)


class Hyperposterior:
    """The likelihood times the ``Hyperpriors``, over the parameters that are ``free``.

    Attributes:
        objective: Its negative logarithm for each row, in the form that the model's kernel has at the time.
    """

    def __init__(self, model: Any, evidence: Evidence, free: set[Tensor]) -> None:
        likelihood, starts, self.conditioned, self._chooses_form, allows_fine_scale = evidence
        self.model, self._starts, self._free, self._priors = model, starts, free, Hyperpriors(model, starts)
        self._has_boxes = model._rows(model.observed).has_boxes
        self._fine_unit = self._place_fine_scale() if self._chooses_form and allows_fine_scale else None
        tensors = [*likelihood.parameters, *([] if self._fine_unit is None else [model.covar_module.raw_fine_variance])]
        count = likelihood.count
        self.objective = Objective(
            lambda: likelihood.loss() - self._log_prior() / count, tensors, count, likelihood.bar
        )
        self.objective.precision, self.objective.evaluations = _PRECISION, likelihood.evaluations
        self.objective.portion = sum(likelihood.portion), 1 - sum(likelihood.portion)

    @torch.no_grad()
    def _place_fine_scale(self) -> Tensor | None:
        """Set the fine-scale term's lengthscale, and return the variance at which it would explain all of the data."""
        kernel, (rows, values) = self.model.covar_module, self.model.pseudo_observations()
        present = values.isfinite().reshape(-1, len(rows)).all(0).nonzero().squeeze(-1)
        if (lengthscale := fine_lengthscale(rows, present)) is None:
            return None
        kernel.fine_kernel.raw_lengthscale = lengthscale.log().unsqueeze(0)
        variances = kernel.fine_term().variances(sampled_rows(rows, present))
        return self._starts.residuals.variances.mean() / variances.mean()

    @property
    def _has_fine_scale(self) -> bool:
        return self._fine_unit is not None and self.model.covar_module.has_fine_scale

    def _log_prior(self) -> Tensor | float:
        total = self._priors.log_density()
        if self._fine_unit is not None and self._has_fine_scale:
            total = total + half_cauchy(self.model.covar_module.raw_fine_variance, self._fine_unit)
        return total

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
        for form in _FORMS_FOR_POINTS if self._fine_unit is None else _FORMS:
            best = max((mode.height for mode in found.values()), default=-math.inf)
            if found and not self._start(form, found, best):
                continue
            self._take(form)
            found[form] = self._climb(math.log(form.probability), max_steps, best - NEGLIGIBLE)
        if not self._free.issuperset(self._starts.parameters.learned):  # The others follow the best form alone.
            form = max(found, key=lambda form: found[form].mass)
            set_values(self.model, found[form].values)
            found[form] = self._climb(math.log(form.probability), max_steps, -math.inf, all_learned=True)
        ranked = sorted(found.values(), key=lambda mode: -mode.mass)
        return ranked[:1] + [mode for mode in ranked[1:] if mode.mass > ranked[0].mass - NEGLIGIBLE]

    def _start(self, form: Form, found: dict[Form, Mode], best: float) -> bool:
        """Move to the peak of the nearest order, or to a new guess if that is higher. Say whether to go on."""
        nearest = min(found, key=lambda other: (abs(other.order - form.order), -found[other].height))
        is_promising, peak = found[nearest].height > best - NEGLIGIBLE, found[nearest].values
        if nearest.order == form.order:
            set_values(self.model, peak)
            return is_promising
        self._take(form._replace(has_fine_scale=False))
        self._starts.set_quick_guess()
        heights = []
        for values in (values_in(self.model), peak):
            set_values(self.model, values)
            self._take(form)
            heights.append((-self.objective.without_gradients() * self.objective.count, values))
        height, values = max(heights, key=lambda each: each[0])
        set_values(self.model, values)
        return is_promising or height > best - 2 * NEGLIGIBLE

    def _take(self, form: Form) -> None:
        kernel = self.model.covar_module
        kernel.base_kernel.nu = form.order
        if not form.has_fine_scale:
            kernel.raw_fine_variance.data.fill_(-math.inf)
        elif not kernel.has_fine_scale and self._fine_unit is not None:
            kernel.raw_fine_variance.data.copy_((_FIRST_FINE_SHARE * self._fine_unit).log())

    def _climb(self, log_probability: float, max_steps: int, useless: float, all_learned: bool = False) -> Mode:
        objective = self.objective
        objective.lowest, span = math.inf, (objective.fraction, (1 - objective.fraction) / 4)
        converged = False
        with objective.keeping_the_best():
            if math.isfinite(start := objective.without_gradients()):
                limit = (log_probability - useless) / objective.count
                coordinates = Coordinates(self.groups(all_learned))
                _, converged = descend(objective, coordinates, start, max_steps, span, useless=limit)
        if self._has_boxes:  # The descent may have spared nodes. A form that needs too many is ruled out.
            with searching(False):
                objective.lowest = objective.without_gradients()
        height = log_probability - objective.lowest * objective.count
        return Mode(values_in(self.model), height, converged, self._has_fine_scale)
