"""The evidence in one write: which of its steps follow each other, and what could join them to other writes."""

from __future__ import annotations

from collections import Counter
from functools import cached_property
from itertools import repeat
from math import prod
from typing import TYPE_CHECKING, Any

import numpy as np

from torchrl_ext.batch import (
    DONE,
    ENV_ROW,
    EPISODE_STEP,
    IS_INIT,
    TERMINATED,
    TRAJ_IDS,
    TRUNCATED,
    WORKER_ID,
    Arrays,
    Key,
    episode_ends,
)
from torchrl_ext.replay.ingest import STEPS_TO_NEXT, Origin, Steps, everywhere, with_next_flags
from torchrl_ext.replay.rows import as_bytes, digest, is_equal, same_bytes
from torchrl_ext.replay.settings import Window

if TYPE_CHECKING:
    from torchrl_ext.replay.joins import Source

EPISODE_IDS = (TRAJ_IDS, ("traj_ids",))  # no two envs have the same
ENV_IDS = (ENV_ROW, ("env_id",), ("env_index",))
ENV_NAMES = (WORKER_ID, *ENV_IDS)
NAMES: tuple[Key, ...] = (*EPISODE_IDS, ("episode",), *ENV_NAMES)
STEP_COUNT = ("step_count",)
OF_THE_WEIGHTS = ("policy_version", "state_value")  # twins that an update changes between two steps

AMBIGUOUS = (
    "Nothing shows that the last dimension of this batch, of shape {}, is time. Pass one step of each env to add(). "
    'Otherwise name the time dimension, as in batch.refine_names(..., "time") or batch.refine_names("time", None), '
    'or give each episode its own ("collector", "traj_ids"). Nothing was written.'
)
ANONYMOUS = (
    "Nothing shows which step this one continues. Give it a key that names its episode or env, such as "
    '"episode" or "env_id", or keep its observation both at the root and under "next". Nothing was written.'
)
UNSTEADY = (
    "add() keeps each env in its row, but got {} steps after {}. Pass every env's step, and mark those to leave out "
    'as False in ("collector", "mask"); or add an "env_id" key. Nothing was written.'
)


