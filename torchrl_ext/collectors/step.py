"""The step in progress: the arrays through which a worker's policy and envs talk."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from copy import deepcopy
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict, TensorDictBase, is_tensor_collection, is_tensorclass
from tensordict.utils import is_non_tensor
from torchrl.envs import EnvBase

from torchrl_ext._private import entries
from torchrl_ext.batch import DONE_NAMES, Arrays, Key, as_key, nest, to_numpy
from torchrl_ext.collectors.protocol.record import RETURN, Field, Layout, to_leaf, with_classes

_FEW = 4


def leaves(data: TensorDictBase, prefix: Key = (), groups: dict[Key, Any] | None = None) -> dict[Key, Any]:
    """The tensors and non-tensor entries of `data` by key path. Its nested levels go into `groups`."""
    out = {}
    for name, value in entries(data):
        key = (*prefix, name)
        if type(value) is torch.Tensor or not is_tensor_collection(value) or is_non_tensor(value):
            out[key] = value
            continue
        out.update(leaves(value, key, groups))
        if groups is not None:
            groups[key] = value
    return out


def to_objects(value: Any, ndim: int) -> np.ndarray:
    """One object per env or agent: a `NonTensor` spec has a further dimension of size 1, which its data lacks."""
    array = np.empty(value.batch_size[:ndim], object)
    for index in np.ndindex(array.shape):
        whole = index + (0,) * (value.ndim - ndim)
        array[index] = (value[whole] if whole else value).data
    return array


def fitted(key: Key, value: Any, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """The value as an array of this shape and dtype. Floats may be rounded; any other loss is refused."""
    if isinstance(value, torch.Tensor):
        value = (value.float() if value.dtype is torch.bfloat16 else value).numpy(force=True)
    try:
        array = np.asarray(value)
    except ValueError:
        raise ValueError(f"key {key}: expected shape {shape}, got parts of unequal shapes") from None
    if array.shape != shape:
        given, wanted = ([size for size in own if size != 1] for own in (array.shape, shape))
        scrambles = given != wanted and len(given) > 1 and len(wanted) > 1
        if scrambles or array.size != math.prod(shape):
            raise ValueError(f"key {key}: expected shape {shape}, got {array.shape}")
        array = array.reshape(shape)
    if array.dtype == dtype:
        return array
    if array.dtype.kind in "biuf" or array.dtype.kind == dtype.kind:
        try:
            with np.errstate(over="raise", invalid="raise"):
                cast = array.astype(dtype)
            if dtype.kind in "fc" or (cast == array).all():
                return cast
        except FloatingPointError:
            pass
    raise TypeError(f"key {key}: expected {dtype}, got {array.dtype} that does not convert exactly: {value!r:.200}")


class Step:
    """One step of a group of envs, as an array of shape `[*envs, ...]` per key.

    Keys start from the env's specs. The first reset, policy call and step may add more; `seal` then packs
    them into one record per env. Whatever comes in is checked and copied, and whatever goes out is a copy.
    An `at` argument selects envs: `...` for all, `(i, ...)` for one member of a group, or a mask.
    """

    def __init__(self, env: EnvBase) -> None:
        self.shape = tuple(env.batch_size)
        self.size = env.batch_size.numel()
        self.arrays: Arrays = {}
        self.dtypes: dict[Key, torch.dtype | None] = {}
        self._numpy_dtypes: dict[Key, torch.dtype | None] = {}  # those that numpy has too
        self.groups: dict[Key, tuple[int, ...]] = {}
        self.classes: dict[Key, type] = {}
        self.sealed = False
        self.moves = 0  # how often arrays were added or replaced, which outdates any view of them
        try:
            self.write(env.fake_tensordict())
        except RuntimeError as error:
            raise ValueError(
                "the env's specs do not give one tensor of fixed shape per key; pad dynamic shapes, "
                "put unlike agents in groups of their own, and give unlike envs to workers of their own"
            ) from error
        self.actions = [as_key(key) for key in env.action_keys]
        self.rewards = [("next", *as_key(key)) for key in env.reward_keys]
        self.state = {as_key(key) for key in env.full_state_spec.keys(True, True)}
        self.observations = [as_key(key) for key in env.full_observation_spec.keys(True, True)]
        self.observed = self.observations + [as_key(key) for key in env.done_keys]
        self.carried = self.observed + [key[1:] for key in self.rewards if key[1:] in self.state]  # from "next"
        self.outputs = list(self.actions)  # what the policy writes
        self.add(RETURN, torch.float64)
        if ("done",) not in self.arrays:
            for name in DONE_NAMES:
                self.add((name,), torch.bool, (1,))
                self.add(("next", name), torch.bool, (1,))

    def add(self, key: Key, dtype: torch.dtype | None, shape: Iterable[int] = ()) -> None:
        if self.sealed:
            raise ValueError(f"key {key} was not there in the first step; every step must have the same keys")
        field = Field(key, tuple(shape), dtype)
        self.arrays[key] = np.zeros((*self.shape, *field.shape), field.numpy_dtype)
        self.dtypes[key] = dtype
        self._numpy_dtypes[key] = None if dtype is torch.bfloat16 else dtype
        self.moves += 1

    def layout(self) -> Layout:
        fields = {
            key: Field(key, self.arrays[key].shape[len(self.shape) :], self.dtypes[key]) for key in sorted(self.arrays)
        }
        carried = [
            key
            for key, field in fields.items()
            if key in self.carried and fields.get(("next", *key)) == Field(("next", *key), field.shape, field.dtype)
        ]
        groups, classes = tuple(sorted(self.groups.items())), tuple(sorted(self.classes.items()))
        repeated = sorted({("next", *key) for key in (*self.observations, *self.state)} - set(self.rewards))
        parts = tuple(self.rewards), classes, tuple(repeated), tuple(sorted(self.outputs))
        return Layout(tuple(fields.values()), tuple(carried), groups, *parts)

    def seal(self) -> Layout:
        """Fix the keys, and move the arrays into `records`, of shape `[size, record_bytes]`."""
        layout = self.layout()
        records = np.zeros((*self.shape, layout.record_bytes), np.uint8)
        for key, view in layout.views(records).items():
            view[...] = self.arrays[key]
            self.arrays[key] = view
        self.records = records.reshape(self.size, -1)
        self._now = self.records[:, : layout.carried_bytes]
        self._next = self.records[:, layout.carried_bytes : 2 * layout.carried_bytes]
        self._carried_objects = [key for key in layout.carried if self.dtypes[key] is None]
        self.sealed = True
        self.moves += 1
        return layout

    def carry(self, at: Any = ...) -> None:
        """Make the next observation the current one."""
        self._now[at] = self._next if at is ... else self._next[at]
        for key in self._carried_objects:
            self.arrays[key][at] = self.arrays[("next", *key)][at]

    def hold(self, at: Any = ..., rows: Any = ...) -> None:
        """After a reset: an observation that steps leave out, such as a goal, keeps its value through the episode."""
        for key in self.observations:
            if ("next", *key) in self.arrays:
                self.arrays[("next", *key)][at][rows] = self.arrays[key][at][rows]

    def get(self, key: Key, at: Any = ...) -> Any:
        array = (self.arrays[key] if at is ... else self.arrays[key][at]).copy()
        if self._numpy_dtypes[key]:
            return torch.from_numpy(array)
        return to_leaf(array if self.dtypes[key] else deepcopy(array), self.dtypes[key])

    def tensordict(self, values: dict[Key, Any], at: Any = ...) -> TensorDict:
        data = nest(values, self._shape(at), self.groups, timed=False)
        return with_classes(data, sorted(self.classes.items())) if self.classes else data

    def write(self, data: TensorDictBase, prefix: Key = (), at: Any = ...) -> None:
        for key, value in self.leaves(data, prefix).items():
            self.set(key, value, at)

    def leaves(self, data: TensorDictBase, prefix: Key = ()) -> dict[Key, Any]:
        """Like `leaves`, and notes the batch dimensions of nested groups."""
        if self.sealed:
            return leaves(data, prefix)
        levels: dict[Key, Any] = {}
        out = leaves(data, prefix, levels)
        for key, level in levels.items():
            if level.ndim > data.ndim:
                self.groups[key] = tuple(level.batch_size[data.ndim :])
            if is_tensorclass(level):
                self.classes[key] = type(level)
        return out

    def update(self, values: Mapping[Key, Any], at: Any = ..., rows: Any = ...) -> None:
        """Store the `rows` of arrays, quickly if they fit as they are. Here `at` cannot be a mask."""
        arrays = self.arrays
        for key, value in values.items():
            if key not in arrays:
                self.set(key, value, at)
                continue
            target = arrays[key] if at is ... else arrays[key][at]
            if not self._numpy_dtypes[key] or value.dtype is not target.dtype or value.shape != target.shape:
                value = self._converted(key, value, at)
            target[rows] = value if rows is ... else value[rows]

    def set(self, key: Key, value: Any, at: Any = ...) -> None:
        """Store a tensor, an array or a non-tensor entry."""
        if at is ... and type(value) is torch.Tensor and value.dtype is self._numpy_dtypes.get(key):
            target = self.arrays[key]
            if value.shape == target.shape:
                # For a few numbers, a list is the cheaper way out of torch.
                target[...] = value.tolist() if target.size <= _FEW else value.numpy(force=True)
                return
        if key not in self.dtypes:
            if key[-1] in ("_reset", "_step"):
                return
            if _is_numeric(value):
                self.add(key, torch.as_tensor(value).dtype, value.shape[len(self._shape(at)) :])
            else:
                self.add(key, None, self.groups.get(key[:-1], ()))
        self.arrays[key][at] = self._converted(key, value, at)

    def _converted(self, key: Key, value: Any, at: Any = ...) -> np.ndarray:
        """The value as it is stored. Objects are copied, since their owner may go on changing them."""
        target, expected = self.arrays[key][at], self.dtypes[key]
        if _is_numeric(value) != (expected is not None):
            raise TypeError(f"key {key}: expected {expected or 'non-tensor data'}, got {value!r:.200}")
        if expected is None:
            value = deepcopy(value if type(value) is np.ndarray else to_objects(value, target.ndim))
        elif expected is torch.bfloat16:
            value = to_numpy(torch.as_tensor(value).to(expected))
        return fitted(key, value, target.shape, target.dtype)

    def _shape(self, at: Any) -> tuple[int, ...]:
        if at is ...:
            return self.shape
        return self.shape[1:] if type(at) is tuple else (int(np.count_nonzero(at)),)


def _is_numeric(value: Any) -> bool:
    return value.dtype != object if type(value) is np.ndarray else isinstance(value, torch.Tensor)
