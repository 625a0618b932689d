"""
Prioritized n-step DQN on pixels
================================

TorchRL's own `DQNLoss` learns MinAtar's Breakout, a 10×10 version of the Atari game. The replay sums the rewards of
three steps when it is sampled, and never across the end of an episode or from one env into another.

    python tutorials/05_dqn.py
"""

import argparse
import statistics
import time
from pathlib import Path

import gymnasium as gym
import matplotlib.pyplot as plt
import torch
from minatar.gym import BaseEnv
from tensordict.nn import TensorDictModule, TensorDictSequential
from torch import nn
from torchrl.data import Categorical
from torchrl.modules import EGreedyModule, QValueModule
from torchrl.objectives import DQNLoss, SoftUpdate
from tqdm import tqdm

from torchrl_ext import Collector, TransitionReplayBuffer

GAMMA, ENVS, FRAMES_PER_UPDATE = 0.99, 16, 16
ACTIONS = Categorical(3)

# %%
# The env and the network
# -----------------------
# An observation is four planes of bools: the paddle, the ball, its trail and the bricks.


def make_env():
    return gym.wrappers.TimeLimit(BaseEnv("breakout", use_minimal_action_set=True), 2000)


class Planes(nn.Module):
    def forward(self, observation):
        return observation.movedim(-1, -3).float()


def make_network():
    layers = nn.Sequential(
        *(Planes(), nn.Conv2d(4, 16, 3), nn.ReLU(), nn.Flatten(-3)),
        *(nn.Linear(16 * 8 * 8, 128), nn.ReLU(), nn.Linear(128, ACTIONS.n)),
    )
    return TensorDictSequential(TensorDictModule(layers, ["observation"], ["action_value"]), QValueModule(spec=ACTIONS))


# %%
# Training
# --------
# The env is so quick that it needs no workers: `Collector` steps sixteen copies in this process. A sample is flat, and
# its `"steps_to_next_obs"` tells the loss how far to discount. The loss weighs it by `"priority_weight"`, and writes
# the `"td_error"` that becomes each transition's new priority.


def train(seed, frames):
    """Returns (frames, seconds, mean return) points."""
    start = time.monotonic()
    torch.manual_seed(seed)
    network = make_network()
    explore = EGreedyModule(ACTIONS, eps_init=1.0, eps_end=0.02, annealing_num_steps=50_000)
    loss = DQNLoss(network, action_space=ACTIONS, double_dqn=True, loss_function="smooth_l1")
    loss.make_value_estimator(gamma=GAMMA)
    target = SoftUpdate(loss, tau=0.01)
    optimizer = torch.optim.Adam(network.parameters(), lr=1e-3, fused=True)
    replay = TransitionReplayBuffer(100_000, n_step=3, gamma=GAMMA, batch_size=128, alpha=0.3, beta=0.4)

    policy = TensorDictSequential(network, explore, selected_out_keys=["action"])
    collector = Collector(make_env, policy, frames_per_batch=ENVS * 16, total_frames=frames, envs_per_worker=ENVS)
    collector.set_seed(seed)

    returns, curve = [], []
    with collector, tqdm(total=frames, unit=" frames") as bar:
        for batch in collector:
            replay.extend(batch)
            explore.step(batch.numel())
            replay.beta = 0.4 + 0.6 * bar.n / frames
            for _ in range(batch.numel() // FRAMES_PER_UPDATE):
                sample = replay.sample()
                loss(sample)["loss"].backward()
                optimizer.step()
                optimizer.zero_grad()
                target.step()
                replay.update_tensordict_priority(sample)

            returns += collector.episodes()["return"].tolist()
            bar.update(batch.numel())
            curve.append((bar.n, time.monotonic() - start, statistics.fmean(returns[-100:] or [0])))
            bar.set_postfix(mean_return=round(curve[-1][2], 1), refresh=False)
    return curve


# %%
# The result
# ----------
# The return is the number of bricks broken. Random play breaks one in every other game.


def plot(curve, path):
    frames, _, returns = zip(*curve)
    figure, axes = plt.subplots(figsize=(6, 3.2), layout="constrained")
    axes.plot(frames, returns)
    axes.set(xlabel="frames", ylabel="mean return, last 100 episodes", ylim=(0, None), title="MinAtar Breakout")
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Prioritized n-step DQN on MinAtar's Breakout.")
    parser.add_argument("--frames", type=int, default=200_000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--out", type=Path, default=Path("runs"), help="the directory for the plot")
    parser.add_argument("--short", action="store_true", help="only check that it runs")
    args = parser.parse_args()
    curve = train(args.seed, 512 if args.short else args.frames)
    plot(curve, args.out / "dqn.png")
    print("After {:,} frames and {:.0f} s, the mean return is {:.1f}.".format(*curve[-1]))
    print(f"Plot: {args.out / 'dqn.png'}")
