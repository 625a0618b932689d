"""The log of steps that all writers share. Its methods need the directory's lock, except where noted.

Step `id` lives in slot `id % size`. Consecutive steps of an episode form a sequence, a list linked by
`prev` and `next` whose ends point at themselves. A slot has a weight if a learning part can start there.
"""

from __future__ import annotations

import mmap
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from torchrl_ext._os import fence
from torchrl_ext.batch import Arrays, Key, to_numpy, to_torch
from torchrl_ext.replay.ingest import TD_ERROR, OpenEnds, Runs, Steps, twins
from torchrl_ext.replay.settings import Window
from torchrl_ext.replay.store.directory import Counters
from torchrl_ext.replay.store.layout import map_arrays, schema_of
from torchrl_ext.replay.store.pools import FramePool, Pool, PoolWrite, Stacks, StatePool, put
from torchrl_ext.replay.store.priorities import FAN_OUT, SumTree, mix, to_weights


def walk(links: np.ndarray, slots: np.ndarray, count: int) -> np.ndarray:
    """`[slots, count]`: each slot and those that follow it along `links`. A sequence's end repeats."""
    path = [slots] + [slots := links[slots] for _ in range(count - 1)]
    return np.concatenate(path).reshape(count, -1).T


def is_new(path: np.ndarray) -> np.ndarray:
    """False where a walk has reached its end and repeats."""
    new = np.ones(path.shape, bool)
    new[:, 1:] = path[:, 1:] != path[:, :-1]
    return new


@dataclass
class PreparedWrite:
    """Steps that are ready to be appended."""

    runs: Runs
    stacks: list[Stacks]
    dropped: int  # older steps of the same batch, for which there is no room


