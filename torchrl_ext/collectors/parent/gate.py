"""One call at a time on a collector's workers, from whichever thread or signal handler."""

from __future__ import annotations

import math
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from torchrl_ext import _signals as signals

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

    def check_process(self) -> None:
        if not self.is_ours:
            raise RuntimeError("a collector works only in the process that made it; make another in this one")

    @contextmanager
    def entered(self, patience: float = math.inf) -> Iterator[None]:
        """With a `patience`, no handler runs during the wait, and after so many seconds the block runs regardless."""
        self.check_process()
        with signals.held():
            if self._holder == threading.get_ident() or not self._take(patience):
                yield
                return
            try:
                yield
            finally:
                self._release()

    @contextmanager
    def left(self) -> Iterator[None]:
        """Let others in during this part of a call."""
        self._release()
        try:
            yield
        finally:
            self._take(math.inf)

    def _take(self, patience: float) -> bool:
        if not _acquire(self._queue, patience):
            return False
        try:
            if not _acquire(self._lock, patience):
                return False
        finally:
            self._queue.release()
        self._holder = threading.get_ident()
        return True

    def _release(self) -> None:
        self._holder = None
        self._lock.release()


def _acquire(lock: threading.RLock, patience: float) -> bool:
    if patience < math.inf:
        return lock.acquire(timeout=patience)
    while not lock.acquire(timeout=_LOOK_AT_SIGNALS_S):
        signals.let_in()
    return True
