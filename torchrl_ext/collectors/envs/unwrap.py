"""Find the gymnasium env under TorchRL's wrapper, or give a bare one its specs."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from copy import copy
from dataclasses import dataclass, field
from typing import Any

import gymnasium
import numpy as np
import torch
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv, VectorEnv, VectorWrapper
from torchrl.data import Categorical, Composite, Stacked, Unbounded
from torchrl.envs import EnvBase, GymEnv, GymWrapper, Transform, VecGymEnvTransform, default_info_dict_reader
from torchrl.envs.libs.gym import terminal_obs_reader

from torchrl_ext._private import SpecsOnly, gives_numpy_actions, wrapped_gym_env
from torchrl_ext.batch import DONE_NAMES, Key, as_key
from torchrl_ext.collectors.envs.infos import Latest
from torchrl_ext.collectors.envs.known import peel
from torchrl_ext.collectors.envs.spaces import Leaf, Translation

_CONVERSIONS = {"read_action", "read_done", "read_obs", "read_reward", "_step", "_reset", "step", "reset"}
_NOT_OF_THE_TASK = {
    "seed",
    "env_seed",
    "num_envs",
    "batch_size",
    "max_num_players",
    "num_threads",
    "thread_affinity_offset",
}


@dataclass
class Raw:
    """A gymnasium env or vector env, and how its values become keys."""

    source: Any  # the env, or the `GymWrapper` that holds it
    observations: Translation
    actions: Translation
    specs: EnvBase
    reported: list[Key] = field(default_factory=list)  # the values of `info` that the wrapper's specs have
    obstacle: str | None = None  # why only the wrapper's own methods can step it
    driven: bool = False  # a driver steps it directly

    def __post_init__(self) -> None:
        self.wrapper = self.source if isinstance(self.source, GymWrapper) else None
        self.is_vector = isinstance(self.env, VectorEnv)
        self.latest = [Latest() for _ in range(self.env.num_envs if self.is_vector else 1)]

    @property
    def env(self) -> Any:
        """A wrapper can be given another, as by `rebuild_with_kwargs`."""
        return self.source if self.wrapper is None else wrapped_gym_env(self.wrapper)

    @property
    def repeat(self) -> int:
        """Steps of the env in one step of the wrapper."""
        return 1 if self.wrapper is None else self.wrapper.wrapper_frame_skip

    def steps_like(self, other: Raw) -> bool:
        spaces_and_keys = [(raw.observations.space, raw.actions.space, raw.reported) for raw in (self, other)]
        return spaces_and_keys[0] == spaces_and_keys[1] and self.specs.specs == other.specs.specs

    def fixed_seeds(self) -> frozenset[Hashable]:
        """EnvPool seeds its envs when it is made, counting up, and never again."""
        pool = self.env.unwrapped
        config = getattr(pool, "config", None) if self.is_vector else None
        if not isinstance(config, Mapping) or not {"seed", "num_envs"} <= config.keys():
            return frozenset()
        if getattr(pool, "is_async", False):
            raise ValueError("an EnvPool must step all its envs together; make it without batch_size")
        seeds = config.get("env_seed") or range(config["seed"], config["seed"] + pool.num_envs)
        task = repr((type(pool).__name__, [item for item in config.items() if item[0] not in _NOT_OF_THE_TASK]))
        return frozenset((task, seed) for seed in seeds)

    def read_action(self, action: Any) -> Any:
        """What `GymWrapper.read_action` should give."""
        values = []
        for leaf in self.actions.leaves:
            own = action
            for name in leaf.key if len(self.actions.leaves) > 1 else ():
                own = own[name]
            values.append(leaf.actions(own.numpy(force=True)[None])[0])
        return self.actions.action(values)

    def sampled_actions(self) -> list[Leaf]:
        """Those that a spec cannot draw: of custom spaces, and of open boxes."""
        own = self.wrapper is None
        return [leaf for leaf in self.actions.leaves if leaf.array is None or (own and _has_no_spec_to_draw_from(leaf))]

    def wrapper_misreads_actions(self) -> bool:
        """TorchRL ignores a space's `start`, and drops the name from a `Dict` with one key."""
        leaves = self.actions.leaves
        if self.wrapper is None or self.is_vector or any(leaf.array is None for leaf in leaves):
            return False
        untouched = type(self.wrapper).read_action is GymWrapper.read_action
        return untouched and (any(leaf.shifted for leaf in leaves) or (len(leaves) == 1 and bool(leaves[0].path)))


