"""Holds free-running writers and learners to a number of samples per insert, and tells each when the other is gone."""

from __future__ import annotations

import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from torchrl_ext._os import fence
from torchrl_ext.replay.storage import SequenceStorage
from torchrl_ext.replay.store import writers
from torchrl_ext.replay.store.directory import Directory, locked

# Writers wait for the most committed kind of reader that has come so far, while one of that kind is left.
_AUDIENCES = ("", "samplers.lock", "learners.lock")  # nobody yet; callers of sample(); callers of sample(wait=True)

_pauses: list[tuple[int, int, str]] = []  # process, thread and replay: a pause holds for every handle of its thread


def wait_until(ready: Callable[[], bool], timeout: float | None) -> bool:
    """Poll `ready`. Unlike a condition variable, that survives a peer's death at any moment."""
    deadline = time.monotonic() + (float("inf") if timeout is None else timeout)
    pause = 1e-4
    while not ready():
        if (left := deadline - time.monotonic()) <= 0:
            return False
        time.sleep(min(pause, left))
        pause = min(pause * 1.5, 5e-3)
    return True


class Throttle:
    """The credit is `ratio * (steps written - min_size) - learning steps sampled`.

    Learners wait while it is negative, and writers while it exceeds one chunk's worth or one sample,
    so one side can always move. A side that runs alone builds up no debt.
    """

    def __init__(self, storage: SequenceStorage, ratio: float | None, min_size: int, sample_steps: int) -> None:
        self.storage, self.ratio, self.min_size, self.sample_steps = storage, ratio, min_size, sample_steps

    @property
    def directory(self) -> Directory:
        return self.storage.directory

    def _surplus(self) -> int:
        counters = self.directory.counters
        return counters.head - counters.filled_from - self.min_size

    def _here(self) -> tuple[int, int, str]:
        return os.getpid(), threading.get_ident(), self.directory.manifest["id"]

    @contextmanager
    def writing(self, chunk_steps: int) -> Iterator[None]:
        self.storage.local.chunk_steps, note = chunk_steps, ""
        name, file = writers.begin(self)
        try:
            yield
        except BaseException as error:
            note = f"{type(error).__name__}: {error}"
            raise
        finally:
            writers.end(self.directory, name, file, note)

    @contextmanager
    def pausing(self) -> Iterator[None]:
        self.directory.refuse_nesting()  # the pause would wait for a writer, and that for the lock
        _pauses.append(here := self._here())
        try:
            yield
        finally:
            _pauses.remove(here)

    def may_write(self) -> bool:
        if self.ratio is None:
            return True
        slack = max(self.ratio * self.storage.local.chunk_steps, self.sample_steps)
        sampled = self.directory.counters.sampled
        fence()  # both counts grow, so in this order the credit is never taken for less than it is
        return self.ratio * self._surplus() - sampled <= slack or self._write_off_credit(self.ratio)

    @locked
    def _write_off_credit(self, ratio: float) -> bool:
        """Let writers run free, if all readers have gone."""
        counters = self.directory.counters
        if not counters.audience or self.directory.anyone_in(_AUDIENCES[counters.audience]):
            return False
        counters.sampled = ratio * self._surplus()
        return True

    def _attend(self, waits: bool) -> None:
        """Count this handle as a reader from now on."""
        audience, counters = 2 if waits else 1, self.directory.counters
        self.directory.join(_AUDIENCES[audience])
        counters.audience = max(counters.audience, audience)

    attend = locked(_attend)

    def withdraw(self) -> None:
        for role in _AUDIENCES[1:]:
            self.directory.leave(role)

    def _is_filled(self) -> bool:
        return self.storage.has_windows() and self._surplus() >= 0

    is_filled = locked(_is_filled)

    def _is_due(self) -> bool:
        return self.ratio is None or self.directory.counters.sampled <= self.ratio * self._surplus()

    @locked
    def charge(self, steps: int) -> None:
        """Account for a sample that was delivered with this many real learning steps."""
        self._attend(False)
        if self._is_due() or (self._here() not in _pauses and None in writers.notes(self.directory, True)):
            self.directory.counters.sampled += steps

    @locked
    def admit(self, paced: bool) -> bool:
        """Whether a waiting learner may have a sample now. Raises if it never may."""
        notes = writers.notes(self.directory, until_running=True)
        running, paused = None in notes, self._here() in _pauses
        if not running and any(notes):
            raise RuntimeError(f"The writer of this replay has stopped: {next(filter(None, notes))}")
        filled = self._is_filled()
        if filled and (not paced or self._is_due()):
            return True
        self.directory.check_not_removed()
        if not filled and (paused or (notes and not running)):
            raise RuntimeError(
                f"No sample can come: the writer {'is paused by this thread' if paused else 'has finished'}, with "
                f"{len(self.storage)} steps held and min_size={self.min_size}"
            )
        return filled and (paused or not running)
