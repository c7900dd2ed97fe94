"""The peaks of the hyperparameters' posterior: one for a user's kernel, and one for each form of the default kernel."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .._models.base import AffineModel
from .._models.ensemble import map_parameters, set_values, values_in
from .._models.field_kernel import FieldKernel
from .._models.posterior import ModelPosterior
from .._models.separable_kernel import SeparableFieldKernel
from .._priors.integrals import searching
from ..maps._functionals import Functionals
from .collocation import derivative_order
from .coordinates import Coordinates, Group, group_of
from .descent import LossAndGradient, curvature_of, descend
from .fine_scale import FactorScales, FineScale, few_bands
from .finishing import expected_curvature, finish
from .hyperpriors import Hyperpriors, half_cauchy
from .objective import Objective
from .search import CLUSTER_ERROR
from .starts import Starts

NEGLIGIBLE = 5.0  # A peak this many nats below the best is dropped.
_SAMPLING_ERROR = 0.5  # In nats, for the square root of the values in a sample.
_CHEAP_VALUES = 20_000  # At single points.
_MOST_FINISHED_APART = 1000  # Values. With more, the forms of one order share their last steps.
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
_FORMS = Form(1.5, 16, 0.3), Form(0.5, 16, 0.4), Form(0.5, 3, 0.2), Form(2.5, 16, 0.09), Form(2.5, 0, 0.01)
_FORMS_FOR_BANDS = _FORMS[:3]  # A few bands of latitude cannot show that a field is smoother than this.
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
        samples: The likelihoods of ever more of the rows, if that of all is costly. The search has been on the first.
        given: The rows and targets that ``conditioned`` is given, if they are not all of the model's.
        usual_detail: The most variance that the fine-scale term adds to a row at its prior median.
        spreads_every_peak: Whether peaks nearly as probable as the best also get a spread, or count as points.
    """

    likelihood: Objective
    starts: Starts
    conditioned: Callable[[], ModelPosterior]
    chooses_form: bool
    allows_fine_scale: bool = True
    samples: Sequence[Objective] = ()
    given: tuple[Functionals, Tensor] | None = None
    usual_detail: float = math.inf
    spreads_every_peak: bool = True


