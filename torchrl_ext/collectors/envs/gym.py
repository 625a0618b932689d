"""Raw gymnasium envs, stepped straight into numpy."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from gymnasium import Env
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, VectorEnv
from torchrl.envs import EnvBase

from torchrl_ext._private import next_seed
from torchrl_ext.batch import DONE, DONE_NAMES, IS_INIT, REWARD, TERMINATED, TRUNCATED, Key
from torchrl_ext.collectors.envs.base import Driver, Mask
from torchrl_ext.collectors.envs.spaces import Translation
from torchrl_ext.collectors.step import Step

_FLAGS: list[Key] = [(*prefix, name) for prefix in ((), ("next",)) for name in DONE_NAMES]


class _Raw(Driver):
    """Writes `is_init` too if the specs have it. Done flags are set at an episode's end, and cleared by reset."""

    def __init__(self, specs: EnvBase, translation: Translation) -> None:
        self.specs, self.translation = specs, translation
        self._next = [(leaf, ("next", *leaf.key)) for leaf in translation.observations]

    def _begin(self, observation: Any, at: Any) -> None:
        arrays = self.data.arrays
        for leaf in self.translation.observations:
            self.data.put(leaf.key, leaf.encode(observation), at)
        for key in _FLAGS:
            arrays[key][at] = False
        if IS_INIT in arrays:
            arrays[IS_INIT][at] = True

    def _actions(self) -> list[np.ndarray]:
        arrays = self.data.arrays
        return [
            arrays[leaf.key][self.at].copy() if leaf.one_hot is None else arrays[leaf.key][self.at].argmax(-1)
            for leaf in self.translation.actions
        ]


class GymDriver(_Raw):
    """One env, or a list of envs that are stepped in turn."""

    name = "gymnasium"
    partial = True
    counts_seeds_up = False  # as a `GymWrapper` over a vector env does

    def __init__(self, envs: Sequence[Env], specs: EnvBase, translation: Translation) -> None:
        super().__init__(specs, translation)
        self.envs = envs
        self._seeds: list[int | None] = [None] * len(envs)
        self._batched = bool(specs.batch_size)
        first = translation.actions[0]
        self._one_integer = not first.path and first.discrete and first.one_hot is None

    def attach(self, step: Step, beat: Callable[[], None] | None, member: int | None = None) -> None:
        super().attach(step, beat, member)
        self._bound: bool | None = None
        lead = () if member is None else (member,)
        self._places = [(*lead, i, ...) for i in range(len(self.envs))] if self._batched else [self.at]

    def seed(self, seed: int, static: bool) -> int:
        if self.counts_seeds_up:
            self._seeds = list(range(seed, seed + len(self.envs)))
            return seed if static else next_seed(seed)
        for i in range(len(self.envs)):
            self._seeds[i] = seed
            seed = seed if static else next_seed(seed)
        return seed

    def start(self) -> None:
        self.reset(np.ones(len(self.envs), bool))

    def reset(self, ended: Mask) -> None:
        for i in ended.nonzero()[0].tolist():
            if self._seeds[i] is not None:  # GymWrapper.set_seed is a reset of its own; give the same episodes
                self._reset(i, seed=self._seeds[i])
                self._seeds[i] = None
            self._begin(self._reset(i), self._places[i])

    def _reset(self, i: int, **options: Any) -> Any:
        if self.beat:
            self.beat()
        return self.envs[i].reset(**options)[0]

    def _bind(self) -> None:
        """Look each env's arrays up once. Sealing the step moves them."""
        arrays, self._bound = self.data.arrays, self.data.sealed
        (leaf, key), *more = self._next
        self._plain = not more and not leaf.path and leaf.one_hot is None  # the observation is one array
        self._observations = [arrays[key][at] for at in self._places]
        self._rewards = arrays[REWARD][self.at].reshape(len(self.envs))
        self._action = arrays[self.translation.actions[0].key][self.at]

    def step(self, active: Mask | None) -> None:
        if self._bound is not self.data.sealed:
            self._bind()
        envs, beat, plain, rewards, targets = self.envs, self.beat, self._plain, self._rewards, self._observations
        if self._one_integer:
            actions = self._action.tolist() if self._batched else (self._action.item(),)
        else:
            actions = self._decoded_actions()
        shape, dtype = targets[0].shape, targets[0].dtype
        for i in range(len(envs)) if active is None else active.nonzero()[0].tolist():
            if beat:
                beat()
            observation, reward, terminated, truncated, _ = envs[i].step(actions[i])
            rewards[i] = reward.item() if type(reward) is np.ndarray else reward
            if plain and type(observation) is np.ndarray and observation.shape == shape and observation.dtype is dtype:
                targets[i][...] = observation
            else:
                for leaf, key in self._next:
                    self.data.put(key, leaf.encode(observation), self._places[i])
            if terminated or truncated:
                arrays, at = self.data.arrays, self._places[i]
                arrays[DONE][at], arrays[TERMINATED][at], arrays[TRUNCATED][at] = True, terminated, truncated

    def _decoded_actions(self) -> Any:
        values, first = self._actions(), self.translation.actions[0]
        if not first.path:
            return values[0].reshape(-1).tolist() if first.discrete else values[0] if self._batched else values
        rows = [[value[i, ...] for value in values] for i in range(len(self.envs))] if self._batched else [values]
        return [self.translation.action(row) for row in rows]


