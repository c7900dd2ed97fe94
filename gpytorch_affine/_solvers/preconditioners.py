"""Approximations M ≈ S that are cheap to invert, for conjugate gradients."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import torch
from linear_operator import LinearOperator
from torch import Tensor

from .. import _memory
from .._matrices.algebra import explicit
from .._matrices.sparse import Identity, is_selection
from .cosine import cosine_transform, inverse_cosine_transform
from .kronecker import eigenbasis

_LOW_RANK = 256
_LONGEST_DENSE_AXIS = 512  # Up to here a matrix product is a faster cosine transform than an FFT.


class Preconditioner:
    """Vectors are rows here, (count, R), so that each is contiguous."""

    largest: Tensor
    """About the largest eigenvalue of S."""

    def solve(self, residuals: Tensor) -> Tensor:
        raise NotImplementedError

    def probes(self, count: int) -> tuple[Tensor, Tensor]:
        """u ≈ M^(−1/2) z and v ≈ M^(1/2) z, with Σ v uᵀ = I in expectation. They are the same in every call."""
        raise NotImplementedError

    def logdet(self) -> Tensor | None:
        """log det M, if it is known."""
        raise NotImplementedError


def choose_preconditioner(operator: LinearOperator) -> Preconditioner:
    """The eigenbasis of a Kronecker product, else the cosine basis of a lattice, else a low-rank approximation."""
    signal, noise = operator.split_noise()
    noise = torch.zeros(operator.shape[-1], dtype=operator.dtype, device=operator.device) if noise is None else noise
    if signal is not None:
        form = signal.kronecker_form()
        if form is not None and form.left is form.right and _covers_a_lattice(form.left):
            vectors, values = eigenbasis(form.factors)
            forward = partial(_along_axes, [each.mT for each in vectors])
            return OnLattice(operator, form.left, values, noise, forward, partial(_along_axes, vectors))
        cosines = signal.cosine_form()
        if cosines is not None and _covers_a_lattice(cosines.outer):
            return OnLattice(operator, cosines.outer, cosines.variances, noise, *_cosine_pair(cosines.variances))
    return LowRank(operator, noise)


def _covers_a_lattice(outer: LinearOperator) -> bool:
    """Whether most rows are one cell each, and no cell is used twice."""
    if not is_selection(outer) or outer.batch_shape:
        return False
    pattern = explicit(outer).pattern
    return pattern.transposed[0].is_selection and 2 * len(pattern.rows) > pattern.shape[0]


def _along_axes(factors: list[Tensor], vectors: Tensor) -> Tensor:
    values = vectors
    for factor in factors:  # Each step moves the axis that it has multiplied to the end.
        values = values.view(len(vectors), len(factor), -1).mT @ factor.mT
    return values.view(vectors.shape)


def _cosine_pair(lattice: Tensor) -> tuple[Callable[[Tensor], Tensor], Callable[[Tensor], Tensor]]:
    if max(lattice.shape) <= _LONGEST_DENSE_AXIS:
        bases = [cosine_transform(torch.diag(lattice.new_ones(length))) for length in lattice.shape]
        return partial(_along_axes, [basis.mT for basis in bases]), partial(_along_axes, bases)
    return partial(_by_fft, cosine_transform, lattice.shape), partial(_by_fft, inverse_cosine_transform, lattice.shape)


def _by_fft(transform: Callable[[Tensor], Tensor], shape: torch.Size, vectors: Tensor) -> Tensor:
    fields = vectors.unflatten(1, shape)
    for _ in shape:
        fields = transform(fields).movedim(-1, 1).contiguous()
    return fields.flatten(1)


def coloured_signs(order: Tensor, count: int) -> Tensor:
    """Vectors of random signs on disjoint sets of positions, dealt out in this order.

    Their quadratic forms add up to a trace, with errors only from pairs of positions that share a vector.
    """
    generator = torch.Generator().manual_seed(0)
    signs = torch.randint(2, order.shape, generator=generator, device="cpu").to(order.device, torch.float64) * 2 - 1
    vectors = signs.new_zeros(min(count, len(order)), len(order))
    vectors[torch.arange(len(order), device=order.device) % len(vectors), order] = signs
    return vectors


class OnLattice(Preconditioner):
    """M⁻¹ = E Qᵀ Λ⁻¹ Q Eᵀ for the rows that E picks from a lattice, and the inverse variance for any others."""

    def __init__(
        self,
        operator: LinearOperator,
        outer: LinearOperator,
        variances: Tensor,
        noise: Tensor,
        forward: Callable[[Tensor], Tensor],
        backward: Callable[[Tensor], Tensor],
    ) -> None:
        self._forward, self._backward, self._is_whole = forward, backward, isinstance(outer, Identity)
        picks = explicit(outer)
        self._rows, self._cells = picks.pattern.rows, picks.pattern.columns
        self._gains = torch.where(picks.values == 0, 1.0, picks.values)
        self._others = (picks.pattern.row_starts.diff() == 0).nonzero().squeeze(-1)
        self._other_variances = (
            operator._select(self._others, self._others).diagonal() if len(self._others) else noise[:0]
        )

        signal = variances.flatten().clamp_min(1e-15 * variances.max())
        frequencies = torch.meshgrid(
            *(torch.arange(n, device=noise.device) / n for n in variances.shape), indexing="ij"
        )
        self._mode_order = torch.stack(frequencies).square().sum(0).flatten().argsort(stable=True)
        missing = len(signal) - len(self._cells)
        # With cells missing, as many of the weakest modes cannot be told from the others.
        floor = _MASK_FLOOR * signal.kthvalue(missing).values if missing else 0
        self._values = signal + floor + (noise[self._rows] / self._gains.square()).median()
        self.largest = self._values.max() * self._gains.square().max()

    def _on_cells(self, vectors: Tensor) -> Tensor:
        if self._is_whole:
            return vectors.contiguous()
        fields = vectors.new_zeros(len(vectors), len(self._values))
        return fields.index_copy_(1, self._cells, vectors.index_select(1, self._rows) / self._gains)

    def _on_rows(self, fields: Tensor, gains: Tensor, others: Tensor) -> Tensor:
        if self._is_whole:
            return fields
        vectors = fields.new_empty(len(fields), len(self._rows) + len(self._others))
        vectors.index_copy_(1, self._rows, fields.index_select(1, self._cells) * gains)
        return vectors.index_copy_(1, self._others, others)

    def solve(self, residuals: Tensor) -> Tensor:
        fields = self._backward(self._forward(self._on_cells(residuals)).div_(self._values))
        return self._on_rows(fields, 1 / self._gains, residuals[:, self._others] / self._other_variances)

    def probes(self, count: int) -> tuple[Tensor, Tensor]:
        # Neighbouring modes are the most strongly coupled, so they go to different probes.
        cells = len(self._values)
        order = torch.cat([self._mode_order, cells + torch.arange(len(self._others), device=self._others.device)])
        modes, others = coloured_signs(order, count).split([cells, len(self._others)], 1)
        u, v = (
            self._on_rows(
                self._backward(modes * self._values**power),
                self._gains ** (2 * power),
                others * self._other_variances**power,
            )
            for power in (-0.5, 0.5)
        )
        return u, v

    def logdet(self) -> Tensor | None:
        if len(self._cells) < len(self._values):
            return None
        return self._values.log().sum() + self._gains.square().log().sum() + self._other_variances.log().sum()


_MASK_FLOOR = 1.0


class LowRank(Preconditioner):
    """M = D^½ (Q Λ Qᵀ + λ (I − Q Qᵀ)) D^½, from the leading eigenvectors of S on the scale D of its noise."""

    def __init__(self, operator: LinearOperator, noise: Tensor) -> None:
        rows = len(noise)
        rank = min(_LOW_RANK, rows)
        _memory.require(4, rows, rank, what=f"Preconditioning {rows:,} rows", advice="Merge or drop rows")
        self._scales = noise.sqrt() if (noise > 0).all() else torch.ones_like(noise)
        generator = torch.Generator().manual_seed(0)
        basis = torch.randn(rows, rank, generator=generator, dtype=noise.dtype, device="cpu").to(noise.device)

        def product(vectors: Tensor) -> Tensor:
            return operator._matmul(vectors / self._scales.unsqueeze(-1)) / self._scales.unsqueeze(-1)

        for _ in range(2):
            basis = torch.linalg.qr(product(basis)).Q
        values, rotation = torch.linalg.eigh(basis.mT @ product(basis))
        self._basis, self._values = basis @ rotation, values.clamp_min(1e-13 * values[-1])
        self.largest = values[-1] * self._scales.square().max()

    def _power(self, vectors: Tensor, power: float) -> Tensor:
        rest = self._values[0] ** power
        return torch.addmm(rest * vectors, (vectors @ self._basis) * (self._values**power - rest), self._basis.mT)

    def solve(self, residuals: Tensor) -> Tensor:
        return self._power(residuals / self._scales, -1) / self._scales

    def probes(self, count: int) -> tuple[Tensor, Tensor]:
        # The leading eigenvectors decide the hyperparameters, so they are dealt out among the probes too.
        rows, rank = self._basis.shape
        signs = coloured_signs(torch.arange(rows, device=self._basis.device), count)
        leading = coloured_signs(torch.arange(rank, device=self._basis.device), len(signs))
        signs += (
            torch.nn.functional.pad(leading, (0, 0, 0, len(signs) - len(leading))) - signs @ self._basis
        ) @ self._basis.mT
        return self._power(signs, -0.5) / self._scales, self._power(signs, 0.5) * self._scales

    def logdet(self) -> Tensor:
        rows, rank = self._basis.shape
        return self._values.log().sum() + (rows - rank) * self._values[0].log() + 2 * self._scales.log().sum()
