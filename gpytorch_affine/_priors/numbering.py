"""The numbers by which a ``Block``'s inputs name the rows of maps, and how long each map is remembered."""

from __future__ import annotations

import copy
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor

from ..maps._layout import UNKNOWN, Layout
from ..maps._map import AffineMap

_SPARED = 8  # Idle maps that are remembered all the same, the most recently read.


@dataclass(eq=False)
class Entry:
    """A map, whose rows have the numbers from ``first`` on.

    Attributes:
        name: How many maps came before it. The Block holds it under this name, if at all.
        is_permanent: If not, ``map`` is a shallow copy, so that the user's own can be seen to go.
        holders: What may still ask for it: the user's map, the storages of inputs, and copies of the Block.
        issued: The storages of the tensors that ``Block.inputs`` returned for it.
        last_read: When inputs last named it, or 0 if none has yet.
    """

    name: str
    first: int
    map: AffineMap
    is_permanent: bool
    holders: WeakSet[Any] = field(default_factory=WeakSet)
    issued: WeakSet[Any] = field(default_factory=WeakSet)
    last_read: int = 0

    @property
    def stop(self) -> int:
        return self.first + len(self.map)

    @property
    def is_idle(self) -> bool:
        """Inputs that were never read may live on in a copy, such as ``torch.cat`` makes, so their map is not idle."""
        return bool(self.last_read) and not (self.is_permanent or self.holders or self.issued)

    def __reduce__(self) -> tuple[Any, ...]:
        return Entry, (self.name, self.first, self.map, True)


class Numbering:
    """The maps that inputs may name. Copies of a Block share it: a fantasy must read inputs that are made later."""

    def __init__(self) -> None:
        self.entries: list[Entry] = []
        self.layout: Layout = UNKNOWN
        self.dimension: int | None = None
        self.names_outputs = False
        self.stop, self._count, self._reads = 1, 0, 0

    def __deepcopy__(self, memo: dict) -> Numbering:
        return self

    def add(self, query: AffineMap, is_permanent: bool, dtype: torch.dtype = torch.float64) -> Entry:
        """Number a new map's rows, within the whole numbers of ``dtype``, and forget idle maps."""
        self.layout.joined(query.layout)
        if self._count:
            query.layout.check_sphere(self.layout.sphere)
        forgotten = sorted((each for each in self.entries if each.is_idle), key=lambda each: each.last_read)[:-_SPARED]
        self.entries = [each for each in self.entries if each not in forgotten]
        first = self.stop if is_numbered(self.stop + len(query), dtype) else self._first_gap(len(query))
        entry = Entry(str(self._count), first, query if is_permanent else copy.copy(query), is_permanent)
        entry.holders.add(query)
        self.entries = sorted([*self.entries, entry], key=lambda each: each.first)
        if not self._count:
            self.layout, self.dimension = query.layout, query.dimension
        self.names_outputs |= query.names_outputs
        self.stop, self._count = max(self.stop, entry.stop), self._count + 1
        return entry

    def _first_gap(self, length: int) -> int:
        """Numbers are used again only once they have run out, so that forgotten inputs raise and are not misread."""
        first = 1
        for entry in self.entries:
            if entry.first - first >= length:
                break
            first = entry.stop
        return first

    def note_read(self, entry: Entry, inputs: Tensor) -> None:
        if not entry.is_permanent:
            entry.is_permanent = not entry.issued  # These inputs are then a copy, and there may be others.
            entry.last_read = self._reads = self._reads + 1
            entry.holders.add(inputs.untyped_storage())


def is_numbered(stop: int, dtype: torch.dtype) -> bool:
    """Whether the dtype holds every whole number below ``stop``."""
    return stop <= 2 / torch.finfo(dtype).eps
