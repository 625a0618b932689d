"""Slow resets. Gates stand in for slowness, so a collector that waited would never return."""

import os
from functools import partial

import gymnasium as gym
import pytest
import torch
from tensordict.nn import TensorDictModule
from torchrl.envs import GymWrapper, RewardSum, TransformedEnv
from torchrl.modules import ProbabilisticActor
from torchrl.objectives import ClipPPOLoss
from torchrl.objectives.value import GAE

from tests.collectors import world
from tests.collectors.world import IDS, MASK, Count, assert_nothing_lost, counts, hold, policy, take, until
from torchrl_ext import SequenceReplayBuffer, WaitResetCollector, episode_ended, real_steps


@pytest.mark.parametrize("spin", [False, True])
@pytest.mark.parametrize("rejoin", [True, False])
def test_a_reset_holds_up_nobody_and_its_env_comes_back(tmp_path, spin, rejoin):
    gate = tmp_path / "gate"
    makers = [partial(Count, 1, (9,)), partial(Count, 2, (9,), on_reset=hold(gate, lambda e: e.episode == 1, spin))]
    with WaitResetCollector(makers, policy(), frames_per_batch=8, rejoin=rejoin) as collector:
        batches = take(collector, 1)
        while sum(batch[MASK][1].sum() for batch in batches) < 9:
            batches += take(collector, 1)
        held = take(collector, 10)
        assert not any(batch[MASK][1].any() for batch in held) and all(batch[MASK][0].any() for batch in held)
        gate.touch()
        until(lambda: collector.get_distant_attr("env.episode")[1] == 1)
        after = take(collector, 2)
    assert after[0][MASK][1].any() and after[0]["is_init"][1, 0]
    assert_nothing_lost(batches + held + after, (9,))


def test_the_reset_runs_while_the_learner_trains(tmp_path):
    gate = tmp_path / "gate"
    slow = partial(Count, on_reset=hold(gate, lambda env: env.episode == 1))
    with WaitResetCollector([slow], policy(), frames_per_batch=64) as collector:
        (batch,) = take(collector, 1)
        assert batch[MASK].sum() == 5 and os.path.exists(f"{gate}.reached")
        gate.touch()
        until(lambda: collector.get_distant_attr("env.episode") == [1])
        assert collector.get_distant_attr("env.steps") == [5]


@pytest.mark.parametrize("envs", [1, 3])
def test_without_rejoin_a_row_has_one_episode(envs):
    makers = counts(2, on_reset=world.jitter(0.005))
    with WaitResetCollector(
        makers, policy(), frames_per_batch=8 * envs, envs_per_worker=envs, rejoin=False
    ) as collector:
        batches = take(collector, 12)
    for row in torch.cat([batch[IDS].reshape(-1, 4) for batch in batches]):
        assert len(row[row >= 0].unique()) <= 1
    assert_nothing_lost(batches)


@pytest.mark.parametrize("envs", [1, 3])
def test_cheap_resets_leave_full_rows_even_with_one_step_episodes(envs):
    keywords = {"frames_per_batch": 32 * envs, "envs_per_worker": envs}
    with WaitResetCollector(counts(2, lengths=(1,)), policy(), **keywords) as collector:
        batches = take(collector, 20)
    assert torch.stack([batch[MASK] for batch in batches]).float().mean() > 0.8
    assert_nothing_lost(batches, (1,))


def test_envs_of_one_worker_idle_until_all_have_finished():
    def factory():
        lengths = iter([(2,), (5,)])
        return lambda: TransformedEnv(
            GymWrapper(Count(1, next(lengths), on_reset=world.pause(0.002)), categorical_action_encoding=True),
            RewardSum(),
        )

    actor = TensorDictModule(
        lambda x: (world.choose(x), torch.full((len(x),), len(x))), ["observation"], ["action", "n"]
    )
    with WaitResetCollector([factory()], actor, frames_per_batch=12, envs_per_worker=2, backend="inline") as collector:
        steps = world.streams(take(collector, 3))
    sizes = steps[0, 1]["n"][:5].tolist()
    assert sizes == [2, 2, 1, 1, 1]
    assert steps[0, 0]["next", "episode_reward"][:4, 0].tolist() == [1, 3, 1, 3]
    for env, lengths in enumerate([(2,), (5,)]):
        assert world.as_tuples(steps[0, env]) == world.plain_loop(Count(1, lengths), len(steps[0, env]))


