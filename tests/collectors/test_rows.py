"""Rows, bubbles and cuts."""

import os
import random
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from tensordict import LazyStackedTensorDict
from tensordict.nn import TensorDictModule
from torchrl.modules import ProbabilisticActor, RandomPolicy, set_recurrent_mode
from torchrl.objectives.value import GAE, TD1Estimator, TDLambdaEstimator, VTrace

from tests.collectors import world
from tests.collectors.world import CUT, IDS, MASK, Count, assert_nothing_lost, counts, hold, policy, take, until
from tests.tracing import zoo
from torchrl_ext import MultiSyncCollector, SequenceReplayBuffer, WaitResetCollector, episode_ended


@pytest.mark.parametrize("seed", range(10))
def test_prefixes_join_to_a_plain_loop_under_random_delays(seed):
    draw = random.Random(seed).choice
    envs, row, lengths = draw([1, 3]), draw([1, 4, 16]), draw([(5, 1, 9), (1,), (40, 2)])
    cls = partial(WaitResetCollector, rejoin=draw([True, False])) if seed % 2 else MultiSyncCollector
    makers = counts(3, lengths=lengths, on_step=world.jitter(0.001), on_reset=world.jitter(draw([0.004, 0.04])))
    keywords = {"envs_per_worker": envs, "preemptive_threshold": draw([0.1, 0.6]), "min_steps": draw([0, 1])}
    with cls(makers, policy(), frames_per_batch=3 * envs * row, **keywords) as collector:
        batches = take(collector, 15)
        assert collector.stats()["frames"] == sum(batch[MASK].sum() for batch in batches)
    assert all(batch.shape == ((3, row) if envs == 1 else (3, envs, row)) and batch[MASK].any() for batch in batches)
    assert_nothing_lost(batches, lengths)


@settings(max_examples=25, deadline=None, derandomize=True, database=None)
@given(
    rows=st.lists(st.integers(1, 7), min_size=1, max_size=3),
    envs=st.integers(1, 3),
    lengths=st.lists(st.integers(1, 9), min_size=1, max_size=3),
    threshold=st.sampled_from([0.0, 0.5, 1.0]),
    cls=st.sampled_from([MultiSyncCollector, WaitResetCollector, partial(WaitResetCollector, rejoin=False)]),
)
def test_any_shape_loses_nothing(rows, envs, lengths, threshold, cls):
    keywords = {"frames_per_batch": [row * envs for row in rows], "envs_per_worker": envs, "backend": "inline"}
    with cls(counts(len(rows), lengths=lengths), policy(), preemptive_threshold=threshold, **keywords) as collector:
        assert_nothing_lost(take(collector, 5), lengths)


def test_the_step_in_flight_opens_the_next_row_under_its_own_version(tmp_path):
    gate = tmp_path / "gate"
    fast = partial(Count, 1, on_step=hold(f"{gate}.reached", lambda env: env.steps == 0))
    stuck = partial(Count, 2, on_step=hold(gate, lambda env: env.steps == 3))
    marker = world.marker()
    keywords = {"preemptive_threshold": 0.4, "track_policy_version": True}
    with MultiSyncCollector([fast, stuck], marker, frames_per_batch=16, **keywords) as collector:
        first, *empty = take(collector, 400)  # far more grants than a pipe would hold
        assert first[MASK].sum(-1).tolist() == [8, 3] and first[CUT][1, 2]
        assert not empty[-1][MASK][1].any() and (empty[-1]["observation"][1] == first["observation"][1, 2]).all()
        marker.module.weight.data.fill_(1)
        gate.touch()
        until(lambda: collector.get_distant_attr("env.steps")[1] == 4)
        later = take(collector, 1)
        while sum(batch[MASK][1].sum() for batch in later) < 3:
            later += take(collector, 1)
    steps = world.streams(later)[1, 0]
    assert steps["next", "policy_version"][:3].tolist() == steps["marks"][:3, 0].tolist() == [0, 1, 1]
    assert steps["observation"][:2, 2].tolist() == [3, 4]


