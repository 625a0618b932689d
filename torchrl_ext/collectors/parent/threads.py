"""The parent's helper threads."""

from __future__ import annotations

import multiprocessing.util
import os
import threading
from collections.abc import Callable
from functools import cache

_PREFIX = "torchrl_ext "


def start_thread(job: Callable[[], None], name: str) -> None:
    """A daemon, since only its collector's shutdown ends it, and at exit that comes after other threads are joined."""
    _join_at_exit(os.getpid())
    threading.Thread(target=job, name=_PREFIX + name, daemon=True).start()


@cache
def _join_at_exit(pid: int) -> None:
    """After the collectors' finalizers. A thread that frees a tensor while the interpreter ends aborts the process."""
    multiprocessing.util.Finalize(None, _join, exitpriority=5)


def _join() -> None:
    for thread in threading.enumerate():
        if thread.daemon and thread.name.startswith(_PREFIX):
            thread.join(1.0)
