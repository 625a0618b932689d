"""Full windows that run through an env's episodes, as Dreamer wants them."""

import pytest
import torch
from tensordict.nn import TensorDictModule
from torchrl.modules import LSTMModule, set_recurrent_mode
from torchrl.objectives import DreamerV3ModelLoss

from tests.replay.collected import SCENARIOS, Corridor, collected, streams
from tests.replay.streams import check_crossing, episode, faults, frequencies, stream
from torchrl_ext import MultiSyncCollector, SequenceReplayBuffer

LENGTH = 12


class WorldModel(torch.nn.Module):
    """A recurrent model, whose memory starts afresh with each episode."""

    def __init__(self):
        super().__init__()
        self.cell, self.heads = torch.nn.GRUCell(2, 8), torch.nn.Linear(8, 4 + 4 + 3 + 15 + 1)

    def forward(self, observation, action, is_init):
        inputs, memory, beliefs = torch.cat([observation[..., 2:], action], -1), torch.zeros(len(action), 8), []
        for time in range(action.shape[1]):
            beliefs.append(memory := self.cell(inputs[:, time], memory * ~is_init[:, time]))
        prior, posterior, *others = self.heads(torch.stack(beliefs, 1)).split([4, 4, 3, 15, 1], -1)
        return prior.unflatten(-1, (2, 2)), posterior.unflatten(-1, (2, 2)), *others


@pytest.mark.parametrize("size", [1000, 70])
@pytest.mark.parametrize("scenario", SCENARIOS)
def test_dreamers_loss_is_that_of_a_plain_loops_windows(scenario, size):
    torch.manual_seed(0)
    replay, batches = SequenceReplayBuffer(size, length=LENGTH, cross_episodes=True), collected(scenario)
    for batch in batches:
        replay.extend(batch)
    plain = {}
    for steps in streams(batches, size):
        steps = torch.stack(steps)
        steps["is_init"] = steps["observation"][:, 2:] == 0
        for start in range(len(steps) - LENGTH + 1):
            plain[tuple(steps["observation"][start].tolist())] = steps[start : start + LENGTH]
    sample = replay.sample(4000)
    firsts = [tuple(first) for first in sample["observation"][:, 0].tolist()]
    assert set(firsts) == set(plain) and sample["collector", "mask"].all()

    sample = sample[[firsts.index(first) for first in plain]]
    expected = torch.stack(list(plain.values()))
    flags = [("next", name) for name in ("observation", "reward", "done", "terminated", "truncated")]
    assert all(torch.equal(sample[key], expected[key]) for key in ("action", "is_init", *flags))
    outputs = ("prior_logits", "posterior_logits", "reco_pixels", "reward_logits", "continue_pred")
    model = TensorDictModule(WorldModel(), ["observation", "action", "is_init"], [("next", key) for key in outputs])
    loss = DreamerV3ModelLoss(model, num_reward_bins=15, lambda_continue=1.0, free_bits=0.0)
    loss.set_keys(pixels="observation")
    torch.testing.assert_close(loss(sample)[0].to_dict(), loss(expected.exclude("collector"))[0].to_dict())


def test_workers_that_run_free_keep_their_envs_apart():
    replay = SequenceReplayBuffer(500, length=LENGTH, cross_episodes=True)
    options = {"frames_per_batch": 20, "total_frames": 400, "envs_per_worker": 2, "replay_buffer": replay}
    with MultiSyncCollector([Corridor] * 2, **options) as collector:
        for _ in collector:
            pass
    seen = replay.sample(8000)["observation"]
    assert (seen[..., 0] == seen[:, :1, 0]).all() and len(seen[:, 0].unique(dim=0)) == 400 - 4 * (LENGTH - 1)


