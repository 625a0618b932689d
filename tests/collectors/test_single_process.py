"""`Collector` beside TorchRL's."""

import copy
import random
import threading

import gymnasium as gym
import numpy as np
import pytest
import torch
import torchrl.collectors as stock
import torchrl.envs as rl
from tensordict.nn import TensorDictModule
from torchrl.data import LazyTensorStorage, TensorDictReplayBuffer

from tests.collectors import world
from tests.collectors.world import take
from tests.tracing import zoo
from torchrl_ext import Collector, SequenceReplayBuffer


def counting(tag=1, **keywords):
    """Every episode is alike, so it does not matter how often a collector resets before its first step."""
    env = gym.wrappers.TransformObservation(world.Count(tag, (4 + tag,)), lambda x: x * np.float32([1, 0, 1, 1]), None)
    env = gym.wrappers.TimeLimit(env, 3 + tag)
    return rl.GymWrapper(env, categorical_action_encoding=True, **keywords)


class AnyThread(world.Count):
    thread = property(lambda self: threading.get_ident(), lambda self, value: None)


def transformed(env):
    return rl.TransformedEnv(env, rl.Compose(rl.StepCounter(), rl.RewardSum(), rl.InitTracker()))


ENVS = {
    "one": counting,
    "on the cpu": lambda: counting(device="cpu"),
    "transformed": lambda: transformed(counting()),
    "batched": lambda: transformed(rl.SerialEnv(2, [lambda: counting(1), lambda: counting(2)])),
}
KEYWORDS = [
    {},
    {"device": "cpu"},
    {"storing_device": "cpu", "set_truncated": True},
    {"reset_at_each_iter": True, "return_same_td": False, "cudagraph_policy": False, "compile_policy": False},
    {"postproc": lambda batch: batch.set("twice", 2 * batch["action"]), "total_frames": 25},
]


@pytest.mark.parametrize("keywords", KEYWORDS, ids=lambda keywords: next(iter(keywords), "plain"))
@pytest.mark.parametrize("name", ENVS)
def test_the_batches_are_stocks(name, keywords):
    keywords = {"frames_per_batch": 7, "total_frames": 28, **keywords}
    theirs, ours = (cls(ENVS[name](), world.policy(), **keywords) for cls in (stock.Collector, Collector))
    assert (len(ours), ours.frames_per_batch) == (len(theirs), theirs.frames_per_batch)
    for expected, got in zip(theirs, ours, strict=True):
        assert (got.shape, got.names, got.device) == (expected.shape, expected.names, expected.device)
        zoo.assert_close(got.exclude("collector"), expected.exclude("collector"))


def test_the_env_and_the_policy_are_the_callers_own():
    norm = rl.VecNormV2(in_keys=["observation"], decay=1.0)
    env = rl.TransformedEnv(rl.GymEnv("Pendulum-v1"), rl.Compose(norm, rl.RewardScaling(0, 1)))
    policy = TensorDictModule(torch.nn.Linear(3, 1), ["observation"], ["action"])
    collector = Collector(env, policy, frames_per_batch=10)
    assert collector.env is env and collector.policy is policy and collector.getattr_env("transform") is env.transform
    collector.next()
    assert norm._count["observation"] == 11
    norm.freeze()
    env.transform[1].scale.zero_()
    policy.module.bias.data += 1
    batch = collector.next()
    assert norm._count["observation"] == 11 and not batch["next", "reward"].any()
    torch.testing.assert_close(batch["action"], policy.module(batch["observation"]))
    collector.shutdown(close_env=False)
    assert not env.is_closed
    Collector(env, frames_per_batch=1).shutdown()
    assert env.is_closed


def test_weights_that_are_sent_go_into_the_policy_at_once_and_count_as_a_version():
    policy = world.marker(1.0, size=1 << 19)
    with Collector(world.Count(), policy, frames_per_batch=2, track_policy_version=True) as collector:
        saved, memory = copy.deepcopy(collector.state_dict()), policy.module.weight.data_ptr()
        collector.update_policy_weights_(world.marker(2.0, size=1 << 19))
        assert policy.module.weight[0] == 2
        policy.module.weight.data += 1
        collector.update_policy_weights_()
        batch = collector.next()
        assert batch["marks"].tolist() == [[3, 3, 2, 2]] * 2 and batch["policy_version"].tolist() == [2, 2]
        collector.load_state_dict(saved)
        assert collector.next()["marks"].unique().tolist() == [1] and policy.module.weight.data_ptr() == memory


