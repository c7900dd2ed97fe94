"""A progress line for long work."""

import sys
import time
from typing import Self

_QUIET_SECONDS = 2.0
_REDRAW_SECONDS = 0.25
_WIDTH = 24


class Progress:
    """A bar on standard error that appears only once the work has taken a couple of seconds."""

    def __init__(self, title: str, enabled: bool = True) -> None:
        self._title = title
        self._enabled = enabled
        self._start = time.monotonic()
        self._next_draw = self._start + _QUIET_SECONDS
        self._drawn = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type | None, *details: object) -> None:
        if self._drawn:
            if error_type is None:
                self._draw(1.0, "")
            print(file=sys.stderr)

    def update(self, fraction: float, note: str = "") -> None:
        if self._enabled and time.monotonic() >= self._next_draw:
            self._draw(fraction, note)

    def _draw(self, fraction: float, note: str) -> None:
        now = time.monotonic()
        bar = "#" * round(_WIDTH * min(1.0, max(0.0, fraction)))
        line = f"{self._title} [{bar:<{_WIDTH}}] {now - self._start:.0f} s  {note}"
        print(f"\r{line:<79}", end="", file=sys.stderr, flush=True)
        self._next_draw = now + _REDRAW_SECONDS
        self._drawn = True
