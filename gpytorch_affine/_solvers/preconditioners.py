"""Matrices G with G S Gᵀ ≈ I that are cheap to apply, for conjugate gradients. Vectors are rows here, (count, R)."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial, reduce
from typing import NamedTuple

import numpy as np
import torch
from linear_operator import LinearOperator
from torch import Tensor

from .._covariances.cosine import cosine_transform, inverse_cosine_transform
from .._covariances.structure import KroneckerForm, LatticeForm, OutputForm
from .._matrices.lattice import along_axes, unravel
from .._matrices.sparse import Identity, Sparse, explicit
from .._support import memory, recall
from .base import System
from .kronecker import eigenbasis
from .neighbours.factor import SparseFactor, factor_costs, groups_of
from .neighbours.layout import Layout, layout_of

# Steps fall about as 1 / rank, so the rank grows until applying it takes a share of the time of a product with S.
_LEAST_RANK, _MOST_RANK, _RANK_OPERATIONS = 256, 2048, 14
_CACHED_VECTORS = 64
_MOST_SPREAD = 1e4
_EVEN_NOISE = 10  # The largest ratio of noise variances that one level stands for.
_LONGEST_DENSE_AXIS = 256  # Up to here a matrix product is a faster cosine transform than an FFT.
_LEAST_PIVOT = 1e-12  # As a share of its diagonal entry.

Apply = Callable[[Tensor], Tensor]


class Preconditioner:
    """G, with log det (GᵀG)⁻¹ and the order of its rows from the most global to the most local.

    It ``is_close`` if CG usually takes a few steps for each digit. Its rows that are not ``counted`` are zero.
    With under ``least_vectors`` at once, reading it would take longer than the arithmetic.
    """

    is_close, least_vectors = True, 1
    counted: Tensor | bool = True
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
    """A lattice's own basis if the rows are all of one, else a sparse factor if they are local, else low rank."""
    form, rates, count = system.signal.structure(LatticeForm), system.rates, system.rows
    is_lattice = form is not None and form.is_even and count == form.outer.shape[-1] and _keeps_cells(form.outer)
    if is_lattice or _mixed_lattices(system):
        setup = 100 * rates.call + rates.fft * 10 * count
        build = partial(_on_lattice if is_lattice else _on_mixed_lattices, system)
        return PreconditionerPlan(28, setup, 4 * rates.fft * count, build)
    return _plan_off_lattice(system)


def _keeps_cells(matrix: LinearOperator) -> bool:
    return isinstance(matrix, Identity) or (isinstance(matrix, Sparse) and matrix.pattern.is_diagonal)


def _mixed_lattices(system: System) -> list[tuple[LatticeForm, Tensor]]:
    """Each Cⱼ and Bⱼ, if the signal is Σ Cⱼ ⊗ Bⱼ for all outputs on one lattice whose cosine basis suits every Cⱼ."""
    form = system.signal.structure(OutputForm)
    if form is None or not isinstance(form.outer, Identity):
        return []
    terms: list[tuple[LatticeForm, Tensor]] = []
    for inner, left, right in form.terms:
        lattice = None if inner.structure(KroneckerForm) else inner.structure(LatticeForm)
        if lattice is None or not lattice.is_even or not isinstance(lattice.outer, Identity):
            return []
        terms.append((lattice, left @ right.mT))
    return terms if len({lattice.shape for lattice, _ in terms}) == 1 else []


