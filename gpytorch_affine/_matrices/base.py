"""The ``LinearOperator`` protocol, implemented once for all of this package's operators."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from types import MappingProxyType
from typing import Any

import numpy as np
import torch
from linear_operator import LinearOperator
from linear_operator.operators import DenseLinearOperator, DiagLinearOperator
from torch import Tensor

from .._support import memory
from .._support.cost import rates_on
from .._support.parallel import exclusively

Index = slice | Tensor
EVERYTHING = slice(None)

_NOT_STORED = ("_memoize_cache", "_written_out", "_entries", "dense_root", "shape", "batch_shape", "dtype", "device")

# Takes a tensor or operator and its number of non-batch dimensions, and returns it with other batch dimensions.
BatchChange = Callable[[Any, int], Any]


def cache_of(operator: Any) -> dict[Any, Any]:
    """A dict that lives as long as the operator. It is linear_operator's own cache, and is not pickled with ours."""
    return vars(operator).setdefault("_memoize_cache", {})


def is_everything(index: Index, length: int) -> bool:
    return isinstance(index, slice) and index.indices(length) == (0, length, 1)


def as_positions(index: Index, length: int, device: torch.device) -> Tensor:
    """An index along an axis of this length, as a vector of positions."""
    if isinstance(index, Tensor):
        return index.to(device)
    positions = range(length)[index]
    return positions.start + positions.step * torch.arange(len(positions), device=device)


def batch_change(batch_shape: torch.Size, change: BatchChange) -> BatchChange:
    """Wrap ``change`` so that each part is first expanded to ``batch_shape``, to which it may only broadcast."""

    def apply(part: Any, event_dims: int) -> Any:
        full_shape = (*batch_shape, *part.shape[part.dim() - event_dims :])
        return change(part if part.shape == full_shape else part.expand(torch.Size(full_shape)), event_dims)

    return apply


def broadcast_batches(*shapes: torch.Size) -> torch.Size:
    """``torch.broadcast_shapes``, whose first call would spend half a second importing SymPy."""
    if not any(shapes):
        return torch.Size()
    return torch.Size(np.broadcast_shapes(*shapes))


def expanded(tensor: Tensor, shape: torch.Size) -> Tensor:
    return tensor if tensor.shape == shape else tensor.expand(shape)


def joined_along(dim: int, parts: Sequence[Tensor]) -> Tensor:
    """``torch.cat`` along a negative ``dim``, with the dimensions before it broadcast."""
    batch_shape = broadcast_batches(*[part.shape[:dim] for part in parts])
    return torch.cat([part.expand(*batch_shape, *part.shape[dim:]) for part in parts], dim)


def generic_vector(length: int, like: Any) -> Tensor:
    """The probe vector cos(i²): deterministic, of unit size, and with no pattern that a matrix could cancel."""
    return torch.arange(length, dtype=torch.float64, device=like.device).square().cos()


def fold_batch(multiply: Callable[[Tensor], Tensor], rhs: Tensor) -> Tensor:
    """A rhs for an unbatched A and ``rhs`` of shape (..., N, k), in one product: the batch is folded into columns."""
    if rhs.dim() == 2:
        return multiply(rhs)
    columns = rhs.movedim(-2, 0)
    product = multiply(columns.flatten(1))
    return product.reshape(len(product), *columns.shape[1:]).movedim(0, -2)


class Kept:
    """``functools.cached_property`` without its lock before Python 3.12, on which nested uses could block threads."""

    def __init__(self, compute: Callable[[Any], Any]) -> None:
        self._compute = compute

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        if instance is None:
            return self
        value = instance.__dict__[self._name] = self._compute(instance)
        return value


