"""Matrices G with G S Gᵀ ≈ I that are cheap to apply, for conjugate gradients. Vectors are rows here, (count, R)."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from scipy.spatial import KDTree
from torch import Tensor

from .._covariances.base import Covariance
from .._covariances.cosine import cosine_transform, inverse_cosine_transform
from .._covariances.structure import KroneckerForm, LatticeForm
from .._matrices.base import entry_count
from .._matrices.lattice import along_axes, unravel
from .._matrices.sparse import Identity, Sparse, explicit, is_selection
from .._support import memory
from .._support.arrays import as_numpy
from .base import System
from .kronecker import eigenbasis

_LOW_RANK = 256
_NEIGHBOURS = 40
_EVEN_NOISE = 10  # The largest ratio of noise variances that one level stands for.
_LONGEST_DENSE_AXIS = 256  # Up to here a matrix product is a faster cosine transform than an FFT.

Apply = Callable[[Tensor], Tensor]


class Preconditioner:
    """G, with log det (GᵀG)⁻¹ and the order of its rows from the most global to the most local."""

    logdet: Tensor
    order: Tensor

    def whiten(self, vectors: Tensor) -> Tensor:
        raise NotImplementedError

    def whiten_transposed(self, vectors: Tensor) -> Tensor:
        raise NotImplementedError

    def solve(self, vectors: Tensor) -> Tensor:
        return self.whiten_transposed(self.whiten(vectors))


class PreconditionerPlan(NamedTuple):
    """A preconditioner, with what is expected of it. Nothing here depends on the values of hyperparameters.

    Attributes:
        steps: The steps of CG to a residual of 1e-8.
        setup: The seconds that it takes to build.
        each: The seconds that it takes for each vector.
    """

    steps: float
    setup: float
    each: float
    build: Callable[[], Preconditioner]


def plan_preconditioner(system: System) -> PreconditionerPlan:
    """One in a lattice's own terms if most rows are cells of one, and otherwise a low-rank approximation."""
    form, rates, count = system.signal.structure(LatticeForm), system.rates, system.rows
    picked = min(entry_count(form.outer), count) if form is not None and is_selection(form.outer) else 0
    if form is None or 2 * picked <= count:
        rank = min(_LOW_RANK, count)
        setup = system.cost().of_products(3, rank) + 25 * rates.flop * (count + rank) * rank**2
        return PreconditionerPlan(max(20, count**0.5), setup, 8 * rates.flop * count * rank, partial(LowRank, system))
    build, steps = partial(_on_lattice, system, form), 28 + (count - picked) ** 0.5
    if picked == form.outer.shape[-1] and form.is_even:
        return PreconditionerPlan(steps, 100 * rates.call + rates.fft * 10 * count, 4 * rates.fft * count, build)
    setup = 200 * rates.call + 3 * rates.lookup * count * _NEIGHBOURS**2
    return PreconditionerPlan(0.6 * steps, setup, 2 * rates.entry * count * _NEIGHBOURS, build)


def _on_lattice(system: System, form: LatticeForm) -> Preconditioner:
    """For a whole lattice with even noise, the eigenbasis of a Kronecker product, or else the cosine basis. For part
    of one, uneven noise or oblique correlations, a regression of each row on its neighbours. Other rows are scaled by
    their deviations.
    """
    (signal, noise), picks = system, explicit(form.outer)
    rows, cells, gains = (part[picks.values != 0] for part in (picks.pattern.rows, picks.pattern.columns, picks.values))
    if 2 * len(rows) <= len(noise):
        return LowRank(system)

    variances, noise = form.cosine_variances(), noise[rows] / gains.square()
    is_whole = len(cells) == variances.numel() and bool((cells.diff() == 1).all())
    inner: Preconditioner
    if not is_whole or not form.is_even or noise.max() > _EVEN_NOISE * noise.min():
        inner = Neighbours(form, cells, noise)
    elif (kronecker := signal.structure(KroneckerForm)) is not None:
        vectors, variances = eigenbasis(kronecker.factors)
        inner = Spectral(variances, noise, *(partial(_rotated, each) for each in ([v.mT for v in vectors], vectors)))
    else:
        inner = Spectral(variances, noise, *_cosine_pair(variances))
    return inner if isinstance(form.outer, Identity) else Embedded(system.covariance(), inner, rows, gains)


