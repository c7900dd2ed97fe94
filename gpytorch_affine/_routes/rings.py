"""A kernel that is the same all round the Earth's axis, on evenly spaced longitudes: an FFT along each parallel.

The covariance of two rings of cells depends only on their difference in longitude. So K is block circulant, or the
corner of such a matrix, and at each frequency it is one matrix between the rings.
"""

from __future__ import annotations

import math
from functools import cached_property
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from linear_operator import LinearOperator
from linear_operator.operators import DenseLinearOperator
from torch import Tensor

from .._covariances.algebra import transformed
from .._covariances.base import Covariance
from .._matrices.algebra import take_rows
from .._matrices.base import fold_batch, multiply, product_seconds
from .._matrices.sparse import Identity
from .._support import memory
from .._support.autograd import outside_inference_mode
from .._support.cost import Cost, rates_on
from ..maps._grid import Grid
from .base import Block, Route
from .tiles.kernel_matrix import KernelMatrix
from .tiles.radial import RadialRoute

_LARGEST_TABLE = 2**23  # Past this, fast summation takes about as long, and far less memory.
_FEW_ROWS, _LARGEST_WAVES, _COPIES = 768, 2**24, 12


class Rings(NamedTuple):
    """The shapes of two grids that have the same even longitudes along ``axis``, and how many lags those have."""

    first: torch.Size
    second: torch.Size
    axis: int
    lags: int

    @staticmethod
    def of(block: Block) -> Rings | None:
        leaf, left, right = block
        one, two = left.cells_of, right.cells_of
        if one is None or two is None or left.support is not one.cartesian or right.support is not two.cartesian:
            return None
        if one.sphere is None or one.sphere != two.sphere or not leaf.axial:
            return None
        longitudes = Grid(one.axes[one.sphere.longitude])
        if len(longitudes) < 3 or longitudes.steps is None or longitudes != Grid(two.axes[one.sphere.longitude]):
            return None
        is_closed = len(longitudes) % 2 == 0 and abs(len(longitudes) * abs(longitudes.steps.item()) - 360) < 1e-9
        lags = len(longitudes) // 2 + 1 if is_closed else len(longitudes)
        return Rings(one.shape, two.shape, one.sphere.longitude, lags)

    @property
    def period(self) -> int:
        return 2 * (self.lags - 1)

    @property
    def counts(self) -> tuple[int, int]:
        """How many rings each grid has."""
        return self.first.numel() // self.first[self.axis], self.second.numel() // self.second[self.axis]

    def by_ring(self, values: Tensor, shape: torch.Size) -> Tensor:
        """Values (k, cells) as (k, rings, longitudes)."""
        return values.unflatten(1, shape).movedim(1 + self.axis, -1).flatten(1, -2)

    def waves(self, values: Tensor, shape: torch.Size) -> Tensor:
        """The FFT of values (k, cells) along each ring, as (frequencies, rings, real or imaginary, k)."""
        waves = torch.fft.rfft(self.by_ring(values, shape), self.period)
        return torch.view_as_real(waves).permute(2, 1, 3, 0).contiguous()

    def from_waves(self, waves: Tensor, shape: torch.Size) -> Tensor:
        """The inverse of ``waves``."""
        values = torch.fft.irfft(torch.view_as_complex(waves.permute(3, 1, 0, 2).contiguous()), self.period)
        values = values[..., : shape[self.axis]].unflatten(1, shape[: self.axis] + shape[self.axis + 1 :])
        return values.movedim(-1, 1 + self.axis).flatten(1)

    def keeps_waves(self, matrix: LinearOperator) -> bool:
        """Whether the rows are few enough for their ``waves`` to be held, and multiplied with each other."""
        size = matrix.shape[-2] * self.period * self.counts[0]
        return matrix.shape[-2] <= _FEW_ROWS and size <= _LARGEST_WAVES and memory.fits(_COPIES, size, on=matrix.device)

    def cost(self, left: LinearOperator, right: LinearOperator) -> Cost:
        rates, table = rates_on(left.device), self.lags * math.prod(self.counts)
        setup = (rates.kernel + 2 * rates.fft) * table + 40 * rates.call
        product = rates.fft * self.period * sum(self.counts) + 4 * rates.flop * table
        product += product_seconds(left) + product_seconds(right)
        return Cost(setup + min(left.shape[-2], right.shape[-2]) * product, setup, product)


class RingsRoute(Route):
    name, requires = "rings", frozenset({"radial", "unbatched"})

    def cost(self, block: Block) -> Cost | None:
        if (rings := Rings.of(block)) is None:
            return None
        table = rings.lags * math.prod(rings.counts)
        fits = table <= _LARGEST_TABLE and memory.fits(_COPIES, table, on=block.left.matrix.device)
        return rings.cost(block.left.matrix, block.right.matrix) if fits else None

    def build(self, block: Block) -> Covariance:
        (formula, tensors), (_, left, right) = RadialRoute().evaluator(block), block
        options: dict[str, Any] = {"formula": formula, "symmetric": left is right, "rings": Rings.of(block)}
        return transformed(left.matrix, RingMatrix(left.points, right.points, *tensors, **options), right.matrix)