class Operator(LinearOperator):
    """An operator that is differentiated by plain autograd and indexed like a tensor.

    Besides ``_matmul``, ``_size`` and ``_transpose_nonbatch``, subclasses give ``_select`` and ``_rebatch``.
    """

    def _select(self, rows: Index, columns: Index) -> LinearOperator:
        """The submatrix of these rows and columns."""
        raise NotImplementedError

    def _rebatch(self, change: BatchChange) -> LinearOperator:
        """This operator with ``change`` applied to the batch dimensions of its parts."""
        raise NotImplementedError

    # linear_operator derives these anew at each use, through every level of nesting.
    shape = Kept(lambda self: self._size())
    batch_shape = Kept(lambda self: self.shape[:-2])
    dtype = Kept(lambda self: self._args[0].dtype)
    device = Kept(lambda self: self._args[0].device)

    _args: tuple[Any, ...] = ()
    _differentiable_kwargs: Mapping[str, Any] = MappingProxyType({})

    def __init__(self, *parts: Any, **options: Any) -> None:
        """``parts`` are tensors and operators, and ``options`` are anything else."""
        self._args, self._nondifferentiable_kwargs = parts, options

    @property
    def mT(self) -> LinearOperator:
        return self._transpose_nonbatch()

    def ndimension(self) -> int:
        return len(self.shape)

    def _any_part_requires_grad(self) -> bool:
        # linear_operator asks each part twice, which doubles the work with each level of nesting.
        return any(part.requires_grad for part in (*self._args, *self._differentiable_kwargs.values()))

    requires_grad = property(_any_part_requires_grad, LinearOperator.requires_grad.fset)

    def evaluate_kernel(self) -> LinearOperator:
        return self

    def matmul(self, other: Tensor | LinearOperator) -> Tensor | LinearOperator:
        if not isinstance(other, Tensor) or other.shape[max(0, other.dim() - 2)] != self.shape[-1]:
            return super().matmul(other)
        return self._matmul(other.unsqueeze(-1)).squeeze(-1) if other.dim() == 1 else self._matmul(other)

    def __matmul__(self, other: Any) -> Tensor | LinearOperator:
        return self.matmul(other) if isinstance(other, Tensor | LinearOperator) else NotImplemented

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in self.__dict__.items() if name not in _NOT_STORED}

    def __getitem__(self, index: Any) -> Tensor | LinearOperator:
        parts = list(index) if isinstance(index, tuple) else [index]
        ellipsis = next((place for place, part in enumerate(parts) if part is Ellipsis), len(parts))
        del parts[ellipsis : ellipsis + 1]
        parts[ellipsis:ellipsis] = [EVERYTHING] * (self.dim() - len(parts))
        if len(parts) != self.dim():
            raise IndexError(f"Got {len(parts)} indices for an operator of shape {tuple(self.shape)}.")
        *batch, rows, columns = (normal_index(part, length) for part, length in zip(parts, self.shape, strict=True))
        if isinstance(rows, slice) and isinstance(columns, slice) and not batch:
            return self._getitem(rows, columns)
        if not isinstance(rows, int) and not isinstance(columns, int):
            return LinearOperator.__getitem__(self, (*batch, rows, columns))
        # linear_operator misplaces the axis of an integer that comes with index tensors.
        narrow = [slice(part, part + 1) if isinstance(part, int) else EVERYTHING for part in (rows, columns)]
        rest = [0 if isinstance(part, int) else part for part in (rows, columns)]
        return self._select(*narrow).to_dense()[(*batch, *rest)]

    def _getitem(self, row_index: Index, col_index: Index, *batch_indices: Any) -> LinearOperator:
        result = self
        if not all(isinstance(part, slice) and part == EVERYTHING for part in batch_indices):
            result = self._map_batches(lambda part, event_dims: part[(*batch_indices, *[EVERYTHING] * event_dims)])
        if is_everything(row_index, self.shape[-2]) and is_everything(col_index, self.shape[-1]):
            return result
        if isinstance(row_index, slice) and isinstance(col_index, slice):
            same = range(self.shape[-1])[row_index] == range(self.shape[-1])[col_index]
        else:
            same = torch.equal(*(as_positions(part, self.shape[-1], self.device) for part in (row_index, col_index)))
        # One index object for both sides tells `_select` that a symmetric operator stays symmetric.
        return result._select(row_index, row_index if same and self.is_square else col_index)

    def _get_indices(self, row_index: Tensor, col_index: Tensor, *batch_indices: Tensor) -> Tensor:
        """The entries at these indices, read from dense blocks of the distinct rows and columns among them."""
        indices = torch.broadcast_tensors(*batch_indices, row_index, col_index)
        *batch, rows, columns = (index.flatten() for index in indices)

        def entries(chunk: slice) -> Tensor:
            distinct_rows, row_places = rows[chunk].unique(return_inverse=True)
            distinct_columns, column_places = columns[chunk].unique(return_inverse=True)
            block = self._select(distinct_rows, distinct_columns).to_dense()
            return block[(*(index[chunk] for index in batch), row_places, column_places)]

        fills_a_block = len(rows.unique()) * len(columns.unique()) <= 4 * len(rows)
        chunks = memory.spans(len(rows), max(1, len(rows)) if fills_a_block else memory.tile_size(self.device))
        return memory.in_chunks(entries, chunks, dim=0, requires_grad=self.requires_grad).view(indices[0].shape)

    def _expand_batch(self, batch_shape: torch.Size) -> LinearOperator:
        if tuple(batch_shape) == self.batch_shape:
            return self
        return self._rebatch(batch_change(torch.Size(batch_shape), lambda part, event_dims: part))

    def _unsqueeze_batch(self, dim: int) -> LinearOperator:
        return self._map_batches(lambda part, event_dims: part.unsqueeze(dim))

    def _permute_batch(self, *dims: int) -> LinearOperator:
        return self._map_batches(lambda part, event_dims: part.permute(*dims, *range(len(dims), part.dim())))

    def _map_batches(self, change: BatchChange) -> Operator:
        """This operator with ``change`` applied to its parts, once they are expanded to its batch shape."""
        return self._rebatch(batch_change(self.batch_shape, change))

    def _require_dense(self) -> None:
        """Raise if the dense matrix would pass the memory limit."""
        what = f"A dense matrix of shape {tuple(self.shape)}"
        memory.require(
            *self.shape,
            on=self.device,
            what=what,
            advice="Use `.variance`, `.rsample()` or products with it, ask for fewer rows",
        )


