"""Affine functionals of a process, Σᵢ Aᵢ f(Xᵢ) + b, in float64: the form in which maps reach the routes.

Each of the R functionals is a row. Each Aᵢ f(Xᵢ) is a part, and the grid or points Xᵢ are its support. A part may read
a partial derivative of f in place of f.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial, reduce
from itertools import accumulate, combinations
from typing import Any

import torch
from linear_operator import LinearOperator
from linear_operator.operators import DenseLinearOperator
from torch import Tensor

from .._matrices.algebra import MatrixSum, Product, add, compacted, compose, is_small, outer_split, placed, take_rows
from .._matrices.base import is_sparse, joined_along, times_vector
from .._matrices.convert import cast
from .._matrices.gaps import multiply_with_gaps
from .._matrices.lattice import Kronecker, ravel, unravel
from .._matrices.sparse import Identity, Sparse
from .._support import memory
from .._support.autograd import outside_inference_mode
from .._support.derivatives import Order, differentiated, normalised, restricted
from ._grid import Grid
from ._quadrature import converged_means, rule

Support = Grid | Tensor

_LONG_LINE = 1024  # In cells.


@dataclass(frozen=True, eq=False)
class Boxes:
    """P boxes over which f is averaged, with ``lower`` and ``upper`` corners of shape (..., P, D).

    The quadrature rule is chosen once the kernel is known. ``steps`` are the pull-backs that need its nodes, such as
    multiplying by α(x), in the order in which they are then applied. ``may_learn`` says that one of them may have
    parameters.
    """

    lower: Tensor
    upper: Tensor
    steps: tuple[Callable[[FunctionalPart], FunctionalPart], ...] = ()
    may_learn: bool = False

    def __len__(self) -> int:
        return self.lower.shape[-2]

    @property
    def is_plain(self) -> bool:
        """Whether the means are of f itself, over the whole of each box."""
        return not self.steps

    def changed(self, change: Callable[[Tensor], Tensor]) -> Boxes:
        """These boxes with ``change`` applied to both corners."""
        return replace(self, lower=change(self.lower), upper=change(self.upper))

    def to(self, device: torch.device) -> Boxes:
        return self.changed(lambda corner: corner.to(device))

    def owners(self, nodes: int) -> Tensor:
        """The box that each node of a coarse rule with so many nodes lies in."""
        return torch.arange(nodes, device=self.lower.device) * len(self) // max(1, nodes)

    def selected(self, kept: Tensor) -> Boxes:
        return self.changed(lambda corner: corner[..., kept, :])

    def joined_to(self, others: Sequence[Boxes]) -> Boxes:
        """These boxes, and then others of their kind."""
        lower, upper = zip(*((each.lower, each.upper) for each in (self, *others)), strict=True)
        return replace(self, lower=joined_along(-2, lower), upper=joined_along(-2, upper))

    def rule(self, counts: Tensor) -> tuple[Tensor, Sparse]:
        """Nodes and (P, N) weights for the means, with these numbers of nodes along each box's axes."""
        return rule(self.lower, self.upper, counts)

    def then(self, step: Callable[[FunctionalPart], FunctionalPart], may_learn: bool = True) -> Boxes:
        return replace(self, steps=(*self.steps, step), may_learn=self.may_learn or may_learn)

    def part_on(self, nodes: Tensor, matrix: LinearOperator) -> FunctionalPart:
        """The part ``matrix @ f(nodes)``, pulled back through the ``steps``."""
        return reduce(lambda part, step: step(part), self.steps, FunctionalPart(nodes, matrix))

    def means(self, function: Callable[[Tensor], Tensor]) -> Tensor:
        """The (..., P, k) means of a function from points (..., N, D) to values (..., N, k)."""

        def by_rule(counts: Tensor) -> tuple[Tensor, Tensor]:
            part = self.part_on(*self.rule(counts))
            values = function(part.points)
            return multiply_with_gaps(part.matrix, values), values

        return converged_means(self.lower, by_rule)


