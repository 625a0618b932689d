"""What a sample looks like, and that stock modules read it rightly."""

import numpy as np
import pytest
import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictModule
from torchrl.modules import GRUModule, LSTMModule, QValueActor, set_recurrent_mode
from torchrl.objectives import DQNLoss
from torchrl.objectives.value import GAE

from tests.replay.streams import MASK, check, episode, names, stream
from torchrl_ext import SequenceReplayBuffer


def window_at(replay, index):
    sample = replay.sample(300)
    return sample[(sample["index"][:, 0] == index).nonzero()[0, 0]]


def flags(window, key):
    return "".join(str(int(flag)) for flag in window[key].flatten())


def test_padding_on_both_sides():
    replay = SequenceReplayBuffer(100, burn_in=3, length=3, bootstrap=2, stride=1)
    replay.extend(episode(3, done=False))
    window = window_at(replay, 1)
    assert window.names == ["time"]
    assert [step for _, _, step in names(window)] == [0, 0, 0, 1, 2, 2, 2, 2]
    assert window["collector", "traj_ids"].tolist() == [-1, -1, 0, 0, 0, -1, -1, -1]
    assert window["next", "reward"].flatten().tolist() == [0, 0, 1, 2, 3, 0, 0, 0]
    assert window["priority_weight"].tolist() == [1] * 8
    expected = {
        "validity_mask": "00111000",
        "learning_mask": "00011100",
        MASK: "00011000",
        "is_init": "00100000",
        ("next", "is_init"): "00100000",
        ("next", "done"): "01001000",
        ("next", "truncated"): "01001000",
        ("next", "terminated"): "00000000",
        ("collector", "cut"): "01001000",
    }
    assert {key: flags(window, key) for key in expected} == expected


def test_a_real_end_is_not_a_cut():
    replay = SequenceReplayBuffer(100, length=4)
    replay.extend(episode(2))
    window = window_at(replay, 0)
    assert flags(window, ("next", "terminated")) == flags(window, ("next", "done")) == "0100"
    assert flags(window, ("next", "truncated")) == flags(window, ("collector", "cut")) == "0000"


def test_missing_flags_are_supplied():
    replay = SequenceReplayBuffer(100, burn_in=1, length=3)
    replay.extend(episode(2).exclude("is_init", ("next", "terminated"), ("next", "truncated")))
    replay2 = SequenceReplayBuffer(100, burn_in=1, length=3)
    replay2.extend(episode(2))
    assert (window_at(replay, 0) == window_at(replay2, 0)).all()
    bare = SequenceReplayBuffer(100, length=3)
    bare.extend(TensorDict(x=torch.arange(2), batch_size=[2]))
    assert flags(window_at(bare, 0), ("next", "truncated")) == "010"


@pytest.mark.parametrize("state_keys", [None, "state"])
def test_one_step_episodes_are_all_drawn(state_keys):
    replay = SequenceReplayBuffer(40, burn_in=2, length=4, stride=4, state_keys=state_keys)
    replay.extend(stream(0, 0, 100, 1))
    sample = replay.sample(2000)
    check(sample, 2, thinned=bool(state_keys))
    assert sample["index"].unique().tolist() == list(range(100 - len(replay), 100))


@pytest.mark.parametrize("chunk", [30, 1000])
def test_episode_and_chunk_longer_than_the_ring(chunk):
    replay = SequenceReplayBuffer(100, burn_in=2, length=5, stride=1)
    for part in episode(1000).split(chunk):
        replay.extend(part)
    assert (len(replay), replay.write_count) == (100, 1000)
    sample = replay.sample(3000)
    check(sample, 2)
    assert sample["observation"][:, 2, 2].unique().tolist() == list(range(900, 1000))