def normal_index(index: Any, length: int) -> int | Index:
    """An index along one axis as a non-negative integer, a forward slice or a tensor of non-negative positions."""
    if isinstance(index, slice):
        positions = range(length)[index]
        if positions.step < 0:
            return torch.tensor(positions, dtype=torch.long)
        return EVERYTHING if len(positions) == length else slice(positions.start, positions.stop, index.step)
    tensor = index if isinstance(index, Tensor) else torch.from_numpy(np.array(index))
    if tensor.dtype == torch.bool:
        if tensor.shape != (length,):
            raise IndexError(
                f"Got a mask of shape {tuple(tensor.shape)}; expected one entry for each of {length} rows."
            )
        return tensor.nonzero().squeeze(-1)
    if tensor.is_floating_point() and tensor.numel():
        raise TypeError(f"Got an index of type {tensor.dtype}; expected integers, a slice or a boolean mask.")
    tensor = tensor.long()
    outside = (tensor < -length) | (tensor >= length)
    if outside.any():
        raise IndexError(f"Index {int(tensor[outside][0])} is out of range for an axis of length {length}.")
    tensor = torch.where(tensor < 0, tensor + length, tensor)
    return tensor if tensor.dim() else int(tensor)


class Matrix(Operator):
    """A structured matrix A of shape (..., R, N), such as a map's.

    Subclasses give ``_matmul`` (A x), ``_t_matmul`` (Aᵀ y) and ``_size``. Those that are sparse, or whose cost is
    known, also override the four methods below. Callers use the functions ``is_sparse``, ``explicit``, ``entry_count``
    and ``product_seconds``, which take any ``LinearOperator``.
    """

    def has_sparse_form(self) -> bool:
        """Whether the matrix can be written out as a ``Sparse``, by ``to_sparse``."""
        return False

    def to_sparse(self) -> Matrix:
        raise NotImplementedError

    def entry_count(self) -> float:
        """About how many entries the matrix has when it is written out."""
        return self.shape[-2:].numel()

    def product_seconds(self) -> float:
        """The estimated time of a product, for each of many vectors. By default it is that of an FFT."""
        return rates_on(self.device).fft * sum(self.shape[-2:])

    def _transpose_nonbatch(self) -> LinearOperator:
        return Transposed(self)

    # These operators are sliced through `algebra.take_rows`; foreign callers get linear_operator's general ways.
    _getitem = LinearOperator._getitem
    _get_indices = LinearOperator._get_indices
    __getitem__ = LinearOperator.__getitem__

    def _rebatch(self, change: BatchChange) -> LinearOperator:
        parts = [change(part, 2) if part.batch_shape else part for part in self._args]
        return type(self)(*parts, **self._kwargs)

    def _expand_batch(self, batch_shape: torch.Size) -> LinearOperator:
        if self.batch_shape or not batch_shape:
            return super()._expand_batch(batch_shape)
        return LinearOperator._expand_batch(self, batch_shape)

    def to_dense(self) -> Tensor:
        self._require_dense()
        rows, columns = self.shape[-2:]
        identity = torch.eye(min(rows, columns), dtype=self.dtype, device=self.device)
        return self._t_matmul(identity).mT if rows < columns else self._matmul(identity)


