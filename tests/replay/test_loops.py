"""Batches from users' own loops and from collectors' other formats."""

from functools import partial

import numpy as np
import pytest
import torch
import torchrl.collectors as stock
from tensordict import TensorDict
from torchrl.envs import GymEnv, SerialEnv

from tests.collectors.world import MASK, Count, take
from torchrl_ext import MultiSyncCollector, SequenceReplayBuffer, TransitionReplayBuffer
from torchrl_ext.replay.joins import Source


@pytest.mark.parametrize(
    "keywords", [{"trajs_per_batch": 4}, {"trajs_per_batch": 3, "traj_format": "cat"}, {"split_trajs": True}]
)
def test_full_windows_from_trajectories_keep_to_one_env(keywords):
    tags = iter(range(1, 9))
    envs = [lambda: Count(tag := next(tags), (tag + 1, 3))] * 2
    replay = SequenceReplayBuffer(1000, length=9, cross_episodes=True)
    with MultiSyncCollector(envs, frames_per_batch=44, envs_per_worker=2, backend="inline", **keywords) as collector:
        for batch in take(collector, 8):
            replay.extend(batch)
    sample = replay.sample(300)
    tag, episode, _, _ = sample["observation"].unbind(-1)
    assert len(tag.unique()) == 4 and not tag.diff().any()
    assert torch.equal(episode.diff(), sample["next", "done"][:, :-1, 0].float())


def test_stocks_padded_trajectories_name_no_env():
    env = SerialEnv(2, partial(GymEnv, "CartPole-v1"))
    env.set_seed(0)
    batch = next(iter(stock.Collector(env, frames_per_batch=200, trajs_per_batch=6, traj_format="padded")))
    with pytest.raises(ValueError, match="padded trajectories"):
        SequenceReplayBuffer(1000, length=4, cross_episodes=True).extend(batch)
    assert len(SequenceReplayBuffer(1000, length=4).extend(batch)) == batch[MASK].sum()


def test_the_copies_that_fill_a_rollout_are_no_steps():
    env = SerialEnv(4, partial(GymEnv, "CartPole-v1"))
    env.set_seed(0)
    batch = env.rollout(500, break_when_any_done=False, break_when_all_done=True)
    replay = TransitionReplayBuffer(2000)
    replay.extend(batch)
    assert len(replay) == (~batch["next", "done"]).sum() + 4 and replay[:]["next", "done"].sum() == 4


def walk(start, steps):
    seen = torch.arange(start, start + steps, dtype=torch.float)[:, None]
    return TensorDict({"obs": seen, "next": {"obs": seen + 1, "done": seen < 0}}, steps)


def test_add_refuses_another_number_of_unnamed_envs():
    replay, steps = SequenceReplayBuffer(100, length=2), torch.stack([walk(100 * env, 3) for env in range(3)])
    replay.add(steps[:, 0])
    with pytest.raises(ValueError, match="got 2 steps after 3.*env_id"):
        replay.add(steps[1:, 1])
    replay.add(steps[:, 1].set(MASK, torch.tensor([False, True, True])))
    assert len(replay) == 5


@pytest.mark.parametrize("extra", ["step_count", "state_value"])
def test_other_counts_and_estimated_values_cut_nothing(extra):
    replay = SequenceReplayBuffer(100, length=12, stride=12)
    for start in (0, 4, 8):
        chunk = walk(start, 4).refine_names("time")
        chunk[extra] = 2 * chunk["obs"].long() + (start if extra == "state_value" else 0)
        if extra == "state_value":
            chunk["next", extra] = chunk[extra] + 2
        replay.extend(chunk)
    assert replay.sample(8)["validity_mask"].all()


def test_a_count_that_runs_down_the_columns_vouches_for_nothing():
    steps = torch.stack([walk(100 * env, 6) for env in range(4)], 1)
    steps["step_count"] = torch.arange(6)[:, None] + torch.tensor([0, 1, 5, 3])
    with pytest.raises(ValueError, match="last dimension"):
        SequenceReplayBuffer(100, length=3).extend(steps)


