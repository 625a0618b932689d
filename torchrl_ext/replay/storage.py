"""`SequenceStorage`: a handle on the log, which maps, verifies and grows its files under the lock."""

from __future__ import annotations

import json
import math
import os
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
import torch
from tensordict import TensorDictBase
from torchrl.data.replay_buffers import Storage

from torchrl_ext._os import explaining_limits
from torchrl_ext._private import skip_collation
from torchrl_ext.batch import Key, to_torch
from torchrl_ext.replay import copies
from torchrl_ext.replay.indexing import read_steps
from torchrl_ext.replay.ingest import TD_ERROR, Steps, check_schema, steps_of, twins
from torchrl_ext.replay.joins import Source
from torchrl_ext.replay.runs import Runs
from torchrl_ext.replay.settings import Window, storage_settings
from torchrl_ext.replay.store import recovery, writers
from torchrl_ext.replay.store.directory import (
    COUNTERS,
    FORMAT_VERSION,
    USERS,
    VERIFIED,
    Directory,
    locked,
    locked_to_read,
    replacing,
)
from torchrl_ext.replay.store.layout import files_for, map_arrays, plan_layout
from torchrl_ext.replay.store.log import PreparedWrite, StepLog
from torchrl_ext.replay.store.pools import NeedsRoom
from torchrl_ext.replay.store.priorities import MOST_WEIGHT, check_priorities
from torchrl_ext.replay.transfer import Prefetcher, Spare, checked_device, hand_over, transfer_to
from torchrl_ext.replay.transitions import check_keys


@dataclass
class LocalState:
    """What a handle keeps for itself. A copy made by pickle or fork starts afresh."""

    pid: int = field(default_factory=os.getpid)
    source: Source = field(default_factory=Source)  # the sequences that its next write may continue
    chunk_steps: int = 1  # the size of its writes, if it is a paced writer
    window: Window | None = None  # of the sampler that was last found to fit
    ticket: int | None = None  # sets its draws apart from those of other handles
    batch_size: int = 0  # of its last sample
    spare: Spare = field(default_factory=dict)  # memory that samples of that size have given back
    evicted: int = 0  # the most steps that writers have evicted during one of its recent copies
    prefetcher: Prefetcher | None = None
    drawn: deque[TensorDictBase] = field(default_factory=lambda: deque(maxlen=8))  # see `get`


