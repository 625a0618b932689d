"""What `extend` takes, what it refuses, and which steps it joins."""

import pickle
import random

import pytest
import torch
from tensordict import NonTensorData, TensorDict, lazy_stack
from torchrl.envs.utils import _terminated_or_truncated

from tests.replay.streams import MASK, check, episode, names, steps, stream
from torchrl_ext import SequenceReplayBuffer
from torchrl_ext.replay import TransitionReplayBuffer

CLOCK, CUT = ("collector", "episode_step"), ("collector", "cut")


def longest(replay):
    sample = replay.sample(1000)
    check(sample)
    return int(sample["validity_mask"].sum(1).max())


def cut_at(data, step):
    data[CUT] = torch.zeros(data.shape, dtype=torch.bool)
    for key in (CUT, ("next", "done"), ("next", "truncated")):
        data[key][step] = True
    return data


@pytest.mark.parametrize("drop", [(), (CLOCK,), ("collector",)])
@pytest.mark.parametrize("width", [1, 5])
def test_windows_run_across_chunks(drop, width):
    replay = SequenceReplayBuffer(1000, length=20)
    for start in range(0, 30, width):
        replay.extend(torch.stack([stream(env, start, width, 100) for env in range(4)]).exclude(*drop))
    assert len(replay) == 120
    assert longest(replay) == 20


@pytest.mark.parametrize("drop", [(), (CLOCK,)])
@pytest.mark.parametrize("together", [False, True])
def test_shuffled_chunks_with_colliding_ids(drop, together):
    chunks = [part for env in range(3) for part in episode(40, env, traj=0).exclude(*drop).split(4)]
    random.Random(0).shuffle(chunks)
    replay = SequenceReplayBuffer(1000, length=12)
    for chunk in [torch.cat([cut_at(c.clone(), -1) for c in chunks])] if together else chunks:
        replay.extend(chunk)
    assert longest(replay) >= 4


@pytest.mark.parametrize("handles", [1, 2])
def test_writers_with_equal_ids_and_observations(handles):
    replay = SequenceReplayBuffer(1000, length=12)
    writers = [replay, replay if handles == 1 else pickle.loads(pickle.dumps(replay))]
    for part in episode(40).split(4):
        for number in (0, 1):
            writers[number].extend(part.clone().set("writer", torch.full((4,), number)))
    sample = replay.sample(1000)
    assert (sample["writer"] == sample["writer"][:, :1]).all()
    assert longest(replay) == (4 if handles == 1 else 12)


def walk_on_a_line(envs, count):
    """`[envs, time]` steps among a few states, so that neighbours often agree by chance."""
    states = torch.randint(3, (envs, count + 1, 1), generator=torch.Generator().manual_seed(0))
    after = {"observation": states[:, 1:], "done": torch.zeros(envs, count, 1, dtype=torch.bool)}
    env, time = torch.meshgrid(torch.arange(envs), torch.arange(count), indexing="ij")
    return TensorDict(observation=states[:, :-1], env=env, time=time, next=after, batch_size=[envs, count])


@pytest.mark.parametrize("keys", [(), ("observation",), ("observation", ("next", "observation"))])
def test_add_keeps_each_env_in_its_place(keys):
    replay = SequenceReplayBuffer(500, length=30, stride=30)
    for step in walk_on_a_line(8, 30).exclude(*keys).unbind(1):
        assert len(replay.add(step)) == 8
    sample = replay.sample(100)
    assert (sample["env"] == sample["env"][:, :1]).all() and (sample["time"] == torch.arange(30)).all()


@pytest.mark.parametrize(
    "write",
    [
        lambda replay, data: replay.extend(data[:, 0]),
        lambda replay, data: replay.extend(data.permute(1, 0)),
        lambda replay, data: replay.extend(data.exclude("observation")),
        lambda replay, data: replay.extend(data.exclude("observation").contiguous().reshape(-1)),
        lambda replay, data: replay.add(data.exclude("observation")[0, 0]),
    ],
)
def test_an_ambiguous_layout_is_refused_with_the_remedy(write):
    replay, data = SequenceReplayBuffer(500, length=30, stride=30), walk_on_a_line(8, 30)
    with pytest.raises(ValueError, match=r"add\(\).*refine_names|names its episode"):
        write(replay, data)
    replay.extend(data.exclude("observation").set("more", data["time"]).permute(1, 0).refine_names("time", None))
    assert len(replay) == 240 and (replay.sample(50)["time"] == torch.arange(30)).all()
    write(flat := TransitionReplayBuffer(500), data)  # which needs no order
    assert len(flat)


