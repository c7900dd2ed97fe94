"""The interactions of pairs of boxes, cut into panels that threads and ranks share."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, partial
from typing import NamedTuple

import torch
from torch import Tensor

from ..._matrices.sparse import ranges
from ..._support import memory
from ..._support.autograd import outside_inference_mode
from ..._support.cost import rates_on
from .links import Links, alike, padded_ranges, with_padding, zero_table
from .moments import Moments, Slots, Tables
from .tree import Nodes, Orders, Pairs, Tree, padded

# Takes the kinds of nodes and the numbers of some target and source boxes, and returns K between their nodes.
KernelBlocks = Callable[[Nodes, Nodes, Tensor, Tensor], Tensor]
# Values to add to some slots of one kind of nodes.
Contribution = tuple[Nodes, Tensor, Tensor]

# What a panel may hold, in tiles: links, entries of the result, and kernel values that are not shared. In three
# dimensions it needs many links to repay the blocks that they share.
_LINKS, _ENTRIES, _VALUES = (0.25, 0.25, 1.5), 16, 32
TYPICAL_ORDER = 6


class _Sources(NamedTuple):
    """A panel's links from one set of pairs. They read a table of their own, which holds these ``slots``."""

    pairs: Pairs
    slots: Tensor
    links: Links


class Panel:
    """Some target boxes a with all of their pairs, and the fields F[a, s] = Σ_b K(a, b) M[b, s] at their nodes.

    F has a slot for each of these boxes with each right row s that touches a box b which is paired with it.
    """

    def __init__(self, kind: Nodes, chosen: list[tuple[Pairs, Tensor]], left: Moments, right: Moments) -> None:
        self.kind, self._left = kind, left.slots[kind]
        keys, blocks, sources = [], [], []  # Of each link: one for each pair and each slot of its source box.
        for pairs, some in chosen:
            slots = right.slots[pairs.source_nodes]
            owners, places = ranges(*slots.of_boxes(pairs.sources[some]))
            keys.append(pairs.targets[some[owners]] * right.rows + slots.rows[places])
            blocks.append(pairs.blocks[some[owners]])
            sources.append(places)
        fields, targets = torch.cat(keys).unique(return_inverse=True)
        self._boxes, self._columns, self._sources = fields // right.rows, fields % right.rows, []
        for index, own in enumerate(targets.split(list(map(len, keys)))):
            pairs, (used, places) = chosen[index][0], sources[index].unique(return_inverse=True)
            links = Links(blocks[index], own, places, (len(fields), len(used)), pairs.weight)
            self._sources.append(_Sources(pairs, used, links))

    @cached_property
    @outside_inference_mode
    def target_slots(self) -> Tensor:
        """If the left has a single row, the slot of that row in each field's box."""
        return self._left.edges[self._boxes]

    @cached_property
    @outside_inference_mode
    def _batches(self) -> list[tuple[Tensor, Tensor, Tensor, Tensor]]:
        """For boxes with about as many left rows and fields: their slots of both, and the rows that those stand for."""
        boxes, widths = self._boxes.unique_consecutive(return_counts=True)
        (starts, heights), firsts, batches = self._left.of_boxes(boxes), widths.cumsum(0) - widths, []
        for some in alike(padded(heights) << 32 | padded(widths)):
            own = padded_ranges(starts[some], heights[some], self._left.size)
            fields = padded_ranges(firsts[some], widths[some], len(self._boxes))
            rows = self._left.rows[own.clamp_max(self._left.size - 1)]
            batches.append((own, fields, rows, self._columns[fields.clamp_max(len(self._boxes) - 1)]))
        return batches

    def blocks(self, width: int) -> Iterator[tuple[Tensor, Tensor, Tensor, Tensor]]:
        """Left slots (G, r) and fields (G, s) that meet, and their rows (G, r) and columns (G, s) of the result."""
        room = memory.tile_size(self._boxes.device) ** 2
        for own, fields, rows, columns in self._batches:
            height, length = own.shape[1], fields.shape[1]
            for some in memory.spans(len(own), max(1, room // (height * length + (height + length) * width))):
                for part in memory.spans(height, max(1, room // length)):
                    yield own[some, part], fields[some], rows[some, part], columns[some]

    def interact(
        self,
        kernel: KernelBlocks,
        moments: Tables,
        weights: Tensor,
        *,
        into: Tensor | None = None,
        transposed: bool = False,
        gradients: Sequence[tuple[Tensor, Tensor]] = (),
    ) -> list[Contribution]:
        """Add the gradients of Σ weights × F to their totals, and add F itself to ``into``, for these right moments.

        With ``transposed``, return that sum's gradient to the moments.
        """
        results = []
        for pairs, slots, links in self._sources:
            own = with_padding(moments[pairs.source_nodes], slots)
            back = torch.zeros_like(own) if transposed else None
            blocks = partial(_blocks, kernel, self.kind, pairs)
            links.apply(blocks, weights, own, into_y=into, into_x=back, gradients=gradients)
            if back is not None:
                results.append((pairs.source_nodes, slots, back[:-1]))
        return results

    def fields(self, kernel: KernelBlocks, moments: Tables, orders: Orders) -> Tensor:
        """F, for these right moments."""
        fields = self.zeros(moments, orders)
        self.interact(kernel, moments, fields, into=fields)
        return fields

    def zeros(self, moments: Tables, orders: Orders) -> Tensor:
        """A table for F."""
        like = next(iter(moments.values()))
        return zero_table(len(self._boxes), like.shape[1], self.kind.number(orders), like)


def _blocks(kernel: KernelBlocks, kind: Nodes, pairs: Pairs, numbers: Tensor) -> Tensor:
    return kernel(kind, pairs.source_nodes, pairs.targets[numbers], pairs.sources[numbers])


class _Work(NamedTuple):
    """The pairs of one kind of targets that have rows on both sides, and how much work they are.

    Attributes:
        chosen: Each set of pairs, with the positions of those in use.
        sizes: For each set, its source nodes, and its numbers of distinct blocks and of links.
        entries: About how many entries they add to the result.
        panel: The panel of each target box.
    """

    chosen: list[tuple[Pairs, Tensor]]
    sizes: list[tuple[Nodes, int, int]]
    entries: float
    panel: Tensor


class Interactions:
    """All pairs of boxes between two patterns' moments. With ``half``, the result is that of U, where K = U + Uᵀ."""

    def __init__(self, tree: Tree, left: Moments, right: Moments, half: bool) -> None:
        self.left, self.right, self.half = left, right, half
        found = ((kind, self._measure(kind, each)) for kind, each in tree.pairs(half).items() if kind in left.slots)
        self._work = {kind: work for kind, work in found if work.chosen}
        self._panels: dict[Nodes, list[Panel]] = {}

    def _measure(self, kind: Nodes, each: list[Pairs]) -> _Work:
        heights, boxes = self.left.slots[kind].edges.diff(), self.left.boxes
        links, values, chosen, sizes = torch.zeros_like(heights), torch.zeros_like(heights), [], []
        typical = TYPICAL_ORDER**boxes.frame.dimension
        for pairs in each:
            slots: Slots | None = self.right.slots.get(pairs.source_nodes)
            if slots is None:
                continue
            counts = slots.of_boxes(pairs.sources)[1] * (heights[pairs.targets] > 0)
            if len(some := counts.nonzero().squeeze(-1)):
                blocks = len(pairs.blocks[some].unique())
                links.index_add_(0, pairs.targets, counts)
                if blocks == len(some):
                    values.index_add_(
                        0, pairs.targets, counts.sign() * ((kind.size * pairs.source_nodes.size) or typical**2)
                    )
                chosen.append((pairs, some))
                sizes.append((pairs.source_nodes, blocks, int(counts.sum())))
        # A row tends to touch several of the sources.
        entries = heights * ((links + 1) // 2).clamp_max(self.right.rows)
        loads = [links / _LINKS[boxes.frame.dimension - 1], entries / _ENTRIES, values / _VALUES]
        load = torch.stack(loads).amax(0).double()
        panel = ((load.cumsum(0) - load) / memory.tile_size(load.device) ** 2).long()
        return _Work(chosen, sizes, float(entries.sum()), panel)

    @property
    def links(self) -> int:
        return sum(links for work in self._work.values() for _, _, links in work.sizes)

    def seconds(self, orders: Orders, effort: float) -> float:
        """The estimated time of one pass, for a kernel whose values take ``effort`` times a radial kernel's."""
        rates, total = rates_on(self.left.boxes.offsets.device), 0.0
        for kind, work in self._work.items():
            if nodes := kind.number(orders):
                total += work.entries * (rates.lookup + 3 * rates.flop * nodes)
                for source_nodes, blocks, links in work.sizes:
                    per_link = 3 * rates.flop * source_nodes.number(orders) + 2 * rates.entry
                    total += nodes * (effort * rates.kernel * blocks * source_nodes.number(orders) + links * per_link)
        return total

    def panels(self, orders: Orders, direct: bool = True) -> list[Panel]:
        """The panels of the levels that interpolate, and with ``direct`` those that are summed exactly too."""
        kinds = [kind for kind in self._work if kind.level in orders or (direct and kind.level is None)]
        return [panel for kind in kinds for panel in self._panels_of(kind)]

    @outside_inference_mode
    def _panels_of(self, kind: Nodes) -> list[Panel]:
        if kind not in self._panels:
            work = self._work[kind]
            by_panel: dict[int, list[tuple[Pairs, Tensor]]] = {}
            for pairs, some in work.chosen:
                numbers = work.panel[pairs.targets[some]]
                for places in alike(numbers):
                    by_panel.setdefault(int(numbers[places[0]]), []).append((pairs, some[places]))
            self._panels[kind] = [Panel(kind, by_panel[each], self.left, self.right) for each in sorted(by_panel)]
        return self._panels[kind]
