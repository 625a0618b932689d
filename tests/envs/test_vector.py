"""Vector envs, bare and under GymWrapper."""

from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
import torchrl.envs as rl
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorWrapper
from gymnasium.wrappers import vector as wrappers
from torchrl.envs import Compose, GymEnv, GymWrapper, TransformedEnv

from tests.collectors import world
from tests.collectors.world import CUT, MASK, Count, take
from tests.envs.oracle import BOX, OBS, Sampled, collect, compare, inline
from torchrl_ext import MultiSyncCollector, WaitResetCollector, WorkerError

LENGTHS = [(5, 1, 9), (2,)]
# Gymnasium itself loses the final observation of an env that reuses its array.
MEMBERS = [lambda own=own: gym.wrappers.TransformObservation(Count(1, own), np.copy, None) for own in LENGTHS]


class InTorch(VectorWrapper):
    def reset(self, **options):
        observation, info = self.env.reset(**options)
        return torch.as_tensor(observation), info

    def step(self, action):
        *values, info = self.env.step(action)
        return *map(torch.as_tensor, values), info


def mislabelled(mode):
    """Another instance has since written its mode into the `metadata` that they share."""
    env = SyncVectorEnv(MEMBERS, autoreset_mode=mode)
    env.metadata["autoreset_mode"] = next(other for other in AutoresetMode if other is not mode)
    return VectorWrapper(env)


def piped(mode):
    return AsyncVectorEnv(MEMBERS, autoreset_mode=mode, context="fork", shared_memory=False)


KINDS = {
    "sync": lambda mode: SyncVectorEnv(MEMBERS, autoreset_mode=mode),
    "async": lambda mode: AsyncVectorEnv(MEMBERS, autoreset_mode=mode, context="fork"),
    "piped": piped,
    "wrapped, piped": lambda mode: VectorWrapper(piped(mode)),
    "torch": lambda mode: InTorch(KINDS["sync"](mode)),
    "listed": lambda mode: wrappers.DictInfoToList(KINDS["sync"](mode)),
    "mislabelled": mislabelled,
}


@pytest.mark.parametrize("mode", AutoresetMode)
@pytest.mark.parametrize("kind", KINDS)
def test_true_final_observations_and_no_invented_steps(kind, mode):
    with inline(partial(KINDS[kind], mode), world.recurrent_policy(), frames_per_batch=16) as collector:
        batches = take(collector, 4)
    for (_, env), steps in world.streams(batches).items():
        assert len(steps) > 16 and world.as_tuples(steps) == world.plain_loop(Count(1, LENGTHS[env]), len(steps))
        assert torch.equal((steps["recurrent_state_h"] == 0).flatten(1).all(1), steps["is_init"][:, 0])


@pytest.mark.parametrize("kind", ["piped", "wrapped, piped"])
def test_starting_anew_right_after_an_episodes_end(kind):
    with inline(partial(KINDS[kind], AutoresetMode.NEXT_STEP), world.policy(), frames_per_batch=4) as collector:
        assert collector.next()["next", "done"][0, 1, -1]
        collector.reset()
        assert collector.next()["next", "reward"].flatten().tolist()[2:] == [1, 2]


def test_max_frames_per_traj():
    batch, _ = collect(partial(piped, AutoresetMode.NEXT_STEP), 8, seed=None, max_frames_per_traj=3)
    assert batch["next", "reward"][..., 0].tolist() == [[1, 2, 3, 1, 1, 2, 3, 1], [1, 2] * 4]
    with pytest.raises(WorkerError, match="max_episode_steps"):
        collect(partial(mislabelled, AutoresetMode.NEXT_STEP), 1, max_frames_per_traj=3)


def test_a_mode_that_the_steps_contradict_is_refused():
    class Undeclared(VectorWrapper):
        unwrapped = property(lambda self: self)

    with pytest.raises(WorkerError, match="autoreset_mode"):
        collect(lambda: Undeclared(mislabelled(AutoresetMode.SAME_STEP)), 3)


@pytest.mark.parametrize("cls", [MultiSyncCollector, partial(WaitResetCollector, rejoin=False)])
def test_a_natively_vectorised_env(cls):
    with cls([lambda: gym.make_vec("CartPole-v1", 3)], frames_per_batch=150, backend="inline") as collector:
        collector.set_seed(0)
        batches = take(collector, 6)
    for steps in world.streams(batches).values():
        ended = (steps["next", "done"][:, 0] & ~steps[CUT])[:-1]
        assert ended.any() and (steps["next", "reward"] == 1).all()
        assert torch.equal(steps["observation"][1:][~ended], steps["next", "observation"][:-1][~ended])
        assert (steps["observation"][1:][ended].abs() <= 0.05).all()


