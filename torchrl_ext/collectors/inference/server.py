"""The inference process: its loop, and the requests of the workers and the parent."""

from __future__ import annotations

import pickle
import select
import socket
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from types import SimpleNamespace
from typing import Any

import cloudpickle
import numpy as np
import torch
from torchrl.data import Bounded, Composite
from torchrl.envs import set_exploration_type
from torchrl.modules import AdditiveGaussianModule, RandomPolicy, set_exploration_modules_spec_from_env

from torchrl_ext._private import fetched, resolve
from torchrl_ext.collectors.inference.calls import Batch, Batcher, Call
from torchrl_ext.collectors.inference.client import Needs
from torchrl_ext.collectors.inference.link import Form, Link
from torchrl_ext.collectors.inference.noise import NoiseByWorker
from torchrl_ext.collectors.inference.replica import Replica
from torchrl_ext.collectors.inference.seats import Seat, Seats
from torchrl_ext.collectors.policies.base import load_into, seed_generators
from torchrl_ext.collectors.protocol.channel import ParentChannel
from torchrl_ext.collectors.protocol.control import ControlBlock, Offer, Phase
from torchrl_ext.collectors.protocol.messages import Failure, Reply, Request, WorkerSpec, describe
from torchrl_ext.collectors.protocol.options import apply_options
from torchrl_ext.collectors.step import Step

_DESCRIBE_EVERY = 32  # answers to a worker


@dataclass(eq=False)
class _Worker:
    link: Link
    control: ControlBlock
    seat: Seat = None  # type: ignore[assignment]  # from its first request on
    batch: Batch = None  # type: ignore[assignment]  # these two from its first call on
    records: np.ndarray = None  # type: ignore[assignment]
    answers: int = 0


