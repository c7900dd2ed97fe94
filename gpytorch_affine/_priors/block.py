"""The block transform, and the plain tensors that stand for its rows."""

from dataclasses import replace
from itertools import compress, count, islice
from typing import Any

import torch
from linear_operator.operators import DenseLinearOperator
from torch import Tensor

from .._matrices.base import broadcast_batches
from .._matrices.sparse import Identity, Pattern, Sparse
from .._support.arrays import common_device
from .._support.fingerprint import GrowingList
from ..maps._functionals import Functionals, points_of, stacked, total
from ..maps._grid import Grid
from ..maps._map import AffineMap, as_support
from ..maps._sphere import Sphere
from .numbering import Entry, Numbering, is_numbered
from .transform import Transform

_MOST_RUNS = 8


class Block(Transform):
    """The process whose values are the rows of some maps, and f itself at any points.

    GPyTorch concatenates and slices its inputs, so each input must say for itself what it stands for.
    ``inputs`` adds a last column to the coordinates: 0 for f at that point, or the number of a map's row.

    Args:
        maps: The maps to be observed or asked, which are kept. ``inputs`` takes any other too. If that has no
            parameters, it is forgotten once it has been used, and neither it nor its inputs are left.

    >>> block = Block(AffineMap([0.0, 1.0], [[0.5, 0.5]]))
    >>> block.inputs(block.maps[0]), block.inputs([0.25])
    (tensor([[0., 1.]], dtype=torch.float64), tensor([[0.2500, 0.0000]], dtype=torch.float64))
    """

    _place: Tensor  # Follows the model, so that new inputs are made on its device.

    def __init__(self, *maps: AffineMap) -> None:
        super().__init__()
        self.maps: Any = GrowingList()
        self._numbering = Numbering()
        for each in maps:
            if not isinstance(each, AffineMap):
                raise TypeError(f"Block got a {type(each).__name__}; expected maps, as in `Block(AffineMap(x, A))`.")
            self._entry_of(each, is_held=True)
        device = common_device(*(each.offset for each in maps))
        self.register_buffer("_place", torch.empty(0, dtype=torch.long, device=device), persistent=False)

    @property
    def sphere(self) -> Sphere | None:
        return self._numbering.layout.sphere

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        for entry in self._numbering.entries:  # A copied model has its own copies of the inputs.
            if not entry.is_idle:
                entry.holders.add(self)

    def inputs(self, query: Any) -> Tensor:
        """The tensor that stands for a map's rows, a grid or points, as train, test or inducing inputs.

        It has the batch dimensions of the map or the points.
        """
        if not isinstance(query, AffineMap):
            support = as_support(query, self._numbering.layout._replace(rounded=None))
            points = support.points if isinstance(support, Grid) else support
            self._check_dimension(points.shape[-1])
            return torch.nn.functional.pad(points.to(common_device(self._place, points)), (0, 1))
        rows = query.rows()
        support, batch_shape = rows.parts[0].support, _batch_shape(rows)
        points = support.points if isinstance(support, Grid) else support
        entry = self._entry_of(query, bool([*query.parameters(), *query.buffers()]), points.dtype)
        if not is_numbered(entry.stop, points.dtype):
            raise ValueError(f"{points.dtype} cannot number {entry.stop:,} rows; use float64 points.")
        device = common_device(self._place, points)
        inputs = points.new_zeros(*batch_shape, len(query), query.dimension + 1, device=device)
        inputs[..., 0] = torch.arange(batch_shape.numel(), device=device).view(*batch_shape, 1)
        inputs[..., -1] = torch.arange(entry.first, entry.stop, device=device)
        entry.issued.add(inputs.untyped_storage())
        return inputs

    def _entry_of(self, query: AffineMap, is_held: bool, dtype: torch.dtype = torch.float64) -> Entry:
        """The map's entry, new if need be. A map that ``is_held`` is a part of this module, to be learned and saved."""
        known = (each for each in self._numbering.entries if query in each.holders or query is self._map_of(each))
        if (entry := next(known, None)) is None:
            self._check_dimension(query.dimension)
            entry = self._numbering.add(query, is_held, dtype)
        if is_held and entry.name not in self.maps._modules:
            self.maps.add_module(entry.name, query)
        return entry

    def _map_of(self, entry: Entry) -> AffineMap:
        return self.maps._modules.get(entry.name, entry.map)

    def _check_dimension(self, dimension: int) -> None:
        if self._numbering.dimension not in (None, dimension):
            raise ValueError(
                f"Got points with {dimension} coordinates; expected {self._numbering.dimension}, as in this Block's "
                "maps. Pass inputs made by `block.inputs(...)`, once."
            )

    def outputs(self, base_outputs: int | None) -> int | None:
        return None if base_outputs and self._numbering.names_outputs else base_outputs

    def pull_back(self, rows: Functionals) -> Functionals:
        if rows.has_derivatives:
            raise ValueError(
                "Got a derivative in a Block's inputs, which number its rows; expected one of f. Pass the map to the "
                "Block, as in `block.inputs(maps.derivative(points, order))`."
            )
        parts = [
            self._decoded(points_of(term.support)).of_output(term.output).after(term.matrix) for term in rows.parts
        ]
        return total(parts).shifted(rows.offset)

    def rows_at(self, inputs: Tensor) -> list[Functionals]:
        runs = self._runs(inputs) if type(self).pull_back is Block.pull_back else None
        return runs if runs and not any(run.names_outputs for run in runs) else super().rows_at(inputs)

    def _rows_of(self, entry: Entry, inputs: Tensor, chosen: Tensor | slice) -> Functionals:
        """All the rows of a map that the ``chosen`` inputs name, with its batch laid out as theirs is."""
        self._numbering.note_read(entry, inputs)
        rows = self._map_of(entry).rows(inputs.device)
        if not (batch_shape := _batch_shape(rows)):
            return rows
        elements = inputs.detach()[..., 0].long()
        named = elements[..., chosen] if isinstance(chosen, slice) else elements.where(chosen, -1)
        elements = named.amax(-1, keepdim=True)
        if ((named != elements) & (named >= 0)).any():
            raise ValueError("Got rows of several batch elements of one map together; expected the batch to be kept.")
        return _batch_elements(rows, batch_shape, elements.squeeze(-1))

    def _runs(self, inputs: Tensor) -> list[Functionals] | None:
        """The functionals of each run, if the inputs are whole maps and a few runs of points; otherwise None."""
        if torch.jit.is_tracing():
            raise ValueError(
                "Cannot trace a model with a Block: which rows its inputs name would be fixed for good. Save its "
                "`state_dict`, or pickle it."
            )
        if (dimension := self._numbering.dimension) is not None and inputs.shape[-1] != dimension + 1:
            raise ValueError(
                f"Got inputs with {inputs.shape[-1]} columns; expected {dimension + 1}. "
                "Make train, test and inducing inputs with `block.inputs(map_or_points)`."
            )
        column = inputs.select(-1, -1)
        if column.dim() > 1 and (not column.numel() or (column != column.flatten(0, -2)[0]).any()):
            return None
        marks = (column.flatten(0, -2)[0] if column.dim() > 1 else column).tolist()
        by_first = {entry.first: entry for entry in self._numbering.entries}
        parts: list[Functionals] = []
        start = 0
        while start < len(marks):
            mark, entry = marks[start], by_first.get(marks[start])
            if len(parts) > _MOST_RUNS and mark == 0:
                return None
            if mark == 0:
                stop = next(compress(count(start), islice(marks, start, None)), len(marks))
                parts.append(Functionals.at(self._numbering.layout.snapped(inputs[..., start:stop, :-1])))
            elif entry and marks[start : (stop := start + len(entry.map))] == list(range(entry.first, entry.stop)):
                parts.append(self._rows_of(entry, inputs, slice(start, stop)))
            else:
                return None
            start = stop
        return parts

    def _decoded(self, inputs: Tensor) -> Functionals:
        if runs := self._runs(inputs):
            return stacked(runs)
        marks, last = inputs.detach()[..., -1], self._numbering.stop - 1
        numbers = marks.long()
        if ((numbers != marks) | (numbers < 0) | (numbers > last)).any():
            raise ValueError(
                f"The inputs' last column must hold whole numbers from 0 to {last}. Make them with this Block's "
                "`inputs`, and do not rescale them. A network for features goes inside the base kernel. An optimiser "
                "must hold that column at 0; a BoTorchAffineGP has none."
            )
        parts, is_point = [], numbers == 0
        is_known = is_point
        for entry in self._numbering.entries:
            chosen = (numbers >= entry.first) & (numbers < entry.stop)
            if chosen.any():
                picks, is_known = _selection(numbers - entry.first, chosen, len(entry.map)), is_known | chosen
                rows = self._rows_of(entry, inputs, chosen).after(picks)
                parts.append(rows if isinstance(picks, Identity) else rows.trimmed(grids=False))
        if not is_known.all():
            raise ValueError(
                "Got a copy of inputs for a map that the Block has forgotten, since the map and its inputs were "
                "deleted. Keep the map, or pass it to `Block(...)`."
            )
        if is_point.any() or not parts:
            anywhere = is_point.reshape(marks.shape[:-1].numel(), marks.shape[-1]).any(0)
            places = (anywhere.cumsum(0) - 1).expand_as(numbers)
            points = self._numbering.layout.snapped(inputs[..., anywhere, :-1])
            parts.append(Functionals.at(points).after(_selection(places, is_point, points.shape[-2])))
        return total(parts)


