"""A stationary kernel on one even grid: a table of lags."""

import math

import torch

from ..._covariances.algebra import transformed
from ..._covariances.base import Covariance
from ..._matrices.base import entry_count
from ..._matrices.lattice import split_filter
from ..._support import memory
from ..._support.cost import Cost
from ...maps._grid import Grid
from ..base import Block, Route
from ..tiles.evaluate import places_on_grids
from ..traits import Leaf
from .circulant import CirculantSampler
from .lags import Lags
from .toeplitz import Toeplitz, toeplitz_cost
from .trial import found_stationary

_WORTH_A_TRIAL = 2000  # Values that tiles would evaluate for each cell.


class FFTRoute(Route):
    """K[i, j] depends only on i − j, so products are convolutions. A filter in A = B merges into the table."""

    name, requires = "fft", frozenset({"grids", "unbatched"})

    def cost(self, block: Block) -> Cost | None:
        _, left, right = block
        if not isinstance(left.support, Grid) or left.support.steps is None or left.support != right.support:
            return None
        if _stationary_leaf(block) is None:
            return None
        outer, window = split_filter(left.matrix, lattice := tuple(left.support.shape))
        if right is left and window is not None:
            return toeplitz_cost(window.outputs, outer, outer)
        return toeplitz_cost(lattice, left.matrix, right.matrix)

    def build(self, block: Block) -> Covariance:
        (_, left, right), leaf, grid = block, _stationary_leaf(block), block.left.support
        assert isinstance(grid, Grid)
        assert leaf is not None
        what = f"The FFTs on {grid}"
        memory.require(*_held(leaf, grid), on=grid.device, what=what, advice="Coarsen the grid")
        lags = Lags(grid.steps, [length - 1 for length in grid.shape], leaf.even)
        sampler = CirculantSampler(leaf, grid.steps, grid.shape)
        table = lags.mirrored(lags.tabulate(leaf.kernel))
        covariance = Toeplitz(table, even=leaf.even, sampler=sampler, places=places_on_grids(block))
        outer, window = split_filter(left.matrix, tuple(grid.shape))
        if right is left and window is not None:
            return transformed(outer, covariance.filtered(window), outer)
        return transformed(left.matrix, covariance, right.matrix)


def _held(leaf: Leaf, grid: Grid) -> tuple[int, ...]:
    """The shape of all that a product holds at once."""
    is_tracked = torch.is_grad_enabled() and any(each.requires_grad for each in leaf.kernel.parameters())
    return *(2 * length for length in grid.shape), 14 if is_tracked else 12


def _stationary_leaf(block: Block) -> Leaf | None:
    """The block's leaf if that is known to be stationary, or is worth a trial and passes it."""
    leaf, grid = block.leaf, block.left.support
    assert isinstance(grid, Grid)
    if leaf.stationary:
        return leaf
    pairs = math.prod(min(len(grid), entry_count(side.matrix)) for side in (block.left, block.right))
    is_worth_it = pairs >= _WORTH_A_TRIAL * len(grid) and memory.fits(*_held(leaf, grid), on=grid.device)
    return found_stationary(leaf, grid) if is_worth_it else None
