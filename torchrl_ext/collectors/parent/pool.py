"""All the workers of a collector: start them, ask them things, restart them and end them."""

from __future__ import annotations

import pickle
import threading
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from torchrl_ext import _signals as signals
from torchrl_ext.collectors.parent.row import RowSlot
from torchrl_ext.collectors.parent.timeouts import Timeouts, logger
from torchrl_ext.collectors.protocol.channel import Backend, WorkerHandle
from torchrl_ext.collectors.protocol.control import Mode, Phase
from torchrl_ext.collectors.protocol.devices import CPU
from torchrl_ext.collectors.protocol.messages import (
    INFERENCE,
    Failure,
    PolicySource,
    Reply,
    Request,
    Settings,
    WorkerError,
    WorkerSpec,
)
from torchrl_ext.collectors.protocol.pickling import PolicyCopy, dumps_for

MAX_RESTARTS = 5  # in a row, each failing before it has delivered a row or an episode

Place = tuple[int, int]  # a worker, and which of its copies: 0, or a spare
_INFERENCE: Place = INFERENCE, 0


class WorkerPool:
    """`wait` is the one place where the parent blocks. All is whole there, so signal handlers run in it."""

    def __init__(self, backend: Backend, settings: Settings, restart: bool) -> None:
        self.backend, self.settings, self.restart = backend, settings, restart
        self.slots: list[RowSlot] = []
        self.handles: list[WorkerHandle] = []
        self.inference: WorkerHandle | None = None  # with `batched_inference`, the process that has the policy
        self._frames_at_inference_start = 0
        self.lock = threading.RLock()  # held briefly, to change or read the slots, the handles or their weights
        self.closed = False
        self.failed = False  # it cannot go on, and has raised why
        self.seed: int | None = None
        self._timeouts = Timeouts(settings.timeout)
        self._history: dict[int, dict[Hashable, Request]] = {}  # what each worker's successor has to repeat

    def start(self, specs: Sequence[Sequence[WorkerSpec]], rejoin: bool) -> None:
        """Returns when every env is built. `specs[i]` has worker i's spec and those of its spares."""
        every = [spec for own in specs for spec in own]
        if self.settings.batched_inference and any(spec.policy or spec.make_policy for spec in every):
            self.inference = self.backend.start(_inference_spec(every))
            specs = [[replace(spec, policy=None, make_policy=None) for spec in own] for own in specs]
        for index, own in enumerate(specs):
            for spec in own:
                self.handles.append(self.backend.start(spec))
            self.slots.append(RowSlot(index, self.handles[-len(own) :], rejoin))
        while not all(handle.hello for handle in self.handles):
            self.wait()
        for slot in self.slots:
            slot.introduce()
        if self.settings.rows_may_be_short and len({slot.hello.env_layout for slot in self.slots}) > 1:
            # Unlike envs cannot lend each other a step for a row that is still in its first reset.
            examples = self.ask(dict.fromkeys(self.places(spares=False), Request("example")))
            for (worker, _), example in examples.items():
                self.slots[worker].example = example

    def stop(self, timeout: float) -> None:
        if self.closed:
            return
        self.closed = True
        self._timeouts.stop()
        for slot in self.slots:
            slot.halt()
        try:
            self.backend.stop(self._processes(), timeout)
        finally:
            with self.lock:
                for slot in self.slots:
                    slot.release()
                for handle in self._processes():
                    handle.ring = None
                    handle.control.release()
                self.backend.close()

    def _processes(self) -> list[WorkerHandle]:
        return [*self.handles, self.inference] if self.inference else list(self.handles)

    def _handle(self, place: Place) -> WorkerHandle:
        return self.inference if self.inference and place == _INFERENCE else self.slots[place[0]].handles[place[1]]

    def check_open(self) -> None:
        if self.closed or self.backend.interrupted:
            raise RuntimeError("the collector has been shut down")

    def frames(self) -> int:
        """Frames that have reached a batch or the replay."""
        with self.lock:
            return sum(slot.delivered() for slot in self.slots)

    def abandon_episodes(self, workers: Iterable[int]) -> None:
        for worker in workers:
            for handle in self.slots[worker].handles:
                handle.control.abandon_episodes()
                handle.wake()

    # Requests.

    def ask(self, requests: Mapping[Place, Request], remember: Hashable = None) -> dict[Place, Any]:
        """The workers' answers. A restarted worker gets the latest request of each name to `remember` again."""
        if self.inference and requests and all(map(_is_for_inference, requests.values())):
            return self._ask_inference(requests, remember)
        return self._ask(requests, remember)

    def _ask_inference(self, requests: Mapping[Place, Request], remember: Hashable) -> dict[Place, Any]:
        """All in one request, so that it sees which workers get the same call."""
        assert self.inference and self.inference.spec.served
        calls, sources = {}, self.inference.spec.served
        for place, request in requests.items():
            path, call = request.args if request.method == "lookup" else (None, request.args[0])
            serial = self._handle(place).spec.serial
            calls[serial] = call and dumps_for(
                call, sources[serial].device or (CPU if sources[serial].packed else None)
            )
        joint = Request(request.method, (path, calls) if path else (calls,))
        found = self._ask({_INFERENCE: joint}, remember)[_INFERENCE]
        return {place: [value] for place, value in zip(requests, found)}

    def _ask(self, requests: Mapping[Place, Request], remember: Hashable) -> dict[Place, Any]:
        pickled = {place: _pickled(request, self._handle(place).spec) for place, request in requests.items()}
        asked: dict[Place, tuple[WorkerHandle, int]] = {}
        try:
            while not self._ask_current_workers(pickled, asked):
                self.wait()
        finally:
            answers = {place: handle.answers.pop(number) for place, (handle, number) in asked.items()}
            for place, answer in answers.items() if remember and self.restart else ():
                if not isinstance(answer, Failure):  # if the wait was interrupted, the worker still does it
                    history = self._history.setdefault(asked[place][0].spec.serial, {})
                    history.pop(remember, None)
                    history[remember] = requests[place]
        return {place: _unwrap(asked[place][0].spec, answers[place]) for place in requests}

    def _ask_current_workers(self, pickled: dict[Place, bytes], asked: dict[Place, tuple[WorkerHandle, int]]) -> bool:
        """Send each request that the worker in its place has not had. Returns whether all are answered."""
        answered = True
        for place, request in pickled.items():
            handle = self._handle(place)
            known, number = asked.get(place, (None, 0))
            if known is not handle and (handle.hello or handle is self.inference):
                known, number = asked[place] = handle, handle.request(request)
            answered &= known is handle and handle.answers[number] is not None
        return answered

    def places(self, spares: bool = True) -> list[Place]:
        """Every worker, and then their spares."""
        copies = len(self.slots[0].handles) if spares else 1
        return [(worker, copy) for copy in range(copies) for worker in range(len(self.slots))]

    # Waiting, and failures.

    def wait(self, timeout: float | None = None) -> None:
        """Wait for news from any worker, and deal with failures."""
        self.check_open()
        try:
            handles = self._processes()
            self.backend.wait(handles, timeout or self._timeouts.check_every)
            for handle in handles:
                self._timeouts.check(handle)
                if handle.failure:
                    self._replace(handle, handle.failure)
        except Exception:
            self.failed = True
            raise
        signals.let_in()
        self.check_open()

    def _replace(self, old: WorkerHandle, failure: Failure) -> None:
        spec = old.spec
        if not self.restart or (failure.phase is Phase.WRITE and failure.traceback):  # the replay's, not the worker's
            raise _error(spec, failure) from old.cause
        failures = 1 if self._has_worked(old) else old.failures_before + 1
        if failures > MAX_RESTARTS:
            raise _error(spec, failure, f" (restarted {MAX_RESTARTS} times without progress)") from old.cause
        logger.warning("restarting %s", _error(spec, failure))
        history = list(self._history.get(spec.serial, {}).values())
        if spec.served:
            with self.lock:
                history.insert(0, Request("resume", ({own.spec.serial: own.control.offered for own in self.handles},)))
        elif self.seed is not None:
            seed = np.random.SeedSequence([self.seed, spec.serial, spec.restarts + 1]).generate_state(1)
            history.append(Request("seed", (int(seed[0]), False)))
        self.backend.stop([old], 1.0 if failure.traceback else 0)
        new = self.backend.start(replace(spec, restarts=spec.restarts + 1, history=tuple(history)))
        new.failures_before = failures
        if spec.served:
            self.inference, self._frames_at_inference_start = new, self.frames()
            old.control.release()
            return
        with self.lock:
            new.control.succeed(old.control)
            self.handles[self.handles.index(old)] = new
            self.slots[spec.worker].replace(old, new)
        new.wake()

    def _has_worked(self, handle: WorkerHandle) -> bool:
        if handle is self.inference:
            return self.frames() > self._frames_at_inference_start
        control = handle.control
        steps = control.produced() if self.slots[:1] and self.slots[0].mode is Mode.RELAYED else control.saved()
        return bool(handle.hello and steps.any() and (control.episodes_ended or steps.max() >= handle.hello.length))


