"""The one place that decides how A K Bᵀ is formed for a kernel that is not a sum, a multiple or a transform."""

from dataclasses import replace

from .. import settings
from .._covariances.algebra import Sum
from .._covariances.base import Covariance
from .._matrices.algebra import MatrixSum
from .._matrices.lattice import split_filter
from .._matrices.sparse import is_selection
from .._routes import kronecker, native
from .._routes.fft import route as fft
from .._routes.tiles.route import tiled_covariance
from .._routes.traits import Leaf
from ..maps._functionals import FunctionalPart, Functionals, joined
from ..maps._grid import Grid

_SMALL_GRID = 1024
# Up to this many cells, tiles beat one FFT for each row unless rows are far fewer than cells.
_MODEST_GRID = 8192


def route_covariance(leaf: Leaf, left: Functionals, right: Functionals) -> Covariance:
    """A K Bᵀ by the first route that applies to each pair of supports. ``active_dims`` has been applied already.

    1. ``native``: the kernel has a structure of its own (SGPR, KISS-GP, RFF, linear).
    2. ``kronecker``: it is separable, and so are both maps, on grids of over 1,024 cells.
    3. ``fft``: it is stationary, on one even grid of over 1,024 cells.
    4. ``kronecker``: it is separable, on other such grids.
    5. ``radial``: it is exactly ``RBFKernel`` or ``MaternKernel``.
    6. ``tiles``: any kernel.

    ``settings.covariance_route`` overrides the order, but not what is valid.
    """
    wanted = settings.covariance_route.value()
    if leaf.stateful or (leaf.structured and wanted in ("auto", "native")):
        first = joined(left.parts)
        return native.native_covariance(leaf, first, first if right is left else joined(right.parts))
    grids = [term.support for term in (*left.parts, *right.parts) if isinstance(term.support, Grid)]
    if wanted == "auto" and max(map(len, grids), default=0) <= _SMALL_GRID and left.single_part and right.single_part:
        return tiled_covariance(leaf, left.single_part, right.single_part)
    firsts = _pieces(left.snapped_to(grids))
    seconds = firsts if right is left else _pieces(right.snapped_to(grids))
    return Sum.of(*(_between(leaf, first, second, wanted) for first in firsts for second in seconds))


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


def _between(leaf: Leaf, left: FunctionalPart, right: FunctionalPart, wanted: str) -> Covariance:
    valid = {
        "kronecker": kronecker.applies(leaf, left, right),
        "fft": fft.applies(leaf, left, right),
        "radial": leaf.smoothness is not None,
        "tiles": True,
    }
    name = _fastest(valid, left, right) if wanted == "auto" else wanted
    if not valid.get(name):
        on_grids = isinstance(left.support, Grid) and isinstance(right.support, Grid)
        if on_grids or name not in ("kronecker", "fft"):
            raise ValueError(
                f"The {name!r} route does not apply to a {type(leaf.kernel).__name__} on these points. "
                "Use settings.covariance_route('auto'), or 'tiles', which applies to every kernel."
            )
    elif name in ("kronecker", "fft"):
        return (kronecker.kronecker_covariance if name == "kronecker" else fft.fft_covariance)(leaf, left, right)
    return tiled_covariance(leaf, left, right, radial=name != "tiles")


def _fastest(valid: dict[str, bool], left: FunctionalPart, right: FunctionalPart) -> str:
    cells, rows = max(left.matrix.shape[-1], right.matrix.shape[-1]), min(left.matrix.shape[-2], right.matrix.shape[-2])
    if cells > _SMALL_GRID:
        if valid["kronecker"] and (not valid["fft"] or kronecker.maps_separate(left, right)):
            return "kronecker"
        crowded = cells <= _MODEST_GRID and cells < 8 * rows <= 8 * _MODEST_GRID
        if valid["fft"] and (not crowded or all(_is_filtered(t) or is_selection(t.matrix) for t in (left, right))):
            return "fft"
    return "radial" if valid["radial"] else "tiles"
