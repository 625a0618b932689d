"""Workers as processes on this machine, forked from a server that has torch imported."""

from __future__ import annotations

import fcntl
import io
import multiprocessing
import os
import select
import signal
import sys
import time
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import count
from multiprocessing.connection import Connection, wait
from multiprocessing.reduction import DupFd, ForkingPickler
from multiprocessing.util import register_after_fork
from typing import Any

import cloudpickle
import torch

from torchrl_ext._private import is_shared_storage
from torchrl_ext.collectors import panel as p
from torchrl_ext.collectors.backends.base import Backend, Link
from torchrl_ext.collectors.job import CLOSE_REQUEST, Failure, Job
from torchrl_ext.collectors.shelf import Shelf, Weights
from torchrl_ext.collectors.worker import serve

_BUSY_GRACE_S = 0.2  # before a step or reset in progress is interrupted at shutdown
_MAX_REQUEST_BYTES = 1 << 30
_NO_GUARD = (
    "If your script makes the collector at its top level, move that under `if __name__ == '__main__':`, "
    "because each worker imports the script."
)


class ProcessBackend(Backend):
    def __init__(self) -> None:
        super().__init__()
        self.context = multiprocessing.get_context("forkserver")
        self.context.set_forkserver_preload(["torchrl_ext.collectors.backends.preload"])
        self.bell = _eventfd(self)
        # Nothing is ever written. Workers die when the last copy of the writing end closes: see _die_with_parent.
        self.lifeline, self._held_end = self.context.Pipe(duplex=False)
        register_after_fork(self._held_end, Connection.close)
        self._watched: tuple[list[ProcessLink], Any, dict[int, ProcessLink]] = ([], None, {})

    def start(self, job: Job) -> Link:
        return ProcessLink(job, self)

    def wait(self, links: Sequence[ProcessLink], timeout: float) -> None:
        if self._watched[0] != links:
            owners = {fd: link for link in links for fd in (link.connection.fileno(), link.process.sentinel)}
            self._watched = list(links), select.poll(), owners
            for fd in (self.bell, *owners):
                self._watched[1].register(fd, select.POLLIN)
        _, poll, owners = self._watched
        for fd, _ in poll.poll(1000 * timeout):
            if fd == self.bell:
                os.eventfd_read(fd)
            else:
                owners[fd].receive()

    def stop(self, links: Sequence[ProcessLink], timeout: float) -> None:
        for link in links:
            link.request(CLOSE_REQUEST)
        began = time.monotonic()
        for link in links:
            link.process.join(max(began + _BUSY_GRACE_S - time.monotonic(), 0))
        for link in links:
            if link.words[p.PHASE] not in (p.IDLE, p.CLOSE, p.WRITE):
                link.process.terminate()
        for link in links:
            link.process.join(max(began + 3 * _BUSY_GRACE_S - time.monotonic(), 0))
            if link.words[p.PHASE] in (p.CLOSE, p.WRITE):
                link.process.join(max(began + timeout - time.monotonic(), 0))
            link.end()
        self._watched = ([], None, {})


class ProcessLink(Link):
    def __init__(self, job: Job, backend: ProcessBackend) -> None:
        super().__init__(job, backend.layouts)
        self._alarm = _eventfd(self)
        self.connection, far_end = backend.context.Pipe(duplex=False)
        with far_end, open(os.memfd_create("torchrl_ext-job"), "wb") as parcel, _importable_main():
            fds = map(_Passed, (backend.lifeline.fileno(), self.panel.fd, self._alarm, backend.bell, backend.shelf.fd))
            arguments = (_Parcel(job, parcel), dict(os.environ), far_end, *fds)
            # Not a daemon, so that envs can start processes of their own.
            self.process = backend.context.Process(target=_main, args=arguments, name=f"worker {job.worker}")
            self.process.start()

    def wake(self) -> None:
        os.eventfd_write(self._alarm, 1)

    def post(self, pickled: bytes) -> None:
        if len(pickled) > _MAX_REQUEST_BYTES:
            raise ValueError(f"a request to a worker has {len(pickled):,} bytes; the limit is 1 GiB")
        p.write_sized(self.panel.fd, _request_at(self.words[p.CALLS]), pickled)

    def receive(self) -> None:
        alive = self.process.is_alive()
        try:
            while self.connection.poll():
                self.deliver(self.connection.recv())
        except (EOFError, OSError):
            alive = False
        if not alive and not self.failure:
            self.process.join(1)
            code = self.process.exitcode or 0
            how = f"was killed by {signal.Signals(-code).name}" if code < 0 else f"exited with code {code}"
            hint = f". {_NO_GUARD}" if code == 1 and not self.hello else ""
            self.failure = Failure(p.PHASES[self.words[p.PHASE]], f"its process {how}{hint}")

    def end(self) -> None:
        if self.process.exitcode != 0 and self.process.pid:
            with suppress(ProcessLookupError):
                os.killpg(self.process.pid, signal.SIGKILL)  # with whatever its envs started
            self.process.kill()
        self.process.join()
        self.process.close()
        self.connection.close()


