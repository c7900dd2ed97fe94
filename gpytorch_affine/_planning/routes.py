"""The cheapest route for each term of a kernel."""

from __future__ import annotations

from dataclasses import replace

from .. import settings
from .._covariances.algebra import Sum
from .._covariances.alternatives import Alternatives
from .._covariances.base import Covariance
from .._matrices.algebra import MatrixSum
from .._matrices.lattice import split_filter
from .._routes.base import Block, Route
from .._routes.batch import ForEachKernel
from .._routes.fft.route import FFTRoute
from .._routes.kronecker import KroneckerRoute, RowwiseRoute
from .._routes.layers import LayersRoute
from .._routes.native import NativeRoute
from .._routes.rings import RingsRoute
from .._routes.summation.route import SummationRoute
from .._routes.tiles.any_kernel import TilesRoute, tiled_route
from .._routes.tiles.radial import RadialRoute
from .._routes.traits import Leaf
from .._solvers.kronecker import KroneckerSolver
from .._support import memory
from .._support.cost import TYPICAL_VECTORS, Cost, rates_on
from ..maps._functionals import FunctionalPart, Functionals, grids_of, joined
from ..maps._grid import Grid, common_lattice

ROUTES: list[Route] = [
    NativeRoute(),
    KroneckerRoute(),
    FFTRoute(),
    LayersRoute(),
    *map(ForEachKernel, (KroneckerRoute(), FFTRoute(), LayersRoute())),
    RowwiseRoute(),
    RingsRoute(),
    RadialRoute(),
    TilesRoute(),
    SummationRoute(exactly=lambda block: _in_reserve(block)),
]
settings.covariance_route.choose_among(ROUTES)

_PLANNING = 3e-4  # About the seconds that it takes to plan, and to set up a route on a grid.
_WORTH_A_SECOND_ROUTE = 1.5  # Estimates are no closer than this factor.
# An approximation is set up, and its error judged, anew for each query. That takes at most so many seconds.
_QUERY_HANDICAP, _MOST_SETUP = 5.0, 5.0
_MOST_FINER = 5  # Grids that lie apart are merged into an even one with at most so many times the cells.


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


def _in_reserve(block: Block) -> Covariance:
    """The exact block that an approximation may give way to."""
    return _cheapest(block, {route: cost for route, cost in _costs(block, "auto").items() if route.is_lazy})


def _costs(block: Block, wanted: str) -> dict[Route, Cost]:
    """The cost of each route that is wanted and applies. Off grids, one that needs grids leaves the choice open."""
    leaf, grids = block.leaf, sum(isinstance(part.support, Grid) for part in (block.left, block.right))
    on_grids, is_batched = {"grids": grids == 2, "one grid": grids == 1}, bool(leaf.batch_shape)
    facts = on_grids | {"batched": is_batched, "unbatched": not is_batched}
    routes = [route for route in ROUTES if route.name == wanted and (grids == 2 or not route.requires & {*on_grids})]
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
