"""Batched inference: what the batches hold, against a plain loop and against a copy of the policy in each worker."""

import copy
import os
import random
import threading
import time
from functools import partial

import numpy as np
import psutil
import pytest
import torch
from tensordict import NonTensorStack
from tensordict.nn import TensorDictModule, TensorDictSequential
from torch import nn
from torchrl.data import Bounded, Categorical, NonTensor
from torchrl.envs import ExplorationType, GymWrapper, exploration_type
from torchrl.modules import Actor, AdditiveGaussianModule, EGreedyModule, NoisyLinear, QValueModule, RandomPolicy

from tests.collectors import world
from tests.collectors.world import MASK, Count, assert_nothing_lost, counts, marker, streams, take, until
from tests.tracing import zoo
from torchrl_ext import MultiSyncCollector, SequenceReplayBuffer, WaitResetCollector

Batched = partial(MultiSyncCollector, batched_inference=True)


def report(observation):
    """Slow, so that the other workers are waiting when it ends."""
    time.sleep(0.003)
    return torch.full(observation.shape[:-1], len(observation)), torch.full(observation.shape[:-1], os.getpid())


def probe():
    return TensorDictModule(report, ["observation"], ["rows", "pid"])


def test_one_process_answers_several_workers_in_one_call():
    policy = TensorDictSequential(probe(), world.recurrent_policy())
    with Batched(counts(4), policy, frames_per_batch=4 * 2 * 12, envs_per_worker=2) as collector:
        batches, workers = take(collector, 2), collector.get_distant_attr("env.pid")
        assert "batched" in repr(collector)
    with MultiSyncCollector(
        counts(4), policy, frames_per_batch=4 * 2 * 12, envs_per_worker=2, backend="inline"
    ) as plain:
        expected = take(plain, 2)
    assert_nothing_lost(batches)
    for got, batch in zip(batches, expected):
        zoo.assert_close(got.exclude("rows", "pid"), batch.exclude("rows", "pid"))
    (pid,) = torch.cat(batches, -1)["pid"].unique().tolist()
    assert pid != os.getpid() and all(pid not in own for own in workers) and batches[1]["rows"].max() > 2


@pytest.mark.parametrize("name", ["squashed", "lstm", "ornstein-uhlenbeck", "dict", "unlike agents", "attention"])
def test_a_seed_repeats_whoever_shares_a_call_traced_or_not(name):
    def run(backend="process", **keywords):
        make_env, policy = zoo.build(name)
        with MultiSyncCollector(
            [make_env] * 3, policy, frames_per_batch=3 * 80, backend=backend, **keywords
        ) as collector:
            collector.set_seed(1)
            return collector.next(), repr(collector)

    traced, description = run(batched_inference=True, init_fn=zoo.trace_soon)
    assert "onnxruntime (traced), batched" in description
    zoo.assert_close(traced, run(batched_inference=True, engine="torch")[0])
    plain = run("inline")[0]
    forms = [{key: (own.shape, own.dtype) for key, own in batch.items(True, True)} for batch in (traced, plain)]
    assert forms[0] == forms[1]


def test_noise_follows_the_distribution_and_is_shared_by_no_two_steps():
    make_env, policy = zoo.build("torch's normal")
    with Batched(
        [make_env] * 3, policy, frames_per_batch=3 * 4 * 100, envs_per_worker=4, init_fn=zoo.trace_soon
    ) as collector:
        collector.set_seed(0)
        batch = torch.cat(take(collector, 2), -1)
        collector.exploration_type = ExplorationType.MODE
        greedy = collector.next()
    distribution = policy.get_dist(batch.select("observation"))
    torch.testing.assert_close(batch["action_log_prob"], distribution.log_prob(batch["action"]), rtol=1e-3, atol=1e-3)
    noise = ((batch["action"] - batch["loc"]) / batch["scale"]).reshape(-1, 2)
    assert noise.mean().abs() < 0.06 and (noise.std() - 1).abs() < 0.05
    assert len(noise.round(decimals=4).unique(dim=0)) >= len(noise) - 1
    assert torch.equal(greedy["action"], greedy["loc"])


