"""Which workers have been silent for too long."""

from __future__ import annotations

import logging
import threading
from functools import partial
from time import monotonic_ns, process_time_ns

from torchrl_ext.collectors.parent.threads import start_thread
from torchrl_ext.collectors.protocol.channel import WorkerHandle
from torchrl_ext.collectors.protocol.control import Phase

logger = logging.getLogger("torchrl_ext")

SILENCE_LOGGED_S = 60.0
_LEAST_BUILD_TIMEOUT_S = 60.0  # a constructor imports and loads things, which a step does not
_TICKS = 8  # in a timeout. Two that are missed show that this process was suspended too


class Timeouts:
    """Time in which the whole job was suspended does not count: each worker gets its `timeout` anew."""

    def __init__(self, timeout: float | None) -> None:
        self.timeout = timeout
        self.check_every = min(0.25, (timeout or 1) / 4)  # seconds
        self._tick = self._resumed = monotonic_ns()
        self._worked = process_time_ns()  # at that tick
        self._logged: dict[int, int] = {}  # for each worker, when the silence that was logged began
        self._stopped = threading.Event()
        if timeout:
            start_thread(partial(self._keep_time, timeout), "clock")

    def _keep_time(self, timeout: float) -> None:
        while not self._stopped.wait(timeout / _TICKS):
            self._look_for_suspension(timeout)
            self._tick, self._worked = monotonic_ns(), process_time_ns()

    def _look_for_suspension(self, timeout: float) -> None:
        """Ticks are also missed while another thread keeps the GIL, but that takes processor time."""
        now = monotonic_ns()
        if (gap := now - self._tick) > 2e9 * timeout / _TICKS and process_time_ns() - self._worked < gap / 2:
            self._resumed = now

    def stop(self) -> None:
        self._stopped.set()

    def check(self, handle: WorkerHandle) -> None:
        """Mark the worker as failed if it has timed out. A worker's policy and a write have no limit while they run."""
        control, timeout = handle.control, self.timeout
        phase, frozen, now = control.phase, handle.frozen_since(), handle.now()
        if frozen is None and phase is Phase.IDLE:
            return
        since = control.last_sign if frozen is None else frozen
        if timeout and (frozen is not None or handle.spec.served or phase not in (Phase.POLICY, Phase.WRITE)):
            self._look_for_suspension(timeout)
            limit = max(timeout, _LEAST_BUILD_TIMEOUT_S) if phase is Phase.BUILD else timeout
            if now - max(since, self._resumed, handle.posted_at) > 1e9 * limit:
                handle.lost(f"timed out after {limit:g} s")
        elif now - since > 1e9 * SILENCE_LOGGED_S and abs(self._logged.get(handle.spec.serial, 0) - since) > 1e9:
            self._logged[handle.spec.serial] = since
            where = "frozen" if phase is Phase.IDLE else f"in its {phase.label}"
            logger.warning("%s has been %s for %.0f s", handle.spec.name, where, (now - since) / 1e9)
