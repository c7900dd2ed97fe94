"""The posterior of a query, given a Gaussian distribution of the values u at some inducing points."""

from __future__ import annotations

from typing import NamedTuple

import torch
from linear_operator import LinearOperator
from linear_operator.utils.cholesky import psd_safe_cholesky
from torch import Tensor

from .._covariances.algebra import picked, transformed
from .._covariances.base import Covariance, WrappedOperator, in_memory
from .._matrices.base import EVERYTHING, BatchChange, Index, broadcast_batches, multiply, times_vector
from .._matrices.sparse import Identity
from .._support import memory
from .._support.cholesky import whiten
from .covariance import FEW_VALUES, JointDraws, above_rounding, selected_draws

# A cross-covariance up to this size is evaluated once, for both the mean and the variances.
_HELD_ENTRIES = 2**23


class Whitened(NamedTuple):
    """u = E u + L v, with L the ``factor`` of u's prior covariance and v ~ N(mean, root rootᵀ)."""

    factor: Tensor
    mean: Tensor
    root: Tensor

    def under(self, factor: Tensor, shift: Tensor | None = None) -> Whitened:
        """q(u) p′(u) / p(u): what the same evidence gives under a prior p′ with this factor, and a mean moved so far.

        With T = L⁻¹ L′, s = L⁻¹ shift and Λ = S⁻¹ − I, the precision is I + Tᵀ Λ T, and the mean solves for
        Tᵀ (S⁻¹ m − Λ s). If that is no distribution, the whitened values keep theirs.
        """
        change, identity = whiten(self.factor, factor), torch.diag(torch.ones_like(self.mean))
        precision = torch.cholesky_inverse(self.root)
        evidence, pull = precision - identity, precision @ self.mean
        if shift is not None:
            pull = pull - evidence @ whiten(self.factor, shift.unsqueeze(-1)).squeeze(-1)
        if (root := root_of_inverse(identity + change.mT @ evidence @ change)) is None:
            return self._replace(factor=factor)
        return Whitened(factor, root @ (root.mT @ (change.mT @ pull)), root)

    def posterior(
        self, mean: Tensor, prior: Covariance, cross: Covariance, draws: JointDraws | None = None
    ) -> tuple[Tensor, Covariance]:
        """A query's posterior, from its prior and its covariance with u."""
        cross = WrappedOperator(cross.to_dense()) if cross.shape.numel() <= _HELD_ENTRIES else cross
        weights = torch.linalg.solve_triangular(self.factor.mT, self.mean.unsqueeze(-1), upper=True).squeeze(-1)
        return mean + times_vector(cross, weights), VariationalCovariance(
            prior, cross, self.factor, self.root, draws=draws
        )


def root_of_inverse(precision: Tensor) -> Tensor | None:
    """The lower triangular root of a matrix's inverse, or None if it is not positive definite."""
    # Factorising in reverse order makes the factor's inverse a lower triangular root.
    factor, failed = torch.linalg.cholesky_ex(precision.flip(0, 1))
    if failed or not factor.isfinite().all():
        return None
    return torch.linalg.solve_triangular(factor.flip(0, 1).mT, torch.diag(torch.ones_like(factor[0])), upper=False)


def jittered_factor(covariance: Tensor, share: float) -> tuple[Tensor, Tensor]:
    """The Cholesky factor after this share of each variance is added to it, and what was added."""
    variances = covariance.diagonal(dim1=-2, dim2=-1)
    deviations = torch.where(variances > 0, variances, 1.0).sqrt().unsqueeze(-1)
    identity = torch.eye(covariance.shape[-1], dtype=covariance.dtype, device=covariance.device)
    factor = psd_safe_cholesky(covariance / deviations / deviations.mT + share * identity)
    return deviations * factor, share * deviations.squeeze(-1).square()