def test_a_flattened_rollout_without_evidence_is_refused():
    batch = SerialEnv(3, partial(GymEnv, "Pendulum-v1")).rollout(10).exclude(("next", "observation"))
    replay = SequenceReplayBuffer(100, length=4)
    with pytest.raises(ValueError, match="last dimension"):
        replay.extend(batch.reshape(-1))
    assert len(replay.extend(batch)) == 30


@pytest.mark.parametrize("envs", [(), (2,)])
def test_rows_of_one_step_without_evidence_are_refused_unless_they_follow_longer_ones(envs):
    def rows(*shape):
        after = {"reward": torch.ones(*shape, 1), "done": torch.zeros(*shape, 1, dtype=torch.bool)}
        return TensorDict({"observation": torch.rand(shape), "next": after}, shape).refine_names(..., "time")

    replay = TransitionReplayBuffer(100, n_step=3)
    with pytest.raises(ValueError, match="which step this one continues"):
        replay.extend(rows(*envs, 1))
    assert len(replay) == 0
    written = [len(replay.extend(rows(*envs, steps))) for steps in (5, 1)]
    assert len(replay) == sum(written) == 6 * len(TransitionReplayBuffer(100).extend(rows(*envs, 1)))


def test_add_copes_with_a_loop_that_writes_each_step_into_the_same_tensors():
    replay, steps = SequenceReplayBuffer(100, length=3, stride=3), torch.stack([walk(0, 4), walk(100, 4)])
    step = steps[:, 0].clone()
    for time in (0, 1, 3):
        replay.add(step.update_(steps[:, time]))
    assert replay.sample(200)["obs"][..., 0].unique(dim=0).tolist() == [[0, 1, 1], [3] * 3, [100, 101, 101], [103] * 3]


def test_two_envs_that_take_turns_with_equal_observations_are_not_joined():
    replay = SequenceReplayBuffer(100, length=2)
    for step in walk(0, 5):
        for env in (0, 1):
            replay.add(step.clone().set("env", torch.tensor(env)))
    assert not replay.sample(200)["env"].diff().any()


def test_add_takes_an_older_episode_up_again():
    replay, first, other = SequenceReplayBuffer(100, length=4, stride=4), walk(0, 4), walk(50, 3)
    other["next", "done"][-1] = True
    for step in (*first[:2], *other, *first[2:]):
        replay.add(step)
    assert replay.sample(100)["obs"][..., 0].unique(dim=0).tolist() == [[0, 1, 2, 3], [50, 51, 52, 52]]


def wandering_steps(rng, envs, keys):
    """One step of each env on a few cells, with episodes that end and with resets that nothing announces."""
    cell, count, episode = rng.integers(3, size=envs), np.zeros(envs, int), np.arange(envs)
    for _ in range(40):
        after, done = rng.integers(3, size=envs), rng.random(envs) < 0.15
        known = {"cell": cell, ("next", "cell"): after, "episode": episode, "is_init": count == 0, "step_count": count}
        step = {key: value for key, value in known.items() if key[-1] in keys or key in keys}
        yield TensorDict({**step, ("next", "done"): done[:, None]}, [envs])
        reset = done | (rng.random(envs) < 0.03)
        cell = np.where(reset, rng.integers(3, size=envs), after)
        count, episode = np.where(reset, 0, count + 1), episode + envs * reset


@pytest.mark.parametrize("keys", ["cell", "cell is_init", "cell step_count", "cell episode", "episode", "step_count"])
def test_linking_row_by_row_gives_the_links_of_the_search(keys, monkeypatch):
    def links(seed):
        rng = np.random.default_rng(seed)
        full = seed % 2 == 1 and keys != "cell"  # cells alone can make a row seem to hold several envs
        replay = SequenceReplayBuffer(int(rng.choice([30, 500])), length=4, cross_episodes=full)
        for step in wandering_steps(rng, int(rng.integers(1, 5)), keys.split()):
            replay.add(step)
        return replay.storage.mapped_log().marks.tolist()

    by_rows = [links(seed) for seed in range(16)]
    monkeypatch.setattr(Source, "_keeps_rows", lambda *_: False)
    assert by_rows == [links(seed) for seed in range(16)]
