"""What scripts written for TorchRL's collectors rely on, beside those collectors."""

from collections import UserList
from functools import partial

import gymnasium as gym
import hydra.utils
import numpy as np
import pytest
import torch
import torchrl.collectors as stock
from tensordict.nn import TensorDictModule
from torchrl.data import LazyTensorStorage, TensorDictReplayBuffer
from torchrl.envs import Compose, GymWrapper, InitTracker, MultiStepTransform, RewardSum, TransformedEnv
from torchrl.record import CSVLogger
from torchrl.trainers.algorithms.configs.collectors import CollectorConfig, MultiSyncCollectorConfig
from torchrl.trainers.algorithms.configs.envs_libs import GymEnvConfig

from tests.collectors import world
from tests.collectors.world import CUT, MASK, Count, counts, policy, take, until
from torchrl_ext import Collector, MultiSyncCollector, SequenceReplayBuffer, WaitResetCollector, WorkerError

CLASSES = [Collector, MultiSyncCollector, WaitResetCollector]


def wrapped(**keywords):
    env = GymWrapper(
        gym.wrappers.TransformObservation(Count(**keywords), np.copy, None), categorical_action_encoding=True
    )
    return TransformedEnv(env, Compose(RewardSum(), InitTracker()))


@pytest.mark.parametrize(
    "keywords",
    [
        {"compact_obs": True},
        {"trajs_per_batch": 2, "traj_format": "cat"},
        {"trajs_per_batch": 2, "traj_format": "cat", "set_truncated": True},
        {"trajs_per_batch": 2, "traj_format": "cat", "reset_at_each_iter": True},
        {"max_frames_per_traj": 3},
        {"exploration_type": "DETERMINISTIC"},
    ],
)
def test_batches_equal_stocks(keywords):
    def batches(cls):
        torch.manual_seed(0)
        env = wrapped(lengths=(3,))
        collector = cls(env, policy(), frames_per_batch=7, auto_register_policy_transforms=False, **keywords)
        return take(map(torch.clone, collector), 3)

    # Count's way of ending depends on the number of resets, and stock makes one more.
    unlike = [("next", "terminated"), ("next", "truncated")] if "reset_at_each_iter" in keywords else []
    for ours, theirs in zip(batches(Collector), batches(stock.Collector), strict=True):
        assert (MASK in ours) == ("traj_format" not in keywords)
        assert set(ours.exclude("collector").keys(True, True)) == set(theirs.exclude("collector").keys(True, True))
        for key, value in theirs.exclude("collector", "action", "observation", ("next", "observation"), *unlike).items(
            True, True
        ):
            assert torch.equal(ours[key], value), key
        assert torch.equal(ours["observation"][:, 2], theirs["observation"][:, 2])


@pytest.mark.parametrize("cat", [0, -1])
def test_joined_rows_have_stocks_flags_unless_they_can_be_short(cat):
    def done(frames):
        with MultiSyncCollector(counts(2), frames_per_batch=frames, cat_results=cat, backend="inline") as collector:
            return collector.next()["next", "done"].flatten().nonzero().flatten().tolist()

    assert done(16) == [4, 5, 12, 13] and done([8, 7]) == [4, 5, 7, 12, 13, 14]


@pytest.mark.parametrize("free", [False, True])
def test_one_env_keeps_its_n_step_returns_in_a_stock_buffer(free):
    def stored(make, free):
        buffer = TensorDictReplayBuffer(storage=LazyTensorStorage(99), transform=MultiStepTransform(3, 0.5))
        collector = make(policy(), frames_per_batch=4, total_frames=48, replay_buffer=buffer)
        collector.start() if free else list(collector)
        until(lambda: len(buffer) >= 44)
        collector.shutdown()
        return buffer[:44].select(("next", "reward"), ("next", "done"), "steps_to_next_obs")

    make = partial(wrapped, lengths=(14,))
    ours, theirs = stored(partial(MultiSyncCollector, [make]), free), stored(partial(stock.Collector, make), False)
    assert (ours == theirs).all()


