"""All the workers of a collector: start them, collect their rows, ask them things, and notice their failures."""

from __future__ import annotations

import logging
import pickle
import threading
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import cloudpickle
import numpy as np

from torchrl_ext.collectors.output.block import Row
from torchrl_ext.collectors.parent.row import RowSlot
from torchrl_ext.collectors.parent.rule import BatchRule
from torchrl_ext.collectors.protocol import control as c
from torchrl_ext.collectors.protocol.channel import Backend, WorkerHandle
from torchrl_ext.collectors.protocol.messages import Example, Failure, Reply, Request, WorkerError, WorkerSpec

logger = logging.getLogger("torchrl_ext")

MAX_RESTARTS = 5  # in a row, each failing before it has filled a row or finished an episode
SILENCE_LOGGED_S = 60.0
_LEAST_BUILD_TIMEOUT_S = 60.0  # a constructor imports and loads things, which a step does not
_RESET_CHECK_S = 0.01

Place = tuple[int, int]  # a worker, and which of its copies: 0, or a spare


class WorkerPool:
    def __init__(self, backend: Backend, restart: bool) -> None:
        self.backend, self.restart = backend, restart
        self.slots: list[RowSlot] = []
        self.handles: list[WorkerHandle] = []
        self.lock = threading.RLock()  # held to replace a worker, or to change its weights
        self.closed = False
        self.seed: int | None = None
        self._history: dict[int, dict[Hashable, Request]] = {}
        self._logged: dict[int, int] = {}

    def start(self, specs: Sequence[Sequence[WorkerSpec]], rejoin: bool) -> None:
        """Returns when every env is built. `specs[i]` has worker i's spec and those of its spares."""
        self.settings = specs[0][0].settings
        for index, own in enumerate(specs):
            for spec in own:
                self.handles.append(self.backend.start(spec))
            self.slots.append(RowSlot(index, self.handles[-len(own) :], rejoin))
        while not all(handle.hello for handle in self.handles):
            self.wait()
        for slot in self.slots:
            assert slot.handles[0].hello
            slot.introduce(slot.handles[0].hello)
        self.length = max(slot.hello.length for slot in self.slots)
        if self.settings.rows_may_be_short and len({slot.hello.env_layout for slot in self.slots}) > 1:
            # Unlike envs cannot lend each other a step for a row that is still in its first reset.
            examples = self.ask(dict.fromkeys(self.places(spares=False), Request("example")))
            for (worker, _), example in examples.items():
                self.slots[worker].example = example

    def stop(self, timeout: float = 5.0) -> None:
        if not self.closed:
            self.closed = True
            for slot in self.slots:
                slot.halt()
            self.backend.stop(self.handles, timeout)
            for slot in self.slots:
                slot.release()

    # Rows.

    def collect(self, rule: BatchRule, random: bool) -> list[Row]:
        slots = self.slots
        for slot in slots:
            slot.open(slot.hello.length, random, rule.min_steps)
        while True:
            self.wait(_RESET_CHECK_S if rule.wait_reset or not all(slot.active for slot in slots) else None)
            for slot in slots:
                slot.update()
            if rule(slots) and all(self._can_show(slot) for slot in slots):
                break
        cut_short = [slot.active for slot in slots if slot.active and not slot.full()]
        for slot in slots:
            slot.halt()
        self.backend.settle(cut_short)
        frames = [slot.tally.frames for slot in slots]
        taken = [slot.take() for slot in slots]
        for slot, before in zip(slots, frames):
            slot.tally.bubble_frames += self.length * slot.envs - (slot.tally.frames - before)
        return [self.row(slot, *own) for slot, own in zip(slots, taken)]

    def row(self, slot: RowSlot, spans: list[Any], needs_filler: bool) -> Row:
        index, shape = slot.index, slot.hello.shape
        if slot.latest:
            return Row(index, slot.latest.ring.layout, shape, spans, slot.latest.last() if needs_filler else None)
        # No step yet: repeat the worker's first observation, or else a step of a worker with a like env.
        example = self._example(slot)
        twin = next((other.latest for other in self._twins(slot) if other.latest), None)
        if twin and not (example and example.layout == twin.ring.layout):
            return Row(index, twin.ring.layout, shape, [], twin.last())
        assert example
        return Row(index, example.layout, shape, [], example.arrays)

    def _example(self, slot: RowSlot) -> Example | None:
        examples = [*(handle.example for handle in slot.handles), slot.example]
        return next(filter(None, examples), None)

    def _twins(self, slot: RowSlot) -> Iterable[RowSlot]:
        like = slot.hello.shape, slot.hello.env_layout
        return (other for other in self.slots if (other.hello.shape, other.hello.env_layout) == like)

    def _can_show(self, slot: RowSlot) -> bool:
        """Whether the keys of this slot's row are known."""
        if slot.latest or slot.frames() or self._example(slot):
            return True
        return any(other.latest or other.frames() for other in self._twins(slot))

    def abandon_episodes(self, workers: Iterable[int]) -> None:
        for worker in workers:
            for handle in self.slots[worker].handles:
                handle.words[c.RESETS] += 1
                handle.wake()

    # Requests.

    def ask(self, requests: Mapping[Place, Request], remember: Hashable = None) -> dict[Place, Any]:
        """The workers' answers. A restarted worker gets the latest request of each name to `remember` again."""
        pickled = {place: cloudpickle.dumps(request) for place, request in requests.items()}
        asked: dict[Place, WorkerHandle] = {}
        while True:
            handles = {(worker, copy): self.slots[worker].handles[copy] for worker, copy in requests}
            for place, handle in handles.items():
                if handle.hello and asked.get(place) is not handle:
                    asked[place] = handle
                    handle.request(pickled[place])
            if asked == handles and all(handle.answers == handle.words[c.REQUESTS_SENT] for handle in handles.values()):
                break
            self.wait()
        for place, handle in handles.items():
            if remember and self.restart and isinstance(handle.answer, Reply):
                history = self._history.setdefault(handle.spec.serial, {})
                history.pop(remember, None)
                history[remember] = requests[place]
        return {place: _unwrap(handle) for place, handle in handles.items()}

    def places(self, spares: bool = True) -> list[Place]:
        """Every worker, and then their spares."""
        copies = len(self.slots[0].handles) if spares else 1
        return [(worker, copy) for copy in range(copies) for worker in range(len(self.slots))]

    # Failures.

    def wait(self, timeout: float | None = None) -> None:
        """Wait for news from any worker, and deal with failures."""
        self.backend.wait(self.handles, timeout or min(0.25, (self.settings.timeout or 1) / 4))
        for handle in list(self.handles):
            if handle.failure or self._timed_out(handle):
                self._fail(handle)

    def _timed_out(self, handle: WorkerHandle) -> bool:
        words, timeout = handle.words, self.settings.timeout
        phase = words[c.PHASE]
        if phase == c.IDLE and not handle.unresponsive():
            return False
        since = max(words[c.SINCE], words[c.BEAT])
        silent = (handle.now() - since) / 1e9
        if timeout and phase not in (c.POLICY, c.WRITE):
            timeout = max(timeout, _LEAST_BUILD_TIMEOUT_S) if phase == c.BUILD else timeout
            if silent > timeout:
                handle.failure = Failure(c.PHASES[phase], f"timed out after {timeout:g} s")
        elif silent > SILENCE_LOGGED_S and abs(self._logged.get(handle.spec.serial, 0) - since) > 1e9:
            self._logged[handle.spec.serial] = since
            logger.warning("worker %d has been in its %s for %.0f s", handle.spec.worker, c.PHASES[phase], silent)
        return handle.failure is not None

    def _fail(self, handle: WorkerHandle) -> None:
        assert handle.failure
        spec, words = handle.spec, handle.words
        worked = words[c.FINISHED] or (handle.hello and handle.control.produced.max() >= handle.hello.length)
        failures = 1 if worked else handle.failures_before + 1
        if not self.restart or failures > MAX_RESTARTS:
            note = f" (restarted {MAX_RESTARTS} times without progress)" if self.restart else ""
            raise _error(handle, handle.failure, note) from handle.cause
        logger.warning("restarting %s", _error(handle, handle.failure))
        history = list(self._history.get(spec.serial, {}).values())
        if self.seed is not None:
            seed = np.random.SeedSequence([self.seed, spec.serial, spec.restarts + 1]).generate_state(1)
            history.append(Request("seed", (int(seed[0]), False)))
        with self.lock:
            self.backend.stop([handle], 1.0 if handle.failure.traceback else 0)
            self.handles.remove(handle)
            spec = replace(spec, restarts=spec.restarts + 1, history=tuple(history))
            new = self.backend.start(spec)
            new.failures_before = failures
            new.words[c.FIRST_EPISODE] = words[c.FIRST_EPISODE] + words[c.STARTED]
            for word in (c.REGION, c.VERSION, c.WEIGHTS_ID):
                new.words[word] = words[word]
            self.handles.append(new)
            self.slots[spec.worker].replace(handle, new)
            new.wake()


def _error(handle: WorkerHandle, failure: Failure, note: str = "") -> WorkerError:
    worker = handle.spec.worker
    where = "while idle" if failure.phase == "idle" else f"in its {failure.phase}"
    message = f"worker {worker} failed {where}{note}: {failure.summary}\n\n{failure.traceback}".rstrip()
    return WorkerError(message, worker, failure.phase)


def _unwrap(handle: WorkerHandle) -> Any:
    answer = handle.answer
    if isinstance(answer, Reply):
        return pickle.loads(answer.value)
    assert answer
    if answer.summary.startswith("AttributeError"):
        raise _MissingAttribute(str(_error(handle, answer)), handle.spec.worker, answer.phase)
    raise _error(handle, answer)


class _MissingAttribute(WorkerError, AttributeError):
    """What callers of TorchRL's `getattr_env` catch."""
