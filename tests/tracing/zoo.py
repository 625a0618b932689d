"""Policies as users write them, each with an env that it fits."""

from functools import partial

import gymnasium as gym
import numpy as np
import torch
import torchrl.modules as m
from gymnasium import spaces
from tensordict import TensorDict
from tensordict.nn import (
    AddStateIndependentNormalScale,
    CompositeDistribution,
    EnsembleModule,
    NormalParamExtractor,
)
from tensordict.nn import TensorDictModule as Module
from tensordict.nn import TensorDictSequential as Sequential
from torch import distributions as d
from torch import nn
from torch.nn import functional as F
from torchrl.data import Bounded, Categorical, Composite, OneHot, Unbounded
from torchrl.envs import EnvBase, GymWrapper
from torchrl.modules.models.models import DuelingMlpDQNet

from torchrl_ext.collectors.tracing import tracer

OBS = ["observation"]
BOX = spaces.Box(-2, 2, (5,), np.float32)
THREE, PLANE = spaces.Discrete(3), spaces.Box(-1, 1, (2,), np.float32)
IMAGE = spaces.Box(0, 255, (3, 16, 16), np.uint8)
LOG_STD_MAX = 1.0


class Drawn(gym.Env):
    """Observations that do not depend on the actions, so that rounding cannot make two runs drift apart."""

    def __init__(self, observation_space=BOX, action_space=THREE):
        self.observation_space, self.action_space = observation_space, action_space

    def observe(self):
        self.observation_space.seed(int(self.np_random.integers(1 << 30)))
        observation = self.observation_space.sample()
        if isinstance(observation, dict) and "mask" in observation:
            observation["mask"][self.np_random.integers(3)] = 1
        return observation

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.observe(), {}

    def step(self, action):
        return self.observe(), 1.0, self.np_random.random() < 0.1, False, {}


class Agents(EnvBase):
    def __init__(self):
        super().__init__()

        def group(**specs):
            return Composite(agents=Composite(specs, shape=(3,)))

        self.observation_spec = group(observation=Unbounded((3, 5)))
        self.action_spec, self.reward_spec = group(action=Bounded(-1, 1, (3, 2))), Unbounded((1,))
        self._set_seed(0)

    def _reset(self, tensordict):
        return TensorDict(agents=TensorDict(observation=torch.randn(3, 5, generator=self.rng), batch_size=[3]))

    def _step(self, tensordict):
        return self._reset(None).update({"reward": torch.ones(1), "done": torch.rand(1, generator=self.rng) < 0.1})

    def _set_seed(self, seed):
        self.rng = torch.Generator().manual_seed(seed)


discrete, continuous, pixels = Drawn, partial(Drawn, BOX, PLANE), partial(Drawn, IMAGE)


def one_hot():
    return GymWrapper(Drawn())


def mlp(inputs=5, outputs=3, **options):
    return m.MLP(inputs, outputs, num_cells=[16, 16], **options)


def actor(net, keys, distribution, in_keys=OBS, **options):
    module = Module(net, in_keys, keys)
    return m.ProbabilisticActor(module, keys, distribution_class=distribution, return_log_prob=True, **options)


def categorical(net=None, in_keys=OBS):
    return actor(net or mlp(), ["logits"], d.Categorical, in_keys)


def gaussian(distribution, **options):
    net = nn.Sequential(mlp(5, 4), NormalParamExtractor())
    return actor(net, ["loc", "scale"], distribution, distribution_kwargs=options)


def squashed():
    net = nn.Sequential(mlp(5, 2), AddStateIndependentNormalScale(2, scale_lb=1e-8))
    bounds = {"low": -torch.ones(2), "high": torch.tensor([1.0, 2.0]), "tanh_loc": False}
    return actor(net, ["loc", "scale"], m.TanhNormal, distribution_kwargs=bounds)


def epsilon_greedy(spec=None, *before, inputs=5, key="observation"):
    spec = spec or Categorical(3)
    values = Module(mlp(inputs), [key], ["action_value"])
    return Sequential(*before, values, m.QValueModule(spec=spec), m.EGreedyModule(spec, eps_init=0.4))


def recurrent(kind, **options):
    return epsilon_greedy(None, kind(5, 8, in_key="observation", out_key="memory", **options), inputs=8, key="memory")


def explored(exploration):
    spec = Bounded(-0.3, 0.3, (2,))
    return Sequential(m.Actor(mlp(5, 2)), m.TanhModule(["action"]), exploration(spec))


class Scaled(nn.Module):
    def forward(self, image):
        return image.float() / 255


def convolutional(*layers):
    net = m.ConvNet(3, num_cells=[8, 16], kernel_sizes=[4, 3], strides=[2, 2], activation_class=nn.ReLU)
    return nn.Sequential(Scaled(), *layers, net, nn.Linear(144, 3))


