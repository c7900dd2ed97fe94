"""How rows read the outputs of a multi-output prior."""

from __future__ import annotations

from dataclasses import replace
from functools import reduce
from typing import NamedTuple

import torch
from linear_operator import LinearOperator
from torch import Tensor

from .._covariances.mixed import mix_draws, spread
from .._matrices.algebra import MatrixSum, Product, compose
from .._matrices.base import multiply, times_vector
from .._matrices.sparse import Identity, Sparse
from ..maps._functionals import Functionals, merged, stacked, total


class OutputSelection(NamedTuple):
    """S (I ⊗ W) z, where z holds R single-output functionals of each of K independent copies of a process.

    Attributes:
        rows: The R functionals.
        weights: W, (..., P, K), which mixes the copies into P outputs. None is one copy and one output.
        outer: S, (Q, R × P), which picks the outputs that are read. None keeps them all, outputs varying fastest.
    """

    rows: Functionals
    weights: Tensor | None = None
    outer: LinearOperator | None = None

    @staticmethod
    def of(rows: Functionals, outputs: int | None) -> OutputSelection:
        """Split rows that name outputs into rows that name none and the S that picks those outputs."""
        if not rows.names_outputs:
            return OutputSelection(rows)
        named = sorted({term.output for term in rows.parts if term.output is not None})
        if named[-1] >= (outputs or 1):
            raise ValueError(
                f"A map has output={named[-1]}, but the prior has {outputs or 1}; expected an index below that."
            )
        if outputs is None:
            return OutputSelection(_unnamed(rows))
        if any(term.output is None for term in rows.parts):
            raise ValueError(
                "Some of these rows name an output and some do not; expected all or none. Give each map `output=`, "
                "and pass points as `AffineMap(points, output=t)`."
            )
        parts = [_unnamed(replace(rows, parts=tuple(t for t in rows.parts if t.output == output))) for output in named]
        used = [_rows_in_use(part) for part in parts]
        # Usually each row reads one output. Otherwise each output's part of it becomes a row of its own.
        shared = len(torch.cat(used).unique()) < sum(map(len, used))
        base = stacked(parts) if shared else total(parts)
        places = [
            (index * len(rows) * shared + use) * outputs + t
            for index, (use, t) in enumerate(zip(used, named, strict=True))
        ]
        ones = rows.offset.new_ones(sum(map(len, used)))
        return OutputSelection(
            base, outer=Sparse.from_entries(torch.cat(used), torch.cat(places), ones, (len(rows), len(base) * outputs))
        )

    def matrix(self) -> LinearOperator:
        """S (I ⊗ W), of shape (..., Q, R × K)."""
        like = self.rows.offset
        mixing = Identity.of(len(self.rows), like) if self.weights is None else spread(self.weights, len(self.rows))
        return mixing if self.outer is None else compose(self.outer, mixing)

    def mix(self, draws: Tensor) -> Tensor:
        """``count`` draws of the Q selected values, from K × count independent draws of the rows."""
        mixed = draws if self.weights is None else mix_draws(self.weights, draws)
        return mixed if self.outer is None else multiply(self.outer, mixed)

    def pick(self, values: Tensor, offset: Tensor) -> Tensor:
        """S vec(values) + offset, for values of shape (..., R, P)."""
        if self.outer is None:
            return (values + offset.unsqueeze(-1)).flatten(-2)
        return times_vector(self.outer, values.flatten(-2)) + offset


def _unnamed(rows: Functionals) -> Functionals:
    return Functionals(merged(replace(term, output=None) for term in rows.parts), rows.offset)


@torch.no_grad()
def _rows_in_use(rows: Functionals) -> Tensor:
    def touched(matrix: LinearOperator) -> Tensor:
        if isinstance(matrix, Sparse):  # By its pattern, since a learned entry may be zero for now.
            return matrix.pattern.row_starts.diff() > 0
        if isinstance(matrix, Product | MatrixSum):
            return (
                touched(matrix.outer)
                if isinstance(matrix, Product)
                else reduce(torch.logical_or, map(touched, matrix.terms))
            )
        return torch.ones(matrix.shape[-2], dtype=torch.bool, device=matrix.device)

    return reduce(torch.logical_or, (touched(term.matrix) for term in rows.parts)).nonzero().squeeze(-1)


def with_every_output(rows: Functionals, outputs: int | None) -> Functionals:
    """Rows that name no output as one row for each output, which names it. Other rows are returned as they are."""
    if outputs is None or rows.names_outputs:
        return rows
    return total(
        [rows.of_output(t).after(embedding(len(rows), outputs, t, rows.offset.device)) for t in range(outputs)]
    )


def embedding(count: int, outputs: int, output: int, device: torch.device) -> Sparse:
    """The matrix that makes ``count`` values one of several interleaved outputs."""
    return Sparse.selection(outputs * torch.arange(count, device=device) + output, count * outputs).mT
