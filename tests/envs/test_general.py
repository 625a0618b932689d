"""Envs that are stepped through TorchRL's own methods."""

from functools import partial

import pytest
import torch
import torchrl.envs as rl
from tensordict import TensorDict
from tensordict.nn import TensorDictModule
from torchrl.data import Bounded, Categorical, Composite, NonTensor, Unbounded
from torchrl.envs import EnvBase, GymWrapper, SerialEnv, TransformedEnv
from torchrl.testing.mocking_classes import EnvWithTensorClass

from tests.collectors.world import CUT, MASK, take
from tests.envs.oracle import Sampled, compare
from torchrl_ext import MultiSyncCollector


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
