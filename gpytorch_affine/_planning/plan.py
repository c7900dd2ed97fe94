"""The cheapest solver for a job, and the solvers that a system keeps."""

from __future__ import annotations

import copy
import math
from typing import NamedTuple

import torch
from torch import Tensor

from .. import settings
from .._matrices.base import EVERYTHING, Index
from .._solvers.accuracy import GROSS_EXCESS, finer, first_accuracy, likelihood_excess
from .._solvers.base import Job, Offer, Solver, System
from .._solvers.batch import BatchSolver, system_at
from .._solvers.bordered import BorderedSolver
from .._solvers.cg import ConjugateGradientSolver, NotConvergedError
from .._solvers.cholesky import CholeskySolver, factorisation_seconds
from .._solvers.fallback import FallbackSolver
from .._solvers.kronecker import KroneckerSolver
from .._solvers.latent import LatentSolver
from .._solvers.neighbours.layout import layout_of
from .._solvers.neighbours.likelihood import NeighbourSolver
from .._solvers.outputs import OutputSolver
from .._support import memory, recall
from .._support.autograd import outside_inference_mode
from .._support.cholesky import IndefiniteError
from .._support.cost import require_time, shown

SOLVERS: list[type[Solver]] = [
    CholeskySolver,
    KroneckerSolver,
    BorderedSolver,
    OutputSolver,
    LatentSolver,
    ConjugateGradientSolver,
    NeighbourSolver,
]
settings.solver_route.choose_among(SOLVERS)

_NEGLIGIBLE = 5e-4  # Seconds in which no other solver is even set up.
# An iterative solver's steps are only a guess, and it leaves nothing behind for the next job.
_ITERATIVE_HANDICAP = 1.5
# An estimate is taken only if it is this many times as fast, and the exact result would take this many seconds.
_ESTIMATE_HANDICAP, _LEAST_WORTH_ESTIMATING = 2.0, 1.0
_LEAST_WORTH_NEIGHBOURS = 0.05
# Variances usually follow a mean. With many local rows they cost CG little, and a factorisation twice its time again.
_MANY_ROWS, _WITH_VARIANCES = 4096, 3.0
_FEWEST_ALONE = 512  # A batch of smaller systems is factorised faster than it is taken apart.
_EASING = 1.1  # Each step of a search starts this much coarser than the last one ended.
ADVICE = "Put the points on an even Grid with a stationary kernel, use a low-rank kernel or a variational model"


class Plan(NamedTuple):
    solver: type[Solver]
    offer: Offer


def plan(system: System, job: Job, wanted: str, spent: float = 0.0) -> Plan:
    """The fastest valid plan within the memory limit, among all solvers or those with the ``wanted`` name.

    ``spent`` is the time that iterative solves have taken already. It counts against more of them, so that a stream of
    small jobs ends in a factorisation.
    """
    solvers = [solver for solver in SOLVERS if wanted in ("auto", solver.name)]
    if wanted == "auto" and _is_trivial(system):
        solvers = [CholeskySolver]
    plans = [Plan(solver, offer) for solver in solvers if (offer := solver.offer(system, job)) is not None]
    if wanted == "auto" and len(solvers) > 1 and (each := _one_by_one(system, job)):
        plans.append(each)
    if not plans:
        raise ValueError(f"The {wanted!r} solver needs {solvers[-1].needs}. Use settings.solver_route('auto').")
    fitting = {solver: offer for solver, offer in plans if memory.fits(*offer.dense, on=system.noise.device)}
    if ConjugateGradientSolver in fitting and CholeskySolver in fitting and _needs_pivots(system, job):
        del fitting[ConjugateGradientSolver]

    markup = _WITH_VARIANCES if job == Job("mean") and _has_many_local_rows(system) else 1.0
    solver, offer = min(
        [each for each in plans if each.solver in fitting] or plans,
        key=lambda each: _price(each.offer, spent) * (markup if each.solver is CholeskySolver else 1.0),
    )
    what = f"Factorising the covariance of {system.rows:,} rows"
    memory.require(*offer.dense, on=system.noise.device, what=what, advice=ADVICE)
    if solver is ConjugateGradientSolver and CholeskySolver in fitting:
        # A likelihood is patient, since an estimate that gave way at some hyperparameters would jump there.
        patience = math.inf if job.kind == "likelihood" else 2 * fitting[CholeskySolver].seconds / offer.seconds
        offer = offer._replace(build=lambda _: FallbackSolver(system, patience))
    return Plan(solver, offer)


def _one_by_one(system: System, job: Job) -> Plan | None:
    """The plan that solves each element of a batch alone, if that lets a solver use their structure."""
    if not system.batch_shape or not system.batch_shape.numel() or system.rows < _FEWEST_ALONE:
        return None
    if system.signal.error(formed=True) is not None or system.cost().is_evaluated_whole:
        return None
    # Only the likelihood is estimated in a batch, so variances and draws take a solve for each value.
    job = job if job.kind == "likelihood" else Job("mean", job.size)
    solver, first = plan(system_at(system, (0,) * len(system.batch_shape)), job, "auto")
    if solver is CholeskySolver:
        return None
    return Plan(BatchSolver, BatchSolver.for_each(system, first, lambda part: plan(part, job, "auto").offer))


