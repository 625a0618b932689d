"""Data that is not stored once a step: frames, which steps share, and states, which most steps lack.

A pool is a ring of its own. Steps refer to its slots, and each slot knows the newest step that uses it,
so that step and all older ones are evicted before the slot is written again.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from torchrl_ext.batch import Arrays, Key
from torchrl_ext.replay.ingest import Runs, same_bytes
from torchrl_ext.replay.settings import show

SLIDES, FOLLOWS = 1, 2  # a step's next stack is its stack moved on a frame; its stack is the last next stack


def put(ring: np.ndarray, start: int, values: np.ndarray) -> None:
    """Write `values` from slot `start` on, around the end of the ring."""
    room = len(ring) - start
    if len(values) <= room:
        ring[start : start + len(values)] = values
    else:
        ring[start:] = values[:room]
        ring[: len(values) - room] = values[room:]


@dataclass
class PoolWrite:
    """What a chunk needs of a pool, worked out before anything changes."""

    count: int  # new slots
    refs: np.ndarray
    fill: Callable[[int], None]  # writes the data, given the slot of the chunk's first step


class Pool:
    def __init__(self, name: str, arrays: dict[str, np.ndarray]) -> None:
        self.refs = arrays[f"{name}.refs"]
        self._users = arrays[f"{name}.users"]  # 1 + the newest user's id; the last entry absorbs refs of -1
        self._cursor = arrays[f"{name}.cursor"]
        self.slots = len(self._users) - 1

    def _new_slots(self, count: int) -> np.ndarray:
        return (self._cursor[0] + np.arange(count)) % self.slots

    def tail_for(self, plan: PoolWrite) -> int:
        """How far the log's tail must advance to free the slots of `plan`."""
        return int(self._users[self._new_slots(plan.count)].max(initial=0))

    def write(self, plan: PoolWrite, ids: np.ndarray) -> None:
        start = int(ids[0]) % len(self.refs)
        plan.fill(start)
        put(self.refs, start, plan.refs)
        self._users[plan.refs] = ids[:, None] + 1  # where a slot recurs, the last id stands
        self._cursor += plan.count

    def recount(self, ids: np.ndarray) -> None:
        """Work out the users afresh from the steps that are held."""
        self._users[:] = 0
        self._users[self.refs[ids % len(self.refs)]] = ids[:, None] + 1


class StatePool(Pool):
    """Recurrent state, for the steps at which a window can begin."""

    def __init__(self, arrays: dict[str, np.ndarray], columns: Arrays) -> None:
        super().__init__("state", arrays)
        self.columns = columns

    def plan(self, arrays: Arrays, kept: np.ndarray) -> PoolWrite:
        at = kept.nonzero()[0]
        slots = self._new_slots(len(at))
        refs = np.full((len(kept), 1), -1, np.int32)
        refs[at, 0] = slots

        def fill(start: int) -> None:
            for key, column in self.columns.items():
                column[slots] = arrays[key][at]

        return PoolWrite(len(at), refs, fill)


def split_frames(stacks: np.ndarray, frames: int, axis: int) -> np.ndarray:
    """`[steps, *shape]` stacks that were joined along `axis` of `shape`, as `[steps, frames, frame]`."""
    outer, size = math.prod(stacks.shape[1 : 1 + axis]), math.prod(stacks.shape[1:]) // frames
    split = stacks.reshape(len(stacks), outer, frames, size // outer)
    return split.swapaxes(1, 2).reshape(len(stacks), frames, size)


def stack_axis(key: Key, before: np.ndarray, after: np.ndarray, frames: int) -> int:
    """The dimension along which most of these stacks move on by one frame; in doubt, the first that can."""
    shape = before.shape[1:] or (1,)
    axes = [axis for axis, size in enumerate(shape) if size % frames == 0 and math.prod(shape)]
    if not axes:
        raise ValueError(f"frame_stack: no dimension of {show(key)}, {list(shape)}, holds {frames} frames")

    def sliding(axis: int) -> int:
        old, new = (split_frames(stacks[:64], frames, axis) for stacks in (before, after))
        return int(same_bytes(old[:, 1:], new[:, :-1]).sum())

    return max(axes, key=sliding)


@dataclass
class Stacks:
    """One key of a chunk and its twin as `[steps, frames, frame]`, and where their bytes agree."""

    before: np.ndarray
    after: np.ndarray
    slides: np.ndarray
    follows: np.ndarray


class FramePool(Pool):
    """An observation and its "next" twin, as stacks of one frame or more.

    A step refers to the frames of both stacks. It adds one frame where its stacks slide and follow.
    """

    def __init__(self, entry: dict[str, Any], arrays: dict[str, np.ndarray], keys: list[Key]) -> None:
        super().__init__(entry["array"], arrays)
        self.data, self.flags = arrays[entry["array"]], arrays[f"{entry['array']}.flags"]
        self.frames, self.axis = entry["frames"], entry["axis"]
        self.keys = sorted(keys, key=len)  # a key without a twin takes the place of the next stack

    def compare(self, runs: Runs) -> Stacks:
        """The costly part of a write, which needs no lock."""
        split = [split_frames(runs.steps.arrays[key], self.frames, self.axis) for key in self.keys]
        after = split[-1]
        if len(split) == 2:
            before, follows = split[0], runs.follows[self.keys[0]] & runs.joined
        else:
            before = np.concatenate([np.roll(after[:, :1], 1, 0), after[:, :-1]], 1)
            follows = runs.joined & same_bytes(before, np.roll(after, 1, 0))
        return Stacks(before, after, same_bytes(before[:, 1:], after[:, :-1]), follows)

    def plan(self, stacks: Stacks, linked: np.ndarray, linked_to: np.ndarray) -> PoolWrite:
        """Lay the frames out on a tape, on which every stack is a stretch.

        The chunk's steps `linked` continue the log's slots `linked_to`, and borrow their frames.
        """
        k, cursor = self.frames, int(self._cursor[0])
        added = np.where(stacks.slides, 1, k)
        lengths = added + k * ~stacks.follows
        ends = lengths.cumsum()
        firsts = ends - added - k
        tape = np.full(ends[-1], -1)
        flags = stacks.slides * SLIDES + stacks.follows * FOLLOWS
        if len(linked):
            theirs = self.refs[linked_to, k:]
            same = same_bytes(self.data[theirs], stacks.before[linked])
            flags[linked] |= same * FOLLOWS
            # Old frames are copied instead: their eviction would take these steps along too early.
            borrow = same & ((cursor - 1 - theirs[:, 0].astype(int)) % self.slots < self.slots - len(self.refs))
            tape[firsts[linked[borrow], None] + np.arange(k)] = theirs[borrow]
        new = (tape < 0).nonzero()[0]
        tape[new] = slots = self._new_slots(len(new))
        refs = tape[np.stack([firsts, ends - k], 1)[..., None] + np.arange(k)].reshape(len(ends), 2 * k)

        def fill(start: int) -> None:
            step = np.repeat(np.arange(len(ends)), lengths)[new]
            early = new < (ends - added)[step]
            for source, which, origin in ((stacks.before, early, firsts), (stacks.after, ~early, ends - k)):
                self.data[slots[which]] = source[step[which], new[which] - origin[step[which]]]
            put(self.flags, start, flags)

        return PoolWrite(len(new), refs, fill)
