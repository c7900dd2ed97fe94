"""The moments of a sparse matrix's rows in the boxes of a tree: the upward pass, and its transpose."""

from __future__ import annotations

from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from ..._matrices.sparse import Pattern, ranges
from . import chebyshev
from .links import Links, alike, zero_table
from .tree import Boxes, Nodes, Orders, representatives

# For each kind of nodes, the values (slots + 1, vectors, nodes) of its slots.
Tables = dict[Nodes, Tensor]


class Slots(NamedTuple):
    """The pairs of a box and a row that touches it, sorted by box. ``edges[b]`` is the first slot of box b."""

    boxes: Tensor
    rows: Tensor
    edges: Tensor

    @staticmethod
    def of(boxes: Tensor, rows: Tensor, shape: tuple[int, int]) -> tuple[Slots, Tensor]:
        """The distinct pairs among these, out of ``shape`` boxes and rows, and the slot of each."""
        keys, places = (boxes * shape[1] + rows).unique(return_inverse=True)
        edges = torch.searchsorted(keys, shape[1] * torch.arange(shape[0] + 1, device=keys.device))
        return Slots(keys // shape[1], keys % shape[1], edges), places

    @property
    def size(self) -> int:
        return len(self.rows)

    def of_boxes(self, boxes: Tensor) -> tuple[Tensor, Tensor]:
        """The first slot of each box, and its number of slots."""
        starts = self.edges[boxes]
        return starts, self.edges[boxes + 1] - starts


class Moments:
    """Where the rows of one pattern have moments. It depends on neither their values nor the orders.

    A leaf's moments are M[r, i] = Σₓ A[r, x] ℓᵢ(x). A parent's are the same sum over its children's nodes, with their
    moments in place of A.
    """

    def __init__(self, boxes: Boxes, pattern: Pattern, levels: range) -> None:
        self.boxes, self.rows, self._entries = boxes, pattern.shape[0], len(pattern.rows)
        self.slots: dict[Nodes, Slots] = {}
        self._placements: dict[Nodes, tuple[Tensor, Tensor, Tensor]] = {}
        self._steps: list[tuple[int, Nodes, Links]] = []
        self._place_entries(pattern)
        own = list(self.slots)
        for level in reversed(levels):
            self._add_level(level, own)

    def _slots_of(self, boxes: Tensor, rows: Tensor) -> tuple[Slots, Tensor]:
        return Slots.of(boxes, rows, (len(self.boxes.level), self.rows))

    def _place_entries(self, pattern: Pattern) -> None:
        """Give each entry of A its slot and node in each box whose own points are nodes."""
        boxes = self.boxes
        ranks = torch.empty_like(boxes.order)
        ranks[boxes.order] = torch.arange(len(ranks), device=ranks.device)
        points, by_point = ranks[pattern.columns].sort(stable=True)
        starts, stops = (torch.searchsorted(points, edges) for edges in (boxes.start, boxes.start + boxes.count))
        sizes = boxes.size * (stops > starts)
        for some in alike(sizes):
            if size := int(sizes[some[0]]):
                owners, places = ranges(starts[some], (stops - starts)[some])
                entries, kind = by_point[places], Nodes(size=size)
                self.slots[kind], slots = self._slots_of(some[owners], pattern.rows[entries])
                self._placements[kind] = entries, slots, boxes.node_of(points[places], some[owners])

    def _add_level(self, level: int, own: list[Nodes]) -> None:
        """Link a level's slots to those of its leaves' own points, and to those of the level below."""
        boxes, parts = self.boxes, []
        for kind in own:
            holders = self.slots[kind].boxes
            used = (boxes.is_leaf[holders] & (boxes.level[holders] == level)).nonzero().squeeze(-1)
            if len(used):
                leaves = holders[used]
                parts.append((kind, used, leaves, leaves if boxes.frame.cells is None else leaves[:1].expand_as(used)))
        if (kind := Nodes(level + 1)) in self.slots:
            children = self.slots[kind].boxes
            orthants = ((boxes.place[children] % 2) << torch.arange(boxes.frame.dimension, device=children.device)).sum(
                -1
            )
            used = torch.arange(len(children), device=children.device)
            parts.append((kind, used, boxes.parent[children], children[representatives(orthants)]))
        if not parts:
            return
        rows = torch.cat([self.slots[kind].rows[used] for kind, used, _, _ in parts])
        slots, places = self._slots_of(torch.cat([owners for _, _, owners, _ in parts]), rows)
        self.slots[Nodes(level)] = slots
        for (kind, used, _, blocks), targets in zip(parts, places.split([len(part[1]) for part in parts]), strict=True):
            self._steps.append((level, kind, Links(blocks, targets, used, (slots.size, self.slots[kind].size))))

    def _lagrange(self, level: int, kind: Nodes, orders: Orders, inner: Tensor) -> Tensor:
        """ℓᵢ of boxes on this level, at the nodes of ``inner``: their children, or the same boxes' own points."""
        boxes = self.boxes
        offsets = boxes.nodes(kind, inner, orders) - boxes.corners(inner if kind.level is None else boxes.parent[inner])
        return chebyshev.lagrange(boxes.frame.relative(offsets, level), orders[level])

    def zeros(self, vectors: int, orders: Orders) -> Tables:
        like = self.boxes.offsets
        return {kind: zero_table(slots.size, vectors, kind.number(orders), like) for kind, slots in self.slots.items()}

    def upward(self, values: Tensor, orders: Orders) -> Tables:
        """The moments of matrices on this pattern, from their (entries, vectors) values."""
        tables = self.zeros(values.shape[1], orders)
        for kind, (entries, slots, nodes) in self._placements.items():
            tables[kind][slots, :, nodes] = values.index_select(0, entries)
        for level, kind, links in self._steps:
            if level in orders:
                above = tables[Nodes(level)]
                links.apply(partial(self._lagrange, level, kind, orders), above, tables[kind], into_y=above)
        return tables

    def downward(self, tables: Tables, vectors: int, orders: Orders) -> Tensor:
        """The transpose of ``upward``: fields at nodes, interpolated to each entry's point. It uses up the tables."""
        for level, kind, links in reversed(self._steps):
            if level in orders:
                below = tables[kind]
                links.apply(partial(self._lagrange, level, kind, orders), tables[Nodes(level)], below, into_x=below)
        values = self.boxes.offsets.new_zeros(self._entries, vectors)
        for kind, (entries, slots, nodes) in self._placements.items():
            values.index_add_(0, entries, tables[kind][slots, :, nodes])
        return values
