"""``AffineMap`` and its algebra."""

from __future__ import annotations

import copy
import secrets
from collections.abc import Callable, Iterable
from numbers import Integral
from typing import Any, NoReturn

import numpy as np
import torch
from linear_operator import LinearOperator
from torch import Tensor, nn

from .._matrices.algebra import outer_split, scale_rows
from .._matrices.complex import is_complex
from .._matrices.convert import as_matrix, cast, is_operator
from .._matrices.gaps import multiply_with_gaps
from .._matrices.lattice import innermost_lattice
from .._matrices.sparse import Identity, Pattern
from .._support.arrays import as_finite, as_numpy, as_points, as_tensor, common_device
from .._support.autograd import outside_inference_mode
from .._support.decode import without_unit
from ._align import have_same_labels, order_of_labels, order_of_lattice
from ._functionals import Functionals, Support, check_frames, joined, stacked, total
from ._grid import Grid
from ._labels import (
    Provenance,
    RowLabels,
    by_cell,
    by_column,
    by_label,
    check_same_order,
    index_of,
    is_labelled,
    row_positions,
    stacked_labels,
)
from ._layout import UNKNOWN, Layout
from ._products import reordered

_COORDINATES = "grid", "points", "lower", "upper", "start", "end"  # The names under which builders take them.