@pytest.mark.parametrize("where", ["on_step", "on_reset"])
def test_a_worker_that_never_stepped_has_a_valid_bubble(tmp_path, where):
    stuck = partial(Count, 2, **{where: hold(tmp_path / "gate", lambda env: True)})
    with MultiSyncCollector([Count, stuck], world.marker(), frames_per_batch=8, preemptive_threshold=0.5) as collector:
        (batch,) = take(collector, 1)
    world.check_convention(batch)
    assert batch[MASK].sum(-1).tolist() == [4, 0] and (batch["observation"][1, :, 0] > 0).all()


def test_an_unlike_env_in_its_first_reset_is_not_waited_for(tmp_path):
    stuck = partial(Count, 2, on_reset=hold(tmp_path / "gate", lambda env: True))
    actor = TensorDictModule(lambda x: (x[0].long() * 0, x.sum()), ["observation"], ["action", "sum"])
    with WaitResetCollector([lambda: gym.make("Acrobot-v1"), stuck], actor, frames_per_batch=8) as collector:
        (batch,) = take(collector, 1)
    assert batch[MASK].sum(-1).tolist() == [4, 0] and batch["sum"].isfinite().all()


def test_copies_of_one_env_instance_differ():
    env = gym.make("CartPole-v1")
    env.reset(seed=0)
    with WaitResetCollector(
        [env] * 2, RandomPolicy(), frames_per_batch=400, envs_per_worker=2, rejoin=False
    ) as collector:
        firsts = take(collector, 1)[0]["observation"][:, :, 0]
    assert len(firsts.reshape(4, -1).unique(dim=0)) == 4


def test_min_steps_holds_the_batch():
    makers = [Count, partial(Count, 2, on_step=world.pause(0.01))]
    with MultiSyncCollector(makers, policy(), frames_per_batch=64, preemptive_threshold=0.5, min_steps=4) as collector:
        assert all(batch[MASK].sum(-1).min() >= 4 for batch in take(collector, 3))


@pytest.mark.parametrize("estimator", ["gae", "lambda", "one", "vtrace"])
def test_stock_estimators_see_only_the_prefix(estimator):
    with MultiSyncCollector(counts(2, lengths=(50,)), policy(), frames_per_batch=[8, 3], backend="inline") as collector:
        (batch,) = take(collector, 1)
    torch.manual_seed(0)
    value = TensorDictModule(torch.nn.Linear(4, 1), ["observation"], ["state_value"])
    batch["action_log_prob"] = torch.full(batch.shape, -1.0)
    module = {
        "gae": lambda: GAE(gamma=0.9, lmbda=0.8, value_network=value),
        "lambda": lambda: TDLambdaEstimator(gamma=0.9, lmbda=0.8, value_network=value),
        "one": lambda: TD1Estimator(gamma=0.9, value_network=value),
        "vtrace": lambda: VTrace(gamma=0.9, value_network=value, actor_network=_actor()),
    }[estimator]()
    prefix = batch[1:, :3].clone()
    prefix["next", "done"][:] = prefix["next", "truncated"][:] = False
    with torch.no_grad():
        torch.testing.assert_close(module(batch)["value_target"][1:, :3], module(prefix)["value_target"])


def _actor():
    logits = TensorDictModule(torch.nn.Linear(4, 3), ["observation"], ["logits"])
    return ProbabilisticActor(
        logits, ["logits"], distribution_class=torch.distributions.Categorical, return_log_prob=True
    )


@pytest.mark.parametrize("cls", [MultiSyncCollector, WaitResetCollector])
@pytest.mark.parametrize("envs", [1, 2])
def test_recurrent_state_runs_across_bubbles_and_into_replay(cls, envs):
    actor, replay = world.recurrent_policy(), SequenceReplayBuffer(2000, length=4, burn_in=2, batch_size=32)
    makers = counts(2, on_step=world.jitter(0.002), on_reset=world.jitter(0.003))
    with cls(makers, actor, frames_per_batch=12 * envs, envs_per_worker=envs, preemptive_threshold=0.5) as collector:
        batches = take(collector, 12)
    for steps in world.streams(batches).values():
        state = None
        for step in steps.unbind(0):
            output, state = actor[1].lstm(step["observation"][None], None if step["is_init"] else state)
            torch.testing.assert_close(step["features"], output[0])
    for batch in batches:
        replay.extend(batch)
    sample = replay.sample()
    with set_recurrent_mode(True), torch.no_grad():
        again = actor[1](sample.exclude("features"))
    real = sample["validity_mask"]
    torch.testing.assert_close(again["features"][real], sample["features"][real])
    assert (sample[IDS][real] >= 0).all()


