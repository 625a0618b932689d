"""Collection that runs by itself into a replay buffer."""

from __future__ import annotations

import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch.optim.optimizer import register_optimizer_step_post_hook

from torchrl_ext.collectors import panel as p
from torchrl_ext.collectors.block import Row
from torchrl_ext.collectors.crew import Crew, logger
from torchrl_ext.collectors.feed import Feed
from torchrl_ext.collectors.seat import Seat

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
        crew: Crew,
        feed: Feed,
        write: Callable[[list[Row]], None],
        direct: bool,
        budget: float,
        random_frames: int,
        reset_each_row: bool,
        on_tick: Callable[[], None],
    ) -> None:
        self.crew, self.feed, self._write, self.direct = crew, feed, write, direct
        self._budget, self._random_frames = budget, random_frames
        self._reset_each_row, self._on_tick, self.began = reset_each_row, on_tick, time.monotonic_ns()
        self.error: BaseException | None = None
        self.paused = False
        self._chunk = max(seat.hello.length * seat.envs for seat in crew.seats)
        self._credits = [(1, 0.0)] * len(crew.seats)  # rows granted last, and when
        self._stop = threading.Event()
        self._thread: threading.Thread | None = None
        self._hook: Any = None
        self._writing = ExitStack()
        self._writing.enter_context(feed.writing(self._chunk))
        for link in crew.links if direct else ():
            link.panel.saved[:] = link.taken
        self._go()

    def refresh_after_optimizer_steps(self, refresh: Callable[[], None]) -> None:
        """Only the learner's thread can tell when its weights are whole: just after an optimizer's step."""
        not_before = 0.0

        def hook(*_: Any) -> None:
            nonlocal not_before
            if (began := time.monotonic()) >= not_before and not self.crew.closed and os.getpid() == pid:
                refresh()
                not_before = began + (time.monotonic() - began) / _MOST_TIME_ON_WEIGHTS

        pid = os.getpid()
        self._hook = register_optimizer_step_post_hook(hook)

    def _go(self) -> None:
        for seat in self.crew.seats:
            seat.mode = p.DIRECT if self.direct else p.RELAYED
            seat.resume()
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
        """Lend the crew to the calling thread. The workers go on with what they were granted."""
        running = self._thread is not None
        self._join_thread()
        try:
            yield
        finally:
            if running and not self.crew.closed:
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
            self._halt(p.PAUSED)
            while any(link.words[p.PHASE] == p.WRITE for link in self.crew.links) and not self.crew.closed:
                self.crew.wait(0.001)
            yield
        finally:
            self.paused = False
            if not self.crew.closed and not self.error:
                self._writing.enter_context(self.feed.writing(self._chunk))
                self._go()

    def _halt(self, mode: int) -> None:
        with self.crew.lock:
            for seat in self.crew.seats:
                seat.halt()
                for link in seat.links:
                    link.words[p.MODE] = mode if self.direct else p.RELAYED
                    link.wake()
        self._writing.close()

    def stop(self) -> None:
        """Write the unfinished rows too. Workers that write for themselves do so as they close."""
        self._join_thread()
        if self._hook:
            self._hook.remove()
        self._halt(p.PAUSED if self.paused else p.DIRECT)
        if not self.direct and not self.error and not self.paused and not self.crew.closed:
            self.crew.backend.settle([seat.active for seat in self.crew.seats if seat.active and seat.target])
            for seat in self.crew.seats:
                self._hand_in(seat)

    def _run(self) -> None:
        seats = self.crew.seats
        try:
            while not self._stop.is_set():
                hungry = self.direct or self.feed.wait_to_write(_TICK_S)
                with self.crew.lock:
                    for seat in seats:
                        seat.update()
                for seat in sorted(seats, key=lambda seat: self._credits[seat.index][1]):  # longest waiting first
                    if hungry and seat.target and self._finished(seat):
                        self._hand_in(seat)
                        hungry = self.direct or self.feed.wait_to_write(0)
                    if not seat.target:
                        self._grant(seat)
                self._on_tick()
                if self._budget <= 0 and all(not seat.target or seat.stalled(wait_reset=True) for seat in seats):
                    self._halt(p.DIRECT)
                    return
                self.crew.wait(_TICK_S if hungry else 1e-4)
        except BaseException as error:
            self.error = error
            logger.error("collection has stopped: %s", error)
            self._halt(p.PAUSED)

    def _finished(self, seat: Seat) -> bool:
        """A row that is held up by a slow reset is written as it is."""
        return seat.full() or seat.closed or (seat.frames() > 0 and seat.stalled(wait_reset=True))

    def _hand_in(self, seat: Seat) -> None:
        before = seat.tally.frames
        spans, _ = seat.take()
        self._budget -= seat.tally.frames - before
        self._random_frames -= seat.tally.frames - before
        if spans and not self.direct:
            self._write([self.crew.row(seat, spans, False)])

    def _grant(self, seat: Seat) -> None:
        seats = self.crew.seats
        granted = sum(other.target * other.envs for other in seats if not other.stalled(wait_reset=True))
        left, random = self._budget - granted, self._random_frames > granted
        if left <= 0:
            seat.halt()
            return
        rows, when = self._credits[seat.index]
        rows = 2 * rows if time.monotonic() - when < _CREDIT_S / 2 else rows // 2
        share = left / (2 * len(seats) * seat.hello.length * seat.envs)
        rows = max(int(min(rows, share, _MOST_ROWS)), 1) if self.direct and not (random or self._reset_each_row) else 1
        self._credits[seat.index] = rows, time.monotonic()
        with self.crew.lock:
            self.crew.abandon_episodes([seat.index] if self._reset_each_row else [])
            seat.open(rows * seat.hello.length, random)
