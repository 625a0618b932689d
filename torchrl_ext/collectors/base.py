"""What the collectors have in common: their keywords, iterating, running free, and ending."""

from __future__ import annotations

import math
import multiprocessing.util
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from functools import partial
from time import monotonic_ns
from typing import Any, Literal, TypeVar

import torch
from tensordict import TensorDict, TensorDictBase
from torchrl.collectors import BaseCollector
from tqdm.auto import tqdm

from torchrl_ext import _signals as signals
from torchrl_ext._os import explaining_limits
from torchrl_ext._private import expose_weight_sync_schemes
from torchrl_ext.checks import whole
from torchrl_ext.collectors import arguments as check
from torchrl_ext.collectors.access import WorkerAccess
from torchrl_ext.collectors.config import Kind, make_backend, make_plan, require_extra
from torchrl_ext.collectors.keywords import NAMES, Keywords, shows_keywords
from torchrl_ext.collectors.output.formats import Formatter
from torchrl_ext.collectors.parent.background import Background, Budget
from torchrl_ext.collectors.parent.pool import WorkerPool
from torchrl_ext.collectors.parent.run import Run
from torchrl_ext.collectors.parent.scheduler import Scheduler
from torchrl_ext.collectors.parent.stats import summarise, take_episodes
from torchrl_ext.collectors.parent.weights import Publisher
from torchrl_ext.collectors.protocol.messages import Request

_Self = TypeVar("_Self")
_FREE_TO_SET = ("total_frames", "init_random_frames", "reset_at_each_iter", "update_at_each_batch")


