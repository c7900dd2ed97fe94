"""Starting values and coordinates on the scale of the data, so that a fit does not depend on its units."""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import cached_property, partial
from typing import NamedTuple

import torch
from gpytorch.means import Mean
from torch import Tensor, nn

from .._covariances.base import to_float64
from .._matrices.base import generic_vector
from .._models.defaults import positive_or
from .._support import parallel
from .amplitudes import find_amplitudes, find_noises
from .coordinates import Group, Limits, group_of, values_of
from .inputs import kernel_inputs
from .parameters import Parameters, State, restore, state_of
from .problem import Problem
from .residuals import Residuals
from .scales import LENGTH_RATIO, Scales, Spread, length_count, log_spaced
from .stretches import find_stretches
from .subset import SubsetLikelihood
from .weights import learned_weights, output_variances, scale_outputs, set_principal_components

_NOISE_LIMITS = (1e-10, 1e4)
_MOST_SWEPT_ENTRIES = 12
_HOPELESS = 15.0  # A guess this many nats below the best, in the subset's likelihood, is dropped.
_SAMPLED_ROWS = 64
_KEPT_DIRECTIONS = 2
# A step of this share of a parameter shows how fast it changes the prior. A unit step may change it this many times.
_PROBE, _LARGEST_CHANGE = 1e-7, 10.0

# Values for some lengthscales and periods.
Setting = dict[nn.Parameter, Tensor]


class Guess(NamedTuple):
    """A setting, the state once amplitudes and noises are tuned to it, and the subset's log likelihoods, (...)."""

    setting: Setting
    state: State
    scores: Tensor

    @property
    def score(self) -> float:
        return float(self.scores.sum())


