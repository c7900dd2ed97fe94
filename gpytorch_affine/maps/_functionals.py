"""A f(points) + b as plain float64 tensors and operators: the form in which maps and transforms reach the routes."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial, reduce
from itertools import combinations
from typing import Any

import torch
from linear_operator import LinearOperator
from linear_operator.operators import DenseLinearOperator
from torch import Tensor

from .._matrices.algebra import (
    MatrixSum,
    Product,
    add,
    compacted,
    compose,
    explicit,
    is_small,
    is_sparse,
    placed,
    take_rows,
)
from .._matrices.base import joined_along, times_vector
from .._matrices.convert import cast
from .._matrices.gaps import multiply_with_gaps
from .._matrices.lattice import Kronecker, ravel, unravel
from .._matrices.sparse import Identity, Sparse
from .._support import memory
from .._support.autograd import outside_inference_mode
from ._grid import Grid
from ._quadrature import converged_means

Support = Grid | Tensor


@dataclass(frozen=True, eq=False)
class Boxes:
    """Boxes with corners (..., P, D), whose means are to be true integrals.

    Their nodes are chosen only once a kernel is known. ``steps`` are the changes to a term that must wait for them.
    """

    lower: Tensor
    upper: Tensor
    steps: tuple[Callable[[FunctionalPart], FunctionalPart], ...] = ()

    def __len__(self) -> int:
        return self.lower.shape[-2]

    def changed(self, change: Callable[[Tensor], Tensor]) -> Boxes:
        return replace(self, lower=change(self.lower), upper=change(self.upper))

    def then(self, step: Callable[[FunctionalPart], FunctionalPart]) -> Boxes:
        return replace(self, steps=(*self.steps, step))

    def term_on(self, nodes: Tensor, matrix: LinearOperator) -> FunctionalPart:
        """``matrix @ f(nodes)``, after the steps."""
        return reduce(lambda term, step: step(term), self.steps, FunctionalPart(nodes, matrix))

    def means(self, function: Callable[[Tensor], Tensor]) -> Tensor:
        """The (..., P, k) means of a function from points (..., N, D) to values (..., N, k)."""

        def by_rule(nodes: Tensor, weights: Sparse) -> tuple[Tensor, Tensor]:
            term = self.term_on(nodes, weights)
            values = function(term.points)
            return multiply_with_gaps(term.matrix, values), values

        return converged_means(self.lower, self.upper, by_rule)


@dataclass(frozen=True, eq=False)
class FunctionalPart:
    """``matrix @ f(support)``, of one output of f, or of all.

    ``spacing`` is the least distance between nodes on each axis, if all rows are quadratures that stand for integrals.
    With ``boxes``, the points are the same number of nodes in each, which only stand in for the true integrals.
    """

    support: Support
    matrix: LinearOperator
    output: int | None = None
    spacing: tuple[float, ...] | None = None
    boxes: Boxes | None = None

    @cached_property
    @outside_inference_mode
    def points(self) -> Tensor:
        return points_of(self.support).double()

    @cached_property
    @outside_inference_mode
    def row_sums(self) -> Tensor:
        if self.boxes is not None and self.boxes.steps:
            return self.applied_to(lambda points: torch.ones_like(points[..., :1])).squeeze(-1)
        ones = torch.ones(self.matrix.shape[-1], dtype=torch.float64, device=self.matrix.device)
        return ones if isinstance(self.matrix, Identity) else times_vector(self.matrix, ones)

    @cached_property
    @outside_inference_mode
    def _over_boxes(self) -> LinearOperator:
        """The matrix that multiplies the boxes' means: each box's columns added up, as its weights add up to 1."""
        assert self.boxes is not None
        columns = torch.arange(self.matrix.shape[-1], device=self.matrix.device)
        return compose(
            self.matrix, Sparse.selection(columns * len(self.boxes) // max(1, len(columns)), len(self.boxes))
        )

    def applied_to(self, function: Callable[[Tensor], Tensor]) -> Tensor:
        """The (..., R, k) values of these rows, for a function from points (..., N, D) to values (..., N, k)."""
        if self.boxes is None:
            return multiply_with_gaps(self.matrix, function(self.points))
        return multiply_with_gaps(self._over_boxes, self.boxes.means(function))

    def on_nodes(self, nodes: Tensor, weights: Sparse, shares: LinearOperator) -> FunctionalPart:
        """This term with the mean of each box taken as ``shares @ weights @ f(nodes)``."""
        assert self.boxes is not None
        term = self.boxes.term_on(nodes, weights)
        matrix = compose(compose(self._over_boxes, shares), term.matrix)
        return FunctionalPart(term.support, matrix, self.output, self.spacing)


@dataclass(frozen=True, eq=False)
class Functionals:
    """The sum of some terms, plus an offset of shape (..., R). A grid has its own term, so it keeps its structure."""

    parts: tuple[FunctionalPart, ...]
    offset: Tensor

    @staticmethod
    def at(support: Support) -> Functionals:
        """f itself."""
        length = len(support) if isinstance(support, Grid) else support.shape[-2]
        if isinstance(support, Grid):
            memory.require(3, length, what=f"A value for each cell of {support}", advice="Coarsen the grid")
        offset = torch.zeros(length, dtype=torch.float64, device=support.device)
        return Functionals((FunctionalPart(support, Identity.of(length, offset)),), offset)

    def __deepcopy__(self, memo: dict) -> Functionals:
        return self  # Nothing changes rows, and they keep their plans.

    def __len__(self) -> int:
        return self.offset.shape[-1]

    @property
    def dimension(self) -> int:
        support = self.parts[0].support
        return len(support.shape) if isinstance(support, Grid) else support.shape[-1]

    @property
    def names_outputs(self) -> bool:
        return any(term.output is not None for term in self.parts)

    @property
    def has_boxes(self) -> bool:
        return any(term.boxes is not None for term in self.parts)

    @property
    def row_sums(self) -> Tensor:
        return reduce(torch.add, (term.row_sums for term in self.parts))

    @property
    def requires_grad(self) -> bool:
        parts = [self.offset, *(part for term in self.parts for part in (term.matrix, term.support))]
        return any(getattr(part, "requires_grad", False) for part in parts)

    @cached_property
    @outside_inference_mode
    def single_part(self) -> FunctionalPart | None:
        """The only term, or one dense term for all of them if that is small."""
        if len(self.parts) == 1:
            return self.parts[0]
        matrices = [term.matrix for term in self.parts]
        if any(each.batch_shape for each in matrices) or not is_small((len(self), sum(m.shape[-1] for m in matrices))):
            return None
        matrix = DenseLinearOperator(torch.cat([each.to_dense() for each in matrices], -1))
        return FunctionalPart(joined_along(-2, [term.points for term in self.parts]), matrix)

    def of_output(self, output: int | None) -> Functionals:
        if output is None:
            return self
        return replace(self, parts=tuple(replace(term, output=output) for term in self.parts))

    def after(self, matrix: LinearOperator) -> Functionals:
        """``matrix @ self``."""
        if isinstance(matrix, Identity):
            return self
        terms = tuple(replace(term, matrix=compose(matrix, term.matrix)) for term in self.parts)
        return Functionals(terms, times_vector(matrix, self.offset))

    def select(self, positions: Tensor) -> Functionals:
        return self.after(take_rows(Identity.of(len(self), self.offset), positions))

    def trimmed(self, grids: bool = True) -> Functionals:
        """These rows on only the points that they read, if that is at most half; on a grid, only with ``grids``."""
        terms = [term if isinstance(term.support, Grid) and not grids else _trimmed(term) for term in self.parts]
        return self if terms == list(self.parts) else replace(self, parts=merged(terms))

    def shifted(self, shift: Tensor) -> Functionals:
        return Functionals(self.parts, self.offset + shift)

    def evaluate(self, function: Callable[[FunctionalPart], Tensor]) -> Tensor:
        """A v + b, where ``function`` gives v at each term's points."""
        products = (multiply_with_gaps(term.matrix, function(term).unsqueeze(-1)).squeeze(-1) for term in self.parts)
        return reduce(torch.add, products, self.offset)

    def on_dimensions(self, dimensions: Tensor) -> Functionals:
        """These rows with only some of the coordinates."""
        if int(dimensions.max()) >= self.dimension:
            raise ValueError(
                f"The kernel has active_dims={dimensions.tolist()}, but the points have {self.dimension} "
                "coordinates; expected indices below that."
            )
        return replace(self, parts=tuple(_on_dimensions(term, dimensions.tolist()) for term in self.parts))

    def snapped_to(self, grids: Sequence[Grid]) -> Functionals:
        """These rows with each support that lies on one of the grids read from the largest such."""
        grids = sorted(grids, key=len, reverse=True)
        terms = [next(filter(None, (_on_grid(term, grid) for grid in grids)), term) for term in self.parts]
        return self if terms == list(self.parts) else replace(self, parts=merged(terms))

    def to(self, device: torch.device) -> Functionals:
        if self.offset.device == device:
            return self
        return Functionals(tuple(_on_device(term, device) for term in self.parts), self.offset.to(device))


