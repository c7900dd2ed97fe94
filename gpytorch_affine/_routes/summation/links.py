"""Block-sparse matrices whose blocks are computed when they are used, in padded batches."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from ..._support import memory
from .tree import padded

# Takes the numbers of G blocks, and returns them: (G, target nodes, source nodes).
Blocks = Callable[[Tensor], Tensor]


def zero_table(slots: int, vectors: int, nodes: int, like: Tensor) -> Tensor:
    """Values at the nodes of each slot. One more slot at the end stays zero, and padding refers to it."""
    return like.new_zeros(slots + 1, vectors, nodes)


def with_padding(table: Tensor, slots: Tensor) -> Tensor:
    """A table of these slots alone."""
    return torch.cat([table.index_select(0, slots), table[-1:]])


def padded_ranges(starts: Tensor, counts: Tensor, padding: int) -> Tensor:
    """``range(start, start + count)`` in each row, filled up with ``padding``."""
    steps = torch.arange(int(counts.max()), device=starts.device)
    return torch.where(steps < counts.unsqueeze(-1), starts.unsqueeze(-1) + steps, padding)


def alike(keys: Tensor) -> list[Tensor]:
    """The positions of each distinct key."""
    ordered, positions = keys.sort(stable=True)
    return list(positions.split(ordered.unique_consecutive(return_counts=True)[1].tolist()))


def gathered(table: Tensor, slots: Tensor) -> Tensor:
    """The values of (G, w) slots, as (G, w × vectors, nodes)."""
    return table.index_select(0, slots.flatten()).view(len(slots), -1, table.shape[-1])


def add_to(table: Tensor, slots: Tensor, values: Tensor, weight: float = 1.0) -> None:
    """The transpose of ``gathered``."""
    values = values.reshape(slots.numel(), -1)
    table.view(len(table), -1).index_add_(0, slots.flatten(), values if weight == 1 else weight * values)


class Links:
    """The map y[targets[i]] += weight × B[blocks[i]] x[sources[i]], summed over i, between two tables of slots.

    ``sizes`` are the numbers of target and source slots. Links with one block are applied in one matrix product.
    """

    def __init__(
        self, blocks: Tensor, targets: Tensor, sources: Tensor, sizes: tuple[int, int], weight: float = 1.0
    ) -> None:
        blocks, order = blocks.sort(stable=True)
        blocks, counts = blocks.unique_consecutive(return_counts=True)
        targets, sources = (
            torch.nn.functional.pad(slots[order], (0, 1), value=size)
            for slots, size in zip((targets, sources), sizes, strict=True)
        )
        self._weight, self._batches, starts = weight, [], counts.cumsum(0) - counts
        for some in alike(padded(counts)):
            places = padded_ranges(starts[some], counts[some], len(order))
            self._batches.append((blocks[some], targets[places], sources[places]))

    def _chunks(self, y: Tensor, x: Tensor) -> Iterator[tuple[Tensor, list[tuple[Tensor, Tensor]]]]:
        """A few blocks at a time, with the targets and sources of their links in pieces that stay in cache."""
        room, vectors = memory.tile_size(x.device) ** 2, x.shape[1]
        per_link = vectors * max(y.shape[-1], x.shape[-1])
        for blocks, targets, sources in self._batches:
            width = targets.shape[1]
            pieces = memory.spans(width, max(1, room // per_link))
            for some in memory.spans(len(blocks), max(1, room // max(y.shape[-1] * x.shape[-1], width * per_link))):
                yield blocks[some], [(targets[some, piece], sources[some, piece]) for piece in pieces]

    def apply(
        self,
        blocks_of: Blocks,
        y: Tensor,
        x: Tensor,
        *,
        into_y: Tensor | None = None,
        into_x: Tensor | None = None,
        gradients: Sequence[tuple[Tensor, Tensor]] = (),
    ) -> None:
        """For this map M, add M x to ``into_y`` and Mᵀ y to ``into_x``, with each block computed once.

        ``gradients`` pairs tensors that the blocks depend on with totals, to which those of yᵀ M x are added.
        """
        for numbers, pieces in self._chunks(y, x):
            with torch.set_grad_enabled(bool(gradients)):
                tracked = blocks_of(numbers)
            blocks, outer = tracked.detach(), None
            for targets, sources in pieces:
                if into_y is not None:
                    add_to(into_y, targets, gathered(x, sources) @ blocks.mT, self._weight)
                if into_x is not None:
                    add_to(into_x, sources, gathered(y, targets) @ blocks, self._weight)
                if tracked.requires_grad:
                    factors = gathered(y, targets).mT, gathered(x, sources)
                    outer = torch.bmm(*factors) if outer is None else outer.baddbmm_(*factors)
            if outer is not None:
                tensors, totals = zip(*gradients, strict=True)
                parts = torch.autograd.grad(tracked, tensors, outer, retain_graph=True, materialize_grads=True)
                for total, part in zip(totals, parts, strict=True):
                    total.add_(part, alpha=self._weight)
