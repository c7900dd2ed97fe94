"""Independent pieces of CPU work, one to a thread."""

import contextvars
import functools
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import numpy as np
import torch
from threadpoolctl import ThreadpoolController

from . import _ranks

T = TypeVar("T")
U = TypeVar("U")

_HEAP_BYTES = 31 * 2**20  # Just under the largest block that glibc will keep on its heap.
_MOST_WORKERS = 8  # Beyond this they queue for the interpreter.
_inside_worker = contextvars.ContextVar("inside_worker", default=False)


def each(work: Callable[[T], U], pieces: Sequence[T], device: torch.device) -> Iterator[U]:
    """``map(work, pieces)`` without gradients, in order, sharing torch's threads among the pieces.

    Splitting each small operation across cores moves its data between their caches, and costs half as much again
    as giving each core a piece of its own. torch's thread count is restored at the end.
    """
    _keep_freed_tiles()
    threads = torch.get_num_threads()
    workers = min(threads, _MOST_WORKERS, len(pieces) // 2)
    work = _ranks.alone()(torch.no_grad()(work))  # Ranks could not agree on the order of their threads' messages.
    if device.type != "cpu" or workers < 2 or _inside_worker.get():
        yield from map(work, pieces)
        return
    context = contextvars.copy_context()
    context.run(_inside_worker.set, True)
    torch.set_num_threads(threads // workers)
    try:
        with ThreadPoolExecutor(workers, initializer=torch.set_num_threads, initargs=(threads // workers,)) as pool:
            yield from pool.map(lambda piece: context.copy().run(work, piece), pieces)
    finally:
        torch.set_num_threads(threads)


@functools.cache
def _keep_freed_tiles() -> None:
    """Stop glibc from returning each freed tile to the system, to be faulted in again at several times its cost.

    It keeps freed blocks up to the size of the largest that it has seen freed, so this frees one, untouched.
    """
    np.empty(_HEAP_BYTES, dtype=np.uint8)


def scipy_on_one_thread() -> Any:
    """A context for small calls to SciPy between torch's. Its BLAS threads would spin on the cores that torch needs."""
    return _scipy_blas().limit(limits=1)


@functools.cache
def _scipy_blas() -> Any:
    return ThreadpoolController().select(prefix="libscipy_openblas")
