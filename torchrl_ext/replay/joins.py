"""Which step continues which. Two steps are joined only on evidence, and never against it (see docs/replay.md)."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from math import gcd, prod
from typing import Any

import numpy as np

from torchrl_ext.batch import DONE, ENV_ROW, EPISODE_STEP, IS_INIT, TRAJ_IDS, WORKER_ID, Arrays, Key, episode_ends
from torchrl_ext.replay.ingest import STEPS_TO_NEXT, Origin, Steps, everywhere, with_next_flags
from torchrl_ext.replay.rows import as_bytes, digest, same_bytes
from torchrl_ext.replay.settings import Window

EPISODE_IDS = (TRAJ_IDS, ("traj_ids",))  # no two envs have the same
ENV_IDS = (ENV_ROW, ("env_id",), ("env_index",))
ENV_NAMES = (WORKER_ID, *ENV_IDS)
NAMES: tuple[Key, ...] = (*EPISODE_IDS, ("episode",), *ENV_NAMES)
STEP_COUNT = ("step_count",)
OF_THE_WEIGHTS = ("policy_version", "state_value")  # twins that an update changes between two steps
MAX_OPEN_ENDS = 2**17
MOST_COMPARED = 256  # ends of one name that are searched for a partial match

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
EPISODES_AS_ROWS = (
    "cross_episodes must know which env played each episode, but the rows of this batch are padded trajectories. "
    'Write the collector\'s [envs, time] batches instead, or add an "env_id" key. Nothing was written.'
)
TANGLED = (
    "cross_episodes must know which env took each step, but a row of this batch has held several envs. Keep each env "
    'in its own row of [envs, time], without flattening it, or add an "env_id" key. Nothing was written.'
)


@dataclass(slots=True)
class End:
    """The last step of a run."""

    id: int
    ended: bool  # its episode did
    position: int = 0  # in its sequence
    rivals: int = 0  # if several ends look the same, how many have yet to be sought; none can be continued


class Runs:
    """A write's steps split into runs: stretches of consecutive steps of one episode. Needs no lock.

    `witnesses` are the observations that have been seen to change in a step and be carried over to the next. They
    are the source's, and grow with what this write shows.
    """

    def __init__(self, steps: Steps, observations: list[Key], source: Source, window: Window) -> None:
        arrays, n = steps.arrays, len(steps)
        self.steps, self.witnesses = steps, source.witnesses
        self.twins = [] if STEPS_TO_NEXT in arrays else [key for key in observations if key[-1] not in OF_THE_WEIGHTS]
        self.names = [key for key in NAMES if key in arrays]
        self.has_ids = any(key in EPISODE_IDS for key in self.names)
        counters = [key for key in (EPISODE_STEP, STEP_COUNT) if key in arrays]
        self.clock = next((_numbers(arrays[key]) for key in counters if key not in self.twins), None)
        ended = episode_ends(flagged := with_next_flags(arrays), (n,))
        if self.clock is not None and EPISODE_STEP not in arrays and not _ticks(self.clock, ended, steps):
            self.clock = None
        marks = [_numbers(arrays[key]) == 0 for key in counters[:1]]
        marks += [everywhere(arrays[IS_INIT])] if IS_INIT in arrays else []
        begins = (marks[0] | marks[1] if len(marks) > 1 else marks[0]) if marks else None

        # Without `done` or `truncated`, as in Dreamer's recipe, only the next beginning shows that an episode is over.
        self.hides_ends = begins is not None and steps.cut is None and not _shows_ends(flagged)
        self.agrees: Arrays = {}  # for a twin: whether step i + 1 sees what step i saw next
        self.joined = np.zeros(n, bool)  # step i continues step i - 1
        if n > 1 and steps.shape[-1] > 1:
            self.agrees = {key: same_bytes(arrays[key][1:], arrays[("next", *key)][:-1]) for key in observations}
            self.joined[1:] = self._join_neighbours(ended, begins, source, window)
        firsts = (~self.joined).nonzero()[0]
        self.firsts: list[int] = firsts.tolist()
        self.stops = [*self.firsts[1:], n]
        self._at: Any = slice(None) if len(firsts) == n else firsts
        last = self._at if len(firsts) == n else np.array(self.stops) - 1
        self.rows = [place // steps.shape[-1] for place in steps.places[self._at].tolist()]
        self.ended: list[bool] = ended[last].tolist()

        # A run continues an earlier one if it seeks what the other offers: a name, and the observations seen.
        self.seeks: list[Any]
        self.offers: list[Any]
        if steps.origin:
            self._follow_origin(steps.origin, last, begins)
            return
        self.seeks, self.offers = self._signatures(self._at, (), 0), self._signatures(last, ("next",), 1)
        if begins is not None:
            self.fresh: list[bool] = begins[self._at].tolist()  # it begins an episode, unless it continues one
            self.seeks = [None if fresh else sought for fresh, sought in zip(self.fresh, self.seeks)]
        else:
            self._guess_beginnings()
        self.offers = [None if over else offer for over, offer in zip(self.ended, self.offers)]
        if steps.side_by_side and not self.names and window.columns > 1 and source.width not in (None, steps.shape):
            raise ValueError(UNSTEADY.format(prod(steps.shape), prod(source.width or ())))
        if not (self.names or self.twins or self.clock is not None):
            if steps.shape == (1,) and steps.side_by_side and window.columns > 1:
                raise ValueError(ANONYMOUS)
            if not steps.side_by_side:  # whereas `add` keeps each env in its row
                self.seeks = self.offers = [None] * len(firsts)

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
        self.witnesses.update(key for key in heard if key not in self.witnesses and self._moves(key))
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
        blind = len(steps.shape) > 1 and rows[0] != rows[-1] and not (self.names or self.twins)
        if not blind and doubted.sum() < max(joined.sum(), 1):
            return joined
        if window.columns > 1:
            raise ValueError(AMBIGUOUS.format(list(steps.shape)))
        return np.zeros_like(joined)

    def _moves(self, key: Key) -> bool:
        return not same_bytes(self.steps.arrays[key], self.steps.arrays[("next", *key)]).all()

    def _signatures(self, at: Any, side: Key, ticks: int) -> list[Any]:
        arrays, nothing = self.steps.arrays, [()] * len(self.rows)
        names = [_hashable(arrays[key][at]) for key in self.names]
        if self.clock is not None:
            names.append([step + ticks for step in self.clock[at].tolist()])
        seen = [_hashable(arrays[side + key][at]) for key in self.twins]
        return list(zip(zip(*names) if names else nothing, zip(*seen) if seen else nothing))

    def _guess_beginnings(self) -> None:
        """For data that does not mark them. What follows an end in its row is one, unless it is known elsewhere."""
        self.fresh, places = [True] * len(self.rows), self.steps.places
        for run, first in enumerate(self.firsts[1:], 1):
            if self.rows[run] == self.rows[run - 1]:
                self.fresh[run] = bool(places[first] == places[first - 1] + 1)
                if self.ended[run - 1] and not (self.names or self.is_distinct):
                    self.seeks[run] = None

    def _follow_origin(self, origin: Origin, last: Any, begins: np.ndarray | None) -> None:
        begins = origin.begins if begins is None or origin.knows_envs else origin.begins & begins
        self.twins, self.has_ids, self.fresh = [], True, begins[self._at].tolist()
        ends = zip(origin.ids[last].tolist(), self.ended)
        sought = zip(origin.before[self._at].tolist(), self.fresh)
        self.seeks, self.offers = (
            [((origin.replay, step, over or self.hides_ends), ()) for step, over in side] for side in (sought, ends)
        )

    @cached_property
    def is_distinct(self) -> bool:
        """Whether observations vary enough to tell steps apart by themselves: none of a fair number recurs."""
        if not self.twins or self.joined.sum() < 8:
            return False
        return len(set(zip(*(_hashable(self.steps.arrays[key]) for key in self.twins)))) == len(self.steps)

    @cached_property
    def may_change_rows(self) -> bool:
        return self.has_ids or any(key in ENV_IDS for key in self.names) or self.is_distinct

    @cached_property
    def moving(self) -> list[bool]:
        return [key in self.witnesses or self._moves(key) for key in self.twins]

    def are_padded_episodes(self) -> bool:
        """Whether each row is one whole episode of an env that nothing names, as from stock's `trajs_per_batch`."""
        steps, rows = self.steps, prod(self.steps.shape[:-1])
        unnamed = self.has_ids and not any(key in ENV_NAMES for key in self.names)
        return unnamed and len(steps) < prod(steps.shape) and len(self.rows) == rows > 1 and all(self.ended)

    def lanes(self, period: int) -> list[tuple[Any, int]]:
        """The env that each run seems to belong to: its names, and its place among the rows of its worker.

        Rows that lie `period` apart are the same env's, as in a stack of batches.
        """
        arrays, rows = self.steps.arrays, [row % period for row in self.rows] if period else self.rows
        keys = [key for key in self.names if key in ENV_NAMES]
        if not keys:
            return [((), row) for row in rows]
        ranks = [0] * (max(rows) + 1)
        if keys == [WORKER_ID]:
            seen: Counter[Any] = Counter()
            for row, worker in enumerate(self.steps.workers[: len(ranks)]):
                ranks[row], seen[worker] = seen[worker], seen[worker] + 1
        return list(zip(zip(*(_hashable(arrays[key][self._at]) for key in keys)), (ranks[row] for row in rows)))


