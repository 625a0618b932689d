"""An env for any spaces, and comparisons with TorchRL's own stepping."""

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces
from torchrl.envs import SerialEnv

from tests.collectors.world import take
from torchrl_ext import MultiSyncCollector

BOX = spaces.Box(-2, 2, (3,), np.float32)
PIXELS = spaces.Box(0, 255, (6, 6, 3), np.uint8)
OBS, IMAGE = {"in_keys": ["observation"]}, {"in_keys": ["pixels"]}


class Sampled(gym.Env):
    """Random observations and endings; the reward shows the action, and how it was passed."""

    def __init__(self, observation_space=BOX, action_space=BOX):
        self.observation_space, self.action_space = observation_space, action_space

    def observe(self):
        self.observation_space.seed(int(self.np_random.integers(1 << 30)))
        return self.observation_space.sample()

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.observe(), {}

    def step(self, action):
        flat = spaces.flatten(self.action_space, action)
        reward = float(np.sum(flat * 1.5 ** np.arange(len(flat)))) + isinstance(action, (int, np.integer))
        ending = self.np_random.integers(8)
        return self.observe(), reward, bool(ending == 0), bool(ending == 1), {}


def inline(make, policy=None, **keywords):
    return MultiSyncCollector([make], policy, backend="inline", **{"frames_per_batch": 1, **keywords})


def collect(make, steps, policy=None, seed=3, **keywords):
    """`[(envs,) steps]` of one worker, and what its driver is called afterwards."""
    with inline(make, policy, **keywords) as collector:
        if seed is not None:
            collector.set_seed(seed)
        batch = torch.cat(take(collector, steps), -1)[0]
        collector.state_dict()  # a request brings the description up to date
        return batch, repr(collector).partition("driver=")[2][1:-2]


def assert_same(ours, theirs, tolerance=0):
    ours = ours.exclude("collector")
    assert set(ours.keys(True, True)) == set(theirs.keys(True, True)) - {("collector", "traj_ids")}
    for key, value in ours.items(True, True):
        torch.testing.assert_close(value, theirs[key], rtol=tolerance, atol=tolerance, msg=lambda m, k=key: f"{k}: {m}")


def compare(make, driver, envs=1, oracle=None, steps=14, tolerance=0, **keywords):
    """Collect with random actions, then give the same actions to the env itself. Returns the driver's description."""
    ours, description = collect(make, steps, envs_per_worker=envs, **keywords)
    assert description.partition(" (")[0] == driver, description
    env = oracle() if oracle else make() if envs == 1 else SerialEnv(envs, make)
    env.set_seed(3)
    current, theirs = env.reset(), []
    for step in ours.unbind(-1):
        stepped, current = env.step_and_maybe_reset(current.update(step.select(*env.action_keys).clone()))
        theirs.append(stepped.clone())
    env.close(raise_if_closed=False)
    assert_same(ours, torch.stack(theirs, -1), tolerance)
    assert ours["next", "done"].any()
    return description