class Starts:
    """Starts and coordinates for the ``learned`` parameters of a float64 model. No other parameter is changed.

    Attributes:
        is_simple: Whether the guesses set every learned parameter, with no weights and at most one lengthscale or
            period, so that the user's values need no run of their own. It is known after ``guesses``.
        has_unset_periods: Whether a learned period is still GPyTorch's default.
        natural_amplitudes: For each output scale, the value that gives its term the data's variance, after ``guesses``.
        longest: Past this many domains, a lengthscale's prior falls.
    """

    longest = 10.0

    @torch.no_grad()
    def __init__(self, problem: Problem, learned: list[nn.Parameter]) -> None:
        self._problem, self.parameters = problem, Parameters(problem.model, learned)
        self._inputs = kernel_inputs(problem)
        self._stretches = find_stretches(self._inputs, self.parameters)
        self._neutral: Setting = {each: stretch.neutral for each, stretch in self._stretches.items()}
        if self._neutral:  # Their bases' lengthscales are sought on inputs with these maps.
            with self.parameters.restored():
                restore(list(self._neutral), list(self._neutral.values()))
                self._inputs = kernel_inputs(problem)
        self.scales = Scales(self._inputs, self.parameters)
        self.residuals = Residuals(problem, self.parameters, self._inputs)
        self._weights = learned_weights(problem.model, self.parameters, len(self.residuals.outputs))
        self.noises = list(find_noises(problem.model.likelihood, self.parameters, self.residuals))
        self.is_simple, self.has_unset_periods = True, bool(self.scales.unset)
        self.natural_amplitudes: Setting = {}

    @torch.no_grad()
    @parallel.alone()
    def guesses(self) -> list[State]:
        """States worth evaluating. The first has the user's lengthscales, periods and pattern of weights."""
        lengths = self.scales.lengths
        periods = self.scales.periods(self.residuals)
        users = {each: self.parameters[each] for each in (*periods, *self._stretches)}
        users |= {scale.parameter: scale.clamped(self.parameters[scale.parameter]) for scale in lengths}
        users = {each: value for each, value in users.items() if each not in self.scales.unset}
        likeliest_periods = {each: values[0] for each, values in periods.items()}
        settings = [likeliest_periods | self._neutral | setting for setting in self._joint_lengthscales()]
        with self.parameters.restored():
            own, base = self._base_states(settings[len(settings) // 2])
            guesses = [self._tuned(setting, base) for setting in settings]
            for parameter, values in periods.items():
                best = _best(guesses).setting
                for value in values[1:]:  # Another cycle leaves the other terms something else to explain.
                    tried = [best | each | {parameter: value} for each in self._joint_lengthscales()]
                    guesses.append(_best([self._tuned(setting, base) for setting in tried]))
            guesses += self._lengthscale_sweeps(guesses, base)
            guesses += self._direction_sweeps(guesses, base)
            given = self._tuned({**_best(guesses).setting, **users}, own)
            states = [*(guess.state for guess in (given, *guesses)), *self._best_of_each_element(guesses)]
            if self._weights:
                states.append(self._tuned(_best(guesses).setting, own).state)
            return [self._with_mean_refitted(state) for state in states] if self._weights_move_the_mean else states

    @torch.no_grad()
    @parallel.alone()
    def set_quick_guess(self) -> None:
        """Set the best guess in which all lengthscales grow together, for a kernel whose form has changed."""
        settings = self._joint_lengthscales()
        base = self._base_states(settings[len(settings) // 2])[1]
        restore(self.parameters.learned, _best([self._tuned(setting, base) for setting in settings]).state)

    def _base_states(self, setting: Setting) -> tuple[State, State]:
        """The two states that guesses are tuned from: with the user's mixing weights, and with principal components.

        In both the mean is the least-squares one, and each term has about the variance of the data.
        """
        parameters, subset = self.parameters, self.subset
        for parameter, value in setting.items():
            parameters[parameter] = value
        self.residuals.set_coefficients()
        own = self._with_matched_outputs()
        if self._weights:
            set_principal_components(self._weights, parameters, subset.correlations())
            self._with_matched_outputs()
        amplitudes, complete = find_amplitudes(self._problem.model, parameters, self._weights, subset.variances)
        plain = [each.exponents for each in amplitudes if each.is_one_variance]
        self.natural_amplitudes = {parameter: parameters[parameter] for (parameter,) in plain}
        subset.set_free_parameters(amplitudes, complete, self.noises)
        covered = {*setting, *self.residuals.coefficients, *(noise.parameter for noise in self.noises)}
        covered.update(parameter for amplitude in amplitudes for parameter in amplitude.exponents)
        self.is_simple = len(setting) <= 1 and not self._weights and covered.issuperset(parameters.learned)
        base, mixed = state_of(parameters.learned), {each for _, *both in self._weights for each in both}
        own = [old if each in mixed else new for each, old, new in zip(parameters.learned, own, base, strict=True)]
        return own, base

    def _with_matched_outputs(self) -> State:
        """Scale the weights so that each output's prior variance is its targets'."""
        if self._weights:
            scale_outputs(self._weights, self.parameters, 1 / output_variances(self._weights, self.parameters))
            scale_outputs(self._weights, self.parameters, 1 / positive_or(self.subset.variances_by_output(), 1.0))
        return state_of(self.parameters.learned)

    @cached_property
    def subset(self) -> SubsetLikelihood:
        count, like = self.residuals.values.shape[-1], self.residuals.values
        centres = torch.linspace(0, 1, count).to(like).unsqueeze(-1)  # Unless a kernel says where the rows are.
        for inputs in self._inputs.values():
            if (rows := inputs.centres.shape[-2]) in (count, count / len(self.residuals.outputs)):
                places = inputs.centres.flatten(0, -2)[:rows] / Spread.of(inputs, each_axis=True).core
                centres = places.repeat_interleave(count // rows, 0)
                break
        return SubsetLikelihood(self._problem, self.parameters, self.residuals, centres)

    def _joint_lengthscales(self) -> list[Setting]:
        """Settings in which all lengthscales grow together, from the rows' spacing to their range.

        Successive parameters are divided by 1, r, r², 1, …, for r = ``LENGTH_RATIO``, so that a sum's terms differ.
        """
        lengths = self.scales.lengths
        if not lengths:
            return [{}]
        count = max(length_count(scale.spread.spacing, scale.spread.core) for scale in lengths)
        sequences = [log_spaced(scale.spread.spacing, scale.spread.core, count) for scale in lengths]
        if any((scale.spread.whole > LENGTH_RATIO**2 * scale.spread.core).any() for scale in lengths):
            sequences = [[*each, scale.spread.whole] for each, scale in zip(sequences, lengths, strict=True)]
        return [
            {
                scale.parameter: scale.converted(length / LENGTH_RATIO ** (place % 3)).expand(scale.parameter.shape)
                for place, (scale, length) in enumerate(zip(lengths, together, strict=True))
            }
            for together in zip(*sequences, strict=True)
        ]

    def _lengthscale_sweeps(self, guesses: list[Guess], base: State) -> list[Guess]:
        """The local maxima of the subset's likelihood along each entry of each lengthscale, from the best guess so far.

        The kernel's other axes are made long, which shows what varies along this one alone.
        """
        entries = [(scale, index) for scale in self.scales.lengths for index in scale.entries]
        found: list[Guess] = []
        for scale, index in entries if 1 < len(entries) <= _MOST_SWEPT_ENTRIES else ():
            origin, spread = _best(guesses + found).setting, scale.spread
            values, lowest, highest = origin[scale.parameter], spread.axis_spacing[index[-1]], spread.core[index[-1]]
            if scale.parameter.shape[-1] > 1 and not scale.inverse:
                values = (LENGTH_RATIO * spread.core).expand(values.shape)
                lowest, highest = 2 * lowest, highest / LENGTH_RATIO
            line = []
            for length in log_spaced(lowest, highest, length_count(lowest, highest)):
                values = values.clone()
                values[index] = scale.converted(length.expand(values.shape))[index]
                line.append(self._tuned({**origin, scale.parameter: values}, base))
            scores = [-math.inf, *(guess.score for guess in line), -math.inf]
            found += [guess for at, guess in enumerate(line) if scores[at] < guess.score >= scores[at + 2]]
        return [guess for guess in found if guess.score > _best(guesses + found).score - _HOPELESS]

    def _direction_sweeps(self, guesses: list[Guess], base: State) -> list[Guess]:
        """The best shapes for each learned stretch: among directions all round, and then sharper ones near the best."""
        found: list[Guess] = []
        for parameter, stretch in self._stretches.items():
            shapes = stretch.coarse_shapes()
            for _ in range(2):
                origin = _best(found or guesses).setting
                turned = [self._tuned({**origin, parameter: stretch.value_of(shape)}, base) for shape in shapes]
                order = sorted(range(len(shapes)), key=lambda place: -turned[place].score)
                resized = [self._tuned(turned[order[0]].setting | each, base) for each in self._joint_lengthscales()]
                found += _best(resized), *(turned[place] for place in order[:_KEPT_DIRECTIONS])
                shapes = shapes[order[0]].sharper()
        return found

    def _best_of_each_element(self, guesses: list[Guess]) -> Iterator[State]:
        """For a batch, the state in which each element has its own best guess."""
        choices = torch.stack([guess.scores for guess in guesses]).argmax(0)
        if choices.numel() > 1:
            state = [values.clone() for values in _best(guesses).state]
            for number, guess in enumerate(guesses):
                for values, own in zip(state, guess.state, strict=True):
                    if values.shape[: choices.dim()] == choices.shape:  # Otherwise the elements share it.
                        values[choices == number] = own[choices == number]
            yield state

    def _tuned(self, setting: Setting, base: State) -> Guess:
        """The guess that ``base`` gives with this setting, and with the amplitudes and noises that suit it."""
        restore(self.parameters.learned, base)
        for parameter, value in setting.items():
            self.parameters[parameter] = value
        scores = self.subset.tune()
        return Guess(setting, state_of(self.parameters.learned), scores)

    @property
    def _weights_move_the_mean(self) -> bool:
        """Whether a mean has parameters besides the coefficients, on which the coefficients' estimates depend."""
        means = [part for part in self._problem.model.modules() if isinstance(part, Mean)]
        return any(each not in set(self.residuals.coefficients) for mean in means for each in mean.parameters())

    def _with_mean_refitted(self, state: State) -> State:
        restore(self.parameters.learned, state)
        self.residuals.solve()
        self.residuals.set_coefficients()
        return state_of(self.parameters.learned)

    def position(self) -> Tensor:
        """The present lengthscales' logarithms to the base ``LENGTH_RATIO``, clamped to the range where they matter."""
        lengths = [self._problem.targets.new_ones(1)]  # So that a model with no lengthscale has a position.
        for scale in self.scales.lengths:
            values = scale.converted(self.parameters[scale.parameter])
            lengths.append(values.clamp(scale.spread.axis_spacing / 2, LENGTH_RATIO * scale.spread.whole).flatten())
        stretches = [stretch.position() for stretch in self._stretches.values()]
        return torch.cat([torch.cat(lengths).log(), *stretches]) / math.log(LENGTH_RATIO)

    @torch.no_grad()
    @parallel.alone()
    def groups(self) -> list[Group]:
        """Coordinates around the model's current parameters."""
        limits = {scale.parameter: scale.limits for scale in self.scales.lengths}
        for parameter, _, variance in self.noises:
            limits[parameter] = Limits(*(variance * limit for limit in _NOISE_LIMITS))
        coefficients = set(self.residuals.coefficients)
        groups = [
            group_of(parameter, constraint, limits.get(parameter), partial(self._step_size, parameter))
            for parameter, constraint in self.parameters.constraints.items()
            if parameter not in coefficients and parameter not in self._stretches
        ]
        groups += [stretch.group() for stretch in self._stretches.values()]
        if coefficients and self._weights_move_the_mean:
            self.residuals.solve()
        return [*groups, self.residuals.group()] if coefficients else groups

    def _step_size(self, parameter: nn.Parameter) -> Tensor | float:
        """The change in an unconstrained parameter that one unit of its coordinate stands for.

        It is the parameter's root mean square, or less where the prior is far more sensitive, as to a date in years.
        """
        if any(parameter is weights.factor for weights in self._weights):  # Each output has its own unit.
            return output_variances(self._weights, self.parameters).sqrt().unsqueeze(-1)
        values = values_of(parameter)
        size = float(values.square().mean().sqrt()) or 1.0
        mean, covariance = self._sampled_prior()
        with self.parameters.restored():
            values += _PROBE * size * generic_vector(values.numel(), values).view(values.shape)
            new_mean, new_covariance = self._sampled_prior()
        variance = positive_or(covariance.diagonal(dim1=-2, dim2=-1).mean(), 1.0)
        mean_change = float((new_mean - mean).abs().max() / variance.sqrt())
        covariance_change = float((new_covariance - covariance).abs().max() / variance)
        return size / max(1.0, max(mean_change, covariance_change) / _PROBE / _LARGEST_CHANGE)

    def _sampled_prior(self) -> tuple[Tensor, Tensor]:
        """The prior mean, (..., n), and covariance, (..., n, n), of about 64 evenly spaced values."""
        prior = self._problem.prior()
        sample = slice(0, None, max(1, prior.loc.shape[-1] // _SAMPLED_ROWS))
        covariance = to_float64(prior.lazy_covariance_matrix[..., sample, sample]).to_dense()
        return prior.loc[..., sample].nan_to_num(), covariance.nan_to_num()  # A row without a target may be NaN.


def _best(guesses: list[Guess]) -> Guess:
    return max(guesses, key=lambda guess: guess.score)
