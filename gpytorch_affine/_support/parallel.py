"""Independent pieces of CPU work, one to a thread, and code that must have the process to itself."""

import contextvars
import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from typing import TypeVar

import numpy as np
import torch
from threadpoolctl import ThreadpoolController

from . import ranks

T = TypeVar("T")
U = TypeVar("U")

_HEAP_BYTES = 31 * 2**20  # Just under the largest block that glibc will keep on its heap.
_MOST_WORKERS = 8  # Beyond this they queue for the interpreter.
_may_start_workers = contextvars.ContextVar("may_start_workers", default=True)
_exclusive, _blas_limit = threading.RLock(), threading.Lock()


def each(work: Callable[[T], U], pieces: Sequence[T], device: torch.device, threaded: bool = True) -> Iterator[U]:
    """``map(work, pieces)`` without gradients, in order, sharing torch's threads among the pieces.

    Splitting each small operation across cores moves its data between their caches, and costs half as much again
    as giving each core a piece of its own.
    """
    _keep_freed_tiles()
    threads = torch.get_num_threads()
    workers = min(threads, _MOST_WORKERS, len(pieces) // 2)
    work = ranks.alone()(torch.no_grad()(work))  # Ranks could not agree on the order of their threads' messages.
    if device.type != "cpu" or workers < 2 or not threaded or not _may_start_workers.get():
        yield from map(work, pieces)
        return
    context = contextvars.copy_context()
    context.run(_may_start_workers.set, False)
    with ThreadPoolExecutor(workers, initializer=_limit_this_thread, initargs=(threads // workers,)) as pool:
        yield from pool.map(lambda piece: context.copy().run(work, piece), pieces)


def _limit_this_thread(threads: int) -> None:
    """OpenMP's limit belongs to the calling thread. ``torch.set_num_threads`` would break batched LU for good."""
    torch.get_num_threads()  # On a thread's first call, torch sets the limit itself.
    _libraries(user_api="openmp").limit(limits=threads)


@contextmanager
def exclusively() -> Iterator[None]:
    """For code that is not safe in two threads at once, such as a user's operator with buffers of its own."""
    token = _may_start_workers.set(False)  # They could wait for the lock that this thread holds.
    try:
        with _exclusive:
            yield
    finally:
        _may_start_workers.reset(token)


@functools.cache
def _keep_freed_tiles() -> None:
    """Stop glibc from returning each freed tile to the system, to be faulted in again at several times its cost.

    It keeps freed blocks up to the size of the largest that it has seen freed, so this frees one, untouched.
    """
    np.empty(_HEAP_BYTES, dtype=np.uint8)


@contextmanager
def scipy_on_one_thread() -> Iterator[None]:
    """A context for small calls to SciPy between torch's. Its BLAS threads would spin on the cores that torch needs."""
    with ExitStack() as stack:
        # The limit is the whole process's. A second holder would take it for the original, and restore that.
        if _blas_limit.acquire(blocking=False):
            stack.callback(_blas_limit.release)
            stack.enter_context(_libraries(prefix="libscipy_openblas").limit(limits=1))
        yield


@functools.cache
def _libraries(**which: str) -> ThreadpoolController:
    return ThreadpoolController().select(**which)
