"""Traced policies against eager ones."""

import copy
import math
from functools import partial

import pytest
import torch
from tensordict.nn import TensorDictModule, TensorDictSequential
from torch import nn
from torchrl.envs import ExplorationType
from torchrl.modules import MLP

from tests.collectors import world
from tests.collectors.world import MASK, take
from tests.tracing import zoo
from tests.tracing.zoo import assert_close, is_traced
from torchrl_ext import Collector, MultiSyncCollector, SequenceReplayBuffer, WaitResetCollector, WorkerError


def nudge(policy):
    """As an optimizer would, and through `data`, which leaves no mark on the tensor."""
    generator = torch.Generator().manual_seed(0)
    for parameter in policy.parameters() if isinstance(policy, nn.Module) else ():
        parameter.data += 0.05 * torch.randn(parameter.shape, generator=generator)


def run(name, engine, envs, steps=34, **keywords):
    make_env, policy = zoo.build(name)
    keywords |= {"frames_per_batch": steps * envs, "envs_per_worker": envs, "backend": "inline", "engine": engine}
    with MultiSyncCollector([make_env], policy, **keywords) as collector:
        collector.set_seed(1)
        first = collector.next()
        nudge(policy)
        batch = torch.cat([first, collector.next()], -1)
        assert is_traced(collector) == (engine == "auto"), repr(collector)
    return batch


@pytest.mark.parametrize("envs", [1, 3])
@pytest.mark.parametrize("name", zoo.POLICIES)
def test_a_seed_gives_the_eager_steps(name, envs):
    assert_close(run(name, "auto", envs), run(name, "torch", envs))


@pytest.mark.parametrize("mode", [ExplorationType.DETERMINISTIC, ExplorationType.MODE])
@pytest.mark.parametrize("name", ["categorical", "independent normal", "epsilon-greedy"])
def test_without_exploration(name, mode):
    assert_close(run(name, "auto", 2, exploration_type=mode), run(name, "torch", 2, exploration_type=mode))


def test_actions_follow_the_distribution_and_have_its_log_probability():
    make_env, policy = zoo.build("categorical")
    with Collector(make_env, policy, frames_per_batch=8000, envs_per_worker=8) as collector:
        collector.set_seed(0)
        batch = collector.next().reshape(-1)
        assert is_traced(collector)
    distribution = policy.get_dist(batch.select("observation"))
    torch.testing.assert_close(batch["action_log_prob"], distribution.log_prob(batch["action"]))
    expected = distribution.probs.sum(0)
    assert ((batch["action"].bincount() - expected) ** 2 / expected).sum() < 13.8  # chi-squared, at 0.001


@pytest.mark.parametrize("gain", [1, 30])
def test_squashed_actions_also_where_they_saturate(gain):
    make_env, policy = zoo.build("squashed")
    policy.module[0].module[0][-1].weight.data *= gain
    with Collector(make_env, policy, frames_per_batch=4000, envs_per_worker=4) as collector:
        collector.set_seed(0)
        batch = collector.next().reshape(-1)
        assert is_traced(collector)
    distribution, action = policy.get_dist(batch.select("observation")), batch["action"]
    assert (action > -1).all() and (action < torch.tensor([1, 2])).all() and batch["action_log_prob"].isfinite().all()
    unit = (action - torch.tensor([0, 0.5])) / torch.tensor([1, 1.5])
    inside = (unit.abs() < 0.99).all(-1)
    torch.testing.assert_close(
        batch["action_log_prob"][inside], distribution.log_prob(action)[inside], atol=1e-3, rtol=0
    )
    if gain == 1:
        noise = ((unit.atanh() - batch["loc"]) / batch["scale"]).flatten().sort().values
        quantiles = torch.arange(len(noise)) / len(noise)
        assert (torch.special.ndtr(noise) - quantiles).abs().max() < 1.95 / math.sqrt(len(noise))  # Kolmogorov, 0.001


def noise_of(batch):
    return (batch["action"] - batch["loc"]) / batch["scale"]


def test_noise_is_fresh_and_a_seed_repeats_it_on_each_back_end():
    make_env, policy = zoo.build("torch's normal")
    runs = []
    for backend in ("process", "inline"):
        keywords = {"frames_per_batch": 160, "backend": backend, "init_fn": zoo.trace_soon}
        with MultiSyncCollector([make_env] * 2, policy, **keywords) as collector:
            for _ in range(2):
                collector.set_seed(5)
                runs.append(torch.cat(take(collector, 2), -1))
                assert is_traced(collector)
    assert all(torch.equal(other["action"], runs[0]["action"]) for other in runs)
    noise = noise_of(runs[0]).reshape(-1, 2)
    assert torch.pdist(noise).min() > 1e-4


@pytest.mark.parametrize("spoil", ["weight", "observation"])
@pytest.mark.parametrize("name", ["categorical", "one-hot", "probabilities"])
def test_what_raises_eagerly_still_raises(name, spoil):
    make_env, policy = zoo.build(name)
    with MultiSyncCollector([make_env], policy, frames_per_batch=66, backend="inline") as collector:
        collector.next()
        assert is_traced(collector)
        if spoil == "weight":
            next(policy.parameters()).data[0, 0] = math.nan
        else:
            collector.update_envs(lambda env: setattr(env.unwrapped, "observe", torch.full((5,), math.nan).numpy))
        with pytest.raises(WorkerError, match="nan"):
            collector.next()