GENERATOR = np.random.default_rng()
ONE_A_CALL = {
    "a number": lambda: torch.rand((), dtype=torch.double),
    "as many as there are rows": lambda: torch.randn(12, dtype=torch.double)[0],
    "a torch generator": partial(lambda own: torch.rand((), generator=own, dtype=torch.double), torch.Generator()),
    "python": lambda: random.random(),
    "numpy": lambda: np.random.rand(),
    "a global generator": lambda: GENERATOR.random(),
    "a kept generator": partial(np.random.RandomState.rand, np.random.RandomState(0)),
}


def coin(draw):
    return TensorDictModule(lambda x: torch.zeros(len(x), dtype=torch.double) + draw(), ["observation"], ["coin"])


@pytest.mark.parametrize("name", ONE_A_CALL)
def test_a_draw_without_rows_is_made_for_each_worker(name):
    """In a plain loop over the workers, each step has a draw of its own."""
    policy = TensorDictSequential(probe(), coin(ONE_A_CALL[name]), marker(1.0))
    with Batched(counts(4), policy, frames_per_batch=4 * 40) as collector:
        batches = take(collector, 2)
        assert "not batched (workers would share its draw" in repr(collector)
    assert_nothing_lost(batches)
    assert len(torch.cat(batches)["coin"].unique()) == 2 * 4 * 40


class Tossing(nn.Module):
    def __init__(self):
        super().__init__()
        self.generator = np.random.RandomState(0)

    def forward(self, observation):
        return torch.from_numpy(self.generator.rand(len(observation)))


def test_copies_of_a_policy_do_not_repeat_its_generator():
    policy = TensorDictSequential(TensorDictModule(Tossing(), ["observation"], ["coin"]), marker(1.0))
    with Batched(counts(2), policy, frames_per_batch=2 * 10) as collector:
        collector.map_fn("policy.train", [(True,), (False,)])
        assert len(collector.next()["coin"].unique()) == 2 * 10


def test_such_a_draw_after_the_network_leaves_that_batched_and_repeats_with_a_seed():
    def run(**keywords):
        policy = TensorDictSequential(probe(), marker(1.0), coin(ONE_A_CALL["a number"]))
        with Batched(counts(4), policy, frames_per_batch=4 * 20, **keywords) as collector:
            collector.set_seed(0)
            return collector.next()

    batch = run()
    assert len(batch["coin"].unique()) == 4 * 20 and batch["rows"].max() > 1
    assert torch.equal(batch["coin"], run(engine="torch")["coin"])


def test_such_a_draw_is_found_when_exploration_begins_and_under_torch_compile():
    def explore():
        return torch.rand((), dtype=torch.double) if exploration_type() == ExplorationType.RANDOM else 0

    policy = TensorDictSequential(probe(), coin(explore), marker(1.0))
    keywords = {"exploration_type": ExplorationType.MODE, "compile_policy": {"backend": "eager"}}
    with Batched(counts(4), policy, frames_per_batch=4 * 20, **keywords) as collector:
        assert collector.next()["rows"].max() > 1
        collector.exploration_type = ExplorationType.RANDOM
        assert len(collector.next()["coin"].unique()) == 4 * 20


def exploring(eps):
    torch.manual_seed(0)
    values = TensorDictModule(nn.Linear(4, 3), ["observation"], ["action_value"])
    explore = EGreedyModule(Categorical(3), eps_init=1.0, eps_end=0.0)
    explore.eps = torch.as_tensor(eps)
    return TensorDictSequential(probe(), values, QValueModule(action_space="categorical"), explore)


def explores(batch):
    return (batch["action"] != batch["action_value"].argmax(-1)).any(-1).tolist()


