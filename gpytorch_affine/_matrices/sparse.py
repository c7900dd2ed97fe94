"""Sparse matrices, stored as a fixed pattern and differentiable values."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import torch
from linear_operator import LinearOperator
from linear_operator.operators import DenseLinearOperator, DiagLinearOperator
from torch import Tensor

from .._support import memory
from .._support.autograd import Function, outside_inference_mode
from .._support.cost import rates_on
from .._support.parallel import exclusively
from .base import BatchChange, Matrix, broadcast_batches, fold_batch, joined_along

_FEW_PRODUCTS = 2048  # Up to this many, adding them up takes less time than starting a sparse product.

# torch warns once that CSR tensors are in beta. Filtering that in each product would reset every show-once warning.
with warnings.catch_warnings(action="ignore"):
    torch.sparse_csr_tensor([0], [], [], (0, 0), device="cpu", check_invariants=False)


class Pattern:
    """Where a sparse matrix has entries: distinct (row, column) pairs in row-major order."""

    def __init__(self, rows: Tensor, columns: Tensor, shape: tuple[int, int]) -> None:
        self.rows = rows.contiguous()
        self.columns = columns.contiguous()
        self.shape = shape
        self.plans: dict[Any, Any] = {}  # What routes derive from the pattern alone.

    def __reduce__(self) -> tuple[Any, ...]:
        return Pattern, (self.rows, self.columns, self.shape)

    def on(self, device: torch.device) -> Pattern:
        if self.rows.device == device:
            return self
        return Pattern(self.rows.to(device), self.columns.to(device), self.shape)

    @cached_property
    @outside_inference_mode
    def row_starts(self) -> Tensor:
        """The R + 1 row pointers of the CSR format: row i has the entries from ``[i]`` up to ``[i + 1]``."""
        return torch.searchsorted(self.rows, torch.arange(self.shape[0] + 1, device=self.rows.device))

    @cached_property
    @outside_inference_mode
    def transposed(self) -> tuple[Pattern, Tensor]:
        """The pattern of the transpose, and the order in which it takes the values."""
        columns, order = self.columns.sort(stable=True)
        return Pattern(columns, self.rows[order], self.shape[::-1]), order

    @cached_property
    @outside_inference_mode
    def compacted(self) -> tuple[Pattern, Tensor]:
        """The pattern without its empty columns, and the columns that remain."""
        used, places = self.columns.unique(return_inverse=True)
        return Pattern(self.rows, places, (self.shape[0], len(used))), used

    @cached_property
    def is_selection(self) -> bool:
        """Whether no row has more than one entry."""
        return bool((self.rows.diff() > 0).all())

    @cached_property
    def is_diagonal(self) -> bool:
        return self.shape[0] == self.shape[1] == len(self.rows) and torch.equal(self.rows, self.columns)

    @cached_property
    @outside_inference_mode
    def _compressed_indices(self) -> tuple[Tensor, Tensor]:
        # MKL takes 32-bit indices, and torch would convert them in every product.
        dtype = torch.int32 if max(*self.shape, len(self.rows)) < 2**31 else torch.int64
        return self.row_starts.to(dtype), self.columns.to(dtype)

    def csr(self, values: Tensor) -> Tensor:
        """torch's CSR tensor with these values on this pattern."""
        starts, columns = self._compressed_indices
        return torch.sparse_csr_tensor(
            starts, columns, values.contiguous(), self.shape, device=values.device, check_invariants=False
        )

    def sample_product(self, left: Tensor, right: Tensor) -> Tensor:
        """The entries of ``left @ right.mT`` that lie on this pattern."""
        chunks = memory.spans(len(self.rows), memory.chunk_length(left.shape[-1], left.device))
        return memory.in_chunks(
            lambda chunk: (left[..., self.rows[chunk], :] * right[..., self.columns[chunk], :]).sum(-1),
            chunks,
            dim=-1,
            requires_grad=left.requires_grad or right.requires_grad,
        )


