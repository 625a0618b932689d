"""Workers as processes on this machine."""

from __future__ import annotations

import io
import os
import pickle
import select
import signal
import socket
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from multiprocessing.reduction import DupFd
from typing import Any

import cloudpickle

from torchrl_ext._os import NO_SIGPIPE, advice
from torchrl_ext._private import is_shared_storage, sharing_reducer
from torchrl_ext.collectors.backends import server
from torchrl_ext.collectors.backends.launch import WorkerProcess, wait_for_server
from torchrl_ext.collectors.backends.server import NUMBER
from torchrl_ext.collectors.inference import server as inference
from torchrl_ext.collectors.protocol.channel import Backend, ParentChannel, WorkerHandle
from torchrl_ext.collectors.protocol.control import ControlBlock, Phase
from torchrl_ext.collectors.protocol.messages import WorkerSpec
from torchrl_ext.collectors.protocol.pickling import Pickler, is_shared
from torchrl_ext.collectors.protocol.weights import WeightStore
from torchrl_ext.collectors.worker.loop import serve

_BUSY_GRACE_S = 0.2  # before a step or reset in progress is interrupted at shutdown
_LONGEST_DEATH_S = 10.0  # a killed process can stay in the kernel, in a hung driver or network mount
_MAX_REQUEST_BYTES = 1 << 30
_READ_BYTES = 1 << 18
_SIGNALS = {own.value: own.name for own in signal.Signals}  # most real-time ones have no name
_NO_GUARD = (
    "If your script makes the collector at its top level, move that under `if __name__ == '__main__':`, "
    "because each worker imports the script."
)


class ProcessBackend(Backend):
    def __init__(self) -> None:
        wait_for_server()  # here, where Ctrl-C is not held back
        super().__init__()
        self._woken, self.wake_parent = _wake_up_pipe()
        # Workers introduce themselves at one end, and wait there while the inference process at the other restarts.
        self.door: tuple[socket.socket, ...] = ()

    def start(self, spec: WorkerSpec) -> WorkerHandle:
        if spec.served and not self.door:
            self.door = socket.socketpair()
        return ProcessHandle(spec, self)

    def wait(self, handles: Sequence[ProcessHandle], timeout: float) -> None:
        poll, owners = select.poll(), {}
        poll.register(self._woken, select.POLLIN)
        for handle in handles:
            for fd, events in handle.watched():
                poll.register(fd, events)
                owners[fd] = handle
        for fd, _ in poll.poll(1000 * timeout):
            if fd in owners:
                owners[fd].receive()
            else:
                self._woken.read(4096)

    def stop(self, handles: Sequence[ProcessHandle], timeout: float) -> None:
        began = time.monotonic()

        def wait_for(handle: ProcessHandle, seconds: float) -> None:
            handle.process.join(max(began + seconds - time.monotonic(), 0))

        with ExitStack() as ends:
            for handle in handles:
                ends.callback(handle.end)
                handle.ask_to_close()
            for handle in handles:
                wait_for(handle, _BUSY_GRACE_S)
            for handle in handles:
                if handle.control.is_busy:
                    handle.process.terminate()
            for handle in handles:
                wait_for(handle, 3 * _BUSY_GRACE_S)
                if handle.control.phase in (Phase.CLOSE, Phase.WRITE):
                    wait_for(handle, timeout)

    def close(self) -> None:
        super().close()
        self._woken.close()
        self.wake_parent.close()
        for end in self.door:
            end.close()