@pytest.mark.parametrize("index", [-1, 9])
def test_an_index_out_of_range_still_raises(index):
    lookup = TensorDictModule(nn.Embedding(4, 2), ["observation"], ["action"])
    with Collector(zoo.Drawn(zoo.spaces.Discrete(4), zoo.PLANE), lookup, frames_per_batch=66) as collector:
        collector.next()
        assert is_traced(collector)
        collector.env.observe = lambda: index
        with pytest.raises(IndexError):
            collector.next()


@pytest.mark.parametrize("cls", [Collector, lambda env, *args, **more: MultiSyncCollector([env], *args, **more)])
@pytest.mark.parametrize("kind", ["large", "convolutional"])
def test_every_update_arrives_whether_weights_are_frozen_or_borrowed(kind, cls):
    net = MLP(5, 3, num_cells=[600, 600]) if kind == "large" else zoo.convolutional()
    make_env, policy = zoo.discrete if kind == "large" else zoo.pixels, zoo.categorical(net)
    with cls(make_env, policy, frames_per_batch=140, envs_per_worker=2, init_fn=zoo.trace_soon) as collector:
        for update in (True, False, True, True, True):
            batch = collector.next()
            assert is_traced(collector)
            expected = net(batch["observation"].flatten(0, batch.ndim - 1)).view_as(batch["logits"])
            torch.testing.assert_close(batch["logits"], expected, rtol=1e-4, atol=1e-4)
            if update:
                nudge(policy)


def counting_policy():
    """Acts as `world.choose`, with a recurrent state and noise beside it."""
    choose = TensorDictModule(lambda x: x[..., :3].sum(-1).long() % 3, ["observation"], ["action"])
    noise = TensorDictModule(torch.randn_like, ["observation"], ["noise"])
    return TensorDictSequential(choose, noise, world.recurrent_policy()[1])


SLOW = {"on_reset": world.jitter(0.004), "on_step": world.jitter(0.0003)}


@pytest.mark.parametrize(
    "cls",
    [
        partial(MultiSyncCollector, preemptive_threshold=0.5),
        partial(WaitResetCollector, spares=1),
        partial(WaitResetCollector, envs_per_worker=3),
        partial(WaitResetCollector, envs_per_worker=3, rejoin=False),
    ],
    ids=["preempted", "spares", "idle envs", "one episode"],
)
def test_with_bubbles(cls):
    policy, lengths = counting_policy(), iter(range(4, 99))
    makers = [lambda: world.Count(1, (next(lengths), 9), **SLOW)] * 2
    with cls(makers, policy, frames_per_batch=96, init_fn=zoo.trace_soon) as collector:
        batches = take(collector, 24)
        assert "traced" in repr(collector)
    for steps in world.streams(batches).values():
        assert torch.equal(steps["action"], world.choose(steps["observation"]))
        assert_close(steps.select(*policy[2].out_keys), policy[2](steps.clone()).select(*policy[2].out_keys))
        goes_on = ~steps["is_init"][1:, 0]
        assert torch.equal(steps["recurrent_state_h"][1:][goes_on], steps["next", "recurrent_state_h"][:-1][goes_on])
    noise = torch.cat([batch["noise"][batch[MASK]] for batch in batches])
    assert len(noise.unique(dim=0)) == len(noise)


def test_running_free():
    net, replay = nn.Linear(5, 3), SequenceReplayBuffer(50_000, length=2)
    policy, versions = zoo.categorical(net), [copy.deepcopy(net)]
    keywords = {"replay_buffer": replay, "track_policy_version": True, "init_fn": zoo.trace_soon}
    with MultiSyncCollector([zoo.discrete], policy, frames_per_batch=16, **keywords) as collector:
        collector.start()
        for _ in range(3):
            written = replay.write_count
            world.until(lambda written=written: replay.write_count > written + 100)
            nudge(policy)
            versions.append(copy.deepcopy(net))
            collector.update_policy_weights_()
        assert is_traced(collector)
    steps = replay[:]
    assert len(steps["policy_version"].unique()) >= 3
    for version, weights in enumerate(versions):
        own = steps[steps["policy_version"] == version]
        torch.testing.assert_close(own["logits"], weights(own["observation"]))


def test_a_compiled_policy_warms_up_compiles_and_is_then_traced():
    graphs = []

    def backend(graph, _):
        graphs.append(graph)
        return graph

    policy = TensorDictModule(nn.Linear(5, 2), ["observation"], ["action"])
    options = {"backend": backend, "warmup": 2}
    with Collector(zoo.continuous, policy, frames_per_batch=2, compile_policy=options) as collector:
        collector.next()
        assert not graphs
        batch = torch.cat(take(collector, 40))
        assert graphs and is_traced(collector)
    torch.testing.assert_close(batch["action"], policy.module(batch["observation"]))
