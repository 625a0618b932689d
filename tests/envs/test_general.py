"""Envs that are stepped through TorchRL's own methods."""

from functools import partial

import pytest
import torch
import torchrl.envs as rl
from gymnasium import spaces
from tensordict import TensorDict
from tensordict.nn import TensorDictModule
from torchrl.data import Bounded, Categorical, Composite, NonTensor, Unbounded
from torchrl.envs import EnvBase, GymWrapper, SerialEnv, TransformedEnv
from torchrl.testing.mocking_classes import EnvWithTensorClass

from tests.collectors.world import CUT, MASK, take
from tests.envs.oracle import Sampled, collect, compare
from torchrl_ext import MultiSyncCollector
from torchrl_ext.collectors.tracing import tracer


def test_a_tensorclass_keeps_its_type():
    def act(td):
        return td.set("action", td["tc"].field1.new_ones(1).long())

    with MultiSyncCollector([EnvWithTensorClass], act, frames_per_batch=3) as collector:
        (batch,) = take(collector, 1)
    assert batch["next", "tc"].field1.flatten().tolist() == [1, 2, 3]


class Doubling(GymWrapper):
    def read_reward(self, reward):
        return 2 * super().read_reward(reward)


@pytest.mark.parametrize(
    ("make", "why"),
    [
        (lambda: Doubling(Sampled()), "Doubling is a subclass"),
        (lambda: SerialEnv(2, lambda: Doubling(Sampled())), "Doubling is a subclass"),
        (lambda: SerialEnv(2, lambda: GymWrapper(Sampled()), use_buffers=False), "no buffers"),
        (lambda: GymWrapper(Sampled()).set_info_dict_reader(lambda info, data: data), "info reader"),
        (
            lambda: TransformedEnv(GymWrapper(Sampled()), rl.BatchSizeTransform(reshape_fn=lambda td: td[None])),
            "batch size",
        ),
    ],
)
def test_the_description_says_why(make, why):
    assert why in compare(make, "torchrl")


class Team(EnvBase):
    """Two agents, of which the first is truncated early; and a text."""

    def __init__(self, root_done=True):
        super().__init__()

        def group(**specs):
            return Composite(agents=Composite(specs, shape=(2,)))

        flags = {name: Categorical(2, (2, 1), dtype=torch.bool) for name in ("done", "terminated", "truncated")}
        self.observation_spec = group(clock=Unbounded((2, 1))).update({"text": NonTensor(example_data="")})
        self.action_spec, self.reward_spec = group(action=Bounded(0, 1, (2, 1))), group(pay=Unbounded((2, 1)))
        self.full_done_spec = group(**flags).update(
            {"done": Categorical(2, (1,), dtype=torch.bool)} if root_done else {}
        )
        self.root_done = root_done

    def observe(self):
        early = torch.tensor([[self.t >= 2 and self.root_done], [False]])
        over = torch.full((2, 1), self.t == 4)
        agents = {
            "clock": torch.full((2, 1), float(self.t)),
            "done": over | early,
            "terminated": over,
            "truncated": early,
        }
        root = {"done": over[0], "terminated": over[0]} if self.root_done else {}
        return TensorDict(agents=TensorDict(agents, [2]), text="tick" * self.t, **root)

    def _reset(self, tensordict):
        self.t = 0
        return self.observe()

    def _step(self, tensordict):
        self.t += 1
        return self.observe().set(("agents", "pay"), tensordict["agents", "action"] + 1)

    def _set_seed(self, seed):
        pass


@pytest.mark.parametrize("root_done", [True, False])
@pytest.mark.parametrize("envs", [1, 2])
def test_agents_and_text(root_done, envs):
    act = TensorDictModule(lambda clock: clock / 4, [("agents", "clock")], [("agents", "action")])
    makers = [partial(Team, root_done)] * 2
    with MultiSyncCollector(makers, act, frames_per_batch=[6 * envs, 3 * envs], envs_per_worker=envs) as collector:
        batch = take(collector, 1)[0]
    assert batch["agents"].shape == (*batch.shape, 2)
    full, short = (batch[i] if envs == 1 else batch[i, 1] for i in (0, 1))
    assert full["text"] == ["", "tick", "tick" * 2, "tick" * 3, "" if root_done else "tick" * 4, "tick"]
    assert short["next", "text"] == ["tick", "tick" * 2] + ["tick" * 3] * 4
    assert full["collector", "episode_step"].tolist() == [0, 1, 2, 3, 0, 1]
    assert short["next", "agents", "pay"][:, 0, 0].tolist() == [1, 1.25, 1.5, 0, 0, 0]
    assert short["next", "agents", "done"][:, 1, 0].tolist() == short[CUT].tolist() == [0, 0, 1, 0, 0, 0]
    assert short["next", "truncated"][2] and short[MASK].sum() == 3


