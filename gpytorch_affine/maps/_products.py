"""Functionals on the product of two supports, and any functionals taken apart into such factors."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import zip_longest
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from linear_operator import LinearOperator
from torch import Tensor
from torch.nn.functional import pad

from .._labelled.xarray import joined_frames
from .._matrices.algebra import MatrixSum, outer_split, scale_rows
from .._matrices.lattice import Kronecker, Outer, innermost_lattice, split_axes
from .._matrices.sparse import Identity, Sparse
from .._support import memory
from .._support.autograd import outside_inference_mode
from .._support.derivatives import Order, normalised
from ._functionals import Boxes, FunctionalPart, Functionals, Support, merged, total
from ._grid import Grid
from ._layout import UNKNOWN, Layout
from ._sphere import Sphere


def product_points(first: Tensor, second: Tensor) -> Tensor:
    """Each of N₁ points joined to each of N₂, as (N₁ N₂, D₁ + D₂) with the second fastest."""
    shape = len(first), len(second), first.shape[-1] + second.shape[-1]
    memory.require(*shape, what=f"{shape[0]:,} by {shape[1]:,} points", advice="Put both on a Grid, use fewer")
    before, after = pad(first.double(), (0, second.shape[-1])), pad(second.double(), (first.shape[-1], 0))
    # Whole rows are added, since broadcasting over a short last axis is several times slower.
    return before.repeat(1, len(second)).add_(after.flatten()).view(-1, shape[-1])


def product_grid(first: Grid, second: Grid) -> Grid:
    """The grid with the axes of both."""
    sphere = joined_spheres(first.sphere, second.sphere, len(first.shape))
    grid = Grid(*first.given, *second.given, sphere=sphere or False)
    grid.assumes_sphere = first.assumes_sphere and second.assumes_sphere
    grid.stated_bounds = first.stated_bounds + second.stated_bounds
    if first.frame or second.frame:
        grid.frame = joined_frames(first.frame, second.frame, grid.given)
    if first.units or second.units:
        grid.units = tuple(unit for each in (first, second) for unit in each.units or (None,) * len(each.shape))
    return grid


def product_layout(first: Layout, second: Layout, sizes: tuple[int, int]) -> Layout:
    """The layout of points that have so many coordinates from each of two others."""
    if first is UNKNOWN and second is UNKNOWN:
        return UNKNOWN

    def joined(field: str, blanks: list[Any]) -> tuple[Any, ...]:
        one, two = getattr(first, field), getattr(second, field)
        return (*(one or blanks[: sizes[0]]), *(two or blanks[sizes[0] :])) if one or two else ()

    unnamed, unknown = [f"dim_{axis}" for axis in range(sum(sizes))], [None] * sum(sizes)
    first, second = (each._replace(keys=each.ordered_keys) for each in (first, second))
    names, clocks = joined("names", unnamed), joined("clocks", unknown)
    keys = joined("keys", ["time" if c and c.holds_dates else name for name, c in zip_longest(unnamed, clocks)])
    if len(set(names)) < len(names):
        raise ValueError(f"The two maps have the coordinates {names}; expected different ones, such as space and time.")
    sphere = joined_spheres(first.sphere, second.sphere, sizes[0])
    return Layout(
        names=names,
        keys=keys if len(set(keys)) == len(keys) else names,
        units=joined("units", unknown),
        clocks=clocks,
        sphere=sphere,
        is_settled=(first if first.sphere else second).is_settled if sphere else first.is_settled and second.is_settled,
        crs=first.crs or second.crs,
        footprint=first.footprint or second.footprint,
    )


def joined_spheres(first: Sphere | None, second: Sphere | None, split: int) -> Sphere | None:
    """The ``Sphere`` of points with ``split`` coordinates of the first kind and then those of the second."""
    if first and second:
        raise ValueError("Both maps are on the sphere; expected at most one. Give the other's grid `sphere=False`.")
    return first or (second and Sphere(*(axis + split for axis in second)))


def factor_spheres(sphere: Sphere | None, split: int) -> tuple[Sphere | None, Sphere | None]:
    """The inverse of ``joined_spheres``."""
    if sphere is None or max(sphere) < split:
        return sphere, None
    return None, Sphere(*(axis - split for axis in sphere))


def product_part(first: FunctionalPart, second: FunctionalPart) -> FunctionalPart:
    """(A₁ ⊗ A₂) f(X₁ × X₂)."""
    support: Support
    if (first.order or second.order) and (first.boxes or second.boxes):
        raise ValueError(
            "Got the outer product of a derivative and boxes; expected a fixed rule. Give the boxes `nodes`."
        )
    if isinstance(first.support, Grid) and isinstance(second.support, Grid):
        support = product_grid(first.support, second.support)
    else:
        support = product_points(first.points, second.points)
    sizes = [part.dimension for part in (first, second)]
    spacing = (*(first.spacing or (0.0,) * sizes[0]), *(second.spacing or (0.0,) * sizes[1]))
    part = FunctionalPart(
        support,
        Outer(first.matrix, second.matrix, split=sizes[0]),
        second.output if first.output is None else first.output,
        spacing if any(spacing) else None,
        None if first.boxes is None and second.boxes is None else ProductBoxes.of(first, second),
        _joined_orders(first, second),
    )
    factors = as_rows(replace(first, output=None)), as_rows(replace(second, output=None))
    _known[part] = {sizes[0]: [Factored(Identity.of(part.matrix.shape[-2], part.matrix), factors, True)]}
    return part


def reordered(rows: Functionals, order: tuple[int, ...]) -> Functionals:
    """``rows.on_dimensions(order)`` for a permutation. Products of boxes stay products, if it keeps them apart."""

    def of_part(part: FunctionalPart) -> Functionals:
        split = factors[0].dimension if (factors := factor_boxes(part)) else 0
        is_swapped = order[0] >= split
        cut = len(order) - split if is_swapped else split
        if not split or len({axis < split for axis in order[:cut]}) > 1:
            return as_rows(part).on_dimensions(torch.tensor(order))
        summands = []
        for outer, given, _ in factored(part, split):
            one, two = (
                reordered(factor, tuple(axis - min(own) for axis in own)).parts[0]
                for factor, own in zip(given[::-1] if is_swapped else given, (order[:cut], order[cut:]), strict=True)
            )
            pairs = as_rows(product_part(replace(one, output=part.output), two))
            if is_swapped:
                places = torch.arange(len(pairs), device=pairs.offset.device)
                pairs = pairs.select(places.view(-1, len(given[0])).mT.flatten())
            summands.append(pairs.after(outer))
        return total(summands)

    if order == tuple(sorted(order)):
        return rows
    return replace(rows, parts=tuple(each for part in rows.parts for each in of_part(part).parts))


def on_active_dims(rows: Functionals, dimensions: Tensor) -> Functionals:
    """``rows.on_dimensions``, which keeps only one factor of an outer product if that has all of these coordinates."""
    axes = dimensions.view(-1).tolist()
    if not any(outer_split(part.matrix) for part in rows.parts) or max(axes) >= rows.dimension:
        return rows.on_dimensions(dimensions)

    def of_part(part: FunctionalPart) -> Functionals:
        read = [axis % rows.dimension for axis in axes]
        is_plain = outer_split(part.matrix) and not part.order and (part.boxes is None or factor_boxes(part))
        for split in range(1, rows.dimension) if is_plain else ():
            if (max(read) < split or min(read) >= split) and is_cut_at(split, part):
                side = int(min(read) >= split)
                own = dimensions.new_tensor(read) - side * split
                return total([_one_factor(each, side, own) for each in factored(part, split)]).of_output(part.output)
        return as_rows(part).on_dimensions(dimensions)

    return replace(rows, parts=merged([each for part in rows.parts for each in of_part(part).parts]))


def _one_factor(summand: Factored, side: int, dimensions: Tensor) -> Functionals:
    """(A₁ ⊗ A₂) f(x₁) = (I ⊗ A₂1) A₁ f(x₁), and likewise for the other side."""
    kept, sums = summand.factors[side], summand.factors[1 - side].parts[0].row_sums
    rows = torch.arange(len(sums), device=sums.device)
    factors = [Identity.of(len(kept), sums), Sparse.from_entries(rows, 0 * rows, sums, (len(sums), 1))]
    spread = Kronecker(*(factors[::-1] if side else factors))
    return on_active_dims(kept, dimensions).after(spread).after(summand.outer)


def is_cut_at(split: int, part: FunctionalPart) -> bool:
    """Whether the part is an outer product whose first factor has this many coordinates."""
    if factors := factor_boxes(part):
        return factors[0].dimension == split
    return any(each.is_product and not outer_split(each.outer) for each in factored(part, split))


def _joined_orders(*factors: FunctionalPart) -> Order:
    return normalised(times for each in factors for times in each.order or (0,) * each.dimension)


def as_rows(part: FunctionalPart) -> Functionals:
    return Functionals((part,), torch.zeros(part.matrix.shape[-2], dtype=torch.float64, device=part.matrix.device))


@dataclass(frozen=True, eq=False, kw_only=True)
class ProductBoxes(Boxes):
    """Every box or point of one support with every box or point of another. Each takes its own quadrature rule.

    Attributes:
        factors: The two supports and their boxes, as parts whose matrix is the identity. At each node of a box's coarse
            rule, such a part reads the mean over the whole box.
    """

    factors: tuple[FunctionalPart, FunctionalPart]

    @staticmethod
    def of(first: FunctionalPart, second: FunctionalPart) -> ProductBoxes:
        one, two = (
            replace(part, matrix=Identity.of(part.matrix.shape[-1], part.matrix), output=None)
            for part in (first, second)
        )
        corners = [
            (part.points,) * 2 if part.boxes is None else (part.boxes.lower, part.boxes.upper) for part in (one, two)
        ]
        lower, upper = map(product_points, *corners)
        return ProductBoxes(lower, upper, factors=(one, two))

    @property
    def is_plain(self) -> bool:
        return False

    def to(self, device: torch.device) -> Boxes:
        moved = (as_rows(part).to(device).parts[0] for part in self.factors)
        return replace(ProductBoxes.of(*moved), steps=self.steps)

    def owners(self, nodes: int) -> Tensor:
        first, second = map(_owners, self.factors)
        return (first.unsqueeze(-1) * (second[-1] + 1) + second).flatten()

    def one_row_each(self) -> list[FunctionalPart]:
        """The factors with one row for each box or point."""
        return [_one_row_each(part) for part in self.factors]

    def means(self, function: Callable[[Tensor], Tensor]) -> Tensor:
        def at_nodes(points: Tensor) -> Tensor:
            return self.part_on(points, Identity.of(len(points), points)).applied_to(function)

        def over_second(first: Tensor) -> Tensor:
            def values(second: Tensor) -> Tensor:
                return _swapped(at_nodes(product_points(first, second)), len(first), len(second))

            means = _box_means(self.factors[1], values)
            return _swapped(means.unflatten(-1, (len(first), -1)).flatten(-3, -2), means.shape[-2], len(first))

        means = _box_means(self.factors[0], over_second)
        return means.unflatten(-1, (len(self) // means.shape[-2], -1)).flatten(-3, -2)


def factor_boxes(part: FunctionalPart) -> tuple[FunctionalPart, FunctionalPart] | None:
    """The ``factors`` of a part's ``ProductBoxes``, unless it has none or a transform waits for their joined nodes."""
    return part.boxes.factors if isinstance(part.boxes, ProductBoxes) and not part.boxes.steps else None


