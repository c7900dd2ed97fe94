"""A Kronecker lattice with a few cells missing and a few other rows added, by exact low-rank corrections."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .._covariances.base import Covariance
from .._covariances.structure import KroneckerForm, KroneckerTerm
from .._matrices.base import generic_vector, multiply
from .._matrices.lattice import along_axes
from .._matrices.sparse import Identity, Sparse, explicit, is_selection
from .._support import memory
from .._support.autograd import with_gradient_of
from .._support.cholesky import solve_triangular
from .base import WITH_GRADIENT, Job, Offer, Solver, System
from .kronecker import KroneckerSolver, eigenbasis_seconds, solves_for

_LEAST_RATIO = 1e-11  # Of the least eigenvalue to the greatest.


class Border(NamedTuple):
    """How rows relate to a lattice: E picks their cells, with an empty row for each of ``extra``."""

    picks: Sparse
    factors: Sequence[Tensor]
    noise: Tensor
    gaps: Tensor
    extra: Tensor


def find_border(signal: Covariance, noise: Tensor) -> Border | None:
    """The lattice inside a covariance, if it has even noise, and gaps or other rows that fit in memory."""
    form = signal.structure(KroneckerTerm)
    if form is None or form.right is not form.left or isinstance(form.left, Identity) or not is_selection(form.left):
        return None
    picks = explicit(form.left)
    rows, cells = picks.pattern.rows, picks.pattern.columns
    corrections = picks.shape[0] + picks.shape[1] - 2 * len(rows)
    if not len(rows) or not memory.fits(6, corrections, max(picks.shape), on=rows.device):
        return None
    plain = not picks.requires_grad and bool((picks.values == 1).all()) and picks.pattern.transposed[0].is_selection
    if not plain or not (noise[rows] == noise[rows[0]]).all() or not _holds_on(form, signal):
        return None
    # Without noise, the whole lattice must have an inverse, and other rows could be determined by it.
    if noise[rows[0]] <= 0 and (len(rows) < picks.shape[0] or not _is_well_conditioned(form.factors)):
        return None
    gaps, extra = (
        torch.isin(torch.arange(n, device=rows.device), used, invert=True).nonzero()[:, 0]
        for n, used in ((picks.shape[1], cells), (picks.shape[0], rows))
    )
    return Border(
        picks, form.factors, noise[rows[0]].expand(picks.shape[1]).index_copy(0, cells, noise[rows]), gaps, extra
    )


def _is_well_conditioned(factors: Sequence[Tensor]) -> bool:
    spectra = (torch.linalg.eigvalsh(factor.detach()) for factor in factors)
    return math.prod(max(0.0, float(each[0] / each[-1])) for each in spectra) > _LEAST_RATIO


@torch.no_grad()
def _holds_on(form: KroneckerForm, covariance: Covariance) -> bool:
    """Whether no other term adds anything between the rows and columns that this form covers."""
    probe = multiply(form.right, generic_vector(form.right.shape[-1], covariance).unsqueeze(-1))
    expected = multiply(form.left.mT, multiply(form.left, along_axes(form.factors, multiply(form.right.mT, probe))))
    actual = multiply(form.left.mT, multiply(covariance, probe))
    return bool((actual - expected).norm() <= 1e-12 * expected.norm())


class BorderedSolver(Solver):
    """S⁻¹ = E (L⁻¹ − G Gᵀ) Eᵀ + X Xᵀ, for L the whole lattice's covariance.

    G takes the gaps out, as if their values were unknown with a flat prior. X is the Schur complement's correction.
    """

    name, needs = "kronecker", "a separable kernel and map on a Grid, and one noise variance for all rows"

    @staticmethod
    def offer(system: System, job: Job) -> Offer | None:
        border = None if system.batch_shape else find_border(system.signal, system.noise)
        if border is None:
            return None
        rates, cells, count = system.rates, border.picks.shape[1], len(border.gaps) + len(border.extra)
        solve = cells * sum(4 * rates.flop * len(factor) + 6 * rates.entry for factor in border.factors)
        # Each gap or other row takes a solve, and is orthonormalised against the rest.
        corrections = count * (solve + max(cells, system.rows) * (2 * rates.flop * count + 4 * rates.entry))
        seconds = corrections * (WITH_GRADIENT if job.kind == "likelihood" else 1) + 150 * rates.call
        seconds += solves_for(job) * (solve + 4 * rates.flop * cells * count)
        if job.kind == "variances":  # Each correction is carried to every query.
            seconds += count * (solve + job.size * (2 * rates.flop * min(map(len, border.factors)) + 3 * rates.entry))
        return Offer(seconds + eigenbasis_seconds(border.factors, rates), lambda _: BorderedSolver(system, border))

    def __init__(self, system: System, border: Border) -> None:
        super().__init__(system)
        self._border, picks = border, border.picks
        self._lattice = KroneckerSolver(system, border.factors, border.noise)
        with torch.no_grad():
            solved = self._lattice._solve(Sparse.selection(border.gaps, picks.shape[1]).to_dense().mT)
            self._removed, gap_logdet = _orthonormalised(solved, solved[border.gaps])
            units = Sparse.selection(border.extra, picks.shape[0]).to_dense().mT
            columns = self.operator._getitem(slice(None), border.extra).to_dense() if len(border.extra) else units
            innovations = units - self._solve_on_lattice(columns)
            self._added, extra_logdet = _orthonormalised(innovations, columns.mT @ innovations)
        self._logdet = gap_logdet + extra_logdet

    def _solve_on_lattice(self, rhs: Tensor) -> Tensor:
        cells = self._border.picks._t_matmul(rhs)
        return self._border.picks._matmul(self._lattice._solve(cells) - self._removed @ (self._removed.mT @ cells))

    def _solve(self, rhs: Tensor) -> Tensor:
        return self._solve_on_lattice(rhs) + self._added @ (self._added.mT @ rhs)

    def logdet(self) -> Tensor:
        if not self._tracks_operator:
            return self._lattice.logdet() + self._logdet
        lattice = along_axes(self._border.factors, self._removed) + self._border.noise.unsqueeze(-1) * self._removed
        surrogate = (self._added * self._product(self._added)).sum() - (self._removed * lattice).sum()
        return self._lattice.logdet() + with_gradient_of(self._logdet, surrogate)

    def inverse_diagonal(self) -> Tensor:
        cells = self._lattice.inverse_diagonal() - self._removed.square().sum(-1)
        return self._border.picks._matmul(cells.unsqueeze(-1)).squeeze(-1) + self._added.square().sum(-1)

    def cross_inv_quad_diagonal(self, left: Covariance, right: Covariance) -> Tensor:
        form = left.structure(KroneckerTerm) if left is right and not self._tracks_operator else None
        whole = self._lattice.explained_by_axes(form) if form is not None and self._is_all_of(form, left) else None
        if form is None or whole is None:
            return super().cross_inv_quad_diagonal(left, right)
        size = memory.chunk_length(left.shape[-2], left.device)
        for some in memory.spans(self._removed.shape[1], size):
            whole = whole - multiply(form.left, along_axes(form.factors, self._removed[:, some])).square().sum(-1)
        for some in memory.spans(self._added.shape[1], size):
            whole = whole + multiply(left, self._added[:, some]).square().sum(-1)
        return whole

    def _is_all_of(self, form: KroneckerForm, cross: Covariance) -> bool:
        """Whether this form is the whole of a cross-covariance with the lattice's rows."""
        if not (is_selection(form.left) and is_selection(form.right)):
            return False
        every_row = len(explicit(form.left).values) == cross.shape[-2]
        return every_row and _same_picks(explicit(form.right), self._border.picks) and _holds_on(form, cross)


def _same_picks(first: Sparse, second: Sparse) -> bool:
    parts = ((each.pattern.rows, each.pattern.columns, each.values) for each in (first, second))
    return first.shape == second.shape and all(map(torch.equal, *parts))


def _orthonormalised(vectors: Tensor, gram: Tensor) -> tuple[Tensor, Tensor]:
    """V L⁻ᵀ for L Lᵀ = gram, and the log determinant of that."""
    factor = torch.linalg.cholesky(gram)
    return solve_triangular(factor, vectors.mT, upper=False).mT, 2 * factor.diagonal().log().sum()
