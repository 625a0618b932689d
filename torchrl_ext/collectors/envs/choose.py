"""Pick the fastest driver that gives TorchRL's own results."""

from __future__ import annotations

import sys
from collections.abc import Mapping, Sequence
from importlib import import_module
from typing import TYPE_CHECKING, Any

from torchrl.envs import (
    Compose,
    EnvBase,
    InitTracker,
    SerialEnv,
    StepCounter,
    Transform,
    TransformedEnv,
    VecGymEnvTransform,
)

from torchrl_ext._private import (
    SpecsOnly,
    keeps_reset_rows,
    serial_members,
    step_includes_reset,
    transforms_needed,
    unbound_copy,
)
from torchrl_ext.batch import DONE, DONE_NAMES, Key, as_key
from torchrl_ext.collectors.envs import state
from torchrl_ext.collectors.envs.base import Driver
from torchrl_ext.collectors.envs.general import GroupDriver, TorchRLDriver
from torchrl_ext.collectors.envs.known import Added, as_built, is_known, is_per_env, peel, primed_values, same_settings
from torchrl_ext.collectors.envs.sources import DriverSource, EnvSource, Source, SourceDriver, Stack, groups_of
from torchrl_ext.collectors.envs.transformed import Transformed
from torchrl_ext.collectors.protocol.messages import Settings
from torchrl_ext.collectors.step import Step

if TYPE_CHECKING:
    from torchrl_ext.collectors.envs.unwrap import Raw


def is_env(value: Any) -> bool:
    gym = sys.modules.get("gymnasium")
    return isinstance(value, (EnvBase, gym.Env, gym.vector.VectorEnv) if gym else EnvBase)


def make_driver(envs: Sequence[Any], policy: Any, settings: Settings) -> Driver:
    """A driver for what the factory built. Under wait-reset, each env must be able to idle while others step."""
    for env in envs:
        if not is_env(env):
            raise TypeError(
                f"the env factory returned {type(env).__name__}; "
                "expected a TorchRL EnvBase, a gymnasium.Env or a gymnasium VectorEnv"
            )
    return _Chooser(settings).choose(envs, policy)