@pytest.mark.filterwarnings("ignore")
def test_wrappers_that_change_the_observations():
    def make():
        env = SyncVectorEnv(MEMBERS)
        return wrappers.TransformObservation(env, lambda batch: batch[:, 2:3], spaces.Box(0, 9, (2, 1)))

    with inline(make, frames_per_batch=12) as collector:
        batch = collector.next()
    assert torch.equal(batch["next", "observation"][batch[MASK]], batch["next", "reward"][batch[MASK]])


class TwoRewards(gym.Wrapper):
    def __init__(self):
        super().__init__(Count())
        self.reward_space = spaces.Box(-9, 9, (2,))

    def step(self, action):
        observation, reward, *rest = self.env.step(action)
        return observation, np.array([reward, -reward]), *rest


class TwoRewardsForAll(VectorWrapper):
    reward_space = spaces.Box(-9, 9, (2,))

    def step(self, action):
        observation, reward, *rest = self.env.step(action)
        return observation, np.stack([reward, -reward], -1), *rest


@pytest.mark.parametrize(
    "make",
    [
        TwoRewards,
        lambda: GymWrapper(TwoRewards()),
        lambda: SyncVectorEnv([TwoRewards] * 2),
        lambda: AsyncVectorEnv([TwoRewards] * 2, context="fork"),
        lambda: VectorWrapper(TwoRewardsForAll(SyncVectorEnv([Count] * 2))),
    ],
)
def test_a_reward_for_each_objective(make):
    batch, _ = collect(make, 3, seed=None)
    assert batch["next", "reward"].reshape(-1, 3, 2)[-1].tolist() == [[1, -1], [2, -2], [3, -3]]


class Reporting(Sampled):
    """Its `info` has a value in every step, and one that resets lack."""

    def __init__(self, *given):
        super().__init__(*given)
        self.reset(seed=0)  # GymWrapper finds other keys if the step that it tries happens to end an episode

    def reset(self, **options):
        return super().reset(**options)[0], {"height": self.np_random.random()}

    def step(self, action):
        *results, _ = super().step(action)
        return *results, {"height": self.np_random.random(), "hits": int(self.np_random.integers(5))}


def wrapped(mode, kind=SyncVectorEnv, envs=3, action_space=BOX):
    return GymWrapper(kind([partial(Reporting, BOX, action_space)] * envs, autoreset_mode=mode))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("mode", [AutoresetMode.SAME_STEP, AutoresetMode.DISABLED])
def test_under_a_wrapper_the_keys_and_values_are_stocks(mode):
    def chain(env):
        return TransformedEnv(env, Compose(rl.StepCounter(), rl.VecNormV2(**OBS), rl.RewardSum(), lambda td: td))

    forked = partial(AsyncVectorEnv, context="fork")
    compare(partial(wrapped, mode, action_space=spaces.Discrete(3)), "gymnasium")
    compare(partial(wrapped, mode, envs=1), "gymnasium")
    compare(partial(wrapped, mode, forked, envs=1), "gymnasium vector")
    compare(lambda: chain(wrapped(mode)), "gymnasium under 4 transforms")
    compare(lambda: chain(wrapped(mode, forked)), "gymnasium vector under 4 transforms")


def test_gym_envs_own_vector_env_has_no_invented_steps():
    batch, _ = collect(lambda: GymEnv("CartPole-v1", num_envs=2, max_episode_steps=3), 7)
    assert (batch["next", "reward"] == 1).all() and batch["next", "observation"].all()
    assert batch["next", "done"][..., 0].tolist() == [[0, 0, 1, 0, 0, 1, 0]] * 2


class Pool(VectorWrapper):
    """What the collector sees of an EnvPool."""

    unwrapped = property(lambda self: self)

    def __init__(self, seed):
        super().__init__(SyncVectorEnv(MEMBERS))
        self.config = {"num_envs": 2, "seed": seed}


def real_pool(seed):
    return pytest.importorskip("envpool").make("CartPole-v1", env_type="gymnasium", num_envs=2, seed=seed)


@pytest.mark.parametrize("make", [Pool, real_pool])
def test_pools_that_would_play_the_same_episodes_are_refused(make):
    make(0).close()
    keywords = {"frames_per_batch": 200, "backend": "inline"}
    for seeds in ((7, 7), (0, 1)):
        with pytest.raises(ValueError, match="same episodes.*seed="):
            MultiSyncCollector([partial(make, seed) for seed in seeds], **keywords)
    with MultiSyncCollector([partial(make, 0), partial(make, 2)], **keywords) as collector:
        collector.set_seed(0)
        assert collector.next()["next", "done"].any()
