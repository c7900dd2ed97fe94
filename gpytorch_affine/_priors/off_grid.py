"""Joint prior draws of f on a large grid and of some rows that read points off it.

A posterior draw is a linear function of such a draw, and may have a tiny share of the prior's variance. So the joint
distribution must be right relative to what the cells leave unknown about the points, and not only to the prior.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import reduce

import torch
from torch import Tensor

from .._covariances.base import Covariance
from .._matrices.algebra import compose
from .._matrices.base import generic_vector, multiply
from .._matrices.lattice import along_axes, ravel
from .._matrices.sparse import Sparse, is_selection
from .._support import memory
from .._support.cholesky import singular_root, whiten
from .._support.random import normal
from ..maps._functionals import FunctionalPart, Functionals
from ..maps._grid import Grid

# Gives the prior covariance L K Rᵀ of two sets of single-output functionals.
Between = Callable[[Functionals, Functionals], Covariance]

_FIRST_WIDTH = 4
_TRIAL_CELLS = 512
_MOST_CELLS = 4096
_PROBES = 64
_UNCORRELATED = 1e-13


class SeparableDraws:
    """Exact draws for a kernel that is a product over the axes, on a grid that need not be even.

    With Lₐ Lₐᵀ the covariance along axis a, the grid is (L₁ ⊗ L₂ ⊗ …) w for white noise w. Given w, f at a point x has
    the mean (b₁ ⊗ b₂ ⊗ …)ᵀ w with bₐ = Lₐ⁻¹ kₐ(axis, xₐ). The rows' covariance given w is factorised densely.
    """

    def __init__(self, between: Between, grid: Grid, off: FunctionalPart) -> None:
        self.cells, self._matrix, self._roots, self._loadings = len(grid), off.matrix, [], []
        length, last = len(off.points), len(grid.shape) - 1
        what = f"Drawing {length:,} points off a grid"
        memory.require(2, length, sum(grid.shape), on=grid.device, what=what, advice="Use fewer")
        variance = _kernel_matrix(between, off.points[:1])[0, 0]
        for index, axis in enumerate(grid.axes):
            nodes, points = (
                torch.nn.functional.pad(each.double().unsqueeze(-1), (index, last - index))
                for each in (axis, off.points[:, index])
            )
            scale = variance if index else 1.0  # Each factor has k(0) from the other axes.
            self._roots.append(_cholesky(_kernel_matrix(between, nodes) / scale))
            self._loadings.append(whiten(self._roots[-1], _kernel_matrix(between, nodes, points) / scale))

        def covariance_of_means(some: slice) -> Tensor:
            return multiply(off.matrix, reduce(torch.mul, (each.mT @ each[:, some] for each in self._loadings))).mT

        chunks = memory.spans(length, memory.chunk_length(length, grid.device))
        crossed = memory.in_chunks(covariance_of_means, chunks, dim=0, requires_grad=variance.requires_grad)
        rows = _as_functionals(off)
        remainder = between(rows, rows).to_dense()
        self._remainder = singular_root(remainder - multiply(off.matrix, crossed), remainder.diagonal())

    def __call__(self, count: int) -> tuple[Tensor, Tensor]:
        """``count`` joint draws: of f on the grid, (cells, count), and of the rows off it, (rows, count)."""
        first, *others = self._loadings
        white = normal((self.cells, count), first)

        def means(some: slice) -> Tensor:
            values = first[:, some].mT @ white.view(len(first), -1)
            for each in others:
                values = (each[:, some].mT.unsqueeze(1) @ values.unflatten(1, (len(each), -1))).squeeze(1)
            return values

        chunks = memory.spans(first.shape[1], memory.chunk_length(white.numel() // len(first), white.device))
        rows = multiply(self._matrix, memory.in_chunks(means, chunks, dim=0, requires_grad=first.requires_grad))
        return along_axes(self._roots, white), rows + self._remainder @ normal(rows.shape, rows)


class Windows:
    """A window of cells around each point, on the lattice that continues an even grid in every direction.

    Kriging from it leaves a residual e, which is drawn as if independent of the lattice. If their correlation is ρ,
    the standard deviation of any linear function of both, so of any posterior, is off by at most ρ / 2. And ρ² is the
    share of e's variance that further cells explain. The window grows until the variance that they explain is at most
    (2 ``tolerance``)² (Var e + ``least_share`` Var f), where no posterior variance is below ``least_share`` Var f.

    Attributes:
        are_large_enough: Whether a window of a practical size is enough.
        low, high: The range of lattice indices on each axis that covers the grid and the windows.
        kriged: The points that have a window. The others are uncorrelated with every cell in that range.
    """

    def __init__(self, between: Between, grid: Grid, points: Tensor, tolerance: float, least_share: float) -> None:
        assert grid.steps is not None
        self._between, self._origin = between, torch.stack([axis[0].double() for axis in grid.axes])
        self._points, shape = points, torch.tensor(grid.shape, device=grid.device)
        self._device = grid.device
        reach = (points.detach() - self._origin).abs().amax(0)
        self._steps = torch.where((shape == 1) & (reach > 0), reach, grid.steps)  # One cell has no step of its own.
        self._places = (points - self._origin) / self._steps
        self._widths = [_FIRST_WIDTH if each else 1 for each in ((shape > 1) | (reach > 0)).tolist()]
        with torch.no_grad():
            self._variance = _kernel_matrix(between, points[:1])[0, 0].clamp_min(1e-300)
            self.are_large_enough = self._widen((2 * tolerance) ** 2, least_share)
            self._choose_range(shape)

    def _widen(self, negligible: float, least_share: float) -> bool:
        """Grow the window along the axes where that most lowers the kriging variance. False if it grows too large."""
        probes = self._places[:: len(self._places) // _PROBES + 1]

        def kriging_variance(widths: Sequence[int]) -> Tensor:
            root, cross = self._window(widths, probes)
            return 1 - whiten(root, cross).square().sum(0) / self._variance

        while (cells := math.prod(self._widths)) <= _MOST_CELLS and memory.fits(12, cells, cells, on=self._device):
            left, gains = kriging_variance(self._widths), []
            for axis, width in enumerate(self._widths):
                wider = max(_wider(width), _TRIAL_CELLS * width // cells // 2 * 2) if width > 1 else 1
                gains.append(left - kriging_variance([*self._widths[:axis], wider, *self._widths[axis + 1 :]]))
            by_axis = torch.stack(gains).clamp_min(0)
            excess = by_axis.sum(0) - negligible * (left + least_share) - _rounding(cells)
            if excess.max() <= 0:
                return True
            worst = by_axis[:, excess > 0].amax(1)
            short = (3 * worst >= worst.max()).tolist()
            self._widths = [_wider(width) if grow else width for width, grow in zip(self._widths, short, strict=True)]
        return False

    def _choose_range(self, shape: Tensor) -> None:
        """Set ``low``, ``high`` and ``kriged``. Far points that are uncorrelated with the range do not extend it."""
        starts, widths = self._first_cells(self._places, self._widths), shape.new_tensor(self._widths)
        self.low, self.high, variance = torch.zeros_like(shape), shape, self._variance
        self.kriged = ((starts >= -shape // 2 - widths) & (starts <= 3 * shape // 2)).all(-1)
        while True:
            self.low = torch.cat([self.low[None], starts[self.kriged]]).amin(0)
            self.high = torch.cat([self.high[None], starts[self.kriged] + widths]).amax(0)
            if self.kriged.all() or not memory.fits(len(shape), *(self.high - self.low).tolist(), on=self._device):
                return
            rest = (~self.kriged).nonzero().squeeze(-1)
            cross = self._between(Functionals.at(self._points[rest]), Functionals.at(self.lattice().points))
            correlated = multiply(cross, generic_vector(cross.shape[-1], cross).unsqueeze(-1)).squeeze(-1).abs()
            if correlated.max() <= _UNCORRELATED * variance:
                return
            self.kriged[rest] = correlated > _UNCORRELATED * variance

    def lattice(self) -> Grid:
        ranges = zip(self._origin, self._steps, self.low.tolist(), self.high.tolist(), strict=True)
        return Grid(*(x + step * torch.arange(low, high, device=x.device) for x, step, low, high in ranges))

    def weights(self) -> Sparse:
        """The kriging weights, (points, lattice cells). A point without a window has none."""
        owners, shape = self.kriged.nonzero().squeeze(-1), (self.high - self.low).tolist()
        offsets, places = _all_indices(self._widths, owners.device), self._places[owners]
        what = f"Drawing {len(owners):,} points off a grid"
        memory.require(16, len(owners), len(offsets), on=self._device, what=what, advice="Use fewer")
        root, cross = self._window(self._widths, places)
        values = torch.cholesky_solve(cross, root).mT
        firsts = ravel((self._first_cells(places, self._widths) - self.low).unbind(-1), shape)
        cells = firsts.unsqueeze(-1) + ravel(offsets.unbind(-1), shape)
        size = len(self._points), math.prod(shape)
        return Sparse.from_entries(owners.repeat_interleave(len(offsets)), cells.flatten(), values.flatten(), size)

    def _window(self, widths: Sequence[int], places: Tensor) -> tuple[Tensor, Tensor]:
        """The Cholesky factor of the covariance of a window's W cells, which is the same wherever the window lies.

        Also the covariance of each point with its own window, (W, n), for ``places`` (n, D) in lattice indices.
        """
        nodes = _all_indices(widths, self._steps.device) * self._steps
        points = (places - self._first_cells(places, widths)) * self._steps
        return _cholesky(_kernel_matrix(self._between, nodes)), _kernel_matrix(self._between, nodes, points)

    @staticmethod
    def _first_cells(places: Tensor, widths: Sequence[int]) -> Tensor:
        """The lattice index of the first cell of the window centred on each place, (n, D)."""
        return (places.detach().clamp(-(2**40), 2**40) + 1 - places.new_tensor(widths) / 2).floor().long()


class LatticeDraws:
    """Draws for a stationary kernel: f on the windows' lattice, then the rows by kriging plus an exact residual."""

    def __init__(self, between: Between, grid: Grid, off: FunctionalPart, windows: Windows) -> None:
        lattice = windows.lattice()
        cells = Functionals.at(lattice)
        self.cells, self._field, self._shape = len(lattice), between(cells, cells), lattice.shape
        self._crop = [slice(-low, length - low) for low, length in zip(windows.low.tolist(), grid.shape, strict=True)]
        self._kriging = compose(off.matrix, windows.weights())
        minus = Sparse.diagonal_of(-off.points.new_ones(off.matrix.shape[-2]))
        self._between, self._off, self._kriged = between, off, FunctionalPart(lattice, compose(minus, self._kriging))
        residuals = _as_functionals(off, self._kriged)
        self._remainder = singular_root(between(residuals, residuals).to_dense(), self._variances(off))

    def _variances(self, term: FunctionalPart) -> Tensor:
        rows = _as_functionals(term)
        return self._between(rows, rows).diagonal()

    @torch.no_grad()
    def keeps_variances(self, tolerance: float, least_share: float) -> bool:
        """Whether each row is drawn with its own variance. A slope between close points in two windows may not be."""
        if is_selection(self._off.matrix):
            return True
        variances, left = self._variances(self._off), self._remainder.square().sum(-1)
        error = (self._variances(self._kriged) + left - variances).abs()
        signs = generic_vector(8 * len(self._off.points), left).view(-1, 8)
        uncancelled = multiply(self._off.matrix, signs).square().sum(-1) * self._field.diagonal()[0]
        allowed = 2 * tolerance * (left + least_share * variances) + _rounding(_MOST_CELLS) * (variances + uncancelled)
        return bool((error <= allowed).all())

    def __call__(self, count: int) -> tuple[Tensor, Tensor]:
        """``count`` joint draws: of f on the grid, (cells, count), and of the rows off it, (rows, count)."""
        field = self._field.draw(count)
        rows = multiply(self._kriging, field)
        cropped = field.unflatten(0, self._shape)[tuple(self._crop)].flatten(0, -2)
        return cropped, rows + self._remainder @ normal(rows.shape, rows)


def _as_functionals(*terms: FunctionalPart) -> Functionals:
    return Functionals(terms, terms[0].points.new_zeros(terms[0].matrix.shape[-2]))


def _kernel_matrix(between: Between, first: Tensor, second: Tensor | None = None) -> Tensor:
    left = Functionals.at(first)
    return between(left, left if second is None else Functionals.at(second)).to_dense()


def _rounding(size: int) -> float:
    """The share of the variance that rounding error takes in factorising a covariance of this size."""
    return 2 * max(size, 64) * torch.finfo(torch.float64).eps


def _cholesky(covariance: Tensor) -> Tensor:
    """The Cholesky factor after adding the diagonal's rounding error, since a smooth kernel's matrix is singular."""
    return torch.linalg.cholesky(covariance + torch.diag(_rounding(len(covariance)) * covariance.diagonal() + 1e-300))


def _wider(width: int) -> int:
    return width + 2 * math.ceil(width / 6)


def _all_indices(shape: Sequence[int], device: torch.device) -> Tensor:
    """Every index into an array of this shape, (cells, D), in row-major order."""
    return torch.cartesian_prod(*(torch.arange(length, device=device) for length in shape)).view(-1, len(shape))
