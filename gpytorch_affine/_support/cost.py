"""Estimated times, in seconds on two CPU cores, from which the planner chooses."""

from __future__ import annotations

from typing import NamedTuple

FLOP = 1 / 6e10  # One operation of a large matrix product.
PASS = 1e-9  # One entry of a pass over memory.


class Cost(NamedTuple):
    """What it takes to use a covariance L C Rᵀ.

    Attributes:
        dense: Forming all of it.
        setup: One product with it, however few the vectors.
        product: Each vector of a product.
    """

    dense: float
    setup: float
    product: float

    def plus(self, other: Cost) -> Cost:
        return Cost(self.dense + other.dense, self.setup + other.setup, self.product + other.product)

    def of_products(self, products: float, vectors: float) -> float:
        return products * (self.setup + vectors * self.product)
