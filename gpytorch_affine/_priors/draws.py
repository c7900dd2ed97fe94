"""Prior draws of any rows, from draws of f on their supports."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import cache, cached_property, partial, reduce
from itertools import islice

import torch
from torch import Tensor

from .. import settings
from .._covariances.algebra import Sum
from .._covariances.base import Covariance
from .._matrices.algebra import take_rows
from .._matrices.base import generic_vector, multiply, times_vector
from .._solvers.base import MOST_ROOTED
from .._solvers.neighbours.draws import neighbour_sampler
from .._support import memory
from ..maps._functionals import FunctionalPart, Functionals, grids_of, joined, stacked
from ..maps._grid import Grid, common_lattice
from ..maps._products import Factored
from .integrals import Nodes, searching
from .off_grid import Between, LatticeDraws, SeparableDraws, Windows
from .separable import Factors, Piece, SeparableTerm
from .terms import CovarianceTerm, KernelTerm

# Takes a count, and returns that many draws, one in each column.
Sampler = Callable[[int], Tensor]

# Up to this many rows, or points, on several supports, their covariance is factorised.
_FEW_ROWS = 4096
_FEW_PAIRED = 1024  # Each scattered point beside an outer product lengthens both of its factors.
# A dense root is preferred to a lattice this many times the size of the grid.
_FAR_LARGER = 16
# The tolerance is divided by each in turn, until the rows off the grid are drawn with their own variances.
_TIGHTENINGS = (1, 10, 100, 10_000)


class JointDraws:
    """Prior draws of a query together with the noisy observations, from the terms of their cross-covariance."""

    def __init__(self, parts: list[CovarianceTerm], noise: Covariance) -> None:
        self._parts, self._noise = parts, noise

    @cached_property
    def _samplers(self) -> list[Sampler]:
        least_share = cache(self._least_share)
        return [_term_sampler(part, least_share) for part in self._parts]

    def _least_share(self) -> float:
        """A lower bound on any posterior variance over its prior variance: 1 / (1 + Σ signal / noise)."""
        signal = Sum.of(*(part._replace(left=part.right).covariance() for part in self._parts)).diagonal()
        correlated, noise = self._noise.split_noise()
        return 0.0 if correlated is not None or noise is None else float(1 / (1 + (signal / noise).nansum()))

    def __call__(self, count: int) -> tuple[Tensor, Tensor]:
        """Joint draws with zero mean: of the query, (..., Q, count), and the observations, (..., R, count)."""
        observed = self._noise.draw(count)
        query = observed.new_zeros(())
        for part, sampler in zip(self._parts, self._samplers, strict=True):
            draws = sampler(count if part.left.weights is None else count * part.left.weights.shape[-1])
            query = query + part.left.mix(draws[: len(part.left.rows)])
            observed = observed + part.right.mix(draws[len(part.left.rows) :])
        return query, observed


def _term_sampler(part: CovarianceTerm, least_share: Callable[[], float]) -> Sampler:
    """Draws of a term's query rows and then its observed rows."""
    term, sides = part.term, (part.left.rows, part.right.rows)
    if isinstance(term, SeparableTerm) and (factors := term.factors(*sides)):
        pieces = [factors.pieces(rows) for rows in sides]
        if sum(len(f.factors[0]) for each in pieces for f, _ in each if not f.is_product) <= _FEW_PAIRED:
            sampler, scale = _product_sampler(factors, pieces, least_share), term.scale
            return sampler if scale is None else lambda count: scale.sqrt() * sampler(count)
    return _sampler(term, _on_one_lattice(term, _joint_rows(part)), least_share)


