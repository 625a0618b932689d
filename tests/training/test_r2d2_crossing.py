"""R2D2Loss on a replay's windows that run through several episodes."""

import gymnasium as gym
import pytest
import torch
from torchrl.data import Unbounded
from torchrl.envs import GymWrapper, TensorDictPrimer, TransformedEnv

from tests.training.test_r2d2 import make_loss
from tests.training.test_r2d2_networks import CORES, WIDTH, around, assert_errors, loop_errors
from tests.training.test_samples import Noise
from torchrl_ext import MultiSyncCollector, R2D2Loss, SequenceReplayBuffer


@pytest.mark.parametrize("name", ["lstm", "cell", "transformer"])
@pytest.mark.parametrize("thinned", [False, True])
def test_windows_that_cross_episodes_in_a_replay_that_evicts(name, thinned):
    def env():
        noise = gym.wrappers.TimeLimit(Noise(), 6)
        primer = TensorDictPrimer(h=Unbounded(WIDTH, dtype=torch.double), default_value=0.5)
        return TransformedEnv(GymWrapper(noise, categorical_action_encoding=True), primer)

    torch.manual_seed(0)
    network, keys = around(*CORES[name][0]()), list(CORES[name][1])
    window = {"burn_in": 6, "length": 8, "bootstrap": 2, "stride": 2, "state_keys": keys if thinned else None}
    replay = SequenceReplayBuffer(80, batch_size=4, cross_episodes=True, **window)
    torch.set_default_dtype(torch.double)
    try:
        with MultiSyncCollector([env] * 2, network, frames_per_batch=40, total_frames=120, backend="inline") as actors:
            actors.set_seed(0)
            for batch in actors:
                replay.extend(batch)
    finally:
        torch.set_default_dtype(torch.float32)
    sample = replay.sample()
    assert sample["is_init"][:, 7:].any()
    R2D2Loss(network, gamma=0, delay_value=False)(sample)
    expected = (sample["chosen_action_value"] - sample["next", "reward"]).abs() * sample["collector", "mask"][..., None]
    torch.testing.assert_close(sample["td_error"], expected)
    loss, target = make_loss(network, gamma=0.9)
    assert_errors(loss, sample, loop_errors(sample, network, target, keys, 2))
