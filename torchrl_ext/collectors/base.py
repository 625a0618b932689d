"""What the collectors have in common: their keywords, iterating, running free, and ending."""

from __future__ import annotations

import inspect
import math
import multiprocessing.util
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from time import monotonic_ns
from types import SimpleNamespace
from typing import Any, Literal, TypeVar

import torch
from tensordict import TensorDictBase
from torchrl.collectors import BaseCollector
from torchrl.envs import ExplorationType
from tqdm.auto import tqdm

from torchrl_ext._private import expose_weight_sync_schemes
from torchrl_ext.checks import whole
from torchrl_ext.collectors import arguments as check
from torchrl_ext.collectors.access import WorkerAccess
from torchrl_ext.collectors.config import make_plan, require_extra
from torchrl_ext.collectors.output.block import Row, join
from torchrl_ext.collectors.output.feed import Feed
from torchrl_ext.collectors.output.formats import Format, Formatter
from torchrl_ext.collectors.output.recycler import Recycler
from torchrl_ext.collectors.parent.background import FreeRun
from torchrl_ext.collectors.parent.pool import WorkerPool
from torchrl_ext.collectors.parent.stats import summarise
from torchrl_ext.collectors.parent.weights import Publisher
from torchrl_ext.collectors.protocol.messages import Request

_Self = TypeVar("_Self")
Device = torch.device | str | int | None


def _hook(name: str) -> property:
    def set_hook(self: CollectorBase, hook: Any) -> None:
        self._set_hook(name, hook)
        self._hooks[name] = hook

    return property(lambda self: self._hooks[name], set_hook)