class AffineMap(nn.Module):
    """The R numbers A f(points) + b: what is observed, or what is asked.

    Maps combine as vectors do: ``B @ m``, ``2 * m + 1``, ``m1 + m2``, ``m1 - m2``, ``m[rows]`` and ``stack``.
    Any input may be a ``Parameter``. It is then read anew at each use, also through derived maps, and is learned
    with the model. Other inputs are copied, and keep their precision when a model is cast to float32.

    Args:
        points: Where f is read: (N, D) coordinates, N coordinates on a line, or a ``Grid``.
        matrix: A, of shape (R, N). A dense or sparse tensor or array, a ``LinearOperator``, or an object with
            ``shape``, ``matvec`` and ``rmatvec``. None means f at the points. If it is complex, so are the rows.
        offset: b, a number or R numbers.
        output: Which output of a multi-output prior to read. None reads them all, giving (R, outputs) values.

    Attributes:
        labels: What each row stands for, if the map was built from labels; otherwise None.
        grid: Where the rows are centred, if they lie on a lattice; otherwise None.
        shape: That grid's shape, those of the two maps in a ``maps.outer``, or (R,).

    >>> slope = AffineMap([0.0, 0.5], [[-2.0, 2.0]])
    >>> (2 * slope + 1).apply([1.0, 4.0])
    tensor([13.], dtype=torch.float64)
    """

    labels: Any
    origins: dict[str, Tensor | None]
    grid: Grid | None
    dimension: int
    names_outputs: bool
    layout = UNKNOWN
    provenance = Provenance("")
    definition: _Definition | None
    _length: int
    _fixed: Functionals | None
    _lent: Functionals | None = None  # A fixed map's copy on the device of a model that it does not belong to.

    __array_ufunc__ = None  # NumPy then leaves `array @ map` and `array * map` to this class.
    __pandas_priority__ = 5000  # And so does pandas.

    def __new__(cls, points: Any = None, matrix: Any = None, offset: Any = None, **options: Any) -> Any:
        return super().__new__(
            _complex_map() if cls is AffineMap and (is_complex(matrix) or is_complex(offset)) else cls
        )

    def __init__(self, points: Any, matrix: Any = None, offset: Any = None, *, output: int | None = None) -> None:
        super().__init__()
        if is_labelled(offset):
            check_same_order(matrix=index_of(matrix), offset=index_of(offset))
            offset = by_label(offset, AffineMap(points), "offset") if matrix is None else offset
        self._define(_from_arguments, None, points=points, matrix=matrix, offset=offset, output=output)
        if isinstance(points, Grid) and matrix is None:
            self.grid = points
        if matrix is None and (index := index_of(points)) is not None:
            self.provenance = self.provenance._replace(table=index)

    @staticmethod
    def computed(function: Callable[..., AffineMap], /, **inputs: Any) -> AffineMap:
        """The map ``function(**inputs)``, built anew at each use, so that it follows the parameters that it depends on.

        Args:
            function: Returns a map, whose rows stand for the same things at every call.
            inputs: Its arguments. A ``Parameter`` or ``Module`` is learned and stored with the model, under its name.

        >>> share = nn.Parameter(torch.tensor(0.0))
        >>> blend = AffineMap.computed(lambda s: AffineMap([0.0, 1.0], torch.stack([s, 1 - s])), s=share)
        >>> _ = share.data.fill_(0.25)
        >>> blend.apply([8.0, 4.0]).tolist()
        [5.0]
        """
        result = AffineMap.__new__(AffineMap)
        nn.Module.__init__(result)
        result.definition = definition = _Computed(function, inputs)
        first = definition.built()
        result._describe(first.rows(), first.labels, first.layout)
        result.grid, result.provenance = first.grid, first.provenance
        return result

    @classmethod
    def _built_by(cls, build: Callable[..., Functionals], labels: Any = None, /, **inputs: Any) -> AffineMap:
        """The map whose rows are ``build(**inputs)``. Inputs that are maps are passed as their rows."""
        result = cls.__new__(cls)
        nn.Module.__init__(result)
        result._define(build, labels, **inputs)
        return result

    def _row_for_row(self, build: Callable[..., Functionals], **inputs: Any) -> AffineMap:
        """The map ``build(source=self, **inputs)``, whose rows keep this map's labels and grid."""
        result = self._built_by(build, self.labels, source=self, **inputs)
        result.grid, result.provenance = self.grid, self.provenance
        return result

    @outside_inference_mode
    def _define(self, build: Callable[..., Functionals], labels: Any, /, **inputs: Any) -> None:
        """Evaluate ``build(**inputs)``. If an input is learned, keep the call as ``definition``, to repeat it."""
        indexes = {name: index_of(inputs[name]) for name in _COORDINATES if name in inputs}
        check_same_order(**indexes)
        layout = _in_one_layout(inputs)
        self.definition = _Definition(build, inputs) if any(map(_is_learned, inputs.values())) else None
        rows = build(**_with_rows_for_maps(inputs)) if self.definition is None else self.definition()
        self._describe(rows, labels, layout)
        self.provenance = self.provenance._replace(points=_shared_points(inputs, rows))
        for name, index in indexes.items():  # Corners and ends come one for each row.
            if index is not None and (name == "points" or len(index) == len(rows)):
                self.provenance = self.provenance._replace(**{"points" if name == "points" else "table": index})

    def _describe(self, rows: Functionals, labels: Any, layout: Layout) -> None:
        """Set the attributes that follow from the map's first value, ``rows``."""
        name = secrets.token_hex(16)
        # By a name that survives copying, which rows these are of this map, and of any that it was selected from.
        self.origins = {name: None}
        self.provenance = Provenance(name)
        self.labels = labels
        self.layout = layout
        self.grid = None
        self.dimension = rows.dimension
        self.names_outputs = rows.names_outputs
        self._length = len(rows)
        self._fixed = rows if self.definition is None else None

    def rows(self, device: torch.device | None = None) -> Functionals:
        """The map's functionals on this device: stored ones if it is fixed, and otherwise computed anew."""
        if self._fixed is None:
            assert self.definition is not None
            return self.definition() if device is None else self.definition().to(device)
        if device is None or device == self._fixed.offset.device:
            return self._fixed
        if self._lent is None or device != self._lent.offset.device:
            self._lent = outside_inference_mode(self._fixed.to)(device)
        return self._lent

    @property
    def shape(self) -> torch.Size:
        return RowLabels(len(self), None, self.grid, self.provenance).shape

    @property
    def points(self) -> Tensor:
        """The (N, D) points that the map reads, in the order that ``apply`` expects."""
        support = joined(self.rows().underived().parts).support
        return support.points if isinstance(support, Grid) else support

    @property
    def matrix(self) -> LinearOperator:
        """A, as a float64 ``LinearOperator`` of shape (R, N)."""
        return joined(self.rows().parts).matrix

    @property
    def offset(self) -> Tensor:
        """b, of shape (R,)."""
        return self.rows().offset

    def apply(self, values: Any) -> Any:
        """A values + b, for values of f at ``points``: shape (..., N), or ``(..., *grid.shape)`` on a grid.

        A row is NaN only if it gives weight to a value that is missing.
        """
        if callable(values):
            return super().apply(values)  # What `model.apply(function)` expects of its submodules.
        rows = self.rows()
        part = joined(rows.parts)
        if getattr(values, "ndim", None) == 1:
            check_same_order(points=self.provenance.points, values=index_of(values))
        values = by_cell(without_unit(values, "values"), part.support, "values")
        values = as_tensor(values, "values").to(rows.offset.device)
        shape = part.support.shape if isinstance(part.support, Grid) else part.matrix.shape[-1:]
        if outer_split(part.matrix) and len(shape) == 1:  # Each of the two supports may have axes of its own.
            endings = (values.shape[-axes:] for axes in range(1, values.dim() + 1))
            lattice = innermost_lattice(part.matrix)
            shape = next((e for e in endings if e.numel() == shape.numel() and _refines(e, lattice)), shape)
        if values.shape[-len(shape) :] == shape:
            values = values.flatten(-len(shape))
        if values.shape[-1:] != part.matrix.shape[-1:]:
            is_cropped = self.grid is not None and values.shape[-len(shape) :] == self.shape
            advice = " These are the cells that the rows read: give any margin too, as by `np.pad`." * is_cropped
            raise ValueError(f"values has shape {tuple(values.shape)}; expected it to end in {tuple(shape)}.{advice}")
        products = multiply_with_gaps(part.matrix, values.double().unsqueeze(-1)).squeeze(-1)
        return (products + rows.offset).to(values.dtype)

    def real_rows(self) -> AffineMap:
        """The map that models take: this one, or if it is complex, its real and then its imaginary parts."""
        return self

    def by_position(self) -> AffineMap:
        """This map without its ``labels`` and ``grid``, so that data and other maps are paired with it row by row.

        >>> (AffineMap(Grid([1, 2])).by_position() - AffineMap(Grid([0, 1]))).apply([1.0, 4.0, 0.0, 1.0]).tolist()
        [1.0, 3.0]
        """
        return self._built_by(_of_output, source=self, output=None)

    def of_output(self, output: int | None) -> AffineMap:
        """This map, reading one output of a multi-output prior."""
        return self if output is None else self._row_for_row(_of_output, output=output)

    def then(self, matrix: Any) -> AffineMap:
        """``matrix @ self``, also for the operators whose own ``@`` rejects a map."""
        if is_complex(matrix):
            return _complex_map().times(by_column(matrix, self), self)
        return self._built_by(multiplied, source=self, matrix=by_column(matrix, self))

    __rmatmul__ = then

    def __matmul__(self, inner: Any) -> AffineMap:
        """This map applied to another's rows, which stand for f at this one's points."""
        if not isinstance(inner, AffineMap):
            raise TypeError(f"Got map @ {type(inner).__name__}; for A values + b, use `map.apply(values)`.")
        support, *others = (part.support for part in self.rows().parts)
        if inner.grid is not None and isinstance(support, Grid) and not others:
            order = order_of_lattice(support, inner.grid, "chain")
            inner = inner if order is None else inner[order]
        return self._row_for_row(_chained, inner=inner)

    def ndimension(self) -> NoReturn:
        """The first thing that GPyTorch's models, kernels and means ask of their inputs, also as ``dim``."""
        raise TypeError("Got a map where GPyTorch expects a tensor. With a Block, pass `block.inputs(map)`.")

    dim = ndimension

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: Any) -> AffineMap:
        positions, labels, table = row_positions(index, self), self.labels, self.provenance.table
        if labels is not None:
            labels = labels[positions] if isinstance(labels, Tensor) else labels[as_numpy(positions)]
        result = self._built_by(_selected, labels, source=self, positions=positions)
        result.origins[next(iter(self.origins))] = positions
        table = None if table is None else table[as_numpy(positions)]
        result.provenance = self.provenance._replace(table=table, factors=(), complex=None)
        return result

    def __add__(self, other: Any) -> AffineMap:
        if is_complex(other):
            return _complex_map().of(self) + other
        if not isinstance(other, AffineMap):
            return self._row_for_row(_shifted, shift=by_label(other, self, "The shift"))
        if len(other) != len(self):
            raise ValueError(
                f"Cannot add maps of {len(self)} and {len(other)} rows; to join their rows, use `stack`, and to "
                "repeat one, `map[[0] * count]`."
            )
        order = None
        if self.grid is not None and other.grid is not None:
            order = order_of_lattice(self.grid, other.grid, "add or subtract")
        elif self.labels is not None and other.labels is not None and not have_same_labels(self, other):
            order = order_of_labels(self, other)
            if order is None:
                return self._built_by(_added, source=self, other=other)
        return self._row_for_row(_added, other=other if order is None else other[order])

    __radd__ = __add__

    def __mul__(self, scale: Any) -> AffineMap:
        if isinstance(scale, AffineMap):
            raise TypeError("The product of two maps is not affine; expected a number, or one for each row.")
        if is_complex(scale):
            return _complex_map().of(self) * scale
        return self._row_for_row(_scaled, scale=by_label(scale, self, "The scale"), power=1)

    __rmul__ = __mul__

    def __truediv__(self, scale: Any) -> AffineMap:
        if is_complex(scale):
            return _complex_map().of(self) / scale
        return self._row_for_row(_scaled, scale=by_label(scale, self, "The scale"), power=-1)

    def __neg__(self) -> AffineMap:
        return self * -1

    def __sub__(self, other: Any) -> AffineMap:
        return self + -other if isinstance(other, AffineMap) else -(-self + other)

    def __rsub__(self, other: Any) -> AffineMap:
        return -self + other

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        # SciPy leaves `sparse @ map` to this class only if NumPy sees one opaque object, and not a sequence.
        wrapped = np.empty((), dtype=object)
        wrapped[()] = self
        return wrapped

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> AffineMap:
        if self._fixed is not None:
            self._fixed, self._lent = self.rows(fn(self._fixed.offset[..., :0]).device), None
        if self.grid is not None:
            self.grid = self.grid.to(fn(self.grid.axes[0][:0]).device)
        return super()._apply(fn, recurse)

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_lent": None}

    def __repr__(self) -> str:
        supports = (
            t.support if isinstance(t.support, Grid) else f"{t.matrix.shape[-1]} points" for t in self.rows().parts
        )
        return f"AffineMap({len(self)} rows on {' and '.join(map(str, supports))})"


