"""Amplitudes inside a product of kernels: α(x) k₁(x, y) α(y) · k₂(x, y) = α(x) (k₁ k₂)(x, y) α(y).

Once they are outside, they only weigh the rows, and the product that is left may take a route on grids.
"""

from __future__ import annotations

from dataclasses import replace
from functools import reduce, singledispatch
from itertools import starmap
from typing import Any, NamedTuple

import torch
from gpytorch.kernels import Kernel, ProductKernel, ScaleKernel
from torch import Tensor

from .._support.modules import hyperparameter
from ..maps._functionals import Functionals
from .terms import KernelTerm, OnCoordinates, behind, kernel_terms
from .transform import Pointwise, Transform


class Factor(NamedTuple):
    """A kernel, or a ``Pointwise`` for its scale, and the coordinates that it is given. None is all of them."""

    module: Any
    dimensions: Tensor | None


class Product(NamedTuple):
    """Π output scales · Π amplitudes at x and at y · Π kernels."""

    kernels: tuple[Factor, ...]
    amplitudes: tuple[Factor, ...] = ()
    scales: tuple[ScaleKernel, ...] = ()


def with_amplitudes_outside(kernel: Kernel) -> KernelTerm | None:
    """The one term of a product that has amplitudes, unless another transform would be left in its leaf."""
    if (product := taken_apart(kernel, None)) is None:
        return None
    if any(isinstance(part, Transform) for factor in product.kernels for part in factor.module.modules()):
        return None
    (term,) = kernel_terms(ProductKernel(*starmap(_on_dimensions, product.kernels)))
    for amplitude in product.amplitudes:
        (term,) = behind(OnCoordinates(_weighted, *amplitude), [term])  # On the sphere, a product's factors get km.
    scales = [hyperparameter(each, "outputscale") for each in product.scales]
    transforms = tuple(amplitude.module for amplitude in product.amplitudes)
    return replace(term, scale=reduce(torch.mul, scales) if scales else None, transforms=transforms)


@singledispatch
def taken_apart(kernel: Kernel, dimensions: Tensor | None) -> Product | None:
    """A kernel on these coordinates, whatever its own ``active_dims``. None if it has no amplitude to take out."""
    if type(kernel).forward is ScaleKernel.forward:  # It takes over its base's active_dims.
        base = taken_apart(kernel.base_kernel, dimensions)
        return base and base._replace(scales=(kernel, *base.scales))
    if type(kernel).forward is not ProductKernel.forward:
        return None
    factors = [as_factor(part, dimensions) for part in kernel.kernels]
    product = Product(*(sum(parts, ()) for parts in zip(*factors, strict=True)))
    return product if product.amplitudes else None


def as_factor(kernel: Kernel, dimensions: Tensor | None) -> Product:
    """A kernel that is given these coordinates, and applies its ``active_dims`` to them."""
    own = kernel.active_dims
    read = own if dimensions is None else dimensions if own is None else dimensions[own]
    return taken_apart(kernel, read) or Product((Factor(kernel, dimensions),))


def _on_dimensions(kernel: Kernel, dimensions: Tensor | None) -> Kernel:
    if dimensions is None:
        return kernel
    selecting = ProductKernel(kernel)
    selecting.active_dims = dimensions
    return selecting


def _weighted(transform: Pointwise, dimensions: Tensor | None, rows: Functionals) -> Functionals:
    if dimensions is None or not callable(transform.scale):
        return Pointwise(transform.scale).pull_back(rows)
    return Pointwise(lambda points: transform._at("scale", points[..., dimensions])).pull_back(rows)
