"""The drawn distribution, the weights, and updates that are late or wrong."""

import numpy as np
import pytest
import torch
from torchrl.data.replay_buffers.scheduler import LinearScheduler

from tests.replay.streams import MASK, episode, faults, frequencies, stream, with_log
from torchrl_ext import SequenceReplayBuffer


def filled(steps, size=None, **options):
    replay = SequenceReplayBuffer(size or steps, **{"length": 1, "alpha": 1.0, **options})
    replay.extend(episode(steps).select("action", "collector"))
    return replay


def weights(replay):
    return with_log(replay, lambda log: log.tree.leaves[np.arange(log.counters.tail, log.counters.head) % log.size])


@pytest.mark.parametrize("alpha", [0, 0.5, 1.5])
def test_the_distribution(alpha):
    torch.manual_seed(0)
    replay, priorities = filled(1100, alpha=alpha), 0.5 + torch.rand(1100) * torch.arange(1100) / 200
    replay.update_priority(torch.arange(1100), priorities)
    expected = (priorities**alpha / (priorities**alpha).sum()).numpy()
    chi_square = 200_000 * ((frequencies(replay, 200_000) - expected) ** 2 / expected).sum()
    assert abs(chi_square - 1099) < 4 * (2 * 1099) ** 0.5


def test_importance_weights_follow_beta():
    replay = filled(10, alpha=0.5, beta=0.4)
    replay.update_priority(list(range(10)), np.arange(1, 11))
    scheduler = LinearScheduler(replay, "beta", 1.0, 2)
    for beta in (0.4, 0.7, 1.0):
        sample, info = replay.sample(50, return_info=True)
        expected = (sample["index"] + 1.0) ** (-0.5 * beta)
        torch.testing.assert_close(sample["priority_weight"], expected / expected.max())
        assert torch.equal(info["index"], sample["index"][:, 0])
        scheduler.step()


@pytest.mark.parametrize("trailing", [(), (1,), (3,)])
def test_errors_are_mixed_over_real_learning_steps(trailing):
    replay = filled(10, burn_in=2, length=4, bootstrap=1, stride=4, eta=0.75)
    sample = replay.sample(100)
    errors = torch.where(sample[MASK], sample["action"].float(), torch.nan)
    sample["td_error"] = errors.reshape(100, 7, *[1] * len(trailing)).expand(100, 7, *trailing).requires_grad_()
    replay.update_tensordict_priority(sample)
    np.testing.assert_allclose(weights(replay), [2.625, 0, 0, 0, 6.625, 0, 0, 0, 8.875, 0])
    with pytest.raises(KeyError, match="td_error"):
        replay.update_tensordict_priority(replay.sample(2))
    with pytest.raises(ValueError, match="index"):
        replay.update_tensordict_priority(sample.reshape(-1))


def test_new_windows_get_the_highest_priority():
    replay = filled(3, 10)
    replay.update_priority(torch.arange(3), torch.tensor([[2.0], [7.0], [0.5]]))
    replay.extend(episode(2, 1).select("action", "collector"))
    assert weights(replay).tolist() == [2, 7, 0.5, 7, 7]


@pytest.mark.parametrize("chunk", [1, 3, 10])
def test_the_actor_may_supply_errors(chunk):
    replay = SequenceReplayBuffer(20, length=4, stride=2, alpha=2, eta=0.5)
    errors = torch.rand(10)
    for part in episode(10).set("td_error", errors).split(chunk):
        replay.extend(part)
    expected = [float(errors[i : i + 4].max() + errors[i : i + 4].mean()) / 2 for i in range(0, 10, 2)]
    np.testing.assert_allclose(weights(replay)[::2], np.square(expected), rtol=1e-5)
    with pytest.raises(ValueError, match="td_error"):
        replay.extend(episode(10).set("td_error", errors * torch.inf))
    assert replay.write_count == 10


@pytest.mark.parametrize("bad", [float("nan"), float("inf"), -1.0, 1e300])
def test_a_bad_priority_changes_nothing(bad):
    replay = filled(3)
    with pytest.raises(ValueError, match="finite"):
        replay.update_priority([0, 1], [5.0, bad])
    sample = replay.sample(4)
    with pytest.raises(ValueError, match="td_error"):
        replay.update_tensordict_priority(sample.set("td_error", torch.full((4, 1), bad, dtype=torch.double)))
    with pytest.raises(ValueError, match="one priority"):
        replay.update_priority([0, 1], [1, 2, 3])
    assert weights(replay).tolist() == [1, 1, 1]


def test_zero_priorities():
    replay = filled(100, 1000, alpha=0.6)
    replay.update_priority(torch.arange(50), 0)
    sample = replay.sample(1000)
    assert sample["index"].min() >= 50 and (sample["priority_weight"] == 1).all()
    replay.update_priority(torch.arange(100), 0)
    sample = replay.sample(3000)
    assert sample["index"].unique().tolist() == list(range(100)) and (sample["priority_weight"] == 1).all()


def test_a_million_updates_do_not_drift():
    replay, rng = filled(1500, 40_000), np.random.default_rng(0)
    for _ in range(1000):
        replay.update_priority(rng.integers(1500, size=1000), 10 ** rng.uniform(-10, 20, 1000))
    replay.update_priority(np.arange(1500), 1e-6)
    assert faults(replay) == []
    shares = frequencies(replay)
    assert len(shares) <= 1500 and shares.max() < 3 / 1500


def test_a_late_update_is_dropped():
    replay = SequenceReplayBuffer(10, length=2, alpha=1)
    replay.extend(stream(0, 0, 10, 100))
    late = replay.sample(20)["index"]
    replay.extend(stream(0, 10, 10, 100))
    replay.update_priority(late, torch.full((20,), 99.0))
    replay.load_state_dict(replay.state_dict())  # nor does going back to a copy give out an id again
    replay.update_priority(torch.arange(20), 99.0)
    assert weights(replay).tolist() == [1] * 10


def test_what_is_left_of_a_window_keeps_its_priority():
    replay = filled(8, length=4, stride=4)
    replay.update_priority([0, 4], [3.0, 5.0])
    replay.extend(episode(2, 1).select("action", "collector"))
    assert weights(replay).tolist() == [3, 0, 5, 0, 0, 0, 5, 0]
