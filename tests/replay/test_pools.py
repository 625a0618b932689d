"""Deduplication is lossless, and saves what it should."""

import copy
import pickle
import resource

import numpy as np
import pytest
import torch
from tensordict import TensorDict

from tests.replay.processes import run
from tests.replay.streams import FRAMES, check, episode, faults, stream
from torchrl_ext import SequenceReplayBuffer

SIDES = ("pixels", ("next", "pixels"))


def bytes_a_step(replay):
    return sum(file.stat().st_size for file in replay.path.iterdir()) / len(replay)


def assert_exact(replay, data, keys=SIDES):
    """Compare bits, on the real steps of a sample; `data` is all that was written, with its row in "id"."""
    sample = replay.sample(24)
    valid = sample["validity_mask"]
    for key in keys:
        got, expected = sample[key][valid], data[key][sample["id"][valid]]
        assert torch.equal(got.contiguous().view(torch.uint8), expected.view(torch.uint8))
    return sample


def overlap(sample):
    return len({sample[key].untyped_storage().data_ptr() for key in SIDES}) == 1


@pytest.fixture(scope="module", params=["gymnasium-reset", "gymnasium-zero", "torchrl-same", "torchrl-constant"])
def atari(request):
    gym = pytest.importorskip("gymnasium")
    pytest.importorskip("ale_py")
    from torchrl.envs import CatFrames, GymWrapper, RenameTransform, UnsqueezeTransform

    library, padding = request.param.split("-")
    env = gym.make("ALE/Pong-v5", frameskip=1)
    env = gym.wrappers.TimeLimit(gym.wrappers.AtariPreprocessing(env), 70)
    if library == "gymnasium":
        env = gym.wrappers.FrameStackObservation(env, 4, padding_type=padding)
    env = GymWrapper(env, categorical_action_encoding=True)
    env = env.append_transform(RenameTransform(["observation"], ["pixels"]))
    if library == "torchrl":
        env.append_transform(UnsqueezeTransform(-3, in_keys=["pixels"]))
        env.append_transform(CatFrames(4, dim=-3, in_keys=["pixels"], padding=padding))
    data = env.rollout(160, break_when_any_done=False).select(*SIDES, ("next", "done"), ("next", "truncated"))
    env.close()
    return data.set("id", torch.arange(160))


@pytest.mark.parametrize("shared", [False, True])
def test_atari_stacks_stay_exact(atari, shared):
    assert atari["next", "truncated"].sum() == 2
    replay = SequenceReplayBuffer(50, burn_in=3, length=5, frame_stack={"pixels": 4}, share_frames=shared)
    for part in atari.split(13):
        replay.extend(part)
        assert overlap(assert_exact(replay, atari)) == shared
    assert len(replay) == 50