@dataclass(frozen=True, eq=False)
class FunctionalPart:
    """A f(X), one summand of some functionals.

    Attributes:
        support: X, a grid of N cells or points of shape (..., N, D).
        matrix: A, of shape (..., R, N).
        output: The output of f that is read, or None for each of them.
        spacing: The least distance between nodes along each axis, if every row is a fixed quadrature rule.
        boxes: The boxes whose exact means the rows read, or None. X then holds a coarse rule with equally many
            nodes in each box, which ``on_nodes`` replaces.
        order: α, if the part is A ∂^α f(X). Such a part has no boxes.
        cells_of: A grid on the sphere, whose ``cartesian`` points X may be.
    """

    support: Support
    matrix: LinearOperator
    output: int | None = None
    spacing: tuple[float, ...] | None = None
    boxes: Boxes | None = None
    order: Order = ()
    cells_of: Grid | None = None

    @property
    def dimension(self) -> int:
        return dimension_of(self.support)

    @cached_property
    @outside_inference_mode
    def points(self) -> Tensor:
        return points_of(self.support).double()

    @cached_property
    @outside_inference_mode
    def row_sums(self) -> Tensor:
        """A 1, of shape (..., R): the rows' values for f = 1."""
        if self.order or (self.boxes is not None and self.boxes.steps):
            return self.applied_to(lambda points: torch.ones_like(points[..., :1])).squeeze(-1)
        ones = torch.ones(self.matrix.shape[-1], dtype=torch.float64, device=self.matrix.device)
        return times_vector(self.matrix, ones)

    @cached_property
    @outside_inference_mode
    def over_boxes(self) -> LinearOperator:
        """The (R, P) matrix B with A f = B (box means): the sum of A's columns in each box, whose weights total 1."""
        assert self.boxes is not None
        return compose(self.matrix, Sparse.selection(self.boxes.owners(self.matrix.shape[-1]), len(self.boxes)))

    def applied_to(self, function: Callable[[Tensor], Tensor]) -> Tensor:
        """The (..., R, k) values of these rows, for a function from points (..., N, D) to values (..., N, k)."""
        if self.boxes is None:
            return multiply_with_gaps(self.matrix, differentiated(function, self.points, self.order))
        return multiply_with_gaps(self.over_boxes, self.boxes.means(function))

    def on_nodes(self, nodes: Tensor, weights: LinearOperator, shares: LinearOperator) -> FunctionalPart:
        """This part with the mean of each box taken as ``shares @ weights @ f(nodes)``."""
        assert self.boxes is not None
        part = self.boxes.part_on(nodes, weights)
        matrix = compose(compose(self.over_boxes, shares), part.matrix)
        return FunctionalPart(part.support, matrix, self.output, self.spacing)


