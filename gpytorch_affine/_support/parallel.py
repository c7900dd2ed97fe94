"""Work shared among the ranks of a ``torch.distributed`` process group, and among each rank's threads."""

from __future__ import annotations

import contextvars
import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from threadpoolctl import ThreadpoolController
from torch import Tensor, distributed

T = TypeVar("T")
U = TypeVar("U")

_HEAP_BYTES = 31 * 2**20  # Just under the largest block that glibc will keep on its heap.
_MOST_WORKERS = 8  # Beyond this they queue for the interpreter.
_may_start_workers = contextvars.ContextVar("may_start_workers", default=True)
_exclusive, _blas_limit = threading.RLock(), threading.Lock()


@contextmanager
def assigned(variable: ContextVar[T], value: T) -> Iterator[None]:
    """Sets a context variable for the length of a block, in this thread and in the workers that it starts."""
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


class MismatchError(ValueError):
    """The ranks hold different data or parameters, or hold them where their process group cannot reach."""


class Team(NamedTuple):
    """The ranks that run the same program on the same data, and this one's place among them."""

    group: Any = None
    rank: int = 0
    size: int = 1

    def share(self, pieces: Sequence[T]) -> list[T]:
        """This rank's pieces. They are dealt back and forth, which evens out sizes that fall steadily."""
        mine = (self.rank, 2 * self.size - 1 - self.rank)
        return [piece for index, piece in enumerate(pieces) if index % (2 * self.size) in mine]

    def add_up_(self, *tensors: Tensor) -> None:
        """Replace each tensor by its sum over the ranks, in one message."""
        if self.size == 1 or not tensors:
            return
        flat = self._reduced(torch.cat([tensor.flatten() for tensor in tensors]), distributed.ReduceOp.SUM)
        for tensor, total in zip(tensors, flat.split([tensor.numel() for tensor in tensors]), strict=True):
            tensor.copy_(total.view(tensor.shape))

    @torch.no_grad()
    def follow_(self, *tensors: Tensor) -> None:
        """Replace each tensor by the first rank's."""
        for tensor in tensors if self.rank else ():
            tensor.zero_()
        self.add_up_(*tensors)

    @torch.no_grad()
    def check_same(self, *tensors: Tensor | None) -> None:
        """Raise on every rank unless they all hold these values. Sums over different models would look right."""
        if self.size == 1:
            return
        sums = torch.stack([_checksum(tensor) for tensor in tensors if tensor is not None])
        highest, lowest = self._reduced(torch.stack([sums, -sums]), distributed.ReduceOp.MAX)
        if (highest + lowest > 1e-9 * highest.abs()).any():
            raise MismatchError(
                "The ranks hold different data or parameters; expected the same on each, since they share the work "
                "and not the data. Load all of the data on every rank, and seed random numbers alike."
            )

    def _reduced(self, tensor: Tensor, operation: Any) -> Tensor:
        try:
            distributed.all_reduce(tensor, operation, self.group)
        except RuntimeError as error:
            if f"{tensor.device.type}:" not in (backends := distributed.get_backend_config(self.group)):
                raise MismatchError(
                    f"The model is on the {tensor.device.type}, but the process group has only {backends!r}. Move the "
                    "model, or give the group a backend for each device: `init_process_group('cpu:gloo,cuda:nccl')`."
                ) from error
            raise RuntimeError(
                f"Rank {self.rank} of {self.size} lost contact with the others: one has died, or has not made the "
                "same call within the process group's timeout. Look for its error, and start all ranks again."
            ) from error
        return tensor


def _checksum(tensor: Tensor) -> Tensor:
    """A positive number that depends on the values and on their order."""
    values = tensor.to_dense().flatten().double().nan_to_num()
    weights = 2 + torch.arange(len(values), dtype=values.dtype, device=values.device).cos()
    return (values.abs() + values / 2) @ weights


ALONE = Team()
_team = ContextVar("team", default=ALONE)
current_team = _team.get


def alone() -> Any:
    """A context in which this rank shares no work, for work that differs from rank to rank."""
    return assigned(_team, ALONE)


def share_work(group: Any = None) -> AbstractContextManager[None]:
    """A context in which ranks share the kernel's tiles and a variational model's rows, and all get the whole result.

    Every rank must hold the same model and data, and make the same calls.

    Args:
        group: A ``torch.distributed`` process group. None is the default one.

    Under ``torchrun``, ``init_process_group("gloo")`` is enough. This group has one rank:

    >>> from gpytorch_affine import ExactAffineGP, fit
    >>> distributed.init_process_group("gloo", store=distributed.HashStore(), rank=0, world_size=1)
    >>> with share_work():
    ...     fit(ExactAffineGP([0.0, 1.0], [1.0, 1.0], noise=1.0)).converged
    True
    >>> distributed.destroy_process_group()
    """
    if not distributed.is_initialized():
        raise ValueError(
            "share_work found no process group. Start the program with `torchrun`, and call "
            "`torch.distributed.init_process_group()` first."
        )
    return assigned(_team, Team(group, distributed.get_rank(group), distributed.get_world_size(group)))


def each(work: Callable[[T], U], pieces: Sequence[T], device: torch.device, threaded: bool = True) -> Iterator[U]:
    """``map(work, pieces)`` without gradients, in order, sharing torch's threads among the pieces.

    Splitting each small operation across cores moves its data between their caches, and costs half as much again
    as giving each core a piece of its own.
    """
    _keep_freed_tiles()
    threads = torch.get_num_threads()
    workers = min(threads, _MOST_WORKERS, len(pieces) // 2)
    work = alone()(torch.no_grad()(work))  # Ranks could not agree on the order of their threads' messages.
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
    with assigned(_may_start_workers, False), _exclusive:  # Workers could wait for the lock that this thread holds.
        yield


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
