"""A covariance between stacks of even lattices that depends only on the two layers and the lag within them."""

from __future__ import annotations

import math
from functools import cached_property
from typing import Any, NamedTuple

import torch
from linear_operator import LinearOperator
from scipy.fft import next_fast_len
from torch import Tensor

from .._matrices.base import fold_batch
from .._matrices.lattice import ravel, unravel
from .._support import memory
from .._support.autograd import outside_inference_mode
from .._support.cost import Cost, rates_on
from .lattice import OnLattice, lattice_cost
from .places import Places


class Stacks(NamedTuple):
    """The shapes of the rows and the columns. They share the ``even`` axes, and their others number the layers."""

    shapes: tuple[tuple[int, ...], tuple[int, ...]]
    even: tuple[int, ...]

    @property
    def others(self) -> list[int]:
        return [axis for axis in range(len(self.shapes[0])) if axis not in self.even]

    @property
    def lattice(self) -> list[int]:
        return [self.shapes[0][axis] for axis in self.even]

    @property
    def periods(self) -> list[int]:
        """The lags −(n − 1) and n − 1 have one value, and so may fall together."""
        return [2 * next_fast_len(max(1, length - 1), real=True) for length in self.lattice]

    def layers(self, side: int) -> list[int]:
        return [self.shapes[side][axis] for axis in self.others]

    @property
    def table_shape(self) -> tuple[int, ...]:
        return math.prod(self.layers(0)), math.prod(self.layers(1)), *self.lattice

    def cost(self, left: LinearOperator, right: LinearOperator, lookups: bool = True) -> Cost:
        rates, (rows, columns), period = rates_on(left.device), self.table_shape[:2], math.prod(self.periods)
        product = period * (rates.fft * (rows + columns) / 2 + 2 * rates.flop * rows * columns)
        cost = lattice_cost(left, right, product, 1.0, lookups)
        return cost._replace(setup=cost.setup + rates.entry * period * rows * columns / 2)


class Layered(OnLattice):
    """C[(u, i), (v, j)] = table[u, v, |i − j|], for layers u and v. At each frequency it is a matrix between those."""

    is_fast = False

    def __init__(self, table: Tensor, *, stacks: Stacks, symmetric: bool, places: Places | None) -> None:
        super().__init__(table, stacks=stacks, symmetric=symmetric, places=places)
        self.table, self._stacks, self.is_psd, self._places = table, stacks, symmetric, places

    def routes(self) -> set[str]:
        return {"layers"}

    def cost(self, left: LinearOperator, right: LinearOperator, lookups: bool = True) -> Cost:
        return self._stacks.cost(left, right, lookups)

    def structure(self, kind: Any) -> Any:
        return self._places if kind is Places else None

    def _size(self) -> torch.Size:
        return torch.Size(map(math.prod, self._stacks.shapes))

    def _transpose_nonbatch(self) -> Layered:
        if self.is_psd:
            return self
        stacks = self._stacks._replace(shapes=self._stacks.shapes[::-1])
        places = self._places and self._places.transposed()
        result = Layered(self.table.transpose(0, 1), stacks=stacks, symmetric=False, places=places)
        result._fixed_spectrum = self._fixed_spectrum.mT
        return result

    def _spectrum(self) -> Tensor:
        """(*frequencies, layers, layers). It is real, since the table is even."""
        spectrum = self.table
        for axis, period in enumerate(self._stacks.periods, 2):
            spectrum = torch.fft.hfft(spectrum, period, axis)
        return spectrum[..., : period // 2 + 1].movedim((0, 1), (-2, -1)).contiguous()

    @cached_property
    @outside_inference_mode
    def _fixed_spectrum(self) -> Tensor:
        with torch.no_grad():
            return self._spectrum()

    def _matmul(self, rhs: Tensor) -> Tensor:
        stacks, tracked = self._stacks, self.table.requires_grad and torch.is_grad_enabled()
        spectrum, periods = self._spectrum() if tracked else self._fixed_spectrum, stacks.periods
        places, last = [1 + axis for axis in stacks.even], list(range(-len(periods), 0))

        def convolve(fields: Tensor) -> Tensor:
            waves = torch.fft.rfftn(fields.movedim(places, last).flatten(1, last[0] - 1), periods)
            parts = torch.view_as_real(waves.movedim((1, 0), (-2, -1)).contiguous()).flatten(-2)
            waves = torch.view_as_complex((spectrum @ parts).unflatten(-1, (-1, 2))).movedim((-2, -1), (1, 0))
            values = torch.fft.irfftn(waves, periods)[(..., *map(slice, stacks.lattice))]
            return values.unflatten(1, stacks.layers(0)).movedim(last, places).flatten(1)

        def product(columns: Tensor) -> Tensor:
            fields = columns.mT.unflatten(1, stacks.shapes[1])
            width = 2 * math.prod(periods) * max(self.table.shape[:2])
            chunks = memory.spans(len(fields), memory.chunk_length(width, self.device))
            requires_grad = tracked or fields.requires_grad
            return memory.in_chunks(lambda some: convolve(fields[some]), chunks, dim=0, requires_grad=requires_grad).mT

        if not rhs.numel():
            return rhs.new_zeros(*rhs.shape[:-2], self.shape[0], rhs.shape[-1])
        return fold_batch(product, rhs)

    def _entries(self, rows: Tensor, columns: Tensor) -> Tensor:
        stacks, shape = self._stacks, self.table.shape
        strides = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
        first, second = unravel(rows.unsqueeze(-1), stacks.shapes[0]), unravel(columns.unsqueeze(-2), stacks.shapes[1])
        u, v = (
            ravel([index[axis] for axis in stacks.others], stacks.layers(side))
            for side, index in enumerate((first, second))
        )
        positions = u * strides[0] + v * strides[1]
        for axis, stride in zip(stacks.even, strides[2:], strict=True):
            positions += (stride * first[axis] - stride * second[axis]).abs_()
        return self.table.flatten().index_select(0, positions.flatten()).view(positions.shape)

    def _diagonal(self) -> Tensor:
        cells = torch.arange(self.shape[0], device=self.device).unsqueeze(-1)
        return self._entries(cells, cells).flatten()
