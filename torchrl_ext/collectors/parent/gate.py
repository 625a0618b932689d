"""One call at a time on a collector's workers, from whichever thread or signal handler."""

from __future__ import annotations

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from torchrl_ext.collectors import signals

_LOOK_AT_SIGNALS_S = 0.05


class Gate:
    """A re-entrant lock that holds signals back. A thread that waits is let in before the holder can return."""

    def __init__(self) -> None:
        self._lock, self._queue = threading.RLock(), threading.RLock()
        self._holder: int | None = None
        self._pid = os.getpid()

    @property
    def is_ours(self) -> bool:
        """False in a forked child, which has only a copy of the collector."""
        return os.getpid() == self._pid

    @contextmanager
    def entered(self, interruptible: bool = True) -> Iterator[None]:
        if not self.is_ours:
            raise RuntimeError("a collector works only in the process that made it; make another in this one")
        with signals.held():
            if self._holder == threading.get_ident():
                yield
                return
            _take(self._queue, interruptible)
            try:
                _take(self._lock, interruptible)
            finally:
                self._queue.release()
            try:
                self._holder = threading.get_ident()
                yield
            finally:
                self._holder = None
                self._lock.release()


def _take(lock: threading.RLock, interruptible: bool) -> None:
    while not lock.acquire(timeout=_LOOK_AT_SIGNALS_S):
        if interruptible:
            signals.let_in()
