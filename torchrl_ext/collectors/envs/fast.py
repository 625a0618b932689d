"""Find the raw gymnasium envs inside TorchRL's wrappers. Only exact types qualify."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import gymnasium
from gymnasium.vector import SyncVectorEnv, VectorEnv
from torchrl.envs import (
    Compose,
    EnvBase,
    GymEnv,
    GymWrapper,
    InitTracker,
    SerialEnv,
    Transform,
    TransformedEnv,
    VecGymEnvTransform,
)
from torchrl.envs.libs.gym import terminal_obs_reader

from torchrl_ext._private import (
    SpecsOnly,
    has_categorical_actions,
    serial_members,
    steps_plainly,
    unbound_copy,
    wrapped_gym_env,
)
from torchrl_ext.collectors.envs.base import Driver
from torchrl_ext.collectors.envs.choose import peel
from torchrl_ext.collectors.envs.gym import GymDriver, VectorDriver
from torchrl_ext.collectors.envs.spaces import Translation, translate
from torchrl_ext.collectors.envs.transformed import TransformedDriver, is_per_env, is_tested, same_settings
from torchrl_ext.collectors.step import Step


class _VectorSpecs(SpecsOnly):
    """The specs of a `VectorEnv`, which `GymWrapper` would refuse in its default autoreset mode."""

    def __init__(self, vector: VectorEnv) -> None:
        one: gymnasium.Env = gymnasium.Env()
        one.observation_space, one.action_space = vector.single_observation_space, vector.single_action_space
        like = as_torchrl(one)
        super().__init__(like, (vector.num_envs,))
        self.vector, self.translation = vector, translate(one.observation_space, one.action_space, like)


def as_torchrl(env: gymnasium.Env | VectorEnv) -> EnvBase:
    if type(env) is SyncVectorEnv:
        members = [as_torchrl(member) for member in env.envs]
        if not _translation(members[0]):
            return SerialEnv(len(members), [lambda member=member: member for member in members])
    if not isinstance(env, VectorEnv):
        return GymWrapper(env, categorical_action_encoding=True)
    specs = _VectorSpecs(env)
    if not specs.translation:
        raise TypeError(
            f"the spaces of this VectorEnv ({env.single_observation_space}, {env.single_action_space}) "
            "are not supported; return one gymnasium.Env, and use envs_per_worker"
        )
    return specs


def single(env: EnvBase) -> Driver | None:
    """A fast driver for one TorchRL env, batched or not."""
    transforms, core = peel(env)
    if type(core) is _VectorSpecs:
        return _vector(core, transforms, env)
    if core.device is not None and core.device.type != "cpu":
        return None
    if type(core) is GymWrapper and type(wrapped_gym_env(core)) is SyncVectorEnv:
        return _wrapped_sync_vector(core, transforms, env)
    if not all(map(is_tested, transforms)):
        return None
    if type(core) is SerialEnv:
        members = serial_members(core)
        if not transforms:
            return fuse(members, separate=False)
        if any(peel(member)[0] for member in members):
            return fuse(members, separate=False, outer=transforms) if all(map(is_per_env, transforms)) else None
        return _gym(members, core, transforms, env)
    return _gym([core], core, transforms, env)


def fuse(envs: Sequence[EnvBase], separate: bool, outer: Sequence[Transform] = ()) -> Driver | None:
    """One driver for several unbatched envs. If their transforms are alike, one copy serves them all."""
    chains, cores = zip(*map(peel, envs))
    chain = chains[0]
    if (
        not all(is_tested(transform) and is_per_env(transform) for transform in chain)
        or not all(map(_translation, cores))
        or not all(same_settings(chain, other) for other in chains[1:])
        or (separate and chain and not _only_tracks_init(chain))
    ):
        return None
    base = SpecsOnly(cores[0], (len(cores),))
    copies = [unbound_copy(transform) for transform in (*chain, *outer)]
    return _gym(cores, base, copies, TransformedEnv(base, Compose(*copies)) if copies else base)


def _wrapped_sync_vector(core: GymWrapper, transforms: list[Transform], env: EnvBase) -> Driver | None:
    """`GymWrapper(SyncVectorEnv(...))`, which adds a reader and a transform of its own to find final observations."""
    readers, first = list(map(type, core.info_dict_reader)), list(map(type, transforms[:1]))
    if readers and (readers, first) != ([terminal_obs_reader], [VecGymEnvTransform]):
        return None
    outer = transforms[len(readers) :]
    if not all(is_tested(transform) and is_per_env(transform) for transform in outer):
        return None
    categorical = has_categorical_actions(core)
    members = [GymWrapper(raw, categorical_action_encoding=categorical) for raw in wrapped_gym_env(core).envs]
    driver = fuse(members, separate=False, outer=outer)
    if not driver or Step(driver.specs).layout() != Step(env).layout():
        return None
    inner: Any = getattr(driver, "inner", driver)
    inner.counts_seeds_up = True
    return driver


def _gym(cores: Sequence[Any], base: EnvBase, transforms: list[Transform], env: EnvBase) -> Driver | None:
    translations = [_translation(core) for core in cores]
    if not translations[0] or not all(translations) or (len(cores) > 1 and not _alike(cores)):
        return None
    raw = [wrapped_gym_env(core) for core in cores]
    if not transforms or _only_tracks_init(transforms):
        return GymDriver(raw, env, translations[0])
    return TransformedDriver(GymDriver(raw, base, translations[0]), transforms, env)


def _vector(core: _VectorSpecs, transforms: list[Transform], env: EnvBase) -> Driver:
    assert core.translation
    specs = env if _only_tracks_init(transforms) else core
    driver: Driver
    if type(core.vector) is SyncVectorEnv:
        driver = GymDriver(core.vector.envs, specs, core.translation)
    else:
        driver = VectorDriver(core.vector, specs, core.translation)
        if not driver.resets_on_request and any(getattr(t, "max_steps", None) for t in transforms):
            raise ValueError(
                "max_frames_per_traj needs a VectorEnv that resets single envs on request; "
                "give the env its own max_episode_steps"
            )
    return driver if specs is env else TransformedDriver(driver, transforms, env)


def _translation(env: EnvBase) -> Translation | None:
    if type(env) not in (GymEnv, GymWrapper) or env.info_dict_reader or not steps_plainly(env):
        return None
    raw = wrapped_gym_env(env)
    on_cpu = env.device is None or env.device.type == "cpu"
    if not isinstance(raw, gymnasium.Env) or not on_cpu or env.reward_spec.shape != (1,):
        return None
    return translate(raw.observation_space, raw.action_space, env)


def _alike(cores: Sequence[EnvBase]) -> bool:
    spaces = [(raw.observation_space, raw.action_space) for raw in map(wrapped_gym_env, cores)]
    return all(other == spaces[0] for other in spaces[1:])


def _only_tracks_init(transforms: Sequence[Transform]) -> bool:
    return len(transforms) == 1 and type(transforms[0]) is InitTracker and transforms[0].init_key == "is_init"
