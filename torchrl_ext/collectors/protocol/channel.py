"""What a back end gives the parent, and what it gives a worker."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import AbstractContextManager
from time import monotonic_ns
from typing import Any, Protocol

import numpy as np

from torchrl_ext.collectors.protocol import control as c
from torchrl_ext.collectors.protocol.messages import Example, Failure, Hello, Reply, Sealed, WorkerSpec
from torchrl_ext.collectors.protocol.record import Layout
from torchrl_ext.collectors.protocol.ring import Ring
from torchrl_ext.collectors.protocol.weights import Weights, WeightStore


class ParentChannel(Protocol):
    """The worker's end of a back end."""

    control: c.ControlBlock

    def wake_parent(self) -> None:
        """Make the parent look at the control block."""

    def sleep(self) -> None:
        """Wait until the parent has changed the control block."""

    def send(self, message: Any) -> None: ...

    def receive(self) -> bytes:
        """The pickled request that REQUESTS_SENT announced."""

    def weights(self) -> AbstractContextManager[Weights]:
        """The weights that the control block names. Neither changes inside the block."""


class WorkerHandle(ABC):
    """One running worker: its control block and ring, and what it has said."""

    def __init__(self, spec: WorkerSpec, layouts: dict[Layout, Layout]) -> None:
        self.spec, self._layouts = spec, layouts
        self.control = c.ControlBlock()
        self.taken = np.zeros(1, np.int64)  # steps that the parent has accounted for
        self.hello: Hello | None = None
        self.example: Example | None = None
        self.ring: Ring | None = None
        self.failure: Failure | None = None
        self.cause: BaseException | None = None
        self.answer: Reply | Failure | None = None
        self.answers = 0
        self.failures_before = 0  # in a row, of the workers that this one replaces

    @property
    def words(self) -> memoryview:
        return self.control.words

    def deliver(self, message: Any) -> None:
        if isinstance(message, Hello):
            self.control.use_counters(message.counters)
            self.taken = np.zeros(message.counters, np.int64)
            self.hello = message
        elif isinstance(message, Example):
            self.example = Example(self._shared(message.layout), message.arrays)
        elif isinstance(message, Sealed):
            assert self.hello
            self.ring = Ring(self.control, self._shared(message.layout), math.prod(self.hello.shape), self.hello.length)
        elif isinstance(message, Failure) and message.fatal:
            self.failure = self.failure or message
        else:
            self.answer = message
            self.answers += 1

    def _shared(self, layout: Layout) -> Layout:
        """Equal layouts become one object, so that comparing them each batch is free."""
        return self._layouts.setdefault(layout, layout)

    def request(self, pickled: bytes) -> None:
        self.post(pickled)
        self.words[c.REQUESTS_SENT] += 1
        self.wake()

    def now(self) -> int:
        """The time against which to read the control block's times."""
        return monotonic_ns()

    def unresponsive(self) -> bool:
        """Whether the control block is known to be out of date."""
        return False

    def receive(self) -> None:
        """Deliver the messages that have arrived."""
        return

    @abstractmethod
    def wake(self) -> None:
        """Tell the worker that the control block has changed. Never blocks."""

    @abstractmethod
    def post(self, pickled: bytes) -> None:
        """Leave a request for the worker. Never blocks."""


class Backend(ABC):
    shares_files = True  # workers can write to a replay buffer themselves

    def __init__(self) -> None:
        self.layouts: dict[Layout, Layout] = {}
        self.weight_store = WeightStore()

    @abstractmethod
    def start(self, spec: WorkerSpec) -> WorkerHandle:
        """Start a worker, without waiting for it."""

    @abstractmethod
    def wait(self, handles: Sequence[Any], timeout: float) -> None:
        """Return when a worker has woken the parent, spoken or died, or after `timeout` seconds."""

    @abstractmethod
    def stop(self, handles: Sequence[Any], timeout: float) -> None:
        """End the workers. Those that get to close their envs have `timeout` seconds for it."""

    def settle(self, handles: Sequence[Any]) -> None:
        """Bring these workers' control blocks and rings up to date, if that takes no time to speak of."""
        return

    def changing_weights(self) -> AbstractContextManager[Any]:
        return self.weight_store.locked(write=True)

    def store_weights(self, region: int, weights: Weights) -> Weights:
        """Returns the stored copy."""
        return self.weight_store.write(region, weights)

    def announce_weights(self, handles: Sequence[Any]) -> None:
        """Let running workers know. Those that share the control block see it before their next policy call."""
        return