def _complex_map() -> Any:
    from ._complex import ComplexMap  # It is a subclass, so it cannot be imported first.

    return ComplexMap


def stack(maps: Iterable[Any]) -> AffineMap:
    """One map with the rows of these maps, grids or points, in order. It has ``labels`` if they all do.

    >>> len(stack([AffineMap([0.0, 1.0]), AffineMap([0.0, 1.0], [[0.5, 0.5]])]))
    3
    """
    given = [] if isinstance(maps, AffineMap) else list(maps)
    if any(isinstance(each, _complex_map()) for each in given):
        whole = [_complex_map().of(each if isinstance(each, AffineMap) else AffineMap(each)) for each in given]
        return _complex_map().of(stack([each.real for each in whole]), stack([each.imag for each in whole]))
    parts = as_maps(given)
    if not parts:
        raise ValueError(f"stack got {maps!r}; expected a list of at least one map.")
    result = AffineMap._built_by(_stacked, stacked_labels(parts), **{f"part{i}": part for i, part in enumerate(parts)})
    negative = tuple(label for part in parts for label in part.provenance.negative)
    kept = tuple(RowLabels(len(part), part.labels, part.grid, part.provenance._replace(parts=())) for part in parts)
    result.provenance = result.provenance._replace(negative=negative, parts=kept)
    return result


