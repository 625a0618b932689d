"""TorchRL's value estimators on padded batches and on `real_steps`, against each row alone and a plain loop."""

import itertools
import time
from functools import cache, partial

import gymnasium as gym
import pytest
import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictModule, TensorDictSequential
from torch import nn
from torchrl.collectors.utils import split_trajectories
from torchrl.data import Binary, Categorical, Composite, Unbounded
from torchrl.envs import Compose, EndOfLifeTransform, EnvBase, GymWrapper, InitTracker, TransformedEnv
from torchrl.modules import GRUModule, ProbabilisticActor, set_recurrent_mode
from torchrl.objectives import ClipPPOLoss, KLPENPPOLoss
from torchrl.objectives.value import GAE, MultiAgentGAE, TD0Estimator, TD1Estimator, TDLambdaEstimator, VTrace

from tests.collectors.world import CUT, MASK, Count
from torchrl_ext import MultiSyncCollector, SequenceReplayBuffer, WaitResetCollector, real_steps

GAMMA, LAMBDA, LENGTH, AGENTS = 0.9, 0.8, 12, 2


class Drawn(gym.Env):
    """Random observations and rewards. Its episodes have the lengths and the endings of `script`, and then no end."""

    observation_space, action_space = gym.spaces.Box(-1, 1, (3,)), gym.spaces.Discrete(2)

    def __init__(self, script, hangs=False):
        self.script, self.hangs = iter(script), hangs

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.left = None
        return self.np_random.uniform(-1, 1, 3).astype("float32"), {}

    def step(self, action):
        if self.hangs:
            time.sleep(1000)
        if self.left is None:
            self.left, self.ending = next(self.script, (-1, None))
        self.left -= 1
        ending = None if self.left else self.ending
        observation = self.np_random.uniform(-1, 1, 3).astype("float32")
        return observation, self.np_random.normal(), ending == "terminated", ending == "truncated", {}


def networks(recurrent, outputs=(1,)):
    memory = GRUModule(3, 4, in_key="observation", out_key="features")
    body = memory if recurrent else TensorDictModule(nn.Linear(3, 4), ["observation"], ["features"])
    head = nn.Sequential(nn.Linear(4, torch.Size(outputs).numel()), nn.Unflatten(-1, outputs))
    nn.init.constant_(head[0].bias, 10)  # so that a wrong bootstrap shows
    critic = TensorDictSequential(body, TensorDictModule(head, ["features"], ["state_value"]))
    logits = TensorDictModule(nn.Linear(3, 2), ["observation"], ["logits"])
    distribution = torch.distributions.Categorical
    return ProbabilisticActor(logits, ["logits"], distribution_class=distribution, return_log_prob=True), critic


def padded(policy, seed):
    """Two batches, whose rows are full, terminated, truncated, cut and empty. The second starts mid-episode."""
    generator = torch.Generator().manual_seed(seed)
    lengths = torch.randint(2, LENGTH, (4,), generator=generator).tolist()
    first = [int(torch.randint(1, 2 * n, (), generator=generator)) for n in lengths]
    scripts = [
        [(5, "terminated"), (LENGTH, "truncated")],
        [(first[0], "terminated"), (2 * lengths[0] - first[0], "terminated")],
        [(first[1], "terminated"), (2 * lengths[1] - first[1], "truncated")],
        [(first[2], "terminated")],
    ]
    makers = [*(partial(Drawn, script) for script in scripts), partial(Drawn, [], hangs=True)]
    frames = [LENGTH, *lengths]
    with MultiSyncCollector(makers, policy, frames_per_batch=frames, preemptive_threshold=0.8) as c:
        c.set_seed(seed)
        _, batch = c.next(), c.next()
    counts = batch[MASK].sum(-1).tolist()
    assert counts == [LENGTH, *lengths[:3], 0]
    assert batch["next", "terminated"][1, counts[1] - 1] and batch["next", "truncated"][2, counts[2] - 1]
    assert batch[CUT].sum() == batch[CUT][3].sum() == 1
    return batch


