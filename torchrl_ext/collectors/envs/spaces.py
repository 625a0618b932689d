"""Gymnasium's spaces as TorchRL's keys and specs, and their values as arrays and back."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from copy import copy, deepcopy
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torchrl.data import (
    Binary,
    Categorical,
    Composite,
    MultiCategorical,
    NonTensor,
    OneHot,
    Stacked,
    TensorSpec,
    Unbounded,
)

from torchrl_ext._private import spec_of_space
from torchrl_ext.batch import Key, as_key
from torchrl_ext.collectors.step import fitted

_CHOICES = (spaces.Discrete, spaces.MultiDiscrete)
_ARRAYS = (spaces.Box, spaces.MultiBinary, *_CHOICES)
# Torch can hardly compute with these.
_WIDENED: dict[Any, Any] = {np.uint16: np.int32, np.uint32: np.int64, np.uint64: np.int64}


class Leaf:
    """The part of an observation or action that one key holds."""

    def __init__(self, path: tuple[Any, ...], key: Key, space: spaces.Space) -> None:
        self.path, self.key, self.space = path, key, space
        self.array: Any = _as_array(space)  # the space of the stored values; None for non-tensor data
        self.custom = not isinstance(self.array, _ARRAYS)
        self._registered = _registered_spec(space) if self.custom else None
        if self._registered is not None:
            self.array = spaces.Space(self._registered.shape, self._registered.zero().numpy().dtype)
        self.sizes = self.start = np.zeros(0, np.int64)  # of its discrete choices, flat
        if isinstance(self.array, _CHOICES):
            self.sizes, self.start = np.ravel(_sizes(self.array)), np.ravel(self.array.start).astype(np.int64)
        self.shifted = bool(self.start.any())
        self.one_hot = self.raveled = False  # how `adopt` found the choices to be encoded

    def under_next(self) -> Leaf:
        leaf = copy(self)
        leaf.key = ("next", *self.key)
        return leaf

    def spec(self) -> TensorSpec:
        space = self.array
        if space is None or self._registered is not None:
            return self._registered or NonTensor((), example_data="")
        numpy_dtype = _WIDENED.get(space.dtype.type, space.dtype)
        dtype = torch.from_numpy(np.zeros(0, numpy_dtype)).dtype
        if isinstance(space, spaces.Box):
            low, high = (np.minimum(bound, _largest(bound, numpy_dtype)) for bound in (space.low, space.high))
            return spec_of_space(spaces.Box(np.array(low, numpy_dtype), np.array(high, numpy_dtype), dtype=numpy_dtype))
        if isinstance(space, spaces.MultiBinary):
            return Binary(shape=space.shape, dtype=dtype)
        if self.custom:
            return Unbounded(space.shape, dtype=dtype)
        if len(set(self.sizes)) > 1:
            return MultiCategorical(self.sizes.reshape(space.shape).tolist(), dtype=dtype)
        return Categorical(int(self.sizes[0]), space.shape, dtype=dtype)

    def adopt(self, spec: TensorSpec, batch_dims: int = 0) -> bool:
        """Take up the encoding of this spec; False if it cannot hold the leaf's values."""
        if self.array is None or isinstance(spec, (NonTensor, Stacked)):
            return self.array is None and isinstance(spec, NonTensor)
        size, own = spec.shape[batch_dims:].numel(), math.prod(self.array.shape)
        self.one_hot = isinstance(spec, OneHot) and size == int(self.sizes.sum())
        self.raveled = own > 1 and not self.one_hot and getattr(spec, "n", None) == self.sizes.prod() and size != own
        return size == own or self.one_hot or self.raveled

    def read(self, value: Any, like: np.ndarray, batched: bool = False) -> Any:
        """This part of an observation, for one row of `like` or, if `batched`, for all of them."""
        for name in self.path:
            value = value[name]
        if self.array is None:
            return deepcopy(np.fromiter(_unbatched(self.space, value), object) if batched else value)
        shape = like.shape[1:]
        if batched:
            value = _batch_first(self.space, value)
        elif type(value) is np.ndarray and value.dtype is like.dtype and value.shape == shape and not self.one_hot:
            return value
        lead = like.shape[: int(batched)]
        if self.one_hot:
            choices = fitted(self.key, value, (*lead, *self.array.shape), self.start.dtype)
            index = choices.reshape(*lead, -1) - self.start
            self._check(index)
            value = np.zeros((*lead, self.sizes.sum()), like.dtype)
            np.put_along_axis(value, index + self.sizes.cumsum() - self.sizes, 1, -1)
        return fitted(self.key, value, (*lead, *shape), like.dtype)

    def actions(self, rows: np.ndarray) -> np.ndarray:
        """A copy of the stored actions of several envs, as values of `array`."""
        if self.array is None:
            return deepcopy(rows)
        count, space = len(rows), self.array
        if self.raveled:
            flat = rows.argmax(-1) if rows.ndim > 1 else rows
            rows = np.stack(np.unravel_index(flat, self.sizes.tolist()), -1)
        elif self.one_hot and len(self.sizes) == 1:
            rows = rows.argmax(-1)
        elif self.one_hot:
            parts = np.split(rows.reshape(count, -1), self.sizes.cumsum()[:-1], -1)
            rows = np.stack([part.argmax(-1) for part in parts], -1)
        if self.shifted:
            self._check(rows.reshape(count, -1))
            rows = rows.reshape(count, -1) + self.start
        if space.dtype.kind != "f" and rows.dtype != space.dtype:
            return fitted(self.key, rows, (count, *space.shape), space.dtype)
        return rows.reshape(count, *space.shape).copy()

    def sample(self, count: int) -> np.ndarray:
        """Values from the space itself, which follow torch's seed."""
        self.space.seed(int(torch.randint(1 << 31, ())))
        samples = [self.space.sample() for _ in range(count)]
        return np.fromiter(samples, object) if self.array is None else np.stack(samples)

    def _check(self, index: np.ndarray) -> None:
        if (index < 0).any() or (index >= self.sizes).any():
            raise ValueError(f"key {self.key}: {index.tolist()} is no index into {self.space}, counting from 0")


