"""Estimated times, in seconds on two CPU cores, from which the planner chooses."""

from __future__ import annotations

from typing import NamedTuple

import torch

FLOP = 1 / 6e10  # One operation of a large matrix product.
PASS = 1e-9  # One entry of a pass over memory.


class Rates(NamedTuple):
    """The seconds that a machine takes for each unit of work. They are fixed, so that plans repeat and ranks agree."""

    flop: float  # An operation of a large matrix product.
    entry: float  # An entry of a pass over memory.
    sparse: float  # An entry of a sparse matrix, for each of many vectors.
    lookup: float  # An entry that is gathered from a table.
    kernel: float  # A value of a radial kernel.
    fft: float  # A value that is transformed, multiplied and transformed back.
    call: float  # A call of torch, with the Python around it.


_CPU = Rates(flop=FLOP, entry=PASS, sparse=4e-10, lookup=5e-9, kernel=3.5e-9, fft=8e-9, call=1e-5)
_ACCELERATOR = Rates(flop=2e-13, entry=2e-11, sparse=1e-11, lookup=6e-11, kernel=1e-10, fft=1e-10, call=2e-5)


def rates_on(device: torch.device) -> Rates:
    return _CPU if device.type == "cpu" else _ACCELERATOR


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
