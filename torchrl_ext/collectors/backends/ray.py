"""Workers as Ray actors, which share no memory or files with the parent.

The parent keeps a copy of each worker's panel and ring. It sends the control words when they change, and
always has one `poll` call out, which brings back the status words and the new steps.
"""

from __future__ import annotations

import math
import queue
import threading
import time
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import cloudpickle
import numpy as np
import ray

from torchrl_ext.batch import to_numpy, to_torch
from torchrl_ext.collectors import panel as p
from torchrl_ext.collectors.backends.base import Backend, Link
from torchrl_ext.collectors.job import CLOSE_REQUEST, Failure, Hello, Job, Sealed
from torchrl_ext.collectors.ring import Ring, Span
from torchrl_ext.collectors.shelf import Weights
from torchrl_ext.collectors.worker import serve

_SETTLE_S = 0.1  # the longest that a preempted batch waits for the steps still on their way
_OVERDUE_NS = 1_000_000_000


@dataclass(frozen=True)
class _Report:
    seen: int  # the latest control message that the actor has
    now: int
    status: np.ndarray
    messages: list[Any]
    produced: np.ndarray
    records: np.ndarray | None
    notes: list[bytes]


class RayBackend(Backend):
    shares_files = False

    def __init__(self, options: Sequence[Mapping[str, Any]], copies: int) -> None:
        if not ray.is_initialized():
            raise RuntimeError('backend="ray" uses the cluster that you are connected to; call ray.init() first')
        _check_resources(options, copies)
        super().__init__()
        self.options, self.actor_class = options, ray.remote(_Actor)
        self.weights: dict[int, Any] = {}

    def start(self, job: Job) -> Link:
        return RayLink(job, self)

    def wait(self, links: Sequence[RayLink], timeout: float) -> None:
        polls = {link.poll: link for link in links if not link.failure}
        if ray.wait(list(polls), timeout=timeout)[0]:
            for poll in ray.wait(list(polls), num_returns=len(polls), timeout=0)[0]:
                polls[poll].absorb()

    def settle(self, links: Sequence[RayLink]) -> None:
        for link in links:
            link.wake(report=True)
        deadline = time.monotonic() + _SETTLE_S
        while (left := deadline - time.monotonic()) > 0:
            links = [link for link in links if link.seen < link.sent and not (link.failure or link.unresponsive())]
            if not links:
                return
            self.wait(links, left)

    def stop(self, links: Sequence[RayLink], timeout: float) -> None:
        if not ray.is_initialized():  # the actors went with the connection
            return
        for link in links:
            link.request(CLOSE_REQUEST)
        closing = [link.actor.join.remote(timeout) for link in links if link.hello and not link.unresponsive()]
        ray.wait(closing, num_returns=len(closing), timeout=timeout + 1)
        for link in links:
            ray.kill(link.actor)

    def changing_weights(self) -> Any:
        return nullcontext()

    def store_weights(self, region: int, weights: Weights) -> Weights:
        stored = {name: tensor.detach().to("cpu", copy=True) for name, tensor in weights.items()}
        self.weights[region] = ray.put({name: (to_numpy(t), t.dtype) for name, t in stored.items()})
        return stored

    def announce_weights(self, links: Sequence[RayLink]) -> None:
        for link in links:
            if link.panel.limit.any():  # the others hear of them with their next row
                link.wake()


def _check_resources(options: Sequence[Mapping[str, Any]], copies: int) -> None:
    """Ray would leave an actor that it cannot place waiting forever."""
    needed: Counter[str] = Counter()
    for own in options:
        needed.update({"CPU": own.get("num_cpus") or 0, "GPU": own.get("num_gpus") or 0, **own.get("resources", {})})
    available = ray.cluster_resources()
    for name, amount in needed.items():
        if amount * copies > available.get(name, 0) + 1e-6:
            raise ValueError(
                f"remote_configs asks for {amount * copies:g} {name} in all; the cluster has {available.get(name, 0):g}"
            )


