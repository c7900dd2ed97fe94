"""A stationary covariance on an even lattice, held as a table of lags and applied by FFT."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

import torch
from linear_operator import LinearOperator
from scipy.fft import next_fast_len
from torch import Tensor

from ..._covariances.base import Covariance
from ..._covariances.cosine import cosine_diagonal
from ..._covariances.lattice import OnLattice, lattice_cost
from ..._covariances.places import Places
from ..._covariances.structure import LatticeForm
from ..._matrices.base import fold_batch, is_sparse
from ..._matrices.lattice import Filter, circular, ravel, unravel
from ..._matrices.sparse import Identity, Sparse, explicit, is_selection
from ..._support import memory
from ..._support.autograd import outside_inference_mode
from ..._support.cost import Cost, rates_on
from ..._support.second_order import twice_differentiable
from . import lines

# Takes a count, and returns that many draws, one in each column. None means that it cannot.
Sampler = Callable[[int], Tensor | None]

_CHUNK_OVER_ROWS = 4


def toeplitz_cost(lattice: tuple[int, ...], left: LinearOperator, right: LinearOperator, lookups: bool = True) -> Cost:
    """The cost of L C Rᵀ for a stationary C. Lines are counted only for a matrix that is written out already."""
    shorter = min(left, right, key=lambda matrix: matrix.shape[-2])
    share = _share_by_lines(lattice, shorter) if isinstance(shorter, Sparse) and not is_selection(shorter) else 1.0
    product = rates_on(left.device).fft * math.prod(2 * length - 1 for length in lattice)
    return lattice_cost(left, right, product, share if left is right else (1 + share) / 2, lookups)


def _periods(lattice: tuple[int, ...]) -> list[int]:
    return [next_fast_len(2 * length - 1, real=True) for length in lattice]


def _share_by_lines(lattice: tuple[int, ...], matrix: LinearOperator) -> float:
    usable = len(lattice) > 1 and is_sparse(matrix) and not matrix.batch_shape and not matrix.requires_grad
    return lines.of(matrix, lattice, _periods(lattice)).share_of_ffts if usable and matrix.shape[-2] else 1.0


class Toeplitz(OnLattice):
    """C[i, j] = table[i − j], for a table over the lags −(n − 1) … n − 1 on each axis.

    Args:
        table: The covariance at each lag.
        even: Whether the table is the same when any one axis is reversed.
        sampler: How to draw from C without factorising it.
        places: Where its cells lie.
    """

    is_psd = True

    def __init__(
        self, table: Tensor, *, even: bool, sampler: Sampler | None = None, places: Places | None = None
    ) -> None:
        super().__init__(table, even=even, sampler=sampler, places=places)
        self.table, self._even, self._sampler, self._places = table, even, sampler, places
        self.lattice = tuple((length + 1) // 2 for length in table.shape)
        self._periods = _periods(self.lattice)

    def routes(self) -> set[str]:
        return {"fft"}

    def cost(self, left: LinearOperator, right: LinearOperator, lookups: bool = True) -> Cost:
        return toeplitz_cost(self.lattice, left, right, lookups)

    def _size(self) -> torch.Size:
        return torch.Size([math.prod(self.lattice)] * 2)

    def _transpose_nonbatch(self) -> Toeplitz:
        return self

    def _diagonal(self) -> Tensor:
        return self.table[tuple(length - 1 for length in self.lattice)].expand(self.shape[0])

    def _spectrum(self, first_axis: int) -> Tensor:
        """The spectrum of the table, wrapped around with lag 0 first, from this axis on."""
        axes, periods = list(range(first_axis, self.table.dim())), self._periods[first_axis:]
        padding = [pad for axis in reversed(axes) for pad in (0, self._periods[axis] - self.table.shape[axis])]
        wrapped = torch.nn.functional.pad(self.table, padding).roll([1 - self.lattice[axis] for axis in axes], axes)
        return torch.fft.rfftn(wrapped, periods)

    @cached_property
    @outside_inference_mode
    def _fixed_spectrum(self) -> Tensor:
        return self._spectrum(0).real.detach().contiguous()

    def _matmul(self, rhs: Tensor) -> Tensor:
        tracked = self.table.requires_grad and torch.is_grad_enabled()
        spectrum = self._spectrum(0).real.contiguous() if tracked else self._fixed_spectrum

        def convolve(fields: Tensor) -> Tensor:
            # One axis at a time, so that lines of padding are neither transformed nor transformed back.
            values = torch.fft.rfft(fields, self._periods[-1])
            for axis in reversed(range(1, len(self.lattice))):
                values = torch.fft.fft(values, self._periods[axis - 1], axis)
            values = values * spectrum
            for axis in range(1, len(self.lattice)):
                values = torch.fft.ifft(values, dim=axis).narrow(axis, 0, self.lattice[axis - 1])
            return torch.fft.irfft(values, self._periods[-1])[..., : self.lattice[-1]].flatten(1)

        def product(columns: Tensor) -> Tensor:
            fields = columns.mT.unflatten(1, self.lattice)
            chunks = memory.spans(len(fields), memory.chunk_length(4 * math.prod(self._periods), self.device))
            requires_grad = tracked or fields.requires_grad
            return memory.in_chunks(lambda some: convolve(fields[some]), chunks, dim=0, requires_grad=requires_grad).mT

        return fold_batch(product, rhs) if rhs.numel() else rhs

    def _entries(self, rows: Tensor, columns: Tensor) -> Tensor:
        first, second = (self._table_offsets(index) for index in (rows, columns))
        centre = self.table.numel() // 2
        lags = (centre + first).unsqueeze(-1) - second.unsqueeze(-2)
        return self.table.flatten().index_select(0, lags.flatten()).view(lags.shape)

    def _table_offsets(self, cells: Tensor) -> Tensor:
        return ravel(unravel(cells, self.lattice), self.table.shape)

    def _has_lines(self, matrix: LinearOperator) -> bool:
        """Whether this matrix's rows are short enough along the first axis for ``lines`` to beat whole FFTs."""
        return _share_by_lines(self.lattice, matrix) < 1

    @twice_differentiable(OnLattice._sandwich_large)
    def _sandwich_large(self, left: LinearOperator, right: LinearOperator) -> Tensor:
        if left.shape[-2] < right.shape[-2]:
            return self._sandwich_large(right, left).mT
        if not self._has_lines(right):
            return super()._sandwich_large(left, right)
        spectrum = self._spectrum(1).flatten(1).mT
        spectra = torch.stack([spectrum.real] if self._even else [spectrum.real, -spectrum.imag])
        sources = lines.of(right, self.lattice, self._periods)
        if left.shape[-2] <= 2 * right.shape[-2] and self._has_lines(left):
            return lines.between_rows(spectra, lines.of(left, self.lattice, self._periods), sources)
        if is_sparse(left) and not left.batch_shape:
            return lines.through_fields(spectra, explicit(left), sources)
        return super()._sandwich_large(left, right)

    def forms_rows_against(self, right: LinearOperator) -> bool:
        # A chunk of rows passes over all of R, which pays only if the chunk is much the longer.
        count = right.shape[-2]
        return _CHUNK_OVER_ROWS * count <= memory.chunk_length(count, self.device) and self._has_lines(right)

    def scaled_table(self, factor: Tensor) -> Covariance | None:
        if factor.dim() or factor <= 0:
            return None
        sampler = self._sampler and partial(_transformed_draws, factor.detach().sqrt().mul, self._sampler)
        return Toeplitz(factor * self.table, even=self._even, sampler=sampler, places=self._places)

    def plus(self, other: Toeplitz) -> Toeplitz:
        """The sum with another on the same lattice. Their draws add."""
        sampler = self._sampler and other._sampler and partial(_added_draws, self._sampler, other._sampler)
        return Toeplitz(self.table + other.table, even=self._even and other._even, sampler=sampler, places=self._places)

    def filtered(self, window: Filter) -> Toeplitz:
        """F C Fᵀ, which is stationary on the filter's outputs."""
        blurred = circular(self.table, window.taps, self.table.shape)
        # Lag 0 stays in place, and only lags that no wrapped value reaches are kept.
        table = circular(blurred, window.taps, self.table.shape, transposed=True)
        sizes = zip(self.lattice, window.outputs, window.stride, strict=True)
        kept = tuple(slice(n - 1 - (m - 1) * step, n + (m - 1) * step, step) for n, m, step in sizes)
        sampler = self._sampler and partial(_transformed_draws, window._matmul, self._sampler)
        even, places = self._even and _keeps_even(window), self._places and self._places.through(window, window)
        return Toeplitz(table[kept].contiguous(), even=even, sampler=sampler, places=places)

    def structure(self, kind: Any) -> Any:
        if kind is not LatticeForm:
            return self._places if kind is Places else None
        cells = Identity.of(self.shape[0], self)
        return kind(cells, self.lattice, partial(cosine_diagonal, self.table), self._even)

    def draw(self, count: int) -> Tensor:
        small = self.shape[0] <= (4096 if self.requires_grad and torch.is_grad_enabled() else 256)
        draws = None if small or self._sampler is None else self._sampler(count)
        return super().draw(count) if draws is None else _WithoutGradient.apply(draws, self.table)


def _keeps_even(window: Filter) -> bool:
    """Whether the filter's autocorrelation is the same when any one axis is reversed, and stays so if it is learned."""
    if window.taps.dim() == 1 or window.separated is not None:
        return True
    taps = window.taps
    mirrors = (taps - taps.flip(axis) for axis in range(taps.dim()))
    return not taps.requires_grad and all(each.abs().max() <= 1e-14 * taps.abs().max() for each in mirrors)


def _transformed_draws(transform: Callable[[Tensor], Tensor], sampler: Sampler, count: int) -> Tensor | None:
    draws = sampler(count)
    return None if draws is None else transform(draws)


def _added_draws(first: Sampler, second: Sampler, count: int) -> Tensor | None:
    draws = first(count)
    return None if draws is None else _transformed_draws(draws.add, second, count)


class _WithoutGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, draws: Tensor, table: Tensor) -> Tensor:
        return draws.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> None:
        raise NotImplementedError(
            "Draws on a grid of over 4,096 cells have no gradient to the kernel. Detach them, or use a smaller grid."
        )