def learns_form(model: Any) -> bool:
    """Whether this is a ready model that has the default kernel, and learns its variance."""
    kernel = model.covar_module if isinstance(model, AffineModel) else None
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
        levels: The same for each sample of the rows, and last for all.
        of_map: The free parameters of the observed map.
    """

    def __init__(self, model: Any, evidence: Evidence, free: set[Tensor]) -> None:
        likelihood, starts, self.conditioned, self._chooses_form, allows_fine_scale, samples, self.given = evidence[:7]
        self._usual_detail, self.spreads_every_peak = evidence.usual_detail, evidence.spreads_every_peak
        self.model, self._starts, self.free = model, starts, free
        self.of_map = free.intersection(map_parameters(model).values())
        if self.of_map and samples:  # Their error shrinks with all of the rows, so a few cannot show its effect.
            self.conditioned, self.given = partial(model._conditioned, detached=True), None
        self._has_boxes = model._rows(model.observed).has_boxes
        # The forms are those of the highest derivative that is observed. Fine detail would swamp it.
        self._order = derivative_order(model._rows(model.observed)) if self._chooses_form else 0
        is_fine = self._chooses_form and allows_fine_scale and not self._order
        self._fine = FineScale.of(model, starts) if is_fine else None
        self._bands = math.inf if self._fine is None else few_bands(model)
        self._priors = Hyperpriors(model, starts, is_round=math.isfinite(self._bands))
        tensors = [*likelihood.parameters, *([] if self._fine is None else [model.covar_module.raw_fine_variance])]
        self.levels = [each.beside(partial(self._loss, each), each.count, tensors) for each in (*samples, likelihood)]
        done, self.objective = sum((*samples, likelihood)[0].portion), self.levels[-1]
        share = (1 - done) / len(self.levels)
        for place, level in enumerate(self.levels):
            level.precision, level.portion = _PRECISION, (done + place * share, share)

    def _loss(self, likelihood: Objective) -> Tensor:
        log_prior, kernel = self._priors.log_density(), self.model.covar_module
        if (fine := self._fine_in_use) is not None:
            share = (self._usual_detail / fine.variance).clamp_max(1)
            median = share * fine.whole_variance(kernel.fine_kernel.lengthscale)
            log_prior = log_prior + half_cauchy(kernel.raw_fine_variance, median).sum()
        return likelihood.loss() - log_prior / likelihood.count

    @property
    def _fine_in_use(self) -> FineScale | FactorScales | None:
        return self._fine if self._fine is not None and self.model.covar_module.has_fine_scale else None

    def curvature(self, coordinates: Coordinates) -> tuple[float, np.ndarray, np.ndarray]:
        """The negative log posterior, its gradient and its Hessian. With samples, the start is taken for a peak."""
        if len(self.levels) == 1 or self.of_map:
            return curvature_of(LossAndGradient(self.objective, coordinates), coordinates, self.objective.count)
        return math.nan, 0 * coordinates.start, expected_curvature(self.levels[-2], coordinates, self.objective.count)

    def groups(self, all_learned: bool = False) -> list[Group]:
        """Coordinates around the model's present values."""
        groups = [group for group in self._starts.groups() if all_learned or self.free.issuperset(group.parameters)]
        if self._fine_in_use:
            groups.append(group_of(self.model.covar_module.raw_fine_variance.requires_grad_(), None, None, lambda: 1.0))
        return groups

    def modes(self, max_steps: int) -> list[Mode]:
        """The peaks that matter, the most probable first, starting from the model's present values."""
        if not self._chooses_form:
            return [self._climb(0.0, max_steps, -math.inf)]
        found: dict[Form, Mode] = {}
        self.objective = self.levels[0]
        for form in self._forms:
            best = max((mode.height for mode in found.values()), default=-math.inf)
            if self._start(form, found, best):
                found[form] = self._climb(math.log(form.probability), max_steps, best - self._margin)
        if not self.free.issuperset(self._starts.parameters.learned):  # The others follow the best form alone.
            form = max(found, key=lambda form: found[form].mass)
            set_values(self.model, found[form].values)
            found[form] = self._climb(math.log(form.probability), max_steps, -math.inf, all_learned=True)
        for sample, level in pairwise(self.levels):
            found = self._finished(found, sample, level, max_steps)
        ranked = sorted(found.values(), key=lambda mode: -mode.mass)
        return ranked[:1] + [mode for mode in ranked[1:] if mode.mass > ranked[0].mass - NEGLIGIBLE]

    @property
    def _forms(self) -> Sequence[Form]:
        if self._fine is None:
            return _FORMS_FOR_POINTS[:1] if self.model._is_optimised else _FORMS_FOR_POINTS
        forms = _FORMS_FOR_BANDS if math.isfinite(self._bands) else _FORMS
        return [form for form in forms if form.order > 1 or not self.model._is_optimised]

    @property
    def _evidence(self) -> float:
        """How many values judge a form. Under separability each time would count as new evidence of that in space."""
        power = 0.5 if isinstance(self.model.covar_module, SeparableFieldKernel) else 1
        return min(self.objective.count**power, self._bands)

    @property
    def _margin(self) -> float:
        """The nats by which a form may fall short and still matter. Other rows may differ from a sample's."""
        return NEGLIGIBLE + _SAMPLING_ERROR * math.sqrt(self.objective.count) * (self.objective is not self.levels[-1])

    def _finished(
        self, found: dict[Form, Mode], sample: Objective, level: Objective, max_steps: int
    ) -> dict[Form, Mode]:
        """The peaks on more rows, from those on a sample that may still matter."""
        ranked = sorted(found, key=lambda form: -found[form].mass)
        # A sample's few clusters may all be smoother or rougher than the rest. Where it is cheap, more forms go on.
        is_cheap = self._fine is None and level.count <= _CHEAP_VALUES
        margin = max(self._margin, is_cheap * CLUSTER_ERROR * self._evidence)
        ranked = [form for form in ranked if found[form].mass >= found[ranked[0]].mass - margin]
        finished: dict[Form, Mode] = {}
        self.objective, best = level, -math.inf
        for form in ranked:
            mode, alike = found[form], next((other for other in finished if other.order == form.order), None)
            is_costly = level is self.levels[-1] and level.count > _MOST_FINISHED_APART
            if alike is not None and mode.mass > found[alike].mass - NEGLIGIBLE and is_costly:
                # The rows barely show how fine the detail is, so the two peaks move together.
                values = mode.values + (finished[alike].values - found[alike].values).nan_to_num()
                height = mode.height + finished[alike].height - found[alike].height
                finished[form] = mode._replace(values=values, height=height)
                continue
            set_values(self.model, mode.values)
            useless = (math.log(form.probability) - best + self._margin) / self._evidence
            converged = finish(level, sample, Coordinates(self.groups(all_learned=True)), max_steps, useless)
            height = math.log(form.probability) - level.lowest * self._evidence
            finished[form] = mode._replace(values=values_in(self.model), height=height, converged=converged)
            best, level.fraction = max(best, height), len(finished) / len(ranked)
        return finished

    def _start(self, form: Form, found: dict[Form, Mode], best: float) -> bool:
        """Move to the peak of the nearest order, or to a new guess if that is higher. Say whether to go on."""
        if not found:
            self._take(form)
            self._try_more_fine_detail()
            return True
        nearest = min(found, key=lambda other: (abs(other.order - form.order), -found[other].height))
        set_values(self.model, found[nearest].values)
        self._take(form, nearest)
        is_promising = found[nearest].height > best - self._margin
        if nearest.order == form.order:
            return is_promising
        values, loss = values_in(self.model), self.objective.without_gradients()
        self._take(form._replace(patches=0))
        self._starts.set_quick_guess()
        self._take(form)
        if loss < (guessed := self.objective.without_gradients()):
            set_values(self.model, values)
        return is_promising or -min(loss, guessed) * self._evidence > best - NEGLIGIBLE - self._margin

    def _try_more_fine_detail(self) -> None:
        """Start the fine-scale term larger if that is better, since a small one gives a descent little slope."""
        if self._fine_in_use:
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
        # The descent may have spared nodes. A form that needs too many is ruled out.
        if self._has_boxes and objective is self.levels[-1]:
            with searching(False):
                objective.lowest = objective.without_gradients()
        height = log_probability - objective.lowest * self._evidence
        return Mode(values_in(self.model), height, converged, self._fine_in_use is not None)
