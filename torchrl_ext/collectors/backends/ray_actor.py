"""A worker inside a Ray actor, and the reports that keep the parent's copy of its control block and ring up to date."""

from __future__ import annotations

import math
import queue
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from time import monotonic_ns
from typing import Any

import numpy as np
import ray

from torchrl_ext.batch import to_torch
from torchrl_ext.collectors.protocol import control as c
from torchrl_ext.collectors.protocol.messages import QUICK_RESETS_TRUSTED, RESET_GRACE_NS, Hello, Sealed
from torchrl_ext.collectors.protocol.ring import Ring, Span
from torchrl_ext.collectors.protocol.weights import Weights
from torchrl_ext.collectors.worker.loop import serve

_FLUSH_S = 0.1


@dataclass(frozen=True)
class Chunk:
    """Steps on their way. A step's carried keys are left out where they repeat the "next" keys before it."""

    stop: np.ndarray
    fresh: np.ndarray  # the steps whose carried keys are in `heads`
    heads: np.ndarray
    tails: np.ndarray
    notes: list[bytes]

    @classmethod
    def read(cls, span: Span) -> Chunk:
        ring, split = span.ring, span.ring.layout.carried_bytes
        env, _, slots = span.places()
        heads, tails = ring.records[env, slots, :split], ring.records[env, slots, split:]
        fresh = np.append(True, (heads[1:].view(np.int64) != tails[:-1, :split].view(np.int64)).any(1))
        notes = list(map(ring.read_note, env, slots)) if ring.layout.objects else []
        return cls(span.stop, fresh, heads[fresh], tails, notes)

    def append_to(self, ring: Ring) -> None:
        split, fresh, repeats = ring.layout.carried_bytes, self.fresh, np.flatnonzero(~self.fresh)
        env, _, slots = Span(ring, ring.control.produced, self.stop).places()
        ring.records[env, slots, split:] = self.tails
        ring.records[env[fresh], slots[fresh], :split] = self.heads
        ring.records[env[repeats], slots[repeats], :split] = self.tails[repeats - 1, :split]
        for note in zip(env, slots, self.notes):
            ring.write_note(*note)
        ring.control.produced[:] = self.stop


@dataclass(frozen=True)
class Report:
    """What has changed since the report before."""

    number: int
    now: int
    controlled: int  # the latest control message that had arrived
    words: np.ndarray
    values: np.ndarray
    messages: list[Any]
    chunk: Chunk | None


class _FlushingBlock(c.ControlBlock):
    """Has the news sent before a reset or close that may be slow: if that holds the GIL, nothing leaves meanwhile."""

    def __init__(self, flush: Callable[[], None], always: bool) -> None:
        super().__init__()
        self._flush, self._always, self._quick_resets = flush, always, 0

    def enter(self, phase: int) -> int:
        was_resetting, took = self.words[c.PHASE] == c.RESET, c.ControlBlock.enter(self, phase)
        if was_resetting:
            self._quick_resets = self._quick_resets + 1 if took < RESET_GRACE_NS else 0
        if phase == c.CLOSE or (phase == c.RESET and (self._always or self._quick_resets < QUICK_RESETS_TRUSTED)):
            self._flush()
        return took


class Actor:
    """Runs the worker loop in a thread of its own, and is its channel."""

    def __init__(self, spec: bytes, hands_over: bool) -> None:
        self.control: c.ControlBlock = _FlushingBlock(self._flush, always=hands_over)
        self._lock, self._wake_worker, self._wake_parent = threading.Lock(), threading.Event(), threading.Event()
        self._requests: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        self._messages: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._controlled, self._ping, self._weights = 0, 0, list[Any]()
        self._ring: Ring | None = None
        self._shipped = np.zeros(1, np.int64)  # steps, for each counter
        self._flushed = threading.Event()
        self._ended = False
        threading.Thread(target=self._serve, args=(spec,), daemon=True).start()

    def _serve(self, spec: bytes) -> None:
        try:
            serve(spec, self)
        finally:
            self._ended = True
            self._wake_parent.set()

    # Called by the parent. Ray runs these in any order.

    def steer(self, number: int, commands: bytes, limit: bytes, weights: list[Any], ping: int) -> None:
        with self._lock:
            if number <= self._controlled:
                return
            self._weights = weights or self._weights
            for at, words in ((0, commands), (c.LIMIT, limit)):
                self.control.words[at : at + len(words) // 8] = memoryview(words).cast("q")
            self._controlled = number
            if ping != self._ping:
                self._ping = ping
                self._wake_parent.set()
        self._wake_worker.set()

    def post(self, pickled: bytes) -> None:
        self._requests.put(pickled)

    def reports(self, tick: float) -> Iterator[Report]:
        """Report changes when the parent is to be woken, and every `tick` seconds, until the worker has ended.

        A worker does only the work that it was granted, so reports cannot pile up while the parent is away.
        """
        control, known, number, answered = self.control, np.zeros(c.STATUS_END, np.int64), 0, 0
        ended = False
        while not ended:
            self._wake_parent.wait(tick)
            self._wake_parent.clear()
            ping, controlled, flushed, ended = self._ping, self._controlled, self._flushed, self._ended
            # A handover is read before the counts and the episode number after them: neither runs ahead of the steps.
            status = np.frombuffer(bytearray(control.words[: c.STATUS_END]), np.int64)
            now, chunk = monotonic_ns(), self._new_steps()
            status[: c.PHASE], status[c.STARTED] = 0, control.words[c.STARTED]
            messages = [self._messages.get() for _ in range(self._messages.qsize())]
            changed, known = status != known, status
            if chunk or messages or ping != answered or changed.any():
                changed[[c.PHASE, c.SINCE]] = True
                number, answered, words = number + 1, ping, np.flatnonzero(changed).astype(np.int16)
                yield Report(number, now, controlled, words, status[words], messages, chunk)
            flushed.set()

    def _new_steps(self) -> Chunk | None:
        ring, produced = self._ring, self.control.produced.copy()
        if ring is None or not (produced > self._shipped).any():
            return None
        span, self._shipped = Span(ring, self._shipped, produced), produced
        return Chunk.read(span)

    # Called by the worker.

    def wake_parent(self) -> None:
        self._wake_parent.set()

    def _flush(self) -> None:
        self._flushed = threading.Event()
        self._wake_parent.set()
        self._flushed.wait(_FLUSH_S)

    def sleep(self) -> None:
        self._wake_worker.wait()
        self._wake_worker.clear()

    def send(self, message: Any) -> None:
        if isinstance(message, Hello):
            self._hello, self._shipped = message, np.zeros(message.counters, np.int64)
        elif isinstance(message, Sealed):
            self._ring = Ring(self.control, message.layout, math.prod(self._hello.shape), self._hello.length)
        self._messages.put(message)
        self._wake_parent.set()

    def receive(self) -> bytes:
        return self._requests.get()

    @contextmanager
    def weights(self) -> Iterator[Weights]:
        with self._lock:
            arrays = ray.get(self._weights[0])
            yield {name: to_torch(array.copy(), dtype) for name, (array, dtype) in arrays.items()}
