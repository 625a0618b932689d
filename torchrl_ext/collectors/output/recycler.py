"""Memory for large batches."""

from __future__ import annotations

import math
import weakref

import numpy as np

from torchrl_ext.batch import Key

_LEAST_BYTES = 1 << 20


class Recycler:
    """Keeps one spare array a key, from a batch that nothing refers to any more.

    The first write to new memory can take twenty times as long as the copy that makes it.
    """

    def __init__(self) -> None:
        self.spares: dict[Key, np.ndarray] = {}

    def empty(self, key: Key, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        size = math.prod(shape) * dtype.itemsize
        if size < _LEAST_BYTES or dtype.hasobject:
            return np.empty(shape, dtype)
        memory = self.spares.pop(key, None)
        if memory is None or len(memory) != size:
            memory = np.empty(size, np.uint8)
        array = np.frombuffer(memory.data, dtype)  # every view and tensor made from this keeps it alive
        weakref.finalize(array, _give_back, weakref.ref(self), key, memory).atexit = False
        return array.reshape(shape)


def _give_back(owner: weakref.ref[Recycler], key: Key, memory: np.ndarray) -> None:
    if recycler := owner():
        recycler.spares[key] = memory
