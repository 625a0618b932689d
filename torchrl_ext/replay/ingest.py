"""From a batch to its real steps, and which step continues which."""

from __future__ import annotations

from collections import Counter, OrderedDict
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from tensordict import LazyStackedTensorDict, NonTensorStack, TensorDictBase

from torchrl_ext.batch import (
    CUT,
    EPISODE_STEP,
    IS_INIT,
    LEARNING_MASK,
    MASK,
    SHIFTED_VALID,
    TRAJ_IDS,
    VALIDITY_MASK,
    WORKER_ID,
    Arrays,
    Key,
    episode_ends,
    is_blank_in_bubble,
    to_numpy,
    undo_cuts,
)
from torchrl_ext.replay.settings import show

INDEX, WEIGHT, TD_ERROR = ("index",), ("priority_weight",), ("td_error",)
NOT_STORED = frozenset({MASK, CUT, SHIFTED_VALID, INDEX, WEIGHT, VALIDITY_MASK, LEARNING_MASK})
MAX_OPEN_ENDS = 2**17

Schema = dict[Key, tuple[torch.dtype, tuple[int, ...]]]  # dtype and shape of one step


@dataclass
class Steps:
    """The real steps of a batch, row after row, with cuts undone."""

    arrays: Arrays
    schema: Schema
    groups: dict[Key, tuple[int, ...]]  # further batch dimensions of nested tensordicts
    row: np.ndarray
    after_hole: np.ndarray  # a bubble lies between this step and the one before
    after_cut: np.ndarray

    def __len__(self) -> int:
        return len(self.row)

    def last(self, n: int) -> Steps:
        arrays = {key: array[-n:] for key, array in self.arrays.items()}
        return Steps(arrays, self.schema, self.groups, self.row[-n:], self.after_hole[-n:], self.after_cut[-n:])


def real_steps(batch: TensorDictBase) -> Steps:
    """Flatten a `[..., time]` batch and drop its bubbles. The batch is left as it is."""
    if not isinstance(batch, TensorDictBase):
        raise TypeError(f"A sequence replay takes a tensordict of shape [..., time], got {type(batch)}")
    if "time" in (names := batch.names)[:-1]:
        batch = batch.permute(*sorted(range(batch.ndim), key=lambda dim: names[dim] == "time"))
    groups: dict[Key, tuple[int, ...]] = {}
    ndim, count = batch.ndim, batch.batch_size.numel()
    arrays: Arrays = {}
    schema: Schema = {}
    for key, tensor in _leaves(batch, (), ndim, groups).items():
        try:
            array = to_numpy(tensor)
        except (TypeError, RuntimeError) as error:
            raise TypeError(f"Key {show(key)} cannot be stored: {error}") from None
        shape = array.shape[ndim:]
        arrays[key] = array.reshape(count, *shape)
        if key not in NOT_STORED:
            schema[key] = (tensor.dtype, shape)

    real = np.ones(count, bool)
    if count and MASK in arrays:
        real &= everywhere(arrays[MASK])
    if count and TRAJ_IDS in arrays:
        real &= everywhere(arrays[TRAJ_IDS] != -1)  # stock preemption does not always write the mask
    at = real.nonzero()[0]
    after_hole, after_cut = np.zeros((2, len(at)), bool)
    if len(at) < count:
        keep = slice(at[0], at[-1] + 1) if len(at) and at[-1] - at[0] < len(at) else at
        arrays = {key: array[keep] for key, array in arrays.items()}
        after_hole[1:] = at[1:] - at[:-1] > 1
    if len(at) and CUT in arrays:
        arrays[CUT] = everywhere(arrays[CUT])
        after_cut[1:] = arrays[CUT][:-1]
        arrays = undo_cuts(arrays)
    row = at // (batch.shape[-1] if ndim and count else 1)
    return Steps({key: arrays[key] for key in schema}, schema, groups, row, after_hole, after_cut)


def _leaves(data: Any, path: Key, ndim: int, groups: dict[Key, tuple[int, ...]]) -> dict[Key, torch.Tensor]:
    if not isinstance(data, TensorDictBase) or isinstance(data, NonTensorStack):
        raise TypeError(f"Key {show(path)} is not a tensor ({type(data).__name__}): exclude or encode it")
    if data.ndim > ndim:
        groups[path] = tuple(data.shape[ndim:])
    if isinstance(data, LazyStackedTensorDict):  # its own items() would hide what the members do not share
        inner: dict[Key, tuple[int, ...]] = {}
        members = [_leaves(td, path, ndim - (data.stack_dim < ndim), inner) for td in data.tensordicts]
        schemas = [{key: (t.dtype, tuple(t.shape)) for key, t in m.items()} for m in members]
        for schema in schemas[1:]:
            check_schema(schema, schemas[0], "another member of the lazy stack")
        at = data.stack_dim - ndim
        for key, shape in inner.items():
            groups[key] = shape if at < 0 else (*shape[:at], len(members), *shape[at:])
        return {key: torch.stack([m[key] for m in members], data.stack_dim) for key in members[0]}
    leaves = {}
    for name, value in data.items():
        if isinstance(value, torch.Tensor):
            leaves[(*path, name)] = value
        else:
            leaves.update(_leaves(value, (*path, name), ndim, groups))
    return leaves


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