class RingMatrix(KernelMatrix):
    """K between two grids on the sphere. Products take FFTs, and parts of it are evaluated by tiles."""

    def __init__(self, *tensors: Tensor, rings: Rings, **options: Any) -> None:
        super().__init__(*tensors, rings=rings, **options)
        self.rings = rings

    def routes(self) -> set[str]:
        return {RingsRoute.name}

    def cost(self, left: LinearOperator, right: LinearOperator) -> Cost:
        cost = self.rings.cost(left, right)
        return cost._replace(dense=min(cost.dense, super().cost(left, right).dense))

    def forms_rows_against(self, right: LinearOperator) -> bool:
        return False

    def _transpose_nonbatch(self) -> KernelMatrix:
        rings = self.rings._replace(first=self.rings.second, second=self.rings.first)
        return (
            self
            if self.is_psd
            else RingMatrix(self.second, self.first, *self.tensors, **self._kwargs | {"rings": rings})
        )

    def _spectrum(self) -> Tensor:
        """(frequencies, rings, rings). It is real, since K is even in the lag."""
        rings = self.rings
        first, second = rings.by_ring(self.first.mT, rings.first), rings.by_ring(self.second.mT, rings.second)
        table = self.formula.block(first[..., 0].mT, second[..., : rings.lags].flatten(1).mT, *self.tensors)
        table = table.unflatten(1, (-1, rings.lags))
        return torch.fft.hfft(table, rings.period)[..., : rings.lags].permute(2, 0, 1).contiguous()

    @cached_property
    @outside_inference_mode
    def _fixed_spectrum(self) -> Tensor:
        with torch.no_grad():
            return self._spectrum()

    @property
    def _is_tracked(self) -> bool:
        return self.requires_grad and torch.is_grad_enabled()

    def _products(self, right: LinearOperator, left: LinearOperator) -> Tensor:
        """L K Rᵀ, for a few of the rows of R at a time."""
        rings, spectrum = self.rings, self._spectrum() if self._is_tracked else self._fixed_spectrum

        def product(some: slice) -> Tensor:
            waves = rings.waves(take_rows(right, some).to_dense(), rings.second)
            return multiply(left, rings.from_waves(_times(spectrum, waves), rings.first).mT)

        chunks = memory.spans(right.shape[-2], max(32, memory.chunk_length(4 * max(self.shape), self.device)))
        requires_grad = self._is_tracked or right.requires_grad or left.requires_grad
        return memory.in_chunks(product, chunks, dim=-1, requires_grad=requires_grad)

    def _matmul(self, rhs: Tensor) -> Tensor:
        if not rhs.numel():
            return super()._sandwich(Identity.of(self.shape[-2], self), DenseLinearOperator(rhs.mT))
        everything = Identity.of(self.shape[-2], self)
        return fold_batch(lambda columns: self._products(DenseLinearOperator(columns.mT), everything), rhs)

    def _sandwich(self, left: LinearOperator, right: LinearOperator) -> Tensor:
        rings = self.rings
        if super().cost(left, right).dense <= rings.cost(left, right).dense or left.batch_shape or right.batch_shape:
            return super()._sandwich(left, right)
        if left.shape[-2] < right.shape[-2]:
            return self.mT._sandwich(right, left).mT
        if left is not right or left.requires_grad or not rings.keeps_waves(left):
            return self._products(right, left)
        # Parseval's theorem needs no FFT once the rows are transformed. All frequencies but two count twice.
        waves, spectrum = _kept_waves(left, rings), self._spectrum() if self._is_tracked else self._fixed_spectrum
        weights = torch.nn.functional.pad(spectrum.new_full((rings.lags - 2,), 2.0), (1, 1), value=1.0) / rings.period
        return waves.flatten(0, 2).mT @ _times(spectrum * weights.view(-1, 1, 1), waves).flatten(0, 2)


def _times(spectrum: Tensor, waves: Tensor) -> Tensor:
    return (spectrum @ waves.flatten(2)).unflatten(2, (2, -1))


# The steps of a fit use the same rows.
_waves: WeakKeyDictionary[LinearOperator, dict[Rings, Tensor]] = WeakKeyDictionary()


@outside_inference_mode
def _kept_waves(matrix: LinearOperator, rings: Rings) -> Tensor:
    kept = _waves.setdefault(matrix, {})
    if rings not in kept:
        kept[rings] = rings.waves(matrix.to_dense(), rings.first)
    return kept[rings]
