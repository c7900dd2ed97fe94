"""Matrices that act on values laid out on a lattice: Kronecker products and filters."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import cached_property, reduce
from itertools import starmap
from typing import Any

import torch
from linear_operator import LinearOperator
from scipy.fft import next_fast_len
from torch import Tensor

from .._support import memory
from .._support.autograd import outside_inference_mode
from .algebra import MatrixSum, Product, compose, scale_rows, sparse_rows
from .base import Matrix, entry_count, fold_batch, is_sparse, multiply
from .sparse import Identity, Sparse, explicit, ranges

Shape = tuple[int, ...]


class Kronecker(Matrix):
    """A₁ ⊗ A₂ ⊗ …, with one factor for each axis."""

    def __init__(self, *factors: LinearOperator, **options: Any) -> None:
        super().__init__(*factors, **options)
        self.factors = factors

    def _size(self) -> torch.Size:
        return torch.Size(math.prod(factor.shape[dim] for factor in self.factors) for dim in (0, 1))

    def _matmul(self, rhs: Tensor) -> Tensor:
        return along_axes(self.factors, rhs)

    def _t_matmul(self, rhs: Tensor) -> Tensor:
        return along_axes([factor.mT for factor in self.factors], rhs)

    def has_sparse_form(self) -> bool:
        return all(map(is_sparse, self.factors))

    def to_sparse(self) -> Sparse:
        return sparse_rows(self, torch.arange(self.shape[0], device=self.device))

    def entry_count(self) -> float:
        return math.prod(map(entry_count, self.factors))


class Outer(Kronecker):
    """A₁ ⊗ A₂ from ``maps.outer``. The first ``split`` coordinates of a point are those that A₁ reads."""

    def __init__(self, first: LinearOperator, second: LinearOperator, *, split: int) -> None:
        super().__init__(first, second, split=split)
        self.split = split


def along_axes(factors: Sequence[LinearOperator | Tensor], rhs: Tensor) -> Tensor:
    """(A₁ ⊗ A₂ ⊗ …) @ rhs."""

    def product(columns: Tensor) -> Tensor:
        values = columns
        for factor in factors:  # Each step moves the axis that it has multiplied to the end.
            values = values.reshape(factor.shape[1], values.numel() // factor.shape[1])
            values = values.mT @ factor.mT if isinstance(factor, Tensor) else multiply(factor, values).mT
        return values.reshape(columns.shape[1], math.prod(factor.shape[0] for factor in factors)).mT

    return fold_batch(product, rhs)


class Filter(Matrix):
    """A strided "valid" convolution, y[i] = Σⱼ taps[j] x[stride i + p − 1 − j], with p the shape of ``taps``.

    x has the shape ``lattice`` and y the shape ``outputs``. Both are flattened in row-major order.
    """

    def __init__(self, taps: Tensor, *, lattice: Shape, stride: Shape) -> None:
        super().__init__(taps, lattice=lattice, stride=stride)
        self.taps, self.lattice, self.stride = taps, lattice, stride
        self.outputs = tuple((n - p) // s + 1 for n, p, s in zip(lattice, taps.shape, stride, strict=True))

    def _size(self) -> torch.Size:
        return torch.Size((math.prod(self.outputs), math.prod(self.lattice)))

    @cached_property
    @outside_inference_mode
    def separated(self) -> Kronecker | None:
        """The Kronecker product of one banded matrix for each axis, if the taps are fixed and separable, or None."""
        if self.taps.requires_grad or not self.taps.any():
            return None
        peak: tuple[Any, ...] = tuple(unravel(self.taps.abs().argmax(), self.taps.shape))
        profiles = [self.taps[(*peak[:axis], slice(None), *peak[axis + 1 :])] for axis in range(len(peak))]
        profiles[1:] = [profile / self.taps[peak] for profile in profiles[1:]]
        if (outer_product(profiles) - self.taps).abs().max() > 1e-14 * self.taps[peak].abs():
            return None
        sizes = list(zip(profiles, self.lattice, self.stride, strict=True))
        if any(length // step * len(taps) > _MOST_BANDED_ENTRIES for taps, length, step in sizes):
            return None
        return Kronecker(*(explicit(Filter(taps, lattice=(length,), stride=(step,))) for taps, length, step in sizes))

    def _window(self) -> tuple[slice, ...]:
        """The index that takes this filter's outputs from a circular convolution of shape (k, *lattice)."""
        sizes = zip(self.lattice, self.taps.shape, self.stride, strict=True)
        return slice(None), *(slice(taps - 1, length, step) for length, taps, step in sizes)

    def _matmul(self, rhs: Tensor) -> Tensor:
        if self.separated is not None:
            return self.separated._matmul(rhs)
        what = f"Filtering {self.shape[-1]:,} cells"
        memory.require(5, self.shape[-1], on=self.device, what=what, advice="Coarsen the grid")

        def product(columns: Tensor) -> Tensor:
            fields = circular(columns.mT.unflatten(1, self.lattice), self.taps, self.lattice)
            return fields[self._window()].flatten(1).mT

        return fold_batch(product, rhs)

    def _t_matmul(self, rhs: Tensor) -> Tensor:
        if self.separated is not None:
            return self.separated._t_matmul(rhs)

        def product(columns: Tensor) -> Tensor:
            fields = columns.new_zeros(columns.shape[1], *self.lattice)
            fields[self._window()] = columns.mT.unflatten(1, self.outputs)
            return circular(fields, self.taps, self.lattice, transposed=True).flatten(1).mT

        return fold_batch(product, rhs)

    def has_sparse_form(self) -> bool:
        return True

    def to_sparse(self) -> Sparse:
        return sparse_rows(self, torch.arange(self.shape[0], device=self.device))

    def entry_count(self) -> float:
        return self.shape[0] * self.taps.numel()

    def after(self, inner: Filter) -> Filter:
        """The single filter that equals ``self @ inner``."""
        sizes = list(zip(self.taps.shape, inner.taps.shape, inner.stride, strict=True))
        spread = self.taps.new_zeros([step * (mine - 1) + theirs for mine, theirs, step in sizes])
        spread[tuple(slice(0, step * (mine - 1) + 1, step) for mine, _, step in sizes)] = self.taps
        stride = tuple(first * second for first, second in zip(self.stride, inner.stride, strict=True))
        return Filter(circular(spread, inner.taps, spread.shape), lattice=inner.lattice, stride=stride)