@cache
def case(recurrent, outputs, seed):
    """An actor that has changed since it collected the batch, a critic, and the batch."""
    torch.manual_seed(seed)
    actor, critic = networks(recurrent, outputs)
    batch = padded(TensorDictSequential(actor, critic), seed).exclude("state_value", "features")
    with torch.no_grad():
        actor.module[0].module.weight.mul_(3)
    return actor, critic, batch


def plain_targets(row, lmbda, ratios=None):
    """λ-returns from the values that the row holds; with `ratios`, V-trace's."""
    value, following, reward = row["state_value"], row["next", "state_value"], row["next", "reward"]
    targets, advantage = [], 0
    for t in reversed(range(len(row))):
        terminated = bool(row["next", "terminated"][t])
        goes_on = t + 1 < len(row) and not row["next", "done"][t]
        delta = reward[t] + (0 if terminated else GAMMA * following[t]) - value[t]
        advantage = delta + (GAMMA * lmbda * advantage if goes_on else 0)
        advantage = advantage * (1 if ratios is None else min(ratios[t], 1))
        targets.append(value[t] + advantage)
    return torch.stack(targets[::-1])


ESTIMATORS = {
    "GAE": (partial(GAE, lmbda=LAMBDA, deactivate_vmap=True), LAMBDA),
    "GAE, not vectorized": (partial(GAE, lmbda=LAMBDA, deactivate_vmap=True, vectorized=False), LAMBDA),
    "GAE on given values": (lambda value_network, **k: GAE(lmbda=LAMBDA, value_network=None, **k), LAMBDA),
    "GAE, shifted": (partial(GAE, lmbda=LAMBDA, shifted=True, shifted_budget=LENGTH), LAMBDA),
    "multi-agent": (partial(MultiAgentGAE, lmbda=LAMBDA, deactivate_vmap=True), LAMBDA),
    "TD(0)": (partial(TD0Estimator, deactivate_vmap=True), 0),
    "TD(0), shifted": (partial(TD0Estimator, shifted=True, shifted_budget=LENGTH), 0),
    "TD(1)": (partial(TD1Estimator, deactivate_vmap=True), 1),
    "TD(lambda)": (partial(TDLambdaEstimator, lmbda=LAMBDA, deactivate_vmap=True), LAMBDA),
    "V-trace": (VTrace, 1),
}


@pytest.mark.parametrize("critic_kind", ["feed-forward", "recurrent", "recurrent, step by step"])
@pytest.mark.parametrize("name", ESTIMATORS)
def test_every_row_gets_the_targets_of_its_prefix(name, critic_kind):
    make, lmbda = ESTIMATORS[name]
    for seed in range(3):
        actor, critic, batch = case(critic_kind != "feed-forward", (AGENTS, 1) if name == "multi-agent" else (1,), seed)
        more = {"actor_network": actor, "shifted": critic_kind != "feed-forward"} if name == "V-trace" else {}
        more.update({"shifted_budget": LENGTH} if more.get("shifted") else {})
        estimator = make(gamma=GAMMA, value_network=critic, **more)
        if name == "V-trace":
            estimator.set_keys(sample_log_prob="action_log_prob")

        def estimate(data, estimator=estimator, critic=critic):
            data = data.clone()
            with torch.no_grad(), set_recurrent_mode(critic_kind == "recurrent"):
                if estimator.value_network is None:
                    GAE(gamma=GAMMA, lmbda=LAMBDA, value_network=critic, deactivate_vmap=True)(data)
                return estimator(data)

        whole, alone = estimate(batch), []
        assert whole["advantage"].isfinite().all() and whole["value_target"].isfinite().all()
        for row, result in zip(batch[:4], whole):
            n = int(row[MASK].sum())
            alone.append(estimate(row[:n].exclude("shifted_valid")))
            for key in ("advantage", "value_target"):
                torch.testing.assert_close(result[key][:n], alone[-1][key], atol=1e-4, rtol=1e-4)
            if critic_kind == "feed-forward":
                with torch.no_grad():
                    critic(prefix := row[:n].clone()), critic(prefix["next"])
                    likeliest = actor.get_dist(prefix).logits.amax(-1)  # stock's V-trace scores the actor's own choice
                    ratios = (likeliest - prefix["action_log_prob"]).exp()
                expected = plain_targets(prefix, lmbda, ratios if name == "V-trace" else None)
                torch.testing.assert_close(result["value_target"][:n], expected, atol=1e-4, rtol=1e-4)
        if critic_kind != "recurrent, step by step":
            expected = torch.cat([row["value_target"] for row in alone])
            torch.testing.assert_close(estimate(real_steps(batch))["value_target"], expected, atol=1e-4, rtol=1e-4)