@dataclass(frozen=True, eq=False)
class Functionals:
    """Σᵢ Aᵢ f(Xᵢ) + b, with ``offset`` b of shape (..., R). A grid has its own part, so it keeps its structure."""

    parts: tuple[FunctionalPart, ...]
    offset: Tensor

    @staticmethod
    def at(support: Support) -> Functionals:
        """The values of f at each point of the support: A = I and b = 0."""
        length = point_count(support)
        if isinstance(support, Grid):
            what = f"A value for each cell of {support}"
            memory.require(3, length, on=support.device, what=what, advice="Coarsen the grid")
        offset = torch.zeros(length, dtype=torch.float64, device=support.device)
        return Functionals((FunctionalPart(support, Identity.of(length, offset)),), offset)

    def __deepcopy__(self, memo: dict) -> Functionals:
        return self  # Immutable, and a copy would lose what its matrices have cached.

    def __len__(self) -> int:
        return self.offset.shape[-1]

    @property
    def dimension(self) -> int:
        return self.parts[0].dimension

    @property
    def names_outputs(self) -> bool:
        return any(part.output is not None for part in self.parts)

    @property
    def has_boxes(self) -> bool:
        return any(part.boxes is not None for part in self.parts)

    @property
    def has_derivatives(self) -> bool:
        return any(part.order for part in self.parts)

    @property
    def highest_order(self) -> int:
        """The greatest total order of the derivatives that are read."""
        return max(sum(part.order) for part in self.parts)

    def derived(self, order: Order) -> Functionals:
        """These rows with ∂^α f in place of whatever they read."""
        return replace(self, parts=tuple(replace(part, order=normalised(order)) for part in self.parts))

    def underived(self) -> Functionals:
        """These rows with f in place of each derivative, for code that only asks where they lie."""
        return self.derived(()) if self.has_derivatives else self

    @property
    def row_sums(self) -> Tensor:
        return reduce(torch.add, (part.row_sums for part in self.parts))

    @cached_property
    @outside_inference_mode
    def single_part(self) -> FunctionalPart | None:
        """All parts as one, with a dense [A₁ A₂ …] if there are several. None if that would not be small."""
        if len(self.parts) == 1:
            return self.parts[0]
        matrices = [part.matrix for part in self.parts]
        if any(each.batch_shape for each in matrices) or not is_small((len(self), sum(m.shape[-1] for m in matrices))):
            return None
        matrix = DenseLinearOperator(torch.cat([each.to_dense() for each in matrices], -1))
        return FunctionalPart(joined_along(-2, [part.points for part in self.parts]), matrix)

    def of_output(self, output: int | None) -> Functionals:
        if output is None:
            return self
        return replace(self, parts=tuple(replace(part, output=output) for part in self.parts))

    def after(self, matrix: LinearOperator) -> Functionals:
        """M (A f + b), for a matrix M of shape (..., Q, R)."""
        if isinstance(matrix, Identity):
            return self
        parts = tuple(replace(part, matrix=compose(matrix, part.matrix)) for part in self.parts)
        return Functionals(parts, times_vector(matrix, self.offset))

    def select(self, positions: Tensor) -> Functionals:
        return self.after(take_rows(Identity.of(len(self), self.offset), positions))

    def trimmed(self, grids: bool = True) -> Functionals:
        """These rows without the points that none reads, where those are at least half. ``grids`` trims grids too."""
        parts = [part if isinstance(part.support, Grid) and not grids else _trimmed(part) for part in self.parts]
        return self if parts == list(self.parts) else replace(self, parts=merged(parts))

    def shifted(self, shift: Tensor) -> Functionals:
        return Functionals(self.parts, self.offset + shift)

    def evaluate(self, function: Callable[[FunctionalPart], Tensor]) -> Tensor:
        """A v + b, where ``function`` gives v at each part's points."""
        products = (multiply_with_gaps(part.matrix, function(part).unsqueeze(-1)).squeeze(-1) for part in self.parts)
        return reduce(torch.add, products, self.offset)

    def on_dimensions(self, dimensions: Tensor) -> Functionals:
        """A f(X[:, dimensions]) + b: the pull-back through a kernel's ``active_dims``."""
        if int(dimensions.max()) >= self.dimension:
            raise ValueError(
                f"The kernel has active_dims={dimensions.tolist()}, but the points have {self.dimension} "
                "coordinates; expected indices below that."
            )
        return replace(self, parts=tuple(_on_dimensions(part, dimensions.tolist()) for part in self.parts))

    def snapped_to(self, grids: Sequence[Grid]) -> Functionals:
        """The same rows, with each support that lies within one of these grids replaced by the largest such grid."""
        grids = sorted(grids, key=len, reverse=True)
        parts = [next(filter(None, (_on_grid(part, grid) for grid in grids)), part) for part in self.parts]
        return self if parts == list(self.parts) else replace(self, parts=merged(parts))

    def to(self, device: torch.device) -> Functionals:
        if self.offset.device == device:
            return self
        return Functionals(tuple(_on_device(part, device) for part in self.parts), self.offset.to(device))