class VectorDriver(_Raw):
    """A `VectorEnv` in any autoreset mode.

    Only `AsyncVectorEnv` and the disabled mode can be trusted to reset single envs on request. Others reset
    by themselves: within the last step, or in a further step that is not stored (`resets_on_next_step`).
    """

    name = "gymnasium vector"

    def __init__(self, env: VectorEnv, specs: EnvBase, translation: Translation) -> None:
        super().__init__(specs, translation)
        self.env = env
        mode = AutoresetMode(env.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP))
        self.resets_on_request = mode is AutoresetMode.DISABLED or type(env) is AsyncVectorEnv
        self.resets_on_next_step = mode is AutoresetMode.NEXT_STEP and not self.resets_on_request
        self._same_step = mode is AutoresetMode.SAME_STEP
        self._seed: int | list[int] | None = None
        self._ended = np.zeros(env.num_envs, bool)

    def seed(self, seed: int, static: bool) -> int:
        seeds = []
        for _ in range(self.env.num_envs):
            seeds.append(seed)
            seed = seed if static else next_seed(seed)
        # Other vector envs take one number, and count up from it: keep neighbouring seeds apart.
        self._seed = seeds if type(self.env) is AsyncVectorEnv else next_seed(seeds[-1]) // 2
        return seed

    def start(self) -> None:
        if self._seed is not None:
            self.env.reset(seed=self._seed)  # type: ignore[arg-type]
            self._seed = None
        self._begin(self.env.reset()[0], self.at)

    def reset(self, ended: Mask) -> None:
        asked = ended & ~self._ended if self._same_step else ended
        if self.resets_on_request and asked.any():
            self._observation = self.env.reset(options={"reset_mask": asked.copy()})[0]
        arrays, at = self.data.arrays, self.at
        for leaf in self.translation.observations:
            arrays[leaf.key][at][ended] = leaf.encode(self._observation)[ended]
        for key in _FLAGS:
            arrays[key][at][ended] = False
        if IS_INIT in arrays:
            arrays[IS_INIT][at][ended] = True

    def step(self, active: Mask | None) -> None:
        action = self.translation.action(self._actions())
        self._observation, reward, terminated, truncated, info = self.env.step(action)
        self._ended = np.logical_or(terminated, truncated)
        for name, value in ((REWARD, reward), (TERMINATED, terminated), (TRUNCATED, truncated), (DONE, self._ended)):
            self.data.put(name, np.asarray(value)[:, None], self.at)
        for leaf, key in self._next:
            self.data.put(key, leaf.encode(self._observation), self.at)
            for i in self._ended.nonzero()[0] if self._same_step else ():
                self.data.arrays[key][self.at][i] = leaf.encode(info["final_obs"][i])