def test_statistics_and_options_on_real_steps_are_those_of_the_rows_alone():
    actor, critic, batch = case(False, (1,), 0)
    before, steps = batch.clone(), real_steps(batch)
    assert (batch == before).all() and steps.shape == (batch[MASK].sum(),) and steps.names == ["time"]
    assert (real_steps(steps) == steps).all()

    rows = [row[row[MASK]].exclude("shifted_valid") for row in batch[:4]]
    gae = partial(GAE, gamma=GAMMA, lmbda=LAMBDA, value_network=critic)
    rows = [gae()(row) for row in rows]
    advantage = torch.cat([row["advantage"] for row in rows])
    standard = (advantage - advantage.mean()) / advantage.std()
    torch.testing.assert_close(gae(average_gae=True)(steps.clone())["advantage"], standard)
    reward = torch.cat([row["next", "reward"] for row in rows])
    averaged = TD0Estimator(gamma=0.0, value_network=critic, average_rewards=True)(steps.clone())["value_target"]
    torch.testing.assert_close(averaged, (reward - reward.mean()) / reward.std())
    lengths = [len(list(run)) for row in rows for _, run in itertools.groupby(row["collector", "traj_ids"].tolist())]
    assert split_trajectories(steps)[MASK].sum(-1).tolist() == lengths

    for cls in (ClipPPOLoss, KLPENPPOLoss):
        ours, plain = cls(actor, critic, normalize_advantage=True), cls(actor, critic, normalize_advantage=True)
        results, expected = ours(gae()(steps.clone())), plain(torch.cat(rows).exclude("collector"))
        torch.testing.assert_close(results.to_dict(), expected.to_dict())
        torch.testing.assert_close(getattr(ours, "beta", 0), getattr(plain, "beta", 0))


def test_normalize_advantage_leaves_bubbles_out_but_one_step_after_a_termination():
    with WaitResetCollector([Count] * 2, frames_per_batch=16, rejoin=False, backend="inline") as collector:
        terminated, truncated = collector.next(), collector.next()
    assert terminated[MASK].sum(-1).tolist() == [5, 5] and terminated["shifted_valid"].sum(-1).tolist() == [6, 6]
    assert torch.equal(truncated["shifted_valid"], truncated[MASK])


def test_real_steps_cuts_joined_rows_and_takes_any_tensordict():
    with MultiSyncCollector([Count] * 2, frames_per_batch=6, cat_results=0, backend="inline") as collector:
        joined = collector.next()
    assert not joined["next", "done"].any()
    assert real_steps(joined)["next", "truncated"].flatten().tolist() == [False, False, True] * 2
    rollout = GymWrapper(Count()).rollout(4).expand(2, 4).refine_names(None, "time")
    for batch in (rollout, rollout.transpose(0, 1)):
        assert real_steps(batch)[CUT].tolist() == [False, False, False, True] * 2
    with pytest.raises(TypeError, match="tensordict"):
        real_steps(None)


class Lives(Count):
    def lives(self):
        return 9 - self.t // 3


