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
from multiprocessing.reduction import DupFd
from multiprocessing.util import register_after_fork
from typing import Any

import cloudpickle

from torchrl_ext._private import is_shared_storage, sharing_reducer
from torchrl_ext.collectors.protocol import control as c
from torchrl_ext.collectors.protocol.channel import Backend, WorkerHandle
from torchrl_ext.collectors.protocol.messages import CLOSE_REQUEST, Failure, WorkerSpec
from torchrl_ext.collectors.protocol.pickling import Pickler, is_shared
from torchrl_ext.collectors.protocol.weights import Weights, WeightStore
from torchrl_ext.collectors.worker.loop import serve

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
        self.wake_parent_fd = _eventfd(self)
        # Nothing is ever written. Workers die when the last copy of the writing end closes: see _die_with_parent.
        self.lifeline, self._held_end = self.context.Pipe(duplex=False)
        register_after_fork(self._held_end, Connection.close)
        self._watched: tuple[list[ProcessHandle], Any, dict[int, ProcessHandle]] = ([], None, {})

    def start(self, spec: WorkerSpec) -> WorkerHandle:
        return ProcessHandle(spec, self)

    def wait(self, handles: Sequence[ProcessHandle], timeout: float) -> None:
        if self._watched[0] != handles:
            owners = {fd: handle for handle in handles for fd in (handle.connection.fileno(), handle.process.sentinel)}
            self._watched = list(handles), select.poll(), owners
            for fd in (self.wake_parent_fd, *owners):
                self._watched[1].register(fd, select.POLLIN)
        _, poll, owners = self._watched
        for fd, _ in poll.poll(1000 * timeout):
            if fd == self.wake_parent_fd:
                os.eventfd_read(fd)
            else:
                owners[fd].receive()

    def stop(self, handles: Sequence[ProcessHandle], timeout: float) -> None:
        for handle in handles:
            handle.request(CLOSE_REQUEST)
        began = time.monotonic()
        for handle in handles:
            handle.process.join(max(began + _BUSY_GRACE_S - time.monotonic(), 0))
        for handle in handles:
            if handle.words[c.PHASE] not in (c.IDLE, c.CLOSE, c.WRITE):
                handle.process.terminate()
        for handle in handles:
            handle.process.join(max(began + 3 * _BUSY_GRACE_S - time.monotonic(), 0))
            if handle.words[c.PHASE] in (c.CLOSE, c.WRITE):
                handle.process.join(max(began + timeout - time.monotonic(), 0))
            handle.end()
        self._watched = ([], None, {})


class ProcessHandle(WorkerHandle):
    def __init__(self, spec: WorkerSpec, backend: ProcessBackend) -> None:
        super().__init__(spec, backend.layouts)
        self._wake_worker = _eventfd(self)
        self.connection, far_end = backend.context.Pipe(duplex=False)
        with far_end, open(os.memfd_create("torchrl_ext-spec"), "wb") as parcel, _importable_main():
            fds = map(
                _Passed,
                (
                    backend.lifeline.fileno(),
                    self.control.fd,
                    self._wake_worker,
                    backend.wake_parent_fd,
                    backend.weight_store.fd,
                ),
            )
            arguments = (_Parcel(spec, parcel), dict(os.environ), far_end, *fds)
            # Not a daemon, so that envs can start processes of their own.
            self.process = backend.context.Process(target=_main, args=arguments, name=f"worker {spec.worker}")
            self.process.start()

    def wake(self) -> None:
        os.eventfd_write(self._wake_worker, 1)

    def post(self, pickled: bytes) -> None:
        if len(pickled) > _MAX_REQUEST_BYTES:
            raise ValueError(f"a request to a worker has {len(pickled):,} bytes; the limit is 1 GiB")
        c.write_sized(self.control.fd, _request_at(self.words[c.REQUESTS_SENT]), pickled)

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
            self.failure = Failure(c.PHASES[self.words[c.PHASE]], f"its process {how}{hint}")

    def end(self) -> None:
        if self.process.exitcode != 0 and self.process.pid:
            with suppress(ProcessLookupError):
                os.killpg(self.process.pid, signal.SIGKILL)  # with whatever its envs started
            self.process.kill()
        self.process.join()
        self.process.close()
        self.connection.close()


def _request_at(number: int) -> int:
    """Requests lie in a far, sparse part of the control block's file: a pipe would fill up before a stuck worker."""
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
    """A spec, pickled while its process starts: only then can locks, queues and shared tensors go along.

    It travels in a file, so that a large one does not keep the parent waiting for the child's imports.
    """

    def __init__(self, spec: WorkerSpec, file: io.BufferedWriter) -> None:
        self.spec, self.file = spec, file

    def __reduce__(self) -> Any:
        _SharingPickler(self.file).dump(self.spec)
        self.file.flush()
        return _Passed(self.file.fileno()).__reduce__()


class _SharingPickler(Pickler):
    def reducer_override(self, value: Any) -> Any:
        if (is_shared(value) or is_shared_storage(value)) and (reduce := sharing_reducer(value)):
            return reduce(value)
        return super().reducer_override(value)


class _Channel:
    def __init__(
        self, connection: Connection, control: int, wake_worker: int, wake_parent: int, weight_store: int
    ) -> None:
        self.control, self._weight_store = c.ControlBlock(control), WeightStore(weight_store)
        self._wake_worker, self._wake_parent = wake_worker, wake_parent
        self._connection, self._requests = connection, count()

    def send(self, message: Any) -> None:
        self._connection.send_bytes(cloudpickle.dumps(message))

    def receive(self) -> bytes:
        return c.read_sized(self.control.fd, _request_at(next(self._requests)))

    def wake_parent(self) -> None:
        os.eventfd_write(self._wake_parent, 1)

    def sleep(self) -> None:
        os.eventfd_read(self._wake_worker)

    @contextmanager
    def weights(self) -> Iterator[Weights]:
        with self._weight_store.locked(write=False):
            yield self._weight_store.read(self.control.words[c.REGION])


def _main(parcel: int, environment: dict[str, str], connection: Connection, lifeline: int, *fds: int) -> None:
    _die_with_parent(lifeline)
    signal.signal(signal.SIGTERM, _exit_on_signal)
    os.environ.clear()
    os.environ.update(environment)
    with open(parcel, "rb") as file:
        file.seek(0)
        spec = file.read()
    serve(spec, _Channel(connection, *fds))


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
