"""From a batch to its real steps."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass, replace
from itertools import accumulate
from math import prod
from operator import mul
from typing import Any

import numpy as np
import torch
from tensordict import LazyStackedTensorDict, NonTensorStack, TensorDict, TensorDictBase
from torch.utils.weak import WeakIdKeyDictionary

from torchrl_ext._private import entries
from torchrl_ext.batch import (
    CUT,
    DONE,
    DONE_NAMES,
    ENV_ROW,
    LEARNING_MASK,
    MASK,
    RAISED,
    TRAJ_IDS,
    VALIDITY_MASK,
    WORKER_ID,
    Arrays,
    Key,
    is_blank_in_bubble,
    is_done,
    to_numpy,
    undo_cuts,
)
from torchrl_ext.replay.rows import same_bytes
from torchrl_ext.replay.settings import show

INDEX, WEIGHT, TD_ERROR, STEPS_TO_NEXT = ("index",), ("priority_weight",), ("td_error",), ("steps_to_next_obs",)
NOT_STORED = frozenset({MASK, CUT, ("shifted_valid",), ENV_ROW, INDEX, WEIGHT, VALIDITY_MASK, LEARNING_MASK})

Schema = dict[Key, tuple[torch.dtype, tuple[int, ...]]]  # dtype and shape of one step


@dataclass
class Origin:
    """How steps that were read from a replay are linked there."""

    replay: str
    ids: np.ndarray
    before: np.ndarray  # the id of the step that each comes after, or -1
    begins: np.ndarray  # whether it begins an episode
    knows_envs: bool  # whether `before` also links an env's successive episodes


# The tensors of `replay[a:b]` -> their origin. A key for it would make those steps differ from what was written.
origins = WeakIdKeyDictionary()


@dataclass
class Steps:
    """The real steps of a batch, row after row, with cuts undone."""

    arrays: Arrays
    schema: Schema  # of the keys that are stored
    groups: dict[Key, tuple[int, ...]]  # further batch dimensions of nested tensordicts
    shape: tuple[int, ...]  # of the batch, as `[..., time]`
    timed: bool  # the batch has a dimension named "time"
    side_by_side: bool  # it is one step of each env
    places: np.ndarray  # of the steps in the flattened batch
    cut: np.ndarray | None
    workers: list[int]  # of the batch's rows, if it names them
    origin: Origin | None
    leaves: dict[Key, torch.Tensor]  # of the batch

    def __len__(self) -> int:
        return len(self.places)

    def seams(self) -> np.ndarray:
        """Which steps begin a row of a tensor that the batch is a flattened view of. A copy does not show that."""
        for leaf in self.leaves.values():
            if (whole := leaf._base) is not None and whole.numel() == leaf.numel():
                for length, count in zip(whole.shape, accumulate(whole.shape, mul)):
                    if count == prod(self.shape) and length > 1:
                        return self.places % length == 0
        return np.zeros(len(self), bool)

    def last(self, n: int) -> Steps:
        arrays, origin = {key: array[-n:] for key, array in self.arrays.items()}, self.origin
        if origin:
            origin = replace(origin, ids=origin.ids[-n:], before=origin.before[-n:], begins=origin.begins[-n:])
        cut = None if self.cut is None else self.cut[-n:]
        return replace(self, arrays=arrays, places=self.places[-n:], cut=cut, origin=origin)


def steps_of(batch: TensorDictBase, side_by_side: bool = False) -> Steps:
    """Flatten a `[..., time]` batch, or one step of each env, and drop its bubbles. The batch is left as it is."""
    if type(batch) is not TensorDict and not isinstance(batch, TensorDictBase):
        raise TypeError(f"A replay takes a tensordict of shape [..., time], got {type(batch)}")
    names = batch.names if (ndim := len(batch.batch_size)) else []
    if "time" in names[:-1]:
        batch = batch.permute(*sorted(range(ndim), key=lambda dim: names[dim] == "time"))
    timed = "time" in names
    side_by_side = (side_by_side and not timed) or not ndim
    shape = (*batch.batch_size, 1) if side_by_side else tuple(batch.batch_size)
    count = prod(shape)
    leaves: dict[Key, torch.Tensor] = {}
    groups: dict[Key, tuple[int, ...]] = {}
    _find_leaves(batch, (), ndim, leaves, groups)
    arrays, schema = {}, {}
    for key, tensor in leaves.items():
        try:
            array = tensor.numpy()  # twice as fast as the general way
        except (TypeError, RuntimeError):
            array = _to_numpy(key, tensor)
        one = array.shape[ndim:]
        if ndim != 1:
            array = array.reshape(count, *one) if ndim else array[None]
        arrays[key] = array
        if key not in NOT_STORED and key[:2] != RAISED:
            schema[key] = tensor.dtype, one

    workers = arrays[WORKER_ID].reshape(count, -1)[:: shape[-1], 0].tolist() if count and WORKER_ID in arrays else []
    at = _real_places(arrays, count, shape[-1])
    origin = cut = None
    if len(at) < count:
        keep = slice(at[0], at[-1] + 1) if len(at) and at[-1] - at[0] < len(at) else at
        arrays = {key: array[keep] for key, array in arrays.items()}
    elif shape == (count,) and origins:
        origin = next(filter(None, map(origins.get, leaves.values())), None)
    if len(at) and CUT in arrays:
        cut = arrays[CUT] = everywhere(arrays[CUT])
        arrays = undo_cuts(arrays)
    return Steps(arrays, schema, groups, shape, timed, side_by_side, at, cut, workers, origin, leaves)


def _real_places(arrays: Arrays, count: int, length: int) -> np.ndarray:
    """Where the steps that are no bubbles lie, among rows of this length."""
    real = everywhere(arrays[MASK]) if MASK in arrays else None
    if TRAJ_IDS in arrays:  # stock preemption does not always write the mask
        real = everywhere(arrays[TRAJ_IDS] != -1) if real is None else real & everywhere(arrays[TRAJ_IDS] != -1)
    elif real is None and count > length > 2 and DONE in arrays:
        real = _without_repeated_ends(arrays, length)
    return np.arange(count) if real is None else real.nonzero()[0]


def _without_repeated_ends(arrays: Arrays, length: int) -> np.ndarray | None:
    """`rollout(break_when_all_done=True)` fills a row with copies of its episode's last step, and masks nothing."""
    done = is_done(arrays[DONE]).reshape(-1, length)
    if not done[:, -1].all() or done[:, -2].all() or done[:, 0].any():
        return None
    after_end = np.logical_or.accumulate(done, 1)[:, :-1]
    copies = np.flatnonzero(np.pad(after_end, ((0, 0), (1, 0))))
    if not len(copies) or not all(same_bytes(array[copies], array[copies - 1]).all() for array in arrays.values()):
        return None
    return ~np.isin(np.arange(done.size), copies)