class RayLink(Link):
    def __init__(self, job: Job, backend: RayBackend) -> None:
        super().__init__(job, backend.layouts)
        self._weights, self.sent, self.seen = backend.weights, 0, 0
        self._tick = 0.02 if job.settings.wait_reset else min(0.25, (job.settings.timeout or 1) / 4)
        options = {"scheduling_strategy": "SPREAD", **backend.options[job.worker], "max_concurrency": 4}
        self.actor = backend.actor_class.options(**options).remote(cloudpickle.dumps(job))
        self._ask()

    def _ask(self) -> None:
        self.poll, self._asked = self.actor.poll.remote(self._tick), time.monotonic_ns()

    def now(self) -> int:
        """The time of the latest report, unless the next is overdue: the worker may hang holding the GIL."""
        return time.monotonic_ns() if self.unresponsive() else self._asked

    def unresponsive(self) -> bool:
        return time.monotonic_ns() - self._asked > _OVERDUE_NS

    def wake(self, report: bool = False) -> None:
        self.sent += 1
        weights = [self._weights[self.words[p.REGION]]] if self.words[p.STAMP] else []  # in a list: not fetched yet
        control = self.words[: p.CONTROL_END].tolist()
        self.actor.control.remote(self.sent, control, self.panel.limit.tolist(), weights, report)

    def post(self, pickled: bytes) -> None:
        self.actor.post.remote(pickled)

    def absorb(self) -> None:
        try:
            report: _Report = ray.get(self.poll)
        except ray.exceptions.RayError as error:
            self.failure = Failure(p.PHASES[self.words[p.PHASE]], f"its Ray actor was lost: {error}")
            return
        self.seen = report.seen
        self._ask()
        for message in report.messages:
            self.deliver(message)
        panel = self.panel
        if report.records is not None and self.ring:
            env, _, slots = Span(self.ring, panel.produced, report.produced).places()
            self.ring.records[env, slots] = report.records
            for place, note in enumerate(report.notes):
                self.ring.write_note(env[place], slots[place], note)
            panel.produced[:] = report.produced
        if self.hello:
            panel.array[p.PHASE : p.STATUS_END] = report.status
            panel.shift_clock(self._asked - report.now)


class _Actor:
    """Runs the worker loop in a thread of its own, and is its port."""

    def __init__(self, job: bytes) -> None:
        self.panel = p.Panel()
        self._lock, self._alarm, self._bell = threading.Lock(), threading.Event(), threading.Event()
        self._requests: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        self._messages: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._seen, self._weights = 0, list[Any]()
        self._ring: Ring | None = None
        self._thread = threading.Thread(target=serve, args=(job, self), daemon=True)
        self._thread.start()

    # Called by the parent, in any order.

    def control(self, number: int, control: list[int], limit: list[int], weights: list[Any], report: bool) -> None:
        with self._lock:
            if number > self._seen:
                self._seen, self._weights = number, weights
                self.panel.array[: p.CONTROL_END] = control
                self.panel.array[p.LIMIT : p.LIMIT + len(limit)] = limit
        self._alarm.set()
        if report:
            self._bell.set()

    def post(self, pickled: bytes) -> None:
        self._requests.put(pickled)

    def poll(self, timeout: float) -> _Report:
        self._bell.wait(timeout)
        self._bell.clear()
        # A handover is read before the counts and the episode number after them, so neither runs ahead of the steps.
        panel, seen = self.panel, self._seen
        status = panel.array[p.PHASE : p.STATUS_END].copy()
        produced, records, notes = panel.produced.copy(), None, []
        status[p.STARTED - p.PHASE] = panel.words[p.STARTED]
        messages = [self._messages.get() for _ in range(self._messages.qsize())]
        if self._ring and (produced > self._shipped).any():
            env, _, slots = Span(self._ring, self._shipped, produced).places()
            records, self._shipped = self._ring.records[env, slots], produced
            notes = list(map(self._ring.read_note, env, slots)) if self._ring.layout.objects else []
        return _Report(seen, time.monotonic_ns(), status, messages, produced, records, notes)

    def join(self, timeout: float) -> None:
        self._thread.join(0.2)
        if self.panel.words[p.PHASE] == p.CLOSE:
            self._thread.join(timeout)

    # Called by the worker.

    def ring_bell(self) -> None:
        self._bell.set()

    def sleep(self) -> None:
        self._alarm.wait()
        self._alarm.clear()

    def send(self, message: Any) -> None:
        if isinstance(message, Hello):
            self._hello, self._shipped = message, np.zeros(message.lanes, np.int64)
        elif isinstance(message, Sealed):
            self._ring = Ring(self.panel, message.layout, math.prod(self._hello.shape), self._hello.length)
        self._messages.put(message)
        self._bell.set()

    def receive(self) -> bytes:
        return self._requests.get()

    @contextmanager
    def weights(self) -> Iterator[Weights]:
        with self._lock:
            arrays = ray.get(self._weights[0])
            yield {name: to_torch(array.copy(), dtype) for name, (array, dtype) in arrays.items()}