class Transposed(Matrix):
    """Aᵀ."""

    def __init__(self, matrix: LinearOperator) -> None:
        super().__init__(matrix)
        self.matrix = matrix

    def _size(self) -> torch.Size:
        return torch.Size((*self.matrix.batch_shape, *self.matrix.shape[:-3:-1]))

    def _matmul(self, rhs: Tensor) -> Tensor:
        return self.matrix._t_matmul(rhs)

    def _t_matmul(self, rhs: Tensor) -> Tensor:
        return self.matrix._matmul(rhs)

    def _transpose_nonbatch(self) -> LinearOperator:
        return self.matrix


def multiply(operator: LinearOperator, rhs: Tensor) -> Tensor:
    """``operator @ rhs`` for a matrix ``rhs``, without linear_operator's checks and rebuilding where possible."""
    if isinstance(operator, (Operator, DenseLinearOperator)):
        return operator._matmul(rhs)
    # linear_operator's backward pass reads its saved tensors twice, so they must stay out of any checkpoint.
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: tensor, lambda tensor: tensor), exclusively():
        return operator @ rhs


def multiply_transposed(operator: LinearOperator, rhs: Tensor) -> Tensor:
    """``operator.mT @ rhs`` for a matrix ``rhs``."""
    return operator._t_matmul(rhs) if isinstance(operator, Operator) else multiply(operator.mT, rhs)


def times_vector(operator: LinearOperator, vector: Tensor) -> Tensor:
    """A v, of shape (..., R), for vectors v of shape (..., N)."""
    return multiply(operator, vector.unsqueeze(-1)).squeeze(-1)


def is_sparse(matrix: LinearOperator) -> bool:
    """Whether ``explicit`` gives a ``Sparse`` for this operator."""
    return matrix.has_sparse_form() if isinstance(matrix, Matrix) else isinstance(matrix, DiagLinearOperator)


def entry_count(matrix: LinearOperator) -> float:
    """About how many entries ``explicit`` would hold, without writing them out."""
    if isinstance(matrix, Matrix):
        return matrix.entry_count()
    return matrix.shape[-1] if isinstance(matrix, DiagLinearOperator) else matrix.shape[-2:].numel()


def product_seconds(matrix: LinearOperator) -> float:
    """The estimated time of a product with this operator or its transpose, for each of many vectors."""
    if isinstance(matrix, Matrix):
        return matrix.product_seconds()
    (rows, columns), rates = matrix.shape[-2:], rates_on(matrix.device)
    if isinstance(matrix, DenseLinearOperator):
        return 2 * rates.flop * rows * columns + rates.entry * rows
    return rates.fft * (rows + columns)  # A user's operator is taken to be as fast as an FFT.
