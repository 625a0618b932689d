"""The worker loop, the same for both collectors and every back end."""

from __future__ import annotations

import math
import traceback
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from time import monotonic_ns
from typing import Any, Literal, Protocol

import cloudpickle
import numpy as np
import torch
from torchrl.envs import set_exploration_type

from torchrl_ext.batch import DONE, EPISODE_STEP, TRAJ_IDS
from torchrl_ext.collectors import panel as p
from torchrl_ext.collectors.block import Block, Row, gather
from torchrl_ext.collectors.drivers.base import Mask
from torchrl_ext.collectors.host import Host, example_of
from torchrl_ext.collectors.job import (
    QUICK_RESETS_TRUSTED,
    RESET_GRACE_NS,
    VERSION_KEYS,
    Failure,
    Hello,
    Job,
    Reply,
    Request,
    Sealed,
)
from torchrl_ext.collectors.panel import CALLS, LIMIT, MODE, PRODUCED, RANDOM, RESETS, SLACK, STAMP, TURN, TURNS
from torchrl_ext.collectors.ring import Ring, Span
from torchrl_ext.collectors.shelf import Weights

_INSTANT_RESET_NS = 1_000_000  # too quick to be worth putting off until the rest of the group has finished
_THROTTLE_WAIT_S = 0.05


class Port(Protocol):
    """The worker's end of a back end."""

    panel: p.Panel

    def ring_bell(self) -> None:
        """Make the parent look at the panel."""

    def sleep(self) -> None:
        """Wait until the parent has changed the panel."""

    def send(self, message: Any) -> None: ...

    def receive(self) -> bytes:
        """The pickled request that CALLS announced."""

    def weights(self) -> AbstractContextManager[Weights]:
        """The weights that the panel names. Neither changes inside the block."""