class Flock(EnvBase):
    """Agents that actions push around, in envs that end apart."""

    def __init__(self, envs=()):
        super().__init__(batch_size=envs)

        def group(**specs):
            return Composite(agents=Composite(specs, shape=(*envs, 3)), shape=envs)

        self.observation_spec = group(place=Unbounded((*envs, 3, 2)))
        self.action_spec = group(action=Bounded(-1, 1, (*envs, 3, 2)))
        self.reward_spec = group(reward=Unbounded((*envs, 3, 1)))
        self.dice = torch.Generator()

    def _reset(self, tensordict):
        place = torch.randn(*self.batch_size, 3, 2, generator=self.dice)
        return TensorDict(agents=TensorDict(place=place, batch_size=place.shape[:-1]), batch_size=self.batch_size)

    def _step(self, tensordict):
        agents = tensordict["agents"]
        assert agents.shape == (*self.batch_size, 3)
        place = agents["place"] + agents["action"]
        agents = TensorDict(place=place, reward=place.sum(-1, keepdim=True), batch_size=agents.shape)
        done = torch.rand(self.batch_size, generator=self.dice) < 0.3
        return TensorDict(agents=agents, done=done, batch_size=self.batch_size)

    def _set_seed(self, seed):
        self.dice.manual_seed(seed)


@pytest.mark.parametrize("envs", [(), (4,), (2, 3)])
def test_groups_of_agents_plain_and_under_traced_transforms(envs, monkeypatch):
    def make():
        frames = rl.CatFrames(2, dim=-1, in_keys=[("agents", "place")], out_keys=[("agents", "places")])
        if len(envs) > 1:  # where TorchRL's CatFrames cannot reset
            frames = rl.ClipTransform([("agents", "place")], low=-1, high=1)
        total = rl.RewardSum([("agents", "reward")], [("agents", "total")])
        return TransformedEnv(Flock(envs), rl.Compose(frames, total, rl.StepCounter(4)))

    monkeypatch.setattr(tracer, "WARM_UP_CALLS", 2)
    compare(partial(Flock, envs), "torchrl", steps=30)
    assert compare(make, "torchrl under 3 transforms", steps=30, tolerance=1e-4).endswith("; traced)")


class Counting(Flock):
    """Its state is in no step's result: it changes the tensordict that it is given."""

    def _reset(self, tensordict):
        return super()._reset(tensordict).set("count", torch.zeros(()))

    def _step(self, tensordict):
        tensordict["count"] = tensordict["count"] + 1
        return super()._step(tensordict).set(("agents", "reward"), tensordict["count"].expand(3, 1))


def test_state_that_an_env_keeps_in_its_input():
    batch, _ = collect(Counting, 30)
    assert torch.equal(batch["next", "agents", "reward"][:, 0, 0], batch["collector", "episode_step"] + 1.0)


@pytest.mark.parametrize("method", ["step", "step_and_maybe_reset"])
def test_an_envs_own_way_of_stepping_is_used(method):
    def doubling(self, tensordict):
        result = getattr(EnvBase, method)(self, tensordict)
        (result if method == "step" else result[0])["next", "agents", "reward"] *= 2
        return result

    compare(partial(type("Doubled", (Flock,), {method: doubling}), (4,)), "torchrl")


def test_a_parallel_env():
    compare(partial(rl.ParallelEnv, 2, lambda: GymWrapper(Sampled()), mp_start_method="fork"), "torchrl")


def test_a_reward_that_stops_coming_is_an_error():
    class Forgetful(Flock):
        steps = 0

        def _step(self, tensordict):
            self.steps += 1
            following = super()._step(tensordict)
            return following if self.steps < 3 else following.exclude(("agents", "reward"))

    with pytest.raises(Exception, match="step gave no .*reward"):
        collect(Forgetful, 5)


class Unlocked(Flock):
    batch_locked = False


def test_random_actions_for_a_batch_whose_size_is_not_locked():
    compare(lambda: TransformedEnv(Unlocked((4,)), rl.StepCounter(4)), "torchrl")


def test_a_fake_batch_for_a_batch_whose_size_is_not_locked():
    with MultiSyncCollector([partial(Unlocked, (4,))], frames_per_batch=8, backend="inline") as collector:
        assert collector.fake_tensordict().shape == collector.next().shape == (1, 4, 2)


def test_envs_of_one_worker_keep_their_own_spaces():
    class Told(Sampled):
        def step(self, action):
            return self.observe(), float(action), False, False, {}

    starts = iter([5, 5, 7])
    batch, _ = collect(lambda: Told(action_space=spaces.Discrete(1, start=next(starts))), 2, envs_per_worker=3)
    assert batch["next", "reward"][..., 0].tolist() == [[5, 5], [5, 5], [7, 7]]
