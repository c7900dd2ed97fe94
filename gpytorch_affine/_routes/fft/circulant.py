"""Exact draws of a stationary field on an even grid, by embedding it in a periodic one."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import cached_property, partial

import torch
from gpytorch.kernels import RQKernel
from scipy.fft import next_fast_len
from torch import Tensor

from ..._covariances.base import WrappedOperator
from ..._kernels.anisotropic import unstretched
from ..._matrices.lattice import along_axes
from ..._support import memory, random
from ..traits import Leaf
from .lags import Lags

# An embedding is exact enough when its negative eigenvalues add up to less than this share of the variance.
_TOLERANCE = 1e-10
_PADDINGS = (1, 2, 4, 8, 16)
# A Gaussian has fallen to 1e-12 at this many of its lengthscales.
_GAUSSIAN_REACH = 7.5
_MIXTURE_STEP = 0.3

# Takes a count, and returns that many draws of the grid, one in each row.
Field = Callable[[int], Tensor]


class CirculantSampler:
    """Draws by FFT on a torus at least twice the grid's size.

    That is exact only if the kernel has died out halfway round. A Matérn or rational quadratic is a mixture of
    Gaussians, so its long-range ones are drawn apart, each from a small root for each axis, and what is left does die
    out. Other kernels get a larger torus.
    """

    def __init__(self, leaf: Leaf, steps: Tensor, shape: torch.Size) -> None:
        self._leaf, self._steps, self._shape = leaf, steps, shape

    def __call__(self, count: int) -> Tensor | None:
        with torch.no_grad():
            if self._plan is None:
                return None
            amplitudes, periods, gaussians = self._plan

            def draw(some: slice) -> Tensor:
                white = random.normal((some.stop - some.start, *periods), amplitudes)
                fields = torch.fft.irfftn(torch.fft.rfftn(white, periods).mul_(amplitudes), periods)
                draws = fields[(..., *map(slice, self._shape))].flatten(1)
                for gaussian in gaussians:
                    draws += gaussian(len(white))
                return draws

            chunks = memory.spans(count, memory.chunk_length(math.prod(periods), amplitudes.device))
            return memory.in_chunks(draw, chunks, dim=0, requires_grad=False).mT

    @cached_property
    def _plan(self) -> tuple[Tensor, list[int], list[Field]] | None:
        """The square root of the torus's spectrum, its size, and the long-range Gaussians."""
        leaf, axes = self._leaf, list(range(len(self._shape)))
        variance = Lags(self._steps, [0] * len(axes), leaf.even).tabulate(leaf.kernel).sum()
        for padding in _PADDINGS:
            halves = [next_fast_len(padding * length, real=True) if length > 1 else 0 for length in self._shape]
            periods = [2 * half or 1 for half in halves]
            if not memory.fits(*periods, 8, on=variance.device):
                break
            lags, terms = Lags(self._steps, halves, leaf.even), self._long_gaussians(halves)
            table = lags.tabulate(leaf.kernel)
            if terms:
                exponents = -0.5 * (lags.points @ self._metric.mT).square().sum(-1)
                for weight, length in terms:
                    table -= weight * torch.exp(exponents / length**2)
            torus = lags.mirrored(table)[tuple(map(slice, periods))].roll(halves, axes)
            spectrum = torch.fft.rfftn(torus).real
            if spectrum.clamp_max(0).mean() >= -_TOLERANCE * variance:
                kind = _aligned_gaussian if leaf.even else _oblique_gaussian
                gaussians = [kind(weight, self._metric * self._steps / each, self._shape) for weight, each in terms]
                return spectrum.clamp_min(0).sqrt(), periods, gaussians
        return None

    @cached_property
    def _metric(self) -> Tensor:
        """B, for a kernel that is a function of |B (x − y)|."""
        kernel, size = self._leaf.kernel, len(self._shape)
        stretch = torch.diag(torch.ones_like(self._steps)) if self._leaf.even else kernel.stretch(size)
        return stretch / unstretched(kernel).lengthscale.mT

    def _long_gaussians(self, halves: list[int]) -> list[tuple[float, float]]:
        """The terms of the kernel's mixture that reach halfway round: weights, and multiples of its lengthscale."""
        nu, base = self._leaf.smoothness, unstretched(self._leaf.kernel)
        if nu is None and type(base) is not RQKernel:
            return []
        cells = (torch.linalg.inv(self._metric).norm(dim=-1) / self._steps).abs()  # Its extent along each axis.
        shortest = min((h / _GAUSSIAN_REACH / c for h, c in zip(halves, cells.tolist(), strict=True) if h), default=1)
        if nu == math.inf:
            return [(1.0, 1.0)] if shortest < 1 else []
        # The squared lengthscale (Matérn) or its inverse (RQ) is Gamma(a, rate a); the trapezoid rule in its
        # logarithm converges geometrically.
        a, sign = (nu, 1) if nu is not None else (float(base.alpha), -1)
        step = _MIXTURE_STEP / max(1.0, math.sqrt(a / 2.5))
        terms, log_square = [], 2 * math.log(shortest)
        while log_square < max(0.0, 2 * math.log(shortest)) + 36:
            log_gamma = sign * log_square
            weight = step * math.exp(a * (math.log(a) + log_gamma - math.exp(min(log_gamma, 700))) - math.lgamma(a))
            if weight > 1e-16:
                terms.append((weight, math.exp(log_square / 2)))
            log_square += step
        return terms