@pytest.mark.parametrize("chunk", [1, 5, 40])
@pytest.mark.parametrize("drop", [(), ("collector", "is_init")])
def test_burn_in_and_bootstrap_are_real_too(drop, chunk):
    replay = SequenceReplayBuffer(50, burn_in=3, length=4, bootstrap=2, stride=2, cross_episodes=True)
    for start in range(0, 40, chunk):
        replay.extend(torch.stack([stream(env, start, chunk, 5) for env in range(2)]).exclude(*drop))
        assert faults(replay) == []
    sample, held = replay.sample(1000), replay["observation"].long().tolist()
    check_crossing(sample, 5)
    times = {(env, 5 * number + step) for env, number, step in held}
    expected = {(env, time) for env, time in times if not time % 2 and {(env, time - 3), (env, time + 5)} <= times}
    assert {(env, 5 * number + step) for env, number, step in sample["observation"][:, 3].long().tolist()} == expected


def test_a_window_gets_the_actors_errors_once_it_is_full():
    replay = SequenceReplayBuffer(20, length=3, stride=3, alpha=1, eta=1, cross_episodes=True, batch_size=1)
    for time, step in enumerate(stream(0, 0, 7, 2).set("td_error", torch.tensor([1.0, 1, 1, 1, 1, 3, 9]))):
        assert replay.can_sample() == (time >= 3)
        if time == 2:
            with pytest.raises(RuntimeError, match="need 3 consecutive"):
                replay.sample()
        replay.add(step)
    assert frequencies(replay) == pytest.approx([0.25, 0, 0, 0.75], abs=0.02)


def test_a_stock_rnn_restarts_from_each_episodes_own_state():
    rnn, rows, state = LSTMModule(input_size=3, hidden_size=32, in_key="x", out_key="y"), [], {}
    with torch.no_grad():
        for step in stream(0, 0, 60, 7):
            row = step.select("is_init", "collector", ("next", "done")).set("x", torch.randn(3))
            for key in rnn.in_keys[1:3]:
                row[key] = torch.zeros(1, 32) if step["is_init"] else state["next", key]
            rows.append(state := rnn(row))
        replay = SequenceReplayBuffer(
            50, burn_in=2, length=9, stride=3, cross_episodes=True, state_keys=rnn.in_keys[1:3]
        )
        replay.extend(torch.stack(rows))
        sample = replay.sample(50)
        with set_recurrent_mode(True):
            torch.testing.assert_close(rnn(sample.exclude("y"))["y"], sample["y"])


def test_flattened_envs_are_refused_unless_they_are_named():
    batches = [torch.stack([stream(env, start, 3, 6) for env in range(2)]) for start in range(0, 18, 3)]
    replay, named = (SequenceReplayBuffer(100, length=18, cross_episodes=True) for _ in range(2))
    replay.extend(batches[0].reshape(-1))
    with pytest.raises(ValueError, match="several envs.*env_id"):
        replay.extend(batches[1].reshape(-1))
    for batch in batches:
        named.extend(batch.clone().set("env_id", batch["observation"][..., 0]).reshape(-1))
    check_crossing(named.sample(10), 6)
    assert len(replay) == 6


def test_with_the_keys_of_dreamers_recipe_is_init_shows_a_truncation():
    replay, moved = (SequenceReplayBuffer(100, length=10, cross_episodes=True) for _ in range(2))
    for start in range(0, 12, 2):
        batch = torch.stack([stream(env, start, 2, 4) for env in range(2)])
        batch["next", "terminated"][:] = False
        replay.extend(
            batch.select("is_init", ("next", "observation"), ("next", "terminated"), ("collector", "traj_ids"))
        )
    moved.extend(replay[:])
    for sample in (replay.sample(200), moved.sample(200)):
        env, number, step = sample["next", "observation"].long().unbind(-1)
        assert (
            (env == env[:, :1]).all() and ((4 * number + step).diff() == 1).all() and len(sample["index"].unique()) == 6
        )
        assert torch.equal(sample["next", "truncated"][:, :-1, 0], step[:, :-1] == 4)


def test_an_abandoned_episode_ends_the_run():
    replay = SequenceReplayBuffer(100, length=4, cross_episodes=True)
    replay.extend(torch.cat([episode(3), episode(2, number=1, done=False), episode(2, number=2), episode(2, number=3)]))
    assert replay.sample(200)["index"].unique().tolist() == [0, 1, 5]