# Past this, FFTs along an axis are cheaper than its banded matrix.
_MOST_BANDED_ENTRIES = 2**22
_SAME_TAPS = 1e-11  # Weights by area carry the rounding of the longitudes.


def outer_product(vectors: Sequence[Tensor]) -> Tensor:
    """v₁ ⊗ v₂ ⊗ …, with one axis for each vector."""
    return reduce(lambda total, vector: total.unsqueeze(-1) * vector, vectors)


def unravel(cells: Tensor, shape: Sequence[int]) -> list[Tensor]:
    """``torch.unravel_index`` in row-major order: for flat indices, the index along each axis."""
    return [cells // math.prod(shape[axis + 1 :]) % length for axis, length in enumerate(shape)]


def ravel(indices: Sequence[Tensor], shape: Sequence[int]) -> Tensor:
    """The inverse of ``unravel``."""
    return reduce(torch.add, (index * math.prod(shape[axis + 1 :]) for axis, index in enumerate(indices)))


def circular(fields: Tensor, taps: Tensor, shape: Shape, transposed: bool = False) -> Tensor:
    """Convolve fields (..., *shape) with ``taps`` by FFT, or correlate them if ``transposed``.

    The period is at least ``shape``, so along each axis only the first len(taps) − 1 convolved values may wrap.
    """
    if not fields.numel():
        return fields
    size = [next_fast_len(length, real=True) for length in shape]
    spectrum = torch.fft.rfftn(taps, size)
    result = torch.fft.irfftn(torch.fft.rfftn(fields, size) * (spectrum.conj() if transposed else spectrum), size)
    return result[(..., *map(slice, shape))]


def split_filter(matrix: LinearOperator, lattice: Shape) -> tuple[LinearOperator, Filter | None]:
    """``(outer, filter)`` with ``matrix = outer @ filter``, taking in as many consecutive filters as possible."""
    everything = Identity.of(matrix.shape[-2], matrix)
    if isinstance(matrix, Filter) and matrix.lattice == lattice:
        return everything, matrix
    if (scale := uniform_scale(matrix)) is not None:
        return everything, Filter(scale.view([1] * len(lattice)), lattice=lattice, stride=(1,) * len(lattice))
    if isinstance(matrix, Product):
        middle, first = split_filter(matrix.inner, lattice)
        if first is not None and not isinstance(middle, Identity):
            return compose(matrix.outer, middle), first
        if first is not None:
            outer, second = split_filter(matrix.outer, first.outputs)
            return outer, first if second is None else second.after(first)
    return matrix, None


def as_filter(matrix: LinearOperator) -> Filter | None:
    """The filter along one axis that a fixed ``Sparse`` is, if each of its rows is the last one moved along."""
    if not isinstance(matrix, Sparse) or matrix.requires_grad or matrix.batch_shape or matrix.shape[0] < 2:
        return None
    first = matrix.between(0, 1)
    stride = int(matrix.pattern.columns[len(first.values) :][:1].sum())
    if not stride or not len(first.values) or len(matrix.values) != len(first.values) * matrix.shape[0]:
        return None
    taps = first.to_dense()[0, : int(first.pattern.columns.max()) + 1].flip(0)
    window = Filter(taps, lattice=(matrix.shape[1],), stride=(stride,))
    if window.shape != matrix.shape or len((written := explicit(window)).values) != len(matrix.values):
        return None
    pairs = (written.pattern.rows, matrix.pattern.rows), (written.pattern.columns, matrix.pattern.columns)
    is_same = all(starmap(torch.equal, pairs)) and torch.allclose(written.values, matrix.values, _SAME_TAPS, 0)
    return window if is_same else None


def split_axes(matrix: LinearOperator, lattice: Shape) -> tuple[LinearOperator, list[LinearOperator]]:
    """``(outer, factors)`` with ``matrix = outer @ Kronecker(*factors)``, and as little as possible in ``outer``."""
    everything = Identity.of(matrix.shape[-2], matrix)
    identities: list[LinearOperator] = [Identity.of(length, matrix) for length in lattice]
    separated = matrix.separated if isinstance(matrix, Filter) else matrix
    if isinstance(separated, Kronecker) and (factors := _grouped(separated.factors, lattice)):
        return everything, factors
    if (scale := uniform_scale(matrix)) is not None:
        return everything, [scale_rows(identities[0], scale), *identities[1:]]
    if isinstance(matrix, Product):
        middle, first = split_axes(matrix.inner, lattice)
        if not isinstance(middle, Identity):
            return compose(matrix.outer, middle), first
        outer, second = split_axes(matrix.outer, tuple(factor.shape[0] for factor in first))
        return outer, [compose(*pair) for pair in zip(second, first, strict=True)]
    return matrix, identities


def _grouped(factors: Sequence[LinearOperator], lattice: Shape) -> list[LinearOperator] | None:
    """Kronecker factors as one for each axis of the lattice, joining neighbours if that has two axes."""
    lengths = tuple(factor.shape[1] for factor in factors)
    if lengths == lattice:
        return list(factors)
    for cut in range(1, len(factors)):
        if (math.prod(lengths[:cut]), math.prod(lengths[cut:])) == lattice:
            return [group[0] if len(group) == 1 else Kronecker(*group) for group in (factors[:cut], factors[cut:])]
    return None


def innermost_lattice(matrix: LinearOperator) -> Shape:
    """The shape in which a matrix reads its columns, if it starts with a Kronecker product or a filter, or ()."""
    if isinstance(matrix, Product | MatrixSum):
        return innermost_lattice(matrix._args[-1])
    if isinstance(matrix, Kronecker):
        return tuple(factor.shape[1] for factor in matrix.factors)
    return matrix.lattice if isinstance(matrix, Filter) else ()


def uniform_scale(matrix: LinearOperator) -> Tensor | None:
    """c, if the matrix is c I by construction."""
    is_diagonal = isinstance(matrix, Sparse) and matrix.values.stride() == (0,) and matrix.pattern.is_diagonal
    return matrix.values[:1] if is_diagonal else None


@sparse_rows.register
def _(matrix: Filter, rows: Tensor) -> Sparse:
    what = "Writing this filter out"
    memory.require(len(rows), matrix.taps.numel(), 6, on=matrix.device, what=what, advice="Use a stationary kernel")
    weights = matrix.taps.flip(tuple(range(matrix.taps.dim()))).flatten()
    used = torch.arange(len(weights), device=matrix.device) if weights.requires_grad else weights.nonzero().squeeze(-1)
    places = [index * step for index, step in zip(unravel(rows, matrix.outputs), matrix.stride, strict=True)]
    corners, offsets = (ravel(each, matrix.lattice) for each in (places, unravel(used, matrix.taps.shape)))
    return Sparse.from_entries(
        torch.arange(len(rows), device=matrix.device).repeat_interleave(len(offsets)),
        (corners.unsqueeze(-1) + offsets).flatten(),
        weights[used].repeat(len(rows)),
        (len(rows), matrix.shape[1]),
    )


@sparse_rows.register
def _(matrix: Kronecker, rows: Tensor) -> Sparse:
    owners = torch.arange(len(rows), device=matrix.device)
    columns, values = torch.zeros_like(owners), torch.ones_like(owners, dtype=matrix.dtype)
    indices = unravel(rows, [factor.shape[0] for factor in matrix.factors])
    for factor, index in zip(map(explicit, matrix.factors), indices, strict=True):
        starts = factor.pattern.row_starts
        mine, theirs = ranges(starts[index[owners]], starts.diff()[index[owners]])
        owners, values = owners[mine], values[mine] * factor.values[theirs]
        columns = columns[mine] * factor.shape[1] + factor.pattern.columns[theirs]
    return Sparse.from_entries(owners, columns, values, (len(rows), matrix.shape[1]))
