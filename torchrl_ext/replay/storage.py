"""`SequenceStorage`: a handle on the log, its locking, and real copies of it."""

from __future__ import annotations

import json
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, NoReturn, TypeVar

import numpy as np
import torch
from tensordict import TensorDictBase
from torch.utils.weak import WeakIdKeyDictionary
from torchrl.data.replay_buffers import Storage

from torchrl_ext._os import explaining_limits, fence
from torchrl_ext._private import skip_collation
from torchrl_ext.batch import nest
from torchrl_ext.replay.ingest import OpenEnds, Steps, check_schema
from torchrl_ext.replay.settings import Window, storage_settings
from torchrl_ext.replay.store import writers
from torchrl_ext.replay.store.directory import COUNTERS, DATA, Directory, locked, locked_to_read, replacing
from torchrl_ext.replay.store.layout import plan_layout, schema_of
from torchrl_ext.replay.store.log import PreparedWrite, StepLog
from torchrl_ext.replay.transfer import Prefetcher, Spare, checked_device, transfer_to
from torchrl_ext.replay.windows import gather_steps

_COPIED_COUNTERS = ("head", "tail", "count_from", "filled_from", "sampled", "top_weight")

Result = TypeVar("Result")


@dataclass
class LocalState:
    """What a handle keeps for itself. A copy made by pickle or fork starts afresh."""

    pid: int = field(default_factory=os.getpid)
    ends: OpenEnds = field(default_factory=OpenEnds)  # the sequences that its next write may continue
    chunk_steps: int = 1  # the size of its writes, if it is a paced writer
    ticket: int | None = None  # sets its draws apart from those of other handles
    batch_size: int = 0  # of its last sample
    spare: Spare = field(default_factory=dict)  # memory that samples of that size have given back
    evicted: int = 0  # the most steps that writers have evicted during one of its recent copies
    prefetcher: Prefetcher | None = None
    drawn: WeakIdKeyDictionary = field(default_factory=WeakIdKeyDictionary)  # index -> windows: see `get`


