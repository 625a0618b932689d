"""A replay's directory: its manifest, its shared counters, and the locks by which processes see each other.

All locks are `flock`s, so the kernel frees them when their holder dies. Taking and freeing one orders memory.
"""

from __future__ import annotations

import ctypes
import errno
import fcntl
import json
import mmap
import multiprocessing.util
import os
import re
import shutil
import tempfile
import threading
import uuid
import weakref
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import wraps
from io import FileIO
from pathlib import Path
from typing import Any, cast

from torchrl_ext import _os
from torchrl_ext import _signals as signals

FORMAT_VERSION = 2
MANIFEST, COUNTERS, DATA = "manifest.json", "counters.bin", "data.bin"
_MUTEX = "turn.lock"
USERS, VERIFIED = "users.lock", "verified.lock"  # held by all handles; by those that came after the files' last check
_TEMPORARY_PREFIX = "torchrl_ext-replay-"
_NO_DATA = re.compile(r"(turn|users|verified|samplers|learners|writers|writer\.\d+)\.lock|(manifest|counters)\.draft")


class Counters(ctypes.Structure):
    """The content of counters.bin. A step's id is the value that `head` had when it was written."""

    _fields_ = (
        ("head", ctypes.c_int64),  # the next id
        ("tail", ctypes.c_int64),  # the oldest id still held
        ("dirty", ctypes.c_int64),  # set during a change, so still set if its author died; in a write, the new head
        ("generation", ctypes.c_int64),  # goes up before the layout or the size of a file changes
        ("count_from", ctypes.c_int64),  # write_count is head - count_from
        ("filled_from", ctypes.c_int64),  # head when the replay was last emptied
        ("tickets", ctypes.c_int64),  # random streams handed out
        ("audience", ctypes.c_int32),  # who has sampled so far: see Throttle
        ("holes", ctypes.c_int32),  # ids between tail and head whose steps were damaged
        ("sampled", ctypes.c_double),  # learning steps charged to samples_per_insert
        ("top_weight", ctypes.c_double),  # the highest priority ** alpha seen
    )


def locked[Method: Callable[..., Any]](method: Method, nests: bool = False) -> Method:
    """Run a method of something that has a `directory` with every other thread and process excluded.

    Signal handlers wait, since one may need a writer that needs the lock. A second Ctrl-C does not, so this is no
    context manager: it could strike as `__exit__` begins and leave the lock held.
    """

    @wraps(method)
    def run(owner: Any, *args: Any) -> Any:
        directory = owner.directory
        if nests and directory.is_locked_here():
            return directory.run_nested(method, owner, *args)
        directory.refuse_nesting()
        with signals.held():
            try:
                directory.acquire()
                result = method(owner, *args)
                directory.release()
            except BaseException:
                directory.release()
                with _os.explaining_limits():
                    raise
        return result

    return cast(Method, run)


def locked_to_read[Method: Callable[..., Any]](method: Method) -> Method:
    """`locked`, for a method that copes with a change left half done, and so may be called by a signal handler."""
    return locked(method, nests=True)


