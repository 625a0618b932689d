"""Each driver against TorchRL's own stepping of the same env."""

from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
import torchrl.envs as rl
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv
from tensordict import TensorDict
from tensordict.nn import EnsembleModule, TensorDictModule, TensorDictSequential
from torchrl.data import Bounded, Categorical, Composite, NonTensor, Unbounded
from torchrl.envs import Compose, EnvBase, GymEnv, GymWrapper, SerialEnv, TransformedEnv
from torchrl.modules import MLP, GRUModule, LSTMModule, MultiAgentMLP
from torchrl.testing.mocking_classes import EnvWithTensorClass

from tests.collectors import world
from tests.collectors.world import CUT, MASK, Count, take
from torchrl_ext import MultiSyncCollector, WaitResetCollector
from torchrl_ext.collectors.envs.transformed import PER_ENV, TESTED

STEPS = 14
BOX = spaces.Box(-2, 2, (3,), np.float32)
PIXELS = spaces.Box(0, 255, (6, 6, 3), np.uint8)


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
        reward = float(
            np.sum(spaces.flatten(self.action_space, action) * 1.5 ** np.arange(spaces.flatdim(self.action_space)))
        )
        ending = self.np_random.integers(8)
        return self.observe(), reward + isinstance(action, (int, np.integer)), bool(ending == 0), bool(ending == 1), {}


def compare(make, driver, envs=1, oracle=None):
    """Collect with random actions, then give the same actions to the env itself."""
    with MultiSyncCollector([make], frames_per_batch=1, envs_per_worker=envs, backend="inline") as collector:
        assert f"driver='{driver}'" in repr(collector)
        collector.set_seed(3)
        ours = torch.cat(take(collector, STEPS), -1)[0].exclude("collector")
    env = oracle() if oracle else make() if envs == 1 else SerialEnv(envs, make)
    env.set_seed(3)
    current = env.reset()
    for t in range(STEPS):
        stepped, current = env.step_and_maybe_reset(current.update(ours[..., t].select(*env.action_keys).clone()))
        assert set(ours.keys(True, True)) == set(stepped.keys(True, True))
        for key, value in stepped.items(True, True):
            torch.testing.assert_close(ours[..., t][key], value, rtol=0, atol=0, msg=lambda m, k=key: f"{k}: {m}")
    assert ours["next", "done"].any()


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
}


@pytest.mark.parametrize("name", SPACES)
@pytest.mark.parametrize("categorical", [True, False])
def test_spaces(name, categorical):
    def make():
        return GymWrapper(Sampled(*SPACES[name]), categorical_action_encoding=categorical)

    driver = "torchrl" if name == "multi" and not categorical else "gymnasium"
    compare(make, driver)
    compare(partial(SerialEnv, 3, make), driver)


@pytest.mark.parametrize("envs", [1, 3])
@pytest.mark.parametrize("name", ["discrete", "dict", "tuple"])
def test_a_gymnasium_env_gets_the_wrappers_keys_and_is_init(name, envs):
    make = partial(Sampled, *SPACES.get(name, (spaces.Box(0, 1, ()), spaces.Discrete(3))))

    def one():
        return TransformedEnv(GymWrapper(make(), categorical_action_encoding=True), rl.InitTracker())

    driver = "gymnasium" if name in SPACES else "torchrl" if envs == 1 else "3 x torchrl"
    compare(make, driver, envs, one if envs == 1 else partial(SerialEnv, envs, one))


