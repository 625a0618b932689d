"""The worker loop, the same for every collector and back end."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from enum import Enum, auto
from typing import Any

import cloudpickle
import numpy as np
import torch
from torchrl.envs import set_exploration_type

from torchrl_ext.collectors.envs.base import Mask
from torchrl_ext.collectors.inference.client import Client
from torchrl_ext.collectors.output.block import Block, Row, gather
from torchrl_ext.collectors.output.recycler import Recycler
from torchrl_ext.collectors.protocol.channel import ParentChannel
from torchrl_ext.collectors.protocol.control import MAX_COUNTERS, ControlBlock, Mode, Phase
from torchrl_ext.collectors.protocol.messages import (
    RESET_GRACE_NS,
    VERSION_KEYS,
    Ended,
    Failure,
    Reply,
    Request,
    Sealed,
    WorkerSpec,
    describe,
)
from torchrl_ext.collectors.protocol.options import apply_options
from torchrl_ext.collectors.protocol.record import Layout
from torchrl_ext.collectors.protocol.ring import Ring, Span
from torchrl_ext.collectors.worker.episodes import Episodes
from torchrl_ext.collectors.worker.hello import hello_of
from torchrl_ext.collectors.worker.hooks import added_fields
from torchrl_ext.collectors.worker.progress import Apart, Progress, ResetByStep, Together
from torchrl_ext.collectors.worker.requests import RequestHandler, example_of

_INSTANT_RESET_NS = 1_000_000  # too quick to be worth putting off until the rest of the group has finished
_QUICK_RESETS_TRUSTED = 8  # until so many in a row were within the grace, steps are passed on before each reset
_THROTTLE_WAIT_S = 0.05
_DESCRIBE_EVERY = 64  # steps
_POLICY, _STEP = Phase.POLICY, Phase.STEP  # looking a member up costs as much as entering the phase


class State(Enum):
    COLD = auto()  # every env needs a reset
    RUNNING = auto()
    HANDING_OVER = auto()  # an episode has ended, and so does the row once no other env can step
    RESETTING = auto()  # some envs wait for their reset


class Worker:
    """`advance` does one piece of work: a step, a reset, a request or a write to the replay.

    Steps are planned in runs, in which only news from the parent or the end of an episode needs a new decision.
    """

    progress: Progress
    episodes: Episodes
    length: int  # of a row, in steps

    def __init__(self, spec: WorkerSpec, channel: ParentChannel, own_process: bool = False) -> None:
        self.spec, self.channel, self.control = spec, channel, channel.control
        client = None if channel.door is None else Client(channel.door, self.control, spec.serial)
        self.handler = RequestHandler(spec, self.control.beat, own_process, client)
        self.state = State.COLD
        self.orders = self.control.read_orders()
        self.ring: Ring | None = None
        self._ended: Mask | None = None  # the envs that wait for their reset
        self._ended_in = 0  # the grant under which the latest of them ended
        self._active: Mask | None = None  # the envs that step in this run; None for all
        self._run_left = 0  # steps
        self._answered = self._abandoned = 0  # of the requests and calls that the orders count
        self._reset_ns = self._quick_resets = 0  # an env's latest reset; how many in a row were within the grace
        self._shown = np.zeros(1, np.int64)  # the counts at the end of the last rollout, which the hooks are around
        self._describe_in = 0  # steps
        self._memory = Recycler()

    @contextmanager
    def modes(self) -> Iterator[None]:
        with torch.inference_mode(False), torch.no_grad(), set_exploration_type(self.handler.exploration_type):
            yield

    def build(self) -> None:
        handler = self.handler
        handler.build()
        self.spec = handler.spec = replace(self.spec, policy=None)  # its pickle is as large as the policy
        for request in self.spec.history:
            getattr(handler, request.method)(*request.args)
        step = handler.step
        self.length = math.ceil(self.spec.frames / step.size)
        self.progress = self._choose_progress()
        self.episodes = Episodes(step, self.control, self.spec)
        self.control.use_counters(self.progress.counters)
        self._shown = self.progress.counts
        self._read_orders()
        self._describe()
        self.control.enter(Phase.IDLE)
        self.channel.send(hello_of(handler, self.length, self.progress.counters))

    def _choose_progress(self) -> Progress:
        driver, envs = self.handler.driver, self.handler.step.size
        if not driver.resets_on_next_step and not (self.spec.settings.wait_reset and driver.partial and envs > 1):
            return Together()
        if envs > MAX_COUNTERS:
            raise ValueError(f"{envs} envs that reset apart are too many; the limit is {MAX_COUNTERS}")
        return ResetByStep(envs) if driver.resets_on_next_step else Apart(envs)

    def advance(self) -> bool:
        """False if there was nothing to do."""
        if self.control.has_news():
            self._read_orders()
        if not self._run_left:
            if self.orders.close:
                return False
            if self._answered < self.orders.requests:
                self._answer()
                return True
            self._plan_run()
            if not self._run_left:
                return self._rest()
        self._step()
        return True

    def _read_orders(self) -> None:
        self.orders, self._run_left = self.control.read_orders(), 0
        if self.orders.abandons != self._abandoned:
            self._abandoned = self.orders.abandons
            if self.state is not State.RUNNING or self.episodes.under_way:
                self.abandon_episodes()

    def abandon_episodes(self) -> None:
        self.state, self._ended, self._run_left = State.COLD, None, 0

    # Stepping.

    def _plan_run(self) -> None:
        orders, progress = self.orders, self.progress
        if self._must_stop_stepping():
            return
        active, steps = progress.plan(orders.limit, self._ended)
        if not steps:
            return
        if orders.mode is not Mode.RELAYED:
            steps = min(steps, self.length - progress.ahead_of(self.control.saved()))  # or the ring would overflow
        elif orders.notify_at and (until_notice := progress.left(orders.limit) - orders.notify_at) > 0:
            steps = min(steps, until_notice)
        if self._describe_in <= 0:
            self._describe()
        self._active, self._run_left = active, min(steps, 1 if self.handler.hooked else self._describe_in)
        if self._run_left:
            self._prepare_policy()

    def _must_stop_stepping(self) -> bool:
        if self.state is State.RUNNING or self.state is State.COLD:
            return self.state is State.COLD
        if self.handler.driver.resets_on_next_step:
            return self.state is State.HANDING_OVER
        resets_now = self.state is State.RESETTING and self._reset_ns < _INSTANT_RESET_NS
        return resets_now or self.orders.grants != self._ended_in

    def _prepare_policy(self) -> None:
        handler = self.handler
        if self.orders.new_weights:
            self.control.enter(Phase.POLICY)
            self._load_weights()
        if handler.pre_collect_hook and not self.progress.ahead_of(self._shown):
            self.control.enter(Phase.POLICY)
            handler.pre_collect_hook()
            handler.refresh()

    def _step(self) -> None:
        handler, control, active = self.handler, self.control, self._active
        step, driver = handler.step, handler.driver
        at: Any = ... if active is None else active
        control.enter(_POLICY)
        if active is None or active.any():
            handler.policy.act(at)
        if self.orders.random or not handler.acts:
            for key, action in driver.random_actions().items():
                step.set(key, action[at].reshape(step.arrays[key][at].shape), at)
        if self.ring is None and self.spec.settings.rows_may_be_short:
            self.channel.send(example_of(step))

        control.enter(_STEP)
        driver.step(active)
        ring = self.ring or self._seal()
        ended = self.episodes.ends(active)
        self.progress.store(ring, step, active)
        self._run_left -= 1
        self._describe_in -= 1
        if self._run_left:
            control.publish(self.progress.count)
        else:
            self._end_run()

        self.episodes.advance(active)
        step.carry(at)
        driver.carry()
        if driver.resets_on_next_step and self._ended is not None:
            self._reset()
        if ended is not None:
            self._ended = ended if self._ended is None else self._ended | ended
            self.state = State.HANDING_OVER if self.spec.settings.one_episode else State.RESETTING
            self._ended_in, self._run_left = self.orders.grants, 0

    def _end_run(self) -> None:
        """Publish the last step, and tell the parent if the row needs nothing more."""
        orders, progress = self.orders, self.progress
        left = progress.left(orders.limit)
        if self.handler.hooked and (not left or progress.ahead_of(self._shown) >= self.length):
            self._end_rollout()
        if not self._hook_edits():
            self.control.publish(progress.count)
        if orders.mode is Mode.RELAYED and left in (0, orders.notify_at):
            self.channel.wake_parent()

    def _seal(self) -> Ring:
        """A hook may still add keys, so until it has run the steps are kept in a ring that the parent does not know."""
        step = self.handler.step
        layout = step.seal()
        self.episodes.bind()
        self._describe()  # the first call has shown what the policy is like
        if self._hook_edits():
            self.ring = Ring(ControlBlock(), layout, step.size, self.length)
            return self.ring
        return self._share_ring(layout)

    def _share_ring(self, layout: Layout) -> Ring:
        private, self.ring = self.ring, Ring(self.control, layout, self.handler.step.size, self.length)
        if private:
            self.ring.take_over(private)
        self.channel.send(Sealed(layout, self.ring.envs, self.length))
        return self.ring

    # Between runs.

    def _rest(self) -> bool:
        """No env can step: save, hand the row over, reset, or go idle."""
        orders, state = self.orders, self.state
        waits = state is State.RESETTING and not self.handler.driver.resets_on_next_step
        resets = orders.may_reset and (state is State.COLD or waits)
        unsaved = 0 if orders.mode is Mode.RELAYED else self.progress.ahead_of(self.control.saved())
        can_wait = resets and unsaved < self.length and self._quick_resets >= _QUICK_RESETS_TRUSTED
        if unsaved and orders.mode is Mode.DIRECT and not can_wait:
            self.save(_THROTTLE_WAIT_S)
        elif state is State.HANDING_OVER and not unsaved:
            self._hand_over()
        elif resets:
            self._reset()
        else:
            self._end_rollout()
            if self.control.phase is not Phase.IDLE:
                self.control.enter(Phase.IDLE)
            return False
        return True

    def _hand_over(self) -> None:
        self._end_rollout()
        self.control.hand_over(ready=self.handler.driver.resets_on_next_step)
        self.state = State.RESETTING
        self._read_orders()  # in which the limit is now void
        self.channel.wake_parent()

    def _reset(self) -> None:
        control, ended = self.control, self._ended
        control.enter(Phase.RESET)
        if self.spec.settings.one_episode or self._quick_resets < _QUICK_RESETS_TRUSTED:
            self.channel.flush()
        if ended is None:
            control.set_ready(False)
            self.handler.start()
            begun = list(range(self.handler.step.size))
        else:
            self.handler.driver.reset(ended)
            begun = ended.nonzero()[0].tolist()
        self.episodes.begin(begun)
        self.state, self._ended = State.RUNNING, None
        took = control.enter(Phase.IDLE)
        self._reset_ns = took // len(begun)
        self._quick_resets = 0 if took > RESET_GRACE_NS else self._quick_resets + 1
        if control.set_ready(True):
            self.channel.wake_parent()

    def save(self, patience: float | None) -> None:
        """Write the unsaved steps to the replay, if its throttle allows that within `patience` seconds."""
        feed, control = self.spec.feed, self.control
        if patience is not None and not feed.wait_to_write(0):
            control.enter(Phase.IDLE)
            if not feed.wait_to_write(patience):
                return
        self._end_rollout()
        saved = control.saved()
        if control.begin_write():
            span = self._span(saved)
            if len(ended := span.episodes()):
                self.channel.send(Ended(ended))
            feed.write(self._block(span))
            saved = self.progress.counts
        control.end_write(saved)
        if (saved >= self.orders.limit).any():
            self.channel.wake_parent()

    def _span(self, start: np.ndarray) -> Span:
        assert self.ring
        return Span(self.ring, start, self.progress.counts)

    def _block(self, span: Span) -> Block:
        filler = None if isinstance(self.progress, Together) else span.last()
        row = Row(self.spec.worker, span.ring.layout, self.handler.step.shape, [span], filler)
        return gather([row], int((span.stop - span.start).max()), False, self._memory)

    def _hook_edits(self) -> bool:
        """Whether steps wait for the post-collect hook, whose changes are kept, before they are published."""
        whole_rows = type(self.progress) is Together and not self.spec.settings.rows_may_be_short
        return whole_rows and self.handler.post_collect_hook is not None

    def _end_rollout(self) -> None:
        """Show the post-collect hook the steps that it has not seen."""
        start, self._shown = self._shown, self.progress.counts
        hook, ring = self.handler.post_collect_hook, self.ring
        if ring is None or not self.progress.ahead_of(start):
            return
        layout, is_private = ring.layout, ring.control is not self.control
        if hook:
            start = np.maximum(start, self._shown - self.length)
            block = self._block(self._span(start))
            data = (block if type(self.progress) is Together else block.pad()).tensordict()
            hook(data)
            self.handler.refresh()
            layout = added_fields(layout, block.arrays, data, may_add=is_private)
        if is_private:
            self._share_ring(layout)
        if self._hook_edits():
            self._span(start).copy_from(data)
        self.control.publish(self.progress.count)

    def _load_weights(self) -> None:
        if self.handler.client:
            return
        offer, weights = self.channel.claim_weights()
        if weights:
            self.handler.load_weights(weights)
        self.control.use_claimed_weights()
        self.orders = self.orders._replace(new_weights=False)
        if self.spec.settings.track_policy_version:
            for key in VERSION_KEYS:
                self.handler.step.arrays[key][...] = offer.version

    def _answer(self) -> None:
        self._answered += 1
        self.control.enter(Phase.CALL)
        answer: Reply | Failure
        try:
            request: Request = cloudpickle.loads(self.channel.receive())
            if self.orders.new_weights:
                self._load_weights()
            answer = Reply(cloudpickle.dumps(getattr(self.handler, request.method)(*request.args)))
        except Exception as error:
            answer = describe(error, Phase.CALL, fatal=False)
        if self.handler.needs_reset:
            self.abandon_episodes()
        self.handler.refresh()
        self._describe()
        self.control.enter(Phase.IDLE)
        self.channel.send(answer)

    def _describe(self) -> None:
        self._describe_in = _DESCRIBE_EVERY
        self.control.describe(self.handler.policy.describe(), self.handler.driver.describe())

    def close(self) -> None:
        """Finished steps still reach the replay, unless writing them is what failed."""
        control = self.control
        try:
            writes = self.ring and control.read_orders().mode is Mode.DIRECT and control.phase is not Phase.WRITE
            if writes and self.progress.ahead_of(control.saved()):
                self.save(None)
        finally:
            control.enter(Phase.CLOSE)
            self.channel.flush()
            self.handler.close()


def serve(pickled_spec: bytes | bytearray, channel: ParentChannel) -> None:
    """Run a worker in this thread until it is closed or fails."""
    worker = None
    try:
        spec: WorkerSpec = cloudpickle.loads(pickled_spec)
        if isinstance(pickled_spec, bytearray):  # which its owner can then no longer keep
            pickled_spec.clear()
        torch.set_num_threads(spec.settings.threads)
        apply_options(spec.settings.options)
        worker = Worker(spec, channel, own_process=True)
        del spec
        with worker.modes():
            worker.build()
            while not worker.orders.close:
                if not worker.advance() and not worker.orders.close:
                    channel.sleep()
    except BaseException as error:
        if not channel.control.closing:
            with suppress(ConnectionError):  # the parent has gone
                channel.send(describe(error, channel.control.phase))
    finally:
        if worker:
            worker.close()
