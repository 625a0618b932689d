"""Every kind of space, and values that are not quite of their space."""

from copy import deepcopy
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
import torchrl.envs as rl
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorWrapper
from hypothesis import given, settings
from hypothesis import strategies as st
from tensordict import NonTensorData, TensorDict
from tensordict.nn import TensorDictModule
from torchrl.data import Categorical, NonTensor, Unbounded
from torchrl.envs import EnvBase, GymEnv, GymWrapper, SerialEnv, TransformedEnv

from tests.envs.oracle import BOX, PIXELS, Sampled, collect, compare, inline
from torchrl_ext import Collector, WorkerError

SPACES = {
    "box": (BOX, BOX),
    "doubles": (spaces.Box(-1, 1, (2, 2), np.float64), spaces.Box(-1, 1, (1,), np.float64)),
    "discrete": (spaces.Discrete(5), spaces.Discrete(4)),
    "pixels": (PIXELS, spaces.MultiBinary(3)),
    "dict": (
        spaces.Dict(state=BOX, goal=spaces.Discrete(3), arm=spaces.Dict(angle=BOX, bits=spaces.MultiBinary(2))),
        spaces.Dict(move=BOX, grip=spaces.Discrete(2)),
    ),
    "multi": (spaces.MultiDiscrete([3, 4]), spaces.MultiDiscrete([2, 5])),
    "square": (spaces.MultiDiscrete([[2, 2], [2, 2]]), spaces.MultiDiscrete([3, 3])),
    "tuple": (spaces.Tuple([spaces.Discrete(3)] * 2), spaces.Tuple([BOX] * 2)),
    "scalar": (spaces.Box(0, 1, ()), spaces.Discrete(3)),
}


@pytest.mark.parametrize("name", SPACES)
@pytest.mark.parametrize("categorical", [True, False])
def test_a_wrapper_keeps_its_keys_and_values(name, categorical):
    def make():
        return GymWrapper(Sampled(*SPACES[name]), categorical_action_encoding=categorical)

    compare(make, "gymnasium")
    compare(partial(SerialEnv, 3, make), "gymnasium")


@pytest.mark.parametrize("name", SPACES)
def test_a_gymnasium_env_gets_the_wrappers_keys_and_is_init(name):
    make = partial(Sampled, *SPACES[name])

    def one():
        return TransformedEnv(GymWrapper(make(), categorical_action_encoding=True), rl.InitTracker())

    compare(make, "gymnasium", 1, one)
    compare(make, "gymnasium", 3, partial(SerialEnv, 3, one))


class Mission(spaces.Space):
    """A space of its own, whose values are strings."""

    def sample(self, *_, **__):
        return f"go to door {self.np_random.integers(9)}"

    def contains(self, value):
        return isinstance(value, str) and value.startswith("go to")

    def __eq__(self, other):
        return isinstance(other, Mission)


class Logged(Sampled):
    """Refuses actions outside its space, and keeps what went in and out."""

    def __init__(self, observation_space, action_space, log):
        super().__init__(observation_space, action_space)
        self.steps = []
        log.append(self.steps)

    def reset(self, **options):
        self.latest, info = super().reset(**options)
        return self.latest, info

    def step(self, action):
        assert self.action_space.contains(action), action
        before, self.latest = self.latest, self.observe()
        self.steps.append(deepcopy((before, action, self.latest)))
        return self.latest, 0.0, len(self.steps) % 3 == 0, False, {}


def parts(space, value, key, from_zero=False):
    """The keys under which a value is stored, by the rules in the docs, each with its numbers or its object."""
    if isinstance(space, spaces.Dict):
        named = [(name, space[name], value[name]) for name in space]
    elif isinstance(space, spaces.Tuple):
        named = [(str(i), *pair) for i, pair in enumerate(zip(space, value))]
    elif isinstance(value, str):
        return {key: [value]}
    else:
        return {key: np.ravel(value - getattr(space, "start", 0) if from_zero else value).tolist()}
    return {path: own for name, *pair in named for path, own in parts(*pair, (*key, name), from_zero).items()}


def assert_stored(step, expected):
    """A tuple of like parts is one key, so its parts are found under their common prefix."""
    joined = {}
    for key, values in expected.items():
        while step.get(key[:-1] or key, None) is None or not isinstance(
            step.get(key[:-1]) if key[1:] else step, TensorDict
        ):
            key = key[:-1]
        joined.setdefault(key, []).extend(values)
    for key, values in joined.items():
        assert np.ravel(step[key]).tolist() == values, key


