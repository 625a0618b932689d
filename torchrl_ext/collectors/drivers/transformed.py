"""TorchRL's own transform objects, run once a step over a whole group of raw envs."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
import torchrl.envs as rl
from tensordict import TensorDictBase
from torch.nn.parameter import is_lazy

from torchrl_ext._private import transform_calls, unbound_copy
from torchrl_ext.collectors.drivers.base import Driver, Mask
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
        self.inner, self.specs, self.lags = inner, specs, inner.lags
        self.name = f"{inner.name} under {len(transforms)} transforms"
        inverses, self._steps, self._resets = zip(*map(transform_calls, transforms))
        self._inverses = inverses[::-1]
        self._raw = raw = Step(inner.specs)
        self._raw_next = [key for key in raw.arrays if key[0] == "next"]
        self._shape = tuple(specs.batch_size)

    def attach(self, step: Step, beat: Callable[[], None] | None, member: int | None = None) -> None:
        super().attach(step, beat, member)
        self.inner.attach(self._raw, beat)
        known = [*step.observed, *step.state, *step.actions]
        self._inputs = list(dict.fromkeys(known))

    def seed(self, seed: int, static: bool) -> int:
        return self.inner.seed(seed, static)

    def start(self) -> None:
        self.inner.start()
        self.data.write(self._after_reset({}), at=self.at)

    def reset(self, ended: Mask) -> None:
        self.inner.reset(ended)
        fresh = self._after_reset({("_reset",): torch.from_numpy(ended.reshape(*self._shape, 1).copy())})
        if len(ended) == 1:
            self.data.write(fresh, at=self.at)
            return
        values = leaves(fresh)
        views = [self.data.arrays[key][self.at] for key in values if key in self.data.arrays]
        goes_on = ~ended
        kept = [view[goes_on] for view in views]
        for key, value in values.items():
            self.data.set(key, value, self.at)
        for view, value in zip(views, kept):
            view[goes_on] = value

    def _after_reset(self, request: dict[Any, Any]) -> TensorDictBase:
        raw = self._raw
        asked, fresh = raw.tensordict(request), raw.tensordict(raw.copies(raw.observed))
        for after_reset in self._resets:
            fresh = after_reset(asked, fresh)
        return fresh

    def step(self, active: Mask | None) -> None:
        data, raw = self.data, self._raw
        current = data.tensordict(data.copies(self._inputs, self.at), self.at)
        for inverse in self._inverses:
            current = inverse(current)
        for key in raw.actions:
            raw.set(key, current.get(key))
        self.inner.step(None)
        values = data.copies([key for key in data.outputs if key[0] == "next"], self.at)
        values.update(raw.copies(self._raw_next))
        following = raw.tensordict({key[1:]: value for key, value in values.items()})
        for after_step in self._steps:
            following = after_step(current, following)
        data.write(following, ("next",), self.at)


def same_settings(a: Any, b: Any) -> bool:
    """Whether two transforms, or two of their attributes, are configured alike. When in doubt, they are not."""
    if type(a) is not type(b):
        return False
    if is_lazy(a):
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
