"""One row of the batch, and the worker and spares that fill it."""

from __future__ import annotations

import math
from enum import Enum, auto
from time import monotonic_ns

import numpy as np

from torchrl_ext.collectors.parent.stats import Tally
from torchrl_ext.collectors.protocol.channel import WorkerHandle
from torchrl_ext.collectors.protocol.control import Mode, Phase
from torchrl_ext.collectors.protocol.messages import RESET_GRACE_NS, Example, Hello
from torchrl_ext.collectors.protocol.ring import Span

_UNRESPONSIVE_NS = 1_000_000_000


class RowState(Enum):
    EMPTY = auto()  # between rows
    AWAITED = auto()  # being filled, and the batch waits for it
    LATE = auto()  # being filled, but a restart or slow resets have held it up, so the batch does not wait
    ENDED = auto()  # it may hold one episode only, and that has ended


class RowSlot:
    """`open` grants the row to a worker, `update` passes it on, `halt` stops it, and `take` empties it."""

    hello: Hello
    envs: int
    _held: np.ndarray  # steps in `_spans`, for each counter

    def __init__(self, index: int, handles: list[WorkerHandle], rejoin: bool) -> None:
        self.index, self.handles, self.rejoin = index, handles, rejoin
        self.tally = Tally()
        self.state, self.mode = RowState.EMPTY, Mode.RELAYED
        self.active: WorkerHandle | None = None  # the worker whose turn it is
        self.target = 0  # steps per env that the row should get
        self.latest: Span | None = None  # the last steps that were taken
        self.example: Example | None = None
        self._queue = list(handles)  # longest out of turn first
        self._spans: list[Span] = []  # from the workers that have had their turn in this row
        self._halted = False  # no grant is made, whatever the state
        self._random, self._notify_at = False, 0  # the settings of this row's grants
        self._opened = self._vacant_since = monotonic_ns()
        self._vacant_for = 0  # nanoseconds in this row without a worker
        self._reset_before = 0  # the active worker's time in resets at its grant

    def introduce(self) -> None:
        """Once the workers have said what their envs are."""
        assert self.handles[0].hello
        self.hello = self.handles[0].hello
        self.envs, self._held = math.prod(self.hello.shape), np.zeros(self.hello.counters, np.int64)

    @property
    def filling(self) -> bool:
        return self.state is RowState.AWAITED or self.state is RowState.LATE

    def open(self, steps: int, random: bool, min_steps: int) -> None:
        self.state, self.target, self._random = RowState.AWAITED, steps, random
        self._notify_at = steps - min_steps if min_steps else 0
        self._vacant_for, self._opened = 0, monotonic_ns()
        self.resume()

    def resume(self) -> None:
        self._halted = False
        self.order(self.mode)
        before = self.active
        self.update()
        if before and self.active is before and self.filling:
            self._grant(before)

    def order(self, mode: Mode) -> None:
        for handle in self.handles:
            if handle.control.activate(mode):
                handle.wake()

    def update(self) -> None:
        if self.active and self.active.control.has_handed_over():
            self._end_turn(self.active)
            if self.filling and not self.rejoin and self._held.any():
                self.state = RowState.ENDED
        if self.active is None and self.filling and not self._halted and not self.full():
            self._begin_turn()

    def _begin_turn(self) -> None:
        for handle in self._queue:
            alone = len(self.handles) == 1 and not handle.spec.restarts  # it resets as soon as it has the row
            if handle.hello and (alone or handle.control.ready):
                self._vacant_for += monotonic_ns() - max(self._vacant_since, self._opened)
                self.active = handle
                handle.control.accept_handover()
                self._grant(handle)
                return

    def _grant(self, handle: WorkerHandle) -> None:
        handle.control.grant(handle.taken + (self.target - self._held), self._random, self._notify_at)
        handle.wake()
        self._reset_before = handle.control.time_in(Phase.RESET, handle.now())

    def _end_turn(self, handle: WorkerHandle) -> None:
        handle.control.revoke()
        handle.wake()
        self._gather(handle)
        self._queue.append(self._queue.pop(self._queue.index(handle)))
        self.active, self._vacant_since = None, monotonic_ns()

    def replace(self, old: WorkerHandle, new: WorkerHandle) -> None:
        """The steps that `old` finished still count."""
        if self.active is old:
            self._end_turn(old)
            self.stop_awaiting()
        self.count_written_episodes()
        self.tally.retire(old.control)
        self.example = old.example or self.example
        self.handles[self.handles.index(old)] = self._queue[self._queue.index(old)] = new

    def count_written_episodes(self) -> None:
        for handle in self.handles:
            while handle.ended:
                self.tally.count(handle.ended.popleft())

    def stop_awaiting(self) -> None:
        if self.state is RowState.AWAITED:
            self.state = RowState.LATE

    def halt(self) -> None:
        self._halted = True
        if self.active:
            self.active.control.revoke()

    def release(self) -> None:
        """Let go of the rings of workers that have ended. The statistics stay."""
        self.tally.frames, self.mode, self.latest, self._spans = self.delivered(), Mode.RELAYED, None, []

    def _progress(self, handle: WorkerHandle) -> np.ndarray:
        return handle.control.produced() if self.mode is Mode.RELAYED else handle.control.saved()

    def _gather(self, handle: WorkerHandle) -> None:
        stop = self._progress(handle)
        if (stop > handle.taken).any():
            if not handle.ring or self.mode is not Mode.RELAYED:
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
        return self.tally.frames + (0 if self.mode is Mode.RELAYED else self.frames())

    def full(self) -> bool:
        counts = self.counts().tolist()
        return (max(counts) if self.hello.resets_on_next_step else min(counts)) >= self.target

    def stalled(self, wait_reset: bool) -> bool:
        """Whether a slow reset or a restart keeps the row from filling right now."""
        handle = self.active
        if handle is None:
            return monotonic_ns() - self._vacant_since > RESET_GRACE_NS
        if not wait_reset:
            return False
        now, frozen = handle.now(), handle.frozen_since()
        unresponsive = frozen is not None and now - frozen > _UNRESPONSIVE_NS
        return unresponsive or handle.control.time_so_far(Phase.RESET, now) > RESET_GRACE_NS

    def lost_to_resets(self) -> int:
        """In this row, in nanoseconds."""
        handle = self.active
        resetting = handle.control.time_in(Phase.RESET, handle.now()) - self._reset_before if handle else 0
        return self._vacant_for + resetting

    def take(self, counts: bool = True) -> tuple[list[Span], int, bool]:
        """The row's steps, their number of frames, and whether some env has none."""
        if self.active:
            self._gather(self.active)
        spans, held = self._spans, self._held.tolist()
        frames = sum(held) * (self.envs // len(held))
        self.state, self.target, self._spans, self._held[:] = RowState.EMPTY, 0, [], 0
        if counts:
            self.tally.frames += frames
        if counts and self.mode is Mode.RELAYED:
            for span in spans:
                self.tally.count(span.episodes())
        self.count_written_episodes()
        if spans:
            self.latest = spans[-1]
        return spans, frames, min(held) == 0