def _plan_off_lattice(system: System) -> PreconditionerPlan:
    rates, count = system.rates, system.rows
    if (layout := layout_of(system.signal)) is None:
        affordable = min(system.cost().product / (_RANK_OPERATIONS * rates.flop * max(1, count)), count / 16)
        rank = min(
            count,
            max(_LEAST_RANK, min(int(affordable), _MOST_RANK, memory.small_share(count // 8, on=system.noise.device))),
        )
        setup = system.cost().of_products(3, rank) + 25 * rates.flop * (count + rank) * rank**2
        each = 6 * rates.flop * count * rank
        return PreconditionerPlan(max(20, count**0.5), setup, each, partial(LowRank, system, rank))
    grouping, building, entries = factor_costs(layout, rates)
    build = partial(Neighbours, system, layout)
    return PreconditionerPlan(20 + 2 * len(layout.wide) ** 0.5, grouping + building, rates.entry * entries / 2, build)


def _on_lattice(system: System) -> Preconditioner:
    """With even noise, the eigenbasis of a Kronecker product, or else the cosine basis."""
    form = system.signal.structure(LatticeForm)
    assert form is not None
    gains = explicit(form.outer).values
    noise = system.noise / gains.square()
    if not noise.max() <= _EVEN_NOISE * noise.min() or not gains.all():
        return _plan_off_lattice(system).build()
    if (kronecker := system.signal.structure(KroneckerForm)) is None:
        variances = form.cosine_variances()
        return Spectral(variances, noise, gains, *_cosine_pair(variances))
    vectors, variances = eigenbasis(kronecker.factors)
    return Spectral(variances, noise, gains, *(partial(_rotated, each) for each in ([v.mT for v in vectors], vectors)))


def _on_mixed_lattices(system: System) -> Preconditioner:
    terms = _mixed_lattices(system)
    noise = system.noise.view(-1, len(terms[0][1]))
    if not (noise.amax(0) <= _EVEN_NOISE * noise.amin(0)).all():
        return _plan_off_lattice(system).build()
    return MixedSpectral([(form.cosine_variances(), between) for form, between in terms], noise.median(0).values)


class Spectral(Preconditioner):
    """G = Λ^(−1/2) Q / gains, for an orthogonal Q that nearly diagonalises S once the rows' gains are taken out."""

    def __init__(self, variances: Tensor, noise: Tensor, gains: Tensor, forward: Apply, backward: Apply) -> None:
        self._forward, self._backward, self._scales = forward, backward, 1 / gains
        values = _positive(variances) + noise.median()
        self._weights, self.logdet = values.rsqrt(), (values * gains.square()).log().sum()
        self.order = _by_frequency(variances)

    def whiten(self, vectors: Tensor) -> Tensor:
        return self._forward(vectors * self._scales) * self._weights

    def whiten_transposed(self, vectors: Tensor) -> Tensor:
        return self._backward(vectors * self._weights) * self._scales


class MixedSpectral(Preconditioner):
    """In the cosine basis, Σ Cⱼ ⊗ Bⱼ + I ⊗ D is nearly one small Σ λⱼ Bⱼ + D = L Lᵀ for each mode. G is its L⁻¹."""

    def __init__(self, terms: list[tuple[Tensor, Tensor]], noise: Tensor) -> None:
        lattice, identity = terms[0][0], torch.diag(torch.ones_like(noise))
        self._forward, self._backward = _cosine_pair(lattice)
        blocks = sum((_positive(values).view(-1, 1, 1) * between for values, between in terms), noise.diag())
        diagonals = blocks.diagonal(dim1=-2, dim2=-1)
        diagonals += _LEAST_PIVOT * diagonals.where(diagonals > 0, 1.0)  # Exact outputs may determine each other.
        factors = torch.linalg.cholesky(blocks)
        self._inverses = torch.linalg.solve_triangular(factors, identity, upper=False).permute(1, 2, 0).contiguous()
        self.logdet = 2 * factors.diagonal(dim1=-2, dim2=-1).log().sum()
        self.order = torch.arange(diagonals.numel(), device=noise.device).view(len(noise), -1).mT
        self.order = self.order[_by_frequency(lattice)].flatten()

    def whiten(self, vectors: Tensor) -> Tensor:
        fields = vectors.unflatten(1, (-1, len(self._inverses))).mT
        modes = self._forward(fields.flatten(0, 1)).reshape(fields.shape)
        return _mixed(self._inverses, modes).flatten(1)

    def whiten_transposed(self, vectors: Tensor) -> Tensor:
        modes = _mixed(self._inverses.transpose(0, 1), vectors.unflatten(1, (len(self._inverses), -1)))
        return self._backward(modes.flatten(0, 1)).reshape(modes.shape).mT.flatten(1)


def _mixed(matrices: Tensor, modes: Tensor) -> Tensor:
    """Each mode's matrix (P, P, modes) times its values (count, P, modes)."""
    return reduce(torch.add, map(torch.mul, matrices.unbind(1), modes.split(1, 1)))


def _positive(variances: Tensor) -> Tensor:
    return variances.flatten().clamp_min(1e-15 * variances.max())


def _by_frequency(lattice: Tensor) -> Tensor:
    modes = unravel(torch.arange(lattice.numel(), device=lattice.device), lattice.shape)
    return torch.stack([m / n for m, n in zip(modes, lattice.shape, strict=True)]).norm(dim=0).argsort()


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
    """Vecchia's sparse G."""

    def __init__(self, system: System, layout: Layout) -> None:
        _, seconds, entries = factor_costs(layout, system.rates)
        what = f"Preconditioning {system.rows:,} rows"
        memory.require(entries, on=system.noise.device, what=what, advice="Merge or drop rows")
        self._factor = SparseFactor(system, groups_of(layout), seconds)
        self.logdet, self.order, self.counted = self._factor.logdet, self._factor.order, self._factor.counted

    def whiten(self, vectors: Tensor) -> Tensor:
        return self._factor.times(vectors.mT).mT.contiguous()

    def whiten_transposed(self, vectors: Tensor) -> Tensor:
        return self._factor.transposed_times(vectors.mT).mT.contiguous()

    def solve(self, vectors: Tensor) -> Tensor:
        return self._factor.solve(vectors.mT).mT.contiguous()


class LowRank(Preconditioner):
    """Flattens the leading eigenvalues of S, found by a randomised range finder on the scale of the noise."""

    is_close, least_vectors = False, _CACHED_VECTORS

    def __init__(self, system: System, rank: int) -> None:
        operator, noise, rows = system.covariance(), system.noise, system.rows
        what = f"Preconditioning {rows:,} rows"
        memory.require(4, rows, rank, on=system.noise.device, what=what, advice="Merge or drop rows")
        self._scales = noise.rsqrt() if (noise > 0).all() else torch.ones_like(noise)

        def product(vectors: Tensor) -> Tensor:
            def of(some: slice) -> Tensor:
                return operator._matmul(vectors[:, some] * self._scales.unsqueeze(-1)) * self._scales.unsqueeze(-1)

            cost = operator.own_cost
            chunks = memory.spans(rank, rank if cost.setup > _CACHED_VECTORS * cost.product else _CACHED_VECTORS)
            return memory.in_chunks(of, chunks, dim=-1, requires_grad=False)

        # A search that gets to so costly a likelihood is near its peak, where the leading directions barely move.
        kept = recall.kept("leading directions") if rank > _LEAST_RANK else {}
        if (basis := kept.get((rows, rank))) is None:
            basis = torch.as_tensor(np.random.default_rng(0).standard_normal((rows, rank)), device=noise.device)
            for _ in range(2):
                basis = kept[rows, rank] = torch.linalg.qr(product(basis)).Q
        values, rotation = torch.linalg.eigh(basis.mT @ product(basis))
        values = values.clamp_min(1e-13 * values[-1])
        self._basis, self._weights = basis @ rotation, values.rsqrt()
        self.logdet = values.log().sum() + (rows - rank) * values[0].log() - 2 * self._scales.log().sum()
        self.order = torch.arange(rows, device=noise.device)

    def _flattened(self, vectors: Tensor, power: int = 1) -> Tensor:
        weights = self._weights**power
        return torch.addmm(weights[0] * vectors, (vectors @ self._basis) * (weights - weights[0]), self._basis.mT)

    def whiten(self, vectors: Tensor) -> Tensor:
        return self._flattened(vectors * self._scales)

    def whiten_transposed(self, vectors: Tensor) -> Tensor:
        return self._flattened(vectors) * self._scales

    def solve(self, vectors: Tensor) -> Tensor:
        if self._weights[0] > _MOST_SPREAD * self._weights[-1]:  # One pass would lose the leading directions' digits.
            return super().solve(vectors)
        return self._flattened(vectors * self._scales, 2) * self._scales
