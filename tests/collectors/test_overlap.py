"""Collecting the next batch while the caller trains."""

import os
import signal
from functools import partial

import gymnasium as gym
import pytest
import torch
from tensordict.nn import TensorDictModule
from torchrl.modules import ProbabilisticActor

from tests.collectors import world
from tests.collectors.world import IDS, MASK, Count, counts, marker, policy, take, until
from torchrl_ext import Collector, MultiSyncCollector, SequenceReplayBuffer, WaitResetCollector, WorkerError


def train(actor):
    with torch.no_grad():
        actor.module.weight += 1
        actor.module.offset += 1


def steps_taken(collector):
    return sum(int(handle.control.produced().sum()) for handle in collector._pool.handles)


@pytest.mark.parametrize("update", ["by itself", "called", "called, with weights"])
def test_a_batch_is_collected_during_training_and_is_one_update_behind(update):
    actor, batches = marker(), []
    keywords = {"frames_per_batch": 16, "total_frames": 80, "update_at_each_batch": update == "by itself"}
    with MultiSyncCollector(counts(2, on_step=world.jitter(0.003)), actor, overlap=True, **keywords) as collector:
        assert len(collector) == 5
        for i, batch in enumerate(collector):
            batches.append(batch)
            train(actor)
            if update != "by itself":
                collector.update_policy_weights_(marker(i + 1.0) if "weights" in update else None)
            until(lambda i=i: steps_taken(collector) == min(16 * (i + 2), 80))
            assert collector.stats()["frames"] == 16 * (i + 1)
    assert [batch["marks"].unique().tolist() for batch in batches] == [[0], [0], [1], [2], [3]]
    assert [batch["policy_version"].unique().tolist() for batch in batches] == [[0], [0], [1], [2], [3]]
    world.assert_nothing_lost(batches)


@pytest.mark.parametrize(
    "make",
    [
        partial(MultiSyncCollector, preemptive_threshold=0.5),
        partial(MultiSyncCollector, envs_per_worker=2, on_failure="restart"),
        WaitResetCollector,
        partial(WaitResetCollector, rejoin=False, envs_per_worker=2),
    ],
)
def test_no_step_is_lost_through_breaks_checkpoints_and_calls(make):
    envs, batches = counts(3, on_step=world.jitter(0.004), on_reset=world.jitter(0.05)), []
    with make(envs, policy(), frames_per_batch=48, overlap=True) as collector:
        for call in (dict, collector.state_dict, partial(collector.call_env, "render_mode.__bool__"), dict):
            batches += take(collector, 3)
            call()
        assert collector.state_dict()["frames"] == sum(batch[MASK].sum() for batch in batches)
        assert len(collector.episodes()) == sum((b["next", "done"][..., 0] & ~b[world.CUT]).sum() for b in batches)
    world.assert_nothing_lost(batches)


def test_spares_take_rows_over_during_training():
    with WaitResetCollector(counts(2), policy(), frames_per_batch=80, spares=1, overlap=True) as collector:
        first = int(collector.next()[MASK].sum())
        until(lambda: steps_taken(collector) >= first + 80)
        assert collector.next()[MASK].all()


def test_changes_to_envs_and_seeds_hold_from_the_batch_after_the_one_in_progress():
    def run(pause):
        torch.manual_seed(0)
        logits = TensorDictModule(torch.nn.Linear(4, 2), ["observation"], ["logits"])
        actor = ProbabilisticActor(logits, ["logits"], distribution_class=torch.distributions.Categorical)
        envs, batches = [lambda: gym.make("CartPole-v1")] * 2, []
        with MultiSyncCollector(envs, actor, frames_per_batch=200, overlap=True) as collector:
            for call in (partial(collector.set_seed, 0), partial(collector.set_seed, 0), collector.reset):
                pause(collector)
                call()
                batches += take(collector, 2)
        return batches

    quick, slow = run(lambda collector: None), run(world.pause(0.1))
    assert all((a == b).all() for a, b in zip(quick, slow))
    assert torch.equal(quick[2]["observation"][:, 0], quick[1]["next", "observation"][:, -1])
    assert torch.equal(quick[3]["observation"], quick[0]["observation"])

    with MultiSyncCollector(counts(1), policy(), frames_per_batch=3, overlap=True) as collector:
        batches = take(collector, 1)
        collector.update_envs(lambda env: setattr(env, "tag", 7))
        batches += take(collector, 2)
    assert [batch["observation"][..., 0].unique().tolist() for batch in batches] == [[1], [1], [7]]


def test_a_resumed_run_delivers_the_frames_that_were_left():
    def make(actor):
        return MultiSyncCollector(counts(2), actor, frames_per_batch=16, total_frames=96, overlap=True)

    with make(actor := marker()) as collector:
        before = take(collector, 2)
        train(actor)
        state = collector.state_dict()
        take(collector, 1)
        train(actor)
        collector.load_state_dict(state)
        rewound = list(collector)
    with make(marker()) as collector:
        collector.load_state_dict(state)
        resumed = list(collector)
    for after in (rewound, resumed):
        assert len(after) == 4 and all((batch["marks"] == 1).all() for batch in after)
        assert after[0][IDS].min() > max(batch[IDS].max() for batch in before)


def test_a_checkpoint_has_the_weights_that_wait_for_the_next_batch():
    with MultiSyncCollector(counts(1), policy_factory=marker, frames_per_batch=4, overlap=True) as collector:
        collector.next()
        collector.update_policy_weights_(marker(3.0))
        assert collector.state_dict()["worker0"]["weights"]["module.weight"] == 3
        assert [batch["marks"].max() for batch in take(collector, 2)] == [0, 3]


@pytest.mark.parametrize("on_failure", ["raise", "restart"])
def test_a_worker_that_dies_during_training(on_failure, tmp_path):
    envs = counts(2, on_step=world.hold(tmp_path / "gate", lambda env: env.steps == 5 and env.tag == 2))
    with MultiSyncCollector(envs, policy(), frames_per_batch=8, overlap=True, on_failure=on_failure) as collector:
        pid = collector.get_distant_attr("env.pid")[1]
        collector.next()
        until((tmp_path / "gate.reached").exists)
        os.kill(pid, signal.SIGKILL)
        (tmp_path / "gate").touch()
        if on_failure == "raise":
            with pytest.raises(WorkerError, match="SIGKILL"):
                collector.next()
        else:
            until(lambda: collector.stats()["restarts"] == 1)
            until(lambda: collector.next()[MASK].all())


def test_running_free_takes_the_batch_in_progress_along():
    replay = SequenceReplayBuffer(1000, length=2)
    keywords = {"frames_per_batch": 10, "total_frames": 100, "replay_buffer": replay, "overlap": True}
    with MultiSyncCollector(counts(1), policy(), **keywords) as collector:
        collector.next()
        collector.start()
        until(lambda: len(replay) == 100)
    assert world.as_tuples(replay[:].set(world.CUT, torch.zeros(100, dtype=bool))) == world.plain_loop(Count(), 100)


def test_it_needs_workers():
    with pytest.raises(ValueError, match="overlap needs MultiSyncCollector"):
        Collector(Count(), frames_per_batch=4, overlap=True)
    with pytest.raises(ValueError, match="overlap.*inline"):
        MultiSyncCollector(counts(1), frames_per_batch=4, overlap=True, backend="inline")
