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
ENV_ROW = ("collector", "env_row")  # tells a worker's envs apart where rows do not
EPISODE_STEP = ("collector", "episode_step")
CUT = ("collector", "cut")
RAISED = ("collector", "raised")  # followed by the key of a flag: True where the package, not the env, set it
SHIFTED_VALID = ("shifted_valid",)
VALIDITY_MASK = ("validity_mask",)
LEARNING_MASK = ("learning_mask",)
IS_INIT = ("is_init",)
DONE = ("next", "done")
TERMINATED = ("next", "terminated")
TRUNCATED = ("next", "truncated")
REWARD = ("next", "reward")

DONE_NAMES = ("done", "terminated", "truncated")
END_OF_LIFE = "end-of-life"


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
    """True where an episode in `batch` really ended (`done & ~cut`), in the shape of `("next", "done")`."""
    done, cut = batch.get(DONE), batch.get(CUT, None)
    return done if cut is None else done & ~cut.reshape(*cut.shape, *[1] * (done.ndim - cut.ndim))


def as_key(key: str | Sequence[Any]) -> Key:
    """A TorchRL nested key as a flat tuple."""
    return (key,) if isinstance(key, str) else tuple(name for part in key for name in as_key(part))


def is_flag(key: Key, keys: Collection[Key]) -> bool:
    """Whether this one of a batch's keys marks the beginning or the end of something."""
    return key[-1] in (*DONE_NAMES, "is_init") or key == CUT or key[:2] == RAISED or (*RAISED, *key) in keys


def is_blank_in_bubble(key: Key, keys: Collection[Key] = ()) -> bool:
    """Whether padding zeroes this one of a batch's keys, rather than repeating the last real step."""
    return key == MASK or key[-1] == "reward" or is_flag(key, keys)


def allow_cuts(arrays: Arrays, end_flags: Collection[Key] = ()) -> None:
    """Have cuts also set the groups' `truncated`, "end-of-life" and `end_flags`, and record where they did."""
    for key in list(arrays):
        if key[0] == "next" and key != TRUNCATED and (key[-1] in ("truncated", END_OF_LIFE) or key in end_flags):
            arrays.setdefault((*RAISED, *key), np.zeros(arrays[key].shape, bool))


def _raise(arrays: Arrays, key: Key, at: tuple[Any, ...]) -> None:
    arrays[(*RAISED, *key)][at] |= arrays[key][at] == 0
    arrays[key][at] = True


def cut_rows(arrays: Arrays, at: tuple[Any, ...], lives: bool = True) -> None:
    """End the trajectory, in place, at those of the indexed steps where the env goes on.

    `at` holds one index array per batch dimension. Without `lives`, only `done` and `truncated` flags are set.
    """
    goes_on = ~is_done(arrays[DONE][at]) | arrays[CUT][at]
    at = tuple(index[goes_on] for index in at)
    for key, array in arrays.items():
        if key in (CUT, TRUNCATED) or (key[0] == "next" and key[-1] == "done"):
            array[at] = True
        elif key[0] == "next" and (*RAISED, *key) in arrays and (lives or key[-1] == "truncated"):
            _raise(arrays, key, at)


def make_bubbles(arrays: Arrays, real: np.ndarray, rewards: Collection[Key] = ()) -> None:
    """Turn the `[rows, time]` steps that are not `real`, and so repeat one that is, into bubbles, in place."""
    bubbles = ~real
    for key, array in arrays.items():
        if (key == TRAJ_IDS or key in rewards or is_blank_in_bubble(key, arrays)) and array.dtype != object:
            where = bubbles.reshape(real.shape + (1,) * (array.ndim - 2))
            np.copyto(array, np.array(-1 if key == TRAJ_IDS else 0).astype(array.dtype), where=where)
    lasts = np.flatnonzero(real[:, :-1] != real[:, 1:])
    cut_rows(arrays, np.divmod(lasts, real.shape[1] - 1))


