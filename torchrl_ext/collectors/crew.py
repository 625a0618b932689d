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

from torchrl_ext.collectors import panel as p
from torchrl_ext.collectors.backends.base import Backend, Link
from torchrl_ext.collectors.block import Row
from torchrl_ext.collectors.due import Due
from torchrl_ext.collectors.job import Example, Failure, Job, Reply, Request, WorkerError
from torchrl_ext.collectors.seat import Seat

logger = logging.getLogger("torchrl_ext")

MAX_RESTARTS = 5  # in a row, each failing before it has filled a row or finished an episode
SILENCE_LOGGED_S = 60.0
_LEAST_BUILD_TIMEOUT_S = 60.0  # a constructor imports and loads things, which a step does not
_RESET_CHECK_S = 0.01

Place = tuple[int, int]  # a worker, and which of its copies: 0, or a spare


class Crew:
    def __init__(self, backend: Backend, restart: bool) -> None:
        self.backend, self.restart = backend, restart
        self.seats: list[Seat] = []
        self.links: list[Link] = []
        self.lock = threading.RLock()  # held to replace a worker, or to change its weights
        self.closed = False
        self.seed: int | None = None
        self._history: dict[int, dict[Hashable, Request]] = {}
        self._logged: dict[int, int] = {}

    def start(self, jobs: Sequence[Sequence[Job]], rejoin: bool) -> None:
        """Returns when every env is built. `jobs[i]` has worker i's job and those of its spares."""
        self.settings = jobs[0][0].settings
        for index, own in enumerate(jobs):
            for job in own:
                self.links.append(self.backend.start(job))
            self.seats.append(Seat(index, self.links[-len(own) :], rejoin))
        while not all(link.hello for link in self.links):
            self.wait()
        for seat in self.seats:
            assert seat.links[0].hello
            seat.introduce(seat.links[0].hello)
        self.length = max(seat.hello.length for seat in self.seats)
        if self.settings.preempted and len({seat.hello.env_layout for seat in self.seats}) > 1:
            # Unlike envs cannot lend each other a step for a row that is still in its first reset.
            examples = self.ask(dict.fromkeys(self.places(spares=False), Request("example")))
            for (worker, _), example in examples.items():
                self.seats[worker].example = example

    def stop(self, timeout: float = 5.0) -> None:
        if not self.closed:
            self.closed = True
            for seat in self.seats:
                seat.halt()
            self.backend.stop(self.links, timeout)
            for seat in self.seats:
                seat.release()

    # Rows.

    def collect(self, due: Due, random: bool) -> list[Row]:
        seats = self.seats
        for seat in seats:
            seat.open(seat.hello.length, random, due.min_steps)
        while True:
            self.wait(_RESET_CHECK_S if due.wait_reset or not all(seat.active for seat in seats) else None)
            for seat in seats:
                seat.update()
            if due(seats) and all(self._can_show(seat) for seat in seats):
                break
        cut_short = [seat.active for seat in seats if seat.active and not seat.full()]
        for seat in seats:
            seat.halt()
        self.backend.settle(cut_short)
        frames = [seat.tally.frames for seat in seats]
        taken = [seat.take() for seat in seats]
        for seat, before in zip(seats, frames):
            seat.tally.bubble_frames += self.length * seat.envs - (seat.tally.frames - before)
        return [self.row(seat, *own) for seat, own in zip(seats, taken)]

    def row(self, seat: Seat, spans: list[Any], needs_filler: bool) -> Row:
        index, shape = seat.index, seat.hello.shape
        if seat.latest:
            return Row(index, seat.latest.ring.layout, shape, spans, seat.latest.last() if needs_filler else None)
        # No step yet: repeat the worker's first observation, or else a step of a worker with a like env.
        example = self._example(seat)
        twin = next((other.latest for other in self._twins(seat) if other.latest), None)
        if twin and not (example and example.layout == twin.ring.layout):
            return Row(index, twin.ring.layout, shape, [], twin.last())
        assert example
        return Row(index, example.layout, shape, [], example.arrays)

    def _example(self, seat: Seat) -> Example | None:
        examples = [*(link.example for link in seat.links), seat.example]
        return next(filter(None, examples), None)

    def _twins(self, seat: Seat) -> Iterable[Seat]:
        like = seat.hello.shape, seat.hello.env_layout
        return (other for other in self.seats if (other.hello.shape, other.hello.env_layout) == like)

    def _can_show(self, seat: Seat) -> bool:
        """Whether the keys of this seat's row are known."""
        if seat.latest or seat.frames() or self._example(seat):
            return True
        return any(other.latest or other.frames() for other in self._twins(seat))

    def abandon_episodes(self, workers: Iterable[int]) -> None:
        for worker in workers:
            for link in self.seats[worker].links:
                link.words[p.RESETS] += 1
                link.wake()

    # Requests.

    def ask(self, requests: Mapping[Place, Request], remember: Hashable = None) -> dict[Place, Any]:
        """The workers' answers. A restarted worker gets the latest request of each name to `remember` again."""
        pickled = {place: cloudpickle.dumps(request) for place, request in requests.items()}
        asked: dict[Place, Link] = {}
        while True:
            links = {(worker, copy): self.seats[worker].links[copy] for worker, copy in requests}
            for place, link in links.items():
                if link.hello and asked.get(place) is not link:
                    asked[place] = link
                    link.request(pickled[place])
            if asked == links and all(link.answers == link.words[p.CALLS] for link in links.values()):
                break
            self.wait()
        for place, link in links.items():
            if remember and self.restart and isinstance(link.answer, Reply):
                history = self._history.setdefault(link.job.serial, {})
                history.pop(remember, None)
                history[remember] = requests[place]
        return {place: _unwrap(link) for place, link in links.items()}

    def places(self, spares: bool = True) -> list[Place]:
        """Every worker, and then their spares."""
        copies = len(self.seats[0].links) if spares else 1
        return [(worker, copy) for copy in range(copies) for worker in range(len(self.seats))]

    # Failures.

    def wait(self, timeout: float | None = None) -> None:
        """Wait for news from any worker, and deal with failures."""
        self.backend.wait(self.links, timeout or min(0.25, (self.settings.timeout or 1) / 4))
        for link in list(self.links):
            if link.failure or self._timed_out(link):
                self._fail(link)

    def _timed_out(self, link: Link) -> bool:
        words, timeout = link.words, self.settings.timeout
        phase = words[p.PHASE]
        if phase == p.IDLE and not link.unresponsive():
            return False
        since = max(words[p.SINCE], words[p.BEAT])
        silent = (link.now() - since) / 1e9
        if timeout and phase not in (p.POLICY, p.WRITE):
            timeout = max(timeout, _LEAST_BUILD_TIMEOUT_S) if phase == p.BUILD else timeout
            if silent > timeout:
                link.failure = Failure(p.PHASES[phase], f"timed out after {timeout:g} s")
        elif silent > SILENCE_LOGGED_S and abs(self._logged.get(link.job.serial, 0) - since) > 1e9:
            self._logged[link.job.serial] = since
            logger.warning("worker %d has been in its %s for %.0f s", link.job.worker, p.PHASES[phase], silent)
        return link.failure is not None

    def _fail(self, link: Link) -> None:
        assert link.failure
        job, words = link.job, link.words
        worked = words[p.FINISHED] or (link.hello and link.panel.produced.max() >= link.hello.length)
        failures = 1 if worked else link.failures_before + 1
        if not self.restart or failures > MAX_RESTARTS:
            note = f" (restarted {MAX_RESTARTS} times without progress)" if self.restart else ""
            raise _error(link, link.failure, note) from link.cause
        logger.warning("restarting %s", _error(link, link.failure))
        history = list(self._history.get(job.serial, {}).values())
        if self.seed is not None:
            seed = np.random.SeedSequence([self.seed, job.serial, job.restarts + 1]).generate_state(1)
            history.append(Request("seed", (int(seed[0]), False)))
        with self.lock:
            self.backend.stop([link], 1.0 if link.failure.traceback else 0)
            self.links.remove(link)
            job = replace(job, restarts=job.restarts + 1, history=tuple(history))
            new = self.backend.start(job)
            new.failures_before = failures
            new.words[p.FIRST_EPISODE] = words[p.FIRST_EPISODE] + words[p.STARTED]
            for word in (p.REGION, p.VERSION, p.STAMP):
                new.words[word] = words[word]
            self.links.append(new)
            self.seats[job.worker].replace(link, new)
            new.wake()


def _error(link: Link, failure: Failure, note: str = "") -> WorkerError:
    worker = link.job.worker
    where = "while idle" if failure.phase == "idle" else f"in its {failure.phase}"
    message = f"worker {worker} failed {where}{note}: {failure.summary}\n\n{failure.traceback}".rstrip()
    return WorkerError(message, worker, failure.phase)


def _unwrap(link: Link) -> Any:
    answer = link.answer
    if isinstance(answer, Reply):
        return pickle.loads(answer.value)
    assert answer
    if answer.summary.startswith("AttributeError"):
        raise _MissingAttribute(str(_error(link, answer)), link.job.worker, answer.phase)
    raise _error(link, answer)


class _MissingAttribute(WorkerError, AttributeError):
    """What callers of TorchRL's `getattr_env` catch."""
