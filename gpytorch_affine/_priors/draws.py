"""Prior draws of any rows, from draws of f on their supports."""

from __future__ import annotations

from collections.abc import Callable
from functools import cached_property, reduce

import torch
from linear_operator import LinearOperator
from linear_operator.operators import DenseLinearOperator
from torch import Tensor

from .. import _memory, _random, settings
from .._grid import Grid
from .._matrices.algebra import Product, compose, take_rows
from .._matrices.base import generic_vector, multiply
from .._matrices.lattice import ravel
from .._matrices.sparse import Sparse
from .._operators.covariance import Covariance
from .._rows import Rows, Term, joined, stacked
from .moments import Component

# Up to this many rows, or points, on several supports, their covariance is factorised.
_FEW_ROWS = 4096
# Cells along each axis from which a point off the grid is kriged, by the grid's dimension.
_WINDOWS = {1: 32, 2: 10, 3: 6}
_ANCHORS = 1024


class JointDraws:
    """Prior draws of a query together with the noisy observations, from the components of their covariance."""

    def __init__(self, parts: list[Component], noise: Covariance) -> None:
        self._parts, self._noise = parts, noise

    @cached_property
    def _samplers(self) -> list[_RowDraws]:
        return [_RowDraws(part.between, stacked([part.left.rows, part.right.rows])) for part in self._parts]

    def __call__(self, count: int) -> tuple[Tensor, Tensor]:
        query, observed = [], [self._noise.draw(count)]
        for part, sampler in zip(self._parts, self._samplers, strict=True):
            draws = sampler(count if part.left.weights is None else count * part.left.weights.shape[-1])
            query.append(part.left.mix(draws[: len(part.left.rows)]))
            observed.append(part.right.mix(draws[len(part.left.rows) :]))
        return reduce(torch.add, query), reduce(torch.add, observed)


