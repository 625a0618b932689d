"""
Slow resets
===========

Some simulators step in milliseconds and take far longer to reset. A synchronous collector then spends most of
its time waiting, because one reset holds up the whole batch. This tutorial collects from the same envs in four
ways, and draws what the workers did.

    python tutorials/03_slow_resets.py
"""

import argparse
import math
import time
from functools import partial
from pathlib import Path

import gymnasium as gym
import matplotlib.pyplot as plt
import torchrl.collectors
from tensordict.nn import TensorDictModule
from torchrl.envs import GymWrapper
from tqdm import tqdm

from torchrl_ext import MultiSyncCollector, WaitResetCollector, real_steps

STEP_SECONDS, RESET_SECONDS, EPISODE_STEPS = 0.002, 0.6, (150, 350)

# %%
# The env and the policy
# ----------------------
# CartPole plays the slow simulator, with episodes of random length. Nothing is learnt here: the policy is a
# rule that keeps the pole up.


class Simulator(gym.Wrapper):
    def reset(self, **kwargs):
        time.sleep(RESET_SECONDS)
        result = super().reset(**kwargs)
        self.steps_left = self.np_random.integers(*EPISODE_STEPS)
        return result

    def step(self, action):
        time.sleep(STEP_SECONDS)
        observation, reward, terminated, _, info = super().step(action)
        self.steps_left -= 1
        return observation, reward, terminated, bool(self.steps_left == 0), info


def make_env():
    return GymWrapper(Simulator(gym.make("CartPole-v1")), categorical_action_encoding=True)


def balance(observation):
    return (observation[..., 2] + 0.3 * observation[..., 3] + 0.03 * observation[..., 1] > 0).long()


# %%
# Four collectors
# ---------------
# TorchRL's `MultiSyncCollector` and this package's both wait for every reset. With `WaitResetCollector`, an env
# that resets leaves a bubble in its row, and the batch goes on without it. With `spares`, a standby copy that is
# already reset takes the row over. There is no bubble if the spares' episodes outlast a reset.

SPARES = math.ceil(RESET_SECONDS / (EPISODE_STEPS[0] * STEP_SECONDS))
COLLECTORS = {
    "stock MultiSync": torchrl.collectors.MultiSyncCollector,
    "MultiSync": MultiSyncCollector,
    "WaitReset": WaitResetCollector,
    f"WaitReset, {SPARES} spares": partial(WaitResetCollector, spares=SPARES),
}

# %%
# Collecting
# ----------
# Only real steps count, and `real_steps` drops bubbles. `plot_timeline()` needs no preparation: a collector
# always knows what its workers did in recent batches. `stats()` gives the same as totals.


def measure(name, workers, seconds, seed, axes):
    """Returns real frames a second, and draws the timeline on `axes` if there are any."""
    policy = TensorDictModule(balance, ["observation"], ["action"])
    collector = COLLECTORS[name]([make_env] * workers, policy, frames_per_batch=workers * 64)
    collector.set_seed(seed)
    iterator = iter(collector)
    next(iterator)  # Leave out the first resets, which every collector has to wait for.

    batches, start = 0, time.monotonic()
    with tqdm(desc=name, unit=" frames") as bar:
        while (elapsed := time.monotonic() - start) < seconds:
            batch = next(iterator)
            bar.update(len(real_steps(batch)))
            batches += 1
    if axes:
        collector.plot_timeline(batches, ax=axes)
        axes.set_title(name, loc="left")
    collector.shutdown()
    return bar.n / elapsed


# %%
# The result
# ----------
# Under `MultiSyncCollector`, each orange reset makes everyone else grey. `WaitResetCollector` loses little more
# than the resets themselves, and spares hide those too, at the price of more processes.


def compare(workers, seconds, seed, path):
    names = list(COLLECTORS)
    figure, axes = plt.subplot_mosaic(
        [[name] for name in (*names[1:], "rates")], figsize=(8, 8), height_ratios=(1, 1, 2.4, 1), layout="constrained"
    )
    rates = {name: measure(name, workers, seconds, seed, axes.get(name)) for name in names}
    axes["rates"].bar_label(axes["rates"].barh(names, rates.values()), fmt=" {:,.0f}")
    axes["rates"].set(xlabel="real frames a second", xmargin=0.1)
    axes["rates"].invert_yaxis()
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path)
    return rates


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Four ways to collect from envs with slow resets.")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--out", type=Path, default=Path("runs"), help="the directory for the plot")
    parser.add_argument("--short", action="store_true", help="only check that it runs")
    args = parser.parse_args()
    workers, seconds = (1, 0.1) if args.short else (4, 6)
    for name, rate in compare(workers, seconds, args.seed, args.out / "slow_resets.png").items():
        print(f"{name}: {rate:,.0f} real frames a second")
    print(f"Plot: {args.out / 'slow_resets.png'}")
