"""Gymnasium envs, stepped straight into numpy."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from gymnasium import Env, spaces
from gymnasium.vector import AutoresetMode
from torchrl.envs import EnvBase

from torchrl_ext._private import next_seed
from torchrl_ext.batch import DONE, DONE_NAMES, IS_INIT, REWARD, TERMINATED, TRUNCATED, Key, as_key
from torchrl_ext.collectors.envs.base import Driver, Mask
from torchrl_ext.collectors.envs.spaces import Leaf
from torchrl_ext.collectors.envs.unwrap import Raw
from torchrl_ext.collectors.step import fitted

_NUMBERS = frozenset({float, int, np.float32, np.float64})


class RawDriver(Driver):
    """Done flags are set at an episode's end, and cleared by the reset.

    `primed` has the values that a reset gives to further keys, as `InitTracker` and `TensorDictPrimer` do.
    """

    resets_on_request = True  # any env can be reset at any time
    seeds_at_once = False  # seeding takes a reset, which may be slow: it waits for `start` unless others use the envs

    def __init__(self, raws: Sequence[Raw], specs: EnvBase, primed: Mapping[Key, Any]) -> None:
        super().__init__(specs)
        self.raws, self.raw, self.primed = raws, raws[0], primed
        for raw in raws:
            raw.driven = True
        self.latest = [own for raw in raws for own in raw.latest]
        # GymWrapper gives a vector env one seed, and resets it once more when all its envs have just reset themselves.
        self._as_wrapper = self.raw.is_vector and self.raw.wrapper is not None
        self._action_specs = [(as_key(key), spec) for key, spec in specs.full_action_spec.items(True, True)]
        self._seeds: Sequence[int] = ()  # those that have not reached the envs yet

    def rows(self, key: Key) -> np.ndarray:
        """A view of this driver's part of an array, with one row an env."""
        array = self.data.arrays[key][self.at]
        return array if self.specs.batch_size else array[None]

    def bind(self) -> None:
        """Look the arrays up once, and not in every step."""
        rows, leaves, self._moves = self.rows, self.raw.observations.leaves, self.data.moves
        self._now = [(leaf, rows(leaf.key)) for leaf in leaves]
        self._next = [(leaf, rows(leaf.key)) for leaf in map(Leaf.under_next, leaves)]
        self._actions = [(leaf, rows(leaf.key)) for leaf in self.raw.actions.leaves]
        self._rewards = rows(REWARD)
        self._done, self._terminated, self._truncated = (rows(key)[:, 0] for key in (DONE, TERMINATED, TRUNCATED))
        self._fresh = [(rows((*prefix, name))[:, 0], False) for prefix in ((), ("next",)) for name in DONE_NAMES]
        self._fresh += [(rows(key), value) for key, value in self.primed.items()]
        kept = [key for key in self.primed if key != IS_INIT and ("next", *key) not in self.data.outputs]
        self._kept = [(rows(("next", *key)), rows(key)) for key in kept]

    def seed(self, seed: int, static: bool) -> int:
        seeds = [seed]
        for _ in range(1 if self._as_wrapper else len(self.latest)):
            seeds.append(seed if static else next_seed(seeds[-1]))
        self._seeds = range(seed, seed + len(self.latest)) if self._as_wrapper else seeds[:-1]
        if self.seeds_at_once:
            self.apply_seeds()
        return seeds[-1]

    @abstractmethod
    def apply_seeds(self) -> None:
        """A reset of its own, as in `GymWrapper.set_seed`, so that a seed gives the same episodes."""

    def draw(self) -> dict[Key, Any]:
        """The draws of `rand_action`, in a third of its time."""
        return {key: spec.rand() for key, spec in self._action_specs}

    def _begin(self, i: int, observation: Any, info: Any) -> None:
        self.latest[i].info = info
        for leaf, rows in self._now:
            rows[i] = leaf.read(observation, rows)
        for rows, value in self._fresh:
            rows[i] = value

    def _reward(self, value: Any, shape: tuple[int, ...]) -> Any:
        if value is None:
            return 0
        try:
            return fitted(REWARD, value, shape, self._rewards.dtype)
        except ValueError as error:
            raise ValueError(f"{error}; give the outermost wrapper a `reward_space` for its rewards") from None


