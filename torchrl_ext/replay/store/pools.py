"""Data that is not stored once a step: frames, which steps share, and states, which most steps lack.

Steps refer to a pool's rows, and each row knows the newest step that uses it. It is free once that step is evicted.
A pool with too few free rows grows.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from torchrl_ext.batch import Arrays, Key
from torchrl_ext.replay.joins import Links
from torchrl_ext.replay.rows import as_bytes, digest, same_bytes
from torchrl_ext.replay.runs import Runs
from torchrl_ext.replay.settings import show

SLIDES, FOLLOWS = 1, 2  # a step's next stack is its stack moved on a frame; its stack is the last next stack

Slots = slice | np.ndarray


class NeedsRoom(Exception):
    """A write has changed nothing, because a pool must first grow to this many rows."""

    def __init__(self, pool: str, rows: int) -> None:
        self.pool, self.rows = pool, rows


@dataclass
class PoolWrite:
    """What a write puts into a pool, worked out before anything changes."""

    refs: np.ndarray
    parts: list[tuple[np.ndarray, list[np.ndarray]]]  # free rows, and their content for each column
    flags: np.ndarray | int = 0


class Pool:
    def __init__(self, name: str, arrays: dict[str, np.ndarray], columns: list[np.ndarray]) -> None:
        self.name, self.refs, self._cursor = name, arrays[f"{name}.refs"], arrays[f"{name}.cursor"]
        table = arrays[f"{name}.rows"]
        self.rows = min(len(table) - 1, *map(len, columns))  # they differ if growing was cut short
        self._columns = [column[: self.rows] for column in columns]
        self._cached_rows = max(2**19 // max(sum(column[:1].nbytes for column in columns), 1), 1)
        # For each row, 1 + its newest user's id, and its hash. One more entry stands for a ref of -1.
        self._users, self.digests = table[: self.rows + 1].T

    def _free_rows(self, count: int, tail: int) -> np.ndarray:
        """The next rows after the cursor that no step from `tail` on uses."""
        start, width = self._cursor.item() % self.rows, count
        if start + count <= self.rows and max(self._users[start : start + count].tolist(), default=0) <= tail:
            return np.arange(start, start + count)
        while True:
            rows = np.arange(start, start + min(width, self.rows)) % self.rows
            free = rows[self._users[rows] <= tail]
            if len(free) >= count:
                return free[:count]
            if width >= self.rows:
                spare = self.rows - len(self.refs) if self.rows > len(self.refs) else self.rows  # beyond a row a step
                raise NeedsRoom(self.name, self.rows + max(count - len(free), spare // 8))
            width *= 4

    def write(self, plan: PoolWrite, slots: Slots, ids: np.ndarray) -> None:
        for rows, contents in plan.parts:
            self._fill(rows, contents)
            self._cursor[0] = rows.item(-1) + 1
        self.refs[slots] = plan.refs
        self._users[plan.refs] = ids[:, None] + 1  # where a row recurs, the last id stands

    def _fill(self, rows: np.ndarray, contents: list[np.ndarray]) -> None:
        if len(rows) > (most := self._cached_rows):  # hash each block while it is in the cache
            for i in range(0, len(rows), most):
                self._fill(rows[i : i + most], [content[i : i + most] for content in contents])
            return
        for column, content in zip(self._columns, contents):
            column[rows] = content
        self.digests[rows] = _digest(contents)

    def used(self, slots: Slots) -> int:
        """How many rows, from the first on, hold all that these slots refer to."""
        return min(int(self.refs[slots].max(initial=-1)) + 1, self.rows)

    def rehash(self, slots: Slots) -> np.ndarray:
        """What `digests` should be for the rows that these slots refer to."""
        digests, used = np.zeros(self.rows + 1, np.int64), self.used(slots)
        digests[:used] = _digest([column[:used] for column in self._columns])
        return digests

    def recount(self, ids: np.ndarray) -> None:
        """Work out the users afresh from the steps that are held."""
        self._users[:] = 0
        self._users[self.refs[ids % len(self.refs)]] = ids[:, None] + 1


def _digest(columns: list[np.ndarray]) -> np.ndarray:
    total = digest(as_bytes(columns[0]))
    for column in columns[1:]:
        total = total * 3 + digest(as_bytes(column))
    return total


class StatePool(Pool):
    """Recurrent state, for the steps at which a window can begin."""

    def __init__(self, arrays: dict[str, np.ndarray], columns: Arrays) -> None:
        super().__init__("state", arrays, list(columns.values()))
        self.columns = columns

    def plan(self, arrays: Arrays, kept: np.ndarray, tail: int) -> PoolWrite:
        at, refs = kept.nonzero()[0], np.full((len(kept), 1), -1)
        if not len(at):
            return PoolWrite(refs, [])
        refs[at, 0] = rows = self._free_rows(len(at), tail)
        chosen = slice(None) if len(at) == len(kept) else at  # saves a copy
        return PoolWrite(refs, [(rows, [arrays[key][chosen] for key in self.columns])])


def split_frames(stacks: np.ndarray, frames: int, axis: int) -> np.ndarray:
    """`[steps, *shape]` stacks that were joined along `axis` of `shape`, as `[steps, frames, frame]`."""
    if not axis:  # the same, in one call
        return stacks.reshape(len(stacks), frames, math.prod(stacks.shape[1:]) // frames)
    outer, size = math.prod(stacks.shape[1 : 1 + axis]), math.prod(stacks.shape[1:]) // frames
    split = stacks.reshape(len(stacks), outer, frames, size // outer)
    return split.swapaxes(1, 2).reshape(len(stacks), frames, size)


def stack_axis(key: Key, before: np.ndarray, after: np.ndarray, frames: int) -> int:
    """The dimension along which most of these stacks move on by one frame; in doubt, the shortest that can."""
    shape = before.shape[1:] or (1,)
    axes = [axis for axis, size in enumerate(shape) if size % frames == 0 and math.prod(shape)]
    if not axes:
        raise ValueError(f"frame_stack: no dimension of {show(key)}, {list(shape)}, holds {frames} frames")

    def sliding(axis: int) -> int:
        old, new = (split_frames(stacks[:64], frames, axis) for stacks in (before, after))
        return int(same_bytes(old[:, 1:], new[:, :-1]).sum())

    return max(sorted(axes, key=shape.__getitem__), key=sliding)


@dataclass
class Stacks:
    """One key of a write and its twin as `[steps, frames, frame]`, and where their bytes agree."""

    before: np.ndarray  # a key without a twin is `after`, and this is all but its last frame
    after: np.ndarray
    slides: np.ndarray
    follows: np.ndarray


class FramePool(Pool):
    """An observation and its "next" twin, as stacks of one frame or more.

    A step refers to the frames of both stacks. It adds one frame where its stacks slide and follow.
    """

    def __init__(self, entry: dict[str, Any], arrays: dict[str, np.ndarray], keys: list[Key]) -> None:
        self.data, self.flags = arrays[entry["array"]], arrays[f"{entry['array']}.flags"]
        super().__init__(entry["array"], arrays, [self.data])
        self.frames, self.axis = entry["frames"], entry["axis"]
        self.keys = sorted(keys, key=len)  # a key without a twin takes the place of the next stack

    def compare(self, runs: Runs) -> Stacks:
        """The costly part of a write, which needs no lock."""
        *twin, after = [split_frames(runs.steps.arrays[key], self.frames, self.axis) for key in self.keys]
        follows = runs.joined
        if len(runs.firsts) < len(after):
            follows = follows.copy()
            follows[1:] &= runs.agrees[self.keys[0]] if twin else same_bytes(after[1:, :-1], after[:-1, 1:])
        if not twin or self.frames == 1:
            return Stacks(twin[0] if twin else after[:, :-1], after, ~np.zeros(len(after), bool), follows)
        return Stacks(twin[0], after, same_bytes(twin[0][:, 1:], after[:, :-1]), follows)

    def plan(self, stacks: Stacks, links: Links, previous: np.ndarray, tail: int) -> PoolWrite:
        """Steps that go on from earlier writes borrow the frames of the slots `previous`."""
        k, (n, known) = self.frames, stacks.before.shape[:2]
        compared = links.compared and self.keys[0] in links.runs.twins
        if compared and np.count_nonzero(stacks.slides) == n and not np.count_nonzero(links.begins):
            # What the rest of this method would work out for one more step of each env, with far fewer calls.
            theirs, rows = self.refs.take(previous, 0), self._free_rows(n, tail)
            refs = np.concatenate([theirs[:, k:], theirs[:, k + 1 :], rows[:, None]], 1)
            return PoolWrite(refs, [(rows, [stacks.after[:, -1]])], SLIDES | FOLLOWS)
        refs, follows = np.empty((n, 2 * k), np.int64), stacks.follows.copy()
        before, after = refs[:, k - known : k], refs[:, k:]
        if len(at := (links.previous < links.ids[0]).nonzero()[0]):
            before[at], follows[at] = self.refs.take(previous[at], 0)[:, 2 * k - known :], True
            at = at[links.begins[at]] if compared else at
            follows[at] = same_bytes(self.data.take(before[at], 0), stacks.before[at])
        alone, jumping = (~follows).nonzero()[0], (~stacks.slides).nonzero()[0]
        rows = self._free_rows(n + len(alone) * known + len(jumping) * (k - 1), tail)
        after[:, -1] = rows[:n]
        parts, used = [(rows[:n], [stacks.after[:, -1]])], n
        for which, target, frames in ((alone, before, stacks.before), (jumping, after[:, :-1], stacks.after[:, :-1])):
            if count := len(which) * target.shape[1]:
                target[which] = rows[used : used + count].reshape(len(which), -1)
                parts.append((rows[used : used + count], [frames[which].reshape(count, -1)]))
                used += count
        if np.count_nonzero(stacks.follows):
            # From the newest frame to the oldest, each takes its row from the step before.
            for frame in reversed(range(k)):
                np.copyto(refs[1:, frame], after[:-1, frame], where=stacks.follows[1:])
                if frame:
                    np.copyto(after[:, frame - 1], refs[:, frame], where=stacks.slides)
        else:
            np.copyto(after[:, :-1], refs[:, 1:k], where=stacks.slides[:, None])
        if known < k:
            refs[:, 0] = refs[:, 1]  # never read
        return PoolWrite(refs, parts, SLIDES * stacks.slides + FOLLOWS * follows)

    def write(self, plan: PoolWrite, slots: Slots, ids: np.ndarray) -> None:
        super().write(plan, slots, ids)
        self.flags[slots] = plan.flags
