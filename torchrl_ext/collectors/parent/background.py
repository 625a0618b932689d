"""Collection that runs by itself into a replay buffer."""

from __future__ import annotations

import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch.optim.optimizer import register_optimizer_step_post_hook

from torchrl_ext.collectors.output.block import Row
from torchrl_ext.collectors.output.feed import Feed
from torchrl_ext.collectors.parent.pool import WorkerPool, logger
from torchrl_ext.collectors.parent.row import RowSlot
from torchrl_ext.collectors.protocol import control as c

_TICK_S = 0.02
_CREDIT_S = 0.25  # how much work a worker that writes for itself is given at a time
_MOST_ROWS = 1 << 16
_MOST_TIME_ON_WEIGHTS = 0.05


class FreeRun:
    """A thread that keeps granting rows until `budget` frames are written.

    With `direct`, workers write for themselves and are granted many rows at once. Otherwise each row passes
    through `write` here before the next is granted, which bounds memory however slow the replay is.
    """

    def __init__(
        self,
        pool: WorkerPool,
        feed: Feed,
        write: Callable[[list[Row]], None],
        direct: bool,
        budget: float,
        random_frames: int,
        reset_each_row: bool,
        on_tick: Callable[[], None],
    ) -> None:
        self.pool, self.feed, self._write, self.direct = pool, feed, write, direct
        self._budget, self._random_frames = budget, random_frames
        self._reset_each_row, self._on_tick, self.began = reset_each_row, on_tick, time.monotonic_ns()
        self.error: BaseException | None = None
        self.paused = False
        self._chunk = max(slot.hello.length * slot.envs for slot in pool.slots)
        self._credits = [(1, 0.0)] * len(pool.slots)  # rows granted last, and when
        self._stop = threading.Event()
        self._thread: threading.Thread | None = None
        self._hook: Any = None
        self._writing = ExitStack()
        self._writing.enter_context(feed.writing(self._chunk))
        for handle in pool.handles if direct else ():
            handle.control.saved[:] = handle.taken
        self._go()

    def refresh_after_optimizer_steps(self, refresh: Callable[[], None]) -> None:
        """Only the learner's thread can tell when its weights are whole: just after an optimizer's step."""
        not_before = 0.0

        def hook(*_: Any) -> None:
            nonlocal not_before
            if (began := time.monotonic()) >= not_before and not self.pool.closed and os.getpid() == pid:
                refresh()
                not_before = began + (time.monotonic() - began) / _MOST_TIME_ON_WEIGHTS

        pid = os.getpid()
        self._hook = register_optimizer_step_post_hook(hook)

    def _go(self) -> None:
        for slot in self.pool.slots:
            slot.mode = c.DIRECT if self.direct else c.RELAYED
            slot.resume()
        self._start_thread()

    def _start_thread(self) -> None:
        self._stop.clear()
        self._thread = threading.Thread(target=self._run, name="torchrl_ext collector", daemon=True)
        self._thread.start()

    def _join_thread(self) -> None:
        self._stop.set()
        if self._thread and self._thread is not threading.current_thread():
            self._thread.join()
        self._thread = None

    @contextmanager
    def suspended(self) -> Iterator[None]:
        """Lend the pool to the calling thread. The workers go on with what they were granted."""
        running = self._thread is not None
        self._join_thread()
        try:
            yield
        finally:
            if running and not self.pool.closed:
                self._start_thread()

    @contextmanager
    def pause(self) -> Iterator[None]:
        """Nothing is written inside the block. A step or a reset in progress is not waited for."""
        if self.paused:
            yield
            return
        self._join_thread()
        self.paused = True
        try:
            self._halt(c.PAUSED)
            while any(handle.words[c.PHASE] == c.WRITE for handle in self.pool.handles) and not self.pool.closed:
                self.pool.wait(0.001)
            yield
        finally:
            self.paused = False
            if not self.pool.closed and not self.error:
                self._writing.enter_context(self.feed.writing(self._chunk))
                self._go()

    def _halt(self, mode: int) -> None:
        with self.pool.lock:
            for slot in self.pool.slots:
                slot.halt()
                for handle in slot.handles:
                    handle.words[c.MODE] = mode if self.direct else c.RELAYED
                    handle.wake()
        self._writing.close()

    def stop(self) -> None:
        """Write the unfinished rows too. Workers that write for themselves do so as they close."""
        self._join_thread()
        if self._hook:
            self._hook.remove()
        self._halt(c.PAUSED if self.paused else c.DIRECT)
        if not self.direct and not self.error and not self.paused and not self.pool.closed:
            self.pool.backend.settle([slot.active for slot in self.pool.slots if slot.active and slot.target])
            for slot in self.pool.slots:
                self._hand_in(slot)

    def _run(self) -> None:
        slots = self.pool.slots
        try:
            while not self._stop.is_set():
                hungry = self.direct or self.feed.wait_to_write(_TICK_S)
                with self.pool.lock:
                    for slot in slots:
                        slot.update()
                for slot in sorted(slots, key=lambda slot: self._credits[slot.index][1]):  # longest waiting first
                    if hungry and slot.target and self._finished(slot):
                        self._hand_in(slot)
                        hungry = self.direct or self.feed.wait_to_write(0)
                    if not slot.target:
                        self._grant(slot)
                self._on_tick()
                if self._budget <= 0 and all(not slot.target or slot.stalled(wait_reset=True) for slot in slots):
                    self._halt(c.DIRECT)
                    return
                self.pool.wait(_TICK_S if hungry else 1e-4)
        except BaseException as error:
            self.error = error
            logger.error("collection has stopped: %s", error)
            self._halt(c.PAUSED)

    def _finished(self, slot: RowSlot) -> bool:
        """A row that is held up by a slow reset is written as it is."""
        return slot.full() or slot.closed or (slot.frames() > 0 and slot.stalled(wait_reset=True))

    def _hand_in(self, slot: RowSlot) -> None:
        before = slot.tally.frames
        spans, _ = slot.take()
        self._budget -= slot.tally.frames - before
        self._random_frames -= slot.tally.frames - before
        if spans and not self.direct:
            self._write([self.pool.row(slot, spans, False)])

    def _grant(self, slot: RowSlot) -> None:
        slots = self.pool.slots
        granted = sum(other.target * other.envs for other in slots if not other.stalled(wait_reset=True))
        left, random = self._budget - granted, self._random_frames > granted
        if left <= 0:
            slot.halt()
            return
        rows, when = self._credits[slot.index]
        rows = 2 * rows if time.monotonic() - when < _CREDIT_S / 2 else rows // 2
        share = left / (2 * len(slots) * slot.hello.length * slot.envs)
        rows = max(int(min(rows, share, _MOST_ROWS)), 1) if self.direct and not (random or self._reset_each_row) else 1
        self._credits[slot.index] = rows, time.monotonic()
        with self.pool.lock:
            self.pool.abandon_episodes([slot.index] if self._reset_each_row else [])
            slot.open(rows * slot.hello.length, random)
