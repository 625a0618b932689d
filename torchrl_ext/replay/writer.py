"""`SequenceWriter`: appends the real steps of batches."""

from __future__ import annotations

from functools import partial
from pathlib import Path
from typing import Any

from tensordict import TensorDictBase
from torchrl.data.replay_buffers import Writer

from torchrl_ext._private import has_sample_unit, pins_memory
from torchrl_ext.batch import to_torch
from torchrl_ext.replay.ingest import TD_ERROR, steps_of
from torchrl_ext.replay.sampler import SequenceSampler
from torchrl_ext.replay.storage import SequenceStorage
from torchrl_ext.replay.store.priorities import check_priorities


class SequenceWriter(Writer):
    """Writes `[..., time]` batches to a `SequenceStorage`: drops bubbles, undoes cuts and links episodes.

    It has no state of its own. The cursor is in the storage's files.
    """

    storage: SequenceStorage

    def register_storage(self, storage: SequenceStorage) -> None:
        """Called last when a buffer is built, so this is where the three parts meet."""
        if not isinstance(storage, SequenceStorage):
            raise TypeError(f"A SequenceWriter needs a SequenceStorage, got {type(storage).__name__}")
        super().register_storage(storage)
        self.storage = storage
        buffer, storage.buffer = storage.buffer, None
        if buffer is not None:
            if not isinstance(buffer.sampler, SequenceSampler):
                raise TypeError(f"A SequenceStorage needs a SequenceSampler, got {buffer.sampler!r}")
            if has_sample_unit(buffer):
                raise TypeError("A SequenceSampler draws whole windows, so it cannot go with a sample_unit")
            buffer.sampler.dense = pins_memory(buffer)
            storage.bind(buffer.sampler.window)
            if not hasattr(buffer, "wait_to_write"):  # the stock method would ignore this sampler
                buffer.update_tensordict_priority = partial(update_tensordict_priority, buffer)
        if "window" not in storage.directory.manifest:
            raise TypeError("Pass SequenceStorage, SequenceSampler and SequenceWriter to one replay buffer")

    def extend(self, data: TensorDictBase) -> None:
        """Returns no index: a stock buffer would write it into the batch and take it for windows."""
        write(self.storage, data)

    def add(self, data: TensorDictBase) -> None:
        """One step of each env."""
        write(self.storage, data, side_by_side=True)

    @property
    def _write_count(self) -> int:
        return self.storage.write_count

    def _empty(self, empty_write_count: bool = True) -> None:
        if empty_write_count:
            self.storage.restart_write_count()

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Nothing to load."""

    def dumps(self, path: str | Path) -> None:
        """Nothing to save."""

    def loads(self, path: str | Path) -> None:
        """Nothing to load."""


def write(storage: SequenceStorage, data: TensorDictBase, side_by_side: bool = False, weighed: bool = True) -> range:
    """Append the real steps of `data`, and return their ids."""
    steps = steps_of(data, side_by_side)
    if not len(steps):
        return range(0)
    if TD_ERROR in steps.arrays and (alpha := storage.directory.manifest["window"]["alpha"]):
        errors = to_torch(steps.arrays[TD_ERROR], steps.schema[TD_ERROR][0])
        check_priorities(errors.double().numpy(), alpha, repr(TD_ERROR[0]))
    return storage.write(steps, weighed)


def update_tensordict_priority(buffer: Any, data: TensorDictBase) -> None:
    buffer.sampler.update_from_errors(data, buffer.priority_key, buffer.storage)