OBS, IMAGE = {"in_keys": ["observation"]}, {"in_keys": ["pixels"]}
TRANSFORMS = {
    rl.ActionDiscretizer: lambda: rl.ActionDiscretizer(5, categorical=True),
    rl.ActionScaling: rl.ActionScaling,
    rl.BinarizeReward: rl.BinarizeReward,
    rl.CatFrames: lambda: rl.CatFrames(3, dim=-1, **OBS),
    rl.CatTensors: lambda: rl.CatTensors(["observation"], "joined", del_keys=False),
    rl.ClipTransform: lambda: rl.ClipTransform(low=-1, high=1, **OBS),
    rl.DoubleToFloat: rl.DoubleToFloat,
    rl.DTypeCastTransform: lambda: rl.DTypeCastTransform(torch.float32, torch.bfloat16, **OBS),
    rl.FlattenObservation: lambda: rl.FlattenObservation(-3, -1, **IMAGE),
    rl.GrayScale: lambda: Compose(rl.ToTensorImage(), rl.GrayScale()),
    rl.InitTracker: lambda: Compose(rl.InitTracker(), rl.InitTracker("first")),
    rl.ObservationNorm: lambda: rl.ObservationNorm(torch.arange(3.0), 2.0, in_keys_inv=["action"], **OBS),
    rl.PermuteTransform: lambda: rl.PermuteTransform((-1, -3, -2), **IMAGE),
    rl.RenameTransform: lambda: rl.RenameTransform(["observation"], [("seen", "now")], ["action"], ["force"]),
    rl.RewardClipping: lambda: rl.RewardClipping(-1, 1),
    rl.RewardScaling: lambda: rl.RewardScaling(1, 0.1),
    rl.RewardSum: rl.RewardSum,
    rl.SignTransform: rl.SignTransform,
    rl.StepCounter: lambda: rl.StepCounter(3),
    rl.TensorDictPrimer: lambda: rl.TensorDictPrimer(memory=Unbounded((2,)), default_value=0.5, expand_specs=True),
    rl.TimeMaxPool: lambda: rl.TimeMaxPool(T=2, **OBS),
    rl.ToTensorImage: lambda: rl.ToTensorImage(),
    rl.UnsqueezeTransform: lambda: rl.UnsqueezeTransform(-2, **OBS),
    rl.VecNormV2: lambda: rl.VecNormV2(in_keys=["observation", "reward"], decay=0.9),
}
ON_PIXELS = (rl.FlattenObservation, rl.GrayScale, rl.PermuteTransform, rl.ToTensorImage)


@pytest.mark.parametrize("kind", TESTED, ids=lambda kind: kind.__name__)
def test_every_listed_transform(kind):
    pair = SPACES["doubles"] if kind is rl.DoubleToFloat else (PIXELS if kind in ON_PIXELS else BOX, BOX)

    def base():
        return GymWrapper(Sampled(*pair))

    def one():
        return TransformedEnv(base(), TRANSFORMS[kind]())

    made = TRANSFORMS[kind]()
    fast = f"gymnasium under {len(made) if isinstance(made, Compose) else 1} transforms"
    compare(one, fast)
    compare(lambda: TransformedEnv(SerialEnv(3, base), TRANSFORMS[kind]()), fast)
    compare(one, fast if kind in PER_ENV else f"3 x {fast}", envs=3)


def test_a_chain_over_real_envs():
    def chain(env):
        norm, frames = rl.VecNormV2(**OBS), rl.CatFrames(2, dim=-1, padding="constant", **OBS)
        return TransformedEnv(env, Compose(norm, frames, rl.StepCounter(6), rl.InitTracker(), rl.RewardSum()))

    compare(lambda: chain(SerialEnv(2, partial(GymEnv, "CartPole-v1"))), "gymnasium under 5 transforms")
    compare(lambda: chain(GymEnv("Pendulum-v1")), "gymnasium under 5 transforms")


def test_transforms_that_differ_between_envs_are_not_shared():
    def counter():
        lengths = iter([2, 3, 4])
        return lambda: TransformedEnv(GymWrapper(Sampled()), rl.StepCounter(next(lengths)))

    def oracle():
        return SerialEnv(3, [lambda n=n: TransformedEnv(GymWrapper(Sampled()), rl.StepCounter(n)) for n in (2, 3, 4)])

    compare(counter(), "3 x gymnasium under 1 transforms", 3, oracle)


def wrapped_vector(name="box", mode=AutoresetMode.SAME_STEP, categorical=True):
    vector = SyncVectorEnv([partial(Sampled, *SPACES[name])] * 3, autoreset_mode=mode)
    return GymWrapper(vector, categorical_action_encoding=categorical)


@pytest.mark.parametrize("mode", [AutoresetMode.SAME_STEP, AutoresetMode.DISABLED])
@pytest.mark.parametrize("name", ["box", "discrete"])
def test_a_wrapped_vector_env(name, mode):
    compare(partial(wrapped_vector, name, mode), "gymnasium")
    chain = [rl.StepCounter, rl.InitTracker, rl.RewardSum]
    compare(
        lambda: TransformedEnv(wrapped_vector(name, mode), Compose(*(make() for make in chain))),
        "gymnasium under 3 transforms",
    )


def test_a_call_that_adds_a_transform_takes_effect():
    with MultiSyncCollector([lambda: TransformedEnv(GymWrapper(Count()))], frames_per_batch=2) as collector:
        collector.call_env("transform.append", rl.RewardScaling(100, 1))
        assert take(collector, 1)[0]["next", "reward"].flatten().tolist() == [101, 102]