class StepLog:
    """Views of the arrays in data.bin, which docs/replay.md describes, and the changes that keep them sound."""

    def __init__(self, layout: dict[str, Any], data: mmap.mmap, counters: Counters, window: Window) -> None:
        self.layout, self.counters, self.window = layout, counters, window
        self.arrays = arrays = map_arrays(layout, data)
        self.schema = schema_of(layout)
        self.groups = {tuple(group["key"]): tuple(group["shape"]) for group in layout["groups"]}
        self.prev, self.next = arrays["prev"], arrays["next"]
        self.size = len(self.prev)
        self.tree = SumTree([array for name, array in arrays.items() if name.startswith("weights.")])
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
        self.observations = twins(self.schema, states)

    def ids_of(self, slots: np.ndarray) -> np.ndarray:
        """The ids of the steps in these slots; at least `head` where a slot holds none."""
        tail = self.counters.tail
        return tail + (slots - tail) % self.size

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
        """Views of what a copy needs: the arrays, as far as they have been used."""
        used = {name: self.counters.head for name in self.arrays if not name.endswith(".users")}
        for name in {entry["array"] for entry in self.layout["keys"]}:
            pool = "state" if name.startswith("state.") else name
            used[name] = self.arrays.get(f"{pool}.cursor", [used[name]])[0]
        return {name: self.arrays[name][:count] for name, count in used.items()}

    def prepare(self, steps: Steps, dropped: int = 0) -> PreparedWrite:
        """Compare and split `steps`, of which at most a log's worth is kept. Needs no lock."""
        if len(steps) > self.size:
            return self.prepare(steps.last(self.size), dropped + len(steps) - self.size)
        runs = Runs(steps, self.observations)
        return PreparedWrite(runs, [pool.compare(runs) for pool in self.stacks], dropped)

    def append(self, chunk: PreparedWrite, ends: OpenEnds) -> None:
        """Write a chunk. It exists for others from the moment that `head` moves."""
        counters, runs = self.counters, chunk.runs
        n, first = len(runs.steps), counters.head + chunk.dropped
        tail = first if chunk.dropped else max(counters.tail, first + n - self.size)
        before, position = ends.claim(runs)
        while True:  # making room may evict a step that a run meant to continue, which changes its needs
            linked = before >= tail
            positions = np.arange(n) + np.repeat(position * linked - runs.starts, runs.lasts - runs.starts + 1)
            starts, targets = runs.starts[linked], before[linked] % self.size
            plans = self._plan(chunk, positions, starts, targets)
            fits = min((pool.slots / max(plan.count, 1) for pool, plan in plans), default=1)
            if fits < 1:
                kept = max(int(n * fits), 1)
                return self.append(self.prepare(runs.steps.last(kept), chunk.dropped + n - kept), ends)
            tail = max([tail, *(pool.tail_for(plan) for pool, plan in plans)])
            if not plans or (before[linked] >= tail).all():
                break

        counters.dirty = 1
        changed = self._evict(tail)
        ids, start = np.arange(first, first + n), first % self.size
        slots = ids % self.size
        for key, column in self.columns.items():
            put(column, start, runs.steps.arrays[key])
        for pool, plan in plans:
            pool.write(plan, ids)
        prev, following = slots.copy(), slots.copy()
        np.copyto(prev[1:], slots[:-1], where=runs.joined[1:])
        np.copyto(following[:-1], slots[1:], where=runs.joined[1:])
        prev[starts] = targets
        put(self.prev, start, prev)
        put(self.next, start, following)
        self.next[targets] = slots[starts]
        opens = positions % self.window.stride == 0
        put(self.tree.leaves[: self.size], start, opens * counters.top_weight)
        counters.head = first + n
        self.tree.refresh(np.concatenate([*changed, self._one_per_node(slots)]))
        if self.window.alpha and TD_ERROR in self.columns:
            self._weigh_by_errors(slots[opens], targets)
        counters.dirty = 0
        ends.offer(runs, first, positions, tail)

    def _plan(
        self, chunk: PreparedWrite, positions: np.ndarray, starts: np.ndarray, targets: np.ndarray
    ) -> list[tuple[Pool, PoolWrite]]:
        plans = [pool.plan(stacks, starts, targets) for pool, stacks in zip(self.stacks, chunk.stacks)]
        if self.states:
            # A learning part keeps its own state too, for the time when its burn-in has been evicted.
            phase = positions % self.window.stride
            kept = (phase == 0) | (phase == -self.window.burn_in % self.window.stride)
            plans.append(self.states.plan(chunk.runs.steps.arrays, kept))
        return list(zip(self.pools, plans))

    def _one_per_node(self, slots: np.ndarray) -> np.ndarray:
        """Enough of some consecutive slots to refresh the tree above them all."""
        return np.concatenate([slots[::FAN_OUT], slots[-1:], (0, self.size - 1)])

    def _evict(self, tail: int) -> list[np.ndarray]:
        """Drop the steps before id `tail`, and return the slots above which the tree is out of date."""
        counters, leaves = self.counters, self.tree.leaves
        gone = np.arange(counters.tail, min(tail, counters.head)) % self.size
        counters.tail = tail
        fence()  # a reader without the lock that sees a slot overwritten must see this tail too
        if not len(gone):
            return []
        fronts = self.next[gone]
        fronts = fronts[self.ids_of(fronts) < counters.head]
        if self.window.stride > 1 and not self.states and len(fronts):
            # What is left of a window stays drawable, with that window's weight.
            weights = leaves[walk(self.prev, fronts, self.window.stride)]
            leaves[fronts] = weights[np.arange(len(fronts)), (weights > 0).argmax(1)]
        self.prev[fronts] = fronts
        leaves[gone] = 0
        return [self._one_per_node(gone), fronts]

    def _weigh_by_errors(self, opened: np.ndarray, continued: np.ndarray) -> None:
        """Prioritize by the actor's errors the windows that are new or have just grown."""
        window = self.window
        grown = np.unique(walk(self.prev, continued, window.length - 1)) if window.length > 1 else opened[:0]
        slots = np.concatenate([opened, grown[self.tree.leaves[grown] > 0]])
        for block in np.array_split(slots, 1 + len(slots) * window.length // 2**20):
            if len(block):
                path = walk(self.next, block, window.length)
                errors = to_torch(self.columns[TD_ERROR][path], self.schema[TD_ERROR][0]).double().numpy()
                errors = errors.reshape(*path.shape, -1).mean(2)
                self._set_weights(block, to_weights(mix(errors, is_new(path), window.eta), window.alpha))

    def _set_weights(self, slots: np.ndarray, weights: np.ndarray) -> None:
        self.counters.top_weight = weights.max(initial=self.counters.top_weight)
        self.tree.leaves[slots] = weights
        self.tree.refresh(slots)

    def reweigh(self, ids: np.ndarray, weights: np.ndarray) -> None:
        """Set the weights of those of these windows that are still held."""
        counters, slots = self.counters, ids % self.size
        held = (ids >= counters.tail) & (ids < counters.head) & (self.tree.leaves[slots] > 0)
        counters.dirty = 1
        self._set_weights(slots[held], weights[held])
        counters.dirty = 0

    def repair(self) -> None:
        """Make all else agree with `tail` and `head`, after a change that was interrupted."""
        counters, leaves = self.counters, self.tree.leaves[: self.size]
        counters.head = max(counters.head, counters.tail)
        ids = np.arange(counters.tail, counters.head)
        slots = ids % self.size
        held = np.zeros(self.size, bool)
        held[slots] = True
        for links in (self.prev, self.next):
            loose = slots[~held[links[slots]]]
            links[loose] = loose
        leaves[~held & (leaves > 0)] = 0
        if not self.states:
            leaves[slots[(self.prev[slots] == slots) & (leaves[slots] == 0)]] = counters.top_weight
        self.tree.rebuild()
        for pool in self.pools:
            pool.recount(ids)
        counters.dirty = 0

    def faults(self) -> list[str]:
        """The invariants that do not hold. Only damage from outside can break one."""
        slots = np.arange(self.counters.tail, self.counters.head) % self.size
        prev, following = self.prev[slots], self.next[slots]
        weights = self.tree.leaves
        checks = {
            "links between steps": all(((x >= 0) & (x < self.size)).all() for x in (prev, following))
            and ((prev == slots) | (self.next[prev] == slots)).all()
            and ((following == slots) | (self.prev[following] == slots)).all(),
            "priorities": np.isfinite(weights).all()
            and np.count_nonzero(weights) == np.count_nonzero(weights[slots] > 0)
            and self.tree.is_consistent(),
            "references to frames and states": all(
                ((pool.refs[slots] >= -1) & (pool.refs[slots] < pool.slots)).all() for pool in self.pools
            ),
        }
        return [name for name, holds in checks.items() if not holds]
