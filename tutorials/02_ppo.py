"""
PPO on MuJoCo
=============

A plain TorchRL script that teaches Hopper to hop. Two workers share their observation statistics, and collect the
next batch while the learner trains on this one. Stop the script and run it again: it resumes from its checkpoint.

    python tutorials/02_ppo.py
    python tutorials/02_ppo.py --collector plain    # without overlap
    python tutorials/02_ppo.py --collector stock    # TorchRL's own, which has none
"""

import argparse
import statistics
import time
from functools import partial
from pathlib import Path

import gymnasium as gym
import matplotlib.pyplot as plt
import torch
import torchrl.collectors
from tensordict.nn import AddStateIndependentNormalScale, TensorDictModule
from torchrl import envs
from torchrl.modules import MLP, ProbabilisticActor, TanhNormal, ValueOperator
from torchrl.objectives import ClipPPOLoss
from torchrl.objectives.value import GAE
from tqdm import tqdm

from torchrl_ext import MultiSyncCollector, real_steps

TASK, WORKERS, ENVS, STEPS = "Hopper-v5", 2, 4, 512
EPOCHS, MINIBATCH, LEARNING_RATE = 6, 512, 1e-3
COLLECTORS = {
    "overlap": partial(MultiSyncCollector, overlap=True),
    "plain": MultiSyncCollector,
    "stock": torchrl.collectors.MultiSyncCollector,
}

# %%
# Envs
# ----
# Each worker steps four Hoppers. `VecNormV2` keeps running statistics of the observations. An `EnvCreator` puts
# them into shared memory, so that all workers, and the envs that it builds here, have the same ones.


def make_env(count=ENVS, norm=None):
    hoppers = gym.vector.SyncVectorEnv([partial(gym.make, TASK)] * count, autoreset_mode="SameStep")
    transforms = envs.Compose(
        envs.DoubleToFloat(),
        norm or envs.VecNormV2(["observation"], decay=1.0, eps=0.01, reduce_batch_dims=True),
        envs.ClipTransform(["observation"], low=-10, high=10),
        envs.RewardSum(),
    )
    return envs.TransformedEnv(envs.GymWrapper(hoppers), transforms, auto_unwrap=True)


# %%
# The networks
# ------------


def make_networks(env):
    inputs, actions = env.observation_spec["observation"].shape[-1], env.action_spec.shape[-1]
    mean = MLP(inputs, actions, num_cells=[64, 64])
    mean[-1].weight.data *= 0.01
    network = torch.nn.Sequential(mean, AddStateIndependentNormalScale(actions, init_value=-0.5))
    actor = ProbabilisticActor(
        TensorDictModule(network, ["observation"], ["loc", "scale"]),
        in_keys=["loc", "scale"],
        distribution_class=TanhNormal,
        return_log_prob=True,
    )
    return actor, ValueOperator(MLP(inputs, 1, num_cells=[64, 64]))


# %%
# One update
# ----------
# A batch is `[workers, envs, time]`. `real_steps` makes it flat, and cuts each row's end so that GAE does not run on
# into the next row. It also leaves bubbles out, so you can add `preemptive_threshold` for a slow worker.
#
# An overlapped batch is one update behind. PPO would clip around those older weights, and so learn half as fast. So we
# clip around the current ones, and weigh each advantage by how much likelier its action has become.


def update(batch, actor, advantage, loss, optimizer):
    steps = real_steps(batch)
    steps["next", "reward"] *= 0.02  # Small values are quicker to learn.
    with torch.no_grad():
        steps = advantage(steps).select("observation", "action", "action_log_prob", "advantage", "value_target")
        if "policy_version" in batch:
            current = actor.get_dist(steps.select("observation")).log_prob(steps["action"])
            steps["advantage"] *= (current - steps["action_log_prob"]).exp().clamp(max=2)[:, None]
            steps["action_log_prob"] = current
    for _ in range(EPOCHS):
        for minibatch in steps[torch.randperm(len(steps))].split(MINIBATCH):
            losses = loss(minibatch)
            (losses["loss_objective"] + losses["loss_critic"]).backward()
            torch.nn.utils.clip_grad_norm_(loss.parameters(), 0.5)
            optimizer.step()
            optimizer.zero_grad()


# %%
# Training
# --------
# The collector's own `state_dict` has the frame count and the observation statistics.


