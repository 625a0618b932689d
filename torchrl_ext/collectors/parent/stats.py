"""What each worker has done, read from its control block without disturbing it."""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence
from time import monotonic_ns
from typing import Any

from torchrl_ext.collectors.protocol.channel import WorkerHandle
from torchrl_ext.collectors.protocol.control import KEPT_RETURNS, ControlBlock, Phase

_TIMED = {
    "step_seconds": Phase.STEP,
    "policy_seconds": Phase.POLICY,
    "reset_seconds": Phase.RESET,
    "idle_seconds": Phase.IDLE,
}


class Tally:
    """One row's counts, and what its failed workers left."""

    def __init__(self) -> None:
        self.frames = self.bubble_frames = self.restarts = self._episodes = 0
        self._seconds = dict.fromkeys(_TIMED, 0.0)
        self._returns: deque[float] = deque(maxlen=KEPT_RETURNS)

    def retire(self, control: ControlBlock) -> None:
        self.restarts += 1
        self._episodes += control.episodes_ended
        self._returns.extend(control.returns())
        for name, phase in _TIMED.items():
            self._seconds[name] += control.time_in(phase, monotonic_ns()) / 1e9

    def report(self, handles: Sequence[WorkerHandle], frames: int) -> dict[str, Any]:
        """Times and episodes include the row's spares."""
        stats: dict[str, Any] = {"frames": frames, "bubble_frames": self.bubble_frames}
        for name, phase in _TIMED.items():
            stats[name] = (
                self._seconds[name] + sum(handle.control.time_in(phase, handle.now()) for handle in handles) / 1e9
            )
        stats["episodes"] = self._episodes + sum(handle.control.episodes_ended for handle in handles)
        stats["restarts"] = self.restarts
        stats["episode_returns"] = [
            *self._returns,
            *(value for handle in handles for value in handle.control.returns()),
        ]
        return stats


def summarise(reports: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """Sums over the workers, and the mean of each one's last 100 returns."""
    total = {name: sum(report[name] for report in reports) for name in reports[0] if name != "episode_returns"}
    recent = [value for report in reports for value in report["episode_returns"][-100:]]
    return {**total, "mean_return": sum(recent) / len(recent)} if recent else total