SHAPES = st.lists(st.integers(1, 3), max_size=2).map(tuple)
GRIDS = st.lists(st.integers(1, 3), min_size=1, max_size=2).map(tuple)
STARTS = st.integers(-2, 2)
LEAVES = st.one_of(
    st.builds(lambda n, start: spaces.Discrete(n, start=start), st.integers(1, 4), STARTS),
    st.builds(
        lambda shape, start: spaces.MultiDiscrete(
            np.arange(np.prod(shape)).reshape(shape) + 2, start=np.full(shape, start)
        ),
        GRIDS,
        STARTS,
    ),
    st.builds(spaces.MultiBinary, GRIDS),
    st.builds(
        lambda shape, high, dtype: spaces.Box(0, high, shape, dtype),
        SHAPES,
        st.sampled_from([1, 100]),
        st.sampled_from([np.float32, np.float64, np.uint8, np.uint16, np.uint32, np.uint64, np.int16, np.int64]),
    ),
    st.builds(spaces.Box, st.just(0), st.just(np.inf), SHAPES),
    st.builds(spaces.Text, st.just(3)),
    st.builds(Mission),
)
ANY_SPACE = st.recursive(
    LEAVES,
    lambda inner: st.one_of(
        st.lists(inner, min_size=1, max_size=3).map(spaces.Tuple),
        inner.map(lambda space: spaces.Tuple([space, deepcopy(space)])),
        st.lists(inner, min_size=1, max_size=3).map(lambda own: spaces.Dict(dict(zip("abc", own)))),
    ),
    max_leaves=4,
)


@settings(max_examples=120, deadline=None, derandomize=True, database=None)
@given(ANY_SPACE, ANY_SPACE, st.sampled_from(["one", "several", "counted", "sync", "vector"]))
@pytest.mark.filterwarnings("ignore")
def test_any_space_stores_what_the_env_gave_and_got(observation_space, action_space, form):
    log = []

    def one():
        return Logged(deepcopy(observation_space), deepcopy(action_space), log)

    def vector():
        env = SyncVectorEnv([one] * 2, autoreset_mode=AutoresetMode.SAME_STEP)
        return env if form == "sync" else VectorWrapper(env)

    keywords = {"several": {"envs_per_worker": 2}, "counted": {"envs_per_worker": 2, "max_frames_per_traj": 2}}
    batch, _ = collect(vector if form in ("sync", "vector") else one, 5, **keywords.get(form, {}))
    seen = () if isinstance(observation_space, spaces.Dict) else ("observation",)
    done = () if isinstance(action_space, spaces.Dict) and "action" not in batch else ("action",)
    for row, steps in zip([batch] if form == "one" else batch.unbind(0), log, strict=True):
        for step, (before, action, after) in zip(row.unbind(0), steps, strict=True):
            assert_stored(step, parts(observation_space, before, seen))
            assert_stored(step, parts(action_space, action, done, from_zero=True))
            assert_stored(step["next"], parts(observation_space, after, seen))


@pytest.mark.parametrize(
    "make", [partial(gym.make, "Blackjack-v1"), partial(GymEnv, "Blackjack-v1", categorical_action_encoding=True)]
)
def test_blackjack(make):
    batch, _ = collect(make, 20)
    env = gym.make("Blackjack-v1")
    env.reset(seed=3)
    observation = env.reset()[0]
    for step in batch:
        assert step["observation"].tolist() == list(observation)
        observation, reward, over, *_ = env.step(int(step["action"]))
        assert step["next", "reward"] == reward
        observation = env.reset()[0] if over else observation


@pytest.mark.parametrize("envs", [1, 2])
@pytest.mark.parametrize("last", [rl.InitTracker, lambda: lambda td: td])
def test_blackjack_under_transforms(last, envs):
    def make():
        env = GymEnv("Blackjack-v1", categorical_action_encoding=True)
        floats = rl.DTypeCastTransform(torch.int64, torch.float32, in_keys=["observation"])
        return TransformedEnv(env, rl.Compose(floats, rl.StepCounter(), rl.RewardSum(), last()))

    batch, _ = collect(make, 20, envs_per_worker=envs)
    plain, _ = collect(partial(gym.make, "Blackjack-v1"), 20, envs_per_worker=envs)
    assert batch["observation"].dtype is torch.float32 and torch.equal(batch["observation"], plain["observation"])
    assert torch.equal(batch["step_count"] == 0, plain["is_init"])


