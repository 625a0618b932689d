"""One row of the batch, and the worker and spares that fill it."""

from __future__ import annotations

import math
from time import monotonic_ns

import numpy as np

from torchrl_ext.collectors.parent.stats import Tally
from torchrl_ext.collectors.protocol import control as c
from torchrl_ext.collectors.protocol.channel import WorkerHandle
from torchrl_ext.collectors.protocol.messages import RESET_GRACE_NS, Example, Hello
from torchrl_ext.collectors.protocol.ring import Span


class RowSlot:
    """`open` grants the row to a worker, `update` passes it on, `halt` stops it, and `take` empties it."""

    hello: Hello

    def __init__(self, index: int, handles: list[WorkerHandle], rejoin: bool) -> None:
        self.index, self.handles, self.rejoin = index, handles, rejoin
        self.tally = Tally()
        self.mode = c.RELAYED
        self.active: WorkerHandle | None = None
        self.target = 0  # steps per env that the row should get; 0 between rows
        self.closed = False  # its one episode has ended
        self.not_awaited = False  # the batch does not wait for it
        self.latest: Span | None = None
        self.example: Example | None = None
        self._queue = list(handles)  # longest out of turn first
        self._spans: list[Span] = []
        self._running = self._random = False
        self._notify_at = self._lost = self._reset_before = self._opened = 0
        self._vacant_since = monotonic_ns()

    def introduce(self, hello: Hello) -> None:
        self.hello, self.envs = hello, math.prod(hello.shape)
        self._held = np.zeros(hello.counters, np.int64)

    def open(self, steps: int, random: bool, min_steps: int = 0) -> None:
        self.target, self._random = steps, random
        self._notify_at = steps - min_steps if min_steps else 0
        self.closed = self.not_awaited = False
        self._lost, self._opened = 0, monotonic_ns()
        self.resume()

    def resume(self) -> None:
        self._running = True
        for handle in self.handles:
            if not handle.words[c.AWAKE] or handle.words[c.MODE] != self.mode:
                handle.words[c.AWAKE], handle.words[c.MODE] = True, self.mode
                handle.wake()
        before = self.active
        self.update()
        if before and self.active is before:
            self._grant(before)

    def update(self) -> None:
        handle = self.active
        if handle and handle.words[c.HANDOVERS] != handle.words[c.HANDOVERS_SEEN]:
            self._release()
            self.closed = not self.rejoin and bool(self._held.any())
        if self.active is None and self._running and self.target and not self.closed and not self.full():
            alone = len(self.handles) == 1
            for handle in self._queue:
                if handle.hello and (handle.words[c.READY] or (alone and not handle.spec.restarts)):
                    self._lost += monotonic_ns() - max(self._vacant_since, self._opened)
                    self.active = handle
                    handle.words[c.HANDOVERS_SEEN] = handle.words[c.HANDOVERS]
                    self._grant(handle)
                    break

    def _grant(self, handle: WorkerHandle) -> None:
        words = handle.words
        words[c.RANDOM], words[c.NOTIFY_AT] = self._random, self._notify_at
        words[c.GRANT] += 1
        handle.control.limit[:] = handle.taken + (self.target - self._held)
        handle.wake()
        self._reset_before = handle.control.time_in(c.RESET, handle.now())

    def _release(self) -> None:
        handle = self.active
        assert handle
        handle.control.limit[:] = 0
        handle.wake()
        self._gather(handle)
        self._queue.append(self._queue.pop(self._queue.index(handle)))
        self.active, self._vacant_since = None, monotonic_ns()

    def replace(self, old: WorkerHandle, new: WorkerHandle) -> None:
        """The steps that `old` finished still count."""
        if self.active is old:
            self._release()
            self.not_awaited = True
        self.tally.retire(old.control)
        self.example = old.example or self.example
        self.handles[self.handles.index(old)] = self._queue[self._queue.index(old)] = new
        new.words[c.AWAKE], new.words[c.MODE] = old.words[c.AWAKE], old.words[c.MODE]

    def release(self) -> None:
        """Free the memory of workers that have ended. Their statistics stay."""
        self.tally.frames, self.mode, self.latest, self._spans = self.delivered(), c.RELAYED, None, []
        for handle in self.handles:
            handle.ring = None
            handle.control.release()

    def halt(self) -> None:
        self._running = False
        if self.active:
            self.active.control.limit[:] = 0

    def _progress(self, handle: WorkerHandle) -> np.ndarray:
        return handle.control.produced if self.mode == c.RELAYED else handle.control.saved

    def _gather(self, handle: WorkerHandle) -> None:
        stop = self._progress(handle).copy()
        if (stop > handle.taken).any():
            if not handle.ring:
                handle.receive()
            assert handle.ring
            self._spans.append(Span(handle.ring, handle.taken, stop))
            self._held += stop - handle.taken
            handle.taken = stop

    def counts(self) -> np.ndarray:
        """Steps in the row: one count for envs that step together, or one per env."""
        handle = self.active
        return self._held if handle is None else self._held + (self._progress(handle) - handle.taken)

    def frames(self) -> int:
        return int(self.counts().sum()) * (self.envs // self.hello.counters)

    def delivered(self) -> int:
        """Frames that have reached a batch or the replay."""
        return self.tally.frames + (0 if self.mode == c.RELAYED else self.frames())

    def full(self) -> bool:
        counts = self.counts().tolist()
        return (max(counts) if self.hello.resets_on_next_step else min(counts)) >= self.target

    def stalled(self, wait_reset: bool) -> bool:
        """Whether a slow reset or a restart keeps the row from filling right now."""
        handle = self.active
        if handle is None:
            return monotonic_ns() - self._vacant_since > RESET_GRACE_NS
        resetting = handle.words[c.PHASE] == c.RESET and handle.now() - handle.words[c.SINCE] > RESET_GRACE_NS
        return wait_reset and (resetting or handle.unresponsive())

    def lost_to_resets(self) -> int:
        handle = self.active
        return self._lost + (handle.control.time_in(c.RESET, handle.now()) - self._reset_before if handle else 0)

    def take(self) -> tuple[list[Span], bool]:
        """The row's steps, and whether some env has none."""
        if self.active:
            self._gather(self.active)
        spans, self._spans, self.target = self._spans, [], 0
        held = self._held.tolist()
        self.tally.frames += sum(held) * (self.envs // len(held))
        self._held[:] = 0
        if spans:
            self.latest = spans[-1]
        return spans, min(held) == 0
