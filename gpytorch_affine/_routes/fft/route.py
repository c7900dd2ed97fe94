"""A stationary kernel on one even grid: a table of lags."""

import torch

from ..._covariances.algebra import transformed
from ..._covariances.base import Covariance
from ..._matrices.lattice import split_filter
from ..._support import memory
from ..._support.cost import Cost
from ...maps._grid import Grid
from ..base import Block, Route
from ..tiles.evaluate import places_on_grids
from .circulant import CirculantSampler
from .lags import Lags
from .toeplitz import Toeplitz, toeplitz_cost


class FFTRoute(Route):
    """K[i, j] depends only on i − j, so products are convolutions. A filter in A = B merges into the table."""

    name, requires = "fft", frozenset({"stationary", "grids", "unbatched"})

    def cost(self, block: Block) -> Cost | None:
        _, left, right = block
        if not isinstance(left.support, Grid) or left.support.steps is None or left.support != right.support:
            return None
        outer, window = split_filter(left.matrix, lattice := tuple(left.support.shape))
        if right is left and window is not None:
            return toeplitz_cost(window.outputs, outer, outer)
        return toeplitz_cost(lattice, left.matrix, right.matrix)

    def build(self, block: Block) -> Covariance:
        leaf, left, right = block
        grid, kernel = left.support, leaf.kernel
        assert isinstance(grid, Grid)
        copies = 14 if torch.is_grad_enabled() and any(each.requires_grad for each in kernel.parameters()) else 12
        what = f"The FFTs on {grid}"
        memory.require(*(2 * n for n in grid.shape), copies, on=grid.device, what=what, advice="Coarsen the grid")
        lags = Lags(grid.steps, [length - 1 for length in grid.shape], leaf.even)
        sampler = CirculantSampler(leaf, grid.steps, grid.shape)
        table = lags.mirrored(lags.tabulate(kernel))
        covariance = Toeplitz(table, even=leaf.even, sampler=sampler, places=places_on_grids(block))
        outer, window = split_filter(left.matrix, tuple(grid.shape))
        if right is left and window is not None:
            return transformed(outer, covariance.filtered(window), outer)
        return transformed(left.matrix, covariance, right.matrix)
