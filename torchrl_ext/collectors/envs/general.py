"""Any TorchRL env, through its own `step` and `reset`; and several drivers side by side."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torchrl.envs import EnvBase, ParallelEnv

from torchrl_ext._private import (
    SpecsOnly,
    has_own_step,
    has_own_step_and_reset,
    set_unchecked,
    step_as_base,
    step_includes_reset,
)
from torchrl_ext.batch import DONE_NAMES, Key, as_key, nest
from torchrl_ext.collectors.envs.base import Beat, Driver, Mask
from torchrl_ext.collectors.envs.known import peel
from torchrl_ext.collectors.step import Step, leaves


class TorchRLDriver(Driver):
    """Keeps the tensordict that a stock collector would keep, and mirrors it into the step."""

    name = "torchrl"

    def __init__(self, env: EnvBase, why: str, rows_may_be_short: bool) -> None:
        super().__init__(env)
        self.env, self._why, self._device = env, why, env.device
        # A `ParallelEnv` only saves a message that way, and would hold a last step back during its reset.
        resets_apart = rows_may_be_short and type(env) is ParallelEnv
        steps_and_resets = has_own_step_and_reset(env) and not resets_apart
        self._whole = steps_and_resets or step_includes_reset(env, peel(env)[0])
        self._plain = not has_own_step(env) and not env.run_type_checks
        done_keys = [as_key(key) for key in env.done_keys]
        self._nested_done = [] if ("done",) in done_keys else done_keys

    def notes(self) -> list[str]:
        return [self._why]

    def seed(self, seed: int, static: bool) -> int:
        return self.env.set_seed(seed, static_seed=static)

    def start(self) -> None:
        self._current = self.env.reset()
        self._show()

    def reset(self, ended: Mask) -> None:
        if not self._whole:
            self._current = self.env.maybe_reset(self._current)
            self._show()

    def step(self, active: Mask | None) -> None:
        env, current, data = self.env, self._current, self.data
        for key in data.outputs:
            value = data.get(key, self.at)
            set_unchecked(current, key, value if self._device is None else value.to(self._device))
        if self._whole:
            stepped, self._current = env.step_and_maybe_reset(current)
            following = data.leaves(stepped.get("next"), ("next",))
        elif self._plain and data.sealed and not data.classes:
            following = self._step_plainly()
        else:
            stepped = env.step(current)
            self._current = env.step_mdp(stepped)
            following = data.leaves(stepped.get("next"), ("next",))
        for key, value in following.items():
            data.set(key, value, self.at)
        if self._nested_done:
            self._join_flags()

    def _step_plainly(self) -> dict[Key, Any]:
        """`step` and `step_mdp`, without their look-ups in the specs, which take as long as a small env does."""
        following = leaves(step_as_base(self.env, self._current), ("next",))
        values = leaves(self._current)
        following = {key: values.pop(key) for key in list(values) if key[0] == "next"} | following
        if missing := [key for key in self.data.rewards if key not in following]:
            raise KeyError(f"the env's step gave no {missing}")
        for key in self.data.carried:
            if ("next", *key) in following:
                values[key] = following[("next", *key)]
        self._current = nest(values, self.env.batch_size, self.data.groups, timed=False, device=self._device)
        return following

    def _join_flags(self) -> None:
        """An env that has done flags only in its groups ends when any of them does."""
        arrays, shape = self.data.arrays, self.env.batch_size
        for name in DONE_NAMES:
            joined = np.zeros((*shape, 1), bool)
            for key in self._nested_done:
                if key[-1] == name:
                    joined |= arrays[("next", *key)][self.at].reshape(*shape, -1).any(-1, keepdims=True)
            arrays["next", name][self.at] = joined

    def carry(self) -> None:
        if self._whole:
            self._show()

    def _show(self) -> None:
        self.data.write(self._current, at=self.at)
        self.data.hold(self.at)


class GroupDriver(Driver):
    """Envs that share a policy call but each need a driver of their own."""

    def __init__(self, members: Sequence[Driver]) -> None:
        super().__init__(SpecsOnly.like(members[0].specs, (len(members),)), members)
        if self.resets_on_next_step:
            raise ValueError("this VectorEnv cannot reset its envs one by one, so it needs envs_per_worker=1")
        self.partial = not members[0].specs.batch_size

    def attach(self, step: Step, beat: Beat, member: int | None = None) -> None:
        self.data, self.beat = step, beat
        for index, driver in enumerate(self.parts):
            driver.attach(step, beat, index)

    def start(self) -> None:
        for member in self.parts:
            self._call(member.start)

    def reset(self, ended: Mask) -> None:
        for member, own in zip(self.parts, ended.reshape(len(self.parts), -1)):
            if own.any():
                self._call(member.reset, own)

    def step(self, active: Mask | None) -> None:
        for index, member in enumerate(self.parts):
            if active is None or active[index]:
                self._call(member.step, None)

    def carry(self) -> None:
        for member in self.parts:
            member.carry()

    def draw(self) -> dict[Key, Any]:
        drawn = [member.draw() for member in self.parts]
        return {key: torch.stack([actions[key] for actions in drawn]) for key in drawn[0]}

    def _call(self, method: Any, *args: Any) -> None:
        if self.beat:
            self.beat()
        method(*args)
