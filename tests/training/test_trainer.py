"""Collectors and replay inside TorchRL's trainers, judged by what reaches the loss."""

import copy
from functools import partial

import gymnasium as gym
import pytest
import torch
from tensordict.nn import NormalParamExtractor, TensorDictModule, TensorDictSequential
from torch import nn
from torch.distributions import Categorical
from torchrl.checkpoint import Checkpoint
from torchrl.collectors import Collector
from torchrl.collectors.utils import split_trajectories
from torchrl.data import LazyTensorStorage, SamplerWithoutReplacement, TensorDictReplayBuffer
from torchrl.envs import GymEnv
from torchrl.modules import GRUModule, ProbabilisticActor, QValueModule, TanhNormal, ValueOperator
from torchrl.objectives import ClipPPOLoss, DQNLoss, SACLoss, SoftUpdate
from torchrl.objectives.value import GAE
from torchrl.record import CSVLogger
from torchrl.trainers import BatchSubSampler, CountFramesLog, ReplayBufferTrainer, Trainer, UpdateWeights
from torchrl.trainers.algorithms import PPOTrainer, SACTrainer
from torchrl.weight_update import MultiProcessWeightSyncScheme, SharedMemWeightSyncScheme

from torchrl_ext import (
    MultiSyncCollector,
    R2D2Loss,
    SequenceReplayBuffer,
    WaitResetCollector,
    episode_ended,
    prepare_trainer,
)
from torchrl_ext.batch import CUT, EPISODE_STEP, MASK, TRAJ_IDS

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")

ROW = 24
cartpole = partial(gym.make, "CartPole-v1")
pendulum = partial(gym.make, "Pendulum-v1", max_episode_steps=17)
QUIET = {"frame_skip": 1, "progress_bar": False}


def short_rows(env, policy, **kwargs):
    """At most one episode a row, so batches differ in their number of real steps."""
    return WaitResetCollector([env] * 2, policy, frames_per_batch=2 * ROW, rejoin=False, **kwargs)