@pytest.mark.parametrize("envs", [1, 3])
def test_one_row_of_a_batch_needs_no_evidence(envs):
    replay = SequenceReplayBuffer(100, length=30, stride=30)
    replay.extend(walk_on_a_line(envs, 30).exclude("observation").contiguous()[0])
    assert (replay.sample(5)["time"] == torch.arange(30)).all()


def test_whole_episodes_may_be_flattened():
    replay, data = SequenceReplayBuffer(100, length=30, stride=30), walk_on_a_line(3, 30).exclude("observation")
    data["next", "done"][:, -1] = True
    replay.extend(data.contiguous().reshape(-1))
    sample = replay.sample(50)
    assert (sample["time"] == torch.arange(30)).all() and not sample["env"].diff().any()


def test_a_label_that_differs_outweighs_observations_that_agree():
    replay = SequenceReplayBuffer(100, length=10)
    for goal, part in enumerate(episode(8).exclude("collector").split(4)):
        replay.extend(part.update({key: torch.full((4,), goal) for key in ("goal", ("next", "goal"))}))
    assert longest(replay) == 4


def test_moving_a_replay_keeps_the_joins_that_its_keys_do_not_show():
    old, new = SequenceReplayBuffer(100, length=2), SequenceReplayBuffer(100, length=9, stride=9)
    for start in (0, 6):
        old.extend(TensorDict(x=torch.arange(start, start + 6), batch_size=[6]))
    new.extend(old[:].set("y", torch.zeros(12)))
    assert new.sample(50)["x"].unique(dim=0).tolist() == [[0, 1, 2, 3, 4, 5, 5, 5, 5], [6, 7, 8, 9, 10, 11, 11, 11, 11]]


def test_bubbles_are_dropped_and_cuts_undone():
    replay = SequenceReplayBuffer(1000, length=10)
    for start, real in ((0, 3), (3, 0), (3, 6), (9, 1)):
        batch = cut_at(stream(0, start, 6, 100), real - 1)
        batch[MASK] = batch["shifted_valid"] = torch.arange(6) < real
        batch["observation"][real:] = -1
        before = batch.clone()
        assert len(replay.extend(batch[None])) == real
        assert (batch == before).all()
    assert longest(replay) == len(replay) == 10
    assert not replay[:]["next", "done"].any()
    assert "shifted_valid" not in replay.sample(1)


@pytest.mark.parametrize("drop", [(), (CLOCK,)])
def test_a_hole_is_a_gap(drop):
    data = episode(12).exclude(*drop)
    mask = torch.arange(12) % 4 != 1
    for batch in (data.clone().set(MASK, mask), data[mask]):
        replay = SequenceReplayBuffer(100, length=10)
        replay.extend(batch)
        assert (len(replay), longest(replay)) == (9, 3)


def test_a_truncation_that_is_no_cut_ends_the_sequence():
    replay = SequenceReplayBuffer(100, length=10)
    for part in episode(8, done=False).split(4):
        replay.extend(cut_at(part.clone(), -1).set(CUT, torch.zeros(4, dtype=torch.bool)))
    assert longest(replay) == 4


