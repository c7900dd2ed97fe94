"""S with a few rows added, from a solver for the earlier ones."""

import torch
from linear_operator import LinearOperator
from torch import Tensor

from .._matrices.base import EVERYTHING, multiply
from .base import Solver


class ExtendedSolver(Solver):
    """[[S, C], [Cᵀ, D]]⁻¹ = diag(S⁻¹, 0) + U Uᵀ, with U = [−S⁻¹C; I] L⁻ᵀ and L Lᵀ = D − CᵀS⁻¹C.

    Gradients to the added rows flow through U, and those to the earlier ones through their own solver.
    """

    def __init__(self, operator: LinearOperator, earlier: Solver, gains: Tensor, factor: Tensor) -> None:
        super().__init__(operator)
        self._earlier, self._factor, self._count = earlier, factor, gains.shape[-2]
        innovations = torch.cat([-gains, torch.diag_embed(torch.ones_like(gains[..., 0, :]))], -2)
        self._added = torch.linalg.solve_triangular(factor.mT, innovations, upper=True, left=False)
        self.name = earlier.name  # type: ignore[misc]
        self.may_be_singular = earlier.may_be_singular

    def rebound(self, operator: LinearOperator) -> Solver:  # type: ignore[override]
        return operator.solver()

    def _padded(self, earlier: Tensor) -> Tensor:
        return torch.nn.functional.pad(earlier, (0, 0, 0, self._factor.shape[-1]))

    def solve(self, rhs: Tensor) -> Tensor:
        return self._padded(self._earlier.solve(rhs[..., : self._count, :])) + self._added @ (self._added.mT @ rhs)

    _solve = solve

    def updated(self, solution: Tensor, rhs: Tensor) -> Tensor:
        """The solution for ``rhs``, given that for its first rows alone."""
        count = rhs.shape[-2] - solution.shape[-2]
        added = self._added[..., self._added.shape[-1] - count :]
        return torch.nn.functional.pad(solution, (0, 0, 0, count)) + added @ (added.mT @ rhs)

    def inv_quad(self, rhs: Tensor) -> Tensor:
        return self._earlier.inv_quad(rhs[..., : self._count, :]) + (self._added.mT @ rhs).square().sum(-2)

    def logdet(self) -> Tensor:
        return self._earlier.logdet() + 2 * self._factor.diagonal(dim1=-2, dim2=-1).log().sum(-1)

    @property
    def rank(self) -> int | Tensor:
        return self._earlier.rank + self._factor.shape[-1]

    def check_consistent(self, residuals: Tensor, rounding: Tensor | float = 0.0) -> None:
        earlier = (EVERYTHING,) * (residuals.dim() - 2) + (slice(self._count),)
        self._earlier.check_consistent(residuals[earlier], (rounding + torch.zeros_like(residuals))[earlier])

    def inverse_diagonal(self) -> Tensor:
        return self._padded(self._earlier.inverse_diagonal().unsqueeze(-1)).squeeze(-1) + self._added.square().sum(-1)

    def cross_inv_quad_diagonal(self, left: LinearOperator, right: LinearOperator) -> Tensor:
        if left is not right:
            return super().cross_inv_quad_diagonal(left, right)
        earlier = left._getitem(EVERYTHING, slice(self._count))
        return self._earlier.cross_inv_quad_diagonal(earlier, earlier) + multiply(left, self._added).square().sum(-1)
