"""Envs as functions from arrays to arrays, which stack up as TorchRL's envs do."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from copy import deepcopy
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict, TensorDictBase
from torchrl.envs import EnvBase

from torchrl_ext._private import reset_as_base, step_as_base
from torchrl_ext.batch import DONE, DONE_NAMES, Key, nest, to_torch
from torchrl_ext.collectors.envs.base import Beat, Driver, Layer, Mask
from torchrl_ext.collectors.envs.known import as_built
from torchrl_ext.collectors.protocol.record import to_leaf
from torchrl_ext.collectors.step import Step, leaves, to_objects

# Arrays that their maker may overwrite in its next call. bfloat16, which numpy lacks, stays a tensor.
Values = dict[Key, Any]
NEXT, RESET = ("next",), ("_reset",)


class Source(Layer, ABC):
    """What `EnvBase._step` and `_reset` do. The caller may change the dicts that it gets, but not their arrays."""

    @abstractmethod
    def step(self, current: Values, preset: Values) -> Values:
        """The keys under "next", with that prefix. `preset` has those that the policy wrote."""

    @abstractmethod
    def reset(self, request: Values) -> Values:
        """The first observation of the envs that `request[RESET]` names. Without that key, all start anew."""


def to_tensors(values: Values, copy: bool) -> Values:
    tensors = {}
    for key, value in values.items():
        if type(value) is not np.ndarray:
            tensors[key] = value.clone() if copy else value
        elif value.dtype == object:
            tensors[key] = to_leaf(deepcopy(value), None)
        else:
            tensors[key] = torch.from_numpy(value.copy() if copy else value)
    return tensors


def to_values(tensors: Any, ndim: int) -> Values:
    values: Values = {}
    for key, value in tensors.items():
        if not isinstance(value, torch.Tensor):
            values[key] = to_objects(value, ndim)
        else:
            values[key] = value if value.dtype is torch.bfloat16 else value.numpy(force=True)
    return values


def groups_of(step: Step) -> dict[Key, tuple[int, ...]]:
    """The further batch dimensions of groups of agents, at the root or under "next"."""
    return {key[1:] if key[0] == "next" else key: shape for key, shape in step.groups.items()}


class Form:
    """Turns values into an env's tensordicts, and back."""

    def __init__(self, env: EnvBase) -> None:
        self.shape, self.device, self.groups = env.batch_size, env.device, groups_of(Step(env))

    def nest(self, tensors: Values, prefix: Key = ()) -> TensorDict:
        unprefixed = {key[1:]: value for key, value in tensors.items()} if prefix else tensors
        return nest(unprefixed, self.shape, self.groups, timed=False, device=self.device)

    def tensordict(self, values: Values, prefix: Key = ()) -> TensorDict:
        """Copies, which the code that gets them may keep or change."""
        return self.nest(to_tensors(values, copy=True), prefix)

    def values(self, data: TensorDictBase, prefix: Key = ()) -> Values:
        return to_values(leaves(data, prefix), len(self.shape))


def views(step: Step, keys: Sequence[Key], at: Any = ...) -> Values:
    arrays = {key: step.arrays[key][at] for key in keys}
    return {
        key: to_torch(own, torch.bfloat16) if step.dtypes[key] is torch.bfloat16 else own for key, own in arrays.items()
    }


class EnvSource(Source):
    """Any TorchRL env, called as the base of a `TransformedEnv` is."""

    name = "torchrl"

    def __init__(self, env: EnvBase, why: str) -> None:
        super().__init__()
        self.env, self.why, self.form = env, why, Form(env)

    def step(self, current: Values, preset: Values) -> Values:
        return preset | self.form.values(step_as_base(self.env, self.form.tensordict(current | preset)), NEXT)

    def reset(self, request: Values) -> Values:
        return self.form.values(reset_as_base(self.env, self.form.tensordict(request) if request else None))

    def seed(self, seed: int, static: bool) -> int:
        return self.env.set_seed(seed, static_seed=static)

    def notes(self) -> list[str]:
        return [self.why]


class _Buffered(Source):
    """Keeps its results in arrays with the keys of `specs`. After a reset of some envs, the others' rows stay."""

    def __init__(self, specs: EnvBase, parts: Sequence[Layer]) -> None:
        super().__init__(parts)
        self._buffer = buffer = Step(specs)
        self._fresh = views(buffer, buffer.observed)
        self._following = views(buffer, [key for key in buffer.arrays if key[0] == "next"])

    def attach(self, step: Step, beat: Beat, member: int | None = None) -> None:
        super().attach(self._buffer, beat)


