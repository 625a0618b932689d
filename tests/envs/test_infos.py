"""`info_keys`, against the values that the env reports."""

from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
import torchrl.envs as rl
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorWrapper
from tensordict.nn import TensorDictModule
from torchrl.data import Binary
from torchrl.envs import Compose, GymEnv, GymWrapper, SerialEnv, TransformedEnv
from torchrl.modules import MaskedCategorical, ProbabilisticActor

from tests.collectors import world
from tests.collectors.world import MASK, Count, take
from tests.envs.oracle import collect, compare, inline
from torchrl_ext import MultiSyncCollector, WaitResetCollector, WorkerError

TAXI = next(name for name in gym.registry if name.startswith("Taxi-"))
KEYS = ["t", "moved", "success", ("arm", "angles"), "note"]


class Informative(Count):
    """Each value of its `info` follows from its observation."""

    def reset(self, **options):
        return super().reset(**options)[0].copy(), self.info()

    def step(self, action):
        observation, reward, terminated, truncated, _ = super().step(action)
        info = {**self.info(), "moved": self.t / 10, **({"success": True} if terminated else {})}
        return observation.copy(), reward, terminated, truncated, info

    def info(self):
        return {"t": self.t, "arm": {"angles": np.float32([self.episode, self.t])}, "note": "!" * self.t}


class Subclass(GymWrapper):
    pass


class Forgetful(VectorWrapper):
    def step(self, action):
        *results, info = self.env.step(action)
        info.pop("final_info", None)
        return *results, info


def wrapper(**keywords):
    return GymWrapper(Informative(**keywords), categorical_action_encoding=True)


def stepping_itself():
    steps = rl.NoopResetEnv(2, random=False), rl.FrameSkipTransform(2), rl.RewardSum()
    return TransformedEnv(wrapper(lengths=(6, 8)), Compose(*steps))


def vector(kind, mode):
    return kind([Informative, partial(Informative, lengths=(3,))], autoreset_mode=mode)


FORKED = partial(AsyncVectorEnv, context="fork")
FORMS = {
    "bare": Informative,
    "wrapper": wrapper,
    "subclass": lambda: Subclass(Informative()),
    "frame_skip": lambda: GymWrapper(Informative(), frame_skip=2),
    "transforms": lambda: TransformedEnv(wrapper(), Compose(rl.SelectTransform("observation"), rl.StepCounter(7))),
    "transforms that step": stepping_itself,
    "serial": lambda: TransformedEnv(SerialEnv(2, stepping_itself), rl.StepCounter()),
    "sync": partial(vector, SyncVectorEnv, AutoresetMode.NEXT_STEP),
    "piped": partial(vector, partial(FORKED, shared_memory=False), AutoresetMode.NEXT_STEP),
    "listed": lambda: gym.wrappers.vector.DictInfoToList(vector(SyncVectorEnv, AutoresetMode.SAME_STEP)),
    **{f"async {mode.value}": partial(vector, FORKED, mode) for mode in AutoresetMode},
    **{f"wrapped {mode.value}": lambda mode=mode: VectorWrapper(vector(SyncVectorEnv, mode)) for mode in AutoresetMode},
}


def check(steps):
    for part in (steps, steps["next"]):
        t = part["observation"][:, 2]
        assert part["t"].dtype == torch.int64 and torch.equal(part["t"], t.long())
        assert torch.equal(part["moved"], t.double() / 10)
        assert torch.equal(part["arm", "angles"], part["observation"][:, 1:3])
        assert part["note"] == ["!" * int(own) for own in t]
    assert torch.equal(steps["next", "success"].bool(), steps["next", "terminated"][:, 0])
    assert steps["next", "success"].any() and not steps["success"].any()


@pytest.mark.parametrize("form", FORMS)
def test_values_of_resets_steps_and_ends(form):
    with inline(FORMS[form], frames_per_batch=24, info_keys=KEYS) as collector:
        for _ in range(2):
            batch = collector.next()
            check(batch.reshape(-1)[batch[MASK].reshape(-1)])


@pytest.mark.parametrize("make", [Informative, stepping_itself])
def test_envs_that_idle_in_other_processes(make):
    keywords = {"frames_per_batch": 80, "envs_per_worker": 2, "info_keys": KEYS, "rejoin": False}
    with WaitResetCollector([make] * 2, world.policy(), **keywords) as collector:
        batches = take(collector, 3)
    check(torch.cat([batch.reshape(-1)[batch[MASK].reshape(-1)] for batch in batches]))