def shared_trunk():
    trunk = Module(nn.Sequential(convolutional(), nn.ReLU()), OBS, ["hidden"])
    heads = categorical(nn.Linear(3, 3), ["hidden"]), m.ValueOperator(nn.Linear(3, 1), ["hidden"])
    return m.ActorValueOperator(trunk, *heads)


def multi_agent(**options):
    net = m.MultiAgentMLP(5, 4, 3, num_cells=[8], **options)
    keys = [("agents", "loc"), ("agents", "scale")]
    module = Module(nn.Sequential(net, NormalParamExtractor()), [("agents", "observation")], keys)
    out = [("agents", "action")]
    return m.ProbabilisticActor(module, keys, out, distribution_class=m.TanhNormal, return_log_prob=True)


def composite():
    net = Module(mlp(5, 7), OBS, ["all"])
    names = [("params", "grip", "logits"), ("params", "move", "loc"), ("params", "move", "scale")]
    split = Module(lambda x: (x[..., :3], x[..., 3:5], x[..., 5:].exp()), ["all"], names)
    options = {"distribution_map": {"grip": d.Categorical, "move": m.IndependentNormal}}
    return m.ProbabilisticActor(
        Sequential(net, split),
        ["params"],
        ["grip", "move"],
        distribution_class=CompositeDistribution,
        distribution_kwargs=options,
        return_log_prob=True,
    )


def masked():
    logits = Module(mlp(), ["view"], ["logits"])
    legal = Module(torch.Tensor.bool, ["mask"], ["legal"])
    keys = {"logits": "logits", "mask": "legal"}
    module = Sequential(logits, legal)
    return m.ProbabilisticActor(module, keys, distribution_class=m.MaskedCategorical, return_log_prob=True)


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.goals, self.image, self.head = nn.Embedding(4, 6), convolutional(), mlp(14)

    def forward(self, view, goal, image):
        return self.head(torch.cat([view, self.goals(goal), self.image(image)], -1))


class HandWritten(nn.Module):
    """Draws for itself, and reads a constant, plain attributes and an array."""

    def __init__(self):
        super().__init__()
        self.layers, self.activation = nn.ModuleList([nn.Linear(5, 8), nn.Linear(8, 4)]), F.silu
        self.gain, self.reach = 0.5, np.float32([1, 0.5])

    def forward(self, observation):
        x = observation.to(next(self.parameters()).device)
        for layer in self.layers:
            x = self.activation(layer(x)) * self.gain / np.sqrt(2)
        mean, log_std = x.chunk(2, -1)
        normal = d.Normal(mean, log_std.clamp(-5, LOG_STD_MAX).exp())
        drawn = normal.rsample()
        return drawn.tanh() * torch.as_tensor(self.reach), normal.log_prob(drawn).sum(-1)