class DriverSource(_Buffered):
    """Gymnasium envs. With `shows_current`, a reset gives the others' latest observations, as a vector env's does."""

    def __init__(self, driver: Driver, shows_current: bool) -> None:
        super().__init__(driver.specs, [driver])
        self.driver = driver
        self._shown = [key for key in self._fresh if shows_current and key[0] not in DONE_NAMES]

    def step(self, current: Values, preset: Values) -> Values:
        data = self.data
        for key in data.actions:
            action, target = current[key], data.arrays[key]
            if action.dtype is target.dtype and action.shape == target.shape and target.dtype != object:
                target[...] = action
                continue
            floats = type(action) is np.ndarray and action.dtype.kind == target.dtype.kind == "f"
            if floats and action.dtype != target.dtype:  # the env gets them as they are
                data.add(key, torch.from_numpy(action).dtype, target.shape[len(data.shape) :])
            data.set(key, action)
        if b"\1" in self._following[DONE].tobytes():  # a transform has overruled an episode's end
            for name in DONE_NAMES:
                self._following["next", name].fill(False)
        self.driver.step(None)
        return preset | self._following

    def reset(self, request: Values) -> Values:
        if RESET in request:
            for key in self._shown:
                self._fresh[key][...] = self._following[("next", *key)]
            self.driver.reset(request[RESET].reshape(-1))
        else:
            self.driver.start()
        return self._fresh.copy()


class Stack(_Buffered):
    """The members of a `SerialEnv`."""

    def step(self, current: Values, preset: Values) -> Values:
        for i, part in enumerate(self.parts):
            self._store(part.step(_row(current, i), _row(preset, i)), self._following, i)
        return preset | self._following

    def reset(self, request: Values) -> Values:
        for i, part in enumerate(self.parts):
            if RESET not in request or request[RESET][i].any():
                self._store(part.reset(_row(request, i)), self._fresh, i)
        return self._fresh.copy()

    def _store(self, values: Values, wanted: Values, i: int) -> None:
        self.data.update({key: value for key, value in values.items() if key in wanted}, (i, ...))


def _checks_shapes(layer: Layer) -> bool:
    """Whether the innermost envs are held to their spaces, so that any other shape is the work of a transform."""
    return not isinstance(layer, EnvSource) and all(map(_checks_shapes, layer.parts))


def _row(values: Values, i: int) -> Values:
    return {key: value[i, ...] for key, value in values.items()}


class SourceDriver(Driver):
    """Moves a source's values into the step."""

    def __init__(self, source: Source, specs: EnvBase) -> None:
        super().__init__(specs, [source])
        self.source, self.drawn_from = source, as_built(specs)
        self._ended = np.zeros((*specs.batch_size, 1), bool)

    def start(self) -> None:
        data, fresh = self.data, self.source.reset({})
        if not data.sealed and _checks_shapes(self.source):
            self._take_shapes(fresh)
        data.update(fresh, self.at)
        data.hold(self.at)

    def _take_shapes(self, fresh: Values) -> None:
        """As in TorchRL's collector, a function or transform may resize an observation without a word in the specs."""
        data = self.data
        for key in data.observations:
            if key in fresh and math.prod(fresh[key].shape) != data.arrays[key][self.at].size:
                for own in (key, ("next", *key)):
                    data.add(own, data.dtypes[key], fresh[key].shape[len(self.specs.batch_size) :])

    def reset(self, ended: Mask) -> None:
        self._ended.reshape(-1)[:] = ended
        fresh = self.source.reset({RESET: self._ended})
        rows: Any = self._ended[..., 0].nonzero() if len(ended) > 1 else ()
        if not rows or len(rows[0]) == 1:  # numbers are a far quicker index than arrays
            rows = (*(own.item() for own in rows), ...)
        self.data.update(fresh, self.at, rows)
        self.data.hold(self.at, rows)

    def step(self, active: Mask | None) -> None:
        data = self.data
        if self._moves != data.moves:
            self._moves = data.moves
            self._current = views(data, [key for key in data.arrays if key[0] not in ("next", "collector")], self.at)
            self._preset = views(data, [key for key in data.outputs if key[0] == "next"], self.at)
        data.update(self.source.step(self._current, self._preset), self.at)
