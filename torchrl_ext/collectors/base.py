"""What the collectors have in common: their keywords, iterating, running free, and ending."""

from __future__ import annotations

import math
import multiprocessing.util
from collections import deque
from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from functools import partial
from time import monotonic_ns
from typing import Any, Self

import torch
from tensordict import TensorDictBase
from torchrl.collectors import BaseCollector
from tqdm.auto import tqdm

from torchrl_ext import _signals as signals
from torchrl_ext._os import explaining_limits
from torchrl_ext._private import expose_weight_sync_schemes
from torchrl_ext.checks import whole
from torchrl_ext.collectors import arguments as check
from torchrl_ext.collectors.access import WorkerAccess
from torchrl_ext.collectors.config import Kind, make_backend, make_plan
from torchrl_ext.collectors.keywords import NAMES, Keywords, shows_keywords
from torchrl_ext.collectors.output.block import Row
from torchrl_ext.collectors.output.formats import Formatter
from torchrl_ext.collectors.parent.background import Background, Budget
from torchrl_ext.collectors.parent.follower import OptimizerFollower
from torchrl_ext.collectors.parent.pool import WorkerPool
from torchrl_ext.collectors.parent.run import Run
from torchrl_ext.collectors.parent.scheduler import Scheduler
from torchrl_ext.collectors.parent.tender import Tender
from torchrl_ext.collectors.parent.weights import Publisher
from torchrl_ext.collectors.protocol.messages import Request
from torchrl_ext.collectors.reporting import Reporting

_FREE_TO_SET = ("total_frames", "init_random_frames", "reset_at_each_iter", "update_at_each_batch")


