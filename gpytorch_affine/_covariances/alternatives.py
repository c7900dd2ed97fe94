"""One covariance by two routes, so that the solver's choice of operations settles the route."""

from __future__ import annotations

from linear_operator import LinearOperator
from torch import Size, Tensor

from .._matrices.base import BatchChange, Index
from .._support.cost import Cost
from .algebra import Scaled
from .base import Covariance, S
from .structure import LocalForm


class Alternatives(Covariance):
    """The same matrix twice. L C Rᵀ is formed by whichever is cheaper, and all else comes from ``for_products``."""

    def __init__(self, for_dense: Covariance, for_products: Covariance) -> None:
        super().__init__(for_dense, for_products)
        self.for_dense, self.for_products = for_dense, for_products
        self.is_psd, self.is_fast = for_products.is_psd, for_products.is_fast

    def _cheaper(self, left: LinearOperator, right: LinearOperator) -> Covariance:
        return min(self.for_products, self.for_dense, key=lambda each: each.cost(left, right).dense)

    def cost(self, left: LinearOperator, right: LinearOperator) -> Cost:
        cost = self.for_products.cost(left, right)
        return cost._replace(dense=min(cost.dense, self.for_dense.cost(left, right).dense))

    def routes(self) -> set[str]:
        return self.for_products.routes()

    def when_formed(self) -> Covariance:
        return self.for_dense.when_formed()

    def approximated(self, accuracy: float) -> Covariance:
        return self._with_parts(lambda part: part.approximated(accuracy))

    def gridded(self) -> Covariance:
        return self if (gridded := self.for_products.gridded()) is self.for_products else gridded

    def error(self, formed: bool) -> Covariance | None:
        return (self.for_dense if formed else self.for_products).error(formed)

    def _size(self) -> Size:
        return self.for_products.shape

    def _transpose_nonbatch(self) -> Covariance:
        return self._with_parts(lambda part: part.mT)

    def _select(self, rows: Index, columns: Index) -> Covariance:
        return self._with_parts(lambda part: part._select(rows, columns))

    def _rebatch(self, change: BatchChange) -> Covariance:
        return self._with_parts(lambda part: change(part, 2))

    def _sandwich(self, left: LinearOperator, right: LinearOperator) -> Tensor:
        return self._cheaper(left, right).sandwich(left, right)

    def sandwich_diagonal(self, left: LinearOperator, right: LinearOperator) -> Tensor:
        return self.for_products.sandwich_diagonal(left, right)

    def _diagonal(self) -> Tensor:
        return self.for_products.diagonal()

    def submatrices(self, rows: Tensor, columns: Tensor) -> Tensor:
        return self.for_products.submatrices(rows, columns)

    def _matmul(self, rhs: Tensor) -> Tensor:
        return self.for_products._matmul(rhs)

    def scaled_table(self, factor: Tensor) -> Covariance | None:
        return Alternatives(Scaled.of(self.for_dense, factor), Scaled.of(self.for_products, factor))

    def draw(self, count: int) -> Tensor:
        return self.for_products.draw(count)

    def is_empty(self) -> bool:
        return self.for_products.is_empty()

    def forms_rows_against(self, right: LinearOperator) -> bool:
        return self.for_dense.forms_rows_against(right)

    def structure(self, kind: type[S]) -> S | None:
        if kind is LocalForm:  # It serves the forming of rows.
            return self.for_dense.structure(kind)
        return self.for_products.structure(kind) or self.for_dense.structure(kind)