def everywhere(flags: np.ndarray) -> np.ndarray:
    """One bool a step: whether all of its entries are set."""
    if flags.size == len(flags):
        return flags.reshape(-1).astype(bool, copy=False)
    return np.logical_and.reduce(flags.reshape(len(flags), -1), 1)


def as_bytes(array: np.ndarray) -> np.ndarray:
    """`[steps, bytes]`, a view where possible."""
    rows = array.reshape(len(array), array.size // max(len(array), 1))
    return (rows if rows.strides[1] == rows.itemsize else rows.copy()).view(np.uint8)


def same_bytes(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """For each step, whether it is the same in both bit for bit: NaN equals NaN, and -0.0 is not 0.0."""
    a, b = as_bytes(a), as_bytes(b)
    same = np.ones(len(a), bool)
    if not a.size:
        return same
    word = f"u{np.gcd(a.shape[1], 8)}"
    a, b = a.view(word), b.view(word)
    if a.shape[1] < 64:  # numpy reduces short rows slowly
        same[(a != b).reshape(-1).nonzero()[0] // a.shape[1]] = False
        return same
    return (a == b).all(1)


class Runs:
    """Steps split into runs: stretches of consecutive steps of one episode."""

    def __init__(self, steps: Steps, observations: list[Key]) -> None:
        arrays, n = steps.arrays, len(steps)
        self.steps = steps
        ended = episode_ends(arrays, (n,))
        begins = everywhere(arrays[IS_INIT]) if IS_INIT in arrays else np.zeros(n, bool)
        names = [as_bytes(arrays[key]) for key in (TRAJ_IDS, WORKER_ID) if key in arrays]
        if TRAJ_IDS not in arrays:
            names.append(as_bytes(steps.row))

        joined = np.zeros(n, bool)  # step i continues step i - 1
        joined[1:] = (steps.row[1:] == steps.row[:-1]) & ~ended[:-1] & ~begins[1:]
        for name in names:
            joined[1:] &= same_bytes(name[1:], name[:-1])
        clock = arrays.get(EPISODE_STEP)
        if clock is None:
            joined &= ~steps.after_hole
        else:
            clock = clock.reshape(n, -1)[:, 0].astype(np.int64, copy=False)
            joined[1:] &= clock[1:] == clock[:-1] + 1
            begins = begins | (clock == 0)

        # An observation that nowhere equals the next observation before it says nothing about order.
        self.follows: Arrays = {}
        for key in observations:
            self.follows[key] = follows = joined.copy()
            follows[1:] &= same_bytes(arrays[key][1:], arrays[("next", *key)][:-1])
        witnesses = [key for key in observations if self.follows[key].any() or not joined.any()]
        trusted = clock is not None and ~(steps.after_hole | steps.after_cut)
        for key in witnesses:
            joined &= self.follows[key] | trusted

        self.joined = joined
        self.starts = (~joined).nonzero()[0]  # the first and last step of each run
        self.lasts = np.append(self.starts[1:], n) - 1

        def signatures(at: np.ndarray, side: Key, ticks: int) -> list[int]:
            parts = [name[at] for name in names] + [as_bytes(arrays[side + key][at]) for key in witnesses]
            if clock is not None:
                parts.append(as_bytes(clock[at] + ticks))
            rows = np.ascontiguousarray(np.concatenate(parts, 1))
            return list(map(hash, rows.view(f"V{rows.shape[1]}")[:, 0].tolist()))

        # A run continues an earlier one if the signature of its start is that of the other's end.
        self.seeking: dict[int, int] = {}
        self.offering: dict[int, int] = {}
        if clock is not None or 0 < len(witnesses) == len(observations):
            if len(runs := (~begins[self.starts]).nonzero()[0]):
                self.seeking = dict(zip(runs.tolist(), signatures(self.starts[runs], (), 0)))
            if len(runs := (~ended[self.lasts]).nonzero()[0]):
                self.offering = dict(zip(runs.tolist(), signatures(self.lasts[runs], ("next",), 1)))


class OpenEnds:
    """The unfinished runs that one handle has written in one process. No other source can continue them."""

    def __init__(self) -> None:
        # signature -> the last step's id, its position in its sequence, and whether no other end is alike
        self._ends: OrderedDict[int, tuple[int, int, bool]] = OrderedDict()

    def claim(self, runs: Runs) -> tuple[np.ndarray, np.ndarray]:
        """For each run, the id of the step that it alone can continue or -1, and the position it takes up."""
        before, position = [-1] * len(runs.starts), [0] * len(runs.starts)
        claims = Counter(runs.seeking.values())
        for run, signature in runs.seeking.items():
            last, at, unique = self._ends.get(signature, (-1, 0, False))
            if unique and claims[signature] == 1:
                del self._ends[signature]
                before[run], position[run] = last, at + 1
            elif unique:
                self._ends[signature] = (last, at, False)
        return np.array(before), np.array(position)

    def offer(self, runs: Runs, first_id: int, positions: np.ndarray, tail: int) -> None:
        """Remember the ends of runs that were just written, and forget those that have left the log."""
        ends, lasts, at = self._ends, runs.lasts.tolist(), positions[runs.lasts].tolist()
        for run, signature in runs.offering.items():
            ends[signature] = (first_id + lasts[run], at[run], ends.pop(signature, None) is None)
        while ends and (len(ends) > MAX_OPEN_ENDS or next(iter(ends.values()))[0] < tail):
            ends.popitem(last=False)
