"""Pick the fastest driver that is known to give TorchRL's own results."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from importlib import import_module
from typing import Any

from torchrl.envs import Compose, EnvBase, InitTracker, StepCounter, Transform, TransformedEnv

from torchrl_ext._private import transforms_needed
from torchrl_ext.batch import as_key
from torchrl_ext.collectors.envs.base import Driver
from torchrl_ext.collectors.envs.general import GroupDriver, TorchRLDriver
from torchrl_ext.collectors.protocol.messages import Settings


def is_env(value: Any) -> bool:
    gym = sys.modules.get("gymnasium")
    return isinstance(value, (EnvBase, gym.Env, gym.vector.VectorEnv) if gym else EnvBase)


def make_driver(envs: Sequence[Any], policy: Any, settings: Settings) -> Driver:
    """A driver for what the factory built. Under wait-reset, each env must be able to idle while others step."""
    max_steps, separate = settings.max_frames_per_traj, settings.wait_reset
    for env in envs:
        if not is_env(env):
            raise TypeError(
                f"the env factory returned {type(env).__name__}; "
                "expected a TorchRL EnvBase, a gymnasium.Env or a gymnasium VectorEnv"
            )
    # Gymnasium is optional, and an env that uses it has imported it.
    fast: Any = import_module("torchrl_ext.collectors.envs.fast") if sys.modules.get("gymnasium") else None
    equipped = [
        _equip(env if isinstance(env, EnvBase) else fast.as_torchrl(env), policy, max_steps, env) for env in envs
    ]
    if fast and len(envs) > 1 and (fused := fast.fuse(equipped, separate)):
        return fused
    drivers = [(fast and fast.single(env)) or TorchRLDriver(env, peel(env)[0]) for env in equipped]
    return GroupDriver(drivers) if len(drivers) > 1 else drivers[0]


def _equip(env: EnvBase, policy: Any, max_steps: int | None, built: Any) -> EnvBase:
    """Wrap the env, leaving it unchanged, in what the policy and `max_frames_per_traj` need."""
    extras = transforms_needed(env, policy) if hasattr(policy, "apply") else [InitTracker()]
    primed = any(type(extra) is not InitTracker for extra in extras)
    asks = any(as_key(key)[-1] == "is_init" for key in getattr(policy, "in_keys", ()))
    if env is built and not primed and not asks:
        extras = []
    if max_steps:
        if any(as_key(key)[-1] == "step_count" for key in env.observation_spec.keys(True, True)):
            raise ValueError("the env counts steps already: give max_steps to its StepCounter, not max_frames_per_traj")
        extras.append(StepCounter(max_steps))
    return TransformedEnv(env, Compose(*(extra.clone() for extra in extras)), auto_unwrap=False) if extras else env


def peel(env: EnvBase) -> tuple[list[Transform], EnvBase]:
    """The env's transforms, innermost first, and what is underneath them."""
    transforms: list[Transform] = []
    while type(env) is TransformedEnv:
        transforms = flatten(env.transform) + transforms
        env = env.base_env
    return transforms, env


def flatten(transform: Transform) -> list[Transform]:
    if type(transform) is Compose:
        return [leaf for child in transform.transforms for leaf in flatten(child)]
    return [transform]