class Sparse(Matrix):
    """A sparse matrix, or a batch of them on one pattern. ``values`` has shape (..., entries)."""

    _transposed: tuple[int, Sparse] | None = None  # Reordering the values takes longer than a product.

    def __init__(self, values: Tensor, *, pattern: Pattern) -> None:
        self.values = values
        self.pattern = pattern.on(values.device)
        super().__init__(values, pattern=self.pattern)

    @staticmethod
    def from_entries(rows: Tensor, columns: Tensor, values: Tensor, shape: tuple[int, int]) -> Sparse:
        """From entries in any order. Repeated entries add up."""
        keys = rows * shape[1] + columns
        if not (keys.diff() > 0).all():
            keys, places = keys.unique(return_inverse=True)
            values = values.new_zeros(*values.shape[:-1], len(keys)).index_add(-1, places, values)
            rows, columns = keys // shape[1], keys % shape[1]
        return Sparse(values, pattern=Pattern(rows, columns, shape))

    @staticmethod
    def selection(positions: Tensor, length: int, dtype: torch.dtype = torch.float64) -> Sparse:
        """The matrix S with S x = x[positions], for x of this length."""
        rows = torch.arange(len(positions), device=positions.device)
        return Sparse(torch.ones_like(rows, dtype=dtype), pattern=Pattern(rows, positions, (len(rows), length)))

    @staticmethod
    def diagonal_of(values: Tensor) -> Sparse:
        """diag(values), for values of shape (..., N)."""
        positions = torch.arange(values.shape[-1], device=values.device)
        pattern = Pattern(positions, positions, (values.shape[-1], values.shape[-1]))
        pattern.is_diagonal = pattern.is_selection = True
        return Sparse(values, pattern=pattern)

    def _size(self) -> torch.Size:
        return torch.Size((*self.values.shape[:-1], *self.pattern.shape))

    def _matmul(self, rhs: Tensor) -> Tensor:
        if self.pattern.is_diagonal:
            return self.values.unsqueeze(-1) * rhs
        if self.values.dim() == 1 and len(self.values) * rhs.numel() > _FEW_PRODUCTS * rhs.shape[-2]:
            return fold_batch(lambda columns: _SparseProduct.apply(self.pattern, self.values, columns), rhs)
        shape = (*broadcast_batches(self.batch_shape, rhs.shape[:-2]), self.shape[-2], rhs.shape[-1])
        terms = self.values.unsqueeze(-1) * rhs.index_select(-2, self.pattern.columns)
        return rhs.new_zeros(shape).index_add(-2, self.pattern.rows, terms)

    def _t_matmul(self, rhs: Tensor) -> Tensor:
        if self.values.requires_grad or self.values.is_inference() or torch.is_inference_mode_enabled():
            return self._transpose_nonbatch()._matmul(rhs)
        if self._transposed is None or self._transposed[0] != self.values._version:
            self._transposed = self.values._version, self._transpose_nonbatch()
        return self._transposed[1]._matmul(rhs)

    def _transpose_nonbatch(self) -> Sparse:
        pattern, order = self.pattern.transposed
        return Sparse(self.values.index_select(-1, order), pattern=pattern)

    def _rebatch(self, change: BatchChange) -> Sparse:
        return Sparse(change(self.values, 1), pattern=self.pattern)

    def to_dense(self) -> Tensor:
        self._require_dense()
        dense = self.values.new_zeros(self.shape)
        dense[..., self.pattern.rows, self.pattern.columns] = self.values
        return dense

    def has_sparse_form(self) -> bool:
        return True

    def to_sparse(self) -> Sparse:
        return self

    def entry_count(self) -> float:
        return len(self.pattern.rows)

    def product_seconds(self) -> float:
        rates = rates_on(self.device)
        return rates.sparse * self.entry_count() + rates.entry * self.shape[-2]

    def between(self, start: int, stop: int) -> Sparse:
        """A[start:stop]."""
        stop, pattern = max(start, stop), self.pattern
        entries = slice(int(pattern.row_starts[start]), int(pattern.row_starts[stop]))
        part = Pattern(pattern.rows[entries] - start, pattern.columns[entries], (stop - start, pattern.shape[1]))
        return Sparse(self.values[..., entries], pattern=part)

    def placed(self, start: int, height: int) -> Sparse:
        """The (``height``, N) matrix that has A as its rows from ``start`` on, and zeros elsewhere."""
        pattern = Pattern(self.pattern.rows + start, self.pattern.columns, (height, self.shape[-1]))
        return Sparse(self.values, pattern=pattern)

    @staticmethod
    def block_diagonal(blocks: Sequence[Sparse]) -> Sparse:
        rows, columns, height, width = [], [], 0, 0
        for block in blocks:
            rows.append(block.pattern.rows + height)
            columns.append(block.pattern.columns + width)
            height, width = height + block.shape[-2], width + block.shape[-1]
        values = joined_along(-1, [block.values for block in blocks])
        return Sparse(values, pattern=Pattern(torch.cat(rows), torch.cat(columns), (height, width)))

    def squared(self) -> Sparse:
        """The entrywise square A ∘ A."""
        return Sparse(self.values.square(), pattern=self.pattern)

    def times_sparse(self, other: Sparse) -> Sparse:
        """The product of two sparse matrices, differentiable in both."""
        if other.pattern.is_diagonal:
            return Sparse(self.values * other.values.index_select(-1, self.pattern.columns), pattern=self.pattern)
        starts = other.pattern.row_starts[self.pattern.columns]
        counts = other.pattern.row_starts[self.pattern.columns + 1] - starts
        what = "This product of sparse matrices"
        memory.require(int(counts.sum()), 8, on=self.device, what=what, advice="Use fewer rows")
        mine, theirs = ranges(starts, counts)
        values = self.values[..., mine] * other.values[..., theirs]
        shape = (self.shape[-2], other.shape[-1])
        return Sparse.from_entries(self.pattern.rows[mine], other.pattern.columns[theirs], values, shape)

    def plus_sparse(self, other: Sparse) -> Sparse:
        return Sparse.from_entries(
            torch.cat([self.pattern.rows, other.pattern.rows]),
            torch.cat([self.pattern.columns, other.pattern.columns]),
            joined_along(-1, [self.values, other.values]),
            self.pattern.shape,
        )


