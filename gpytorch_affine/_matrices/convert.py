"""Every kind of matrix that users pass, as a ``LinearOperator``."""

from functools import partial
from typing import Any

import numpy as np
import scipy.sparse
import torch
from linear_operator import LinearOperator
from linear_operator.operators import DenseLinearOperator, DiagLinearOperator
from torch import Tensor

from .._support.arrays import as_finite, as_numpy, as_tensor, listing
from .base import Operator, generic_vector, multiply, multiply_transposed
from .matrix_free import MatrixFree
from .sparse import Sparse, explicit

# Dense input that is mostly zeros is cheaper to treat as sparse, unless its zeros are learned.
_SPARSE_DENSITY = 0.05
_SPARSE_MIN_ENTRIES = 2**16


def is_operator(matrix: Any) -> bool:
    """Whether this is a matrix that is not a plain array."""
    return (
        isinstance(matrix, LinearOperator)
        or scipy.sparse.issparse(matrix)
        or hasattr(matrix, "matvec")
        or (isinstance(matrix, Tensor) and matrix.layout != torch.strided)
    )


def as_matrix(matrix: Any, name: str, dtype: torch.dtype, device: torch.device | None = None) -> LinearOperator:
    """Convert and check a dense or sparse tensor or array, a ``LinearOperator``, or an object with ``matvec``."""
    if not is_operator(matrix):
        operator = _from_dense(as_finite(matrix, name), name)
    elif isinstance(matrix, LinearOperator):
        operator = explicit(matrix) if isinstance(matrix, DiagLinearOperator) else matrix
        if not isinstance(operator, Operator) and holds_a_kernel(operator):
            operator = operator.evaluate_kernel()
    elif isinstance(matrix, Tensor):
        operator = _from_sparse_tensor(matrix, name)
    elif scipy.sparse.issparse(matrix):
        _check_two_dimensions(matrix.shape, name)
        entries = matrix.tocoo()
        rows, columns = (torch.from_numpy(index.astype(np.int64)) for index in (entries.row, entries.col))
        operator = _from_entries(rows, columns, entries.data, matrix.shape, name)
    else:
        operator = _from_products(matrix, name)
        check_adjoint(operator, name=name, tolerance=1e-4)
    return cast(operator, dtype, device)


def holds_a_kernel(operator: Any) -> bool:
    """Whether a lazy GPyTorch kernel is inside. Casting such an operator would cast the user's kernel itself."""
    if not isinstance(operator, LinearOperator) or (isinstance(operator, Operator) and not hasattr(operator, "kernel")):
        return False
    return "kernel" in operator._kwargs or any(map(holds_a_kernel, operator._args))


def cast(operator: LinearOperator, dtype: torch.dtype, device: torch.device | None = None) -> LinearOperator:
    """``operator.to(...)``, keeping the operator and its caches if nothing changes."""
    if device is not None and operator.device != device:
        operator = operator.to(device=device, dtype=operator.dtype)
    return operator if operator.dtype == dtype else operator.to(dtype)


def check_adjoint(matrix: Any, *, tolerance: float = 1e-6, name: str = "matrix") -> float:
    """Check that ``rmatvec`` is the transpose of ``matvec``: ⟨A x, y⟩ = ⟨x, Aᵀ y⟩ for random x and y.

    A wrong adjoint makes A K Aᵀ asymmetric and every posterior wrong. Returns the relative mismatch, and raises
    a ``ValueError`` if that is above ``tolerance``.

    >>> from scipy.sparse.linalg import aslinearoperator
    >>> check_adjoint(aslinearoperator(np.ones((2, 3)))) < 1e-12
    True
    """
    operator = _from_products(matrix, name) if hasattr(matrix, "matvec") else as_matrix(matrix, name, torch.float64)
    random = np.random.default_rng(0)
    x, y = (
        torch.as_tensor(random.standard_normal((length, 4)), device=operator.device)
        for length in operator.shape[:-3:-1]
    )
    forward, backward = y.mT @ multiply(operator, x), multiply_transposed(operator, y).mT @ x
    size = torch.maximum(forward.norm(), backward.norm()).clamp_min(torch.finfo(x.dtype).tiny)
    mismatch = float(as_numpy((forward - backward).norm() / size))
    if not mismatch <= tolerance:
        raise ValueError(
            f"{name} fails the adjoint check: <A x, y> and <x, Aᵀ y> differ by {mismatch:.2g} relative to their "
            f"size; expected at most {tolerance:g}. Make `rmatvec` the exact transpose of `matvec`."
        )
    return mismatch


def _from_dense(dense: Tensor, name: str) -> LinearOperator:
    _check_two_dimensions(dense.shape[-2:], name)
    fixed_and_large = dense.dim() == 2 and not dense.requires_grad and dense.numel() >= _SPARSE_MIN_ENTRIES
    if fixed_and_large and dense.count_nonzero() < _SPARSE_DENSITY * dense.numel():
        return _from_sparse_tensor(dense.to_sparse(), name)
    return DenseLinearOperator(dense)


def _from_sparse_tensor(matrix: Tensor, name: str) -> Sparse:
    _check_two_dimensions(matrix.shape, name)
    entries = (matrix if matrix.is_sparse else matrix.to_sparse_coo()).coalesce()
    rows, columns = entries.indices()
    return _from_entries(rows, columns, entries.values(), matrix.shape, name)


def _from_entries(rows: Tensor, columns: Tensor, values: Any, shape: tuple[int, ...], name: str) -> Sparse:
    values = as_tensor(values, name)
    bad = ~values.isfinite()
    if bad.any():
        places = torch.stack([rows[bad], columns[bad]], -1).tolist()
        raise ValueError(f"{name} is NaN or infinite at index {listing(places)}. Expected finite entries: fix them.")
    return Sparse.from_entries(rows, columns, values.double(), (int(shape[0]), int(shape[1])))


def _from_products(matrix: Any, name: str) -> MatrixFree:
    if not hasattr(matrix, "rmatvec") or not hasattr(matrix, "shape"):
        raise TypeError(f"{name} is a {type(matrix).__name__} with `matvec`; it also needs `rmatvec` and `shape`.")
    _check_two_dimensions(matrix.shape, name)
    size = (int(matrix.shape[0]), int(matrix.shape[1]))
    build = partial(
        MatrixFree, torch.empty(0, dtype=torch.float64), products=(matrix.matvec, matrix.rmatvec), size=size
    )
    try:
        return build(rounds=_computes_in_float32(build()) or _computes_in_float32(build().mT))
    except NotImplementedError as error:
        raise TypeError(f"{name} has no working `rmatvec`; expected products with the transpose. Add it.") from error


def _computes_in_float32(operator: LinearOperator) -> bool:
    """Whether A (3 x) and 3 A x differ by far more than float64's rounding error."""
    probe = generic_vector(operator.shape[-1], operator)
    once, thrice = multiply(operator, torch.stack([probe, 3 * probe], -1)).unbind(-1)
    return bool((thrice - 3 * once).norm() > 1e-11 * thrice.norm())


def _check_two_dimensions(shape: tuple[int, ...], name: str) -> None:
    if len(shape) != 2:
        raise ValueError(
            f"{name} has shape {tuple(shape)}; expected a matrix, (rows, columns). For one row, pass `weights[None]`."
        )
