"""All that a collector has running, and its orderly end."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torchrl_ext._os import explaining_limits
from torchrl_ext.collectors import signals
from torchrl_ext.collectors.parent.background import Background
from torchrl_ext.collectors.parent.gate import Gate
from torchrl_ext.collectors.parent.pool import WorkerPool


class Run:
    """It does not refer to the collector, so dropping that can end it."""

    def __init__(self, pool: WorkerPool) -> None:
        self.pool, self.gate = pool, Gate()
        self.background: Background | None = None
        self.bar: Any = None
        self.at_end: list[Callable[[], Any]] = []  # what frees memory

    @contextmanager
    def call(self) -> Iterator[None]:
        """Have the workers to oneself. If they fail in the block, all is ended."""
        with self.gate.entered():
            self.check()
            try:
                with explaining_limits():
                    yield
            except Exception:
                if self.pool.failed:
                    self.stop()
                raise

    def check(self) -> None:
        self.raise_background_error()
        self.pool.check_open()

    def raise_background_error(self) -> None:
        background = self.background
        if background and background.error:
            self.stop()
            error, background.error = background.error, None
            if error:
                raise error

    def show_progress(self) -> None:
        if self.bar is not None:
            self.bar.update(self.pool.frames() - self.bar.n)

    def stop(self, timeout: float = 5.0) -> None:
        """From any thread or signal handler, at any time. A call that is waiting for the workers raises."""
        pool = self.pool
        if not self.gate.is_ours:
            return
        with signals.held(), ExitStack() as ends:
            pool.backend.interrupted = True
            ends.enter_context(self.gate.entered(interruptible=False))
            if pool.closed:
                return
            for end in self.at_end:
                ends.callback(end)
            if self.background:
                ends.callback(self.background.close, None)
            ends.callback(pool.stop, timeout)
            if self.background:
                self.background.stop()
