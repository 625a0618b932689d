"""MultiSyncCollector beside TorchRL's on shapes other than the headline ones.

Unless its name says otherwise, a row has 2 workers of 8 CartPoles, 128 steps a row and the categorical policy.
plain is a network with no distribution object; envbase, an EnvBase written in torch, under a squashed policy;
transforms, CartPole under ObservationNorm, StepCounter, InitTracker and RewardSum; own-transform, under a user's.
nested has 24 keys in 4 groups, and large 65,536 floats. pendulum is a batch of 1,024 of TorchRL's PendulumEnv.
multi-agent-mlp has a network for each of 4 agents, and sums their rewards in a transform.
serial and parallel are a SerialEnv of 8 and a ParallelEnv of 2 GymEnvs with a StepCounter each.
Rows named single time Collector instead, on one such env.
In the weights rows the policy has 10 million parameters, which change and are sent after each batch.
Stock's workers read them in place, even half-updated; stock-atomic sends whole versions, as ours does.
"""

from functools import partial

import gymnasium as gym
import numpy as np
import torch
from tensordict.nn import TensorDictModule, TensorDictSequential
from torch import nn
from torchrl.envs import Compose, ParallelEnv, RewardSum, SerialEnv, StepCounter, TransformedEnv
from torchrl.modules import MultiAgentMLP, get_primers_from_module
from torchrl.weight_update import SharedMemWeightSyncScheme

from benchmarks.envs import Drift, Penalty, Pendulums, cartpole, counted_cartpole, primed, transformed, wrapped
from benchmarks.harness import (
    STEPS,
    WARM_STEPS,
    change_weights,
    interleave,
    iterating,
    multi_sync,
    parse_options,
    report,
)
from benchmarks.policies import categorical, categorical_actor, cnn, mlp, plain, recurrent, squashed_actor


def dict_cartpole():
    box = gym.spaces.Box(-np.inf, np.inf, (2,))
    space = gym.spaces.Dict(cart=box, pole=box)
    return gym.wrappers.TransformObservation(cartpole(), lambda x: {"cart": x[:2], "pole": x[2:]}, space)


NESTED = [(group, name) for group in "abcd" for name in "uvwxyz"]


def nested_cartpole():
    def nested(value, kind=dict):
        return kind({group: kind(dict.fromkeys("uvwxyz", value)) for group in "abcd"})

    env = cartpole()
    return gym.wrappers.TransformObservation(env, nested, nested(env.observation_space, gym.spaces.Dict))


def large_cartpole():
    """Under a policy that reads 4 of the values, so that copies show."""
    space = gym.spaces.Box(-np.inf, np.inf, (1 << 16,))
    return gym.wrappers.TransformObservation(cartpole(), lambda x: np.pad(x, (0, space.shape[0] - 4)), space)


def pixel_cartpole():
    """CartPole with an 84×84 colour image that costs next to nothing to draw, so that copies show."""
    space = gym.spaces.Box(0, 255, (3, 84, 84), np.uint8)
    draw = lambda x: np.full(space.shape, int(abs(x[0]) * 50), np.uint8)  # noqa: E731
    return gym.wrappers.TransformObservation(cartpole(), draw, space)


class Joined(nn.Module):
    def __init__(self, inputs):
        super().__init__()
        self.network = mlp(inputs, 2)

    def forward(self, *parts):
        return self.network(torch.cat(parts, -1))


class First(nn.Module):
    def forward(self, observation):
        return observation[..., :4]


class Stacked(nn.Module):
    def forward(self, *parts):
        return torch.stack(parts, -1)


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


def single(make, make_policy, envs):
    """Both `Collector`s on a TorchRL env that holds `envs` envs."""
    keywords = {"frames_per_batch": envs * STEPS, "warm_frames": envs * WARM_STEPS}
    return {own: partial(iterating, f"{own}.Collector", make, make_policy, **keywords) for own in ("ours", "stock")}


def team():
    return TransformedEnv(Drift(8, 4), RewardSum([("agents", "reward")], [("agents", "episode_reward")]))


def team_policy():
    network = MultiAgentMLP(4, 4, 4, centralized=False, share_params=False, depth=2, num_cells=64)
    return squashed_actor(network, 4, ("agents",))


def pendulums():
    return TransformedEnv(Pendulums(1024), StepCounter(200))


def pendulum_policy():
    stacked = TensorDictModule(Stacked(), ["th", "thdot"], ["observation"])
    return TensorDictSequential(stacked, squashed_actor(mlp(2, 1), 1))


def penalised():
    return TransformedEnv(wrapped(cartpole, 8), Compose(Penalty(), StepCounter()))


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
    "envs-512": partial(pair, envs=512, steps=16),
    "plain": partial(pair, plain),
    "plain-envs-1": partial(pair, plain, envs=1),
    "transforms": partial(under_transforms, envs=8),
    "transforms-envs-1": partial(under_transforms, envs=1),
    "envbase": partial(drift, envs=8),
    "envbase-envs-1": partial(drift, envs=1),
    "multi-agent": partial(drift, envs=8, agents=4),
    "multi-agent-mlp": partial(same_env, team, team_policy, 8),
    "pendulum": partial(same_env, pendulums, pendulum_policy, 1024, steps=32),
    "own-transform": partial(same_env, penalised, categorical, 8, transforms=True),
    "serial": partial(same_env, partial(SerialEnv, 8, counted_cartpole), categorical, 8, transforms=True),
    "single-serial": partial(single, partial(SerialEnv, 8, counted_cartpole), categorical, 8),
    "single-parallel": partial(single, partial(ParallelEnv, 2, counted_cartpole), categorical, 2),
    "nested": partial(pair, lambda: categorical_actor(Joined(96), NESTED), nested_cartpole),
    "large": partial(pair, lambda: categorical_actor(nn.Sequential(First(), mlp(4, 2))), large_cartpole, steps=32),
    "dict": partial(pair, lambda: categorical_actor(Joined(4), ["cart", "pole"]), dict_cartpole),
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