def as_map(query: Any, layout: Layout = UNKNOWN) -> AffineMap:
    """A map as it is, or the map that reads f at a grid or points.

    ``layout`` is that of the model's other points. New points are put in its order and units, and a map is checked.
    """
    if isinstance(query, Grid) and (layout.footprint or layout.order_of(Layout.of(query))):
        query = AffineMap(query)
    if isinstance(query, AffineMap):
        if order := layout.order_of(query.layout):
            source, query = query, query._row_for_row(_reordered, order=tuple(order))
            query.layout = source.layout.reordered(order)
        layout.joined(query.layout)
        return query.real_rows()
    if layout is UNKNOWN:
        return AffineMap(query)
    points, layout = layout.adopt(query)
    result = AffineMap(points if isinstance(points, Grid) else layout.snapped(as_points(points)))
    result.layout, result.provenance = layout, result.provenance._replace(table=index_of(query))
    return result


def row_labels_of(query: Any) -> RowLabels | None:
    """What identifies the rows of a map, a grid or a table of points, so that labelled data can be matched to them."""
    if isinstance(query, AffineMap):
        query = query.real_rows()
        return RowLabels(len(query), query.labels, query.grid, query.provenance, query.origins)
    if isinstance(query, Grid):
        return RowLabels(len(query), None, query, Provenance(""))
    table = index_of(query)
    return None if table is None else RowLabels(len(table), None, None, Provenance("", table=table))


