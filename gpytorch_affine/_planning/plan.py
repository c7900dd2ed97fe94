"""The planner: the cheapest route for each term of a kernel, and the cheapest solver for a job."""

from __future__ import annotations

import copy
import math
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from .. import settings
from .._covariances.algebra import Sum
from .._covariances.alternatives import Alternatives
from .._covariances.base import Covariance
from .._matrices.algebra import MatrixSum
from .._matrices.base import EVERYTHING, Index
from .._matrices.lattice import split_filter
from .._routes.base import Block, Route
from .._routes.fft.route import FFTRoute
from .._routes.kronecker import KroneckerRoute
from .._routes.native import NativeRoute
from .._routes.rings import RingsRoute
from .._routes.summation.route import SummationRoute
from .._routes.tiles.any_kernel import TilesRoute, tiled_route
from .._routes.tiles.radial import RadialRoute
from .._routes.traits import Leaf
from .._solvers.accuracy import GROSS_EXCESS, finer, first_accuracy, likelihood_excess
from .._solvers.base import Job, Offer, Solver, System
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
from .._support.cost import TYPICAL_VECTORS, Cost, rates_on, require_time, shown
from ..maps._functionals import FunctionalPart, Functionals, grids_of, joined
from ..maps._grid import Grid, common_lattice

ROUTES: list[Route] = [
    NativeRoute(),
    KroneckerRoute(),
    FFTRoute(),
    RingsRoute(),
    RadialRoute(),
    TilesRoute(),
    SummationRoute(exactly=lambda block: _cheapest(block, _costs(block, "auto"))),
]
settings.covariance_route.choose_among(ROUTES)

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

_PLANNING = 3e-4  # About the seconds that it takes to plan, and to set up a route on a grid.
_WORTH_A_SECOND_ROUTE = 1.5  # Estimates are no closer than this factor.
# An approximation is set up, and its error judged, anew for each query. That takes at most so many seconds.
_QUERY_HANDICAP, _MOST_SETUP = 5.0, 5.0
_NEGLIGIBLE = 5e-4  # Seconds in which no other solver is even set up.
# An iterative solver's steps are only a guess, and it leaves nothing behind for the next job.
_ITERATIVE_HANDICAP = 1.5
# An estimate is taken only if it is this many times as fast, and the exact result would take this many seconds.
_ESTIMATE_HANDICAP, _LEAST_WORTH_ESTIMATING = 2.0, 1.0
_LEAST_WORTH_NEIGHBOURS = 0.05
# Variances usually follow a mean. With many local rows they cost CG little, and a factorisation twice its time again.
_MANY_ROWS, _WITH_VARIANCES = 4096, 3.0
_EASING = 1.1  # Each step of a search starts this much coarser than the last one ended.
_MOST_FINER = 5  # Grids that lie apart are merged into an even one with at most so many times the cells.
ADVICE = "Put the points on an even Grid with a stationary kernel, use a low-rank kernel or a variational model"


def route_covariance(leaf: Leaf, left: Functionals, right: Functionals) -> Covariance:
    """A K Bᵀ, by the cheapest route for each pair of supports. ``active_dims`` has been applied already."""
    wanted = settings.covariance_route.value()
    if leaf.stateful or (leaf.structured and wanted in ("auto", "native")):  # Its structure spans all the supports.
        whole = joined(left.parts)
        return _routed(Block(leaf, whole, whole if right is left else joined(right.parts)), "native")
    grids = grids_of([*left.parts, *right.parts])
    is_free = wanted == "auto" and settings.solver_route.value() != KroneckerSolver.name  # That needs its own route.
    if is_free and (first := left.single_part) and (second := right.single_part):
        if rates_on(first.matrix.device).kernel * first.matrix.shape[-1] * second.matrix.shape[-1] < _PLANNING:
            return tiled_route(leaf).build(Block(leaf, first, second))
        if not grids:
            return _routed(Block(leaf, first, second), wanted)
    takes_ffts = wanted == "auto" and leaf.stationary and not leaf.separable and not leaf.batch_shape
    if takes_ffts and (lattice := common_lattice(grids, _MOST_FINER)):
        grids.append(lattice)
    firsts = _pieces(left.snapped_to(grids))
    seconds = firsts if right is left else _pieces(right.snapped_to(grids))
    return Sum.of(*(_routed(Block(leaf, first, second), wanted) for first in firsts for second in seconds))


