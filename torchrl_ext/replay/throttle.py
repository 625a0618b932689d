"""Holds free-running writers and learners to a number of samples per insert."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from torchrl_ext.replay.store.directory import Directory

# Writers wait for the most committed kind of reader that has come so far, while one of that kind is left.
_AUDIENCES = (None, "samplers", "learners")  # nobody yet; callers of sample(); callers of sample(wait=True)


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
    so one side can always move. A side that has no living peer runs free and builds up no debt.
    """

    def __init__(self, directory: Directory, ratio: float | None, min_size: int, sample_steps: int) -> None:
        self.directory, self.ratio, self.min_size = directory, ratio, min_size
        self.sample_steps = sample_steps

    def _surplus(self) -> int:
        counters = self.directory.counters
        return counters.head - counters.filled_from - self.min_size

    def is_filled(self) -> bool:
        """By steps written, not held: data that deduplicates badly may never fill the log."""
        return self._surplus() >= 0

    @contextmanager
    def writing(self, chunk_steps: int) -> Iterator[None]:
        self.directory.local["chunk_steps"] = chunk_steps
        token = self.directory.join("writers")
        try:
            yield
        finally:
            self.directory.leave(token)

    def may_write(self) -> bool:
        directory, counters = self.directory, self.directory.counters
        if self.ratio is None:
            return True
        slack = max(self.ratio * directory.local.get("chunk_steps", 1), self.sample_steps)
        if self.ratio * self._surplus() - counters.sampled <= slack:
            return True
        with directory.lock():
            audience = _AUDIENCES[counters.audience]
            if audience is None or directory.anyone_in(audience):
                return False
            counters.sampled = self.ratio * self._surplus()
            return True

    def attend(self, waits: bool) -> None:
        """Count this handle as a reader from now on."""
        directory, level = self.directory, 1 + waits
        if self.ratio is not None:
            with directory.lock():
                if (role := str(_AUDIENCES[level])) not in directory.local:
                    directory.local[role] = directory.join(role)
                directory.counters.audience = max(directory.counters.audience, level)

    def withdraw(self) -> None:
        for role in ("samplers", "learners"):
            self.directory.leave(self.directory.local.pop(role, -1))

    def charge(self, steps: int, waits: bool) -> bool:
        """Account for a sample of this many learning steps, unless it `waits` and is not yet due."""
        directory, counters = self.directory, self.directory.counters
        if self.ratio is None:
            return True
        with directory.lock():
            if counters.sampled <= self.ratio * self._surplus():
                counters.sampled += steps
            elif directory.anyone_in("writers"):
                if waits:
                    return False
                counters.sampled += steps
            return True
