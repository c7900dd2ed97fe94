"""A batch of covariances that are held one by one, so that each keeps a structure which takes no batch."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import reduce
from itertools import product
from typing import Any

import torch
from linear_operator import LinearOperator
from torch import Tensor

from .._matrices.base import EVERYTHING, BatchChange, Index, broadcast_batches
from .._support.cost import Cost
from .algebra import Scaled
from .base import Covariance


def batch_indices(batch_shape: torch.Size) -> Iterable[tuple[int, ...]]:
    return product(*map(range, batch_shape))


def element_of(operator: Any, batch_shape: torch.Size, index: tuple[int, ...]) -> Any:
    """One element of an operator whose batch broadcasts to this shape."""
    if not operator.batch_shape:
        return operator
    return operator._expand_batch(batch_shape)._getitem(EVERYTHING, EVERYTHING, *index)


def by_element(apply: Callable[[int, Tensor], Tensor], batch_shape: torch.Size, rhs: Tensor) -> Tensor:
    """``apply(number, columns)`` for each element of a batch, with all the columns of ``rhs`` that broadcast to it."""
    whole = broadcast_batches(batch_shape, rhs.shape[:-2])
    numbers = torch.arange(batch_shape.numel()).view(batch_shape).expand(whole).flatten()
    order = numbers.argsort(stable=True).to(rhs.device)
    grouped = rhs.expand(*whole, -1, -1).reshape(len(order), *rhs.shape[-2:])[order].chunk(batch_shape.numel())
    results = torch.cat([apply(number, each) for number, each in enumerate(grouped)])
    return results[order.argsort()].view(*whole, *results.shape[1:])


class Batch(Covariance):
    """Unbatched, exact covariances of one shape, laid out in a batch of shape ``layout``."""

    def __init__(self, *elements: Covariance, layout: torch.Size) -> None:
        super().__init__(*elements, layout=layout)
        self.elements, self._layout = elements, layout
        self.is_psd, self.is_fast = all(each.is_psd for each in elements), all(each.is_fast for each in elements)

    def _stacked(self, results: Iterable[Tensor]) -> Tensor:
        return torch.stack(list(results)).unflatten(0, self._layout)

    def _sandwiched(self, method: str, left: LinearOperator, right: LinearOperator) -> Tensor:
        whole = broadcast_batches(self._layout, left.batch_shape, right.batch_shape)

        def one(index: tuple[int, ...]) -> Tensor:
            first = element_of(left, whole, index)
            second = first if right is left else element_of(right, whole, index)
            return getattr(element_of(self, whole, index), method)(first, second)

        return torch.stack(list(map(one, batch_indices(whole)))).unflatten(0, whole)

    def _size(self) -> torch.Size:
        return self._layout + self.elements[0].shape

    def _transpose_nonbatch(self) -> Covariance:
        return self._with_parts(lambda each: each.mT)

    def _select(self, rows: Index, columns: Index) -> Covariance:
        return self._with_parts(lambda each: each._select(rows, columns))

    def _rebatch(self, change: BatchChange) -> Covariance:
        numbers = change(torch.arange(len(self.elements), device=self.device).view(self._layout), 0)
        elements = [self.elements[number] for number in numbers.flatten().tolist()]
        if not elements:
            return Scaled(self.elements[0], numbers.double())
        return Batch(*elements, layout=numbers.shape) if numbers.dim() else elements[0]

    def _matmul(self, rhs: Tensor) -> Tensor:
        return by_element(lambda number, columns: self.elements[number]._matmul(columns), self._layout, rhs)

    def _sandwich(self, left: LinearOperator, right: LinearOperator) -> Tensor:
        return self._sandwiched("sandwich", left, right)

    def sandwich_diagonal(self, left: LinearOperator, right: LinearOperator) -> Tensor:
        return self._sandwiched("sandwich_diagonal", left, right)

    def _diagonal(self) -> Tensor:
        return self._stacked(each.diagonal() for each in self.elements)

    def draw(self, count: int) -> Tensor:
        return self._stacked(each.draw(count) for each in self.elements)

    def cost(self, left: LinearOperator, right: LinearOperator) -> Cost:
        return reduce(Cost.plus, (each.cost(left, right) for each in self.elements))

    def forms_rows_against(self, right: LinearOperator) -> bool:
        return all(each.forms_rows_against(right) for each in self.elements)