class Translation:
    """A space, leaf by leaf. A `Dict` gives keys by name, and a `Tuple` of unlike parts by position."""

    def __init__(self, space: spaces.Space, name: str) -> None:
        """`name` is the key of a space that is no `Dict`."""
        self.space = space
        self.leaves = list(_leaves(space, (), () if isinstance(space, spaces.Dict) else (name,), name != "action"))

    def spec(self) -> Composite:
        return Composite({leaf.key: leaf.spec() for leaf in self.leaves})

    def adopt(self, spec: Composite, others: Sequence[Key] = ()) -> bool:
        """Take up the encodings of a wrapper's spec, which may have `others` besides; False if it does not fit."""
        parts = {key: own for name, own in spec.items(True, True) if (key := as_key(name)) not in others}
        return parts.keys() == {leaf.key for leaf in self.leaves} and all(
            leaf.adopt(parts[leaf.key], spec.ndim) for leaf in self.leaves
        )

    def action(self, values: Sequence[Any], batched: bool = False) -> Any:
        """What gymnasium's `step` takes, from what `Leaf.actions` gave for each leaf: one row, or all."""
        return _assembled(self.space, (), dict(zip((leaf.path for leaf in self.leaves), values)), batched)


def _leaves(space: spaces.Space, path: tuple[Any, ...], key: Key, renames: bool) -> Iterator[Leaf]:
    if isinstance(space, spaces.Dict):
        for name, part in space.items():
            renamed = renames and name == "state" and "observation" not in space.spaces  # as in TorchRL
            yield from _leaves(part, (*path, name), (*key, "observation" if renamed else str(name)), renames)
    elif isinstance(space, spaces.Tuple) and _as_array(space) is None and not _all_text(space):
        for index, part in enumerate(space):
            yield from _leaves(part, (*path, index), (*key, str(index)), renames)
    else:
        yield Leaf(path, key, space)


def _registered_spec(space: spaces.Space) -> TensorSpec | None:
    """The tensor that `register_gym_spec_conversion` has made of a custom space."""
    try:
        spec = None if isinstance(space, (spaces.Tuple, spaces.Sequence)) else spec_of_space(space)
    except KeyError:
        return None
    return None if isinstance(spec, (Composite, NonTensor)) else spec


def _all_text(space: spaces.Tuple) -> bool:
    return all(isinstance(part, spaces.Text) for part in space)


def _as_array(space: spaces.Space) -> spaces.Space | None:
    """The space itself if its values are arrays; for a `Tuple` of like arrays, the space of their stack."""
    if not isinstance(space, spaces.Tuple):
        return space if space.shape is not None and space.dtype is not None and space.dtype.kind in "biuf" else None
    parts: list[Any] = [_as_array(part) for part in space]
    if not parts or any(part is None or (part.shape, part.dtype) != (parts[0].shape, parts[0].dtype) for part in parts):
        return None
    if all(isinstance(part, _CHOICES) for part in parts):
        sizes, start = np.stack([_sizes(part) for part in parts]), np.stack([part.start for part in parts])
        return spaces.MultiDiscrete(sizes, parts[0].dtype, start=start)
    if all(isinstance(part, spaces.Box) for part in parts):
        low, high = np.stack([part.low for part in parts]), np.stack([part.high for part in parts])
        return spaces.Box(low, high, dtype=parts[0].dtype)
    if all(isinstance(part, spaces.MultiBinary) for part in parts):
        return spaces.MultiBinary([len(parts), *parts[0].shape])
    return None


def _sizes(space: Any) -> Any:
    return np.asarray(space.n if isinstance(space, spaces.Discrete) else space.nvec, np.int64)


def _largest(bound: np.ndarray, dtype: Any) -> Any:
    return np.iinfo(dtype).max if bound.dtype == np.uint64 else bound


def _batch_first(space: spaces.Space, value: Any) -> Any:
    """A vector env gives a `Tuple` as a tuple of batches."""
    if isinstance(space, spaces.Tuple):
        return np.stack([_batch_first(part, own) for part, own in zip(space, value)], 1)
    return value


def _unbatched(space: spaces.Space, value: Any) -> Any:
    return zip(*value) if isinstance(space, spaces.Tuple) else value


def _assembled(space: spaces.Space, path: tuple[Any, ...], values: dict[Any, Any], batched: bool) -> Any:
    if path in values:
        return _unstacked(space, values[path], batched)
    if isinstance(space, spaces.Dict):
        return {name: _assembled(part, (*path, name), values, batched) for name, part in space.items()}
    assert isinstance(space, spaces.Tuple)
    return tuple(_assembled(part, (*path, index), values, batched) for index, part in enumerate(space))


def _unstacked(space: spaces.Space, value: Any, batched: bool) -> Any:
    if isinstance(space, spaces.Tuple):
        parts = [np.asarray(own) for own in zip(*value)] if batched else value
        return tuple(_unstacked(part, own, batched) for part, own in zip(space, parts))
    if isinstance(space, spaces.Discrete) and not batched and space.dtype == np.int64:
        return int(value)
    return np.asarray(value) if isinstance(space, spaces.Box) else value
