"""From slots of the log to a `[batch, time]` sample."""

from __future__ import annotations

import math
from collections.abc import Callable, Container
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from torchrl_ext.batch import (
    CUT,
    DONE,
    EPISODE_STEP,
    IS_INIT,
    LEARNING_MASK,
    MASK,
    TERMINATED,
    TRUNCATED,
    VALIDITY_MASK,
    Arrays,
    Key,
    episode_ends,
    make_bubbles,
)
from torchrl_ext.replay.ingest import with_next_flags
from torchrl_ext.replay.store.log import StepLog, walk
from torchrl_ext.replay.store.pools import FOLLOWS, SLIDES, FramePool
from torchrl_ext.replay.transfer import Transfer

NARROW_BYTES = 128

Tensors = dict[Key, torch.Tensor]


@dataclass
class Windows:
    """Where some windows lie. Padding repeats the slot of the nearest real step."""

    slots: np.ndarray  # [batch, time]
    first: np.ndarray  # the first and last real column of each window
    last: np.ndarray
    learnt: int  # the real steps in their learning parts
    oldest: int  # a copy is good if the tail has not passed this id by the time that it is done


def locate(log: StepLog, anchors: np.ndarray) -> Windows:
    """The windows whose learning parts start in the slots `anchors`. Needs the lock."""
    window = log.window
    behind = walk(log.prev, anchors, window.burn_in + 1)[:, ::-1]
    ahead = walk(log.next, anchors, window.length + window.bootstrap)
    if log.states and log.states.refs[behind[:, 0], 0].min() < 0:
        # Eviction has left a front without state: begin at the first step that has one.
        skipped = (log.states.refs[behind, 0] >= 0).argmax(1)
        behind = np.take_along_axis(behind, np.maximum(np.arange(behind.shape[1]), skipped[:, None]), 1)
    slots = np.empty((len(anchors), window.columns), np.int64)
    slots[:, : window.burn_in], slots[:, window.burn_in :] = behind[:, :-1], ahead
    first = window.burn_in - (behind[:, ::-1] == behind[:, :1]).argmax(1)
    last = window.burn_in + (ahead == ahead[:, -1:]).argmax(1)
    learnt = int(np.minimum(last + (1 - window.burn_in), window.length).sum())
    return Windows(slots, first, last, learnt, int(log.ids[slots[:, 0]].min()))


def gather(log: StepLog, windows: Windows, transfer: Transfer, share_frames: bool) -> Tensors:
    """Copy windows out of the log, and pad them."""
    slots = windows.slots
    arrays = log.read(_by_stretches(slots, log, transfer))
    arrays |= {key: flags.astype(bool) for key, flags in with_next_flags(arrays).items() if key not in arrays}
    begins = log.marks["begins"][slots] > 0 if log.window.cross_episodes else None
    _complete_flags(arrays, slots.shape, begins)
    _pad(arrays, windows, log.window.burn_in, log.window.length)
    out = {
        key: transfer.send(array, log.schema[key][0] if key in log.schema else None) for key, array in arrays.items()
    }
    for pool in log.stacks:
        tape = _tape(pool, windows) if share_frames else None
        if tape is None:
            out |= gather_stacks(log, pool, pool.refs.take(slots, 0), transfer)
        else:
            out |= _views(log, pool, tape, transfer)
    if log.states:
        starts = slots[:, :1]
        if begins is not None:  # each episode goes on from its own first state
            starts = np.take_along_axis(slots, np.maximum.accumulate(begins * np.arange(slots.shape[1]), 1), 1)
        for key, column in log.states.columns.items():
            state = transfer.send(transfer.take(column, log.states.refs[starts, 0]), log.schema[key][0])
            out[key] = state.expand(*slots.shape, *column.shape[1:])
    return out


def _by_stretches(slots: np.ndarray, log: StepLog, transfer: Transfer) -> Callable[[np.ndarray], np.ndarray]:
    """A function from `array` to `array[slots]`, which saves a tenth of a round on the benchmark's vectors.

    Where windows lie mostly in one stretch of the log, narrow rows are copied as that stretch and then corrected.
    """
    columns, anchor = slots.shape[1], log.window.burn_in
    starts: np.ndarray = np.maximum(slots[:, anchor] - anchor, 0)
    starts = np.minimum(starts, log.size - columns)
    wrong = (slots - starts[:, None] != np.arange(columns)).reshape(-1).nonzero()[0]
    right = slots.reshape(-1)[wrong]

    def take(array: np.ndarray) -> np.ndarray:
        width = array.strides[0]
        if not array.size or width > NARROW_BYTES or 4 * len(wrong) > slots.size or columns > log.size:
            return transfer.take(array, slots)
        stretches = np.ndarray(log.size - columns + 1, f"V{width * columns}", array, 0, (width,))
        rows = stretches[starts].view(f"V{width}")
        rows.put(wrong, np.ndarray(log.size, rows.dtype, array).take(right))
        return rows.view(array.dtype).reshape(slots.shape + array.shape[1:])

    return take


