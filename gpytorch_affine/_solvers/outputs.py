"""S = Σ Cⱼ ⊗ WⱼWⱼᵀ + I ⊗ D: all outputs observed at the same places, with one noise variance for each."""

import torch
from linear_operator import LinearOperator
from torch import Tensor

from .._covariances.structure import OutputForm
from .._matrices.algebra import explicit
from .._matrices.base import fold_batch
from .._matrices.sparse import is_selection
from .._support import memory
from .._support.autograd import with_gradient_of
from .base import Solver


class OutputSolver(Solver):
    """Rotates the whitened outputs so that only as many as there are latents hold any signal, and solves for those.

    The rotation is held fixed in gradients. That is exact to first order, since S⁻¹ is block diagonal in it.
    """

    name = "outputs"

    def __init__(self, operator: LinearOperator, form: OutputForm, noise: Tensor) -> None:
        super().__init__(operator)
        self._noise, self._places = noise, form.terms[0][0].shape[-1]
        weights = torch.cat([weights for _, weights, _ in form.terms], -1).detach()
        scales = noise.detach().rsqrt()
        rotation = torch.linalg.svd(weights * scales.unsqueeze(-1)).U.mT * scales
        self._statistics, self._rest = rotation[: weights.shape[1]], rotation[weights.shape[1] :]
        self._signal, reduced, self._scales = form.reduce(form, self._statistics, noise)
        self._statistics = self._statistics * self._scales.detach().rsqrt().unsqueeze(-1)
        self._parts = [reduced[0].solver()]
        if self._parts[0].name == "cholesky":  # Each part keeps its factor, and its matrix for gradients.
            copies, what = (
                len(reduced) * (1 + self._tracks_operator) + 1,
                f"Factorising {len(reduced)} outputs' covariances",
            )
            memory.require(copies, *reduced[0].shape, what=what, advice="Use fewer latents, merge rows")
        self._parts += [part.solver() for part in reduced[1:]]
        self._source = operator

    def _product(self, rhs: Tensor) -> Tensor:
        if self.operator is not self._source:
            return super()._product(rhs)
        return self._signal._matmul(rhs) + self._noise.repeat(self._places).unsqueeze(-1) * rhs

    def _solve(self, rhs: Tensor) -> Tensor:
        def solve(columns: Tensor) -> Tensor:
            values = columns.unflatten(0, (self._places, len(self._noise)))
            pieces = (self._statistics @ values).chunk(len(self._parts), 1)
            solved = [
                part._solve(each.flatten(0, 1)).reshape(each.shape)
                for part, each in zip(self._parts, pieces, strict=True)
            ]
            return (self._statistics.mT @ torch.cat(solved, 1) + self._rest.mT @ (self._rest @ values)).flatten(0, 1)

        return fold_batch(solve, rhs)

    def logdet(self) -> Tensor:
        outside = with_gradient_of(self._noise.log().sum(), (self._rest.square() @ self._noise).sum())
        return self._places * (outside + self._scales.log().sum()) + sum(part.logdet() for part in self._parts)

    @property
    def _is_decoupled(self) -> bool:
        return len(self._parts) == len(self._statistics) and not self._tracks_operator

    @property
    def is_iterative(self) -> bool:  # type: ignore[override]
        return any(part.is_iterative for part in self._parts)

    def inverse_diagonal(self) -> Tensor:
        if not self._is_decoupled:
            return super().inverse_diagonal()
        diagonals = torch.stack([part.inverse_diagonal() for part in self._parts], -1)
        return (diagonals @ self._statistics.square() + self._rest.square().sum(0)).flatten()

    def cross_inv_quad_diagonal(self, left: LinearOperator, right: LinearOperator) -> Tensor:
        form = left.output_form() if left is right and self._is_decoupled else None
        if form is None or len(form.terms) > 1 or not is_selection(form.outer):
            return super().cross_inv_quad_diagonal(left, right)
        cross, asked, observed = form.terms[0]
        shares = torch.stack([part.cross_inv_quad_diagonal(cross, cross) for part in self._parts], -1)
        explained = shares @ (self._statistics @ observed @ asked.mT).square()
        return explicit(form.outer).squared()._matmul(explained.reshape(-1, 1)).squeeze(-1)
