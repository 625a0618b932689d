"""Collection that runs by itself into a replay buffer."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from enum import Enum, auto

from torchrl_ext.collectors.output.backlog import Backlog
from torchrl_ext.collectors.output.block import Row
from torchrl_ext.collectors.output.feed import Extend, Feed
from torchrl_ext.collectors.parent.follower import OptimizerFollower
from torchrl_ext.collectors.parent.gate import Gate
from torchrl_ext.collectors.parent.row import RowSlot, RowState
from torchrl_ext.collectors.parent.scheduler import Scheduler
from torchrl_ext.collectors.parent.threads import start_thread
from torchrl_ext.collectors.parent.timeouts import logger
from torchrl_ext.collectors.protocol.control import Mode

_TICK_S = 0.02
_CREDIT_S = 0.25  # how much work a worker that writes for itself is given at a time
_MOST_ROWS = 1 << 16


class State(Enum):
    RUNNING = auto()
    PAUSED = auto()
    ENDED = auto()  # by the budget, an error or a shutdown


@dataclass
class Budget:
    """Frames that are still to be written."""

    total: float
    random: int  # of which with random actions


class Background:
    """A thread that keeps granting rows until the budget is written. Each of its ticks is one call on the gate.

    Without `write`, workers write for themselves and are granted many rows at once. Otherwise each row passes
    through it before the next is granted, which bounds memory however slow the replay is.
    """

    def __init__(
        self,
        scheduler: Scheduler,
        gate: Gate,
        feed: Feed,
        write: Callable[[list[Row], Extend], None] | None,
        budget: Budget,
        reset_each_row: bool,
        on_tick: Callable[[], None],
    ) -> None:
        self.scheduler, self.pool, self.slots, self.feed = scheduler, scheduler.pool, scheduler.slots, feed
        self._gate, self._write, self._budget = gate, write, budget
        self._reset_each_row, self._on_tick = reset_each_row, on_tick
        self.began = time.monotonic_ns()
        self.error: BaseException | None = None  # that ended the run, until it is raised
        self._state = State.RUNNING
        self._pauses: set[object] = set()  # one for each block that a caller is in
        self._credits = [(1, 0.0)] * len(self.slots)  # rows granted last, and when
        self.follower: OptimizerFollower | None = None
        self._writing, self._backlog = ExitStack(), Backlog(feed.shards)

    @property
    def has_ended(self) -> bool:
        return self._state is State.ENDED

    def start(self) -> None:
        self._writing.enter_context(self.feed.writing(max(slot.hello.length * slot.envs for slot in self.slots)))
        with self.pool.lock:
            for slot in self.slots if self._write is None else ():
                for handle in slot.handles:
                    handle.control.write_from(handle.taken)
                slot.mode = Mode.DIRECT
        self._resume()
        self.start_thread()

    def start_thread(self) -> None:
        start_thread(self._run, "collector")

    @contextmanager
    def pause(self) -> Iterator[None]:
        """Nothing is written inside the block. A step or a reset in progress is not waited for."""
        token = object()
        try:
            with self.feed.pausing():
                with self._gate.entered():
                    self._pauses.add(token)
                    self._halt(State.PAUSED)
                    while any(handle.control.is_writing() for handle in self.pool.handles):
                        self.pool.wait(0.001)
                    self._backlog.flush()
                yield
        finally:
            self._pauses.discard(token)  # if Ctrl-C comes after this, the next tick resumes
            with self._gate.entered():
                self._end_pause()

    def _end_pause(self) -> None:
        if self._state is State.PAUSED and not self._pauses:
            self._resume()

    def _resume(self) -> None:
        self._state = State.RUNNING
        with self.pool.lock:
            for slot in self.slots:
                slot.resume()

    def _halt(self, state: State) -> None:
        """Workers that write for themselves may still write the steps that they have, unless paused or failed."""
        writes = state is State.ENDED and not self._pauses and not self.pool.failed
        if self._state is not State.ENDED:
            self._state = state
        with self.pool.lock:
            for slot in self.slots:
                slot.halt()
                slot.order(Mode.PAUSED if slot.mode is Mode.DIRECT and not writes else slot.mode)
                for handle in slot.handles:
                    handle.wake()

    def stop(self) -> None:
        """Write the unfinished rows too. Workers that write for themselves do so as they close."""
        if self.follower:
            self.follower.stop()
        self._halt(State.ENDED)
        if self._write and not self._pauses and not self.pool.failed:
            self._hand_in(self.slots, halt=True)
        if not self.pool.failed and not self._backlog.flush():
            threading.Thread(target=self._backlog.flush, name="torchrl_ext last write", daemon=False).start()

    def close(self, error: BaseException | None) -> None:
        """Tell the replay's learners that no more steps will come, and why."""
        self._writing.__exit__(type(error) if error else None, error, None)

    def _run(self) -> None:
        while self._state is not State.ENDED:
            with self._gate.entered():
                try:
                    self.tick()
                except BaseException as error:
                    if self.pool.backend.interrupted:
                        return
                    self.error, self.pool.failed = error, True
                    logger.error("collection has stopped: %s", error)
                    self._halt(State.ENDED)
                    self.close(error)

    def tick(self) -> None:
        self._end_pause()
        if self.follower:
            self.follower.tick()
        if self._state is State.PAUSED:
            self.scheduler.poll(_TICK_S)
        elif self._state is State.RUNNING:
            self._keep_granting()

    def _keep_granting(self) -> None:
        hungry = self._write is None or self.feed.wait_to_write(_TICK_S)
        for slot in sorted(self.slots, key=lambda slot: self._credits[slot.index][1]):  # longest waiting first
            if hungry and _is_finished(slot):
                self._hand_in([slot], halt=False)
                if self._write and not self._write_with_gate_open():
                    return
                hungry = self._write is None or self.feed.wait_to_write(0)
            if slot.state is RowState.EMPTY:
                self._grant(slot)
        self._on_tick()
        if self._budget.total <= 0 and not any(slot.filling and not slot.stalled(True) for slot in self.slots):
            self._halt(State.ENDED)
            self.close(None)
        else:
            self.scheduler.poll(_TICK_S if hungry else 1e-4)

    def _write_with_gate_open(self) -> bool:
        """Returns whether the run goes on."""
        with self._gate.left():
            self._backlog.flush()
        return self._state is State.RUNNING

    def _hand_in(self, slots: list[RowSlot], halt: bool) -> None:
        for row, frames in self.scheduler.finish(slots, halt):
            self._budget.total -= frames
            self._budget.random -= frames
            if frames and self._write:
                self._write([row], self._backlog.add)

    def _grant(self, slot: RowSlot) -> None:
        granted = sum(other.target * other.envs for other in self.slots if not other.stalled(wait_reset=True))
        left, random = self._budget.total - granted, self._budget.random > granted
        if left <= 0:
            slot.halt()
            return
        rows, when = self._credits[slot.index]
        if self._write or random or self._reset_each_row:
            rows = 1
        else:
            rows = 2 * rows if time.monotonic() - when < _CREDIT_S / 2 else rows // 2
            share = left / (2 * len(self.slots) * slot.hello.length * slot.envs)
            rows = max(int(min(rows, share, _MOST_ROWS)), 1)
        self._credits[slot.index] = rows, time.monotonic()
        self.scheduler.begin(slot, random, self._reset_each_row, rows)


def _is_finished(slot: RowSlot) -> bool:
    """A row that is held up by a slow reset is written as it is."""
    if not slot.filling:
        return slot.state is RowState.ENDED
    return slot.full() or (slot.frames() > 0 and slot.stalled(wait_reset=True))
