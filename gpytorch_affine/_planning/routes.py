"""The one place that decides how A K Bᵀ is formed for a kernel that is not a sum, a multiple or a transform."""

from dataclasses import replace

from .. import settings
from .._covariances.algebra import Sum
from .._covariances.alternatives import Alternatives
from .._covariances.base import Covariance
from .._matrices.algebra import MatrixSum
from .._matrices.lattice import split_filter
from .._routes.base import Block, Route
from .._routes.fft.route import FFTRoute
from .._routes.kronecker import KroneckerRoute
from .._routes.native import NativeRoute
from .._routes.tiles.any_kernel import TilesRoute
from .._routes.tiles.radial import RadialRoute
from .._routes.traits import Leaf
from .._support.cost import Cost, rates_on
from ..maps._functionals import FunctionalPart, Functionals, joined
from ..maps._grid import Grid

ROUTES: list[Route] = [
    NativeRoute(),
    KroneckerRoute(),
    FFTRoute(),
    RadialRoute(),
    TilesRoute(),
]
settings.covariance_route.choose_among(ROUTES)

_PLANNING = 3e-4  # About the seconds that it takes to plan, and to set up a route on a grid.
_WORTH_A_SECOND_ROUTE = 1.5  # Estimates are no closer than this factor.
_TYPICAL_VECTORS = 8  # In a product: between the one of a mean and the 32 of a likelihood.


def route_covariance(leaf: Leaf, left: Functionals, right: Functionals) -> Covariance:
    """A K Bᵀ, by the cheapest route for each pair of supports. ``active_dims`` has been applied already."""
    wanted = settings.covariance_route.value()
    if leaf.stateful or (leaf.structured and wanted in ("auto", "native")):  # Its structure spans all the supports.
        whole = joined(left.parts)
        return _routed(Block(leaf, whole, whole if right is left else joined(right.parts)), "native")
    grids = [part.support for part in (*left.parts, *right.parts) if isinstance(part.support, Grid)]
    if wanted == "auto" and (first := left.single_part) and (second := right.single_part):
        if rates_on(first.matrix.device).kernel * first.matrix.shape[-1] * second.matrix.shape[-1] < _PLANNING:
            return (RadialRoute() if leaf.radial else TilesRoute()).build(Block(leaf, first, second))
        if not grids:
            return _routed(Block(leaf, first, second), wanted)
    firsts = _pieces(left.snapped_to(grids))
    seconds = firsts if right is left else _pieces(right.snapped_to(grids))
    return Sum.of(*(_routed(Block(leaf, first, second), wanted) for first in firsts for second in seconds))


def _routed(block: Block, wanted: str) -> Covariance:
    """The block by the route that multiplies fastest, and by a second if that forms it much faster."""
    costs = _costs(block, wanted)
    for_dense = min(costs, key=lambda route: costs[route].dense)
    for_products = min(costs, key=lambda route: costs[route].of_products(1, _TYPICAL_VECTORS))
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
    """The terms, with any filter among stacked maps on its own, so that its structure is seen."""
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
