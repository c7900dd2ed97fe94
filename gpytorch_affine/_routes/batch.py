"""A route that takes no batch of kernels, for each kernel of a batch in turn."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from .._covariances.base import Covariance
from .._covariances.batch import Batch, batch_indices
from .._matrices.base import batch_change
from .._support.cost import Cost, rates_on
from .._support.modules import rebatch_, twin
from .base import Block, Route

_CALLS = 100  # To take one kernel from the batch, and set up its route.


class ForEachKernel(Route):
    """``route``, under its own name."""

    def __init__(self, route: Route) -> None:
        self._route = route
        vars(self).update(name=route.name, is_lazy=route.is_lazy, requires=route.requires - {"unbatched"} | {"batched"})

    def cost(self, block: Block) -> Cost | None:
        leaf, left, right = block
        if not leaf.stationary or not (count := leaf.batch_shape.numel()):
            return None
        if left.matrix.batch_shape or right.matrix.batch_shape:
            return None
        if (cost := self._route.cost(_element(block, (0,) * len(leaf.batch_shape)))) is None:
            return None
        calls = _CALLS * rates_on(left.matrix.device).call
        return Cost(*(count * seconds for seconds in cost.plus(Cost(calls, calls, 0.0))))

    def build(self, block: Block) -> Covariance:
        layout = block.leaf.batch_shape
        return Batch(*map(self._route.build, map(partial(_element, block), batch_indices(layout))), layout=layout)


def _element(block: Block, index: tuple[int, ...]) -> Block:
    leaf = block.leaf
    kernel = twin(leaf.kernel, Tensor.clone)  # No longer parameters, so gradients flow back.
    rebatch_(kernel, batch_change(leaf.batch_shape, lambda tensor, _: tensor[index]), torch.Size())
    return block._replace(leaf=replace(leaf, kernel=kernel))
