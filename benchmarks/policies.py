"""Networks, and policies as TorchRL's users write them."""

import numpy as np
import torch
from tensordict.nn import AddStateIndependentNormalScale, TensorDictModule, TensorDictSequential
from torch import nn
from torchrl.data import Categorical
from torchrl.modules import EGreedyModule, LSTMModule, ProbabilisticActor, QValueModule, TanhNormal


class ToFloat(nn.Module):
    def forward(self, observation):
        return observation.float()


class Scale(nn.Module):
    def forward(self, pixels):
        return pixels / 255


class NumpyNoise(nn.Module):
    """Draws from numpy's generator, so that no policy with it can be traced."""

    def forward(self, observation):
        return observation + torch.from_numpy(np.random.normal(0, 0.01, observation.shape)).float()


class Greedy(nn.Module):
    """Picks the best of noisy scores."""

    def forward(self, scores):
        return (scores + torch.randn_like(scores)).argmax(-1)


def mlp(inputs, outputs, width=64):
    return nn.Sequential(
        nn.Linear(inputs, width), nn.Tanh(), nn.Linear(width, width), nn.Tanh(), nn.Linear(width, outputs)
    )


def cnn(channels, outputs):
    """The three-layer DQN network, for 84×84 bytes."""
    return nn.Sequential(
        *(Scale(), nn.Conv2d(channels, 32, 8, 4), nn.ReLU()),
        *(nn.Conv2d(32, 64, 4, 2), nn.ReLU(), nn.Conv2d(64, 64, 3, 1), nn.ReLU()),
        *(nn.Flatten(-3), nn.Linear(64 * 7 * 7, 512), nn.ReLU(), nn.Linear(512, outputs)),
    )


def categorical_actor(network, in_keys=("observation",), **keywords):
    return ProbabilisticActor(
        TensorDictModule(network, list(in_keys), ["logits"]),
        in_keys=["logits"],
        distribution_class=torch.distributions.Categorical,
        return_log_prob=True,
        **keywords,
    )


def squashed_actor(network, actions, group=(), **keywords):
    """`network` gives the mean, and the scale is learnt. With `group`, all keys are nested under it."""
    parameters = {name: (*group, name) for name in ("loc", "scale")}
    network = nn.Sequential(network, AddStateIndependentNormalScale(actions))
    return ProbabilisticActor(
        TensorDictModule(network, [(*group, "observation")], list(parameters.values())),
        in_keys=parameters,
        out_keys=[(*group, "action")],
        distribution_class=TanhNormal,
        return_log_prob=True,
        **keywords,
    )


def categorical(width=64):
    """For CartPole."""
    return categorical_actor(mlp(4, 2, width))


def untraceable():
    """For CartPole."""
    return categorical_actor(nn.Sequential(NumpyNoise(), mlp(4, 2)))


def plain():
    """For CartPole: a network from observation to action, with no distribution object."""
    return TensorDictModule(nn.Sequential(mlp(4, 2), Greedy()), ["observation"], ["action"])


def recurrent(width=64):
    """For CartPole. Epsilon stays at its first value, 1, so that episodes are as long as under the other policies."""
    head = nn.Sequential(nn.Linear(width, 64), nn.ReLU(), nn.Linear(64, 2))
    return TensorDictSequential(
        TensorDictModule(nn.Sequential(nn.Linear(4, width), nn.ReLU()), ["observation"], ["features"]),
        LSTMModule(width, width, in_key="features", out_key="memory"),
        TensorDictModule(head, ["memory"], ["action_value"]),
        QValueModule(action_space="categorical"),
        EGreedyModule(Categorical(2)),
    )


def squashed():
    """For HalfCheetah, whose observations are doubles."""
    return squashed_actor(nn.Sequential(ToFloat(), mlp(17, 6)), 6)


def pixels():
    """For Pong."""
    return categorical_actor(cnn(4, 6))