@pytest.mark.parametrize(("envs", "chunk"), [(1, 64), (4, 8), (8, 1)])
def test_a_frame_a_step(envs, chunk):
    frames = torch.randint(256, (envs, 2048 // envs + 4, 84, 84), dtype=torch.uint8)
    stacks = frames.unfold(1, 4, 1).movedim(-1, 2)
    data = TensorDict(pixels=stacks[:, :-1], next={"pixels": stacks[:, 1:]}, batch_size=[envs, 2048 // envs])
    replay = SequenceReplayBuffer(1500, length=8, frame_stack={"pixels": 4})
    for part in data.split(chunk, 1):
        replay.extend(part)
    assert len(replay) == 1500
    assert bytes_a_step(replay) < 1.1 * 84 * 84


@pytest.mark.parametrize("shared", [False, True])
@pytest.mark.parametrize("share_spoilt", [0.05, 1.0])
def test_what_differs_is_kept(shared, share_spoilt):
    torch.manual_seed(0)
    data = episode(300).set("id", torch.arange(300))
    for key in SIDES:
        data[key] = data[key].float() * 0
        spoilt = torch.rand(300, FRAMES) < share_spoilt
        data[key][..., 7][spoilt] = torch.tensor([-0.0, torch.nan, 1.0])[torch.randint(3, (spoilt.sum(),))]
    replay = SequenceReplayBuffer(100, length=6, frame_stack={"pixels": FRAMES}, share_frames=shared)
    for part in data.split(60):
        replay.extend(part)
        assert assert_exact(replay, data)["validity_mask"].all(1).any()


@pytest.mark.parametrize("shared", [False, True])
@pytest.mark.parametrize("twin", [False, True])
@pytest.mark.parametrize("dim", [1, 2, 3])
def test_stacks_along_any_dimension(dim, twin, shared):
    frames = torch.randn(2004, 4, 8, 12)
    stacks = torch.cat([frames[i : i + 2001] for i in range(4)], dim)
    data = TensorDict(pixels=stacks[:-1], id=torch.arange(2000), batch_size=[2000])
    if twin:
        data["next", "pixels"] = stacks[1:]
    replay = SequenceReplayBuffer(1500, burn_in=2, length=4, frame_stack={"pixels": 4}, share_frames=shared)
    for part in data.split(100):
        replay.extend(part)
    assert_exact(replay, data, SIDES[: 1 + twin])
    assert bytes_a_step(replay) < 1.2 * frames[0].nbytes


def test_twins_are_stored_once_and_states_thinned():
    series = {key: torch.randn(2001, 512) for key in ("x", "h")}
    data = TensorDict({key: value[:-1] for key, value in series.items()}, [2000])
    data["next"] = TensorDict({key: value[1:] for key, value in series.items()}, [2000])
    sizes = []
    for state_keys in (None, [("next", "h")]):
        replay = SequenceReplayBuffer(2000, burn_in=40, length=80, stride=40, state_keys=state_keys)
        replay.extend(data)
        sizes.append(bytes_a_step(replay) / 2048)
    assert sizes[0] < 2.2 and sizes[1] < 1.2


def test_a_million_atari_steps_fit_in_8_gb():
    from torchrl_ext.replay.ingest import steps_of
    from torchrl_ext.replay.settings import Window, storage_settings
    from torchrl_ext.replay.store.layout import plan_layout

    data = episode(2).exclude("wide", ("next", "wide"))
    for side in ((), ("next",)):
        data[(*side, "pixels")] = torch.zeros(2, 4, 84, 84, dtype=torch.uint8)
        data[(*side, "state")] = torch.zeros(2, 2, 512)
    settings = storage_settings(1e6, {"pixels": 4}, ["state"])
    assert sum(plan_layout(steps_of(data), settings, Window(80, 40, 5, 40, 0.9, 0.9))["files"].values()) < 8e9


def unlike(count, first=0):
    """Steps whose stacks share nothing."""
    data = stream(0, first, count, 25).set("id", torch.arange(first, first + count))
    for key in SIDES:
        data[key] = torch.randint(2**40, data[key].shape)
    return data


@pytest.mark.parametrize("chunk", [1, 37, 700])
def test_the_size_is_held_however_badly_data_deduplicates(chunk):
    replay = SequenceReplayBuffer(300, length=8, stride=8, frame_stack={"pixels": FRAMES}, state_keys="wide")
    reader, data = pickle.loads(pickle.dumps(replay)), unlike(700)
    data["next", "done"][::2] = True
    for part in data.split(chunk):
        replay.extend(part)
        assert len(reader) == min(replay.write_count, 300)
    assert_exact(reader, data)
    assert torch.equal(reader["pixels"], data["pixels"][400:]) and faults(replay) == []
    assert (replay.path / "stack.0.bin").stat().st_size < 1.15 * 300 * 2 * data["pixels"][0].nbytes
    assert (copy.deepcopy(replay)[:] == replay[:]).all()


@pytest.mark.parametrize("shape", [(4, 32, 32), (32, 32, 4), (32, 32, 12)])
def test_blank_first_frames_do_not_hide_the_stacked_dimension(shape):
    dim = 1 + shape.index(min(shape))
    frames = torch.rand(1004, *shape).narrow(dim, 0, min(shape) // 4)
    frames[:104] = 0
    stacks = torch.cat([frames[i : i + 1001] for i in range(4)], dim)
    replay = SequenceReplayBuffer(800, length=4, frame_stack={("next", "pixels"): 4})
    for part in TensorDict({("next", "pixels"): stacks[1:], "episode": torch.zeros(1000)}, [1000]).split(100):
        replay.extend(part)
    assert torch.equal(replay["next", "pixels"], stacks[201:]) and bytes_a_step(replay) < 1.15 * frames[0].nbytes


def test_a_full_disk_while_room_grows_loses_nothing():
    replay, data = SequenceReplayBuffer(300, length=20, frame_stack={"pixels": FRAMES}), unlike(120)

    def with_a_limit():
        replay.extend(data[:10])
        sizes = {file: file.stat().st_size for file in replay.path.glob("*.bin")}
        resource.setrlimit(resource.RLIMIT_FSIZE, (max(sizes.values()), resource.RLIM_INFINITY))
        with pytest.raises(OSError, match=r"needs \d+ bytes .* more .* Nothing was written or lost"):
            replay.extend(data[10:])
        assert {file: file.stat().st_size for file in sizes} == sizes and faults(replay) == []
        assert (replay[:] == data[:10]).all()
        resource.setrlimit(resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)
        replay.extend(data[10:])

    run(with_a_limit)
    sample = replay.sample(300)
    assert (replay[:] == data).all() and sample["validity_mask"][sample["index"][:, 0] == 0].all()


def test_a_slow_writer_does_not_cost_capacity():
    replay = SequenceReplayBuffer(2000, length=10, frame_stack={"pixels": FRAMES})
    for turn in range(8):
        replay.extend(stream(0, turn * 1500, 1500, 500))
        replay.extend(stream(1, turn * 5, 5, 500))
        check(replay.sample(500))
    assert len(replay) == 2000
    assert np.count_nonzero(replay[:]["observation"][:, 0]) == 10
