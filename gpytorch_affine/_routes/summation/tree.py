"""The boxes around two sets of points, and the pairs of boxes that cover each pair of points once."""

from __future__ import annotations

import math
from collections import defaultdict
from typing import NamedTuple

import torch
from torch import Tensor

from ..._matrices.lattice import ravel
from ..._support.autograd import outside_inference_mode
from . import chebyshev

_KEY_BITS, _MOST_LEVELS = 60, 40
_BITS_AT_ONCE = 10

# The number of nodes along each axis, for each level that interpolates.
Orders = dict[int, tuple[int, ...]]


class Layout(NamedTuple):
    """All that a tree depends on, besides its points.

    Attributes:
        delays: For each axis, the level after which it is first halved. They make boxes square in lengthscales.
        leaf_size: Boxes that touch are summed exactly once neither has more points than this.
        stationary: Whether pairs of boxes at one offset have one block of K.
        steps: Those of an even lattice that holds all of the points. Its leaves then share blocks too.
    """

    delays: tuple[int, ...]
    leaf_size: int
    stationary: bool
    steps: tuple[float, ...] | None


class Nodes(NamedTuple):
    """A kind of nodes in a box: Chebyshev's on a ``level``, or else the box's own points, padded to a ``size``."""

    level: int | None = None
    size: int = 0

    def number(self, orders: Orders) -> int:
        """How many there are: none on a level where the kernel is negligible."""
        return self.size if self.level is None else math.prod(orders.get(self.level, (0,)))


class Pairs(NamedTuple):
    """Pairs of boxes with one kind of nodes on each side.

    ``blocks`` gives for each the position of a pair with the same block of K, and ``weight`` multiplies them all.
    """

    source_nodes: Nodes
    targets: Tensor
    sources: Tensor
    blocks: Tensor
    weight: float


def padded(counts: Tensor, least_step: int = 1) -> Tensor:
    """Each count rounded up to 1, 2, 3, 4, 6, 8, 12, …, so that ragged work falls into a few batches."""
    unit = (2 ** (counts.double().log2().floor() - 1)).clamp_min(least_step).long()
    return (counts + unit - 1) // unit * unit


def bounds(*point_sets: Tensor) -> tuple[Tensor, Tensor]:
    """The lower and upper corners of the box around all of these points."""
    lows, highs = zip(*(points.mT.contiguous().aminmax(dim=-1) for points in dict.fromkeys(point_sets)), strict=True)
    return torch.stack(lows).amin(0), torch.stack(highs).amax(0)


def root_extents(extents: Tensor, steps: tuple[float, ...] | None) -> Tensor:
    """The size of the root box around points of these extents. On a lattice it has a power of two of cells."""
    if steps is None:
        return extents
    return extents.new_tensor(steps) * 2 ** ((extents / extents.new_tensor(steps)).round() + 1).log2().ceil()


