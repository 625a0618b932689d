"""Envs for the collection benchmarks."""

import time
from functools import partial

import gymnasium as gym
import numpy as np
import torch
from tensordict import TensorDict
from torchrl.data import Composite, Unbounded
from torchrl.envs import (
    Compose,
    EnvBase,
    GymEnv,
    GymWrapper,
    InitTracker,
    ObservationNorm,
    PendulumEnv,
    RewardSum,
    StepCounter,
    Transform,
    TransformedEnv,
)

cartpole = partial(gym.make, "CartPole-v1")


def import_mujoco():
    import mujoco

    mujoco.set_mju_user_warning(lambda message: None)  # It would leave a log file about the model's XML.


def import_atari():
    import ale_py

    ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)


def cheetah():
    import_mujoco()
    return gym.make("HalfCheetah-v5")


def pong():
    import_atari()
    env = gym.wrappers.AtariPreprocessing(gym.make("ALE/Pong-v5", frameskip=1))
    return gym.wrappers.FrameStackObservation(env, 4)


# EnvPool's keywords for the same tasks.
ENVPOOL_TASKS = {
    cartpole: {"task_id": "CartPole-v1"},
    cheetah: {"task_id": "HalfCheetah-v5"},
    pong: {"task_id": "Pong-v5", "repeat_action_probability": 0.25, "use_fire_reset": False},
}


def wrapped(make, envs=1):
    """A gymnasium env for TorchRL. With several, a `SyncVectorEnv`, which is stock's fastest layout."""
    mode = gym.vector.AutoresetMode.SAME_STEP
    env = make() if envs == 1 else gym.vector.SyncVectorEnv([make] * envs, autoreset_mode=mode)
    return GymWrapper(env, categorical_action_encoding=True)


def transformed(make):
    norm = ObservationNorm(0.0, 2.0, in_keys=["observation"], standard_normal=True)
    return TransformedEnv(make(), Compose(norm, StepCounter(), InitTracker(), RewardSum()))


def primed(make, primer):
    """With what a recurrent policy needs."""
    return TransformedEnv(make(), Compose(InitTracker(), primer.clone()))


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


class Penalty(Transform):
    """A transform as users write them."""

    def __init__(self):
        super().__init__(in_keys=["reward"], out_keys=["reward"])

    def _step(self, tensordict, next_tensordict):
        distance = next_tensordict["observation"][..., :1].abs()
        return next_tensordict.set("reward", next_tensordict["reward"] - 0.1 * distance)


def counted_cartpole():
    return TransformedEnv(GymEnv("CartPole-v1", categorical_action_encoding=True), StepCounter())


class Pendulums(PendulumEnv):
    """TorchRL's pendulum, as a batch of them."""

    def __init__(self, envs):
        EnvBase.__init__(self, batch_size=[envs])
        one = PendulumEnv()
        for kind in ("observation", "state", "action", "reward", "done"):
            setattr(self, f"full_{kind}_spec", getattr(one, f"full_{kind}_spec").expand(envs).clone())
        self.set_seed(0)
