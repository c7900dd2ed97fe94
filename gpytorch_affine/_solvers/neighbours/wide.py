"""Wide rows given the local ones, from which a search can learn the wide rows' noise.

Taken alone they vary far more than their noise, and say nothing of it.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from ..._matrices.base import multiply
from ..._matrices.sparse import Sparse
from ..._support.autograd import graph_of, leaves_of
from ..base import System
from ..cg import ConjugateGradientSolver
from .layout import Layout

_MOST_ROWS = 256  # Each takes a solve.


class GivenLocal(NamedTuple):
    """y_wide − Wᵀ y_local has this ``covariance`` plus its noise. It is held at one set of hyperparameters.

    Attributes:
        gains: W, with zeros in the wide rows: (R, wide).
        picks: The matrix that takes the wide rows.
    """

    gains: Tensor
    picks: Sparse
    covariance: Tensor

    @staticmethod
    def of(system: System, layout: Layout) -> GivenLocal | None:
        """The regression of the wide rows on the local ones. None unless they are few, and learn their own noise."""
        local, wide = layout.local, layout.wide
        if not 0 < len(wide) <= _MOST_ROWS or not _has_own_parameter(system.noise, wide, local):
            return None
        with torch.no_grad():
            cross = system.signal._select(local, wide).to_dense()
            solved = ConjugateGradientSolver(system.select(local))._solve(cross)
            values, vectors = torch.linalg.eigh(system.signal._select(wide, wide).to_dense() - cross.mT @ solved)
        gains = solved.new_zeros(system.rows, len(wide)).index_copy_(0, local, solved)
        return GivenLocal(gains, Sparse.selection(wide, system.rows), vectors * values.abs() @ vectors.mT)

    def innovations(self, values: Tensor) -> Tensor:
        """T v: the wide rows less their predictions, and the local rows as they are."""
        return values - multiply(self.picks.mT, self.gains.mT @ values)

    def transposed(self, values: Tensor) -> Tensor:
        """Tᵀ v."""
        return values - self.gains @ multiply(self.picks, values)


def _has_own_parameter(noise: Tensor, rows: Tensor, others: Tensor) -> bool:
    """Whether some parameter moves the noise of these rows more than that of the others."""
    if not (leaves := leaves_of(graph_of([noise.grad_fn]))):
        return False
    own, other = (
        torch.autograd.grad(noise[each].sum(), leaves, retain_graph=True, materialize_grads=True)
        for each in (rows, others)
    )
    return any((first.abs() > second.abs()).any() for first, second in zip(own, other, strict=True))
