"""The forms in which a covariance shows its structure to a solver, through ``Covariance.structure(kind)``.

Each form says what becomes of it in a multiple, a sum and a sandwich, so a new one changes no other class.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import Self

import torch
from linear_operator import LinearOperator
from torch import Tensor

from .._matrices.algebra import add, compose, take_rows
from .._matrices.base import is_sparse
from .._matrices.sparse import Identity, explicit, is_selection
from ..maps._functionals import same_support
from .algebra import Sum
from .base import Covariance


class Structure:
    """A form of a covariance. By default it is lost in a multiple, a sum and a sandwich, which then give None."""

    def scaled(self, factor: Tensor) -> Self | None:
        """The form of c C, for c = ``factor``."""
        return None

    @classmethod
    def of_sum(cls, forms: Iterable[Self | None]) -> Self | None:
        """The form of a sum, from the forms of its terms."""
        return None

    @classmethod
    def of_sandwich(cls, left: LinearOperator, inner: Covariance, right: LinearOperator) -> Self | None:
        """The form of L C Rᵀ, for C = ``inner``."""
        return None


@dataclass(frozen=True)
class KroneckerForm(Structure):
    """C = left (C₁ ⊗ C₂ ⊗ …) rightᵀ."""

    left: LinearOperator
    factors: Sequence[Tensor]
    right: LinearOperator

    def scaled(self, factor: Tensor) -> Self | None:
        return None if factor.dim() else replace(self, factors=[factor * self.factors[0], *self.factors[1:]])

    @classmethod
    def of_sandwich(cls, left: LinearOperator, inner: Covariance, right: LinearOperator) -> Self | None:
        if (form := inner.structure(cls)) is None:
            return None
        first = compose(left, form.left)
        symmetric = right is left and form.right is form.left
        return cls(first, form.factors, first if symmetric else compose(right, form.right))


class KroneckerTerm(KroneckerForm):
    """The largest term of C that picks rows and columns from a Kronecker product. C may have other terms."""

    @classmethod
    def of_sum(cls, forms: Iterable[Self | None]) -> Self | None:
        plain = [form for form in forms if form and is_selection(form.left) and is_selection(form.right)]
        return max(plain, key=lambda f: len(explicit(f.left).values) * len(explicit(f.right).values), default=None)


@dataclass(frozen=True)
class LatticeForm(Structure):
    """C ≈ outer L outerᵀ, for a covariance L on a lattice: in a sum, the terms on the largest lattice.

    Attributes:
        cosine_variances: Gives the variance of each cosine coefficient under L, in the lattice's shape.
        is_even: Whether L is the same when any one axis is reversed. If not, the cosine basis is far from its own.
        is_spatial: Whether the axes run through space. If not, only a Kronecker product's own basis suits L.
    """

    outer: LinearOperator
    shape: tuple[int, ...]
    cosine_variances: Callable[[], Tensor]
    is_even: bool = True
    is_spatial: bool = True

    def scaled(self, factor: Tensor) -> Self | None:
        return replace(self, cosine_variances=lambda: factor * self.cosine_variances())

    @classmethod
    def of_sum(cls, forms: Iterable[Self | None]) -> Self | None:
        found = sorted((form for form in forms if form and form.is_spatial), key=lambda form: -form.outer.shape[-1])
        if not found:
            return None
        alike = [form for form in found if form.shape == found[0].shape]
        return replace(
            found[0],
            cosine_variances=lambda: reduce(torch.add, (form.cosine_variances() for form in alike)),
            is_even=all(form.is_even for form in alike),
        )

    @classmethod
    def of_sandwich(cls, left: LinearOperator, inner: Covariance, right: LinearOperator) -> Self | None:
        form = inner.structure(cls) if right is left else None
        return form and replace(form, outer=compose(left, form.outer))


@dataclass(frozen=True)
class OutputForm(Structure):
    """C = outer Σ Cⱼ ⊗ VⱼWⱼᵀ, from ``terms`` (Cⱼ, Vⱼ, Wⱼ)."""

    outer: LinearOperator
    terms: list[tuple[Covariance, Tensor, Tensor]]

    @classmethod
    def of_sum(cls, forms: Iterable[Self | None]) -> Self | None:
        alike: dict[tuple[Tensor, Tensor], list[Covariance]] = {}  # Terms with the same weights are one.
        for form in forms:
            if form is None or not isinstance(form.outer, Identity):
                return None
            for inner, left, right in form.terms:
                alike.setdefault((left, right), []).append(inner)
        return form and cls(form.outer, [(Sum.of(*inners), *weights) for weights, inners in alike.items()])

    @classmethod
    def of_sandwich(cls, left: LinearOperator, inner: Covariance, right: LinearOperator) -> Self | None:
        form = inner.structure(cls) if isinstance(right, Identity) else None
        return form and cls(compose(left, form.outer), form.terms)


@dataclass(frozen=True)
class LatentForm(Structure):
    """C = Σ Uⱼ Mⱼ Uⱼᵀ, from ``terms`` of a tall Uⱼ and a function that gives the dense Mⱼ. Terms may share a U."""

    terms: list[tuple[LinearOperator, Callable[[], Tensor]]]

    @property
    def width(self) -> int:
        """The number of latent values."""
        return sum(factor.shape[-1] for factor in {factor for factor, _ in self.terms})

    def joined(self) -> tuple[LinearOperator, Tensor]:
        """One U and one block-diagonal M, with C = U M Uᵀ."""
        cores: dict[LinearOperator, Tensor] = {}
        for factor, core in self.terms:
            cores[factor] = cores[factor] + core() if factor in cores else core()
        if len(cores) == 1:
            return cores.popitem()
        start, factors, blocks = 0, [], []
        for factor, block in cores.items():
            stop = start + block.shape[-1]
            factors.append(compose(factor, take_rows(Identity.of(self.width, block), slice(start, stop))))
            blocks.append(torch.nn.functional.pad(block, (start, self.width - stop) * 2))
            start = stop
        return reduce(add, factors), reduce(torch.add, blocks)

    def scaled(self, factor: Tensor) -> Self | None:
        def scaled_core(core: Callable[[], Tensor]) -> Callable[[], Tensor]:
            return lambda: factor[..., None, None] * core()

        return type(self)([(tall, scaled_core(core)) for tall, core in self.terms])

    @classmethod
    def of_sum(cls, forms: Iterable[Self | None]) -> Self | None:
        terms = []
        for form in forms:
            if form is None:
                return None
            terms += form.terms
        return cls(terms)

    @classmethod
    def of_sandwich(cls, left: LinearOperator, inner: Covariance, right: LinearOperator) -> Self | None:
        if right is not left:
            return None
        form = inner.structure(cls)
        if form is None or form.width >= left.shape[-1]:
            return cls([(left, inner.to_dense)])
        composed = {factor: compose(left, factor) for factor, _ in form.terms}
        return cls([(composed[factor], core) for factor, core in form.terms])


@dataclass(frozen=True)
class LocalForm(Structure):
    """C = left Σⱼ Kⱼ(first, pointsⱼ) rightⱼᵀ with sparse sides, which says where its rows and columns lie.

    Attributes:
        rights: Each rightⱼ with its points.
        units: For each kernel that is known to be smooth, a length on each axis over which it changes about equally.
    """

    left: LinearOperator
    first: Tensor
    rights: list[tuple[LinearOperator, Tensor]]
    units: list[Tensor]

    def scaled(self, factor: Tensor) -> Self | None:
        return self

    @classmethod
    def of_sum(cls, forms: Iterable[Self | None]) -> Self | None:
        total = None
        for form in forms:
            if form is None or (total is not None and not total._has_rows_of(form)):
                return None
            total = (
                form
                if total is None
                else cls(form.left, form.first, total.rights + form.rights, total.units + form.units)
            )
        return total

    def _has_rows_of(self, other: LocalForm) -> bool:
        same = self.left is other.left or (isinstance(self.left, Identity) and isinstance(other.left, Identity))
        return same and same_support(self.first, other.first)

    @classmethod
    def of_sandwich(cls, left: LinearOperator, inner: Covariance, right: LinearOperator) -> Self | None:
        form = inner.structure(cls) if is_sparse(left) and is_sparse(right) else None
        if form is None:
            return None
        rights = [(compose(right, matrix), points) for matrix, points in form.rights]
        return replace(form, left=compose(left, form.left), rights=rights)
