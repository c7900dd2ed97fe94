"""Complex matrices as real ones, on vectors that hold the real parts and then the imaginary parts."""

from typing import Any

import numpy as np
import scipy.sparse
import torch
from linear_operator import LinearOperator
from torch import Tensor

from .._support.arrays import as_numpy, has_complex_dtype


def is_complex(values: Any) -> bool:
    """Whether a number, array or operator is complex. An operator that states no ``dtype`` is tried on a vector."""
    if hasattr(values, "matvec") and not hasattr(values, "dtype") and len(getattr(values, "shape", ())) == 2:
        values = values.matvec(np.ones(values.shape[1]))
    return has_complex_dtype(values)


def realified(matrix: Any, of_complex: bool) -> Any:
    """[Re B; Im B] for real vectors, or [Re B, −Im B; Im B, Re B] for those ``of_complex`` ones."""
    if getattr(matrix, "requires_grad", False):
        raise TypeError(
            "Got a learned matrix for complex rows; expected a fixed one. Learn its real and imaginary parts as "
            "separate maps, as in `real + 1j * imaginary`."
        )
    if hasattr(matrix, "matvec"):
        return _RealOperator(matrix, of_complex)
    if isinstance(matrix, Tensor) and matrix.layout != torch.strided:
        entries = matrix.to_sparse_coo().coalesce()
        matrix = scipy.sparse.coo_array((as_numpy(entries.values()), as_numpy(entries.indices())), entries.shape)
    if not scipy.sparse.issparse(matrix):
        matrix = np.atleast_2d(as_numpy(matrix.to_dense() if isinstance(matrix, LinearOperator) else matrix))
    blocks = [[matrix.real, -matrix.imag][: 1 + of_complex], [matrix.imag, matrix.real][: 1 + of_complex]]
    if not scipy.sparse.issparse(matrix):
        return np.block(blocks)
    result = scipy.sparse.bmat(blocks, format="csr")
    result.eliminate_zeros()
    return result


class _RealOperator:
    """``realified`` for an operator with ``matvec``, whose ``rmatvec`` is the conjugate transpose."""

    dtype = np.dtype(np.float64)

    def __init__(self, operator: Any, of_complex: bool) -> None:
        if not hasattr(operator, "rmatvec") or len(getattr(operator, "shape", ())) != 2:
            raise TypeError(
                f"matrix is a {type(operator).__name__} with `matvec`; it also needs `rmatvec` and `shape`."
            )
        self._operator, self._of_complex, self._is_complex = operator, of_complex, is_complex(operator)
        self.shape = 2 * operator.shape[0], (1 + of_complex) * operator.shape[1]

    def matvec(self, vector: np.ndarray) -> np.ndarray:
        return self._product(self._operator.matvec, vector if self._of_complex else np.append(vector, 0 * vector))

    def rmatvec(self, vector: np.ndarray) -> np.ndarray:
        return self._product(self._operator.rmatvec, vector)[: self.shape[1]]

    def _product(self, multiply: Any, vector: np.ndarray) -> np.ndarray:
        real, imaginary = vector.reshape(2, -1)
        if not self._is_complex:  # It might drop the imaginary parts, or return the same buffer twice.
            return np.concatenate([np.array(multiply(part)).ravel() for part in (real, imaginary)])
        product = np.ravel(multiply(real + 1j * imaginary))
        return np.concatenate([product.real, product.imag])
