"""Whole loops with the learner on a GPU, as users write them."""

import copy
import multiprocessing
from functools import partial

import pytest
import torch
import torchrl.collectors
from tensordict.nn import InteractionType, NormalParamExtractor, TensorDictModule, TensorDictSequential
from torch import nn
from torchrl import envs
from torchrl.data import Categorical
from torchrl.modules import MLP, EGreedyModule, LSTMModule, ProbabilisticActor, QValueModule, TanhNormal, ValueOperator
from torchrl.objectives import ClipPPOLoss, DQNLoss, SoftUpdate
from torchrl.objectives.value import GAE

import torchrl_ext
from tests.replay.streams import stream
from tests.replay.test_feed import filled
from tests.tracing.zoo import assert_close
from torchrl_ext import (
    Collector,
    MultiSyncCollector,
    R2D2Loss,
    SequenceReplayBuffer,
    TransitionReplayBuffer,
    WaitResetCollector,
    real_steps,
)

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
GPU = "cuda:0"
STATE = ["recurrent_state_h", "recurrent_state_c"]
cartpole = partial(envs.GymEnv, "CartPole-v1", categorical_action_encoding=True)


def pendulum(device=None):
    norm = envs.ObservationNorm(0.5, 2.0, ["observation"])
    return envs.TransformedEnv(
        envs.GymEnv("Pendulum-v1", device=device), envs.Compose(norm, envs.StepCounter(7), envs.RewardSum())
    )


def actor():
    torch.manual_seed(0)
    network = TensorDictModule(nn.Sequential(MLP(3, 2), NormalParamExtractor()), ["observation"], ["loc", "scale"])
    spec = pendulum(GPU).action_spec
    bounds = {"low": spec.space.low, "high": spec.space.high}
    return ProbabilisticActor(
        network.to(GPU),
        ["loc", "scale"],
        spec=spec,
        distribution_class=TanhNormal,
        distribution_kwargs=bounds,
        return_log_prob=True,
    )


def q_network(recurrent):
    torch.manual_seed(0)
    return TensorDictSequential(
        TensorDictModule(nn.Linear(4, 16), ["observation"], ["features"]),
        *([LSTMModule(16, 16, in_key="features", out_key="features")] if recurrent else []),
        TensorDictModule(nn.Linear(16, 2), ["features"], ["action_value"]),
        QValueModule(action_space="categorical"),
    ).to(GPU)


def exploring(network):
    return TensorDictSequential(network, EGreedyModule(Categorical(2, device=GPU), 0.5, 0.5, device=GPU))


@pytest.mark.parametrize("name", ["Collector", "MultiSyncCollector"])
@pytest.mark.parametrize(
    "keywords",
    [
        {"device": GPU},
        {"device": GPU, "storing_device": "cpu"},
        {"policy_device": GPU, "env_device": "cpu"},
        {"policy_device": GPU, "env_device": "cpu", "storing_device": GPU},
    ],
    ids=" ".join,
)
def test_batches_equal_stocks_and_lie_where_stocks_do(name, keywords):
    def collect(source):
        make = pendulum if name == "Collector" else [pendulum] * 2
        collector = getattr(source, name)(
            make, actor(), frames_per_batch=20, exploration_type=InteractionType.DETERMINISTIC, **keywords
        )
        try:
            collector.set_seed(0)
            if name == "Collector":  # stock's has reset the env before it was seeded
                collector.reset()
            return collector.next().exclude("collector").clone()
        finally:
            collector.shutdown()

    assert_close(collect(torchrl_ext), collect(torchrl.collectors))


@pytest.mark.parametrize(
    ("cls", "keywords"),
    [
        (Collector, {"device": GPU}),
        (Collector, {"policy_device": "cpu"}),
        (Collector, {"device": GPU, "compile_policy": {"mode": "reduce-overhead"}}),
        (MultiSyncCollector, {}),
        (MultiSyncCollector, {"device": GPU}),
        (MultiSyncCollector, {"overlap": True, "storing_device": GPU}),
        (MultiSyncCollector, {"policy_device": GPU, "batched_inference": True, "preemptive_threshold": 0.5}),
        (WaitResetCollector, {"policy_device": GPU, "spares": 1}),
    ],
)
def test_ppo_gets_the_log_probabilities_of_the_weights_that_acted(cls, keywords):
    policy, critic = actor(), ValueOperator(MLP(3, 1, device=GPU))
    advantage = GAE(gamma=0.99, lmbda=0.95, value_network=critic, device=GPU)
    loss = ClipPPOLoss(policy, critic, entropy_bonus=False)
    optimizer, versions = torch.optim.Adam(loss.parameters(), 0.02), []
    make = pendulum if cls is Collector else [pendulum] * 2
    with cls(make, policy, frames_per_batch=40, total_frames=200, **keywords) as collector:
        for batch in collector:
            steps = real_steps(batch).to(GPU)
            versions.append(copy.deepcopy(policy))
            acted = versions[-2:][0] if "overlap" in keywords else policy
            fresh = (
                steps[steps["policy_version"] == steps["policy_version"].max()] if "policy_version" in steps else steps
            )
            with torch.no_grad():
                log_prob = acted.get_dist(fresh.select("observation")).log_prob(fresh["action"])
                advantage(steps)
            stale = (~torch.isclose(log_prob, fresh["action_log_prob"], atol=2e-3, rtol=1e-3)).sum()
            assert stale <= 2 * ("preemptive_threshold" in keywords or cls is WaitResetCollector)  # steps in flight
            losses = loss(steps)
            (losses["loss_objective"] + losses["loss_critic"]).backward()
            optimizer.step()
            optimizer.zero_grad()