@pytest.mark.parametrize("keywords", [{"envs_per_worker": 2}, {"reset_at_each_iter": True}])
def test_a_step_whose_successor_is_not_stored_next_is_cut(keywords):
    buffer = TensorDictReplayBuffer(storage=LazyTensorStorage(99))
    with Collector(partial(Count, lengths=(99,)), frames_per_batch=4, replay_buffer=buffer, **keywords) as collector:
        take(collector, 3)
    ids, cut = buffer[:]["collector", "traj_ids"], buffer[:][CUT]
    assert torch.equal(cut[:-1], ids[1:] != ids[:-1])


def test_len_is_exact_or_refused():
    keywords = {"total_frames": 2560, "backend": "inline"}
    for frames, envs in ((128, 8), ([100, 7, 30], 1)):
        with MultiSyncCollector(counts(3), frames_per_batch=frames, envs_per_worker=envs, **keywords) as collector:
            assert len(collector) == len(list(collector))
    for cls, more in ((WaitResetCollector, {}), (MultiSyncCollector, {"trajs_per_batch": 200})):
        with cls(counts(2), frames_per_batch=1280, **keywords, **more) as collector:
            with pytest.raises(TypeError, match="for batch in collector"):
                len(collector)
            assert list(collector)


def test_an_abandoned_episode_is_no_trajectory():
    def fail_once(env, failed=[]):  # noqa: B006
        if env.steps == 8 and not failed:
            failed.append(True)
            raise ValueError

    keywords = {"frames_per_batch": 40, "trajs_per_batch": 5, "on_failure": "restart", "backend": "inline"}
    with MultiSyncCollector(counts(1, on_step=fail_once), **keywords) as collector:
        assert collector.next()[MASK].sum(-1).tolist() == [5, 1, 5, 1, 9]
        assert collector.episodes()["length"][:5].tolist() == [5, 1, 5, 1, 9]


def add_errors(batch):
    batch["td_error"] = batch["next", "observation"][..., 2:3].double()
    batch["next", "reward"] *= -1


@pytest.mark.parametrize("free", [False, True])
def test_keys_that_a_hook_adds_arrive(free):
    replay = SequenceReplayBuffer(999, length=2) if free else None
    keywords = {"frames_per_batch": 28, "total_frames": 84, "envs_per_worker": 2, "replay_buffer": replay}
    with MultiSyncCollector(counts(2), policy(), post_collect_hook=add_errors, **keywords) as collector:
        if free:
            collector.start()
            until(lambda: len(replay) >= 84)
        steps = replay[:] if free else torch.cat(list(collector), -1)
    assert steps["td_error"].dtype is torch.float64
    assert torch.equal(steps["td_error"].float(), steps["next", "observation"][..., 2:3])
    assert torch.equal(steps["td_error"].float(), -steps["next", "reward"])


def test_a_hook_cannot_add_keys_to_rows_that_may_be_short():
    with WaitResetCollector(counts(1), frames_per_batch=4, post_collect_hook=add_errors, backend="inline") as collector:
        with pytest.raises(WorkerError, match="td_error.*postproc"):
            collector.next()


@pytest.mark.parametrize("cls", CLASSES)
def test_stocks_public_names_are_there(cls):
    theirs = stock.Collector if cls is Collector else stock.MultiSyncCollector
    with cls([wrapped], actor := world.marker(), frames_per_batch=4, track_policy_version=True) as collector:
        assert [
            name for name in dir(theirs) if name[0] != "_" and not hasattr(cls, name) and not hasattr(collector, name)
        ] == []
        fake = collector.fake_tensordict()
        collector.increment_version()
        batch = collector.next()
        assert collector.get_model("policy") is actor and collector.get_model("policy.module") is actor.module
    assert (batch["policy_version"] == 1).all() and batch["observation"][..., 2].flatten().tolist() == [0, 1, 2, 3]
    assert fake.shape == batch.shape and (fake == torch.zeros_like(batch)).all()


def test_stats_go_into_a_logger_and_have_stocks_keys(tmp_path):
    keywords = {"frames_per_batch": 20, "total_frames": 40, "trajs_per_batch": 1, "traj_format": "cat"}
    theirs, ours = (cls(wrapped(lengths=(6,)), policy(), **keywords) for cls in (stock.Collector, Collector))
    for collector in (theirs, ours):
        next(iter(collector))
    stats = ours.stats()
    assert {key: stats[key] for key in theirs.stats()} == theirs.stats()
    CSVLogger("run", str(tmp_path)).log_metrics(stats, step=0)
    assert (tmp_path / "run/scalars/worker_0/frames.csv").read_text().strip() == "0,20.0"


