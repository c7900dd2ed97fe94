"""A batch of systems that are solved one by one, by solvers that take no batch."""

from __future__ import annotations

from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from .._covariances.base import Covariance
from .._covariances.batch import batch_indices, by_element, element_of
from .._matrices.base import broadcast_batches
from .base import Offer, Solver, System


def system_at(system: System, index: tuple[int, ...]) -> System:
    batch_shape = system.batch_shape
    return System(element_of(system.signal, batch_shape, index), system.noise.expand(*batch_shape, -1)[index])


class BatchSolver(Solver):
    """S⁻¹ for each element of a batch, by a solver of its own."""

    name = "batch"

    @staticmethod
    def for_each(system: System, first: Offer, plan: Callable[[System], Offer]) -> Offer:
        """The offer for a whole batch, from that for its first element and a function that gives the others'."""

        def build(solve: Callable[[System], Solver]) -> Solver:
            offers = (plan(system_at(system, index)) for index in batch_indices(system.batch_shape))
            return BatchSolver(system, [offer.build(solve) for offer in offers])

        count = system.batch_shape.numel()
        return Offer(count * first.seconds, build, first.dense and (count, *first.dense), first.result)

    def __init__(self, system: System, parts: list[Solver]) -> None:
        super().__init__(system)
        self._parts, self._layout = parts, system.batch_shape

    def _stacked(self, results: Iterable[Tensor]) -> Tensor:
        return torch.stack(list(results)).unflatten(0, self._layout)

    @property
    def is_iterative(self) -> bool:  # type: ignore[override]
        return any(part.is_iterative for part in self._parts)

    @property
    def rank(self) -> Tensor:
        return self._stacked(torch.as_tensor(part.rank, device=self.operator.device) for part in self._parts)

    def _solve(self, rhs: Tensor) -> Tensor:
        return by_element(lambda number, columns: self._parts[number]._solve(columns), self._layout, rhs)

    def logdet(self) -> Tensor:
        return self._stacked(part.logdet() for part in self._parts)

    def inverse_diagonal(self) -> Tensor:
        return self._stacked(part.inverse_diagonal() for part in self._parts)

    def check_consistent(self, residuals: Tensor, rounding: Tensor | float = 0.0) -> None:
        def checked(number: int, both: Tensor) -> Tensor:
            self._parts[number].check_consistent(*both.chunk(2, -1))
            return both

        by_element(checked, self._layout, torch.cat([residuals, rounding + torch.zeros_like(residuals)], -1).detach())

    def cross_inv_quad_diagonal(self, left: Covariance, right: Covariance) -> Tensor:
        if (
            left is not right
            or self._tracks_operator
            or broadcast_batches(left.batch_shape, self._layout) != self._layout
        ):
            return super().cross_inv_quad_diagonal(left, right)
        crosses = (element_of(left, self._layout, index) for index in batch_indices(self._layout))
        return self._stacked(part.cross_inv_quad_diagonal(x, x) for part, x in zip(self._parts, crosses, strict=True))
