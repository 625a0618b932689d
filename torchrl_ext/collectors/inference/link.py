"""What a worker and the inference process share: a socket, a file of records, and a file for one pickled note.

They take turns. A side touches the files only between receiving a message and sending the next, so the socket orders
every access. A message is too short to fill the socket: a frozen worker cannot block the inference process.
"""

from __future__ import annotations

import copy
import math
import mmap
import os
import pickle
import socket
import struct
from dataclasses import dataclass
from typing import Any

import numpy as np

from torchrl_ext._os import NO_SIGPIPE
from torchrl_ext.batch import Arrays, Key
from torchrl_ext.collectors.protocol.devices import CPU
from torchrl_ext.collectors.protocol.pickling import Pickler
from torchrl_ext.collectors.protocol.record import Layout
from torchrl_ext.collectors.step import Step

_MESSAGE = struct.Struct("qq?")


class Link:
    """A message has a number of rows (0 for a request), a number, and perhaps a note.

    The number is the seed of the rows' noise on the way in, and the policy's version on the way back.
    """

    def __init__(self, connection: socket.socket, records: int, notes: int) -> None:
        self.socket, self._records, self._notes = connection, records, notes

    def send(self, rows: int, number: int, note: Any = None) -> None:
        if note is not None:
            with self._note() as file:
                Pickler(file, CPU).dump(note)
        self.socket.send(_MESSAGE.pack(rows, number, note is not None), NO_SIGPIPE)

    def receive(self) -> tuple[int, int, Any]:
        message = self.socket.recv(_MESSAGE.size)
        if not message:
            raise ConnectionError("the other side has gone")
        rows, number, has_note = _MESSAGE.unpack(message)
        if not has_note:
            return rows, number, None
        with self._note() as file:
            note = pickle.load(file)
            file.truncate(0)
        return rows, number, note

    def _note(self) -> Any:
        os.lseek(self._notes, 0, os.SEEK_SET)
        return open(self._notes, "r+b", closefd=False)

    def map_records(self, form: Form) -> np.ndarray:
        shape = (*form.step.shape, form.layout.record_bytes)
        os.ftruncate(self._records, math.prod(shape))
        return np.frombuffer(mmap.mmap(self._records, 0), np.uint8).reshape(shape)

    def close(self) -> None:
        self.socket.close()
        os.close(self._records)
        os.close(self._notes)


@dataclass(frozen=True)
class Form:
    """The keys of a worker's calls, as the first has fixed them. Workers with one `kind` can share a call."""

    step: Step  # with a row for each env, and the keys that the policy can read or write
    env_keys: list[Key]
    layout: Layout

    @property
    def kind(self) -> Any:
        return self.layout, self.step.shape, tuple(self.env_keys), tuple(self.step.outputs)

    def views(self, records: np.ndarray) -> Arrays:
        """Non-tensor keys get arrays of their own, and travel in notes."""
        objects = {own.key: np.empty((*records.shape[:-1], *own.shape), object) for own in self.layout.objects}
        return self.layout.views(records) | objects


def over(step: Step, arrays: Arrays) -> Step:
    """A step like this one whose first dimension is the rows of these arrays."""
    other = copy.copy(step)
    other.arrays, other.shape = arrays, (len(next(iter(arrays.values()))), *step.shape[1:])
    other.size = math.prod(other.shape)
    return other
