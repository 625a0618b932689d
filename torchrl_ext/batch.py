"""The batch convention, which is all that collectors and replay share (see docs/batches.md).

Inside the package a batch is `Arrays`: a flat dict from key paths to numpy arrays.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol, runtime_checkable

import numpy as np
import torch
from tensordict import TensorDict, TensorDictBase

from torchrl_ext._private import unchecked_tensordict

Key = tuple[str, ...]
Arrays = dict[Key, np.ndarray]

MASK = ("collector", "mask")
TRAJ_IDS = ("collector", "traj_ids")
WORKER_ID = ("collector", "worker_id")
EPISODE_STEP = ("collector", "episode_step")
CUT = ("collector", "cut")
SHIFTED_VALID = ("shifted_valid",)
VALIDITY_MASK = ("validity_mask",)
LEARNING_MASK = ("learning_mask",)
IS_INIT = ("is_init",)
DONE = ("next", "done")
TERMINATED = ("next", "terminated")
TRUNCATED = ("next", "truncated")
REWARD = ("next", "reward")

DONE_NAMES = ("done", "terminated", "truncated")


@runtime_checkable
class SequenceSink(Protocol):
    """What a collector needs from a replay buffer that drops bubbles itself and is live in any process."""

    def extend(self, data: TensorDictBase) -> Any:
        """Write a `[..., time]` batch. Never waits for samplers."""

    def writing(self, chunk_steps: int) -> AbstractContextManager[Any]:
        """Count as a running writer of chunks this large; refuse a throttle that could never progress.

        Learners that wait are told of an exception that ends the block, and of the process's death within it.
        """

    def pausing(self) -> AbstractContextManager[Any]:
        """Let this thread, which pauses the writer, sample without waiting for it. Others keep their pace."""

    def wait_to_write(self, timeout: float) -> bool:
        """Wait until `samples_per_insert` allows another chunk; False if `timeout` seconds passed first."""


def is_done(flags: np.ndarray, batch_dims: int = 1) -> np.ndarray:
    """A new array of one bool a step. As in TorchRL, an episode ends where any entry of its done flag is set."""
    shape = flags.shape[:batch_dims]
    if flags.size == math.prod(shape):  # three times as fast as reducing
        return flags.reshape(shape).astype(bool)
    return np.logical_or.reduce(flags.reshape(*shape, -1), -1)


def episode_ends(arrays: Arrays, shape: tuple[int, ...]) -> np.ndarray:
    """`is_done` for steps of this shape that may lack some flags. Groups count only if the root has none."""
    flags: list[Key] = [key for key in (DONE, TERMINATED, TRUNCATED) if key in arrays]
    ended = np.zeros(shape, bool)
    for key in flags or [key for key in arrays if key[0] == "next" and key[-1] in DONE_NAMES]:
        ended |= is_done(arrays[key], len(shape))
    return ended


def episode_ended(batch: TensorDictBase) -> torch.Tensor:
    """True where an episode really ended (`done & ~cut`), in the shape of `("next", "done")`."""
    done, cut = batch.get(DONE), batch.get(CUT, None)
    return done if cut is None else done & ~cut.reshape(*cut.shape, *[1] * (done.ndim - cut.ndim))


def as_key(key: str | Sequence[Any]) -> Key:
    """A TorchRL nested key as a flat tuple."""
    return (key,) if isinstance(key, str) else tuple(name for part in key for name in as_key(part))


def is_blank_in_bubble(key: Key) -> bool:
    """Whether padding zeroes this key, rather than repeating the last real step."""
    return key[-1] in (*DONE_NAMES, "is_init", "reward") or key in (MASK, CUT, SHIFTED_VALID)


def cut_rows(arrays: Arrays, at: tuple[Any, ...]) -> None:
    """End the trajectory, in place, at those of the indexed steps where the env goes on.

    `at` holds one index array per batch dimension. Nested groups (agents) get only `done`,
    which is what value estimators read, so that their own `truncated` survives `undo_cuts`.
    """
    goes_on = ~is_done(arrays[DONE][at])
    at = tuple(index[goes_on] for index in at)
    for key, array in arrays.items():
        if key in (CUT, TRUNCATED) or (key[0] == "next" and key[-1] == "done"):
            array[at] = True


def make_bubbles(arrays: Arrays, real: np.ndarray, rewards: Collection[Key] = ()) -> None:
    """Turn the `[rows, time]` steps that are not `real`, and so repeat one that is, into bubbles, in place."""
    bubbles = ~real
    for key, array in arrays.items():
        if key == TRAJ_IDS or ((is_blank_in_bubble(key) or key in rewards) and array.dtype != object):
            where = bubbles.reshape(real.shape + (1,) * (array.ndim - 2))
            np.copyto(array, np.array(-1 if key == TRAJ_IDS else 0).astype(array.dtype), where=where)
    cut_rows(arrays, np.divmod(np.flatnonzero(real[:, :-1] != real[:, 1:]), real.shape[1] - 1))


def undo_cuts(arrays: Arrays) -> Arrays:
    """The same steps with the env's own done flags. The input is left as it is."""
    cut = arrays.get(CUT)
    if cut is None or not cut.any():
        return arrays
    out = {**arrays, CUT: np.zeros_like(cut)}
    if TRUNCATED in out:
        out[TRUNCATED] = out[TRUNCATED].copy()
        out[TRUNCATED][cut] = False
    for key in arrays:
        if key[0] == "next" and key[-1] == "done":
            out[key] = done = arrays[key].copy()
            done[cut] = False
            for name in ("terminated", "truncated"):
                if (*key[:-1], name) in out:
                    done[cut] |= out[(*key[:-1], name)][cut]
    return out


