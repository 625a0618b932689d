"""What a back end gives the parent, and what it gives a worker."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Collection, Sequence
from time import monotonic_ns
from typing import Any

import numpy as np

from torchrl_ext.collectors.protocol.control import ControlBlock, Offer
from torchrl_ext.collectors.protocol.messages import Ended, Example, Failure, Hello, Reply, Sealed, WorkerSpec
from torchrl_ext.collectors.protocol.record import Layout
from torchrl_ext.collectors.protocol.ring import Ring
from torchrl_ext.collectors.protocol.weights import Weights, WeightStore


class ParentChannel(ABC):
    """The worker's end of a back end."""

    control: ControlBlock
    weight_store: WeightStore
    door: int | None = None  # a socket to the inference process, if there is one
    woken: int  # what `sleep` reads, on a back end that has a door

    @abstractmethod
    def send(self, message: Any) -> None: ...

    @abstractmethod
    def receive(self) -> bytes:
        """The next of the pickled requests that the orders count."""

    def wake_parent(self) -> None:
        """Make the parent look at the control block."""
        return

    def sleep(self) -> None:
        """Wait until there may be news."""
        return

    def flush(self) -> None:
        """Before a call that may be slow and hold the GIL: have the steps so far reach the parent."""
        return

    def claim_weights(self) -> tuple[Offer, Weights]:
        offer = self.control.claim_weights()
        return offer, self.weight_store.read(offer.region)


class WorkerHandle(ABC):
    """One running worker: its control block and ring, and what it has said."""

    def __init__(self, spec: WorkerSpec, layouts: dict[Layout, Layout]) -> None:
        self.spec, self._layouts = spec, layouts
        self.control = ControlBlock()
        self.taken = np.zeros(1, np.int64)  # steps that the parent has accounted for
        self.hello: Hello | None = None
        self.example: Example | None = None
        self.ring: Ring | None = None
        self.ended: deque[np.ndarray] = deque()  # episodes that its row has yet to count
        self.failure: Failure | None = None
        self.cause: BaseException | None = None  # the failure's exception, if it was raised in this process
        self.failures_before = 0  # in a row, of the workers that this one replaces
        self.answers: dict[int, Reply | Failure | None] = {}  # to the requests that someone still waits for
        self.posted_at = 0  # when part of a long request last went out, for which the worker may have been waiting
        self._answered = 0

    def deliver(self, message: Any) -> None:
        if isinstance(message, Hello):
            self.control.use_counters(message.counters)
            self.taken = np.zeros(message.counters, np.int64)
            self.hello = message
        elif isinstance(message, Ended):
            self.ended.append(message.episodes)
        elif isinstance(message, Example):
            self.example = Example(self._shared(message.layout), message.arrays)
        elif isinstance(message, Sealed):
            self.ring = Ring(self.control, self._shared(message.layout), message.envs, message.length)
        elif isinstance(message, Failure) and message.fatal:
            self.failure = self.failure or message
        else:
            self._answered += 1
            if self._answered in self.answers:
                self.answers[self._answered] = message

    def _shared(self, layout: Layout) -> Layout:
        """Equal layouts become one object, so that comparing them each batch is free."""
        return self._layouts.setdefault(layout, layout)

    def request(self, pickled: bytes) -> int:
        """Returns the key in `answers` under which the answer will be."""
        self.post(pickled)
        number = self.control.announce_request()
        self.answers[number] = None
        self.wake()
        return number

    def ask_to_close(self) -> None:
        self.control.ask_to_close()
        self.wake()

    def now(self) -> int:
        """The time against which to read the control block's times."""
        return monotonic_ns()

    def frozen_since(self) -> int | None:
        """Since when the worker has not answered, whatever its control block says that it is doing."""
        return None

    def lost(self, summary: str) -> None:
        self.failure = self.failure or Failure(self.control.phase, summary)

    def receive(self) -> None:
        """Deliver the messages that have arrived."""
        return

    @abstractmethod
    def wake(self) -> None:
        """Tell the worker that there is news. Never blocks."""

    @abstractmethod
    def post(self, pickled: bytes) -> None:
        """Leave a request for the worker. Never blocks."""


class Backend(ABC):
    def __init__(self) -> None:
        self.layouts: dict[Layout, Layout] = {}
        self.weight_store = WeightStore()
        self.interrupted = False  # another thread is shutting the collector down

    @abstractmethod
    def start(self, spec: WorkerSpec) -> WorkerHandle:
        """Start a worker, without waiting for it."""

    @abstractmethod
    def wait(self, handles: Sequence[Any], timeout: float) -> None:
        """Return when a worker has woken the parent, spoken or died, or after `timeout` seconds."""

    @abstractmethod
    def stop(self, handles: Sequence[Any], timeout: float) -> None:
        """End the workers. Those that get to close their envs have `timeout` seconds for it."""

    def close(self) -> None:
        """Free what the workers shared, once all have ended."""
        self.weight_store.close()

    def settle(self, handles: Sequence[Any]) -> None:
        """Bring these workers' control blocks and rings up to date, if that takes no time to speak of."""
        return

    def store_weights(self, weights: Weights, held: Collection[int]) -> tuple[int, Weights]:
        """Returns a region that is not `held`, and the copy that is stored there."""
        return self.weight_store.write(weights, held)

    def announce_weights(self, handles: Sequence[Any]) -> None:
        """Let running workers know. Those that share the control block see it before their next policy call."""
        return