class Spectral(Preconditioner):
    """G = Λ^(−1/2) Q, for an orthogonal Q that nearly diagonalises S."""

    def __init__(self, variances: Tensor, noise: Tensor, forward: Apply, backward: Apply) -> None:
        self._forward, self._backward = forward, backward
        values = variances.flatten().clamp_min(1e-15 * variances.max()) + noise.median()
        self._weights, self.logdet = values.rsqrt(), values.log().sum()
        modes = unravel(torch.arange(len(values), device=values.device), variances.shape)
        self.order = torch.stack([m / n for m, n in zip(modes, variances.shape, strict=True)]).norm(dim=0).argsort()

    def whiten(self, vectors: Tensor) -> Tensor:
        return self._forward(vectors) * self._weights

    def whiten_transposed(self, vectors: Tensor) -> Tensor:
        return self._backward(vectors * self._weights)


def _rotated(factors: list[Tensor], vectors: Tensor) -> Tensor:
    return along_axes(factors, vectors.mT).mT


def _cosine_pair(lattice: Tensor) -> tuple[Apply, Apply]:
    if max(lattice.shape) <= _LONGEST_DENSE_AXIS:
        bases = [cosine_transform(torch.diag(lattice.new_ones(length))) for length in lattice.shape]
        return partial(_rotated, [basis.mT for basis in bases]), partial(_rotated, bases)
    return partial(_by_fft, cosine_transform, lattice.shape), partial(_by_fft, inverse_cosine_transform, lattice.shape)


def _by_fft(transform: Apply, shape: torch.Size, vectors: Tensor) -> Tensor:
    fields = vectors.unflatten(1, shape)
    for _ in shape:
        fields = transform(fields).movedim(-1, 1).contiguous()
    return fields.flatten(1)


class Neighbours(Preconditioner):
    """Vecchia's sparse G: in a random order, each row less its prediction from the nearest earlier ones."""

    def __init__(self, form: LatticeForm, cells: Tensor, noise: Tensor) -> None:
        order = np.random.default_rng(0).permutation(len(cells))
        places = as_numpy(torch.stack(unravel(cells, form.shape), -1))[order]
        self.order = torch.as_tensor(order, device=cells.device)
        earlier = torch.as_tensor(_nearest_earlier(places), device=cells.device)
        present, members = earlier >= 0, self.order[earlier]

        def regress(some: slice) -> Tensor:
            near, kept = cells[members[some]], present[some]
            blocks = form.entries(near, near).mul_(kept.unsqueeze(-1) & kept.unsqueeze(-2))
            blocks.diagonal(dim1=1, dim2=2).mul_(1 + 1e-12).add_(torch.where(kept, noise[members[some]], 1.0))
            last = torch.zeros_like(blocks[..., :1])
            last[:, -1] = 1
            return torch.linalg.solve_triangular(torch.linalg.cholesky(blocks).mT, last, upper=True).squeeze(-1)

        chunks = memory.spans(len(cells), memory.chunk_length(4 * members.shape[1] ** 2, cells.device))
        weights = memory.in_chunks(regress, chunks, dim=0, requires_grad=False, threads_on=cells.device)
        owners = members[:, -1:].expand_as(members)
        self._matrix = Sparse.from_entries(owners[present], members[present], weights[present], (len(cells),) * 2)
        self._transposed, self.logdet = self._matrix.mT, -2 * weights[:, -1].log().sum()

    def whiten(self, vectors: Tensor) -> Tensor:
        return self._matrix._matmul(vectors.mT).mT.contiguous()

    def whiten_transposed(self, vectors: Tensor) -> Tensor:
        return self._transposed._matmul(vectors.mT).mT.contiguous()


