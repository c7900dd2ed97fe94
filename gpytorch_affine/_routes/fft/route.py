"""A stationary kernel on one even grid: a table of lags."""

import torch
from torch import Tensor

from ..._covariances.algebra import transformed
from ..._covariances.base import Covariance
from ..._matrices.lattice import split_filter
from ..._support import memory
from ...maps._functionals import FunctionalPart
from ...maps._grid import Grid
from ..traits import Leaf
from .circulant import CirculantSampler, tabulate
from .toeplitz import Toeplitz


def applies(leaf: Leaf, left: FunctionalPart, right: FunctionalPart) -> bool:
    one_even_grid = isinstance(left.support, Grid) and left.support.steps is not None and left.support == right.support
    return one_even_grid and not leaf.batch_shape and leaf.stationary


def fft_covariance(leaf: Leaf, left: FunctionalPart, right: FunctionalPart) -> Covariance:
    grid, kernel = left.support, leaf.kernel
    assert isinstance(grid, Grid)
    copies = 14 if torch.is_grad_enabled() and any(each.requires_grad for each in kernel.parameters()) else 12
    memory.require(
        *(2 * length for length in grid.shape), copies, what=f"The FFTs on {grid}", advice="Coarsen the grid"
    )
    table = _mirrored(tabulate(kernel, grid.steps, grid.shape))
    covariance = Toeplitz(table, even=True, sampler=CirculantSampler(kernel, grid.steps, grid.shape))
    outer, window = split_filter(left.matrix, tuple(grid.shape))
    if right is left and window is not None:
        return transformed(outer, covariance.filtered(window), outer)
    return transformed(left.matrix, covariance, right.matrix)


def _mirrored(table: Tensor) -> Tensor:
    for axis, length in enumerate(table.shape):
        table = torch.cat([table.narrow(axis, 1, length - 1).flip(axis), table], axis)
    return table
