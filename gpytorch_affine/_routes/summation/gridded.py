"""K ≈ W T Wᵀ for a stationary kernel, with T on an even lattice and W quadratic interpolation from it.

This is structured kernel interpolation (Wilson and Nickisch, 2015). A product takes a small share of the time of a sum
over the tree, but leaves out what the field does between the lattice's nodes. So it serves only where its error is
measured or corrected.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ..._covariances.algebra import Sandwich
from ..._covariances.base import Covariance
from ..._matrices.base import Kept, Matrix
from ..._matrices.lattice import ravel
from ..._matrices.sparse import Pattern, Sparse, sparse_product
from ..._support import memory
from ..._support.cost import rates_on
from ..fft.toeplitz import Toeplitz
from . import chebyshev
from .probes import Block
from .tree import bounds

_CELLS_FOR_A_POINT = 0.5  # The FFTs then take about as long as W.
_MOST_GROWTH = 4  # Of the lattice, to reach targets beyond the sources.


class _Lattice(NamedTuple):
    origin: Tensor
    steps: Tensor
    shape: list[int]

    def weights(self, points: Tensor) -> Sparse:
        """W, from each point's nearest node and those beside it."""
        places = (points - self.origin) / self.steps
        nearest, sides = places.round(), torch.arange(-1, 2, device=points.device)
        weights = torch.ones_like(points[:, :1])
        for t in (places - nearest).unbind(-1):
            along = torch.stack([t * (t - 1) / 2, 1 - t * t, t * (t + 1) / 2], -1)
            weights = (weights.unsqueeze(-1) * along.unsqueeze(-2)).flatten(1)
        stencil = ravel(chebyshev.product_of([sides] * len(self.shape)).unbind(-1), self.shape)
        columns = ravel(nearest.long().unbind(-1), self.shape).unsqueeze(-1) + stencil
        rows = torch.arange(len(points), device=points.device).repeat_interleave(len(stencil))
        return Sparse(weights.flatten(), pattern=Pattern(rows, columns.flatten(), (len(points), math.prod(self.shape))))

    def table(self, block: Block) -> Tensor:
        """k at every lag."""
        axes = [
            step * torch.arange(1 - n, n, device=step.device) for step, n in zip(self.steps, self.shape, strict=True)
        ]
        lags = chebyshev.product_of(axes).split(memory.chunk_length(8, self.steps.device))
        values = torch.cat([block(self.origin.unsqueeze(0), self.origin + some)[0] for some in lags])
        return values.view(*map(len, axes))


class _Interpolation(Matrix):
    """W, for products without gradients. It holds only their compressed forms, a third of what a ``Sparse`` would."""

    def __init__(self, points: Tensor, *, lattice: _Lattice) -> None:
        super().__init__(points, lattice=lattice)
        self._points, self._lattice = points, lattice

    def _size(self) -> torch.Size:
        return torch.Size((len(self._points), math.prod(self._lattice.shape)))

    @Kept
    def _forward(self) -> Tensor:
        weights = self._lattice.weights(self._points)
        return weights.pattern.csr(weights.values)

    @Kept
    def _backward(self) -> Tensor:
        weights = self._lattice.weights(self._points).mT
        return weights.pattern.csr(weights.values)

    def _matmul(self, rhs: Tensor) -> Tensor:
        return sparse_product(self._forward, rhs)

    def _t_matmul(self, rhs: Tensor) -> Tensor:
        return sparse_product(self._backward, rhs)

    def product_seconds(self) -> float:
        return rates_on(self.device).lookup * 3 ** len(self._lattice.shape) * len(self._points) / 2


def gridded_kernel(block: Block, targets: Tensor, sources: Tensor, octaves: Tensor) -> Covariance | None:
    """K(targets, sources), on a lattice whose nodes depend on the sources alone. None if no lattice serves.

    ``octaves`` are the sources' ``lengths_in_octaves``.
    """
    (low, high), (least, most), dimension = bounds(sources), bounds(targets, sources), sources.shape[-1]
    cells, sides = _CELLS_FOR_A_POINT * len(sources), 2**-octaves
    steps = (high - low) / (sides * (cells / sides.prod()) ** (1 / dimension))
    origin = low - steps * (((low - least) / steps).ceil() + 1)
    counts = ((most - origin) / steps).ceil() + 2
    has_room = memory.fits(16, 3**dimension, max(len(targets), len(sources)), on=sources.device)
    if not counts.prod() <= _MOST_GROWTH * cells or not has_room:
        return None
    lattice = _Lattice(origin, steps, counts.long().tolist())
    table = lattice.table(block)
    if not torch.allclose(table, table.flip(list(range(dimension))), 1e-6, 1e-9 * float(table.abs().max())):
        return None  # As between f and its slope.
    left, right = (_Interpolation(points.detach(), lattice=lattice) for points in (targets, sources))
    return Sandwich(left, Toeplitz(table, even=False), right)
