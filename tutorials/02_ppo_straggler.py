"""
PPO with a straggler
====================

An on-policy learner waits for every batch, so its slowest worker sets the pace. Here one worker of four is
slow. With preemption, a batch is handed over once the other three are full, and PPO learns from whatever the
slow one has by then. The losses and estimators are TorchRL's own, unconfigured.

    python tutorials/02_ppo_straggler.py
    python tutorials/02_ppo_straggler.py --stock                  # only the collector's class differs
    python tutorials/02_ppo_straggler.py --stock --threshold 1    # and without preemption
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
from tensordict.nn import TensorDictModule
from torchrl.envs import Compose, GymWrapper, RewardScaling, RewardSum, TransformedEnv
from torchrl.modules import MLP, ProbabilisticActor, ValueOperator
from torchrl.objectives import ClipPPOLoss
from torchrl.objectives.value import GAE
from tqdm import tqdm

import torchrl_ext

WORKERS, ENVS, STEPS, TARGET = 4, 4, 32, 475

# %%
# Envs
# ----
# Each worker steps four CartPoles. In the last worker, every step takes 2 ms longer, as it might on a busy
# machine or in a heavy scene.


class Slow(gym.Wrapper):
    def step(self, action):
        time.sleep(0.002)
        return super().step(action)


def make_env(slow):
    def cartpole():
        return Slow(gym.make("CartPole-v1")) if slow else gym.make("CartPole-v1")

    envs = gym.vector.SyncVectorEnv([cartpole] * ENVS, autoreset_mode=gym.vector.AutoresetMode.SAME_STEP)
    transforms = Compose(RewardSum(), RewardScaling(loc=0, scale=0.05))  # Small values are quicker to learn.
    return TransformedEnv(GymWrapper(envs, categorical_action_encoding=True), transforms, auto_unwrap=True)


# %%
# The networks
# ------------


def make_networks():
    logits = MLP(4, 2, num_cells=[64, 64])
    logits[-1].weight.data *= 0.01
    actor = ProbabilisticActor(
        TensorDictModule(logits, ["observation"], ["logits"]),
        in_keys=["logits"],
        distribution_class=torch.distributions.Categorical,
        return_log_prob=True,
    )
    return actor, ValueOperator(MLP(4, 1, num_cells=[64, 64]))


# %%
# Training
# --------
# A batch is `[workers, envs, time]`. The slow worker's rows end in a bubble, where `("collector", "mask")` is
# False. Their last real step is marked as truncated, so GAE bootstraps there and never looks into the bubble.
# The episode itself goes on in the next batch, which is why finished ones are counted with `episode_ended`.


def train(collector_class, threshold, seed, most_batches):
    """Returns (seconds, mean return) points, and the real steps of each worker."""
    start = time.monotonic()
    torch.set_num_threads(1)
    torch.manual_seed(seed)
    actor, critic = make_networks()
    advantage = GAE(gamma=0.99, lmbda=0.9, value_network=critic, vectorized=False, deactivate_vmap=True)
    loss = ClipPPOLoss(actor, critic, entropy_bonus=False, normalize_advantage=True, functional=False)
    optimizer = torch.optim.Adam(loss.parameters(), lr=1.5e-3, fused=True)

    collector = collector_class(
        [partial(make_env, slow=worker == WORKERS - 1) for worker in range(WORKERS)],
        actor,
        frames_per_batch=WORKERS * ENVS * STEPS,
        preemptive_threshold=threshold,
    )
    collector.set_seed(seed)

    returns, curve, steps = [], [], torch.zeros(WORKERS)
    with tqdm(total=TARGET, bar_format="mean return {n:3.0f}/{total} {bar} {elapsed}{postfix}") as bar:
        for _, batch in zip(range(most_batches), collector):
            mask = batch.get(("collector", "mask"), batch["collector", "traj_ids"] >= 0)  # Stock may have no mask.
            with torch.no_grad():
                real = advantage(batch)[mask].select("value_target", "advantage", "observation", *actor.out_keys)
            for _ in range(6):
                losses = loss(real)
                (losses["loss_objective"] + losses["loss_critic"]).backward()
                optimizer.step()
                optimizer.zero_grad()
            collector.update_policy_weights_()

            returns += batch["next", "episode_reward"][torchrl_ext.episode_ended(batch) & mask[..., None]].tolist()
            steps += mask.sum((1, 2))
            curve.append((time.monotonic() - start, statistics.fmean(returns[-20:] or [0])))
            bar.n = min(curve[-1][1], TARGET)
            bar.set_postfix(steps=int(steps.sum()))
            if curve[-1][1] >= TARGET:
                break
    collector.shutdown()
    return curve, steps


# %%
# The result
# ----------
# The time includes starting the workers. The slow worker gives a small share of the steps, and holds up nobody.


def plot(curve, steps, title, path):
    figure, (left, right) = plt.subplots(1, 2, figsize=(8, 3), width_ratios=(2, 1), layout="constrained")
    left.plot(*zip(*curve))
    left.axhline(TARGET, color="grey", linestyle=":")
    left.set(xlabel="seconds", ylabel="mean return, last 20 episodes", xlim=(0, None), ylim=(0, 510), title=title)
    right.bar([*map(str, range(len(steps) - 1)), "slow"], steps)
    right.set(xlabel="worker", title="Real steps")
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="PPO on CartPole with one slow worker.")
    parser.add_argument("--stock", action="store_true", help="use TorchRL's own MultiSyncCollector")
    parser.add_argument("--threshold", type=float, default=0.75, help="the share of workers that a batch waits for")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--out", type=Path, default=Path("runs"), help="the directory for the plot")
    parser.add_argument("--short", action="store_true", help="only check that it runs")
    args = parser.parse_args()
    package = torchrl.collectors if args.stock else torchrl_ext
    curve, steps = train(package.MultiSyncCollector, args.threshold, args.seed, 3 if args.short else 1000)
    path = args.out / ("ppo_stock.png" if args.stock else "ppo_straggler.png")
    plot(curve, steps, f"PPO with {package.__name__}.MultiSyncCollector", path)
    print(f"Mean return {curve[-1][1]:.0f} after {curve[-1][0]:.1f} s and {steps.sum():,.0f} steps.")
    print(f"The first batch was done after {curve[0][0]:.1f} s. Plot: {path}")
