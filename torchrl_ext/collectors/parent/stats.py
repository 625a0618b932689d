"""What each worker has done, read from its control block and its steps without disturbing it."""

from __future__ import annotations

from array import array
from collections import deque
from collections.abc import Sequence
from time import monotonic_ns
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict

from torchrl_ext.collectors.protocol.channel import WorkerHandle
from torchrl_ext.collectors.protocol.control import ControlBlock, Phase

_TIMED = {
    "step_seconds": Phase.STEP,
    "policy_seconds": Phase.POLICY,
    "reset_seconds": Phase.RESET,
    "idle_seconds": Phase.IDLE,
}


class Tally:
    """One row's counts, and what its failed workers left."""

    def __init__(self) -> None:
        self.frames = self.bubble_frames = self.restarts = self.episodes = self.episode_frames = 0
        self.returns: deque[float] = deque(maxlen=1024)  # the latest
        self.unread = array("d")  # the return and the length of each episode, until `take_episodes`
        self._seconds = dict.fromkeys(_TIMED, 0.0)

    def count(self, ended: np.ndarray) -> None:
        """Episodes, as rows of return and length."""
        if len(ended):
            returns, lengths = ended.T.tolist()
            self.episodes += len(ended)
            self.episode_frames += int(sum(lengths))
            self.returns.extend(returns)
            self.unread.frombytes(ended.tobytes())

    def retire(self, control: ControlBlock) -> None:
        self.restarts += 1
        for name, phase in _TIMED.items():
            self._seconds[name] += control.time_in(phase, monotonic_ns()) / 1e9

    def report(self, handles: Sequence[WorkerHandle], frames: int) -> dict[str, Any]:
        """Times and episodes include the row's spares."""
        stats: dict[str, Any] = {"frames": frames, "stepped_frames": frames, "bubble_frames": self.bubble_frames}
        for name, phase in _TIMED.items():
            stats[name] = (
                self._seconds[name] + sum(handle.control.time_in(phase, handle.now()) for handle in handles) / 1e9
            )
        stats.update(episodes=self.episodes, completed_trajectories=self.episodes)
        return {**stats, "trajectory_completed_frames": self.episode_frames, "restarts": self.restarts}


def summarise(reports: Sequence[dict[str, Any]], returns: Sequence[list[float]]) -> dict[str, Any]:
    """Sums over the workers, and the mean of each one's last 100 returns."""
    total = {name: sum(report[name] for report in reports) for name in reports[0]}
    recent = [value for own in returns for value in own[-100:]]
    return {**total, "mean_return": sum(recent) / len(recent)} if recent else total


def take_episodes(tallies: Sequence[Tally]) -> TensorDict:
    """The unread episodes, worker by worker."""
    parts = [np.array(tally.unread).reshape(-1, 2) for tally in tallies]
    for tally in tallies:
        del tally.unread[:]
    returns, lengths = torch.from_numpy(np.concatenate(parts)).T
    workers = torch.from_numpy(np.repeat(np.arange(len(parts)), [len(part) for part in parts]))
    return TensorDict({"return": returns.float(), "length": lengths.long(), "worker_id": workers}, [len(workers)])