def test_epsilons_for_each_env_or_each_worker_leave_the_network_batched():
    with Batched(counts(3), exploring([0.0, 1.0]), frames_per_batch=3 * 2 * 24, envs_per_worker=2) as collector:
        batch = collector.next()
        assert explores(batch) == [[False, True]] * 3 and batch["rows"][..., 12:].max() > 2

    learner, factories = exploring(0.5), [partial(exploring, eps) for eps in (0.0, 1.0, 0.0)]
    with Batched(counts(3), learner, policy_factory=factories, frames_per_batch=3 * 24) as collector:
        learner[1].module.weight.data += 1
        batch = collector.next()
        assert explores(batch) == [False, True, False] and batch["rows"].max() > 1
        torch.testing.assert_close(batch["action_value"], learner[1].module(batch["observation"]))


def test_map_fn_reaches_each_workers_policy_once():
    policy = exploring(1.0)
    policy[-1].annealing_num_steps = 4
    with Batched(counts(3), policy, frames_per_batch=3 * 24, update_at_each_batch=False) as collector:
        collector.map_fn("policy.module[3].step", [(1,)] * 3)
        assert collector.get_distant_attr("policy.module[3].eps") == [0.75] * 3
        collector.map_fn("policy.module[3].step", [(3,), (0,), (3,)])
        assert collector.get_distant_attr("policy.module[3].eps") == [0, 0.75, 0]
        batch = collector.next()
        assert explores(batch) == [False, True, False] and batch["rows"].max() > 1
        with pytest.raises(AttributeError, match="nothing"):
            collector.getattr_policy("nothing")


def test_a_checkpoint_restores_each_workers_epsilon():
    factories = [partial(exploring, 1.0), partial(exploring, 0.5)]
    with Batched(counts(2), exploring(0.3), policy_factory=factories, frames_per_batch=2 * 24) as collector:
        collector.map_fn("policy.module[3].eps.fill_", [(0.0,), (1.0,)])
        state = collector.state_dict()
        collector.map_fn("policy.module[3].eps.fill_", [(0.5,)] * 2)
        collector.load_state_dict(state)
        assert explores(collector.next()) == [False, True]
        assert collector.get_distant_attr("policy.module[3].eps") == [0, 1]


def test_a_call_that_draws_noise_draws_it_for_each_worker():
    values = TensorDictModule(NoisyLinear(4, 3), ["observation"], ["action_value"])
    policy = TensorDictSequential(values, QValueModule(action_space="categorical"))
    with Batched(counts(3), policy, frames_per_batch=3 * 4) as collector:
        collector.map_fn("policy.module[0].module.reset_noise", [()] * 3)
        collector.next()
        noise = collector.get_distant_attr("policy.module[0].module.bias_epsilon")
    assert len(torch.stack(noise).unique(dim=0)) == 3


def test_a_batch_norm_that_begins_to_train_mixes_no_workers():
    norm = TensorDictModule(nn.BatchNorm1d(4), ["observation"], ["normed"])
    policy = TensorDictSequential(probe(), norm, world.policy()).eval()
    with Batched(counts(3), policy, frames_per_batch=3 * 2 * 12, envs_per_worker=2) as collector:
        collector.next()
        policy.train()
        assert (collector.next()["rows"] == 2).all()


class Summing(nn.Module):
    """Keeps its memory in an attribute, and cannot be pickled."""

    def __init__(self):
        super().__init__()
        self.total, self.lock = None, threading.Lock()

    def forward(self, observation):
        self.total = observation if self.total is None else self.total + observation
        return world.choose(observation), self.total


def summing(picklable):
    module = Summing()
    module.lock = None if picklable else module.lock
    return TensorDictModule(module, ["observation"], ["action", "total"])


@pytest.mark.parametrize("source", [{"policy": summing(True)}, {"policy_factory": partial(summing, False)}])
def test_a_policy_that_remembers_in_itself_remembers_each_worker_apart(source):
    with Batched(counts(3), frames_per_batch=3 * 10, **source) as collector:
        batch = torch.cat(take(collector, 2), -1)
        assert "not batched (it keeps tensors" in repr(collector)
    assert torch.equal(batch["total"], batch["observation"].cumsum(1))


def test_a_policy_for_one_env_at_a_time_is_called_so():
    one = TensorDictModule(lambda x: torch.tensor([int(world.choose(x))]), ["observation"], ["action"])
    with Batched(counts(3), TensorDictSequential(probe(), one), frames_per_batch=3 * 10) as collector:
        assert_nothing_lost(take(collector, 2))


