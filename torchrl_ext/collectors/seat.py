"""One row of the batch, and the worker and spares that fill it."""

from __future__ import annotations

import math
from time import monotonic_ns

import numpy as np

from torchrl_ext.collectors import panel as p
from torchrl_ext.collectors.backends.base import Link
from torchrl_ext.collectors.job import RESET_GRACE_NS, Example, Hello
from torchrl_ext.collectors.ring import Span
from torchrl_ext.collectors.stats import Tally


class Seat:
    """`open` grants the row to a worker, `update` passes it on, `halt` stops it, and `take` empties it."""

    hello: Hello

    def __init__(self, index: int, links: list[Link], rejoin: bool) -> None:
        self.index, self.links, self.rejoin = index, links, rejoin
        self.tally = Tally()
        self.mode = p.RELAYED
        self.active: Link | None = None
        self.target = 0  # steps per env that the row should get; 0 between rows
        self.closed = False  # its one episode has ended
        self.excused = False  # the batch does not wait for it
        self.latest: Span | None = None
        self.example: Example | None = None
        self._queue = list(links)  # longest out of turn first
        self._spans: list[Span] = []
        self._running = self._random = False
        self._slack = self._lost = self._reset_before = self._opened = 0
        self._vacant_since = monotonic_ns()

    def introduce(self, hello: Hello) -> None:
        self.hello, self.envs = hello, math.prod(hello.shape)
        self._held = np.zeros(hello.lanes, np.int64)

    def open(self, steps: int, random: bool, min_steps: int = 0) -> None:
        self.target, self._random = steps, random
        self._slack = steps - min_steps if min_steps else 0
        self.closed = self.excused = False
        self._lost, self._opened = 0, monotonic_ns()
        self.resume()

    def resume(self) -> None:
        self._running = True
        for link in self.links:
            if not link.words[p.AWAKE] or link.words[p.MODE] != self.mode:
                link.words[p.AWAKE], link.words[p.MODE] = True, self.mode
                link.wake()
        before = self.active
        self.update()
        if before and self.active is before:
            self._grant(before)

    def update(self) -> None:
        link = self.active
        if link and link.words[p.TURNS] != link.words[p.TURN]:
            self._release()
            self.closed = not self.rejoin and bool(self._held.any())
        if self.active is None and self._running and self.target and not self.closed and not self.full():
            alone = len(self.links) == 1
            for link in self._queue:
                if link.hello and (link.words[p.READY] or (alone and not link.job.restarts)):
                    self._lost += monotonic_ns() - max(self._vacant_since, self._opened)
                    self.active = link
                    link.words[p.TURN] = link.words[p.TURNS]
                    self._grant(link)
                    break

    def _grant(self, link: Link) -> None:
        words = link.words
        words[p.RANDOM], words[p.SLACK] = self._random, self._slack
        words[p.GRANT] += 1
        link.panel.limit[:] = link.taken + (self.target - self._held)
        link.wake()
        self._reset_before = link.panel.time_in(p.RESET, link.now())

    def _release(self) -> None:
        link = self.active
        assert link
        link.panel.limit[:] = 0
        link.wake()
        self._gather(link)
        self._queue.append(self._queue.pop(self._queue.index(link)))
        self.active, self._vacant_since = None, monotonic_ns()

    def replace(self, old: Link, new: Link) -> None:
        """The steps that `old` finished still count."""
        if self.active is old:
            self._release()
            self.excused = True
        self.tally.retire(old.panel)
        self.example = old.example or self.example
        self.links[self.links.index(old)] = self._queue[self._queue.index(old)] = new
        new.words[p.AWAKE], new.words[p.MODE] = old.words[p.AWAKE], old.words[p.MODE]

    def release(self) -> None:
        """Free the memory of workers that have ended. Their statistics stay."""
        self.tally.frames, self.mode, self.latest, self._spans = self.delivered(), p.RELAYED, None, []
        for link in self.links:
            link.ring = None
            link.panel.release()

    def halt(self) -> None:
        self._running = False
        if self.active:
            self.active.panel.limit[:] = 0

    def _progress(self, link: Link) -> np.ndarray:
        return link.panel.produced if self.mode == p.RELAYED else link.panel.saved

    def _gather(self, link: Link) -> None:
        stop = self._progress(link).copy()
        if (stop > link.taken).any():
            if not link.ring:
                link.receive()
            assert link.ring
            self._spans.append(Span(link.ring, link.taken, stop))
            self._held += stop - link.taken
            link.taken = stop

    def counts(self) -> np.ndarray:
        """Steps in the row: one count for envs that step together, or one per env."""
        link = self.active
        return self._held if link is None else self._held + (self._progress(link) - link.taken)

    def frames(self) -> int:
        return int(self.counts().sum()) * (self.envs // self.hello.lanes)

    def delivered(self) -> int:
        """Frames that have reached a batch or the replay."""
        return self.tally.frames + (0 if self.mode == p.RELAYED else self.frames())

    def full(self) -> bool:
        counts = self.counts().tolist()
        return (max(counts) if self.hello.lags else min(counts)) >= self.target

    def stalled(self, wait_reset: bool) -> bool:
        """Whether a slow reset or a restart keeps the row from filling right now."""
        link = self.active
        if link is None:
            return monotonic_ns() - self._vacant_since > RESET_GRACE_NS
        resetting = link.words[p.PHASE] == p.RESET and link.now() - link.words[p.SINCE] > RESET_GRACE_NS
        return wait_reset and (resetting or link.unresponsive())

    def lost_to_resets(self) -> int:
        link = self.active
        return self._lost + (link.panel.time_in(p.RESET, link.now()) - self._reset_before if link else 0)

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