class _RowDraws:
    """Draws of some rows. On a large grid, f is drawn there first, and at any other points given its nearby cells."""

    def __init__(self, between: Callable[[Rows, Rows], Covariance], rows: Rows) -> None:
        self._between = between
        self._rows = rows.snapped_to([term.support for term in rows.terms if isinstance(term.support, Grid)])
        if len(self._rows.terms) > 1 and sum(term.matrix.shape[-1] for term in self._rows.terms) <= _FEW_ROWS:
            self._rows = Rows((joined(self._rows.terms),), rows.offset)
        terms = sorted(self._rows.terms, key=lambda term: (isinstance(term.support, Grid), term.matrix.shape[-1]))
        *self._others, self._main = terms

    def __call__(self, count: int) -> Tensor:
        if not isinstance(self._main.support, Grid) or (self._others and len(self._rows) <= _FEW_ROWS):
            return self._joint.draw(count)
        field = self._field.draw(count)
        draws = multiply(self._main.matrix, field)
        if not self._others:
            return draws
        rows, kriging, root = self._off_grid
        extra = multiply(kriging, field) + root @ _random.normal((len(root), count), root)
        return draws.index_add(0, rows, extra)

    def _covariance(self, left: Rows, right: Rows | None = None) -> Covariance:
        return self._between(left, left if right is None else right)

    @cached_property
    def _joint(self) -> Covariance:
        return self._covariance(self._rows)

    @cached_property
    def _field(self) -> Covariance:
        return self._covariance(Rows.at(self._main.support))

    @cached_property
    def _off_grid(self) -> tuple[Tensor, LinearOperator, Tensor]:
        """The rows that read points off the grid, their kriging weights on it, and a root of what those leave."""
        term = joined(self._others)
        rows = (
            multiply(term.matrix, generic_vector(len(term.points), term.points).unsqueeze(-1) + 2)
            .squeeze(-1)
            .nonzero()
            .squeeze(-1)
        )
        _memory.require(4, len(rows), len(rows), what=f"Drawing {len(rows):,} rows off the grid", advice="Use one Grid")
        matrix = take_rows(term.matrix, rows)
        offset = term.points.new_zeros(len(rows))
        actual = Rows((Term(term.support, matrix),), offset)
        kriged = Rows((Term(self._main.support, compose(matrix, self._kriging_weights(term.points))),), offset)

        covariance, explained = self._covariance(actual).to_dense(), self._covariance(kriged).to_dense()
        weights = kriged.terms[0].matrix
        # Exact weights would make the kriged values' covariance with the true ones equal their own.
        if not _is_small(self._covariance(actual, kriged).to_dense() - explained, covariance):
            weights, explained = self._regressed_on_the_whole_grid(actual, kriged)
        values, vectors = torch.linalg.eigh(covariance - explained)
        return rows, weights, vectors * values.clamp_min(0).sqrt()

    def _regressed_on_the_whole_grid(self, actual: Rows, kriged: Rows) -> tuple[LinearOperator, Tensor]:
        """Weights, and the covariance that they explain, for points outside: they depend on far cells too."""
        grid = self._main.support
        assert isinstance(grid, Grid)
        # Chebyshev's spacing, which is closest at the edges.
        angles = torch.linspace(0, torch.pi, round(_ANCHORS ** (1 / len(grid.shape))), device=grid.device)
        axes = [((length - 1) * (1 - angles.cos()) / 2).round().long().unique() for length in grid.shape]
        anchors = ravel(torch.meshgrid(*axes, indexing="ij"), grid.shape).flatten()
        probes = (generic_vector(_ANCHORS // 4, grid).acos() / torch.pi * (len(grid) - 1)).long()
        known, others = stacked([kriged, Rows.at(grid).select(anchors)]), Rows.at(grid).select(probes).trimmed()
        matrix, known = known.terms[0].matrix, known.trimmed()
        cross = self._covariance(actual, known).to_dense()
        weights = cross @ torch.linalg.pinv(self._covariance(known).to_dense(), rtol=1e-12, hermitian=True)
        wanted = self._covariance(actual, others).to_dense()
        if not _is_small(weights @ self._covariance(known, others).to_dense() - wanted, wanted):
            raise ValueError(
                f"Cannot draw {grid} together with these other points to settings.sampling_tolerance: it is too "
                "coarse for the kernel. Refine the grid, or pass its `.points`."
            )
        return Product(DenseLinearOperator(weights), matrix), weights @ cross.mT

    def _kriging_weights(self, points: Tensor) -> Sparse:
        grid = self._main.support
        assert isinstance(grid, Grid)
        cells = torch.zeros_like(points[:, :1], dtype=torch.long)
        for nearest, length in zip(grid.nearest(points.unbind(-1)), grid.shape, strict=True):
            width = min(length, _WINDOWS.get(len(grid.shape), 3))
            window = (nearest - width // 2).clamp(0, length - width).unsqueeze(-1) + torch.arange(
                width, device=grid.device
            )
            cells = (cells.unsqueeze(-1) * length + window.unsqueeze(-2)).flatten(1)

        def weights(some: slice) -> Tensor:
            local = Rows.at(torch.cat([self._main.points[cells[some]], points[some].unsqueeze(1)], 1))
            covariance = self._covariance(local).to_dense()
            among, with_point = covariance[:, :-1, :-1], covariance[:, :-1, -1]
            ridge = 1e-13 * among.diagonal(dim1=1, dim2=2).sum(-1) + 1e-300  # A smooth kernel's window is singular.
            among = among + torch.diag_embed(ridge.unsqueeze(-1).expand_as(with_point))
            # By QR, since torch's batched LU fails on large matrices once its thread count has been set.
            return torch.linalg.lstsq(among, with_point.unsqueeze(-1), driver="gels").solution.squeeze(-1)

        chunks = _memory.spans(len(points), _memory.chunk_length(cells.shape[1] ** 2, grid.device))
        values = _memory.in_chunks(weights, chunks, dim=0, requires_grad=False)
        owners = torch.arange(len(points), device=grid.device).repeat_interleave(cells.shape[1])
        return Sparse.from_entries(owners, cells.flatten(), values.flatten(), (len(points), len(grid)))


def _is_small(error: Tensor, size: Tensor) -> bool:
    return bool(torch.linalg.matrix_norm(error) <= settings.sampling_tolerance.value() * torch.linalg.matrix_norm(size))