def _to_numpy(key: Key, tensor: torch.Tensor) -> np.ndarray:
    try:
        return to_numpy(tensor)
    except (TypeError, RuntimeError) as error:
        raise TypeError(f"Key {show(key)} cannot be stored: {error}") from None


def _find_leaves(data: Any, path: Key, ndim: int, leaves: dict[Key, Any], groups: dict[Key, tuple[int, ...]]) -> None:
    """Add the tensors under `path` to `leaves`, and batch dimensions beyond the first `ndim` to `groups`."""
    plain = type(data) is TensorDict  # several times quicker than isinstance
    if not plain and (not isinstance(data, TensorDictBase) or isinstance(data, NonTensorStack)):
        raise TypeError(f"Key {show(path)} is not a tensor ({type(data).__name__}): exclude or encode it")
    if len(data.batch_size) > ndim:
        groups[path] = tuple(data.shape[ndim:])
    if plain or not isinstance(data, LazyStackedTensorDict):
        for name, value in entries(data):
            if isinstance(value, torch.Tensor):
                leaves[(*path, name)] = value
            else:
                _find_leaves(value, (*path, name), ndim, leaves, groups)
        return
    # A lazy stack's items() would hide what its members do not share.
    inner: dict[Key, tuple[int, ...]] = {}
    members: list[dict[Key, torch.Tensor]] = [{} for _ in data.tensordicts]
    for member, found in zip(data.tensordicts, members):
        _find_leaves(member, path, ndim - (data.stack_dim < ndim), found, inner)
    schemas = [{key: (t.dtype, tuple(t.shape)) for key, t in m.items()} for m in members]
    for schema in schemas[1:]:
        check_schema(schema, schemas[0], "another member of the lazy stack")
    at = data.stack_dim - ndim
    for key, shape in inner.items():
        groups[key] = shape if at < 0 else (*shape[:at], len(members), *shape[at:])
    leaves.update({key: torch.stack([m[key] for m in members], data.stack_dim) for key in members[0]})


def check_schema(got: Schema, expected: Schema, other: str = "the replay") -> None:
    """Raise for the first key in which two schemas differ."""
    if got == expected:
        return
    for key in (*expected, *got):
        if key not in got:
            raise ValueError(f"The data lacks key {show(key)}, which {other} has. Nothing was written.")
        if key not in expected:
            raise ValueError(f"The data has key {show(key)}, which {other} lacks. Nothing was written.")
        if got[key] != expected[key]:
            raise ValueError(
                f"Key {show(key)} has dtype {got[key][0]} and shape {list(got[key][1])}, where {other} has "
                f"{expected[key][0]} and {list(expected[key][1])}. Nothing was written."
            )


def twins(schema: Schema, state_keys: Collection[Key]) -> list[Key]:
    """The observations: keys that recur alike under "next", other than flags, rewards and thinned state."""
    return [
        key
        for key, spec in schema.items()
        if schema.get(("next", *key)) == spec and not is_blank_in_bubble(key) and key not in state_keys
    ]


def rewards_of(schema: Schema) -> list[Key]:
    """The env's reward, then those of its groups."""
    return sorted((key for key in schema if key[0] == "next" and key[-1] == "reward"), key=len)


def everywhere(flags: np.ndarray) -> np.ndarray:
    """One bool a step: whether all of its entries are set."""
    if flags.size == len(flags):
        return flags.ravel().astype(bool, copy=False)
    return np.logical_and.reduce(flags.reshape(len(flags), -1), 1)


def with_next_flags(arrays: Arrays) -> Arrays:
    """Data sets with no done flag under "next" have them at the root, set on an episode's last step."""
    if DONE in arrays or any(key[0] == "next" and key[-1] in DONE_NAMES for key in arrays):
        return arrays
    return arrays | {("next", *key): array for key, array in arrays.items() if key[-1] in DONE_NAMES}
