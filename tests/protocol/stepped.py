"""A back end on which a seed decides, line by line, whether the parent or a worker goes on.

Each worker is a thread, but only one thread ever runs, and the clock counts lines. So a seed is one interleaving.
"""

import os
import random
import sys
import threading
from collections import deque
from contextlib import contextmanager

import cloudpickle

from torchrl_ext.collectors import base
from torchrl_ext.collectors.parent import background, row, timeouts
from torchrl_ext.collectors.policies import base as policies
from torchrl_ext.collectors.protocol import channel, control, ring, weights
from torchrl_ext.collectors.worker import loop, progress

SHARING = {module.__file__ for module in (control, ring, weights, loop, progress, row, policies)}


class Turns:
    def __init__(self, seed, files):
        self.rng, self.files, self.lines = random.Random(seed), SHARING | files, 0
        self.odds = self.rng.choice([0.01, 0.05, 0.3])
        self.parent = threading.Semaphore(0)
        self.threads, self.current = [self.parent], self.parent

    def now(self):
        return 1 + self.lines * 20_000

    def trace(self, frame, event, _):
        if event == "line":
            self.lines += 1
            if self.rng.random() < self.odds:
                self.pass_on()
        return self.trace if frame.f_code.co_filename in self.files else None

    def pass_on(self, leaving=False):
        own = self.current
        if leaving:
            self.threads.remove(own)
        self.current = self.rng.choice(self.threads)
        if self.current is not own:
            self.current.release()
            if not leaving:
                own.acquire()

    def start(self, function):
        def run():
            own.acquire()
            sys.settrace(self.trace)
            try:
                function()
            finally:
                sys.settrace(None)
                self.pass_on(leaving=True)

        own = threading.Semaphore(0)
        self.threads.append(own)
        threading.Thread(target=run, daemon=True).start()
        return own

    def let_others_run(self, turns=30):
        for _ in range(turns):
            self.pass_on()


class Backend(channel.Backend):
    def __init__(self, turns):
        super().__init__()
        self.turns, self.woken, self.idle_waits = turns, False, 0

    def start(self, spec):
        return Handle(spec, self)

    def wait(self, handles, timeout):
        """Only a short wait ends by itself, so a wake-up that is lost shows."""
        while not self.woken and not all(handle.asleep for handle in handles):
            self.turns.pass_on()
            if timeout < 0.1 and self.turns.rng.random() < 0.2:
                return
        self.idle_waits = 0 if self.woken else self.idle_waits + 1
        self.turns.lines += 50 * self.idle_waits
        assert self.woken or (timeout < 0.1 and self.idle_waits < 500), "all sleep, and nobody has woken the parent"
        self.woken = False

    def stop(self, handles, timeout):
        for handle in handles:
            handle.ask_to_close()
        while any(handle.thread in self.turns.threads for handle in handles):
            self.turns.pass_on()


class Handle(channel.WorkerHandle):
    def __init__(self, spec, backend):
        super().__init__(spec, backend.layouts)
        self.woken = self.asleep = False
        self.requests = deque()
        far_end, pickled = Channel(self, backend), cloudpickle.dumps(spec)
        self.thread = backend.turns.start(lambda: loop.serve(pickled, far_end))

    def wake(self):
        self.woken, self.asleep = True, False

    def post(self, pickled):
        self.requests.append(pickled)


class Channel(channel.ParentChannel):
    def __init__(self, handle, backend):
        self.handle, self.backend = handle, backend
        self.control = control.ControlBlock(os.dup(handle.control.fd))
        self.weight_store = weights.WeightStore(os.dup(backend.weight_store.fd))

    def send(self, message):
        self.handle.deliver(message)
        self.wake_parent()

    def receive(self):
        return self.handle.requests.popleft()

    def wake_parent(self):
        self.backend.woken = True

    def sleep(self):
        while not self.handle.woken:
            self.handle.asleep = True
            self.backend.turns.pass_on()
        self.handle.woken = False


@contextmanager
def interleaved(seed, monkeypatch, files=frozenset()):
    """Collectors that are made in the block run on this back end. Running free, the test calls each tick."""
    turns, earlier = Turns(seed, files), sys.gettrace()
    monkeypatch.setattr(base, "make_backend", lambda *_: Backend(turns))
    monkeypatch.setattr(background.Background, "start_thread", lambda self: None)
    for module in (control, channel, row, timeouts):
        monkeypatch.setattr(module, "monotonic_ns", turns.now)
    sys.settrace(turns.trace)
    try:
        yield turns
    finally:
        sys.settrace(earlier)