def _price(offer: Offer, spent: float) -> float:
    """An offer's seconds, marked up if it is not direct."""
    if offer.result == "by neighbours":
        return max(offer.seconds, _LEAST_WORTH_NEIGHBOURS)
    if offer.result == "estimated":
        return max(_ESTIMATE_HANDICAP * offer.seconds + spent, _LEAST_WORTH_ESTIMATING)
    return _ITERATIVE_HANDICAP * offer.seconds + spent if offer.result == "iterated" else offer.seconds


def _is_trivial(system: System) -> bool:
    """Whether S is factorised in no time, and formed in that or in less than another solver's first product with it."""
    cost, rest = system.cost(), factorisation_seconds(system.rows, Job("mean"), system.rates)
    is_quick = rest < _NEGLIGIBLE and cost.dense + rest < max(cost.setup, _NEGLIGIBLE)
    return is_quick and memory.fits(4, *system.batch_shape, system.rows, system.rows, on=system.noise.device)


def _has_many_local_rows(system: System) -> bool:
    return system.rows > _MANY_ROWS and layout_of(system.signal) is not None


def _needs_pivots(system: System, job: Job) -> bool:
    """Whether a tenth of the rows are noise-free, and so may depend on each other.

    Many local rows are tried by CG all the same, as the sparse factor leaves out those that their neighbours determine.
    """
    is_exact = 10 * int((system.noise == 0).sum()) >= system.rows
    return is_exact and (job.kind == "likelihood" or not _has_many_local_rows(system))


class Solvers:
    """The solvers of one system, each built when a job first needs it. A direct one then serves every job.

    Attributes:
        accuracy: That of the kernels which are approximated in the system. None until a solve has judged one.
    """

    def __init__(self, system: System, built: Solver | None = None, wanted: str | None = None) -> None:
        self.system = system
        self.accuracy: float | None = None
        self._built = {} if built is None else {type(built): built}
        self._wanted, self._with_gradients = wanted or settings.solver_route.value(), torch.is_grad_enabled()
        self._spent, self._last_job = 0.0, Job("mean")

    @outside_inference_mode
    def for_job(self, job: Job, residuals: Tensor | None = None) -> Solver:
        """A solver for the job, with any approximation refined until the likelihood of ``residuals`` can bear it."""
        is_judged = self.accuracy is not None and residuals is None
        if is_judged or self.system.signal.error(formed=True) is None:
            return self._solver(job)
        first, factors = None, recall.kept("accuracy")  # A search starts from what its last step needed.
        if self.accuracy is None:
            result = plan(self.system, job, self._wanted).offer.result
            if result == "by neighbours":  # Its small blocks are exact.
                return self._solver(job)
            first = first_accuracy(self.system, job, self.system.signal, result != "direct")
            self._approximate(first * factors.get(self.system.rows, 1.0))
        spent = self._spent
        while self.accuracy:
            try:
                accuracy = finer(self.accuracy, likelihood_excess(self._solver(job), residuals))
            except (IndefiniteError, NotConvergedError):
                accuracy = finer(self.accuracy, GROSS_EXCESS)
            self._spent = spent  # The job is counted once, however often its solver is judged.
            if accuracy is None:
                break
            self._approximate(accuracy)
        if first and self.accuracy:
            factors[self.system.rows] = min(1.0, max(_EASING * self.accuracy / first, 1 / GROSS_EXCESS))
        return self._solver(job)

    def at_accuracy(self, accuracy: float | None) -> Solvers:
        """A copy of these solvers, with the system's approximated kernels at this accuracy. None changes nothing."""
        solvers = copy.copy(self)
        if accuracy is not None:
            solvers._approximate(accuracy)
        return solvers

    def _approximate(self, accuracy: float) -> None:
        system = self.system.approximated(accuracy)
        self._built = dict(self._built) if system.signal is self.system.signal else {}
        self.accuracy, self.system = accuracy, system

    def _solver(self, job: Job) -> Solver:
        """A direct solver that is built already, or else the planner's choice for the job, built if it is new."""
        if (direct := next((each for each in self._built.values() if not each.is_iterative), None)) is not None:
            return direct
        with torch.set_grad_enabled(self._with_gradients):
            solver, offer = plan(self.system, job, self._wanted, self._spent)
            seconds = offer.seconds if offer.seconds < math.inf else 0.0
            require_time(seconds, f"Evaluating the kernel for {self.system.rows:,} rows and solving", ADVICE)
            self._spent += seconds
            # A direct solver that turned out to iterate has parts that were planned for the last job.
            if solver not in self._built or (offer.result == "direct" and job != self._last_job):
                self._last_job = job
                with shown(seconds, "Solving"):
                    self._built[solver] = offer.build(lambda part: Solvers(part, wanted="auto").for_job(job))
        return self._built[solver]

    def without_gaps(self, columns: Tensor) -> tuple[Solvers, Index]:
        """The solvers of the rows in which these (..., R, k) values are not NaN, and the index of those rows."""
        missing = columns.isnan()
        if not missing.any():
            return self, EVERYTHING
        missing = missing.movedim(-2, 0).flatten(1)
        if not torch.equal(missing.any(1), missing.all(1)):
            raise ValueError(
                "The targets' gaps differ between batch elements; expected the same. Use a model for each."
            )
        present = (~missing.any(1)).nonzero().squeeze(-1)
        return Solvers(self.system.select(present)), present