@pytest.mark.parametrize("prefetch", [0, 2])
def test_dqn_one_step_at_a_time(prefetch):
    network, written = q_network(recurrent=False), []
    loss = DQNLoss(network, action_space="categorical")
    SoftUpdate(loss, tau=0.1)
    replay = TransitionReplayBuffer(500, n_step=3, alpha=0.6, batch_size=8, device=GPU, prefetch=prefetch)
    with Collector(cartpole, exploring(network), frames_per_batch=1, total_frames=100, device=GPU) as collector:
        for batch in collector:
            replay.extend(batch)
            written.append(batch["observation"].clone())
            sample = replay.sample()
            assert torch.equal(sample["observation"], torch.cat(written)[sample["index"]])
            loss(sample)["loss"].backward()
            replay.update_tensordict_priority(sample)
    assert replay.sample(64)["priority_weight"].min() < 1


def learn(replay, sender, results):
    network = q_network(recurrent=True)
    loss, on_cpu = (R2D2Loss(own) for own in (network, copy.deepcopy(network).cpu()))
    for own in (loss, on_cpu):
        SoftUpdate(own, tau=0.1)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        for _ in range(10):
            sample = replay.sample(wait=True)
            expected = on_cpu(sample.cpu().clone())["loss"]
            got = loss(sample)["loss"]
            torch.testing.assert_close(got.cpu(), expected, rtol=1e-3, atol=1e-5)
            got.backward()
            replay.update_tensordict_priority(sample)
    with torch.autocast(torch.device(GPU).type, torch.bfloat16):
        torch.testing.assert_close(loss(sample)["loss"].cpu(), expected, rtol=0.1, atol=0.01)
    replay.update_tensordict_priority(sample)
    for weight in network.parameters():
        weight.data.zero_()
    sender.send(exploring(network))
    results.put(str(sample.device))


def test_a_spawned_learner_is_fed_on_the_gpu_and_sends_its_weights_back():
    window = {"burn_in": 4, "length": 8, "bootstrap": 3, "state_keys": STATE}
    replay = SequenceReplayBuffer(5000, **window, alpha=0.9, batch_size=16, min_size=200, device=GPU, prefetch=2)
    context, policy = multiprocessing.get_context("spawn"), exploring(q_network(recurrent=True))
    results = context.SimpleQueue()
    with MultiSyncCollector([cartpole] * 2, policy, frames_per_batch=400) as collector:
        learner = context.Process(target=learn, args=(replay, collector.weight_sender(), results))
        learner.start()
        replay.extend(collector.next())
        learner.join()
        assert learner.exitcode == 0 and results.get() == GPU
        assert not collector.next()["action_value"].any()


@pytest.mark.parametrize("shared", [False, True])
def test_samples_stay_whole_while_the_gpu_lags_behind_the_loop(shared):
    """Each sample is dropped before the kernel that reads it has run, so its memory must not be used again yet."""
    plain = filled(share_frames=shared)
    expected = [plain.sample()["pixels"] for _ in range(40)]
    replay, read = filled(share_frames=shared, device=GPU, prefetch=3), []
    for _ in expected:
        torch.cuda._sleep(20_000_000)
        read.append(replay.sample()["pixels"].clone())
    assert torch.equal(torch.stack(read).cpu(), torch.stack(expected))


def test_batches_and_indices_may_be_on_the_gpu():
    replay, batch = SequenceReplayBuffer(100, length=4, alpha=1, device=GPU), stream(0, 0, 50, 90).to(GPU)
    ids = replay.extend(batch).to(GPU)
    for index, rows in ((ids[5:9], slice(5, 9)), (ids >= 40, slice(40, 50))):
        assert torch.equal(replay[index]["pixels"], batch["pixels"][rows])
    first = replay.sample(1)["index"][:, 0]
    replay.update_priority(first, torch.tensor([1e12], device=GPU))
    assert (replay.sample(8)["index"] == first).all()
