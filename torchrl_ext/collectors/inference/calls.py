"""Answering the workers that wait, in as few calls of the policy as their policies allow."""

from __future__ import annotations

import logging
from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
from torch.nn.parameter import is_lazy

from torchrl_ext.batch import Arrays
from torchrl_ext.collectors.inference.engines import SharedHead, eager, make_engine
from torchrl_ext.collectors.inference.link import Form, over
from torchrl_ext.collectors.inference.noise import NoiseByWorker
from torchrl_ext.collectors.inference.replica import Memory, Replica, Sharing
from torchrl_ext.collectors.inference.seats import Seat, Seats, grouped
from torchrl_ext.collectors.policies.base import Policy
from torchrl_ext.collectors.policies.traced import TracedPolicy
from torchrl_ext.collectors.protocol.control import ControlBlock, Phase
from torchrl_ext.collectors.protocol.messages import Settings
from torchrl_ext.collectors.protocol.pickling import PolicyCopy
from torchrl_ext.collectors.step import Step

_SLOW_FIRST_CALLS = 3  # of each size, with a GPU or torch.compile: they load kernels, compile, and record graphs
_MOST_PADDED_RUNS = 500
_LONGEST_UNCHECKED = 4096  # calls
_AS_IT_IS = nullcontext()


class _SharedDraw(Exception):
    """The policy makes a draw that has no dimension of rows."""


class Batch:
    """Room for the rows of all the workers of one kind. Only the pages that are used take memory."""

    def __init__(self, form: Form, workers: int) -> None:
        self.form, shape = form, form.step.shape
        self.records = np.zeros((workers * shape[0], *shape[1:], form.layout.record_bytes), np.uint8)
        self.arrays = form.views(self.records)
        self.object_outputs = [own.key for own in form.layout.objects if own.key in form.step.outputs]

    def step(self, rows: int) -> Step:
        step = over(self.form.step, {key: array[:rows] for key, array in self.arrays.items()})
        step.sealed = True
        return step

    def gather(self, calls: Sequence[Call]) -> int:
        """Copy these workers' rows in, and return their number."""
        rows = 0
        for call in calls:
            call.place = slice(rows, rows := rows + len(call.records))
            self.records[call.place] = call.records
            for key, value in call.objects.items():
                self.arrays[key][call.place] = value
        return rows

    def scatter(self, calls: Sequence[Call]) -> None:
        for call in calls:
            call.records[...] = self.records[call.place]
            call.objects = {key: self.arrays[key][call.place].copy() for key in self.object_outputs}


@dataclass(eq=False)
class Call:
    """One worker's rows. The results replace them in `records` and `objects`."""

    seat: Seat
    batch: Batch
    records: np.ndarray
    seed: int
    objects: Arrays
    place: slice = field(init=False)  # in the batch
    error: Exception | None = None


