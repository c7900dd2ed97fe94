"""One progress bar at a time, on standard error, with the time left."""

import io
import sys
import threading
import time
from contextvars import ContextVar
from typing import Self

from tqdm import tqdm

from . import parallel

_QUIET_SECONDS = 2.0
_REDRAW_SECONDS, _LOG_SECONDS = 0.25, 60.0
_FORMAT = "{desc} [{bar:24}] {elapsed}, {remaining} left{postfix}"
_outermost: ContextVar["Progress | None"] = ContextVar("outermost", default=None)


class _Bar(tqdm):
    """tqdm's own monitor thread would outlive the bar, and its lock would fix multiprocessing's start method."""

    monitor_interval, _lock = 0, threading.RLock()


class Progress:
    """A bar that appears once the work has taken two seconds, unless it is inside another or not on the first rank.

    The time left comes from the fraction that is reported as done, and until there is one from the ``expected``
    seconds. A thread redraws it, since a factorisation is one call that reports nothing.
    """

    def __init__(self, title: str, enabled: bool = True, expected: float = 0.0) -> None:
        self._title, self._enabled, self._total = title, enabled, expected
        self._fraction, self._note, self._finished = 0.0, "", threading.Event()
        self._thread = threading.Thread(target=self._draw, daemon=True)

    def __enter__(self) -> Self:
        self._start, self._outer = time.monotonic(), _outermost.get()
        if self._enabled and self._outer is None and not parallel.current_team().rank:
            self._thread.start()
        self._token = _outermost.set(self._outer or self)
        return self

    def __exit__(self, error_type: type | None, *details: object) -> None:
        _outermost.reset(self._token)
        self._succeeded = error_type is None
        self._finished.set()
        if self._thread.is_alive():
            self._thread.join()

    def update(self, fraction: float, note: str = "") -> None:
        self._fraction, self._note = fraction, note
        if fraction > 0:
            self._total = (time.monotonic() - self._start) / fraction
            if (outer := self._outer) is not None:  # The whole cannot end before this part does.
                outer._total = max(outer._total, self._start + self._total - outer._start)

    def advance(self, share: float) -> None:
        self.update(self._fraction + share)

    def _draw(self) -> None:
        if self._finished.wait(_QUIET_SECONDS):
            return
        # A file or a pipe keeps every redraw. A notebook's stream is no terminal either, but is of another class.
        is_log = isinstance(sys.stderr, io.TextIOWrapper) and not sys.stderr.isatty()
        # The bar counts seconds, so that tqdm's time left is the total less the time taken.
        with _Bar(desc=self._title, total=1, bar_format=_FORMAT, smoothing=0, ascii=" #") as bar:
            bar.start_t -= time.monotonic() - self._start
            while True:
                if self._total:  # Until there is an estimate, the time left shows as unknown.
                    bar.n = time.monotonic() - self._start
                    bar.total = max(self._total, 1.05 * bar.n)
                bar.set_postfix_str(self._note)
                if self._finished.wait(_LOG_SECONDS if is_log else _REDRAW_SECONDS):
                    break
            if self._succeeded:
                bar.n = bar.total