def as_maps(queries: Iterable[Any], layout: Layout = UNKNOWN) -> list[AffineMap]:
    """``as_map`` for several queries. Points take the layout of the maps and grids among them, or of the first."""
    queries, maps = list(queries), []
    own = [
        each.layout if isinstance(each, AffineMap) else Layout.of(each)
        for each in queries
        if isinstance(each, AffineMap | Grid)
    ]
    for each in sorted(own, key=lambda each: each.footprint is not None):  # Regions take the order of the others.
        layout = layout.joined(each.reordered(order) if (order := layout.order_of(each)) else each)
    for query in queries:
        maps.append(as_map(query, layout))
        layout = layout.joined(maps[-1].layout)
    return maps


def as_support(points: Any, layout: Layout = UNKNOWN) -> Support:
    """A grid, or a copy of some points, in the order and units of ``layout``."""
    if isinstance(points, AffineMap):
        raise TypeError("points is an AffineMap; expected coordinates or a Grid. To combine its rows, use `B @ map`.")
    points = layout.adopt(points)[0]
    return points if isinstance(points, Grid) else layout.snapped(as_points(points).clone())


def per_row(values: Any, name: str, rows: int, device: torch.device) -> Tensor:
    """A number, or one for each row, as a float64 vector."""
    tensor = as_finite(values, name)
    if tensor.shape not in ((), (1,), (rows,)):
        raise ValueError(f"{name} has shape {tuple(tensor.shape)}; expected a number, or {rows}, one for each row.")
    return tensor.to(device, torch.float64, copy=True).expand(rows)


