"""The worker loop, the same for both collectors and every back end."""

from __future__ import annotations

import math
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from time import monotonic_ns
from typing import Any, Literal

import cloudpickle
import numpy as np
import torch
from torchrl.envs import set_exploration_type

from torchrl_ext.batch import DONE, EPISODE_STEP, TRAJ_IDS
from torchrl_ext.collectors.envs.base import Mask
from torchrl_ext.collectors.output.block import Block, Row, gather
from torchrl_ext.collectors.output.recycler import Recycler
from torchrl_ext.collectors.protocol import control as c
from torchrl_ext.collectors.protocol.channel import ParentChannel
from torchrl_ext.collectors.protocol.control import (
    HANDOVERS,
    HANDOVERS_SEEN,
    LIMIT,
    MODE,
    NOTIFY_AT,
    PRODUCED,
    RANDOM,
    REQUESTS_SENT,
    RESETS,
    WEIGHTS_ID,
)
from torchrl_ext.collectors.protocol.messages import (
    QUICK_RESETS_TRUSTED,
    RESET_GRACE_NS,
    VERSION_KEYS,
    Failure,
    Hello,
    Reply,
    Request,
    Sealed,
    WorkerSpec,
)
from torchrl_ext.collectors.protocol.ring import Ring, Span
from torchrl_ext.collectors.worker.requests import RequestHandler, example_of

_INSTANT_RESET_NS = 1_000_000  # too quick to be worth putting off until the rest of the group has finished
_THROTTLE_WAIT_S = 0.05
_DESCRIBE_EVERY = 64  # steps