class InferenceServer:
    """It waits for no worker: whichever have asked when a call ends make the next."""

    def __init__(self, spec: WorkerSpec, channel: ParentChannel) -> None:
        self._channel, self._control, self._door = channel, channel.control, socket.socket(fileno=channel.door)
        self._seats = Seats(spec.served or {}, channel.weight_store)
        self._batcher = Batcher(self._seats, spec.settings, self._control)
        self._workers: dict[int, _Worker] = {}  # by their sockets' descriptors
        self._batches: dict[Any, Batch] = {}
        self._answered = 0
        self._poll = select.poll()
        for fd in (self._door.fileno(), channel.woken):
            self._poll.register(fd, select.POLLIN)
        for request in spec.history:
            getattr(self, request.method)(*request.args)
        for seat in self._seats.by_serial.values():
            self._seats.attend(seat, None)

    def run(self) -> None:
        control = self._control
        while True:
            control.enter(Phase.IDLE)
            ready = [fd for fd, _ in self._poll.poll()]
            control.enter(Phase.CALL)
            if self._channel.woken in ready:
                self._channel.sleep()
                orders = control.read_orders()
                if orders.close:
                    return
                while self._answered < orders.requests:
                    self._answer_parent()
            if self._door.fileno() in ready:
                self._admit()
            self._answer_workers([self._workers[fd] for fd in ready if fd in self._workers])

    def _admit(self) -> None:
        connection, records, notes, control = socket.recv_fds(self._door, 1, 4)[1]
        self._workers[connection] = _Worker(
            Link(socket.socket(fileno=connection), records, notes), ControlBlock(control)
        )
        self._poll.register(connection, select.POLLIN)

    def _answer_workers(self, workers: list[_Worker]) -> None:
        calls: dict[Call, _Worker] = {}
        for worker in workers:
            try:
                rows, seed, note = worker.link.receive()
            except ConnectionError:
                self._poll.unregister(worker.link.socket)
                self._workers.pop(worker.link.socket.fileno()).link.close()
                if worker.seat and worker.seat.control is worker.control:
                    self._seats.attend(worker.seat, None)
                continue
            if rows:
                calls[Call(worker.seat, worker.batch, worker.records[:rows], seed, note or {})] = worker
            else:
                self._answer_request(worker, note)
        if any(call.seat.has_news() for call in calls):
            self._take_weights()
        for group in self._batcher.groups(list(calls)):
            self._batcher.run(group)
            for call in group:
                self._answer_call(calls[call], call)
            for call in group:
                if call.error and (call.seat.replica.origin.remembers or call.seat.replica.device):
                    raise call.error  # it may have left the policy or the device broken

    def _take_weights(self) -> None:
        self._control.enter(Phase.BUILD)  # a large update, or a copy of the policy, takes longer than a call
        self._seats.take_weights()
        self._control.enter(Phase.CALL)

    def _answer_call(self, worker: _Worker, call: Call) -> None:
        note: Any = None
        describes, worker.answers = worker.answers % _DESCRIBE_EVERY == 0, worker.answers + 1
        if call.error:
            note = describe(call.error, Phase.POLICY)
        elif call.objects or describes:
            note = self._describe(call.seat) if describes else None, call.objects
        try:  # noqa: SIM105  (`suppress` would cost as much as sending)
            worker.link.send(0, call.seat.version, note)
        except ConnectionError:
            pass

    def _describe(self, seat: Seat) -> str:
        heads = {self._seats.acting(own)[1] for own in self._seats.by_serial.values() if own.replica.origin.calls}
        whole = self._seats.acting(seat)[0]
        return whole.describe() + (
            f" ({len(heads)} unlike policies)" if len(heads) > 1 and not whole.origin.reason else ""
        )

    def _answer_request(self, worker: _Worker, request: Request) -> None:
        self._take_weights()
        try:
            answer = getattr(self, request.method)(worker, *request.args)
        except Exception as error:
            answer = describe(error, Phase.CALL)
        with suppress(ConnectionError):
            worker.link.send(0, 0, answer)

    def _answer_parent(self) -> None:
        self._answered += 1
        self._take_weights()
        answer: Reply | Failure
        try:
            request: Request = cloudpickle.loads(self._channel.receive())
            answer = Reply(cloudpickle.dumps(getattr(self, request.method)(*request.args)))
        except Exception as error:
            answer = describe(error, Phase.CALL, fatal=False)
        self._channel.send(answer)

    # The parent's requests.

    def resume(self, offers: dict[int, Offer]) -> None:
        """After a restart, the weights come before the calls that are repeated."""
        self._seats.load({self._seats.by_serial[serial]: own for serial, own in offers.items() if own.region >= 0})

    def lookup(self, path: str, calls: dict[int, bytes | None]) -> list[Any]:
        """Read or call "policy.…" for the workers with these serials. Each call is pickled on its own."""
        seats = [self._seats.by_serial[serial] for serial in calls]

        def find(replica: Replica) -> Any:
            return resolve(SimpleNamespace(policy=replica.own.policy), path)

        def call(replica: Replica, pickled: bytes) -> Any:
            args, kwargs = pickle.loads(pickled)
            return find(replica)(*args, **kwargs)

        if None in calls.values():
            return [fetched(find(seat.replica)) for seat in seats]
        return self._seats.change(seats, [own or b"" for own in calls.values()], call)

    def load_weights(self, weights: dict[int, bytes]) -> list[None]:
        """Pickled weights that are each worker's own, and in no snapshot."""
        seats = [self._seats.by_serial[serial] for serial in weights]
        return self._seats.change(
            seats, list(weights.values()), lambda replica, own: load_into(replica.own.module, pickle.loads(own))
        )

    # A worker's requests.

    def join(self, worker: _Worker, serial: int) -> Any:
        """What the worker has in the policy's place. Random actions are its own to draw."""
        worker.seat = self._seats.by_serial[serial]
        policy = worker.seat.replica.own.policy
        return policy if policy is None or type(policy) is RandomPolicy else Needs(policy)

    def serve(self, worker: _Worker, action_spec: Any) -> None:
        """From now on, this process takes the worker's weights."""
        seat = worker.seat
        self._seats.attend(seat, worker.control)
        if any(
            isinstance(own, AdditiveGaussianModule) and own.spec is None for own in seat.replica.own.module.modules()
        ):
            self._seats.change(
                [seat], [pickle.dumps(_described(action_spec))], lambda replica, _: _give_spec(replica, action_spec)
            )

    def inspect(self, worker: _Worker, function: Callable[..., Any], args: tuple[Any, ...]) -> Any:
        return function(worker.seat.replica.own.module, *args)

    def first_call(self, worker: _Worker, step: Step, seed: int, rehearses: bool) -> tuple[Step, int, str]:
        seat = worker.seat
        self._batcher.first_call(seat, step, seed, rehearses)
        return step, seat.version, self._describe(seat)

    def use_form(self, worker: _Worker, form: Form) -> None:
        if form.kind not in self._batches:
            self._batches[form.kind] = Batch(form, len(self._seats.by_serial))
        worker.batch, worker.records = self._batches[form.kind], worker.link.map_records(form)

    def seed(self, _: _Worker, seed: int) -> None:
        seed_generators(seed, own_process=True)
        for replica in self._seats.replicas():
            replica.engines, replica.family = {}, None

    def repeat_noise(self, _: _Worker) -> None:
        self._batcher.noise = self._batcher.noise or NoiseByWorker()

    def set_exploration_type(self, _: _Worker, mode: Any) -> None:
        set_exploration_type(mode).__enter__()
        for replica in self._seats.replicas():
            replica.refresh()


def _described(spec: Any) -> Any:
    """Equal for equal specs, which their pickles are not."""
    parts = spec.values(True, True) if isinstance(spec, Composite) else [spec]
    return str(spec), [(own.low.tolist(), own.high.tolist()) for own in parts if isinstance(own, Bounded)]


def _give_spec(replica: Replica, spec: Any) -> None:
    specs = SimpleNamespace(action_spec_unbatched=spec.to(replica.device or "cpu"))
    set_exploration_modules_spec_from_env(replica.own.module, specs)


def serve(pickled_spec: bytearray, channel: ParentChannel) -> None:
    """Run the inference process until it is closed or fails. It keeps no pickle of the policy."""
    try:
        spec: WorkerSpec = cloudpickle.loads(pickled_spec)
        pickled_spec.clear()
        settings = spec.settings
        torch.set_num_threads(settings.threads)
        apply_options(settings.options)
        seed_generators(None, own_process=True)
        with torch.no_grad(), set_exploration_type(settings.exploration_type):
            if settings.init_fn:
                settings.init_fn()
            server = InferenceServer(spec, channel)
            spec = replace(spec, served=None)
            server.run()
    except BaseException as error:
        if not channel.control.closing:
            channel.send(describe(error, channel.control.phase))
