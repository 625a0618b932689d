"""Which step continues which. Two steps are joined only on evidence, and never against it (see docs/replay.md)."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from itertools import repeat, zip_longest
from math import gcd, prod
from typing import Any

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


@dataclass(slots=True)
class Links:
    """How each step of a write is placed among those before it."""

    runs: Runs
    ids: np.ndarray
    back: np.ndarray | int  # how many ids lower the step is that it comes after; 0 if there is none
    begins: np.ndarray  # an episode
    previous: np.ndarray  # the id before it in its sequence, or else its own
    positions: np.ndarray  # in its sequence
    unlisted: bool  # its ends are in no table of the source, since the next write will probably go on row by row
    compared: bool = False  # each step that begins no episode has, bit for bit, the next twins of the one before


class Source:
    """What one handle has written in one process. No other source can continue its runs.

    `link` needs the replay's lock, and is followed by `commit` or `roll_back`.
    """

    def __init__(self) -> None:
        self.witnesses: set[Key] = set()  # twins that were seen to change in a step and be carried over to the next
        self.has_compared = False  # it has seen consecutive steps, so a twin that is no witness says nothing
        self.width: tuple[int, ...] | None = None  # the shape of its latest write, if that was one step of each env
        self._unlisted: Links | None = None  # its latest write, if the two tables below lack it
        self._tail = 0  # after that write
        self._open: dict[Any, dict[Any, End]] = {}  # name -> (observations, row) -> the end of an unfinished run
        self._latest: dict[Any, End] = {}  # by lane
        self._written: dict[Any, End] = {}  # the same for the write under way
        self._mixed: dict[Any, bool] = {}  # names whose rows change envs; True if they do so within a row
        self._offers_left = MOST_COMPARED  # until evicted ends are cleared away
        self._undo: list[tuple[dict[Any, Any], Any, Any]] | None = None  # table, key, earlier value

    def link(self, runs: Runs, first_id: int, tail: int, cross_episodes: bool) -> Links:
        if self._undo is not None:  # a second Ctrl-C left ends whose steps may never have been written
            self._open, self._latest, self._unlisted = {}, {}, None
        self._undo, self._written = [], {}
        ids = np.arange(first_id, first_id + len(runs.joined))
        if last := self._unlisted:
            if runs.abreast and self._keeps_rows(runs, last, tail):
                return self._link_rows(runs, last, ids, cross_episodes)
            self._list(last)
        return self._link_runs(runs, ids, tail, cross_episodes)

    def _keeps_rows(self, runs: Runs, last: Links, tail: int) -> bool:
        """Whether each step plainly comes after the last one in its row, so that a search would find no other.

        For one step of each env, this takes a few array operations where the search takes 3 µs an env.
        """
        earlier, ended = last.runs, last.runs.ended
        if runs.steps.shape != earlier.steps.shape or runs.names != earlier.names or self._mixed:
            return False
        if last.ids.item(0) < tail or (runs.begins is not None and not is_equal(runs.begins, ended)):
            return False
        some_ended = np.count_nonzero(ended)
        for key, sought, offered in zip_longest(runs.names, runs.seeking, earlier.offering):
            excused = some_ended and key not in ENV_NAMES
            if not ((same_bytes(sought, offered) | ended).all() if excused else is_equal(sought, offered)):
                return False
        if not any(self._open.values()):
            return True
        # Older runs were left unfinished. One may be a rival, or be taken up again after an episode's end.
        self._offers_left -= len(ended)
        if any(offer and (offer[1], row) in self._open.get(offer[0], ()) for row, offer in enumerate(earlier.offers())):
            return False
        seeks = runs.seeks()[0] if some_ended and runs.begins is None else None
        return not seeks or not any(self._find(runs, seeks[row], row, tail) for row in ended.nonzero()[0].tolist())

    def _link_rows(self, runs: Runs, last: Links, ids: np.ndarray, cross_episodes: bool) -> Links:
        """Put each step after the last one in its row."""
        begins, previous, positions = last.runs.ended, last.ids, last.positions + 1
        beginning = np.count_nonzero(begins)
        if beginning and not cross_episodes:
            previous, positions[begins] = np.where(begins, ids, previous), 0
        if beginning < len(ids) and len(self.witnesses) < len(runs.twins):
            self.witnesses.update([key for key in runs.twins if key not in self.witnesses and runs.moves(key)])
        return Links(runs, ids, ids.item(0) - last.ids.item(0), begins, previous, positions, True, True)

    def _list(self, last: Links) -> None:
        """Enter the ends of the latest write in the tables."""
        runs, rows = last.runs, last.runs.rows()
        ends = list(map(End, last.ids.tolist(), runs.ended.tolist(), last.positions.tolist()))
        self._latest.update(zip(runs.lanes(rows), ends))
        for offer, row, end in zip(runs.offers(), rows, ends):
            self._offer(offer, row, end, self._tail)

    def _link_runs(self, runs: Runs, ids: np.ndarray, tail: int, cross_episodes: bool) -> Links:
        """Search the open ends for each run's."""
        (seeks, fresh), rows, origin = runs.seeks(), runs.rows(), runs.steps.origin
        ends = list(map(End, ids[runs.lasts].tolist(), runs.ended.tolist()))
        unlisted = runs.abreast and not runs.share_names()
        offers = [] if unlisted else runs.offers()
        chained = not unlisted and len(ends) > 1 and (origin or runs.names or runs.is_distinct)  # with each other
        before: list[End | None] = []
        for run, sought in enumerate(seeks):
            before.append(sought and self._take(runs, sought, rows[run], tail))
            if chained:
                self._offer(offers[run], rows[run], ends[run], tail)
        if not chained:
            for offer, row, end in zip(offers, rows, ends):
                self._offer(offer, row, end, tail)
        begins = [marked and bool(origin or not end) for marked, end in zip(fresh.tolist(), before)]
        if cross_episodes and not origin and runs.are_padded_episodes():
            raise ValueError(EPISODES_AS_ROWS)
        if not (origin and origin.knows_envs):
            self._link_episodes(runs, rows, before, begins, ends, cross_episodes and not origin)

        backs, offsets = [], []  # the latter: by how much a run's ids exceed its positions
        for first, earlier, new, end in zip(ids[runs.firsts].tolist(), before, begins, ends):
            distance = position = 0
            if earlier and earlier.id >= tail:
                distance = first - earlier.id
                position = earlier.position + 1 if cross_episodes or not new else 0
            end.position = position + end.id - first
            backs.append(distance)
            offsets.append(first - position)
        back, begun = runs.joined.astype(np.int64), np.zeros(len(ids), bool)
        back[runs.firsts], begun[runs.firsts] = backs, begins
        positions = ids - np.array(offsets).repeat(runs.lasts - runs.firsts + 1)
        return Links(runs, ids, back, begun, ids - back * (positions > 0), positions, unlisted)

    def _find(self, runs: Runs, sought: Any, row: int, tail: int) -> Any:
        """The key of the one open end of that name which fits, if there is one."""
        name, seen = sought
        if (seen, row) in (ends := self._open.get(name, {})):
            return seen, row
        if len(ends) > MOST_COMPARED:
            return None
        # A witness that differs rules an end out, which is much quicker to see than the rest.
        at = next((i for i, twin in enumerate(runs.twins[: len(seen)]) if twin in self.witnesses), None)
        keys = list(ends) if at is None else [key for key in ends if key[0][at] == seen[at]]
        keys = [key for key in keys if ends[key].id >= tail and self._fits(runs, name, seen, row, *key)]
        return keys[0] if len(keys) == 1 else None

    def _take(self, runs: Runs, sought: Any, row: int, tail: int) -> End | None:
        if not (ends := self._open.get(sought[0])) or not (key := self._find(runs, sought, row, tail)):
            return None
        seen = sought[1]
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
        if not offer:
            return
        name, seen = offer
        ends = self._open.setdefault(name, {})
        if (rival := ends.get((seen, row))) and rival.id >= tail:
            end.rivals = max(rival.rivals, 1) + 1
        self._put(ends, (seen, row), end)
        self._offers_left -= 1

    def _link_episodes(
        self, runs: Runs, rows: list[int], before: list[End | None], begins: list[bool], ends: list[End], needed: bool
    ) -> None:
        """Put each episode `before` the next of its env, as far as envs can be told apart."""
        row_of = {end.id: row for end, row in zip(ends, rows)}
        # Rows that lie a period apart are the same env's, as in a stack of batches.
        period = gcd(*[row - row_of[end.id] for end, row in zip(before, rows) if end and end.id in row_of])
        successions = []
        for run, lane in enumerate(runs.lanes([row % period for row in rows] if period else rows)):
            latest = self._written.get(lane) or self._latest.get(lane)
            self._written[lane] = ends[run]
            if before[run] is latest:
                continue
            adjacent = run > 0 and latest is ends[run - 1] and rows[run] == rows[run - 1]
            if before[run]:
                if needed and (adjacent or runs.steps.shape[-1] == 1):
                    raise ValueError(TANGLED)
                self._put(self._mixed, lane[0], adjacent or self._mixed.get(lane[0], False))
            elif begins[run] and latest and (latest.ended or runs.hides_ends):
                successions.append((run, lane[0], latest, adjacent))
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

    def commit(self, links: Links, tail: int) -> None:
        self._latest.update(self._written)
        self._unlisted, self._tail = links if links.unlisted else None, tail
        self.width = links.runs.steps.shape if links.runs.steps.side_by_side else None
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
