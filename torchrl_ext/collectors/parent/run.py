"""All that a collector has running, and its orderly end."""

from __future__ import annotations

import multiprocessing.util
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torchrl_ext import _signals as signals
from torchrl_ext._os import explained
from torchrl_ext.collectors.parent.background import Background
from torchrl_ext.collectors.parent.gate import Gate
from torchrl_ext.collectors.parent.pool import WorkerPool
from torchrl_ext.collectors.parent.tender import Tender
from torchrl_ext.collectors.protocol.messages import WorkerError

_LEAST_PATIENCE_S = 1.0  # with another thread's call, which ends at once unless an env hangs in it


class Run:
    """It does not refer to the collector, so dropping that can end it."""

    def __init__(self, pool: WorkerPool, raises_causes: bool) -> None:
        self.raises_causes = raises_causes  # in place of the `WorkerError`s around them
        self.pool, self.gate = pool, Gate()
        self.background: Background | None = None
        self.tender: Tender | None = None  # of the latest overlapped batch
        self.bar: Any = None
        self.at_end: list[Callable[[], Any]] = []  # what frees memory

    @contextmanager
    def call(self) -> Iterator[None]:
        """Have the workers to oneself. If they fail in the block, all is ended."""
        with self.gate.entered():
            self.check()
            try:
                yield
                return
            except Exception as error:
                raised = explained(error)
                if self.pool.failed:
                    self.stop()
                if self.raises_causes and isinstance(error, WorkerError):
                    raised = error.__cause__ or error
            raise raised

    def check(self) -> None:
        self.gate.check_process()
        self.raise_background_error()
        self.pool.check_open()

    def raise_background_error(self) -> None:
        background = self.background or self.tender
        if background and background.error:
            self.stop()
            error, background.error = background.error, None
            if error:
                raise error

    def show_progress(self) -> None:
        if self.bar is not None:
            self.bar.update(self.pool.frames() - self.bar.n)

    def abandon(self) -> None:
        """When the collector is dropped, which can be in the middle of anything: of a replay's `sample`, say."""
        if (self.background or self.tender) and not multiprocessing.util.is_exiting():
            threading.Thread(target=self.stop, name="torchrl_ext shutdown", daemon=False).start()
        else:
            self.stop()

    def stop(self, timeout: float = 5.0) -> None:
        """From any thread or signal handler, at any time. A call that is waiting for the workers raises."""
        pool = self.pool
        if not self.gate.is_ours:
            return
        with signals.held(), ExitStack() as ends:
            pool.backend.interrupted = True
            ends.enter_context(self.gate.entered(patience=max(timeout, _LEAST_PATIENCE_S)))
            if pool.closed:
                return
            for end in self.at_end:
                ends.callback(end)
            if self.background:
                ends.callback(self.background.close, None)
            ends.callback(pool.stop, timeout)
            if self.background:
                self.background.stop()