def test_a_stock_checkpoint_is_refused():
    state = stock.Collector(wrapped(), policy(), frames_per_batch=4).state_dict()
    with Collector(wrapped(), policy(), frames_per_batch=4) as collector:
        for given in (state, {"worker0": state, "frames": 0, "iter": -1}):
            with pytest.raises(ValueError, match="TorchRL's own collectors"):
                collector.load_state_dict(given)


def test_any_sequence_holds_one_value_a_worker():
    keywords = {"frames_per_batch": UserList([4, 6]), "device": UserList(["cpu"] * 2), "backend": "inline"}
    with MultiSyncCollector(UserList(counts(2)), **keywords) as collector:
        assert collector.next()[MASK].sum(-1).tolist() == [4, 6]


@pytest.mark.parametrize("layout", ["padded", "cat"])
@pytest.mark.parametrize("cls", CLASSES)
def test_in_the_evaluator_each_evaluation_has_its_own_weights(cls, layout):
    def evaluations(cls):
        push = TensorDictModule(torch.nn.Linear(3, 1), ["observation"], ["action"])
        env = GymWrapper(Pushed(gym.make("Pendulum-v1")))
        keywords = {"num_trajectories": 3, "max_steps": 5, "frames_per_batch": 50}
        evaluator = stock.Evaluator(env, push, collector_cls=cls, collector_kwargs={"traj_format": layout}, **keywords)
        torch.nn.init.zeros_(push.module.weight)
        for force in (1.0, 2.0):
            torch.nn.init.constant_(push.module.bias, force)
            metrics = evaluator.evaluate()
            yield [metrics[f"eval/{name}"] for name in ("reward", "num_episodes", "episode_length")]
        evaluator.shutdown()

    assert list(evaluations(cls)) == list(evaluations(stock.Collector)) == [[5, 3, 5], [10, 3, 5]]


class Pushed(gym.Wrapper):
    """The reward is the action."""

    def step(self, action):
        observation, _, *rest = self.env.step(action)
        return observation, action[0], *rest


@pytest.mark.parametrize("cls", CLASSES)
def test_as_the_target_of_torchrls_hydra_configs(cls):
    env, keywords = GymEnvConfig(env_name="CartPole-v1"), {"frames_per_batch": 8, "total_frames": 16}
    keywords.update(_target_=f"torchrl_ext.{cls.__name__}", create_env_kwargs={"categorical_action_encoding": True})
    config = CollectorConfig(env, **keywords) if cls is Collector else MultiSyncCollectorConfig([env] * 2, **keywords)
    with hydra.utils.instantiate(config) as collector:
        assert [batch["action"].shape for batch in collector] == [(8,) if cls is Collector else (2, 4)] * 2


def test_trajectories_come_in_the_order_in_which_they_began():
    envs = [partial(Count, 1, (6,)), partial(Count, 2, (2,))]
    with MultiSyncCollector(envs, frames_per_batch=24, trajs_per_batch=6, backend="inline") as collector:
        assert collector.next()["observation"][:, 0, 0].tolist() == [1, 2, 2, 2, 1, 2]


@pytest.mark.parametrize("overlap", [False, True])
def test_a_reset_leaves_no_tail_of_an_episode(overlap):
    with MultiSyncCollector(counts(2, lengths=(7,)), frames_per_batch=10, trajs_per_batch=2, overlap=overlap) as c:
        for chosen in (None, [True, False], [False, True]):
            assert c.next()[MASK].sum(-1).tolist() == [7, 7]
            c.reset(chosen)


class Dumping(RewardSum):
    def dump(self, step=None):
        self.dumped = step


@pytest.mark.parametrize("cls", [Collector, MultiSyncCollector])
def test_the_evaluator_has_its_videos_written(cls):
    env = TransformedEnv(GymWrapper(Pushed(gym.make("Pendulum-v1"))), Compose(Dumping()))
    actor = TensorDictModule(torch.nn.Linear(3, 1), ["observation"], ["action"])
    evaluator = stock.Evaluator(env, actor, collector_cls=cls, num_trajectories=1, max_steps=3)
    evaluator.evaluate(step=7)
    assert evaluator._backend._collector.getattr_env("transform[0].dumped") == 7
    evaluator.shutdown()
