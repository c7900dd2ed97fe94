"""Work shared among the ranks of a ``torch.distributed`` process group."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, distributed

T = TypeVar("T")


class MismatchError(ValueError):
    """The ranks hold different data or parameters."""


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
current = _team.get


@contextmanager
def _working_as(team: Team) -> Iterator[None]:
    token = _team.set(team)
    try:
        yield
    finally:
        _team.reset(token)


def alone() -> Any:
    """For work that differs from rank to rank."""
    return _working_as(ALONE)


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
    return _working_as(Team(group, distributed.get_rank(group), distributed.get_world_size(group)))
