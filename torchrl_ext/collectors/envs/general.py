"""Any TorchRL env, through its own `step` and `reset`; and several drivers side by side."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torchrl.envs import EnvBase, Transform

from torchrl_ext._private import SpecsOnly, set_unchecked, step_includes_reset
from torchrl_ext.batch import DONE_NAMES, Key, as_key
from torchrl_ext.collectors.envs.base import Beat, Driver, Mask
from torchrl_ext.collectors.step import Step


class TorchRLDriver(Driver):
    """Keeps the tensordict that a stock collector would keep, and mirrors it into the step."""

    name = "torchrl"

    def __init__(self, env: EnvBase, transforms: Sequence[Transform], why: str) -> None:
        self.env = self.specs = env
        self._why = why
        self._device = env.device
        self._whole = step_includes_reset(env, transforms)
        done_keys = [as_key(key) for key in env.done_keys]
        self._nested_done = [] if ("done",) in done_keys else done_keys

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
        env, current = self.env, self._current
        for key in self.data.outputs:
            value = self.data.get(key, self.at)
            set_unchecked(current, key, value if self._device is None else value.to(self._device))
        if self._whole:
            stepped, self._current = env.step_and_maybe_reset(current)
        else:
            stepped = env.step(current)
            self._current = env.step_mdp(stepped)
        self.data.write(stepped.get("next"), ("next",), self.at)
        for name in DONE_NAMES if self._nested_done else ():
            flag = torch.zeros(*env.batch_size, 1, dtype=torch.bool)
            for key in self._nested_done:
                if key[-1] == name:
                    flag |= stepped.get(("next", *key)).reshape(*env.batch_size, -1).any(-1, True).cpu()
            self.data.set(("next", name), flag, self.at)

    def carry(self) -> None:
        if self._whole:
            self._show()

    def describe(self) -> str:
        return f"{self.name} ({self._why})"

    def _show(self) -> None:
        self.data.write(self._current, at=self.at)
        self.data.hold(self.at)


class GroupDriver(Driver):
    """Envs that share a policy call but each need a driver of their own."""

    def __init__(self, members: Sequence[Driver]) -> None:
        if any(member.resets_on_next_step for member in members):
            raise ValueError("this VectorEnv cannot reset its envs one by one, so it needs envs_per_worker=1")
        self.members = members
        self.name = f"{len(members)} x {members[0].name}"
        self.specs = SpecsOnly.like(members[0].specs, (len(members),))
        self.partial = not members[0].specs.batch_size

    def attach(self, step: Step, beat: Beat, member: int | None = None) -> None:
        super().attach(step, beat)
        for index, driver in enumerate(self.members):
            driver.attach(step, beat, index)

    def seed(self, seed: int, static: bool) -> int:
        for member in self.members:
            seed = member.seed(seed, static)
        return seed

    def start(self) -> None:
        for member in self.members:
            self._call(member.start)

    def reset(self, ended: Mask) -> None:
        for member, own in zip(self.members, ended.reshape(len(self.members), -1)):
            if own.any():
                self._call(member.reset, own)

    def step(self, active: Mask | None) -> None:
        for index, member in enumerate(self.members):
            if active is None or active[index]:
                self._call(member.step, None)

    def carry(self) -> None:
        for member in self.members:
            member.carry()

    def describe(self) -> str:
        counts = Counter(member.describe() for member in self.members)
        return ", ".join(f"{count} x {description}" for description, count in counts.items())

    def refresh(self) -> None:
        for member in self.members:
            member.refresh()

    def random_actions(self) -> dict[Key, Any]:
        drawn: list[Any] = [member.random_actions() for member in self.members]
        return {key: torch.stack([actions[key] for actions in drawn]) for key in drawn[0]}

    def _call(self, method: Callable[..., None], *args: Any) -> None:
        if self.beat:
            self.beat()
        method(*args)
