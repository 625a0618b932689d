"""Workers that take turns in the caller's thread, where a debugger can follow them."""

from __future__ import annotations

import random
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import numpy as np
import torch

from torchrl_ext.collectors import panel as p
from torchrl_ext.collectors.backends.base import Backend, Link
from torchrl_ext.collectors.job import Job
from torchrl_ext.collectors.worker import Worker, describe


class InlineBackend(Backend):
    def start(self, job: Job) -> Link:
        return InlineLink(job, self)

    def wait(self, links: Sequence[InlineLink], timeout: float) -> None:
        for link in links:
            link.run()

    def stop(self, links: Sequence[InlineLink], timeout: float) -> None:
        for link in links:
            link.worker.close()


class InlineLink(Link):
    def __init__(self, job: Job, backend: InlineBackend) -> None:
        super().__init__(job, backend.layouts)
        self.shelf, self._awake = backend.shelf, True
        self._generators = _generators()
        self.worker = Worker(job, _Port(self))

    def wake(self) -> None:
        self._awake = True

    def post(self, pickled: bytes) -> None:
        self.posted = pickled

    def run(self) -> None:
        """Work until there is nothing to do; where rows can be cut short, for one step, to be fair."""
        if not self._awake or self.failure:
            return
        with self._own_state(), self.worker.modes():
            try:
                if not self.hello:
                    self.worker.build()
                while (busy := self.worker.advance()) and not self.job.settings.preempted:
                    pass
                self._awake = busy
            except Exception as error:
                self.failure, self.cause = describe(error, self.panel), error
        self.panel.enter(p.IDLE)

    @contextmanager
    def _own_state(self) -> Iterator[None]:
        """The random numbers and thread count that the worker would have in a process of its own."""
        callers, threads = _generators(), torch.get_num_threads()
        _set_generators(self._generators)
        torch.set_num_threads(self.job.settings.threads)
        try:
            yield
        finally:
            self._generators = _generators()
            _set_generators(callers)
            torch.set_num_threads(threads)


class _Port:
    def __init__(self, link: InlineLink) -> None:
        self.link, self.panel, self.send = link, link.panel, link.deliver

    def ring_bell(self) -> None:
        """The parent looks after every turn."""

    sleep = ring_bell

    def receive(self) -> bytes:
        return self.link.posted

    def weights(self) -> Any:
        return nullcontext(self.link.shelf.read(self.panel.words[p.REGION]))


def _generators() -> tuple[Any, Any, torch.Tensor]:
    return random.getstate(), np.random.get_state(), torch.get_rng_state()


def _set_generators(state: tuple[Any, Any, torch.Tensor]) -> None:
    random.setstate(state[0])
    np.random.set_state(state[1])
    torch.set_rng_state(state[2])