def bare(env: Any, like: Raw | None = None) -> Raw:
    """An env of gymnasium's own, with the keys of a categorical `GymWrapper` for the spaces that one takes.

    It shares the specs of `like` if it has the same spaces: specs take far longer to make than a small env does.
    """
    if like and like.wrapper is None and not like.is_vector and _spaces(env) == _spaces(like.env):
        return Raw(env, like.observations, like.actions, copy(like.specs))
    observation_space, action_space = _single_space(env, "observation"), _single_space(env, "action")
    observations = Translation(observation_space, "pixels" if _is_image(observation_space) else "observation")
    actions = Translation(action_space, "action")
    if {leaf.key[0] for leaf in actions.leaves} & {leaf.key[0] for leaf in observations.leaves}:
        for leaf in actions.leaves:
            leaf.key = ("action", *leaf.key)
    action_spec, (first, *more) = actions.spec(), actions.leaves
    masks = [leaf.space.shape for leaf in observations.leaves if leaf.key == ("action_mask",)]
    if not more and isinstance(action_space, spaces.MultiDiscrete) and masks == [tuple(action_space.nvec)]:
        # As in TorchRL, one index runs over all that such a mask covers.
        action_spec[first.key] = Categorical(int(first.sizes.prod()), dtype=action_spec[first.key].dtype)
        first.adopt(action_spec[first.key])
    lead = (env.num_envs,) if isinstance(env, VectorEnv) else ()
    flags = Composite({name: Categorical(2, (1,), dtype=torch.bool) for name in DONE_NAMES})
    specs = {"observation": observations.spec(), "action": action_spec, "reward": _reward_spec(env), "done": flags}
    taken = {"next", "collector", "reward", *DONE_NAMES, *(leaf.key[0] for leaf in actions.leaves)}
    if clashes := sorted(taken & {leaf.key[0] for leaf in observations.leaves}):
        raise ValueError(f"the observation space has the names {clashes}, which mean something else in a batch")
    return Raw(env, observations, actions, SpecsOnly(lead, **specs))


def unwrapped(wrapper: EnvBase, transforms: Sequence[Transform], outermost: EnvBase) -> Raw | None:
    """The gymnasium env of a `GymWrapper` under these transforms; None if there is none, or its specs do not fit."""
    env = wrapped_gym_env(wrapper) if isinstance(wrapper, GymWrapper) else None
    if not isinstance(env, (gymnasium.Env, VectorEnv)):
        return None
    observations = Translation(_single_space(env, "observation"), "pixels" if wrapper.from_pixels else "observation")
    actions = Translation(_single_space(env, "action"), "action")
    raw = Raw(wrapper, observations, actions, wrapper)
    read = [
        as_key(key)
        for own in wrapper.info_dict_reader
        for key in getattr(own, "info_spec", Composite()).keys(True, True)
    ]
    raw.reported = [key for key in read if not raw.is_vector or key[0] != "final"]
    raw.obstacle = _obstacle(wrapper, raw, transforms)
    if raw.is_vector:
        observed = {name: spec for name, spec in wrapper.full_observation_spec.items() if name != "final"}
        raw.specs = SpecsOnly.like(wrapper, observation=Composite(observed, shape=wrapper.batch_size))
        if any(isinstance(leaf.space, spaces.Tuple) for leaf in (*observations.leaves, *actions.leaves)):
            return None  # TorchRL puts the tuple's dimension before the envs'
    fits = observations.adopt(wrapper.full_observation_spec, read), actions.adopt(wrapper.full_action_spec)
    if all(fits):
        return raw
    if raw.obstacle or raw.is_vector or read:
        return None
    if outermost is wrapper:
        raw.specs = SpecsOnly.like(wrapper)
    elif peel(outermost)[1] is not wrapper or not _has_ragged_specs(wrapper):
        return None
    # TorchRL cannot step this wrapper. Transforms ask it for its specs, so under those it gets the new ones itself.
    own = bare(env)
    if not fits[0]:
        raw.observations, raw.specs.full_observation_spec = own.observations, own.specs.full_observation_spec
    if not fits[1]:
        raw.actions, raw.specs.full_action_spec = own.actions, own.specs.full_action_spec
    outermost.empty_cache()
    return raw