class Runs:
    """A write's steps split into runs: stretches of consecutive steps of one episode. Needs no lock.

    A run continues an earlier one if it seeks what the other offers: its names and count, and the observations seen.
    """

    def __init__(self, steps: Steps, observations: list[Key], source: Source, window: Window) -> None:
        arrays, n = steps.arrays, len(steps)
        self.steps, self.witnesses = steps, source.witnesses
        self.twins = [] if STEPS_TO_NEXT in arrays else [key for key in observations if key[-1] not in OF_THE_WEIGHTS]
        self.names = [key for key in NAMES if key in arrays]
        self.has_ids = bool(self.names) and self.names[0] in EPISODE_IDS
        ended = _ends(flagged := with_next_flags(arrays), n)
        self.clock, begins = _clock(steps, self.twins, ended), _beginnings(arrays)
        # Without `done` or `truncated`, as in Dreamer's recipe, only the next beginning shows that an episode is over.
        self.hides_ends = begins is not None and steps.cut is None and not _shows_ends(flagged)
        self.blind = not (self.names or self.twins) and self.clock is None  # the keys hold no evidence
        if steps.side_by_side and not self.names and window.columns > 1:
            if source.width not in (None, steps.shape):
                raise ValueError(UNSTEADY.format(prod(steps.shape), prod(source.width or ())))
            if self.blind and steps.shape == (1,):
                raise ValueError(ANONYMOUS)
        self.isolated = self.blind and not steps.side_by_side  # whereas `add` keeps each env in its row
        lone = self.isolated and not (steps.origin or source.has_written_rows) and steps.shape[-1] == 1
        if lone and window.columns > 1 and not ended.all():
            raise ValueError(ANONYMOUS)
        # It is one step of every env, with evidence by which the next such write can go on from it.
        self.abreast = steps.shape[-1] == 1 and n == prod(steps.shape) and not (self.isolated or steps.origin)

        self.agrees: Arrays = {}  # for a twin: whether step i + 1 sees what step i saw next
        self.joined = np.zeros(n, bool)  # step i continues step i - 1
        seeking = [arrays[key] for key in self.names]
        offering = seeking.copy()
        if self.clock is not None:
            seeking.append(self.clock + 0)
            offering.append(self.clock + 1)
        for key in self.twins:
            seeking.append(arrays[key])
            offering.append(arrays[("next", *key)])
        if n == 1 or steps.shape[-1] == 1:  # each step is a run
            self.firsts = self.lasts = np.arange(n)
            self.seeking, self.offering = seeking, [array.copy() for array in offering]
            self.ended, self.begins = ended, begins
            return
        self.agrees = {key: same_bytes(arrays[key][1:], arrays[("next", *key)][:-1]) for key in observations}
        self.joined[1:] = self._join_neighbours(ended, begins, source, window)
        self.firsts = (~self.joined).nonzero()[0]
        self.lasts = np.concatenate([self.firsts[1:], [n]]) - 1
        self.seeking = [array[self.firsts] for array in seeking]
        self.offering = [array[self.lasts] for array in offering]
        self.ended, self.begins = ended[self.lasts], None if begins is None else begins[self.firsts]

    def _join_neighbours(
        self, ended: np.ndarray, begins: np.ndarray | None, source: Source, window: Window
    ) -> np.ndarray:
        """For each step but the first, whether it continues the one before it in the batch."""
        steps, arrays = self.steps, self.steps.arrays
        if origin := steps.origin:
            return (origin.before[1:] == origin.ids[:-1]) & ~origin.begins[1:] & ~ended[:-1]
        rows, adjacent = steps.places // steps.shape[-1], steps.places[1:] == steps.places[:-1] + 1
        possible = (rows[1:] == rows[:-1]) & ~ended[:-1]
        possible &= adjacent if self.clock is None else self.clock[1:] == self.clock[:-1] + 1
        if begins is not None:
            possible &= ~begins[1:]
        named = possible.copy()
        for key in self.names:
            named &= same_bytes(arrays[key][1:], arrays[key][:-1])

        heard = [key for key in self.twins if key in self.witnesses or (self.agrees[key] & named).any()]
        self.witnesses.update(key for key in heard if key not in self.witnesses and self.moves(key))
        vouched = steps.timed or self.has_ids or self.clock is not None
        if vouched and named.any():
            source.has_compared = True
        joined = named.copy()
        for key in heard if vouched or self.witnesses else self.twins:
            joined &= self.agrees[key]
        if EPISODE_STEP in arrays:  # enough for neighbours that a collector made together
            joined |= named & adjacent & (steps.cut is None or ~steps.cut[:-1])
        if vouched:
            return joined
        doubted = (possible if joined.any() and ended.any() else named) & ~joined
        unproven = self.blind and (rows[0] != rows[-1] or (joined & steps.seams()[1:]).any())
        if not unproven and np.count_nonzero(doubted) < max(int(np.count_nonzero(joined)), 1):
            return joined
        if window.columns > 1:
            raise ValueError(AMBIGUOUS.format(list(steps.shape)))
        return np.zeros_like(joined)

    def moves(self, key: Key) -> bool:
        """Whether this twin changes in some step."""
        return not is_equal(self.steps.arrays[key], self.steps.arrays[("next", *key)])

    def rows(self) -> list[int]:
        """The row of the batch that each run is in."""
        return (self.steps.places[self.firsts] // self.steps.shape[-1]).tolist()

    def _signatures(self, evidence: list[np.ndarray], wanted: np.ndarray) -> list[Any]:
        """For each run that is `wanted`, its names and count, and what it sees. For the others None."""
        if self.isolated:
            return [None] * len(wanted)
        values, split = [_hashable(array) for array in evidence], len(evidence) - len(self.twins)
        names, seen = (zip(*part) if part else repeat(()) for part in (values[:split], values[split:]))
        return [signature if wants else None for wants, signature in zip(wanted.tolist(), zip(names, seen))]

    def _stored_signatures(self, origin: Origin, ids: np.ndarray, over: np.ndarray) -> list[Any]:
        return [((origin.replay, *step), ()) for step in zip(ids.tolist(), (over | self.hides_ends).tolist())]

    def offers(self) -> list[Any]:
        """What a run that continues each of these must seek."""
        if origin := self.steps.origin:
            return self._stored_signatures(origin, origin.ids[self.lasts], self.ended)
        return self._signatures(self.offering, ~self.ended)

    def seeks(self) -> tuple[list[Any], np.ndarray]:
        """What each run seeks; and whether it begins an episode, unless it finds that."""
        if origin := self.steps.origin:
            fresh = origin.begins[self.firsts]
            if self.begins is not None and not origin.knows_envs:
                fresh &= self.begins
            return self._stored_signatures(origin, origin.before[self.firsts], fresh), fresh
        if self.begins is not None:
            return self._signatures(self.seeking, ~self.begins), self.begins
        # Beginnings are not marked. What follows an end in its row is one, unless it is known elsewhere.
        places, (fresh, wanted) = self.steps.places, np.ones((2, len(self.firsts)), bool)
        if len(fresh) > 1 and self.steps.shape[-1] > 1:
            starts, stops = places[self.firsts[1:]], places[self.lasts[:-1]]
            same_row = starts // self.steps.shape[-1] == stops // self.steps.shape[-1]
            fresh[1:] = ~same_row | (starts == stops + 1)
            if (follows_end := same_row & self.ended[:-1]).any() and not (self.names or self.is_distinct):
                wanted[1:] = ~follows_end
        return self._signatures(self.seeking, wanted), fresh

    @cached_property
    def is_distinct(self) -> bool:
        """Whether observations vary enough to tell steps apart by themselves: none of a fair number recurs."""
        if not self.twins or np.count_nonzero(self.joined) < 8:
            return False
        seen = []
        for key in self.twins:
            seen.append(_hashable(self.steps.arrays[key]))
            if len(set(seen[-1])) == len(self.steps):
                return True
        return len(set(zip(*seen))) == len(self.steps)

    @cached_property
    def may_change_rows(self) -> bool:
        return self.has_ids or any(key in ENV_IDS for key in self.names) or self.is_distinct

    @cached_property
    def moving(self) -> list[bool]:
        return [key in self.witnesses or self.moves(key) for key in self.twins]

    def share_names(self) -> bool:
        names = list(zip(*map(_hashable, self.offering[: len(self.names)])))
        return len(set(names)) < len(names)

    def are_padded_episodes(self) -> bool:
        """Whether each row is one whole episode of an env that nothing names, as from stock's `trajs_per_batch`."""
        steps, rows = self.steps, prod(self.steps.shape[:-1])
        unnamed = self.has_ids and not any(key in ENV_NAMES for key in self.names)
        return unnamed and len(steps) < prod(steps.shape) and len(self.firsts) == rows > 1 and bool(self.ended.all())

    def lanes(self, rows: list[int]) -> list[tuple[Any, int]]:
        """The env that each run seems to belong to: its names, and its place among the rows of its worker."""
        envs = {key: _hashable(array) for key, array in zip(self.names, self.offering) if key in ENV_NAMES}
        if not envs:
            return [((), row) for row in rows]
        ranks = [0] * (max(rows) + 1)
        if envs.keys() == {WORKER_ID}:
            seen: Counter[Any] = Counter()
            for row, worker in enumerate(self.steps.workers[: len(ranks)]):
                ranks[row], seen[worker] = seen[worker], seen[worker] + 1
        return list(zip(zip(*envs.values()), (ranks[row] for row in rows)))


def _ends(arrays: Arrays, count: int) -> np.ndarray:
    """`episode_ends`, but quicker for the many writes that end nothing."""
    flags = [arrays[key] for key in (DONE, TERMINATED, TRUNCATED) if key in arrays]
    if flags and not any(map(np.count_nonzero, flags)):
        return np.zeros(count, bool)
    return episode_ends(arrays, (count,))


def _clock(steps: Steps, twins: list[Key], ended: np.ndarray) -> np.ndarray | None:
    """Each step's number in its episode. A user's count that mostly does not go up along the rows is no evidence."""
    if EPISODE_STEP in steps.arrays and EPISODE_STEP not in twins:
        return _numbers(steps.arrays[EPISODE_STEP])
    if STEP_COUNT not in steps.arrays or STEP_COUNT in twins:
        return None
    clock = _numbers(steps.arrays[STEP_COUNT])
    neighbours = (np.diff(steps.places // steps.shape[-1]) == 0) & ~ended[:-1]
    return clock if 2 * np.count_nonzero(neighbours & (np.diff(clock) == 1)) >= np.count_nonzero(neighbours) else None


def _beginnings(arrays: Arrays) -> np.ndarray | None:
    """Whether each step begins an episode, if the data marks that."""
    begins = everywhere(arrays[IS_INIT]) if IS_INIT in arrays else None
    if (count := arrays.get(EPISODE_STEP, arrays.get(STEP_COUNT))) is None:
        return begins
    return _numbers(count) == 0 if begins is None else begins | (_numbers(count) == 0)


def _shows_ends(arrays: Arrays) -> bool:
    return DONE in arrays or any(key[0] == "next" and key[-1] in ("done", "truncated") for key in arrays)


def _numbers(array: np.ndarray) -> np.ndarray:
    return array.reshape(len(array), -1)[:, 0]


def _hashable(array: np.ndarray) -> list[Any]:
    """One value a step, equal where the steps' bytes are."""
    if array.ndim == 1 and array.dtype.kind == "i":
        return array.tolist()
    if (width := array.nbytes // len(array)) > 256:
        return digest(as_bytes(array)).tolist()
    return np.frombuffer(array.tobytes(), f"V{width}").tolist() if width else [b""] * len(array)