def _batch_shape(rows: Functionals) -> torch.Size:
    supports = (part.support.shape[:-2] for part in rows.parts if isinstance(part.support, Tensor))
    return broadcast_batches(rows.offset.shape[:-1], *supports, *(part.matrix.batch_shape for part in rows.parts))


def _batch_elements(rows: Functionals, batch_shape: torch.Size, elements: Tensor) -> Functionals:
    """The rows of these flat positions in their batch. A deep GP's layer, for one, adds a dimension for its outputs."""
    own = torch.arange(batch_shape.numel(), device=elements.device).view(batch_shape)
    if elements.shape[elements.dim() - own.dim() :] == batch_shape and (elements == own).all():
        return rows

    def picked(tensor: Tensor, event_dims: int = 2) -> Tensor:
        if tensor.dim() == event_dims:
            return tensor
        return tensor.expand(*batch_shape, *[-1] * event_dims).flatten(0, -event_dims - 1)[elements]

    parts = (
        replace(
            part,
            support=part.support if isinstance(part.support, Grid) else picked(part.support),
            matrix=DenseLinearOperator(picked(part.matrix.to_dense())) if part.matrix.batch_shape else part.matrix,
            boxes=None if part.boxes is None else part.boxes.changed(picked),
        )
        for part in rows.parts
    )
    return Functionals(tuple(parts), picked(rows.offset, 1))


def _selection(columns: Tensor, chosen: Tensor, width: int) -> Sparse | Identity:
    """The matrices, one for each batch element, whose chosen rows pick these columns."""
    length = columns.shape[-1]
    rows = torch.arange(length, device=columns.device)
    like = torch.empty(0, dtype=torch.float64, device=columns.device)
    if length == width and bool((chosen & (columns == rows)).all()):
        return Identity.of(length, like)
    keys = torch.where(chosen, rows * width + columns, -1)
    distinct = keys[chosen].unique()
    present = keys[..., distinct // width] == distinct
    values = like.new_ones(len(distinct)) if present.all() else present.double()
    return Sparse(values, pattern=Pattern(distinct // width, distinct % width, (length, width)))