@pytest.mark.parametrize("key", ["end-of-life", "life_lost"])
def test_a_cut_sets_the_end_of_life_and_the_replay_undoes_it(key):
    def make():
        return TransformedEnv(
            GymWrapper(Lives(lengths=(99,))), Compose(EndOfLifeTransform(key, eol_attribute="lives"), InitTracker())
        )

    with MultiSyncCollector([make] * 3, frames_per_batch=[8, 4, 3], backend="inline") as collector:
        batch = collector.next()
    assert batch["next", key][1, :, 0].tolist() == [False, False, True, True] + [False] * 4
    critic = TensorDictModule(lambda x: 10 + x[..., 2:3], ["observation"], ["state_value"])
    for cls, terminated in itertools.product((GAE, TDLambdaEstimator), ("terminated", key)):
        estimator = cls(gamma=GAMMA, lmbda=LAMBDA, value_network=critic)
        estimator.set_keys(done=key, terminated=terminated)
        last = estimator(batch.clone())["value_target"][2, 2]  # a life ends on the row's last step
        assert last.item() == pytest.approx(3 if terminated == key else 3 + GAMMA * 13)
    for data in (batch, real_steps(batch)):
        replay = SequenceReplayBuffer(100, length=2)
        replay.extend(data)
        stored = replay[:]
        assert torch.equal(stored["next", key][:, 0], stored["next", "observation"][:, 2] % 3 == 0)
        assert torch.equal(stored["is_init"][:, 0], stored["observation"][:, 2] == 0)


class Team(EnvBase):
    """From step 2 on, agent 0 is truncated and agent 1 terminated. The episode goes on."""

    def __init__(self):
        super().__init__()
        flags = partial(dict.fromkeys, ("done", "terminated", "truncated"))
        self.observation_spec = Composite(agents=Composite(t=Unbounded((3, 1)), shape=(3,)))
        self.action_spec = Composite(agents=Composite(action=Categorical(2, (3,)), shape=(3,)))
        self.reward_spec = Composite(agents=Composite(reward=Unbounded((3, 1)), shape=(3,)))
        agents = Composite(flags(Binary(1, (3, 1), dtype=torch.bool)), shape=(3,))
        self.done_spec = Composite(flags(Binary(1, dtype=torch.bool)), agents=agents)

    def _reset(self, data=None):
        return self.full_done_spec.zero().update(self.observation_spec.zero())

    def _step(self, data):
        t = data["agents", "t"] + 1
        truncated, terminated = ((t >= 2) & (torch.arange(3)[:, None] == i) for i in (0, 1))
        flags = {"done": truncated | terminated, "terminated": terminated, "truncated": truncated}
        return self.full_done_spec.zero().update({"agents": TensorDict(t=t, reward=t * 0 + 1, **flags, batch_size=3)})

    def _set_seed(self, seed):
        pass


def test_a_cut_truncates_a_group_and_keeps_each_agents_own_flags():
    with MultiSyncCollector([Team] * 2, frames_per_batch=[5, 2], backend="inline") as collector:
        batch = collector.next()
    assert batch["next", "agents", "truncated"][1, 1].all() and batch["next", "agents", "done"][1, 1].all()
    critic = TensorDictModule(lambda t: 10 + t, [("agents", "t")], [("agents", "value")])
    estimator = TDLambdaEstimator(gamma=GAMMA, lmbda=LAMBDA, value_network=critic)
    estimator.set_keys(**{name: ("agents", name) for name in ("value", "reward", "done", "terminated")})
    targets = estimator(batch.clone())["value_target"][1, 1].flatten()
    assert targets.tolist() == pytest.approx([1 + GAMMA * 12, 1, 1 + GAMMA * 12])
    replay = SequenceReplayBuffer(100, length=2)
    replay.extend(batch)
    last = replay[6]["next", "agents"]
    assert last["truncated"].flatten().tolist() == [True, False, False]
    assert last["done"].flatten().tolist() == [True, True, False]