def unlike_rows(env, policy, **kwargs):
    """The second row always ends in a bubble."""
    return MultiSyncCollector([env] * 2, policy, frames_per_batch=[ROW, ROW // 3], **kwargs)


BOTH = pytest.mark.parametrize("collect", [short_rows, unlike_rows])


def record(trainer):
    """Lists that will hold the collected batches, and the inputs of the loss."""
    batches, reached = [], []
    trainer.register_op("batch_process", lambda batch: batches.append(batch.clone()))
    trainer.loss_module.register_forward_pre_hook(lambda _, args: reached.append(args[0].clone()))
    return batches, reached


def real(batch):
    return batch[batch[MASK]]


def step_ids(batch):
    steps = real(batch)
    return list(zip(steps[TRAJ_IDS].tolist(), steps[EPISODE_STEP].flatten().tolist()))


def assert_unbroken(windows):
    for window in windows.unbind(0):
        steps = window[window["validity_mask"]]
        assert steps[TRAJ_IDS].unique().numel() == 1
        assert torch.equal(steps["observation"][1:], steps["next", "observation"][:-1])


def ppo_loss(seed=0):
    torch.manual_seed(seed)
    logits = TensorDictModule(nn.Linear(4, 2), ["observation"], ["logits"])
    actor = ProbabilisticActor(logits, ["logits"], distribution_class=Categorical, return_log_prob=True)
    return ClipPPOLoss(actor, ValueOperator(nn.Linear(4, 1), ["observation"]), normalize_advantage=True)


def ppo_trainer(loss, collector, frames=150, **kwargs):
    optimizer = torch.optim.SGD(loss.parameters(), lr=0.05)
    kwargs = {"optim_steps_per_batch": 1, "num_epochs": 2, **QUIET, **kwargs}
    return PPOTrainer(collector=collector, total_frames=frames, loss_module=loss, optimizer=optimizer, **kwargs)


def minibatches(size, prefetch=None, **kwargs):
    sampler = SamplerWithoutReplacement(shuffle=False, **kwargs)
    storage = LazyTensorStorage(2 * ROW)
    return TensorDictReplayBuffer(storage=storage, sampler=sampler, batch_size=size, prefetch=prefetch)


def ppo_on_real_steps(loss, batches, minibatch, steps):
    """The trainer's updates again, with advantages from a loop over each row's real steps."""
    optimizer = torch.optim.SGD(loss.parameters(), lr=0.05)
    critic = loss.critic_network.module
    for batch in batches:
        for _ in range(2):
            data, advantages = real(batch), []
            with torch.no_grad():
                for row in batch.unbind(0):
                    backwards, advantage = [], 0
                    for step in reversed(real(row).unbind(0)):
                        after = 0 if step["next", "terminated"] else critic(step["next", "observation"])
                        delta = step["next", "reward"] + 0.99 * after - critic(step["observation"])
                        advantage = delta + (0 if step["next", "done"] else 0.99 * 0.95 * advantage)
                        backwards.append(advantage)
                    advantages += backwards[::-1]
                advantage = torch.stack(advantages)
                data["value_target"] = advantage + critic(data["observation"])
                data["advantage"] = (advantage - advantage.mean()) / advantage.std().nan_to_num().clamp_min(1e-4)
            for part in data.split(minibatch)[:steps]:
                sum(value for key, value in loss(part).items() if key.startswith("loss")).backward()
                optimizer.step()
                optimizer.zero_grad()


@BOTH
@pytest.mark.parametrize("feed", ["whole", "shifted", "minibatches", "prefetched"])
def test_ppo_on_padded_batches_equals_ppo_on_their_real_steps(collect, feed):
    loss, reference = ppo_loss(), ppo_loss()
    shifted = GAE(gamma=0.99, lmbda=0.95, value_network=loss.critic_network, average_gae=True, shifted=True)
    shifted.shifted_budget = ROW
    minibatch, steps, options = {
        "whole": (2 * ROW, 1, {}),
        "shifted": (2 * ROW, 1, {"gae": shifted}),
        "minibatches": (16, 3, {"replay_buffer": minibatches(16)}),
        "prefetched": (8, 1, {"replay_buffer": minibatches(8, prefetch=1)}),
    }[feed]
    trainer = ppo_trainer(loss, collect(cartpole, loss.actor_network), optim_steps_per_batch=steps, **options)
    batches, _ = record(trainer)
    assert prepare_trainer(prepare_trainer(trainer)) is trainer
    trainer.train()

    assert not all(batch[MASK].all() for batch in batches)
    assert trainer.collected_frames == sum(len(real(batch)) for batch in batches)
    ppo_on_real_steps(reference, batches, minibatch, steps)
    torch.testing.assert_close(list(loss.parameters()), list(reference.parameters()), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("prepared", [True, False])
def test_an_epoch_sees_the_current_batch_once_only_when_prepared(prepared):
    loss = ppo_loss()
    collector = unlike_rows(cartpole, loss.actor_network, backend="inline")
    trainer = ppo_trainer(loss, collector, replay_buffer=minibatches(2 * ROW), optim_steps_per_batch=2)
    batches, reached = record(trainer)
    (prepare_trainer(trainer) if prepared else trainer).train()
    expected = [step_ids(batch) for batch in batches for _ in range(2)]
    assert ([step_ids(sample) for sample in reached] == expected) is prepared


def test_a_batch_shorter_than_a_dropped_minibatch_is_skipped():
    loss = ppo_loss()
    collector = unlike_rows(cartpole, loss.actor_network, backend="inline")
    trainer = ppo_trainer(loss, collector, 64, replay_buffer=minibatches(2 * ROW, drop_last=True))
    batches, reached = record(trainer)
    prepare_trainer(trainer).train()
    assert (len(batches), reached) == (2, [])


def test_a_stock_collector_trains_the_same_when_prepared():
    results = []
    for prepare in (prepare_trainer, lambda trainer: trainer):
        loss = ppo_loss()
        env = GymEnv("CartPole-v1", categorical_action_encoding=True)
        env.set_seed(0)
        prepare(ppo_trainer(loss, Collector(env, loss.actor_network, frames_per_batch=ROW), 48, seed=0)).train()
        results.append(list(loss.parameters()))
    torch.testing.assert_close(*results)


def test_logs_count_real_frames_and_real_episodes(tmp_path):
    loss = ppo_loss()
    collector = unlike_rows(cartpole, loss.actor_network, backend="inline")
    logger = CSVLogger("run", log_dir=str(tmp_path))
    trainer = ppo_trainer(loss, collector, logger=logger, log_interval=0, seed=0)
    CountFramesLog(1).register(trainer)
    batches, _ = record(trainer)
    prepare_trainer(trainer).train()

    def logged(name):
        lines = (tmp_path / "run" / "scalars" / f"{name}.csv").read_text().splitlines()
        return [float(line.split(",")[1]) for line in lines]

    assert any(batch[CUT].any() for batch in batches)
    assert logged("training/episodes/completed") == [episode_ended(batch).sum() for batch in batches]
    assert logged("training/rewards/mean") == [1] * len(batches)
    assert logged("n_frames")[-1] == sum(len(real(batch)) for batch in batches)


@pytest.mark.parametrize(
    "scheme",
    [
        None,
        partial(SharedMemWeightSyncScheme, "tensordict"),
        partial(MultiProcessWeightSyncScheme, "state_dict"),
    ],
)
def test_each_batch_is_collected_with_the_weights_that_the_trainer_sent(scheme):
    loss = ppo_loss()
    collector = unlike_rows(
        cartpole,
        copy.deepcopy(loss.actor_network),
        update_at_each_batch=False,
        weight_sync_schemes=scheme and {"policy": scheme()},
    )
    trainer = ppo_trainer(loss, collector, weight_update_map=scheme and {"policy": "loss_module.actor_network"})
    logits, biases = loss.actor_network[0].module, set()

    def check(batch):
        biases.add(logits.bias[0].item())
        torch.testing.assert_close(real(batch)["logits"], logits(real(batch)["observation"]))

    trainer.register_op("batch_process", check)
    prepare_trainer(trainer).train()
    assert len(biases) == 5


def test_asynchronous_ppo_learns_from_windows():
    loss = ppo_loss()
    replay = SequenceReplayBuffer(2000, length=8, batch_size=4)
    collector = unlike_rows(cartpole, loss.actor_network, replay_buffer=replay)
    trainer = ppo_trainer(loss, collector, 10**9, replay_buffer=replay, async_collection=True)
    _, reached = record(trainer)
    trainer.register_op("post_steps", lambda: len(reached) >= 6 and trainer.request_stop())
    prepare_trainer(trainer).train()
    assert len(reached) == 6
    for sample in reached:
        assert_unbroken(sample)
    assert all(parameter.isfinite().all() for parameter in loss.parameters())


class ActionValue(nn.Linear):
    def forward(self, observation, action):
        return super().forward(torch.cat([observation, action], -1))


def sac_trainer(collect, replay, frames, seed=0, asynchronous=False, **kwargs):
    torch.manual_seed(seed)
    net = TensorDictModule(nn.Sequential(nn.Linear(3, 2), NormalParamExtractor()), ["observation"], ["loc", "scale"])
    actor = ProbabilisticActor(net, ["loc", "scale"], distribution_class=TanhNormal)
    loss = SACLoss(actor, ValueOperator(ActionValue(4, 1), ["observation", "action"]))
    trainer = SACTrainer(
        collector=collect(pendulum, actor, replay_buffer=replay if asynchronous else None),
        total_frames=frames,
        optim_steps_per_batch=2,
        loss_module=loss,
        optimizer=torch.optim.Adam(loss.parameters(), lr=0.01),
        replay_buffer=replay,
        target_net_updater=SoftUpdate(loss, tau=0.1),
        async_collection=asynchronous,
        episode_reward_key="reward",
        **QUIET,
        **kwargs,
    )
    return prepare_trainer(trainer)


def windows():
    return SequenceReplayBuffer(5000, burn_in=2, length=6, batch_size=4, alpha=0.7)


def transitions():
    return TensorDictReplayBuffer(storage=LazyTensorStorage(5000), batch_size=16, shared=True)


@BOTH
@pytest.mark.parametrize("make_replay", [windows, transitions])
@pytest.mark.parametrize("asynchronous", [False, True])
def test_sac_trains_on_real_steps_and_its_weights_reach_the_actors(collect, make_replay, asynchronous):
    replay = make_replay()
    trainer = sac_trainer(collect, replay, 10**9 if asynchronous else 120, asynchronous=asynchronous)
    batches, reached = record(trainer)
    first_weights = copy.deepcopy(trainer.loss_module.actor_network[0].module)

    def acted_with_new_weights():
        steps = torch.cat([real(sample) for sample in reached[-2:]])
        return not torch.allclose(steps["loc"], first_weights(steps["observation"])[0], atol=1e-3)

    if asynchronous:
        trainer.register_op("post_steps", lambda: acted_with_new_weights() and trainer.request_stop())
    trainer.train()

    assert acted_with_new_weights()
    assert trainer.loss_module.target_entropy == -1
    assert all(parameter.isfinite().all() for parameter in trainer.loss_module.parameters())
    for sample in reached:
        assert (real(sample)[TRAJ_IDS] >= 0).all()
        assert (real(sample)["next", "reward"] < 0).all()
        if make_replay is windows:
            assert_unbroken(sample)
        else:
            assert sample[MASK].all()
    if not asynchronous:
        assert replay.write_count == sum(len(real(batch)) for batch in batches)


@pytest.mark.parametrize("asynchronous", [False, True])
@pytest.mark.parametrize("unified", [False, True])
def test_a_resumed_trainer_goes_on_with_its_frames_weights_replay_and_ids(tmp_path, asynchronous, unified):
    def make(frames, seed):
        options = {"save_trainer_file": tmp_path / "saved", "checkpoint": Checkpoint() if unified else None}
        replay = SequenceReplayBuffer(20_000, length=6, batch_size=4, alpha=0.7)
        trainer = sac_trainer(unlike_rows, replay, frames, seed, asynchronous, **options)
        if not unified:
            trainer.register_module("replay_buffer", ReplayBufferTrainer(replay))
        if asynchronous:
            trainer.total_frames = 10**9
            trainer.register_op("post_steps", trainer.request_stop)
        return trainer

    first = make(64, seed=0)
    before, _ = record(first)
    first.train()
    second = make(128, seed=1).load_from_file(tmp_path / "saved")
    assert second.collected_frames == first.collected_frames > 0
    assert first.collected_frames <= second.replay_buffer.write_count <= first.replay_buffer.write_count
    torch.testing.assert_close(list(second.loss_module.parameters()), list(first.loss_module.parameters()))

    after, reached = record(second)
    second.train()
    for sample in reached:
        assert_unbroken(sample)
    assert len(reached) == (2 if asynchronous else 4)
    if not asynchronous:
        ids = [step for batch in before + after for step in step_ids(batch)]
        assert len(set(ids)) == len(ids) == len(second.replay_buffer) == 128
        assert after[0]["is_init"][:, 0].all()
        steps, actor = real(after[0]), first.loss_module.actor_network[0].module
        torch.testing.assert_close(steps["loc"], actor(steps["observation"])[0])


def plain_trainer(loss, collector, frames):
    optimizer = torch.optim.SGD(loss.parameters(), lr=0.01)
    options = {"optim_steps_per_batch": 2, "optimizer": optimizer, **QUIET}
    return Trainer(collector=collector, total_frames=frames, loss_module=loss, **options)


@BOTH
def test_the_plain_trainer_runs_r2d2_with_hooks(collect):
    network = TensorDictSequential(
        GRUModule(4, 8, in_key="observation", out_key="memory"),
        TensorDictModule(nn.Linear(8, 2), ["memory"], ["action_value"]),
        QValueModule(action_space="categorical"),
    )
    loss = R2D2Loss(network, delay_value=False)
    collector = collect(cartpole, network, init_random_frames=2 * ROW + 1)
    replay = SequenceReplayBuffer(1000, burn_in=3, length=4, bootstrap=2, batch_size=8, alpha=1)
    trainer = plain_trainer(loss, collector, 150)
    ReplayBufferTrainer(replay).register(trainer)
    UpdateWeights(collector, 1).register(trainer)
    batches, reached = record(trainer)
    prepare_trainer(trainer).train()

    assert 0 < len(reached) < 2 * len(batches)
    assert replay.write_count == trainer.collected_frames
    for sample in reached:
        assert_unbroken(sample)
    assert replay.sample(64)["priority_weight"].unique().numel() > 1


class Replayed(list):
    """Recorded batches, in the role of a collector."""

    init_random_frames = 0

    def shutdown(self):
        pass


@pytest.fixture(scope="module")
def padded():
    """A `[2, 2, ROW]` batch with full rows and short ones."""
    options = {"frames_per_batch": [2 * ROW, 2 * 5], "envs_per_worker": 2, "backend": "inline"}
    with MultiSyncCollector([cartpole] * 2, ppo_loss().actor_network, **options) as collector:
        return next(iter(collector))


def test_the_sub_sampler_survives_an_empty_row(padded):
    batch = padded.clone()
    batch[MASK][0, 1] = False
    loss = DQNLoss(nn.Linear(4, 2), action_space="categorical", delay_value=False)
    trainer = plain_trainer(loss, Replayed([batch]), 1)
    BatchSubSampler(12, sub_traj_len=4).register(trainer)
    with pytest.raises(ZeroDivisionError):
        trainer.train()
    _, reached = record(trainer)
    prepare_trainer(trainer).train()
    assert [sample.shape for sample in reached] == [(3, 4)] * 2
    assert all(sample[MASK].all() and set(step_ids(sample)) <= set(step_ids(batch)) for sample in reached)


def test_trajectories_split_from_real_steps_hold_no_bubble(padded):
    split = split_trajectories(real(padded))
    assert step_ids(split) == step_ids(padded)
    assert len(split) == real(padded)[TRAJ_IDS].unique().numel()


def test_the_collectors_own_split_masks_all_padding():
    def first_batch(**kwargs):
        with unlike_rows(cartpole, ppo_loss().actor_network, backend="inline", **kwargs) as collector:
            collector.set_seed(0)
            return next(iter(collector))

    split, whole = first_batch(split_trajs=True), first_batch()
    assert step_ids(split) == step_ids(whole)
    assert torch.equal(real(split)["observation"], real(whole)["observation"])


def test_only_trainers_are_prepared():
    with pytest.raises(TypeError, match="Trainer, got ClipPPOLoss"):
        prepare_trainer(ppo_loss())
