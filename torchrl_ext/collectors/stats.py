"""What each worker has done, read from its panel without disturbing it."""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence
from time import monotonic_ns
from typing import Any

from torchrl_ext.collectors import panel as p
from torchrl_ext.collectors.backends.base import Link

_TIMED = {"step_seconds": p.STEP, "policy_seconds": p.POLICY, "reset_seconds": p.RESET, "idle_seconds": p.IDLE}


class Tally:
    """One row's counts, and what its failed workers left."""

    def __init__(self) -> None:
        self.frames = self.bubble_frames = self.restarts = self._episodes = 0
        self._seconds = dict.fromkeys(_TIMED, 0.0)
        self._returns: deque[float] = deque(maxlen=p.KEPT_RETURNS)

    def retire(self, panel: p.Panel) -> None:
        self.restarts += 1
        self._episodes += panel.words[p.FINISHED]
        self._returns.extend(panel.returns())
        for name, phase in _TIMED.items():
            self._seconds[name] += panel.time_in(phase, monotonic_ns()) / 1e9

    def report(self, links: Sequence[Link], frames: int) -> dict[str, Any]:
        """Times and episodes include the row's spares."""
        stats: dict[str, Any] = {"frames": frames, "bubble_frames": self.bubble_frames}
        for name, phase in _TIMED.items():
            stats[name] = self._seconds[name] + sum(link.panel.time_in(phase, link.now()) for link in links) / 1e9
        stats["episodes"] = self._episodes + sum(link.words[p.FINISHED] for link in links)
        stats["restarts"] = self.restarts
        stats["episode_returns"] = [*self._returns, *(value for link in links for value in link.panel.returns())]
        return stats


def summarise(reports: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """Sums over the workers, and the mean of each one's last 100 returns."""
    total = {name: sum(report[name] for report in reports) for name in reports[0] if name != "episode_returns"}
    recent = [value for report in reports for value in report["episode_returns"][-100:]]
    return {**total, "mean_return": sum(recent) / len(recent)} if recent else total
