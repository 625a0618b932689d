"""Losses on real samples: an actor's episodes, written to a SequenceReplayBuffer in chunks."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from tensordict.nn import TensorDictModule, TensorDictSequential
from torchrl.collectors import Collector
from torchrl.envs import GymWrapper
from torchrl.objectives import DQNLoss

from tests.training.test_r2d2 import (
    ACTIONS,
    OBS,
    STATES,
    assert_matches,
    loop_errors,
    make_loss,
    make_network,
)
from torchrl_ext import R2D2Loss, SequenceReplayBuffer
from torchrl_ext.batch import MASK

WINDOW = {"burn_in": 3, "length": 4, "bootstrap": 2, "batch_size": 24}


class Noise(gym.Env):
    """Random observations and rewards, in episodes that terminate or are truncated at random."""

    observation_space = gym.spaces.Box(-np.inf, np.inf, (OBS,), np.float64)
    action_space = gym.spaces.Discrete(ACTIONS)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.np_random.normal(size=OBS), {}

    def step(self, action):
        luck = self.np_random.random()
        return self.np_random.normal(size=OBS), self.np_random.normal(), luck < 0.06, luck > 0.94, {}


def collect(network, **kwargs):
    """A filled replay, and the steps in it."""
    torch.set_default_dtype(torch.float64)
    try:
        env = GymWrapper(Noise(), categorical_action_encoding=True)
        env.set_seed(0)
        options = {"frames_per_batch": 10, "total_frames": 80, "auto_register_policy_transforms": True}
        batches = [batch.clone() for batch in Collector(env, network, **options)]
    finally:
        torch.set_default_dtype(torch.float32)
    replay = SequenceReplayBuffer(200, generator=torch.Generator().manual_seed(0), **WINDOW, **kwargs)
    for batch in batches:
        replay.extend(batch)
    return replay, torch.cat(batches)


@pytest.mark.parametrize("core", ["lstm", "gru"])
@pytest.mark.parametrize("state", ["per_step", "thinned", "zero"])
def test_r2d2_equals_the_loop(core, state):
    network = make_network(core)
    replay, _ = collect(network, alpha=0.9, stride=2, state_keys=STATES[core] if state == "thinned" else None)
    loss, target = make_loss(network, gamma=0.9, n_step=3, stored_state=state != "zero")
    for _ in range(2):
        sample = replay.sample()
        assert not sample["validity_mask"][:, 0].all() and not sample["validity_mask"][:, -1].all()
        errors = loop_errors(sample, network, target, core, gamma=0.9, n_step=3, zero_state=state == "zero")
        assert_matches(loss, sample, errors)
        replay.update_tensordict_priority(sample)


@pytest.mark.parametrize("core", ["lstm", "gru"])
@pytest.mark.parametrize("thinned", [False, True])
def test_with_the_actors_weights_the_errors_are_the_actors_own(core, thinned):
    network = make_network(core)
    replay, steps = collect(network, stride=2, state_keys=STATES[core] if thinned else None)
    sample = replay.sample()
    R2D2Loss(network, gamma=0.5, n_step=1, delay_value=False)(sample)
    values, checked = steps["chosen_action_value"], 0
    for step in sample[sample[MASK]].unbind(0):
        t = (steps["observation"] == step["observation"]).all(-1).nonzero().item()
        if steps["next", "terminated"][t]:
            after = 0
        elif steps["next", "done"][t] or t + 1 == len(steps):
            continue
        else:
            after = values[t + 1]
        torch.testing.assert_close(step["td_error"], (step["next", "reward"] + 0.5 * after - values[t]).abs())
        checked += 1
    assert checked > 40


def test_errors_become_priorities():
    network = make_network("gru")
    replay, _ = collect(network, stride=4, alpha=1, beta=1, eta=0.9)
    loss = R2D2Loss(network, delay_value=False)
    first = replay.sample(512)
    loss(first)
    replay.update_tensordict_priority(first)
    sample = replay.sample(64)
    loss(sample)
    errors = sample["td_error"].squeeze(-1)
    priorities = 0.9 * errors.amax(1) + 0.1 * errors.sum(1) / sample[MASK].sum(1)
    product = priorities * sample["priority_weight"][:, 0]
    assert priorities.std() > 0.1
    torch.testing.assert_close(product, product[:1].expand(64), rtol=1e-3, atol=0)


def test_a_stock_loss_leaves_padding_and_burn_in_out_unasked():
    network = make_network("none")
    explore = TensorDictModule(lambda action: torch.randint_like(action, ACTIONS), ["action"], ["action"])
    replay, _ = collect(TensorDictSequential(network, explore))
    sample = replay.sample()
    learned = sample[sample["validity_mask"] & sample["learning_mask"]].exclude("collector")
    assert 0 < len(learned) < sample["validity_mask"].sum() < sample.numel()
    loss = DQNLoss(network, action_space="categorical", delay_value=False)
    torch.testing.assert_close(loss(sample)["loss"], loss(learned)["loss"])