def _on_device(term: FunctionalPart, device: torch.device) -> FunctionalPart:
    boxes = None if term.boxes is None else term.boxes.changed(lambda corner: corner.to(device))
    return replace(term, support=term.support.to(device), matrix=cast(term.matrix, torch.float64, device), boxes=boxes)


def _on_dimensions(term: FunctionalPart, dimensions: list[int]) -> FunctionalPart:
    """A grid stays a grid, of only these axes, and its cells that differ only along the others become one."""
    grid, spacing = term.support, term.spacing and tuple(term.spacing[d] for d in dimensions)
    if not isinstance(grid, Grid) or len({d % len(grid.shape) for d in dimensions}) < len(dimensions):
        boxes = term.boxes
        if boxes is not None and boxes.steps:  # They may read the other coordinates.
            boxes = boxes.then(partial(_on_dimensions, dimensions=dimensions))
        elif boxes is not None:
            boxes = boxes.changed(lambda corner: corner[..., dimensions])
        return replace(term, support=term.points[..., dimensions], spacing=spacing, boxes=boxes)
    smaller = Grid(*(grid.axes[d] for d in dimensions))
    places = unravel(torch.arange(len(grid), device=grid.device), grid.shape)
    matrix = compose(term.matrix, _cells([places[d] for d in dimensions], smaller))
    return replace(term, support=smaller, matrix=matrix, spacing=spacing)