def _spaces(env: Any) -> tuple[Any, ...]:
    return isinstance(env, VectorEnv), env.observation_space, env.action_space, _reward_space(env)


def _has_ragged_specs(env: EnvBase) -> bool:
    return any(isinstance(spec, Stacked) for spec in env.specs.values(True, True))


def _obstacle(wrapper: GymWrapper, raw: Raw, transforms: Sequence[Transform]) -> str | None:
    readers = {type(reader) for reader in wrapper.info_dict_reader}
    replaced = [vars(wrapper)[name] for name in _CONVERSIONS & vars(wrapper).keys()]
    if type(wrapper) not in (GymEnv, GymWrapper):
        return f"{type(wrapper).__name__} is a subclass of GymWrapper"
    if not gives_numpy_actions(wrapper) or any(getattr(own, "__self__", None) is not wrapper for own in replaced):
        return "the GymWrapper converts values in a way of its own"
    if not readers <= {terminal_obs_reader if raw.is_vector else default_info_dict_reader}:
        return "the GymWrapper has an info reader of its own"
    if raw.is_vector and (type(raw.env) not in (SyncVectorEnv, AsyncVectorEnv) or raw.repeat > 1):
        return f"the GymWrapper steps a {type(raw.env).__name__} with frame_skip={raw.repeat}"
    if raw.is_vector and readers and VecGymEnvTransform not in map(type, transforms):
        return "the GymWrapper has lost its VecGymEnvTransform"
    return None


def _single_space(env: Any, name: str) -> spaces.Space:
    """The space of one env. A vector wrapper may change the batch's space alone."""
    whole = getattr(env, f"{name}_space")
    if not isinstance(env, VectorEnv):
        return whole
    single = getattr(env, f"single_{name}_space")
    inner = getattr(env.unwrapped, f"{name}_space"), getattr(env.unwrapped, f"single_{name}_space")
    if whole is not inner[0] and single is inner[1] and isinstance(whole, spaces.Box):
        return spaces.Box(np.array(whole.low[0]), np.array(whole.high[0]), dtype=whole.dtype)
    return single


def _has_no_spec_to_draw_from(leaf: Leaf) -> bool:
    return leaf.custom or (isinstance(leaf.array, spaces.Box) and not leaf.array.is_bounded())


def _is_image(space: spaces.Space) -> bool:
    if not isinstance(space, spaces.Box) or len(space.shape) != 3 or space.shape[-1] != 3:
        return False
    return bool((space.low == 0).all() and (space.high == 255).all())


def _reward_spec(env: Any) -> Composite:
    """One number, unless the env has a `reward_space`, as those of MO-Gymnasium do."""
    space = _reward_space(env)
    spec = Leaf((), ("reward",), space).spec() if isinstance(space, spaces.Space) else Unbounded((1,))
    batched = isinstance(env, VectorEnv) and spec.ndim > 1 and spec.shape[0] == env.num_envs
    return Composite(reward=spec[0] if batched else spec)


def _reward_space(env: Any) -> Any:
    if hasattr(env, "reward_space"):
        return env.reward_space
    if type(env).__name__ == "LinearReward":  # MO-Gymnasium's wrapper, which makes one reward of them
        return None
    if isinstance(env, SyncVectorEnv):
        return _reward_space(env.envs[0])
    if isinstance(env, (gymnasium.Wrapper, VectorWrapper)):
        return _reward_space(env.env)
    if isinstance(env, AsyncVectorEnv) and env.call("has_wrapper_attr", "reward_space")[0]:
        return env.get_attr("reward_space")[0]
    return None