class GymDriver(RawDriver):
    """One env, or several that are stepped in turn."""

    name = "gymnasium"
    partial = True

    def __init__(self, raws: Sequence[Raw], specs: EnvBase, primed: Mapping[Key, Any]) -> None:
        super().__init__(raws, specs, primed)
        self._resets_itself = self._as_wrapper and self.raw.env.autoreset_mode is AutoresetMode.SAME_STEP
        self.envs: list[Any] = []
        self.refresh()

    def refresh(self) -> None:
        singles = [raw.env if raw.repeat == 1 else _Repeated(raw.env, raw.repeat) for raw in self.raws]
        envs = list(self.raw.env.envs) if self.raw.is_vector else singles
        if envs != self.envs:
            self.envs, self._moves = envs, -1

    def bind(self) -> None:
        super().bind()
        (leaf, rows), *more = self._next
        plain = not more and not leaf.path and not leaf.one_hot and leaf.array is not None
        self._array_type = np.ndarray if plain else None  # of observations that can be copied as they are
        self._shape, self._dtype = rows.shape[1:], rows.dtype
        one_float = self._rewards.shape[1:] == (1,) and self._rewards.dtype.kind == "f"
        self._numbers = _NUMBERS if one_float else frozenset()  # the types of rewards that need no check
        self._reward_rows = self._rewards[:, 0] if one_float else self._rewards
        self._members = [(i, env, self.latest[i], rows[i, ...]) for i, env in enumerate(self.envs)]
        (leaf, rows), *more = self._actions
        self._read_actions = (None if more else _quick_reader(leaf, rows)) or self._translated_actions

    def _translated_actions(self) -> list[Any]:
        values = [leaf.actions(rows) for leaf, rows in self._actions]
        return [self.raw.actions.action(row) for row in zip(*values)]

    def apply_seeds(self) -> None:
        seeds, self._seeds = self._seeds, ()
        for i, seed in enumerate(seeds):
            self._reset(i, seed=seed)

    def start(self) -> None:
        self.apply_seeds()
        self.bind()
        for i in range(len(self.envs)):
            self._begin(i, *self._reset(i))

    def reset(self, ended: Mask) -> None:
        if self._moves != self.data.moves:
            self.bind()
        twice = self._resets_itself and ended.all()
        for i in ended.nonzero()[0].tolist():
            if twice and self._done[i]:
                self._reset(i)
            self._begin(i, *self._reset(i))

    def _reset(self, i: int, **options: Any) -> tuple[Any, Any]:
        if self.beat:
            self.beat()
        return self.envs[i].reset(**options)

    def step(self, active: Mask | None) -> None:
        if self._moves != self.data.moves:
            self.bind()
        actions, beat, members, rewards = self._read_actions(), self.beat, self._members, self._reward_rows
        array_type, shape, dtype, numbers = self._array_type, self._shape, self._dtype, self._numbers
        if active is not None:
            members = [members[i] for i in active.nonzero()[0].tolist()]
        for i, env, latest, target in members:
            if beat:
                beat()
            observation, reward, terminated, truncated, latest.info = env.step(actions[i])
            rewards[i] = reward if type(reward) in numbers else self._reward(reward, rewards.shape[1:])
            if type(observation) is array_type and observation.dtype is dtype and observation.shape == shape:
                target[...] = observation
            else:
                for leaf, rows in self._next:
                    rows[i] = leaf.read(observation, rows)
            if terminated or truncated:
                self._done[i], self._terminated[i], self._truncated[i] = True, bool(terminated), bool(truncated)
        for following, current in self._kept:
            following[...] = current


def _quick_reader(leaf: Leaf, rows: np.ndarray) -> Callable[[], Any] | None:
    """For the commonest action spaces, a function that gives each env's action."""
    space = leaf.space
    if leaf.path or leaf.shifted:
        return None
    if isinstance(space, spaces.Discrete) and space.dtype == np.int64 and rows.ndim == 1 + leaf.one_hot:
        return (lambda: rows.argmax(-1).tolist()) if leaf.one_hot else rows.tolist
    if isinstance(space, spaces.Box) and space.shape and rows.shape[1:] == space.shape and rows.dtype.kind == "f":
        return rows.copy
    return None


@dataclass
class _Repeated:
    """`frame_skip`, for an env that cannot skip frames itself."""

    env: Env
    times: int

    def reset(self, **options: Any) -> tuple[Any, Any]:
        return self.env.reset(**options)

    def step(self, action: Any) -> tuple[Any, ...]:
        total: Any = 0
        for _ in range(self.times):
            observation, reward, terminated, truncated, info = self.env.step(action)
            if reward is not None:
                total = total + reward
            if terminated or truncated:
                break
        return observation, total, terminated, truncated, info