def _trimmed(term: FunctionalPart) -> FunctionalPart:
    # Only a selection of rows is written out, since a whole filter could be far larger than its grid.
    selected = isinstance(term.matrix, Sparse) or 2 * term.matrix.shape[-2] <= _inner_rows(term.matrix)
    if not selected or not is_sparse(term.matrix):
        return term
    matrix, used = compacted(term.matrix)
    if 2 * len(used) > term.matrix.shape[-1]:
        return term
    boxes = term.boxes
    if boxes is not None:  # A row reads all of a box's nodes or none.
        kept = (used * len(boxes) // max(1, term.matrix.shape[-1])).unique_consecutive()
        boxes = boxes.changed(lambda corner: corner[..., kept, :])
    return replace(term, support=points_of(term.support)[..., used, :], matrix=matrix, boxes=boxes)


def _inner_rows(matrix: LinearOperator) -> int:
    if isinstance(matrix, MatrixSum):
        return max(map(_inner_rows, matrix.terms))
    return matrix.inner.shape[-2] if isinstance(matrix, Product) else 0


def _on_grid(term: FunctionalPart, grid: Grid) -> FunctionalPart | None:
    """The term read from this grid, if its support is a smaller grid within it, or fixed points on it."""
    support = term.support
    if isinstance(support, Grid):
        places = grid.locate(support.axes) if len(support) < len(grid) else None
        picks = places and Kronecker(*map(Sparse.selection, places, grid.shape))
    else:
        places = grid.locate(term.points.unbind(-1)) if support.dim() == 2 and not support.requires_grad else None
        picks = places and _cells(places, grid)
    return None if picks is None else replace(term, support=grid, matrix=compose(term.matrix, picks))


def _cells(places: list[Tensor], grid: Grid) -> LinearOperator:
    cells = ravel(places, grid.shape)
    whole = len(cells) == len(grid) and bool((cells.diff() == 1).all())
    return Identity.of(len(grid), cells.double()) if whole else Sparse.selection(cells, len(grid))


def points_of(support: Support) -> Tensor:
    return support.exact_points if isinstance(support, Grid) else support


def check_frames(*parts: Functionals) -> None:
    """Raise if these rows read grids whose numbers stand for different places or times."""
    grids = [term.support for part in parts for term in part.parts if isinstance(term.support, Grid)]
    frames = dict.fromkeys(grid.frame for grid in grids if grid.frame is not None) if len(grids) > 1 else ()
    for first, second in itertools.combinations(frames, 2):
        first.check_agrees(second)


def total(parts: Sequence[Functionals]) -> Functionals:
    """The sum of rows of one length."""
    if len(parts) == 1:
        return parts[0]
    return Functionals(
        merged(term for part in parts for term in part.parts), reduce(torch.add, (p.offset for p in parts))
    )


def stacked(parts: Sequence[Functionals]) -> Functionals:
    """The parts' rows, one after another."""
    if len(parts) == 1:
        return parts[0]
    terms = [part.parts[0] for part in parts if len(part.parts) == 1]
    offset = joined_along(-1, [part.offset for part in parts])
    if len(terms) == len(parts) and _are_apart(terms):  # The usual case, in far fewer steps.
        points = joined_along(-2, [points_of(term.support) for term in terms])
        return Functionals(
            (FunctionalPart(points, _block_diagonal(terms), terms[0].output, finest_spacing(terms)),), offset
        )
    starts = itertools.accumulate(map(len, parts), initial=0)
    pieces = (
        replace(term, matrix=placed(term.matrix, start, offset.shape[-1]))
        for part, start in zip(parts, starts, strict=False)
        for term in part.parts
    )
    return Functionals(merged(pieces), offset)


def _are_apart(terms: Sequence[FunctionalPart]) -> bool:
    """Whether these are sparse or small, of one output, and on scattered points that they do not share."""
    if any(not _is_scattered(term) or term.output != terms[0].output for term in terms):
        return False
    size = sum(term.matrix.shape[-2] for term in terms), sum(term.matrix.shape[-1] for term in terms)
    small = is_small(size) and not any(term.matrix.batch_shape for term in terms)
    kinds = (Sparse, Identity, DenseLinearOperator) if small else (Sparse, Identity)
    alike = all(isinstance(term.matrix, kinds) for term in terms)
    return alike and not any(same_support(a.support, b.support) for a, b in combinations(terms, 2))


def _block_diagonal(terms: Sequence[FunctionalPart]) -> LinearOperator:
    matrices = [term.matrix for term in terms]
    if all(isinstance(matrix, Identity) for matrix in matrices):
        return Identity.of(sum(matrix.length for matrix in matrices), matrices[0])
    blocks = (
        Sparse.full(each.tensor) if isinstance(each, DenseLinearOperator) else explicit(each) for each in matrices
    )
    return Sparse.block_diagonal(list(blocks))


def merged(terms: Iterable[FunctionalPart]) -> tuple[FunctionalPart, ...]:
    """For each output, one term for each grid, one for all scattered points, and one for all boxes that are alike."""
    by_output: dict[int | None, list[FunctionalPart]] = {}
    for term in terms:
        distinct = by_output.setdefault(term.output, [])
        place = next((i for i, other in enumerate(distinct) if _read_the_same(term, other)), None)
        if place is None:
            distinct.append(term)
        else:
            distinct[place] = replace(distinct[place], matrix=add(distinct[place].matrix, term.matrix))
    result: list[FunctionalPart] = []
    for distinct in by_output.values():
        kinds: dict[Any, list[FunctionalPart]] = {}
        for term in sorted(distinct, key=_is_scattered):
            kinds.setdefault(term if isinstance(term.support, Grid) else _kind_of_boxes(term), []).append(term)
        result += map(joined, kinds.values())
    return tuple(result)


def _is_scattered(term: FunctionalPart) -> bool:
    return not isinstance(term.support, Grid) and term.boxes is None


def _read_the_same(first: FunctionalPart, second: FunctionalPart) -> bool:
    return _kind_of_boxes(first) == _kind_of_boxes(second) and same_support(first.support, second.support)


def _kind_of_boxes(term: FunctionalPart) -> tuple[Any, ...] | None:
    """Boxes can be joined if they have the same steps, and as many nodes in each."""
    return None if term.boxes is None else (term.boxes.steps, term.matrix.shape[-1] // max(1, len(term.boxes)))


def joined(terms: Sequence[FunctionalPart]) -> FunctionalPart:
    """One term on all of these terms' points. Boxes that are joined with anything else keep only their stand-ins."""
    if len(terms) == 1:
        return terms[0]
    points = joined_along(-2, [points_of(term.support) for term in terms])
    everything, start, matrices = Identity.of(points.shape[-2], terms[0].matrix), 0, []
    for term in terms:
        stop = start + term.matrix.shape[-1]
        matrices.append(compose(term.matrix, take_rows(everything, slice(start, stop))))
        start = stop
    boxes, parts = None, [term.boxes for term in terms if term.boxes is not None]
    if parts and len(set(map(_kind_of_boxes, terms))) == 1:
        lower, upper = joined_along(-2, [p.lower for p in parts]), joined_along(-2, [p.upper for p in parts])
        boxes = replace(parts[0], lower=lower, upper=upper)
    return FunctionalPart(points, reduce(add, matrices), terms[0].output, finest_spacing(terms), boxes)


def finest_spacing(terms: Sequence[FunctionalPart]) -> tuple[float, ...] | None:
    spacings = [term.spacing for term in terms if term.spacing is not None]
    return tuple(map(min, zip(*spacings, strict=True))) if len(spacings) == len(terms) else None


def same_support(first: Support, second: Support) -> bool:
    if first is second or isinstance(first, Grid) or isinstance(second, Grid):
        return first is second or (isinstance(first, Grid) and first == second)
    fixed = not first.requires_grad and not second.requires_grad
    return fixed and first.shape == second.shape and torch.equal(first, second)
