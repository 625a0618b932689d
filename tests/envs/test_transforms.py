"""Transformed envs, eager and traced, against TorchRL's own stepping."""

from functools import partial
from importlib.util import find_spec
from itertools import cycle

import numpy as np
import pytest
import torch
import torchrl.envs as rl
from gymnasium import spaces
from gymnasium.wrappers import TransformReward
from torchrl.data import Unbounded
from torchrl.envs import Compose, GymEnv, GymWrapper, ParallelEnv, SerialEnv, TransformedEnv

from tests.collectors.world import Count, take
from tests.envs.oracle import BOX, IMAGE, OBS, PIXELS, Sampled, assert_same, collect, compare, inline
from torchrl_ext import Collector, MultiSyncCollector
from torchrl_ext.collectors.envs.known import KNOWN, PER_ENV
from torchrl_ext.collectors.tracing import tracer

pytestmark = pytest.mark.filterwarnings("ignore")
ROUNDING = 2e-4


@pytest.fixture
def soon(monkeypatch):
    """Trace after the second call."""
    monkeypatch.setattr(tracer, "WARM_UP_CALLS", 2)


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
    rl.CenterCrop: lambda: Compose(rl.ToTensorImage(), rl.CenterCrop(4)),
    rl.Crop: lambda: Compose(rl.ToTensorImage(), rl.Crop(3, 4, top=1)),
    rl.ExcludeTransform: lambda: Compose(
        rl.SignTransform(out_keys=["sign"], **OBS), rl.ExcludeTransform("observation")
    ),
    rl.LineariseRewards: lambda: rl.LineariseRewards(["reward"], weights=[2.0]),
    rl.Resize: lambda: Compose(rl.ToTensorImage(), rl.Resize(4)),
    rl.SelectTransform: lambda: Compose(rl.SignTransform(out_keys=["sign"], **OBS), rl.SelectTransform("sign")),
    rl.SqueezeTransform: lambda: Compose(rl.UnsqueezeTransform(-2, **OBS), rl.SqueezeTransform(-2, **OBS)),
    rl.TargetReturn: lambda: rl.TargetReturn(9.0, in_keys=["reward"], out_keys=["target"]),
    rl.VecNorm: lambda: rl.VecNorm(decay=0.9),
}
IN_TORCHVISION = (rl.CenterCrop, rl.Crop, rl.Resize)
ON_PIXELS = (rl.FlattenObservation, rl.GrayScale, rl.PermuteTransform, rl.ToTensorImage, *IN_TORCHVISION)


@pytest.mark.parametrize("kind", KNOWN, ids=lambda kind: kind.__name__)
def test_every_known_transform(kind, monkeypatch):
    if kind in IN_TORCHVISION:
        pytest.importorskip("torchvision")
    space = spaces.Box(-1, 1, (2,), np.float64) if kind is rl.DoubleToFloat else BOX

    def base():
        return GymWrapper(Sampled(PIXELS if kind in ON_PIXELS else space, space))

    def one():
        return TransformedEnv(base(), TRANSFORMS[kind]())

    made = TRANSFORMS[kind]()
    fast = f"gymnasium under {len(made)} transforms" if isinstance(made, Compose) else "gymnasium under 1 transform"
    fast = "gymnasium" if kind is rl.TensorDictPrimer else fast
    compare(one, fast)
    compare(one, fast if kind in PER_ENV else f"3 x {fast}", envs=3)
    monkeypatch.setattr(tracer, "WARM_UP_CALLS", 2)
    described = compare(
        lambda: TransformedEnv(SerialEnv(3, base), TRANSFORMS[kind]()), fast, steps=32, tolerance=ROUNDING
    )
    if kind not in (rl.DTypeCastTransform, rl.TensorDictPrimer, rl.TimeMaxPool):  # bfloat16; no call; masks
        assert described == f"{fast} (traced)"