def _owners(part: FunctionalPart) -> Tensor:
    nodes = part.matrix.shape[-1]
    return torch.arange(nodes, device=part.matrix.device) if part.boxes is None else part.boxes.owners(nodes)


def _one_row_each(part: FunctionalPart) -> FunctionalPart:
    if part.boxes is None:
        return part
    owners = _owners(part)
    return replace(
        part, matrix=scale_rows(Sparse.selection(owners, len(part.boxes)).mT, 1 / owners.bincount().double())
    )


def _box_means(part: FunctionalPart, function: Callable[[Tensor], Tensor]) -> Tensor:
    return function(part.points) if part.boxes is None else part.boxes.means(function)


def _swapped(values: Tensor, slow: int, fast: int) -> Tensor:
    """Values (..., slow × fast, k) as (..., fast, slow × k)."""
    return values.unflatten(-2, (slow, fast)).transpose(-3, -2).flatten(-2)


class Factored(NamedTuple):
    """Rows as ``outer`` applied to pairs of rows: one of the factor on the leading coordinates, and one of the other.

    With ``is_product`` the pairs are every row with every row, the second fastest. Otherwise they are row i with row i.
    """

    outer: LinearOperator
    factors: tuple[Functionals, Functionals]
    is_product: bool

    def rows(self) -> Functionals:
        """The rows again, if the factors are paired points."""
        parts = [each.parts[0] for each in self.factors]
        points = torch.cat([part.points for part in parts], -1)
        return Functionals.at(points).derived(_joined_orders(*parts)).after(self.outer)