def _product_sampler(factors: Factors, sides: list[list[Piece]], least_share: Callable[[], float]) -> Sampler:
    """Draws under a separable kernel, from those of all the pieces' first factors by all their second."""
    pieces = [piece for side in sides for piece in side]
    sizes = [[len(piece.factored.factors[axis]) for piece in pieces] for axis in (0, 1)]
    larger = int(sum(sizes[1]) > sum(sizes[0]))
    rows = [list(map(stacked, zip(*(piece.rows[axis] for piece in pieces), strict=True))) for axis in (0, 1)]
    root = factors.covariance(1 - larger, rows[1 - larger], rows[1 - larger]).dense_root[0]
    samplers = [
        _sampler(term, _on_nodes(term, own), least_share)
        for term, own in zip(factors.terms[larger], rows[larger], strict=True)
    ]

    def draw(count: int) -> Tensor:
        independent = reduce(torch.add, (sampler(len(root) * count) for sampler in samplers)).unflatten(-1, (-1, count))
        blocks = zip(independent.split(sizes[larger]), root.split(sizes[1 - larger]), strict=True)
        values = iter(_mixed(piece.factored, *block, larger) for piece, block in zip(pieces, blocks, strict=True))
        return torch.cat([reduce(torch.add, islice(values, len(side))) for side in sides])

    return partial(memory.in_batches, draw, width=sum(sizes[0]) * sum(sizes[1]), on=root.device)


def _mixed(summand: Factored, independent: Tensor, root: Tensor, larger: int) -> Tensor:
    """A summand's draws, from (rows, copies, count) of the ``larger`` factor and rows of a root of the other."""
    if not summand.is_product:
        return multiply(summand.outer, (root.unsqueeze(-2) @ independent).squeeze(-2))
    return multiply(summand.outer, (root @ independent).transpose(0, larger).flatten(0, 1))


def _joint_rows(part: CovarianceTerm) -> Functionals:
    """The query's rows and then the observed. Boxes whose means are in closed form get nodes, where f is drawn."""
    return _on_nodes(part.term, stacked([part.left.rows, part.right.rows]))


def _on_nodes(term: KernelTerm, rows: Functionals) -> Functionals:
    with searching():
        return Nodes(rows, term.variances).rows()


def _sampler(term: KernelTerm, rows: Functionals, least_share: Callable[[], float]) -> Sampler:
    """Draws of some rows: through f on their largest grid if its covariance has structure, or from a dense root."""
    between = term.between
    if rows.has_derivatives:
        return between(rows, rows).draw
    rows = rows.snapped_to(grids_of(rows.parts))
    if len(rows.parts) > 1 and sum(part.matrix.shape[-1] for part in rows.parts) <= _FEW_ROWS:
        rows = Functionals((joined(rows.parts),), rows.offset)
    *others, main = sorted(rows.parts, key=lambda part: (isinstance(part.support, Grid), part.matrix.shape[-1]))
    grid = main.support
    if not isinstance(grid, Grid) or (others and len(rows) <= _FEW_ROWS):
        return _scattered(between, rows, least_share)
    memory.require(20, len(grid), on=grid.device, what=f"Drawing {grid}", advice="Coarsen it")
    cells = Functionals.at(grid)
    field = between(cells, cells)
    if not others and not field.is_fast:
        return _scattered(between, rows, least_share)
    if not others:
        return partial(
            memory.in_batches, lambda count: multiply(main.matrix, field.draw(count)), width=len(grid), on=grid.device
        )
    if field.routes() == {"kronecker"} and (union := _union(rows)) is not None:
        return _sampler(term, union, least_share)

    off = joined(others)
    involved = times_vector(off.matrix, generic_vector(len(off.points), off.points) + 2).nonzero().squeeze(-1)
    size, off = len(involved), FunctionalPart(off.points, take_rows(off.matrix, involved))
    if size > MOST_ROOTED:
        return _scattered(between, rows, least_share)
    memory.require(6, size, size, on=grid.device, what=f"Drawing {size:,} rows off the grid", advice="Use one Grid")
    joint: SeparableDraws | LatticeDraws | None = None
    if field.routes() == {"kronecker"}:
        joint = SeparableDraws(between, grid, off)
    elif field.routes() == {"fft"} and term.leaf.stationary:  # A trial of a user's kernel says nothing off the grid.
        joint = _lattice_draws(
            between, grid, off, least_share(), dense_fits=memory.fits(4, len(rows), len(rows), on=grid.device)
        )
    if joint is None:
        return _scattered(between, rows, least_share)

    def draw(count: int) -> Tensor:
        on_grid, off_grid = joint(count)
        return multiply(main.matrix, on_grid).index_add(0, involved, off_grid)

    return partial(memory.in_batches, draw, width=joint.cells, on=grid.device)


