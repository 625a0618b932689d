"""Gymnasium values to TorchRL keys and back, for the spaces whose translation is tested against TorchRL's."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from gymnasium import spaces
from torchrl.data import Composite, OneHot
from torchrl.envs import EnvBase

from torchrl_ext.batch import Key, as_key


@dataclass(frozen=True)
class Leaf:
    """One array of an observation or action: its path in gymnasium's dicts, and its key in TorchRL."""

    path: tuple[str, ...]
    key: Key
    discrete: bool
    one_hot: np.ndarray | None  # the encoding of each value

    def encode(self, value: Any) -> np.ndarray:
        for name in self.path:
            value = value[name]
        return np.asarray(value) if self.one_hot is None else self.one_hot[value]


@dataclass(frozen=True)
class Translation:
    observations: tuple[Leaf, ...]
    actions: tuple[Leaf, ...]

    def action(self, values: list[Any]) -> Any:
        """What gymnasium's `step` takes, from one value per leaf of `actions`."""
        if not self.actions[0].path:
            return values[0]
        action: dict[str, Any] = {}
        for leaf, value in zip(self.actions, values):
            level = action
            for name in leaf.path[:-1]:
                level = level.setdefault(name, {})
            level[leaf.path[-1]] = value
        return action


def translate(observation_space: spaces.Space, action_space: spaces.Space, env: EnvBase) -> Translation | None:
    """How `env`, an unbatched TorchRL wrapper, names these spaces; None if that is not plain renaming."""
    observations = _match(observation_space, env.full_observation_spec, rename_state=True)
    actions = _match(action_space, env.full_action_spec, rename_state=False)
    if not observations or not actions or (len(actions) == 1 and actions[0].path):
        return None
    return Translation(observations, actions)


def _match(space: spaces.Space, spec: Composite, rename_state: bool) -> tuple[Leaf, ...] | None:
    keys = [as_key(key) for key in spec.keys(True, True)]
    found = []
    for path, leaf in _flatten(space, ()):
        key = path or keys[0]
        if rename_state and key[0] == "state" and key not in keys:
            key = ("observation", *key[1:])
        if key not in keys or np.any(getattr(leaf, "start", 0)):
            return None
        one_hot = None
        if type(leaf) is spaces.Discrete and type(spec[key]) is OneHot:
            one_hot = _identity(int(leaf.n))
        elif (
            type(leaf) not in (spaces.Box, spaces.Discrete, spaces.MultiBinary, spaces.MultiDiscrete)
            or isinstance(spec[key], OneHot)
            or tuple(spec[key].shape) != leaf.shape
        ):
            return None
        found.append(Leaf(path, key, type(leaf) is spaces.Discrete, one_hot))
    return tuple(found) if len(found) == len(keys) else None


def _identity(n: int) -> np.ndarray:
    """The identity matrix, as a view of 2n - 1 values."""
    return np.lib.stride_tricks.sliding_window_view(np.arange(2 * n - 1) == n - 1, n)[::-1]


def _flatten(space: spaces.Space, path: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], spaces.Space]]:
    if type(space) is spaces.Dict:
        for name, child in space.spaces.items():
            yield from _flatten(child, (*path, name))
    else:
        yield path, space