class Batcher:
    def __init__(self, seats: Seats, settings: Settings, control: ControlBlock) -> None:
        self._seats, self._settings, self._control = seats, settings, control
        self.noise: NoiseByWorker | None = None  # once the collector has been seeded
        self._runs = Counter[int]()  # of each number of rows
        self._slow_runs = _SLOW_FIRST_CALLS + (settings.compile_policy or {}).get("warmup", 0)

    def _pause(self) -> None:
        """Give the inference process as long as a constructor gets."""
        self._control.enter(Phase.BUILD)

    def first_call(self, seat: Seat, step: Step, seed: int, rehearses: bool) -> None:
        """Alone, because it adds the policy's keys to the step."""
        replica = seat.replica.freeze()() if rehearses else seat.replica
        engine = make_engine(replica.own, replica, step, eager(self._settings), self._pause)
        if rehearses:
            return engine.act(...)
        self._act(engine, replica, [seat], [(step.shape[0], seed)], is_new=True)

    def groups(self, calls: Sequence[Call]) -> list[list[Call]]:
        """Those that can be answered together."""

        def key(call: Call) -> Hashable:
            whole, head = self._seats.acting(call.seat)
            return call if whole.origin.sharing is Sharing.NOTHING or not whole.origin.calls else (call.batch, head)

        return grouped(calls, key)

    def run(self, calls: Sequence[Call]) -> None:
        """An error goes to the workers whose rows cause it. If none does alone, it is raised."""
        replicas = {self._seats.acting(call.seat)[0] for call in calls}
        origins = {replica.origin for replica in replicas}
        sharing = max(Sharing.WHOLE if len(replicas) == 1 else Sharing.HEAD, *(own.sharing for own in origins))
        if len(calls) == 1 or sharing is Sharing.NOTHING:
            return self._one_by_one(calls)
        done = min(origin.shared_calls[sharing] for origin in origins)
        try:
            if _is_checked(done):
                self._check_draws(calls, sharing)
            self._run(calls, sharing)
        except Exception as error:
            self._one_by_one(calls)
            if any(call.error for call in calls):
                return
            draws = isinstance(error, _SharedDraw)
            if done and not draws:
                raise
            reason = str(error) if draws else f"on several workers' rows it raises {error!r:.200}"
            for replica in replicas:
                self._share_less(replica, head_is_fit=sharing is Sharing.WHOLE, reason=reason)
        else:
            for origin in origins:
                origin.shared_calls[sharing] += 1

    def _one_by_one(self, calls: Sequence[Call]) -> None:
        for call in calls:
            try:
                self._run([call], Sharing.WHOLE)
            except Exception as error:
                call.error = error

    def _run(self, calls: Sequence[Call], sharing: Sharing) -> None:
        batch, replica = calls[0].batch, self._seats.acting(calls[0].seat)[sharing]
        rows, parts = batch.gather(calls), [(len(call.records), call.seed) for call in calls]
        self._runs[rows] += 1
        if sharing is Sharing.WHOLE:
            engine = self._engine(replica, batch, rows)
        else:
            engine = self._eager_engine(self._with_tails(replica, calls), replica, batch, rows)
        if padding := engine.step.shape[0] - rows:
            batch.records[rows : rows + padding] = batch.records[0]
            parts.append((padding, 0))
        self._act(engine, replica, [call.seat for call in calls], parts, is_new=self._runs[rows] <= self._slow_runs)
        batch.scatter(calls)

    def _check_draws(self, calls: Sequence[Call], sharing: Sharing) -> None:
        """Try what these workers would share on all their rows and on one's, to find a draw that does not grow."""
        batch, replica = calls[0].batch, self._seats.acting(calls[0].seat)[sharing]

        def draws(some: Sequence[Call]) -> set[tuple[str, int]]:
            rows, own = batch.gather(some), replica.own
            if sharing is Sharing.HEAD:
                own = SharedHead(replica, batch.form.step.outputs, [rows], lambda _: []).as_copy()
            self._control.enter(Phase.BUILD if replica.device else Phase.POLICY)
            return self._seats.generators.draws_in(partial(self._eager_engine(own, replica, batch, rows).act, ...))

        together, rows = draws(calls), sum(len(call.records) for call in calls)
        alone = draws(calls[:1]) if together else set()
        for name, size in together:
            if size % rows or (size and (name, size) in alone):
                raise _SharedDraw(f"workers would share its draw from {name}")

    def _engine(self, replica: Replica, batch: Batch, rows: int) -> Policy:
        """Each size needs a trace of its own, so rare ones are padded to a power of two, where that has no effect."""
        if replica.origin.sharing is Sharing.WHOLE and self._runs[rows] <= _MOST_PADDED_RUNS:
            pure = [
                key for key, own in replica.engines.items() if isinstance(own, TracedPolicy) and own.is_pure_trace()
            ]
            if pure and (batch, rows) not in pure:
                rows = min(1 << (rows - 1).bit_length(), len(batch.records))
        if (batch, rows) not in replica.engines:
            engine = make_engine(replica.own, replica, batch.step(rows), self._settings, self._pause)
            engine.take_over(batch.form.env_keys)
            replica.engines[batch, rows] = engine
        return replica.engines[batch, rows]

    def _eager_engine(self, own: PolicyCopy, replica: Replica, batch: Batch, rows: int) -> Policy:
        engine = make_engine(own, replica, batch.step(rows), eager(self._settings), self._pause)
        engine.take_over(batch.form.env_keys)
        return engine

    def _with_tails(self, head: Replica, calls: Sequence[Call]) -> PolicyCopy:
        rows = [len(call.records) for call in calls]
        draws = 0  # that the head has made

        def tail(i: int) -> list[Any]:
            nonlocal draws
            if self.noise:
                draws = draws if i else self.noise.draws
                self.noise.begin([(rows[i], calls[i].seed)], head.device, draws)
            return calls[i].seat.replica.stages()[1]

        return SharedHead(head, calls[0].batch.form.step.outputs, rows, tail).as_copy()

    def _act(
        self, engine: Policy, replica: Replica, seats: list[Seat], parts: list[tuple[int, int]], is_new: bool
    ) -> None:
        origin, compiles = replica.origin, self._settings.compile_policy is not None
        checks = _is_checked(origin.calls) and origin.sharing is not Sharing.NOTHING
        noise = None if compiles else self.noise  # torch.compile gives up under a dispatch mode
        with self._looking_for_memory(replica, seats) if checks else _AS_IT_IS:
            self._control.enter(Phase.BUILD if is_new and (compiles or replica.device) else Phase.POLICY)
            if noise:
                noise.begin(parts, replica.device)
            with noise or _AS_IT_IS:
                engine.act(...)
        origin.calls += 1

    @contextmanager
    def _looking_for_memory(self, replica: Replica, seats: list[Seat]) -> Iterator[None]:
        """If the call changes the policy's tensors, each worker gets a replica of its own."""
        origin, own = replica.origin, replica.own
        self._pause()
        if any(map(is_lazy, replica.weights.values())):  # this call makes them
            yield
            return
        others = [seat for seat in self._seats.by_serial.values() if seat.replica is replica and seat not in seats]
        unused = replica.freeze() if others and not origin.calls else None
        whole, head = Memory([own.policy, own.module]), Memory(replica.stages()[0])
        yield
        self._pause()
        if not whole.changed() or (origin.remembers and not head.changed()):
            return
        self._share_less(replica, head_is_fit=not head.changed(), reason="it keeps tensors from call to call")
        origin.remembers = True
        if unused:
            for seat in others:
                seat.replica = unused()
        self._seats.regroup()

    def _share_less(self, replica: Replica, head_is_fit: bool, reason: str) -> None:
        origin = replica.origin
        sharing = Sharing.HEAD if head_is_fit and replica.stages()[0] else Sharing.NOTHING
        if sharing > origin.sharing:
            origin.sharing, origin.reason = sharing, reason
            self._seats.regroup()
            if sharing is Sharing.NOTHING:
                logging.getLogger("torchrl_ext").warning(
                    "batched_inference calls the policy for each worker: %s", reason
                )


def _is_checked(calls: int) -> bool:
    """Whether the call after so many is looked into: the first, and then ever fewer."""
    return calls & (calls - 1) == 0 or calls % _LONGEST_UNCHECKED == 0
