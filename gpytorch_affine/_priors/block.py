"""The block transform, and the plain tensors that stand for its rows."""

from itertools import accumulate, compress, count, islice
from typing import Any

import torch
from torch import Tensor

from .._matrices.sparse import Identity, Pattern, Sparse
from .._support.arrays import common_device
from .._support.fingerprint import GrowingList
from ..maps._functionals import Functionals, points_of, stacked, total
from ..maps._grid import Grid
from ..maps._layout import UNKNOWN, Layout
from ..maps._map import AffineMap, as_support
from .transform import Transform

_MOST_RUNS = 8


class Block(Transform):
    """The process whose values are the rows of some maps, and f itself at any points.

    GPyTorch concatenates and slices its inputs, so each input must say for itself what it stands for.
    ``inputs`` adds a last column to the coordinates: 0 for f at that point, or the number of a map's row.

    Args:
        maps: The maps to be observed or asked. ``inputs`` adds any other that it is given.

    >>> block = Block(AffineMap([0.0, 1.0], [[0.5, 0.5]]))
    >>> block.inputs(block.maps[0]), block.inputs([0.25])
    (tensor([[0., 1.]], dtype=torch.float64), tensor([[0.2500, 0.0000]], dtype=torch.float64))
    """

    _place: Tensor  # Follows the model, so that new inputs are made on its device.

    def __init__(self, *maps: AffineMap) -> None:
        super().__init__()
        self.maps: Any = GrowingList()
        self._numbered = _SharedByCopies()
        for each in maps:
            if not isinstance(each, AffineMap):
                raise TypeError(f"Block got a {type(each).__name__}; expected maps, as in `Block(AffineMap(x, A))`.")
            self._first_number(each)
        device = common_device(*(each.offset for each in maps))
        self.register_buffer("_place", torch.empty(0, dtype=torch.long, device=device), persistent=False)

    def inputs(self, query: Any) -> Tensor:
        """The tensor that stands for a map's rows, a grid or points, as train, test or inducing inputs."""
        if not isinstance(query, AffineMap):
            support = as_support(query, self._layout()._replace(rounded=None))
            points = support.points if isinstance(support, Grid) else support
            self._check_dimension(points.shape[-1])
            return torch.nn.functional.pad(points.to(common_device(self._place, points)), (0, 1))
        support = query.rows().parts[0].support
        points = support.points if isinstance(support, Grid) else support
        first = self._first_number(query)
        if first + len(query) > 2 / torch.finfo(points.dtype).eps:
            raise ValueError(f"{points.dtype} cannot number {first + len(query):,} rows; use float64 points.")
        inputs = points.new_zeros(len(query), query.dimension + 1, device=common_device(self._place, points))
        inputs[:, -1] = torch.arange(first, first + len(query), device=inputs.device)
        return inputs

    def _first_number(self, query: AffineMap) -> int:
        self.maps.extend(self._numbered[len(self.maps) :])
        first = 1
        for known, original in zip(self.maps, self._numbered, strict=True):
            if query is known or query is original:
                return first
            first += len(known)
        self._check_dimension(query.dimension)
        self._layout().joined(query.layout)
        self.maps.append(query)
        self._numbered.append(query)
        return first

    def _layout(self) -> Layout:
        return self._numbered[0].layout if self._numbered else UNKNOWN

    def _check_dimension(self, dimension: int) -> None:
        if self.maps and dimension != self.maps[0].dimension:
            raise ValueError(
                f"Got points with {dimension} coordinates; expected {self.maps[0].dimension}, as in this Block's maps. "
                "Pass inputs made by `block.inputs(...)`, once."
            )

    def outputs(self, base_outputs: int | None) -> int | None:
        return None if base_outputs and any(each.names_outputs for each in self.maps) else base_outputs

    def pull_back(self, rows: Functionals) -> Functionals:
        parts = [
            self._decoded(points_of(term.support)).of_output(term.output).after(term.matrix) for term in rows.parts
        ]
        return total(parts).shifted(rows.offset)

    def rows_at(self, inputs: Tensor) -> list[Functionals]:
        runs = self._runs(inputs) if type(self).pull_back is Block.pull_back else None
        return runs if runs and not any(run.names_outputs for run in runs) else super().rows_at(inputs)

    def _every_map(self) -> list[AffineMap]:
        own = list(self.maps._modules.values())
        return own + self._numbered[len(own) :]

    def _runs(self, inputs: Tensor) -> list[Functionals] | None:
        maps = self._every_map()
        if maps and inputs.shape[-1] != maps[0].dimension + 1:
            raise ValueError(
                f"Got inputs with {inputs.shape[-1]} columns; expected {maps[0].dimension + 1}. "
                "Make train, test and inducing inputs with `block.inputs(map_or_points)`."
            )
        return _whole_runs(inputs, maps, self._layout())

    def _decoded(self, inputs: Tensor) -> Functionals:
        if runs := self._runs(inputs):
            return stacked(runs)
        maps = self._every_map()
        marks, last = inputs.detach()[..., -1], sum(map(len, maps))
        numbers = marks.long()
        if ((numbers != marks) | (numbers < 0) | (numbers > last)).any():
            raise ValueError(
                f"The inputs' last column must hold whole numbers from 0 to {last}. Make them with this Block's "
                "`inputs`, and do not rescale them."
            )
        parts, first = [], 1
        for each in maps:
            chosen = (numbers >= first) & (numbers < first + len(each))
            if chosen.any():
                picks = _selection(numbers - first, chosen, len(each))
                rows = each.rows(inputs.device).after(picks)
                parts.append(rows if isinstance(picks, Identity) else rows.trimmed(grids=False))
            first += len(each)
        is_point = numbers == 0
        if is_point.any() or not parts:
            anywhere = is_point.reshape(marks.shape[:-1].numel(), marks.shape[-1]).any(0)
            places = (anywhere.cumsum(0) - 1).expand_as(numbers)
            points = self._layout().snapped(inputs[..., anywhere, :-1])
            parts.append(Functionals.at(points).after(_selection(places, is_point, points.shape[-2])))
        return total(parts)


def _whole_runs(inputs: Tensor, maps: list[AffineMap], layout: Layout) -> list[Functionals] | None:
    """The functionals of each run, if the inputs are whole maps and a few runs of points; otherwise None."""
    column = inputs.select(-1, -1)
    if column.dim() > 1 and (not column.numel() or (column != column.flatten(0, -2)[0]).any()):
        return None
    marks = (column.flatten(0, -2)[0] if column.dim() > 1 else column).tolist()
    by_first = dict(zip(accumulate(map(len, maps), initial=1), maps, strict=False))
    parts: list[Functionals] = []
    start = 0
    while start < len(marks):
        mark, whole = marks[start], by_first.get(marks[start])
        if len(parts) > _MOST_RUNS and mark == 0:
            return None
        if mark == 0:
            stop = next(compress(count(start), islice(marks, start, None)), len(marks))
            parts.append(Functionals.at(layout.snapped(inputs[..., start:stop, :-1])))
        elif whole and marks[start : (stop := start + len(whole))] == list(range(int(mark), int(mark) + len(whole))):
            parts.append(whole.rows(inputs.device))
        else:
            return None
        start = stop
    return parts


class _SharedByCopies(list):
    """A fantasy model holds a deep copy of its Block, and must read inputs that the original makes later."""

    def __deepcopy__(self, memo: dict) -> list:
        return self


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