def test_other_forms_of_a_batch():
    rows = [stream(env, 0, 6, 4) for env in range(4)]
    dense = torch.stack(rows)
    forms = [
        lazy_stack(rows),
        dense.reshape(2, 2, 6),
        dense.reshape(-1),
        dense.clone().refine_names(None, "time").permute(1, 0),
        lazy_stack(dense.unbind(1), 1),
        dense.clone().lock_(),
    ]
    for form in forms:
        replay = SequenceReplayBuffer(100, length=6)
        replay.extend(form)
        assert names(replay[:]) == names(dense.reshape(-1))
        assert longest(replay) == 4
    replay.add(steps(9, 0, 0, False))
    assert names(replay[-1]) == [9, 0, 0]
    assert len(replay.extend(dense[:, :0])) == 0


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_every_kind_of_tensor_is_stored_exactly(device):
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a GPU")

    def side():
        return {
            "half": torch.randn(5, 100).bfloat16(),
            "one": torch.randn(5).bfloat16(),
            "flag": torch.rand(5, 3) > 0.5,
            "complex": torch.randn(5, dtype=torch.complex128),
            "nothing": torch.zeros(5, 0),
            "learnt": torch.randn(5, 2, 2, requires_grad=True) * 2,
            "strided": torch.randn(64, 5).T,
            "agents": TensorDict(x=torch.randn(5, 3, 20), done=torch.zeros(5, 3, 1).bool(), batch_size=[5, 3]),
            "deep": {"er": {"est": torch.arange(5, dtype=torch.int16)}},
        }

    data = TensorDict({**side(), "next": side(), CLOCK: torch.arange(5)}, [5]).to(device)
    replay = SequenceReplayBuffer(10, length=5, stride=5)
    replay.extend(data)
    window = replay.sample(1)[0]
    assert window["agents"].batch_size == window["next", "agents"].batch_size == (5, 3)
    for key, value in data.items(True, True):
        assert window[key].dtype == value.dtype and not window[key].requires_grad
        assert torch.equal(window[key], value.cpu()), key


@pytest.mark.parametrize(
    ("root", "group", "steps_joined"), [([1, 0], [0, 0], 4), ([0, 0], [1, 1], 8), (None, [0, 1], 4), (None, [0, 0], 8)]
)
def test_an_episode_ends_where_torchrl_would_reset(root, group, steps_joined):
    data = episode(8).exclude(*(("next", name) for name in ("done", "terminated", "truncated")))
    for key, flags in ((("next", "done"), root), (("next", "agents", "done"), group)):
        if flags:
            data[key] = torch.tensor(flags).bool() & (torch.arange(8) == 3)[:, None]
    assert bool(_terminated_or_truncated(data["next"][3].clone())) == (steps_joined == 4)
    replay = SequenceReplayBuffer(100, length=10)
    replay.extend(data)
    assert longest(replay) == steps_joined


def test_agents_are_padded_too():
    data = episode(2, done=False)
    data["next", "agents"] = TensorDict(reward=torch.ones(2, 3, 1), done=torch.zeros(2, 3, 1).bool(), batch_size=[2, 3])
    replay = SequenceReplayBuffer(10, length=3, stride=3)
    replay.extend(data)
    agents = replay.sample(1)[0]["next", "agents"]
    assert agents["reward"].sum((1, 2)).tolist() == [3, 3, 0]
    assert agents["done"].sum((1, 2)).tolist() == [0, 3, 0]


@pytest.mark.parametrize(
    ("spoil", "key"),
    [
        (lambda data: data.exclude("action"), "action"),
        (lambda data: data.set(("next", "extra"), torch.zeros(4)), "extra"),
        (lambda data: data.set("wide", data["wide"][:, :1]), "wide"),
        (lambda data: data.set("action", data["action"].float()), "action"),
        (lambda data: data.set("note", NonTensorData("text", batch_size=[4])), "note"),
        (
            lambda data: torch.stack([row.set_non_tensor("note", str(i)) for i, row in enumerate(data)]),
            "note",
        ),
        (lambda data: data.set("tiny", torch.zeros(4, dtype=torch.float8_e5m2)), "tiny"),
        (lambda data: lazy_stack([data, data.clone().set("only", torch.zeros(4))]), "only"),
        (lambda data: lazy_stack([data, data.clone().set("wide", data["wide"][:, :1])]), "wide"),
        (lambda data: data.to_dict(), "tensordict"),
    ],
)
def test_bad_data_is_refused_by_name(spoil, key):
    replay = SequenceReplayBuffer(100, length=8)
    replay.extend(stream(0, 0, 4, 100))
    with pytest.raises((ValueError, TypeError), match=key):
        replay.extend(spoil(stream(0, 4, 4, 100)))
    assert replay.write_count == 4
    replay.extend(stream(0, 4, 4, 100))
    assert longest(replay) == 8