def to_numpy(tensor: torch.Tensor) -> np.ndarray:
    """The tensor's bytes on the CPU, shared where possible. bfloat16, which numpy lacks, becomes int16."""
    return (tensor.view(torch.int16) if tensor.dtype is torch.bfloat16 else tensor).numpy(force=True)


def to_torch(array: np.ndarray, dtype: torch.dtype) -> torch.Tensor:
    """The inverse of `to_numpy`, sharing memory."""
    tensor = torch.from_numpy(array)
    return tensor if tensor.dtype is dtype else tensor.view(dtype)


def nest(
    leaves: Mapping[Key, Any],
    shape: Sequence[int],
    groups: Mapping[Key, Sequence[int]] | None = None,
    *,
    timed: bool = True,
    device: torch.device | None = None,
) -> TensorDict:
    """A tensordict of `shape` over `leaves`, unchecked; with `timed`, its last dimension is named "time".

    `groups` gives the further batch dimensions of nested tensordicts, such as `{("agents",): (3,)}`.
    """
    names = [*[None] * (len(shape) - 1), "time"] if timed else None
    tree: dict[str, Any] = {}
    nested = False
    for key, value in leaves.items():
        level = tree
        if len(key) > 1:
            nested = True
            for name in key[:-1]:
                level = level.setdefault(name, {})
        level[key[-1]] = value
    if not nested:
        return unchecked_tensordict(tree, torch.Size(shape), names, device)
    return _build(tree, (), tuple(shape), (), groups or {}, names, device)


def _build(
    level: dict[str, Any],
    path: Key,
    shape: tuple[int, ...],
    extra: Sequence[int],
    groups: Mapping[Key, Sequence[int]],
    names: list[str | None] | None,
    device: torch.device | None,
) -> TensorDict:
    extra = groups.get(path, extra)
    for name, value in level.items():
        if type(value) is dict:
            level[name] = _build(value, (*path, name), shape, extra, groups, names, device)
    return unchecked_tensordict(level, torch.Size((*shape, *extra)), names and names + [None] * len(extra), device)
