"""Look after the rows of an overlapped batch while the caller trains."""

from __future__ import annotations

import threading

from torchrl_ext.collectors.parent.gate import Gate
from torchrl_ext.collectors.parent.scheduler import Scheduler
from torchrl_ext.collectors.parent.threads import start_thread

_TICK_S = 0.004


class Tender:
    """A thread that passes rows on to spares, and restarts workers. Where neither can happen, none is needed."""

    def __init__(self, scheduler: Scheduler, gate: Gate) -> None:
        self._scheduler, self._gate = scheduler, gate
        self.error: BaseException | None = None  # that ended the run, until it is raised
        self.done = threading.Event()
        start_thread(self._run, "overlap")

    def _run(self) -> None:
        pool = self._scheduler.pool
        while not self.done.wait(_TICK_S):
            with self._gate.entered():
                if self.done.is_set() or pool.closed or pool.failed:
                    return
                try:
                    self._scheduler.poll(1e-4)
                except BaseException as error:
                    if not pool.backend.interrupted:
                        self.error, pool.failed = error, True
                    return