class Identity(Matrix):
    """The identity. ``like`` is an empty tensor that carries its dtype and device."""

    def __init__(self, like: Tensor, *, length: int) -> None:
        super().__init__(like, length=length)
        self.length = length

    @staticmethod
    def of(length: int, like: Any) -> Identity:
        return Identity(torch.empty(0, dtype=like.dtype, device=like.device), length=length)

    def _size(self) -> torch.Size:
        return torch.Size((self.length, self.length))

    def _matmul(self, rhs: Tensor) -> Tensor:
        return rhs

    _t_matmul = _matmul

    def _transpose_nonbatch(self) -> Identity:
        return self

    def has_sparse_form(self) -> bool:
        return True

    def to_sparse(self) -> Sparse:
        return Sparse.diagonal_of(torch.ones(self.length, dtype=self.dtype, device=self.device))

    def entry_count(self) -> float:
        return self.length

    def product_seconds(self) -> float:
        return 0.0


def explicit(matrix: LinearOperator) -> Sparse | DenseLinearOperator:
    """The matrix written out entry by entry, sparse if it can be."""
    if isinstance(matrix, Matrix):
        return matrix.to_sparse() if matrix.has_sparse_form() else DenseLinearOperator(matrix.to_dense())
    if isinstance(matrix, DiagLinearOperator):
        return Sparse.diagonal_of(matrix.diagonal())
    with exclusively():  # It may be a user's operator.
        return DenseLinearOperator(matrix.to_dense())


def is_selection(matrix: LinearOperator) -> bool:
    """Whether A has at most one entry in each row, so that each (A x)ᵢ is a multiple of one xⱼ."""
    return isinstance(matrix, Identity) or (isinstance(matrix, Sparse) and matrix.pattern.is_selection)


def only_picks(matrix: LinearOperator) -> bool:
    """Whether A x = x[positions]: A is unbatched, needs no gradients, and has a single 1 in each row."""
    fixed = isinstance(matrix, Sparse) and not matrix.requires_grad and matrix.values.shape == matrix.shape[-2:-1]
    return fixed and matrix.pattern.is_selection and bool((matrix.values == 1).all())


def has_no_entries(matrix: LinearOperator) -> bool:
    return isinstance(matrix, Sparse) and not len(matrix.pattern.rows)


def sparse_product(csr: Tensor, rhs: Tensor) -> Tensor:
    """``csr @ rhs`` without gradients, sparing torch's own two passes over the result."""
    result = rhs.new_zeros(csr.shape[0], rhs.shape[1])
    return torch.addmm(result, csr, rhs.detach().contiguous(), out=result)


def ranges(starts: Tensor, counts: Tensor) -> tuple[Tensor, Tensor]:
    """Concatenate ``range(starts[i], starts[i] + counts[i])`` over i, and return each element's i and value.

    For starts (5, 0) and counts (2, 1), these are (0, 0, 1) and (5, 6, 0).
    """
    owners = torch.repeat_interleave(counts)
    shifts = starts - (counts.cumsum(0) - counts)
    return owners, torch.arange(len(owners), device=starts.device) + shifts[owners]


class _SparseProduct(Function):
    """A sparse product whose gradient to the values is never dense, as torch's own is."""

    @staticmethod
    def forward(ctx: Any, pattern: Pattern, values: Tensor, rhs: Tensor) -> Tensor:
        ctx.pattern = pattern
        ctx.save_for_backward(values, rhs if ctx.needs_input_grad[1] else None)
        return sparse_product(pattern.csr(values.detach()), rhs)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        values, rhs = ctx.saved_tensors
        return (
            None,
            ctx.pattern.sample_product(grad, rhs) if ctx.needs_input_grad[1] else None,
            Sparse(values, pattern=ctx.pattern)._t_matmul(grad) if ctx.needs_input_grad[2] else None,
        )