def _request_at(number: int) -> int:
    """Requests lie in a far, sparse part of the panel's file: a pipe would fill up before a stuck worker."""
    return (1 << 43) + number % 8 * 2 * _MAX_REQUEST_BYTES


def _eventfd(owner: object) -> int:
    fd = os.eventfd(0)
    weakref.finalize(owner, os.close, fd).atexit = False
    return fd


@contextmanager
def _importable_main() -> Iterator[None]:
    """A program read from stdin has a `__file__` that a child would fail to import."""
    main = vars(sys.modules["__main__"])
    hidden = {"__file__": main.pop("__file__")} if main.get("__file__") == "<stdin>" else {}
    try:
        yield
    finally:
        main.update(hidden)


class _Passed:
    """A file descriptor as an argument of a process."""

    def __init__(self, fd: int) -> None:
        self.fd = fd

    def __reduce__(self) -> Any:
        return _detach, (DupFd(self.fd),)


def _detach(duplicate: Any) -> int:
    return duplicate.detach()


class _Parcel:
    """A job, pickled while its process starts: only then can locks, queues and shared tensors go along.

    It travels in a file, so that a large one does not keep the parent waiting for the child's imports.
    """

    def __init__(self, job: Job, file: io.BufferedWriter) -> None:
        self.job, self.file = job, file

    def __reduce__(self) -> Any:
        _SharingPickler(self.file).dump(self.job)
        self.file.flush()
        return _Passed(self.file.fileno()).__reduce__()


class _SharingPickler(cloudpickle.Pickler):
    _sharing = ForkingPickler(io.BytesIO()).dispatch_table

    def reducer_override(self, value: Any) -> Any:
        shared_tensor = type(value) in self._sharing and torch.is_tensor(value) and value.is_cpu and value.is_shared()
        if shared_tensor or type(value) is Connection or is_shared_storage(value):
            return self._sharing[type(value)](value)
        return super().reducer_override(value)


class _Port:
    def __init__(self, connection: Connection, panel: int, alarm: int, bell: int, shelf: int) -> None:
        self.panel, self._shelf = p.Panel(panel), Shelf(shelf)
        self._alarm, self._bell = alarm, bell
        self._connection, self._requests = connection, count()

    def send(self, message: Any) -> None:
        self._connection.send_bytes(cloudpickle.dumps(message))

    def receive(self) -> bytes:
        return p.read_sized(self.panel.fd, _request_at(next(self._requests)))

    def ring_bell(self) -> None:
        os.eventfd_write(self._bell, 1)

    def sleep(self) -> None:
        os.eventfd_read(self._alarm)

    @contextmanager
    def weights(self) -> Iterator[Weights]:
        with self._shelf.locked(write=False):
            yield self._shelf.read(self.panel.words[p.REGION])


def _main(parcel: int, environment: dict[str, str], connection: Connection, lifeline: int, *fds: int) -> None:
    _die_with_parent(lifeline)
    signal.signal(signal.SIGTERM, _exit_on_signal)
    os.environ.clear()
    os.environ.update(environment)
    with open(parcel, "rb") as file:
        file.seek(0)
        job = file.read()
    serve(job, _Port(connection, *fds))


def _exit_on_signal(number: int, _: Any) -> None:
    """Leave through `finally`, which closes the envs."""
    raise SystemExit(f"ended by {signal.Signals(number).name}")


def _die_with_parent(lifeline: int) -> None:
    """Have the kernel kill this process, and those it starts, when the parent's end of a pipe closes.

    That needs no thread, so it also ends a worker that hangs holding the GIL. The group of its own also keeps
    Ctrl-C from reaching the worker.
    """
    os.setpgid(0, 0)
    own = os.open(f"/proc/self/fd/{lifeline}", os.O_RDONLY | os.O_NONBLOCK)  # an open file has one owner
    fcntl.fcntl(own, fcntl.F_SETOWN, -os.getpid())
    fcntl.fcntl(own, fcntl.F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(own, fcntl.F_SETFL, os.O_ASYNC)
    if wait([lifeline], 0):
        os._exit(1)
