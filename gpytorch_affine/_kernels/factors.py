"""A kernel as a product k₁(x₁, x₁′) k₂(x₂, x₂′) of one kernel on its leading coordinates and one on the others."""

from __future__ import annotations

from collections.abc import Iterator

import torch
from gpytorch import kernels
from gpytorch.kernels import Kernel

from .._support.modules import twin
from .stock import COMBINERS, inner_kernels


def factor_kernels(kernel: Kernel, split: int, dimension: int) -> tuple[Kernel, Kernel] | None:
    """k₁ on the coordinates before ``split`` and k₂ on the rest, each counted from 0, or None if there are none.

    The kernel's own ``active_dims`` has been applied already. Gradients flow back to it.
    """
    if type(kernel) is kernels.ConstantKernel:
        one = kernels.ConstantKernel().to(kernel.raw_constant.device, torch.float64).requires_grad_(False)
        one.constant = torch.ones_like(one.raw_constant)
        return (kernel, one) if kernel.active_dims is None else None
    sides: tuple[list[Kernel], list[Kernel]] = [], []
    axes = range(split), range(split, dimension)
    for part in kernel.kernels if type(kernel) is kernels.ProductKernel else [kernel]:
        read = {axis % dimension for each in _selecting(part) for axis in _axes(each, dimension)}
        if type(part) is kernels.RBFKernel and part.active_dims is None:
            for side, own in zip(sides, axes, strict=True):
                side.append(on_axes(part, own))
        elif read.issubset(axes[0]) or read.issubset(axes[1]):
            which = int(min(read) >= split)
            sides[which].append(_renumbered(part, axes[which], dimension))
        else:
            return None
    if not all(sides):
        return None
    first, second = (side[0] if len(side) == 1 else kernels.ProductKernel(*side) for side in sides)
    return first, second


def on_axes(kernel: Kernel, axes: range) -> Kernel:
    """A kernel of scaled distance, on only these of its coordinates."""
    own = kernel.raw_lengthscale
    if own.shape[-1] == 1:
        return kernel
    copy = twin(kernel, lambda tensor: tensor[..., axes.start : axes.stop] if tensor is own else tensor)
    copy.ard_num_dims = len(axes)
    return copy


def _selecting(kernel: Kernel) -> Iterator[Kernel]:
    """The outermost kernels that choose coordinates, or that may read them all."""
    if kernel.active_dims is not None or type(kernel) not in COMBINERS:
        yield kernel
        return
    for part in inner_kernels(kernel):
        yield from _selecting(part)


def _axes(kernel: Kernel, dimension: int) -> list[int]:
    return list(range(dimension)) if kernel.active_dims is None else kernel.active_dims.view(-1).tolist()


def _renumbered(kernel: Kernel, axes: range, dimension: int) -> Kernel:
    """The kernel for points that have only these coordinates."""
    copy = twin(kernel, lambda tensor: tensor)
    for part in set(_selecting(copy)):
        is_all = [axis % dimension for axis in _axes(part, dimension)] == list(axes)
        # Without a selection the rows stay the same objects, and their plans are kept.
        part.active_dims = None if is_all and part is copy else part.active_dims % dimension - axes.start
    return copy