def test_a_call_that_changes_shared_transforms_takes_effect():
    def make():
        return TransformedEnv(GymWrapper(Count(lengths=(9,))), Compose(rl.StepCounter(4), rl.InitTracker()))

    with MultiSyncCollector([make], frames_per_batch=12, envs_per_worker=2, backend="inline") as collector:
        take(collector, 1)
        collector.call_env("get_wrapper_attr", "tag")
        assert take(collector, 1)[0]["step_count"][0, 1, :, 0].tolist() == [2, 3, 0, 1, 2, 3]
        collector.call_env("transform[0].__setattr__", "max_steps", 2)
        assert take(collector, 1)[0]["step_count"][0, 1, :, 0].tolist() == [0, 1] * 3


class Autocast(torch.nn.Module):
    def __init__(self, network):
        super().__init__()
        self.network = network

    def forward(self, x):
        with torch.autocast("cpu"):
            return self.network(x).float()


def traced(network):
    return torch.compile(network, backend="eager", fullgraph=True)


@pytest.mark.parametrize(("envs", "wrap"), [(1, None), (3, None), (1, Autocast), (1, traced)])
def test_a_streamlined_network_gives_the_same_numbers(envs, wrap):
    torch.manual_seed(0)
    hooked = torch.nn.Linear(5, 5)
    hooked.register_forward_hook(lambda module, inputs, output: -output)
    layers = MLP(3, 5, num_cells=[8]), hooked, torch.nn.ReLU(), torch.nn.Linear(5, 3, bias=False), torch.nn.Tanh()
    network = wrap(torch.nn.Sequential(*layers)) if wrap else torch.nn.Sequential(*layers)
    actor = TensorDictModule(network, ["observation"], ["action"])
    with MultiSyncCollector(
        [Sampled], actor, frames_per_batch=envs, envs_per_worker=envs, backend="inline"
    ) as collector:
        for _ in range(3):
            step = take(collector, 1)[0][0, ..., 0]
            assert torch.equal(step["action"], network(step["observation"].clone()))
            for parameter in network.parameters():
                parameter.data.mul_(1.1)


@pytest.mark.parametrize("kind", [LSTMModule, GRUModule])
@pytest.mark.parametrize(("envs", "layers", "bias"), [(1, 1, True), (3, 2, False)])
def test_a_streamlined_recurrent_module_gives_the_same_numbers(kind, envs, layers, bias):
    module = kind(3, 3, num_layers=layers, bias=bias, in_key="observation", out_key="action")
    keywords = {"frames_per_batch": 10 * envs, "envs_per_worker": envs, "backend": "inline"}
    with MultiSyncCollector([Sampled], module, **keywords) as collector:
        for _ in range(2):
            (batch,) = take(collector, 1)
            expected = module(batch.select(*module.in_keys))
            for key in module.out_keys:
                torch.testing.assert_close(batch[key], expected[key])
            for parameter in module.parameters():
                parameter.data.mul_(1.5)


def test_policies_that_swap_their_parameters_in():
    ensemble = EnsembleModule(TensorDictModule(MLP(3, 3, num_cells=[4]), ["observation"], ["votes"]), 2)
    agents = MultiAgentMLP(3, 3, n_agents=2, centralized=False, share_params=False, num_cells=[4])

    def act(td):
        votes = ensemble(td.select("observation"))["votes"]
        return td.set("action", agents(votes).sum(0))

    with MultiSyncCollector([Sampled], act, frames_per_batch=1) as collector:
        step = take(collector, 1)[0][0, 0]
    torch.testing.assert_close(step["action"], act(step.clone())["action"])


def test_a_tensorclass_keeps_its_type():
    def act(td):
        return td.set("action", td["tc"].field1.new_ones(1).long())

    with MultiSyncCollector([EnvWithTensorClass], act, frames_per_batch=3) as collector:
        (batch,) = take(collector, 1)
    assert batch["next", "tc"].field1.flatten().tolist() == [1, 2, 3]


class Doubling(GymWrapper):
    def read_reward(self, reward):
        return 2 * super().read_reward(reward)


@pytest.mark.parametrize(
    "make",
    [
        lambda: Doubling(Sampled()),
        lambda: GymWrapper(Sampled(), frame_skip=2),
        lambda: GymWrapper(Sampled()).set_info_dict_reader(lambda info, data: data),
        lambda: TransformedEnv(GymWrapper(Sampled()), rl.TrajCounter()),
        lambda: TransformedEnv(wrapped_vector(), rl.VecNormV2(**OBS)),
    ],
)
def test_anything_else_takes_the_general_driver(make):
    compare(make, "torchrl")


