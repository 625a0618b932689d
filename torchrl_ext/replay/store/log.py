"""The log of steps that all writers share. Its methods need the directory's lock, except where noted.

Step `id` lives in slot `id % size`. Consecutive steps of an episode, or with `cross_episodes` of an env, form a
sequence: a list linked by `prev` and `next` whose ends point at themselves. Where a window can be drawn, the slot of
its first learning step has a weight.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from torchrl_ext._os import fence
from torchrl_ext.batch import Arrays, Key, to_numpy, to_torch
from torchrl_ext.replay.ingest import TD_ERROR, Steps, rewards_of, twins
from torchrl_ext.replay.joins import Links, Source
from torchrl_ext.replay.rows import as_bytes, digest
from torchrl_ext.replay.runs import Runs
from torchrl_ext.replay.settings import Window
from torchrl_ext.replay.store.directory import Counters
from torchrl_ext.replay.store.layout import MARK, pool_of, schema_of
from torchrl_ext.replay.store.pools import FramePool, Pool, Slots, Stacks, StatePool
from torchrl_ext.replay.store.priorities import SumTree, mix, to_weights

HASHED_AT_ONCE = 2**20  # bytes


def walk(links: np.ndarray, slots: np.ndarray, count: int) -> np.ndarray:
    """`[slots, count]`: each slot and those that follow it along `links`. A sequence's end repeats."""
    path = [slots]
    for _ in range(count - 1):
        path.append(links[path[-1]])
    return np.array(path).T


def is_new(path: np.ndarray) -> np.ndarray:
    """False where a walk has reached its end and repeats."""
    new = np.empty(path.shape, bool)
    new[:, 0] = True
    new[:, 1:] = path[:, 1:] != path[:, :-1]
    return new


@dataclass
class PreparedWrite:
    """Steps that are ready to be appended."""

    runs: Runs
    stacks: list[Stacks]
    dropped: int  # older steps of the same batch, for which there is no room
    weighed: bool  # whether their errors, if they have any, set priorities


