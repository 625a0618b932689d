"""The process from which workers are forked, and which kills them when the parent has gone.

It is run as a script and imports only what it is told to, so that its children start at once and share those
modules' memory. It has a session of its own: signals to the parent's process group reach neither it nor them.
"""

from __future__ import annotations

import gc
import importlib
import json
import mmap
import os
import pickle
import resource
import select
import signal
import socket
import struct
import sys
import time
import traceback
from contextlib import suppress
from multiprocessing import resource_tracker, spawn, util
from typing import Any, NoReturn

NUMBER = struct.Struct("q")
FDS_AT_ONCE = 200  # a message can carry about 250
WARNINGS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)  # what schedulers send

inherited: list[int] = []  # in a child, the descriptors that were passed for it
_warnings = memoryview(mmap.mmap(-1, 8)).cast("q")  # how many this process has had, for its children to see
_warnings_known = [0]  # those before the latest fork, and those taken since


def was_warned_too(patience: float = 0.5) -> bool:
    """In a child that got a signal: whether the whole job is being signalled, process by process, as Slurm does."""
    if _warnings[0] == _warnings_known[0]:
        time.sleep(patience)
    return _warnings[0] != _warnings_known[0]


def take_warning() -> bool:
    """The same, but each signal to the job explains only one to this process."""
    warned = was_warned_too(0.1)
    _warnings_known[0] += warned
    return warned


def _skip_warnings() -> None:
    _warnings_known[0] = _warnings[0]


def _note_warning(*_: Any) -> None:
    _warnings[0] += 1


def _receive_fds(parent: socket.socket) -> list[int]:
    """Those for one child; none if the parent has gone."""
    header = parent.recv(NUMBER.size, socket.MSG_WAITALL)
    fds: list[int] = []
    while header and len(fds) < NUMBER.unpack(header)[0]:
        more = socket.recv_fds(parent, 1, FDS_AT_ONCE)[1]
        if not more:
            return []
        fds += more
    for fd in fds:
        os.set_inheritable(fd, False)
    return fds


def _report(pipe: int, number: int) -> None:
    with suppress(BrokenPipeError):
        os.write(pipe, NUMBER.pack(number))


def _reap(reports: dict[int, int]) -> None:
    """Tell the parent of each child that has ended, stopped or gone on."""
    while reports:
        pid, status = os.waitpid(-1, os.WNOHANG | os.WUNTRACED | os.WCONTINUED)
        if not pid:
            return
        if pid in reports:
            _report(reports[pid], status)
            if os.WIFEXITED(status) or os.WIFSIGNALED(status):
                os.close(reports.pop(pid))
                if status:  # its envs were not closed, and the parent may die before it sees to that
                    with suppress(ProcessLookupError, PermissionError):
                        os.killpg(pid, signal.SIGKILL)


def _become_child(parcel: int, tracker: int, fds: list[int], lifeline: int) -> NoReturn:
    code = 1
    try:
        os.setpgid(0, 0)
        signal.set_wakeup_fd(-1)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        os.register_at_fork(after_in_child=_skip_warnings)
        inherited[:] = fds
        with open(parcel, "rb", buffering=0, closefd=False) as file:
            environment, limits = pickle.loads(file.read(NUMBER.unpack(file.read(NUMBER.size))[0]))
        os.environ.clear()
        os.environ.update(environment)
        for kind, limit in limits.items():  # as the parent has them now
            with suppress(ValueError):  # a hard limit cannot be raised
                resource.setrlimit(kind, limit)
        resource_tracker._resource_tracker._fd = tracker  # type: ignore[attr-defined]
        code = spawn._main(parcel, lifeline)  # type: ignore[attr-defined]
        util._exit_function()  # type: ignore[attr-defined]  # frees locks and ends daemons; `os._exit` skips atexit
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(code)


def _serve(parent: socket.socket, reports: dict[int, int]) -> None:
    woken, wake = os.pipe()
    lifeline, held = os.pipe()  # by which multiprocessing tells a child whether its parent lives
    os.set_blocking(wake, False)
    signal.set_wakeup_fd(wake, warn_on_full_buffer=False)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    parent.sendall(b"\0")
    poll = select.poll()
    for fd in (parent.fileno(), woken):
        poll.register(fd, select.POLLIN)
    while True:
        ready = dict(poll.poll())
        if woken in ready:
            os.read(woken, 4096)
            _reap(reports)
        if parent.fileno() in ready:
            if not (fds := _receive_fds(parent)):
                return
            report, parcel, tracker, *passed = fds
            _skip_warnings()
            try:
                pid = os.fork()
            except OSError as error:
                pid = -(error.errno or 1)
            if pid == 0:
                for fd in (parent.detach(), woken, wake, held, report, *reports.values()):
                    os.close(fd)
                _become_child(parcel, tracker, passed, lifeline)
            _report(report, pid)
            if pid > 0:
                reports[pid] = fds.pop(0)
            for fd in fds:
                os.close(fd)


def main(parent_fd: str, path: str, *preloaded: str) -> None:
    for number in WARNINGS:
        signal.signal(number, _note_warning)
    with suppress(ValueError):  # macOS names no hard limit, and refuses that as the soft one
        resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    sys.path[:] = json.loads(path)
    sys.modules["torchrl_ext.collectors.backends.server"] = sys.modules[__name__]
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # asking whether CUDA is there must not break it for children
    for name in preloaded:
        with suppress(ImportError):  # an extra that is not installed
            importlib.import_module(name)
    gc.freeze()  # a collection in a child would copy every page that holds an object
    reports: dict[int, int] = {}  # for each child, the pipe on which the parent hears of it
    try:
        with suppress(ConnectionError):
            _serve(socket.socket(fileno=int(parent_fd)), reports)
    finally:
        for pid in reports:
            kill(pid)
    os._exit(0)


def kill(pid: int) -> None:
    """End a child and whatever its envs have started, even if it hangs holding the GIL."""
    for send in (os.kill, os.killpg):
        with suppress(ProcessLookupError, PermissionError):  # the latter is macOS's word for a group of zombies
            send(pid, signal.SIGKILL)


if __name__ == "__main__":
    main(*sys.argv[1:])