def test_text_goes_to_the_policy_and_comes_back():
    def talk(data):
        data["said"] = NonTensorStack(*(f"{own} {int(x[2])}" for own, x in zip(data["word"], data["observation"])))
        return data.set("action", world.choose(data["observation"]))

    def make(word):
        return GymWrapper(Count(), categorical_action_encoding=True).append_transform(partial(say, word))

    def say(word, data):
        return data.set_non_tensor("word", word)

    def declared(word):
        env = make(word)
        env.transform.transform_observation_spec = lambda spec: spec.set("word", NonTensor(shape=()))
        env.empty_cache()
        return env

    with Batched([partial(declared, word) for word in "ab"], talk, frames_per_batch=2 * 4) as collector:
        assert collector.next()["said"] == [[f"{word} {t}" for t in range(4)] for word in "ab"]


def test_exploration_without_a_spec_gets_each_workers_bounds():
    spaces = [zoo.spaces.Box(-bound, bound, (2,)) for bound in (0.1, 0.5, 0.1)]
    policy = TensorDictSequential(Actor(zoo.mlp(5, 2)), AdditiveGaussianModule(None, sigma_init=9.0, safe=False))
    with Batched([partial(zoo.Drawn, zoo.BOX, own) for own in spaces], policy, frames_per_batch=3 * 20) as collector:
        specs = collector.get_distant_attr("policy.module[1].spec")
        assert [own["action"].high.max().item() for own in specs] == pytest.approx([0.1, 0.5, 0.1])
        assert isinstance(specs[0]["action"], Bounded) and collector.next()["action"].shape == (3, 20, 2)


@pytest.mark.parametrize("policy", [None, RandomPolicy(Categorical(3))])
def test_random_actions_stay_with_the_workers(policy):
    with Batched(counts(2), policy, frames_per_batch=2 * 40) as collector:
        assert collector.next()["action"].unique().tolist() == [0, 1, 2]


def marks(batch):
    return [row["marks"].unique().tolist() for row in batch.unbind(0)]


def test_weights_versions_and_checkpoints():
    policy = marker(1.0, size=1 << 19)
    with Batched(counts(3), policy, frames_per_batch=3 * 4, track_policy_version=True) as collector:
        assert collector.fake_tensordict()["marks"].shape == (3, 4, 4)
        assert marks(collector.next()) == [[1]] * 3
        collector.update_policy_weights_({1: marker(5.0, size=1 << 19)})
        batch, state = collector.next(), collector.state_dict()
        assert marks(batch) == [[1], [5], [1]] and batch["policy_version"][:, 0].tolist() == [0, 1, 0]
        policy.load_state_dict(marker(2.0, size=1 << 19).state_dict())
        policy.eval()
        collector.update_policy_weights_()
        batch = collector.next()
        assert marks(batch) == [[2]] * 3 and batch["policy_version"][:, 0].tolist() == [1, 2, 1]
        assert collector.get_distant_attr("policy.training") == [False] * 3
        collector.load_state_dict(state)
        assert marks(collector.next()) == [[1], [5], [1]]


def test_policies_that_are_the_same_share_calls_wherever_they_come_from():
    def make():
        return TensorDictSequential(probe(), marker(1.0))

    with Batched(counts(3), policy_factory=[partial(make) for _ in range(3)], frames_per_batch=3 * 20) as collector:
        assert collector.next()["rows"].amax(-1).min() > 1
        collector.update_policy_weights_(
            {i: {"module.1.module.weight": torch.tensor([2.0 + (i == 1)])} for i in range(3)}
        )
        batch = collector.next()
        assert marks(batch) == [[1, 2], [1, 3], [1, 2]] and batch["rows"][1].max() == 1


def test_a_compiled_policy():
    options = {"backend": "eager", "warmup": 1}
    with Batched(counts(3), marker(1.0), frames_per_batch=3 * 8, compile_policy=options) as collector:
        assert_nothing_lost(take(collector, 2))