class Directory:
    """One handle on the directory. It pickles as a reference, and a forked child gets its own locks."""

    @_os.explaining_limits()
    def __init__(self, path: str | os.PathLike[str], identity: str | None = None) -> None:
        self.path = Path(path).expanduser().resolve()
        self._thread_lock: Any = threading.RLock()  # never taken twice, but it knows its owner
        self._leaving = False  # the thread lock's owner no longer needs the file's lock
        self._files: dict[str, FileIO] = {}  # the lock files that this handle has open, by name
        self._root: list[int] = []  # the directory's descriptor, which finds them also after a renaming
        try:
            self.manifest = _read_manifest(self.path)
            if identity not in (None, self.manifest["id"]):
                raise FileNotFoundError(f"{self.path} now belongs to another replay")
            self._arrange_release()
            self._root.append(os.open(self.path, os.O_RDONLY))
            if self.manifest["format_version"] == FORMAT_VERSION:  # or else any user is an older release
                self.join(USERS)
            self._files[_MUTEX] = self.open_file(_MUTEX)
            self.counters = Counters.from_buffer(self.map(COUNTERS, ctypes.sizeof(Counters), ctypes.sizeof(Counters)))
        except FileNotFoundError as error:
            if identity is None:
                raise
            raise FileNotFoundError(
                f"The files of this replay handle are gone ({error}). A pickled replay only refers to its "
                "files: create it with path= to keep them, or use dumps() or state_dict() for a real copy."
            ) from None
        _handles.add(self)
        multiprocessing.util.register_after_fork(self, Directory._arrange_release)  # it forgets finalizers

    @classmethod
    @_os.explaining_limits()
    def create(cls, path: str | os.PathLike[str] | None, **entries: Any) -> Directory:
        """A new directory whose manifest holds `entries`; with no path, one that goes with its last user."""
        if path is None:
            _sweep()
        where = Path(tempfile.mkdtemp(prefix=_TEMPORARY_PREFIX) if path is None else path)
        where = where.expanduser().resolve()
        where.mkdir(parents=True, exist_ok=True)
        refusal = FileExistsError(
            f"{where} is not empty. Use SequenceReplayBuffer.open(path) to go on with a replay "
            "that is stored there, or choose another path."
        )
        if not _is_vacant(where):
            raise refusal
        with _open_file(where / _MUTEX) as mutex, _open_file(where / USERS) as users:
            fcntl.flock(mutex, fcntl.LOCK_EX)
            if not _is_vacant(where) or _is_held(where / USERS):
                raise refusal
            where.chmod(0o700)
            _replace(where / COUNTERS, bytes(Counters(top_weight=1.0)), flush=path is not None)
            fcntl.flock(users, fcntl.LOCK_SH)
            identity = {"id": uuid.uuid4().hex, "temporary": str(where) if path is None else None}
            _write_manifest(where, {"format_version": FORMAT_VERSION, **identity, **entries})
            return cls(where)

    def __reduce__(self) -> tuple[Any, ...]:
        return Directory, (str(self.path), self.manifest["id"])

    def is_locked_here(self) -> bool:
        return self._thread_lock._is_owned()

    def refuse_nesting(self) -> None:
        if self.is_locked_here():
            raise RuntimeError(
                "A signal handler has interrupted a call to this replay, which it can then only measure or copy. "
                "Set a flag in the handler, and act on it in your loop."
            )

    def acquire(self) -> None:
        if self._files[_MUTEX].closed:
            raise FileNotFoundError(f"The replay in {self.path} was removed before this process was forked, or closed")
        self._thread_lock.acquire()
        self._leaving = False
        fcntl.flock(self._files[_MUTEX], fcntl.LOCK_EX)

    def release(self) -> None:
        """Give up as much of the lock as this thread holds."""
        if self.is_locked_here():
            self._leaving = True
            fcntl.flock(self._files[_MUTEX], fcntl.LOCK_UN)
            self._thread_lock.release()

    def run_nested(self, function: Callable[..., Any], *args: Any) -> Any:
        """For a signal handler. The call that it interrupted may be waiting for the file's lock, or have freed it."""
        try:
            fcntl.flock(self._files[_MUTEX], fcntl.LOCK_EX)
            return function(*args)
        finally:
            if self._leaving:
                fcntl.flock(self._files[_MUTEX], fcntl.LOCK_UN)

    def open_file(self, name: str, create: bool = True) -> FileIO:
        return _open_file(name, self._root[0], create)

    def remove_file(self, name: str) -> None:
        os.unlink(name, dir_fd=self._root[0])

    def join(self, role: str) -> FileIO:
        """Be seen in the lock file `role` until `leave` is called, the handle goes or the process dies."""
        file = self._files.get(role) or self._files.setdefault(role, self.open_file(role))
        fcntl.flock(file, fcntl.LOCK_SH)
        return file

    def leave(self, role: str) -> None:
        if file := self._files.pop(role, None):
            with file:
                fcntl.flock(file, fcntl.LOCK_UN)

    def anyone_in(self, role: str, create: bool = True) -> bool:
        return _is_held(role, self._root[0], create)

    def check_not_removed(self) -> None:
        if not os.fstat(self._files[_MUTEX].fileno()).st_nlink:
            raise FileNotFoundError(f"The replay in {self.path} has been removed, so its writers cannot be seen")

    def reload(self) -> dict[str, Any]:
        """The manifest as other handles have left it."""
        self.manifest = _read_manifest(self.path, self._root[0])
        return self.manifest

    def record(self, **entries: Any) -> None:
        """Add to the manifest, atomically. The caller has the lock."""
        if _read_manifest(self.path)["id"] != self.manifest["id"]:
            raise FileNotFoundError(f"{self.path} now belongs to another replay")
        _write_manifest(self.path, {**self.reload(), **entries})
        self.reload()

    def reserve(self, sizes: dict[str, int]) -> None:
        """Lengthen files, all or none, and give them their blocks: a mapped write to a full disk would be a SIGBUS."""
        with ExitStack() as stack:
            files = {name: stack.enter_context(self.open_file(name)).fileno() for name in sizes}
            had = {name: size for name in sizes if (size := os.fstat(files[name]).st_size) < sizes[name]}
            needed, free = sum(sizes[name] - had[name] for name in had), shutil.disk_usage(self._root[0]).free  # type: ignore[arg-type]
            try:
                if needed > free:
                    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
                for name in had:
                    _os.lengthen(files[name], had[name], sizes[name])
                    stack.enter_context(mmap.mmap(files[name], 0))  # fail while all can still be undone
            except OSError as error:
                for name, size in had.items():
                    os.ftruncate(files[name], size)
                    if not size:
                        self.remove_file(name)
                raise OSError(
                    error.errno,
                    f"{error.strerror}{_os.advice(error)}. The replay needs {needed} bytes ({needed / 1e9:.2f} GB) "
                    f"{'more ' * any(had.values())}in {self.path}, where {free} are free. Nothing was written or lost. "
                    "A smaller size, frame_stack or state_keys need less, and path= chooses the disk.",
                ) from None

    def map(self, name: str, size: int, least: int) -> mmap.mmap:
        """A whole file. One that was cut short is made `size` bytes long again, unless fewer than `least` are left."""
        with self.open_file(name, create=False) as file:
            if (found := os.fstat(file.fileno()).st_size) < least:
                raise ValueError(f"{self.path / name} is truncated or damaged: {found} bytes, not {size}")
            if found < size:
                self.reserve({name: size})
            mapped = mmap.mmap(file.fileno(), 0)
        # Huge pages save most page faults, but would waste reads on a file that memory cannot cache.
        if len(mapped) < _os.memory_bytes() // 2:
            _os.prefer_huge_pages(mapped)
        return mapped

    def _arrange_release(self) -> None:
        # Unlike weakref.finalize, this also runs when a child process ends, and after children are joined.
        arguments = (self.path, self._files, self._root, self.manifest["temporary"] == str(self.path))
        multiprocessing.util.Finalize(self, _release, arguments, exitpriority=-100)

    def _renew_in_child(self) -> None:
        # An inherited descriptor shares its lock with the parent, which is right only for the files that show users.
        self._thread_lock = threading.RLock()
        self._arrange_release()
        for role in self._files.keys() - {USERS, VERIFIED, _MUTEX}:
            self._files.pop(role).close()
        self._files[_MUTEX].close()
        if self._root:
            with suppress(FileNotFoundError):  # a new file would exclude nobody; `acquire` says what happened
                self._files[_MUTEX] = self.open_file(_MUTEX, create=False)