class Worker:
    """`advance` does one piece of work: a step, a reset, a request or a write to the replay."""

    def __init__(self, job: Job, port: Port) -> None:
        self.job, self.port, self.panel, self.words = job, port, port.panel, port.panel.words
        self.host = Host(job, self._beat)
        self.closing = False
        self.ring: Ring | None = None
        self._ended: Mask | None = None  # envs that wait for their reset
        self._owes_turn = self._must_save = False
        self._level = True  # all lanes have the same count
        self._room = self._room_limit = 0  # steps that every lane can take, as long as the limit is this one
        self._answered = self._stamp = self._grant = self._resets = self._reset_ns = self._quick_resets = 0

    @contextmanager
    def modes(self) -> Iterator[None]:
        with torch.no_grad(), set_exploration_type(self.job.settings.exploration_type):
            yield

    def build(self) -> None:
        host, settings = self.host, self.job.settings
        host.build()
        for request in self.job.history:
            getattr(host, request.method)(*request.args)
        self.step, driver = host.step, host.driver
        self.length = math.ceil(self.job.frames / self.step.size)
        self._lags = driver.lags
        self._lanes = self.step.size if driver.lags or (settings.wait_reset and driver.partial) else 1
        if self._lanes > p.MAX_LANES:
            raise ValueError(f"{self._lanes} envs that reset apart are too many; the limit is {p.MAX_LANES}")
        self._apart = self._lanes > 1 or driver.lags
        self.panel.use_lanes(self._lanes)
        self._hooked = self.panel.produced.copy()
        self._bind()
        self._returns = [np.zeros(reward.shape, np.result_type(reward, np.float32)) for reward in self._rewards]
        shapes = host.weight_shapes()
        hello = Hello(self.step.shape, self.length, self._lanes, driver.lags, driver.name, host.env_layout, shapes)
        self.panel.enter(p.IDLE)
        self.port.send(hello)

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
        if words[CALLS] != self._answered:
            self._answer()
        elif words[RESETS] != self._resets:
            self._resets = words[RESETS]
            self.host.cold |= bool(self._episode_step.any()) or self._ended is not None
        elif active is not False:
            self._step(active)
        else:
            return self._rest()
        return True

    def _active(self) -> Mask | Literal[False] | None:
        """The envs to step now: a mask, None for all, or False."""
        words, ended = self.words, self._ended
        if self.host.cold or self._must_save or words[TURN] != words[TURNS]:
            return False
        if not self._apart:
            return None if ended is None and not self._owes_turn and words[PRODUCED] < words[LIMIT] else False
        if ended is None and self._room > 0 and words[LIMIT] == self._room_limit and not self._owes_turn:
            return None
        if ended is not None and not self._lags:
            quick = self._reset_ns < _INSTANT_RESET_NS and not self._owes_turn
            if quick or words[p.GRANT] != self._grant:
                return False
        self._room_limit = words[LIMIT]
        room = self.panel.limit - self.panel.produced
        active, self._room = room > 0, int(room.min())
        if self._lags:
            return (None if ended is None else ~ended) if active.all() and not self._owes_turn else False
        if ended is not None:
            active &= ~ended
        count = 0 if self._owes_turn and ended is None else np.count_nonzero(active)
        return False if count == 0 else None if count == len(active) else active

    def _step(self, active: Mask | None) -> None:
        host, step, words, panel = self.host, self.step, self.words, self.panel
        at: Any = ... if active is None else active
        panel.enter(p.POLICY)
        if words[STAMP] != self._stamp:
            self._load_weights()
        if host.pre_collect_hook and (self._hooked == panel.produced).all():
            host.pre_collect_hook()
        if host.act and (active is None or active.any()):
            host.act(at)
        if words[RANDOM] or not host.act:
            for key, action in host.driver.random_actions().items():
                step.set(key, action[at].reshape(step.arrays[key][at].shape), at)
        if self.ring is None and self.job.settings.preempted:
            self.port.send(example_of(step))

        panel.enter(p.STEP)
        host.driver.step(active)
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
        host.driver.carry()
        if self._lags and self._ended is not None:
            self._reset()
        if b"\1" in self._done.tobytes():  # several times quicker than any()
            self._end_episodes(active)

    def _store(self, active: Mask | None) -> None:
        """Put the step in the ring, publish it, and tell the parent if the row needs nothing more."""
        ring, words, panel = self.ring or self._seal(), self.words, self.panel
        if self._apart:
            if active is None and self._level:
                ring.store(self.step, words[PRODUCED])
            else:
                envs = self._every if active is None else active.nonzero()[0]
                ring.store(self.step, panel.produced[envs], envs)
            produced: Any = panel.produced + (self._one if active is None else active)
            if active is not None:
                self._level = (produced == produced[0]).all()
            left = self._room = self._room - 1
            if left <= words[SLACK]:
                left = (panel.limit - produced).min() if self._lags else (panel.limit - produced).max()
        else:
            produced = words[PRODUCED] + 1
            ring.store(self.step, produced - 1)
            left = words[LIMIT] - produced
        if self.host.hooked and (left <= 0 or (produced - self._hooked).max() >= self.length):
            self._end_rollout(np.atleast_1d(produced))
        if self._apart:
            panel.produced[:] = produced
        else:
            words[PRODUCED] = produced
        if words[MODE] != p.RELAYED:
            unsaved = (produced - panel.saved).max() if self._apart else produced - words[p.SAVED]
            self._must_save = unsaved >= self.length
        elif left <= 0 or left == words[SLACK]:
            self.port.ring_bell()

    def _seal(self) -> Ring:
        layout = self.step.seal()
        self._bind()
        self.ring = Ring(self.panel, layout, self.step.size, self.length)
        self.port.send(Sealed(layout))
        return self.ring

    def _end_episodes(self, active: Mask | None) -> None:
        flags = self._done.reshape(self.step.size, -1)
        ended: Any = flags[:, 0].copy() if flags.shape[1] == 1 else flags.any(1)
        if active is not None:
            ended &= active
        finished = ended.nonzero()[0].tolist()
        for i in finished:
            self.panel.log_return(sum(total[i] if total.ndim == 1 else total[i].sum() for total in self._returns))
        if finished:
            self._ended = ended if self._ended is None else self._ended | ended
            self._owes_turn, self._grant = self.job.settings.one_episode, self.words[p.GRANT]

    def _rest(self) -> bool:
        """No env can step: save, hand the row over, reset, or go idle."""
        words, panel = self.words, self.panel
        resets = words[p.AWAKE] and (self.host.cold or (self._ended is not None and not self._lags))
        unsaved = words[MODE] != p.RELAYED and (panel.produced > panel.saved).any()
        urgent = self._must_save or self._owes_turn or not resets or self._quick_resets < QUICK_RESETS_TRUSTED
        if unsaved and urgent and words[MODE] == p.DIRECT:
            self.save(_THROTTLE_WAIT_S)
        elif self._owes_turn and not unsaved:
            self._owes_turn = False
            self._end_rollout(panel.produced.copy())
            words[p.READY] = self._lags
            words[TURNS] += 1
            self.port.ring_bell()
        elif resets:
            self._reset()
        else:
            self._end_rollout(panel.produced.copy())
            if words[p.PHASE] != p.IDLE:
                panel.enter(p.IDLE)
            return False
        return True

    def _reset(self) -> None:
        host, words, job = self.host, self.words, self.job
        self.panel.enter(p.RESET)
        if host.cold or self._ended is None:
            words[p.READY] = False
            host.start()
            begun: Any = range(self.step.size)
        else:
            host.driver.reset(self._ended)
            begun = self._ended.nonzero()[0].tolist()
        for i in begun:
            self._traj_ids[i] = (words[p.FIRST_EPISODE] + words[p.STARTED]) * job.processes + job.serial
            self._episode_step[i] = 0
            words[p.STARTED] += 1
            for total in self._returns:
                total[i] = 0
        self._ended = None
        took = self.panel.enter(p.IDLE)
        self._reset_ns = took // len(begun)
        self._quick_resets = 0 if took > RESET_GRACE_NS else self._quick_resets + 1
        if not words[p.READY]:
            words[p.READY] = True
            self.port.ring_bell()

    def save(self, patience: float | None) -> None:
        """Write the unsaved steps to the replay, if its throttle allows that within `patience` seconds."""
        feed, panel = self.job.feed, self.panel
        assert feed and self.ring
        if patience is not None and not feed.wait_to_write(0):
            panel.enter(p.IDLE)
            if not feed.wait_to_write(patience):
                return
        panel.enter(p.WRITE)  # before looking at MODE: `pause` sets that first, and then looks at the phase
        if self.words[MODE] == p.DIRECT:
            feed.write(self._block(Span(self.ring, panel.saved, panel.produced)))
            panel.saved[:] = panel.produced
            self._must_save = False
            if (panel.saved >= panel.limit).any():
                self.port.ring_bell()
        panel.enter(p.IDLE)

    def _block(self, span: Span) -> Block:
        row = Row(self.job.worker, span.ring.layout, self.step.shape, [span], span.last() if self._apart else None)
        return gather([row], int((span.stop - span.start).max()), stacked=False)

    def _end_rollout(self, produced: np.ndarray) -> None:
        """Show the post-collect hook the steps that it has not seen."""
        start, self._hooked = self._hooked, produced
        if self.host.post_collect_hook and self.ring and (produced > start).any():
            span = Span(self.ring, np.maximum(start, produced - self.length), produced)
            block = self._block(span)
            data = (block.pad() if self._apart else block).tensordict()
            self.host.post_collect_hook(data)
            if not self.job.settings.preempted and not self._apart:  # the parent has taken none of them yet
                span.copy_from(data)

    def _load_weights(self) -> None:
        with self.port.weights() as weights:
            self._stamp, version = self.words[STAMP], self.words[p.VERSION]
            self.host.load_weights(weights)
            self.words[p.IN_USE] = 1 + self.words[p.REGION]
        for key in VERSION_KEYS if self.job.settings.track_policy_version else ():
            self.step.arrays[key][...] = version

    def _answer(self) -> None:
        self._answered += 1
        self.panel.enter(p.CALL)
        answer: Any
        try:
            request: Request = cloudpickle.loads(self.port.receive())
            if request.method == "close":
                self.closing = True
                return
            if self.words[STAMP] != self._stamp:
                self._load_weights()
            answer = Reply(cloudpickle.dumps(getattr(self.host, request.method)(*request.args)))
        except Exception as error:
            answer = describe(error, self.panel, fatal=False)
        self.panel.enter(p.IDLE)
        self.port.send(answer)

    def _beat(self) -> None:
        self.words[p.BEAT] = monotonic_ns()

    def close(self) -> None:
        """Finished steps still reach the replay, unless writing them is what failed."""
        words, panel = self.words, self.panel
        try:
            if words[MODE] == p.DIRECT and words[p.PHASE] != p.WRITE and (panel.produced > panel.saved).any():
                self.save(None)
        finally:
            panel.enter(p.CLOSE)
            self.host.close()


def describe(error: BaseException, panel: p.Panel, fatal: bool = True) -> Failure:
    summary = traceback.format_exception_only(error)[0].strip()
    return Failure(p.PHASES[panel.words[p.PHASE]], summary, "".join(traceback.format_exception(error)), fatal)


def serve(pickled_job: bytes, port: Port) -> None:
    """Run a worker in this thread until it is closed or fails."""
    worker = None
    try:
        job: Job = cloudpickle.loads(pickled_job)
        torch.set_num_threads(job.settings.threads)
        torch.set_default_dtype(job.settings.default_dtype)
        worker = Worker(job, port)
        with worker.modes():
            worker.build()
            while not worker.closing:
                if not worker.advance():
                    port.sleep()
    except BaseException as error:
        port.send(describe(error, port.panel))
    finally:
        if worker:
            worker.close()
