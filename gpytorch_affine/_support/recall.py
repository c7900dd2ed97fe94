"""What a search carries from one evaluation to the next."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from .parallel import assigned

_kept: ContextVar[dict[str, dict[Any, Any]] | None] = ContextVar("kept", default=None)


@contextmanager
def remembering(on: bool = True) -> Iterator[None]:
    """Within this, ``kept`` gives the same dicts at each call, starting empty. With ``on=False`` it keeps nothing."""
    with assigned(_kept, defaultdict(dict) if on else None):
        yield


def is_remembering() -> bool:
    return _kept.get() is not None


def kept(kind: str) -> dict[Any, Any]:
    """The results of one kind, by their keys. Outside ``remembering`` it is a new dict each time."""
    everything = _kept.get()
    return {} if everything is None else everything[kind]