class CollectorBase(WorkerAccess, BaseCollector):
    """Each keyword can be read as an attribute. Setting one takes effect, or is refused."""

    _kind = Kind()

    @shows_keywords
    def __init__(self, create_env_fn: Any, policy: Any = None, **keywords: Any) -> None:
        check.check_other_keywords({name: own for name, own in keywords.items() if name not in NAMES}, NAMES)
        if "frames_per_batch" not in keywords:
            raise TypeError(f"{type(self).__name__} needs the keyword frames_per_batch")
        given = Keywords(**{name: own for name, own in keywords.items() if name in NAMES})
        frames = check.limit("total_frames", given.total_frames)
        self.total_frames = math.inf if frames is None else frames
        self.init_random_frames = check.limit("init_random_frames", given.init_random_frames) or 0
        self.reset_at_each_iter, self.update_at_each_batch = given.reset_at_each_iter, given.update_at_each_batch
        self._sends_weights = check.sends_weights(given.weight_sync_schemes)
        self._plan = plan = make_plan(create_env_fn, policy, given, self._kind)
        self._values = {**vars(given), "create_env_fn": create_env_fn, "policy": policy}
        self._values.update(num_workers=len(plan.specs), frames_per_batch=plan.frames_per_batch)
        self.requested_frames_per_batch = plan.frames_per_batch
        expose_weight_sync_schemes(self, given.weight_sync_schemes)
        if given.num_threads is not None:
            torch.set_num_threads(whole("num_threads", given.num_threads, 1))
        self._batches, self._collecting = 0, False
        self._unmade: deque[Callable[[], TensorDictBase | None]] = deque()  # batches whose rows have been taken
        self._ready: deque[TensorDictBase | None] = deque()
        self._times: deque[tuple[int, int]] = deque(maxlen=256)  # when the latest batches began and ended
        with explaining_limits():
            self._pool = WorkerPool(make_backend(given, plan), plan.settings, restart=given.on_failure == "restart")
        self._run = Run(self._pool, raises_causes=self._kind.in_place)
        # Runs at exit before multiprocessing waits for its children, and when the collector is dropped.
        self._finalizer = multiprocessing.util.Finalize(self, self._run.abandon, exitpriority=10)
        try:
            with self._run.call():
                self._start()
        except BaseException:
            self._run.stop()
            raise
        if given.progress:
            self._run.bar = tqdm(total=frames, unit=" frames", unit_scale=True)
            self._run.at_end.append(self._run.bar.close)

    def _start(self) -> None:
        plan, pool = self._plan, self._pool
        pool.start(plan.specs, self._kind.rejoin)
        self._scheduler = Scheduler(pool, plan.rule)
        self._publisher = Publisher(pool, plan.sources)
        # As in TorchRL, a batch stays on the envs' device unless another is asked for.
        devices = {slot.hello.device for slot in pool.slots} - {torch.device("cpu")}
        stays = plan.format.device is None and len(devices) == 1 and not plan.feed
        format = replace(plan.format, device=devices.pop()) if stays else plan.format
        end_flags = frozenset().union(*(handle.traits.end_flags for handle in pool.handles))
        self._formatter = Formatter(format, self._scheduler.length, self._check_shapes(), end_flags)
        self._run.at_end += [self._publisher.release, self._formatter.release, self._unmade.clear]

    def _check_shapes(self) -> bool:
        """Refuse envs that cannot make the batch asked for. Returns whether rows can have bubbles."""
        plan, hellos = self._plan, [slot.hello for slot in self._pool.slots]
        shapes = [hello.shape for hello in hellos]
        if len(set(shapes)) > 1 and not plan.feed and not plan.format.trajs_per_batch:
            raise ValueError(f"the workers' envs must have one batch size to share a batch, got {shapes}")
        if self._kind.spares and any(math.prod(shape) > 1 for shape in shapes):
            raise ValueError(f"spares needs one env a worker, but the envs have batch sizes {shapes}")
        if not plan.format.stacked and not plan.feed and len({hello.env_layout for hello in hellos}) > 1:
            raise ValueError("cat_results, split_trajs and trajs_per_batch need envs with the same keys and shapes")
        seeds = [seed for handle in self._pool.handles if handle.hello for seed in handle.hello.fixed_seeds]
        if len(set(seeds)) < len(seeds):
            raise ValueError(
                "workers would play the same episodes: an EnvPool keeps the seeds that it was made with, one an env, "
                "counting up; give worker i a factory with envpool.make(..., seed=i * num_envs)"
            )
        resets_on_next_step = any(hello.resets_on_next_step for hello in hellos)
        uneven = resets_on_next_step or len({hello.length for hello in hellos}) > 1
        if uneven and plan.feed and plan.feed.keeps_rows:
            raise ValueError("rows of unequal length need a replay_buffer with one-dimensional storage (ndim=1)")
        return uneven or self._pool.settings.rows_may_be_short

    # Keywords as attributes.

    def __getattr__(self, name: str) -> Any:
        try:
            return vars(self)["_values"][name]
        except KeyError:
            raise AttributeError(f"{type(self).__name__} has no attribute {name!r}") from None

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _FREE_TO_SET or name not in vars(self).get("_values", ()):
            super().__setattr__(name, value)
        elif value is not self._values[name]:
            with self._run.call():
                self._change(name, value)
            self._values[name] = value

    def _change(self, name: str, value: Any) -> None:
        if name in ("pre_collect_hook", "post_collect_hook"):
            request = Request("set_hook", (name, value))
        elif name == "exploration_type":
            request = Request("set_exploration_type", (check.exploration_type(value),))
        elif name == "postproc" and not (self._plan.direct and self._run.background):
            self._formatter.format = replace(self._formatter.format, postproc=check.callables(name, [value])[0])
            return
        else:
            remedy = "pass the other policy to update_policy_weights_(), or " if name == "policy" else ""
            raise AttributeError(f"collector.{name} cannot be changed; {remedy}make a new collector")
        self._pool.ask(dict.fromkeys(self._pool.places(), request), remember=name)

    pre_collect_hook = property(lambda self: self._values["pre_collect_hook"])
    post_collect_hook = property(lambda self: self._values["post_collect_hook"])

    # Iterating.

    def __iter__(self) -> Iterator[Any]:
        return self.iterator()

    def iterator(self) -> Iterator[Any]:
        """Yield batches, or None with `replay_buffer`. After a `break` or Ctrl-C, it goes on where it was."""
        while self._make_ready():
            batch = self._ready[0]
            del self._ready[0]  # no signal handler runs from here to the caller, as it could after `popleft()`
            yield batch

    def next(self) -> Any:
        if not self._make_ready():
            return None
        batch = self._ready[0]
        del self._ready[0]
        return batch

    def _make_ready(self) -> bool:
        """False once `total_frames` have been delivered."""
        while not self._ready:
            if not self._unmade and self.total_frames < math.inf and self._frames >= self.total_frames:
                return False
            with self._run.call():
                if self._run.background:
                    raise RuntimeError("after start(), the collector writes to its replay buffer and yields nothing")
                if self._collecting:
                    raise RuntimeError("the collector is making a batch already, in the call that this one interrupts")
                self._collecting = True
                try:
                    self._collect()
                finally:
                    self._collecting = False
        return True

    def _collect(self) -> None:
        if not self._unmade:
            began, scheduler, feed = monotonic_ns(), self._scheduler, self._plan.feed
            self._tell_feed_the_order()
            if self.update_at_each_batch and self._sends_weights:
                with self._pool.lock:
                    self._publisher.refresh()
            if not scheduler.has_begun_batch:
                scheduler.begin_batch(self._random_frames_left() > 0, self.reset_at_each_iter)
            rows = scheduler.finish_batch()
            self._batches += 1
            self._times.append((began, monotonic_ns()))
            self._unmade += [partial(self._formatter.write, feed, rows)] if feed else self._formatter.batches(rows)
            self._run.show_progress()
        while self._unmade:
            try:
                batch = self._unmade[0]()
            except Exception:
                self._pool.failed = True
                raise
            self._pool.check_open()
            self._ready.append(batch)
            self._unmade.popleft()

    def _tell_feed_the_order(self) -> None:
        if feed := self._plan.feed:
            one_env = len(self._pool.slots) == self._pool.slots[0].envs == 1
            feed.in_order = one_env and not self.reset_at_each_iter and not self._pool.restart

    @property
    def _frames(self) -> int:
        with signals.held():
            return self._pool.frames()

    def _random_frames_left(self) -> int:
        if not self.init_random_frames:
            return 0
        return self.init_random_frames - (self.getattr_rb("write_count") if self._plan.feed else self._frames)

    def __len__(self) -> int:
        """The number of batches, where that is known beforehand."""
        slots = self._pool.slots
        if self.total_frames == math.inf:
            raise TypeError("a collector without total_frames has no length")
        varies = self._pool.settings.rows_may_be_short or any(slot.hello.resets_on_next_step for slot in slots)
        if varies or (self._plan.format.trajs_per_batch and not self._plan.feed):
            raise TypeError(
                "this collector has no length, because its batches vary in their real frames; "
                "write `for batch in collector`, and follow its progress by stats()['frames']"
            )
        return math.ceil(self.total_frames / sum(slot.hello.length * slot.envs for slot in slots))

    def __bool__(self) -> bool:
        return True

    # Free-running.

    def start(self) -> None:
        """Collect into `replay_buffer` in the background, until `total_frames` or shutdown."""
        plan, run = self._plan, self._run
        with self._run.call():
            if not plan.feed:
                raise RuntimeError("start() needs a replay_buffer to write to")
            if self.backend == "inline" and not self._kind.in_place:
                raise RuntimeError('backend="inline" runs in the caller and cannot run free; iterate instead')
            if run.background:
                return
            if self._unmade or self._scheduler.has_begun_batch:  # and it was interrupted
                self._make_ready()
            plan.feed.check_reaches_min_size(self.total_frames - self._frames)
            follows = self.update_at_each_batch and self._sends_weights
            if follows:
                _refresh(self._pool, self._publisher)
            self._tell_feed_the_order()
            direct = plan.direct and not self._formatter.format.postproc
            run.background = Background(
                self._scheduler,
                run.gate,
                plan.feed,
                write=None if direct else partial(self._formatter.write, plan.feed),
                budget=Budget(self.total_frames - self._frames, self._random_frames_left()),
                reset_each_row=self.reset_at_each_iter,
                on_tick=run.show_progress,
            )
            run.background.start()
            if follows:
                run.background.refresh_after_optimizer_steps(partial(_refresh, self._pool, self._publisher))

    def pause(self) -> AbstractContextManager[None]:
        """Hold a collector that was started: nothing is written inside the block."""
        self._run.check()
        if not self._run.background:
            raise RuntimeError("pause() needs a collector that was started with start()")
        return self._run.background.pause()

    def getattr_rb(self, attr: str) -> Any:
        """An attribute of the replay buffer; `write_count` is summed over shards."""
        self._run.raise_background_error()
        if not self._plan.feed:
            raise AttributeError("this collector has no replay_buffer")
        values = [getattr(shard, attr) for shard in self._plan.feed.shards]
        return sum(values) if attr == "write_count" else values[0]

    # Looking on.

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
            "completed": stats["frames"] >= self.total_frames,
            "batches": self._batches,
            "requested_frames_per_batch": self.requested_frames_per_batch,
            "replay_written_frames": written if self._plan.feed else 0,
            "trajectory_pending_frames": self._formatter.pending_frames(),
            "workers": self.num_workers,
            "workers_alive": 0 if self.closed else sum(alive),
            "policy_version": self.policy_version,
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
        """Draw when each worker stepped, reset and idled in the last `batches`. Returns the matplotlib figure."""
        require_extra("matplotlib", "plot", "plot_timeline()")
        from torchrl_ext.collectors.parent.timeline import plot

        times = list(self._times)[-whole("batches", batches, 1) :]
        if self._run.background:
            times = [(self._run.background.began, monotonic_ns())]
        if not times:
            raise RuntimeError("there is nothing to draw before the first batch")
        return plot(self._pool.slots, times, ax)

    def enable_profile(self, **_: Any) -> None:
        raise NotImplementedError('see stats() and plot_timeline(), or run a profiler with backend="inline"')

    def __repr__(self) -> str:
        running = [slot.active or slot.handles[0] for slot in self._pool.slots]
        engines, drivers = zip(*(handle.control.description() for handle in running))
        return (
            f"{type(self).__name__}(workers={self.num_workers}, frames_per_batch={self.requested_frames_per_batch}, "
            f"backend={self.backend!r}, engine={', '.join(dict.fromkeys(engines))!r}, "
            f"driver={', '.join(dict.fromkeys(drivers))!r})"
        )

    # Ending.

    def shutdown(self, timeout: float | None = None, close_env: bool = True, raise_on_error: bool = True) -> None:
        """End the workers, interrupting steps and resets. Envs get `timeout` seconds (5 by default) to close."""
        if not close_env:
            raise ValueError("close_env=False is not supported: the envs end with their workers")
        self._run.stop(5.0 if timeout is None else timeout)
        self._finalizer.cancel()
        self._ready.clear()
        if raise_on_error:
            self._run.raise_background_error()

    def __enter__(self: _Self) -> _Self:
        return self

    def __exit__(self, kind: Any, *_: Any) -> None:
        self.shutdown(raise_on_error=kind is None)

    @property
    def closed(self) -> bool:
        return self._pool.closed

    @contextmanager
    def _using_pool(self) -> Iterator[None]:
        with self._run.call():
            with self._using_weights():
                self._publisher.catch_up()
            yield

    @contextmanager
    def _using_weights(self) -> Iterator[None]:
        """This waits for no worker, and for no other thread's call."""
        self._run.check()
        with signals.held(), self._pool.lock, explaining_limits():
            self._pool.check_open()
            yield

    def _drop_undelivered_episodes(self) -> None:
        if self._plan.format.trajs_per_batch and not self._plan.feed and not self._collecting:
            self._formatter.drop_episodes()
            self._unmade.clear()
            self._ready.clear()

    def _refreshes_before_next_step(self) -> bool:
        return self.update_at_each_batch and not self._run.background and not self._collecting


def _refresh(pool: WorkerPool, publisher: Publisher) -> None:
    with signals.held(), pool.lock:
        if not pool.closed:
            publisher.refresh()