class ProcessHandle(WorkerHandle):
    """Messages go both ways through buffers here, so that a worker that is stuck halfway blocks nobody."""

    def __init__(self, spec: WorkerSpec, backend: ProcessBackend) -> None:
        super().__init__(spec, backend.layouts)
        self._inbox, self._outbox = bytearray(), bytearray()
        self._woken_at = 0  # the earliest wake-up to which there has been no sign of life
        self._woken, self._wake_worker = _wake_up_pipe()  # with both ends open here, no write can raise SIGPIPE
        self._socket, far_end = socket.socketpair()
        self._socket.setblocking(False)
        with far_end:
            fds = [own.fileno() for own in (far_end, self._woken, backend.wake_parent)]
            fds += [self.control.fd, backend.weight_store.fd]
            if backend.door:
                fds.append(backend.door[bool(spec.served)].fileno())
            args = inference.serve if spec.served else serve, _Parcel(spec, fds)
            self.process = WorkerProcess(target=_main, args=args, name=spec.name)
            self.process.start()

    def watched(self) -> list[tuple[int, int]]:
        events = select.POLLIN | (select.POLLOUT if self._outbox else 0)
        return [(self._socket.fileno(), events), (self.process.sentinel, select.POLLIN)]

    def wake(self) -> None:
        if self.control.last_sign >= self._woken_at:
            self._woken_at = time.monotonic_ns()
        if not self._wake_worker.closed:
            _wake(self._wake_worker)

    def frozen_since(self) -> int | None:
        ignored = self.control.phase is Phase.IDLE and self.control.last_sign < self._woken_at
        return self.process.child.stopped_at or (self._woken_at if ignored else None)

    def post(self, pickled: bytes) -> None:
        if len(pickled) > _MAX_REQUEST_BYTES:
            raise ValueError(f"a request to a worker has {len(pickled):,} bytes; the limit is 1 GiB")
        self._outbox += NUMBER.pack(len(pickled))
        self._outbox += pickled

    def receive(self) -> None:
        if self._socket.fileno() < 0:
            return
        alive = self.process.is_alive()  # first, so that its last words are read
        with suppress(BlockingIOError, ConnectionError):
            while self._outbox:
                del self._outbox[: self._socket.send(self._outbox, NO_SIGPIPE)]
                if self._outbox:
                    self.posted_at = time.monotonic_ns()
        with suppress(BlockingIOError, ConnectionError):
            while data := self._socket.recv(_READ_BYTES):
                self._inbox += data
            self.process.join(1)  # it has closed its end, and so is ending
            alive = False
        inbox = self._inbox
        while len(inbox) >= NUMBER.size and len(inbox) >= (end := NUMBER.size + NUMBER.unpack_from(inbox)[0]):
            message = inbox[NUMBER.size : end]
            del inbox[:end]
            self.deliver(pickle.loads(message))
        if not alive:
            code = self.process.exitcode or 0
            how = f"was killed by {_SIGNALS.get(-code, f'signal {-code}')}" if code < 0 else f"exited with code {code}"
            if code == 1 and not self.hello:  # before it could say why
                limit = advice(MemoryError())
                how += (f". If it ran out of memory{limit.replace(';', ':', 1)}" if limit else "") + f". {_NO_GUARD}"
            self.lost(f"its process {how}")

    def end(self) -> None:
        if self._socket.fileno() < 0:
            return
        if self.process.exitcode != 0:
            server.kill(self.process.child.pid)
        self.process.join(_LONGEST_DEATH_S)
        with suppress(Exception):
            self.receive()  # its ring may not have been announced yet
        if not self.process.is_alive():
            self.process.close()
        self._socket.close()
        self._wake_worker.close()
        self._woken.close()


def _wake_up_pipe() -> tuple[io.FileIO, io.FileIO]:
    woken, wake = os.pipe()
    os.set_blocking(wake, False)
    return io.FileIO(woken, "r"), io.FileIO(wake, "w")


def _wake(pipe: io.FileIO) -> None:
    """If the pipe is full, the other side has been woken already."""
    try:  # noqa: SIM105  (`suppress` would double the cost)
        pipe.write(b"\0")
    except BrokenPipeError:
        pass


class _Parcel:
    """A spec and descriptors, pickled while their process starts: only then can those, locks and shared tensors go."""

    def __init__(self, spec: WorkerSpec, fds: list[int]) -> None:
        self.spec, self.fds = spec, fds

    def __reduce__(self) -> Any:
        file = io.BytesIO()
        _SharingPickler(file, self.spec.arrival_device()).dump(self.spec)
        return list, ([bytearray(file.getbuffer()), *map(DupFd, self.fds)],)


class _SharingPickler(Pickler):
    def reducer_override(self, value: Any) -> Any:
        if (is_shared(value) or is_shared_storage(value)) and (reduce := sharing_reducer(value)):
            return reduce(value)
        return super().reducer_override(value)


class _Channel(ParentChannel):
    def __init__(
        self, messages: int, woken: int, wake_parent: int, control: int, weights: int, door: int | None = None
    ) -> None:
        self.control, self.weight_store, self.door = ControlBlock(control), WeightStore(weights), door
        self._socket, self.woken = socket.socket(fileno=messages), woken
        self._requests, self._wake_parent = self._socket.makefile("rb"), io.FileIO(wake_parent, "w")

    def send(self, message: Any) -> None:
        pickled = cloudpickle.dumps(message)
        self._socket.sendall(NUMBER.pack(len(pickled)) + pickled)

    def receive(self) -> bytes:
        return self._requests.read(NUMBER.unpack(self._requests.read(NUMBER.size))[0])

    def wake_parent(self) -> None:
        _wake(self._wake_parent)

    def sleep(self) -> None:
        if not os.read(self.woken, 4096):
            raise SystemExit("the parent has gone")
        self.control.beat()


def _main(run: Callable[[bytearray, Any], None], parcel: list[Any]) -> None:
    spec, *fds = parcel
    channel = _Channel(*(fd.detach() for fd in fds))
    for number in server.WARNINGS:
        signal.signal(number, partial(_on_signal, channel.control, os.getpid()))
    run(spec, channel)


def _on_signal(control: ControlBlock, worker_pid: int, number: int, _: Any) -> None:
    """Leave through `finally`, which closes the envs. What is sent to the whole job is the script's to act on."""
    if os.getpid() != worker_pid:  # a process that an env has forked, and may well end with a signal
        if control.closing or not server.take_warning():
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)
        return
    ends = control.is_busy if control.closing else not server.was_warned_too()
    if ends:
        raise SystemExit(f"ended by {_SIGNALS[number]}")
