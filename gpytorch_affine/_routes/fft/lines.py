"""A C Bᵀ for a stationary C and rows that each cover few lines of a lattice, as zones do.

Each line (one index of the first axis) is Fourier transformed along the other axes. At each frequency, C is then a
Hermitian Toeplitz matrix between lines, and a row touches only a few of them. So the work is small matrix products,
where transforming the whole lattice for each row would spend nearly all of its time on zeros.

A ``table`` here holds those matrices' entries, (parts, frequencies, lags), by the source line less the target line.
The parts are the real and the imaginary one, or the real one alone if C is the same when any one axis is reversed.
"""

from __future__ import annotations

import math
from functools import cached_property
from typing import Any, NamedTuple

import torch
from linear_operator import LinearOperator
from torch import Tensor

from ..._matrices.algebra import take_rows
from ..._matrices.base import cache_of
from ..._matrices.sparse import Sparse, explicit
from ..._support import memory, parallel
from ..._support.autograd import Function, first_order, outside_inference_mode

_BAND = 16  # Lines in a band.
_GROUP = 24  # Rows in a group.
# Matrix products do about this many operations in the time that a whole FFT spends on one value.
_FFT_OPERATIONS = 600
_LEAST_SHARE = 0.15  # The transforms of the lines, and adding up the patches.


class Patch(NamedTuple):
    """Some rows on some lines. ``spectra`` has shape (frequencies, lines, real and imaginary parts, rows)."""

    rows: Any  # A slice or a tensor, in the order of `Lines.order`.
    lines: slice
    spectra: Tensor