def test_a_chain_over_real_envs(soon):
    def chain(env):
        norm, frames = rl.VecNormV2(**OBS), rl.CatFrames(2, dim=-1, padding="constant", **OBS)
        return TransformedEnv(env, Compose(frames, rl.StepCounter(6), norm, rl.InitTracker(), rl.RewardSum()))

    for make in (lambda: SerialEnv(2, partial(GymEnv, "CartPole-v1")), partial(GymEnv, "Pendulum-v1")):
        assert "(traced)" in compare(
            lambda make=make: chain(make()), "gymnasium under 5 transforms", steps=60, tolerance=1e-2
        )


def test_transforms_that_differ_between_envs_are_not_shared():
    def counter():
        lengths = iter([2, 3, 4])
        return lambda: TransformedEnv(GymWrapper(Sampled()), rl.StepCounter(next(lengths)))

    def oracle():
        return SerialEnv(3, [lambda n=n: TransformedEnv(GymWrapper(Sampled()), rl.StepCounter(n)) for n in (2, 3, 4)])

    compare(counter(), "3 x gymnasium under 1 transform", 3, oracle)
    compare(oracle, "3 x gymnasium under 1 transform")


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


class Difference(rl.Transform):
    """Keeps a tensor that it was given, reads the step before, and asks its parent."""

    def _reset(self, tensordict, fresh):
        self.first = fresh["observation"]
        return fresh

    def _step(self, tensordict, following):
        moved = following["observation"] - tensordict["observation"] + self.first
        return following.set(self.parent.reward_key, moved.sum(-1, keepdim=True))


class Halved(rl.RewardScaling):
    def _apply_transform(self, reward):
        return reward / 2


class Mirror(rl.Transform):
    def _inv_call(self, tensordict):
        return tensordict.set("action", -tensordict["action"])


class Prepared(rl.Transform):
    resets = 0

    def _reset_env_preprocess(self, tensordict):
        self.resets += 1 if tensordict is None else 10
        return tensordict

    def _call(self, following):
        return following.set("reward", following["reward"] + self.resets)


class Endless(rl.Transform):
    def _call(self, following):
        return following.update({"terminated": torch.zeros_like(following["done"]), "done": following["truncated"]})


class Curriculum(rl.Transform):
    def __init__(self, change):
        super().__init__()
        self.change, self.steps = change, 0

    def _call(self, following):
        self.steps += 1
        if self.steps == 25:
            self.change()
        return following


def doubled(td):
    return td.set("observation", td["observation"].mul_(2))


UNKNOWN = {
    "doubled": lambda: doubled,
    "Difference": Difference,
    "Halved": partial(Halved, 0, 1),
    "Mirror": Mirror,
    "Prepared": Prepared,
    "Endless": Endless,
    "FrameSkipTransform": partial(rl.FrameSkipTransform, 2),
    "ConditionalSkip": lambda: rl.ConditionalSkip(lambda td: td["action"][..., 0] > 1),
    "TrajCounter": rl.TrajCounter,
}


@pytest.mark.parametrize("name", UNKNOWN)
def test_an_unknown_transform_runs_between_traced_ones(name, soon):
    def around(env):
        before, after = (
            [rl.ObservationNorm(1.0, 2.0, **OBS), rl.RewardScaling(0, 3)],
            [rl.RewardSum(), rl.StepCounter(9)],
        )
        return TransformedEnv(env, Compose(*before, UNKNOWN[name](), *after))

    def counted():
        return TransformedEnv(GymWrapper(Sampled()), rl.StepCounter(5, step_count_key="inner"))

    same = partial(compare, steps=30, tolerance=ROUNDING)
    described = same(lambda: around(GymWrapper(Sampled())), "gymnasium under 5 transforms")
    assert "traced" in described and f"{name} is no known transform" in described
    if name != "TrajCounter":  # it numbers the members of a batch in another way
        same(lambda: around(SerialEnv(2, counted)), "2 x gymnasium under 1 transform under 5 transforms")
        same(lambda: around(GymWrapper(Sampled())), "2 x gymnasium under 5 transforms", envs=2)


