"""Values of gymnasium's `info`, stored as observations."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from copy import deepcopy
from difflib import get_close_matches
from typing import Any

import numpy as np
import torch
from torchrl.data import Unbounded

from torchrl_ext._private import SpecsOnly
from torchrl_ext.batch import DONE, Key, as_key
from torchrl_ext.collectors.envs.base import Decorator, Driver, Mask
from torchrl_ext.collectors.step import fitted

_ABSENT: Any = object()
_MOST_STEPS_UNSEEN = 100_000  # for envs whose episodes never end


class Latest:
    """The `info` of an env's last step or reset. As a wrapper's info reader, it follows that wrapper's steps too."""

    __slots__ = ("info", "wanted")

    def __init__(self) -> None:
        self.info: Any = {}
        self.wanted = False

    def __call__(self, info: Any, data: Any) -> None:
        self.info = info


class InfoDriver(Decorator):
    """Stores keys that the specs have already. A step whose `info` lacks one gets its default."""

    def __init__(self, inner: Driver, latest: Sequence[Latest], defaults: Mapping[Key, Any]) -> None:
        super().__init__(inner)
        self.latest, self.defaults = latest, dict(defaults)
        for own in latest:
            own.wanted = True

    def start(self) -> None:
        self.inner.start()
        self._store((), None)

    def reset(self, ended: Mask) -> None:
        self.inner.reset(ended)
        self._store((), ended)

    def step(self, active: Mask | None) -> None:
        self.inner.step(active)
        self._store(("next",), None)

    def _store(self, prefix: Key, envs: Mask | None) -> None:
        chosen = self.latest if envs is None else [self.latest[i] for i in envs.nonzero()[0].tolist()]
        for key, default in self.defaults.items():
            if len(key) == 1:
                values = [own.info.get(key[0], default) for own in chosen]
            else:
                values = [_find(own.info, key, default) for own in chosen]
            target = self.data.arrays[(*prefix, *key)][self.at]
            at = ... if envs is None else envs.reshape(self.specs.batch_size)
            if target.dtype == object:
                target[at] = np.fromiter(map(_copied, values), object).reshape(target[at].shape)
            else:
                target[at] = fitted(key, values, target[at].shape, target.dtype)


class InfoKeysDriver(InfoDriver):
    """Adds `info_keys` on top of the env's keys. Those without a default take their form from the first values."""

    def __init__(self, inner: Driver, latest: Sequence[Latest], defaults: Mapping[Key, Any]) -> None:
        super().__init__(inner, latest, {key: 0 if value is None else value for key, value in defaults.items()})
        spec, lead = inner.specs.full_observation_spec.clone(), inner.specs.batch_size
        taken = {as_key(key) for key in inner.specs.fake_tensordict().keys(True)} | {("reward",), ("collector",)}
        for key in defaults:
            if key in taken or key[0] in ("next", "collector"):
                raise ValueError(f"info_keys has {_name(key)}, which is a key of the env's steps already")
            spec[key] = Unbounded(lead, dtype=torch.float64)  # until its form is known
        self.specs = SpecsOnly.like(inner.specs, observation=spec)
        self._given = {key for key, default in defaults.items() if default is not None}
        self._unseen = [key for key in defaults if key not in self._given]
        self._steps = 0

    def attach(self, step: Any, beat: Any, member: int | None = None) -> None:
        super().attach(step, beat, member)
        for key in self._given if not step.sealed else ():
            self._shape_like(key, self.defaults[key])

    def _store(self, prefix: Key, envs: Mask | None) -> None:
        if self._unseen or not self.data.sealed:
            self._look(stepped=bool(prefix))
        try:
            super()._store(prefix, envs)
        except (TypeError, ValueError) as error:
            raise type(error)(
                f"{error}; {_REMEDY} of the right dtype and shape, or name a dict's entry by a tuple"
            ) from None

    def _look(self, stepped: bool) -> None:
        """Until the first step is stored, a key can still get the form of its values."""
        for key in self.defaults.keys() - self._given:
            values = [value for own in self.latest if (value := _find(own.info, key, _ABSENT)) is not _ABSENT]
            if values and not self.data.sealed:
                self._shape_like(key, values[0], widen=key not in self._unseen)
            if values and key in self._unseen:
                self._unseen.remove(key)
            rows = self.data.arrays[key]
            self.defaults[key] = (
                None if rows.dtype == object else np.zeros(rows.shape[len(self.data.shape) :], rows.dtype)
            )
        if stepped and self._unseen:
            self._steps += 1
            self._check_unseen(self._unseen)

    def _check_unseen(self, keys: Sequence[Key]) -> None:
        """A key that comes only at an episode's end cannot be told from a wrong one before that, unless by its name."""
        over = self.data.arrays[DONE].any() or self._steps > _MOST_STEPS_UNSEEN
        if over or self._steps == 1:
            names = sorted({str(name) for own in self.latest for name in own.info} - {key[0] for key in self.defaults})
            for key in keys:
                if over or get_close_matches(key[0], names, cutoff=0.8):
                    raise KeyError(
                        f"info_keys has {_name(key)}, which the env's info has not had; its other keys are {names}. "
                        f"For a key that is rare, {_REMEDY}"
                    )

    def _shape_like(self, key: Key, value: Any, widen: bool = False) -> None:
        data, array = self.data, _numeric(value)
        old, dtype, shape = data.arrays[key], None, ()
        if array is not None:
            numpy_dtype = np.result_type(array, old) if widen and old.dtype != object else array.dtype
            if numpy_dtype == np.int8 and key[-1].endswith("mask"):
                numpy_dtype = np.dtype(bool)  # gymnasium's masks, as TorchRL's distributions need them
            dtype, shape = torch.from_numpy(np.zeros(0, numpy_dtype)).dtype, array.shape
        for own in (key, ("next", *key)):
            data.add(own, dtype, shape)
        if widen:
            data.set(key, old)
        elif dtype is None:
            data.arrays[key].fill(None)


_REMEDY = "pass info_keys as a dict that gives it a default"


def _find(info: Any, key: Key, default: Any) -> Any:
    for name in key:
        if not isinstance(info, Mapping) or name not in info:
            return default
        info = info[name]
    return info


def _numeric(value: Any) -> np.ndarray | None:
    if isinstance(value, torch.Tensor):
        return value.numpy(force=True)
    if isinstance(value, (bool, int, float, np.generic, np.ndarray, list, tuple)):
        array = np.asarray(value, object if isinstance(value, (list, tuple)) and not _is_flat(value) else None)
        return array if array.dtype.kind in "biuf" else None
    return None


def _is_flat(values: Sequence[Any]) -> bool:
    return bool(values) and all(isinstance(value, (int, float, np.generic)) for value in values)


def _copied(value: Any) -> Any:
    return {name: _copied(own) for name, own in value.items()} if isinstance(value, Mapping) else deepcopy(value)


def _name(key: Key) -> str:
    return repr(key[0] if len(key) == 1 else key)
