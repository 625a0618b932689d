"""Envs that are passed as objects, and values that are shared with them."""

import multiprocessing
import warnings

import gymnasium as gym
import numpy as np
import pytest
import torch
import torchrl.envs as rl

from tests.collectors.world import take
from tests.tracing import zoo
from torchrl_ext import MultiSyncCollector


@pytest.mark.parametrize("backend", ["process", "inline"])
@pytest.mark.parametrize("used", [False, True])
def test_each_copy_stacks_its_own_frames(backend, used):
    env = rl.TransformedEnv(rl.GymEnv("Pendulum-v1"), rl.CatFrames(2, dim=-1, in_keys=["observation"]))
    if used:
        env.rollout(3)
    with MultiSyncCollector([env] * 2, frames_per_batch=80, envs_per_worker=2, backend=backend) as collector:
        batch = collector.next()
    assert torch.equal(batch["next", "observation"][..., :3], batch["observation"][..., 3:])
    assert len(batch["observation"][:, :, 0].flatten(0, 1).unique(dim=0)) == 4


def old_norm():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return rl.VecNorm(in_keys=["observation"], decay=1.0, new_api=False)


NORMS = {"VecNorm": old_norm, "VecNormV2": lambda: rl.VecNormV2(in_keys=["observation"], decay=1.0)}


@pytest.mark.parametrize("used", [False, True])
@pytest.mark.parametrize(("backend", "envs"), [("process", 1), ("inline", 2)])
@pytest.mark.parametrize("name", NORMS)
def test_running_statistics_are_shared_with_the_callers_env(name, backend, envs, used):
    raw = rl.RenameTransform(["observation"], ["raw"], create_copy=True)
    env = rl.TransformedEnv(rl.GymEnv("Pendulum-v1"), rl.Compose(raw, NORMS[name]()))
    seen = [env.reset()["raw"][None]] if used else []
    keywords = {"backend": backend, "envs_per_worker": envs, "init_fn": zoo.trace_soon}
    with MultiSyncCollector([env] * 2, frames_per_batch=180 * envs, **keywords) as collector:
        batch = torch.cat(take(collector, 2), -1)
    seen = torch.cat([*seen, batch["raw"][..., 0, :].reshape(-1, 3), batch["next", "raw"].reshape(-1, 3)])
    state = env.transform[1].get_extra_state()
    (count,) = (float(value) for key, value in state.items() if "count" in key)
    assert len(seen) - 5 <= count <= len(seen)  # two workers may add at the same instant, as in TorchRL
    torch.testing.assert_close(env.transform[1].loc["observation"], seen.mean(0), atol=0.1, rtol=0)


class ShowsLevel(gym.Env):
    observation_space = action_space = gym.spaces.Box(0, 9, (1,))

    def __init__(self, level):
        self.level = level

    def reset(self, **_):
        return np.float32([0]), {}

    def step(self, action):
        return np.float32([self.level[0]]), 0.0, False, False, {}


SPAWN = multiprocessing.get_context("spawn")


@pytest.mark.parametrize("how", ["keyword", "closure", "instance"])
@pytest.mark.parametrize("kind", [SPAWN.Array, SPAWN.RawArray, lambda *_: torch.zeros(1).share_memory_()])
def test_a_shared_value_steers_the_envs(kind, how):
    level = kind("d", 1)
    make, kwargs = {
        "keyword": (ShowsLevel, {"level": level}),
        "closure": (lambda: ShowsLevel(level), None),
        "instance": (ShowsLevel(level), None),
    }[how]
    with MultiSyncCollector([make] * 2, frames_per_batch=4, create_env_kwargs=kwargs) as collector:
        collector.next()
        level[0] = 7
        assert collector.next()["next", "observation"].unique().tolist() == [7]


def test_a_policy_can_hold_a_compiled_function():
    """With some builds of numpy, the type of such a function has no module name."""
    draw = np.random.default_rng

    def act(td):
        return td.set("action", torch.tensor(draw(0).uniform(size=1), dtype=torch.float32))

    with MultiSyncCollector([rl.GymEnv("Pendulum-v1")], act, frames_per_batch=2) as collector:
        assert collector.next()["action"].flatten().tolist() == pytest.approx([draw(0).uniform()] * 2)
