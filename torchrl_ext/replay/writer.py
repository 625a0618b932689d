"""`SequenceWriter`: appends the real steps of batches."""

from __future__ import annotations

from functools import partial
from typing import Any

from tensordict import TensorDictBase
from torchrl.data.replay_buffers import Writer

from torchrl_ext._private import has_sample_unit, pins_memory
from torchrl_ext.replay.sampler import SequenceSampler
from torchrl_ext.replay.storage import SequenceStorage


class SequenceWriter(Writer):
    """Writes `[..., time]` batches to a `SequenceStorage`: drops bubbles, undoes cuts and links episodes.

    It has no state of its own. The cursor is in the storage's files. TorchRL's `compilable` changes nothing.
    """

    storage: SequenceStorage

    def register_storage(self, storage: SequenceStorage) -> None:
        """Write to `storage`. This is called last when a buffer is built, so it is where the three parts meet."""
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
        """Write `data` of `[..., time]`. No index is returned: a stock buffer would take it for windows."""
        self.storage.write(data, side_by_side=False, weighed=True)

    def add(self, data: TensorDictBase) -> None:
        """Write `data`, which is one step of each env."""
        self.storage.write(data, side_by_side=True, weighed=True)

    @property
    def _write_count(self) -> int:
        return self.storage.write_count

    def _empty(self, empty_write_count: bool = True) -> None:
        if empty_write_count:
            counters = self.storage.directory.counters
            counters.count_from = counters.head

    def state_dict(self) -> dict[str, Any]:
        """Empty."""
        return {}

    def dumps(self, *args: Any, **kwargs: Any) -> None:
        """Does nothing, since there is no state."""

    loads = load_state_dict = dumps


def update_tensordict_priority(buffer: Any, data: TensorDictBase) -> None:
    """Prioritize by "td_error" in the sample `data`: for a window, `eta * max + (1 - eta) * mean` over its mask."""
    buffer.sampler.update_from_errors(data, buffer.priority_key, buffer.storage)