class CollectorBase(WorkerAccess, BaseCollector):
    _wait_reset, _rejoin, _spares, _in_place = False, True, 0, False

    def __init__(
        self,
        create_env_fn: Callable[..., Any] | Sequence[Callable[..., Any]],
        policy: Any = None,
        *,
        frames_per_batch: int | Sequence[int],
        total_frames: int | None = -1,
        envs_per_worker: int = 1,
        engine: Literal["auto", "torch"] = "auto",
        info_keys: str | Sequence[Any] | Mapping[Any, Any] = (),
        preemptive_threshold: float | None = 1.0,
        min_steps: int = 0,
        timeout: float | None = None,
        on_failure: Literal["raise", "restart"] = "raise",
        backend: Literal["process", "inline", "ray"] = "process",
        remote_configs: Mapping[str, Any] | Sequence[Mapping[str, Any]] | None = None,
        progress: bool = False,
        replay_buffer: Any = None,
        max_segment_length: int | None = None,
        num_workers: int | None = None,
        create_env_kwargs: Mapping[str, Any] | Sequence[Mapping[str, Any]] | None = None,
        policy_factory: Callable[[], Any] | Sequence[Callable[[], Any]] | None = None,
        device: Device | Sequence[Device] = None,
        policy_device: Device | Sequence[Device] = None,
        env_device: Device | Sequence[Device] = None,
        storing_device: Device | Sequence[Device] = None,
        max_frames_per_traj: int | None = None,
        init_random_frames: int | None = None,
        reset_at_each_iter: bool = False,
        exploration_type: ExplorationType | None = ExplorationType.RANDOM,
        postproc: Callable[[TensorDictBase], TensorDictBase] | None = None,
        split_trajs: bool | None = False,
        set_truncated: bool = False,
        cat_results: Literal["stack", 0, -1] | None = None,
        trajs_per_batch: int | None = None,
        traj_format: Literal["padded", "cat"] | None = None,
        replay_write_mode: Literal["rollout", "trajectory"] | None = None,
        update_at_each_batch: bool = True,
        weight_sync_schemes: dict[str, Any] | None = None,
        track_policy_version: bool = False,
        compile_policy: bool | Mapping[str, Any] | None = None,
        trust_policy: bool | None = None,
        num_threads: int | None = None,
        num_sub_threads: int = 1,
        init_fn: Callable[[], Any] | None = None,
        pre_collect_hook: Callable[[], Any] | None = None,
        post_collect_hook: Callable[[TensorDictBase], Any] | None = None,
        **other_keywords: Any,
    ) -> None:
        given = SimpleNamespace(**{name: value for name, value in locals().items() if name != "self"})
        check.check_other_keywords(other_keywords, inspect.signature(CollectorBase.__init__).parameters)
        frames = check.limit("total_frames", total_frames)
        self.total_frames = math.inf if frames is None else frames
        self.init_random_frames = check.limit("init_random_frames", init_random_frames) or 0
        self._sends_weights = check.sends_weights(weight_sync_schemes)
        self._plan = plan = make_plan(given, self._wait_reset, self._rejoin, self._spares, self._in_place)
        self._policy, self.replay_buffer, self.num_workers = policy, replay_buffer, len(plan.specs)
        self.frames_per_batch = self.requested_frames_per_batch = plan.frames_per_batch
        self.reset_at_each_iter, self.update_at_each_batch = reset_at_each_iter, update_at_each_batch
        self._hooks = {"pre_collect_hook": pre_collect_hook, "post_collect_hook": post_collect_hook}
        expose_weight_sync_schemes(self, weight_sync_schemes)
        if num_threads is not None:
            torch.set_num_threads(whole("num_threads", num_threads, 1))
        self._backend_name, self._batches = backend, 0
        self._ready: deque[TensorDictBase | None] = deque()
        self._times: deque[tuple[int, int]] = deque(maxlen=256)
        self._running = _Running(WorkerPool(plan.backend, restart=on_failure == "restart"))
        self._pool = self._running.pool
        # Runs at exit before multiprocessing waits for its children, and when the collector is dropped.
        self._finalizer = multiprocessing.util.Finalize(self, self._running.stop, exitpriority=10)
        with self._shut_down_on_error():
            self._pool.start(plan.specs, self._rejoin)
            self._publisher = Publisher(self._pool, plan.sources)
            self._formatter = Formatter(self._on_envs_device(plan.format), self._pool.length, self._check_shapes())
        if progress:
            self._running.bar = tqdm(total=frames, unit=" frames", unit_scale=True)

    def _on_envs_device(self, format: Format) -> Format:
        """As in TorchRL, a batch stays on the envs' device unless another is asked for."""
        devices = {slot.hello.device for slot in self._pool.slots} - {torch.device("cpu")}
        stays = format.device is None and len(devices) == 1 and not self._plan.feed
        return replace(format, device=devices.pop()) if stays else format

    @property
    def policy(self) -> Any:
        return self._policy

    @policy.setter
    def policy(self, other: Any) -> None:
        if other is not self._policy:
            raise AttributeError(
                "collector.policy cannot be replaced; pass the other policy to update_policy_weights_() "
                "to use its weights, or make a new collector"
            )

    def _check_shapes(self) -> bool:
        """Refuse envs that cannot make the batch asked for. Returns whether rows can have bubbles."""
        plan, hellos = self._plan, [slot.hello for slot in self._pool.slots]
        shapes = [hello.shape for hello in hellos]
        if len(set(shapes)) > 1 and not plan.feed and not plan.format.trajs_per_batch:
            raise ValueError(f"the workers' envs must have one batch size to share a batch, got {shapes}")
        if self._spares and any(math.prod(shape) > 1 for shape in shapes):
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

    def __iter__(self) -> Iterator[Any]:
        return self.iterator()

    def iterator(self) -> Iterator[Any]:
        """Yield batches, or None with `replay_buffer`. After a `break`, iterating again goes on from there."""
        while self._ready or self._frames < self.total_frames:
            if self._ready:
                yield self._ready.popleft()
                continue
            self._check_running()
            if self._running.free:
                raise RuntimeError("after start(), the collector writes to its replay buffer and yields nothing")
            began = monotonic_ns()
            if self.update_at_each_batch and self._sends_weights:
                self._publisher.refresh()  # a policy that is refused leaves the collector as it was
            with self._shut_down_on_error():
                self._collect(began)

    def next(self) -> Any:
        return next(self.iterator(), None)

    def _collect(self, began: int) -> None:
        if self.reset_at_each_iter:
            self._pool.abandon_episodes(range(self.num_workers))
        rows = self._pool.collect(self._plan.rule, random=self._random_frames_left() > 0)
        self._batches += 1
        self._times.append((began, monotonic_ns()))
        if self._plan.feed:
            _write(self._plan.feed, self._formatter, self._plan.whole_episodes, rows)
            self._ready.append(None)
        else:
            self._ready.extend(self._formatter.batches(rows))
        self._running.show_progress()

    @property
    def _frames(self) -> int:
        return self._running.frames()

    def _random_frames_left(self) -> int:
        if not self.init_random_frames:
            return 0
        return self.init_random_frames - (self.getattr_rb("write_count") if self._plan.feed else self._frames)

    def __len__(self) -> int:
        """The number of batches if none has a bubble."""
        if self.total_frames == math.inf:
            raise TypeError("a collector without total_frames has no length")
        return math.ceil(self.total_frames / sum(slot.hello.length * slot.envs for slot in self._pool.slots))

    def __bool__(self) -> bool:
        return True

    # Free-running.

    def start(self) -> None:
        """Collect into `replay_buffer` in the background, until `total_frames` or shutdown."""
        self._check_running()
        plan, running = self._plan, self._running
        if not plan.feed:
            raise RuntimeError("start() needs a replay_buffer to write to")
        if self._backend_name == "inline" and not self._in_place:
            raise RuntimeError('backend="inline" runs in the caller and cannot run free; iterate instead')
        if running.free:
            return
        plan.feed.check_reaches_min_size(self.total_frames - self._frames)
        refresh = self._publisher.refresh if self.update_at_each_batch and self._sends_weights else None
        if refresh:
            refresh()
        running.free = FreeRun(
            self._pool,
            plan.feed,
            partial(_write, plan.feed, self._formatter, plan.whole_episodes),
            direct=plan.specs[0][0].feed is not None,
            budget=self.total_frames - self._frames,
            random_frames=self._random_frames_left(),
            reset_each_row=self.reset_at_each_iter,
            on_tick=running.show_progress,
        )
        if refresh:
            running.free.refresh_after_optimizer_steps(refresh)

    @contextmanager
    def pause(self) -> Iterator[None]:
        """Hold a collector that was started: nothing is written inside the block."""
        self._check_running()
        if not self._running.free:
            raise RuntimeError("pause() needs a collector that was started with start()")
        with self._running.free.pause():
            yield

    def getattr_rb(self, attr: str) -> Any:
        """An attribute of the replay buffer; `write_count` is summed over shards."""
        self._raise_background_error()
        if not self._plan.feed:
            raise AttributeError("this collector has no replay_buffer")
        values = [getattr(shard, attr) for shard in self._plan.feed.shards]
        return sum(values) if attr == "write_count" else values[0]

    # Looking on.

    def stats(self, workers: Literal["aggregate", "per_worker", "both"] = "both") -> dict[str, Any]:
        """Totals, and per worker (as "worker_0/frames") frames, bubbles, seconds by phase and episodes' returns."""
        check.one_of("workers", workers, ("aggregate", "per_worker", "both"))
        self._raise_background_error()
        reports = [slot.tally.report(slot.handles, slot.delivered()) for slot in self._pool.slots]
        stats = {}
        if workers != "per_worker":
            stats = summarise(reports)
            stats.update(batches=self._batches, workers=self.num_workers, policy_version=self.policy_version)
            stats.update(completed=stats["frames"] >= self.total_frames)
        for i, report in enumerate(reports if workers != "aggregate" else ()):
            stats.update({f"worker_{i}/{name}": value for name, value in report.items()})
        return stats

    def plot_timeline(self, batches: int = 20, ax: Any = None) -> Any:
        """Draw when each worker stepped, reset and idled in the last `batches`. Returns the matplotlib figure."""
        require_extra("matplotlib", "plot", "plot_timeline()")
        from torchrl_ext.collectors.parent.timeline import plot

        times = list(self._times)[-whole("batches", batches, 1) :]
        if self._running.free:
            times = [(self._running.free.began, monotonic_ns())]
        if not times:
            raise RuntimeError("there is nothing to draw before the first batch")
        return plot(self._pool.slots, times, ax)

    def enable_profile(self, **_: Any) -> None:
        raise NotImplementedError('see stats() and plot_timeline(), or run a profiler with backend="inline"')

    pre_collect_hook, post_collect_hook = _hook("pre_collect_hook"), _hook("post_collect_hook")

    def _set_hook(self, name: str, hook: Any) -> None:
        """A hook runs in the workers, so setting it sends it there."""
        with self._using_pool():
            self._pool.ask({at: Request("set_hook", (name, hook)) for at in self._pool.places()}, remember=name)

    def __repr__(self) -> str:
        running = [slot.active or slot.handles[0] for slot in self._pool.slots]
        engines, drivers = zip(*(handle.control.description() for handle in running))
        return (
            f"{type(self).__name__}(workers={self.num_workers}, frames_per_batch={self.requested_frames_per_batch}, "
            f"backend={self._backend_name!r}, engine={', '.join(dict.fromkeys(engines))!r}, "
            f"driver={', '.join(dict.fromkeys(drivers))!r})"
        )

    # Ending.

    def shutdown(self, timeout: float | None = None, close_env: bool = True, raise_on_error: bool = True) -> None:
        """End the workers, interrupting steps and resets. Envs get `timeout` seconds (5 by default) to close."""
        if not close_env:
            raise ValueError("close_env=False is not supported: the envs end with their workers")
        self._running.stop(5.0 if timeout is None else timeout)
        self._finalizer.cancel()
        self._ready.clear()
        self._formatter.memory = Recycler()  # the old one goes, with its spares
        if raise_on_error:
            self._raise_background_error()

    def __enter__(self: _Self) -> _Self:
        return self

    def __exit__(self, kind: Any, *_: Any) -> None:
        self.shutdown(raise_on_error=kind is None)

    @property
    def closed(self) -> bool:
        return self._pool.closed

    def _raise_background_error(self) -> None:
        free = self._running.free
        if free and free.error:
            self._running.stop()
            error, free.error = free.error, None
            raise error

    def _check_running(self) -> None:
        self._raise_background_error()
        if self.closed:
            raise RuntimeError("the collector has been shut down")

    @contextmanager
    def _using_pool(self) -> Iterator[None]:
        with self._running.free.suspended() if self._running.free else nullcontext():
            self._check_running()
            self._publisher.catch_up()
            yield

    def _refreshes_before_next_step(self) -> bool:
        return self.update_at_each_batch and not self._running.free

    @contextmanager
    def _shut_down_on_error(self) -> Iterator[None]:
        try:
            yield
        except Exception:
            self._running.stop()
            raise


class _Running:
    """What has to be ended. It does not refer to the collector, so dropping that can end it."""

    def __init__(self, pool: WorkerPool) -> None:
        self.pool = pool
        self.free: FreeRun | None = None
        self.bar: Any = None

    def frames(self) -> int:
        return sum(slot.delivered() for slot in self.pool.slots)

    def show_progress(self) -> None:
        if self.bar is not None:
            self.bar.update(self.frames() - self.bar.n)

    def stop(self, timeout: float = 5.0) -> None:
        try:
            if self.free and not self.pool.closed:
                self.free.stop()
        finally:
            self.pool.stop(timeout)
            if self.bar is not None:
                self.bar.close()


def _write(feed: Feed, formatter: Formatter, whole_episodes: bool, rows: list[Row]) -> None:
    finish = formatter.format.postproc
    if whole_episodes:
        for episodes in formatter.episodes(rows, None):
            for block in episodes if len(feed.shards) > 1 else [join(episodes)]:
                feed.write(block, finish)
    else:
        for block in formatter.blocks(rows):
            feed.write(block, finish)
