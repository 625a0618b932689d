"""`replay[index]`: single steps as they were written, less their thinned state."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase

from torchrl_ext.batch import Key, nest
from torchrl_ext.replay.ingest import Origin, origins
from torchrl_ext.replay.store.layout import MARK
from torchrl_ext.replay.store.log import StepLog
from torchrl_ext.replay.transfer import Transfer
from torchrl_ext.replay.windows import gather_steps


def read_steps(log: StepLog, index: Any, prefix: Key, transfer: Transfer, replay: str) -> TensorDictBase:
    """The steps at `index`, with the keys that start with `prefix`. Needs the lock."""
    index = slice(None) if index is ... else index
    ids = _ids_at(log, index)
    slots = ids.reshape(-1) % log.size
    keys = {key for key in log.schema if key[: len(prefix)] == prefix} if prefix else log.schema
    with transfer.underway():
        leaves = gather_steps(log, slots, slots, keys, transfer)
    if isinstance(index, slice) and (not prefix or prefix not in log.schema):
        marks = log.arrays["marks"].take(slots, 0).view(MARK)[:, 0]
        before = np.where(marks["back"], ids - marks["back"], -1)
        origin = Origin(replay, ids, before, marks["begins"] > 0, not np.count_nonzero(marks["upgraded"]))
        origins.update(dict.fromkeys(leaves.values(), origin))
    if ids.ndim != 1:
        leaves = {key: leaf.view((*ids.shape, *log.schema[key][1])) for key, leaf in leaves.items()}
    return nest(leaves, ids.shape, log.groups, timed=False, device=transfer.device)


def _ids_at(log: StepLog, index: Any) -> np.ndarray:
    """Arrays of integers are ids, or count from the end if negative. All else is a position or a mask."""
    counters = log.counters
    held: Any = log.held() if counters.holes else range(counters.tail, counters.head)
    if isinstance(index, slice):
        return held[index] if counters.holes else np.arange((part := held[index]).start, part.stop, part.step)
    if type(index) is int and -len(held) <= index < len(held):
        return np.array(held[index])
    array = index.numpy(force=True) if isinstance(index, torch.Tensor) else np.asarray(index)
    if array.dtype == bool:
        if array.shape not in ((len(held),), (len(held), 1)):
            raise IndexError(f"A mask of shape {list(array.shape)} does not fit the {len(held)} steps held")
        array, index = array.reshape(-1).nonzero()[0], None
    if array.size and array.dtype.kind not in "iu":
        raise IndexError(f"Steps are read by integers, slices or masks, not by {index!r}")
    array = array.astype(np.int64)
    by_position = array < 0 if isinstance(index, (torch.Tensor, np.ndarray)) else np.ones(array.shape, bool)
    positions = array[by_position]
    if ((positions < -len(held)) | (positions >= len(held))).any():
        raise IndexError(f"Position {max(positions.tolist(), key=abs)} is beyond the {len(held)} steps held")
    array[by_position] = held[positions] if counters.holes else counters.tail + positions % max(len(held), 1)
    if not (found := log.holds(array)).all():
        raise IndexError(
            f"No step with id {array[~found].flat[0]} is held: ids run from {counters.tail} to {counters.head - 1}. "
            "A tensor, array or list holds ids, as extend() and sample() give them; integers and slices are positions."
        )
    return array
