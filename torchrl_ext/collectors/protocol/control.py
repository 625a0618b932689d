"""The words in shared memory through which the parent steers a worker and watches it.

Each word has one writer and holds a latest value, so neither side ever waits for the other, and nothing queues up
behind a stuck worker. Only this module touches the words. It keeps these orders, with a fence on either side:

    first                          then                       or else
    a step is stored               its count is published     the parent takes half a step
    the last count is published    the row is handed over     the parent misses the end of an episode
    a grant's settings             its limit                  a step runs under the settings of the row before
    the old limit is revoked       the handover is accepted   the worker goes on under the old limit
    weights are stored             they are offered           the worker loads half an update
    any order                      the news                   the worker sleeps on it

Twice, each side writes a word and then reads the other's, so that at least one of them sees the other:

    the parent                               the worker
    sets the mode, and reads the phase       enters the write phase, and reads the mode
    offers weights, and reads the claim      claims an offer, and reads the offer again
"""

from __future__ import annotations

import mmap
import os
import weakref
from enum import IntEnum
from itertools import count
from time import monotonic_ns
from typing import NamedTuple

import numpy as np

from torchrl_ext._os import fence, shared_file

MAX_COUNTERS = 1 << 16
KEPT_SPANS = 256
_SHORTEST_SPAN_NS = 500_000
_REGION_BITS = 28


class Phase(IntEnum):
    IDLE, BUILD, POLICY, STEP, RESET, CALL, WRITE, CLOSE = range(8)

    @property
    def label(self) -> str:
        return {Phase.BUILD: "constructor", Phase.WRITE: "replay write"}.get(self, self.name.lower())


class Mode(IntEnum):
    """Who takes a worker's steps."""

    RELAYED = 0  # the parent, from the ring
    DIRECT = 1  # nobody: the worker writes them to the replay
    PAUSED = 2  # the worker keeps them until the mode is DIRECT again


class Offer(NamedTuple):
    """A snapshot of weights."""

    region: int  # where it is
    version: int  # of the policy


class Orders(NamedTuple):
    """What the parent asks of a worker."""

    limit: np.ndarray  # it may step while its counts are below these
    grants: int  # counts the rows granted
    random: bool  # take random actions
    notify_at: int  # wake the parent when this many steps are left
    mode: Mode
    may_reset: bool
    requests: int  # counts the requests sent
    abandons: int  # counts the calls to give up the episodes in progress
    new_weights: bool
    close: bool


# Written by the parent.
(
    _NEWS,  # gets a value that it never had after each change to the other orders
    _GRANTS,
    _RANDOM,
    _NOTIFY_AT,
    _MODE,
    _MAY_RESET,
    _REQUESTS_SENT,
    _ABANDONS,
    _OFFERED,  # an `Offer`, in one word so that it is always whole
    _CLOSE,
    _FIRST_EPISODE,  # added to _STARTED, after a restart or a checkpoint
    _HANDOVERS_SEEN,  # a limit holds only while this equals _HANDOVERS
    _ORDERS_END,
) = range(13)
# Written by the worker, a cache line further.
(
    _PHASE,
    _SINCE,  # when the phase began
    _BEAT,  # the latest sign of life within it
    _HANDOVERS,  # how often the worker gave its row up
    _READY,  # the envs are reset
    _STARTED,  # episodes begun, which numbers the trajectories
    _FINISHED,  # episodes ended
    _SPANS_LOGGED,  # in which the worker did not step
    _CLAIMED,  # the offer that it is loading
    _IN_USE,  # the offer that its policy has, and may still read from
    _TIMES,  # nanoseconds in each phase
) = range(16, 27)
_SPANS = _TIMES + len(Phase)
_DESCRIPTION = _SPANS + 3 * KEPT_SPANS  # text: how the policy and the envs are run
_STATUS_END = _DESCRIPTION + 256
# One count for envs that step together, or one each. The parent writes the limit, and the worker the others.
_LIMIT, _PRODUCED, _SAVED = (MAX_COUNTERS * n for n in (1, 2, 3))
CONTROL_BYTES = 8 * 4 * MAX_COUNTERS

