"""
Actors on a Ray cluster, each with its own task
===============================================

This is the R2D2 tutorial on CartPole, with its actors moved to a cluster by one keyword. The learner and the replay
stay on this machine, and the actors need no shared memory or files. Each actor also gets a task of its own.

    python tutorials/06_ray.py                   # starts two nodes on this machine, on loopback
    python tutorials/06_ray.py --address auto    # on a node of your cluster; every node needs torchrl_ext
"""

import argparse
from dataclasses import replace
from importlib import import_module

import loopback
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


# %%
# The actors
# ----------
# `backend="ray"` uses the cluster that this program is connected to, and spreads the actors over its nodes.
# `remote_configs` has Ray's options for them, as one dict or one per worker. Their steps reach the replay through
# this process, a row at a time, so a slow learner holds the actors up and nothing piles up in memory. With
# `on_failure="restart"`, a lost actor or node is replaced; the new actor gets the current weights and its task.


def make_collector(settings, replay):
    options = {"backend": "ray", "remote_configs": {"num_cpus": 1}, "on_failure": "restart"}
    collector = r2d2.make_collector(replace(settings, epsilons=(0.05, 0.05)), replay, **options)
    collector.update_envs([with_pole(length) for length in POLES.values()])
    print("Pole lengths:", [own[0] for own in collector.get_distant_attr("env.unwrapped.length")])
    return collector


# %%
# Training
# --------
# The learner is unchanged: it opens the replay and sends its weights. They are put into Ray's object
# store once for all actors. One recurrent policy learns both tasks, and the run ends when each is at the target.


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="R2D2 with actors on a Ray cluster.")
    parser.add_argument("--address", help="of a running Ray cluster; without it, one is started on loopback")
    settings, args = r2d2.parse_settings(parser, cartpole=True)
    if settings.atari:
        parser.error("the tasks of this tutorial are CartPole's, so it cannot take --atari")
    with ray.init(args.address) if args.address else loopback.cluster():
        curves = r2d2.train(settings, make_collector, watched={name: worker for worker, name in enumerate(POLES)})
    r2d2.report(curves, args.out / "ray.png")
