"""A stationary kernel on grids that share only some even axes: FFTs along those, and a matrix between the layers.

Such are a mesh whose layers thicken with depth, and the parallels of a grid on the sphere.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch
from linear_operator import LinearOperator
from torch import Tensor

from .._covariances.algebra import transformed
from .._covariances.base import Covariance
from .._covariances.layers import Layered, Stacks
from .._matrices.algebra import compose
from .._matrices.base import multiply
from .._matrices.lattice import Filter, Kronecker, as_filter, split_axes
from .._matrices.sparse import Identity, Sparse
from .._support import memory
from .._support.cost import Cost, rates_on
from ..maps._functionals import FunctionalPart
from ..maps._grid import Grid
from .base import Block, Route
from .rings import Rings
from .tiles.any_kernel import tiled_route
from .tiles.evaluate import evaluate, places_on_grids

_LARGEST_TABLE, _COPIES = 2**24, 6  # Past this, fast summation takes about as long, and far less memory.
_SHORTEST, _MOST_UNMERGED = 3, 64


class Side(NamedTuple):
    """A = outer (A₁ ⊗ A₂ ⊗ …) on a grid of this shape, where the Aₐ are merged into the table."""

    outer: LinearOperator
    merged: list[LinearOperator]
    shape: tuple[int, ...]


class LayersRoute(Route):
    """What A and B do along the uneven axes merges into the table, and so does a filter in A = B along the even."""

    name, requires = "layers", frozenset({"stationary", "unbatched"})
    is_lazy = False

    def cost(self, block: Block) -> Cost | None:
        if not (even := _even_axes(block)):
            return None
        left, right, _ = _split(block, even)
        whole, stacks = Stacks((left.shape, right.shape), even), _merged(left, right, even)
        size, device = math.prod(stacks.table_shape), block.left.matrix.device
        unmerged = size * whole.table_shape[1] // max(1, stacks.table_shape[1])  # B merges last.
        if not 0 < size <= _LARGEST_TABLE or not memory.fits(_COPIES * 2 ** len(even) * size + 3 * unmerged, on=device):
            return None
        # A query's prior is seldom needed whole. With nothing merged, `rings` serves the sphere.
        if stacks == whole and (max(whole.table_shape[:2]) > _MOST_UNMERGED or block.left.cells_of is not None):
            return None
        rates = rates_on(device)
        table = (tiled_route(block.leaf).effort * rates.kernel + rates.entry) * math.prod(whole.table_shape)
        table += rates.fft * 2 ** len(even) * size / 2 + 100 * rates.call
        return stacks.cost(left.outer, right.outer).plus(Cost(table, table, 0.0))

    def build(self, block: Block) -> Covariance:
        even = _even_axes(block)
        left, right, windows = _split(block, even)
        whole, stacks, kernel = Stacks((left.shape, right.shape), even), _merged(left, right, even), block.leaf.kernel
        first, second = _by_layer(block.left, whole, 0)[:, 0], _by_layer(block.right, whole, 1)
        across = [_product([side.merged[axis] for axis in whole.others]) for side in (left, right)]
        along = _product([_on_lags(windows[axis]) if axis in windows else left.merged[axis] for axis in even])

        def of_layers(some: slice) -> Tensor:
            values = multiply(across[0], evaluate(kernel, first, second[some].flatten(0, 1), selected=True))
            return multiply(along, values.reshape(-1, second.shape[1]).mT).mT.unflatten(0, (len(values), -1))

        chunks = memory.spans(len(second), memory.chunk_length(8 * len(first) * second.shape[1], first.device))
        is_tracked = any(each.requires_grad for each in (*kernel.parameters(), across[0]))
        table = multiply(across[1], memory.in_chunks(of_layers, chunks, dim=1, requires_grad=is_tracked))
        places = places_on_grids(block).through(Kronecker(*left.merged), Kronecker(*right.merged))
        options: dict[str, Any] = {"stacks": stacks, "symmetric": right is left, "places": places}
        return transformed(left.outer, Layered(table.contiguous().view(stacks.table_shape), **options), right.outer)


def _even_axes(block: Block) -> tuple[int, ...]:
    """The even axes that both grids have, along which the kernel depends only on |lag|. None if that is all of them."""
    if (rings := Rings.of(block)) is not None:
        return (rings.axis,)
    first, second = block.left.support, block.right.support
    if not (isinstance(first, Grid) and isinstance(second, Grid) and block.leaf.even):
        return ()
    pairs = enumerate(zip(map(Grid, first.axes), map(Grid, second.axes), strict=True))
    even = tuple(axis for axis, (a, b) in pairs if len(a) >= _SHORTEST and a == b and a.steps is not None)
    return even if len(even) < len(first.shape) and not any(a.requires_grad for a in first.axes + second.axes) else ()


def _split(block: Block, even: tuple[int, ...]) -> tuple[Side, Side, dict[int, Filter]]:
    """The two sides, and the filters on even axes that are merged."""
    windows: dict[int, Filter] = {}

    def side_of(part: FunctionalPart) -> Side:
        grid = part.cells_of or part.support
        outer, merged = split_axes(part.matrix, shape := tuple(grid.shape))
        rest: list[LinearOperator] = [Identity.of(factor.shape[0], factor) for factor in merged]
        for axis in even:
            if block.right is block.left and (window := as_filter(merged[axis])) is not None:
                windows[axis] = window
            else:
                rest[axis], merged[axis] = merged[axis], Identity.of(shape[axis], outer)
        return Side(compose(outer, _product(rest)), merged, shape)

    left = side_of(block.left)
    return left, left if block.right is block.left else side_of(block.right), windows


def _product(factors: list[LinearOperator]) -> LinearOperator:
    product = Kronecker(*factors)
    return Identity.of(product.shape[0], product) if all(isinstance(f, Identity) for f in factors) else product


def _merged(left: Side, right: Side, even: tuple[int, ...]) -> Stacks:
    rows, columns = (tuple(factor.shape[0] for factor in side.merged) for side in (left, right))
    return Stacks((rows, columns), even)


def _by_layer(part: FunctionalPart, stacks: Stacks, side: int) -> Tensor:
    """The points, as (layers, cells of each, D)."""
    points = part.points.unflatten(0, stacks.shapes[side]).permute(*stacks.others, *stacks.even, -1)
    return points.reshape(stacks.table_shape[side], -1, part.dimension)


def _on_lags(window: Filter) -> Sparse:
    """The matrix from t(l) to the table of F C Fᵀ, Σ r(d) t(|stride · l + d|), with r the taps' autocorrelation."""
    taps, (stride,), (count,) = window.taps, window.stride, window.outputs
    spread = torch.nn.functional.pad(taps, (len(taps) - 1,) * 2).unfold(0, len(taps), 1) @ taps
    lags = torch.arange(count, device=taps.device).unsqueeze(-1)
    read = (stride * lags + torch.arange(1 - len(taps), len(taps), device=taps.device)).abs()
    return Sparse.from_entries(lags.expand_as(read).flatten(), read.flatten(), spread.repeat(count), window.shape)