class CollectorBase(WorkerAccess, Reporting, BaseCollector):
    """Each keyword can be read as an attribute. Setting one takes effect, or is refused."""

    _kind = Kind()

    @shows_keywords()
    def __init__(self, create_env_fn: Any, policy: Any = None, **keywords: Any) -> None:
        """Start the workers, and wait until their envs are built.

        Args:
            create_env_fn: one function per worker that builds a TorchRL or gymnasium env. An env is copied.
            policy: a module or a function of a tensordict, or one per worker. Without one, actions are random.
        """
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
        self._values = {name: keywords.get(name, default) for name, default in check.STOCK_ATTRIBUTES.items()}
        self._values.update(vars(given), create_env_fn=create_env_fn, policy=policy)
        self._values.update(compiled_policy=plan.settings.compile_policy is not None)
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
        self._publisher = Publisher(pool, plan.sources, any(map(check.is_sequence, (self.policy_factory, self.policy))))
        # As in TorchRL, a batch stays on the envs' device unless another is asked for.
        devices = {slot.hello.device for slot in pool.slots} - {torch.device("cpu")}
        stays = plan.format.device is None and len(devices) == 1
        format = replace(plan.format, device=devices.pop()) if stays else plan.format
        end_flags = frozenset().union(*(slot.hello.end_flags for slot in pool.slots))
        self._formatter = Formatter(format, self._scheduler.length, self._check_shapes(), end_flags)
        acting = {handle.spec.policy_device for handle in pool.handles}
        if len(acting) == 1 and acting != {torch.device("cpu")} and not self.batched_inference:
            self._formatter.policy_device = acting.pop()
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
            with self._between_batches():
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
        """The next batch; None with `replay_buffer`, and once `total_frames` have been delivered."""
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
                    self._collect(go_on=self.overlap)
                finally:
                    self._collecting = False
        return True

    def _collect(self, go_on: bool) -> None:
        """Make the batch that has begun, or a new one. With `go_on`, begin the next."""
        scheduler, feed = self._scheduler, self._plan.feed
        if not self._unmade:
            if not self._is_overlapping():
                self._begin_batch()
            rows = scheduler.finish_batch()
            self._batches += 1
            self._times.append((scheduler.began, monotonic_ns()))
            self._unmade += [partial(self._formatter.write, feed, rows)] if feed else self._formatter.batches(rows)
            if self.overlap:
                self._end_overlap()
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
        if go_on and self._pool.frames() < self.total_frames:
            self._begin_overlap()

    def _begin_batch(self) -> None:
        """Or take up one that was interrupted."""
        self._tell_feed_the_order()
        if self.update_at_each_batch and self._sends_weights:
            with self._pool.lock:
                self._publisher.refresh()
        if not self._scheduler.has_begun_batch:
            self._scheduler.begin_batch(self._random_frames_left() > 0, self.reset_at_each_iter)

    def _begin_overlap(self) -> None:
        """The batch keeps the weights that it begins with, so that seeded runs repeat however long training takes."""
        with self._pool.lock:
            self._begin_batch()
            self._publisher.hold_offers_back()
        if self._kind.spares or self._pool.restart:
            self._run.tender = Tender(self._scheduler, self._run.gate)

    def _is_overlapping(self) -> bool:
        return self.overlap and self._scheduler.has_begun_batch and not self._run.background

    def _end_overlap(self) -> None:
        if self._run.tender:
            self._run.tender.done.set()
        with self._pool.lock:
            self._publisher.make_offers()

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

    def fake_tensordict(self) -> TensorDictBase:
        """Zeros with the keys and shapes of a batch before `postproc`, for preparing storage. No env is stepped."""
        with self._using_pool():
            examples = self._pool.ask(dict.fromkeys(self._pool.places(spares=False), Request("example")))
        if not all(examples.values()):
            raise RuntimeError("the policy does not run on observations drawn from the env's specs")
        slots = self._pool.slots
        rows = [Row(i, own.layout, slots[i].hello.shape, [], own.arrays) for (i, _), own in examples.items()]
        return self._formatter.stack(rows).zero_()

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
            if self._unmade or self._scheduler.has_begun_batch:  # it is overlapped, or was interrupted
                self._collect(go_on=False)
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
            if follows and (sources := [own for own in dict.fromkeys(plan.sources) if own and not own.live]):
                run.background.follower = OptimizerFollower(sources, partial(_refresh, self._pool, self._publisher))

    def is_running(self) -> bool:
        """Whether it was started, and has not ended."""
        return bool(self._run.background and not self._run.background.has_ended)

    def pause(self) -> AbstractContextManager[None]:
        """Hold a collector that was started: nothing is written inside the block."""
        self._run.check()
        if not self._run.background:
            raise RuntimeError("pause() needs a collector that was started with start()")
        return self._run.background.pause()

    def getattr_rb(self, attr: str) -> Any:
        """The attribute `attr` of the replay buffer; `write_count` is summed over shards."""
        self._run.raise_background_error()
        if not self._plan.feed:
            raise AttributeError("this collector has no replay_buffer")
        values = [getattr(shard, attr) for shard in self._plan.feed.shards]
        return sum(values) if attr == "write_count" else values[0]

    # Ending.

    def shutdown(self, timeout: float | None = None, close_env: bool = True, raise_on_error: bool = True) -> None:
        """End the workers, interrupting steps and resets.

        Args:
            timeout: the seconds that envs get to close, 5 by default.
            close_env: False leaves the env of a `Collector` open. Envs in workers always end with them.
            raise_on_error: raise an error that has ended collection in the background, if no call has yet.
        """
        if not close_env:
            raise ValueError("close_env=False is not supported: the envs end with their workers")
        self._run.stop(5.0 if timeout is None else timeout)
        self._finalizer.cancel()
        self._ready.clear()
        if raise_on_error:
            self._run.raise_background_error()

    def __enter__(self) -> Self:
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
    def _between_batches(self) -> Iterator[None]:
        """For calls that change envs or policies. An overlapped batch is completed first, and kept."""
        with self._using_pool():
            if self._is_overlapping():
                self._scheduler.hold_batch()
                self._end_overlap()
            yield

    def _drop_overlapped_batch(self) -> None:
        if self._is_overlapping() and not self._collecting:
            with self._pool.lock:
                self._scheduler.drop_batch()

    @contextmanager
    def _using_weights(self) -> Iterator[None]:
        """This waits for no worker, and for no other thread's call."""
        self._run.check()
        with signals.held(), self._pool.lock, explaining_limits():
            self._pool.check_open()
            yield

    def _drop_undelivered_episodes(self, workers: Collection[int] | None) -> None:
        if self._plan.format.trajs_per_batch and not self._plan.feed and not self._collecting:
            self._formatter.drop_episodes(None if self._is_overlapping() else workers)
            self._drop_overlapped_batch()
            self._unmade.clear()
            self._ready.clear()

    def _refreshes_before_next_step(self) -> bool:
        return self.update_at_each_batch and not self._run.background and not self._collecting


def _refresh(pool: WorkerPool, publisher: Publisher, look: bool = True) -> None:
    with signals.held(), pool.lock:
        if not pool.closed:
            publisher.refresh(look)
