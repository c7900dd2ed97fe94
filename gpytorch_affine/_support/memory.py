"""How much may be allocated, and how work is cut to stay below that."""

import functools
import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from .. import settings
from . import parallel
from .autograd import recomputed

_HOST = torch.device("cpu")
_DEVICE_SHARE = 1 / 3  # The rest is for what a model holds from earlier calls, and for the allocator's gaps.


def limit(device: torch.device) -> float:
    """``settings.memory_limit``, or if that is not set, a share of an accelerator's memory.

    Ranks that share work must cut it alike, whatever their devices, so they keep the fixed default.
    """
    if device.type == "cpu" or settings.memory_limit.is_set() or parallel.current_team().size > 1:
        return settings.memory_limit.value()
    return _DEVICE_SHARE * torch.get_device_module(device).get_device_properties(device).total_memory


def fits(*shape: int, on: torch.device = _HOST) -> bool:
    """Whether a float64 array of this shape is within the memory limit."""
    return 8 * math.prod(shape) <= limit(on)


def require(*shape: int, on: torch.device = _HOST, what: str, advice: str) -> None:
    """Refuse a float64 array of this shape if it is past the memory limit."""
    if not fits(*shape, on=on):
        raise ValueError(
            f"{what} needs {8 * math.prod(shape) / 2**30:.3g} GiB, but the memory limit is "
            f"{limit(on) / 2**30:.3g} GiB. {advice}, or raise the limit with "
            "`with gpytorch_affine.settings.memory_limit(bytes)`."
        )


def empty(shape: tuple[int, ...], like: Tensor) -> Tensor:
    """An uninitialised tensor. NumPy asks Linux for huge pages, which makes a large one three times faster to fill."""
    if like.device.type == "cpu" and like.dtype == torch.float64 and math.prod(shape) >= 2**20:
        return torch.from_numpy(np.empty(shape))
    return like.new_empty(shape)


def tile_size(device: torch.device) -> int:
    """Side of a kernel tile: in cache on a CPU, and large enough to hide launch costs elsewhere."""
    return 512 if device.type == "cpu" else 4096


def block_size(device: torch.device) -> int:
    """Width of a panel in a blocked factorisation, chosen likewise."""
    return 256 if device.type == "cpu" else 2048


def chunk_length(width: int, device: torch.device) -> int:
    """How many vectors of this width to process at once."""
    elements = min(6 * tile_size(device) ** 2, int(limit(device)) // 64)
    return max(1, elements // max(1, width))


def small_share(width: int = 1, *, on: torch.device = _HOST) -> int:
    """How many vectors of this width leave nearly all of the limit free, even with several temporaries."""
    return max(1, int(limit(on)) // (8 * 64 * max(1, width)))


def spans(length: int, step: int) -> list[slice]:
    """Consecutive slices that cover ``range(length)``; one empty slice if that is empty."""
    return [slice(start, min(start + step, length)) for start in range(0, max(1, length), step)]


def in_batches(draw: Callable[[int], Tensor], count: int, width: int, *, on: torch.device = _HOST) -> Tensor:
    """``draw(count)``, a few columns at a time if working on that many vectors of this width could pass the limit."""
    step = count if fits(16, count, width, on=on) else small_share(width, on=on)
    return in_chunks(lambda some: draw(some.stop - some.start), spans(count, step or 1), dim=-1, requires_grad=False)


def summed(compute: Callable[[slice], Tensor], chunks: list[slice], *, requires_grad: bool) -> Tensor:
    """Add up ``compute(chunk)``, holding one chunk's work at a time."""
    recompute = requires_grad and torch.is_grad_enabled() and len(chunks) > 1
    parts = (recomputed(compute, chunk) if recompute else compute(chunk) for chunk in chunks)
    return functools.reduce(torch.add, parts)


def in_chunks(
    compute: Callable[[slice], Tensor],
    chunks: list[slice],
    *,
    dim: int,
    requires_grad: bool,
    threads_on: torch.device | None = None,
) -> Tensor:
    """Concatenate ``compute(chunk)``. Chunks are recomputed for gradients, so that only one is held at a time.

    Work that calls no code of the user's can name its device in ``threads_on``, to give each thread its own chunks.
    """
    if len(chunks) == 1:
        return compute(chunks[0])
    if requires_grad and torch.is_grad_enabled():
        return torch.cat([recomputed(compute, chunk) for chunk in chunks], dim)
    # Small results kept between large temporaries would fragment the heap, so they go straight into one array.
    first = compute(chunks[0]).movedim(dim, 0)
    result = first.new_empty(chunks[-1].stop, *first.shape[1:])
    result[chunks[0]] = first
    each = map if threads_on is None else functools.partial(parallel.each, device=threads_on)
    for chunk, part in zip(chunks[1:], each(compute, chunks[1:]), strict=True):
        result[chunk] = part.movedim(dim, 0)
    return result.movedim(0, dim)
