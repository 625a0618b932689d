"""`episodes()` against the batches, and against a plain loop."""

from functools import partial

import pytest
import torch

from tests.collectors import world
from tests.collectors.world import counts, policy, take, until
from torchrl_ext import Collector, MultiSyncCollector, SequenceReplayBuffer, WaitResetCollector, episode_ended


def as_rows(episodes):
    return sorted(zip(*(episodes[key].tolist() for key in ("worker_id", "length", "return"))))


def ended_in(steps):
    """`Count` pays 1, 2, 3, and so on."""
    last = steps[episode_ended(steps)[..., 0]]
    lengths = last["next", "observation"][:, 2].long().tolist()
    return sorted((worker, n, n * (n + 1) / 2) for worker, n in zip(last["collector", "worker_id"].tolist(), lengths))


@pytest.mark.parametrize(
    "make",
    [
        partial(MultiSyncCollector, set_truncated=True),
        partial(MultiSyncCollector, preemptive_threshold=0.5, envs_per_worker=2),
        partial(WaitResetCollector, envs_per_worker=3),
        partial(WaitResetCollector, spares=1),
    ],
)
def test_they_are_those_that_end_in_the_batches(make):
    envs = counts(3, on_step=world.jitter(0.002), on_reset=world.jitter(0.04))
    with make(envs, policy(), frames_per_batch=36) as collector:
        assert collector.episodes().shape == (0,)
        for _ in range(12):
            batch = collector.next()
            assert as_rows(collector.episodes()) == ended_in(batch)


def test_none_is_dropped_however_many_and_however_late():
    with Collector(partial(world.Count, lengths=(1, 2)), frames_per_batch=6000, envs_per_worker=4) as collector:
        take(collector, 2)
    episodes = collector.episodes()
    assert episodes.shape == (8000,) and episodes["return"].sum() == 4000 * (1 + 3)
    assert episodes["length"].dtype is episodes["worker_id"].dtype is torch.int64
    assert not len(collector.episodes()) and collector.stats()["episodes"] == 8000


def test_while_workers_write_to_the_replay_themselves():
    replay, seen = SequenceReplayBuffer(100_000, length=2), []
    with MultiSyncCollector(counts(2), policy(), frames_per_batch=14, replay_buffer=replay) as collector:
        collector.next()
        collector.start()
        until(lambda: seen.append(collector.episodes()) or len(replay) > 5000)
    assert as_rows(torch.cat([*seen, collector.episodes()])) == ended_in(replay[:])