class InPlace(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(5, 6)

    def forward(self, observation):
        observation /= 2
        x = self.layer(observation).relu_()
        out = x.new_zeros(*x.shape[:-1], 3)
        out[..., :2] = x[..., ::3]
        out[..., 2] += x[..., 1]
        x[x > 0.5] = 0
        return out + x.unflatten(-1, (3, 2)).transpose(-1, -2)[..., 1, :]


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Linear(1, 8), nn.Linear(8, 3)
        self.block = nn.TransformerEncoderLayer(8, 2, 16, dropout=0, activation="gelu", batch_first=True)

    def forward(self, observation):
        return self.head(self.block(self.embed(observation[..., None])).mean(-2))


class RunningMean(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.zeros(5))

    def forward(self, x):
        self.mean.lerp_(x.reshape(-1, 5).mean(0), 0.1)
        return x - self.mean


class Batched(nn.Sequential):
    """For layers that insist on one batch dimension."""

    def forward(self, x):
        return super().forward(x[None])[0] if x.ndim in (1, 3) else super().forward(x)


def function_of_a_tensordict():
    net = mlp()
    return lambda td: td.set("action", net(td["observation"]).argmax(-1))


def ensemble():
    votes = EnsembleModule(Module(mlp(), OBS, ["votes"]), 2)
    return lambda td: td.set("action", votes(td.select("observation"))["votes"].sum(0).argmax(-1))


def distributional():
    net = m.MLP(5, (11, 3), num_cells=[8])
    return m.DistributionalQValueActor(net, support=torch.linspace(-1, 1, 11), spec=OneHot(3))


def beta():
    positive = nn.Sequential(mlp(5, 4), nn.Softplus())
    net = Module(lambda x: (positive(x) + 1).chunk(2, -1), OBS, ["concentration1", "concentration0"])
    return m.ProbabilisticActor(net, net.out_keys, distribution_class=d.Beta, return_log_prob=True)


DICT = spaces.Dict(view=BOX, goal=spaces.Discrete(4), image=IMAGE)
POLICIES = {
    "categorical": (discrete, categorical),
    "one-hot": (one_hot, lambda: actor(mlp(), ["logits"], m.OneHotCategorical)),
    "probabilities": (discrete, lambda: actor(nn.Sequential(mlp(), nn.Softmax(-1)), ["probs"], d.Categorical)),
    "masked": (partial(Drawn, spaces.Dict(view=BOX, mask=spaces.MultiBinary(3))), masked),
    "ordinal": (discrete, lambda: actor(mlp(), ["scores"], m.Ordinal)),
    "bernoulli": (partial(Drawn, BOX, spaces.Box(0, 1, (3,))), lambda: actor(mlp(), ["logits"], d.Bernoulli)),
    "squashed": (continuous, squashed),
    "tanh normal": (continuous, partial(gaussian, m.TanhNormal, tanh_loc=True)),
    "independent normal": (continuous, partial(gaussian, m.IndependentNormal)),
    "torch's normal": (continuous, partial(gaussian, d.Normal)),
    "truncated normal": (continuous, partial(gaussian, m.TruncatedNormal)),
    "tanh delta": (continuous, lambda: actor(mlp(5, 2), ["param"], m.TanhDelta)),
    "beta": (continuous, beta),
    "composite": (partial(Drawn, BOX, spaces.Dict(grip=THREE, move=PLANE)), composite),
    "epsilon-greedy": (discrete, epsilon_greedy),
    "one-hot epsilon-greedy": (one_hot, lambda: epsilon_greedy(OneHot(3))),
    "distributional": (one_hot, distributional),
    "dueling": (discrete, lambda: m.QValueActor(DuelingMlpDQNet(3), spec=Categorical(3))),
    "noisy": (discrete, lambda: m.QValueActor(mlp(layer_class=m.NoisyLinear), spec=Categorical(3))),
    "additive gaussian": (continuous, partial(explored, m.AdditiveGaussianModule)),
    "ornstein-uhlenbeck": (continuous, partial(explored, m.OrnsteinUhlenbeckProcessModule)),
    "safe actor": (continuous, lambda: m.Actor(mlp(5, 2), spec=Bounded(-0.1, 0.1, (2,)), safe=True)),
    "lstm": (discrete, partial(recurrent, m.LSTMModule)),
    "deep lstm": (discrete, partial(recurrent, m.LSTMModule, num_layers=2, bias=False)),
    "python lstm": (discrete, partial(recurrent, m.LSTMModule, python_based=True)),
    "gru": (discrete, partial(recurrent, m.GRUModule, num_layers=2)),
    "convolutional": (pixels, lambda: categorical(convolutional())),
    "pooled": (pixels, lambda: categorical(convolutional(nn.MaxPool2d(3, 1, 1), Batched(nn.GroupNorm(1, 3))))),
    "batch norm": (pixels, lambda: categorical(convolutional(Batched(nn.BatchNorm2d(3))))),
    "frozen batch norm": (pixels, lambda: categorical(convolutional(Batched(nn.BatchNorm2d(3)))).eval()),
    "actor and value": (pixels, shared_trunk),
    "actor of two": (pixels, lambda: shared_trunk().get_policy_operator()),
    "dict": (partial(Drawn, DICT), lambda: categorical(Encoder(), ["view", "goal", "image"])),
    "agents": (Agents, partial(multi_agent, centralized=False, share_params=True)),
    "unlike agents": (Agents, partial(multi_agent, centralized=False, share_params=False)),
    "central agents": (Agents, partial(multi_agent, centralized=True, share_params=False)),
    "dropout": (
        discrete,
        lambda: categorical(mlp(dropout=0.3, norm_class=nn.LayerNorm, norm_kwargs={"normalized_shape": 16})),
    ),
    "wide": (discrete, lambda: categorical(m.MLP(5, 3, num_cells=[256, 256], activation_class=nn.ELU))),
    "doubles": (partial(Drawn, spaces.Box(-2, 2, (5,), np.float64)), lambda: categorical().double()),
    "hand-written": (continuous, lambda: Module(HandWritten(), OBS, ["action", "log_prob"])),
    "in place": (discrete, lambda: categorical(InPlace())),
    "attention": (discrete, lambda: categorical(Attention()).eval()),
    "running mean": (discrete, lambda: categorical(nn.Sequential(RunningMean(), mlp()))),
    "function": (discrete, function_of_a_tensordict),
    "ensemble": (discrete, ensemble),
}


def build(name):
    """The env's factory, and a policy that is the same each time."""
    make_env, make_policy = POLICIES[name]
    torch.manual_seed(0)
    policy = make_policy()
    if name == "dueling":
        policy(TensorDict(observation=torch.zeros(5)))
    return make_env, policy


def trace_soon():
    tracer.WARM_UP_CALLS = 3


def is_traced(collector):
    return "engine='onnxruntime (traced)'" in repr(collector)


def assert_close(got, expected):
    assert set(got.keys(True, True)) == set(expected.keys(True, True))
    for key, value in expected.items(True, True):
        torch.testing.assert_close(got[key], value, rtol=1e-3, atol=1e-4, msg=lambda text, key=key: f"{key}: {text}")