def test_either_way_of_seeding_repeats_a_run_and_set_seed_leaves_the_callers_generators_alone():
    def actions(seed):
        with Collector(*zoo.build("categorical"), frames_per_batch=40) as collector:
            seed(collector)
            return collector.next()["action"].tolist()

    def by_hand(collector):
        collector.env.reset(seed=0)
        torch.manual_seed(1)

    def with_set_seed(collector):
        torch.seed()
        before = random.getstate(), torch.get_rng_state().tolist()
        collector.set_seed(0)
        collector.next()
        assert before == (random.getstate(), torch.get_rng_state().tolist())

    assert actions(by_hand) == actions(by_hand) != actions(with_set_seed) == actions(with_set_seed)


def test_hooks_run_in_the_caller_and_can_add_keys():
    events = []
    keywords = {
        "pre_collect_hook": lambda: events.append("before"),
        "post_collect_hook": lambda b: b.set("new", b["action"]),
    }
    with Collector(world.Count(), frames_per_batch=3, **keywords) as collector:
        assert "new" in collector.next()
        collector.post_collect_hook = lambda batch: events.append(len(batch))
        collector.postproc = lambda batch: batch[:2]
        collector.next()
    assert events == ["before", "before", 2]


@pytest.mark.parametrize("free", [False, True])
@pytest.mark.parametrize("kind", ["stock", "sequence"])
def test_into_a_replay(kind, free):
    replay = (
        TensorDictReplayBuffer(storage=LazyTensorStorage(99)) if kind == "stock" else SequenceReplayBuffer(99, length=2)
    )
    env = AnyThread()
    with Collector(env, world.policy(), frames_per_batch=8, total_frames=40, replay_buffer=replay) as collector:
        if free:
            collector.start()
            world.until(lambda: len(replay) == 40)
        else:
            assert list(collector) == [None] * 5
    expected = [step[0] for step in world.plain_loop(world.Count(), 40)]
    assert replay[:]["observation"].tolist() == expected


def test_envs_per_worker_a_factory_and_whole_trajectories():
    with Collector(world.Count, policy_factory=world.policy, frames_per_batch=12, envs_per_worker=3) as collector:
        assert collector.next().shape == (3, 4) and len(collector.env) == 3
    with Collector(world.Count, frames_per_batch=4, trajs_per_batch=3) as collector:
        assert take(collector, 1)[0]["collector", "mask"].sum(-1).tolist() == [5, 1, 9]


def test_errors_come_as_they_are():
    with pytest.raises(ZeroDivisionError):
        Collector(lambda: 1 / 0, frames_per_batch=1)
    collector = Collector(world.Count(on_step=lambda env: {}["missing"]), frames_per_batch=1)
    with pytest.raises(KeyError, match="missing"):
        collector.next()
    assert collector.closed


@pytest.mark.parametrize("keywords", [{"num_collectors": 2}, {"backend": "process"}, {"preemptive_threshold": 0.5}])
def test_keywords_about_workers_name_the_other_collector(keywords):
    with pytest.raises(ValueError, match=f"{next(iter(keywords))} needs MultiSyncCollector"):
        Collector(world.Count, frames_per_batch=1, **keywords)


def test_set_seed_while_running_free_does_not_seed_the_caller():
    torch.manual_seed(11)
    np.random.seed(11)
    python = random.getstate()
    with Collector(AnyThread(), frames_per_batch=10, replay_buffer=SequenceReplayBuffer(100, length=2)) as collector:
        collector.start()
        collector.set_seed(0)
    assert torch.initial_seed() == 11 and random.getstate() == python
    assert np.random.rand() == np.random.RandomState(11).rand()


def test_a_cached_normal_draw_that_the_caller_restores_is_kept():
    with Collector(world.Count(), frames_per_batch=2) as collector:
        collector.set_seed(0)
        np.random.seed(0)
        np.random.randn()
        saved, expected = np.random.get_state(), np.random.randn()
        collector.next()
        np.random.set_state(saved)
        collector.next()
    assert np.random.randn() == expected


@pytest.mark.parametrize("seed", range(3))
def test_numpy_streams_of_the_caller_and_a_seeded_collector_stay_apart(seed):
    """A normal draw caches a second one, which the next uses up without moving the generator."""
    draws = {"none": lambda own: 0.0, "normal": lambda own: own.normal(), "uniform": lambda own: own.uniform()}
    inside, outside = (random.Random(2 * seed + side).choices(list(draws), k=60) for side in range(2))

    def run(callers):
        turns = iter(inside)

        def act(td):
            return td.set("action", torch.tensor([draws[next(turns)](np.random)], dtype=torch.float32))

        with Collector(rl.GymEnv("Pendulum-v1"), act, frames_per_batch=1) as collector:
            collector.set_seed(0)
            np.random.seed(1)
            return zip(*((collector.next()["action"].item(), draws[name](np.random)) for name in callers))

    (actions, drawn), (undisturbed, _) = run(outside), run(["none"] * 60)
    alone = np.random.RandomState(1)
    assert list(drawn) == [draws[name](alone) for name in outside]
    assert actions == undisturbed and len(set(actions)) == 61 - inside.count("none")