class _Definition(nn.Module):
    """The call ``build(**inputs)`` that gives a learned map's functionals, repeated by each ``forward``.

    Parameters and learned maps among the inputs are registered under their names, and so are in the ``state_dict``.
    """

    def __init__(self, build: Callable[..., Any], inputs: dict[str, Any]) -> None:
        super().__init__()
        self._build, self._names = build, tuple(inputs)
        for name, value in inputs.items():
            setattr(self, name, value if _is_learned(value) else self._own_copy(value, name))
            if isinstance(value, LinearOperator) and value.requires_grad:
                held = [part for part in value.representation() if isinstance(part, nn.Parameter)]
                setattr(self, f"{name}_parameters", nn.ParameterList(held))

    def _own_copy(self, value: Any, name: str) -> Any:
        """A fixed input, converted once to a form that can stay on a device."""
        value = value.clone() if isinstance(value, Tensor) else value
        if is_operator(value):
            return as_matrix(value, name, torch.float64)
        return as_tensor(value, name) if isinstance(value, np.ndarray | list) or is_labelled(value) else value

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> _Definition:
        super()._apply(fn, recurse)
        self._follow_parameters()
        return self

    @outside_inference_mode
    def _follow_parameters(self) -> torch.device | None:
        """Move the fixed inputs to the parameters' device, and return it. Buffers would also follow their dtype."""
        device = next((parameter.device for parameter in self.parameters()), None)
        if device is None:
            return None
        for name in (name for name in self._names if name not in self._parameters):
            match value := getattr(self, name):
                case Pattern():
                    setattr(self, name, value.on(device))
                case LinearOperator() if not value.requires_grad:
                    setattr(self, name, cast(value, value.dtype, device))
                case Tensor() | Grid() if not _is_learned(value):
                    setattr(self, name, value.to(device))
        return device

    def forward(self) -> Functionals:
        device = self._follow_parameters()
        inputs = _with_rows_for_maps({name: getattr(self, name) for name in self._names}, device)
        for name, value in inputs.items():
            if isinstance(value, LinearOperator) and value.requires_grad:
                inputs[name] = value.representation_tree()(*value.representation())  # Without its stale caches.
            elif isinstance(value, Tensor) and device is not None:
                inputs[name] = value.to(device)
        return self._build(**inputs)


class _Computed(_Definition):
    """The definition of ``AffineMap.computed``: a user's function that takes unconverted inputs and returns a map."""

    _size: tuple[int, int] | None = None

    def __init__(self, function: Callable[..., AffineMap], inputs: dict[str, Any]) -> None:
        if not callable(function) or isinstance(function, AffineMap):
            raise TypeError(f"function is {function!r}; expected a function that returns a map.")
        if taken := [name for name in inputs if name.startswith("_") or name == "training" or hasattr(_Computed, name)]:
            raise ValueError(f"An input is named {taken[0]!r}; expected a name that a Module does not use. Rename it.")
        super().__init__(function, inputs)

    def _own_copy(self, value: Any, name: str) -> Any:
        items = value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else ()
        if any(isinstance(item, nn.Module | nn.Parameter) for item in items):
            raise TypeError(
                f"{name} is a {type(value).__name__} of parameters or modules; expected each as an input of its own, "
                "or a ParameterList, ParameterDict or ModuleList, so that they are learned."
            )
        return copy.deepcopy(value) if isinstance(value, Tensor | list | dict) or hasattr(value, "ndim") else value

    def built(self) -> AffineMap:
        """Call the function, and check that it returns a map of the same size as at its first call."""
        self._follow_parameters()
        result = self._build(**{name: getattr(self, name) for name in self._names})
        if not isinstance(result, AffineMap):
            raise TypeError(f"The function returned a {type(result).__name__}; expected a map, as from `maps.pool`.")
        size = len(result), result.dimension
        if self._size is None:
            self._size = size
        if size != self._size:
            raise ValueError(
                f"The function returned a map of {size} (rows, coordinates); expected {self._size}, as at its first "
                "call. Keep sizes fixed: a PSF's width may change, but not its number of cells."
            )
        return result

    def forward(self) -> Functionals:
        return self.built().rows(next((parameter.device for parameter in self.parameters()), None))


def _refines(shape: torch.Size, lattice: tuple[int, ...]) -> bool:
    """Whether the leading axes of this shape make up the first of a lattice of two."""
    return any(shape[:axes].numel() in lattice[:1] for axes in range(len(shape)))


def _in_one_layout(inputs: dict[str, Any]) -> Layout:
    """Put the coordinates among a builder's inputs in one order and unit, in place, and return their layout."""
    layout = UNKNOWN
    for name, value in inputs.items():  # A chained map reads only the inner one's points, and a product new ones.
        if isinstance(value, AffineMap) and not (name == "source" and "inner" in inputs) and "second" not in inputs:
            layout = layout.joined(value.layout)
    for name in (name for name in _COORDINATES if name in inputs and not isinstance(inputs[name], AffineMap)):
        inputs[name], layout = layout.adopt(inputs[name], name)
    return layout


