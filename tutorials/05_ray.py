"""
Actors on a Ray cluster, each with its own task
===============================================

This is the R2D2 tutorial with its actors moved to a cluster, which takes one keyword. The learner and the replay
stay on this machine, and the actors need no shared memory or files. Each actor also gets a task of its own.

    python tutorials/05_ray.py                   # starts two nodes on this machine, on loopback
    python tutorials/05_ray.py --address auto    # on a node of your cluster; every node needs torchrl_ext
"""

import argparse
import statistics
from importlib import import_module

import loopback
import matplotlib.pyplot as plt
import ray

r2d2 = import_module("04_r2d2")

# %%
# Tasks
# -----
# One actor balances a short pole and the other a long one. The policy is not told which it has: like the
# velocities, it has to work that out from what it remembers. `update_envs` takes one function per worker and
# applies it to each of that worker's envs, wherever they run. A curriculum would call it again from time to time.

POLES = {"short pole": 0.35, "long pole": 0.8}


def with_pole(length):
    def update(env):
        cartpole = env.unwrapped
        cartpole.length, cartpole.polemass_length = length, cartpole.masspole * length

    return update


class Tasks:
    """Hands the tasks out before the actors start, and then notes how each of them is going."""

    def __init__(self):
        self.curves = {}

    def __call__(self, collector):
        if not self.curves:
            collector.update_envs([with_pole(length) for length in POLES.values()])
            print("Pole lengths:", [own[0] for own in collector.get_distant_attr("env.unwrapped.length")])
            self.curves = {name: [] for name in POLES}
        stats = collector.stats()
        for worker, curve in enumerate(self.curves.values()):
            if returns := stats[f"worker_{worker}/episode_returns"][-50:]:
                curve.append((stats["frames"], statistics.fmean(returns)))


# %%
# The actors
# ----------
# `backend="ray"` uses the cluster that this program is connected to, and spreads the actors over its nodes.
# `remote_configs` has Ray's options for them, as one dict or one per worker. Their steps reach the replay through
# this process, a row at a time, so a slow learner holds the actors up and nothing piles up in memory. With
# `on_failure="restart"`, a lost actor or node is replaced; the new actor gets the current weights and its task.


def train(settings):
    tasks = Tasks()
    curve = r2d2.train(settings, watch=tasks, backend="ray", remote_configs={"num_cpus": 1}, on_failure="restart")
    return curve, tasks.curves


# %%
# The result
# ----------
# One recurrent policy learns both tasks.


def plot(curves, path):
    figure, axes = plt.subplots(figsize=(6, 3.2), layout="constrained")
    for worker, (name, curve) in enumerate(curves.items()):
        axes.plot(*zip(*curve), label=f"actor {worker}: {name}")
    axes.set(xlabel="env steps", ylabel="mean return, last 50 episodes")
    axes.legend()
    figure.savefig(path)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="R2D2 with actors on a Ray cluster.")
    parser.add_argument("--address", help="of a running Ray cluster; without it, one is started on loopback")
    settings, args = r2d2.parse_settings(parser)
    if settings.atari:
        parser.error("the tasks of this tutorial are CartPole's, so it cannot take --atari")
    with ray.init(args.address) if args.address else loopback.cluster():
        curve, curves = train(settings)
    plot(curves, args.out / "ray.png")
    if curve:
        print("After {:.0f} s and {:,} steps the mean return is {:.0f}.".format(*curve[-1]))
    print(f"Plot: {args.out / 'ray.png'}")
