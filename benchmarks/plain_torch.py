"""The policies again without TorchRL, for the peers. Each is made from a TorchRL policy, and shares its layers.

`forward(observation, noise, *state)` returns the action, its log-probability or value, and the next state.
`noise(rng, shape)` draws for many steps at once, which is cheaper than drawing in each.
"""

import math

import numpy as np
from torch import nn


class Categorical(nn.Module):
    state_sizes = ()

    def __init__(self, policy):
        super().__init__()
        self.network = policy[0].module

    def noise(self, rng, shape):
        return rng.gumbel(size=(*shape, self.network[-1].out_features)).astype(np.float32)

    def forward(self, observation, noise):
        logits = self.network(observation)
        action = (logits + noise).argmax(-1)
        return action, logits.log_softmax(-1).gather(-1, action[:, None])


class Squashed(nn.Module):
    state_sizes = ()

    def __init__(self, policy):
        super().__init__()
        self.network, add_scale = policy[0].module
        self.log_scale = add_scale.state_independent_scale

    def noise(self, rng, shape):
        return rng.standard_normal((*shape, len(self.log_scale)), np.float32)

    def forward(self, observation, noise):
        action = (self.network(observation) + self.log_scale.exp() * noise).tanh()
        slope = 1 + 1e-6 - action * action
        return action, (-0.5 * noise * noise - (self.log_scale + math.log(2 * math.pi) / 2) - slope.log()).sum(-1)


class Recurrent(nn.Module):
    def __init__(self, policy):
        super().__init__()
        self.body, self.head, lstm = policy[0].module, policy[2].module, policy[1].lstm
        self.cell = nn.LSTMCell(lstm.input_size, lstm.hidden_size)  # Faster than nn.LSTM for a single step.
        self.cell.weight_ih, self.cell.weight_hh, self.cell.bias_ih, self.cell.bias_hh = lstm.all_weights[0]
        self.state_sizes = (lstm.hidden_size,) * 2
        self.epsilon = float(policy[-1].eps)

    def noise(self, rng, shape):
        """Adding this to the values makes a random action the best, in the steps that explore."""
        actions = self.head[-1].out_features
        explores = rng.random((*shape, 1)) < self.epsilon
        return (np.eye(actions, dtype=np.float32) * 1e9)[rng.integers(actions, size=shape)] * explores

    def forward(self, observation, noise, hidden, cell):
        hidden, cell = self.cell(self.body(observation), (hidden, cell))
        values = self.head(hidden)
        return (values + noise).argmax(-1), values, hidden, cell