def _shared_points(inputs: dict[str, Any], rows: Functionals) -> Any:
    """The pandas index of the points that a derived map reads, if its sources all read that one table."""
    sources = [inputs["inner"]] if "inner" in inputs else [m for m in inputs.values() if isinstance(m, AffineMap)]
    first, *others = [source.provenance.points for source in sources] or [None]
    if first is None or not all(first is each or first.equals(each) for each in others):
        return None
    return first if [part.matrix.shape[-1] for part in rows.parts] == [len(first)] else None


def _with_rows_for_maps(inputs: dict[str, Any], device: torch.device | None = None) -> dict[str, Any]:
    return {name: value.rows(device) if isinstance(value, AffineMap) else value for name, value in inputs.items()}


def _is_learned(value: Any) -> bool:
    if isinstance(value, AffineMap):
        return value.definition is not None
    return isinstance(value, nn.Parameter) or (isinstance(value, Tensor | LinearOperator) and value.requires_grad)


def _from_arguments(points: Any, matrix: Any, offset: Any, output: Any) -> Functionals:
    rows = _of_output(Functionals.at(as_support(points)), output)
    if matrix is not None:
        rows = multiplied(rows, matrix, "point")
    return rows if offset is None else _shifted(rows, offset, "offset")


def _of_output(source: Functionals, output: Any) -> Functionals:
    if output is not None and (not isinstance(output, Integral) or isinstance(output, bool) or int(output) < 0):
        raise ValueError(f"output is {output!r}; expected the index of an output, from 0, or None for all.")
    if output is not None and source.names_outputs:
        raise ValueError(f"Got output={output} for a map that names its outputs already; expected it once.")
    return source.of_output(None if output is None else int(output))


def multiplied(source: Functionals, matrix: Any, unit: str = "row of the map") -> Functionals:
    """M (A f + b) for a user's matrix M, checked. ``unit`` is what the message calls each of M's columns."""
    if not is_operator(matrix):
        matrix = as_tensor(matrix, "matrix")
        matrix = (matrix.unsqueeze(0) if matrix.dim() == 1 else matrix).to(torch.float64, copy=True)
    operator = as_matrix(matrix, "matrix", torch.float64, source.offset.device)
    if operator.shape[-1] != len(source):
        hint = "Transpose it" if operator.shape[-2] == len(source) else "Check that they belong together"
        raise ValueError(
            f"matrix has shape {tuple(operator.shape)}; expected {len(source)} columns, one for each {unit}. {hint}."
        )
    return source.after(operator)


def _chained(source: Functionals, inner: Functionals) -> Functionals:
    """B (A f + b) + c, where B and c are the matrix and offset of ``source``, and A f + b is ``inner``."""
    return multiplied(inner, joined(source.parts).matrix).shifted(source.offset.to(inner.offset.device))


def _shifted(source: Functionals, shift: Any, name: str = "The shift") -> Functionals:
    return source.shifted(per_row(shift, name, len(source), source.offset.device))


def _scaled(source: Functionals, scale: Any, power: int) -> Functionals:
    factors = per_row(as_finite(scale, "The scale").double() ** power, "The scale", len(source), source.offset.device)
    return source.after(scale_rows(Identity.of(len(source), factors), factors))


def _reordered(source: Functionals, order: tuple[int, ...]) -> Functionals:
    return reordered(source, order)


def _selected(source: Functionals, positions: Tensor) -> Functionals:
    return source.select(positions)


def _added(source: Functionals, other: Functionals) -> Functionals:
    return total(_of_one_dimension(source, other))


def _stacked(**parts: Functionals) -> Functionals:
    return stacked(_of_one_dimension(*parts.values()))


def _of_one_dimension(*parts: Functionals) -> list[Functionals]:
    """These functionals on one device, after checking that their points have the same coordinates."""
    dimensions = sorted({part.dimension for part in parts})
    if len(dimensions) > 1:
        raise ValueError(f"Cannot combine maps whose points have {dimensions} coordinates; expected one number.")
    check_frames(*parts)
    device = common_device(*(part.offset for part in parts))
    return [part.to(device) for part in parts]
