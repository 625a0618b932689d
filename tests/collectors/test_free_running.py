"""Collectors that write to replay buffers, by themselves or as they are iterated."""

import os
import signal
import time
from functools import partial

import pytest
import torch
from torchrl.data import LazyTensorStorage, TensorDictReplayBuffer

from tests.collectors import world
from tests.collectors.world import IDS, MASK, Count, counts, policy, until
from torchrl_ext import MultiSyncCollector, SequenceReplayBuffer, WaitResetCollector, WorkerError

every_kind = pytest.mark.parametrize(
    "cls",
    [
        MultiSyncCollector,
        partial(MultiSyncCollector, envs_per_worker=2),
        partial(WaitResetCollector, envs_per_worker=2),
        partial(WaitResetCollector, rejoin=False),
        partial(WaitResetCollector, spares=1),
    ],
    ids=["sync", "sync-2", "wait-2", "no-rejoin", "spares"],
)


def stock_buffer(**keywords):
    return TensorDictReplayBuffer(storage=LazyTensorStorage(10_000, **keywords))


def check_windows(replay):
    """Returns the real steps of many windows, each of which is one stretch of one episode."""
    sample = replay.sample(512)
    real = sample["validity_mask"]
    pairs = real[:, 1:] & real[:, :-1]
    assert torch.equal(sample["observation"][:, 1:][pairs], sample["next", "observation"][:, :-1][pairs])
    assert (sample[IDS].diff()[pairs] == 0).all() and (sample["next", "reward"][real] > 0).all()
    return sample


@every_kind
def test_workers_fill_the_replay_up_to_total_frames(cls):
    replay = SequenceReplayBuffer(5000, length=9)
    makers = counts(2, on_reset=world.jitter(0.003))
    with cls(makers, policy(), frames_per_batch=16, total_frames=800, replay_buffer=replay) as collector:
        collector.start()
        until(lambda: collector.stats()["completed"])
    assert 800 <= replay.write_count <= 816
    assert check_windows(replay)["validity_mask"].sum(-1).max() == 9  # across the chunks of 8 or 4


@every_kind
@pytest.mark.parametrize("free", [True, False])
def test_a_stock_buffer_gets_every_step_once_and_no_bubble(cls, free):
    buffer, makers = stock_buffer(), counts(2, on_step=world.jitter(0.001))
    keywords = {"frames_per_batch": 16, "total_frames": 160, "preemptive_threshold": 0.5}
    with cls(makers, policy(), replay_buffer=buffer, **keywords) as collector:
        if free:
            collector.start()
            until(lambda: collector.getattr_rb("write_count") >= 160)
        else:
            assert set(collector) == {None}
    steps = buffer[:]
    assert len(steps) == collector.stats()["frames"] >= 160 and steps[MASK].all()
    for trajectory in steps[IDS].unique():
        times = steps["observation"][steps[IDS] == trajectory][:, 2]
        assert times.tolist() == list(range(len(times)))
    assert steps["next", "done"][:-1, 0][steps[IDS].diff() != 0].all()


def test_a_two_dimensional_stock_buffer_keeps_its_rows():
    buffer = stock_buffer(ndim=2)
    keywords = {"frames_per_batch": 8, "total_frames": 16, "replay_buffer": buffer, "backend": "inline"}
    with MultiSyncCollector(counts(2), policy(), **keywords) as collector:
        list(collector)
    assert world.as_tuples(buffer[:][1]) == world.plain_loop(Count(2), 8)
    with pytest.raises(ValueError, match="ndim=1"):
        WaitResetCollector(counts(2), **keywords)


def test_only_whole_episodes_are_written_if_asked():
    buffer = stock_buffer()
    keywords = {"replay_write_mode": "trajectory", "replay_buffer": buffer, "backend": "inline"}
    with MultiSyncCollector(counts(1), policy(), frames_per_batch=4, total_frames=12, **keywords) as collector:
        list(collector)
    assert world.as_tuples(buffer[:]) == world.plain_loop(Count(), 6)


@pytest.mark.parametrize("make", [stock_buffer, partial(SequenceReplayBuffer, 5000, length=4)])
def test_pause_writes_nothing_and_waits_for_no_reset(make, tmp_path):
    replay = make()
    stuck = partial(Count, 2, on_reset=world.hold(tmp_path / "never", lambda env: env.episode == 1))
    with WaitResetCollector([Count, stuck], policy(), frames_per_batch=8, replay_buffer=replay) as collector:
        with pytest.raises(RuntimeError, match="start"), collector.pause():
            pass
        collector.start()
        for _ in range(3):
            written = replay.write_count
            until(lambda written=written: replay.write_count > written + 20)
            with collector.pause():
                written = replay.write_count
                time.sleep(0.05)
                assert replay.write_count == written
        collector.async_shutdown()


