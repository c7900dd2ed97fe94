"""Maps from a lattice to a lattice: pooling, convolution and differences."""

from numbers import Integral
from typing import Any

import torch
from torch import Tensor

from .._matrices.lattice import Filter, Kronecker, Shape, split_filter
from .._matrices.sparse import Identity, Sparse
from .._support import memory
from .._support.arrays import as_finite, has_complex_dtype, real_and_imaginary, whole_numbers
from .._support.decode import is_xarray
from ._complex import ComplexMap
from ._functionals import Functionals
from ._grid import Grid
from ._map import AffineMap, as_map, multiplied


def pool(grid: Grid | AffineMap, factor: Any, *, output: int | None = None) -> AffineMap:
    """The means of blocks of cells, in row-major order. On the sphere, cells are weighed by area.

    Args:
        grid: A ``Grid``, or a map whose rows lie on one, such as a convolution.
        factor: Cells in a block along every axis, or along each. It must divide the axes' lengths.
        output: Which output of a multi-output prior to read. None reads them all.

    >>> pool(Grid([0, 1, 2, 3]), 2).apply([1.0, 3.0, 5.0, 9.0]).tolist()
    [2.0, 7.0]
    """
    source, lattice = _on_a_lattice(grid, "pool", output)
    factors = whole_numbers(factor, "factor", len(lattice.shape))
    if any(length % each for length, each in zip(lattice.shape, factors, strict=True)):
        raise ValueError(
            f"factor {factors} does not divide the grid's shape {tuple(lattice.shape)}; expected whole blocks. "
            "Crop the grid, or label the blocks and use `maps.average`."
        )
    taps = torch.ones(factors, dtype=torch.float64, device=lattice.device)
    if lattice.sphere is None:
        result = _filter(source, lattice, taps / taps.numel(), factors)
    else:
        result = source.then(Kronecker(*map(_block_means, lattice.area_factors(), factors)))
    result.grid = lattice.in_blocks(factors)
    return result


def _block_means(weights: Tensor, factor: int) -> Sparse | Identity:
    """The matrix of the weighted means of each ``factor`` consecutive values."""
    if factor == 1:
        return Identity.of(len(weights), weights)
    cells, blocks = torch.arange(len(weights), device=weights.device), weights.view(-1, factor)
    return Sparse.from_entries(
        cells // factor, cells, (blocks / blocks.sum(-1, True)).flatten(), (len(blocks), len(cells))
    )


def convolve(
    grid: Grid | AffineMap, psf: Any, stride: Any = 1, *, mode: str = "valid", output: int | None = None
) -> AffineMap:
    """True convolution, (psf ∗ f)[i] = Σⱼ psf[j] f[i − j], with the rows of ``scipy.signal.convolve``.

    Args:
        grid: A ``Grid``, or a map whose rows lie on one.
        psf: The point-spread function, with one dimension for each axis. It is not normalised. It may be learned,
            or complex.
        stride: Keep every so many outputs, along every axis or along each.
        mode: "valid" gives rows wherever the PSF lies wholly inside the grid. "same" gives one at each cell. What lies
            beyond the edge is then unknown field, not zeros, so the map's ``points`` include a margin.
        output: Which output of a multi-output prior to read. None reads them all.

    >>> convolve(Grid([0, 1, 2]), [1.0, 0.0]).apply([1.0, 3.0, 5.0]).tolist()
    [3.0, 5.0]
    >>> convolve(Grid([0, 1]), [1.0, 2.0, 1.0], mode="same")
    AffineMap(2 rows on Grid(4 from -1 to 2))
    """
    if mode not in ("valid", "same"):
        raise ValueError(f"mode is {mode!r}; expected 'valid' or 'same'.")
    if has_complex_dtype(psf):
        return ComplexMap.of(*(convolve(grid, p, stride, mode=mode, output=output) for p in real_and_imaginary(psf)))
    source, lattice = _on_a_lattice(grid, "convolve", output)
    psf = _along_axes(psf, lattice)
    shape = as_finite(psf, "psf").shape
    is_too_long = mode == "valid" and any(p > n for p, n in zip(shape, lattice.shape, strict=False))
    if len(shape) != len(lattice.shape) or 0 in shape or is_too_long:
        raise ValueError(
            f"psf has shape {tuple(shape)}; expected one dimension for each axis of the grid, "
            f"{tuple(lattice.shape)}, and no longer. To blur along one axis, give the others length 1."
        )
    stride = whole_numbers(stride, "stride", len(shape))
    if mode == "valid":
        return _filter(source, lattice, psf, stride)
    widened = AffineMap._built_by(_widened, source=source, taps=tuple(shape))
    wider = tuple(n + p - 1 for n, p in zip(lattice.shape, shape, strict=True))
    result = AffineMap._built_by(_filtered, source=widened, psf=psf, lattice=wider, stride=stride)
    centres = [axis[::step] for axis, step in zip(lattice.axes, stride, strict=True)]
    result.grid = lattice if max(stride) == 1 else lattice.with_axes(centres)
    return result