def valid_for_estimators(arrays: Arrays, real: np.ndarray) -> np.ndarray:
    """The "shifted_valid" of `[rows, time]` steps, which keeps bubbles out of PPO's advantage normalisation.

    Estimators clear `terminated` on the last valid step before an invalid one. So after a step on which the env
    itself ended something, the first step of the bubble counts as valid.
    """
    valid = real.copy()
    at = rows, columns = np.nonzero(real[:, :-1] & ~real[:, 1:])
    for key in arrays if len(rows) else ():
        if key[0] == "next" and key[-1] not in ("done", "truncated", "is_init") and is_flag(key, arrays):
            raised = arrays.get((*RAISED, *key))
            ended = arrays[key][at] != (0 if raised is None else raised[at])
            valid[rows, columns + 1] |= is_done(ended)
    return valid


def undo_cuts(arrays: Arrays) -> Arrays:
    """The same steps with the env's own flags. The input is left as it is."""
    out = dict(arrays)
    for key, raised in arrays.items():
        if key[:2] == RAISED and key[2:] in out and raised.any():
            out[key], out[key[2:]] = np.zeros_like(raised), out[key[2:]].copy()
            out[key[2:]][raised] = False
    cut = arrays.get(CUT)
    if cut is None or not cut.any():
        return out
    out[CUT] = np.zeros_like(cut)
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


def flags_of(batch: TensorDictBase) -> Arrays:
    """Copies of the batch's flags."""
    keys = set(map(as_key, batch.keys(True, True)))
    return {
        key: to_numpy(batch.get(key)).copy() for key in sorted(keys) if is_flag(key, keys) or key[-1] == END_OF_LIFE
    }


def with_flags(batch: TensorDictBase, flags: Arrays) -> TensorDictBase:
    """A shallow copy of the batch that has these."""
    batch, device = batch.copy(), batch.get(DONE).device
    for key, array in flags.items():
        batch.set(key, torch.from_numpy(array).to(device))
    return batch


def real_steps(batch: TensorDictBase) -> TensorDictBase:
    """The real steps of `batch`, which is `[..., time]`, as one flat sequence, row after row, with no bubble.

    Each row's end is cut, and `is_init` marks the next row's start, so that estimators and recurrent modules do not
    run from one row into another. The batch is left as it is, and `SequenceReplayBuffer` undoes both marks.
    """
    if not isinstance(batch, TensorDictBase) or not batch.ndim:
        raise TypeError(f"real_steps needs a tensordict of shape [..., time], got {batch!r:.200}")
    if "time" in batch.names[:-1]:
        batch = batch.transpose(batch.names.index("time"), -1)
    mask = batch.get(MASK, None)
    places = np.arange(batch.numel()) if mask is None else np.flatnonzero(to_numpy(mask))
    steps = batch.reshape(-1)[torch.from_numpy(places)]
    if (valid := steps.pop(SHIFTED_VALID, None)) is not None and mask is not None:
        steps.set(MASK, valid.reshape(steps.get(MASK).shape))  # False where a shifted estimator gave no target

    last = (np.diff(places, append=-1) != 1) | ((places + 1) % batch.shape[-1] == 0)
    if (ids := steps.get(TRAJ_IDS, None)) is not None:
        last[:-1] |= np.diff(to_numpy(ids).reshape(-1)) != 0
    flags = flags_of(steps)
    flags.setdefault(CUT, np.zeros(len(places), bool))
    flags.setdefault(TRUNCATED, np.zeros_like(flags[DONE]))
    allow_cuts(flags)
    cut_rows(flags, last.nonzero())
    for key in [key for key in flags if key[-1] == "is_init" and key[0] not in ("next", "collector")]:
        flags.setdefault((*RAISED, *key), np.zeros(flags[key].shape, bool))
        _raise(flags, key, (np.flatnonzero(last[:-1]) + 1,))
    return with_flags(steps, flags).refine_names("time")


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