@pytest.mark.parametrize("mode", AutoresetMode)
@pytest.mark.parametrize("kind", ["sync", "async", "wrapped"])
def test_vector_envs_give_true_final_observations_and_no_junk(kind, mode):
    lengths = [(5, 1, 9), (2,)]

    def make():
        # Gymnasium itself loses the final observation of an env that reuses its array.
        members = [lambda own=own: gym.wrappers.TransformObservation(Count(1, own), np.copy, None) for own in lengths]
        if kind == "async":
            return AsyncVectorEnv(members, autoreset_mode=mode, context="fork")
        env = SyncVectorEnv(members, autoreset_mode=mode)
        return gym.vector.VectorWrapper(env) if kind == "wrapped" else env

    with MultiSyncCollector([make], world.recurrent_policy(), frames_per_batch=16) as collector:
        batches = take(collector, 4)
    for (_, env), steps in world.streams(batches).items():
        assert len(steps) > 16 and world.as_tuples(steps) == world.plain_loop(Count(1, lengths[env]), len(steps))
        assert torch.equal((steps["recurrent_state_h"] == 0).flatten(1).all(1), steps["is_init"][:, 0])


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


class Team(EnvBase):
    """Two agents, of which the first is truncated early; and a text."""

    def __init__(self, root_done=True):
        super().__init__()

        def group(**specs):
            return Composite(agents=Composite(specs, shape=(2,)))

        flags = {name: Categorical(2, (2, 1), dtype=torch.bool) for name in ("done", "terminated", "truncated")}
        self.observation_spec = group(clock=Unbounded((2, 1))).update({"text": NonTensor(example_data="")})
        self.action_spec, self.reward_spec = group(action=Bounded(0, 1, (2, 1))), group(pay=Unbounded((2, 1)))
        self.full_done_spec = group(**flags).update(
            {"done": Categorical(2, (1,), dtype=torch.bool)} if root_done else {}
        )
        self.root_done = root_done

    def observe(self):
        early = torch.tensor([[self.t >= 2 and self.root_done], [False]])
        over = torch.full((2, 1), self.t == 4)
        agents = {
            "clock": torch.full((2, 1), float(self.t)),
            "done": over | early,
            "terminated": over,
            "truncated": early,
        }
        root = {"done": over[0], "terminated": over[0]} if self.root_done else {}
        return TensorDict(agents=TensorDict(agents, [2]), text="tick" * self.t, **root)

    def _reset(self, tensordict):
        self.t = 0
        return self.observe()

    def _step(self, tensordict):
        self.t += 1
        return self.observe().set(("agents", "pay"), tensordict["agents", "action"] + 1)

    def _set_seed(self, seed):
        pass


@pytest.mark.parametrize("root_done", [True, False])
@pytest.mark.parametrize("envs", [1, 2])
def test_agents_and_text(root_done, envs):
    act = TensorDictModule(lambda clock: clock / 4, [("agents", "clock")], [("agents", "action")])
    makers = [partial(Team, root_done)] * 2
    with MultiSyncCollector(makers, act, frames_per_batch=[6 * envs, 3 * envs], envs_per_worker=envs) as collector:
        batch = take(collector, 1)[0]
    assert batch["agents"].shape == (*batch.shape, 2)
    full, short = (batch[i] if envs == 1 else batch[i, 1] for i in (0, 1))
    assert full["text"] == ["", "tick", "tick" * 2, "tick" * 3, "" if root_done else "tick" * 4, "tick"]
    assert short["next", "text"] == ["tick", "tick" * 2] + ["tick" * 3] * 4
    assert full["collector", "episode_step"].tolist() == [0, 1, 2, 3, 0, 1]
    assert short["next", "agents", "pay"][:, 0, 0].tolist() == [1, 1.25, 1.5, 0, 0, 0]
    assert short["next", "agents", "done"][:, 1, 0].tolist() == short[CUT].tolist() == [0, 0, 1, 0, 0, 0]
    assert short["next", "truncated"][2] and short[MASK].sum() == 3


class Named(torch.nn.Module):
    def forward(self, observation):
        return world.choose(observation), observation + 1


@pytest.mark.parametrize(
    "make",
    [
        Named,
        lambda: lambda td: td.set("action", world.choose(td["observation"])),
        lambda: TensorDictModule(lambda x: {"action": world.choose(x)}, ["observation"], ["action"]),
        lambda: TensorDictModule(lambda x: world.choose(x), {"observation": "x"}, ["action"], out_to_in_map=False),
        lambda: TensorDictSequential(
            TensorDictModule(lambda x: (x + 0, x), ["observation"], ["_copy", "_"]),
            TensorDictModule(world.choose, ["_copy"], ["action"]),
        ),
    ],
)
def test_forms_of_policy(make):
    with MultiSyncCollector([Count], make(), frames_per_batch=10, backend="inline") as collector:
        batches = take(collector, 2)
    world.assert_nothing_lost(batches)
    assert "_copy" not in batches[0] and ("output1" in batches[0]) == (make is Named)
