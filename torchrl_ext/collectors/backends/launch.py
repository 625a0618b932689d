"""Workers as `multiprocessing` processes that this package's own server forks.

The standard fork server will not do: a signal to the process group ends it, it takes 250 descriptors at most, its
socket needs a short TMPDIR, and a forked child cannot use its parent's.
"""

from __future__ import annotations

import json
import math
import multiprocessing
import os
import pickle
import resource
import signal
import socket
import subprocess
import sys
import threading
import time
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from multiprocessing import connection, context, reduction, resource_tracker, spawn
from multiprocessing.process import BaseProcess
from typing import Any

from torchrl_ext._os import FORKS_AFTER_IMPORTS, shared_file
from torchrl_ext.collectors.backends import server
from torchrl_ext.collectors.backends.server import FDS_AT_ONCE, NUMBER

_ENDED = "the process that starts workers has ended; its error is above"
_PRELOADED = [f"torchrl_ext.collectors.{name}" for name in ("backends.process", "tracing.trace", "envs.direct")]


class _Server:
    """One for each parent process, started when it is first needed. It ends when this side's socket closes."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._process: subprocess.Popen[bytes] | None = None
        self._socket: socket.socket | None = None

    def ready(self) -> socket.socket:
        """A new server takes seconds over its imports, and then sends a byte that is never taken."""
        with self._lock:
            if not self._socket or not self._process or self._process.poll() is not None:
                self._socket = self._start()
            if not self._socket.recv(1, socket.MSG_PEEK):
                raise RuntimeError(_ENDED)
            return self._socket

    def fork(self, fds: Sequence[int]) -> None:
        with self._lock:
            ours = self.ready()
            ours.sendall(NUMBER.pack(len(fds)))
            for start in range(0, len(fds), FDS_AT_ONCE):
                socket.send_fds(ours, [b"\0"], fds[start : start + FDS_AT_ONCE])

    def _start(self) -> socket.socket:
        ours, theirs = socket.socketpair()
        path = json.dumps([os.fspath(entry) for entry in sys.path])
        flags = subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]
        command = [spawn.get_executable(), *flags, server.__file__, str(theirs.fileno()), path]
        with theirs:
            self._process = subprocess.Popen(
                [*command, *(_PRELOADED if FORKS_AFTER_IMPORTS else ())],
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        return ours

    def forget(self) -> None:
        """In a forked child, whose copy of the socket would keep the server alive."""
        if self._socket:
            self._socket.close()
        self._lock, self._socket = threading.RLock(), None


_server = _Server()
wait_for_server = _server.ready


class _Inherited:
    """A descriptor, as it is pickled for a child."""

    def __init__(self, index: int) -> None:
        self.index = index

    def detach(self) -> int:
        return server.inherited[self.index]


class Child:
    """What `BaseProcess` needs of a start method. The server reports on `sentinel`: the pid, and then each status."""

    DupFd = _Inherited

    def __init__(self, process: BaseProcess) -> None:
        self.returncode: int | None = None
        self.stopped_at: int | None = None
        self._fds: list[int] = []
        self.sentinel, report = os.pipe()
        self.close = weakref.finalize(self, os.close, self.sentinel)
        self.close.atexit = False
        with open(report, "wb"), open(shared_file("torchrl_ext-start"), "r+b") as parcel:
            self._pack(process, parcel)
            _server.fork([report, parcel.fileno(), resource_tracker.getfd() or -1, *self._fds])
        if not (answer := os.read(self.sentinel, NUMBER.size)):
            raise RuntimeError(_ENDED)
        (self.pid,) = NUMBER.unpack(answer)
        if self.pid < 0:
            raise OSError(-self.pid, os.strerror(-self.pid))
        os.set_blocking(self.sentinel, False)

    def _pack(self, process: BaseProcess, parcel: Any) -> None:
        """Into a file, so that a large spec does not keep the parent waiting for the child's imports."""
        limits = {kind: resource.getrlimit(kind) for kind in (resource.RLIMIT_FSIZE, resource.RLIMIT_AS)}
        environment = pickle.dumps((dict(os.environ), limits))
        parcel.write(NUMBER.pack(len(environment)) + environment)
        with _importable_main():
            preparation = spawn.get_preparation_data(process.name)
        context.set_spawning_popen(self)  # type: ignore[arg-type]
        try:
            reduction.dump(preparation, parcel)
            reduction.dump(process, parcel)
        finally:
            context.set_spawning_popen(None)
        parcel.flush()
        os.lseek(parcel.fileno(), 0, os.SEEK_SET)

    def duplicate_for_child(self, fd: int) -> int:
        self._fds.append(fd)
        return len(self._fds) - 1

    def poll(self) -> int | None:
        with suppress(BlockingIOError):
            while self.returncode is None:
                report = os.read(self.sentinel, NUMBER.size)
                if report:
                    self._note(NUMBER.unpack(report)[0])
                elif self.returncode is None:  # the server was killed, and nothing would end this child any more
                    server.kill(self.pid)
                    self.returncode = -signal.SIGKILL
        return self.returncode

    def _note(self, status: int) -> None:
        if os.WIFEXITED(status) or os.WIFSIGNALED(status):
            self.returncode = os.waitstatus_to_exitcode(status)
        else:
            self.stopped_at = time.monotonic_ns() if os.WIFSTOPPED(status) else None

    def wait(self, timeout: float | None = None) -> int | None:
        deadline = time.monotonic() + (math.inf if timeout is None else timeout)
        while self.poll() is None and (left := deadline - time.monotonic()) > 0:
            connection.wait([self.sentinel], min(left, 1))
        return self.returncode

    def terminate(self) -> None:
        if self.poll() is None:
            with suppress(ProcessLookupError):
                os.kill(self.pid, signal.SIGTERM)

    def kill(self) -> None:
        if self.poll() is None:
            server.kill(self.pid)


class WorkerProcess(BaseProcess):
    """Not a daemon, so that envs can start processes of their own. The server sees to it that it ends."""

    _start_method = None

    def _Popen(self, process: BaseProcess) -> Child:
        self.child = Child(process)
        return self.child

    def start(self) -> None:
        parent = multiprocessing.current_process()
        self.daemon, daemonic = False, parent.daemon
        if daemonic:  # it may have no children only because they could outlive it
            parent.daemon = False
        try:
            super().start()
        finally:
            if daemonic:
                parent.daemon = True


@contextmanager
def _importable_main() -> Iterator[None]:
    """A program read from stdin has a `__file__` that a child would fail to import."""
    main = vars(sys.modules["__main__"])
    hidden = {"__file__": main.pop("__file__")} if main.get("__file__") == "<stdin>" else {}
    try:
        yield
    finally:
        main.update(hidden)


os.register_at_fork(after_in_child=_server.forget)
