"""The words in shared memory through which the parent steers a worker and watches it.

Each word has one writer and holds a latest value, so neither side ever waits for the other, and nothing
queues up behind a stuck worker. Step counts only grow: a worker may step while `produced < limit`.
"""

from __future__ import annotations

import mmap
import os
import weakref
from time import monotonic_ns

import numpy as np

PHASES = ("idle", "constructor", "policy", "step", "reset", "call", "replay write", "close")
IDLE, BUILD, POLICY, STEP, RESET, CALL, WRITE, CLOSE = range(len(PHASES))
RELAYED, DIRECT, PAUSED = range(3)  # values of MODE: who writes the steps to the replay

MAX_COUNTERS = 1 << 16
KEPT_RETURNS = 1024
KEPT_SPANS = 256
_SHORTEST_SPAN_NS = 500_000

# Written by the parent.
(
    AWAKE,  # the envs may be reset
    GRANT,  # counts the rows granted
    HANDOVERS_SEEN,  # a limit holds only while this equals HANDOVERS
    NOTIFY_AT,  # wake the parent when this many steps are left
    RANDOM,  # take random actions
    MODE,
    REQUESTS_SENT,  # counts the requests sent
    RESETS,  # counts the requests to abandon the episodes
    WEIGHTS_ID,  # changes with the weights
    REGION,  # where the weights are
    VERSION,  # the policy version of those weights
    FIRST_EPISODE,  # added to STARTED, after a restart or a checkpoint
    CONTROL_END,
) = range(13)
# Written by the worker, a cache line further.
(
    PHASE,
    SINCE,  # when the phase began
    BEAT,  # when the latest env call began, if a phase has several
    HANDOVERS,  # how often the worker gave its row up
    READY,  # the envs are reset
    STARTED,  # episodes begun, which numbers the trajectories
    FINISHED,  # episodes ended
    SPANS,  # idle and reset spans logged
    IN_USE,  # 1 + the region of the weights that the policy has
    TIMES,  # nanoseconds per phase
) = range(16, 26)
_RETURNS = TIMES + len(PHASES)
_SPANS = _RETURNS + KEPT_RETURNS
_DESCRIPTION = _SPANS + 3 * KEPT_SPANS  # text: how the policy and the envs are run
STATUS_END = _DESCRIPTION + 256
# One count for envs that step together, or one each. SAVED counts steps written to the replay.
LIMIT, PRODUCED, SAVED = (MAX_COUNTERS * n for n in (1, 2, 3))
CONTROL_BYTES = 8 * 4 * MAX_COUNTERS


def write_sized(fd: int, at: int, data: bytes) -> None:
    os.pwrite(fd, len(data).to_bytes(8, "little") + data, at)


def read_sized(fd: int, at: int) -> bytes:
    return os.pread(fd, int.from_bytes(os.pread(fd, 8, at), "little"), at + 8)


class ControlBlock:
    """A view of one worker's words. The file has no name, so it cannot outlive its users or fill /dev/shm."""

    def __init__(self, fd: int | None = None) -> None:
        self.fd = os.memfd_create("torchrl_ext-worker") if fd is None else fd
        self._close = weakref.finalize(self, os.close, self.fd)
        self._close.atexit = False
        if fd is None:
            os.ftruncate(self.fd, CONTROL_BYTES)
        self._use(mmap.mmap(self.fd, CONTROL_BYTES))
        if fd is None:
            self.words[SINCE], self.words[PHASE] = monotonic_ns(), BUILD

    def _use(self, memory: mmap.mmap | bytearray) -> None:
        self.words = memoryview(memory).cast("q")  # quick for single words
        self.array = np.frombuffer(memory, np.int64)
        self._returns = self.array[_RETURNS:_SPANS].view(np.float64)
        self._spans = self.array[_SPANS:_DESCRIPTION].reshape(-1, 3)
        self._description = self.array[_DESCRIPTION:STATUS_END].view(f"S{8 * (STATUS_END - _DESCRIPTION)}")
        self.use_counters(1)

    def release(self) -> None:
        """Keep a copy of the status, and close the file."""
        self._use(bytearray(self.array[:STATUS_END]))
        self._close()

    def use_counters(self, counters: int) -> None:
        self.limit, self.produced, self.saved = (self.array[at : at + counters] for at in (LIMIT, PRODUCED, SAVED))

    def enter(self, phase: int) -> int:
        """Begin a phase; returns how long the last one took."""
        words, now = self.words, monotonic_ns()
        old, took = words[PHASE], now - words[SINCE]
        words[SINCE] = now
        words[PHASE] = phase
        words[TIMES + old] += took
        if took > _SHORTEST_SPAN_NS and old != POLICY and old != STEP:
            self._spans[words[SPANS] % KEPT_SPANS] = old, now - took, now
            words[SPANS] += 1
        return took

    def time_in(self, phase: int, now: int) -> int:
        words = self.words
        return words[TIMES + phase] + (max(now - words[SINCE], 0) if words[PHASE] == phase else 0)

    def shift_clock(self, by: int) -> None:
        """Move times that were taken on another machine onto this one's clock."""
        self.array[SINCE : BEAT + 1] += by
        self._spans[:, 1:] += by

    def describe(self, engine: str, driver: str) -> None:
        self._description[0] = f"{engine[:600]}\0{driver}".encode()

    def description(self) -> tuple[str, str]:
        engine, _, driver = self._description[0].decode(errors="replace").partition("\0")
        return engine, driver

    def log_return(self, value: float) -> None:
        self._returns[self.words[FINISHED] % KEPT_RETURNS] = value
        self.words[FINISHED] += 1

    def returns(self) -> list[float]:
        return _oldest_first(self._returns, self.words[FINISHED]).tolist()

    def spans(self, now: int) -> list[list[int]]:
        """Recent (phase, start, end) in which the worker was not stepping, the current one included."""
        words = self.words
        current = [] if words[PHASE] in (POLICY, STEP) else [[words[PHASE], words[SINCE], now]]
        return _oldest_first(self._spans, words[SPANS]).tolist() + current


def _oldest_first(ring: np.ndarray, count: int) -> np.ndarray:
    return ring[np.arange(max(count - len(ring), 0), count) % len(ring)]