class Worker:
    """`advance` does one piece of work: a step, a reset, a request or a write to the replay."""

    def __init__(self, spec: WorkerSpec, channel: ParentChannel) -> None:
        self.spec, self.channel, self.control, self.words = spec, channel, channel.control, channel.control.words
        self.handler = RequestHandler(spec, self._beat)
        self.closing = False
        self._memory = Recycler()
        self.ring: Ring | None = None
        self._ended: Mask | None = None  # envs that wait for their reset
        self._owes_handover = self._must_save = False
        self._level = True  # all counters have the same count
        self._room = self._room_limit = 0  # steps that every counter can take, as long as the limit is this one
        self._answered = self._weights_id = self._grant = self._resets = self._reset_ns = self._quick_resets = 0

    @contextmanager
    def modes(self) -> Iterator[None]:
        with torch.no_grad(), set_exploration_type(self.spec.settings.exploration_type):
            yield

    def build(self) -> None:
        handler, settings = self.handler, self.spec.settings
        handler.build()
        for request in self.spec.history:
            getattr(handler, request.method)(*request.args)
        self.step, driver = handler.step, handler.driver
        self.length = math.ceil(self.spec.frames / self.step.size)
        self._resets_on_next_step = driver.resets_on_next_step
        self._counters = self.step.size if driver.resets_on_next_step or (settings.wait_reset and driver.partial) else 1
        if self._counters > c.MAX_COUNTERS:
            raise ValueError(f"{self._counters} envs that reset apart are too many; the limit is {c.MAX_COUNTERS}")
        self._apart = self._counters > 1 or driver.resets_on_next_step
        self.control.use_counters(self._counters)
        self._hooked = self.control.produced.copy()
        self._bind()
        self._returns = [np.zeros(reward.shape, np.result_type(reward, np.float32)) for reward in self._rewards]
        shapes = handler.weight_shapes()
        hello = Hello(
            self.step.shape,
            self.length,
            self._counters,
            driver.resets_on_next_step,
            driver.specs.device,
            handler.env_layout,
            shapes,
            driver.fixed_seeds,
        )
        self._describe()
        self.control.enter(c.IDLE)
        self.channel.send(hello)

    def _describe(self) -> None:
        self._steps_to_describe = _DESCRIBE_EVERY
        self.control.describe(self.handler.policy.describe(), self.handler.driver.describe())

    def _bind(self) -> None:
        step = self.step
        flat = {key: a.reshape(step.size, *a.shape[len(step.shape) :]) for key, a in step.arrays.items()}
        self._done, self._traj_ids, self._episode_step = flat[DONE], flat[TRAJ_IDS], flat[EPISODE_STEP]
        self._rewards = [flat[key][:, 0] if flat[key].shape[1:] == (1,) else flat[key] for key in step.rewards]
        self._one, self._every = np.ones(step.size, np.int64), np.arange(step.size)

    def advance(self) -> bool:
        """False if there was nothing to do."""
        words = self.words
        active = self._active()  # first: the parent writes the limit last, so what follows is up to date
        if words[REQUESTS_SENT] != self._answered:
            self._answer()
        elif words[RESETS] != self._resets:
            self._resets = words[RESETS]
            self.handler.needs_reset |= bool(self._episode_step.any()) or self._ended is not None
        elif active is not False:
            self._step(active)
        else:
            return self._rest()
        return True

    def _active(self) -> Mask | Literal[False] | None:
        """The envs to step now: a mask, None for all, or False."""
        words, ended = self.words, self._ended
        if self.handler.needs_reset or self._must_save or words[HANDOVERS_SEEN] != words[HANDOVERS]:
            return False
        if not self._apart:
            return None if ended is None and not self._owes_handover and words[PRODUCED] < words[LIMIT] else False
        if ended is None and self._room > 0 and words[LIMIT] == self._room_limit and not self._owes_handover:
            return None
        if ended is not None and not self._resets_on_next_step:
            quick = self._reset_ns < _INSTANT_RESET_NS and not self._owes_handover
            if quick or words[c.GRANT] != self._grant:
                return False
        self._room_limit = words[LIMIT]
        room = self.control.limit - self.control.produced
        active, self._room = room > 0, int(room.min())
        if self._resets_on_next_step:
            return (None if ended is None else ~ended) if active.all() and not self._owes_handover else False
        if ended is not None:
            active &= ~ended
        count = 0 if self._owes_handover and ended is None else np.count_nonzero(active)
        return False if count == 0 else None if count == len(active) else active

    def _step(self, active: Mask | None) -> None:
        handler, step, words, control = self.handler, self.step, self.words, self.control
        at: Any = ... if active is None else active
        control.enter(c.POLICY)
        if words[WEIGHTS_ID] != self._weights_id:
            self._load_weights()
        if handler.pre_collect_hook and (self._hooked == control.produced).all():
            handler.pre_collect_hook()
            handler.refresh()
        if active is None or active.any():
            handler.policy.act(at)
        if words[RANDOM] or not handler.acts:
            for key, action in handler.driver.random_actions().items():
                step.set(key, action[at].reshape(step.arrays[key][at].shape), at)
        if self.ring is None and self.spec.settings.rows_may_be_short:
            self.channel.send(example_of(step))

        control.enter(c.STEP)
        handler.driver.step(active)
        self._steps_to_describe -= 1
        if not self._steps_to_describe:
            self._describe()
        self._store(active)

        if active is None and step.size > 1:
            for total, reward in zip(self._returns, self._rewards):
                total += reward
            self._episode_step += self._one
        else:
            moved = 0 if active is None else active  # for one env, scalars are quicker than arrays
            for total, reward in zip(self._returns, self._rewards):
                total[moved] += reward[moved]
            self._episode_step[moved] += 1
        step.carry(at)
        handler.driver.carry()
        if self._resets_on_next_step and self._ended is not None:
            self._reset()
        if b"\1" in self._done.tobytes():  # several times quicker than any()
            self._end_episodes(active)

    def _store(self, active: Mask | None) -> None:
        """Put the step in the ring, publish it, and tell the parent if the row needs nothing more."""
        ring, words, control = self.ring or self._seal(), self.words, self.control
        if self._apart:
            if active is None and self._level:
                ring.store(self.step.records, self.step.arrays, words[PRODUCED])
            else:
                envs = self._every if active is None else active.nonzero()[0]
                ring.store(self.step.records, self.step.arrays, control.produced[envs], envs)
            produced: Any = control.produced + (self._one if active is None else active)
            if active is not None:
                self._level = (produced == produced[0]).all()
            left = self._room = self._room - 1
            if left <= words[NOTIFY_AT]:
                left = (
                    (control.limit - produced).min() if self._resets_on_next_step else (control.limit - produced).max()
                )
        else:
            produced = words[PRODUCED] + 1
            ring.store(self.step.records, self.step.arrays, produced - 1)
            left = words[LIMIT] - produced
        if self.handler.hooked and (left <= 0 or (produced - self._hooked).max() >= self.length):
            self._end_rollout(np.atleast_1d(produced))
        if self._apart:
            control.produced[:] = produced
        else:
            words[PRODUCED] = produced
        if words[MODE] != c.RELAYED:
            unsaved = (produced - control.saved).max() if self._apart else produced - words[c.SAVED]
            self._must_save = unsaved >= self.length
        elif left <= 0 or left == words[NOTIFY_AT]:
            self.channel.wake_parent()

    def _seal(self) -> Ring:
        layout = self.step.seal()
        self._bind()
        self.ring = Ring(self.control, layout, self.step.size, self.length)
        self.channel.send(Sealed(layout))
        return self.ring

    def _end_episodes(self, active: Mask | None) -> None:
        flags = self._done.reshape(self.step.size, -1)
        ended: Any = flags[:, 0].copy() if flags.shape[1] == 1 else flags.any(1)
        if active is not None:
            ended &= active
        finished = ended.nonzero()[0].tolist()
        for i in finished:
            self.control.log_return(sum(total[i] if total.ndim == 1 else total[i].sum() for total in self._returns))
        if finished:
            self._ended = ended if self._ended is None else self._ended | ended
            self._owes_handover, self._grant = self.spec.settings.one_episode, self.words[c.GRANT]

    def _rest(self) -> bool:
        """No env can step: save, hand the row over, reset, or go idle."""
        words, control = self.words, self.control
        resets = words[c.AWAKE] and (
            self.handler.needs_reset or (self._ended is not None and not self._resets_on_next_step)
        )
        unsaved = words[MODE] != c.RELAYED and (control.produced > control.saved).any()
        urgent = self._must_save or self._owes_handover or not resets or self._quick_resets < QUICK_RESETS_TRUSTED
        if unsaved and urgent and words[MODE] == c.DIRECT:
            self.save(_THROTTLE_WAIT_S)
        elif self._owes_handover and not unsaved:
            self._owes_handover = False
            self._end_rollout(control.produced.copy())
            words[c.READY] = self._resets_on_next_step
            words[HANDOVERS] += 1
            self.channel.wake_parent()
        elif resets:
            self._reset()
        else:
            self._end_rollout(control.produced.copy())
            if words[c.PHASE] != c.IDLE:
                control.enter(c.IDLE)
            return False
        return True

    def _reset(self) -> None:
        handler, words, spec = self.handler, self.words, self.spec
        self.control.enter(c.RESET)
        if handler.needs_reset or self._ended is None:
            words[c.READY] = False
            handler.start()
            begun: Any = range(self.step.size)
        else:
            handler.driver.reset(self._ended)
            begun = self._ended.nonzero()[0].tolist()
        for i in begun:
            self._traj_ids[i] = (words[c.FIRST_EPISODE] + words[c.STARTED]) * spec.processes + spec.serial
            self._episode_step[i] = 0
            words[c.STARTED] += 1
            for total in self._returns:
                total[i] = 0
        self._ended = None
        took = self.control.enter(c.IDLE)
        self._reset_ns = took // len(begun)
        self._quick_resets = 0 if took > RESET_GRACE_NS else self._quick_resets + 1
        if not words[c.READY]:
            words[c.READY] = True
            self.channel.wake_parent()

    def save(self, patience: float | None) -> None:
        """Write the unsaved steps to the replay, if its throttle allows that within `patience` seconds."""
        feed, control = self.spec.feed, self.control
        assert feed and self.ring
        if patience is not None and not feed.wait_to_write(0):
            control.enter(c.IDLE)
            if not feed.wait_to_write(patience):
                return
        control.enter(c.WRITE)  # before looking at MODE: `pause` sets that first, and then looks at the phase
        if self.words[MODE] == c.DIRECT:
            feed.write(self._block(Span(self.ring, control.saved, control.produced)))
            control.saved[:] = control.produced
            self._must_save = False
            if (control.saved >= control.limit).any():
                self.channel.wake_parent()
        control.enter(c.IDLE)

    def _block(self, span: Span) -> Block:
        row = Row(self.spec.worker, span.ring.layout, self.step.shape, [span], span.last() if self._apart else None)
        return gather([row], int((span.stop - span.start).max()), False, self._memory)

    def _end_rollout(self, produced: np.ndarray) -> None:
        """Show the post-collect hook the steps that it has not seen."""
        start, self._hooked = self._hooked, produced
        if self.handler.post_collect_hook and self.ring and (produced > start).any():
            span = Span(self.ring, np.maximum(start, produced - self.length), produced)
            block = self._block(span)
            data = (block.pad() if self._apart else block).tensordict()
            self.handler.post_collect_hook(data)
            self.handler.refresh()
            if not self.spec.settings.rows_may_be_short and not self._apart:  # the parent has taken none of them yet
                span.copy_from(data)

    def _load_weights(self) -> None:
        with self.channel.weights() as weights:
            self._weights_id, version = self.words[WEIGHTS_ID], self.words[c.VERSION]
            self.handler.load_weights(weights)
            self.words[c.IN_USE] = 1 + self.words[c.REGION]
        for key in VERSION_KEYS if self.spec.settings.track_policy_version else ():
            self.step.arrays[key][...] = version

    def _answer(self) -> None:
        self._answered += 1
        self.control.enter(c.CALL)
        answer: Any
        try:
            request: Request = cloudpickle.loads(self.channel.receive())
            if request.method == "close":
                self.closing = True
                return
            if self.words[WEIGHTS_ID] != self._weights_id:
                self._load_weights()
            answer = Reply(cloudpickle.dumps(getattr(self.handler, request.method)(*request.args)))
        except Exception as error:
            answer = describe(error, self.control, fatal=False)
        self.handler.refresh()
        self._describe()
        self.control.enter(c.IDLE)
        self.channel.send(answer)

    def _beat(self) -> None:
        self.words[c.BEAT] = monotonic_ns()

    def close(self) -> None:
        """Finished steps still reach the replay, unless writing them is what failed."""
        words, control = self.words, self.control
        try:
            if words[MODE] == c.DIRECT and words[c.PHASE] != c.WRITE and (control.produced > control.saved).any():
                self.save(None)
        finally:
            control.enter(c.CLOSE)
            self.handler.close()


def describe(error: BaseException, control: c.ControlBlock, fatal: bool = True) -> Failure:
    summary = traceback.format_exception_only(error)[0].strip()
    return Failure(c.PHASES[control.words[c.PHASE]], summary, "".join(traceback.format_exception(error)), fatal)


def serve(pickled_spec: bytes, channel: ParentChannel) -> None:
    """Run a worker in this thread until it is closed or fails."""
    worker = None
    try:
        spec: WorkerSpec = cloudpickle.loads(pickled_spec)
        torch.set_num_threads(spec.settings.threads)
        torch.set_default_dtype(spec.settings.default_dtype)
        worker = Worker(spec, channel)
        with worker.modes():
            worker.build()
            while not worker.closing:
                if not worker.advance():
                    channel.sleep()
    except BaseException as error:
        channel.send(describe(error, channel.control))
    finally:
        if worker:
            worker.close()