class StepLog:
    """Views of the arrays that docs/replay.md describes, and the changes that keep them sound."""

    def __init__(
        self, layout: dict[str, Any], arrays: dict[str, np.ndarray], counters: Counters, window: Window
    ) -> None:
        self.layout, self.counters, self.window = layout, counters, window
        self.arrays = arrays
        self.schema = schema_of(layout)
        self.groups = {tuple(group["key"]): tuple(group["shape"]) for group in layout["groups"]}
        self.prev, self.next = arrays["prev"], arrays["next"]
        self.size = len(self.prev)
        self._size = np.array(self.size)  # numpy takes as long to convert a number as to divide a few by it
        self.tree = SumTree([array for name, array in arrays.items() if name.removeprefix("weights.").isdigit()])
        self.negated = arrays["weights.negated"]  # a second copy, by which damage to the weights shows
        self.marks = arrays["marks"].view(MARK)[:, 0]
        self.ids, self.opens, self.checksums = self.marks["id"], self.marks["opens"], self.marks["checksum"]
        self._mark_fields = [self.marks[name] for name in ("back", "begins", "opens", "upgraded", "id")]
        home: dict[Key, str] = {tuple(entry["key"]): entry["array"] for entry in layout["keys"]}
        self.records = arrays["records"]
        self.fields: dict[Key, slice] = {}  # the bytes of a record that hold each small key
        self.columns: Arrays = {key: arrays[name] for key, name in home.items() if name.startswith("step.")}
        for entry in layout["keys"]:
            if "offset" in entry:
                dtype, shape = self.schema[key := tuple(entry["key"])]
                like = to_numpy(torch.empty(shape, dtype=dtype))
                self.fields[key] = field = slice(entry["offset"], entry["offset"] + like.nbytes)
                self.columns[key] = self.records[:, field].view(like.dtype).reshape(self.size, *shape)
        states = {key: arrays[name] for key, name in home.items() if name.startswith("state.")}
        self.states = StatePool(arrays, states) if states else None
        self.stacks = [
            FramePool(entry, arrays, [key for key, name in home.items() if name == entry["array"]])
            for entry in layout["stacks"]
        ]
        self.pools: list[Pool] = [*self.stacks, *([self.states] if self.states else [])]
        self._digests = [pool.digests for pool in self.pools]
        self.observations, self.rewards = twins(self.schema, states), rewards_of(self.schema)
        covered = [
            name for name in arrays if name.startswith(("records", "step.")) or name.endswith((".refs", ".flags"))
        ]
        self._covered = [arrays["marks"][:, :8], *(as_bytes(arrays[name]) for name in sorted(covered))]
        width = sum(rows.shape[1] for rows in self._covered)
        self._covered.append(arrays["marks"][:, : -width % 4])  # whole words are hashed faster
        self._hashed_steps = max(HASHED_AT_ONCE // width, 1)

    def slots(self, first: int, count: int) -> Slots:
        """Where these consecutive ids lie."""
        start = first % self.size
        if start + count <= self.size:
            return slice(start, start + count)
        return np.arange(start, start + count) % self.size

    def held(self) -> np.ndarray:
        """The ids of the steps held, which have gaps only where damaged steps were dropped."""
        ids = np.arange(self.counters.tail, self.counters.head)
        return ids[self.holds(ids)]

    def holds(self, ids: np.ndarray) -> np.ndarray:
        return (ids >= self.counters.tail) & (ids < self.counters.head) & (self.ids[ids % self.size] == ids)

    def draw(self, uniforms: np.ndarray) -> np.ndarray:
        """Slots at which windows start, in proportion to their weights."""
        window, counters = self.window, self.counters
        if window.alpha or window.stride > 1 or window.cross_episodes or counters.holes:
            return self.tree.draw(uniforms)
        return (counters.tail + (uniforms[0, :, 0] * (counters.head - counters.tail)).astype(np.int64)) % self.size

    def hash_steps(self, first: int, count: int, digests: list[np.ndarray]) -> np.ndarray:
        """The hash of all that is stored of each of these steps, given those of the pools' rows."""
        if count > (most := self._hashed_steps):
            starts = range(0, count, most)
            return np.concatenate([self.hash_steps(first + i, min(most, count - i), digests) for i in starts])
        slots = self.slots(first, count)
        parts = [rows[slots] for rows in self._covered]
        for pool, hashes in zip(self.pools, digests):
            parts.append(hashes.take(pool.refs[slots] % len(hashes)).view(np.uint8))
        return digest(np.concatenate(parts, 1))

    def read(self, take: Callable[[np.ndarray], np.ndarray]) -> Arrays:
        """The keys that are stored with every step, from the rows that `take` copies. Needs no lock."""
        records = take(self.records)
        arrays = {}
        for key, column in self.columns.items():
            if field := self.fields.get(key):
                values = records[..., field].view(f"V{field.stop - field.start}").copy()
                arrays[key] = values.view(column.dtype).reshape(records.shape[:-1] + column.shape[1:])
            else:
                arrays[key] = take(column)
        return arrays

    def written(self) -> dict[str, np.ndarray]:
        """Views of what a copy needs, as far as it has been used."""
        head = self.counters.head
        used = {pool.name: pool.used(slice(head)) for pool in self.pools}
        return {name: array[: used.get(pool_of(name) or "", head)] for name, array in self.arrays.items()}

    def prepare(self, steps: Steps, source: Source, weighed: bool) -> PreparedWrite:
        """Compare and split `steps`, of which at most a log's worth is kept. Needs no lock."""
        dropped = max(len(steps) - self.size, 0)
        runs = Runs(steps.last(self.size) if dropped else steps, self.observations, source, self.window)
        return PreparedWrite(runs, [pool.compare(runs) for pool in self.stacks], dropped, weighed)

    def append(self, chunk: PreparedWrite, source: Source) -> None:
        """Write a chunk. It exists for others from the moment that `head` moves."""
        counters, head = self.counters, self.counters.head
        first = head + chunk.dropped
        tail = max(counters.tail, first + len(chunk.runs.joined) - self.size)
        try:
            links = source.link(chunk.runs, first, tail, self.window.cross_episodes)
            self._write(chunk, links, first, tail)
        finally:
            if counters.head == head:
                source.roll_back()
        source.commit(links, tail)

    def _write(self, chunk: PreparedWrite, links: Links, first: int, tail: int) -> None:
        counters, window, arrays, ids = self.counters, self.window, chunk.runs.steps.arrays, links.ids
        slots, own, previous = self.slots(first, len(ids)), ids % self._size, links.previous % self._size
        opens: Any = window.stride == 1 or links.positions % window.stride == 0
        plans = [pool.plan(stacks, links, previous, tail) for pool, stacks in zip(self.stacks, chunk.stacks)]
        if self.states:  # a learning part keeps its own too, for the time when its burn-in has been evicted
            kept = ((links.positions + window.burn_in) % window.stride == 0) | opens | links.begins
            plans.append(self.states.plan(arrays, kept, tail))

        counters.dirty = first + len(ids)
        self._evict(tail)
        for key, column in self.columns.items():
            column[slots] = arrays[key]
        for pool, plan in zip(self.pools, plans):
            pool.write(plan, slots, ids)
        for field, values in zip(self._mark_fields, (links.back, links.begins, opens, 0, ids)):
            field[slots] = values
        self.checksums[slots] = self.hash_steps(first, len(ids), self._digests) + ids
        self.prev[slots], self.next[slots] = previous, own
        self.next[previous] = own  # where a slot recurs, the last one stands
        self._set_weights(slots, opens * (0.0 if window.cross_episodes else counters.top_weight))
        counters.head = first + len(ids)
        if window.cross_episodes:
            self._set_weights(opened := self.completed_by(own), counters.top_weight)
        if window.alpha and chunk.weighed and TD_ERROR in self.columns:
            if not window.cross_episodes:
                opened = own[self.opens[slots] > 0]
            self._weigh_by_errors(opened, previous[links.previous < first])
        counters.dirty = 0

    def completed_by(self, slots: np.ndarray) -> np.ndarray:
        """The learning parts of the full windows that end in these slots."""
        window, prev = self.window, self.prev
        anchors, later, earlier = slots, slots - 1, slots
        for column in reversed(range(window.columns - 1)):
            later, earlier = earlier, prev[earlier]
            if column == window.burn_in:
                anchors = earlier
        return anchors[(earlier != later) & (self.opens[anchors] > 0)]

    def _evict(self, tail: int) -> None:
        """Drop the steps before id `tail`, whose slots are about to be written."""
        counters, window, prev, leaves = self.counters, self.window, self.prev, self.tree.leaves
        count = min(tail, counters.head) - counters.tail
        gone = self.slots(counters.tail, count)
        counters.tail = tail
        fence()  # a reader without the lock that sees a slot overwritten must see this tail too
        if not count:
            return
        if counters.holes:
            counters.holes -= int(np.count_nonzero(self.ids[gone] < 0))
        fronts = self.next[gone]  # of what is left of their sequences, unless they go too
        if window.cross_episodes and window.burn_in:
            self._set_weights(walk(self.next, fronts[self.ids[fronts] >= tail], window.burn_in).reshape(-1), 0.0)
        elif window.stride > 1 and not (window.cross_episodes or self.states):
            heirs = fronts[(self.ids[fronts] >= tail) & (leaves[fronts] == 0)]
            if len(heirs):  # what is left of a window stays drawable, with its weight
                weights = leaves[walk(prev, prev[heirs], min(window.stride, count))]
                self._set_weights(heirs, weights[np.arange(len(heirs)), (weights > 0).argmax(1)])
        prev[fronts] = fronts

    def _weigh_by_errors(self, opened: np.ndarray, continued: np.ndarray) -> None:
        """Prioritize by the actor's errors the windows that are new or have just grown."""
        window = self.window
        grown = np.unique(walk(self.prev, continued, window.length - 1)) if window.length > 1 else opened[:0]
        grown = grown[self.tree.leaves[grown] > 0]
        slots = np.concatenate([opened, grown])
        for block in np.array_split(slots, 1 + len(slots) * window.length // 2**20):
            if len(block):
                path = walk(self.next, block, window.length)
                errors = to_torch(self.columns[TD_ERROR][path], self.schema[TD_ERROR][0]).double().numpy()
                errors = errors.reshape(*path.shape, -1).mean(2)
                self._prioritize(block, to_weights(mix(errors, is_new(path), window.eta), window.alpha))

    def _set_weights(self, slots: Slots, weights: Any) -> None:
        self.tree.leaves[slots], self.negated[slots] = weights, -weights
        self.tree.refresh(slots)

    def _prioritize(self, slots: np.ndarray, weights: np.ndarray) -> None:
        self.counters.top_weight = weights.max(initial=self.counters.top_weight)
        self._set_weights(slots, weights)

    def reweigh(self, ids: np.ndarray, weights: np.ndarray) -> None:
        """Set the weights of those of these windows that are still held."""
        slots = ids % self.size
        held = (self.ids[slots] == ids) & (self.tree.leaves[slots] > 0)
        self.counters.dirty = 1
        self._prioritize(slots[held], weights[held])
        self.counters.dirty = 0