def _complete_flags(arrays: Arrays, shape: tuple[int, ...], begins: np.ndarray | None) -> None:
    """Add those of the flags that describe padding which the data lacks."""
    if DONE not in arrays:
        arrays[DONE] = episode_ends(arrays, shape)[..., None]
        if begins is not None:
            arrays[DONE][:, :-1, 0] |= begins[:, 1:]
    done = arrays[DONE].astype(bool, copy=False)
    if TRUNCATED not in arrays:
        arrays[TRUNCATED] = done & (arrays.get(TERMINATED, done).reshape(done.shape) == 0)
    if TERMINATED not in arrays:
        arrays[TERMINATED] = done & (arrays[TRUNCATED].reshape(done.shape) == 0)
    if IS_INIT not in arrays:
        arrays[IS_INIT] = np.zeros((*shape, 1), bool)
        if begins is not None:
            arrays[IS_INIT][..., 0] = begins
        elif EPISODE_STEP in arrays:
            arrays[IS_INIT] |= arrays[EPISODE_STEP].reshape(*shape, -1)[..., :1] == 0
    arrays.setdefault(("next", "is_init"), np.zeros(arrays[IS_INIT].shape, bool))
    arrays[CUT] = np.zeros(shape, bool)


def _pad(arrays: Arrays, windows: Windows, burn_in: int, length: int) -> None:
    """Turn the repeated steps at either end of each window into bubbles, and add the masks."""
    first, last = windows.first, windows.last
    column = np.arange(windows.slots.shape[1], dtype=np.int32)
    valid = (column >= first.astype(np.int32)[:, None]) & (column <= last.astype(np.int32)[:, None])
    if not valid.all():
        make_bubbles(arrays, valid)
        late = first.nonzero()[0]
        for key, array in arrays.items():
            if key[-1] == "is_init":
                array[late, first[late]] = True
    arrays[VALIDITY_MASK] = valid
    arrays[LEARNING_MASK] = learning = np.zeros_like(valid)
    learning[:, burn_in : burn_in + length] = True
    arrays[MASK] = valid & learning


def _join_frames(pool: FramePool, stacks: Any, shape: tuple[int, ...]) -> Any:
    """The inverse of `split_frames`, for an array or tensor of `[..., frames, frame]`."""
    lead = stacks.shape[:-2]
    if (outer := math.prod(shape[: pool.axis])) > 1:
        stacks = stacks.reshape((*lead, pool.frames, outer, stacks.shape[-1] // outer)).swapaxes(-2, -3)
    return stacks.reshape((*lead, *shape))


def gather_stacks(log: StepLog, pool: FramePool, refs: np.ndarray, transfer: Transfer) -> Tensors:
    """Independent tensors for an observation and its twin."""
    (dtype, shape), k = log.schema[pool.keys[0]], pool.frames
    sides = zip(reversed(pool.keys), (slice(k, None), slice(k)))
    if not transfer.compact:
        stacks = {key: transfer.take(pool.data, refs[..., side]) for key, side in sides}
        return {key: transfer.send(_join_frames(pool, stack, shape), dtype) for key, stack in stacks.items()}
    distinct, inverse = np.unique(refs, return_inverse=True)
    frames = transfer.send(transfer.take(pool.data, distinct), dtype)
    index = transfer.send(inverse.reshape(refs.shape).astype(np.int32), torch.int32)
    return {key: _join_frames(pool, frames[index[..., side]], shape) for key, side in sides}


def gather_steps(
    log: StepLog, first: np.ndarray, last: np.ndarray, keys: Container[Key], transfer: Transfer
) -> Tensors:
    """These keys of single steps, less thinned state: "next" from the slots `last`, and the rest from `first`."""
    out = {}
    for key, column in log.columns.items():
        if key in keys:
            slots = last if key[0] == "next" else first
            array = column[slots] if key in log.fields else transfer.take(column, slots)
            out[key] = transfer.send(array, log.schema[key][0])
    for pool in log.stacks:
        if pool.keys[0] in keys or pool.keys[-1] in keys:
            refs = pool.refs.take(first, 0)
            if last is not first and pool.keys[-1][0] == "next":
                refs[..., pool.frames :] = pool.refs[last, pool.frames :]
            out |= gather_stacks(log, pool, refs, transfer)
    return out


def _tape(pool: FramePool, windows: Windows) -> np.ndarray | None:
    """The `[batch, time + frames]` frames that the windows' stacks slide over, if they all do."""
    slots, k = windows.slots, pool.frames
    flags = pool.flags[slots]
    if not (flags & SLIDES).all() or not ((flags & FOLLOWS > 0) | (slots == slots[:, :1])).all():
        return None
    offset = np.arange(slots.shape[1] + k) - windows.first[:, None]
    tape = np.take_along_axis(pool.refs[slots[:, 0]], offset.clip(0, k - 1), 1)
    np.copyto(tape[:, k:], pool.refs[slots, -1], where=offset[:, k:] >= k)
    return tape


def _views(log: StepLog, pool: FramePool, tape: np.ndarray, transfer: Transfer) -> Tensors:
    """An observation and its twin as overlapping views of one gather."""
    dtype, shape = log.schema[pool.keys[0]]
    stacks = transfer.send(transfer.take(pool.data, tape), dtype).unfold(1, pool.frames, 1).transpose(2, 3)
    sides = zip(reversed(pool.keys), (stacks[:, 1:], stacks[:, :-1]))
    return {key: _join_frames(pool, stack, shape) for key, stack in sides}