def test_the_transforms_over_replaced_specs_are_the_callers_own():
    env = TransformedEnv(GymEnv("Blackjack-v1"), rl.RewardScaling(0, 1))
    with Collector(env, frames_per_batch=20) as collector:
        assert collector.next()["next", "reward"].max() <= 1
        env.append_transform(rl.RewardScaling(5, 1))
        assert collector.next()["next", "reward"].min() >= 4


@pytest.mark.parametrize("wrap", [lambda make: make(), lambda make: gym.vector.SyncVectorEnv([make])])
def test_objectives_that_a_wrapper_has_summed(wrap):
    mo = pytest.importorskip("mo_gymnasium")

    def make():
        return mo.wrappers.LinearReward(mo.make("deep-sea-treasure-v0"), weight=np.array([0.0, 3.0]))

    assert collect(partial(wrap, make), 2)[0]["next", "reward"].flatten().tolist() == [-3, -3]


class Subclass(GymWrapper):
    pass


@pytest.mark.parametrize(
    "wrap",
    [
        GymWrapper,
        partial(GymWrapper, categorical_action_encoding=True),
        Subclass,
        lambda env: TransformedEnv(GymWrapper(env), rl.Compose(rl.NoopResetEnv(2, False), rl.FrameSkipTransform(2))),
    ],
)
@pytest.mark.parametrize(
    "space", [spaces.Discrete(3, start=-1), spaces.MultiDiscrete([3, 2], start=[-1, 10]), spaces.Dict(move=BOX)]
)
def test_actions_that_a_wrapper_would_put_outside_the_space(wrap, space):
    log = []
    collect(lambda: wrap(Logged(BOX, space, log)), 20)
    assert len({str(action) for _, action, _ in log[0]}) > 2


def test_an_action_that_does_not_count_from_zero_is_refused():
    policy = TensorDictModule(lambda x: torch.tensor(-1), ["observation"], ["action"])
    with pytest.raises(WorkerError, match="action.*counting from 0"):
        collect(partial(Sampled, BOX, spaces.Discrete(3, start=-1)), 1, policy)


def test_a_mask_over_all_choices_takes_one_index():
    log, space = [], spaces.Dict(action_mask=spaces.MultiBinary([2, 3]))
    batch, _ = collect(lambda: Logged(space, spaces.MultiDiscrete([2, 3]), log), 9)
    assert batch["action"].tolist() == [3 * action[0] + action[1] for _, action, _ in log[0]]


def test_a_custom_space_with_a_shape_is_a_tensor():
    class Simplex(spaces.Space):
        def sample(self, *_, **__):
            return self.np_random.dirichlet([1, 1])

        def contains(self, value):
            return bool(np.isclose(np.sum(value), 1))

    batch, _ = collect(lambda: Logged(Simplex((2,), np.float64), Simplex((2,), np.float64), []), 4)
    assert batch["observation"].shape == batch["action"].shape == (4, 2)


def test_an_observation_with_a_reserved_name_is_refused():
    with pytest.raises(WorkerError, match="'action'"):
        collect(partial(Sampled, spaces.Dict(action=BOX)), 1)


class Constant(gym.Env):
    action_space = spaces.Discrete(2)

    def __init__(self, space, value, reward=0.0):
        self.observation_space, self.value, self.reward = space, value, reward

    def reset(self, **_):
        return self.value, {}

    def step(self, action):
        return self.value, self.reward, False, False, {}


class Native(EnvBase):
    def __init__(self, space, value):
        super().__init__()
        dtype = torch.as_tensor(space.sample()).dtype
        self.observation_spec, self.action_spec = (
            rl.GymWrapper(Constant(space, 0), True).observation_spec,
            Categorical(2),
        )
        self.reward_spec, self.value = Unbounded((1,)), torch.as_tensor(value)
        assert self.observation_spec["observation"].dtype == dtype

    def _reset(self, tensordict):
        return TensorDict(observation=self.value)

    def _step(self, tensordict):
        return TensorDict(observation=self.value, reward=torch.zeros(1))

    def _set_seed(self, seed):
        pass