class _Chooser:
    """Takes envs apart from the outside in, and puts drivers and sources together in their place."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        # Gymnasium is optional, and an env that uses it has imported it.
        self.gym: Any = import_module("torchrl_ext.collectors.envs.direct") if sys.modules.get("gymnasium") else None
        self.raws: dict[EnvBase, Raw | None] = {}  # for each innermost env, in the order of the rows

    def choose(self, built: Sequence[Any], policy: Any) -> Driver:
        envs = [self._equipped(env, policy) for env in built]
        driver = self._together(envs) if len(envs) > 1 else None
        if driver is None:
            drivers = list(map(self._driver, envs))
            driver = GroupDriver(drivers) if len(drivers) > 1 else drivers[0]
        if self.settings.info_keys:
            self._check_infos(envs)
        raws = [raw for raw in self.raws.values() if raw]
        return self.gym.completed(driver, raws, self.settings) if raws else driver

    def _check_infos(self, envs: Sequence[EnvBase]) -> None:
        hidden = [core for core, raw in self.raws.items() if raw is None or (raw.is_vector and not raw.driven)]
        hidden += [env for env in envs if step_includes_reset(env, peel(env)[0])]
        if hidden:
            raise ValueError(
                f"info_keys cannot see a gymnasium env's info in this {type(hidden[0]).__name__}; "
                "if it holds a GymWrapper, give that an info reader with set_info_dict_reader"
            )
        unknown = self.settings.info_keys.keys() - {key for raw in self.raws.values() if raw for key in raw.reported}
        for own in state.transforms(envs[0]):
            if read := sorted(unknown & set(map(as_key, own.in_keys))):
                raise ValueError(
                    f"{type(own).__name__} reads {read}, but transforms do not see info_keys; "
                    "give the GymWrapper an info reader with set_info_dict_reader instead"
                )

    def _equipped(self, built: Any, policy: Any) -> EnvBase:
        """Wrap the env, leaving it unchanged, in what the policy and `max_frames_per_traj` need."""
        if isinstance(built, EnvBase):
            found = {core: self.gym and self.gym.unwrapped(core, chain, built) for core, chain in _cores(built)}
            raw = found.get(built)
        else:
            raw = self.gym.bare(built, like=next(iter(self.raws.values()), None))
            found = {raw.specs: raw}
        env = raw.specs if raw and not raw.obstacle else built
        self.raws.update({env: raw} if raw else found)
        extras = transforms_needed(env, policy) if hasattr(policy, "apply") else [InitTracker()]
        primed = any(type(extra) is not InitTracker for extra in extras)
        asks = any(as_key(key)[-1] == "is_init" for key in getattr(policy, "in_keys", ()))
        if isinstance(built, EnvBase) and not primed and not asks:
            extras = []
        if max_steps := self.settings.max_frames_per_traj:
            if any(as_key(key)[-1] == "step_count" for key in env.observation_spec.keys(True, True)):
                raise ValueError(
                    "the env counts steps already: give max_steps to its StepCounter, not max_frames_per_traj"
                )
            extras.append(StepCounter(max_steps))
        return TransformedEnv(env, Added(*(extra.clone() for extra in extras)), auto_unwrap=False) if extras else env

    def _driver(self, env: EnvBase) -> Driver:
        transforms, core = self._peel(env)
        primed = self._primed(env, transforms)
        if primed is not None and (raws := self._direct(core)):
            return self.gym.driver(raws, env, primed, self.settings)
        source = self._source(env)
        if isinstance(source, EnvSource):
            return TorchRLDriver(env, source.why, self.settings.rows_may_be_short)
        return SourceDriver(source, env)

    def _source(self, env: EnvBase, may_fuse: bool = True) -> Source:
        if raws := self._direct(env):
            driver = self.gym.driver(raws, raws[0].specs if env in self.raws else env, {}, self.settings)
            return DriverSource(driver, shows_current=raws[0].is_vector)
        raw = self.raws.get(env)
        if type(env) not in (TransformedEnv, SerialEnv):
            return EnvSource(env, (raw and raw.obstacle) or f"{type(env).__name__} is no plain gymnasium env")
        if obstacle := _obstacle(env):
            return EnvSource(env, obstacle)
        if type(env) is TransformedEnv:
            may_fuse &= all(map(is_known, self._peel(env)[0]))  # any other could step the members' own transforms
            return Transformed(env, lambda base: self._source(base, may_fuse), self.settings.traces)
        members = serial_members(env)
        if may_fuse and (fused := self._fused(members)):
            return fused
        parts = [self._source(member, may_fuse) for member in members]
        slow = [part for part in parts if isinstance(part, EnvSource)]
        return EnvSource(env, slow[0].why) if slow else Stack(env, parts)

    def _direct(self, env: EnvBase) -> list[Raw]:
        """The gymnasium envs, if one driver can step them all in place of `env`."""
        if type(env) is SerialEnv and keeps_reset_rows(env):
            return self._alike(serial_members(env))
        raw = self.raws.get(env)
        return [raw] if raw and not raw.obstacle else []

    def _alike(self, cores: Sequence[EnvBase]) -> list[Raw]:
        raws = [raw for raw in map(self.raws.get, cores) if raw and not raw.obstacle and not raw.is_vector]
        return raws if len(raws) == len(cores) and all(raw.steps_like(raws[0]) for raw in raws[1:]) else []

    def _together(self, envs: Sequence[EnvBase]) -> Driver | None:
        """One driver for the envs of a worker, if they are alike."""
        chains, cores = zip(*map(self._peel, envs))
        primed = [self._primed(env, chain) for env, chain in zip(envs, chains)]
        if primed[0] is not None and all(own == primed[0] for own in primed) and (raws := self._alike(cores)):
            return self.gym.driver(raws, SpecsOnly.like(envs[0], (len(envs),)), primed[0], self.settings)
        fused = None if self.settings.wait_reset else self._fused(envs)
        return SourceDriver(fused, fused.env) if fused else None

    def _fused(self, envs: Sequence[EnvBase]) -> Transformed | None:
        """Envs whose transforms are alike, under one copy of those."""
        chains, cores = zip(*map(self._peel, envs))
        raws = self._alike(cores)
        if not raws or not all(map(is_per_env, chains[0])) or any(map(self._is_callers, envs)):
            return None
        if not all(same_settings(chains[0], chain) for chain in chains[1:]) or _obstacle(envs[0]):
            return None
        base = SpecsOnly.like(cores[0], (len(envs),))
        source = DriverSource(self.gym.driver(raws, base, {}, self.settings), shows_current=False)
        copies = Compose(*map(unbound_copy, chains[0]))
        return Transformed(TransformedEnv(base, copies), lambda _: source, self.settings.traces)

    def _peel(self, env: EnvBase) -> tuple[list[Transform], EnvBase]:
        transforms, core = peel(env)
        return [own for own in transforms if type(own) is not VecGymEnvTransform or not self._direct(core)], core

    def _primed(self, env: EnvBase, transforms: Sequence[Transform]) -> Mapping[Key, Any] | None:
        """What a driver sets at each reset in place of these transforms, if that is all they do."""
        return None if self._is_callers(env) else primed_values(transforms)

    def _is_callers(self, env: EnvBase) -> bool:
        """Whether the caller can change transforms of this env at any time."""
        return self.settings.in_place and isinstance(as_built(env), TransformedEnv)


def _cores(env: EnvBase) -> list[tuple[EnvBase, list[Transform]]]:
    """The innermost envs, each with the transforms right above it."""
    transforms, core = peel(env)
    if type(core) is SerialEnv:
        return [found for member in serial_members(core) for found in _cores(member)]
    return [(core, transforms)]


def _obstacle(env: EnvBase) -> str | None:
    """Why the layers of this env cannot be called one by one."""
    transforms, core = peel(env)
    if step_includes_reset(env, transforms):
        return "it changes steps after they are taken, or resets within them"
    if type(core) is SerialEnv and not keeps_reset_rows(core):
        return "its SerialEnv has no buffers"
    if core.batch_size != env.batch_size or (core.batch_size and not core.batch_locked):
        return "its batch size is not fixed"
    groups = []
    for own in (core, env):
        if own.device is not None and own.device.type != "cpu":
            return f"it is on {own.device}"
        try:
            step, flags = Step(own), {as_key(key) for key in own.done_keys}
        except ValueError:
            return "its specs have dynamic shapes"
        if step.classes or not flags <= {(name,) for name in DONE_NAMES}:
            return "it has tensorclasses or done keys of its own"
        if step.arrays[DONE].shape != (*step.shape, 1):
            return "it has several done flags for one env"
        if step.groups and None in step.dtypes.values():
            return "it has groups of agents and non-tensor data"
        groups.append(groups_of(step))
    return None if groups[0] == groups[1] else "its transforms regroup its agents"
