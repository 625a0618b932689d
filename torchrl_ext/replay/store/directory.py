"""A replay's directory: its manifest, its shared counters, and the locks by which processes see each other.

All locks are `flock`s, so the kernel frees them when their holder dies.
"""

from __future__ import annotations

import ctypes
import errno
import fcntl
import json
import mmap
import multiprocessing.util
import os
import shutil
import tempfile
import threading
import uuid
import weakref
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

FORMAT_VERSION = 1
MANIFEST, COUNTERS, DATA = "manifest.json", "counters.bin", "data.bin"
_TEMPORARY_PREFIX = "torchrl_ext-replay-"
_LOCKS = ("turn", "users", "writers", "samplers", "learners")


class Counters(ctypes.Structure):
    """The content of counters.bin. A step's id is the value that `head` had when it was written."""

    _fields_ = (
        ("head", ctypes.c_int64),  # the next id
        ("tail", ctypes.c_int64),  # the oldest id still held
        ("dirty", ctypes.c_int64),  # set during a change, so still set if its author died
        ("formatted", ctypes.c_int64),  # data.bin is reserved: look for a layout in the manifest
        ("count_from", ctypes.c_int64),  # write_count is head - count_from
        ("filled_from", ctypes.c_int64),  # head when the replay was last emptied
        ("tickets", ctypes.c_int64),  # random streams handed out
        ("audience", ctypes.c_int64),  # who has sampled so far: see Throttle
        ("sampled", ctypes.c_double),  # learning steps charged to samples_per_insert
        ("top_weight", ctypes.c_double),  # the highest priority ** alpha seen
    )


class Directory:
    """One handle on the directory. It pickles as a reference, and a forked child gets its own locks."""

    def __init__(self, path: str | os.PathLike[str], identity: str | None = None) -> None:
        self.path = Path(path).expanduser().resolve()
        self.local: dict[str, Any] = {}  # whatever must not pass to another process
        self._thread_lock = threading.Lock()
        self._fds: dict[str, int] = {}
        self._roles: set[int] = set()
        try:
            self.manifest = _read_manifest(self.path)
            if identity not in (None, self.manifest["id"]):
                raise FileNotFoundError(f"{self.path} now belongs to another replay")
            self.opened_alone = not _is_held(self.path, "users")
            self._arrange_release()
            self._fds["users"] = _hold(self.path, "users")
            self._fds["turn"] = _open_lock(self.path, "turn")
            self.counters = Counters.from_buffer(self.map(COUNTERS, ctypes.sizeof(Counters)))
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
        with open(_open_lock(where, "turn")) as turn:
            fcntl.flock(turn, fcntl.LOCK_EX)
            if not _is_vacant(where) or _is_held(where, "users"):
                raise refusal
            where.chmod(0o700)
            for name in _LOCKS:
                os.close(_open_lock(where, name))
            _replace(where / COUNTERS, bytes(Counters(top_weight=1.0)))
            identity = {"id": uuid.uuid4().hex, "temporary": str(where) if path is None else None}
            with open(_hold(where, "users")):
                _write_manifest(where, {"format_version": FORMAT_VERSION, **identity, **entries})
                return cls(where)

    def __reduce__(self) -> tuple[Any, ...]:
        return Directory, (str(self.path), self.manifest["id"])

    @contextmanager
    def lock(self) -> Iterator[None]:
        """Exclude every other thread and process. Not reentrant."""
        with self._thread_lock:
            try:
                fcntl.flock(self._fds["turn"], fcntl.LOCK_EX)
                yield
            finally:
                fcntl.flock(self._fds["turn"], fcntl.LOCK_UN)

    def join(self, role: str) -> int:
        """Be seen in `role` until `leave` is called with the result, the handle goes or the process dies."""
        self._roles.add(token := _hold(self.path, role))
        return token

    def leave(self, token: int) -> None:
        if token in self._roles:
            self._roles.remove(token)
            os.close(token)

    def anyone_in(self, role: str) -> bool:
        return _is_held(self.path, role)

    def reload(self) -> dict[str, Any]:
        """The manifest as other handles have left it."""
        manifest = _read_manifest(self.path)
        if manifest["id"] != self.manifest["id"]:
            raise FileNotFoundError(f"{self.path} now belongs to another replay")
        self.manifest = manifest
        return manifest

    def record(self, **entries: Any) -> None:
        """Add to the manifest, atomically. The caller has the lock."""
        _write_manifest(self.path, {**self.reload(), **entries})
        self.reload()

    def reserve(self, size: int) -> None:
        """Create data.bin with all its blocks, since a mapped write to a full disk would be a SIGBUS."""
        file = self.path / DATA
        file.unlink(missing_ok=True)
        free = shutil.disk_usage(self.path).free
        try:
            if size > free:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            with open(os.open(file, os.O_RDWR | os.O_CREAT, 0o600), "wb") as data:
                os.posix_fallocate(data.fileno(), 0, size)
        except OSError as error:
            file.unlink(missing_ok=True)
            raise OSError(
                error.errno,
                f"{error.strerror}: the replay needs {size} bytes ({size / 1e9:.2f} GB) in {self.path}, "
                f"where {free} are free. Choose another path=, a smaller size, frame_stack or state_keys.",
            ) from None

    def map(self, name: str, size: int) -> mmap.mmap:
        with open(self.path / name, "r+b") as file:
            if (found := os.fstat(file.fileno()).st_size) != size:
                raise ValueError(f"{self.path / name} is truncated or damaged: {found} bytes, not {size}")
            mapped = mmap.mmap(file.fileno(), size)
        # Huge pages save most page faults, but would waste reads on a file that memory cannot cache.
        if size < os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE // 2:
            with suppress(OSError):  # only advice, which a kernel may refuse
                mapped.madvise(mmap.MADV_HUGEPAGE)
        return mapped

    def _arrange_release(self) -> None:
        # Unlike weakref.finalize, this also runs when a child process ends, and after children are joined.
        arguments = (self.path, self._fds, self._roles, self.manifest["temporary"] == str(self.path))
        multiprocessing.util.Finalize(self, _release, arguments, exitpriority=-100)

    def _renew_in_child(self) -> None:
        # An inherited descriptor shares its lock with the parent, which is right only for "users".
        self._thread_lock = threading.Lock()
        self.local = {}
        self._arrange_release()
        while self._roles:
            os.close(self._roles.pop())
        if (inherited := self._fds.get("turn")) is not None:
            self._fds["turn"] = os.open(f"/proc/self/fd/{inherited}", os.O_RDWR)
            os.close(inherited)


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
        if _is_held(path, "users"):
            raise FileExistsError(f"{path} holds a replay that is in use")
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=f".{path.name}-", dir=path.parent) as scratch:
        yield Path(scratch, "new")
        if path.exists():
            path.rename(Path(scratch, "old"))
        Path(scratch, "new").rename(path)


