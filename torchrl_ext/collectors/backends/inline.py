"""Workers that take turns in the caller's thread, where a debugger can follow them."""

from __future__ import annotations

import ctypes
import random
import time
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import cloudpickle
import numpy as np
import torch
from numpy.random import MT19937

from torchrl_ext import _signals as signals
from torchrl_ext.collectors.protocol.channel import Backend, ParentChannel, WorkerHandle
from torchrl_ext.collectors.protocol.control import Phase
from torchrl_ext.collectors.protocol.messages import Reply, WorkerSpec
from torchrl_ext.collectors.worker.loop import Worker, describe

_LONGEST_NAP_S = 0.002
_TWISTER_BYTES = 4 * (624 + 1)  # its words and its place among them
_INSIDE = "the collector cannot do this inside its own env, policy or hook, or in a signal handler that interrupts one"


class InlineBackend(Backend):
    running = False  # a worker is having its turn

    def start(self, spec: WorkerSpec) -> WorkerHandle:
        return InlineHandle(spec, self)

    def wait(self, handles: Sequence[InlineHandle], timeout: float) -> None:
        if self.running:
            raise RuntimeError(_INSIDE)
        awake = [handle for handle in handles if handle.awake and not handle.failure]
        for handle in awake:
            handle.run()
        if not awake:
            time.sleep(min(timeout, _LONGEST_NAP_S))

    def stop(self, handles: Sequence[InlineHandle], timeout: float) -> None:
        for handle in handles:
            handle.ask_to_close()
            handle.worker.close()


class InlineHandle(WorkerHandle):
    def __init__(self, spec: WorkerSpec, backend: InlineBackend) -> None:
        super().__init__(spec, backend.layouts)
        self.backend, self.requests = backend, deque[bytes]()
        self.awake = True
        self._own, self._callers = _Generators(), _Generators()
        self.has_own_generators = not spec.settings.in_place
        self.worker = Worker(spec, _Channel(self))

    def wake(self) -> None:
        self.awake = True

    def request(self, pickled: bytes) -> int:
        if not self.backend.running:
            return super().request(pickled)
        request = cloudpickle.loads(pickled)
        if request.method != "state_dict":  # which only reads
            raise RuntimeError(_INSIDE)
        self.answers[-1] = Reply(cloudpickle.dumps(self.worker.handler.state_dict(*request.args)))
        return -1

    def post(self, pickled: bytes) -> None:
        self.requests.append(pickled)

    def run(self) -> None:
        """Work until there is nothing to do; where rows can be cut short, for one step, to be fair."""
        worker, backend, fair = self.worker, self.backend, self.spec.settings.rows_may_be_short
        backend.running = True
        try:
            with self._own_state(), worker.modes(), signals.users_code():
                if not self.hello:
                    worker.build()
                elif self.spec.settings.in_place:
                    worker.handler.refresh()
                while (busy := worker.advance()) and not (fair or signals.noted or backend.interrupted):
                    pass
                self.awake = busy
        except Exception as error:
            self.failure, self.cause = describe(error, self.control.phase), error
        except BaseException:  # an env was interrupted halfway through a call
            worker.abandon_episodes()
            raise
        finally:
            backend.running = False
            self.control.enter(Phase.IDLE)

    @contextmanager
    def _own_state(self) -> Iterator[None]:
        """The random numbers and thread count that the worker would have in a process of its own."""
        if not self.has_own_generators:
            yield
            return
        settings, threads = self.spec.settings, torch.get_num_threads()
        self._callers.save()
        self._own.restore()
        if not settings.in_place:
            torch.set_num_threads(settings.threads)
        try:
            yield
        finally:
            self._own.save()
            self._callers.restore()
            if not settings.in_place:
                torch.set_num_threads(threads)


class _Channel(ParentChannel):
    """The parent looks after every turn, so nobody needs waking."""

    def __init__(self, handle: InlineHandle) -> None:
        self._handle, self.control, self.weight_store = handle, handle.control, handle.backend.weight_store

    def send(self, message: Any) -> None:
        self._handle.deliver(message)

    def receive(self) -> bytes:
        return self._handle.requests.popleft()


def _twister() -> bytes:
    """Numpy's global generator as it lies in memory; nothing if it is of another kind than the default."""
    bits = np.random.get_bit_generator()  # type: ignore[attr-defined]
    return ctypes.string_at(bits.ctypes.state_address, _TWISTER_BYTES) if type(bits) is MT19937 else b""


class _Generators:
    """A place to keep the state of Python's, numpy's and torch's global generators."""

    def __init__(self) -> None:
        self._numpy: Any = None
        self._twister = b""  # the one in `_numpy`
        self.save()

    def save(self) -> None:
        """Any but the first call may move numpy's generator, so a `restore` must follow."""
        self._python, self._torch = random.getstate(), torch.get_rng_state()
        self._gpus = torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else []
        # Numpy takes 50 µs to give its state and as long to take an array back, which would double a short turn.
        if (twister := _twister()) and twister == self._twister:
            normal = np.random.standard_normal()  # leaves the twister as it is only if it was cached
            self._numpy.update(gauss=normal, has_gauss=int(_twister() == twister))
            return
        self._numpy, self._twister = np.random.get_state(legacy=False), twister
        if twister:
            self._numpy["state"]["key"] = self._numpy["state"]["key"].tolist()

    def restore(self) -> None:
        random.setstate(self._python)
        np.random.set_state(self._numpy)
        torch.set_rng_state(self._torch)
        if self._gpus:
            torch.cuda.set_rng_state_all(self._gpus)
        elif torch.cuda.is_initialized():  # since this state was saved
            torch.cuda.manual_seed_all(torch.initial_seed())
