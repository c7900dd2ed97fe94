"""Where the rows and columns of a covariance lie, for solvers that work with each row's neighbours."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import partial, reduce
from typing import Self

import torch
from linear_operator import LinearOperator
from torch import Tensor

from .._matrices.algebra import MatrixSum, Product, explicit_once
from .._matrices.base import entry_count, is_sparse, multiply
from .._matrices.lattice import Filter, Kronecker
from .._matrices.sparse import Identity, Sparse
from .base import Covariance
from .structure import Structure

_OVERLAP = 3  # Overlapping rows in a small block read about this many times their share of the points.


@dataclass(frozen=True)
class Places(Structure):
    """The places of C's rows and columns. Nothing is computed until it is called for.

    Attributes:
        rows, columns: Give each one's Σ |a| (1, x, x²) over the points x that it reads, (N, 1 + 2D).
        unit: Gives a length on each axis over which the kernel changes about equally, (D,).
        dimension: D.
        entry_seconds: The time of an entry of ``Covariance.submatrices``.
    """

    rows: Callable[[], Tensor]
    columns: Callable[[], Tensor]
    unit: Callable[[], Tensor]
    dimension: int
    entry_seconds: float

    def through(self, left: LinearOperator, right: LinearOperator) -> Self | None:
        """The places of L C Rᵀ, at the same cost for an entry. None unless both matrices are sparse."""
        if not is_sparse(left) or not is_sparse(right):
            return None
        return replace(self, rows=partial(_through, left, self.rows), columns=partial(_through, right, self.columns))

    def transposed(self) -> Self:
        return replace(self, rows=self.columns, columns=self.rows)

    def scaled(self, factor: Tensor) -> Self | None:
        return self

    @classmethod
    def of_sum(cls, forms: Iterable[Self | None]) -> Self | None:
        """The first term that has places says which coordinates count."""
        if not (found := list(filter(None, forms))):
            return None
        alike = [form for form in found if form.dimension == found[0].dimension]
        return replace(
            found[0],
            rows=partial(_added, [form.rows for form in alike]),
            columns=partial(_added, [form.columns for form in alike]),
            entry_seconds=sum(form.entry_seconds for form in found),
        )

    @classmethod
    def of_sandwich(cls, left: LinearOperator, inner: Covariance, right: LinearOperator) -> Self | None:
        form = inner.structure(cls)
        if form is None or (form := form.through(left, right)) is None:
            return None
        return replace(form, entry_seconds=form.entry_seconds * _points_for_each(left) * _points_for_each(right))


def point_moments(points: Tensor) -> Tensor:
    """(1, x, x²) for each point."""
    return torch.cat([torch.ones_like(points[:, :1]), points, points.square()], -1).detach()


def outer_moments(first: Tensor, second: Tensor) -> Tensor:
    """The moments of each of some rows crossed with each of some others, on further coordinates."""
    one, two = first.unsqueeze(1), second.unsqueeze(0)
    left, right = (one[..., 1:] * two[..., :1]).chunk(2, -1), (one[..., :1] * two[..., 1:]).chunk(2, -1)
    return torch.cat([one[..., :1] * two[..., :1], left[0], right[0], left[1], right[1]], -1).flatten(0, 1)


def centres_and_widths(moments: Tensor) -> tuple[Tensor, Tensor]:
    """The means of the rows' points, and √12 times their standard deviations, each (N, D).

    A row that reads nothing is put at the mean of the others.
    """
    centres, squares = (moments[:, 1:] / moments[:, :1]).chunk(2, -1)
    variances = (squares - centres.square() - 1e-14 * squares).nan_to_num().clamp_min(0)
    return centres.where(centres.isfinite(), centres.nanmean(0).nan_to_num()), (12 * variances).sqrt()


def _points_for_each(matrix: LinearOperator) -> float:
    """About how many distinct points a small block reads for each of its rows."""
    rows, columns = matrix.shape[-2:]
    return min(entry_count(matrix), _OVERLAP * max(rows, columns)) / max(1, rows)


def _added(terms: list[Callable[[], Tensor]]) -> Tensor:
    return reduce(torch.add, (moments() for moments in terms))


@torch.no_grad()
def _through(matrix: LinearOperator, moments: Callable[[], Tensor]) -> Tensor:
    return multiply(absolute(matrix), moments())


def absolute(matrix: LinearOperator) -> LinearOperator:
    """|A| for a sparse A, or the same of each of its factors and terms."""
    match matrix:
        case Identity():
            return matrix
        case Product():
            return Product(absolute(matrix.outer), absolute(matrix.inner))
        case MatrixSum():
            return MatrixSum(*map(absolute, matrix.terms))
        case Kronecker():
            return Kronecker(*map(absolute, matrix.factors))
        case Filter():
            return Filter(matrix.taps.abs(), lattice=matrix.lattice, stride=matrix.stride)
    entries = explicit_once(matrix)
    return Sparse(entries.values.abs(), pattern=entries.pattern)