# Searches and routes recognise rows that they have seen by their identity.
_known: WeakKeyDictionary[FunctionalPart, dict[int, list[Factored]]] = WeakKeyDictionary()


def factored(part: FunctionalPart, split: int) -> list[Factored]:
    """The summands of a part, with its coordinates cut before ``split``. Only ``factor_boxes`` stay boxes."""
    known = _known.setdefault(part, {})
    if split not in known:
        known[split] = [_derived(each, part.order, split) if part.order else each for each in _factored(part, split)]
    return known[split]


def _derived(summand: Factored, order: Order, split: int) -> Factored:
    first, second = summand.factors
    return summand._replace(factors=(first.derived(order[:split]), second.derived(order[split:])))


@outside_inference_mode
def _factored(part: FunctionalPart, split: int) -> list[Factored]:
    if (factors := _factor_parts(part, split)) is None:
        paired = Functionals.at(part.points[..., :split]), Functionals.at(part.points[..., split:])
        return [Factored(part.matrix, paired, False)]
    result = []
    for matrix in part.matrix.terms if isinstance(part.matrix, MatrixSum) else [part.matrix]:
        outer, matrices = split_axes(matrix, tuple(each.matrix.shape[-1] for each in factors))
        first, second = (as_rows(replace(each, matrix=own)) for each, own in zip(factors, matrices, strict=True))
        result.append(Factored(outer, (first, second), True))
    return result