class Seeded(Count):
    """Tells copies apart by the seed that each was given."""

    def reset(self, *, seed=None, options=None):
        if seed is not None:
            self.tag = seed % 100_003 + 1
            return self.observation, {}
        return super().reset()


def test_spares_take_over_with_their_own_seeds_and_the_current_weights(tmp_path):
    marker = world.marker()
    stuck_after_one = partial(Seeded, lengths=(3,), on_reset=hold(tmp_path / "gate", lambda env: env.episode == 1))
    with WaitResetCollector([stuck_after_one] * 2, marker, frames_per_batch=4, spares=2) as collector:
        collector.set_seed(0)
        batches = []
        while sum(batch[MASK].sum() for batch in batches) < 18:
            marker.module.offset.fill_(len(batches))
            batches += take(collector, 1)
    assert all((batch["marks"][batch[MASK]][:, 2] >= i - 1).all() for i, batch in enumerate(batches))
    steps = torch.cat(list(world.streams(batches).values()))
    assert steps["observation"][:, 2].tolist() == [0, 1, 2] * 6
    assert len(steps["observation"][:, 0].unique()) == len(steps[IDS].unique()) == 6


def test_enough_spares_leave_no_bubble():
    makers = counts(2, lengths=(6,), on_step=world.pause(0.002), on_reset=world.pause(0.03))
    with WaitResetCollector(makers, policy(), frames_per_batch=8, spares=2) as collector:
        take(collector, 1)
        for _ in range(6):
            collector.call_env("close")  # returns once every copy has reset
            assert take(collector, 1)[0][MASK].all()


def test_shutdown_interrupts_a_reset_and_closes_the_env(tmp_path):
    class Closing(Count):
        def close(self):
            (tmp_path / "closed").touch()

    slow = partial(Closing, on_reset=hold(tmp_path / "never", lambda env: env.episode == 1))
    with WaitResetCollector([slow], policy(), frames_per_batch=64) as collector:
        take(collector, 1)
    assert (tmp_path / "closed").exists()


def test_ppo_and_replay_see_the_real_steps_alone():
    torch.manual_seed(0)
    logits = TensorDictModule(torch.nn.Linear(4, 2), ["observation"], ["logits"])
    actor = ProbabilisticActor(
        logits, ["logits"], distribution_class=torch.distributions.Categorical, return_log_prob=True
    )
    critic = TensorDictModule(torch.nn.Linear(4, 1), ["observation"], ["state_value"])
    with WaitResetCollector(
        [lambda: gym.make("CartPole-v1")] * 3, actor, frames_per_batch=300, rejoin=False
    ) as collector:
        collector.set_seed(0)
        (batch,) = take(collector, 1)
    assert not batch[MASK].all() and episode_ended(batch).any()
    replay = SequenceReplayBuffer(1000, length=5, batch_size=64)
    replay.extend(batch)
    sample = replay.sample()
    assert len(replay) == batch[MASK].sum() and (sample["next", "reward"][sample[MASK]] == 1).all()

    gae, loss = GAE(gamma=0.9, lmbda=0.9, value_network=critic), ClipPPOLoss(actor, critic, normalize_advantage=True)
    rows = [row[row[MASK]].exclude(MASK, "shifted_valid") for row in batch.unbind(0) if row[MASK].any()]
    with torch.no_grad():
        padded, real = gae(batch.clone()), torch.cat([gae(row) for row in rows])
        logits.module.weight.mul_(1.5)
    for name in ("loss_objective", "loss_critic", "loss_entropy"):
        torch.testing.assert_close(loss(real_steps(padded))[name], loss(real.clone())[name])
        torch.testing.assert_close(ClipPPOLoss(actor, critic)(padded)[name], ClipPPOLoss(actor, critic)(real)[name])
