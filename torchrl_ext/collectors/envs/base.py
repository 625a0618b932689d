"""What the worker loop asks of a group of envs."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np
from torchrl.envs import EnvBase

from torchrl_ext.batch import Key
from torchrl_ext.collectors.step import Step, leaves

Mask = np.ndarray  # bool, one entry per env of the group, flat
Beat = Callable[[], None] | None  # called before each of several env calls


class Driver(ABC):
    """Steps envs into a `Step`: it reads the actions there, and writes the keys under "next"."""

    name: str
    specs: EnvBase  # the group as one TorchRL env, for its specs
    partial = False  # `step` can leave some envs out
    resets_on_next_step = False  # an ended env is reset by the group's next step, and `reset` comes after that
    fixed_seeds: frozenset[Hashable] = frozenset()  # of envs that cannot be seeded again, each with its task

    def attach(self, step: Step, beat: Beat, member: int | None = None) -> None:
        """Work on `step`, or on one member's part of it."""
        self.data, self.beat = step, beat
        self.at = ... if member is None else (member, ...)

    @abstractmethod
    def seed(self, seed: int, static: bool) -> int:
        """Seed the envs as `EnvBase.set_seed` does, and return the next seed."""

    @abstractmethod
    def start(self) -> None:
        """Reset every env, whatever its state."""

    @abstractmethod
    def reset(self, ended: Mask) -> None:
        """Reset the envs whose episodes ended."""

    @abstractmethod
    def step(self, active: Mask | None) -> None:
        """Step the active envs; None means all."""

    def carry(self) -> None:
        """Called after a stored step was carried over, for what that leaves out."""
        return

    def describe(self) -> str:
        """The name for `repr`, with whatever is on a slow path and why. It can change as transforms are traced."""
        return self.name

    def refresh(self) -> None:
        """Called between steps when someone else may have changed the envs or their transforms."""
        return

    def random_actions(self) -> dict[Key, Any]:
        return leaves(self.specs.rand_action())

    def rows(self, key: Key) -> np.ndarray:
        """A view of this driver's part of an array, with one row an env, for envs along at most one dimension."""
        array = self.data.arrays[key][self.at]
        return array if self.specs.batch_size else array[None]


class Decorator(Driver):
    """A driver that adds something to another."""

    def __init__(self, inner: Driver) -> None:
        self.inner, self.name, self.specs, self.partial = inner, inner.name, inner.specs, inner.partial
        self.resets_on_next_step = inner.resets_on_next_step

    def attach(self, step: Step, beat: Beat, member: int | None = None) -> None:
        super().attach(step, beat, member)
        self.inner.attach(step, beat, member)

    def seed(self, seed: int, static: bool) -> int:
        return self.inner.seed(seed, static)

    def start(self) -> None:
        self._call(self.inner.start)

    def reset(self, ended: Mask) -> None:
        self._call(self.inner.reset, ended)

    def step(self, active: Mask | None) -> None:
        self._call(self.inner.step, active)

    def _call(self, method: Callable[..., None], *args: Any) -> None:
        method(*args)

    def carry(self) -> None:
        self.inner.carry()

    def describe(self) -> str:
        return self.inner.describe()

    def refresh(self) -> None:
        self.inner.refresh()

    def random_actions(self) -> dict[Key, Any]:
        return self.inner.random_actions()