FORMS = {
    "bare": Constant,
    "transformed": lambda *given: TransformedEnv(GymWrapper(Constant(*given), True), rl.StepCounter()),
    "sync": lambda *given: SyncVectorEnv([partial(Constant, *given)]),
    "native": Native,
    "native, transformed": lambda *given: TransformedEnv(Native(*given), rl.StepCounter()),
}
INTEGERS = spaces.Box(0, 9, (2,), np.int32)


@pytest.mark.parametrize("form", FORMS)
def test_values_that_convert_exactly_have_stocks_value(form):
    for space, value in [
        (INTEGERS, np.array([1.0, 2.0])),
        (spaces.MultiBinary(2), np.ones(2)),
        (spaces.Box(0, 9, (1,)), 2.5),
        (spaces.Box(0, 9, (2, 2)), [0.1, 1, 2, 3]),
        (spaces.Discrete(3), np.array([1])),
    ]:
        expected = GymWrapper(Constant(space, value), True).reset()["observation"]
        batch, _ = collect(partial(FORMS[form], space, value), 2)
        for stored in (batch["observation"], batch["next", "observation"]):
            torch.testing.assert_close(stored, expected.expand(*batch.shape, *expected.shape), rtol=0, atol=0)


@pytest.mark.parametrize("form", FORMS)
def test_a_lossy_conversion_is_refused_by_key(form):
    for space, value in [
        (INTEGERS, np.array([1.5, 2.0])),
        (INTEGERS, np.array([np.nan, 2.0])),
        (spaces.Box(0, 255, (1,), np.uint8), np.array([256])),
        (spaces.Box(0, 9, (1,)), np.array([1e300])),
        (spaces.Box(0, 9, (2,)), 1.0),
        (spaces.Box(0, 9, (2, 3)), np.zeros((3, 2))),
    ]:
        with pytest.raises(WorkerError, match="key .'observation',.: expected"):
            collect(partial(FORMS[form], space, value), 1)


@pytest.mark.parametrize("form", ["bare", "transformed", "sync"])
def test_rewards(form):
    for reward, stored in [(None, 0), (True, 1), (np.array([2.0]), 2), (torch.tensor(3), 3), (np.int8(4), 4)]:
        batch, _ = collect(partial(FORMS[form], BOX, BOX.sample(), reward), 1)
        assert batch["next", "reward"].item() == stored
    with pytest.raises(WorkerError, match="reward.*reward_space"):
        collect(partial(FORMS[form], BOX, BOX.sample(), np.ones(2)), 1)


class Diary(gym.Env):
    """Observes one list, which it keeps changing."""

    observation_space, action_space = spaces.Dict(notes=Mission(), t=spaces.Discrete(9)), spaces.Discrete(2)

    def __init__(self):
        self.notes = []

    def reset(self, **_):
        self.notes.clear()
        return {"notes": self.notes, "t": 0}, {}

    def step(self, action):
        self.notes.append(len(self.notes))
        return {"notes": self.notes, "t": len(self.notes)}, 0.0, len(self.notes) == 3, False, {}


class NativeDiary(EnvBase):
    def __init__(self):
        super().__init__()
        self.diary, self.action_spec, self.reward_spec = Diary(), Categorical(2), Unbounded((1,))
        self.observation_spec = self.observation_spec.clone().update({"notes": NonTensor(example_data=[])})

    def _reset(self, tensordict):
        return TensorDict(notes=NonTensorData(self.diary.reset()[0]["notes"]))

    def _step(self, tensordict):
        observation, _, over, *_ = self.diary.step(0)
        return TensorDict(notes=NonTensorData(observation["notes"]), reward=torch.zeros(1), done=torch.tensor([over]))

    def _set_seed(self, seed):
        pass


@pytest.mark.parametrize("make", [Diary, NativeDiary, lambda: TransformedEnv(NativeDiary(), rl.StepCounter())])
def test_objects_are_stored_as_they_were(make):
    memory = []

    def act(td):
        memory.append(len(td["notes"]))
        td["notes"].append("scribble")
        return td.set("action", torch.tensor(0)).set("memory", NonTensorData(memory))

    with inline(make, act, frames_per_batch=5) as collector:
        steps = collector.next()[0].unbind(0)
    assert [step["notes"] for step in steps] == [[], [0], [0, 1], [], [0]]
    assert [step["next", "notes"] for step in steps] == [[0], [0, 1], [0, 1, 2], [0], [0, 1]]
    assert [step["memory"] for step in steps] == [[0, 1, 2, 0, 1][: t + 1] for t in range(5)]