def _aligned_gaussian(weight: float, metric: Tensor, shape: Sequence[int]) -> Field:
    """The field of covariance weight · exp(−|B l|² / 2) at a lag of l cells, for a diagonal ``metric`` B."""
    first, *others = (_gaussian_root(n, 1 / rate.abs()) for n, rate in zip(shape, metric.diagonal(), strict=True))
    roots = [math.sqrt(weight) * first, *others]
    return lambda count: along_axes(roots, random.normal((math.prod(r.shape[1] for r in roots), count), metric)).mT


def _oblique_gaussian(weight: float, metric: Tensor, shape: Sequence[int]) -> Field:
    """The same for any B. With B = Q R, it is a product of Gaussians in the sheared coordinates z = R l.

    The last of those is along an axis, and has a root. Each other is a sum of waves exp(i η zₐ), which are products
    over the axes. So the sums over the waves' frequencies η can be taken an axis at a time, from the last.
    """
    shear = torch.linalg.qr(metric).R
    cells = [torch.arange(length, dtype=metric.dtype, device=metric.device) for length in shape]
    spans = (shear.abs() @ metric.new_tensor([length - 1 for length in shape])).tolist()
    frequencies, amplitudes = [], []
    for axis, span in enumerate(spans[:-1]):
        step = 2 * math.pi / (span + _GAUSSIAN_REACH)  # The waves repeat only where the Gaussian has died out.
        count = math.ceil(_GAUSSIAN_REACH / step)
        what = "Drawing so anisotropic a field"
        memory.require(8, count, max(shape), on=metric.device, what=what, advice="Coarsen the grid")
        # Only the real part is taken, which stands for the first axis's negative frequencies.
        eta = step * (torch.arange(-count if axis else 0, count, dtype=metric.dtype, device=metric.device) + 0.5)
        frequencies.append(eta)
        amplitudes.append((step / math.sqrt(2 * math.pi) * torch.exp(-eta.square() / 2)).sqrt())
    root = math.sqrt(2 * weight) * _gaussian_root(shape[-1], 1 / shear[-1, -1].abs().clamp_min(1e-100))
    counts, last = [len(eta) for eta in frequencies], len(shape) - 1

    def waves(source: int, axis: int) -> Tensor:
        """The factor along ``axis`` of the waves in z[source], (frequencies, cells)."""
        phases = frequencies[source].unsqueeze(-1) * (shear[source, axis] * cells[axis])
        return torch.polar(amplitudes[source].unsqueeze(-1) if axis == source else torch.ones_like(phases), phases)

    def draw(factors: dict[tuple[int, int], Tensor], count: int) -> Tensor:
        values = torch.complex(*(random.normal((2, count, *counts, root.shape[1]), metric) @ root.mT))
        for source in reversed(range(last)):  # `values` is (draws, frequencies up to this one, the later axes' cells).
            for axis in range(source + 1, last + 1):
                factor = factors[source, axis]
                values = values * factor.view(len(factor), *[1] * (axis - source - 1), -1, *[1] * (last - axis))
            own, values = factors[source, source].mT, values.flatten(source + 2)
            values = own @ values if source else own.real @ values.real - own.imag @ values.imag
            values = values.unflatten(-1, shape[source + 1 :])
        return values.flatten(1).mT

    def field(count: int) -> Tensor:
        factors = {(source, axis): waves(source, axis) for source in range(last) for axis in range(source, last + 1)}
        width = 4 * math.prod(map(max, (*counts, 1), shape))
        return memory.in_batches(partial(draw, factors), count, width, on=metric.device).mT

    return field


def _gaussian_root(count: int, length: Tensor) -> Tensor:
    """R with R Rᵀ = exp(−(i − j)² / 2 length²) for i, j < count: a Gaussian is the convolution of two narrower ones."""
    positions = torch.arange(count, dtype=length.dtype, device=length.device) / length
    if float(positions[-1]) / 0.4 + 24 > count:
        return WrappedOperator(torch.exp(-0.5 * (positions.unsqueeze(-1) - positions).square())).dense_root[0]
    centres = torch.arange(-4.5, float(positions[-1]) + 4.9, 0.4, dtype=length.dtype, device=length.device)
    return math.sqrt(0.4 * math.sqrt(2 / math.pi)) * torch.exp(-(positions.unsqueeze(-1) - centres).square())
