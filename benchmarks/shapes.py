"""MultiSyncCollector beside TorchRL's on shapes other than the headline ones. None may be slower.

Unless its name says otherwise, a row has 2 workers of 8 CartPoles, 128 steps a row and an MLP policy.
In the weights rows the policy has 10 million parameters, which change and are sent after each batch.
Stock's workers read them in place, even half-updated; stock-atomic sends whole versions, as ours does.
"""

from functools import partial

import gymnasium as gym
import numpy as np
import torch
from tensordict.nn import TensorDictModule, TensorDictSequential
from torch import nn
from torchrl.envs import Compose, InitTracker, TransformedEnv
from torchrl.modules import LSTMModule
from torchrl.weight_update import SharedMemWeightSyncScheme

from benchmarks.harness import interleave, iterating, parse_options, report
from benchmarks.workloads import Actor, Drift, as_policy, cartpole, cnn, mlp, wrapped

WORKERS = 2


def dict_cartpole():
    box = gym.spaces.Box(-np.inf, np.inf, (2,))
    space = gym.spaces.Dict(cart=box, pole=box)
    return gym.wrappers.TransformObservation(cartpole(), lambda x: {"cart": x[:2], "pole": x[2:]}, space)


def pixel_cartpole():
    """CartPole with an 84×84 colour image that costs next to nothing to draw, so that copies show."""
    space = gym.spaces.Box(0, 255, (3, 84, 84), np.uint8)
    draw = lambda x: np.full(space.shape, int(abs(x[0]) * 50), np.uint8)  # noqa: E731
    return gym.wrappers.TransformObservation(cartpole(), draw, space)


class Joined(Actor):
    def forward(self, cart, pole):
        return super().forward(torch.cat([cart, pole], -1))


def primed(make, primer):
    return TransformedEnv(make(), Compose(InitTracker(), primer.clone()))


def send_weights(policy, collector):
    with torch.no_grad():
        for parameter in policy.parameters():
            parameter.view(-1)[0] += 1e-6
    collector.update_policy_weights_()


def pair(policy=None, make=cartpole, envs=8, steps=128, stock_make=None, ours_make=None, **kwargs):
    """Both contenders. By default ours steps `envs` copies of a gymnasium env, and stock a vector env."""
    kwargs |= {"policy": policy or as_policy(Actor(mlp(4, 2))), "frames_per_batch": WORKERS * envs * steps}
    layout = {} if ours_make else {"envs_per_worker": envs}
    ours, stock = ours_make or partial(wrapped, make), stock_make or partial(wrapped, make, envs)
    return {
        "ours": partial(iterating, "ours.MultiSyncCollector", [ours] * WORKERS, **layout, **kwargs),
        "stock": partial(iterating, "stock.MultiSyncCollector", [stock] * WORKERS, **kwargs),
    }


def multi_agent():
    actor = Actor(mlp(4, 4), discrete=False)
    make = partial(Drift, envs=8, agents=4)
    policy = TensorDictModule(actor, [("agents", "observation")], [("agents", "action")])
    return pair(policy, stock_make=make, ours_make=make)


def recurrent(envs):
    lstm = LSTMModule(4, 256, in_key="observation", out_key="memory")
    policy = TensorDictSequential(lstm, TensorDictModule(Actor(nn.Linear(256, 2)), ["memory"], ["action"]))
    stock_make = partial(primed, partial(wrapped, cartpole, envs), lstm.make_tensordict_primer())
    return pair(policy, envs=envs, stock_make=stock_make)


def large_weights(steps):
    policy = as_policy(Actor(mlp(4, 2, width=3160)))
    both = pair(policy, steps=steps, between=partial(send_weights, policy))
    atomic = partial(both["stock"], weight_sync_schemes={"policy": SharedMemWeightSyncScheme(atomic=True)})
    return {**both, "stock-atomic": atomic}


ROWS = {
    "steps-1": partial(pair, steps=1),
    "steps-1-envs-1": partial(pair, steps=1, envs=1),
    "steps-2048": partial(pair, steps=2048, warm_batches=1),
    "envs-1": partial(pair, envs=1),
    "envs-64": partial(pair, envs=64),
    "dict": lambda: pair(TensorDictModule(Joined(mlp(4, 2)), ["cart", "pole"], ["action"]), dict_cartpole),
    "multi-agent": multi_agent,
    "pixels": lambda: pair(as_policy(Actor(cnn(3, 2))), pixel_cartpole),
    "lstm": partial(recurrent, envs=8),
    "lstm-envs-1": partial(recurrent, envs=1),
    "weights-steps-32": partial(large_weights, steps=32),
    "weights-steps-1": partial(large_weights, steps=1),
    "compile": partial(pair, compile_policy=True, warm_batches=4),
}


def main():
    options = parse_options(__doc__, ROWS, ["ours", "stock", "stock-atomic"], seconds=0.6, repeats=3)
    for row in options.rows:
        report(row, interleave(ROWS[row](), options), [("ours", "stock", 1), ("ours", "stock-atomic", None)])


if __name__ == "__main__":
    main()
