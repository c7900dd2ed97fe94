"""Complex rows of a real field, such as Fourier samples."""

from __future__ import annotations

from typing import Any

import numpy as np
import scipy.sparse
import torch
from torch import Tensor, nn

from .._matrices.complex import is_complex, realified
from .._support.arrays import as_numpy, as_tensor, real_and_imaginary
from ._functionals import Functionals
from ._labels import Provenance, RowLabels, by_label, row_positions
from ._map import AffineMap, per_row, stack


class ComplexMap(AffineMap):
    """R complex numbers A f + b of a real f. It is what a complex matrix, offset, scale or PSF makes of a map.

    Models take it as the 2R rows of ``stacked``: the real parts and then the imaginary parts.
    """

    stacked: AffineMap
    definition = _fixed = None

    def __init__(self, points: Any, matrix: Any = None, offset: Any = None, *, output: int | None = None) -> None:
        values = AffineMap(points, output=output)
        values = values if matrix is None else values.then(matrix)
        vars(self).update(vars(values if offset is None else ComplexMap.of(values) + offset))

    @staticmethod
    def of(real: AffineMap, imaginary: AffineMap | None = None) -> ComplexMap:
        """The map with these two parts, and with the first one's labels and grid."""
        if isinstance(real, ComplexMap):
            return real
        if imaginary is None:
            return ComplexMap.of_stacked(real.then(scipy.sparse.eye(2 * len(real), len(real))), real)
        return ComplexMap.of_stacked(stack([real.by_position(), imaginary.by_position()]), real)

    @staticmethod
    def of_stacked(stacked: AffineMap, like: Any = None) -> ComplexMap:
        """The map with these 2R real rows, and with the labels and grid of ``like``."""
        result = nn.Module.__new__(ComplexMap)
        nn.Module.__init__(result)
        result._length, result.stacked, result.origins = len(stacked) // 2, stacked, {}
        result.dimension, result.names_outputs, result.layout = stacked.dimension, stacked.names_outputs, stacked.layout
        result.labels, result.grid = (None, None) if like is None else (like.labels, like.grid)
        result.provenance = Provenance(stacked.provenance.root) if like is None else like.provenance
        rows = RowLabels(len(result), result.labels, result.grid, result.provenance)
        stacked.provenance = stacked.provenance._replace(complex=rows)
        return result

    @staticmethod
    def times(matrix: Any, source: AffineMap) -> ComplexMap:
        """``matrix @ source``, of which either is complex."""
        if (columns := np.shape(matrix)[-1:]) != (len(source),):
            raise ValueError(f"matrix has {columns} columns; expected {len(source)}, one for each point or row.")
        return ComplexMap.of_stacked(source.real_rows().then(realified(matrix, isinstance(source, ComplexMap))))

    @property
    def real(self) -> AffineMap:
        return self._with_labels(self.stacked[: len(self)])

    @property
    def imag(self) -> AffineMap:
        return self._with_labels(self.stacked[len(self) :])

    def _with_labels(self, part: AffineMap) -> AffineMap:
        part.labels, part.grid, part.provenance = self.labels, self.grid, self.provenance
        return part

    def real_rows(self) -> AffineMap:
        return self.stacked

    def rows(self, device: torch.device | None = None) -> Functionals:
        raise TypeError("Got a complex map; expected a real one here. Use its `real`, `imag` or `stacked`.")

    @property
    def points(self) -> Tensor:
        return self.stacked.points

    def apply(self, values: Any) -> Any:
        if callable(values):
            return super().apply(values)
        return torch.complex(*self.stacked.apply(values).chunk(2, -1))

    def by_position(self) -> AffineMap:
        return self.of_stacked(self.stacked.by_position())

    def of_output(self, output: int | None) -> AffineMap:
        return self if output is None else self.of_stacked(self.stacked.of_output(output), self)

    def then(self, matrix: Any) -> AffineMap:
        return self.times(matrix, self)

    __rmatmul__ = then

    def __matmul__(self, inner: Any) -> AffineMap:
        return self.of_stacked(self.stacked @ inner, self)

    def __getitem__(self, index: Any) -> AffineMap:
        positions = row_positions(index, self)
        return self.of_stacked(self.stacked[torch.cat([positions, positions + len(self)])], self.real[positions])

    def __add__(self, other: Any) -> AffineMap:
        if not isinstance(other, AffineMap):
            return self.of_stacked(self.stacked + torch.cat(self._per_row(other, "The shift")), self)
        addend = ComplexMap.of(other)
        return ComplexMap.of(self.real + addend.real, self.imag + addend.imag)

    __radd__ = __add__

    def __mul__(self, scale: Any) -> AffineMap:
        if isinstance(scale, AffineMap):
            return super().__mul__(scale)
        if not is_complex(scale):  # It may be learned.
            return ComplexMap.of(self.real * scale, self.imag * scale)
        factors = as_numpy(torch.complex(*self._per_row(scale, "The scale")))
        return self.of_stacked(self.stacked.then(realified(scipy.sparse.diags(factors), True)), self)

    __rmul__ = __mul__

    def __truediv__(self, scale: Any) -> AffineMap:
        if not is_complex(scale):  # It may be learned.
            return ComplexMap.of(self.real / scale, self.imag / scale)
        return self * (1 / (np.asarray(scale) if isinstance(scale, list | tuple) else scale))

    def _per_row(self, values: Any, name: str) -> list[Tensor]:
        if getattr(values, "requires_grad", False):
            raise TypeError(f"{name} of a complex map is learned; expected a fixed one. Use the map's two parts.")
        parts = (as_tensor(by_label(part, self, name), name) for part in real_and_imaginary(values))
        return [per_row(part, name, len(self), self.stacked.offset.device) for part in parts]

    def __repr__(self) -> str:
        return repr(self.stacked).replace(f"{2 * len(self)} rows", f"{len(self)} complex rows", 1)