def _on_device(part: FunctionalPart, device: torch.device) -> FunctionalPart:
    boxes = None if part.boxes is None else part.boxes.to(device)
    return replace(part, support=part.support.to(device), matrix=cast(part.matrix, torch.float64, device), boxes=boxes)


def _on_dimensions(part: FunctionalPart, dimensions: list[int]) -> FunctionalPart:
    """A grid becomes the grid of these axes, and A's columns for cells that then coincide are added."""
    if part.order:
        order = restricted(part.order, dimensions)
        matrix = part.matrix if order else compose(part.matrix, _zeros(part.matrix))
        return replace(_on_dimensions(replace(part, matrix=matrix, order=()), dimensions), order=order or ())
    grid, spacing = part.support, part.spacing and tuple(part.spacing[d] for d in dimensions)
    if not isinstance(grid, Grid) or len({d % len(grid.shape) for d in dimensions}) < len(dimensions):
        boxes = part.boxes
        if boxes is not None and not boxes.is_plain:  # Their steps or shapes may read the other coordinates.
            boxes = boxes.then(partial(_on_dimensions, dimensions=dimensions), may_learn=False)
        elif boxes is not None:
            boxes = boxes.changed(lambda corner: corner[..., dimensions])
        return replace(part, support=part.points[..., dimensions], spacing=spacing, boxes=boxes)
    smaller = Grid(*(grid.axes[d] for d in dimensions))
    places = unravel(torch.arange(len(grid), device=grid.device), grid.shape)
    matrix = compose(part.matrix, _cell_selection([places[d] for d in dimensions], smaller))
    return replace(part, support=smaller, matrix=matrix, spacing=spacing)


def _zeros(matrix: LinearOperator) -> Sparse:
    """The square matrix of zeros that can follow this one in a product."""
    return Sparse.diagonal_of(torch.zeros(matrix.shape[-1], dtype=torch.float64, device=matrix.device))


