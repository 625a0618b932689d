"""Weights from a learner in another process: its handle, and the collector's thread that takes them."""

from __future__ import annotations

import os
import pickle
import shutil
import socket
import tempfile
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from torchrl_ext._os import NO_SIGPIPE
from torchrl_ext.collectors.parent.threads import start_thread
from torchrl_ext.collectors.parent.weights import flatten_weights
from torchrl_ext.collectors.protocol.weights import Weights, WeightStore

_LONGEST_TEMP_PATH = 64  # a socket's path has at most 104 bytes


class WeightSender:
    """Sends weights to one collector's workers, from any process on its machine. It can be pickled and forked."""

    def __init__(self, address: str) -> None:
        self._address, self._pid = address, os.getpid()
        self._lock = threading.Lock()
        self._store: WeightStore | None = None

    def __reduce__(self) -> Any:
        return WeightSender, (self._address,)

    def send(self, weights: Any) -> None:
        """Returns once the workers will use these weights, whole, from their next policy call on.

        Args:
            weights: a module like the collector's policy, a state dict or a tensordict, on any device.

        Raises:
            KeyError, ValueError: if a weight does not fit the policy. The workers then keep what they have.
            RuntimeError: if the collector has ended.
        """
        if not (flat := flatten_weights(weights, "")):
            raise ValueError("there are no weights to send")
        if self._pid != os.getpid():
            self._pid, self._lock, self._store = os.getpid(), threading.Lock(), None
        with self._lock:
            store, self._store = self._store or WeightStore(), None  # if this is interrupted, it may still be read
            region, _ = store.write(flat, held=())
            answer = b""
            with socket.socket(socket.AF_UNIX) as line, suppress(FileNotFoundError, ConnectionError):
                line.connect(self._address)
                socket.send_fds(line, [region.to_bytes(8, "little")], [store.fd])
                answer = b"".join(iter(lambda: line.recv(1 << 16), b""))
            self._store = store
        if not answer:
            raise RuntimeError("the collector has been shut down, or is not on this machine")
        if error := pickle.loads(answer):
            raise error


class WeightReceiver:
    """Listens in a directory that only this user can enter, and passes each set of weights to `take`."""

    def __init__(self, take: Callable[[Weights], None]) -> None:
        short = len(tempfile.gettempdir()) <= _LONGEST_TEMP_PATH
        self._directory = tempfile.mkdtemp(prefix="torchrl_ext-", dir=None if short else "/tmp")
        self.address = os.path.join(self._directory, "weights")
        self._take, self._closed = take, False
        self._store: WeightStore | None = None  # the latest sender's, whose pages are mapped already
        self._socket = socket.create_server(self.address, family=socket.AF_UNIX)
        start_thread(self._serve, "weights")

    def close(self) -> None:
        self._closed = True
        with socket.socket(socket.AF_UNIX) as line:
            line.connect_ex(self.address)  # ends the thread's wait
        shutil.rmtree(self._directory, ignore_errors=True)

    def _serve(self) -> None:
        with self._socket:
            while not self._closed:
                with suppress(ConnectionError), self._socket.accept()[0] as line:
                    message, fds, _, _ = socket.recv_fds(line, 8, 1)
                    if fds:
                        line.sendall(pickle.dumps(self._receive(fds[0], int.from_bytes(message, "little"))), NO_SIGPIPE)
        self._store = None

    def _receive(self, fd: int, region: int) -> Exception | None:
        if self._store and os.path.sameopenfile(fd, self._store.fd):
            os.close(fd)
        else:
            self._store = WeightStore(fd)
        try:
            self._take(self._store.read(region))
        except Exception as error:
            return error
        return None