class SequenceStorage(Storage):
    """Steps in memory-mapped files, live in every process that the object is sent to.

    Use it with `SequenceSampler` and `SequenceWriter`. Indexing gives single steps without their `state_keys`:
    by position, oldest first, or by id if the index is a tensor or an array.

    Args:
        max_size: the steps held once it is full. The oldest go first.
        path: a new directory for the files. By default a temporary one, which goes with its last user.
        frame_stack: the number of frames in each stacked key, like `{"pixels": 4}`.
        state_keys: recurrent state, to keep only where a window can start.
        share_frames: return observations as overlapping views, which must not be written to.
        device: where samples go.
    """

    _compilable = False  # read by a stock writer, before it gets to the refusal in `set`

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
        self._use(Directory.create(path, storage=settings), share_frames, device)._arrive()

    @classmethod
    def open(cls, path: str | os.PathLike[str], *, share_frames: bool = False, device: Any = None) -> SequenceStorage:
        """A handle on the replay in `path`, or on the copy that a buffer's `dumps` made there.

        `share_frames` and `device` are as in the constructor.
        """
        storage = cls.unverified(path)
        storage.share_frames, storage.device = bool(share_frames), checked_device(device)
        return storage._arrive()

    @classmethod
    def unverified(cls, path: str | os.PathLike[str]) -> SequenceStorage:
        """A handle that leaves the files in `path` as they are, and is good only for inspecting and copying them."""
        path = Path(path).expanduser()
        if not (path / COUNTERS).exists() and (path / "storage").is_dir():
            path /= "storage"
        return cls.__new__(cls)._use(Directory(path), False, torch.device("cpu"))

    def _use(self, directory: Directory, share_frames: bool, device: torch.device) -> SequenceStorage:
        # Not the base class's constructor: its shared values hold locks that outlive a killed process.
        self.directory, self.share_frames, self.device = directory, bool(share_frames), device
        self.max_size = directory.manifest["storage"]["max_size"]
        self.checkpointer = None
        self.buffer: Any = None  # a buffer that is being built around this storage
        self._log: StepLog | None = None  # until the first write, by anyone
        self._generation: int | None = None  # of the files, when `_log` was mapped
        self._local = LocalState()
        return self

    @locked
    def _arrive(self) -> SequenceStorage:
        """The first handle of a run checks the files, which may have been copied, damaged or left by a power loss."""
        directory = self.directory
        if directory.reload()["format_version"] < FORMAT_VERSION:
            copies.upgrade(self)
        log, counters = self.mapped_log(), directory.counters
        if not directory.anyone_in(VERIFIED):
            if log:
                recovery.verify(log, directory, counters.head, counters.holes, self.path)
            counters.audience = 0  # this run's writers wait for its own learner
            writers.forget_ended(directory)
        directory.join(USERS)
        directory.join(VERIFIED)
        return self

    def __getstate__(self) -> dict[str, Any]:
        return {"directory": self.directory, "share_frames": self.share_frames, "device": self.device}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._use(state["directory"], state["share_frames"], state["device"])._arrive()

    def __deepcopy__(self, memo: dict[int, Any]) -> SequenceStorage:
        """A real copy, in a temporary directory."""
        return self._copy_to(None)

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
        counters = self.directory.counters
        return max(counters.head - counters.tail - counters.holes, 0)

    def has_windows(self) -> bool:
        """Whether there is anything to draw. Needs the lock."""
        return (log := self.sound_log()) is not None and not log.tree.is_empty()

    def sound_log(self) -> StepLog | None:
        """The log, repaired if a change was left half done; None before the first write. Needs the lock."""
        log = self.mapped_log()
        if log is not None and log.counters.dirty:
            recovery.repair(log)
        return log

    def mapped_log(self) -> StepLog | None:
        """`sound_log`, without the repair."""
        directory, counters = self.directory, self.directory.counters
        if self._generation != (generation := counters.generation):
            if layout := self.checked_layout():
                arrays = map_arrays(layout, directory.map)
                self._log = StepLog(layout, arrays, counters, Window(**directory.manifest["window"]))
            self._generation = generation
        return self._log

    def checked_layout(self) -> dict[str, Any] | None:
        """The manifest's layout, once the counters are seen to fit it."""
        layout, counters = self.directory.reload().get("layout"), self.directory.counters
        held, weighed = counters.head - counters.tail, 1 <= counters.top_weight <= MOST_WEIGHT
        in_range = 0 <= counters.tail < 2**61 and held <= (self.max_size if layout else 0)
        if not (in_range and weighed and math.isfinite(counters.sampled) and counters.audience in (0, 1, 2)):
            raise ValueError(f"{self.path / COUNTERS} is damaged: it does not match the manifest")
        return layout

    def change_files(self, sizes: dict[str, int], **entries: Any) -> StepLog:
        """Lengthen files to `sizes`, and add `entries` to the manifest. Every handle then maps them again."""
        self.directory.counters.generation += 1
        self.directory.reserve(sizes)
        if entries:
            self.directory.record(**entries)
        log = self.sound_log()
        assert log is not None
        return log

    def format(self, layout: dict[str, Any]) -> StepLog:
        """Make the files of `layout`. Needs the lock."""
        for file in self.path.glob("*.bin"):  # left by an attempt that was cut short
            if file.name != COUNTERS:
                file.unlink()
        return self.change_files(layout["files"], layout=layout)

    def attach(self, buffer: Any) -> None:
        """Called by a buffer under construction. `SequenceWriter` completes the job once it has a sampler."""
        skip_collation(buffer)
        self.buffer = buffer

    @locked
    def fix(self, name: str, settings: dict[str, Any]) -> dict[str, Any]:
        """Put `settings` into the manifest unless it has some of that `name`, and return those that it has."""
        if name not in self.directory.reload():
            self.directory.record(**{name: settings})
        return self.directory.manifest[name]

    def bind(self, window: Window) -> None:
        """Fix the windows, which decide what is kept of each step."""
        stored = Window(**(self.directory.manifest.get("window") or self.fix("window", asdict(window))))
        if not window.accepts(stored):
            raise ValueError(f"This storage is laid out for {stored}, not for {window}")

    def write(self, data: TensorDictBase, side_by_side: bool, weighed: bool) -> np.ndarray:
        """Append the real steps of `data`, and return their ids.

        With `side_by_side` it is one step of each env, and with `weighed` its "td_error" sets priorities.
        """
        steps = steps_of(data, side_by_side)
        if not (count := len(steps)):
            return np.arange(0)
        if TD_ERROR in steps.arrays and (alpha := self.directory.manifest["window"]["alpha"]):
            errors = to_torch(steps.arrays[TD_ERROR], steps.schema[TD_ERROR][0])
            check_priorities(errors.double().numpy(), alpha, repr(TD_ERROR[0]))
        log, source = self._log or self._log_for(steps), self.local.source
        check_schema(steps.schema, log.schema)
        head = self._append(log.prepare(steps, source, weighed), source)
        return np.arange(head - count, head)

    @locked
    def _log_for(self, steps: Steps) -> StepLog:
        if log := self.sound_log():
            return log
        manifest = self.directory.reload()
        if (window := Window(**manifest["window"])).gamma is not None:
            check_keys(steps.schema, window)
        states = [tuple(key) for key in manifest["storage"]["state_keys"]]
        Runs(steps, twins(steps.schema, states), Source(), window)  # a batch that is refused must not fix the keys
        return self.format(plan_layout(steps, manifest["storage"], window))

    @locked
    def _append(self, chunk: PreparedWrite, source: Source) -> int:
        log = self.sound_log()
        assert log is not None
        while True:
            try:
                log.append(chunk, source)
                return log.counters.head
            except NeedsRoom as need:
                sizes = files_for(log.layout, need.pool, need.rows)
            log = self.change_files(sizes)

    def get(self, index: Any) -> TensorDictBase:
        """The windows that the sampler has drawn as `index`, or else the single steps there.

        A stock buffer asks in two calls, between which a window could be evicted; so the sampler gathers the
        windows as it draws them, and leaves them here. An ensemble fetches them in parts.
        """
        if isinstance(index, torch.Tensor) and index.ndim:
            drawn = self.local.drawn
            for i, sample in enumerate(drawn):
                if torch.equal(sample.get("index")[: len(index)], index.to(sample.device)):
                    if len(index) == len(sample):
                        del drawn[i]
                        return sample
                    drawn[i] = sample[len(index) :]
                    return sample[: len(index)]
        return self.read(index, ())

    def __getitem__(self, index: Any) -> TensorDictBase:
        return self.read(index, ())

    @locked
    def read(self, index: Any, prefix: Key) -> TensorDictBase:
        """The steps at `index`, with the keys that start with `prefix`."""
        if (log := self.sound_log()) is None:
            raise IndexError("The replay is empty")
        return hand_over(read_steps(log, index, prefix, transfer_to(self.device, {}), self.directory.manifest["id"]))

    def set(self, *args: Any, **kwargs: Any) -> NoReturn:
        """Refused."""
        raise TypeError("Stored steps cannot be set or changed: a SequenceStorage needs a SequenceWriter")

    _bump_mutation_revision = set  # how a stock buffer ends set_, set_at_ and update_, which change a copy

    def register_save_hook(self, hook: Any) -> NoReturn:
        raise TypeError("A SequenceStorage is copied file by file, so it takes no save or load hooks")

    register_load_hook = register_save_hook

    @locked
    def contains(self, item: Any) -> Any:
        """Whether the position `item` is held; or for a tensor or an array, each of its ids."""
        if not isinstance(item, (torch.Tensor, np.ndarray)):
            return 0 <= item < len(self)
        ids = item if isinstance(item, np.ndarray) else item.numpy(force=True)
        held = log.holds(ids) if (log := self.sound_log()) else np.zeros(ids.shape, bool)
        return held if ids is item else torch.as_tensor(held).to(item.device)

    @locked
    def _empty(self) -> None:
        counters = self.directory.counters
        counters.dirty = 1
        counters.tail = counters.filled_from = counters.head
        counters.sampled, counters.top_weight, counters.holes = 0.0, 1.0, 0
        self.sound_log()

    def _copy_to(self, path: Path | None) -> SequenceStorage:
        manifest = self.directory.reload()
        entries = {name: manifest[name] for name in ("storage", "window", "buffer") if name in manifest}
        copy = SequenceStorage.__new__(SequenceStorage)
        copy._use(Directory.create(path, **entries), self.share_frames, self.device)._arrive()
        copies.export(self, lambda header, arrays: copies.restore(copy, header, arrays, self.path))
        return copy

    def state_dict(self) -> dict[str, Any]:
        """A copy in memory of the steps and their priorities."""

        def copy(header: dict[str, Any], arrays: dict[str, np.ndarray]) -> dict[str, Any]:
            tensors = {name: torch.from_numpy(array.copy()) for name, array in arrays.items()}
            return {"header": json.dumps(header), "arrays": tensors}

        return copies.export(self, copy)

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Replace the content with the copy in `state_dict`, for every handle on this replay."""
        arrays = {name: tensor.numpy(force=True) for name, tensor in state_dict.get("arrays", {}).items()}
        copies.restore(self, json.loads(state_dict["header"]), arrays, "The state dict")

    @explaining_limits()
    def dumps(self, path: str | os.PathLike[str]) -> None:
        """Copy the replay to the directory `path`, flushed to disk, in the place of an earlier copy."""
        with replacing(Path(path).expanduser().resolve()) as draft:
            self._copy_to(draft)
            for file in draft.iterdir():
                with open(file, "rb") as opened:
                    os.fsync(opened.fileno())

    def loads(self, path: str | os.PathLike[str]) -> None:
        """Replace the content with that of the replay in `path`, for every handle on this one."""
        source = SequenceStorage.unverified(path)
        if source.path != self.path:

            def load(header: dict[str, Any], arrays: dict[str, np.ndarray]) -> None:
                if (log := source._log) and len(self):  # while there is still something to lose
                    recovery.check(log, log.counters.head, log.counters.holes, source.path)
                copies.restore(self, header, arrays, source.path)

            copies.export(source, load)
