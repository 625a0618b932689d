"""How one step of one env is laid out as a record of bytes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from tensordict import NonTensorData, NonTensorStack, TensorDict

from torchrl_ext.batch import Arrays, Key, to_numpy, to_torch

RETURN = ("collector", "_return")  # of the episode, on its last step
_ALIGN = 16


@dataclass(frozen=True)
class Field:
    """One key. A `dtype` of None means non-tensor data, which travels beside the record."""

    key: Key
    shape: tuple[int, ...]
    dtype: torch.dtype | None

    @cached_property
    def private(self) -> bool:
        """As in TorchRL, a key with a leading underscore reaches the policy but not the batch."""
        return any(name.startswith("_") for name in self.key)

    @cached_property
    def numpy_dtype(self) -> np.dtype:
        return np.dtype(object) if self.dtype is None else to_numpy(torch.empty(0, dtype=self.dtype)).dtype


@dataclass(frozen=True)
class Layout:
    """A record holds the carried keys, their "next" twins in the same order, and then the rest.

    Moving on to the next step is therefore one copy of `carried_bytes` bytes.
    """

    fields: tuple[Field, ...]
    carried: tuple[Key, ...]
    groups: tuple[tuple[Key, tuple[int, ...]], ...]
    rewards: tuple[Key, ...]
    classes: tuple[tuple[Key, type], ...]  # groups that are tensorclasses, outermost first
    repeated: tuple[Key, ...]  # the "next" keys that the following step shows again
    outputs: tuple[Key, ...]  # the policy's
    added: tuple[Key, ...] = ()  # by a hook, after the step was stored; they lie at the record's end

    @cached_property
    def unusual_dtypes(self) -> dict[Key, torch.dtype | None]:
        """Those that the keys' arrays do not show."""
        return {field.key: field.dtype for field in self.fields if field.dtype in (None, torch.bfloat16)}

    @cached_property
    def delivered(self) -> tuple[Field, ...]:
        """The fields that batches have."""
        return tuple(field for field in self.fields if field.dtype is None or not field.private)

    @cached_property
    def objects(self) -> tuple[Field, ...]:
        return tuple(field for field in self.fields if field.dtype is None)

    @cached_property
    def _offsets(self) -> tuple[dict[Field, int], int, int]:
        tensors = {field.key: field for field in self.fields if field.dtype is not None}
        now = [tensors.pop(key) for key in self.carried if key in tensors]
        after = [tensors.pop(("next", *field.key)) for field in now]
        added = [tensors.pop(key) for key in self.added]
        offsets, ends, end = {}, [], 0
        for block in (now, after, list(tensors.values()), added):
            for field in sorted(block, key=lambda field: -field.numpy_dtype.itemsize):
                offsets[field] = end
                end += math.prod(field.shape) * field.numpy_dtype.itemsize
            end += -end % _ALIGN
            ends.append(end)
        return offsets, ends[0], end

    @property
    def carried_bytes(self) -> int:
        return self._offsets[1]

    @property
    def record_bytes(self) -> int:
        return self._offsets[2]

    def views(self, records: np.ndarray) -> Arrays:
        """Each tensor key as a view of contiguous uint8 `records` of shape `[..., record_bytes]`."""
        out = {}
        for field, offset in self._offsets[0].items():
            dtype, shape = field.numpy_dtype, field.shape
            inner = [dtype.itemsize * math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
            strides = (*records.strides[:-1], *inner)
            out[field.key] = np.ndarray((*records.shape[:-1], *shape), dtype, records.data, offset, strides)
        return out


def to_leaf(array: np.ndarray, dtype: torch.dtype | None) -> Any:
    """A tensor that shares the array's memory or, for a `dtype` of None, a non-tensor entry."""
    if dtype is not None:
        return to_torch(array, dtype)
    if array.ndim == 0:
        return NonTensorData(array[()])
    return NonTensorStack(*(to_leaf(array[i, ...], None) for i in range(len(array))))


def with_classes(data: TensorDict, classes: Sequence[tuple[Key, Any]]) -> TensorDict:
    """Turn the groups that came as tensorclasses back into them."""
    for key, cls in reversed(classes):
        if key in data.keys(True):
            data.set(key, cls.from_tensordict(data.get(key)))
    return data
