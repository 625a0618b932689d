"""Drivers for the gymnasium envs that were found. Only this module's imports need gymnasium."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from gymnasium.vector import SyncVectorEnv
from torchrl.envs import EnvBase

from torchrl_ext._private import INFO_READERS
from torchrl_ext.batch import Key
from torchrl_ext.collectors.envs.base import Decorator, Driver, Mask
from torchrl_ext.collectors.envs.gym import GymDriver
from torchrl_ext.collectors.envs.infos import InfoDriver, InfoKeysDriver
from torchrl_ext.collectors.envs.unwrap import Raw, bare, unwrapped
from torchrl_ext.collectors.envs.vector import VectorDriver
from torchrl_ext.collectors.protocol.messages import Settings

__all__ = ["bare", "completed", "driver", "unwrapped"]


def driver(raws: Sequence[Raw], specs: EnvBase, primed: Mapping[Key, Any], settings: Settings) -> Driver:
    """For one vector env, or single envs that are alike."""
    first = raws[0]
    made = (VectorDriver if first.is_vector and type(first.env) is not SyncVectorEnv else GymDriver)(
        raws, specs, primed
    )
    made.seeds_at_once = settings.in_place
    if settings.max_frames_per_traj and not made.resets_on_request:
        raise ValueError(
            "max_frames_per_traj needs a VectorEnv that resets single envs on request; "
            "give the env its own max_episode_steps"
        )
    if not first.reported:
        return made
    one = first.specs.full_observation_spec_unbatched
    return InfoDriver(made, made.latest, {key: one[key].zero().numpy(force=True) for key in first.reported})


def completed(driver: Driver, raws: Sequence[Raw], settings: Settings) -> Driver:
    """The driver of a whole group, with what its gymnasium envs need at that level."""
    patches: list[tuple[dict[str, Any], str, Any]] = []
    for raw in raws:
        if raw.wrapper_misreads_actions():
            patches.append((vars(raw.wrapper), "read_action", raw.read_action))
        if settings.info_keys and raw.wrapper is not None and not raw.is_vector:
            patches.append((vars(raw.wrapper), INFO_READERS, [*raw.wrapper.info_dict_reader, *raw.latest]))
    if patches and not isinstance(driver, (GymDriver, VectorDriver)):
        driver = _Patched(driver, patches)
    if defaults := {key: value for key, value in settings.info_keys.items() if key not in raws[0].reported}:
        driver = InfoKeysDriver(driver, [own for raw in raws for own in raw.latest], defaults)
    driver.samplers = raws[0].sampled_actions()
    driver.fixed_seeds = frozenset().union(*(raw.fixed_seeds() for raw in raws))
    return driver


class _Patched(Decorator):
    """Gives the wrappers other attributes during each call, since a transform may step them itself."""

    def __init__(self, inner: Driver, patches: Sequence[tuple[dict[str, Any], str, Any]]) -> None:
        super().__init__(inner)
        self._patches = patches

    def start(self) -> None:
        self._call(self.inner.start)

    def reset(self, ended: Mask) -> None:
        self._call(self.inner.reset, ended)

    def step(self, active: Mask | None) -> None:
        self._call(self.inner.step, active)

    def _call(self, method: Callable[..., None], *args: Any) -> None:
        before = [(attributes, name, attributes.get(name)) for attributes, name, _ in self._patches]
        for attributes, name, value in self._patches:
            attributes[name] = value
        try:
            method(*args)
        finally:
            for attributes, name, value in before:
                attributes[name] = value
                if value is None:
                    del attributes[name]
