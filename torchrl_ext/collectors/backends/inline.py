"""Workers that take turns in the caller's thread, where a debugger can follow them."""

from __future__ import annotations

import random
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import numpy as np
import torch

from torchrl_ext.collectors.protocol import control as c
from torchrl_ext.collectors.protocol.channel import Backend, WorkerHandle
from torchrl_ext.collectors.protocol.messages import WorkerSpec
from torchrl_ext.collectors.worker.loop import Worker, describe


class InlineBackend(Backend):
    def start(self, spec: WorkerSpec) -> WorkerHandle:
        return InlineHandle(spec, self)

    def wait(self, handles: Sequence[InlineHandle], timeout: float) -> None:
        for handle in handles:
            handle.run()

    def stop(self, handles: Sequence[InlineHandle], timeout: float) -> None:
        for handle in handles:
            handle.worker.close()


class InlineHandle(WorkerHandle):
    def __init__(self, spec: WorkerSpec, backend: InlineBackend) -> None:
        super().__init__(spec, backend.layouts)
        self.weight_store, self._awake = backend.weight_store, True
        self._generators, self.has_own_generators = _generators(), not spec.settings.in_place
        self.worker = Worker(spec, _Channel(self))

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
                elif self.spec.settings.in_place:
                    self.worker.handler.refresh()
                while (busy := self.worker.advance()) and not self.spec.settings.rows_may_be_short:
                    pass
                self._awake = busy
            except Exception as error:
                self.failure, self.cause = describe(error, self.control), error
        self.control.enter(c.IDLE)

    @contextmanager
    def _own_state(self) -> Iterator[None]:
        """The random numbers and thread count that the worker would have in a process of its own."""
        if not self.has_own_generators:
            yield
            return
        settings, callers, threads = self.spec.settings, _generators(), torch.get_num_threads()
        _set_generators(self._generators)
        if not settings.in_place:
            torch.set_num_threads(settings.threads)
        try:
            yield
        finally:
            self._generators = _generators()
            _set_generators(callers)
            if not settings.in_place:
                torch.set_num_threads(threads)


class _Channel:
    def __init__(self, handle: InlineHandle) -> None:
        self.handle, self.control, self.send = handle, handle.control, handle.deliver

    def wake_parent(self) -> None:
        """The parent looks after every turn."""

    sleep = wake_parent

    def receive(self) -> bytes:
        return self.handle.posted

    def weights(self) -> Any:
        return nullcontext(self.handle.weight_store.read(self.control.words[c.REGION]))


def _generators() -> tuple[Any, Any, torch.Tensor]:
    return random.getstate(), np.random.get_state(), torch.get_rng_state()


def _set_generators(state: tuple[Any, Any, torch.Tensor]) -> None:
    random.setstate(state[0])
    np.random.set_state(state[1])
    torch.set_rng_state(state[2])
