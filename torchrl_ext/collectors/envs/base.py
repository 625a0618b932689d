"""What the worker loop asks of a group of envs."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np
from torchrl.envs import EnvBase

from torchrl_ext.batch import Key
from torchrl_ext.collectors.step import Step, leaves

Mask = np.ndarray  # bool, one entry per env of the group, flat
Beat = Callable[[], None] | None  # called before each of several env calls


class Layer:
    """Steps envs, itself or through `parts`. What it does not do itself, it passes on to those."""

    def __init__(self, parts: Sequence[Any] = ()) -> None:
        self.parts = parts
        # An ended env is reset by the group's next step, and `reset` comes after that.
        self.resets_on_next_step: bool = any(part.resets_on_next_step for part in parts)

    @property
    def name(self) -> str:
        if len(self.parts) == 1:
            return self.parts[0].name
        return ", ".join(f"{count} x {name}" for name, count in Counter(part.name for part in self.parts).items())

    def notes(self) -> list[str]:
        """What is traced, and what is on a slow path and why."""
        return [note for part in self.parts for note in part.notes()]

    def attach(self, step: Step, beat: Beat, member: int | None = None) -> None:
        """Work on `step`, or on one member's part of it."""
        self.data, self.beat = step, beat
        self.at = ... if member is None else (member, ...)
        self._moves = -1  # those of the step, when its arrays were last looked up
        for part in self.parts:
            part.attach(step, beat, member)

    def seed(self, seed: int, static: bool) -> int:
        """Seed the envs as `EnvBase.set_seed` does, and return the next seed."""
        for part in self.parts:
            seed = part.seed(seed, static)
        return seed

    def refresh(self) -> None:
        """Called between steps when someone else may have changed the envs or their transforms."""
        for part in self.parts:
            part.refresh()


class Driver(Layer, ABC):
    """Steps envs into a `Step`: it reads the actions there, and writes the keys under "next"."""

    partial = False  # `step` can leave some envs out
    fixed_seeds: frozenset[Hashable] = frozenset()  # of envs that cannot be seeded again, each with its task
    samplers: Sequence[Any] = ()  # the action leaves that no spec can draw

    def __init__(self, specs: EnvBase, parts: Sequence[Any] = ()) -> None:
        super().__init__(parts)
        self.specs = specs  # the group as one TorchRL env
        self.drawn_from = specs  # the env whose action spec an `ActionMask` masks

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
        """For `repr`. It can change as transforms are traced."""
        notes = "; ".join(dict.fromkeys(self.notes()))
        return f"{self.name} ({notes})" if notes else self.name

    def draw(self) -> dict[Key, Any]:
        """Actions from the specs."""
        env = self.drawn_from
        needs_shape = env.batch_size and not env.batch_locked
        return leaves(env.rand_action(env.full_action_spec.zero()) if needs_shape else env.rand_action())

    def random_actions(self) -> dict[Key, Any]:
        actions = self.draw()
        for leaf in self.samplers:
            actions[leaf.key] = leaf.sample(self.data.size).reshape(self.data.arrays[leaf.key].shape)
        return actions


class Decorator(Driver):
    """A driver that adds something to another."""

    def __init__(self, inner: Driver) -> None:
        super().__init__(inner.specs, [inner])
        self.inner, self.partial = inner, inner.partial

    def carry(self) -> None:
        self.inner.carry()

    def draw(self) -> dict[Key, Any]:
        return self.inner.draw()
