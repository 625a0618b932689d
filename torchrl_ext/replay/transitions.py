"""From slots of the log to a `[batch]` sample of n-step transitions."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
import torch

from torchrl_ext.batch import DONE, END_OF_LIFE, REWARD, Key, is_done, to_torch
from torchrl_ext.replay.ingest import STEPS_TO_NEXT, Schema, rewards_of, with_next_flags
from torchrl_ext.replay.settings import Window
from torchrl_ext.replay.store.log import StepLog, is_new, walk
from torchrl_ext.replay.transfer import Transfer
from torchrl_ext.replay.windows import Tensors, gather_steps

LIFE_LOST = ("next", END_OF_LIFE)  # TorchRL's Atari recipes take it for a termination


@dataclass
class Transitions:
    """Where some transitions lie."""

    slots: np.ndarray  # [batch, n_step]
    summed: np.ndarray | None  # which of those steps each one spans, if there are several
    learnt: int  # as for windows
    oldest: int


def check_keys(schema: Schema, window: Window) -> None:
    if window.bootstrap and STEPS_TO_NEXT in schema:
        raise ValueError('The data has "steps_to_next_obs", so its rewards are summed already: use n_step=1')
    if window.bootstrap and not rewards_of(schema):
        raise ValueError(f"n_step={window.columns} sums rewards, but the data lacks {REWARD}")


def locate_transitions(log: StepLog, anchors: np.ndarray, ids: np.ndarray) -> Transitions:
    """The transitions that start in the slots `anchors`. Needs the lock."""
    slots, summed = anchors[:, None], None
    if log.window.bootstrap:
        summed = is_new(slots := walk(log.next, anchors, log.window.columns))
        if LIFE_LOST in log.columns:
            lost = is_done(log.columns[LIFE_LOST][slots[:, :-1]], 2)
            summed[:, 1:] &= ~np.logical_or.accumulate(lost, 1)
    return Transitions(slots, summed, len(ids), ids.item(ids.argmin()))


def gather_transitions(log: StepLog, found: Transitions, transfer: Transfer) -> Tensors:
    """The first step's own keys, and the last step's "next" with the discounted sum of the rewards."""
    first = last = found.slots[:, 0]
    counts: Any = 1
    out = {}
    if found.summed is not None:
        counts = found.summed.sum(1)
        last = found.slots[np.arange(len(first)), counts - 1]
        out = {key: _discounted(log, key, found.slots, found.summed, transfer) for key in log.rewards}
    out |= gather_steps(log, first, last, log.schema.keys() - out.keys() if out else log.schema, transfer)
    if DONE not in out:
        for key in with_next_flags(log.columns).keys() - log.columns.keys():
            out[key] = transfer.send(log.columns[key[1:]][last].astype(bool), None)
    if STEPS_TO_NEXT not in out:  # TorchRL's estimators view it in the reward's shape
        steps = np.empty((len(first), *(log.schema[log.rewards[0]][1] if log.rewards else (1,))), np.int64)
        steps.T[:] = counts
        out[STEPS_TO_NEXT] = transfer.send(steps, None)
    return out


@cache
def _discounts(gamma: float, count: int) -> np.ndarray:
    return gamma ** np.arange(count)


def _discounted(log: StepLog, key: Key, slots: np.ndarray, summed: np.ndarray, transfer: Transfer) -> torch.Tensor:
    rewards, dtype = log.columns[key][slots], log.schema[key][0]
    if dtype is torch.bfloat16:
        rewards = to_torch(rewards, dtype).float().numpy()
    discounts = _discounts(log.window.gamma, log.window.columns)
    total = np.where(summed.T, rewards.T, 0).swapaxes(-1, -2).dot(discounts).T  # time is then last
    sent = transfer.send(np.ascontiguousarray(total, rewards.dtype if rewards.dtype.kind == "f" else np.float32), None)
    return sent.to(dtype) if dtype is torch.bfloat16 else sent
