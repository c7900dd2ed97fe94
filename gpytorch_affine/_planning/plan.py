"""The planner: the solver with the cheapest offer for a job."""

from __future__ import annotations

from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from .. import settings
from .._matrices.base import EVERYTHING, Index
from .._solvers.base import Job, Offer, Solver, System
from .._solvers.bordered import BorderedSolver
from .._solvers.cg import ConjugateGradientSolver
from .._solvers.cholesky import CholeskySolver
from .._solvers.fallback import FallbackSolver
from .._solvers.kronecker import KroneckerSolver
from .._solvers.latent import LatentSolver
from .._solvers.outputs import OutputSolver
from .._support import memory
from .._support.autograd import outside_inference_mode

SOLVERS: list[type[Solver]] = [
    CholeskySolver,
    KroneckerSolver,
    BorderedSolver,
    OutputSolver,
    LatentSolver,
    ConjugateGradientSolver,
]
settings.solver_route.choose_among(SOLVERS)


class Plan(NamedTuple):
    solver: type[Solver]
    offer: Offer


def plan(system: System, job: Job, wanted: str) -> Plan:
    """The fastest valid plan within the memory limit, among all solvers or those with the ``wanted`` name."""
    solvers = [solver for solver in SOLVERS if wanted in ("auto", solver.name)]
    plans = [Plan(solver, offer) for solver in solvers if (offer := solver.offer(system, job)) is not None]
    if not plans:
        raise ValueError(f"The {wanted!r} solver needs {solvers[-1].needs}. Use settings.solver_route('auto').")
    fitting = [each for each in plans if memory.fits(*each.offer.dense)]
    best = min(
        [each for each in fitting if each.offer.seconds < torch.inf] or plans, key=lambda each: each.offer.seconds
    )
    memory.require(
        *best.offer.dense,
        what=f"Factorising the covariance of {system.rows:,} rows",
        advice="Put the points on an even Grid with a stationary kernel, use a low-rank kernel, merge rows",
    )
    if best.solver is ConjugateGradientSolver and any(each.solver is CholeskySolver for each in fitting):
        return best._replace(offer=best.offer._replace(build=partial(FallbackSolver, system, best.offer)))
    return best


class Solvers:
    """The solvers of one system, each built when a job first needs it. A direct one then serves every job."""

    def __init__(self, system: System, built: Solver | None = None) -> None:
        self.system = system
        self._built = {} if built is None else {type(built): built}
        self._wanted, self._with_gradients = settings.solver_route.value(), torch.is_grad_enabled()

    @outside_inference_mode
    def for_job(self, job: Job) -> Solver:
        if (direct := next((each for each in self._built.values() if not each.is_iterative), None)) is not None:
            return direct
        with torch.set_grad_enabled(self._with_gradients):
            solver, offer = plan(self.system, job, self._wanted)
            if solver not in self._built:
                self._built[solver] = offer.build(lambda part: Solvers(part).for_job(job))
        return self._built[solver]

    def without_gaps(self, columns: Tensor) -> tuple[Solvers, Index]:
        """Those of the rows in which these (..., R, k) values are not NaN, and which rows those are."""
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
