"""TorchRL's own transform objects, run once a step over a whole group of raw envs."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
import torchrl.envs as rl
from tensordict import TensorDictBase
from torch.nn.parameter import is_lazy

from torchrl_ext._private import has_inverse, set_unchecked, transform_calls, unbound_copy
from torchrl_ext.batch import DONE, DONE_NAMES, Key, to_numpy
from torchrl_ext.collectors.envs.base import Driver, Mask
from torchrl_ext.collectors.step import Step, leaves

# One object over a batch of envs gives what an object per env gives.
PER_ENV = (
    rl.ActionScaling,
    rl.BinarizeReward,
    rl.CatFrames,
    rl.CatTensors,
    rl.ClipTransform,
    rl.DoubleToFloat,
    rl.DTypeCastTransform,
    rl.FlattenObservation,
    rl.GrayScale,
    rl.InitTracker,
    rl.ObservationNorm,
    rl.RenameTransform,
    rl.RewardClipping,
    rl.RewardScaling,
    rl.RewardSum,
    rl.SignTransform,
    rl.StepCounter,
    rl.TensorDictPrimer,
    rl.ToTensorImage,
    rl.UnsqueezeTransform,
)
# The exact types that the differential tests cover.
TESTED = (*PER_ENV, rl.ActionDiscretizer, rl.PermuteTransform, rl.TimeMaxPool, rl.VecNormV2)


def is_tested(transform: rl.Transform) -> bool:
    return type(transform) in TESTED and not getattr(transform, "call_before_env_reset", False)


def is_per_env(transform: rl.Transform) -> bool:
    """Whether the transform can serve a batch of envs: it counts dimensions from the end, and draws nothing."""
    if type(transform) is rl.TensorDictPrimer:
        values = transform.default_value
        constant = isinstance(values, dict) and not any(map(callable, values.values()))
        return constant and not transform.random and transform.expand_specs is not False
    return type(transform) in PER_ENV and not getattr(transform, "allow_positive_dim", False)


class TransformedDriver(Driver):
    """What `TransformedEnv` does around a step and a reset, without the checks that `Step` makes anyway."""

    def __init__(self, inner: Driver, transforms: Sequence[rl.Transform], specs: rl.EnvBase) -> None:
        self.inner, self.specs, self.resets_on_next_step = inner, specs, inner.resets_on_next_step
        self.name = f"{inner.name} under {len(transforms)} transforms"
        inverses, self._steps, self._resets = zip(*map(transform_calls, transforms))
        self._inverses = [inverse for inverse, own in zip(inverses, transforms) if has_inverse(own)][::-1]
        self._raw = Step(inner.specs)
        self._observed = [key for key in self._raw.observed if key[-1] not in DONE_NAMES]
        self._raw_next = [(key, ("next", *key)) for key in (*self._observed, ("reward",))]
        # None of these transforms writes into a flag, so one tensor serves for all that are False.
        self._no = torch.zeros(*specs.batch_size, 1, dtype=torch.bool)
        self._flags: dict[Key, Any] = {(name,): self._no for name in DONE_NAMES}
        self._not_init: dict[Key, Any] = {
            (own.init_key,): self._no for own in transforms if type(own) is rl.InitTracker
        }

    def attach(self, step: Step, beat: Callable[[], None] | None, member: int | None = None) -> None:
        super().attach(step, beat, member)
        self.inner.attach(self._raw, beat)
        self._inputs = list(dict.fromkeys([*step.observed, *step.state]))
        self._cleared: set[Key] = set()  # flags that are False in the step already
        self._current: TensorDictBase | None = None

    def seed(self, seed: int, static: bool) -> int:
        return self.inner.seed(seed, static)

    def start(self) -> None:
        self.inner.start()
        self.data.write(self._after_reset({}), at=self.at)

    def reset(self, ended: Mask) -> None:
        self.inner.reset(ended)
        fresh = self._after_reset({("_reset",): torch.from_numpy(ended.reshape(self._no.shape).copy())})
        if len(ended) == 1:
            self.data.write(fresh, at=self.at)
            return
        arrays, places = self.data.arrays, ended.nonzero()[0].tolist()
        for key, value in leaves(fresh).items():
            target, dtype = arrays[key][self.at], self.data.dtypes[key]
            source = None if value is self._no else to_numpy(value if value.dtype is dtype else value.to(dtype))
            for i in places:
                target[i] = False if source is None else source[i]

    def _after_reset(self, request: dict[Key, Any]) -> TensorDictBase:
        raw, self._current = self._raw, None
        asked, fresh = raw.tensordict(request), raw.tensordict({**raw.copies(self._observed), **self._flags})
        for after_reset in self._resets:
            fresh = after_reset(asked, fresh)
        return fresh

    def step(self, active: Mask | None) -> None:
        data, raw, at, current = self.data, self._raw, self.at, self._current
        if current is None:
            current = data.tensordict(data.copies(self._inputs, at), at)
        values = {**self._flags, **self._not_init}
        for key in data.outputs:
            if key[0] == "next":
                values[key[1:]] = data.get(key, at)
            elif key in data.state or (self._inverses and key in data.actions):
                set_unchecked(current, key, data.get(key, at))
        for inverse in self._inverses:
            current = inverse(current)
        for key in raw.actions:
            if self._inverses:
                raw.set(key, current.get(key))
            else:
                raw.arrays[key].flat[:] = data.arrays[key][at]

        self.inner.step(None)
        for key, stored in self._raw_next:
            values[key] = raw.get(stored)
        if b"\1" in raw.arrays[DONE].tobytes():
            values.update({key: raw.get(("next", *key)) for key in self._flags})
        following = raw.tensordict(values)
        for after_step in self._steps:
            following = after_step(current, following)

        for key, value in leaves(following, ("next",)).items():
            if value is not self._no:
                self._cleared.discard(key)
            elif key in self._cleared:
                continue
            else:
                self._cleared.add(key)
            data.set(key, value, at)
        self._current = following


def same_settings(a: Any, b: Any) -> bool:
    """Whether two transforms, or two of their attributes, are configured alike. When in doubt, they are not."""
    if type(a) is not type(b):
        return False
    if a is b or is_lazy(a):
        return True
    if isinstance(a, rl.Transform):
        return same_settings(vars(unbound_copy(a)), vars(unbound_copy(b)))
    if isinstance(a, dict):
        return a.keys() == b.keys() and all(same_settings(a[key], b[key]) for key in a)
    if isinstance(a, (list, tuple)):
        return len(a) == len(b) and all(map(same_settings, a, b))
    if isinstance(a, (torch.Tensor, np.ndarray)):
        return a.shape == b.shape and bool((a == b).all())
    return (a == b) is True
