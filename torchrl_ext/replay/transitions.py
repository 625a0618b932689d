"""From slots of the log to a `[batch]` sample of n-step transitions."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache

import numpy as np
import torch

from torchrl_ext.batch import DONE, END_OF_LIFE, REWARD, Key, is_done, to_torch
from torchrl_ext.replay.ingest import STEPS_TO_NEXT, Schema, rewards_of, with_next_flags
from torchrl_ext.replay.settings import Window
from torchrl_ext.replay.store.log import StepLog, is_new, walk
from torchrl_ext.replay.transfer import Transfer
from torchrl_ext.replay.windows import NARROW_BYTES, Tensors, gather_stacks

LIFE_LOST = ("next", END_OF_LIFE)  # TorchRL's Atari recipes take it for a termination


@dataclass
class Transitions:
    slots: np.ndarray  # [batch, n_step]
    summed: np.ndarray  # which of those steps each one spans
    learnt: int
    oldest: int  # as for windows


def check_keys(schema: Schema, window: Window) -> None:
    if window.bootstrap and STEPS_TO_NEXT in schema:
        raise ValueError('The data has "steps_to_next_obs", so its rewards are summed already: use n_step=1')
    if window.bootstrap and not rewards_of(schema):
        raise ValueError(f"n_step={window.columns} sums rewards, but the data lacks {REWARD}")


def locate_transitions(log: StepLog, anchors: np.ndarray, ids: np.ndarray) -> Transitions:
    """The transitions that start in the slots `anchors`. Needs the lock."""
    slots = walk(log.next, anchors, log.window.columns)
    summed = is_new(slots)
    if LIFE_LOST in log.columns and log.window.bootstrap:
        summed[:, 1:] &= ~np.logical_or.accumulate(is_done(log.columns[LIFE_LOST][slots[:, :-1]], 2), 1)
    return Transitions(slots, summed, len(ids), int(ids.min()))


def gather_transitions(log: StepLog, found: Transitions, transfer: Transfer) -> Tensors:
    """The first step's own keys, and the last step's "next" with the discounted sum of the rewards."""
    first = last = found.slots[:, 0]
    counts, rewards, arrays = found.summed.sum(1), log.rewards, {}
    if log.window.bootstrap:
        last = found.slots[np.arange(len(first)), counts - 1]
    for key, column in log.columns.items():
        slots = last if key[0] == "next" else first
        if key in rewards and log.window.bootstrap:
            continue
        if key in log.fields:
            arrays[key] = column[slots]
        else:
            arrays[key] = transfer.take(column, slots) if column.strides[0] > NARROW_BYTES else column.take(slots, 0)
    out = {key: transfer.send(array, log.schema[key][0]) for key, array in arrays.items()}
    if DONE not in arrays:
        for key in with_next_flags(log.columns).keys() - log.columns.keys():
            out[key] = transfer.send(log.columns[key[1:]][last].astype(bool), None)
    if STEPS_TO_NEXT not in log.schema:  # TorchRL's estimators view it in the reward's shape
        steps = np.empty((len(first), *(log.schema[rewards[0]][1] if rewards else (1,))), np.int64)
        steps.T[:] = counts
        out[STEPS_TO_NEXT] = transfer.send(steps, None)
    if log.window.bootstrap:
        out |= {key: _discounted(log, key, found, transfer) for key in rewards}
    for pool in log.stacks:
        refs = pool.refs.take(first, 0)
        if pool.keys[-1][0] == "next":
            refs[:, pool.frames :] = pool.refs[last, pool.frames :]
        out |= gather_stacks(log, pool, refs, transfer)
    return out


@cache
def _discounts(gamma: float, count: int) -> np.ndarray:
    return gamma ** np.arange(count)


def _discounted(log: StepLog, key: Key, found: Transitions, transfer: Transfer) -> torch.Tensor:
    rewards, dtype = log.columns[key][found.slots], log.schema[key][0]
    if dtype is torch.bfloat16:
        rewards = to_torch(rewards, dtype).float().numpy()
    discounts = _discounts(log.window.gamma, log.window.columns)
    total = np.where(found.summed.T, rewards.T, 0).swapaxes(-1, -2).dot(discounts).T  # time is then last
    sent = transfer.send(np.ascontiguousarray(total, rewards.dtype if rewards.dtype.kind == "f" else np.float32), None)
    return sent.to(dtype) if dtype is torch.bfloat16 else sent
