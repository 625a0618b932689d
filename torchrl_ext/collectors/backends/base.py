"""The parent's end of a back end."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import AbstractContextManager
from time import monotonic_ns
from typing import Any

import numpy as np

from torchrl_ext.collectors import panel as p
from torchrl_ext.collectors.job import Example, Failure, Hello, Job, Reply, Sealed
from torchrl_ext.collectors.layout import Layout
from torchrl_ext.collectors.ring import Ring
from torchrl_ext.collectors.shelf import Shelf, Weights


class Link(ABC):
    """One running worker: its panel and ring, and what it has said."""

    def __init__(self, job: Job, layouts: dict[Layout, Layout]) -> None:
        self.job, self._layouts = job, layouts
        self.panel = p.Panel()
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
        return self.panel.words

    def deliver(self, message: Any) -> None:
        if isinstance(message, Hello):
            self.panel.use_lanes(message.lanes)
            self.taken = np.zeros(message.lanes, np.int64)
            self.hello = message
        elif isinstance(message, Example):
            self.example = Example(self._shared(message.layout), message.arrays)
        elif isinstance(message, Sealed):
            assert self.hello
            self.ring = Ring(self.panel, self._shared(message.layout), math.prod(self.hello.shape), self.hello.length)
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
        self.words[p.CALLS] += 1
        self.wake()

    def now(self) -> int:
        """The time against which to read the panel's times."""
        return monotonic_ns()

    def unresponsive(self) -> bool:
        """Whether the panel is known to be out of date."""
        return False

    def receive(self) -> None:
        """Deliver the messages that have arrived."""
        return

    @abstractmethod
    def wake(self) -> None:
        """Tell the worker that the panel has changed. Never blocks."""

    @abstractmethod
    def post(self, pickled: bytes) -> None:
        """Leave a request for the worker. Never blocks."""


class Backend(ABC):
    shares_files = True  # workers can write to a replay buffer themselves

    def __init__(self) -> None:
        self.layouts: dict[Layout, Layout] = {}
        self.shelf = Shelf()

    @abstractmethod
    def start(self, job: Job) -> Link:
        """Start a worker, without waiting for it."""

    @abstractmethod
    def wait(self, links: Sequence[Any], timeout: float) -> None:
        """Return when a worker has rung, spoken or died, or after `timeout` seconds."""

    @abstractmethod
    def stop(self, links: Sequence[Any], timeout: float) -> None:
        """End the workers. Those that get to close their envs have `timeout` seconds for it."""

    def settle(self, links: Sequence[Any]) -> None:
        """Bring these workers' panels and rings up to date, if that takes no time to speak of."""
        return

    def changing_weights(self) -> AbstractContextManager[Any]:
        return self.shelf.locked(write=True)

    def store_weights(self, region: int, weights: Weights) -> Weights:
        """Returns the stored copy."""
        return self.shelf.write(region, weights)

    def announce_weights(self, links: Sequence[Any]) -> None:
        """Let running workers know. Those that share the panel see it before their next policy call."""
        return