def difference(grid: Grid | AffineMap, axis: int = 0, *, output: int | None = None) -> AffineMap:
    """The slopes (f[i + 1] − f[i]) / (x[i + 1] − x[i]) between neighbours along one axis, in row-major order.

    >>> difference(Grid([4, 2, 1]), 0).apply([8.0, 4.0, 3.0]).tolist()
    [2.0, 1.0]
    """
    source, lattice = _on_a_lattice(grid, "difference", output)
    dimension = len(lattice.shape)
    if not isinstance(axis, Integral) or not -dimension <= axis < dimension or lattice.shape[axis] < 2:
        raise ValueError(f"axis is {axis!r}; expected the index of an axis of {tuple(lattice.shape)} longer than 1.")
    shape = [2 if each == axis % dimension else 1 for each in range(dimension)]
    steps = lattice.axes[axis].double().diff()
    taps = steps.new_tensor([1.0, -1.0]).view(shape)
    if (steps - steps.mean()).abs().max() <= 1e-12 * steps.mean().abs():
        return _filter(source, lattice, taps / steps.mean(), (1,) * dimension)
    rises = _filter(source, lattice, taps, (1,) * dimension)
    factors = [Identity.of(length, steps) for length in rises.shape]
    factors[axis] = Sparse.diagonal_of(1 / steps)
    return rises._row_for_row(multiplied, matrix=Kronecker(*factors))


def _along_axes(psf: Any, lattice: Grid) -> Any:
    """A DataArray PSF transposed to the order of the lattice's dimensions. Any other PSF is returned as it is."""
    if not is_xarray(psf) or lattice.dims is None or set(psf.dims) != set(lattice.dims):
        return psf
    for dim, axis in zip(lattice.dims, lattice.axes, strict=True):
        index = getattr(psf, "indexes", {}).get(dim, ())
        is_reversed = len(index) > 1 and (index[-1] > index[0]) != bool(axis[-1] > axis[0])
        if is_reversed and not torch.allclose(taps := as_finite(psf, "psf"), taps.flip(psf.dims.index(dim)), atol=0):
            raise ValueError(
                f"The psf's coordinate {dim!r} runs the other way from the grid's, so it could be read by offset or by "
                "position. Sort it as the grid is, or pass `.values` to read it by position."
            )
    return psf.transpose(*lattice.dims)


def _filter(source: AffineMap, lattice: Grid, psf: Any, stride: Shape) -> AffineMap:
    """The map that filters the rows of ``source``. Its ``grid`` holds the centres of the filter's windows."""
    result = AffineMap._built_by(_filtered, source=source, psf=psf, lattice=tuple(lattice.shape), stride=stride)
    sizes = zip(lattice.axes, as_finite(psf, "psf").shape, stride, strict=True)
    result.grid = lattice.with_axes([axis.double().unfold(0, taps, step).mean(-1) for axis, taps, step in sizes])
    return result


def _filtered(source: Functionals, psf: Any, lattice: Shape, stride: Shape) -> Functionals:
    memory.require(len(source), 5, what=f"A filter on a grid of shape {lattice}", advice="Coarsen or crop the grid")
    taps = as_finite(psf, "psf").to(source.offset.device, torch.float64, copy=True)
    return source.after(Filter(taps, lattice=lattice, stride=stride))


def _widened(source: Functionals, taps: Shape) -> Functionals:
    """A grid's values or a filter of them, with p // 2 more rows before and (p − 1) // 2 after, for p in ``taps``."""
    part, level = source.parts[0], source.offset[0]
    grid, outer, inner = part.support, part.matrix, None
    if isinstance(grid, Grid):
        outer, inner = split_filter(part.matrix, tuple(grid.shape))
    is_uniform = isinstance(outer, Identity) and len(source.parts) == 1 and (source.offset == level).all()
    if not isinstance(grid, Grid) or not is_uniform:
        raise ValueError(
            "mode='same' got a map that has no rows beyond its edge; expected a Grid, or the result of `pool` or "
            "`convolve` on one. Build the map on a wider grid, and use mode='valid'."
        )
    sizes = zip(grid.axes, taps, (1,) * len(taps) if inner is None else inner.stride, strict=True)
    wider = grid.with_axes([_continued(axis, p // 2 * step, (p - 1) // 2 * step) for axis, p, step in sizes])
    rows = Functionals.at(wider).of_output(part.output)
    if inner is not None:
        rows = rows.after(Filter(inner.taps, lattice=tuple(wider.shape), stride=inner.stride))
    return rows.shifted(level)


def _continued(axis: Tensor, before: int, after: int) -> Tensor:
    """An axis with so many more points at each end, at that end's spacing."""
    if not before:
        return axis
    if len(axis) < 2:
        raise ValueError("mode='same' blurs along an axis of length 1; expected at least 2 points, to give its step.")
    axis, counts = axis.double(), torch.arange(1, before + 1, device=axis.device)
    first, last = axis[0] - counts.flip(0) * (axis[1] - axis[0]), axis[-1] + counts[:after] * (axis[-1] - axis[-2])
    return torch.cat([first, axis, last])


def _on_a_lattice(grid: Any, name: str, output: int | None) -> tuple[AffineMap, Grid]:
    """A builder's first argument as a map, and the grid that its rows lie on."""
    source = as_map(grid) if isinstance(grid, Grid | AffineMap) else None
    if source is None or source.grid is None:
        raise TypeError(
            f"maps.{name} got {type(grid).__name__ if source is None else 'a map whose rows are not on a lattice'}; "
            "expected a Grid, or the result of `pool`, `convolve` or `difference`. Build one with `Grid(y, x)`."
        )
    return source.of_output(output), source.grid
