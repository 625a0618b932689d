"""Real copies of a storage: handing its content out, replacing it, and rewriting it in the current format."""

from __future__ import annotations

import shutil
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from torchrl_ext._os import fence
from torchrl_ext.replay.ingest import check_schema
from torchrl_ext.replay.settings import Window
from torchrl_ext.replay.store import format_1, recovery, writers
from torchrl_ext.replay.store.directory import FORMAT_VERSION, USERS, locked, locked_to_read
from torchrl_ext.replay.store.layout import files_for, pool_of, schema_of
from torchrl_ext.replay.store.log import StepLog

if TYPE_CHECKING:
    from torchrl_ext.replay.storage import SequenceStorage

_COPIED_COUNTERS = ("head", "tail", "holes", "count_from", "filled_from", "sampled", "top_weight")
_LOADING = 2**62  # for `dirty`: no step beyond the copy's head counts
_UPGRADED = "upgraded"  # a directory of files in format 2 that are to take the place of those in format 1


@locked_to_read
def export[T](storage: SequenceStorage, copy: Callable[[dict[str, Any], dict[str, np.ndarray]], T]) -> T:
    """Call `copy` with a description of the replay and views of what it has written. `restore` repairs them."""
    directory = storage.directory
    layout, arrays = storage.checked_layout(), {}
    header = {name: directory.manifest.get(name) for name in ("format_version", "storage", "window")}
    header["counters"] = {name: getattr(directory.counters, name) for name in _COPIED_COUNTERS}
    if layout and header["format_version"] == 1:
        arrays = format_1.read_arrays(directory)
    elif log := layout and storage.mapped_log():
        arrays = log.written()
    return copy({**header, "layout": layout}, arrays)


@locked
def restore(storage: SequenceStorage, header: dict[str, Any], arrays: Mapping[str, np.ndarray], name: Any) -> None:
    log, manifest, counters = storage.sound_log(), storage.directory.reload(), storage.directory.counters
    version, layout, saved = header["format_version"], header["layout"], header["counters"]
    if version > FORMAT_VERSION:
        raise ValueError(f"The copy has format version {version}: upgrade torchrl_ext")
    ours, theirs = (window and Window(**window) for window in (manifest.get("window"), header["window"]))
    if header["storage"] != manifest["storage"]:
        raise ValueError(f"The copy has storage {header['storage']}, this replay {manifest['storage']}")
    if ours != theirs and not (ours and theirs and ours.accepts(theirs)):
        raise ValueError(f"The copy has window {theirs}, this replay {ours}")
    if layout is not None:
        if version == 1:
            layout, arrays = format_1.upgrade(header, arrays)
        log = _room_for(storage, log, layout, arrays, {} if ours == theirs else {"window": header["window"]})
    # Ids are never reused: move the copy's by whole turns of the ring, past all given out here.
    shift = max(-((saved["tail"] - counters.head) // storage.max_size), 0) * storage.max_size
    counters.dirty = _LOADING
    counters.tail = saved["tail"] + shift
    fence()  # as in `StepLog._evict`
    counters.sampled, counters.top_weight = saved["sampled"], saved["top_weight"]
    counters.count_from, counters.filled_from = saved["count_from"] + shift, saved["filled_from"] + shift
    if log is not None and layout is not None:
        log.ids[:] = -1
        for key, array in arrays.items():
            log.arrays[key][: len(array)] = array
        moved = log.ids >= 0
        log.ids[moved] += shift
        log.checksums[moved] += shift
        head, holes = saved["head"] + shift, saved.get("holes", 0)
        recovery.verify(log, storage.directory, head, holes, name, seal=version == 1)
    counters.head = max(saved["head"] + shift, counters.tail)
    storage.sound_log()
    writers.forget_ended(storage.directory)


def _room_for(
    storage: SequenceStorage,
    log: StepLog | None,
    layout: dict[str, Any],
    arrays: Mapping[str, np.ndarray],
    entries: dict[str, Any],
) -> StepLog:
    """The log, if a copy of this layout fits it, with pools that are large enough."""
    shapes = {name: tuple(entry["shape"][1:]) for name, entry in layout["arrays"].items()}
    if shapes != {name: array.shape[1:] for name, array in arrays.items()}:
        raise ValueError("The copy is damaged: its arrays do not match its header")
    if log is None:
        storage.format(layout)
    elif any(layout[part] != log.layout[part] for part in ("keys", "groups", "stacks")):
        check_schema(schema_of(layout), log.schema)
        raise ValueError("The copy lays its keys out differently: load it into a new replay")
    sizes: dict[str, int] = {}
    for name, array in arrays.items():
        if (pool := pool_of(name)) and name != f"{pool}.rows":
            sizes |= files_for(layout, pool, len(array))
    return storage.change_files(sizes, **entries)


def upgrade(storage: SequenceStorage) -> None:
    """Rewrite the files in format 2. If that is cut short, the next handle takes it up. Needs the lock."""
    if storage.directory.anyone_in(USERS):
        raise RuntimeError(f"An older release of torchrl_ext is using {storage.path}: end that program first")
    for scratch in storage.path.glob(f".{_UPGRADED}-*"):
        shutil.rmtree(scratch)
    if not (storage.path / _UPGRADED).exists():
        storage.dumps(storage.path / _UPGRADED)
    layout = storage.unverified(storage.path / _UPGRADED).directory.manifest.get("layout")
    for name in layout["files"] if layout else ():
        if (file := storage.path / _UPGRADED / name).exists():
            file.replace(storage.path / name)
    storage.directory.record(format_version=FORMAT_VERSION, **({"layout": layout} if layout else {}))
    shutil.rmtree(storage.path / _UPGRADED)
