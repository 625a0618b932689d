"""TorchRL's keywords, bad arguments, and reaching into the envs."""

import inspect
import multiprocessing
import threading
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
import torchrl.collectors as stock
from tensordict.nn import TensorDictModule
from torchrl.data import LazyTensorStorage, MultiStep, ReplayBuffer, SliceSampler
from torchrl.envs import ExplorationType, GymEnv, GymWrapper, SerialEnv, exploration_type

from tests.collectors import world
from tests.collectors.world import CUT, IDS, MASK, Count, counts, policy, take
from torchrl_ext import MultiSyncCollector, WaitResetCollector, WorkerError, episode_ended
from torchrl_ext.collectors import arguments


def collect(n=1, makers=None, actor=None, **keywords):
    keywords = {"frames_per_batch": 16, "backend": "inline", **keywords}
    with MultiSyncCollector(makers or counts(2), actor or policy(), **keywords) as collector:
        return take(collector, n)


@pytest.mark.parametrize(
    "keywords", [{}, {"max_frames_per_traj": 4, "set_truncated": True}, {"postproc": MultiStep(0.9, 2)}]
)
def test_a_seeded_batch_equals_that_of_the_stock_collector(keywords):
    make = partial(SerialEnv, 2, partial(GymEnv, "CartPole-v1", categorical_action_encoding=True))
    lean = TensorDictModule(lambda x: (x[..., 2] > 0.05).long(), ["observation"], ["action"])
    with MultiSyncCollector([make], lean, frames_per_batch=80, **keywords) as ours:
        following = ours.set_seed(1)
        batches = take(ours, 2)
    theirs = stock.Collector(make, lean, frames_per_batch=80, auto_register_policy_transforms=False, **keywords)
    assert theirs.set_seed(1) == following
    theirs.reset()
    for batch, expected in zip(batches, theirs):
        assert (batch[0].exclude("collector") == expected.exclude("collector")).all()


def test_no_stock_keyword_is_dropped_silently():
    ours = {*inspect.signature(MultiSyncCollector).parameters, *arguments._REFUSED, *arguments._WITHOUT_EFFECT}
    assert set(inspect.signature(stock.MultiCollector.__init__).parameters) - ours == {"self"}
    assert issubclass(WaitResetCollector, stock.BaseCollector)


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"frames_per_batch": 0}, "frames_per_batch"),
        ({"frames_per_batch": [4]}, "1 entries for 2 workers"),
        ({"frames_per_batch": "8"}, "frames_per_batch"),
        ({"frames_per_batch": float("nan")}, "frames_per_batch"),
        ({"preemptive_threshold": 1.5}, "preemptive_threshold"),
        ({"min_steps": 99}, "min_steps"),
        ({"envs_per_worker": 0}, "envs_per_worker"),
        ({"timeout": -1}, "timeout"),
        ({"on_failure": "retry"}, "on_failure"),
        ({"backend": "thread"}, "backend"),
        ({"cat_results": 1}, "cat_results"),
        ({"total_frame": 5}, "did you mean 'total_frames'"),
        ({"spares": 1, "envs_per_worker": 2}, "spares"),
        ({"spares": -1}, "spares"),
        ({"replay_buffer": "runs/replay"}, "replay_buffer"),
        ({"max_segment_length": 5}, "need replay_buffer"),
        ({"create_env_fn": []}, "at least one worker"),
        ({"create_env_fn": Count}, "num_workers"),
        ({"create_env_fn": ["CartPole-v1"]}, "got str"),
        ({"policy": torch.nn.LazyLinear(2)}, "not initialised"),
        ({"policy": partial(print, threading.Lock())}, "policy_factory"),
        ({"weight_sync_schemes": {"env.transform": None}}, "update_envs"),
        ({"exploration_type": "wild"}, "wild"),
    ],
)
def test_bad_arguments_start_nothing(keywords, message):
    with pytest.raises((TypeError, ValueError), match=message):
        WaitResetCollector(**{"create_env_fn": counts(2), "frames_per_batch": 8, **keywords})
    assert not multiprocessing.active_children()


