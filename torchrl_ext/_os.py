"""What differs between operating systems and processors. No other module asks which one it is on."""

from __future__ import annotations

import ctypes
import errno
import mmap
import os
import resource
import socket
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from threading import Lock

LINUX = sys.platform == "linux"
FORKS_AFTER_IMPORTS = LINUX  # macOS's system libraries, which torch loads, do not survive a fork
NO_SIGPIPE = getattr(socket, "MSG_NOSIGNAL", 0)  # a flag for `send`, in case the program has made SIGPIPE fatal

_LIMITS = {
    errno.EMFILE: (resource.RLIMIT_NOFILE, "open files", "-n"),
    errno.ETOOMANYREFS: (resource.RLIMIT_NOFILE, "open files", "-n"),
    errno.EFBIG: (resource.RLIMIT_FSIZE, "bytes in a file, shared memory included", "-f"),
    errno.ENOMEM: (resource.RLIMIT_AS, "bytes of address space", "-v"),
    errno.EAGAIN: (resource.RLIMIT_NPROC, "processes", "-u"),
}
_ZEROS = 1 << 20


def fence() -> None:
    """Make other processes see every earlier access to shared memory before any later one.

    Python has no such call. Releasing a lock and taking it again is a store-release and then a load-acquire, which
    Arm keeps in order with all around them; on x86 each is a locked instruction.
    """
    lock = Lock()
    lock.acquire()
    lock.release()
    lock.acquire()


def shared_file(name: str) -> int:
    """The descriptor of a file for sharing memory. It has no path, so it cannot outlive its users or fill /dev/shm."""
    if not LINUX:
        fd, path = tempfile.mkstemp(prefix=name)
        os.unlink(path)
        return fd
    fd = ctypes.CDLL(None, use_errno=True).memfd_create(name.encode(), 1)  # conda's Python lacks its own; 1 is CLOEXEC
    if fd < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return fd


def lengthen(fd: int, start: int, stop: int) -> None:
    """Give a file of `start` bytes its blocks up to `stop`, since a mapped write to a full disk would be a SIGBUS."""
    if LINUX:
        os.posix_fallocate(fd, start, stop - start)
        return
    while start < stop:
        start += os.pwrite(fd, bytes(min(stop - start, _ZEROS)), start)


def prefer_huge_pages(memory: mmap.mmap) -> None:
    if LINUX:
        with suppress(OSError):  # only advice, which a kernel may refuse
            memory.madvise(mmap.MADV_HUGEPAGE)


def memory_bytes() -> int:
    """The machine's memory, or the part of it that a container or a scheduler allows."""
    sizes = [os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")]
    if LINUX:
        with suppress(OSError):
            group = Path("/sys/fs/cgroup", Path("/proc/self/cgroup").read_text().rpartition("::/")[2].strip())
            files = [level / "memory.max" for level in (group, *group.parents)]
            sizes += [int(text) for file in files if file.exists() and (text := file.read_text().strip()).isdigit()]
    return min(sizes)


def advice(error: BaseException) -> str:
    """What to change, if one of the process's limits can have caused this error."""
    number = errno.ENOMEM if isinstance(error, MemoryError) else getattr(error, "errno", None)
    if number in _LIMITS:
        kind, unit, option = _LIMITS[number]
        if (most := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY:
            return f"; this process may have {most:,} {unit}, so raise `ulimit {option}`"
    return ""


def explained(error: BaseException) -> BaseException:
    """The error, or one like it that says which limit to raise."""
    text = "" if "ulimit" in str(error) else advice(error)
    if not text:
        return error
    better = (
        OSError(error.errno, f"{error.strerror}{text}") if isinstance(error, OSError) else MemoryError(f"{error}{text}")
    )
    better.__cause__ = error
    return better


@contextmanager
def explaining_limits() -> Iterator[None]:
    try:
        yield
    except (OSError, MemoryError) as error:
        raise explained(error)  # noqa: B904
