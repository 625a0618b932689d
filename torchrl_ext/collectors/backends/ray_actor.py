"""A worker inside a Ray actor, and the reports that keep the parent's copy of its control block and ring up to date."""

from __future__ import annotations

import queue
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from time import monotonic_ns
from typing import Any

import numpy as np
import ray

from torchrl_ext.batch import to_torch
from torchrl_ext.collectors.protocol.channel import ParentChannel
from torchrl_ext.collectors.protocol.control import ControlBlock, Offer
from torchrl_ext.collectors.protocol.messages import Sealed
from torchrl_ext.collectors.protocol.pickling import CHANGES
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
        env, _, slots = Span(ring, ring.control.produced(), self.stop).places()
        ring.records[env, slots, split:] = self.tails
        ring.records[env[fresh], slots[fresh], :split] = self.heads
        ring.records[env[repeats], slots[repeats], :split] = self.tails[repeats - 1, :split]
        for note in zip(env, slots, self.notes):
            ring.write_note(*note)
        ring.control.publish(self.stop)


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


class Actor(ParentChannel):
    """Runs the worker loop in a thread of its own, and is its channel."""

    def __init__(self, spec: bytes) -> None:
        self.control = ControlBlock()
        self._lock, self._wake_worker, self._wake_parent = threading.Lock(), threading.Event(), threading.Event()
        self._requests: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        self._messages: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._controlled, self._ping, self._weights = 0, 0, list[Any]()
        self._copies: dict[str, np.ndarray] = {}  # of the weights, since the policy may write to them
        self._ring: Ring | None = None
        self._shipped: Any = 0  # steps, for each counter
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

    def steer(self, number: int, orders: tuple[bytes, bytes], weights: list[Any], ping: int) -> None:
        with self._lock:
            if number <= self._controlled:
                return
            self._weights = weights or self._weights
            self.control.import_orders(*orders)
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
        known, number, answered, ended = None, 0, 0, False
        while not ended:
            self._wake_parent.wait(tick)
            self._wake_parent.clear()
            ping, controlled, flushed, ended = self._ping, self._controlled, self._flushed, self._ended
            known, counts, changed = self.control.export_status(known)
            now, chunk = monotonic_ns(), self._new_steps(counts)
            messages = [self._messages.get() for _ in range(self._messages.qsize())]
            if chunk or messages or ping != answered or len(changed):
                number, answered = number + 1, ping
                yield Report(number, now, controlled, changed, known[changed], messages, chunk)
            flushed.set()

    def _new_steps(self, counts: np.ndarray) -> Chunk | None:
        if self._ring is None or not (counts > self._shipped).any():
            return None
        span, self._shipped = Span(self._ring, np.broadcast_to(self._shipped, counts.shape), counts), counts
        return Chunk.read(span)

    # Called by the worker.

    def wake_parent(self) -> None:
        self._wake_parent.set()

    def flush(self) -> None:
        self._flushed = threading.Event()
        self._wake_parent.set()
        self._flushed.wait(_FLUSH_S)

    def sleep(self) -> None:
        self._wake_worker.wait()
        self._wake_worker.clear()

    def send(self, message: Any) -> None:
        if isinstance(message, Sealed):
            self._ring = Ring(self.control, message.layout, message.envs, message.length)
        self._messages.put(message)
        self._wake_parent.set()

    def receive(self) -> bytes:
        return self._requests.get()

    def claim_weights(self) -> tuple[Offer, Weights]:
        with self._lock:
            offer, (reference,) = self.control.claim_weights(), self._weights
        weights = {}
        for name, (array, dtype) in ray.get(reference).items():
            own = self._copies.get(name)  # fresh memory would cost more than the copy does
            if name == CHANGES or own is None or (own.shape, own.dtype) != (array.shape, array.dtype):
                own = self._copies[name] = np.empty_like(array)
            own[...] = array
            weights[name] = to_torch(own, dtype)
        return offer, weights