def test_arguments_as_people_write_them():
    keywords = {"frames_per_batch": np.array([8, 8]), "total_frames": 3.2e1, "envs_per_worker": torch.tensor(1)}
    clean, loose = collect(9, total_frames=32), collect(9, (Count(1), Count(2)), use_buffers=False, **keywords)
    by_kwargs = collect(2, Count, num_workers=2, create_env_kwargs=[{"tag": 1}, {"tag": 2}], device="cpu")
    assert len(clean) == len(loose) == 2 and (clean[1] == loose[1]).all() and (clean[1] == by_kwargs[1]).all()


@pytest.mark.parametrize("cat", [0, -1])
def test_joined_rows_are_real_steps_with_cut_ends(cat):
    (batch,) = collect(frames_per_batch=[7, 3], cat_results=cat)
    assert batch.shape == (10,) and batch.names == ["time"] and batch[MASK].all()
    assert world.as_tuples(batch) == world.plain_loop(Count(1), 7) + world.plain_loop(Count(2), 3)
    assert batch[CUT].nonzero().flatten().tolist() == [6, 9]
    (batch,) = collect(frames_per_batch=[14, 6], cat_results=cat, envs_per_worker=2)
    assert batch[MASK].sum(-1).tolist() == ([7, 7, 3, 3] if cat == 0 else [10, 10])
    assert batch["collector", "worker_id"][1].tolist() == ([0] * 7 if cat == 0 else [0] * 7 + [1] * 3)


def test_split_trajs_masks_its_padding():
    (batch,) = collect(frames_per_batch=[8, 3], split_trajs=True)
    assert batch[MASK].sum(-1).tolist() == [5, 1, 2, 3] and batch[CUT].sum(-1).tolist() == [0, 0, 1, 1]
    assert world.as_tuples(batch[batch[MASK]]) == world.plain_loop(Count(1), 8) + world.plain_loop(Count(2), 3)


@pytest.mark.parametrize("layout", ["padded", "cat"])
def test_trajs_per_batch_gives_whole_episodes(layout):
    batches = collect(2, counts(1), frames_per_batch=4, trajs_per_batch=2, traj_format=layout)
    assert [batch.shape for batch in batches] == ([(2, 5), (2, 9)] if layout == "padded" else [(6,), (14,)])
    assert world.as_tuples(torch.cat([batch[batch.get(MASK, ...)] for batch in batches])) == world.plain_loop(
        Count(), 20
    )


def test_reset_at_each_iter():
    assert all(batch["is_init"][:, 0].all() for batch in collect(3, frames_per_batch=6, reset_at_each_iter=True))


def test_random_frames_have_the_keys_of_a_recurrent_policy():
    batches = collect(3, actor=world.recurrent_policy(), frames_per_batch=60, init_random_frames=61)
    assert [torch.equal(batch["action"], world.choose(batch["observation"])) for batch in batches] == [0, 0, 1]
    assert set(batches[0].keys(True, True)) == set(batches[2].keys(True, True))


def test_exploration_type_threads_and_hooks_apply_in_the_workers(tmp_path, capsys):
    def log(text):
        with open(tmp_path / "log", "a") as file:
            print(text, file=file)

    keywords = {
        "init_fn": lambda: log(f"init {torch.get_num_threads()}"),
        "pre_collect_hook": lambda: log(f"pre {exploration_type().value}"),
        "post_collect_hook": lambda row: log(f"post {row['observation'][:, 2].int().tolist()}"),
    }
    collect(
        2,
        counts(1),
        frames_per_batch=2,
        exploration_type=ExplorationType.MODE,
        num_sub_threads=2,
        backend="process",
        progress=True,
        **keywords,
    )
    assert (tmp_path / "log").read_text().splitlines() == [
        "init 2",
        "pre mode",
        "post [0, 1]",
        "pre mode",
        "post [2, 3]",
    ]
    assert "4.00 frames" in capsys.readouterr().err


