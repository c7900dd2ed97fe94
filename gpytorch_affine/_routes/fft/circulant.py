"""Exact draws of a stationary field on an even grid, by embedding it in a periodic one."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import cached_property

import torch
from gpytorch.kernels import Kernel, RQKernel
from scipy.fft import next_fast_len
from torch import Tensor

from ..._covariances.base import WrappedOperator
from ..._matrices.lattice import along_axes, outer_product
from ..._support import memory, random
from ..tiles.evaluate import evaluate
from ..traits import smoothness

# An embedding is exact enough when its negative eigenvalues add up to less than this share of the variance.
_TOLERANCE = 1e-10
_PADDINGS = (1, 2, 4, 8, 16)
# A Gaussian has fallen to 1e-12 at this many of its lengthscales.
_GAUSSIAN_REACH = 7.5
_MIXTURE_STEP = 0.3


def tabulate(kernel: Kernel, steps: Tensor, shape: Sequence[int]) -> Tensor:
    """A stationary kernel at the lags 0 … n − 1 along each axis."""
    axes = [step * torch.arange(length, device=steps.device) for step, length in zip(steps, shape, strict=True)]
    lags = torch.stack(torch.meshgrid(*axes, indexing="ij"), -1).flatten(0, -2)
    return evaluate(kernel, lags[:1], lags, selected=True).view(*shape)


class CirculantSampler:
    """Draws by FFT on a torus at least twice the grid's size.

    That is exact only if the kernel has died out halfway round. A Matérn or rational quadratic is a mixture of
    Gaussians, so its long-range ones are drawn apart, each from a small root for each axis, and what is left does die
    out. Other kernels get a larger torus.
    """

    def __init__(self, kernel: Kernel, steps: Tensor, shape: torch.Size) -> None:
        self._kernel, self._steps, self._shape = kernel, steps, shape

    def __call__(self, count: int) -> Tensor | None:
        with torch.no_grad():
            if self._plan is None:
                return None
            amplitudes, periods, roots = self._plan

            def draw(some: slice) -> Tensor:
                white = self._white(some.stop - some.start, *periods)
                fields = torch.fft.irfftn(torch.fft.rfftn(white, periods).mul_(amplitudes), periods)
                draws = fields[(..., *map(slice, self._shape))].flatten(1)
                for factors in roots:
                    draws += along_axes(factors, self._white(math.prod(f.shape[1] for f in factors), len(white))).mT
                return draws

            chunks = memory.spans(count, memory.chunk_length(math.prod(periods), amplitudes.device))
            return memory.in_chunks(draw, chunks, dim=0, requires_grad=False).mT

    def _white(self, *shape: int) -> Tensor:
        return random.normal(shape, self._steps)

    @cached_property
    def _plan(self) -> tuple[Tensor, list[int], list[list[Tensor]]] | None:
        """The square root of the torus's spectrum, its size, and the roots of the long-range Gaussians."""
        for padding in _PADDINGS:
            halves = [next_fast_len(padding * length, real=True) if length > 1 else 0 for length in self._shape]
            if not memory.fits(*(2 * half or 1 for half in halves), 8):
                break
            table, roots = tabulate(self._kernel, self._steps, [half + 1 for half in halves]), []
            variance = table.flatten()[0].clone()
            for weight, lengths in self._long_gaussians(halves):
                lags = (
                    torch.arange(half + 1, device=table.device) / s for half, s in zip(halves, lengths, strict=True)
                )
                table -= weight * outer_product([torch.exp(-0.5 * each.square()) for each in lags])
                first, *others = (_gaussian_root(n, length) for n, length in zip(self._shape, lengths, strict=True))
                roots.append([math.sqrt(weight) * first, *others])
            for axis, half in enumerate(halves):
                table = torch.cat([table, table.narrow(axis, min(half, 1), max(half - 1, 0)).flip(axis)], axis)
            spectrum = torch.fft.rfftn(table).real
            if spectrum.clamp_max(0).mean() >= -_TOLERANCE * variance:
                return spectrum.clamp_min(0).sqrt(), list(table.shape), roots
        return None

    def _long_gaussians(self, halves: list[int]) -> list[tuple[float, Tensor]]:
        """The terms of the kernel's mixture that reach halfway round: weights, and lengthscales in cells."""
        nu = smoothness(self._kernel)
        if nu is None and type(self._kernel) is not RQKernel:
            return []
        cells = (self._kernel.lengthscale.flatten() / self._steps).abs()
        shortest = min((h / _GAUSSIAN_REACH / c for h, c in zip(halves, cells.tolist(), strict=True) if h), default=1)
        if nu == math.inf:
            return [(1.0, cells)] if shortest < 1 else []
        # The squared lengthscale (Matérn) or its inverse (RQ) is Gamma(a, rate a); the trapezoid rule in its
        # logarithm converges geometrically.
        a, sign = (nu, 1) if nu is not None else (float(self._kernel.alpha), -1)
        step = _MIXTURE_STEP / max(1.0, math.sqrt(a / 2.5))
        terms, log_square = [], 2 * math.log(shortest)
        while log_square < max(0.0, 2 * math.log(shortest)) + 36:
            log_gamma = sign * log_square
            weight = step * math.exp(a * (math.log(a) + log_gamma - math.exp(min(log_gamma, 700))) - math.lgamma(a))
            if weight > 1e-16:
                terms.append((weight, cells * math.exp(log_square / 2)))
            log_square += step
        return terms


def _gaussian_root(count: int, length: Tensor) -> Tensor:
    """R with R Rᵀ = exp(−(i − j)² / 2 length²) for i, j < count: a Gaussian is the convolution of two narrower ones."""
    positions = torch.arange(count, dtype=length.dtype, device=length.device) / length
    if float(positions[-1]) / 0.4 + 24 > count:
        return WrappedOperator(torch.exp(-0.5 * (positions.unsqueeze(-1) - positions).square())).dense_root[0]
    centres = torch.arange(-4.5, float(positions[-1]) + 4.9, 0.4, dtype=length.dtype, device=length.device)
    return math.sqrt(0.4 * math.sqrt(2 / math.pi)) * torch.exp(-(positions.unsqueeze(-1) - centres).square())
