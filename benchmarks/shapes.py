"""MultiSyncCollector beside TorchRL's on shapes other than the headline ones.

Unless its name says otherwise, a row has 2 workers of 8 CartPoles, 128 steps a row and the categorical policy.
plain is a network with no distribution object; envbase, an EnvBase written in torch, under a squashed policy;
transforms, CartPole under ObservationNorm, StepCounter, InitTracker and RewardSum.
In the weights rows the policy has 10 million parameters, which change and are sent after each batch.
Stock's workers read them in place, even half-updated; stock-atomic sends whole versions, as ours does.
"""

from functools import partial

import gymnasium as gym
import numpy as np
import torch
from torch import nn
from torchrl.modules import get_primers_from_module
from torchrl.weight_update import SharedMemWeightSyncScheme

from benchmarks.envs import Drift, cartpole, primed, transformed, wrapped
from benchmarks.harness import change_weights, interleave, multi_sync, parse_options, report
from benchmarks.policies import categorical, categorical_actor, cnn, mlp, plain, recurrent, squashed_actor


def dict_cartpole():
    box = gym.spaces.Box(-np.inf, np.inf, (2,))
    space = gym.spaces.Dict(cart=box, pole=box)
    return gym.wrappers.TransformObservation(cartpole(), lambda x: {"cart": x[:2], "pole": x[2:]}, space)


def pixel_cartpole():
    """CartPole with an 84×84 colour image that costs next to nothing to draw, so that copies show."""
    space = gym.spaces.Box(0, 255, (3, 84, 84), np.uint8)
    draw = lambda x: np.full(space.shape, int(abs(x[0]) * 50), np.uint8)  # noqa: E731
    return gym.wrappers.TransformObservation(cartpole(), draw, space)


class Joined(nn.Module):
    def __init__(self):
        super().__init__()
        self.network = mlp(4, 2)

    def forward(self, cart, pole):
        return self.network(torch.cat([cart, pole], -1))


def pair(make_policy=categorical, make=cartpole, envs=8, **kwargs):
    """Both contenders on a gymnasium env. Ours steps `envs` copies of it, and stock a vector env."""
    return {
        "ours": multi_sync("ours", partial(wrapped, make), make_policy, envs, envs_per_worker=envs, **kwargs),
        "stock": multi_sync("stock", partial(wrapped, make, envs), make_policy, envs, **kwargs),
    }


def same_env(make, make_policy, envs, **kwargs):
    """Both contenders on a TorchRL env that holds `envs` envs."""
    return {source: multi_sync(source, make, make_policy, envs, **kwargs) for source in ("ours", "stock")}


def drift(envs, agents=0):
    group = ("agents",) if agents else ()
    return same_env(partial(Drift, envs, agents), lambda: squashed_actor(mlp(4, 4), 4, group), envs)


def under_transforms(envs):
    return same_env(partial(transformed, partial(wrapped, cartpole, envs)), categorical, envs, transforms=True)


def large_lstm(envs):
    make_policy = partial(recurrent, width=256)
    make = partial(primed, partial(wrapped, cartpole, envs), get_primers_from_module(make_policy()))
    return same_env(make, make_policy, envs, transforms=True)


def large_weights(steps):
    between = partial(change_weights, values=1)  # Changing all would take as long as a short batch does.
    both = pair(partial(categorical, width=3160), steps=steps, between=between)
    atomic = partial(both["stock"], weight_sync_schemes={"policy": SharedMemWeightSyncScheme(atomic=True)})
    return {**both, "stock-atomic": atomic}


ROWS = {
    "steps-1": partial(pair, steps=1),
    "steps-1-envs-1": partial(pair, steps=1, envs=1),
    "steps-2048": partial(pair, steps=2048),
    "envs-1": partial(pair, envs=1),
    "envs-64": partial(pair, envs=64),
    "plain": partial(pair, plain),
    "plain-envs-1": partial(pair, plain, envs=1),
    "transforms": partial(under_transforms, envs=8),
    "transforms-envs-1": partial(under_transforms, envs=1),
    "envbase": partial(drift, envs=8),
    "envbase-envs-1": partial(drift, envs=1),
    "multi-agent": partial(drift, envs=8, agents=4),
    "dict": partial(pair, lambda: categorical_actor(Joined(), ["cart", "pole"]), dict_cartpole),
    "pixels": partial(pair, lambda: categorical_actor(cnn(3, 2)), pixel_cartpole),
    "lstm": partial(large_lstm, envs=8),
    "lstm-envs-1": partial(large_lstm, envs=1),
    "weights-steps-32": partial(large_weights, steps=32),
    "weights-steps-1": partial(large_weights, steps=1),
    "compile": partial(pair, compile_policy=True),
}


def main():
    options = parse_options(__doc__, ROWS, ["ours", "stock", "stock-atomic"], seconds=0.6, repeats=3)
    for row in options.rows:
        report(row, interleave(ROWS[row](), options), [("ours", "stock"), ("ours", "stock-atomic")])


if __name__ == "__main__":
    main()
