"""What is known about TorchRL's own transforms. Only exact types count: a subclass may do anything."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torchrl.envs as rl
from tensordict import TensorDictBase
from torch.nn.parameter import is_lazy

from torchrl_ext._private import unbound_copy
from torchrl_ext.batch import IS_INIT, Key, as_key

# One object over a batch of envs gives what an object per env gives.
PER_ENV = (
    rl.ActionScaling,
    rl.BinarizeReward,
    rl.CatFrames,
    rl.CatTensors,
    rl.CenterCrop,
    rl.ClipTransform,
    rl.Crop,
    rl.DoubleToFloat,
    rl.DTypeCastTransform,
    rl.ExcludeTransform,
    rl.FlattenObservation,
    rl.GrayScale,
    rl.InitTracker,
    rl.LineariseRewards,
    rl.ObservationNorm,
    rl.RenameTransform,
    rl.Resize,
    rl.RewardClipping,
    rl.RewardScaling,
    rl.RewardSum,
    rl.SelectTransform,
    rl.SignTransform,
    rl.SqueezeTransform,
    rl.StepCounter,
    rl.TensorDictPrimer,
    rl.ToTensorImage,
    rl.UnsqueezeTransform,
)
# These depend only on their input and their own tensors, and neither keep nor change the tensors that they are given.
KNOWN = (*PER_ENV, rl.ActionDiscretizer, rl.PermuteTransform, rl.TargetReturn, rl.TimeMaxPool, rl.VecNorm, rl.VecNormV2)


class Added(rl.Compose):
    """The transforms that the collector puts around an env, for the policy or for `max_frames_per_traj`."""


def as_built(env: rl.EnvBase) -> rl.EnvBase:
    """The env without the collector's own transforms."""
    return env.base_env if type(env) is rl.TransformedEnv and type(env.transform) is Added else env


def flatten(transform: rl.Transform) -> list[rl.Transform]:
    if type(transform) in (rl.Compose, Added):
        return [leaf for child in transform.transforms for leaf in flatten(child)]
    return [transform]


def peel(env: rl.EnvBase) -> tuple[list[rl.Transform], rl.EnvBase]:
    """The env's transforms, innermost first, and what is underneath them."""
    transforms: list[rl.Transform] = []
    while type(env) is rl.TransformedEnv:
        transforms = flatten(env.transform) + transforms
        env = env.base_env
    return transforms, env


def is_known(transform: rl.Transform) -> bool:
    if type(transform) is rl.TensorDictPrimer:
        values = transform.default_value
        constant = isinstance(values, dict) and not any(map(callable, values.values()))
        return constant and not transform.random and not transform.call_before_env_reset
    return type(transform) in KNOWN


def is_per_env(transform: rl.Transform) -> bool:
    """Whether the transform can serve a batch of envs: it counts dimensions from the end, and draws nothing."""
    from_the_front = (
        getattr(transform, "allow_positive_dim", False) or getattr(transform, "expand_specs", True) is False
    )
    return is_known(transform) and type(transform) in PER_ENV and not from_the_front


def primed_values(transforms: Sequence[rl.Transform]) -> dict[Key, Any] | None:
    """The constants that these transforms set at a reset; None if they do anything else."""
    values: dict[Key, Any] = {}
    for transform in transforms:
        if type(transform) is rl.InitTracker and (transform.init_key,) == IS_INIT:
            values[IS_INIT] = True
        elif type(transform) is rl.TensorDictPrimer and is_known(transform):
            taken = transform.parent.fake_tensordict().keys(True, True)
            for key, spec in transform.primers.items(True, True):
                if key in taken or spec.dtype in (None, torch.bfloat16):
                    return None
                values[as_key(key)] = transform.default_value[key]
        else:
            return None
    return values


def same_settings(a: Any, b: Any) -> bool:
    """Whether two transforms, or two of their attributes, are configured alike. When in doubt, they are not."""
    if type(a) is not type(b):
        return False
    if a is b or is_lazy(a):
        return True
    if isinstance(a, rl.Transform):
        return same_settings(vars(unbound_copy(a)), vars(unbound_copy(b)))
    if isinstance(a, (dict, TensorDictBase)):
        return set(a.keys()) == set(b.keys()) and all(same_settings(own, b[key]) for key, own in a.items())
    if isinstance(a, (list, tuple)):
        return len(a) == len(b) and all(map(same_settings, a, b))
    if isinstance(a, (torch.Tensor, np.ndarray)):
        return a.shape == b.shape and bool((a == b).all())
    return (a == b) is True