class SequenceStorage(Storage):
    """Steps in memory-mapped files, live in every process that the object is sent to.

    Use it with `SequenceSampler` and `SequenceWriter`. Indexing gives single steps, oldest first,
    without their `state_keys`. The arguments are those of `SequenceReplayBuffer`.
    """

    def __init__(
        self,
        max_size: int,
        *,
        path: str | os.PathLike[str] | None = None,
        frame_stack: Mapping[Any, int] | None = None,
        state_keys: Sequence[Any] | None = None,
        share_frames: bool = False,
        device: Any = None,
    ) -> None:
        settings, device = storage_settings(max_size, frame_stack, state_keys), checked_device(device)
        self._use(Directory.create(path, storage=settings), share_frames, device)

    @classmethod
    def open(cls, path: str | os.PathLike[str], *, share_frames: bool = False, device: Any = None) -> SequenceStorage:
        """A handle on the replay in `path`, or on the copy that a buffer's `dumps` made there."""
        path = Path(path).expanduser()
        if not (path / COUNTERS).exists() and (path / "storage").is_dir():
            path /= "storage"
        device = checked_device(device)
        storage = cls.__new__(cls)
        storage._use(Directory(path), share_frames, device)
        return storage

    def _use(self, directory: Directory, share_frames: bool, device: torch.device) -> None:
        # Not the base class's constructor: its shared values hold locks that outlive a killed process.
        self.directory, self.share_frames, self.device = directory, bool(share_frames), device
        self.max_size = directory.manifest["storage"]["max_size"]
        self.checkpointer = None
        self.buffer: Any = None  # a buffer that is being built around this storage
        self._log: StepLog | None = None  # until the first write, by anyone
        self._local = LocalState()
        self._arrive()

    @locked
    def _arrive(self) -> None:
        self.sound_log()  # reports damage now, not at first use
        if self.directory.opened_alone:
            self.directory.opened_alone = False
            self.directory.counters.audience = 0  # this run's writers wait for its own learner
            writers.forget_ended(self.directory)

    def __getstate__(self) -> tuple[Any, ...]:
        return self.directory, self.share_frames, self.device

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self._use(*state)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.max_size}, path={str(self.path)!r})"

    @property
    def path(self) -> Path:
        return self.directory.path

    @property
    def write_count(self) -> int:
        return self.directory.counters.head - self.directory.counters.count_from

    @property
    def local(self) -> LocalState:
        if self._local.pid != os.getpid():
            self._local = LocalState()
        return self._local

    @locked_to_read
    def __len__(self) -> int:
        return max(self.directory.counters.head - self.directory.counters.tail, 0)

    @locked
    def has_windows(self) -> bool:
        return (log := self.sound_log()) is not None and not log.tree.is_empty()

    def sound_log(self) -> StepLog | None:
        """The log, repaired if a change was left half done; None before the first write. Needs the lock."""
        log = self._mapped_log()
        if log is not None and log.counters.dirty:
            log.repair()
        return log

    def _mapped_log(self) -> StepLog | None:
        directory, counters = self.directory, self.directory.counters
        if self._log is None and (counters.formatted or "layout" in directory.manifest):
            layout = directory.reload().get("layout")
            in_range = counters.tail >= 0 and counters.head - counters.tail <= self.max_size
            if counters.formatted != 1 or not in_range or (layout is None and counters.head > counters.tail):
                raise ValueError(f"{self.path / COUNTERS} is damaged: it does not match the manifest")
            if layout is not None:
                data = directory.map(DATA, layout["bytes"])
                self._log = StepLog(layout, data, counters, Window(**directory.manifest["window"]))
        return self._log

    def _format(self, layout: dict[str, Any]) -> StepLog:
        self.directory.reserve(layout["bytes"])
        self.directory.counters.formatted = 1
        self.directory.record(layout=layout)
        log = self.sound_log()
        assert log is not None
        return log

    def attach(self, buffer: Any) -> None:
        """Called by a buffer under construction. `SequenceWriter` completes the job once it has a sampler."""
        skip_collation(buffer)
        self.buffer = buffer

    @locked
    def fix(self, name: str, settings: dict[str, Any]) -> dict[str, Any]:
        """Put settings into the manifest unless it has them, and return those that it has."""
        if name not in self.directory.reload():
            self.directory.record(**{name: settings})
        return self.directory.manifest[name]

    def bind(self, window: Window) -> None:
        """Fix the windows, which decide what is kept of each step."""
        if (stored := Window(**self.fix("window", asdict(window)))) != window:
            raise ValueError(f"This storage is laid out for {stored}, not for {window}")

    def write(self, steps: Steps) -> range:
        """Append steps, and return their ids."""
        log = self._log or self._log_for(steps)
        check_schema(steps.schema, log.schema)
        head = self._append(log, log.prepare(steps))
        return range(head - len(steps), head)

    @locked
    def _log_for(self, steps: Steps) -> StepLog:
        manifest = self.directory.reload()
        return self.sound_log() or self._format(plan_layout(steps, manifest["storage"], Window(**manifest["window"])))

    @locked
    def _append(self, log: StepLog, chunk: PreparedWrite) -> int:
        self.sound_log()
        log.append(chunk, self.local.ends)
        return log.counters.head

    def get(self, index: Any) -> TensorDictBase:
        # A stock buffer asks in two calls, between which a window could be evicted; so the sampler
        # gathers the windows as it draws them, and leaves them here under their index.
        if isinstance(index, torch.Tensor) and index in self.local.drawn:
            return self.local.drawn.pop(index)
        return self._steps_at(index)

    @locked
    def _steps_at(self, index: Any) -> TensorDictBase:
        if (log := self.sound_log()) is None:
            raise IndexError("The replay is empty")
        ids, transfer = range(log.counters.tail, log.counters.head), transfer_to(self.device, {})
        if isinstance(index, slice):
            chosen = np.arange(ids[index].start, ids[index].stop, ids[index].step)
        else:
            chosen = np.vectorize(ids.__getitem__, otypes=[np.int64])(torch.as_tensor(index).cpu())
        with transfer.underway():
            leaves = gather_steps(log, chosen.reshape(-1) % log.size, transfer)
        return nest(leaves, (chosen.size,), log.groups, timed=False, device=transfer.device).reshape(chosen.shape)

    def set(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError("Stored steps cannot be set or changed: a SequenceStorage needs a SequenceWriter")

    _bump_mutation_revision = set  # how a stock buffer ends set_, set_at_ and update_, which change a copy

    def contains(self, item: Any) -> Any:
        return (item >= 0) & (item < len(self))

    @locked
    def _empty(self) -> None:
        counters = self.directory.counters
        counters.dirty = 1
        counters.tail = counters.filled_from = counters.head
        counters.sampled, counters.top_weight = 0.0, 1.0
        self.sound_log()

    @locked
    def restart_write_count(self) -> None:
        self.directory.counters.count_from = self.directory.counters.head

    @locked_to_read
    def _export(self, copy: Callable[[dict[str, Any], dict[str, np.ndarray]], Result]) -> Result:
        """Call `copy` with a description of the replay and views of what it has written. `_restore` repairs them."""
        log, manifest = self._mapped_log(), self.directory.reload()
        header = {name: manifest.get(name) for name in ("format_version", "storage", "window")}
        header["counters"] = {name: getattr(self.directory.counters, name) for name in _COPIED_COUNTERS}
        header["layout"] = log and log.layout
        return copy(header, log.written() if log else {})

    @locked
    def _restore(self, header: dict[str, Any], arrays: Mapping[str, np.ndarray]) -> None:
        log, manifest, counters = self.sound_log(), self.directory.reload(), self.directory.counters
        for name in ("format_version", "storage", "window"):
            if header[name] != manifest.get(name):
                raise ValueError(f"The copy has {name} {header[name]}, this replay {manifest.get(name)}")
        if (layout := header["layout"]) is not None:
            if log is not None and layout != log.layout:
                check_schema(schema_of(layout), log.schema)
                raise ValueError("The copy lays its keys out differently: load it into a new replay")
            log = log or self._format(layout)
            shapes = {name: array.shape[1:] for name, array in arrays.items()}
            if shapes != {name: array.shape[1:] for name, array in log.written().items()}:
                raise ValueError("The copy is damaged: its arrays do not match its header")
        # Ids are never reused: move the copy's by whole turns of the ring, past all given out here.
        saved = header["counters"]
        shift = max(-((saved["tail"] - counters.head) // self.max_size), 0) * self.max_size
        counters.dirty = 1
        counters.tail = saved["tail"] + shift
        fence()  # as in `StepLog._evict`
        if log is not None:
            for name, array in arrays.items():
                log.arrays[name][: len(array)] = array
        counters.sampled, counters.top_weight = saved["sampled"], saved["top_weight"]
        for name in ("count_from", "filled_from", "head"):
            setattr(counters, name, saved[name] + shift)
        self.sound_log()
        writers.forget_ended(self.directory)

    def state_dict(self) -> dict[str, Any]:
        """A copy in memory of the steps and their priorities."""

        def copy(header: dict[str, Any], arrays: dict[str, np.ndarray]) -> dict[str, Any]:
            copies = {name: torch.from_numpy(array.copy()) for name, array in arrays.items()}
            return {"header": json.dumps(header), "arrays": copies}

        return self._export(copy)

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Replace the content, for every handle on this replay."""
        arrays = {name: tensor.numpy(force=True) for name, tensor in state_dict.get("arrays", {}).items()}
        self._restore(json.loads(state_dict["header"]), arrays)

    @explaining_limits()
    def dumps(self, path: str | os.PathLike[str]) -> None:
        """Copy the replay to a directory, flushed to disk, in the place of an earlier copy."""
        with replacing(Path(path).expanduser().resolve()) as draft:
            manifest, copy = self.directory.reload(), SequenceStorage.__new__(SequenceStorage)
            entries = {name: manifest[name] for name in ("storage", "window", "buffer") if name in manifest}
            copy._use(Directory.create(draft, **entries), False, torch.device("cpu"))
            self._export(copy._restore)
            for file in draft.iterdir():
                with open(file, "rb") as opened:
                    os.fsync(opened.fileno())

    def loads(self, path: str | os.PathLike[str]) -> None:
        """Replace the content with that of the replay in `path`, for every handle on this one."""
        source = SequenceStorage.open(path)
        if source.path != self.path:
            source._export(self._restore)
