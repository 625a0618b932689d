"""The methods of a collector that tell what it has done, and disturb no worker."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from time import monotonic_ns
from typing import Any, Literal

from tensordict import TensorDict

from torchrl_ext import _signals as signals
from torchrl_ext.checks import whole
from torchrl_ext.collectors import arguments as check
from torchrl_ext.collectors.config import Plan, require_extra
from torchrl_ext.collectors.output.formats import Formatter
from torchrl_ext.collectors.parent.pool import WorkerPool
from torchrl_ext.collectors.parent.run import Run
from torchrl_ext.collectors.parent.stats import summarise, take_episodes


class Reporting:
    num_workers: int
    backend: str
    total_frames: float
    requested_frames_per_batch: int
    _plan: Plan
    _pool: WorkerPool
    _run: Run
    _formatter: Formatter
    _batches: int
    _times: deque[tuple[int, int]]
    get_policy_version: Callable[[], int]

    def episodes(self) -> TensorDict:
        """The episodes that have ended since the last call: their "return", "length" and "worker_id".

        An episode counts once its last step has been taken for a batch or the replay. Cuts end none.
        """
        with self._looking_on():
            return take_episodes([slot.tally for slot in self._pool.slots])

    def stats(self, workers: Literal["aggregate", "per_worker", "both"] | None = None) -> dict[str, Any]:
        """Frames, bubbles, episodes and seconds by phase, as scalars: in total, and as "worker_0/frames".

        Args:
            workers: "aggregate" gives the totals only, and "per_worker" the others only. That and "both" add
                each worker's latest "episode_returns", as a list.
        """
        check.one_of("workers", workers, ("aggregate", "per_worker", "both", None))
        with self._looking_on():
            slots = self._pool.slots
            reports = [slot.tally.report(slot.handles, slot.delivered()) for slot in slots]
            returns = [list(slot.tally.returns) for slot in slots]
        stats = {} if workers == "per_worker" else self._with_totals(summarise(reports, returns))
        for i, report in enumerate(reports if workers != "aggregate" else ()):
            stats.update({f"worker_{i}/{name}": value for name, value in report.items()})
            if workers:
                stats[f"worker_{i}/episode_returns"] = returns[i]
        return stats

    def _with_totals(self, stats: dict[str, Any]) -> dict[str, Any]:
        written = stats["trajectory_completed_frames" if self._plan.format.whole_episodes else "frames"]
        alive = [any(own.hello and not own.failure for own in slot.handles) for slot in self._pool.slots]
        return {
            **stats,
            **({"total_frames": self.total_frames} if self.total_frames < math.inf else {}),
            "restarts": stats["restarts"] + (self._pool.inference.spec.restarts if self._pool.inference else 0),
            "completed": stats["frames"] >= self.total_frames,
            "batches": self._batches,
            "requested_frames_per_batch": self.requested_frames_per_batch,
            "replay_written_frames": written if self._plan.feed else 0,
            "trajectory_pending_frames": self._formatter.pending_frames(),
            "workers": self.num_workers,
            "workers_alive": 0 if self._pool.closed else sum(alive),
            "policy_version": self.get_policy_version(),
        }

    @contextmanager
    def _looking_on(self) -> Iterator[None]:
        """This waits for nobody, and works after the shutdown too."""
        self._run.gate.check_process()
        self._run.raise_background_error()
        with signals.held(), self._pool.lock:
            for slot in self._pool.slots:
                slot.count_written_episodes()
            yield

    def plot_timeline(self, batches: int = 20, ax: Any = None) -> Any:
        """Draw when each worker stepped, reset and idled in the last `batches`, on `ax` or on new axes.

        Returns the matplotlib figure.
        """
        require_extra("matplotlib", "plot", "plot_timeline()")
        from torchrl_ext.collectors.parent.timeline import plot

        times = list(self._times)[-whole("batches", batches, 1) :]
        if self._run.background:
            times = [(self._run.background.began, monotonic_ns())]
        if not times:
            raise RuntimeError("there is nothing to draw before the first batch")
        return plot(self._pool.slots, times, ax)

    def enable_profile(self, **_: Any) -> None:
        """Not supported: see `stats` and `plot_timeline`."""
        raise NotImplementedError('see stats() and plot_timeline(), or run a profiler with backend="inline"')

    def __repr__(self) -> str:
        running = [slot.active or slot.handles[0] for slot in self._pool.slots]
        engines, drivers = zip(*(handle.control.description() for handle in running))
        return (
            f"{type(self).__name__}(workers={self.num_workers}, frames_per_batch={self.requested_frames_per_batch}, "
            f"backend={self.backend!r}, engine={', '.join(dict.fromkeys(engines))!r}, "
            f"driver={', '.join(dict.fromkeys(drivers))!r})"
        )