def test_what_a_post_collect_hook_changes_reaches_the_batch():
    (batch,) = collect(envs_per_worker=2, post_collect_hook=lambda row: row["next", "reward"].neg_())
    assert batch["next", "reward"][1, 1, :, 0].tolist() == [-1, -2, -3, -4]


def test_compile_policy():
    world.assert_nothing_lost(collect(2, compile_policy={"backend": "eager"}))


def test_batches_go_into_stock_buffers_and_samplers():
    buffer = ReplayBuffer(storage=LazyTensorStorage(100), sampler=SliceSampler(slice_len=3, traj_key=IDS))
    for batch in collect(2, frames_per_batch=[14, 8]):
        buffer.extend(batch[batch[MASK]])
    times = buffer.sample(30)["observation"][:, 2].reshape(10, 3)
    assert (times.diff() == 1).all()


@pytest.mark.parametrize("backend", ["inline", "process"])
def test_update_envs_sets_tasks_and_starts_new_episodes(backend):
    with MultiSyncCollector(counts(2), policy(), frames_per_batch=12, envs_per_worker=2, backend=backend) as collector:
        (first,) = take(collector, 1)
        collector.update_envs([lambda env: setattr(env, "tag", 7), lambda env: gym.wrappers.ClipReward(Count(8), 0, 1)])
        (second,) = take(collector, 1)
        assert second["observation"][:, 0, 0, 0].tolist() == [7, 8] and second["is_init"][:, :, 0].all()
        assert second["next", "reward"].amax((1, 2, 3)).tolist() == [2, 1] and second[IDS].min() > first[IDS].max() - 2
        assert (
            collector.get_distant_attr("env.tag") == collector.call_env("get_wrapper_attr", "tag") == [[7, 7], [8, 8]]
        )
        assert collector.getattr_env("full_action_spec_unbatched")["action"].n == 3
        with pytest.raises(AttributeError, match="nothing"):
            collector.getattr_env("nothing")
        with pytest.raises(WorkerError, match="must keep the keys"):
            collector.update_envs(lambda env: gym.make("Pendulum-v1"))
        assert take(collector, 1)[0]["observation"][:, 0, 0, 0].tolist() == [7, 8]


def test_update_envs_reaches_spares_and_keeps_the_seed():
    with WaitResetCollector(counts(1, lengths=(2,)), policy(), frames_per_batch=8, spares=2) as collector:
        collector.update_envs(lambda env: setattr(env, "tag", 5))
        steps = world.streams(take(collector, 3))[0, 0]
    assert (steps["observation"][:, 0] == 5).all() and episode_ended(steps).sum() > 2

    def first_observation(update):
        with MultiSyncCollector([lambda: GymWrapper(gym.make("CartPole-v1"))], frames_per_batch=1) as collector:
            collector.set_seed(0)
            collector.update_envs(update)
            return take(collector, 1)[0]["observation"]

    assert torch.equal(first_observation(None), first_observation(lambda env: env))


def test_a_step_in_flight_is_cut_off_from_the_episode_that_replaces_its_own(tmp_path):
    gate = tmp_path / "gate"
    fast = partial(Count, on_step=world.hold(f"{gate}.reached", lambda env: True))
    stuck = partial(Count, 2, on_step=world.hold(gate, lambda env: env.steps == 1))
    with MultiSyncCollector(
        [fast, stuck], policy(), frames_per_batch=8, preemptive_threshold=0.5, min_steps=1
    ) as collector:
        take(collector, 1)
        gate.touch()
        collector.update_envs([lambda env: setattr(env, "on_step", world.pause(0.2)), lambda env: None])
        row = take(collector, 1)[0][1]
    assert row["observation"][:, 2].tolist() == [1, 0, 0, 1] and row[CUT].tolist() == [1, 0, 0, 0]


def test_plot_timeline():
    makers = counts(2, on_reset=world.pause(0.03))
    with WaitResetCollector(makers, policy(), frames_per_batch=8, spares=1) as collector:
        take(collector, 4)
        (axes,) = collector.plot_timeline().axes
    assert len(axes.get_yticklabels()) == 4 and len(axes.collections) >= 8