class VariationalCovariance(Covariance):
    """P − ΦΦᵀ + Φ R Rᵀ Φᵀ with Φ = X L⁻ᵀ, for a prior covariance P and a cross-covariance X with u."""

    is_psd = True

    def __init__(
        self, prior: Covariance, cross: Covariance, factor: Tensor, root: Tensor, *, draws: JointDraws | None = None
    ) -> None:
        super().__init__(prior, cross, factor, root, draws=draws)
        self.prior, self.cross, self.factor, self.root = prior, cross, factor, root
        self._draws = draws

    def _size(self) -> torch.Size:
        return torch.Size((*broadcast_batches(*(part.shape[:-2] for part in self._args)), *self.prior.shape[-2:]))

    def _transpose_nonbatch(self) -> VariationalCovariance:
        return self

    def _update(self, white: Tensor) -> Tensor:
        """(R Rᵀ − I) white."""
        return self.root @ (self.root.mT @ white) - white

    def _from_white(self, white: Tensor) -> Tensor:
        """Φ white."""
        return multiply(self.cross, torch.linalg.solve_triangular(self.factor.mT, white, upper=True))

    def _crossed(self, matrix: LinearOperator) -> Covariance:
        return transformed(matrix, self.cross, Identity.of(self.cross.shape[-1], self))

    def _matmul(self, rhs: Tensor) -> Tensor:
        white = whiten(self.factor, multiply(self.cross.mT, rhs))
        return self.prior._matmul(rhs) + self._from_white(self._update(white))

    def _sandwich(self, left: LinearOperator, right: LinearOperator) -> Tensor:
        first = whiten(self.factor, self._crossed(left).to_dense().mT)
        second = first if right is left else whiten(self.factor, self._crossed(right).to_dense().mT)
        return self.prior.sandwich(left, right) + first.mT @ self._update(second)

    def sandwich_diagonal(self, left: LinearOperator, right: LinearOperator) -> Tensor:
        if right is not left:
            return super().sandwich_diagonal(left, right)
        cross = self._crossed(left)

        def updates(rows: slice) -> Tensor:
            white = whiten(self.factor, cross.dense_rows(rows).mT)
            return (self.root.mT @ white).square().sum(-2) - white.square().sum(-2)

        requires_grad = self.requires_grad or left.requires_grad
        update = memory.in_chunks(updates, cross.row_chunks(), dim=-1, requires_grad=requires_grad)
        prior = self.prior._diagonal() if isinstance(left, Identity) else self.prior.sandwich_diagonal(left, left)
        return above_rounding(prior + update, prior)

    def _diagonal(self) -> Tensor:
        everything = Identity.of(self.shape[-1], self)
        return self.sandwich_diagonal(everything, everything)

    def _select(self, rows: Index, columns: Index) -> Covariance:
        if rows is not columns:
            return picked(self, rows, columns)
        prior, cross = self.prior._getitem(rows, rows), self.cross._getitem(rows, EVERYTHING)
        return VariationalCovariance(
            prior, cross, self.factor, self.root, draws=selected_draws(self._draws, rows, EVERYTHING)
        )

    def _rebatch(self, change: BatchChange) -> VariationalCovariance:
        tensors = (change(part, 2) if part.dim() > 2 else part for part in (self.factor, self.root))
        return VariationalCovariance(change(self.prior, 2), change(self.cross, 2), *tensors)

    def with_dense_cross_covariance(self) -> Covariance:
        return VariationalCovariance(self.prior, in_memory(self.cross), self.factor, self.root)

    def unconditioned(self) -> Covariance:
        return self.prior.unconditioned()

    def draw(self, count: int) -> Tensor:
        if self._draws is None or self.shape[-1] <= FEW_VALUES or self.batch_shape:
            return super().draw(count)
        # Matheron's rule: a prior draw, with its own inducing values exchanged for a draw of the posterior's.
        query, inducing = self._draws(count)
        white = self.root @ self.white_noise(self.root.shape[-1], count)
        return query + self._from_white(white - whiten(self.factor, inducing))