def _trimmed(part: FunctionalPart) -> FunctionalPart:
    """The part restricted to the points that A reads, if A is sparse and reads at most half of them."""
    # Only a selection of rows is written out, since a whole filter could be far larger than its grid.
    selected = isinstance(part.matrix, Sparse) or 2 * part.matrix.shape[-2] <= _inner_rows(part.matrix)
    if not selected or not is_sparse(part.matrix) or outer_split(part.matrix):
        return part
    matrix, used = compacted(part.matrix)
    if 2 * len(used) > part.matrix.shape[-1]:
        return part
    boxes = part.boxes
    if boxes is not None:  # A row reads all of a box's nodes or none.
        kept = (used * len(boxes) // max(1, part.matrix.shape[-1])).unique_consecutive()
        boxes = boxes.selected(kept)
    return replace(part, support=points_of(part.support)[..., used, :], matrix=matrix, boxes=boxes)


def _inner_rows(matrix: LinearOperator) -> int:
    """The inner dimension of a product, the largest such in a sum, and 0 for any other matrix."""
    if isinstance(matrix, MatrixSum):
        return max(map(_inner_rows, matrix.terms))
    return matrix.inner.shape[-2] if isinstance(matrix, Product) else 0


def _on_grid(part: FunctionalPart, grid: Grid) -> FunctionalPart | None:
    """A S f(grid), where S selects the part's support; None unless that is a subgrid or fixed points on cells."""
    support = part.support
    if isinstance(support, Grid):
        places = grid.locate(support.axes) if len(support) < len(grid) else None
        picks = places and Kronecker(*map(Sparse.selection, places, grid.shape))
    else:
        places = grid.locate(part.points.unbind(-1)) if support.dim() == 2 and not support.requires_grad else None
        picks = places and _cell_selection(places, grid)
    return None if picks is None else replace(part, support=grid, matrix=compose(part.matrix, picks))


def grids_of(parts: Sequence[FunctionalPart]) -> list[Grid]:
    """The parts' grids, and as grids too any points that carry a long even line on past its ends."""
    grids = [part.support for part in parts if isinstance(part.support, Grid)]
    lines = (_extension(grid, part.support) for grid in grids for part in parts if len(grid) >= _LONG_LINE)
    return [*grids, *(line for line in lines if line is not None)]


def _extension(grid: Grid, points: Support) -> Grid | None:
    if isinstance(points, Grid) or points.requires_grad or points.shape[1:] != (1,) or len(points) <= len(grid):
        return None
    if (
        len(grid.shape) != 1
        or grid.steps is None
        or not torch.allclose(points.diff(dim=0).double(), grid.steps, atol=0)
    ):
        return None
    line = Grid(points[:, 0])
    return line if line.steps is not None and line.locate(grid.axes) is not None else None


def _cell_selection(places: list[Tensor], grid: Grid) -> LinearOperator:
    """The matrix that selects from a grid the cells with these indices along each axis."""
    cells = ravel(places, grid.shape)
    whole = len(cells) == len(grid) and bool((cells.diff() == 1).all())
    return Identity.of(len(grid), cells.double()) if whole else Sparse.selection(cells, len(grid))


def dimension_of(support: Support) -> int:
    return len(support.shape) if isinstance(support, Grid) else support.shape[-1]


def point_count(support: Support) -> int:
    return len(support) if isinstance(support, Grid) else support.shape[-2]


def points_of(support: Support) -> Tensor:
    return support.exact_points if isinstance(support, Grid) else support


def check_frames(*functionals: Functionals) -> None:
    """Raise if these rows read grids whose numbers stand for different places or times."""
    grids = [part.support for rows in functionals for part in rows.parts if isinstance(part.support, Grid)]
    frames = dict.fromkeys(grid.frame for grid in grids if grid.frame is not None)
    for first, second in combinations(frames, 2):
        first.check_agrees(second)


def total(functionals: Sequence[Functionals]) -> Functionals:
    """The sum of rows of one length."""
    if len(functionals) == 1:
        return functionals[0]
    return Functionals(
        merged(part for rows in functionals for part in rows.parts), reduce(torch.add, (p.offset for p in functionals))
    )


def stacked(functionals: Sequence[Functionals]) -> Functionals:
    """The rows of each of the functionals, one after another."""
    if len(functionals) == 1:
        return functionals[0]
    parts = [rows.parts[0] for rows in functionals if len(rows.parts) == 1]
    offset = joined_along(-1, [rows.offset for rows in functionals])
    if len(parts) == len(functionals) and _are_apart(parts):  # The usual case, in far fewer steps.
        points = joined_along(-2, [points_of(part.support) for part in parts])
        matrix = _block_diagonal([part.matrix for part in parts])
        return Functionals((FunctionalPart(points, matrix, parts[0].output, finest_spacing(parts)),), offset)
    starts = accumulate(map(len, functionals), initial=0)
    pieces = (
        replace(part, matrix=placed(part.matrix, start, offset.shape[-1]))
        for rows, start in zip(functionals, starts, strict=False)
        for part in rows.parts
    )
    return Functionals(merged(pieces), offset)


def _are_apart(parts: Sequence[FunctionalPart]) -> bool:
    """Whether stacking is block diagonal: the parts are sparse, read one output, and lie on distinct point sets."""
    if any(not _is_scattered(part) or part.order or part.output != parts[0].output for part in parts):
        return False
    are_sparse = all(isinstance(part.matrix, Sparse | Identity) for part in parts)
    return are_sparse and not any(same_support(a.support, b.support) for a, b in combinations(parts, 2))


def _block_diagonal(matrices: Sequence[Sparse | Identity]) -> Sparse | Identity:
    if all(isinstance(matrix, Identity) for matrix in matrices):
        return Identity.of(sum(matrix.shape[-1] for matrix in matrices), matrices[0])
    return Sparse.block_diagonal([matrix.to_sparse() for matrix in matrices])


def merged(parts: Iterable[FunctionalPart]) -> tuple[FunctionalPart, ...]:
    """The same sum in fewest parts: per output and order, one for each grid, kind of boxes, and scattered points."""
    by_output: dict[tuple[int | None, Order], list[FunctionalPart]] = {}
    for part in parts:
        distinct = by_output.setdefault((part.output, part.order), [])
        place = next((i for i, other in enumerate(distinct) if _read_the_same(part, other)), None)
        if place is None:
            distinct.append(part)
        else:
            distinct[place] = replace(distinct[place], matrix=add(distinct[place].matrix, part.matrix))
    result: list[FunctionalPart] = []
    for distinct in by_output.values():
        kinds: dict[Any, list[FunctionalPart]] = {}
        for part in sorted(distinct, key=_is_scattered):
            kinds.setdefault(part if _has_structure(part) else _kind_of_boxes(part), []).append(part)
        result += map(_joined, kinds.values())
    return tuple(result)


def _has_structure(part: FunctionalPart) -> bool:
    return isinstance(part.support, Grid) or bool(outer_split(part.matrix))


def _is_scattered(part: FunctionalPart) -> bool:
    return not _has_structure(part) and part.boxes is None


def _read_the_same(first: FunctionalPart, second: FunctionalPart) -> bool:
    return _kind_of_boxes(first) == _kind_of_boxes(second) and same_support(first.support, second.support)


def _kind_of_boxes(part: FunctionalPart) -> tuple[Any, ...] | None:
    """A key that is equal for parts whose boxes can be joined: their type, steps and nodes in a box."""
    boxes = part.boxes
    return None if boxes is None else (type(boxes), boxes.steps, part.matrix.shape[-1] // max(1, len(boxes)))


def joined(parts: Sequence[FunctionalPart]) -> FunctionalPart:
    """Σᵢ Aᵢ f(Xᵢ) as [A₁ A₂ …] f([X₁; X₂; …]). Boxes joined to anything but like boxes keep their coarse rule."""
    if any(part.order for part in parts):
        raise ValueError(
            "Got a map with exact derivatives; expected weights on values of f, as `apply`, `matrix`, the left side of "
            "`@` and models of rates need. Observe it or ask for it with a Gaussian model, or use `maps.difference`."
        )
    return _joined(parts)


def _joined(parts: Sequence[FunctionalPart]) -> FunctionalPart:
    if len(parts) == 1:
        return parts[0]
    points = joined_along(-2, [points_of(part.support) for part in parts])
    everything, start, matrices = Identity.of(points.shape[-2], parts[0].matrix), 0, []
    for part in parts:
        stop = start + part.matrix.shape[-1]
        matrices.append(compose(part.matrix, take_rows(everything, slice(start, stop))))
        start = stop
    boxes, each_boxes = None, [part.boxes for part in parts if part.boxes is not None]
    if each_boxes and len(set(map(_kind_of_boxes, parts))) == 1 and not any(map(_has_structure, parts)):
        boxes = each_boxes[0].joined_to(each_boxes[1:])
    return FunctionalPart(points, reduce(add, matrices), parts[0].output, finest_spacing(parts), boxes, parts[0].order)


def finest_spacing(parts: Sequence[FunctionalPart]) -> tuple[float, ...] | None:
    """The least ``spacing`` along each axis, or None unless every part has one."""
    spacings = [part.spacing for part in parts if part.spacing is not None]
    return tuple(map(min, zip(*spacings, strict=True))) if len(spacings) == len(parts) else None


def same_support(first: Support, second: Support) -> bool:
    """Whether these are one object, equal grids, or equal points that need no gradients."""
    if first is second:
        return True
    if isinstance(first, Grid) or isinstance(second, Grid):
        return isinstance(first, Grid) and first == second
    fixed = not first.requires_grad and not second.requires_grad
    return fixed and first.shape == second.shape and torch.equal(first, second)
