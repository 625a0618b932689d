"""A worker's finished steps, in shared memory.

Step n of an env lies in slot `n % capacity`. The worker writes a step and then publishes its count, so the
parent can take a prefix at any moment. A step that ends later stays where it is, and opens the next row.
"""

from __future__ import annotations

import mmap
import os
import pickle
from dataclasses import dataclass, replace
from typing import Any

import cloudpickle
import numpy as np
from tensordict import TensorDictBase

from torchrl_ext.batch import DONE, EPISODE_STEP, Arrays, is_done, to_numpy
from torchrl_ext.collectors.protocol.control import CONTROL_BYTES, ControlBlock
from torchrl_ext.collectors.protocol.record import RETURN, Layout

MAX_NOTE_BYTES = 1 << 26
_ALL = slice(None)
_NO_EPISODES = np.empty((0, 2))


class Ring:
    """Non-tensor data is pickled into notes at the file's end, where a slot keeps its place until it outgrows it."""

    def __init__(self, control: ControlBlock, layout: Layout, envs: int, length: int) -> None:
        self.control, self.layout, self.envs = control, layout, envs
        self.capacity = max(length, 2)  # a step in flight must not overwrite the latest, which bubbles repeat
        records, places = envs * self.capacity * layout.record_bytes, envs * self.capacity * bool(layout.objects)
        self._end = CONTROL_BYTES + records + 24 * places
        if os.fstat(control.fd).st_size < self._end:
            os.ftruncate(control.fd, self._end)
        memory = mmap.mmap(control.fd, self._end - CONTROL_BYTES, offset=CONTROL_BYTES)
        self.records = np.frombuffer(memory, np.uint8, records).reshape(envs, self.capacity, -1)
        self._notes = np.frombuffer(memory, np.int64, 3 * places, records).reshape(
            -1, self.capacity, 3
        )  # at, room, size
        own = tuple(field for field in layout.fields if field.key not in layout.added)
        self._stored = self.records[..., : replace(layout, fields=own, added=()).record_bytes]
        views, private = layout.views(self.records), {field.key for field in layout.fields if field.private}
        self.views = {key: view for key, view in views.items() if key not in private}
        self.returns = views[RETURN]

    def store(self, records: np.ndarray, arrays: Arrays, count: Any, envs: Any = _ALL) -> None:
        """Write the step of the chosen envs as their step number `count`."""
        slots = count % self.capacity
        self._stored[envs, slots] = records if envs is _ALL else records[envs]
        if self.layout.objects:
            values = [arrays[f.key].reshape(self.envs, *f.shape) for f in self.layout.objects]
            for env, slot in np.broadcast(np.arange(self.envs)[envs], slots):
                self.write_note(env, slot, cloudpickle.dumps([value[env, ...] for value in values]))

    def take_over(self, other: Ring) -> None:
        """Copy the steps of a ring that lacks only the added keys."""
        self._stored[...] = other.records
        for env, slot in np.ndindex(self.envs, self.capacity) if self.layout.objects else ():
            self.write_note(env, slot, other.read_note(env, slot))

    def write_note(self, env: int, slot: int, note: bytes) -> None:
        if len(note) > MAX_NOTE_BYTES:
            raise ValueError(f"one step has {len(note):,} bytes of non-tensor data; the limit is 64 MiB")
        at, room, _ = self._notes[env, slot].tolist()
        if len(note) > room:
            at, room = self._end, 2 * len(note)
            self._end += room
            os.ftruncate(self.control.fd, self._end)
        os.pwrite(self.control.fd, note, at)
        self._notes[env, slot] = at, room, len(note)

    def read_note(self, env: int, slot: int) -> bytes:
        at, _, size = self._notes[env, slot].tolist()
        return os.pread(self.control.fd, size, at)


@dataclass(frozen=True)
class Span:
    """Steps `start` to `stop` of a ring: one count each for envs that step together, or one per env."""

    ring: Ring
    start: np.ndarray
    stop: np.ndarray

    def places(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The env, the position in the span and the ring slot of every step."""
        start, stop = (np.broadcast_to(count, self.ring.envs) for count in (self.start, self.stop))
        env, position = np.nonzero(np.arange((stop - start).max()) < (stop - start)[:, None])
        return env, position, (start[env] + position) % self.ring.capacity

    def last(self) -> Span:
        return Span(self.ring, np.maximum(self.stop - 1, 0), np.maximum(self.stop, 1))

    def episodes(self) -> np.ndarray:
        """The return and the length of each episode that ends in these steps, in order."""
        ring = self.ring
        env, slot = is_done(ring.views[DONE], 2).nonzero()
        if not len(env):
            return _NO_EPISODES
        start, stop = (self.start, self.stop) if len(self.start) == 1 else (self.start[env], self.stop[env])
        position = (slot - start) % ring.capacity
        order = position.argsort(kind="stable")
        order = order[(position < stop - start)[order]]
        at, ended = (env[order], slot[order]), np.empty((len(order), 2))
        ended[:, 0], ended[:, 1] = ring.returns[at], ring.views[EPISODE_STEP][at] + 1
        return ended

    def copy_to(self, out: Arrays, row: int, column: np.ndarray) -> None:
        """Copy the keys of `out` into its arrays of `[rows, time, ...]`: the first env to `row`, each from `column`."""
        ring = self.ring
        views = [(key, view) for key, view in ring.views.items() if key in out]
        if len(self.start) == 1:
            rows, at = slice(row, row + ring.envs), int(column[0])
            slot, left = int(self.start[0]) % ring.capacity, int(self.stop[0] - self.start[0])
            while left:
                n = min(left, ring.capacity - slot)
                to, source = (rows, slice(at, at + n)), (slice(None), slice(slot, slot + n))
                for key, view in views:
                    out[key][to] = view[source]
                slot, at, left = 0, at + n, left - n
            if not ring.layout.objects:
                return
        env, position, slots = self.places()
        to_rows, to_columns = row + env, np.broadcast_to(column, ring.envs)[env] + position
        for key, view in views if len(self.start) > 1 else ():
            out[key][to_rows, to_columns] = view[env, slots]
        for i in range(len(env)) if ring.layout.objects else ():
            for field, value in zip(ring.layout.objects, pickle.loads(ring.read_note(env[i], slots[i]))):
                if field.key in out:
                    out[field.key][to_rows[i], to_columns[i], ...] = value

    def copy_from(self, data: TensorDictBase) -> None:
        """Write back the tensors of these steps, given as `[*envs, time]`."""
        env, position, slots = self.places()
        for key, view in self.ring.views.items():
            view[env, slots] = to_numpy(data.get(key)).reshape(len(view), -1, *view.shape[2:])[env, position]