def _is_vacant(path: Path) -> bool:
    """Empty, or left by a replay that was never written to."""
    return set(os.listdir(path)) <= {MANIFEST, COUNTERS, *(f"{name}.lock" for name in _LOCKS)} and (
        not (path / MANIFEST).exists() or (path / COUNTERS).exists()
    )


def _open_lock(path: Path, name: str) -> int:
    return os.open(path / f"{name}.lock", os.O_RDWR | os.O_CREAT, 0o600)


def _hold(path: Path, name: str) -> int:
    fcntl.flock(fd := _open_lock(path, name), fcntl.LOCK_SH)
    return fd


def _is_held(path: Path, name: str) -> bool:
    with open(_open_lock(path, name), "rb", buffering=0) as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
        fcntl.flock(file, fcntl.LOCK_UN)  # closing is not enough if another thread has just forked
        return False


def _remove_if_unused(path: Path) -> None:
    with suppress(OSError), open(path / "users.lock", "rb") as users:
        fcntl.flock(users, fcntl.LOCK_EX | fcntl.LOCK_NB)
        shutil.rmtree(path)


def _release(path: Path, fds: dict[str, int], roles: set[int], temporary: bool) -> None:
    for fd in (*fds.values(), *roles):
        os.close(fd)
    fds.clear()
    roles.clear()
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


def _read_manifest(path: Path) -> dict[str, Any]:
    file = path / MANIFEST
    try:
        manifest = json.loads(file.read_bytes())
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
    _replace(path / MANIFEST, json.dumps({**manifest, "checksum": _checksum(manifest)}).encode())


def _replace(file: Path, content: bytes) -> None:
    draft = file.with_suffix(".draft")
    with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "wb") as out:
        out.write(content)
    draft.replace(file)