def _inference_spec(specs: Sequence[WorkerSpec]) -> WorkerSpec:
    sources: dict[Hashable, PolicySource] = {}
    served = {}
    for spec in specs:
        assert not isinstance(spec.policy, PolicyCopy)
        source = PolicySource(spec.policy, spec.make_policy, spec.policy_device)
        served[spec.serial] = sources.setdefault((id(source.packed), id(source.factory), source.device), source)
    settings = replace(specs[0].settings, pre_collect_hook=None, post_collect_hook=None)
    unused: dict[str, Any] = dict.fromkeys(("make_env", "env_kwargs", "policy", "make_policy", "feed", "gym_registry"))
    return replace(specs[0], worker=INFERENCE, serial=INFERENCE, settings=settings, served=served, **unused)


def _is_for_policy(request: Request) -> bool:
    return request.method == "lookup" and request.args[0].startswith("policy")


def _is_for_inference(request: Request) -> bool:
    return request.method == "load_weights" or _is_for_policy(request)


def _pickled(request: Request, spec: WorkerSpec) -> bytes:
    """Its GPU tensors arrive on the device of what they are for."""
    if _is_for_policy(request) and not spec.settings.in_place:
        return dumps_for(request, spec.policy_device or (CPU if spec.policy else None))
    return dumps_for(request, spec.env_device)


def _error(spec: WorkerSpec, failure: Failure, note: str = "") -> WorkerError:
    where = "while idle" if failure.phase is Phase.IDLE else f"in its {failure.phase.label}"
    message = f"{spec.name} failed {where}{note}: {failure.summary}\n\n{failure.traceback}".rstrip()
    return WorkerError(message, None if spec.served else spec.worker, failure.phase.label)


def _unwrap(spec: WorkerSpec, answer: Reply | Failure | None) -> Any:
    if isinstance(answer, Reply):
        return pickle.loads(answer.value)
    assert answer
    error = _error(spec, answer)
    if answer.summary.startswith("AttributeError"):
        raise _MissingAttribute(str(error), error.worker, error.phase)
    raise error


class _MissingAttribute(WorkerError, AttributeError):
    """What callers of TorchRL's `getattr_env` catch."""