_handles: weakref.WeakSet[Directory] = weakref.WeakSet()


def _renew_handles() -> None:
    for handle in _handles:
        handle._renew_in_child()


os.register_at_fork(after_in_child=_renew_handles)


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A directory to fill, which then takes the place of `path`: nothing, or a replay that nobody uses."""
    if path.exists() and not _is_vacant(path):
        if not (path / MANIFEST).exists():
            raise FileExistsError(f"{path} is not empty, and holds no replay to overwrite")
        if _is_held(path / USERS):
            raise FileExistsError(f"{path} holds a replay that is in use")
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=f".{path.name}-", dir=path.parent) as scratch:
        yield Path(scratch, "new")
        if path.exists():
            path.rename(Path(scratch, "old"))
        Path(scratch, "new").rename(path)


def _is_vacant(path: Path) -> bool:
    """Empty, or left by a replay that was never written to."""
    names = {name for name in os.listdir(path) if not _NO_DATA.fullmatch(name)}
    return names in (set(), {COUNTERS}, {COUNTERS, MANIFEST})


def _open_file(path: Path | str, root: int | None = None, create: bool = True) -> FileIO:
    return FileIO(os.open(path, os.O_RDWR | (os.O_CREAT if create else 0), 0o600, dir_fd=root), "r+")


def _is_held(path: Path | str, root: int | None = None, create: bool = True) -> bool:
    """Whether anyone has locked this file. Without the mutex, another caller's attempt may count as that."""
    with _open_file(path, root, create) as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
        fcntl.flock(file, fcntl.LOCK_UN)  # closing is not enough if another thread has just forked
        return False