def _factor_parts(part: FunctionalPart, split: int) -> tuple[FunctionalPart, ...] | None:
    """f on each of two supports whose product is this part's, or None if there are none."""
    support = part.support
    if factors := factor_boxes(part):
        if factors[0].dimension != split:
            raise ValueError(
                "Got products of boxes that divide the coordinates in different ways; expected one way. Nest the calls "
                "of `maps.outer` alike, or fix the boxes' `nodes`."
            )
        return factors
    supports = _factor_points(support, part.matrix, split) if isinstance(support, Tensor) else None
    if isinstance(support, Grid):
        supports = Grid(*support.axes[:split]), Grid(*support.axes[split:])
    return supports and tuple(Functionals.at(each).parts[0] for each in supports)


def _factor_points(points: Tensor, matrix: LinearOperator, split: int) -> tuple[Support, Support] | None:
    if points.dim() > 2 or len(points) < 2 or points.requires_grad:  # Learned points may each move on their own.
        return None
    lattice = innermost_lattice(matrix)
    lengths = [math.prod(lattice[axis:]) for axis in range(1, len(lattice))]
    moves = (points[:, :split] != points[0, :split]).any(-1)
    for length in (*lengths, int(moves.byte().argmax()) or len(points)):
        first, second = points[::length, :split], points[:length, split:]
        if not len(points) % length:
            blocks = points.unflatten(0, (-1, length))
            if (blocks[..., split:] == second).all() and (blocks[..., :split] == first.unsqueeze(1)).all():
                return first.double().contiguous(), second.double().contiguous()
    return None