def test_total_frames_does_not_wait_for_a_reset(tmp_path):
    replay = SequenceReplayBuffer(5000, length=4)
    stuck = partial(Count, 2, on_reset=world.hold(tmp_path / "never", lambda env: env.episode == 1))
    keywords = {"frames_per_batch": 16, "total_frames": 2000, "replay_buffer": replay}
    with WaitResetCollector([partial(Count, on_step=world.jitter(0.0002)), stuck], policy(), **keywords) as collector:
        collector.start()
        until(lambda: collector.stats()["completed"])
    assert collector.stats()["worker_1/frames"] == 5 and 2000 <= replay.write_count <= 2016


def test_weights_go_out_while_running_and_after_optimizer_steps():
    replay, marker = SequenceReplayBuffer(200, length=1), world.marker()
    keywords = {"frames_per_batch": 8, "replay_buffer": replay, "track_policy_version": True}

    def all_from(version):
        steps = replay.sample(64, wait=True)
        assert torch.equal(steps["marks"][..., 0], steps["next", "policy_version"].float())
        return (steps["next", "policy_version"] == version).all()

    with MultiSyncCollector(counts(2), marker, **keywords) as collector:
        collector.start()
        marker.module.weight.data.fill_(1)
        collector.update_policy_weights_()
        until(lambda: all_from(1))
        marker.module.weight.grad = -torch.ones(1)
        torch.optim.SGD(marker.parameters(), lr=1).step()
        until(lambda: all_from(2))
        collector.update_envs(lambda env: setattr(env, "tag", 9))
        until(lambda: (replay.sample(64)["observation"][..., 0] == 9).all())


def test_the_throttle_holds_both_sides_and_lets_go():
    replay = SequenceReplayBuffer(5000, length=4, batch_size=8, samples_per_insert=2, min_size=64)
    with MultiSyncCollector(counts(2), policy(), frames_per_batch=16, replay_buffer=replay) as collector:
        collector.start()
        learnt = sum(int(replay.sample(wait=True)["collector", "mask"].sum()) for _ in range(50))
        time.sleep(0.1)
        assert abs(replay.write_count - (64 + learnt / 2)) <= 80
        with collector.pause():
            for _ in range(20):
                replay.sample(wait=True)
    replay.sample(wait=True)


def test_settings_that_could_never_progress_are_refused():
    replay = SequenceReplayBuffer(100, length=4, batch_size=8, samples_per_insert=2, min_size=64)
    for keywords in ({"frames_per_batch": 8, "total_frames": 32}, {"frames_per_batch": 101}):
        collector = MultiSyncCollector(counts(1), replay_buffer=replay, **keywords)
        with collector, pytest.raises(ValueError, match="min_size needs 64|does not fit"):
            collector.start()


def test_a_failure_in_the_background_reaches_the_caller():
    replay = SequenceReplayBuffer(5000, length=4)
    with MultiSyncCollector(counts(2), policy(), frames_per_batch=8, replay_buffer=replay) as collector:
        collector.start()
        os.kill(collector.get_distant_attr("env.pid")[1], signal.SIGKILL)
        with pytest.raises(WorkerError, match="worker 1"):
            until(lambda: collector.getattr_rb("write_count") < 0)


def test_restarts_splice_nothing():
    replay, makers = SequenceReplayBuffer(5000, length=6), counts(2, lengths=(30,), on_step=world.pause(0.0005))
    with MultiSyncCollector(
        makers, policy(), frames_per_batch=8, replay_buffer=replay, on_failure="restart"
    ) as collector:
        collector.start()
        for kills in (1, 2, 3):
            frames = collector.stats()["worker_1/frames"]
            until(lambda frames=frames: collector.stats()["worker_1/frames"] > frames + 10)
            os.kill(collector.get_distant_attr("env.pid")[1], signal.SIGKILL)
            until(lambda kills=kills: collector.stats()["restarts"] == kills)
    check_windows(replay)


@pytest.mark.parametrize("free", [True, False])
@pytest.mark.parametrize("segment", [None, 4])
def test_shards_get_whole_episodes_or_segments_in_turn(free, segment):
    shards = [SequenceReplayBuffer(5000, length=10) for _ in range(3)]
    keywords = {"total_frames": 480, "envs_per_worker": 2, "max_segment_length": segment, "replay_buffer": shards}
    with MultiSyncCollector(counts(2, lengths=(10,)), policy(), frames_per_batch=12, **keywords) as collector:
        collector.start() if free else list(collector)
        until(lambda: collector.stats()["completed"])
    assert sum(map(len, shards)) == 480 and min(map(len, shards)) > 110
    owners = {}
    for index, shard in enumerate(shards):
        sample = check_windows(shard)
        steps = sample[sample["validity_mask"]]
        times = steps["collector", "episode_step"]
        for piece in zip(steps[IDS].tolist(), (times // (segment or 10)).tolist()):
            assert owners.setdefault(piece, index) == index
        assert sample["validity_mask"].sum(-1).max() == (segment or 10)
        seams = (times % 4 == 3) if segment else times < 0
        assert steps["next", "truncated"][seams].all() and not steps["next", "terminated"][seams].any()
    assert all(owners.get((id, part + 1), (shard + 1) % 3) == (shard + 1) % 3 for (id, part), shard in owners.items())