def _ticks(clock: np.ndarray, ended: np.ndarray, steps: Steps) -> bool:
    """Whether a user's count counts steps along the rows. One that mostly does not is no evidence."""
    neighbours = (np.diff(steps.places // steps.shape[-1]) == 0) & ~ended[:-1]
    return bool(2 * np.count_nonzero(neighbours & (np.diff(clock) == 1)) >= np.count_nonzero(neighbours))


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


@dataclass
class Links:
    """For each run: the end that it comes after, if any; whether it begins an episode; and its own end."""

    before: list[End | None]
    begins: list[bool]
    ends: list[End]


class Source:
    """What one handle has written in one process. No other source can continue its runs.

    `link` needs the replay's lock, and is followed by `commit` or `roll_back`.
    """

    def __init__(self) -> None:
        self.witnesses: set[Key] = set()
        self.has_compared = False  # it has seen consecutive steps, so a twin that is no witness says nothing
        self.width: tuple[int, ...] | None = None  # the shape of its latest write, if that was one step of each env
        self._open: dict[Any, dict[Any, End]] = {}  # name -> (observations, row) -> the end of an unfinished run
        self._latest: dict[Any, End] = {}  # by lane
        self._written: dict[Any, End] = {}  # the same for the write under way
        self._mixed: dict[Any, bool] = {}  # names whose rows change envs; True if they do so within a row
        self._offers_left = MOST_COMPARED  # until evicted ends are cleared away
        self._undo: list[tuple[dict[Any, Any], Any, Any]] | None = None  # table, key, earlier value

    def link(self, runs: Runs, first_id: int, tail: int, cross_episodes: bool) -> Links:
        if self._undo is not None:  # a second Ctrl-C left ends whose steps may never have been written
            self._open, self._latest = {}, {}
        self._undo, self._written = [], {}
        ends = list(map(End, [first_id + stop - 1 for stop in runs.stops], runs.ended))
        before: list[End | None] = []
        at_once = len(ends) == 1 or runs.has_ids or runs.names or runs.is_distinct  # may runs continue each other?
        for sought, offer, row, end in zip(runs.seeks, runs.offers, runs.rows, ends):
            before.append(sought and self._take(runs, sought, row, tail))
            if offer and at_once:
                self._offer(offer, row, end, tail)
        if not at_once:
            for offer, row, end in zip(runs.offers, runs.rows, ends):
                if offer:
                    self._offer(offer, row, end, tail)
        if origin := runs.steps.origin:
            links = Links(before, runs.fresh, ends)
            if origin.knows_envs:
                return links
        else:
            links = Links(before, [fresh and not end for fresh, end in zip(runs.fresh, before)], ends)
        if cross_episodes and not origin and runs.are_padded_episodes():
            raise ValueError(EPISODES_AS_ROWS)
        self._link_episodes(runs, links, first_id, cross_episodes and not origin)
        self.width = runs.steps.shape if runs.steps.side_by_side else None
        return links

    def _take(self, runs: Runs, sought: Any, row: int, tail: int) -> End | None:
        name, seen = sought
        if not (ends := self._open.get(name)):
            return None
        key: Any = (seen, row)
        if key not in ends:
            if len(ends) > MOST_COMPARED:
                return None
            keys = [key for key, end in ends.items() if end.id >= tail and self._fits(runs, name, seen, row, *key)]
            if len(keys) != 1:
                return None
            key = keys[0]
        if len(self.witnesses) < len(seen) and any(runs.moving):
            twins = zip(runs.twins, runs.moving, seen, key[0])
            self.witnesses.update(twin for twin, moves, now, then in twins if moves and now == then)
        end = ends[key]
        self._put(ends, key, End(end.id, False, rivals=end.rivals - 1) if end.rivals > 1 else None)
        return None if end.rivals else end

    def _fits(self, runs: Runs, name: Any, seen: Any, row: int, offered: Any, offered_row: int) -> bool:
        """Whether an end matches in all but its row, and twins that a policy or the collector overwrites."""
        if row != offered_row and not runs.may_change_rows:
            return False
        if seen == offered:
            return True
        certain = runs.has_ids and runs.clock is not None
        supported = bool(name) and self.has_compared and not self.witnesses
        for twin, moves, now, then in zip(runs.twins, runs.moving, seen, offered):
            if now != then and (twin in self.witnesses or not (moves or certain)):
                return False
            supported |= moves and now == then
        return supported

    def _offer(self, offer: Any, row: int, end: End, tail: int) -> None:
        name, seen = offer
        ends = self._open.setdefault(name, {})
        if (rival := ends.get((seen, row))) and rival.id >= tail:
            end.rivals = max(rival.rivals, 1) + 1
        self._put(ends, (seen, row), end)
        self._offers_left -= 1

    def _link_episodes(self, runs: Runs, links: Links, first_id: int, needed: bool) -> None:
        """Put each episode after the one that its env has just finished, as far as envs can be told apart."""
        before, ends, rows, period = links.before, links.ends, runs.rows, 0
        if rows[0] != rows[-1] and (
            inside := [(end.id, row) for end, row in zip(before, rows) if end and end.id >= first_id]
        ):
            row_of = {end.id: row for end, row in zip(ends, rows)}
            period = gcd(*(row - row_of[last] for last, row in inside))
        successions, written = [], self._written
        for run, lane in enumerate(runs.lanes(period)):
            latest = written.get(lane) or self._latest.get(lane)
            if before[run] is not latest and (
                before[run] or (links.begins[run] and latest and (latest.ended or runs.hides_ends))
            ):
                adjacent = run > 0 and latest is ends[run - 1] and rows[run] == rows[run - 1]
                if not before[run]:
                    successions.append((run, lane[0], latest, adjacent))
                elif needed and (adjacent or runs.steps.shape[-1] == 1):
                    raise ValueError(TANGLED)
                else:
                    self._put(self._mixed, lane[0], adjacent or self._mixed.get(lane[0], False))
            written[lane] = ends[run]
        for run, names, latest, adjacent in successions:
            if names not in self._mixed or (adjacent and not self._mixed[names]):
                before[run] = latest

    def _put(self, table: dict[Any, Any], key: Any, value: Any) -> None:
        """Set an entry, or with None remove it, in a way that can be undone."""
        self._undo.append((table, key, table.pop(key, None)))  # type: ignore[union-attr]
        if value is not None:
            table[key] = value

    def roll_back(self) -> None:
        for table, key, value in reversed(self._undo or ()):
            table.pop(key, None)
            if value is not None:
                table[key] = value
        self._undo = None

    def commit(self, tail: int) -> None:
        self._latest.update(self._written)
        if self._offers_left < 0:
            held = [
                (name, key, end) for name, ends in self._open.items() for key, end in ends.items() if end.id >= tail
            ]
            self._open = {}
            for name, key, end in sorted(held, key=lambda entry: entry[2].id)[-MAX_OPEN_ENDS:]:
                self._open.setdefault(name, {})[key] = end
            self._latest = {lane: end for lane, end in self._latest.items() if end.id >= tail}
            self._offers_left = MOST_COMPARED + 4 * min(len(held), MAX_OPEN_ENDS // 4)
        self._undo = None
