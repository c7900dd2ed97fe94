"""A covariance that is a Kronecker product over the axes of a lattice."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import cached_property, partial, reduce
from typing import Any

import torch
from linear_operator import LinearOperator
from torch import Tensor

from .._matrices.lattice import along_axes, outer_product, unravel
from .._matrices.sparse import Identity
from .._support.cost import Cost, rates_on
from .base import WrappedOperator
from .cosine import cosine_transform
from .lattice import OnLattice, lattice_cost
from .places import Places
from .structure import KroneckerForm, LatticeForm


def kronecker_cost(
    shapes: Sequence[Sequence[int]], left: LinearOperator, right: LinearOperator, lookups: bool = True
) -> Cost:
    """The cost of L (C₁ ⊗ C₂ ⊗ …) Rᵀ for factors of these shapes: a product and two passes along each axis."""
    rates, cells = rates_on(left.device), max(left.shape[-1], right.shape[-1])
    product = cells * sum(2 * rates.flop * min(shape) + 3 * rates.entry for shape in shapes)
    return lattice_cost(left, right, product, 1.0, lookups)


def cosine_variances(factors: Sequence[Tensor]) -> Tensor:
    return outer_product([cosine_transform(cosine_transform(factor).mT).diagonal() for factor in factors])


class KroneckerProduct(OnLattice):
    """C₁ ⊗ C₂ ⊗ …, whose ``factors`` are tensors or covariances."""

    factors: Sequence[Any]

    def cost(self, left: LinearOperator, right: LinearOperator, lookups: bool = True) -> Cost:
        return kronecker_cost([factor.shape for factor in self.factors], left, right, lookups)

    def _size(self) -> torch.Size:
        return torch.Size(math.prod(factor.shape[dim] for factor in self.factors) for dim in (0, 1))

    def _diagonal(self) -> Tensor:
        if not all(factor.shape[0] == factor.shape[1] for factor in self.factors):
            return super()._diagonal()
        return outer_product([factor.diagonal() for factor in self.factors]).flatten()

    def _by_factor(self, rows: Tensor, columns: Tensor) -> list[list[Tensor]]:
        """These rows and these columns, each as one index into each factor."""
        return [unravel(index, [f.shape[dim] for f in self.factors]) for dim, index in enumerate((rows, columns))]


class KroneckerCovariance(KroneckerProduct):
    """C₁ ⊗ C₂ ⊗ …, from dense factors."""

    def __init__(self, *factors: Tensor, symmetric: bool, places: Places | None = None) -> None:
        super().__init__(*factors, symmetric=symmetric, places=places)
        self.factors, self._places = factors, places
        self.is_psd = symmetric

    def routes(self) -> set[str]:
        return {"kronecker"}

    def _transpose_nonbatch(self) -> KroneckerCovariance:
        if self.is_psd:
            return self
        places = self._places and self._places.transposed()
        return KroneckerCovariance(*(factor.mT for factor in self.factors), symmetric=False, places=places)

    def _matmul(self, rhs: Tensor) -> Tensor:
        return along_axes(self.factors, rhs)

    def _entries(self, rows: Tensor, columns: Tensor) -> Tensor:
        pairs = zip(self.factors, *self._by_factor(rows, columns), strict=True)
        if rows.dim() == 1:  # Whole rows are copied much faster than single entries, and so are their gradients.
            return reduce(torch.mul, (factor.index_select(1, j).index_select(0, i) for factor, i, j in pairs))
        return reduce(torch.mul, (factor[i.unsqueeze(-1), j.unsqueeze(-2)] for factor, i, j in pairs))

    def structure(self, kind: Any) -> Any:
        if kind is Places:
            return self._places
        left = Identity.of(self.shape[0], self)
        if issubclass(kind, KroneckerForm):
            return kind(left, self.factors, left if self.is_psd else Identity.of(self.shape[1], self))
        shape = tuple(map(len, self.factors))
        return LatticeForm(left, shape, partial(cosine_variances, self.factors)) if kind is LatticeForm else None

    @cached_property
    def _roots(self) -> list[Tensor]:
        return [WrappedOperator(factor).dense_root[0] for factor in self.factors]

    def draw(self, count: int) -> Tensor:
        return along_axes(self._roots, self.white_noise(self.shape[0], count))