def _remove_if_unused(path: Path) -> None:
    with suppress(OSError), open(path / USERS, "rb") as users:
        fcntl.flock(users, fcntl.LOCK_EX | fcntl.LOCK_NB)
        shutil.rmtree(path)


def _release(path: Path, files: dict[str, FileIO], root: list[int], temporary: bool) -> None:
    for file in list(files.values()):
        file.close()
    if root:
        os.close(root.pop())
    if temporary:
        _remove_if_unused(path)


def _sweep() -> None:
    """Remove this user's temporary replays whose processes were all killed."""
    for path in Path(tempfile.gettempdir()).resolve().glob(f"{_TEMPORARY_PREFIX}*"):
        with suppress(OSError, ValueError):
            if path.lstat().st_uid == os.getuid() and _read_manifest(path)["temporary"] == str(path):
                _remove_if_unused(path)


def _checksum(manifest: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(manifest, sort_keys=True).encode())


def _read_manifest(path: Path, root: int | None = None) -> dict[str, Any]:
    file = path / MANIFEST
    try:
        with open(os.open(file if root is None else MANIFEST, os.O_RDONLY, dir_fd=root), "rb") as opened:
            manifest = json.load(opened)
        newer = manifest["format_version"] > FORMAT_VERSION
    except (FileNotFoundError, NotADirectoryError):
        raise FileNotFoundError(f"{path} holds no replay: it has no {MANIFEST}") from None
    except (ValueError, KeyError, TypeError) as error:
        raise ValueError(f"The manifest {file} is damaged: {error!r}") from None
    if newer:
        raise ValueError(
            f"{path} has format version {manifest['format_version']}, which is newer than version "
            f"{FORMAT_VERSION} that this torchrl_ext reads. Upgrade the package."
        )
    if manifest.pop("checksum", None) != _checksum(manifest):
        raise ValueError(f"The manifest {file} is damaged: its checksum does not match")
    return manifest


def _write_manifest(path: Path, manifest: dict[str, Any]) -> None:
    content = json.dumps({**manifest, "checksum": _checksum(manifest)}).encode()
    _replace(path / MANIFEST, content, flush=not manifest["temporary"])


def _replace(file: Path, content: bytes, flush: bool) -> None:
    draft = file.with_suffix(".draft")
    with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "wb") as out:
        out.write(content)
        if flush:  # or a power loss could leave it empty
            out.flush()
            os.fsync(out.fileno())
    draft.replace(file)
