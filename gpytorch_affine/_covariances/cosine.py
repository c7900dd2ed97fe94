"""The orthonormal cosine transform (DCT-II), which nearly diagonalises a stationary covariance."""

import math

import torch
from torch import Tensor


def _twiddles(like: Tensor, length: int) -> Tensor:
    frequencies = torch.arange(length // 2 + 1, dtype=like.dtype, device=like.device)
    sizes = torch.where(frequencies == 0, 1.0, 2.0).to(like.dtype).div(length).sqrt()
    return torch.polar(sizes, frequencies * (-0.5 * math.pi / length))


def cosine_transform(values: Tensor) -> Tensor:
    """Along the last axis, by one real FFT of the same length (Makhoul)."""
    length = values.shape[-1]
    spectrum = torch.fft.rfft(torch.cat([values[..., ::2], values[..., 1::2].flip(-1)], -1)) * _twiddles(values, length)
    return torch.cat([spectrum.real, -spectrum.imag[..., 1 : (length + 1) // 2].flip(-1)], -1)


def inverse_cosine_transform(coefficients: Tensor) -> Tensor:
    length, half = coefficients.shape[-1], coefficients.shape[-1] // 2
    imaginary = torch.nn.functional.pad(-coefficients[..., length - half :].flip(-1), (1, 0))
    spectrum = torch.complex(coefficients[..., : half + 1], imaginary) / _twiddles(coefficients, length)
    shuffled, values = torch.fft.irfft(spectrum, length), torch.empty_like(coefficients)
    values[..., ::2], values[..., 1::2] = shuffled[..., : length - half], shuffled[..., length - half :].flip(-1)
    return values


def cosine_diagonal(table: Tensor) -> Tensor:
    """The variance of each cosine coefficient of a stationary field with this table of lags.

    Unlike the table's own transform it is never negative, however slowly the table decays. Along one axis it is
    Σ table[l] ((n − |l|) cos θl − sin θ|l| / sin θ) / n, with θ = πk / n.
    """
    for _ in range(table.dim()):
        length = (table.shape[-1] + 1) // 2
        lags = torch.arange(length, dtype=table.dtype, device=table.device)
        folded = table[..., length - 1 :] + table[..., :length].flip(-1)
        folded[..., 0] /= 2
        cosines = torch.fft.rfft(folded * (length - lags), 2 * length).real[..., :length]
        sines = -torch.fft.rfft(folded, 2 * length).imag[..., 1:length] / torch.sin(math.pi * lags[1:] / length)
        table = ((cosines - torch.nn.functional.pad(sines, (1, 0))) / length).movedim(-1, 0)
    return table