def _scattered(between: Between, rows: Functionals, least_share: Callable[[], float]) -> Sampler:
    """Draws from a dense root or, of many rows, through f at their points, each drawn given its neighbours."""
    whole = between(rows, rows)
    most = MOST_ROOTED if memory.fits(3, len(rows), len(rows), on=whole.device) else 0
    if len(rows) <= most or (whole.requires_grad and torch.is_grad_enabled()):
        return whole.draw
    part = joined(rows.trimmed().parts)
    points = Functionals.at(part.points)
    sampler = neighbour_sampler(between(points, points), least_share()) if len(points) > most else None
    if sampler is None:
        return whole.draw
    return partial(
        memory.in_batches, lambda count: multiply(part.matrix, sampler(count)), width=len(points), on=whole.device
    )


def _union(rows: Functionals) -> Functionals | None:
    """The rows on one grid that has the coordinates of all their grids, or None if that is too large or merges none."""
    grids = [term.support for term in rows.parts if isinstance(term.support, Grid)]
    axes = [torch.cat([a.double() for a in each]).unique() for each in zip(*(g.axes for g in grids), strict=True)]
    if len(grids) < 2 or max(map(len, axes)) > _FEW_ROWS or math.prod(map(len, axes)) > 4 * sum(map(len, grids)):
        return None
    union = rows.snapped_to([Grid(*axes)])
    return union if len(union.parts) < len(rows.parts) else None


def _on_one_lattice(term: KernelTerm, rows: Functionals) -> Functionals:
    """The rows with their grids merged into an even one, if the kernel can always be drawn there by FFT."""
    if (
        not term.leaf.radial
        or rows.has_derivatives
        or (lattice := common_lattice(grids_of(rows.parts), _FAR_LARGER)) is None
    ):
        return rows
    cells = Functionals.at(lattice)
    field = term.between(cells, cells)
    is_tracked = field.requires_grad and torch.is_grad_enabled()  # Such draws have no gradients.
    return rows.snapped_to([lattice]) if field.routes() == {"fft"} and not is_tracked else rows


def _lattice_draws(
    between: Between, grid: Grid, off: FunctionalPart, share: float, *, dense_fits: bool
) -> LatticeDraws | None:
    """A sampler of an even grid with the rows ``off`` it, or None if a dense root fits and is cheaper or the only way.

    ``share`` is a lower bound on any posterior variance over its prior variance.
    """
    tolerance = settings.sampling_tolerance.value()
    for tightening in _TIGHTENINGS:
        windows = Windows(between, grid, off.points, tolerance / tightening, share)
        shape = (windows.high - windows.low).tolist()
        needed = 12 * 2 ** len(shape), *shape
        if dense_fits and (math.prod(shape) > _FAR_LARGER * len(grid) or not memory.fits(*needed, on=grid.device)):
            return None
        if not windows.are_large_enough:
            break
        what = f"Drawing {grid} together with the points around it"
        memory.require(*needed, on=grid.device, what=what, advice="Leave out the farthest points, use a coarser grid")
        draws = LatticeDraws(between, grid, off, windows)
        if draws.keeps_variances(tolerance, share):
            return draws
    if dense_fits:
        return None
    raise ValueError(
        f"Cannot draw {grid} together with points off it to settings.sampling_tolerance: with this kernel and so "
        "little noise, they depend on too many cells. Move the points onto cells, use a smaller grid, or raise the "
        "memory limit."
    )
