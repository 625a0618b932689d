"""The parent and its workers, driven through interleavings that each seed repeats."""

from contextlib import nullcontext
from functools import partial

import pytest
import torch

from tests.collectors import world
from tests.collectors.world import IDS, MASK, take
from tests.protocol.stepped import interleaved
from torchrl_ext import MultiSyncCollector, WaitResetCollector

SEEDS = range(6)
COMMON = {"engine": "torch", "exploration_type": None}  # the threads share one global exploration type
KINDS = {
    "whole rows": MultiSyncCollector,
    "preempted": partial(MultiSyncCollector, preemptive_threshold=0.3),
    "least steps": partial(MultiSyncCollector, preemptive_threshold=0.3, min_steps=1),
    "wait-reset": WaitResetCollector,
    "one episode": partial(WaitResetCollector, rejoin=False),
    "idle envs": partial(WaitResetCollector, envs_per_worker=2, rejoin=False, preemptive_threshold=0.3),
}


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("kind", KINDS)
def test_no_step_is_lost_repeated_or_taken_before_it_is_whole(kind, seed, monkeypatch):
    with (
        interleaved(seed, monkeypatch),
        KINDS[kind](world.counts(3), world.policy(), frames_per_batch=12, **COMMON) as c,
    ):
        batches = take(c, 25)
    world.assert_nothing_lost(batches)


def test_a_seed_repeats_its_interleaving_and_another_differs(monkeypatch):
    def masks(seed):
        with interleaved(seed, monkeypatch), KINDS["preempted"](world.counts(3), frames_per_batch=12, **COMMON) as c:
            return [batch[MASK].tolist() for batch in take(c, 10)]

    assert masks(0) == masks(0) != masks(1)


@pytest.mark.parametrize("seed", SEEDS)
def test_a_row_changes_hands_only_at_an_episodes_end(seed, monkeypatch):
    with interleaved(seed, monkeypatch):
        with WaitResetCollector(world.counts(1), world.policy(), frames_per_batch=4, spares=2, **COMMON) as collector:
            (steps,) = world.streams(take(collector, 25)).values()
    ended = (steps["next", "done"][:, 0] & ~steps[world.CUT])[:-1]
    assert torch.equal(steps[IDS][1:] != steps[IDS][:-1], ended)
    assert torch.equal(steps["observation"][1:, 2], torch.where(ended, 0, steps["next", "observation"][:-1, 2]))


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("size", [1, 1 << 18], ids=["copied", "borrowed"])
def test_weights_are_whole_and_carry_their_version(size, seed, monkeypatch):
    policy, steps = world.marker(size=size), []
    keywords = {"frames_per_batch": 6, "track_policy_version": True, "update_at_each_batch": False, **COMMON}
    with interleaved(seed, monkeypatch) as turns, KINDS["preempted"](world.counts(3), policy, **keywords) as collector:
        for _ in range(15):
            batch = collector.next()
            steps.append(batch[batch[MASK]])
            collector._scheduler.begin_batch(random=False, reset=False)  # so that the updates meet working workers
            for _ in range(turns.rng.randrange(5)):
                for tensor in policy.state_dict().values():
                    tensor += 1
                collector.update_policy_weights_()
    steps = torch.cat(steps)
    assert (steps["marks"] == steps["policy_version"][:, None]).all() and len(steps["marks"].unique()) > 5


@pytest.mark.parametrize("seed", SEEDS)
def test_random_actions_end_with_the_row_that_was_granted_for_them(seed, monkeypatch):
    with interleaved(seed, monkeypatch):
        keywords = {"frames_per_batch": 1, "init_random_frames": 10**6, **COMMON}
        with MultiSyncCollector(world.counts(1), world.policy(), **keywords) as collector:
            for _ in range(20):
                collector.init_random_frames = 10**6
                collector.next()
                collector.init_random_frames = 0
                batch = collector.next()
                assert torch.equal(batch["action"], world.choose(batch["observation"]))


WRITTEN = []


class Sink:
    """A replay that every thread shares, and in which a write takes several lines."""

    samples_per_insert = sample = None

    def extend(self, data):
        for step in data.reshape(-1).unbind(0):
            WRITTEN.append(step)

    def writing(self, chunk_steps):
        return nullcontext()

    pausing = nullcontext

    def wait_to_write(self, timeout):
        return True


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("kind", ["whole rows", "one episode"])
def test_nothing_is_written_in_a_pause_and_nothing_is_lost_by_one(kind, seed, monkeypatch):
    WRITTEN.clear()
    with interleaved(seed, monkeypatch, {__file__}) as turns:
        with KINDS[kind](world.counts(2), world.policy(), frames_per_batch=4, replay_buffer=Sink(), **COMMON) as c:
            c.start()
            frames = 0
            while frames < 100:
                with c._run.gate.entered():
                    c._run.background.tick()
                turns.let_others_run(turns.rng.randrange(20))
                with c.pause():
                    before = len(WRITTEN)
                    turns.let_others_run()
                    assert len(WRITTEN) == before == c.stats()["frames"] >= frames
                frames = before
    steps = torch.stack(WRITTEN)
    for worker in range(2):
        own = steps[steps["collector", "worker_id"] == worker]
        assert world.as_tuples(own) == world.plain_loop(world.Count(worker + 1), len(own))