_PHASES, _MODES = tuple(Phase), tuple(Mode)  # indexing these is five times as fast as calling the enums
_STEPPING = frozenset({Phase.POLICY, Phase.STEP})
_IS_TIME = np.zeros(_STATUS_END, np.int64)
_IS_TIME[[_SINCE, _BEAT]] = _IS_TIME[_SPANS:_DESCRIPTION].reshape(-1, 3)[:, 1:] = 1


class ControlBlock:
    """A view of one worker's words, at the start of a file whose rest is its ring."""

    def __init__(self, fd: int | None = None) -> None:
        self.fd = shared_file("torchrl_ext-worker") if fd is None else fd
        self._close = weakref.finalize(self, os.close, self.fd)
        self._close.atexit = False
        self._news, self._news_read = count(1), 0
        if fd is None:
            os.ftruncate(self.fd, CONTROL_BYTES)
        self._use(mmap.mmap(self.fd, CONTROL_BYTES))
        if fd is None:
            self._words[_SINCE], self._words[_PHASE] = monotonic_ns(), Phase.BUILD

    def _use(self, memory: mmap.mmap | bytearray) -> None:
        self._words = memoryview(memory).cast("q")  # quick for single words
        self._array = array = np.frombuffer(memory, np.int64)
        self._spans = array[_SPANS:_DESCRIPTION].reshape(-1, 3)
        self._description = array[_DESCRIPTION:_STATUS_END].view(f"S{8 * (_STATUS_END - _DESCRIPTION)}")
        self.use_counters(1)

    def use_counters(self, counters: int) -> None:
        self._limit, self._produced, self._saved = (self._array[at:][:counters] for at in (_LIMIT, _PRODUCED, _SAVED))

    def release(self) -> None:
        """Keep a copy of the status, and close the file."""
        self._use(bytearray(self._array[:_STATUS_END]))
        self._close()

    # The parent's orders.

    def _announce(self) -> None:
        fence()
        self._words[_NEWS] = next(self._news)

    def grant(self, limit: np.ndarray, random: bool, notify_at: int) -> None:
        words = self._words
        words[_RANDOM], words[_NOTIFY_AT] = random, notify_at
        words[_GRANTS] += 1
        fence()
        self._limit[:] = limit
        self._announce()

    def revoke(self) -> None:
        """A step that has begun still ends. Its count may be published at any time after this."""
        self._limit[:] = 0
        self._announce()

    def accept_handover(self) -> None:
        """Let the next grant hold."""
        self._limit[:] = 0
        fence()
        self._words[_HANDOVERS_SEEN] = self._words[_HANDOVERS]

    def activate(self, mode: Mode) -> bool:
        """Allow resets, and set the mode. False if that changes nothing."""
        words = self._words
        if words[_MAY_RESET] and words[_MODE] == mode:
            return False
        words[_MAY_RESET], words[_MODE] = True, mode
        self._announce()
        return True

    def write_from(self, counts: np.ndarray) -> None:
        """Before the mode is first DIRECT: the steps below these counts are not the worker's to write."""
        self._saved[:] = counts
        fence()

    def is_writing(self) -> bool:
        """If this is False once the mode is PAUSED, nothing is written until the mode changes."""
        fence()
        return self._words[_PHASE] == Phase.WRITE

    def abandon_episodes(self) -> None:
        self._words[_ABANDONS] += 1
        self._announce()

    def announce_request(self) -> int:
        """Returns the request's number."""
        self._words[_REQUESTS_SENT] += 1
        self._announce()
        return self._words[_REQUESTS_SENT]

    def ask_to_close(self) -> None:
        self._words[_CLOSE] = True
        self._announce()

    def offer_weights(self, offer: Offer) -> None:
        fence()
        self._words[_OFFERED] = offer.version << _REGION_BITS | offer.region + 1
        self._announce()

    def regions_held(self) -> set[int]:
        """No snapshot may be stored in these. The worker claims one before it uses it, so they are read in turn."""
        held = set()
        for word in (_OFFERED, _CLAIMED, _IN_USE):
            fence()
            held.add(_unpacked(self._words[word]).region)
        return held

    def number_episodes_from(self, first: int) -> None:
        self._words[_FIRST_EPISODE] = max(self._words[_FIRST_EPISODE], first)
        self._announce()

    def succeed(self, old: ControlBlock) -> None:
        """Take over the standing orders of a worker that has failed."""
        for word in (_MODE, _MAY_RESET, _OFFERED):
            self._words[word] = old._words[word]
        self.number_episodes_from(old.next_episode)

    # The worker's side of them.

    def has_news(self) -> bool:
        return self._words[_NEWS] != self._news_read

    def read_orders(self) -> Orders:
        words = self._words
        self._news_read = words[_NEWS]
        fence()
        holds = words[_HANDOVERS_SEEN] == words[_HANDOVERS]
        fence()
        limit = self._limit * holds
        fence()
        return Orders(
            limit=limit,
            grants=words[_GRANTS],
            random=bool(words[_RANDOM]),
            notify_at=words[_NOTIFY_AT],
            mode=_MODES[words[_MODE]],
            may_reset=bool(words[_MAY_RESET]),
            requests=words[_REQUESTS_SENT],
            abandons=words[_ABANDONS],
            new_weights=words[_OFFERED] != words[_IN_USE],
            close=bool(words[_CLOSE]),
        )

    def publish(self, counts: int | np.ndarray) -> None:
        """The steps below these counts are in the ring."""
        fence()
        if type(counts) is int:
            self._words[_PRODUCED] = counts
        else:
            self._produced[:] = counts

    def hand_over(self, ready: bool) -> None:
        """Give the row up, which voids the limit. `ready` says whether the envs could take another at once."""
        self._words[_READY] = ready
        fence()
        self._words[_HANDOVERS] += 1

    def set_ready(self, ready: bool) -> bool:
        """Returns whether that is a change."""
        changed, self._words[_READY] = self._words[_READY] != ready, ready
        return changed

    def begin_write(self) -> bool:
        """Enter the write phase, and find out whether writing is still allowed."""
        self.enter(Phase.WRITE)
        fence()
        return self._words[_MODE] == Mode.DIRECT

    def end_write(self, saved: np.ndarray) -> None:
        self._saved[:] = saved
        fence()
        self.enter(Phase.IDLE)

    def claim_weights(self) -> Offer:
        """The latest offer. Its snapshot stays as it is until a later one is in use."""
        words = self._words
        while words[_CLAIMED] != (offered := words[_OFFERED]):
            words[_CLAIMED] = offered
            fence()
        fence()
        return _unpacked(offered)

    def use_claimed_weights(self) -> None:
        fence()
        self._words[_IN_USE] = self._words[_CLAIMED]
        fence()

    def begin_episode(self) -> int:
        """Returns its number."""
        self._words[_STARTED] += 1
        return self._words[_FIRST_EPISODE] + self._words[_STARTED] - 1

    def end_episode(self) -> None:
        self._words[_FINISHED] += 1

    def enter(self, phase: Phase) -> int:
        """Begin a phase; returns how long the last one took."""
        words, now = self._words, monotonic_ns()
        old, took = words[_PHASE], now - words[_SINCE]
        words[_SINCE] = now
        words[_PHASE] = phase
        words[_TIMES + old] += took
        if took > _SHORTEST_SPAN_NS and old not in _STEPPING:
            self._spans[words[_SPANS_LOGGED] % KEPT_SPANS] = old, now - took, now
            words[_SPANS_LOGGED] += 1
        return took

    def beat(self) -> None:
        self._words[_BEAT] = monotonic_ns()

    def describe(self, engine: str, driver: str) -> None:
        self._description[0] = f"{engine[:600]}\0{driver}".encode()

    # What either side can see.

    def produced(self) -> np.ndarray:
        """The counts of the steps that are in the ring."""
        counts = self._produced.copy()
        fence()
        return counts

    def saved(self) -> np.ndarray:
        """The counts of the steps that the worker has written to the replay."""
        return self._saved.copy()

    def has_handed_over(self) -> bool:
        """If so, the counts are final until the next grant."""
        over = self._words[_HANDOVERS] != self._words[_HANDOVERS_SEEN]
        fence()
        return over

    @property
    def has_row(self) -> bool:
        return bool(self._limit.any())

    @property
    def offered(self) -> Offer:
        return _unpacked(self._words[_OFFERED])

    @property
    def closing(self) -> bool:
        return bool(self._words[_CLOSE])

    @property
    def ready(self) -> bool:
        return bool(self._words[_READY])

    @property
    def phase(self) -> Phase:
        return _PHASES[self._words[_PHASE]]

    @property
    def is_busy(self) -> bool:
        """Whether the worker is in a call that only a signal would end soon."""
        return self._words[_PHASE] not in (Phase.IDLE, Phase.CLOSE, Phase.WRITE)

    @property
    def last_sign(self) -> int:
        """When the worker last showed that it is alive."""
        return max(self._words[_SINCE], self._words[_BEAT])

    @property
    def next_episode(self) -> int:
        return self._words[_FIRST_EPISODE] + self._words[_STARTED]

    @property
    def episodes_ended(self) -> int:
        return self._words[_FINISHED]

    def time_so_far(self, phase: Phase, now: int) -> int:
        """How long the worker has been in this phase, if it is in it."""
        words = self._words
        return max(now - words[_SINCE], 0) if words[_PHASE] == phase else 0

    def time_in(self, phase: Phase, now: int) -> int:
        return self._words[_TIMES + phase] + self.time_so_far(phase, now)

    def spans(self, now: int) -> list[list[int]]:
        """Recent (phase, start, end) in which the worker was not stepping, the current one included."""
        words = self._words
        current = [] if words[_PHASE] in _STEPPING else [[words[_PHASE], words[_SINCE], now]]
        return _oldest_first(self._spans, words[_SPANS_LOGGED]).tolist() + current

    def description(self) -> tuple[str, str]:
        engine, _, driver = self._description[0].decode(errors="replace").partition("\0")
        return engine, driver

    # A worker on another machine has a block of its own, and the parent's mirrors it.

    def export_orders(self) -> tuple[Offer, tuple[bytes, bytes]]:
        """With the offer that is among them."""
        words, limit = self._array[:_ORDERS_END].copy(), self._limit.tobytes()
        return _unpacked(int(words[_OFFERED])), (words[_GRANTS:].tobytes(), limit)

    def import_orders(self, orders: bytes, limit: bytes) -> None:
        """Messages can be skipped, so this one may stand for a revocation, a handover and a grant."""
        self._limit[:] = 0
        fence()
        self._words[_GRANTS:_ORDERS_END] = memoryview(orders).cast("q")
        fence()
        self._words[_LIMIT : _LIMIT + len(limit) // 8] = memoryview(limit).cast("q")
        self._announce()

    def export_status(self, known: np.ndarray | None) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The status, the counts that go with it, and the indices of the words that differ from `known`."""
        status = np.frombuffer(bytearray(self._words[:_STATUS_END]), np.int64)
        fence()
        counts = self.produced()  # after a handover and before the episode number: neither runs ahead of the steps
        status[:_PHASE], status[_STARTED] = 0, self._words[_STARTED]
        changed = status != (0 if known is None else known)
        changed[[_PHASE, _SINCE]] = changed.any()
        return status, counts, np.flatnonzero(changed).astype(np.int16)

    def import_status(self, indices: np.ndarray, values: np.ndarray, clock_offset: int) -> None:
        self._array[indices] = values + clock_offset * _IS_TIME[indices]


def _unpacked(word: int) -> Offer:
    """Before the first offer, the region is -1."""
    return Offer((word & (1 << _REGION_BITS) - 1) - 1, word >> _REGION_BITS)


def _oldest_first(ring: np.ndarray, count: int) -> np.ndarray:
    return ring[np.arange(max(count - len(ring), 0), count) % len(ring)]
