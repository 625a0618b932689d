"""A worker's finished steps, in shared memory.

Step n of an env lies in slot `n % capacity`. The worker writes a step and then publishes its count, so the
parent can take a prefix at any moment. A step that ends later stays where it is, and opens the next row.
"""

from __future__ import annotations

import mmap
import os
import pickle
from dataclasses import dataclass
from typing import Any

import cloudpickle
import numpy as np
from tensordict import TensorDictBase

from torchrl_ext.batch import Arrays, to_numpy
from torchrl_ext.collectors.protocol.control import CONTROL_BYTES, ControlBlock
from torchrl_ext.collectors.protocol.record import Layout

MAX_NOTE_BYTES = 1 << 26
_ALL = slice(None)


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
        private = {field.key for field in layout.fields if field.private}
        self.views = {key: view for key, view in layout.views(self.records).items() if key not in private}

    def store(self, records: np.ndarray, arrays: Arrays, count: Any, envs: Any = _ALL) -> None:
        """Write the step of the chosen envs as their step number `count`."""
        slots = count % self.capacity
        self.records[envs, slots] = records if envs is _ALL else records[envs]
        if self.layout.objects:
            values = [arrays[f.key].reshape(self.envs, *f.shape) for f in self.layout.objects]
            for env, slot in np.broadcast(np.arange(self.envs)[envs], slots):
                self.write_note(env, slot, cloudpickle.dumps([value[env, ...] for value in values]))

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

    def copy_to(self, out: Arrays, row: int, column: np.ndarray) -> None:
        """Copy into arrays of shape `[rows, time, ...]`: the first env to `row`, each from its `column` on."""
        ring = self.ring
        if len(self.start) == 1:
            rows, at = slice(row, row + ring.envs), int(column[0])
            slot, left = int(self.start[0]) % ring.capacity, int(self.stop[0] - self.start[0])
            while left:
                n = min(left, ring.capacity - slot)
                to, source = (rows, slice(at, at + n)), (slice(None), slice(slot, slot + n))
                for key, view in ring.views.items():
                    out[key][to] = view[source]
                slot, at, left = 0, at + n, left - n
            if not ring.layout.objects:
                return
        env, position, slots = self.places()
        to_rows, to_columns = row + env, np.broadcast_to(column, ring.envs)[env] + position
        for key, view in ring.views.items() if len(self.start) > 1 else ():
            out[key][to_rows, to_columns] = view[env, slots]
        for i in range(len(env)) if ring.layout.objects else ():
            for field, value in zip(ring.layout.objects, pickle.loads(ring.read_note(env[i], slots[i]))):
                out[field.key][to_rows[i], to_columns[i], ...] = value

    def copy_from(self, data: TensorDictBase) -> None:
        """Write back the tensors of these steps, given as `[*envs, time]`."""
        env, position, slots = self.places()
        for key, view in self.ring.views.items():
            view[env, slots] = to_numpy(data.get(key)).reshape(len(view), -1, *view.shape[2:])[env, position]