class Lines:
    """A sparse matrix's rows, sorted by their first line, and cut into patches in two ways."""

    def __init__(self, matrix: Sparse, lattice: tuple[int, ...], periods: list[int]) -> None:
        self.lattice, self.periods, self.count = lattice, periods[1:], matrix.shape[0]
        pattern, width = matrix.pattern, math.prod(lattice[1:])
        self._lines, self._places, self._values = pattern.columns // width, pattern.columns % width, matrix.values
        first, last = (
            self._lines.new_zeros(self.count).scatter_reduce(0, pattern.rows, self._lines, how, include_self=False)
            for how in ("amin", "amax")
        )
        self.order = first.argsort(stable=True)
        self._rows = self.order.argsort()[pattern.rows]
        firsts, lasts = first[self.order].tolist(), last[self.order].tolist()
        groups = memory.spans(self.count, _GROUP)
        self._extents = [(rows, slice(firsts[rows.start], max(lasts[rows]) + 1)) for rows in groups]

    @cached_property
    def share_of_ffts(self) -> float:
        """The time of A C Aᵀ by lines, over that of a whole FFT for each row. 1 if lines do not pay or fit."""
        covered = sum((rows.stop - rows.start) * (lines.stop - lines.start) for rows, lines in self._extents)
        operations = 2 * covered / max(1, self.count) + covered / self.lattice[0]
        fits = memory.fits(4, covered, *self.periods, on=self.order.device)
        return min(1.0, _LEAST_SHARE + operations / _FFT_OPERATIONS) if fits else 1.0

    @cached_property
    @outside_inference_mode
    def groups(self) -> list[Patch]:
        """Consecutive rows, with all of their lines."""
        patches = []
        for rows, lines in self._extents:
            entries = (self._rows >= rows.start) & (self._rows < rows.stop)
            spectra = self._transform(entries, self._rows[entries] - rows.start, rows.stop - rows.start, lines)
            patches.append(Patch(rows, lines, spectra))
        return patches

    @cached_property
    @outside_inference_mode
    def bands(self) -> list[Patch]:
        """Consecutive lines, with all of the rows that touch them."""
        patches = []
        for lines in memory.spans(self.lattice[0], _BAND):
            entries = (self._lines >= lines.start) & (self._lines < lines.stop)
            rows, local = self._rows[entries].unique(return_inverse=True)
            if len(rows):
                patches.append(Patch(rows, lines, self._transform(entries, local, len(rows), lines)))
        return patches

    def _transform(self, entries: Tensor, local_rows: Tensor, count: int, lines: slice) -> Tensor:
        dense = self._values.new_zeros(lines.stop - lines.start, count, math.prod(self.lattice[1:]))
        dense[self._lines[entries] - lines.start, local_rows, self._places[entries]] = self._values[entries]
        spectra = torch.fft.rfftn(dense.unflatten(-1, self.lattice[1:]), self.periods).flatten(2)
        return torch.view_as_real(spectra).permute(2, 0, 3, 1).contiguous()

    def parseval_weights(self) -> Tensor:
        """What each frequency of a half spectrum counts for in an inner product."""
        frequencies = torch.arange(self.periods[-1] // 2 + 1, device=self._values.device)
        weights = 2 - (2 * frequencies % self.periods[-1] == 0).to(self._values.dtype)
        return weights.repeat(math.prod(self.periods[:-1])) / math.prod(self.periods)


@outside_inference_mode
def of(matrix: LinearOperator, lattice: tuple[int, ...], periods: list[int]) -> Lines:
    """A fixed matrix's ``Lines``, kept with it for as long as it lives."""
    plans = cache_of(matrix)
    if (key := ("lines", lattice)) not in plans:
        plans[key] = Lines(explicit(matrix), lattice, periods)
    return plans[key]


def _lags(table_lines: int, target: slice, source: slice, device: torch.device) -> Tensor:
    """Where in the table each pair of a target and a source line lies."""
    targets, sources = (torch.arange(lines.start, lines.stop, device=device) for lines in (target, source))
    return (table_lines // 2 + sources - targets.unsqueeze(-1)).flatten()


def _sources(group: Patch, parts: int) -> list[Tensor]:
    """What each part of the table multiplies: a group's spectra s, then i s, each (frequencies, lines, 2 × rows)."""
    real, imaginary = group.spectra.unbind(2)
    return [torch.cat([-imaginary, real], -1) if part else group.spectra.flatten(2) for part in range(parts)]


def _spread(table: Tensor, sources: list[Tensor], covered: slice, lines: slice) -> Tensor:
    """C times ``_sources`` that lie on the lines ``covered``, on some lines: (frequencies, lines, 2 × rows)."""
    start, count = table.shape[-1] // 2 + covered.start - (lines.stop - 1), covered.stop - covered.start
    # The table's windows are the Toeplitz matrix's rows, from the last to the first.
    real, *imaginary = table[..., start : start + lines.stop - lines.start + count - 1].unfold(-1, count, 1).flip(-2)
    product = real @ sources[0]
    return product.baddbmm_(imaginary[0], sources[1]) if imaginary else product


def between_rows(table: Tensor, left: Lines, right: Lines) -> Tensor:
    """A C Bᵀ, from the table's spectra. The inner products are taken between spectra."""
    result = _BetweenRows.apply(table * left.parseval_weights().unsqueeze(-1), left, right)
    if left is right:
        result = result.tril() + result.tril(-1).mT
    return result[left.order.argsort()][:, right.order.argsort()]


def _bands_for(group: Patch, left: Lines, right: Lines) -> list[Patch]:
    """For a symmetric result, the lower triangle needs only the lines from the group's first one on."""
    return [band for band in left.bands if left is not right or band.lines.stop > group.lines.start]


class _BetweenRows(Function):
    @staticmethod
    def forward(ctx: Any, table: Tensor, left: Lines, right: Lines) -> Tensor:
        ctx.plan, _ = (left, right, table.shape), left.bands

        def columns(group: Patch) -> Tensor:
            result = table.new_zeros(left.count, group.spectra.shape[-1])
            sources = _sources(group, len(table))
            for band in _bands_for(group, left, right):
                spread = _spread(table, sources, group.lines, band.lines).view(-1, result.shape[1])
                result.index_add_(0, band.rows, band.spectra.flatten(0, 2).mT @ spread)
            return result

        return torch.cat(list(parallel.each(columns, right.groups, table.device)), 1)

    @staticmethod
    @first_order
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        left, right, shape = ctx.plan

        def share(group: Patch) -> Tensor:
            result, sources = grad.new_zeros(shape), _sources(group, shape[0])
            for band in _bands_for(group, left, right):
                weighted = band.spectra.flatten(0, 2) @ grad[band.rows, group.rows]
                lags = _lags(shape[-1], band.lines, group.lines, grad.device).expand(shape[1], -1)
                for part, source in zip(result, sources, strict=True):
                    part.scatter_add_(1, lags, (weighted.view(*band.spectra.shape[:2], -1) @ source.mT).flatten(1))
            return result

        return sum(parallel.each(share, right.groups, grad.device), grad.new_zeros(shape)), None, None


def through_fields(table: Tensor, left: Sparse, right: Lines) -> Tensor:
    """A C Bᵀ for an A of many rows, such as the cells themselves, from C Bᵀ on only the lines that A touches."""
    width, by_column = math.prod(right.lattice[1:]), left.mT
    first, last = (int(cell) // width for cell in torch.aminmax(left.pattern.columns))
    result = None
    for span in memory.spans(last + 1 - first, 4 * _BAND):
        lines = slice(first + span.start, first + span.stop)
        fields = memory.empty((right.count, lines.stop - lines.start, *right.lattice[1:]), table)
        for group in right.groups:
            spread = _spread(table, _sources(group, len(table)), group.lines, lines)
            parts = spread.unflatten(-1, (2, -1)).permute(3, 1, 0, 2)
            spectra = torch.complex(*parts.unbind(-1)).contiguous().unflatten(-1, (*right.periods[:-1], -1))
            values = torch.fft.irfftn(spectra, right.periods)[(..., *map(slice, right.lattice[1:]))]
            fields.index_copy_(0, right.order[group.rows], values)
        cells = slice(lines.start * width, lines.stop * width)
        part = _times_transposed(fields.flatten(1), explicit(take_rows(by_column, cells)))
        result = part if result is None else result + part
    assert result is not None
    return result.mT


def _times_transposed(fields: Tensor, weights: Sparse) -> Tensor:
    """``fields @ weights``, with no copy where that only picks consecutive cells."""
    cells, rows = weights.pattern.rows, weights.pattern.columns
    consecutive = len(rows) == weights.shape[1] and bool((cells - rows == cells[0]).all() & (weights.values == 1).all())
    if consecutive and not weights.requires_grad:
        return fields[:, int(cells[0]) : int(cells[-1]) + 1]
    return weights._t_matmul(fields.mT).mT