def test_unlike_envs_and_policies_give_a_lazy_stack():
    makers = [Count, lambda: gym.make("Pendulum-v1")]
    swing = TensorDictModule(lambda observation: observation[..., :1], ["observation"], ["action"])
    with MultiSyncCollector(makers, [policy(), swing], frames_per_batch=[6, 4], preemptive_threshold=0.5) as collector:
        batches = take(collector, 5)
    for batch in batches:
        assert isinstance(batch, LazyStackedTensorDict) and batch.shape == (2, 6)
        assert batch[0]["observation"].shape == (6, 4) and batch[1]["action"].shape == (6, 1)
        world.check_convention(batch)
    steps = world.streams(batches)[0, 0]
    assert world.as_tuples(steps) == world.plain_loop(Count(), len(steps))


def test_a_policy_that_writes_to_its_input_changes_nothing():
    def vandal(td):
        td["action"] = world.choose(td["observation"])
        td["observation"].zero_()
        td["done"] = ~td["done"]
        return td

    in_place = TensorDictModule(
        lambda observation: (world.choose(observation), observation.zero_())[0], ["observation"], ["action"]
    )
    with MultiSyncCollector(counts(2), [vandal, in_place], frames_per_batch=40, backend="inline") as collector:
        batches = take(collector, 2)
    assert_nothing_lost(batches)
    assert not batches[0]["done"].any()


def test_kept_batches_hold_no_descriptor_and_do_not_change():
    with MultiSyncCollector(counts(2), policy(), frames_per_batch=2) as collector:
        batches = take(collector, 5)
        descriptors = len(os.listdir("/proc/self/fd"))
        batches += take(collector, 2000)
        assert len(os.listdir("/proc/self/fd")) <= descriptors
    assert world.as_tuples(torch.cat([batch[0] for batch in batches])) == world.plain_loop(Count(), 2005)


def test_stats_report_frames_and_the_returns_of_real_episodes():
    with MultiSyncCollector(counts(2), policy(), frames_per_batch=[16, 7], total_frames=69) as collector:
        batches = list(collector)
        stats = collector.stats("both")
    assert (stats["frames"], stats["worker_1/frames"], stats["worker_1/bubble_frames"]) == (69, 21, 27)
    assert stats["worker_1/episode_returns"] == [15, 1, 45, 15, 1]
    assert stats["episodes"] == sum(episode_ended(batch).sum() for batch in batches)
    assert all(stats[f"worker_0/{phase}_seconds"] > 0 for phase in ("step", "policy", "reset", "idle"))


def test_seeding():
    def run(seed, backend="process"):
        noisy = TensorDictModule(
            lambda x: (torch.randint(2, (2,)), torch.tensor(np.random.rand(2)) + random.random()),
            ["observation"],
            ["action", "noise"],
        )
        makers = [lambda: gym.make("CartPole-v1")] * 2
        with MultiSyncCollector(makers, noisy, frames_per_batch=160, envs_per_worker=2, backend=backend) as collector:
            if seed is not None:
                collector.set_seed(seed)
            return torch.cat(take(collector, 2), -1)

    runs = [run(0), run(1), run(None), run(None, "inline")]
    assert (run(0) == runs[0]).all() and (run(np.int64(0), "inline") == runs[0]).all()
    for key in ("observation", "noise"):
        firsts = torch.stack([batch[key][:, :, 0] for batch in runs]).reshape(16, -1)
        assert len(firsts.unique(dim=0)) == 16


def test_the_memory_of_a_large_batch_is_used_again_only_when_nothing_refers_to_it():
    make = partial(zoo.Drawn, zoo.spaces.Box(0, 255, (1 << 18,), "uint8"))
    with MultiSyncCollector([make], frames_per_batch=4, backend="inline") as collector:
        views, copies, addresses = [], [], set()
        for keep in (True, False, False, True, False, False, False):
            observation = collector.next()["observation"]
            addresses.add(observation.data_ptr())
            if keep:
                views.append(observation[0, 1:].numpy()[0])
                copies.append(views[-1].copy())
    assert all((view == copy).all() for view, copy in zip(views, copies)) and len(addresses) <= 4