CHANGES = {
    "attribute": lambda chain: setattr(chain[0], "max_steps", 5),
    "values": lambda chain: chain[1].scale.mul_(2),
    "memory": lambda chain: setattr(chain[1].scale, "data", torch.tensor(7.0)),
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("by", ["a neighbour", "an outer layer", "the env"])
def test_a_traced_transform_that_is_changed_within_a_batch(by, change, soon):
    def make():
        base, chain = Sampled(), Compose(rl.StepCounter(3), rl.RewardScaling(0, 2))
        curriculum = Curriculum(lambda: CHANGES[change](chain))
        if by == "the env":
            return TransformedEnv(GymWrapper(TransformReward(base, curriculum._call)), chain)
        if by == "a neighbour":
            return TransformedEnv(GymWrapper(base), Compose(curriculum, chain))
        return TransformedEnv(TransformedEnv(GymWrapper(base), chain), curriculum, auto_unwrap=False)

    assert "traced" in assert_like_stock(make)[1]


class Goal(rl.Transform):
    def _reset(self, tensordict, fresh):
        return fresh.set("goal", fresh["observation"] + 5)

    def transform_observation_spec(self, spec):
        return spec.clone().set("goal", Unbounded((*spec.shape, 3)))


class OwnEnv(TransformedEnv):
    pass


@pytest.mark.parametrize("kind", [TransformedEnv, OwnEnv])
@pytest.mark.parametrize("base", [lambda: GymWrapper(Sampled()), lambda: SerialEnv(2, lambda: GymWrapper(Sampled()))])
def test_an_observation_that_only_resets_give_lasts_through_the_episode(kind, base):
    ours, _ = collect(lambda: kind(base(), Goal()), 20)
    env = kind(base(), Goal())
    env.set_seed(3)
    expected = env.rollout(20, break_when_any_done=False)["goal"]
    assert torch.equal(ours["goal"], expected) and torch.equal(ours["next", "goal"], expected)


@pytest.mark.parametrize("envs", [1, 2])
def test_a_function_that_resizes_an_observation(envs):
    def make():
        return TransformedEnv(GymWrapper(Sampled()), lambda td: td.set("observation", td["observation"][:2]))

    ours, plain = (collect(own, 20, envs_per_worker=envs)[0] for own in (make, Sampled))
    for key in ("observation", ("next", "observation")):
        assert torch.equal(ours[key], plain[key][..., :2])


def test_layers_that_stay_nested_keep_their_own_inverses():
    class Charged(rl.Transform):
        def _step(self, tensordict, following):
            return following.set("reward", following["reward"] + tensordict["action"][:1])

    def make():
        return TransformedEnv(TransformedEnv(GymWrapper(Sampled()), Mirror()), Charged(), auto_unwrap=False)

    compare(make, "gymnasium under 1 transform under 1 transform")


def counted_pole():
    return TransformedEnv(GymEnv("CartPole-v1"), rl.StepCounter(7))


@pytest.mark.parametrize("base", [rl.PendulumEnv, partial(ParallelEnv, 2, counted_pole, mp_start_method="fork")])
def test_transforms_are_traced_over_any_env(base, soon):
    def make():
        return TransformedEnv(base(), Compose(rl.RewardSum(), rl.StepCounter(9, step_count_key="outer")))

    assert "traced" in compare(make, "torchrl under 2 transforms", steps=30, tolerance=ROUNDING)


def test_text_passes_by_traced_transforms(soon):
    space = spaces.Dict(observation=BOX, note=spaces.Text(4))
    batch, described = collect(lambda: TransformedEnv(GymWrapper(Sampled(space)), rl.ClipTransform(low=0, **OBS)), 20)
    plain, _ = collect(partial(Sampled, space), 20)
    assert "(traced)" in described and batch["next", "note"] == plain["next", "note"]
    assert torch.equal(batch["observation"], plain["observation"].clamp(min=0))


class Drawn(Sampled):
    metadata, render_mode = {"render_modes": ["rgb_array"]}, "rgb_array"

    def render(self):
        return self.np_random.integers(1, 256, (4, 4, 3), np.uint8)


@pytest.mark.parametrize("pixels_only", [True, False])
def test_frame_skip_and_rendered_pixels(pixels_only):
    def make():
        env = Drawn()
        env.reset(seed=0)
        return GymWrapper(env, frame_skip=3, from_pixels=True, pixels_only=pixels_only)

    compare(make, "gymnasium")
    compare(make, "gymnasium", envs=2)
    compare(partial(GymEnv, "CartPole-v1", frame_skip=4), "gymnasium")


def atari():
    def one():
        env = GymEnv("ALE/Breakout-v5", frame_skip=4, from_pixels=True, pixels_only=False, max_episode_steps=70)
        return TransformedEnv(env, Compose(rl.NoopResetEnv(5), rl.EndOfLifeTransform()))

    pixels = [
        rl.RenameTransform(["pixels"], ["frame"]),
        rl.ToTensorImage(in_keys=["frame"], out_keys=["pixels"]),
        rl.GrayScale(),
    ]
    pixels += [rl.Resize(84, 84)] if find_spec("torchvision") else []
    rest = (
        rl.CatFrames(4, dim=-3),
        rl.RewardSum(),
        rl.StepCounter(4500),
        rl.SignTransform(["reward"]),
        rl.DoubleToFloat(),
    )
    return TransformedEnv(
        ParallelEnv(1, one, serial_for_single=True), Compose(*pixels, *rest, rl.VecNorm(["pixels"], eps=0.1))
    )


def cheetah():
    pytest.importorskip("mujoco")
    chain = rl.VecNorm(decay=0.99999, eps=1e-2, **OBS), rl.ClipTransform(low=-10, high=10, **OBS), rl.RewardSum()
    return TransformedEnv(
        GymEnv("HalfCheetah-v5", max_episode_steps=30), Compose(*chain, rl.StepCounter(), rl.DoubleToFloat())
    )


def own_batches(env, policy):
    """What TorchRL's collector does, without the reset in its constructor."""
    current = env.reset()
    while True:
        steps = []
        for _ in range(40 // env.batch_size.numel()):
            step, current = env.step_and_maybe_reset(policy(current))
            steps.append(step.clone())
        yield torch.stack(steps, -1)


def three_batches(source, make, between):
    torch.manual_seed(0)
    env, collected = make(), []
    actions = cycle(env.action_spec.rand((7,)))
    batches = source(env, lambda td: td.set("action", next(actions).clone()))
    env.set_seed(1)
    torch.manual_seed(1)
    for index, batch in zip(range(3), batches):
        collected.append(batch)
        between(env, index)
    return torch.cat(collected, -1), env.state_dict(), repr(batches)


def assert_like_stock(make, between=lambda env, index: None):
    """`Collector` gives the env's own steps, and leaves its transforms in the same state."""
    ours, state, described = three_batches(partial(Collector, frames_per_batch=40), make, between)
    theirs, expected, _ = three_batches(own_batches, make, between)
    assert_same(ours, theirs, ROUNDING)
    torch.testing.assert_close(state, expected, rtol=ROUNDING, atol=ROUNDING)
    return ours, described


@pytest.mark.parametrize("make", [atari, cheetah])
def test_the_envs_of_torchrls_ppo_recipes(make, soon, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # MuJoCo writes a log
    batch, described = assert_like_stock(make)
    assert "traced" in described and batch["next", "done"].any()
    assert make is cheetah or (batch["next", "end-of-life"] & ~batch["next", "done"]).any()


EDITS = {
    "attribute": lambda env: setattr(env.transform[2], "max_steps", 3),
    "buffer": lambda env: env.transform[3].scale.mul_(2),
    "freeze": lambda env: env.transform[1].freeze(),
    "rollout": lambda env: env.rollout(4, lambda td: td.set("action", env.action_spec.zero())),
    "seed": lambda env: env.set_seed(5),
    "append": lambda env: env.append_transform(rl.RewardScaling(1, 2)),
    "frame_skip": lambda env: setattr(env.base_env, "wrapper_frame_skip", 2),
}


@pytest.mark.parametrize("edit", EDITS)
@pytest.mark.parametrize("norm", [rl.VecNorm, rl.VecNormV2])
def test_the_callers_own_env_can_be_changed_between_batches(edit, norm, soon):
    def make():
        chain = rl.CatFrames(2, dim=-1, **OBS), norm(decay=0.9, **OBS), rl.StepCounter(9), rl.RewardScaling(0, 2)
        return TransformedEnv(GymWrapper(Sampled()), Compose(*chain))

    assert_like_stock(make, lambda env, index: index == 1 and EDITS[edit](env))


def test_a_wrapper_that_has_rebuilt_its_env():
    def rebuild(env, index):
        env.rebuild_with_kwargs(g=index * 20.0)
        env.set_seed(index)

    assert_like_stock(partial(GymEnv, "Pendulum-v1"), rebuild)
    assert_like_stock(lambda: TransformedEnv(GymEnv("Pendulum-v1"), rl.RewardSum()), rebuild)
    with inline(partial(GymEnv, "CartPole-v1"), envs_per_worker=2, frames_per_batch=12) as collector:
        collector.call_env("rebuild_with_kwargs", max_episode_steps=3)
        assert collector.next()["next", "done"].flatten().tolist() == [False, False, True] * 4


def test_the_members_of_the_callers_serial_env_keep_their_own_transforms(soon):
    def one():
        return TransformedEnv(GymWrapper(Sampled()), Compose(rl.CatFrames(2, dim=-1, **OBS), rl.StepCounter(9)))

    def edit(env, index):
        env.transform.list_callable[1][1].max_steps = 2 + index

    assert_like_stock(partial(SerialEnv, 2, one), edit)


def test_traced_copies_of_an_env_share_its_statistics(soon):
    env = TransformedEnv(GymEnv("Pendulum-v1"), rl.VecNormV2(decay=1.0, **OBS))
    with MultiSyncCollector([env] * 2, frames_per_batch=320, envs_per_worker=2, backend="inline") as collector:
        collector.next()
        assert "2 x gymnasium under 1 transform (traced)" in repr(collector)
    assert env.state_dict()["_extra_state"]["count.-|-.observation"] == 320 + 4  # steps and resets


def test_statistics_that_are_kept_in_the_steps(soon):
    def make():
        return TransformedEnv(GymWrapper(Sampled()), rl.VecNormV2(stateful=False, **OBS))

    batch, _ = collect(make, 20)
    env = make()
    env.set_seed(3)
    expected = env.rollout(20, break_when_any_done=False)
    torch.testing.assert_close(batch["next", "observation"], expected["next", "observation"], atol=1e-2, rtol=1e-2)


def test_a_seed_repeats_a_run_across_the_switch_to_a_trace(soon):
    def make():
        return TransformedEnv(GymWrapper(Sampled()), Compose(rl.ObservationNorm(0.3, 0.7, **OBS), rl.RewardSum()))

    with inline(make, frames_per_batch=30) as collector:
        runs = [(collector.set_seed(0), collector.next().exclude("collector"))[1] for _ in range(2)]
    assert (runs[0] == runs[1]).all()


def test_the_torch_engine_traces_nothing(soon):
    assert collect(counted_pole, 20, engine="torch")[1] == "gymnasium under 1 transform"


def test_random_actions_follow_an_action_mask():
    def make():
        env = Sampled(spaces.Dict(action_mask=spaces.Box(0, 1, (9,), bool)), spaces.Discrete(9))
        return TransformedEnv(GymWrapper(env, categorical_action_encoding=True), rl.ActionMask())

    batch, _ = collect(make, 20, max_frames_per_traj=4)
    assert batch["action_mask"].gather(-1, batch["action"][:, None]).all()