def test_weights_of_a_policy_from_a_factory():
    with Batched(counts(2), policy_factory=partial(marker, 1.0), frames_per_batch=2 * 4) as collector:
        collector.update_policy_weights_(
            {0: {"module.weight": torch.tensor([2.0])}, 1: {"module.offset": torch.tensor([3.0])}}
        )
        assert collector.next()["marks"][:, 0].tolist() == [[2, 2, 1, 1], [1, 1, 3, 3]]
        assert collector.state_dict()["worker1"]["weights"] == {"module.weight": 1, "module.offset": 3}


def test_running_free_each_step_has_whole_weights_and_their_version():
    replay, policy = SequenceReplayBuffer(10**6, length=2), marker(0.0, size=1 << 19)
    keywords = {"replay_buffer": replay, "track_policy_version": True, "update_at_each_batch": False}
    with Batched(counts(3), policy, frames_per_batch=3 * 8, **keywords) as collector:
        collector.start()
        for version in range(1, 30):
            policy.load_state_dict(marker(float(version), size=1 << 19).state_dict())
            collector.update_policy_weights_()
            written = len(replay)
            until(lambda written=written: len(replay) > written)
    steps = replay[:]
    assert (steps["marks"] == steps["policy_version"][:, None]).all() and len(steps["policy_version"].unique()) > 5


def test_a_stuck_env_delays_nobody_and_keeps_its_version(tmp_path):
    gate, policy = tmp_path / "gate", marker(0.0)
    envs = [partial(Count, 1, on_step=world.hold(gate, lambda env: env.steps == 2)), *counts(3)[1:]]
    with Batched(
        envs, policy, frames_per_batch=3 * 8, preemptive_threshold=0.6, track_policy_version=True
    ) as collector:
        batches = []
        while not os.path.exists(f"{gate}.reached") or len(batches) < 4:
            batches.append(collector.next())
            policy.load_state_dict(marker(float(len(batches))).state_dict())
        assert batches[-1][MASK].sum(-1).tolist() == [0, 8, 8]
        gate.touch()
        while not batches[-1][MASK][0].any():
            batches.append(collector.next())
            policy.load_state_dict(marker(float(len(batches))).state_dict())
    assert_nothing_lost(batches)
    for steps in streams(batches).values():
        assert (steps["marks"] == steps["policy_version"][:, None]).all()


@pytest.mark.parametrize("keywords", [{"spares": 1}, {"envs_per_worker": 3, "rejoin": False}, {"overlap": True}])
def test_wait_reset(keywords):
    policy = world.recurrent_policy()
    lengths = partial(counts, 2, on_reset=world.pause(0.004))
    with WaitResetCollector(lengths(), policy, frames_per_batch=36, batched_inference=True, **keywords) as collector:
        batches = take(collector, 6)
    if "spares" not in keywords:
        assert_nothing_lost(batches)
    for steps in streams(batches).values():
        expected = policy(steps.select("observation", "is_init", "recurrent_state_h", "recurrent_state_c"))
        zoo.assert_close(steps, expected.update(steps.exclude(*expected.keys(True, True))))
        going = ~steps["is_init"][1:, 0]
        assert torch.equal(steps["recurrent_state_h"][1:][going], steps["next", "recurrent_state_h"][:-1][going])


def test_the_policy_is_in_memory_once():
    def added(size):
        before = set(psutil.Process().children(recursive=True))
        with Batched(counts(3), marker(1.0, size), frames_per_batch=3 * 4, engine="torch") as collector:
            collector.next()
            collector.update_policy_weights_(copy.deepcopy(collector.policy))
            collector.next()
            return sum(
                own.memory_full_info().uss
                for own in set(psutil.Process().children(True)) - before
                if not own.children()
            )

    size = 1 << 23  # its buffer takes 32 MiB, and its parameter is read where the parent has stored it
    assert added(size) - added(1) < 1.5 * 4 * size


def test_other_back_ends_are_refused():
    with pytest.raises(ValueError, match="batched_inference"):
        Batched(counts(1), world.policy(), frames_per_batch=4, backend="inline")
