"""Ever larger samples of a model's rows, on which a costly likelihood is searched before it is finished on all."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

import scipy.linalg
import torch
from torch import Tensor

from .. import settings
from .._covariances.algebra import Diagonal
from .._covariances.base import Covariance, to_float64
from .._inference.observations import Observations
from .._inference.posterior import Posterior
from .._matrices.base import entry_count
from .._models.exact import ExactAffineGP
from .._models.likelihood import noise_of
from .._models.posterior import ModelPosterior
from .._planning.plan import ADVICE, Solvers, plan
from .._priors.remembered import is_learned
from .._solvers.base import Job, System
from .._solvers.neighbours.likelihood import by_neighbours
from .._support.arrays import as_numpy
from .._support.cost import repeated, require_time
from .._support.parallel import scipy_on_one_thread
from .._support.recall import remembering
from ..maps._functionals import Functionals
from .problem import Problem
from .starts import Starts

_FINISHING_EVALUATIONS = 10
_LOOSER = 20  # The summation tolerance, over its setting. The peak is not sought to a hundredth of a nat.
_LEAST_SECONDS = 0.06  # A likelihood that is planned to take less is searched whole.
# The first sample has the most rows that read no more than this many points, within the limits.
_FIRST_POINTS, _FEWEST_ROWS, _MOST_ROWS = 4000, 160, 400
_VALUES_FOR_A_COEFFICIENT = 2  # Each coefficient of a trend uses up one value, and the kernel is judged by the rest.
_LEAST_GROWTH, _MOST_GROWTH = 2.5, 18
_FROM_FEWEST = 3  # The least growth from the smallest sample, which rules out few forms.
# A sample that reads less of a grid, and fewer cells for each row, takes those cells as points.
_FEW_CELLS, _SHORT_ROWS = 1 / 16, 80


@contextmanager
def on_samples() -> Iterator[None]:
    """For a search that begins on samples."""
    with repeated(_FINISHING_EVALUATIONS), settings.summation_tolerance(_LOOSER * settings.summation_tolerance.value()):
        yield


def samples_of(problem: Problem, starts: Callable[[], Starts]) -> list[Sample]:
    """The smallest first. A cheap model has none."""
    model = problem.model
    rows, targets = model._rows(model.observed), model._flat_targets()
    count = int(targets.isfinite().sum())
    points = min(
        sum(entry_count(part.matrix) for part in rows.parts), sum(part.matrix.shape[-1] for part in rows.parts)
    )
    first = max(min(_FIRST_POINTS * count / max(1, points), _MOST_ROWS, count // _LEAST_GROWTH), _FEWEST_ROWS)
    if (basis := model._prior().basis_of(rows)) is not None:
        first = max(first, _VALUES_FOR_A_COEFFICIENT * basis.shape[-1])
    if targets.dim() > 1 or count < max(_LEAST_GROWTH * first, _FROM_FEWEST * _FEWEST_ROWS):
        return []
    system = system_of(problem)
    with by_neighbours(False):  # Without samples, each member of the average is judged by a real solve on all rows.
        if likelihood_seconds(system) < _LEAST_SECONDS:
            return []
    seconds = likelihood_seconds(system)
    with on_samples():
        require_time(seconds, f"Evaluating the likelihood of {count:,} values", ADVICE)
    steps = math.ceil(math.log(count / first, _MOST_GROWTH))
    sizes = [round(first * (count / first) ** (step / steps)) for step in range(steps)]
    return [_scattered_and_clustered(model, starts(), size) for size in sizes]


def _scattered_and_clustered(model: ExactAffineGP, starts: Starts, count: int) -> Sample:
    """A sixth of the values are at random, for long lengthscales, and the rest in clusters."""
    clusters = math.ceil(math.sqrt(count) / 4)
    return Sample(model, starts.subset.sample(count // 6, clusters, 5 * count // 6 // clusters))


def covariance_of_few(model: Any) -> Callable[[Tensor], Covariance] | None:
    """What ``Problem.of_few`` holds. A model with many rows then builds nothing for those that are left out."""
    is_large = isinstance(model, ExactAffineGP) and model.train_targets.dim() == 1 and len(model.observed) > _MOST_ROWS
    sample_at = cache(partial(Sample, model))
    return (lambda places: model._prior().covariance_of(sample_at(places).rows())) if is_large else None


def patch_of(model: ExactAffineGP, starts: Starts, count: int) -> Sample:
    """Values that all lie together."""
    return Sample(model, starts.subset.sample(0, 1, count))


@torch.no_grad()
@remembering(False)  # A covariance that is kept would cost nothing.
def system_of(problem: Problem) -> System:
    """The rows' prior covariance and noise, to plan with."""
    assert problem.noise is not None
    return System.of(to_float64(problem.prior().lazy_covariance_matrix), Diagonal(problem.noise().double()))


