"""Random Fourier features of functionals, which give prior draws at any input (Rahimi and Recht, 2007)."""

from __future__ import annotations

import math
from functools import partial, reduce

import torch
from scipy.special import betaincinv, chdtri
from torch import Tensor

from .._kernels.anisotropic import AnisotropicKernel, unstretched
from .._matrices.base import joined_along, multiply
from .._routes.traits import Leaf
from .._support import memory, random
from .._support.arrays import as_numpy
from .._support.autograd import no_inference_mode
from ..maps._functionals import FunctionalPart, Functionals
from .integrals import Nodes
from .outputs import OutputSelection
from .terms import KernelTerm, pull_back


class FourierFeatures:
    """A random Φ with E[Φ(L) Φ(R)ᵀ] = L K Rᵀ for any functionals L and R, if every term is an RBF or a Matérn.

    Args:
        terms: The flattened kernel.
        count: The number of frequencies for each term. Each gives a cosine and a sine.
    """

    def __init__(self, terms: list[KernelTerm], count: int = 2048) -> None:
        for term in terms:
            if not term.leaf.radial:
                raise TypeError(
                    f"Got a {type(term.leaf.original).__name__} for pathwise draws; expected RBF or Matérn kernels, "
                    "scaled, added, mixed or transformed. Otherwise draw on a set of candidates, as "
                    "`botorch.generation.MaxPosteriorSampling` does."
                )
        self.width = 2 * count * sum(1 if term.weights is None else term.weights.shape[-1] for term in terms)
        self._count, self._seeds = count, torch.randint(2**62, (len(terms),), device="cpu").tolist()
        self._spectra: dict[int, tuple[Tensor, Tensor]] = {}

    def __call__(self, terms: list[KernelTerm], rows: Functionals) -> Tensor:
        """Φ(rows), of shape (..., R, ``width``), without their offset."""
        what = f"Paths at {len(rows):,} rows"
        memory.require(4, len(rows), self.width, on=rows.offset.device, what=what, advice="Use `rsample`")
        return joined_along(-1, list(map(self._of_term, terms, pull_back(terms, rows), self._seeds)))

    def _of_term(self, term: KernelTerm, selection: OutputSelection, seed: int) -> Tensor:
        rows, leaf = selection.rows, term.leaf
        if seed not in self._spectra:
            with no_inference_mode(), random.private_stream(rows.offset.device, seed):
                self._spectra[seed] = _spectrum(leaf, random.normal((self._count, rows.dimension + 1), rows.offset))
        frequencies, amplitudes = self._spectra[seed]
        frequencies = frequencies / unstretched(leaf.kernel).lengthscale
        if isinstance(leaf.kernel, AnisotropicKernel):
            frequencies = frequencies @ leaf.kernel.stretch(rows.dimension)
        if any(part.boxes is not None and part.boxes.steps for part in rows.parts):  # They have no closed form.
            rows = Nodes(rows, term.variances).rows(level=1)
        waves = reduce(torch.add, (_waves_of(part, frequencies) for part in rows.parts)) * amplitudes.repeat(2)
        waves = waves if term.scale is None else term.scale.sqrt()[..., None, None] * waves
        if selection.weights is not None:  # Each latent has features of its own.
            waves = torch.einsum("...rf,...pk->...rpkf", waves, selection.weights).flatten(-2).flatten(-3, -2)
        return waves if selection.outer is None else multiply(selection.outer, waves)


def _spectrum(leaf: Leaf, white: Tensor) -> tuple[Tensor, Tensor]:
    """Frequencies ω, (F, D), and amplitudes a, with E Σ a² cos(ω · r) = k(r) at a lengthscale of 1.

    What data leave of the variance lies in the spectrum's tail, which plain sampling would miss. So the mass beyond
    |ω| is t^γ for a stratified uniform t, and a² is its share. The tail of a Matérn-1/2 is too heavy to be favoured.
    """
    assert leaf.smoothness is not None
    (count, dimension), nu, power = white[:, 1:].shape, leaf.smoothness, min(4.0, 2 * leaf.smoothness)
    t = (torch.arange(count, device=white.device) + torch.special.ndtr(white[:, 0])) / count
    beyond = as_numpy(t**power)
    # |ω|² is chi-squared for an RBF. For a Matérn, ω is Student's t, and 2ν / (2ν + |ω|²) is Beta(ν, D / 2).
    squares = chdtri(dimension, beyond) if nu == math.inf else 2 * nu * (1 / betaincinv(nu, dimension / 2, beyond) - 1)
    radii = torch.as_tensor(squares, device=white.device).sqrt().unsqueeze(-1)
    return radii * white[:, 1:] / white[:, 1:].norm(dim=-1, keepdim=True), (power * t ** (power - 1) / count).sqrt()


def _waves_of(part: FunctionalPart, frequencies: Tensor) -> Tensor:
    """The part's rows of cos(ω · x) and sin(ω · x). A wave's mean over a box is that at the centre times a sinc."""
    if part.boxes is None:
        # A few frequencies at a time, since there may be far more points than rows.
        step = memory.chunk_length(2 * part.points.shape[:-1].numel(), frequencies.device)
        pieces = [part.applied_to(partial(_waves, some)).chunk(2, -1) for some in frequencies.split(step, -2)]
        return torch.cat([*(cosines for cosines, _ in pieces), *(sines for _, sines in pieces)], -1)
    centres, widths = (part.boxes.lower + part.boxes.upper) / 2, part.boxes.upper - part.boxes.lower
    damping = torch.sinc(widths.unsqueeze(-2) * frequencies.unsqueeze(-3) / (2 * math.pi)).prod(-1)
    return multiply(part.over_boxes, _waves(frequencies, centres.double()) * torch.cat([damping, damping], -1))


def _waves(frequencies: Tensor, points: Tensor) -> Tensor:
    phases = points @ frequencies.mT
    return torch.cat([phases.cos(), phases.sin()], -1)