def _routed(block: Block, wanted: str) -> Covariance:
    """The block by exact routes, unless an approximate one multiplies faster or forms it much faster."""
    costs = _costs(block, wanted)
    if all(route.is_exact for route in costs) or any(route.is_factorised(block) for route in costs):
        return _cheapest(block, costs)
    if not (for_products := min(costs, key=lambda route: costs[route].of_products(1, TYPICAL_VECTORS))).is_exact:
        return for_products.build(block)
    handicap = _WORTH_A_SECOND_ROUTE if block.right is block.left else _QUERY_HANDICAP

    def dense_price(route: Route) -> float:
        seconds = costs[route].dense
        return seconds if route.is_exact else min(handicap * seconds, _WORTH_A_SECOND_ROUTE * seconds + _MOST_SETUP)

    for_dense = min(costs, key=dense_price)
    rows = min(block.left.matrix.shape[-2], block.right.matrix.shape[-2])
    if for_dense.is_exact or not memory.fits(4, rows, rows, on=block.left.matrix.device):
        return _cheapest(block, costs)
    approximate = for_dense.build(block)
    return Alternatives(approximate, approximate.approximated(0.0))


def _cheapest(block: Block, costs: dict[Route, Cost]) -> Covariance:
    """The block by the exact route that multiplies fastest, and by a second if that forms it much faster."""
    costs = {route: cost for route, cost in costs.items() if route.is_exact}
    for_dense = min(costs, key=lambda route: costs[route].dense)
    for_products = min(costs, key=lambda route: costs[route].of_products(1, TYPICAL_VECTORS))
    if "grids" in for_products.requires:
        for_products = next((route for route in costs if route.is_factorised(block)), for_products)
    if costs[for_products].dense <= _WORTH_A_SECOND_ROUTE * costs[for_dense].dense + _PLANNING:
        return for_products.build(block)
    return Alternatives(for_dense.build(block), for_products.build(block))


def _costs(block: Block, wanted: str) -> dict[Route, Cost]:
    """The cost of each route that is wanted and applies. Off grids, one that needs grids leaves the choice open."""
    leaf, on_grids = block.leaf, all(isinstance(part.support, Grid) for part in (block.left, block.right))
    facts = {"grids": on_grids, "unbatched": not leaf.batch_shape}
    routes = [route for route in ROUTES if route.name == wanted and (on_grids or "grids" not in route.requires)]
    costs = {
        route: cost
        for route in routes or ROUTES
        if all(facts[need] if need in facts else getattr(leaf, need) for need in route.requires)
        and (cost := route.cost(block)) is not None
    }
    if not costs:
        raise ValueError(
            f"The {wanted!r} route does not apply to a {type(leaf.kernel).__name__} on these points. "
            "Use settings.covariance_route('auto'), or 'tiles', which applies to every kernel."
        )
    return costs


def _pieces(rows: Functionals) -> list[FunctionalPart]:
    """The rows' parts, with a sum that holds a filter split into its terms, so that routes see the filter."""
    pieces = []
    for term in rows.parts:
        parts = term.matrix.terms if isinstance(term.matrix, MatrixSum) else ()
        if any(_is_filtered(replace(term, matrix=part)) for part in parts):
            pieces += [replace(term, matrix=part) for part in parts]
        else:
            pieces.append(term)
    return pieces


def _is_filtered(term: FunctionalPart) -> bool:
    return isinstance(term.support, Grid) and split_filter(term.matrix, tuple(term.support.shape))[1] is not None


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