def _nearest_earlier(places: np.ndarray) -> np.ndarray:
    """Each point's nearest earlier ones, padded with −1 and followed by the point itself."""
    result, start = np.full((len(places), _NEIGHBOURS + 1), -1), 0
    result[:, -1] = np.arange(len(places))
    while start < len(places):
        stop = min(len(places), start + min(max(_NEIGHBOURS, start // 3), 2**16))
        _, found = KDTree(places[:stop]).query(
            places[start:stop], 3 * _NEIGHBOURS // 2, workers=torch.get_num_threads()
        )
        found = np.where(found < result[start:stop, -1:], found, -1)
        result[start:stop, :-1] = np.take_along_axis(found, np.argsort(found < 0, kind="stable")[:, :_NEIGHBOURS], 1)
        start = stop
    return result


class Embedded(Preconditioner):
    """Another preconditioner for some rows, which have gains of their own, and 1 / deviation for the rest."""

    def __init__(self, operator: Covariance, inner: Preconditioner, rows: Tensor, gains: Tensor) -> None:
        self._inner, self._rows = inner, rows
        self._scales = gains.new_zeros(operator.shape[-1]).index_copy_(0, rows, 1 / gains)
        others = (self._scales == 0).nonzero().squeeze(-1)
        if len(others):
            self._scales[others] = operator._select(others, others).diagonal().clamp_min(1e-300).rsqrt()
        self.logdet = inner.logdet - self._scales.square().log().sum()
        self.order = torch.cat([others, rows[inner.order]])

    def whiten(self, vectors: Tensor) -> Tensor:
        scaled = vectors * self._scales
        return scaled.index_copy_(1, self._rows, self._inner.whiten(scaled.index_select(1, self._rows)))

    def whiten_transposed(self, vectors: Tensor) -> Tensor:
        inner = self._inner.whiten_transposed(vectors.index_select(1, self._rows))
        return vectors.index_copy(1, self._rows, inner).mul_(self._scales)


class LowRank(Preconditioner):
    """Flattens the leading eigenvalues of S, found by a randomised range finder on the scale of the noise."""

    def __init__(self, system: System) -> None:
        operator, noise, rows = system.covariance(), system.noise, system.rows
        rank = min(_LOW_RANK, rows)
        memory.require(4, rows, rank, what=f"Preconditioning {rows:,} rows", advice="Merge or drop rows")
        self._scales = noise.rsqrt() if (noise > 0).all() else torch.ones_like(noise)
        basis = torch.as_tensor(np.random.default_rng(0).standard_normal((rows, rank)), device=noise.device)

        def product(vectors: Tensor) -> Tensor:
            return operator._matmul(vectors * self._scales.unsqueeze(-1)) * self._scales.unsqueeze(-1)

        for _ in range(2):
            basis = torch.linalg.qr(product(basis)).Q
        values, rotation = torch.linalg.eigh(basis.mT @ product(basis))
        values = values.clamp_min(1e-13 * values[-1])
        self._basis, self._weights = basis @ rotation, values.rsqrt()
        self.logdet = values.log().sum() + (rows - rank) * values[0].log() - 2 * self._scales.log().sum()
        self.order = torch.arange(rows, device=noise.device)

    def _flattened(self, vectors: Tensor) -> Tensor:
        rest = self._weights[0]
        return torch.addmm(rest * vectors, (vectors @ self._basis) * (self._weights - rest), self._basis.mT)

    def whiten(self, vectors: Tensor) -> Tensor:
        return self._flattened(vectors * self._scales)

    def whiten_transposed(self, vectors: Tensor) -> Tensor:
        return self._flattened(vectors) * self._scales
