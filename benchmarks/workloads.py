"""Envs and policies for the collection benchmarks."""

import time
from functools import partial

import gymnasium as gym
import numpy as np
import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictModule
from torch import nn
from torchrl.data import Composite, Unbounded
from torchrl.envs import (
    Compose,
    EnvBase,
    GymWrapper,
    InitTracker,
    ObservationNorm,
    RewardSum,
    StepCounter,
    TransformedEnv,
)


class Actor(nn.Module):
    """A network plus Gaussian noise: its argmax for discrete actions, its tanh for continuous ones."""

    def __init__(self, network, discrete=True):
        super().__init__()
        self.network, self.discrete = network, discrete

    def forward(self, observation):
        out = self.network(observation.float())
        out = out + torch.randn_like(out)
        return out.argmax(-1) if self.discrete else out.tanh()


class Scale(nn.Module):
    def forward(self, pixels):
        return pixels / 255


def mlp(inputs, outputs, width=64):
    return nn.Sequential(
        nn.Linear(inputs, width), nn.Tanh(), nn.Linear(width, width), nn.Tanh(), nn.Linear(width, outputs)
    )


def cnn(channels, outputs):
    """The two-layer DQN network, for 84×84 images."""
    return nn.Sequential(
        *(Scale(), nn.Conv2d(channels, 16, 8, 4), nn.ReLU(), nn.Conv2d(16, 32, 4, 2), nn.ReLU()),
        *(nn.Flatten(-3), nn.Linear(32 * 9 * 9, 256), nn.ReLU(), nn.Linear(256, outputs)),
    )


def as_policy(actor):
    return TensorDictModule(actor, ["observation"], ["action"])


cartpole = partial(gym.make, "CartPole-v1")


def cheetah():
    import mujoco

    mujoco.set_mju_user_warning(lambda message: None)  # It would leave a log file about the model's XML.
    return gym.make("HalfCheetah-v5")


def pong():
    import ale_py

    ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)
    env = gym.wrappers.AtariPreprocessing(gym.make("ALE/Pong-v5", frameskip=1))
    return gym.wrappers.FrameStackObservation(env, 4)


def wrapped(make, envs=1):
    """A gymnasium env for TorchRL. With several, a `SyncVectorEnv`, which is stock's fastest layout."""
    mode = gym.vector.AutoresetMode.SAME_STEP
    env = make() if envs == 1 else gym.vector.SyncVectorEnv([make] * envs, autoreset_mode=mode)
    return GymWrapper(env, categorical_action_encoding=True)


def transformed(make):
    norm = ObservationNorm(0.0, 2.0, in_keys=["observation"], standard_normal=True)
    return TransformedEnv(make(), Compose(norm, StepCounter(), InitTracker(), RewardSum()))


class Drift(EnvBase):
    """A cheap env written in torch: points that actions push around. With `agents`, a group of them."""

    def __init__(self, envs=1, agents=0):
        super().__init__(batch_size=[envs] if envs > 1 else [])
        self.group = ("agents",) if agents else ()
        self.points = (*self.batch_size, agents) if agents else self.batch_size

        def spec(name, size):
            inner = Composite({name: Unbounded((*self.points, size))}, shape=self.points)
            return Composite(agents=inner, shape=self.batch_size) if agents else inner

        self.observation_spec = spec("observation", 4)
        self.action_spec = spec("action", 4)
        self.reward_spec = spec("reward", 1)

    def _pack(self, **entries):
        inner = TensorDict(entries, self.points)
        return TensorDict(agents=inner, batch_size=self.batch_size) if self.group else inner

    def _reset(self, tensordict=None, **kwargs):
        return self._pack(observation=torch.randn(*self.points, 4))

    def _step(self, tensordict):
        position = tensordict[(*self.group, "observation")] + 0.1 * tensordict[(*self.group, "action")]
        out = self._pack(observation=position, reward=-position.abs().sum(-1, keepdim=True))
        done = torch.rand(*self.batch_size, 1) < 0.005
        return out.update({"done": done, "terminated": done.clone()})

    def _set_seed(self, seed):
        torch.manual_seed(seed)


class Sleeper(gym.Env):
    """Sleeps in each step, and in each reset but the first.

    Episodes last 100 to 300 steps. Every round of episodes deals the same eight lengths, in a new order,
    to the envs numbered 0 to 7, so that even a short run has a mean of 200.
    """

    observation_space = gym.spaces.Box(-1, 1, (4,))
    action_space = gym.spaces.Discrete(2)
    LENGTHS = np.linspace(100, 300, 8).round()

    def __init__(self, step_seconds, reset_seconds=0, number=0):
        self.step_seconds, self.reset_seconds, self.number = step_seconds, reset_seconds, number
        self.dealer = np.random.default_rng(0)
        self.stepped = False

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        if self.stepped:
            time.sleep(self.reset_seconds)
        self.stepped = False
        self.left = self.dealer.permutation(self.LENGTHS)[self.number % 8]
        return np.zeros(4, np.float32), {}

    def step(self, action):
        time.sleep(self.step_seconds)
        self.stepped = True
        self.left -= 1
        return np.zeros(4, np.float32), 1.0, bool(self.left <= 0), False, {}