@pytest.mark.parametrize("backend", ["pad", "scan"])
@pytest.mark.parametrize("thinned", [False, True])
@pytest.mark.parametrize("kind", [LSTMModule, GRUModule])
def test_stock_rnn_reproduces_the_actor(kind, thinned, backend):
    torch.manual_seed(0)
    rnn = kind(input_size=3, hidden_size=32, in_key="x", out_key="y", recurrent_backend=backend)
    state_keys = [key for key in rnn.in_keys[1:] if key != "is_init"]
    data, rows, state = stream(0, 0, 90, 17), [], {}
    with torch.no_grad():
        for step in data:
            row = step.select("is_init", "collector", *(("next", k) for k in ("done", "terminated")))
            for key in state_keys:
                row[key] = torch.zeros(1, 32) if step["is_init"] else state["next", key]
            rows.append(state := rnn(row.set("x", torch.randn(3))))
    replay = SequenceReplayBuffer(70, burn_in=3, length=4, stride=2, state_keys=state_keys if thinned else None)
    for part in torch.stack(rows).split(7):
        replay.extend(part)
    sample = replay.sample(200)
    valid = sample["validity_mask"]
    assert not valid[:, 0].all()
    with set_recurrent_mode(True), torch.no_grad():
        torch.testing.assert_close(rnn(sample.exclude("y"))["y"][valid], sample["y"][valid])


def test_stock_losses_see_only_real_learning_steps():
    replay = SequenceReplayBuffer(100, burn_in=2, length=4, bootstrap=1)
    data = stream(0, 0, 40, 5)
    replay.extend(data.set("action", data["action"] % 2))
    sample = replay.sample(30).exclude("priority_weight")
    net = QValueActor(torch.nn.Linear(3, 2).double(), action_space="categorical")
    loss = DQNLoss(net, action_space="categorical", delay_value=False)
    real = sample[sample[MASK]].exclude(MASK)
    torch.testing.assert_close(loss(sample)["loss"], loss(real)["loss"])


def test_gae_on_a_window_is_that_of_its_real_steps():
    replay = SequenceReplayBuffer(100, burn_in=2, length=6, stride=1)
    replay.extend(episode(4, done=False))
    critic = TensorDictModule(lambda x: x.sum(-1, True).float(), ["observation"], ["state_value"])
    gae = GAE(gamma=0.9, lmbda=0.8, value_network=critic, deactivate_vmap=True)
    window = gae(window_at(replay, 1))
    torch.testing.assert_close(window["advantage"][1:5], gae(episode(4, done=False))["advantage"])


def test_kept_samples_do_not_change():
    replay = SequenceReplayBuffer(200, length=20, batch_size=32)
    replay.extend(stream(0, 0, 200, 50))
    view = replay.sample()["pixels"][3:5]  # large enough for its memory to be recycled
    copy = view.clone()
    for start in range(200, 1000, 100):
        replay.extend(stream(0, start, 100, 50))
        sample = replay.sample()
        check(sample)
        sample["pixels"].zero_()
        assert sample["next", "pixels"].any()
    assert torch.equal(view, copy)


@pytest.mark.parametrize("chunk", [3, 150])
def test_long_windows_over_interleaved_chunks(chunk):
    replay = SequenceReplayBuffer(500, burn_in=10, length=20)
    for start in range(0, 750, chunk):
        replay.extend(torch.stack([stream(env, start, chunk, 170) for env in range(2)]))
    sample = replay.sample(1000)
    check(sample, 10)
    assert sample["validity_mask"].float().mean() > 0.85


@pytest.mark.parametrize("length", [2, 3, 7, 16])
def test_by_default_every_step_is_learnt_at_least_half_as_often_as_any(length):
    replay = SequenceReplayBuffer(100, burn_in=3, length=length)
    replay.extend(episode(40))
    sample = replay.sample(2000)
    each_window = sample[torch.from_numpy(np.unique(sample["index"][:, 0], return_index=True)[1])]
    counts = each_window["action"][each_window[MASK]].bincount(minlength=40)
    assert (counts.min(), counts.max()) == (1, 2)


def test_seeding():
    def draws(seed, **options):
        replay = SequenceReplayBuffer(500, length=2, batch_size=16, **options)
        replay.extend(stream(0, 0, 500, 50))
        torch.manual_seed(seed)
        return [replay.sample()["index"].tolist() for _ in range(2)]

    assert draws(0) == draws(0) != draws(1)
    first, second = draws(0, generator=torch.Generator().manual_seed(5))
    assert first != second
    assert [first, second] == draws(1, generator=torch.Generator().manual_seed(5))