def train(kind, seed, frames, checkpoint):
    """Returns the actor, an env with the final statistics, the curve, and the seconds that the updates took."""
    start, stock = time.monotonic(), kind == "stock"
    torch.set_num_threads(1)
    torch.manual_seed(seed)
    creator = envs.EnvCreator(make_env)
    actor, critic = make_networks(env := creator())
    advantage = GAE(gamma=0.99, lmbda=0.95, value_network=critic, average_gae=True, deactivate_vmap=True)
    loss = ClipPPOLoss(actor, critic, entropy_bonus=False, functional=False)
    optimizer = torch.optim.Adam(loss.parameters(), lr=LEARNING_RATE, fused=True)

    collector = COLLECTORS[kind](
        [creator] * WORKERS, actor, frames_per_batch=WORKERS * ENVS * STEPS, total_frames=frames
    )
    parts, done = {"loss": loss, "optimizer": optimizer, "collector": collector}, 0
    if checkpoint.exists():
        saved = torch.load(checkpoint, weights_only=not stock)
        for name, part in parts.items():
            part.load_state_dict(saved[name])
        done = saved["collector"]["frames"]
        print(f"Resuming after {done:,} frames. To start afresh, delete {checkpoint}")
    collector.set_seed(seed + done)

    returns, curve, learning = [], [], 0.0
    with tqdm(total=frames, initial=done, unit=" frames") as bar:
        for i, batch in enumerate(collector, 1):
            began = time.monotonic()
            update(batch, actor, advantage, loss, optimizer)
            collector.update_policy_weights_()
            learning += time.monotonic() - began

            ended = batch["next", "episode_reward"][batch["next", "done"]] if stock else collector.episodes()["return"]
            returns += ended.tolist()
            bar.update(batch.numel())
            curve.append((bar.n, time.monotonic() - start, statistics.fmean(returns[-40:] or [0])))
            bar.set_postfix(mean_return=round(curve[-1][2]))
            if i % 10 == 0 or bar.n >= frames:
                torch.save({name: part.state_dict() for name, part in parts.items()}, checkpoint.with_suffix(".tmp"))
                checkpoint.with_suffix(".tmp").replace(checkpoint)
    collector.shutdown()
    return actor, env, curve, learning


# %%
# Evaluation
# ----------
# The evaluation env has a frozen copy of the statistics, so it does not change them. The actor takes its mean action.


def evaluate(actor, trained_env):
    (norm,) = (part for part in trained_env.transform if isinstance(part, envs.VecNormV2))
    env = make_env(5, norm=norm.frozen_copy())
    with torch.no_grad(), envs.set_exploration_type(envs.ExplorationType.DETERMINISTIC):
        steps = env.rollout(1000, actor, break_when_any_done=False)["next"]
    first_ends = steps["done"] & (steps["done"].cumsum(1) == 1)
    return steps["episode_reward"][first_ends].mean().item()


def plot(curve, path):
    frames, seconds, returns = zip(*curve)
    figure, (left, right) = plt.subplots(1, 2, figsize=(8, 3), sharey=True, layout="constrained")
    left.plot(frames, returns)
    left.set(xlabel="frames", ylabel="mean return, last 40 episodes", ylim=(0, None), title=TASK)
    right.plot(seconds, returns)
    right.set(xlabel="seconds, start-up included", xlim=(0, None))
    figure.savefig(path)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="PPO on a MuJoCo task.")
    parser.add_argument("--collector", choices=COLLECTORS, default="overlap")
    parser.add_argument("--frames", type=int, default=100 * WORKERS * ENVS * STEPS)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--out", type=Path, default=Path("runs"), help="the directory for the checkpoint and the plot")
    parser.add_argument("--short", action="store_true", help="only check that it runs")
    args = parser.parse_args()
    args.out.mkdir(parents=True, exist_ok=True)
    name = args.out / f"ppo-{args.collector}-seed{args.seed}{'-short' * args.short}"
    total = 2 * WORKERS * ENVS * STEPS if args.short else args.frames
    actor, env, curve, learning = train(args.collector, args.seed, total, name.with_suffix(".pt"))
    if curve:
        plot(curve, name.with_suffix(".png"))
        print("After {:,} frames and {:.1f} s, the mean return is {:.0f}.".format(*curve[-1]))
        print(f"The first batch was done after {curve[0][1]:.1f} s, and the updates took {learning:.1f} s.")
        print(f"Plot: {name.with_suffix('.png')}")
    print(f"Mean return in evaluation: {evaluate(actor, env):.0f}")