def test_a_default_gives_the_dtype_and_the_value_of_steps_that_lack_the_key():
    batch, _ = collect(
        Informative, 6, seed=None, info_keys={"success": False, "moved": np.float32(-1), "rare": np.ones(2, int)}
    )
    assert batch["next", "success"].dtype == torch.bool and batch["next", "success"].tolist() == [0, 0, 0, 0, 1, 0]
    torch.testing.assert_close(batch["moved"], torch.tensor([-1, 0.1, 0.2, 0.3, 0.4, -1]))
    assert batch["rare"].tolist() == [[1, 1]] * 6


def test_an_integer_after_the_reset_and_floats_in_steps():
    class Rounded(Informative):
        def info(self):
            return {"moved": 1}

    batch, _ = collect(Rounded, 3, seed=None, info_keys="moved")
    assert batch["moved"].tolist() == [1, 0.1, 0.2]


@pytest.mark.parametrize("make", [partial(gym.make, TAXI), partial(GymEnv, TAXI, categorical_action_encoding=True)])
@pytest.mark.parametrize("envs", [1, 2])
def test_the_policy_sees_a_mask_from_the_first_reset_on(make, envs):
    logits = TensorDictModule(torch.nn.Embedding(500, 6), ["observation"], ["logits"])
    keys = {"logits": "logits", "mask": "action_mask"}
    policy = ProbabilisticActor(logits, in_keys=keys, distribution_class=MaskedCategorical)
    batch, _ = collect(make, 30, policy, envs_per_worker=envs, info_keys=["action_mask"])
    taxi = gym.make(TAXI).unwrapped
    for step in batch.reshape(-1):
        assert step["action_mask"].tolist() == taxi.action_mask(int(step["observation"])).tolist()
        assert step["action_mask"][step["action"]]


@pytest.mark.parametrize(
    ("make", "keys", "steps", "message"),
    [
        (Informative, ["movd"], 1, "'movd'.*'moved'"),
        (Count, ["success"], 5, "'success'.*default"),
        (rl.PendulumEnv, ["success"], 0, "PendulumEnv"),
        (Informative, ["observation"], 0, "already"),
        (lambda: TransformedEnv(GymEnv(TAXI), rl.ActionMask()), ["action_mask"], 0, "ActionMask.*info reader"),
        (Informative, {"moved": 0}, 1, "moved.*default"),
        (lambda: Forgetful(vector(SyncVectorEnv, AutoresetMode.SAME_STEP)), ["t"], 3, "final_info"),
    ],
)
def test_errors(make, keys, steps, message):
    with pytest.raises(WorkerError, match=message):
        collect(make, steps, info_keys=keys)


@pytest.mark.parametrize("mode", [AutoresetMode.SAME_STEP, AutoresetMode.NEXT_STEP])
def test_values_that_a_vector_wrapper_adds_at_an_episodes_end(mode):
    def make():
        return gym.wrappers.vector.RecordEpisodeStatistics(vector(SyncVectorEnv, mode))

    batch, _ = collect(make, 1, frames_per_batch=24, info_keys={("episode", "l"): 0, "t": -1})
    batch = batch[batch.get(MASK, torch.ones(batch.shape, dtype=torch.bool))]
    ended = batch["next", "terminated"][:, 0]
    assert ended.any() and torch.equal(batch["next", "episode", "l"][ended], batch["next", "t"][ended])
    assert torch.equal(batch["next", "t"], batch["t"] + 1) and not batch["episode", "l"].any()


def test_a_mask_from_an_info_reader_reaches_a_transform():
    def make():
        reader = rl.default_info_dict_reader(["action_mask"], {"action_mask": Binary(6, dtype=torch.bool)})
        env = GymEnv(TAXI, categorical_action_encoding=True).set_info_dict_reader(reader)
        return TransformedEnv(env, rl.ActionMask())

    batch, _ = collect(make, 30)
    assert batch["action_mask"].gather(-1, batch["action"][:, None]).all()


def test_keys_survive_an_update_of_the_envs():
    with MultiSyncCollector([Informative], frames_per_batch=12, info_keys=KEYS, backend="inline") as collector:
        collector.next()
        collector.update_envs(lambda env: Informative(lengths=(4,)))
        check(collector.next()[0])


def test_torchrls_own_reader_keeps_the_fast_driver():
    def make():
        env = GymWrapper(gym.wrappers.TimeLimit(gym.make(TAXI), 5), categorical_action_encoding=True)
        spec = {"action_mask": rl.GymWrapper(gym.make(TAXI)).action_spec.to(torch.int8)}
        return env.set_info_dict_reader(rl.default_info_dict_reader(["action_mask"], spec))

    compare(make, "gymnasium")
    compare(make, "gymnasium", envs=2, info_keys=["action_mask"])
