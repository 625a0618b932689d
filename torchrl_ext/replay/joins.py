"""Which step continues which. Two steps are joined only on evidence, and never against it (see docs/replay.md)."""

from __future__ import annotations

from dataclasses import dataclass
from itertools import zip_longest
from math import gcd
from typing import Any

import numpy as np

from torchrl_ext.batch import Key
from torchrl_ext.replay.rows import is_equal, same_bytes
from torchrl_ext.replay.runs import ENV_NAMES, Runs

MAX_OPEN_ENDS = 2**17
MOST_COMPARED = 256  # ends of one name that are searched for a partial match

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
        self.has_written_rows = False  # of several steps, so that a single step may be the rest of one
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
        self.has_written_rows |= links.runs.steps.shape[-1] > 1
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
