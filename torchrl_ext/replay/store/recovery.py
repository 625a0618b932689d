"""Making a log sound again, after a change that was interrupted or damage from outside. All of it needs the lock."""

from __future__ import annotations

import warnings
from typing import Any

import numpy as np

from torchrl_ext.replay.store.directory import Directory
from torchrl_ext.replay.store.log import StepLog
from torchrl_ext.replay.store.priorities import MOST_WEIGHT


def repair(log: StepLog) -> int:
    """Work out all else from the marks of the steps from `tail` to `head`. Returns how many weights were lost."""
    counters, window = log.counters, log.window
    counters.head = max(counters.head, counters.tail)
    ids = log.held()
    slots, held = ids % log.size, np.zeros(log.size, bool)
    held[slots] = True
    counters.holes = counters.head - counters.tail - len(ids)
    log.ids[~held & (log.ids != -1)] = -1  # so that `verify` never takes them for newer writes

    every = np.arange(counters.tail, counters.head) % log.size
    log.prev[every] = log.next[every] = every
    marks = log.marks[slots]
    before = ids - marks["back"]
    linked = (before < ids) & (before >= counters.tail) & held[before % log.size]
    linked &= window.cross_episodes | (marks["begins"] == 0)
    log.prev[slots[linked]], log.next[before[linked] % log.size] = before[linked] % log.size, slots[linked]

    if window.cross_episodes:
        starts = log.completed_by(slots)
    else:
        starts = slots[(marks["opens"] > 0) | (~linked & (log.states is None))]
    weights = log.tree.leaves[starts]
    sound = (weights == -log.negated[starts]) & (weights > 0) & (weights <= MOST_WEIGHT)
    top = counters.top_weight = weights.max(initial=counters.top_weight, where=sound)
    log.tree.leaves[np.setdiff1d(log.tree.leaves.nonzero()[0], starts, assume_unique=True)] = 0
    log.tree.leaves[starts[~sound]], log.negated[starts[~sound]] = top, -top
    log.tree.rebuild()
    for pool in log.pools:
        pool.recount(ids)
    counters.dirty = 0
    return int(np.count_nonzero(~sound))


def check(log: StepLog, head: int, holes: int, where: Any, seal: bool = False) -> tuple[np.ndarray, int, list[Any]]:
    """The ids of the steps that are as they were written, how many others should be held, and the pools' hashes.

    `head` and `holes` are what the counters should be. With `seal`, steps are given checksums instead. If none is
    left, the replay `where` is refused, unless that is None.
    """
    counters = log.counters
    count = int(np.flatnonzero(log.marks["back"] | log.opens | log.checksums).max(initial=0)) + 1  # slots ever used
    digests, ids = [pool.rehash(slice(count)) for pool in log.pools], log.ids[:count]
    checksums = log.hash_steps(0, count, digests) + ids
    if seal:
        log.checksums[:count] = checksums
    sound = (checksums == log.checksums[:count]) & (checksums != 0) & (ids % log.size == np.arange(count))
    for pool in log.pools:
        sound &= (pool.refs[:count] < pool.rows).all(1)
    ids = ids[sound & (ids >= (counters.tail if counters.dirty else min(counters.filled_from, counters.tail)))]
    newest = int(ids.max(initial=-1))
    end = newest + 1 if newest >= max(head, counters.dirty) else head  # the data can be newer than the counters
    ids = np.sort(ids[(ids >= end - log.size) & (ids < end)])
    emptied = log.ids[np.arange(max(counters.tail, head - log.size), head) % log.size] == -1
    holes = min(max(holes, 0), int(np.count_nonzero(emptied)))  # or a damaged count would excuse any loss
    lost = max(head - counters.tail - holes - int(np.count_nonzero((ids >= counters.tail) & (ids < head))), 0)
    if lost and not len(ids) and where is not None:
        raise ValueError(f"{where} is damaged: none of its {lost} steps matches its checksum")
    return ids, lost, digests


def verify(log: StepLog, directory: Directory, head: int, holes: int, where: Any, seal: bool = False) -> None:
    """Drop the steps that `check` finds damaged, and say so in a warning and in the manifest."""
    counters, interrupted = log.counters, log.counters.dirty
    ids, lost, digests = check(log, head, holes, where, seal)
    counters.dirty = interrupted or 1
    failed = np.ones(log.size, bool)
    failed[ids % log.size] = False
    log.ids[failed & (log.ids != -1)] = -1
    for pool, hashes in zip(log.pools, digests):
        pool.digests[:] = hashes
    head = max(head, counters.tail, int(ids.max(initial=-1)) + 1)
    counters.tail = int(ids.min(initial=head))
    counters.head = head
    reset = repair(log)
    if lost or (reset and not interrupted):
        loss = f"dropped {lost} steps that do not match their checksums" if lost else f"reset {reset} priorities"
        message = f"{where} was damaged, or copied while in use: {loss}. It holds {len(ids)} steps."
        warnings.warn(message, RuntimeWarning, stacklevel=2)
    if lost:
        directory.record(dropped=directory.manifest.get("dropped", 0) + lost)


def faults(log: StepLog) -> list[str]:
    """What `verify` would find wrong. Only damage from outside can be."""
    ids, lost, _ = check(log, log.counters.head, log.counters.holes, None)
    if lost:
        return [f"{lost} steps do not match their checksums"]
    if log.counters.dirty:
        return []
    slots, weights = ids % log.size, log.tree.leaves
    prev, following, starts = log.prev[slots], log.next[slots], slots[weights[slots] > 0]
    checks = {
        "counters": np.array_equal(ids, log.held()),
        "links between steps": all(((x >= 0) & (x < log.size)).all() for x in (prev, following))
        and ((prev == slots) | (log.next[prev] == slots)).all()
        and ((following == slots) | (log.prev[following] == slots)).all(),
        "priorities": np.count_nonzero(weights) == len(starts)
        and (weights[starts] == -log.negated[starts]).all()
        and log.tree.is_consistent(),
    }
    return [name for name, holds in checks.items() if not holds]
