"""Gymnasium's vector envs, in every autoreset mode."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, VectorEnv
from torchrl.envs import EnvBase

from torchrl_ext._private import next_seed
from torchrl_ext.batch import TERMINATED, TRUNCATED, Key
from torchrl_ext.collectors.envs.base import Mask
from torchrl_ext.collectors.envs.gym import RawDriver
from torchrl_ext.collectors.envs.unwrap import Raw
from torchrl_ext.collectors.step import fitted


class VectorDriver(RawDriver):
    """Only `AsyncVectorEnv` and the disabled mode can be trusted to reset single envs on request.

    Others reset by themselves: within the last step, or in a further step that is not stored (`resets_on_next_step`).
    """

    name = "gymnasium vector"

    def __init__(self, raws: Sequence[Raw], specs: EnvBase, primed: Mapping[Key, Any]) -> None:
        super().__init__(raws, specs, primed)
        self.env = env = self.raw.env
        self._mode = mode = _autoreset_mode(env)
        self.resets_on_request = mode is AutoresetMode.DISABLED or type(env) is AsyncVectorEnv
        self.resets_on_next_step = mode is AutoresetMode.NEXT_STEP and not self.resets_on_request
        # Without shared memory, an `AsyncVectorEnv` that was reset on request still resets in its next step.
        piped = isinstance(env.unwrapped, AsyncVectorEnv) and not env.unwrapped.shared_memory
        self._must_reset_by_step = piped and mode is AutoresetMode.NEXT_STEP
        self._ended = np.zeros(env.num_envs, bool)  # in the last step, and not reset on request since
        # A wrapper adds its values for a last step to the `info` of the reset in that step. Names tell them apart.
        self._mixes_infos = mode is AutoresetMode.SAME_STEP and env is not env.unwrapped
        self._of_resets: set[str] = set()

    def refresh(self) -> None:
        self.env = self.raw.env

    def apply_seeds(self) -> None:
        seeds, self._seeds = list(self._seeds), ()
        if seeds and not self.raw.fixed_seeds():
            # Other vector envs take one number, and count up from it: keep neighbouring seeds apart.
            self._reset_all(seed=seeds if type(self.env) is AsyncVectorEnv else next_seed(seeds[-1]) // 2)

    def start(self) -> None:
        self.apply_seeds()
        self.bind()
        self._reset_all()
        self._show(np.ones_like(self._ended))

    def _reset_all(self, **options: Any) -> None:
        if self._must_reset_by_step:
            self._reset_by_step(self._ended)
        self._ended = np.zeros_like(self._ended)
        self._observation, self._info = self.env.reset(**options)
        if self._mixes_infos and self.latest[0].wanted:
            self._of_resets.update(name for i in range(len(self.latest)) for name in _InfoOfOne(self._info, i))

    def _reset_by_step(self, envs: Mask) -> list[tuple[int, Any, Any]]:
        """Send a step to these envs alone, which they answer with a reset."""
        pipes, chosen = self.env.unwrapped.parent_pipes, envs.nonzero()[0].tolist()
        for i in chosen:
            pipes[i].send(("step", None))
        answers = [pipes[i].recv() for i in chosen]
        if not all(success for _, success in answers):
            raise RuntimeError(
                f"an env of the AsyncVectorEnv failed to reset:\n{self.env.unwrapped.error_queue.get()[-1]}"
            )
        return [(i, result[0], result[-1]) for i, (result, _) in zip(chosen, answers)]

    def reset(self, ended: Mask) -> None:
        if self._moves != self.data.moves:
            self.bind()
        if self._as_wrapper and self._mode is AutoresetMode.SAME_STEP and ended.all():
            self._reset_all()
            self._show(ended)
            return
        by_itself = np.zeros_like(ended)
        if self._must_reset_by_step and self.resets_on_request:
            by_itself = ended & self._ended
            for result in self._reset_by_step(by_itself):
                self._begin(*result)
        elif self._mode is AutoresetMode.SAME_STEP or self.resets_on_next_step:
            by_itself = ended if self.resets_on_next_step else ended & self._ended
            self._show(by_itself)
        asked = ended & ~by_itself
        if asked.any():
            self._observation, self._info = self.env.reset(options={"reset_mask": asked.copy()})
            self._show(asked)
        self._ended = self._ended & ~ended

    def _show(self, envs: Mask) -> None:
        for leaf, rows in self._now:
            rows[envs] = leaf.read(self._observation, rows, batched=True)[envs]
        for rows, value in self._fresh:
            rows[envs] = value
        for i in envs.nonzero()[0].tolist():
            info = _InfoOfOne(self._info, i)
            self.latest[i].info = info.part(self._of_resets) if self._mixes_infos else info

    def step(self, active: Mask | None) -> None:
        if self._moves != self.data.moves:
            self.bind()
        action = self.raw.actions.action([leaf.actions(rows) for leaf, rows in self._actions], batched=True)
        self._observation, reward, terminated, truncated, self._info = self.env.step(action)
        self._rewards[...] = self._reward(reward, self._rewards.shape)
        for key, flags, value in ((TERMINATED, self._terminated, terminated), (TRUNCATED, self._truncated, truncated)):
            flags[...] = fitted(key, value, flags.shape, flags.dtype)
        self._done[...] = self._ended = self._terminated | self._truncated
        for leaf, rows in self._next:
            rows[...] = leaf.read(self._observation, rows, batched=True)
        for following, current in self._kept:
            following[...] = current
        if self.latest[0].wanted:
            for i, latest in enumerate(self.latest):
                latest.info = _InfoOfOne(self._info, i)
        for i in self._ended.nonzero()[0].tolist():
            self._finish(i, _InfoOfOne(self._info, i))

    def _finish(self, i: int, info: _InfoOfOne) -> None:
        """An env that has reset itself already gives its last observation and `info` in the `info`."""
        if ("final_obs" in info) != (self._mode is AutoresetMode.SAME_STEP):
            raise ValueError(
                f"the VectorEnv declares {self._mode}, but its info {'has' if 'final_obs' in info else 'lacks'} "
                "'final_obs' at an episode's end; give it an `autoreset_mode` attribute with its true mode"
            )
        if "final_obs" in info:
            for leaf, rows in self._next:
                rows[i] = leaf.read(info["final_obs"], rows)
            if self.latest[i].wanted and "final_info" not in info:
                raise ValueError("the VectorEnv gives no 'final_info' for info_keys; use its NEXT_STEP autoreset mode")
            self.latest[i].info = info.get("final_info")
            if self._mixes_infos and self.latest[i].wanted:
                self.latest[i].info = info.part(info.keys() - self._of_resets) | dict(info["final_info"])


def _autoreset_mode(env: VectorEnv) -> AutoresetMode:
    """An attribute comes first: `metadata` is often one dict for a whole class, with its last instance's mode."""
    declared = env.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP)
    if env.metadata is not env.unwrapped.metadata and "autoreset_mode" in env.metadata:  # a wrapper's own word
        return AutoresetMode(declared)
    return AutoresetMode(getattr(env.unwrapped, "autoreset_mode", None) or declared)


class _InfoOfOne(Mapping[str, Any]):
    """One env's part of a vector env's `info`: a list of dicts, or a dict of batches with masks under "_name"."""

    def __init__(self, info: Any, i: int) -> None:
        self._listed = isinstance(info, (list, tuple))
        self._info, self._i = info[i] if self._listed else info, i

    def __getitem__(self, name: str) -> Any:
        value, mask = self._info[name], self._info.get(f"_{name}")
        if self._listed:
            return value
        if mask is not None and not mask[self._i]:
            raise KeyError(name)
        return _InfoOfOne(value, self._i) if isinstance(value, Mapping) else value[self._i]

    def part(self, names: Iterable[str]) -> dict[str, Any]:
        return {name: self[name] for name in names if name in self}

    def __iter__(self) -> Any:
        return (name for name in self._info if not name.startswith("_") and name in self)

    def __len__(self) -> int:
        return sum(1 for _ in self)