class Frame:
    """The root box, and the size of boxes on each level. Positions are measured from its ``origin``."""

    def __init__(self, layout: Layout, first: Tensor, second: Tensor) -> None:
        self.origin, high = bounds(first, second)
        self.dimension, extents = len(high), root_extents(high - self.origin, layout.steps)
        self.leaf_size, self.depth = layout.leaf_size, min(_KEY_BITS // self.dimension, _MOST_LEVELS)
        levels = torch.arange(self.depth + 1, device=high.device).unsqueeze(-1)
        self.counts = 2 ** (levels - levels.new_tensor(layout.delays)).clamp_min(0)  # Boxes along each axis.
        self.cells: Tensor | None = None  # On a lattice, the positions of a leaf's cells from its corner.
        if layout.steps is not None:
            self.steps = high.new_tensor(layout.steps)
            shapes = (extents / self.steps / self.counts).clamp_min(1).round().long()
            self.depth = min(self.depth, int((shapes.prod(-1) > layout.leaf_size).sum()))
            self.leaf_shape = shapes[self.depth].tolist()
            self.cells = self.steps * chebyshev.product_of(
                [torch.arange(n, device=high.device) for n in self.leaf_shape]
            )
        self.widths = extents / self.counts

    def offsets(self, points: Tensor) -> Tensor:
        offsets = points - self.origin
        return offsets if self.cells is None else (offsets / self.steps).round() * self.steps

    def relative(self, offsets: Tensor, level: int) -> Tensor:
        """Offsets in units of a level's boxes. Along an axis with no extent they are zero."""
        return offsets / self.widths[level].clamp_min(torch.finfo(torch.float64).tiny)

    def place(self, offsets: Tensor, level: int) -> Tensor:
        """The integer coordinates of the boxes that hold these offsets."""
        if self.cells is not None:  # A cell may lie on the edge of its box, so rounding error must not move it.
            offsets = offsets + self.widths[self.depth].minimum(self.steps) / 4
        return self.relative(offsets, level).long().minimum(self.counts[level] - 1)


class Boxes:
    """The boxes around one set of points, numbered level by level. Each holds a range of the points in Morton's order.

    Attributes:
        order, offsets: The points' numbers in that order, and their offsets from the origin.
        level, place, start, count, parent: For each box. ``place`` holds its integer coordinates.
        size: For each box whose own points are nodes, their padded number. It is 0 for the others.
    """

    size: Tensor
    is_leaf: Tensor

    def __init__(self, frame: Frame, points: Tensor) -> None:
        self.frame, offsets = frame, frame.offsets(points)
        self._keys, self.order = _interleaved(frame.place(offsets, frame.depth), frame.depth).sort(stable=True)
        self.offsets = offsets[self.order]
        self.level = self.start = self.parent = self._keys.new_zeros(1)
        self.count, self.place = self.start + len(points), self._keys.new_zeros(1, frame.dimension)

    def is_large(self) -> Tensor:
        """Which boxes have too many points, not all at one place. A lattice has leaves only on its last level."""
        if self.frame.cells is not None:
            return self.count > 0
        return (self.count > self.frame.leaf_size) & (self._keys[self.start] != self._keys[self.start + self.count - 1])

    def split(self, boxes: Tensor, level: int) -> Tensor:
        """Add these boxes' children, and return a (boxes, 2ᴰ) table of them, with −1 for an empty one."""
        dimension, device = self.frame.dimension, boxes.device
        shift = dimension * (self.frame.depth - level - 1)
        prefixes = self._keys[self.start[boxes]] >> (shift + dimension) << dimension
        orthants = torch.arange(2**dimension + 1, device=device)
        edges = torch.searchsorted(self._keys, (prefixes.unsqueeze(-1) + orthants) << shift)
        counts = edges.diff()
        owners, kept = counts.nonzero().unbind(-1)
        children = torch.full_like(counts, -1)
        children[owners, kept] = len(self.start) + torch.arange(len(owners), device=device)
        bits = (kept.unsqueeze(-1) >> torch.arange(dimension, device=device)) % 2
        self.place = torch.cat([self.place, 2 * self.place[boxes[owners]] + bits])
        self.level = torch.cat([self.level, torch.full_like(owners, level + 1)])
        self.start = torch.cat([self.start, edges[owners, kept]])
        self.count = torch.cat([self.count, counts[owners, kept]])
        self.parent = torch.cat([self.parent, boxes[owners]])
        return children

    def finish(self, direct: Tensor) -> None:
        """Set ``is_leaf`` and ``size``, given the boxes that are summed exactly."""
        self.is_leaf = torch.ones_like(self.level, dtype=torch.bool).index_fill_(0, self.parent[1:], False)
        self._corners, cells = self.place * self.frame.widths[self.level], self.frame.cells
        sizes = padded(self.count, least_step=8) if cells is None else len(cells)
        self.size = self.is_leaf.index_fill(0, direct, True) * sizes

    def corners(self, boxes: Tensor) -> Tensor:
        """(boxes, 1, D)."""
        return self._corners.index_select(0, boxes).unsqueeze(-2)

    def nodes(self, kind: Nodes, boxes: Tensor, orders: Orders) -> Tensor:
        """The offsets of these boxes' nodes, (boxes, m, D). Padding repeats a point.

        Each coordinate is contiguous, since torch is several times slower along a last axis of two or three.
        """
        frame = self.frame
        if kind.level is None and frame.cells is None:
            ranks = torch.arange(kind.size, device=boxes.device).minimum(self.count[boxes, None] - 1)
            points = (self.start[boxes, None] + ranks).flatten()
            result = torch.stack([axis.index_select(0, points) for axis in self.offsets.unbind(-1)])
            return result.view(-1, *ranks.shape).movedim(0, -1)
        level = kind.level
        inside = frame.cells if level is None else frame.widths[level] * chebyshev.nodes(orders[level], boxes.device)
        assert inside is not None
        return (self.corners(boxes).movedim(-1, 0).contiguous() + inside.mT.unsqueeze(1).contiguous()).movedim(0, -1)

    def node_of(self, points: Tensor, boxes: Tensor) -> Tensor:
        """Which of its box's own nodes each point is, given its position in ``order``."""
        frame = self.frame
        if frame.cells is None:
            return points - self.start[boxes]
        cells = ((self.offsets[points] - self.corners(boxes).squeeze(-2)) / frame.steps).round().long()
        return ravel(cells.unbind(-1), frame.leaf_shape)


def _interleaved(places: Tensor, bits: int) -> Tensor:
    """Morton keys: bit j of coordinate d becomes bit j D + d."""
    dimension = places.shape[-1]
    values, powers = (torch.arange(count, device=places.device) for count in (2**_BITS_AT_ONCE, _BITS_AT_ONCE))
    spread = ((values.unsqueeze(-1) >> powers) % 2 << dimension * powers).sum(-1)
    keys = torch.zeros_like(places[:, 0])
    for axis, coordinates in enumerate(places.unbind(-1)):
        for low in range(0, bits, _BITS_AT_ONCE):
            keys += spread[(coordinates >> low) % len(spread)] << (dimension * low + axis)
    return keys


class Tree:
    """Boxes around the targets, which index K's rows, and around the sources, which index its columns.

    If the two are one object, so are their boxes, and only pairs with target ≤ source are held.
    """

    @outside_inference_mode
    def __init__(self, layout: Layout, first: Tensor, second: Tensor) -> None:
        self.layout, self.frame, self.is_symmetric = layout, Frame(layout, first, second), second is first
        self.targets = Boxes(self.frame, first)
        self.sources = self.targets if self.is_symmetric else Boxes(self.frame, second)
        self._far: dict[int, Tensor] = {}
        touching, direct = self.targets.level.new_zeros(2, 1), []
        for level in range(self.frame.depth):
            is_small = ~(self.targets.is_large()[touching[0]] | self.sources.is_large()[touching[1]])
            direct.append(touching[:, is_small])
            touching = self._descend(touching[:, ~is_small], level)
            if self.targets.level[-1] <= level and self.sources.level[-1] <= level:
                break
        self._direct = torch.cat([*direct, touching], -1)
        if self.is_symmetric:
            self.targets.finish(self._direct.flatten())
        else:
            self.targets.finish(self._direct[0])
            self.sources.finish(self._direct[1])
        last = max(int(self.targets.level[-1]), int(self.sources.level[-1]))
        self.levels = range(min(self._far, default=last + 1), last + 1)  # Those on which moments are needed.

    def _descend(self, pairs: Tensor, level: int) -> Tensor:
        """Split these (2, P) pairs and all large boxes. Record the children that are apart, and return the others."""

        def children(boxes: Boxes, wanted: Tensor) -> Tensor:
            large = ((boxes.level == level) & boxes.is_large()).nonzero().squeeze(-1)
            parents, places = torch.cat([wanted.flatten(), large]).unique(return_inverse=True)
            return boxes.split(parents, level)[places[: wanted.numel()].view(wanted.shape)]

        if self.is_symmetric:
            first, second = children(self.targets, pairs)
        else:
            first, second = children(self.targets, pairs[0]), children(self.sources, pairs[1])
        first, second = torch.broadcast_tensors(first.unsqueeze(-1), second.unsqueeze(-2))
        present = (first >= 0) & (second >= (first if self.is_symmetric else 0))
        pairs = torch.stack([first[present], second[present]])
        is_far = (self.targets.place[pairs[0]] - self.sources.place[pairs[1]]).abs().amax(-1) > 1
        if is_far.any():
            self._far[level + 1] = pairs[:, is_far]
        return pairs[:, ~is_far]

    def largest_block(self, orders: Orders) -> int:
        """A bound on the entries of a block of K. Many points at one place make a leaf that cannot be split."""
        return max(int(self.targets.size.max()), int(self.sources.size.max()), *map(math.prod, orders.values())) ** 2

    def pairs(self, half: bool) -> dict[Nodes, list[Pairs]]:
        """The pairs, by their targets' kind of nodes. With ``half`` they add up to a U with K = U + Uᵀ."""
        result = defaultdict(list)

        def oriented(pairs: Tensor) -> Tensor:
            mirrored = self.is_symmetric and not half
            return torch.cat([pairs, pairs[:, pairs[0] != pairs[1]].flip(0)], -1) if mirrored else pairs

        for level, far in self._far.items():
            result[Nodes(level)].append(self._grouped(Nodes(level), oriented(far), self.layout.stationary, 1.0))
        direct = oriented(self._direct)
        sizes, largest = (self.targets.size[direct[0]], self.sources.size[direct[1]]), int(self.sources.size.max()) + 1
        keys = 2 * (sizes[0] * largest + sizes[1]) + half * (direct[0] == direct[1])
        for key in keys.unique().tolist():
            (target_size, source_size), weight = divmod(key // 2, largest), 0.5 if key % 2 else 1.0
            group = self._grouped(Nodes(size=source_size), direct[:, keys == key], self.frame.cells is not None, weight)
            result[Nodes(size=target_size)].append(group)
        return result

    def _grouped(self, source_nodes: Nodes, pairs: Tensor, by_offset: bool, weight: float) -> Pairs:
        blocks = torch.arange(pairs.shape[1], device=pairs.device)
        if by_offset:
            offsets = self.targets.place[pairs[0]] - self.sources.place[pairs[1]] + 3  # From 0 to 6.
            blocks = representatives((offsets * 7 ** torch.arange(self.frame.dimension, device=pairs.device)).sum(-1))
        return Pairs(source_nodes, pairs[0], pairs[1], blocks, weight)


def representatives(classes: Tensor) -> Tensor:
    """For each of these small integers, the position of the first that equals it."""
    positions = torch.arange(len(classes), device=classes.device)
    firsts = classes.new_zeros(int(classes.max()) + 1)
    return firsts.scatter_reduce(0, classes, positions, "amin", include_self=False)[classes]
