"""The episodes in progress in a worker: their numbers, lengths and returns."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np

from torchrl_ext.batch import DONE, EPISODE_STEP, TRAJ_IDS, is_done
from torchrl_ext.collectors.envs.base import Mask
from torchrl_ext.collectors.protocol.control import ControlBlock
from torchrl_ext.collectors.protocol.messages import WorkerSpec
from torchrl_ext.collectors.protocol.record import RETURN
from torchrl_ext.collectors.step import Step


class Episodes:
    def __init__(self, step: Step, control: ControlBlock, spec: WorkerSpec) -> None:
        self._step, self._control, self._spec = step, control, spec
        self._several, self._one = step.size > 1, np.ones(step.size, np.int64)
        self.bind()
        self._returns = [np.zeros(reward.shape, np.float64) for reward in self._rewards]

    def bind(self) -> None:
        """Look the step's arrays up, with one row an env. Sealing the step moves them."""
        step = self._step
        flat = {key: a.reshape(step.size, *a.shape[len(step.shape) :]) for key, a in step.arrays.items()}
        self._done, self._traj_ids, self._lengths = flat[DONE], flat[TRAJ_IDS], flat[EPISODE_STEP]
        self._final_returns = flat[RETURN]
        self._rewards = [flat[key][:, 0] if flat[key].shape[1:] == (1,) else flat[key] for key in step.rewards]

    @property
    def under_way(self) -> bool:
        return bool(self._lengths.any())

    def begin(self, envs: Iterable[int]) -> None:
        for i in envs:
            self._traj_ids[i] = self._control.begin_episode() * self._spec.processes + self._spec.serial
            self._lengths[i] = 0
            for total in self._returns:
                total[i] = 0

    def ends(self, active: Mask | None) -> Mask | None:
        """Before a step is stored: add its rewards up. Returns the envs whose episodes it ends, if there are any."""
        if active is None and self._several:
            for total, reward in zip(self._returns, self._rewards):
                total += reward
        else:
            moved = 0 if active is None else active  # for one env, scalars are quicker than arrays
            for total, reward in zip(self._returns, self._rewards):
                total[moved] += reward[moved]
        if b"\1" not in self._done.tobytes():  # several times quicker than any()
            return None
        ended = is_done(self._done)
        if active is not None:
            ended &= active
        finished = ended.nonzero()[0].tolist()
        for i in finished:
            self._final_returns[i] = sum(own[i] if own.ndim == 1 else own[i].sum() for own in self._returns)
            self._control.end_episode()
        return ended if finished else None

    def advance(self, active: Mask | None) -> None:
        """After the step is stored."""
        if active is None and self._several:
            self._lengths += self._one
        else:
            self._lengths[0 if active is None else active] += 1
