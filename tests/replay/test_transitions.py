"""n-step transitions, and TorchRL's losses on them, against a plain loop."""

import pytest
import torch
from tensordict import TensorDict
from tensordict.nn import NormalParamExtractor, TensorDictModule
from torchrl.data import Bounded
from torchrl.modules import ProbabilisticActor, QValueActor, TanhNormal, ValueOperator
from torchrl.objectives import DQNLoss, SACLoss, SoftUpdate, TD3Loss

from tests.replay.collected import SCENARIOS, collected, streams
from tests.replay.streams import FRAMES, episode, stream
from torchrl_ext import SequenceReplayBuffer
from torchrl_ext.replay import TransitionReplayBuffer

GAMMA = 0.9


def plain_transitions(steps, n_step):
    for start, step in enumerate(steps):
        total, count = 0, 0
        for last in steps[start : start + n_step]:
            total, count = total + GAMMA**count * last["next", "reward"], count + 1
            if last["next", "done"]:
                break
        transition = step.select("observation", "action").set("next", last["next"].clone().set("reward", total))
        yield transition.set("steps_to_next_obs", torch.tensor([count]))


class Net(torch.nn.Linear):
    """It reads the episode, the step and any action."""

    def forward(self, observation, *action):
        return super().forward(torch.cat([observation[..., 1:] / 10, *action], -1))


def make_loss(name):
    """The loss, and by plain calls the value of a sample's action and that of its next observation."""
    if name == "dqn":
        net = Net(2, 2)
        loss = DQNLoss(QValueActor(net, action_space="categorical"), action_space="categorical")
        return loss, lambda seen, action: net(seen).gather(-1, action[:, None]), lambda seen: net(seen).amax(-1, True)
    critic, spec = Net(3, 1), Bounded(-1, 1, (1,))
    value = ValueOperator(critic, ["observation", "action"])
    if name == "td3":
        actor = TensorDictModule(torch.nn.Sequential(Net(2, 1), torch.nn.Tanh()), ["observation"], ["action"])
        loss = TD3Loss(actor, [value, value], action_spec=spec, policy_noise=0)
        return loss, critic, lambda seen: critic(seen, actor(seen))
    critic.weight.data[:, 2] = 0  # with no entropy term either, the next action, which is drawn, does not count
    head = TensorDictModule(torch.nn.Sequential(Net(2, 2), NormalParamExtractor()), ["observation"], ["loc", "scale"])
    actor = ProbabilisticActor(head, ["loc", "scale"], spec=spec, distribution_class=TanhNormal)
    loss = SACLoss(actor, [value, value], alpha_init=1e-12, fixed_alpha=True)
    return loss, critic, lambda seen: critic(seen, torch.zeros(len(seen), 1))


@pytest.mark.parametrize(("n_step", "size"), [(1, 1000), (3, 1000), (4, 70)])
@pytest.mark.parametrize("scenario", SCENARIOS)
def test_transitions_and_losses_are_a_plain_loops(scenario, n_step, size):
    torch.manual_seed(0)
    replay, batches = TransitionReplayBuffer(size, n_step, GAMMA), collected(scenario)
    for batch in batches:
        replay.extend(batch)
    plain = torch.stack([one for steps in streams(batches, size) for one in plain_transitions(steps, n_step)])
    sample = replay.sample(6000)
    firsts = sample["observation"].tolist()
    sample = sample[[firsts.index(first) for first in plain["observation"].tolist()]]
    assert len(plain) == len(replay)
    torch.testing.assert_close(sample.select(*plain.keys(True, True)).to_dict(), plain.to_dict())

    for name in ("dqn", "sac", "td3"):
        loss, value, next_value = make_loss(name)
        loss.make_value_estimator(gamma=GAMMA)
        SoftUpdate(loss, eps=0.5)
        action = (plain["action"][:, 0] > 0).long() if name == "dqn" else plain["action"]
        future = GAMMA ** plain["steps_to_next_obs"] * next_value(plain["next", "observation"])
        error = value(plain["observation"], action) - plain["next", "reward"] - future * ~plain["next", "terminated"]
        loss(judged := sample.clone().set("action", action))
        expected = error.abs() if name == "sac" else error.square()
        torch.testing.assert_close(judged["td_error"].flatten(), expected.flatten(), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("drop", [(), ("pixels",), (("next", "pixels"),)])
def test_stacks_and_priorities(drop, tmp_path):
    replay = TransitionReplayBuffer(50, 3, path=tmp_path, alpha=1, beta=1, frame_stack={"pixels": FRAMES})
    data = stream(0, 0, 80, 9).exclude(*drop)
    for step in data:
        replay.add(step)
    sample = replay.sample(2000)
    assert sample.shape == sample["index"].shape == sample["priority_weight"].shape == (2000,)
    last = sample["index"] + sample["steps_to_next_obs"][:, 0] - 1
    assert (sample.select(*data.exclude("next").keys()) == data[sample["index"]].exclude("next")).all()
    assert (sample["next"].exclude("reward") == data["next"][last].exclude("reward")).all()
    replay.update_tensordict_priority(sample.set("td_error", 1 + 49.0 * (sample["index"][:, None] == 40)))
    other = TransitionReplayBuffer.open(tmp_path)
    sample, info = other.sample(2000, return_info=True)
    assert (other.n_step, other.gamma) == (3, 0.99) and 0.45 < (info["index"] == 40).float().mean() < 0.55
    torch.testing.assert_close(sample["priority_weight"], torch.where(sample["index"] == 40, 0.02, 1.0))
    with pytest.raises(ValueError, match="TransitionReplayBuffer"):
        SequenceReplayBuffer.open(tmp_path)


@pytest.mark.parametrize("dtype", [torch.int64, torch.bfloat16, torch.float64])
def test_rewards_of_agents_lost_lives_and_root_flags(dtype):
    time = torch.arange(6)
    agents = TensorDict(reward=torch.tensor([[4], [8]], dtype=dtype).expand(6, 2, 1), batch_size=[6, 2])
    after = {"agents": agents, "end-of-life": (time == 1)[:, None]}
    replay = TransitionReplayBuffer(10, 3, 0.5)
    replay.extend(TensorDict(terminated=(time == 5)[:, None], next=after, batch_size=[6]))
    sample = replay.sample(200)
    ids, total = sample["index"], sample["next", "agents", "reward"]
    assert torch.equal(total[:, :, 0].long(), torch.tensor([6, 4, 7, 7, 6, 4])[ids, None] * torch.tensor([1, 2]))
    assert total.dtype == (dtype if dtype.is_floating_point else torch.float32)
    assert torch.equal(sample["steps_to_next_obs"], torch.tensor([2, 1, 3, 3, 2, 1])[ids, None, None].expand(-1, 2, 1))
    assert torch.equal(sample["next", "terminated"][:, 0], ids >= 3)


def test_what_cannot_be_summed_is_refused():
    summed = episode(4).set("steps_to_next_obs", torch.full((4,), 2))
    for data, cause in ((summed, "n_step=1"), (episode(4).exclude(("next", "reward")), "reward")):
        with pytest.raises(ValueError, match=cause):
            TransitionReplayBuffer(10, 3).extend(data)
    for bad in ({"n_step": 0}, {"gamma": 1.5}):
        with pytest.raises(ValueError, match=next(iter(bad))):
            TransitionReplayBuffer(10, **bad)
    (replay := TransitionReplayBuffer(10)).extend(summed)
    assert replay.sample(3)["steps_to_next_obs"].tolist() == [2, 2, 2]