@torch.no_grad()
@remembering(False)
def likelihood_seconds(system: System) -> float:
    """The planned time of the likelihood, or 0 for a batch or a forced solver, which are always searched whole."""
    if system.batch_shape or settings.solver_route.value() != "auto":
        return 0.0
    return plan(system, Job("likelihood"), "auto").offer.seconds


def rows_at(model: Any, positions: Tensor) -> Callable[[], Functionals]:
    """What gives some of the observed rows: on their grid if that is faster, and only once unless they are learned."""

    def selected() -> Functionals:
        rows = model._rows(model.observed).select(positions)
        read, cells = (sum(part.matrix.shape[-1] for part in each.parts) for each in (rows.trimmed(), rows))
        return rows.trimmed(grids=read < min(_FEW_CELLS * cells, _SHORT_ROWS * len(rows)))

    return selected if is_learned(model._rows(model.observed)) else cache(selected)


class Sample:
    """A model's rows that hold these flat places of its targets.

    Attributes:
        targets: Theirs, flat.
        count: How many of those are not gaps.
    """

    def __init__(self, model: ExactAffineGP, places: Tensor) -> None:
        self._model, self._shape = model, model._shape_of(model.observed)
        width = self._shape[1:].numel()
        self._chosen = (places // width).unique()
        self._places = (width * self._chosen.unsqueeze(-1) + torch.arange(width, device=places.device)).flatten()
        self.targets = model._flat_targets()[self._places]
        self.count = int(self.targets.isfinite().sum())
        self.rows = rows_at(model, self._chosen)

    def _noise(self) -> Covariance:
        return noise_of(self._model.likelihood, self._shape)._select(self._places, self._places)

    def _basis(self) -> Tensor | None:
        """Independent columns of the trend's basis that span it on these rows, which may lack some categories."""
        if (basis := self._model._prior().basis_of(self.rows())) is None:
            return None
        present = basis.detach()[self.targets.isfinite()]
        normalised = as_numpy(present / present.norm(dim=0).clamp_min(1e-300))
        with scipy_on_one_thread():
            triangle, columns = scipy.linalg.qr(normalised, mode="r", pivoting=True, check_finite=False)
        rank = (abs(triangle.diagonal()) > 1e-9).sum()
        return basis[:, sorted(columns[:rank].tolist())]

    def log_likelihood(self) -> Tensor:
        prior, rows = self._model._prior(), self.rows()
        solvers = Solvers(System.of(prior.covariance_of(rows), self._noise()))
        return Observations(solvers, self.targets, prior.mean_of(rows), self._basis(), "likelihood").log_density()

    def conditioned(self) -> ModelPosterior:
        """The posterior given these rows alone, with their least-squares trend taken as known."""
        prior, rows = self._model._frozen_prior(self.rows())._replace(trend=None), self.rows()
        mean, present = prior.mean_of(rows), self.targets.isfinite()
        if (basis := self._basis()) is not None:
            mean = mean + basis @ (basis[present].pinverse(0.0) @ (self.targets - mean)[present])
        return ModelPosterior(prior, Posterior(prior.terms, rows, self._noise(), self.targets, mean))
